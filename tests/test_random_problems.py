"""The package on a few random problems, and the generator's own answers against other methods."""

import dataclasses
import math
import random

import pytest
import torch
from torch.distributions import Distribution, Normal

from benchmarks.random_problems import generate, judge
from benchmarks.random_problems.conditions import Barrier, Condition, Observation, picking
from benchmarks.random_problems.judge import assess, run
from benchmarks.random_problems.models import Model
from benchmarks.random_problems.reference import free_law, solve
from tests.helpers import Linear, log_normal

# Picked by their descriptions, to cover each kind of model and of condition.
SEEDS = {
    "endpoint": [2, 3, 5, 7, 10, 13, 18, 25, 32, 36, 45, 54, 1053, 1113, 2099],
    "series": [1, 2, 4, 7, 8],
    "path": [0, 1, 3, 4, 7],
}
EXACT = picking("", [0])
BROWNIAN = Model("", lambda z: 0 * z[:, 0], lambda z: 1 + 0 * z[:, 0], [0.0], 0.05, 20)


@pytest.mark.parametrize("family, seed", [(family, seed) for family in SEEDS for seed in SEEDS[family]])
def test_the_package_is_right(family, seed):
    problem = generate(family, seed)
    verdict = judge(problem, seed, steps=600)
    assert verdict.outcome == "right", (verdict.detail, problem.words)


@pytest.mark.parametrize("seed, steps", [(2037, None), (2037, 600), (2107, 300), (3072, 600)])
def test_a_y_that_paths_drift_to_after_their_noise_has_vanished(seed, steps):
    verdict = judge(generate("endpoint", seed), seed, steps=steps)
    assert verdict.outcome == "right", verdict.detail


def test_a_large_y_in_a_batch_does_not_loosen_the_roots_of_the_others():
    verdict = judge(generate("endpoint", 4088), 4088)
    assert verdict.outcome == "right", verdict.detail


@pytest.mark.parametrize(
    "seed", [4006, 4040, 5056], ids=["at the start", "by a leap at any step", "before a far root"]
)
def test_every_time_of_arrival_is_kept(seed):
    verdict = judge(generate("path", seed), seed)
    assert verdict.outcome == "right", verdict.detail


def test_a_leap_that_no_gaussian_step_can_propose_is_not_answered_wrongly():
    verdict = judge(generate("path", 4126), 4126)
    assert verdict.outcome == "right" or "cannot be trusted" in verdict.detail, verdict.detail


def test_the_judge_catches_each_kind_of_error():
    problem = generate("endpoint", 17)
    samples, unit = run(problem, 0, steps=300), problem.sde.unit
    assert problem.condition.observation.exact and assess(problem, samples).outcome == "right"
    shifted, missing = samples.xs.clone(), samples.xs.clone()
    shifted[problem.probes[0]] += 0.2 * unit * problem.answer.sds[0]
    missing[-1, 0] += 0.1 * unit
    for change in ({"xs": shifted}, {"xs": missing}, {"log_likelihood": samples.log_likelihood + 0.2}):
        assert assess(problem, dataclasses.replace(samples, **change)).outcome == "wrong"


def test_a_seed_gives_one_problem_and_leaves_the_global_state():
    once = generate("series", 2)
    torch.manual_seed(1)
    states = torch.get_rng_state(), random.getstate()
    again = generate("series", 2)
    assert (once.words, once.answer.log_p) == (again.words, again.answer.log_p)
    assert torch.equal(states[0], torch.get_rng_state()) and states[1] == random.getstate()


