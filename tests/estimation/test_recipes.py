import math

import pytest
import torch

from integrations import neural_likelihood as neural
from integrations.variational import Posterior


@pytest.mark.slow
def test_the_neural_recipe_nears_the_true_model():
    (at, y), held_out, sde = neural.measure(8, 0), neural.measure(12, 1), neural.untrained()
    best, before = neural.score(neural.van_der_pol(), *held_out), neural.score(sde, *held_out)
    neural.train(neural.Loss(sde, at[:1], y[:1]), at, y, lambda updates: updates / 30)
    assert best - neural.score(sde, *held_out) < 0.5 * (best - before)
    assert 0.8 < sde.log_sigma.exp() < neural.untrained().log_sigma.exp()


def test_the_variational_baseline_without_a_control_is_the_mean_score_of_free_paths():
    """Its KL is then zero, and free paths of dV = dB have a known spread."""
    posterior = Posterior(neural.Oscillator(lambda x: 0 * x[:, :1], 1.0))
    for weight in posterior.control[-1].parameters():
        weight.data.zero_()
    steps = torch.arange(5, 61, 5)
    variances = 0.1**3 * (steps - 1) * steps * (2 * steps - 1) / 6
    expected = (
        variances / (2 * neural.NOISE_STD**2) + math.log(neural.NOISE_STD * math.sqrt(2 * math.pi))
    ).sum()
    with torch.no_grad():
        loss = posterior((steps / 10).repeat(2000, 1), torch.ones(2000, len(steps)))
    assert float(loss) == pytest.approx(float(expected), rel=4.5 * math.sqrt(2 / 2000))
