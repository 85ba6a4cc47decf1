"""Random SDEs in standard units, where the state z and the time are both of order one.

Every kink, jump and threshold lies on a multiple of TICK, where the reference grids have a node or a cell's
edge. They then converge at second order.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch.distributions import Distribution, Normal, Uniform

TICK = 0.1


def on_tick(value, tick=TICK):
    return round(float(value) / tick) * tick


@dataclass
class Model:
    """dz = drift(z) dt + sd(z) dB, on states `(N, n)`. Both give `(N,)`, for the last coordinate.

    With n = 2 the first coordinate is a position, without noise, and the last is its velocity.
    """

    words: str
    drift: Callable
    sd: Callable
    start: list | Distribution
    h: float
    steps: int
    n: int = 1
    vanishes: bool = False  # If so there is no noise at z ≤ 0, and the drift is affine.

    @property
    def random_start(self):
        return isinstance(self.start, Distribution)

    def full_drift(self, z):
        return torch.cat([z[:, 1:], self.drift(z)[:, None]], 1)

    def simulate(self, num):
        """Paths `(steps + 1, num, n)`, from torch's global generator."""
        z = self.start.sample((num,)) if self.random_start else torch.tensor(self.start).expand(num, -1)
        zs = [z.double().reshape(num, -1)]
        for _ in range(self.steps):
            z = zs[-1] + self.h * self.full_drift(zs[-1])
            z[:, -1] += math.sqrt(self.h) * self.sd(zs[-1]) * torch.randn(num)
            zs.append(z)
        return torch.stack(zs)


def draw_force(rng, h):
    """Its name, and a function of one coordinate whose Euler step is stable where the paths go."""
    a, c, omega = rng.uniform(0.5, 2.5), rng.uniform(-0.7, 0.7), rng.uniform(2, 5)
    stiff, depth = rng.uniform(0.5, 1.3) / h, min(2 * a, 0.15 / h)
    forces = {
        "constant": lambda z: c + 0 * z,
        "linear": lambda z: c - a * z,
        "saturating": lambda z: c - a * (2 * z).tanh(),
        "sign": lambda z: -a * z.sign(),
        "kinked": lambda z: c - a * z.clamp_min(0) - 0.3 * z,
        "stiff": lambda z: -stiff * (z - 0.2 * (2 * z).sin()),
        "double-well": lambda z: depth * z * (1 - z**2) + 0.3 * c,
        "periodic": lambda z: -a * (omega * z).sin() - 0.2 * z,
    }
    return rng.choice(list(forces.items()))


def draw_noise(rng, size):
    noises = {
        "constant": lambda z: size + 0 * z,
        "wavy": lambda z: size * (1 + 0.3 * (2 * z).sin()),
        "growing": lambda z: size * (0.8 + 0.25 * z**2 / (1 + 0.1 * z**2)).sqrt(),
        "jumping": lambda z: size * (0.8 + 0.45 * (1 + z.sign()) / 2),
    }
    name = rng.choice(["constant", *noises])
    return name, noises[name]


def draw_scalar(rng):
    steps = rng.randint(10, 50)
    h = rng.uniform(0.6, 1.5) / steps
    (force_name, force), (noise_name, noise) = draw_force(rng, h), draw_noise(rng, rng.uniform(0.5, 1.1))
    centre, width = on_tick(rng.uniform(-1, 1)), on_tick(rng.uniform(0.2, 0.8))
    around = torch.tensor([centre], dtype=torch.float64)
    starts = {
        "fixed": [centre],
        "normal": Normal(around, width),
        "uniform": Uniform(around - width, around + width),
    }
    start = rng.choice(["fixed", "fixed", *starts])
    words = f"{force_name} drift, {noise_name} noise, {start} start"
    return Model(words, lambda z: force(z[:, 0]), lambda z: noise(z[:, 0]), starts[start], h, steps)


def draw_vanishing(rng):
    steps, size = rng.randint(10, 30), rng.uniform(0.5, 1.1)
    kappa, mu = rng.uniform(0.3, 2), rng.uniform(0.05, 0.4)
    name = rng.choice(["square-root", "square-root", "switched-off"])

    def sd(z):
        return size * (z[:, 0].clamp_min(0).sqrt() if name == "square-root" else (z[:, 0] > 0).to(z))

    start = [on_tick(rng.uniform(0.1, 0.7))]
    words = f"linear drift, {name} noise, fixed start"
    return Model(words, lambda z: kappa * (mu - z[:, 0]), sd, start, 1 / steps, steps, vanishes=True)


def draw_kinetic(rng):
    """With h = TICK, a lattice of velocities moves the position on a lattice that holds every tick."""
    (force_name, force), (noise_name, noise) = draw_force(rng, TICK), draw_noise(rng, rng.uniform(1, 1.3))
    friction, start = rng.uniform(0.5, 2), [on_tick(rng.uniform(-0.8, 0.8)), 0.0]

    def drift(z):
        return force(z[:, 0]) - friction * z[:, 1]

    words = f"position and velocity, {force_name} force, {noise_name} noise on the velocity"
    return Model(words, drift, lambda z: noise(z[:, 0]), start, TICK, rng.randint(10, 18), n=2)


def draw_model(rng):
    return rng.choices([draw_scalar, draw_vanishing, draw_kinetic], [6, 2, 2])[0](rng)
