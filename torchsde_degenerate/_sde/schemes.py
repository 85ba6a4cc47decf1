"""How a step is taken. No other code knows: the rest sees a `Transition`.

A scheme cuts each panel of the grid into stages, and each stage is one step of the chain. A stage follows the
drift for some time, and adds noise for some time. The two may differ, as long as each adds up to the panel.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from .._base.calculus import zeroed
from .dynamics import Dynamics
from .noise import Sigma

_MOST_SKEW_VALUES = 1024  # Slopes of σ for one path. A larger σ does without, at first order.
_AREA_FREQUENCY = 5.0  # At which a cosine of the noise is uncorrelated with every polynomial of low degree.


class Scheme(Protocol):
    """Attributes:
    name: By which it is saved.
    drift_shares, noise_shares: The share of a panel that has passed after each stage. Both end in 1.
    """

    name: str
    drift_shares: Sequence[float]
    noise_shares: Sequence[float]

    def coefficients(
        self, dynamics: Dynamics, times: Sequence[Tensor], duration: Tensor, x: Tensor
    ) -> tuple[Tensor, Sigma]:
        """The mean velocity over a stage from `x` `(N, n)`, and the σ by which its noise enters.

        `times` are the stage's start, then just after that, its middle, and just before its end. The code
        must not branch on values, since it is traced.
        """

    def skews(self, dynamics: Dynamics) -> bool:
        """Whether `skew` is to be added."""

    def skew(
        self, dynamics: Dynamics, times: Sequence[Tensor], root: Tensor, mean: Tensor, noise: Tensor
    ) -> Tensor:
        """The part of the next state that is not affine in the `noise`, whose variance is `root`²."""


@dataclass  # So that a copy is equal.
class Euler:
    """Euler and Maruyama's step, of weak order one."""

    name = "euler"
    drift_shares: Sequence[float] = (1.0,)
    noise_shares: Sequence[float] = (1.0,)

    def coefficients(
        self, dynamics: Dynamics, times: Sequence[Tensor], duration: Tensor, x: Tensor
    ) -> tuple[Tensor, Sigma]:
        return dynamics(times[0], x)

    def skews(self, dynamics: Dynamics) -> bool:
        return False

    def skew(
        self, dynamics: Dynamics, times: Sequence[Tensor], root: Tensor, mean: Tensor, noise: Tensor
    ) -> Tensor:
        return torch.zeros_like(mean)


@dataclass
class Splitting:
    """The drift's own flow, with noise added at the two nodes of Radau's quadrature. Its weak order is two.

    The covariance of a linear SDE is of third order, also for a coordinate with no noise of its own. Each
    stage has the SDE's own channels and σ, and the last adds noise at the panel's end, where data are.
    """

    name = "splitting"
    drift_shares: Sequence[float] = (1 / 3, 1.0)
    noise_shares: Sequence[float] = (3 / 4, 1.0)

    def coefficients(
        self, dynamics: Dynamics, times: Sequence[Tensor], duration: Tensor, x: Tensor
    ) -> tuple[Tensor, Sigma]:
        """The classical Runge–Kutta method, or Euler's where one of its stages leaves the drift's domain."""
        _, begin, middle, end = times
        own = x.to(dynamics.like.dtype)  # The drift has no more digits than that anyway.
        length = duration.to(own.dtype)
        first, half = dynamics.drift(begin, own), length / 2
        second = dynamics.drift(middle, torch.addcmul(own, first, half))
        third = dynamics.drift(middle, torch.addcmul(own, second, half))
        fourth = dynamics.drift(end, torch.addcmul(own, third, length))
        velocity = torch.lerp(second + third, first + fourth, 1 / 3) / 2
        velocity = torch.where(velocity.isnan(), first, velocity).to(x.dtype)
        return velocity, dynamics.diffusion(end, torch.addcmul(x, velocity, duration))

    def skews(self, dynamics: Dynamics) -> bool:
        size = dynamics.n * dynamics.d * (1 if dynamics.diagonal else dynamics.d)
        return size <= _MOST_SKEW_VALUES and dynamics.noise_may_vary

    def skew(
        self, dynamics: Dynamics, times: Sequence[Tensor], root: Tensor, mean: Tensor, noise: Tensor
    ) -> Tensor:
        """Platen's second-order terms for dX = σ dB, from σ at one sd along each channel."""
        units = torch.eye(dynamics.d, dtype=mean.dtype, device=mean.device)[:, None]
        sigma = dynamics.diffusion(times[-1], mean)
        moves = torch.stack([sigma.apply(unit.expand_as(noise)) for unit in units]) * root
        beside = dynamics.diffusion(times[-1], torch.cat([mean + moves, mean - moves]).flatten(0, 1))
        # Row j holds the iterated integrals of channel j with each other. Cosines stand in for Lévy's areas.
        integrals = (own := noise.T[..., None]) * noise - units
        if dynamics.d > 1:
            is_later = units.cumsum(2) > units
            areas = torch.where(is_later, math.sqrt(2) * (_AREA_FREQUENCY * (own + noise)).cos(), 0)
            integrals = integrals + areas - areas.transpose(0, 2)
        changes = beside.apply(torch.cat([noise + integrals, noise - integrals]).flatten(0, 1))
        total = changes.unflatten(0, (-1, len(mean))).sum(0) - 2 * dynamics.d * sigma.apply(noise)
        return zeroed(total * (root / 4))


def euler_step(x: Tensor, b: Tensor, sigma: Sigma, h: float, dB: Tensor, out: Tensor | None = None) -> Tensor:
    """With its increment given, and in place. Algorithm 1 and the scheduler keep to this step."""
    return sigma.add_to(torch.add(x, b, alpha=h, out=out), dB)


def euler_paths(dynamics: Dynamics, x: Tensor, dB: Tensor) -> Tensor:
    """The states `(K + 1, N, n)` that the increments `dB` `(K, N, d)` drive from `x`. Needs `no_grad`."""
    xs = x.new_empty(len(dB) + 1, *x.shape)
    xs[0] = x
    for k, increment in enumerate(dB):
        euler_step(xs[k], *dynamics.at(k, xs[k]), dynamics.hs[k], increment, xs[k + 1])
    return xs


EULER: Scheme = Euler()
SPLITTING: Scheme = Splitting()
SCHEMES = {scheme.name: scheme for scheme in (EULER, SPLITTING)}
