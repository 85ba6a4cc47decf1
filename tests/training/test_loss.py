import math

import pytest
import torch
from torch.testing import assert_close

import torchsde_degenerate as td
from tests.helpers import SDE, TS, Linear, bistable, first, oscillator, rng


def flat():
    return Linear([[0.0, 0], [0, 0]], [[1.0, 1, 0], [0.5, 0.5, 0]])


def exact_slopes(sde, ts, k):
    """The Euler chain's control for Y = X₁(T) is (x, y) times this matrix."""
    (M, C), carry = sde.transition(ts[k:], euler=True), sde.transition(ts[k + 1 :], euler=True)[0]
    return torch.outer(torch.cat([-M[0], torch.ones(1)]), carry[0] @ sde.S.double() / C[0, 0])


def regress(paths, targets, k):
    inputs = torch.cat([paths.xs[k], first(paths.xs[-1])], 1).double()
    slopes = torch.linalg.lstsq(inputs, targets[k].double()).solution
    variances = (inputs.T @ inputs).inverse().diag()[:, None] * (targets[k] - inputs @ slopes).var(0)
    return slopes, variances.sqrt()


@pytest.mark.parametrize(
    "make, target",
    [
        (flat, "terminal"),
        *(
            (make, target)
            for make in (flat, oscillator)
            for target in ("projected", "raw", "state", "transported")
        ),
    ],
)
def test_targets_recover_the_closed_form_control(make, target):
    sde = make()
    paths = sde.record(torch.randn(40_000, 2), TS)
    targets = td.DegenerateBridgeLoss(target).targets(paths, first(paths.xs[-1]))
    for k in (0, 10, 18, 19):
        slopes, error = regress(paths, targets, k)
        assert ((slopes - exact_slopes(sde, TS, k)).abs() <= 4.5 * error + 1e-3).all()


def test_window_bias_is_first_order():
    sde, ts = Linear([[-2.0]], [[1.0]]), torch.linspace(0, 1, 65).double()
    paths = sde.record(torch.randn(100_000, 1), ts)
    # Regressing on the whole noise that reaches Y, and pooling early steps, leaves little Monte Carlo error.
    steps, biases = torch.tensor([4.0, 8, 16]), []
    for size in steps:
        targets = td.DegenerateBridgeLoss(window=float(size + 1) / 64).targets(paths)
        ratios = [regress(paths, targets, k)[0][1] / exact_slopes(sde, ts, k)[1] for k in range(10, 45)]
        biases.append(torch.stack(ratios).mean() - 1)
    order = (torch.stack(biases).log().diff() / math.log(2)).mean()
    assert 0.8 < order < 1.4


