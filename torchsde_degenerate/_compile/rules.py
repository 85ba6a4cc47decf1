"""Torch's operations on arrays of nodes: elementwise ones, moves, lookups, reductions and small matrices.

A rule takes the tracer, the operation, the tensors that it gave, and its arguments. It returns nodes for
each of those tensors.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from functools import cache, partial, reduce
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from . import matrices
from .elementwise import (
    FUNCTIONS,
    Nodes,
    array,
    converted,
    exp,
    is_nan,
    kind_of,
    log,
    maximum,
    minimum,
    power,
    rounded,
    sqrt,
)
from .graph import MOST_NODES, Node, Untraceable

if TYPE_CHECKING:
    from .tracer import Tracer

Rule = Callable[..., Any]

# Their results depend on no value of their arguments.
FACTORIES = {f"new_{name}" for name in ("zeros", "ones", "full", "empty", "empty_strided")}
FACTORIES |= {f"{name}_like" for name in ("zeros", "ones", "full", "empty")} | {"lift_fresh"}
# They only rearrange entries, and put zeros in any gaps.
_MOVES = {"clone", "cat", "stack", "roll", "flip", "repeat", "tril", "triu", "diag_embed", "block_diag"}
_MOVES |= {f"{name}_{how}" for name in ("select", "slice", "diagonal") for how in ("scatter", "backward")}
_MOVES |= {"diagonal_copy", "unfold_backward", "reflection_pad1d", "replication_pad1d"}


@cache
def find(name: str | None) -> Rule | None:
    if name in FUNCTIONS:
        return partial(_elementwise, name)
    if name in _REDUCTIONS:
        return partial(_reduction, _REDUCTIONS[name])
    if name in matrices.FUNCTIONS:
        return partial(_on_arrays, matrices.FUNCTIONS[name])
    return _moved if name in _MOVES else _OTHERS.get(name or "")


def _elementwise(name: str, tracer: Tracer, func: Any, results: Any, *args: Any, **kwargs: Any) -> Nodes:
    function, result, given = FUNCTIONS[name], results[0], [*args, *kwargs.values()]
    dtype = working = result.dtype
    if (
        name in ("lt", "le", "gt", "ge", "eq", "ne")
        or func._schema.is_mutable
        and name in ("add", "sub", "mul")
    ):
        working = torch.result_type(*args[:2])
    if name in ("div", "floor_divide"):
        function = partial(function, fits=partial(rounded, dtype=dtype))
    elif name == "nan_to_num":
        function = partial(function, largest=torch.finfo(dtype).max if dtype.is_floating_point else math.inf)

    def operand(value: Any) -> Sequence[Any]:
        if not isinstance(value, Tensor):
            if isinstance(value, (int, float)):
                value = tracer.graph.constant(value)
                value = value.apply("single") if working == torch.float32 else value
            return [value] * result.numel()
        nodes = tracer.nodes(value)
        if working == torch.float32 != value.dtype:
            nodes = _each(lambda one: one.apply("single"), nodes)
        return (
            (nodes if nodes.shape == result.shape else np.broadcast_to(nodes, result.shape)).ravel().tolist()
        )

    rows, count = zip(*map(operand, given)), len(args)
    found = [
        function(*row[:count], **dict(zip(kwargs, row[count:]))) if kwargs else function(*row) for row in rows
    ]
    return array(found if dtype == torch.float64 else [rounded(one, dtype) for one in found], result.shape)


def _each(function: Callable[[Node], Node], nodes: Any) -> Nodes:
    nodes = np.asarray(nodes, object)
    return array([function(one) for one in nodes.flat], nodes.shape)


def _fitted(results: Sequence[Tensor], found: Any) -> tuple[Nodes, ...]:
    found = found if isinstance(found, tuple) else (found,)
    return tuple(_each(partial(rounded, dtype=one.dtype), nodes) for one, nodes in zip(results, found))


def _on_arrays(function: Any, tracer: Tracer, func: Any, results: Any, *args: Any, **kwargs: Any) -> Any:
    if any(isinstance(one, Tensor) and not one.numel() for one in args):
        raise Untraceable("it multiplies or solves with an empty matrix")
    args = tuple(tracer.nodes(one) if isinstance(one, Tensor) else one for one in args)
    return _fitted(results, function(*args, **kwargs))


def _moved(tracer: Tracer, func: Any, results: Any, *args: Any, **kwargs: Any) -> tuple[Nodes, ...]:
    """The same operation, on the entries' numbers."""
    pool = [tracer.graph.constant(0)]

    def numbered(value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return [numbered(one) for one in value]
        if not isinstance(value, Tensor):
            return value
        nodes = tracer.nodes(value)
        if value.dtype != results[0].dtype:
            nodes = _each(partial(converted, source=value.dtype, dtype=results[0].dtype), nodes)
        pool.extend(nodes.flat)
        return torch.from_numpy(
            np.arange(len(pool) - nodes.size, len(pool), dtype=float).reshape(nodes.shape)
        )

    numbers = func(*numbered(args), **kwargs)
    return (array(pool, [-1])[numbers.numpy().astype(int).ravel()],)


def _copy(
    tracer: Tracer, func: Any, results: Any, x: Tensor, source: Any = None, *_: Any, **__: Any
) -> Nodes:
    source = x if source is None else source
    return _each(partial(converted, source=source.dtype, dtype=results[0].dtype), tracer.nodes(source))


def _padded(tracer: Tracer, func: Any, results: Any, x: Tensor, widths: Any, value: float = 0) -> Nodes:
    (nodes,) = _moved(tracer, func, results, x, widths)
    is_gap = func(torch.zeros(x.shape, device="cpu"), widths, 1).numpy().ravel() > 0
    return np.where(is_gap, np.array(rounded(tracer.graph.constant(value), x.dtype)), nodes)


def _reduction(
    function: Any, tracer: Tracer, func: Any, results: Any, x: Tensor, *args: Any, **kwargs: Any
) -> Any:
    """`function` takes the nodes along the reduced axes, and the operation's other arguments."""
    options = dict(zip([one.name for one in func._schema.arguments[1:]], args)) | kwargs
    if "other" in options:
        return _elementwise(f"{func.overloadpacket.__name__}imum", tracer, func, results, x, options["other"])
    dims, nodes = options.pop("dim", None), np.atleast_1d(tracer.nodes(x))
    dims = [dims] if isinstance(dims, int) else dims or range(nodes.ndim)
    options = {key: one for key, one in options.items() if key not in ("keepdim", "dtype", "half_to_float")}
    if not x.numel():
        return tuple(map(tracer.constants, results))
    moved = np.moveaxis(nodes, list(dims), range(-len(dims), 0))
    found = [
        function(row, **options) for row in moved.reshape(-1, math.prod(moved.shape[-len(dims) :])).tolist()
    ]
    if isinstance(found[0], list):  # It keeps its axis.
        return _fitted(results, np.moveaxis(np.array(found, object).reshape(moved.shape), -1, dims[0]))
    return _fitted(results, tuple(zip(*found)) if isinstance(found[0], tuple) else found)


def _total(row: Sequence[Node]) -> Node:
    return reduce(operator.add, row)


def _extreme(row: Sequence[Node], sign: int) -> tuple[Node, Node]:
    """The value and its first place. A NaN wins, as in torch."""
    best, place = row[0], row[0].graph.constant(0)
    for index, one in enumerate(row[1:], 1):
        wins = (one > best if sign > 0 else one < best) | is_nan(one) & best.equals(best)
        best, place = (maximum if sign > 0 else minimum)(best, one), wins.where(index, place)
    return best, place


def _logsumexp(row: Sequence[Node]) -> Node:
    top = reduce(maximum, row)
    top = abs(top).equals(math.inf).where(0.0, top)
    return log(_total([exp(one - top) for one in row])) + top


def _log_softmax(row: Sequence[Node]) -> list[Node]:
    top = reduce(maximum, row)
    level = log(_total([exp(one - top) for one in row]))
    return [one - top - level for one in row]


def _softmax(row: Sequence[Node]) -> list[Node]:
    top = reduce(maximum, row)
    weights = [exp(one - top) for one in row]
    total = _total(weights)
    return [one / total for one in weights]


def _variance(row: Sequence[Node], correction: float | None = None) -> Node:
    gaps = [one - mean for mean in [_total(row) / len(row)] for one in row]
    return _total([one * one for one in gaps]) / max(len(row) - (1 if correction is None else correction), 0)


def _norm(row: Sequence[Node], ord: float = 2) -> Node:
    if len(row) == 1 and ord or abs(ord) == math.inf:
        return reduce(maximum if ord > 0 else minimum, map(abs, row))
    if ord in (0, 2):
        return sqrt(_total([one * one for one in row])) if ord else _total([one.differs(0) for one in row])
    constant = row[0].graph.constant
    return power(_total([power(abs(one), constant(ord)) for one in row]), constant(1 / ord))


_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "sum": _total,
    "mean": lambda row: _total(row) / len(row),
    "prod": partial(reduce, operator.mul),
    "amax": partial(reduce, maximum),
    "amin": partial(reduce, minimum),
    "max": partial(_extreme, sign=1),
    "min": partial(_extreme, sign=-1),
    "argmax": lambda row: _extreme(row, 1)[1],
    "argmin": lambda row: _extreme(row, -1)[1],
    "any": lambda row: reduce(operator.or_, [one.differs(0) for one in row]),
    "all": lambda row: reduce(operator.and_, [one.differs(0) for one in row]),
    "logsumexp": _logsumexp,
    "var": _variance,
    "std": lambda row, **options: sqrt(_variance(row, **options)),
    "linalg_vector_norm": _norm,
    "cumsum": lambda row: np.cumsum(row).tolist(),
    "cumprod": lambda row: np.cumprod(row).tolist(),
    "_softmax": _softmax,
    "_log_softmax": _log_softmax,
}


