"""By default the answer is the SDE's own, whatever `ts`. The references are in continuous time."""

import math
import pickle

import pytest
import torch
from scipy import stats
from torch.distributions import MultivariateNormal

import torchsde_degenerate as td
from problems.continuous import ANSWERS, CASES
from tests.helpers import SDE, Linear, first, fit, log_normal, rng, whole
from torchsde_degenerate._ladder import climbing
from torchsde_degenerate._ladder.extrapolation import extrapolated

N = 4000


def assert_log_p(samples, log_p, tolerance=0.05, error=0.0):
    assert samples.log_likelihood_se < max(0.04, tolerance / 3)
    allowed = tolerance + 4 * math.hypot(samples.log_likelihood_se, error)
    assert abs(samples.log_likelihood - log_p) <= allowed, (samples.log_likelihood, log_p)


def assert_moments(xs, mean, sd):
    """0.05 sd, and four errors of the N / 4 independent paths that `sample` promises."""
    allowed = (0.05 + 4 * math.sqrt(5 / len(xs))) * sd + 1e-4
    assert ((xs.mean(0) - mean).abs() <= allowed).all() and ((xs.std(0) - sd).abs() <= allowed).all()


def linear_law(sde, x0, ts, at, y, noise=0.0):
    """log p of the first coordinate's `y`, and the means and sds at `ts`, by Van Loan's exponential."""
    A, S, n = sde.A.detach().double(), sde.S.double(), len(x0)
    block = torch.cat([torch.cat([-A, S @ S.T], 1), torch.cat([0 * A, A.T], 1)])
    mean, cov = torch.tensor(x0).double(), 0 * A
    for h in ts.diff():
        whole = torch.matrix_exp(h / 256 * block)  # In pieces, as it overflows for a stiff drift.
        M, C = whole[n:, n:].T, whole[n:, n:].T @ whole[:n, n:]
        for _ in range(8):
            M, C = M @ M, M @ C @ M.T + C
        across = M @ cov[-n:]
        mean = torch.cat([mean, M @ mean[-n:]])
        cov = torch.cat([torch.cat([cov, across.T], 1), torch.cat([across, across[:, -n:] @ M.T + C], 1)])
    seen, y = n * (ts[:, None] - torch.tensor(at)).abs().argmin(0), torch.tensor(y).double()
    total = cov[seen][:, seen] + noise**2 * torch.eye(len(seen))
    gain = cov[:, seen] @ total.inverse()
    sds = (cov - gain @ cov[seen]).diag().clamp_min(0).sqrt()
    log_p = MultivariateNormal(mean[seen], (total + total.T) / 2).log_prob(y)
    return float(log_p), (mean + gain @ (y - mean[seen])).view(-1, n), sds.view(-1, n)


def assert_linear(samples, sde, x0, at, y, noise=0.0):
    log_p, means, sds = linear_law(sde, x0, samples.ts, at, y, noise)
    assert_log_p(samples, log_p)
    assert samples.grid_error <= 0.05
    for moments in zip(samples.xs, means, sds):
        assert_moments(*moments)


def spring(stiffness=40.0, damping=0.3):
    return Linear([[0, 1], [-stiffness, -damping]], [[0], [1]])


@pytest.mark.slow
@pytest.mark.parametrize("name", ANSWERS)
def test_reference_problems(name):
    case, (log_p, error) = CASES[name].sparse(), ANSWERS[name]
    if name == "well":
        case.ts = torch.linspace(0, 1, 5)
    samples = case.run(num=1000 if name in ("tbill", "fhn-exact") else N)[0]
    assert_log_p(samples, log_p, case.tolerance, error)
    if name == "well":
        assert_moments(samples.xs[1, :, 0], 0.552, 0.683)


