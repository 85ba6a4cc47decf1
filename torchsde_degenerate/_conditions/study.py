"""From a study's times, data and covariates to the grid's times and a `Context`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from .._base.inputs import as_data
from .._base.naming import keywords
from .._sde.context import Context
from .data import NO_ERROR_BAR, as_values
from .interventions import Interventions, read_values
from .labels import (
    Entries,
    Labels,
    columns,
    depth,
    entries,
    is_grouped,
    is_listed,
    name_subjects,
    observed_entries,
)
from .measurement import NOISE
from .rows import check_pairing
from .subjects import (
    Times,
    are_own_times,
    event_entries,
    is_blurred,
    read_per_datum,
    read_per_subject,
    read_times,
    tied,
)


def code_owners(
    sde: Any, observe: Any, likelihood: Any, noise_std: Any, x0: Any, change: Any
) -> dict[str, Any]:
    """The user's objects, by the prefix that their tensors' names have."""
    listed = (
        {f"likelihood.{j}": one for j, one in enumerate(likelihood)}
        if isinstance(likelihood, list | tuple)
        else {}
    )
    return {
        "": sde,
        "observe": observe,
        "likelihood": likelihood,
        **listed,
        NOISE: noise_std,
        "x0": x0,
        "interventions": change,
    }


@dataclass(frozen=True)
class Study:
    """Copies of the user's tables, as tensors that all have the subjects in one order.

    Attributes:
        labels: Of the subjects, or `None` for one series or a plain batch. With several, `y` is `(B, M, k)`.
        per_subject, per_datum, per_event: `None` if not given. Error bars by subject are in `per_datum`.
    """

    at: Times
    y: Tensor
    interventions: Times | None
    labels: Labels | None
    per_subject: Mapping[str, Tensor] | None
    per_datum: Mapping[str, Tensor] | None
    per_event: Mapping[str, Tensor] | None

    @classmethod
    def read(
        cls,
        ts: Tensor,
        at: Any,
        y: Any,
        per_subject: Any,
        per_datum: Any,
        acts: Interventions,
        noise_std: Any = None,
        known: Labels | None = None,
    ) -> Study:
        """Times may be a `Times` that was read before, for the `known` subjects. A design has no `y`."""
        interventions = acts.times
        covariates, by_datum = columns(per_subject, "per_subject"), columns(per_datum, "per_datum")
        listed = {f"per_subject[{key!r}]": values for key, values in covariates.items()}
        listed = {name: entries(values, name) for name, values in listed.items()}
        count = len(known) if known is not None else _count(y, listed, interventions)
        is_own = at.labels is not None if isinstance(at, Times) else are_own_times(at, count)
        if count is None and isinstance(at, list | tuple) and _has_one_each(at) and _has_one_each(y):
            raise ValueError(
                f"at and y have {len(at)} entries of one value each, which may be one series or that many "
                "subjects. Pass a flat list of times for a series, or a dict by subject."
            )
        if is_own and is_listed(noise_std):
            by_datum[NOISE], noise_std = noise_std, None
        titles = {key: NOISE if key == NOISE else f"per_datum[{key!r}]" for key in by_datum}

        # The arguments with a row for each datum, and those of them that differ by subject.
        given = {"at": at} | ({} if y is None else {"y": y})
        given |= {titles[key]: values for key, values in by_datum.items()}
        is_many = is_grouped(y) or (count or 0) > 1
        split = {
            name: observed_entries(value, name)
            for name, value in given.items()
            if (is_own or (name == "y" and is_many)) and not isinstance(value, Times)
        }
        # In the order in which they name the subjects.
        named: dict[str, Entries] = {
            name: split[name] for name in ("at", "y") if name in split and is_listed(given[name])
        }
        named |= listed | {name: split[name] for name in titles.values() if name in split}
        events = None
        if not isinstance(interventions, Times | None):
            events = event_entries(interventions, name_subjects(named, known))
        labels = name_subjects(named | ({} if events is None else {"interventions": events}), known)

        def times(value: Any, name: str, own: Entries | None) -> Times:
            if isinstance(value, Times):
                return value._replace(labels=value.labels and labels)
            return read_times(ts, value, name) if own is None else read_times(ts, own, name, labels or ())

        at = times(at, "at", split.get("at"))
        if at.values.isnan().all():
            raise ValueError("at must list times, (M,), or hold one such array for each subject; got none.")
        is_plain = (
            not is_grouped(y) and not is_own and all(one is None for one in (per_subject, known, events))
        )
        if y is None:
            values = at.values.new_empty(
                *([] if is_plain else [len(labels or range(1))]), at.values.shape[1], 0
            )
        else:
            values = as_values(y) if is_plain or "y" not in split else read_data(at, split["y"], labels or ())
        tables = {
            key: (_error_bars if key == NOISE else read_per_datum)(split.get(name, given[name]), at, name)
            for key, name in titles.items()
        }
        rows = {
            key: read_per_subject(listed[name], labels or range(1), name)
            for key, name in zip(covariates, listed)
        }
        check_pairing({NOISE: noise_std} | given, split, at.values, labels or ())
        when = None if interventions is None else times(interventions, "interventions", events)
        return cls(
            at,
            values,
            when,
            None if is_plain else labels,
            None if per_subject is None else rows,
            tables if tables or per_datum is not None else None,
            None
            if when is None or isinstance(interventions, Times)
            else read_values(acts.values, when, interventions, events, labels or ()),
        )

    def context(self, base: Context, owners: Mapping[str, Any], like: Tensor) -> Context:
        """`base`, with the covariates that are given."""
        labels = self.labels or range(1)
        subjects = torch.arange(len(labels), device=like.device) if len(labels) > 1 else None
        context = replace(base, subjects=subjects, labels=labels)
        if self.per_subject is not None:
            names, table = list(self.per_subject), tied(self.per_subject, owners, labels)
            dependences = base.dependences if names == list(base.names) else {}
            context = replace(context, names=names, by_subject=table, dependences=dependences)
        if self.per_datum is not None:
            offered = [name for name in self.per_datum if name != NOISE]
            takers = [one for name, one in owners.items() if name.startswith(("observe", "likelihood"))]
            taken = {name for one in takers if callable(one) for name in keywords(one, offered)}
            if idle := [name for name in offered if name not in taken]:
                raise ValueError(
                    f"per_datum has {idle}, but neither observe nor likelihood has such an argument, "
                    f"as in lambda g, {idle[0]}: ..."
                )
            tables = {
                name: table.to(like.device) if name == NOISE else _cast(table, like)
                for name, table in self.per_datum.items()
            }
            context = replace(context, by_datum=tables)
        return context if self.per_event is None else with_events(context, self.per_event, like)


def with_events(context: Context, tables: Mapping[str, Tensor], like: Tensor) -> Context:
    return replace(context, by_event={name: _cast(one, like) for name, one in tables.items()})


def _cast(table: Tensor, like: Tensor) -> Tensor:
    return table.to(like if table.is_floating_point() and not is_blurred(table, like) else like.device)


def read_data(at: Times, y: Any, labels: Labels) -> Tensor:
    """The subjects' y as `(B, M, k)`."""
    table = at.for_each(labels).table(y, "y")
    return table[..., None] if table.ndim == 2 else table


def _count(y: Any, per_subject: Mapping[str, Entries], interventions: Any) -> int | None:
    """The number of subjects, if any argument but `at` tells it."""
    if is_grouped(y) or depth(y) > 2:
        return len(observed_entries(y, "y").parts)
    counted = list(per_subject.values())
    if not isinstance(interventions, Times) and are_own_times(interventions, None):
        counted.append(entries(interventions, "interventions"))
    return next((len(one.parts) for one in counted if one.parts), None)


def _has_one_each(value: Any) -> bool:
    is_table = not isinstance(value, Times) and depth(value) == 2 and not is_grouped(value)
    return (
        is_table
        and len(value) > 1
        and all(depth(part) == 1 and len(part) == 1 for part in entries(value, "at").parts)
    )


def _error_bars(value: Any, at: Times, name: str) -> Tensor:
    table = as_data(value, name)[None] if at.labels is None else at.table(value, name)
    if table.ndim not in (2, 3) or table.shape[1] != at.values.shape[1] or (table < 0).any():
        raise ValueError(
            f"{name} must have a row for each time in at, and none negative; got {table.shape[1:]}."
        )
    return table.double().nan_to_num(NO_ERROR_BAR)
