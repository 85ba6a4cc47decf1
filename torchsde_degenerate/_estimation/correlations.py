"""The correlations of a block of random effects, which together must make a positive definite matrix."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import constraints

from .._sde.effects import Correlation, correlation_matrix


class Matrix(NamedTuple):
    """Its `pairs`, by row and then by column, are at those `places` in θ."""

    pairs: Sequence[Correlation]
    places: list[int]

    def is_valid(self, theta: Tensor) -> Tensor:
        return torch.linalg.cholesky_ex(self._matrix(theta)).info == 0

    def from_partial(self, theta: Tensor) -> Tensor:
        """Any partial correlations within ±1 give a valid matrix (Lewandowski, Kurowicka and Joe, 2009)."""
        partial = self._matrix(theta).tril(-1)
        left = torch.cat([torch.ones_like(partial[..., :1]), 1 - partial[..., :-1] ** 2], -1)
        root = (partial + torch.ones_like(partial).tril().triu()) * left.clamp_min(1e-300).sqrt().cumprod(-1)
        return self._placed(theta, root @ root.mT)

    def to_partial(self, theta: Tensor) -> Tensor:
        matrix, columns = self._matrix(theta), []
        for j in range(matrix.shape[-1]):
            variances = matrix.diagonal(0, -2, -1).clamp_min(torch.finfo(theta.dtype).eps)
            column = matrix[..., j] * variances[..., j, None].rsqrt()
            columns.append((column * variances.rsqrt()).clamp(-1, 1))
            matrix = matrix - column[..., None] * column[..., None, :]
        return self._placed(theta, torch.stack(columns, -1))

    def _matrix(self, theta: Tensor) -> Tensor:
        return correlation_matrix(theta[..., self.places], self.pairs, self.pairs[-1].row + 1)

    def _placed(self, theta: Tensor, matrix: Tensor) -> Tensor:
        theta = theta.clone()
        rows = [one.row for one in self.pairs]
        columns = [one.column for one in self.pairs]
        theta[..., self.places] = matrix[..., rows, columns]
        return theta


def correlation_supports(blocks: Sequence[Matrix], given: Mapping[str, Any]) -> dict[str, Any]:
    """Those that the user has not `given`."""
    for block in blocks:
        for name in (one.name for one in block.pairs if one.name in given):
            low, high = (getattr(given[name], side, math.nan) for side in ("lower_bound", "upper_bound"))
            if len(block.pairs) > 1 or not -1 <= low < high <= 1:
                raise ValueError(
                    f"{name} takes a constraint only if it is an interval within ±1, and its block has just "
                    "two effects. Leave it out, or give priors."
                )
    whole = constraints.interval(-1.0, 1.0)
    return {one.name: whole for block in blocks for one in block.pairs if one.name not in given}


def matrices(pairs: Sequence[Correlation], size: int) -> list[Matrix]:
    """One for each block. The `pairs` end a θ of that `size`."""
    found: list[Matrix] = []
    for place, pair in enumerate(pairs, size - len(pairs)):
        if not found or pair.column > found[-1].pairs[-1].row:
            found.append(Matrix([], []))
        found[-1] = Matrix([*found[-1].pairs, pair], [*found[-1].places, place])
    return found
