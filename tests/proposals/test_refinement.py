"""Many values at the end, where σ is dense and depends on the state."""

import math

import pytest
import torch
from torch.testing import assert_close

import torchsde_degenerate as td
from tests.cases.checks import or_refused
from tests.helpers import SDE, TS, assert_law, assert_log_p, euler_fit, log_normal, on_grid, rng

CELLS, GRID = 6, TS[::2]
Y = torch.tensor([2.0, -1.5, 1.8, 2.2, -1.2, 2])
TURN = torch.linalg.qr(torch.randn(CELLS, CELLS, generator=rng())).Q
X0 = TURN @ torch.full((CELLS,), 0.5)


@pytest.fixture(autouse=True)
def as_if_large(monkeypatch):
    """A σ as small as these is refined only if its plain guide falls short."""
    monkeypatch.setattr("torchsde_degenerate._training.refining._SMALL_SIGMA", 0)


def cell(rate=1.0, tanh=torch.tanh):
    return SDE(lambda t, x: -rate * x, lambda t, x: 0.7 + 0.3 * tanh(x))


def turned(one):
    """Independent cells, in axes that mix them all."""
    return SDE(one.f, lambda t, x: TURN.to(x) * one.g(t, unturned(x))[:, None], "general")


def unturned(x):
    return x @ TURN.to(x)


def answer(one, noise):
    def given(y):
        return {"likelihood": lambda x: log_normal(x, y, noise).exp()} if noise else {"y": y}

    means, sds, log_ps = zip(*(on_grid(one, 0.5, GRID, 5, **given(y), euler=True) for y in Y.tolist()))
    return (
        TURN.double() @ torch.stack(means),
        (TURN.double() ** 2 @ torch.stack(sds) ** 2).sqrt(),
        sum(log_ps),
    )


@pytest.mark.slow
@pytest.mark.parametrize("noise", [0.0, 0.1])
def test_a_refined_guide_gives_the_law_and_survives_saving(noise, tmp_path):
    sde = turned(cell())
    bridge = euler_fit(sde, X0, GRID, unturned, noise_std=noise, y=Y, ess=0.8)
    assert bridge._model.refiner is not None and bridge.losses
    assert_law(bridge.sample(None, 4000), 5, *answer(cell(), noise), least_ess=0.5)

    bridge.save(tmp_path)
    state = torch.get_rng_state()
    loaded = td.Bridge.load(tmp_path, sde=sde, observe=unturned)
    assert torch.equal(state, torch.get_rng_state())
    assert_close(*(one.sample(None, 3, generator=rng()).xs for one in (bridge, loaded)), atol=0, rtol=0)
    assert_law(
        loaded.to(torch.float64).refresh().sample(None, 4000), 5, *answer(cell(), noise), least_ess=0.5
    )


@pytest.mark.slow
def test_the_likelihood_has_its_gradient_under_a_refined_guide():
    rate = torch.tensor(1.0, requires_grad=True)
    bridge = euler_fit(turned(cell(rate)), X0, GRID, unturned, noise_std=0.1, y=Y, ess=0.8)
    assert bridge._model.refiner is not None
    bridge.log_likelihood(num_paths=8192, generator=rng()).backward()
    slope = (answer(cell(1.01), 0.1)[2] - answer(cell(0.99), 0.1)[2]) / 0.02
    assert rate.grad == pytest.approx(slope, rel=0.02)


@pytest.mark.parametrize(
    "tanh",
    [lambda x: torch.from_numpy(x.numpy().clip(-1, 1)), lambda x: x.tanh().neg_()],
    ids=["numpy", "in place"],
)
def test_a_noise_that_autograd_cannot_follow(tanh):
    bridge = euler_fit(turned(cell(tanh=tanh)), X0, GRID, unturned, noise_std=0.1, y=Y)
    assert_law(bridge.sample(None, 4000), 5, *answer(cell(tanh=tanh), 0.1), least_ess=0.05)


@pytest.mark.slow
def test_refresh_drops_a_stale_refiner(monkeypatch):
    sign = torch.tensor(1.0)
    one = cell(tanh=lambda x: sign * x.tanh())
    bridge = euler_fit(turned(one), X0, GRID, unturned, noise_std=0.1, y=Y, ess=0.8)
    assert bridge._model.refiner is not None
    monkeypatch.undo()
    sign.neg_()
    assert_law(bridge.refresh().sample(None, 4000), 5, *answer(one, 0.1), least_ess=0.15)


@pytest.mark.slow
def test_noise_that_is_off_in_the_last_step():
    one = cell()
    stopping = SDE(one.f, lambda t, x: one.g(t, x) * (t < 0.85))
    samples = euler_fit(turned(stopping), X0, GRID, unturned, y=0.9 * Y).sample(None, 4000)
    log_p = sum(on_grid(one, 0.5, GRID[:-1], 5, y=y, euler=True)[2] - math.log(0.9) for y in Y.tolist())
    assert_log_p(samples, log_p, least_ess=0.1)


@pytest.mark.slow
def test_mixed_double_wells_are_right_or_refused(monkeypatch):
    monkeypatch.undo()
    one, ts = SDE(lambda t, x: 3 * x * (1 - x**2).clamp_min(-3), cell().g), 2 * TS
    sde = SDE(lambda t, x: one.f(t, unturned(x)) @ TURN.to(x).T, turned(one).g, "general")
    bridge = euler_fit(sde, X0, ts, unturned, y=0 * Y)
    with or_refused("cannot be trusted"):
        samples = bridge.sample(None, 2000, generator=rng())
        assert abs(samples.log_likelihood - CELLS * on_grid(one, 0.5, ts, 10, y=0.0, euler=True)[2]) < 0.1


def test_a_drift_with_several_wells_gets_no_refiner():
    wells = SDE(lambda t, x: 3 * unturned(x).sin() @ TURN.to(x).T, turned(cell()).g, "general")
    bent, straight = (euler_fit(sde, X0, GRID, unturned, y=Y) for sde in (wells, turned(cell())))
    assert bent._model.refiner is None and straight._model.refiner is not None
