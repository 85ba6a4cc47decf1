"""Ordinary models that a guess about their code would get wrong. All take the default method."""

import functools
import math
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torchsde
from torch import nn
from torch.distributions import Bernoulli, Normal, Poisson

from tests.cases.checks import or_refused
from tests.helpers import SDE, brownian, estimate, fit, log_normal, rng, whole

TIMES = torch.arange(1, 11).double()


class Model(torchsde.SDEIto):
    """`drift(self, t, x)`, with constant noise and those unknowns."""

    def __init__(self, drift, sd=1.0, **starts):
        super().__init__("diagonal")
        self.drift, self.sd = drift, sd
        for name, value in starts.items():
            setattr(self, name, nn.Parameter(torch.tensor(value)))

    def f(self, t, x):
        return self.drift(self, t, x)

    def g(self, t, x):
        return torch.full_like(x, self.sd)


def assert_log_p(bridge, log_p, num=4000):
    samples = bridge.sample(None, num, times=bridge.ts[-1:], max_paths=2**21, generator=rng())
    allowed = 4 * samples.log_likelihood_se + max(0.05, samples.grid_error)
    assert abs(samples.log_likelihood - log_p) <= allowed, (samples.log_likelihood, log_p, allowed)
    return samples


def size_of_input(response, decay, sd, noise, size):
    """Data for dX = (−decay X + a u(t)) dt + sd dB from 0, and the generalised least squares of a."""
    earlier, gaps = torch.minimum(TIMES, TIMES[:, None]), (TIMES - TIMES[:, None]).abs()
    covariance = sd**2 / (2 * decay) * (-decay * gaps).exp() * (1 - (-2 * decay * earlier).exp())
    covariance = covariance + noise**2 * torch.eye(len(TIMES))
    y = (
        size * response
        + torch.linalg.cholesky(covariance) @ torch.randn(len(TIMES), generator=rng()).double()
    )
    weights = torch.linalg.solve(covariance, response)
    return y, float(weights @ y / (weights @ response)), float(weights @ response) ** -0.5


def assert_estimate(found, name, value, error):
    assert found.converged and abs(found.values[name] - value) < 0.15 * error, (found, value, error)
    assert found.std_errors[name] == pytest.approx(error, rel=0.15)


@pytest.mark.parametrize(
    "ramp",
    [
        lambda t: 0 if t is None else t / 10,
        lambda t: max(0, np.interp(t, [0, 10], [0, 1])),
        lambda t: np.interp(t, [0, 10], [0, 1]),
    ],
    ids=["or None", "max", "interp"],
)
def test_the_sde_always_gets_a_time(ramp):
    y, *answer = size_of_input((TIMES - 1 + (-TIMES).exp()) / 10, 1.0, 0.2, 0.1, 1.1)
    sde = Model(lambda self, t, x: self.a * ramp(t) - x, 0.2, a=0.3)
    assert_estimate(estimate(sde, 0.0, [0, 10], whole, at=TIMES, y=y, noise_std=0.1), "a", *answer)


@pytest.mark.parametrize(
    ("width", "pulse"),
    [
        (0.02, lambda t: (t > 3.3) & (t < 3.32)),
        (0.02, lambda t: 1.0 if 3.3 < t < 3.32 else 0.0),
        (0.02, lambda t: 1.0 if 3.3 < float(t) < 3.32 else 0.0),
        (0.0004, lambda t: (t - 3.3002).abs() < 0.0002),
    ],
    ids=["compared", "branched", "in Python", "within a cell"],
)
def test_a_brief_input_whose_size_starts_at_zero(width, pulse):
    response = (TIMES > 3.4) * (-0.3 * (TIMES - 3.3)).exp() * math.expm1(0.3 * width) / (0.3 * width)
    y, *answer = size_of_input(response, 0.3, 0.2, 0.1, 2.0)
    sde = Model(lambda self, t, x: self.a * pulse(t) / width - 0.3 * x, 0.2, a=0.0)
    assert_estimate(estimate(sde, 0.0, [0, 10], whole, at=TIMES, y=y, noise_std=0.1), "a", *answer)


