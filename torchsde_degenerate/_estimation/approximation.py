"""The smoother at many θ at once, and the likelihood of the linear-Gaussian model that it fits.

That likelihood draws no random number and costs milliseconds, so it leads the search to near the maximum. No
result rests on it. Groups are ordered by θ, then by subject.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .._base.calculus import zeroed
from .._compile.trees import mapped
from .._guides.sigma_points import Belief
from .._guides.smoother import SeriesGuide, Twists
from .._guides.smoother_fit import kept
from .._guides.smoother_score import ScoringSmoother

_MOST_ROUNDS = 4
_SETTLED = 0.25  # A move of the reference path, in posterior sds, after which one more round gains little.


class BatchSmoother(ScoringSmoother):
    """Takes a set number of rounds from another θ's guide, and lets no failing θ stop the others."""

    def tiled(self, guide: SeriesGuide) -> Belief:
        """Take the factors of a guide for one θ, and return its belief, for every θ."""
        self.factors = mapped(self._tiled, list(guide.factors))
        return Belief(self._tiled(guide.twists.mean), self._tiled(guide.twists.covariance))

    def log_likelihood(self, belief: Belief, rounds: int) -> Tensor:
        """`(groups,)`, after that many linearisations. It is −∞ where the model is undefined."""
        # Matching a potential's moments is the dearest part, so until the last round its factor is kept.
        gaussians = self.gaussians
        self.gaussians = [own or one for own, one in zip(self.gaussians, self.factors)]
        for _ in range(rounds - 1):
            belief = kept(self.solved(belief)[0], belief)
        self.gaussians = gaussians
        total = self.log_terms(belief).sum(0)
        return torch.where(total.isfinite() & self.is_defined, total, -math.inf)

    def guide(self, anchor: SeriesGuide, is_fixed: bool, rounds: int | None) -> SeriesGuide:
        """Starting from `anchor`. `is_fixed` keeps its reference path.

        Without a number of `rounds`, they go on until most groups have settled.
        """
        belief = self.tiled(anchor)
        for _ in range(1 if is_fixed else rounds or _MOST_ROUNDS):
            twists, smoothed = self._smoothed(belief, *self._linearised(belief))
            sds = smoothed.covariance.diagonal(0, 2, 3).clamp_min(0).sqrt() + 10 * self.floor
            moves = zeroed((smoothed.mean - belief.mean) / sds).square().mean((0, 2)).sqrt()
            if rounds is None and moves.quantile(0.75) < _SETTLED:
                break
            belief = kept(smoothed, belief)
        usual = Twists(*map(self._tiled, anchor.twists))
        twists = kept(twists, usual)._replace(elasticity=usual.elasticity)
        return SeriesGuide(self.chain.dynamics, self.nodes, self.is_additive, twists, [])

    def _tiled(self, table: Tensor) -> Tensor:
        return table.repeat(1, len(self.is_defined) // table.shape[1], *[1] * (table.ndim - 2))
