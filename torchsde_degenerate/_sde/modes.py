"""The modes in which the user's code runs. Several threads may be in them at once."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from .._base.guarding import naming_errors
from .._base.limits import LARGEST_STATE
from .._compile.session import session

if TYPE_CHECKING:
    from .dynamics import Dynamics

_LARGE_MODEL = 2**16  # Parameters, from which an SDE's own arithmetic gains from several threads.
_HOLDERS: Counter[int] = Counter()  # By id: the calls in progress that keep a module out of training mode.
_COUNTING = threading.Lock()


@contextmanager
def evaluating(*models: Any) -> Iterator[None]:
    """Eval mode, so that dropout adds no noise and batch norm learns nothing, till the last exit."""
    modules = [part for model in models if isinstance(model, nn.Module) for part in model.modules()]
    with _COUNTING:
        held = [module for module in modules if module.training or id(module) in _HOLDERS]
        for module in held:
            module.training = False
            _HOLDERS[id(module)] += 1
    try:
        yield
    finally:
        with _COUNTING:
            for module in held:
                _HOLDERS[id(module)] -= 1
                if not _HOLDERS[id(module)]:
                    del _HOLDERS[id(module)]
                    module.training = True


@contextmanager
def simulating(dynamics: Dynamics, *models: Any) -> Iterator[None]:
    """No graph, no reduced precision, the SDE and `models` in eval mode, and one trace of each function."""
    exact = torch.autocast(dynamics.like.device.type, enabled=False)
    with torch.no_grad(), exact, evaluating(dynamics.sde, *models), naming_errors(), session():
        yield


@contextmanager
def few_threads(dynamics: Dynamics) -> Iterator[None]:
    """One thread for a small SDE. Its operations gain little from more, which stall on a busy machine."""
    weights = dynamics.sde.parameters() if isinstance(dynamics.sde, nn.Module) else ()
    is_large = dynamics.n > LARGEST_STATE // 4 or sum(weight.numel() for weight in weights) > _LARGE_MODEL
    threads = torch.get_num_threads()
    if is_large or threads == 1:
        yield
        return
    torch.set_num_threads(1)
    try:
        # That also set the number with which new threads begin. Another thread can put only that back.
        restoring = threading.Thread(target=torch.set_num_threads, args=(threads,))
        restoring.start()
        restoring.join()
        yield
    finally:
        torch.set_num_threads(threads)
