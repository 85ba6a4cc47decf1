"""Gaussian stand-ins for the potentials of a series.

G is linearised. A potential that is not Gaussian in G is replaced by the one that gives the same posterior
mean and covariance, as in expectation propagation (Minka, 2001). Leading axes are the times and the groups.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._base.calculus import zeroed
from .._base.linalg import identity_like
from .._conditions.term import Site
from .._smc.weights import normalised
from .scans import shrinkage, symmetric
from .sigma_points import SigmaPoints

_LARGEST_BLOCK = 8  # Values that a potential couples. Above this, its moments would be mostly noise.
_WIDTHS = 1.2, 4.0, 1.5  # Of the quadrature's points: two around the cavity, and one around the posterior.
_ZOOMS = 3  # Rounds of quadrature, each about the last one's posterior, to resolve a sharp potential.
_MOST_ZOOMS, _OUTERMOST = 8, 0.98  # With those that search outwards; the share of the points' reach.
_DAMPING = 0.7  # The share of a new factor that is taken. Factors that are updated together can oscillate.


class Factor(NamedTuple):
    """A Gaussian potential in G, by its precision and its log's gradient at `centre`. Vectors are columns."""

    precision: Tensor
    centre: Tensor
    gradient: Tensor

    def gradient_at(self, g: Tensor) -> Tensor:
        return self.gradient - self.precision @ (g - self.centre)


def approximate(
    site: Site, gaussian: Factor | None, rows: slice, points: SigmaPoints, earlier: Factor | None
) -> tuple[Tensor, Tensor, Factor]:
    """η and J about the mean of `points`, and the factor in G. `earlier` is already part of their belief."""
    values = site.value(points.points.flatten(0, 2), rows).unflatten(0, points.points.shape[:3])
    g, slopes, residual = points.moments(values)
    H, g = points.in_state(slopes), g[..., None]
    if gaussian is not None:
        factor = Factor(*(part[rows] for part in gaussian))
    else:
        factor = _matched(site, rows, g, slopes @ slopes.mT + residual, earlier)
    widened = H.mT @ shrinkage(factor.precision, residual)
    return widened @ factor.gradient_at(g), symmetric(widened @ factor.precision @ H), factor


def gaussian_factor(site: Site) -> Factor | None:
    if (gaussian := site.gaussian()) is None:
        return None
    centre, precision = gaussian
    return Factor(torch.diag_embed(precision), centre[..., None], torch.zeros_like(centre[..., None]))


def _matched(site: Site, rows: slice, g: Tensor, covariance: Tensor, earlier: Factor | None) -> Factor:
    """Independent values, or else all of them as one, are blocks along an axis of their own."""
    p = g.shape[-2]
    size = p // site.score(g.mT, rows).shape[-1]
    earlier = earlier or Factor(torch.zeros_like(covariance), g, torch.zeros_like(g))
    if size > _LARGEST_BLOCK:
        return earlier

    def blocks(matrix: Tensor) -> Tensor:
        return matrix.diagonal(0, -2, -1)[..., None, None] if size == 1 else matrix[..., None, :, :]

    def whole(matrix: Tensor) -> Tensor:
        return torch.diag_embed(matrix[..., 0, 0]) if size == 1 else matrix[..., 0, :, :]

    # The cavity is the belief without this potential. `root` whitens it, and z is in those coordinates.
    mean, own = g.unflatten(-2, (-1, size)), _root(blocks(covariance))
    values, axes = torch.linalg.eigh(zeroed(identity_like(own) - own.mT @ blocks(earlier.precision) @ own))
    values = values.clamp(1e-8, 1)
    root = own @ axes * values.rsqrt()[..., None, :]
    centre = root.mT @ earlier.gradient_at(g).unflatten(-2, (-1, size))
    cavity, spread = mean - root @ centre, torch.diag_embed(values)
    zooms = 0
    for _ in range(_MOST_ZOOMS):
        z, log_weights = _quadrature(centre, spread)
        scores = site.score((cavity + root @ z).flatten(-3, -2).mT, rows).mT
        weights = normalised((log_weights + scores).masked_fill(scores.isnan(), -math.inf))[..., None, :]
        found = weights.any(-1, keepdim=True)
        centre = (z * weights).sum(-1, keepdim=True)
        # Where one point takes all the weight, the next round looks around it more closely. If that is the
        # outermost, the peak lies further out, as for a datum that is many sds from its forecast.
        is_outermost = centre.mT @ centre >= _OUTERMOST * (centre.mT @ z).amax(-1, keepdim=True)
        is_outermost &= found & centre.any(-2, keepdim=True)
        unsure = torch.where(is_outermost, 4, 0.25 * weights.square().sum(-1, keepdim=True).square()) * spread
        unsure = unsure + is_outermost * identity_like(own)
        spread = torch.where(found, ((z - centre) * weights) @ (z - centre).mT + unsure, identity_like(own))
        if (zooms := 0 if is_outermost.any() else zooms + 1) == _ZOOMS:
            break
    values, axes = torch.linalg.eigh(spread)
    inverse = torch.linalg.inv_ex(root).inverse
    narrowing = (axes * (1 / values.clamp_min(1e-12) - 1).clamp_min(0)[..., None, :]) @ axes.mT
    precision, gradient = zeroed(whole(inverse.mT @ narrowing @ inverse)), zeroed(inverse.mT @ centre)
    factor = Factor(precision, zeroed(cavity + root @ centre).flatten(-3, -2), gradient.flatten(-3, -2))
    if not earlier.precision.any() and not earlier.gradient.any():
        return factor
    gradient = torch.lerp(earlier.gradient_at(factor.centre), factor.gradient, _DAMPING)
    return Factor(torch.lerp(earlier.precision, factor.precision, _DAMPING), factor.centre, gradient)


def _root(covariance: Tensor) -> Tensor:
    jitter = torch.diag_embed(1e-9 * covariance.diagonal(0, -2, -1) + 1e-300)
    return torch.linalg.cholesky_ex(covariance + jitter).L


def _quadrature(centre: Tensor, spread: Tensor) -> tuple[Tensor, Tensor]:
    """Points `(..., size, S)`, and their log weights for a standard normal."""
    standard = _standard_points(centre.shape[-2]).to(centre)
    root, size = _WIDTHS[2] * _root(spread), centre.shape[-2]
    near = centre + root @ standard
    z = torch.cat([*((width * standard).expand_as(near) for width in _WIDTHS[:2]), near], -1)
    power = z.square().sum(-2)
    densities = [-0.5 * power / width**2 - size * math.log(width) for width in _WIDTHS[:2]]
    whitened = (
        (z - centre) / root if size == 1 else torch.linalg.solve_triangular(root, z - centre, upper=False)
    )
    densities.append(-0.5 * whitened.square().sum(-2) - root.diagonal(0, -2, -1).log().sum(-1, keepdim=True))
    return z, -0.5 * power - torch.stack(densities).logsumexp(0)


@functools.cache
def _standard_points(size: int) -> Tensor:
    count = 32 if size == 1 else 256
    with torch.inference_mode(False), torch.device("cpu"):
        levels = torch.quasirandom.SobolEngine(size).draw(count, dtype=torch.float64) + 0.5 / count
        return torch.special.ndtri(levels).T
