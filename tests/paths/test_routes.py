"""`reach` and `stay`, alone and with everything else."""

import math

import pytest
import torch
from torch.distributions import Normal

import torchsde_degenerate as td
from tests.helpers import SDE, TS, Linear, brownian, euler_fit, fit, log_normal, rng, whole
from tests.paths.grid import assert_mean, assert_share, log_tail, sampled, solve
from torchsde_degenerate._conditions.route import Route

QUICK = {"steps": 240}  # The answer must be right whatever the control is worth.


def drift(x):
    return -x


def pulled():
    return SDE(lambda t, x: drift(x), lambda t, x: torch.ones_like(x))


def route(watched=(), above=1.5, floor=-0.3):
    reach = (lambda x: x[:, 0] - above) if "reach" in watched else (lambda x: x[:, 0] > above)
    stay = (lambda x: x[:, 0] - floor) if "stay" in watched else (lambda x: x[:, 0] > floor)
    return {"reach": reach, "stay": stay}


def assert_answer(bridge, answer, y=None):
    samples = sampled(bridge, answer.log_p, y)
    assert_mean(samples.xs[-1], *answer.end)
    if samples.reached_at is not None:
        ts = bridge.ts.to(samples.reached_at)
        assert_mean(ts[torch.searchsorted(ts, samples.reached_at)], *answer.first_time)
    return samples


@pytest.mark.parametrize("watched", [(), ("reach",), ("stay",), ("reach", "stay")], ids=str)
def test_bools_and_floats_together(watched):
    bridge = euler_fit(pulled(), 0.0, TS, **route(watched), **QUICK)
    samples = assert_answer(bridge, solve(drift, (0, 0), TS, 1.5, -0.3, watched))
    x, is_before = samples.xs[..., 0], TS[:, None] < samples.reached_at - 1e-6
    assert ((x > -0.3) & (x <= 1.5))[is_before].all()


def test_a_path_is_free_once_it_has_arrived():
    samples = fit(brownian(), 0.0, TS, **route(above=0.5), **QUICK).sample(num_samples=4000, generator=rng())
    moves = samples.xs[..., 0].diff(dim=0)[TS[:-1, None] > samples.reached_at - 1e-6] / math.sqrt(0.05)
    error = math.sqrt(5 / len(moves))  # Paths repeat after resampling.
    assert abs(moves.mean()) < 4 * error and abs(moves.std() - 1) < 4 * error
    assert (samples.xs[-1] < -0.3).any()


def test_with_a_noisy_end():
    bridge = euler_fit(pulled(), 0.0, TS, whole, y=0.2, noise_std=0.2, **route(), **QUICK)
    data = {20: lambda x: log_normal(x, 0.2, 0.2).exp()}
    assert_answer(bridge, solve(drift, (0, 0), TS, 1.5, -0.3, data=data), 0.2)


def test_with_an_exact_end():
    bridge = fit(brownian(), 0.0, TS, whole, y=0.3, reach=lambda x: x[:, 0] - 1.5, **QUICK)
    samples = sampled(bridge, log_normal(2 * 1.5 - 0.3, 0, 1.0), 0.3)  # By reflection.
    assert (samples.xs[-1] - 0.3).abs().max() < 1e-6


@pytest.mark.slow
def test_with_an_event_at_the_end():
    bridge = fit(brownian(), 0.0, TS, lambda x: x < -0.5, y=True, reach=lambda x: x[:, 0] - 1.5, **QUICK)
    sampled(bridge, log_tail(3.5), True)


@pytest.mark.slow
@pytest.mark.parametrize("reaches", [False, True])
def test_with_a_series_and_a_random_start(reaches):
    y, code = {6: 0.6, 14: 0.1}, route(("stay",)) | ({} if reaches else {"reach": None})
    series = {"at": TS[list(y)], "y": list(y.values()), "noise_std": 0.3}
    bridge = euler_fit(pulled(), Normal(0.5, 0.2), TS, whole, **series, **code, **QUICK)
    data = {k: lambda x, value=value: log_normal(x, value, 0.3).exp() for k, value in y.items()}
    assert_answer(bridge, solve(drift, (0.5, 0.2), TS, 1.5 if reaches else None, -0.3, ("stay",), data))


def test_with_an_exact_series():
    bridge = fit(brownian(), 0.3, TS, whole, at=[0.5, 1.0], y=[0.2, 0.4], stay=lambda x: x[:, 0])
    halves = [
        log_normal(b, a, 0.5**0.5) + math.log1p(-math.exp(-4 * a * b)) for a, b in [(0.3, 0.2), (0.2, 0.4)]
    ]
    sampled(bridge, sum(halves))


