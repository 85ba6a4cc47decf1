"""A control as the sampling step sees it, for given y."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._conditions.audit import EarlySteps
from .._conditions.route import REACHED_AT
from .._sde.chain import START, Move, Transition
from .._smc.faults import is_ordinary
from .._smc.laws import GaussianLaw
from .._smc.protocols import EXPLORATORY, Condition, Draw, Particles, StepLaw
from .candidates import CandidateLaw
from .control import Control, ControlledLaw
from .defensive import Shares, Stretch, slow_waves
from .starts import Source, StartLaw


@dataclass
class InflatedLaw:
    """Samples the chain with its noise times `inflation`, under the same control. Only for searching."""

    law: StepLaw
    inflation: float
    controlled: ControlledLaw

    def sample(self, generator: torch.Generator | None) -> Draw:
        noise, log_ratio, memory = self.law.sample(generator)
        return Draw(
            self.inflation * noise, log_ratio, memory | {EXPLORATORY: torch.ones_like(noise[:, 0]).bool()}
        )

    def sample_across(self, frame: Tensor, generator: torch.Generator | None) -> tuple[Tensor, Tensor]:
        return self.law.sample_across(frame, generator)


@dataclass
class ControlledProposal:
    """The step's `Proposal`: the control's law, mixed with defensive paths.

    Attributes:
        y: `(B, k)`, as the control takes it.
        stretches: The defensive stretch that each step belongs to, if any.
        twist_floor: The share of the resampled particles that is chosen without regard to the twist.
        rests: Nothing is left to steer for once a path has met `reach`.
        last_potential: By which the last step is chosen among candidates.
        twist: In place of the guide's.
    """

    control: Control
    y: Tensor
    source: Source
    stretches: dict[int, Stretch]
    twist_floor: float = 0.0
    rests: bool = False
    inflation: float = 1.0
    last_potential: Callable[[Tensor], Tensor] | None = None
    twist: Callable[[int, Particles], Tensor | None] | None = None

    def law(self, k: int, particles: Particles, transition: Move) -> StepLaw:
        if not isinstance(transition, Transition):
            return StartLaw(self.source, len(particles.x))
        controlled = self._controlled(k, particles, transition)
        if self.control.network is not None and controlled.mean.sum().isnan():
            self._check(controlled.mean, particles, transition)
        controlled.transition = transition
        deflated = (
            controlled
            if self.inflation == 1
            else GaussianLaw(controlled.mean / self.inflation, controlled.scales)
        )
        law = self.stretches[k].law(deflated, k, particles.memory) if k in self.stretches else deflated
        if self.last_potential is not None and k + 1 == self.control.chain.dynamics.K:
            return CandidateLaw(law, controlled, transition, self.last_potential)
        return law if self.inflation == 1 else InflatedLaw(law, self.inflation, controlled)

    def log_twist(self, k: int, particles: Particles, transition: Move | None = None) -> Tensor | None:
        if self.twist is not None:
            return self.twist(k, particles)
        guide = self.control.guide
        if k == START or guide is None or (twist := guide.log_twist(k, particles.x.detach())) is None:
            return None
        if not self.twist_floor:
            return twist
        twist, weights = (part.view(particles.groups, -1) for part in (twist, particles.log_weights.detach()))
        usual = (weights + twist).logsumexp(1, keepdim=True) - weights.logsumexp(1, keepdim=True)
        return (twist + math.log1p(-self.twist_floor)).logaddexp(usual + math.log(self.twist_floor)).flatten()

    def _controlled(self, k: int, particles: Particles, transition: Transition) -> ControlledLaw:
        num, y = len(particles.x), self.y
        y = y if len(y) == 1 else y.repeat_interleave(num // len(y), 0)
        if REACHED_AT not in particles.memory:
            return self.control.law(k, transition, y, None)
        reached = particles.memory[REACHED_AT] < math.inf
        if not self.rests or not reached.any():
            return self.control.law(k, transition, y, reached[:, None].to(y))
        rows, mean = (~reached).nonzero()[:, 0], y.new_zeros(num, transition.d)
        law = ControlledLaw(mean[:0])
        if len(rows):
            law = self.control.law(k, transition.select(rows), y[:1], y.new_zeros(len(rows), 1))
        law.mean, law.rows = mean.index_copy(0, rows, law.mean), rows
        if law.reshaping is not None:
            law.reshaping = _scattered(law.reshaping, rows, num)
        law.scales = [type(scale)(*(_scattered(part, rows, num) for part in scale)) for scale in law.scales]
        return law

    @staticmethod
    def _check(mean: Tensor, particles: Particles, transition: Transition) -> None:
        """A control may fail where the SDE does, and on paths that we sent far afield."""
        failed = mean.isnan().any(1) & transition.b.isfinite().all(1) & is_ordinary(particles)
        if failed.any():
            raise ValueError(
                f"The control gave NaN for {int(failed.sum())} of {len(failed)} states. It must be finite "
                "wherever the SDE goes."
            )


def controlled_part(law: Any) -> ControlledLaw:
    """The control's own law, within any that `ControlledProposal` gives after the start."""
    return getattr(law, "controlled", law)


def _scattered(values: Tensor, rows: Tensor, num: int) -> Tensor:
    return values.new_zeros(num, *values.shape[1:]).index_copy(0, rows, values)


def defensive_stretches(
    hs: Tensor, condition: Condition, shares: Mapping[int, Shares], leaps: Tensor | None = None
) -> dict[int, Stretch]:
    """One for each run of steps that no landing takes. `shares` holds up to each key, a grid point."""
    stretches: dict[int, Stretch] = {}
    for (first, stop), own in zip(itertools.pairwise([0, *shares]), shares.values()):
        for is_taken, run in itertools.groupby(range(first, stop) if any(own) else (), condition.dictates):
            if not is_taken:
                steps = list(run)
                waves = slow_waves(hs[steps]) if own.amplified else None
                stretches |= dict.fromkeys(
                    steps, Stretch(range(steps[0], steps[-1] + 1), own, waves, leaps=leaps)
                )
    return stretches


def open_ended_stretches(
    early_steps: Mapping[int, EarlySteps], condition: Condition, free: float
) -> dict[int, Stretch]:
    """One for the steps of each early landing, with that share of `free` paths."""
    spans = [
        range(last - early.steps, last + 1) for last, early in early_steps.items() if condition.dictates(last)
    ]
    return {k: Stretch(span, Shares(free), None, True) for span in spans if free for k in span}
