"""By default the estimates are the SDE's own. Exact data make the intervals between them independent."""

import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch.distributions import LogNormal, Normal

import torchsde_degenerate as td
from problems.estimates import hare_lynx
from problems.generated import generate
from tests.estimation.answers import assert_maximum, flat, maximum, parameters
from tests.estimation.test_maximum import estimate
from tests.helpers import SDE, log_normal, rng, whole
from tests.studies.linear import Relaxing, kalman, state
from torchsde_degenerate._estimation import halving

AT = (0.3 + torch.rand(40, generator=rng())).double().cumsum(0)
GAPS = AT.diff(prepend=AT.new_zeros(1))


def reverting(rate, sigma):
    return SDE(lambda t, x: -rate * x, lambda t, x: sigma * torch.ones_like(x))


def exact_path(seed):
    xs = [torch.tensor(2.0).double()]
    for gap, normal in zip(GAPS, torch.randn(40, generator=rng(seed))):
        xs.append(xs[-1] * (-gap).exp() + 0.7 * ((1 - (-2 * gap).exp()) / 2).sqrt() * normal)
    return torch.stack(xs[1:])


def log_likelihood(y, rate, sigma, noise=0.0):
    """Of the SDE itself, at the times that are not missing."""
    at, y = AT[~y.isnan()], y[~y.isnan()]
    shared = (-rate * (at - at[:, None]).abs()).exp() - (-rate * (at + at[:, None])).exp()
    covariance = sigma**2 / (2 * rate) * shared + noise**2 * torch.eye(len(at))
    return torch.distributions.MultivariateNormal(2 * (-rate * at).exp(), covariance).log_prob(y)


@pytest.mark.parametrize("noise", [0.0, 0.2])
@pytest.mark.usefixtures("either_way")
def test_the_estimate_is_the_sdes_own_from_the_start_and_the_end_alone(noise):
    y = exact_path(1) + noise * torch.randn(40, generator=rng(2))
    y[[7, 20]] = math.nan
    sde = reverting(*parameters(0.3, 2.0))
    found = estimate(sde, [2.0], [0, 40], whole, at=AT, y=y, noise_std=noise, method=None)
    assert_maximum(found, *maximum(lambda *theta: log_likelihood(y, *theta, noise), [1.0, 0.7]))
    assert 0 < found.grid_error <= 0.1


def test_steps_that_run_out_are_named_and_their_error_covers_the_truth(monkeypatch):
    monkeypatch.setattr(halving, "_MOST_HALVINGS", 1)
    monkeypatch.setattr(halving, "SHIFT", 1e-4)
    y = exact_path(1)
    with pytest.warns(UserWarning, match="converge slowly"):
        found = estimate(reverting(*parameters(0.3, 2.0)), [2.0], [0, 40], whole, at=AT, y=y, method=None)
    peak, errors, _ = maximum(lambda *theta: log_likelihood(y, *theta), [1.0, 0.7])
    assert ((flat(found.values) - peak).abs() / errors).max() < found.grid_error + 0.03


@pytest.mark.slow
def test_a_posterior_is_the_sdes_own_and_its_paths_are_at_the_times_asked_for():
    y, (rate,) = exact_path(3), parameters(0.3)
    priors = {"rate": torch.distributions.LogNormal(0.0, 1.0)}
    found = estimate(reverting(rate, 0.7), [2.0], [0, 40, 60], whole, at=AT, y=y, priors=priors, method=None)
    rates = torch.linspace(0.1, 3, 146).double()
    logs = torch.stack([log_likelihood(y, one, 0.7) for one in rates]) + priors["rate"].log_prob(rates)
    mean = logs.softmax(0) @ rates
    assert abs(found.values["rate"] - mean) < 0.15 * found.std_errors["rate"]
    assert abs(found.log_evidence - logs.logsumexp(0) - math.log(0.02)) < 0.1
    out = found.sample(400, generator=rng())
    assert out.ts[-2:].tolist() == [40, 60] and torch.allclose(
        out.xs[1:41, :, 0], y[:, None].float(), atol=1e-4
    )
    assert abs(out.xs[-1].var() / (logs.softmax(0) @ (0.49 / 2 / rates)) - 1) < 0.4


