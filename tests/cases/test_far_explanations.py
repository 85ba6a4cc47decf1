"""A datum that only a far state explains, where `observe` is flat around the SDE's own paths."""

import math

import pytest
import torch
from torch.distributions import Normal, Poisson

from tests.helpers import SDE, fit, rng

MEAN, SD = -4.0, math.sqrt(-math.expm1(-2) / 2)  # Of X at the first datum.
CASES = {
    "a rate": (torch.exp, 0.1, [1.5]),
    "an overflow": (lambda x: x.clamp_min(0), 0.1, [0.8]),
    "either an overflow or an outlier": (lambda x: (x + 1).clamp_min(0), 0.1, [0.6]),
    "two among ordinary data": (lambda x: x.clamp_min(0), 0.1, [0.1, 0.8, 0.05, -0.1, 0.9, 0]),
    "a gate": (lambda x: torch.sigmoid(10 * x + 8), 0.12, [0, 0.9, 0]),
    "counts": (lambda x: 20 * x.clamp_min(0) + 0.05, Poisson, [0, 0, 9, 0]),
}


def filtered(observe, law, y):
    """On a lattice: log p(y), and the mean and sd of the state at each datum given those so far."""
    x = torch.linspace(-10, 6, 1601).double()
    moves = Normal(MEAN + (x - MEAN) / math.e, SD).log_prob(x[:, None]) + math.log(0.01)
    masses, moments = (x == x[600]).double().log(), []
    for datum in torch.tensor(y).double():
        masses = (moves + masses).logsumexp(1) + law(observe(x)).log_prob(datum)
        mean = masses.softmax(0) @ x
        moments.append([mean, (masses.softmax(0) @ (x - mean) ** 2).sqrt()])
    return float(masses.logsumexp(0)), *torch.tensor(moments).T


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_the_far_state_is_found(name):
    observe, noise, y = CASES[name]
    log_p, means, sds = filtered(observe, noise if callable(noise) else lambda g: Normal(g, noise), y)
    given = {"likelihood" if callable(noise) else "noise_std": noise, "at": range(1, len(y) + 1), "y": y}
    bridge = fit(SDE(lambda t, x: MEAN - x, lambda t, x: 1 + 0 * x), MEAN, [0, len(y)], observe, **given)
    samples, online = bridge.sample(None, 4000, generator=rng()), bridge.filter(generator=rng())
    assert abs(samples.log_likelihood - log_p) < 0.05 + 4 * samples.log_likelihood_se
    assert abs(samples.xs[-1].mean() - means[-1]) < 0.15 * sds[-1]
    assert ((online.mean[:, 0] - means).abs() < 0.2 * sds).all()
