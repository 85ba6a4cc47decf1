"""Sequential Monte Carlo inside a stock pipeline's own loop, for `steer` and `restore`.

The particles are the pipeline's batch, and its loop runs the network. Each call of its scheduler becomes one
sampling step. The pipeline also finishes the images, so its safety checker sees every one.
"""

from __future__ import annotations

import copy
import functools
import inspect
import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._base.inputs import check_choice, check_count
from .._base.limits import check_memory
from .._smc.genealogy import Families
from .._smc.protocols import Condition, Draw
from .._smc.step import unborn
from .._smc.stepwise import PlainProposal, PlainTransition, step
from .images import as_output

_COUNT_ARGUMENTS = ("num_images_per_prompt", "batch_size")
_DEFENSIVE_SHARE = 0.1  # The usual one: a resampling then multiplies no weight by more than ten.


def count_prompts(call: dict[str, Any]) -> int:
    prompts = call.get("prompt_embeds") if call.get("prompt") is None else call["prompt"]
    return 1 if prompts is None or isinstance(prompts, str) else check_count(len(prompts), "len(prompt)")


def is_latent(pipeline: Any) -> bool:
    return any(getattr(pipeline, name, None) is not None for name in ("vae", "vqvae", "vqgan", "movq"))


class Loop:
    """One call of a pipeline on `groups` independent systems of `count` particles. Subclasses give `step`.

    Attributes:
        pipeline: A shallow copy, which shares the networks, and takes whatever the call would change.
        eta: DDIM's noise level, or `None` for a pipeline that does not take it.
        generator: One, or a list with one for each group if each has one particle.
    """

    def __init__(self, pipeline: Any, call: dict[str, Any], groups: int, count: int, generator: Any) -> None:
        if not callable(pipeline) or getattr(pipeline, "scheduler", None) is None:
            raise TypeError(
                f"pipeline must be a diffusers pipeline with a scheduler; got a {type(pipeline).__name__}."
            )
        check_memory((groups * count, 1024), torch.float32, "These particles", "Ask for fewer")
        self.output_type = call.get("output_type", "pil")
        check_choice(self.output_type, "output_type", ("pil", "np", "pt"))
        self.parameters = parameters = inspect.signature(pipeline.__call__).parameters
        self.eta = call.get("eta", parameters["eta"].default) if "eta" in parameters else None
        size = {_check_pipeline(pipeline, parameters, call): groups * count // count_prompts(call)}
        # Only "np" means the same everywhere: DeepFloyd's "pt" is in [−1, 1], and skips its safety checker.
        self.call = call | size | {"generator": generator, "output_type": "np"}
        self.groups, self.count, self.generator = groups, count, generator
        self.particles = unborn(groups, count, torch.device("cpu"))  # Not every accelerator has float64.
        self.families, self.k = Families(), 0
        self.pipeline, self.scheduler = copy.copy(pipeline), copy.deepcopy(pipeline.scheduler)

    def step(self, arguments: dict[str, Any]) -> Any:
        """What the scheduler's `step` returns to the pipeline, given these arguments."""
        raise NotImplementedError

    def images(self) -> Tensor:
        """Run the pipeline. Gives `(N, C, H, W)` in [0, 1], on the device of its samples."""
        own_step = self.scheduler.step

        @functools.wraps(own_step)  # Pipelines inspect the scheduler's class and its step's signature.
        def intercepted(*args: Any, **kwargs: Any) -> Any:
            arguments = inspect.signature(own_step).bind(*args, **kwargs).arguments
            self._check(arguments["sample"])
            return self.step(arguments)

        self.scheduler.step = intercepted
        vars(self.pipeline)["scheduler"] = self.scheduler
        images = self.pipeline(**self.call).images
        if np.ndim(images) != 4 or len(images) != len(self.particles.x):
            raise ValueError(
                f"Expected {len(self.particles.x)} images from the pipeline; got shape {np.shape(images)}."
            )
        if isinstance(images, np.ndarray):
            images = torch.from_numpy(images).permute(0, 3, 1, 2).contiguous()
        return check_finite(images).to(self.particles.x.device)

    def advance(
        self, x: Tensor, transition: PlainTransition, condition: Condition, proposal: PlainProposal
    ) -> None:
        particles = replace(self.particles, x=x.flatten(1))
        self.particles = step(
            transition, condition, proposal, self.k, particles, self.generator, [self.families]
        )
        self.k += 1

    def follow(self, x: Tensor) -> None:
        """A step to `x` that changes no weight."""
        self.particles, self.k = replace(self.particles, x=x.flatten(1)), self.k + 1

    def position(self, timestep: Any) -> int:
        """The index of `timestep`. It is not `k` in an image-to-image pipeline, which starts part way."""
        return int((self.scheduler.timesteps - float(timestep)).abs().argmin())

    def ess(self) -> Tensor:
        """`(groups,)`, as a share. Particles with one ancestor count as one."""
        return 1 / (1 + self.count * self.families.variance(self.particles))

    def output(self, images: Tensor) -> Any:
        """The images in the caller's `output_type`, with the watermark that DeepFloyd adds to pictures."""
        images = as_output(images, self.output_type)
        if self.output_type == "pil" and getattr(self.pipeline, "watermarker", None) is not None:
            self.pipeline.watermarker.apply_watermark(images, self.pipeline.unet.config.sample_size)
        return images

    def _check(self, sample: Tensor) -> None:
        if len(sample) != self.groups * self.count:
            raise ValueError(
                f"The pipeline made {len(sample)} samples for {self.groups * self.count} particles. A batch "
                "can be given only as prompt or prompt_embeds, with at most one input image."
            )
        if self.k and not torch.equal(sample.flatten(1), self.particles.x.to(sample)):
            raise ValueError(
                "The latents were changed between steps, by a callback or as in inpainting with an ordinary "
                "U-Net. Such a change may use state that does not follow the particles, so it is refused."
            )


def _check_pipeline(pipeline: Any, parameters: Any, call: dict[str, Any]) -> str:
    """Refuse what would mix up the particles, and name the argument that sets the number of images."""
    counts = [key for key in _COUNT_ARGUMENTS if key in parameters]
    if not counts:
        raise ValueError(
            f"The pipeline must take {' or '.join(_COUNT_ARGUMENTS)}; {type(pipeline).__name__} does not."
        )
    for key in (*_COUNT_ARGUMENTS, "return_dict"):
        if key in call:
            raise ValueError(f"This call sets {key} itself, as the particles are the batch. Leave it out.")
    for key, part in pipeline.components.items():
        if getattr(part, "is_cache_enabled", False):
            raise ValueError(
                f"A cache would mix the particles' pasts. Call pipe.{key}.disable_cache() first."
            )
    # Pipelines repeat prompts one by one but tile their input images, so the two would not line up. A list
    # may also hold several controls or references for one picture, but not where it has a strength.
    image: Any = call.get("image")
    is_batch = getattr(image, "ndim", 0) == 4
    is_list = isinstance(image, list) and (count_prompts(call) > 1 or "strength" in parameters)
    if (is_batch or is_list) and len(image) > 1:
        raise ValueError(f"A call takes one input image; got {len(image)}. Make one call for each.")
    return counts[0]


@dataclass
class Drawn:
    """A step's law, of which the one draw has been made."""

    draw: Draw

    def sample(self, generator: torch.Generator | None) -> Draw:
        return self.draw


def defensive(log_twist: Tensor, log_weights: Tensor, groups: int) -> Tensor:
    """Mix the twist with a constant, so that a share of the copies is made without it.

    A prediction that a steep twist condemns may yet end well. Were such particles never copied, their part
    of the law would be missing at any practical number of particles, and the weights would not show it.
    """
    log_twist = log_twist.view(groups, -1)
    log_average = (log_weights.view(groups, -1).log_softmax(1) + log_twist).logsumexp(1, keepdim=True)
    relative = torch.where(log_average > -math.inf, log_twist - log_average, 0)
    return relative.logaddexp(relative.new_tensor(_DEFENSIVE_SHARE / (1 - _DEFENSIVE_SHARE)).log()).flatten()


def check_finite(x: Tensor) -> Tensor:
    if not x.isfinite().all():
        raise RuntimeError(
            "The pipeline produced NaN or infinity. If it is in float16, try bfloat16 or float32."
        )
    return x
