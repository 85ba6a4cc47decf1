"""Likelihoods, events and laws with several modes, against sums over a grid of states."""

import math

import pytest
import torch
from torch.distributions import Bernoulli, Binomial, Categorical, Normal, Poisson, StudentT, Uniform

from tests.helpers import SDE, assert_log_p, bistable, brownian, euler_fit, fit, log_normal, rng, whole
from tests.series.smoothers import NAN, Answer, assert_smooths, double, forward_backward, grid

TS, AT = grid(2, 20), [0.3, 0.6, 0.7, 1.2, 1.7]
PATHS = 4000


def reverting():
    return SDE(lambda t, x: -x, lambda t, x: torch.ones_like(x))


def check(sde, x0, observe, y, log_potential, least_ess=0.25, reach=4.0, **given):
    bridge = fit(sde, [x0], TS, observe, at=AT, y=y, **given)
    answer = forward_backward(sde, x0, TS, AT, y, log_potential, reach)
    assert_smooths(bridge.sample(None, PATHS, generator=rng()), answer, least_ess)


@pytest.mark.parametrize(
    "law, y",
    [
        (lambda g: Poisson(5 * g.exp()), [4, 12, NAN, 0, 30]),
        (lambda g: Binomial(20, logits=2 * g), [NAN, 20, 18, 0, 7]),
        (lambda g: Bernoulli(logits=4 * g), [1, 0, 1, 1, 0]),
        (lambda g: Categorical(logits=g * g.new_tensor([-3, 0, 3])), [0, 2, NAN, 1, 2]),
        (lambda g: Normal(0, g.exp()), [0.1, 3, -2, 0.01, 1]),
        (lambda g: StudentT(3, g, 0.1), [0.2, 0.3, 25, 0.1, -0.2]),
        (lambda g: Uniform(g - 0.2, g + 0.2, validate_args=False), [0.2, 0.6, 0.3, NAN, -1]),
    ],
    ids=["poisson", "binomial", "bernoulli", "categorical", "volatility", "outlier", "uniform"],
)
def test_a_likelihood(law, y):
    check(reverting(), 0.0, whole, y, lambda x, y: law(x[:, None]).log_prob(y).flatten(), 0.1, likelihood=law)


@pytest.mark.parametrize("link", [torch.exp, lambda x: (2 * x + 1).clamp_min(0.05)], ids=["exp", "clamp"])
def test_counts_are_guided_as_well_with_their_link_in_observe_as_in_the_likelihood(link):
    at, y = torch.arange(1.0, 61) / 4, torch.poisson(torch.rand(60, generator=rng()) * 3, rng())
    inside, outside = (
        euler_fit(reverting(), 0.0, [0, *at], observe, at=at, y=y, likelihood=law).sample(None, 4000)
        for observe, law in ((whole, lambda x: Poisson(link(x))), (link, Poisson))
    )
    assert outside.ess > 0.7 * inside.ess
    assert float(outside.log_likelihood) == pytest.approx(float(inside.log_likelihood), abs=0.1)


@pytest.mark.parametrize(
    "observe, y",
    [
        (lambda x: x > 0.5, [True, False, True, NAN, False]),
        (lambda x: (2 * x).floor().long(), [0, 1, 1, -2, 0]),
    ],
    ids=["bool", "label"],
)
def test_events(observe, y):
    check(reverting(), 0.0, observe, y, lambda x, y: (observe(x) == y).double().log(), 0.05)


@pytest.mark.parametrize(
    "sde, x0, observe, y, noise",
    [
        (reverting(), 0.1, torch.square, [0.3, 1.0, 0.8, 0.2, 1.1], 0.1),
        (reverting(), 0.0, torch.abs, [0.5, 1.0, 0.8, 0.05, 1.1], 0.03),
        (brownian(2.0), 0.0, torch.cos, [0.5, -0.9, -0.8, 0.9, 0.0], 0.1),
    ],
    ids=["square", "abs", "angle"],
)
def test_every_mode_is_kept(sde, x0, observe, y, noise):
    reach = 14.0 if observe is torch.cos else 4.0
    check(sde, x0, observe, y, lambda x, y: log_normal(observe(x), y, noise), 0.02, reach, noise_std=noise)


