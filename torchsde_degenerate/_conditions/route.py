"""Conditions on the whole path: it must `reach` one set, and until then `stay` in another.

A bool is judged at the times that the user asked for. A float holds where it is positive, and is watched at
all times: between the ends of a panel, where the chain's state is the SDE's, the path is a Brownian bridge.
That is exact for a constant drift and σ, whatever the scheme does inside the panel.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .._base.guarding import guarded_values
from .._base.random import uniform
from .._compile.scan import Kernel, Stages
from .._sde.chain import START, Chain, Move
from .._sde.transitions import Transition
from .._smc.protocols import Condition, Memory, Particles
from .._smc.step import System
from .crossing import Pieces, find_barrier, slopes
from .observation import call_observe
from .term import Goal, Region

REACHED_AT = "reached_at"  # The entry of memory with the time at which `reach` was met, or infinity.
_TIME_OUTSIDE = "time_outside"  # For the search: the share of steps at which `stay` failed,
_PROGRESS = "progress"  # and the highest value so far of `toward`, or else of `reach`.
_PANEL_START = "panel_start"

_PARTS = 8  # Into which a piece of a path is cut, where no formula gives its fate.
# How often: for a barrier that is curved or has corners, and for two that must be put in order.
_CUTS_FOR_SHAPE, _CUTS_FOR_ORDER = 2, 4
_IN_PLAY = 1e-3  # The chance of touching a barrier from which its order with another matters.


class Level:
    """One of the user's functions from states to `(N,)`."""

    def __init__(self, chain: Chain, function: Callable[[Tensor], Any], name: str) -> None:
        if not callable(function):
            raise TypeError(f"{name} must be a function, like lambda x: x[:, 0] > 1; got {function!r:.80}.")
        self.dynamics, self.function, self.name = chain.dynamics, function, name
        self._safe = chain.start.example.flatten(1)
        values = self._call(self._safe.repeat(3, 1))
        if values.shape[1] != 1:
            raise ValueError(
                f"{name} must give one value for each state; got {values.shape[1]}. Combine them, as with "
                ".all(1) for bools or .amin(1) for floats."
            )
        self.is_watched = values.is_floating_point()

    def __call__(self, x: Tensor) -> Tensor:
        return guarded_values(self._call, x, self._safe)[:, 0]

    def _call(self, x: Tensor) -> Tensor:
        return call_observe(self.function, self.dynamics.shown(x), self.name)


def _watch(
    reach: Level | None, stay: Level | None, pieces: Pieces, generator: torch.Generator | None, cuts: int = 0
) -> tuple[Tensor, Tensor]:
    """Draws the share of each piece at which it meets `reach`, or ∞. Also the chance of `stay` till then."""
    missed = torch.zeros_like(pieces.end[:, 0])
    arrival, staying = missed + math.inf, missed + 1
    is_curved = is_unordered = missed > 0
    if reach is not None:
        goal = find_barrier(reach, pieces, holds=False)
        missed = goal.chance()
        arrival = torch.where(
            uniform(missed.shape, missed, generator) < missed, goal.time(generator), arrival
        )
        is_curved, is_unordered = ~goal.is_flat, goal.sides().amin(1) > _IN_PLAY
    if stay is not None:
        wall = find_barrier(stay, pieces, holds=True)
        leaving, is_curved = wall.chance(), is_curved | ~wall.is_flat
        # The two may share a barrier, which a path that has not arrived is known not to have touched.
        staying = ((1 - leaving) / (1 - missed).clamp_min(1e-16)).clamp_max(1).masked_fill(arrival <= 1, 1)
        if reach is not None:
            is_shared = ((goal.gaps - wall.gaps).abs() < _IN_PLAY).flatten(1).all(1)
            is_unordered = is_unordered | ((torch.minimum(missed, leaving) > _IN_PLAY) & ~is_shared)
    rows = ((is_curved & (cuts < _CUTS_FOR_SHAPE)) | (is_unordered & (cuts < _CUTS_FOR_ORDER))).nonzero()[
        :, 0
    ]
    if not len(rows):
        return arrival, staying
    parts = _watch(reach, stay, pieces.select(rows).split(_PARTS, generator), generator, cuts + 1)
    arrivals, stayings = (one.view(-1, _PARTS) for one in parts)
    order = torch.arange(_PARTS, device=rows.device)
    first = (order + arrivals).amin(1, keepdim=True)
    until = torch.where(order < first, stayings, 1).prod(1)
    return arrival.index_copy(0, rows, first[:, 0] / _PARTS), staying.index_copy(0, rows, until)


