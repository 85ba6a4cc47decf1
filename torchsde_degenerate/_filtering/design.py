"""Steps for a design that has no data. Its doses or covariates may make the SDE stiffer than it was."""

from __future__ import annotations

import warnings

import torch
from torch import Tensor

from .._base.random import make_generator
from .._proposals.model import Model
from .._training.refitting import regridded
from .simulation import simulate

_PATHS, _LEAST_PATHS, _MOST_PATHS = 2**15, 256, 4096  # For all subjects together, and for each.
_CHANCE = 3.2  # Over the root of the paths: the Kolmogorov distance that chance exceeds once in 10,000.
_ROUNDING = 1e-4  # Of a value. Data with no noise have no spread to be compared with.
_MOST_HALVINGS = 7


def on_short_steps(model: Model) -> Model:
    """Halved until that no longer changes the law of any datum."""
    if model.chain.grid.steps.are_given:
        return model
    count, coarse = max(_LEAST_PATHS, min(_MOST_PATHS, _PATHS // len(model.data))), None
    for halvings in range(_MOST_HALVINGS + 1):
        if halvings:
            grid = model.chain.grid
            model = regridded(model, grid.requested, grid.steps._replace(halvings=grid.steps.halvings + 1))
        try:
            data = simulate(model.evidence, len(model.data), count, make_generator(0, model.data.device))
        except ValueError:  # Long steps may blow up.
            if halvings == _MOST_HALVINGS:
                raise
            coarse = None
            continue
        data = model.chain.grid.gathered(data).nan_to_num(0).mT.contiguous().sort().values
        if coarse is not None and max(_lead(coarse, data), _lead(data, coarse)) < _CHANCE * count**0.5:
            return model
        coarse = data
    warnings.warn(
        f"The simulated data still change as the steps shrink, at {model.dynamics.K} steps. The SDE may be "
        "very stiff under this design.",
        stacklevel=3,
    )
    return model


def _lead(ones: Tensor, others: Tensor) -> int:
    """The most by which more of the sorted `ones` than of the `others` lie below any value."""
    below = torch.searchsorted(others, ones + _ROUNDING * ones.abs(), right=True)
    return int((torch.arange(1, ones.shape[-1] + 1, device=ones.device) - below).max())
