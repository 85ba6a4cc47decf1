"""Gaussian laws for a step's noise, with their exact ratio to the chain's N(0, I).

Drawing w = μ + S ξ with ξ ~ N(0, I) adds ½|ξ|² − ½|w|² + log det S to the log weight. With S = I and
μ = √h u, that is Girsanov's −u·ΔW − ½|u|² h.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .._base.linalg import cholesky_pair, log_diagonal, matvec, row_sums
from .._base.random import quick_normal
from .protocols import Draw


class FullScale(NamedTuple):
    """S as a matrix. Here and below, the leading axis is as for `matvec`."""

    matrix: Tensor
    inverse: Tensor
    log_det: Tensor

    def apply(self, v: Tensor) -> Tensor:
        return matvec(self.matrix, v)

    def undo(self, v: Tensor) -> Tensor:
        return matvec(self.inverse, v)


class LowRankScale(NamedTuple):
    """S = I − Uᵀ V, with S⁻¹ = I + Vᵀ W."""

    U: Tensor
    V: Tensor
    W: Tensor
    log_det: Tensor

    def apply(self, v: Tensor) -> Tensor:
        return v - matvec(self.U.mT, matvec(self.V, v))

    def undo(self, v: Tensor) -> Tensor:
        return v + matvec(self.V.mT, matvec(self.W, v))


class TriangularScale(NamedTuple):
    """S with exp(`log_diagonal`) `(N, d)` on its diagonal, and `lower` under it, row by row."""

    log_diagonal: Tensor
    lower: Tensor

    @property
    def log_det(self) -> Tensor:
        return row_sums(self.log_diagonal)

    def apply(self, v: Tensor) -> Tensor:
        result = v * self.log_diagonal.exp()
        for entry, (i, j) in enumerate(lower_entries(v.shape[1]) if self.lower.numel() else ()):
            result[:, i] += self.lower[:, entry] * v[:, j]
        return result

    def undo(self, v: Tensor) -> Tensor:
        if not self.lower.numel():
            return v * (-self.log_diagonal).exp()
        gains, entries = (-self.log_diagonal).exp(), iter(self.lower.unbind(1))
        solved: list[Tensor] = []
        for i, rest in enumerate(v.unbind(1)):
            for earlier in solved[:i]:
                rest = torch.addcmul(rest, next(entries), earlier, value=-1)
            solved.append(rest * gains[:, i])
        return torch.stack(solved, 1)


class MixedScale(NamedTuple):
    """S = `matrix` `(1, d, d)` times a lower `triangle` `(N, r, r)` that acts on the first r entries."""

    triangle: Tensor
    matrix: Tensor
    inverse: Tensor
    log_det: Tensor

    def apply(self, v: Tensor) -> Tensor:
        leading, rest = v.tensor_split([self.triangle.shape[1]], 1)
        return matvec(self.matrix, torch.cat([matvec(self.triangle, leading), rest], 1))

    def undo(self, v: Tensor) -> Tensor:
        leading, rest = matvec(self.inverse, v).tensor_split([self.triangle.shape[1]], 1)
        solved = torch.linalg.solve_triangular(self.triangle, leading[..., None], upper=False)
        return torch.cat([solved[..., 0], rest], 1)


def lower_entries(d: int) -> list[tuple[int, int]]:
    return [(i, j) for i in range(d) for j in range(i)]


Scale = FullScale | LowRankScale | TriangularScale | MixedScale


@dataclass
class GaussianLaw:
    """w = `mean` + S ξ, where S applies `scales` in order."""

    mean: Tensor
    scales: Sequence[Scale] = ()

    def sample(self, generator: torch.Generator | None) -> Draw:
        return self.at(quick_normal(self.mean.shape, self.mean, generator))

    def at(self, xi: Tensor) -> Draw:
        noise = self.mean + self._scaled(xi)
        return Draw(noise, torch.add(self._log_det(), row_sums((xi - noise) * (xi + noise)), alpha=0.5))

    def whiten(self, v: Tensor) -> Tensor:
        """S⁻¹ v."""
        for scale in reversed(self.scales):
            v = scale.undo(v)
        return v

    def across(self, frame: Tensor, xi: Tensor) -> tuple[Tensor, Tensor]:
        (num, d), k = self.mean.shape, frame.shape[1]
        noise = self.mean + self._scaled(xi)
        # The density of the whole, over that of the part along the frame given the rest.
        along = torch.stack([self.whiten(row.expand(num, -1)) for row in frame.unbind(1)], 1)
        root, inverse = cholesky_pair(along @ along.mT)
        across = xi - matvec(along.mT, matvec(inverse.mT, matvec(inverse, matvec(along, xi))))
        log_density = -0.5 * (row_sums(across.square()) + (d - k) * math.log(2 * math.pi))
        log_density = log_density - self._log_det() - log_diagonal(root)
        return noise - matvec(frame.mT, matvec(frame, noise)), log_density

    def _scaled(self, v: Tensor) -> Tensor:
        for scale in self.scales:
            v = scale.apply(v)
        return v

    def _log_det(self) -> Tensor:
        num, total = len(self.mean), None
        for scale in self.scales:
            each = scale.log_det
            each = each if len(each) in (1, num) else each.repeat_interleave(num // len(each))
            total = each if total is None else total + each
        return self.mean.new_zeros(()) if total is None else total
