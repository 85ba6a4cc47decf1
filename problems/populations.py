"""Population studies with correlated effects: doses, logistic growth, and lines with a closed form."""

import numpy as np
import pandas as pd
import torch
import torchsde
from scipy import optimize, stats
from torch import nn

import torchsde_degenerate as td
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
