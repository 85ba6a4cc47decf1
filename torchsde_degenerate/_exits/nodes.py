"""The few times at which the density is estimated, and every trial's likelihood from them.

Trials with the same covariates and exit share a lattice in the log of time, on which the log density is
interpolated. Where they are fewer than its points, their own times serve. So do those near a break, where
the density has a kink.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .process import ROUNDING, Process
from .trials import INSIDE

ORDER = 6  # Points of the lattice behind each value.
_SPACING = math.log(2) / 3  # On the coarsest steps. A halving divides it by √2, for an eighth of the error.


@dataclass
class Nodes:
    """For G values of θ, J nodes and B trials. All are on the CPU.

    Attributes:
        trials, exits: `(J,)`: a trial with each node's covariates, and its exit.
        times: `(G, J)`.
        places, weights: `(G, B, order)`: how each trial's log density follows from those at the nodes.
        log_kept, log_lapse: `(G, B)`: the log chance of no lapse, and the log likelihood of one.
    """

    trials: Tensor
    exits: Tensor
    times: Tensor
    places: Tensor
    weights: Tensor
    log_kept: Tensor
    log_lapse: Tensor

    @classmethod
    def of(
        cls,
        process: Process,
        values: Sequence[Tensor],
        halvings: int | None,
        rows: Tensor | slice = slice(None),
    ) -> Nodes:
        """At those `values` of θ, for the trials in `rows`. Without `halvings`, each has its own time."""
        at, exits, kinds = (one[rows] for one in (*process.trials[:2], process.kinds))
        times, log_kept, log_lapse = (one[:, rows] for one in timed(process, values))
        is_early, fineness = times <= 0, 2 ** ((halvings or 0) / 2)
        lags = (times[0, :, None] / process.breaks[rows]).log() * fineness / _SPACING
        is_near_break = ((lags > -ORDER / 2) & (lags < ORDER)).any(1)
        cells = 2 * (kinds * (len(process.exits.where) + 1) + exits) + is_near_break
        cells = cells.unique(return_inverse=True)[1]
        top = at.new_zeros(len(at)).scatter_reduce(0, cells, times.amax(0), "amax")[cells]
        top = torch.where(top > 0, top, process.span)
        times = torch.where(is_early, top * (exits != INSIDE), times)

        depths = torch.where(is_early, 0, (top / times).log())
        # Trials that lie close together have a narrow density, and the lattice shrinks to their range.
        extents = torch.zeros_like(at).scatter_reduce(0, cells, depths.amax(0), "amax")[cells]
        spacings = (extents / (ORDER - 1)).clamp(ROUNDING, _SPACING) / fineness
        depths = depths / spacings
        offsets, own = torch.arange(ORDER, device="cpu"), at.unique(return_inverse=True)[1]
        points = (depths.floor().long() - (ORDER // 2 - 1)).clamp_min(0)[..., None] + offsets
        size = 1 + max(int(points.max()), int(own.max()))  # A key holds a cell, and a point or a time in it.
        shared, own = cells[:, None] * size + points, cells * size + own
        is_own = (own.unique() // size).bincount() <= (shared.unique() // size).bincount()
        is_own = (is_own[cells] | is_near_break)[:, None] | (halvings is None)
        keys, places = torch.where(is_own, own[:, None], shared).unique(return_inverse=True)

        weights = torch.where(is_own, offsets == 0, lagrange(depths - points[..., 0]))
        owners = torch.arange(len(at), device="cpu")[:, None].expand_as(places).flatten()
        owners = torch.zeros_like(keys).scatter_reduce(0, places.flatten(), owners, "amax")
        lattice = top[owners] * (-spacings[owners] * (keys % size).double()).exp()
        return cls(
            kinds[owners],
            exits[owners],
            torch.where(is_own[owners, 0], times[:, owners], lattice),
            places,
            weights * ~is_early[..., None],
            log_kept,
            log_lapse,
        )

    def first(self) -> Nodes:
        """At the first θ alone."""
        return Nodes(self.trials, self.exits, *(one[:1] for one in list(vars(self).values())[2:]))

    def without_lapse(self, values: Tensor) -> Tensor:
        """`(G, V, B)`, from V sets of log densities `(G, V, J)` at the nodes."""
        taken = values.gather(2, self.places.flatten(1)[:, None].expand(-1, values.shape[1], -1))
        terms = taken.unflatten(2, (-1, ORDER)) * (weights := self.weights[:, None])
        totals = torch.where(weights == 0, 0, terms).sum(3)
        return torch.where(totals.isfinite(), totals, -math.inf) + self.log_kept[:, None]

    def log_likelihoods(self, values: Tensor) -> Tensor:
        return torch.logaddexp(self.without_lapse(values), self.log_lapse[:, None])

    def influences(self, values: Tensor, reduction: str) -> Tensor:
        """`(J,)`: the "sum" or the "amax" over trials of how much each depends on a node, at the first θ."""
        shares = (self.first().without_lapse(values[None, None])[0, 0] - self.log_lapse[0]).sigmoid()
        is_possible = self.log_kept[0] > -math.inf
        shares = torch.where(shares > 0, shares, is_possible)  # Where no path was found, more may find one.
        each = (self.weights[0].abs() * shares[:, None]).flatten()
        return torch.zeros_like(values).scatter_reduce(0, self.places[0].flatten(), each, reduction)


def timed(process: Process, values: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """`(G, B)`: each trial's time less its delay, and `log_kept` and `log_lapse` as `Nodes` has them."""
    (at, exits, _), ways = process.trials, len(process.exits.where)
    delay, lapse = (process.value_of(name, values) for name in ("delay", "lapse"))
    times = (at - delay).expand(len(values[0]) if values else 1, -1)
    log_kept = (-lapse).log1p().expand_as(times).masked_fill((times <= 0) & (exits != INSIDE), -math.inf)
    lapsed = torch.where(exits == INSIDE, process.span - at, 1 / ways) / process.span
    return times, log_kept, (lapse * lapsed).log().expand_as(times)


def lagrange(places: Tensor) -> Tensor:
    """`(..., ORDER)`: the weights that interpolate at those places, from values at 0, 1, 2 and so on."""
    points = torch.arange(ORDER, device="cpu").double()
    return (
        torch.linalg.vander(places.flatten(), N=ORDER).view(*places.shape, -1)
        @ torch.linalg.vander(points).inverse()
    )
