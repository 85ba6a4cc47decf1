"""Times that are close, or large, keep their order and their distance."""

import numpy as np
import pytest
import torch
from scipy import stats

import torchsde_degenerate as td
from tests.helpers import SDE, rng, whole

BROWNIAN = SDE(lambda t, x: 0 * x, lambda t, x: torch.full_like(x, 0.001))


def log_p(ts, at, y, noise, **options):
    bridge = td.fit(BROWNIAN, 0.0, ts, whole, at=at, y=y, noise_std=noise, seed=0, progress=False, **options)
    return float(bridge.log_likelihood(generator=rng()))


def exact(elapsed, residuals, noise):
    covariance = 1e-6 * np.minimum.outer(elapsed, elapsed) + noise**2 * np.eye(len(elapsed))
    return stats.multivariate_normal(cov=covariance).logpdf(residuals)


@pytest.mark.parametrize("origin, gap, wait", [(1.7e9, 14 * 86400, 300), (0, 100, 1e-3), (0, 24, 1e-4)])
def test_a_sample_soon_after_a_dose_sees_it(origin, gap, wait):
    doses = gap * np.arange(4.0)
    at, y = np.sort([*doses + wait, *doses + gap / 3]), 50 * np.repeat(np.arange(1.0, 5), 2)
    found = log_p(
        [origin, origin + 4 * gap], origin + at, y, 0.1, interventions=(origin + doses, lambda t, x: x + 50)
    )
    assert found == pytest.approx(exact(at, 0 * y, 0.1), abs=0.05)


@pytest.mark.parametrize("single", ["at", "doses"])
def test_a_sample_at_the_time_of_a_dose_comes_first_whichever_was_rounded(single):
    times = {name: 0.7 * np.arange(1, 9) + 0.01 for name in ("at", "doses")}
    times[single], y = times[single].astype(np.float32), 50 * np.arange(8.0)
    found = log_p([0, 6], times["at"], y, 0.1, interventions=(times["doses"], lambda t, x: x + 50))
    assert found == pytest.approx(exact(times["at"].astype(float), 0 * y, 0.1), abs=0.05)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_times_over_eight_decades_are_not_moved_onto_the_start(dtype):
    at = np.logspace(-4, 4, 17)
    y = 0.001 * (np.diff(at, prepend=0) ** 0.5 * np.random.default_rng(0).normal(size=17)).cumsum()
    assert log_p([0, 1e4], at.astype(dtype), y, 5e-6) == pytest.approx(exact(at, y, 5e-6), abs=0.05)
