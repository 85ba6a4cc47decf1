"""A trained diffusion model and its stochastic scheduler, as an SDE whose Euler chain is their sampler."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import torch
import torchsde
from diffusers import DDIMScheduler, DDPMScheduler
from diffusers.utils.torch_utils import randn_tensor
from torch import Tensor


class DiffusersSDE(torchsde.SDEIto):
    """Step k runs from t = k to k + 1, so ΔB_k is the standard noise that the scheduler would draw.

    Args:
        model: `model(x, t)` returns a tensor or a diffusers output. It is never trained.
        scheduler: A `DDPMScheduler` or `DDIMScheduler`, after `set_timesteps`. It is copied.
        eta: DDIM's noise level, which must be above zero.

    Attributes:
        ts: The grid to pass to `fit` and `record`.
    """

    def __init__(self, model: Callable[[Tensor, Tensor], Any], scheduler: Any, eta: float = 0.0) -> None:
        super().__init__(noise_type="diagonal")
        self.ddim = isinstance(scheduler, DDIMScheduler)
        if not (isinstance(scheduler, DDPMScheduler) or (self.ddim and eta > 0)):
            raise ValueError(
                "DiffusersSDE needs a DDPMScheduler, or a DDIMScheduler with eta > 0; got a "
                f"{type(scheduler).__name__} with eta = {eta}. A deterministic one has no noise to steer."
            )
        if self.ddim and scheduler.num_inference_steps is None:
            raise ValueError("Call scheduler.set_timesteps before DiffusersSDE.")
        self.model, self.scheduler, self.eta = model, copy.deepcopy(scheduler), eta
        self.ts = torch.arange(len(scheduler.timesteps) + 1, dtype=torch.float64)

    def check_grid(self, ts: Tensor) -> None:
        if not torch.isin(ts, self.ts).all() or (ts.diff() != 1).any():
            raise ValueError(
                "A DiffusersSDE steps only on its own grid. Pass sde.ts, and choose it by set_timesteps."
            )

    def f_and_g(self, t: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
        timestep = self.scheduler.timesteps[min(round(float(t)), len(self.ts) - 2)]
        output = self.model(x, timestep.to(x.device))
        output = (output if isinstance(output, Tensor) else output[0]).to(x.dtype)

        # The scheduler's own step gives the mean and the noise, so every option that it has is honoured.
        def step(prediction: Tensor, state: Tensor) -> Tensor:
            options = {"eta": self.eta} if self.ddim else {}
            return self.scheduler.step(prediction, timestep, state, generator=_fixed(), **options).prev_sample

        # From zero, a step is its noise alone. Channels beyond the state's hold a learned variance.
        zero, learned = torch.zeros_like(x), output[:, x.shape[1] :]
        noise = step(torch.cat([zero, learned], 1), zero)
        std = (noise / randn_tensor(x.shape, _fixed(), x.device, x.dtype)).nan_to_num(0)
        return step(output, x) - noise - x, std if learned.numel() else std.flatten()[0].expand_as(x)

    def f(self, t: Tensor, x: Tensor) -> Tensor:
        return self.f_and_g(t, x)[0]

    def g(self, t: Tensor, x: Tensor) -> Tensor:
        return self.f_and_g(t, x)[1]


def _fixed() -> torch.Generator:
    return torch.Generator().manual_seed(0)
