"""A mixture over whole stretches of a path, which bounds the weights where the control was never trained.

A few particles follow the SDE itself. A few more follow the control with the slowest waves of their noise
amplified, or with one kick in a late step, and so try other routes. Delayed ones follow the SDE up to a
random step, perhaps ending in a leap, and so try other times. Every particle is weighted against the mixture
of them all. Where a landing may end a path at any step, the mixture is kept up step by step instead.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from .._base.random import quick_normal, uniform
from .._smc.laws import GaussianLaw
from .._smc.protocols import EXPLORATORY, Draw, Memory, StepLaw

# Entries of each particle's memory, which start afresh with each stretch.
COMPONENT = "component"  # The part of the mixture that it follows.
PUSHES = "pushes"  # What is added to its noise along each slow wave.
LOG_RATIO = "log_ratio"  # Of the SDE's density to the control's, so far.
_ON_WAVES = "on_waves"  # Its standard noise so far, projected on each slow wave.
_KICKS = "kicks"  # The log of the sum, over the steps so far, of a kick's density over no kick's.
_DELAYS = "delays"  # The log of the sum, over the steps so far, of exp(LOG_RATIO).
_WAY = "way"  # Which of the leaps it takes, if it is delayed.
_LEAPS = "leaps"  # The log density so far, over the SDE's, of each leap that ends now or in a coming step.
_FREE_ODDS = "free_odds"  # The log odds, given its noise so far, that it follows the SDE.

# Components. Those above FREE are amplified, kicked, then delayed.
CONTROLLED, FREE = 0, 1
_AMPLITUDES = (1.0, 2.0, 4.0, 8.0)  # The sds of the pushes, one for each amplified component.
_WAVES = 4
_KICKED = FREE + 1 + len(_AMPLITUDES)  # And those after it: kicked in the last step, the one before, ...
_KICK_SD, _KICKED_STEPS = 4.0, 6


class Shares(NamedTuple):
    """Of the particles: those that follow the SDE itself, and amplified, kicked and delayed ones."""

    free: float = 0.0
    amplified: float = 0.0
    kicked: float = 0.0
    delayed: float = 0.0


def slow_waves(hs: Tensor) -> Tensor:
    """Orthonormal columns `(steps, waves)`, in standard noise on steps of lengths `hs`."""
    share = (hs.cumsum(0) - hs / 2) / hs.sum()
    orders = torch.arange(min(_WAVES, len(hs)), device=hs.device)
    return torch.linalg.qr((math.pi * share[:, None] * orders).cos() * hs.sqrt()[:, None]).Q


def amplified_noise(hs: Tensor, num: int, d: int, generator: torch.Generator) -> Tensor:
    """Standard noise `(steps, N, d)` with its slow waves amplified, for far-flung trial paths."""
    waves = slow_waves(hs)
    amplitudes = hs.new_tensor(_AMPLITUDES).repeat(num)[:num, None]
    pushes = quick_normal((waves.shape[1], num, d), hs, generator) * amplitudes
    return quick_normal((len(hs), num, d), hs, generator) + torch.tensordot(waves, pushes, 1)


@dataclass(frozen=True)
class Stretch:
    """Consecutive `steps` with no resampling among them."""

    steps: range
    shares: Shares
    waves: Tensor | None
    is_open_ended: bool = False  # Whether a landing may take over at any of them.
    leaps: Tensor | None = None  # `(ways, steps, d)`: pushes on the noise, back from the end of a delay.

    def law(self, controlled: GaussianLaw, k: int, memory: Memory) -> StepLaw:
        return (OpenEndedLaw if self.is_open_ended else DefensiveLaw)(controlled, self, k, memory)

    @property
    def kicks(self) -> int:
        return min(_KICKED_STEPS, len(self.steps))

    def each(self, like: Tensor) -> Tensor:
        """The share of each component."""
        counts = 1, len(_AMPLITUDES), self.kicks, len(self.steps) if self.shares.delayed else 0
        parts = (share / count for share, count in zip(self.shares, counts) for _ in range(count))
        return like.new_tensor([1 - sum(self.shares), *parts])

    def log_mixture(self, state: Memory) -> Tensor:
        """The log of the mixture's density over the control's, given the memory after the last step."""
        log_ratio = state[LOG_RATIO]
        densities = {CONTROLLED: torch.zeros_like(log_ratio), FREE: log_ratio}
        if self.waves is not None:
            power, size = state[_ON_WAVES].square().sum((1, 2)), state[_ON_WAVES][0].numel()
            for component, a in enumerate(_AMPLITUDES, FREE + 1):
                densities[component] = 0.5 * (power * a**2 / (1 + a**2) - size * math.log1p(a**2))
        if self.shares.kicked:
            densities[_KICKED] = state[_KICKS]
        if self.shares.delayed:
            densities[_KICKED + self.kicks] = state[_DELAYS]
        log_shares = self.each(log_ratio).log()[list(densities)]
        return (torch.stack([*densities.values()], 1) + log_shares).logsumexp(1)


@dataclass
class DefensiveLaw:
    """Until its stretch ends, the ratio is that to the control alone. The last step makes up the rest."""

    controlled: GaussianLaw
    stretch: Stretch
    k: int
    memory: Memory

    def sample(self, generator: torch.Generator | None) -> Draw:
        law, stretch = self.controlled, self.stretch
        state = self._assign(generator) if self.k == stretch.steps[0] else dict(self.memory)
        xi = quick_normal(law.mean.shape, law.mean, generator)
        wave = None if stretch.waves is None else stretch.waves[self.k - stretch.steps[0]]
        if wave is not None:
            xi = xi + state[PUSHES] @ wave
        left = stretch.steps[-1] - self.k
        may_kick = stretch.shares.kicked and left < stretch.kicks
        if may_kick:
            xi = torch.where((state[COMPONENT] == _KICKED + left)[:, None], _KICK_SD * xi, xi)
        is_free = state[COMPONENT] == FREE
        if stretch.shares.delayed:
            waits = state[COMPONENT] - (_KICKED + stretch.kicks + self.k - stretch.steps[0])
            is_free |= waits >= 0
            if (leaps := stretch.leaps) is not None:
                push = leaps[state[_WAY], waits.clamp(0, leaps.shape[1] - 1)]
                xi = xi + push * ((waits >= 0) & (waits < leaps.shape[1]))[:, None]
        xi = torch.where(is_free[:, None], law.whiten(xi - law.mean), xi)
        noise, log_ratio, _ = law.at(xi)
        state[LOG_RATIO] = state[LOG_RATIO] + log_ratio
        if stretch.shares.delayed:
            so_far = state[LOG_RATIO]
            if leaps is not None:
                own = torch.einsum("nd,cld->ncl", noise, leaps) - 0.5 * leaps.square().sum(2)
                state[_LEAPS] = own + pad(state[_LEAPS][..., 1:], (0, 1))
                so_far = so_far + state[_LEAPS][..., 0].logsumexp(1) - math.log(len(leaps))
            state[_DELAYS] = state[_DELAYS].logaddexp(so_far) if self.k > stretch.steps[0] else so_far
        if wave is not None:
            state[_ON_WAVES] = torch.addcmul(state[_ON_WAVES], xi[..., None], wave)
        if may_kick:
            density = 0.5 * (1 - _KICK_SD**-2) * xi.square().sum(1) - xi.shape[1] * math.log(_KICK_SD)
            state[_KICKS] = density if left + 1 == stretch.kicks else state[_KICKS].logaddexp(density)
        if not left:
            log_ratio = log_ratio - stretch.log_mixture(state)
        return Draw(noise, log_ratio, state)

    def sample_across(self, frame: Tensor, generator: torch.Generator | None) -> tuple[Tensor, Tensor]:
        raise NotImplementedError("A stretch holds no step of a landing that must take place.")

    def _assign(self, generator: torch.Generator | None) -> Memory:
        mean, stretch = self.controlled.mean.detach(), self.stretch
        bounds = stretch.each(mean).cumsum(0)
        component = torch.searchsorted(bounds, uniform((len(mean),), mean, generator) * bounds[-1])
        state = {COMPONENT: component, EXPLORATORY: component > FREE, LOG_RATIO: torch.zeros_like(mean[:, 0])}
        if stretch.waves is not None:
            amplitudes = mean.new_tensor([0, 0, *_AMPLITUDES, 0])[component.clamp_max(_KICKED), None, None]
            pushes = amplitudes * quick_normal((*mean.shape, stretch.waves.shape[1]), mean, generator)
            state |= {PUSHES: pushes, _ON_WAVES: torch.zeros_like(pushes)}
        if stretch.leaps is not None:
            state[_WAY] = (uniform((len(mean),), mean, generator) * len(stretch.leaps)).long()
            state[_LEAPS] = mean.new_zeros(len(mean), *stretch.leaps.shape[:2])
        return state


class OpenEndedLaw(DefensiveLaw):
    """Mixes in free paths only. Each step has the mixture's law given the past, so every ratio is final."""

    def sample(self, generator: torch.Generator | None) -> Draw:
        law, share = self.controlled, self.stretch.shares.free
        if self.k == self.stretch.steps[0]:
            odds = torch.full_like(law.mean[:, 0], math.log(share / (1 - share)))
        else:
            odds = self.memory[_FREE_ODDS]
        xi = quick_normal(law.mean.shape, law.mean, generator)
        is_free = uniform(odds.shape, odds, generator) < odds.sigmoid()
        noise, log_ratio, _ = law.at(torch.where(is_free[:, None], law.whiten(xi - law.mean), xi))
        log_mixture = logsigmoid(-odds).logaddexp(logsigmoid(odds) + log_ratio)
        return Draw(noise, log_ratio - log_mixture, {_FREE_ODDS: (odds + log_ratio).detach()})
