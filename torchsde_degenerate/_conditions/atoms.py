"""The values of G that have a probability, such as a limit of detection.

The graph shows the limits that G makes by a clamp or a choice, and far states show outer ones however they
are written, for every subject and datum. Trial states show the others, as where paths come to rest.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._compile.code import Code
from .._compile.facts import plateaus
from .._compile.kernels import Spec, for_lanes
from .._sde.calls import bound
from .._sde.context import Context

_ROUNDED = 2e-6  # Relative. A datum this near an atom is that atom, after some operations in float32.
_NEGLIGIBLE = 1e-4  # Of a column's spread. No more than this is put down to rounding.
_RAYS = 4  # Through trial states.
_STRETCHES = 4.0, 16.0, 64.0, 256.0  # The factors on their distance from the mean.


class Limits(NamedTuple):
    """G's `code`, which takes a `state`, random effects `z`, and those `covariates`."""

    code: Code
    state: Tensor
    z: Tensor
    covariates: Sequence[str]

    def at(self, context: Context) -> Tensor | None:
        """`(nodes or 1, groups or 1, k, ...)`: the values on which G is flat, and NaN, if it has any."""
        if self.code.listing is None or (listing := plateaus(self.code.listing)) is None:
            return None
        nodes = _nodes(context, self.covariates)
        x, z = (one.expand(nodes * context.size, -1) for one in (self.state, self.z))
        groups = context.blocks(None, x[: context.size]).repeat(nodes)
        places = torch.arange(nodes, device=x.device)
        leaves = [
            x,
            *context.datum(self.covariates, groups, places, x),
            *bound(self.code, context).tables(groups, z),
        ]
        (found,) = for_lanes(listing, leaves, [Spec((len(listing.results),), x.dtype)], len(x), x.device)
        return found.expand(len(x), -1).reshape(nodes, context.size, self.code.results[0].size, -1)


def _nodes(context: Context, covariates: Sequence[str]) -> int:
    """At which G may have limits of its own."""
    return context.places.shape[1] if covariates and context.places is not None else 1


def outer_limits(
    value: Callable[..., Tensor], x: Tensor, context: Context, covariates: Sequence[str]
) -> Tensor:
    """`(nodes, subjects, k, ...)`: what G's `value` settles on along rays through the states `x`, or NaN."""
    nodes = _nodes(context, covariates)
    rays, places = x[:: 1 + len(x) // _RAYS] - x.mean(0), torch.arange(nodes, device=x.device)
    far = x.mean(0) + torch.stack([factor * torch.cat([rays, -rays]) for factor in _STRETCHES])
    groups, blocks = torch.arange(context.size, device=x.device), nodes * context.size
    g = value(far.flatten(0, 1).repeat(blocks, 1), groups.repeat(nodes), places).unflatten(
        0, (nodes, -1, *far.shape[:2])
    )
    found = torch.where(g[:, :, 1:] == g[:, :, :-1], g[:, :, 1:], math.nan).flatten(2, 3).mT
    subjects = context.subject_of(groups)
    table = found.new_full((nodes, int(subjects.max()) + 1, *found.shape[2:]), math.nan)
    table[:, subjects] = found
    return table[..., table.isfinite().flatten(0, 2).any(0)]


def repeated(values: Tensor, eps: float) -> Tensor:
    """The values that repeat far more often than rounding explains."""
    unique, counts = values.unique(return_counts=True)
    ordered, reach = values.sort().values, 64 * eps * unique.abs()
    below = torch.searchsorted(ordered, unique - reach)
    near = torch.searchsorted(ordered, unique + reach, right=True) - below
    chance = (near - counts) / 128  # About how many values rounding puts on each float nearby.
    return unique[counts >= 4 + 30 * chance.sqrt() + 3 * chance]


def slack(y: Tensor, scale: Tensor, rounding: Tensor | float = _ROUNDED) -> Tensor:
    return torch.minimum(rounding * y.abs(), _NEGLIGIBLE * scale)


def nearest(y: Tensor, atoms: Tensor, scale: Tensor) -> Tensor:
    """For each of `y`, the one along the last axis of `atoms` that it is but for rounding, or NaN."""
    gaps, places = (y[..., None] - atoms).abs().nan_to_num(math.inf).min(-1, keepdim=True)
    found = atoms.expand(*gaps.shape[:-1], -1).gather(-1, places)[..., 0]
    return torch.where(gaps[..., 0] <= slack(y, scale), found, math.nan)
