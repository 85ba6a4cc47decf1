"""Models on which the first release crashed, or which it refused for a wrong reason."""

import copy
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torchsde
from torch import nn
from torch.distributions import Normal
from torch.testing import assert_close

from tests.cases.checks import assert_right, or_refused, quick_fit
from tests.helpers import (
    SDE,
    TS,
    Linear,
    bistable,
    brownian,
    first,
    log_normal,
    on_grid,
    oscillator,
    rng,
)

REFUSAL = (ValueError, RuntimeError)


class Neural(torchsde.SDEIto):
    def __init__(self, noise_type):
        super().__init__(noise_type)
        self.drift = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1))
        self.noise = nn.Sequential(nn.Linear(1, 8), nn.Tanh(), nn.Linear(8, 1), nn.Sigmoid())

    def f(self, t, x):
        return self.drift(x) - x

    def g(self, t, x):
        sd = 0.3 + self.noise(0 * x if self.noise_type == "additive" else x)
        return sd if self.noise_type == "diagonal" else sd[..., None]


@pytest.mark.parametrize("tuned", [None, 0.5])
@pytest.mark.parametrize("noise_type", ["diagonal", "scalar", "additive", "general"])
def test_trainable_noise_and_an_exact_y(noise_type, tuned):
    sde = Neural(noise_type)
    twin = copy.deepcopy(sde).double().requires_grad_(False)
    scalar = SDE(twin.f, lambda t, x: twin.g(t, x).flatten(1))
    assert_right(quick_fit(sde, y=tuned), 0.5, on_grid(scalar, 0.0, TS, 10, y=0.5)[2])
    assert all(parameter.grad is None and parameter.requires_grad for parameter in sde.parameters())


def test_a_trainable_drift_and_a_landing_of_two_steps():
    sde, y = Linear([[0.0, 1], [-2, -0.5]], [[0.0], [1]]), [0.4, 0.2]
    assert_right(quick_fit(sde, [0, 0]), y, sde.conditioned([0, 0], TS, 10, torch.eye(2), y)[2])


@pytest.mark.parametrize("detached", [False, True])
def test_a_drift_that_differentiates_a_potential(detached):
    def force(x):
        x = (x.detach() if detached else x).requires_grad_()
        return -torch.autograd.grad(0.75 * (x**2 - 1).square().sum(), x, create_graph=not detached)[0]

    assert_right(quick_fit(bistable(force), 0.5), 0.8, on_grid(bistable(), 0.5, TS, 10, y=0.8)[2])


class Predation(torchsde.SDEIto):
    """Its noise is defined only where both populations are positive."""

    def __init__(self):
        super().__init__("general")

    def rates(self, x):
        prey, predators = x.unbind(1)
        return 0.5 * prey, 0.0025 * prey * predators, 0.3 * predators

    def f(self, t, x):
        born, eaten, dead = self.rates(x)
        return torch.stack([born - eaten, eaten - dead], 1)

    def g(self, t, x):
        born, eaten, dead = self.rates(x)
        return torch.linalg.cholesky(
            torch.stack([born + eaten, -eaten, -eaten, eaten + dead], 1).view(-1, 2, 2)
        )


@pytest.mark.slow
def test_code_that_fails_where_its_own_paths_do_not_go():
    y = [47.6, 447.2]
    bridge = quick_fit(
        Predation(), [71, 79], torch.linspace(0, 10, 101), noise_std=1.0, y=y, steps=600, method="euler"
    )
    assert_right(bridge, y, -9.63, num=4000)  # From forward paths.


def test_a_g_that_is_flat_wherever_paths_usually_end():
    bridge = quick_fit(observe=lambda x: (x - 3).clamp_min(0), y=0.5, steps=400)
    ends = assert_right(bridge, 0.5, log_normal(3.5, 0, 1.0))
    assert_close(ends, torch.full_like(ends, 3.5))


def test_noise_that_ends_early():
    sde = SDE(lambda t, x: 0 * x, lambda t, x: (t < 0.495) * torch.ones_like(x))
    bridge = quick_fit(sde, ts=torch.linspace(0, 1, 101))
    ends = assert_right(bridge, 0.5, log_normal(0.5, 0, math.sqrt(0.5)))
    assert_close(ends, torch.full_like(ends, 0.5))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("shape", ["circle", "sphere"])
