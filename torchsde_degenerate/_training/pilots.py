"""Short runs that say what a guide for a series is worth."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from .._proposals.model import Model
from .._proposals.runs import Run, checked_run, completely
from .._proposals.smoother import SeriesGuide
from .._sde.chain import START
from .._smc.protocols import Particles
from .._smc.step import EVERY_TIME
from .._smc.weights import log_mean, normalised
from .intervals import Intervals

_MOST_STEPS = 2000  # Of a long series, that are enough to judge its guide.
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


def run_pilot(
    model: Model, paths: int, generator: torch.Generator, known: SeriesGuide | None = None
) -> Pilot:
    """One run, which resamples at every datum. Paths stray from the modes of `known`, or of its own guide."""
    guide, y = model.series_guide, model.data
    count = max(64, paths // math.isqrt(len(y)))
    last = max((node for node in guide.nodes if node <= _MOST_STEPS), default=guide.nodes[0])
    strays = _Strays(known or guide)

    def draw(model: Model) -> tuple[Model, Intervals, Run]:
        given, proposal = model.prepared(y)
        intervals, audits = Intervals(guide, proposal), not any(model.shares)  # Defensive paths get stuck.
        run = checked_run(
            model, given, proposal, count, generator, [strays, intervals], last, EVERY_TIME, audits
        )
        return model, intervals, run

    model, intervals, run = completely(model, draw)
    particles = run.particles
    if (twist := intervals.proposal.log_twist(last, particles)) is not None:
        particles = replace(particles, log_weights=particles.log_weights + twist)
    log_weights, variance = particles.log_weights.view(len(y), -1), run.families.variance(particles)
    strayed = strays.share(normalised(log_weights))
    log_z, bottleneck = log_mean(log_weights), run.bottleneck.nodes(particles)
    cost = count * float(variance.max()) if log_z.isfinite().all() else math.inf
    return Pilot(model, log_z, variance, strayed, strays.most_at_data, bottleneck, cost, intervals.costs)


@dataclass
class _Strays:
    """An observer of the paths that are far from all of the guide's reference paths.

    One that is back by the next datum counts only in that interval. Otherwise the tails of a skewed law would
    add up to a mode, in a long series.

    Attributes:
        ever, at_data, between: The lineages that were far at any time, at any datum, and since the last.
        most_at_data, most_between: For each series, the largest share of its weight at a datum that was far
            there, and that had only been far on the way.
    """

    guide: SeriesGuide

    def __post_init__(self) -> None:
        self._means = torch.stack([mode.twists.mean for mode in self.guide.modes], 1)[:, :, :, None]
        self._limits = (
            _STRAY_SDS * torch.stack([mode.twists.spread() for mode in self.guide.modes], 1)[:, :, :, None]
        )
        if (size := self.guide.dynamics.size) < self.guide.dynamics.n:
            has_noise = self.guide.modes[0].twists.F[..., :size, :].any(3).any(1).any(0)
            self._limits[..., :size] *= torch.where(has_noise, 1, _SKEWED)
        self._nodes = frozenset(self.guide.nodes)

    def __call__(self, k: int, particles: Particles) -> None:
        if k == START:
            self.ever = self.at_data = self.between = torch.zeros_like(
                particles.log_weights, dtype=torch.bool
            )
            self.most_at_data = self.most_between = particles.log_weights.new_zeros(particles.groups)
        if (ancestors := particles.ancestors) is not None:
            self.ever, self.at_data, self.between = (
                one[ancestors] for one in (self.ever, self.at_data, self.between)
            )
        if k + 1 >= len(self._limits):
            return
        gaps = particles.x.unflatten(0, (particles.groups, -1)) - self._means[k + 1]
        is_far = (gaps.abs() > self._limits[k + 1]).any(3).all(0)
        self.between = self.between | is_far.flatten()
        if k + 1 in self._nodes:
            self.at_data = self.at_data | is_far.flatten()
            shares = normalised(particles.log_weights.view_as(is_far))
            is_back = (self.between & ~self.at_data).view_as(is_far)
            self.most_at_data = torch.maximum(self.most_at_data, (shares * is_far).sum(1))
            self.most_between = torch.maximum(self.most_between, (shares * is_back).sum(1))
            self.ever, self.between = self.ever | self.between, torch.zeros_like(self.between)

    def share(self, weights: Tensor) -> Tensor:
        """Of each series' law, given the last `weights`. Later data may have ruled out what was far."""
        ever, at_data = ((weights * one.view_as(weights)).sum(1) for one in (self.ever, self.at_data))
        return torch.minimum(ever, at_data + self.most_between)
