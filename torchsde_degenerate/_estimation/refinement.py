"""From near a peak of the Gaussian model to the peak of the likelihood itself.

Paths need only measure the difference between the two, which is usually small and smooth. Where it is large
or rough, a response surface is fitted to their likelihoods.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .effort import PRECISION, READAPT, SOUND, add_paths, allowed_error, log_likelihood, needed, noise
from .newton import FEW, WIDTH, Function, Quadratic, Undefined, ascend, differences, jackknife, quadratic
from .objective import Objective
from .regression import regressed, regression_paths
from .response import Batch

SHIFT = 0.1  # The tolerance of an estimate's error from the steps, in standard errors.
_FAITHFUL = 0.5  # The relative error of its curvature up to which the Gaussian model is followed,
_FURTHEST = 4.0  # and how many sds it may be off.
_MOST_ROUNDS, _MOST_STEPS = 12, 12
_ASTRAY = 2.0  # In log likelihood, under that of the start.


class Optimum(NamedTuple):
    """`correction` is what the Gaussian model has wrong, if that is little enough to follow it."""

    local: Quadratic
    correction: Quadratic | None
    has_arrived: bool
    batches: Sequence[Batch] = ()  # Of the response surface that measured it, if one did.
    is_straight: bool = False  # Whether it has been seen to lie on no ridge that bends.

    def at_height(self, height: float, error: float) -> Optimum:
        """With the top of `local` measured again, to within that `error`."""
        value = self.local.value
        wanted = height - self.local.distance**2 / 2 + (value - value[0]) * error / jackknife(value)
        correction = self.correction and replace(
            self.correction, value=self.correction.value + wanted - value
        )
        return self._replace(local=replace(self.local, value=wanted), correction=correction)


def surrogate(objective: Objective, correction: Quadratic) -> Function:
    """The corrected model. A quadratic says nothing of what is far away."""
    return lambda u: objective.approximate(u) + correction.at(u.clamp(correction.u - 1, correction.u + 1))


def _followed(objective: Objective, local: Quadratic, correction: Quadratic) -> Optimum:
    function = surrogate(objective, correction)
    objective.keep(found := ascend(function, quadratic(function, local.u, local), 2 * PRECISION, _MOST_STEPS))
    return Optimum(found, correction, found.distance < 4 * PRECISION)


def refine(objective: Objective, local: Quadratic, precision: float = PRECISION) -> Optimum:
    """Paths are added until the Monte Carlo error is within `precision`, or the work is at its limit."""
    q, centre, known = len(local.u), local.u, None
    points, sides = q * q + q + 1, int(q <= FEW)
    for _ in range(_MOST_ROUNDS):
        if not objective.follows_model:
            break
        optimum = None
        with suppress(Undefined):
            optimum = _corrected(objective, local, sides, known)
        if optimum is None:
            objective.is_faithful, local = False, _from_better_start(objective, local)
            break
        is_curved = optimum.has_arrived and optimum.local.sd_error < precision
        sides, known = 2, optimum.correction if is_curved else None
        if optimum.local.distance_to(centre) > READAPT:
            objective.keep(local := optimum.local)
            centre, known = local.u, None
            objective.adapt()
            continue
        count = needed(objective, excess := noise(objective, optimum.local, precision), points)
        if count and objective.count * points * (excess / 2) ** 2 > regression_paths(
            objective, q, 2 * precision
        ):
            objective.keep(local)
            break
        objective.keep(local := optimum.local)
        if count:
            add_paths(objective, count)
        elif optimum.has_arrived:
            return optimum
    return _regressed(objective, local, precision)


def _regressed(
    objective: Objective, local: Quadratic, precision: float, coarser: Sequence[Batch] = ()
) -> Optimum:
    local, has_arrived, batches = regressed(objective, local, precision, coarser)
    correction = None
    with suppress(Undefined):
        if objective.follows_model:
            correction = local - quadratic(objective.approximate, local.u, local)
            correction = correction if _mismatch(correction, local) < _FAITHFUL else None
    return Optimum(local, correction, has_arrived, batches)


def _from_better_start(objective: Objective, local: Quadratic) -> Quadratic:
    """A Gaussian model that is far off may have led the search below where it began."""
    start = objective.coordinates.u(objective.unknowns.start)
    here, there = objective.simulated(torch.stack([local.u, start]))[:, 0].tolist()
    if not there > here + _ASTRAY or objective.spread[1] > SOUND:
        return local

    def is_done(local: Quadratic) -> bool:
        objective.keep(local)
        return local.is_within_noise

    objective.move(start)
    first = quadratic(objective.simulated, start, objective.guess(start), sides=0)
    return ascend(objective.simulated, first, 1.0, 2 * _MOST_STEPS, objective.move, is_done=is_done)


def _gap(objective: Objective, u: Tensor) -> Tensor:
    return objective.simulated(u) - objective.approximate(u).nan_to_num(neginf=0)


def resumed(objective: Objective, earlier: Optimum, precision: float) -> Optimum | None:
    """The `earlier` peak on shorter steps, if little has changed. It then takes few paths, or none."""
    local, correction, batches, optimum = earlier.local, earlier.correction, earlier.batches, None
    with suppress(Undefined):
        # Long steps can make curvature noisy. It must not be carried on.
        if local.sd_error > 4 * PRECISION:
            return None
        if correction and _is_slight(objective, correction, local):
            optimum = _followed(objective, local, correction)._replace(batches=batches)
        elif batches or not correction:
            objective.count = max(objective.first_count, objective.count // 3)
            optimum = _regressed(objective, local, precision, batches)
        elif found := _remeasured(objective, local, correction):
            optimum = _followed(objective, local, _pooled(found, correction, local))
    if not optimum or not optimum.has_arrived or not local.distance_to(optimum.local.u) < 1:
        return None
    return optimum._replace(is_straight=earlier.is_straight)


def _is_slight(objective: Objective, correction: Quadratic, local: Quadratic) -> bool:
    """Whether it would be within the tolerance even if shorter steps doubled it."""
    shifts = correction.gradient @ local.covariance / local.covariance.diagonal().sqrt()
    return all(
        (values[0].abs() - 2 * jackknife(values) < tolerance / 2).all()
        and (jackknife(values) < tolerance).all()
        for values, tolerance in ((shifts, SHIFT), (correction.value, objective.tolerance))
    )


def _pooled(fresh: Quadratic, known: Quadratic, local: Quadratic) -> Quadratic:
    """With the mean of both slopes, if chance explains their difference."""
    earlier = known.gradient - (fresh.u - known.u) @ known.information
    change = (fresh.gradient - earlier) @ torch.linalg.cholesky(local.covariance)
    is_same = change[0].norm() < 1.5 * jackknife(change).norm()
    return replace(fresh, gradient=(fresh.gradient + earlier) / 2) if is_same else fresh


def _remeasured(objective: Objective, local: Quadratic, known: Quadratic) -> Quadratic | None:
    """Cross terms cost most, and those that are `known` stay if the curvature along the axes does."""
    frame = local.frame(WIDTH)
    fresh = differences(partial(_gap, objective), local, frame, 0)
    new, old, whole = (one.curvatures(frame) for one in (fresh, known, local))
    is_same = (new - old)[0].abs() < 2 * PRECISION * whole[0] + 2 * jackknife(new - old)
    return replace(fresh, information=known.information) if is_same.all() else None


def _mismatch(correction: Quadratic, local: Quadratic, chance: float = 0) -> float:
    """The relative error of the Gaussian model's curvature, less so many standard errors of that.

    It is infinite if the model's peak is far off.
    """
    root = torch.linalg.cholesky(local.covariance)
    if (correction.gradient[0] @ root).norm() > _FURTHEST:
        return math.inf
    errors = root.T @ correction.information @ root
    return float(torch.linalg.matrix_norm(errors[0], 2) - chance * jackknife(errors).max())


def _corrected(objective: Objective, local: Quadratic, sides: int, known: Quadratic | None) -> Optimum | None:
    """The cross terms of a correction that is `known` need not be measured again."""
    correction = known and _remeasured(objective, local, known)
    correction = correction or differences(partial(_gap, objective), local, local.frame(WIDTH), sides)
    # A large correction still serves if the differences that measure it are all but free of noise.
    least, measured = (_mismatch(correction, local, chance) for chance in (2, 0))
    if least > _FAITHFUL and not measured - least < 4 * PRECISION:
        return None
    optimum = _followed(objective, local, correction)
    if local.distance_to(optimum.local.u) > READAPT:  # The model may have led to where it is far off.
        before, after = objective.simulated(torch.stack([local.u, optimum.local.u]))[:, 0].tolist()
        if not after > before - _ASTRAY:
            objective.keep(local)
            return None
    # The correction's own error grows with its size, and with the distance from where it was measured.
    reach = max(float(local.distance_to(optimum.local.u)), 0 if sides else 1)
    is_near = reach * max(_mismatch(correction, local, 1), 0.04) < max(
        2.4 * PRECISION, optimum.local.peak_error
    )
    return optimum._replace(has_arrived=optimum.has_arrived and is_near)


def measured_height(objective: Objective, optimum: Optimum, theta: Tensor) -> tuple[float, float, Optimum]:
    """The objective at `theta` and its error, from its own run unless the `optimum` is as precise."""
    local, u = optimum.local, objective.coordinates.u(theta)[None]
    if (error := float(jackknife(local.value))) < allowed_error(objective):
        return float(local.at(u)[0, 0]), error, optimum
    height, error = log_likelihood(objective, theta)
    height += float(objective.log_prior(u))
    return height, error, optimum if math.isnan(height) else optimum.at_height(height, error)
