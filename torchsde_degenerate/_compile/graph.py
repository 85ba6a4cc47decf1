"""Graphs of scalar operations, each of which holds for one lane.

Every value is a float64. A bool is 0 or 1, and a float32 is rounded by the operation "single" wherever torch
would round it, so that a model overflows and compares as it does in torch.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

MOST_NODES = 30_000  # Building more would take about as long as a small fit in eager torch.

DOUBLE, SINGLE, BOOL = range(3)  # What a node's values are known to fit, from the widest.
COMPARISONS = "lt", "le", "eq", "ne"
_FOLDS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", *COMPARISONS)},
    **{name: getattr(np, name) for name in ("sqrt", "abs", "floor", "exp", "log")},
    **{"div": np.divide, "max": np.maximum, "min": np.minimum, "single": np.float32},
}
_KEEP_DIGITS = "abs", "max", "min", "floor", "round", "where", "and", "or"


class Untraceable(Exception):
    """The code has no graph, for the reason given."""


class Node:
    """`value` is a constant's number, an input's `(input, entry)`, or the input that a lookup reads.

    `lanes` has a bit for each traced lane on which it depends.
    """

    __slots__ = "graph", "op", "args", "value", "kind", "lanes"

    def __init__(self, graph: Graph, op: str, args: tuple[Node, ...], value: Any, kind: int, lanes: int):
        self.graph = graph
        self.op = op
        self.args = args
        self.value = value
        self.kind = kind
        self.lanes = lanes

    def apply(self, op: str, *others: Any) -> Node:
        return self.graph.node(op, self, *others)

    def where(self, yes: Any, no: Any) -> Node:
        return self.graph.node("where", self, yes, no)

    def equals(self, other: Any) -> Node:
        return self.graph.node("eq", self, other)

    def differs(self, other: Any) -> Node:
        return self.graph.node("ne", self, other)

    def __add__(self, other: Any) -> Node:
        return self.graph.node("add", self, other)

    def __sub__(self, other: Any) -> Node:
        return self.graph.node("sub", self, other)

    def __rsub__(self, other: Any) -> Node:
        return self.graph.node("sub", other, self)

    def __mul__(self, other: Any) -> Node:
        return self.graph.node("mul", self, other)

    def __truediv__(self, other: Any) -> Node:
        return self.graph.node("div", self, other)

    def __rtruediv__(self, other: Any) -> Node:
        return self.graph.node("div", other, self)

    def __neg__(self) -> Node:
        return self * -1.0

    def __abs__(self) -> Node:
        return self.graph.node("abs", self)

    def __lt__(self, other: Any) -> Node:
        return self.graph.node("lt", self, other)

    def __le__(self, other: Any) -> Node:
        return self.graph.node("le", self, other)

    def __gt__(self, other: Any) -> Node:
        return self.graph.node("lt", other, self)

    def __ge__(self, other: Any) -> Node:
        return self.graph.node("le", other, self)

    def __and__(self, other: Any) -> Node:
        return self.graph.node("and", self, other)

    def __or__(self, other: Any) -> Node:
        return self.graph.node("or", self, other)

    def __invert__(self) -> Node:
        return self.equals(0.0)

    __radd__, __rmul__ = __add__, __mul__


class Graph:
    """Makes each distinct node once.

    With `drops_zeros`, 0 × x and 0 + x are simplified although that loses a NaN or the sign of a zero. Our
    kernels want that for triangular and diagonal matrices. The user's code never gets it.
    """

    def __init__(self, drops_zeros: bool = False) -> None:
        self.drops_zeros, self.most = drops_zeros, MOST_NODES
        self.nodes: dict[Any, Node] = {}

    def constant(self, value: Any) -> Node:
        value = float(value)
        if (node := self.nodes.get(key := value.hex())) is None:
            is_single = not abs(value) < 3e38 and not math.isfinite(value)
            is_single = is_single or abs(value) < 3e38 and float(np.float32(value)) == value
            kind = BOOL if key in ("0x0.0p+0", "0x1.0000000000000p+0") else SINGLE if is_single else DOUBLE
            node = self.nodes[key] = Node(self, "constant", (), value, kind, 0)
        return node

    def input(self, place: int, entry: int, kind: int, lanes: int = 0) -> Node:
        if (node := self.nodes.get(key := (place, entry))) is None:
            node = self.nodes[key] = Node(self, "input", (), key, kind, lanes)
        return node

    def lookup(self, place: int, entry: Node, kind: int) -> Node:
        """That entry of an input."""
        if entry.op == "constant":
            return self.input(place, int(entry.value), kind)
        return self.nodes.setdefault((place, entry), Node(self, "lookup", (entry,), place, kind, entry.lanes))

    def node(self, op: str, *operands: Any) -> Node:
        args = tuple([one if type(one) is Node else self.constant(one) for one in operands])
        if (node := self.nodes.get(key := (op, args))) is None:
            if len(self.nodes) > self.most:
                raise Untraceable(
                    "it takes so many scalar operations, as a network does, that torch is faster"
                )
            node = self.nodes[key] = self._simplified(op, args) or self._new(op, args)
        return node

    def _new(self, op: str, args: tuple[Node, ...]) -> Node:
        kind, lanes = DOUBLE, 0
        for one in args:
            lanes |= one.lanes
        if op in COMPARISONS:
            kind = BOOL
        elif op == "single" or op == "mul" and _is(args[1], -1):
            kind = SINGLE if op == "single" else min(args[0].kind, SINGLE)
        elif op in _KEEP_DIGITS:
            kind = min([one.kind for one in args])
        return Node(self, op, args, None, kind, lanes)

    def _simplified(self, op: str, args: tuple[Node, ...]) -> Node | None:
        first, last = args[0], args[-1]
        if op == "single" and first.kind != DOUBLE:
            return first
        if op == "where":
            return args[1 if first.value else 2] if first.op == "constant" or args[1] is last else None
        if first.op != "constant" and last.op != "constant":
            return None
        if first.op == last.op and op in _FOLDS:
            with np.errstate(all="ignore"):
                return self.constant(_FOLDS[op](*[one.value for one in args]))
        known, other = (last, first) if last.op == "constant" else (first, last)
        if op in ("and", "or"):
            return other if bool(known.value) == (op == "and") else known
        if known.value == 1 and (op == "mul" or op == "div" and known is last):
            return other
        if known.value == 0 and op == "ne" and other.kind == BOOL:
            return other
        if known.value == 0 and self.drops_zeros:
            if op == "add" or op == "sub" and known is last:
                return other
            if op == "mul" or op == "div" and known is first:
                return known
        return None


def _is(node: Node, value: float) -> bool:
    return node.op == "constant" and node.value == value


class Line(NamedTuple):
    """One operation of a `Listing`. `args` are earlier lines, and a constant's `value` is in hexadecimal."""

    op: str
    args: tuple[int, ...]
    value: Any
    kind: int


