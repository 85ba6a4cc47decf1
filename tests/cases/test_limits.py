"""Brownian motion that is seen through a limit, a flat tail or a sharp likelihood."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import norm
from torch.distributions import Poisson

from tests.helpers import brownian, fit, rng, whole


def assert_log_p(bridge, log_p):
    samples = bridge.sample(None, 4000, generator=rng())
    assert samples.log_likelihood.tolist() == pytest.approx(log_p, abs=0.15)
    return samples


@pytest.mark.parametrize(
    "observe",
    [
        lambda x: x.clamp_max(20),
        lambda x: torch.where(x < -20, -20, torch.where(x > 20, 20, x)),
        lambda x: x * (x < 20) + 20 * (x >= 20),
        lambda x: torch.from_numpy(np.minimum(x.numpy(), 20)),
    ],
    ids=["clamp", "where", "masks", "numpy"],
)
def test_a_limit_that_no_trial_path_reaches_is_an_event(observe):
    at = np.arange(1, 11)
    bridge = fit(brownian(), 0.0, [0, 10], observe, at=at, y=2.0 * at)
    samples = assert_log_p(bridge, 9 * norm.logpdf(2) + norm.logsf(2))
    assert float(samples.xs[-1].mean()) == pytest.approx(18 + norm.pdf(2) / norm.sf(2), abs=0.04)


@pytest.mark.parametrize("limit", [0.1, 0.7])
def test_a_limit_may_be_off_by_a_rounding(limit):
    start, y = torch.tensor([limit + 0.2]).double(), torch.tensor([limit + 0.1, limit])
    bridge = fit(brownian(0.1), start, [0, 2], lambda x: x.clamp_min(limit), at=[1, 2], y=y)
    assert_log_p(bridge, norm.logpdf(0.1, 0, 0.1) + norm.logcdf(-1))


@pytest.mark.parametrize("censored", [torch.maximum, lambda x, limit: x * (x > limit) + limit * (x <= limit)])
def test_one_subjects_limit_is_an_ordinary_value_for_another(censored):
    sde, limits, y = brownian(), np.array([-0.5, 0.0, -9.0]), np.array([0.0, 0.0, -0.5])
    sde.register_buffer("limit", torch.tensor(0.0))
    data = {"at": [1], "y": y[:, None, None], "per_subject": {"limit": limits}}
    bridge = fit(sde, 0.0, [0, 1], lambda x: censored(x, sde.limit), **data)
    assert_log_p(bridge, [norm.logpdf(0), np.log(0.5), norm.logpdf(0.5)])


def test_two_kinks_that_meet_make_no_plateau():
    bridge = fit(brownian(), 0.0, [0, 1], lambda x: x.relu() - (-x).relu(), at=[1], y=[0.0])
    assert_log_p(bridge, norm.logpdf(0))


def test_a_flat_tail_is_not_noise_that_vanishes():
    y = np.array([0.3, 0.999, -0.9])
    log_p = norm.logpdf(np.diff(np.arctanh(y), prepend=0), 0, 4).sum() - np.log1p(-(y**2)).sum()
    assert_log_p(fit(brownian(4.0), 0.0, [0, 3], torch.tanh, at=[1, 2, 3], y=y), log_p)


def test_counts_of_a_million_keep_even_weights():
    """So large a count is an exact value of the state, but for its Jacobian."""
    x = 0.3 * np.random.default_rng(0).normal(size=12).cumsum()
    y, start = np.round(1e6 * np.exp(x)), torch.zeros(1).double()
    bridge = fit(
        brownian(0.3), start, [0, 12], lambda x: 1e6 * x.exp(), at=range(1, 13), y=y, likelihood=Poisson
    )
    samples = assert_log_p(bridge, norm.logpdf(np.diff(x, prepend=0), 0, 0.3).sum() - np.log(y).sum())
    assert samples.ess > 0.5


def test_new_data_may_not_swap_the_columns():
    y = pd.DataFrame({"a": [0.5, 1.0], "b": [0.0, -2.0]})
    bridge = fit(brownian(), [0.0, 0.0], [0, 2], whole, at=[1, 2], y=y, noise_std=0.1)
    for more in {}, {"at": [0.5, 1.5]}:
        with pytest.raises(ValueError, match=r"columns \['a', 'b'\], but y has \['b', 'a'\]"):
            bridge.sample(y[["b", "a"]], **more)
