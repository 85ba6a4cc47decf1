"""Kalman's recursions, for a linear-Gaussian chain with Gaussian potentials.

The chain is x_{k+1} = A_k x_k + b_k + N(0, C_k), and node k has the potential exp(−½ xᵀJ_k x + η_kᵀx).
Nothing inverts C, so it may be singular. Vectors are columns. Time comes first, and then the groups.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .._base.linalg import log_determinant, shrinkage, symmetric
from .._compile.scan import Kernel, Scan
from .._compile.state import State


class Information(NamedTuple):
    """At each node, of the potentials from it on. By step, of those after its first node."""

    eta: Tensor
    J: Tensor
    later_eta: Tensor
    later_J: Tensor


class Marginals(NamedTuple):
    """At each node, given all potentials. `log_steps` is the chain's part of the log likelihood, by step."""

    mean: Tensor
    covariance: Tensor
    log_steps: Tensor


def backward_information(A: Tensor, b: Tensor, C: Tensor, eta: Tensor, J: Tensor) -> Information:
    found = Information(eta.clone(), J.clone(), torch.empty_like(eta[1:]), torch.empty_like(J[1:]))
    steps, tables = range(len(A)), {"A": A, "b": b, "C": C, "own_eta": eta, "own_J": J}
    kernel = Kernel(
        _pulled_back, steps, tables, steps[::-1], dict(zip(("etas", "Js", "later_eta", "later_J"), found))
    )
    Scan([kernel], State(A.shape[1], A.device, eta=eta[-1], J=J[-1]), steps).run()
    return found


def marginals(A: Tensor, b: Tensor, C: Tensor, eta: Tensor, J: Tensor) -> Marginals:
    """Step 0 is the start, and η and J are the backward ones."""
    found = Marginals(torch.empty_like(eta), torch.empty_like(J), eta.new_empty(eta.shape[:2]))
    steps, tables = range(len(A)), {"A": A, "b": b, "C": C, "eta": eta, "J": J}
    kernel = Kernel(_pushed, steps, tables, records=dict(zip(("means", "covariances", "log_steps"), found)))
    Scan(
        [kernel],
        State(A.shape[1], A.device, mean=torch.zeros_like(eta[0]), covariance=torch.zeros_like(J[0])),
        steps,
    ).run()
    return found


def pulls(b: Tensor, C: Tensor, eta: Tensor, J: Tensor) -> tuple[Tensor, Tensor]:
    """The gradient and curvature of later data's log likelihood, in the mean of the step to η and J."""
    M = shrinkage(C, J).mT
    return M @ (eta - J @ b), symmetric(M @ J)


def _pulled_back(
    A: Tensor, b: Tensor, C: Tensor, own_eta: Tensor, own_J: Tensor, eta: Tensor, J: Tensor
) -> dict[str, Tensor]:
    pull, curvature = pulls(b, C, eta, J)
    later_eta, later_J = A.mT @ pull, symmetric(A.mT @ curvature @ A)
    eta, J = later_eta + own_eta, later_J + own_J
    return {"eta": eta, "J": J, "etas": eta, "Js": J, "later_eta": later_eta, "later_J": later_J}


def _pushed(
    A: Tensor, b: Tensor, C: Tensor, eta: Tensor, J: Tensor, mean: Tensor, covariance: Tensor
) -> dict[str, Tensor]:
    M, forecast = shrinkage(C, J), A @ mean + b
    pull, carried = M.mT @ (eta - J @ forecast), M @ A
    mean, covariance = M @ (forecast + C @ eta), symmetric(carried @ covariance @ carried.mT + M @ C)
    log_step = -0.5 * ((pull * (C @ pull)).sum((1, 2)) + log_determinant(C, J))
    return {
        "mean": mean,
        "covariance": covariance,
        "means": mean,
        "covariances": covariance,
        "log_steps": log_step,
    }
