"""The package's functions as methods of the user's SDE class."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._base.inputs import as_grid, as_states, as_tensor
from ._bridge import Bridge
from ._estimation.estimate import estimate
from ._estimation.result import Estimate
from ._fitting import fit
from ._paper.recording import record
from ._sde.dynamics import Dynamics
from ._sde.modes import simulating
from ._sde.paths import Paths
from ._sde.projection import projector


class DegenerateSDEMixin:
    """List it before the torchsde base class. The functions also take SDEs without it."""

    def record(self, x0: Any, ts: Any, **options: Any) -> Paths:
        """See `record`."""
        return record(self, x0, ts, **options)

    def fit(self, x0: Any, ts: Any, observe: Callable[[Tensor], Any] | None = None, **options: Any) -> Bridge:
        """See `fit`."""
        return fit(self, x0, ts, observe, **options)

    def estimate(self, x0: Any, ts: Any, observe: Callable[[Tensor], Any], **options: Any) -> Estimate:
        """See `estimate`."""
        return estimate(self, x0, ts, observe, **options)

    def projector(self, t: Any, x: Any) -> Tensor:
        """P at one time and states `(N, *state)`, as `(N, d, d)`.

        For diagonal noise it is the diagonal alone, in the shape of `x`.
        """
        x, time = as_states(x, self), float(as_tensor(t, "t"))
        if x.ndim < 2:
            raise ValueError(f"x must be a batch of states, (N, *state); got shape {tuple(x.shape)}.")
        dynamics = Dynamics(self, x, as_grid([time, time + 1]))
        with simulating(dynamics):
            sigma = dynamics.given(dynamics.times[0], x.flatten(1))[1]
            if dynamics.diagonal:
                return dynamics.shaped(sigma.projection()(torch.ones_like(x).flatten(1)))
            return projector(sigma.matrix()).expand(len(x), -1, -1)
