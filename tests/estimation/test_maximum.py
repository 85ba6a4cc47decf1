"""`estimate` without priors."""

import functools
import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import Normal, Poisson, constraints

import torchsde_degenerate as td
from problems.series import MAXIMA, with_unknowns
from tests.estimation.answers import assert_maximum, flat, grid_filter, kalman, maximum, parameters, simulate
from tests.helpers import SDE, first, log_normal, rng, whole
from torchsde_degenerate._estimation import newton
from torchsde_degenerate._estimation.objective import Objective

estimate = functools.partial(td.estimate, method="euler", seed=0, progress=False)
TS = torch.linspace(0, 30, 121, dtype=torch.float64)
AT = TS[2::2]


def reverting(rate, level, sigma):
    return SDE(lambda t, x: rate * (level - x), lambda t, x: sigma * torch.ones_like(x))


def reverting_likelihood(y, rate, level, sigma, noise=0.0, start=0.0, spread=0.0):
    one = torch.ones(1, 1).double()
    return kalman(
        -rate * one, rate * level, sigma * one, start * one[0], spread**2 * one, one[0], noise, 0.25, 2, y
    )


EXACT = simulate(reverting(0.8, 2.0, 0.6), [0.0], TS, 3)[2::2, :, 0].T
NOISY = EXACT + 0.3 * torch.randn(EXACT.shape, generator=rng(1))


@pytest.mark.parametrize(
    "name, starts", [("nile", {"sigma": 8.5, "noise_std": 400}), ("flu", {"beta": 5.5, "gamma": 0.16})]
)
@pytest.mark.slow
def test_a_poor_start_leads_to_the_reference(name, starts):
    p = with_unknowns(name, **starts)
    found, (answers, height) = estimate(*p.model, **p.data), MAXIMA[name]
    assert list(found.values) == list(answers)
    assert_maximum(found, *zip(*answers.values()), height)
    assert all(label in str(found) for label in answers)


@pytest.mark.parametrize("unit, time", [(1e-6, 1e3), (1e5, 1e-4)])
def test_units_and_a_start_at_zero_make_no_difference(unit, time):
    peak, std_errors, height = maximum(functools.partial(reverting_likelihood, EXACT[0]), [1.0, 2.0, 0.5])
    units = torch.tensor([1 / time, unit, unit / time**0.5])
    sde = reverting(*parameters(2.4 / time, 0.0, 0.2 * unit / time**0.5))
    found = estimate(sde, [0.0], TS * time, whole, at=AT * time, y=EXACT[0] * unit)
    order = ["rate", "level", "sigma"]
    found.values, found.std_errors = (
        {name: one[name] for name in order} for one in (found.values, found.std_errors)
    )
    assert_maximum(found, peak * units, std_errors * units, height - len(AT) * math.log(unit))


class Spring(td.DegenerateSDEMixin, nn.Module):
    noise_type, sde_type = "scalar", "ito"

    def __init__(self, forces, sigma):
        super().__init__()
        self.forces, self.sigma = parameters(forces, sigma)

    def drift(self, t, x):
        return torch.stack([x[:, 1], -x @ self.forces], 1)

    f = drift

    def g(self, t, x):
        return (self.sigma * x.new_tensor([[0.0], [1.0]])).expand(len(x), 2, 1)


