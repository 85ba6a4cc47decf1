"""Shorter steps for the few subjects that need them, so that they neither slow nor derail the rest.

The Gaussian model picks them. It sets only the cost, since the halving of all steps still judges the answer.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .._sde.grid import Steps
from .surface import Surface

_UNUSUAL = 16.0  # Times the median change of a subject's log likelihood on halved steps.
_MOST_STEPS = 2**12  # Of such a subject, before all the steps are halved.


def own_halvings(surface: Surface, theta: Tensor, steps: Steps, tolerance: float) -> Tensor:
    """`(B,)`: how often each subject's `steps` are to be halved at `theta`."""

    def on(more: int) -> Surface:
        own = steps._replace(halvings=steps.halvings + more)
        return Surface(surface.unknowns, theta, own, like=surface.model)

    coarse = surface if surface.steps == steps and not surface.halvings.any() else on(0)
    halvings = torch.zeros_like(coarse.halvings)
    is_short = halvings == 0
    values = coarse.by_subject(theta, is_short)
    for more in range(int(math.log2(_MOST_STEPS / coarse.longest))):
        earlier, values = values, on(more + 1).by_subject(theta, is_short)
        changes = (values - earlier).abs().nan_to_num(math.inf, math.inf)
        if not more:
            usual = _UNUSUAL * changes.median()
        is_short &= changes > usual
        if changes[is_short].sum() < tolerance:
            # Of two grids that agree, the coarser may still be at the edge of stability.
            return halvings + (halvings > 0)
        halvings += is_short
    # Steps are not what is wrong with a subject that has no likelihood on any.
    return halvings.masked_fill(is_short & ~values.isfinite(), 0)
