"""Intervals from the profile likelihood: the values at which it has fallen by z² / 2."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from .effort import SOUND, log_likelihood
from .newton import FLAT, Function, Quadratic, Undefined, ascend, jackknife, quadratic
from .objective import Objective
from .refinement import Optimum, surrogate
from .scans import along

_OPEN = 14.0  # In u, a factor of a million: a profile that has not fallen by there never does.
_STIFFNESS = 100.0  # Of the penalty that holds a parameter at a value, over the profile's own curvature.
_TETHER = 0.01  # The curvature of a pull to the peak. Without it, a flat rate would run on to unstable steps.
_CLOSE = 0.1  # In z: from within this, the end is interpolated.
_CLIFF = 0.005  # Of the way from the peak: an end that is placed this well needs no more points.
_NEAR = 0.1  # In sds of the other parameters: from there, their quadratic gives the rest of the gain.
_MOST_POINTS, _MOST_STEPS, _MOST_CHECKS, _MOST_HALVINGS = 20, 12, 4, 2
_STRIDE = 8.0  # The longest first step, in sds of the parameter with the others held.
_INWARDS = (1.0, 2.0, 3.0, 4.0, 6.0, 8.0)  # In u: where a loose parameter is tried.
_LOOSE = 16.0  # The curvature under which one may have a plateau, or be on its boundary.


def profile_intervals(objective: Objective, optimum: Optimum, z: float) -> Tensor:
    """`(p, 2)`. The profiles are traced on the corrected Gaussian model, and their ends checked by paths."""
    grid = objective.grid
    held, objective.held = objective.held, torch.full_like(objective.held, math.nan)
    try:
        function = surrogate(objective, optimum.correction) if optimum.correction else objective.simulated
        peak = quadratic(function, optimum.local.u, optimum.local) if held.isfinite().any() else optimum.local
        is_free = objective.coordinates.slopes(peak.u).any(1)
        is_loose = held.isfinite() | (peak.information[0].diagonal() < _LOOSE)
        sides = [
            _Side(objective, function, peak, is_loose, j, sign, z)
            for j in is_free.nonzero()[:, 0].tolist()
            for sign in (-1, 1)
        ]
        for side in sides:
            side.trace()
        lost = _halve(objective, peak, sides)
        if optimum.correction:
            _check(objective, peak, [side for side in sides if all(side is not one for one in lost)], z)
        ends = objective.coordinates.theta(peak.u)[:, None].repeat(1, 2)
        ends[is_free] = peak.u.new_tensor([side.end() for side in sides]).view(-1, 2)
        return ends
    finally:
        objective.held, objective.grid = held, grid


def _halve(objective: Objective, peak: Quadratic, sides: list[_Side]) -> list[_Side]:
    """Trace again the ends that shorter steps move. Gives those that never rest, and leaves them open."""
    for remaining in reversed(range(_MOST_HALVINGS + 1)):
        sides = [side for side in sides if not side.is_open]
        if not sides or not objective.is_smooth or objective.steps is None:
            return []
        grid, points = objective.grid, torch.stack([one[2].u for side in sides for one in side.points])
        coarse, may_trace = objective.approximate(points)[:, 0], remaining and objective.may_halve
        objective.halve()
        changes = (objective.approximate(points)[:, 0] - coarse).split([len(side.points) for side in sides])
        sides = [side for side, own in zip(sides, changes) if side.forgets_end(own - own[0])]
        objective.grid = objective.grid if sides and may_trace else grid
        if not may_trace:
            break
        for side in sides:
            side.trace()
    return sides


def _check(objective: Objective, peak: Quadratic, sides: list[_Side], z: float) -> None:
    """Move each end's goal by what the surrogate has wrong there."""
    for _ in range(_MOST_CHECKS):
        points = torch.stack([peak.u, *(side.points[-1][2].u for side in sides)])
        values, unsettled = objective.simulated(points), []
        falls, spread = (values[0] - values[1:]).T, objective.spread[1:]
        for side, u, fall, error, sd in zip(sides, points[1:], falls[0].tolist(), jackknife(falls), spread):
            if side.is_open and not (sd < SOUND and fall - 2 * error > z**2 / 2):
                continue
            if not (sd < SOUND and error < 0.05 * z**2):  # The peak's guide is poor here.
                fall = float(peak.value[0]) - log_likelihood(objective, objective.coordinates.theta(u))[0]
            if math.isfinite(fall):
                goal = z * max(side.points[-1][1], 0.1) / max(2 * fall, 0.01) ** 0.5
                unsettled += [side] * (abs(goal - side.goal) > 2 * _CLOSE)
                side.goal = goal
                side.trace()
        if not (sides := unsettled):
            return


