"""From a user's `random_effects` to `Effect`s."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints

from .._base.inputs import as_tensor
from .._base.naming import labels
from .._base.substitution import tensors_in
from .._sde.effects import Correlation, Effect
from .labels import index_of

_FIRST_SD = 0.3  # Of a random effect, on a log scale or as a share of a small mean.
_ROUNDING = 1e-6  # Of a correlation.


def read_effects(
    given: Any,
    find: Callable[[str], Tensor],
    covariates: Sequence[Tensor],
    noise_std: Any,
    supports: Mapping[str, Any],
) -> list[Effect]:
    """Names with no values get sds from which a search can start. `supports` set the effects' scales."""
    effects: list[Effect] = []
    for key, value in _entries(given):
        block: list[Effect] = []
        for name in [key] if isinstance(key, str) else key:
            tensor = find(name)
            if any(tensor is one for one in covariates) or not tensor.is_floating_point():
                raise ValueError(
                    f"{name} must be a float tensor that is not in per_subject, to be a random effect."
                )
            if any(tensor is one.tensor for one in (*effects, *block)):
                raise ValueError(f"random_effects must be a list of names, each once; got {name!r} twice.")
            support = supports.get(name, constraints.positive if tensor is noise_std else None)
            block.append(_effect(name, tensor, support))
        if not isinstance(key, str):
            block = _correlated(block, value, sum(one.tensor.numel() for one in effects))
        elif value is not None:
            block = [block[0]._replace(sd=_sd(block[0], value))]
        effects += block
    return effects


def _entries(given: Any) -> list[tuple[Any, Any]]:
    """Each name or list of names, with its value or `None`."""
    is_listed = hasattr(given, "__iter__") and not isinstance(given, str) and not hasattr(given, "iloc")
    keys = list(given) if is_listed else []
    is_sound = all(
        isinstance(key, str)
        or (isinstance(key, list | tuple) and key and all(isinstance(name, str) for name in key))
        for key in keys
    )
    if given is not None and not (is_listed and is_sound):
        raise ValueError(
            "random_effects must be a list of names, in which an inner list is correlated, or a dict such as "
            f"{{'c': sd, ('a', 'b'): covariance}}; got {given!r:.80}."
        )
    if any(one.requires_grad for one in tensors_in(dict(given) if isinstance(given, Mapping) else ())):
        raise ValueError(
            "A size in random_effects is a parameter, or is computed from one, but it is copied and cannot "
            "follow it. Detach it, or let estimate learn it."
        )
    return [(key, given[key] if isinstance(given, Mapping) else None) for key in keys]


def _effect(name: str, tensor: Tensor, support: Any) -> Effect:
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    bounds = [
        getattr(support, side, sign * math.inf) for side, sign in (("lower_bound", -1), ("upper_bound", 1))
    ]
    if getattr(support, "event_dim", 0) or any(torch.as_tensor(one).unique().numel() > 1 for one in bounds):
        raise ValueError(f"The random effect {name} must be real, or within two numbers; got {support}.")
    low, high = (float(torch.as_tensor(one, dtype=torch.float64).flatten()[0]) for one in bounds)
    size = tensor.detach().abs()
    sd = torch.where(size > 0, torch.minimum(_FIRST_SD * size, (size / 10).clamp_min(_FIRST_SD)), _FIRST_SD)
    sd = sd if (low, high) == (-math.inf, math.inf) else torch.full_like(sd, _FIRST_SD)
    return Effect(name, tensor, sd, low, high)


def _sd(effect: Effect, value: Any) -> Tensor:
    sd, shape = as_tensor(value, what := f"random_effects[{effect.name!r}]"), effect.tensor.shape
    if (sd.numel() != 1 and sd.shape != shape) or (sd < 0).any():
        raise ValueError(
            f"{what} must be an sd, or one for each entry of its shape {tuple(shape)}, and not negative; got "
            f"{sd.tolist()!s:.80}."
        )
    return (sd if sd.shape == shape else sd.reshape(()).expand(shape)).to(effect.sd, copy=True).contiguous()


def _correlated(block: list[Effect], covariance: Any, first: int) -> list[Effect]:
    """The entries of all their tensors are correlated. In z they begin at `first`."""
    names = [label for one in block for label in labels(one.name, one.tensor.shape)]
    sds = torch.cat([one.sd.flatten().double().cpu() for one in block])
    matrix = torch.ones_like(sds).diag()
    if covariance is not None:
        sds, matrix = _split(covariance, names, f"random_effects[{tuple(one.name for one in block)}]")
    rows, effects = range(0), []
    for effect in block:
        rows = range(rows.stop, rows.stop + effect.tensor.numel())
        pairs = [
            Correlation(
                f"corr({names[j]}, {names[i]})",
                first + i,
                first + j,
                matrix[i, j].to(effect.sd.device).clone(),
            )
            for i in rows
            for j in range(i)
        ]
        effects.append(
            effect._replace(sd=sds[list(rows)].view_as(effect.sd).to(effect.sd), correlations=pairs)
        )
    return effects


def _split(covariance: Any, names: list[str], what: str) -> tuple[Tensor, Tensor]:
    """Its sds and its correlations."""
    matrix, size = as_tensor(covariance, what).double().cpu(), len(names)
    if matrix.shape != (size, size):
        raise ValueError(
            f"{what} must be the covariance of {names}, ({size}, {size}); got {tuple(matrix.shape)}."
        )
    for index in filter(None, (index_of(covariance, axis) for axis in (0, 1))):
        if index.permutes(names):
            raise ValueError(f"{what} is labelled {index.labels}, but its order must be {names}.")
    sds = matrix.diagonal().abs().sqrt()
    scaled = torch.where(matrix == 0, torch.ones_like(sds).diag(), matrix / sds / sds[:, None])
    is_symmetric = (scaled - scaled.T).abs().max() <= _ROUNDING
    if not is_symmetric or torch.linalg.eigvalsh(scaled)[0] < -_ROUNDING:
        raise ValueError(
            f"{what} must be a covariance, which is symmetric and positive semidefinite; got "
            f"{matrix.tolist()!s:.200}. Its diagonal holds variances, and not sds."
        )
    return sds, scaled
