"""A Kalman smoother for a linear-Gaussian chain with Gaussian potentials, in log K batched operations.

The chain is x_{k+1} = A_k x_k + b_k + N(0, C_k), and node k has the potential exp(−½ xᵀJ_k x + η_kᵀx).
Nothing inverts C, so it may be singular. The associative form is that of Särkkä and García-Fernández (2021).
Vectors are columns, and time comes first.
"""

from __future__ import annotations

import torch
from torch import Tensor

from .._base.linalg import batch_last, identity_like, is_long, product

Elements = tuple[Tensor, ...]

# Entries of A at one step, from which the recursion wins, as it does a third of the arithmetic. The scan's
# is faster for small matrices.
_WIDE, _WIDE_IF_SMALL = 768, 4096


def shrinkage(C: Tensor, J: Tensor) -> Tensor:
    """(I + C J)⁻¹."""
    matrix = _widening(C, J)
    if matrix.shape[-1] == 1:
        return matrix.reciprocal()
    if matrix.shape[-1] > 2 or not is_long(matrix):
        return batch_last(torch.linalg.inv_ex(matrix).inverse)
    adjugate = matrix.flip(-2, -1).mT * matrix.new_tensor([[1, -1], [-1, 1]])
    return adjugate / _determinant(matrix)[..., None, None]


def log_determinant(C: Tensor, J: Tensor) -> Tensor:
    """log det(I + C J)."""
    matrix = _widening(C, J)
    return _determinant(matrix).abs().log() if matrix.shape[-1] <= 2 else matrix.slogdet().logabsdet


def symmetric(matrix: Tensor) -> Tensor:
    return matrix if matrix.shape[-1] == 1 else torch.lerp(matrix, matrix.mT, 0.5)


def backward_information(A: Tensor, b: Tensor, C: Tensor, eta: Tensor, J: Tensor) -> tuple[Tensor, Tensor]:
    """η and J, at each node, of all the potentials from that node on."""
    A, b, C, eta, J = map(batch_last, (A, b, C, eta, J))
    if _is_wide(A):
        found = [(eta[-1], J[-1])]
        for k in reversed(range(len(A))):
            found.append(_pulled_back((A[k], b[k], C[k], eta[k], J[k]), *found[-1]))
        etas, Js = zip(*reversed(found))
        return torch.stack(etas), torch.stack(Js)
    return _suffixes((A, b, C, eta[:-1], J[:-1]), eta[-1:], J[-1:])


def marginals(A: Tensor, b: Tensor, C: Tensor, eta: Tensor, J: Tensor) -> tuple[Tensor, Tensor]:
    """Means and covariances given all potentials. Step 0 is the start; η and J are the backward ones."""
    A, b, C, eta, J = map(batch_last, (A, b, C, eta, J))
    M = shrinkage(C, J)
    A, b, C = product(M, A), product(M, b + product(C, eta)), product(M, C)
    if _is_wide(A):
        for k in range(1, len(A)):
            b[k], C[k] = _pushed((A[k], b[k], C[k]), b[k - 1], C[k - 1])
    else:
        _accumulate(A, b, C)
    return b, symmetric(C)


def _is_wide(A: Tensor) -> bool:
    return A[0].numel() >= (_WIDE_IF_SMALL if is_long(A) else _WIDE)


def _widening(C: Tensor, J: Tensor) -> Tensor:
    return product(C, J) + (1 if C.shape[-1] == 1 else identity_like(C))


def _determinant(matrix: Tensor) -> Tensor:
    """Of size one or two."""
    entries = matrix.flatten(-2).unbind(-1)
    return entries[0] if len(entries) == 1 else entries[0] * entries[3] - entries[1] * entries[2]


def _pulled_back(step: Elements, eta: Tensor, J: Tensor, M: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """A node's own potential times the next node's, carried back through the step between them."""
    A, b, C, own_eta, own_J = step
    behind = product(shrinkage(C, J) if M is None else M, A).mT
    return product(behind, eta - product(J, b)) + own_eta, symmetric(product(product(behind, J), A)) + own_J


def _pushed(step: Elements, mean: Tensor, covariance: Tensor) -> tuple[Tensor, Tensor]:
    A, b, C = step
    return product(A, mean) + b, product(product(A, covariance), A.mT) + C


def _joined(earlier: Elements, later: Elements) -> Elements:
    (A1, b1, C1, *_), (A2, b2, C2, eta2, J2) = earlier, later
    M = shrinkage(C1, J2)
    ahead = product(A2, M)
    b, C = product(ahead, b1 + product(C1, eta2)) + b2, symmetric(product(product(ahead, C1), A2.mT)) + C2
    return product(ahead, A1), b, C, *_pulled_back(earlier, eta2, J2, M)


def _part(elements: Elements, rows: slice) -> Elements:
    return tuple(one[rows] for one in elements)


def _suffixes(steps: Elements, last_eta: Tensor, last_J: Tensor) -> tuple[Tensor, Tensor]:
    """At every node, given the last: first at every other one, by pairs of steps, and then between those."""
    if not (count := len(steps[0])):
        return last_eta, last_J
    odd = count % 2  # The pairs end at the last node.
    known = last_eta, last_J
    if count > 1:
        pairs = _joined(_part(steps, slice(odd, None, 2)), _part(steps, slice(odd + 1, None, 2)))
        known = _suffixes(pairs, last_eta, last_J)
    between = _pulled_back(_part(steps, slice(1 - odd, None, 2)), *_part(known, slice(1 - odd, None)))
    eta, J = (batch_last(one.new_empty(count + 1, *one.shape[1:])) for one in known)
    (eta[odd::2], J[odd::2]), (eta[1 - odd :: 2], J[1 - odd :: 2]) = known, between
    return eta, J


def _accumulate(A: Tensor, b: Tensor, C: Tensor) -> None:
    """`b` and `C` become those of all the steps so far: first after each pair, and then between those."""
    if len(A) < 2:
        return
    firsts, seconds, rest = slice(0, -1, 2), slice(1, None, 2), slice(2, None, 2)
    means, covariances = _pushed(_part((A, b, C), seconds), b[firsts], C[firsts])
    _accumulate(product(A[seconds], A[firsts]), means, covariances)
    b[seconds], C[seconds] = means, covariances
    b[rest], C[rest] = _pushed(_part((A, b, C), rest), b[1:-1:2], C[1:-1:2])
