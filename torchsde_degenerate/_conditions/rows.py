"""Rows and columns go by position. This refuses tables whose labels would pair them otherwise."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from torch import Tensor

from .labels import Entries, Index, Labels, by_subject, depth, index_of
from .measurement import NOISE


def check_pairing(given: Mapping[str, Any], split: Mapping[str, Entries], at: Tensor, labels: Labels) -> None:
    """`given` has the arguments with a row for each time in `at`, and `split` those by subject."""
    time = getattr(type(given.get("at")), "dims", None) and given["at"].dims[-1:]
    for name, value in given.items():
        dims, axis = getattr(type(value), "dims", ()) and value.dims, int(name in split or depth(value) > 2)
        if time and time[0] in dims and list(dims).index(time[0]) != axis:
            raise ValueError(
                f"{name} has the axes {dims}, but they must be ({time[0]!r}, values) for one series, or "
                f"(subjects, {time[0]!r}, values). Transpose it, or add the last axis."
            )
    shared = {name: value for name, value in given.items() if name not in split}
    indexes = {name: index_of(value, int(depth(value) > 2)) for name, value in shared.items()}
    own = {name: by_subject(value, labels, name) for name, value in split.items()}
    names = index_of(own["y"][0] if own else given["y"], 1)
    for row in range(len(labels) if own else 1):
        parts = {name: some[row] for name, some in own.items()}
        whose = f" of subject {labels[row]}" if own else ""
        found = indexes | {name: index_of(part) for name, part in parts.items()}
        _check_rows(found, at[row % len(at)], labels, whose)
        for name in "y", NOISE:
            _check_columns((shared | parts).get(name), names, name + whose)


def _check_columns(value: Any, names: Index | None, name: str) -> None:
    """Against the `names` of y's columns. A `noise_std` with one axis may have an entry for each."""
    own = names and index_of(value, int(depth(value) > 1))
    if names and own and (names.are_names or depth(value) > 1) and own.permutes(names.labels):
        raise ValueError(
            f"The columns of y are {names.labels!s:.60}, but {name} has them as {own.labels!s:.60}. Put "
            "them in one order."
        )


def _check_rows(indexes: Mapping[str, Index | None], times: Tensor, subjects: Labels, whose: str) -> None:
    found = [(name, index) for name, index in indexes.items() if index is not None]
    for place, (name, index) in enumerate(found):
        for other, earlier in found[:place]:
            if _conflict(index, earlier):
                raise ValueError(
                    f"The rows of {name} and {other}{whose} are labelled {index.labels!s:.60} and "
                    f"{earlier.labels!s:.60}, so pairing them by label and by position differ. Sort or "
                    "filter the whole table before taking its columns, or pass .to_numpy() to go by position."
                )
        is_text = index.are_names and not all(label.isdigit() for label in index.labels)
        if is_text and len(index.labels) == len(subjects) > 1 and set(index.labels) == set(subjects):
            raise ValueError(
                f"The rows of {name}{whose} stand for times, but they are labelled with the subjects. "
                "Transpose a table, and give what has one value for each subject in per_subject."
            )
        if index.are_names and index != indexes.get("at") and _shuffles(index.labels, times):
            raise ValueError(
                f"The rows of {name}{whose} are labelled with the times of at, but in another order: "
                f"{index.labels!s:.60}. Sort them by time, or pass .to_numpy() to go by position."
            )


def _conflict(one: Index, other: Index) -> bool:
    """A plain count, or labels of another kind, say nothing unless they are the other's in another order."""
    if one.labels == other.labels or (None not in (one.title, other.title) and one.title != other.title):
        return False
    are_alike = one.title == other.title and not one.is_count and not other.is_count
    return one.permutes(other.labels) or (are_alike and not set(one.labels).isdisjoint(other.labels))


def _shuffles(labels: list[str], times: Tensor) -> bool:
    try:
        own, known = np.array(labels, dtype=float), times[~times.isnan()].numpy()
    except ValueError:
        return False
    return len(own) == len(known) and bool((np.diff(own) < 0).any()) and np.allclose(np.sort(own), known)
