"""From the user's start to every peak that matters, on the cheapest form of the objective.

From each such peak the search looks along every coordinate, at the peak's mirror images, and at scattered
points. It climbs from those that a valley parts from all known peaks (the hill-valley test of Ursem, 1999).
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._base.random import normal, uniform
from .._ladder.climbing import MOST_BROKEN
from .._sde.grid import Steps
from .mixture import sobol
from .newton import FEW, Quadratic, Undefined, ascend, jackknife, quadratic
from .objective import Objective
from .scans import REACH, along, fine_scan, images, ladder, local_maxima, trough
from .switches import neighbours, placed

RELEVANT = 10.0  # A peak this far below the best, in log mass, holds none of the posterior.
_NEAR = 0.3  # In sds: where a climb ends,
_SAME = 1.0  # and within which it has come to a known peak.
_BESIDE = 3.0
_MOST_STEPS = 60
_HARMLESS, _FAR = 2.0, 10.0  # In sds, by which halving the steps may move a peak.
_MOST_STALLS = 2
_OPTIMISM = 4  # A climb is given up once this many times the gain that its quadratic promises would not do.
_SCATTER_WORK, _LEAST_SCATTERED, _MOST_SCATTERED = 6e3, 16, 256  # Cheap models get more points.
_PRIOR_DRAWS = 1000  # Whose range is scanned.
_COLD_WORK = 500  # Up to this, a point is judged by a filter of its own and not from the peak's guide.
_ON_THE_WAY = (1 / 3, 2 / 3)  # Where a valley is looked for.
_MOST_LOOKS, _MOST_MODES = 8, 32  # Peaks that are looked from, and that a posterior may have.
_FRUITLESS = 3  # Climbs from one look that find nothing of note, after which lower points are left.
_RUGGED = 5  # Times as many, among many peaks.
_NOTICEABLE, _DECADES = 0.3, 12  # The change of the objective that sets a scale, and how far that is sought.
_NUDGE, _NEAR_ZERO = 0.1, 0.01  # In u, and as a share of u: where a sign is tried.
_ROUNDING = 1e-6  # Relative, of a log likelihood.


@dataclass
class Peak:
    local: Quadratic
    anchors: Sequence[Any]
    is_looked_from: bool = False

    @property
    def value(self) -> float:
        return float(self.local.value[0])

    @property
    def log_mass(self) -> float:
        """Laplace's, but for a constant."""
        return self.value + float(torch.linalg.cholesky(self.local.covariance).diagonal().log().sum())


