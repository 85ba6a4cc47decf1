"""One loop over steps, each of which runs some stages in order, compiled or eagerly.

A `Kernel` is a pure function, and a `Hook` is any Python. Every unbroken run of kernels that compile is
one call of the machine, however many steps it spans. Which of them compile never depends on earlier calls,
so a seed always gives the same result.
"""

from __future__ import annotations

import inspect
import math
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._base.deadline import check_time
from .._base.random import CommonGenerator, draw_seed, quick_normal, uniform
from .graph import Graph, Listing, Untraceable
from .kernels import (
    MOST_ENTRIES,
    WORK,
    Spec,
    Traced,
    as_table,
    as_tensor,
    port_of,
    record_dtype,
    record_port,
    substitute,
    traced,
)
from .program import Port, Stage, launch, program
from .session import may_compile, threads
from .state import State
from .trees import Leaf, changed, fixed, flatten, rebuild

Handler = Callable[[int, State], Any]
Steps = Sequence[int] | np.ndarray

FLAG = "flag"  # The entry by which a kernel marks the lanes that need more: `on_flag`, or another round.
LEAST_STEPS = 3  # A kernel that runs less often is not worth tracing,
_MANY_LANES = 2**13  # unless it has so many.
_MOST_RANDOM = 64  # Numbers for each lane. More are drawn by torch, on its device.


@dataclass(frozen=True)
class Random:
    """As a kernel's argument: fresh "normal" or "uniform" numbers `(N, *shape)` at each step."""

    law: str
    shape: tuple[int, ...] = ()


@dataclass
class Hook:
    """`function` may return a step, before which it is then passed over."""

    function: Handler
    steps: Steps
    rests_until: float = -math.inf


@dataclass
class Kernel:
    """`function` returns a dict of entries. Its arguments are `tables`, or else the state's entries.

    Attributes:
        steps: Those at which it runs, in order.
        tables: Trees of tensors with a further leading axis, of one or of rows, and any `Random`.
        rows: For each of `steps`, its row. By default that is the step.
        records: Results that go to their row of these tensors `(rows, N, ...)`, and not to the state.
        on_flag: Is called after a step at which any lane has `FLAG`.
        names: Other names in the state for some of its entries, to keep them apart from another kernel's.
        repeats: In place of that, it runs again while any has, up to so many times in all. It must leave the
            other lanes as they are.
    """

    function: Callable[..., dict[str, Any]]
    steps: Steps
    tables: dict[str, Any] = field(default_factory=dict)
    rows: Steps | None = None
    records: dict[str, Tensor] = field(default_factory=dict)
    on_flag: Handler | None = None
    names: dict[str, str] = field(default_factory=dict)
    repeats: int = 0


Stages = Sequence[Kernel | Hook]


class _Chance(NamedTuple):
    """What a scan's random numbers come from."""

    generator: torch.Generator | None
    seed: int
    keys: np.ndarray