class Listing:
    """The part of a graph that some `results` need, in order. Equal ones are the same object."""

    def __init__(self, lines: tuple[Line, ...], results: tuple[int, ...]) -> None:
        self.lines, self.results = lines, results

    @staticmethod
    def of(results: Sequence[Node]) -> Listing:
        places: dict[Node, int] = {}
        lines, stack = list[Line](), list(reversed(results))
        while stack:
            if (node := stack[-1]) in places:
                stack.pop()
            elif waiting := [one for one in node.args if one not in places]:
                stack += waiting[::-1]
            else:
                places[stack.pop()] = len(lines)
                value = node.value.hex() if node.op == "constant" else node.value
                lines.append(Line(node.op, tuple([places[one] for one in node.args]), value, node.kind))
        return _interned(tuple(lines), tuple([places[one] for one in results]))

    def replayed(self, graph: Graph, read: Callable[[int, Node], Node]) -> list[Node]:
        """Its results in another graph, where `read(input, entry)` stands for its inputs."""
        nodes = self.each_line(graph, read)
        return [nodes[one] for one in self.results]

    def each_line(self, graph: Graph, read: Callable[[int, Node], Node]) -> list[Node]:
        """The same for all its lines."""
        nodes, drops_zeros = list[Node](), graph.drops_zeros
        graph.drops_zeros = False
        for op, args, value, _ in self.lines:
            if op == "constant":
                nodes.append(graph.constant(float.fromhex(value)))
            elif op == "input":
                nodes.append(read(value[0], graph.constant(value[1])))
            elif op == "lookup":
                nodes.append(read(value, nodes[args[0]]))
            else:
                nodes.append(graph.node(op, *[nodes[one] for one in args]))
        graph.drops_zeros = drops_zeros
        return nodes


_interned = lru_cache(256)(Listing)
