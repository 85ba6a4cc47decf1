"""States so far from zero that float32 blurs what the data show."""

import pytest
import torch
from scipy import integrate, stats
from torch.distributions import Normal, Poisson

from tests.helpers import SDE, brownian, fit, rng, whole

PEOPLE, DAYS = 6e7, list(range(1, 21))


def outbreak(dtype):
    def drift(t, x):
        new = 0.4 * x[:, 0] * x[:, 1] / PEOPLE
        return torch.stack([-new, new - 0.2 * x[:, 1]], 1)

    x0 = torch.tensor([PEOPLE - 10, 10], dtype=torch.float64)
    flow = integrate.solve_ivp(
        lambda t, x: drift(t, torch.tensor(x)[None])[0], [0, 20], x0, t_eval=DAYS, rtol=1e-13, atol=1e-8
    )
    y, model = (PEOPLE - flow.y[0]).round(), (SDE(drift, lambda t, x: 0 * x), x0.to(dtype), [0, 20])
    bridge = fit(*model, lambda x: (PEOPLE - x[:, 0]).clamp_min(1e-3), at=DAYS, y=y, likelihood=Poisson)
    return float(bridge.log_likelihood(generator=rng())), stats.poisson.logpmf(y, PEOPLE - flow.y[0]).sum()


def test_a_few_cases_among_millions_need_float64():
    with pytest.raises(ValueError, match="one rounding of torch.float32 moves observe.*Use float64"):
        outbreak(torch.float32)
    found, expected = outbreak(torch.float64)
    assert found == pytest.approx(expected, abs=0.05)


def track(noise, dtype):
    x0, y = torch.tensor([5.4e6], dtype=dtype), 5.4e6 + 30.25
    bridge = fit(brownian(50.0), x0, [0, 1], whole, at=[1], y=[y], noise_std=noise)
    return float(bridge.sample(num_samples=4000, generator=rng()).xs[-1].double().std())


def test_a_northing_needs_float64_only_for_sharp_fixes():
    with pytest.raises(ValueError, match="one rounding of torch.float32 moves observe.*Use float64"):
        track(0.1, torch.float32)
    assert track(0.1, torch.float64) == pytest.approx(0.1, rel=0.05)
    assert track(5.0, torch.float32) == pytest.approx(5.0, rel=0.05)


def test_an_anomaly_near_zero_is_no_cause_for_float64():
    """The rounding of 288 K is far under the noise of the thermometer."""
    data = {"at": [1], "y": [0.03], "likelihood": lambda anomaly: Normal(anomaly, 0.2)}
    bridge = fit(brownian(0.03), 288.0, [0, 1], lambda x: x - 288, **data)
    expected = stats.norm.logpdf(0.03, scale=(0.03**2 + 0.2**2) ** 0.5)
    assert float(bridge.log_likelihood(generator=rng())) == pytest.approx(expected, abs=0.01)
