"""Each trial's likelihood, against closed forms, lattices and brute force."""

import math

import numpy as np
import pytest
import torch
from scipy import integrate, special, stats

import torchsde_degenerate as td
from problems.exit_times import lattice, wald, wiener
from tests.helpers import SDE, Linear, rng

BOUNDS = {"up": lambda x: x[:, 0] - 1, "down": lambda x: -0.7 - x[:, 0]}
UP = {"up": BOUNDS["up"]}
TOLERANCE = 0.07  # Four times the promised error of the paths, and that of the steps.
# A linear SDE in one dimension is solved. A second coordinate, which no exit reads, leaves it to the paths.
BOTH_WAYS = pytest.mark.parametrize(("x0", "tolerance"), [(0.0, 1e-3), ([0.0, 0.0], TOLERANCE)])


def sde(drift, sigma=lambda x: 1):
    return SDE(lambda t, x: drift(x) + 0 * x, lambda t, x: sigma(x) + 0 * x)


def log_p(model, x0, end, *exits, per_subject=None, **options):
    bridge = td.fit(model, x0, [0, end], exits=td.Exits(*exits, **options), per_subject=per_subject)
    return bridge.log_likelihood(generator=rng()).detach().numpy()


@BOTH_WAYS
def test_two_bounds_far_into_both_tails(x0, tolerance):
    t = np.array([0.005, 0.1, 1, 4])
    found = log_p(sde(lambda x: 1.5), x0, 4, BOUNDS, [*t, *t], ["up"] * 4 + ["down"] * 4)
    assert found == pytest.approx([*wiener(t, 1.5, -0.7, 1), *wiener(t, -1.5, -1, 0.7)], abs=tolerance)
    assert found[0] < -90 and found[-1] < -10


@BOTH_WAYS
def test_many_trials_with_a_moving_bound_a_delay_lapses_and_censoring(x0, tolerance):
    at, by = np.linspace(0.01, 3, 400), ["up", None] * 200
    where = {"up": lambda x, t: x[:, 0] - 1 + 0.3 * t}
    found = log_p(sde(lambda x: 0.5), x0, 3, where, at, by, delay=0.2, lapse=0.05)
    density, staying = np.exp(wald((at - 0.2).clip(1e-9), 0.8, 1))
    expected = np.where(np.arange(400) % 2, 0.95 * staying + 0.05 * (3 - at) / 3, 0.95 * density + 0.05 / 3)
    assert found == pytest.approx(np.log(expected), abs=tolerance)


def test_two_bounds_that_curve_and_a_noise_that_grows():
    """x / (1 + t²) is a Brownian bridge to zero, on the clock t² / (1 + t²), between fixed bounds."""
    t, where = (
        np.linspace(0.2, 1.5, 30),
        {"up": lambda x, t: x - 1 - t * t, "down": lambda x, t: -x - 1 - t * t},
    )
    model, clock = SDE(lambda t, x: 0 * x, lambda t, x: (2 * t).sqrt() + 0 * x), t * t / (1 + t * t)
    tied = stats.norm.logpdf(1, 0, np.sqrt(1 - clock)) - stats.norm.logpdf(0)
    expected = wiener(clock, 0, -1, 1) + tied + np.log(2 * t / (1 + t * t) ** 2)
    assert log_p(model, 0.0, 1.5, where, t, ["down"] * 30) == pytest.approx(expected, abs=1e-3)


def test_a_leak_with_a_bound_that_curves():
    """x eᵗ is Brownian on the clock (e²ᵗ − 1) / 2, and on that the bound is straight."""
    t, where = np.linspace(0.05, 2, 40), {"up": lambda x, t: x - torch.exp(-t) + 0.2 * torch.sinh(t)}
    density, staying = wald(np.expm1(2 * t) / 2, 0.2, 1)
    found = log_p(sde(lambda x: -x), 0.0, 2, where, [*t, *t], ["up"] * 40 + [None] * 40)
    assert found == pytest.approx([*density + 2 * t, *staying], abs=1e-3)


