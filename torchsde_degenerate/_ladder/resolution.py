"""Features of the drift that are thinner than a step, such as a narrow barrier.

Steps pass over one, so two grids can agree and both be wrong. It shows in the drift's second difference
across a step, which for a resolved drift moves a path far less than the step's noise does.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._base.calculus import zeroed
from .._base.random import quick_normal
from .._sde.chain import Chain

MOST_UNRESOLVED = 0.05  # Steps of an average path.
_BENT = 0.5  # In sds of a step's noise.
# What stands in for that in a coordinate with no noise: shares of the paths' sd, and of the step's drift.
_SPREAD, _DRIFTS = 0.02, 8.0
_WITNESSES = 3  # States of an ordinary weight that must show it.


def unresolved_steps(chain: Chain, nodes: Sequence[int], xs: Tensor, weights: Tensor) -> float:
    """How many a path has, from its states `(nodes, groups, N, n)` with `weights` `(groups, N)` of sum one.

    The `nodes` must begin panels. A polynomial has no such feature.
    """
    if chain.dynamics.degrees()[0] < math.inf:
        return 0.0
    shares, generator, hits = chain.grid.steps.scheme.drift_shares, torch.Generator().manual_seed(0), []
    for k, x in zip(nodes, xs.double()):
        # An intervention is no part of the drift, so a later panel stands in for its own.
        if (
            k := next((j for j in range(k, chain.dynamics.K, len(shares)) if not chain.is_changed[j]), -1)
        ) < 0:
            continue
        step = chain.transition(k, x.flatten(0, 1))
        noise = step.sigma.apply(quick_normal((len(step.x), step.d), x, generator)).view_as(x) * step.h**0.5
        drift = step.b.view_as(x) * step.h
        beside = torch.cat([x + drift + noise, x - drift - noise], 1)
        ahead, behind = (chain.at(k, beside.flatten(0, 1))[0].view_as(beside) * step.h).chunk(2, 1)
        unit = (weights[:, None] @ zeroed(noise).square()).sqrt()
        spread = (weights[:, None] @ (x - weights[:, None] @ x).square()).sqrt()
        allowed = _BENT * shares[0] * unit.maximum(noise.abs())
        allowed = torch.where(unit > 0, allowed, _SPREAD * spread + _DRIFTS * drift.abs())
        rounding = 100 * torch.finfo(chain.dynamics.like.dtype).eps * x.abs()
        hits.append(((ahead + behind - 2 * drift).abs() > allowed + rounding).any(2))
    if not hits:
        return 0.0
    counted = torch.stack(hits) * weights
    if (counted * weights.shape[1]).clamp_max(1).sum() < _WITNESSES:
        return 0.0
    return float(counted.sum(2).mean()) * chain.dynamics.K / len(shares)
