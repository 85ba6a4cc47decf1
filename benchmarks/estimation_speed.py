"""CPU seconds of `estimate` from poor starts, with its errors, beside a Kalman filter and an earlier release.

make kalman
python -m benchmarks.estimation_speed --release FOLDER      # from `git worktree add FOLDER d5ec741`
"""

import argparse
import inspect
import itertools
import statistics
import sys
import warnings

import torch
from torch.distributions import LogNormal

import torchsde_degenerate as td
from benchmarks import baseline
from benchmarks.release import within
from benchmarks.report import clock, header, row
from problems.estimates import STUDIES
from problems.field_studies import FIELDS
from problems.generated import generate, judge
from problems.series import MAXIMA, POSTERIORS, with_unknowns

# Every parameter is about three times too large or too small.
STARTS = {
    "flu": {"beta": 5.5, "gamma": 0.16},
    "fhn-series": {"scale": 0.3, "slope": 0.5, "sigma": 0.9},
    "tbill": {"kappa": 0.123, "mu": 1.34, "s": 1.98},
    "well-series": {"sigma": 3.3, "depth": 1.33},
}
# For Euler's chain: each estimate with its standard error. Those added here are from a filter on a grid
# (well-series, parus), closed forms (redstart, daily-rates), large particle filters (dax) and
# release 0.2.0 (fhn-series).
ANSWERS = {name: list(answers.values()) for name, (answers, _) in MAXIMA.items()} | {
    "flu posterior": list(POSTERIORS["flu"][0].values()),
    "fhn-series": [(0.1014, 0.0052), (1.6505, 0.1314), (0.3246, 0.0321)],
    "well-series": [(1.2835, 0.2366), (2.7703, 1.7225)],
    "parus": [(1.558, 0.8675), (204.13, 13.01), (0.4121, 0.1059)],
    "redstart": [(0.6029, 0.5344), (1.7167, 0.1453), (0.37, 0.3712), (0.5143, 0.2545)],
    "daily-rates": [(0.1994, 0.0882), (4.2324, 0.9836), (0.7041, 0.0041)],
    "dax": [(0.1025, 0.027), (0.0094, 0.0065), (-0.04, 0.36), (0.1025, 0.026)],
}
NAMES = [*STARTS, "flu posterior", "fhn-series posterior", *STUDIES]
_QUICK = [name for name in NAMES if name not in ("well-series", "dax", "measles", "leverage")]
_PATIENCE = 40  # Seconds for one estimate.
_FIRST_SEED, _LIMIT = 1_000_000, 20  # Of the random estimates, and the CPU seconds that each may take.
_FAMILIES = "estimate", "posterior", "subjects"


def estimate(*model, method, **data):
    """Release 0.3.0 has no `max_seconds`."""
    data |= {"max_seconds": _PATIENCE} if "max_seconds" in inspect.signature(td.estimate).parameters else {}
    return td.estimate(*model, **data, method=method, seed=0, progress=False)


def estimated(name, method):
    torch.set_num_threads(1)
    if name in STUDIES | FIELDS:
        model, data = (STUDIES | FIELDS)[name]()
    else:
        p = with_unknowns(series := name.split()[0], **STARTS[series])
        model, data = p.model, p.data
        data |= {"priors": dict.fromkeys(STARTS[series], LogNormal(0.0, 1.0))} if " " in name else {}
    with clock() as taken, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = estimate(*model, **data, method=method)
    return found, taken


def profiles(names):
    header("Problem", "Estimate, s", "All profiles, s", "Ratio")
    for name in names:
        found, first = estimated(name, None)
        with clock() as then:
            found.conf_int(profile=True)
        seconds = first.cpu_seconds, then.cpu_seconds
        row(name, *(f"{one:.1f}" for one in (*seconds, seconds[1] / seconds[0])))


def errors(name, values, std_errors):
    """The worst error of an estimate, in standard errors, and that of a standard error."""
    truth, spread = torch.tensor(ANSWERS[name]).T
    off, wider = (torch.tensor(values) - truth) / spread, torch.tensor(std_errors) / spread - 1
    return f"{off.abs().max():.2f}, {wider.abs().max():.0%}"


def measure(name, method):
    found, taken = estimated(name, method)
    if not found.converged or name not in ANSWERS:
        return taken.cpu_seconds, "" if found.converged else "not converged"
    return taken.cpu_seconds, errors(name, [*found.values.values()], [*found.std_errors.values()])


def by_kalman(name):
    found = baseline.kalman(name, STARTS[name])
    return f"{found['cpu_seconds']:.1f}", errors(name, found["values"], found["std_errors"])


def judged(count):
    """The outcome and the seconds of each random estimate."""
    torch.set_num_threads(1)
    verdicts = []
    for seed, family in zip(range(_FIRST_SEED, _FIRST_SEED + count), itertools.cycle(_FAMILIES)):
        verdicts.append(judge(generate(family, seed, None), seed, _LIMIT))
    return [(one.outcome, one.seconds) for one in verdicts]


def random_estimates(count, release):
    header("Outcome", "Seconds", "Release", "Its seconds")
    pairs = list(zip(judged(count), within(release, judged, count)))
    for (outcome, seconds), (earlier, before) in pairs:
        row(outcome, f"{seconds:.1f}", earlier, f"{before:.1f}")
    ratios = [before / seconds for (_, seconds), (earlier, before) in pairs if earlier in ("right", "slow")]
    print(
        f"\nWhere the release is right or slow: {statistics.median(ratios):.1f} times as fast in the median,"
    )
    print(f"and from {min(ratios):.1f} to {max(ratios):.1f} times.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=NAMES, help=f"any of: {', '.join([*NAMES, *FIELDS])}")
    parser.add_argument("--release", help="the folder that holds the earlier torchsde_degenerate")
    parser.add_argument("--compared", nargs="+", default=_QUICK, help="the others take it over 40 s")
    parser.add_argument("--no-baseline", action="store_true", help="leave out the Kalman filter")
    parser.add_argument("--profiles", action="store_true", help="time profile intervals instead")
    parser.add_argument("--random", type=int, help="time that many random estimates instead, with --release")
    options = parser.parse_args()
    if options.random:
        sys.exit(random_estimates(options.random, options.release))
    if options.profiles:
        sys.exit(profiles(options.names))
    header("Problem", "Seconds", "Release, s", "Euler's chain, s", "Its errors", "Kalman, s", "Its errors")
    for name in options.names:
        default, earlier = "", ""
        if name != "redstart":  # Its start is the stationary law of the chain.
            taken, verdict = measure(name, None)
            default = f"{taken:.1f}" + (f", {verdict}" if verdict == "not converged" else "")
        if default and options.release and name in options.compared:
            earlier = f"{within(options.release, measure, name, None)[0]:.1f}"
        seconds, misses = measure(name, "euler") if name in ANSWERS else (None, "")
        kalman = by_kalman(name) if name in STARTS and not options.no_baseline else ("", "")
        row(name, default, earlier, "" if seconds is None else f"{seconds:.1f}", misses, *kalman)