def test_trials_too_late_for_the_integral_equation_are_left_to_paths():
    t = np.array([0.3, 1, 20])
    found, expected = log_p(sde(lambda x: 2), 0.0, 20, UP, t, [None] * 3), wald(t, 2, 1)[1]
    assert found[:2] == pytest.approx(expected[:2], abs=1e-3)
    assert found[2] == pytest.approx(expected[2], abs=TOLERANCE) and found[2] < -40


@pytest.mark.parametrize(("x0", "sigma", "t"), [(0.0, 0.001, 1.1), (1 - 2**-20, 1.0, 1.0)])
def test_exits_that_all_come_between_two_times_of_a_grid(x0, sigma, t):
    model, at = sde(lambda x: 1, lambda x: sigma), [t, 1.7]
    staying = np.exp(wald(np.array(at), 1, 1 - x0, sigma)[1])
    expected = np.log(0.9 * staying + 0.1 * (2 - np.array(at)) / 2)
    assert log_p(model, x0, 2, UP, at, [None] * 2, lapse=0.1) == pytest.approx(expected, abs=TOLERANCE)


@pytest.mark.parametrize(("before", "after"), [(1, 1.5), (100, 1)])
def test_a_bound_that_jumps(before, after):
    x, t = np.linspace(-4, 1, 5001)[:-1, None], np.array([0.45, 0.8])
    killed = stats.norm.pdf(x, 0, 0.37**0.5) - stats.norm.pdf(x, 2 * before, 0.37**0.5)
    expected = np.log((killed * np.exp(wald(t - 0.37, 0, after - x)[0])).sum(0) * 0.001)
    where = {"up": lambda x, t: x - torch.where(t < 0.37, before, after)}
    assert log_p(sde(lambda x: 0), 0.0, 1, where, t) == pytest.approx(expected, abs=TOLERANCE)


@pytest.mark.parametrize("is_gain", [False, True])
def test_a_bound_that_dips_briefly(is_gain):
    """A gain on the state has no effect at the start, which is zero."""

    def bound(t):
        return 8 - (8 - 0.2 * is_gain) * math.e ** -(((t - 0.4321) / 0.004) ** 2)

    random, h = np.random.default_rng(0), 2e-5
    x = 0.43**0.5 * random.standard_normal(20_000)
    for t in 0.43 + h * np.arange(200):
        x = (x := x + h**0.5 * random.standard_normal(len(x)))[x < bound(t)]
    where = (lambda x, t: x / bound(t) - 1) if is_gain else (lambda x, t: x - bound(t))
    found = log_p(sde(lambda x: 0), 0.0, 1, {"up": where}, [1.0], [None])
    assert found == pytest.approx(np.log(len(x) / 20_000), abs=0.04)


@pytest.mark.slow
@pytest.mark.parametrize("level", [0.5, 1.5])
@pytest.mark.parametrize("x0", [0.0, [0.0, 0.0]])
def test_a_leaky_neuron(level, x0):
    t = np.array([0.1, 0.3, 1, 3, 8])
    _, density, staying = lattice(lambda x: level - x, lambda x: 0.5 + 0 * x, -2, 1, t)
    found = log_p(sde(lambda x: level - x, lambda x: 0.5), x0, 8, UP, [*t, 3], ["up"] * 5 + [None])
    assert found == pytest.approx([*density, staying[3]], abs=TOLERANCE)
    assert found.min() < -16


@pytest.mark.slow
def test_a_drift_that_bends_and_a_noise_that_varies():
    t, parts = np.array([0.05, 0.3, 1.5]), (lambda x: 2 * x * (1 - x * x), lambda x: 0.7 + 0.2 * x)
    found = log_p(sde(*parts), 0.0, 2, BOUNDS, t, ["down"] * 3)
    assert found == pytest.approx(lattice(*parts, -0.7, 1, t)[0], abs=TOLERANCE)


