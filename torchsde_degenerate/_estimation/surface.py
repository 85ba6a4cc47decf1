"""log p(y | θ) for many θ at once: approximately, or from paths and without bias."""

from __future__ import annotations

import copy
import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._base.limits import MOST_PATHS, ROUND_BYTES, paths_within_budget
from .._base.random import CommonGenerator, choose, draw_seed, make_generator
from .._compile.state import State
from .._guides.mixture import MixtureGuide
from .._guides.smoother import SeriesGuide
from .._proposals.defensive import Shares
from .._proposals.model import Model
from .._proposals.proposal import ControlledProposal
from .._proposals.runs import Incomplete, Run, checked_run
from .._sampling.drawing import Energy
from .._sde.grid import Steps
from .._smc.genealogy import History
from .._smc.protocols import Observer
from .._smc.weights import log_mean, normalised
from .._training.series import Part, adapt_series
from .approximation import BatchSmoother
from .intervals import side_by_side
from .subsets import Subset
from .unknowns import Unknowns, set_up

T = TypeVar("T")

_MOST_FAULTS = 64  # In a row. Such an error has nothing to do with θ.
_CPU = torch.device("cpu")
_TABLES = 32  # Of the size of a covariance for each step, that fitting a guide holds at once.
_SETTLING = 5  # Rounds at each move of the anchors. Later moves go on where these stopped.
_NEGLIGIBLE = 0.03  # Of the law: the share of further modes up to which free paths are enough for them.
_ROUNDS = 2  # Of linearisation. With one, the reference path would not follow θ.


class Coupling(Enum):
    """What the runs at several θ share."""

    NONE = auto()
    NOISE = auto()
    ANCESTORS = auto()  # And the noise. That makes differences smooth, but only between θ that are near.


