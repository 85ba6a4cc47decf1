"""What a listing shows of its function, for all values of all its inputs."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from functools import lru_cache

from .graph import COMPARISONS, DOUBLE, Graph, Listing, Node

JUMPING = (*COMPARISONS, "floor", "round", "lookup", "copysign", "fmod", "atan2")
_ZERO = -1  # The degree of what is zero wherever it is finite.


def degrees(listing: Listing, variables: Collection[int]) -> list[float]:
    """Of each result, as a polynomial in those inputs: −1 for zero, and ∞ if it is no polynomial."""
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
        elif op == "where" and (own[0] <= 0 or _picks_among_equals(listing, args)):
            degree = max(own[1:])
        else:
            degree = math.inf if max(own) > 0 or op == "lookup" and value in variables else 0
        found.append(degree)
    return [found[one] for one in listing.results]


def _is_check(listing: Listing, args: tuple[int, ...]) -> bool:
    """Whether a `where` only gives NaN outside the function's domain."""
    return listing.lines[args[2]][::2] == ("constant", "nan")


def is_nan_test(op: str, args: tuple[int, ...]) -> bool:
    return op in COMPARISONS and args[0] == args[1]


def _picks_among_equals(listing: Listing, args: tuple[int, ...]) -> bool:
    """Whether a `where` takes a in place of b only if they are equal, but for rounding."""

    def unrounded(places: tuple[int, ...]) -> set[int]:
        return {listing.lines[one].args[0] if listing.lines[one].op == "single" else one for one in places}

    test = listing.lines[args[0]]
    return test.op == "eq" and unrounded(test.args) == unrounded(args[1:])


def depends(listing: Listing, variables: Collection[int]) -> list[bool]:
    """For each line, whether it does on those inputs."""
    found: list[bool] = []
    for op, args, value, _ in listing.lines:
        is_read = op == "input" and value[0] in variables or op == "lookup" and value in variables
        found.append(is_read or any(found[one] for one in args))
    return found


def may_jump(listing: Listing, variables: Collection[int], ignoring: Collection[str] = ()) -> list[bool]:
    """For each result, whether it can as those inputs move. If not, it is continuous where it is finite."""
    found: list[bool] = []
    for (op, args, *_), moves in zip(listing.lines, depends(listing, variables)):
        args = args[1:] if op == "where" and _is_check(listing, args) else args
        found.append(
            moves
            and op in JUMPING
            and not (is_nan_test(op, args) or op in ignoring)
            or any(found[one] for one in args)
        )
    return [found[one] for one in listing.results]


def switches(
    listing: Listing, clocks: Mapping[int, tuple[float, float]], has_kinks: bool = True
) -> Listing | None:
    """The steps in the time, input 1, that do not depend on the state, whatever they are multiplied by.

    They are comparisons and whole numbers. A kink has one too, as of `abs` or `max`, and so has the least
    value of a square, around which a pulse may lie. Entries of the state that are `clocks` are a + b t.
    """

    def read(place: int, entry: Node) -> Node:
        if place == 0 and entry.value in clocks:
            return graph.input(1, 0, DOUBLE) * clocks[entry.value][1] + clocks[entry.value][0]
        return graph.lookup(place, entry, DOUBLE)

    listing = Listing.of(listing.replayed(graph := Graph(), read))
    by_clock, by_state = depends(listing, [1]), depends(listing, [0])
    nodes, found = listing.each_line(graph, read), []
    for (op, args, *_), is_timed, is_steered in zip(listing.lines, by_clock, by_state):
        if not is_timed or is_steered or not args:
            continue
        first, second, *_ = *(nodes[one] for one in args), 0.0
        if op in ("lt", "le") or has_kinks and op in ("max", "min", "abs"):
            found.append(first < second)
        elif has_kinks and op == "mul" and first is second:
            found.append(first < 0)
        elif op in ("floor", "round", "fmod"):
            found.append((first / second).apply("floor") if op == "fmod" else first.apply(op))
    return Listing.of(found) if found else None


@lru_cache(64)
def plateaus(listing: Listing) -> Listing | None:
    """For each result in turn, equally many values that it keeps while input 0 moves, or NaN in their place.

    They come from a clamp, a choice or a mask. Where two moving values meet, as in relu(x) − relu(−x), their
    plateaus may not overlap, so none is claimed.
    """
    graph, moves, found = Graph(), depends(listing, [0]), list[list[Node]]()
    nodes = listing.each_line(graph, lambda place, entry: graph.lookup(place, entry, DOUBLE))
    for op, args, *_ in listing.lines:
        moving, fixed = [one for one in args if moves[one]], [nodes[one] for one in args if not moves[one]]
        own = list[Node]()
        if op == "where" and _is_check(listing, args):
            own = found[args[1]]
        elif op == "where" and moves[args[0]]:
            inner = [flat for one in args[1:] if listing.lines[one].op == "where" for flat in found[one]]
            own = ([] if listing.lines[args[0]].op in ("eq", "ne") else fixed) + inner
        elif op == "mul" and moving and any(listing.lines[one].op in ("lt", "le") for one in moving):
            own = [graph.constant(0), *fixed]
        elif len(set(moving)) == 1 and op != "lookup":
            own = [
                graph.node(op, *[flat if moves[j] else nodes[j] for j in args]) for flat in found[moving[0]]
            ]
            own += fixed if op in ("max", "min") else []
        found.append(own)
    if not (most := max(len(found[one]) for one in listing.results)):
        return None
    spare = [graph.constant(math.nan)] * most
    return Listing.of([flat for one in listing.results for flat in (found[one] + spare)[:most]])
