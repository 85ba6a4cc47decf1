"""Splitting the paths that stray far from the conditioned law, where a few of them make up a variance."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from .protocols import Observer

_OUTLYING = 16  # A path gets one copy for this much squared distance in sds,
_MOST_COPIES = 30  # up to this many.
_MOST_ADDED = 0.1  # The new copies at one time, as a share of the particles.

Marginals = Mapping[int, tuple[Tensor, Tensor]]  # By grid point: the state's mean and variances.


class PathSplitter(Observer):
    """A twist for one group of particles, and an observer of their run, which must always resample.

    It cancels the weights, so the number of a path's copies depends on its states alone.
    """

    def __init__(self, marginals: Marginals) -> None:
        self.marginals = marginals
        self._copies: Tensor | None = None  # That each particle has earned so far.

    def log_twist(self, k: int, x: Tensor, log_weights: Tensor) -> Tensor:
        """At the grid points of the `marginals`."""
        (mean, variances), is_alive = self.marginals[k], log_weights > -math.inf
        distances = ((x - mean).square() / torch.where(variances > 0, variances, math.inf)).amax(1)
        earlier = torch.ones_like(distances) if self._copies is None else self._copies
        added = ((distances / _OUTLYING).clamp_max(_MOST_COPIES) / earlier - 1).clamp_min(0) * is_alive
        copies = 1 + added * (_MOST_ADDED / added.mean()).clamp_max(1)
        self._copies = earlier * copies
        return torch.where(is_alive, copies.log() - log_weights, 0)

    def resampled(self, k: int, ancestors: Tensor, sizes: Tensor) -> None:
        self._copies = None if self._copies is None else self._copies[ancestors]
