"""The posterior, by importance sampling over θ with an unbiased estimate of each likelihood.

That is exact up to Monte Carlo error (Tran, Scharth, Pitt and Kohn, 2013). The proposal starts as the Laplace
approximation at every peak and is refitted, and each draw is weighted against all the proposals so far
(Cornuet, Marin, Mira and Robert, 2012). Some draws come from the prior, so that all its support is covered.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from .._base.random import systematic
from .._smc.tempering import tempered
from .._smc.weights import (
    HEAVIEST_TAIL,
    distances,
    effective_size,
    has_heavy_tail,
    log_mean,
    normalised,
    tail_index,
)
from .effort import PRECISION, log_likelihood
from .findings import Findings, unfinished
from .halving import errors_over_draws, judged, on_fine_steps
from .mixture import Mixture, fit_mixture
from .newton import Quadratic, Undefined, ascend, quadratic
from .objective import Objective
from .priors import Prior
from .refinement import Optimum, measured_height, refine
from .search import Search
from .weighing import Weighed, Weigher

_LINEAR_WITHIN = 4.0  # Posterior sds, over which a free parameter's coordinate is kept near linear.
_ONE_FACTOR, _ALL_FACTORS = 0.06, 0.02  # The shares of draws that take that much from the prior.
_FIRST_DRAWS = 256
_GOOD = 0.5  # The effective share of a round's draws at which its proposal is kept.
_KEPT = 0.1  # The share that the first proposal keeps in every later one.
_BUDGET = 24  # Draws for each one that is wanted.
# The share of a variance that one draw may hold, times the draws that are wanted. So many times those are
# drawn to bring it down.
_LEVERAGE, _FOR_LEVERAGE = 80.0, 6
LEAST_SIZE = 200  # Effective draws, below which there is no result.
_MOST_UNDEFINED = 0.01  # The share of the posterior's draws at which the model may raise an error.
_MOST_UNKNOWN = 0.02  # The share of the posterior that may lie where the likelihood could not be estimated.
_ROUGHLY = 0.2  # In sds: how well a peak is placed that only centres a proposal.


@dataclass(frozen=True)
class ParameterProposal:
    """A defensive mixture: some draws of `mixture` have one factor, or all, drawn from the prior instead."""

    mixture: Mixture
    prior: Prior

    def draw(self, num: int, generator: torch.Generator) -> Tensor:
        shares, is_replaced = self._kinds()
        is_replaced = is_replaced[systematic(shares, num, generator)]
        return torch.where(is_replaced, self.prior.draw(num, generator), self.mixture.draw(num, generator))

    def log_kinds(self, u: Tensor) -> Tensor:
        """The log density `(kinds, G)` by the kind of draw, the plain one first."""
        (shares, is_replaced), factors = self._kinds(), self.prior.log_factors(u).T
        own = torch.cat([torch.zeros_like(factors[:1]), factors, factors.sum(0, keepdim=True)])
        for row, kept in zip(own, ~is_replaced):
            row += self.mixture.marginal(kept).log_density(u[:, kept]) if kept.any() else 0
        return own + shares.log()[:, None]

    def log_density(self, u: Tensor) -> Tensor:
        return self.log_kinds(u).logsumexp(0)

    def _kinds(self) -> tuple[Tensor, Tensor]:
        marks = self.prior.factors
        shares = [1 - _ONE_FACTOR - _ALL_FACTORS, *[_ONE_FACTOR / len(marks)] * len(marks), _ALL_FACTORS]
        every = marks.any(0, keepdim=True)
        return self.mixture.shares.new_tensor(shares), torch.cat([~every, marks, every])


class Importance:
    """Draws of u with their weights.

    `redraw`, if any, replaces the likelihoods of a round by fresh ones, and may keep what it draws for them.
    """

    def __init__(
        self,
        weigher: Weigher,
        proposal: ParameterProposal,
        generator: torch.Generator,
        redraw: Callable[[Tensor, Weighed], Tensor] | None = None,
    ) -> None:
        self.proposal, self.generator, self.redraw = proposal, generator, redraw
        self.begin(weigher)

    def begin(self, weigher: Weigher) -> None:
        """With no draws, and the proposal as it stands."""
        self.weigher, mixture = weigher, self.proposal.mixture
        self.u, self.log_weights = mixture.means[:0], mixture.shares[:0]
        self._proposals: list[tuple[ParameterProposal, int]] = []
        self._targets = self._ceilings = self._densities = self.log_weights
        self._undefined = 0

    @property
    def size(self) -> float:
        return float(effective_size(self.log_weights)) if len(self.u) else 0.0

    @property
    def log_evidence(self) -> float:
        return float(log_mean(self.log_weights)) if len(self.u) else -math.inf

    def is_worth(self, size: float) -> bool:
        return self.size >= size and not has_heavy_tail(self.log_weights)

    def run(self, wanted: int) -> None:
        """Until the draws are worth `wanted` independent ones."""
        objective, first, wanted = self.weigher.objective, self.proposal, max(wanted, LEAST_SIZE)
        budget, num = _BUDGET * max(wanted, 2 * LEAST_SIZE), _FIRST_DRAWS
        while not self._is_done(wanted):
            share = self._extend(num)
            objective.bar.set_postfix_str(f"ESS {self.size:.0f}")
            if self._undefined > _MOST_UNDEFINED * max(len(self.u), 1000):
                objective.surface.raise_fault()
                raise ValueError(
                    f"The model is undefined at {self._undefined} of {len(self.u)} values that the priors "
                    f"allow. Choose priors that exclude them. {objective.surface.error}"
                ) from objective.surface.error
            if self._is_done(wanted) or len(self.u) >= budget:
                break
            is_swayed = self.is_worth(wanted)
            if (share < _GOOD or is_swayed or has_heavy_tail(self.log_weights)) and self.size:
                # A variance is best estimated from draws in proportion to what they add to it.
                favoured = self.log_weights + (self._outlyingness().log1p() if is_swayed else 0)
                weights = normalised(tempered(favoured, 8 * (self.u.shape[1] + 1)))
                mixture = fit_mixture(self.u[weights > 0], weights[weights > 0], self.generator)
                self.proposal = ParameterProposal(mixture.joined(first.mixture, _KEPT), first.prior)
            needed = max(
                _FIRST_DRAWS // 2,
                int(1.05 * (wanted - self.size) / max(share, 0.01)),
                is_swayed * wanted // 2,
            )
            num = min(needed, len(self.u) * (1 if share < _GOOD else 8), budget - len(self.u))
        if not self.is_worth(max(LEAST_SIZE, wanted / 5)):
            raise RuntimeError(
                f"The posterior cannot be trusted: {len(self.u)} draws are worth {self.size:.0f} independent "
                f"ones, and the tail index of their weights is {tail_index(self.log_weights):.2f} (at most "
                f"{HEAVIEST_TAIL} is sound). Fix some parameters, give tighter priors, or write the model in "
                "parameters that the data determine one by one."
            )
        ceilings = self._ceilings - self._densities
        if (ceilings.logsumexp(0) - self.log_weights.logsumexp(0)).exp() > _MOST_UNKNOWN:
            where = objective.named(objective.coordinates.theta(self.u[ceilings.argmax()]))
            raise RuntimeError(
                f"The posterior cannot be trusted: no guide gives a precise likelihood at {where}, although "
                f"such values may matter. Give priors that exclude them. {objective.surface.error or ''}"
            ) from objective.surface.error

    def _is_done(self, wanted: int) -> bool:
        """A far tail may hold little of the posterior, and yet much of a variance."""
        if not self.is_worth(wanted):
            return False
        leverage = (normalised(self.log_weights) * self._outlyingness()).max()
        return bool(leverage < _LEVERAGE / wanted) or len(self.u) > _FOR_LEVERAGE * wanted

    def _outlyingness(self) -> Tensor:
        """Each draw's largest squared distance from the mean, in sds."""
        weights, thetas = normalised(self.log_weights), self.weigher.objective.coordinates.theta(self.u)
        return distances(thetas.masked_fill(weights[:, None] == 0, 0), weights)

    def _extend(self, num: int) -> float:
        """Gives the effective share of the new draws."""
        u, samplers = self.proposal.draw(num, self.generator), self.weigher.samplers
        log_prior, kinds = self.weigher.objective.log_prior(u), self.proposal.log_kinds(u)
        rest = (log_prior - kinds.logsumexp(0)).nan_to_num(-math.inf, -math.inf, -math.inf)
        for sampler in samplers:
            sampler.surface.take_failures()
        weighed = self.weigher.weigh(u, rest, self.log_evidence, self.generator)
        # Errors count where the posterior reaches, and not where only the prior does.
        is_lost = (weighed.log_likelihoods == -math.inf) & (rest > -math.inf) & (kinds.argmax(0) == 0)
        self._undefined += min(int(is_lost.sum()), sum(one.surface.take_failures() for one in samplers))
        values = weighed.log_likelihoods if self.redraw is None else self.redraw(u, weighed)
        values = values - self.weigher.false_gains(
            u, values, values + rest - log_mean(values + rest), self.generator
        )

        proposals, every = [*self._proposals, (self.proposal, num)], torch.cat([self.u, u])
        densities = [one.log_density(every) + math.log(count / len(every)) for one, count in proposals]
        self._proposals, self._densities = proposals, torch.stack(densities).logsumexp(0)
        self._targets = torch.cat([self._targets, values + log_prior])
        self._ceilings = torch.cat([self._ceilings, weighed.ceilings + log_prior])
        self.u, self.log_weights = every, self._targets - self._densities
        return float(effective_size(values + rest)) / num


