import copy
import math

import numpy as np
import pytest
import torch
import torchsde
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import torchsde_degenerate as td
from examples import well
from problems.endpoints import EARLY_REST, PROBLEMS
from tests.helpers import (
    SDE,
    TS,
    assert_law,
    bistable,
    brownian,
    euler_fit,
    first,
    fit,
    on_grid,
    oscillator,
    python,
    rng,
    whole,
)


@pytest.mark.slow
def test_default_fit_on_the_double_well(device):
    bridge = fit(well.Well().to(device), well.X0.to(device), well.TS, well.first)
    assert bridge.target == "transported"
    for y, most in [(-1, 0.009), (0, 0.03), (0.5, 0.01)]:
        assert well.Truth(y).judge(bridge.control, 2000, device)[1]["Excess KL"] <= most


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rare-well", "friction", "switch", "integrated", "fhn-rare", "nclar-hard"])
def test_reference_problems(name, device):
    p = PROBLEMS[name]
    bridge = euler_fit(
        copy.deepcopy(p.sde).to(device), p.x0, p.ts, p.observe, noise_std=p.noise_std, y=p.y, ess=p.ess + 0.08
    )
    samples = bridge.sample(p.y, 20_000, times=p.times, generator=rng())
    assert max(p.errors(samples.xs)) < 0.05 and samples.ess >= p.ess
    assert abs(samples.log_likelihood - p.log_p) < 0.05
    if name == "fhn-rare":
        assert abs((samples.xs[0, :, 0] < 0).float().mean() - EARLY_REST) < 0.03


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_a_variance_that_a_rare_route_dominates(seed):
    """A late spike, of conditioned probability about 0.001, makes a fifth of one variance."""
    p = PROBLEMS["fhn"]
    bridge = euler_fit(p.sde, p.x0, p.ts, p.observe, noise_std=p.noise_std, y=p.y, seed=seed)
    samples = bridge.sample(p.y, 20_000, times=p.times, generator=rng(seed))
    assert max(p.errors(samples.xs)) < 0.04 and abs(samples.log_likelihood - p.log_p) < 0.01


@pytest.mark.slow
@pytest.mark.parametrize(
    "drift",
    [
        lambda x: -2 * x.sign(),
        lambda x: -2 * (x + 0.005).round(),
        lambda x: -2 * x.detach() ** 3,
        lambda x: torch.from_numpy(-2 * np.tanh(x.numpy())),
    ],
    ids=["sign", "round", "detach", "numpy"],
)
@pytest.mark.parametrize("where", ["drift", "sigma"])
def test_hidden_derivatives_fall_back_and_stay_right(drift, where):
    sde = (
        bistable(drift) if where == "drift" else SDE(lambda t, x: -x, lambda t, x: 1 + 0.3 * drift(x).tanh())
    )
    bridge = fit(sde, 0.5, TS, whole, steps=300)
    assert bridge.target == "projected"
    assert_law(
        bridge.sample(-0.8, 4000), 10, *on_grid(sde, 0.5, TS, 10, y=-0.8, grid=torch.linspace(-5, 5, 1000))
    )


def test_sde_is_left_untouched():
    sde = SDE(None, lambda t, x: torch.ones_like(x))
    sde.net = nn.Sequential(nn.Linear(1, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Tanh(), nn.Linear(8, 1))
    sde.f = lambda t, x: sde.net(x)
    before, state = copy.deepcopy(sde.state_dict()), torch.get_rng_state()
    fit(sde, 0.0, TS, whole, steps=20).sample(0.1, generator=rng())
    assert_close(sde.state_dict(), before, atol=0, rtol=0)
    assert all(module.training for module in sde.modules())
    assert all(p.grad is None and p.requires_grad for p in sde.parameters())
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("y", [None, [-1.0]])
def test_plain_inputs_and_modes_give_the_same_result(y):
    def run(x0, ts, observe, condition):
        return fit(bistable(), x0, ts, observe, y=y, steps=20).sample(condition, 5, generator=rng()).xs

    expected = run(torch.tensor([0.5]), TS, whole, torch.tensor([-1.0]))
    with torch.no_grad():
        assert torch.equal(run(0.5, TS.tolist(), lambda x: x[:, 0], -1), expected)
    with torch.inference_mode():
        assert torch.equal(run(np.array([[0.5]]), TS.numpy(), whole, np.array([-1.0])), expected)


@pytest.mark.slow
@settings(max_examples=4)
@given(st.sampled_from([1e-6, 1e6]), st.sampled_from([1e-3, 1e3]), st.sampled_from([None, -1.0]))
def test_units_do_not_matter(unit, second, y):
    sde = SDE(lambda t, x: 3 * x * (1 - (x / unit) ** 2) / second, lambda t, x: 0 * x + unit / second**0.5)
    bridge = fit(sde, 0.5 * unit, TS * second, whole, y=y and y * unit, steps=300)
    samples = bridge.sample(-unit, 4000, generator=rng())
    mean, sd, log_p = on_grid(bistable(), 0.5, TS, 10, y=-1.0)
    assert_law(samples, 10, mean * unit, sd * unit, log_p - math.log(unit))
    assert samples.ess > 0.65


def test_float64_and_a_late_start():
    ts = 1e5 + TS**2
    samples = fit(bistable(), torch.tensor([0.5]).double(), ts, whole, steps=200).sample(-1.0, 4000)
    assert samples.xs.dtype == torch.float64 and (samples.xs[-1] + 1).abs().max() < 1e-14
    assert_law(samples, 10, *on_grid(bistable(), 0.5, ts, 10, y=-1.0))


class Own(nn.Module):
    def __init__(self, interrupt_at=None):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 32), nn.SiLU(), nn.Linear(32, 1))
        self.updates, self.interrupt_at = 0, interrupt_at

    def forward(self, t, x, y):
        self.updates += self.training
        if self.training and self.updates == self.interrupt_at:
            raise KeyboardInterrupt
        return self.layers(torch.cat([t[:, None], x, y], 1))


