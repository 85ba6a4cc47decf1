"""Random observations and conditions on the path, in a model's standard units."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.distributions import Bernoulli, Laplace, Normal, Poisson, StudentT, Uniform

from problems.generated.models import TICK, on_tick

# The positions and velocities that every lattice holds, and at which they can be observed exactly.
LATTICE_TICKS = (0.05, 0.5)


@dataclass
class Observation:
    """Y = g(z), from `(N, n)` to `(N, k)`: exactly, as an event, or through noise or a likelihood."""

    words: str
    g: Callable
    noise_std: float = 0.0
    likelihood: Callable | None = None
    event: bool = False
    coordinates: list | None = None  # If g only picks these, they are observed in the user's own units.
    ticks: Tensor | float | None = None  # Each y is rounded to these.

    @property
    def exact(self):
        return not (self.noise_std or self.likelihood or self.event)

    def law(self, z):
        return self.likelihood(self.g(z)) if self.likelihood else Normal(self.g(z), self.noise_std)

    def draw(self, z):
        """A y `(k,)` from the state z `(n,)`."""
        y = (self.g(z[None]) if self.exact or self.event else self.law(z[None]).sample())[0].double()
        return y if self.ticks is None else (y / self.ticks).round() * self.ticks

    def potential(self, z, y):
        """p(y | z), `(N,)`, unless the observation is exact. A NaN in y is a missing value."""
        if self.event:
            return (self.g(z) == y).all(1).double()
        return self.law(z).log_prob(y.nan_to_num()).masked_fill(y.isnan(), 0).sum(1).exp()


@dataclass
class Barrier:
    """Holds where `side * (z₁ - level)` is positive. If `watched`, that counts between the steps too."""

    level: float
    side: int
    watched: bool = False

    def __str__(self):
        return f"z {'>' if self.side > 0 else '<'} {self.level:.1f}" + " (watched)" * self.watched

    def margin(self, z):
        return self.side * (z[..., 0] - self.level)

    def __call__(self, z):
        return self.margin(z) if self.watched else self.margin(z) > 0


@dataclass
class Condition:
    observation: Observation | None = None
    ys: dict = field(default_factory=dict)  # From a step to its y `(k,)`.
    reach: Barrier | None = None
    stay: Barrier | None = None


def picking(words, coordinates, **options):
    return Observation(words, lambda z: z[:, coordinates], coordinates=coordinates, **options)


def draw_exact(rng, model):
    if model.n == 2:
        name, which = rng.choice([("position", [0]), ("position", [0]), ("velocity", [1]), ("state", [0, 1])])
        return picking(f"exact {name}", which, ticks=torch.tensor(LATTICE_TICKS, dtype=torch.float64)[which])
    if rng.random() < (0.8 if model.vanishes else 0.35):
        return picking("exact z", [0])
    c, omega, period = rng.uniform(-0.5, 0.5), rng.uniform(2, 14), rng.uniform(0.7, 2)
    curves = {
        "exp z": torch.exp,
        "z³ + z": lambda z: z**3 + z,
        "(z - c)²": lambda z: (z - c) ** 2,
        "|z - c|": lambda z: (z - c).abs(),
        f"sin {omega:.1f} z": lambda z: (omega * z).sin(),
        f"z mod {period:.1f}": lambda z: z % period,
        "the angle 3 z": lambda z: torch.atan2((3 * z).sin(), (3 * z).cos()),
    }
    name, g = rng.choice(list(curves.items()))
    return Observation(f"exact {name}", g)


def draw_gaussian(rng, model):
    noise = math.exp(rng.uniform(math.log(0.04 if model.n == 1 else 0.15), math.log(0.6)))
    if rng.random() < 0.3:
        return Observation(f"z² with noise {noise:.2f}", lambda z: z[:, :1] ** 2, noise)
    which = rng.choice([[0], list(range(model.n))])
    return picking(f"coordinates {which} with noise {noise:.2f}", which, noise_std=noise)


def draw_likelihood(rng, model):
    scale, rate = rng.uniform(0.1, 0.4), rng.uniform(2, 30)
    laws = {
        "Poisson": lambda g: Poisson(rate * torch.nn.functional.softplus(2 * g) + 0.01),
        "Student": lambda g: StudentT(4, g, scale),
        "Laplace": lambda g: Laplace(g, scale),
        "Bernoulli": lambda g: Bernoulli(logits=4 * g),
        # Unvalidated, torch scores a y outside the support as impossible, where it would raise.
        "uniform": lambda g: Uniform(g - 3 * TICK, g + 3 * TICK, validate_args=False),
    }
    name, law = rng.choice(list(laws.items()))
    ticks = TICK if name == "uniform" else None
    return Observation(f"{name} likelihood", lambda z: z[:, :1], likelihood=law, ticks=ticks)


def draw_event(rng, z):
    """An event that turns on a threshold near the state z."""
    level = on_tick(z[0])
    events = {
        f"z > {level:.1f}": lambda z: z[:, :1] > level,
        f"|z| > {abs(level) + TICK:.1f}": lambda z: z[:, :1].abs() > abs(level) + TICK,
        f"|z - {level:.1f}| < 0.2": lambda z: (z[:, :1] - level).abs() < 2 * TICK,
        "the label ⌊2 z⌋": lambda z: (2 * z[:, :1]).floor().long(),
    }
    name, g = rng.choice(list(events.items()))
    return Observation(name, g, event=True)


def draw_observation(rng, model, z):
    if rng.random() < 0.18:
        return draw_event(rng, z)
    return rng.choices([draw_exact, draw_gaussian, draw_likelihood], [5, 2, 2])[0](rng, model)


def draw_endpoint(rng, model, z):
    """An observation of the end, which is at z."""
    observation = draw_observation(rng, model, z)
    return Condition(observation, {model.steps: observation.draw(z)})


def draw_series(rng, model):
    """Observations of one path at uneven times, some missing or far out, and perhaps a forecast."""
    zs = model.simulate(1)[:, 0]
    observation = draw_observation(rng, model, zs[model.steps // 2])
    # Noise takes two steps to reach a position, and one more makes up for the rounding of y.
    least = 3 if observation.exact and model.n == 2 else 1
    widest, last = least + rng.choice([0, 3, 8]), model.steps - rng.choice([0, 0, 3])
    step = 0 if model.random_start and not observation.exact and rng.random() < 0.5 else rng.randint(least, 4)
    ys, missing = {}, rng.choice([0, 0, 0.25])
    while step <= last:
        y = observation.draw(zs[step])
        if observation.noise_std and rng.random() < 0.05:
            y += rng.choice([-5, 5]) * observation.noise_std
        ys[step] = y.masked_fill(torch.rand(len(y)) < (missing if ys else 0), math.nan)
        step += rng.randint(least, widest)
    return Condition(observation, ys)


def draw_path(rng, model, far):
    """`reach`, `stay` or both, perhaps with an observed end. `far` is a state that is hard to get to."""
    zs = model.simulate(200)[..., :1]
    side = 1 if far[0] > zs[-1].median() else -1
    starts, gap = side * zs[0], rng.uniform(0.1, 0.6)
    ahead = side * on_tick(max(side * far[0], starts.max() + 2 * TICK))
    behind = side * on_tick(starts.min() - gap)
    kind, watched = rng.choice(["reach", "reach", "stay", "stay", "both"]), rng.random() < 0.4
    condition = Condition()
    if kind != "stay":
        condition.reach = Barrier(ahead, side, watched and kind != "both")
    if kind != "reach":
        condition.stay = Barrier(behind, side, watched and kind != "both")
    if rng.random() < 0.35:
        end = draw_endpoint(rng, model, model.simulate(1)[-1, 0])
        condition.observation, condition.ys = end.observation, end.ys
    return condition
