"""σ at one time on a batch of N flat states, in the form that its structure allows.

n is the size of a state and d the number of noise channels. A leading axis of 1 means that all paths
share the value.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from .._base.limits import check_memory
from .._base.linalg import matvec
from .projection import apply_basis, row_basis

Projection = Callable[[Tensor], Tensor]


class Sigma:
    """A diffusion coefficient. Subclasses give `matrix`, and override what they can do without it."""

    @property
    def channels(self) -> int:
        return self.values().shape[-1]

    def matrix(self) -> Tensor:
        """`(N or 1, n, d)`."""
        raise NotImplementedError

    def apply(self, v: Tensor) -> Tensor:
        """σ v."""
        return matvec(self.matrix(), v)

    def add_to(self, x: Tensor, v: Tensor) -> Tensor:
        """x + σ v, in place."""
        return x.add_(self.apply(v))

    def adjoint(self, v: Tensor) -> Tensor:
        """σᵀ v."""
        return matvec(self.matrix().mT, v)

    def left(self, rows: Tensor) -> Tensor:
        """L σ for L `(N or 1, k, n)`."""
        matrix = self.matrix().to(rows.dtype)
        if len(rows) == 1 < len(matrix):  # One large product, in place of N small ones.
            return (matrix.mT @ rows[0].T).mT
        return rows @ matrix

    def select(self, rows: Tensor) -> Sigma:
        """σ for those paths."""
        matrix = self.matrix()
        return Dense(matrix if len(matrix) == 1 else matrix.index_select(0, rows))

    def scaled(self, factor: Tensor | float) -> Sigma:
        """σ times a number, or times one `(N, 1)` for each path."""
        return Dense(self.matrix() * (factor[..., None] if isinstance(factor, Tensor) else factor))

    def values(self) -> Tensor:
        """The numbers that define σ, one path to a row, for comparing it between states and times."""
        return self.matrix()

    def projection(self) -> Projection:
        """v ↦ P v, factored once."""
        return partial(apply_basis, row_basis(distinct(self.matrix().detach())))

    def solve(self, v: Tensor) -> Tensor:
        """σ† v: the least noise that moves the state by `v`, whatever the units of each row."""
        matrix = distinct(self.matrix())
        scale = matrix.abs().amax(2)
        scale = torch.where(scale > 0, scale, torch.inf)
        inverse = torch.linalg.pinv((matrix / scale[..., None]).double(), rtol=30 * torch.finfo(v.dtype).eps)
        return matvec(inverse.to(v.dtype), v / scale)


def distinct(values: Tensor) -> Tensor:
    """One row where all are the same. Waits for the device, so it is skipped off the CPU."""
    same = values.device.type == "cpu" and len(values) > 1 and torch.equal(values[1:], values[:-1])
    return values[:1] if same else values


@dataclass
class Dense(Sigma):
    g: Tensor

    def matrix(self) -> Tensor:
        return self.g

    def add_to(self, x: Tensor, v: Tensor) -> Tensor:
        return x.addmm_(v, self.g[0].T) if len(self.g) == 1 else super().add_to(x, v)


@dataclass
class Diagonal(Sigma):
    g: Tensor

    def matrix(self) -> Tensor:
        return torch.diag_embed(self.g)

    def apply(self, v: Tensor) -> Tensor:
        return self.g * v

    adjoint = apply

    def left(self, rows: Tensor) -> Tensor:
        return rows * self.g[:, None]

    def scaled(self, factor: Tensor | float) -> Sigma:
        return Diagonal(self.g * factor)

    def values(self) -> Tensor:
        return self.g

    def projection(self) -> Projection:
        return partial(torch.mul, self.g != 0)

    def select(self, rows: Tensor) -> Sigma:
        return self if len(self.g) == 1 else Diagonal(self.g.index_select(0, rows))

    def solve(self, v: Tensor) -> Tensor:
        return torch.where(self.g != 0, v / self.g, 0)


class Implicit(Sigma):
    """σ known only through v ↦ σ v. Its matrix costs d products and is built only if asked for."""

    def __init__(self, product: Callable[[Tensor], Tensor], x: Tensor, d: int) -> None:
        self.product, self.x, self.d = product, x, d
        self._matrix: Tensor | None = None

    @property
    def channels(self) -> int:
        return self.d

    def apply(self, v: Tensor) -> Tensor:
        return self.product(v)

    def matrix(self) -> Tensor:
        if self._matrix is None:
            check_memory((*self.x.shape, self.d), self.x.dtype, "σ as a matrix", "Define g too")
            units = torch.eye(self.d, dtype=self.x.dtype, device=self.x.device)
            self._matrix = torch.stack([self.product(e.repeat(len(self.x), 1)) for e in units], 2)
        return self._matrix

    def values(self) -> Tensor:
        # The image of one generic vector tells two matrices apart without forming either.
        generic = torch.arange(1, self.d + 1, device=self.x.device).to(self.x).sin()
        return self.product(generic.repeat(len(self.x), 1))
