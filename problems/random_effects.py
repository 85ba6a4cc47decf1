"""A linear SDE with a random level, and its likelihood in closed form."""

import numpy as np
import torch
import torchsde
from scipy import optimize
from torch import nn

LEVEL, SD, SIGMA, NOISE = 1.0, 0.6, 0.5, 0.2


class Relaxing(torchsde.SDEIto):
    def __init__(self):
        super().__init__(noise_type="diagonal")
        self.level = nn.Parameter(torch.tensor(0.0))

    def f(self, t, x):
        return self.level - x

    def g(self, t, x):
        return torch.full_like(x, SIGMA)


def _moments(at, level, sd):
    """Of each subject's data, for times `(B, M)`."""
    s, t, rise = at[:, :, None], at[:, None], 1 - np.exp(-at)
    covariance = SIGMA**2 / 2 * (np.exp(-np.abs(s - t)) - np.exp(-s - t)) + NOISE**2 * np.eye(at.shape[1])
    return level * rise, covariance + sd**2 * rise[:, :, None] * rise[:, None]


def linear_study(subjects, seed):
    """Four visits each, within 0.3 of when they were due."""
    rng = np.random.default_rng(seed)
    at = np.array([0.6, 1.3, 2.0, 2.7]) + rng.uniform(-0.3, 0.3, (subjects, 4))
    mean, covariance = _moments(at, LEVEL, SD)
    return at, mean + (np.linalg.cholesky(covariance) @ rng.standard_normal((subjects, 4, 1)))[..., 0]


def log_likelihoods(at, y, level, sd):
    mean, covariance = _moments(at, level, sd)
    power = ((y - mean) * np.linalg.solve(covariance, (y - mean)[..., None])[..., 0]).sum(1)
    return -(power + np.linalg.slogdet(2 * np.pi * covariance)[1]) / 2


def exact_maximum(at, y):
    """The estimates of the level and its sd, and their standard errors."""

    def loss(theta):
        return -log_likelihoods(at, y, *theta).sum()

    best = optimize.minimize(loss, [LEVEL, SD]).x
    information = optimize.approx_fprime(best, lambda theta: optimize.approx_fprime(theta, loss, 1e-4), 1e-4)
    return best, np.sqrt(np.diag(np.linalg.inv(information)))
