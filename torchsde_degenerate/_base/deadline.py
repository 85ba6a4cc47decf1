"""A limit on the time of one call. When it is up, the call ends as it does on Ctrl-C."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from .inputs import check_positive


class OutOfTime(KeyboardInterrupt):
    """`max_seconds` have passed."""


_DEADLINE: ContextVar[tuple[float, Callable[[], object]] | None] = ContextVar("deadline", default=None)


def end_after(max_seconds: float | None) -> float | None:
    """The clock's reading after that long."""
    return None if max_seconds is None else time.monotonic() + check_positive(max_seconds, "max_seconds")


@contextmanager
def deadline(end: float | None, has_result: Callable[[], object] = lambda: True) -> Iterator[None]:
    """After the `end`, `check_time` raises once, as soon as there is a result to return."""
    token = _DEADLINE.set(None if end is None else (end, has_result))
    try:
        yield
    finally:
        _DEADLINE.reset(token)


def check_time() -> None:
    if (own := _DEADLINE.get()) is not None and time.monotonic() > own[0] and own[1]():
        _DEADLINE.set(None)
        raise OutOfTime


def cause(interrupt: KeyboardInterrupt) -> str:
    return "was interrupted" + " by max_seconds" * isinstance(interrupt, OutOfTime)
