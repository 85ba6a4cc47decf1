"""A few subjects that are far faster than the rest, against a closed form."""

import numpy as np
import pytest
import torch
from scipy import optimize, stats
from torch.distributions import LogNormal

import torchsde_degenerate as td
from problems.estimates import Study
from torchsde_degenerate._estimation.surface import Surface
from torchsde_degenerate._ladder.rung import Rung

AT, NOISE = np.array([0.5, 1.0, 1.5, 2.0]), 0.1


class Growth(Study):
    """Gompertz's. Its log is Ornstein and Uhlenbeck's process, on a clock that runs at `speed`."""

    def __init__(self):
        super().__init__(rate=0.7, sigma=0.6)
        self.speed = torch.tensor(1.0)

    def f(self, t, x):
        return self.speed * x * (self.sigma**2 / 2 - self.rate * x.log())

    def g(self, t, x):
        return self.speed.sqrt() * self.sigma * x


def law(rate, sigma, speed, at=AT):
    """Of the data, from log x = 0."""
    early, late = (speed * rate * one.outer(at, at) for one in (np.minimum, np.maximum))
    covariance = sigma**2 / (2 * rate) * (np.exp(early - late) - np.exp(-early - late))
    return stats.multivariate_normal(cov=covariance + NOISE**2 * np.eye(len(at)))


def study(speed, **options):
    """The estimate, the data, and their log likelihood as a function of θ."""
    speeds, generator = np.where(np.arange(40) == 7, speed, 1.0), np.random.default_rng(0)
    y = np.stack([law(1.0, 0.4, one).rvs(random_state=generator) for one in speeds])
    data = {"at": AT, "y": y[..., None], "noise_std": NOISE, "per_subject": {"speed": speeds}}
    found = td.estimate(Growth(), [1.0], [0, 2], torch.log, **data, seed=0, progress=False, **options)
    return found, y, lambda theta: sum(law(*theta, one).logpdf(y[speeds == one]).sum() for one in {1, speed})


def test_one_fast_subject_has_its_own_steps(monkeypatch):
    seen, simulate = [], Surface.simulate
    monkeypatch.setattr(Surface, "simulate", lambda own, *rest: seen.append(own) or simulate(own, *rest))
    found, y, log_p = study(200.0)
    best = optimize.minimize(lambda theta: -log_p(theta), [1.0, 0.4], method="Nelder-Mead")
    assert found.converged and found.log_likelihood == pytest.approx(-best.fun, abs=0.2)
    for name, value in zip(found.values, best.x):
        assert abs(found.values[name] - value) < 0.15 * found.std_errors[name]
    assert seen[-1].total_steps < len(y) * seen[-1].longest / 2


@pytest.mark.slow
def test_posterior_paths_of_a_fast_subject():
    found, y, _ = study(20.0, priors=dict.fromkeys(["rate", "sigma"], LogNormal(0.0, 1.0)), num_draws=200)
    covariance = law(*map(float, found.values.values()), 20.0).cov
    hidden = covariance[-1] - NOISE**2 * np.eye(len(AT))[-1]
    gain = np.linalg.solve(covariance, hidden)
    ends = found.sample(400).xs[-1, 7].log()
    assert float(ends.mean()) == pytest.approx(gain @ y[7], abs=0.025)
    assert float(ends.std()) == pytest.approx(np.sqrt(hidden[-1] - gain @ hidden), rel=0.2)


@pytest.mark.slow
def test_the_bridge_begins_near_the_steps_of_the_estimate(monkeypatch):
    found, y, _ = study(20.0)
    tried, draw = [], Rung.draw
    monkeypatch.setattr(
        Rung, "draw", lambda own, count: tried.append(own.model.dynamics.K) or draw(own, count)
    )
    expected = law(*map(float, found.values.values()), 20.0).logpdf(y[7])
    assert float(found.bridge.log_likelihood()[7]) == pytest.approx(expected, abs=0.1)
    assert max(tried) <= 8 * min(tried)


def test_a_guarded_log_does_not_let_the_forecast_run_off_below_zero():
    """Over a long gap, the Gaussian model's states would reach below zero, where this drift explodes."""

    class Guarded(Growth):
        def f(self, t, x):
            return x * (self.sigma**2 / 2 - self.rate * x.clamp_min(1e-9).log())

    at, sde = np.array([0.3, 0.8, 4.0, 4.4, 5.0]), Guarded()
    sde.rate.data.fill_(0.4)
    y = law(1.0, 0.4, 1.0, at).rvs(20, random_state=np.random.default_rng(0))
    model = sde, [1.0], [0, 5], lambda x: x.clamp_min(1e-9).log()
    found = td.estimate(*model, at=at, y=y[..., None], noise_std=NOISE, seed=0, progress=False)
    best = optimize.minimize(
        lambda theta: -law(*theta, 1.0, at).logpdf(y).sum(), [1.0, 0.4], method="Nelder-Mead"
    )
    assert found.converged
    for name, value in zip(found.values, best.x):
        assert abs(found.values[name] - value) < 0.15 * found.std_errors[name]
