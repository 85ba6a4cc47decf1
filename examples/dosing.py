"""A drug in 59 newborns: from the long table to estimates, a predictive check, and a dose for a new infant.

The data are simulated, in the manner of the phenobarbital study of Grasela and Donn (1985).
"""

from pathlib import Path

import numpy as np
import pandas as pd
import torch
import torchsde
from torch import nn
from torch.distributions import Normal, constraints

import torchsde_degenerate as td


class Infant(torchsde.SDEIto):
    """The concentration in one infant. Clearance and volume grow with its weight."""

    def __init__(self):
        super().__init__(noise_type="diagonal")
        self.cl, self.v, self.a, self.noise = (nn.Parameter(torch.tensor(v)) for v in (0.008, 1.5, 0.0, 0.2))
        self.weight, self.apgar = torch.tensor(1.0), torch.tensor(9.0)

    def volume(self):
        return self.v * self.weight * (1 + self.a * (self.apgar < 5))

    def f(self, t, x):
        return -self.cl * self.weight / self.volume() * x

    def g(self, t, x):
        return torch.zeros_like(x)


def estimate(table, **options):
    sde = Infant()
    doses, levels = (table.dropna(subset=name).groupby("subject") for name in ("dose", "concentration"))
    return td.estimate(
        sde,
        0.0,
        [0, table["hours"].max()],
        lambda x: x,
        at=levels["hours"],
        y=levels["concentration"],
        likelihood=lambda level: Normal(level, sde.noise * level),
        per_subject=levels[["weight", "apgar"]].first(),
        interventions=(
            doses["hours"],
            lambda t, x, mg: x + mg[:, None] / sde.volume(),
            {"mg": doses["dose"]},
        ),
        random_effects=["cl", "v"],
        constraints=dict.fromkeys(["cl", "v", "noise"], constraints.positive),
        **options,
    )


def forecasts(found, candidates):
    """For an infant of 1.2 kg with two levels, who from 60 h on gets each of those doses twice a day."""
    hours = np.arange(0, 240, 12)
    schedules = [np.select([hours == 0, hours < 60], [24, 3], dose) for dose in candidates]
    return found.bridge.regrid(np.append(np.arange(0, 241, 2), float(found.bridge.ts[-1]))).sample(
        [[18.5, 21.0]] * len(candidates),
        2000,
        at=[[2, 58]] * len(candidates),
        per_subject={"weight": [1.2] * len(candidates), "apgar": [8] * len(candidates)},
        interventions=([hours] * len(candidates), {"mg": schedules}),
        times=np.arange(0, 241, 2),
    )


if __name__ == "__main__":
    import matplotlib.pyplot as plt

    torch.manual_seed(0)
    found = estimate(pd.read_csv(Path(__file__).parent / "data/infants.csv"))
    print(found, found.effects_frame().head(), sep="\n")
    figure, (left, right) = plt.subplots(1, 2, figsize=(11, 3.8), layout="constrained")
    td.plot_predictive(found.bridge, ax=left)

    candidates = np.arange(1, 6.1, 0.5)
    paths = forecasts(found, candidates)
    troughs = paths.xs[-1, ..., 0]  # On day 10, just before a dose.
    chances = ((troughs > 20) & (troughs < 30)).double().mean(1)
    best = int(chances.argmax())
    print(
        f"{candidates[best]:g} mg twice a day gives a trough of 20 to 30 with probability {chances[best]:.2f}"
    )

    low, median, high = np.quantile(paths.xs[:, best, :, 0], [0.05, 0.5, 0.95], 1)
    right.axhspan(20, 30, color="grey", alpha=0.15, linewidth=0, label="target")
    right.fill_between(paths.ts, low, high, alpha=0.3, linewidth=0, label="90% band")
    right.plot(paths.ts, median, label=f"{candidates[best]:g} mg twice a day from 60 h")
    right.plot(paths.at[best], paths.y[best], "o", color="tab:red", label="measured")
    right.set(xlabel="hours", title="A new infant")
    right.legend(fontsize="x-small")
    left.set_title("Predictive check")
    Path("out").mkdir(exist_ok=True)
    figure.savefig("out/dosing.png")
