"""An image model's network and subspace as JSON and tensors. Only diffusers' own classes are ever built."""

from __future__ import annotations

import json
from typing import Any

import diffusers
import torch
from torch import Tensor, nn

from .._base.random import seeded
from .._io.folder import Part
from .scheduler import DegenerateBridgeScheduler
from .subspace import ImageSubspace

_OURS = {"scheduler": DegenerateBridgeScheduler, "subspace": ImageSubspace}


def pack(name: str, component: Any) -> Part:
    """What could not be loaded again is refused now, while the user still has it."""
    if type(component) is not _class_of(name, type(component).__name__):
        kind = f"a {_OURS[name].__name__}" if name in _OURS else "one of diffusers' own model classes"
        raise TypeError(
            f"Code is never saved, so only {kind} can be saved as {name}; got {type(component)}. Keep its "
            f"state yourself, and pass it to the pipeline as {name}=."
        )
    config = json.loads(component.to_json_string())
    if name == "scheduler":
        return config, {}
    tensors = component.state_dict()
    if any(tensor.is_meta for tensor in tensors.values()):
        raise ValueError(f"{name} is offloaded and cannot be saved. Call remove_all_hooks() first.")
    expected = _empty(type(component), config).state_dict()
    if odd := sorted(_shapes(tensors) ^ _shapes(expected)):
        raise ValueError(
            f"{name} no longer fits its config at {odd[0][0]}, so it could not be loaded again. Fuse and "
            "unload any adapter, and note changed layers with register_to_config."
        )
    return config, tensors


def unpack(name: str, part: Part, dtype: torch.dtype | None) -> Any:
    config, tensors = part
    if (kind := _class_of(name, config["_class_name"])) is None:
        raise ValueError(
            f"The folder names the foreign class {config['_class_name']!r} for {name!r}; expected one of the "
            f"model classes of diffusers {diffusers.__version__}. Code that a folder names is never loaded."
        )
    if name == "scheduler":
        return kind.from_config(config)
    # `assign` keeps each tensor's saved dtype.
    tensors, model = {key: value.clone() for key, value in tensors.items()}, _empty(kind, config)
    model.load_state_dict(tensors, assign=True)
    held = [value for one in model.modules() for value in (*one.buffers(False), *vars(one).values())]
    if any(isinstance(value, Tensor) and value.is_meta for value in held):
        # Some tables, such as a transformer's positions, are computed and not saved.
        with seeded(0), torch.device("cpu"):
            model = nn.Module.to(kind.from_config(config), dtype=model.dtype)
        model.load_state_dict(tensors, assign=True)
    return nn.Module.to(model.eval(), dtype=dtype)  # diffusers' own `to` warns of every cast.


def _class_of(name: str, class_name: str) -> Any:
    if name in _OURS:
        return _OURS[name]
    kind = getattr(diffusers, class_name, None)
    return kind if isinstance(kind, type) and issubclass(kind, diffusers.ModelMixin) else None


def _empty(kind: Any, config: dict[str, Any]) -> Any:
    """On the meta device, not even a damaged config allocates anything."""
    with torch.device("meta"):
        return kind.from_config(config)


def _shapes(tensors: dict[str, Tensor]) -> set[tuple[str, torch.Size]]:
    return {(key, value.shape) for key, value in tensors.items()}
