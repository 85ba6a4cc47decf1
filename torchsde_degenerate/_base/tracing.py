"""Repeating a function's tensor operations without its Python.

A step through `torch.vmap` costs several times its arithmetic. So a loop over steps records the operations
once, leaves out those that are unused or the same at every step, and repeats the rest.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from .substitution import tensors_in

Function = Callable[..., Sequence[Tensor]]

_RECORDED, _CHECKED = 2, 3  # Which of the calls. Most that are not part of a loop come only once.
_MOST_VALUES = 2**17  # Of the inputs. With more, the arithmetic is all that counts.


@dataclass
class _Calls:
    fixed: Tensor
    count: int = 0
    trace: _Trace | None = None


_CALLS: ContextVar[dict[Hashable, _Calls] | None] = ContextVar("calls", default=None)


@contextmanager
def tracing() -> Iterator[None]:
    """For one loop, during which the user's model does not change."""
    token = _CALLS.set({})
    try:
        yield
    finally:
        _CALLS.reset(token)


def traced(key: Hashable, fixed: Tensor, function: Function, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """`function(*inputs)`, which is the same function wherever `key` and the values of `fixed` are.

    It must be unable to branch on its inputs or take them out of torch, as it is under `torch.vmap`.
    A result that depends on no input is the same tensor at every call, so none may be written into.
    """
    if (known := _CALLS.get()) is None or torch.is_grad_enabled() or inputs[0].numel() > _MOST_VALUES:
        return function(*inputs)
    calls = known.setdefault((key, *((one.shape, one.stride(), one.dtype) for one in inputs)), _Calls(fixed))
    if not torch.equal(calls.fixed, fixed):
        return function(*inputs)
    calls.count += 1
    if calls.count > _CHECKED and calls.trace is not None:
        return calls.trace(inputs)
    if calls.count == _RECORDED:
        with _Recorder(inputs) as recorder:
            results = function(*inputs)
        calls.trace = recorder.trace(results)
        return results
    if calls.trace is None:
        return function(*inputs)
    trace, calls.trace = calls.trace, None  # It is kept only if it gives what the function does.
    repeated, results = trace([one.clone() for one in inputs]), function(*inputs)
    if all(one.isclose(other, 0, 0, True).all() for one, other in zip(repeated, results)):
        calls.trace = trace
    return results


class _Operation(NamedTuple):
    """`arguments` and `result` are places in a list of values."""

    function: Callable[..., Any]
    arguments: list[int]
    keywords: dict[str, Any]
    result: int
    has_effect: bool = False  # It writes into an argument, or only checks one.


class _Trace:
    def __init__(self, values: list[Any], operations: list[_Operation], results: list[int]) -> None:
        self.values, self.results, needed = values, results, set(results)
        self.steps: list[tuple[Any, ...]] = []
        for one in reversed(operations):
            if one.result in needed or one.has_effect:
                spent = set(one.arguments) - needed  # No later operation reads these.
                self.steps.append((one.function, one.arguments, one.keywords, one.result, spent))
                needed.update(one.arguments)
        self.steps.reverse()

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        values = [*inputs, *self.values[len(inputs) :]]
        take = values.__getitem__
        for function, arguments, keywords, result, spent in self.steps:
            values[result] = function(*map(take, arguments), **keywords)
            for place in spent:
                values[place] = None
        return [values[place] for place in self.results]


class _Recorder(TorchDispatchMode):
    """A tensor *varies* if it derives from the inputs. Operations on no such tensor give constants."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.values: list[Any] = []
        self.varying: dict[int, int] = {}  # Their places, by their identity.
        self.operations: list[_Operation] = []
        for one in inputs:
            self._varies(one)
        self.is_sound = len(self.varying) == len(inputs)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, writes = func(*args, **(kwargs or {})), func._schema.is_mutable
        if self._holds_varying(kwargs) or (writes and id(args[0]) not in self.varying):
            self.is_sound = False
        elif self._holds_varying(args):
            self._record(func, args, kwargs or {}, result, writes or result is None)
            for index, one in enumerate(result) if isinstance(result, tuple | list) else ():
                self._record(operator.getitem, (result, index), {}, one)
        return result

    def trace(self, results: Sequence[Tensor]) -> _Trace | None:
        places, made = [self._place(one) for one in results], {one.result for one in self.operations}
        constants = [None if place in made else one for place, one in enumerate(self.values)]
        return _Trace(constants, self.operations, places) if self.is_sound else None

    def _holds_varying(self, values: Any) -> bool:
        return any(id(one) in self.varying for one in tensors_in(values))

    def _varies(self, value: Any) -> int:
        self.values.append(value)
        if isinstance(value, Tensor | tuple | list):
            self.varying[id(value)] = len(self.values) - 1
        return len(self.values) - 1

    def _record(self, function: Any, args: Any, kwargs: Any, result: Any, has_effect: bool = False) -> None:
        arguments = [self._place(one) for one in args]
        self.operations.append(_Operation(function, arguments, kwargs, self._varies(result), has_effect))

    def _place(self, value: Any) -> int:
        if id(value) not in self.varying and self._holds_varying(value):  # A list of tensors.
            self._record(lambda *items: items, value, {}, value)
        if id(value) in self.varying:
            return self.varying[id(value)]
        self.values.append(value)
        return len(self.values) - 1
