"""How the ESS falls with the number of observed coordinates, on a ring of 64 coupled nonlinear cells."""

import argparse
import time
import warnings

import torch
import torchsde

import torchsde_degenerate as td
from benchmarks import report


class Ring(torchsde.SDEIto):
    def __init__(self):
        super().__init__(noise_type="diagonal")

    def f(self, t, x):
        return x - x**3 + 0.5 * (x.roll(1, 1) + x.roll(-1, 1) - 2 * x)

    def g(self, t, x):
        return torch.full_like(x, 0.7)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--observed", type=int, nargs="+", default=[1, 4, 16, 64])
    args = parser.parse_args()
    warnings.simplefilter("ignore")  # Collapsed weights are what is being measured.
    torch.manual_seed(0)
    x0, ts = torch.zeros(64, device=args.device), torch.linspace(0, 1, 51)
    ends = td.record(Ring(), x0.expand(5, -1), ts).xs[-1]

    report.header("Observed", "Median ESS of five y", "The first y", "Fit, s", "Given that y", "Fit, s")
    for count in args.observed:
        cells, ys = [], ends[:, :: 64 // count]
        for y in (None, ys[0]):
            began = time.perf_counter()
            bridge = td.fit(
                Ring(), x0, ts, lambda x, step=64 // count: x[:, ::step], y=y, seed=0, progress=False
            )
            seconds = time.perf_counter() - began
            ess = bridge.sample(ys if y is None else y, 4000, resample=False, times=[1]).ess
            cells += [f"{ess.median():.2g}", *[f"{ess.flatten()[0]:.2g}"] * (y is None), f"{seconds:.0f}"]
        report.row(count, *cells)