@dataclass
class Route(Goal):
    """`toward` is only for the search: it grows as the event nears."""

    chain: Chain
    reach: Level | None
    stay: Level | None
    toward: Level | None
    is_all_or_nothing = True

    def updates(self, system: System) -> Stages:
        ends, K = range(START, self.chain.dynamics.K, self.stages), self.chain.dynamics.K
        return [Kernel(_begun, range(0, K, self.stages)), self.updating(system, ends)]

    def update(
        self, k: int, memory: Memory, transition: Move, x: Tensor, generator: torch.Generator | None
    ) -> tuple[Memory, Tensor | None]:
        reach, stay = self.judged(k)
        if isinstance(transition, Transition) and (k + 1) % self.stages:
            return {} if k % self.stages else {_PANEL_START: transition.x}, None
        log_potential = torch.zeros_like(x[:, 0])
        reached_at = memory.get(REACHED_AT, log_potential + math.inf)
        if isinstance(transition, Transition) and any(level and level.is_watched for level in (reach, stay)):
            reached_at, log_potential = self._between(k, memory, transition, x, reached_at, generator)
        if reach is not None:
            level = reach(x)
            reached_at = torch.where(
                level > 0, reached_at.clamp_max(self.chain.dynamics.clock[k + 1]), reached_at
            )
            log_potential = log_potential.masked_fill((reached_at == math.inf) & level.isnan(), math.nan)
        is_pending = reached_at == math.inf
        if stay is not None:
            level = stay(x)
            is_outside = self.begins_outside(stay, x) if k == START else level <= 0
            if reach is not None and not reach.is_watched:  # The step that meets a bool may end outside.
                log_potential = log_potential.masked_fill(is_outside, 0)
            log_potential = log_potential.masked_fill(is_pending & level.isnan(), math.nan)
            log_potential = log_potential.masked_fill(is_pending & is_outside, -math.inf)
        if self.reach is None:
            return {}, log_potential
        if k + 1 == self.chain.dynamics.K:
            log_potential = log_potential - torch.where(is_pending, math.inf, 0)
        return {REACHED_AT: reached_at}, log_potential

    def judged(self, k: int) -> tuple[Level | None, Level | None]:
        """`reach` and `stay`, if they are judged at the end of step k."""
        is_due = {True: not (k + 1) % self.stages, False: k + 1 in self.shown}
        reach, stay = (one if one and is_due[one.is_watched] else None for one in (self.reach, self.stay))
        return reach, stay if stay and (k != START or stay.is_watched) else None

    def begins_outside(self, stay: Level, x: Tensor) -> Tensor:
        """A start on the barrier leaves at once, unless no noise acts across it there."""
        level, dynamics = stay(x), self.chain.dynamics
        if not (level == 0).any():
            return level < 0
        pieces = Pieces(x, x, dynamics.diffusion(dynamics.times[0], x), math.sqrt(dynamics.hs[0]), dynamics.d)
        return (level < 0) | ((level == 0) & slopes(stay, pieces, x).any(1))

    def _between(
        self,
        k: int,
        memory: Memory,
        transition: Transition,
        x: Tensor,
        reached_at: Tensor,
        generator: torch.Generator | None,
    ) -> tuple[Tensor, Tensor]:
        """Watch the floats over the panel that step k ends. Gives `reached_at`, and a log potential."""
        dynamics, first = self.chain.dynamics, k + 1 - self.stages
        duration, log_potential = sum(dynamics.hs[first : k + 1]), torch.zeros_like(reached_at)
        if not len(rows := (reached_at == math.inf).nonzero()[:, 0]):
            return reached_at, log_potential
        begin = memory.get(_PANEL_START, transition.x)
        pieces = Pieces(begin, x, transition.sigma, math.sqrt(duration), dynamics.d)
        reach, stay = (one if one and one.is_watched else None for one in (self.reach, self.stay))
        share, staying = _watch(
            reach, stay, pieces if len(rows) == len(x) else pieces.select(rows), generator
        )
        log_staying = staying.clamp_min(1e-300).log().masked_fill(staying == 0, -math.inf)
        arrival = dynamics.clock[first] + share * duration
        return reached_at.index_copy(0, rows, arrival), log_potential.index_copy(0, rows, log_staying)

    @cached_property
    def stages(self) -> int:
        return len(self.chain.grid.steps.scheme.noise_shares)

    @cached_property
    def shown(self) -> frozenset[int]:
        return frozenset(self.chain.grid.shown)

    def watcher(self) -> Condition:
        return _Watcher(self)

    def relaxed(self, particles: Particles, bandwidth: float) -> Tensor:
        """A path is charged for the time that it spent outside, and for not having arrived."""
        shortfall = particles.memory[_TIME_OUTSIDE].sqrt() + self._is_pending(particles.memory)
        return -shortfall / bandwidth**2

    def is_met(self, particles: Particles) -> Tensor:
        return (particles.memory[_TIME_OUTSIDE] == 0) & ~self._is_pending(particles.memory)

    def region(self) -> Region | None:
        if (reach := self.reach) is None:
            return None
        return Region(lambda x: reach(x) > 0, is_any_time=True)

    def progress(self, particles: Particles) -> Tensor | None:
        """How near each path came to the event, if anything says so."""
        if self.reach is None:
            return None if self.toward is None else self.toward(particles.x)
        return particles.memory.get(_PROGRESS)

    def _is_pending(self, memory: Memory) -> Tensor:
        if self.reach is None:
            return torch.zeros_like(memory[_TIME_OUTSIDE], dtype=torch.bool)
        return memory[REACHED_AT] == math.inf


