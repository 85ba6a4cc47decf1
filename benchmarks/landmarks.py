"""A shape of many points under a dense, state-dependent σ. There is no reference, so seeds are compared."""

import argparse
import warnings

import torchsde_degenerate as td
from benchmarks import report
from problems.paths import landmarks

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("points", type=int, nargs="*", default=[10, 25, 50])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--paths", type=int, default=1000)
    args = parser.parse_args()
    warnings.simplefilter("ignore")  # Collapsed weights are what is being measured.
    report.header("Points", "Fit, s", f"{args.paths:,} paths, s", "ESS", "log p(y)")
    for points in args.points:
        p, fits, draws, runs = landmarks(points), [], [], []
        for seed in range(args.seeds):
            with report.clock() as fitting:
                bridge = td.fit(*p.model, **p.condition, seed=seed, progress=False)
            with report.clock() as drawing:
                runs.append(
                    bridge.sample(None, args.paths, resample=False, times=[1], generator=report.rng(seed))
                )
            fits.append(fitting.cpu_seconds)
            draws.append(drawing.cpu_seconds)
        report.row(
            points,
            f"{max(fits):.1f}",
            f"{max(draws):.1f}",
            ", ".join(f"{run.ess:.2g}" for run in runs),
            ", ".join(f"{run.log_likelihood:.2f} ± {run.log_likelihood_se:.2f}" for run in runs),
        )
