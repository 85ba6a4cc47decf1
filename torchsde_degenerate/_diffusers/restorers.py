"""The steps by which `restore` samples a pipeline given a linear measurement of its image.

The network predicts the clean image x̂, and a Gaussian model of images says how wrong that may be. The update
x̂ + C Aᵀ (A C Aᵀ + s²)⁻¹ (y − A x̂) then moves it onto y. DDNM (Wang et al., 2023) is the case C = I. One
particle follows that update. Several use it as a proposal and a twist for the pipeline's own chain, as in the
twisted diffusion sampler (Wu et al., 2023).
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

import torch
from diffusers import DDIMScheduler, DDPMScheduler
from diffusers.schedulers.scheduling_utils import SchedulerOutput
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor

from .._base.inputs import check_count
from .._base.limits import check_memory
from .._base.random import choose
from .._smc.protocols import Condition, Draw, Memory, Particles
from .._smc.weights import normalised
from .loop import Drawn, Loop, check_finite, defensive, is_latent
from .measurement import LinearMeasurement
from .operators import Inputs
from .samplers import check_step, gaussian_step, is_deterministic, predicted_clean, replacement, step_std
from .sizes import own_size, resize_call
from .spectrum import power_spectrum

_DDIM_OPTIONS = ("eta", "use_clipped_model_output")
_USUAL_SIDE = 32  # For a network that names no size.
_STEPS = 20  # For one particle. More gain little.
# The network's error in fine detail over the Gaussian model's, which knows nothing of edges.
_FINE_ERROR = 0.5
_GREY_LEVEL = 2 / 255  # Several particles take an exact y to hold within this, and are then moved onto it.
_FORECAST_ERROR = 0.25  # The variance by which the Gaussian model may misjudge a step's effect, as a share.


@dataclass
class _GaussianStep:
    """X' = mean + std w, from a state for which the network predicts the image `clean`.

    `misfit` is −log p(y) given that state, under the Gaussian model and up to a constant.
    """

    mean: Tensor
    std: Tensor
    clean: Tensor
    misfit: Tensor

    def next(self, noise: Tensor) -> Tensor:
        return (self.mean + self.std * noise).flatten(1)

    def select(self, rows: Tensor) -> _GaussianStep:
        std = self.std.expand_as(self.mean)
        return _GaussianStep(self.mean[rows], std[rows], self.clean[rows], self.misfit[rows])


class _Restoring(Loop):
    """What one particle and several have in common. A noise level σ is that of X/√ᾱ = image + σ noise."""

    def run(self, inputs: list[Inputs], noise_std: float, size: tuple[int, int] | None) -> Tensor:
        """One image for each group."""
        if is_latent(self.pipeline):
            raise ValueError(
                f"restore needs a pipeline that denoises pixels. {type(self.pipeline).__name__} denoises "
                "latents, of which a measurement of the image is not linear. Use steer with a reward."
            )
        if not isinstance(self.scheduler, DDPMScheduler | DDIMScheduler):
            raise ValueError(
                f"restore needs a DDPMScheduler or DDIMScheduler; got a {type(self.scheduler).__name__}. "
                + replacement(self.scheduler, DDPMScheduler)
            )
        check_count(self.call.get("num_inference_steps", 1), "num_inference_steps")
        self.inputs, self.noise_std, self.size = inputs, noise_std, size
        if size is not None:
            shape = self.groups * self.count, 3, *size
            check_memory(shape, torch.float32, "These images", "Ask for fewer, or a smaller size")
            self.call |= resize_call(self.pipeline, *size)
        alphas = self.scheduler.alphas_cumprod.cpu().double()
        self.levels = ((1 - alphas) / alphas.clamp_min(1e-12)).sqrt()
        self.prepare()
        images = self.images()
        if self.count == 1:
            return images
        picks = choose(normalised(self.particles.log_weights.view(self.groups, -1)), self.generator)
        return images[self.count * torch.arange(self.groups) + picks]

    def prepare(self) -> None:
        raise NotImplementedError

    def take(
        self, output: Tensor, timestep: Any, x: Tensor, clean: Tensor, options: dict[str, Any]
    ) -> Tensor:
        """Advance the particles from `x`, and give their next states."""
        raise NotImplementedError

    def step(self, arguments: dict[str, Any]) -> SchedulerOutput:
        sample, timestep = arguments["sample"], arguments["timestep"]
        x = sample.to(torch.promote_types(sample.dtype, torch.float32))
        options = {key: value for key, value in arguments.items() if key in _DDIM_OPTIONS}
        with torch.autocast(x.device.type, enabled=False):
            if not self.k:  # Only now is the size of the images known.
                if x.ndim != 4 or self.size not in (None, x.shape[2:]):
                    size = ", ".join(map(str, self.size or "HW"))
                    raise ValueError(
                        f"restore needs images (N, C, {size}); this pipeline draws {tuple(x.shape)}."
                    )
                self.measurement = LinearMeasurement(self.inputs, self.noise_std, x)
                self.power = power_spectrum(*x.shape[1:])
                self.measurement.check_reachable()
            output = check_finite(arguments["model_output"]).to(x.dtype)
            self.now, self.later = self._levels_around(self.position(timestep))
            clean = check_step(predicted_clean(self.scheduler, output, timestep, x), timestep)
            after = self.take(output, timestep, x, clean, options)
            return SchedulerOutput(after.to(sample.dtype) if self.later else after)

    def _levels_around(self, position: int) -> tuple[float, float]:
        """σ before and after that step."""
        levels = self.levels[self.scheduler.timesteps[position : position + 2].cpu()].tolist() + [0.0]
        return levels[0], levels[1]

    def noise(self, like: Tensor) -> Tensor:
        return randn_tensor(like.shape, self.generator, like.device, like.dtype)


class Guided(_Restoring):
    """One particle. Each step draws an image given the state and y, and moves towards it."""

    tilt: Tensor | float = 0.0

    def prepare(self) -> None:
        if "num_inference_steps" in self.parameters:
            self.call.setdefault("num_inference_steps", min(_STEPS, len(self.levels)))
        own = self.scheduler.set_timesteps
        side = max(self.size or own_size(self.pipeline) or [_USUAL_SIDE])

        @functools.wraps(own)
        def set_timesteps(*args: Any, **kwargs: Any) -> None:
            own(*args, **kwargs)
            if kwargs.get("timesteps") is None:
                given = self.scheduler.timesteps
                self.scheduler.timesteps = _timesteps(self.levels, len(given), side).to(given)

        self.scheduler.set_timesteps = set_timesteps

    def take(
        self, output: Tensor, timestep: Any, x: Tensor, clean: Tensor, options: dict[str, Any]
    ) -> Tensor:
        measurement, now, later, clean = self.measurement, self.now, self.later, clean.clamp(-1, 1)
        self.power = self.power.to(x)
        std = (1 / self.power + 1 / now**2).rsqrt()
        if later:  # The update of a perturbed prediction on a perturbed y is a draw from the posterior.
            error = std * (_FINE_ERROR + (1 - _FINE_ERROR) * (std / now) ** 2) * self.noise(x)
            y_error = _FINE_ERROR * measurement.noise_std * self.noise(measurement.y)
            image = clean + measurement.cosines.synthesise(error)
            image = measurement.roughly_corrected(image, std, now, y_error)
        else:
            image = measurement.finished(clean, std)
        # Keeping the noise, as DDIM does, spreads the broad shapes best. Renewing it, as DDPM does, mends the
        # errors in detail. So the step turns from one to the other as the image emerges.
        kept = (later / now) ** (1 / (1 + now**2))
        shown = x * math.hypot(1, now)
        noise = kept * (shown - self.tilt - image) / now + math.sqrt(1 - kept**2) * self.noise(x)
        after = image + later * noise
        if later and measurement.is_exact:  # A noisy y would count twice.
            self.tilt = self._tilt(clean, after - clean - (later / now) ** 2 * (shown - clean))
        after = (after + self.tilt) / math.hypot(1, later) if later else after
        self.follow(after)
        return after

    def _tilt(self, clean: Tensor, innovation: Tensor) -> Tensor:
        """The update that the next prediction is expected to need. It is added to the network's input.

        That tilts the network's posterior towards y, so that its own covariance spreads the update, and no
        backward pass is needed.
        """
        gain, cosines = self.power / (self.power + self.later**2), self.measurement.cosines
        expected = (clean + cosines.synthesise(gain * cosines.analyse(innovation))).clamp(-1, 1)
        return self.measurement.roughly_corrected(expected, self.later * gain.sqrt(), self.later) - expected


def _timesteps(levels: Tensor, count: int, side: int) -> Tensor:
    """Evenly spaced in log σ over the range in which an image takes shape, after one step from pure noise.

    A scheduler's own spend half their steps above that range, and one on noise too faint to see.
    """
    broadest = float(power_spectrum(3, side, side).max().sqrt())
    wanted = torch.logspace(math.log10(broadest / 2), math.log10(min(1 / count, broadest / 4)), count - 1)
    wanted = torch.cat([torch.tensor([max(3 * broadest, 20)]), wanted]).flip(0)
    nearest, rank = (levels.log() - wanted.log()[:, None]).abs().argmin(1), torch.arange(count)
    return ((nearest - rank).cummax(0).values.clamp_max(len(levels) - count) + rank).flip(0)  # No repeats.


class Weighted(_Restoring, Condition):
    """Several particles, which follow the scheduler's own chain. It is also their proposal and condition.

    Under the Gaussian model, the last image is x̂ plus the `effect` of each later step's noise. The proposal
    is the law of this step's noise given y under that model, and the twist is the density of y.
    """

    def prepare(self) -> None:
        if is_deterministic(self.scheduler, self.eta or 0.0):
            remedy = replacement(self.scheduler, DDPMScheduler) if self.eta is None else "Pass eta=1.0."
            raise ValueError(f"DDIM with eta = 0 has no noise in which particles could differ. {remedy}")

    def take(
        self, output: Tensor, timestep: Any, x: Tensor, clean: Tensor, options: dict[str, Any]
    ) -> Tensor:
        position = self.position(timestep)
        if not self.k:
            self.slack = (_GREY_LEVEL**2 - self.measurement.noise_std**2).clamp_min(0).sqrt()[..., None, None]
            # A learned variance is not known ahead, so the middle of its range stands in.
            blank, timesteps = torch.zeros_like(output[:1]), self.scheduler.timesteps
            self.stds = [
                float(check_step(step_std(self.scheduler, blank, t, x[:1], **options), t).mean())
                for t in timesteps
            ]
            self.rest = sum(self._effect(i).square() for i in range(position, len(timesteps)))
        # What is not known of the last image, before and after this step's noise is drawn.
        effect = self._effect(position)
        self.rest = (self.rest - effect**2).clamp_min(0)
        self.effect, unknown = effect.to(x), (self.rest + _FORECAST_ERROR * effect**2).to(x) + self.slack**2
        self.after, self.before = unknown.sqrt(), (unknown + self.effect**2).sqrt()
        mean, std = gaussian_step(self.scheduler, output, timestep, x, **options)
        check_step(mean, timestep)
        clean = clean if self.later else mean
        misfit = self._misfit(clean, self.before)
        self.advance(x, _GaussianStep(mean, std, clean, misfit), self, self)
        after = self.particles.x.view_as(x)
        return after if self.later else self.measurement.finished(after.clamp(-1, 1), self.slack)

    def _effect(self, position: int) -> Tensor:
        """The standard deviation that a step's noise adds to each cosine coefficient of the last image."""
        later = self._levels_around(position)[1]
        return self.stds[position] * math.hypot(1, later) * self.power / (self.power + later**2)

    def _misfit(self, image: Tensor, std: Tensor | float) -> Tensor:
        """−log p(y), up to a constant, if the last image is within `std` of `image`."""
        residual = self.measurement.y - self.measurement(image)
        return self.measurement.solve(residual, std).distance.cpu().double() / 2

    def log_twist(self, k: int, particles: Particles, transition: _GaussianStep) -> Tensor | None:
        if not self.later:  # Copies made at the end would not part.
            return None
        return defensive(-transition.misfit, particles.log_weights, self.groups)

    def law(self, k: int, particles: Particles, transition: _GaussianStep) -> Drawn:
        measurement, cosines, clean = self.measurement, self.measurement.cosines, transition.clean
        if not self.effect.any():
            return Drawn(Draw(clean.new_zeros(()), 0.0))
        # Draw w and a y that goes with it, then update w on the difference from the real y.
        w = self.noise(clean)
        image = clean + cosines.synthesise(self.effect * w + self.after * self.noise(clean))
        residual = measurement.y - measurement(image) - measurement.noise_std * self.noise(measurement.y)
        w = w + self.effect / self.before * measurement.solve(residual, self.before).update
        forecast = clean + cosines.synthesise(self.effect * w)
        log_ratio = self._misfit(forecast, self.after) - transition.misfit
        return Drawn(Draw(cosines.synthesise(w), log_ratio))

    def update(
        self, k: int, memory: Memory, transition: _GaussianStep, x: Tensor, generator: torch.Generator | None
    ) -> tuple[Memory, Tensor | None]:
        if self.later:
            return {}, None
        return {}, -self._misfit(x.view_as(transition.mean).clamp(-1, 1), self.slack)
