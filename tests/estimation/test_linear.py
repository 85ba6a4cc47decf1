"""Linear Gaussian models, whose likelihood comes from Kalman's filter."""

import math

import numpy as np
import pytest
import torch
from torch import distributions as laws

import torchsde_degenerate as td
from tests.estimation.answers import assert_maximum, maximum, parameters
from tests.helpers import SDE, rng, whole
from torchsde_degenerate._estimation import objective

SIGMA, SPREAD, DOSE = 0.5, 0.4, 1.5  # The dose comes at t = 1.
AT = (torch.rand(40, 5, generator=rng()).double() * 0.6 + 0.05).cumsum(1)


def study_law(level, offset, noise, level_sd, offset_sd):
    """Of each subject's level, offset and data, in continuous time. It starts around half its level."""
    s, t, decay = AT[:, :, None], AT[:, None], (-AT).exp()
    own = SIGMA**2 / 2 * ((-(s - t).abs()).exp() - (-s - t).exp()) + SPREAD**2 * (-s - t).exp()
    slopes = torch.stack([1 - decay / 2, torch.ones_like(AT)], 2)
    slopes = torch.cat([torch.eye(2).expand(len(AT), 2, 2), slopes], 1)
    mean = slopes @ torch.stack([level, offset])
    mean = mean + torch.nn.functional.pad(DOSE * (AT > 1) * (1 - AT).exp(), (2, 0))
    covariance = slopes * torch.stack([level_sd, offset_sd]) ** 2 @ slopes.mT
    return mean, covariance + torch.nn.functional.pad(own + noise**2 * torch.eye(5), (2, 0, 2, 0))


@pytest.mark.parametrize(
    "dtype, has_paths", [(torch.float32, False), (torch.float64, False), (torch.float32, True)]
)
def test_a_study_with_effects_on_the_drift_the_start_and_the_reading(dtype, has_paths, request):
    if has_paths:
        request.getfixturevalue("by_paths")
    truth = torch.tensor([2, -1, 0.3, 1.5, 0.8]).double()
    mean, covariance = study_law(*truth)
    normals = torch.randn(*mean.shape, 1, generator=rng(1)).double()
    y = (mean + (torch.linalg.cholesky(covariance) @ normals)[..., 0])[:, 2:]

    def log_likelihood(*theta):
        mean, covariance = study_law(*theta)
        return laws.MultivariateNormal(mean[:, 2:], covariance[:, 2:, 2:]).log_prob(y).sum()

    level, offset, noise = (torch.nn.Parameter(torch.tensor(one, dtype=dtype)) for one in (0.5, 0.5, 1.0))
    found = td.estimate(
        SDE(lambda t, x: level - x, lambda t, x: torch.full_like(x, SIGMA)),
        lambda: laws.Normal(level[None] / 2, SPREAD),
        [0, 4],
        lambda x: x + offset,
        at=AT,
        y=y,
        noise_std=noise,
        interventions=([1.0], lambda t, x: x + DOSE),
        random_effects=["level", "offset"],
        seed=0,
        progress=False,
    )
    order = ["level", "offset", "noise_std", "sd(level)", "sd(offset)"]
    found.values, found.std_errors = (
        {name: one[name] for name in order} for one in (found.values, found.std_errors)
    )
    peak, std_errors, height = maximum(log_likelihood, truth.tolist())
    assert_maximum(found, peak, std_errors, height)
    assert (found.log_likelihood_se > 1e-9) == has_paths

    mean, covariance = study_law(*(one.double() for one in found.values.values()))
    gain = torch.linalg.solve(covariance[:, 2:, 2:], covariance[:, 2:, :2]).mT
    means = mean[:, :2] + (gain @ (y - mean[:, 2:])[..., None])[..., 0]
    sds = (covariance[:, :2, :2] - gain @ covariance[:, 2:, :2]).diagonal(0, 1, 2).sqrt()
    table = found.effects_frame()
    assert table[["level", "offset"]].to_numpy() == pytest.approx(means.numpy(), abs=0.01 + 0.1 * has_paths)
    assert table[["sd(level)", "sd(offset)"]].to_numpy() == pytest.approx(
        sds.numpy(), rel=0.01 + 0.1 * has_paths
    )


