"""Interventions with values of their own, and new designs, against a Kalman filter."""

import math
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
import torchsde
from torch import nn
from torch.distributions import Gamma, MultivariateNormal

import torchsde_degenerate as td
from tests.helpers import ROOT
from tests.studies.linear import Relaxing, kalman, state

DOSES = {"b": [(0.5, 2), (1.5, 1), (1.5, 3)], "a": [(0, 4)], "placebo": []}
AT, Y = {"a": [1, 2], "b": [1.5, 2], "placebo": [1]}, {"a": [1.3, 0.7], "b": [0.9, 2.7], "placebo": [0.1]}
EXACT = [kalman(AT[name], Y[name], 0.2, doses=DOSES[name])[0] for name in AT]
TIMES, AMOUNTS = ({name: [one[j] for one in own] for name, own in DOSES.items()} for j in (0, 1))


def add(t, x, mg):
    return x + mg[:, None]


def add_in_numpy(t, x, mg):
    return x + torch.from_numpy(mg.numpy()[:, None])


def fit(interventions, sde=None, **options):
    options = {"at": AT, "y": Y, "noise_std": 0.2, "seed": 0, "progress": False} | options
    return td.fit(sde or Relaxing(), 0.0, [0, 2], state, interventions=interventions, **options)


def seeded():
    return torch.Generator().manual_seed(0)


def log_p(bridge, *y, **others):
    return bridge.log_likelihood(*y, generator=seeded(), **others).tolist()


def table():
    rows = [(name, *one) for name, own in DOSES.items() for one in own]
    return pd.DataFrame(rows, columns=["subject", "hours", "mg"]).astype(
        {"subject": pd.CategoricalDtype([*AT])}
    )


def forms():
    groups, nan = table().groupby("subject", observed=False), math.nan
    indexed = pd.concat([table(), pd.DataFrame({"subject": ["placebo"]})]).set_index("subject")
    padded = (
        np.array([[0, nan, nan], [0.5, 1.5, 1.5], [nan] * 3]),
        torch.tensor([[4, 0, 0], [2, 1, 3], [0] * 3]),
    )
    return {
        "dicts": (TIMES, add, {"mg": AMOUNTS}),
        "groups": (groups["hours"], add, {"mg": groups["mg"]}),
        "an index": (indexed["hours"], add, indexed[["mg"]]),
        "padded": (padded[0], add, {"mg": padded[1]}),
        "untraced": (TIMES, add_in_numpy, {"mg": AMOUNTS}),
    }


@pytest.fixture(scope="module")
def bridge():
    return fit(forms()["dicts"])


@pytest.mark.parametrize("form", forms())
def test_each_event_has_its_own_amount(form):
    assert log_p(fit(forms()[form])) == pytest.approx(EXACT, abs=0.04)


def test_events_at_one_time_apply_in_order():
    decay = {"sde": Relaxing(sigma=0.2), "at": [1.5, 2], "y": [1.2, 0.7], "noise_std": 0.1}
    twice = kalman([1.5, 2], [1.2, 0.7], 0.1, sigma=0.2, doses=[(1, 2)])[0]
    assert log_p(fit(([1, 1], lambda t, x: x + 1), **decay)) == pytest.approx(twice, abs=0.02)

    def affine(t, x, line):
        return x * line[:, :1] + line[:, 1:]

    # Emptied and then dosed, the path starts afresh from 2. In the other order it starts from 0.
    for lines, start in ([[0, 0], [1, 2]], 2), ([[1, 2], [0, 0]], 0):
        exact = kalman([0.5, 1], [1.2, 0.7], 0.1, x0=start, sigma=0.2)[0]
        assert log_p(fit(([1, 1], affine, {"line": lines}), **decay)) == pytest.approx(
            exact, abs=0.02, rel=1e-3
        )