def prepare(search: Search) -> tuple[Importance, Findings]:
    """Once the search has found the peaks. Also gives what is known of the steps, from the highest."""
    objective, coordinates = search.objective, search.coordinates
    assert objective.prior is not None
    if search.doubt:
        raise RuntimeError(f"The posterior cannot be trusted: {search.doubt}. Give tighter priors.")
    best = search.peaks[0].local
    sds = best.covariance.diagonal().sqrt().clamp_max(1) * coordinates.scales * best.u.cosh()
    search.rescale(torch.maximum(coordinates.scales, _LINEAR_WITHIN * sds))
    peaks: list[Quadratic] = []
    for peak in search.leading():
        objective.surface.restore(peak.anchors)
        with suppress(Undefined):
            local = quadratic(objective.cheap, peak.local.u, peak.local)
            peak.local = ascend(objective.cheap, local, _ROUGHLY, 6)
        peaks.append(peak.local)
    objective.surface.restore(search.leading()[0].anchors)
    objective.keep(peaks[0])
    at_peak = on_fine_steps(objective, peaks[0], partial(_peak, objective), True)
    if at_peak.optimum is not None:  # Other peaks keep the heights that the Gaussian model gave them.
        local = at_peak.optimum.local
        peaks[0] = replace(local, value=peaks[0].value)
    objective.announce("sampling")
    roots = torch.stack([torch.linalg.cholesky(local.covariance) for local in peaks])
    masses = torch.stack([local.value[0] for local in peaks]) + roots.diagonal(0, 1, 2).log().sum(1)
    shares = torch.lerp(masses.softmax(0), torch.full_like(masses, 1 / len(masses)), _KEPT)
    mixture = Mixture(shares, torch.stack([local.u for local in peaks]), roots)
    importance = Importance(
        Weigher(objective, peaks), ParameterProposal(mixture, objective.prior), objective.generator
    )
    return importance, at_peak


