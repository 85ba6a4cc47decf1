"""Linear algebra on long batches of small matrices."""

from __future__ import annotations

import torch
from torch import Tensor

_UNROLLED = 4  # Up to this size, whole-batch arithmetic beats one LAPACK call for each matrix.


def matvec(matrix: Tensor, v: Tensor) -> Tensor:
    """`(B, a, b)` times `(N, b)`. B is 1, N, or the number of equal groups of consecutive rows."""
    groups = matrix.shape[0]
    if groups == 1:
        return v * matrix[0, :, 0] if matrix.shape[2] == 1 else v @ matrix[0].T
    if groups != v.shape[0]:
        return (v.unflatten(0, (groups, -1)) @ matrix.mT).flatten(0, 1)
    if matrix.shape[2] <= _UNROLLED:
        result = matrix[..., 0] * v[:, :1]
        for j in range(1, matrix.shape[2]):
            result = torch.addcmul(result, matrix[..., j], v[:, j : j + 1])
        return result
    return torch.bmm(v.unsqueeze(1), matrix.mT).squeeze(1)  # With a column instead, MKL is ten times slower.


def by_row(blocks: Tensor, like: Tensor) -> Tensor:
    """One entry for each row of `like`, from one for each of its blocks."""
    return blocks if len(blocks) == len(like) else blocks.repeat_interleave(len(like) // len(blocks), 0)


def for_rows(blocks: Tensor, like: Tensor) -> Tensor:
    """As `by_row`, but a single entry stays one, which broadcasts."""
    return blocks if len(blocks) == 1 else by_row(blocks, like)


def row_sums(values: Tensor) -> Tensor:
    """`values.sum(1)`, which torch does slowly for a few columns."""
    return values[:, 0] if values.shape[1] == 1 else values @ values.new_ones(values.shape[1])


def cholesky(matrix: Tensor) -> Tensor:
    """L with L Lᵀ = `matrix`. It holds NaN where that is not positive definite."""
    if matrix.shape[-1] == 1:
        return matrix.sqrt()
    root, failed = torch.linalg.cholesky_ex(matrix)
    return root.masked_fill(failed[..., None, None] > 0, torch.nan)


def cholesky_pair(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The `cholesky` root L of `matrix` `(N, d, d)`, and L⁻¹."""
    size = matrix.shape[1]
    if size == 1:
        root = matrix.sqrt()
        return root, root.reciprocal()
    if size > _UNROLLED or len(matrix) < 16 * size**2:
        root = cholesky(matrix)
        return root, torch.linalg.solve_triangular(root, identity_like(root), upper=False)
    zero = torch.zeros_like(matrix[:, 0, 0])
    L, W = ([[zero] * size for _ in range(size)] for _ in range(2))
    for i in range(size):
        for j in range(i + 1):
            rest = matrix[:, i, j]
            for m in range(j):
                rest = torch.addcmul(rest, L[i][m], L[j][m], value=-1)
            L[i][j] = rest.sqrt() if i == j else rest * W[j][j]
        W[i][i] = L[i][i].reciprocal()
        for j in range(i):
            W[i][j] = -W[i][i] * sum((L[i][m] * W[m][j] for m in range(j + 1, i)), L[i][j] * W[j][j])
    root, inverse = (torch.stack(sum(rows, [])).T.unflatten(1, (size, size)) for rows in (L, W))
    return root, inverse


def log_diagonal(root: Tensor) -> Tensor:
    """The log determinant of triangular matrices `(N, d, d)`."""
    return row_sums(root.diagonal(0, 1, 2).log())


def inverse_and_logdet(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Of `(N, k, k)`, with the log of the absolute determinant. Neither is finite where it is singular."""
    if matrix.shape[1] == 1:
        return matrix.reciprocal(), matrix[:, 0, 0].abs().log()
    return torch.linalg.inv_ex(matrix).inverse, matrix.slogdet().logabsdet


def shrinkage(C: Tensor, J: Tensor) -> Tensor:
    """(I + C J)⁻¹."""
    matrix = C @ J + identity_like(C)
    return matrix.reciprocal() if matrix.shape[-1] == 1 else torch.linalg.inv_ex(matrix).inverse


def log_determinant(C: Tensor, J: Tensor) -> Tensor:
    """log det(I + C J)."""
    return (C @ J + identity_like(C)).slogdet().logabsdet


def symmetric(matrix: Tensor) -> Tensor:
    return matrix if matrix.shape[-1] == 1 else (matrix + matrix.mT) / 2


def identity_like(matrix: Tensor) -> Tensor:
    return torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)
