"""Landing where the noise may vanish before the end.

Paths are sorted by their last step that is not faint, and each kind is landed at that step: a root counts
only if every later step is faint. At each step a particle finds such a root, with weight c, and takes it with
probability c / (c + Ψ), where Ψ stands for what it could still gain by going on.
"""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor

from .._base.linalg import by_row
from .._base.random import quick_normal, uniform
from .._sde.chain import Move
from .._sde.transitions import Transition
from .._smc.protocols import Draw, Particles, StepLaw
from .._smc.weights import normalised
from .audit import Audit, EarlySteps, strength
from .landing import LANDED, Landing, NoiseLine, prior_across
from .window import SECANT_STEP, Shape, Window

_PLAN, _COMMITTED = "early_noise", "has_landed_early"

_LEAST_LANDED, _LEAST_STEPS = 0.3, 6  # That share of the particles, spread over at least that many steps.
_SEARCHING, _LEAST_CHANCE = 0.1, 0.02  # The share of the particles that look for a root, and of any one.
_PROBES = (7.0, -7.0, 4.5, -4.5, 3.0, -3.0, 1.5, -1.5)  # In sds, the furthest first.
_PATIENCE = 4  # Ψ is overstated this much. Too high a one costs once, but too low a one at every step near y.


class EarlyLanding(Landing):
    is_sparse = True

    def __init__(self, window: Window, shape: Shape, data: Tensor, audit: Audit, early: EarlySteps) -> None:
        super().__init__(window, shape, data, audit)
        self.steps, self.floor = range(window.first - early.steps, window.last + 1), early.floor

    def draw(
        self, k: int, particles: Particles, transition: Move, law: StepLaw, generator: torch.Generator | None
    ) -> Draw:
        window, num, memory = replace(self.window, first=k), len(particles.x), particles.memory
        plan = self.data.new_zeros(num, window.size) if k == self.steps[0] else memory[_PLAN]
        committed = plan[:, 0] != 0 if k == self.steps[0] else memory[_COMMITTED]

        zero = self.data.new_zeros(num, window.d)
        slopes = self._own_slopes(transition, zero, SECANT_STEP)
        frame = torch.nn.functional.pad(self.aim.framed(slopes), (0, window.size - window.d))
        free, log_free = prior_across(frame, quick_normal((num, window.size), frame, generator))
        y = by_row(self.aim.y, free).masked_fill(committed[:, None], math.nan)  # They need no other root.
        line = NoiseLine(window.ahead, transition, free, log_free, frame, y)
        noise, log_weight, landed = self._land_some(window, line, particles, generator)
        log_weight = log_weight - log_free

        going_on = law.sample(generator)
        if k < window.last:
            spread = self.shape.unit * math.sqrt(2 * math.pi * (window.last - k))
            odds = log_weight.detach() + spread.log().sum() - math.log(_PATIENCE)
            odds = torch.maximum(odds, self._least_odds(particles, log_weight))
            lands = uniform(odds.shape, odds, generator) < odds.sigmoid()
            log_chance = torch.nn.functional.logsigmoid(torch.where(lands, odds, -odds))
            log_weight = torch.where(lands, log_weight, going_on.log_ratio) - log_chance
        else:
            lands = ~committed
            with torch.no_grad():
                miss = window.ahead.ends(transition, zero) - by_row(self.aim.y, zero)
                self.audit.weigh_faint(window.last, slopes, miss, particles, committed, log_weight)
        plan = torch.where(lands[:, None], noise, plan)
        changed = going_on.memory | {
            _PLAN: plan[:, window.d :],
            _COMMITTED: committed | lands,
            LANDED: (landed | ~lands) & memory.get(LANDED, True),
        }
        noise = torch.where(changed[_COMMITTED][:, None], plan[:, : window.d], going_on.noise)
        return Draw(noise, torch.where(committed, 0, log_weight), changed)

    def _land_some(
        self, window: Window, line: NoiseLine, particles: Particles, generator: torch.Generator | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """As `_land`. Few of the roots would be taken, so Russian roulette decides who looks for one."""
        if window.first in (self.steps[0], window.last):
            return self._land(window, line, None, generator)
        log_scores = (self._nearness(window, line) + particles.log_weights.detach()).view(
            particles.groups, -1
        )
        chances = (
            (normalised(log_scores) * (_SEARCHING * log_scores.shape[1])).clamp(_LEAST_CHANCE, 1).flatten()
        )
        searches = (uniform(chances.shape, chances, generator) < chances) & line.y[:, 0].isfinite()
        noise, log_weight, landed = line.free.clone(), torch.full_like(chances, -math.inf), searches.clone()
        if len(rows := searches.nonzero()[:, 0]):
            noise[rows], log_weight[rows], landed[rows] = self._land(
                window, line.select(rows), None, generator
            )
        return noise, log_weight - chances.log(), landed

    @torch.no_grad()
    def _nearness(self, window: Window, line: NoiseLine) -> Tensor:
        """About the log density of the least noise after which the next step is faint."""
        nearness, zero = torch.full_like(line.y[:, 0], -math.inf), torch.zeros_like(line.free[:, : window.d])
        for sds in _PROBES:
            x = line.transition.next(line.noise(torch.full_like(line.y, sds))[:, : window.d])
            following = window.chain.transition(window.first + 1, x, line.transition.groups)
            is_faint = ~self._is_strong(following, zero) & line.y[:, 0].isfinite()
            nearness = nearness.masked_fill(is_faint, -(max(abs(sds) - 1.5, 0) ** 2) / 2)
        return nearness

    def _least_odds(self, particles: Particles, log_weight: Tensor) -> Tensor:
        """For a rare y, Ψ is far too high. So a few land at each step anyway, by their weight."""
        gains = (particles.log_weights + log_weight).detach().view(particles.groups, -1)
        share = _LEAST_LANDED / max(len(self.steps), _LEAST_STEPS)
        return (normalised(gains) * (share * gains.shape[1])).clamp_max(1).log().flatten()

    def _own_slopes(self, transition: Move, noise: Tensor, step: float) -> Tensor:
        """How one step would move the values, if it were the window's last."""
        with torch.no_grad():
            if self.window.is_direct and isinstance(transition, Transition):
                slopes = self.aim.ahead.direct_slopes(transition).expand(len(noise), -1, -1)
            else:
                slopes = self.aim.ahead.slopes(transition, noise, step)
        return slopes.masked_fill(~slopes.isfinite(), 0)

    def _miss(self, window: Window, line: NoiseLine, a: Tensor) -> Tensor:
        """NaN where this step is faint, or a later one is not. The first that is tried takes the rest."""
        transition, steps = line.transition, line.noise(a).unflatten(1, (-1, window.d))
        rows, miss = torch.arange(len(a), device=a.device), torch.full_like(a, math.nan)
        x, groups = transition.next(steps[:, 0]), by_row(window.chain.context.blocks(transition.groups, a), a)
        valid = line.y[:, 0].isfinite().expand(len(a))
        if window.first != self.steps[0]:
            valid = valid & self._is_strong(transition, steps[:, 0])
        for k in range(window.first + 1, window.last + 1):
            if not valid.all():
                rows, x = rows[valid], x[valid]
            if not len(rows):
                return miss
            transition, noise = window.chain.transition(k, x, groups[rows]), steps[rows, k - window.first]
            x, valid = transition.next(noise), ~self._is_strong(transition, noise)
        rows, x = rows[valid], x[valid]
        return (
            miss.index_copy(0, rows, self.aim.ahead.value(x, groups[rows]) - by_row(line.y, a)[rows])
            if len(rows)
            else miss
        )

    def _is_strong(self, transition: Move, noise: Tensor) -> Tensor:
        if isinstance(transition, Transition) and not transition.sigma.values().any():
            return torch.zeros_like(noise[:, 0], dtype=torch.bool)
        return strength(self._own_slopes(transition, noise, self.shape.delta), self.floor) >= 1
