"""Where Euler's step, at a tenth of the evaluations, is worth trying. A wrong guess costs only time."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .._base.limits import paths_within_budget
from .._base.random import quick_normal
from .._sde.chain import Chain
from .._sde.modes import few_threads, simulating

_PATHS, _PROBES = 512, 32
_ALIKE = 0.2  # In sds, beyond chance.
_WIDTHS = (0.3, 3.0, 30.0)  # Of the probes, in the start's size plus the noise of the whole span.


def seems_constant(chain: Chain) -> bool:
    """Whether b and σ are the same at states near and far, as for Brownian motion with a drift."""
    dynamics, generator = chain.dynamics, torch.Generator().manual_seed(0)
    if dynamics.reads_time or chain.context.size > 1:
        return False
    with simulating(dynamics):
        x = chain.start.draw(_PROBES, generator).double()
        noise = chain.at(0, x)[1].apply(quick_normal((_PROBES, dynamics.d), x, generator))
        unit = x.abs().amax(0) + noise.abs().amax(0) * math.sqrt(dynamics.ts[-1] - dynamics.ts[0])
        unit = torch.where(unit > 0, unit, 1)
        for width in _WIDTHS:
            b, sigma = chain.at(0, x + width * unit * quick_normal(x.shape, x, generator))
            if not all((values == values[:1]).all() for values in (b, sigma.values())):
                return False
    return True


def are_alike(chain: Chain, other: Chain) -> bool:
    """Whether their own paths end in about the same law. Euler's step heats an oscillator, for one."""
    dynamics = chain.dynamics
    num = max(8, min(_PATHS, paths_within_budget(16 * (dynamics.n + dynamics.d))))
    with simulating(dynamics), few_threads(dynamics):
        own, others = _end_moments(chain, num), _end_moments(other, num)
    mean, sd = own
    return bool(((others - own).abs() <= (_ALIKE + 5 / math.sqrt(num)) * sd + 0.01 * mean.abs()).all())


def _end_moments(chain: Chain, num: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    x = chain.start.draw(num, generator).double()
    x = chain.walked(x, range(chain.dynamics.K), generator)
    return torch.stack([x.mean(0), x.std(0)])
