"""Inputs that the first release answered wrongly, with a small standard error and no warning."""

import math

import pytest
import torch
from torch.distributions import (
    Bernoulli,
    Categorical,
    Independent,
    MixtureSameFamily,
    Normal,
    Pareto,
    StudentT,
)
from torch.testing import assert_close

import torchsde_degenerate as td
from tests.cases.checks import assert_right, or_refused, quick_fit
from tests.helpers import SDE, TS, brownian, log_normal, whole
from tests.io.released_models import cir_low, sine_law

REFUSAL = (ValueError, RuntimeError)
HUNDRED_STEPS = torch.linspace(0, 1, 101, dtype=torch.float64)
UNTRUSTED = "trust|root|mode|outside"


@pytest.mark.slow
@pytest.mark.parametrize("y, log_p", [(0.2, -0.1245), (0.02, 1.878), (0.003, 3.214)])
def test_a_square_root_diffusion_near_zero(y, log_p):
    """tests/test_references.py checks these values, and that of the next test, against a grid."""
    ends = assert_right(quick_fit(cir_low(), 0.1, method="euler"), y, log_p)
    assert_close(ends, torch.full_like(ends, y))


@pytest.mark.slow
def test_noise_that_stops_at_a_level():
    sde = SDE(lambda t, x: 0 * x, lambda t, x: (x < 1).to(x))
    bridge = quick_fit(sde, y=1.05, method="euler")
    ends = assert_right(bridge, 1.05, 0.268)
    assert_close(ends, torch.full_like(ends, 1.05))
    assert bridge.sample(None, 4000, resample=False).ess > 0.15  # Paths may linger near y for many steps.


@pytest.mark.slow
@pytest.mark.parametrize("frequency", [12, 30])
def test_many_roots(frequency):
    ends = assert_right(quick_fit(observe=lambda x: (frequency * x).sin()), 0.5, sine_law(frequency)[2])
    assert ((frequency * ends).sin() - 0.5).abs().max() < 1e-4


@pytest.mark.slow
def test_folds_in_two_coordinates():
    with or_refused(UNTRUSTED):
        log_p = 2 * (math.log(2) + log_normal(0.1, 0, 1.0))
        ends = assert_right(quick_fit(x0=[0.0, 0], observe=torch.abs), [0.1, 0.1], log_p)
        assert_close(ends.abs(), torch.full_like(ends, 0.1))


@pytest.mark.parametrize(
    "angle, y", [(lambda x: torch.atan2(x.sin(), x.cos()), math.pi), (lambda x: x % (2 * math.pi), 0.0)]
)
def test_an_angle_at_its_jump(angle, y):
    bridge = quick_fit(brownian(math.sqrt(2)), ts=torch.linspace(0, 1, 41), observe=angle, y=y)
    log_p = log_normal(y + 2 * math.pi * torch.arange(-3, 4), 0, math.sqrt(2)).logsumexp(0)
    assert (assert_right(bridge, y, log_p) - y).div(2).sin().abs().max() < 1e-4


def test_a_likelihood_whose_support_moves():
    bridge = quick_fit(brownian(0.3), observe=torch.exp, likelihood=lambda g: Pareto(g, 3.0))
    # The integral of 3 exp(3 x) / y⁴ over N(0, 0.3²), up to x = log y.
    below = torch.special.log_ndtr(torch.tensor((math.log(1.2) - 3 * 0.3**2) / 0.3))
    ends = assert_right(bridge, 1.2, math.log(3 / 1.2**4) + (3 * 0.3) ** 2 / 2 + below)
    assert ends.exp().max() <= 1.2 + 1e-6


@pytest.mark.parametrize("tuned", [None, -1.0])
def test_a_y_outside_the_support_is_refused(tuned):
    with pytest.raises(REFUSAL, match="support|impossible|cannot (reach|produce)"):
        quick_fit(likelihood=lambda g: Bernoulli(logits=g), y=tuned).sample(-1.0, 1000)


