"""`estimate` with priors."""

import math

import arviz
import pytest
import torch
from torch.distributions import HalfNormal, LogNormal, Normal, Uniform

from problems.series import POSTERIORS, with_unknowns
from tests.estimation.answers import parameters
from tests.estimation.test_maximum import estimate, reverting
from tests.helpers import SDE, log_normal, rng, whole
from torchsde_degenerate._estimation.weighing import Weigher

TS = torch.linspace(0, 2, 9)
AT, Y = TS[1:5], torch.tensor([0.3, 0.1, 0.9, 1.4])
STEPS = Y.diff(prepend=torch.zeros(1)).double()


def assert_moments(draws, mean, sd, kurtosis=3.0):
    """Within 4.5 errors of 500 independent draws: a thousand that were picked from a thousand's worth."""
    assert abs(draws.mean() - mean) <= 4.5 * sd / math.sqrt(500), (draws.mean(), mean)
    assert abs(draws.std() / sd - 1) <= 4.5 * math.sqrt((kurtosis - 1) / 4 / 500), (draws.std(), sd)


@pytest.mark.slow
def test_flu_has_its_reference_posterior_and_arviz_reads_it():
    p, (answers, log_evidence) = with_unknowns("flu", beta=0.6, gamma=1.4), POSTERIORS["flu"]
    found = estimate(*p.model, **p.data, priors=dict.fromkeys(answers, LogNormal(0.0, 1.0)))
    table = arviz.summary(
        {name: draws[None].numpy() for name, draws in found.draws.items()}, kind="stats", round_to=6
    )
    for name, (mean, sd) in answers.items():
        assert abs(found.values[name] - mean) < 0.1 * sd and abs(found.std_errors[name] / sd - 1) < 0.1
        assert_moments(found.draws[name], mean, sd)
        assert table["mean"][name] == pytest.approx(float(found.draws[name].mean()), 1e-4)
    assert abs(found.log_evidence - log_evidence) < 0.1 and found.ess >= 1000


def test_a_skewed_posterior_and_its_forecast_match_a_grid():
    drift, sigma = parameters(0.0, 1.0)
    sde = SDE(lambda t, x: drift + 0 * x, lambda t, x: sigma + 0 * x)
    found = estimate(
        sde, [0.0], TS, whole, at=AT, y=Y, priors={"drift": Uniform(-1.0, 2.0), "sigma": HalfNormal(1.0)}
    )
    b, s = torch.meshgrid(
        torch.linspace(-0.9975, 1.9975, 600), torch.linspace(0.005, 5.995, 600), indexing="ij"
    )
    mass = (
        (log_normal(STEPS[:, None, None], b / 4, s / 2).sum(0) + HalfNormal(1.0).log_prob(s)).exp() / 3 * 5e-5
    )
    shares = mass / mass.sum()
    for name, values in {"drift": b, "sigma": s}.items():
        mean = (shares * values).sum()
        assert_moments(found.draws[name], mean, (shares * (values - mean) ** 2).sum().sqrt(), kurtosis=6)
    assert abs(found.log_evidence - mass.sum().log()) < 0.05

    out, ahead = found.sample(2000, generator=rng()), (shares * b).sum()
    assert torch.allclose(out.xs[1:5, :, 0], Y[:, None], atol=1e-4)
    assert_moments(
        out.xs[-1, :, 0], Y[-1] + ahead, (shares * ((b - ahead) ** 2 + s**2)).sum().sqrt(), kurtosis=5
    )
    assert abs(out.log_likelihood - mass.sum().log()) < 0.05


def test_both_signs_of_a_noise_are_found():
    ts = torch.linspace(0, 50, 201)
    y = (0.5 * torch.randn(200, generator=rng())).cumsum(0)
    found = estimate(
        reverting(0.0, 0.0, *parameters(2.0)),
        [0.0],
        ts,
        whole,
        at=ts[1:],
        y=y,
        priors={"sigma": Normal(0.5, 1.0)},
    )
    s = torch.linspace(-2, 2, 4000).double()
    logs = log_normal(y.diff(prepend=torch.zeros(1))[:, None], 0, s.abs() / 2).sum(0) + log_normal(
        s, 0.5, 1.0
    )
    assert abs((found.draws["sigma"] > 0).double().mean() - logs.softmax(0)[s > 0].sum()) < 4.5 * math.sqrt(
        0.25 / 500
    )
    assert abs(found.log_evidence - (logs.logsumexp(0) + math.log(1e-3))) < 0.05


@pytest.mark.usefixtures("either_way")
def test_a_curved_ridge_is_followed_for_several_subjects():
    a, b = parameters(1.0, 1.0)
    sde, y = SDE(lambda t, x: a * b + 0 * x, lambda t, x: 0.3 + 0 * x), torch.tensor([[1.2], [0.8], [1.0]])
    found = estimate(
        sde, [0.0], TS[:5], whole, y=y, noise_std=0.1, priors=dict.fromkeys("ab", Normal(1.0, 0.7))
    )
    u, v = torch.meshgrid(*[torch.linspace(-4, 6, 1001).double()] * 2, indexing="ij")
    logs = log_normal(y[..., None], u * v, 0.1**0.5).sum(0) + log_normal(u, 1, 0.7) + log_normal(v, 1, 0.7)
    shares = logs.flatten().softmax(0)
    mean = shares @ u.flatten()
    assert_moments(found.draws["a"], mean, (shares @ (u.flatten() - mean) ** 2).sqrt(), kurtosis=5)
    assert abs(found.log_evidence - (logs.logsumexp((0, 1)) + math.log(1e-4))) < 0.1
    assert found.sample(10).xs.shape == (5, 3, 10, 1)


def test_weights_that_cannot_be_trusted_are_refused(monkeypatch):
    def noisy(self, *args):
        values, variances = run(self, *args)
        return values + 5 * torch.randn(len(values)), variances

    run = Weigher._run
    monkeypatch.setattr(Weigher, "_run", noisy)
    with pytest.raises(RuntimeError, match="cannot be trusted"):
        estimate(
            reverting(0.0, 0.0, *parameters(1.0)),
            [0.0],
            TS,
            whole,
            at=AT,
            y=Y,
            priors={"sigma": HalfNormal(1.0)},
            num_draws=100,
        )


def test_paths_with_uncertainty_need_priors():
    with pytest.raises(ValueError, match="pass priors"):
        estimate(reverting(0.0, 0.0, *parameters(1.0)), [0.0], TS, whole, at=AT, y=Y).sample(10)