def chosen(options: Sequence[Node], index: Node) -> Node:
    if index.op == "constant":
        return options[int(index.value)]
    result = options[0]
    for place, option in enumerate(options[1:], 1):
        result = index.equals(place).where(option, result)
    return result


def reader(tracer: Tracer, x: Tensor) -> Callable[[Sequence[Any]], Node]:
    """From an index for each axis, as nodes or numbers, to that entry. They must be in range."""
    if not tracer.is_own(x):
        (place, first), kind = tracer.capture(x), kind_of(x.dtype)

        def looked_up(indices: Sequence[Any]) -> Node:
            entry = tracer.graph.constant(x.storage_offset() - first)
            return tracer.graph.lookup(place, _total([*map(operator.mul, indices, x.stride()), entry]), kind)

        return looked_up

    def picked(nodes: Any, indices: Sequence[Any]) -> Node:
        if not indices:
            return nodes.item() if isinstance(nodes, np.ndarray) else nodes
        if type(first := indices[0]) is Node and first.op != "constant":
            return chosen([picked(one, indices[1:]) for one in nodes], first)
        return picked(nodes[int(getattr(first, "value", first))], indices[1:])

    return partial(picked, tracer.nodes(x))


def _in_range(tracer: Tracer, index: Tensor, size: int, wraps: bool) -> Nodes:
    def checked(one: Node) -> Node:
        if one.op != "constant":
            tracer.check([(one >= -size * wraps) & (one < size)])
        return (one < 0).where(one + size, one) if wraps else one

    return _each(checked, tracer.nodes(index))