@pytest.mark.parametrize("noise", [0.0, 0.05])
def test_an_oscillator_seen_once_a_period_with_a_forecast(noise):
    at, y = [1.0, 2.0, 3.0, 4.0], [0.9, 0.7, 0.65, 0.4]
    samples = fit(spring(), [1.0, 0], [0, 2.3, 12], first, at=at, y=y, noise_std=noise).sample(None, N)
    assert samples.ts.tolist() == pytest.approx([0, 1, 2, 2.3, 3, 4, 12])
    assert_linear(samples, spring(), [1.0, 0], at, y, noise)


def test_an_oscillator_for_every_y_over_many_periods():
    """Euler's chain, on which such a control is usually trained, would gain energy without bound."""
    bridge = fit(spring(damping=0.05), [1.0, 0], [0, 4.2, 10], first)
    assert_linear(bridge.sample(0.2, N), spring(damping=0.05), [1.0, 0], [10.0], [0.2])


def test_a_stiff_hidden_coordinate():
    sde, x0, at, y = Linear([[-1, 20], [0, -100]], [[0.1, 0], [0, 5]]), [0.0, 1], [0.5, 1.0], [1.0, -0.5]
    assert_linear(fit(sde, x0, [0, 1], first, at=at, y=y).sample(None, N), sde, x0, at, y)


def test_exact_values_three_integrals_from_the_noise_need_no_added_steps():
    sde = Linear(torch.diag(torch.ones(3), 1).tolist(), [[0], [0], [0], [1]])
    at, y, x0 = [0.5, 1.0, 1.5, 2.0], [0.003, 0.05, 0.2, 0.4], [0.0] * 4
    assert_linear(fit(sde, x0, [0, 2], first, at=at, y=y).sample(None, N), sde, x0, at, y)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_brief_input_between_two_requested_times(dtype):
    sde = SDE(lambda t, x: 400.0 * ((t > 0.303) & (t < 0.308)) - x, lambda t, x: torch.ones_like(x))
    samples = fit(sde, torch.zeros(1, dtype=dtype), [0, 1], whole, y=0.5).sample(None, N)
    mean, sd = 400 * (math.exp(-0.692) - math.exp(-0.697)), math.sqrt((1 - math.exp(-2)) / 2)
    assert_log_p(samples, log_normal(0.5, mean, sd))
    assert samples.xs.shape == (2, N, 1) and samples.xs.dtype == dtype


@pytest.mark.slow
def test_a_drift_that_jumps_in_the_state():
    """For dX = −a sign(X) dt + dB from 0, Karatzas and Shreve give the density."""
    a, y = 2.0, 0.7
    density = stats.norm.pdf(y + a) + a * math.exp(-2 * a * y) * stats.norm.sf(y - a)
    sde = SDE(lambda t, x: -a * x.sign(), lambda t, x: torch.ones_like(x))
    assert_log_p(fit(sde, 0.0, [0, 1], whole, y=y).sample(None, N), math.log(density))


def test_a_kinked_drift_comes_to_its_stationary_law():
    sde = SDE(lambda t, x: -x * torch.where(x > 0, 16.0, 4.0), lambda t, x: torch.ones_like(x))
    total = (math.sqrt(math.pi / 16) + math.sqrt(math.pi / 4)) / 2
    assert_log_p(fit(sde, 0.0, [0, 2], whole, y=0.3).sample(None, N), -16 * 0.3**2 - math.log(total))


@pytest.mark.parametrize("sde_type", ["ito", "stratonovich"])
def test_geometric_brownian_motion(sde_type):
    sde = SDE(lambda t, x: 0.3 * x, lambda t, x: 0.6 * x, sde_type=sde_type)
    y = torch.tensor([1.0, 2.5, 1.2, 1.4])
    samples = fit(sde, 1.0, [0, 3], whole, at=[1, 2, 3], y=y[1:]).sample(None, N)
    growth = 0.3 - 0.18 * (sde_type == "ito")
    assert_log_p(samples, (log_normal(y.log().diff(), growth, 0.6) - y[1:].log()).sum())


