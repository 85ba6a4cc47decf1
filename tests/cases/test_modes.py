"""Series whose paths have several modes, or one far from the forecast, against sums over a grid of states."""

import math
from functools import partial

import pytest
import torch
from torch.distributions import Categorical, LowRankMultivariateNormal, MixtureSameFamily, Normal, Poisson

from problems.estimates import Logistic, parus
from tests.estimation.answers import grid_filter
from tests.helpers import SDE, TS, brownian, fit, log_normal, rng, whole
from tests.paths.grid import assert_mean, assert_share, sampled
from torchsde_degenerate._training import modes, series

X = torch.linspace(-4, 4, 1601, dtype=torch.float64)


def smoothed(sde, start, ts, potentials, x=X):
    """log p, and the laws of a scalar Euler chain on the points `x`. `potentials` are keyed by grid point."""
    h, before = float(ts[1] - ts[0]), x[:, None]
    kernel = (
        log_normal(x, before + h * sde.f(0, before), h**0.5 * sde.g(0, before)).exp() * torch.gradient(x)[0]
    )
    law = (
        start.log_prob(x).softmax(0)
        if hasattr(start, "log_prob")
        else (x - start).abs() == (x - start).abs().min()
    )
    factors = [potentials[k](x).exp() if k in potentials else torch.ones_like(x) for k in range(len(ts))]
    ahead, behind, log_p = [law * factors[0]], [torch.ones_like(x)], 0.0
    for j in range(1, len(ts)):
        law = ahead[-1] @ kernel * factors[j]
        ahead, log_p = [*ahead, law / law.sum()], log_p + float(law.sum().log())
        law = kernel @ (behind[0] * factors[-j])
        behind = [law / law.max(), *behind]
    laws = torch.stack(ahead) * torch.stack(behind)
    return log_p, laws / laws.sum(1, keepdim=True)


def assert_law(xs, law, x=X):
    assert_mean(xs, mean := float(law @ x), float(law @ (x - mean) ** 2) ** 0.5)


