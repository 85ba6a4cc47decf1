"""One step of a chain: its tables, and what they make of given states."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._base.calculus import zeroed
from .._base.linalg import by_row, for_rows, row_sums
from .._compile.trees import Grouped
from .calls import Call
from .noise import Dense, Diagonal, Sigma


@dataclass
class Transition:
    """One step from the states `x`, whose `groups` are as in `Context`. Guides steer by N(`mean`, h σ σᵀ).

    `h` is a number, or in a kernel a tensor `(1, 1)`. `skew` is the step, if it has one.
    """

    x: Tensor
    b: Tensor
    sigma: Sigma
    h: Any
    skew: Step | None = None
    groups: Tensor | None = None

    @property
    def d(self) -> int:
        return self.sigma.channels

    @property
    def mean(self) -> Tensor:
        return self.x + self.b * self.h

    def next(self, noise: Tensor) -> Tensor:
        mean = self.mean
        x = mean + self.sigma.apply(noise) * self.h**0.5
        return x if self.skew is None else x + self.skew.skewed(mean, noise, self.groups)

    def select(self, rows: Tensor) -> Transition:
        x, b = self.x.index_select(0, rows), self.b.index_select(0, rows)
        groups = None if self.groups is None else by_row(self.groups, self.x)[rows]
        return Transition(x, b, self.sigma.select(rows), self.h, self.skew, groups)

    def log_density(self, noise: Tensor) -> Tensor:
        return standard_log_density(noise)


def standard_log_density(noise: Tensor) -> Tensor:
    return -0.5 * (row_sums(noise.square()) + noise.shape[1] * math.log(2 * math.pi))


@dataclass
class Step:
    """A chain's tables for a kernel, or one row of them. Only the first `size` coordinates are the SDE's.

    Attributes:
        lengths: For how long each subject has drift, the root of how long it has noise, their shares of the
            common step `h`, and the difference for Itô's correction.
        times: As a scheme takes them.
        events: For each turn of `change` that begins the step: which subjects have it, then its values.
    """

    coefficients: Call
    skew: Call | None
    change: Call | None
    lengths: Grouped
    times: Grouped
    events: tuple[tuple[Grouped, ...], ...]
    h: Tensor
    size: int
    is_diagonal: bool

    def at(self, x: Tensor, groups: Tensor | None) -> tuple[Tensor, Sigma]:
        """b and σ. Where the SDE raises an error, b is NaN, so that the path counts as blown up."""
        before, z = x.tensor_split([self.size], 1)
        states = self.changed(before, z, groups)
        b, g = self.coefficients(states, self.lengths, groups=groups, z=z, times=self.times)
        b = b.expand_as(states) if states is before else b + (states - before) / for_rows(self.h, x).to(x)
        sigma = g if isinstance(g, Sigma) else Diagonal(g) if self.is_diagonal else Dense(g)
        if effects := z.shape[1]:
            return pad(b, (0, effects)), Dense(pad(sigma.matrix(), (0, 0, 0, effects)))
        return b, sigma

    def changed(self, states: Tensor, z: Tensor, groups: Tensor | None) -> Tensor:
        """The SDE's states after the interventions that begin the step."""
        for is_due, *values in self.events:
            assert self.change is not None
            (after,) = self.change(states, *values, groups=groups, z=z, times=self.times)
            if len(states) % len(due := is_due.of(groups)):  # Trial states need not divide among the groups.
                due = due[torch.arange(len(states), device=due.device) * len(due) // len(states)]
            states = torch.where(for_rows(due, states)[:, None], after, states)
        return states

    def instant(self) -> Step:
        """One of length zero, whose b and σ are the SDE's own."""
        lengths = self.lengths.values[:1, :1].clone()
        lengths[..., :2], lengths[..., 2:4] = 0, 1
        return replace(self, lengths=self.lengths._replace(values=lengths))

    def transition(self, x: Tensor, groups: Tensor | None = None) -> Transition:
        return self.made(x, *self.at(x, groups), groups)

    def made(
        self, x: Tensor, b: Tensor, sigma: Sigma, groups: Tensor | None, h: float | None = None
    ) -> Transition:
        skew = None if self.skew is None else self
        return Transition(x, b, sigma, for_rows(self.h, x).to(x) if h is None else h, skew, groups)

    def skewed(self, mean: Tensor, noise: Tensor, groups: Tensor | None) -> Tensor:
        assert self.skew is not None
        states, z = mean.tensor_split([self.size], 1)
        (values,) = self.skew(states, self.lengths, noise, groups=groups, z=z, times=self.times)
        return pad(zeroed(values), (0, z.shape[1])) if z.shape[1] else zeroed(values)
