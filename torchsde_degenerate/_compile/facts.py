"""What a listing shows of its function, for all values of all its inputs."""

from __future__ import annotations

import math
from collections.abc import Collection

from .graph import Listing

_ZERO = -1  # The degree of what is zero wherever it is finite.


def degrees(listing: Listing, variables: Collection[int]) -> list[float]:
    """Of each result, as a polynomial in those inputs. It is −1 for zero, and ∞ for anything but a polynomial."""
    found: list[float] = []
    for op, args, value, _ in listing.lines:
        own = [found[one] for one in args]
        if op == "constant":
            degree = _ZERO if float.fromhex(value) == 0 else 0.0
        elif op == "input":
            degree = value[0] in variables
        elif op in ("add", "sub", "single") or op == "where" and _is_check(listing, args):
            degree = max(own[op == "where" :])
        elif op == "mul":
            degree = _ZERO if _ZERO in own else sum(own)
        elif op == "div" and own[1] <= 0:
            degree = own[0]
        elif op == "where" and own[0] <= 0:
            degree = max(own[1:])
        else:
            degree = math.inf if max(own) > 0 or op == "lookup" and value in variables else 0
        found.append(degree)
    return [found[one] for one in listing.results]


def _is_check(listing: Listing, args: tuple[int, ...]) -> bool:
    """Whether a `where` only gives NaN outside the function's domain."""
    return listing.lines[args[2]][::2] == ("constant", "nan")
