import pytest
import torch

from tests.helpers import assert_log_p, brownian, fit, log_normal, rng, whole


@pytest.mark.slow
def test_a_rare_stay_between_few_data_is_searched_for():
    data, ts = {40: 0.1, 80: -0.1}, torch.linspace(0, 4, 81)
    tube = {"stay": lambda x: x[:, 0].abs() < 0.6}
    bridge = fit(brownian(), [0.0], ts, whole, at=[2, 4], y=[*data.values()], noise_std=0.2, **tube)
    x = torch.linspace(-0.599, 0.599, 600).double()
    kernel, mass = (log_normal(x, start, 0.05**0.5).exp() * 0.002 for start in (x[:, None], 0))
    for k in range(2, 81):
        mass = mass @ kernel * (log_normal(x, data[k], 0.2).exp() if k in data else 1)
    assert_log_p(bridge.sample(None, 4000, generator=rng(1)), mass.sum().log(), least_ess=0.05)
