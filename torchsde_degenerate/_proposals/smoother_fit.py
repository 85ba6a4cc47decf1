"""Fitting a `SeriesGuide`: a filter finds the way, and the SDE is then linearised around its own smoother.

This is iterated posterior linearisation (García-Fernández, Svensson and Särkkä, 2017). It draws no path.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from .._base.calculus import zeroed
from .._base.limits import CALL_VALUES, NOISE_SLOPE_VALUES, check_memory
from .._base.linalg import batch_last, cholesky_pair, product
from .._base.tracing import tracing
from .._conditions.observation import Observation
from .._conditions.term import Site
from .._sde.chain import Chain
from .scans import backward_information, marginals, shrinkage, symmetric
from .sigma_points import Belief, SigmaPoints
from .sites import Factor, approximate, gaussian_factor
from .smoother import SeriesGuide, Twists

_MOST_ROUNDS = 20
_SETTLED = 0.05  # The root mean square, in posterior sds, of a round's change at which to stop.
_LARGE_NOISE = 4.0  # In sds, over the interval between two data.
_TABLES = 24  # About how many n × n matrices are held at once for each step.

Tables = TypeVar("Tables", Belief, Twists)


class LinearSteps(NamedTuple):
    """The linear chain, in deviations from the reference path."""

    A: Tensor
    b: Tensor
    C: Tensor
    F: Tensor
    noise: Tensor  # The part of C that is the SDE's noise. The rest is what the line misses.
    F_slopes: Tensor | None  # ∂F/∂x_i, with i first.


class Solution(NamedTuple):
    """The linear chain given the data. Its `steps` A, b and C begin with the start."""

    steps: tuple[Tensor, Tensor, Tensor]
    information: tuple[Tensor, Tensor]  # η and J, of the potentials from each node on.
    of_noise: tuple[Tensor, Tensor] | None  # The part of each node's own that comes from the size of σ.
    shift: Tensor
    covariance: Tensor


class Smoother:
    """For `groups` series, whose potentials are the `sites`."""

    def __init__(self, chain: Chain, observation: Observation, sites: Sequence[Site], groups: int) -> None:
        self.chain, self.sites, self.eps = chain, sites, observation.eps
        self.nodes = sorted({node for site in sites for node in site.nodes})
        self.K, n = max(self.nodes[-1], 1), chain.dynamics.n
        tables = _TABLES, self.K, groups, n, n
        check_memory(tables, torch.float64, "The guide's tables", "Pass fewer series at once")
        states = observation.pool.states[: observation.pool.usual]
        deviation = (states - states.median(0).values).abs().median(0).values
        self.floor = 1e-3 * torch.where(deviation > 0, deviation, 1e-3 * (1 + states.abs().amax(0)))
        self.gaussians = [gaussian_factor(site) for site in sites]
        self.factors: list[Factor | None] = [None] * len(sites)
        self.is_additive = True
        self.is_defined = torch.ones(groups, dtype=torch.bool, device=states.device)  # On its reference path.
        starts = chain.start.typical()
        gaps = starts - (mean := starts.mean(1))[:, None]
        self.prior = Belief(mean.expand(groups, n), (gaps.mT @ gaps / gaps.shape[1]).expand(groups, n, n))

    def fit(
        self, belief: Belief | None = None, rounds: int = _MOST_ROUNDS, is_strict: bool = True
    ) -> SeriesGuide | None:
        """From `belief` at every node, or from a filter. One round keeps the reference path where it is.

        If a group fails at once, there is no guide. Unless `is_strict`, only its own tables are spoilt.
        """
        belief = belief or self._filtered()
        share, twists = torch.ones_like(belief.mean[0, :, 0]), None
        last = share * math.inf
        for round_ in range(rounds):
            steps, eta, J = self._linearised(belief)
            new, smoothed = self._smoothed(belief, steps, eta, J)
            twists, smoothed = kept(new, twists or new), kept(smoothed, belief)
            if is_strict and not round_ and not is_finite(twists).all():
                return None
            sds = smoothed.covariance.diagonal(0, 2, 3).clamp_min(0).sqrt() + 10 * self.floor
            change = ((smoothed.mean - belief.mean) / sds).square().mean((0, 2)).sqrt()
            if change.square().mean() < _SETTLED**2 and round_ > 0:
                break
            # Damp the move while the changes fail to shrink, as when the rounds oscillate.
            share, last = (share * torch.where(change < 0.9 * last, 1.3, 0.5)).clamp(0.2, 1), change
            belief = Belief(
                torch.lerp(belief.mean, smoothed.mean, share[:, None]),
                torch.lerp(belief.covariance, smoothed.covariance, share[:, None, None]),
            )
        assert twists is not None
        if not self.is_additive:
            twists = twists._replace(elasticity=_elasticity(steps, eta, J, twists))
        return SeriesGuide(self.chain.dynamics, self.nodes, self.is_additive, twists, list(self.factors))

    def refit(self, guide: SeriesGuide, rounds: int = _MOST_ROUNDS) -> SeriesGuide | None:
        """From where `guide` stands, after the SDE's parameters have moved."""
        self.factors = list(guide.factors)
        return self.fit(Belief(guide.twists.mean, guide.twists.covariance), rounds)

    def _points(self, belief: Belief) -> SigmaPoints:
        return SigmaPoints(belief, self.floor, self.eps)

    def _coefficients(self, k: int, points: Tensor) -> tuple[Tensor, Tensor]:
        """b and σ at `points` `(steps, groups, P, n)` from step k on. A σ that all share has one P."""
        b, sigma = self.chain.across(k, points.flatten(1, 2))
        return b.view_as(points), sigma.unflatten(1, points.shape[1:3] if sigma.shape[1] > 1 else (1, 1))

    @tracing()
    def _filtered(self) -> Belief:
        """Assumed-density filtering, which also makes the first factors."""
        at_node: dict[int, list[tuple[int, int]]] = {}
        for index, site in enumerate(self.sites):
            for row, node in enumerate(site.nodes):
                at_node.setdefault(node, []).append((index, row))
        factors: list[list[Factor]] = [[] for _ in self.sites]
        beliefs, (mean, covariance) = [], (part[None] for part in self.prior)
        for k in range(self.K + 1):
            for index, row in at_node.get(k, ()):
                points = self._points(Belief(mean, covariance))
                eta, J, factor = approximate(
                    self.sites[index], self.gaussians[index], slice(row, row + 1), points, None
                )
                covariance = symmetric(shrinkage(covariance, J) @ covariance)
                mean = mean + zeroed(covariance @ eta)[..., 0]
                factors[index].append(factor)
            beliefs.append((mean, covariance))
            if k < self.K:
                points, h = self._points(Belief(mean, covariance)), self.chain.dynamics.hs[k]
                b, sigma = self._coefficients(k, points.points)
                mean, root = points.spread(torch.add(points.points, b, alpha=h))
                F = zeroed(sigma).transpose(2, 3).flatten(3) * math.sqrt(h / sigma.shape[2])
                mean, covariance = self._predicted(mean, root @ root.mT, F @ F.mT)
        self.factors = [Factor(*map(torch.cat, zip(*rows))) for rows in factors]
        return Belief(*map(torch.cat, zip(*beliefs)))

    def _predicted(self, mean: Tensor, covariance: Tensor, noise: Tensor) -> Belief:
        return Belief(mean, covariance + noise)

    def _all_coefficients(self, points: Tensor) -> tuple[Tensor, Tensor]:
        at_once = max(1, CALL_VALUES // (points[0].numel() * self.chain.dynamics.d))
        pieces = [self._coefficients(k, points[k : k + at_once]) for k in range(0, len(points), at_once)]
        sigmas = [one[:, :, :1] if (one == one[:, :, :1]).all() else one for _, one in pieces]
        shape = max(one.shape[1:] for one in sigmas)
        sigmas = [one.expand(len(b), *shape) for one, (b, _) in zip(sigmas, pieces)]
        return torch.cat([b for b, _ in pieces]), torch.cat(sigmas)

    def _linearised(self, belief: Belief) -> tuple[LinearSteps, Tensor, Tensor]:
        """The steps, and the potentials at each node."""
        points = self._points(Belief(*(part[:-1] for part in belief)))
        b, sigma = self._all_coefficients(points.points)
        self.is_defined = (b[:, :, 0].sum((0, 2)) + sigma[:, :, 0].sum((0, 2, 3))).isfinite()
        hs = self.chain.dynamics.clock.diff()[: self.K, None, None, None]
        mean, A, residual = points.line(torch.addcmul(points.points, hs, b))
        F, self.is_additive = zeroed(sigma) * hs.sqrt()[..., None], sigma.shape[2] == 1
        every = F.transpose(2, 3).flatten(3)
        noise, F_slopes = batch_last(every @ every.mT / F.shape[2]), None
        if not self.is_additive and F.numel() <= NOISE_SLOPE_VALUES:
            F_slopes = points.in_state(points.spread(F.flatten(3))[1][..., : A.shape[3]])
            F_slopes = F_slopes.mT.unflatten(3, F.shape[3:])
        F = F[:, :, 0].expand(*A.shape[:3], -1)
        steps = LinearSteps(A, (mean - belief.mean[1:])[..., None], noise + residual, F, noise, F_slopes)

        eta, J = torch.zeros_like(belief.mean[..., None]), torch.zeros_like(belief.covariance)
        for index, site in enumerate(self.sites):
            nodes = torch.tensor(site.nodes, device=eta.device)
            around = self._points(Belief(*(part[nodes] for part in belief)))
            *parts, self.factors[index] = approximate(
                site, self.gaussians[index], slice(None), around, self.factors[index]
            )
            eta[nodes] += zeroed(parts[0])
            J[nodes] += zeroed(parts[1])
        return steps, eta, J

    def _solved(self, belief: Belief, steps: LinearSteps, eta: Tensor, J: Tensor) -> Solution:
        """Adds to `eta` and `J`, in place, what the size of the noise says of the state."""
        A, b, C, _, _, F_slopes = steps
        if F_slopes is not None:
            noise, share = self._large_noise(steps)
            A = A + product(F_slopes, (share * noise)[:, :, None])[..., 0].mT
        start = torch.zeros_like(A[0]), (self.prior.mean - belief.mean[0])[..., None], self.prior.covariance
        A, b, C = (batch_last(torch.cat([one[None], rest])) for one, rest in zip(start, (A, b, C)))

        def solution(of_noise: tuple[Tensor, Tensor] | None) -> Solution:
            information = backward_information(A[1:], b[1:], C[1:], eta, J)
            return Solution((A, b, C), information, of_noise, *marginals(A, b, C, *information))

        if F_slopes is None:
            return solution(None)
        own_eta, own_J = _noise_potentials(solution(None), steps.F, F_slopes, 1 - share)
        eta[:-1] += own_eta
        J[:-1] += own_J
        return solution((own_eta, own_J))

    def _smoothed(self, belief: Belief, steps: LinearSteps, eta: Tensor, J: Tensor) -> tuple[Twists, Belief]:
        found = self._solved(belief, steps, eta, J)
        A, (eta, J), (pull, curvature) = found.steps[0][1:], found.information, _pulls(found)
        own_eta, own_J = found.of_noise or (0, 0)
        later_J = symmetric(product(product(A.mT, curvature), A)) + own_J
        later_eta, elasticity = (product(A.mT, pull) + own_eta)[..., 0], torch.zeros_like(A[..., 0, 0])
        twists = Twists(
            belief.mean, found.covariance, eta[..., 0], J, later_eta, later_J, steps.F, elasticity
        )
        twists = Twists(*(table.contiguous() for table in twists))  # Paths take them a step at a time.
        return twists, Belief(belief.mean + found.shift[..., 0], found.covariance)

    def _large_noise(self, steps: LinearSteps) -> tuple[Tensor, Tensor]:
        """The noise of the reference path, and the share of it about which σ(x) w is to be linearised.

        That share is one on the way to a datum that needs many sds of noise, where Fisher scoring diverges.
        """
        padded = steps.C + torch.diag_embed((1e-3 * self.floor).square())
        inverse = cholesky_pair(padded.flatten(0, 1))[1].unflatten(0, padded.shape[:2])
        noise = zeroed(product(steps.F.mT, product(inverse.mT, product(inverse, -steps.b))))
        ks = torch.arange(len(noise), device=noise.device)
        intervals = torch.searchsorted(ks.new_tensor(self.nodes), ks, right=True)
        energies = noise.new_zeros(len(self.nodes) + 1, *noise.shape[1:]).index_add(
            0, intervals, noise.square()
        )
        return noise, (energies.amax(2, keepdim=True)[intervals] / _LARGE_NOISE**2 - 1).clamp(0, 1)


def is_finite(tables: Tables) -> Tensor:
    """For each group."""
    return torch.stack([one.sum(0).reshape(one.shape[1], -1).sum(1) for one in tables]).isfinite().all(0)


def kept(new: Tables, old: Tables) -> Tables:
    """`new`, but `old` for the groups in which it is not finite."""
    if (sound := is_finite(new)).all():
        return new
    return type(new)(*(torch.where(sound.view(-1, *[1] * (a.ndim - 2)), a, b) for a, b in zip(new, old)))


def _pulls(found: Solution) -> tuple[Tensor, Tensor]:
    """By step: the gradient and curvature of the later data's log likelihood, in the next state's mean."""
    (_, b, C), (eta, J) = ([one[1:] for one in part] for part in found[:2])
    M = shrinkage(C, J).mT
    return product(M, eta - product(J, b)), symmetric(product(M, J))


def _noise_potentials(found: Solution, F: Tensor, F_slopes: Tensor, share: Tensor) -> tuple[Tensor, Tensor]:
    """Data that needed much noise favour states with a large σ: one step of Fisher scoring for that."""
    pull, curvature = _pulls(found)
    carried = product(curvature, found.steps[0][1:])
    pull = pull - product(carried, found.shift[:-1])
    informed = symmetric(curvature - product(product(carried, found.covariance[:-1]), carried.mT))
    excess = product(share * pull * pull.mT - informed, batch_last(F))
    flat = F_slopes.flatten(3)
    J = 2 * symmetric(flat @ (informed[:, :, None] @ F_slopes).flatten(3).mT)
    return flat @ excess.flatten(2)[..., None], J


def _elasticity(steps: LinearSteps, eta: Tensor, J: Tensor, twists: Twists) -> Tensor:
    """How much of the twist's width comes from the SDE's own noise, rather than the observations'."""
    doubled = backward_information(steps.A, steps.b, steps.C + steps.noise, eta, J)[1]
    before, after = ((steps.F * (one[1:] @ steps.F)).sum((2, 3)) for one in (twists.J, doubled))
    return zeroed((before / after).log2()).clamp(0, 1)
