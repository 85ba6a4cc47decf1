"""The guide for a series: the exact proposal of a linear-Gaussian model that stands in for the SDE.

That model's likelihood of all later data is the twist ψ_k(x) = exp(−½ δᵀJ_k δ + η_kᵀδ), where δ is x less a
reference path. With F = √h σ(x) and δ taken at x + h b(x), the step's noise has precision I + FᵀJF and mean
(I + FᵀJF)⁻¹ Fᵀ(η − Jδ). Nothing inverts σ.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from .._base.calculus import zeroed
from .._base.linalg import batch_last, cholesky_pair, identity_like, log_diagonal, matvec, product, row_sums
from .._conditions.term import Site
from .._sde.chain import Transition
from .._sde.context import by_row
from .._sde.dynamics import Dynamics
from .._sde.noise import Dense, Diagonal, Sigma
from .._smc.laws import FullScale, LowRankScale, Scale
from .guide import Advice
from .sites import Factor

_NOISE_RATIOS = 0.1, 10.0  # How far a particle's own σ may say that later noise differs from the usual.
_SMALL_SIGMA = 16  # Entries, up to which a product and a sum are faster than a batched matrix product.
_LARGE_SIDE = 16  # From which a product for each path is faster than the copies that one large product needs.


class Twists(NamedTuple):
    """`(nodes, B, ...)` up to the last observation, or by step where noted."""

    mean: Tensor  # The reference path,
    covariance: Tensor  # and the spread around it.
    eta: Tensor  # Of the data from this node on,
    J: Tensor
    later_eta: Tensor  # and of those after it. By step, as are the rest.
    later_J: Tensor
    F: Tensor  # On the reference path.
    elasticity: Tensor  # −∂ log J / ∂ log (the noise's variance), from 0 to 1.

    def spread(self) -> Tensor:
        """The sds around the reference path, with a floor: an exact value has none."""
        variances = self.covariance.diagonal(0, 2, 3).clamp_min(0)
        return (variances + 0.1 * variances.mean(0)).sqrt() + 2e-4 * self.mean.std(0)


@dataclass(frozen=True)
class SeriesGuide:
    """`nodes` are the grid points with a potential. `is_additive` says that σ is the same on all paths."""

    dynamics: Dynamics
    nodes: Sequence[int]
    is_additive: bool
    twists: Twists
    factors: Sequence[Factor | None]  # Of the sites, from which a later fit can start.

    @property
    def num_inputs(self) -> int:
        return 3 + 3 * self.dynamics.n + self.dynamics.d

    def advise(self, k: int, transition: Transition, y: Tensor, with_inputs: bool) -> Advice:
        x = transition.x
        if k >= self.nodes[-1]:  # A forecast.
            nothing = x.new_zeros(1, 1, transition.d)
            inputs = x.new_zeros(len(x), self.num_inputs) if with_inputs else None
            same = LowRankScale(nothing, nothing, nothing, x.new_zeros(1))
            return Advice(x.new_zeros(len(x), transition.d), same, inputs, 1e-30)
        shift, scale = self.step_law(k, transition)
        if not with_inputs:
            return Advice(shift, scale, None)
        following = self.nodes[bisect.bisect_right(self.nodes, k)]
        left = float(self.dynamics.ts[following] - self.dynamics.ts[k])
        return Advice(shift, scale, self._inputs(k, following, left, x, shift), left**-0.5)

    def step_law(self, k: int, transition: Transition) -> tuple[Tensor, Scale]:
        """The mean of the noise, and the root of its covariance."""
        if not self.is_additive or transition.h != self.dynamics.hs[k]:
            return self._own(k, transition)
        level, gain, *parts = self._shared[k]
        return _affine(level, gain, transition.mean), FullScale(*parts)

    @property
    def modes(self) -> Sequence[SeriesGuide]:
        """The guides that each follow one reference path."""
        return [self]

    def with_modes(self, parts: Sequence[SeriesGuide]) -> SeriesGuide:
        return parts[0]

    def with_rows(self, rows: Tensor, other: SeriesGuide) -> SeriesGuide:
        """With `other` as the guide of those rows."""

        def merged(tables: Sequence[Tensor], others: Sequence[Tensor]) -> list[Tensor]:
            return [table.index_copy(1, rows, own) for table, own in zip(tables, others)]

        factors: list[Factor | None] = [None] * len(self.factors)
        if _sizes(self.factors) == _sizes(other.factors):  # Those rows may lack some of the data.
            factors = [
                one and own and Factor(*merged(one, own)) for one, own in zip(self.factors, other.factors)
            ]
        twists, is_additive = (
            Twists(*merged(self.twists, other.twists)),
            self.is_additive and other.is_additive,
        )
        return replace(self, is_additive=is_additive, twists=twists, factors=factors)

    def select(self, rows: Tensor) -> SeriesGuide:
        factors = [one and Factor(*(table[:, rows] for table in one)) for one in self.factors]
        return replace(self, twists=Twists(*(table[:, rows] for table in self.twists)), factors=factors)

    def for_sites(self, sites: Sequence[Site]) -> SeriesGuide:
        """For series that were selected from a batch, whose data may be fewer and end sooner."""
        nodes = sorted({node for site in sites for node in site.nodes})
        spare = len(self.twists.mean) - 1 - max(nodes[-1], 1)
        is_same = _sizes(self.factors) == [len(site.nodes) for site in sites]
        twists = Twists(*(table[: len(table) - spare] for table in self.twists))
        return replace(
            self, nodes=nodes, twists=twists, factors=self.factors if is_same else [None] * len(sites)
        )

    def muted(self) -> SeriesGuide:
        """One that steers nothing and has no twist, which leaves a bootstrap filter."""
        names = "eta", "J", "later_eta", "later_J"
        return replace(
            self, twists=self.twists._replace(**{name: 0 * getattr(self.twists, name) for name in names})
        )

    def log_twist(self, k: int, x: Tensor) -> Tensor | None:
        return self.later_score(k, x) if k in self._checkpoints else None

    def later_score(self, k: int, x: Tensor) -> Tensor:
        """About log p(the data after grid point k | x), less that on the reference path."""
        twists = self.twists
        return _quadratic(twists.mean[k], twists.later_J[k], twists.later_eta[k], x)

    def start_tables(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.twists.mean[0], self.twists.J[0], self.twists.eta[0]

    def start_score(self, x: Tensor) -> Tensor:
        """About log p(y | x0), for starts that are ordered by group."""
        return _quadratic(*self.start_tables(), x)

    @cached_property
    def _checkpoints(self) -> frozenset[int]:
        return frozenset(self.nodes[:-1])

    @cached_property
    def _shared(self) -> list[tuple[Tensor, ...]]:
        """For each step: the mean of the noise as an affine function of the next state's, and its scale."""
        with torch.inference_mode(False):
            F, eta, J, mean = (part.clone() for part in (self.twists.F, *self._following()))
            scale = posterior_scale((F.mT @ J @ F).flatten(0, 1))
            root = scale.matrix.view(*F.shape[:2], *scale.matrix.shape[1:])
            gain = root @ (F @ root).mT
            level = (gain @ (eta[..., None] + J @ mean[..., None])).mT
            return list(zip(level, -(gain @ J).mT, *(part.unflatten(0, F.shape[:2]) for part in scale)))

    @cached_property
    def _usual_strength(self) -> Tensor:
        F = self.twists.F
        return (F * (self.twists.J[1:] @ F)).sum((2, 3)).clamp_min(1e-300)

    def _following(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.twists.eta[1:], self.twists.J[1:], self.twists.mean[1:]

    def _own(self, k: int, transition: Transition) -> tuple[Tensor, Scale]:
        """With each particle's own σ. Where that is stronger than usual, so is the later noise."""
        twists, sigma, h = self.twists, transition.sigma, transition.h
        J, groups = twists.J[k + 1], twists.J.shape[1]
        count = len(transition.x) // groups
        gaps = transition.mean.view(groups, count, -1) - twists.mean[k + 1, :, None]
        pull = sigma.adjoint(torch.baddbmm(twists.eta[k + 1, :, None], gaps, J, alpha=-1).flatten(0, 1))
        curvature = sandwiched(sigma, J)
        curvature = curvature if len(curvature) == 1 else by_row(curvature, pull)
        strength = row_sums(curvature.detach().diagonal(0, 1, 2)).expand(groups * count).view(groups, count)
        ratio = (strength * (h / self._usual_strength[k, :, None])).clamp(*_NOISE_RATIOS)
        factor = ratio.pow(-twists.elasticity[k, :, None]).view(-1, 1)
        scale = posterior_scale(curvature * (h * factor[..., None]))
        return matvec(scale.matrix, matvec(scale.matrix.mT, pull * (math.sqrt(h) * factor))), scale

    def _inputs(self, k: int, following: int, left: float, x: Tensor, shift: Tensor) -> Tensor:
        """The time to the next datum, where the data put the state then and now, and the guide's control."""
        mean, (centre, unit, interval) = self.twists.mean, self._units
        grouped = x.view(mean.shape[1], -1, x.shape[1])
        share = left / interval
        times = x.new_tensor([0.6 * math.log(share) + 0.6, 3 * math.sqrt(share) - 2, 1 / (following - k)])
        ahead = mean[following, :, None]
        parts = [times, (ahead - centre) / unit, (grouped - ahead) / (unit * math.sqrt(share))]
        parts += [(mean[k, :, None] - centre) / unit]
        parts += [shift.view(*grouped.shape[:2], -1) * math.sqrt(left / self.dynamics.hs[k])]
        return zeroed(torch.cat([part.expand(*grouped.shape[:2], -1) for part in parts], 2).flatten(0, 1))

    @cached_property
    def _units(self) -> tuple[Tensor, Tensor, float]:
        """For each series: the state's centre and spread. Then the usual time between data."""
        mean, variances = self.twists.mean, self.twists.covariance.diagonal(0, 2, 3)
        unit = (mean.var(0, correction=0) + variances.mean(0)).sqrt()
        interval = float(self.dynamics.ts[self.nodes[-1]] - self.dynamics.ts[0]) / len(self.nodes)
        return mean.mean(0)[:, None], unit[:, None], interval


def _affine(level: Tensor, gain: Tensor, x: Tensor) -> Tensor:
    """`level` `(groups, 1, d)` plus x times `gain` `(groups, n, d)`."""
    if x.shape[1] == 1:
        return torch.addcmul(level, x.view(len(gain), -1, 1), gain).flatten(0, 1)
    if len(gain) == 1:
        return torch.addmm(level[0], x, gain[0])
    return torch.baddbmm(level, x.view(len(gain), -1, x.shape[1]), gain).flatten(0, 1)


def sandwiched(sigma: Sigma, J: Tensor) -> Tensor:
    """σᵀ J σ, with a J for each group of paths."""
    if not isinstance(sigma, Diagonal):
        sigma = Dense(sigma.matrix())
    paths = len(sigma.values())
    if paths >= len(J) and J.shape[1] * sigma.values().shape[-1] <= _SMALL_SIGMA:
        F = batch_last(sigma.matrix()).unflatten(0, (len(J), -1))
        return product(product(F.mT, J[:, None]), F).flatten(0, 1)
    J = by_row(J, sigma.values()) if 1 < len(J) < paths else J
    if isinstance(sigma, Dense) and min(sigma.g.shape[1:]) >= _LARGE_SIDE:
        return sigma.g.mT @ (J.expand(max(len(J), len(sigma.g)), -1, -1) @ sigma.g)
    return sigma.left(sigma.left(J).mT)


def posterior_scale(curvature: Tensor) -> FullScale:
    """The root of (I + `curvature`)⁻¹, or the identity where rounding or overflow has spoilt it."""
    identity = identity_like(curvature)
    root, inverse = cholesky_pair(curvature + identity)
    log_det = -log_diagonal(root)
    if not log_det.sum().isfinite():
        sound = log_det.isfinite()
        root, inverse = (torch.where(sound[:, None, None], part, identity) for part in (root, inverse))
        log_det = torch.where(sound, log_det, 0)
    return FullScale(inverse.mT, root.mT, log_det)


def _quadratic(mean: Tensor, J: Tensor, eta: Tensor, x: Tensor) -> Tensor:
    gaps = x.view(len(mean), -1, x.shape[1]) - mean[:, None]
    return row_sums((gaps * torch.baddbmm(eta[:, None], gaps, J, alpha=-0.5)).flatten(0, 1))


def _sizes(factors: Sequence[Factor | None]) -> list[int]:
    return [len(one[0]) if one else 0 for one in factors]
