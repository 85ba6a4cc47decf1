"""Nested arguments, as a list of their tensors and a hashable structure that holds all else."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Grouped(NamedTuple):
    """A table whose rows serve several groups: `rows` `(G,)` gives each group's row, or else its own."""

    values: Tensor
    rows: Tensor | None = None

    def of(self, groups: Tensor | None) -> Tensor:
        """The rows for those groups, or for all in turn. A single row stays one."""
        rows = self.select(groups).rows
        return self.values if rows is None or len(self.values) == 1 else self.values[rows]

    def select(self, groups: Tensor | None) -> Grouped:
        if groups is None or len(self.values) == 1:
            return self
        return Grouped(self.values, groups if self.rows is None else self.rows[groups])


Leaf = Tensor | Grouped


def flatten(tree: Any, leaves: list[Any], convert: Callable[[Any], Any] | None = None) -> Any:
    """Appends to `leaves`. Tuples, lists, dicts and dataclasses nest. `convert` may replace anything else."""
    kind = type(tree)
    if kind is Grouped or isinstance(tree, Tensor):
        leaves.append(tree)
        return Grouped if kind is Grouped else Tensor
    if isinstance(tree, (tuple, list)):
        return kind, None, tuple([flatten(one, leaves, convert) for one in tree])
    if kind is dict or hasattr(kind, "__dataclass_fields__"):
        parts = tree if kind is dict else vars(tree)
        return kind, tuple(parts), tuple([flatten(one, leaves, convert) for one in parts.values()])
    if convert is not None and (other := convert(tree)) is not tree:
        return flatten(other, leaves)
    return None, kind, tree  # With its type, as 1 equals 1.0 and True.


def rebuild(structure: Any, leaves: Iterator[Any]) -> Any:
    if structure is Tensor or structure is Grouped:
        leaf = next(leaves)
        return Grouped(leaf) if structure is Grouped and type(leaf) is not Grouped else leaf
    kind, keys, children = structure
    if kind is None:
        return children
    parts = [rebuild(one, leaves) for one in children]
    if keys is None:
        return kind(*parts) if hasattr(kind, "_fields") else kind(parts)
    if kind is dict:
        return dict(zip(keys, parts))
    made = object.__new__(kind)
    vars(made).update(zip(keys, parts))
    return made


def mapped(function: Callable[[Tensor], Tensor], tree: Any) -> Any:
    leaves: list[Any] = []
    structure = flatten(tree, leaves)
    return rebuild(structure, (changed(function, one) for one in leaves))


def joined(trees: Sequence[Any]) -> Any:
    """Trees of one structure, with their tensors concatenated."""
    leaves: list[list[Tensor]] = [[] for _ in trees]
    structures = [flatten(tree, own) for tree, own in zip(trees, leaves)]
    return rebuild(structures[0], map(torch.cat, zip(*leaves)))


def changed(function: Callable[[Tensor], Tensor], leaf: Leaf) -> Leaf:
    return Grouped(function(leaf.values), leaf.rows) if isinstance(leaf, Grouped) else function(leaf)


def row_of(tables: Any, row: int) -> Any:
    """From tables `(rows or 1, ...)`."""
    return mapped(lambda table: table[row if len(table) > 1 else 0], tables)


def rows_of(tables: Any, rows: Tensor) -> Any:
    return mapped(lambda table: table[rows] if len(table) > 1 else table, tables)


def fixed(tree: Any) -> Any:
    """As tables of one row, which serves every step."""
    return mapped(lambda one: one[None], tree)
