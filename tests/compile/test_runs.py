"""Whole calls, compiled and in torch."""

import gc
import math
import weakref

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn
from torch.distributions import Poisson

import torchsde_degenerate as td
from problems.generated import generate
from problems.series import SERIES, with_unknowns
from tests.helpers import SDE, bistable, fit, rng, whole
from torchsde_degenerate._compile import kernels, scan
from torchsde_degenerate._compile.scan import FLAG, Hook, Kernel, Random, Scan
from torchsde_degenerate._compile.session import eagerly, session
from torchsde_degenerate._compile.state import State


@pytest.fixture
def flu():
    return fit(*(p := SERIES["flu"]()).model, **p.data)


@pytest.mark.parametrize(
    ("family", "seed"), [*(("series", seed) for seed in range(9000, 9003)), ("linear", 1), ("modes", 1)]
)
def test_random_problems_have_the_same_answer_both_ways(family, seed):
    p = generate(family, seed, None)
    bridge = fit(p.sde, p.sde.x0, **p.keywords)
    compiled = bridge.sample(None, 2000, generator=rng())
    with eagerly():
        eager = bridge.sample(None, 2000, generator=rng())
    noise = math.hypot(compiled.log_likelihood_se, eager.log_likelihood_se)
    assert bridge.compiled and abs(compiled.log_likelihood - eager.log_likelihood) <= 3 * noise + 1e-3
    gaps = (compiled.xs.mean(1) - eager.xs.mean(1)).abs()
    assert (gaps <= 0.25 * eager.xs.std(1) + 1e-4 * (1 + eager.xs.abs().mean(1))).all()


def test_the_same_random_numbers_give_the_same_paths_in_torch():
    data = {"at": [0.3, 0.6, 1], "y": [0.4, -0.2, 0.9], "noise_std": 0.2}
    bridge = fit(bistable(), torch.zeros(1).double(), [0, 1], whole, **data)
    compiled = bridge.sample(None, 300, resample=False, generator=rng())
    with eagerly():
        eager = bridge.sample(None, 300, resample=False, generator=rng())
    torch.testing.assert_close((compiled.xs, compiled.log_weights), (eager.xs, eager.log_weights))


def test_a_seed_gives_the_same_result_on_any_number_of_threads(flu):
    results = []
    try:
        for threads in (1, 3):
            torch.set_num_threads(threads)
            results.append(flu.sample(None, 5000, generator=rng()).xs)
    finally:
        torch.set_num_threads(1)
    assert torch.equal(*results)


@pytest.mark.parametrize("call", ["sample", "filter"])
def test_the_steps_of_a_series_run_compiled(flu, call, monkeypatch):
    steps, eager = [], scan._Runner.eager
    monkeypatch.setattr(scan._Runner, "eager", lambda self, k, row: steps.append(k) or eager(self, k, row))
    getattr(flu, call)()
    assert flu.compiled and len(steps) < 40 < flu._model.dynamics.K


def test_other_parameters_and_grids_trace_no_kernel_again():
    p = with_unknowns("flu", beta=1.8, gamma=0.48)
    fit(*p.model, **p.data).sample()
    p.sde.beta.data.fill_(1.9)
    misses = kernels.traced.cache_info().misses
    fit(p.sde, p.x0, [0, 14], p.observe, **p.data).sample()
    assert kernels.traced.cache_info().misses == misses


def test_a_user_is_told_which_line_does_not_compile():
    def rate(x):
        return torch.from_numpy(np.exp(x.numpy()))

    found = fit(bistable(), 0.0, [0, 1], rate, at=[0.5, 1], y=[1, 2], likelihood=Poisson).compiled
    assert not found and list(found.reasons) == ["observe"]
    assert f"test_runs.py, line {rate.__code__.co_firstlineno + 1}" in str(found)


def test_a_wide_network_stays_in_torch():
    layers = nn.Sequential(nn.Linear(1, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 1))
    sde = SDE(lambda t, x: layers(x), bistable().g)
    assert list(fit(sde, 0.0, [0, 1], whole, at=[1], y=[0.3], noise_std=0.3).compiled.reasons) == ["sde"]


