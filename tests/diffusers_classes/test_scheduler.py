import inspect

import diffusers
import pytest
import torch
from torch.testing import assert_close

import torchsde_degenerate as td
from tests.helpers import TS, Linear, bistable, oscillator, rng

Scheduler = td.DegenerateBridgeScheduler


def run(scheduler, model, x, generator=None, **options):
    states = [x]
    for t in scheduler.timesteps:
        output = model(scheduler.scale_model_input(states[-1], t), t)
        states.append(scheduler.step(output, t, states[-1], generator, **options).prev_sample)
    return torch.stack(states)


def test_convention(tmp_path):
    scheduler = Scheduler(prediction_type="control", t1=2)
    assert isinstance(scheduler, diffusers.SchedulerMixin) and scheduler.order == 1
    assert "generator" in inspect.signature(scheduler.step).parameters
    scheduler.save_pretrained(tmp_path)
    for copy in (Scheduler.from_pretrained(tmp_path), Scheduler.from_config(scheduler.config)):
        assert (copy.config.prediction_type, copy.config.t1) == ("control", 2)


def test_grids():
    refined, uniform = Scheduler(), Scheduler(timestep_spacing="uniform")
    for scheduler, expected in [(refined, [0, 437.5, 750, 937.5]), (uniform, [0, 250, 500, 750])]:
        scheduler.set_timesteps(4)
        assert scheduler.timesteps.tolist() == expected
    cosine = Scheduler(timestep_spacing="cosine")
    cosine.set_timesteps(3)
    assert cosine.ts.tolist() == pytest.approx([0, 0.25, 0.75, 1])
    uniform.set_timesteps(timesteps=[0, 900])
    assert uniform.ts.tolist() == [0, 0.9, 1]
    with pytest.raises(ValueError, match="increase"):
        uniform.set_timesteps(timesteps=[900, 0])
    with pytest.raises(ValueError, match="not one of"):
        uniform.step(torch.zeros(1, 1), 5, torch.zeros(1, 1))


@pytest.mark.parametrize("kind", ["endpoint", "control"])
def test_brownian_bridge_has_its_law_and_lands(kind, device):
    scheduler, end = (
        Scheduler(prediction_type=kind, timestep_spacing="uniform"),
        torch.tensor(2.0, device=device),
    )
    scheduler.set_timesteps(4, device)

    def model(x, t):
        return end.expand_as(x) if kind == "endpoint" else (end - x) / (1 - t / 1000)

    xs = run(scheduler, model, torch.zeros(20_000, 1, device=device), variance=0.0)
    assert_close(xs[-1], end.expand(20_000, 1))
    assert abs(xs[2].mean() - 1) < 0.02 and abs(xs[2].var() - 0.25) < 0.01


@pytest.mark.parametrize("scale", [1, 3])
def test_the_endpoints_variance_widens_a_step(scale):
    scheduler, x = Scheduler(timestep_spacing="uniform", variance_scale=scale), torch.zeros(20_000, 1)
    scheduler.set_timesteps(2)
    # Halfway along a bridge to an endpoint of variance v, the variance is 1/4 + v/4.
    assert abs(scheduler.step(x, 0, x, variance=1.0).prev_sample.var() / (0.25 + scale / 4) - 1) < 0.04


def test_the_cosine_grid_keeps_the_spread_of_a_broad_pattern():
    """The endpoint is N(0, 30) and the model is exact, but steps assume a variance of 1, as for pixels."""
    spread = {}
    for spacing in ("refined", "cosine"):
        scheduler, x = Scheduler(timestep_spacing=spacing), torch.zeros(20_000, 1)
        scheduler.set_timesteps(20)
        for timestep, t in zip(scheduler.timesteps, scheduler.ts.float()):
            x = scheduler.step(30 * x / (30 * t + 1 - t), timestep, x, variance=1 - t).prev_sample
        spread[spacing] = x.std() / 30**0.5
    assert spread["refined"] < 0.65 and 0.8 < spread["cosine"] < 1


def test_add_noise_and_targets_on_a_low_rank_bridge():
    sde, scheduler = (
        Linear([[0.0, 0], [0, 0]], [[1.0, 1, 0], [2, 2, 0]]),
        Scheduler(prediction_type="control"),
    )
    scheduler.set_sde(sde, [1, 0])
    end, noise, t = torch.tensor([3.0, 4]).expand(20_000, 2), torch.randn(20_000, 3), torch.tensor([250.0])
    x = scheduler.add_noise(end, noise, t)
    assert_close(x[:, 1], 2 * x[:, 0] - 2, atol=1e-4, rtol=0)
    assert abs(x[:, 0].mean() - 1.5) < 0.02 and abs(x[:, 0].var() - 2 * 0.25 * 0.75) < 0.02
    u = scheduler.get_target(end, noise, t)
    assert_close(x + 0.75 * u @ sde.S.T, end)
    extra = scheduler.get_target(end, noise, t, window=0.1) - u
    assert abs(extra.square().sum(1).mean() / (1 / 0.1 - 1 / 0.75) - 1) < 0.04
    scheduler.set_sde(bistable())
    with pytest.raises(ValueError, match="no drift"):
        scheduler.add_noise(end, noise[:, :2], t)


