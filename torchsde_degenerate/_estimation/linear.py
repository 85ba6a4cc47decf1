"""Kalman's filter, which needs no paths, where the graph shows that the model is linear and Gaussian."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .._base.limits import MOST_PATHS
from .._base.linalg import for_rows, identity_like, symmetric
from .._compile.scan import Kernel, Scan
from .._compile.state import State
from .._conditions.gaussian import Gaussian, Noisy
from .._sde.chain import START
from .._sde.transitions import Step
from .surface import Coupling, Surface, subject_moments
from .unknowns import Unknowns


def is_linear(unknowns: Unknowns) -> bool:
    """In the state and the random effects together, at every θ. All data must have Gaussian noise."""
    model, effects = unknowns.model, unknowns.problem.effects
    varied = [one.tensor for one in effects]
    if any(math.isfinite(one.low) or math.isfinite(one.high) for one in effects):
        return False
    if any(one is unknowns.problem.noise_std for one in varied):
        return False
    with model.running():
        drift, noise = model.dynamics.degrees([0, *model.dynamics.code.inputs(varied)])
        if (
            drift > 1
            or noise > 0
            or model.dynamics.code.can_fail
            or len(model.evidence.alike(model.data)) > 1
        ):
            return False
        terms = model.evidence.given(model.data).terms
        if len(terms) != 1 or type(terms[0]) is not Gaussian or not model.chain.start.is_gaussian(varied):
            return False
        for steps, _ in model.chain.kinds():  # The trial paths may not have come to an intervention.
            model.chain.at(int(steps[0]), model.evidence.observed.pool.states[:1].double())
        calls = terms[0].potential.reading.observe, *(step.change for _, step in model.chain.kinds())
        return all(one.is_affine(varied) for one in calls if one is not None)


class Linear(Surface):
    """Its likelihood has no Monte Carlo error."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.is_exact = True

    def simulate(self, thetas: Tensor, count: int, replicates: int, seed: int, coupling: Coupling) -> Tensor:
        """Only the total matters, so the subjects get equal shares of it."""
        subjects = len(self.model.data)
        return (self.approximate(thetas) / subjects)[:, None, None].expand(-1, replicates, subjects)

    def effects(self, thetas: Tensor, count: int, seed: int) -> dict[str, Tensor]:
        with self.running():
            state, size = self._filtered(thetas), self.model.dynamics.size
            values, axes = torch.linalg.eigh(state["covariance"][:, size:, size:])
            # These points have the mean and the covariance of z, and the effects are linear in it.
            moves = (axes * (values.shape[1] * values.clamp_min(0)).sqrt()[:, None]).mT
            z = state["mean"][:, None, size:] + torch.cat([moves, -moves], 1)
            found = self._at(self._whole, thetas).chain.context.effect_tables().values(z.flatten(0, 1), None)
        shares = torch.ones_like(z[..., 0]).unflatten(0, (len(thetas), -1)) / (len(thetas) * z.shape[1])
        effects = self.unknowns.problem.effects
        return {one.name: subject_moments(shares, own).to(own) for one, own in zip(effects, found)}

    def _approximate(self, thetas: Tensor, is_cold: bool) -> Tensor:
        def work(thetas: Tensor) -> Tensor:
            totals = self._filtered(thetas)["total"].view(len(thetas), -1).sum(1).cpu()
            return totals.masked_fill(~totals.isfinite(), -math.inf)

        size = max(1, 16 * MOST_PATHS // (self.model.data.numel() + self.model.dynamics.n**2))
        with self.running():
            return torch.cat([self._defined(work, some, ()) for some in thetas.split(size)])

    def _filtered(self, thetas: Tensor) -> State:
        """After the last datum, for groups that are ordered by θ and then by subject."""
        model = self._at(self._whole, thetas)
        term, *others = model.evidence.given(model.data).terms
        if others or type(term) is not Gaussian:
            raise ValueError("A noise_std has become zero.")
        mean, covariance = model.chain.start.moments(len(model.data))
        state = State(len(mean), mean.device, mean=mean, covariance=covariance, total=0 * mean[:, 0])
        stages = [Kernel(_predicted, steps, {"step": step}) for steps, step in model.chain.kinds()]
        return Scan([*stages, term.kernel(_updated)], state, range(START, term.nodes[-1]), is_hot=True).run()


def _around(mean: Tensor, covariance: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and a point along each axis, as rows of states, and their distances `(N, 1, n)`.

    A line has one slope at any distance, and a long one loses the fewest digits.
    """
    widths = mean.abs() + covariance.diagonal(0, 1, 2).clamp_min(0).sqrt()
    widths = torch.where(widths > 0, widths, 1)
    points = mean[:, None] + torch.cat([0 * widths[:, None], torch.diag_embed(widths)], 1)
    return points.flatten(0, 1), widths[:, None]


def _line(values: Tensor, widths: Tensor) -> tuple[Tensor, Tensor]:
    """From the `values` at those points: the one at the mean, and the slopes."""
    values = values.unflatten(0, (len(widths), -1))
    return values[:, 0], (values[:, 1:] - values[:, :1]).mT / widths


def _predicted(step: Step, mean: Tensor, covariance: Tensor) -> dict[str, Tensor]:
    points, widths = _around(mean, covariance)
    (b, sigma), h = step.at(points, None), for_rows(step.h, mean).to(mean)
    (b, slopes), F = _line(b, widths), sigma.matrix().to(mean)[:: mean.shape[1] + 1]
    A = identity_like(covariance) + h[..., None] * slopes
    return {"mean": mean + h * b, "covariance": symmetric(A @ covariance @ A.mT + h[..., None] * F @ F.mT)}


def _updated(potential: Noisy, mean: Tensor, covariance: Tensor, total: Tensor) -> dict[str, Tensor]:
    """One column at a time, in units of its noise. Joseph's form keeps the digits that sharp data need."""
    points, widths = _around(mean, covariance)
    g, slopes = _line(potential.value(points), widths)
    y, mask, gain, level = (
        for_rows(one, g) for one in (potential.y, potential.mask, potential.gain, potential.level)
    )
    misses, slopes = (
        torch.where(mask, y - g, 0) * gain,
        torch.where(mask[..., None], slopes, 0) * gain[..., None],
    )
    shift = torch.zeros_like(mean[..., None])
    for miss, H in zip(misses[..., None].split(1, 1), slopes.split(1, 1)):
        miss, variance = miss - H @ shift, H @ covariance @ H.mT + 1
        K = covariance @ H.mT / variance
        kept, shift = identity_like(covariance) - K @ H, shift + K * miss
        covariance = kept @ covariance @ kept.mT + K @ K.mT
        total = total - (miss.square() / variance + variance.log())[:, 0, 0] / 2
    return {"mean": mean + shift[..., 0], "covariance": covariance, "total": total + level.sum(1)}
