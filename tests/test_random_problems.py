"""The package's defaults on a few random problems."""

import dataclasses
import math
import warnings

import numpy as np
import pytest
import torch
from scipy import integrate, linalg, stats

from problems.generated import generate, judge
from problems.generated.kolmogorov import Scene, solve

# Picked by their descriptions, to cover each kind of model and of condition.
SEEDS = {
    ("endpoint", "euler"): [2, 3, 5, 7, 10, 13, 18, 25, 32, 36, 45, 54, 1053, 1113, 2099],
    ("series", "euler"): [1, 2, 4, 7, 8],
    ("path", "euler"): [0, 1, 3, 4, 7],
    ("modes", "euler"): [103, 107],
    ("linear", "euler"): [101, 111, 120],
    ("estimate", "euler"): [3],
    ("subjects", "euler"): [1],
    ("gradient", "euler"): [0],
    ("endpoint", None): [21, 25],
    ("series", None): [3, 21],
    ("path", None): [23],
    ("linear", None): [1, 7],
    ("estimate", None): [2],
    ("posterior", None): [1],
    ("interventions", None): [1, 3, 7],
    ("features", None): [2, 6],
    ("degenerate", None): [2, 7, 11],
    ("static", None): [1, 2],
    ("filter", None): [4, 5],
    ("inputs", None): [0, 10],
    ("exits", None): [26, 37, 44],
    ("tables", None): [2, 5, 7, 9],
    ("doses", None): [1, 2],
    ("published", None): [1],
}
# Each of these was once wrong or refused.
HARD = {
    "a thin well, and a thin layer of little noise": ("features", None, [1, 3]),
    "a noise that jumps, so that each halving moves a mean a little": ("features", None, [800020, 920003]),
    "a noise that jumps, where two coarse grids agree": ("features", None, [960001]),
    "an evidence whose error from the steps is within a rough peak's noise": ("posterior", None, [970009]),
    "a hidden coordinate that is off where log p is not": ("linear", None, [960012]),
    "a frequency whose peak a wrong phase hides": ("estimate", None, [920025]),
    "a dead particle whose square overflows": ("filter", None, [990009]),
    "a mode with the other sign and the opposite phase": ("posterior", None, [920006]),
    "a Hessian whose noise looks small, and one from beside the peak": ("exits", None, [940050, 940093]),
    "a rare mode that only one grid finds": ("modes", None, [800005]),
    "a grid_error that is mostly the paths' own noise": ("series", None, [800011]),
    "weights that creep, in a filter": ("filter", None, [9, 700012]),
    "an input whose size starts at zero": ("inputs", None, [7]),
    "a y that paths drift to after their noise has vanished": ("endpoint", "euler", [2037, 2107, 3072]),
    "an exact value beside a jump of the noise": ("series", None, [200015]),
    "a noise that jumps, with no exact value": ("series", None, [300017]),
    "a large y in a batch, beside the roots of others": ("endpoint", "euler", [4088]),
    "arrival at the start, by a leap at any step, or before a far root": (
        "path",
        "euler",
        [4006, 4040, 4126, 5056],
    ),
}
CASES = [(*key, seed) for key, seeds in SEEDS.items() for seed in seeds]
CASES += [(family, method, seed) for family, method, seeds in HARD.values() for seed in seeds]


@pytest.mark.slow
@pytest.mark.parametrize("family, method, seed", CASES)
def test_the_package_is_right(family, method, seed):
    problem = generate(family, seed, method)
    verdict = judge(problem, seed)
    assert verdict.outcome == "right", (verdict.detail, problem.words)


@pytest.mark.slow
def test_a_detour_ends_at_its_likelier_root():
    verdict = judge(generate("path", 5056, "euler"), 4)
    assert verdict.outcome == "right", verdict.detail


@pytest.mark.slow
@pytest.mark.parametrize("seed, steps", [(2037, 600)])
def test_a_y_that_paths_drift_to_is_right_after_little_training(seed, steps):
    verdict = judge(generate("endpoint", seed, "euler"), seed, steps=steps)
    assert verdict.outcome == "right", verdict.detail


def test_the_judge_catches_each_kind_of_error():
    problem = generate("endpoint", 17)
    samples, unit = problem.run(0, steps=300), problem.sde.unit
    assert problem.condition.observation.exact and problem.assess(samples).outcome == "right"
    shifted, missing = samples.xs.clone(), samples.xs.clone()
    shifted[problem.probes[0]] += 0.2 * unit * problem.answer.sds[0]
    missing[-1, 0] += 0.1 * unit
    for change in ({"xs": shifted}, {"xs": missing}, {"log_likelihood": samples.log_likelihood + 0.2}):
        assert problem.assess(dataclasses.replace(samples, **change)).outcome == "wrong"


@pytest.mark.parametrize("warns, outcome", [(False, "wrong"), (True, "right")])
def test_a_large_grid_error_needs_a_warning(warns, outcome):
    problem = generate("static", 0, None)
    samples = dataclasses.replace(problem.run(0), grid_error=0.5)

    def run(seed):
        warnings.warn("See grid_error." if warns else "Something else.", stacklevel=1)
        return samples

    problem.run = run
    assert judge(problem).outcome == outcome


def test_the_judge_catches_each_kind_of_error_of_a_filter():
    problem = generate("filter", 11, None)
    found = problem.run(0)
    assert problem.assess(found).outcome == "right"
    changes = {"mean": found.mean + 0.3 * found.std, "std": 0.7 * found.std}
    for name, value in (changes | {"log_likelihoods": found.log_likelihoods + 0.1}).items():
        assert problem.assess(dataclasses.replace(found, **{name: value})).outcome == "wrong"


