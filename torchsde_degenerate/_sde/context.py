"""What differs between groups of particles: their subject, with its covariates and times, and their θ.

The user's code is written for one subject at one θ. `Context.call` runs it for all groups at once through
`torch.vmap`, or group by group where that would be wrong or fails.

Rows belong to groups in blocks. `groups` `(R,)` gives the group of each of R equal runs of rows, and
`None` means every group in turn, as the sampler keeps them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.guarding import guarded
from .._base.linalg import by_row
from .._base.substitution import Substitution, changed
from .._compile.code import Function
from .._compile.trees import Grouped
from .effects import Effect, Effects

Probe = Callable[[], Sequence[Tensor]]

_NUDGE = 0.05  # Of a tensor's size, by which it is changed to see whether a change is followed.
_AGREEMENT = 1e-5


class Table(NamedTuple):
    """Some of the user's `tensors`, each with a table of `values` `(rows, *shape)`."""

    tensors: Sequence[Tensor] = ()
    values: Sequence[Tensor] = ()


class Dependence(NamedTuple):
    """How one part of the user's code depends on the context."""

    on_tables: bool
    on_effects: bool
    is_substituted: bool = True  # Whether `Substitution` reaches every use.


@dataclass(frozen=True)
class Context:
    """Attributes:
    subjects, points: `(G,)`: each group's row of `by_subject`, and of `by_point`. `None` means the first.
    labels: The subjects' names, or a `range` if they have none.
    by_subject: Covariates, under the `names` that the user gave.
    by_point: The values of θ that are being tried.
    by_datum: Covariates `(subjects or 1, M, ...)` of each datum. `places` are those of the `Grid`.
    by_event: The values `(subjects or 1, I, ...)` that each intervention has of its own.
    pinned: Values that hold for all groups, in place of the tensors' own. Its tables have no axis of rows.
    """

    subjects: Tensor | None = None
    points: Tensor | None = None
    labels: Sequence[Any] = range(1)
    names: Sequence[str] = ()
    by_subject: Table = Table()
    by_point: Table = Table()
    by_datum: Mapping[str, Tensor] = field(default_factory=dict)
    by_event: Mapping[str, Tensor] = field(default_factory=dict)
    places: Tensor | None = None
    effects: Sequence[Effect] = ()
    pinned: Table = Table()
    dependences: dict[str, Dependence] = field(default_factory=dict)
    _unmappable: set[tuple[str, bool, bool]] = field(default_factory=set)  # As `maps` takes them.
    _rejecting: set[str] = field(default_factory=set)  # The parts that have raised an error on some rows.

    @property
    def size(self) -> int:
        """The number of groups. One serves any number of rows of y."""
        return next((len(rows) for rows in (self.subjects, self.points) if rows is not None), 1)

    @property
    def subject_names(self) -> tuple[str, ...]:
        return () if isinstance(self.labels, range) else tuple(self.labels)

    @property
    def effect_size(self) -> int:
        return sum(effect.tensor.numel() for effect in self.effects)

    def holding(self) -> AbstractContextManager[None]:
        """Within it, the pinned values are in force."""
        return changed(*self.pinned)

    def select(self, groups: Tensor) -> Context:
        subjects, points = (None if rows is None else rows[groups] for rows in (self.subjects, self.points))
        return replace(self, subjects=subjects, points=points)

    def at_points(self, values: Sequence[Tensor], subjects: Tensor) -> Context:
        """Groups ordered by the rows of `values` of θ, and then by those `subjects`."""
        count = len(values[0])
        points = torch.arange(count, device=subjects.device).repeat_interleave(len(subjects))
        by_point = self.by_point._replace(values=values)
        return replace(self, subjects=subjects.repeat(count), points=points, by_point=by_point)

    def blocks(self, groups: Tensor | None, like: Tensor) -> Tensor:
        """`groups`, spelt out for the rows of `like`. Trial states need not divide evenly among them."""
        if groups is not None:
            return groups
        count = len(like) if len(like) % self.size else self.size
        return torch.arange(count, device=like.device) * self.size // count

    def subject_of(self, groups: Tensor) -> Tensor:
        return torch.zeros_like(groups) if self.subjects is None else self.subjects[groups]

    def datum(
        self, names: Sequence[str], groups: Tensor | None, nodes: Tensor | None, like: Tensor
    ) -> list[Tensor]:
        """Those covariates for each row of `like`, whose blocks are at the `nodes`, or at all in turn."""
        if not names or self.places is None:
            return []
        subjects = by_row(self.subject_of(self.blocks(groups, like)), like)
        nodes = torch.arange(len(like), device=like.device) % self.places.shape[1] if nodes is None else nodes
        places = self.places.to(like.device)[subjects % len(self.places), by_row(nodes, like)]
        return [self.by_datum[name][subjects % len(self.by_datum[name]), places] for name in names]

    def datum_tables(self, names: Sequence[str], nodes: Tensor) -> list[Grouped]:
        """The same as a kernel's tables, with a row for each of the `nodes`."""
        if not names or self.places is None:
            return []
        places, tables = self.places.to(nodes.device)[:, nodes].T, []
        for table in (self.by_datum[name] for name in names):
            subjects = torch.arange(len(table), device=nodes.device)
            tables.append(Grouped(table[subjects, places], self.subjects))
        return tables

    def all_of(self, name: str, tensor: Tensor) -> Tensor:
        """The values that it takes over all data and subjects."""
        tables = (values for one, values in zip(*self.by_subject) if one is tensor)
        return self.by_datum.get(name, next(tables, tensor))

    def dependence(self, part: str) -> Dependence:
        """Until `inspect` has looked, a part is taken to depend on everything."""
        has_tables = bool(self.by_subject.tensors or self.by_point.tensors)
        return self.dependences.get(part) or Dependence(has_tables, bool(self.effects))

    def varies(self, part: str) -> bool:
        return any(self.dependence(part)[:2])

    def inspect(self, probes: Mapping[str, Probe]) -> None:
        """Find how each part depends on the context, by really changing the tensors for its probe."""
        tables = [*zip(*self.by_subject), *zip(*self.by_point)]
        tabled = Table([tensor for tensor, _ in tables], [values[-1] for _, values in tables])
        varied = Table(*[[effect.tensor for effect in self.effects]] * 2)
        for part, probe in probes.items() if tables or self.effects else ():
            (on_tables, first), (on_effects, second) = _tried(probe, tabled), _tried(probe, varied)
            self.dependences[part] = Dependence(on_tables, on_effects, first and second)

    def unread(self, probes: Mapping[str, Probe]) -> list[str]:
        """The names of the covariates that none of the `probes` reads."""
        tables = {name: Table([one], [values[-1]]) for name, one, values in zip(self.names, *self.by_subject)}
        return [
            name
            for name, one in tables.items()
            if not any(_tried(probe, one)[0] for probe in probes.values())
        ]

    def tables(self) -> list[tuple[Tensor, Grouped]]:
        """The user's tensors that have one."""
        return [
            (tensor, Grouped(values[:1] if rows is None else values, rows))
            for table, rows in ((self.by_subject, self.subjects), (self.by_point, self.points))
            for tensor, values in zip(*table)
        ]

    def effect_tables(self) -> Effects:
        tabled = {id(tensor): table for tensor, table in self.tables()}
        return Effects.of(self.effects, lambda one: tabled.get(id(one), Grouped(one[None])))

    def call(
        self,
        part: str,
        function: Function,
        rows: Sequence[Tensor],
        groups: Tensor | None = None,
        z: Tensor | None = None,
        times: Tensor | None = None,
        randomness: str = "error",
    ) -> Sequence[Tensor]:
        """`function(*rows)`, which runs that `part` of the user's code, with each row in its own group.

        Any of the later `rows`, and any result, may have one row that holds for all. `z` holds each row's
        random effects. `times` has an entry for each block, which is passed last.
        """
        varies, has_times = self.varies(part), times is not None
        if not varies and not has_times:
            return function(*rows)
        groups = self.blocks(groups, rows[0])
        groups = groups if times is None else by_row(groups, times)
        extras = [one for one in (z if self.dependence(part).on_effects else None, times) if one is not None]

        table, blocks = self._blocked(part, [*rows, *extras], len(rows), groups, has_times)
        # A distribution that vmap cannot sample may still have a density that it can map.
        work = part if randomness == "error" else f"{part}, with {randomness} draws"
        if self.maps(part, varies, has_times) and self.maps(work, varies, has_times):
            with suppress(Exception):  # An error that is not vmap's own comes again from the loop.
                return _mapped(function, table, blocks, randomness)
        if times is not None and not self._maps_time(part, function, blocks):
            return self._by_time(part, function, rows, groups, z, times)
        results = self._looped(part, function, table, blocks, self._kinds(part, groups, z), has_times)
        self._unmappable.add((work, varies, has_times))
        return results

    def maps(self, part: str, over_groups: bool, over_time: bool = True) -> bool:
        """Whether `call` can still hope to use `vmap` for that."""
        is_substituted = self.dependence(part).is_substituted or not over_groups
        return is_substituted and (part, over_groups, over_time) not in self._unmappable

    def guarded_call(
        self,
        part: str,
        function: Function,
        rows: Sequence[Tensor],
        safe: Tensor,
        groups: Tensor | None = None,
        z: Tensor | None = None,
        times: Tensor | None = None,
        randomness: str = "error",
    ) -> Sequence[Tensor]:
        """As `call`. Where it raises, `safe` stands in for the first of `rows`, and gives NaN first."""
        with suppress(Exception):
            if part in self._rejecting and times is None:
                return _with_verdicts(function, Table(), rows)
            return self.call(part, function, rows, groups, z, times, randomness)
        if self.by_point.tensors and not self.varies(part):  # A search for θ would meet that again and again.
            self._rejecting.add(part)
        first, places = rows[0], torch.arange(len(rows[0]), device=safe.device)
        blocks = self.blocks(groups, first)
        blocks = blocks if times is None else by_row(blocks, times)

        def by_place(marked: Tensor) -> Sequence[Tensor]:
            own = marked[:, -1].long()
            states = [marked[:, :-1].to(first), *(by_row(one, first)[own] for one in rows[1:])]
            effects, when = (None if one is None else by_row(one, first)[own] for one in (z, times))
            return self.call(part, function, states, by_row(blocks, first)[own], effects, when, randomness)

        if self.varies(part):  # A θ at which all rows fail is no fault of theirs, and would be slow to find.
            leaders = places[:: len(first) // len(blocks)] if len(blocks) < len(first) else places[:1]
            by_place(torch.cat([safe.expand(len(leaders), -1).double(), leaders[:, None]], 1))
        marked = torch.cat([first.double(), places[:, None]], 1)
        (values, *others), failed = guarded(by_place, marked, torch.nn.functional.pad(safe, (0, 1)))
        if failed is not None:
            values = values.to(first).expand(len(first), -1).masked_fill(failed[:, None], math.nan)
        return values, *others

    def _blocked(
        self, part: str, inputs: Sequence[Tensor], count: int, groups: Tensor, has_times: bool
    ) -> tuple[Table, list[Tensor]]:
        """By block: the user's tensors, and the arguments. `inputs` are `count` rows, then z and times."""
        dependence, rows, times = self.dependence(part), inputs[:count], inputs[len(inputs) - has_times :]
        if dependence.on_effects:
            groups, times = by_row(groups, rows[0]), [by_row(one, rows[0]) for one in times]
        found = self._tabled(groups) if dependence.on_tables else {}
        if len(inputs) > count + has_times:
            moved = zip(self.effects, self.effect_tables().values(inputs[count], groups))
            found |= {id(effect.tensor): (effect.tensor, values) for effect, values in moved}
        size = len(groups)
        blocks = [
            one.unflatten(0, (size, -1)) if len(one) > 1 else one.expand(size, *one.shape) for one in rows
        ]
        return Table(*zip(*found.values())), [*blocks, *times]

    def _kinds(self, part: str, groups: Tensor, z: Tensor | None) -> Tensor:
        """A number for each block, which is the same where that part sees the same values."""
        dependence, columns = self.dependence(part), []
        if dependence.on_effects and z is not None:
            groups, columns = by_row(groups, z), [*z.T]
        for table, rows in (self.by_subject, self.subjects), (self.by_point, self.points):
            if dependence.on_tables and table.tensors and rows is not None:
                columns.append(rows[groups])
        kinds = torch.zeros_like(groups)
        for column in columns:
            kinds = (kinds * len(kinds) + column.unique(return_inverse=True)[1]).unique(return_inverse=True)[
                1
            ]
        return kinds

    def _looped(
        self,
        part: str,
        function: Function,
        table: Table,
        blocks: Sequence[Tensor],
        kinds: Tensor,
        has_times: bool,
    ) -> list[Tensor]:
        """With the tensors really changed, once for each kind of block."""
        size, count = blocks[0].shape[:2]
        order, results = kinds.argsort(stable=True), []
        for own in order.split(kinds.bincount().tolist()):
            some, values = [one[own] for one in blocks], [one[own[0]] for one in table.values]
            with changed(table.tensors, values):
                found = _mapped(function, Table(), some, "error") if has_times else function(*_joined(some))
                # A result may be a view of a tensor that is about to change.
                results.append([one.expand(len(own) * count, *one.shape[1:]).clone() for one in found])
        back = order.argsort()
        return [torch.cat(column).unflatten(0, (size, count))[back].flatten(0, 1) for column in zip(*results)]

    def _maps_time(self, part: str, function: Function, blocks: Sequence[Tensor]) -> bool:
        """One block is enough to try that."""
        if self.maps(part, over_groups=False):
            with suppress(Exception):
                return bool(_mapped(function, Table(), [one[:1] for one in blocks], "error"))
            function(*[one[0] for one in blocks])  # An error that is not vmap's own reaches the caller.
            self._unmappable.add((part, False, True))
        return False

    def _by_time(
        self,
        part: str,
        function: Function,
        rows: Sequence[Tensor],
        groups: Tensor,
        z: Tensor | None,
        times: Tensor,
    ) -> list[Tensor]:
        """One call for each distinct time."""
        distinct, kinds = times.unique(dim=0, return_inverse=True)
        order, results = kinds.argsort(stable=True), []

        def taken(values: Tensor, own: Tensor) -> Tensor:
            return values.unflatten(0, (len(kinds), -1))[own].flatten(0, 1)

        for time, own in zip(distinct, order.split(kinds.bincount().tolist())):
            some = [one if len(one) < len(rows[0]) else taken(one, own) for one in rows]
            effects = None if z is None else taken(z, own)
            found = self.call(part, partial(at_time, function, time), some, groups[own], effects)
            results.append([one.expand(len(some[0]), *one.shape[1:]) for one in found])
        return [taken(torch.cat(column), order.argsort()) for column in zip(*results)]

    def _tabled(self, groups: Tensor) -> dict[int, tuple[Tensor, Tensor]]:
        """By their identity: the tensors that have a table, with the rows of those groups."""
        return {id(tensor): (tensor, by_row(table.of(groups), groups)) for tensor, table in self.tables()}


def at_time(function: Function, time: Tensor, *rows: Tensor) -> Sequence[Tensor]:
    return function(*rows, time)


def _with_verdicts(function: Function, table: Table, rows: Sequence[Tensor]) -> Sequence[Tensor]:
    """With NaN in the first result for the rows that a distribution's checks reject."""
    verdicts: list[Tensor] = []
    with Substitution(table.tensors, table.values, verdicts):
        first, *others = function(*rows)
    for verdict in verdicts if first.is_floating_point() else ():
        is_valid = verdict.reshape(len(first) if verdict.shape[:1] == first.shape[:1] else 1, -1).all(1)
        first = torch.where(is_valid.view(-1, *[1] * (first.ndim - 1)), first, math.nan)
    return first, *others


def _mapped(function: Function, table: Table, blocks: Sequence[Tensor], randomness: str) -> list[Tensor]:
    def one(values: Sequence[Tensor], *block: Tensor) -> Sequence[Tensor]:
        return _with_verdicts(function, Table(table.tensors, values), block)

    # torch warns where it maps an operation by a loop, but the user did not ask for vmap.
    torch._C._functorch._set_vmap_fallback_warning_enabled(False)  # type: ignore[attr-defined]
    try:
        results = torch.vmap(one, randomness=randomness)(list(table.values), *blocks)
    finally:
        torch._C._functorch._set_vmap_fallback_warning_enabled(True)  # type: ignore[attr-defined]
    return [
        one[0]
        if one.shape[1] == 1 and (len(one) == 1 or one.stride(0) == 0)
        else _rows(one, blocks[0].shape[1])
        for one in results
    ]


def _joined(blocks: Sequence[Tensor]) -> list[Tensor]:
    return [_rows(one, blocks[0].shape[1]) for one in blocks]


def _rows(blocks: Tensor, count: int) -> Tensor:
    return blocks.expand(-1, count, *blocks.shape[2:]).flatten(0, 1)


def nudged(value: Tensor) -> Tensor:
    """Another value, towards zero, where a domain is least likely to end. Each entry moves differently."""
    if not value.is_floating_point():
        return value
    steps = _NUDGE * torch.linspace(0.5, 1, value.numel(), device=value.device).to(value).view(value.shape)
    return torch.where(value == 0, steps, value * (1 - steps)).detach()


def agree(ones: Sequence[Tensor], others: Sequence[Tensor], tolerance: float = _AGREEMENT) -> bool:
    pairs = zip(ones, others)
    return all(
        one.shape == other.shape and one.isclose(other, tolerance, 0, True).all() for one, other in pairs
    )


def _tried(probe: Probe, table: Table) -> tuple[bool, bool]:
    """Whether `probe` reads the tensors, and whether `Substitution` then gives what changing them does."""
    if not table.tensors:
        return False, True
    before: Any = [one.clone() for one in probe()]
    for values in [nudged(one) for one in table.values], [one.detach().clone() for one in table.values]:
        with suppress(Exception):  # The nudge may have left the model's domain.
            with changed(table.tensors, values):
                truth = [one.clone() for one in probe()]
            substitution, is_followed = Substitution(table.tensors, values), False
            with suppress(Exception):
                with substitution:
                    found = [one.clone() for one in probe()]
                is_followed = agree(found, truth)
            return substitution.was_needed or not agree(before, truth, 0), is_followed
    return True, False
