"""Random estimates of the size of an input in time, which may be brief and is written in many ways."""

import numpy as np
import torch
import torchsde
from torch import nn

from problems.generated.gaussian import data_law
from problems.generated.grids import Unsuitable
from problems.generated.peaks import climb

_END, _PANELS = 10.0, 8


def shapes(low, high):
    """Inputs of height one that are zero outside [low, high], or all but zero. Each takes one time."""
    middle, half = (low + high) / 2, (high - low) / 2
    knots = [low, middle, high]
    return {
        "a box, by comparisons": lambda t: (t > low) & (t < high),
        "a box, by a branch": lambda t: 1.0 if low < t < high else 0.0,
        "a box, or zero for no time": lambda t: 0.0 if t is None else float(low < float(t) < high),
        "a triangle, by clamping": lambda t: (1 - (t - middle).abs() / half).clamp_min(0),
        "a triangle, by np.interp": lambda t: float(np.interp(float(t), knots, [0, 1, 0])),
        "a triangle, by max and np.interp": lambda t: max(0, np.interp(t, knots, [0, 1, 0])),
        "a bell": lambda t: (-18 * ((t - middle) / half) ** 2).exp(),
    }


class Forced(torchsde.SDEIto):
    def __init__(self, shape, first, known):
        super().__init__(noise_type="diagonal")
        self.shape = shape
        for name, value in first.items():
            setattr(self, name, nn.Parameter(torch.tensor(value), requires_grad=name not in known))

    def f(self, t, x):
        return self.size * self.shape(t) - self.log_rate.exp() * x

    def g(self, t, x):
        return self.log_sigma.exp().expand_as(x)

    def read(self, values, names, are_errors=False):
        return torch.stack([values[name] for name in names]).double()


class Driven:
    """A study for `Maximum`: dX = (size u(t) − rate X) dt + sigma dB, seen with noise."""

    def __init__(self, rng):
        width = 10 ** rng.uniform(-2, 0.5)
        low = rng.uniform(0.5, 7 - width)
        name, shape = rng.choice(list(shapes(low, low + width).items()))
        self.names = ["size", *rng.sample(["log_rate", "log_sigma"], rng.choice([0, 0, 1, 2]))]
        count = rng.randint(8, 15) * len(self.names)
        self.at = torch.tensor(sorted(rng.uniform(0.2, _END) for _ in range(count)), dtype=torch.float64)
        self.noise, gain = rng.uniform(0.05, 0.15), 1 / min(width, 1)
        self.truth = {"size": rng.choice([-1, 1]) * rng.uniform(2, 4), "log_rate": rng.uniform(-1.5, 0)}
        self.truth["log_sigma"] = rng.uniform(-1.6, -0.9)

        # Gauss's rule, on panels that end at each corner of the input and at each datum within it.
        edges = np.union1d(np.linspace(low, low + width, _PANELS + 1), self.at.clamp(low, low + width))
        roots, weights = np.polynomial.legendre.leggauss(6)
        halves = np.diff(edges)[:, None] / 2
        self.nodes = torch.from_numpy(edges[:-1, None] + halves * (1 + roots)).flatten()
        heights = self.nodes.new_tensor([gain * float(shape(t)) for t in self.nodes])
        self.impulses = heights * torch.from_numpy(halves * weights).flatten()
        self.y = self.law(self._true_point()).sample()[0]

        first = {
            key: value + rng.uniform(-0.7, 0.7) * (key in self.names) for key, value in self.truth.items()
        }
        first["size"] = rng.choice([0.0, 0.0, 1.0])
        self.sde = Forced(lambda t: gain * shape(t), first, set(first) - set(self.names))
        self.sde.to(rng.choice([torch.float32, torch.float64]))
        self.words = (
            f"{name}, of width {width:.2g} from t = {low:.2f}; {count} data; "
            f"unknown {', '.join(self.names)}; the size starts at {first['size']:g}, in {self.sde.size.dtype}"
        )

    def _true_point(self):
        return torch.tensor([[self.truth[name] for name in self.names]], dtype=torch.float64)

    def law(self, thetas):
        p = {name: thetas.new_full((len(thetas), 1, 1), value) for name, value in self.truth.items()}
        p |= dict(zip(self.names, thetas.T[..., None, None]))
        rate, lags = p["log_rate"].exp(), self.at[:, None] - self.nodes
        mean = (p["size"] * (-rate * lags.clamp_min(0)).exp() * (lags > 0)) @ self.impulses
        return data_law(mean, self.at, rate, p["log_sigma"].exp(), self.noise)

    def log_likelihood(self, thetas):
        return self.law(thetas).log_prob(self.y)

    def peaks(self, function):
        peaks = climb(function, self._true_point())
        if not peaks or not (peaks[0].errors[0] < 1 and (peaks[0].errors[1:] < 0.5).all()):
            raise Unsuitable("The data hardly determine an unknown.")
        return peaks

    def arguments(self):
        keywords = {"sde": self.sde, "x0": 0.0, "ts": [0, _END], "observe": lambda x: x}
        return keywords | {"at": self.at, "y": self.y, "noise_std": self.noise}, 0.0
