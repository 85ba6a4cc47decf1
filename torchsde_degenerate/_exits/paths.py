"""Running the paths behind some `Nodes`, and deciding how many each gets."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.deadline import check_time
from .._base.limits import MOST_PATHS
from .._base.random import CommonGenerator, draw_seed
from .._compile.trees import Grouped, rows_of
from .._conditions.evidence import Evidence
from .._sde.context import Context
from .._smc.genealogy import History
from .._smc.protocols import Particles
from .._smc.weights import log_mean, normalised
from .guide import ExitGuide, fit_guide
from .nodes import Nodes
from .passage import Coupled, Passage
from .process import Process, halved, merged
from .stiffness import stiffness
from .trials import INSIDE

REPLICATES = 8  # Independent runs, whose spread gives the Monte Carlo error.
_LEAST_PATHS = 4  # For one node in each of them.
PANELS = 8  # Of the coarsest grid. They shorten towards the end, where the exit is.
_MOST_HALVINGS, _MOST_STABLE, _MOST_IF_LOST = 7, 10, 5  # As a rule, and in search of stable steps.
_PILOT_PATHS, _PILOTS = 16, 3  # In each replicate, and the rounds in which a reference path settles.
_GROUPS, _MOST_LANES = (16, 128, 1024), 4 * MOST_PATHS  # Paths that are resampled together, and run together.


class TrialRun(NamedTuple):
    """Of groups at those `nodes` `(R,)`, for each θ. `xs` `(kept, G, R, N, n)` has the states asked for."""

    nodes: Tensor
    places: Tensor  # Of the groups among all that were asked for.
    log_weights: Tensor
    xs: Tensor | None


class TrialPilot(NamedTuple):
    """At the first θ: each node's log density, the sd of one path's share in that, and the mean path.

    For a nonlinear model, it also has some single `paths`.
    """

    values: Tensor
    sds: Tensor
    reference: Tensor | None
    paths: Tensor | None


class TrialPaths:
    """At the `values` of θ, on steps with that many `halvings`. The `shown` times are among them."""

    def __init__(
        self,
        process: Process,
        nodes: Nodes,
        values: Sequence[Tensor],
        halvings: int,
        reference: Tensor | None = None,
        shown: Tensor | None = None,
    ) -> None:
        self.process, self.nodes, self.values = process, nodes, values
        self.copies, self.size = nodes.times.shape
        shares = (
            1 - torch.linspace(1, 0, 1 + PANELS * 2**halvings, dtype=torch.float64, device="cpu").square()
        )
        events = [process.at[nodes.trials], halved(process.breaks[nodes.trials], halvings)]
        events += [] if shown is None else [shown.expand(self.size, -1)]
        self.edges, places = merged(
            nodes.times.view(-1, 1) * shares, torch.cat(events, 1).repeat(self.copies, 1)
        )
        self.steps, self.device = len(self.edges) - 1, process.clock.device
        self.data_places, _, *self.shown_places = places.split([one.shape[1] for one in events], 1)
        self.reference = (
            process.safe.double().expand(self.steps + 1, self.size, -1) if reference is None else reference
        )

    def stiffness(self, xs: Tensor | None = None) -> float:
        """Along the paths `xs`, in order of their nodes, or else the reference paths."""
        panel = self.process.panels(self.process.within(self.nodes.trials, self.values), self.edges, None)
        return stiffness(panel, (self.reference if xs is None else xs)[:-1])

    def log_densities(self, counts: Tensor, generator: torch.Generator | None) -> Tensor:
        """`(G, replicates, J)`: the logs of unbiased estimates, each from at least `counts` `(J,)` paths."""
        # Large groups resample best, but each size takes a run of its own.
        least = _LEAST_PATHS if self.size > _GROUPS[-1] else _GROUPS[0]
        sizes = torch.tensor([least, *_GROUPS], device="cpu")
        sizes = sizes[(counts[:, None] > sizes[1:] / 2).sum(1)]
        repeats = (counts / sizes).ceil().long().clamp_min(1)
        nodes = torch.arange(self.size, device="cpu").repeat_interleave(REPLICATES * repeats)
        values = self.edges.new_empty(self.copies, len(nodes))
        for run in self.runs(nodes, sizes[nodes], generator):
            values[:, run.places] = log_mean(run.log_weights).cpu()
        index = (nodes * REPLICATES + torch.arange(len(nodes), device="cpu") % REPLICATES).expand_as(values)
        top = values.new_full((self.copies, self.size * REPLICATES), -1e300).scatter_reduce(
            1, index, values, "amax"
        )
        sums = torch.zeros_like(top).scatter_add(1, index, (values - top.gather(1, index)).exp())
        return (top + sums.log()).view(self.copies, self.size, -1).mT - repeats.log()

    def runs(
        self, nodes: Tensor, sizes: Tensor, generator: torch.Generator | None, keeps: bool = False
    ) -> Iterator[TrialRun]:
        """A group of that size at each of the `nodes`. With `keeps`, they have the state after each step."""
        kinds = 2 * sizes + (self.nodes.exits[nodes] == INSIDE)
        most = _MOST_LANES // self.copies // (1 + keeps * self.steps // PANELS**2)
        for kind in kinds.unique().tolist():
            for places in (kinds == kind).nonzero()[:, 0].split(max(1, most // (kind // 2))):
                check_time()
                yield TrialRun(nodes[places], places, *self._run(nodes[places], kind // 2, generator, keeps))

    def _run(
        self, nodes: Tensor, count: int, seeds: torch.Generator | None, keeps: bool
    ) -> tuple[Tensor, Tensor | None]:
        process, exits, shape = self.process, self.nodes.exits[nodes], (self.copies, len(nodes), count)
        context = process.within(self.nodes.trials[nodes], self.values)
        rows = (nodes + self.size * torch.arange(self.copies, device="cpu")[:, None]).flatten()
        rows = rows.to(self.device)
        generator = CommonGenerator(self.device)
        generator.manual_seed(draw_seed(seeds))
        generator.copies, generator.groups, generator.count = self.copies, len(rows), count

        marks = exits.repeat(self.copies)[None, :, None] == torch.arange(
            len(process.exits.where), device="cpu"
        )
        passage: Any = Passage(  # It has no Python steps, so it needs neither `current` nor `law`.
            process.panels(context, self.edges, rows),
            self.guide.select(rows),
            Grouped(marks.to(self.device)),
            self._series(context, rows),
            self.steps,
            bool(exits[0] == INSIDE),
            process.is_linear,
            process.chain.largest,
        )
        x = process.chain.start.within(context).draw(math.prod(shape), generator).double()
        first = Particles(x, torch.zeros_like(x[:, 0]), len(rows), {"defence": x.new_zeros(1, 2)})
        history = [History(range(1, self.steps + 1), (len(x), x.shape[1]), x)] if keeps else []
        parts = passage, passage, passage, range(self.steps), first, generator, history
        system = Coupled(*parts, is_hot=True, copies=self.copies)
        log_weights = system.run().log_weights.view(shape)
        return log_weights, history[0].paths().unflatten(1, shape) if keeps else None

    def _series(self, context: Context, rows: Tensor) -> Sequence[Any]:
        """The terms that score it, for groups at those rows of the tables."""
        process = self.process
        if process.observation is None:
            return []
        data = process.y[self.nodes.trials.repeat(self.copies)][rows]
        whose, which = data.isnan().all(2).logical_not().nonzero().unbind(1)
        y = data.new_full((len(rows), self.steps, data.shape[2]), math.nan)
        y[whose, self.data_places.to(self.device)[rows[whose], which] - 1] = data[whose, which]
        nodes = tuple(range(1, self.steps + 1))
        return Evidence(process.chain, process.observation.within(context), nodes, True).given(y).terms

    @cached_property
    def guide(self) -> ExitGuide:
        context, series = self.process.within(self.nodes.trials, self.values), None
        for term in self._series(context, torch.arange(self.copies * self.size, device=self.device)):
            if term.potential.gaussian():
                ends = torch.arange(self.steps, device=self.device)
                rows = torch.searchsorted(term.places, ends).clamp_max(len(term.places) - 1)
                series = rows_of(term.potential, rows), (term.places[rows] == ends)[:, None]
        panel = self.process.panels(context, self.edges, None)
        return fit_guide(panel, self.reference.repeat(1, self.copies, 1), series)


def pilot(
    process: Process,
    nodes: Nodes,
    values: Sequence[Tensor],
    halvings: int,
    generator: torch.Generator | None,
    shown: Tensor | None = None,
) -> TrialPilot:
    """Short runs at the first θ. A nonlinear model is made linear around the mean path of the last."""
    every, reference = torch.arange(len(nodes.trials), device="cpu").repeat_interleave(REPLICATES), None
    found, sizes = nodes.times.new_empty(len(every)), torch.full_like(every, _PILOT_PATHS)
    is_linear = process.is_linear and (process.observation is None or process.observation.is_affine.all())
    for _ in range(1 if is_linear else _PILOTS):
        paths = TrialPaths(process, nodes.first(), [one[:1] for one in values], halvings, reference, shown)
        means, singles = paths.reference[1:, every].clone(), None if is_linear else paths.reference[:, every]
        for run in paths.runs(every, sizes, generator, not is_linear):
            found[run.places] = log_mean(run.log_weights[0]).cpu()
            if run.xs is not None and singles is not None:
                shares = normalised(run.log_weights[0])[..., None]
                picks = run.xs[:, 0].take_along_dim(shares.argmax(1, True)[None], 2)[:, :, 0]
                singles[1:, run.places] = torch.where(shares.any(1), picks, singles[1:, run.places])
                means[:, run.places] = torch.where(shares > 0, run.xs[:, 0] * shares, 0).sum(2)
        runs = found.view(-1, REPLICATES)
        shares = normalised(runs).to(means)[..., None]
        if not is_linear:
            means = (means.unflatten(1, runs.shape) * shares).sum(2)
            reference = torch.where(shares.sum(1) > 0, torch.cat([means[:1], means]), paths.reference)
    sds = (runs.var(1) * _PILOT_PATHS).nan_to_num(math.inf).clamp_max(_PILOT_PATHS**2).sqrt()
    return TrialPilot(log_mean(runs), sds, reference, singles)


def stable_halvings(
    process: Process, values: Sequence[Tensor], rows: Tensor, generator: torch.Generator | None
) -> int:
    """The fewest on which the steps are stable along the paths of the trials in `rows`, at one θ.

    A trial that no path meets shows nothing, so it is tried on shorter steps.
    """
    if not len(rows):
        return 0
    nodes = Nodes.of(process, values, 0, rows)
    for halvings in range(_MOST_STABLE + 1):
        paths = TrialPaths(process, nodes, values, halvings)
        if (excess := paths.stiffness()) > 1:
            continue
        if process.is_linear:
            return halvings
        found = pilot(process, nodes, values, halvings, generator)
        excess = paths.stiffness(found.paths)
        is_lost = (found.values == -math.inf) & (nodes.influences(found.values, "amax") > 0)
        if excess <= 1 and (halvings >= _MOST_IF_LOST or not is_lost.any()):
            return halvings
    most = PANELS * 2**_MOST_STABLE
    raise ValueError(
        f"The SDE is so stiff that a trial would need about {excess * most:,.0f} steps to be stable, and the "
        f"limit is {most:,}. Replace its fastest coordinate by its equilibrium, or censor the trials sooner."
    )


def most_halvings(stable: int) -> int:
    return max(_MOST_HALVINGS, stable + 3)


def allotted(found: TrialPilot, influences: Tensor, error: float | None, effort: float) -> Tensor:
    """Paths `(J,)` for each replicate, by Neyman's rule: `effort` in all, or fewer if that `error` allows.

    So few runs may miss a node's spread, so each is taken to have some of the others'.
    """
    sds = torch.hypot(found.sds, (influences @ found.sds.square() / influences.sum()).sqrt() / 2).nan_to_num()
    needs = influences * sds
    total = effort if error is None else min(effort, float(needs.sum() / error) ** 2)
    counts = (total / REPLICATES * needs / needs.sum()).nan_to_num()
    return torch.maximum(counts, 4 * found.sds.square() * influences.clamp_max(1)).clamp_min(_LEAST_PATHS)
