"""Likelihoods that rounding, or a switch between two steps, would make rough."""

import pytest
import torch
from torch.distributions import MultivariateNormal

import torchsde_degenerate as td
from tests.estimation.answers import assert_maximum, flat, maximum, parameters
from tests.helpers import SDE, rng, whole

AT, SIGMA, NOISE = torch.arange(1.0, 21).double(), 0.1, 0.05


def law(mean, at=AT):
    """Of noisy data from a process that relaxes at the rate one, around that `mean`."""
    shared = (-(at - at[:, None]).abs()).exp() - (-at - at[:, None]).exp()
    return MultivariateNormal(mean, SIGMA**2 / 2 * shared + NOISE**2 * torch.eye(len(at)))


def rise(onset, at=AT):
    return -(onset - at).clamp_max(0).expm1()


def estimate(drift, y, x0=0.0, at=AT, **options):
    sde = SDE(drift, lambda t, x: torch.full_like(x, SIGMA))
    return td.estimate(
        sde, x0, [0, at[-1]], whole, at=at, y=y, noise_std=NOISE, seed=0, progress=False, **options
    )


SWITCHES = {
    "a product": (lambda t, onset: 3 * (t > onset), lambda onset: 3 * rise(onset)),
    "a negation": (lambda t, onset: 3 * ~(t <= onset), lambda onset: 3 * rise(onset)),
    "a branch": (lambda t, onset: torch.where(t < onset, 0.0, 3.0), lambda onset: 3 * rise(onset)),
    "a pulse that is briefer than a step": (
        lambda t, onset: 100 * ((t > onset) & (t < onset + 0.05)),
        lambda onset: 100 * (rise(onset) - rise(onset + 0.05)),
    ),
    "a branch that is undefined before it": (
        lambda t, onset: torch.where(t > onset, 3 + 0 * (t - onset).sqrt(), 0),
        lambda onset: 3 * rise(onset),
    ),
}


@pytest.mark.parametrize("name", SWITCHES)
def test_an_unknown_onset(name):
    (switch, response), (onset,) = SWITCHES[name], parameters(5.0)
    y = law(response(torch.tensor(8.37))).sample()
    found = estimate(lambda t, x: switch(t, onset) - x, y)
    assert_maximum(found, *maximum(lambda onset: law(response(onset)).log_prob(y), [8.37]))


@pytest.mark.usefixtures("by_paths")
def test_an_unknown_onset_by_paths():
    test_an_unknown_onset("a product")


def test_a_lag_that_varies_between_subjects():
    at, lags, (lag,) = AT[:8] / 2, torch.linspace(-1, 4, 2001).double()[:, None], parameters(1.0)
    y = law(2 * rise(1.5 + 0.3 * torch.randn(10, 1, generator=rng()), at), at).sample()
    each = law(2 * rise(lags, at), at).log_prob(y[:, None])

    def log_likelihood(mean, sd):
        return (each + (-(((lags[:, 0] - mean) / sd) ** 2) / 2).log_softmax(0)).logsumexp(1).sum()

    found = estimate(lambda t, x: 2 * (t > lag) - x, y[..., None], at=at, random_effects=["lag"])
    assert_maximum(found, *maximum(log_likelihood, [1.5, 0.3]))


@pytest.mark.usefixtures("either_way")
@pytest.mark.parametrize("origin", [3e3, 2e4])
def test_a_level_that_float32_hardly_resolves(origin):
    at = torch.arange(1.0, 61).double()
    y = (law(0.2 * rise(0, at), at).sample() + origin).float().double()
    level, rate = parameters(origin - 0.3, 0.6)
    found = estimate(lambda t, x: rate * (level - x), y, origin, at)

    def log_likelihood(shift, rate):
        shared = (-rate * (at - at[:, None]).abs()).exp() - (-rate * (at + at[:, None])).exp()
        covariance = SIGMA**2 / (2 * rate) * shared + NOISE**2 * torch.eye(len(at))
        return MultivariateNormal(origin - shift * (-rate * at).expm1(), covariance).log_prob(y)

    peak, std_errors, height = maximum(log_likelihood, [0.2, 1.0])
    assert_maximum(found, peak + torch.tensor([origin, 0]), std_errors, height)
    assert flat(found.std_errors) == pytest.approx(std_errors, rel=0.05)
