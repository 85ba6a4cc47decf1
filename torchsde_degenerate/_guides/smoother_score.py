"""The likelihood of the linear-Gaussian model that a smoother fits. No result rests on it."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from .._base.linalg import log_determinant, shrinkage
from .._compile.kernels import compiled
from .._compile.trees import mapped
from .._conditions.term import Potential
from .sigma_points import Belief
from .sites import Factor, Observed, _root, _standard_points
from .smoother_fit import Smoother


class ScoringSmoother(Smoother):
    def log_terms(self, belief: Belief) -> Tensor:
        """`(nodes, groups)`: the log likelihood of the model around `belief`, split by grid point.

        Each term is taken at the smoothed path. Elsewhere exact data would make them huge.
        """
        smoothed, terms = self.solved(belief)
        for index, nodes in enumerate(self._nodes):
            moved = (smoothed.mean - belief.mean)[nodes], smoothed.covariance[nodes], self.factors[index]
            shift, covariance, factor = mapped(lambda one: one.flatten(0, 1), moved)
            own: dict[str, Any] = {"observed": self.observed[index], "potential": None, "points": None}
            if self.gaussians[index] is None:
                points = _standard_points(factor.centre.shape[1]).to(terms)[None]
                own |= {"potential": self._potentials[index], "points": points}
            found = compiled(_log_site, len(shift), shift=shift, covariance=covariance, factor=factor, **own)
            terms.index_add_(0, nodes, found.view(len(nodes), -1))
        return terms

    def solved(self, belief: Belief) -> tuple[Belief, Tensor]:
        """The smoothed belief, and the terms of the start and of each step."""
        _, _, of_noise, (shift, covariance, log_steps) = self._solved(belief, *self._linearised(belief))
        if of_noise is not None:  # Without this, the model would be blind to a hidden variance.
            eta, J = of_noise
            log_steps[1:] += (shift[:-1] * (eta - (J * shift[:-1].mT).sum(3, keepdim=True) / 2)).sum((2, 3))
        return Belief(belief.mean + shift[..., 0], covariance), log_steps


def _log_site(
    observed: Observed,
    potential: Potential | None,
    points: Tensor | None,
    shift: Tensor,
    covariance: Tensor,
    factor: Factor,
) -> Tensor:
    """At the smoothed `shift` and `covariance`. A `potential` that is not Gaussian has standard `points`."""
    g, H, residual, *_ = observed
    g, factor = g + H @ shift[..., None], observed.of_values(factor)
    # What the line misses widens the potential. `nudge` is the share of the misfit that it takes up.
    pull = shrinkage(factor.precision, residual) @ factor.gradient_at(g)
    nudge = residual @ pull
    widening = -0.5 * ((pull * nudge).sum((1, 2)) + log_determinant(residual, factor.precision))
    total = _log_factor(factor, g + nudge)[:, 0] + widening
    if potential is None or points is None:
        precision = factor.precision.diagonal(0, 1, 2)
        return total + 0.5 * torch.where(precision > 0, precision / (2 * math.pi), 1).log().sum(1)
    # The mean of the true potential over its stand-in, as in expectation propagation.
    draws = g + nudge + _root(H @ covariance @ H.mT) @ points
    ratios = observed.scores(potential, draws).sum(1) - _log_factor(factor, draws)
    return total + ratios.nan_to_num(-math.inf, -math.inf, -math.inf).logsumexp(1) - math.log(ratios.shape[1])


def _log_factor(factor: Factor, g: Tensor) -> Tensor:
    """For each column of `g`."""
    gaps = g - factor.centre
    return (gaps * (factor.gradient - 0.5 * factor.precision @ gaps)).sum(1)