@pytest.mark.slow
@pytest.mark.parametrize("level", [lambda x: (x - 0.15).abs() - 0.85, lambda x: (x - 1) * (x + 0.7)])
def test_one_exit_with_two_faces(level):
    t = np.array([0.1, 0.4, 1])
    expected = np.logaddexp(wiener(t, 0.5, -0.7, 1), wiener(t, -0.5, -1, 0.7))
    assert log_p(sde(lambda x: 0.5), 0.0, 1, {"out": level}, t) == pytest.approx(expected, abs=TOLERANCE)


def test_a_race_far_into_the_tail():
    t, where = np.array([0.02, 0.5, 3]), {j: lambda x, j=j: x[:, j] - 1 for j in range(2)}
    found = log_p(sde(lambda x: x.new_tensor([2, 1])), [0.0, 0.0], 3, where, t, [0, 1, 0])
    (first, first_stays), (second, second_stays) = wald(t, 2, 1), wald(t, 1, 1)
    assert found == pytest.approx(
        np.where([1, 0, 1], first + second_stays, second + first_stays), abs=TOLERANCE
    )


def assert_bins(model, x0, where, edges, times, ways):
    """The density's integral over each bin, by Gauss's rule, against the share of such paths."""
    nodes, weights = np.polynomial.legendre.leggauss(4)
    halves = np.diff(edges)[:, None] / 2
    at = (edges[:-1, None] + halves * (1 + nodes)).ravel()
    for way, name in enumerate(where):
        masses = (
            np.exp(log_p(model, x0, edges[-1], where, at, [name] * len(at))).reshape(-1, 4) * halves
        ) @ weights
        counts = np.histogram(times[ways == way], edges)[0]
        assert counts.min() > 100
        assert (abs(masses * len(times) / counts - 1) < 4 / counts**0.5 + 0.03).all()


@pytest.mark.slow
def test_two_accumulators_that_inhibit_each_other():
    random, h, A, b = np.random.default_rng(0), 1 / 400, -np.array([[1, 1.5], [1.5, 1]]), np.array([2, 1.5])
    x, times, ways = np.zeros((40_000, 2)), [], []
    for k in range(600):
        moved = x + h * (x @ A + b) + 0.7 * h**0.5 * random.standard_normal(x.shape)
        is_out = random.random(x.shape) < np.exp(-2 * (1 - x) * (1 - moved) / (0.49 * h))
        ways += list(is_out.argmax(1)[is_out.any(1)])
        times, x = times + [(k + 0.5) * h] * is_out.any(1).sum(), moved[~is_out.any(1)]
    model = sde(lambda x: x @ x.new_tensor(A) + x.new_tensor(b), lambda x: 0.7)
    where = {j: lambda x, j=j: x[:, j] - 1 for j in range(2)}
    rest = [math.inf] * len(x)
    assert_bins(
        model,
        [0.0, 0.0],
        where,
        np.array([0.1, 0.3, 0.7, 1.5]),
        np.array(times + rest),
        np.array(ways + rest),
    )


@pytest.mark.slow
def test_a_barrier_on_a_coordinate_with_no_noise():
    """An oscillator, whose later exits must not have crossed on an earlier swing."""
    random, h, (x, v), times = (
        np.random.default_rng(0),
        1 / 200,
        np.zeros((2, 40_000)),
        np.full(40_000, math.inf),
    )
    for k in range(1000):
        x += h / 2 * v
        v += -h * (4 * x + 0.5 * v) + 1.5 * h**0.5 * random.standard_normal(len(x))
        x += h / 2 * v
        times[(x > 0.8) & (times == math.inf)] = (k + 0.5) * h
    model = Linear([[0, 1], [-4, -0.5]], [[0], [1.5]])
    assert_bins(
        model, [0, 0], {"up": lambda x: x[:, 0] - 0.8}, np.array([0.5, 1, 2, 3.5, 5]), times, np.zeros(len(x))
    )