class Scan:
    """Of those `steps`, in order.

    A random number is a function of one draw from `generator`, its step, its name, and its lane's entry in
    `keys`. Those differ, unless they are given or the generator is a common one. A key's complement gives
    the opposite normals. With `is_hot`, kernels are compiled however few their steps, since the scan is one
    of many.
    """

    def __init__(
        self,
        stages: Stages,
        state: State,
        steps: Steps,
        generator: torch.Generator | None = None,
        keys: np.ndarray | None = None,
        is_hot: bool = False,
    ) -> None:
        self.state, self.threads, steps = state, threads(), _as_array(steps)
        table = np.full((len(steps), len(stages)), -1)
        for column, stage in zip(table.T, stages):
            own = _as_array(stage.steps)
            rows = own if isinstance(stage, Hook) or stage.rows is None else _as_array(stage.rows)
            if len(own):
                places = own.searchsorted(steps).clip(max=len(own) - 1)
                column[:] = np.where(own[places] == steps, rows[places].clip(0), -1)
        when, self.which = (table >= 0).nonzero()
        # For the machine: each entry's compiled stage, its row and its step.
        self.schedule = np.stack([0 * when, table[when, self.which], steps[when]], 1).astype(
            np.int64, order="C"
        )
        least = (1 if is_hot or state.lanes >= _MANY_LANES else LEAST_STEPS) if may_compile() else math.inf
        tables = (table for one in stages if isinstance(one, Kernel) for table in one.tables.values())
        self.seed = draw_seed(generator) if any(isinstance(one, Random) for one in tables) else 0
        chance = _Chance(generator, self.seed, _keys(state.lanes, generator) if keys is None else keys)
        # A runner must not refer to the scan. That cycle would keep a finished state in memory.
        self.runners = [
            _Runner(one, state, chance, column[column >= 0], least) if isinstance(one, Kernel) else one
            for one, column in zip(stages, table.T)
        ]
        self._backup, self._position = state.used, 0
        self._plan()

    def run(self, stop: float = math.inf) -> State:
        """Go on, through the steps before `stop`."""
        position, end = self._position, int(self.schedule[:, 2].searchsorted(stop))
        which, reach = self.which, end
        while position < end:
            check_time()
            runner, (_, row, k) = self.runners[which[position]], self.schedule[position].tolist()
            if isinstance(runner, Hook):
                if k >= runner.rests_until:
                    runner.rests_until = runner.function(k, self.state) or k
            elif runner.is_eager:
                runner.apply(runner.eager(k, row), k, row)
            elif runner.stage is None:
                runner.bind(k, row)
                self._plan()
                if not runner.is_eager:
                    continue
            else:
                stop = self._stop(position, min(position + reach, position + self._longest, end))
                if (flagged := self.launch(range(position, stop))) is None:
                    continue
                # Flags come in bursts, and each one costs all the work that was done beyond it.
                reach = 2 * reach if flagged == stop else 2 * max(flagged + 1 - position, len(self.runners))
                if (position := flagged) == stop:
                    continue
                self.runners[which[position]].flagged(int(self.schedule[position, 2]))  # type: ignore[union-attr]
            position += 1
        self._position = position
        for runner in self.runners if position == len(which) else ():
            if isinstance(runner, _Runner):
                runner.finish()
        return self.state

    def launch(self, span: range) -> int | None:
        """Gives the first flagged entry or the end, or `None` if a stage must first be bound again."""
        state, (stages, reads, writes, has_flags) = self.state, self._involved(span)
        for name in state.stale(reads):
            if state.slots[name] is not state.upload(name):
                self._plan()
                return None
        arena, backup = state.used, None
        if has_flags and len(span) > 1:
            backup = self._backup = (
                self._backup if self._backup.shape == arena.shape else np.empty_like(arena)
            )
        lanes = range(state.lanes)
        flagged = launch(self.schedule, span, stages, lanes, self.threads, self.seed, arena, backup)
        if backup is not None and flagged < span.stop - 1:  # Some lanes have run on beyond it.
            arena[:], span = backup, range(span.start, flagged + 1)
            launch(self.schedule, span, stages, lanes, self.threads, self.seed, arena)
            writes = self._involved(span)[2]
        state.overwritten(writes)
        return flagged

    def _stop(self, position: int, limit: int) -> int:
        """The next entry that needs Python, or the `limit`."""
        while position < limit and (position := int(self._stops[position])) < limit:
            runner = self.runners[self.which[position]]
            if not isinstance(runner, Hook) or self.schedule[position, 2] >= runner.rests_until:
                return position
            position += 1
        return limit

    def _involved(self, span: range) -> tuple[list[Stage], set[str], set[str], bool]:
        """The compiled stages in that span, what they read and write, and whether any may be flagged."""
        present = frozenset(self.which[span.start : span.stop].tolist())
        if present not in self._sets:
            runners: list[Any] = [one for j in present if isinstance(one := self.runners[j], _Runner)]
            self._sets[present] = (
                [one.stage for one in runners],
                {name for one in runners for name in one.reads},
                {name for one in runners for name in one.writes},
                any(one.kernel.on_flag for one in runners),
            )
        return self._sets[present]

    def _plan(self) -> None:
        """Find how far the machine can go from each entry. A stage whose slots have moved is bound again."""
        addresses, costs = np.zeros((2, len(self.runners)), np.int64)
        for place, runner in enumerate(self.runners):
            if isinstance(runner, _Runner) and runner.stage is not None:
                if any(self.state.slots[name] is not slot for name, slot in runner.slots.items()):
                    runner.stage = None
                else:
                    addresses[place], costs[place] = runner.stage.address, len(runner.stage.program.code)
        self.schedule[:, 0], self._sets = addresses[self.which], dict[frozenset[int], Any]()
        places = np.arange(len(self.which))
        self._stops = np.minimum.accumulate(np.where(self.schedule[:, 0], len(places), places)[::-1])[::-1]
        self._longest = 1 + WORK // (1 + int(costs.max(initial=0)) * max(self.state.lanes, 64))


