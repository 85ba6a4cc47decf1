"""An unbiased likelihood for each of many θ, from a guide whose weights show that it is good enough there."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from .._base.random import draw_seed
from .._smc.weights import log_mean
from .newton import Quadratic
from .objective import Objective
from .search import RELEVANT
from .surface import Coupling, Surface

REPLICATES = 4  # Independent runs for each θ, whose spread judges it.
_NOISE = 0.15  # The variance of a log likelihood, which costs about that share of the draws,
_UNSOUND = 1.0  # and that from which it is not believed.
_FAR = 3.0  # In sds, beyond the usual distance of a draw from its peak.
_LEAST_PATHS, _MOST_PATHS, _PILOTS = 4, 2048, 16
_MOST_SAMPLERS, _MOST_ATTEMPTS, _MOST_SETTLED = 12, 6, 6


class LocalSampler(NamedTuple):
    """Guides and defences for around `u`, and the number of paths in a run there."""

    u: Tensor
    surface: Surface
    paths: int


class Weighed(NamedTuple):
    log_likelihoods: Tensor
    samplers: Tensor  # Whose guide gave each.
    ceilings: Tensor  # Where no guide was good enough, about the most that it could be. Elsewhere −∞.


class Weigher:
    """Each θ goes to the nearest sampler. One is opened wherever a θ that may matter is poorly served."""

    def __init__(self, objective: Objective, peaks: Sequence[Quadratic]) -> None:
        self.objective, self.peaks, self._metric = objective, peaks, peaks[0]
        self.samplers = [self._sampler(peaks[0].u, objective.surface, _LEAST_PATHS)]
        objective.surface.linearises_once = True
        if len(peaks) > 1:  # A guide that is stuck in another mode of the path gives a low value, steadily.
            points = torch.stack([peak.u for peak in peaks])
            found = self._run(self.samplers[0], points, objective.generator)[0] + objective.log_prior(points)
            gaps = torch.stack([peak.value[0] for peak in peaks]) - found
            for u in points[~(gaps < gaps[0] + 2 * _UNSOUND)][: _MOST_SAMPLERS // 2]:
                self._open(u, _LEAST_PATHS)

    def weigh(self, u: Tensor, rest: Tensor, typical: float, generator: torch.Generator) -> Weighed:
        """`rest` is the other part of each log weight, and `typical` the log of the mean weight so far."""
        objective, values = self.objective, torch.full_like(rest, -math.inf)
        ceilings = values.clone()
        nearest = torch.stack([self._metric.distance_to(u - one.u + self._metric.u) for one in self.samplers])
        samplers, rows = nearest.argmin(0), (rest > -math.inf).nonzero()[:, 0]
        for attempt in range(_MOST_ATTEMPTS):
            variances = torch.zeros_like(rest)
            for index in samplers[rows].unique().tolist():
                own = rows[samplers[rows] == index]
                values[own], variances[own] = self._run(self.samplers[index], u[own], generator)
            ceilings[rows] = -math.inf
            rows = rows[~(variances[rows] < _UNSOUND)]
            ceilings[rows] = (values + 3 * (REPLICATES * variances).sqrt())[rows].nan_to_num(
                -math.inf, -math.inf
            )
            if objective.is_smooth and len(rows):  # A second opinion, which owes nothing to the guide.
                guesses = objective.surface.approximate(objective.coordinates.theta(u[rows]), True)
                ceilings[rows] = torch.where(
                    guesses.isfinite(), torch.maximum(guesses, values[rows]), ceilings[rows]
                )
            level = max(typical, float(log_mean(values + rest)))
            rows = rows[(ceilings + rest)[rows] > level - RELEVANT / 2]
            if objective.is_smooth:  # One pass of a filter can lose its way, and then promise too much.
                for row in rows[(ceilings + rest)[rows].argsort(descending=True)[:_MOST_SETTLED]].tolist():
                    ceilings[row] = torch.fmax(values[row], self._settled(u[row])).clamp_max(ceilings[row])
                rows = rows[(ceilings + rest)[rows] > level - RELEVANT / 2]
            if not len(rows) or attempt == _MOST_ATTEMPTS - 1:
                break
            samplers[rows] = self._better(u[rows], (ceilings + rest)[rows], int(samplers[rows].max()))
        return Weighed(values, samplers, ceilings)

    def false_gains(
        self, u: Tensor, values: Tensor, log_weights: Tensor, generator: torch.Generator
    ) -> Tensor:
        """By how much the log likelihoods `values` of far draws fall on halved steps, where that is clear.

        Steps that are about to become unstable make a false peak, and halving all of them only moves it.
        """
        gains, distances = torch.zeros_like(values), torch.stack([one.distance_to(u) for one in self.peaks])
        is_far = (distances > _FAR + math.sqrt(u.shape[1])).all(0) & (log_weights > -RELEVANT)
        if is_far.any() and self.objective.may_halve:
            finer, variances = self._run(self._finer, u[is_far], generator)
            falls = values[is_far] - finer
            gains[is_far] = torch.where((falls > 1 + 3 * variances.sqrt()) & (variances < _UNSOUND), falls, 0)
        return gains

    @cached_property
    def _finer(self) -> LocalSampler:
        objective = copy.copy(self.objective)
        objective.halve()
        return self.samplers[0]._replace(surface=objective.surface)

    def _settled(self, u: Tensor) -> Tensor:
        """The Gaussian model's likelihood, once it is fitted from scratch at `u`."""
        surface, theta = self.objective.surface, self.objective.coordinates.theta(u)
        anchors = surface.anchors()
        surface.restore([])
        try:
            surface.settle(theta)
            return surface.approximate(theta[None])[0]
        finally:
            surface.restore(anchors)

    def _better(self, u: Tensor, ceilings: Tensor, failed: int) -> int:
        """A sampler for the most promising of `u`: a new one, or the last with more paths."""
        count = min(_MOST_PATHS, 2 * self.samplers[failed].paths)
        if len(self.samplers) >= _MOST_SAMPLERS or not self._open(u[ceilings.argmax()], count):
            self.samplers[-1] = self.samplers[-1]._replace(paths=count)
        return len(self.samplers) - 1

    def _open(self, u: Tensor, count: int) -> bool:
        try:
            surface = self.objective.adapted(self.objective.coordinates.theta(u))
        except ValueError as error:  # `fit` would refuse these values.
            self.objective.surface.error = error
            return False
        self.samplers.append(self._sampler(u, surface, count))
        return True

    def _sampler(self, u: Tensor, surface: Surface, count: int) -> LocalSampler:
        theta, pilot = self.objective.coordinates.theta(u[None]), max(count, 4 * _LEAST_PATHS)
        while True:
            runs = surface.simulate(
                theta, pilot, _PILOTS, draw_seed(self.objective.generator), Coupling.NONE
            )[0]
            variances = runs.var(0).nan_to_num(math.inf)
            if variances.max() < _UNSOUND or pilot >= _MOST_PATHS:
                needed = min(_MOST_PATHS, pilot * float(variances.sum()) / (REPLICATES * _NOISE))
                return LocalSampler(u, surface, max(count, math.ceil(needed), pilot // 4))
            pilot *= 4

    def _run(self, sampler: LocalSampler, u: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
        """The log likelihoods, and their variances."""
        surface, thetas = sampler.surface, self.objective.coordinates.theta(u)
        runs = surface.simulate(thetas, sampler.paths, REPLICATES, draw_seed(generator), Coupling.NONE)
        self.objective.bar.update(len(u))
        variances = runs.var(1).sum(1) / REPLICATES
        surface.linearises_once &= bool(
            variances.nan_to_num(math.inf).quantile(0.75, interpolation="lower") < _NOISE
        )
        return log_mean(runs.mT).sum(1), variances