def test_an_early_exit_of_a_coordinate_with_no_noise():
    """So early, a path on the barrier is on its way out for the first time, and Rice's formula holds."""
    t = np.array([0.2, 0.3, 0.5])
    sd = np.sqrt(t**3 / 3)
    found = log_p(Linear([[0, 1], [0, 0]], [[0], [1]]), [0, 0], 1, UP, t)
    assert found == pytest.approx(stats.norm.logpdf(1, 0, sd) + np.log(1.5 / t), abs=TOLERANCE)
    assert found[0] < -150


def test_a_drift_that_varies_between_trials():
    t = np.array([0.05, 0.3, 1.5])
    model = sde(lambda x: x.flip(1) * x.new_tensor([1, 0]), lambda x: x.new_tensor([1, 0]))
    found = log_p(model, lambda num: (1 + torch.randn(num, 2)) * torch.tensor([0, 1]), 2, UP, t)
    assert found == pytest.approx(stats.norm.logpdf(1, t, np.sqrt(t + t * t)) - np.log(t), abs=TOLERANCE)


def test_a_drift_that_begins_late():
    model = SDE(lambda t, x: 3 * (t > 0.37) + 0 * x, lambda t, x: 1 + 0 * x)
    x, t = np.linspace(-4, 1, 5001)[:-1, None], np.array([0.45, 0.8])
    killed = stats.norm.pdf(x, 0, 0.37**0.5) - stats.norm.pdf(x, 2, 0.37**0.5)
    expected = np.log((killed * np.exp(wald(t - 0.37, 3, 1 - x)[0])).sum(0) * 0.001)
    assert log_p(model, 0.0, 1, UP, t) == pytest.approx(expected, abs=TOLERANCE)


def test_covariates_of_the_start_and_of_the_bound():
    height, t, starts, heights = torch.tensor(1.0), np.array([0.3, 0.3, 1]), [0, 0.5, 0], np.array([1, 1, 2])
    covariates = {"x0": starts, "height": heights}
    found = log_p(sde(lambda x: 1), 0.0, 1, {"up": lambda x: x - height}, t, per_subject=covariates)
    assert found == pytest.approx(wald(t, 1, heights - starts)[0], abs=1e-3)


@pytest.mark.parametrize(
    "noise", [{"noise_std": 0.2}, {"likelihood": lambda g: torch.distributions.Normal(g, 0.2)}]
)
def test_a_marker_that_is_followed_until_the_exit(noise):
    x, at, y = np.linspace(-4, 1, 1001)[:-1], [[0.3, 0.8], [0.5, 1.0]], [[0.4, 0.2], [-0.3, 0.1]]

    def moved(start, h):
        return stats.norm.pdf(x, start + 0.5 * h, h**0.5) * -np.expm1(-2 * (1 - start) * (1 - x) / h) * 0.005

    masses = [
        (moved(0, a) * stats.norm.pdf(x, u, 0.2)) @ moved(x[:, None], b - a) * stats.norm.pdf(x, v, 0.2)
        for (a, b), (u, v) in zip(at, y)
    ]
    expected = np.log([masses[0] @ np.exp(wald(0.4, 0.5, 1 - x)[0]), masses[1].sum()])
    exits = td.Exits(UP, [1.2, 1.0], ["up", None])
    bridge = td.fit(sde(lambda x: 0.5), 0.0, [0, 2], lambda x: x, at=at, y=y, exits=exits, **noise)
    assert bridge.log_likelihood(generator=rng()).detach().numpy() == pytest.approx(expected, abs=TOLERANCE)
    times, _, data = bridge.simulate(4000, generator=rng())
    assert torch.equal(data[:, 0, 1, 0].isnan(), times[:, 0] < 0.8)
    assert data[:, 0, 0].nanmean() == pytest.approx(moved(0, 0.3) @ x / moved(0, 0.3).sum(), abs=0.035)


