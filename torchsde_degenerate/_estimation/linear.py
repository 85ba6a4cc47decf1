"""The likelihood of a linear Gaussian model, which needs no paths."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .._base.limits import MOST_PATHS
from .kalman import FinalLaw, filtered, is_gaussian
from .surface import Coupling, Surface, subject_moments
from .unknowns import Unknowns


def is_linear(unknowns: Unknowns) -> bool:
    """In the state and the random effects together."""
    effects, noise = unknowns.problem.effects, unknowns.problem.noise_std
    is_bent = any(math.isfinite(one.low) or math.isfinite(one.high) or one.tensor is noise for one in effects)
    return not is_bent and is_gaussian(unknowns.model, [one.tensor for one in effects])


class KalmanSurface(Surface):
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
            values, axes = torch.linalg.eigh(state.covariance[:, size:, size:])
            # These points have the mean and the covariance of z, and the effects are linear in it.
            moves = (axes * (values.shape[1] * values.clamp_min(0)).sqrt()[:, None]).mT
            z = state.mean[:, None, size:] + torch.cat([moves, -moves], 1)
            found = self._at(self._whole, thetas).chain.context.effect_tables().values(z.flatten(0, 1), None)
        shares = torch.ones_like(z[..., 0]).unflatten(0, (len(thetas), -1)) / (len(thetas) * z.shape[1])
        effects = self.unknowns.problem.effects
        return {one.name: subject_moments(shares, own).to(own) for one, own in zip(effects, found)}

    def _approximate(self, thetas: Tensor, is_cold: bool) -> Tensor:
        def work(thetas: Tensor) -> Tensor:
            totals = self._filtered(thetas).total.view(len(thetas), -1).sum(1).cpu()
            return totals.masked_fill(~totals.isfinite(), -math.inf)

        size = max(1, 16 * MOST_PATHS // (self.model.data.numel() + self.model.dynamics.n**2))
        with self.running():
            return torch.cat([self._defined(work, some, ()) for some in thetas.split(size)])

    def _filtered(self, thetas: Tensor) -> FinalLaw:
        """For groups that are ordered by θ and then by subject."""
        model = self._at(self._whole, thetas)
        mean, covariance = model.chain.start.moments(len(model.data))
        return filtered(model, mean, covariance, mean[:, :0])
