"""Exits of a linear SDE in one dimension, from an integral equation (Buonocore, Nobile and Ricciardi, 1987).

The density at a bound is the flux of the free Gaussian law through it, less that of the paths which have left
before. One triangular solve gives it at all times. The difference loses its digits late in the tail, so each
trial is checked on three grids, and those that fail are left to the paths.

The grids are even in u, where the time is u² times that of the last trial. Rates are per step of u.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from .._base.deadline import check_time
from .._compile.scan import Kernel, Scan
from .._compile.state import State
from .nodes import ORDER, lagrange, timed
from .panels import Panel
from .process import Process
from .trials import INSIDE

_GRIDS = 8, 16, 32, 64, 128, 256, 512
_AGREEMENT = 5e-4  # Of a trial's log likelihood, with that on the next finer grid.
_ROUGHLY = 0.1  # With that on the next coarser one, since two grids may agree by chance.
_MOST_WORK, _CACHED = 2**23, 2**16  # Pairs of times: in the finest solves of one θ, and solved together.
_FELT = 5  # In sds from the mean: a bound that is further takes no share of the paths that counts.
_LEAST = 1e-250  # A Gaussian density below this leaves no room for the terms that are compared with it.
_ZETAS = -0.2078862249773546, -0.02548520188983304, 0.00851692877785033  # Riemann's, at −1/2, −3/2 and −5/2.


class Solved(NamedTuple):
    """Log likelihoods `(G, B)` and their errors `(B,)`. They do not hold for the trials in `rest`."""

    values: Tensor
    errors: Tensor
    rest: Tensor


class _Free(NamedTuple):
    """The SDE without its exits, for each θ and kind of trial: `(G, K, times, 1 or E)`."""

    growths: Tensor  # The log of the factor by which a change of the start has grown.
    variances: Tensor
    bounds: Tensor  # From the mean.
    sides: Tensor  # 1 for a bound above, and −1 for one below.


def solved(process: Process, values: Sequence[Tensor]) -> Solved:
    """At those `values` of θ. The first decides which grid is used, and for which trials."""
    times, log_kept, log_lapse = timed(process, values)
    (kinds, rows), exits = process.kinds.unique(return_inverse=True), process.trials.exits
    nothing = Solved(
        torch.zeros_like(times), torch.zeros_like(times[0]), torch.arange(len(rows), device="cpu")
    )
    tops = times.new_zeros(len(kinds)).scatter_reduce(0, rows, times.amax(0), "amax")
    tops = torch.where(tops > 0, tops, process.span)
    # The finest of three grids must step between any two breaks, or all might miss a brief input.
    gaps = (process.breaks[kinds] / tops[:, None]).sqrt()
    gaps = gaps.diff()[gaps[:, :-1] < 1]
    grids = [one for one in _GRIDS if len(kinds) * one**2 <= _MOST_WORK and not (4 * one * gaps < 1).any()]
    if len(grids) < 3 or not _applies(process):
        return nothing

    def log_likelihoods(free: _Free, count: int) -> Tensor:
        own = times[: len(free.bounds)]
        found = _at(_tabled(free, count), rows, exits, u := (own / tops[rows]).clamp_min(0).sqrt())
        found = torch.where(exits == INSIDE, found, found / (2 * own * u))
        found = torch.where(own > 0, found, exits == INSIDE)
        return (found * log_kept[: len(own)].exp() + log_lapse[: len(own)].exp()).log()

    fine = _free(process, [one[:1] for one in values], kinds, tops, grids[-1])
    sides = fine.sides
    if (sides != sides[:, :, :1]).any() or (sides.sum(3).abs() != sides.shape[3] % 2).any():
        return nothing
    rungs, counts = [log_likelihoods(fine, one)[0] for one in grids[:2]], list[int]()
    while len(rungs) < len(grids) and len(rows) not in counts:
        rungs.append(log_likelihoods(fine, grids[len(rungs)])[0])
        changes, errors = torch.stack(rungs[-3:]).diff(dim=0).abs()
        counts.append(int(((errors < _AGREEMENT) & (changes < _ROUGHLY)).sum()))
    if not max(counts):
        return nothing

    # The moments take longer steps here, so that their error is checked too.
    best, free = counts.index(max(counts)), _free(process, values, kinds, tops, grids[-2])
    coarse, found = (log_likelihoods(free, one) for one in grids[best : best + 2])
    errors, changes = (found[0] - rungs[best + 2]).abs(), (found - coarse).abs()
    is_solved = (errors < _AGREEMENT) & (changes[0] < _ROUGHLY)
    # At a distant θ, an error must not pass for a high likelihood.
    found = torch.where(changes < 10 * _ROUGHLY, found, log_lapse)
    return Solved(found, torch.where(is_solved, errors, 0), (~is_solved).nonzero()[:, 0])


def _applies(process: Process) -> bool:
    is_plain = not (process.chain.start.random or process.at.numel())
    return is_plain and process.is_linear and process.dynamics.n == 1 and len(process.exits.where) <= 2


def _free(process: Process, values: Sequence[Tensor], kinds: Tensor, tops: Tensor, count: int) -> _Free:
    """At the start, and after each of that many steps."""
    tops, context = tops.repeat(len(values[0]) if values else 1), process.within(kinds, values)
    edges = (_range(count + 1)[:, None] / count).square() * tops
    x = process.chain.start.within(context).draw(len(tops), None).double()
    records = {"line": x.new_empty(count, len(x), 3 + 4 * len(process.exits.where))}
    kernel = Kernel(_line, range(count), {"panel": process.panels(context, edges, None)}, records=records)
    Scan([kernel], State(len(x), x.device, x=x), range(count), is_hot=True).run()
    lines = records["line"].cpu().transpose(0, 1).unflatten(0, (-1, len(kinds)))
    (A, a, Q), (before, after) = lines[..., :3].split(1, 3), lines[..., 3:].chunk(2, 3)
    gaps, slopes = torch.cat([before[:, :, :1], after], 2).chunk(2, 3)
    factors = A.cumprod(2)
    moments = factors.log(), (a / factors).cumsum(2) * factors, (Q / factors**2).cumsum(2) * factors**2
    growths, means, variances = (torch.nn.functional.pad(one, (0, 0, 1, 0)) for one in moments)
    variances = variances.masked_fill((gaps[:, :, :1] <= 0).any(3, True), math.nan)  # It starts outside.
    return _Free(growths, variances, -gaps / slopes - means, -slopes.sign())


def _line(panel: Panel, x: Tensor) -> dict[str, Tensor]:
    """A step from y to N(A y + a, Q), where y is the state less the start. Then its two ends' planes."""
    (mean, B), ends = panel.linearised(x), (panel.planes(x, panel.begin), panel.planes(x, panel.end))
    A = (panel.linearised(x + panel.units)[0] - mean) / panel.units
    planes = [part.flatten(1) for one in ends for part in one]
    return {"line": torch.cat([A, mean - x, B.square().sum(2), *planes], 1)}


