"""Eight series of observations. Their answers are for the Euler chain and come from no learned control.

Each is a function of the model's constants, and any constant may be an `nn.Parameter`:

    p = SERIES["flu"]()
    bridge = td.fit(*p.model, **p.data)

    p = with_unknowns("flu", beta=0.6, gamma=1.5)
    found = td.estimate(*p.model, **p.data)

The answers stored in a `Series` hold at the default constants only.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
import torchsde
from torch import Tensor, nn
from torch.distributions import Normal, Poisson

from problems.endpoints import first, whole

DATA = Path(__file__).parent / "data"


@dataclass
class Series:
    sde: torchsde.SDEIto
    x0: object
    ts: Tensor
    observe: Callable
    data: dict  # The keywords of `fit`: `at`, `y`, and any `noise_std` or `likelihood`.
    log_p: float
    log_p_error: float  # The reference's own.
    sd_to_reach: float  # Of log p, with 1,000 paths.
    marginals: list = field(default_factory=list)  # (time, coordinate, mean, sd), given all the data.

    @property
    def model(self):
        return self.sde, self.x0, self.ts, self.observe


def read(name):
    return torch.from_numpy(np.loadtxt(DATA / f"{name}.csv", delimiter=",", skiprows=1))


def grid(start, end, step):
    return torch.linspace(start, end, round((end - start) / step) + 1, dtype=torch.float64)


class Level(torchsde.SDEIto):
    def __init__(self, sigma):
        super().__init__(noise_type="diagonal")
        self.sigma = sigma

    def f(self, t, x):
        return torch.zeros_like(x)

    def g(self, t, x):
        return self.sigma * torch.ones_like(x)


class Epidemic(torchsde.SDEIto):
    """The susceptible and the ill, in a school of 763."""

    def __init__(self, beta, gamma):
        super().__init__(noise_type="general")
        self.beta, self.gamma = beta, gamma

    def rates(self, x):
        s, i = x.unbind(1)
        return (self.beta * s * i / 763).clamp_min(0), (self.gamma * i).clamp_min(0)

    def f(self, t, x):
        p, q = self.rates(x)
        return torch.stack([-p, p - q], 1)

    def g(self, t, x):
        p, q = (rate.sqrt() for rate in self.rates(x))
        return torch.stack([-p, torch.zeros_like(p), p, -q], 1).view(-1, 2, 2)


class Neuron(torchsde.SDEIto):
    """FitzHugh and Nagumo's voltage and recovery, with noise on the recovery alone."""

    def __init__(self, scale=0.1, slope=1.5, offset=0.8, current=0.0, sigma=0.3):
        super().__init__(noise_type="additive")
        self.scale, self.slope, self.offset, self.current, self.sigma = scale, slope, offset, current, sigma

    def f(self, t, x):
        v, w = x.unbind(1)
        return torch.stack([(v - w - v**3 + self.current) / self.scale, self.slope * v - w + self.offset], 1)

    def g(self, t, x):
        return (self.sigma * x.new_tensor([[0.0], [1.0]])).expand(len(x), 2, 1)


class DoubleWell(Level):
    def __init__(self, sigma, depth=4.0):
        super().__init__(sigma)
        self.depth = depth

    def f(self, t, x):
        return self.depth * x * (1 - x**2)


class Rate(torchsde.SDEIto):
    """Cox, Ingersoll and Ross's interest rate."""

    def __init__(self, kappa, mu, s):
        super().__init__(noise_type="diagonal")
        self.kappa, self.mu, self.s = kappa, mu, s

    def f(self, t, x):
        return self.kappa * (self.mu - x)

    def g(self, t, x):
        return self.s * x.clamp_min(0).sqrt()


class Heston(torchsde.SDEIto):
    """A log price and its variance."""

    def __init__(self):
        super().__init__(noise_type="general")
        self.register_buffer("loadings", torch.tensor([[-0.7, math.sqrt(0.51)], [0.4, 0]]))

    def f(self, t, x):
        v = x[:, 1]
        return torch.stack([-v.clamp_min(0) / 2, 3 * (0.04 - v)], 1)

    def g(self, t, x):
        return x[:, 1, None, None].clamp_min(0).sqrt() * self.loadings


class Lorenz96(Level):
    def f(self, t, x):
        return (x.roll(-1, 1) - x.roll(2, 1)) * x.roll(1, 1) - x + 8


def ill(x):
    return x[:, 1:].clamp_min(0) + 0.01


def every_other(x):
    return x[:, ::2]


