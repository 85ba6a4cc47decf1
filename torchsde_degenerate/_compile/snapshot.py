"""The Python objects that running code can reach, so that a change to them is noticed and undone."""

from __future__ import annotations

import copy
from collections.abc import Collection, Iterable
from contextlib import suppress
from types import CellType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

_DEPTH = 6  # Of containers, attributes and closures.
_LONGEST = 1000  # A longer container holds data, and is not looked into.


class Snapshot:
    """Of what those `frames` name."""

    def __init__(self, frames: Collection[FrameType]) -> None:
        found: dict[int, Any] = {id(frame.f_globals): frame.f_globals for frame in frames}
        level = [one for frame in frames for one in frame.f_locals.values()]
        level += [frame.f_globals.get(name) for frame in frames for name in frame.f_code.co_names]
        for _ in range(_DEPTH):
            fresh = {id(one): one for one in level if id(one) not in found}
            found |= fresh
            level = [part for one in fresh.values() for part in _parts(one)]
        mutable = [
            one for one in found.values() if isinstance(one, dict | list | set | np.ndarray | CellType)
        ]
        self._kept = [(one, _contents(one)) for one in mutable]

    def undo(self) -> bool:
        """Returns whether anything had changed."""
        changed = [(one, old) for one, old in self._kept if not _is_same(_contents(one), old)]
        for one, old in changed:
            if isinstance(one, CellType):
                one.cell_contents = old[0] if old else None
            elif isinstance(one, dict):  # Never emptied, since it may be a module's globals.
                for key in one.keys() - old.keys():
                    del one[key]
                one.update(old)
            elif isinstance(one, set):
                one ^= one ^ old
            elif isinstance(one, list):
                one[:] = old
            else:
                np.copyto(one, old)
        return bool(changed)


def _contents(value: Any) -> Any:
    if not isinstance(value, CellType):
        return copy.copy(value)
    with suppress(ValueError):  # It is empty.
        return [value.cell_contents]
    return []


def _is_same(new: Any, old: Any) -> bool:
    if isinstance(new, np.ndarray):
        return new.tobytes() == old.tobytes()
    return [*map(id, _members(new))] == [*map(id, _members(old))] if not isinstance(new, set) else new == old


def _members(value: Any) -> Iterable[Any]:
    return value.values() if isinstance(value, dict) else value


def _parts(value: Any) -> Iterable[Any]:
    if isinstance(value, dict | list | tuple):
        return _members(value) if len(value) <= _LONGEST else ()
    if isinstance(value, CellType):
        return _contents(value)
    if isinstance(value, MethodType):
        return value.__self__, value.__func__
    if isinstance(value, FunctionType):
        return *(value.__closure__ or ()), *map(value.__globals__.get, value.__code__.co_names)
    return [] if isinstance(value, type | ModuleType) else [getattr(value, "__dict__", None)]