@pytest.mark.slow
def test_an_endpoint_law():
    sde = SDE(lambda t, x: -3 * x, lambda t, x: torch.ones_like(x))
    bridge = td.fit_endpoint_law(sde, 1.0, [0, 1], lambda x: 4 * x[:, 0], seed=0, progress=False)
    samples, mean, variance = bridge.sample(num_samples=N), math.exp(-3), (1 - math.exp(-6)) / 6
    assert_log_p(samples, 4 * mean + 8 * variance)
    assert_moments(samples.xs[-1], mean + 4 * variance, variance**0.5)


@pytest.mark.slow
def test_a_y_far_from_those_that_chose_the_steps_gets_shorter_ones():
    sde = Linear([[-20.0]], [[1.0]])
    bridge = fit(sde, [0.0], [0, 1], whole)
    for y in (0.1, 4.0):
        assert_linear(bridge.sample(y, N), sde, [0.0], [1.0], [y])
    assert abs(bridge.log_likelihood(4.0) - log_normal(4.0, 0, 40**-0.5)) < 0.06


def test_refresh_chooses_steps_for_the_parameters_as_they_are():
    sde, at, y = spring(2.0), [1.0, 2.0, 3.0], [0.3, -0.2, 0.1]
    bridge = fit(sde, [1.0, 0], [0, 3], first, at=at, y=y, noise_std=0.1)
    sde.A.data[1, 0] = -300
    assert_linear(bridge.refresh().sample(None, N), sde, [1.0, 0], at, y, 0.1)


@pytest.mark.slow
def test_the_fastest_of_many_subjects_gets_short_enough_steps():
    class Decay(torch.nn.Module):
        noise_type, sde_type = "diagonal", "ito"

        def __init__(self):
            super().__init__()
            self.register_buffer("rate", torch.tensor(1.0))

        def f(self, t, x):
            return -self.rate * x

        def g(self, t, x):
            return torch.ones_like(x)

    rates = torch.ones(12).index_fill(0, torch.tensor(9), 100)
    bridge = fit(
        Decay(), 0.0, [0, 1], whole, at=[1.0], y=torch.full((12, 1, 1), 0.1), per_subject={"rate": rates}
    )
    log_p = log_normal(0.1, 0, (-(-2 * rates).expm1() / (2 * rates)).sqrt())
    assert (bridge.sample().log_likelihood - log_p).abs().max() < 0.06


def test_an_error_that_the_work_allowed_cannot_remove_is_said_and_covered(monkeypatch):
    monkeypatch.setattr(climbing, "_MOST_STEPS", 64)
    with pytest.warns(UserWarning, match="converge slowly"):
        samples = fit(Linear([[-20.0]], [[1.0]]), [0.0], [0, 1], whole, y=30.0).sample()
    assert 0.05 < abs(samples.log_likelihood - log_normal(30.0, 0, 40**-0.5)) <= samples.grid_error


@pytest.mark.parametrize("rate", [2**0.5, 2.0, 4.0])
def test_the_rate_of_convergence_is_measured(rate):
    errors = 3 / rate ** torch.arange(3.0).double()[:, None]
    assert extrapolated(7 + errors, 1e-6 + 0 * errors).size.item() == pytest.approx(errors[-1].item())
    assert not extrapolated(7 + errors, 5 + 0 * errors).is_shown


@pytest.mark.parametrize(
    "options", [{"at": [0.4, 1.0], "y": [0.5, 0.2]}, {"y": 0.5, "steps": 20}, {"steps": 20}]
)
def test_a_copy_keeps_its_steps_and_shows_only_ts(options, tmp_path):
    sde, ts, y = spring(), [0, 0.4, 0.7, 1], options.get("y", 0.5)
    bridge, seen = fit(sde, [1.0, 0], ts, first, noise_std=0.1, **options), []
    samples = bridge.sample(y, 50, generator=rng(), callback=lambda k, x: seen.append(k))
    assert bridge.ts.tolist() == pytest.approx(ts) and seen == [0, 1, 2] and samples.grid_error > 0
    assert bridge.sample(y, 5, times=[0.7]).xs.shape == (1, 5, 2)
    bridge.save(tmp_path)
    for other in (td.Bridge.load(tmp_path, sde=sde, observe=first), pickle.loads(pickle.dumps(bridge))):
        again = other.sample(y, 50, generator=rng())
        assert torch.equal(again.xs, samples.xs) and again.grid_error == samples.grid_error