def test_subjects_with_their_own_times_and_a_drift_in_time_are_a_plain_sum():
    push, sigma = parameters(0.2, 2.0)
    sde = SDE(lambda t, x: sde.dose * push * t.cos() - x, lambda t, x: sigma * (1 + x**2).sqrt())
    sde.register_buffer("dose", torch.tensor(1.0))
    at, y, doses = [AT[:30], AT[5:] - AT[4]], [exact_path(4)[:30], exact_path(5)[5:]], [1.0, -2.0]

    def exact(push, sigma):
        total = 0
        for times, values, dose in zip(at, y, doses):
            t, x = (torch.cat([one.new_zeros(1), one]) for one in (times, values))
            mean = x[:-1] + t.diff() * (dose * push * t[:-1].cos() - x[:-1])
            total += log_normal(x[1:], mean, sigma.abs() * (t.diff() * (1 + x[:-1] ** 2)).sqrt()).sum()
        return total

    found = estimate(sde, [0.0], [0, 40], whole, at=at, y=y, per_subject={"dose": doses})
    assert_maximum(found, *maximum(exact, [0.1, 0.5]))


@pytest.mark.slow
@pytest.mark.parametrize("spread", [0.5, 0.13])
@pytest.mark.usefixtures("either_way")
def test_a_posterior_has_steps_that_suit_its_stiff_tail(spread):
    """Long steps give a false peak at a high rate if the data are wide, and lose the high rates if not."""
    at, y = np.arange(1.0, 9), np.random.default_rng(0).normal(0, spread, 8)
    sde, prior = Relaxing(rate=torch.nn.Parameter(torch.tensor(1.0))), {"rate": LogNormal(0.0, 1.5)}
    found = td.estimate(
        sde, 0.0, [0, 8], state, at=at, y=y, noise_std=0.1, priors=prior, seed=0, progress=False
    )
    rates = np.exp(u := np.linspace(-8, 8, 321))
    weights = np.exp([kalman(at, y, 0.1, rate=rate)[0] for rate in rates]) * stats.norm.pdf(u, 0, 1.5) * 0.05
    mean, sd = np.average(rates, weights=weights), np.cov(rates, aweights=weights, ddof=0) ** 0.5
    assert found.log_evidence == pytest.approx(np.log(weights.sum()), abs=0.08)
    assert float(found.values["rate"]) == pytest.approx(mean, abs=0.12 * sd)
    assert float(found.std_errors["rate"]) == pytest.approx(sd, rel=0.3)


@pytest.mark.slow
def test_a_posterior_with_two_peaks_does_not_halve_its_steps_for_the_valley_between_them():
    found = generate("posterior", 960017, None).run(0)
    assert found.notes == [] and found._importance.weigher.objective.steps.halvings <= 3


@pytest.mark.slow
def test_a_noise_that_vanishes_behind_a_curved_observe_is_on_its_boundary():
    model, data = hare_lynx()
    with pytest.warns(UserWarning, match="on the boundary for noise_std"):
        assert td.estimate(*model, **data, seed=0, progress=False).converged


@pytest.mark.slow
def test_a_profile_does_not_end_where_the_steps_fail():
    at, y = np.arange(1.0, 16), np.random.default_rng(1).normal(0, 0.5, 15)
    y[1:] += 0.35 * y[:-1]
    sde = Relaxing(rate=torch.nn.Parameter(torch.tensor(1.0)), sigma=torch.nn.Parameter(torch.tensor(0.5)))
    found = td.estimate(sde, 0.0, [0, 15], state, at=at, y=y, noise_std=0.1, seed=0, progress=False)
    white = kalman(at, y, 0.1, rate=1e4, sigma=(2e4 * (np.mean(y**2) - 0.01)) ** 0.5)[0]
    assert found.log_likelihood - white < 1.9
    assert found.conf_int(profile=True)["rate"][1] == math.inf


def test_a_hidden_variance_to_which_the_gaussian_model_is_blind_is_found():
    """Each subject's log variance is drawn once, so the likelihood is a product of integrals."""
    (spread,), z = parameters(0.2), torch.linspace(-6, 6, 121).double()
    sde = SDE(
        lambda t, x: 0 * x,
        lambda t, x: torch.stack([(x[:, 1] / 2).exp(), spread * (t < 0.5) + 0 * x[:, 1]], 1),
    )
    steps = torch.randn(12, 6, generator=rng()).double()
    steps[:, 1:] *= (0.4 * torch.randn(12, 1, generator=rng(1))).exp()

    def exact(spread):
        each = log_normal(steps[:, 1:, None], 0, (spread * z / 2).exp()).sum(1) + Normal(0, 1).log_prob(z)
        return log_normal(steps[:, 0], 0, 1.0).sum() + (each.logsumexp(1) + math.log(0.1)).sum()

    ts = torch.arange(7.0)
    found = estimate(sde, [0.0, 0.0], ts, lambda x: x[:, 0], at=ts[1:], y=steps.cumsum(1)[..., None])
    assert_maximum(found, *maximum(exact, [0.8]))
