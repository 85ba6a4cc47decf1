"""Random studies as shuffled tables. Each argument has its own form, and its own order of the subjects."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import torch
import torchsde

import torchsde_degenerate as td
from problems.generated.gaussian import data_law
from problems.generated.judge import Verdict
from problems.generated.reference import Answer
from problems.generated.sampling import compare

_END, _SIGMA = 4.0, 0.4
_DOUBTS = {  # Labels that contradict position, and the words of a refusal that names them.
    "covariates that are indexed by row numbers": "row numbers",
    "data that were not sorted with their times": "by label and by position",
    "doses of the treated alone": "has none",
}


class Patient(torchsde.SDEIto):
    def __init__(self):
        super().__init__(noise_type="diagonal")
        self.register_buffer("level", torch.tensor(0.0))
        self.register_buffer("amount", torch.tensor(0.0))

    def f(self, t, x):
        return self.level - x

    def g(self, t, x):
        return torch.full_like(x, _SIGMA)


def shuffled(rng, frame):
    return frame.sample(frac=1, random_state=rng.getrandbits(32))


def by_rows(rng, frame, column):
    """A column of a long table, by subject."""
    import polars as pl

    frame = shuffled(rng, frame).sort_values("t")
    groups = frame.groupby("id", sort=rng.random() < 0.5)[column]
    unused = frame.astype({"id": pd.CategoricalDtype([*frame.id.unique(), "unused"])})
    parts = pl.DataFrame(frame.to_dict("list")).partition_by("id", as_dict=True)
    return rng.choice(
        [
            groups,
            groups.apply(list),
            unused.groupby(["id"], observed=False)[column],
            {key: part.to_numpy() for key, part in groups},
            {key: part[column] for key, part in parts.items()},
            {key: part.to_xarray() for key, part in groups},
        ]
    )


def by_subject(rng, frame, column):
    series = shuffled(rng, frame).set_index("id")[column]
    return rng.choice([series, series.to_dict(), series.astype("Float64"), series.to_xarray()])


class Tables:
    """Each subject's log p is judged under its name. A doubtful table may be refused for its cause."""

    def __init__(self, rng):
        count = rng.randint(3, 8)
        pools = {
            "0, 1, 2": range(count),
            "1, 2, 3": range(1, count + 1),
            "numbers": range(40),
            "letters": "abcdefgh",
        }
        ids = rng.sample(pools[naming := rng.choice(list(pools))], count)
        self.answers, rows, subjects, doses = {}, [], [], {}
        for place, name in enumerate(ids):
            at = torch.tensor(sorted(rng.uniform(0.1, _END) for _ in range(rng.randint(2, 5)))).double()
            level, amount = rng.uniform(-2, 2), rng.uniform(0.5, 2)
            doses[name] = sorted(rng.uniform(0, 3) for _ in range(rng.randint(1, 2) if place else 0))
            shifts, bars = torch.randn_like(at), 0.1 + 0.3 * torch.rand_like(at)
            mean = level * (1 - (-at).exp()) + sum(amount * (t - at).exp() * (at > t) for t in doses[name])
            y = (law := data_law(mean + shifts, at, 1.0, _SIGMA, bars)).sample()
            self.answers[str(name)] = Answer(float(law.log_prob(y)), None, None), len(at)
            rows += [(name, *row) for row in torch.stack([at, y, shifts, bars], 1).tolist()]
            subjects.append((name, level, amount))
        long = shuffled(rng, pd.DataFrame(rows, columns=["id", "t", "y", "shift", "bar"])).reset_index(
            drop=True
        )
        subjects, sde = pd.DataFrame(subjects, columns=["id", "level", "amount"]), Patient()
        events = pd.DataFrame(
            [(name, t) for name in ids for t in doses[name] or [np.nan]], columns=["id", "t"]
        )
        events = events.sort_values("t").set_index("id").t
        self.keywords = {
            "at": by_rows(rng, long, "t"),
            "y": by_rows(rng, long, "y"),
            "noise_std": by_rows(rng, long, "bar"),
            "per_datum": {"shift": by_rows(rng, long, "shift")},
            "per_subject": {column: by_subject(rng, subjects, column) for column in ("level", "amount")},
        }
        times = rng.choice([doses, events, events.groupby("id")])
        self.doubt = rng.choice(list(_DOUBTS)) if rng.random() < 0.2 else None
        if self.doubt is not None:
            self.keywords["at"] = long.sort_values("t").groupby("id").t
            if "covariates" in self.doubt:
                self.keywords["per_subject"]["level"] = subjects.sort_values("id").level
            elif "data" in self.doubt:
                self.keywords["y"] = long.groupby("id").y
            else:
                times = events.dropna()
        self.keywords |= {"sde": sde, "interventions": (times, lambda t, x: x + sde.amount)}
        self.words = f"{count} subjects named by {naming}{f', with {self.doubt}' * bool(self.doubt)}"

    def run(self, seed, **options):
        given = {"x0": 0.0, "ts": [0, _END], "observe": lambda x, shift: x[:, 0] + shift}
        try:
            bridge = td.fit(**given, **self.keywords, seed=seed, progress=False, **options)
        except ValueError as error:
            if self.doubt is None or _DOUBTS[self.doubt] not in str(error):
                raise
            return error
        return bridge.sample(num_samples=1000, generator=torch.Generator().manual_seed(seed))

    def assess(self, samples):
        if isinstance(samples, ValueError):
            return Verdict("right", f"refused for its cause: {samples}")
        if sorted(samples.subjects) != sorted(self.answers):
            return Verdict("wrong", f"the subjects are {samples.subjects}")
        verdicts, fields = [], ("log_likelihood", "log_likelihood_se", "ess", "grid_error")
        for row, name in enumerate(samples.subjects):
            own = {
                key: torch.as_tensor(getattr(samples, key)).expand(len(self.answers))[row] for key in fields
            }
            verdicts.append(compare(SimpleNamespace(**own), *self.answers[name], 0.0, True))
        return max(verdicts, key=lambda one: (one.outcome != "right", not one.precise, one.coarseness))
