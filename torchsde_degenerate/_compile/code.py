"""A function that runs the user's code, as a listing for one lane, or the reason that it has none."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import constraints
from torch.overrides import TorchFunctionMode

from .._base.substitution import tensors_in
from .branches import each_way, outcome
from .elementwise import array
from .facts import degrees
from .graph import Graph, Listing, Node, Untraceable
from .kernels import MOST_ENTRIES, Spec, for_lanes
from .rules import reader
from .tracer import Tracer, active, storage
from .trees import Leaf

Function = Callable[..., Sequence[Tensor]]

_LANES = 2  # That are traced. Code may squeeze a batch of one, and two show whether it mixes its rows.
_MOST_PER_OPERATION = 96  # Scalar operations for each of torch's, up to which the machine is faster.
_COMPARED, _SPREAD = 16, 0.05  # Rows on which the listing is checked, and how far they are moved apart.
_TOLERANCE = 1e-4  # Relative, between its results and the code's.
_NUDGE, _ALLOWANCE = 1e-6, 30  # They may also differ by so many times what that nudge of the state does.
_MOST_ODD = 0.1  # The share of those rows that may be on the other side of a jump.
# These read a tensor's memory with no operation that a tracer would see.
_ESCAPES = {"numpy", "__array__", "tolist", "data_ptr", "untyped_storage", "storage", "__dlpack__", "apply_"}
_ESCAPES |= {"map_", "__cuda_array_interface__", "__reduce_ex__", "__deepcopy__", "__repr__", "__format__"}
_ESCAPES |= {"__float__", "__int__", "__index__", "item"}  # As `torch.Tensor([...])` calls them.
_TRUTHS = {"__bool__": bool, "item": bool, "__int__": int, "__index__": int, "__float__": float}


class Code:
    """`function(*rows, *shared)`. Each of `rows` has a row for each lane, and `safe` can stand for the first.

    The listing's inputs are one lane's rows, the shared arguments, and then the user's `captured` tensors.
    Where the code would raise an error on a lane, as a distribution's checks do, its first result is NaN.

    Attributes:
        reason: Why there is no `listing`.
        operations: How many of torch's it takes.
        may_read: For each argument, whether the results can depend on it, for any values of any tensor.
    """

    def __init__(
        self, function: Function, rows: Sequence[Tensor], shared: Sequence[Tensor], safe: Tensor
    ) -> None:
        self.listing: Listing | None = None
        self.specs = tuple(map(Spec.of, [*rows, *(one[None] for one in shared)]))
        self.results: tuple[Spec, ...] = ()
        self.reason: str | None = None
        self.captured: list[Tensor] = []
        self.may_read, self.operations, self.can_fail = [True] * len(self.specs), 0, False
        with torch.inference_mode(False), torch.no_grad():
            try:
                self._trace(function, [safe.to(rows[0]), *rows[1:]], shared)
                self._compare(function, rows, shared)
            except Untraceable as reason:
                self.listing, self.reason = None, str(reason)

    def __call__(self, leaves: Sequence[Leaf], lanes: int, device: torch.device) -> list[Tensor]:
        assert self.listing is not None
        return for_lanes(self.listing, leaves, self.results, lanes, device)

    def inputs(self, tensors: Iterable[Tensor]) -> list[int]:
        """Those that hold any of the user's `tensors`."""
        places = set(map(storage, tensors))
        return [j for j, one in enumerate(self.captured, len(self.specs)) if storage(one) in places]

    def degrees(self, variables: Collection[int]) -> list[float]:
        """Of each number of the results, as a polynomial in those inputs. It needs a listing."""
        assert self.listing is not None
        return degrees(self.listing, variables)

    def _trace(self, function: Function, rows: Sequence[Tensor], shared: Sequence[Tensor]) -> None:
        if (size := max(one.size for one in self.specs)) > MOST_ENTRIES:
            raise Untraceable(f"it takes {size:,} numbers for each path, which torch does faster")
        tracer = Tracer(Graph(), len(self.specs), _LANES * _MOST_PER_OPERATION)
        tracer.clocks = range(len(rows), len(self.specs))
        inputs = [torch.cat([one[:1].detach()] * _LANES).contiguous() for one in rows]
        inputs += [one.detach().clone(memory_format=torch.contiguous_format) for one in shared]
        try:
            for place, one in enumerate(inputs):
                tracer.declare(one, place, False, _LANES * (place < len(rows)))
            with _Watcher(tracer):
                results = tracer.run(each_way, function, *inputs)
        except Exception as error:
            raise Untraceable(f"it raised {error!r:.200}") from error
        self.captured, self.operations = tracer.captured, tracer.operations
        if tracer.failure is not None:
            self.may_read = [tracer.has_branched or storage(one) in tracer.touched for one in inputs]
            raise Untraceable(tracer.failure)
        if (
            not all(isinstance(one, Tensor) for one in results)
            or sum(one[0].numel() for one in results) > MOST_ENTRIES
        ):
            raise Untraceable("it gives so many numbers for each path that torch is faster")
        nodes = [tracer.nodes(one).reshape(len(one), -1) for one in results]
        checks = [one for check in tracer.checks for one in _conjuncts(check)]
        mixes = any(
            one.lanes & ~(1 << lane) for table in nodes for lane, row in enumerate(table) for one in row
        )
        if mixes or any(one.lanes == 2**_LANES - 1 for one in checks):
            raise Untraceable("one path's result depends on other paths of the batch")
        own, self.results = [table[0].tolist() for table in nodes], tuple(map(Spec.of, results))
        is_sound = reduce(operator.and_, [one for one in checks if one.lanes < 2], tracer.graph.constant(1))
        if is_sound.op != "constant" or not is_sound.value:
            own[0], self.can_fail = [is_sound.where(one, math.nan) for one in own[0]], True
            if not self.results[0].dtype.is_floating_point:
                self.results = self.results[0]._replace(dtype=torch.float64), *self.results[1:]
        self.listing = Listing.of([one for row in own for one in row])
        read = {value[0] for op, _, value, _ in self.listing.lines if op == "input"}
        self.may_read = [place in read for place in range(len(inputs))]

    def _compare(self, function: Function, rows: Sequence[Tensor], shared: Sequence[Tensor]) -> None:
        """On real inputs, moved a little, since they may all be the one that was traced."""
        generator, device = torch.Generator().manual_seed(0), rows[0].device
        places = torch.arange(_COMPARED, device=device)
        real = [one.detach()[places * len(one) // _COMPARED] for one in rows]

        def moved(one: Tensor, size: float) -> Tensor:
            shifts = torch.rand(one.shape, generator=generator, dtype=torch.float64, device="cpu")
            return (one + size * shifts.to(device) * (one.abs() + (one == 0))).to(one)

        for size in _SPREAD, 0:
            own, times = [moved(real[0], size), *real[1:]], [moved(one, size / _COMPARED) for one in shared]
            found = self([*own, *(one[None] for one in (*times, *self.captured))], _COMPARED, device)
            found = [one.expand(_COMPARED, *one.shape[1:]) for one in found]
            if len(kept := found[0].reshape(_COMPARED, -1).isfinite().all(1).nonzero()[:, 0]) > 1:
                break
        else:
            return
        x, *others = (one[kept] for one in own)
        try:
            expected, repeated, again = (
                function(state, *[one.clone() for one in (*others, *times)])
                for state in (x.clone(), x.clone(), moved(x, _NUDGE))
            )
            is_same = all(map(_agrees, [one[kept] for one in found], expected, again))
            is_same &= all(one.isclose(other, 0, 0, True).all() for one, other in zip(expected, repeated))
        except Exception:
            is_same = False
        if not is_same:
            self.may_read = [True] * len(self.specs)
            raise Untraceable(
                "it gave other values than its trace did, so it has a state or leaves torch unseen"
            )


def _agrees(*results: Tensor) -> bool:
    """Compiled, eager, and eager at nudged states. The last shows where rounding leaves no digits."""
    found, eager, moved = np.broadcast_arrays(*(one.double().numpy(force=True) for one in results))
    with np.errstate(all="ignore"):
        moves, size = (np.nan_to_num(abs(one), posinf=0) for one in (moved - eager, eager))
        size = size + np.median(size, 0)  # A small value may be the difference of usual ones.
        allowed = _TOLERANCE * size + _ALLOWANCE * (moves + moves.mean(0) + _NUDGE**2 * size.max(initial=0))
        is_off = np.isfinite(eager) & ~(abs(found - eager) <= allowed)
    return bool(is_off.reshape(len(is_off), -1).any(1).mean() <= _MOST_ODD)


def inlined(listing: Listing, results: Sequence[Spec], inputs: Sequence[Tensor]) -> list[Tensor]:
    """A `Code`'s results within a kernel that is being traced."""
    tracer, count = active(), len(inputs[0])
    assert tracer is not None
    readers, rows = [reader(tracer, one.reshape(len(one), -1)) for one in inputs], []

    def read(row: int, place: int, entry: Node) -> Node:
        return readers[place]([row * len(inputs[place]) // count, entry])

    tensors = [torch.ones(count, *shape, dtype=dtype, device="cpu") for shape, dtype in results]
    if tracer.failure is None:
        rows, first = [listing.replayed(tracer.graph, partial(read, row)) for row in range(count)], 0
        for tensor, spec in zip(tensors, results):
            tracer.assign(
                tensor, array([one for row in rows for one in row[first : first + spec.size]], [-1])
            )
            first += spec.size
    return tensors


def _conjuncts(check: Node) -> list[Node]:
    found, waiting = [], [check]
    while waiting:
        if (one := waiting.pop()).op == "and":
            waiting += one.args
        else:
            found.append(one)
    return found


class _Watcher(TorchFunctionMode):
    """Sees what a tracer cannot, and restates some calls that would read a value into Python needlessly."""

    def __init__(self, tracer: Tracer) -> None:
        self.tracer = tracer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tracer, name, kwargs = self.tracer, getattr(func, "__name__", ""), kwargs or {}
        is_check = name == "__bool__" and sys._getframe(1).f_code.co_filename == constraints.__file__
        if func is torch._is_all_true or is_check:
            try:
                tracer.check([] if tracer.failure else list(tracer.nodes(args[0]).flat))
            except Untraceable as reason:
                tracer.fail(str(reason))
            return True
        if name == "__bool__" or name in _TRUTHS and args[0].dtype == torch.bool:
            with suppress(Untraceable):
                if (taken := outcome(tracer, args[0])) is not None:
                    return _TRUTHS[name](taken)
        if name in _ESCAPES:
            tracer.leaves_torch(args[:1], "it takes a value out of torch, as NumPy or float() does")
        elif func == Tensor.data.__set__:  # type: ignore[attr-defined]
            tracer.fail("it replaces a tensor's data")
        elif name == "new" and (read := list(tensors_in(args[1:]))):
            tracer.leaves_torch(read, "it reads a value into Python")
        elif name in ("tensor", "as_tensor", "asarray", "new_tensor"):
            data = args[-1] if len(args) > (name == "new_tensor") else kwargs.get("data")
            if isinstance(data, (list, tuple)) and any(True for _ in tensors_in(data)):
                made = func(*args, **kwargs)
                return _stacked(data, made).view(made.shape)
        elif name in ("full", "full_like", "new_full") and args[1:] and isinstance(value := args[-1], Tensor):
            kwargs = (
                {"dtype": torch.tensor(value.new_ones(()).item()).dtype} | kwargs
                if name == "full"
                else kwargs
            )
            return func(*args[:-1], 0, **kwargs).copy_(value.detach().reshape(()))
        elif name == "__getitem__":
            return _indexed(*args)
        return func(*args, **kwargs)


def _stacked(data: Any, like: Tensor) -> Tensor:
    if isinstance(data, (list, tuple)):
        return torch.cat([_stacked(one, like) for one in data])
    return (data.detach() if isinstance(data, Tensor) else like.new_tensor(data)).to(like).flatten()


def _indexed(x: Tensor, index: Any) -> Tensor:
    """`x[index]`. Torch would take an index that is a single number out of its tensor."""
    parts: list[Any] = list(index) if isinstance(index, tuple) else [index]
    for axis, one in enumerate(parts):
        if isinstance(one, Tensor) and not one.ndim and one.dtype in (torch.int32, torch.int64):
            x, parts[axis] = x[(slice(None),) * axis + (one[None],)], 0
        elif not isinstance(one, (slice, int)) or isinstance(one, bool):
            break
    return x[tuple(parts) if isinstance(index, tuple) else parts[0]]
