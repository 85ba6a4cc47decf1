"""Statistical linearisation: the line that a function follows over a Gaussian, and what it misses.

The points are the mean and ±√3 along each column of the covariance's root (Nørgaard, Poulsen and Ravn, 2000).
No derivative is needed, and a kink is averaged over. Leading axes are free.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._base.calculus import zeroed
from .._base.linalg import cholesky

RADIUS = math.sqrt(3)  # In sds. It matches a Gaussian's fourth moment along each axis.


class Belief(NamedTuple):
    mean: Tensor  # (..., n).
    covariance: Tensor


class SigmaPoints:
    """`floor` and rounding, by `eps`, set the least spread, which a difference needs."""

    def __init__(self, belief: Belief, floor: Tensor, eps: float) -> None:
        mean, covariance = belief
        least = torch.add(floor, mean.abs(), alpha=100 * eps).square()
        padded = covariance + torch.diag_embed(least)
        root = cholesky(padded)
        diagonal = torch.diag_embed((covariance.diagonal(0, -2, -1).clamp_min(0) + least).sqrt())
        self.root = torch.where(root.isnan().any((-2, -1), True), diagonal, root)
        centre, offsets = mean.unsqueeze(-2), RADIUS * self.root.mT
        self.points = torch.cat([centre, centre + offsets, centre - offsets], -2)

    @staticmethod
    def spread(values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Of `values` `(..., points, p)`: the mean, slopes `(..., p, n)` along the belief's root, and bends.

        The last two side by side are a root of the covariance.
        """
        centre, others = values.tensor_split([1], -2)
        above, below = zeroed(others - centre).mT.chunk(2, -1)
        bends = (above + below) / (2 * RADIUS**2)
        return (
            zeroed(centre.squeeze(-2)) + bends.sum(-1),
            (above - below) / (2 * RADIUS),
            bends * math.sqrt(RADIUS**2 - 1),
        )

    def line(self, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The mean, the slopes in the state, and the covariance of what they miss."""
        mean, slopes, bends = self.spread(values)
        return mean, self.in_state(slopes), bends @ bends.mT

    def in_state(self, slopes: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(self.root, slopes, upper=False, left=False)
