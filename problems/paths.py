"""Conditions on the whole path, and rare transitions. Their answers are from closed forms and grids.

p = PATHS["committor"]
bridge = td.fit(*p.model, **p.condition)
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import torchsde

from problems.endpoints import whole
from problems.series import DoubleWell, Level


@dataclass
class PathProblem:
    sde: torchsde.SDEIto
    x0: list
    end: float
    steps: int
    condition: dict  # The keywords of `fit`: `reach`, `stay`, or `observe` and `y`.
    log_p: float | None = None
    marginals: list = field(default_factory=list)  # (time, coordinate, mean, sd).
    first_time: tuple | None = None  # The mean and sd of when `reach` is first met.
    share: tuple | None = None  # (time, coordinate, the probability that it is positive).
    coordinate: Callable | None = None  # A good reaction coordinate, for the splitting baseline alone.
    last_level: float | None = None  # A value that it exceeds on every path that meets the condition.

    @property
    def ts(self):
        return torch.linspace(0, self.end, self.steps + 1, dtype=torch.float64)

    @property
    def model(self):
        return self.sde, self.x0, self.ts


class Drifting(Level):
    """dX = (drift - decay X) dt + dB."""

    def __init__(self, drift=0.0, decay=0.0):
        super().__init__(1.0)
        self.drift, self.decay = drift, decay

    def f(self, t, x):
        return self.drift - self.decay * x


class Ring(Level):
    """Two wells on the unit circle, joined by an upper and a slightly easier lower channel."""

    def f(self, t, x):
        tilt = torch.stack([torch.zeros_like(x[:, 1]), 2 * x[:, 1] + 0.03], 1)
        return -8 * (x.square().sum(1, keepdim=True) - 1) * x - tilt


class MuellerBrown(Level):
    def __init__(self, sigma):
        super().__init__(sigma)
        # The rows are A, a, b, c, x° and y° of V = Σ A exp(a (x - x°)² + b (x - x°)(y - y°) + c (y - y°)²).
        constants = [
            [-200, -100, -170, 15],
            [-1, -1, -6.5, 0.7],
            [0, 0, 11, 0.6],
            [-10, -10, -6.5, 0.7],
            [1, 0, -0.5, -1],
            [0, 0.5, 1.5, 1],
        ]
        self.register_buffer("constants", torch.tensor(constants))

    def terms(self, x):
        """The four terms of V, and the derivatives of their exponents along each coordinate."""
        height, a, b, c, u, v = self.constants
        u, v = x[:, :1] - u, x[:, 1:] - v
        along_u, along_v = 2 * a * u + b * v, b * u + 2 * c * v
        return height * ((u * along_u + v * along_v) / 2).exp(), along_u, along_v

    def potential(self, x):
        return self.terms(x)[0].sum(1)

    def f(self, t, x):
        terms, along_u, along_v = self.terms(x)
        return -torch.stack([(terms * along_u).sum(1), (terms * along_v).sum(1)], 1)


class Landmarks(torchsde.SDEIto):
    """Points `(x₁, ..., x_L, y₁, ..., y_L)` of a shape, which move together where they are close."""

    def __init__(self):
        super().__init__(noise_type="general")

    def f(self, t, x):
        return torch.zeros_like(x)

    def g(self, t, x):
        points = x.unflatten(1, (2, -1))
        kernel = 0.15 * (-2 * (points[..., None] - points[..., None, :]).square().sum(1)).exp()
        zero = torch.zeros_like(kernel)
        return torch.cat([torch.cat([kernel, zero], 2), torch.cat([zero, kernel], 2)], 1)


def landmarks(num):
    """An ellipse of `num` points that is seen turned by 60° and moved. It has no reference answer."""
    angles, turn = 2 * math.pi * torch.arange(num) / num, math.radians(60)
    start = torch.stack([angles.sin(), 0.5 * angles.cos()])
    rotation = torch.tensor([[math.cos(turn), -math.sin(turn)], [math.sin(turn), math.cos(turn)]])
    seen = rotation @ start + torch.tensor([[-1], [0.5]])
    condition = {"observe": whole, "noise_std": 0.045, "y": seen.flatten()}
    return PathProblem(Landmarks(), start.flatten().tolist(), 1, 100, condition)


def position(x):
    return x[:, 0]


def positive(x):
    return x[:, 0] > 0


def ends_near(centre, radius):
    return {"observe": lambda x: (x - x.new_tensor(centre)).norm(dim=1) < radius, "y": True}


# fmt: off
PATHS = {
    "excursion": PathProblem(
        Drifting(), [0.2], 1, 100, {"stay": positive, "observe": whole, "y": 0.2},
        -2.9995, [(0.5, 0, 0.757, 0.344)]),
    "excursion-watched": PathProblem(
        Drifting(), [0.2], 1, 100, {"stay": position, "observe": whole, "y": 0.2},
        -3.4844),
    "survival": PathProblem(
        Drifting(drift=-3), [1], 4, 200, {"stay": positive},
        -19.414, [(2, 0, 1.633, 0.723), (4, 0, 0.554, 0.423)]),
    "overflow": PathProblem(
        Drifting(decay=1), [0], 5, 250, {"reach": lambda x: x[:, 0] > 4.5},
        -18.678, first_time=(3.32, 1.02), coordinate=position, last_level=4.5),
    "barrier": PathProblem(
        Drifting(drift=-1), [0], 2, 50, {"reach": lambda x: x[:, 0] - 5},
        -13.684),
    "committor": PathProblem(
        DoubleWell(0.35), [-0.8], 6, 600,
        {"reach": lambda x: x[:, 0] > 0.9, "stay": lambda x: x[:, 0] > -0.9},
        -16.071, first_time=(1.49, 0.39), coordinate=position, last_level=0.9),
    "two-channels": PathProblem(
        Ring(math.sqrt(0.1)), [-1, 0], 4, 100, ends_near([1, 0], 0.3),
        -18.126, share=(2, 1, 0.308)),
    # The second coordinate falls all the way along the minimum energy path, over both saddles.
    "mueller-brown": PathProblem(
        MuellerBrown(math.sqrt(10)), [-0.558, 1.442], 0.04, 160, ends_near([0.623, 0.028], 0.2),
        -21.765, coordinate=lambda x: -x[:, 1], last_level=-0.228),
}
# fmt: on
