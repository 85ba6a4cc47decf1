"""The paper's regression targets. Each is `(K, N, d)`, and given X_k and Y its mean is the control.

The window of step k is the steps k to e_k − 1, which span ε_k = t_{e_k} − t_k.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._base.inputs import check_choice, check_positive
from .._sde.dynamics import Dynamics
from .._sde.modes import simulating
from .._sde.paths import Paths

TARGETS = ("projected", "raw", "state", "terminal", "transported")


def check_target(target: str, window: float | None) -> float | None:
    check_choice(target, "target", TARGETS)
    if window is not None and target in ("terminal", "transported"):
        raise ValueError(f"The {target} target has no window; leave window out, or use target='projected'.")
    return None if window is None else check_positive(window, "window")


def paper_target(target: str, paths: Paths, window: float | None, sde: Any = None) -> Tensor:
    ts = paths.ts
    ends = _window_ends(ts, window)
    if target == "state":
        return _state_target(paths.dynamics(sde), paths.xs.flatten(2), ends)
    if target == "terminal":
        _check_terminal(paths.dynamics(sde), paths.xs.flatten(2))
        ends = torch.full_like(ends, len(ends))
    increments = paths.increments().detach().clone() if target == "raw" else paths.projected(sde)
    if (ends != torch.arange(1, len(ts), device=ts.device)).any():
        _sum_windows(increments, ends)
    return increments.div_((ts[ends] - ts[:-1]).to(increments)[:, None, None])


def _sum_windows(increments: Tensor, ends: Tensor) -> None:
    """Row k becomes the sum of its window, in place: fresh memory costs more than this arithmetic."""
    totals = [*increments, torch.empty_like(increments[0])]
    running, step = (torch.zeros_like(totals[0], dtype=torch.float64) for _ in range(2))
    for row in totals[:-1]:
        step.copy_(row)
        row.copy_(running)
        running += step
    totals[-1].copy_(running)
    for row, end in zip(totals, ends.tolist()):  # Every end lies ahead, so it is not yet overwritten.
        torch.sub(totals[end], row, out=row)


def _window_ends(ts: Tensor, window: float | None) -> Tensor:
    """e_k: the grid point nearest t_k + ε, at least one step on and at most T."""
    ends = torch.arange(1, len(ts), device=ts.device)
    if window is None:
        return ends
    return torch.maximum(ends, torch.searchsorted((ts[1:] + ts[:-1]) / 2, ts[:-1] + window))


def _state_target(dynamics: Dynamics, xs: Tensor, ends: Tensor) -> Tensor:
    """σ† ((X_{t+ε} − X_t)/ε − b), from Theorem 2."""
    rows = []
    with simulating(dynamics):
        for k, end in enumerate(ends.tolist()):
            b, sigma = dynamics.at(k, xs[k])
            rows.append(sigma.solve((xs[end] - xs[k]) / float(dynamics.ts[end] - dynamics.ts[k]) - b))
    return torch.stack(rows)


def _check_terminal(dynamics: Dynamics, xs: Tensor) -> None:
    with simulating(dynamics):
        # States from every time are tried at every time, so that a single path is enough to tell.
        mixed = xs[:: max(1, dynamics.K // 8), :32].flatten(0, 1)
        for k in range(dynamics.K):
            x = torch.cat([xs[k], mixed])
            b, sigma = dynamics.at(k, x)
            if k == 0:
                first = sigma.values()[:1]
            cause = "its drift depends on the state" if (b != b[:1]).any() else None
            cause = "its σ changes with the state or time" if (sigma.values() != first).any() else cause
            if cause:
                raise ValueError(
                    "The terminal target needs constant σ and a drift that depends on time alone "
                    f"(Theorem 11), but in this SDE {cause}. Use target='projected'."
                )
