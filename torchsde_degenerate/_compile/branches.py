"""Code that branches on the time, as in `if t < 15`, is traced each way, and the results are merged.

The first run goes the true way. Later ones are led astray, so they may neither change the user's objects
nor leave torch. Whatever is in doubt leaves the code to torch, as any other branch does.
"""

from __future__ import annotations

import dis
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .graph import Listing, Node, Untraceable
from .snapshot import Snapshot
from .tracer import BRANCH, Tracer, active, user_frames

_MOST_WAYS = 32  # Each is traced, and the machine computes them all.


@dataclass
class Way:
    """One run through a function. It takes the `given` outcomes, and then chooses the others."""

    given: dict[Node, bool]
    chosen: dict[Node, bool] = field(default_factory=dict)
    unmet: set[Node] = field(default_factory=set)
    frames: set[FrameType] = field(default_factory=set)  # Within which it has branched.


def each_way(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, whose result is a tensor or a sequence of them."""
    if (tracer := active()) is None or not tracer.clocks or tracer.failure is not None:
        return function(*args)
    outer, checks, versions = tracer.way, len(tracer.checks), _versions(args)
    tracer.way = first = Way({})
    try:
        real = function(*args)
        if not first.chosen or tracer.failure is not None:
            return real
        try:
            return _merged(tracer, first, real, function, args, (checks, versions))
        except Exception:
            tracer.failure = tracer.failure or tracer.first_branch
            return real
    finally:
        tracer.way = outer


def outcome(tracer: Tracer, condition: Tensor) -> bool | None:
    """Of `if condition`, unless that cannot be traced each way."""
    if (way := tracer.way) is None or tracer.failure is not None or condition.numel() != 1:
        return None
    node = tracer.nodes(condition).item().differs(0)
    way.frames.update(user_frames())
    if (
        node.lanes
        or not _reads(node, tracer.clocks)
        or any(_sets_a_nonlocal(one.f_code) for one in way.frames)
    ):
        return None
    tracer.has_branched, tracer.first_branch = True, tracer.first_branch or tracer.blame(BRANCH)
    way.unmet.discard(node)
    if (known := _implied(way.given | way.chosen, node)) is not None:
        return known
    if len(way.given) + len(way.chosen) >= _MOST_WAYS:
        return None
    with torch._C._DisableTorchDispatch():
        way.chosen[node] = bool(condition)
    return way.chosen[node]


def _merged(
    tracer: Tracer, first: Way, real: Any, function: Callable[..., Any], args: Any, before: Any
) -> Any:
    tensors, ways = _listed(real), [first]

    def explored(way: Way, result: Any) -> list[Any]:
        """The nodes of the results, for all the ways that begin as this one was given."""
        kinds = [[(one.shape, one.dtype) for one in _listed(own)] for own in (result, real)]
        if way.unmet or kinds[0] != kinds[1] or before != (len(tracer.checks), _versions(args)):
            raise Untraceable
        with torch._C.DisableTorchFunction():
            found, chosen = [tracer.nodes(one) for one in _listed(result)], dict(way.chosen)
        while chosen:
            node, taken = chosen.popitem()
            given = way.given | chosen | {node: not taken}
            ways.append(other := Way(given, unmet=set(given)))
            if len(ways) > _MOST_WAYS:
                raise Untraceable
            tracer.way = other
            sides = found, explored(other, function(*args))
            found = [_either(node, *pair) for pair in zip(*sides[:: 1 if taken else -1])]
        return found

    objects = Snapshot(first.frames)
    try:
        with tracer.astray():
            nodes = explored(first, real)
    finally:
        has_state = objects.undo()
    if has_state:
        raise Untraceable
    copies = [one.clone(memory_format=torch.contiguous_format) for one in tensors]
    with torch._C.DisableTorchFunction():
        for copy, own in zip(copies, nodes):
            tracer.assign(copy, own)
    return copies[0] if isinstance(real, Tensor) else copies


def _where(test: Node, yes: Node, no: Node) -> Node:
    """Two tests that guard one value are joined, so that `smoothing` knows them for the ends of a pulse."""
    for outer, inner, rest in (test, yes, no), (~test, no, yes):
        if inner.op == "where" and not inner.args[0].lanes and rest in inner.args[1:]:
            own, first, second = inner.args
            return (outer & own).where(first, rest) if second is rest else (outer & ~own).where(second, rest)
    return test.where(yes, no)


_either: Any = np.frompyfunc(_where, 3, 1)


def _implied(known: dict[Node, bool], test: Node) -> bool | None:
    """As t < 9 is by t < 3. A list of dose times then has one way for each, and not one for each subset."""
    if test in known or (bound := _bound(test)) is None:
        return known.get(test)
    value, limit, is_upper = bound
    for other, holds in known.items():
        if (own := _bound(other)) and own[0] is value:
            is_below = holds == own[2]
            if own[1] <= limit if is_below else own[1] >= limit:
                return is_below == is_upper
    return None


def _bound(test: Node) -> tuple[Node, float, bool] | None:
    """A value, a limit, and whether the test holds strictly below that limit or from it on."""
    if test.op not in ("lt", "le") or (is_upper := test.args[1].op == "constant") == (
        test.args[0].op == "constant"
    ):
        return None
    value, limit = test.args if is_upper else test.args[::-1]
    is_open = (test.op == "lt") == is_upper
    return value, limit.value if is_open else math.nextafter(limit.value, math.inf), is_upper


def _reads(node: Node, inputs: Collection[int]) -> bool:
    return any(op == "input" and value[0] in inputs for op, _, value, _ in Listing.of([node]).lines)


@lru_cache(1024)
def _sets_a_nonlocal(code: CodeType) -> bool:
    """A frame does not show its cells, so no snapshot has them."""
    stored = {one.argval for one in dis.get_instructions(code) if one.opname == "STORE_DEREF"}
    return not stored.isdisjoint(code.co_freevars)


def _versions(args: Any) -> list[int]:
    return [one._version for one in args if isinstance(one, Tensor)]


def _listed(result: Any) -> list[Tensor]:
    return [result] if isinstance(result, Tensor) else list(result)
