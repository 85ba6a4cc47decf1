"""What we need to know of diffusers' schedulers: which have noise, how much, and what they predict."""

from __future__ import annotations

import copy
from typing import Any

import torch
from diffusers import (
    DDIMScheduler,
    DDPMScheduler,
    DPMSolverMultistepScheduler,
    EulerAncestralDiscreteScheduler,
    FlowMatchEulerDiscreteScheduler,
)
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor

# One network evaluation to a step, and no memory of the particles but what `reorder` knows of.
_SUPPORTED = (
    DDPMScheduler,
    DDIMScheduler,
    EulerAncestralDiscreteScheduler,
    DPMSolverMultistepScheduler,
    FlowMatchEulerDiscreteScheduler,
)
_NEVER_NOISY = {
    "DEISMultistepScheduler",
    "EDMEulerScheduler",
    "EulerDiscreteScheduler",
    "FlowMatchHeunDiscreteScheduler",
    "HeunDiscreteScheduler",
    "IPNDMScheduler",
    "KDPM2DiscreteScheduler",
    "LMSDiscreteScheduler",
    "PNDMScheduler",
    "UniPCMultistepScheduler",
}


def is_deterministic(scheduler: Any, eta: float = 0.0) -> bool:
    """Whether the scheduler is known to add no noise."""
    name = type(scheduler).__name__
    if isinstance(scheduler, DDIMScheduler):
        return not eta > 0
    if isinstance(scheduler, FlowMatchEulerDiscreteScheduler):
        return not scheduler.config.get("stochastic_sampling")
    if isinstance(scheduler, DPMSolverMultistepScheduler) or name == "DPMSolverSinglestepScheduler":
        return not scheduler.config.algorithm_type.startswith("sde-")
    return name in _NEVER_NOISY


def check_steerable(scheduler: Any, eta: float | None) -> None:
    """`eta` is `None` for a pipeline that does not take it."""
    name = type(scheduler).__name__
    if is_deterministic(scheduler, eta or 0.0):
        cause = f"{name} is deterministic as it is set, and has no noise to steer"
    elif not isinstance(scheduler, _SUPPORTED):
        cause = f"steer does not support {name}"
    elif scheduler.config.get("algorithm_type") == "sde-dpmsolver":
        cause = "steer supports 'sde-dpmsolver++', but not 'sde-dpmsolver'"
    else:
        return
    raise ValueError(f"{cause}. {_remedy(scheduler, eta)}")


def _remedy(scheduler: Any, eta: float | None) -> str:
    name = type(scheduler).__name__
    if isinstance(scheduler, DDIMScheduler):
        return replacement(scheduler, DDPMScheduler) if eta is None else "Use:\nsteer(..., eta=1.0)"
    if name.startswith("FlowMatch"):
        return replacement(scheduler, FlowMatchEulerDiscreteScheduler, stochastic_sampling=True)
    if name == "EulerDiscreteScheduler":
        return replacement(scheduler, EulerAncestralDiscreteScheduler)
    is_known = scheduler.config.get("solver_type", "midpoint") in ("midpoint", "heun")
    options = {} if is_known else {"solver_type": "midpoint"}
    return replacement(scheduler, DPMSolverMultistepScheduler, algorithm_type="sde-dpmsolver++", **options)


def replacement(scheduler: Any, kind: Any, **options: Any) -> str:
    """The line that puts a `kind` in the scheduler's place, if that would sample the same model.

    `from_config` silently drops what it does not know, such as EDM's scaling, so the two are compared.
    """
    name, config = type(scheduler).__name__, scheduler.config
    is_same = not any(distilled in name for distilled in ("LCM", "TCD"))
    if kind is not FlowMatchEulerDiscreteScheduler:
        other, own = kind.from_config(config, **options), getattr(scheduler, "alphas_cumprod", torch.empty(0))
        is_same &= own.shape == other.alphas_cumprod.shape
        is_same = is_same and torch.allclose(own.to(other.alphas_cumprod), other.alphas_cumprod, atol=1e-6)
        is_same &= config.get("timestep_type") != "continuous"
        is_same &= not config.get("use_flow_sigmas") or kind is DPMSolverMultistepScheduler
    if not is_same:
        return (
            "No supported scheduler can take its place, as they would all misread this model's predictions."
        )
    keywords = "".join(f", {key}={value!r}" for key, value in options.items())
    return f"Use:\npipe.scheduler = diffusers.{kind.__name__}.from_config(pipe.scheduler.config{keywords})"


