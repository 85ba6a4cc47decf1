"""Listings that give nearly the same results as the user's code, but move smoothly with its parameters."""

from __future__ import annotations

from functools import lru_cache

from .facts import JUMPING, depends, is_nan_test
from .graph import DOUBLE, Graph, Listing, Node


@lru_cache(64)
def unrounded(listing: Listing) -> Listing:
    """In float64, but for what leads to a jump, since rounding may decide on which side of it that falls."""
    lines, kept = list(listing.lines), set[int]()
    sources = [args[0] if op == "single" else place for place, (op, args, *_) in enumerate(lines)]
    for place, line in reversed(list(enumerate(lines))):
        if place in kept or line.op in JUMPING and not is_nan_test(line.op, line.args):
            kept.update(line.args)
        else:
            lines[place] = line._replace(args=tuple(sources[one] for one in line.args))
    return Listing(tuple(lines), tuple(sources[one] for one in listing.results))


@lru_cache(64)
def averaged(listing: Listing, unknowns: tuple[int, ...], clock: int, ends: tuple[int, int]) -> Listing:
    """With each switch in time that the `unknowns` move, as in `t > onset`, on for its share of the step.

    The likelihood would otherwise be a staircase in the onset. Those entries of the input `clock` are the
    step's `ends`, and input 0 is the state.
    """
    by_clock, by_state, by_own = (depends(listing, one) for one in ([clock], [0], unknowns))
    switches = {
        place
        for place, line in enumerate(listing.lines)
        if line.op in ("lt", "le") and by_clock[place] and by_own[place] and not by_state[place]
    }
    if not switches:
        return listing
    graph = Graph()

    def at(end: int | None) -> list[Node]:
        def read(place: int, entry: Node) -> Node:
            return graph.lookup(
                place, entry if end is None or place != clock else graph.constant(end), DOUBLE
            )

        return listing.each_line(graph, read)

    sharp, first, last = map(at, (None, *ends))
    nodes, shares = list[Node](), set[int]()
    for place, (op, args, *_) in enumerate(listing.lines):
        own, is_share = [nodes[one] for one in args], True
        if place in switches:
            before, after = (one[args[1]] - one[args[0]] for one in (first, last))
            share = (before.apply("max", after) / abs(after - before)).apply("max", 0).apply("min", 1)
            node = share.differs(share).where(sharp[place], share)
        elif op == "and" and shares & set(args) or op == "mul" and shares >= set(args):
            node = (own[0] + own[1] - 1).apply("max", 0)  # Two switches within a step are a pulse's ends.
        elif op == "or" and shares & set(args):
            node = (own[0] + own[1]).apply("min", 1)
        elif op == "eq" and args[0] in shares and own[1] is graph.constant(0):
            node = 1 - own[0]
        elif op == "where" and args[0] in shares:
            # The branch that is not taken may be undefined.
            mixed, is_share = own[2] + own[0] * (own[1] - own[2]), False
            node = mixed.differs(mixed).where(sharp[args[0]].where(*own[1:]), mixed)
        else:
            is_kept = not args or op == "lookup" or op in JUMPING and not by_state[place]
            node, is_share = sharp[place] if is_kept else graph.node(op, *own), False
        nodes.append(node)
        shares |= {place} if is_share else set()
    return Listing.of([nodes[one] for one in listing.results])
