"""A mixture over whole stretches of a path, which bounds the weights where the control was never trained.

A few particles follow the SDE itself. A few more follow the control with the slowest waves of their noise
amplified, or with one kick in a late step, and so try other routes. Delayed ones follow the SDE up to a
random step, perhaps ending in a leap, and so try other times. Every particle is weighted against the mixture
of them all. Where a landing may end a path at any step, the mixture is kept up step by step instead.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

from .._base.linalg import row_sums
from .._base.random import quick_normal, uniform
from .._compile.scan import Kernel, Random, Stages
from .._smc.laws import GaussianLaw
from .._smc.protocols import EXPLORATORY, Draw, Memory

# Entries of each particle's memory, which start afresh with each stretch.
COMPONENT = "component"  # The part of the mixture that it follows.
_FREE_ODDS = "free_odds"  # The log odds, given its noise so far, that it follows the SDE.

CONTROLLED, FREE = 0, 1  # Components. Those above are amplified, then the kicked and the delayed.
_AMPLITUDES = (1.0, 2.0, 4.0, 8.0)  # The sds of the pushes, one for each amplified component.
_WAVES = 4
_KICKED = FREE + 1 + len(_AMPLITUDES)
_DELAYED = _KICKED + 1
_KICK_SD, _KICKED_STEPS = 4.0, 6
# The most of a stretch's log ratio that enters a weight before it ends. A free path that is flung far has a
# vast one. The mixture takes that back, but rounding would leave a weight that swamps all others.
_MOST_LENT = 1e3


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


class Stretch(NamedTuple):
    """Consecutive `steps` with no resampling among them."""

    steps: range
    shares: Shares


class Defence(NamedTuple):
    """What a particle remembers of its stretch. Parts that no stretch has are `None`.

    Attributes:
        when: Its kick's step from the end, or its delay's from the start.
        log_ratio: Of the SDE's density to the control's, so far.
        pushes, on_waves: What is added to its noise along each slow wave, and its noise so far along each.
        kicks: The log of the sum, over the steps so far, of a kick's density over no kick's.
        delays: The log of the sum, over the steps so far, of the density of a delay that ends there.
        way, leaps: Which leap it takes, and the log density so far of each that ends now or in a coming step.
    """

    when: Tensor
    log_ratio: Tensor
    pushes: Tensor | None
    on_waves: Tensor | None
    kicks: Tensor | None
    delays: Tensor | None
    way: Tensor | None
    leaps: Tensor | None

    def log_mixture(self, shares: Tensor, length: Tensor) -> Tensor:
        """The log of the mixture's density over the control's, after a stretch of that `length`."""
        free, amplified, kicked, delayed = shares.unbind(1)
        terms = [(1 - row_sums(shares)).log().expand_as(self.log_ratio), free.log() + self.log_ratio]
        if self.on_waves is not None:
            power = self.on_waves.square().sum((1, 2))
            size = self.on_waves.shape[1] * length.clamp_max(_WAVES)
            level = (amplified / len(_AMPLITUDES)).log()
            terms += [
                level + 0.5 * (power * a**2 / (1 + a**2) - size * math.log1p(a**2)) for a in _AMPLITUDES
            ]
        if self.kicks is not None:
            terms.append((kicked / length.clamp_max(_KICKED_STEPS)).log() + self.kicks)
        if self.delays is not None:
            terms.append((delayed / length).log() + self.delays)
        return torch.stack(terms, 1).logsumexp(1)


def defended(
    stretches: Sequence[Stretch], hs: Tensor, d: int, leaps: Tensor | None, inflation: Tensor | None
) -> Stages:
    """They draw from the mixture around the "law", on steps of lengths `hs`.

    Until a stretch ends, the ratio is that to the control alone. Its last step makes up the rest. `leaps`
    `(ways, steps, d)` are pushes on the noise, back from the end of a delay.
    """
    kinds: dict[tuple[bool, ...], list[Stretch]] = {}
    for one in stretches:  # Most have few components, and need not pay for those of the rest.
        kinds.setdefault(tuple(map(bool, one.shares)), []).append(one)
    return [
        replace(kernel, names={} if own[-1] is stretches[-1] else {"defence": f"defence {kind}"})
        for kind, own in kinds.items()
        for kernel in _kernels(own, hs, d, leaps, inflation)
    ]


def _kernels(
    stretches: Sequence[Stretch], hs: Tensor, d: int, leaps: Tensor | None, inflation: Tensor | None
) -> list[Kernel]:
    firsts, lengths = np.array([(one.steps[0], len(one.steps)) for one in stretches]).T
    done = np.arange(lengths.sum()) - (lengths.cumsum() - lengths).repeat(lengths)
    steps, rows = firsts.repeat(lengths) + done, range(len(firsts))
    shares = hs.new_tensor([one.shares for one in stretches])
    has, waves = Shares(*shares.any(0).tolist()), None
    if has.amplified:
        waves = hs.new_zeros(len(hs), 1, _WAVES)
        for own, _ in stretches:
            waves[own.start : own.stop, 0, : len(own)] = slow_waves(hs[own.start : own.stop])
        waves = waves[steps]
    whole = {"shares": shares[:, None], "length": hs.new_tensor(lengths)[:, None]}
    leaps = None if leaps is None or not has.delayed else leaps[None, None]
    begin = {"has": has, "leaps": leaps, "levels": Random("uniform", (3,))}
    begin |= {"pushes": Random("normal", (d, _WAVES)) if has.amplified else None}
    left = lengths.repeat(lengths) - 1 - done
    each: dict[str, Any] = {"done": hs.new_tensor(done)[:, None], "left": hs.new_tensor(left)[:, None]}
    each |= {"wave": waves, "leaps": leaps, "inflation": inflation, "xi": Random("normal", (d,))}
    # The density of a kick is half of a step's cost, so the early steps of long stretches go without.
    is_early = (left >= _KICKED_STEPS) & bool(has.kicked and lengths.mean() > 2 * _KICKED_STEPS)
    early, late = is_early.nonzero()[0], (~is_early).nonzero()[0]
    return [
        Kernel(_assigned, firsts, whole | begin, rows),
        *([Kernel(_drawn, steps[early], each | {"left": None}, early)] if len(early) else []),
        Kernel(_drawn, steps[late], each, late),
        Kernel(_closed, firsts + lengths - 1, whole, rows),
    ]


def _assigned(
    shares: Tensor, length: Tensor, has: Shares, leaps: Tensor | None, levels: Tensor, pushes: Tensor | None
) -> dict[str, Any]:
    free, amplified, kicked, _ = shares.split(1, 1)
    sizes = [
        1 - shares.sum(1, keepdim=True),
        free,
        *[amplified / len(_AMPLITUDES)] * len(_AMPLITUDES),
        kicked,
    ]
    component = (levels[:, :1] > torch.cat(sizes, 1).cumsum(1)).sum(1).to(levels)
    zero = torch.zeros_like(levels[:, 0])
    when = (levels[:, 1] * torch.where(component == _KICKED, length.clamp_max(_KICKED_STEPS), length)).floor()
    if pushes is not None:
        pushes = pushes * levels.new_tensor([0, 0, *_AMPLITUDES, 0, 0])[component.long(), None, None]
    defence = Defence(
        when,
        zero,
        pushes,
        None if pushes is None else torch.zeros_like(pushes),
        zero - math.inf if has.kicked else None,
        zero - math.inf if has.delayed else None,
        None if leaps is None else (levels[:, 2] * leaps.shape[1]).long(),
        None if leaps is None else zero.new_zeros(len(zero), *leaps.shape[1:3]),
    )
    return {COMPONENT: component, EXPLORATORY: component > FREE, "defence": defence}


def _drawn(
    done: Tensor,
    left: Tensor | None,
    wave: Tensor | None,
    leaps: Tensor | None,
    inflation: Tensor | None,
    xi: Tensor,
    law: GaussianLaw,
    component: Tensor,
    defence: Defence,
) -> dict[str, Any]:
    when, so_far, pushes, on_waves, kicks, delays, way, leapt = defence
    law, is_free = deflated(law, inflation), component == FREE
    if pushes is not None and wave is not None:
        xi = xi + pushes @ wave[0]
    if kicks is not None and left is not None:
        xi = torch.where(((component == _KICKED) & (when == left))[:, None], _KICK_SD * xi, xi)
    if delays is not None:
        waits = torch.where(component == _DELAYED, when - done, -1)
        is_free = is_free | (waits >= 0)
        if leaps is not None:
            push = leaps[0][way, waits.clamp(0, leaps.shape[2] - 1).long()]
            xi = xi + push * ((waits >= 0) & (waits < leaps.shape[2]))[:, None]
    xi = torch.where(is_free[:, None], law.whiten(xi - law.mean), xi)
    noise, log_ratio, _ = law.at(xi)
    earlier, so_far = so_far, so_far + log_ratio
    lent = so_far.clamp_max(_MOST_LENT) - earlier.clamp_max(_MOST_LENT)
    log_ratio = torch.where(torch.maximum(earlier, so_far) > _MOST_LENT, lent, log_ratio)
    ending = so_far
    if leaps is not None and leapt is not None:
        own = torch.einsum("nd,cld->ncl", noise, leaps[0]) - 0.5 * leaps.square().sum(3)
        leapt = own + pad(leapt[..., 1:], (0, 1))
        ending = so_far + leapt[..., 0].logsumexp(1) - math.log(leaps.shape[1])
    if delays is not None:
        delays = delays.logaddexp(ending)
    if on_waves is not None and wave is not None:
        on_waves = torch.addcmul(on_waves, xi[..., None], wave)
    if kicks is not None and left is not None:
        density = 0.5 * (1 - _KICK_SD**-2) * row_sums(xi.square()) - xi.shape[1] * math.log(_KICK_SD)
        kicks = torch.where(left < _KICKED_STEPS, kicks.logaddexp(density), kicks)
    defence = Defence(when, so_far, pushes, on_waves, kicks, delays, way, leapt)
    return {
        "noise": noise if inflation is None else inflation * noise,
        "log_ratio": log_ratio,
        "defence": defence,
    }


def _closed(shares: Tensor, length: Tensor, defence: Defence, log_ratio: Tensor) -> dict[str, Tensor]:
    so_far, mixture = defence.log_ratio, defence.log_mixture(shares, length)
    return {"log_ratio": log_ratio - torch.where(so_far > _MOST_LENT, mixture - so_far + _MOST_LENT, mixture)}


def deflated(law: GaussianLaw, inflation: Tensor | None) -> GaussianLaw:
    """The same control, for a chain whose noise is multiplied by `inflation`."""
    return law if inflation is None else GaussianLaw(law.mean / inflation, law.scales)


@dataclass
class OpenEndedLaw:
    """Mixes in that `share` of free paths, at a step at which a landing may take over.

    Each step has the mixture's law given the past, so every ratio is final. `memory` is `None` at the first.
    """

    controlled: GaussianLaw
    share: float
    memory: Memory | None

    def sample(self, generator: torch.Generator | None) -> Draw:
        law = self.controlled
        odds = torch.full_like(law.mean[:, 0], math.log(self.share / (1 - self.share)))
        odds = odds if self.memory is None else self.memory[_FREE_ODDS]
        xi = quick_normal(law.mean.shape, law.mean, generator)
        is_free = uniform(odds.shape, odds, generator) < odds.sigmoid()
        noise, log_ratio, _ = law.at(torch.where(is_free[:, None], law.whiten(xi - law.mean), xi))
        log_mixture = logsigmoid(-odds).logaddexp(logsigmoid(odds) + log_ratio)
        return Draw(noise, log_ratio - log_mixture, {_FREE_ODDS: (odds + log_ratio).detach()})

    def across(self, frame: Tensor, xi: Tensor) -> tuple[Tensor, Tensor]:
        raise NotImplementedError("No landing must take place at such a step.")