def test_either_of_two_data_may_be_the_outlier():
    law, y = lambda g: StudentT(3, g, 0.05), [0.2, 0.3, 1.7, 0.1, -0.2]
    answer = forward_backward(reverting(), 0, TS, AT, y, lambda x, y: law(x).log_prob(y))
    out = fit(reverting(), [0.0], TS, whole, at=AT, y=y, likelihood=law).sample(None, 200_000, times=[0.6])
    # That the earlier one is the outlier has a chance of about 1%, which makes up half of this variance.
    assert_smooths(out, Answer(answer.mean[6], answer.sd[6], answer.log_p, answer.kurtosis[6]), 0.1)


def test_crossings_of_a_double_well():
    ts, y = grid(2, 100), [1.0, -1, NAN, NAN, 1]
    answer = forward_backward(bistable(), 1, ts, AT, y, lambda x, y: log_normal(x, y, 0.1))
    out = fit(bistable(), [1.0], ts, whole, at=AT, y=y, noise_std=0.1).sample(None, PATHS, generator=rng())
    assert_smooths(out, answer, 0.1)


def test_an_exact_square_has_both_signs_at_every_time():
    roots = double([0.5, 0.3, 0.2, 0.7, 0.4])
    paths = torch.cartesian_prod(*[double([-1, 1])] * 5) * roots
    moves = paths.diff(prepend=double([[0.2]]).expand(32, 1))
    log_ps = log_normal(moves, 0, double([0, *AT]).diff().sqrt()).sum(1) - (2 * roots).log().sum()
    out = fit(brownian(), [0.2], TS, torch.square, at=AT, y=roots**2).sample(None, PATHS, times=AT)
    assert_log_p(out, float(log_ps.logsumexp(0)), 0.1)
    shares = (out.xs[..., 0] > 0).double().mean(1)
    assert (shares - log_ps.softmax(0) @ (paths > 0).double()).abs().max() < 4.5 * 0.5 * (11 / PATHS) ** 0.5


def test_exact_values_where_the_noise_depends_on_the_state():
    sde, y = SDE(lambda t, x: 0.1 * x, lambda t, x: 0.3 * x), double([1.1, 1.0, 1.15, 0.8, 1.3])
    out = fit(sde, [1.0], TS, whole, at=AT, y=y).sample(None, PATHS, generator=rng())
    # Each step multiplies the state by an independent factor, so simulate all but an interval's last.
    log_p = 0.0
    for before, after, steps in zip([1.0, *y], y, [3, 3, 1, 5, 5]):
        x = before * (1.01 + 0.3 * 0.1**0.5 * torch.randn(10**6, steps - 1).double()).prod(1)
        log_p += float(log_normal(after, 1.01 * x, 0.3 * 0.1**0.5 * x).exp().mean().log())
    assert_log_p(out, log_p)


def test_a_censored_value_is_an_event_among_exact_ones():
    y, at = [0.4, 0.0, 0.3], [0.5, 1.0, 1.5]
    out = fit(brownian(), [0.0], TS, torch.relu, at=at, y=y).sample(None, PATHS, generator=rng())
    below = Normal(0.35, 0.5).cdf(torch.tensor(0.0)).log()
    assert_log_p(out, float(log_normal(0.4, 0, 0.5**0.5) + log_normal(0.3, 0.4, 1.0) + below), 0.1)
    assert out.xs[10].max() <= 0


def test_a_ceiling_that_is_first_met_after_hundreds_of_steps():
    sde = SDE(lambda t, x: 2 + 0 * x, lambda t, x: 0.3 + 0 * x)
    bridge = fit(sde, [0.0], grid(5.5, 550), lambda x: x.clamp_max(11), at=[1, 5.5], y=[2, 11])
    assert_log_p(bridge.sample(None, 1024, generator=rng()), float(log_normal(2, 2, 0.3)) - math.log(2))


@pytest.mark.parametrize("steps", [None, 5])
def test_two_modes_of_a_start_that_is_the_only_observation(steps):
    start, x = Normal(torch.zeros(1), 1), grid(4, 8000, -4)
    bridge = fit(reverting(), start, TS, torch.square, at=[0], y=[1.0], noise_std=0.05, steps=steps)
    out = bridge.sample(None, PATHS, generator=rng())
    assert_log_p(
        out, float((log_normal(x, 0, 1) + log_normal(x**2, 1, 0.05)).logsumexp(0) - math.log(1000)), 0.02
    )
    assert abs((out.xs[0] > 0).double().mean() - 0.5) < 4.5 * 0.5 * (51 / PATHS) ** 0.5


