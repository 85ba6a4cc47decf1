"""deepinv's DiffPIR and DPS on a pipeline's network, at their defaults and in the time of 20 plain steps."""

import deepinv
import torch

DIFFPIR_STEPS = 20
DPS_STEPS = 10  # The last needs no network, and each of the others also runs it backwards.
LEAST_NOISE = 1e-3  # DiffPIR divides by the noise.


class Denoiser(deepinv.models.Denoiser):
    """For images in [0, 1]. It shares the pipeline's network, in whatever precision that has."""

    def __init__(self, pipe):
        super().__init__()
        self.unet, alphas = pipe.unet.requires_grad_(False), pipe.scheduler.alphas_cumprod
        self.levels = (1 / alphas - 1).sqrt()

    def forward(self, images, sigma):
        x, level = 2 * images - 1, 2 * sigma.flatten()[0]
        timestep = (self.levels - level).abs().argmin()
        noise = self.unet((x / (1 + level**2).sqrt()).to(self.unet.dtype), timestep).sample.float()
        return ((x - level * noise) / 2 + 0.5).clamp(0, 1)


def physics(task):
    noise = deepinv.physics.GaussianNoise(max(task.noise_std, LEAST_NOISE))
    return deepinv.physics.LinearPhysics(
        lambda x, **_: task(x), lambda y, **_: task.adjoint(y), noise_model=noise
    )


def diffpir(pipe, y, task, generator):
    sampler = deepinv.sampling.DiffPIR(Denoiser(pipe), deepinv.optim.L2(), max_iter=DIFFPIR_STEPS)
    return sampler(y, physics(task), generator.initial_seed()).clamp(0, 1)


@torch.no_grad()
def dps(pipe, y, task, generator):
    sampler = deepinv.sampling.DPS(Denoiser(pipe), num_steps=DPS_STEPS, rng=generator)
    return sampler(y, physics(task), (len(y), 3, 32, 32)).float().clamp(0, 1)
