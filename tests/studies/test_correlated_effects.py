"""Correlated and known random effects, against closed forms and quadrature."""

import math
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure
from scipy import optimize, special, stats
from torch import nn
from torch.distributions import Laplace, Normal, Uniform, constraints

import torchsde_degenerate as td
from examples import dosing
from problems import populations
from problems.populations import DAYS, Line, covariance, estimate_lines, lines_law, lines_maximum
from tests.helpers import ROOT
from tests.studies.linear import Relaxing, state
from tests.studies.test_random_effects import assert_maximum, maximum

Y = lines_law(250, 10, 20, 24, 6, 0.3, 8).rvs(18, 0)
DESIGN = np.column_stack([np.ones(10), DAYS])


def seeded():
    return torch.Generator().manual_seed(0)


def posterior_of_line(y, means, matrix, noise):
    """The mean and the covariance of one subject's level and slope."""
    after = np.linalg.inv(np.linalg.inv(matrix) + DESIGN.T @ DESIGN / noise**2)
    return means + after @ DESIGN.T @ (y - DESIGN @ means) / noise**2, after


@pytest.fixture(scope="module")
def lines():
    sde, groups = (
        Line(0.0),
        pd.DataFrame(
            {"id": np.repeat(range(318, 300, -1), 10), "day": np.tile(DAYS, 18), "y": Y.ravel()}
        ).groupby("id", sort=False),
    )
    options = {"noise_std": nn.Parameter(torch.tensor(20.0)), "random_effects": [["level", "slope"]]}
    return td.estimate(
        sde,
        lambda: sde.level,
        [0, 9],
        state,
        at=groups["day"],
        y=groups["y"],
        seed=0,
        progress=False,
        **options,
    )


def test_a_correlated_level_and_slope(lines):
    best, height = lines_maximum(Y, False)
    assert [*lines.values] == ["level", "slope", "noise_std", "sd(level)", "sd(slope)", "corr(level, slope)"]
    assert_maximum(lines, *maximum(lambda *theta: lines_law(*theta).logpdf(Y).sum(), best))
    assert lines.aic == pytest.approx(12 - 2 * height, abs=0.1)


@pytest.mark.slow
def test_the_criterion_with_process_noise():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # A maximum may be on the boundary.
        found = estimate_lines(Y, True, seed=0)
    assert found.aic == pytest.approx(14 - 2 * lines_maximum(Y, True)[1], abs=0.1)


def test_the_table_of_effects_and_its_saving(lines, tmp_path):
    values, frame = [float(one) for one in lines.values.values()], lines.effects_frame()
    assert [*frame] == ["level", "sd(level)", "slope", "sd(slope)"] and [*frame.index] == [
        *range(318, 300, -1)
    ]
    for y, row in zip(Y, frame.to_numpy()):
        mean, after = posterior_of_line(y, values[:2], covariance(*values[3:]), values[2])
        sds = after.diagonal() ** 0.5
        assert (abs(row[::2] - mean) < 0.05 * sds).all() and row[1::2] == pytest.approx(sds, rel=0.05)
    lines.save(tmp_path)
    sde = Line(0.0)
    loaded = td.Estimate.load(tmp_path, sde=sde, observe=state, x0=lambda: sde.level)
    pd.testing.assert_frame_equal(loaded.effects_frame(), frame)
    found = loaded.bridge.log_likelihood(generator=seeded()).tolist()
    assert found == pytest.approx(lines_law(*values).logpdf(Y), abs=0.05)
    assert loaded.bridge.filter(generator=seeded()).to_frame()["subject"][0] == 318


@pytest.mark.slow
def test_the_profile_of_a_correlation(lines):
    best, height = lines_maximum(Y, False)
    for end in lines.conf_int(profile=True)["corr(level, slope)"]:
        fit = optimize.minimize(lambda rest, end=end: -lines_law(*rest, float(end)).logpdf(Y).sum(), best[:5])
        assert math.sqrt(2 * (height + fit.fun)) == pytest.approx(1.96, abs=0.1)


def test_a_published_model_is_evaluated_simulated_and_fitted_to_one_patient():
    sde, matrix, means = Line(0.0), covariance(24, 6, -0.7), np.array([200, 5])
    options = {"noise_std": 20, "random_effects": {("level", "slope"): matrix}, "seed": 0, "progress": False}
    y = lines_law(*means, 20, 24, 6, -0.7).rvs(1, 1)
    bridge = td.fit(sde, lambda: sde.level, [0, 9], state, at=DAYS, y=y, **options)
    log_p, law = (
        bridge.log_likelihood(num_paths=20000, generator=seeded()),
        lines_law(*means, 20, 24, 6, -0.7),
    )
    assert log_p.item() == pytest.approx(law.logpdf(y), abs=0.03)
    slopes = [float(one) for one in torch.autograd.grad(log_p, [sde.level, sde.slope])]
    exact = DESIGN.T @ np.linalg.solve(law.cov, y - law.mean)
    assert (abs(slopes - exact) * [24, 6] < 0.1).all()
    assert bridge.simulate(8000, generator=seeded())[..., 0].T.cov().numpy() == pytest.approx(law.cov, abs=80)
    mean, after = posterior_of_line(y, means, matrix, 20)
    ends, sd = (
        bridge.sample(num_samples=2000, generator=seeded()).xs[-1],
        (DESIGN @ after @ DESIGN.T)[-1, -1] ** 0.5,
    )
    assert [float(ends.mean()), float(ends.std())] == pytest.approx([DESIGN[-1] @ mean, sd], abs=0.1 * sd)


