"""Each piece of work beside its baseline, in one run, as medians over repeats."""

import argparse
import statistics
import time

import torch

import torchsde_degenerate as td
from examples import well
from problems.endpoints import PROBLEMS


def seconds(work, repeats=5):
    times = []
    for _ in range(repeats):
        began = time.perf_counter()
        work()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def report(work, ours, baseline, note=""):
    print(f"| {work} | {ours:.3g} s | {baseline:.3g} s | {baseline / ours:.2f}× | {note} |", flush=True)


def fit_well(device, seed=0):
    return td.fit(
        well.Well().to(device),
        well.X0.to(device),
        well.TS,
        well.first,
        method="euler",
        seed=seed,
        progress=False,
    )


def fitting(device):
    truth, bridges = well.Truth(-1), []
    ours = seconds(lambda: bridges.append(fit_well(device, len(bridges))))
    excess = [truth.judge(bridge.control, device=device)[1]["Excess KL"] for bridge in bridges]
    control, baseline = well.paper_recipe(0.005, device=device)
    theirs = truth.judge(control, device=device)[1]["Excess KL"]
    report(
        "Default `fit`",
        ours,
        baseline,
        f"excess KL {', '.join(f'{e:.4f}' for e in excess)} against {theirs:.3f}",
    )


def projecting(device):
    for n, d in [(3, 3), (6, 3), (16, 8)]:
        sigma = torch.randn(20_000, n, d - 1, device=device) @ torch.randn(20_000, d - 1, d, device=device)
        v = torch.randn(20_000, d, device=device)
        ours = seconds(lambda sigma=sigma, v=v: td.project(sigma, v), 15)
        report(
            f"`project`, {n}×{d}",
            ours,
            seconds(lambda sigma=sigma, v=v: torch.linalg.pinv(sigma) @ (sigma @ v[..., None])),
        )


def rare(device):
    p, rates = PROBLEMS["fhn-rare"], {}
    sde, x0 = p.sde.to(device), torch.tensor(p.x0, device=device)
    bridge = td.fit(
        sde, x0, p.ts, p.observe, noise_std=p.noise_std, y=p.y, method="euler", seed=0, progress=False
    )

    def ours():
        samples = bridge.sample(p.y, 20_000)
        rates["ours"] = float(samples.ess * samples.num_drawn)

    def forward():
        ends = torch.cat([td.record(sde, x0.expand(20_000, 2), p.ts).xs[-1, :, 0].clone() for _ in range(20)])
        weights = (-0.5 * ((ends - p.y[0]) / p.noise_std) ** 2).softmax(0)
        rates["forward"] = float(1 / weights.square().sum())

    report(
        "1,000 effective samples of `fhn-rare`",
        1000 * seconds(ours) / rates["ours"],
        1000 * seconds(forward, 3) / rates["forward"],
    )


if __name__ == "__main__":
    lines = {line.__name__: line for line in (fitting, projecting, rare)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lines", nargs="*", default=list(lines), help=", ".join(lines))
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    torch.manual_seed(0)
    print("| Work | Ours | Baseline | Speed-up | |\n|---|---|---|---|---|")
    for name in args.lines:
        lines[name](args.device)
