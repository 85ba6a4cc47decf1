"""Users' y, operators and masks become checked linear functions with flat, real values."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from .._base.inputs import as_data
from .images import load_images, with_channels
from .masks import masks_for, warn_if_empty

Operator = Callable[[Tensor], Tensor]
_ROUNDING_STD = 1 / 255 / 12**0.5  # That of an error which is uniform over one grey level.
_FEWEST_LEVELS = 8  # So many different floats are not all multiples of 1/255 by chance.
_POWER_ITERATIONS = 30


class Linear(NamedTuple):
    """y = `apply`(images) + noise. `gain` is the operator's norm, and `rounding` the noise of 8 bits."""

    apply: Operator
    y: Tensor
    gain: float = 1.0
    rounding: float = 0.0


@dataclass
class Masked:
    """Inputs `y` `(B, C, H, W)` that are known outside their masks `hidden` `(B, 1, H, W)`."""

    y: Tensor
    hidden: Tensor

    def select(self, i: int) -> Masked:
        return Masked(self.y[i : i + 1], self.hidden[i : i + 1])

    def linear(self, like: Tensor, copies: int) -> Linear:
        """For images like `like` `(1, C, H, W)`, of which each input has that many `copies`."""
        y = _fit_y(self.y, like.shape[1:], is_picture=True)
        visible = (~self.hidden).to(like).repeat_interleave(copies, 0)
        return Linear(lambda x: (x * visible).flatten(1), y.to(like).flatten(1))


@dataclass
class Measured:
    """Inputs `y` `(B, ...)` that share one operator."""

    y: Tensor
    operator: Operator
    is_picture: bool

    def select(self, i: int) -> Measured:
        return replace(self, y=self.y[i : i + 1])

    def linear(self, like: Tensor, copies: int) -> Linear:
        example = _check_linear(self.operator, like)
        if example.is_complex() != self.y.is_complex():
            kinds = ("complex", "real") if example.is_complex() else ("real", "complex")
            raise ValueError("operator gives {} values, but y is {}. They must be alike.".format(*kinds))
        y = _fit_y(self.y, example.shape[1:], self.is_picture)

        def apply(x: Tensor) -> Tensor:
            return _flat(self.operator(x.clone())).to(x.dtype)  # An operator may work in place.

        return Linear(apply, _flat(y).to(like), _norm(apply, like), _ROUNDING_STD * self._is_rounded())

    def _is_rounded(self) -> bool:
        """Whether y has 8 bits, even if it has since been divided by 255."""
        if self.y.is_complex() or self.y.min() < 0 or self.y.max() > 1:
            return False
        levels = 255 * self.y.float()
        if ((levels - levels.round()).abs() > 1e-3).any():
            return False
        return self.is_picture or len(levels.round().unique()) >= _FEWEST_LEVELS


Inputs = Masked | Measured


def read_inputs(y: Any, operator: Any) -> list[Inputs]:
    """All the inputs together, or each alone if `operator` has a function for each."""
    if not (isinstance(operator, list | tuple | nn.ModuleList) and any(map(callable, operator))):
        return [_paired(*_read_y(y), operator)]
    if len(operator) == 1:
        return read_inputs(y, operator[0])
    if isinstance(y, list | tuple):  # Their shapes may differ.
        each = [_read_y([one]) for one in y]
    else:
        batch, is_picture = _read_y(y)
        each = [(one, is_picture) for one in batch.split(1)]
    if len(each) != len(operator):
        raise ValueError(f"Expected one operator, or one for each y; got {len(operator)} for {len(each)}.")
    return [_paired(*one, own) for one, own in zip(each, operator)]


def _read_y(y: Any) -> tuple[Tensor, bool]:
    """y, and whether it was read as images, as pictures and uint8 are. Other numbers stay as they are."""
    is_list = isinstance(y, list | tuple) and len(y) > 0
    first = y[0] if is_list else y
    if isinstance(first, Image.Image | str | os.PathLike) or "uint" in str(getattr(first, "dtype", "")):
        return load_images(y), True
    try:
        y = _numbers(torch.stack(list(y)) if is_list and isinstance(first, Tensor) else y)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"y must be pictures, or numbers of one shape; got {y!r:.80}.") from error
    if not y.ndim or not y.numel():
        raise ValueError(
            f"y must be a batch, with one measurement for each image; got shape {tuple(y.shape)}."
        )
    return y, False


def _numbers(y: Any) -> Tensor:
    if isinstance(y, Tensor):
        return y.detach()
    if not np.iscomplexobj(y):
        return as_data(y, "y")
    return torch.complex(as_data(np.real(y), "y"), as_data(np.imag(y), "y"))


def _paired(y: Tensor, is_picture: bool, operator: Any) -> Inputs:
    inputs = Measured(y, operator, is_picture) if callable(operator) else _masked(y, operator)
    if not inputs.y.isfinite().all():
        raise ValueError("y contains NaN or infinity. To leave values out, make the operator omit them.")
    return inputs


