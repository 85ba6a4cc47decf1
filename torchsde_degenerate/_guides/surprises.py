"""Far states that would explain a datum which the guide puts down to noise.

Where G is flat around the SDE's own paths, as a rate near zero is, no slope leads a smoother to them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._base.calculus import spread
from .._conditions.observation import Pool
from .._conditions.term import Potential, Site
from .sigma_points import Belief

_LEAST_GAIN = 4.0  # Of a log potential. Among many data, it grows with the log of their number.
_MOST_VALUES, _LEAST_STATES, _MOST_STATES = 2**20, 16, 512  # That are tried: in all, and for each datum.
_STRETCH, _ON_THE_WAY = 4.0, 32  # Of far-flung trial states, and the points that are tried towards the best.
_NARROWING = 0.01  # Of the covariance there, so that G is linearised on its slope.


def explaining(belief: Belief, sites: Sequence[Site], pool: Pool) -> tuple[Belief, Tensor]:
    """The `belief`, moved to such states at the nodes of those `sites`. Also which groups have any."""
    (mean, covariance), (ordinary, far) = map(torch.clone, belief), pool.states.tensor_split([pool.usual])
    is_surprised = mean.new_zeros(mean.shape[1], dtype=torch.bool)
    states = torch.cat([ordinary[::8], far, torch.lerp(ordinary.mean(0), far, _STRETCH)])
    sds = torch.maximum(covariance.diagonal(0, 2, 3).clamp_min(0).sqrt(), spread(ordinary))
    for site in sites:
        if site.potential.gaussian() and site.potential.reading.observe.is_affine():
            continue
        nodes, potential = list(site.nodes), site.together()
        x, units = (one[nodes].flatten(0, 1)[:, None] for one in (belief.mean, sds))
        count = min(max(_MOST_VALUES // x.numel(), _LEAST_STATES), _MOST_STATES)
        tried = states[:: math.ceil(len(states) / count)].expand(len(x), -1, -1)
        far, gains = _nearest_better(potential, x, units, tried)
        is_moved = (gains > max(_LEAST_GAIN, math.log(len(x)) + _LEAST_GAIN / 2)) & gains.isfinite()
        if not (is_moved := is_moved.view(len(nodes), -1)).any():
            continue
        shares = torch.linspace(0, 1, _ON_THE_WAY + 1, device=x.device).to(x)[1:, None]
        far = _nearest_better(potential, x, units, torch.lerp(x, far, shares))[0]
        mean[nodes] = torch.where(is_moved[..., None], far.view_as(mean[nodes]), mean[nodes])
        covariance[nodes] *= torch.where(is_moved, _NARROWING, 1)[..., None, None]
        is_surprised |= is_moved.any(0)
    return Belief(mean, covariance), is_surprised


def _nearest_better(potential: Potential, x: Tensor, units: Tensor, tried: Tensor) -> tuple[Tensor, Tensor]:
    """Of the states `tried` `(N, S, n)` that gain much over x, the likeliest. Also the largest gain."""
    values = potential(torch.cat([x, tried], 1).flatten(0, 1)).view(len(x), -1)
    gains = (values[:, 1:] - values[:, :1]).nan_to_num(-math.inf, math.inf, -math.inf)
    most, distances = gains.amax(1, True), ((tried - x) / units).square().nan_to_num(0, 0).sum(2)
    best = (gains - distances / 2).masked_fill(gains < most / 2, -math.inf).argmax(1)
    return tried.take_along_dim(best[:, None, None], 1), most[:, 0]
