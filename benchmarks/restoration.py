"""CRPS and spread of restored CIFAR-10 images, beside DDNM, DiffPIR and DPS on the same frozen model."""

import argparse

import torch

import torchsde_degenerate as td
from benchmarks.report import clock, header, rng, row
from examples import steering
from problems.completion import scores
from problems.restoration import TASKS, separable

STEPS = 20
ETA = 0.85  # DDNM's own.
# DDNM ignores patterns that a blur weakens more than this, or it would amplify their noise.
LEAST_GAIN = 0.05


@torch.no_grad()
def ddnm(pipe, y, task, generator):
    """With DDIM's steps, and for a noisy y as DDNM+. It works in the operator's right singular vectors."""
    (a, channels), (b, side) = (torch.linalg.eigh(m.T @ m) for m in (task.channels, task.side))
    gain = task.visible * (a[:, None, None] * b[:, None] * b).clamp_min(0).sqrt()
    is_seen = gain > (LEAST_GAIN if task.noise_std else 1e-2)
    seen = separable(channels.T, side.T, task.adjoint(2 * y - task(torch.ones(1, 3, 32, 32))))
    seen, error = (
        torch.where(is_seen, seen / gain**2, 0),
        torch.where(is_seen, 2 * task.noise_std / gain, 1e9),
    )
    timesteps, alphas = torch.arange(0, 1000, 1000 // STEPS).flip(0), pipe.scheduler.alphas_cumprod
    x, kept = torch.randn(seen.shape, generator=generator), (1 - ETA**2) ** 0.5
    for t, later in zip(timesteps, [*alphas[timesteps[1:]], torch.tensor(1.0)]):
        noise = pipe.unet(x.to(pipe.dtype), t).sample.float()
        clean = (x - (1 - alphas[t]).sqrt() * noise) / alphas[t].sqrt()
        clean, noise = (separable(channels.T, side.T, v) for v in (clean, noise))
        sigma, fresh = (1 / later - 1).sqrt(), torch.randn(x.shape, generator=generator)
        x = torch.where(
            sigma >= error,
            seen + (sigma**2 - error**2).sqrt() * fresh,
            clean + sigma * (kept / error * (seen - clean) + ETA * fresh + kept * noise),
        )
        x = later.sqrt() * separable(channels, side, x)
    return (x / 2 + 0.5).clamp(0, 1)


def ours(pipe, y, task, generator):
    return td.restore(pipe, y, task, noise_std=task.noise_std, generator=generator, output_type="pt").images


def measured(task, truth):
    return task(truth) + task.noise_std * torch.randn(task(truth).shape, generator=rng(1))


def each_crps(samples, truth):
    return torch.tensor([scores(*pair)[0] for pair in zip(samples.split(1), truth.split(1))])


def share(crps, baseline):
    """The ratio of the means, with its standard error over images."""
    ratio = crps.mean() / baseline.mean()
    return f"{ratio:.2f} ± {(crps - ratio * baseline).std() / baseline.mean() / len(crps) ** 0.5:.2f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", help="a folder of 32 × 32 pictures; by default the model draws 12")
    parser.add_argument("--samples", type=int, default=2, help="for each image")
    parser.add_argument("--deepinv", action="store_true", help="also run that package's DiffPIR and DPS")
    parser.add_argument("--bf16", action="store_true", help="faster on hardware that has bfloat16")
    parser.add_argument("--picture", help="a file in which to draw one sample for each of eight images")
    args = parser.parse_args()

    methods = {"restore": ours, "DDNM": ddnm}
    if args.deepinv:
        from benchmarks.deepinv_baseline import diffpir, dps

        methods |= {"DiffPIR": diffpir, "DPS": dps}
    pipe = steering.load(args.bf16, "fixed_small")
    truth = td.load_images(args.images, 3) if args.images else pipe(12, rng(0), 100, "pt").images.float()
    rows, baselines = {"Truth": truth[:8]}, {}
    header("Task", "Method", "CRPS", "Over restore's", "Spread over error", "Miss", "Seconds")
    for name, task in TASKS.items():
        y = measured(task, truth)
        rows[f"{name}: y"] = torch.nn.functional.interpolate(y[:8], 32).expand(-1, 3, -1, -1).clamp(0, 1)
        y = y.repeat_interleave(args.samples, 0)
        for label, method in methods.items():
            with clock() as taken:
                x = method(pipe, y, task, rng(2))
            pair = x.reshape(len(truth), args.samples, -1), truth.flatten(1)
            (crps, spread), each = scores(*pair), each_crps(*pair)
            miss = "" if task.noise_std else f"{(task(x) - y).abs().max():.0e}"
            cells = f"{crps:.4f}", share(each, baselines.setdefault(name, each)), f"{spread:.2f}", miss
            row(name, label, *cells, f"{taken.cpu_seconds:.0f}")
            rows[f"{name}: {label}"] = x[:: args.samples][:8]
    if args.picture:
        steering.draw(rows, args.picture)
