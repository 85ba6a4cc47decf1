"""The user's SDE, exits and tables, read once and checked."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._base.calculus import differentiating, zeroed
from .._base.guarding import guarded_values
from .._base.inputs import as_grid
from .._base.naming import arguments
from .._base.random import make_generator
from .._base.substitution import changed
from .._compile.trees import Grouped, row_of
from .._conditions.data import as_series
from .._conditions.labels import columns, entries
from .._conditions.observation import Observation, Pool, call_observe
from .._conditions.study import code_owners
from .._conditions.subjects import read_per_subject, tied
from .._sde.breaks import jumps_and_cuts, with_shifted
from .._sde.calls import Call
from .._sde.chain import Chain, stage_times
from .._sde.context import Context, Probe, Table
from .._sde.first_steps import LEAST_PANELS, with_breaks
from .._sde.grid import Grid, Steps, padded
from .._sde.modes import few_threads, simulating
from .._sde.schemes import SPLITTING
from .._sde.start import Start
from .._training.setup import Problem
from .panels import Instant, Panel
from .trials import Exits, Trials

ROUNDING = 1e-6  # Relative: a datum this near to the end of its trial is at that end.
NO_EFFECTS = (
    "exits takes no priors or random_effects. For a parameter that varies between trials, make it a "
    "coordinate of the state that never moves, with a random start."
)
_PROBED = 32  # States and times, on which the user's code is probed.
_FINEST = 256  # Panels, on whose length the difference for Itô's correction is sized.
_CELLS, _SCANNED = 4096, 32  # In which the exits are scanned for jumps, and the kinds of trial in one scan.


class Process:
    """Trials are the subjects of `context`. Times count from the start of `ts`.

    Attributes:
        kinds: `(B,)`: for each trial, the first that has the same covariates and so the same law.
        at, y: The series `(B, M)` and `(B, M, k)`, with NaN where it has no datum.
        breaks: `(B, J)`: the times around which the SDE or an exit jumps or moves briefly, or NaN.
        is_flat: Whether the exits are known to be affine in the state.
        is_linear: Whether the drift is too, and σ does not depend on the state.
        units: As a `Panel` has them. A survey sets them.
    """

    context: Context
    kinds: Tensor
    at: Tensor
    y: Tensor

    def __init__(self, problem: Problem, exits: Exits) -> None:
        _check_arguments(problem, exits)
        self.problem, self.exits, self.ts = problem, exits, as_grid(problem.ts)
        self.span = float(self.ts[-1] - self.ts[0])
        # The SDE's first call has a graph, so that any value which it keeps shows its origin.
        with changed(*problem.pinned), differentiating():
            start = Start(problem.x0, problem.sde, context=Context(pinned=problem.pinned))
            self._read(start)
            grid = Grid(self.ts[[0, -1]], None, Steps(SPLITTING, self.span / _FINEST))
            self.chain = Chain.on(grid, problem.sde, start.within(self.context), problem.names)
        # A difference that was first worked out in a trace would end it.
        self.dynamics = self.chain.dynamics.with_difference(self.chain.dynamics.difference)
        self.safe = start.example.flatten(1)
        self.clock = self.dynamics.clock
        self.units = torch.where(self.safe == 0, 1, self.safe.abs()).double()
        self._takes_time = [
            any(one.name == "t" for one in arguments(each) or ()) for each in exits.where.values()
        ]
        self.observation: Observation | None = None
        with self._modes():
            self._inspect()

    @contextmanager
    def running(self) -> Iterator[None]:
        """The modes for the user's code. A kernel compiles only once all of that has been traced."""
        with self._modes():
            context, x = self.within(self.kinds[:1], self.context.by_point.values), self.safe.double()
            panel = self.first_panel(context)
            panel.linearised(x)
            panel.sides(x, x)
            yield

    @contextmanager
    def _modes(self) -> Iterator[None]:
        problem = self.problem
        likelihoods = (
            problem.likelihood if isinstance(problem.likelihood, list | tuple) else [problem.likelihood]
        )
        code = *self.exits.where.values(), problem.observe, *likelihoods
        with changed(*problem.pinned), simulating(self.dynamics, *code), few_threads(self.dynamics):
            yield

    def within(self, subjects: Tensor, values: Sequence[Tensor] = ()) -> Context:
        """Groups ordered by the rows of the `values` of θ, and then by those trials."""
        subjects = subjects.to(self.clock.device)
        return (
            self.context.at_points(values, subjects) if values else replace(self.context, subjects=subjects)
        )

    def with_unknowns(self, unknowns: Table) -> Process:
        """`within` then takes values for those tensors."""
        process = copy.copy(self)
        process.context = replace(self.context, by_point=unknowns, dependences={})
        process.context.inspect(self.probes())
        return process

    def value_of(self, name: str, values: Sequence[Tensor] = ()) -> Tensor:
        """The "delay" or the "lapse" `(θ or 1, B or 1)`, on the CPU."""
        tensor = getattr(self.exits, name)
        tables = (self.context.by_subject, (1, -1)), (Table(self.context.by_point.tensors, values), (-1, 1))
        found = (own.reshape(shape) for table, shape in tables for one, own in zip(*table) if one is tensor)
        return next(found, tensor.detach().reshape(1, 1)).cpu().double()

    def panels(self, context: Context, edges: Tensor, rows: Tensor | None) -> Panel:
        """Between the times `edges` `(P + 1, J)`. `rows` gives each group's column."""
        dynamics, lengths, edges = self.dynamics, edges.diff(dim=0), edges + self.ts[0]
        middle = edges[:-1] + SPLITTING.drift_shares[0] * lengths

        def table(values: Tensor, is_read: bool, like: Tensor) -> Grouped:
            return Grouped((values if is_read else values[:1, :1]).to(like), rows)

        def instant(times: Tensor) -> Instant:
            own = table(times[..., None], dynamics.reads_time, dynamics.times)
            return Instant(own, table(times[..., None], any(self._takes_time), self.clock))

        def call(part: str, function: Any, *key: Any) -> Call:
            return Call(context, part, function, (dynamics.key, function.__name__, *key), self.safe)

        stages = [stage_times(*ends, dynamics.times) for ends in ((edges[:-1], middle), (middle, edges[1:]))]
        return Panel(
            call("sde", self._moved, self.span),
            call("sde", self._sigma),
            call("exits", self._gaps, *map(id, self.exits.where.values())),
            table(lengths[..., None], True, self.clock),
            table((edges[-1:] - edges[:-1])[..., None], True, self.clock),
            table(torch.cat(stages, 2), dynamics.reads_time, dynamics.times),
            instant(edges[:-1]),
            instant(edges[1:]),
            instant(edges[-1:]),
            self.units[None],
            len(SPLITTING.noise_shares) * dynamics.d,
            self.is_flat,
        )

    def first_panel(self, context: Context) -> Panel:
        """The row of one from the start."""
        return row_of(self.panels(context, self.ts.new_tensor([[0], [self.span / _FINEST]]), None), 0)

    def changes(self, trials: Tensor, values: Sequence[Tensor] = (), of_sde: bool = False) -> list[Tensor]:
        """When an exit jumps, and the times that cut up its brief moves: each `(trials, J)`, or NaN.

        With `of_sde`, the SDE's count too.
        """

        def scan(some: Tensor, times: Tensor) -> Tensor:
            panel = self.first_panel(self.within(some.repeat(len(times)), values))
            when = (self.ts[0] + times).repeat_interleave(len(some))[:, None]
            stages = Grouped(when.to(self.dynamics.times).expand(-1, panel.times.values.shape[1]))
            found = list[Tensor]()
            for x in with_shifted(self.safe.double())[:, None].expand(-1, len(when), -1):
                found += panel.gaps(x, times=Grouped(when.to(self.clock)))
                if of_sde:  # A step on which time stands still.
                    noise = x.new_ones(len(x), panel.size)
                    found += [panel.move(x, panel.length, noise, times=stages)[0] - x]
            columns = torch.cat([one.expand(len(when), -1) for one in found], 1)
            return columns.unflatten(0, (len(times), -1)).cpu().nan_to_num(0)

        points = torch.linspace(0, self.span, _CELLS + 1, dtype=torch.float64, device="cpu")
        found = (jumps_and_cuts(partial(scan, some), points, LEAST_PANELS) for some in trials.split(_SCANNED))
        return [padded([one.tolist() for one in part], self.ts) for part in zip(*itertools.chain(*found))]

    def probes(self) -> dict[str, Probe]:
        """For each part of the user's code, a function that runs it on some states."""
        shifts = torch.randn(_PROBED, self.dynamics.n, generator=make_generator(0), device="cpu")
        x = self.safe + shifts.to(self.clock) * self.units
        times = self.dynamics.times[:: self.dynamics.K // _PROBED]
        x[0], shown = self.safe[0], times if any(self._takes_time) else times[:1]

        def gaps(x: Tensor) -> Tensor:
            return torch.cat([self._gaps(x, time[None])[0] for time in shown], 1)

        probes: dict[str, Probe] = {
            "x0": self.chain.start.probe,
            "sde": partial(self.chain.probe, x, times if self.dynamics.reads_time else times[:1]),
            "exits": lambda: [guarded_values(gaps, x, self.safe)],
            "delay": lambda: [self.exits.delay * 1, self.exits.lapse * 1],
        }
        return probes | (self.observation.probes(x) if self.observation else {})

    def observe(self, pool: Pool) -> None:
        """Reads the series, given trial states."""
        problem, noise = self.problem, self.problem.noise_std
        if problem.observe is None:
            return
        self.observation = own = Observation(self.dynamics, pool, problem.observe, noise, problem.likelihood)
        if own.has_noise_std and not (own.is_scored | (own.noise() > 0)).all():
            raise ValueError("With exits, a series needs noise: pass a positive noise_std, or a likelihood.")
        self.y = as_series(self.y, self.at.shape[1], own.k, self.clock.device)[0]
        if len(self.y) != len(self.kinds):
            raise ValueError(f"y has {len(self.y)} series, but exits has {len(self.kinds)} trials.")

    def _read(self, start: Start) -> None:
        problem, exits = self.problem, self.exits
        parts = problem.observe, problem.likelihood, problem.noise_std, start.x0, None
        self.owners = code_owners(problem.sde, *parts) | {"delay": exits.delay, "lapse": exits.lapse}
        self.owners |= {f"exits.{name}": function for name, function in exits.where.items()}
        given, known = columns(problem.per_subject, "per_subject"), None
        listed = {(title := f"per_subject[{name!r}]"): entries(one, title) for name, one in given.items()}
        if (study := problem._study) is not None:
            known, self.y = study.labels, study.y
        self.trials = Trials.read(exits, self.ts, listed, known)
        labels = self.trials.labels
        rows = {
            name: read_per_subject(one, labels, title) for name, (title, one) in zip(given, listed.items())
        }
        table, self.kinds = tied(rows, self.owners, labels), torch.arange(len(labels), device="cpu")
        subjects = self.kinds.to(start.example.device)
        self.context = replace(
            start.context, subjects=subjects, labels=labels, names=list(rows), by_subject=table
        )
        self.at = self.ts.new_empty(len(labels), 0)
        if study is not None:
            self.at = (study.at.values - self.ts[0]).expand(len(labels), -1)
            return
        each = [one.reshape(len(labels), -1).cpu().double() for one in table.values]
        covariates = torch.cat([self.ts.new_zeros(len(labels), 1), *each], 1)
        kinds = covariates.unique(dim=0, return_inverse=True)[1]
        self.kinds = self.kinds.scatter_reduce(0, kinds, self.kinds, "amin", include_self=False)[kinds]

    def _inspect(self) -> None:
        dynamics, x = self.dynamics, self.safe.double().repeat(3, 1)
        self._dtype, self._skews, self.is_flat = torch.float64, SPLITTING.skews(dynamics), False
        try:
            self._gaps(x, self.clock[:1])
        except RuntimeError:  # Its own float32 matrices refuse float64.
            self._dtype = dynamics.like.dtype
        panel = self.first_panel(self.within(self.kinds[:1]))
        panel.gaps_at(x[:, None], panel.begin)
        self.is_flat = panel.gaps.is_affine()
        drift, noise = dynamics.degrees()
        self.is_linear = self.is_flat and drift <= 1 and noise <= 0
        self.breaks = self.found_breaks()

    def found_breaks(self) -> Tensor:
        """At the values that the user's tensors have now."""
        dynamics, (kinds, places) = self.dynamics, self.kinds.unique(return_inverse=True)
        start = self.chain.start.within(self.within(kinds))
        chain_on = partial(Chain.on, sde=dynamics.sde, start=start, names=self.problem.names)
        steps, ends = Steps(SPLITTING, self.span / LEAST_PANELS), self.ts[-1].expand(len(kinds), 1)
        steps = with_breaks(steps, chain_on, self.ts, ends)
        if steps.longest < self.span / LEAST_PANELS:
            raise ValueError(
                "With exits, write a brief input in t if its clock is not the same in all trials."
            )
        breaks = [padded(steps.own_breaks or [steps.breaks], self.ts).expand(len(kinds), -1) - self.ts[0]]
        if any(self._takes_time):
            jumps, cuts = self.changes(kinds)
            # An exit is straight within a step, so a parabola takes several, and a jump one of its own.
            breaks += [halved(cuts, 2), jumps * (1 - ROUNDING), jumps * (1 + ROUNDING)]
        return torch.cat(breaks, 1).sort().values[places]

    def _moved(self, x: Tensor, length: Tensor, noise: Tensor, times: Tensor) -> list[Tensor]:
        dynamics, drifted, diffused = self.dynamics, 0.0, 0.0
        stages = SPLITTING.drift_shares, SPLITTING.noise_shares, noise.split(dynamics.d, 1), times.view(2, -1)
        for drift_share, noise_share, w, when in zip(*stages):
            duration, root = (drift_share - drifted) * length, ((noise_share - diffused) * length).sqrt()
            velocity, sigma = SPLITTING.coefficients(dynamics, when.unbind(), duration, x)
            mean, drifted, diffused = x + velocity * duration, drift_share, noise_share
            x = mean + sigma.apply(w) * root
            x = x + zeroed(SPLITTING.skew(dynamics, when.unbind(), root, mean, w)) if self._skews else x
        return [x]

    def _sigma(self, x: Tensor, time: Tensor) -> list[Tensor]:
        return [self.dynamics.diffusion(time[0], x).matrix()]

    def _gaps(self, x: Tensor, time: Tensor) -> list[Tensor]:
        """They see float64 if they can, since a short step moves a smooth coordinate by very little."""
        states, found = self.dynamics.shaped(x.to(self._dtype)), []
        for (name, function), takes_time in zip(self.exits.where.items(), self._takes_time):
            function = partial(function, t=time[0].to(self._dtype)) if takes_time else function
            found.append(values := call_observe(function, states, f"The exit {name!r}"))
            if values.shape[1] != 1 or not values.is_floating_point():
                raise ValueError(
                    f"The exit {name!r} must give one float for each state, as lambda x: x[:, 0] - 1 does; "
                    f"got {values.shape[1]} of {values.dtype}."
                )
        return [-torch.cat(found, 1).double()]


def halved(breaks: Tensor, halvings: int) -> Tensor:
    """The sorted `breaks` `(J, M)`, and more between them. Halving the grid would miss such brief steps."""
    shares = torch.arange(1, 2**halvings, dtype=torch.float64, device="cpu") / 2**halvings
    return torch.cat([breaks, torch.lerp(breaks[:, :-1, None], breaks[:, 1:, None], shares).flatten(1)], 1)


def merged(grid: Tensor, events: Tensor) -> tuple[Tensor, Tensor]:
    """The times `grid` `(J, K + 1)` with the `events` `(J, M)` among them, and the place of each event.

    One that is NaN or not before the end has the last place, and adds an empty panel at the start.
    """
    is_within = events < grid[:, -1:] * (1 - ROUNDING)
    edges, order = torch.cat([grid, torch.where(is_within, events, 0)], 1).sort(dim=1, stable=True)
    return edges.T, torch.where(is_within, order.argsort(1)[:, grid.shape[1] :], edges.shape[1] - 1)


def _check_arguments(problem: Problem, exits: Exits) -> None:
    if not isinstance(exits, Exits):
        raise TypeError(f"exits must be an Exits(where, at, by); got {exits!r:.80}.")
    for name in "reach", "stay", "toward", "per_datum", "interventions", "method":
        if getattr(problem, name) is not None:
            raise ValueError(f"exits cannot be combined with {name}=. Leave it out.")
    if problem.effects:
        raise ValueError(NO_EFFECTS)
    if len({one is None for one in (problem.observe, problem.y, problem.at)}) > 1:
        raise ValueError(
            "With exits, a series needs all of observe, y and at. Without one, pass none of them."
        )
    if hasattr(problem.sde, "check_grid"):
        raise ValueError("Exit times need continuous time, but this SDE is a discrete chain.")
