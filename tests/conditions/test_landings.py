"""Exact observations that are hard to land on: folds, jumps, and noise that vanishes."""

import math

import pytest
import torch

from tests.helpers import SDE, TS, brownian, fit, log_cir, log_normal, rng, whole

N = 4000
ERROR = math.sqrt(4 / N)  # `sample` draws until its paths are worth N / 4 independent ones.
SHORT = TS[::2]


def assert_density(sde, x0, observe, y, log_p, ts=SHORT, method=None):
    samples = fit(sde, x0, ts, observe, y=y, steps=120, method=method).sample(y, N, generator=rng())
    assert abs(samples.log_likelihood - log_p) <= 4 * ERROR, (samples.log_likelihood, log_p)
    assert (observe(samples.xs[-1]) - torch.tensor(y)).abs().max() < 1e-4
    return samples


def over_roots(roots, slopes=1.0, mean=0.0):
    """The log density of G(X), for X from N(`mean`, 1)."""
    return (log_normal(torch.as_tensor(roots), mean, 1.0) - torch.as_tensor(slopes).log()).logsumexp(0)


def forward(sde, x0, ts=SHORT, num=1_000_000):
    """Where brute force puts a scalar chain before its last step: that step's mean and sd."""
    x, h, generator = torch.full((num, 1), x0), float(ts[1]), rng()
    for t in ts[:-2]:
        x = x + h * sde.f(t, x) + h**0.5 * sde.g(t, x) * torch.randn(x.shape, generator=generator)
    return (x + h * sde.f(ts[-2], x))[:, 0], h**0.5 * sde.g(ts[-2], x)[:, 0]


def density(step, y, width):
    """The last step is integrated where it is wider than a box of that `width`, and counted elsewhere."""
    mean, sd = step
    ends = mean + sd * torch.randn(len(mean), generator=rng(1))
    counted = ((ends - y).abs() < width / 2) / width
    return torch.where(sd > 5 * width, log_normal(y, mean, sd).exp(), counted).double().mean().log()


@pytest.mark.parametrize(
    "observe, y, roots, slopes",
    [
        (lambda x: x**3 - x, 0.0, [-1.0, 0, 1], [2.0, 1, 2]),
        (lambda x: x % 0.25, 0.1, 0.1 + 0.25 * torch.arange(-30, 30), 1.0),
        (lambda x: torch.where(x > 0, 3 * x - 1, x), -0.4, [-0.4, 0.2], [1.0, 3]),
        (lambda x: x + (x > 0.5), 1.51, [0.51], 1.0),
    ],
    ids=["cubic", "sawtooth", "overlap", "beside a gap"],
)
def test_folds_and_jumps(observe, y, roots, slopes):
    assert_density(brownian(), 0.3, observe, y, over_roots(roots, slopes, 0.3))


@pytest.mark.slow
def test_a_fold_and_a_jump_in_two_coordinates():
    def observe(x):
        return torch.stack([(x[:, 0] + x[:, 1]).abs(), (x[:, 0] - x[:, 1]) % 1], 1)

    log_p = over_roots([-0.2, 0.2]) + over_roots(0.9 + torch.arange(-9, 9))
    assert_density(brownian(0.5**0.5), [0, 0], observe, [0.2, 0.9], log_p)


@pytest.mark.slow
def test_polar_coordinates_on_the_cut():
    def observe(x):
        return torch.stack([x.norm(dim=1), x[:, 1].atan2(x[:, 0])], 1)

    assert_density(brownian(), [0, 0], observe, [0.5, 3.13], math.log(0.5 / (2 * math.pi)) - 0.125)


def root_noise():
    return SDE(lambda t, x: 0.5 * (0.1 - x), lambda t, x: 0.7 * x.clamp_min(0).sqrt())


@pytest.mark.slow
@pytest.mark.parametrize(
    "sde, x0, y, width",
    [
        (root_noise(), 0.08, 0.004, 0.001),
        (SDE(lambda t, x: 0.2 - 0.4 * x, lambda t, x: (x * (1 - x)).clamp_min(0).sqrt()), 0.7, 0.99, 0.002),
        (SDE(lambda t, x: -0.5 + 0 * x, lambda t, x: (x > 0).to(x)), 0.5, -0.325, 0.02),
        (SDE(lambda t, x: -x, lambda t, x: (t < 0.55) + 0 * x), 0.0, 0.4, 0.02),
    ],
    ids=["square root", "Wright-Fisher", "absorbed and drifting", "ends early"],
)
def test_noise_that_vanishes(sde, x0, y, width):
    """The absorbed chain's density jumps at each multiple of its drift's step, so y lies between two."""
    assert_density(sde, x0, whole, y, density(forward(sde, x0), y, width), method="euler")


@pytest.mark.slow
def test_two_coordinates_whose_noise_vanishes():
    log_p = sum(log_cir(y, 0.08, 0.5, 0.1, 0.7) for y in (0.01, 0.05))
    assert_density(root_noise(), [0.08, 0.08], whole, [0.01, 0.05], log_p, TS[::5])


@pytest.mark.slow
def test_faint_noise_decides_where_the_drift_has_erased_the_past():
    def is_trapped(t, x):
        return (x[:, 0] > 1.6) & (t > 0.49)

    def f(t, x):
        return torch.stack([0 * x[:, 0], torch.where(is_trapped(t, x), -18, -1) * x[:, 1]], 1)

    def g(t, x):
        return torch.stack([(t < 0.49) + 0 * x[:, 0], torch.where(is_trapped(t, x), 0.02, 1).to(x)], 1)

    def variance(rate, sd, start, steps):
        factor = (1 - 0.05 * rate) ** 2
        return factor**steps * start + 0.05 * sd**2 * (1 - factor**steps) / (1 - factor)

    chance, halfway = math.erfc(1.6) / 2, variance(1, 1, 0, 10)
    trapped, free = (
        share / math.sqrt(math.tau * variance(*regime, halfway, 10))
        for share, regime in ((chance, (18, 0.02)), (1 - chance, (1, 1)))
    )
    samples = assert_density(
        SDE(f, g), [0.0, 0], lambda x: x[:, 1], 0.0, math.log(trapped + free), TS, method="euler"
    )
    assert abs((samples.xs[-1, :, 0] > 1.6).float().mean() - trapped / (trapped + free)) < 2 * ERROR


@pytest.mark.slow
def test_a_running_maximum():
    def f(t, x):
        return torch.stack([0 * x[:, 0], (x[:, 0] - x[:, 1]).clamp_min(0) / 0.1], 1)

    sde = SDE(f, lambda t, x: x.new_tensor([1.0, 0]).expand_as(x))
    highest = (torch.randn(9, 1_000_000, generator=rng()) * 0.1**0.5).cumsum(0).amax(0)
    assert_density(
        sde,
        [0, 0],
        lambda x: x[:, 1:],
        1.0,
        (((highest - 1).abs() < 0.02) / 0.04).mean().log(),
        method="euler",
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("y", [1e-3, 1e-4, 1e-6])
@pytest.mark.parametrize("left", [1.0, 3.0], ids=["abs", "uneven"])
def test_a_value_beside_a_kink_of_observe(left, y, dtype):
    x0, ts = torch.zeros(1, dtype=dtype), TS[::10]
    bridge = fit(brownian(), x0, ts, lambda x: torch.maximum(x, -left * x), at=[1.0], y=[y])
    log_p = math.log(1 + 1 / left) + log_normal(y, 0, 1.0)
    assert abs(bridge.sample(None, N, generator=rng()).log_likelihood - log_p) < 4 * ERROR
