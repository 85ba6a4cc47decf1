"""Features that are thinner than a step, such as a narrow barrier or a layer of little noise.

Steps pass over one, so two grids can agree and both be wrong. It shows in the drift's second difference
across a step, which for a resolved drift moves a path far less than the step's noise does. In σ it
shows as a dip or a peak between two states.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._base.calculus import zeroed
from .._base.random import quick_normal
from .._sde.chain import Chain
from .._sde.noise import Sigma

MOST_UNRESOLVED = 0.05  # Steps of an average path.
_BENT = 0.5  # In sds of a step's noise. It is also the ratio of σ that makes a layer.
# What stands in for that where there is next to no noise: shares of the paths' sd, and of the step's drift.
_SPREAD, _DRIFTS = 0.02, 8.0
_WITNESSES = 3  # States of an ordinary weight that must show it.


def unresolved_steps(chain: Chain, nodes: Sequence[int], xs: Tensor, weights: Tensor) -> float:
    """How many a path has, from its states `(nodes, groups, N, n)` with `weights` `(groups, N)` of sum one.

    The `nodes` must begin panels. A polynomial has no such feature.
    """
    if max(chain.dynamics.degrees()) < math.inf:
        return 0.0
    shares, generator, hits = chain.grid.steps.scheme.drift_shares, torch.Generator().manual_seed(0), []
    xs = xs.double()
    spread = (weights[:, None] @ (xs - weights[:, None] @ xs).square()).sqrt().amax(0)
    for k, x in zip(nodes, xs):
        # An intervention is no part of the drift, so a later panel stands in for its own.
        if (
            k := next((j for j in range(k, chain.dynamics.K, len(shares)) if not chain.is_changed[j]), -1)
        ) < 0:
            continue
        step = chain.transition(k, x.flatten(0, 1))
        noise = step.sigma.apply(quick_normal((len(step.x), step.d), x, generator)).view_as(x) * step.h**0.5
        drift = step.b.view_as(x) * step.h
        beside = torch.cat([x + drift + noise, x + 2 * (drift + noise)], 1)
        b, sigma = chain.at(k, beside.flatten(0, 1))
        middle, end = (b.view_as(beside) * step.h).chunk(2, 1)
        unit = (weights[:, None] @ zeroed(noise).square()).sqrt()
        allowed = _BENT * shares[0] * unit.maximum(noise.abs()).maximum(_SPREAD * spread / 2)
        allowed = torch.where(unit > 0, allowed, _SPREAD * spread + _DRIFTS * drift.abs())
        rounding = 100 * torch.finfo(chain.dynamics.like.dtype).eps * x.abs()
        is_bent = (drift - 2 * middle + end).abs() > allowed + rounding
        first, (middle, end) = _sizes(step.sigma, x), _sizes(sigma, beside).chunk(2, 1)
        is_layer = (middle < _BENT * first.minimum(end)) | (_BENT * middle > first.maximum(end))
        hits.append((is_bent | is_layer & (first > 0)).any(2))
    if not hits:
        return 0.0
    counted = torch.stack(hits) * weights
    if (counted * weights.shape[1]).clamp_max(1).sum() < _WITNESSES:
        return 0.0
    return float(counted.sum(2).mean()) * chain.dynamics.K / len(shares)


def with_clocks_reset(chain: Chain, x: Tensor) -> Tensor:
    """States of any time, as at the start. What a clock switches on has steps of its own."""
    step = chain.transition(0, x)
    is_clock = (step.b == step.b[:1]).all(0) & (step.b[0] != 0) & (_sizes(step.sigma, x[None])[0] == 0).all(0)
    return torch.where(is_clock, chain.start.typical()[:1, 0], x)


def _sizes(sigma: Sigma, like: Tensor) -> Tensor:
    """Of each coordinate's noise."""
    values = sigma.values()
    return values.reshape(*values.shape[:2], -1).norm(dim=2).expand(like.shape[:2].numel(), -1).view_as(like)
