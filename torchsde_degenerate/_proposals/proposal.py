"""A control as the sampling step sees it, for given y."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from .._compile.scan import Hook, Kernel, Random, Stages
from .._compile.state import State
from .._conditions.audit import EarlySteps
from .._guides.smoother import SeriesGuide
from .._sde.chain import START
from .._smc.faults import is_ordinary
from .._smc.laws import GaussianLaw
from .._smc.protocols import EXPLORATORY, Memory, StepLaw
from .._smc.splitting import PathSplitter
from .._smc.step import System
from .candidates import with_candidates
from .control import Control
from .defensive import COMPONENT, CONTROLLED, OpenEndedLaw, Shares, Stretch, defended, deflated
from .starts import Source, StartLaw


@dataclass
class ControlledProposal:
    """The sampler's `Proposal`: the control's law, mixed with defensive paths.

    Attributes:
        y: `(B, k)`, as the control takes it.
        open_ended: For each step of an early landing, that landing's steps and its share of free paths.
        twist_floor: The share of the resampled particles that is chosen without regard to the twist.
        reaches, rests: Whether there is a `reach`, and nothing is left to steer for once a path has met it.
        inflation: The factor on the chain's noise. Any but one is only for searching.
        splitting: Its twist takes the place of the guide's.
        last_potential: By which the last step is chosen among candidates.
        replicates: The independent runs for each y, which are resampled apart.
    """

    control: Control
    y: Tensor
    source: Source
    stretches: Sequence[Stretch] = ()
    open_ended: Mapping[int, Stretch] = field(default_factory=dict)
    leaps: Tensor | None = None
    twist_floor: float = 0.0
    reaches: bool = False
    rests: bool = False
    inflation: float = 1.0
    splitting: PathSplitter | None = None
    last_potential: Callable[[Tensor], Tensor] | None = None
    replicates: int = 1

    @property
    def groups(self) -> int:
        return len(self.y) * self.replicates

    @property
    def checkpoints(self) -> Collection[int]:
        if self.splitting is not None:
            return self.splitting.marginals
        return guide.nodes[:-1] if isinstance(guide := self.control.guide, SeriesGuide) else ()

    def draws(self, system: System, free: np.ndarray) -> Stages:
        dynamics, inflation = self.control.chain.dynamics, None
        if self.inflation != 1:
            inflation = dynamics.clock.new_full((1, 1, 1), self.inflation)

        def begin(k: int, state: State) -> None:
            state[COMPONENT] = torch.full_like(state["log_weights"], CONTROLLED)
            if k in free[:1]:
                self.law(k, state).sample(system.generator).enter(state)

        plain = np.setdiff1d(free, [START, *(k for one in self.stretches for k in one.steps)])
        draws: Stages = [
            Kernel(_drawn, plain, {"inflation": inflation, "xi": Random("normal", (dynamics.d,))}),
            *defended(self.stretches, dynamics.clock.diff(), dynamics.d, self.leaps, inflation),
        ]
        if self.last_potential is not None:
            draws = with_candidates(draws, dynamics.K - 1, self._last_score, system.generator)
        return [
            Hook(begin, [START]),
            *self.control.stages(self.y, self.reaches, self.rests, partial(_check, system)),
            *draws,
            Kernel(_exploring, () if inflation is None else range(dynamics.K)),
        ]

    def _last_score(self, state: State, noise: Tensor) -> Tensor:
        assert self.last_potential is not None
        chain = self.control.chain
        return self.last_potential(chain.current(chain.dynamics.K - 1, state["x"], state).next(noise))

    def law(self, k: int, state: State) -> StepLaw:
        if k == START:
            return StartLaw(self.source, state.lanes)
        if (stretch := self.open_ended.get(k)) is None:
            return state["law"]
        return OpenEndedLaw(
            state["law"], stretch.shares.free, None if k == stretch.steps[0] else cast(Memory, state)
        )

    def twists(self) -> Stages:
        if not isinstance(guide := self.control.guide, SeriesGuide):
            return []
        nodes = np.array(guide.nodes[:-1], int)
        return [Kernel(_twisted, nodes - 1, {"later": None if guide.is_muted else guide.later}, nodes)]

    def log_twist(self, k: int, state: State) -> Tensor | None:
        if self.splitting is not None:
            return self.splitting.log_twist(k, state["x"], state["log_weights"])
        return self.floored(state["twist"], state["log_weights"]) if self.twist_floor else state["twist"]

    def floored(self, twist: Tensor, log_weights: Tensor) -> Tensor:
        """The guide's `twist` `(..., N)`, mixed with its mean in each group."""
        own, weights = (one.detach().unflatten(-1, (self.groups, -1)) for one in (twist, log_weights))
        usual = (weights.log_softmax(-1) + own).logsumexp(-1, keepdim=True)
        return (
            (own + math.log1p(-self.twist_floor)).logaddexp(usual + math.log(self.twist_floor)).view_as(twist)
        )


def _drawn(inflation: Tensor | None, xi: Tensor, law: GaussianLaw) -> dict[str, Any]:
    noise, log_ratio, _ = deflated(law, inflation).at(xi)
    return {"noise": noise if inflation is None else inflation * noise, "log_ratio": log_ratio}


def _exploring(log_weights: Tensor) -> dict[str, Tensor]:
    return {EXPLORATORY: torch.ones_like(log_weights, dtype=torch.bool)}


def _twisted(later: Callable[[Tensor], Tensor] | None, x: Tensor) -> dict[str, Tensor]:
    return {"twist": torch.zeros_like(x[:, 0]) if later is None else later(x.detach())}


def _check(system: System, k: int, state: State) -> None:
    """A control may fail where the SDE does, and on paths that we sent far afield."""
    failed = (
        state["law"].mean.isnan().any(1) & state["b"].isfinite().all(1) & is_ordinary(system.particles(state))
    )
    if failed.any():
        raise ValueError(
            f"The control gave NaN for {int(failed.sum())} of {len(failed)} states. It must be finite "
            "wherever the SDE goes."
        )


def defensive_stretches(dictated: Collection[int], shares: Mapping[int, Shares]) -> list[Stretch]:
    """One for each run of steps that no landing takes. `shares` holds up to each key, a grid point."""
    stretches = []
    for (first, stop), own in zip(itertools.pairwise([0, *shares]), shares.values()):
        for is_taken, run in itertools.groupby(range(first, stop) if any(own) else (), dictated.__contains__):
            if not is_taken:
                steps = list(run)
                stretches.append(Stretch(range(steps[0], steps[-1] + 1), own))
    return stretches


def open_ended_stretches(
    early_steps: Mapping[int, EarlySteps], dictated: Collection[int], free: float
) -> dict[int, Stretch]:
    """One for the steps of each early landing, with that share of `free` paths."""
    spans = [range(last - early.steps, last + 1) for last, early in early_steps.items() if last in dictated]
    return {k: Stretch(span, Shares(free)) for span in spans if free for k in span}