def answer(model, condition):
    return solve(model, condition, [model.steps // 2], free_law(model)[2])


def ending(model, observation, *y):
    return answer(model, Condition(observation, {model.steps: torch.tensor(y, dtype=torch.float64)}))


@pytest.mark.parametrize("y, log_p", [(0.2, -0.1245), (0.02, 1.878), (0.003, 3.214)])
def test_the_grid_on_a_square_root_diffusion(y, log_p):
    """Here z = 4 x, for x from 0.1 with the drift 0.1 - x and σ = 0.8 √x."""
    model = Model(
        "", lambda z: 0.4 - z[:, 0], lambda z: 1.6 * z[:, 0].clamp_min(0).sqrt(), [0.4], 0.05, 20, 1, True
    )
    assert ending(model, EXACT, 4 * y).log_p + math.log(4) == pytest.approx(log_p, abs=0.01)


def test_the_grid_on_noise_that_stops_at_a_level():
    model = dataclasses.replace(BROWNIAN, sd=lambda z: (z[:, 0] > 0).double(), start=[1.0], vanishes=True)
    assert ending(model, EXACT, -0.05).log_p == pytest.approx(0.268, abs=0.01)


def test_the_grid_tells_roots_from_jumps():
    expected = float(log_normal(0.3 + 1.5 * torch.arange(-9, 10), 0, 1.0).logsumexp(0))
    assert ending(BROWNIAN, Observation("", lambda z: z % 1.5), 0.3).log_p == pytest.approx(
        expected, abs=1e-3
    )


def test_the_grid_on_a_watched_barrier():
    expected = math.log(math.erfc(5 / math.sqrt(2)))  # By reflection.
    assert answer(BROWNIAN, Condition(reach=Barrier(5, 1, True))).log_p == pytest.approx(expected, abs=0.01)


def test_the_grid_on_an_excursion():
    """By reflection, 1 - exp(-2 a b) of the bridges from a to b in unit time stay positive."""
    end = {20: torch.tensor([0.5], dtype=torch.float64)}
    found = answer(
        dataclasses.replace(BROWNIAN, start=[0.2]), Condition(EXACT, end, stay=Barrier(0, 1, True))
    )
    assert abs(found.log_p - log_normal(0.5, 0.2, 1.0) - math.log(-math.expm1(-2 * 0.2 * 0.5))) < 0.005


@pytest.mark.parametrize("coordinates, y", [([0], [1.0]), ([1], [-1.5]), ([0, 1], [0.5, 1.0])])
def test_the_lattice_on_a_linear_oscillator(coordinates, y):
    model = Model("", lambda z: -z.sum(1), BROWNIAN.sd, [0.2, 0.0], 0.1, 12, n=2)
    sde, ts = Linear([[0.0, 1], [-1, -1]], [[0.0], [1]]), 0.1 * torch.arange(13).double()
    mean, sd, log_p = sde.conditioned(model.start, ts, 6, torch.eye(2)[coordinates], y)
    found = ending(model, picking("", coordinates), *y)
    assert max(abs(found.log_p - log_p), abs(found.means - mean[0]), abs(found.sds - sd[0])) < 1e-3


@torch.no_grad()
def brute_force(problem, num):
    """Forward paths and their weights, from nothing but what `fit` is given."""
    sde, x0, ts, given = problem.sde, problem.sde.x0, problem.sde.ts, problem.keywords
    x = x0.sample((num,)) if isinstance(x0, Distribution) else x0(num) if callable(x0) else x0.expand(num, -1)
    xs = [x]
    for t, h in zip(ts, ts.diff().tolist()):
        sigma = sde.g(t, x)
        kick = (
            sigma * torch.randn_like(x)
            if sigma.ndim == 2
            else sigma.mul(torch.randn_like(sigma[:, :1])).sum(2)
        )
        xs.append(x := x + h * sde.f(t, x) + math.sqrt(h) * kick)
    weights, reached = torch.ones(num, dtype=torch.float64), torch.zeros(num, dtype=torch.bool)
    for k, x in enumerate(xs):
        reached |= given["reach"](x) if "reach" in given else False
        weights *= reached | given["stay"](x) if "stay" in given and k else 1
    weights *= reached if "reach" in given else 1
    for k, y in zip(problem.condition.ys, torch.atleast_2d(given.get("y", torch.zeros(0)))):
        g, seen = given["observe"](xs[k]), ~y.isnan()
        if g.is_floating_point():
            law = given["likelihood"](g) if "likelihood" in given else Normal(g, given["noise_std"])
            weights *= law.log_prob(y.nan_to_num())[:, seen].sum(1).exp()
        else:
            weights *= (g == y)[:, seen].all(1)
    return torch.stack(xs), weights


@pytest.mark.parametrize("family", SEEDS)
def test_the_answers_agree_with_brute_force(family):
    compared = 0
    for seed in range(20):
        problem = generate(family, seed)
        c, found = problem.condition, problem.answer
        if (c.observation and c.observation.exact) or any(b and b.watched for b in (c.reach, c.stay)):
            continue
        xs, weights = brute_force(problem, 100_000)
        effective = float(weights.sum() ** 2 / weights.square().sum())
        if effective > 500:
            slack, compared = 4.5 / math.sqrt(effective) + 0.01, compared + 1
            means = problem.sde.standard(xs[problem.probes].double())[..., 0] @ weights / weights.sum()
            assert abs(weights.mean().log() - found.log_p) < slack, problem.words
            assert ((means - found.means).abs() < slack * found.sds).all(), problem.words
    assert compared >= 2