def test_a_small_model_answers_on_its_device(device):
    data = {"at": [0.5, 1], "y": [0.2, 0.9], "noise_std": 0.3}
    own, on_cpu = (
        fit(bistable(), torch.zeros(1, device=one), [0, 1], whole, **data) for one in (device, "cpu")
    )
    samples, expected = own.sample(None, 4000), on_cpu.sample(None, 4000)
    assert own.compiled and samples.xs.device == own.filter().mean.device == device
    assert float(samples.log_likelihood) == pytest.approx(float(expected.log_likelihood), abs=0.1)


def _counted(x, limit):
    return {"x": x + 1, FLAG: x + 1 == limit}


@pytest.mark.parametrize("lanes", [1, 100, 1000])
def test_all_lanes_stop_together_at_a_flag(lanes):
    limit, seen = torch.randint(1, 3000, (lanes,), generator=rng()).double(), []
    kernel = Kernel(
        _counted, range(3000), on_flag=lambda k, state: seen.append((k + 1, *state["x"].unique()))
    )
    with torch.no_grad(), session():
        Scan([kernel], State(lanes, limit.device, x=0 * limit, limit=limit), range(3000)).run()
    assert seen == [(one, one) for one in limit.unique().tolist()]


def test_a_hook_rests_until_the_step_that_it_names():
    seen, limit = [], torch.zeros(5).double()
    hook = Hook(lambda k, state: seen.append((k, int(state["x"][0]))) or 2 * k, range(40))
    with torch.no_grad(), session():
        state = Scan(
            [hook, Kernel(_counted, range(40))], State(5, limit.device, x=limit, limit=limit), range(40)
        )
        assert state.run()["x"].tolist() == [40] * 5
    assert seen == [(k, k) for k in (0, 1, 2, 4, 8, 16, 32)]


def test_the_machines_normals_are_independent_and_normal_into_their_tails():
    draws = torch.empty(100, 20_000, 2, dtype=torch.float64)
    kernel = Kernel(lambda w: {"kept": w}, range(100), {"w": Random("normal", (2,))}, records={"kept": draws})
    with torch.no_grad(), session():
        Scan([kernel], State(20_000, draws.device), range(100), rng()).run()
    assert stats.kstest(draws.flatten(), "norm").pvalue > 0.01
    for level in 3, 4:
        expected = 2 * stats.norm.sf(level) * draws.numel()
        assert int((draws.abs() > level).sum()) == pytest.approx(expected, abs=4 * expected**0.5)
    for values in draws, draws.square() - 1:
        assert max(abs((values * values.roll(1, axis)).mean()) for axis in range(3)) < 0.006


def test_max_seconds_returns_what_there_is():
    with pytest.warns(UserWarning, match="interrupted by max_seconds"):
        bridge = fit(bistable(), -1.0, [0, 1], whole, y=1.0, steps=10**6, max_seconds=0.3)
    assert len(bridge.losses) < 10**6 and bridge.sample(None, 10).xs[-1].allclose(torch.ones(1))
    p = with_unknowns("flu", beta=1.0, gamma=0.3)
    with pytest.warns(UserWarning, match="interrupted by max_seconds"):
        assert not td.estimate(*p.model, **p.data, max_seconds=1e-3, progress=False).converged
    with pytest.raises(ValueError, match="max_seconds"):
        fit(bistable(), -1.0, [0, 1], whole, y=1.0, max_seconds=0)


def test_a_finished_state_is_freed_at_once():
    def doubled(x):
        return {"x": 2 * x}

    gc.disable()
    try:
        state = Scan(
            [Kernel(doubled, range(4))], State(3, torch.device("cpu"), x=torch.ones(3)), range(4)
        ).run()
        assert state["x"].tolist() == [16] * 3
        state = weakref.ref(state)
        assert state() is None
    finally:
        gc.enable()
