"""Calling users' functions at states that their own paths may never visit."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

T = TypeVar("T")

_SEPARATE_FAILURES = 64  # Rows that are found one by one, before neighbours are judged together.
_WITNESSES = 8  # Evenly spaced rows that speak for those between them.
_IS_GUARDED = ContextVar("is_guarded", default=True)
_CAUGHT: ContextVar[list[Exception] | None] = ContextVar("caught", default=None)


def guarded(fn: Callable[[Tensor], T], x: Tensor, safe: Tensor) -> tuple[T, Tensor | None]:
    """`fn(x)`, with the row `safe` in place of those on which it raises, and which those are, if any.

    An error that has nothing to do with the rows reaches the caller as it is.
    """
    try:
        return fn(x), None
    except Exception as error:
        if not _IS_GUARDED.get():
            raise
        safe = safe.to(x)
        fn(safe.repeat(2, 1))
        if (caught := _CAUGHT.get()) is not None:
            caught[:] = [error]
    failed = ~x.isfinite().all(1)
    with suppress(Exception), _Invalid(failed):
        fn(x.detach())
    _mark_failures(fn, x.detach(), safe, failed)
    return fn(torch.where(failed[:, None], safe, x)), failed


def is_guarded() -> bool:
    return _IS_GUARDED.get()


def wants_cause() -> bool:
    """Whether a refusal would show an error of the user's code, and none has been caught yet."""
    return _CAUGHT.get() == []


def raised_by(work: Callable[[], Any]) -> Exception | None:
    """What `work` raises when nothing is guarded."""
    token = _IS_GUARDED.set(False)
    try:
        work()
    except Exception as error:
        return error
    finally:
        _IS_GUARDED.reset(token)
    return None


@contextmanager
def naming_errors() -> Iterator[None]:
    """A refusal from within also shows the last error that a guard caught, which may well be its cause."""
    token = _CAUGHT.set(_CAUGHT.get() or [])
    try:
        yield
    except (ValueError, RuntimeError) as refusal:
        with_cause(refusal)
        raise
    finally:
        _CAUGHT.reset(token)


def with_cause(refusal: Exception) -> Exception:
    """As in `naming_errors`, for one that is raised later."""
    is_plain = type(refusal) in (ValueError, RuntimeError) and refusal.__cause__ is None
    for error in _CAUGHT.get() or ():
        if is_plain and repr(error) != repr(refusal):
            refusal.args = (f"{refusal} On some states that were tried, your code raised {error!r:.300}.",)
            refusal.__cause__ = error
    return refusal


class _Invalid(TorchFunctionMode):
    """Marks the rows that a distribution's own checks reject, in one call rather than by bisection."""

    def __init__(self, failed: Tensor) -> None:
        self.failed = failed

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch._is_all_true and args[0].shape[:1] == self.failed.shape:
            self.failed |= ~args[0].reshape(len(self.failed), -1).all(1)
            return True
        return func(*args, **(kwargs or {}))


def _mark_failures(fn: Callable[[Tensor], Any], x: Tensor, safe: Tensor, failed: Tensor) -> None:
    """By bisection, at a few calls for each row that fails.

    Code tends to fail on a whole range of one coordinate. So once many rows have failed, the rest are sorted
    along the one that is to blame, and a stretch whose witnesses all fail is taken to fail throughout.
    """

    def fails(states: Tensor) -> bool:
        try:
            fn(states)
        except Exception:
            return True
        return False

    def fails_throughout(rows: Tensor, blamed: int) -> bool:
        witnesses = rows[torch.linspace(0, len(rows) - 1, _WITNESSES, device=rows.device).long()].unique()
        holds_safe = x[rows[0], blamed] <= safe[0, blamed] <= x[rows[-1], blamed]
        return not holds_safe and all(map(fails, x[witnesses].split(1)))

    parts, found, blamed = [(~failed).nonzero()[:, 0]], 0, None
    while parts:
        if not len(rows := parts.pop()) or not fails(x[rows]):
            continue
        if len(rows) > 1 and (blamed is None or not fails_throughout(rows, blamed)):
            parts += rows.chunk(4)
            continue
        failed[rows], found = True, found + 1
        if found == _SEPARATE_FAILURES and parts:
            columns, rest = torch.arange(x.shape[1], device=x.device), torch.cat(parts)
            cures = (j for j in range(len(columns)) if not fails(torch.where(columns == j, safe, x[rows])))
            if (blamed := next(cures, None)) is not None:
                parts = [rest[x[rest, blamed].argsort()]]


def guarded_values(fn: Callable[[Tensor], Tensor], x: Tensor, safe: Tensor) -> Tensor:
    """`fn(x)` as `(N, k)` in the dtype of `x`, with NaN in the rows on which it raises."""
    values, failed = guarded(fn, x, safe)
    values = values.to(x.dtype)
    return values if failed is None else values.masked_fill(failed[:, None], torch.nan)
