"""Products, factors and solves of small matrices of nodes. They take torch's own arguments."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import reduce
from typing import Any

import numpy as np

from .elementwise import Nodes, log, sqrt
from .graph import MOST_NODES, Node, Untraceable


def _product(a: Nodes, b: Nodes) -> Any:
    if a.size and 2 * a.size * (b.shape[-1] if b.ndim > 1 else 1) > a.flat[0].graph.most:
        raise Untraceable(
            f"it multiplies matrices of shapes {a.shape} and {b.shape}, which torch does faster"
        )
    return a @ b


def _added(start: Nodes, a: Nodes, b: Nodes, beta: float = 1, alpha: float = 1) -> Any:
    product = _product(a, b) if alpha == 1 else _product(a, b) * alpha
    return product + (start if beta == 1 else start * beta) if beta else product


def _batched(function: Callable[..., tuple[Any, ...]], *matrices: Nodes) -> tuple[Nodes, ...]:
    batch = np.broadcast_shapes(*(one.shape[:-2] for one in matrices))
    if math.prod(batch) * matrices[0].shape[-1] ** 3 > MOST_NODES:
        raise Untraceable(f"it factors matrices of shape {matrices[0].shape}, which torch does faster")
    each = [np.broadcast_to(one, batch + one.shape[-2:]) for one in matrices]
    each = [one.reshape(math.prod(batch), *one.shape[-2:]) for one in each]
    return tuple(np.array(column, object) for column in zip(*map(function, *each)))


def _cholesky(a: Nodes) -> tuple[Nodes, Node]:
    """Also the order of the first minor that is not positive, or zero."""
    zero = a[0, 0].graph.constant(0)
    root, failed = np.full(a.shape, zero), zero
    for j in range(len(a)):
        rest = a[j:, j] - root[j:, :j] @ root[j, :j] if j else a[:, 0]
        failed = (failed.equals(0) & ~(rest[0] > 0)).where(j + 1, failed)
        root[j, j] = sqrt(rest[0])
        root[j + 1 :, j] = rest[1:] * (1 / root[j, j])
    return root, failed


def _substituted(a: Nodes, b: Nodes, upper: bool, is_unit: bool = False) -> Nodes:
    if upper:
        return _substituted(a[::-1, ::-1], b[::-1], False, is_unit)[::-1]
    x = b.copy()
    for i in range(len(a)):
        rest = x[i] - a[i, :i] @ x[:i] if i else x[i]
        x[i] = rest if is_unit else rest * (1 / a[i, i])
    return x


def _eliminated(a: Nodes, b: Nodes) -> tuple[Nodes, Node, Node, Node]:
    """With partial pivoting: a⁻¹ b, the determinant, the log of its size, and whether a is singular."""
    size, rows = len(a), np.concatenate([a, b], 1)
    sign = a[0, 0].graph.constant(1)
    for j in range(size):
        for i in range(j + 1, size):
            swaps, pairs = abs(rows[i, j]) > abs(rows[j, j]), list(zip(rows[j, j:], rows[i, j:]))
            rows[j, j:] = [swaps.where(lower, upper) for upper, lower in pairs]
            rows[i, j:] = [swaps.where(upper, lower) for upper, lower in pairs]
            sign = swaps.where(-sign, sign)
        inverse = rows[j, j].equals(0).where(0.0, 1 / rows[j, j])
        for i in range(j + 1, size):
            rows[i, j + 1 :] = rows[i, j + 1 :] - rows[j, j + 1 :] * (rows[i, j] * inverse)
    pivots = rows.diagonal().tolist()
    return (
        _substituted(rows[:, :size], rows[:, size:], True),
        reduce(operator.mul, pivots, sign),
        reduce(operator.add, [log(abs(one)) for one in pivots]),
        reduce(operator.or_, [one.equals(0) for one in pivots]),
    )


def _identity(a: Nodes) -> Nodes:
    graph = a.flat[0].graph
    return np.where(np.eye(a.shape[-1], dtype=bool), np.array(graph.constant(1)), np.array(graph.constant(0)))


def _cholesky_ex(a: Nodes, upper: bool = False, check_errors: bool = False) -> tuple[Nodes, Nodes]:
    root, failed = _batched(_cholesky, a.swapaxes(-1, -2) if upper else a)
    return root.swapaxes(-1, -2) if upper else root, failed


def _solve_triangular(
    a: Nodes, b: Nodes, upper: bool, left: bool = True, unitriangular: bool = False
) -> Nodes:
    if not left:
        flipped = _solve_triangular(a.swapaxes(-1, -2), b.swapaxes(-1, -2), not upper, True, unitriangular)
        return flipped.swapaxes(-1, -2)
    return _batched(lambda a, b: (_substituted(a, b, upper, unitriangular),), a, b)[0]


def _cholesky_solve(b: Nodes, root: Nodes, upper: bool = False) -> Nodes:
    root = root.swapaxes(-1, -2) if upper else root
    return _batched(lambda a, b: (_substituted(a.T, _substituted(a, b, False), True),), root, b)[0]


def _solve(a: Nodes, b: Nodes, left: bool = True, check_errors: bool = False) -> tuple[Any, ...]:
    """Torch's own also gives its factors, which only its gradient reads."""
    if not left:
        raise Untraceable("solve with left=False is not among the operations that compile")
    is_vector = b.ndim == 1 or b.shape == a.shape[:-1]
    x = _batched(_eliminated, a, b[..., None] if is_vector else b)[0]
    unused = a.flat[0].graph.constant(np.nan)
    return x, unused, unused, _batched(_eliminated, a, a[..., :0])[3]


def _slogdet(a: Nodes) -> tuple[Any, Nodes]:
    _, determinant, size, _ = _batched(_eliminated, a, a[..., :0])
    return [(one > 0) - (one < 0) for one in determinant], size


def _cross(a: Nodes, b: Nodes, dim: int = -1) -> Nodes:
    return np.roll(a, -1, dim) * np.roll(b, 1, dim) - np.roll(a, 1, dim) * np.roll(b, -1, dim)


def _layer_norm(x: Nodes, shape: Any, weight: Nodes | None, bias: Nodes | None, eps: float) -> Any:
    axes, size = tuple(range(-len(shape), 0)), float(np.prod(shape))
    mean = x.sum(axes, keepdims=True) / size
    gain = 1 / np.frompyfunc(sqrt, 1, 1)(((x - mean) * (x - mean)).sum(axes, keepdims=True) / size + eps)
    scaled = (x - mean) * gain if weight is None else (x - mean) * gain * weight
    return scaled if bias is None else scaled + bias, mean, gain


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("dot", "mv", "mm", "bmm"), _product),
    **dict.fromkeys(("addmv", "addmm", "baddbmm"), _added),
    "trace": np.trace,
    "linalg_cross": _cross,
    "native_layer_norm": _layer_norm,
    "linalg_cholesky_ex": _cholesky_ex,
    "linalg_solve_triangular": _solve_triangular,
    "cholesky_solve": _cholesky_solve,
    "_linalg_solve_ex": _solve,
    "linalg_inv_ex": lambda a, check_errors=False: _batched(_eliminated, a, _identity(a))[::3],
    "_linalg_det": lambda a: _batched(_eliminated, a, a[..., :0])[1],
    "_linalg_slogdet": _slogdet,
}
