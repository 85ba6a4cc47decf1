"""Conditions on the whole path: it must `reach` one set, and until then `stay` in another.

A bool is judged at the times that the user asked for. A float holds where it is positive, and is watched at
all times: between the ends of a panel, where the chain's state is the SDE's, the path is a Brownian bridge.
That is exact for a constant drift and σ, whatever the scheme does inside the panel. A kernel settles the
pieces that have one flat barrier in play, and flags the others for Python.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._base.random import quick_normal, uniform
from .._compile.scan import FLAG, Hook, Kernel, Random, Stages
from .._compile.state import State
from .._compile.trees import row_of
from .._sde.calls import Call
from .._sde.chain import START, Chain, Move
from .._sde.noise import Sigma
from .._sde.transitions import Transition
from .._smc.protocols import Condition, Memory, Particles
from .._smc.step import System
from .crossing import Barrier, Pieces, find_barrier, glance, slopes
from .observation import Observation, Reading, call_observe
from .term import Goal, Region

REACHED_AT = "reached_at"  # The entry of memory with the time at which `reach` was met, or infinity.
_TIME_OUTSIDE = "time_outside"  # For the search: the share of steps at which `stay` failed,
_PROGRESS = "progress"  # and the highest value so far of `toward`, or else of `reach`.
_PANEL_START = "panel_start"

_PARTS = 8  # Into which a piece of a path is cut, where no formula gives its fate.
# How often: for a barrier that is curved or has corners, and for two that must be put in order.
_CUTS_FOR_SHAPE, _CUTS_FOR_ORDER = 2, 4
_IN_PLAY = 1e-3  # The chance of touching a barrier from which its order with another matters.
_ON_BARRIER = 1e-6  # Of a level's usual size: what rounding leaves of zero.


@dataclass
class _Gauge:
    """A `Level`, as a kernel takes it."""

    reading: Reading
    is_watched: bool

    def __call__(self, x: Tensor) -> Tensor:
        return self.reading(x)[:, 0]


class Level:
    """One of the user's functions from states to `(N,)`. It is NaN where that raises an error."""

    def __init__(self, chain: Chain, function: Callable[[Tensor], Any], name: str) -> None:
        if not callable(function):
            raise TypeError(f"{name} must be a function, like lambda x: x[:, 0] > 1; got {function!r:.80}.")
        self.dynamics, self.function, self.name = chain.dynamics, function, name
        safe = chain.start.example.flatten(1)
        (values,) = self._call(safe.repeat(3, 1))
        if values.shape[1] != 1:
            raise ValueError(
                f"{name} must give one value for each state; got {values.shape[1]}. Combine them, as with "
                ".all(1) for bools or .amin(1) for floats."
            )
        self.is_watched = values.is_floating_point()
        call = Call(chain.context, name, self._call, (id(function), self.dynamics.key), safe)
        self.gauge = _Gauge(Reading(call, (), self.dynamics.size), self.is_watched)

    def __call__(self, x: Tensor) -> Tensor:
        return self.gauge(x)

    def _call(self, x: Tensor) -> list[Tensor]:
        return [call_observe(self.function, self.dynamics.shown(x), self.name)]