def test_an_event_an_exact_value_and_a_noisy_one_together():
    def observe(x):
        return torch.stack([(x[:, 0] > 0.5).to(x), x[:, 1], x[:, 2]], 1)

    events, exact, noisy = [1, 0, NAN, 1, 1], [0.1, NAN, 0.5, 0.2, 0.0], [NAN, 0.3, 0.2, -0.5, 0.0]
    y = double([events, exact, noisy]).T
    out = fit(brownian(), [0.0] * 3, TS, observe, at=AT, y=y, noise_std=[0, 0, 0.2]).sample(None, PATHS)
    log_p = forward_backward(brownian(), 0, TS, AT, events, lambda x, y: ((x > 0.5) == y).log(), 8).log_p
    log_p += forward_backward(brownian(), 0, TS, AT, noisy, lambda x, y: log_normal(x, y, 0.2), 8).log_p
    log_p += log_normal(double([0.1, 0.4, -0.3, -0.2]), 0, double([0.3, 0.4, 0.5, 0.5]).sqrt()).sum()
    assert_log_p(out, float(log_p), 0.1)


def test_counts_missing_in_one_column_only():
    y, law = double([[4, NAN], [NAN, 9], [2, 7], [NAN, NAN], [0, 3]]), lambda g: Poisson(5 * g.exp())
    out = fit(reverting(), [0.0, 0], TS, whole, at=AT, y=y, likelihood=law).sample(None, PATHS)
    answers = [forward_backward(reverting(), 0, TS, AT, one, lambda x, y: law(x).log_prob(y)) for one in y.T]
    assert_log_p(out, sum(answer.log_p for answer in answers))


@pytest.mark.slow
def test_the_standard_error_is_honest_and_early_times_stay_diverse():
    sde, law, ts = reverting(), lambda g: StudentT(3, g, 0.1), grid(10, 50)
    y = torch.sin(ts[1:]) + 0.1 * StudentT(3).sample((50,))
    answer = forward_backward(sde, 0, ts, ts[1:], y, lambda x, y: law(x).log_prob(y), euler=True)
    bridge, repeats = euler_fit(sde, [0.0], ts, whole, at=ts[1:], y=y, likelihood=law), 30
    runs = [bridge.sample(None, 1024, times=ts[1:2], generator=rng(seed)) for seed in range(repeats)]
    errors = double([(out.log_likelihood - answer.log_p) / out.log_likelihood_se for out in runs])
    assert 1 / 1.5 < errors.square().mean().sqrt() < 1.5
    assert abs(errors.mean()) < 4.5 / math.sqrt(repeats)
    # The first state's mean must be as steady as that of a tenth as many independent paths.
    gaps = double([out.xs.mean() - answer.mean[1] for out in runs]) / answer.sd[1]
    assert gaps.square().mean() < 10 / 1024


@pytest.mark.parametrize(
    "sde, observe, y, given",
    [
        (reverting(), torch.exp, [1, 2, -1, 1, 1], {"likelihood": Poisson}),
        (reverting(), torch.exp, [1, 2, 1.5, 1, 1], {"likelihood": Poisson}),
        (reverting(), torch.sigmoid, [1, 2, 11, 1, 1], {"likelihood": lambda g: Binomial(10, g)}),
        (reverting(), torch.square, [1, 0.5, -1, 1, 1], {}),
        (reverting(), torch.tanh, [0, 0.5, 2, 0, 0], {}),
        (reverting(), lambda x: x > 0, [1, 0, 2, 1, 1], {}),
        (reverting(), torch.zeros_like, [0, 0, 1, 0, 0], {}),
    ],
    ids=[
        "negative-count",
        "fraction",
        "too-many",
        "negative-square",
        "beyond-range",
        "no-such-label",
        "constant",
    ],
)
def test_an_impossible_datum_is_named_by_its_time(sde, observe, y, given):
    with pytest.raises(ValueError, match=r"t = 0\.7\b"):
        fit(sde, [0.0], TS, observe, at=AT, y=y, **given).sample()


def test_an_exact_value_that_contradicts_a_fixed_start_is_named():
    with pytest.raises(ValueError, match=r"t = 0\b"):
        fit(reverting(), [0.0], TS, whole, at=[0, 1], y=[0.5, 0.2]).sample()


def test_an_impossible_first_count_is_named():
    with pytest.raises(ValueError, match=r"t = 0\.3\b"):
        fit(reverting(), [0.0], TS, torch.exp, at=AT, y=[-1, 1, 1, 1, 1], likelihood=Poisson).sample()
