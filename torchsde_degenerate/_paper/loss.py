"""Algorithm 1 and its variants as a training loss."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._base.calculus import differentiating, spread
from .._base.inputs import as_tensor, check_choice, check_count, check_shape, model_times
from .._base.random import uniform
from .._conditions.evidence import Evidence
from .._conditions.observation import Observation, Pool
from .._guides.forecast_fit import GUIDE_PATHS, fit_forecast
from .._proposals.control import ControlFunction
from .._proposals.network import ControlNetwork
from .._sde.chain import Chain
from .._sde.dynamics import Dynamics
from .._sde.grid import Grid
from .._sde.modes import simulating
from .._sde.paths import Paths
from .._sde.start import Start
from .targets import check_target, paper_target
from .transport import Transport, is_differentiable


class DegenerateBridgeLoss(nn.Module):
    """The mean over paths of Σ_k h_k |u(t_k, X_k, Y) − target_k|² (equations 7 and 8).

    Args:
        target: `"projected"` (Algorithm 1), `"raw"` (Corollary 1), `"state"` (Theorem 2), `"terminal"`
            (Theorem 11) or `"transported"`.
        window: ε, rounded to whole steps and cut off at T. The default is one step.
        horizon: r. Only times t_k ≤ r count. The default is every step.
        num_times: How many random steps of each path to use in a call. The default is all.
        reduction: `"mean"`, `"sum"`, or `"none"` for one value a path.
        sde: For paths that do not carry theirs. It does not become a submodule.
        observe, noise_std: G and its noise, for the transported target. Without `observe`, y must be an
            exact affine function of the endpoint.
    """

    def __init__(
        self,
        target: str = "projected",
        window: float | None = None,
        *,
        horizon: float | None = None,
        num_times: int | None = None,
        reduction: str = "mean",
        sde: Any = None,
        observe: Callable[[Tensor], Any] | None = None,
        noise_std: Any = 0.0,
    ) -> None:
        super().__init__()
        check_choice(reduction, "reduction", ("mean", "sum", "none"))
        self.target, self.window, self.reduction = target, check_target(target, window), reduction
        self.horizon = None if horizon is None else float(as_tensor(horizon, "horizon"))
        self.num_times = None if num_times is None else check_count(num_times, "num_times")
        self._given = sde, observe, noise_std

    def forward(
        self,
        control: ControlFunction,
        paths: Paths,
        y: Any,
        weights: Any = None,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """`control(t, x, y)` maps `(M,)`, `(M, *state)` and `(M, ...)` to `(M, *noise)`.

        `y` has one row for each path, which the control gets in its own shape and dtype. `weights` `(N,)`
        multiply the paths' losses. `t` has the dtype of `x`. A `ControlNetwork` gets y as flat floats, and t
        with as many digits as the grid needs.
        """
        ts, xs, num = paths.ts, paths.xs, len(paths)
        y = _for_each_path(y, paths)
        steps = len(ts) - 1
        if self.horizon is not None:
            steps = int((ts[:-1] <= self.horizon + 1e-3 * ts.diff()).sum())
            if not steps:
                raise ValueError(f"horizon must be at least t0 = {ts[0]:g}; got {self.horizon:g}.")
        target = self.targets(paths, y)
        if self.num_times is None or self.num_times >= steps:
            k = torch.arange(steps, device=xs.device)[:, None].expand(-1, num)
            target, x = target[:steps], xs[:steps].clone()  # The control may write to its input.
        else:  # One step from each of num_times equal strata.
            strata = torch.arange(self.num_times, device=xs.device)[:, None]
            share = (strata + uniform((self.num_times, num), target, generator)) / self.num_times
            k = (share * steps).long().clamp_max(steps - 1)
            i = torch.arange(num, device=xs.device)
            target, x = target[k, i], xs[k, i]
        target = target.flatten(0, 1)
        times, y = _inputs_for(control, paths, y)
        u = control(times[k].flatten(), x.flatten(0, 1), torch.cat([y] * len(k)))
        errors = (
            (check_shape(u, "The control's output", target.shape) - target).square().reshape(*k.shape, -1)
        )
        losses = (errors.sum(2) * ts.diff().to(target)[k]).sum(0) * (steps / len(k))
        if weights is not None:
            weights = check_shape(as_tensor(weights, "weights").to(losses), "weights", (num,))
            if (weights < 0).any():
                raise ValueError("weights must not be negative; if they are logarithms, exponentiate them.")
            losses = losses * weights
        return losses if self.reduction == "none" else getattr(losses, self.reduction)()

    @torch.compiler.disable
    def targets(self, paths: Paths, y: Any = None) -> Tensor:
        """The targets `(K, N, *noise)`, for a loop that reuses paths. Only `"transported"` needs `y`."""
        sde, observe, noise_std = self._given
        if paths.xs.dtype in (torch.float16, torch.bfloat16):
            sde, paths = paths.sde if sde is None else sde, paths.to(torch.float32)
        if self.target == "transported":
            target = _transported(paths, sde, observe, noise_std, _as_rows(y, paths).detach())
        else:
            target = paper_target(self.target, paths, self.window, sde)
        return target.unflatten(
            2, paths.dynamics(sde).noise_shape if paths.dB is None else paths.dB.shape[2:]
        )


def _inputs_for(control: Any, paths: Paths, y: Tensor) -> tuple[Tensor, Tensor]:
    """The times and y. Half precision rounds them, but a control that joins them to x would fail on more."""
    times, dtype = model_times(paths.ts, paths.xs), paths.xs.dtype
    # torch.compile and distributed training wrap the network.
    while isinstance(inner := getattr(control, "_orig_mod", getattr(control, "module", None)), nn.Module):
        control = inner
    if isinstance(control, ControlNetwork):
        return times, _as_rows(y, paths)
    return times.to(dtype), y.to(dtype) if dtype.itemsize < 4 and y.is_floating_point() else y


def _as_rows(y: Any, paths: Paths) -> Tensor:
    return _for_each_path(y, paths).reshape(len(paths), -1).to(paths.xs)


def _for_each_path(y: Any, paths: Paths) -> Tensor:
    """A tensor stays as it is. In a list or an array, integers stay so and floats take the paths' dtype."""
    checked = as_tensor(y, "y")
    if not isinstance(y, Tensor):
        array = np.array(y)
        y = torch.from_numpy(array) if array.dtype.kind in "biu" else checked.to(paths.xs.dtype)
    if y.shape[:1] != (len(paths),):
        raise ValueError(f"y must have one row for each path, ({len(paths)}, ...); got {tuple(y.shape)}.")
    if y.device not in (paths.xs.device, torch.device("cpu")):
        raise ValueError(
            f"y is on {y.device} but the paths are on {paths.xs.device}. Move both to one device."
        )
    return y.to(paths.xs.device)


