"""What the conditions on G share, and what they offer to the search and the guides."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from .._base.linalg import row_sums
from .._compile.scan import Kernel, Stages
from .._compile.trees import row_of
from .._sde.calls import side_by_side
from .._sde.chain import Move
from .._smc.protocols import Condition, Memory, Particles
from .._smc.step import System
from .observation import Observation, Reading

_NARROW_BANDWIDTH = 0.3  # A bandwidth that widens a likelihood by only a few percent.


class Region(NamedTuple):
    """A set of states that paths must end in or, with `is_any_time`, reach."""

    contains: Callable[[Tensor], Tensor]  # From states `(N, n)` to bools `(N,)`.
    is_any_time: bool


class Goal(Condition[Move]):
    """A condition that the search for a rare y can widen.

    Its `bandwidth` is the sd of a made-up noise on the observation, in units of the spread of trial paths.
    """

    is_all_or_nothing = False  # Whether it gives no sense of how near a path that fails has come.

    def watcher(self) -> Condition:
        """Keeps the memory that the methods below read, and weighs nothing."""
        return Condition()

    def relaxed(self, particles: Particles, bandwidth: float) -> Tensor:
        """The log potential of whole paths, widened."""
        raise NotImplementedError

    def is_met(self, particles: Particles) -> Tensor:
        """Which paths have a potential above zero, or would after a landing."""
        return torch.ones_like(particles.log_weights, dtype=torch.bool)

    def is_near(self, particles: Particles, weights: Tensor, bandwidth: float) -> bool:
        """Whether the weighted paths are as near as with no kernel, or near enough for a guide to end."""
        return True

    def region(self) -> Region | None:
        """Where paths must go, if the condition is that they get to a set."""
        return None

    def sites(self) -> list[Site]:
        return []


@dataclass
class Potential:
    """The score of one datum, as a kernel's tables or one row of them. `y` is zero outside the `mask`."""

    reading: Reading
    y: Tensor
    mask: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return row_sums(self.score(self.value(x)))

    def value(self, x: Tensor) -> Tensor:
        """The values `(N, p)` on which it depends."""
        return self.reading(x)

    def score(self, g: Tensor) -> Tensor:
        """Log potentials of the shape of those, or `(N, 1)` if they do not factor."""
        raise NotImplementedError

    def gaussian(self) -> tuple[Tensor, Tensor] | None:
        """The centres and precisions, if it is Gaussian in those values."""
        return None


class Site(Protocol):
    """Potentials at the grid points `nodes`, which a Gaussian guide approximates."""

    nodes: Sequence[int]
    potential: Potential

    def together(self) -> Potential: ...


class Term(Goal):
    """Scores G at the grid points `nodes` against `y` `(nodes, B, k)`, where `mask` holds.

    A subclass sets `potential`, from the `fields` that all have. It has a row for each node with a datum.
    """

    potential: Potential

    def __init__(self, observation: Observation, nodes: Sequence[int], y: Tensor, mask: Tensor) -> None:
        used = mask.flatten(1).any(1)
        self.observation, self.places = observation, used.nonzero()[:, 0]
        self.nodes: Sequence[int] = [node for node, kept in zip(nodes, used.tolist()) if kept]
        self.y, self.mask = torch.where(mask, y, 0)[self.places], mask[self.places]
        self.fields = observation.reading(self.places), self.y, self.mask

    def row(self, k: int) -> int | None:
        """That of the datum on which step k ends, if any."""
        place = bisect.bisect_left(self.nodes, k + 1)
        return place if place < len(self.nodes) and self.nodes[place] == k + 1 else None

    def kernel(self, function: Callable[..., Any], **options: Any) -> Kernel:
        """It takes `potential`, at each step that ends on a datum."""
        return Kernel(
            function,
            np.array(self.nodes) - 1,
            {"potential": self.potential},
            range(len(self.nodes)),
            **options,
        )

    def updates(self, system: System) -> Stages:
        return [scoring := self.kernel(_scored), system.weighing(scoring.steps)]

    def update(
        self, k: int, memory: Memory, transition: Move, x: Tensor, generator: torch.Generator | None
    ) -> tuple[Memory, Tensor | None]:
        return {}, None if (row := self.row(k)) is None else self.log_potential(x, row)

    def log_potential(self, x: Tensor, row: int = -1) -> Tensor:
        return row_of(self.potential, row)(x)

    def together(self) -> Potential:
        """For states that are ordered by node and then by group."""
        return side_by_side(self.potential, slice(None), *self.y.shape[:2])

    def sites(self) -> list[Site]:
        return [self]

    def relaxed(self, particles: Particles, bandwidth: float) -> Tensor:
        return self.log_potential(particles.x) / (1 + bandwidth**2)

    def is_met(self, particles: Particles) -> Tensor:
        return self.log_potential(particles.x) > -torch.inf

    def is_near(self, particles: Particles, weights: Tensor, bandwidth: float) -> bool:
        return bandwidth < _NARROW_BANDWIDTH

    def misses(self, x: Tensor, width: Tensor) -> Tensor:
        """((G − y) / width)² `(N, k)` at the last time."""
        gaps = (self.observation.value(x).unflatten(0, (self.y.shape[1], -1)) - self.y[-1, :, None]) / width
        return torch.where(self.mask[-1, :, None], gaps, 0).square().flatten(0, 1)


def _scored(potential: Potential, x: Tensor) -> dict[str, Tensor]:
    return {"log_potential": potential(x)}