def test_sharp_data_with_gaps_keep_their_digits_under_a_diffuse_start():
    at, noise = torch.arange(1.0, 31).double(), 1e-4
    walk = 300 + 0.01 * torch.randn(30, 1, generator=rng()).double().cumsum(0)
    y = walk + noise * torch.randn(30, 2, generator=rng(1))
    y[1::2, 1] = math.nan
    sigma = torch.nn.Parameter(torch.tensor(1.0).double())
    sde = SDE(lambda t, x: 0 * x, lambda t, x: sigma.expand_as(x))
    start = laws.Normal(torch.zeros(1).double(), 1e4)
    found = td.estimate(
        sde, start, [0, 30], lambda x: x.expand(-1, 2), at=at, y=y, noise_std=noise, progress=False
    )

    def log_likelihood(sigma):
        """Of the first datum, and then of the changes between all, whose covariance is well conditioned."""
        values, times = y[~y.isnan()], at[:, None].expand(-1, 2)[~y.isnan()]
        changes = torch.eye(len(values)).double().diff(dim=0)
        covariance = (sigma**2 * times.diff()).diag() + noise**2 * changes @ changes.T
        rest = laws.MultivariateNormal(0 * times[1:], covariance).log_prob(values.diff())
        return start.log_prob(values[0])[0] + rest

    assert_maximum(found, *maximum(log_likelihood, [0.01]))


class Judged(Exception):
    pass


def mixture():
    return laws.MixtureSameFamily(laws.Categorical(torch.ones(2)), laws.Normal(torch.tensor([-2.0, 2]), 0.3))


# Each changes one thing in a linear study, whose effect `a` starts at a value that may hide the change.
BENT = {
    "nothing": lambda a: {},
    "a rate": lambda a: {"f": lambda t, x: -a * x},
    "a drift that bends late": lambda a: {"f": lambda t, x: a - x - (t > 3.9) * x**3},
    "the noise": lambda a: {"g": lambda t, x: (1 + a).expand_as(x)},
    "the error": lambda a: {"noise_std": a},
    "a bound": lambda a: {"constraints": {"a": laws.constraints.positive}},
    "the reading": lambda a: {"observe": lambda x: x.clamp_min(-50)},
    "a gain": lambda a: {"observe": lambda x: a * x},
    "the start": lambda a: {"x0": lambda: a.exp()[None]},
    "the start's spread": lambda a: {"x0": lambda: laws.Normal(torch.zeros(1), a.exp())},
    "the start's law": lambda a: {"x0": laws.Laplace(torch.zeros(1), 1)},
    "two starts": lambda a: {"x0": mixture()},
    "a sampler": lambda a: {"x0": lambda num: torch.randn(num, 1)},
    "a reset": lambda a: {"interventions": ([1.0], lambda t, x: torch.where(x > 50, 0, x))},
    "a random share": lambda a: {"interventions": ([1.0], lambda t, x: a * x)},
    "exact data": lambda a: {"noise_std": 0.0},
    "heavy tails": lambda a: {"noise_std": 0.0, "likelihood": lambda g: laws.StudentT(3, g, 1)},
}


