"""A series as people have it: its times placed on the grid, and its values as one tensor."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from .._base.inputs import as_data

NO_ERROR_BAR = 2.0**100  # The noise of a missing value that was given none. Every format keeps it exactly.


def with_error_bars(noise_std: Any, y: Tensor) -> Any:
    """`noise_std`, which may be NaN where every series of `y` `(B, M, k)` is missing."""
    if noise_std is None or not (gaps := (noise := as_data(noise_std, "noise_std")).isnan()).any():
        return noise_std
    missing = y.isnan().all(0).to(gaps.device)
    if missing.shape[1] == 1 and gaps.shape == missing.shape[:1]:
        gaps = gaps[:, None]
    if gaps.shape not in (missing.shape, (len(missing), 1)) or (gaps & ~missing).any():
        return noise_std
    return noise.double().masked_fill(noise.isnan(), NO_ERROR_BAR)


def as_values(value: Any) -> Tensor:
    """A copy of y in float64, of any shape."""
    try:
        return as_data(value, "y").to(torch.float64, copy=True)
    except TypeError as error:
        if not isinstance(error.__cause__, ValueError) or "shape" not in str(error.__cause__):
            raise
        raise TypeError(f"{error} Pad series of different lengths with NaN, or give at for each.") from error


def as_series(value: Any, times: int, k: int, device: torch.device) -> tuple[Tensor, bool]:
    """y as `(B, M, k)` in float64, and whether it was given as a batch."""
    y = as_values(value).to(device)
    if y.isinf().any():
        raise ValueError("y contains infinity. Mark a missing value with NaN.")
    if y.shape[-2:] == (times, k) and y.ndim <= 3 and y.numel():
        return y.reshape(-1, times, k), y.ndim == 3
    if (k == 1 and y.shape == (times,)) or (times == 1 and y.ndim < 2 and y.numel() == k):
        return y.reshape(1, times, k), False
    hint = ""
    if y.shape[-2:] == (k, times):
        hint = " It looks transposed: time comes before the values."
    elif k == 1 and y.ndim == 2 and y.shape[1] == times:
        hint = " For several series, add the last axis: y[..., None]."
    raise ValueError(
        f"y must have shape ({times}, {k}), with a row for each of the {times} times in at and a column "
        f"for each value that observe returns, or (B, {times}, {k}) for a batch; got {tuple(y.shape)}.{hint}"
    )
