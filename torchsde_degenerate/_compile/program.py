"""A listing as instructions for the machine, and the memory that they may touch.

All addresses are made here. Each is of an array that the stage holds on to, and whose shape has been checked
against the program, so no input can send an instruction astray.
"""

from __future__ import annotations

import ctypes
import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from . import machine
from .fusion import fused
from .graph import DOUBLE, Listing
from .machine import ARITHMETIC, BLOCK, FRAME, Operand
from .vectors import WIDTH

_VECTOR = 8 * WIDTH
_REGISTER = 8 * BLOCK + _VECTOR  # The spare vector keeps registers from competing for the same cache lines.
_LEAST_SHARE = 2**20  # Instructions times lanes, that are worth waking another thread for.
HOT = 3_000_000  # Steps of a lane, from which fusing a kernel saves more time than it takes.
_MOST_FUSED = 2000  # Instructions. LLVM's time grows faster than their number.
_SCRATCH = threading.local()


class Port(NamedTuple):
    """An input or a result with `size` entries. `kind` names the instruction that reads or writes it."""

    kind: str
    size: int


class Program:
    """Attributes:
    is_shared: For each of the `results`, whether all lanes have the same.
    scratch: The bytes that its registers take.
    """

    def __init__(self, listing: Listing, inputs: tuple[Port, ...], results: tuple[Port, ...]) -> None:
        self.ports = (*inputs, *results)
        lines = _paired(listing)
        constants = [float.fromhex(value) for op, _, value in lines.values() if op == "constant"]
        self.constants, is_shared = np.array([*constants, 0.0]), dict[int, bool]()
        for place, (op, args, value) in lines.items():
            is_own = (
                op in ("input", "lookup") and inputs[value[0] if op == "input" else value].kind != "shared"
            )
            is_shared[place] = not is_own and all(map(is_shared.get, args))
        last_use = {one: place for place, (_, args, _) in lines.items() for one in args}
        last_use |= dict.fromkeys(listing.results, -1)

        registers, free, end = dict[int, int](), list[int](), 0
        names, words, constant = list[str](), list[tuple[int, ...]](), 0
        for place, (op, args, value) in lines.items():
            operands = [registers[one] for one in args]
            for one in set(args):
                if last_use[one] == place and not is_shared[one]:  # A fused kernel reads those later.
                    free.append(registers[one])
            if is_shared[place] or not free:
                free.append(end + is_shared[place])
                end += _VECTOR if is_shared[place] else _REGISTER
            registers[place] = free.pop()
            if op == "constant":
                op, operands, constant = "shared", [0, _offset(len(self.ports)), constant], constant + 1
            elif op == "input":
                if not 0 <= value[1] < inputs[value[0]].size:
                    raise IndexError(f"Input {value[0]} has no entry {value[1]}.")
                op, operands = inputs[value[0]].kind, [0, _offset(value[0]), value[1]]
            elif op == "lookup":
                if inputs[value].kind not in ("shared", "table") or not inputs[value].size:
                    raise IndexError(f"Input {value} is no table.")
                operands += [_offset(value)]
            names.append("mul" if op == "and" else op)
            words.append((0, registers[place], *operands, 0, 0)[: machine.WORDS])

        self.is_shared, outputs, flags = list[bool](), iter(listing.results), list[tuple[int, ...]]()
        for place, port in enumerate(results, len(inputs)):
            own = [next(outputs) for _ in range(port.size)]
            self.is_shared.append(all(map(is_shared.get, own)))
            names += ["put" if port.kind == "flag" else port.kind] * port.size
            words += [(0, 0, registers[one], _offset(place), entry) for entry, one in enumerate(own)]
            flags += [(0, 0, registers[one], 0, 0) for one in own if port.kind == "flag"]
        names += ["flag"] * len(flags)  # A flag ends the stage, so it comes last.
        words += flags
        self.code, self.scratch = np.array(words, np.int64).reshape(-1, machine.WORDS), end
        addresses = machine.addresses(names)
        self.code[:, 0] = [addresses[name] for name in names]
        self._names, self._work = names, 0
        self._singles = {place for place, line in enumerate(lines) if listing.lines[line].kind != DOUBLE}

    def code_for(self, work: int) -> np.ndarray:
        """For that many more steps of a lane."""
        self._work += work
        return self._fused if self._work > HOT and len(self.code) <= _MOST_FUSED else self.code

    @cached_property
    def _fused(self) -> np.ndarray:
        return fused(self.code, self._names, self._singles)


program = lru_cache(256)(Program)


def _offset(port: int) -> int:
    return 8 * len(Operand._fields) * port


def _paired(listing: Listing) -> dict[int, tuple[str, tuple[int, ...], Any]]:
    """Its lines by place, with an operation that has one use merged into that use where the machine can."""
    uses = [0] * len(listing.lines)
    for one in [*listing.results, *(one for line in listing.lines for one in line.args)]:
        uses[one] += 1
    lines: dict[int, tuple[str, tuple[int, ...], Any]] = {}
    for place, (op, args, value, _) in enumerate(listing.lines):
        for inner in (args if op == "add" else args[-1:]) if op in ("add", "sub", "single") else ():
            if uses[inner] == 1 and (pair := f"{op} {lines[inner][0]}") in ARITHMETIC:
                op, args = pair, (*lines.pop(inner)[1], *[one for one in args if one != inner])
                break
        lines[place] = op, args, value
    return lines


class LaneTable(NamedTuple):
    """`values` `(rows, groups, entries)`. The lanes are in equal runs, one for each entry of `groups`."""

    values: np.ndarray
    groups: np.ndarray | None = None