@pytest.mark.parametrize("kind", ["parameter", "float", "branch"])
def test_a_parameter_that_moves_and_acts_only_late(kind):
    if kind == "branch":
        sde = Model(lambda self, t, x: -x * (1 if float(t) < 3 else self.k))
    else:
        sde = Model(lambda self, t, x: -x * torch.where(t < 3, 1, self.k))
    sde.k = nn.Parameter(torch.tensor(1.0)) if kind == "parameter" else 1.0
    bridge = fit(sde, 0.0, [0, 4], whole, at=[1, 2, 3, 4], y=[0.3, -0.2, 0.5, 0.4])
    if kind == "parameter":
        sde.k.data.fill_(15)
    else:
        sde.k = 15.0
    y, k = torch.tensor([0, 0.3, -0.2, 0.5, 0.4]), torch.tensor([1.0, 1, 1, 15])
    assert_log_p(bridge, log_normal(y[1:], y[:-1] * (-k).exp(), (-(-2 * k).expm1() / (2 * k)).sqrt()).sum())


def test_a_small_parameter_that_moves_beside_large_ones():
    sde = Model(lambda self, t, x: -self.p[2] * x, p=[500.0, 800.0, 0.2])
    bridge = fit(sde, 0.0, [0, 1], whole, at=[1], y=[0.1])
    sde.p.data[2] = 14
    assert_log_p(bridge, log_normal(0.1, 0, 28**-0.5))


DOSES = torch.tensor([8.0, 8.003, 31, 31.003, 56, 56.003, 79, 79.003]).double()


@pytest.mark.parametrize(
    ("pulse", "starts"),
    [
        (lambda t: t % 24 < 0.003, range(0, 100, 24)),
        (lambda t: (t - 8) % 24 < 0.003, range(8, 100, 24)),
        (lambda t: (t % 2 >= 0.3) * (t % 2 < 0.303), [0.3 + one for one in range(0, 100, 2)]),
        (lambda t: (t - 80.0115) ** 2 < 0.0015**2, [80.01]),
        (lambda t: torch.searchsorted(DOSES, t[None]) % 2, DOSES[::2]),
    ],
    ids=["daily", "shifted", "many", "square", "table"],
)
def test_brief_doses_in_a_long_span(pulse, starts):
    mean = (-0.02 * (100 - torch.as_tensor(starts).double())).exp().sum()
    sde = Model(lambda self, t, x: pulse(t).to(x) / 0.003 - 0.02 * x, 0.02)
    bridge = fit(sde, torch.zeros(1).double(), [0, 100], whole, at=[100], y=[mean], noise_std=0.1)
    assert_log_p(bridge, log_normal(0, 0, math.sqrt(0.01 * -math.expm1(-4) + 0.01)))


def test_a_long_table_for_each_subject_that_is_read_by_column():
    sde = Model(lambda self, t, x: self.u[:, 0][(1000 * t).long()] + 0 * x)
    sde.register_buffer("u", torch.zeros(20_000, 2))
    data = {"at": [1], "y": [[[0.5]], [[0.5]]], "per_subject": {"u": torch.stack([sde.u, sde.u + 2])}}
    found = fit(sde, 0.0, [0, 1], whole, **data).log_likelihood(generator=rng())
    assert found.tolist() == pytest.approx(log_normal(0.5, torch.tensor([0, 2.0]), 1.0).tolist(), abs=0.05)


class Cached(Model):
    @functools.cached_property
    def pull(self):
        return self.a / 2


def test_a_value_that_is_computed_once_and_kept_is_refused():
    sde = Cached(lambda self, t, x: self.pull + self.a / 2 - x, 0.2, a=0.3)
    with pytest.raises(ValueError, match="computed from a parameter"):
        estimate(sde, 0.0, [0, 10], whole, at=TIMES, y=torch.ones(10), noise_std=0.1)


