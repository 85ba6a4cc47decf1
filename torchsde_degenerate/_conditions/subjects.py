"""Times, data and covariates by subject, as people have them: lists, padded arrays or pandas groups."""

from __future__ import annotations

import difflib
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .._base.inputs import as_data
from .._base.naming import named_tensors, plain_name, registered
from .._sde.context import Table
from .._sde.grid import snapped
from .labels import Entries, Labels, by_subject, depth, entries, index_of, is_grouped, is_listed, names_of

_FAR = 1e4  # Numbers this large may count from a far origin,
_BLURRING = 1e-5  # and then this share of their range is too much rounding.


class Times(NamedTuple):
    """`values` `(S, M)`, with NaN after a subject's last. With no `labels`, all subjects share them."""

    values: Tensor
    labels: Labels | None = None
    name: str = "at"

    def table(self, value: Any, name: str) -> Tensor:
        """Each subject's values at its own times as `(B, M, ...)`, padded with NaN. They may come padded."""
        labels, width, found = self.labels or [], self.values.shape[1], entries(value, name)
        counts = (~self.values.isnan()).sum(1).tolist()
        is_named = found.keys is not None and found.keys.are_names and max(counts) == 1
        if not is_named and not is_listed(found.parts):
            raise ValueError(f"There are {len(labels)} subjects, so {name} needs an array for each.")
        parts = [
            torch.atleast_1d(as_data(part, f"{name} of subject {label}")).cpu().double()
            for label, part in zip(labels, by_subject(found, labels, name))
        ]
        is_padded = name != "y" and all(len(own) == width for own in parts)
        first = next((row for row, count in enumerate(counts) if count), 0)
        shape, rows = parts[first].shape[1:], []
        for label, count, own in zip(labels, counts, parts):
            may_end_blank = len(own) == width or not count
            if len(own) != count and not is_padded and not (may_end_blank and own[count:].isnan().all()):
                raise ValueError(
                    f"Subject {label} has {count} times in {self.name}, but {len(own)} rows in {name}."
                )
            if count and own.shape[1:] != shape:
                raise ValueError(
                    f"Each row of {name} has shape {tuple(own.shape[1:])} for subject {label}, but "
                    f"{tuple(shape)} for subject {labels[first]}."
                )
            rows.append(own if 0 < count == len(own) else own[:count].reshape(count, *shape))
        return pad_sequence([*rows, rows[0].new_empty(width, *shape)], True, math.nan)[:-1]

    def for_each(self, labels: Labels) -> Times:
        return Times(self.values.expand(len(labels), -1), labels)

    def whose(self, row: int) -> str:
        return "" if self.labels is None else f" of subject {self.labels[row]}"


def read_times(ts: Tensor, value: Any, name: str, labels: Labels | None = None) -> Times:
    """Times that all share, or those of each of the `labels`. There may be none."""
    parts = [value] if labels is None else by_subject(value, labels, name)
    rows = [torch.atleast_1d(as_data(part, name)).to(ts) for part in parts]
    rows = [row[:, 0] if row.shape[1:] == (1,) else row for row in rows]
    if any(row.ndim != 1 for row in rows):
        raise ValueError(
            f"{name} must list times, (M,), or hold one such array for each subject; got shape "
            f"{tuple(max(rows, key=Tensor.dim).shape)}."
        )
    values = snapped(ts, pad_sequence(rows, True, math.nan))
    times, is_known = Times(values, labels, name), values.isfinite()
    is_gap = ~is_known & (is_known.flip(1).cummax(1).values.flip(1) | values.isinf() | (labels is None))
    if is_gap.any():
        row, i = is_gap.nonzero()[0].tolist()
        raise ValueError(f"{name}{times.whose(row)} contains NaN or infinity, at place {i}. Drop that row.")
    if (values.diff(dim=1) < 0).any():
        row, i = (values.diff(dim=1) < 0).nonzero()[0].tolist()
        raise ValueError(
            f"{name}{times.whose(row)} must be increasing, but it is not sorted: {values[row, i]:.10g} comes "
            f"before {values[row, i + 1]:.10g}. Sort the times, and their data with them."
        )
    if (is_outside := (values < ts[0]) | (values > ts[-1])).any():
        row, i = is_outside.nonzero()[0].tolist()
        raise ValueError(
            f"{name}{times.whose(row)} must lie within the range of ts, [{ts[0]:.10g}, {ts[-1]:.10g}]; got "
            f"{values[row, i]:.10g}. Extend ts, or drop the times outside it."
        )
    return times


