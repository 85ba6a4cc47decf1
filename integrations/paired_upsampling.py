"""Learn 4× super-resolution on Fashion-MNIST, by a bridge from each coarse image to its sharp one.

σ moves no block's mean, so every state on the way, and every result, agrees exactly with its input.
"""

import argparse

import torch
from diffusers.optimization import get_cosine_schedule_with_warmup
from torch.nn.functional import avg_pool2d, interpolate, mse_loss
from tqdm.auto import trange

import torchsde_degenerate as td
from examples import fashion
from integrations.labelled_inpainting import small_unet
from problems.completion import scores

FACTOR = 4
DETAIL = 0.2  # About the standard deviation of what the coarse image lacks.


def enlarge(coarse):
    return interpolate(coarse, scale_factor=FACTOR)


def sigma(noise):
    return DETAIL * (noise - enlarge(avg_pool2d(noise, FACTOR)))


def make_scheduler():
    scheduler = td.DegenerateBridgeScheduler(timestep_spacing="cosine")
    scheduler.set_sde(sigma)
    return scheduler


def endpoint(unet, x, start, timesteps):
    detail = (x - start) / DETAIL
    return x + DETAIL * unet(torch.cat([detail, 2 * start - 1], 1), timesteps).sample


def train(coarse, sharp, steps, bf16=False, batch_size=16):
    unet, scheduler = small_unet(2), make_scheduler()
    optimizer = torch.optim.AdamW(unet.parameters(), 3e-3, betas=(0.9, 0.99), fused=True)
    schedule = get_cosine_schedule_with_warmup(optimizer, steps // 30, steps)
    for _ in trange(steps):
        rows, timesteps = torch.randint(len(sharp), (batch_size,)), 1000 * torch.rand(batch_size)
        start, noise = enlarge(coarse[rows]), torch.randn_like(sharp[rows])
        x = scheduler.add_noise(sharp[rows], noise, timesteps, start=start)
        target = scheduler.get_target(sharp[rows], noise, timesteps, start=start)
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            mse_loss(endpoint(unet, x, start, timesteps), target).backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return unet.eval()


@torch.no_grad()
def sample(unet, coarse, steps=10):
    scheduler, start = make_scheduler(), enlarge(coarse)
    scheduler.set_timesteps(steps)
    x = start
    for t in scheduler.timesteps:
        x = scheduler.step(endpoint(unet, x, start, t), t, x).prev_sample
    return x


def main(steps, bf16=False, folder=fashion.DEBIAN_FOLDER, tests=128):
    torch.manual_seed(0)
    sharp, truth = fashion.labelled("train", folder)[0], fashion.labelled("test", folder)[0][:tests]
    unet, coarse = train(avg_pool2d(sharp, FACTOR), sharp, steps, bf16), avg_pool2d(truth, FACTOR)
    images = sample(unet, coarse.repeat_interleave(4, 0))
    crps, spread = scores(images.reshape(tests, 4, -1), truth.flatten(1))
    return {
        "CRPS": crps,
        "CRPS of bilinear upsampling": float((interpolate(coarse, 28, mode="bilinear") - truth).abs().mean()),
        "spread over error": spread,
        "largest miss of the input": float(
            (avg_pool2d(images, FACTOR) - coarse.repeat_interleave(4, 0)).abs().max()
        ),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", default=fashion.DEBIAN_FOLDER)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--bf16", action="store_true", help="faster on hardware that has bfloat16")
    args = parser.parse_args()
    for label, value in main(args.steps, args.bf16, args.data).items():
        print(f"{label}: {value:.3g}")
