"""Estimates from several subjects, against closed forms and brute force."""

import math

import numpy as np
import pytest
import torch
import torchsde
from scipy import optimize, stats
from torch import nn
from torch.distributions import Normal, Poisson, constraints

import torchsde_degenerate as td
from problems.random_effects import exact_maximum, linear_study, log_likelihoods
from tests.studies.linear import Relaxing, kalman, state, study
from torchsde_degenerate._estimation import surface


def parameter(value):
    return nn.Parameter(torch.tensor(value))


def estimate(sde, x0, observe=state, ts=(0, 3), **options):
    return td.estimate(sde, x0, ts, observe, seed=0, progress=False, **options)


def assert_maximum(found, values, errors):
    got, got_errors = (
        np.array([float(one) for one in table.values()]) for table in (found.values, found.std_errors)
    )
    assert found.converged and (np.abs(got - values) < 0.15 * errors).all()
    assert got_errors == pytest.approx(errors, rel=0.1)


def maximum(log_likelihood, start):
    best = optimize.minimize(lambda theta: -log_likelihood(*theta), start, method="Nelder-Mead", tol=1e-8).x
    steps = 1e-3 * np.eye(len(best))
    information = [
        [
            -sum(a * b * log_likelihood(*(best + a * u + b * v)) for a in (1, -1) for b in (1, -1)) / 4e-6
            for u in steps
        ]
        for v in steps
    ]
    return best, np.sqrt(np.diag(np.linalg.inv(information)))


@pytest.fixture(scope="module")
def drift():
    at, y = linear_study(20, seed=0)
    sde = Relaxing(level=parameter(0.0))
    return sde, at, y, estimate(sde, 0.0, at=at, y=y, noise_std=0.2, random_effects=["level"])


@pytest.mark.slow
def test_a_random_effect_in_the_drift(drift):
    sde, at, y, found = drift
    values, errors = exact_maximum(at, y)
    assert list(found.values) == ["level", "sd(level)"] and sde.level == 0
    assert_maximum(found, values, errors)
    assert found.log_likelihood == pytest.approx(log_likelihoods(at, y, *values).sum(), abs=0.1)
    means = [kalman(*own, 0.2, level=values[0], level_sd=values[1])[1][1] for own in zip(at, y)]
    assert found.effects["level"].tolist() == pytest.approx(means, abs=0.04)


@pytest.mark.slow
def test_its_bridge_draws_the_effects_afresh_and_is_saved(drift, tmp_path):
    _, at, y, found = drift
    level, sd = map(float, found.values.values())
    decay, last = 1 - math.exp(-at[0][-1]), found.bridge.simulate(8000)[:, 0, -1, 0]
    variance = (sd * decay) ** 2 + (1 - (1 - decay) ** 2) / 8 + 0.04
    assert [float(last.mean()), float(last.var())] == pytest.approx(
        [level * decay, variance], abs=0.03, rel=0.06
    )
    found.bridge.save(tmp_path)
    loaded = td.Bridge.load(tmp_path, sde=Relaxing(level=parameter(level)), observe=state)
    assert loaded.log_likelihood().tolist() == pytest.approx(
        log_likelihoods(at, y, level, sd).tolist(), abs=0.05
    )


@pytest.mark.slow
@pytest.mark.parametrize("where", ["start", "observe", "likelihood"])
@pytest.mark.usefixtures("either_way")
def test_a_random_offset_with_no_noise_of_the_sdes_own(where):
    """The classical one-way model, wherever its offset enters."""
    rng, offset = np.random.default_rng(0), parameter(0.0)
    y = 1 + 0.5 * rng.standard_normal((12, 1)) + 0.3 * rng.standard_normal((12, 3))
    found = estimate(
        Relaxing(0.0, sigma=0.0),
        (lambda: offset) if where == "start" else 0.0,
        (lambda x: x + offset) if where == "observe" else state,
        at=[1, 2, 3],
        y=y[..., None],
        random_effects=["offset"],
        method="euler",
        **(
            {"likelihood": lambda g: Normal(g + offset, 0.3)} if where == "likelihood" else {"noise_std": 0.3}
        ),
    )

    def log_likelihood(mean, sd):
        return stats.multivariate_normal([mean] * 3, sd**2 + 0.09 * np.eye(3)).logpdf(y).sum()

    assert_maximum(found, *maximum(log_likelihood, [1, 0.5]))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sigma", "noise_std"])