def are_own_times(value: Any, subjects: int | None) -> bool:
    """A column `(M, 1)` is one list of times, unless there are that many `subjects`."""
    if isinstance(value, list | tuple):
        is_column = all(depth(part) == 1 and len(part) == 1 for part in value)
    else:
        is_column = not is_grouped(value) and tuple(getattr(value, "shape", ()))[1:] == (1,)
    return is_listed(value) and (not is_column or len(value) == subjects)


def event_entries(times: Any, labels: Labels | None) -> Entries | None:
    """The times of interventions by subject, or `None` if all share them. An index may say whose each is."""
    name = "interventions"
    if labels is None:
        is_nested = isinstance(times, list | tuple) and len(times) > 1 and is_listed(times)
        return entries(times, name) if is_nested or are_own_times(times, None) else None
    index = index_of(times)
    if index is None or not index.labels or are_own_times(times, None):
        is_shared = not is_listed(times) or (len(labels) == 1 and not are_own_times(times, 1))
        return None if is_shared else entries(times, name)
    subjects = names_of(labels)
    if index.title is not None and index.title == getattr(times, "name", None):
        return None  # A coordinate of xarray is its own index.
    if index.are_names or (index.labels == subjects and not index.is_count):
        return by_index(times, name)
    # A plain count could name subjects only if all its labels do.
    may_name = (all if index.is_count else any)(label in subjects for label in index.labels)
    if len(labels) > 1 and (may_name or len(index.labels) == len(labels)):
        raise ValueError(
            f"The times of interventions are labelled {index.labels!s:.60}, which may be subjects or row "
            "numbers: the index does not name them for sure. Pass a dict by subject, with [] for one that "
            "has none, or .to_numpy() if all share the times."
        )
    return None


def by_index(column: Any, name: str) -> Entries:
    """The rows of a column whose index says whose each is."""
    index, values = index_of(column), np.asarray(column)
    assert index is not None
    rows: dict[str, list[int]] = {}
    for row, label in enumerate(index.labels):
        rows.setdefault(label, []).append(row)
    return entries({label: values[own] for label, own in rows.items()}, name)


def read_per_subject(value: Any, labels: Labels, name: str) -> Tensor:
    """A finite value for each subject, `(B, ...)`."""
    if not (found := entries(value, name)).parts:
        raise ValueError(f"{name} must have a row for each of the {len(labels)} subjects.")
    rows = []
    for label, part in zip(labels, by_subject(found, labels, name)):
        rows.append(row := as_data(part, f"{name} of subject {label}").squeeze())
        if row.shape != rows[0].shape:
            raise ValueError(
                f"{name} of subject {label} has shape {tuple(row.shape)}, but that of subject {labels[0]} "
                f"has {tuple(rows[0].shape)}."
            )
    table = torch.stack(rows)
    for row, *_ in (~table.isfinite()).nonzero()[:1].tolist():
        raise ValueError(f"{name} of subject {labels[row]} contains NaN or infinity.")
    return table