@dataclass
class _Side:
    """One side of the profile of θ_j. A point is a place, the root of twice the fall, and a quadratic."""

    objective: Objective
    function: Function
    peak: Quadratic
    is_loose: Tensor
    j: int
    sign: int
    goal: float
    points: list[tuple[float, float, Quadratic]] = field(default_factory=list)

    def __post_init__(self) -> None:
        slopes = self.objective.coordinates.slopes(self.peak.u)
        self._size, self._i = slopes[self.j].norm(), int(slopes[self.j].abs().argmax())
        self._direction = self.sign * slopes[self.j] / self._size
        self._is_tied = bool(slopes[self.j].count_nonzero() > 1 or slopes[:, self._i].count_nonzero() > 1)
        self.points.append((0.0, 0.0, self.peak))

    @property
    def is_open(self) -> bool:
        return max(root for _, root, _ in self.points) < self.goal - _CLOSE

    def trace(self) -> None:
        for _ in range(_MOST_POINTS):
            place, root, _ = self.points[-1]
            if abs(root - self.goal) < _CLOSE * min(1, self.goal) or (self.is_open and place > _OPEN):
                return
            if not self.is_open and abs(self._next() - place) < _CLIFF * place:
                return
            self.points.append(self._point(self._next()))

    def forgets_end(self, gains: Tensor) -> bool:
        """Whether shorter steps, on which its points have those `gains`, move it. Sound inner points stay.

        Steps that become unstable make a cliff, so the nearest point beyond the end must rest too. A point
        at which the model is undefined on both grids has a gain of NaN.
        """
        places, roots = (gains.new_tensor([one[k] for one in self.points]) for k in (0, 1))
        rests = ~(gains.abs() > _CLOSE * roots.clamp(self.goal, 2 * self.goal))
        beyond = places.masked_fill(roots < self.goal - _CLOSE, math.inf).argmin()
        if rests[beyond] and rests[-1]:
            return False
        is_kept = rests & (roots < self.goal / 2)
        self.points[1:] = [one for one, keeps in zip(self.points[1:], is_kept[1:]) if keeps]
        return True

    def end(self) -> float:
        place, _, local = self.points[-1]
        if self._is_tied:
            centre = self.objective.coordinates.theta(local.u)[self.j]
            return float(centre if self.is_open else centre + self.sign * self._size * (self._next() - place))
        u, i = self.peak.u.clone(), self._i
        u[i] += self._direction[i] * (math.inf if self.is_open or self._next() > _OPEN else self._next())
        return float(self.objective.coordinates.theta(u)[self.j])

    def _place(self, u: Tensor) -> Tensor:
        """How far along this side: in u, or for a parameter that is tied to others, in θ."""
        if not self._is_tied:
            return (u - self.peak.u) @ self._direction
        theta = self.objective.coordinates.theta
        return self.sign * (theta(u) - theta(self.peak.u))[..., self.j] / self._size

    def _next(self) -> float:
        """Between the points on either side of the goal, or else outwards from the last two."""
        below = sorted((one[:2] for one in self.points if one[1] < self.goal), reverse=True)
        (near, low), above = below[0], [one[:2] for one in self.points if one[1] >= self.goal]
        if above:
            far, high = min(above)
            share = (self.goal - low) / (high - low)
            return near + (far - near) * (share if high < 2 * self.goal else min(max(share, 0.25), 0.5))
        slope = float(self._direction @ self.peak.covariance @ self._direction) ** -0.5
        if len(below) > 1:
            slope = (low - below[1][1]) / max(near - below[1][0], 1e-300)
        # A long stride could pass over a valley, to another peak.
        alone = abs(float(self._direction @ self.peak.information[0] @ self._direction)) + FLAT
        return near + min((self.goal - low) / max(slope, 1e-300), max(near, min(1, _STRIDE / alone**0.5)))

    def _point(self, place: float) -> tuple[float, float, Quadratic]:
        start, _, local = min(
            (one for one in self.points if one[1] < math.inf), key=lambda one: abs(one[0] - place)
        )
        direction, carried = self._direction, self.peak.covariance @ self._direction
        stiffness = _STIFFNESS * max(1, 1 / float(direction @ carried))

        def penalty(u: Tensor) -> Tensor:
            tether = _TETHER * (u - self.peak.u).square().sum(-1)
            return (stiffness * (self._place(u) - place).square() + tether) / 2

        def penalised(u: Tensor) -> Tensor:
            return self.function(u)[:, :1] - penalty(u)[:, None]

        # The others follow as they did so far. A loose one may feel no pull from a plateau, so it is tried.
        slope = (local.u - self.peak.u) / start if start else carried / (direction @ carried)
        reach = max(1, abs(place - start))
        starts = local.u + ((place - start) * torch.stack([slope, direction])).clamp(-reach, reach)
        for i in (self.is_loose & (direction == 0)).nonzero()[:, 0].tolist():
            moves = starts.new_tensor([sign * one for one in _INWARDS for sign in (1, -1)])
            starts = torch.cat([starts, along(starts[0], i, self.peak.u[i] + moves)])
        u = starts[penalised(starts)[:, 0].argmax()]
        if not start:
            local = replace(local, information=local.information[:1] + stiffness * direction.outer(direction))
            local = replace(local, value=local.value[:1], gradient=0 * local.gradient[:1])
        try:
            local = ascend(penalised, quadratic(penalised, u, local, sides=0), _NEAR, _MOST_STEPS)
        except Undefined:
            return place, math.inf, replace(local, u=u)
        if local.distance < 1:  # Further off, the climb has stalled and its quadratic promises nothing.
            local = replace(local, u=local.u + local.step, value=local.at((local.u + local.step)[None])[0])
        fall = float(self.peak.value[0] - local.value[0] - penalty(local.u))
        reached = float(self._place(local.u))
        # A tied parameter may have come to its bound, short of `place`.
        return reached if fall > self.goal**2 / 4 else place, max(2 * fall, 0) ** 0.5, local
