"""The path problems under default `fit`, with no hint, beside multilevel splitting with a good coordinate."""

import math
import statistics
from types import SimpleNamespace

import torchsde_degenerate as td
from benchmarks import report
from benchmarks.splitting import split
from problems.paths import PATHS

PRECISION = 0.02  # The relative standard error of the probability that both methods are timed to.
REPEATS = 20


def run(p, seed):
    with report.clock() as fitting:
        bridge = td.fit(*p.model, **p.condition, method="euler", seed=seed, progress=False)
    times = sorted({marginal[0] for marginal in p.marginals} | {p.share[0] if p.share else p.end})
    samples = bridge.sample(num_samples=report.SAMPLES, times=times, generator=report.rng(seed))
    return SimpleNamespace(bridge=bridge, samples=samples, seconds=fitting.seconds)


def errors(p, samples):
    first_time = [report.moment_errors(samples.reached_at, *p.first_time)] if p.first_time else []
    return report.marginal_errors(samples, p.marginals) + first_time


def share_error(p, samples):
    time, coordinate, share = p.share
    return abs(float((report.values_at(samples, time, coordinate) > 0).double().mean()) - share)


def accuracy(name, seeds):
    """Print the worst figures over the seeds, and return the runs that were not refused."""
    p, runs, refusals = PATHS[name], [], []
    for seed in range(seeds):
        try:
            runs.append(run(p, seed))
        except (ValueError, RuntimeError) as error:
            refusals.append(f"`{name}`, seed {seed}: {error}")
    drawn = [each.samples for each in runs]
    cells = [""] * 6
    if runs:
        cells = [
            f"{max(each.seconds for each in runs):.1f}",
            f"{min(float(samples.ess) for samples in drawn):.2f}",
            f"{max(abs(float(samples.log_likelihood) - p.log_p) for samples in drawn):.3f}",
            *report.worst([error for samples in drawn for error in errors(p, samples)]),
            f"{max(share_error(p, samples) for samples in drawn):.3f}" if p.share else "",
        ]
    report.row(f"`{name}`", f"{len(refusals)} of {seeds}", *cells)
    return runs, refusals


def time_to_precision(p, estimators):
    """The relative error of one estimate of the probability, and the seconds to average that to PRECISION.

    The error is measured against the reference, so that a bias or a heavy tail cannot hide in a small spread.
    """
    with report.clock() as taken:
        log_ps = [float(estimate(report.rng(seed))) for seed, estimate in enumerate(estimators)]
    square = statistics.fmean(math.expm1(log_p - p.log_p) ** 2 for log_p in log_ps)
    return math.sqrt(square), taken.seconds / len(log_ps) * square / PRECISION**2


def race(name, runs, num):
    p = PATHS[name]

    def by_bridge(bridge):
        return lambda generator: bridge.log_likelihood(num_paths=2000, generator=generator)

    _, sampling = time_to_precision(p, [by_bridge(runs[i % len(runs)].bridge) for i in range(REPEATS)])
    ours = statistics.median(each.seconds for each in runs) + sampling
    error, theirs = time_to_precision(p, [lambda generator: split(p, num, generator)] * REPEATS)
    report.row(f"`{name}`", f"{ours:.1f}", f"{theirs:.1f}", f"{error:.1%}", f"{theirs / ours:.1f}")


if __name__ == "__main__":
    parser = report.options(__doc__, PATHS, seeds=10)
    parser.add_argument("--splitting-paths", type=int, default=10_000)
    args = parser.parse_args()

    report.header("Problem", "Refused", "Fit, s", "ESS", "log p", "Mean", "Sd", "Share")
    results = {name: accuracy(name, args.seeds) for name in args.names}
    for _, refusals in results.values():
        for refusal in refusals:
            print(f"\n{refusal}")
    raced = {name: runs for name, (runs, _) in results.items() if runs and PATHS[name].coordinate}
    if raced and not args.no_baseline:
        report.header(
            "Problem",
            f"To {PRECISION:.0%} with fit, s",
            "Splitting, s",
            "Its error in one run",
            "Times faster",
        )
        for name, runs in raced.items():
            race(name, runs, args.splitting_paths)
