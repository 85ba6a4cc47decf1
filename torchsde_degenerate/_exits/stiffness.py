"""How short a trial's steps must be for the scheme to be stable.

Unstable steps lose every path. A lapse then explains each trial alike on all such grids, and they agree.
"""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor

from .._base.calculus import zeroed
from .._compile.scan import Kernel, Scan
from .._compile.state import State
from .._compile.trees import Grouped
from .panels import Panel

_STABLE = 4.0  # A panel's length times the drift's fastest rate, up to which its flow does not overshoot.
_BRIEF = 1e-3  # Of a panel: so short a flow shows the drift's own slopes.
_NUDGE = 1 / 16  # Of a coordinate's unit. A shorter one would take a jump of the drift for a vast slope.


def stiffness(panel: Panel, xs: Tensor) -> float:
    """How many times too long the worst of the panels is, from the states `xs` `(panels, N, n)`."""
    brief = replace(panel, length=Grouped(_BRIEF * panel.length.values, panel.length.rows))
    state, steps = State(xs.shape[1], xs.device, most=torch.zeros_like(xs[0, :, 0])), range(len(xs))
    kernel = Kernel(_stiffest, steps, {"panel": brief, "x": xs})
    return float(Scan([kernel], state, steps, is_hot=True).run()["most"].max()) / (_BRIEF * _STABLE)


def _stiffest(panel: Panel, x: Tensor, most: Tensor) -> dict[str, Tensor]:
    """Two traces stand in for the largest eigenvalue, whatever the units. Growth is not unstable."""
    nudges = torch.diag_embed(_NUDGE * panel.units)
    points = x[:, None] + torch.cat([nudges, -nudges], 1)
    up, down = (panel.moved(points, x.new_zeros(1, 1, panel.size)) - points).chunk(2, 1)
    slopes = zeroed((up - down).mT / (2 * _NUDGE * panel.units))
    trace, squares = slopes.diagonal(0, 1, 2).sum(1), (slopes * slopes.mT).sum((1, 2))
    decay = torch.where(trace < 0, torch.maximum(trace.square() / x.shape[1], squares), 0)
    return {"most": torch.maximum(most, torch.maximum(decay, -squares).sqrt())}
