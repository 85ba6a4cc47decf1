"""The data bound a rate of absorption only from below, and long steps are unstable at a high one."""

import math

import numpy as np
import pytest
import torch
from scipy import optimize, special, stats
from torch.distributions import LogNormal

from tests.estimation.answers import parameters
from tests.helpers import SDE, estimate

AT, NOISE = np.array([1, 2, 3, 4, 6, 8, 12, 24.0]), 0.4


def curve(uptake, rate, gain=10.0):
    return gain * uptake / (uptake - rate) * (np.exp(-rate * AT) - np.exp(-uptake * AT))


def estimated(data_seed, bend, has_gain=True, **options):
    """With a `bend`, which changes no digit that counts, the model is not linear."""
    y = curve(3, 0.15) + NOISE * np.random.default_rng(data_seed).normal(size=len(AT))
    uptake, rate, gain = parameters(1.0, 0.1, 10.0)
    gain.requires_grad_(has_gain)

    def drift(t, x):
        gut, blood = x.unbind(1)
        return torch.stack([-uptake * gut, uptake * gut - rate * blood - (bend and bend * blood**2)], 1)

    model = SDE(drift, lambda t, x: 0 * x), [1.0, 0.0], [0, 24], lambda x: gain * x[:, 1]
    found = estimate(*model, at=AT, y=y, noise_std=NOISE, **options)
    return found, lambda *theta: stats.norm.logpdf(y, curve(*theta), NOISE).sum(-1)


@pytest.mark.parametrize("bend", [0, pytest.param(1e-9, marks=pytest.mark.slow)])
@pytest.mark.parametrize("seed, is_open", [(0, True), (1, True), (4, False)])
def test_a_profile_does_not_end_where_the_steps_fail(seed, is_open, bend):
    found, log_likelihood = estimated(seed, bend)

    def fall(uptake):
        best = optimize.minimize(lambda others: -log_likelihood(min(uptake, 1e6), *others), [0.15, 10])
        return found.log_likelihood + best.fun

    low, high = map(float, found.conf_int(profile=True)["uptake"])
    assert fall(low) == pytest.approx(1.92, abs=0.1)
    assert high == math.inf and fall(high) < 1 if is_open else fall(high) == pytest.approx(1.92, abs=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 2, 7])
def test_the_other_parameters_follow_onto_a_plateau(seed):
    """An effect compartment, whose rate is best far up once the potency is held low."""
    at = np.array([0.5, 1, 2, 4, 6, 8, 12, 24])

    def effect(rate, potency):
        level = 10 * rate / (rate - 0.2) * (np.exp(-0.2 * at) - np.exp(-rate * at))
        return 100 * level / (potency + level)

    y, (rate, potency) = effect(3, 3) + 6 * np.random.default_rng(seed).normal(size=8), parameters(1.0, 2.0)
    sde = SDE(lambda t, x: torch.stack([-0.2 * x[:, 0], rate * (x[:, 0] - x[:, 1])], 1), lambda t, x: 0 * x)
    model = sde, [10.0, 0], [0, 24], lambda x: 100 * x[:, 1] / (potency + x[:, 1])
    found = estimate(*model, at=at, y=y, noise_std=6.0)
    intervals, rates = found.conf_int(profile=True), np.geomspace(0.3, 1e4, 500)[:, None]
    assert intervals["rate"][1] == math.inf
    for end in intervals["potency"]:
        best = stats.norm.logpdf(y, effect(rates, float(end)), 6).sum(1).max()
        assert found.log_likelihood - best == pytest.approx(1.92, abs=0.1)


PRIORS = {"uptake": LogNormal(1.0, 2.0), "rate": LogNormal(-2.0, 1.0)}


def test_a_linear_models_posterior_keeps_its_stiff_tail():
    found, log_likelihood = estimated(1, 0, False, priors=PRIORS, num_draws=4000)
    logs = np.stack(np.meshgrid(np.linspace(-0.5, 14, 600), np.linspace(-2.6, -1.2, 100)))
    joint = log_likelihood(*np.exp(logs[..., None])) - ((logs[0] - 1) / 2) ** 2 / 2 - (logs[1] + 2) ** 2 / 2
    weights, uptakes = special.softmax(joint), np.exp(logs[0])
    assert found.converged
    assert float(found.values["uptake"]) == pytest.approx((weights * uptakes).sum(), rel=0.15)
    assert float((found.draws["uptake"] > 250).double().mean()) == pytest.approx(
        weights[uptakes > 250].sum(), abs=0.006
    )


@pytest.mark.parametrize("seed", [1, 2])
def test_a_tail_that_no_steps_reach_is_reported(seed):
    with pytest.warns(UserWarning, match="converge slowly as the steps shrink"):
        assert not estimated(1, 1e-9, False, priors=PRIORS, seed=seed)[0].converged
