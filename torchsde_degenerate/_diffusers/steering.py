"""Sample a stock pipeline's law times exp(reward), by sequential Monte Carlo with no training.

Each step draws the scheduler's own noise and resamples on the twist exp(λ r(x̂)). Here x̂ is the clean image
that the network predicts, and λ rises from 0 to 1. One more step weights the finished images by exp(r). This
is Feynman–Kac steering (Singhal et al., 2025), with the weights kept between resamplings.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from diffusers.schedulers.scheduling_utils import SchedulerOutput
from diffusers.utils import BaseOutput
from torch import Tensor

from .._base.inputs import check_count
from .._base.random import systematic
from .._smc.protocols import Condition, Draw, Memory, Particles
from .._smc.weights import log_mean, normalised
from .loop import Drawn, Loop, check_finite, count_prompts, defensive, is_latent
from .previews import note_size, preview
from .samplers import check_steerable, predicted_clean, reorder

Reward = Callable[[Tensor], Any]
_FADE_IN = 0.5  # The share of the steps over which λ rises. Earlier predictions say little of the result.


@dataclass
class SteerOutput(BaseOutput):
    """What `steer` returns. With several prompts or runs, `ess` and `log_likelihood` have one entry a run.

    Attributes:
        images: One for each particle, grouped by prompt and then by run.
        log_weights: `(N,)`. A run's mean weight estimates its likelihood. They are equal after resampling.
        ess: A run is worth `ess * num_particles` independent images. Those with one ancestor count as one.
        log_likelihood: The log of an unbiased estimate of the mean of exp(reward) over plain images.
    """

    images: Any
    log_weights: Tensor
    ess: Tensor
    log_likelihood: Tensor


@torch.no_grad()
def steer(
    pipeline: Any,
    reward: Reward,
    *,
    num_particles: int = 16,
    num_runs: int = 1,
    resample: bool = True,
    generator: torch.Generator | None = None,
    **call: Any,
) -> SteerOutput:
    """Sample the law of `pipeline(**call)` times exp(`reward`), at the network's cost for that many images.

    Args:
        pipeline: A diffusers image pipeline with a stochastic scheduler. It is left as it is.
        reward: Maps images `(N, C, H, W)` in [0, 1] to `(N,)`, and needs no gradient. Its scale is the
            strength of the steering, and −inf rules an image out. It gets the particles of all runs.
        num_particles: How many images a run draws together. The law becomes exact as it grows.
        num_runs: How many independent runs to make for each prompt, all in one batch.
        resample: End with equally weighted images, of which some may repeat, rather than weighted ones.
        call: The pipeline's own arguments.
    """
    count, groups = check_count(num_particles, "num_particles"), check_count(num_runs, "num_runs")
    if not callable(reward):
        raise TypeError(f"reward must be a function of images; got {type(reward).__name__}.")
    if not isinstance(generator, torch.Generator | None):
        raise TypeError(f"The particles share one torch.Generator; got {type(generator)}.")
    loop = _Steering(pipeline, call, groups * count_prompts(call), count, generator)
    images, log_weights = loop.run(reward)
    log_likelihood = log_mean(log_weights)
    if resample:
        rows = [
            i * count + systematic(own, count, generator) for i, own in enumerate(normalised(log_weights))
        ]
        images, log_weights = images[torch.cat(rows)], log_likelihood.repeat_interleave(count)
    return SteerOutput(
        loop.output(images), log_weights.flatten(), loop.ess().squeeze(0), log_likelihood.squeeze(0)
    )


class _Steering(Loop):
    """Also the proposal: the pipeline's own steps, with resampling on the reward of the predicted image."""

    def run(self, reward: Reward) -> tuple[Tensor, Tensor]:
        """The images, and their log weights `(groups, count)`."""
        check_steerable(self.scheduler, self.eta)
        self.reward, self.size = reward, note_size(self.pipeline)
        images = self.images()
        self.advance(images, _Decoding(images), _Tilt(reward), self)
        log_weights = self.particles.log_weights.view(self.groups, -1)
        if lost := (log_weights.amax(1) == -math.inf).nonzero().flatten().tolist():
            raise RuntimeError(
                f"reward is −inf for all {self.count} images of run {lost[0]}. Use more particles, or a "
                "finite reward that grows as images come nearer to what is wanted."
            )
        return images, log_weights

    def step(self, arguments: dict[str, Any]) -> Any:
        # Some pipelines keep their generator from the scheduler.
        transition = _SchedulerStep(self.scheduler, arguments | {"generator": self.generator})
        self.advance(arguments["sample"], transition, Condition(), self)
        after, is_last = transition.result[0], arguments["timestep"] == self.scheduler.timesteps[-1]
        if is_last and after.dtype == torch.bfloat16 and not is_latent(self.pipeline):
            return SchedulerOutput(after.float())  # It goes straight to numpy, which has no bfloat16.
        return transition.result

    def law(self, k: int, particles: Particles, transition: _SchedulerStep | _Decoding) -> Drawn:
        return Drawn(Draw(torch.empty(0), 0.0))  # The scheduler draws its noise itself, from the chain's law.

    def log_twist(
        self, k: int, particles: Particles, transition: _SchedulerStep | _Decoding
    ) -> Tensor | None:
        if isinstance(transition, _Decoding):
            return None
        output, timestep, sample = (
            transition.arguments[key] for key in ("model_output", "timestep", "sample")
        )
        position, total = self.position(timestep), len(self.scheduler.timesteps)
        if position in (0, total - 1):  # λ is zero at first, and copies made at the end would not part.
            return None
        clean = predicted_clean(self.scheduler, output.float(), timestep, sample.float())
        rewards = _rewards(self.reward, check_finite(preview(self.pipeline, self.size, clean)))
        return defensive(min(1, position / (_FADE_IN * total)) * rewards, particles.log_weights, self.groups)


