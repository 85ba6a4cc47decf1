"""Quantile residuals: Φ⁻¹ of a datum's place in its predictive law (Dunn and Smyth, 1996)."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.special import ndtr, ndtri

from .._base.random import uniform

_FEW = 16  # Draws. Beyond so few, a tail is extrapolated.
_SHOULDER = 0.1  # The tail's scale is measured from this quantile outwards.


def quantile_residuals(
    y: Tensor, draws: Tensor, g: Tensor, noise: Tensor, tolerance: Tensor, generator: torch.Generator | None
) -> Tensor:
    """For data `y` `(B, 1, k)` and predictive `draws` `(B, N, k)`, which are `g` plus Gaussian `noise`.

    `noise` is NaN where a likelihood gave the draws. Values within `tolerance` are tied. A random rank among
    those is exactly uniform, however few the draws.
    """
    count = draws.shape[1]
    below = (draws < y - tolerance).sum(1, keepdim=True)
    tied = ((draws - y).abs() <= tolerance).sum(1, keepdim=True)
    place = (below + uniform(y.shape, y, generator) * (tied + 1)) / (count + 1)
    if (noise > 0).any():  # Gaussian noise can be integrated out.
        place = torch.where(noise > 0, ndtr((y - g) / noise).mean(1, keepdim=True), place)
    residuals = ndtri(place)

    # Ranks cannot tell a small outlier from a large one. A likelihood's own tails may be of any shape.
    is_far = ((place - 0.5).abs() > 0.5 - _FEW / count) & (noise >= 0) & (tied == 0)
    if is_far.any():
        side = (place - 0.5).sign()
        tail = (side * draws).topk(int(_SHOULDER * count), 1).values
        scores = -ndtri((torch.arange(tail.shape[1]).to(y) + 0.5) / count)[:, None]
        centred = scores - scores.mean()  # The tail goes on along the line of its QQ plot.
        slope = (centred * (tail - tail[:, -1:])).sum(1, keepdim=True) / centred.square().sum()
        beyond = scores[_FEW] + (side * y - tail[:, _FEW, None]) / slope
        residuals = torch.where(is_far & beyond.isfinite(), side * beyond, residuals)
    return residuals.masked_fill(y.isnan(), torch.nan)[:, 0]