def test_euler_is_one_step_for_each_interval():
    samples = fit(Linear([[-1.0]], [[1.0]]), [1.0], [0, 0.5], whole, y=0.2, method="euler").sample()
    assert abs(samples.log_likelihood - log_normal(0.2, 0.5, 0.5**0.5)) < 1e-5
    assert samples.grid_error == 0


def test_the_control_is_the_sdes_own():
    """For dX = −X dt + dB, u is the slope of the log of a normal density."""
    bridge, x = fit(Linear([[-1.0]], [[1.0]]), [0.0], [0, 1], whole), torch.linspace(-1, 1, 5)[:, None]
    decay = math.exp(-0.57)
    u = decay * (1.5 - decay * x) / ((1 - decay**2) / 2)
    torch.testing.assert_close(bridge.control(0.43, x, 1.5), u, rtol=0.02, atol=0)


@pytest.mark.slow
def test_a_true_blow_up_is_refused_with_no_call_for_more_steps():
    with pytest.raises(ValueError, match="blew up") as raised:
        fit(SDE(lambda t, x: x**2, lambda t, x: torch.ones_like(x)), 3.0, [0, 1], whole)
    assert "finer" not in str(raised.value).split('With method="euler"')[0]


def test_a_drift_that_only_looks_constant_still_gets_short_enough_steps(monkeypatch):
    monkeypatch.setattr("torchsde_degenerate._ladder.grid_plan.is_constant", lambda chain: True)
    sde = Linear([[-4.0]], [[1.0]])
    assert_linear(fit(sde, [0.0], [0, 1], whole, y=1.2).sample(None, N), sde, [0.0], [1.0], [1.2])


@pytest.mark.slow
def test_a_hopeless_y_leaves_the_others_their_steps():
    bridge = fit(Linear([[-20.0]], [[1.0]]), [0.0], [0, 1], torch.relu, steps=50)
    with pytest.raises(ValueError, match="were refused") as raised:
        bridge.sample([[-1.0], [0.2]], max_paths=8192)
    samples = raised.value.samples
    assert samples.grid_error[1] < 0.1
    assert (
        abs(samples.log_likelihood[1] - log_normal(0.2, 0, 40**-0.5))
        < 0.05 + 4 * samples.log_likelihood_se[1]
    )


@pytest.mark.parametrize(
    "drift, x0, reach, mean, sd",
    [
        (0.0, [0.0], lambda x: x[:, 0].abs() - 1, 1, (2 / 3) ** 0.5),
        (0.0, [0.0, 0.0], lambda x: x.norm(dim=1) - 1, 0.5, 0.125**0.5),
        (1.0, [0.0], lambda x: x[:, 0].abs() - 0.3, 0.0874, 0.0709),
    ],
    ids=["an interval", "a disc", "a drift"],
)
def test_an_exit_long_before_the_end(drift, x0, reach, mean, sd):
    sde = SDE(lambda t, x: torch.full_like(x, drift), lambda t, x: torch.ones_like(x))
    times = fit(sde, x0, [0, 2000], reach=reach).sample(None, 8000, generator=rng()).reached_at
    assert abs(times.mean() - mean) < 0.05 * sd and abs(times.std() / sd - 1) < 0.08


def test_a_series_with_every_datum_missing_is_free():
    bridge = fit(SDE(lambda t, x: 0 * x, lambda t, x: 0.3 * x), 1.0, [0, 2], whole, at=[1, 2], y=[1.2, 0.9])
    samples = bridge.sample([[math.nan], [math.nan]], N)
    assert_log_p(samples, 0)
    assert_moments(samples.xs[-1, :, 0], 1, math.expm1(2 * 0.3**2) ** 0.5)
