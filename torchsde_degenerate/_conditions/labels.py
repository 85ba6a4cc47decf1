"""The one rule by which the entries of a user's tables are paired.

Names are matched by name, and all else goes by position. Labels that may or may not be names never move an
entry: where they disagree with its position, the table is refused. pandas, xarray and polars are recognised
by their attributes, so none is imported.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from .._base.inputs import as_data

Labels = Sequence[Any]  # The subjects' names, or a `range` if they have none.

_UNTITLED = None, "index", "dim_0"  # xarray gives the last two to a pandas index that has no name.


class Index(NamedTuple):
    """The labels along one axis. Whole numbers with no `title` may be names, or just row numbers."""

    labels: list[str]
    title: Any = None
    are_names: bool = True

    @property
    def is_count(self) -> bool:
        return not self.are_names and self.labels == names_of(range(len(self.labels)))

    def permutes(self, labels: Labels) -> bool:
        """Whether it has those labels, but in another order."""
        names = names_of(labels)
        return self.labels != names and sorted(self.labels) == sorted(names)


class Entries(NamedTuple):
    """An argument, split along its axis of subjects."""

    parts: list[Any]
    keys: Index | None = None


def names_of(labels: Any) -> list[str]:
    """The same for 1, 1.0, "1", NumPy's 1 and the (1,) that grouping by a list gives."""

    def plain(label: Any) -> Any:
        if isinstance(label, tuple):
            return plain(label[0]) if len(label) == 1 else tuple(map(plain, label))
        if isinstance(label, np.generic | Tensor):
            label = (label.astype("M8[us]") if isinstance(label, np.datetime64) else label).item()
        return int(label) if isinstance(label, float) and label.is_integer() else label

    return [str(plain(label)) for label in labels]


def index_of(value: Any, axis: int = 0) -> Index | None:
    """Only pandas and xarray have one."""
    if _has(value, "iloc") and axis < value.ndim:
        index = value.columns if axis else value.index
    elif _has(value, "coords") and axis < value.ndim and value.dims[axis] in value.indexes:
        index = value.indexes[value.dims[axis]]
    else:
        return None
    title = None if index.name in _UNTITLED else index.name
    return Index(names_of(index), title, title is not None or index.inferred_type not in ("integer", "empty"))


def is_grouped(value: Any) -> bool:
    return isinstance(value, Mapping) or type(value).__name__.endswith("GroupBy")


def depth(value: Any) -> int:
    """The number of axes, also of ragged lists, groups and columns of arrays, whose first entry tells."""
    if is_grouped(value):
        return 2
    if isinstance(value, list | tuple | range):
        return 1 + next((found for found in map(depth, value) if found), 0)
    if len(shape := getattr(value, "shape", ())) != 1 or isinstance(value, Tensor):
        return len(shape)
    array = np.asarray(value)
    return depth(list(array)) if array.dtype == object else array.ndim


def is_listed(value: Any) -> bool:
    """Whether it could hold an array for each subject."""
    return depth(value) > 1


def entries(value: Any, name: str) -> Entries:
    """There are none in a single number."""
    if isinstance(value, Entries):
        return value
    if _has(value, "data_vars"):
        raise TypeError(f"{name} is a Dataset. Pass one of its variables.")
    if is_grouped(value):
        pairs = list(value.items() if isinstance(value, Mapping) else iter(value))
        return Entries([part for _, part in pairs], Index(names_of(label for label, _ in pairs)))
    if not depth(value):
        return Entries([])
    if _has(value, "iloc"):
        return Entries([value.iloc[row] for row in range(len(value))], index_of(value))
    is_polars_frame = _has(value, "iter_rows")  # It would iterate over its columns.
    return Entries(list(value.iter_rows() if is_polars_frame else value), index_of(value))


def observed_entries(value: Any, name: str) -> Entries:
    """Without the empty groups that pandas makes for unused categories."""
    found = entries(value, name)
    if not _has(value, "ngroups") or found.keys is None:
        return found
    kept = {label: part for label, part in zip(found.keys.labels, found.parts) if len(part)}
    return Entries(list(kept.values()), Index(list(kept)))


