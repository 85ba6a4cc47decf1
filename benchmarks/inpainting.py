"""CRPS and spread of shirt completions, beside the linear-Gaussian completion."""

import argparse

import torch

import torchsde_degenerate as td
from examples import fashion

SAMPLES = 8


def scores(samples, truth):
    """The fair CRPS and spread over error on the right half, for `samples` (B, 8, 1, 28, 14)."""
    s, y = samples.clamp(0, 1).flatten(2), truth[..., 14:].flatten(1)
    pairs = (s[:, :, None] - s[:, None]).abs().sum((1, 2)) / (2 * SAMPLES * (SAMPLES - 1))
    crps = ((s - y[:, None]).abs().mean(1) - pairs).mean()
    spread = (s.var(1).mean() / (s.mean(1) - y).square().mean() * (1 + 1 / SAMPLES)).sqrt()
    return float(crps), float(spread)


def linear_gaussian(train, truth):
    left, right = train[..., :14].flatten(1).double(), train[..., 14:].flatten(1).double()
    a, b = left - left.mean(0), right - right.mean(0)
    slope = torch.linalg.solve(a.T @ a + 5 * torch.eye(392), a.T @ b)
    _, s, vh = torch.linalg.svd(b - a @ slope, full_matrices=False)
    noise = torch.randn(len(truth), SAMPLES, 392, generator=torch.Generator().manual_seed(0)).double()
    mean = right.mean(0) + (truth[..., :14].flatten(1) - left.mean(0)) @ slope
    return scores(mean[:, None] + noise * s / len(train) ** 0.5 @ vh, truth)


def bridge(pipe, truth, steps):
    pipe.set_progress_bar_config(disable=True)
    images = pipe(truth, SAMPLES, steps, torch.Generator().manual_seed(0), "pt").images.cpu()
    return scores(images.unflatten(0, (-1, SAMPLES))[..., 14:], truth)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=[fashion.MODEL])
    parser.add_argument("--data", default=fashion.DEBIAN_FOLDER)
    parser.add_argument("--split", choices=["test", "validation"], default="test")
    parser.add_argument("--steps", type=int, nargs="+", default=[4, 10, 20, 50])
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    truth = fashion.shirts(args.split, args.data)[:256]
    baseline, spread = linear_gaussian(fashion.shirts("train", args.data), truth)
    print("| Model | Steps | CRPS | Share of linear-Gaussian | Spread over error |\n|---|---|---|---|---|")
    print(f"| linear-Gaussian | | {baseline:.4f} | 1 | {spread:.2f} |")
    for model in args.models:
        pipe = td.DegenerateBridgePipeline.from_pretrained(model).to(args.device)
        for steps in args.steps:
            crps, spread = bridge(pipe, truth, steps)
            print(f"| {model} | {steps} | {crps:.4f} | {crps / baseline:.3f} | {spread:.2f} |", flush=True)
