"""The filter's time beside `fit` and `sample`, and how often a test of its residuals rejects a model."""

import argparse
import math

import numpy as np
import torch
from scipy import stats

import torchsde_degenerate as td
from benchmarks.report import clock, header, rng, row
from problems.series import DoubleWell, Level

_LAGS = 12


class Relaxing(Level):
    def __init__(self, season=0.0):
        super().__init__(0.5)
        self.season = season

    def f(self, t, x):
        return -x + self.season * torch.sin(2 * math.pi * t / 6) if self.season else -x


def fit(sde, times, y=None, **options):
    at, y = np.arange(1, times + 1) / 2, np.zeros(times) if y is None else y
    return td.fit(sde, 0.0, [0, times / 2], lambda x: x, at=at, y=y, seed=0, progress=False, **options)


def is_rejected(residuals):
    """At 5%: by Ljung and Box's test or Shapiro and Wilk's, at 2.5% each."""
    z, lags = residuals - residuals.mean(), np.arange(1, _LAGS + 1)
    correlations = np.array([z[lag:] @ z[:-lag] for lag in lags]) / (z @ z)
    power = len(z) * (len(z) + 2) * (correlations**2 / (len(z) - lags)).sum()
    return min(stats.chi2.sf(power, _LAGS), stats.shapiro(residuals).pvalue) < 0.025


def power():
    """100 data sets from each of three models, all filtered by the first."""
    header("The data have", "Data in a set", "Rejected, of 100")
    for name, times, season, options in (
        ("the model's own law", 100, 0.0, {"noise_std": 0.3}),
        ("a season", 100, 1.0, {"noise_std": 0.3}),
        ("heavy tails", 200, 0.0, {"likelihood": lambda g: torch.distributions.StudentT(2, g, 0.2)}),
    ):
        data = fit(Relaxing(season), times, **options).simulate(100, generator=rng(0))
        residuals = fit(Relaxing(), times, noise_std=0.3).filter(data, generator=rng(1)).residuals
        row(name, times, sum(map(is_rejected, residuals[..., 0].T.double().numpy())))


def speed():
    header("Model", "Data", "`fit` and `sample`, seconds", "`filter`", "Ratio")
    for name, sde in ("linear", Relaxing()), ("double well", DoubleWell(0.7, 1.0)):
        for times in 200, 2000:
            ts, generator = torch.linspace(0, times / 2, 25 * times + 1), rng(0)
            y = td.record(sde, torch.zeros(1, 1), ts, generator=generator).xs[25::25, 0, 0]
            y = y + 0.3 * torch.randn(times, generator=generator)
            with clock() as fitting:
                bridge = fit(sde, times, y, noise_std=0.3)
                bridge.sample(num_samples=1000, generator=generator)
            with clock() as filtering:
                bridge.filter(generator=generator)
            seconds = fitting.cpu_seconds, filtering.cpu_seconds
            row(name, times, *(f"{one:.1f}" for one in (*seconds, seconds[1] / seconds[0])))


if __name__ == "__main__":
    commands = {command.__name__: command for command in (power, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("command", choices=commands)
    torch.set_num_threads(1)
    commands[parser.parse_args().command]()
