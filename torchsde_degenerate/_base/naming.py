"""The names by which users refer to the tensors of their code, and the arguments that it takes."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from .substitution import source

_DEPTH = 5  # Of attributes and closures, within which a name is looked for.
_LONGEST = 1000  # A longer list holds data, not parameters.


def plain_name(name: str) -> str:
    """As it would be without `torch.compile`, which keeps a module under `_orig_mod`."""
    return name.replace("_orig_mod.", "")


def uncompiled(code: Any) -> Any:
    """The module or function that `torch.compile` was given, or else `code` itself."""
    if isinstance(code, nn.Module):
        inner = code._modules.get("_orig_mod")
    else:
        # A decorator copies the attributes of what it wraps, so the two must agree.
        inner = getattr(code, "_torchdynamo_orig_callable", None) if inspect.isfunction(code) else None
        inner = inner if inner is not None and inner is getattr(code, "__wrapped__", None) else None
    return code if inner is None else uncompiled(inner)


def registered(owners: Mapping[str, Any]) -> Iterator[tuple[str, Tensor]]:
    """The parameters and buffers of the `owners` that are modules. An owner's key is its prefix."""
    for prefix, owner in owners.items():
        if isinstance(owner, nn.Module):
            for name, tensor in (*owner.named_parameters(prefix), *owner.named_buffers(prefix)):
                yield plain_name(name), tensor


def named_tensors(owners: Mapping[str, Any]) -> Iterator[tuple[str, Tensor]]:
    """Registered tensors, then any in attributes or closures, nearest first. One may have several names."""
    yield from registered(owners)
    for depth in range(_DEPTH):
        for prefix, owner in owners.items():
            yield from _reachable(prefix, owner, depth)


def _reachable(name: str, value: Any, depth: int) -> Iterator[tuple[str, Tensor]]:
    if isinstance(value, Tensor):
        yield name, source(value)
        return
    if not depth or inspect.ismodule(value) or inspect.isclass(value):
        return
    value = uncompiled(value)
    parts: dict[Any, Any] = {}
    if inspect.isfunction(value) or inspect.ismethod(value):
        variables, parts = inspect.getclosurevars(value), {"": getattr(value, "__self__", None)}
        defaults = {label: one.default for label, one in inspect.signature(value).parameters.items()}
        for label, part in {**variables.globals, **variables.nonlocals, **defaults}.items():
            yield from _reachable(label, part, depth - 1)
    elif isinstance(value, functools.partial):
        parts = {"": value.func} | dict(enumerate(value.args)) | value.keywords
    elif isinstance(value, nn.Module):
        parts = dict(value.named_parameters()) | dict(value.named_buffers()) | dict(value.named_children())
        parts |= {key: part for key, part in vars(value).items() if not key.startswith("_")}
    elif isinstance(value, (dict, list, tuple)) and len(value) <= _LONGEST:
        parts = value if isinstance(value, dict) else dict(enumerate(value))
    elif hasattr(value, "__dict__"):
        parts = vars(value)
    for key, part in parts.items():
        yield from _reachable(".".join(filter(None, (name, plain_name(str(key))))), part, depth - 1)


def arguments(function: Callable[..., Any]) -> list[inspect.Parameter] | None:
    """`None` for a function that does not tell, such as one of torch's own."""
    function = uncompiled(function)
    try:
        signature = inspect.signature(function.forward if isinstance(function, nn.Module) else function)
    except (TypeError, ValueError):
        return None
    return list(signature.parameters.values())


def keywords(function: Callable[..., Any], offered: Collection[str]) -> list[str]:
    """Those of the `offered` that `function` takes after its first argument."""
    later = (arguments(function) or [])[1:] if offered else []
    takes_any = any(one.kind == one.VAR_KEYWORD for one in later)
    return [name for name in offered if takes_any or any(one.name == name for one in later)]