def tied(given: Mapping[str, Tensor], owners: Mapping[str, Any], labels: Labels) -> Table:
    """The tensors of the user's code that `per_subject` names, each with a row for each subject."""
    tensors, tables = [], []
    for name, rows in given.items():
        tensor, what = find_tensor(name, owners, "per_subject"), f"per_subject[{name!r}]"
        if tensor.requires_grad:
            raise ValueError(
                f"{what} is a parameter that requires a gradient. Fix it with requires_grad_(False), or to "
                "estimate how it varies between subjects, list it in random_effects."
            )
        if rows[0].squeeze().shape != tensor.squeeze().shape:
            raise ValueError(
                f"{what} of subject {labels[0]} has shape {tuple(rows.shape[1:])}, but {name} has "
                f"{tuple(tensor.shape)}."
            )
        table = rows.reshape(len(rows), *tensor.shape).to(tensor.device, copy=True)
        if not tensor.is_floating_point() and (table.to(tensor) != table).any():
            raise ValueError(f"{name} is a {tensor.dtype} tensor, which cannot hold {what}. Make it a float.")
        if is_blurred(table, tensor):
            raise ValueError(
                f"{name} is a {tensor.dtype} tensor, whose rounding blurs {what}. Make it float64, or count "
                "it from a nearer origin."
            )
        tensors.append(tensor)
        tables.append(table.to(tensor))
    return Table(tensors, tables)


def is_blurred(table: Tensor, like: Tensor) -> bool:
    """Whether the dtype of `like` is too coarse for the differences in a table, as of Julian days."""
    values = table[table.abs() > _FAR].double()
    if len(values) < 2:
        return False
    rounding = (values.to(like.dtype) - values).abs().max()
    return bool(0 < _BLURRING * (values.max() - values.min()) < rounding)


def read_per_datum(value: Any, at: Times, name: str) -> Tensor:
    """A table `(B or 1, M, ...)`. Integers and bools stay so."""
    if at.labels is not None:
        table, parts = at.table(value, name), by_subject(value, at.labels, name)
    elif is_grouped(value) or len(table := torch.atleast_1d(as_data(value, name))) != at.values.shape[1]:
        raise ValueError(
            f"{name} must have a row for each of the {at.values.shape[1]} times in {at.name}; got "
            f"{'groups' if is_grouped(value) else f'shape {tuple(table.shape)}'}. If it differs between "
            f"subjects, give {at.name} for each subject too."
        )
    else:
        table, parts = table[None].cpu().double(), [value]
    if (gaps := ~table.isfinite().reshape(*at.values.shape, -1).all(2) & ~at.values.isnan()).any():
        row, i = gaps.nonzero()[0].tolist()
        raise ValueError(f"{name}{at.whose(row)} contains NaN or infinity, at t = {at.values[row, i]:.10g}.")
    arrays = (np.asarray(part.detach().cpu() if isinstance(part, Tensor) else part) for part in parts)
    kinds = {array.dtype.kind for array in arrays if array.size}
    dtype = torch.bool if kinds == {"b"} else torch.long if kinds <= set("iu") else table.dtype
    return table.nan_to_num(1).to(dtype)


def find_tensor(name: str, owners: Mapping[str, Any], argument: str) -> Tensor:
    for label, tensor in named_tensors(owners):
        if label == plain_name(str(name)):
            return tensor
    known = [label for label, _ in registered(owners)]
    close = difflib.get_close_matches(str(name), known, 1)
    raise ValueError(
        f"{argument} names {name!r}, but the model has no such buffer or parameter; it has {known!s:.200}. "
        + (f"Did you mean {close[0]!r}?" if close else "Make it a tensor, as with register_buffer.")
    )


def column_labels(at: Any, y: Any) -> tuple[str | None, ...]:
    """The name of time and those of y's columns, if they come from a table."""

    def names(value: Any) -> list[Any]:
        if is_grouped(value) or (isinstance(value, list | tuple) and is_listed(value)):
            value = entries(value, "y").parts[0]
        return list(value.columns) if hasattr(value, "columns") else [getattr(value, "name", None)]

    labels = tuple(name if isinstance(name, str) and name else None for name in (names(at)[0], *names(y)))
    return labels if any(labels) else ()


def check_column_order(y: Any, labels: tuple[str | None, ...]) -> None:
    """Columns go by position, so new data must not put one of the fitted `labels` in another's place."""
    own, known = column_labels(None, y)[1:] if labels else (), labels[1:]
    if any(name and name in known and name != other for name, other in zip(own, known)):
        raise ValueError(
            f"The bridge was fitted to the columns {list(known)!s:.60}, but y has {list(own)!s:.60}. Put "
            "them in that order, or pass .to_numpy() to go by position."
        )
