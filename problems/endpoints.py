"""Ten reference problems. Their answers are for the Euler chain and come from no learned control."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torchsde


class SDE(torchsde.SDEIto):
    """From `drift(*coordinates)` and a constant σ or `sigma(*coordinates)`, given as rows."""

    def __init__(self, drift, sigma):
        super().__init__(noise_type="general" if callable(sigma) else "additive")
        self.drift, self.rows = drift, sigma
        if not callable(sigma):
            self.register_buffer("sigma", torch.tensor(sigma, dtype=torch.float32))

    def f(self, t, x):
        return torch.stack(self.drift(*x.unbind(1)), 1)

    def g(self, t, x):
        if not callable(self.rows):
            return self.sigma.expand(len(x), -1, -1)
        rows = self.rows(*x.unbind(1))
        return torch.stack([entry for row in rows for entry in row], 1).unflatten(1, (len(rows), -1))


@dataclass
class Problem:
    sde: SDE
    x0: list
    end: float
    steps: int
    observe: Callable
    noise_std: float
    y: list
    log_p: float
    coordinate: int
    marginals: list  # (mean, sd) of that coordinate at a quarter, half and three quarters of the way.
    ess: float  # The ESS to reach.

    @property
    def ts(self):
        return torch.linspace(0, self.end, self.steps + 1, dtype=torch.float64)

    @property
    def times(self):
        return [self.end / 4, self.end / 2, 3 * self.end / 4]

    def errors(self, xs, weights=None):
        """For the states at `times`: the worst error of a mean, in sds, and of an sd, as a share."""
        x = xs[..., self.coordinate].double().cpu()
        w = torch.full_like(x[0], 1 / x.shape[1]) if weights is None else weights.double().cpu()
        mean, sd = torch.tensor(self.marginals).T
        spread = ((x - (x @ w)[:, None]).square() @ w).sqrt()
        return float(((x @ w - mean) / sd).abs().max()), float((spread / sd - 1).abs().max())


def rates(s, i):
    return (0.0005 * s * i).clamp_min(0), (0.25 * i).clamp_min(0)


def sir_drift(s, i, r):
    p, q = rates(s, i)
    return -p, p - q, q


def sir_sigma(s, i, r):
    p, q = (rate.sqrt() for rate in rates(s, i))
    return (-p, 0 * s), (p, -q), (0 * s, q)


def first(x):
    return x[:, :1]


def whole(x):
    return x


WELL = SDE(lambda a, b, c: (20 * a * (1 - a**2), 0.35 * a - b, -0.8 * c), [[1, 1, 1], [0, 1, 2], [0, 2, 4]])
NARROW_WELL = SDE(lambda a: (20 * a * (1 - a**2),), [[1]])
FRICTION = SDE(lambda a: (-3 * a.sign(),), [[1, 1]])
SWITCH = SDE(lambda a, b: (-a, a - b), lambda a, b: ((1 + 0 * a, 1 + 0 * a), (0 * a, a.clamp_min(0))))
INTEGRATED = SDE(lambda a, b: (b, 0 * b), [[0], [1]])
FHN = SDE(lambda a, b: (10 * (a - b - a**3), 1.5 * a - b + 0.8), [[0], [0.3]])
NCLAR = SDE(lambda a, b, c: (b, c, -6 * (2 * math.pi * c).sin()), [[0], [0], [1]])
SIR = SDE(sir_drift, sir_sigma)

# fmt: off
PROBLEMS = {
    "well": Problem(WELL, [1, 0, 0.4], 1, 200, first, 0, [-1],
                    -1.6271, 0, [(0.549, 0.679), (0.000, 0.869), (-0.549, 0.679)], 0.65),
    "rare-well": Problem(NARROW_WELL, [1], 1, 100, whole, 0, [-1],
                         -7.6177, 0, [(0.639, 0.555), (-0.001, 0.821), (-0.641, 0.553)], 0.15),
    "friction": Problem(FRICTION, [0.5], 1, 100, whole, 0, [1.5],
                        -3.982, 0, [(0.280, 0.550), (0.423, 0.668), (0.823, 0.654)], 0.5),
    "switch": Problem(SWITCH, [0, 0], 1, 100, lambda x: x[:, 1] > 1.5, 0, [True],
                      -3.381, 0, [(0.616, 0.589), (1.166, 0.638), (1.594, 0.557)], 0.4),
    "integrated": Problem(INTEGRATED, [0, 0], 1, 100, whole, 0, [1, 0],
                          -6.5960, 0, [(0.1506, 0.0459), (0.4925, 0.0722), (0.8381, 0.0478)], 0.9),
    "fhn": Problem(FHN, [-0.5, -0.6], 2, 200, first, 0.02, [-1],
                   0.8815, 0, [(0.881, 0.275), (-0.416, 0.664), (-1.085, 0.104)], 0.75),
    "fhn-rare": Problem(FHN, [-0.5, -0.6], 2, 200, first, 0.02, [1.1],
                        -4.795, 0, [(-0.370, 0.638), (-0.887, 0.170), (-0.675, 0.115)], 0.5),
    "nclar": Problem(NCLAR, [0, 0, 0], 0.5, 100, whole, 0, [1 / 32, 1 / 4, 1],
                     3.686, 2, [(0.001, 0.118), (0.518, 0.161), (1.002, 0.118)], 0.4),
    "nclar-hard": Problem(NCLAR, [0, 0, 0], 0.5, 100, whole, 0, [5 / 128, 3 / 8, 2],
                          -2.433, 2, [(-0.026, 0.119), (0.562, 0.178), (1.525, 0.139)], 0.4),
    "sir": Problem(SIR, [980, 20, 0], 20, 200, lambda x: x[:, 2:], 5, [300],
                   -8.97, 1, [(25.9, 6.9), (46.6, 7.9), (86.9, 11.2)], 0.5),
}
# fmt: on
EARLY_REST = 0.793  # In fhn-rare, the probability of the mode with X₁(0.5) < 0.
