"""Users' numbers, lists and arrays become checked tensors here."""

from __future__ import annotations

import datetime
import math
import numbers
import re
from collections.abc import Collection
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


def as_data(value: Any, name: str) -> Tensor:
    """`value` as a real tensor, with NaN where it is missing. Python floats keep all their digits."""
    if isinstance(value, Tensor):
        check_real(value, name)
        return value.detach()
    try:
        array = _masked(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} must be numbers, an array or a tensor; got {value!r:.80}.") from error
    if array.dtype.kind in "mM" or (array.dtype.kind in "OU" and any(map(_is_date, array.data.flat))):
        raise TypeError(
            f"{name} holds dates or durations, but it must be numbers. Convert them to the SDE's unit of "
            "time, as in (dates - start) / np.timedelta64(1, 'D')."
        )
    if array.dtype.kind == "c":
        check_real(torch.from_numpy(array.data.copy()), name)
    try:
        return torch.from_numpy(np.ma.filled(array.astype(np.float64), math.nan).copy())
    except (TypeError, ValueError) as error:
        place = next((at for at, cell in np.ndenumerate(array.data) if not _is_number(cell)), ())
        found = f"{name}{list(place)} is {array.data.item(place)!r:.80}" if place else f"got {value!r:.80}"
        remedy = " Write decimals with a point, and a missing value as NaN." if place else ""
        raise TypeError(f"{name} must be numbers, an array or a tensor; {found}.{remedy}") from error


def _is_number(cell: Any) -> bool:
    try:
        float(cell)
    except (TypeError, ValueError):
        return False
    return True


def _masked(value: Any) -> np.ma.MaskedArray:
    if isinstance(value, (list, tuple)) and _holds_mask(value):  # numpy drops the masks of nested lists.
        return np.ma.stack([_masked(part) for part in value])
    # As an array, a frame of polars would turn its dates into numbers.
    array = np.ma.asarray(value.rows() if hasattr(type(value), "iter_rows") else value)
    if array.dtype.kind == "O":  # pandas marks a gap with an object that is no number.
        return np.ma.asarray(np.frompyfunc(_number, 1, 1)(array.filled(math.nan)))
    return array


def _holds_mask(value: Any) -> bool:
    return any(map(_holds_mask, value)) if isinstance(value, (list, tuple)) else np.ma.isMaskedArray(value)


def _is_date(value: Any) -> bool:
    if isinstance(value, str):
        return re.match(r"\d+[-/]\d+[-/]\d+", value) is not None
    kinds = datetime.date, datetime.time, datetime.timedelta, np.datetime64, np.timedelta64
    return isinstance(value, kinds) or type(value).__name__ == "Period"


def _number(value: Any) -> Any:
    return math.nan if value is None or type(value).__name__ == "NAType" else value


def as_tensor(value: Any, name: str) -> Tensor:
    """As `as_data`, with nothing missing."""
    tensor = as_data(value, name)
    stored = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]  # Not expanded.
    if not stored.isfinite().all():
        raise ValueError(f"{name} contains NaN or infinity; every value must be finite.")
    return tensor


def check_real(value: Tensor, name: str) -> None:
    if value.is_complex():
        raise ValueError(
            f"{name} is complex, but states and noise must be real. Write the SDE for the real and imaginary "
            "parts, as torch.view_as_real gives them."
        )


def as_grid(ts: Any) -> Tensor:
    """The time grid, in float64 on the CPU whatever the state's dtype and device."""
    grid = as_tensor(ts, "ts").to("cpu", torch.float64, copy=True)
    if grid.ndim != 1 or len(grid) < 2:
        raise ValueError(
            f"ts must be a 1-D grid of at least two times; got shape {tuple(grid.shape)}. "
            "Try torch.linspace(t0, T, 101)."
        )
    if (bad := (grid.diff() <= 0).nonzero()).numel():
        k = int(bad[0])
        if len(bad) == len(grid) - 1 and grid[-1] < grid[0]:
            raise ValueError(
                "ts must be strictly increasing, but it runs backwards. Negate time: pass -ts, and write the "
                "SDE in terms of -t."
            )
        raise ValueError(
            f"ts must be strictly increasing; got ts[{k}] = {grid[k]:.10g} and ts[{k + 1}] = "
            f"{grid[k + 1]:.10g}. Sort it and drop repeats, or build it in float64 if rounding merged them."
        )
    return grid


def as_states(value: Any, sde: Any) -> Tensor:
    """States for `sde`. A float tensor keeps its dtype and device; anything else takes the SDE's."""
    owned = [*sde.parameters(), *sde.buffers()] if isinstance(sde, nn.Module) else []
    like = next((tensor for tensor in owned if tensor.is_floating_point()), torch.empty(0))
    if isinstance(value, Tensor) and owned and value.device != owned[0].device:
        raise ValueError(
            f"x0 is on {value.device} but the SDE is on {owned[0].device}. Move both to one device."
        )
    x = as_tensor(value, "x0")
    if not isinstance(value, Tensor):
        return x.to(like)
    return x if x.is_floating_point() else x.to(like.dtype)


def as_conditions(value: Any, k: int, like: Tensor) -> tuple[Tensor, bool]:
    """y as `(B, k)` in float64, and whether it was given as a batch."""
    y = as_tensor(value, "y")
    if y.device not in (like.device, torch.device("cpu")):
        raise ValueError(f"y is on {y.device} but the SDE is on {like.device}. Move both to one device.")
    if y.ndim > 2 or (y.shape or (1,))[-1] != k or not y.numel():
        raise ValueError(
            f"y must have shape ({k},), or (B, {k}) for a batch, to match what observe returns; got "
            f"{tuple(y.shape)}."
        )
    return y.to(like.device, torch.float64, copy=True).reshape(-1, k), y.ndim == 2


def model_times(ts: Tensor, like: Tensor, keeps_digits: bool = False) -> Tensor:
    """The grid as users' functions see it: in the state's dtype, unless that would blur the steps."""
    rounded = ts.to(torch.promote_types(like.dtype, torch.float32))
    blurred = keeps_digits or (rounded - ts).abs().max() > 0.01 * ts.diff().median()
    return (ts if blurred else rounded).to(like.device)


def check_count(value: Any, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
        raise ValueError(f"{name} must be a positive integer; got {value!r}.")
    return int(value)


def check_positive(value: Any, name: str) -> float:
    if not (number := as_tensor(value, name)).numel() == 1 or not number > 0:
        raise ValueError(f"{name} must be a positive number; got {value!r}.")
    return float(number)


def check_choice(value: Any, name: str, choices: Collection[str | None]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")


def check_shape(value: Any, name: str, shape: tuple[int, ...]) -> Tensor:
    if not isinstance(value, Tensor) or value.shape != shape:
        got = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else type(value).__name__
        raise ValueError(f"{name} must be a tensor of shape {tuple(shape)}; got {got}.")
    return value
