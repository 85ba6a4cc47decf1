"""Starts on which the data put much weight, and their own law little. The SDE is Brownian motion."""

import math

import pytest
import torch
from torch.distributions import (
    AffineTransform,
    Bernoulli,
    Binomial,
    Categorical,
    Distribution,
    Geometric,
    Independent,
    MixtureSameFamily,
    MultivariateNormal,
    Normal,
    Poisson,
    TransformedDistribution,
    constraints,
)

import torchsde_degenerate as td
from tests.cases.checks import quick_fit
from tests.helpers import SDE, TS, brownian, fit, log_normal, rng, whole
from tests.paths.grid import assert_mean, assert_share, sampled

AT, NOISE = [0.5, 1.0], 0.2
RARE_FIVE = Categorical(torch.tensor([1 - 1e-5, 0, 0, 0, 0, 1e-5]))


def posterior(starts, log_masses, y, sd=0.0):
    """log p(y), and the law of which of the `starts` it was, if each is blurred by `sd`."""
    covariance = torch.tensor([[0.5, 0.5], [0.5, 1]]) + NOISE**2 * torch.eye(2) + sd**2
    joint = log_masses + MultivariateNormal(starts[:, None].expand(-1, 2), covariance).log_prob(
        torch.tensor(y)
    )
    return joint.logsumexp(0), joint.softmax(0)


def series(x0, y):
    return fit(brownian(), x0, TS, whole, at=AT, y=y, noise_std=NOISE)


@pytest.mark.parametrize(
    ("law", "size", "y"),
    [
        (RARE_FIVE, 6, [4.8, 4.4]),
        (RARE_FIVE, 6, [3.7, 3.5]),
        (Categorical(torch.tensor([1.0, *[0] * 98, 1e-9])), 100, [99.0, 98.5]),
        (Poisson(2.0), 40, [14.2, 13.8]),
        (Binomial(20, 0.1), 21, [15.0, 15.5]),
        (Geometric(0.5), 60, [30.0, 29.0]),
    ],
    ids=["categorical", "in doubt", "far", "poisson", "binomial", "geometric"],
)
def test_a_rare_integer(law, size, y):
    starts = torch.arange(float(size))
    log_p, shares = posterior(
        starts, law.probs.log() if isinstance(law, Categorical) else law.log_prob(starts), y
    )
    found = sampled(series(law, y), log_p).xs[0, :, 0]
    assert torch.equal(found, found.round()) and shares[found.long()].all()
    assert_mean(found, mean := float(shares @ starts), float(shares @ (starts - mean) ** 2) ** 0.5 + 0.01)


def test_a_rare_integer_and_one_observation():
    starts = torch.arange(40.0)
    log_p = (Poisson(2.0).log_prob(starts) + log_normal(14.0, starts, 1.04**0.5)).logsumexp(0)
    sampled(quick_fit(x0=Poisson(2.0), noise_std=NOISE, y=14.0), log_p, 14.0)


def test_several_integers():
    law, y = Independent(Bernoulli(torch.tensor([1e-4, 0.5])), 1), [[1.0, 0.1]]
    bridge = fit(brownian(0.1), law, TS, whole, at=[1.0], y=y, noise_std=0.1)
    sampled(bridge, math.log(1e-4 * 0.5) + log_normal(torch.tensor([0, 0.1]), 0, 0.02**0.5).sum())


def test_a_discrete_law_that_is_scaled_has_no_density():
    law = TransformedDistribution(Bernoulli(0.3), AffineTransform(-1.0, 2.5))
    log_p, shares = posterior(torch.tensor([-1, 1.5]), torch.tensor([0.7, 0.3]).log(), [0.3, 0.2])
    assert_share(sampled(series(law, [0.3, 0.2]), log_p).xs[0] > 0, float(shares[1]))


def test_a_far_peak_with_a_small_share_is_kept():
    centres, masses, y = torch.tensor([0.0, 5]), torch.tensor([1 - 1e-5, 1e-5]), [3.2, 3.2]
    log_p, shares = posterior(centres, masses.log(), y, 0.1)
    assert 0.003 < shares[1] < 0.03
    samples = sampled(series(MixtureSameFamily(Categorical(masses), Normal(centres, 0.1)), y), log_p)
    assert_share(samples.xs[0] > 2.5, float(shares[1]))


def test_a_far_peak_of_a_density_of_the_users_own():
    centres, masses, y = torch.tensor([0.0, 5]), torch.tensor([1 - 1e-5, 1e-5]), [4.8, 4.4]

    class Own(Distribution):
        arg_constraints, support = {}, constraints.real
        law = MixtureSameFamily(Categorical(masses), Normal(centres, 0.1))
        sample, log_prob = law.sample, law.log_prob

    sampled(series(Own(), y), posterior(centres, masses.log(), y, 0.1)[0])


def test_a_rare_start_that_can_only_be_drawn_is_refused():
    with pytest.raises(ValueError, match="too rarely"):
        series(lambda num: 5.0 * (torch.rand(num) < 1e-5), [4.8, 4.4]).sample(generator=rng())


def test_a_function_that_draws_one_start_is_refused():
    with pytest.raises(ValueError, match="two different states"):
        td.fit(
            SDE(lambda t, x: -x, lambda t, x: torch.ones_like(x)),
            lambda: torch.randn(1),
            [0, 1],
            whole,
            y=0.0,
        )
