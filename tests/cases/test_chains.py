"""Noise that reaches a coordinate only through several others."""

import pytest
import torch
from torch.distributions import MultivariateNormal

from tests.helpers import Linear, fit, rng


@pytest.mark.parametrize("is_datum", [False, True])
def test_an_early_state_is_right_at_the_end_of_a_transit_chain(is_datum):
    A = 4 * (torch.ones(5).diag(-1) - torch.eye(6))
    sde, x0, ts = Linear(A.tolist(), torch.eye(6)[:, :1].tolist()), 5 * torch.eye(6)[0], [0, 0.05, 2]
    data = {"at": ts[1:], "y": [0, 0.5]} if is_datum else {"at": [2], "y": [0.5]}  # The first says nothing.
    bridge = fit(sde, x0, [0, 2] if is_datum else ts, lambda x: x[:, 5], **data, noise_std=0.1)
    mean, sd, _ = sde.conditioned(x0, torch.tensor(ts).double(), 1, torch.eye(6)[5:], [0.5], 0.1)
    x = bridge.sample(num_samples=8000, generator=rng()).xs[1].double()
    assert ((x.mean(0) - mean) / sd).abs().max() < 0.08 and (x.std(0) / sd - 1).abs().max() < 0.06


def test_two_exact_positions_too_close_for_the_noise_between_them():
    sde, at = Linear([[0, 1, 0], [0, 0, 1], [0, 0, -1]], [[0], [0], [1]]), [1, 1.01, 2, 3, 4, 5]

    def law(span):
        return sde.transition(torch.tensor([0, span], dtype=torch.float64))

    covariance = torch.tensor([[(law(abs(t - s))[0] @ law(min(s, t))[1])[0, 0] for s in at] for t in at])
    exact = MultivariateNormal(0 * covariance[0], covariance)
    y, reading = (
        exact.scale_tril @ covariance.new_tensor([0.3, -0.8, 1.1, 0.2, -0.5, 1]),
        torch.tensor([1.0, 0, 0]),
    )
    bridge = fit(sde, [0.0, 0, 0], [0, 6], lambda x: x @ reading, at=at, y=y)
    assert bridge.log_likelihood(generator=rng()).item() == pytest.approx(exact.log_prob(y).item(), abs=0.06)
