"""The parts that the sampler joins, in the Feynman–Kac form.

A chain makes the next state from noise w. A condition gives each step a potential. The law that is sampled is
the chain's times those potentials, and its normaliser is the likelihood. A proposal says how to draw w.

Each part gives the stages of a scan, which pass their results on as entries of its state. `step.py` has the
order, and the entries that they share.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor

from .._compile.scan import Hook, Stages
from .._compile.state import State

if TYPE_CHECKING:
    from .step import System

Memory = dict[str, Any]  # What each particle carries beside its state, one row for each.

EXPLORATORY = "is_exploratory"  # The entry that marks particles which we, not the SDE, sent far afield.

Taken = TypeVar("Taken", contravariant=True)


class MarkovChain(Protocol):
    @property
    def largest(self) -> float:
        """A state with an entry beyond this has blown up."""

    def transitions(self) -> Stages:
        """They evaluate the model at "x"."""

    def moves(self) -> Stages:
        """From that and "noise" to "moved"."""

    def current(self, k: int, x: Tensor, state: State) -> Any:
        """What the `transitions` found at `x`, as the Python of a condition takes it."""


class Draw(NamedTuple):
    noise: Tensor
    log_ratio: Tensor | float  # Of its density under the chain to that under which it was drawn.
    memory: Memory = {}  # Entries to replace.

    def enter(self, state: State) -> None:
        log_ratio = self.log_ratio + torch.zeros_like(state["log_weights"])
        state.update({"noise": self.noise, "log_ratio": log_ratio, **self.memory})


class StepLaw(Protocol):
    def sample(self, generator: torch.Generator | None) -> Draw: ...

    def across(self, frame: Tensor, xi: Tensor) -> tuple[Tensor, Tensor]:
        """From standard normals: the noise across the orthonormal rows of `frame` `(N or 1, k, d)`.

        Also its log density. A landing chooses the part along them.
        """


@dataclass(frozen=True)
class Particles:
    """`groups` independent systems of equal size, one after another. Each one's mean weight estimates Z."""

    x: Tensor
    log_weights: Tensor
    groups: int = 1
    memory: Any = field(default_factory=dict)


class Condition(Generic[Taken]):
    """What is known about a path. This base class knows nothing.

    A subclass may write `draw` and `update` in plain Python, or give kernels as its `draws` and `updates`.
    """

    @property
    def dictated(self) -> Collection[int]:
        """The steps at which it overrules the proposal."""
        return ()

    def draw(
        self, k: int, particles: Particles, transition: Taken, law: StepLaw, generator: torch.Generator | None
    ) -> Draw:
        return law.sample(generator)

    def update(
        self, k: int, memory: Memory, transition: Taken, x: Tensor, generator: torch.Generator | None
    ) -> tuple[Memory, Tensor | None]:
        """Given X_{k+1} = `x`: the entries of memory to replace, and the log potential, if there is one."""
        return {}, None

    def draws(self, system: System) -> Stages:
        """At the `dictated` steps, they set "noise" and "log_ratio"."""
        return [self.drawing(system, sorted(self.dictated))]

    def updates(self, system: System) -> Stages:
        """After a move, they hand any potential to the `system`."""
        return [] if type(self).update is Condition.update else [self.updating(system, system.steps)]

    def drawing(self, system: System, steps: Any) -> Hook:
        def drawn(k: int, state: State) -> None:
            transition, law = system.chain.current(k, state["x"], state), system.proposal.law(k, state)
            self.draw(k, system.particles(state), transition, law, system.generator).enter(state)

        return Hook(drawn, steps)

    def updating(self, system: System, steps: Any) -> Hook:
        def updated(k: int, state: Any) -> None:
            transition = system.chain.current(k, state["before"], state)
            changed, log_potential = self.update(k, state, transition, state["x"], system.generator)
            if log_potential is not None:
                system.weigh(k, state, log_potential)
            state.update(changed)

        return Hook(updated, steps)


class Proposal(Protocol):
    @property
    def checkpoints(self) -> Collection[int]:
        """The steps that may begin by resampling."""

    def log_twist(self, k: int, state: State) -> Tensor | None:
        """At one of those: about log p(what is still to come | X_k), finite. `None` means: not here."""

    def draws(self, system: System, free: np.ndarray) -> Stages:
        """They find each step's law, and at the `free` steps set "noise" and "log_ratio"."""

    def law(self, k: int, state: State) -> StepLaw:
        """What those found, for a condition that draws in Python."""

    def twists(self) -> Stages:
        """After a move, they prepare for `log_twist`."""


class Observer:
    """Watches a run. What it keeps in the state follows the particles through resampling."""

    def stages(self, system: System) -> Stages:
        """They end each step."""
        return []

    def resampled(self, k: int, ancestors: Tensor, sizes: Tensor) -> None:
        """Step k began so. `sizes` has the effective number of particles that each group had."""

    def blew_up(self, k: int, before: Particles, lost: Tensor) -> None:
        """The particles `lost` did so in step k."""
