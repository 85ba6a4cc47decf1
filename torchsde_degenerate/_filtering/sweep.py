"""One run of the particle filter, with a forecast from each datum to the next."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .._base.random import uniform
from .._compile.scan import Hook, Stages
from .._compile.state import State
from .._compile.trees import row_of
from .._conditions.evidence import Given
from .._proposals.model import Model
from .._proposals.runs import checked_run
from .._sde.chain import START
from .._smc.genealogy import family_shares
from .._smc.protocols import Observer, Particles
from .._smc.step import EVERY_TIME, System
from .._smc.weights import log_mean, normalised
from .guide import OneAhead
from .kin import FOUNDERS, Kin
from .residuals import quantile_residuals
from .simulation import Forecast

PREDICTED = 1000  # Draws that are returned for each datum,
_FORECAST_PATHS = 4096  # and those behind its residual.
_ROUNDINGS = 32  # Within which an exact value is tied with a draw.
_TOLERATED = 1e-3  # The share of the paths on which the SDE may raise an error.


class Answers(NamedTuple):
    """Each is `(B, nodes, ...)`. The first five are given the data so far, the others the earlier data."""

    mean: Tensor
    std: Tensor
    log_likelihood: Tensor  # Of all the data so far.
    sizes: Tensor  # The number of independent paths that came through the last interval.
    variety: Tensor  # The number that the states are worth, given the ancestors that they share.
    predicted: Tensor
    residuals: Tensor
    predicted_mean: Tensor
    predicted_std: Tensor


@dataclass
class Sweep(Observer):
    """`count` particles for each y of `model`. They look ahead to the next datum at which it `is_cut`.

    `is_cut` is `(B, nodes)`, and only there are they the filter's. At the grid points in `restarts`, those
    particles take their place. `kept` gets theirs where a look past a datum begins, for one y.
    """

    model: Model
    is_cut: Tensor
    count: int
    generator: torch.Generator | None
    restarts: Mapping[int, Particles] = field(default_factory=dict)
    kept: dict[int, Particles] = field(default_factory=dict)

    def run(self) -> tuple[Answers, Tensor]:
        """Also gives the variance of each whole log likelihood."""
        model, evidence, y = self.model, self.model.evidence, self.model.data
        given, self._is_seen = evidence.given(y), ~y.isnan().all(2)
        self._check_landings(given)
        if sites := given.sites():
            is_cut = self.is_cut.new_zeros(model.dynamics.K + 1, len(y))
            is_cut[list(evidence.nodes)] = self.is_cut.T
            smoother = OneAhead(model.chain, evidence.observed, sites, len(y))
            model = model.steered(guide=smoother.guide(is_cut, evidence.observed.pool))
        self._guide = model.series_guide if sites else None
        self._forecast = Forecast(evidence, len(y), _FORECAST_PATHS, self.generator, is_paired=True)
        self._places = {node: place for place, node in enumerate(evidence.nodes)}
        seen = self._is_seen[0].nonzero()[:, 0]
        starts = seen[:-1][self.is_cut[0, seen[:-1]] & ~self.is_cut[0, seen[1:]]]
        self._block_starts = {evidence.nodes[place] for place in starts.tolist()}
        self._rows: list[Answers] = []
        self._parents: Tensor | None = None  # At the last resampling.
        self._kin = Kin(len(y), self.count, y.device)
        run = checked_run(
            model,
            given,
            model.proposal(y, given),
            self.count,
            self.generator,
            [self],
            evidence.nodes[-1],
            EVERY_TIME,
        )
        if (error := run.faults.error) is not None and run.faults.failed > _TOLERATED * len(run.particles.x):
            raise ValueError(f"The SDE raised an error on ordinary paths: {error!r}.") from error
        return Answers(*(torch.stack(column, 1) for column in zip(*self._rows))), run.families.variance(
            run.particles
        )

    def stages(self, system: System) -> Stages:
        return [Hook(partial(self._at_datum, system), [node - 1 for node in self._places])]

    def resampled(self, k: int, ancestors: Tensor, sizes: Tensor) -> None:
        self._parents = ancestors
        self._kin.resampled(ancestors)

    def _at_datum(self, system: System, k: int, state: State) -> None:
        self._forecast.advance(k + 1)
        predictions, place = self._predictions(self._places[k + 1]), self._places[k + 1]
        if (restart := self.restarts.get(k + 1)) is not None:
            state.update({"x": restart.x, "log_weights": restart.log_weights})
            self._kin.restart(restart.memory.get(FOUNDERS))
        twist = None
        if self._guide and k + 1 in system.proposal.checkpoints:
            twist = state["twist"] = (
                row_of(self._guide.later, k + 1)(state["x"]) if restart else state["twist"]
            )
        self._rows.append(Answers(*self._filtered(place, system.particles(state), twist), *predictions))
        if k + 1 in self._block_starts:
            self.kept[k + 1] = Particles(state["x"], state["log_weights"])

    def _predictions(self, place: int) -> tuple[Tensor, ...]:
        observation, y = self.model.evidence.observed, self.model.data[:, place, None]
        g, draws = self._forecast.measured(place)
        noise = observation.noise_at(y.new_tensor([place]).long())[0, :, None]
        tolerance = torch.zeros_like(y)
        if observation.has_noise_std:
            tolerance = torch.where(noise == 0, _ROUNDINGS * observation.rounding(y), 0)
        # Resampled paths come in order, so the first of them would be no fair sample.
        shown = uniform((draws.shape[1],), y, self.generator).argsort()[:PREDICTED]
        residuals = quantile_residuals(y, draws, g, noise, tolerance, self.generator)
        x = self._forecast.x.unflatten(0, (len(y), -1))
        return draws[:, shown], residuals, x.mean(1), x.std(1)

    def _filtered(self, place: int, particles: Particles, twist: Tensor | None) -> tuple[Tensor, ...]:
        """Where a group has no datum, its particles are bound for the next, so the forecast stands in."""
        groups, is_cut = particles.groups, self.is_cut[:, place, None]
        x, free = (one.unflatten(0, (groups, -1)) for one in (particles.x, self._forecast.x))
        weights = normalised(log_weights := particles.log_weights.view(groups, -1))
        x = torch.where(weights[..., None] > 0, x, 0)  # The square of one that was flung far may overflow.
        mean = weights[:, None] @ x
        std = (weights[:, None] @ (x - mean).square()).sqrt()
        mean, std = torch.where(is_cut, mean[:, 0], free.mean(1)), torch.where(is_cut, std[:, 0], free.std(1))
        total = torch.where(
            is_cut[:, 0], log_mean(log_weights), self._rows[-1].log_likelihood if self._rows else 0
        )

        if twist is not None:
            log_weights = log_weights + torch.where(is_cut, 0, twist.view_as(log_weights))
        power = family_shares(log_weights, self._parents).square().sum(1)
        sizes = torch.where(power > 0, 1 / power, 0).masked_fill(~self._is_seen[:, place], math.inf)
        variety = self._kin.variety(x, weights).masked_fill(~is_cut[:, 0], math.inf)

        levels = torch.arange(_FORECAST_PATHS, device=x.device) + uniform((groups, 1), x, self.generator)
        picks = torch.searchsorted(weights.cumsum(1), levels / _FORECAST_PATHS).clamp_max(self.count - 1)
        resampled = x.gather(1, picks[..., None].expand_as(free))
        self._forecast.x = torch.where(self._is_seen[:, place, None, None], resampled, free).flatten(0, 1)
        return mean, std, total, sizes, variety

    def _check_landings(self, given: Given) -> None:
        """The noise that hits an exact value must all come after the datum before it."""
        evidence = self.model.evidence
        nodes = [node for node, seen in zip(evidence.nodes, self._is_seen.any(0).tolist()) if seen]
        before = dict(zip(nodes[1:], nodes))
        for landing in given.landings:
            if landing.steps[0] < before.get(node := landing.window.targets[-1].node, START):
                raise ValueError(
                    f"The noise that decides {evidence.datum_from(node)} comes before an earlier datum, so "
                    "the two cannot be filtered in turn. Give the exact values a small noise_std."
                )
