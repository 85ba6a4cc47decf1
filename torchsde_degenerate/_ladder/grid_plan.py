"""On which grids the control of `fit` is trained, and when their error is measured.

A series has a guide that needs no training, so its grid is chosen first. Any other control is trained on a
cheap grid, carried up the ladder, and tuned again where it has lost much on the way.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor

from .._base.errors import TooCoarse
from .._conditions.route import Level, make_route
from .._proposals.model import Model
from .._sde.chain import Chain
from .._sde.grid import Steps
from .._sde.schemes import EULER
from .._training.refitting import regridded
from .._training.schedule import Schedule
from .._training.setup import Problem
from .._training.trial import Trial
from .arrivals import graded
from .climbing import MOST_BROKEN, Ladder, judges_at_ts
from .euler import are_alike, is_constant

T = TypeVar("T")


@dataclass
class GridPlan:
    """From `problem`, whose `chain` is on the first grid. `plan` makes the schedule for a model."""

    problem: Problem
    chain: Chain
    plan: Callable[[Model, Trial], Schedule]
    generator: torch.Generator
    trains_once: bool  # So it should train on the grid that is likeliest to be the last.
    schedule: Schedule | None = None  # It holds a usable result from early on, in case of an interrupt.

    def run(self) -> None:
        problem, grid = self.problem, self.chain.grid
        if grid.steps.are_given:
            self._begin(problem, self.chain, trains=True)
            return
        if is_constant(self.chain):  # Euler's step is then exact, which the ladder will confirm.
            self.chain = self._on(problem.ts, grid.steps._replace(scheme=EULER))[1]
        if problem.reach is not None and (reach := Level(self.chain, problem.reach, "reach")).is_watched:
            self.chain = self._on(problem.ts, graded(self.chain, reach))[1]
        if problem.at is not None and problem.reach is None and problem.stay is None:
            self._series(_retried(lambda more: self._begin(*self._on(problem.ts, self._halved(more)))))
            return
        schedule, model = _retried(self._trained)
        with model.running():
            ladder = Ladder(model, schedule.conditions(), 1, schedule.carried, model.y is not None)
            model = ladder.climb(grid.requested)
            schedule.finish(model if model.y is None else ladder.reported(model))  # Each y is checked later.

    def _series(self, schedule: Schedule) -> None:
        trainer, ts = schedule.trainer, self.chain.grid.requested
        with trainer.model.running():
            ladder = Ladder(trainer.model, trainer.model.data)
            trainer.model = model = ladder.climb(ts)
            self._whole = model
            schedule.run(ladder.parts)
            if not ladder.has_poor_guide and any(part.has_poor_guide for part in schedule.parts or ()):
                # The pilot runs found a mode that the rungs did not see.
                ladder = Ladder(self._model, model.data, 1, has_poor_guide=True)
                schedule.finish(model := ladder.climb(ts))
        ladder.reported(model)

    def _trained(self, more: int) -> tuple[Schedule, Model]:
        """Also the control on the first rung that may be kept."""
        problem, ts = self.problem, self.chain.grid.requested
        route = make_route(self.chain, problem.reach, problem.stay, None)
        is_tied, is_for_all = judges_at_ts(route), problem.y is None and problem.observe is not None
        # A control that is trained on the first grid often learns that grid's faults. Within a long panel it
        # has no say in whether a barrier is touched.
        steps = self._halved(more + 1 + (route is not None and not is_tied))
        keeps_ts = is_tied or steps.scheme == EULER or (self.trains_once and not is_for_all)
        keeps_ts |= more == MOST_BROKEN  # The user may know better how short the steps must be.
        own, chain = self._on(ts if keeps_ts else ts[[0, -1]], steps)
        needs_many_steps = is_for_all or (is_tied and problem.at is None and not self.trains_once)
        if needs_many_steps and steps.scheme != EULER:
            cheap = self._on(ts, steps._replace(scheme=EULER, halvings=steps.halvings + 1 + is_for_all))
            if are_alike(chain, cheap[1]):
                schedule = self._begin(*cheap, trains=True)
                with schedule.trainer.model.running():
                    return schedule, regridded(schedule.trainer.model, chain.grid.requested, steps)
        schedule = self._begin(own, chain, trains=True)
        return schedule, self._model

    def _halved(self, more: int) -> Steps:
        steps = self.chain.grid.steps
        return steps._replace(halvings=steps.halvings + more)

    def _on(self, ts: Tensor, steps: Steps) -> tuple[Problem, Chain]:
        problem = replace(self.problem, ts=ts, steps=steps)
        is_first = ts is self.problem.ts and steps == self.chain.grid.steps
        return problem, self.chain if is_first else problem.chain()[0]

    @property
    def begun(self) -> Schedule:
        """The schedule. An interrupt before there is one leaves nothing to return."""
        if self.schedule is None:
            raise KeyboardInterrupt
        return self.schedule

    def result(self) -> Model:
        """Through the user's `ts`, also after an interrupt."""
        model, wanted = self._model, self.chain.grid
        grid = model.chain.grid
        if torch.equal(grid.requested, wanted.requested) and grid.steps.scheme == wanted.steps.scheme:
            return model
        self.begun.parts = None
        with model.running():
            return regridded(model, wanted.requested, grid.steps._replace(scheme=wanted.steps.scheme))

    @property
    def _model(self) -> Model:
        """For all the rows of y, of which training may have seen a part."""
        model, whole = self.begun.trainer.model, self._whole
        if model.chain.context is not whole.chain.context:
            model = model.within(whole.chain.context)
        return replace(model, y=whole.y)

    def _begin(self, problem: Problem, chain: Chain, trains: bool = False) -> Schedule:
        model, trial = problem.set_up(chain, chain.grid.nodes, self.generator)
        self._whole, self.schedule = model, self.plan(model, trial)
        if trains:
            with model.running():
                self.schedule.run()
        return self.schedule


def _retried(attempt: Callable[[int], T]) -> T:
    """With more halvings, for as long as the steps are too long to begin with."""
    for more in range(MOST_BROKEN):
        with suppress(TooCoarse):
            return attempt(more)
    return attempt(MOST_BROKEN)
