"""Running the user's code at other values of its tensors.

`changed` writes the values into the tensors, which no use of them can miss. `Substitution` hands them to
each torch operation instead, so that `torch.vmap` can run many at once. It cannot see into TorchScript or a
nested `vmap`, so it is used only where it has been found to agree with `changed`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .turns import turn


@contextmanager
def changed(tensors: Sequence[Tensor], values: Sequence[Tensor]) -> Iterator[None]:
    """The `tensors` hold the `values` for a while, unseen by our other calls and by autograd's versions."""
    if not tensors:
        yield
        return
    with turn(is_alone=True):
        before = [tensor.data.clone() for tensor in tensors]
        try:
            _write(tensors, values)
            yield
        finally:
            _write(tensors, before)


def _write(tensors: Sequence[Tensor], values: Sequence[Tensor]) -> None:
    for tensor, value in zip(tensors, values):
        tensor.data.copy_(value.detach())


def tensors_in(values: Any) -> Iterator[Tensor]:
    if isinstance(values, Tensor):
        yield values
    elif isinstance(values, (tuple, list, dict)):
        for value in values.values() if isinstance(values, dict) else values:
            yield from tensors_in(value)


def source(tensor: Tensor) -> Tensor:
    """The parameter that `tensor` is a view of, as a distribution's broadcast makes one, or else itself."""
    base = tensor._base
    return base if base is not None and base.requires_grad and base.is_leaf else tensor


class Usage(TorchFunctionMode):
    """Collects the tensors from outside that require a gradient."""

    def __init__(self) -> None:
        self.used: dict[int, Tensor] = {}
        self.made: dict[int, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for tensor in tensors_in((args, kwargs)):
            if tensor.requires_grad and id(tensor) not in self.made:
                self.used[id(tensor)] = tensor
        result = func(*args, **(kwargs or {}))
        self.made |= {id(tensor): tensor for tensor in tensors_in(result)}
        return result


class Substitution(TorchFunctionMode):
    """Within it, `values` stand in for `originals`, and for views of them.

    Attributes:
        was_needed: Whether any operation was given one of them.
        verdicts: If it is a list, it collects the checks that distributions make of their arguments, which
            then raise no error. Under `vmap`, one bad row would otherwise fail them all.
    """

    def __init__(
        self, originals: Sequence[Tensor], values: Sequence[Tensor], verdicts: list[Tensor] | None = None
    ) -> None:
        self._values = {id(original): value for original, value in zip(originals, values)}
        self.was_needed, self.verdicts = False, verdicts

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch._is_all_true and self.verdicts is not None:
            self.verdicts.append(args[0])
            return True
        if not kwargs:
            return func(*map(self._replaced, args))
        return func(*map(self._replaced, args), **{key: self._replaced(one) for key, one in kwargs.items()})

    def _replaced(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if (found := self._values.get(id(value))) is None:
                if (base := value._base) is None or id(base) not in self._values:
                    return value
                found = self._values[id(base)].reshape(-1)[_places(value, base)]
            self.was_needed = True
            return found
        return type(value)(map(self._replaced, value)) if type(value) in (list, tuple) else value


def _places(view: Tensor, base: Tensor) -> Tensor:
    """For each entry of `view`, its place in the flattened `base`, whose memory may be in any order."""
    places = torch.empty_strided(base.shape, base.stride(), dtype=torch.long, device=base.device)
    places.copy_(torch.arange(base.numel(), device=base.device).view(base.shape))
    return places.as_strided(view.shape, view.stride(), view.storage_offset() - base.storage_offset())