class _Runner:
    """A kernel within one scan, in which it takes those `rows`."""

    def __init__(self, kernel: Kernel, state: State, chance: _Chance, rows: np.ndarray, least: float) -> None:
        self.kernel, self.state, self.chance, self.rows = kernel, state, chance, rows
        self.randoms = {name: one for name, one in kernel.tables.items() if isinstance(one, Random)}
        self.tables = {name: one for name, one in kernel.tables.items() if name not in self.randoms}
        self.taken = [name for name in _parameters(kernel.function) if name not in kernel.tables]
        self.reads = [kernel.names.get(name, name) for name in self.taken]
        is_small = all(math.prod(one.shape) <= _MOST_RANDOM for one in self.randoms.values())
        self.is_eager = not is_small or len(rows) < least
        self.stage: Stage | None = None
        self.writes, self.slots = list[str](), dict[str, Any]()
        self._mirrors: dict[str, np.ndarray] = {}
        self._flat: tuple[Any, list[Leaf]] | None = None

    def eager(self, k: int, row: int) -> dict[str, Any]:
        if self._flat is None:
            self._flat = flatten(self.tables, leaves := list[Leaf]()), leaves
        structure, leaves = self._flat
        own = (changed(lambda table: table[row if len(table) > 1 else 0], one) for one in leaves)
        randoms = {name: self._drawn(name, one, k) for name, one in self.randoms.items()}
        entries = {name: self.state[entry] for name, entry in zip(self.taken, self.reads)}
        arguments = rebuild(structure, own) | randoms | entries
        for _ in range(max(1, self.kernel.repeats)):
            results = self.kernel.function(**arguments)
            if not self.kernel.repeats or not results[FLAG].any():
                break
            arguments |= {name: one for name, one in results.items() if name in self.taken}
        return {self.kernel.names.get(name, name): one for name, one in results.items()}

    def apply(self, results: dict[str, Any], k: int, row: int) -> None:
        for name, record in self.kernel.records.items():
            record[row] = results.pop(name)
        self.state.update(results)
        if self.kernel.on_flag and results[FLAG].any():
            self.flagged(k)

    def flagged(self, k: int) -> None:
        assert self.kernel.on_flag is not None
        self.kernel.on_flag(k, self.state)

    def bind(self, k: int, row: int) -> None:
        """Compile it for the state as it is now. If that fails, it takes this step in torch."""
        if (found := self._traced()) is None:
            results = self.eager(k, row)  # This also traces the user's code in it.
            if (found := self._traced()) is None:
                self.is_eager = True
                return self.apply(results, k, row)
        self._stage(*found)

    def finish(self) -> None:
        for name, mirror in self._mirrors.items():
            record = self.kernel.records[name]
            values = as_tensor(
                mirror[self.rows].reshape(-1, mirror.shape[2]), Spec.of(record, 2), record.device
            )
            record[self.rows.tolist()] = values.view(len(self.rows), *record.shape[1:])

    def _traced(self) -> tuple[Traced, list[Leaf]] | None:
        tables, specs = list[Leaf](), list[Spec]()
        try:
            structures = [flatten(one, tables, _as_fixed) for one in self.tables.values()]
        except Untraceable:
            return None
        for one in self.randoms.values():
            structures.append(Tensor)
            specs.append(Spec(torch.Size(one.shape), torch.float64))
        for name in self.reads:
            structure, own = self.state.form(name)
            structures.append(structure)
            specs += own
        if sum(one.size for one in specs) > MOST_ENTRIES or not all(map(_is_plain, structures)):
            return None
        structure = dict, (*self.tables, *self.randoms, *self.taken), tuple(structures)
        found = traced(
            self.kernel.function, structure, (*[Spec.of(one, 2) for one in tables], *specs), len(tables)
        )
        return None if found is None else (found, tables)

    def _stage(self, own: Traced, leaves: list[Leaf]) -> None:
        state, kernel = self.state, self.kernel
        sources: list[Any] = [as_table(leaf, 1) for leaf in leaves]
        inputs, results, specs = list(map(port_of, sources)), list[Port](), iter(own.results)
        for name, one in self.randoms.items():
            inputs.append(Port(one.law, math.prod(one.shape)))
            sources.append((_salt(name), self.chance.keys))
        self.slots, self.writes = {name: state.upload(name) for name in self.reads}, []
        for slot in self.slots.values():
            inputs += [Port("slot", one.size) for one in slot.specs]
            sources += slot.rows
        for name, structure in zip(*own.structure[1:]):
            name = kernel.names.get(name, name)
            own_specs = tuple(next(specs) for _ in range(_count(structure)))
            if name in kernel.records:
                results.append(record_port(Spec.of(kernel.records[name], 2)))
                sources.append(self._record(name, own_specs[0]))
                continue
            slot = state.reserve(name, structure, own_specs)
            if self.slots.setdefault(name, slot) is not slot:
                raise TypeError(f"A kernel must keep the shape and dtype of {name}.")
            results += [Port("flag" if name == FLAG else "put", one.size) for one in own_specs]
            sources += slot.rows
            self.writes.append(name)
        made = program(own.listing, tuple(inputs), tuple(results))
        self.stage = Stage(made, sources, state.lanes, int(self.rows.max()), kernel.repeats, len(self.rows))

    def _record(self, name: str, result: Spec) -> np.ndarray:
        """The record's own memory, or a mirror if the machine cannot write there."""
        record = self.kernel.records[name]
        spec = Spec.of(record, 2)
        if spec.shape != result.shape or len(record) <= self.rows.max():
            raise ValueError(f"{name} does not fit a record of shape {tuple(record.shape)}.")
        shape = *record.shape[:2], spec.size
        if record.is_cpu and record.is_contiguous() and record.dtype in (torch.float32, torch.float64):
            return record.numpy().reshape(shape)
        return self._mirrors.setdefault(name, np.empty(shape, record_dtype(spec)))

    def _drawn(self, name: str, random: Random, k: int) -> Tensor:
        state, size = self.state, math.prod(random.shape)
        if size > _MOST_RANDOM:
            like = torch.empty(0, dtype=torch.float64, device=state.device)
            draw = quick_normal if random.law == "normal" else uniform
            return draw((state.lanes, *random.shape), like, self.chance.generator)
        made = program(_identity(size), (Port(random.law, size),), (Port("record64", size),))
        values = np.empty((1, state.lanes, size))
        stage = Stage(made, [(_salt(name), self.chance.keys), values], state.lanes, 0)
        launch(
            np.array([stage.address, 0, k], np.int64),
            range(1),
            [stage],
            range(state.lanes),
            1,
            self.chance.seed,
        )
        return as_tensor(values[0], Spec(random.shape, torch.float64), state.device)


