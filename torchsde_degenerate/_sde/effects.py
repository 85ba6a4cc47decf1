"""Random effects: how each subject's tensors follow from its standard normal z."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import Transform, biject_to, constraints

from .._base.linalg import for_rows
from .._compile.trees import Grouped


class Correlation(NamedTuple):
    """Between two entries of z, by their places. `column` is the earlier."""

    name: str
    row: int
    column: int
    value: Tensor


class Effect(NamedTuple):
    """A random effect: on its unconstrained scale, each subject's `tensor` is moved by `sd` L z, z ~ N(0, I).

    L Lᵀ is the correlation matrix of all effects, and `correlations` are those that end in this one. z is a
    part of the chain's state that never moves, so guides steer it and weights integrate it out.
    """

    name: str
    tensor: Tensor
    sd: Tensor
    low: float = -math.inf
    high: float = math.inf
    correlations: Sequence[Correlation] = ()


class Effects(NamedTuple):
    """By group, the mean and the sd of each random effect, and L if any are correlated.

    `bounds` has each one's `low` and `high`.
    """

    means: tuple[Grouped, ...]
    sds: tuple[Grouped, ...]
    bounds: tuple[tuple[float, float], ...]
    root: Grouped | None

    @classmethod
    def of(cls, effects: Sequence[Effect], table: Callable[[Tensor], Grouped]) -> Effects:
        """`table` gives the values that a tensor takes in the groups."""
        root = None
        if pairs := correlations(effects):
            tables, size = [table(one.value) for one in pairs], sum(one.tensor.numel() for one in effects)
            matrix = correlation_matrix(torch.stack([one.values for one in tables], 1), pairs, size)
            root = Grouped(_root(matrix), tables[0].rows)
        means, sds = tuple(table(one.tensor) for one in effects), tuple(table(one.sd) for one in effects)
        return cls(means, sds, tuple((one.low, one.high) for one in effects), root)

    def values(self, z: Tensor, groups: Tensor | None) -> list[Tensor]:
        """For each effect, its tensor `(N, *shape)` in the rows with that `z`."""
        values, sizes = [], [one.values[0].numel() for one in self.means]
        if self.root is not None:
            z = (for_rows(self.root.of(groups), z).to(z) * z[:, None]).sum(2)
        for means, sds, bounds, own in zip(self.means, self.sds, self.bounds, z.split(sizes, 1)):
            mean, sd = (for_rows(one.of(groups), z).to(z) for one in (means, sds))
            transform = _transform(*bounds)
            moved = transform.inv(mean) + sd * own.reshape(len(z), *mean.shape[1:])
            values.append(transform(moved).to(means.values.dtype))
        return values


def correlations(effects: Sequence[Effect]) -> list[Correlation]:
    return [one for effect in effects for one in effect.correlations]


def correlation_matrix(values: Tensor, pairs: Sequence[Correlation], size: int) -> Tensor:
    """`(..., size, size)`, from the `values` `(..., pairs)`."""
    lower = values.new_zeros(*values.shape[:-1], size, size)
    lower[..., [one.row for one in pairs], [one.column for one in pairs]] = values
    return lower + lower.mT + torch.eye(size, dtype=values.dtype, device=values.device)


def _root(matrix: Tensor) -> Tensor:
    """Cholesky's factor, also of a singular matrix, as a maximum on the boundary has."""
    columns, least = [], torch.finfo(matrix.dtype).eps
    for j in range(matrix.shape[-1]):
        pivot = matrix[..., j, j, None]
        columns.append(torch.where(pivot > least, matrix[..., j] * pivot.clamp_min(least).rsqrt(), 0))
        matrix = matrix - columns[-1][..., None] * columns[-1][..., None, :]
    return torch.stack(columns, -1).tril()


def _transform(low: float, high: float) -> Transform:
    if low == -math.inf:
        return biject_to(constraints.real if high == math.inf else constraints.less_than(high))
    return biject_to(constraints.greater_than(low) if high == math.inf else constraints.interval(low, high))
