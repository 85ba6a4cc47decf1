"""Many channels of noise, and many values at the end."""

import pytest
import torch
from torch.testing import assert_close

import torchsde_degenerate as td
from tests.helpers import SDE, TS, assert_law, bistable, euler_fit, fit, on_grid, rng, whole

CELLS, GRID = 6, TS[::2]


def independent_cells(sde, y, euler=False):
    """The means and sds halfway, and log p, of cells that do not interact."""
    means, sds, log_ps = zip(*(on_grid(sde, 0.5, GRID, 5, y=float(value), euler=euler) for value in y))
    return torch.stack(means), torch.stack(sds), sum(log_ps)


def dense(sde):
    """The same noise as a matrix."""
    return SDE(sde.f, lambda t, x: torch.diag_embed(sde.g(t, x)), "general")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The weights have collapsed")
def test_channels_learn_together():
    sde, y = bistable(), torch.tensor([1.0, -1, 0.8, 1.1, -0.7, 0.2])
    untrained, trained = (fit(sde, [0.5] * CELLS, GRID, whole, steps=steps) for steps in (1, 600))
    samples = trained.sample(y, 4000)
    assert_law(samples, 5, *independent_cells(sde, y), least_ess=0.15)
    assert untrained.sample(y, 4000, resample=False).ess < samples.ess / 2


@pytest.mark.slow
@pytest.mark.parametrize("form, options", [(dense, {}), (lambda sde: sde, {"steps": 120})])
def test_many_values_far_away(form, options, tmp_path):
    cell = SDE(lambda t, x: -x, lambda t, x: 0.5 + 0.1 * x.tanh())
    sde, (y, other) = form(cell), torch.tensor([[2.0, -2, 1.8, 2.2, -1.5, 2], [-2, 2, 1, 0, -1, 2]])
    bridge = fit(sde, [0.5] * CELLS, GRID, whole, y=y, **options)
    assert_law(bridge.sample(None, 4000), 5, *independent_cells(cell, y), least_ess=0.4)
    assert_law(bridge.sample(other, 4000), 5, *independent_cells(cell, other), least_ess=0.3)
    x = torch.zeros(1, CELLS)
    assert (bridge.control(0.5, x, other) * other).sum() > 0 > (bridge.control(0.5, x) * other).sum()

    bridge.save(tmp_path)
    loaded = td.Bridge.load(tmp_path, sde=sde, observe=whole)
    assert_close(*(one.sample(None, 3, generator=rng()).xs for one in (bridge, loaded)), atol=0, rtol=0)
    finer = sum(on_grid(cell, 0.5, TS, 10, y=float(value))[2] for value in y)
    assert abs(bridge.regrid(TS).sample(None, 4000).log_likelihood - finer) < 0.1


@pytest.mark.slow
def test_a_likely_y_gets_the_control_for_every_y():
    sde, y = bistable(), torch.tensor([1.0, 0.9, 0.8, 1.1, 0.7, 0.9])
    bridge = euler_fit(sde, [0.5] * CELLS, GRID, whole, y=y)
    assert bridge.target == "transported"
    assert_law(bridge.sample(None, 4000), 5, *independent_cells(sde, y, euler=True), least_ess=0.5)