def _keys(lanes: int, generator: torch.Generator | None) -> np.ndarray:
    if not isinstance(generator, CommonGenerator):
        return np.arange(lanes)
    keys = np.arange(lanes) % (lanes // generator.copies)
    return np.where(keys % 2 > 0, ~(keys - 1), keys) if generator.is_paired else keys


def _as_array(steps: Steps) -> np.ndarray:
    return (
        np.arange(steps.start, steps.stop, steps.step)
        if isinstance(steps, range)
        else np.asarray(steps, np.int64)
    )


def _as_fixed(value: Any) -> Any:
    return value if (other := substitute(value)) is value else fixed(other)


def _count(structure: Any) -> int:
    """Of its tensors."""
    return 1 if isinstance(structure, type) else 0 if structure[0] is None else sum(map(_count, structure[2]))


def _is_plain(structure: Any) -> bool:
    """Whether all but its tensors can be kept in a cache's key."""
    if isinstance(structure, type):
        return True
    if structure[0] is None:
        return isinstance(structure[2], (int, float, str, Listing, torch.dtype, type(None)))
    return all(map(_is_plain, structure[2]))


def _salt(name: str) -> int:
    return zlib.crc32(name.encode())


@cache
def _parameters(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)


@cache
def _identity(size: int) -> Listing:
    graph = Graph()
    return Listing.of([graph.input(0, entry, 0) for entry in range(size)])
