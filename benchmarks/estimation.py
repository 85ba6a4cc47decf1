"""Parameters learned from data: maxima, posteriors, coverage, and speed beside PMMH."""

import argparse
import itertools

import arviz
import numpy as np
import torch
from torch.distributions import LogNormal

import torchsde_degenerate as td
from benchmarks import baseline
from benchmarks.report import clock, header, rng, row
from problems.series import MAXIMA, POSTERIORS, Neuron, with_unknowns

FACTORS = [(3, 1 / 3, 3), (1 / 3, 3, 1 / 3), (3, 3, 1 / 3)]  # By which each start is off.
NEURON = {"scale": 0.1, "slope": 1.5, "offset": 0.8, "current": 0.0, "sigma": 0.3}
# The unknowns with their starts, and PMMH's particles, which give log p an sd of about one.
RACES = {
    "flu": ({"beta": 1.8, "gamma": 0.48}, 100),
    "fhn-series": ({"scale": 0.1, "slope": 1.5, "sigma": 0.3}, 1000),
}


def estimated(name, starts, seed, has_priors=False, **data):
    p = with_unknowns(name, **starts)
    priors = dict.fromkeys(starts, LogNormal(0.0, 1.0)) if has_priors else None
    with clock() as taken:
        found = td.estimate(
            *p.model, **p.data | data, priors=priors, method="euler", seed=seed, progress=False
        )
    return found, taken.cpu_seconds


def errors(found, answers):
    """Two cells: the worst error of an estimate, in standard errors, and of a standard error."""
    values = max(abs(float(found.values[name]) - value) / error for name, (value, error) in answers.items())
    spreads = max(abs(float(found.std_errors[name]) / error - 1) for name, (_, error) in answers.items())
    return f"{values:.3f}", f"{spreads:.1%}"


def poor(answers, factors):
    return {name: value * factor for (name, (value, _)), factor in zip(answers.items(), factors)}


def maxima(options):
    header("Problem", "Start", "Estimate, in SEs", "SE", "log p", "CPU s")
    for (name, (answers, height)), (seed, factors) in itertools.product(MAXIMA.items(), enumerate(FACTORS)):
        found, seconds = estimated(name, starts := poor(answers, factors), seed)
        start = ", ".join(f"{value:.3g}" for value in starts.values())
        row(name, start, *errors(found, answers), f"{found.log_likelihood - height:+.3f}", f"{seconds:.1f}")


def posteriors(options):
    header("Problem", "Mean, in sds", "sd", "log evidence", "ESS", "CPU s")
    for (name, (answers, evidence)), (seed, factors) in itertools.product(
        POSTERIORS.items(), enumerate(FACTORS)
    ):
        found, seconds = estimated(name, poor(answers, factors), seed, True)
        row(
            name,
            *errors(found, answers),
            f"{found.log_evidence - evidence:+.3f}",
            f"{found.ess:.0f}",
            f"{seconds:.1f}",
        )


def coverage(options):
    """Each start is three times too large or too small, and the current's is ±0.2."""
    p, truth, scores, seconds = with_unknowns("fhn-exact"), torch.tensor(list(NEURON.values())), [], []
    xs = td.record(Neuron(), torch.tensor(p.x0).expand(options.data_sets, 2), p.ts, generator=rng(0)).xs
    failures = 0
    for seed, y in enumerate(xs[10::10, :, 0].T):
        signs = torch.randint(2, truth.shape, generator=rng(seed)) * 2.0 - 1
        starts = torch.where(truth == 0, 0.2 * signs, truth * 3**signs)
        found, taken = estimated("fhn-exact", dict(zip(NEURON, starts)), seed, y=y)
        scores.append(
            [float((found.values[name] - value) / found.std_errors[name]) for name, value in NEURON.items()]
        )
        seconds.append(taken)
        failures += bool(found.notes)
    scores = torch.tensor(scores)
    header("Constant", "95% intervals that cover", "Mean error, in SEs", "sd of the error, in SEs")
    for name, column in [*zip(NEURON, scores.T), ("all", scores.flatten())]:
        row(
            name,
            f"{int((column.abs() < 1.96).sum())} of {len(column)}",
            f"{column.mean():+.2f}",
            f"{column.std():.2f}",
        )
    print(
        f"\nCPU seconds: median {np.median(seconds):.1f}, most {max(seconds):.1f}. Results with a note: "
        f"{failures}."
    )


def speed(options):
    """PMMH's first tenth is dropped. Its ESS is ArviZ's, for the worst unknown."""
    header(
        "Problem",
        "ESS",
        "CPU s",
        "PMMH's ESS",
        "CPU s",
        "Acceptance",
        "Ratio of ESS a second",
        "Means apart, in sds",
    )
    for name, (starts, particles) in RACES.items():
        found, seconds = estimated(name, starts, 0, True)
        chain = baseline.pmmh(name, starts, particles, options.iterations)
        draws = {key: np.array(values[len(values) // 10 :]) for key, values in chain["draws"].items()}
        ess, taken = min(arviz.ess(values) for values in draws.values()), chain["cpu_seconds"]
        apart = max(
            abs(found.values[key] - values.mean()) / found.std_errors[key] for key, values in draws.items()
        )
        cells = (
            f"{found.ess:.0f}",
            f"{seconds:.1f}",
            f"{ess:.0f}",
            f"{taken:.1f}",
            f"{chain['acceptance']:.2f}",
        )
        row(name, *cells, f"{found.ess / seconds / (ess / taken):.1f}", f"{apart:.2f}")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (maxima, posteriors, coverage, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=f"any of: {', '.join(parts)}")
    parser.add_argument("--data-sets", type=int, default=30)
    parser.add_argument("--iterations", type=int, default=3000, help="of PMMH")
    options = parser.parse_args()
    torch.set_num_threads(1)
    for part in options.parts:
        parts[part](options)