def _transported(paths: Paths, sde: Any, observe: Any, noise_std: Any, y: Tensor) -> Tensor:
    with differentiating():
        dynamics, xs, dB = paths.dynamics(sde), paths.xs.flatten(2).clone(), paths.increments()
        with simulating(dynamics):
            observe = _infer_observe(dynamics, xs[-1], y.clone()) if observe is None else observe
            observation = Observation(dynamics, Pool(xs[-1].double(), len(paths)), observe, noise_std)
            check_shape(y, "y", (len(paths), observation.k))
            if not is_differentiable(observation, xs, dB):
                raise ValueError(
                    "The transported target would be biased here: autograd misses part of how b, σ or G "
                    "depend on the state (sign, round, detach, numpy or an event). Use target='projected'."
                )
            chain = Chain(dynamics, Start(None, dynamics.sde, dynamics.shaped(xs[0, :1])), Grid(dynamics.ts))
            evidence, some = Evidence(chain, observation, (dynamics.K,)), slice(GUIDE_PATHS)
            columns, generator = evidence.continuous_columns(None), torch.Generator().manual_seed(0)
            guide = fit_forecast(chain, observation, columns, xs[:, some], generator)
            return Transport.fit(evidence, guide, xs[:, some], dB[:, some], y[some])[0](xs, dB, y)


def _infer_observe(dynamics: Dynamics, ends: Tensor, y: Tensor) -> Callable[[Tensor], Tensor]:
    """The affine G that maps `ends` to `y`."""
    matches = [(ends == column[:, None]).all(0).nonzero()[:1, 0] for column in y.T]
    if all(len(match) for match in matches):
        return lambda x: x.flatten(1)[:, torch.cat(matches)]
    if len(ends) > 2 * dynamics.n + 2:
        centre, scale = ends.mean(0), spread(ends).clamp_min(torch.finfo(ends.dtype).tiny)
        z, level = ((ends - centre) / scale).double(), y.mean(0)
        slope = (torch.linalg.pinv(z, rtol=1e-5) @ (y - level).double()).to(y) / scale[:, None]
        if (((ends - centre) @ slope + level - y).abs() <= 1e-3 * spread(y)).all():
            return lambda x: (x.flatten(1) - centre) @ slope + level
    raise ValueError(
        "The transported target needs to know how y arises, and y is not an affine function of the "
        "endpoints. Pass observe= and noise_std= to DegenerateBridgeLoss."
    )