class Stage:
    """A program with a source for each port, for that many `lanes` and `steps`, and rows up to `last_row`.

    A source is a `LaneTable`, a record `(rows, lanes, entries)`, a slot's first row in the arena, or a random
    number's salt and the lanes' keys.
    """

    def __init__(
        self,
        program: Program,
        sources: Sequence[Any],
        lanes: int,
        last_row: int,
        repeats: int = 0,
        steps: int = 1,
    ):
        self.program, self.lanes, self.arena_rows = program, lanes, 0
        self._held: list[np.ndarray] = []
        own = program.code_for(lanes * steps)
        code, words = self._held_address(own), list[int]()
        for port, source in zip(program.ports, sources, strict=True):
            words += self._source(port, source, lanes, last_row)
        words += Operand(self._held_address(program.constants))
        self.address = self._held_address(np.array([code, code + own.nbytes, repeats, *words], np.int64))

    def _source(self, port: Port, source: Any, lanes: int, last_row: int) -> Operand:
        if port.kind in ("slot", "put", "flag"):
            self.arena_rows = max(self.arena_rows, source + port.size)
            return Operand(source)
        if port.kind in ("uniform", "normal"):
            return Operand(
                source[0], places=self._held_address(source[1].astype(np.int64)[_runs(lanes, lanes)])
            )
        is_table = isinstance(source, LaneTable)
        values = source.values if is_table else source
        dtype = np.float32 if port.kind == "record32" else float
        rows, groups, size = values.shape
        is_sound = values.dtype == dtype and values.flags.c_contiguous and size == port.size and groups > 0
        if not is_sound or rows != 1 and rows <= last_row or not is_table and groups != lanes:
            raise ValueError(f"A kernel cannot use an array of shape {values.shape} for {port}.")
        places = _runs(lanes, groups)
        if is_table and source.groups is not None and groups > 1:
            places = source.groups.astype(np.int64).take(_runs(lanes, len(source.groups)))
            if places.min() < 0 or places.max() >= groups:
                raise IndexError(f"A table of {groups} groups lacks one that a lane is in.")
        stride = groups * size * values.itemsize * (rows > 1)
        return Operand(self._held_address(values), stride, size, self._held_address(places))

    def _held_address(self, values: np.ndarray) -> int:
        self._held.append(values)
        return address(values)


def address(values: np.ndarray) -> int:
    return values.__array_interface__["data"][0]


def padded(lanes: int) -> int:
    return -(-lanes // WIDTH) * WIDTH


@lru_cache(32)
def _runs(lanes: int, groups: int) -> np.ndarray:
    """Each lane's group. The spare lanes of the last vector repeat the last."""
    return np.minimum(np.arange(padded(lanes), dtype=np.int64), lanes - 1) * groups // lanes


def aligned(rows: int, columns: int) -> np.ndarray:
    """Zeros, whose rows begin on a vector's boundary if they are whole vectors."""
    spare = np.zeros(rows * columns + WIDTH)
    first = -address(spare) % _VECTOR // 8
    return spare[first : first + rows * columns].reshape(rows, columns)


def launch(
    schedule: np.ndarray,
    span: range,
    stages: Sequence[Stage],
    lanes: range,
    threads: int = 1,
    seed: int = 0,
    arena: np.ndarray | None = None,
    backup: np.ndarray | None = None,
) -> int:
    """Run that `span` of the entries of `schedule`, whose `stages` these are. Gives the first flagged one.

    `backup` first gets a copy of the `arena`.
    """
    rows, pitch = (0, padded(lanes.stop)) if arena is None else arena.shape
    is_sound = (
        lanes and lanes.start % BLOCK == 0 and pitch >= padded(lanes.stop) and 3 * span.stop <= schedule.size
    )
    if not is_sound or any(stage.arena_rows > rows or stage.lanes < lanes.stop for stage in stages):
        raise ValueError("These stages were not made for that arena and those lanes.")
    scratch, run = max(stage.program.scratch for stage in stages), machine.runner()
    own = 0 if arena is None else address(arena), 8 * pitch, seed

    def work(first: int, last: int, held: Any = stages) -> int:
        """It holds the stages, so that their arrays outlive a caller that Ctrl-C has unwound."""
        if backup is not None and arena is not None:
            backup[:, first:last] = arena[:, first:last]
        frame, frame_address, registers = _scratch(scratch)
        frame[-len(own) :] = own
        return run(frame_address, registers, address(schedule), span.start, span.stop, first, last)

    if threads > 1:
        size = len(span) * len(lanes) * sum(len(stage.program.code) for stage in stages) // len(stages)
        threads = min(threads, size // _LEAST_SHARE, len(lanes[::BLOCK]))
    if threads <= 1:
        return work(lanes.start, lanes.stop)
    ends = [*(lanes[::BLOCK][len(lanes[::BLOCK]) * j // threads] for j in range(threads)), lanes.stop]
    others = [_pool().submit(work, first, last) for first, last in zip(ends[1:], ends[2:])]
    return min([work(*ends[:2]), *(one.result() for one in others)])


def _scratch(size: int) -> tuple[Any, int, int]:
    """This thread's frame, and the addresses of that and of its registers."""
    if getattr(_SCRATCH, "size", -1) < size:
        _SCRATCH.registers, frame = aligned(1, 2 * size // 8), (ctypes.c_int64 * len(FRAME))()
        _SCRATCH.size, _SCRATCH.own = 2 * size, (frame, ctypes.addressof(frame), address(_SCRATCH.registers))
    return _SCRATCH.own


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count())


if hasattr(os, "register_at_fork"):  # A forked child has none of its parent's threads.
    os.register_at_fork(after_in_child=_pool.cache_clear)
