"""Many values at the end, where σ is dense and depends on the state."""

import pytest
import torch
from torch.testing import assert_close

import torchsde_degenerate as td
from tests.helpers import SDE, TS, assert_law, fit, log_normal, on_grid, rng

CELLS, GRID = 6, TS[::2]
Y = torch.tensor([2.0, -1.5, 1.8, 2.2, -1.2, 2])
TURN = torch.linalg.qr(torch.randn(CELLS, CELLS, generator=rng())).Q
X0 = TURN @ torch.full((CELLS,), 0.5)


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

    means, sds, log_ps = zip(*(on_grid(one, 0.5, GRID, 5, **given(y)) for y in Y.tolist()))
    return (
        TURN.double() @ torch.stack(means),
        (TURN.double() ** 2 @ torch.stack(sds) ** 2).sqrt(),
        sum(log_ps),
    )


@pytest.mark.parametrize("noise", [0.0, 0.1])
def test_a_refined_guide_gives_the_law_and_survives_saving(noise, tmp_path):
    sde = turned(cell())
    bridge = fit(sde, X0, GRID, unturned, noise_std=noise, y=Y, ess=0.9)
    assert bridge._model.refiner is not None
    assert_law(bridge.sample(None, 4000), 5, *answer(cell(), noise), least_ess=0.5)

    bridge.save(tmp_path)
    state = torch.get_rng_state()
    loaded = td.Bridge.load(tmp_path, sde=sde, observe=unturned)
    assert torch.equal(state, torch.get_rng_state())
    assert_close(*(one.sample(None, 3, generator=rng()).xs for one in (bridge, loaded)), atol=0, rtol=0)
    assert_law(
        loaded.to(torch.float64).refresh().sample(None, 4000), 5, *answer(cell(), noise), least_ess=0.5
    )


def test_the_likelihood_has_its_gradient_under_a_refined_guide():
    rate = torch.tensor(1.0, requires_grad=True)
    bridge = fit(turned(cell(rate)), X0, GRID, unturned, noise_std=0.1, y=Y)
    bridge.log_likelihood(num_paths=8192, generator=rng()).backward()
    slope = (answer(cell(1.01), 0.1)[2] - answer(cell(0.99), 0.1)[2]) / 0.02
    assert rate.grad == pytest.approx(slope, rel=0.02)


def test_a_noise_that_autograd_cannot_follow_keeps_the_plain_guide():
    one = cell(tanh=lambda x: torch.from_numpy(x.numpy().clip(-1, 1)))
    bridge = fit(turned(one), X0, GRID, unturned, noise_std=0.1, y=Y)
    assert_law(bridge.sample(None, 4000), 5, *answer(one, 0.1), least_ess=0.05)