@pytest.mark.parametrize("level", [0.3, pytest.param(0.35, marks=pytest.mark.slow)])
def test_a_route_through_an_intervention(level):
    """At t = 1 the state falls if it is over the level, which 1% or 0.4% of the SDE's own paths are."""
    x = torch.linspace(-1, 1, 200_001).double()
    after, sd = torch.where(x > level, x - 1.2, x), lambda t: 0.2 * math.sqrt(-math.expm1(-2 * t) / 2)
    decay, first, second = math.exp(-0.5), sd(0.5) ** 2, sd(1) ** 2
    covariance = torch.tensor([[first + 0.01, decay * first], [decay * first, second + 0.01]]).double()
    means, y = torch.stack([after * decay, after * decay**2], 1), torch.tensor([-0.55, -0.3]).double()
    joint = log_normal(x, 0, sd(1)) + torch.distributions.MultivariateNormal(means, covariance).log_prob(y)
    falls = [1.0], lambda t, x: torch.where(x > level, x - 1.2, x)
    sde = Model(lambda self, t, x: -x, 0.2)
    bridge = fit(sde, 0.0, [0, 2], whole, at=[1.5, 2], y=y, noise_std=0.1, interventions=falls)
    assert assert_log_p(bridge, joint.logsumexp(0) + math.log(1e-5)).log_likelihood_se < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("at", [None, [4]], ids=["end", "series"])
def test_a_barrier_that_is_thinner_than_the_steps(at):
    """The answer is from the generator on a lattice."""
    sde = Model(lambda self, t, x: 7500 * x * (-x * x / 0.0008).exp())
    with or_refused("thin barrier", never=".*" if at else None):
        assert_log_p(fit(sde, -1.0, [0, 4], whole, at=at, y=[1.5], noise_std=0.5), -3.815, 1000)


@pytest.mark.parametrize("faint", [0.0, 1e-6])
def test_a_smooth_drift_on_a_coordinate_with_next_to_no_noise_is_no_thin_feature(faint):
    """The datum is of the other coordinate, which is Brownian motion."""
    sde = SDE(
        lambda t, x: torch.stack([1 - x[:, 1].cos(), 0 * x[:, 1]], 1),
        lambda t, x: x.new_tensor([faint, 1]).expand_as(x),
    )
    bridge = fit(sde, [0.0, 0.0], [0, 1], lambda x: x[:, 1], at=[1], y=[0.5], noise_std=1.0)
    assert_log_p(bridge, log_normal(0.5, 0, math.sqrt(2)))
    assert bridge._model.dynamics.K <= 256


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The answers converge slowly")
def test_noise_that_stops_gets_no_credit_for_second_order():
    sde, ts = SDE(lambda t, x: 0 * x, lambda t, x: (x > 0).to(x)), torch.linspace(0, 1, 101)
    assert_log_p(fit(sde, 0.1, ts, lambda x: x > 0, y=True), math.log(math.erf(0.1 / math.sqrt(2))))


@pytest.mark.slow
def test_the_filter_keeps_the_variety_of_states_that_never_move():
    at = torch.arange(1, 201).double()
    regressors = torch.stack([torch.ones_like(at), at / 10], 1)
    y = regressors @ at.new_tensor([2, -0.5]) + torch.randn(200, generator=rng())
    sde, start = brownian(0.0), Normal(torch.zeros(2).double(), 10)
    data = {"at": at, "y": y, "noise_std": 1.0, "per_datum": {"u": regressors}}
    found = fit(sde, start, [0, 200], lambda x, u: (x * u).sum(1), **data).filter(generator=rng())
    covariances = torch.linalg.inv(
        (regressors[..., None] * regressors[:, None]).cumsum(0) + torch.eye(2) / 100
    )
    means = (covariances @ (regressors * y[:, None]).cumsum(0)[..., None])[..., 0]
    sds = covariances.diagonal(0, 1, 2).sqrt()
    assert ((found.mean - means).abs() < 0.3 * sds).all() and ((found.std / sds - 1).abs() < 0.2).all()
    whole_law = torch.distributions.MultivariateNormal(
        0 * y, 100 * regressors @ regressors.T + torch.eye(200)
    )
    assert found.log_likelihoods.sum() == pytest.approx(float(whole_law.log_prob(y)), abs=0.2)


