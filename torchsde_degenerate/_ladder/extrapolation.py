"""The error of the finest of some grids, from the differences between them (Richardson, Aitken).

If each halving divides the error by r, the finest grid's is the last difference over r − 1. r is 4 for a
smooth SDE, 2 at a jump in the drift, and less where a square root touches zero, so it is measured.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

_SLOWEST, _ASSUMED = 1.25, 2.0  # r. The second holds where nothing shows it.
_ODDS = 100  # About, against noise alone making any of the differences look real.
_FLUKE = 16  # A difference that falls by more than this has changed sign on the way.


class Error(NamedTuple):
    """For each column of the values."""

    size: Tensor
    noise: Tensor  # The standard error of `size`.
    rate: Tensor  # r.
    is_shown: Tensor  # Whether `size` comes from a difference that is not noise.


def extrapolated(values: Tensor, standard_errors: Tensor, fastest: float = 4.0) -> Error:
    """From independent estimates `(grids, B)` on two or more grids, each with half the steps of the last.

    `fastest` bounds r.
    """
    changes = values.diff(dim=0).abs()[-2:]
    noises = torch.hypot(standard_errors[1:], standard_errors[:-1])[-2:]
    is_real = changes > math.sqrt(2 * math.log(_ODDS * values.shape[1])) * noises
    change, noise, is_shown = changes[-1], noises[-1], is_real[-1]
    rate = torch.full_like(change, min(_ASSUMED, fastest))
    if len(changes) > 1:
        measured = (changes[0] / torch.maximum(change, noise)).nan_to_num(_ASSUMED).clamp(_SLOWEST, fastest)
        rate = torch.where(is_real.any(0), measured, rate)
        # Noise may hide the difference that the one before it predicts.
        predicted = torch.minimum(changes[0] / fastest, change + 2 * noise).maximum(changes[0] / _FLUKE)
        is_predicted = is_real[0] & (predicted > change - noise)
        change = torch.where(is_predicted, predicted.maximum(change), change)
        is_shown = is_shown | is_predicted
    return Error(change / (rate - 1), noise / (rate - 1), rate, is_shown)
