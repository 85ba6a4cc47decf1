"""The filter and its residuals, against a Kalman filter and a grid."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import linalg, stats
from torch.distributions import Normal, Poisson, StudentT

import torchsde_degenerate as td
from problems.series import DoubleWell
from tests.helpers import SDE, log_normal, rng
from tests.studies.linear import Relaxing, kalman, state, study

AT = np.arange(1, 13) / 2
Y = np.array([0.3, 0.5, math.nan, -0.2, 1.6, 0.4, 0.1, -0.6, math.nan, math.nan, 0.2, 0.0])


def fit(sde=None, x0=0.0, ts=(0, 6), observe=state, **options):
    options = {"at": AT, "y": Y, "method": None} | options
    return td.fit(sde or Relaxing(), x0, ts, observe, seed=0, progress=False, **options)


class Spring(Relaxing):
    def f(self, t, x):
        return torch.stack([x[:, 1], -2 * x[:, 0] - 0.5 * x[:, 1]], 1)

    def g(self, t, x):
        return x.new_tensor([0, 1.0]).expand_as(x)


def spring_filter(noise, variance):
    """Means, sds, log likelihoods, residuals, and the predictions' means and sds."""
    drift = np.array([[0, 1], [-2, -0.5]])
    step, steady = linalg.expm(drift / 2), linalg.solve_continuous_lyapunov(drift, -np.diag([0, 1]))
    mean, covariance, rows = np.zeros(2), variance * np.eye(2), []
    for y in Y:
        mean, covariance = step @ mean, step @ (covariance - steady) @ step.T + steady
        law = stats.norm(mean[0], math.sqrt(covariance[0, 0] + noise**2))
        if not math.isnan(y):
            gain = covariance[0] / law.var()
            mean, covariance = mean + gain * (y - mean[0]), covariance - np.outer(gain, covariance[0])
        sds, z = np.sqrt(np.abs(np.diag(covariance))), (y - law.mean()) / law.std()
        rows.append((mean, sds, np.nan_to_num(law.logpdf(y)), z, law.mean(), law.std()))
    return map(np.array, zip(*rows))


@pytest.mark.slow
@pytest.mark.parametrize(("noise", "variance"), [(0.3, 0), (0.02, 0.25), (0, 0)])
def test_it_is_a_kalman_filter_on_a_linear_model(noise, variance):
    x0 = Normal(torch.zeros(2), variance**0.5) if variance else [0.0, 0.0]
    bridge = fit(Spring(), x0, observe=lambda x: x[:, 0], noise_std=noise)
    found = bridge.filter(generator=rng())
    means, sds, log_ps, residuals, centres, widths = spring_filter(noise, variance)
    assert (np.abs(found.mean.numpy() - means) <= 0.12 * sds + 1e-5).all()
    assert found.std.numpy() == pytest.approx(sds, rel=0.08, abs=1e-5)
    assert found.log_likelihoods.numpy() == pytest.approx(log_ps, abs=0.12, rel=0.01)
    assert found.residuals[:, 0].numpy() == pytest.approx(residuals, abs=0.08, rel=0.12, nan_ok=True)
    assert found.predicted.shape == (12, 1000, 1)
    assert (np.abs(found.predicted.mean((1, 2)).numpy() - centres) <= 0.15 * widths).all()
    assert found.predicted.std((1, 2)).numpy() == pytest.approx(widths, rel=0.1)
    assert float(found.log_likelihoods.sum()) == pytest.approx(float(bridge.log_likelihood()), abs=0.3)


