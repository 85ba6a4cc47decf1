"""`Bridge.log_likelihood` and its gradient, against Kalman filters and grids."""

import math
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.distributions import Binomial, LogNormal, Normal, Poisson, Uniform

from tests import helpers
from tests.estimation.answers import differences, grid_filter, kalman, parameters, simulate
from tests.helpers import SDE, first, log_normal, rng, whole
from torchsde_degenerate._likelihood import check
from torchsde_degenerate._likelihood import value as likelihood

fit = helpers.euler_fit
TS = torch.linspace(0, 1, 11, dtype=torch.float64)
GRID = torch.linspace(-6, 6, 1200, dtype=torch.float64)  # Zero falls between two points.


@pytest.fixture
def pathwise(monkeypatch):
    """No differences may stand in, as for a network."""
    monkeypatch.setattr(likelihood, "MOST_DIFFERENCES", 0)


def assert_gradient(bridge, unknowns, expected, most_error, runs=8, **options):
    """Within 4.5 errors of the mean of the runs, which must be no noisier than `most_error` each."""
    found = torch.stack(
        [
            torch.cat([one.flatten() for one in torch.autograd.grad(value.sum(), unknowns)])
            for value in (bridge.log_likelihood(generator=rng(seed), **options) for seed in range(runs))
        ]
    )
    assert (found.std(0) <= 1.5 * most_error).all(), found.std(0)
    assert ((found.mean(0) - expected).abs() <= 4.5 * most_error / math.sqrt(runs)).all(), (
        found.mean(0),
        expected,
    )


def spring(stiffness, sigma):
    return SDE(
        lambda t, x: torch.stack([x[:, 1], -stiffness * x[:, 0] - 0.5 * x[:, 1]], 1),
        lambda t, x: (sigma * x.new_tensor([[0.0], [1.0]])).expand(len(x), 2, 1),
        "general",
    )


def spring_likelihood(y, stiffness, sigma, gain=1.0, start=0.5, noise=0.0, spread=0.0):
    A = torch.tensor([[0, 1], [0, -0.5]]) - stiffness * torch.tensor([[0.0, 0], [1, 0]]).double()
    along, across = torch.eye(2).double()
    return kalman(
        A,
        0,
        sigma * across[:, None],
        start * (along + across),
        spread**2 * torch.eye(2),
        gain * along,
        noise,
        0.1,
        4,
        y,
    )


LONG = torch.linspace(0, 4, 41, dtype=torch.float64)
AT, Y = LONG[4::4], simulate(spring(2.0, 0.7), [0.5, 0.5], LONG, 3)[4::4, :, 0].T


@pytest.mark.slow
@pytest.mark.parametrize("is_exact", [False, True])
def test_every_part_of_a_degenerate_model_has_its_gradient(is_exact, pathwise):
    theta = [1.5, 0.9, 1.2, 0.3] + [0.2] * (not is_exact)
    stiffness, sigma, gain, start, *noise = unknowns = parameters(*theta)
    x0 = Normal(start.expand(2), 0.3)
    bridge = fit(
        spring(stiffness, sigma),
        x0,
        LONG,
        lambda x: gain * x[:, 0],
        at=AT,
        y=Y[0],
        noise_std=(noise or [0])[0],
    )
    expected = differences(lambda *theta: spring_likelihood(Y[0], *theta, spread=0.3), theta, 1e-5)
    assert_gradient(bridge, unknowns, expected, 0.4, num_paths=16384)


@pytest.mark.slow
def test_it_follows_the_parameters_through_resampling_and_refresh_restores_its_precision(pathwise):
    stiffness, sigma = unknowns = parameters(2.0, 0.7)
    bridge = fit(spring(stiffness, sigma), [0.5, 0.5], LONG, first, at=AT, y=Y[0], noise_std=0.1)
    with torch.no_grad():
        stiffness += 1.5
        sigma -= 0.2
        exact = spring_likelihood(Y[0], 3.5, 0.5, noise=0.1)
        stale = torch.stack([bridge.log_likelihood(generator=rng(seed)) for seed in range(40)]) - exact
        assert stale.std() > 0.05 and abs(stale.exp().mean() - 1) < 4.5 * 0.3 / math.sqrt(40)
        assert abs(bridge.refresh().log_likelihood() - exact) < 1e-3
    expected = differences(lambda *theta: spring_likelihood(Y[0], *theta, noise=0.1), [3.5, 0.5], 1e-5)
    assert_gradient(bridge, unknowns, expected, 1.0, runs=16, num_paths=4096)


