"""A stretch of steps whose noise decides some exact values."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from .._base.calculus import jacobian
from .._compile.trees import row_of, rows_of
from .._sde.chain import START, Chain, Move
from .._sde.transitions import Step, Transition
from .observation import Observation, Reading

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


@dataclass
class Ahead:
    """What follows the first step of a window, as a kernel's tables or one row of them.

    Attributes:
        later: Its other steps.
        legs: For each target: the noiseless steps that lead to it, G there, and its columns.
        lags: For each: by how many steps it comes before the window's end, as when two were merged.
        slope: G's, if the values are affine in the state that the window's one step leads to.
    """

    later: tuple[Step, ...]
    legs: tuple[tuple[tuple[Step, ...], Reading, tuple[int, ...]], ...]
    lags: tuple[int, ...]
    slope: Tensor | None

    @classmethod
    def of(cls, windows: Sequence[Window]) -> Ahead:
        """With a row for each. They must be of one `kind`."""
        window, device = windows[0], windows[0].observation.g.device
        chain, firsts = window.chain, torch.tensor([one.first for one in windows], device=device)

        def steps(span: range, skews: bool) -> tuple[Step, ...]:
            tables = (
                chain.steps(skews and bool(chain.is_skewed[k]), bool(chain.is_changed[k])) for k in span
            )
            return tuple(rows_of(one, firsts + (k - window.first)) for k, one in zip(span, tables))

        legs, node = [], window.last + 1
        for place, target in enumerate(window.targets):
            reading = window.observation.reading(
                firsts.new_tensor([one.targets[place].row for one in windows])
            )
            legs.append((steps(range(node, target.node), False), reading, target.columns))
            node = max(node, target.node)
        slope = window.observation.slope[None, None, window.columns] if window.is_direct else None
        lags = tuple(max(0, window.last + 1 - target.node) for target in window.targets)
        return cls(steps(range(window.first + 1, window.last + 1), True), tuple(legs), lags, slope)

    def value(self, x: Tensor, groups: Tensor | None, earlier: Sequence[Tensor] = ()) -> Tensor:
        """The targets' values, given the states just after the window and after its `earlier` steps."""
        values = []
        for (steps, reading, columns), lag in zip(self.legs, self.lags):
            for step in steps:
                x = step.transition(x, groups).mean
            values.append(reading(earlier[-lag] if lag and earlier else x, groups)[:, list(columns)])
        return values[0] if len(values) == 1 else torch.cat(values, 1)

    def ends(self, transition: Move, noise: Tensor) -> Tensor:
        """The targets' values, given the first step and the window's noise `(N, size)`."""
        first, *later = noise.chunk(1 + len(self.later), 1)
        xs = [transition.next(first)]
        for step, one in zip(self.later, later):
            xs.append(step.transition(xs[-1], transition.groups).next(one))
        return self.value(xs[-1], transition.groups, xs[:-1])

    def slopes(self, transition: Move, noise: Tensor, step: float) -> Tensor:
        """`(N, k, size)`."""
        rows = torch.arange(len(noise), device=noise.device)

        def ends(copies: Tensor) -> Tensor:
            return self.ends(transition.select(rows.repeat(len(copies) // len(rows))), copies)

        return jacobian(ends, noise, step, sum(len(columns) for *_, columns in self.legs))

    def direct_slopes(self, transition: Transition) -> Tensor:
        """`slopes` without differences, where there is a `slope`."""
        assert self.slope is not None
        return transition.sigma.left(self.slope) * transition.h**0.5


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

    @property
    def kind(self) -> Hashable:
        """The same for windows that differ only in the numbers of their tables."""
        span, chain = slice(self.first, self.targets[-1].node), self.chain
        targets = tuple([(target.node - self.first, target.columns) for target in self.targets])
        return (
            self.last - self.first,
            targets,
            chain.is_skewed[span].tobytes(),
            chain.is_changed[span].tobytes(),
        )

    @cached_property
    def ahead(self) -> Ahead:
        return row_of(Ahead.of([self]), 0)
