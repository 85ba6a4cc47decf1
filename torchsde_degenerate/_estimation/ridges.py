"""Curvature along a ridge that bends, as where the data determine only the product of two parameters.

Straight differences leave such a ridge, and overstate its curvature. The profile likelihood stays on it.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from .effort import PRECISION
from .newton import WIDTH, Function, Quadratic, Undefined, ascend, quadratic
from .objective import Objective
from .refinement import Optimum, surrogate
from .switches import moving

_BENT = 1.25  # The fall at one sd over that of a parabola, from which a ridge bends.
_KINKED = 0.02  # The share of a switch in an axis, from which its kinks could pass for a bend.
_FURTHEST = 3.0  # In u, at which that fall is taken if one sd is further.
_OVERSTATED = 2.0  # The growth of a variance on the profile, from which a response surface is not believed.
_LOST = 1.0  # In log likelihood: a fall in one step that shows the ridge to be lost.
_PROFILED = 0.01  # In sds: how near a profile comes to the best of the other coordinates.
_MOST_STEPS = 12


class TooCurved(Exception):
    """No quadratic describes the peak."""


def on_ridges(objective: Objective, optimum: Optimum) -> Optimum:
    """With the slope and the curvature of the profile, along each axis from which a ridge bends away.

    The corrected Gaussian model finds the ridge, and paths measure it.
    """
    local = optimum.local
    if not objective.is_smooth or len(local.u) == 1 or optimum.is_straight:
        return optimum
    with_profiles = partial(_with_profiles, moving(objective, local.u))
    if optimum.correction is None:
        with suppress(Undefined):
            _check_surface(objective.approximate, local, with_profiles)
        return optimum._replace(is_straight=True)
    model = surrogate(objective, optimum.correction)
    for _ in range(_MOST_STEPS):
        earlier, local = local, with_profiles(model, objective.simulated, local)
        if local is optimum.local:
            return optimum._replace(is_straight=True)
        if local is earlier or local.value[0] < earlier.value[0] - _LOST:
            break
        if _growth(local, earlier) < _BENT and (local.distance < 2 * PRECISION or local.is_within_noise):
            objective.keep(local)
            return optimum._replace(local=local)
    raise TooCurved


def _check_surface(model: Function, surface: Quadratic, with_profiles: Callable[..., Quadratic]) -> None:
    """A model that is far off cannot measure a ridge, but shows one on which straight differences fail."""
    if _growth(with_profiles(model, model, surface), surface) > _OVERSTATED:
        # Its peak may just be wider than the likelihood's.
        own = ascend(model, quadratic(model, surface.u, surface), 2 * PRECISION, _MOST_STEPS)
        if _growth(with_profiles(model, model, own), own) > _OVERSTATED:
            raise TooCurved


def _growth(local: Quadratic, earlier: Quadratic) -> float:
    return float((local.covariance.diagonal() / earlier.covariance.diagonal()).max())


def _with_profiles(switches: list[int], model: Function, heights: Function, local: Quadratic) -> Quadratic:
    frame = local.frame(WIDTH, least_curvature=1.0)
    shares = frame.square() * local.precision.diagonal()
    is_kinked = shares[:, switches].sum(1) > _KINKED * shares.sum(1)
    for i in _bent_axes(model, local, frame):
        if not is_kinked[i]:
            local, frame = _with_profile(model, heights, local, frame, i)
    return local


def _bent_axes(model: Function, local: Quadratic, frame: Tensor) -> list[int]:
    curvatures = (frame @ local.precision * frame).sum(1)
    spans = torch.minimum(curvatures.rsqrt(), _FURTHEST / frame.norm(dim=1))
    moves = torch.cat([frame, frame * spans[:, None]])
    values = model(torch.cat([local.u[None], local.u + moves, local.u - moves]))[:, 0]
    near, far = (values[0] - values[1:]).view(2, 2, -1).sum(0)
    # The curvature may be from differences that were wide enough to hold the bend already.
    least = near.clamp(curvatures / 4, curvatures)
    return (far > _BENT * least * spans**2).nonzero()[:, 0].tolist()


def _with_profile(
    model: Function, heights: Function, local: Quadratic, frame: Tensor, i: int
) -> tuple[Quadratic, Tensor]:
    """One Newton step further, with the profile along row `i` of `frame`. That row becomes its chord."""
    is_other = torch.arange(len(frame), device="cpu") != i
    others = frame[is_other] / WIDTH
    middle = profiled(model, local.u + local.step, others)
    ends = [profiled(model, middle + sign * frame[i], others) for sign in (1, -1)]
    value, up, down = values = heights(torch.stack([middle, *ends]))
    if not values.isfinite().all():
        return local, frame
    # The other slopes are now zero, but keep their Monte Carlo errors.
    information, slopes = frame @ local.information @ frame.T, (local.gradient - local.gradient[0]) @ frame.T
    information[:, i, i], slopes[:, i] = 2 * value - up - down, (up - down) / 2
    frame = torch.where(is_other[:, None], frame, (ends[0] - ends[1]) / 2)
    inverse = frame.inverse()
    found = Quadratic(middle, value, slopes @ inverse.T, inverse @ information @ inverse.T, local.resolution)
    return found, frame


def profiled(function: Function, u: Tensor, axes: Tensor) -> Tensor:
    """The best point that differs from `u` along `axes`, each of which is about one sd long."""

    def restricted(v: Tensor, unit: float = 1) -> Tensor:
        return function(u + unit * v @ axes)

    with suppress(Undefined, torch.linalg.LinAlgError):
        if len(v := u.new_zeros(len(axes))):
            guess = replace(Quadratic.guess(v, v + 1e-3), information=(v + 1).diag()[None])
            first = quadratic(restricted, v, guess)
            unit = max(1, first.distance)  # A step is at most one unit long, and the ridge may be far.
            first = Quadratic(
                v, first.value, unit * first.gradient, unit**2 * first.information, (v + 1e-3) / unit
            )
            return u + unit * ascend(partial(restricted, unit=unit), first, _PROFILED, _MOST_STEPS).u @ axes
    return u