@pytest.mark.slow
@pytest.mark.usefixtures("either_way")
def test_subjects_with_gaps_share_a_vector_and_an_exact_start():
    y = simulate(Spring([1.0, 0.7], 0.5), [0.4, 0.0], TS, 3)[::2, :, 0].T.clone()
    y[1, 10:20] = math.nan

    def exact(stiffness, friction, sigma):
        along, across = torch.eye(2).double()
        A = torch.outer(along, across) - torch.outer(across, stiffness * along + friction * across)
        spread = torch.outer(across, across)
        each = [
            kalman(A, 0, sigma * across[:, None], 0.4 * along, spread, along, 0, 0.25, 2, one[1:])
            for one in y
        ]
        return sum(each) + 3 * log_normal(y[0, 0].double(), 0, 1.0)

    sde = Spring([3.0, 2.0], 1.5)
    before = [one.clone() for one in sde.parameters()]
    x0 = Normal(torch.zeros(2), 1)
    found = sde.estimate(
        x0,
        TS,
        first,
        at=TS[::2],
        y=y[..., None],
        names={"drift": "drift"},
        method="euler",
        seed=0,
        progress=False,
    )
    assert_maximum(found, *maximum(exact, [1.0, 0.7, 0.5]))
    assert "forces[1]" in str(found) and found.values["forces"].shape == (2,)
    assert all(torch.equal(*pair) and pair[0].grad is None for pair in zip(sde.parameters(), before))


def test_the_bridge_stays_at_the_estimate_and_can_be_moved():
    rate, noise = parameters(2.4, 0.1)
    found = estimate(reverting(rate, 2.0, 0.6), [0.0], TS, whole, at=AT, y=NOISY[0], noise_std=noise)
    assert (rate, noise) == (torch.tensor(2.4), torch.tensor(0.1))
    with torch.no_grad():
        rate *= 2
    expected = reverting_likelihood(NOISY[0], found.values["rate"], 2.0, 0.6, found.values["noise_std"])
    assert abs(found.bridge.sample(num_samples=100).log_likelihood - expected) < 0.01
    assert abs(found.bridge.to(torch.float64).log_likelihood() - expected) < 0.01


class Sensor(nn.Module):
    def __init__(self, gain):
        super().__init__()
        (self.gain,) = parameters(gain)

    def forward(self, x):
        return self.gain * x


@pytest.mark.slow
def test_the_start_the_sensor_and_the_likelihood_have_parameters():
    def exact(gain, scale, mean):
        each = (reverting_likelihood(y / gain, 0.8, 2.0, 0.6, scale / gain, mean, 0.5) for y in 3 * NOISY)
        return sum(each) - NOISY.numel() * gain.log()

    scale, mean = parameters(0.3, [1.5])
    data = {"at": AT, "y": 3 * NOISY[..., None], "likelihood": lambda g: Normal(g, scale)}
    found = estimate(reverting(0.8, 2.0, 0.6), Normal(mean, 0.5), TS, Sensor(1.0), **data)
    order = ["observe.gain", "scale", "x0.loc"]
    found.values, found.std_errors = (
        {name: one[name] for name in order} for one in (found.values, found.std_errors)
    )
    assert_maximum(found, *maximum(exact, [3.0, 0.9, 0.0]))


def test_endpoints_give_a_start_and_a_noise():
    y = 5 + 2 * torch.randn(40, 1, generator=rng())
    sigma, x0 = parameters(0.7, [15.0])
    found = estimate(reverting(0.0, 0.0, sigma), x0, torch.linspace(0, 1, 5), whole, y=y)
    mean, sd = y.mean(), y.std(correction=0)
    assert list(found.values) == ["x0", "sigma"]
    assert_maximum(found, [mean, sd], [sd / 40**0.5, sd / 80**0.5], log_normal(y, mean, sd).sum())


@pytest.mark.slow
def test_events_give_a_drift():
    (drift,) = parameters(0.2)
    sde, y = (
        SDE(lambda t, x: drift + 0 * x, lambda t, x: torch.ones_like(x)),
        (torch.arange(20) < 15)[:, None],
    )
    found = estimate(sde, [0.0], torch.linspace(0, 1, 5), lambda x: x > 0, y=y)
    peak = torch.special.ndtri(torch.tensor([0.75]))
    error = math.sqrt(0.75 * 0.25 / 20) / log_normal(peak, 0, 1.0).exp()
    assert_maximum(found, peak, error, 15 * math.log(0.75) + 5 * math.log(0.25))


