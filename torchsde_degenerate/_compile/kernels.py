"""Our own pure functions of tensors, traced for one lane and run for many.

Every tensor that such a kernel takes or gives has a leading axis: of the lanes, of equal groups of
consecutive lanes, or of one. It must treat each lane on its own. One that branches on a value, or reads any
tensor but its arguments, is left to torch.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .graph import Graph, Listing, Untraceable
from .program import LaneTable, Port, Stage, launch, program
from .session import may_compile, threads
from .tracer import Tracer
from .trees import Grouped, Leaf, flatten, rebuild

MOST_ENTRIES = 1024  # That a kernel gives for each lane. With more, torch's matrix products win.
WORK = 2**29  # Instructions times lanes between two looks at Ctrl-C: some hundredths of a second.


class Spec(NamedTuple):
    """Of one lane's part of a tensor."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, leaf: Leaf, axes: int = 1) -> Spec:
        values = leaf.values if isinstance(leaf, Grouped) else leaf
        return cls(values.shape[axes:], values.dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Traced(NamedTuple):
    listing: Listing
    structure: Any
    results: tuple[Spec, ...]


def substitute(value: Any) -> Any:
    """What stands for an argument in a traced kernel, if it says so. It may raise `Untraceable`."""
    return value.traceable() if hasattr(value, "traceable") else value


@lru_cache(256)
def traced(
    function: Callable[..., Any], structure: Any, specs: tuple[Spec, ...], tables: int
) -> Traced | None:
    """`structure` is that of its keywords. The first so many of their tensors are `tables`."""
    tracer, results = Tracer(Graph(drops_zeros=True), len(specs)), list[Tensor]()
    with torch.inference_mode(False), torch.no_grad():
        leaves = [
            torch.full((1, *shape), dtype.is_floating_point, dtype=dtype, device="cpu")
            for shape, dtype in specs
        ]
        try:
            for place, leaf in enumerate(leaves):
                tracer.declare(leaf, place, place < tables)
            found = flatten(tracer.run(function, **rebuild(structure, iter(leaves))), results)
            if tracer.failure or tracer.captured or sum(one.numel() for one in results) > MOST_ENTRIES:
                return None
            nodes = [node for one in results for node in tracer.nodes(one).flat]
        except Untraceable:
            return None
    return Traced(Listing.of(nodes), found, tuple(map(Spec.of, results)))


def compiled(function: Callable[..., Any], lanes: int, **arguments: Any) -> Any:
    """`function(**arguments)` for that many lanes, compiled if it can be."""
    leaves: list[Leaf] = []

    def found() -> Traced | None:
        leaves.clear()
        try:
            structure = flatten(arguments, leaves, substitute)
        except Untraceable:
            return None
        return traced(function, structure, tuple(map(Spec.of, leaves)), len(leaves))

    if not may_compile() or not lanes:
        return function(**arguments)
    if (own := found()) is None:
        results = function(**arguments)  # This also traces the user's code in it.
        if (own := found()) is None:
            return results
    device = _values(leaves[0]).device
    return rebuild(own.structure, iter(for_lanes(own.listing, leaves, own.results, lanes, device)))


def for_lanes(
    listing: Listing, leaves: Sequence[Leaf], results: Sequence[Spec], lanes: int, device: torch.device
) -> list[Tensor]:
    """The results of a listing. One that depends on nothing but what all lanes share has one row."""
    tables = [as_table(leaf, 0) for leaf in leaves]
    own = program(listing, tuple(map(port_of, tables)), tuple([record_port(one) for one in results]))
    records: list[np.ndarray] = [np.empty((1, lanes, one.size), record_dtype(one)) for one in results]
    stage = Stage(own, [*tables, *records], lanes, 0)
    schedule = np.array([stage.address, 0, 0], np.int64)
    at_once = 128 * (1 + WORK // (128 * len(own.code) + 1))
    for first in range(0, lanes, at_once):
        launch(schedule, range(1), [stage], range(first, min(lanes, first + at_once)), threads())
    return [
        as_tensor(record[0, : 1 if is_shared else lanes], spec, device)
        for record, spec, is_shared in zip(records, results, own.is_shared)
    ]


def as_table(leaf: Leaf, has_rows: int) -> LaneTable:
    values, index = leaf if isinstance(leaf, Grouped) else (leaf, None)
    array = np.ascontiguousarray(values.numpy(force=True), float)
    shape = len(array) if has_rows else 1, array.shape[has_rows], math.prod(array.shape[has_rows + 1 :])
    return LaneTable(array.reshape(shape), None if index is None else index.numpy(force=True))


def as_tensor(values: np.ndarray, spec: Spec, device: torch.device) -> Tensor:
    return torch.from_numpy(values.reshape(len(values), *spec.shape)).to(device, spec.dtype)


def port_of(table: LaneTable) -> Port:
    return Port("shared" if table.values.shape[1] == 1 else "table", table.values.shape[2])


def record_port(spec: Spec) -> Port:
    return Port("record32" if spec.dtype == torch.float32 else "record64", spec.size)


def record_dtype(spec: Spec) -> type:
    return np.float32 if spec.dtype == torch.float32 else float


def _values(leaf: Leaf) -> Tensor:
    return leaf.values if isinstance(leaf, Grouped) else leaf