def _fate(
    find: Callable[[_Gauge, Pieces, bool], Barrier],
    reach: _Gauge | None,
    stay: _Gauge | None,
    pieces: Pieces,
    normal: Tensor,
    uniforms: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """As `_watch`, were each piece whole. Then whether its barriers are curved, and their order in doubt."""
    missed = torch.zeros_like(normal)
    arrival, staying = missed + math.inf, missed + 1
    is_curved = is_unordered = missed > 0
    if reach is not None:
        goal = find(reach, pieces, False)
        missed = goal.chance()
        arrival = torch.where(uniforms[:, 0] < missed, goal.time(normal, uniforms[:, 1]), arrival)
        is_curved, is_unordered = ~goal.is_flat, goal.sides().amin(1) > _IN_PLAY
    if stay is not None:
        wall = find(stay, pieces, True)
        leaving, is_curved = wall.chance(), is_curved | ~wall.is_flat
        # The two may share a barrier, which a path that has not arrived is known not to have touched.
        staying = ((1 - leaving) / (1 - missed).clamp_min(1e-16)).clamp_max(1).masked_fill(arrival <= 1, 1)
        if reach is not None:
            is_shared = ((goal.gaps - wall.gaps).abs() < _IN_PLAY).flatten(1).all(1)
            is_unordered = is_unordered | ((torch.minimum(missed, leaving) > _IN_PLAY) & ~is_shared)
    return arrival, staying, is_curved, is_unordered


def _watch(
    reach: _Gauge | None,
    stay: _Gauge | None,
    pieces: Pieces,
    generator: torch.Generator | None,
    cuts: int = 0,
) -> tuple[Tensor, Tensor]:
    """Draws the share of each piece at which it meets `reach`, or ∞. Also the chance of `stay` till then."""
    x = pieces.end
    numbers = quick_normal((len(x),), x, generator), uniform((len(x), 2), x, generator)
    arrival, staying, is_curved, is_unordered = _fate(find_barrier, reach, stay, pieces, *numbers)
    is_cut = (is_curved & (cuts < _CUTS_FOR_SHAPE)) | (is_unordered & (cuts < _CUTS_FOR_ORDER))
    if not len(rows := is_cut.nonzero()[:, 0]):
        return arrival, staying
    parts = _watch(reach, stay, pieces.select(rows).split(_PARTS, generator), generator, cuts + 1)
    arrivals, stayings = (one.view(-1, _PARTS) for one in parts)
    order = torch.arange(_PARTS, device=rows.device)
    first = (order + arrivals).amin(1, keepdim=True)
    until = torch.where(order < first, stayings, 1).prod(1)
    return arrival.index_copy(0, rows, first[:, 0] / _PARTS), staying.index_copy(0, rows, until)


def _entered(panel: Tensor, share: Tensor, staying: Tensor, reached_at: Tensor | None) -> dict[str, Tensor]:
    """What `_watch` found over the `panel`, which holds its start and its length."""
    log_staying = staying.clamp_min(1e-300).log().masked_fill(staying == 0, -math.inf)
    if reached_at is None:
        return {"log_potential": log_staying}
    is_pending = reached_at == math.inf
    return {
        REACHED_AT: torch.where(is_pending, panel[:, 0] + share * panel[:, 1], reached_at),
        "log_potential": torch.where(is_pending, log_staying, 0),
    }


def _crossed(
    reach: _Gauge | None,
    stay: _Gauge | None,
    panel: Tensor,
    normal: Tensor,
    uniforms: Tensor,
    panel_start: Tensor,
    x: Tensor,
    sigma: Sigma,
    reached_at: Tensor | None,
) -> dict[str, Tensor]:
    pieces = Pieces(panel_start, x, sigma, panel[:, 1:].sqrt(), sigma.channels)
    share, staying, is_curved, is_unordered = _fate(glance, reach, stay, pieces, normal, uniforms)
    is_open = is_curved | is_unordered
    is_open = is_open if reached_at is None else is_open & (reached_at == math.inf)
    return _entered(panel, share, staying, reached_at) | {FLAG: is_open}


def _judged(
    reach: _Gauge | None,
    stay: _Gauge | None,
    end: Tensor,
    x: Tensor,
    reached_at: Tensor | None,
    log_potential: Tensor | None,
    is_outside: Tensor | None = None,
) -> dict[str, Tensor]:
    """At the `end` of a panel, which holds its time and whether it is the last."""
    zero = torch.zeros_like(x[:, 0])
    total = zero if log_potential is None else log_potential
    at = zero + math.inf if reached_at is None else reached_at
    if reach is not None:
        level = reach(x)
        at = torch.where(level > 0, torch.minimum(at, end[:, 0]), at)
        total = total.masked_fill((at == math.inf) & level.isnan(), math.nan)
    is_pending = at == math.inf
    if stay is not None:
        level = stay(x)
        is_outside = level <= 0 if is_outside is None else is_outside
        if reach is not None and not reach.is_watched:  # The step that meets a bool may end outside.
            total = total.masked_fill(is_outside, 0)
        total = total.masked_fill(is_pending & level.isnan(), math.nan)
        total = total.masked_fill(is_pending & is_outside, -math.inf)
    if reached_at is None:
        return {"log_potential": total}
    return {REACHED_AT: at, "log_potential": total - torch.where(is_pending & (end[:, 1] > 0), math.inf, 0)}


@dataclass
class Route(Goal):
    """`toward` is only for the search: it grows as the event nears."""

    chain: Chain
    reach: Level | None
    stay: Level | None
    toward: Level | None
    is_all_or_nothing = True

    def updates(self, system: System) -> Stages:
        def look_closely(k: int, state: State) -> None:
            rows = (state[FLAG] & (state["log_weights"] > -math.inf)).nonzero()[:, 0]
            state.update(self._between(k, state, state["sigma"], state["x"], rows, system.generator))

        K, (reach, stay) = self.chain.dynamics.K, self._floats
        ends, stages = range(self.stages - 1, K, self.stages), [self.updating(system, [START])]
        unused: dict[str, Any] = {} if self.reach else {REACHED_AT: None}
        crossing: Stages = []
        if reach or stay:
            tables = {"reach": reach, "stay": stay, "panel": self._panels} | unused
            tables |= {"normal": Random("normal"), "uniforms": Random("uniform", (2,))}
            crossing = [
                Kernel(_begun, range(0, K, self.stages)),
                Kernel(_crossed, ends, tables, on_flag=look_closely),
            ]
        else:
            unused["log_potential"] = None
        judging = self.judging(_judged, {"is_outside": None} | unused)
        weighed = sorted(k for one in judging for k in one.steps)
        return [*stages, *crossing, *judging, system.weighing(weighed)]

    def judging(self, function: Callable[..., Any], tables: dict[str, Any]) -> list[Kernel]:
        """It takes the levels that are `judged` after the start, and the `end` of the step."""
        ends = np.arange(self.stages - 1, self.chain.dynamics.K, self.stages)
        is_shown = np.isin(ends + 1, self.chain.grid.shown)
        has_bool = any(one and not one.is_watched for one in (self.reach, self.stay))
        kinds = [
            (steps, self.judged(steps[0]))
            for steps in ((ends[is_shown], ends[~is_shown]) if has_bool else (ends,))
            if len(steps)
        ]
        return [
            Kernel(function, steps, {"reach": reach, "stay": stay, "end": self._ends[1:]} | tables)
            for steps, (reach, stay) in kinds
            if reach or stay
        ]

    def update(
        self, k: int, memory: Memory, transition: Move, x: Tensor, generator: torch.Generator | None
    ) -> tuple[Memory, Tensor | None]:
        """The same step in Python."""
        if isinstance(transition, Transition) and (k + 1) % self.stages:
            return {} if k % self.stages else {_PANEL_START: transition.x}, None
        (reach, stay), zero = self.judged(k), torch.zeros_like(x[:, 0])
        found: Memory = {
            "log_potential": zero,
            REACHED_AT: self.reach and memory.get(REACHED_AT, zero + math.inf),
        }
        if isinstance(transition, Transition) and any(self._floats):
            rows = (memory.get(REACHED_AT, zero + math.inf) == math.inf).nonzero()[:, 0]
            found[_PANEL_START] = memory.get(_PANEL_START, transition.x)
            found |= self._between(k, found, transition.sigma, x, rows, generator)
        is_outside = self.begins_outside(stay, x) if stay and k == START else None
        found = _judged(reach, stay, self.end(k), x, found[REACHED_AT], found["log_potential"], is_outside)
        return found, found.pop("log_potential")

    def judged(self, k: int) -> tuple[_Gauge | None, _Gauge | None]:
        """`reach` and `stay`, if they are judged at the end of step k."""
        is_due = {True: not (k + 1) % self.stages, False: k + 1 in self.shown}
        reach, stay = (
            one.gauge if one and is_due[one.is_watched] else None for one in (self.reach, self.stay)
        )
        return reach, stay if stay and (k != START or stay.is_watched) else None

    def end(self, k: int) -> Tensor:
        return row_of(self._ends, k + 1)

    def begins_outside(self, stay: _Gauge, x: Tensor) -> Tensor:
        """A start on the barrier leaves at once, unless no noise acts across it there."""
        level, dynamics = stay(x), self.chain.dynamics
        if not (level == 0).any():
            return level < 0
        pieces = Pieces(x, x, dynamics.diffusion(dynamics.times[0], x), math.sqrt(dynamics.hs[0]), dynamics.d)
        return (level < 0) | ((level == 0) & slopes(stay, pieces, x).any(1))

    def _between(
        self, k: int, memory: Any, sigma: Sigma, x: Tensor, rows: Tensor, generator: torch.Generator | None
    ) -> dict[str, Tensor]:
        """Watch the floats on those rows, over the panel that step k ends. Gives the entries to replace."""
        if not len(rows):
            return {}
        panel = self._panels[k]
        pieces = Pieces(memory[_PANEL_START], x, sigma, panel[:, 1:].sqrt(), self.chain.dynamics.d)
        share, staying = _watch(*self._floats, pieces.select(rows), generator)
        found = _entered(panel, share, staying, torch.full_like(share, math.inf) if self.reach else None)
        return {name: memory[name].index_copy(0, rows, values) for name, values in found.items()}

    @property
    def _floats(self) -> tuple[_Gauge | None, _Gauge | None]:
        reach, stay = (one.gauge if one and one.is_watched else None for one in (self.reach, self.stay))
        return reach, stay

    @cached_property
    def _panels(self) -> Tensor:
        """`(K, 1, 2)`: the start and the length of each step's panel."""
        edges = self.chain.dynamics.clock[:: self.stages]
        return torch.stack([edges[:-1], edges.diff()], 1).repeat_interleave(self.stages, 0)[:, None]

    @cached_property
    def _ends(self) -> Tensor:
        """`(K + 1, 1, 2)`: the time of each grid point, and whether it is the last."""
        clock = self.chain.dynamics.clock
        return torch.stack([clock, (clock == clock[-1]).to(clock)], 1)[:, None]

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


def _noted(
    reach: _Gauge | None,
    stay: _Gauge | None,
    toward: _Gauge | None,
    end: Tensor,
    times: int,
    x: Tensor,
    reached_at: Tensor | None,
    time_outside: Tensor,
    progress: Tensor | None,
    is_outside: Tensor | None = None,
) -> dict[str, Tensor]:
    """`stay` is judged that many `times` in all."""
    changed = {}
    if reach is not None and reached_at is not None:
        level = reach(x)
        changed[REACHED_AT] = reached_at = torch.where(level > 0, reached_at.minimum(end[:, 0]), reached_at)
        if toward is not None or reach.is_watched:
            level = level if toward is None else toward(x)
            changed[_PROGRESS] = level if progress is None else torch.fmax(progress, level)
    if stay is not None:
        is_outside = ~(stay(x) > 0) if is_outside is None else is_outside
        is_outside = is_outside if reached_at is None else is_outside & (reached_at == math.inf)
        time_outside = time_outside + is_outside.to(x) / times
    return changed | {_TIME_OUTSIDE: time_outside}


@dataclass
class _Watcher(Condition[Move]):
    """Does not look between the grid's times, which is enough for a search."""

    route: Route

    def updates(self, system: System) -> Stages:
        route, toward = self.route, self.route.toward.gauge if self.route.toward else None
        is_watched = route.stay and route.stay.is_watched
        times = route.chain.dynamics.K // route.stages if is_watched else len(route.shown) - 1

        def begin(k: int, state: State) -> None:
            (reach, stay), x = route.judged(k), state["x"]
            zero, is_outside = torch.zeros_like(x[:, 0]), route.begins_outside(stay, x) if stay else None
            never = zero + math.inf if route.reach else None
            state.update(_noted(reach, stay, toward, route.end(k), times, x, never, zero, None, is_outside))

        tables: dict[str, Any] = {"toward": toward, "times": times, "is_outside": None}
        tables |= {} if route.reach else {REACHED_AT: None}
        tables |= {} if route.reach and (toward or route.reach.is_watched) else {_PROGRESS: None}
        return [Hook(begin, [START]), *route.judging(_noted, tables)]


def check_off_barrier(route: Route, observation: Observation, y: Tensor) -> None:
    """Refuse a last exact value, of `y` `(k,)`, that puts every state on the barrier of a float `stay`."""
    if route.reach or not route.stay or not route.stay.is_watched or not observation.may_be_exact:
        return
    noise = observation.noise(len(route.chain.grid.nodes))[-1]
    is_exact = (noise == 0) & observation.is_affine & ~observation.is_scored & ~y.isnan()
    x = observation.pool.states
    landed = x + (y - observation.g)[:, is_exact] @ torch.linalg.pinv(observation.slope[is_exact]).T
    if is_exact.any() and (route.stay(landed).abs() < _ON_BARRIER * route.stay(x).abs().median()).all():
        raise ValueError(
            "y is exact and lies on the barrier of stay, which no path can touch. For the density of first "
            "reaching it at that time, pass exits=Exits({'name': barrier}, [time]) in place of both."
        )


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