def test_a_drift_in_numpy_that_depends_on_time():
    def exact(push):
        before = torch.cat([torch.zeros(1), EXACT[0, :-1]]).double()
        return log_normal(
            EXACT[0].double(), before + 0.5 * (push * (AT - 0.5).cos() + 2 - before), 0.5**0.5
        ).sum()

    (push,) = parameters(1.0)
    sde = SDE(
        lambda t, x: torch.from_numpy(push.item() * np.cos(float(t)) + 2 - x.numpy()).to(x),
        lambda t, x: 1 + 0 * x,
    )
    assert_maximum(estimate(sde, [0.0], TS[::2], whole, at=AT, y=EXACT[0]), *maximum(exact, [0.0]))


@pytest.mark.slow
def test_a_nonlinear_model_with_counts_matches_a_grid():
    def parts(depth, sigma):
        return lambda x: -depth * (x + x**3).clamp(-5, 5), lambda x: sigma * (1 + 0.3 * x.sin())

    ts, grid = torch.linspace(0, 40, 201), torch.linspace(-4, 4, 240).double()
    f, g = parts(1.0, 0.7)
    y = torch.poisson(
        (2 + simulate(SDE(lambda t, x: f(x), lambda t, x: g(x)), [1.0], ts)[2::2, 0, 0]).exp(), rng()
    )

    def exact(*theta):
        seen = [step for count in y for step in [None] + [Poisson((2 + grid).exp()).log_prob(count).exp()]]
        return grid_filter(*parts(*theta), 1.0, 0.2, seen, grid)

    f, g = parts(*parameters(0.4, 2.0))
    data = {"at": ts[2::2], "y": y, "likelihood": lambda g: Poisson((2 + g).exp())}
    found = estimate(SDE(lambda t, x: f(x), lambda t, x: g(x)), [1.0], ts, whole, **data)
    assert_maximum(found, *maximum(exact, [1.0, 0.7]))


def test_a_start_whose_own_paths_blow_up_leads_to_the_maximum():
    def cubic(sigma):
        return SDE(lambda t, x: -(x**3), lambda t, x: sigma * torch.ones_like(x))

    y = simulate(cubic(0.8), [0.0], TS)[:, 0, 0].double()
    sigma = (y.diff() + 0.25 * y[:-1] ** 3).square().mean().sqrt() / 0.5
    with pytest.raises(ValueError, match="blew up"):
        td.fit(cubic(2.4), [0.0], TS, whole, at=TS[1:], y=y[1:], method="euler", progress=False)
    found = estimate(cubic(*parameters(2.4)), [0.0], TS, whole, at=TS[1:], y=y[1:])
    assert_maximum(found, sigma, sigma / 240**0.5, log_normal(y.diff(), -0.25 * y[:-1] ** 3, sigma / 2).sum())


def test_a_start_that_can_only_be_drawn_from_has_a_parameter():
    (mean,) = parameters(3.0)
    found = estimate(
        reverting(0.0, 0.0, 1.0), lambda num: Normal(mean, 0.5).sample((num, 1)), TS[:5], whole, y=[1.0]
    )
    assert_maximum(found, 1.0, 1.25**0.5, log_normal(torch.zeros(()), 0, 1.25**0.5))


@pytest.mark.slow
def test_paths_that_hop_between_wells_match_a_grid():
    def parts(sigma):
        return lambda x: 3 * (x - x**3).clamp(-4, 4), lambda x: sigma * torch.ones_like(x)

    ts, grid = torch.linspace(0, 20, 201), torch.linspace(-3.5, 3.5, 350).double()
    f, g = parts(1.0)
    y = simulate(SDE(lambda t, x: f(x), lambda t, x: g(x)), [1.0], ts)[10::10, 0, 0]

    def exact(sigma):
        return grid_filter(
            *parts(sigma),
            1.0,
            0.1,
            [step for one in y for step in [None] * 9 + [log_normal(grid, one, 0.1).exp()]],
            grid,
        )

    f, g = parts(*parameters(0.35))
    found = estimate(
        SDE(lambda t, x: f(x), lambda t, x: g(x)), [1.0], ts, whole, at=ts[10::10], y=y, noise_std=0.1
    )
    assert_maximum(found, *maximum(exact, [1.0]))