def _read_at(tracer: Tracer, x: Tensor, indices: Sequence[Any], shape: Sequence[int]) -> Nodes:
    if math.prod(shape) > MOST_NODES:
        raise Untraceable(f"it computes with a tensor of shape {tuple(shape)}, which torch does faster")
    read, columns = reader(tracer, x), (np.broadcast_to(one, shape).ravel().tolist() for one in indices)
    return array([read(row) for row in zip(*columns)], shape)


def _index_arrays(tracer: Tracer, x: Tensor, indices: Sequence[Tensor | None]) -> list[Any]:
    """For `x[indices]`: an array for each axis of x, which broadcast to the result's shape."""
    given: list[Any] = []
    for one in indices:
        if one is not None and one.dtype in (torch.bool, torch.uint8):
            if not tracer.are_constant([one]):
                raise Untraceable("it selects by a mask, so a shape depends on values. torch.where would not")
            given += one.nonzero().unbind(1)
            for made in given[-one.ndim :]:
                tracer.assign(made, tracer.constants(made))
        else:
            given.append(one)
    given += [None] * (x.ndim - len(given))
    axes = [axis for axis, one in enumerate(given) if one is not None]
    joint = np.broadcast_shapes(*(given[axis].shape for axis in axes))
    before = axes[0] if axes[-1] - axes[0] < len(axes) else 0  # Where the indexed axes go in the result.
    arrays, after = [], len(given) - len(axes) - before
    for axis, one in enumerate(given):
        if one is not None:
            nodes = _in_range(tracer, one, x.shape[axis], True)
            arrays.append(nodes.reshape(nodes.shape + (1,) * after))
        else:
            later = given[axis + 1 :].count(None)
            arrays.append(
                np.arange(x.shape[axis]).reshape(-1, *[1] * (later + len(joint) * (later >= after)))
            )
    return arrays


def _index(tracer: Tracer, func: Any, results: Any, x: Tensor, indices: Any) -> Nodes:
    return _read_at(tracer, x, _index_arrays(tracer, x, indices), results[0].shape)


def _along(tracer: Tracer, x: Tensor, dim: int, index: Tensor, shape: Sequence[int]) -> list[Any]:
    """As `_index_arrays`, for an `index` along one axis that is a vector, or has the result's shape."""
    arrays, nodes = list(np.indices(shape, sparse=True)), _in_range(tracer, index, x.shape[dim], False)
    arrays[dim] = nodes if index.ndim == x.ndim else nodes.reshape(arrays[dim].shape)
    return arrays


