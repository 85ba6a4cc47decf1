"""The maximum's standard errors, and what keeps it from being an ordinary peak.

Curvature alone cannot tell: a ridge that bends looks like a peak, and a boundary lies at infinity in u. So
wherever it is in doubt, the likelihood is followed outwards.
"""

from __future__ import annotations

import math
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from .effort import PRECISION, SOUND, TRUSTED
from .findings import Findings, masked, unfinished
from .halving import on_fine_steps
from .newton import FLAT, LEVEL, Quadratic, Undefined, ascend, jackknife, principal_axes, quadratic
from .objective import Objective
from .refinement import Optimum, measured_height, refine
from .ridges import TooCurved, on_ridges, profiled
from .scans import along
from .search import Peak, Search
from .switches import on_kinks

_OFFSETS = (1.0, 2.0, 4.0, 8.0, 16.0)  # In u, at which a parameter of little curvature is tried.
_LEVEL_ALONG = 0.005  # A fall of a profile at distance one that is none: it means an sd of ten.
_PARABOLA = (0.5, 2.0)  # The fall at one sd, over that of a parabola, at which the curvature is believed.
INVOLVED = 0.01  # The share of a flat direction from which a parameter is part of it.
_PRESSED = 0.1  # The share of a parameter's slope in u that a boundary holds, from which it is on it.
_TIE, _RIVAL = 0.1, 1.92  # Peaks that a symmetry makes equal, and those within a 95% interval of the best.
_MOST_RESTARTS, _MOST_RIVALS, _MOST_STEPS = 6, 2, 12


class _Higher(Exception):
    """The likelihood is higher at `u`."""

    def __init__(self, u: Tensor) -> None:
        self.u = u


def maximise(search: Search) -> Findings:
    """Leaves the objective ready for around the maximum."""
    objective, (best, *others) = search.objective, search.peaks
    objective.announce("maximising")
    # The Gaussian model may have ranked close peaks wrongly.
    rivals = [peak for peak in others if _TIE < best.value - peak.value < 2 * _RIVAL][:_MOST_RIVALS]
    results, grid, tops = [], objective.grid, list[Quadratic]()
    for peak in (best, *rivals):
        objective.grid = grid
        local = _polished(objective, peak)
        if all(top.distance_to(local.u) > 1 for top in tops):  # Or else it was the flank of one of those.
            tops.append(local)
            found = on_fine_steps(objective, local, partial(_maximum, objective))
            results.append((found, objective.grid, objective.held))
    results.sort(key=lambda result: -result[0].height if math.isfinite(result[0].height) else math.inf)
    found, objective.grid, objective.held = results[0]
    if rivals:
        objective.theta = found.theta
        objective.move(objective.coordinates.u(found.theta))
    for rival, *_ in results[1:]:
        gap, u = found.height - rival.height, objective.coordinates.u(rival.theta)
        if found.optimum and _TIE < gap < _RIVAL and found.optimum.local.distance_to(u) > 3:
            found.notes.append(
                f"Another peak is only {gap:.2g} lower in log likelihood, which the standard errors do not "
                f"show: {objective.named(rival.theta)}."
            )
    if found.failure is None and search.doubt:
        found.failure = f"{search.doubt}. Narrow the search with constraints, or start from other values."
    return found


def _polished(objective: Objective, peak: Peak) -> Quadratic:
    local, objective.held = peak.local, torch.full_like(objective.held, math.nan)
    objective.surface.restore(peak.anchors)
    objective.is_faithful = True
    if objective.is_smooth:
        local = ascend(objective.approximate, local, 2 * PRECISION, _MOST_STEPS, objective.move)
    objective.keep(local)
    return local


