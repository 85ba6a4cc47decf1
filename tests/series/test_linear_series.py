"""Gaussian and exact series of linear SDEs, against a Kalman filter."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributions import Independent, MultivariateNormal, Normal

import torchsde_degenerate as td
from tests.helpers import SDE, Linear, assert_log_p, brownian, euler_fit, first, fit, rng, whole
from tests.series.smoothers import NAN, assert_smooths, double, grid, kalman

X0, TS, AT = [0.5, 0.0], grid(2, 20), [0.4, 0.8, 1.1, 1.6]
Y = double([[0.5, -0.3], [0.2, -0.9], [-0.1, -0.7], [-0.3, 0.2]])
GAPPED = double([[0.5, NAN], [NAN, NAN], [NAN, -0.7], [-0.3, 0.2]])
BOTH, POSITION = torch.eye(2), [[1, 0]]


def spring():
    """A position with no noise of its own, and its velocity."""
    return Linear([[0.0, 1], [-2, -0.5]], [[0.0], [1]])


def draw(bridge, y=None, num=2000):
    return bridge.sample(y, num, generator=rng())


def check(sde, x0, ts, H, at, y, noise=0.0, prior_sd=0.0, start=None, least_ess=0.5, method=None):
    observe = lambda x: x @ double(H).to(x).T  # noqa: E731
    bridge = fit(sde, x0 if start is None else start, ts, observe, at=at, y=y, noise_std=noise, method=method)
    assert bridge.losses == []
    assert_smooths(
        draw(bridge), kalman(sde, x0, bridge.ts, H, at, y, noise, prior_sd, bool(method)), least_ess
    )
    return bridge


@pytest.mark.parametrize("y", [Y, GAPPED], ids=["whole", "gapped"])
@pytest.mark.parametrize(
    "noise",
    [0.2, 1e-4, 0.0, [0.0, 0.3], [0.05, 0.0], [[0.1, 0], [0, 0], [0, 0.3], [1, 0.01]]],
    ids=["noisy", "sharp", "exact", "exact-position", "exact-velocity", "by-time"],
)
def test_every_mixture_of_exact_and_noisy_values(noise, y):
    check(spring(), X0, TS, BOTH, AT, y, noise)


def test_a_coordinate_with_no_noise_is_exact_at_every_step():
    path = td.record(spring(), torch.tensor([X0]), TS).xs[:, 0]
    check(spring(), X0, TS, POSITION, TS, path[:, 0])


def test_a_whole_path_of_exact_values_has_the_euler_density():
    y = double([0.1, -0.2, 0.3, 0.25, 0.7])
    out = draw(fit(brownian(), [0.0], grid(1, 5), whole, at=grid(1, 5)[1:], y=y))
    log_p = Normal(0, 0.2**0.5).log_prob(y.diff(prepend=double([0]))).sum()
    assert out.log_likelihood == pytest.approx(float(log_p), abs=1e-4)


def test_position_and_velocity_are_exact_at_every_other_step():
    path = td.record(spring(), torch.tensor([X0]), TS).xs[2::2, 0]
    check(spring(), X0, TS, BOTH, TS[2::2], path)


@pytest.mark.parametrize("at", [[0.4, 0.5], [0.1, 0.8]], ids=["after-another", "after-the-start"])
def test_values_too_close_together_say_how_fine_a_grid_is_needed(at):
    with pytest.raises(ValueError, match="at least 2 steps between"):
        draw(euler_fit(spring(), X0, TS, whole, at=at, y=Y[1:3]))


def test_a_position_one_step_after_a_fixed_start_says_how_fine_a_grid_is_needed():
    with pytest.raises(ValueError, match="at least 2 steps between"):
        draw(euler_fit(spring(), X0, TS, first, at=[0.1, 0.8], y=[0.52, 0.2]))


def test_three_integrals_deep():
    sde = Linear([[0.0, 1, 0], [0, 0, 1], [0, 0, -1]], [[0.0], [0], [2]])
    check(sde, [0.0, 0, 0], TS, [[1, 0, 0]], [0.5, 0.6, 0.7, 1.5], [0.01, 0.022, 0.04, 0.3])


@pytest.mark.parametrize("is_on", [lambda t: t > 0.65, lambda t: t < 1.25], ids=["late", "early"])
def test_a_coupling_that_switches_moves_the_landing(is_on):
    sde = SDE(
        lambda t, x: torch.stack([x[:, 1] * (is_on(t) | (t < 0.25)), -x[:, 1]], 1),
        lambda t, x: x.new_tensor([0, 1]).expand_as(x),
    )
    check(sde, X0, TS, POSITION, [0.5, 1.0, 1.6], [0.52, 0.6, 0.5], method="euler")


def test_a_coordinate_that_rests_for_hundreds_of_steps_is_no_constant():
    sde = SDE(lambda t, x: 0 * x, lambda t, x: torch.stack([1 + 0 * x[:, 0], (t > 4.5) + 0 * x[:, 1]], 1))
    check(sde, [0.0, 0], grid(5, 500), BOTH, [2, 5], [[0.3, 0], [0.5, 0.4]])


def test_drift_and_noise_that_change_with_time():
    sde = SDE(lambda t, x: torch.sin(3 * t) - t * x, lambda t, x: (0.2 + t) * torch.ones_like(x))
    check(sde, [0.0], TS, [[1]], AT, Y[:, 0], [[0.1], [0], [0], [0.1]])


@pytest.mark.parametrize("noise", [0.0, 0.1, [0.0, 0.1]], ids=["exact", "noisy", "mixed"])
@pytest.mark.parametrize("prior_sd", [0.0, 0.7, 100.0])
def test_an_observation_at_the_start(noise, prior_sd):
    start = Independent(Normal(torch.tensor(X0), prior_sd), 1) if prior_sd else None
    y = torch.cat([double([X0]) + 0.3 * bool(prior_sd), Y])
    check(spring(), X0, TS, BOTH, [0, *AT], y, noise, prior_sd, start)


def test_exact_positions_at_every_step_fix_a_random_start():
    start = MultivariateNormal(torch.tensor(X0), torch.eye(2))
    path = td.record(spring(), start.sample((1,)), TS).xs[:, 0]
    check(spring(), X0, TS, POSITION, TS, path[:, 0], 0.0, 1.0, start)


@pytest.mark.parametrize("noise", [0.0, 0.2])
def test_the_start_is_the_only_observation(noise):
    start = MultivariateNormal(torch.tensor(X0), torch.eye(2))
    check(spring(), X0, TS, POSITION, [0], [1.0], noise, 1.0, start)


@pytest.mark.parametrize("at, noise", [([0, 0.8, 1.6], 0.2), ([0.6, 1.1, 1.6], 0.0)])
def test_a_callable_start(at, noise):
    def start(num):
        return torch.tensor(X0) + 0.3 * torch.randn(num, 2)

    check(spring(), X0, TS, POSITION, at, [0.6, 0.3, -0.2], noise, 0.3, start, least_ess=0.2)


def test_an_exact_value_of_a_callable_start_asks_for_a_density():
    with pytest.raises(ValueError, match="t = 0 .* torch distribution"):
        fit(spring(), lambda num: torch.randn(num, 2), TS, first, at=[0, 1], y=[0.1, 0.2])


def test_a_conserved_total_counts_its_area_only_where_it_has_a_density():
    sde, at = Linear([[-1.0, 1], [1, -1]], [[1.0], [-1]]), [0, 0.5, 1]
    y = double([[1, 0], [0.3, 0.7], [0.6, 0.4]])
    later, all_ = (draw(fit(sde, [1.0, 0], TS, whole, at=at[i:], y=y[i:])) for i in (1, 0))
    log_p = kalman(sde, [1, 0], TS, POSITION, at, y[:, 0]).log_p - float(double(2).log())
    assert_log_p(later, log_p, 0.9)
    assert_log_p(all_, log_p, 0.9)


def test_a_random_constant_may_be_observed_again_and_again():
    sde, start = Linear([[-1.0, 1], [0, 0]], [[0.3], [0]]), MultivariateNormal(torch.zeros(2), torch.eye(2))
    y = double([[0.5, 1.2], [0.6, NAN], [NAN, 1.2], [1, 1.2]])
    bridge = check(sde, [0.0, 0], grid(2, 60), BOTH, AT, y, 0.0, 1.0, start)
    y[2, 1] = 1.3
    with pytest.raises(ValueError, match=r"t = 1\.1\b"):
        draw(bridge, y)


def test_a_clock_may_be_observed_exactly():
    sde = SDE(lambda t, x: x.new_tensor([0, 1]).expand_as(x), lambda t, x: x.new_tensor([1, 0]).expand_as(x))
    check(sde, [0.0, 0], TS, BOTH, AT, torch.stack([Y[:, 0], double(AT)], 1))


@pytest.mark.parametrize("noise", [0.0, 0.1])
def test_uneven_times_are_added_to_the_grid(noise):
    at = [0.337, 0.8001, 0.83, 1.999]
    bridge = check(spring(), X0, TS, POSITION, at, [0.45, 0.2, 0.17, -0.2], noise)
    assert bridge.ts.tolist() == sorted([*TS.tolist(), *at])


@pytest.mark.parametrize("start", [0, 1871])
@pytest.mark.parametrize("single", ["ts", "at"])
def test_times_within_float32_rounding_are_grid_points(start, single):
    ts, at = TS + start, double(AT) + start
    ts, at = (ts.float(), at) if single == "ts" else (ts, at.float())
    assert len(check(spring(), X0, ts, POSITION, at, Y[:, 0]).ts) == len(TS)


@pytest.mark.parametrize("noise", [0.0, 0.1])
def test_an_outlier_and_a_long_gap(noise):
    sde = Linear([[-1.0]], [[1.0]])
    check(sde, [0.0], grid(30, 150), [[1]], [0.2, 0.4, 0.6, 29], [0.1, 40, 0.2, 1], noise)


def test_nothing_observed_leaves_the_sde_as_it_is():
    check(spring(), X0, TS, POSITION, AT, [NAN] * 4, 0.1)


@pytest.mark.parametrize("y", [Y, GAPPED], ids=["whole", "gapped"])
def test_correlated_errors(y):
    # The same law, with each error written as a mixture of two coordinates that are fresh at every step.
    mixing, rate = torch.tensor([[0.2, 0], [0.15, 0.1]]), 10.0
    A = [[0.0, 1, 0, 0], [-2, -0.5, 0, 0], [0, 0, -rate, 0], [0, 0, 0, -rate]]
    wider = Linear(A, [[0.0, 0, 0], [1, 0, 0], [0, rate**0.5, 0], [0, 0, rate**0.5]])
    answer = kalman(wider, [*X0, 0, 0], TS, torch.cat([BOTH, mixing], 1), AT, y, euler=True)
    law = lambda g: MultivariateNormal(g, scale_tril=mixing.to(g))  # noqa: E731
    bridge = euler_fit(spring(), X0, TS, whole, at=AT, y=y, likelihood=law)
    assert_smooths(draw(bridge), answer._replace(mean=answer.mean[:, :2], sd=answer.sd[:, :2]))


@pytest.mark.parametrize("noise", [0.0, 0.1])
@pytest.mark.parametrize("is_fitted", [True, False])
def test_subjects_padded_with_nan(noise, is_fitted):
    ys = torch.stack([Y, GAPPED, -Y, NAN * Y, Y])
    ys[2, 2:] = NAN
    bridge = fit(spring(), X0, TS, whole, at=AT, y=ys if is_fitted else Y, noise_std=noise)
    out, values = draw(bridge, None if is_fitted else ys), bridge.log_likelihood(ys, num_paths=2000)
    for row, y in enumerate(ys):
        fields = {
            name: value[row]
            for name, value in vars(out).items()
            if torch.is_tensor(value) and len(value) == 5
        }
        answer = kalman(spring(), X0, TS, BOTH, AT, y, noise)
        assert_smooths(td.Samples(out.ts, out.xs[:, row], **fields), answer)
        assert abs(values[row] - answer.log_p) < 4.5 / 2000**0.5


@settings(max_examples=25)
@given(st.integers(0, 10**6), st.integers(1, 3), st.integers(1, 2), st.booleans(), st.booleans())
def test_random_linear_models(seed, n, d, is_random, has_exact):
    torch.manual_seed(seed)
    sde = Linear((torch.randn(n, n) - torch.eye(n)).tolist(), torch.randn(n, d).tolist())
    x0, H, k = torch.randn(n), torch.randn(n, n)[: 1 + seed % n], 1 + seed % n
    nodes = (3 + torch.randint(3, (4,))).cumsum(0)
    path = td.record(sde, (x0 + is_random * torch.randn(n))[None], TS).xs[nodes, 0]
    noise = 10 ** (-2 * torch.rand(4, k)) * ((torch.rand(4, k) < 0.5) | (not has_exact))
    y = (path @ H.T + noise * torch.randn(4, k)).masked_fill(torch.rand(4, k) < 0.2, NAN)
    start = Independent(Normal(x0, 1.0), 1) if is_random else None
    check(sde, x0, TS, H, TS[nodes], y.detach(), noise, float(is_random), start, method="euler")