def _masked(y: Tensor, mask: Any) -> Masked:
    if y.ndim != 4 or y.is_complex():
        raise ValueError(
            f"With a mask, y must be real images (B, C, H, W); got {y.dtype} of shape {tuple(y.shape)}. For "
            "one image, pass y[None]. For a mask on other values, apply it in an operator."
        )
    y = _channels_first(y)
    hidden = masks_for(mask, y)
    warn_if_empty(hidden)
    visible = y.masked_fill(hidden, 0)
    if (~hidden).any() and not visible.nan_to_num().any() and y.nan_to_num().any():
        raise ValueError(
            "y is blank wherever the mask keeps it. A mask is white where pixels are repainted, so invert "
            "it. If that is meant, pass the operator lambda images: images * visible."
        )
    return Masked(visible, hidden.expand(len(y), -1, -1, -1))


def _channels_first(y: Tensor) -> Tensor:
    """diffusers' arrays have their channels last."""
    is_last = y.ndim == 4 and y.shape[3] in (1, 3) and y.shape[1] not in (1, 3)
    return y.permute(0, 3, 1, 2) if is_last else y


def _fit_y(y: Tensor, shape: torch.Size, is_picture: bool) -> Tensor:
    if y.shape[1:] != shape:
        y = _channels_first(y)
    if is_picture and y.shape[1] in (1, 3) and y.shape[2:] == shape[-2:] and shape[:-2] in ((), (1,), (3,)):
        y = with_channels(y, shape[0]) if len(shape) == 3 else with_channels(y, 1)[:, 0]
    if y.shape[1:] != shape:
        raise ValueError(
            f"y must be a batch of shape (B, {', '.join(map(str, shape))}), to match what the operator makes "
            f"of this pipeline's images; got {tuple(y.shape)}. For images of another size, pass height= and "
            "width=. For one measurement, pass y[None]."
        )
    return y


def _flat(values: Tensor) -> Tensor:
    """A complex value counts as two real ones."""
    real = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    return real.reshape(len(values), -1)


def probes(count: int, like: Tensor) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.rand(count, *like.shape[1:], generator=generator, device="cpu").to(like)


@torch.enable_grad()
def _norm(apply: Operator, like: Tensor) -> float:
    """By power iteration, from a start that holds both smooth and fine patterns."""
    v = probes(1, like)
    unit = (
        float(apply(v).detach().abs().max()) or 1.0
    )  # In physical units, squares may leave float32's range.
    for _ in range(_POWER_ITERATIONS):
        v = (v / v.norm().clamp_min(torch.finfo(v.dtype).tiny)).requires_grad_()
        values = apply(v) / unit
        v = torch.autograd.grad(values, v, values.detach())[0]
    return unit * float(v.norm().sqrt()) or 1.0


@torch.enable_grad()
def _check_linear(operator: Operator, like: Tensor) -> Tensor:
    """Refuse all but a linear, differentiable function of each image alone. Gives its value for one."""
    x = probes(3, like)
    x[2] = 3 * x[0] - 4 * x[1]
    for_each = "If it differs between inputs, pass a list with an operator for each."
    try:
        values, alone = operator(x.requires_grad_().clone()), operator(x[1:2].clone())
    except (RuntimeError, TypeError, IndexError) as error:
        raise ValueError(
            f"operator must be a torch function that takes any number of images, as a {x.dtype} tensor of "
            f"shape (N, {', '.join(map(str, x.shape[1:]))}) on {x.device}. {for_each} For images of another "
            f"size, pass height= and width=. It raised: {error}"
        ) from error
    if not (isinstance(values, Tensor) and values.requires_grad):
        raise ValueError(
            "operator must be linear, and return a tensor that autograd can follow: no detach, no_grad, "
            "numpy or integers."
        )
    if not values.isfinite().all():
        raise ValueError("operator gave NaN or infinity for an image in [0, 1].")
    scale = 1e-3 * values.detach().abs().max()
    is_alike = values.shape[:1] == (3,) and alone.shape == values[:1].shape
    if not is_alike or ((alone[0] - values[1]).abs() > scale).any():
        raise ValueError(
            "operator must be linear, give one row for each image and treat all images alike, with no "
            f"random noise. {for_each}"
        )
    # For a linear A that autograd follows in full, ⟨Aᵀ A x, x⟩ = |A x|².
    energy = _flat(values).square().sum()
    is_followed = ((torch.autograd.grad(energy / 2, x)[0] * x).sum() - energy).abs() <= 1e-3 * energy
    if not (is_followed and ((3 * values[0] - 4 * values[1] - values[2]).abs() <= scale).all()):
        raise ValueError(
            "operator is not linear. It must have no clamp, rounding, abs, detach or constant term; subtract "
            "a constant from y instead. For a nonlinear measurement, use steer or the deepinv package."
        )
    return alone
