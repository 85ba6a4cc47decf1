"""Learning along a series, with each interval between two data weighted on its own."""

from __future__ import annotations

import torch
from torch import Tensor

from .._proposals.model import Model
from .._proposals.proposal import ControlledProposal
from .._proposals.smoother import SeriesGuide
from .._sde.chain import START
from .._smc.protocols import Particles
from .._smc.step import EVERY_TIME
from .._smc.tempering import tempered
from .._smc.weights import effective_size, normalised
from .regression import Plateau, Trainer
from .trace import UPDATES, Trace, learn

SMOOTH = 0.15  # The relative variance of an interval's weights, below which a network has little to add.
_LEAST_SHARE = 0.03  # Of the paths, that are made to count in each interval.
_PATIENCE = 3


class Intervals:
    """An observer that keeps the weights, times the twist, at each datum. Each must be resampled."""

    def __init__(self, guide: SeriesGuide, proposal: ControlledProposal, keeps: bool = False) -> None:
        self.proposal, self.nodes, self.keeps = proposal, set(guide.nodes), keeps
        self.costs: dict[int, float] = {}
        self._weights: list[Tensor] = []

    def __call__(self, k: int, particles: Particles) -> None:
        if k + 1 not in self.nodes or k == START:
            return
        twist = self.proposal.log_twist(k + 1, particles)
        log_weights = (particles.log_weights + (0 if twist is None else twist)).view(particles.groups, -1)
        count = log_weights.shape[1]
        self.costs[k + 1] = count / max(float(effective_size(log_weights).min()), 1) - 1
        if self.keeps:
            weights = count * normalised(tempered(log_weights, _LEAST_SHARE * count)).flatten()
            self._weights += [weights] * (k + 1 - len(self._weights))

    @property
    def weights(self) -> Tensor:
        """`(steps, N)`: for each step, those at the end of its interval."""
        return torch.stack(self._weights)


def _traced(model: Model, paths: int, generator: torch.Generator) -> tuple[Trace, Intervals]:
    guide, count = model.series_guide, max(16, paths // len(model.data))
    given, proposal = model.prepared(model.data)
    trace = Trace(model, given, count * len(model.data), guide.nodes[-1])
    intervals = Intervals(guide, proposal, keeps=True)
    model.draw(given, proposal, count, generator, [trace, intervals], guide.nodes[-1], EVERY_TIME)
    return trace, intervals


def around_reference(model: Model) -> Tensor:
    """Stand-ins for paths, one sd either side of each reference path, to standardise a network on."""
    modes = [mode.twists for mode in model.series_guide.modes]
    sds = [one.covariance.diagonal(0, 2, 3).clamp_min(0).sqrt() for one in modes]
    xs = torch.cat([one.mean + sign * sd for one, sd in zip(modes, sds) for sign in (1, -1)], 1)
    return torch.cat([xs, xs[-1:].expand(model.dynamics.K + 1 - len(xs), -1, -1)])


def train(trainer: Trainer, models: list[Model], steps: int, wanted: float | None) -> None:
    """At most `steps` updates of the network that the `models` share."""
    models = [model for model in models if model.series_guide.nodes[-1]]  # The start has no control.
    if not models:
        return
    plateau = Plateau(_PATIENCE * len(models))
    for done, (updates, rates) in enumerate(trainer.rounds(steps, 2 * UPDATES)):
        trainer.model = models[done % len(models)]
        trace, intervals = _traced(trainer.model, trainer.paths_per_round(512, 2**17), trainer.generator)
        trainer.report(ess := 1 / (1 + sum(intervals.costs.values())))
        is_enough = ess >= (
            wanted or 1 / (1 + (SMOOTH + 2 * sum(trainer.model.shares)) * len(intervals.costs))
        )
        if trainer.budget is None and (is_enough or plateau.is_reached(ess)):
            return
        learn(trainer, trace, intervals.weights, updates, rates)
