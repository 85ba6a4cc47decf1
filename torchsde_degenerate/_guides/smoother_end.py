"""The smoother for many values, all observed at the end, where σ may be large, dense and state-dependent.

One distant datum pulls the noise the same way for a long time. With g the twist's gradient, the steered step
is x + h b + F Fᵀ g, so the linear chain must also follow how F Fᵀ g moves with the state.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .._base.calculus import zeroed
from .._base.linalg import identity_like, log_diagonal, matvec, row_sums, shrinkage, symmetric
from .._conditions.evidence import Evidence
from .._sde.transitions import Transition
from .._smc.laws import Scale
from .guide import ByNumber, StepGuide
from .linearising import LinearSteps
from .sigma_points import RADIUS, Belief, SigmaPoints
from .smoother import SeriesGuide, Twists, posterior_scale, sandwiched
from .smoother_fit import Smoother

_OWN_SHARE = 0.9  # Of the twist's covariance in any direction, that a particle's own σ may replace.


@dataclass(frozen=True)
class EndGuide(SeriesGuide):
    """Takes each particle's present noise to last for τ more steps: its J is (J⁻¹ + τ (F Fᵀ − usual))⁻¹."""

    @cached_property
    def _without_noise(self) -> tuple[list[float], Tensor]:
        """By step: τ, and J with the usual noise of those steps taken out."""
        F, J = self.twists.F, self.twists.J[1:]
        left = torch.arange(len(F) - 1, -1, -1, device=F.device)
        most = _OWN_SHARE / torch.linalg.eigvalsh(F.mT @ J @ F).amax((1, 2)).clamp_min(1e-12)
        taus = torch.minimum(left * (1 - left / len(F)), most)  # Far from the end, it is as it usually is.
        return taus.tolist(), symmetric(shrinkage(J, -taus[:, None, None, None] * F @ F.mT) @ J)

    def by_step(self, with_inputs: bool) -> StepGuide:
        if self.is_additive:
            return super().by_step(with_inputs)
        return ByNumber(self.advise, torch.arange(self.steered, device="cpu")[:, None], with_inputs)

    def step_law(self, k: int, transition: Transition) -> tuple[Tensor, Scale]:
        if self.is_additive and self._is_whole(k, transition):
            return super().step_law(k, transition)
        twists, sigma, h, count = self.twists, transition.sigma, transition.h, len(transition.x)
        taus, Js = self._without_noise
        J, eta, mean = (
            part if len(part) == 1 else part.repeat_interleave(count // len(part), 0)
            for part in (Js[k], twists.eta[k + 1], twists.mean[k + 1])
        )
        G = (h * sandwiched(sigma, J)).expand(count, -1, -1)
        pull = h**0.5 * sigma.adjoint(matvec(J, mean - transition.mean))
        root = torch.linalg.cholesky_ex(taus[k] * G + identity_like(G)).L
        solved = torch.cholesky_solve(torch.cat([G, pull[..., None]], 2), root)
        curvature, pull = solved.split(transition.d, 2)
        scale = posterior_scale(symmetric(curvature))
        pull = zeroed(pull[..., 0]) + h**0.5 * sigma.adjoint(eta.expand(count, -1))
        return matvec(scale.matrix, matvec(scale.matrix.mT, pull)), scale

    def last_score(self, transition: Transition) -> Tensor:
        """For one y: the log of the last twist's mean over the last step, with each particle's own σ."""
        mean, J, eta = (table[-1] for table in (self.twists.mean, self.twists.J, self.twists.eta))
        gaps, curvature = transition.mean - mean, transition.h * sandwiched(transition.sigma, J)
        slope = eta - gaps @ J[0]
        root = torch.linalg.cholesky_ex(curvature + identity_like(curvature)).L
        pull = math.sqrt(transition.h) * transition.sigma.adjoint(slope)
        gain = torch.linalg.solve_triangular(root, pull[..., None], upper=False).square().sum((1, 2))
        return (row_sums(gaps * (eta + slope)) + gain) / 2 - log_diagonal(root)


class EndSmoother(Smoother):
    _pulled: tuple[Tensor, Tensor] | None = None
    is_lean = True

    def fit(self, *args: Any, **kwargs: Any) -> EndGuide | None:
        if (guide := super().fit(*args, **kwargs)) is None:
            return None
        return EndGuide(guide.dynamics, guide.nodes, guide.is_additive, guide.twists, guide.factors)

    def _smoothed(self, belief: Belief, steps: LinearSteps, eta: Tensor, J: Tensor) -> tuple[Twists, Belief]:
        if not self.is_additive:
            pulled = self._pulled or _pull(steps, *super()._smoothed(belief, steps, eta, J))
            by_step = [self._of_noise(k, belief, *own) for k, own in enumerate(zip(*pulled))]
            slopes, own_eta, own_J = map(torch.stack, zip(*by_step))
            steps = steps._replace(A=steps.A + slopes)
            eta[:-1] += own_eta
            J[:-1] += own_J
        twists, smoothed = super()._smoothed(belief, steps, eta, J)
        self._pulled = _pull(steps, twists, smoothed)
        return twists, smoothed

    def _of_noise(self, k: int, belief: Belief, g: Tensor, used: Tensor) -> tuple[Tensor, ...]:
        """What σ's dependence on the state adds to the slope of step k, and to the potential at node k."""
        around = SigmaPoints(Belief(*(part[k] for part in belief)), self.floor, self.eps)
        sigma = self.chain.at(k, around.points.flatten(0, 1).to(self.chain.dynamics.like))[1]
        g, used = g.to(self.chain.dynamics.like), used.to(self.chain.dynamics.like)
        Fs = sigma.left(identity_like(used)[None]) if self.chain.dynamics.diagonal else sigma.matrix()
        Fs = Fs.expand(around.points[..., 0].numel(), -1, -1).unflatten(0, around.points.shape[:2])
        root, (above, below) = self.chain.dynamics.hs[k] ** 0.5, Fs[:, 1:].chunk(2, 1)
        F, changes = root * zeroed(Fs[:, 0]), zeroed(above - below).mul_(root / (2 * RADIUS))
        # Each of these is first taken along the columns of the belief's root.
        noise, turns = F.mT @ g, (g.mT[:, None] @ changes)[:, :, 0]
        slope = (changes @ noise[:, None])[..., 0] + turns @ F.mT
        eta = turns @ noise - changes.flatten(2) @ (used @ F).flatten(1)[..., None] - slope @ g
        J = 2 * changes.flatten(2) @ (used[:, None] @ changes).flatten(2).mT - turns @ turns.mT
        in_state, (slope, eta, J) = around.in_state, (part.double().mT for part in (slope, eta, J))
        return in_state(slope), in_state(eta).mT, symmetric(in_state(in_state(J).mT))


def _pull(steps: LinearSteps, twists: Twists, smoothed: Belief) -> tuple[Tensor, Tensor]:
    """By step: g, and the precision that the datum has used up."""
    J, shift = twists.J[1:], (smoothed.mean - twists.mean)[:-1, ..., None]
    M = shrinkage(steps.C, J).mT
    carried = M @ J @ steps.A
    g = M @ (twists.eta[1:, ..., None] - J @ steps.b) - carried @ shift
    return g, symmetric(M @ J - carried @ smoothed.covariance[:-1] @ carried.mT)


def fit_end_guide(evidence: Evidence, y: Tensor) -> EndGuide | None:
    return EndSmoother(evidence.chain, evidence.observed, evidence.given(y).sites(), len(y)).fit()
