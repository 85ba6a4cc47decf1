"""Everything that a bridge is conditioned on. This is the one place that tells the kinds apart."""

from __future__ import annotations

import bisect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._sde.chain import START, Chain
from .._sde.context import Context, Probe
from .audit import Audit, EarlySteps
from .data import NO_ERROR_BAR
from .early import EarlyLanding
from .event import Event
from .exact import Exact
from .gaussian import Gaussian
from .landing import Landing
from .likelihood import Likelihood
from .observation import Observation
from .planning import Planner
from .product import Product
from .relations import Relation, find_relation
from .route import Route
from .term import Goal, Site, Term
from .tilt import Tilt
from .window import Shape, Target, Window

_PROBED = 32  # Trial states, on which the user's code is probed.


class Given(Product):
    """The condition for one y. After a run, `audit` says whether its landings were complete."""

    def __init__(
        self, terms: Sequence[Goal], route: Route | None, landings: Sequence[Landing], audit: Audit
    ) -> None:
        self.terms, self.route, self.landings, self.audit = terms, route, landings, audit
        self.goals: list[Goal] = [*terms, *([route] if route else [])]
        super().__init__(self.goals)

    @property
    def sharp_potential(self) -> Callable[[Tensor], Tensor] | None:
        """That of the last states, if it can be far from Gaussian and no landing takes the last step."""
        sharp = (term.log_potential for term in self.terms if isinstance(term, Event | Likelihood))
        return None if self.landings else next(sharp, None)

    @property
    def gaussian(self) -> Term | None:
        """The one term, if every datum has Gaussian noise."""
        return self.terms[0] if len(self.terms) == 1 and type(self.terms[0]) is Gaussian else None

    def sites(self) -> list[Site]:
        return [site for term in self.terms for site in term.sites()]


class _Plan(NamedTuple):
    relations: dict[int, Relation]  # By row of y, where some coordinate is implied.
    windows: list[tuple[Window, Shape]]
    units: Tensor  # (rows, k): how far its window's noise moves each value, or zero if no noise does.
    too_soon: dict[int, int]  # By grid point, the steps that noise would need to move those others.


