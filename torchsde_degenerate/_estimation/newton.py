"""Climbing a function that is cheap to have at many points at once, and may be noisy.

A function maps points `(G, q)` to values `(G, V)`. The first column is the estimate. Any others leave out one
replicate each, so that whatever is computed from it has a jackknife error.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from .._smc.weights import jackknife

Function = Callable[[Tensor], Tensor]

FLAT = 0.01  # The least curvature that counts. Its sd spans a factor of e¹⁰.
WIDTH = 0.25  # Of a difference, in sds. Much wider ones would see that the peak is no parabola.
LEVEL = 0.02  # A change of the log likelihood that is none.
ROUNDINGS = 32  # Of a parameter, that its `resolution` spans.
FEW = 5  # Up to this many unknowns, the cross terms of a Hessian cost no more than a gradient does.
_LEAST_CURVATURE = 6.0  # Differences are sized as if there were this much more, so they stay short in u.
_FIRST = 0.01  # The span of a difference before any curvature is known.
_TOO_WIDE = 5  # Times the wanted width, from which differences are taken again.
_MOST_FRAMES = 12
_SHARES = (0.1, 0.4, 1.0, 2.5)  # Of a doubtful step, that are tried together.
_MOST_REJECTIONS = 3


class Undefined(Exception):
    """The function is not finite around a point."""

    def __init__(self, is_defined_there: bool) -> None:
        self.is_defined_there = is_defined_there


def principal_axes(information: Tensor, floor: float) -> tuple[Tensor, Tensor]:
    """Curvatures, and their directions as rows. Coordinates are scaled, or the stiffest would hide all."""
    units = (information.diagonal().abs() + floor).rsqrt()
    values, axes = torch.linalg.eigh(information * units * units[:, None])
    return values, axes.T * units


@dataclass(frozen=True)
class Quadratic:
    """A function around `u`. The next three fields have its columns as their first axis."""

    u: Tensor
    value: Tensor
    gradient: Tensor
    information: Tensor
    resolution: Tensor  # The shortest difference in each of u that rounding leaves intact.

    @classmethod
    def guess(cls, u: Tensor, resolution: Tensor) -> Quadratic:
        """One that knows nothing, from which to take the first differences."""
        information = torch.full_like(u, (WIDTH / _FIRST) ** 2).diag()
        return cls(u, u.new_full((1,), -math.inf), torch.zeros_like(u)[None], information[None], resolution)

    def __sub__(self, other: Quadratic) -> Quadratic:
        """Of two around the same point."""
        names = "value", "gradient", "information"
        return replace(self, **{name: getattr(self, name) - getattr(other, name) for name in names})

    def at(self, u: Tensor) -> Tensor:
        gaps = u - self.u
        return self.value + gaps @ self.gradient.T - ((gaps @ self.information) * gaps).sum(2).T / 2

    @cached_property
    def precision(self) -> Tensor:
        """The information, with the sign of any negative curvature turned, and at least `FLAT`."""
        values, axes = principal_axes(self.information[0], FLAT)
        inverse = axes.inverse()
        return (inverse * (values.abs() + 1e-12)) @ inverse.T + torch.full_like(self.u, FLAT).diag()

    @cached_property
    def covariance(self) -> Tensor:
        return torch.cholesky_inverse(torch.linalg.cholesky(self.precision))

    @cached_property
    def step(self) -> Tensor:
        """Newton's, damped as by Levenberg to a length of at most one."""
        dampings = torch.cat([self.u.new_zeros(1), FLAT * 2 ** torch.arange(100, device="cpu").double()])
        matrices = self.precision + torch.diag_embed(dampings[:, None] * torch.ones_like(self.u))
        steps = torch.cholesky_solve(self.gradient[:1, :, None], torch.linalg.cholesky(matrices))[..., 0]
        step = steps[int((steps.norm(dim=1) > 1).sum().clamp_max(len(steps) - 1))]
        return step / step.norm().clamp_min(1)

    @property
    def distance(self) -> float:
        """To the peak, in sds."""
        return float(self.gradient[0] @ self.covariance @ self.gradient[0]) ** 0.5

    @property
    def is_weak(self) -> Tensor:
        """For each coordinate, whether its sd is over one even with the others known."""
        return self.information[0].diagonal() < 1

    @property
    def top(self) -> float:
        return float(self.value[0]) + self.distance**2 / 2

    def distance_to(self, u: Tensor) -> Tensor:
        return (((u - self.u) @ self.precision) * (u - self.u)).sum(-1).sqrt()

    @property
    def peak_error(self) -> float:
        """The largest Monte Carlo error of a coordinate of the peak, in its sds."""
        return float((jackknife(self.gradient @ self.covariance) / self.covariance.diagonal().sqrt()).max())

    @property
    def is_within_noise(self) -> bool:
        """Whether the way to the peak is lost in the Monte Carlo error."""
        return self.distance <= 2 * float(
            jackknife(self.gradient @ torch.linalg.cholesky(self.covariance)).norm()
        )

    @property
    def sd_error(self) -> float:
        """The largest relative error of an sd."""
        changes = ((self.covariance @ self.information) * self.covariance).sum(2)
        return float((jackknife(changes) / self.covariance.diagonal()).max()) / 2

    def curvatures(self, axes: Tensor) -> Tensor:
        """Along each row of `axes`, for each of the jackknife's columns."""
        return (axes @ self.information * axes).sum(2)

    def frame(self, width: float, least_curvature: float = _LEAST_CURVATURE) -> Tensor:
        """Steps along the principal axes, as rows. Far from the peak they widen, to rise above rounding."""
        axes = principal_axes(self.information[0], least_curvature)[1]
        bends = self.curvatures(axes)
        # Noise must not pass for curvature: the steps would shorten, and the noise grow.
        bends = torch.maximum(bends[0].abs() - 2 * jackknife(bends), bends[0].abs() / 16)
        least = least_curvature * axes.square().sum(1)
        spans = torch.minimum(
            max(width, 0.02 * self.distance) * (bends + least).rsqrt(), width * least.rsqrt()
        )
        frame = axes * torch.maximum(spans, 1 / (axes / self.resolution).norm(dim=1))[:, None]
        # A parameter far from zero moves in whole roundings, so half of each step is a number of those.
        counts = frame / (unit := 2 * self.resolution / ROUNDINGS)
        return unit * (counts * (len(frame) / counts.abs().amax(0)).clamp_min(1)).round()


