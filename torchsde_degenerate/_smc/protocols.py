"""The parts that the sampling step joins, in the Feynman–Kac form.

A chain makes the next state from noise w. A condition gives each step a potential. The law that is sampled is
the chain's times those potentials, and its normaliser is the likelihood. A proposal says how to draw w.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor

Memory = dict[str, Tensor]  # What each particle carries beside its state, one row for each.
EXPLORATORY = "is_exploratory"  # The entry that marks particles which we, not the SDE, sent far afield.


class Transition(Protocol):
    """One step of a chain, from given states."""

    def next(self, noise: Tensor) -> Tensor:
        """The states `(N, n)` that `noise` leads to."""

    def select(self: Made, rows: Tensor) -> Made:
        """The step of those particles, without evaluating the model again."""


# A chain makes its own kind of `Transition`, and its conditions and proposals take that kind.
Made = TypeVar("Made", bound=Transition, covariant=True)
Taken = TypeVar("Taken", contravariant=True)


class Chain(Protocol[Made]):
    @property
    def largest(self) -> float:
        """A state with an entry beyond this has blown up."""

    def move(self, k: int, x: Tensor) -> Made: ...


class Draw(NamedTuple):
    noise: Tensor
    log_ratio: Tensor | float  # Of its density under the chain to that under which it was drawn.
    memory: Memory = {}  # Entries to replace.


class StepLaw(Protocol):
    def sample(self, generator: torch.Generator | None) -> Draw: ...

    def sample_across(self, frame: Tensor, generator: torch.Generator | None) -> tuple[Tensor, Tensor]:
        """The part of the noise across the orthonormal rows of `frame` `(N or 1, k, d)`, and its log density.

        A landing chooses the part along them.
        """


@dataclass(frozen=True)
class Particles:
    """`groups` independent systems of equal size, one after another. Each one's mean weight estimates Z.

    The fields from `noise` on describe the step that led here, for observers.
    """

    x: Tensor
    log_weights: Tensor
    groups: int = 1
    memory: Memory = field(default_factory=dict)
    noise: Tensor | None = None
    law: Any = None
    log_potential: Tensor | None = None
    ancestors: Tensor | None = None  # If the step resampled.
    blown: Tensor | None = None  # If any blew up in it.


class Condition(Generic[Taken]):
    """What is known about a path. This base class knows nothing."""

    def dictates(self, k: int) -> bool:
        """Whether `draw` overrules the proposal at step k."""
        return False

    def draw(
        self, k: int, particles: Particles, transition: Taken, law: StepLaw, generator: torch.Generator | None
    ) -> Draw:
        return law.sample(generator)

    def update(
        self, k: int, memory: Memory, transition: Taken, x: Tensor, generator: torch.Generator | None
    ) -> tuple[Memory, Tensor | None]:
        """Given X_{k+1} = `x`: the entries of memory to replace, and the log potential, if there is one."""
        return {}, None


class Proposal(Protocol[Taken]):
    def law(self, k: int, particles: Particles, transition: Taken) -> StepLaw: ...

    def log_twist(self, k: int, particles: Particles, transition: Taken) -> Tensor | None:
        """About log p(what is still to come | X_k), finite. `None` means: do not resample here."""
