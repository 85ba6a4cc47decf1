"""The bridge as a diffusers scheduler.

Time runs forward, from the start x0 at t0 to the data at T, with τ = T − t left. A timestep is the
elapsed share of [t0, T] times `num_train_timesteps`, the range that diffusers' time embeddings expect.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from diffusers import ConfigMixin, SchedulerMixin
from diffusers.configuration_utils import register_to_config
from diffusers.utils import BaseOutput
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor

from .._base.inputs import as_grid, as_states, check_choice, check_count, check_positive, check_shape
from .._sde.dynamics import Dynamics
from .._sde.noise import Diagonal, Projection, Sigma
from .._sde.schemes import euler_step
from .subspace import ImageSubspace

Generators = torch.Generator | list[torch.Generator] | None
_Method = TypeVar("_Method", bound=Callable[..., Any])
_LARGEST_MISS = 0.02  # Between a start and its sample where σ is zero. Rounding to 8 bits stays under it.
# The share of the time that is left, given the share of the steps.
_SPACINGS: dict[str, Callable[[Tensor], Tensor]] = {
    "uniform": lambda left: left,
    "refined": lambda left: left**2,
    # A pattern with λ times the noise's variance is decided by t = 1/λ, so an image's broad shapes are
    # settled very early. A long first step passes over that time, and leaves the samples too alike.
    "cosine": lambda left: (1 - (torch.pi * left).cos()) / 2,
}


def _full_precision(method: _Method) -> _Method:
    """A caller's autocast is meant for the network, and would round the path off its subspace."""
    return torch.autocast("cpu", enabled=False)(torch.autocast("cuda", enabled=False)(method))


@dataclass
class DegenerateBridgeSchedulerOutput(BaseOutput):
    """`prev_sample` is the next state; diffusers names it for models that run backwards."""

    prev_sample: Tensor