def brute_force(
    sde, x0, ts, observe, at, y, noise_std, interventions=((), None), per_datum=None, num=50_000, h=0.01
):
    """A bootstrap filter on Heun's steps: log p, the means at each datum, and those at `ts[1]` given all."""
    x = (x0.sample((num,)) if hasattr(x0, "sample") else x0.expand(num, -1)).float()
    at, now, log_p, means, kept = list(at), 0, 0, [], x
    for t in sorted({*ts[1:], *at, *interventions[0]}):
        steps = math.ceil((t - now) / h)
        for dt in [(t - now) / steps] * steps:
            b, kick = sde.f(t, x), sde.g(t, x) * math.sqrt(dt) * torch.randn_like(x)
            x = x + dt * (b + sde.f(t, x + dt * b + kick)) / 2 + kick
        now, kept = t, x if t == ts[1] else kept
        if t in at:
            g = observe(x, **{name: values[at.index(t)] for name, values in (per_datum or {}).items()})
            weights = torch.distributions.Normal(g, noise_std).log_prob(torch.tensor(y[at.index(t)])).exp()
            rows = torch.multinomial(weights, num, True)
            x, kept, log_p = x[rows], kept[rows], log_p + math.log(weights.mean())
            means.append(x.mean(0))
        for _ in range(interventions[0].count(t)):
            x = interventions[1](t, x)
    return log_p, torch.stack(means).numpy(), kept.mean(0).numpy()


@pytest.mark.slow
@pytest.mark.parametrize(
    "family, seed", [("interventions", 0), ("interventions", 3), ("degenerate", 8), ("static", 13)]
)
def test_references_in_continuous_time_agree_with_brute_force(family, seed):
    case = generate(family, seed, None).case
    log_p, filtered, smoothed = brute_force(**case.keywords)
    assert log_p == pytest.approx(case.smoothed.log_p, abs=0.05)
    assert (abs(filtered - case.filtered.means) < 0.1 * case.filtered.sds).all()
    assert (abs(smoothed - case.smoothed.means[0]) < 0.1 * case.smoothed.sds[0]).all()


def test_the_line_has_the_law_of_absorbed_brownian_motion():
    scene = Scene(torch.zeros_like, lambda x: (x > 0).to(x), [0.3], 0, 6, {2: 0.41, 6: 0.77}, absorbs=True)
    steps = (0.3, 0.41, math.sqrt(0.5)), (0.41, 0.77, 1)
    exact = sum(math.log(stats.norm.pdf(b, a, sd) - stats.norm.pdf(b, -a, sd)) for a, b, sd in steps)
    assert solve(scene, ([0], [6]), [4])[0].log_p == pytest.approx(exact, abs=1e-3)


def test_the_line_keeps_the_stationary_law_of_a_barrier_that_is_thinner_than_its_cells():
    def potential(x):
        return x**2 + 1.5 * (-(x**2) / 2e-4).exp() + 0.5 * (x / 0.01).tanh()

    def drift(x):
        return -torch.func.grad(lambda x: potential(x).sum())(x)

    x = torch.linspace(-4, 4, 80_001).double()
    masses = (-2 * potential(x)).softmax(0).numpy()
    scene = Scene(drift, torch.ones_like, [0.5], 0, 80, {80: 0.6}, 0.3)
    exact = math.log(masses @ stats.norm.pdf(0.6, x, 0.3))
    assert solve(scene, ([-4], [4]), [80])[0].log_p == pytest.approx(exact, abs=3e-3)


def test_the_plane_has_the_law_of_exact_positions_of_a_linear_spring():
    A, start, y = np.array([[0, 1], [-1, -0.5]]), [0.5, 0.2], [0.7, -0.3]
    scene = Scene(lambda x: x @ x.new_tensor(A.T), lambda x: x.new_tensor([0, 0.8]).expand_as(x), start)
    answer = solve(dataclasses.replace(scene, data={4: y[0], 8: y[1]}), ([-1.3, -2.7], [2, 2.2]), [8])[0]
    M, mean, C, log_p = linalg.expm(A), np.array(start), np.zeros((2, 2)), 0
    Q = integrate.quad_vec(lambda t: 0.64 * np.outer(*[linalg.expm(A * t)[:, 1]] * 2), 0, 1)[0]
    for value in y:
        mean, C = M @ mean, M @ C @ M.T + Q
        log_p += stats.norm.logpdf(value, mean[0], math.sqrt(C[0, 0]))
        mean, C = mean + C[0] * (value - mean[0]) / C[0, 0], C - np.outer(C[0], C[0]) / C[0, 0]
    assert [answer.log_p, answer.means[0, 1], answer.sds[0, 1]] == pytest.approx(
        [log_p, mean[1], C[1, 1] ** 0.5], abs=3e-3
    )


@pytest.mark.parametrize("seed", range(4))
def test_the_response_to_an_input_is_that_of_the_drift(seed):
    study = generate("inputs", seed, None).study
    sde, point = study.sde.double().requires_grad_(False), [study.truth[name] for name in study.names]
    for name, value in study.truth.items():
        getattr(sde, name).fill_(value)

    def slope(t, x):
        return sde.f(torch.tensor(t, dtype=torch.float64), torch.from_numpy(x)).numpy()

    longest = float(study.nodes.max() - study.nodes.min()) / 4
    path = integrate.solve_ivp(slope, (0, 10), [0.0], t_eval=study.at, max_step=longest, rtol=1e-7, atol=1e-9)
    assert study.law(torch.tensor([point]).double()).mean[0].tolist() == pytest.approx(path.y[0], abs=1e-3)
