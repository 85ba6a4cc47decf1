"""The eight series under default `fit`, beside the bootstrap filter of `particles`, and one very long series.

The comparison with the filter is in CPU time on one thread.
"""

import math
import multiprocessing
import resource
import statistics
from concurrent.futures import ProcessPoolExecutor

import torch

import torchsde_degenerate as td
from benchmarks import baseline, report
from problems.endpoints import whole
from problems.paths import Drifting
from problems.series import SERIES

NUM_PATHS = 1000
PRECISION = 0.02  # The sd of log p that both methods are timed to.
LOST = 5  # A filter whose mean log p is off by more than this has lost the state, and its sd means nothing.
LENGTHS = (100, 1000, 10_000)


def fit(p, seed):
    with report.clock() as taken:
        bridge = td.fit(*p.model, **p.data, method="euler", seed=seed, progress=False)
    return bridge, taken


def accuracy(name, seeds):
    p = SERIES[name]()
    times = sorted({marginal[0] for marginal in p.marginals}) or p.ts[-1:]
    seconds, updates, drawn = [], [], []
    for seed in range(seeds):
        bridge, taken = fit(p, seed)
        seconds.append(taken.seconds)
        updates.append(len(bridge.losses))
        drawn.append(bridge.sample(num_samples=report.SAMPLES, times=times, generator=report.rng(seed)))
    log_p = max(abs(float(samples.log_likelihood) - p.log_p) for samples in drawn)
    report.row(
        f"`{name}`",
        f"{max(seconds):.1f}",
        max(updates),
        f"{min(float(samples.ess) for samples in drawn):.2f}",
        *report.worst([error for samples in drawn for error in report.marginal_errors(samples, p.marginals)]),
        f"{log_p:.3f} ({max(0.05, 3 * p.log_p_error):.2f})",
    )


@torch.no_grad()
def repeated(bridge, repeats):
    """The sd of log p over repeats, the CPU seconds of one, and the standard error that `sample` reports."""
    with report.clock() as taken:
        log_ps = [bridge.log_likelihood(num_paths=NUM_PATHS, generator=report.rng(i)) for i in range(repeats)]
    options = {"num_samples": NUM_PATHS, "resample": False, "times": bridge.ts[-1:]}
    errors = [bridge.sample(**options, generator=report.rng(i)).log_likelihood_se for i in range(repeats)]
    reported = float(torch.stack(errors).square().mean().sqrt())
    return float(torch.stack(log_ps).double().std()), taken.cpu_seconds / repeats, reported


def against_the_filter(name, p, cost, fitting, repeats, num_particles):
    """Three cells. `cost` is our variance of log p times the CPU seconds of a run."""
    if not baseline.can_filter(p):
        return "cannot run", "", ""
    result = baseline.bootstrap(name, num_particles, repeats)
    bias, sd = statistics.fmean(result["log_ps"]) - p.log_p, statistics.stdev(result["log_ps"])
    if not abs(bias) < LOST:
        return f"lost, by {-bias:,.0f}", "", ""
    theirs = sd**2 * result["cpu_seconds"] / repeats
    ours_to_precision, theirs_to_precision = fitting + cost / PRECISION**2, theirs / PRECISION**2
    ratio = f"{theirs / cost:,.1f}" if cost else "∞"
    return f"{sd:.3f}", ratio, f"{ours_to_precision:.1f} against {theirs_to_precision:.1f}"


def precision(name, repeats, num_particles):
    p = SERIES[name]()
    bridge, fitting = fit(p, 0)
    sd, seconds, reported = repeated(bridge, repeats)
    cells = [""] * 3
    if num_particles:
        cells = against_the_filter(name, p, sd**2 * seconds, fitting.cpu_seconds, repeats, num_particles)
    report.row(f"`{name}`", f"{sd:.4f} ({p.sd_to_reach})", f"{reported:.4f}", f"{seconds:.2f}", *cells)


def kalman(y, factor, step_variance, noise_variance):
    """log p(y) for X' = factor X + noise from 0, seen with noise after each step."""
    mean = variance = log_p = 0.0
    for value in y.tolist():
        mean, variance = factor * mean, factor**2 * variance + step_variance
        total = variance + noise_variance
        log_p -= ((value - mean) ** 2 / total + math.log(2 * math.pi * total)) / 2
        mean, variance = mean + variance / total * (value - mean), variance * noise_variance / total
    return log_p


def long_series(length, h=0.1, noise_std=0.2):
    """The cells for an Ornstein–Uhlenbeck process that is seen after each of `length` steps."""
    sde, ts, generator = Drifting(decay=1), h * torch.arange(length + 1).double(), report.rng(0)
    hidden = td.record(sde, torch.zeros(1, 1), ts, generator=generator).xs[1:, 0, 0]
    y = hidden + noise_std * torch.randn(length, generator=generator)
    with report.clock() as fitting:
        bridge = td.fit(
            sde, [0], ts, whole, at=ts[1:], y=y, noise_std=noise_std, method="euler", seed=0, progress=False
        )
    with report.clock() as sampling:
        samples = bridge.sample(num_samples=NUM_PATHS, times=ts[:: length // 10], generator=generator)
    error = float(samples.log_likelihood) - kalman(y, 1 - h, h, noise_std**2)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
    return f"{length:,}", f"{fitting.seconds:.1f}", f"{sampling.seconds:.1f}", f"{peak:,.0f}", f"{error:.3f}"


if __name__ == "__main__":
    parser = report.options(__doc__, [*SERIES, "long"], seeds=3)
    parser.add_argument("--repeats", type=int, default=40, help="0 leaves out the table of precision")
    # With far fewer, its variance on `fhn-series` does not yet fall as 1/N, which would flatter us.
    parser.add_argument("--particles", type=int, default=10_000, help="for the bootstrap filter")
    args = parser.parse_args()
    names = [name for name in args.names if name != "long"]

    if "long" in args.names:  # First, because a new process counts the memory of its parent in its peak.
        report.header("Observations", "Fit, s", "Sample, s", "Peak memory, MiB", "log p less Kalman's")
        for length in LENGTHS:  # A process for each, so that the peak is its own.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                report.row(*pool.submit(long_series, length).result())
    if names and args.seeds:
        report.header("Series", "Fit, s", "Updates", "ESS", "Mean", "Sd", "log p (allowed)")
        for name in names:
            accuracy(name, args.seeds)
    if names and args.repeats:
        torch.set_num_threads(1)
        report.header(
            "Series",
            "Sd of log p (to reach)",
            "Reported error",
            "One run, s",
            f"Filter's sd, {args.particles:,} particles",
            "Variance × time, times less",
            f"To an sd of {PRECISION} with fit, s",
        )
        for name in names:
            precision(name, args.repeats, 0 if args.no_baseline else args.particles)
