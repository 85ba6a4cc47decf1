"""An input that changes at two unknown times, against the exact likelihood of the OU process."""

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from torch import nn

from tests.helpers import estimate, whole

AT, SIGMA, NOISE = np.arange(1, 61) / 2, 0.15, 0.1
TRUTH = 0.5, 2.0, 8.3, 17.2


class Phases(nn.Module):
    noise_type, sde_type = "diagonal", "ito"

    def __init__(self):
        super().__init__()
        self.k, self.level, self.on, self.off = (
            nn.Parameter(torch.tensor(one)) for one in (1.0, 1.5, 6.0, 20.0)
        )

    def f(self, t, x):
        return (0.5 if t < self.on else self.level if t < self.off else 1.0) - self.k * x

    def g(self, t, x):
        return torch.full_like(x, SIGMA)


def law(k, level, on, off):
    """The data's mean, and the root of their covariance."""
    steps = (0, 0.5), (on, level - 0.5), (off, 1 - level)
    mean = np.exp(-k * AT) - sum(size / k * np.expm1(-k * np.maximum(AT - time, 0)) for time, size in steps)
    decays = np.exp(-k * abs(AT - AT[:, None])) - np.exp(-k * (AT + AT[:, None]))
    return mean, np.linalg.cholesky(SIGMA**2 / (2 * k) * decays + NOISE**2 * np.eye(len(AT)))


def loss(theta, y):
    mean, root = law(*theta)
    return (np.linalg.solve(root, y - mean) ** 2).sum() / 2 + np.log(root.diagonal()).sum()


def lowest(function, start):
    return minimize(function, start, method="Nelder-Mead", options={"xatol": 1e-4, "fatol": 1e-5})


def estimated(seed):
    mean, root = law(*TRUTH)
    y = mean + root @ np.random.default_rng(seed).standard_normal(len(AT))
    found = estimate(Phases().double(), torch.ones(1).double(), [0, 30], whole, at=AT, y=y, noise_std=NOISE)
    assert found.converged
    return found, np.array([float(one) for one in found.values.values()]), y


@pytest.mark.parametrize("seed", [1, 4, 13])
def test_the_highest_of_the_small_peaks_is_found_from_far_off(seed):
    _, theta, y = estimated(seed)
    starts = [(*TRUTH[:2], on, off) for on in (8.2, 8.7) for off in (16.7, 17.2, 17.7)]
    assert loss(theta, y) < min(lowest(lambda one: loss(one, y), start).fun for start in starts) + 0.02


def test_the_standard_errors_of_a_peak_on_a_kink_are_those_of_its_profiles():
    found, theta, y = estimated(16)
    assert theta[3] == pytest.approx(17, abs=0.01)
    for place, name in (2, "on"), (3, "off"):

        def fall(shift, place=place):
            value = theta[place] + shift
            best = lowest(lambda rest: loss(np.insert(rest, place, value), y), np.delete(theta, place))
            return best.fun - loss(theta, y)

        error = float(found.std_errors[name])
        assert fall(error) + fall(-error) == pytest.approx(1, abs=0.25)
