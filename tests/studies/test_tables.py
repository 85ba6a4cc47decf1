"""Tables give the answer that plain lists do, or are refused where their labels leave a doubt."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
import xarray as xr
from torch import nn
from torch.distributions import Normal

import torchsde_degenerate as td
from tests.studies.linear import Relaxing, kalman, state

IDS, LEVELS, DOSES = [2, 0, 1], [2.0, -1.0, 0.5], [[0.5], [], [0.25, 1.5]]
AT, Y = [[1.0, 2.0], [0.5, 2.5, 3.0], [1.5, 3.0]], [[1.9, 1.8], [-0.3, -1.0, -0.8], [0.8, 0.9]]
FRAME = pd.DataFrame(
    [(i, *row, level) for i, at, y, level in zip(IDS, AT, Y, LEVELS) for row in zip(at, y)],
    columns=["id", "t", "y", "level"],
)
GROUPS, ONE = FRAME.groupby("id", sort=False), FRAME[FRAME.id == 0]
NAMED = {"at": GROUPS["t"], "y": GROUPS["y"]}
SORTED = {"at": FRAME.groupby("id")["t"], "y": FRAME.groupby("id")["y"]}
LISTED = {"at": AT, "y": Y}
TIMES, WIDE = [1.0, 2.0, 3.0], [[1.2, 1.8, 1.9], [-0.6, -0.9, -1.0], [0.3, 0.5, 0.4]]
BATCH = xr.DataArray(np.array(WIDE)[..., None], {"id": list("cab"), "t": TIMES}, ["id", "t", "value"])
BY_LETTER = {"level": {"a": -1.0, "b": 0.5, "c": 2.0}}


def dose(t, x):
    return x + 1


def fit(sde=None, observe=state, **options):
    return td.fit(
        sde or Relaxing(), 0.0, [0, 3], observe, seed=0, progress=False, **{"noise_std": 0.2} | options
    )


def exact(at=AT, y=Y, levels=(0, 0, 0), doses=((), (), ())):
    rows = zip(at, y, levels, doses)
    return [kalman(t, v, 0.2, level=m, doses=[(when, 1) for when in own])[0] for t, v, m, own in rows]


def assert_gives(expected, bridge, *y, **options):
    assert bridge.log_likelihood(*y, **options).flatten().tolist() == pytest.approx(expected, abs=0.03)


def kind(value):
    return type(value).__module__.split(".")[0] + "." + type(value).__name__


@pytest.mark.parametrize(
    "levels",
    [
        FRAME.groupby("id")["level"].first(),
        pd.Series({0: -1.0, 1: 0.5, 2: 2.0}).rename_axis("id"),
        pd.Series(LEVELS, IDS),
        pd.Series({"1": 0.5, "0": -1.0, "2": 2.0}, dtype="Float64"),
        {np.int64(0): -1.0, 1.0: 0.5, (2,): 2.0},
        xr.DataArray([-1.0, 0.5, 2.0], {"id": [0, 1, 2]}),
        xr.DataArray(LEVELS),
        pd.Index(LEVELS),
        pd.array(LEVELS, dtype="Float64"),
        pd.Categorical(LEVELS),
        pl.Series(LEVELS),
        pl.DataFrame({"level": LEVELS}),
    ],
    ids=kind,
)
def test_forms_of_a_covariate(levels):
    assert_gives(exact(levels=LEVELS), fit(**NAMED, per_subject={"level": levels}))


@pytest.mark.parametrize(
    "table",
    [
        FRAME.groupby("id")[["level"]].first(),
        xr.Dataset({"level": ("id", [-1.0, 0.5, 2.0])}, {"id": [0, 1, 2]}),
        pl.DataFrame({"level": LEVELS}),
    ],
    ids=kind,
)
def test_a_frame_serves_as_the_dict_of_covariates(table):
    bridge = fit(**NAMED, per_subject=table)
    assert_gives(exact(levels=LEVELS), bridge)
    assert_gives(exact(levels=LEVELS), bridge, **NAMED, per_subject=table)


def test_polars_and_xarray_groups():
    frame = pl.DataFrame(FRAME.to_dict("list"))
    lists, parts = frame.group_by("id", maintain_order=True).all(), frame.partition_by("id", as_dict=True)
    assert_gives(exact(), fit(at=lists["t"], y=lists["y"]))
    at, y = (
        {key: part[name] for key, part in order(parts.items())}
        for name, order in [("t", list), ("y", reversed)]
    )
    bridge = fit(at=at, y=y)
    assert_gives(exact(), bridge)
    assert bridge.sample().subjects == ("2", "0", "1") and bridge.sample().labels == ("t", "y")
    groups = xr.Dataset.from_dataframe(FRAME).set_coords("id")
    assert_gives(exact(), fit(at=GROUPS["t"], y=groups["y"].groupby("id")))


@pytest.mark.parametrize(
    "form", [pl.Series, pd.Index, pd.array, xr.DataArray], ids=lambda form: form.__name__
)
def test_forms_of_a_series(form):
    at, y, shifts, doses = map(form, (TIMES, [1.4, None, 2.0], [0.1, 0.2, 0.3], [0.5, 1.5]))
    options = {"per_datum": {"shift": shifts}, "interventions": (doses, dose)}
    bridge = fit(observe=lambda x, shift: x[:, 0] + shift, at=at, y=y, noise_std=form([0.2] * 3), **options)
    assert_gives(exact([TIMES], [[1.3, np.nan, 1.7]], doses=[[0.5, 1.5]]), bridge)


def test_nullable_integers_and_bools_stay_so():
    def observe(x, row, is_on):
        return x[:, 0] + torch.where(is_on, x.new_tensor([0.0, 1.0])[row], 0)

    given = {"row": pd.array([1, 0, 1], dtype="Int64"), "is_on": pl.Series([True, True, False])}
    assert_gives(
        exact([TIMES], [[0.2, 0.1, 0.3]]), fit(observe=observe, at=TIMES, y=[1.2, 0.1, 0.3], per_datum=given)
    )


def test_an_xarray_batch():
    bridge = fit(at=BATCH.t, y=BATCH)
    assert_gives(exact([TIMES] * 3, WIDE), bridge)
    assert_gives(exact([TIMES] * 2, WIDE[1:]), bridge, BATCH[1:])
    bridge = fit(at=BATCH.t, y=BATCH, per_subject=BY_LETTER, interventions=(BATCH.t[:1], dose))
    assert_gives(exact([TIMES] * 3, WIDE, LEVELS, [[1.0]] * 3), bridge, BATCH.sortby("id"))


def test_columns_of_one_sorted_table_with_a_row_for_each_subject():
    table = pd.DataFrame({"id": IDS, "t": AT, "y": Y, "level": LEVELS}).sort_values("id")
    bridge = fit(at=table.t, y=table.y, per_subject=table[["level"]])
    assert_gives(np.roll(exact(levels=LEVELS), -1), bridge)


def test_one_subject_may_have_a_name():
    expected = exact(doses=DOSES)[:1]
    assert_gives(expected, fit(at=AT[0], y=Y[0], interventions=({"a": DOSES[0]}, dose)))
    assert_gives(expected, fit(at=AT[0], y={"a": Y[0]}, interventions=(pd.Series({"a": 0.5}), dose)))
    with pytest.raises(ValueError, match="no entry for subject a"):
        fit(at=AT[0], y={"a": Y[0]}, interventions=(pd.Series({"b": 0.5}), dose))


def test_a_wide_frame_names_the_subjects_before_a_covariate_does():
    bridge = fit(at=[TIMES] * 3, y=pd.DataFrame(WIDE, list("cab")), per_subject=BY_LETTER)
    assert_gives(exact([TIMES] * 3, WIDE, LEVELS), bridge)


@pytest.mark.parametrize("observed", [False, True])
@pytest.mark.parametrize("keys", ["id", ["id"], ["id", "site"]])
def test_groups_by_several_keys_and_by_categories_with_no_rows(keys, observed):
    frame = FRAME.assign(id=pd.Categorical(FRAME.id, [2, 7, 0, 1]), site=FRAME.id % 2)
    groups = frame.groupby(keys, observed=observed)
    bridge = fit(at=groups["t"], y=groups["y"], per_subject={"level": groups["level"].first()})
    assert_gives(exact(levels=LEVELS), bridge)


@pytest.mark.parametrize(
    ("times", "doses"),
    [
        ({1: [0.25, 1.5], 0: [], 2: [0.5]}, DOSES),
        (pd.Series([0.25, 0.5, np.nan, 1.5], pd.Index([1, 2, 0, 1], name="id")), DOSES),
        (pd.DataFrame({"id": [1, 2, 0, 1], "t": [0.25, 0.5, np.nan, 1.5]}).set_index("id"), DOSES),
        (pd.Series({1: [0.25, 1.5], 2: [0.5]}).rename_axis("id").reindex([0, 1, 2]), DOSES),
        (pl.Series(DOSES), DOSES),
        (pd.Series([0.5, 1.0], [7, 9]), [[0.5, 1.0]] * 3),
        ([0.5, 1.0, 1.5], [[0.5, 1.0, 1.5]] * 3),
        (BATCH.t[:2], [[1.0, 2.0]] * 3),
        ([], [[]] * 3),
        ([[], [], []], [[]] * 3),
        (pd.Series([], dtype=float), [[]] * 3),
    ],
    ids=kind,
)
def test_forms_of_the_times_of_doses(times, doses):
    assert_gives(exact(doses=doses), fit(**NAMED, interventions=(times, dose)))


def test_a_batch_of_lists_with_one_dose_each():
    doses = [[0.5], [1.5], [2.5]]
    assert_gives(
        exact([TIMES] * 3, WIDE, doses=doses),
        fit(at=TIMES, y=BATCH.values.tolist(), interventions=(doses, dose)),
    )


def test_interventions_may_have_no_times(tmp_path):
    fit(at=AT[0], y=Y[0], interventions=([], dose)).save(tmp_path)
    bridge = td.Bridge.load(tmp_path, sde=Relaxing(), observe=state, interventions=dose)
    assert_gives(exact()[:1], bridge)
    assert_gives(exact(doses=DOSES)[:1], bridge, interventions=DOSES[0])
    assert_gives(exact()[:1], fit(at=AT[0], y=Y[0], interventions=([0.5], dose)), interventions=[])
    assert_gives(exact([[3]], [[0.4]]), fit(y=0.4, interventions=([], dose)))


@pytest.mark.parametrize("data", [NAMED, SORTED, LISTED], ids=["named", "sorted", "listed"])
@pytest.mark.parametrize(
    "times",
    [
        pd.Series({1: 0.5, 2: 1.0}),
        pd.Series({0: 0.5, 1: 1.0}),
        pd.Series({1: 0.5, 2: 1.0}).rename_axis("id"),
        pd.Series({1: 0.5}).rename_axis("id").to_frame(),
        pd.Series({1: [0.5], 2: [1.0]}).rename_axis("id"),
        pd.Series({"S1": 0.5, "S2": 1.0}),
        xr.DataArray([0.5, 1.0], {"id": [1, 2]}),
        [[0.5], [1.0]],
    ],
    ids=kind,
)
def test_doses_of_some_subjects_do_not_go_to_all(data, times):
    with pytest.raises(ValueError, match="there are 3 subjects|may be subjects or row numbers"):
        fit(**data, interventions=(times, dose))


SHUFFLED = FRAME.iloc[[4, 1, 6, 0, 3, 5, 2]]
BY_TIME, UNSORTED = SHUFFLED.sort_values("t").groupby("id"), ONE.iloc[[2, 0, 1]]
SUBJECTS = pd.DataFrame({"id": IDS, "level": LEVELS})


def test_a_shuffled_table_that_is_sorted_as_a_whole():
    assert_gives(np.roll(exact(), -1), fit(at=BY_TIME["t"], y=BY_TIME["y"]))
    ordered = UNSORTED.sort_values("t")
    for y in ordered.y, ordered.y.reset_index(drop=True), ordered.set_index("t").y:
        assert_gives(exact()[1:2], fit(at=ordered.t, y=y))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (NAMED | {"per_subject": {"level": pd.Series({0: -1.0, 1: 0.5, 2: 2.0})}}, "may be row numbers"),
        (SORTED | {"per_subject": SUBJECTS.sort_values("id")[["level"]]}, "may be row numbers"),
        (SORTED | {"per_subject": {"level": FRAME.drop_duplicates("id").level}}, "may be row numbers"),
        (LISTED | {"per_subject": {"level": dict(zip(IDS, LEVELS))}}, "come in a list"),
        (LISTED | {"per_subject": {"level": pd.Series(LEVELS, list("aab"))}}, "subject a more than once"),
        (
            NAMED | {"per_subject": {"level": dict(enumerate([*LEVELS, 0]))}},
            "entry for 3, which is not among",
        ),
        ({"at": UNSORTED.t.sort_values(), "y": UNSORTED.y}, "rows of y and at are"),
        ({"at": FRAME.t[2:4], "y": FRAME.y[3:5]}, "rows of y and at are"),
        ({"at": BY_TIME["t"], "y": SHUFFLED.groupby("id")["y"]}, "rows of y and at of subject 0"),
        ({"at": ONE.t, "y": ONE.y, "noise_std": UNSORTED.y.abs()}, "rows of .*noise_std"),
        ({"at": AT[1], "y": ONE.y, "per_datum": {"s": UNSORTED.y}}, r"rows of per_datum\['s'\] and y"),
        ({"at": AT[1], "y": UNSORTED.set_index("t").y}, "times of at, but in another order"),
        ({"at": TIMES, "y": BATCH[:, ::-1]}, "times of at, but in another order"),
        ({"at": BATCH.t, "y": BATCH.transpose("t", "id", "value")}, "y has the axes"),
        ({"at": TIMES, "y": BATCH.to_dataset(name="y")}, "Dataset"),
        (
            {"at": TIMES, "y": pd.DataFrame(WIDE, list("cab")).T, "per_subject": BY_LETTER},
            "with the subjects",
        ),
        (
            {"at": TIMES, "y": BATCH, "per_subject": BY_LETTER, "noise_std": pd.Series(0.2, list("abc"))},
            "with the subjects",
        ),
        (
            {"at": ONE.t, "y": ONE[["y", "level"]], "noise_std": pd.Series({"level": 0.1, "y": 0.2})},
            "columns of y",
        ),
        ({"at": ONE.t, "y": {"a": ONE[["y", "level"]], "b": ONE[["level", "y"]]}}, "y of subject b has them"),
        ({"at": pl.Series(["2020-01-01"]).str.to_date(), "y": [1.0]}, "dates"),
        ({"at": [1], "y": pl.DataFrame({"day": pl.Series(["2020-01-01"]).str.to_date(), "y": 1.0})}, "dates"),
    ],
)
def test_labels_that_leave_a_doubt_are_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(**options)


def test_a_fitted_bridge_reads_new_tables_by_the_same_rule():
    bridge = fit(**NAMED, per_subject={"level": LEVELS}, interventions=(DOSES, dose))
    assert_gives(exact(levels=LEVELS, doses=DOSES), bridge, SORTED["y"])
    with pytest.raises(ValueError, match="may be row numbers"):
        bridge.log_likelihood(per_subject={"level": pd.Series({0: -1.0, 1: 0.5, 2: 2.0})})
    with pytest.raises(ValueError, match="subject 0 has none"):
        bridge.log_likelihood(interventions=pd.Series({1: 0.5, 2: 1.0}).rename_axis("id"))
    with pytest.raises(ValueError, match="times of at, but in another order"):
        bridge.log_likelihood(dict(iter(SHUFFLED.set_index("t").groupby("id")["y"])))


def estimate(sde, **options):
    return td.estimate(sde, 0.0, [0, 3], state, seed=0, progress=False, **options)


def test_an_estimate_keeps_the_tables_as_they_were():
    y, levels = np.array(WIDE), np.array(LEVELS)
    found = estimate(
        Relaxing(nn.Parameter(torch.tensor(1.0))), at=TIMES, y=y, noise_std=0.2, per_subject={"level": levels}
    )
    y[:], levels[:] = 0, 0
    rate = float(found.values["rate"])
    assert_gives(
        [kalman(TIMES, row, 0.2, rate=rate, level=m)[0] for row, m in zip(WIDE, LEVELS)], found.bridge
    )
    with pytest.raises(ValueError, match="For alpha = 0.05, pass 0.95"):
        found.conf_int(0.05)


class Shifted(nn.Module):
    def __init__(self):
        super().__init__()
        self.offset = nn.Parameter(torch.tensor(0.0))

    def forward(self, g):
        return Normal(g + self.offset, 0.2)


@pytest.mark.slow
@pytest.mark.parametrize("as_function", [False, True])
def test_compiled_code_keeps_its_names_and_its_arguments(as_function):
    def found(wrap):
        sde, law = Relaxing(nn.Parameter(torch.tensor(1.0))), Shifted()
        likelihood = wrap((lambda g: law(g)) if as_function else law)
        options = {
            "per_subject": {"level": LEVELS},
            "per_datum": {"unit": [1.0] * 3},
            "likelihood": likelihood,
        }
        return td.estimate(
            wrap(sde),
            0.0,
            [0, 3],
            lambda x, unit: x[:, 0] * unit,
            at=TIMES,
            y=WIDE,
            seed=0,
            progress=False,
            **options,
        )

    plain, compiled = found(lambda code: code), found(lambda code: torch.compile(code, backend="eager"))
    assert list(compiled.values) == ["rate", "law.offset" if as_function else "likelihood.offset"]
    for name, value in plain.values.items():
        assert abs(compiled.values[name] - value) < 0.1 * plain.std_errors[name]