def test_a_model_that_release_3_saved_with_two_events_at_one_time_gets_both():
    code = {"sde": Relaxing(sigma=0.2), "observe": state, "interventions": lambda t, x: x + 1}
    loaded = td.Bridge.load(ROOT / "tests/fixtures/format-3-repeated-events", **code)
    assert log_p(loaded) == pytest.approx(
        kalman([1.5, 2], [1.2, 0.7], 0.1, sigma=0.2, doses=[(1, 2)])[0], abs=0.02
    )


def test_a_change_that_first_runs_in_a_design_has_its_random_effect():
    size = torch.tensor(2.0)
    events = [], lambda t, x: x + torch.from_numpy(size.numpy())
    fitted = fit(events, Relaxing(0.0, sigma=0.0), at=[2], y=[0.1], random_effects={"size": 1.0})
    data = fitted.simulate(1000, interventions=[1], generator=seeded())
    assert [float(data.mean()), float(data.std())] == pytest.approx([2, 1.04**0.5], abs=0.12)


def test_events_need_no_series():
    exact = kalman([2], [1.0], 0.2, doses=[(0.5, 1), (1, 2)])[0]
    assert log_p(fit(([0.5, 1], add, {"mg": [1, 2]}), at=None, y=1.0)) == pytest.approx(exact, abs=0.05)


def test_they_are_saved_moved_and_given_for_other_subjects(bridge, tmp_path):
    bridge.save(tmp_path)
    loaded = td.Bridge.load(tmp_path, sde=Relaxing(), observe=state, interventions=add)
    assert log_p(loaded.to(torch.float64)) == pytest.approx(EXACT, abs=0.04)
    code = {"sde": Relaxing(), "observe": state}
    td.Bridge.load(tmp_path, **code, interventions=(TIMES, add, {"mg": AMOUNTS}))
    with pytest.raises(ValueError, match="other times or values"):
        td.Bridge.load(tmp_path, **code, interventions=(TIMES, add, {"mg": AMOUNTS | {"a": [99]}}))
    exact = kalman([1.2], [2.0], 0.2, doses=[(0.3, 5)])[0]
    for events in ([0.3], {"mg": [5]}), ([0.3], lambda t, x: x + 5):
        assert log_p(loaded, [2.0], at=[1.2], interventions=events) == pytest.approx(exact, abs=0.04)


@pytest.mark.parametrize(
    ("events", "message"),
    [
        ((TIMES, add, {"mg": AMOUNTS | {"a": [4, 1]}}), "Subject a has 1 times in interventions, but 2 rows"),
        (
            (TIMES, add, {"mg": AMOUNTS | {"a": [4, 1, 1]}}),
            "Subject a has 1 times in interventions, but 3 rows",
        ),
        ((TIMES, add, {"mg": {"a": [4], "placebo": []}}), "subject b has none"),
        ((TIMES, add, {"mg": AMOUNTS | {"b": [1, None, 1]}}), r"\['mg'\] of subject b contains NaN"),
        (([1, 1.5], add, {"mg": AMOUNTS}), "give interventions for each subject too"),
        ((TIMES, add, {"mg": AMOUNTS, "route": AMOUNTS}), r"\['route'\], but change has no such argument"),
        ((TIMES, add), "missing a required argument: 'mg'"),
        (([nn.Parameter(torch.tensor(0.5))], lambda t, x: x + 1), "A time of interventions is a parameter"),
        (([1], add, {"mg": nn.Parameter(torch.ones(1))}), "A value of interventions is a parameter"),
        (([1], lambda t, x: x * math.nan), r"change\(t, x\) gave NaN.*t = 1 "),
        ((TIMES, lambda t, x, mg: x + (mg[:, None] - 1).log(), {"mg": AMOUNTS}), "change.*1.5 for subject b"),
    ],
)
def test_bad_events_are_named(events, message):
    with pytest.raises((ValueError, TypeError), match=message):
        log_p(fit(events))


def doses_in(simulated):
    return simulated[0, :, 0, 0].round().tolist()


