"""The guide for a series: the exact proposal of a linear-Gaussian model that stands in for the SDE.

That model's likelihood of all later data is the twist ψ_k(x) = exp(−½ δᵀJ_k δ + η_kᵀδ), where δ is x less a
reference path. With F = √h σ(x) and δ taken at x + h b(x), the step's noise has precision I + FᵀJF and mean
(I + FᵀJF)⁻¹ Fᵀ(η − Jδ). Nothing inverts σ.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.calculus import zeroed
from .._base.linalg import by_row, cholesky_pair, for_rows, identity_like, log_diagonal, matvec, row_sums
from .._compile.kernels import compiled
from .._compile.trees import mapped, row_of
from .._conditions.term import Site
from .._sde.dynamics import Dynamics
from .._sde.noise import Dense, Diagonal, Sigma
from .._sde.transitions import Transition
from .._smc.laws import FullScale, Scale
from .guide import Advice, StepGuide
from .sites import Factor

_NOISE_RATIOS = 0.1, 10.0  # How far a particle's own σ may say that later noise differs from the usual.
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
        rounding = 1e-13 * self.mean.abs().amax((0, 2))[:, None]  # All that an empty compartment has.
        return (variances + 0.1 * variances.mean(0)).sqrt() + 2e-4 * self.mean.std(0) + rounding


class Twist(NamedTuple):
    """log ψ, less its value on the reference path. This and the next are a kernel's tables, or one row."""

    mean: Tensor
    J: Tensor
    eta: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        gaps = x - for_rows(self.mean, x)
        return row_sums(gaps * (for_rows(self.eta, x) - matvec(self.J, gaps) / 2))


class SharedLaw(NamedTuple):
    """Where σ is the same on all paths, so is the scale, and the mean is affine in the next state's."""

    centre: Tensor
    level: Tensor
    gain: Tensor
    scale: FullScale

    def __call__(self, transition: Transition) -> tuple[Tensor, Scale]:
        gaps = transition.mean - for_rows(self.centre, transition.x)
        return for_rows(self.level, gaps) - matvec(self.gain, gaps), self.scale


class OwnLaw(NamedTuple):
    """With each particle's own σ. Where that is stronger than `usual`, so is the later noise."""

    twist: Twist
    usual: Tensor
    elasticity: Tensor

    def __call__(self, transition: Transition) -> tuple[Tensor, Scale]:
        (mean, J, eta), sigma, h, x = self.twist, transition.sigma, transition.h, transition.x
        pull = sigma.adjoint(for_rows(eta, x) - matvec(J, transition.mean - for_rows(mean, x)))
        curvature = for_rows(sandwiched(sigma, J), x)
        strength = curvature.detach().diagonal(0, 1, 2).sum(1, keepdim=True) * h
        factor = (strength / for_rows(self.usual, x)).clamp(*_NOISE_RATIOS).pow(-for_rows(self.elasticity, x))
        scale = posterior_scale(curvature * (h * factor)[..., None])
        return matvec(scale.matrix, matvec(scale.matrix.mT, pull * (h**0.5 * factor))), scale


class _Bearings(NamedTuple):
    """A network's inputs: the time to the next datum, the reference path then and now, and the guide."""

    leading: Tensor
    ahead: Tensor
    unit: Tensor
    now: Tensor
    gain: Tensor

    def __call__(self, x: Tensor, shift: Tensor) -> Tensor:
        leading, ahead, unit, now, gain = (by_row(one, x) for one in self)
        return zeroed(torch.cat([leading, (x - ahead) / unit, now, shift * gain], 1))