def test_a_kernel_component_changes_the_energy_but_not_the_law():
    sde, kernel = flat(), torch.tensor([1.0, -1, 2])
    paths = sde.record(torch.zeros(4000, 2), TS)
    y = first(paths.xs[-1])

    def control(t, x, y):
        return (y - x[:, :1]) / (1 - t[:, None]) * torch.tensor([0.5, 0.5, 0])

    def wasteful(t, x, y):
        return control(t, x, y) + kernel

    loss = td.DegenerateBridgeLoss()
    assert_close(loss(wasteful, paths, y) - loss(control, paths, y), kernel @ kernel, atol=1e-3, rtol=0)
    a, b = (
        td.Bridge.from_control(u, sde, [0, 0], TS, first).sample(1.0, 50, generator=rng())
        for u in (control, wasteful)
    )
    assert_close(a.xs, b.xs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("window, horizon", [(None, None), (0.21, None), (0.1, 0.5), (5.0, None)])
def test_loss_equals_a_direct_sum(window, horizon, device):
    ts, sde = TS**1.5, oscillator().to(device)
    paths = sde.record(torch.randn(6, 2, device=device), ts)
    y, P, weights = first(paths.xs[-1]), sde.S.pinverse(1e-5) @ sde.S, torch.rand(6, device=device)

    def control(t, x, y):
        return torch.cat([x * t[:, None], y], 1)

    expected = 0
    for k in range(20):
        end = max(k + 1, int((ts - ts[k] - (window or 0)).abs().argmin()))
        target = paths.dB[k:end].sum(0) @ P / float(ts[end] - ts[k])
        if horizon is None or ts[k] <= horizon:
            u = control(ts[k].to(y).expand(6), paths.xs[k], y)
            expected += float(ts[k + 1] - ts[k]) * (u - target).square().sum(1)
    assert_close(
        td.DegenerateBridgeLoss("projected", window, horizon=horizon, reduction="none")(control, paths, y),
        expected,
    )
    loss = td.DegenerateBridgeLoss("projected", window, horizon=horizon)
    assert_close(loss(control, paths, y, weights), (expected * weights).mean())


def test_a_subset_of_times_is_unbiased():
    paths = oscillator().record(torch.zeros(20_000, 2), TS**2)
    arguments = lambda t, x, y: 9 * t[:, None].expand(-1, 3), paths, first(paths.xs[-1])
    assert_close(
        td.DegenerateBridgeLoss(num_times=3)(*arguments),
        td.DegenerateBridgeLoss()(*arguments),
        rtol=0.02,
        atol=0,
    )


def test_state_target_needs_no_increments():
    sde = oscillator()
    paths = sde.record(torch.randn(5, 2), TS)
    observed = td.Paths(TS.numpy(), paths.xs.numpy())
    expected = td.DegenerateBridgeLoss().targets(paths)
    assert_close(td.DegenerateBridgeLoss("state", sde=sde).targets(observed), expected, atol=1e-4, rtol=0)
    with pytest.raises(ValueError, match="target='state'"):
        td.DegenerateBridgeLoss(sde=sde).targets(observed)


@pytest.mark.parametrize(
    "sde",
    [
        bistable(),
        SDE(lambda t, x: 0 * x, lambda t, x: (2 + x.sin())[..., None], "additive"),
        SDE(lambda t, x: 0 * x, lambda t, x: 1 + t + 0 * x),
    ],
)
def test_terminal_refuses_sdes_outside_theorem_11(sde):
    with pytest.raises(ValueError, match="Theorem 11"):
        td.DegenerateBridgeLoss("terminal").targets(sde.record(torch.zeros(1, 1), TS))


def turning(t, x):
    return torch.stack([1.5 + x[:, 1].sin(), x[:, 0].cos()], 1)[..., None]


def pushing(t, x):
    return torch.stack([0 * x[:, 0], 1 + 0.3 * x[:, 0].sin()], 1)[..., None]


@pytest.mark.parametrize("g, noise_std", [(turning, 0.0), (turning, 0.3), (pushing, 0.0), (pushing, 0.1)])
def test_transported_has_the_increments_mean_and_less_variance(g, noise_std):
    sde = SDE(lambda t, x: torch.stack([x[:, 1], -x[:, 0].sin() - x[:, 1]], 1), g, "general")
    paths = sde.record(torch.zeros(20_000, 2), TS)
    y = first(paths.xs[-1]) + noise_std * torch.randn(20_000, 1)
    with torch.inference_mode():
        quiet = td.DegenerateBridgeLoss("transported", observe=first, noise_std=noise_std).targets(paths, y)
    plain = td.DegenerateBridgeLoss().targets(paths)
    x, y = paths.xs[:-1], y.expand(20, -1, -1)
    moments = ((quiet - plain) * torch.cat([x, y, x * y, (y - x).sin(), 1 + 0 * y], 2)).sum(0)
    assert (moments.mean(0).abs() < 4.5 * moments.std(0) / 20_000**0.5).all()
    assert quiet[:15].var() < 0.3 * plain[:15].var()


def test_transported_refuses_what_autograd_cannot_see():
    paths = bistable(lambda x: -3 * x.sign()).record(torch.zeros(2000, 1), TS)
    with pytest.raises(ValueError, match="biased"):
        td.DegenerateBridgeLoss("transported").targets(paths, paths.xs[-1])


@pytest.mark.parametrize("target", ["projected", "transported"])
def test_autocast_and_compile(target):
    paths = oscillator().record(torch.zeros(64, 2), TS)
    y, loss_fn = first(paths.xs[-1]), td.DegenerateBridgeLoss(target)
    network = td.ControlNetwork.from_paths(paths, y)
    torch.nn.init.normal_(network.layers[-1].weight, std=0.3)
    expected = loss_fn(network, paths, y)
    assert_close(loss_fn(torch.compile(network, backend="aot_eager"), paths, y), expected)
    with torch.autocast("cpu", torch.bfloat16):
        loss = loss_fn(network, paths, y)
    loss.backward()
    assert_close(loss, expected, rtol=0.02, atol=0)
    assert all(parameter.grad.any() for parameter in network.parameters()) and paths.sde.A.grad is None


@pytest.mark.parametrize("wrap", [lambda network: network, lambda n: torch.compile(n, backend="eager")])
def test_half_precision_keeps_the_networks_times(wrap):
    paths = oscillator().record(torch.zeros(64, 2), 100 + TS)  # bfloat16 has steps of 0.5 here.
    y, loss_fn = first(paths.xs[-1]), td.DegenerateBridgeLoss()
    network, seen = td.ControlNetwork.from_paths(paths, y).bfloat16(), []
    network.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    loss_fn(wrap(network), paths.to(torch.bfloat16), y).backward()
    assert_close(seen[0].unique(), paths.ts[:-1].float())


def test_half_precision_suits_a_control_that_joins_its_inputs():
    paths, layer = oscillator().record(torch.zeros(64, 2), TS), torch.nn.Linear(4, 3)

    def control(t, x, y):
        return layer(torch.cat([t[:, None], x, y], 1))

    y, loss_fn = first(paths.xs[-1]), td.DegenerateBridgeLoss()
    expected = loss_fn(control, paths, y)
    layer.bfloat16()
    assert_close(loss_fn(control, paths.to(torch.bfloat16), y), expected, rtol=0.02, atol=0)


@pytest.mark.parametrize("target", ["raw", "projected"])
@pytest.mark.parametrize("window", [None, 0.3])
def test_targets_leave_the_paths_as_they_were(target, window):
    paths = oscillator().record(torch.zeros(4, 2), TS).to(torch.float64)  # These carry their projection.
    loss_fn = td.DegenerateBridgeLoss(target, window)
    expected = loss_fn.targets(paths).clone()
    assert torch.equal(loss_fn.targets(paths), expected)


def test_wrong_shapes_never_broadcast():
    paths, loss = oscillator().record(torch.zeros(4, 2), TS), td.DegenerateBridgeLoss()
    with pytest.raises(ValueError, match=r"\(80, 3\); got shape \(80, 1\)"):
        loss(lambda t, x, y: y, paths, first(paths.xs[-1]))
    with pytest.raises(ValueError, match="one row for each path"):
        loss(lambda t, x, y: y, paths, torch.zeros(1, 1))


@pytest.mark.parametrize("num_times", [None, 3])
@pytest.mark.parametrize(
    "y", [torch.arange(4), torch.randn(4, 7, 5).double(), torch.arange(4) > 1, [3, 1, 2, 0], [[0.5]] * 4]
)
def test_the_control_gets_y_as_it_was_given(y, num_times):
    paths, seen = oscillator().record(torch.zeros(4, 2), TS), []
    loss_fn = td.DegenerateBridgeLoss(num_times=num_times)
    loss_fn(lambda t, x, y: seen.append(y) or torch.zeros(len(t), 3), paths, y)
    assert_close(seen[0], torch.cat([torch.as_tensor(y)] * (num_times or 20)), atol=0, rtol=0)


def test_the_default_network_takes_labels_and_an_encoder_gets_its_gradient():
    paths, labels = oscillator().record(torch.zeros(4, 2), TS), torch.arange(4)
    network, loss_fn = td.ControlNetwork.from_paths(paths, labels), td.DegenerateBridgeLoss()
    assert loss_fn(network, paths, labels) == loss_fn(network, paths, labels[:, None].float())
    encoder = torch.nn.Embedding(4, 3)
    loss_fn(lambda t, x, y: y, paths, encoder(labels)).backward()
    assert encoder.weight.grad.all()