@dataclass(frozen=True)
class Evidence:
    """`observation` is made at the grid points `nodes`. y is `(B, nodes, k)`, with NaN where it is missing.

    `early_steps` holds the early landings that audits have asked for.
    """

    chain: Chain
    observation: Observation | None
    nodes: tuple[int, ...]
    is_series: bool = False
    route: Route | None = None
    early_steps: Mapping[int, EarlySteps] = field(default_factory=dict)
    _plans: dict[Any, _Plan] = field(default_factory=dict, repr=False)

    @classmethod
    def of(
        cls, chain: Chain, observed: Callable[[], Observation] | None, is_series: bool, route: Route | None
    ) -> Evidence:
        """`observed` looks at G afresh, and does so again once it is known how G depends on the context."""
        evidence = cls(chain, observed and observed(), chain.grid.nodes, is_series, route)
        if observed is None or chain.context.dependences or not chain.context.varies("observe"):
            return evidence
        chain.context.inspect(evidence.probes())
        return replace(evidence, observation=observed())

    @property
    def observed(self) -> Observation:
        """`observation`, where there must be one."""
        if self.observation is None:
            raise ValueError("This bridge observes nothing.")
        return self.observation

    def within(self, context: Context) -> Evidence:
        """For other groups of the same subjects."""
        observation = self.observation and self.observation.within(context)
        return replace(self, chain=self.chain.within(context), observation=observation)

    def probes(self) -> dict[str, Probe]:
        """For each part of the user's code, a function that runs it on some trial states."""
        x = self.observed.pool.states
        x = x[:: math.ceil(len(x) / _PROBED)]
        return {"x0": self.chain.start.probe, "sde": partial(self.chain.probe, x), **self.observed.probes(x)}

    def given(self, y: Tensor) -> Given:
        """For rows of y that are exact in the same places; see `alike`."""
        observation, nodes, audit = self.observation, self.nodes, Audit(self.early_steps)
        terms: list[Goal] = []
        landings: list[Landing] = []
        if observation is None:
            return Given(terms, self.route, landings, audit)
        y = y.transpose(0, 1)
        seen = ~y.isnan()
        if observation.tilt:
            terms.append(Tilt(observation, nodes, y, seen))
        for one in observation.measurements:
            own, is_seen = y[..., one.columns], seen[..., one.columns]
            terms += [Likelihood(observation, one, nodes, own, is_seen)] if is_seen.any() else []
        if observation.has_noise_std:
            noise = self._noise(observation)
            if (unsized := (seen & (noise == NO_ERROR_BAR)).any(2).nonzero()).numel():
                row, group = unsized[0].tolist()
                raise ValueError(
                    f"noise_std was NaN for {self.datum_from(nodes[row], group)}, so that value must stay "
                    "missing. Fit again with a noise_std for it."
                )
            noisy, exact = seen & (noise > 0), self._is_exact(observation, y)
            events = seen & (noise == 0) & ~exact
            terms += [Gaussian(observation, nodes, y, noisy, noise)] if noisy.any() else []
            terms += [Event(observation, nodes, observation.as_events(y), events)] if events.any() else []
            if exact.any():
                plan = self._plan(observation, exact[:, 0])
                landings = [self._landing(window, shape, y, audit) for window, shape in plan.windows]
                slack, log_area = self._implied(plan, y)
                terms.append(
                    Exact(observation, nodes, y, exact, landings, plan.units, slack, log_area, plan.too_soon)
                )
        return Given(terms, self.route, landings, audit)

    def alike(self, y: Tensor) -> list[Tensor]:
        """The rows of y, in sets that can be sampled together."""
        rows, observation = torch.arange(len(y), device=y.device), self.observation
        if observation is None or not observation.may_be_exact or len(y) == 1:
            return [rows]
        patterns = self._is_exact(observation, y.transpose(0, 1)).transpose(0, 1).flatten(1)
        kinds = patterns.unique(dim=0, return_inverse=True)[1]
        return [rows[kinds == kind] for kind in kinds.unique()]

    def continuous_columns(self, y: Tensor | None) -> Tensor:
        """For one observation: the columns that are exact and not implied, then those with Gaussian noise."""
        observation = self.observation
        if observation is None or not observation.has_noise_std:
            return self.chain.start.example.new_zeros(0, dtype=torch.long)
        noise = self._noise(observation)[0, 0]
        noisy, exact = noise > 0, (noise == 0) & ~observation.is_label
        exact = exact if y is None else self._is_exact(observation, y[:1])[0, 0]
        free = find_relation(observation, exact.nonzero()[:, 0]).free
        return torch.cat([free, noisy.nonzero()[:, 0]])

    def widened(self, given: Given) -> Evidence:
        """With the earlier landings that the audit of a run under `given` asks for."""
        early_steps, floor = dict(self.early_steps), 0
        for landing in given.landings:
            window, room = landing.window, landing.window.first - floor
            if (early := given.audit.needed.get(window.last)) is not None:
                has_room = landing.steps[0] > floor or early.steps == window.first - landing.steps[0]
                if window.first in (START, floor) or window.first < window.last or not has_room:
                    raise ValueError(
                        f"Some paths come to the exact value at t = {self.time(window.targets[-1].node)} "
                        "after their noise has vanished, or where observe hardly moves with it, so they "
                        "cannot be steered onto it. Give it a small noise_std, or if paths rest there, make "
                        "observe return a bool for that event."
                    )
                early_steps[window.last] = early._replace(steps=min(early.steps, room))
            floor = window.last + 1
        return replace(self, early_steps=early_steps)

    def datum_from(self, node: int, group: int = 0) -> str:
        """Names the first datum of that group at or after that grid point."""
        grid, subject = self.chain.grid, self._subject(group)
        rows = [row for row in grid.rows[subject % grid.subjects].tolist() if row >= 0] or [0]
        place = min(bisect.bisect_left(rows, bisect.bisect_left(self.nodes, node)), len(rows) - 1)
        whose = f" of subject {subject}" if self.chain.grid.subjects > 1 else ""
        return f"the datum{whose} at t = {self.time(self.nodes[rows[place]], group)} (row {place} of y)"

    def impossible(self, node: int, series: int, group: int) -> str:
        return (
            f"No path of series {series} met {self.datum_from(node, group)}: either the model cannot produce "
            "it, or it is too rare to be found. Check that value, or set it to NaN to leave it out."
        )

    def time(self, node: int, group: int = 0) -> str:
        grid = self.chain.grid
        return f"{float(grid.drift_clock[node, self._subject(group) % grid.subjects]):.10g}"

    def _subject(self, group: int) -> int:
        subjects = self.chain.context.subjects
        return 0 if subjects is None else int(subjects[group % len(subjects)])

    def _noise(self, observation: Observation) -> Tensor:
        return observation.noise_at(torch.arange(len(self.nodes), device=observation.g.device))

    def _is_exact(self, observation: Observation, y: Tensor) -> Tensor:
        has_no_noise = ~y.isnan() & (self._noise(observation) == 0)
        return has_no_noise & observation.as_events(y).isnan() if has_no_noise.any() else has_no_noise

    def _plan(self, observation: Observation, exact: Tensor) -> _Plan:
        if (key := exact.cpu().numpy().tobytes()) not in self._plans:
            with torch.no_grad():
                patterns, kinds = exact.unique(dim=0, return_inverse=True)
                found = [find_relation(observation, pattern.nonzero()[:, 0]) for pattern in patterns]
                relations = dict(enumerate(found[kind] for kind in kinds.tolist()))
                targets = [
                    Target(row, self.nodes[row], tuple(relation.free.tolist()))
                    for row, relation in relations.items()
                    if len(relation.free)
                ]
                planner = Planner(self.chain, observation)
                windows = planner.plan(targets)
                units = observation.g.new_zeros(exact.shape)
                if solved := [
                    (one.row, j) for window, _ in windows for one in window.targets for j in one.columns
                ]:
                    units[tuple(zip(*solved))] = torch.cat([shape.unit for _, shape in windows])
                known = set(solved)
                unmoved = [one for one in targets if not all((one.row, j) in known for j in one.columns)]
                implied = {row: one for row, one in relations.items() if len(one.implied)}
                self._plans[key] = _Plan(implied, windows, units, planner.too_soon(unmoved))
        return self._plans[key]

    def _landing(self, window: Window, shape: Shape, y: Tensor, audit: Audit) -> Landing:
        window = Window(self.chain, self.observed, window.first, window.last, window.targets)
        if (early := self.early_steps.get(window.last)) is not None:
            return EarlyLanding(window, shape, y, audit, early)
        return Landing(window, shape, y, audit)

    def _implied(self, plan: _Plan, y: Tensor) -> tuple[Tensor, Tensor]:
        slack, log_area = torch.zeros_like(y[:, 0]), y.new_zeros(len(y))
        for row, relation in plan.relations.items():
            relation.check(y[row], f" at t = {self.time(self.nodes[row])}" if self.is_series else "")
            slack[row, relation.implied] = 2 * (
                relation.slack + 1e-5 * y[row][:, relation.implied].abs().amax(0)
            )
            log_area[row] = relation.log_area(plan.units[row].nonzero()[:, 0].tolist())
        return slack, log_area


def check_read(context: Context, probes: Mapping[str, Probe]) -> None:
    if idle := context.unread(probes):
        raise ValueError(
            f"per_subject has {idle}, but the model does not read that tensor when it runs. Compute "
            "whatever depends on it in f, g or observe, and not in __init__."
        )
