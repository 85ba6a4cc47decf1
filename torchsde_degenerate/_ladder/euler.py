"""Where Euler's step, at a tenth of the evaluations, is worth trying. A wrong guess costs only time."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .._base.limits import paths_within_budget
from .._sde.chain import Chain
from .._sde.modes import few_threads, simulating

_PATHS = 512
_ALIKE = 0.2  # In sds, beyond chance.


def is_constant(chain: Chain) -> bool:
    """Whether b and σ are, as for Brownian motion with a drift."""
    return max(chain.dynamics.degrees((0, 1))) <= 0 and chain.context.size == 1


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
