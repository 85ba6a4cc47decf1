"""Short runs that say what a guide for a series is worth."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._base.linalg import for_rows
from .._compile.scan import Hook, Kernel, Stages
from .._compile.state import State
from .._guides.smoother import SeriesGuide
from .._proposals.model import Model
from .._proposals.runs import Run, checked_run, completely
from .._sde.chain import START
from .._smc.protocols import Observer
from .._smc.step import EVERY_TIME, System
from .._smc.weights import log_mean, normalised
from .intervals import Intervals

_MOST_STEPS = 2000  # Of a long series, that are enough to judge its guide. Compiled, eight times as many.
_STRAY_SDS = 6.0  # A path this far from the reference is outside the guide's mode.
_SKEWED = 5  # Times as far, for a coordinate with no noise: it is a curved function of random effects.


class Pilot(NamedTuple):
    model: Model  # With any earlier landings that the run called for.
    log_z: Tensor  # For each series, as are the next four.
    variance: Tensor  # Of log_z.
    strayed: Tensor  # The share of the law on paths that have been far from the guide's reference.
    wandered: Tensor  # The most of that at any datum, given the data so far.
    bottleneck: Tensor
    cost: float  # The relative variance of one path's weight, in the worst series.
    costs: dict[int, float]  # The same, of each interval alone, by the grid point at its end.
    has_blown: bool  # Whether any path blew up.


def run_pilot(
    model: Model, paths: int, generator: torch.Generator, known: SeriesGuide | None = None
) -> Pilot:
    """One run, which resamples at every datum. Paths stray from the modes of `known`, or of its own guide."""
    guide, y = model.series_guide, model.data
    count = max(64, paths // math.isqrt(len(y)))
    most = _MOST_STEPS * (8 if model.dynamics.is_compiled else 1)
    last = max((node for node in guide.nodes if node <= most), default=guide.nodes[0])

    def draw(model: Model) -> tuple[Model, Intervals, _Strays, Run]:
        given, proposal = model.prepared(y)
        intervals = Intervals(guide, proposal, last, count * len(y))
        strays = _Strays(known or guide, intervals)
        audits = not any(model.shares)  # Defensive paths get stuck.
        run = checked_run(
            model, given, proposal, count, generator, [strays, intervals], last, EVERY_TIME, audits
        )
        return model, intervals, strays, run

    model, intervals, strays, run = completely(model, draw)
    particles = (
        replace(run.particles, log_weights=intervals.twisted[-1]) if intervals.nodes else run.particles
    )
    log_weights, variance = particles.log_weights.view(len(y), -1), run.families.variance(particles)
    strayed, wandered = strays.shares(normalised(log_weights), particles.memory["strays"])
    log_z, bottleneck = log_mean(log_weights), run.bottleneck.nodes(particles)
    cost = count * float(variance.max()) if log_z.isfinite().all() else math.inf
    has_blown = bool(run.faults.blown.any())
    return Pilot(model, log_z, variance, strayed, wandered, bottleneck, cost, intervals.costs, has_blown)


@dataclass
class _Strays(Observer):
    """The paths that are far from all of the guide's reference paths.

    One that is back by the next datum counts only in that interval. Otherwise the tails of a skewed law would
    add up to a mode, in a long series.
    """

    guide: SeriesGuide
    intervals: Intervals

    def stages(self, system: System) -> Stages:
        means = torch.stack([mode.twists.mean for mode in self.guide.modes], 2)
        limits = _STRAY_SDS * torch.stack([mode.twists.spread() for mode in self.guide.modes], 2)
        if (size := self.guide.dynamics.size) < self.guide.dynamics.n:
            has_noise = self.guide.modes[0].twists.F[..., :size, :].any(3).any(1).any(0)
            limits[..., :size] *= torch.where(has_noise, 1, _SKEWED)
        steps, nodes = np.array(system.steps[: len(means)]), np.array(self.intervals.nodes, int)
        self._marks = means.new_zeros(len(nodes), len(system.first.x), 2, dtype=torch.float32)

        def begin(k: int, state: State) -> None:
            state["strays"] = _Far(*[torch.zeros_like(state["log_weights"], dtype=torch.bool)] * 4)

        return [
            Hook(begin, [START]),
            Kernel(_strayed, steps, {"means": means, "limits": limits}, steps + 1),
            Kernel(_at_datum, nodes - 1, rows=range(len(nodes)), records={"marks": self._marks}),
        ]

    def shares(self, weights: Tensor, far: _Far) -> tuple[Tensor, Tensor]:
        """Of each series' law, given the last `weights`. Later data may have ruled out what was far.

        Then the largest share of its weight at any datum that was far there.
        """
        each = normalised(self.intervals.log_weights.unflatten(1, weights.shape))
        marked = (each[..., None] * self._marks.unflatten(1, weights.shape)).sum(2)
        most_at_data, most_between = torch.cat([marked, weights.new_zeros(1, len(weights), 2)]).amax(0).T
        ever, at_data = ((weights * one.view_as(weights)).sum(1) for one in (far.ever, far.at_data))
        return torch.minimum(ever, at_data + most_between), most_at_data


class _Far(NamedTuple):
    """The lineages that are far now, and that were at any time, at any datum, and since the last."""

    now: Tensor
    ever: Tensor
    at_data: Tensor
    between: Tensor


def _strayed(means: Tensor, limits: Tensor, x: Tensor, strays: _Far) -> dict[str, Any]:
    now = ((x[:, None] - for_rows(means, x)).abs() > for_rows(limits, x)).any(2).all(1)
    return {"strays": strays._replace(now=now, between=strays.between | now)}


def _at_datum(strays: _Far) -> dict[str, Any]:
    now, ever, at_data, between = strays
    marks = torch.stack([now, between & ~(at_data | now)], 1)
    return {"strays": _Far(now, ever | between, at_data | now, torch.zeros_like(now)), "marks": marks}
