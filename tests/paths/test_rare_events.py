"""Yes/no events near a probability of 1e-12, with no hint or a bad one."""

import math

import pytest
import torch

from tests.helpers import TS, Linear, brownian, euler_fit, fit
from tests.paths.grid import assert_share, log_tail, sampled

# `ess=` only ends the polishing sooner. It is the search before it that finds or loses a route.


@pytest.mark.parametrize("seed, toward", [(0, None), (1, lambda x: x[:, 0]), (2, lambda x: -x.abs())])
def test_two_unequal_routes_whatever_the_hint(seed, toward):
    bridge = fit(
        brownian(), 0.0, TS, lambda x: (x > 7) | (x < -7.2), y=True, toward=toward, seed=seed, ess=0.1
    )
    up, down = math.exp(log_tail(7)), math.exp(log_tail(7.2))
    assert_share(sampled(bridge, math.log(up + down), True).xs[-1] > 0, up / (up + down))


@pytest.mark.slow
def test_a_narrow_route_beside_a_wide_one():
    """With loud noise the narrow one has 2% of the weight; with the SDE's own it has half."""

    def event(x):
        return (x[:, 0] > 6.4) & (x[:, 1].abs() < 0.05) | (x[:, 0] < -6.9)

    narrow, wide = math.exp(log_tail(6.4)) * math.erf(0.05 / 2**0.5), math.exp(log_tail(6.9))
    samples = sampled(
        euler_fit(brownian(), [0, 0], TS, event, y=True, ess=0.1), math.log(narrow + wide), True
    )
    assert_share(samples.xs[-1, :, 0] > 0, narrow / (narrow + wide))


@pytest.mark.slow
def test_six_routes():
    bridge = fit(brownian(), [0, 0, 0], TS, lambda x: x.abs().amax(1) > 7, y=True, ess=0.1)
    ends = sampled(bridge, math.log(6) + log_tail(7), True).xs[-1]
    for route in torch.cat([ends > 7, ends < -7], 1).T:
        assert_share(route, 1 / 6)


@pytest.mark.slow
def test_a_small_ball_that_loud_noise_seldom_hits():
    bridge = fit(
        brownian(), [0, 0, 0], TS, lambda x: (x - torch.eye(3)[0] * 6).norm(dim=1) < 0.2, y=True, ess=0.1
    )
    radii = torch.linspace(0, 0.2, 1001, dtype=torch.float64)
    density = radii / 6 * ((-0.5 * (radii - 6) ** 2).exp() - (-0.5 * (radii + 6) ** 2).exp())
    sampled(bridge, (torch.trapezoid(density, radii) / math.sqrt(2 * math.pi)).log(), True)


def test_a_coordinate_with_no_noise_of_its_own():
    sde = Linear([[0, 1], [0, 0]], [[0], [1]])
    sd = float(sde.transition(TS)[1][0, 0].sqrt())
    sampled(fit(sde, [0, 0], TS, lambda x: x[:, 0] > 7 * sd, y=True), log_tail(7), True)


@pytest.mark.slow
def test_a_hint_finds_what_loud_noise_cannot():
    def gap(x):
        return (x - 2).norm(dim=1)

    problem = {"sde": brownian(), "x0": [0] * 8, "ts": TS, "observe": lambda x: gap(x) < 0.7, "y": True}
    with pytest.raises(ValueError, match="search.*toward="):
        fit(**problem)
    # The noncentral chi-squared law, as a Poisson mixture of central ones.
    j = torch.arange(60, dtype=torch.float64)
    terms = torch.distributions.Poisson(16.0).log_prob(j).exp() * torch.special.gammainc(4 + j, j * 0 + 0.245)
    sampled(fit(**problem, toward=lambda x: -gap(x), ess=0.05), terms.sum().log(), True)