@pytest.mark.slow
def test_new_series_in_several_runs_have_their_values_and_gradients(monkeypatch, pathwise):
    unknowns = parameters(1.5, 0.9)
    bridge = fit(spring(*unknowns), [0.5, 0.5], LONG, first, at=AT, y=Y[0], noise_std=0.1)
    monkeypatch.setattr(likelihood, "MOST_PATHS", 300)

    def exact(*theta):
        return torch.stack([spring_likelihood(y, *theta, noise=0.1) for y in Y])

    assert torch.allclose(bridge.log_likelihood(Y[..., None], num_paths=700), exact(1.5, 0.9), atol=1e-3)
    assert_gradient(
        bridge, unknowns, differences(exact, [1.5, 0.9], 1e-5).sum(1), 0.4, y=Y[..., None], num_paths=700
    )


def scalar(f, g, x0=0.3, **data):
    return fit(SDE(lambda t, x: f(x), lambda t, x: g(x)), x0, TS, **{"observe": whole, "at": [1.0]} | data)


def at_end(potential):
    return [None] * 9 + [potential]


def test_a_root_clamped_at_zero_gives_a_finite_gradient(pathwise):
    def parts(rate, s):
        return lambda x: -rate * x, lambda x: torch.hypot(s * x.clamp_min(0).sqrt(), x.new_tensor(0.5))

    def exact(*theta):
        return grid_filter(
            *parts(*theta), 0.0, 0.1, at_end(Poisson(GRID.exp()).log_prob(torch.tensor(3.0)).exp()), GRID
        )

    *unknowns, start = parameters(1.0, 0.8, 0.0)
    bridge = scalar(*parts(*unknowns), start, y=[3.0], likelihood=lambda g: Poisson(g.exp()))
    assert_gradient(bridge, unknowns, differences(exact, [1.0, 0.8], 1e-4), 0.04)
    assert torch.autograd.grad(bridge.log_likelihood(), start)[0].isfinite()


@pytest.mark.parametrize(
    "law", [Poisson, lambda g: LogNormal(g.log(), 0.5), lambda g: Binomial(9, logits=g.log())]
)
def test_data_with_gaps_and_a_support_are_no_jumps_even_for_few_paths(law, pathwise):
    def exact(rate):
        steps = [None] * 4 + [law(GRID.exp()).log_prob(y[0, 0, 0]).exp()] + [None] * 4
        return grid_filter(lambda x: -rate * x, torch.ones_like, 0.3, 0.1, steps, GRID)

    (rate,), y = parameters(1.0), torch.tensor([[[3.0], [math.nan]], [[math.nan], [2.0]]]).double()
    bridge = scalar(
        lambda x: -rate * x, torch.ones_like, at=[0.5, 1.0], y=y, likelihood=lambda g: law(g.exp())
    )
    found = [
        torch.autograd.grad(bridge.log_likelihood(num_paths=100, generator=rng(seed))[0], rate)[0]
        for seed in range(8)
    ]
    assert abs(sum(found) / 8 - differences(exact, [1.0], 1e-4)) < 4.5 * 0.04 / math.sqrt(8)


def test_a_curved_landing_has_its_gradient(pathwise):
    def exact(a, s):
        def density(root):
            last = log_normal(root, GRID - 0.1 * GRID, math.sqrt(0.1) * s).exp()
            return grid_filter(lambda x: -x, lambda x: s + 0 * x, 0.3, 0.1, [None] * 8 + [last], GRID).exp()

        return ((density(1 / a) + density(-1 / a)) / (2 * a)).log()

    a, s = unknowns = parameters(1.2, 0.8)
    bridge = scalar(lambda x: -x, lambda x: s + 0 * x, observe=lambda x: (a * x) ** 2, y=[1.0])
    assert_gradient(bridge, unknowns, differences(exact, [1.2, 0.8], 1e-4), 0.15)


def force(potential, x, create_graph=True):
    with torch.enable_grad():
        x = x if x.requires_grad else x.detach().requires_grad_()
        return -torch.autograd.grad(potential(x).sum(), x, create_graph=create_graph)[0]


with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # TorchScript is deprecated, but people's models still hold it.
    SCRIPTS = torch.jit.CompilationUnit(
        "def sign(x, a):\n  return -2 * (x - a).sign()\ndef pull(x, a):\n  return 2 * (a - x)\n"
    )