def _maximum(objective: Objective, local: Quadratic, optimum: Optimum | None) -> Findings:
    if optimum is not None:
        with suppress(Undefined, _Higher):
            objective.keep(optimum.local)
            return _examined(objective, optimum)
    objective.announce("maximising")
    for _ in range(_MOST_RESTARTS):
        try:
            _check_the_way(objective, local)
            local = _hold(objective, local)
            optimum = refine(objective, local)
            moved, is_new = local.distance_to(optimum.local.u), optimum.local.is_weak & ~local.is_weak
            if is_new.any() or (moved > 1 and not objective.held.isnan().all()):
                local = optimum.local
                continue
            return _examined(objective, optimum)
        except _Higher as higher:
            objective.move(higher.u)
            with suppress(Undefined):
                local = quadratic(objective.cheap, higher.u, objective.guess(higher.u))
        except Undefined:
            objective.surface.raise_fault()
            return unfinished(
                objective,
                "the likelihood is zero or undefined right beside these values. If a parameter has a bound "
                f"there, give it in constraints. {objective.surface.error or ''}".rstrip(),
            )
    return unfinished(objective, "the likelihood keeps rising along a direction in which it is nearly flat.")


def _check_the_way(objective: Objective, local: Quadratic) -> None:
    """A climb that has stalled where the model raises an error has not found a boundary."""
    if local.distance > 1:
        objective.surface.take_failures()
        objective.cheap((local.u + local.step)[None])
        if objective.surface.take_failures():
            raise Undefined(True)


def _hold(objective: Objective, local: Quadratic) -> Quadratic:
    """Hold the coordinates that leave the likelihood level on one side, or on both.

    No number of paths would find a peak along them, and their noise would hide that of the others.
    """
    u, offsets = local.u, local.u.new_tensor(_OFFSETS)
    weak = (local.is_weak | ~objective.held.isnan()).nonzero()[:, 0]
    objective.held, objective.is_idle = torch.full_like(u, math.nan), torch.zeros_like(u).bool()
    if not len(weak):
        return local
    # Rounding can pass for a gain far beyond the start, as in a count's dispersion of 10¹².
    gone = (u - objective.coordinates.u(objective.unknowns.start))[weak, None]
    low, high = (-offsets[-1] - gone).clamp_max(-offsets[1]), (offsets[-1] - gone).clamp_min(offsets[1])
    moves = torch.cat([offsets, -offsets]).clamp(low, high)
    points = torch.cat([u[None], *(along(u, i, u[i] + own) for i, own in zip(weak.tolist(), moves))])
    values = objective.simulated(points)
    changes, is_sound = (values[1:] - values[0]).T, (objective.spread < 2 * SOUND)[1:]
    errors = jackknife(changes)
    # Runs that are far apart do not show their error, so a gain must exceed their spread too.
    doubts = (objective.spread * (objective.spread > SOUND))[1:]
    gains = (changes[0] - 3 * errors - doubts).nan_to_num(-math.inf)
    if gains.max() > LEVEL:
        is_best = gains > gains.max() - LEVEL / 4
        raise _Higher(points[1:][moves.flatten().abs().masked_fill(~is_best, math.inf).argmin()])
    is_level = changes[0] > -LEVEL - 2 * errors
    # Far out, a model may cease to be defined, or its paths to be sampled well, although it stays level.
    is_excused = (moves.abs() > _OFFSETS[1]).flatten()
    if objective.is_smooth and (is_doubtful := ~(objective.spread < SOUND)[1:]).any():
        guesses = objective.approximate(points)[:, 0]
        seems_level = guesses[1:] > guesses[0] - LEVEL
        is_excused = (is_excused & ~guesses[1:].isfinite()) | seems_level
        is_level |= is_doubtful & seems_level
    sides = torch.where(is_sound, is_level, is_excused).view(len(weak), 2, -1).all(2).sum(1)
    objective.held[weak[sides > 0]], objective.is_idle[weak[sides == 2]] = u[weak[sides > 0]], True
    if (sides > 0).any():
        with suppress(Undefined):
            local = quadratic(objective.cheap, u, local)
    return local


