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


def test_a_dose_hours_before_a_mid_year_sample_is_seen():
    elapsed = np.arange(6) + 0.5
    doses = (2010 + elapsed - 2 / 8766, lambda t, x: x + 50)
    found = log_p([2010, 2016], 2010 + elapsed, 50 * np.arange(1.0, 7), 0.1, interventions=doses)
    assert found == pytest.approx(exact(elapsed, 0 * elapsed, 0.1), abs=0.05)


JULIAN = 2459000.0


def test_a_covariate_in_julian_days_keeps_its_precision():
    elapsed = np.arange(1, 21) * 0.47
    at = JULIAN + elapsed
    bridge = td.fit(
        BROWNIAN,
        0.0,
        [JULIAN, JULIAN + 10],
        lambda x, day: x[:, 0] + (9 * day).sin(),
        at=at,
        y=np.sin(9 * at),
        noise_std=0.05,
        per_datum={"day": at},
        progress=False,
    )
    assert float(bridge.log_likelihood()) == pytest.approx(exact(elapsed, 0 * at, 0.05), abs=0.05)


def test_a_float32_tensor_is_refused_for_julian_days():
    sde = SDE(lambda t, x: (t > sde.onset) + 0 * x, lambda t, x: 0.1 + 0 * x)
    sde.register_buffer("onset", torch.tensor(JULIAN + 5))
    problem = (sde, 0.0, [JULIAN, JULIAN + 10], whole)
    data = {"at": [JULIAN + 8], "y": [[[3.0]], [[4.0]]], "noise_std": 0.1, "progress": False}
    with pytest.raises(ValueError, match="rounding blurs per_subject"):
        td.fit(*problem, per_subject={"onset": JULIAN + np.array([4.1, 5.3])}, **data)
    sde.onset = torch.nn.Parameter(sde.onset)
    with pytest.raises(ValueError, match="onset seems to be a time"):
        td.estimate(*problem, **data)