BLIND_DRIFTS = {
    "sign": lambda x, a: -2 * (x - a).sign(),
    "quotient": lambda x, a: -2 * (x - a) / ((x - a).abs() + 1e-12),
    "varying quotient": lambda x, a: -(2 + 0.5 * x.tanh()) * (x - a) / (x - a).abs().clamp_min(1e-30),
    "potential": lambda x, a: force(lambda x: 2 * (x - a).abs(), x),
    "potential with no graph": lambda x, a: force(lambda x: (x - a) ** 2, x, create_graph=False),
    "scripted": lambda x, a: SCRIPTS.sign(x, torch.as_tensor(a)),
    "half detached": lambda x, a: a + a.detach() - 2 * x,
    "where": lambda x, a: torch.where(x > a, -2.0, 2.0).to(x),
    "numpy": lambda x, a: torch.from_numpy(np.tanh((a - x).detach().numpy())) * 2,
    "float": lambda x, a: 2 * (float(a.detach()) - x),
    "list": lambda x, a: 2 - 4 * x.new_tensor((x[:, 0] > a).tolist())[:, None],
    "masked": lambda x, a: (2 + 0 * x).index_put((x > a,), x.new_tensor(-2.0)),
}


@pytest.mark.parametrize("name", BLIND_DRIFTS)
def test_a_drift_that_autograd_cannot_see_has_its_gradient(name):
    def exact(a):
        seen = log_normal(GRID, 0.8, 0.3).exp()
        return grid_filter(lambda x: BLIND_DRIFTS[name](x, a), torch.ones_like, -0.5, 0.1, at_end(seen), GRID)

    (a,) = parameters(0.4)
    bridge = scalar(lambda x: BLIND_DRIFTS[name](x, a), torch.ones_like, -0.5, y=[0.8], noise_std=0.3)
    expected = differences(exact, [0.4], 0.05)
    assert expected > 1
    assert_gradient(bridge, [a], expected, 0.25, runs=4, num_paths=8192)


@pytest.mark.parametrize("kind", ["event", "support", "stay", "reach"])
def test_a_condition_with_an_edge_has_its_gradient(kind):
    def exact(a):
        below = (a > GRID).double()
        steps = {"event": at_end(1 - below), "support": at_end(((GRID - 1).abs() < a) / (2 * a))}.get(
            kind, [below] * 10
        )
        value = grid_filter(lambda x: 0 * x, torch.ones_like, 0.0, 0.1, steps, GRID)
        return (-value.expm1()).log() if kind == "reach" else value

    (a,) = parameters(0.8)
    whole_path = {"observe": None, "at": None, "steps": 20}
    data = {
        "event": {"observe": lambda x: x > a, "y": [1.0]},
        "support": {"likelihood": lambda g: Uniform(g - a, g + a), "y": [1.0]},
        "stay": {"stay": lambda x: x[:, 0] < a} | whole_path,
        "reach": {"reach": lambda x: x[:, 0] > a} | whole_path,
    }
    bridge = scalar(lambda x: 0 * x, torch.ones_like, 0.0, **data[kind])
    assert_gradient(bridge, [a], differences(exact, [0.8], 0.05), 0.12, runs=4, num_paths=16384)


def test_a_start_that_is_sampled_without_a_graph_has_its_gradient():
    (mean,) = parameters(0.5)
    bridge = scalar(
        lambda x: 0 * x,
        torch.ones_like,
        lambda num: Normal(mean, 0.5).sample((num, 1)),
        y=[2.0],
        noise_std=0.5,
    )
    assert_gradient(bridge, [mean], 1.5 / 1.5, 0.2, runs=4, num_paths=8192)


def test_a_blind_model_with_many_parameters_gives_its_value_and_refuses_a_gradient():
    network = nn.Sequential(nn.Linear(1, 32), nn.Linear(32, 1))
    value = scalar(lambda x: network(x.sign()), torch.ones_like, y=[0.8], noise_std=0.3).log_likelihood()
    assert value.isfinite()
    with pytest.raises(RuntimeError, match="would be wrong.*f or g at t = .* jumps"):
        value.backward()


def test_a_tensor_computed_before_its_parameter_moved_is_refused():
    (level,) = parameters(0.3)
    noise = level + 0.2
    bridge = scalar(lambda x: 0 * x, torch.ones_like, y=[2.3], noise_std=noise)
    assert_gradient(bridge, [level], 0.5 * (4 / 1.25**2 - 1 / 1.25), 0.1, runs=4)
    with torch.no_grad():
        level += 1
    with pytest.raises(RuntimeError, match="before that parameter changed"):
        bridge.log_likelihood().backward()


