"""Training does what the problem needs, and says truly how far it has come."""

import re

import pytest
import torch

from tests.helpers import TS, assert_law, bistable, fit, log_normal, on_grid, rng, whole
from torchsde_degenerate._proposals.defensive import Shares
from torchsde_degenerate._training.optimizer import Optimizer
from torchsde_degenerate._training.tuning import efficiency, sampling_efficiency


def test_a_common_y_that_the_guide_serves_needs_no_training():
    sde = bistable(lambda x: -x - 0.3 * x**3)
    bridge = fit(sde, 0.5, TS, whole, noise_std=0.2, y=0.3)
    assert not bridge.losses
    answer = on_grid(sde, 0.5, TS, 10, likelihood=lambda x: log_normal(x, 0.3, 0.2).exp())
    assert_law(bridge.sample(None, 4000), 10, *answer, least_ess=0.5)


def test_the_bar_shows_the_ess_that_sampling_then_has(capsys):
    bridge = fit(bistable(), 1.0, TS, whole, y=-1.0, progress=True)
    shown = float(re.findall(r"ess=([\d.]+)", capsys.readouterr().err)[-1])
    assert shown == pytest.approx(float(bridge.sample(None, 8000).ess), abs=0.15)


@torch.no_grad()
def test_bolder_paths_tell_the_ess_of_the_usual_ones():
    model, count = fit(bistable(), 1.0, TS, whole, y=-1.0)._model, 40_000
    given, proposal = model.prepared(model.data, Shares(0.3, 0.1, 0.05))
    told = sampling_efficiency(model, proposal, model.draw(given, proposal, count, rng()))
    assert told == pytest.approx(float(efficiency(model, model.data, count, rng(1))), rel=0.1)


def test_the_optimizer_is_not_slowed_by_correlated_inputs():
    def draw(*shape):
        return torch.randn(shape, generator=generator)

    def error(rotates):
        weight = torch.zeros(8, 3, requires_grad=True)
        optimizer = Optimizer([weight], rotates)
        for step in range(300):
            optimizer.descend((x @ (weight - truth)).square().mean(), 0.1 * (1 - step / 300))
        return (weight.detach() - truth).norm() / truth.norm()

    generator = rng()
    x, truth = draw(200, 8) * torch.logspace(0, -2.5, 8) @ torch.linalg.qr(draw(8, 8)).Q, draw(8, 3)
    assert error(True) < 0.02 < 0.1 < error(False)