def differences(
    function: Function, near: Quadratic, frame: Tensor, sides: int, is_wide: bool = False
) -> Quadratic:
    """At `near.u`, along the rows of `frame`. Cross terms are taken on 0, 1 or 2 `sides`.

    A wide difference serves the curvature, but the peak's skew would bias its slope, which then gets its own.
    """
    u, q = near.u, len(near.u)
    i, j = torch.triu_indices(q, q, 1, device="cpu")
    along = torch.cat([frame, frame / 2]) if is_wide else frame
    across = [sign * (frame[i] + frame[j]) for sign in (1, -1)[:sides]]
    values = function(u + torch.cat([torch.zeros_like(u)[None], along, -along, *across])).T
    if not values.isfinite().all():
        raise Undefined(bool(values[:, 0].isfinite().all()))
    up, down, *corners = (values[:, 1:] - values[:, :1]).split([len(along)] * 2 + [len(i)] * sides, 1)
    information = torch.diag_embed(-(up + down)[:, :q])
    for corner, side in zip(corners, (up, down)):
        information[:, i, j] += (side[:, i] + side[:, j] - corner) / sides
    information[:, j, i] = information[:, i, j]
    slopes, inverse = (up - down)[:, -q:] / (1 if is_wide else 2), frame.inverse()
    return Quadratic(u, values[:, 0], slopes @ inverse.T, inverse @ information @ inverse.T, near.resolution)


def quadratic(
    function: Function, u: Tensor, earlier: Quadratic, width: float = WIDTH, sides: int = 2
) -> Quadratic:
    """In the frame of an `earlier` one, and again in its own if that proves far too wide."""
    local, frame, refusals = replace(earlier, u=u), earlier.frame(width), 0
    for _ in range(_MOST_FRAMES):
        try:
            local = differences(function, local, frame, sides, width > 2 * WIDTH)
            excess = (frame @ (own := local.frame(width)).inverse()).norm(dim=1).max()
        except (Undefined, torch.linalg.LinAlgError) as error:  # Unstable steps give vast curvatures.
            is_defined_there = getattr(error, "is_defined_there", True)
            if (refusals := refusals + 1) > _MOST_REJECTIONS or not is_defined_there:
                raise Undefined(is_defined_there) from error
            frame = frame / 8
            continue
        if excess < _TOO_WIDE:
            break
        frame = own
    return local


def ascend(
    function: Function,
    local: Quadratic,
    tolerance: float,
    rounds: int,
    move: Callable[[Tensor], Callable[[], None]] | None = None,
    width: float = WIDTH,
    is_done: Callable[[Quadratic], bool] = lambda local: False,
) -> Quadratic:
    """Newton's method, until the peak is within `tolerance` sds.

    With more than `FEW` unknowns the Hessian is updated as by BFGS, and measured again after a poor step.

    Args:
        move: Makes `function` ready for around a point, and returns what undoes that.
        is_done: Sees each step, and may end the climb.
    """
    rejections, is_doubtful = 0, local.distance > 1
    for _ in range(rounds):
        if is_done(local) or local.distance <= tolerance or rejections >= _MOST_REJECTIONS:
            break
        step = local.step * _SHARES[0] ** rejections
        if rejections or is_doubtful and len(local.value) == 1:  # With paths, trying costs as much as erring.
            steps = step.new_tensor(_SHARES)[:, None] * step
            step = steps[function(local.u + steps)[:, 0].argmax()]
        undo = move(local.u + step) if move else lambda: None
        sides = int(len(step) <= FEW or rejections > 0)
        if len(local.value) > 1:  # Near its peak, a noisy function's curvature is the result.
            sides = 1 + (local.distance < 3)
        try:
            new = quadratic(function, local.u + step, local, width, sides)
        except Undefined:
            new = None
        gain = -math.inf if new is None else float(new.value[0] - local.value[0])
        if new is None or gain < -LEVEL - 3 * math.hypot(jackknife(new.value), jackknife(local.value)):
            undo()
            rejections += 1
            continue
        new = new if sides else _updated(local, new)
        # Slow progress means a function that is no parabola, like one that levels off towards a boundary.
        is_doubtful = new.distance > 0.4 * local.distance or new.distance > 3
        local, rejections = new, rejections + 1 if gain < 1e-3 * min(1, local.distance) ** 2 else 0
    return local


def _updated(old: Quadratic, new: Quadratic) -> Quadratic:
    """`new` has curvatures along the old axes alone. BFGS adds what the change of the gradient shows."""
    step, change = new.u - old.u, old.gradient[0] - new.gradient[0]
    if step @ change <= 0:
        return new
    pull = new.precision @ step
    update = change.outer(change) / (step @ change) - pull.outer(pull) / (step @ pull)
    return replace(new, information=(new.precision + update)[None])
