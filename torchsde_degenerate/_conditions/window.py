"""A stretch of steps whose noise decides some exact values."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .._base.calculus import jacobian
from .._sde.chain import START, Chain, Move, Transition
from .observation import Observation

SECANT_STEP = 0.3  # In sds of the noise. Differences this wide see a slope through rounding and kinks.


class Target(NamedTuple):
    row: int  # Of y.
    node: int  # Its grid point.
    columns: tuple[int, ...]


class Shape(NamedTuple):
    """What trial states show of a window. It affects efficiency, and the tolerance of a hit."""

    unit: Tensor  # The usual slope of each value in the noise.
    frame: Tensor  # The usual directions of noise that move them, (k, steps × d).
    delta: float  # The step of finite differences.
    radius: float  # Within which two roots cannot be told apart.
    is_folded: bool  # Whether there seem to be several roots.
    is_affine: bool  # In the noise.


@dataclass(frozen=True)
class Window:
    """The noise of steps `first` to `last` decides the `targets`, and later noise does not move them."""

    chain: Chain
    observation: Observation
    first: int
    last: int
    targets: tuple[Target, ...]

    @property
    def columns(self) -> list[int]:
        return [column for target in self.targets for column in target.columns]

    @property
    def d(self) -> int:
        return self.chain.start.d if self.first == START else self.chain.dynamics.d

    @property
    def size(self) -> int:
        """The number of noise values."""
        return self.d * (self.last + 1 - self.first)

    @property
    def is_direct(self) -> bool:
        """Whether the values are affine in the state that its one step leads to."""
        is_one_step = START < self.first == self.targets[-1].node - 1
        return is_one_step and bool(self.observation.is_affine[self.columns].all())

    def direct_slopes(self, transition: Transition) -> Tensor:
        """`slopes` without differences, where `is_direct`."""
        return transition.sigma.left(self.observation.slope[None, self.columns]) * transition.h**0.5

    def value(self, x: Tensor, groups: Tensor | None) -> Tensor:
        """The targets' values, given the states just after the window."""
        node, values = self.last + 1, []
        for target in self.targets:
            for k in range(node, target.node):
                x = self.chain.transition(k, x, groups).mean
            node, place = target.node, x.new_tensor([target.row], dtype=torch.long)
            values.append(self.observation.value(x, groups, place)[:, target.columns])
        return values[0] if len(values) == 1 else torch.cat(values, 1)

    def ends(self, transition: Move, noise: Tensor) -> Tensor:
        """The targets' values, given the first step and the window's noise `(N, size)`."""
        first, *later = noise.split(self.d, 1)
        x = transition.next(first)
        for k, one in enumerate(later, self.first + 1):
            x = self.chain.transition(k, x, transition.groups).next(one)
        return self.value(x, transition.groups)

    def slopes(self, transition: Move, noise: Tensor, step: float) -> Tensor:
        """`(N, k, size)`."""
        rows = torch.arange(len(noise), device=noise.device)

        def ends(copies: Tensor) -> Tensor:
            return self.ends(transition.select(rows.repeat(len(copies) // len(rows))), copies)

        return jacobian(ends, noise, step, len(self.columns))