def test_a_gradient_follows_a_fit_and_a_value_in_inference_mode():
    unknowns = parameters(1.5, 0.9)
    with torch.inference_mode():
        bridge = fit(spring(*unknowns), [0.5, 0.5], LONG, first, at=AT, y=Y[0])
        assert not bridge.log_likelihood().requires_grad
    assert_gradient(
        bridge, unknowns, differences(lambda *theta: spring_likelihood(Y[0], *theta), [1.5, 0.9], 1e-5), 0.4
    )


def pulled(drift, a, **options):
    """A bridge whose drift is 2 (a − x), however written, and the gradient of its likelihood."""
    seen = at_end(log_normal(GRID, 0.8, 0.3).exp())
    expected = differences(
        lambda a: grid_filter(lambda x: 2 * (a - x), torch.ones_like, -0.5, 0.1, seen, GRID), [a], 1e-3
    )
    return scalar(drift, torch.ones_like, -0.5, y=[0.8], noise_std=0.3, **options), expected


@pytest.mark.parametrize(
    "drift",
    [
        SCRIPTS.pull,
        lambda x, a: torch.vmap(lambda x, a: 2 * (a - x), (0, None))(x, a),
        lambda x, a: force(lambda x: (x - a) ** 2, x),
        lambda x, a: -torch.func.grad(lambda x: ((x - a) ** 2).sum())(x),
        lambda x, a: torch.where(x > a, 2 * (a - x), -2 * (x - a).clamp_max(0)),
    ],
    ids=["script", "vmap", "autograd", "func", "continuous branches"],
)
def test_a_continuous_drift_keeps_autograd_however_it_is_written(drift, pathwise):
    (a,) = parameters(0.4)
    bridge, expected = pulled(lambda x: drift(x, a), 0.4)
    assert_gradient(bridge, [a], expected, 0.05, runs=2, num_paths=4096)


def test_a_parameter_that_is_also_read_through_a_stored_tensor_counts_once(pathwise):
    (a,) = parameters(0.4)
    stored = a + 0.0
    bridge, expected = pulled(lambda x: a + stored - 2 * x, 0.4)
    assert_gradient(bridge, [a], expected, 0.05, runs=2, num_paths=4096)


def test_a_tensor_that_is_read_only_briefly_has_its_gradient(pathwise):
    (push,) = parameters(1.0)

    class Pulsed(SDE):
        def __init__(self):
            torch.nn.Module.__init__(self)
            self.noise_type, self.sde_type = "diagonal", "ito"

        def f(self, t, x):
            return push + 0 * x if 1.25 < t < 1.55 else 0 * x

        def g(self, t, x):
            return torch.ones_like(x)

    bridge = fit(Pulsed(), 0.0, torch.linspace(0, 10, 101), whole, at=[10.0], y=[5.3])
    assert_gradient(bridge, [push], 0.3 * 5 / 10, 0.01, runs=2)


def network_drift(activation, dtype=torch.float32):
    layers = nn.Linear(2, 32), activation(), nn.Linear(32, 32), activation(), nn.Linear(32, 2)
    return nn.Sequential(*layers).to(dtype)


def neural(drift, x0=(0.0, 0.0), **data):
    sde = SDE(lambda t, x: drift(x), lambda t, x: 0.5 + 0 * x)
    data = {"at": [0.3, 0.6, 1.0], "y": [0.2, -0.1, 0.3], "noise_std": 0.1} | data
    return fit(sde, torch.as_tensor(x0), TS, first, **data)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", ["relu", "zeros", "exact", "far from zero", "saturated", "weak", "root"])
def test_a_network_is_not_refused(kind, seed):
    torch.manual_seed(seed)
    network = network_drift(nn.Tanh if kind == "saturated" else nn.ReLU)
    with torch.no_grad():
        for layer in network[::2] if kind == "zeros" else ():
            layer.bias.zero_()  # So the start lies exactly on every kink.
        network[-1].weight.mul_({"zeros": seed, "weak": 1e-6}.get(kind, 1))
    drift = {
        "far from zero": lambda x: network(x - 300),
        "saturated": lambda x: network(300 * x),
        "weak": lambda x: network(x) + 1 - x,
        "root": lambda x: (network(x) ** 2 * x.clamp_min(0)).sqrt(),
    }.get(kind, network)
    data = {"exact": {"noise_std": 0.0}, "far from zero": {"x0": [300.0, 300], "y": [300.2, 299.9, 300.3]}}
    neural(drift, **data.get(kind, {})).log_likelihood(num_paths=16).backward()
    assert all(one.grad.isfinite().all() for one in network.parameters()) and network[-1].weight.grad.any()