def columns(given: Any, name: str) -> dict[str, Any]:
    """A dict, or the columns of a frame."""
    if hasattr(given, "items"):
        return dict(given.items())
    if hasattr(given, "columns"):
        return {key: given[key] for key in given.columns}
    if given is not None:
        raise TypeError(f"{name} must be a dict from names to values; got {given!r:.80}.")
    return {}


def name_subjects(arguments: Mapping[str, Entries], known: Labels | None = None) -> Labels | None:
    """The first argument says how many there are, and the first with names gives those and their order."""
    found = {name: one for name, one in arguments.items() if one.parts}
    if not isinstance(known, range | None) or not found:
        return known
    first = next(iter(found.values()))
    leading = first.keys.labels if first.keys and known is None else None
    places = range(len(first.parts)) if known is None else known
    keyed = [(name, one.keys) for name, one in found.items() if one.keys and len(one.parts) == len(places)]
    for name, keys in sorted(keyed, key=lambda pair: not pair[1].are_names):
        if keys.permutes(places) and keys.labels != leading:
            raise _ambiguous(name, keys, places)
        if keys.are_names or (not keys.is_count and len(set(keys.labels)) == len(places)):
            return keys.labels
    return places


def by_subject(value: Any, labels: Labels, name: str) -> list[Any]:
    """Its entries, in the order of `labels`."""
    parts, keys = entries(value, name)
    is_named = not isinstance(labels, range)
    if keys is not None and keys.are_names and is_named:
        return _by_name(parts, keys.labels, labels, name)
    if len(parts) != len(labels):
        raise _miscounted(name, len(parts), labels, () if is_named or keys else labels[len(parts) :])
    if keys is not None and (
        keys.permutes(labels) or (is_named and not keys.is_count and keys.labels != list(labels))
    ):
        raise _ambiguous(name, keys, labels)
    return parts


def _by_name(parts: list[Any], own: list[str], labels: Labels, name: str) -> list[Any]:
    if repeated := [label for label, count in Counter(own).items() if count > 1]:
        raise ValueError(
            f"{name} names subject {repeated[0]} more than once. Give one entry for each, as groupby does."
        )
    found = dict(zip(own, parts))
    if missing := [label for label in labels if label not in found]:
        if len(own) < len(labels):
            raise _miscounted(name, len(own), labels, missing)
        raise ValueError(
            f"{name} has no entry for subject {missing[0]}; it names {own!s:.100}. To match subjects by "
            "position, pass a list or .to_numpy()."
        )
    ordered = [found.pop(label) for label in labels]
    # An unused category leaves an entry with nothing in it.
    if extra := [label for label, part in found.items() if not as_data(part, name).isnan().all()]:
        raise ValueError(
            f"{name} has an entry for {extra[0]}, which is not among the subjects, {list(labels)!s:.100}."
        )
    return ordered


def _miscounted(name: str, count: int, labels: Labels, missing: Labels) -> ValueError:
    lacking = f"; subject {missing[0]} has none" if missing else ""
    return ValueError(f"{name} has {count} entries, but there are {len(labels)} subjects{lacking}.")


def _ambiguous(name: str, keys: Index, labels: Labels) -> ValueError:
    if isinstance(labels, range):
        doubt, remedy = "the subjects come in a list, with no names", "Name the subjects in every argument"
    else:
        doubt = f"those may be row numbers, and the subjects are {list(labels)!s:.60}"
        remedy = "To match by name, name the index, as set_index('subject') or rename_axis('subject') does"
    return ValueError(
        f"{name} is labelled {keys.labels!s:.60}, but {doubt}, so it is unclear whose each entry is. "
        f"{remedy}. To match by position, pass a list or .to_numpy()."
    )


def _has(value: Any, attribute: str) -> bool:
    """Asks the class, since a table also offers its columns as attributes."""
    return hasattr(type(value), attribute)