def test_a_random_noise_is_log_normal(name):
    rng = np.random.default_rng(1)
    steps = 0.5 * np.exp(0.6 * rng.standard_normal((16, 1))) * rng.standard_normal((16, 6))
    if name == "sigma":
        sde, options = Relaxing(0.0, sigma=parameter(0.4)), {"constraints": {"sigma": constraints.positive}}
    else:
        sde, options = Relaxing(0.0, sigma=0.0), {"noise_std": parameter(0.4)}
    y, at = (steps.cumsum(1) if name == "sigma" else steps)[..., None], np.arange(1, 7)
    found = estimate(sde, 0.0, ts=(0, 6), at=at, y=y, random_effects=[name], method="euler", **options)
    z, weights = np.polynomial.hermite_e.hermegauss(80)

    def log_likelihood(median, sd):
        densities = stats.norm.pdf(steps[..., None], 0, abs(median) * np.exp(sd * z)).prod(1)
        return np.log(densities @ weights).sum()

    assert_maximum(found, *maximum(log_likelihood, [0.5, 0.5]))


class Outbreak(torchsde.SDEIto):
    """The susceptible, the ill, and the cases since the last report, among 200."""

    def __init__(self, beta):
        super().__init__(noise_type="general")
        self.beta = beta

    def f_and_g(self, t, x):
        p, q = (self.beta * x[:, 0] * x[:, 1] / 200).clamp_min(0), (0.4 * x[:, 1]).clamp_min(0)
        a, b, zero = p.sqrt(), q.sqrt(), torch.zeros_like(p)
        return torch.stack([-p, p - q, p], 1), torch.stack([-a, zero, a, -b, a, zero], 1).view(-1, 3, 2)


@pytest.mark.slow
def test_an_epidemic_is_fitted_to_daily_new_cases():
    cases, x0, keep = [9, 17, 22, 30, 24, 15], torch.tensor([190.0, 10, 0]), torch.tensor([1.0, 1, 0])
    days, ts = np.arange(1, 7), np.arange(25) / 4

    def bootstrap(beta, num=30000):
        sde, x, total, generator = Outbreak(beta), x0.expand(num, 3), 0.0, torch.Generator().manual_seed(0)
        for count in cases:
            x = td.record(sde, x * keep, ts[:5], generator=generator).xs[-1]
            weights = Poisson(x[:, 2].clamp_min(0) + 0.01).log_prob(torch.tensor(float(count))).exp()
            x, total = (
                x[torch.multinomial(weights, num, True, generator=generator)],
                total + math.log(weights.mean()),
            )
        return total

    found = estimate(
        Outbreak(parameter(0.6)),
        x0,
        lambda x: x[:, 2].clamp_min(0) + 0.01,
        ts,
        at=days,
        y=cases,
        likelihood=Poisson,
        interventions=(days, lambda t, x: x * keep),
        method="euler",
    )
    beta, error = float(found.values["beta"]), float(found.std_errors["beta"])
    below, best, above = (bootstrap(beta + side * error) for side in (-1, 0, 1))
    assert found.log_likelihood == pytest.approx(best, abs=0.06)
    assert [best - below, best - above] == pytest.approx([0.5, 0.5], abs=0.15)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"random_effects": ["levl"]}, "Did you mean 'level'"),
        ({"random_effects": "level"}, "a list of names"),
        ({"random_effects": ["rate"], "per_subject": {"rate": [1, 2]}}, "not in per_subject"),
        ({"random_effects": ["level"], "at": [1], "y": [0.2]}, "at least two"),
    ],
)
def test_bad_random_effects_are_named(options, message):
    options = {"at": [[1, 2], [1.5]], "y": [[0, 1], [0]], "noise_std": 0.2} | options
    with pytest.raises(ValueError, match=message):
        estimate(Relaxing(level=parameter(0.0)), 0.0, **options)


@pytest.mark.usefixtures("by_paths")
def test_subjects_that_are_set_apart_may_have_fewer_data(monkeypatch):
    at, y = study(6, most=8)
    short, sde = torch.tensor([len(one) < max(map(len, at)) for one in at]), Relaxing(level=parameter(0.0))
    adapt = surface.Surface.adapt

    def split(self, earlier):
        adapt(self, earlier)
        self.subsets = [one.select(rows.nonzero()[:, 0]) for one in self.subsets for rows in (short, ~short)]

    monkeypatch.setattr(surface.Surface, "adapt", split)
    found = td.estimate(sde, 0.0, [0, 3], state, at=at, y=y, noise_std=0.2, seed=0, progress=False)
    level = float(found.values["level"])
    exact = sum(kalman(*one, 0.2, level=level)[0] for one in zip(at, y))
    assert found.converged and found.log_likelihood == pytest.approx(exact, abs=0.05)
