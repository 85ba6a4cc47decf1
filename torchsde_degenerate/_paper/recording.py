"""Simulating an SDE while keeping its Brownian increments."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
import torchsde
from torch import Tensor
from torchsde._core import base_sde, methods

from .._base.calculus import differentiating
from .._base.inputs import as_grid, as_states, check_choice
from .._base.limits import check_memory
from .._base.random import draw_seed, normal
from .._sde.dynamics import Dynamics, check_finite, scale_noise
from .._sde.modes import simulating
from .._sde.paths import Paths
from .._sde.schemes import euler_paths
from .._sde.torchsde import FlatSDE

_LEVY_AREAS = {"srk": "space-time", "log_ode": "foster"}
_SOLVERS = ("euler", "milstein", "srk", "midpoint", "reversible_heun", "heun", "log_ode", "euler_heun")


def record(
    sde: Any,
    x0: Any,
    ts: Any,
    *,
    bm: Any = None,
    generator: torch.Generator | None = None,
    method: str | None = None,
    names: Mapping[str, str] | None = None,
) -> Paths:
    """Simulate `sde` with exactly one step for each interval of `ts`. No gradient flows through the paths.

    Args:
        x0: `(N, *state)`.
        bm: A torchsde Brownian object to take the increments from.
        generator: The source of the increments otherwise. The default is torch's global one.
        method: A torchsde solver. The default is Euler–Maruyama, with Itô's correction if the SDE is
            Stratonovich.
        names: Renamed methods, as in `torchsde.sdeint`.
    """
    ts, x = as_grid(ts), as_states(x0, sde)
    if x.ndim < 2 or not x.numel():
        raise ValueError(
            f"x0 must be a batch of states, (N, *state); got shape {tuple(x.shape)}. For N paths from one "
            "state, pass x0.expand(N, -1)."
        )
    if bm is not None and generator is not None:
        raise ValueError("Pass bm or generator, not both: bm already fixes the noise.")
    if method is not None:
        check_choice(method, "method", _SOLVERS)
    dynamics = Dynamics(sde, x, ts, names, None if bm is None else bm.shape[-1])
    shape = dynamics.K, len(x), dynamics.d
    check_memory((len(ts), len(x), dynamics.n + dynamics.d), x.dtype, "These paths", "Record fewer at once")
    if bm is not None and tuple(bm.shape) not in (shape[1:], (len(x), *dynamics.noise_shape)):
        raise ValueError(f"bm must have size {shape[1:]}; got {tuple(bm.shape)}.")
    if bm is not None and torch.device(bm.device).type != x.device.type:
        raise ValueError(f"bm is on {bm.device} but x0 is on {x.device}. Move both to one device.")

    x = x.flatten(1)
    with simulating(dynamics):
        if method in (None, "euler") and (method is None or sde.sde_type == "ito"):
            if bm is None:
                dB = scale_noise(dynamics, normal(shape, x, generator))
            else:
                dB = _read(bm, ts).to(x.dtype)
            xs = euler_paths(dynamics, x, dB)
        else:
            xs, dB = _solve(dynamics, x, str(method), bm, generator)
    check_finite(ts, xs)
    return Paths(ts, dynamics.shaped(xs), dB.unflatten(2, dynamics.noise_shape), sde, names)


def _read(bm: Any, ts: Tensor) -> Tensor:
    # Rounding may put a grid's end just outside the Brownian object's own interval, which would warn.
    times = ts.tolist()
    inner = getattr(bm, "bm", bm)  # Ours wraps theirs, and a path or a tree wraps an interval.
    inner = getattr(inner, "_interval", inner)
    start, stop = getattr(inner, "_start", times[0]), getattr(inner, "_end", times[-1])
    if start > times[0] + 0.01 * (times[1] - times[0]) or stop < times[-1] - 0.01 * (times[-1] - times[-2]):
        raise ValueError(f"bm covers [{start:g}, {stop:g}], but ts runs from {times[0]:g} to {times[-1]:g}.")
    times = ts.clamp(start, stop).tolist()
    return torch.stack([bm(a, b).flatten(1) for a, b in zip(times, times[1:])])


def _solve(
    dynamics: Dynamics, x: Tensor, method: str, bm: Any, generator: torch.Generator | None
) -> tuple[Tensor, Tensor]:
    """One step of a torchsde solver for each interval; `sdeint` would choose its own."""
    ts = dynamics.ts
    # Milstein differentiates g, and silently becomes Euler under inference mode.
    with differentiating(), torch.no_grad():
        if bm is None:
            bm = torchsde.BrownianInterval(
                float(ts[0]),
                float(ts[-1]),
                (len(x), dynamics.d),
                x.dtype,
                x.device,
                entropy=draw_seed(generator),
                dt=float(ts.diff().mean()),
                levy_area_approximation=_LEVY_AREAS.get(method, "none"),
            )
        sde = base_sde.ForwardSDE(FlatSDE(dynamics))
        solver = methods.select(method, sde.sde_type)(
            sde=sde, bm=bm, dt=None, adaptive=False, rtol=None, atol=None, dt_min=None, options={}
        )
        times, xs = ts.to(x.device, copy=True), [x.clone()]
        extra = solver.init_extra_solver_state(times[0], xs[0])
        for a, b in zip(times, times[1:]):
            state, extra = solver.step(a, b, xs[-1], extra)
            xs.append(state.detach().to(x.dtype))
    return torch.stack(xs), _read(bm, ts).to(x.dtype)
