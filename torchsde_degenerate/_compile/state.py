"""What the lanes carry from stage to stage, by name."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .kernels import Spec, as_tensor
from .machine import BLOCK
from .program import aligned, padded
from .trees import flatten, mapped, rebuild


class Slot(NamedTuple):
    """The `rows` of the arena at which the tensors of an entry begin."""

    structure: Any
    specs: tuple[Spec, ...]
    rows: tuple[int, ...]

    @property
    def span(self) -> range:
        return range(self.rows[0], self.rows[-1] + self.specs[-1].size) if self.rows else range(0)


class State:
    """Each entry is a tensor with a leading axis as in a kernel, or a tree of them.

    Compiled stages keep it in the `arena`, which has a row of lanes for each number. It is copied to or
    from torch only when the other side asks for it, so a tensor that was read never changes afterwards.
    """

    def __init__(self, lanes: int, device: torch.device, **entries: Any) -> None:
        self.lanes, self.device, self._values = lanes, device, entries
        # Rows that were a multiple of the page apart would compete for the same cache lines.
        self.arena, self._used = aligned(0, padded(lanes) + BLOCK * (lanes % (4 * BLOCK) == 0)), 0
        self.slots: dict[str, Slot] = {}
        self._in_arena: set[str] = set()

    def __contains__(self, name: str) -> bool:
        return name in self._values or name in self._in_arena

    def __iter__(self) -> Iterator[str]:
        return iter(self._values.keys() | self._in_arena)

    def __getitem__(self, name: str) -> Any:
        if name not in self._values and name in self._in_arena:
            structure, specs, rows = self.slots[name]
            blocks = (
                self.arena[row : row + spec.size, : self.lanes].T.copy() for row, spec in zip(rows, specs)
            )
            self._values[name] = rebuild(
                structure, (as_tensor(*pair, self.device) for pair in zip(blocks, specs))
            )
        return self._values[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._values[name] = value
        self._in_arena.discard(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self._in_arena else self._values.get(name, default)

    def update(self, entries: dict[str, Any]) -> None:
        self._values.update(entries)
        self._in_arena.difference_update(entries)

    def take(self, names: Iterable[str], rows: Tensor) -> None:
        """Each lane gets those entries of the lane in `rows`, which must be of its own group."""
        spans: list[int] = []
        for name in names:
            if name in self._in_arena:
                self._values.pop(name, None)
                spans += self.slots[name].span
            else:
                self._values[name] = mapped(
                    lambda one: one[rows] if len(one) == self.lanes else one, self._values[name]
                )
        sources = rows.numpy(force=True)
        for row in spans:  # One at a time, each stays in the cache.
            self.arena[row, : self.lanes] = self.arena[row].take(sources)

    def form(self, name: str) -> tuple[Any, tuple[Spec, ...]]:
        """An entry's structure, and the specs of its tensors."""
        if name in self._in_arena:
            return self.slots[name][:2]
        return flatten(self._values[name], leaves := list[Tensor]()), tuple(map(Spec.of, leaves))

    def reserve(self, name: str, structure: Any, specs: tuple[Spec, ...]) -> Slot:
        """The slot for an entry of that form. It is a new one if the entry had another."""
        if (slot := self.slots.get(name)) is None or slot[:2] != (structure, specs):
            if name in self._in_arena:
                self[name] = self[name]
            *rows, end = np.cumsum([self._used, *(one.size for one in specs)]).tolist()
            if end > len(self.arena):
                before, self.arena = self.arena, aligned(2 * end, self.arena.shape[1])
                self.arena[: self._used] = before[: self._used]
            slot, self._used = Slot(structure, specs, tuple(rows)), end
            self.slots[name] = slot
        return slot

    @property
    def used(self) -> np.ndarray:
        return self.arena[: self._used]

    def upload(self, name: str) -> Slot:
        if name not in self._in_arena:
            structure = flatten(self._values[name], leaves := list[Tensor]())
            slot = self.reserve(name, structure, tuple(map(Spec.of, leaves)))
            for row, spec, leaf in zip(slot.rows, slot.specs, leaves):
                values = leaf.numpy(force=True).reshape(len(leaf), spec.size).T
                is_grouped = 1 < len(leaf) < self.lanes
                values = values.repeat(self.lanes // len(leaf), 1) if is_grouped else values
                self.arena[row : row + spec.size, : self.lanes] = values
            self._in_arena.add(name)
        return self.slots[name]

    def stale(self, names: set[str]) -> set[str]:
        """Those that only torch holds."""
        return (names - self._in_arena) & self._values.keys()

    def overwritten(self, names: set[str]) -> None:
        """Compiled stages have set those entries."""
        self._in_arena |= names
        for name in names:
            self._values.pop(name, None)