def test_an_estimate_that_release_3_saved_opens_with_no_effects():
    with pytest.raises(ValueError, match="no random effects"):
        td.Estimate.load(ROOT / "tests/fixtures/format-3-estimate").effects_frame()


def offsets(y, sds, **options):
    """Each subject's three offsets are seen once, with a noise of 0.5."""
    offset = nn.Parameter(torch.zeros(3), requires_grad=False)
    return td.estimate(
        Relaxing(0.0, sigma=0.0),
        0.0,
        [0, 1],
        lambda x: x + offset,
        at=[1],
        y=y[:, None],
        noise_std=0.5,
        random_effects={("offset",): np.diag(sds) ** 2},
        seed=0,
        progress=False,
        **options,
    )


def offsets_likelihood(y, thetas):
    """For rows of three sds and then their correlations, and −∞ where those are impossible."""
    matrices = np.tile(np.eye(3), (len(thetas), 1, 1))
    matrices[:, [1, 2, 2], [0, 0, 1]] = matrices[:, [0, 0, 1], [1, 2, 2]] = thetas[:, 3:]
    is_valid = np.linalg.det(matrices) > 0
    matrices = np.where(is_valid[:, None, None], matrices, np.eye(3))
    matrices = matrices * thetas[:, :3, None] * thetas[:, None, :3] + 0.25 * np.eye(3)
    powers = (np.linalg.inv(matrices) * (y.T @ y)).sum((1, 2))
    return np.where(is_valid, -(powers + len(y) * np.linalg.slogdet(2 * np.pi * matrices)[1]) / 2, -np.inf)


OFFSETS = stats.multivariate_normal(cov=[[1.25, 0.7, -0.5], [0.7, 1.25, -0.1], [-0.5, -0.1, 1.25]])


@pytest.mark.slow
def test_three_correlated_effects():
    y = OFFSETS.rvs(60, 0)
    found = offsets(y, [0.5] * 3)
    assert [*found.values][-1] == "corr(offset[1], offset[2])"
    best, errors = maximum(
        lambda *theta: offsets_likelihood(y, np.array([theta]))[0], [1, 1, 1, 0.7, -0.5, -0.1]
    )
    table = found.to_frame()
    assert (abs(table["estimate"] - best) < 0.15 * errors).all()
    assert table["std_error"].to_numpy() == pytest.approx(errors, rel=0.1)


@pytest.mark.slow
def test_priors_on_correlations_are_kept_to_valid_matrices():
    y, rng = OFFSETS.rvs(8, 0), np.random.default_rng(0)
    pairs = (f"corr(offset[{i}], offset[{j}])" for i, j in ((0, 1), (0, 2), (1, 2)))
    found = offsets(
        y, [1] * 3, priors={"sd(offset)": Uniform(0.5, 1.5)} | dict.fromkeys(pairs, Uniform(-1.0, 1.0))
    )
    thetas = np.hstack([rng.uniform(0.5, 1.5, (200_000, 3)), rng.uniform(-1, 1, (200_000, 3))])
    values = offsets_likelihood(y, thetas)
    weights = special.softmax(values)
    means = weights @ thetas
    sds, table = (weights @ (thetas - means) ** 2) ** 0.5, found.to_frame()
    assert (abs(table["estimate"] - means) < 0.15 * sds).all()
    assert table["std_error"].to_numpy() == pytest.approx(sds, rel=0.1)
    evidence = special.logsumexp(values) - math.log(np.isfinite(values).sum())
    assert found.log_evidence == pytest.approx(evidence, abs=0.1)


@pytest.mark.slow
def test_an_effect_with_two_peaks_keeps_both():
    rng, root = np.random.default_rng(0), nn.Parameter(torch.tensor(0.5), requires_grad=False)
    y = rng.normal(0.5, 1, (6, 1)) ** 2 + rng.normal(0, 0.2, (6, 2))
    options = {"at": [1, 2], "y": y[..., None], "noise_std": 0.2, "seed": 0, "progress": False}
    found = td.estimate(
        Relaxing(sigma=0.0), 0.0, [0, 2], lambda x: x + root**2, random_effects=["root"], **options
    )
    roots = np.linspace(-5, 5, 2001)
    densities = stats.norm.pdf(y[..., None], roots**2, 0.2).prod(1)
    exact = np.log(densities @ stats.norm.pdf(roots, 0.5, float(found.values["sd(root)"])) / 200).sum()
    assert found.log_likelihood == pytest.approx(exact, abs=0.15)


