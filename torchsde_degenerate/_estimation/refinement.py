"""From near a peak of the Gaussian model to the peak of the likelihood itself.

Paths need only measure the difference between the two, which is usually small and smooth. Where it is not,
the model is blind to something, and the paths lead.
"""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .._base.random import draw_seed
from .._ladder.climbing import TOLERANCE
from .newton import FEW, WIDTH, Function, Quadratic, Undefined, ascend, differences, jackknife, quadratic
from .objective import REPLICATES, Objective, with_jackknife

PRECISION = 0.025  # Wanted of the estimate, in standard errors, and as a share of those.
SHIFT = 0.1  # The tolerance of an estimate's error from the steps, in standard errors.
SOUND = 1.0  # The sd between runs of a subject's log likelihood up to which their spread shows their error.
_MOST_PATHS = 2**14  # In each replicate.
_IF_POOR = 5  # Times the usual number of paths, where the guide is poor.
_MOST_WORK = 2e8  # Steps of one path's one coordinate, for one quadratic: about ten seconds.
_DEAR = 0.05
_ENOUGH = ((0.0, 1.25), (_DEAR, 2.2), (0.25, 3.2))  # From that share of the most work, times the precision.
_WIDEST = 1.0  # In sds. Differences of a likelihood with jumps are noisy unless they are wide.
_FAITHFUL = 0.5  # The relative error of its curvature up to which the Gaussian model is followed,
_FURTHEST = 4.0  # and how many sds it may be off.
_MOST_ROUNDS, _MOST_STEPS = 12, 12
_HEIGHT_ROUNDS = 3  # In which paths are added to a log likelihood that is to be reported.
_ASTRAY = 2.0  # In log likelihood, under that of the start.
_READAPT = 3.0  # In sds: a move after which the guides and defences are chosen again.


class Summit(NamedTuple):
    """`correction` is what the Gaussian model has wrong, if that is little enough to follow it."""

    local: Quadratic
    correction: Quadratic | None
    has_arrived: bool
    width: float = WIDTH  # Of the differences that measured it.

    def at_height(self, height: float, error: float) -> Summit:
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


def _followed(objective: Objective, local: Quadratic, correction: Quadratic) -> Summit:
    function = surrogate(objective, correction)
    objective.keep(found := ascend(function, quadratic(function, local.u, local), 2 * PRECISION, _MOST_STEPS))
    return Summit(found, correction, found.distance < 4 * PRECISION)


def _from_better_start(objective: Objective, local: Quadratic) -> Quadratic:
    """A Gaussian model that is far off may have led the search below where it began."""
    start = objective.coordinates.u(objective.unknowns.start)
    here, there = objective.simulated(torch.stack([local.u, start]))[:, 0].tolist()
    if not there > here + _ASTRAY or objective.spread[1] > SOUND:
        return local
    objective.move(start)
    first = quadratic(objective.simulated, start, objective.guess(start), sides=0)
    return _ascended(objective, first, 1.0, WIDTH)