@pytest.mark.slow
def test_code_that_cannot_be_traced():
    t, model = np.array([0.4]), sde(lambda x: torch.as_tensor(np.full_like(x.detach().numpy(), 0.5)))
    where = {"up": lambda x, t: x[:, 0] - 1 + 0.3 * float(t)}
    assert log_p(model, 0.0, 1, where, t) == pytest.approx(wald(t, 0.8, 1)[0], abs=TOLERANCE)


@pytest.mark.slow
@pytest.mark.parametrize("lapse", [0, 0.02])
def test_a_fast_filter_before_the_decision_is_not_taken_for_a_lapse(lapse):
    """The filter delays the drift by its time constant, which moves the bound by as much drift."""
    model = SDE(
        lambda t, x: torch.stack([x[:, 1], (1.5 - x[:, 1]) / 0.004], 1),
        lambda t, x: x.new_tensor([1, 0]) + 0 * x,
    )
    t = np.array([0.3, 1, 2.5])
    expected = np.log((1 - lapse) * np.exp(wald(t, 1.5, 1 + 1.5 * 0.004)[0]) + lapse / 3)
    assert log_p(model, [0.0, 0.0], 3, UP, t, lapse=lapse) == pytest.approx(expected, abs=TOLERANCE)


@pytest.mark.slow
def test_a_neuron_that_is_silent_for_hundreds_of_time_constants():
    """The chance of that decays at one over Siegert's mean time."""
    mean = math.sqrt(math.pi) * integrate.quad(lambda x: special.erfcx(-x), 0, 3)[0]
    found = log_p(sde(lambda x: -x), 0.0, 400, {"spike": lambda x: x[:, 0] - 3}, [300], [None], lapse=0.02)
    assert found == pytest.approx([math.log(0.98 * math.exp(-300 / mean) + 0.02 / 4)], abs=TOLERANCE)


def test_a_trial_that_needs_too_many_steps_to_be_stable_is_refused():
    with pytest.raises(ValueError, match="so stiff"):
        log_p(sde(lambda x: -1e5 * x), 0.0, 3, {"up": lambda x: x[:, 0] - 0.01}, [2], lapse=0.02)


@pytest.mark.slow
def test_an_estimate_from_long_silent_trials_is_not_left_to_the_lapses():
    """At 2.5 sds over root two, the times are all but exponential, with Siegert's mean."""

    def log_likelihood(level):
        mean = math.sqrt(math.pi) * integrate.quad(lambda x: special.erfcx(-x), 0, level)[0]
        return np.log(0.98 * np.exp(-at / mean) / mean + 0.02 / 300).sum()

    at, level = np.array([40.0, 110, 180, 260]), torch.nn.Parameter(torch.tensor(2.4))
    exits = td.Exits({"spike": lambda x: x[:, 0] - level}, at, lapse=0.02)
    found = td.estimate(sde(lambda x: -x), 0.0, [0, 300], exits=exits, seed=0, progress=False)
    best = max(np.linspace(2, 3, 201), key=log_likelihood)
    assert float(found.values["level"]) == pytest.approx(best, abs=0.3 * float(found.std_errors["level"]))
    assert found.log_likelihood == pytest.approx(log_likelihood(best), abs=0.3)


@pytest.mark.slow
def test_a_passenger_that_is_stiff_near_one_bound_loses_no_path():
    def drift(t, x):
        rate = 300 * torch.sigmoid(30 * (x[:, 0] - 0.6))
        return torch.stack([0 * rate + 0.5, rate * (1 - x[:, 1]) - x[:, 1]], 1)

    model, t = SDE(drift, lambda t, x: x.new_tensor([1, 0]) + 0 * x), np.array([1.5])
    found = log_p(model, [0.0, 0.0], 3, BOUNDS, t, ["up"], lapse=0.01)
    assert found == pytest.approx(np.log(0.99 * np.exp(wiener(t, 0.5, -0.7, 1)) + 0.01 / 6), abs=TOLERANCE)
