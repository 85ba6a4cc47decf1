"""All that `fit` produces: the evidence, and a way of proposing paths for it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._base.calculus import zeroed
from .._base.errors import FINER, TooCoarse
from .._base.linalg import by_row
from .._conditions.evidence import Evidence, Given
from .._conditions.study import code_owners
from .._guides.forecast import ForecastGuide
from .._guides.refined import RefinedGuide, Refiner, is_refinable, refined
from .._guides.smoother import SeriesGuide
from .._guides.smoother_end import EndGuide, fit_end_guide
from .._sde.chain import START, Chain
from .._sde.context import Context
from .._sde.dynamics import Dynamics
from .._sde.modes import few_threads, simulating
from .._smc.protocols import Condition, Observer, Particles
from .._smc.step import RESAMPLE_BELOW, System, unborn
from .control import Control
from .defensive import Shares
from .network import ControlNetwork
from .proposal import ControlledProposal, defensive_stretches, open_ended_stretches
from .starts import Source, fit_source, linearised_source, start_within

DEFENSIVE = Shares(free=1 / 64, amplified=1 / 128, kicked=1 / 64)  # They cost as much of the ESS.
_WARY = Shares(free=0.08, amplified=0.3, kicked=0.1)  # On the way to a datum for which the guide is poor.
_WARY_START = 0.4  # The share of the starts that come from the prior, if the first interval is poorly guided.
_FREE_IF_EARLY = 0.25  # A guide steers as if noise would last, and can avoid the paths on which it does not.
_DELAYED = 6  # Paths for each free one, under `reach`. A control can settle on one time of arrival.
_LEAPING = 0.7  # Their share, once they know how to leap.
_TRAINING_CANDIDATES = 64
_MOST_CORRECTION = 10.0  # Of a guide's log p(y | x0), by a scorer that may be far from its training.


@dataclass(frozen=True)
class Model:
    """The evidence sets the law that is sampled. The other fields affect only efficiency.

    Attributes:
        y: The condition that it is tuned to, `(B, times, k)`.
        scorer: Corrects the guide's log p(y | x0), for a random start.
        shares: Of defensive paths. For a series, they also set the floor of the twist.
        resamples: Whether the guide's twist accounts for all that the control steers towards.
        uneven_nodes: The data before which the guide is poor, and paths are spread more widely.
        grid_error: The error of log p(y) that is due to the steps, once it has been measured.
        leaps: The pushes with which delayed paths meet `reach`, if the control seldom does.
        labels: The names of time and of y's columns, for plots.
    """

    evidence: Evidence
    control: Control
    y: Tensor | None = None
    scorer: ControlNetwork | None = None
    shares: Shares = Shares()
    resamples: bool = True
    uneven_nodes: frozenset[int] = frozenset()
    grid_error: float | None = None
    labels: tuple[str | None, ...] = ()
    leaps: Tensor | None = None

    @property
    def chain(self) -> Chain:
        return self.evidence.chain

    @property
    def dynamics(self) -> Dynamics:
        return self.chain.dynamics

    @property
    def data(self) -> Tensor:
        """`y`, where there must be one."""
        if self.y is None:
            raise ValueError("This bridge serves many conditions; pass y.")
        return self.y

    @property
    def series_guide(self) -> SeriesGuide:
        if not isinstance(self.control.guide, SeriesGuide):
            raise TypeError("This model has no guide for a series.")
        return self.control.guide

    @property
    def is_smoothed(self) -> bool:
        """Whether its guide is made for given data, and so must be fitted again for any others."""
        return self.evidence.is_series or isinstance(self.control.guide, EndGuide)

    @property
    def refiner(self) -> Refiner | None:
        return self.control.guide.refiner if isinstance(self.control.guide, RefinedGuide) else None

    def code(self) -> dict[str, Any]:
        """The user's own objects, under the names by which they are passed again."""
        observation, route, network = self.evidence.observation, self.evidence.route, self.control.network
        start = self.chain.start
        levels = {name: getattr(route, name, None) for name in ("reach", "stay", "toward")}
        return {
            "sde": self.dynamics.sde,
            "observe": observation and observation.observe,
            "x0": start.x0 if start.is_drawn or callable(start.x0) else None,
            "likelihood": observation and observation.likelihood,
            "interventions": self.chain.change,
            "network": network.own if isinstance(network, ControlNetwork) else network,
        } | {name: level and level.function for name, level in levels.items()}

    def owners(self) -> dict[str, Any]:
        code, noise = self.code(), getattr(self.evidence.observation, "noise_std", None)
        parts = code["observe"], code["likelihood"], noise, self.chain.start.x0, self.chain.change
        return code_owners(code["sde"], *parts)

    def running(self) -> AbstractContextManager[Any]:
        """The modes in which every call runs the user's code."""
        with ExitStack() as stack:
            likelihoods = [one.function for one in getattr(self.evidence.observation, "measurements", ())]
            stack.enter_context(self.chain.context.holding())
            stack.enter_context(simulating(self.dynamics, *self.code().values(), *likelihoods))
            stack.enter_context(few_threads(self.dynamics))
            return stack.pop_all()

    def select(self, rows: Tensor) -> Model:
        """For those rows of its y."""
        model = self if self.y is None else self.for_rows(self.y, rows)
        guide = self.control.guide
        return model.steered(guide=guide.select(rows)) if isinstance(guide, SeriesGuide) else model

    def for_rows(self, y: Tensor, rows: Tensor) -> Model:
        """For those `rows` of `y`, and their subjects. Its guide is left as it is."""
        context = self.chain.context
        return replace(self.within(context.select(rows)) if context.size > 1 else self, y=y[rows])

    def within(self, context: Context) -> Model:
        evidence = self.evidence.within(context)
        return replace(self.steered(chain=evidence.chain), evidence=evidence)

    def aimed(self, y: Tensor, refiner: Refiner | None = None) -> Model:
        """With an `EndGuide` fitted to `y`, and corrected by a `refiner` that was trained for that y."""
        if (guide := fit_end_guide(self.evidence, y)) is None:
            raise TooCoarse(f"The SDE blows up on its way to y. Check the units of y. {FINER}.")
        guide = refined(guide, refiner) if refiner is not None and is_refinable(guide) else guide
        return replace(self.steered(guide=guide), y=y)

    def steered(self, **changes: Any) -> Model:
        """With those fields of its control replaced."""
        return replace(self, control=replace(self.control, **changes))

    def shown(self, y: Tensor) -> Tensor:
        """y `(B, k)` as the control takes it. A series reaches the control through its guide instead."""
        return y.new_zeros(len(y), 1) if self.is_smoothed else y[:, 0]

    def effective(self, shares: Shares) -> Shares:
        route = self.evidence.route
        if route and route.reach and not (self.evidence.is_series and self.resamples):
            delayed = _DELAYED * min(shares.free, 2 * DEFENSIVE.free)
            shares = shares._replace(delayed=delayed if self.leaps is None else _LEAPING)
        if self.evidence.early_steps and not self.evidence.is_series:
            return shares._replace(free=max(shares.free, _FREE_IF_EARLY))
        return shares

    def proposal(
        self, y: Tensor, condition: Condition, shares: Shares | None = None, inflation: float = 1.0
    ) -> ControlledProposal:
        source = self.source(y)
        if shares is not None:  # A training round gains little from a careful choice of its starts.
            source = replace(source, candidates=min(source.candidates, _TRAINING_CANDIDATES))
        evidence, guide, shares = self.evidence, self.control.guide, self.shares if shares is None else shares
        shares = self.effective(shares)
        resamples = isinstance(guide, SeriesGuide) and self.resamples
        breaks = guide.nodes if isinstance(guide, SeriesGuide) and resamples else []
        breaks = [*breaks, self.dynamics.K] if evidence.route or not breaks else breaks
        by_node = {node: _WARY if node in self.uneven_nodes else shares for node in breaks}
        dictated, route = condition.dictated, evidence.route
        return ControlledProposal(
            self.control,
            self.shown(y),
            source,
            defensive_stretches(dictated, by_node),
            open_ended_stretches(evidence.early_steps, dictated, shares.free),
            self.leaps,
            shares.free if resamples else 0.0,
            route is not None and route.reach is not None,
            evidence.observation is None,
            inflation,
        )

    def draw(
        self,
        condition: Condition,
        proposal: ControlledProposal,
        count: int,
        generator: torch.Generator | None,
        observers: Sequence[Observer] = (),
        steps: int | None = None,
        resample_below: float = RESAMPLE_BELOW,
        is_hot: bool = False,
    ) -> Particles:
        """`count` particles for each group, through the first `steps` steps or all."""
        first, below = unborn(proposal.groups, count, proposal.y.device), resample_below * self.resamples
        span = range(START, self.dynamics.K if steps is None else steps)
        return System(self.chain, condition, proposal, span, first, generator, observers, below, is_hot).run()

    def prepared(self, y: Tensor, shares: Shares | None = None) -> tuple[Given, ControlledProposal]:
        given = self.evidence.given(y)
        last_potential = None if self.evidence.is_series else given.sharp_potential
        return given, replace(self.proposal(y, given, shares), last_potential=last_potential)

    def start_inputs(self, scorer: ControlNetwork, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        """The features of `scorer` for starts `x`, and the guide's log p(y | x)."""
        t0, guide = self.dynamics.clock[0], self.control.guide
        if not isinstance(guide, ForecastGuide):
            return scorer.features(t0, x, y), torch.zeros_like(x[:, 0])
        z, gain = guide.surprise(0, self.chain.transition(0, x), y)
        return zeroed(scorer.features(t0, x, y, z)), -0.5 * z.square().sum(1) - gain.log_width

    def source(self, y: Tensor) -> Source:
        """Where the starts for each y are drawn from."""
        start, guide, generator = self.chain.start, self.control.guide, torch.Generator().manual_seed(0)
        with torch.no_grad():
            if start.random and isinstance(guide, SeriesGuide):
                source = linearised_source(start, *guide.start_tables())
                # Rounds that differed in number from one θ to the next would make differences jump.
                if not start.has_density or self.chain.context.points is None:
                    source = fit_source(source, guide.start_score, generator)
                wary = _WARY_START if 0 in self.uneven_nodes else 0
                return replace(source, caution=max(source.caution, self.shares.free, wary))
            if start.random and self.scorer is not None:
                route, score = self.evidence.route, partial(self._start_score, self.scorer, y[:, 0])
                inside = start_within(start, route.reach, generator) if route and route.reach else None
                return replace(
                    fit_source(Source(start, len(y)), score, generator, guide is not None), inside=inside
                )
        return Source(start)

    def _start_score(self, scorer: ControlNetwork, y: Tensor, x: Tensor) -> Tensor:
        features, base = self.start_inputs(scorer, x, y if len(y) == 1 else by_row(y, x))
        limit = math.inf if self.control.guide is None else _MOST_CORRECTION
        return base + scorer.body(features)[:, 0].clamp(-limit, limit)
