"""A law of noise computes its own density ratio, so each must be shown to leave the chain's law as it is.

Under any of them the ratio has mean one, and the weighted noise has the chain's moments.
"""

import math

import pytest
import torch
from torch.distributions import Categorical, LogNormal, MixtureSameFamily, Normal, Poisson

from tests.helpers import TS, brownian, fit, rng
from torchsde_degenerate._compile.scan import Hook, Scan
from torchsde_degenerate._compile.state import State
from torchsde_degenerate._proposals.candidates import with_candidates
from torchsde_degenerate._proposals.defensive import OpenEndedLaw, Shares, Stretch, defended
from torchsde_degenerate._proposals.starts import Source, StartLaw, fit_source, start_within
from torchsde_degenerate._sde.start import Start
from torchsde_degenerate._smc.laws import FullScale, GaussianLaw, LowRankScale, MixedScale, TriangularScale

N, STEPS = 40_000, 3
MEAN = torch.tensor([0.3, -0.2]).double().expand(N, 2)
MATRIX = torch.tensor([[[1.1, 0.0], [0.2, 0.9]]]).double()
ROW = torch.tensor([[[0.6, 0.8]]]).double()
FULL = FullScale(MATRIX, MATRIX.inverse(), MATRIX.logdet())
SCALES = {
    "full": FULL,
    "low rank": LowRankScale(0.1 * ROW, ROW, ROW / 9, MATRIX.new_tensor([0.9]).log()),
    "triangular": TriangularScale(0.3 * MEAN, MEAN[:, :1]),
    "mixed": MixedScale(MATRIX.new_full((N, 1, 1), 1.2), *FULL[:2], FULL.log_det + math.log(1.2)),
}


def assert_means(log_ratio, values, means):
    terms = log_ratio.exp()[:, None] * torch.cat([torch.ones(N, 1), values], 1)
    errors = terms.std(0) / math.sqrt(N)
    assert (
        errors[0] < 0.02 and ((terms.mean(0) - torch.tensor([1, *means])).abs() <= 4.5 * errors + 1e-6).all()
    )


def assert_standard(noise, log_ratio):
    size = noise.shape[1]
    assert_means(log_ratio, torch.cat([noise, noise.square()], 1), [0] * size + [1] * size)


@pytest.mark.parametrize("kind", SCALES)
def test_a_gaussian(kind):
    assert_standard(*GaussianLaw(MEAN, [SCALES[kind]]).sample(rng())[:2])


@pytest.mark.parametrize("kind", SCALES)
def test_the_part_that_a_landing_leaves_free(kind):
    noise, log_density = GaussianLaw(MEAN, [SCALES[kind]]).across(ROW, torch.randn(N, 2).double())
    across = noise @ noise.new_tensor([[0.8], [-0.6]])
    assert_standard(across, Normal(0, 1).log_prob(across[:, 0]) - log_density)


@pytest.mark.parametrize(
    "shares",
    [*(Shares(**{name: 0.4}) for name in Shares._fields), Shares(0.1, 0.2, 0.1, 0.2)],
    ids=[*Shares._fields, "all"],
)
def test_a_defensive_mixture(shares):
    assert_standard(*drawn(defence(shares)))


def defence(shares, leaps=None, inflation=None):
    return defended([Stretch(range(STEPS), shares)], torch.ones(STEPS).double(), 2, leaps, inflation)


@torch.no_grad()
def drawn(stages):
    """The noise of all steps, and its log ratio."""

    def steer(k, state):
        state["law"] = GaussianLaw(MEAN + (0.2 * state["noise"].tanh() if k else 0), [FULL])

    steps, draws = range(STEPS), []
    keep = Hook(lambda k, state: draws.append((state["noise"], state["log_ratio"])), steps)
    state = State(N, MEAN.device, log_weights=torch.zeros(N).double())
    Scan([Hook(steer, steps), *stages, keep], state, steps, rng(), is_hot=True).run()
    noise, log_ratios = zip(*draws)
    return torch.cat(noise, 1), sum(log_ratios)


def test_free_paths_before_a_landing_that_may_come_at_any_step():
    def draw(k, state):
        OpenEndedLaw(state["law"], 0.4, state if k else None).sample(rng(k)).enter(state)

    assert_standard(*drawn([Hook(draw, range(STEPS))]))


def test_a_choice_among_candidates():
    draws = defence(Shares(free=0.1, amplified=0.2, kicked=0.1))
    assert_standard(
        *drawn(with_candidates(draws, STEPS - 1, lambda state, noise: noise[:, 0].tanh(), rng(1)))
    )


def test_delayed_paths_that_leap():
    leaps = 0.7 * torch.randn(3, 2, 2, generator=rng()).double()
    assert_standard(*drawn(defence(Shares(free=0.1, delayed=0.6), leaps)))


def test_amplified_noise_is_weighted_to_the_amplified_chain():
    noise, log_ratio = drawn(defence(Shares(free=0.1), inflation=MEAN.new_full((1, 1, 1), 2)))
    assert_standard(noise / 2, log_ratio)


def test_a_mixture_of_guides():
    bridge = fit(brownian(), 0.0, TS, torch.square, at=[1.0], y=[1.0], noise_std=0.2, method="euler")
    model = bridge._parts[0].model
    assert len(model.series_guide.modes) > 1
    transition = model.chain.transition(10, 0.3 * torch.randn(N, 1, generator=rng(1)).double())
    shift, scale = model.series_guide.step_law(10, transition)
    assert_standard(*GaussianLaw(shift, [scale]).sample(rng())[:2])


@pytest.mark.parametrize("kind", ["normal", "positive", "peaks", "counts", "labels", "drawn"])
def test_a_start(kind):
    law = {
        "positive": LogNormal(0.0, 0.5),
        "peaks": MixtureSameFamily(
            Categorical(torch.tensor([0.9, 0.1])), Normal(torch.tensor([0.0, 3]), 0.3)
        ),
        "counts": Poisson(2.0),
        "labels": Categorical(torch.tensor([0.7, 0, 0.3])),
    }.get(kind, Normal(1.0, 0.5))
    start = Start((lambda num: law.sample((num,))) if kind == "drawn" else law, None)
    guess = Source(start, inside=start_within(start, lambda x: x[:, 0] - 1.5, rng()), caution=0.2)
    source = fit_source(guess, lambda x: -0.2 * (x[:, 0] - 2).square(), rng())
    noise, log_ratio, _ = StartLaw(source, N).sample(rng(1))
    assert_means(log_ratio, start.next(noise), [0.6 if kind == "labels" else float(law.mean)])
