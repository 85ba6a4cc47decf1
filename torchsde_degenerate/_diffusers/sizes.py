"""Make a stock pixel-space pipeline draw images of another size than its network was trained on."""

from __future__ import annotations

import copy
import inspect
from typing import Any

import numpy as np
from diffusers import UNet2DModel

from .._base.inputs import check_count
from .networks import unwrapped
from .operators import Inputs, Masked


def own_size(pipeline: Any) -> tuple[int, int] | None:
    size = getattr(getattr(getattr(pipeline, "unet", None), "config", None), "sample_size", None)
    return None if size is None else tuple(np.broadcast_to(size, 2).tolist())


def chosen_size(pipeline: Any, inputs: list[Inputs], height: Any, width: Any) -> tuple[int, int] | None:
    """`None` leaves the size to the pipeline."""
    masked = [tuple(one.y.shape[2:]) for one in inputs if isinstance(one, Masked)]
    if height is None and width is None and not masked:
        return None
    usual = masked[0] if masked else own_size(pipeline) or (None, None)
    size = (
        check_count(usual[0] if height is None else height, "height"),
        check_count(usual[1] if width is None else width, "width"),
    )
    if other := set(masked) - {size}:
        raise ValueError(f"With a mask, y must have the size {size} of the images; got {other.pop()}.")
    return size


def resize_call(pipeline: Any, height: int, width: int) -> dict[str, int]:
    """The keywords that ask for that size. If `pipeline` takes none it is changed, so pass a copy."""
    if {"height", "width"} <= inspect.signature(pipeline.__call__).parameters.keys():
        return {"height": height, "width": width}
    if own_size(pipeline) in (None, (height, width)):
        return {}
    if isinstance(unwrapped(pipeline.unet), UNet2DModel):
        multiple = 2 ** (len(pipeline.unet.config.block_out_channels) - 1)
        if height % multiple or width % multiple:
            raise ValueError(
                f"This network halves its images, so their height and width must be multiples of {multiple}; "
                f"got {height} × {width}. Crop or pad them."
            )
    # Such a pipeline reads the size from its network's config. A shallow copy shares the weights.
    unet, config = copy.copy(pipeline.unet), copy.copy(pipeline.unet.config)
    vars(config)["sample_size"] = height, width
    vars(unet).update(config=config, _internal_dict=config)  # diffusers' models read the second.
    vars(pipeline)["unet"] = unet
    return {}