def refine(objective: Objective, local: Quadratic, precision: float = PRECISION) -> Summit:
    """Paths are added until the Monte Carlo error is within `precision`, or the work is at its limit."""
    q, centre = len(local.u), local.u
    work = (q * q + q + 1) * REPLICATES * objective.work
    most = max(2 * objective.first_count, min(_MOST_PATHS, int(_MOST_WORK / work)))
    follows, sides = objective.is_smooth and objective.is_faithful, int(q <= FEW)
    width, known = WIDTH if objective.is_smooth else _WIDEST, None
    for _ in range(_MOST_ROUNDS):
        if objective.surface.has_poor_guide:
            width, follows = _WIDEST, False
            objective.count = max(objective.count, min(_IF_POOR * objective.first_count, most))
        corrected = None
        with suppress(Undefined):  # Paths alone can take shorter differences.
            corrected = _corrected(objective, local, width, sides, known) if follows else None
        if follows and corrected is None:
            objective.is_faithful, local = False, _from_better_start(objective, local)
        summit = corrected or _simulated(objective, local, width, precision)
        is_curved = corrected and corrected.has_arrived and corrected.local.sd_error < precision
        follows, sides, known = corrected is not None, 2, summit.correction if is_curved else None
        objective.keep(local := summit.local)
        if local.distance_to(centre) > _READAPT:
            centre, known = local.u, None
            objective.adapt()
            continue
        noise = max(local.peak_error, local.sd_error, precision * float(objective.spread[0]) / SOUND)
        more = min(most, int(objective.count * min(16, max(2, 1.3 * min(noise / precision, 16) ** 2))))
        # The dearer another round is, the more noise is put up with.
        enough = max(times for share, times in _ENOUGH if more * work >= share * _MOST_WORK)
        if noise > enough * precision and objective.count < most:
            if local.sd_error > max(4 * precision, 2 * local.peak_error):  # The likelihood has jumps.
                width = min(2 * width, _WIDEST)
            objective.surface.defend(objective.variances * objective.count)
            wanted = objective.count * 1.3 * min(noise / (enough * precision), 16) ** 2
            objective.count = min(more, max(2 * objective.count, int(wanted))) if enough > 2 else more
            objective.count = max(2, round(objective.count / objective.surface.allocate(objective.variances)))
        elif summit.has_arrived or not follows:
            break
    return summit


def _gap(objective: Objective, u: Tensor) -> Tensor:
    return objective.simulated(u) - objective.approximate(u).nan_to_num(neginf=0)


def resumed(objective: Objective, earlier: Summit) -> Summit | None:
    """The `earlier` peak on shorter steps, if little has changed. It then takes few paths, or none."""
    local, correction, _, width = earlier
    if local.sd_error > 4 * PRECISION:  # Long steps can make curvature noisy. It must not be carried on.
        return None
    summit = None
    with suppress(Undefined):
        if correction is None:
            if found := _remeasured(objective.simulated, local, local, width):
                is_precise = found.peak_error < _ENOUGH[-1][1] * PRECISION
                summit = Summit(found, None, is_precise and found.distance < max(WIDTH, width / 4), width)
        elif _is_slight(objective, correction, local):
            summit = _followed(objective, local, correction)._replace(width=width)
        elif found := _remeasured(partial(_gap, objective), local, correction, width):
            summit = _followed(objective, local, found)._replace(width=width)
    return summit if summit and summit.has_arrived and local.distance_to(summit.local.u) < 1 else None


def _is_slight(objective: Objective, correction: Quadratic, local: Quadratic) -> bool:
    """Whether it would be within the tolerance even if shorter steps doubled it."""
    shifts = correction.gradient @ local.covariance / local.covariance.diagonal().sqrt()
    return all(
        (values[0].abs() - 2 * jackknife(values) < tolerance / 2).all()
        and (jackknife(values) < tolerance).all()
        for values, tolerance in ((shifts, SHIFT), (correction.value, objective.tolerance))
    )


def _remeasured(function: Function, local: Quadratic, known: Quadratic, width: float) -> Quadratic | None:
    """Cross terms cost most, and those that are `known` stay if the curvature along the axes does."""
    frame = local.frame(width)
    fresh = differences(function, local, frame, 0, known is local and width > 2 * WIDTH)
    new, old, whole = ((frame @ one.information * frame).sum(2) for one in (fresh, known, local))
    is_same = (new - old)[0].abs() < 2 * PRECISION * whole[0] + 2 * jackknife(new - old)
    return replace(fresh, information=known.information) if is_same.all() else None


