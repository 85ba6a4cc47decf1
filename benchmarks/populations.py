"""Population studies: the coverage of intervals and of predictive bands, AICs, and the cost of more doses."""

import argparse
import resource
import time
import warnings

import numpy as np
import pandas as pd
import torch
from torch import nn

import torchsde_degenerate as td
from benchmarks.report import header, row
from examples import dosing
from problems.populations import (
    GROWTH,
    Growth,
    estimate_lines,
    growth_study,
    infants,
    lines_law,
    lines_maximum,
    outside_bands,
)


def coverage(options):
    covered, seconds, converged = [], time.process_time(), 0
    for seed in range(options.first, options.first + options.count):
        first = (nn.Parameter(torch.tensor(value)) for value in (0.4, 0.5, 0.2))
        found = td.estimate(
            Growth(next(first), next(first), options.sigma),
            noise_std=next(first),
            random_effects=[["log_rate", "log_size"]],
            seed=seed,
            progress=False,
            **growth_study(seed, options.sigma),
        )
        table, truth = found.to_frame(), pd.Series(GROWTH)
        covered.append((table["low"] <= truth) & (truth <= table["high"]))
        converged += found.converged
    header("Studies", "Converged", *GROWTH, "Seconds each")
    row(len(covered), converged, *np.sum(covered, 0), f"{(time.process_time() - seconds) / len(covered):.1f}")


def bands(options):
    header("Model", "Studies", "Quantiles outside their bands", "Studies with over a quarter outside")
    for name, wrong in {"True": {}, "Cubic crowding": {"shape": 3}, "Half the sds": {"spread": 0.5}}.items():
        seeds = range(options.first, options.first + options.count)
        shares = np.array([outside_bands(seed, options.sigma, **wrong).double().mean() for seed in seeds])
        row(name, len(shares), f"{shares.mean():.1%}", int((shares > 0.25).sum()))


def criteria(options):
    """18 subjects on 10 days, as in the sleep study of Belenky et al. (2003). Half the studies have noise."""
    header("Fitted", "Studies", "Largest error of AIC", "Over 0.1", "Seconds each")
    for has_noise in False, True:
        errors, seconds = [], 0.0
        for seed in range(options.first, options.first + options.count):
            y = lines_law(250, 10, 20, 24, 6, 0.1, 15 * (seed % 2)).rvs(18, seed)
            seconds -= time.process_time()
            found = estimate_lines(y, has_noise, seed=seed)
            seconds += time.process_time()
            errors.append(abs(found.aic - 2 * (6 + has_noise - lines_maximum(y, has_noise)[1])))
        name = "With process noise" if has_noise else "Without"
        row(
            name,
            len(errors),
            f"{max(errors):.3f}",
            sum(one > 0.1 for one in errors),
            f"{seconds / len(errors):.1f}",
        )


def scale(options):
    """One size for each process, since its peak memory never falls."""
    table, before = infants(options.subjects, options.repeats), resource.getrusage(resource.RUSAGE_SELF)
    found = dosing.estimate(table, seed=0, progress=False)
    after = resource.getrusage(resource.RUSAGE_SELF)
    seconds = sum(after[:2]) - sum(before[:2])
    header("Subjects", "Doses", "Converged", "Seconds", "Added memory, MiB")
    added = (after.ru_maxrss - before.ru_maxrss) // 1024
    row(options.subjects, table["dose"].count(), found.converged, f"{seconds:.1f}", added)


if __name__ == "__main__":
    commands = {command.__name__: command for command in (coverage, bands, criteria, scale)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=commands)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=200, help="of studies")
    parser.add_argument("--sigma", type=float, default=0.0, help="the process noise, for coverage and bands")
    parser.add_argument("--subjects", type=int, default=59, help="for scale")
    parser.add_argument("--repeats", type=int, default=1, help="of each dose, for scale")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", UserWarning)
    commands[arguments.command](arguments)
