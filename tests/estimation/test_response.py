"""A response surface through noisy values of a known function."""

import pytest
import torch

from tests.helpers import rng
from torchsde_degenerate._estimation.objective import REPLICATES, with_jackknife
from torchsde_degenerate._estimation.response import Batch, design, response
from torchsde_degenerate._smc.weights import jackknife


def slopes(function, q):
    """At the centre, `(q, columns)`."""
    steps = 1e-4 * torch.eye(q).double()
    return (function(steps) - function(-steps)) / 2e-4


def misses(q, skew):
    """Of the peak, in sds, and the errors that are reported. The points reach two sds from the centre."""
    truth, found, errors = torch.linspace(-0.5, 0.3, q).double(), [], []
    for seed in range(20):
        u = design(q, generator := rng(seed))
        values = u @ truth - 2 * u.square().sum(1) + skew * u[:, 0] ** 3
        runs = values[:, None, None] + 0.1 * torch.randn(len(u), REPLICATES, 1, generator=generator)
        surface = response([Batch.of(u, u, with_jackknife(runs), 100)], [], 0 * u[0], torch.eye(q).double())
        found.append(slopes(surface.function, q)[:, 0] - truth)
        errors.append(jackknife(slopes(surface.doubt, q).T))
    return torch.stack(found) / 2, torch.stack(errors) / 2


@pytest.mark.parametrize("q", [1, 2, 4])
def test_the_peak_of_a_quadratic_is_within_the_reported_error(q):
    found, errors = misses(q, 0)
    assert 0.4 < (found / errors).square().mean().sqrt() < 1.2


@pytest.mark.parametrize("q, skew", [(1, 1.5), (2, 1.5), (4, 0.7)])
def test_a_skew_moves_the_peak_by_under_a_tenth_of_an_sd(q, skew):
    assert misses(q, skew)[0].square().mean(0).sqrt().max() < 0.1


def test_a_batch_of_wild_values_leaves_the_peak_alone():
    def batch(seed):
        u = design(2, generator := rng(seed))
        noise = 0.01 * torch.randn(len(u), REPLICATES, 1, generator=generator)
        return Batch.of(u, u, with_jackknife((u[:, 0] - 2 * u.square().sum(1))[:, None, None] + noise), 100)

    wild = batch(1)
    wild = wild._replace(covariance=wild.covariance + 1e18)
    surface = response([batch(0), wild], [], torch.zeros(2).double(), torch.eye(2).double())
    assert (slopes(surface.function, 2)[:, 0] - torch.tensor([1, 0])).abs().max() < 0.1