class DegenerateBridgeScheduler(SchedulerMixin, ConfigMixin):
    """Steps dX = (b + σu) dt + σ dB. It is a Brownian bridge from zero until `set_sde` says otherwise.

    Args:
        num_train_timesteps: The timestep of T.
        t0, t1: The SDE's first and last time.
        prediction_type: The model predicts the `"endpoint"` X_T or the `"control"` u, in Brownian space.
        timestep_spacing: `"uniform"`, `"refined"` near T, or `"cosine"`, which is refined at both ends.
        variance_scale: Multiplies the `variance` given to `step`. Above 1, it widens an overconfident model.
    """

    order = 1
    init_noise_sigma = 0.0  # A bridge starts at a point.

    @register_to_config
    def __init__(
        self,
        *,
        num_train_timesteps: int = 1000,
        t0: float = 0.0,
        t1: float = 1.0,
        prediction_type: str = "endpoint",
        timestep_spacing: str = "refined",
        variance_scale: float = 1.0,
    ) -> None:
        check_choice(prediction_type, "prediction_type", ("endpoint", "control"))
        check_choice(timestep_spacing, "timestep_spacing", _SPACINGS)
        t0, t1 = as_grid([float(t0), float(t1)]).tolist()
        steps = check_count(num_train_timesteps, "num_train_timesteps")
        scale = check_positive(variance_scale, "variance_scale")
        self.register_to_config(num_train_timesteps=steps, t0=t0, t1=t1, variance_scale=scale)  # For JSON.
        self._sde: Any = None
        self._x0: Tensor | None = None
        self.set_timesteps(steps)

    def set_sde(self, sde: Any, x0: Any = None) -> None:
        """Step an `ImageSubspace`, a torchsde SDE, or (`None`) Brownian motion.

        A function v ↦ σ v stands for dX = σ dB, where σ is a multiple of an orthogonal projection.
        `x0` is the one state that `add_noise` starts from; the default is zero, or the subspace's mean.
        A config holds neither, so a scheduler that is made from it asks for them again.
        """
        # A start that was lost in saving stays needed, or forgetting it here would silently mean zero.
        needs = {"sde": sde is not None, "x0": x0 is not None or self._lacks("x0")}
        self._sde, self._x0 = sde, None if x0 is None else as_states(x0, sde)
        self._dynamics: Dynamics | None = None
        self.register_to_config(_needs=[name for name in needs if needs[name]])

    def _lacks(self, name: str) -> bool:
        return name in self.config.get("_needs", ()) and {"sde": self._sde, "x0": self._x0}[name] is None

    def _require(self, name: str) -> None:
        if self._lacks(name):
            raise ValueError(
                f"This scheduler comes from one that was given {name} by set_sde, which a config cannot "
                f"hold. Call set_sde({', '.join(self.config['_needs'])}) again, as before."
            )

    def set_timesteps(
        self, num_inference_steps: int | None = None, device: Any = None, timesteps: Any = None
    ) -> None:
        """Choose the grid: a number of steps, or the increasing timesteps at which steps begin."""
        if (num_inference_steps is None) == (timesteps is None):
            raise ValueError("Pass exactly one of num_inference_steps and timesteps.")
        last = self.config.num_train_timesteps
        if timesteps is None:
            count = check_count(num_inference_steps, "num_inference_steps")
            left = torch.linspace(1, 0, count + 1, dtype=torch.float64)
            share = 1 - _SPACINGS[self.config.timestep_spacing](left)
        else:
            share = torch.tensor([*map(float, timesteps), last], dtype=torch.float64) / last
            if len(share) < 2 or share[0] < 0 or not (share.diff() > 0).all():
                raise ValueError(f"timesteps must increase strictly within [0, {last}); got {timesteps}.")
        self.ts = self.config.t0 + share * (self.config.t1 - self.config.t0)
        self._timesteps = (share[:-1] * last).float()
        self.timesteps = self._timesteps.to(device)
        self.num_inference_steps = len(self.timesteps)
        self._dynamics, self._next = None, 0

    def __len__(self) -> int:
        return self.config.num_train_timesteps

    def scale_model_input(self, sample: Tensor, timestep: Any = None) -> Tensor:
        return sample

    @_full_precision
    def step(
        self,
        model_output: Tensor,
        timestep: float | Tensor,
        sample: Tensor,
        generator: Generators = None,
        return_dict: bool = True,
        variance: Tensor | float | None = None,
    ) -> DegenerateBridgeSchedulerOutput | tuple[Tensor]:
        """One Euler step of the controlled equation. The last one adds no noise.

        `variance` is that of the endpoint given the present, in each noise channel. With it the noise has
        the variance of a bridge's step, h (τ − h)/τ + (h/τ)² variance; without it, Euler's h.
        """
        k = self._index(timestep)
        h, tau = float(self.ts[k + 1] - self.ts[k]), float(self.ts[-1] - self.ts[k])
        x = _flat(sample)
        b, sigma, noise_shape = self._coefficients(k, sample)
        if self.config.prediction_type == "control":
            u = _flat(check_shape(model_output, "The predicted control", (len(x), *noise_shape)))
        else:
            endpoint = _flat(check_shape(model_output, "The predicted endpoint", sample.shape))
            u = sigma.solve((endpoint - x) / tau - b)
        dB = u.to(x.dtype) * h
        if k + 1 < self.num_inference_steps:
            if isinstance(generator, list) and len(generator) != len(x):
                raise ValueError(f"Got {len(generator)} generators for {len(x)} samples; pass one for each.")
            share = (h / tau) ** 2 * self.config.variance_scale
            spread = h if variance is None else h * (tau - h) / tau + share * variance
            dB = dB + spread**0.5 * randn_tensor(dB.shape, generator, x.device, x.dtype)
        result = euler_step(x, b, sigma, h, dB).reshape(sample.shape).to(sample.dtype)
        self._next = (k + 1) % self.num_inference_steps
        return DegenerateBridgeSchedulerOutput(prev_sample=result) if return_dict else (result,)

    @_full_precision
    def add_noise(
        self, original_samples: Tensor, noise: Tensor, timesteps: Tensor, *, start: Tensor | None = None
    ) -> Tensor:
        """The bridge to `original_samples` at `timesteps`. `noise` is standard, in Brownian space.

        `start` holds a first state for each sample, in place of x0. Sampling then begins from it too.
        """
        x, _, _, _ = self._bridge(original_samples, noise, timesteps, start)
        return x.reshape(original_samples.shape).to(original_samples.dtype)

    @_full_precision
    def get_target(
        self,
        sample: Tensor,
        noise: Tensor,
        timesteps: Tensor,
        window: float | None = None,
        generator: Generators = None,
        *,
        start: Tensor | None = None,
    ) -> Tensor:
        """What the model should predict from `add_noise(sample, noise, timesteps, start=start)`.

        By default this is the terminal target (B_T − B_t)/τ of Theorem 11. With `window` = ε it is the
        paper's (B_{t+ε} − B_t)/ε. An endpoint model gets the endpoint that the target points to.
        """
        x, u, tau, sigma = self._bridge(sample, noise, timesteps, start)
        if window is not None:
            if not window > 0:
                raise ValueError(f"window must be a positive time; got {window!r}.")
            spread = (1 / window - 1 / tau).clamp_min(0).sqrt()
            u = u + spread * sigma.projection()(randn_tensor(u.shape, generator, u.device, u.dtype))
        if self.config.prediction_type == "control":
            return u.reshape(noise.shape).to(sample.dtype)
        return (x + tau * sigma.apply(u)).reshape(sample.shape).to(sample.dtype)

    def _bridge(
        self, data: Tensor, noise: Tensor, timesteps: Tensor, given: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor, Sigma]:
        """X_t, the terminal target, τ and σ."""
        end = _flat(data)
        b, sigma, noise_shape = self._coefficients(0, data)
        if self._dynamics is not None:
            later, other, _ = self._coefficients(self.num_inference_steps - 1, 2 * data + 1)
            if b.any() or later.any() or not (sigma.values() == other.values()).all():
                raise ValueError(
                    "add_noise and get_target need an SDE with no drift and constant σ, whose bridge is "
                    "Gaussian. Train on any other with record and DegenerateBridgeLoss."
                )
        if given is None:
            self._require("x0")
        x0 = self._sde.mean if self._x0 is None and isinstance(self._sde, ImageSubspace) else self._x0
        start = 0 if x0 is None else x0.to(end).flatten()
        if given is not None:
            start = _flat(check_shape(given, "start", data.shape)).to(end)
        span = self.config.t1 - self.config.t0
        share = torch.as_tensor(timesteps).to(end).reshape(-1, 1) / self.config.num_train_timesteps
        total = sigma.solve(end - start)
        if given is not None and not isinstance(self._sde, ImageSubspace):  # That one is meant to project.
            miss = (start + sigma.apply(total) - end).abs().max()
            if miss > _LARGEST_MISS * end.abs().max():
                raise ValueError(
                    f"start differs from its sample by {miss:.2g} in a direction in which σ is zero, so no "
                    "bridge joins them. Choose a start that agrees with the sample there, or a wider σ."
                )
        noise = sigma.projection()(_flat(check_shape(noise, "noise", (len(end), *noise_shape))))
        B = share * total + (span * share * (1 - share)).sqrt() * noise
        tau = (span * (1 - share)).clamp_min(span * 1e-7)
        return start + sigma.apply(B), (total - B) / tau, tau, sigma

    def _coefficients(self, k: int, sample: Tensor) -> tuple[Tensor, Sigma, tuple[int, ...]]:
        self._require("sde")
        x = _flat(sample)
        if self._sde is None:
            return torch.zeros_like(x), Diagonal(torch.ones_like(x[:1])), sample.shape[1:]
        if isinstance(self._sde, ImageSubspace):
            return torch.zeros_like(x), self._sde.sigma(), (self._sde.noise_size,)
        if callable(self._sde) and not hasattr(self._sde, "noise_type"):
            return (
                torch.zeros_like(x),
                _Projection(self._sde, x[:1].reshape(sample[:1].shape)),
                sample.shape[1:],
            )
        if self._dynamics is None or self._dynamics.like.dtype != x.dtype:
            self._dynamics = Dynamics(self._sde, x.reshape(sample.shape), self.ts)
        return *self._dynamics.at(k, x), self._dynamics.noise_shape

    def _index(self, timestep: float | Tensor) -> int:
        value = float(torch.as_tensor(timestep).flatten()[0])
        # Near T a long refined grid can round two timesteps to one, so the expected step comes first.
        if value == self._timesteps[self._next]:
            return self._next
        gap, k = (self._timesteps - value).abs().min(0)
        if gap > 1e-6 * self.config.num_train_timesteps:
            raise ValueError(f"The timestep {value:g} is not one of scheduler.timesteps.")
        return int(k)


class _Projection(Sigma):
    """σ = c P for an orthogonal projection P, known through its product. Then σ† = σ/c², with no matrix."""

    def __init__(self, product: Callable[[Tensor], Tensor], like: Tensor) -> None:
        self.product, self.shape = product, like.shape[1:]
        v = _flat(randn_tensor(like.shape, torch.Generator().manual_seed(0), like.device, like.dtype))
        once = self.apply(v)
        self.scale = once.square().sum() / (once * v).sum()
        if not (self.apply(once) - self.scale * once).norm() <= 1e-3 * (self.scale * once).norm():
            raise ValueError(
                "A function given to set_sde must be a multiple of an orthogonal projection, and not zero. "
                "For any other σ, give a torchsde SDE."
            )

    def apply(self, v: Tensor) -> Tensor:
        v = v.reshape(len(v), *self.shape)
        return check_shape(self.product(v), "σ v", v.shape).flatten(1)

    def solve(self, v: Tensor) -> Tensor:
        return self.apply(v) / self.scale**2

    def projection(self) -> Projection:
        return lambda v: self.apply(v) / self.scale


def _flat(x: Tensor) -> Tensor:
    return x.flatten(1).to(torch.promote_types(x.dtype, torch.float32))
