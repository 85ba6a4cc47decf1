"""Statistical linearisation: the line that a function follows over a Gaussian, and what it misses.

The points are the mean and ±√3 along each column of the covariance's root (Nørgaard, Poulsen and Ravn, 2000).
No derivative is needed, and a kink is averaged over. Leading axes are free.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._base.calculus import zeroed
from .._base.linalg import batch_last, cholesky, cholesky_pair, is_long, product

RADIUS = math.sqrt(3)  # In sds. It matches a Gaussian's fourth moment along each axis.


class Belief(NamedTuple):
    mean: Tensor  # (..., n).
    covariance: Tensor


class SigmaPoints:
    """`floor` `(n,)` and rounding, by `eps`, set the least spread, which a difference needs."""

    def __init__(self, belief: Belief, floor: Tensor, eps: float) -> None:
        mean, covariance = belief
        least = torch.add(floor, mean.abs(), alpha=100 * eps).square()
        padded = covariance + torch.diag_embed(least)
        self._inverse: Tensor | None = None  # Of the root. For a long batch, that is faster than solving.
        if is_long(padded):
            self.root, self._inverse = (one.view_as(padded) for one in cholesky_pair(padded.flatten(0, -3)))
        else:
            self.root = cholesky(padded)
        if math.isnan(self.root.sum()):
            diagonal = torch.diag_embed((covariance.diagonal(0, -2, -1).clamp_min(0) + least).sqrt())
            self.root = torch.where(self.root.isnan().any((-2, -1), True), diagonal, self.root)
            self._inverse = None
        offsets, self._rule = _rule(mean.shape[-1], mean.device)
        self.points = (self.root @ offsets).mT.contiguous().add_(mean.unsqueeze(-2))

    def spread(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Of `values` `(..., points, p)`: the mean, and a root `(..., p, 2n)` of the covariance.

        Its first n columns are the slopes along the belief's root, and the rest are what those miss.
        """
        centre = values.narrow(-2, 0, 1)
        sums = zeroed(values - centre).mT @ self._rule
        return zeroed(centre.squeeze(-2)) + sums.select(-1, 0), sums[..., 1:]

    def moments(self, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The mean, the slopes `(..., p, n)` along the belief's root, and the covariance of the residual."""
        mean, root = self.spread(values)
        slopes, missed = map(batch_last, root.chunk(2, -1))
        return mean, slopes, product(missed, missed.mT)

    def line(self, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """As `moments`, with the slopes in the state."""
        mean, slopes, residual = self.moments(values)
        return mean, self.in_state(slopes), residual

    def in_state(self, slopes: Tensor) -> Tensor:
        if self._inverse is None:
            return torch.linalg.solve_triangular(self.root, slopes, upper=False, left=False)
        return product(slopes, self._inverse)


@functools.cache
def _rule(n: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """The points' offsets `(n, points)`, and the weights that take values there to `SigmaPoints.spread`."""
    with torch.inference_mode(False):
        units = torch.eye(n, dtype=torch.float64, device=device)
        odd, even = (torch.cat([0 * units[:1], units, sign * units]) for sign in (-1, 1))
        means, bends = even.sum(1, keepdim=True) / (2 * RADIUS**2), math.sqrt(RADIUS**2 - 1) / (2 * RADIUS**2)
        return RADIUS * odd.T, torch.cat([means, odd / (2 * RADIUS), bends * even], 1)