def test_a_random_start_may_have_arrived_already():
    bridge = euler_fit(pulled(), Normal(0.0, 0.6), TS, reach=route()["reach"], **QUICK)
    answer = solve(drift, (0, 0.6), TS, 1.5)
    assert_share(assert_answer(bridge, answer).reached_at == 0, math.exp(log_tail(2.5) - answer.log_p))


def test_saving_loading_and_regridding(tmp_path):
    watched, fine = ("reach", "stay"), torch.linspace(0, 1, 41, dtype=torch.float64)
    bridge = euler_fit(pulled(), 0.0, TS, **route(watched), **QUICK)
    bridge.save(tmp_path)
    loaded = td.Bridge.load(tmp_path, sde=pulled(), **route(watched))
    first, second = (one.sample(num_samples=8, generator=rng()) for one in (bridge, loaded))
    assert torch.equal(first.xs, second.xs) and torch.equal(first.reached_at, second.reached_at)
    assert_answer(loaded.regrid(fine), solve(drift, (0, 0), fine, 1.5, -0.3, watched))
    with pytest.raises(ValueError, match="stay"):
        td.Bridge.load(tmp_path, sde=pulled(), reach=route(watched)["reach"])


@pytest.mark.parametrize(
    "shape",
    [lambda u: u, lambda u: u**3, lambda u: (20 * u).tanh(), torch.relu, lambda u: (10 * u).expm1()],
    ids=["straight", "cubic", "saturating", "flat", "steep"],
)
def test_a_float_has_no_bias_however_it_bends(shape):
    """On four steps, a bool's log p is 0.6 lower."""
    bridge = fit(brownian(), 0.0, TS[::5], reach=lambda x: shape(x[:, 0] - 2), steps=120)
    sampled(bridge, math.log(2) + log_tail(2))


@pytest.mark.parametrize("level", [lambda x: 0.5 - x.abs(), lambda x: 0.25 - x**2], ids=["kinked", "round"])
def test_a_tube_as_narrow_as_a_step(level):
    sampled(fit(brownian(), 0.0, TS[::5], stay=level, steps=120), math.log(4 / math.pi) - math.pi**2 / 2)


def test_a_slanted_barrier_under_correlated_noise():
    sde = Linear([[0, 0], [0, 0]], [[1, 0], [1, 1]])
    bridge = fit(sde, [0, 0], TS[::5], reach=lambda x: x.sum(1) - 2 * 5**0.5, steps=120)
    sampled(bridge, math.log(2) + log_tail(2))


def test_reach_and_stay_may_share_a_barrier():
    bridge = fit(brownian(), 0.0, TS[::5], reach=lambda x: x - 2, stay=lambda x: 2 - x, steps=120)
    sampled(bridge, math.log(2) + log_tail(2))


def test_noise_that_does_not_act_across_the_barrier():
    sde = Linear([[0, 1], [0, 0]], [[0], [1]])
    velocities = (torch.randn(19, 200_000, generator=rng()) * 0.05**0.5).cumsum(0)
    hits = (0.05 * velocities.cumsum(0)).amax(0) > 0.8
    sampled(euler_fit(sde, [0, 0], TS, reach=lambda x: x[:, 0] - 0.8, **QUICK), hits.double().mean().log())


@pytest.mark.parametrize("row", [[1, 0], [0, 1]], ids=["smooth", "noisy"])
def test_a_flat_barrier_needs_no_python_between_the_steps(row, monkeypatch):
    calls, between = [], Route._between
    monkeypatch.setattr(Route, "_between", lambda *given: calls.append(1) or between(*given))
    sde = Linear([[0, 1], [0, 0]], [[0], [1]])
    bridge = fit(sde, [0, 0], TS, reach=lambda x: (x * x.new_tensor(row)).sum(1) - 0.8, steps=10)
    assert bridge.sample(num_samples=10, generator=rng()).reached_at.max() <= 1 and not calls


def test_a_slab_that_one_step_can_leap():
    bridge = fit(brownian(), 0.0, TS[::5], reach=lambda x: 0.01 - (x[:, 0] - 2.01).abs(), steps=120)
    sampled(bridge, math.log(2) + log_tail(2))


@pytest.mark.slow
def test_the_likelihood_of_a_barrier_has_its_gradient():
    height = torch.tensor(1.5, requires_grad=True)
    bridge = euler_fit(brownian(), 0.0, TS[::5], stay=lambda x: height**2 - x**2, steps=120)
    values = []
    for seed in range(8):
        values.append(
            torch.autograd.grad(bridge.log_likelihood(num_paths=8192, generator=rng(seed)), height)[0]
        )
    values, a = torch.stack(values), torch.tensor(1.5, requires_grad=True)
    terms = [(-1) ** j / (2 * j + 1) * (-((math.pi * (2 * j + 1) / a) ** 2) / 8).exp() for j in range(4)]
    assert abs(values.mean() - torch.autograd.grad(sum(terms).log(), a)[0]) < 5 * values.std() / 8**0.5
