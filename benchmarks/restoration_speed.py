"""The time that `restore` takes outside the network, for two samples of one image at several sizes."""

import argparse
import time
from types import SimpleNamespace

import torch
from diffusers import DDPMPipeline, DDPMScheduler
from torch.nn.functional import avg_pool2d, conv2d, pad

import torchsde_degenerate as td
from benchmarks.report import clock, header, rng, row
from problems.restoration import BELL
from torchsde_degenerate._diffusers.spectrum import Cosines, power_spectrum


class Gaussian(torch.nn.Module):
    """The exact denoiser of Gaussian images. It stands in for a network of any size, and times itself."""

    dtype, device, seconds = torch.float32, torch.device("cpu"), 0.0

    def __init__(self, scheduler, side):
        super().__init__()
        self.config, self.alphas = SimpleNamespace(in_channels=3, sample_size=side), scheduler.alphas_cumprod
        self.power = power_spectrum(3, side, side).float()
        self.cosines = Cosines(self.power[None])

    def forward(self, x, t):
        began, alpha = time.process_time(), self.alphas[t]
        gain = (1 - alpha).sqrt() / (alpha * self.power + 1 - alpha)
        noise = self.cosines.synthesise(gain * self.cosines.analyse(x))
        self.seconds += time.process_time() - began
        return SimpleNamespace(sample=noise)


def hole(x):
    side = x.shape[-1]
    return x * pad(torch.zeros(side // 2, side // 2), (side // 4,) * 4, value=1)


def blur(x):
    rows = conv2d(pad(x, (4,) * 4, "reflect"), BELL.expand(3, 1, 1, 9), groups=3)
    return conv2d(rows, BELL[:, None].expand(3, 1, 9, 1), groups=3)


TASKS = {
    "Hole": (hole, 0),
    "Super-resolution": (lambda x: avg_pool2d(x, 4), 0),
    "Deblurring": (blur, 0.02),
    "Colourising": (lambda x: x.mean(1), 0),
}


def seconds(restore, truth, operator, noise_std):
    pipe = DDPMPipeline(Gaussian(DDPMScheduler(), truth.shape[-1]), DDPMScheduler())
    pipe.set_progress_bar_config(disable=True)
    y = operator(truth) + noise_std * torch.randn(operator(truth).shape, generator=rng(1))
    with clock() as taken:
        restore(pipe, y, operator, noise_std=noise_std, num_samples=2, generator=rng(2), output_type="pt")
    return taken.cpu_seconds - pipe.unet.seconds


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", help="any photograph")
    parser.add_argument("--sides", type=int, nargs="+", default=[32, 64, 128, 256])
    args = parser.parse_args()

    seconds(td.restore, td.load_images(args.picture, 3, (32, 32)), blur, 0.02)  # A first call fills caches.
    header("Pixels", *TASKS)
    for side in args.sides:
        truth = td.load_images(args.picture, 3, (side, side))
        row(side, *(f"{seconds(td.restore, truth, *task):.2f}" for task in TASKS.values()))