def grid_filter(sde, y, law):
    """Means, sds, log likelihoods, and the chances of a value below y and up to it, by the generator."""
    x, dx = np.linspace(-3, 3, 401, retstep=True)
    b, a = sde.f(0, torch.tensor(x)).numpy(), float(sde.sigma) ** 2
    up, down = (a / 2 / dx**2 * np.exp(sign * b * dx / a) for sign in (1, -1))
    rates = np.diag(up[:-1], 1) + np.diag(down[1:], -1)
    step, mass, rows = linalg.expm((rates - np.diag(rates.sum(1))) / 2), 1.0 * (np.abs(x) < dx / 2), []
    for value in y:
        mass, own = mass @ step, law(x)
        is_count = hasattr(own.dist, "pmf")
        chances, density = (
            [mass @ own.cdf(value - is_count), mass @ own.cdf(value)],
            own.pmf if is_count else own.pdf,
        )
        total = mass @ density(value)
        mass = mass * density(value) / total
        rows.append((mass @ x, math.sqrt(mass @ (x - mass @ x) ** 2), math.log(total), *chances))
    return map(np.array, zip(*rows))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("y", "options", "law"),
    [
        ([0.9, 1.1, 0.1, -1.0, -0.8, 1.0], {"noise_std": 0.1}, lambda x: stats.norm(x, 0.1)),
        (
            [0.9, 1.1, 0.4, 1.0, 0.8, 1.0],
            {"noise_std": 0.1, "observe": abs},
            lambda x: stats.norm(abs(x), 0.1),
        ),
        (
            [9, 2, 0, 1, 14, 7],
            {"likelihood": lambda g: Poisson(3 * g.exp())},
            lambda x: stats.poisson(3 * np.exp(x)),
        ),
    ],
)
def test_it_matches_a_grid_on_a_double_well(y, options, law):
    sde = DoubleWell(1.1)
    found = fit(sde, at=AT[:6], y=y, ts=(0, 3), **options).filter(generator=rng())
    means, sds, log_ps, below, up_to = grid_filter(sde, y, law)
    assert (np.abs(found.mean[:, 0].numpy() - means) <= 0.15 * sds).all()
    assert found.std[:, 0].numpy() == pytest.approx(sds, rel=0.12)
    assert found.log_likelihoods.numpy() == pytest.approx(log_ps, abs=0.15)
    places = stats.norm.cdf(found.residuals[:, 0])
    assert (places > below - 0.035).all() and (places < up_to + 0.035).all()


def test_later_data_change_nothing_earlier():
    bridge, other = fit(noise_std=0.2, method="euler", ts=np.arange(25) / 4), np.append(Y[:6], Y[6:] + 0.5)
    first, second = (bridge.filter(y, generator=rng()) for y in (Y, other))
    for name in "mean", "std", "log_likelihoods", "residuals":
        assert torch.allclose(getattr(first, name)[:6], getattr(second, name)[:6], 0, 1e-4, True)
    assert (first.mean[6] - second.mean[6]).abs() > 0.2


def test_subjects_at_their_own_times():
    (at, y), levels = study(3), [-0.5, 0.0, 0.5]
    bridge = fit(at=at[:1], y=y[:1], noise_std=0.2, ts=(0, 1, 3), per_subject={"level": [0.0]})
    found = bridge.filter(y, at=at, per_subject={"level": levels}, generator=rng())
    assert found.predicted.shape == (max(map(len, at)), 3, 1000, 1)
    for i, level in enumerate(levels):
        exact = [kalman(at[i][:m], y[i][:m], 0.2, level=level) for m in range(1, len(at[i]) + 1)]
        own = slice(len(exact))
        assert found.log_likelihoods[own, i].cumsum(0).tolist() == pytest.approx(
            [one[0] for one in exact], abs=0.1
        )
        assert found.mean[own, i, 0].tolist() == pytest.approx([one[1][0] for one in exact], abs=0.02)
        assert found.residuals[len(exact) :, i].isnan().all()
    assert td.plot_residuals(found).shape == (1, 3)


@pytest.mark.parametrize(
    "options",
    [
        {"likelihood": lambda g: Poisson(g.exp())},
        {"likelihood": lambda g: StudentT(2, g, 0.1)},
        {"observe": lambda x: x.clamp_min(0)},
        {"observe": lambda x: x > 0},
    ],
    ids=["counts", "heavy tails", "censored", "events"],
)
@pytest.mark.slow
def test_residuals_of_simulated_data_are_standard_normal(options):
    bridge = fit(y=np.zeros(12), method="euler", ts=np.arange(25) / 4, **options)
    data = bridge.simulate(10, generator=rng())
    residuals = bridge.filter(data, generator=rng(1)).residuals[..., 0]
    assert stats.kstest(residuals.flatten(), "norm").pvalue > 0.003
    assert abs(float((residuals[1:] * residuals[:-1]).mean())) < 3.3 / math.sqrt(110)