@pytest.mark.parametrize("validate", [True, False])
def test_a_likelihood_that_is_nan_is_refused(validate):
    with pytest.raises(ValueError, match="NaN"):
        quick_fit(likelihood=lambda g: Normal((g + 0.5).sqrt(), 0.3, validate)).sample(1.0, 1000)


def test_a_control_that_is_nan_is_refused():
    with pytest.raises(ValueError, match="NaN"):
        td.Bridge.from_control(lambda t, x, y: math.nan * x, brownian(), 0.0, TS, whole).sample(0.5, 1000)


@pytest.mark.slow
def test_an_outlier_under_a_heavy_tailed_likelihood():
    """It is explained far better by the likelihood's tail than by a path that goes there."""
    x = torch.linspace(-8, 10, 18_001, dtype=torch.float64)
    terms = log_normal(x, 0, 1.0) + StudentT(4, x, 0.05).log_prob(torch.tensor(6.5)) + math.log(0.001)
    bridge = quick_fit(likelihood=lambda g: StudentT(4, g, 0.05), steps=400)
    with or_refused(UNTRUSTED):
        ends = assert_right(bridge, 6.5, terms.logsumexp(0))
        assert abs(ends.mean() - terms.softmax(0) @ x) < 0.1  # The sd is 1.5, so over four errors.


@pytest.mark.slow
def test_a_start_with_a_rare_far_mode():
    shares, centres = torch.tensor([1 - 1e-6, 1e-6]), torch.tensor([0.0, 6])
    start = MixtureSameFamily(Categorical(shares), Independent(Normal(centres[:, None], 0.2), 1))
    log_p = (shares.log() + log_normal(6.0, centres, math.sqrt(0.2**2 + 1 + 0.3**2))).logsumexp(0)
    assert_right(quick_fit(x0=start, noise_std=0.3, y=6.0, steps=400), 6.0, log_p)
    with pytest.raises(ValueError, match="torch distribution"):
        quick_fit(x0=lambda num: start.sample((num,)), noise_std=0.3, y=6.0)


def test_noise_that_is_small_beside_the_state():
    x0, y = torch.tensor([48.85]), torch.tensor([48.8508])
    with or_refused("float64"):
        ends = assert_right(quick_fit(brownian(4e-4), x0, HUNDRED_STEPS), y, log_normal(y, x0, 4e-4))
        assert (ends - y).abs().max() < 2e-5  # A few units in the last place.


def test_a_drift_that_is_small_beside_the_state():
    sde, y = SDE(lambda t, x: 0.3 + 0 * x, lambda t, x: 1 + 0 * x), 100001.296875
    with or_refused("float64"):
        bridge = quick_fit(sde, 1e5, HUNDRED_STEPS, noise_std=0.1)
        assert_right(bridge, y, log_normal(y, 1e5 + 0.3, math.sqrt(1.01)))


def test_an_observation_that_changes_after_fit():
    gain = torch.tensor(1.0)
    bridge = quick_fit(observe=lambda x: gain * x, steps=None)
    gain.fill_(1.2)
    ends = assert_right(bridge, 1.0, log_normal(1.0, 0, 1.2))
    assert_close(gain * ends, torch.ones_like(ends))


def test_noise_that_appears_after_fit():
    sd, y = torch.tensor([1.0, 0]), torch.tensor([1.0, 0])
    bridge = quick_fit(brownian(sd), [0.0, 0], steps=None)
    sd[1] = 0.5
    with or_refused("chang|differ|again"):
        ends = assert_right(bridge, y, log_normal(y, 0, sd).sum())
        assert_close(ends, y.expand_as(ends))


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
def test_complex_numbers_are_refused(dtype):
    sde = SDE(lambda t, z: (-0.5 + 3j) * z, lambda t, z: torch.ones_like(z))
    with pytest.raises(REFUSAL, match="view_as_real"):
        quick_fit(sde, torch.ones(1, dtype=dtype), observe=torch.real)