def _corrected(
    objective: Objective, local: Quadratic, width: float, sides: int, known: Quadratic | None
) -> Summit | None:
    """The cross terms of a correction that is `known` need not be measured again."""
    correction = known and _remeasured(partial(_gap, objective), local, known, width)
    correction = correction or differences(partial(_gap, objective), local, local.frame(width), sides, False)
    root = torch.linalg.cholesky(local.covariance)
    errors = root.T @ correction.information @ root
    noise = float(jackknife(errors).max())
    mismatch = float(torch.linalg.matrix_norm(errors[0], 2)) - noise
    if mismatch - noise > _FAITHFUL or (correction.gradient[0] @ root).norm() > _FURTHEST:
        return None
    summit = _followed(objective, local, correction)
    if local.distance_to(summit.local.u) > _READAPT:  # The model may have led to where it is far off.
        before, after = objective.simulated(torch.stack([local.u, summit.local.u]))[:, 0].tolist()
        if not after > before - _ASTRAY:
            objective.keep(local)
            return None
    # The correction's own error grows with its size, and with the distance from where it was measured.
    reach = max(float(local.distance_to(summit.local.u)), 0 if sides else 1)
    is_near = reach * max(mismatch, 0.04) < max(2.4 * PRECISION, summit.local.peak_error)
    return summit._replace(has_arrived=summit.has_arrived and is_near, width=width)


def _simulated(objective: Objective, local: Quadratic, width: float, precision: float) -> Summit:
    tolerance = max(2 * precision, width / 4)  # From there one more step needs no check.
    local = _ascended(objective, quadratic(objective.simulated, local.u, local, width), tolerance, width)
    return Summit(local, None, local.distance <= 2 * tolerance or local.is_within_noise, width)


def _ascended(objective: Objective, local: Quadratic, tolerance: float, width: float) -> Quadratic:
    def is_done(local: Quadratic) -> bool:
        objective.keep(local)
        return local.is_within_noise

    return ascend(objective.simulated, local, tolerance, 2 * _MOST_STEPS, objective.move, width, is_done)


def measured_height(objective: Objective, summit: Summit, theta: Tensor) -> tuple[float, float, Summit]:
    """The log likelihood at `theta` and its error, from its own run unless the `summit` is as precise."""
    local = summit.local
    if (error := float(jackknife(local.value))) < _allowed_error(objective):
        return float(local.at(objective.coordinates.u(theta)[None])[0, 0]), error, summit
    height, error = log_likelihood(objective, theta)
    return height, error, summit if math.isnan(height) else summit.at_height(height, error)


def _allowed_error(objective: Objective) -> float:
    """People compare AICs, so two standard errors must be within the tolerance.

    With random effects that is the least one, since more paths for each short series are cheap.
    """
    return (TOLERANCE if objective.unknowns.problem.effects else objective.tolerance) / 2


def log_likelihood(objective: Objective, theta: Tensor) -> tuple[float, float]:
    """With its standard error. It takes as many paths as that needs, and a guide of its own if need be."""
    surface, count = objective.surface, max(objective.count, 2 * objective.first_count)
    most = int(
        _MOST_WORK * _DEAR * (5 if surface.model.dynamics.is_compiled else 1) / (REPLICATES * objective.work)
    )
    for is_last in [False] * _HEIGHT_ROUNDS + [True]:
        runs = surface.simulate(theta[None], count, REPLICATES, draw_seed(objective.generator), False)
        values, is_sound = with_jackknife(runs)[0], bool(runs.std(1).max() < SOUND)
        excess = min(float(jackknife(values)) / _allowed_error(objective), 4) ** 2
        if is_last or is_sound and (excess < 1 or count >= most):
            break
        if not is_sound and surface is objective.surface:
            with suppress(ValueError):  # Where `fit` would refuse, there is no value.
                surface = objective.adapted(theta)
                continue
        wanted = math.ceil(1.5 * count * excess / surface.allocate(runs[0].var(0)))
        count = min(wanted, max(2 * count, most), 8 * _MOST_PATHS)
    return (float(values[0]), float(jackknife(values))) if is_sound else (math.nan, math.nan)