def test_simulated_data_have_the_models_law():
    at, y = study(3)
    data = fit(at=at, y=y, noise_std=0.3, per_subject={"level": [-1.0, 0.0, 1.0]}).simulate(
        20000, generator=rng()
    )
    for own, times, level in zip(data[..., 0].unbind(1), at, (-1, 0, 1)):
        decay = np.exp(-np.abs(times[:, None] - times)) - np.exp(-(times[:, None] + times))
        assert own[:, len(times) :].isnan().all()
        own = own[:, : len(times)].numpy()
        assert own.mean(0) == pytest.approx(level * (1 - np.exp(-times)), abs=0.015)
        assert np.cov(own.T) == pytest.approx(decay / 8 + 0.09 * np.eye(len(times)), abs=0.012)


def test_a_datum_that_the_model_cannot_produce_is_refused_by_its_time():
    bridge = fit(at=[1, 2], y=[0, 2], likelihood=lambda g: Poisson(g.exp()), method="euler")
    with pytest.raises((ValueError, RuntimeError), match="t = 2"):
        bridge.filter([0, -1])


def test_plots_take_their_labels_from_a_frame():
    frame = pd.DataFrame({"day": AT, "cost in $ (or $x)": Y})
    bridge = fit(at=frame["day"], y=frame.iloc[:, 1:], noise_std=0.1)
    paths, (over_time, _, correlations) = (
        td.plot_paths(bridge.sample(num_samples=50)),
        td.plot_residuals(bridge.filter())[0],
    )
    assert (paths.get_xlabel(), paths.get_ylabel()) == tuple(frame.columns)
    assert (
        over_time.get_ylabel() == "residual of cost in $ (or $x)" and not paths.yaxis.label.get_parse_math()
    )
    assert len(over_time.lines[0].get_xdata()) == 9 and len(correlations.collections[1].get_segments()) == 4


def test_a_batch_is_drawn_as_small_panels():
    at, y = study(5)
    axes = td.plot_paths(fit(at=at, y=y, noise_std=0.02, ts=np.linspace(0, 3, 31)).sample(num_samples=50))
    assert len(axes) == len(axes[0].figure.axes) == 5
    for ax, times in zip(axes, at):
        assert [line.get_xdata().tolist() for line in ax.lines if line.get_label() == "data"] == [
            times.tolist()
        ]


@pytest.mark.slow
def test_a_phase_that_is_seen_through_its_cosine():
    """Its law has a mode for each turn and sign, and a block of several data would follow only one."""
    sde = SDE(lambda t, x: 0.5 - 0.4 * x.sin(), lambda t, x: torch.full_like(x, 0.8))
    y, x = [0.9, 0.1, -0.8, -0.9, 0.2, 0.95, 0.3, -0.5], torch.linspace(-14, 20, 1361).double()
    kernel = (-0.5 * (x - (x + sde.f(0, x) / 64)[:, None]).square() / 0.01).softmax(1).matrix_power(64)
    law, expected = (x.abs() < 1e-4).double(), []
    for value in y:
        law = (law / law.sum()) @ kernel * log_normal(value, x.cos(), torch.tensor(0.1)).exp()
        expected.append(float(law.sum().log()))
    found = fit(sde, 0.0, [0, 8], torch.cos, at=range(1, 9), y=y, noise_std=0.1).filter(generator=rng())
    assert found.log_likelihoods.tolist() == pytest.approx(expected, abs=0.1)


def test_a_sharp_square_keeps_both_signs():
    y, x = [0.5, 1.2, 0.1, 0.02, 0.8, 2.0, 1.1, 0.3], torch.linspace(-4, 4, 801).double()
    kernel = log_normal(x, 0.4 + (x[:, None] - 0.4) * math.exp(-0.5), 0.7 * (1 - math.exp(-1)) ** 0.5).exp()
    law, means = ((x - 0.5).abs() < 1e-4).double(), []
    for value in y:
        law = law @ kernel * log_normal(value, x**2, 0.05).exp()
        means.append(float(law @ x / law.sum()))
    bridge = fit(Relaxing(0.5, 0.4, 0.7), 0.5, [0, 8], torch.square, at=range(1, 9), y=y, noise_std=0.05)
    assert bridge.filter(generator=rng()).mean[:, 0].tolist() == pytest.approx(means, abs=0.12)
