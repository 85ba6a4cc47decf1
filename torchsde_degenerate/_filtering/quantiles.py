"""The numbers of a visual predictive check (Karlsson and Holford, 2008)."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

LEVELS = 0.1, 0.5, 0.9
_BAND = 0.025, 0.975
_LEAST_DATA, _MOST_BINS = 15, 12  # In a bin, unless the number of bins is given.


class Quantiles(NamedTuple):
    """By bin of time: its data's mean time, their quantiles `(LEVELS, bins)`, and the band of each."""

    times: Tensor
    observed: Tensor
    low: Tensor
    high: Tensor


def binned_quantiles(times: Tensor, y: Tensor, simulated: Tensor, bins: int | None) -> Quantiles:
    """For data `(N,)` at those `times`, and `simulated` studies `(num, N)`.

    Bins hold about equally many data, and never part those of one time.
    """
    bins = bins or max(1, min(_MOST_BINS, len(y) // _LEAST_DATA))
    distinct, which, counts = times.unique(return_inverse=True, return_counts=True)
    if len(distinct) > bins:
        which = ((counts.cumsum(0) - counts / 2) * bins / len(y)).long()[which]
    members, every = [which == one for one in which.unique()], torch.cat([y[None], simulated])
    found = torch.stack([every[:, own].quantile(y.new_tensor(LEVELS), 1) for own in members], 2)
    low, high = found[:, 1:].quantile(y.new_tensor(_BAND), 1)
    return Quantiles(torch.stack([times[own].mean() for own in members]), found[:, 0], low, high)
