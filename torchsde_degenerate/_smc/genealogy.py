"""Observers that follow particles through resampling: their whole paths, and the error of Z."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from .._compile.scan import Hook, Kernel, Stages
from .._compile.state import State
from .protocols import Observer, Particles
from .weights import effective_size, normalised

if TYPE_CHECKING:
    from .step import System

_LAG = 5  # Resamplings after which the noise of an earlier one is taken to have shown itself.
_AT_ONCE = 16  # Kept times that are reordered together, in a copy.


class History(Observer):
    """Keeps the states `shape` at the sorted grid points `keep`, and traces each particle's path back."""

    def __init__(self, keep: Sequence[int], shape: tuple[int, int], like: Tensor) -> None:
        self.keep, self._xs = np.asarray(keep, int), like.new_empty(len(keep), *shape)
        self._parents: dict[int, Tensor] = {}  # By the number of states that had been kept at the time.

    def stages(self, system: System) -> Stages:
        return [Kernel(_kept, self.keep - 1, rows=range(len(self.keep)), records={"kept": self._xs})]

    def resampled(self, k: int, ancestors: Tensor, sizes: Tensor) -> None:
        if count := int(self.keep.searchsorted(k, "right")):
            earlier = self._parents.get(count)
            self._parents[count] = ancestors if earlier is None else earlier.index_select(0, ancestors)

    def paths(self) -> Tensor:
        """`(kept, N, n)`, once the run has ended."""
        rows, ends = None, sorted(self._parents, reverse=True)
        for end, begin in zip(ends, [*ends[1:], 0]):
            rows = self._parents.pop(end) if rows is None else self._parents.pop(end).index_select(0, rows)
            for some in (self._xs[j : min(j + _AT_ONCE, end)] for j in range(begin, end, _AT_ONCE)):
                some.copy_(some.index_select(1, rows))
        return self._xs


def _kept(x: Tensor) -> dict[str, Tensor]:
    return {"kept": x}


class Families(Observer):
    """The relative variance of each group's estimate of Z, from one run.

    It is Σ_j (share of the weight that descends from first particle j − 1/N)² (Chan and Lai, 2013). After
    many resamplings few families are left, so each stretch between two of them is judged a fixed lag later
    instead (Olsson and Douc, 2019).
    """

    def __init__(self) -> None:
        # Each particle's first ancestor, and then its ancestors at the start of the last stretches.
        self._lines: Tensor | None = None
        self._settled: Tensor | float = 0.0

    @property
    def founders(self) -> Tensor | None:
        """Each particle's first ancestor, if there was any resampling."""
        return None if self._lines is None else self._lines[0]

    def resampled(self, k: int, ancestors: Tensor, sizes: Tensor) -> None:
        earlier = (
            ancestors[None]
            if self._lines is None
            else self._lines.gather(1, ancestors.expand_as(self._lines))
        )
        if len(earlier) > _LAG:
            oldest, later = (one.bincount(minlength=len(one)).view(len(sizes), -1) for one in earlier[1:3])
            self._settled += ((oldest - later) * (oldest + later)).sum(1).double() / oldest.shape[1] ** 2
            earlier[1] = earlier[0]
        self._lines = torch.cat([earlier[-_LAG:], ancestors[None]])

    def variance(self, particles: Particles) -> Tensor:
        """`(groups,)`, given the last particles."""
        log_weights = particles.log_weights.detach().view(particles.groups, -1)
        shares = family_shares(log_weights, None if self._lines is None else self._lines[1])
        return (self._settled + (shares - 1 / shares.shape[1]).square().sum(1)).clamp_min(0)


class Bottleneck(Observer):
    """Finds the grid point at which each group kept the fewest particles, for an error message to name."""

    def __init__(self) -> None:
        self._sizes: dict[int, Tensor] = {}

    def stages(self, system: System) -> Stages:
        def begin(k: int, state: State) -> None:
            state["lost_at"] = (state["log_weights"] > -math.inf).double()

        self._last, nodes = system.steps.stop, torch.arange(2, system.steps.stop + 3, device="cpu").double()
        tables = {"node": nodes[:, None].to(system.device)}
        return [Hook(begin, system.steps[:1]), Kernel(_outlived, system.steps[1:], tables)]

    def resampled(self, k: int, ancestors: Tensor, sizes: Tensor) -> None:
        self._sizes[k] = sizes

    def nodes(self, particles: Particles) -> Tensor:
        """`(groups,)`, given the last particles."""
        final = effective_size(particles.log_weights.view(particles.groups, -1))
        least = torch.stack([*self._sizes.values(), final]).nan_to_num(math.inf).argmin(0)
        lost_at = particles.memory["lost_at"].view(particles.groups, -1).amax(1).long()
        return torch.where(final > 0, least.new_tensor([*self._sizes, self._last])[least], lost_at)


def _outlived(node: Tensor, log_weights: Tensor, lost_at: Tensor) -> dict[str, Tensor]:
    return {"lost_at": torch.where(log_weights > -math.inf, node, lost_at)}


def family_shares(log_weights: Tensor, families: Tensor | None) -> Tensor:
    """The share of each group's weight `(groups, N)` that descends from each ancestor."""
    shares = normalised(log_weights)
    if families is None:
        return shares
    return torch.zeros_like(shares).flatten().index_add(0, families, shares.flatten()).view_as(shares)
