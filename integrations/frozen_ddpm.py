"""Steer a frozen DDPM towards a yes/no property that has no gradient, without retraining it."""

import argparse

import torch
from diffusers import DDIMScheduler, DDPMPipeline, DDPMScheduler
from torch import nn

import torchsde_degenerate as td

SHAPE = (1, 4, 4)


def spots(num):
    """Small images of one bright spot, near the middle of a random pixel."""
    centres = torch.randint(4, (2, num, 1, 1, 1)) + 0.1 * torch.randn(2, num, 1, 1, 1)
    rows, columns = torch.arange(4)[:, None] - centres[0], torch.arange(4) - centres[1]
    return 2 * (-(rows**2 + columns**2) / 2).exp() - 1


def in_corner(images):
    return images.flatten(1).argmax(1) == 0


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(17, 96), nn.SiLU(), nn.Linear(96, 96), nn.SiLU(), nn.Linear(96, 16)
        )

    def forward(self, x, t):
        return self.layers(torch.cat([x.flatten(1), (t / 250 - 2).expand(len(x))[:, None]], 1)).view_as(x)


def train_ddpm(steps=3000):
    model, scheduler = Denoiser(), DDPMScheduler(prediction_type="sample", beta_schedule="squaredcos_cap_v2")
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    decay = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for _ in range(steps):
        clean, t = spots(256), torch.randint(1000, (256,))
        loss = (model(scheduler.add_noise(clean, torch.randn_like(clean), t), t) - clean).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        decay.step()
    return model, scheduler


@torch.no_grad()
def stock_loop(model, scheduler, x, generator=None, **options):
    for t in scheduler.timesteps:
        output = model(x, t)
        x = scheduler.step(
            getattr(output, "sample", output), t, x, generator=generator, **options
        ).prev_sample
    return x


def gap_to_stock_loop(model, scheduler, shape, eta=0.0):
    """The largest difference between `DiffusersSDE` and diffusers' own loop, given the same noise."""
    x, sde = torch.randn(shape), td.DiffusersSDE(model, scheduler, eta)
    expected = stock_loop(
        model, scheduler, x, torch.Generator().manual_seed(1), **({"eta": eta} if eta else {})
    )
    paths = td.record(sde, x, sde.ts, generator=torch.Generator().manual_seed(1))
    return float((paths.xs[-1] - expected).abs().max())


def main(num=10_000, steps=15_000, progress=True):
    torch.manual_seed(0)
    model, scheduler = train_ddpm()
    scheduler.set_timesteps(25)

    sde = td.DiffusersSDE(model, scheduler)
    bridge = td.fit(
        sde,
        lambda n: torch.randn(n, *SHAPE),
        sde.ts,
        in_corner,
        y=True,
        steps=steps,
        seed=0,
        progress=progress,
    )
    steered = bridge.sample(True, num, resample=False, times=sde.ts[-1:]).xs[0]
    corrected = bridge.sample(True, num, times=sde.ts[-1:])

    plain = stock_loop(model, scheduler, torch.randn(20 * num, *SHAPE))
    kept, ours = plain[in_corner(plain)], corrected.xs[0]
    return {
        "share in plain samples": len(kept) / len(plain),
        "share that the weights estimate": float(corrected.log_likelihood.exp()),
        "share in steered samples": float(in_corner(steered).float().mean()),
        "ESS": float(corrected.ess),
        "worst pixel mean against rejection, in sds": float(
            ((ours.mean(0) - kept.mean(0)) / kept.std(0)).abs().max()
        ),
        "median pixel sd over rejection's": float((ours.std(0) / kept.std(0)).median()),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--check", metavar="MODEL", help="only compare with the stock loop, on this DDPM pipeline"
    )
    if name := parser.parse_args().check:
        pipe = DDPMPipeline.from_pretrained(name)
        shape = (2, pipe.unet.config.in_channels, pipe.unet.config.sample_size, pipe.unet.config.sample_size)
        for scheduler, eta in [
            (pipe.scheduler, 0.0),
            (DDIMScheduler.from_config(pipe.scheduler.config), 0.5),
        ]:
            scheduler.set_timesteps(5)
            print(f"{type(scheduler).__name__}: {gap_to_stock_loop(pipe.unet, scheduler, shape, eta):.2g}")
    else:
        for label, value in main().items():
            print(f"{label}: {value:.3f}")
