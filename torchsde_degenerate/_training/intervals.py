"""Learning along a series, with each interval between two data weighted on its own."""

from __future__ import annotations

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from .._compile.scan import Kernel, Stages
from .._guides.smoother import SeriesGuide
from .._proposals.model import Model
from .._proposals.proposal import ControlledProposal
from .._smc.protocols import Observer
from .._smc.step import EVERY_TIME, System
from .._smc.tempering import tempered
from .._smc.weights import effective_size, normalised
from .regression import Plateau, Trainer
from .trace import UPDATES, Trace, learn

SMOOTH = 0.15  # The relative variance of an interval's weights, below which a network has little to add.
_LEAST_SHARE = 0.03  # Of the paths, that are made to count in each interval.
_PATIENCE = 3


class Intervals(Observer):
    """Keeps the weights and twist of `num` particles, which are resampled at each datum up to `last`."""

    def __init__(self, guide: SeriesGuide, proposal: ControlledProposal, last: int, num: int) -> None:
        self.proposal, self.nodes = proposal, [node for node in guide.nodes if 0 < node <= last]
        self.log_weights, self._twists = guide.twists.mean.new_zeros(2, len(self.nodes), num)
        self._twisted = len(self.nodes) - (last == guide.nodes[-1])  # Nothing follows the last datum.

    def stages(self, system: System) -> Stages:
        steps, rows = np.array(self.nodes, int) - 1, range(len(self.nodes))
        return [
            Kernel(_weights, steps, rows=rows, records={"weights": self.log_weights}),
            Kernel(
                _twist, steps[: self._twisted], rows=rows[: self._twisted], records={"twists": self._twists}
            ),
        ]

    @cached_property
    def twisted(self) -> Tensor:
        """The log weights times the twist, `(data, N)`."""
        twists = self._twists
        if self.proposal.twist_floor:
            twists[: self._twisted] = self.proposal.floored(twists, self.log_weights)[: self._twisted]
        return self.log_weights + twists

    @cached_property
    def costs(self) -> dict[int, float]:
        """The relative variance of a weight in the worst group, by the grid point that ends the interval."""
        grouped = self.twisted.unflatten(1, (len(self.proposal.y), -1))
        return dict(
            zip(self.nodes, (grouped.shape[2] / effective_size(grouped).amin(1).clamp_min(1) - 1).tolist())
        )

    @property
    def weights(self) -> Tensor:
        """`(steps, N)`: for each step, those at the end of its interval."""
        grouped = self.twisted.unflatten(1, (len(self.proposal.y), -1))
        weights = grouped.shape[2] * normalised(tempered(grouped, _LEAST_SHARE * grouped.shape[2])).flatten(1)
        return weights.repeat_interleave(torch.tensor([0, *self.nodes], device=weights.device).diff(), 0)


def _weights(log_weights: Tensor) -> dict[str, Tensor]:
    return {"weights": log_weights}


def _twist(twist: Tensor) -> dict[str, Tensor]:
    return {"twists": twist}


def _traced(model: Model, paths: int, generator: torch.Generator) -> tuple[Trace, Intervals]:
    guide, count = model.series_guide, max(16, paths // len(model.data))
    given, proposal = model.prepared(model.data)
    trace = Trace(model, given, count * len(model.data), guide.nodes[-1])
    intervals = Intervals(guide, proposal, guide.nodes[-1], count * len(model.data))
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
