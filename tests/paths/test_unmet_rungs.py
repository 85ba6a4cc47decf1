"""The check of the steps may meet no condition that sampling later does."""

import pytest
import torch

from tests.helpers import bistable, fit, rng
from torchsde_degenerate._ladder import climbing
from torchsde_degenerate._ladder.rung import Rung


def bridge():
    return fit(bistable(), 0.5, torch.linspace(0, 1, 65), stay=lambda x: x[:, 0] > -1, steps=5)


def test_a_rung_on_fewer_times_that_meets_nothing_is_not_the_last(monkeypatch):
    def is_met(rung):
        return rung.log_p.isfinite() & (climbing._halvings(rung) > 1)

    monkeypatch.setattr(Rung, "is_met", property(is_met))
    assert bridge().sample(None, 200, generator=rng()).grid_error.isfinite()


def test_samples_on_unchecked_steps_say_so(monkeypatch):
    monkeypatch.setattr(Rung, "is_met", property(lambda rung: rung.log_p.isnan()))
    with pytest.warns(UserWarning, match="steps are unchecked"):
        assert bridge().sample(None, 200, generator=rng()).grid_error.isnan()