def _gather(tracer: Tracer, func: Any, results: Any, x: Tensor, dim: int, index: Tensor, **_: Any) -> Nodes:
    return _read_at(tracer, x, _along(tracer, x, dim, index, results[0].shape), results[0].shape)


def _embedding(tracer: Tracer, func: Any, results: Any, x: Tensor, index: Tensor, *_: Any) -> Nodes:
    rows = _in_range(tracer, index, len(x), False)[..., None]
    return _read_at(tracer, x, [rows, np.arange(x.shape[1])], results[0].shape)


def _written(tracer: Tracer, x: Tensor, indices: Sequence[Any], values: Any, adds: bool) -> Nodes:
    nodes = tracer.nodes(x).copy()
    for *row, value in np.broadcast(*indices, values):
        options = [
            range(size) if _varies(one) else [int(getattr(one, "value", one))]
            for one, size in zip(row, x.shape)
        ]
        for place in np.ndindex(*map(len, options)):
            place = tuple(own[j] for own, j in zip(options, place))
            hits = [one.equals(j) for one, j in zip(row, place) if _varies(one)]
            new = rounded(nodes[place] + value if adds else value, x.dtype)
            nodes[place] = reduce(operator.and_, hits).where(new, nodes[place]) if hits else new
    return nodes


def _varies(index: Any) -> bool:
    return type(index) is Node and index.op != "constant"


def _index_put(
    tracer: Tracer, func: Any, results: Any, x: Tensor, indices: Any, values: Tensor, adds: Any = False
) -> Any:
    (mask, *others), nodes = [one for one in indices if one is not None], tracer.nodes(values)
    if mask.dtype == torch.bool and not others and values.numel() == 1 and not adds:
        after = x.ndim - mask.ndim - [one is mask for one in indices].index(True)
        pairs = np.broadcast(tracer.nodes(mask).reshape(*mask.shape, *[1] * after), tracer.nodes(x))
        return array([hit.where(nodes.item(), old) for hit, old in pairs], x.shape)
    return _written(tracer, x, _index_arrays(tracer, x, indices), nodes, adds)


def _scatter(
    adds: bool,
    tracer: Tracer,
    func: Any,
    results: Any,
    x: Tensor,
    dim: int,
    index: Tensor,
    source: Any,
    **options: Any,
) -> Nodes:
    if "reduce" in options:
        raise Untraceable("scatter with reduce is not among the operations that compile")
    is_whole = not func.overloadpacket.__name__.startswith("scatter")
    shape = (
        [index.numel() if j == dim % x.ndim else size for j, size in enumerate(x.shape)]
        if is_whole
        else index.shape
    )
    values = tracer.nodes(source) if isinstance(source, Tensor) else np.array(tracer.graph.constant(source))
    values = values[tuple(map(slice, shape))] if values.ndim else values
    return _written(tracer, x, _along(tracer, x, dim, index, shape), values * options.get("alpha", 1.0), adds)


def _searchsorted(tracer: Tracer, func: Any, results: Any, edges: Tensor, x: Any, **options: Any) -> Nodes:
    """By bisection, as in torch."""
    if edges.ndim != 1 or options.get("sorter") is not None or not isinstance(x, Tensor):
        raise Untraceable("it searches other than one sorted vector")
    read, size = reader(tracer, edges), len(edges)
    is_right = options.get("right") or options.get("side") == "right"

    def place(value: Node) -> Node:
        count = tracer.graph.constant(0)
        for bit in reversed(range(size.bit_length())):
            tried = minimum(count + 2**bit, size)
            edge = read([tried - 1])
            count = (edge > value if is_right else edge >= value).where(count, tried)
        return count

    return _each(place, tracer.nodes(x))


def _check(tracer: Tracer, func: Any, results: Any, x: Tensor, *_: Any, **__: Any) -> tuple[()]:
    """For a factorisation, x is zero where it has worked."""
    is_info = func.overloadpacket.__name__ == "_linalg_check_errors"
    tracer.check([one.equals(0) if is_info else one.differs(0) for one in tracer.nodes(x).flat])
    return ()


_OTHERS: dict[str, Rule] = {
    "_to_copy": _copy,
    "copy": _copy,
    "constant_pad_nd": _padded,
    "index": _index,
    "gather": _gather,
    "index_select": _gather,
    "embedding": _embedding,
    "index_put": _index_put,
    **{name: partial(_scatter, False) for name in ("scatter", "index_copy", "index_fill")},
    **{name: partial(_scatter, True) for name in ("scatter_add", "index_add")},
    "searchsorted": _searchsorted,
    "bucketize": lambda tracer, func, results, x, edges, **own: _searchsorted(
        tracer, func, results, edges, x, **own
    ),
    "_linalg_check_errors": _check,
    "_assert_async": _check,
}