def fit_steps(importance: Importance, at_peak: Findings) -> None:
    """Halve the steps until they suit the whole posterior, as short runs show it."""
    objective = importance.weigher.objective
    errors = torch.zeros(1, device="cpu")
    while objective.is_smooth and objective.may_halve:
        importance.run(LEAST_SIZE)
        errors = errors_over_draws(
            objective, importance.u, importance.log_weights, importance.weigher.peaks[0].u
        )
        if errors.max() <= 1:
            break
        importance.begin(Weigher(objective, importance.weigher.peaks))
    if len(errors) > 1:
        at_peak_error = at_peak.grid_error
        at_peak.grid_error = max(at_peak_error, judged(objective, at_peak, errors).grid_error)


def _peak(objective: Objective, local: Quadratic, optimum: Optimum | None) -> Findings:
    """By paths, where the steps are to be judged or the Gaussian model is poor."""
    found = unfinished(objective, "")
    found.failure = None
    if objective.steps is None and objective.follows_model:
        return found
    with suppress(Undefined):
        found.optimum = optimum or refine(
            objective, local, _ROUGHLY if objective.steps is None else 2 * PRECISION
        )
        if objective.steps is not None:  # Their error in the evidence would hide in a rough height's noise.
            theta = objective.coordinates.theta(found.optimum.local.u + found.optimum.local.step)
            found.optimum = measured_height(objective, found.optimum, theta)[2]
        found.height = found.optimum.local.top
    return found


def summarise(importance: Importance, at_peak: Findings, interruption: str = "") -> Findings:
    objective, weights = importance.weigher.objective, normalised(importance.log_weights)
    weights, thetas = weights[weights > 0], objective.coordinates.theta(importance.u[weights > 0])
    mean = weights @ thetas
    found = replace(
        at_peak, theta=mean, covariance=((thetas - mean).T * weights) @ (thetas - mean), optimum=None
    )
    if interruption:
        return replace(found, height=math.nan, failure=f"it {interruption}, so the ESS is low.")
    if faults := [one.surface.fault for one in importance.weigher.samplers if one.surface.fault]:
        found.notes.append(
            f"Your code raised {faults[0]!r:.200} at some values that the priors allow. They count as "
            "impossible."
        )
    height, error = log_likelihood(objective, mean)
    return replace(found, height=height, height_error=error)
