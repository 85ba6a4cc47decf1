import math

import pytest
import torch
from torch.testing import assert_close

import torchsde_degenerate as td
from tests.helpers import (
    SDE,
    TS,
    assert_law,
    bistable,
    brownian,
    first,
    fit,
    log_normal,
    on_grid,
    python,
    rng,
    whole,
)


def steered(control, sde=None, **options):
    return td.Bridge.from_control(control, sde or bistable(), 0.5, TS, whole, seed=0, **options)


def mediocre(t, x, y):
    return 0.6 * (y - x) / (1.05 - t[:, None]) + 1.0 * (t[:, None] < 0.5)


def test_a_mediocre_control_gives_the_right_law():
    bridge, expected = steered(mediocre), on_grid(bistable(), 0.5, TS, 10, y=0.0, euler=True)
    samples = bridge.sample(0.0, 8000)
    assert_law(samples, 10, *expected, least_ess=0.15)
    raw = bridge.sample(0.0, 8000, resample=False)
    assert abs(raw.xs[10].mean() - expected[0]) > 0.1  # So the correction did the work.
    assert abs(raw.log_weights.softmax(0) @ raw.xs[10, :, 0] - expected[0]) < 0.05
    assert_close(raw.ess, raw.log_weights.softmax(0).square().sum().reciprocal() / 8000)


@pytest.mark.slow
def test_single_samples_are_corrected():
    draws = steered(mediocre).sample(torch.zeros(600, 1), 1).xs[10, :, 0, 0]
    mean, sd, _ = on_grid(bistable(), 0.5, TS, 10, y=0.0, euler=True)
    assert abs(draws.mean() - mean) < 4 * sd / 600**0.5


def test_standard_error_is_calibrated():
    samples = steered(mediocre, noise_std=0.3).sample(torch.zeros(300, 1), 400, resample=False)
    assert 0.8 < samples.log_likelihood.std() / samples.log_likelihood_se.mean() < 1.25


@pytest.mark.parametrize(
    "control", [lambda t, x, y: 6 + 0 * x, lambda t, x, y: -25 * x], ids=["biased", "narrow"]
)
def test_a_bad_control_is_made_up_for_or_caught(control):
    bridge = steered(control, brownian(), noise_std=1.0)
    samples = bridge.sample(-1.0, 1000)  # The paths that ignore it are then all that counts.
    expected = 0.125, math.sqrt(0.375), float(log_normal(-1.0, 0.5, 2**0.5))
    assert_law(samples, 10, *expected, least_ess=0.005, least_drawn=20_000)
    with pytest.raises(RuntimeError, match=r"cannot be trusted.*fit\(\.\.\., y=y\)"):
        bridge.sample(-1.0, 1000, max_paths=4000)
    with pytest.warns(UserWarning, match="cannot be trusted"):
        bridge.sample(-1.0, 1000, resample=False)


def test_more_paths_are_drawn_when_the_weights_are_poor():
    samples = steered(lambda t, x, y: 0 * x, brownian(), noise_std=0.05).sample(2.0, 1000)
    assert samples.num_drawn > 4000 and samples.xs.shape == (21, 1000, 1)
    assert_law(samples, 10, 1.25, 0.5, float(log_normal(2.0, 0.5, 1.0)), least_ess=0.015, least_drawn=10_000)


@pytest.mark.slow
@pytest.mark.parametrize(
    "observe, y", [(lambda x: x**2, -1.0), (lambda x: x.tanh(), 2.0), (lambda x: (x > 0).long(), 2)]
)
def test_an_unreachable_y_is_refused(observe, y):
    with pytest.raises(ValueError, match="cannot reach"):
        fit(brownian(), 0.0, TS[::4], observe, steps=10).sample(y, max_paths=2000)
    with pytest.raises(ValueError, match="cannot reach"):
        fit(brownian(), 0.0, TS[::4], observe, y=y)


def test_a_very_rare_event_is_found():
    samples = fit(brownian(), 0.0, TS, lambda x: x > 6, y=True, steps=600).sample(num_samples=4000)
    assert abs(samples.log_likelihood - torch.special.log_ndtr(torch.tensor(-6.0))) < 0.1


def test_paths_that_blow_up_are_never_silent_nans():
    sde = SDE(lambda t, x: torch.where(x > 7, torch.nan, 0 * x), lambda t, x: 1 + 0 * x)
    bridge = steered(lambda t, x, y: 1e3 * (x > 2.5), sde, noise_std=0.3)
    with pytest.warns(UserWarning, match="blew up"):
        samples = bridge.sample(0.0, 2000)
    assert samples.xs.isfinite().all() and 0 < samples.num_blown < 0.1 * samples.num_drawn
    with pytest.warns(UserWarning, match="blew up"):
        raw = bridge.sample(0.0, 2000, resample=False)
    assert raw.xs.isfinite().all() and raw.log_weights.isinf().any() and not raw.log_weights.isnan().any()


def test_a_batch_of_conditions_and_chosen_times(device):
    y = torch.tensor([[-1.0], [0], [2]], device=device)
    bridge = fit(brownian(), y[1], TS, first)
    samples = bridge.sample(y, 2000, times=[0.5, 1], generator=rng())
    assert samples.xs.shape == (2, 3, 2000, 1) and samples.ts.tolist() == [0.5, 1]
    assert_close(samples.xs.mean(2), torch.stack([y / 2, y]), atol=0.05, rtol=0)
    assert_close(samples.log_likelihood, log_normal(y[:, 0], 0, 1.0), atol=1e-3, rtol=0)
    # Resampling orders paths by the kept times, so only the paths drawn are the same.
    some, every = (bridge.sample(y, 200, resample=False, times=t, generator=rng()) for t in ([0.5, 1], None))
    assert torch.equal(some.xs, every.xs[[10, 20]])


def test_energy_is_that_of_the_control():
    energy = steered(lambda t, x, y: 0.5 + 0 * x, noise_std=1.0).sample(1.0, 3).energy
    assert_close(energy, torch.full((3,), 0.125))


@pytest.mark.parametrize(
    "options, message",
    [
        ({"num_samples": 10**10}, "over the limit of 8 GiB"),
        ({"num_samples": 2.5}, "positive integer"),
        ({"times": [0.123]}, "points of the grid"),
        ({"y": [1, 2, 3]}, "for a batch"),
        ({"y": None}, "pass y"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ValueError, match=message):
        fit(brownian(), 0.0, TS, whole).sample(**{"y": 0.0} | options)


@pytest.mark.slow
@pytest.mark.parametrize("case", ["million", "long-fit", "diagonal"])
def test_memory_stays_bounded(case):
    assert float(python("-m", "benchmarks.scale", "--case", case).split()[-1]) < 2