def nile(sigma=38.0, noise_std=123.0):
    years, flow = read("nile").T
    missing = ((years >= 1891) & (years <= 1910)) | ((years >= 1931) & (years <= 1950))
    data = {"at": years, "y": flow.masked_fill(missing, math.nan), "noise_std": noise_std}
    start = Normal(torch.tensor([1000.0]), 200.0)
    marginals = [(1870, 0, 1097.9, 69.3), (1900, 0, 903.6, 97.8), (1980, 0, 799.0, 135.8)]
    return Series(Level(sigma), start, grid(1870, 1980, 1), whole, data, -386.985, 0, 0.01, marginals)


def flu(beta=1.8, gamma=0.48):
    days, in_bed = read("flu").T
    data = {"at": days, "y": in_bed, "likelihood": Poisson}
    marginals = [(1.5, 1, 4.89, 1.79), (5.5, 1, 264.1, 14.3), (14, 0, 18.4, 4.75)]
    return Series(
        Epidemic(beta, gamma), [762, 1], grid(0, 14, 0.1), ill, data, -59.977, 0.004, 0.06, marginals
    )


def fhn_series(noise_std=0.02, **constants):
    at, noisy, _ = read("fhn").T
    data = {"at": at, "y": noisy, "noise_std": noise_std}
    return Series(Neuron(**constants), [-0.5, -0.6], grid(0, 10, 0.01), first, data, 140.76, 0.01, 0.02)


def fhn_exact(**constants):
    at, _, exact = read("fhn").T
    model = Neuron(**constants), [-0.5, -0.6], grid(0, 10, 0.01), first
    marginals = [(2.5, 1, -0.445, 0.043), (5, 1, 0.008, 0.036), (7.5, 1, -0.482, 0.034)]
    return Series(*model, {"at": at, "y": exact}, 158.289, 0.002, 0.01, marginals)


def well_series(sigma=1.1, depth=4.0, noise_std=0.05):
    at, y = read("well").T
    data = {"at": at, "y": y, "noise_std": noise_std}
    marginals = [(8.5, 0, 0.197, 0.673), (11.5, 0, -0.519, 0.574), (12.5, 0, 0.158, 0.607)]
    return Series(DoubleWell(sigma, depth), [1], grid(0, 30, 0.02), whole, data, -32.495, 0, 0.15, marginals)


def tbill(kappa=0.2, mu=5.0, s=0.7):
    rates = read("tbill")[:, 2]
    years = torch.arange(1, len(rates), dtype=torch.float64) / 4
    model = Rate(kappa, mu, s), [float(rates[0])], grid(0, float(years[-1]), 1 / 32), whole
    return Series(*model, {"at": years, "y": rates[1:]}, -218.379, 0, 0.1)


def heston():
    at, y = read("heston").T
    marginals = [(0.2, 1, 0.0531, 0.0116), (0.5, 1, 0.0740, 0.0163), (1, 1, 0.0378, 0.0144)]
    return Series(
        Heston(), [0, 0.04], grid(0, 1, 0.001), first, {"at": at, "y": y}, 703.04, 0.03, 0.15, marginals
    )


def lorenz96():
    table, start = read("lorenz96"), read("lorenz96_start").tolist()
    data = {"at": table[:, 0], "y": table[:, 1:], "noise_std": 0.1}
    return Series(Lorenz96(1.0), start, grid(0, 2.5, 0.01), every_other, data, -139.387, 0.002, 0.05)


SERIES = {
    "nile": nile,
    "flu": flu,
    "fhn-series": fhn_series,
    "fhn-exact": fhn_exact,
    "well-series": well_series,
    "tbill": tbill,
    "heston": heston,
    "lorenz96": lorenz96,
}

# The maximum of the likelihood: each estimate with its standard error, and log p(y) there.
MAXIMA = {
    "nile": ({"sigma": (25.7, 10.6), "noise_std": (134.0, 13.8)}, -386.390),
    "flu": ({"beta": (1.835, 0.121), "gamma": (0.482, 0.0214)}, -59.93),
    "tbill": ({"kappa": (0.041, 0.060), "mu": (4.03, 4.2), "s": (0.659, 0.033)}, -212.683),
}
# Under LogNormal(0, 1) priors: each posterior mean with its sd, and the log evidence.
POSTERIORS = {"flu": ({"beta": (1.833, 0.121), "gamma": (0.483, 0.0214)}, -66.22)}


def with_unknowns(name, **starts):
    """The series `name` with these constants as parameters, at these starting values."""
    return SERIES[name](**{key: nn.Parameter(torch.tensor(float(value))) for key, value in starts.items()})