@dataclass
class _SchedulerStep:
    """The transition that the pipeline asked of its scheduler. `result` is the answer that it gets."""

    scheduler: Any
    arguments: dict[str, Any]
    result: Any = None

    def next(self, noise: Tensor) -> Tensor:
        self.result = type(self.scheduler).step(self.scheduler, **self.arguments)
        return check_finite(self.result[0]).flatten(1)

    def select(self, rows: Tensor) -> _SchedulerStep:
        reorder(self.scheduler, rows)
        for name in ("model_output", "sample"):
            self.arguments[name] = self.arguments[name][rows]
        return self


@dataclass
class _Decoding:
    """The last transition, from the final latents to the images that the pipeline made of them."""

    images: Tensor

    def next(self, noise: Tensor) -> Tensor:
        return self.images.flatten(1)

    def select(self, rows: Tensor) -> _Decoding:
        return _Decoding(self.images[rows])


@dataclass
class _Tilt(Condition):
    reward: Reward

    def update(
        self, k: int, memory: Memory, transition: _Decoding, x: Tensor, generator: torch.Generator | None
    ) -> tuple[Memory, Tensor]:
        return {}, _rewards(self.reward, transition.images.to(torch.float32, copy=True))


def _rewards(reward: Reward, images: Tensor) -> Tensor:
    given = reward(images)
    try:
        dtype = None if isinstance(given, Tensor) else torch.float64  # Python's floats would be rounded.
        rewards = torch.as_tensor(given, dtype=dtype).detach().cpu().double()
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"reward must return one number for each image; got {given!r:.80}.") from error
    if rewards.shape != (len(images),):
        raise ValueError(f"reward must return shape ({len(images)},); got {tuple(rewards.shape)}.")
    if not (rewards < math.inf).all():
        raise ValueError("reward returned NaN or +inf. It must be defined on blurred and noisy images too.")
    return rewards