def _tabled(free: _Free, count: int) -> Tensor:
    """`(G, K, count, E + 1, 3)`: the table of `_solve`, on that many steps."""
    every = (free.bounds.shape[2] - 1) // count
    # With little noise, or from a start beside a bound, the exits could all come between two times of a grid.
    sweeps = (free.bounds / free.variances.sqrt()).clamp(-_FELT, _FELT).diff(dim=2).abs()
    is_missed = sweeps.unflatten(2, (count, every)).sum(3).amax((2, 3), True) > _FELT - 1
    free = free._replace(variances=free.variances.masked_fill(is_missed, math.nan))
    parts = (one[:, :, ::every].flatten(0, 1).split(max(1, _CACHED // count**2)) for one in free)
    return torch.cat([_solve(*some) for some in zip(*parts)]).unflatten(0, free.bounds.shape[:2])


def _solve(growths: Tensor, variances: Tensor, bounds: Tensor, sides: Tensor) -> Tensor:
    """After each step, for each exit and then for staying: three factors that are smooth down to u = 0.

    They are the bound c, the variance V over u², and r, where exp(−c² / 2V) r is 2 t u times the density.
    """
    check_time()
    count, ways = bounds.shape[1] - 1, bounds.shape[2]
    slopes, weights, steps = _slopes(count), _weights(count, ways), _range(count + 1)[1:, None]
    rates = slopes @ growths
    noises = (slopes @ variances - 2 * rates * variances)[:, 1:]  # σ².
    speeds = (slopes @ bounds - rates * bounds)[:, 1:]  # Of a bound, less the drift on it.
    # Once two bounds have met, nothing is left.
    is_open = (ways == 1) | ((sides * bounds).sum(2, True) > 0).cummin(1).values[:, 1:]
    growths, variances, bounds, sides = (one[:, 1:] for one in (growths, variances, bounds, sides))
    noises, speeds = (one * sides * is_open / math.sqrt(2 * math.pi) for one in (noises, speeds))

    # Axes: the row, the time and the bound of the exit, and those of an earlier one.
    factors = (growths - growths.mT).tril_().exp_()
    precisions = (variances - factors.square() * variances.mT).reciprocal_().tril_(-1)[:, :, None, :, None]
    misses = bounds[..., None, None] - (factors[..., None] * bounds[:, None])[:, :, None]
    pulls = misses * precisions
    kernel = misses.mul_(pulls).mul_(-0.5).clamp_min_(-700).exp_().mul_(precisions.sqrt()).mul_(weights)
    kernel *= pulls.mul_(noises[..., None, None]).sub_(speeds[..., None, None])
    gaussians = (-bounds.square() / (2 * variances)).exp()
    ratios = (bounds / variances * noises - speeds) / variances.sqrt()
    matrices = kernel.view(len(kernel), count * ways, -1)
    sources = (gaussians * ratios).view(len(kernel), -1, 1)
    fluxes = torch.linalg.solve_triangular(matrices, sources, upper=False, unitriangular=True).view_as(bounds)

    ratios = torch.where(gaussians > _LEAST, fluxes / gaussians, ratios)
    total = fluxes.sum(2, True)  # Integrated by Euler and Maclaurin's formula.
    staying = 1 - total.cumsum(1) + total / 2 + slopes[1:, 1:] @ total / 12
    found = torch.stack(
        [bounds, (variances * (count / steps) ** 2).expand_as(bounds), ratios * steps**2 / count], 3
    )
    return torch.cat([found, torch.stack([0 * staying, 0 * staying + 1, staying], 3)], 2)


def _at(table: Tensor, rows: Tensor, exits: Tensor, u: Tensor) -> Tensor:
    """`(G, B)`."""
    count = table.shape[2]
    depths = u * count - 1
    first = (depths.floor().long() - (ORDER // 2 - 1)).clamp(0, count - ORDER)
    copies, points = torch.arange(len(u), device="cpu"), first[..., None] + torch.arange(ORDER, device="cpu")
    near = table[copies[:, None, None], rows[:, None], points, exits[:, None]]
    bounds, variances, ratios = (lagrange(depths - first)[..., None] * near).sum(2).unbind(2)
    gaussians = (-(bounds / u).square() / (2 * variances)).exp()
    return torch.where(gaussians > _LEAST, gaussians, 0) * ratios


@cache
def _slopes(count: int) -> Tensor:
    """The matrix that differentiates values on a grid, from the seven nearest."""
    places, powers = torch.arange(count + 1, device="cpu")[:, None], _range(7)
    points = (places - 3).clamp(0, count - 6) + powers.long()
    stencils = ((points - places)[..., None] ** powers).inverse()[:, 1]
    return stencils.new_zeros(count + 1, count + 1).scatter(1, points, stencils)


@cache
def _weights(count: int, ways: int) -> Tensor:
    """The trapezoid rule's, with Navot's terms where the kernel ends like a root: from a bound to itself."""
    lags = _range(count)[:, None] - _range(count)
    terms = torch.linalg.solve((1 + _range(3)) ** (0.5 + _range(3)[:, None]), -lags.new_tensor(_ZETAS))
    own = sum(term * (lags == lag) for lag, term in enumerate(terms, 1))
    return 1 + torch.einsum("ts,ef->tesf", own, _range(ways).fill_(1).diag())


def _range(count: int) -> Tensor:
    return torch.arange(count, dtype=torch.float64, device="cpu")
