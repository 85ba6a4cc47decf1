"""Choices and response times at six strengths of evidence, from a diffusion between bounds that collapse."""

import numpy as np
import pandas as pd
import torch
import torchsde
from torch import nn

import torchsde_degenerate as td
from examples.drawing import panels, save

TS, COHERENCES = [0, 2], [0, 0.032, 0.064, 0.128, 0.256, 0.512]


class Decision(torchsde.SDEIto):
    def __init__(self, gain=5.0, bound=1.2, collapse=0.3, delay=0.2):
        super().__init__(noise_type="diagonal")
        self.gain, self.bound, self.collapse, self.delay = (
            nn.Parameter(torch.tensor(value)) for value in (gain, bound, collapse, delay)
        )
        self.register_buffer("coherence", torch.tensor(0.0))

    def f(self, t, x):
        return (self.gain * self.coherence).expand_as(x)

    def g(self, t, x):
        return torch.ones_like(x)

    def trials(self, table):
        """A table of them, as the arguments of `fit` and `estimate`."""
        where = {
            1: lambda x, t: x[:, 0] - self.bound * torch.exp(-self.collapse * t),
            0: lambda x, t: -x[:, 0] - self.bound * torch.exp(-self.collapse * t),
        }
        exits = td.Exits(where, table["seconds"], table["correct"], delay=self.delay, lapse=0.02)
        return {"exits": exits, "per_subject": table[["coherence"]]}


def simulated(each=430):
    sde, design = (
        Decision(11.0, 1.5, 1.2, 0.2),
        pd.DataFrame({"coherence": COHERENCES, "seconds": 1, "correct": 1}),
    )
    at, by = td.fit(sde, 0.0, TS, **sde.trials(design)).simulate(
        each, generator=torch.Generator().manual_seed(0)
    )
    return pd.DataFrame(
        {"coherence": np.tile(COHERENCES, each), "seconds": at.flatten(), "correct": by.flatten()}
    )


if __name__ == "__main__":
    sde, data, times = Decision(), simulated(), np.linspace(0.01, 1.5, 150)
    print(found := td.estimate(sde, 0.0, TS, **sde.trials(data), seed=0))
    for ax, coherence in zip(panels(3), [0.032, 0.128, 0.512]):
        own = data[data["coherence"] == coherence]
        for correct, name, colour in (1, "correct", "tab:blue"), (0, "error", "tab:red"):
            seconds, bins = own["seconds"][own["correct"] == correct], np.linspace(0, 1.5, 31)
            ax.hist(seconds, bins, weights=seconds * 0 + 1 / (len(own) * bins[1]), color=colour, alpha=0.3)
            grid = pd.DataFrame({"coherence": coherence, "seconds": times, "correct": correct})
            ax.plot(times, found.bridge.log_likelihood(**sde.trials(grid)).detach().exp(), colour, label=name)
        ax.set(xlabel="response time, s", title=f"coherence {coherence}")
    ax.legend()
    save("decisions.png")
