"""The ten reference problems under default `fit(..., y=y)`, beside weighted forward paths at equal time."""

import argparse
import math
import statistics
import time

import torch

import torchsde_degenerate as td
from problems.endpoints import EARLY_REST, PROBLEMS

SAMPLES = 20_000


def forward(p, seconds, device):
    """Weight forward paths for that long. Returns their effective number, and the errors of their marginals.

    No forward path meets an exact y, so it gets a Gaussian kernel, 5% as wide as the spread of G.
    """
    x0, y = torch.tensor(p.x0).float().expand(SAMPLES, -1).to(device), torch.tensor(p.y).to(device)
    began, states, weights = time.perf_counter(), [], []
    while time.perf_counter() - began < seconds:
        xs = td.record(p.sde, x0, p.ts).xs
        g = p.observe(xs[-1]).reshape(SAMPLES, -1)
        if g.is_floating_point():
            w = (-0.5 * ((g - y) / (p.noise_std or 0.05 * g.std(0))).double().square().sum(1)).exp()
        else:
            w = (g == y).all(1).double()
        keep = w > 1e-8
        states.append(xs[p.steps // 4 : -1 : p.steps // 4, keep])
        weights.append(w[keep])
    w = torch.cat(weights)
    if not len(w):
        return 0.0, (math.nan, math.nan)
    return float(w.sum() ** 2 / w.square().sum()), p.errors(torch.cat(states, 1), w / w.sum())


def run(p, seed):
    began = time.perf_counter()
    bridge = td.fit(
        p.sde, p.x0, p.ts, p.observe, noise_std=p.noise_std, y=p.y, method="euler", seed=seed, progress=False
    )
    fitted = time.perf_counter()
    samples = bridge.sample(p.y, SAMPLES, times=p.times, generator=torch.Generator().manual_seed(seed))
    return samples, fitted - began, time.perf_counter() - began


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(PROBLEMS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--no-baseline", action="store_true")
    args = parser.parse_args()

    ours = "Fit, s | ESS (to reach) | Mean | Sd | log p(y) | Effective paths"
    print(f"| Problem | {ours} | Forward: effective paths | Mean | Sd |\n" + "|---" * 10 + "|")
    for name in args.names:
        p = PROBLEMS[name]
        p.sde.to(args.device)
        runs, fits, totals = zip(*(run(p, seed) for seed in range(args.seeds)))
        mean, sd = map(max, zip(*(p.errors(samples.xs) for samples in runs)))
        ess = min(float(samples.ess) for samples in runs)
        log_p = max(abs(float(samples.log_likelihood) - p.log_p) for samples in runs)
        effective = min(float(samples.ess * samples.num_drawn) for samples in runs)
        count, errors = forward(p, 0.01 if args.no_baseline else statistics.median(totals), args.device)
        print(
            f"| `{name}` | {max(fits):.1f} | {ess:.2f} ({p.ess}) | {mean:.3f} | {sd:.1%} | {log_p:.3f} | "
            f"{effective:,.0f} | {count:,.0f} | {errors[0]:.3f} | {errors[1]:.1%} |",
            flush=True,
        )
        if name == "fhn-rare":
            shares = [round(float((samples.xs[0, :, 0] < 0).float().mean()), 3) for samples in runs]
            print(f"Share of its early-rest mode: {shares}, against {EARLY_REST}.")