def _begun(before: Tensor) -> dict[str, Tensor]:
    return {_PANEL_START: before}


@dataclass
class _Watcher(Condition[Move]):
    """Does not look between the grid's times, which is enough for a search."""

    route: Route

    def updates(self, system: System) -> Stages:
        return [self.updating(system, range(START, self.route.chain.dynamics.K, self.route.stages))]

    def update(
        self, k: int, memory: Memory, transition: Move, x: Tensor, generator: torch.Generator | None
    ) -> tuple[Memory, None]:
        route, dynamics = self.route, self.route.chain.dynamics
        (reach, stay), zero = route.judged(k), torch.zeros_like(x[:, 0])
        changed = {_TIME_OUTSIDE: memory.get(_TIME_OUTSIDE, zero)}
        reached_at = memory.get(REACHED_AT, zero + math.inf)
        if reach is not None:
            level = reach(x)
            reached_at = torch.where(level > 0, reached_at.clamp_max(dynamics.clock[k + 1]), reached_at)
            changed[REACHED_AT] = reached_at
            if route.toward is not None or reach.is_watched:
                level = level if route.toward is None else route.toward(x)
                changed[_PROGRESS] = torch.fmax(memory.get(_PROGRESS, level), level)
        if stay is not None:
            is_outside = route.begins_outside(stay, x) if k == START else ~(stay(x) > 0)
            times = dynamics.K // route.stages if stay.is_watched else len(route.shown) - 1
            changed[_TIME_OUTSIDE] = changed[_TIME_OUTSIDE] + (is_outside & (reached_at == math.inf)) / times
        return changed, None


def make_route(chain: Chain, reach: Any, stay: Any, toward: Any) -> Route | None:
    functions = {"reach": reach, "stay": stay, "toward": toward}
    levels = [
        None if function is None else Level(chain, function, name) for name, function in functions.items()
    ]
    if not any(levels):
        return None
    route = Route(chain, *levels)
    if not chain.start.random and route.stay is not None:
        log_potential = route.update(START, {}, chain.start, chain.start.draw(1, None).double(), None)[1]
        if log_potential is not None and log_potential == -math.inf:
            raise ValueError(
                "stay is not positive at x0, so every path has left at once. Start inside the barrier, or "
                "give stay as a bool, which is judged only at the later times in ts."
            )
    return route