def test_steps_a_general_sde_as_record_does():
    sde, scheduler = oscillator(), Scheduler(prediction_type="control", timestep_spacing="uniform")
    scheduler.set_sde(sde)
    scheduler.set_timesteps(20)
    x0 = torch.randn(16, 2)
    xs = run(scheduler, lambda x, t: torch.zeros(16, 3), x0, rng())
    assert_close(xs[:-1], sde.record(x0, TS, generator=rng()).xs[:-1])


def test_one_generator_for_each_sample():
    scheduler = Scheduler()
    scheduler.set_timesteps(5)
    three = run(scheduler, lambda x, t: x, torch.zeros(3, 2), [rng(i) for i in range(3)])
    assert torch.equal(three[:, 2:], run(scheduler, lambda x, t: x, torch.zeros(1, 2), [rng(2)]))


def detail(v):
    return 0.5 * (v - v.mean(1, keepdim=True))


@pytest.mark.parametrize("sde", [detail, Linear([[0.0, 0], [0, 0]], detail(torch.eye(2)).tolist())])
def test_a_bridge_from_each_samples_own_start_moves_only_where_sigma_does(sde):
    scheduler, end = Scheduler(timestep_spacing="uniform"), torch.randn(20_000, 2)
    scheduler.set_sde(sde)
    start, noise, t = end - 2 * detail(end), torch.randn(20_000, 2), torch.tensor([250.0])
    x = scheduler.add_noise(end, noise, t, start=start)
    assert_close(x, 0.75 * start + 0.25 * end + (0.25 * 0.75) ** 0.5 * detail(noise), atol=1e-5, rtol=0)
    assert_close(scheduler.get_target(end, noise, t, start=start), end, atol=1e-5, rtol=0)
    scheduler.set_timesteps(4)
    xs = run(scheduler, lambda x, t: end + 1, start, variance=0.0)  # The error of 1 is where σ is zero.
    assert_close(xs[-1], end, atol=1e-5, rtol=0)
    assert abs((xs[1] - x).var() / (2 * 0.25 * 0.75 * 0.125) - 1) < 0.05
    with pytest.raises(ValueError, match="direction in which σ is zero"):
        scheduler.add_noise(end, noise, t, start=start + 1)
    with pytest.raises(ValueError, match=r"start must be a tensor of shape \(20000, 2\)"):
        scheduler.get_target(end, noise, t, start=start[:, :1])


@pytest.mark.parametrize(
    "sigma", [lambda v: v.cumsum(1), lambda v: v * torch.tensor([1, 2]), torch.zeros_like]
)
def test_a_function_that_is_no_projection_is_refused(sigma):
    scheduler, x = Scheduler(), torch.ones(1, 2)
    scheduler.set_sde(sigma)
    with pytest.raises(ValueError, match="orthogonal projection"):
        scheduler.add_noise(x, x, torch.tensor([500.0]))


def through_config(scheduler, folder):
    return Scheduler.from_config(scheduler.config, timestep_spacing="refined")


def through_files(scheduler, folder):
    scheduler.save_pretrained(folder)
    return Scheduler.from_pretrained(folder)


@pytest.mark.parametrize("again", [through_config, through_files])
@pytest.mark.parametrize(
    "sde", [lambda v: 0.2 * v, Linear([[0.0]], [[0.2]]), td.ImageSubspace(shape=[1, 1, 1])]
)
def test_a_saved_scheduler_asks_for_its_sde_and_start(sde, again, tmp_path):
    scheduler, x, t = Scheduler(), torch.ones(4, 1), torch.tensor([500.0])
    scheduler.set_sde(sde, [3.0])
    loaded = again(again(scheduler, tmp_path), tmp_path)
    for method, arguments in [("step", (x, 0, x)), ("add_noise", (x, x, t)), ("get_target", (x, x, t))]:
        with pytest.raises(ValueError, match=r"given sde.*set_sde\(sde, x0\) again"):
            getattr(loaded, method)(*arguments)
    loaded.set_sde(sde)
    assert torch.equal(loaded.step(x, 0, x, rng())[0], scheduler.step(x, 0, x, rng())[0])
    with pytest.raises(ValueError, match="given x0"):
        loaded.add_noise(x, x, t)
    loaded.set_sde(sde, [3.0])
    assert torch.equal(loaded.add_noise(x, x, t), scheduler.add_noise(x, x, t))
    loaded.set_sde(None)
    assert again(loaded, tmp_path).add_noise(x, x, t).tolist() == [[1.0]] * 4
