"""Interventions as users give them: their times, what they do, and each event's own values."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.naming import keywords
from .._base.substitution import tensors_in
from .._sde.chain import Change
from .labels import Entries, Labels, by_subject, columns, index_of, is_listed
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


def read_values(values: Any, times: Times, given: Any, own: Entries | None = None) -> dict[str, Tensor]:
    """Tables `(B or 1, I, ...)` for the `times`, which were `given` so, or by subject as `own`."""
    tables, is_event, labels = {}, ~times.values.isnan(), times.labels or ()
    for key, value in columns(values, EVENTS).items() if is_event.any() else ():
        name = f"{EVENTS}[{key!r}]"
        if own is not None and not is_listed(value) and not is_listed(given):  # Two columns of one table.
            value = by_index(value, name) if index_of(value) else value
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


def _by_subject(times: Entries, value: Any, labels: Labels, name: str) -> list[tuple[Any, Any]]:
    return list(zip(by_subject(times, labels, EVENTS), by_subject(value, labels, name)))


def _has_change(given: Any) -> bool:
    return isinstance(given, tuple | list) and len(given) in (2, 3) and callable(given[1])
