"""Estimates, paths and simulations from exit times, and what is refused."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
import torchsde
from scipy import stats
from torch import nn

import torchsde_degenerate as td
from problems.exit_times import wald, wiener
from problems.generated.peaks import climb
from tests.helpers import SDE, Linear, brownian, rng
from torchsde_degenerate._compile.session import session
from torchsde_degenerate._estimation.exits import ExitUnknowns
from torchsde_degenerate._training.setup import Problem

UP = {"up": lambda x: x[:, 0] - 1}
QUIET = {"seed": 0, "progress": False}


def parameter(value):
    return nn.Parameter(torch.tensor(value))


class Drifting(torchsde.SDEIto):
    def __init__(self, v=1.0, sigma=1.0):
        super().__init__(noise_type="diagonal")
        self.v, self.sigma = parameter(v), sigma

    def f(self, t, x):
        return self.v.expand_as(x)

    def g(self, t, x):
        return self.sigma * torch.ones_like(x)


def bounds(height):
    return {"up": lambda x: x[:, 0] - height, "down": lambda x: -x[:, 0] - height}


def walds(count):
    return stats.invgauss(1 / 1.5).rvs(count, random_state=0)  # The drift is 1.5, and the bound 1.


@pytest.mark.slow
@pytest.mark.parametrize("x0", [0.0, [0.0, 0.0]], ids=["solved", "paths"])
def test_an_estimate_of_drift_bound_and_delay(tmp_path, x0):
    exits = td.Exits(bounds(0.9), [1], [None], delay=0.3)
    at, by = (
        one[:, 0] for one in td.fit(Drifting(1.5), 0.0, [0, 6], exits=exits).simulate(400, generator=rng())
    )
    signs, sde, height = np.where(by == "up", 1, -1), Drifting(), parameter(1.2)
    found = td.estimate(
        sde, x0, [0, 6], exits=td.Exits(bounds(height), at, by, delay=parameter(0.2)), **QUIET
    )

    def exact(points):
        return points.new_tensor(
            [wiener(at - delay, v * signs, -B, B).sum() for v, B, delay in points.tolist()]
        )

    peak = climb(exact, torch.tensor([[1.5, 0.9, 0.3]]).double())[0]
    values, errors = (
        torch.stack([one[name] for name in ("v", "height", "delay")])
        for one in (found.values, found.std_errors)
    )
    assert found.converged and ((values - peak.place).abs() < 0.15 * peak.errors).all()
    assert errors.tolist() == pytest.approx(peak.errors.tolist(), rel=0.05)
    assert found.log_likelihood == pytest.approx(peak.height, abs=4 * found.log_likelihood_se + 0.1)
    assert (sde.v, height) == (1, 1.2) and found.num_data == 400
    each = found.bridge.log_likelihood(generator=rng()).detach()
    v, B, delay = values.tolist()
    assert each.numpy() == pytest.approx(wiener(at - delay, v * signs, -B, B), abs=0.07)
    with pytest.warns(UserWarning, match="without its bridge"):
        found.save(tmp_path)
    assert td.Estimate.load(tmp_path).values == found.values


def test_a_lapse_on_its_boundary():
    at = walds(100)
    with pytest.warns(UserWarning, match="boundary for lapse"):
        found = td.estimate(Drifting(), 0.0, [0, 50], exits=td.Exits(UP, at, lapse=parameter(0.05)), **QUIET)
    assert found.values["v"] == pytest.approx(1 / at.mean(), abs=0.1 * at.sum() ** -0.5)
    assert found.std_errors["v"] == pytest.approx(at.sum() ** -0.5, rel=0.02)


def test_a_scale_that_the_times_cannot_tell():
    sde, height = Drifting(1.0, parameter(0.5)), parameter(1.0)
    with pytest.warns(UserWarning, match="do not determine v, sigma, height"):
        found = td.estimate(
            sde, 0.0, [0, 9], exits=td.Exits({"up": lambda x: x - height}, walds(100)), **QUIET
        )
    assert found.values["height"] / found.values["v"] == pytest.approx(walds(100).mean(), rel=0.01)


def test_lists_arrays_and_frames_agree():
    at, by = [0.4, 0.9, 1.0], ["up", "down", None]
    frame = pd.DataFrame({"at": at, "by": by}, pd.Index(list("abc"), name="trial"))
    forms = [(at, by), (np.array(at), np.array(by)), (frame["at"], frame["by"].iloc[::-1].astype("category"))]
    found = [
        td.fit(Drifting(), 0.0, [0, 1], exits=td.Exits(bounds(1), *form)).log_likelihood(generator=rng())
        for form in forms
    ]
    assert torch.equal(found[0], found[1]) and torch.equal(found[0], found[2])


def test_the_paths_behind_each_trial():
    """Before its exit, the gap is a Bessel bridge: the length of a Brownian bridge in three dimensions."""
    exits = td.Exits(UP, [1.2, 0.7], ["up", None], delay=0.2)
    out = td.fit(Drifting(-1.0), 0.0, [0, 0.5, 1, 2], exits=exits).sample(num_samples=2000, generator=rng())
    x = out.xs[..., 0]
    assert stats.kstest((1 - x[1, 0]).square() * 4, stats.ncx2(3, 1).cdf).statistic < 0.05
    assert (x[0] == 0).all() and (x[2:, 0] - 1).abs().max() < 1e-4 and x[2:, 1].isnan().all()
    grid = np.linspace(-5, 1, 1000)
    killed = stats.norm.pdf(grid, -0.5, 0.5**0.5) * -np.expm1(-4 * (1 - grid))
    assert x[1, 1].mean() == pytest.approx(killed @ grid / killed.sum(), abs=0.07)
    assert out.reached_at[:, 0].tolist() == pytest.approx([1, math.inf])
    assert out.log_likelihood.tolist() == pytest.approx([wald(1, -1, 1)[0], wald(0.5, -1, 1)[1]], abs=0.05)


def test_simulated_times_and_exits():
    exits = td.Exits(UP, [1], delay=0.2, lapse=0.1)
    at, by = td.fit(Drifting(), 0.0, [0, 2], exits=exits).simulate(20_000, generator=rng())
    times = np.linspace(0.05, 1.999, 40)
    left = 0.9 * -np.expm1(wald((times - 0.2).clip(1e-9), 1, 1)[1]) + 0.1 * times / 2
    assert (at.numpy() <= times).mean(0) == pytest.approx(left, abs=0.014)
    assert np.array_equal(by == "up", at.numpy() < 2) and set(by[:, 0]) == {"up", None}


@pytest.mark.parametrize(
    ("exits", "message"),
    [
        (lambda: td.Exits(UP, [0.5, 0.1], delay=0.2), "Trial 1 left at 0.1.*delay"),
        (lambda: td.Exits(UP, [0.5], ["upper"]), "'upper', but where names only"),
        (lambda: td.Exits(UP, [1.5]), "within the range of ts"),
        (lambda: td.Exits(UP, [math.nan]), "within the range of ts"),
        (lambda: td.Exits(UP, [0.5, 0.6], ["up"]), "by has 1 entries"),
        (lambda: td.Exits(bounds(1), [0.5]), "pass by="),
        (lambda: td.Exits(UP, [0.5], lapse=1), "lapse must be"),
        (lambda: td.Exits({"up": lambda x: x + 1}, [0.5]), "starts outside: the exit 'up'"),
        (lambda: td.Exits({"up": lambda x: x > 1}, [0.5]), "one float for each state"),
        (lambda: td.Exits({"up": lambda x: (x - 1) ** 3}, [0.5]), "with a slope"),
        (lambda: td.Exits({"up": lambda x: (x + 0.1).log() - 1}, [0.5]), "gave NaN"),
        (lambda: td.Exits(UP | {"far": lambda x: x - 2}, [0.5], ["far"]), "left by 'far'.*no path"),
    ],
)
def test_bad_exits_are_named(exits, message):
    with pytest.raises(ValueError, match=message):
        td.fit(brownian(), 0.0, [0, 1], exits=exits()).log_likelihood(generator=rng())


def test_an_exit_on_which_the_noise_vanishes():
    sde = SDE(lambda t, x: 0 * x, lambda t, x: x.clamp_min(0).sqrt())
    td.fit(sde, 1.0, [0, 5], exits=td.Exits({"rare": lambda x: 0.01 - x}, [1.0]))
    with pytest.raises(ValueError, match="noise vanishes on the exit 'extinct'"):
        td.fit(sde, 1.0, [0, 5], exits=td.Exits({"extinct": lambda x: -x}, [1.0]))


def test_the_time_of_a_jump_is_not_estimated():
    onset, sde = parameter(0.3), Drifting()
    with pytest.raises(ValueError, match="onset sets the time of a jump"):
        td.estimate(sde, 0.0, [0, 9], exits=td.Exits({"up": lambda x, t: x - 1 - (t > onset) * 1}, walds(9)))
    sde.onset, sde.f = onset, lambda t, x: sde.v * (t > onset) + 0 * x
    with pytest.raises(ValueError, match="onset sets the time of a jump"):
        td.estimate(sde, 0.0, [0, 9], exits=td.Exits(UP, walds(9)))


def test_a_brief_input_whose_size_starts_at_zero_gets_its_steps():
    size, sde = parameter(0.0), Drifting()
    sde.size, sde.f = size, lambda t, x: sde.v + size * (-(((t - 0.1) / 0.002) ** 2)).exp() + 0 * x
    problem = Problem(sde, 0.0, [0, 9], None, method=None)
    with torch.no_grad(), session():
        breaks = ExitUnknowns(problem, td.Exits(UP, walds(9))).process.breaks
    assert ((breaks - 0.1).abs() < 0.01).sum(1).min() >= 3


def test_the_seed_of_fit_serves_the_calls():
    def results(seed):
        bridge = td.fit(Drifting(), [0.0, 0.0], [0, 1], exits=td.Exits(UP, [0.9], [None]), seed=seed)
        return [bridge.log_likelihood().item(), *bridge.simulate(9)[0]]

    state = torch.get_rng_state()
    assert results(1) == results(1) != results(2) and torch.equal(state, torch.get_rng_state())


def test_the_max_seconds_of_fit_serve_the_calls():
    sde, exits = SDE(lambda t, x: 0.05 * x, lambda t, x: 0.4 * x), td.Exits({"low": lambda x: 40 - x}, [20])
    with pytest.warns(UserWarning, match="interrupted by max_seconds"):
        found = td.fit(sde, 100.0, [0, 20], exits=exits, max_seconds=1e-9, seed=0).log_likelihood()
    assert found.item() == pytest.approx(wald(20, 0.03, math.log(2.5), 0.4)[0], abs=0.5)


def test_other_trials_need_their_covariates():
    sde = Drifting(sigma=torch.tensor(1.0))
    bridge = td.fit(sde, 0.0, [0, 2], exits=td.Exits(UP, [0.5, 1.0]), per_subject={"sigma": [0.5, 2.0]})
    with pytest.raises(ValueError, match=r"need \['sigma'\] in per_subject"):
        bridge.log_likelihood(exits=td.Exits(UP, [1.0]))
    again = bridge.log_likelihood(exits=td.Exits(UP, [1.0]), per_subject={"sigma": [2.0]})
    assert again.item() == pytest.approx(bridge.log_likelihood()[1].item(), abs=0.01)


def test_an_exit_that_no_noise_reaches():
    exits = td.Exits({"up": lambda x: x[:, 1] - 1}, [0.5])
    with pytest.raises(ValueError, match="no path"):
        td.fit(Linear([[0, 0], [0, 0]], [[1], [0]]), [0, 0], [0, 1], exits=exits).sample(generator=rng())


def test_what_exits_cannot_do_is_refused(tmp_path):
    given = {"sde": Drifting(), "x0": 0.0, "ts": [0, 1], "exits": td.Exits(UP, [0.5])}
    bridge, series = td.fit(**given), {"observe": lambda x: x, "y": [0.1]}
    for call, message in [
        (lambda: bridge.save(tmp_path), "nothing else"),
        (bridge.filter, "nothing else"),
        (lambda: (bridge.log_likelihood().sum() + given["sde"].v).backward(), "no gradient"),
        (lambda: td.fit(**given, stay=lambda x: x + 1), "with stay="),
        (lambda: td.fit(**given, **series, at=[0.2]), "needs noise"),
        (lambda: td.fit(**given, **series, at=[0.7], noise_std=0.1), "value after that"),
        (lambda: td.estimate(**given, priors={"v": torch.distributions.Normal(0, 1)}), "no priors"),
    ]:
        with pytest.raises((ValueError, RuntimeError), match=message):
            call()


def test_an_exact_end_on_a_barrier_points_to_exits():
    with pytest.raises(ValueError, match="Exits"):
        td.fit(brownian(), 0.0, [0, 1], lambda x: x, y=1.0, stay=lambda x: 1 - x, **QUIET)