@pytest.mark.parametrize("combined", [torch.mul, torch.add])
def test_parameters_that_act_only_together_are_undetermined(combined):
    sde = SDE(lambda t, x: 0.8 * (combined(sde.a, sde.b) - x), lambda t, x: sde.sigma * torch.ones_like(x))
    sde.a, sde.b, sde.sigma, sde.unused = parameters(0.5, 3.0, 1.5, 1.0)
    with pytest.warns(UserWarning, match="do not determine a, b, unused:"):
        found = estimate(sde, [0.0], TS, whole, at=AT, y=EXACT[0])
    peak, std_errors, _ = maximum(lambda *theta: reverting_likelihood(EXACT[0], 0.8, *theta), [2.0, 0.6])
    assert abs(combined(found.values["a"], found.values["b"]) - peak[0]) < 0.1 * std_errors[0]
    assert abs(found.std_errors["sigma"] / std_errors[1] - 1) < 0.1
    assert found.std_errors["a"] == math.inf and "do not determine" in str(found)


@pytest.mark.parametrize("name", ["noise_std", "level"])
@pytest.mark.usefixtures("either_way")
def test_a_maximum_on_the_boundary_is_named(name):
    y = EXACT[0] if name == "level" else torch.lerp(EXACT[0], EXACT[0].roll(1), 0.3)
    sigma, level, noise = parameters(1.0, 0.5, 0.3)
    data = (
        {"noise_std": noise}
        if name == "noise_std"
        else {"constraints": {"level": constraints.interval(0, 1)}}
    )
    with pytest.warns(UserWarning, match=f"on the boundary for {name},"):
        found = estimate(
            reverting(0.8, level if name == "level" else 2.0, sigma), [0.0], TS, whole, at=AT, y=y, **data
        )
    edge = {"level": 1.0, "noise_std": 0.0}[name]
    peak, std_errors, height = maximum(lambda sigma: reverting_likelihood(y, 0.8, 2 - edge, sigma), [0.6])
    assert found.converged and found.std_errors[name].isnan() and abs(found.values[name] - edge) < 0.01
    assert (
        abs(found.values["sigma"] - peak.abs()) < 0.1 * std_errors
        and abs(found.log_likelihood - height) < 0.1
    )
    assert abs(found.std_errors["sigma"] / std_errors - 1) < 0.1


def test_a_share_that_vanishes_is_on_the_boundary_of_its_simplex():
    (shares,) = parameters([0.2, 0.3, 0.5])
    sde, y = SDE(lambda t, x: shares + 0 * x, lambda t, x: 0.05 + 0 * x), [0.75, 0.35, -0.1]
    with pytest.warns(UserWarning, match=r"boundary for shares\[2\],"):
        found = estimate(sde, [0.0] * 3, TS[:5], whole, y=y, constraints={"shares": constraints.simplex})
    assert torch.allclose(found.values["shares"], torch.tensor([0.7, 0.3, 0]), atol=0.003)
    assert torch.allclose(found.std_errors["shares"][:2], torch.tensor(0.05 / 2**0.5), 0.05)


@pytest.mark.slow
def test_a_search_that_runs_out_says_so(monkeypatch):
    monkeypatch.setattr(newton, "_MOST_REJECTIONS", 0)  # No climb takes a step.
    with pytest.warns(UserWarning, match="did not converge"):
        found = estimate(reverting(*parameters(0.05, 20.0, 0.05)), [0.0], TS, whole, at=AT, y=EXACT[0])
    assert not found.converged