def _examined(objective: Objective, optimum: Optimum) -> Findings:
    try:
        optimum = on_kinks(objective, on_ridges(objective, optimum))
    except TooCurved:
        return unfinished(
            objective,
            "the likelihood has a narrow, curved ridge, and these standard errors are far too small. Write "
            "the model in parameters that the data determine one by one, such as a rate at a typical "
            "temperature.",
        )
    local, is_held, is_idle = optimum.local, ~objective.held.isnan(), objective.is_idle
    identity = torch.ones_like(local.u).diag()
    basis = identity[~is_held]
    axes = principal_axes(basis @ local.information[0] @ basis.T, 1.0)[1] @ basis
    axes = axes / axes.norm(dim=1, keepdim=True)
    curvatures = local.curvatures(axes)[0]
    is_flat = _flat_axes(objective, optimum, curvatures, axes)

    u = local.u + local.step * optimum.has_arrived
    slopes, kept = objective.coordinates.slopes(local.u), axes[~is_flat]
    kept = kept * curvatures[~is_flat, None].abs().rsqrt()
    covariances = (
        slopes @ kept.T @ torch.linalg.inv_ex(kept @ local.information @ kept.T).inverse @ kept @ slopes.T
    )
    variances, sizes = covariances.diagonal(0, 1, 2), slopes.norm(dim=1)
    level = torch.cat([axes[is_flat], identity[is_idle]])
    is_undetermined = (slopes @ level.T).norm(dim=1) > torch.fmax(INVOLVED * sizes, variances[0].sqrt() / 2)
    is_on_boundary = slopes[:, is_held & ~is_idle].norm(dim=1) > _PRESSED * sizes
    covariance = masked(masked(covariances[0], is_undetermined, math.inf), is_on_boundary, math.nan)

    sd_errors = jackknife(variances[:, covariance.diagonal().isfinite() & (sizes > 0)].log() / 2).tolist()
    failure = None
    if (curvatures[~is_flat] <= 0).any():
        failure = "the likelihood has no smooth peak here. Start again from other values."
    elif max([local.peak_error, *sd_errors]) > TRUSTED:
        failure = (
            f"the likelihood is too noisy, even from {objective.count} paths in each of several runs. The "
            f"estimates are uncertain by {local.peak_error:.2g} standard errors, and those by "
            f"{max(sd_errors, default=0):.0%}."
        )
    elif not optimum.has_arrived:
        failure = "it has not come to rest. Start again from these values."
    height, error, optimum = measured_height(objective, optimum, theta := objective.coordinates.theta(u))
    if math.isnan(height):
        failure = failure or "the weights of the paths are too uneven here to give a likelihood."
    return Findings(theta, covariance, height, failure, optimum=optimum, height_error=error)


def _flat_axes(objective: Objective, optimum: Optimum, curvatures: Tensor, axes: Tensor) -> Tensor:
    """Along which of `axes` the likelihood stays level, once the others are free to follow."""
    local, is_flat = optimum.local, torch.zeros_like(curvatures, dtype=torch.bool)
    # A response surface has seen the likelihood fall on all sides, unless its points were too close for that.
    if not len(axes) or optimum.batches and curvatures.min() > 1 and local.sd_error < TRUSTED:
        return is_flat
    spans = curvatures.clamp_min(1).rsqrt()
    moves = axes * spans[:, None]
    values = objective.cheap(torch.cat([local.u[None], local.u + moves, local.u - moves]))[:, 0]
    ratios = (values[0] - values[1:].view(2, -1).mean(0)) / (curvatures * spans**2 / 2)
    is_believed = (ratios > _PARABOLA[0]) & (ratios < _PARABOLA[1]) & (curvatures > 4 * FLAT)
    for i in (~is_believed).nonzero()[:, 0].tolist():
        is_other = ~is_flat
        is_other[i] = False
        others = (axes * spans[:, None])[is_other]
        points = torch.stack(
            [profiled(objective.cheap, local.u + sign * moves[i], others) for sign in (0, 1, -1)]
        )
        values = objective.cheap(points)[:, 0]
        if curvatures[i] > 4 * FLAT and (values[0] - values[1:]).min() > LEVEL:
            continue
        values = objective.simulated(points, max(objective.first_count, objective.count // 8))
        falls = (values[0] - values[1:]).T
        for end, fall, error in zip(points[1:], falls[0], jackknife(falls)):
            if fall < -3 * error - 5 * LEVEL:
                raise _Higher(end)
            is_flat[i] |= fall.abs() < _LEVEL_ALONG
    return is_flat
