"""The transported target: the conditional mean of ΔB/h, with far less variance, from one backward pass.

V_k estimates ∇ log p(y | X_k). With m(x) = x + h b(x), for k = K − 1 down to 0:

    c_k = Γ_k (ΔB_k / h − σᵀ V_{k+1})
    target_k = σᵀ (V_{k+1} + c_k)
    V_k = ∇m(X_k)ᵀ (V_{k+1} + c_k) + ∇ₓ[σ(x) ΔB_k]ᵀ V_{k+1}

c_k has conditional mean zero for any Γ_k that depends only on X_k and y. We take the guide's Kalman gain,
and strengthen it where the drift is unstable, since V would grow exponentially there.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from .._base.calculus import differentiating, spread, zeroed
from .._base.limits import CALL_VALUES
from .._base.linalg import matvec, row_sums
from .._base.random import normal
from .._conditions.evidence import Evidence, Given
from .._conditions.observation import Observation
from .._guides.forecast import ForecastGuide
from .._guides.guide import Guide
from .._sde.chain import Move
from .._sde.dynamics import Dynamics
from .._sde.transitions import Transition

_NEAR = 3  # Steps from the end, where the gain points along what G sees.
_CHEAP_DAMPING = 0.05  # The power that damping may add for each step, against the 1 of plain increments.
_MOST_UNSEEN = 0.05  # The share of a function's change that autograd may miss.


@dataclass
class Transport:
    """Unless `is_damped`, the gain is Kalman's alone."""

    evidence: Evidence
    guide: ForecastGuide | None
    is_damped: bool

    @classmethod
    def fit(
        cls, evidence: Evidence, guide: Guide | None, xs: Tensor, dB: Tensor, y: Tensor
    ) -> tuple[Transport, Tensor]:
        """The better kind for these paths, and its targets for them.

        Damping removes outliers that a small trial may not show, so it is used wherever it costs little.
        """
        dynamics, guide = evidence.chain.dynamics, guide if isinstance(guide, ForecastGuide) else None
        damped, plain = (cls(evidence, guide, is_damped) for is_damped in (True, False))
        calm, free = damped(xs, dB, y), plain(xs, dB, y)
        is_cheap = power(dynamics, calm) < power(dynamics, free) + _CHEAP_DAMPING * dynamics.K
        return (damped, calm) if is_cheap else (plain, free)

    def __call__(self, xs: Tensor, dB: Tensor, y: Tensor) -> Tensor:
        """`(K, N, d)`. A landing holds many copies of its states, so large ones go a few at a time."""
        size = max(1, CALL_VALUES // (4 * xs.shape[2]))
        return torch.cat(list(map(self._targets, xs.split(size, 1), dB.split(size, 1), y.split(size))), 1)

    def _targets(self, xs: Tensor, dB: Tensor, y: Tensor) -> Tensor:
        chain, guide = self.evidence.chain, self.guide
        dynamics = chain.dynamics
        with differentiating():
            xs, dB, y = (tensor.clone() if tensor.is_inference() else tensor for tensor in (xs, dB, y))
            hs = dynamics.ts.diff().to(dB)[:, None, None]
            target, given = dB / hs, self.evidence.given(y.double()[:, None])
            free = next((landing.window.first for landing in given.landings), dynamics.K)
            free = max(free, 0)
            x = xs[free].detach().double().requires_grad_()
            V = zeroed(
                _gradient(self._log_likelihood(given, free, x, dB[free:] / hs[free:].sqrt()).sum(), x)
            ).to(xs)
            for k in range(free, dynamics.K):  # No likelihood is left to transport here.
                with torch.no_grad():
                    target[k] = dynamics.projection(chain.at(k, xs[k])[1])(target[k])
            for k in reversed(range(free)):
                h, x = dynamics.hs[k], xs[k].detach().requires_grad_()
                b, sigma = chain.at(k, x)
                moved = sigma.apply(dB[k])
                with torch.no_grad():
                    steered = V
                    if guide is not None:
                        transition = Transition(x, b, sigma, h)
                        surprise, gain = (target[k] - sigma.adjoint(V)) * h**0.5, guide.gain(k, transition)
                        steered = V + matvec(guide.sensitivity(k, gain).mT, matvec(gain.rows, surprise))
                        if self.is_damped and k < free - _NEAR:
                            steered += self._damping(guide, k, free - _NEAR, transition, surprise)
                    target[k] = sigma.adjoint(steered)
                pulled = [(out, v) for out, v in ((b, h * steered), (moved, V)) if out.requires_grad]
                V = steered
                if pulled:
                    outputs, cotangents = zip(*pulled)
                    change = torch.autograd.grad(outputs, x, cotangents, materialize_grads=True)[0]
                    V = V + zeroed(change)  # √max(x, 0) has no slope where it is flat.
        return target

    def _log_likelihood(self, given: Given, first: int, x: Tensor, noise: Tensor) -> Tensor:
        """Of y given X_first = `x`, along the recorded `noise`, whose landings follow `x`."""
        chain, steps = self.evidence.chain, list(noise.double())
        landings, total = {landing.window.first: landing for landing in given.landings}, x.new_zeros(len(x))
        transition: Move = chain.start  # In case there are no steps.
        for j in range(len(steps)):
            transition = chain.transition(first + j, x)
            if (landing := landings.get(first + j)) is not None:
                rows = slice(j, landing.window.last + 1 - first)
                moved, log_weight = landing.retrace(transition, torch.cat(steps[rows], 1))
                steps[rows], total = moved.split(chain.dynamics.d, 1), total + log_weight
            x = transition.next(steps[j])
        _, log_potential = given.update(chain.dynamics.K - 1, {}, transition, x, None)
        return total if log_potential is None else total + log_potential

    def _damping(self, guide: ForecastGuide, k: int, j: int, at: Transition, surprise: Tensor) -> Tensor:
        """The gain of the late step j, scaled to shrink V twice as fast as the drift stretches it."""
        chain, h, late = self.evidence.chain, at.h, self.evidence.chain.dynamics.hs[j]
        gain = guide.gain(j, Transition(at.x, at.b, at.sigma, late))
        slope = guide.sensitivity(j, gain)
        push, across = gain.rows.sum(1), slope.sum(1)
        nudge = at.sigma.apply((push / push.norm(dim=1, keepdim=True) * (0.3 * h**0.5)).expand(len(at.x), -1))
        rate = row_sums((chain.at(k, at.x + nudge)[0] - at.b) * across) / row_sums(nudge * across)
        strength = (2 * h * rate).clamp(0, 0.5) / gain.rows.square().sum(2).amax(1) * (late / h) ** 0.5
        return matvec(slope.mT, matvec(gain.rows, surprise) * zeroed(strength)[:, None])


def power(dynamics: Dynamics, target: Tensor) -> float:
    """The mean of Σ_k h_k |target_k|². Between targets with one mean, it differs as their variances do."""
    total = float(dynamics.ts.diff().to(target) @ target.square().flatten(1).sum(1)) / target.shape[1]
    return math.inf if math.isnan(total) else total


def is_differentiable(observation: Observation, xs: Tensor, dB: Tensor) -> bool:
    """Whether autograd sees all of how the steps and G depend on the state, judged against secants.

    `sign`, `round` and `detach` give a slope of zero without complaint, and numpy gives an error.
    """
    dynamics = observation.dynamics
    if observation.is_label.any() or any(len(atoms) for atoms in observation.atoms):
        return False
    generator, scale = torch.Generator().manual_seed(0), spread(xs[:, :64].flatten(0, 1))
    steps = range(dynamics.K - 1, -1, -max(1, dynamics.K // 32))
    try:
        moves = sum(_disagreement(_change(dynamics, k, dB[k]), xs[k], scale, generator) for k in steps)
        ends = _disagreement(observation.value, xs[-1], scale, generator)
    except (RuntimeError, TypeError):
        return False
    return all(bool((missed <= _MOST_UNSEEN * total).all()) for missed, total in (moves, ends))  # type: ignore[misc]


def _change(dynamics: Dynamics, k: int, dB: Tensor) -> Callable[[Tensor], Tensor]:
    def change(x: Tensor) -> Tensor:
        b, sigma = dynamics.at(k, x)
        return torch.cat([b, sigma.apply(dB.clone())], 1)

    return change


def _disagreement(
    fn: Callable[[Tensor], Tensor], x: Tensor, scale: Tensor, generator: torch.Generator
) -> Tensor:
    """Along random directions: the size of secant minus tangent, and of the secant."""
    with differentiating():
        x = x.clone().requires_grad_()
        delta = 0.003 * scale * normal(x.shape, x, generator)
        value = fn(x)
        with torch.no_grad():
            secant = (fn(x + delta) - fn(x - delta)) / 2
            unit = value.abs().mean(0) + 300 * secant.abs().mean(0)
            mix = torch.where(unit > 0, normal(value.shape, x, generator) / unit, 0)
        tangent = zeroed((_gradient((value * mix).sum(), x) * delta).sum(1))
    secant = zeroed((secant * mix).sum(1))
    rounding = 100 * torch.finfo(x.dtype).eps * len(x)
    return torch.stack([(secant - tangent).abs().sum(), secant.abs().sum() + rounding])


def _gradient(value: Tensor, x: Tensor) -> Tensor:
    if not value.requires_grad:
        return torch.zeros_like(x)
    return torch.autograd.grad(value, x, materialize_grads=True)[0]
