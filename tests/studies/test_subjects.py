"""Subjects with their own times, covariates and interventions, against closed forms."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from torch.distributions import Normal, Poisson

import torchsde_degenerate as td
from tests.helpers import SDE
from tests.studies.linear import Relaxing, kalman, state, study
from torchsde_degenerate._fitting import fit_problem
from torchsde_degenerate._sde.context import Effect
from torchsde_degenerate._sde.grid import Grid, Steps
from torchsde_degenerate._sde.schemes import SPLITTING
from torchsde_degenerate._training.setup import Problem

TS, AT, Y = [0, 3], *study(4)
LEVELS = [-1.0, 0.0, 0.5, 2.0]


def fit(sde=None, x0=0.0, ts=TS, observe=state, **options):
    options = {"at": AT, "y": Y, "noise_std": 0.2, "method": None} | options
    return td.fit(sde or Relaxing(), x0, ts, observe, seed=0, progress=False, **options)


def assert_likelihoods(bridge, expected, *y, **options):
    found = bridge.log_likelihood(*y, **options)
    assert found.tolist() == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("ts", [TS, torch.linspace(0, 3, 7)])
@pytest.mark.parametrize("noise", [0.2, 0.0])
def test_subjects_have_their_own_times(ts, noise):
    out = fit(ts=ts, noise_std=noise).sample(num_samples=4000)
    assert out.ts.tolist() == torch.as_tensor(ts).tolist() and out.xs.shape == (len(ts), 4, 4000, 1)
    for i, (at, y) in enumerate(zip(AT, Y)):
        log_p, (mean, _) = kalman([*at, 3], [*y, math.nan], noise)
        assert float(out.log_likelihood[i]) == pytest.approx(log_p, abs=0.03)
        assert float(out.xs[-1, i].mean()) == pytest.approx(mean, abs=0.03)
        assert out.at[i, : len(at)].tolist() == at.tolist() and out.at[i, len(at) :].isnan().all()
        assert out.y[i, : len(y), 0].tolist() == pytest.approx(y.tolist())


def test_under_eulers_step_each_subject_has_the_chain_that_it_would_have_alone():
    options = {"ts": torch.linspace(0, 3, 4), "method": "euler"}
    alone = [float(fit(at=at, y=y, **options).log_likelihood()) for at, y in zip(AT, Y)]
    assert fit(**options).log_likelihood().tolist() == pytest.approx(alone, abs=1e-3)


@settings(max_examples=25)
@given(st.lists(st.lists(st.integers(0, 12), min_size=1, max_size=5).map(sorted), min_size=1, max_size=4))
def test_the_grid_puts_every_datum_at_its_time(quarters):
    at = torch.nn.utils.rnn.pad_sequence([torch.tensor(one).double() / 4 for one in quarters], True, math.nan)
    grid = Grid(torch.arange(4).double(), at, Steps(SPLITTING, 0.4))
    assert (grid.ts.diff() > 0).all() and (grid.drift_clock.diff(dim=0) >= 0).all()
    for clock in grid.drift_clock, grid.noise_clock:
        assert torch.allclose(grid.gathered(clock[list(grid.nodes)].T), at, equal_nan=True)
        assert (clock[grid.shown] == grid.shown_times[:, None]).all()


def test_a_time_may_repeat():
    at, y = [0, 0, 1, 1, 1, 3, 3], [0.1, -0.2, 0.5, 0.7, 0.4, 0.0, 0.2]
    out = fit(at=at, y=y).sample(num_samples=1000)
    assert out.ts.tolist() == [0, 1, 3]
    assert float(out.log_likelihood) == pytest.approx(kalman(at, y, 0.2)[0], abs=0.03)


class Scripted(Relaxing):
    def __init__(self):
        super().__init__()
        self.pull = torch.jit.trace(lambda level, x: level - x, (torch.zeros(()), torch.zeros(3, 1)))

    def f(self, t, x):
        return self.pull(self.level, x)


class Branching(Relaxing):
    def f(self, t, x):
        return float(self.level) - x if t >= 0 else x


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Relaxing, Scripted, Branching])
def test_each_subjects_code_sees_its_own_row(kind):
    sde = kind()
    bridge = fit(sde, lambda: 2 * sde.level, per_subject={"level": LEVELS})
    assert_likelihoods(bridge, [kalman(*own, 0.2, 2 * m, level=m)[0] for *own, m in zip(AT, Y, LEVELS)])
    assert sde.level == 0


def test_starts_and_noise_for_each_subject_at_shared_times():
    at, y, noises = AT[0], np.tile(Y[0], (4, 1)), [0.1, 0.2, 0.3, 0.4]
    bridge = fit(at=at, y=y, per_subject={"x0": LEVELS, "noise_std": noises})
    assert_likelihoods(bridge, [kalman(at, Y[0], *own)[0] for own in zip(noises, LEVELS)])


@pytest.mark.slow
def test_a_random_start_for_each_subject():
    sde = Relaxing()
    bridge = fit(sde, lambda: Normal(sde.level, 0.7), per_subject={"level": LEVELS})
    expected = [kalman(*own, 0.2, m, level=m, x0_variance=0.49)[0] for *own, m in zip(AT, Y, LEVELS)]
    assert_likelihoods(bridge, expected, num_paths=8000)


def test_error_bars_and_covariates_for_each_datum():
    bars, shifts = [0.1 + at / 10 for at in AT], [np.sin(at) for at in AT]
    bridge = fit(observe=lambda x, shift: x[:, 0] + shift, noise_std=bars, per_datum={"shift": shifts})
    assert_likelihoods(bridge, [kalman(at, y - s, bar)[0] for at, y, s, bar in zip(AT, Y, shifts, bars)])


@pytest.mark.parametrize("method", [None, "euler"])
@pytest.mark.parametrize("times", [[0, 1, AT[0][1]], [at[:1] for at in AT]])
def test_doses(times, method):
    sde, is_own = Relaxing(), len(times) == 4
    sde.register_buffer("dose", torch.tensor(0.0))
    times, ts = times if is_own else sorted(times), TS if method is None else torch.linspace(0, 3, 601)
    interventions, doses = (times, lambda t, x: x + sde.dose * (1 + t)), [0.1, 0.2, 0.3, 0.4]
    bridge = fit(sde, ts=ts, interventions=interventions, per_subject={"dose": doses}, method=method)
    own = [[(t, dose * (1 + t)) for t in (times[i] if is_own else times)] for i, dose in enumerate(doses)]
    expected = [kalman(at, y, 0.2, doses=one)[0] for at, y, one in zip(AT, Y, own)]
    assert bridge.log_likelihood(num_paths=256).tolist() == pytest.approx(expected, abs=0.06)


def test_a_count_with_an_exposure_beside_a_gaussian_stream():
    at, exposures, y = [0.5, 1.0, 2.0], [1.0, 4.0, 2.0], np.array([[2, 0.3], [3, math.nan], [5, 0.4]])
    bridge = fit(
        observe=lambda x: x.repeat(1, 2),
        at=at,
        y=y,
        likelihood=[lambda g, exposure: Poisson(exposure * g.exp()), None],
        per_datum={"exposure": exposures},
    )
    rng, x, weights = np.random.default_rng(0), np.zeros(10**6), 1
    for h, exposure, (count, level) in zip(np.diff([0, *at]), exposures, y):
        x = x * math.exp(-h) + rng.normal(0, 0.5 * math.sqrt((1 - math.exp(-2 * h)) / 2), len(x))
        weights = weights * stats.poisson.pmf(count, exposure * np.exp(x))
        weights = weights * (1 if math.isnan(level) else stats.norm.pdf(level, x, 0.2))
    assert float(bridge.log_likelihood()) == pytest.approx(math.log(weights.mean()), abs=0.03)


def frame():
    rows = [
        (name, t, value, level) for name, *own, level in zip("dcba", AT, Y, LEVELS) for t, value in zip(*own)
    ]
    return pd.DataFrame(rows, columns=["subject", "t", "y", "level"])


def test_the_groups_of_a_frame_are_matched_by_their_labels():
    groups, unsorted = frame().groupby("subject"), frame().groupby("subject", sort=False)
    bridge = fit(at=groups["t"], y=unsorted[["y"]], per_subject={"level": unsorted["level"].first()})
    assert_likelihoods(bridge, [kalman(*own, 0.2, level=m)[0] for *own, m in zip(AT, Y, LEVELS)][::-1])


def test_padded_arrays():
    at, y = (np.stack([np.append(row, [math.nan] * (8 - len(row))) for row in rows]) for rows in (AT, Y))
    assert_likelihoods(fit(at=at, y=y), [kalman(*own, 0.2)[0] for own in zip(AT, Y)])


@pytest.mark.slow
def test_subjects_that_the_bridge_has_never_seen():
    rate = torch.nn.Parameter(torch.tensor(1.0))
    bridge, (at, y) = fit(Relaxing(rate), per_subject={"level": LEVELS}), study(3, seed=1)

    def exact(rate):
        return np.array([kalman(*own, 0.2, rate=rate, level=m)[0] for *own, m in zip(at, y, LEVELS)])

    found = bridge.log_likelihood(y, at=at, per_subject={"level": LEVELS[:3]})
    found.sum().backward()
    assert found.tolist() == pytest.approx(exact(1.0).tolist(), abs=0.03)
    assert float(rate.grad) == pytest.approx((exact(1.001) - exact(0.999)).sum() / 0.002, abs=0.15)
    out = bridge.sample(y, 500, at=at, per_subject={"level": LEVELS[:3]})
    assert out.log_likelihood.tolist() == pytest.approx(exact(1.0).tolist(), abs=0.03)
    with pytest.raises(ValueError, match="per_subject={'level'"):
        bridge.sample(y, at=at)


@pytest.mark.slow
def test_a_study_is_saved_and_regridded(tmp_path):
    def code(sde):
        return {"x0": lambda: sde.level, "observe": lambda x, shift: x[:, 0] + shift}

    def change(t, x):
        return x + 0.3

    shifts, sde, other = [np.sin(at) for at in AT], Relaxing(), Relaxing()
    options = {"per_subject": {"level": LEVELS}, "per_datum": {"shift": shifts}}
    bridge = fit(sde, **code(sde), **options, interventions=([1.0], change))
    bridge.save(tmp_path)
    loaded = td.Bridge.load(tmp_path, sde=other, **code(other), interventions=change)
    expected = [
        kalman(at, y - s, 0.2, m, level=m, doses=[(1, 0.3)])[0] for at, y, s, m in zip(AT, Y, shifts, LEVELS)
    ]
    for one in loaded, loaded.regrid([0, 0.7, 2, 3]), loaded.refresh():
        assert_likelihoods(one, expected)
    with pytest.raises(ValueError, match="differs"):
        td.Bridge.load(tmp_path, sde=other, **code(other), interventions=lambda t, x: x + 1)


GROUPS = frame().groupby("subject")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"per_subject": {"levl": LEVELS}}, "Did you mean 'level'"),
        ({"per_subject": {"level": LEVELS[:3]}}, "subject 3 has none"),
        ({"per_subject": {"level": [0, 1, math.nan, 2]}}, "subject 2 contains NaN"),
        ({"per_subject": {"level": [[0, 1]] * 4}}, "subject 0 has shape"),
        ({"y": [Y[0], Y[1][:-1], Y[2], Y[3]]}, "Subject 1 has"),
        ({"y": Y[0]}, "an array for each"),
        ({"at": [AT[0], AT[1], AT[2][::-1], AT[3]]}, "subject 2 must be increasing"),
        ({"at": GROUPS["t"], "y": GROUPS["y"], "ts": [0, 1]}, "subject a must lie within"),
        ({"per_datum": {"dose": AT}}, "neither observe nor likelihood"),
        (
            {"per_datum": {"s": [*AT[:3], AT[3] * math.nan]}, "observe": lambda x, s: x},
            "subject 3 contains NaN",
        ),
        ({"likelihood": [None, None]}, "each of the 1 values"),
        ({"interventions": [1.0, 2.0]}, "must be a pair"),
        ({"interventions": ([1.0], lambda t, x: x[:, 0])}, "change"),
        (
            {"sde": Relaxing(torch.nn.Parameter(torch.ones(()))), "per_subject": {"rate": LEVELS}},
            "random_effects",
        ),
    ],
)
def test_bad_input_names_the_subject(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(**changes)


NAMED_AT, NAMED_Y = {"b": [1.0, 2.0], "a": [1.0, 3.0]}, {"a": [1.0, 2.0], "b": [0.1, 0.2]}


@pytest.mark.slow
def test_every_argument_is_matched_by_name_in_fit_and_after_loading(tmp_path):
    def dose(t, x):
        return x + 1

    named = {"per_subject": {"level": pd.Series({"a": 2.0, "b": 0.0})}}
    bridge = fit(at=NAMED_AT, y=NAMED_Y, interventions=(pd.Series({"a": 0.5, "b": 1.5}), dose), **named)
    listed = {"per_subject": {"level": [0.0, 2.0]}, "interventions": ([[1.5], [0.5]], dose)}
    expected = fit(at=list(NAMED_AT.values()), y=[NAMED_Y["b"], NAMED_Y["a"]], **listed).log_likelihood()
    bridge.save(tmp_path)
    loaded = td.Bridge.load(tmp_path, sde=Relaxing(), observe=state, interventions=dose)
    assert_likelihoods(bridge, expected.tolist())
    assert_likelihoods(loaded, expected.tolist(), NAMED_Y)
    assert_likelihoods(loaded, expected.tolist(), NAMED_Y, interventions={"a": [0.5], "b": [1.5]}, **named)


def test_with_shared_times_the_data_name_the_subjects():
    bridge = fit(at=[1, 2], y=NAMED_Y, per_subject={"level": {"b": 0.0, "a": 2.0}})
    assert_likelihoods(bridge, [kalman([1, 2], NAMED_Y[s], 0.2, level=m)[0] for s, m in (("a", 2), ("b", 0))])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"per_subject": {"level": {"a": 1.0, "B": 2.0}}}, "no entry for subject b"),
        ({"interventions": ({"a": [1.5]}, lambda t, x: x)}, "subject b has none"),
        (
            {"interventions": (pd.Series([1.0, 2.0], index=[4, 9]), lambda t, x: x)},
            "index does not name them",
        ),
        ({"per_subject": {"spare": [1.0, 2.0]}}, "does not read that tensor"),
    ],
)
def test_what_cannot_be_paired_with_the_subjects_is_refused(options, message):
    (sde := Relaxing()).register_buffer("spare", torch.tensor(0.0))
    with pytest.raises(ValueError, match=message):
        fit(sde, at=NAMED_AT, y=NAMED_Y, **options)


def test_subjects_with_one_datum_each_are_not_one_series():
    expected = [kalman([t], [y], 0.2)[0] for t, y in ((1.0, 0.1), (1.1, 0.9))]
    assert_likelihoods(fit(at={"a": [1.0], "b": [1.1]}, y=[[0.1], [0.9]]), expected)
    assert_likelihoods(fit(), expected, [[0.1], [0.9]], at=[[1.0], [1.1]])


@pytest.mark.parametrize("each", [list, np.array, pd.Series])
def test_lists_that_may_be_one_series_or_many_subjects_are_refused(each):
    with pytest.raises(ValueError, match="may be one series or that many subjects"):
        fit(at=[each([1.0]), each([1.1])], y=[each([0.1]), each([0.9])])


def test_some_subjects_may_be_measured_exactly():
    bridge = fit(at=AT[:2], y=Y[:2], per_subject={"noise_std": [0.0, 0.5]})
    assert_likelihoods(bridge, [kalman(at, y, noise)[0] for at, y, noise in zip(AT, Y, (0.0, 0.5))])


class Pulsed(Relaxing):
    def f(self, t, x):
        return 50.0 * ((t > self.level) & (t < self.level + 0.01)) - x


@pytest.mark.slow
def test_a_brief_input_at_each_subjects_own_time_is_met_and_adds_no_steps_for_the_others(tmp_path):
    def study_of(onsets):
        means = 50 * (np.exp(onsets + 0.01 - 3) - np.exp(onsets - 3))
        given = {"at": [[3.0]] * len(onsets), "y": [[0.5]] * len(onsets), "per_subject": {"level": onsets}}
        return [kalman([3], [0.5 - mean], 0.2)[0] for mean in means], given

    expected, given = study_of(np.linspace(0.11, 2.9, 40))
    fit(Pulsed(), **given).save(tmp_path)
    bridge = td.Bridge.load(tmp_path, sde=Pulsed(), observe=state)
    assert_likelihoods(bridge, expected)
    assert bridge._model.dynamics.K < 200
    expected, given = study_of(np.array([2.52, 2.87]))
    assert_likelihoods(bridge, expected, **given)


def test_the_steps_follow_a_parameter_that_has_moved():
    bridge = fit(sde := Relaxing(), x0=1.0, at=[1, 2], y=[0.1, 0.0], noise_std=0.05)
    sde.rate.fill_(15.0)
    out = bridge.sample(num_samples=1000)
    assert float(out.log_likelihood) == pytest.approx(kalman([1, 2], [0.1, 0], 0.05, 1.0, 15.0)[0], abs=0.05)


def test_a_subject_with_little_noise_is_not_taken_for_one_whose_noise_vanishes():
    sigmas, sde = torch.tensor([1.0, 1.0, 1e-3]), SDE(lambda t, x: 0 * x, lambda t, x: sde.sigma * x)
    sde.register_buffer("sigma", torch.tensor(1.0))
    y = (0.3 * sigmas[:, None, None]).exp()
    data = {"at": [1], "y": y, "per_subject": {"sigma": sigmas}, "seed": 0, "progress": False}
    bridge = td.fit(sde, 1.0, [0, 1], lambda x: x, **data)
    truth = torch.distributions.LogNormal(-(sigmas**2) / 2, sigmas).log_prob(y.flatten())
    assert (bridge.log_likelihood() - truth).abs().max() < 0.15
    assert not bridge._model.evidence.early_steps


def test_a_random_effect_on_the_noise_is_not_taken_for_noise_that_vanishes():
    sde = SDE(lambda t, x: 0 * x, lambda t, x: sde.log_sigma.exp() + 0 * x)
    sde.log_sigma = torch.nn.Parameter(torch.tensor(0.0))
    effect = Effect("log_sigma", sde.log_sigma, torch.tensor(2.0))
    problem = Problem(sde, 0.0, [0, 1], lambda x: x, at=[1], y=[0.01], effects=[effect])
    bridge = fit_problem(problem, seed=0, progress=False)
    z = torch.linspace(-6, 6, 2401).double()
    truth = (Normal(0, 1).log_prob(z) + Normal(0, (2 * z).exp()).log_prob(0.01 + 0 * z)).logsumexp(0)
    assert abs(bridge.log_likelihood() - truth - math.log(12 / 2400)) < 0.15
    assert not bridge._model.evidence.early_steps


@pytest.mark.parametrize("count, gap, level", [(8, 2.0, 0.0), (4, 3.0, 1.5)])
def test_the_sum_over_subjects_is_within_the_tolerance(count, gap, level):
    """Each subject could bear longer steps, but their errors have one sign."""
    at, y = gap * np.arange(1, count + 1), level + 0.1 * np.random.default_rng(0).standard_normal((40, count))
    bridge = fit(Relaxing(sigma=1.0), ts=[0, at[-1]], at=at, y=y[..., None], noise_std=0.1)
    expected = sum(kalman(at, own, 0.1, sigma=1.0)[0] for own in y)
    assert float(bridge.log_likelihood().sum()) == pytest.approx(expected, abs=0.001 * y.size)


def test_one_fast_subject_among_many_gets_its_steps():
    rates, y = np.full(200, 0.5), 0.05 * np.random.default_rng(0).standard_normal((200, 2))
    rates[100], y[100] = 20, [0.05, -0.04]
    bridge = fit(at=[1, 2], y=y[..., None], noise_std=0.02, per_subject={"rate": rates})
    expected = kalman([1, 2], y[100], 0.02, rate=20)[0]
    assert float(bridge.log_likelihood()[100]) == pytest.approx(expected, abs=0.05)


def test_a_new_subject_that_overflows_on_the_old_steps():
    bridge = fit(ts=[0, 5, 10], per_subject={"rate": [0.5] * 4})
    found = bridge.log_likelihood([[0, 0.05]], at=[[1.0, 2.0]], per_subject={"rate": [60.0]})
    assert float(found) == pytest.approx(kalman([1, 2], [0, 0.05], 0.2, rate=60)[0], abs=0.05)


def test_a_new_subject_that_is_far_faster():
    bridge = fit(x0=1.0, per_subject={"rate": [0.5] * 4}, noise_std=0.02)
    found = bridge.log_likelihood([[0, 0.03]], at=[[1.0, 2.0]], per_subject={"rate": [200.0]})
    assert float(found) == pytest.approx(kalman([1, 2], [0, 0.03], 0.02, 1.0, 200)[0], abs=0.05)


class Late(Relaxing):
    """From t = 1 on, at a rate that neither covariate shows alone."""

    def f(self, t, x):
        return (self.level - self.rate) * x * (t > 1)


def test_a_subject_that_is_fast_only_later_gets_its_steps():
    y, levels = 0.2 * np.random.default_rng(0).standard_normal((200, 3)), np.arange(200.0)
    rates = levels + 0.5
    rates[100], y[100] = 160, 0.07
    covariates = {"rate": rates, "level": levels}
    bridge = fit(Late(), at=[1.5, 2, 3], y=y[..., None], noise_std=0.02, per_subject=covariates)
    expected = kalman([0.5, 1, 2], y[100], 0.02, rate=60, x0_variance=0.25)[0]
    assert float(bridge.log_likelihood()[100]) == pytest.approx(expected, abs=0.05)


class Activated(Relaxing):
    def f(self, t, x):
        return -(100 - self.rate).exp() * x


def test_the_steps_follow_a_small_move_of_a_parameter_in_an_exponent():
    bridge = fit(sde := Activated(100.0), x0=1.0, at=[1, 2], y=[0.1, 0.0], noise_std=0.05)
    sde.rate.fill_(96.0)
    expected = kalman([1, 2], [0.1, 0], 0.05, 1.0, math.exp(4))[0]
    assert float(bridge.log_likelihood()) == pytest.approx(expected, abs=0.05)