class Surface:
    """Scales and landings are planned at `centre`. They affect efficiency, and not what is estimated.

    Attributes:
        model: That of all the subjects, on the `steps`.
        halvings: `(B,)`: how often those are halved again for each subject.
        is_smooth: Whether `approximate` can be had at all.
        is_exact: Whether that is the likelihood itself, so that no guide is needed.
        error: The last one that made some θ count as undefined.
        fault: The last of those that the user's code raised, other than to reject an argument.
        linearises_once: Whether independent runs do so only around the anchors, which halves a guide's cost.
    """

    def __init__(
        self,
        unknowns: Unknowns,
        centre: Tensor,
        steps: Steps | None,
        keeps_paths: bool = False,
        like: Model | None = None,
        halvings: Tensor | None = None,
    ) -> None:
        self.unknowns, self.centre, self.steps = unknowns, centre, steps
        self.model = _model(unknowns, centre, steps, keeps_paths, like)
        self.halvings = torch.zeros(len(self.model.data), dtype=torch.long, device=_CPU)
        if halvings is not None:  # They are for other rows where intervals no longer run side by side.
            self.halvings += halvings if len(halvings) == len(self.halvings) else halvings.max()
        self._models = {0: self.model}
        for more in filter(None, self.halvings.unique().tolist()):
            assert steps is not None
            own = steps._replace(halvings=steps.halvings + more)
            self._models[more] = _model(unknowns, centre, own, keeps_paths, self.model)
        self.error: Exception | None = None
        self.fault: Exception | None = None
        self._faults = 0
        self._known: dict[tuple[float, ...], float] = {}  # What `approximate` gave, from these anchors:
        self._known_anchors: list[SeriesGuide | None] = []
        self.subsets, self.linearises_once, self._failures = list[Subset](), False, 0
        effects = unknowns.problem.effects
        # A line through a jump in a random effect, as in a lag, would give a likelihood with false peaks.
        self.is_smooth = not self.model.dynamics.jumps_in(one.tensor for one in effects)
        # Nothing that is drawn counts in an ODE, or if every step ends on a datum that is the whole state.
        is_pinned = unknowns.has_independent_intervals and self.model.dynamics.K == 1
        self.is_exact = (is_pinned or unknowns.is_noiseless and not effects) and not keeps_paths
        with self.running():
            for alike, more in itertools.product(self.model.evidence.alike(self.model.data), self._models):
                if not len(rows := alike[self.halvings.to(alike.device)[alike] == more]):
                    continue
                model = self._models[more].for_rows(self._models[more].data, rows)
                given = model.evidence.given(model.data)
                self.subsets.append(Subset(rows, model, bool(given.sites())))
                self.is_smooth &= not any(term.is_all_or_nothing for term in given.terms)
        if not any(part.has_sites for part in self.subsets):
            raise ValueError(
                "y holds no value that the noise can affect, so there is nothing to estimate from."
            )
        n, d = self.model.dynamics.n, self.model.dynamics.d
        self._guide_values = _TABLES * self.total_steps // len(self.model.data) * n * max(n, d) + 1

    def running(self) -> AbstractContextManager[Any]:
        return self.model.running()

    @property
    def total_steps(self) -> int:
        """Of one path for each subject."""
        return sum(len(part.rows) * part.model.evidence.nodes[-1] for part in self.subsets)

    @property
    def longest(self) -> int:
        """The most steps that a subject takes."""
        return max(model.evidence.nodes[-1] for model in self._models.values())

    @property
    def cohorts(self) -> list[Model]:
        """One for each set of subjects that share their steps."""
        return [part.model for part in self.subsets] if self.halvings.any() else [self.model]

    @property
    def has_poor_guide(self) -> bool:
        """Whether the paths have modes that no Gaussian guide covers."""
        return any(part.has_poor_guide for part in self.subsets)

    def raise_fault(self) -> None:
        if self.fault is not None:
            raise self.fault

    def take_failures(self) -> int:
        """The number of θ at which the model raised an error, since this was last asked."""
        failures, self._failures = self._failures, 0
        return failures

    def anchors(self) -> list[Subset]:
        return [replace(part) for part in self.subsets]

    def restore(self, anchors: Sequence[Subset]) -> None:
        """From `anchors`, whose sets may have been split since. Without any, the next fit starts afresh."""
        for part in self.subsets:
            own = next((one for one in anchors if (one.rows == part.rows[0]).any()), None)
            if own is not None and len(own.rows) > len(part.rows):
                own = own.select(torch.searchsorted(own.rows, part.rows))
            part.anchor = None if own is None else own.anchor

    def allocate(self, variances: Tensor) -> float:
        """Give more paths to the few subjects that have most of the variance `(B,)`, if that halves the work.

        Returns the factor by which the total variance falls.
        """
        variances, saved = variances.nan_to_num(1, 1), 0.0
        for part in list(self.subsets):
            *_, apart = self._replace(part, part.allocated(variances[part.rows.cpu()]))
            saved += float(variances[apart.rows.cpu()].sum()) * (1 - part.effort / apart.effort)
        return 1 / (1 - saved / float(variances.sum())) if saved else 1.0

    def adapt(self, earlier: Sequence[Subset] = ()) -> None:
        """Take the guide and defences that `fit` would at `centre`, given the modes of `earlier` anchors."""
        if self.is_exact:
            return
        with self.running():
            known = [Part(one.rows, one.model.steered(guide=one.anchor)) for one in earlier]
            parts = [Part(one.rows, one.model) for one in self.subsets]
            for part, ready in zip(self.subsets, adapt_series(parts, _NEGLIGIBLE, known)):
                part.model, part.has_poor_guide, part.cost = ready.model, ready.has_poor_guide, ready.cost
                if isinstance(guide := ready.model.control.guide, SeriesGuide):
                    part.anchor = guide
            self.subsets = [one for part in self.subsets for one in part.spared()]

    def defend(self, variances: Tensor) -> None:
        """`variances` `(B,)` are those of one path's weight."""
        for part in self.subsets:
            part.defend(variances[part.rows.cpu()])

    def inherit(self, other: Surface) -> None:
        """Take the sets of subjects, the guides and the defences of one on other steps."""
        if self.is_exact or not torch.equal(other.halvings, self.halvings):
            return
        with self.running(), suppress(ValueError):
            self.subsets = [
                part.carried_to(self._models[int(self.halvings[int(part.rows[0])])]) for part in other.subsets
            ]

    def settle(self, theta: Tensor) -> None:
        """Move the anchors to `theta`, if the model is defined there."""
        if self.is_exact:
            return
        try:
            with self.running():
                for part in [one for one in self.subsets if one.has_sites and not one.has_poor_guide]:
                    smoother = self._smoother(part, theta[None])
                    moved = part.anchor and smoother.refit(part.anchor, _SETTLING)
                    part.anchor = moved or smoother.fit(None, _SETTLING) or part.anchor
        except Exception as error:
            self._record(error)

    def approximate(self, thetas: Tensor, is_cold: bool = False) -> Tensor:
        """`(G,)`, from the anchors, or with `is_cold` from a filter for each θ."""
        anchors, keys = [part.anchor for part in self.subsets], [(is_cold, *one) for one in thetas.tolist()]
        if [*map(id, anchors)] != [*map(id, self._known_anchors)]:
            self._known_anchors, self._known = anchors, {}
        if fresh := list(dict.fromkeys(key for key in keys if key not in self._known)):
            self._known |= zip(fresh, self._approximate(thetas.new_tensor(fresh)[:, 1:], is_cold).tolist())
        return thetas.new_tensor([self._known[key] for key in keys])

    def _approximate(self, thetas: Tensor, is_cold: bool) -> Tensor:
        if self.is_exact:
            return self.simulate(thetas, 1, 1, 0, Coupling.NOISE).sum((1, 2))

        return self._gaussian(thetas, is_cold).sum(1)

    def by_subject(self, theta: Tensor, is_wanted: Tensor) -> Tensor:
        """`(B,)`: the terms of `approximate` from a filter, and zero for subjects that are not wanted."""
        some = copy.copy(self)
        picks = ((part, is_wanted[part.rows.cpu()].nonzero()[:, 0].to(part.rows)) for part in self.subsets)
        some.subsets = [
            one if len(own) == len(one.rows) else one.select(own) for one, own in picks if len(own)
        ]
        if self.is_exact:
            return some.simulate(theta[None], 1, 1, 0, Coupling.NOISE)[0, 0]
        return some._gaussian(theta[None], True)[0]

    def _gaussian(self, thetas: Tensor, is_cold: bool) -> Tensor:
        def work(thetas: Tensor) -> Tensor:
            terms = thetas.new_zeros(len(thetas), len(self.model.data))
            for part in filter(lambda part: part.has_sites, self.subsets):
                smoother = self._smoother(part, thetas)
                belief = (
                    smoother._filtered() if is_cold or part.anchor is None else smoother.tiled(part.anchor)
                )
                values = smoother.log_likelihood(belief, 1 if is_cold or part.has_poor_guide else _ROUNDS)
                terms[:, part.rows.cpu()] = values.view(len(thetas), -1).to(terms)
            return terms

        with self.running():
            chunks = thetas.split(self.at_once(1))
            return torch.cat([self._defined(work, some, (len(self.model.data),)) for some in chunks])

    def simulate(self, thetas: Tensor, count: int, replicates: int, seed: int, coupling: Coupling) -> Tensor:
        """`(G, replicates, B)`: the log of an unbiased estimate for each subject, from `count` paths."""
        subjects, independent = len(self.model.data), make_generator(seed, _CPU)
        if self.is_exact and count * replicates > 1:
            return self.simulate(thetas, 1, 1, seed, coupling).expand(-1, replicates, -1)

        def work(thetas: Tensor) -> Tensor:
            generator = independent if coupling is Coupling.NONE else make_generator(seed, _CPU)
            values = thetas.new_zeros(len(thetas), replicates, subjects)
            for part in self.subsets:
                guide, each = self._guide(part, thetas, coupling), len(thetas) * len(part.rows)
                paths = part.paths(count)
                at_once = max(1, MOST_PATHS // (paths * each))
                for some in torch.arange(replicates, device=_CPU).split(at_once):
                    run = self._draw(part, thetas, guide, paths, len(some), generator, coupling)[0]
                    found = log_mean(run.log_weights).view(len(thetas), -1, len(some)).mT
                    values[:, some[:, None], part.rows.cpu()] = found.cpu()
                    values[self._spoilt(run, len(thetas))] = -math.inf
            return values

        is_one_run = coupling is Coupling.ANCESTORS and not self.is_exact
        size = (
            len(thetas)
            if is_one_run
            else self.at_once(count * (replicates if coupling is Coupling.NONE else 1))
        )
        with self.running():
            chunks = thetas.chunk(math.ceil(len(thetas) / size))
            return torch.cat([self._defined(work, some, (replicates, subjects)) for some in chunks])

    def paths(self, thetas: Tensor, count: int, seed: int) -> tuple[Tensor, Tensor, Tensor]:
        """As `simulate` with one replicate, `(G, B)`. Then paths `(times, G, B, n)`, and their energy."""
        like, shown = self.model.dynamics.like, self.model.chain.grid.shown
        generator = make_generator(seed, _CPU)
        shape = len(thetas), len(self.model.data)
        values, energy = thetas.new_zeros(shape), like.new_zeros(shape)
        xs = like.new_zeros(len(shown), *shape, self.model.dynamics.n)

        def work(chosen: Tensor) -> Tensor:
            some = thetas[chosen := chosen.long()]
            for part in self.subsets:
                guide = self._guide(part, some)
                run, (history, _) = self._draw(part, some, guide, count, 1, generator, is_kept=True)
                log_weights = run.log_weights
                picks = choose(normalised(log_weights), generator)
                picks = picks + count * torch.arange(len(log_weights), device=like.device)
                places = chosen[:, None], part.rows.cpu()
                xs[:, places[0], places[1]] = history.paths()[:, picks].unflatten(1, (len(chosen), -1))
                energy[places] = run.particles.memory["energy"][picks].view(len(chosen), -1).to(like)
                values[places] = log_mean(log_weights).view(len(chosen), -1).cpu()
                values[chosen[self._spoilt(run, len(chosen))]] = -math.inf
            return values[chosen]

        at_once = max(1, paths_within_budget(len(xs) * xs.shape[3]) // (count * shape[1]))
        with self.running():
            rows = torch.arange(len(thetas), device="cpu").double().split(at_once)
            return torch.cat([self._defined(work, some, shape[1:]) for some in rows]), xs, energy

    def effects(self, thetas: Tensor, count: int, seed: int) -> dict[str, Tensor]:
        """By name, the subjects' posterior means and sds of a random effect, over all the `thetas`."""
        some, size = copy.copy(self), max(1, 4 * MOST_PATHS // (count * len(thetas)))
        some.subsets = [
            part.select(rows)
            for part in self.subsets
            for rows in torch.arange(len(part.rows), device=part.rows.device).split(size)
        ]
        return _completely(partial(some._effects, thetas, count, seed))

    def _effects(self, thetas: Tensor, count: int, seed: int) -> dict[str, Tensor]:
        effects, generator = self.unknowns.problem.effects, make_generator(seed, _CPU)
        means = [one.tensor.new_zeros(2, len(self.model.data), *one.tensor.shape) for one in effects]
        with self.running():
            for part in self.subsets:
                run = self._draw(part, thetas, self._guide(part, thetas), count, 1, generator)[0]
                context = self._at(part, thetas).chain.context
                z = self.model.dynamics.parted(run.particles.x)[1]
                shares = normalised(run.log_weights).view(len(thetas), -1, count) / len(thetas)
                for mean, values in zip(means, context.effect_tables().values(z, None)):
                    mean[:, part.rows] = subject_moments(shares, values).to(mean)
        return {effect.name: mean for effect, mean in zip(effects, means)}

    def at_once(self, count: int) -> int:
        """How many θ one call should take, with `count` paths each."""
        subjects = len(self.model.data)
        return max(1, min(ROUND_BYTES // (8 * self._guide_values), MOST_PATHS // count) // subjects)

    @property
    def _whole(self) -> Subset:
        return Subset(torch.arange(len(self.model.data), device=self.model.data.device), self.model, True)

    def _replace(self, part: Subset, parts: list[Subset]) -> list[Subset]:
        self.subsets = [new for one in self.subsets for new in (parts if one is part else [one])]
        return parts

    def _at(self, part: Subset, thetas: Tensor) -> Model:
        """With its groups ordered by θ, and then by subject."""
        context = self.unknowns.context(part.model.chain.context, thetas, part.rows)
        return replace(part.model.within(context), y=part.model.data.repeat(len(thetas), 1, 1))

    def _smoother(self, part: Subset, thetas: Tensor) -> BatchSmoother:
        model = self._at(part, thetas)
        sites = model.evidence.given(model.data).sites()
        return BatchSmoother(model.chain, model.evidence.observed, sites, len(model.data))

    def _guide(self, part: Subset, thetas: Tensor, coupling: Coupling = Coupling.NONE) -> SeriesGuide | None:
        """A number of rounds that varied would make differences jump."""
        if part.anchor is None:
            return None
        if not part.is_guided:
            return part.anchor.select(torch.arange(len(part.rows)).to(part.rows).repeat(len(thetas)))
        rounds = _ROUNDS if coupling is not Coupling.NONE else 1 if self.linearises_once else None
        smoother = self._smoother(part, thetas)
        modes = [smoother.guide(mode, part.has_poor_guide, rounds) for mode in part.anchor.modes]
        if isinstance(part.anchor, MixtureGuide):
            return MixtureGuide.of(modes, part.anchor.levels.repeat(1, len(thetas), 1))
        return modes[0]

    def _draw(
        self,
        part: Subset,
        thetas: Tensor,
        guide: SeriesGuide | None,
        count: int,
        replicates: int,
        source: torch.Generator,
        coupling: Coupling = Coupling.NONE,
        is_kept: bool = False,
    ) -> tuple[Run, list[Any]]:
        """`is_kept` runs to the end, with a history and the energies."""
        copies, generator = len(thetas), CommonGenerator(part.rows.device)
        model = self._at(part, thetas).steered(guide=guide)
        generator.manual_seed(draw_seed(source))
        generator.copies = 1 if coupling is Coupling.NONE else copies
        generator.groups, generator.count = len(model.data) * replicates, count
        generator.is_paired = part.is_paired and count % 2 == 0
        given, proposal = model.prepared(model.data)
        proposal.replicates = replicates
        if coupling is Coupling.ANCESTORS and not part.has_poor_guide:
            proposal = _Coupled(**vars(proposal), copies=copies)
        observers: list[Observer] = []
        if is_kept:
            shape = proposal.groups * count, model.dynamics.n
            observers = [History(model.chain.grid.shown, shape, model.dynamics.like), Energy()]
        steps = None if is_kept else model.evidence.nodes[-1]
        try:
            run = checked_run(model, given, proposal, count, generator, observers, steps, is_hot=True)
            return run, observers
        except Incomplete:
            self._replace(part, part.widened(given, replicates * count))
            raise

    def _spoilt(self, run: Run, copies: int) -> Tensor:
        """The θ that lost paths in a run in which the SDE raised an error on ordinary ones."""
        is_spoilt = run.faults.blown.view(copies, -1).any(1).cpu() & (run.faults.error is not None)
        if is_spoilt.any():
            self.error = self.fault = run.faults.error
            self._failures += int(is_spoilt.sum())
        return is_spoilt

    def _record(self, error: Exception) -> None:
        self.error = error
        if not isinstance(error, ValueError | torch.linalg.LinAlgError):
            self.fault = error

    def _defined(self, work: Callable[[Tensor], Tensor], thetas: Tensor, shape: tuple[int, ...]) -> Tensor:
        """`work(thetas)`, with −∞ for those at which the model raises an error.

        The search strays far, so that is no fault yet. Whoever needs such a θ calls `raise_fault`.
        """
        try:
            values, self._faults = _completely(partial(work, thetas)), 0
            return values
        except Exception as error:
            self._record(error)
        if len(thetas) == 1:
            self._failures, self._faults = self._failures + 1, self._faults + (self.error is self.fault)
            if self._faults > _MOST_FAULTS:
                self.raise_fault()
            return thetas.new_full((1, *shape), -math.inf)
        return torch.cat([self._defined(work, some, shape) for some in thetas.chunk(2)])


def _model(
    unknowns: Unknowns, centre: Tensor, steps: Steps | None, keeps_paths: bool, like: Model | None
) -> Model:
    problem = unknowns.problem_on(centre, steps)
    if keeps_paths:
        problem = replace(problem, ts=unknowns.problem.ts)
    elif unknowns.has_independent_intervals:
        problem = side_by_side(problem, unknowns.y)
    return replace(set_up(problem, like, unknowns.inspected), shares=Shares())


def subject_moments(shares: Tensor, values: Tensor) -> Tensor:
    """The means and then the sds `(2, B, ...)` of `values`, whose rows have those `shares` `(G, B, N)`."""
    values = values.unflatten(0, shares.shape).double()
    mean = torch.einsum("gbn,gbn...->b...", shares, values)
    return torch.stack([mean, torch.einsum("gbn,gbn...->b...", shares, (values - mean[:, None]) ** 2).sqrt()])


def _completely(work: Callable[[], T]) -> T:
    """`work()`, again for as long as one of its runs calls for earlier landings."""
    while True:
        with suppress(Incomplete):
            return work()


@dataclass
class _Coupled(ControlledProposal):
    """Resamples that many `copies` by the mean of their weights, which makes differences between them smooth.

    It suits paths that stay together, and not those that a small change of θ sends into another mode.
    """

    copies: int = 1

    def log_twist(self, k: int, state: State) -> Tensor | None:
        if (twist := super().log_twist(k, state)) is None:
            return None
        own = state["log_weights"].view(self.copies, self.groups // self.copies, -1)
        shares = (own + twist.view_as(own)).softmax(2).nan_to_num().mean(0)
        return torch.where(own > -math.inf, shares.clamp_min(1e-300).log() - own, 0).flatten()
