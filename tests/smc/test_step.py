"""The step alone makes the answer right, however bad the proposal and the twist."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.helpers import TS, bistable, log_normal, rng
from torchsde_degenerate._base.linalg import cholesky_pair
from torchsde_degenerate._compile.scan import Hook, Kernel
from torchsde_degenerate._proposals.defensive import OpenEndedLaw, Shares, Stretch, defended
from torchsde_degenerate._proposals.starts import Source, StartLaw
from torchsde_degenerate._sde.chain import START, Chain
from torchsde_degenerate._sde.grid import Grid
from torchsde_degenerate._sde.start import Start
from torchsde_degenerate._smc.genealogy import Families, History
from torchsde_degenerate._smc.laws import FullScale, GaussianLaw, LowRankScale, MixedScale, TriangularScale
from torchsde_degenerate._smc.protocols import Condition
from torchsde_degenerate._smc.splitting import PathSplitter
from torchsde_degenerate._smc.step import EVERY_TIME, System, unborn
from torchsde_degenerate._smc.weights import log_mean

GRID, DATA, NOISE = TS[:11], {3: 0.9, 6: 0.1, 10: -0.4}, 0.4
REPEATS, COUNT = 6000, 12  # Systems so small that a bias of order 1/N would show.


class Seen(Condition):
    def update(self, k, memory, transition, x, generator):
        return {}, log_normal(x[:, 0], DATA[k + 1], NOISE) if k + 1 in DATA else None


class Bad:
    """Pushes away from the data, with the wrong width, and favours the wrong particles."""

    checkpoints = range(10)

    def __init__(self, push, width, twist):
        self.push, self.width, self.twist = push, width, twist

    def draws(self, system, free):
        def begin(k, state):
            StartLaw(Source(system.chain.start), state.lanes).sample(system.generator).enter(state)

        laws = Kernel(bad_law, free[1:], {"push": self.push, "width": self.width})
        return [Hook(begin, [START]), laws, *self.drawing(system, free[1:])]

    def drawing(self, system, steps):
        return [Hook(lambda k, state: self.law(k, state).sample(system.generator).enter(state), steps)]

    def law(self, k, state):
        return state["law"]

    def log_twist(self, k, state):
        return self.twist * (3 * state["x"][:, 0] + k).cos()

    def twists(self):
        return []


def bad_law(push, width, x):
    scale = TriangularScale(torch.full_like(x, math.log(width)), x[:, :0])
    return {"law": GaussianLaw(push * (1 + x.sin()), [scale])}


def chain_of(sde):
    start = Start(torch.tensor([0.5]).double(), sde)
    return Chain.on(Grid(GRID.double()), sde, start)


def by_grid(sde, value=lambda x: 1):
    """E[value(X₂) × the likelihood]."""
    x = torch.linspace(-4, 4, 801).double()

    def kernel(start):
        return log_normal(x, start + 0.05 * sde.f(0, start), 0.05**0.5).exp() * 0.01

    mass = kernel(x.new_tensor([[0.5]]))[0]
    for node in range(2, 11):
        mass = mass @ kernel(x[:, None]) * (value(x) if node == 2 else 1)
        mass = mass * (log_normal(x, DATA[node], NOISE).exp() if node in DATA else 1)
    return mass.sum()


def sampled(sde, proposal, resample_below, repeats=REPEATS, count=COUNT):
    history, families = History([2], (repeats * count, 1), GRID), Families()
    first = unborn(repeats, count, torch.device("cpu"))
    steps, observers = range(START, 10), [history, families]
    particles = System(chain_of(sde), Seen(), proposal, steps, first, rng(), observers, resample_below).run()
    return (
        particles.log_weights.view(repeats, count),
        history.paths().view(repeats, count),
        families,
        particles,
    )


def assert_mean(values, expected):
    error = float(values.std()) / len(values) ** 0.5
    assert abs(values.mean() - expected) < 4.5 * error < 0.2 * abs(expected)


@pytest.mark.parametrize("resample_below", [0, 0.5, 2], ids=["never", "when due", "always"])
@pytest.mark.parametrize("proposal", [Bad(0, 1, 0), Bad(0.1, 1.2, 0.7), Bad(-0.15, 0.92, -0.7)])
@torch.no_grad()
def test_bad_proposals_and_twists_leave_the_likelihood_unbiased_and_the_law_right(proposal, resample_below):
    sde = bistable()
    log_weights, xs, _, _ = sampled(sde, proposal, resample_below)
    assert_mean(log_mean(log_weights).exp(), by_grid(sde))
    assert_mean((log_weights.exp() * xs).mean(1), by_grid(sde, lambda x: x))
    assert_mean((log_weights.exp() * xs**2).mean(1), by_grid(sde, lambda x: x**2))


class Mixed(Bad):
    """Has free paths among its own, at each step afresh."""

    def law(self, k, state):
        return OpenEndedLaw(state["law"], 0.3, state if k else None)


class Delayed(Bad):
    """Has paths that follow the SDE at first."""

    checkpoints = ()

    def drawing(self, system, steps):
        return defended([Stretch(range(10), Shares(0.1, 0, 0.1, 0.5))], GRID.diff(), 1, None, None)


class Absurd(Delayed):
    """Only its free paths count, and they are very unlikely under its law."""

    def drawing(self, system, steps):
        return defended([Stretch(range(10), Shares(free=0.5))], GRID.diff(), 1, None, None)


@pytest.mark.parametrize(
    "proposal", [Mixed(-0.4, 0.7, 0), Delayed(-0.4, 0.7, 0), Absurd(20, 1, 0), Absurd(1e6, 1, 0)]
)
@torch.no_grad()
def test_laws_that_wrap_another_leave_the_answer_unbiased(proposal):
    sde = bistable()
    log_weights, xs, _, _ = sampled(sde, proposal, 0.5)
    assert_mean(log_mean(log_weights).exp(), by_grid(sde))
    assert_mean((log_weights.exp() * xs**2).mean(1), by_grid(sde, lambda x: x**2))


@torch.no_grad()
def test_rounding_gives_no_free_path_a_great_weight():
    log_weights = sampled(bistable(), Absurd(1e13, 1, 0), 0.5)[0]
    greatest = math.log(2) + len(DATA) * float(log_normal(0.0, 0.0, NOISE))
    assert log_weights.max() <= greatest + 1e-6
    assert log_mean(log_weights.flatten()) < math.log(by_grid(bistable())) + 0.1


@torch.no_grad()
def test_splitting_around_the_wrong_marginals_leaves_the_answer_unbiased():
    sde, generator, sums = bistable(), rng(), []
    wrong = dict.fromkeys([2, 4, 7], (torch.tensor([1.0]), torch.tensor([0.02])))
    for _ in range(150):
        splitting, history = PathSplitter(wrong), History([2], (200, 1), GRID)
        proposal = Bad(0.1, 1.2, 0)
        proposal.checkpoints = wrong
        proposal.log_twist = lambda k, state, own=splitting: own.log_twist(
            k, state["x"], state["log_weights"]
        )
        first, steps, observers = unborn(1, 200, torch.device("cpu")), range(START, 10), [splitting, history]
        last = System(chain_of(sde), Seen(), proposal, steps, first, generator, observers, EVERY_TIME).run()
        sums.append((last.log_weights.exp() * history.paths().flatten() ** 2).mean())
    assert_mean(torch.stack(sums), by_grid(sde, lambda x: x**2))


@pytest.mark.parametrize("resample_below", [0, 2])
def test_the_step_carries_gradients(resample_below):
    rate = torch.tensor(3.0, dtype=torch.float64, requires_grad=True)
    sde = bistable(lambda x: rate * x * (1 - x**2))
    log_weights = sampled(sde, Bad(-0.1, 1.1, 0.3), resample_below, repeats=20_000)[0]
    parts = [
        torch.autograd.grad(part.exp().mean(), rate, retain_graph=True)[0] for part in log_weights.chunk(10)
    ]
    assert_mean(torch.stack(parts), torch.autograd.grad(by_grid(sde), rate)[0])


@pytest.mark.parametrize("resample_below", [0, 0.5, 2])
@torch.no_grad()
def test_one_run_tells_the_variance_of_its_likelihood(resample_below):
    log_weights, _, families, particles = sampled(bistable(), Bad(0, 1.1, 0.5), resample_below, 400, 1000)
    assert 0.75 < families.variance(particles).mean() / log_mean(log_weights).var() < 1.33


@settings(max_examples=15)
@given(
    d=st.integers(2, 5), seed=st.integers(0, 99), kind=st.sampled_from(["full", "low", "mixed", "triangle"])
)
def test_a_law_has_the_density_that_it_claims(d, seed, kind):
    def draw(*shape):
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    generator, num, eye = rng(seed), 300, torch.eye(d).double()
    if kind == "full":
        factor = draw(num, d, d)
        root, inverse = cholesky_pair(factor @ factor.mT + eye)
        scale = FullScale(root, inverse, root.logdet())
    elif kind == "low":
        along, factor = torch.nn.functional.normalize(draw(num, 1, d), dim=2), draw(num, 1, 1).exp()
        scale = LowRankScale(along, (1 - factor) * along, along / factor, factor.log().flatten())
    elif kind == "mixed":
        triangle, matrix = eye[1:, 1:] + 0.2 * draw(num, d - 1, d - 1).tril(), eye + 0.2 * draw(1, d, d)
        scale = MixedScale(triangle, matrix, matrix.inverse(), (triangle.det() * matrix.det()).abs().log())
    else:
        scale = TriangularScale(draw(num, d), draw(num, d * (d - 1) // 2))
    law = GaussianLaw(draw(num, d), [scale])
    root = torch.stack([scale.apply(one.expand(num, d)) for one in eye], 2)
    covariance = root @ root.mT
    noise, log_ratio, _ = law.sample(generator)
    density = torch.distributions.MultivariateNormal(law.mean, covariance).log_prob(noise)
    torch.testing.assert_close(
        log_ratio, log_normal(noise, 0, noise.new_ones(())).sum(1) - density, atol=1e-5, rtol=0
    )

    axes = torch.linalg.qr(draw(d, d)).Q
    across, log_density = law.across(axes[None, :1], draw(num, d))
    marginal = torch.distributions.MultivariateNormal(
        law.mean @ axes[1:].T, axes[1:] @ covariance @ axes[1:].T
    )
    torch.testing.assert_close(log_density, marginal.log_prob(across @ axes[1:].T), atol=1e-5, rtol=0)