@pytest.mark.parametrize("y", [None, -1.0])
def test_ctrl_c_keeps_what_ones_own_network_learned(y):
    bridge = euler_fit(bistable(), 0.5, TS, whole, y=y, network=Own(interrupt_at=201))
    assert len(bridge.losses) == 200
    assert_law(bridge.sample(-1.0, 4000), 10, *on_grid(bistable(), 0.5, TS, 10, y=-1.0, euler=True))


@pytest.mark.parametrize("options", [{"target": "raw"}, {"target": "state"}, {"window": 0.1}])
def test_the_papers_targets_can_be_chosen(options):
    bridge = fit(bistable(), 0.5, TS, whole, steps=300, **options)
    assert bridge.target == options.get("target", "projected") and bridge.sample(-1.0, 500).ess > 0.55


def test_control_is_the_closed_form_at_any_time():
    bridge, x, y = fit(brownian(2.0), 0.0, TS, whole), torch.randn(4, 1), torch.randn(4, 1)
    for t in (0.3, torch.tensor(0.33), torch.tensor([0.0, 0.5, 0.512, 0.95])):
        expected = (y - x) / (2 * (1 - torch.as_tensor(t).reshape(-1, 1)))
        assert_close(bridge.control(t, x, y), expected, atol=1e-3, rtol=1e-3)


def test_control_is_projected():
    sde = oscillator()
    u = fit(sde, [0, 0], TS, first, steps=20).control(0.5, torch.randn(5, 2), [1.0])
    assert_close(td.project(sde.S, u), u)


@pytest.mark.parametrize("method", [None, "euler"])
def test_bridge_sde_runs_under_plain_sdeint(method):
    sde = oscillator()
    sde.f_and_g = lambda t, x: (sde.f(t, x), sde.g(t, x))
    controlled = fit(sde, [0, 0], TS, first).sde([2.0])
    xs = torchsde.sdeint(controlled, torch.zeros(1000, 2), TS.float(), method=method, dt=0.01)
    mean, sd, _ = sde.conditioned([0, 0], TS, 10, [[1, 0]], [2.0])
    assert ((xs[10].mean(0) - mean).abs() < 0.15 * sd).all()
    assert (xs[-1, :, 0] - 2).abs().mean() < 0.3


def test_regrid_samples_the_finer_chain(device):
    fine = torch.linspace(0, 1, 61).double()
    bridge = fit(bistable(), torch.tensor([0.5], device=device), TS, whole, steps=300).regrid(fine)
    assert_law(bridge.sample(-1.0, 4000), 30, *on_grid(bistable(), 0.5, fine, 30, y=-1.0))


def test_plot():
    samples = fit(brownian(), 0.0, TS, whole).sample(1.5, 100)
    lines = {line.get_label(): line.get_ydata() for line in td.plot_paths(samples).lines}
    assert np.allclose(lines["mean"], samples.xs.mean(1)[:, 0], atol=1e-5) and lines["target"][0] == 1.5


@pytest.mark.slow
def test_import_is_light():
    code = "import sys, torchsde_degenerate; print({'diffusers', 'matplotlib'} & set(sys.modules))"
    assert python("-c", code).strip() == "set()"


@pytest.mark.parametrize(
    "change, message",
    [
        ({"x0": [0.0, 0, 0]}, r"states of shape \(3,\)"),
        ({"x0": torch.zeros(5, 2)}, "one state"),
        ({"x0": [0, math.nan]}, "x0 contains NaN"),
        ({"x0": torch.zeros(2, device="meta")}, "one device"),
        ({"x0": lambda num: torch.zeros(2)}, r"x0\(3\)"),
        ({"y": [1.0, 2.0]}, r"y must have shape \(1,\)"),
        ({"y": [math.nan]}, "y contains NaN"),
        ({"noise_std": -1}, "negative"),
        ({"noise_std": [1, 1]}, "noise_std"),
        ({"target": "best"}, "one of"),
        ({"target": "terminal"}, "Theorem 11"),
        ({"steps": 0}, "positive integer"),
        ({"stepz": 1}, "stepz"),
        ({"observe": lambda x: x[0]}, "batch axis"),
        ({"observe": lambda x: 0 * x}, "constant"),
        ({"observe": lambda x: x.log()}, "NaN"),
        ({"observe": 0}, "function"),
        ({"sde": brownian(0.0)}, "σ is zero"),
        ({"sde": SDE(lambda t, x: x, lambda t, x: x[:, :1])}, "diffusion g"),
        ({"sde": SDE(lambda t, x: x, lambda t, x: torch.ones(2, 2), "additive")}, "diffusion g"),
        ({"sde": bistable(lambda x: 99 * x**3)}, "blew up"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit(**{"sde": oscillator(), "x0": [0, 0], "ts": TS, "observe": first} | change)
