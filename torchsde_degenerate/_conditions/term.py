"""What the conditions on G share, and what they offer to the search and the guides."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from .._sde.chain import Move
from .._smc.protocols import Condition, Memory, Particles
from .observation import Observation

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


class Site(Protocol):
    """Potentials at the grid points `nodes`, in the form that a Gaussian guide approximates."""

    @property
    def nodes(self) -> Sequence[int]: ...

    def value(self, x: Tensor, rows: slice) -> Tensor:
        """The values `(N, p)` on which the potentials depend, for states ordered by row and group."""

    def gaussian(self) -> tuple[Tensor, Tensor] | None:
        """Their centres and precisions `(nodes, B, p)`, if they are Gaussian in those values."""

    def score(self, g: Tensor, rows: slice) -> Tensor:
        """For `g` `(rows, B, N, p)`: log potentials of that shape, or `(..., 1)` if they do not factor."""


class Term(Goal):
    """Scores G at the grid points `nodes` against `y` `(nodes, B, k)`, where `mask` holds."""

    def __init__(self, observation: Observation, nodes: Sequence[int], y: Tensor, mask: Tensor) -> None:
        used = mask.flatten(1).any(1)
        self.observation, self.used, self.places = observation, used, used.nonzero()[:, 0]
        self.nodes = [node for node, kept in zip(nodes, used.tolist()) if kept]
        self.y, self.mask = torch.where(mask, y, 0)[used, :, None], mask[used, :, None]
        self._rows = {node - 1: slice(row, row + 1) for row, node in enumerate(self.nodes)}

    def update(
        self, k: int, memory: Memory, transition: Move, x: Tensor, generator: torch.Generator | None
    ) -> tuple[Memory, Tensor | None]:
        return {}, self.log_potential(x, self._rows[k]) if k in self._rows else None

    def log_potential(self, x: Tensor, rows: slice = slice(-1, None)) -> Tensor:
        return self.score(self.grouped(self.value(x, rows)), rows).sum(3).flatten()

    def grouped(self, g: Tensor) -> Tensor:
        return g.reshape(1, self.y.shape[1], -1, g.shape[1])

    def blocks(self, rows: slice) -> tuple[Tensor | None, Tensor]:
        """The groups and places, as `Observation.value` takes them, of states ordered by `rows` and group."""
        places, size = self.places[rows], self.observation.context.size
        if len(places) == 1 or size == 1:
            return None, places
        return torch.arange(size, device=places.device).repeat(len(places)), places

    def value(self, x: Tensor, rows: slice) -> Tensor:
        return self.observation.value(x, *self.blocks(rows))

    def gaussian(self) -> tuple[Tensor, Tensor] | None:
        return None

    def score(self, g: Tensor, rows: slice) -> Tensor:
        raise NotImplementedError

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
        gaps = (self.grouped(self.observation.value(x)) - self.y[-1]) / width
        return torch.where(self.mask[-1], gaps, 0).square().flatten(0, 2)
