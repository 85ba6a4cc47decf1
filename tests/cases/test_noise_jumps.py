"""Oscillating Brownian motion, whose σ jumps at zero. Keilson and Wellner give its density."""

import math

import pytest
import torch
from scipy import optimize, stats

import torchsde_degenerate as td
from tests.helpers import SDE, first, fit, whole
from torchsde_degenerate._ladder.jumps import fastest_rate, jump_error

LOW, HIGH = 0.5, 1.5


def log_density(x, y, high=HIGH):
    """Over one unit of time."""
    a, b = (one / (high if one > 0 else LOW) for one in (x, y))
    reflected = math.copysign(1, y) * (LOW - high) / (LOW + high) * stats.norm.pdf(abs(a) + abs(b))
    return math.log((stats.norm.pdf(b - a) + reflected) * b / y)


def oscillating(other=1.0):
    """The second coordinate is independent, with the noise `other`."""

    def g(t, x):
        return torch.stack([torch.where(x[:, 0] > 0, HIGH, LOW), torch.full_like(x[:, 0], other)], 1)

    return SDE(lambda t, x: torch.zeros_like(x), g)


def unseen(x0, other, observe, y):
    model = fit(oscillating(other), [x0, 0.0], [0, 0.5, 1], observe, y=y, method="euler", steps=1)._model
    with model.running():
        return fastest_rate(model, model.data) < 2, float(jump_error(model, model.data))


@pytest.mark.parametrize(
    "x0, other, observe, y",
    [
        (0.3, 1000.0, first, -0.01),
        (4.5, 1.0, first, -0.01),
        (4.5, 1.0, lambda x: x[:, 0].sinh(), 0.01),
        (0.3, 1.0, whole, [-0.01, 2.0]),
    ],
    ids=["beside larger noise", "far from the start", "curved", "the whole state"],
)
def test_a_jump_beside_a_datum_is_found(x0, other, observe, y):
    assert unseen(x0, other, observe, y) == (True, pytest.approx(math.log(HIGH / LOW), abs=0.05))


def test_a_jump_in_a_hidden_coordinate_leaves_the_density_smooth():
    assert unseen(0.3, 1.0, lambda x: x[:, 1], 0.0) == (True, 0)


@pytest.mark.slow
def test_grid_error_covers_a_rare_datum_beside_a_jump():
    with pytest.warns(UserWarning, match="converge slowly"):
        bridge = td.fit(oscillating(10.0), [3.5, 0.0], [0, 1], first, y=-0.01, seed=0, progress=False)
    samples = bridge.sample(None, 2000)
    assert abs(samples.log_likelihood - log_density(3.5, -0.01)) < samples.grid_error < 3


@pytest.mark.slow
def test_grid_error_covers_an_estimate_from_data_beside_a_jump():
    y, high = [-0.01, 1.2, 0.4, -0.01, 0.9, 2.5, 1.4], torch.nn.Parameter(torch.tensor(HIGH).log())
    sde = SDE(lambda t, x: torch.zeros_like(x), lambda t, x: torch.where(x > 0, high.exp(), LOW))
    sde.log_high = high
    best = optimize.minimize_scalar(
        lambda value: -sum(log_density(*pair, value) for pair in zip([0.3, *y], y)), bounds=(0.1, 5)
    ).x
    with pytest.warns(UserWarning, match="converge slowly"):
        found = td.estimate(sde, 0.3, [0, 7], whole, at=range(1, 8), y=y, seed=0, progress=False)
    assert not found.converged
    assert (
        abs(found.values["log_high"] - math.log(best)) / found.std_errors["log_high"] < found.grid_error < 2
    )
