"""Sample a frozen pixel-space pipeline given a linear measurement of its image, with no training."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

import torch
from diffusers.utils import BaseOutput
from torch import Tensor

from .._base.inputs import check_count
from .loop import count_prompts
from .operators import read_inputs
from .restorers import Guided, Weighted
from .sizes import chosen_size


@dataclass
class RestoreOutput(BaseOutput):
    """What `restore` returns.

    Attributes:
        images: `num_samples` for each input, grouped by input.
        ess: Each image was picked from the worth of `ess * num_particles` independent ones.
    """

    images: Any
    ess: Tensor


@torch.inference_mode(False)  # Autograd gives the operator's transpose.
@torch.no_grad()
def restore(
    pipeline: Any,
    y: Any,
    operator: Any,
    *,
    noise_std: float = 0.0,
    num_samples: int = 1,
    num_particles: int = 1,
    height: int | None = None,
    width: int | None = None,
    generator: torch.Generator | list[torch.Generator] | None = None,
    **call: Any,
) -> RestoreOutput:
    """Sample the images of `pipeline(**call)` given y = `operator(images)` + noise.

    Args:
        pipeline: One that denoises pixels, with a DDPM or DDIM scheduler. It is left as it is.
        y: A batch of measurements, real or complex, or pictures.
        operator: A linear torch function of `(N, C, H, W)` in [0, 1]. Or a mask, white where pixels are
            repainted; then y holds the images. Or a list with one of those for each input.
        noise_std: The Gaussian noise on each value of y, or on each part of a complex one. The rounding of a
            picture to 8 bits is added to it. With zero, y is met to rounding.
        num_samples: How many independent images to draw for each input.
        num_particles: Each image is picked from this many. One is fast and approximate. More converge to the
            pipeline's own law given y.
        height, width: The size of the images. The default is that of y under a mask, and else the network's.
        generator: One, or one for each image.
        call: The pipeline's own arguments, with one prompt or one for each input. For one particle,
            `num_inference_steps` is 20 by default.
    """
    inputs, count = read_inputs(y, operator), check_count(num_particles, "num_particles")
    num_inputs, noise_std = sum(len(one.y) for one in inputs), _read_noise(noise_std)
    if (prompts := count_prompts(call)) not in (1, num_inputs):
        raise ValueError(f"Expected one prompt, or one for each y; got {prompts} for {num_inputs}.")
    size, num_samples = chosen_size(pipeline, inputs, height, width), check_count(num_samples, "num_samples")
    groups, kind = num_inputs * num_samples, Guided if count == 1 else Weighted
    generators = _read_generators(generator, groups)
    if count > 1 and isinstance(generators, list):  # The particles of a run share one generator.
        each = [one.select(i) for one in inputs for i in range(len(one.y))]
        runs = [
            (kind(pipeline, _for_input(call, k // num_samples), 1, count, own), [each[k // num_samples]])
            for k, own in enumerate(generators)
        ]
    else:
        runs = [(kind(pipeline, call, groups, count, generators), inputs)]
    images, ess = [], []
    while runs:  # A finished run's particles are dropped.
        loop, some = runs.pop(0)
        images.append(loop.run(some, noise_std, size))
        ess.append(loop.ess())
    return RestoreOutput(loop.output(torch.cat(images)), torch.cat(ess))


def _read_generators(generator: Any, count: int) -> torch.Generator | list[torch.Generator] | None:
    if isinstance(generator, torch.Generator | None):
        return generator
    is_list = isinstance(generator, list | tuple) and all(isinstance(g, torch.Generator) for g in generator)
    if not is_list or len(generator) != count:
        got = len(generator) if is_list else f"{generator!r:.80}"
        raise ValueError(f"Expected one torch.Generator, or one for each of {count} images; got {got}.")
    return list(generator)


def _read_noise(noise_std: Any) -> float:
    try:
        noise = torch.as_tensor(noise_std, dtype=torch.float64).item()
    except (TypeError, ValueError, RuntimeError):
        noise = math.nan
    if not 0 <= noise < math.inf:
        raise ValueError(
            f"noise_std must be one number, zero or more; got {noise_std!r:.80}. If it differs between "
            "values, divide y and the operator by it, and pass 1."
        )
    return noise


def _for_input(call: dict[str, Any], i: int) -> dict[str, Any]:
    if count_prompts(call) == 1:
        return call
    return {
        key: value[i : i + 1] if "prompt" in key and isinstance(value, list | Tensor) else value
        for key, value in call.items()
    }
