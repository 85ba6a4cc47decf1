"""The answers of the generator of random problems, against other methods."""

import dataclasses
import math
import random

import pytest
import torch
from torch.distributions import Distribution, Normal

from problems.generated import generate
from problems.generated.conditions import Barrier, Condition, Observation, picking
from problems.generated.filters import kalman, on_nodes
from problems.generated.models import Model
from problems.generated.peaks import climb, posterior
from problems.generated.reference import free_law, solve
from problems.generated.systems import draw_linear_system, draw_nonlinear_system
from problems.generated.writing import Written
from tests.helpers import Linear, log_normal

EXACT = picking("", [0])
BROWNIAN = Model("", lambda z: 0 * z[:, 0], lambda z: 1 + 0 * z[:, 0], [0.0], 0.05, 20)


def test_a_seed_gives_one_problem_and_leaves_the_global_state():
    once = generate("series", 2)
    torch.manual_seed(1)
    states = torch.get_rng_state(), random.getstate()
    again = generate("series", 2)
    assert (once.words, once.answer.log_p) == (again.words, again.answer.log_p)
    assert torch.equal(states[0], torch.get_rng_state()) and states[1] == random.getstate()


def answer(model, condition, is_euler=True):
    return solve(model, condition, [model.steps // 2], free_law(model)[2], is_euler)


def ending(model, observation, *y, is_euler=True):
    return answer(model, Condition(observation, {model.steps: torch.tensor(y).double()}), is_euler)


@pytest.mark.parametrize(
    "y, log_p, is_euler",
    [
        (0.2, -0.1245, True),
        (0.02, 1.878, True),
        (0.003, 3.214, True),
        (0.2, -0.138, False),
        (0.02, 1.912, False),
    ],
)
def test_the_grid_on_a_square_root_diffusion(y, log_p, is_euler):
    """Here z = 4 x, for x from 0.1 with the drift 0.1 - x and σ = 0.8 √x."""
    model = Model(
        "", lambda z: 0.4 - z[:, 0], lambda z: 1.6 * z[:, 0].clamp_min(0).sqrt(), [0.4], 0.05, 20, 1, True
    )
    assert ending(model, EXACT, 4 * y, is_euler=is_euler).log_p + math.log(4) == pytest.approx(
        log_p, abs=0.01
    )


def test_the_grid_on_noise_that_stops_at_a_level():
    model = dataclasses.replace(BROWNIAN, sd=lambda z: (z[:, 0] > 0).double(), start=[1.0], vanishes=True)
    assert ending(model, EXACT, -0.05).log_p == pytest.approx(0.268, abs=0.01)


def test_the_grid_tells_roots_from_jumps():
    expected = float(log_normal(0.3 + 1.5 * torch.arange(-9, 10), 0, 1.0).logsumexp(0))
    assert ending(BROWNIAN, Observation("", lambda z: z % 1.5), 0.3).log_p == pytest.approx(
        expected, abs=1e-3
    )


@pytest.mark.parametrize("is_euler", [True, False])
def test_the_grid_on_a_watched_barrier(is_euler):
    expected = math.log(math.erfc(5 / math.sqrt(2)))  # By reflection.
    assert answer(BROWNIAN, Condition(reach=Barrier(5, 1, True)), is_euler).log_p == pytest.approx(
        expected, abs=0.01
    )


@pytest.mark.parametrize("is_euler", [True, False])
def test_the_grid_on_an_excursion(is_euler):
    """By reflection, 1 - exp(-2 a b) of the bridges from a to b in unit time stay positive."""
    end = {20: torch.tensor([0.5], dtype=torch.float64)}
    found = answer(
        dataclasses.replace(BROWNIAN, start=[0.2]), Condition(EXACT, end, stay=Barrier(0, 1, True)), is_euler
    )
    assert abs(found.log_p - log_normal(0.5, 0.2, 1.0) - math.log(-math.expm1(-2 * 0.2 * 0.5))) < 0.005


@pytest.mark.parametrize("coordinates, y", [([0], [1.0]), ([1], [-1.5]), ([0, 1], [0.5, 1.0])])
def test_the_lattice_on_a_linear_oscillator(coordinates, y):
    model = Model("", lambda z: -z.sum(1), BROWNIAN.sd, [0.2, 0.0], 0.1, 12, n=2)
    sde, ts = Linear([[0.0, 1], [-1, -1]], [[0.0], [1]]), 0.1 * torch.arange(13).double()
    mean, sd, log_p = sde.conditioned(model.start, ts, 6, torch.eye(2)[coordinates], y, euler=True)
    found = ending(model, picking("", coordinates), *y)
    assert max(abs(found.log_p - log_p), abs(found.means - mean[0]), abs(found.sds - sd[0])) < 1e-3


@torch.no_grad()
def brute_force(problem, num):
    """Forward paths and their weights, from nothing but what `fit` is given."""
    sde, x0, ts, given = problem.sde, problem.sde.x0, problem.sde.ts, problem.keywords
    x = x0.sample((num,)) if isinstance(x0, Distribution) else x0(num) if callable(x0) else x0.expand(num, -1)
    xs = [x]
    for t, h in zip(ts, ts.diff().tolist()):
        b, sigma = sde.f_and_g(t, x) if hasattr(sde, "f_and_g") else (sde.f(t, x), sde.g(t, x))
        kick = (
            sigma * torch.randn_like(x)
            if sigma.ndim == 2
            else sigma.mul(torch.randn_like(sigma[:, :1])).sum(2)
        )
        xs.append(x := x + h * b + math.sqrt(h) * kick)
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


@pytest.mark.slow
@pytest.mark.parametrize("family", ["endpoint", "series", "path", "modes", "linear"])
def test_the_answers_of_eulers_chain_agree_with_brute_force(family):
    compared = 0
    for seed in range(40 if family in ("modes", "linear") else 20):
        problem = generate(family, seed)
        c, found = problem.condition, problem.answer
        if (c.observation and c.observation.exact) or any(b and b.watched for b in (c.reach, c.stay)):
            continue
        if len(c.ys) > 10:
            continue
        xs, weights = brute_force(problem, 100_000)
        effective = float(weights.sum() ** 2 / weights.square().sum())
        if effective > 500:
            slack, compared = 4.5 / math.sqrt(effective) + 0.01, compared + 1
            means = (
                problem.sde.standard(xs[problem.probes].double())[..., problem.coordinate]
                @ weights
                / weights.sum()
            )
            assert abs(weights.mean().log() - found.log_p) < slack, problem.words
            assert ((means - found.means).abs() < slack * found.sds).all(), problem.words
        if compared == 3:
            break
    assert compared >= 2


def test_the_lattice_in_continuous_time_on_a_drift_that_jumps():
    """Brownian motion with dry friction has a closed form (Touchette, Van der Straeten and Just, 2010)."""
    model, (a, x0, y) = (
        dataclasses.replace(BROWNIAN, drift=lambda z: -3 * z[:, 0].sign(), start=[0.5]),
        (3, 0.5, 1.5),
    )
    moving = math.exp(-(a**2) / 2 - a * (y - x0) - (y - x0) ** 2 / 2) / math.sqrt(2 * math.pi)
    resting = a * math.exp(-2 * a * y) * math.erfc((y + x0 - a) / math.sqrt(2)) / 2
    assert ending(model, EXACT, y, is_euler=False).log_p == pytest.approx(
        math.log(moving + resting), abs=0.002
    )


def batched(constants):
    return {name: torch.tensor([[value]]).double() for name, value in ({"gain": 1.0} | constants).items()}


def seen_at(system, steps, values):
    y = torch.full((system.steps + 1, 1), math.nan, dtype=torch.float64)
    y[steps, 0] = torch.as_tensor(values).double()
    return y


@pytest.mark.parametrize("seed", range(8))
def test_the_exact_filter_is_the_limit_of_eulers(seed):
    system = draw_linear_system(random.Random(seed), 6, False)
    p, values = batched(system.constants | {"sd(level)": 0.5}), []
    for split in (1, 256, 512):
        finer = dataclasses.replace(system, h=system.h / split, steps=6 * split)
        finer.pulse = tuple(time - 1e-9 for time in system.pulse)
        y = seen_at(finer, [2 * split, 3 * split, 6 * split], [0.3, -0.1, 0.5])
        log_p, mean, variance = kalman(finer, p, split > 1, 0.2, 0.3, y, torch.full_like(y, 0.2), [4 * split])
        values.append(torch.cat([log_p, mean[0], variance[0]]))
    torch.testing.assert_close(values[0], 2 * values[2] - values[1], atol=1e-3, rtol=1e-3)


def test_a_random_effect_is_the_likelihood_averaged_over_it():
    system = draw_linear_system(random.Random(0), 12, True, ["dose"])
    y, p = seen_at(system, [4, 7, 12], [0.3, 0.6, 0.5]), batched(system.constants)
    effects = torch.linspace(-4, 4, 401).double()
    each = {name: one.expand(401, 1) for name, one in p.items()} | {"level": p["level"] + effects[:, None]}
    given = kalman(system, each, True, 0, 0, y.expand(-1, 401), torch.full_like(y, 0.2))[0]
    found = kalman(system, p | batched({"sd(level)": 0.5}), True, 0, 0, y, torch.full_like(y, 0.2))[0]
    assert abs(found - (given + log_normal(effects, 0, 0.5)).logsumexp(0) - math.log(0.02)) < 1e-6


@pytest.mark.parametrize("is_euler", [True, False])
@pytest.mark.parametrize("seed", range(3))
def test_the_filter_on_nodes_agrees_with_the_cells(seed, is_euler):
    system = draw_nonlinear_system(random.Random(seed), 20)
    p, y = batched(system.constants), seen_at(system, [5, 9, 20], [0.9, -0.4, -1.1])
    found = on_nodes(system, p, is_euler, 0.5, y[:, 0], lambda p, z: Normal(z, 0.2))
    parts = (
        (lambda z: system.drift(system.constants, z.new_zeros(()), z)[:, 0]),
        lambda z: system.noise(system.constants, z)[:, 0],
    )
    model = Model("", *parts, Normal(torch.zeros(1).double(), 0.5), system.h, system.steps)
    condition = Condition(picking("", [0], noise_std=0.2), {k: y[k] for k in (5, 9, 20)})
    assert abs(found - answer(model, condition, is_euler).log_p) < 0.002


@pytest.mark.parametrize("warp", ["sinh", "shear"])
def test_curved_coordinates_keep_the_law_by_itos_formula(warp):
    systems = (draw_linear_system(random.Random(seed), 10, False) for seed in range(99))
    system = next(one for one in systems if "two noisy" in one.words)
    sde = Written(system, random.Random(0))
    sde.warp, sde.noise_type, sde.dtype = warp, "general", torch.float64
    z, t = torch.tensor([0.4, -0.7]).double(), torch.tensor(0.3).double()
    b, sd = system.drift(system.constants, t, z), system.noise(system.constants, z)
    slope, bend = torch.func.jacrev(sde.state)(z), torch.func.hessian(sde.state)(z).diagonal(0, 1, 2)
    given = sde.t0 + sde.second * t, sde.state(z)[None]
    found = sde._drift(*given)[0] * sde.second, sde._diffusion(*given)[0] * math.sqrt(sde.second)
    torch.testing.assert_close(found, (slope @ b + bend @ sd**2 / 2, slope * sd), atol=0, rtol=1e-5)


def test_the_peaks_and_moments_of_a_known_mixture():
    def log_joint(u):
        terms = [
            log_normal(u, mean, sd).sum(1) + math.log(mass) for mean, sd, mass in [(1, 0.1, 3), (-1, 0.2, 1)]
        ]
        return torch.logaddexp(*terms)

    peaks = climb(log_joint, torch.tensor([[-0.5, -1.5], [0.7, 1.4], [1.2, 0.9]]).double())
    assert [round(float(peak.errors[0]), 3) for peak in peaks] == [0.1, 0.2]
    mean, sd, log_evidence = posterior(log_joint, peaks, 2048)
    assert max(abs(mean[0] - 0.5), abs(sd[1] - math.sqrt(0.7675)), abs(log_evidence - math.log(4))) < 0.01
