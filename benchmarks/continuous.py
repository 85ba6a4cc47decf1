"""The default method: its error against the SDEs' own answers, and its time against Euler's step.

`python -m benchmarks.continuous answers | euler | sunspots`. A time is that of `fit` and 1,000
samples, or of `estimate`.
"""

import argparse
import math
import time
from dataclasses import replace

import torch

from problems.continuous import ANSWERS, CASES, SUNSPOTS


def answers(names, seed):
    print("| Problem | The SDE's log p | Error | Its standard error | `grid_error` | Tolerance |")
    print("|---|---|---|---|---|---|")
    for name in names or ANSWERS:
        out, truth = CASES[name].sparse().run(seed, 4000)[0], ANSWERS[name][0]
        errors = f"{out.log_likelihood - truth:+.3f} | {out.log_likelihood_se:.3f} | {out.grid_error:.3f}"
        print(f"| `{name}` | {truth} | {errors} | {CASES[name].tolerance:g} |", flush=True)


def euler(names, seed, patience=10):
    """Euler's steps are halved while its error is plain and its time short. First order gives the rest."""
    print(
        "| Problem | Default: error, s | Euler: steps, error, s | Ratio at the tolerance | At equal error |"
    )
    print("|---|---|---|---|---|")
    for name in names or ["flu", "fhn-series"]:
        case, (truth, floor) = CASES[name], ANSWERS[name]
        out, own = case.sparse().run(seed)
        own_error = max(abs(float(out.log_likelihood) - truth), floor, float(out.log_likelihood_se))
        steps, error, seconds = len(case.ts) - 1, math.inf, 0
        while error > 8 * case.tolerance and 2 * seconds < patience:
            steps *= 2
            ts = torch.linspace(case.ts[0], case.ts[-1], steps + 1, dtype=torch.float64)
            out, seconds = replace(case, ts=ts).run(seed, method="euler")
            error = abs(float(out.log_likelihood) - truth)
        ratios = " | ".join(f"{seconds * error / aim / own:.0f}" for aim in (case.tolerance, own_error))
        print(f"| `{name}` | {own_error:.3f}, {own:.1f} | {steps}, {error:.2f}, {seconds:.1f} | {ratios} |")


def sunspots(names, seed, per_year=6):
    """As `euler`, for the worst estimate of `examples.sunspots`, in standard errors. The tolerance is 0.1."""
    from examples.sunspots import estimated

    def run(steps, method):
        began, ts = time.process_time(), torch.linspace(1700, 2008, steps + 1, dtype=torch.float64)
        values = estimated(ts, method=method, progress=False).values
        error = max(abs(float(values[name]) - truth) / se for name, (truth, se) in SUNSPOTS.items())
        return error, time.process_time() - began

    (own_error, own), (error, seconds) = run(1, None), run(308 * per_year, "euler")
    ratios = " | ".join(f"{seconds * error / aim / own:.0f}" for aim in (0.1, own_error))
    measured = f"{308 * per_year}, {error:.2f}, {seconds:.1f}"
    print(f"| `sunspots` | {own_error:.3f}, {own:.1f} | {measured} | {ratios} |")


def _warm_up():
    """The first use of an optimizer, or of vmap, imports much of torch."""
    torch.optim.Adam([torch.zeros(1)])
    CASES["integrated"].run()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=["answers", "euler", "sunspots"])
    parser.add_argument("names", nargs="*")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    _warm_up()
    {"answers": answers, "euler": euler, "sunspots": sunspots}[args.command](args.names, args.seed)
