"""Problems whose answers are known in continuous time."""

import time
from dataclasses import dataclass, replace

import torch

import torchsde_degenerate as td
from problems.endpoints import PROBLEMS, whole
from problems.paths import PATHS
from problems.series import SERIES, Rate, grid


@dataclass
class Case:
    """`ts` is the grid that Euler's step is usually given."""

    sde: object
    x0: object
    ts: torch.Tensor
    condition: dict

    @property
    def tolerance(self):
        return max(0.05, 0.001 * len(self.condition.get("at", ())))

    def sparse(self):
        """With the data's times alone, or ten steps. A bool is judged at `ts`, so that must stay."""
        x = torch.zeros(1, len(self.x0)) if isinstance(self.x0, list) else None
        levels = [self.condition[name](x) for name in ("reach", "stay") if name in self.condition]
        if any(level.dtype == torch.bool for level in levels):
            return self
        steps = 1 if "at" in self.condition else 10
        return replace(self, ts=torch.linspace(self.ts[0], self.ts[-1], steps + 1, dtype=torch.float64))

    def run(self, seed=0, num=1000, **options):
        """The samples, and the CPU seconds."""
        began = time.process_time()
        bridge = td.fit(self.sde, self.x0, self.ts, **self.condition, seed=seed, progress=False, **options)
        samples = bridge.sample(num_samples=num, generator=torch.Generator().manual_seed(seed))
        return samples, time.process_time() - began


def _cases():
    for name, p in PROBLEMS.items():
        yield name, Case(p.sde, p.x0, p.ts, {"observe": p.observe, "noise_std": p.noise_std, "y": p.y})
    for name, make in SERIES.items():
        p = make()
        yield name, Case(p.sde, p.x0, p.ts, {"observe": p.observe, **p.data})
    for name, p in PATHS.items():
        yield name, Case(*p.model, p.condition)
    yield "overflow-watched", Case(*PATHS["overflow"].model, {"reach": lambda x: x[:, 0] - 4.5})
    floats = {"reach": lambda x: x[:, 0] - 0.9, "stay": lambda x: x[:, 0] + 0.9}
    yield "committor-watched", Case(*PATHS["committor"].model, floats)
    for name, y in (("cir-low", 0.2), ("cir-lower", 0.02)):
        yield name, Case(Rate(1.0, 0.1, 0.8), [0.1], grid(0, 1, 0.01), {"observe": whole, "y": y})


CASES = dict(_cases())
# log p(y) in continuous time, and its own error. The last three are from halving a better step until it is
# still, and agree with Euler's extrapolated. The others are closed forms, or the generator on a lattice.
ANSWERS = {
    "well": (-1.596, 0),
    "rare-well": (-7.605, 0),
    "friction": (-4.027, 0),
    "overflow-watched": (-18.167, 0),
    "committor-watched": (-16.083, 0),
    "cir-low": (-0.138, 0),
    "cir-lower": (1.912, 0),
    "well-series": (-32.316, 0),
    "tbill": (-220.344, 0),
    "flu": (-60.90, 0.02),
    "fhn-series": (134.46, 0.02),
    "fhn-exact": (148.82, 0.02),
}
# The maximum of the exact Kalman filter's likelihood, and its standard errors.
SUNSPOTS = {
    "period": (10.558, 0.435),
    "damping": (0.315, 0.066),
    "level": (6.420, 0.223),
    "sigma": (1.377, 0.124),
    "noise_std": (0.371, 0.042),
}
