"""Population studies: the coverage of intervals and of predictive bands, AICs, and the cost of more doses."""

import argparse
import resource
import time
import warnings

import numpy as np
import pandas as pd
import torch
import torchsde
from scipy import optimize, stats
from torch import nn

import torchsde_degenerate as td
from benchmarks.report import header, row
from examples import dosing
from torchsde_degenerate._filtering.quantiles import binned_quantiles

GROWTH = {"log_rate": 0.0, "log_size": 1.0, "noise_std": 0.1}
GROWTH |= {"sd(log_rate)": 0.3, "sd(log_size)": 0.25, "corr(log_rate, log_size)": 0.5}
DAYS = np.arange(10.0)


def covariance(first, second, correlation):
    return np.array([[first**2, correlation * first * second], [correlation * first * second, second**2]])


def infants(subjects=59, repeats=1, seed=0):
    """A long table like `examples/data/infants.csv`, which is the default. Doses are split in `repeats`."""
    rng, rows = np.random.default_rng(seed), []
    for subject in range(1, subjects + 1):
        weight, apgar = round(rng.lognormal(0.3, 0.4), 1), rng.integers(2, 11)
        cl, v = rng.lognormal(np.log([0.0045, 1.0]), [0.2, 0.17])
        v *= 1 + 0.15 * (apgar < 5)
        hours = 12.0 * np.arange(count := rng.integers(3, 16))
        hours[1:] += rng.uniform(-1, 1, count - 1).round(1)
        doses = np.round(weight * np.where(hours, rng.uniform(2, 3), rng.uniform(15, 25)), 1)
        at = np.sort(
            np.append(rng.uniform(1, 4), rng.uniform(12, hours[-1] + 100, rng.integers(1, 4)))
        ).round(1)
        hours, doses = (
            (hours[:, None] + np.arange(repeats) / repeats).ravel(),
            doses.repeat(repeats) / repeats,
        )
        lags = at[:, None] - hours
        levels = (np.exp(-cl / v * lags) * (lags > 0)) @ doses / (v * weight) * rng.normal(1, 0.11, len(at))
        rows += [(subject, weight, apgar, t, dose, None) for t, dose in zip(hours, doses)]
        rows += [(subject, weight, apgar, t, None, level) for t, level in zip(at, levels.round(1))]
    table = pd.DataFrame(rows, columns=["subject", "weight", "apgar", "hours", "dose", "concentration"])
    return table.sort_values(["subject", "hours"], ignore_index=True)


class Growth(torchsde.SDEIto):
    """Logistic for a `shape` of one."""

    def __init__(self, log_rate, log_size, sigma, shape=1):
        super().__init__(noise_type="diagonal")
        self.log_rate, self.log_size, self.sigma, self.shape = log_rate, log_size, sigma, shape

    def f(self, t, x):
        return self.log_rate.exp() * x * (1 - (x / self.log_size.exp()) ** self.shape)

    def g(self, t, x):
        return self.sigma * x if self.sigma else torch.zeros_like(x)


def growth_study(seed, sigma, subjects=50):
    """The arguments for logistic growth with one harvest each. The data come from the SDE's solution."""
    rng, ts = np.random.default_rng(seed), np.arange(801) / 100
    means, sds = list(GROWTH.values())[:2], list(GROWTH.values())[3:]
    rate, size = np.exp(rng.multivariate_normal(means, covariance(*sds), subjects)).T
    harvests, shares = rng.integers(400, 600, subjects), rng.uniform(0.2, 0.7, subjects)
    xs = [np.full(subjects, 0.2)]
    for k in range(len(ts) - 1):  # The exact flow, then the exact noise.
        x = xs[-1] * (1 - shares * (harvests == k))
        x = size / (1 + (size / x - 1) * np.exp(-rate / 100))
        xs.append(x * rng.lognormal(-(sigma**2) / 200, sigma / 10, subjects))
    visits = 130 * np.arange(1, 7) + rng.integers(-20, 21, (subjects, 6))
    y = np.take_along_axis(np.transpose(xs), visits, 1) + rng.normal(0, GROWTH["noise_std"], visits.shape)
    events = ts[harvests, None], lambda t, x, share: x * (1 - share[:, None]), {"share": shares[:, None]}
    return {
        "x0": 0.2,
        "ts": [0, 8],
        "observe": lambda x: x,
        "at": ts[visits],
        "y": y,
        "interventions": events,
    }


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