def check(sde, x0, ts, observe, ys, noise, method="euler"):
    bridge = fit(sde, x0, ts, observe, at=ts[list(ys)], y=list(ys.values()), noise_std=noise, method=method)
    potentials = {k: lambda x, y=y: log_normal(observe(x), y, noise) for k, y in ys.items()}
    log_p, laws = smoothed(sde, x0, ts, potentials)
    xs = sampled(bridge, log_p).xs[..., 0]
    for k in (len(ts) // 2, -1):
        assert_law(xs[k], laws[k])
        assert_share(xs[k] < 0, float(laws[k] @ (X < 0).double()))


@pytest.mark.parametrize(
    ("x0", "noise", "method"), [(0.05, 0.2, None), (0.4, 0.2, "euler"), (0.05, 0.04, "euler")]
)
def test_a_square_hides_the_sign(x0, noise, method):
    check(brownian(), x0, TS, torch.square, {4: 1, 8: 2.5, 12: 4, 16: 5, 20: 6}, noise, method)


@pytest.mark.slow
def test_a_mode_that_only_a_pilot_run_has_seen_is_kept(monkeypatch):
    monkeypatch.setattr(series, "with_other_modes", lambda model, *_: model.series_guide)
    check(brownian(), 0.05, TS, torch.square, {4: 1, 8: 2.5, 12: 4, 16: 5, 20: 6}, 0.2)


def test_a_minor_peak_of_the_start_that_mirrors_the_other():
    start = MixtureSameFamily(
        Categorical(torch.tensor([0.96, 0.04])), Normal(torch.tensor([0.8, -0.8]), 0.15)
    )
    check(brownian(0.5), start, TS, torch.square, {k: 0.6 + 0.05 * k for k in range(1, 21)}, 0.06)


def test_a_rare_peak_of_the_start_that_later_data_favour():
    sde = SDE(lambda t, x: -0.5 + 2 * (1.3 * (2 * x).tanh() - x), lambda t, x: 0.3 + 0 * x)
    start = MixtureSameFamily(
        Categorical(torch.tensor([1 - 2e-4, 2e-4])), Normal(torch.tensor([1.0, -1]), 0.15)
    )
    check(sde, start, 2 * TS, torch.abs, {12: 1.3, 14: 1.45, 16: 1.4, 18: 1.4, 20: 1.35}, 0.15)


def test_a_square_that_passes_near_zero():
    sde = SDE(lambda t, x: -0.3266 - 2.0047 * x, lambda t, x: 0.8886 + 0 * x)
    y = [0.191, 0.2789, 0.1638, -0.051, -0.1176, -0.1235, -0.0455]
    check(sde, -0.9, 0.6282 * TS[::2], torch.square, dict(enumerate(y, 4)), 0.1322)


@pytest.mark.slow
def test_an_event_on_either_side():
    def sd(t, x):
        return 1.0488 * (0.8 + 0.25 * x**2 / (1 + 0.1 * x**2)).sqrt()

    sde, ts = SDE(lambda t, x: -1.0269 * (4.205 * x).sin() - 0.2 * x, sd), 0.0572 * torch.arange(25).double()
    ys, x = {2: False, 10: False, 15: False, 20: True}, 1.5 * X + 0.8 % 0.0075
    potentials = {k: lambda x, y=y: ((x.abs() > 1.9) == y).double().log() for k, y in ys.items()}
    log_p, laws = smoothed(sde, 0.8, ts, potentials, x)
    bridge = fit(sde, 0.8, ts, lambda x: x.abs() > 1.9, at=ts[list(ys)], y=[*ys.values()], method="euler")
    assert_share(sampled(bridge, log_p).xs[20] < 0, float(laws[20] @ (x < 0).double()))


def test_far_starts_that_a_step_folds_back():
    sde = SDE(lambda t, x: 2.2989 * x * (1 - x**2) + 0.1636, lambda t, x: 1.0699 + 0 * x)
    ts, start, ys = 0.06525 * torch.arange(14).double(), Normal(0.9, 0.7), {2: 0.495, 10: 1.035}
    potentials = {k: lambda x, y=y: (((x - y).abs() < 0.001) / 0.005).log() for k, y in ys.items()}
    log_p, laws = smoothed(sde, start, ts, potentials)
    bridge = fit(sde, start, ts, whole, at=ts[list(ys)], y=[*ys.values()], method="euler")
    samples = sampled(bridge, log_p)
    assert_share(samples.xs[0] > 2, float(laws[0] @ (X > 2).double()))
    assert samples.ess > 0.3


@pytest.mark.slow
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_a_hidden_sign(seed):
    """x sees z only through its square, so the sign's odds are those of paths of z that end alike."""
    ts, generator = torch.linspace(0, 5, 51, dtype=torch.float64), rng(seed)
    z, x, likelihoods = torch.full((300_000,), 0.05), torch.zeros(300_000), torch.zeros(300_000)
    log_p, y, truth = 0.0, [], torch.tensor([0, 0.05])

    def drift(t, s):
        return torch.stack([s[..., 1] ** 2 - s[..., 0], 2 * s[..., 1] - 2 * s[..., 1] ** 3], -1)

    for k in range(1, 51):  # A bootstrap filter.
        truth = (
            truth
            + 0.1 * drift(0, truth)
            + torch.tensor([0, 0.3 * 0.1**0.5]) * torch.randn(2, generator=generator)
        )
        x, z = (
            x + 0.1 * (z**2 - x),
            z + 0.2 * (z - z**3) + 0.3 * 0.1**0.5 * torch.randn(z.shape, generator=generator),
        )
        if k % 5 == 0:
            y.append(float(truth[0] + 0.05 * torch.randn((), generator=generator)))
            likelihoods = log_normal(x, y[-1], 0.05).exp()
            rows = torch.multinomial(likelihoods, len(x), True, generator=generator)
            x, z, log_p = x[rows], z[rows], log_p + float(likelihoods.mean().log())
    sde = SDE(drift, lambda t, s: s.new_tensor([0, 0.3]).expand_as(s))
    bridge = fit(sde, [0, 0.05], ts, lambda s: s[:, 0], at=ts[5::5], y=y, noise_std=0.05, method="euler")
    assert_share(sampled(bridge, log_p).xs[-1, :, 1] < 0, float((z < 0).double().mean()))


@pytest.mark.slow
def test_each_subject_of_a_batch_keeps_its_own_modes():
    y = torch.tensor([[1, 2.5, 4, 5, 6], [1, 0.4, 0.01, 0.5, 1.2], [0.01, 0.02, 0, 0.01, 0.02]])
    bridge = fit(
        brownian(), 0.05, TS, torch.square, at=TS[4::4], y=y[..., None], noise_std=0.1, method="euler"
    )
    samples = bridge.sample(None, 4000, generator=rng())
    for row, ends, found in zip(y, samples.xs[-1], samples.log_likelihood):
        potentials = {4 * j: lambda x, y=y: log_normal(x**2, y, 0.1) for j, y in enumerate(row, 1)}
        log_p, laws = smoothed(brownian(), 0.05, TS, potentials)
        assert abs(found - log_p) < 4 * math.sqrt(5 / 4000)
        assert_law(ends, laws[-1])


def test_modes_are_sought_for_subjects_whose_data_end_sooner(monkeypatch):
    monkeypatch.setattr(modes, "paths_within_budget", lambda _: 1)  # One subject at a time.
    y = torch.tensor([[1, 2.5, 4, 5, 6], [1, math.nan, 2, math.nan, math.nan], [math.nan] * 5])
    bridge = fit(
        brownian(), 0.05, TS, torch.square, at=TS[4::4], y=y[..., None], noise_std=0.1, method="euler"
    )
    potentials = {k: lambda x, y=y: log_normal(x**2, y, 0.1) for k, y in ((4, 1), (12, 2))}
    log_p, laws = smoothed(brownian(), 0.05, TS, potentials)
    samples = bridge.sample(None, 4000, generator=rng())
    assert abs(samples.log_likelihood[1] - log_p) < 4 * math.sqrt(5 / 4000)
    assert_law(samples.xs[-1, 1], laws[-1])


def test_a_linear_series_needs_no_search_for_modes(monkeypatch):
    monkeypatch.setattr(series, "_explored", lambda *_: pytest.fail("It has one mode."))
    sde = SDE(lambda t, x: t - 2 * x, lambda t, x: 1 + t + 0 * x)
    assert fit(sde, Normal(0, 1), TS, whole, at=[0.5, 1], y=[1, 2], noise_std=0.1).sample().ess > 0.8


@pytest.mark.slow
@pytest.mark.parametrize("count", [0, 2000])
def test_a_count_far_from_its_forecast(count):
    sde, ts = SDE(lambda t, x: x * (1 - x / 200), lambda t, x: 0.3 * x), torch.linspace(0, 5, 51).double()
    y, x = [186.0, 128, count, 177, 137], 148 * torch.arange(-3, 3.2, 0.005).double().exp()
    potentials = {10 * j: lambda x, y=y: Poisson(x).log_prob(x.new_tensor(y)) for j, y in enumerate(y, 1)}
    log_p, laws = smoothed(sde, 148, ts, potentials, x)
    bridge = fit(sde, 148.0, ts, whole, at=[1, 2, 3, 4, 5], y=y, likelihood=Poisson, method="euler")
    assert_law(sampled(bridge, log_p).xs[30], laws[30], x)


@pytest.mark.parametrize("second", [0.2, math.nan])
def test_a_low_rank_normal_in_single_precision(second):
    factor, diagonal, y = (
        torch.tensor([[0.1], [0.2]]),
        torch.tensor([0.04, 0.04]),
        torch.tensor([0.1, second]),
    )
    law = lambda g: LowRankMultivariateNormal(g, factor, diagonal)  # noqa: E731
    covariance, seen = law(y.nan_to_num()).covariance_matrix + torch.eye(2), ~y.isnan()
    log_p = torch.distributions.MultivariateNormal(0 * y[seen], covariance[seen][:, seen]).log_prob(y[seen])
    sampled(fit(brownian(), [0, 0], TS, whole, at=[1], y=y[None], likelihood=law), log_p)


@pytest.mark.slow
def test_the_tails_of_a_skewed_law_are_no_mode():
    (_, x0, ts, observe), data = parus()
    sde, grid = Logistic(r=1.3, K=204.0, sigma=0.4), torch.linspace(10, 700, 700, dtype=torch.float64)
    bridge = fit(sde, x0, ts, observe, **data)
    later = [Poisson(grid).log_prob(count).exp() for count in data["y"][1:]]
    potentials = [one for potential in later for one in (*[None] * 9, potential)]
    log_p = grid_filter(partial(sde.f, 0), partial(sde.g, 0), x0, 0.1, potentials, grid)
    out = bridge.sample(num_samples=4000, generator=rng())
    assert (
        abs(out.log_likelihood - log_p - Poisson(148.0).log_prob(data["y"][0]))
        < 4 * out.log_likelihood_se + 0.01
    )
    assert out.ess > 0.1 and not bridge.losses
