"""Peaks on a ridge that bends, against least squares in parameters that make it straight."""

import numpy as np
import pytest
import torch
from scipy.optimize import least_squares

import torchsde_degenerate as td
from problems.series import with_unknowns
from tests.helpers import whole

AT, NOISE = np.arange(1.0, 13), 0.02


class Decay(torch.nn.Module):
    """At Arrhenius's rate, perhaps after a lag."""

    noise_type, sde_type = "diagonal", "ito"

    def __init__(self, has_lag):
        super().__init__()
        self.factor, self.energy = (torch.nn.Parameter(torch.tensor(one)) for one in (1e9, 7000.0))
        self.lag = torch.nn.Parameter(torch.tensor(0.6)) if has_lag else -1.0
        self.register_buffer("kelvin", torch.tensor(300.0))

    def f(self, t, x):
        return -self.factor * torch.exp(-self.energy / self.kelvin) * x * (t > self.lag)

    def g(self, t, x):
        return 0 * x


def study(seed, spread, has_lag=False):
    """The estimate, and the energy with its standard error."""
    kelvin, truth = 300 + spread * np.arange(-1.0, 2), [np.log(0.15), 7200, 1.4][: 2 + has_lag]

    def curves(log_rate, energy, lag=0):
        rates = np.exp(log_rate - energy * (1 / kelvin - 1 / 300))
        return np.exp(-rates[:, None] * np.maximum(AT - lag, 0))

    y = curves(*truth) + NOISE * np.random.default_rng(seed).standard_normal((3, 12))
    best = least_squares(lambda p: (curves(*p) - y).ravel() / NOISE, truth, x_scale=np.abs(truth))
    data = {"at": AT, "y": y[..., None], "noise_std": NOISE, "per_subject": {"kelvin": kelvin}}
    found = td.estimate(Decay(has_lag), [1.0], [0, 12], whole, **data, seed=0, progress=False)
    return found, best.x[1], np.linalg.inv(best.jac.T @ best.jac)[1, 1] ** 0.5


@pytest.mark.parametrize("has_lag", [False, True])
@pytest.mark.parametrize("seed", [1, 3])
def test_an_activation_energy_from_three_close_temperatures(seed, has_lag):
    found, energy, error = study(seed, 1.5, has_lag)
    assert found.converged
    assert float(found.values["energy"]) == pytest.approx(energy, abs=0.1 * error)
    assert float(found.std_errors["energy"]) == pytest.approx(error, rel=0.05)


def test_a_ridge_that_cannot_be_followed_is_named():
    with pytest.warns(UserWarning, match="curved ridge"):
        assert not study(3, 0.5)[0].converged


@pytest.mark.slow
@pytest.mark.parametrize("seed", [1, 3])
def test_a_gaussian_model_with_a_wider_peak_is_no_ridge(seed):
    p = with_unknowns("tbill", kappa=0.123, mu=1.34, s=1.98)
    found = td.estimate(*p.model, **p.data, seed=seed, progress=False)
    assert found.converged and float(found.std_errors["mu"]) == pytest.approx(4.2, rel=0.15)