def test_a_plain_bridge_never_sees_the_values_of_an_estimate():
    sde, y = Model(lambda self, t, x: self.a + 0 * x, 0.2, a=0.0), 3 * TIMES
    data = {"at": TIMES, "y": y, "noise_std": 0.1}
    pinned, plain = estimate(sde, 0.0, [0, 10], whole, **data).bridge, fit(sde, 0.0, [0, 1], whole, y=0.1)
    inside, may_leave = threading.Event(), threading.Event()

    def wait(k, states):
        inside.set()
        may_leave.wait(0.5)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(pinned.sample, callback=wait)
        assert inside.wait(60)
        threading.Timer(0.3, may_leave.set).start()
        assert_log_p(plain, log_normal(0.1, 0, 0.2))


@pytest.mark.parametrize("error", [KeyError, ValueError])
def test_an_error_in_part_of_the_range_is_no_boundary(error):
    def drift(self, t, x):
        if self.a > 0.7:
            raise error("the table ends here")
        return self.a - x

    with pytest.raises(Exception, match="the table ends here"), warnings.catch_warnings():
        warnings.simplefilter("error")
        estimate(Model(drift, 0.2, a=0.3), 0.0, [0, 10], whole, at=TIMES, y=torch.ones(10), noise_std=0.1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*blew up")
@pytest.mark.parametrize(("method", "allowed"), [(None, 0.1), ("euler", 0.2)])
def test_an_outbreak_that_dies_out(method, allowed):
    """The answer is from a large bootstrap filter on short steps."""

    def rates(x):
        return (x[:, 0] * x[:, 1] / 200).clamp_min(0), (0.5 * x[:, 1]).clamp_min(0)

    def g(t, x):
        p, q = (one.sqrt() for one in rates(x))
        return torch.stack([-p, 0 * p, p, -q], 1).view(-1, 2, 2)

    sde = SDE(lambda t, x: torch.stack([-rates(x)[0], torch.sub(*rates(x))], 1), g, "general")
    data = {"at": range(2, 17, 2), "y": [0, 0, 0, 1, 0, 0, 0, 0], "likelihood": Poisson, "method": method}
    ts = torch.linspace(0, 16, 1601 if method else 2)
    bridge = fit(sde, [198.0, 2.0], ts, lambda x: 0.5 * x[:, 1].clamp_min(0) + 0.05, **data)
    samples = bridge.sample(None, 1000, times=[16], generator=rng())
    assert abs(samples.log_likelihood + 4.99) < allowed + 3 * samples.log_likelihood_se


def test_two_brownian_motions_and_their_area():
    def g(t, x):
        one, zero = torch.ones_like(x[:, 0]), torch.zeros_like(x[:, 0])
        return torch.stack([one, zero, zero, one, -x[:, 1] / 2, x[:, 0] / 2], 1).view(-1, 3, 2)

    sde = SDE(lambda t, x: 0 * x, g, "general")
    with or_refused("as an area does"):
        assert_log_p(fit(sde, [0.0, 0, 0], [0, 1], whole, y=[0.5, 0.5, 0.2]), -2.094, 1000)


@pytest.mark.slow
def test_the_chance_of_a_start_as_the_unknown():
    """The data tell each subject's start, so the answer is a binomial's."""
    sde, starts = Model(lambda self, t, x: 0 * x, 0.05, p=0.5), (torch.arange(40) < 12).float()
    found = estimate(
        sde,
        lambda: Bernoulli(sde.p[None]),
        [0, 1],
        whole,
        at=[1],
        y=starts[:, None, None],
        noise_std=0.05,
        constraints={"p": torch.distributions.constraints.unit_interval},
    )
    assert_estimate(found, "p", 0.3, math.sqrt(0.3 * 0.7 / 40))


def test_weekly_times_and_a_layer_that_reads_them():
    layer, at = nn.Linear(1, 1).requires_grad_(False), 2020 + torch.arange(1, 11).double() / 52
    layer.weight.zero_(), layer.bias.fill_(0.5)
    sde, y = Model(lambda self, t, x: layer(t.expand(len(x), 1))), torch.linspace(0.1, 0.4, 10).double()
    log_p = log_normal(y.diff(prepend=y.new_zeros(1)), 0.5 / 52, 52**-0.5).sum()
    assert_log_p(fit(sde, 0.0, [2020, at[-1]], whole, at=at, y=y), log_p)
