"""A dose that is given in an instant: dX = (u − k X) dt + σ dB, where u is a pulse of area one."""

import pytest
import torch
from scipy.optimize import minimize_scalar
from torch.distributions import MultivariateNormal

from tests.helpers import SDE, estimate, fit, rng, whole

AT, ONSET, WIDTH, SD = torch.arange(1, 11).double(), 2.4, 1e-3, 0.05


def law(k):
    earlier, gaps = torch.minimum(AT, AT[:, None]), (AT - AT[:, None]).abs()
    covariance = SD**2 / (2 * k) * (-k * gaps).exp() * (1 - (-2 * k * earlier).exp())
    mean = (AT > ONSET) * (-k * (AT - ONSET - WIDTH / 2)).exp()
    return MultivariateNormal(mean, covariance + SD**2 * torch.eye(len(AT)))


Y = law(0.3).loc + law(0.3).scale_tril @ torch.randn(len(AT), generator=rng()).double()


def by_python(t, x):
    return 1 / WIDTH if ONSET <= float(t) < ONSET + WIDTH else 0.0


def by_clock(t, x):
    return ((x[:, 0] >= ONSET) & (x[:, 0] < ONSET + WIDTH)) / WIDTH


@pytest.mark.parametrize("pulse", [by_python, by_clock])
def test_an_estimate_sees_the_pulse_that_ts_marks(pulse):
    k = torch.nn.Parameter(torch.tensor(0.5))
    sde = SDE(
        lambda t, x: torch.stack([torch.ones_like(x[:, 0]), pulse(t, x) - k * x[:, 1]], 1),
        lambda t, x: x.new_tensor([0, SD]).expand_as(x),
    )
    ts = [0, ONSET, ONSET + WIDTH, 10]
    found = estimate(sde, torch.zeros(2).double(), ts, lambda x: x[:, 1], at=AT, y=Y, noise_std=SD)
    best = minimize_scalar(lambda k: -float(law(k).log_prob(Y)), bounds=(0.01, 2))
    assert found.converged and abs(found.values["k"] - best.x) < 0.15 * found.std_errors["k"]
    assert found.log_likelihood == pytest.approx(-best.fun, abs=0.1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("onset", "width", "span"), [(2.5, 1e-6, 10), (0, 1e-3, 7200), (80_000, 0.1, 86_400)]
)
def test_a_compiled_pulse_counts_however_brief_or_late(onset, width, span, dtype):
    sde = SDE(
        lambda t, x: ((t >= onset) & (t < onset + width)) / width + 0 * x,
        lambda t, x: torch.full_like(x, 0.01 / span**0.5),
    )
    bridge = fit(sde, torch.zeros(1, dtype=dtype), [0, span], whole, at=[span], y=[1.0], noise_std=0.01)
    assert float(bridge.filter(generator=rng()).predicted_mean) == pytest.approx(1, abs=2e-3)


def infused(size=1.0, onset=ONSET, width=0.02):
    """The first coordinate is a clock."""

    def f(t, x):
        pulse = ((x[:, 0] >= onset) & (x[:, 0] < onset + width)) / width
        return torch.stack([torch.ones_like(pulse), size * pulse - 0.3 * x[:, 1]], 1)

    sde = SDE(f, lambda t, x: x.new_tensor([0, SD]).expand_as(x))
    sde.unknowns = torch.nn.ParameterList([one for one in (size, onset) if torch.is_tensor(one)])
    return sde, [0.0, 0.0], [0, 10], lambda x: x[:, 1]


def log_p(*onsets, size=1.0):
    mean = sum((onset < AT) * (-0.3 * (AT - onset - 0.01)).exp() for onset in onsets)
    return float(MultivariateNormal(size * mean, law(0.3).covariance_matrix).log_prob(Y))


def test_each_subject_may_have_its_own_clock():
    ages = {"x0": [[0.0, 0], [0.3, 0]]}
    bridge = fit(*infused(), at=AT, y=Y.repeat(2, 1)[..., None], noise_std=SD, per_subject=ages)
    assert bridge.log_likelihood().tolist() == pytest.approx([log_p(ONSET), log_p(ONSET - 0.3)], abs=0.1)


def test_an_intervention_may_reset_the_clock():
    reset = [7.5], lambda t, x: x * x.new_tensor([0, 1])
    bridge = fit(*infused(0.3), at=AT, y=Y, noise_std=SD, interventions=reset)
    assert float(bridge.log_likelihood()) == pytest.approx(log_p(ONSET, 7.5 + ONSET, size=0.3), abs=0.1)


def test_a_clocks_pulse_of_size_zero_has_a_gradient():
    size = torch.nn.Parameter(torch.tensor(0.0))
    fit(*infused(size), at=AT, y=Y, noise_std=SD).log_likelihood(generator=rng()).backward()
    assert float(size.grad) == pytest.approx(
        (log_p(ONSET, size=0.1) - log_p(ONSET, size=-0.1)) / 0.2, rel=0.02
    )


def test_a_pulse_that_no_grid_can_follow_is_refused():
    with pytest.raises(ValueError, match="unknown moves a brief input"):
        estimate(*infused(onset=torch.nn.Parameter(torch.tensor(2.0))), at=AT, y=Y, noise_std=SD)
    sde, _, *rest = infused(width=1e-4)
    with pytest.raises(ValueError, match="clock among the states switches an input on for only"):
        fit(sde, torch.distributions.Normal(torch.zeros(2), 0.1), *rest, at=AT, y=Y, noise_std=SD)