def test_an_interrupt_keeps_the_best_so_far_with_rough_errors(monkeypatch, capsys):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Objective, "simulated", interrupt)
    with pytest.warns(UserWarning, match="interrupted.*approximate standard errors"):
        found = td.estimate(
            reverting(0.8, 2.0, *parameters(2.0)), [0.0], TS, whole, at=AT, y=EXACT[0], method="euler"
        )
    peak, std_errors, _ = maximum(lambda sigma: reverting_likelihood(EXACT[0], 0.8, 2.0, sigma), [0.6])
    assert not found.converged and abs(flat(found.values) - peak) < 0.3 * std_errors
    assert abs(flat(found.std_errors) / std_errors - 1) < 0.1 and math.isnan(found.log_likelihood)
    bar = capsys.readouterr().err
    assert "Estimating (maximising)" in bar and "log p" not in bar  # No path has been drawn yet.


@pytest.mark.parametrize(
    "sigma, options, message",
    [
        (0.5, {}, "nothing to estimate"),
        (parameters(0.5)[0].exp(), {}, "computed from a parameter"),
        (*parameters(0.5), {"constraints": {"sgima": constraints.positive}}, r"parameters are \['sigma'\]"),
        (*parameters(-0.5), {"constraints": {"sigma": constraints.positive}}, "not strictly inside"),
        (*parameters(3.0), {"constraints": {"sigma": constraints.interval(0, 2)}}, "not strictly inside"),
        (*parameters(2.0), {"constraints": {"sigma": constraints.interval(0, 2)}}, "not strictly inside"),
        (*parameters(0.5), {"constraints": {"sigma": (0, 1)}}, "torch.distributions.constraints"),
        (*parameters(0.5), {"constraints": {"sigma": constraints.boolean}}, "no bijection"),
        (*parameters(0.5), {"priors": {}}, "no prior"),
        (*parameters(0.5), {"priors": {"sigma": Normal(torch.zeros(3), 1)}}, "its prior has"),
        (*parameters(0.5), {"y": EXACT[0] * math.nan}, "nothing to estimate from"),
    ],
)
def test_bad_input_is_named(sigma, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        estimate(reverting(0.8, 2.0, sigma), [0.0], TS, whole, **{"at": AT, "y": EXACT[0]} | options)


@pytest.mark.slow
def test_a_hidden_variance():
    def volatility(level, xi):
        return SDE(
            lambda t, x: torch.stack([0 * x[:, 0], 0.1 * (level - x[:, 1])], 1),
            lambda t, x: torch.stack([(x[:, 1] / 2).exp(), xi.expand(len(x))], 1),
        )

    ts, grid = torch.arange(201.0), torch.linspace(-5, 6, 110, dtype=torch.float64)
    y = simulate(volatility(*parameters(0.5, 0.45)), [0.0, 0.0], ts)[:, 0, 0]
    returns = [(2 + log_normal(one, 0, (grid / 2).exp())).exp() for one in y.diff()[1:]]  # No underflow.

    def log_likelihood(level, xi):
        hidden = grid_filter(lambda h: 0.1 * (level - h), lambda h: xi.abs(), 0.0, 1.0, returns, grid)
        return hidden - 2 * len(returns) + log_normal(y[1], 0, torch.ones(()))

    found = estimate(volatility(*parameters(-0.5, 0.15)), [0.0, 0.0], ts, first, at=ts[1:], y=y[1:])
    assert_maximum(found, *maximum(log_likelihood, [0.9, 0.3]))


@pytest.mark.slow
def test_paths_with_two_modes():
    """The data are a square, and too sharp for paths with no guide."""
    ts, grid = TS[:41], torch.linspace(-4, 4, 800, dtype=torch.float64)
    y = simulate(reverting(0.5, 0.3, 0.9), [0.0], ts)[2::2, 0, 0] ** 2 + 0.05 * torch.randn(
        20, generator=rng()
    )
    potentials = [one for value in y for one in (None, log_normal(value, grid**2, torch.tensor(0.05)).exp())]

    def log_likelihood(sigma):
        return grid_filter(lambda x: 0.5 * (0.3 - x), lambda x: sigma, 0.0, 0.25, potentials, grid)

    found = estimate(
        reverting(0.5, 0.3, *parameters(0.4)), [0.0], ts, torch.square, at=ts[2::2], y=y, noise_std=0.05
    )
    assert_maximum(found, *maximum(log_likelihood, [0.9]))
