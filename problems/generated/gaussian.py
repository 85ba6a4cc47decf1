"""An Ornstein–Uhlenbeck process from a fixed start, as one Gaussian vector."""

import torch
from torch.distributions import MultivariateNormal


def covariance(times, rate, sigma):
    """`(..., M, M)`, for constants that are numbers or `(..., 1, 1)`."""
    gaps, sums = (times[:, None] - times).abs(), times[:, None] + times
    return sigma**2 / (2 * rate) * ((-rate * gaps).exp() - (-rate * sums).exp())


def data_law(mean, times, rate, sigma, noise):
    """Of data at those `times`, each with that `noise`."""
    errors = (noise**2 * torch.ones_like(times)).diag_embed()
    return MultivariateNormal(mean, covariance(times, rate, sigma) + errors, validate_args=False)
