"""The sampler for a chain and a proposal that are plain Python, and are driven one step at a time."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from .._compile.scan import Hook, Stages
from .._compile.state import State
from .protocols import Condition, Observer, Particles, StepLaw
from .step import RESAMPLE_BELOW, System

Own = TypeVar("Own")


class PlainTransition(Protocol):
    """One step of a chain, from given states."""

    def next(self, noise: Tensor) -> Tensor:
        """The states `(N, n)` that `noise` leads to."""

    def select(self: Own, rows: Tensor) -> Own:
        """The step of those particles, without evaluating the model again."""


class PlainProposal(Protocol):
    def law(self, k: int, particles: Particles, transition: Any) -> Any:
        """Its `sample` gives a `Draw`."""

    def log_twist(self, k: int, particles: Particles, transition: Any) -> Tensor | None: ...


def step(
    transition: PlainTransition,
    condition: Condition,
    proposal: PlainProposal,
    k: int,
    particles: Particles,
    generator: torch.Generator | None,
    observers: Sequence[Observer] = (),
    resample_below: float = RESAMPLE_BELOW,
) -> Particles:
    """From X_k to X_{k+1}, where `transition` is the model at the states of the `particles`."""
    own = _Step(transition, proposal, k, particles.groups)
    parts = own, condition, own, range(k, k + 1), particles, generator, [own, *observers], resample_below
    return System(*parts).run()


@dataclass
class _Step(Observer):
    """The chain and the proposal of that one step."""

    transition: PlainTransition
    proposal: PlainProposal
    k: int
    groups: int
    largest: float = torch.inf

    @property
    def checkpoints(self) -> Collection[int]:
        return [self.k]

    def resampled(self, k: int, ancestors: Tensor, sizes: Tensor) -> None:
        self.transition = self.transition.select(ancestors)

    def current(self, k: int, x: Tensor, state: State) -> PlainTransition:
        return self.transition

    def log_twist(self, k: int, state: State) -> Tensor | None:
        return self.proposal.log_twist(k, self._particles(state), self.transition)

    def law(self, k: int, state: State) -> StepLaw:
        return self.proposal.law(k, self._particles(state), self.transition)

    def draws(self, system: System, free: np.ndarray) -> Stages:
        return [Hook(lambda k, state: self.law(k, state).sample(system.generator).enter(state), free)]

    def moves(self) -> Stages:
        def move(k: int, state: State) -> None:
            state["moved"] = moved = self.transition.next(state["noise"])
            state["x"] = state["x"] if state["x"].numel() else torch.zeros_like(moved)

        return [Hook(move, [self.k])]

    def transitions(self) -> Stages:
        return []

    twists = transitions

    def _particles(self, state: State) -> Particles:
        return Particles(state["x"], state["log_weights"], self.groups, state)
