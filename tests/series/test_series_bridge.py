"""A series bridge does what any other does."""

import copy
import pickle

import matplotlib.pyplot as plt
import pytest
import torch
from torch.distributions import Independent, Normal

import torchsde_degenerate as td
from tests.helpers import SDE, Linear, brownian, first, fit, log_cir, rng, whole
from tests.series.smoothers import NAN, assert_smooths, double, grid, kalman

X0, TS, AT, Y = [0.5, 0.0], grid(2, 20), [0.4, 0.83, 1.1, 1.6], [0.5, 0.2, NAN, -0.3]
NOISES = {"exact": 0.0, "noisy": 0.1, "by-time": [0.1, 0.0, NAN, 0.02]}


def spring():
    return Linear([[0.0, 1], [-2, -0.5]], [[0.0], [1]])


@pytest.fixture(params=NOISES.values(), ids=NOISES)
def noise(request):
    return request.param


@pytest.fixture
def bridge(noise):
    return fit(spring(), X0, TS, first, at=AT, y=Y, noise_std=noise)


def assert_right(bridge, noise, y=None):
    answer = kalman(spring(), X0, bridge.ts, [[1, 0]], AT, y or Y, double(noise).reshape(-1, 1))
    assert_smooths(bridge.sample(y, 2000, generator=rng()), answer)


def paths(bridge, **options):
    return bridge.sample(num_samples=8, generator=rng(), **options).xs


def test_another_series_with_other_gaps(bridge, noise):
    assert_right(bridge, noise, [NAN, -1.0, NAN, 2.0])
    assert_right(bridge, noise)


def test_copies_sample_alike(bridge, tmp_path):
    bridge.save(tmp_path)
    loaded = td.Bridge.load(tmp_path, sde=spring(), observe=first)
    for other in (loaded, pickle.loads(pickle.dumps(bridge)), copy.deepcopy(bridge)):
        assert torch.equal(paths(other), paths(bridge))


def test_the_pipeline_samples_alike(bridge, tmp_path):
    td.DegenerateBridgePipeline.from_bridge(bridge).save_pretrained(tmp_path)
    pipe = td.DegenerateBridgePipeline.from_pretrained(tmp_path, sde=spring(), observe=first)
    assert torch.equal(pipe(num_samples=8, generator=rng()).paths, paths(bridge))


def test_a_new_grid_gains_the_times(bridge, noise):
    finer = bridge.regrid(grid(2, 33))
    assert len(finer.ts) == 34 + len(AT)
    assert_right(finer, noise)


def test_float64(bridge, noise):
    assert paths(bridge.to(torch.float64)).dtype == torch.float64
    assert_right(bridge, noise)


def test_inference_mode(noise):
    with torch.inference_mode():
        bridge = fit(spring(), X0, TS, first, at=double(AT), y=double(Y), noise_std=double(noise))
        assert_right(bridge, noise, [0.0, 0.1, NAN, 0.3])
    assert_right(bridge, noise)


def test_times_keeps_only_those_states(bridge):
    out = bridge.sample(num_samples=2000, times=[0.83, 2.0], generator=rng())
    every = bridge.sample(num_samples=2000, generator=rng())
    assert out.ts.tolist() == [0.83, 2.0] and out.at.tolist() == pytest.approx(AT)
    assert ((out.xs - every.xs[[9, -1]]).mean(1).abs() <= 4.5 * out.xs.std(1) / 1000**0.5 + 1e-5).all()


def test_the_control_is_that_of_a_brownian_bridge_to_the_next_datum():
    bridge = fit(brownian(), [0.0], grid(3, 30), whole, at=[1, 2], y=[1.0, -1.0])
    x = torch.tensor([[0.0], [0.5]])
    for t, expected in [(0.5, (1 - x) / 0.5), (1.2, (-1 - x) / 0.8), (2.5, 0 * x)]:
        assert torch.allclose(bridge.control(t, x), expected, atol=0.02)


def test_a_shaped_state_with_a_random_start():
    start, y = Independent(Normal(torch.zeros(2, 2), 1), 2), torch.randn(4, 2)
    out = fit(brownian(), start, TS, lambda x: x[:, 0], at=AT, y=y, noise_std=0.1).sample(None, 2000)
    assert out.xs.shape[2:] == (2, 2)
    assert_smooths(out, kalman(brownian(), [0] * 4, out.ts, torch.eye(4)[:2], AT, y, 0.1, 1.0))


def test_the_plot_shows_the_data_the_band_and_the_forecast(bridge, noise):
    ax = td.plot_paths(bridge.sample(num_samples=4000, generator=rng()))
    drawn = dict(zip(*reversed(ax.get_legend_handles_labels())))
    answer = kalman(spring(), X0, bridge.ts, [[1, 0]], AT, Y, double(noise).reshape(-1, 1))
    assert list(drawn["data"].get_ydata()) == pytest.approx(Y, nan_ok=True)
    assert drawn["forecast"].get_x() == pytest.approx(1.6)
    band = double(drawn["90% band"].get_paths()[0].vertices)
    ends = (band[band[:, 0] == 2, 1] - answer.mean[-1, 0]) / answer.sd[-1, 0]
    assert [ends.min(), ends.max()] == pytest.approx([-1.645, 1.645], abs=0.2)  # 4.5 errors at an ESS of 0.5.
    plt.close(ax.figure)


@pytest.mark.parametrize(
    "y, noise_std", [([0.3, -0.4, 0.5, -0.2], 2.0), ([0.0] * 4, 0.1)], ids=["vague", "flat"]
)
def test_the_plot_shows_data_that_the_mean_follows_loosely(y, noise_std):
    bridge = fit(brownian(), [5.0, 0], TS, lambda x: x[:, 1], at=AT, y=y, noise_std=noise_std)
    ax = td.plot_paths(bridge.sample(num_samples=500, generator=rng()))
    assert ax.get_ylabel() == "x[1]" and "data" in ax.get_legend_handles_labels()[1]
    plt.close(ax.figure)


def test_the_plot_of_a_hidden_coordinate_shows_no_data(bridge):
    ax = td.plot_paths(bridge.sample(num_samples=500, generator=rng()), 1)
    assert "data" not in ax.get_legend_handles_labels()[1]
    plt.close(ax.figure)


def test_another_series_gets_the_steps_that_it_needs():
    """It comes far nearer to zero, where the noise vanishes."""
    sde = SDE(lambda t, x: 0.5 * (0.04 - x), lambda t, x: 0.02**0.5 * x.clamp_min(0).sqrt())
    fitted = [0.05, 0.03, 0.012, 0.02, 0.045, 0.07, 0.06, 0.04]
    y = [0.05, 0.06, 0.036, 0.002, 0.00225, 0.07, 0.18, 0.08]
    bridge = td.fit(sde, [0.04], [0, 8], whole, at=range(1, 9), y=fitted, seed=0, progress=False)
    expected = sum(log_cir(end, start, 0.5, 0.04, 0.02**0.5) for start, end in zip([0.04, *y], y))
    assert float(bridge.sample(y, 8000, generator=rng()).log_likelihood) == pytest.approx(expected, abs=0.1)