@pytest.mark.parametrize("name", BENT)
def test_any_other_model_is_left_to_the_paths(name, monkeypatch):
    def judge(unknowns, is_linear=objective.is_linear):
        raise Judged(is_linear(unknowns))

    (a,) = parameters(1.0)
    usual = {"f": lambda t, x: a - x, "g": lambda t, x: torch.ones_like(x), "x0": 0.0, "observe": whole}
    own = usual | {"noise_std": 0.3} | BENT[name](a)
    sde, effect = SDE(own.pop("f"), own.pop("g")), "noise_std" if name == "the error" else "a"
    monkeypatch.setattr(objective, "is_linear", judge)
    with pytest.raises(Judged) as verdict:
        td.estimate(sde, ts=[0, 4], at=AT, y=AT, random_effects=[effect], progress=False, **own)
    assert verdict.value.args == (name == "nothing",)


def test_the_estimates_are_the_same_in_solar_masses_and_in_kilograms():
    at = torch.arange(1, 21).double()
    y = 2 - (-at / 2).exp() + 0.3 * torch.randn(20, generator=rng()).double()

    def estimated(unit):
        rate, level = (torch.nn.Parameter(at.new_tensor(one)) for one in (0.3, 1.5 * unit))
        sde = SDE(lambda t, x: rate * (level - x), lambda t, x: torch.full_like(x, 0.3 * unit))
        data = {"at": at, "y": y * unit, "noise_std": 0.1 * unit, "seed": 0, "progress": False}
        found = td.estimate(sde, at.new_tensor([unit]), [0, 20], whole, **data)
        return [float(found.values["rate"]), float(found.std_errors["level"]) / unit]

    assert estimated(2e30) == pytest.approx(estimated(1.0), rel=1e-3)


@pytest.mark.parametrize("share, added", [(0.5, 0.0), (0.5, 1.0), (0.0, 0.0)])
def test_a_harvest_scales_the_state(share, added):
    at, (inflow,) = torch.arange(1, 11).double(), parameters(0.5)
    sde = SDE(lambda t, x: inflow - 0.1 * x, lambda t, x: torch.full_like(x, 0.3))
    y = 2 + at / 2 + 0.3 * torch.randn(10, generator=rng())

    def log_likelihood(inflow):
        mean, variance, total, decay = 1.0, 0.0, 0.0, math.exp(-0.1)
        for t, value in zip(at, y):
            mean, variance = (
                decay * mean + 10 * inflow * (1 - decay),
                decay**2 * variance + 0.45 * (1 - decay**2),
            )
            total, gain = (
                total + laws.Normal(mean, (variance + 0.04) ** 0.5).log_prob(value),
                1 / (1 + 0.04 / variance),
            )
            mean, variance = mean + gain * (value - mean), (1 - gain) * variance
            mean, variance = (share * mean + added, share**2 * variance) if t == 4 else (mean, variance)
        return total

    data = {"at": at, "y": y, "noise_std": 0.2, "interventions": ([4], lambda t, x: share * x + added)}
    found = td.estimate(sde, [1.0], [0, 10], whole, **data, seed=0, progress=False)
    assert_maximum(found, *maximum(log_likelihood, [1.0]))


@pytest.mark.filterwarnings("ignore:Another peak")
@pytest.mark.parametrize("seed", [1, 2])
def test_standard_errors_on_a_curved_ridge(seed):
    """The start of a slow rise determines only the product of its rate and its level."""
    at, (rate, level) = torch.arange(1, 13).double(), parameters(0.1, 80.0)
    y = -100 * (-0.03 * at).expm1() + torch.tensor(np.random.default_rng(seed).normal(0, 2.5, 12))
    sde = SDE(lambda t, x: rate * (level - x), lambda t, x: 0 * x)
    found = td.estimate(sde, [0.0], [0, 12], whole, at=at, y=y, noise_std=2.5, seed=0, progress=False)
    peak, errors, _ = maximum(
        lambda rate, slope: laws.Normal(-slope / rate * (-rate * at).expm1(), 2.5).log_prob(y).sum(),
        [0.05, 3],
    )
    assert float(found.values["rate"]) == pytest.approx(float(peak[0]), abs=0.003)
    assert float(found.std_errors["rate"]) == pytest.approx(float(errors[0]), rel=0.08)
