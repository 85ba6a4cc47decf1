"""Gaussian stand-ins for the potentials of a series.

G is linearised. A potential that is not Gaussian in G is replaced by the one that gives the same posterior
mean and covariance, as in expectation propagation (Minka, 2001). Where G is one monotone curve, as a rate
exp(x) is, those are the moments of the state along it. Leading axes are the times and the groups.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.calculus import zeroed
from .._base.linalg import by_row, identity_like, inverse_and_logdet, shrinkage, symmetric
from .._compile.scan import FLAG, Kernel, Stages
from .._compile.trees import row_of
from .._conditions.term import Potential, Site
from .._smc.weights import normalised
from .sigma_points import Belief, SigmaPoints

_LARGEST_BLOCK = 8  # Values that a potential couples. Above this, its moments would be mostly noise.
_WIDTHS = 1.2, 4.0, 1.5  # Of the quadrature's points: two around the cavity, and one around the posterior.
_ZOOMS = 3  # Rounds of quadrature, each about the last one's posterior, to resolve a sharp potential.
_AIMED = 4.0  # One is enough if it expected no more than this many times the variance that it found.
_MOST_ZOOMS, _OUTERMOST = 8, 0.98  # With those that search outwards; the share of the points' reach.
_FLAT = 1e100  # One over an sd of G that is none.
_DAMPING = 0.7  # The share of a new factor that is taken. Factors that are updated together can oscillate.


class Factor(NamedTuple):
    """A Gaussian potential in G, by its precision and its log's gradient at `centre`. Vectors are columns.

    With `slopes` it is one in `slopes` x instead, and so stays the same wherever G is next linearised.
    """

    precision: Tensor
    centre: Tensor
    gradient: Tensor
    slopes: Tensor | None = None

    def gradient_at(self, g: Tensor) -> Tensor:
        return self.gradient - self.precision @ (g - self.centre)


class Line(NamedTuple):
    """The mean of the state given G's linearisation, as rows: at its mean, and the slope."""

    origin: Tensor
    direction: Tensor


class Observed(NamedTuple):
    """G around a belief: its mean `g`, slopes `H`, the covariance that those miss, and its whole one.

    With a `line`, G is taken to be a curve along it, and so the slopes miss nothing.
    """

    g: Tensor
    H: Tensor
    residual: Tensor
    spread: Tensor
    line: Line | None = None

    @classmethod
    def of(cls, potential: Potential, belief: Belief, floor: Tensor, eps: float, is_curve: bool) -> Observed:
        points = SigmaPoints(belief, floor, eps)
        values = potential.value(points.points.flatten(0, 1)).unflatten(0, points.points.shape[:2])
        g, slopes, bends = points.spread(values)
        H, explained, residual = points.in_state(slopes), slopes @ slopes.mT, bends @ bends.mT
        if not is_curve or g.shape[1] > 1:
            return cls(g[..., None], H, residual, explained + residual)
        line = Line(belief.mean[:, None], zeroed(slopes @ points.root.mT / explained))
        return cls(g[..., None], H, 0 * residual, explained, line)

    def values(self, potential: Potential, linear: Tensor) -> Tensor:
        """G where its linearisation has those values `(N, k, S)`."""
        if self.line is None:
            return linear
        x = self.line.origin + (linear - self.g).mT * self.line.direction
        return potential.value(x.flatten(0, 1)).view_as(linear)

    def scores(self, potential: Potential, linear: Tensor) -> Tensor:
        """The log potentials there, `(N, blocks, S)`."""
        g = self.values(potential, linear).mT
        return potential.score(g.flatten(0, 1)).unflatten(0, g.shape[:2]).mT

    def of_values(self, factor: Factor) -> Factor:
        """As a potential in this linearisation."""
        if factor.slopes is None or self.line is None:
            return factor
        at, ratio = (factor.slopes @ one.mT for one in self.line)
        return Factor(ratio**2 * factor.precision, self.g, ratio * factor.gradient_at(at))

    def of_state(self, factor: Factor) -> Factor:
        """The reverse."""
        if self.line is None:
            return factor
        return factor._replace(centre=factor.centre - self.g + self.H @ self.line.origin.mT, slopes=self.H)

    def information(self, factor: Factor) -> tuple[Tensor, Tensor]:
        """η and J about the belief's mean."""
        factor = self.of_values(factor)
        widened = self.H.mT @ shrinkage(factor.precision, self.residual)
        return zeroed(widened @ factor.gradient_at(self.g)), zeroed(
            symmetric(widened @ factor.precision @ self.H)
        )


def gaussian_factor(site: Site) -> Factor | None:
    if (gaussian := site.potential.gaussian()) is None:
        return None
    centre, precision = gaussian
    return Factor(torch.diag_embed(precision), centre[..., None], torch.zeros_like(centre[..., None]))


def matching(potential: Potential, earlier: Factor | None, like: Tensor, **options: Any) -> Stages:
    """From the entry "observed" to "factor", for a `potential` and any `earlier` factor in the belief.

    Independent values, or else all of them as one, are blocks along an axis of their own. `like` is a state.
    """
    one = row_of(potential, 0)
    g = one.value(by_row(like[:1], one.y))
    size = g.shape[1] // one.score(g).shape[1]
    if size > _LARGEST_BLOCK:
        return [Kernel(_unmatched, tables={"earlier": earlier}, **options)]
    points = _standard_points(size).to(like)[None, None]
    return [
        Kernel(_cavity, tables={"earlier": earlier, "size": size}, **options),
        Kernel(_zoomed, tables={"potential": potential, "points": points}, repeats=_MOST_ZOOMS, **options),
        Kernel(_matched, tables={"earlier": earlier}, **options),
    ]