class Search:
    """Attributes:
    peaks: The best first. Of those that the data cannot tell apart, the nearest to the start leads.
    doubt: Why a peak that matters may have been missed.
    """

    def __init__(self, objective: Objective) -> None:
        self.objective, self.coordinates = objective, objective.coordinates
        self.peaks: list[Peak] = []
        self.doubt: str | None = None
        self._stalls = 0

    def run(self) -> None:
        """Leaves the objective ready for around the best peak."""
        objective = self.objective
        objective.announce("climbing")
        if objective.steps is not None and (halvings := objective.own_halvings(objective.steps)).any():
            objective.regrid(objective.steps, halvings)
        objective.move(self._start)
        self._find_scales(objective.unknowns.start)
        self._find_signs()
        self._begin()
        if (start := placed(objective, self._start)) is not None:
            self._climb(start)
            objective.surface.restore(self.peaks[0].anchors)
            objective.keep(self.peaks[0].local)
        if objective.steps is not None:
            # The SDE may be far stiffer at the start than at the peak, or less so.
            with suppress(ValueError):
                steps = objective.unknowns.problem_on(objective.theta, None).chain()[0].grid.steps
                halvings = objective.own_halvings(steps)
                if steps != objective.steps or not torch.equal(halvings, objective.surface.halvings):
                    self._regrid(steps, halvings)
        while self._is_too_coarse():
            pass

        objective.announce("looking for other peaks")
        for looks in range(_MOST_LOOKS + 1):
            if not (waiting := [peak for peak in self.leading() if not peak.is_looked_from]):
                break
            if looks < _MOST_LOOKS:
                best = self.peaks[0]
                self._look_from(waiting[0])
                while self.peaks[0] is not best and self._is_too_coarse():
                    pass
            elif not self.peaks[0].is_looked_from:
                self.doubt = "each look around has found a higher peak, so there may be more"
        objective.surface.restore(self.peaks[0].anchors)
        objective.keep(self.peaks[0].local)

    def leading(self) -> list[Peak]:
        """The peaks that the answer rests on."""
        if self.objective.prior is None:
            return self.peaks[:1]
        most = max((peak.log_mass for peak in self.peaks), default=0)
        return [peak for peak in self.peaks if peak.log_mass > most - RELEVANT]

    def rescale(self, scales: Tensor) -> None:
        """Change the free parameters' scales, and the peaks' quadratics with them."""
        coordinates = self.coordinates
        before = [(coordinates.theta(one.local.u), coordinates.slopes(one.local.u)) for one in self.peaks]
        coordinates.scales = scales
        for peak, (theta, slopes) in zip(self.peaks, before):
            u, old = coordinates.u(theta), peak.local
            ratios = torch.where(
                coordinates.is_free, coordinates.slopes(u).norm(dim=0) / slopes.norm(dim=0), 1
            )
            value = old.value + (0 if self.objective.prior is None else ratios.log().sum())
            information = old.information * ratios * ratios[:, None]
            peak.local = Quadratic(u, value, old.gradient * ratios, information, coordinates.resolution(u))

    @property
    def _start(self) -> Tensor:
        return self.coordinates.u(self.objective.unknowns.start)

    def _begin(self) -> None:
        """Find a first peak from the start. Failing that: from around it, on finer steps, by paths alone."""
        objective, halvings = self.objective, 0
        while not self._climb(self._start):
            points = self._scattered(self._start, _LEAST_SCATTERED * (4 if objective.is_smooth else 1))
            objective.surface.restore([])
            values = objective.cheap(points)[:, 0]
            rows = values.argsort(descending=True)[:_FRUITLESS]
            if any(values[row] > -math.inf and self._climb(points[row]) for row in rows):
                break
            objective.surface.raise_fault()
            if objective.may_halve and (halvings := halvings + 1) <= MOST_BROKEN:
                objective.halve()
            elif objective.is_smooth:
                objective.is_smooth = False
            else:
                raise ValueError(
                    "The likelihood is zero or undefined at the starting values and around them. Start "
                    f"nearer, and check the units of y. {objective.surface.error or ''}"
                ) from objective.surface.error

    def _regrid(self, steps: Steps, halvings: Tensor | None = None) -> None:
        """Climb again on other steps: from the best peak and, if that has moved far, from the start."""
        objective, grid, peaks = self.objective, self.objective.grid, self.peaks
        objective.regrid(steps, halvings)
        self.peaks = []
        if not (found := self._climb(peaks[0].local.u)) or found.local.distance_to(peaks[0].local.u) > _FAR:
            self._climb(self._start)
        if not self.peaks:
            objective.grid, self.peaks = grid, peaks
        objective.keep(self.peaks[0].local)

    def _is_too_coarse(self) -> bool:
        """Whether the steps were too long to rank peaks. If so, they are now halved."""
        objective, grid, peak = self.objective, self.objective.grid, self.peaks[0]
        if not objective.may_halve or objective.steps is None:
            return False
        objective.keep(peak.local)
        objective.halve()
        finer, change = objective.steps, math.inf
        with suppress(Undefined):
            local = quadratic(objective.cheap, peak.local.u, peak.local, sides=0)
            change = abs(float(local.value[0]) - peak.value) / _HARMLESS + local.distance
        objective.grid = grid
        # A climb also stalls where the steps are unstable on some states that the Gaussian model tries.
        has_stalled = objective.is_smooth and peak.local.distance > _SAME and self._stalls < _MOST_STALLS
        if change < _HARMLESS + 3 * self._tie() and not has_stalled:
            return False
        self._stalls += has_stalled
        self._regrid(finer)
        return objective.steps == finer

    def _find_scales(self, theta: Tensor) -> None:
        """A value near zero says nothing of a parameter's units. A move by its scale should be noticed."""
        coordinates, objective = self.coordinates, self.objective
        u, factors = coordinates.u(theta), torch.ones_like(coordinates.scales)
        pending = coordinates.is_free & (coordinates.signs == 0)
        if self.peaks:
            pending &= self.peaks[0].local.information[0].diagonal().abs() < 1
        for decades in u.new_tensor([0]), u.new_tensor(range(1, _DECADES)):
            if not pending.any():
                break
            moves = (coordinates.slopes(u).T[pending, None] * 10 ** decades[:, None]).flatten(0, 1)
            points = coordinates.u(torch.cat([theta[None], theta + moves, theta - moves]))
            values = objective.cheap(points)[:, 0] - objective.log_prior(points)
            is_noticed = ~((values[1:] - values[0]).abs() < _NOTICEABLE).view(2, -1, len(decades)).all(0)
            # Nothing is noticed of a parameter that is not used, and it keeps its scale.
            factors[pending] = torch.where(is_noticed.any(1), 10 ** decades[is_noticed.byte().argmax(1)], 1)
            pending[pending.clone()] = ~is_noticed.any(1)
        if (factors > 1).any():
            self.rescale(coordinates.scales * torch.where(factors > 1, factors * u.cosh(), 1))

    def _find_signs(self) -> None:
        """A sign is kept if it makes no difference at a generic point, or if the other one is undefined."""
        coordinates, objective = self.coordinates, self.objective
        if objective.prior is not None or not coordinates.is_free.any():
            return
        start = self._start
        u = start + _NUDGE * (1 + uniform(start.shape, start, objective.generator))
        changed = [
            (u + (factor - 1) * u.diag())[coordinates.is_free] for factor in (-1, -_NEAR_ZERO, _NEAR_ZERO)
        ]
        values = objective.cheap(torch.cat([u[None], *changed]))[:, 0]
        flipped, below, above = (values[1:] - values[0]).chunk(3)
        tolerance = _ROUNDING * values[0].abs()
        is_even = (flipped.abs() <= tolerance) & (above.abs() > tolerance)
        keeps = is_even | (flipped == -math.inf) & (below == -math.inf) & above.isfinite()
        coordinates.signs[coordinates.is_free] = start.sign()[coordinates.is_free] * keeps

    def _climb(self, u: Tensor) -> Peak | None:
        """Gives the peak if it is a new one that may matter."""
        objective, seen = self.objective, list[Quadratic]()

        def is_needless(local: Quadratic) -> bool:
            if not self.peaks or local.value[0] > self.peaks[0].value:
                objective.keep(local)
            # A step that failed shows that the quadratic promises nothing.
            promise = 0 if seen and seen[-1] is local else _OPTIMISM * local.distance**2 / 2
            if seen and self.peaks and local.value[0] + promise < self.peaks[0].value - 2 * RELEVANT:
                return True
            seen.append(local)
            return any(
                _gap(one.local, local) < _SAME and local.value[0] < one.value + _SAME for one in self.peaks
            )

        try:
            objective.move(u)
            local = quadratic(objective.cheap, u, objective.guess(u), sides=int(len(u) <= FEW))
        except Undefined:
            return None
        local = ascend(
            objective.cheap,
            local,
            _NEAR,
            _MOST_STEPS,
            objective.move,
            is_done=lambda local: is_needless(local) or local.is_within_noise,
        )
        if is_needless(local):
            return None
        peak = Peak(local, objective.surface.anchors())
        # One that is a little higher than a known peak, and right beside it, is that peak better placed.
        for old in [one for one in self.peaks if one.value < peak.value and _gap(one.local, local) < _BESIDE]:
            peak.is_looked_from |= old.is_looked_from
            self.peaks = [one for one in self.peaks if one is not old]
        self.peaks.append(peak)
        self.peaks.sort(key=lambda one: -one.value)
        # Each climb ends a little short of its peak, so only a clear gain outweighs being nearer the start.
        start, least = self._start, self.peaks[0].value - self._tie()
        self.peaks.sort(
            key=lambda one: float((one.local.u - start).norm()) if one.value > least else math.inf
        )
        return peak

    @property
    def _patience(self) -> int:
        """For fruitless climbs. Several peaks that are nearly as high show that there may be many."""
        gaps = [self.peaks[0].value - peak.value for peak in self.peaks]
        return _FRUITLESS * (_RUGGED if sum(self._tie() < gap < RELEVANT for gap in gaps) > 1 else 1)

    def _tie(self) -> float:
        return _NEAR**2 + 3 * float(jackknife(self.peaks[0].local.value))

    def _look_from(self, peak: Peak) -> None:
        objective = self.objective
        peak.is_looked_from = True
        objective.surface.restore(peak.anchors)
        if objective.prior is None:
            self._find_scales(self.coordinates.theta(peak.local.u))
        points, values = self._candidates(peak, self._start)
        fruitless = 0.0
        while len(points) and fruitless < self._patience:
            objective.surface.restore(peak.anchors)
            is_apart = self._is_apart(points, values)
            points, values = points[is_apart], values[is_apart]
            while len(points) and fruitless < self._patience:
                if len(self.leading()) >= _MOST_MODES:
                    if values[0] > self.peaks[0].value - RELEVANT / 3:
                        self.doubt = f"there are over {_MOST_MODES} peaks of about the same height"
                    return
                objective.surface.restore(peak.anchors)
                found = self._climb(points[0])
                points, values = points[1:], values[1:]
                if found is not None and any(found is one for one in self.leading()):
                    break
                is_tie = found is not None and found.value > self.peaks[0].value - self._tie()
                fruitless += 0.4 if is_tie else 1

    def _candidates(self, peak: Peak, start: Tensor) -> tuple[Tensor, Tensor]:
        """Points and their values, the best first."""
        objective, local, u = self.objective, peak.local, peak.local.u
        num = max(
            _LEAST_SCATTERED, min(_MOST_SCATTERED, 16 * len(u) ** 2, int(_SCATTER_WORK / objective.work))
        )
        num, others = num if objective.is_smooth else _LEAST_SCATTERED, images(u, self.coordinates)
        if objective.prior is None:
            low, high = torch.minimum(u, start) - REACH, torch.maximum(u, start) + REACH
            others = others[: 2 * num]
        else:
            draws = objective.prior.draw(_PRIOR_DRAWS, objective.generator).sort(0).values
            low, high = torch.minimum(u - _NUDGE, draws[0]), torch.maximum(u + _NUDGE, draws[-1])
            for i in range(len(u)):  # The prior's own modes, such as a spike at zero.
                line = along(u, i, draws[:, i])
                others = torch.cat([line[local_maxima(objective.log_prior(line))][:_MOST_MODES], others])
            is_likely = objective.log_prior(others) > objective.log_prior(u[None]) - 2 * RELEVANT
            others = others[is_likely][:_MOST_SCATTERED]
        others = torch.cat([others, self._scattered(start, num, u)])
        ladders = [ladder(local, i, float(low[i]), float(high[i])) for i in range(len(u))]
        lines = [along(u, i, rungs) for i, rungs in enumerate(ladders)]
        scores, *heights = self._values(torch.cat([others, *lines])).split([len(others), *map(len, lines)])
        # Most scattered points are on the flanks of known peaks, and the lower ones are not worth a test.
        best = scores.argsort(descending=True)[: num // 2]
        points, values, scans = [others[best]], [scores[best]], []
        for i, (rungs, height) in enumerate(zip(ladders, heights)):
            finer, suffices = fine_scan(local, i, rungs, height, (float(low[i]), float(high[i])), objective)
            if not suffices:
                label = objective.unknowns.labels()[int(self.coordinates.slopes(u)[:, i].abs().argmax())]
                self.doubt = f"there are too many narrow peaks along {label} to try them all"
            places, order = torch.cat([rungs, finer]).sort()
            scans.append((u, i, places, torch.cat([height, self._values(along(u, i, finer))])[order]))
        # A phase that is half a period off hides the peaks along a frequency, and those of the other sign.
        for (_, j, places, height), (_, i, line, _) in itertools.permutations(scans, 2):
            if (place := trough(places, height, float(u[j]))) is not None:
                opposite = along(u, j, place)[0]
                scans.append((opposite, i, line, self._values(along(opposite, i, line))))
        most = 2 * (_FRUITLESS if objective.prior is None else _MOST_MODES)
        for centre, i, places, height in scans:
            is_top = local_maxima(height) & ((places != u[i]) | (centre is not u))
            best = height[is_top].argsort(descending=True)[:most]
            points.append(along(centre, i, places[is_top][best]))
            values.append(height[is_top][best])
        points.append(neighbours(objective, local))
        values.append(self._values(points[-1]))
        ordered, order = torch.cat(values).sort(descending=True, stable=True)
        return torch.cat(points)[order][ordered > -math.inf], ordered[ordered > -math.inf]

    def _scattered(self, start: Tensor, num: int, peak: Tensor | None = None) -> Tensor:
        """From the prior, or around the start. Half keep some of the `peak`, such as its frequency."""
        objective = self.objective
        if objective.prior is not None:
            points = objective.prior.draw(num, objective.generator)
        else:
            points = start + REACH * (2 * sobol(num, len(start), objective.generator) - 1)
            is_signed = self.coordinates.is_free & (self.coordinates.signs == 0)
            points = torch.where(
                is_signed & (normal(points.shape, points, objective.generator) > 1), -points, points
            )
        if peak is not None:
            is_kept = uniform(points.shape, points, objective.generator) < 0.5
            points[::2] = torch.where(is_kept, peak, points)[::2]
        return points

    def _is_apart(self, points: Tensor, values: Tensor) -> Tensor:
        """Which points are above the best peak, or fail to rise all the way to either of the nearest two."""
        is_apart = torch.ones_like(values, dtype=torch.bool)
        centres = torch.stack([peak.local.u for peak in self.peaks])
        for nearest in torch.cdist(points, centres).argsort(1).T[:2]:
            if not is_apart.any():
                break
            own, goals = points[is_apart], nearest[is_apart]
            between = [torch.lerp(own, centres[goals], share) for share in _ON_THE_WAY]
            *between, heights = self._values(torch.cat([*between, centres])).split(
                [len(own)] * 2 + [len(centres)]
            )
            path = torch.stack([values[is_apart], *between, heights[goals] + _SAME])
            is_apart[is_apart.clone()] = (path.diff(dim=0) < -self._tie()).any(0)
        return is_apart

    def _values(self, points: Tensor) -> Tensor:
        objective = self.objective
        if not len(points):
            return points.new_zeros(0)
        if objective.is_smooth:
            return objective.approximate(points, objective.work <= _COLD_WORK)[:, 0]
        return objective.simulated(points)[:, 0]


def _gap(one: Quadratic, other: Quadratic) -> float:
    """In the sds of either."""
    return float(max(one.distance_to(other.u), other.distance_to(one.u)))
