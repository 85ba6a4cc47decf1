"""What a set of log importance weights is worth."""

from __future__ import annotations

import math

import torch
from torch import Tensor

HEAVIEST_TAIL = 0.7  # Above this Pareto k, means converge too slowly to be trusted (Vehtari et al., 2024).
HARMLESS_SHARE = 0.005  # Where no weight has more of the total, even a heavy tail hides little.
_UNDERFLOW = -700.0  # In log. A run that is further below the best still counts as possible.


def normalised(log_weights: Tensor) -> Tensor:
    """Weights that sum to one along the last axis, or are all zero."""
    log_weights = log_weights.double()
    return torch.where(log_weights.amax(-1, keepdim=True) > -math.inf, log_weights.softmax(-1), 0)


def effective_size(log_weights: Tensor) -> Tensor:
    """(Σw)² / Σw² along the last axis."""
    power = normalised(log_weights).square().sum(-1)
    return torch.where(power > 0, power.reciprocal(), 0)


def log_mean(log_weights: Tensor) -> Tensor:
    """The log of the mean weight along the last axis."""
    return log_weights.double().logsumexp(-1) - math.log(log_weights.shape[-1])


def jackknifed(runs: Tensor) -> Tensor:
    """From log estimates `(G, R, B)`: their log means `(G, 1 + R, B)`, first of all runs, then without each.

    The log of a mean is biased, which adds up over many subjects, so the jackknife corrects for that.
    """
    each, replicates = runs.mT, runs.shape[1]
    top = each.amax(2, True).nan_to_num(0, 0, 0)
    without = 1 - torch.eye(replicates, device=runs.device).to(runs)
    scaled = (each - top).clamp_min(_UNDERFLOW).exp() * (each > -math.inf)
    whole, others = scaled.mean(2, True).log() + top, (scaled @ without / (replicates - 1)).log() + top
    bias = ((replicates - 1) * (others.mean(2, keepdim=True) - whole)).nan_to_num(0, 0, 0)
    return (torch.cat([whole, others], 2) - bias.clamp_min(-0.1)).mT


def jackknife(variants: Tensor) -> Tensor:
    """The standard error of `variants[0]`."""
    others = variants[1:]
    if not others.numel():
        return torch.zeros_like(variants[0])
    return ((len(others) - 1) * others.var(0, correction=0)).sqrt().nan_to_num(math.inf, math.inf)


def tail_index(log_weights: Tensor) -> float:
    """Pareto's k in P(W > w) ∝ w^(-1/k), fitted to the largest weights as by Zhang and Stephens (2009)."""
    alive = log_weights[log_weights.isfinite()].double()
    size = math.ceil(min(0.2 * len(alive), 3 * math.sqrt(len(alive))))
    if size < 5:
        return math.inf
    top = (alive.topk(size + 1).values - alive.max()).exp().flip(0)
    excess = (top[1:] - top[0])[top[1:] > top[0]]
    if len(excess) < 5:  # The rest are ties: at a bound, or too small beside these to tell apart.
        return -math.inf if top[0] > 0 else math.inf
    size, points = len(excess), 30 + int(math.sqrt(len(excess)))
    ranks = torch.arange(points, device=top.device).to(top) + 0.5
    rates = 1 / excess[-1] + (1 - (points / ranks).sqrt()) / (3 * excess[int(size / 4 + 0.5) - 1])
    shapes = (-rates[:, None] * excess).log1p().mean(1)
    rate = (size * ((-rates / shapes).log() - shapes - 1)).softmax(0) @ rates
    shape = float((-rate * excess).log1p().mean())
    return math.inf if math.isnan(shape) else (size * shape + 10 * 0.5) / (size + 10)  # A weak prior at ½.


def has_heavy_tail(log_weights: Tensor, harmless: float = HARMLESS_SHARE) -> bool:
    return bool(normalised(log_weights).max() > harmless) and tail_index(log_weights) > HEAVIEST_TAIL


def distances(xs: Tensor, weights: Tensor) -> Tensor:
    """For states `(..., N, n)`: the largest squared distance, in sds, from the weighted first paths' law."""
    shares, main = (weights / weights.sum()).to(xs), len(weights)
    gaps = (xs - (shares @ xs[..., :main, :])[..., None, :]).square_().clamp_max_(torch.finfo(xs.dtype).max)
    variances = (shares @ gaps[..., :main, :])[..., None, :]
    return gaps.div_(torch.where(variances > 0, variances, math.inf)).amax(-1).clamp_max_(1e30)