def test_a_y_on_a_curved_surface(shape, dtype):
    """The right value is a density on the surface."""
    if shape == "circle":
        x0, observe, y = [0], lambda x: torch.cat([x.cos(), x.sin()], 1), [math.cos(1), math.sin(1)]
        log_p = log_normal(1 + 2 * math.pi * torch.arange(-2, 3), 0, 1.0).logsumexp(0)
    else:
        x0, observe, y = [0, 0, 0], lambda x: nn.functional.normalize(x, dim=1), [0.6, 0, 0.8]
        log_p = -math.log(4 * math.pi)
    with or_refused("observe|depend|redundant|surface|curve", never="float64"):
        ends = assert_right(quick_fit(x0=torch.tensor(x0, dtype=dtype), observe=observe), y, log_p, num=4000)
        assert (observe(ends) - ends.new_tensor(y)).abs().max() < 1e-4


def test_an_sde_that_is_tied_to_one_batch_size():
    context = torch.randn(16, 1)
    sde = SDE(lambda t, x: torch.cat([x, context], 1).sum(1, keepdim=True), brownian().g)
    with pytest.raises(REFUSAL, match="any batch size"):
        quick_fit(sde)


def test_a_noise_std_of_none_is_no_noise():
    ends = assert_right(quick_fit(noise_std=None), 0.5, log_normal(0.5, 0, 1.0))
    assert_close(ends, torch.full_like(ends, 0.5))


def test_decreasing_times_are_to_be_negated():
    with pytest.raises(ValueError, match="(?i)negat"):
        quick_fit(ts=TS.flip(0))


def test_a_bridge_can_be_pickled():
    bridge = quick_fit(oscillator(), [0, 0], observe=first, steps=20)
    before = bridge.sample(0.5, 100, generator=rng())  # Whatever sampling caches must be picklable too.
    assert torch.equal(pickle.loads(pickle.dumps(bridge)).sample(0.5, 100, generator=rng()).xs, before.xs)


def test_steps_counts_every_update():
    assert len(quick_fit(bistable(), 0.5, y=-1.0, steps=20).losses) == 20


@pytest.mark.slow
def test_one_hopeless_y_does_not_lose_the_batch():
    bridge, y = quick_fit(observe=torch.square), torch.tensor([[1.0], [-1], [0.25]])
    with pytest.raises(REFUSAL) as caught:
        bridge.sample(y, 4000, generator=rng())
    samples, roots = caught.value.samples, y[::2, 0].sqrt()
    assert samples.log_likelihood.isnan().tolist() == [False, True, False]
    assert_close(samples.log_likelihood[::2], log_normal(roots, 0, 1.0) - roots.log(), atol=0.13, rtol=0)
    assert_close(samples.xs[-1, ::2, :, 0].abs(), roots[:, None].expand(2, 4000))


class Interrupted(nn.Linear):
    """A network whose user presses Ctrl-C at its first update."""

    def forward(self, t, x, y):
        if self.training and torch.is_grad_enabled():
            raise KeyboardInterrupt
        return super().forward(x)


@pytest.mark.parametrize("y", [None, -1.0])
def test_an_early_ctrl_c_says_so(y):
    with pytest.warns(UserWarning, match="interrupted"):
        bridge = quick_fit(bistable(), 0.5, y=y, network=Interrupted(1, 1))
    assert len(bridge.losses) == 0


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["law", "callable"])
def test_threads_with_equal_generators_draw_equal_samples(kind):
    law = Normal(torch.zeros(1), 1.0)
    bridge = quick_fit(x0=law if kind == "law" else lambda num: law.sample((num,)), noise_std=1.0, steps=20)

    def draw(_):
        return bridge.sample(0.5, 2000, generator=rng()).xs

    alone = draw(None)
    with ThreadPoolExecutor(4) as pool:
        assert all(torch.equal(xs, alone) for xs in pool.map(draw, range(60)))
