"""Systematic resampling within each group of particles."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .._base.random import uniform


class Resampling(NamedTuple):
    ancestors: Tensor
    log_weights: Tensor
    sizes: Tensor  # The effective number of particles that each group had.


def resampled(
    log_weights: Tensor, log_twist: Tensor, groups: int, below: float, generator: torch.Generator | None
) -> Resampling | None:
    """Of the groups whose weights times the twist have an ESS under the share `below`, if there are any.

    Each new weight is the old one over its expected number of copies, so the twist changes no expectation.
    That number carries no gradient, which keeps gradients right too (Ścibior and Wood, 2021).
    """
    shares = (log_weights + log_twist).detach().view(groups, -1).softmax(1)
    sizes, count = torch.linalg.vecdot(shares, shares).reciprocal_(), shares.shape[1]
    due = sizes < below * count  # False for a group with no weight.
    if not (resampling := int(due.count_nonzero())):
        return None
    if resampling < groups:
        shares = torch.where(due[:, None], shares, 1 / count)
    # The j-th pick is the first particle whose total exceeds j + u, so it follows all those that do not.
    totals, offsets = shares.cumsum(1), uniform((groups, 1), shares, generator)
    offsets = offsets if resampling == groups else torch.where(due[:, None], offsets, 0.5)
    passed = totals.div_(totals[:, -1:] / count).sub_(offsets).ceil_().long().clamp_(0, count)
    if groups > 1:
        passed += torch.arange(0, groups * count, count, device=shares.device)[:, None]
    passed[:, -1].clamp_min_(torch.arange(count, groups * count + 1, count, device=shares.device))
    ancestors = passed.flatten().bincount()[:-1].cumsum(0)
    copies = shares.flatten().index_select(0, ancestors).mul_(count)
    return Resampling(ancestors, log_weights.index_select(0, ancestors) - copies.log_(), sizes)
