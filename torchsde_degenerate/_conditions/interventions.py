"""Interventions as users give them: their times, what they do, and each event's own values."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.inputs import as_data
from .._base.naming import keywords
from .._base.substitution import tensors_in
from .._sde.chain import Change
from .labels import Entries, Labels, by_subject, columns, entries, index_of, is_listed, names_of
from .rows import check_rows
from .subjects import Times, by_index, read_per_datum

EVENTS = "interventions"
FIXED_TIMES = (
    "A time of interventions is a parameter, or is computed from one, but these times are fixed and cannot "
    "follow it. For an unknown lag, switch the input on in the drift, as in (t > self.lag) * rate. For the "
    "time as it is now, pass a copy, as by float(lag)."
)


class Interventions(NamedTuple):
    """The user's own objects, unread."""

    times: Any = None
    change: Change | None = None
    values: Any = None

    @classmethod
    def of(cls, given: Any) -> Interventions:
        """As `fit` takes them."""
        if given is None:
            return cls()
        if not _has_change(given):
            raise TypeError(
                "interventions must be a pair (times, change), where change(t, x) gives the new states, or "
                f"(times, change, {{name: values}}); got {given!r:.80}."
            )
        return cls(*given).checked()

    @classmethod
    def instead_of(cls, change: Change | None, given: Any) -> Interventions:
        """As a bridge that has that `change` takes them: whole, or as times, or as `(times, values)`."""
        if _has_change(given):
            return cls.of(given)
        if given is not None and change is None:
            raise ValueError("This bridge was fitted with no interventions, so it takes no times for them.")
        if isinstance(given, tuple | list) and len(given) == 2 and isinstance(given[1], Mapping):
            return cls(given[0], change, given[1]).checked()
        return cls(None, change) if given is None else cls(given, change).checked()

    def checked(self) -> Interventions:
        assert self.change is not None
        values = columns(self.values, "The third part of interventions")
        if any(one.requires_grad for one in tensors_in(self.times)):
            raise ValueError(FIXED_TIMES)
        if any(one.requires_grad for one in tensors_in(values)):
            raise ValueError(
                "A value of interventions is a parameter, or is computed from one, but these values are "
                "fixed and cannot follow it. Read the parameter inside change, or detach it."
            )
        taken = keywords(self.change, values, 2)
        if idle := [name for name in values if name not in taken]:
            raise ValueError(
                f"interventions has the values {idle}, but change has no such argument, as in "
                f"lambda t, x, {idle[0]}: ..."
            )
        try:
            inspect.signature(self.change).bind(0, 0, **values)
        except TypeError as error:
            raise TypeError(
                f"The change in interventions must take (t, x), and then only the names of the events' "
                f"values, which are {list(values)}: {error}."
            ) from error
        return self


def read_values(
    values: Any, times: Times, given: Any, own: Entries | None = None, labels: Labels = ()
) -> dict[str, Tensor]:
    """Tables `(B or 1, I, ...)` for the `times`, which were `given` so, or as `own` by subject."""
    tables, is_event = {}, ~times.values.isnan()
    for key, value in columns(values, EVENTS).items() if is_event.any() else ():
        name = f"{EVENTS}[{key!r}]"
        if own is not None and not is_listed(value) and not is_listed(given):  # Two columns of one table.
            value = by_index(value, name) if index_of(value) else value
        index = index_of(value) if own is None and len(labels) > 1 else None
        if index and not index.is_count and set(index.labels) == set(names_of(labels)):
            raise ValueError(
                f"{name} is labelled with the subjects, but all share the times of the events, so it needs "
                "one row for each of those. Give the times by subject too, or put this in per_subject."
            )
        table = read_per_datum(value, times, name)
        pairs = [(given, value)] if own is None else _by_subject(own, value, labels, name)
        for row, (when, what) in enumerate(pairs):
            indexes = {EVENTS: index_of(when), name: index_of(what)}
            check_rows(indexes, times.values[row], labels, times.whose(row))
        # `change` also runs where no event is due, so the padding is a value that it is known to take.
        tables[key] = torch.where(
            is_event.view(*is_event.shape, *[1] * (table.ndim - 2)), table, table[is_event][0]
        )
    return tables


def all_numbers(value: Any, name: str) -> Tensor:
    """The finite ones in times or values of any form."""
    parts = entries(value, name).parts if is_listed(value) else [value]
    numbers = torch.cat([as_data(one, name).flatten().double().cpu() for one in parts])
    return numbers[numbers.isfinite()]


def check_as_saved(given: Interventions, times: Tensor, values: Mapping[str, Tensor]) -> None:
    """A loaded model keeps its own events, so others must not pass for them."""
    own = columns(given.values, EVENTS)
    pairs = [(given.times, times), *((own[name], values[name]) for name in own if name in values)]
    for value, saved in pairs:
        new, old = all_numbers(value, EVENTS).unique(), saved[saved.isfinite()].double().cpu().unique()
        if new.shape != old.shape or not new.allclose(old, 1e-4, 1e-6):
            raise ValueError(
                "These interventions have other times or values than the model was saved with. Pass change "
                "alone to load, and give other doses to simulate or sample."
            )


def _by_subject(times: Entries, value: Any, labels: Labels, name: str) -> list[tuple[Any, Any]]:
    return list(zip(by_subject(times, labels, EVENTS), by_subject(value, labels, name)))


def _has_change(given: Any) -> bool:
    return isinstance(given, tuple | list) and len(given) in (2, 3) and callable(given[1])