@pytest.mark.parametrize("names", [["a", "b", "c"], [11, 12, 13]])
def test_amounts_by_subject_are_not_taken_for_amounts_by_event(names):
    data = {"at": {name: [1.0] for name in names}, "y": {name: [1.0] for name in names}}
    with pytest.raises(ValueError, match="labelled with the subjects"):
        fit(([0, 0.2, 0.3], add, {"mg": pd.Series([1.0, 2, 3], pd.Index(names, name="subject"))}), **data)


def test_a_design_keeps_its_arms_apart_and_its_subjects_in_order():
    data = {"at": {name: [1.0] for name in "abc"}, "y": {name: [1.0] for name in "abc"}, "noise_std": 0.01}
    amounts = {"mg": {"a": [1], "b": [2], "c": [3]}}
    bridge = fit(({name: [0] for name in "abc"}, add, amounts), Relaxing(0.0, sigma=0.0), **data)
    assert doses_in(bridge.simulate(at=[1], interventions=({name: [0] for name in "cab"}, amounts))) == [
        1,
        2,
        3,
    ]
    assert doses_in(bridge.simulate(at=[1], interventions=([[0], [0]], {"mg": [[1], [5]]}))) == [1, 5]


@pytest.mark.parametrize(
    ("effects", "message"),
    [
        (pd.Series({"level": 0.5}), "random_effects"),
        ({"level": nn.Parameter(torch.tensor(0.5))}, "cannot follow"),
    ],
)
def test_effects_that_would_be_misread_are_refused(effects, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(None, random_effects=effects)


def test_values_in_another_order_than_their_times_are_refused():
    doses = pd.DataFrame({"hours": [1.5, 0.5], "mg": [1, 2]})
    with pytest.raises(ValueError, match="pairing them by label and by position differ"):
        fit((doses["hours"].sort_values(), add, {"mg": doses["mg"]}), at=[2], y=[1.0])


def test_an_unknown_lag_is_refused_for_its_cause():
    sde = Relaxing(level=nn.Parameter(torch.tensor(0.0)))
    sde.lag = nn.Parameter(torch.tensor(0.3))
    with pytest.raises(ValueError, match="A time of interventions is a parameter"):
        events = sde.lag + torch.tensor([0, 1]), lambda t, x: x + 1
        td.estimate(sde, 0.0, [0, 2], state, at=AT, y=Y, noise_std=0.2, interventions=events)


def assert_simulates(data, at, **model):
    """`data` are `(num, M)`."""
    for column, t in zip(data.T, at):
        doses = [one for one in model["doses"] if one[0] < t]
        mean, rate = kalman([t], [math.nan], 0.2, **model | {"doses": doses})[1][0], model.get("rate", 1)
        sd = (0.04 + 0.125 / rate * (1 - math.exp(-2 * rate * t))) ** 0.5
        assert [float(column.mean()), float(column.std())] == pytest.approx([mean, sd], abs=0.08 * sd)


def test_a_design_may_have_other_times_and_doses_and_be_longer(bridge):
    same = bridge.simulate(4000, at=[0.7, 3], generator=seeded())
    assert same.shape == (4000, 3, 2, 1)
    for row, name in enumerate(AT):
        assert_simulates(same[:, row, :, 0], [0.7, 3], doses=DOSES[name])
    events = [[4], [1, 2]], {"mg": [[3], [1, 5]]}
    other = bridge.simulate(4000, at=[[5], [1.5, 2.5]], interventions=events, generator=seeded())
    assert other[:, 0, 1].isnan().all()
    assert_simulates(other[:, 0, :1, 0], [5], doses=[(4, 3)])
    assert_simulates(other[:, 1, :, 0], [1.5, 2.5], doses=[(1, 1), (2, 5)])


def test_a_stiffer_design_gets_shorter_steps():
    fitted = fit(([0.5], add, {"mg": [3]}), at=[1, 2], y=[[[1], [0.5]]] * 2, per_subject={"rate": [1, 1.2]})
    data = fitted.simulate(4000, at=[0.52, 2], per_subject={"rate": [0.5, 60, 2]}, generator=seeded())
    for own, rate in zip(data.unbind(1), (0.5, 60, 2), strict=True):
        assert_simulates(own[..., 0], [0.52, 2], doses=[(0.5, 3)], rate=rate)


def test_a_design_names_a_change_that_gives_nan(bridge):
    with pytest.raises(ValueError, match=r"change\(t, x\) gave NaN"):
        bridge.simulate(interventions=([0.2], lambda t, x: x * math.nan))


class Pump(torchsde.SDEIto):
    """An amount, and the rate at which it is infused."""

    def f(self, t, x):
        return torch.stack([x[:, 1] - x[:, 0], 0 * x[:, 1]], 1)

    def g(self, t, x):
        return x.new_tensor([0.5, 0]).expand_as(x)


def test_an_infusion_is_two_events():
    events = [0.5, 1], lambda t, x, rate: torch.stack([x[:, 0], rate], 1), {"rate": [6.0, 0.0]}
    options = {"at": [2], "y": [1.0], "noise_std": 0.2, "interventions": events, "seed": 0, "progress": False}
    pumped = td.fit(Pump(noise_type="diagonal"), [0, 0], [0, 2], lambda x: x[:, 0], **options)
    exact = kalman([2], [1.0], 0.2, doses=[(1, 6 * (1 - math.exp(-0.5)))])[0]
    assert log_p(pumped) == pytest.approx(exact, abs=0.03)


def test_the_filter_gives_predicted_states_and_a_table():
    rows = [(name, t, y) for name, key in zip((7, 3, 5), AT) for t, y in zip(AT[key], Y[key])]
    groups = pd.DataFrame([*rows, (5, 2, None)], columns=["id", "hours", "level"]).groupby("id")
    times, amounts = (dict(zip((7, 3, 5), map(one.get, AT))) for one in (TIMES, AMOUNTS))
    fitted = fit((times, add, {"mg": amounts}), at=groups["hours"], y=groups["level"])
    filtered = fitted.filter(generator=seeded())
    frame, keys = filtered.to_frame(), dict(zip((7, 3, 5), AT))
    assert [*frame] == ["subject", "time", "column", "value", "prediction", "residual"]
    assert frame["subject"].tolist() == [3, 3, 5, 7, 7] and set(frame["column"]) == {"level"}
    for one, (place, row) in zip(frame.itertuples(), [(0, 0), (1, 0), (0, 1), (0, 2), (1, 2)]):
        key = keys[one.subject]
        at, doses = AT[key][: place + 1], [dose for dose in DOSES[key] if dose[0] < one.time]
        mean = kalman(at, [*Y[key][:place], math.nan], 0.2, doses=doses)[1][0]
        peak, before = (kalman(at, [*Y[key][:place], y], 0.2, doses=doses)[0] for y in (mean, math.nan))
        sd = math.exp(before - peak) / math.sqrt(2 * math.pi)
        assert (one.time, one.value) == pytest.approx((at[-1], Y[key][place]))
        assert [one.prediction, one.residual * sd] == pytest.approx([mean, one.value - mean], abs=0.05)
        found = [float(table[place, row]) for table in (filtered.predicted_mean, filtered.predicted_std)]
        assert found == pytest.approx([mean, math.sqrt(sd**2 - 0.04)], abs=0.02)


@pytest.mark.parametrize("is_joint", [False, True])
def test_laws_that_vmap_loops_over_give_no_warning(is_joint):
    size = torch.tensor(1.0)

    def law(g):
        return MultivariateNormal(g + 1, torch.eye(1) / size) if is_joint else Gamma(size, size + 0 * g)

    options = {"at": [1], "y": [[[1.0]]] * 2, "noise_std": 0, "per_subject": {"size": [4, 16]}}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        data = fit(None, Relaxing(sigma=0.0), likelihood=law, **options).simulate(4000, generator=seeded())
    assert not caught and data.std(0).flatten().tolist() == pytest.approx([0.5, 0.25], rel=0.06)
