"""One piece of the user's code in its context: compiled if it can be traced, and otherwise run by torch."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._base.guarding import is_guarded, wants_cause
from .._base.linalg import by_row, for_rows
from .._compile.code import Code, Function, inlined
from .._compile.facts import may_jump
from .._compile.graph import Listing, Untraceable
from .._compile.kernels import Spec
from .._compile.session import may_compile, present
from .._compile.smoothing import averaged, unrounded
from .._compile.tracer import places, storage
from .._compile.trees import Grouped, Leaf, flatten, rebuild
from .context import Context, at_time
from .effects import Effects

_FEW_OPERATIONS = 12  # Torch runs so many in the time that it takes to call the machine.


class Call:
    """`function(x, *rows, time)`, which runs that `part` of the user's code for one subject at one θ.

    Within a session, all calls with the same `key` are the same function. `safe` is a row on which it works.
    """

    def __init__(self, context: Context, part: str, function: Function, key: Hashable, safe: Tensor) -> None:
        self.context, self.part, self.function, self.key, self.safe = context, part, function, key, safe
        self.is_rounded = True  # Whether kernels round as torch does.
        self.ends: tuple[int, int] | None = None  # Of a step, among its times, if switches are averaged.

    def __call__(
        self,
        x: Tensor,
        *rows: Leaf,
        groups: Tensor | None = None,
        z: Tensor | None = None,
        times: Grouped | None = None,
    ) -> Sequence[Tensor]:
        """`groups` are as in `Context`, and `z` has the random effects. Where it raises, the first is NaN."""
        context = self.context
        if groups is None and len(x) % context.size:
            groups = context.blocks(None, x)
        tables: Any = [one.select(groups) if isinstance(one, Grouped) else one for one in (*rows, times)]
        if (code := self._code(x, tables)) is not None:
            is_own_time = tables[-1] is not None and len(tables[-1].values) > 1
            if code.operations > _FEW_OPERATIONS or is_own_time or context.varies(self.part):
                leaves = [x, *[one for one in tables if one is not None]]
                results = code([*leaves, *bound(code, context).tables(groups, z)], len(x), x.device)
                if not (code.can_fail and wants_cause() and results[0].isnan().any()):
                    return results
        *others, when = (one.of(None) if isinstance(one, Grouped) else one for one in tables)
        function = self.function
        if when is not None and len(when) == 1:
            function, when = partial(at_time, function, when[0]), None
        arguments = [x, *[for_rows(one, x) for one in others]]
        return context.guarded_call(self.part, function, arguments, self.safe, groups, z, when)

    @property
    def code(self) -> Code | None:
        """Once a call has traced it."""
        with suppress(Untraceable):
            return self._traced()
        return None

    def is_affine(self, tensors: Iterable[Tensor] = ()) -> bool:
        """In x and those of the user's `tensors` together. That is unknown until a call has traced it."""
        code = self.code
        return code is not None and not code.can_fail and max(code.degrees([0, *code.inputs(tensors)])) <= 1

    @property
    def has_threshold(self) -> bool:
        """Whether it may jump in x, other than at single values."""
        try:
            return any(may_jump(self.traceable().listing, [0], ("eq", "ne")))
        except Untraceable:
            return True

    def traceable(self) -> Inlined:
        inlined = bound(code := self._traced(), self.context)
        if self.ends is not None and (unknowns := code.inputs(self.context.by_point.tensors)):
            inlined.listing = averaged(inlined.listing, tuple(unknowns), len(code.specs) - 1, self.ends)
        return inlined if self.is_rounded else replace(inlined, listing=unrounded(inlined.listing))

    def _traced(self) -> Code:
        session = present()
        code = session and session.known.get((Call, self.part, self.key, torch.float64), [None])[0]
        if code is None or code.listing is None:
            raise Untraceable
        return code

    def select(self, groups: Tensor) -> Call:
        call = copy.copy(self)
        call.context = self.context.select(groups) if self.context.size > 1 else self.context
        return call

    def _code(self, x: Tensor, tables: Sequence[Any]) -> Code | None:
        if (session := present()) is None or not may_compile() or not is_guarded() or not len(x):
            return None
        *rows, times = (one.values if isinstance(one, Grouped) else one for one in tables)
        for dtype in torch.float64, x.dtype:  # Kernels take the first, whichever call comes before them.
            if (key := (Call, self.part, self.key, dtype)) not in session.known:
                inputs, shared = [x.to(dtype), *rows], [] if times is None else [times[0]]
                # The function keeps the user's objects, and so their ids in the key, from being reused.
                session.known[key] = Code(self.function, inputs, shared, self.safe), self.function
        code = session.known[key][0]
        is_same = code.specs == tuple(Spec.of(one) for one in (x, *rows, times) if one is not None)
        return code if is_same and code.listing is not None else None


