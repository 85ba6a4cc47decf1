"""One step of the SDE around a Gaussian belief, by sigma points: as a linear step, and as a prediction."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.calculus import zeroed
from .._base.linalg import cholesky_pair, for_rows
from .._compile.kernels import compiled
from .._sde.transitions import Step
from .sigma_points import Belief, SigmaPoints


class LinearSteps(NamedTuple):
    """The linear chain, in deviations from the reference path."""

    A: Tensor
    b: Tensor
    C: Tensor
    F: Tensor
    noise: Tensor  # The part of C that is the SDE's noise. The rest is what the line misses.
    F_slopes: Tensor | None  # ∂F/∂x_i, with i first.
    used: Tensor | None  # With those: the standard noise of the reference path.


class Lineariser(NamedTuple):
    """`floor` `(1, n)` and `eps` are as in `SigmaPoints`.

    Attributes:
        averages: Whether σ is taken at every point, and not just at their centre.
        has_slopes: Whether its slopes are wanted too.
        dtype: In which the SDE is given the points.
        lowest: A boundary that the SDE respects. Points are raised to it, as the drift may explode beyond.
    """

    floor: Tensor
    eps: float
    averages: bool
    has_slopes: bool
    dtype: torch.dtype
    lowest: Tensor | None

    def evaluated(self, step: Step, belief: Belief) -> tuple[Tensor, Tensor, Tensor]:
        """The next state's mean `(N, points, n)`, F `(N, points or 1, n, d)`, and where σ varies."""
        points = compiled(_points, len(belief.mean), belief=belief, floor=self.floor, eps=self.eps)
        inside = points
        if self.lowest is not None:  # An intervention or a random start may have put the belief beyond it.
            inside = points.maximum(self.lowest.where(belief.mean >= self.lowest, -torch.inf)[:, None])
        (b, sigma), (count, each) = step.at(inside.flatten(0, 1).to(self.dtype), None), points.shape[:2]
        values, h = sigma.values().flatten(1), for_rows(step.h, points)[..., None]
        varies = points.new_zeros(1, dtype=torch.bool)
        if len(values) > 1:
            values = values.unflatten(0, (count, each))
            varies = (values != values[:, :1]).flatten(1).any(1)
            sigma = (
                sigma if self.averages else sigma.select(torch.arange(0, count * each, each, device=b.device))
            )
        F = sigma.matrix().to(points)
        F = F[None] if len(F) == 1 else F.unflatten(0, (count, -1))
        return points + h * b.to(points).view_as(points), F * h.sqrt()[..., None], varies


def linearised(
    own: Lineariser, step: Step, belief: Belief, following: Tensor
) -> tuple[LinearSteps, Tensor, Tensor]:
    """Towards the reference path's `following` mean. Then where σ varies, and where the SDE is defined."""
    means, F, varies = own.evaluated(step, belief)
    is_defined = (means[:, 0].sum(1) + F[:, 0].sum((1, 2))).isfinite()
    return (
        compiled(_line, len(means), own=own, belief=belief, following=following, means=means, F=F),
        varies,
        is_defined,
    )


def predicted(own: Lineariser, step: Step, mean: Tensor, covariance: Tensor) -> dict[str, Any]:
    """The next belief before the step's noise, and that noise's covariance as "added"."""
    means, F, _ = own.evaluated(step, Belief(mean, covariance))
    mean, slopes, bends = SigmaPoints.spread(means)
    return {"mean": mean, "covariance": slopes @ slopes.mT + bends @ bends.mT, "added": _noise(zeroed(F))}


def _points(belief: Belief, floor: Tensor, eps: float) -> Tensor:
    return SigmaPoints(belief, floor, eps).points


def _noise(F: Tensor) -> Tensor:
    every = F.transpose(1, 2).flatten(2)
    return every @ every.mT / F.shape[1]


def _line(own: Lineariser, belief: Belief, following: Tensor, means: Tensor, F: Tensor) -> LinearSteps:
    points, F = SigmaPoints(belief, own.floor, own.eps), zeroed(F)
    (mean, A, residual), noise = points.line(means), _noise(F)
    steps = LinearSteps(A, (mean - following)[..., None], noise + residual, F[:, 0], noise, None, None)
    if not own.has_slopes or F.shape[1] == 1:
        return steps
    slopes = points.in_state(points.spread(F.flatten(2))[1]).mT.unflatten(2, F.shape[2:])
    inverse = cholesky_pair(steps.C + torch.diag_embed((1e-3 * own.floor).square()))[1]
    return steps._replace(F_slopes=slopes, used=zeroed(steps.F.mT @ (inverse.mT @ (inverse @ -steps.b))))
