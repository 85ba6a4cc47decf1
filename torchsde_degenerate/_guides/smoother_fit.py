"""Fitting a `SeriesGuide`: a filter finds the way, and the SDE is then linearised around its own smoother.

This is iterated posterior linearisation (García-Fernández, Svensson and Särkkä, 2017). It draws no path.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .._base.calculus import zeroed
from .._base.limits import CALL_VALUES, NOISE_SLOPE_VALUES, check_memory
from .._base.linalg import shrinkage, symmetric
from .._compile.kernels import compiled
from .._compile.scan import Hook, Kernel, Scan
from .._compile.state import State
from .._compile.trees import fixed, joined, mapped
from .._conditions.observation import Observation
from .._conditions.term import Potential, Site
from .._sde.chain import Chain
from .kalman import Information, Marginals, backward_information, marginals, pulls
from .linearising import Lineariser, LinearSteps, linearised, predicted
from .sigma_points import Belief
from .sites import Factor, Observed, gaussian_factor, matching
from .smoother import SeriesGuide, Twists, by_step

_MOST_ROUNDS = 20
_SETTLED = 0.05  # The root mean square, in posterior sds, of a round's change at which to stop.
_LARGE_NOISE = 4.0  # In sds, over the interval between two data.
_TABLES = 24  # About how many n × n matrices are held at once for each step.

Tables = TypeVar("Tables", Belief, Twists)


class Solution(NamedTuple):
    """The linear chain given the data. Its `steps` A, b and C begin with the start."""

    steps: tuple[Tensor, Tensor, Tensor]
    information: Information
    of_noise: tuple[Tensor, Tensor] | None  # The part of each node's own that comes from the size of σ.
    marginals: Marginals  # Their means are shifts from the reference path.


class Smoother:
    """For `groups` series, whose potentials are the `sites`."""

    is_lean = False  # Whether σ is so large that it is taken only at the reference path, in the user's dtype.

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
        self.observed: dict[int, Observed] = {}  # By site, as its factor was last used.
        is_curve = not observation.folds and not observation.is_affine.all()
        self._curves = [is_curve and one is None for one in self.gaussians]
        self.is_additive, self.generator = True, torch.Generator()  # Only a subclass draws from it.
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

    @cached_property
    def _lineariser(self) -> Lineariser:
        dynamics, (groups, n) = self.chain.dynamics, self.prior.mean.shape
        averages = not self.is_lean and (dynamics.noise_may_vary or n > dynamics.size)
        has_slopes = averages and self.K * groups * (2 * n + 1) * n * dynamics.d <= NOISE_SLOPE_VALUES
        dtype = dynamics.like.dtype if self.is_lean else torch.float64
        return Lineariser(self.floor[None], self.eps, averages, has_slopes, dtype, dynamics.lowest)

    def _filtered(self) -> Belief:
        """Assumed-density filtering, which also makes the first factors."""
        mean, covariance = (one.new_empty(self.K + 1, *one.shape) for one in self.prior)
        stages, around = list[Kernel | Hook](), {"floor": self.floor[None, None], "eps": self.eps}
        found: list[list[Factor]] = [[] for _ in self.sites]
        for index, (site, gaussian) in enumerate(zip(self.sites, self.gaussians)):
            names = {name: f"{name} {index}" for name in ("observed", "moments", "factor")}
            own: dict[str, Any] = {"steps": site.nodes, "rows": range(len(site.nodes)), "names": names}
            tables = {"potential": site.potential, "is_curve": self._curves[index]}
            stages.append(Kernel(_observed, tables=around | tables, **own))
            if gaussian is None:
                stages += matching(site.potential, None, self.prior.mean, **own)
                stages.append(Hook(partial(_collect, found[index], names["factor"]), site.nodes))
            stages.append(Kernel(_updated, tables={} if gaussian is None else {"factor": gaussian}, **own))
        stages.append(
            Kernel(_believed, range(self.K + 1), records={"means": mean, "covariances": covariance})
        )
        for steps, step in self.chain.kinds():
            stages.append(
                Kernel(predicted, steps[steps < self.K], {"own": fixed(self._lineariser), "step": step})
            )
        state = State(len(self.prior.mean), mean.device, **self.prior._asdict())
        Scan([*stages, self._noising()], state, range(self.K + 1), self.generator).run()
        self.factors = [one or joined(rows) for one, rows in zip(self.gaussians, found)]
        return Belief(mean, covariance)

    def _noising(self) -> Kernel:
        """What a filter makes of each step's noise."""
        return Kernel(_noised, range(self.K))

    def _linearised(self, belief: Belief) -> tuple[LinearSteps, Tensor, Tensor]:
        """The steps, and the potentials at each node."""
        (groups, n), pieces = self.prior.mean.shape, []
        at_once = (
            1 if self.is_lean else max(1, CALL_VALUES // (groups * (2 * n + 1) * n * self.chain.dynamics.d))
        )
        for steps in (range(self.K)[k : k + at_once] for k in range(0, self.K, at_once)):
            own = Belief(*(part[steps.start : steps.stop].flatten(0, 1) for part in belief))
            following, step = belief.mean[steps.start + 1 : steps.stop + 1], self.chain.across(steps, groups)
            found = compiled(
                linearised,
                len(own.mean),
                own=self._lineariser,
                step=step,
                belief=own,
                following=following.flatten(0, 1),
            )
            pieces.append(by_step(found, following.shape[:2]))
        linear, varies, is_defined = pieces[0] if len(pieces) == 1 else joined(pieces)
        self.is_additive, self.is_defined = not varies.any(), is_defined.all(0)
        eta, J = torch.zeros_like(belief.mean[..., None]), torch.zeros_like(belief.covariance)
        for index, nodes in enumerate(self._nodes):
            own_eta, own_J = self._information(index, Belief(*(part[nodes].flatten(0, 1) for part in belief)))
            eta.index_add_(0, nodes, own_eta)
            J.index_add_(0, nodes, own_J)
        return linear._replace(F_slopes=None) if self.is_additive else linear, eta, J

    def _information(self, index: int, belief: Belief) -> tuple[Tensor, Tensor]:
        """Of that site, given the beliefs at its nodes. Its factor is brought up to date."""
        potential, lanes, factor = self._potentials[index], len(belief.mean), self.gaussians[index]
        shape = torch.Size([len(self.sites[index].nodes), len(self.prior.mean)])
        arguments: dict[str, Any] = {"potential": potential, "belief": belief, "floor": self.floor[None]}
        arguments |= {"eps": self.eps, "is_curve": self._curves[index]}
        if factor is None:
            state = State(lanes, self.floor.device, observed=compiled(Observed.of, lanes, **arguments))
            earlier = mapped(lambda one: one.flatten(0, 1)[None], self.factors[index])
            stages = matching(fixed(potential), earlier, self.prior.mean, steps=[0])
            Scan([*stages, Kernel(_information, [0])], state, [0], is_hot=True).run()
            observed, factor, found = state["observed"], by_step(state["factor"], shape), state["information"]
        else:
            own = mapped(lambda one: one.flatten(0, 1), factor)
            observed, found = compiled(_informed, lanes, factor=own, **arguments)
        self.factors[index], self.observed[index] = factor, observed
        return by_step(found, shape)

    @cached_property
    def _potentials(self) -> list[Potential]:
        return [site.together() for site in self.sites]

    @cached_property
    def _nodes(self) -> list[Tensor]:
        return [torch.tensor(site.nodes, device=self.floor.device) for site in self.sites]

    def _solved(self, belief: Belief, steps: LinearSteps, eta: Tensor, J: Tensor) -> Solution:
        """Adds to `eta` and `J`, in place, what the size of the noise says of the state."""
        A, b, C, F, _, F_slopes, used = steps
        if F_slopes is not None and used is not None and (share := self._large_share(used)).any():
            A = A + (F_slopes * (share * used).mT[:, :, None]).sum(4).mT
        start = torch.zeros_like(A[0]), (self.prior.mean - belief.mean[0])[..., None], self.prior.covariance
        A, b, C = (torch.cat([one[None], rest]) for one, rest in zip(start, (A, b, C)))

        def solution(of_noise: tuple[Tensor, Tensor] | None) -> Solution:
            information = backward_information(A[1:], b[1:], C[1:], eta, J)
            return Solution((A, b, C), information, of_noise, marginals(A, b, C, *information[:2]))

        first = solution(None)
        if F_slopes is None:
            return first
        tables = [one[1:] for one in (A, b, C, *first.information[:2])] + [
            one[:-1] for one in first.marginals[:2]
        ]
        tables = [one.flatten(0, 1) for one in (*tables, F, F_slopes, 1 - share)]
        own_eta, own_J = by_step(compiled(_noise_potentials, len(tables[0]), tables=tables), F.shape[:2])
        eta[:-1] += own_eta
        J[:-1] += own_J
        return solution((own_eta, own_J))

    def _smoothed(self, belief: Belief, steps: LinearSteps, eta: Tensor, J: Tensor) -> tuple[Twists, Belief]:
        _, (eta, J, later_eta, later_J), of_noise, (shift, covariance, _) = self._solved(
            belief, steps, eta, J
        )
        if of_noise is not None:
            later_eta, later_J = later_eta + of_noise[0], later_J + of_noise[1]
        elasticity = torch.zeros_like(later_J[..., 0, 0])
        twists = Twists(
            belief.mean, covariance, eta[..., 0], J, later_eta[..., 0], later_J, steps.F, elasticity
        )
        return twists, Belief(belief.mean + shift[..., 0], covariance)

    def _large_share(self, used: Tensor) -> Tensor:
        """The share of the reference path's noise about which σ(x) w is to be linearised.

        It is one on the way to a datum that needs many sds of noise, where Fisher scoring diverges.
        """
        ks = torch.arange(len(used), device=used.device)
        intervals = torch.searchsorted(ks.new_tensor(self.nodes), ks, right=True)
        energies = used.new_zeros(len(self.nodes) + 1, *used.shape[1:]).index_add(0, intervals, used.square())
        return (energies.amax(2, keepdim=True) / _LARGE_NOISE**2 - 1).clamp(0, 1)[intervals]


def _observed(
    potential: Potential, floor: Tensor, eps: float, is_curve: bool, mean: Tensor, covariance: Tensor
) -> dict[str, Any]:
    return {"observed": Observed.of(potential, Belief(mean, covariance), floor, eps, is_curve)}


def _informed(
    potential: Potential, belief: Belief, floor: Tensor, eps: float, is_curve: bool, factor: Factor
) -> tuple[Observed, tuple[Tensor, Tensor]]:
    observed = Observed.of(potential, belief, floor, eps, is_curve)
    return observed, observed.information(factor)


def _information(observed: Observed, factor: Factor) -> dict[str, Any]:
    return {"information": observed.information(factor)}


def _updated(observed: Observed, factor: Factor, mean: Tensor, covariance: Tensor) -> dict[str, Tensor]:
    eta, J = observed.information(factor)
    covariance = symmetric(shrinkage(covariance, J) @ covariance)
    return {"mean": mean + zeroed(covariance @ eta)[..., 0], "covariance": covariance}


def _collect(found: list[Any], name: str, k: int, state: State) -> None:
    found.append(fixed(state[name]))


def _believed(mean: Tensor, covariance: Tensor) -> dict[str, Tensor]:
    return {"means": mean, "covariances": covariance}


def _noised(covariance: Tensor, added: Tensor) -> dict[str, Tensor]:
    return {"covariance": covariance + added}


def is_finite(tables: Tables) -> Tensor:
    """For each group."""
    return torch.stack([one.sum(0).reshape(one.shape[1], -1).sum(1) for one in tables]).isfinite().all(0)


def kept(new: Tables, old: Tables) -> Tables:
    """`new`, but `old` for the groups in which it is not finite."""
    if (sound := is_finite(new)).all():
        return new
    return type(new)(*(torch.where(sound.view(-1, *[1] * (a.ndim - 2)), a, b) for a, b in zip(new, old)))


def _noise_potentials(tables: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Data that needed much noise favour states with a large σ: one step of Fisher scoring for that."""
    A, b, C, eta, J, shift, covariance, F, F_slopes, share = tables
    pull, curvature = pulls(b, C, eta, J)
    carried = curvature @ A
    pull, informed = pull - carried @ shift, symmetric(curvature - carried @ covariance @ carried.mT)
    excess, flat = (share * pull * pull.mT - informed) @ F, F_slopes.flatten(2)
    return flat @ excess.flatten(1)[..., None], 2 * symmetric(
        flat @ (informed[:, None] @ F_slopes).flatten(2).mT
    )


def _elasticity(steps: LinearSteps, eta: Tensor, J: Tensor, twists: Twists) -> Tensor:
    """How much of the twist's width comes from the SDE's own noise, rather than the observations'."""
    doubled = backward_information(steps.A, steps.b, steps.C + steps.noise, eta, J)[1]
    before, after = ((steps.F * (one[1:] @ steps.F)).sum((2, 3)) for one in (twists.J, doubled))
    return zeroed((before / after).log2()).clamp(0, 1)