def check_step(value: Tensor, timestep: Any) -> Tensor:
    """`value` is what a scheduler made of a finite prediction."""
    if not value.isfinite().all():
        raise RuntimeError(
            f"The scheduler's step at timestep {int(timestep)} is NaN or infinite, though the network's "
            "output is finite. With rescale_betas_zero_snr, use a DDPMScheduler, or a timestep_spacing of "
            "'leading'."
        )
    return value


def gaussian_step(
    scheduler: Any, output: Tensor, timestep: Any, sample: Tensor, **options: Any
) -> tuple[Tensor, Tensor]:
    """The mean and standard deviation of a step of DDPM or DDIM.

    They are read off the scheduler's own step, so that each of its options is honoured.
    """
    std = step_std(scheduler, output, timestep, sample, **options)
    after, noise = _seeded_step(scheduler, output, timestep, sample, 0, options)
    return after - std * noise, std


def step_std(scheduler: Any, output: Tensor, timestep: Any, sample: Tensor, **options: Any) -> Tensor:
    """Two steps from one point differ by their noise alone. Float64 keeps that difference exact."""
    learned = output[:, sample.shape[1] :]  # Channels beyond the sample's hold a learned variance.
    rows = len(sample) if learned.numel() else 1
    origin = torch.zeros_like(sample[:rows], dtype=torch.float64)
    # A prediction of zero would give 0/0 at a timestep that has no signal.
    prediction = torch.cat([origin + 1, learned[:rows]], 1)
    (a, noise_a), (b, noise_b) = (
        _seeded_step(scheduler, prediction, timestep, origin, seed, options) for seed in (0, 1)
    )
    std = (a - b) / (noise_a - noise_b)
    return (std if learned.numel() else std.flatten()[0]).to(sample.dtype)


def _seeded_step(
    scheduler: Any, output: Tensor, timestep: Any, sample: Tensor, seed: int, options: dict[str, Any]
) -> tuple[Tensor, Tensor]:
    """The next sample, and the noise that was drawn for it."""
    generator = torch.Generator().manual_seed(seed)
    after = type(scheduler).step(scheduler, output, timestep, sample, generator=generator, **options)[0]
    return after, randn_tensor(sample.shape, generator.manual_seed(seed), sample.device, sample.dtype)


def predicted_clean(scheduler: Any, output: Tensor, timestep: Any, sample: Tensor) -> Tensor:
    """The clean sample that the network's `output` stands for. The scheduler is not advanced."""
    trial = copy.copy(scheduler)
    if isinstance(scheduler, DPMSolverMultistepScheduler):
        trial.model_outputs = list(scheduler.model_outputs)
    # A generator of its own keeps this trial step out of the caller's random stream.
    result = type(trial).step(trial, output, timestep, sample, generator=torch.Generator())
    if isinstance(scheduler, DPMSolverMultistepScheduler):
        return trial.model_outputs[-1]
    if isinstance(scheduler, FlowMatchEulerDiscreteScheduler):
        return sample - trial.sigmas[trial.step_index - 1] * output
    return result.pred_original_sample


def reorder(scheduler: Any, ancestors: Tensor) -> None:
    """A multistep solver's earlier predictions are part of each particle, and follow it when it is copied."""
    if isinstance(scheduler, DPMSolverMultistepScheduler):
        scheduler.model_outputs = [
            past if past is None else past[ancestors.to(past.device)] for past in scheduler.model_outputs
        ]