@pytest.mark.parametrize(
    "flaw",
    [
        lambda x, network: network(x) - 0.05 * x.sign(),
        lambda x, network: network(x) + (x[:, 1:] > 0.9),  # One path in twenty-five gets there.
        lambda x, network: network(x.detach()),
        lambda x, network: network(x) + 0.2 * network(x).detach(),
    ],
    ids=["small jump", "rare jump", "state detached", "part detached"],
)
def test_a_network_with_a_flaw_is_refused(flaw):
    network = network_drift(nn.ReLU)
    value = neural(lambda x: flaw(x, network)).log_likelihood(num_paths=8)
    before = [one.detach().clone() for one in network.parameters()]
    with pytest.raises(RuntimeError, match="would be wrong.*f or g"):
        value.backward()
    assert all(map(torch.equal, before, network.parameters()))


def test_a_jump_that_no_parameter_moves_is_harmless():
    network = nn.Sequential(nn.Linear(1, 16), nn.Tanh(), nn.Linear(16, 1))
    bridge = scalar(lambda x: -x.sign(), torch.ones_like, observe=network, y=[0.1], noise_std=0.3)
    bridge.log_likelihood().backward()
    assert network[0].weight.grad.any()


def test_a_training_loop_is_checked_rarely_and_a_change_by_hand_at_once(monkeypatch):
    checked, faults = [], check._faults
    monkeypatch.setattr(check, "_faults", lambda *args: checked.append(args[-1]) or faults(*args))
    (rate,) = parameters(1.0)
    bridge = scalar(lambda x: -rate * x, torch.ones_like, y=[0.8], noise_std=0.3)
    for call in range(1, 21):
        bridge = bridge.refresh()
        bridge.log_likelihood(num_paths=8).backward()
        rate.data += 1 if call == 9 else 0.01
    assert checked == [1, 4, 10, 16]


@pytest.mark.slow
def test_a_value_far_from_the_control_is_refused_or_comes_with_a_warning():
    sde = SDE(lambda t, x: 3 * x * (1 - x**2), lambda t, x: 0.4 + 0 * x)
    bridge = fit(sde, 1.0, helpers.TS, whole, noise_std=0.05, steps=100)
    with pytest.raises(RuntimeError, match=r"likelihood for y = \[-1.0\] cannot be trusted"):
        bridge.log_likelihood(-1.0)
    for seed, num_paths in enumerate([64] * 12 + [1024]):
        with pytest.warns(UserWarning, match="cannot be trusted"):
            bridge.log_likelihood(-1.0, num_paths=num_paths, generator=rng(seed))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        usual = bridge.log_likelihood(1.0, num_paths=1024)
    exact = helpers.on_grid(
        sde, 1.0, helpers.TS, 1, likelihood=lambda x: log_normal(x, 1.0, 0.05).exp(), euler=True
    )[2]
    assert abs(usual - exact) < 0.1


@pytest.mark.slow
def test_a_stale_guide_gets_more_paths_for_the_rows_that_need_them(pathwise):
    stiffness, sigma = unknowns = parameters(2.0, 0.7)
    bridge = fit(spring(*unknowns), [0.5, 0.5], LONG, first, at=AT, y=Y[..., None], noise_std=0.1)
    stiffness.data += 3

    def exact(*theta):
        return torch.stack([spring_likelihood(y, *theta, noise=0.1) for y in Y])

    errors = torch.stack([bridge.log_likelihood(generator=rng(seed)) - exact(5.0, 0.7) for seed in range(6)])
    assert errors.square().mean().sqrt() < 1.5 / math.sqrt(200)
    assert_gradient(bridge, unknowns, differences(exact, [5.0, 0.7], 1e-5).sum(1), 1.5, runs=4)


def test_too_many_paths_are_refused_at_once():
    with pytest.raises(ValueError, match="GiB.*num_paths"):
        scalar(torch.neg, torch.ones_like, y=[0.8]).log_likelihood(num_paths=10**11)


@pytest.mark.slow
def test_other_data_have_the_sdes_own_likelihood():
    """The log of this process is Brownian motion."""
    sde, at = SDE(lambda t, x: 0.5 * x, lambda t, x: x), [1.0, 2.0]
    bridge = helpers.fit(sde, 1.0, [0, 2], whole, at=at, y=[1.0, math.nan], method=None)
    y = torch.tensor([20.0, 1.5])
    exact = log_normal(torch.cat([y[:1], y[1:] / y[:1]]).log(), 0, 1.0).sum() - y.log().sum()
    assert abs(bridge.log_likelihood(y, generator=rng()) - exact) < 0.05 + 3 / math.sqrt(200)