class SeriesStep(NamedTuple):
    law: Callable[[Transition], tuple[Tensor, Scale]]
    bearings: _Bearings | None

    def advise(self, transition: Transition, y: Tensor) -> Advice:
        shift, scale = self.law(transition)
        return Advice(shift, scale, self.bearings and self.bearings(transition.x, shift))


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

    @property
    def steered(self) -> int:
        return self.nodes[-1]

    @property
    def paces(self) -> Tensor:
        return self._following()[1].rsqrt()

    @property
    def is_muted(self) -> bool:
        return not any(one.twists.J.any() or one.twists.eta.any() for one in self.modes)

    @property
    def laws(self) -> Any:
        """By step: what gives the mean of the noise, and the root of its covariance."""
        return self._shared if self.is_additive else self._own

    @property
    def later(self) -> Any:
        """By grid point: about log p(the data after it | x)."""
        return Twist(self.twists.mean, self.twists.later_J, self.twists.later_eta)

    def by_step(self, with_inputs: bool) -> StepGuide:
        return SeriesStep(self.laws, self._bearings if with_inputs else None)

    def advise(self, k: int, transition: Transition, y: Tensor, with_inputs: bool) -> Advice:
        bearings = row_of(self._bearings, k) if with_inputs else None
        return SeriesStep(partial(self.step_law, k), bearings).advise(transition, y)

    def step_law(self, k: int, transition: Transition) -> tuple[Tensor, Scale]:
        return row_of(self.laws if self._is_whole(k, transition) else self._own, k)(transition)

    @property
    def modes(self) -> Sequence[SeriesGuide]:
        """The guides that each follow one reference path."""
        return [self]

    def with_modes(self, parts: Sequence[SeriesGuide]) -> SeriesGuide:
        return parts[0]

    def with_rows(self, rows: Tensor, other: SeriesGuide) -> SeriesGuide:
        """With `other` as the guide of those rows."""

        def merged(tables: Sequence[Any], others: Sequence[Any]) -> list[Any]:
            return [one if one is None else one.index_copy(1, rows, own) for one, own in zip(tables, others)]

        factors: list[Factor | None] = [None] * len(self.factors)
        if _sizes(self.factors) == _sizes(other.factors):  # Those rows may lack some of the data.
            factors = [
                one and own and Factor(*merged(one, own)) for one, own in zip(self.factors, other.factors)
            ]
        twists = Twists(*merged(self.twists, other.twists))
        is_additive = self.is_additive and other.is_additive
        return replace(self, is_additive=is_additive, twists=twists, factors=factors)

    def select(self, rows: Tensor) -> SeriesGuide:
        twists, factors = mapped(lambda table: table[:, rows], (self.twists, self.factors))
        return replace(self, twists=twists, factors=factors)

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

    def start_tables(self) -> Twist:
        return Twist(self.twists.mean[0], self.twists.J[0], self.twists.eta[0])

    def start_score(self, x: Tensor) -> Tensor:
        """About log p(y | x0), for starts that are ordered by group."""
        return self.start_tables()(x)

    def _is_whole(self, k: int, transition: Transition) -> bool:
        return bool(transition.h == self.dynamics.hs[k])

    @cached_property
    def _shared(self) -> SharedLaw:
        twists, shape = self.twists, self.twists.F.shape[:2]
        tables = (one.flatten(0, 1) for one in (twists.F, twists.J[1:], twists.eta[1:]))
        with torch.inference_mode(False), torch.no_grad():
            found = compiled(_shared_parts, shape.numel(), **dict(zip(("F", "J", "eta"), tables)))
            return SharedLaw(twists.mean[1:].clone(), *by_step(found, shape))

    @cached_property
    def _own(self) -> Any:
        twists, F = self.twists, self.twists.F
        usual = (F * (twists.J[1:] @ F)).sum((2, 3)).clamp_min(1e-300)
        return OwnLaw(
            Twist(twists.mean[1:], twists.J[1:], twists.eta[1:]),
            usual[..., None],
            twists.elasticity[..., None],
        )

    def _following(self) -> tuple[Tensor, Tensor]:
        """For each steered step: the next grid point with a datum, and the time until then."""
        clock = self.dynamics.clock
        nodes = torch.tensor(self.nodes, device=clock.device)
        steps = torch.arange(self.steered, device=clock.device)
        following = nodes[torch.searchsorted(nodes, steps, right=True)]
        return following, clock[following] - clock[steps]

    @cached_property
    def _bearings(self) -> _Bearings:
        mean = self.twists.mean
        variances = self.twists.covariance.diagonal(0, 2, 3)
        clock = self.dynamics.clock
        (following, left), centre = self._following(), mean.mean(0)
        unit = (mean.var(0, correction=0) + variances.mean(0)).sqrt()
        steps = torch.arange(len(left), device=left.device)
        share = left * len(self.nodes) / (clock[self.steered] - clock[0])  # Of the usual time between data.
        times = torch.stack(
            [0.6 * share.log() + 0.6, 3 * share.sqrt() - 2, 1 / (following - steps).to(share)], 1
        )
        return _Bearings(
            torch.cat([times[:, None].expand(-1, len(unit), -1), (mean[following] - centre) / unit], 2),
            mean[following],
            unit * share.sqrt()[:, None, None],
            (mean[steps] - centre) / unit,
            (left / clock.diff()[steps]).sqrt()[:, None, None],
        )


def by_step(tree: Any, shape: torch.Size) -> Any:
    """Results for each step and group in turn, or for all, as tables of that `shape`."""
    return mapped(lambda one: one.expand(shape.numel(), *one.shape[1:]).unflatten(0, shape), tree)


def _shared_parts(F: Tensor, J: Tensor, eta: Tensor) -> tuple[Tensor, Tensor, FullScale]:
    scale = posterior_scale(F.mT @ J @ F)
    gain = scale.matrix @ (F @ scale.matrix).mT
    return matvec(gain, eta), gain @ J, scale


def sandwiched(sigma: Sigma, J: Tensor) -> Tensor:
    """σᵀ J σ, with a J for each group of paths."""
    if not isinstance(sigma, Diagonal):
        sigma = Dense(sigma.matrix())
    paths = len(sigma.values())
    J = by_row(J, sigma.values()) if 1 < len(J) < paths else J
    if isinstance(sigma, Dense) and min(sigma.g.shape[1:]) >= _LARGE_SIDE:
        return sigma.g.mT @ (J.expand(max(len(J), len(sigma.g)), -1, -1) @ sigma.g)
    return sigma.left(sigma.left(J).mT)


def posterior_scale(curvature: Tensor) -> FullScale:
    """The root of (I + `curvature`)⁻¹, or the identity where rounding or overflow has spoilt it."""
    identity = identity_like(curvature)
    root, inverse = cholesky_pair(curvature + identity)
    log_det = -log_diagonal(root)
    sound = log_det.isfinite()
    root, inverse = (torch.where(sound[:, None, None], part, identity) for part in (root, inverse))
    return FullScale(inverse.mT, root.mT, torch.where(sound, log_det, 0))


def _sizes(factors: Sequence[Factor | None]) -> list[int]:
    return [len(one[0]) if one else 0 for one in factors]
