"""Threads take turns with what they all share: torch's global generator, and the user's tensors.

Any number of our calls may read those tensors at once. One that must write other values into them waits until
the rest have ended or are waiting too. There is only one lock, so no two threads can block each other.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

_TURN, _CHANGED = threading.RLock(), threading.Condition()
_READERS: set[int] = set()


@contextmanager
def turn(is_alone: bool = False) -> Iterator[None]:
    """No other thread has its turn meanwhile. If `is_alone`, none is `reading` either."""
    was_reading = _mark(False)
    try:
        _TURN.acquire()
    finally:
        _mark(was_reading)
    try:
        with _CHANGED:
            _CHANGED.wait_for(lambda: not is_alone or {threading.get_ident()} >= _READERS)
        yield
    finally:
        _TURN.release()


@contextmanager
def reading() -> Iterator[None]:
    """Within it, the user's tensors hold no other thread's values."""
    with turn():
        was_reading = _mark(True)
    try:
        yield
    finally:
        _mark(was_reading)


def _mark(is_reading: bool) -> bool:
    """Gives what this thread was before."""
    with _CHANGED:
        was_reading = (own := threading.get_ident()) in _READERS
        (_READERS.add if is_reading else _READERS.discard)(own)
        _CHANGED.notify_all()
    return was_reading
