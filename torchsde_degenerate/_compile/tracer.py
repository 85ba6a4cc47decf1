"""Running torch code once, on real tensors, while a graph records what each of their entries is.

The record is kept by storage, so views and in-place edits need no rule, and torch itself settles every shape
and dtype. Code that has no graph still runs to its end, and leaves the reason behind.
"""

from __future__ import annotations

import dis
import sys
import threading
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, lru_cache
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from . import rules
from .elementwise import Nodes, array, kind_of
from .graph import MOST_NODES, Graph, Node, Untraceable

BRANCH = "it reads a value into Python, as a branch does"
_OUTLIVES = "it writes into a tensor that outlives the call"
_SMALL_STORAGE = 4096  # Entries, up to which a tensor from outside is one input with all its views.
_SMALL_CONSTANT = 64  # A larger one becomes an input, so that a lookup in it is one read.
_FEW = 40  # Operations. A step in torch has about so many more around the user's.
_LIBRARIES = tuple(str(Path(path).parent) for path in (torch.__file__, Path(__file__).parent))
_ACTIVE = threading.local()


def active() -> Tracer | None:
    return getattr(_ACTIVE, "tracer", None)


class Tracer(TorchDispatchMode):
    """The first `inputs` of the `graph` are the caller's. An operation may add `nodes_each` on average.

    Attributes:
        clocks: Those that are times, on which the code may branch. `way` is the one that it is taking.
        captured: The next ones: flat views of the tensors from outside that the code read.
        checks: Bools that must hold, or the code would have raised an error.
        failure: Why there is no graph, with the line to blame.
        has_branched: Whether a value left torch, so that other inputs may take another way through the code.
        touched: The storages that any of the `operations` was given.
    """

    def __init__(self, graph: Graph, inputs: int, nodes_each: int = MOST_NODES) -> None:
        super().__init__()
        self.graph, self._inputs, self._nodes_each = graph, inputs, nodes_each
        self.captured, self.checks = list[Tensor](), list[Node]()
        self.failure: str | None = None
        self.clocks: Collection[int] = ()
        self.way: Any = None
        self.first_branch: str | None = None  # The failure, if its ways cannot be merged.
        self._is_astray = False
        self.has_branched, self.touched, self.operations = False, set[int](), 0
        self._shadows: dict[int, tuple[Nodes, Tensor]] = {}  # The tensor keeps its address from being reused.
        self._places: dict[Any, int] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise the first operation imports the whole of torch's compiler."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():
            name, writes = _described(func)
            written = _tensors([kwargs.get("out", args[0])]) if writes else []
            if self._is_astray and not all(map(self.is_own, written)):
                self.fail(_OUTLIVES)
            result = func(*args, **kwargs)
            if name is None and getattr(result, "dtype", None) in (None, getattr(args[0], "dtype", None)):
                return result
            tensors, self.operations = _tensors([*args, *kwargs.values()]), self.operations + 1
            self.touched.update([storage(one) for one in tensors])
            try:
                if not _tensors([result]) and result is not None:
                    self.leaves_torch(tensors, BRANCH)
                elif self.failure is None:
                    if writes and not all(map(self.is_own, _tensors([result]))):
                        raise Untraceable(_OUTLIVES)
                    self.graph.most = min(self._nodes_each * max(self.operations, _FEW), MOST_NODES)
                    self._record(func, name, args, kwargs, tensors, result)
            except Untraceable as reason:
                self.fail(str(reason))
            # A mask sets a shape, on which Python may branch.
            self.has_branched |= self.failure is not None and torch.Tag.dynamic_output_shape in func.tags
            return result

    def _record(self, func: Any, name: str | None, args: Any, kwargs: Any, tensors: Any, result: Any) -> None:
        results = _tensors([result])
        if torch.Tag.nondeterministic_seeded in func.tags:
            raise Untraceable("it draws random numbers")
        if name == "lift_fresh" and result.numel() > _SMALL_CONSTANT:
            return
        if (rule := rules.find(name)) is not None and tensors:
            found = rule(
                self, func, results, *args, **{key: one for key, one in kwargs.items() if key != "out"}
            )
            found = found if isinstance(found, tuple) else (found,)
        elif name is not None and (name in rules.FACTORIES or self.are_constant(tensors)):
            found = tuple(
                self.constants(torch.zeros_like(one) if "empty" in name else one) for one in results
            )
        else:
            raise Untraceable(f"{func.overloadpacket.__name__} is not among the operations that compile")
        for tensor, nodes in zip(results, found):
            self.assign(tensor, nodes)

    def fail(self, reason: str) -> None:
        self.failure = self.failure or self.blame(reason)
        if self._is_astray:
            raise Untraceable(reason)

    def blame(self, reason: str) -> str:
        frame = next(user_frames(), None)
        return f"{frame.f_code.co_filename}, line {frame.f_lineno}: {reason}" if frame else reason

    @contextmanager
    def astray(self) -> Iterator[None]:
        """For code that goes a way which its values would not. A failure then stops it at once."""
        outer, self._is_astray = self._is_astray, True
        try:
            yield
        finally:
            self._is_astray = outer

    def check(self, conditions: Sequence[Node]) -> None:
        """The code raises an error unless they hold. If it may catch that, the graph lacks its other way."""
        if conditions and any(_catches(frame.f_code) for frame in user_frames()):
            self.has_branched = True
            raise Untraceable("it may catch an error of this line, and go another way")
        self.checks += conditions

    def run(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        """Trace that call. No line further out is blamed for a failure."""
        outer, _ACTIVE.tracer = active(), self
        try:
            with self:
                return function(*args, **kwargs)
        finally:
            _ACTIVE.tracer = outer

    def leaves_torch(self, tensors: Sequence[Tensor], reason: str) -> None:
        self.touched.update([storage(one) for one in tensors])
        if self.failure is not None or not self.are_constant(tensors):
            self.has_branched = True
            self.fail(reason)

    def is_own(self, tensor: Tensor) -> bool:
        return storage(tensor) in self._shadows or not tensor.numel()

    def are_constant(self, tensors: Sequence[Tensor]) -> bool:
        return all(
            self.is_own(t) and all(one.op == "constant" for one in self.nodes(t).flat) for t in tensors
        )

    def nodes(self, tensor: Tensor) -> Nodes:
        kind, places = kind_of(tensor.dtype), _places(tensor)
        if (own := self._shadows.get(storage(tensor))) is not None:
            return own[0][places].reshape(tensor.shape)
        place, first = self.capture(tensor) if len(places) else (0, 0)
        return array([self.graph.input(place, one - first, kind) for one in places.tolist()], tensor.shape)

    def declare(self, tensor: Tensor, place: int, is_table: bool, lanes: int = 0) -> None:
        """A fresh tensor is that input. A table may be large and looked into, and anything else written to.

        With `lanes`, each of its rows is a lane.
        """
        if is_table:
            self._places[storage(tensor)] = place
            return
        kind, size = kind_of(tensor.dtype), tensor.numel() // max(lanes, 1)
        marks = [1 << entry // size if lanes else 0 for entry in range(len(_places(tensor)))]
        self.assign(
            tensor, array([self.graph.input(place, j, kind, one) for j, one in enumerate(marks)], [-1])
        )

    def capture(self, tensor: Tensor) -> tuple[int, int]:
        """The input that holds a tensor from outside, and the place in its storage at which that begins."""
        if (place := self._places.get(storage(tensor))) is not None:
            return place, 0
        first, count = 0, tensor.untyped_storage().nbytes() // tensor.element_size()
        if count > _SMALL_STORAGE:
            first = int(tensor.storage_offset())
            count = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))
        if (key := (storage(tensor), first, count)) not in self._places:
            self._places[key] = self._inputs + len(self.captured)
            self.captured.append(tensor.detach().as_strided((count,), (1,), first))
        return self._places[key], first

    def constants(self, tensor: Tensor) -> Nodes:
        _places(tensor), kind_of(tensor.dtype)
        return array([self.graph.constant(one) for one in tensor.flatten().tolist()], tensor.shape)

    def assign(self, tensor: Tensor, nodes: Any) -> None:
        places = _places(tensor)
        if (own := self._shadows.get(key := storage(tensor))) is None:
            size = tensor.untyped_storage().nbytes() // tensor.element_size()
            own = self._shadows[key] = np.full(size, self.graph.constant(0), object), tensor
        nodes = np.asarray(nodes, object)
        own[0][places] = (
            nodes if nodes.size == len(places) else np.broadcast_to(nodes, tensor.shape)
        ).ravel()


