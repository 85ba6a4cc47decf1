"""States that hardly move lose their variety, since resampling copies them and no noise parts the copies.

The variance between families of particles measures that (Chan and Lai, 2013). The remedy is to replace the
particles by the smoother's for the data so far, each time that those have doubled.
"""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor

from .._proposals.model import Model
from .._proposals.runs import checked_run, completely
from .._smc.genealogy import family_shares
from .._smc.protocols import Particles
from .._training.series import adapt

FOUNDERS = "founders"  # The entry of a restart's memory with each particle's family.
_FORGOTTEN = 5.0  # Families no longer count once the states are worth so many times their number.


class Kin:
    """The families of `count` particles in each of the `groups`, since they last had nothing in common."""

    def __init__(self, groups: int, count: int, device: torch.device) -> None:
        self._own = self._families = torch.arange(groups * count, device=device)

    def resampled(self, ancestors: Tensor) -> None:
        self._families = self._families[ancestors]

    def restart(self, families: Tensor | None) -> None:
        self._families = self._own if families is None else families

    def variety(self, x: Tensor, weights: Tensor) -> Tensor:
        """How many independent states would give as precise a mean as `x` `(groups, count, n)` does."""
        gaps = (x - (mean := weights[:, None] @ x)).nan_to_num(0, 0, 0)
        variances, pulls = (weights[:, None] @ gaps.square())[:, 0], (gaps * weights[..., None]).flatten(0, 1)
        errors = torch.zeros_like(pulls).index_add_(0, self._families, pulls).view_as(x).square().sum(1)
        is_known = variances.sqrt() <= 1e3 * torch.finfo(torch.float32).eps * (mean[:, 0].abs() + 1e-6)
        sizes = (variances / errors).masked_fill(is_known, math.inf).amin(1)
        families = 1 / family_shares(weights.log(), self._families).square().sum(1)
        is_forgotten = (sizes > _FORGOTTEN * families).repeat_interleave(weights.shape[1])
        self._families = torch.where(is_forgotten, self._own, self._families)
        return sizes


def renewals(model: Model, count: int, generator: torch.Generator | None) -> dict[int, Particles]:
    """For one series: by grid point, `count` fresh particles at its 2nd datum, its 4th, and so on."""
    seen, found = (~model.data[0].isnan().all(1)).nonzero()[:, 0].tolist(), {}
    for place in (seen[2**j - 1] for j in range(1, len(seen).bit_length())):
        y, node = model.data.clone(), model.evidence.nodes[place]
        y[:, place + 1 :] = math.nan

        def drawn(own: Model, node: int = node) -> Particles:
            run = checked_run(own, *own.prepared(own.data), count, generator, steps=node)
            return replace(run.particles, memory={FOUNDERS: run.families.founders})

        found[node] = completely(adapt(model, y)[0].model, drawn)
    return found
