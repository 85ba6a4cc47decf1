"""The span of one public call, in which the user's code is taken not to change and so is traced only once."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import torch

from .._base.turns import reading
from .tracer import active


class Session(NamedTuple):
    threads: int  # Torch's number when the call began.
    known: dict[Any, Any]  # What has been traced.


_SESSION: ContextVar[Session | None] = ContextVar("session", default=None)
_IS_EAGER = ContextVar("is_eager", default=False)


@contextmanager
def session() -> Iterator[Session]:
    """The present one, or a new one."""
    if (own := _SESSION.get()) is not None:
        yield own
        return
    token = _SESSION.set(own := Session(torch.get_num_threads(), {}))
    try:
        with reading():
            yield own
    finally:
        _SESSION.reset(token)


def present() -> Session | None:
    return _SESSION.get()


def threads() -> int:
    return torch.get_num_threads() if (own := _SESSION.get()) is None else own.threads


@contextmanager
def eagerly(is_eager: bool = True) -> Iterator[None]:
    """Within it everything runs in torch, from the same random numbers."""
    token = _IS_EAGER.set(is_eager or _IS_EAGER.get())
    try:
        yield
    finally:
        _IS_EAGER.reset(token)


def may_compile() -> bool:
    """Compiled code keeps no graph for autograd."""
    return not (torch.is_grad_enabled() or _IS_EAGER.get() or active())
