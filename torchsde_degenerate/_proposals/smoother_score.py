"""The likelihood of the linear-Gaussian model that a smoother fits. No result rests on it."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .._base.linalg import product
from .scans import log_determinant, shrinkage
from .sigma_points import Belief
from .sites import Factor, _root, _standard_points
from .smoother_fit import Smoother


class ScoringSmoother(Smoother):
    def log_terms(self, belief: Belief) -> Tensor:
        """`(nodes, groups)`: the log likelihood of the model around `belief`, split by grid point.

        Each term is taken at the smoothed path. Elsewhere exact data would make them huge.
        """
        smoothed, terms = self.solved(belief)
        for position, site in enumerate(self.sites):
            terms[list(site.nodes)] += self._log_site(position, belief, smoothed)
        return terms

    def solved(self, belief: Belief) -> tuple[Belief, Tensor]:
        """The smoothed belief, and the terms of the start and of each step."""
        (A, b, C), (eta, J), of_noise, shift, covariance = self._solved(belief, *self._linearised(belief))
        pull = product(shrinkage(J, C), eta - product(J, product(A, shift.roll(1, 0)) + b))
        log_steps = -0.5 * (product(pull.mT, product(C, pull))[..., 0, 0] + log_determinant(C, J))
        if of_noise is not None:  # Without this, the model would be blind to a hidden variance.
            eta, J = of_noise
            log_steps[1:] += product(shift[:-1].mT, eta - product(J, shift[:-1]) / 2)[..., 0, 0]
        return Belief(belief.mean + shift[..., 0], covariance), log_steps

    def _log_site(self, position: int, belief: Belief, smoothed: Belief) -> Tensor:
        site, factor = self.sites[position], self.factors[position]
        assert factor is not None
        around, reached = (Belief(*(part[list(site.nodes)] for part in one)) for one in (belief, smoothed))
        points = self._points(around)
        g, H, residual = points.line(
            site.value(points.points.flatten(0, 2), slice(None)).unflatten(0, points.points.shape[:3])
        )
        g = g[..., None] + H @ (reached.mean - around.mean)[..., None]
        # What the line misses widens the potential. `nudge` is the share of the misfit that it takes up.
        pull = shrinkage(factor.precision, residual) @ factor.gradient_at(g)
        nudge = residual @ pull
        widening = -0.5 * ((pull * nudge).sum((2, 3)) + log_determinant(residual, factor.precision))
        total = _log_factor(factor, g + nudge)[..., 0] + widening
        if self.gaussians[position] is not None:
            precision = factor.precision.diagonal(0, 2, 3)
            return total + 0.5 * torch.where(precision > 0, precision / (2 * math.pi), 1).log().sum(2)
        # The mean of the true potential over its stand-in, as in expectation propagation.
        draws = g + nudge + _root(H @ reached.covariance @ H.mT) @ _standard_points(g.shape[2]).to(g)
        ratios = site.score(draws.mT, slice(None)).sum(3) - _log_factor(factor, draws)
        return (
            total
            + ratios.nan_to_num(-math.inf, -math.inf, -math.inf).logsumexp(2)
            - math.log(ratios.shape[2])
        )


def _log_factor(factor: Factor, g: Tensor) -> Tensor:
    """For each column of `g`."""
    gaps = g - factor.centre
    return (gaps * (factor.gradient - 0.5 * factor.precision @ gaps)).sum(2)
