"""Scores of completed images, and the linear-Gaussian completion to beat."""

import torch

from examples import fashion

SAMPLES = 8


def scores(samples, truth):
    """The fair CRPS and spread over error, for `samples` (B, num, n) of the pixels `truth` (B, n)."""
    s, num = samples.clamp(0, 1), samples.shape[1]
    pairs = (s[:, :, None] - s[:, None]).abs().sum((1, 2)) / (2 * num * (num - 1))
    crps = ((s - truth[:, None]).abs().mean(1) - pairs).mean()
    spread = (s.var(1).mean() / (s.mean(1) - truth).square().mean() * (1 + 1 / num)).sqrt()
    return float(crps), float(spread)


def linear_gaussian(train, truth, mask=fashion.MASK):
    seen, hidden = train[:, 0, ~mask].double(), train[:, 0, mask].double()
    a, b = seen - seen.mean(0), hidden - hidden.mean(0)
    slope = torch.linalg.solve(a.T @ a + 5 * torch.eye(a.shape[1]), a.T @ b)
    _, s, vh = torch.linalg.svd(b - a @ slope, full_matrices=False)
    noise = torch.randn(len(truth), SAMPLES, len(s), generator=torch.Generator().manual_seed(0)).double()
    mean = hidden.mean(0) + (truth[:, 0, ~mask] - seen.mean(0)) @ slope
    return scores(mean[:, None] + noise * s / len(train) ** 0.5 @ vh, truth[:, 0, mask])


def bridge(pipe, truth, steps, mask=fashion.MASK):
    pipe.set_progress_bar_config(disable=True)
    images = pipe(truth, SAMPLES, steps, torch.Generator().manual_seed(0), "pt").images.cpu()
    return scores(images[:, 0, mask].unflatten(0, (-1, SAMPLES)), truth[:, 0, mask])