@pytest.mark.slow
def test_a_likelihood_with_corners():
    rng, rise, levels = np.random.default_rng(0), 1 - np.exp(-np.arange(1, 5)), np.linspace(-2, 4, 3001)
    y = rng.normal(1, 0.3, (15, 1)) * rise + rng.laplace(0, 0.1, (15, 4))
    options = {
        "at": [1, 2, 3, 4],
        "y": y[..., None],
        "random_effects": ["level"],
        "seed": 0,
        "progress": False,
    }
    sde = Relaxing(level=nn.Parameter(torch.tensor(0.8)), sigma=0.0)
    found = td.estimate(sde, 0.0, [0, 4], state, likelihood=lambda g: Laplace(g, 0.1), **options)
    densities = stats.laplace.pdf(y[..., None], rise[:, None] * levels, 0.1).prod(1)
    assert_maximum(
        found, *maximum(lambda *law: np.log(densities @ stats.norm.pdf(levels, *law)).sum(), [1, 0.3])
    )


@pytest.mark.parametrize(
    ("effects", "message"),
    [
        (["level"], "known sizes"),
        ({"level": -1}, "not negative"),
        ({("level", "slope"): [1, 2]}, r"must be the covariance of \['level', 'slope'\]"),
        ({("level", "slope"): [[1, 2], [2, 1]]}, "positive semidefinite"),
        ({("level", "slope"): [[1, 0], [0.5, 1]]}, "symmetric"),
        ({("level", "slope"): [[0, 1], [1, 1]]}, "positive semidefinite"),
        ({("level", "slope"): pd.DataFrame(np.eye(2), ["slope", "level"])}, "its order must be"),
        ({("level", "slope"): np.eye(2), "slope": 1}, "each once"),
    ],
)
def test_bad_known_effects_are_named(effects, message):
    with pytest.raises((ValueError, TypeError), match=message):
        td.fit(Line(1.0), 0.0, [0, 1], state, at=[1], y=[0.0], noise_std=1, random_effects=effects)


def test_a_correlation_cannot_be_constrained_beyond_one():
    with pytest.raises(ValueError, match="interval within ±1"):
        estimate_lines(Y, False, constraints={"corr(level, slope)": constraints.positive})


@pytest.mark.slow
def test_the_dosing_example_agrees_with_quadrature():
    table = pd.read_csv(ROOT / "examples/data/infants.csv")
    found = dosing.estimate(table, seed=0, progress=False)
    cl, v, a, noise, *sds = (float(one) for one in found.values.values())
    z = torch.cartesian_prod(*[torch.linspace(-5, 5, 81, dtype=torch.float64)] * 2)
    cls, vs = (z.new_tensor([cl, v]) * (z * z.new_tensor(sds)).exp()).T[..., None, None]

    def levels(at, hours, mg, weight, apgar):
        lags, volumes = z.new_tensor(at[:, None] - hours), vs * (1 + a * (apgar < 5))
        return ((-cls / volumes * lags).exp() * (lags > 0) / (volumes * weight)) @ z.new_tensor(mg)

    def log_masses(means, y):
        terms = Normal(means, noise * means).log_prob(z.new_tensor(y)), Normal(0, 1).log_prob(z) - math.log(8)
        return sum(one.sum(1) for one in terms)

    total = 0
    for _, own in table.groupby("subject"):
        doses, data = (
            own.dropna(subset=name)[["hours", name]].to_numpy().T for name in ("dose", "concentration")
        )
        total += log_masses(levels(data[0], *doses, *own[["weight", "apgar"]].iloc[0]), data[1]).logsumexp(0)
    assert found.converged and found.log_likelihood == pytest.approx(float(total), abs=0.1)

    paths, hours = dosing.forecasts(found, [2.0]), np.arange(0, 240, 12)
    means = levels(np.array([2, 58, 240]), hours, np.array([24] + [3] * 4 + [2] * 15), 1.2, 8)
    exact = log_masses(means[:, :2], paths.y[0, :, 0].tolist()).softmax(0) @ means[:, 2]
    assert float(paths.xs[-1].mean()) == pytest.approx(float(exact), abs=0.15 * float(paths.xs[-1].std()))


@pytest.mark.slow
def test_predictive_bands_cover_a_true_model_and_expose_a_wrong_one():
    assert populations.outside_bands(0).double().mean() < 0.2
    assert populations.outside_bands(0, spread=0.5).double().mean() > 0.3


def test_the_predictive_check_draws_quantiles_of_the_data_and_of_the_model(lines):
    (ax,) = td.plot_predictive(lines.bridge, num=2000, generator=seeded(), ax=Figure().subplots())
    law = lines_law(*map(float, lines.values.values()))
    studies = law.rvs((4000, 18), 0)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("day", "y")
    for level, line, band in zip((0.1, 0.5, 0.9), ax.lines[1:], ax.collections, strict=True):
        assert line.get_xydata() == pytest.approx(np.column_stack([DAYS, np.quantile(Y, level, 0)]))
        corners = pd.DataFrame(band.get_paths()[0].vertices).groupby(0)[1].agg(["min", "max"])
        exact = np.quantile(np.quantile(studies, level, 1), [0.025, 0.975], 0).T
        assert (abs(corners.to_numpy() - exact) < 0.15 * law.cov.diagonal()[:, None] ** 0.5).all()
