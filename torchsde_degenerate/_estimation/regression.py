"""The peak of a noisy likelihood: climb response surfaces until one holds it precisely."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from .effort import PRECISION, READAPT, SOUND, add_paths, needed, noise
from .newton import ROUNDINGS, Function, Quadratic, Undefined, ascend, differences
from .objective import REPLICATES, Objective
from .response import Batch, design, design_size, response

_RADIUS, _LEAST_RADIUS = 2.0, 0.25  # Of a surface's points, in sds.
# Shares of that radius: within which the peak is central, to which a step may go, and up to which points of
# earlier rounds are pooled.
_CENTRAL, _FURTHEST, _POOLED = 0.4, 0.8, 1.2
_BENT = 3.0  # The size at the radius of the terms that no quadratic has, from which the radius shrinks.
_RESCALED = 0.5  # In log: a change of the sds after which the points are laid out again.
_NARROW = 1 / 16  # Of the radius, for differences of a surface.
_COARSE = 1e-3  # Of the radius: a rounding of a parameter that shows beside the noise of paths.
_DESIGNS = 4  # That are pooled, which is enough points for the higher terms.
_MOST_ROUNDS, _MOST_STEPS = 24, 12


def regression_paths(objective: Objective, q: int, error: float) -> float:
    """About what `regressed` takes for that `error`, in each replicate at all of its points."""
    variance = float(objective.variances.sum()) * objective.count / REPLICATES
    return max(3 * design_size(q) * objective.first_count, 5 * q**2 * variance / error**2)


def regressed(
    objective: Objective, local: Quadratic, precision: float, coarser: Sequence[Batch]
) -> tuple[Quadratic, bool, list[Batch]]:
    """The peak near `local`, whether it was reached, and the points. Those on `coarser` steps help."""
    radius, batches, adapted = _RADIUS, list[Batch](), local
    for _ in range(_MOST_ROUNDS):
        centre, frame = local.u, _frame(local, radius)
        u = centre + _in_roundings((z := design(len(centre), objective.generator)) @ frame, local)
        values = objective.simulated(u, are_near=False)
        if not (is_defined := values.isfinite().all(1)).all():
            if radius <= _LEAST_RADIUS:
                raise Undefined(bool(is_defined[0]))
            radius /= 2
            continue
        batches.append(Batch.of(u, z, values, objective.count))
        objective.spread = objective.spread.median()[None]
        if (spread := float(objective.spread) / SOUND) > 1 and (
            count := needed(objective, 2 * spread, len(u))
        ):
            add_paths(objective, count)
            if spread > 2:
                batches.pop()
                continue

        near, near_coarser = (_within(some, centre, frame * _POOLED) for some in (batches, coarser))
        function, doubt, amplitude = response(near, near_coarser, centre, frame)
        objective.keep(local := _peak_within(function, replace(local, u=centre), frame))
        inverse, kept = frame.inverse(), sum(one.paths * len(one.u) for one in near) / len(u)
        changes = (_frame(local, radius) @ inverse).norm(dim=1).log()
        # A jackknife of few replicates can look small by chance, and sees nothing of the higher terms.
        own, whole = (
            noise(objective, one, precision) for one in (local, differences(doubt, local, frame * _NARROW, 2))
        )
        is_central = ((local.u - centre) @ inverse).norm() < _CENTRAL and local.distance < 8 * PRECISION
        if not is_central or changes.abs().max() > _RESCALED:
            objective.move(local.u)
            if local.distance_to(adapted.u) > READAPT:
                adapted = local
                objective.adapt()
        elif amplitude > _BENT and radius > _LEAST_RADIUS:
            radius /= 1.5
        elif not (count := needed(objective, max(own, whole), len(u), kept)):
            return local, True, batches
        elif whole < 2 * own or len(near) >= _DESIGNS:  # Or else the higher terms call for more points.
            add_paths(objective, max(count, objective.count // 2))
    return local, False, batches


def _frame(local: Quadratic, radius: float) -> Tensor:
    """It spans at most one in u, however little curvature there is."""
    return local.frame(radius, _RADIUS**2)


def _in_roundings(steps: Tensor, local: Quadratic) -> Tensor:
    """A parameter far from zero moves in whole roundings. The rest of a step would pass for higher terms."""
    unit = local.resolution / ROUNDINGS
    return torch.where(unit > _COARSE * steps.abs().amax(0), unit * (steps / unit).round(), steps)


def _within(batches: Sequence[Batch], centre: Tensor, frame: Tensor) -> list[Batch]:
    rows = [((one.u - centre) @ frame.inverse()).norm(dim=1) < 1 for one in batches]
    return [one.select(own) for one, own in zip(batches, rows) if own.sum() > 2]


def _peak_within(function: Function, near: Quadratic, frame: Tensor) -> Quadratic:
    """The highest point of `function` that a step from `near.u` may go to."""
    inverse, narrow = frame.inverse(), frame * _NARROW
    slope = float((frame @ differences(function, near, narrow, 0).gradient[0]).norm())

    def fenced(u: Tensor) -> Tensor:
        beyond = (((u - near.u) @ inverse).norm(dim=1, keepdim=True) - _FURTHEST).clamp_min(0)
        return function(u)[:, :1] - (1e3 + 100 * slope) * beyond**3

    top = ascend(fenced, differences(fenced, near, narrow, 2), PRECISION, _MOST_STEPS)
    return differences(function, top, narrow, 2)