class _Moments(NamedTuple):
    """The cavity is the belief without this potential. `root` whitens it, as the rest are."""

    cavity: Tensor
    root: Tensor
    centre: Tensor
    spread: Tensor
    zooms: Tensor  # Since the peak was last out of reach.


def _unmatched(earlier: Factor | None, observed: Observed) -> dict[str, Any]:
    g = observed.g
    return {"factor": earlier or Factor(torch.zeros_like(observed.spread), g, torch.zeros_like(g))}


def _cavity(earlier: Factor | None, size: int, observed: Observed) -> dict[str, Any]:
    def blocks(matrix: Tensor) -> Tensor:
        return matrix.diagonal(0, -2, -1)[..., None, None] if size == 1 else matrix[..., None, :, :]

    known = observed.of_values(_unmatched(earlier, observed)["factor"])
    g, own = observed.g, _root(blocks(observed.spread))
    values, axes = _eigh(zeroed(identity_like(own) - own.mT @ blocks(known.precision) @ own))
    values = values.clamp(1e-8, 1)
    root = own @ axes * values.rsqrt()[..., None, :]
    centre = root.mT @ known.gradient_at(g).unflatten(-2, (-1, size))
    cavity = g.unflatten(-2, (-1, size)) - root @ centre
    return {"moments": _Moments(cavity, root, centre, torch.diag_embed(values), torch.zeros_like(g[:, 0, 0]))}


def _zoomed(potential: Potential, points: Tensor, observed: Observed, moments: _Moments) -> dict[str, Any]:
    cavity, root, centre, spread, zooms = moments
    z, log_weights = _quadrature(centre, spread, points[0])
    scores = observed.scores(potential, (cavity + root @ z).flatten(1, 2))
    weights = normalised((log_weights + scores).masked_fill(scores.isnan(), -math.inf))[..., None, :]
    found, new = weights.sum(-1, keepdim=True) > 0, (z * weights).sum(-1, keepdim=True)
    # Where one point takes all the weight, the next round looks around it more closely. If that is the
    # outermost, the peak lies further out, as for a datum that is many sds from its forecast.
    move = new - centre
    is_outermost = move.mT @ move >= _OUTERMOST * (move.mT @ (z - centre)).amax(-1, keepdim=True)
    is_outermost = is_outermost & found & move.any(-2, keepdim=True)
    unsure = torch.where(is_outermost, 4, 0.25 * weights.square().sum(-1, keepdim=True).square()) * spread
    unsure = unsure + is_outermost * identity_like(root)
    newer = torch.where(found, ((z - new) * weights) @ (z - new).mT + unsure, identity_like(root))
    is_due, (before, after) = zooms < _ZOOMS, (one.diagonal(0, -2, -1) for one in (spread, newer))
    was_aimed = ((move[..., 0].square() < after) & (before < _AIMED * after)).flatten(1).all(1)
    centre, spread = (
        torch.where(is_due[:, None, None, None], *pair) for pair in ((new, centre), (newer, spread))
    )
    zooms = torch.where(is_due & is_outermost.flatten(1).any(1), 0, torch.where(was_aimed, _ZOOMS, zooms + 1))
    return {"moments": _Moments(cavity, root, centre, spread, zooms), FLAG: zooms < _ZOOMS}


def _matched(earlier: Factor | None, observed: Observed, moments: _Moments) -> dict[str, Any]:
    cavity, root, centre, spread, _ = moments
    values, axes = _eigh(spread)
    inverse = inverse_and_logdet(root.flatten(0, 1))[0].view_as(root)
    # Where G is flat, the moments are rounding errors. Later rounds would take them for sharp data.
    inverse = torch.where(inverse.abs() < _FLAT, inverse, 0)
    narrowing = (axes * (1 / values.clamp_min(1e-12) - 1).clamp_min(0)[..., None, :]) @ axes.mT
    precision, gradient = zeroed(inverse.mT @ narrowing @ inverse), zeroed(inverse.mT @ centre)
    precision = torch.diag_embed(precision[..., 0, 0]) if root.shape[-1] == 1 else precision[:, 0]
    factor = Factor(precision, zeroed(cavity + root @ centre).flatten(1, 2), gradient.flatten(1, 2))
    # A centre that has strayed far from the belief would leave the likelihood to rounding.
    gradient = factor.gradient_at(observed.g)
    if earlier is not None:
        earlier = observed.of_values(earlier)
        precision = torch.lerp(earlier.precision, precision, _DAMPING)
        gradient = torch.lerp(earlier.gradient_at(observed.g), gradient, _DAMPING)
    return {"factor": observed.of_state(Factor(precision, observed.g, gradient))}


def _eigh(matrix: Tensor) -> tuple[Tensor, Tensor]:
    return (matrix[..., 0], torch.ones_like(matrix)) if matrix.shape[-1] == 1 else torch.linalg.eigh(matrix)


def _root(covariance: Tensor) -> Tensor:
    jitter = torch.diag_embed(1e-9 * covariance.diagonal(0, -2, -1) + 1e-300)
    return torch.linalg.cholesky_ex(covariance + jitter).L


def _quadrature(centre: Tensor, spread: Tensor, standard: Tensor) -> tuple[Tensor, Tensor]:
    """Points `(..., size, S)`, and their log weights for a standard normal."""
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