def outside_bands(seed, sigma=0.0, shape=1, spread=1.0):
    """Which of the data's quantiles miss their bands, under the true values but for `shape` and `spread`."""
    study, values = growth_study(seed, sigma), list(GROWTH.values())
    bridge = td.fit(
        Growth(*torch.tensor(values[:2]).unbind(), sigma, shape),
        noise_std=values[2],
        random_effects={("log_rate", "log_size"): spread**2 * covariance(*values[3:])},
        seed=seed,
        progress=False,
        **study,
    )
    simulated = bridge.simulate(500, generator=torch.Generator().manual_seed(seed)).flatten(1).double()
    at, y = (torch.tensor(study[name]).flatten() for name in ("at", "y"))
    _, observed, low, high = binned_quantiles(at, y, simulated, None)
    return (observed < low) | (observed > high)


def bands(options):
    header("Model", "Studies", "Quantiles outside their bands", "Studies with over a quarter outside")
    for name, wrong in {"True": {}, "Cubic crowding": {"shape": 3}, "Half the sds": {"spread": 0.5}}.items():
        seeds = range(options.first, options.first + options.count)
        shares = np.array([outside_bands(seed, options.sigma, **wrong).double().mean() for seed in seeds])
        row(name, len(shares), f"{shares.mean():.1%}", int((shares > 0.25).sum()))


class Line(torchsde.SDEIto):
    def __init__(self, sigma):
        super().__init__(noise_type="diagonal")
        self.level, self.slope = nn.Parameter(torch.tensor(200.0)), nn.Parameter(torch.tensor(5.0))
        self.sigma = sigma

    def f(self, t, x):
        return self.slope.expand_as(x)

    def g(self, t, x):
        return self.sigma * torch.ones_like(x)


def lines_law(level, slope, noise, level_sd, slope_sd, correlation, sigma=0.0):
    """Of one subject's data on the `DAYS`."""
    design = np.column_stack([np.ones_like(DAYS), DAYS])
    matrix = design @ covariance(level_sd, slope_sd, correlation) @ design.T + noise**2 * np.eye(len(DAYS))
    return stats.multivariate_normal(level + slope * DAYS, matrix + sigma**2 * np.minimum.outer(DAYS, DAYS))


def lines_maximum(y, has_noise):
    """The arguments of `lines_law` that fit best, and their log likelihood."""
    scales = np.array([250, 10, 25, 25, 5, 1, 10][: 6 + has_noise])
    bounds = [(None, None)] * 2 + [(0.01, None)] + [(0, None)] * 2 + [(-1, 1)] + [(0, None)] * has_noise
    found = (
        optimize.minimize(lambda u: -lines_law(*u * scales).logpdf(y).sum(), start, bounds=bounds, tol=1e-12)
        for start in ([1, 1, 1, 1, 1, correlation, 1][: len(scales)] for correlation in (-0.5, 0.5))
    )
    best = min(found, key=lambda one: one.fun)
    return best.x * scales, -best.fun


def estimate_lines(y, has_noise, **options):
    sde = Line(nn.Parameter(torch.tensor(5.0)) if has_noise else 0.0)
    options = {
        "noise_std": nn.Parameter(torch.tensor(20.0)),
        "random_effects": [["level", "slope"]],
    } | options
    return td.estimate(
        sde, lambda: sde.level, [0, 9], lambda x: x, at=DAYS, y=y[..., None], progress=False, **options
    )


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