def bound(code: Code, context: Context) -> Inlined:
    """With the tables that stand for its captured tensors."""
    captured, varied = list[Grouped](), list[_Placement]()
    tabled = [(storage(tensor), tensor, table) for tensor, table in context.tables()]
    for place, flat in enumerate(code.captured):
        table, own = Grouped(flat[None]), storage(flat)
        for _, tensor, (values, index) in (one for one in tabled if one[0] == own):
            placement = _Placement.of(place, flat, 0, tensor)
            if placement.span is None:  # It shares its storage, as a view does.
                values, index = Grouped(values, index).of(None), None
            table = Grouped(placement.into(table.of(None) if placement.span is None else flat, values), index)
        captured.append(table)
        for number, effect in enumerate(context.effects):
            varied += [_Placement.of(place, flat, number, effect.tensor)] * (storage(effect.tensor) == own)
    assert code.listing is not None
    effects = context.effect_tables() if varied else None
    return Inlined(code.listing, code.results, tuple(captured), effects, tuple(varied))


class _Placement(NamedTuple):
    """The `entries` of a tensor lie at those `places` in a captured one. `effect` is the tensor's number."""

    captured: int
    effect: int
    entries: tuple[int, ...]
    places: tuple[int, ...]
    span: tuple[int, int] | None  # In place of those: the run of its entries that is the whole captured one.

    @classmethod
    def of(cls, captured: int, flat: Tensor, effect: int, tensor: Tensor) -> _Placement:
        first = int(tensor.storage_offset() - flat.storage_offset())
        if first <= 0 and tensor.is_contiguous() and first + tensor.numel() >= len(flat):
            return cls(captured, effect, (), (), (-first, len(flat) - first))
        own = places(tensor.shape, tensor.stride(), first)
        entries = np.flatnonzero((own >= 0) & (own < len(flat)))
        return cls(captured, effect, tuple(entries.tolist()), tuple(own[entries].tolist()), None)

    def into(self, table: Tensor, values: Tensor) -> Tensor:
        values = values.reshape(len(values), -1).to(table)
        if self.span is not None:
            return values[:, slice(*self.span)]
        table = by_row(table, values if len(values) > len(table) else table).clone()
        table[:, list(self.places)] = values[:, list(self.entries)]
        return table


@dataclass
class Inlined:
    """A `Call` in a traced kernel. The user's tensors are tables, so a new θ needs no new code."""

    listing: Listing
    results: tuple[Spec, ...]
    captured: tuple[Grouped, ...]
    effects: Effects | None
    varied: tuple[_Placement, ...]

    def __call__(
        self,
        x: Tensor,
        *rows: Leaf,
        groups: None = None,
        z: Tensor | None = None,
        times: Grouped | None = None,
    ) -> Sequence[Tensor]:
        leaves = [one for one in (x, *rows, times, *self.tables(None, z)) if one is not None]
        return inlined(
            self.listing, self.results, [one.values if isinstance(one, Grouped) else one for one in leaves]
        )

    def tables(self, groups: Tensor | None, z: Tensor | None) -> list[Leaf]:
        tables: list[Any] = [one.select(groups) for one in self.captured]
        if self.effects is not None and z is not None:
            values = self.effects.values(z, groups)
            for one in self.varied:
                own = tables[one.captured]
                tables[one.captured] = one.into(
                    own.of(None) if isinstance(own, Grouped) else own, values[one.effect]
                )
        return tables


def reasons() -> dict[str, str]:
    """By part, why the calls of this session that have no listing have none."""
    known = getattr(present(), "known", {})
    return {key[1]: own[0].reason for key, own in known.items() if key[0] is Call and own[0].reason}


def side_by_side(tables: Any, rows: slice, count: int, groups: int) -> Any:
    """Those `count` rows of a kernel's tables as one, in which each row's groups follow the last row's."""

    def joined(leaf: Leaf) -> Leaf:
        values, index = leaf if isinstance(leaf, Grouped) else (leaf, None)
        values = values[rows] if len(values) > 1 else values
        if values.shape[:2] == (1, 1) or count == 1:
            return Grouped(values[0], index) if isinstance(leaf, Grouped) else values[0]
        if not isinstance(leaf, Grouped):
            return values.expand(count, *values.shape[1:]).flatten(0, 1)
        index = torch.arange(groups, device=values.device) if index is None else index
        firsts = torch.arange(count, device=values.device) % len(values) * values.shape[1]
        return Grouped(values.flatten(0, 1), (firsts[:, None] + index % values.shape[1]).flatten())

    def repeated(call: Call) -> Call:
        return call.select(torch.arange(call.context.size, device=call.safe.device).repeat(count))

    return _each(joined, repeated if count > 1 else lambda call: call, tables)


def for_groups(row: Any, groups: Tensor | None) -> Any:
    """One row of a kernel's tables, for blocks of states that are in those `groups`."""
    if groups is None:
        return row
    return _each(
        lambda one: one.select(groups) if isinstance(one, Grouped) else one,
        lambda one: one.select(groups),
        row,
    )


def in_double(tables: Any) -> Any:
    """A kernel's tables, whose calls keep the digits that the user's float32 would lose."""

    def precise(call: Call) -> Call:
        call = copy.copy(call)
        call.is_rounded = False
        return call

    return _each(lambda one: one, precise, tables)


def _each(of_leaf: Callable[[Leaf], Leaf], of_call: Callable[[Call], Call], tree: Any) -> Any:
    leaves: list[Leaf] = []
    structure = flatten(tree, leaves, lambda one: of_call(one) if isinstance(one, Call) else one)
    return rebuild(structure, map(of_leaf, leaves))