def user_frames() -> Iterator[FrameType]:
    """Of the user's functions that the traced call is now within."""
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not Tracer.run.__code__:
        if not frame.f_code.co_filename.startswith(_LIBRARIES):
            yield frame
        frame = frame.f_back


def storage(tensor: Tensor) -> int:
    """What the views of one tensor share. Sparse tensors and wrappers have none, and stand alone."""
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and torch._C._has_storage(tensor)
    return tensor.untyped_storage()._cdata if is_plain else id(tensor)


def _places(tensor: Tensor) -> np.ndarray:
    if storage(tensor) == id(tensor) or tensor.is_neg():
        raise Untraceable("it uses a tensor that is sparse, or of a class of its own")
    if tensor.numel() > MOST_NODES:
        raise Untraceable(
            f"it computes with a tensor of shape {tuple(tensor.shape)}, which torch does faster"
        )
    return places(tensor.shape, tensor.stride(), tensor.storage_offset())


@lru_cache(256)
def places(shape: tuple[int, ...], strides: tuple[int, ...], offset: int) -> np.ndarray:
    """Where the entries of such a view lie in its storage."""
    axes = np.indices(shape, sparse=True)
    return np.broadcast_to(sum((axis * step for axis, step in zip(axes, strides)), offset), shape).ravel()


@lru_cache(1024)
def _catches(code: CodeType) -> bool:
    return any(one.opname == "POP_EXCEPT" for one in dis.get_instructions(code))


@cache
def _described(func: Any) -> tuple[str | None, bool]:
    """The name of its rule, or `None` for a view. Then whether it writes into an argument."""
    name = func.overloadpacket.__name__
    is_view = func.is_view or name in ("_unsafe_view", "unsafe_split") or torch.Tag.inplace_view in func.tags
    if is_view and not name.startswith(("lift_fresh", "resize", "set_")):
        return None, False
    return name if name.endswith("__") else name.removesuffix("_"), func._schema.is_mutable


def _tensors(values: Sequence[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += _tensors(value)
    return found
