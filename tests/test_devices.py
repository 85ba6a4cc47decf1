"""The public calls for series, studies and exit times on `--device`, for Brownian motion with a drift."""

import pytest
import torch
import torchsde
from torch.distributions import Normal

import torchsde_degenerate as td
from tests.helpers import TS, estimate, fit, log_normal, rng, whole

AT, Y = [1.0, 2, 3, 4], torch.tensor([0.9, 0.7, 2.1, 2.4])
MOVES = Y.diff(prepend=torch.zeros(1))


def log_p(drift):
    return float(log_normal(MOVES, drift, 1.0).sum())


class Drifting(td.DegenerateSDEMixin, torchsde.SDEIto):
    def __init__(self):
        super().__init__("diagonal")
        self.drift = torch.nn.Parameter(torch.tensor(1.0))

    def f(self, t, x):
        return self.drift.expand_as(x)

    def g(self, t, x):
        return torch.ones_like(x)


@pytest.fixture
def model(device):
    return Drifting().to(device), torch.zeros(1, device=device), [0, 4]


@pytest.fixture
def bridge(model):
    return fit(*model, whole, at=AT, y=Y)


def test_the_likelihood_and_its_gradient(model, bridge, device):
    (value := bridge.log_likelihood(generator=rng())).backward()
    assert value.device == device and value.item() == pytest.approx(log_p(1), abs=0.02)
    assert model[0].drift.grad.item() == pytest.approx(2.4 - 4, abs=0.05)


def test_filtering_and_simulating(bridge, device):
    filtered, data = bridge.filter(generator=rng()), bridge.simulate(4000, generator=rng())
    assert filtered.mean.device == data.device == device
    assert filtered.to_frame()["residual"].tolist() == pytest.approx((MOVES - 1).tolist(), abs=0.1)
    assert data.mean(0).flatten().tolist() == pytest.approx(AT, abs=0.15)


def test_a_refreshed_bridge_that_was_saved(model, bridge, device, tmp_path):
    model[0].drift.data.fill_(0.5)
    bridge.refresh().save(tmp_path)
    samples = td.Bridge.load(tmp_path, sde=model[0], observe=whole).to(device).sample(None, 500)
    assert samples.xs.device == device
    assert float(samples.log_likelihood) == pytest.approx(log_p(0.5), abs=0.02)


def test_the_control_of_a_brownian_bridge(model, device):
    bridge = fit(*model[:2], TS, whole, y=3.0)
    u = bridge.control(0.5, torch.ones(2, 1, device=device))
    assert u.device == device and u.flatten().tolist() == pytest.approx([3, 3], abs=0.05)


def test_the_plots_draw_the_data(bridge):
    axes = td.plot_paths(bridge.sample(None, 200, generator=rng()))
    assert any(list(line.get_ydata()) == pytest.approx(Y.tolist()) for line in axes.figure.axes[0].lines)
    assert td.plot_residuals(bridge.filter(generator=rng())) is not None
    assert td.plot_predictive(bridge) is not None


def test_the_maximum_and_its_profile(model, device):
    found = estimate(*model, whole, at=AT, y=Y)
    assert (found.values["drift"], found.std_errors["drift"]) == pytest.approx((0.6, 0.5), abs=0.02)
    assert found.conf_int(profile=True)["drift"] == pytest.approx((0.6 - 0.98, 0.6 + 0.98), abs=0.03)
    assert found.bridge.device == device


def test_the_posterior_and_its_paths(model, device):
    found = estimate(*model, whole, at=AT, y=Y, priors={"drift": Normal(0.0, 1.0)})
    assert (found.values["drift"], found.std_errors["drift"]) == pytest.approx((2.4 / 5, 5**-0.5), abs=0.06)
    assert found.sample(100).xs.device == device


def test_subjects_with_a_random_drift(model):
    ends = 4 + 5 * torch.randn(30, generator=rng())
    found = estimate(*model, whole, at=[4], y=ends[:, None, None], noise_std=0.5, random_effects=["drift"])
    expected = float(ends.mean()) / 4, float(ends.var(correction=0) - 4.25) ** 0.5 / 4
    assert [*found.values.values()] == pytest.approx(expected, abs=0.02)
    assert len(found.effects_frame()) == len(ends)


def test_exit_times(model, device):
    """They are inverse Gaussian, so the estimate is the barrier over their mean."""
    at, where = [0.4, 0.9, 1.1, 2.4], {"up": lambda x: x[:, 0] - 1}
    found = estimate(*model, exits=td.Exits(where, at))
    assert found.values["drift"] == pytest.approx(4 / sum(at), abs=0.02)
    assert found.bridge.sample(num_samples=10).xs.device == device


def test_recorded_paths_for_ones_own_loop(model, device):
    sde, x0, _ = model
    bm = td.RecordingBrownian(torchsde.BrownianInterval(0, 1, (8, 1), device=device))
    xs = torchsde.sdeint(sde, x0.expand(8, 1), TS.float().to(device), bm, "euler", 0.05)
    paths = sde.record(x0.expand(8, 1), TS)
    network = td.ControlNetwork.from_paths(paths, paths.xs[-1])
    loss = td.DegenerateBridgeLoss()(network, paths, paths.xs[-1])
    torch.testing.assert_close(paths.xs[-1], 1 + paths.dB.sum(0))
    assert xs.device == loss.device == device and loss > 0
