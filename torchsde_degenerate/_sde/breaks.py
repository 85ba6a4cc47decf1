"""The times at which an SDE changes faster than a panel would notice: jumps, and brief inputs.

Halving a step cannot reveal an input that both grids step over, so b and σ are scanned at fixed states,
but for any clock among them. So are the graph's comparisons of the time, which show an input however brief,
even while its size is zero.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._base.calculus import Bracket, zeroed
from .._base.random import normal
from .._compile.facts import switches
from .._compile.kernels import Spec, for_lanes
from .calls import bound
from .chain import Chain
from .grid import Grid

_CELLS, _MOST_CELLS = 4096, 2**15  # Of the scan. An input that is shorter than a cell may be missed.
_CELLS_PER_INTERVAL = 16  # Between two of the user's times.
_SHIFTS = (0.1, 1.0)  # Of more probed states from the start, relative to its size.
_COLUMNS = 16  # Into which the values of a large state are summed.
_AT_ONCE, _SUBJECTS = 8192, 32  # Times over all subjects in one call, and subjects in one scan.
_STANDS_OUT = 3.0  # A cell that changes so much more than a neighbour may hold a jump.
_BISECTIONS, _MOST_ROUNDS = 24, 16
_SWITCH_BISECTIONS = 40  # They are cheap, and a pulse between two switches may be very brief.
_ROUNDING = 1e-5  # Of a value: a smaller change is no change.
_MOST_MISFIT = 0.1  # Of a value's range over time: how far from a parabola it may be within a panel.


def find_breaks(
    chain_on: Callable[[Grid], Chain], states: Tensor, rates: Tensor, times: Tensor, panels: int | None
) -> list[tuple[float, ...]]:
    """For each subject, or for all, in a span that would otherwise have that many `panels`.

    `times` are the user's, sorted. Coordinates of the `states` that have `rates` are clocks, which move with
    the time. Without `panels`, only jumps are found.
    """
    context = chain_on(Grid(times[[0, -1]])).context
    if not context.by_subject.values:
        return _found(chain_on, states[None], rates, times, panels)
    covariates = torch.cat([one.reshape(len(one), -1).double() for one in context.by_subject.values], 1)
    kinds = covariates.unique(dim=0, return_inverse=True)[1]
    examples = kinds.new_zeros(int(kinds.max()) + 1).scatter(
        0, kinds, torch.arange(len(kinds), device=kinds.device)
    )
    found = []
    for rows in examples.split(_SUBJECTS):

        def own_chain(grid: Grid, rows: Tensor = rows) -> Chain:
            return (chain := chain_on(grid)).within(chain.context.select(rows))

        found += _found(own_chain, states.expand(len(rows), -1, -1), rates, times, panels)
    return [found[kind] for kind in kinds.tolist()]


def with_shifted(states: Tensor) -> Tensor:
    """With some around the first, since a start at zero hides whatever multiplies the state."""
    x, generator = states[:1], torch.Generator().manual_seed(0)
    shifts = x.new_tensor(_SHIFTS)[:, None] * (1 + x.abs()) * normal((len(_SHIFTS), x.shape[1]), x, generator)
    return torch.cat([states, x + shifts])


def _found(
    chain_on: Callable[[Grid], Chain], states: Tensor, rates: Tensor, times: Tensor, panels: int | None
) -> list[tuple[float, ...]]:
    """At `states` `(subjects, P, n)`."""
    span = times[-1] - times[0]
    scan = partial(_values, chain_on, states, rates, times[[0, -1]])
    cells = min(max(_CELLS, _CELLS_PER_INTERVAL * len(times)), _MOST_CELLS)
    points = torch.linspace(0, 1, cells + 1, dtype=times.dtype, device="cpu")
    points = torch.cat([torch.lerp(times[0], times[-1], points), (times[1:] + times[:-1]) / 2]).unique()
    switched, theirs = _switches(chain_on(_precise_grid(times[[0, -1]])), points, states, rates, bool(panels))
    cell, rounding, breaks = span / cells, 8 * torch.finfo(times.dtype).eps * times.abs().max(), []
    for subject, (jumps, cuts) in enumerate(jumps_and_cuts(scan, points, panels or 1)):
        found = times[[0, -1]]
        # One may be found twice, so each kind keeps only what the more precise kinds lack.
        for more, bisections in (
            (switched[theirs == subject], _SWITCH_BISECTIONS),
            (jumps, _BISECTIONS),
            (cuts if panels else cuts[:0], _BISECTIONS // 2),
        ):
            found = _merged(found, more.unique(), 4 * cell / 2**bisections + rounding)
        breaks.append(tuple(found[1:-1].tolist()))
    return breaks


def _merged(known: Tensor, more: Tensor, margin: Tensor) -> Tensor:
    """Sorted times, with those of `more` that are further than the `margin` from all others."""
    more = more[more.diff(append=more.new_tensor([torch.inf])) > margin]
    is_new = torch.searchsorted(known, more - margin) == torch.searchsorted(known, more + margin, right=True)
    return torch.cat([known, more[is_new]]).sort().values


def _precise_grid(times: Tensor) -> Grid:
    """In float32, a jump would be found up to a rounding away from where a fine grid meets it."""
    grid = Grid(times)
    grid.keeps_digits = True
    return grid


def jumps_and_cuts(
    scan: Callable[[Tensor], Tensor], points: Tensor, panels: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """Their times, for each subject. `scan` gives values `(times, subjects, columns)` at increasing times."""
    values = scan(points)
    floor = _ROUNDING * values.abs().amax(0)
    jumps, places, whose = _jumps(scan, points, values, floor)
    for subject, allowed in enumerate(_MOST_MISFIT * (values.amax(0) - values.amin(0)) + floor):
        own = places[whose == subject]
        stretches = zip([0, *(own + 1).tolist()], [*own.tolist(), len(points) - 1])
        cuts = [cut for ends in stretches for cut in _cuts(points, values[:, subject], allowed, *ends)]
        # Cuts that are no closer than the panels add nothing.
        found = points[[0, *cuts, -1]].unique()
        is_close = found.diff() < (points[-1] - points[0]) / panels
        yield jumps[whose == subject], found[1:-1][is_close[1:] | is_close[:-1]]


def _switches(
    chain: Chain, points: Tensor, states: Tensor, rates: Tensor, has_kinks: bool
) -> tuple[Tensor, Tensor]:
    """The times at which a comparison of the time or of a clock changes, and for which subjects."""
    code, like, subjects = chain.dynamics.code, chain.dynamics.times, len(states)
    lines = enumerate(zip(states[0, 0].tolist(), rates.tolist()))
    clocks = {j: (start - rate * float(points[0]), rate) for j, (start, rate) in lines if rate}
    if code.listing is None or (listing := switches(code.listing, clocks, has_kinks)) is None:
        return points[:0], points[:0].long()
    inlined, results = bound(code, chain.context), [Spec((len(listing.results),), torch.float64)]

    def at(times: Tensor, groups: Tensor) -> Tensor:
        leaves = [
            chain.start.example.flatten(1),
            times.to(like),
            *inlined.tables(groups.to(like.device), None),
        ]
        return zeroed(for_lanes(listing, leaves, results, len(times), points.device)[0]).expand(
            len(times), -1
        )

    scanned = (
        points.repeat(subjects),
        torch.arange(subjects, device=points.device).repeat_interleave(len(points)),
    )
    times, whose = points[:0], points[:0].long()
    for _ in range(_MOST_ROUNDS):  # One switch can lie within a brief pulse, and so show its two ends.
        own, theirs = (torch.cat(pair) for pair in zip(scanned, (times, whose)))
        order = (by_time := own.argsort())[theirs[by_time].argsort(stable=True)]
        values = at(own := own[order], theirs := theirs[order])
        cells, columns = ((values[1:] != values[:-1]) & (theirs.diff() == 0)[:, None]).nonzero().unbind(1)
        if len(cells) <= len(times):
            break
        brackets = Bracket(own[cells], own[cells + 1], values[cells, columns], values[cells + 1, columns])
        for _ in range(_SWITCH_BISECTIONS):
            brackets = brackets.halved(at(brackets.middle, theirs[cells]).gather(1, columns[:, None])[:, 0])
        scanned, times, whose = (own, theirs), brackets.high, theirs[cells]
    return times, whose


def _values(
    chain_on: Callable[[Grid], Chain], states: Tensor, rates: Tensor, ends: Tensor, times: Tensor
) -> Tensor:
    """`(times, subjects, columns)`: b, and σ along a fixed direction, at each of the increasing `times`."""
    chain = chain_on(_precise_grid(torch.cat([times, times[-1:] + ends.diff()])))
    x = states.flatten(0, 1)
    rows = []
    moves = (times - ends[0]).to(x)[:, None, None] * rates
    direction = 1 + normal((1, chain.dynamics.d), x, torch.Generator().manual_seed(0)).abs()
    if x.shape[1] <= _COLUMNS:  # σ is small enough to be formed at many times at once.
        for steps in torch.arange(len(times), device="cpu").split(_AT_ONCE // len(states)):
            some = range(int(steps[0]), int(steps[-1]) + 1)
            b, sigma = chain.across(some, chain.context.size).at((x + moves[steps]).flatten(0, 1), None)
            rows.append(
                zeroed(torch.cat([b, sigma.apply(direction.expand(len(b), -1))], 1)).view(
                    len(some), len(x), -1
                )
            )
    else:
        for k in range(len(times)):
            b, sigma = chain.at(k, x + moves[k])
            row = zeroed(torch.stack([b, sigma.apply(direction.expand(len(x), -1))], 1))
            rows.append(pad(row, (0, -row.shape[2] % _COLUMNS)).view(1, len(x), 2 * _COLUMNS, -1).sum(3))
    return torch.cat(rows).view(len(times), len(states), -1).cpu()


def _jumps(
    scan: Callable[[Tensor], Tensor], points: Tensor, values: Tensor, floor: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Their times, cells and subjects."""
    changes, widths = values.diff(dim=0).abs(), points.diff()[:, None, None]
    slopes = pad(changes / widths, (0, 0, 0, 0, 1, 1), value=torch.inf)
    expected = _STANDS_OUT * torch.minimum(slopes[:-2], slopes[2:]) * widths + floor
    excess, columns = zeroed(changes / expected).max(2)
    cells, whose = (excess > 1).nonzero().unbind(1)
    columns = columns[cells, whose]
    brackets = Bracket(points[cells], points[cells + 1], *(values[cells + j, whose, columns] for j in (0, 1)))
    for _ in range(_BISECTIONS):
        if not len(cells):
            break
        distinct, rows = brackets.middle.unique(return_inverse=True)
        brackets = brackets.halved(scan(distinct)[rows, whose, columns])
        kept = brackets.change > changes[cells, whose, columns] / 4
        cells, whose, columns, brackets = cells[kept], whose[kept], columns[kept], brackets.select(kept)
    return brackets.high, cells, whose


def _cuts(points: Tensor, values: Tensor, allowed: Tensor, first: int, last: int) -> Iterator[int]:
    """The points that cut a stretch with no jump into pieces on which every value is near a parabola."""
    if last - first < 3:
        return
    middle = (first + last) // 2
    t, v = points[first : last + 1, None], values[first : last + 1]
    line = torch.lerp(v[0], v[-1], (t - t[0]) / (t[-1] - t[0]))
    arch = (t - t[0]) * (t[-1] - t)
    parabola = line + (v - line)[middle - first] * arch / arch[middle - first]
    if ((v - parabola).abs() > allowed).any():
        yield from _cuts(points, values, allowed, first, middle)
        yield middle
        yield from _cuts(points, values, allowed, middle, last)
