"""Estimates from exit times. The data and the answers come from closed forms or a lattice."""

import math

import numpy as np
import torch
import torchsde
from scipy import interpolate, stats

import torchsde_degenerate as td
from problems.exit_times import lattice, wald, wiener
from problems.generated.estimates import ERROR_SLACK, VALUE_SLACK, rounded, verdict
from problems.generated.grids import Unsuitable
from problems.generated.judge import STANDARD_ERRORS, Verdict, grid_error
from problems.generated.peaks import climb

_TIMES = 3000  # Of the table from which the data are drawn.


class Model:
    """In standard units, with the `truth` by name. `c` is a trial's covariate.

    `log_densities` has a row for each exit, and the chance of staying last, or NaN if that has no formula.
    """

    start, noise = [0.0], [1.0]

    def sigma(self, p, x):
        return x.new_tensor(self.noise).expand_as(x)


class Decision(Model):
    def __init__(self, rng):
        self.truth = {"v": rng.uniform(0.3, 2.5), "high": rng.uniform(0.5, 1.2), "low": rng.uniform(0.5, 1.2)}
        self.span = 8 * (self.truth["high"] + self.truth["low"]) ** 2 / (4 + self.truth["v"])

    def drift(self, p, c, x):
        return (c * p["v"]).expand_as(x)

    def exits(self, p):
        return {"up": lambda x: x[:, 0] - p["high"], "down": lambda x: -p["low"] - x[:, 0]}

    def log_densities(self, p, c, t):
        v, high, low = c * p["v"], p["high"], p["low"]
        return np.stack([wiener(t, v, -low, high), wiener(t, -v, -high, low), t * math.nan])


class Variable(Decision):
    """The drift is normal between trials, with a known sd."""

    noise = [1.0, 0.0]

    def __init__(self, rng):
        super().__init__(rng)
        self.sd = rng.uniform(0.2, 0.8)

    def start(self, num):
        return torch.randn(num, 2) * torch.tensor([0, self.sd])

    def drift(self, p, c, x):
        return (c * p["v"] + x.flip(1)) * x.new_tensor([1, 0])

    def log_densities(self, p, c, t):
        plain, v, spread = super().log_densities(p | {"v": 0}, c, t), c * p["v"], 1 + self.sd**2 * t
        ends = np.array([[p["high"]], [-p["low"]], [0]])
        return plain + ((ends * self.sd) ** 2 + 2 * ends * v - v * v * t) / (2 * spread) - np.log(spread) / 2


class Moving(Model):
    """A bound that falls at a known speed."""

    def __init__(self, rng):
        self.truth, self.speed = {"v": rng.uniform(0.3, 2), "high": rng.uniform(0.6, 2)}, rng.uniform(0, 1)
        self.span = rng.uniform(1.5, 6) * self.truth["high"] / (self.truth["v"] + self.speed)

    drift = Decision.drift

    def exits(self, p):
        return {"up": lambda x, t: x[:, 0] - p["high"] + self.speed * t}

    def log_densities(self, p, c, t):
        return np.stack(wald(t, c * p["v"] + self.speed, p["high"]))


class Race(Model):
    start, noise = [0.0, 0.0], [1.0, 1.0]

    def __init__(self, rng):
        self.truth = {"v": rng.uniform(1, 3), "w": rng.uniform(0.5, 2), "high": rng.uniform(0.8, 2)}
        self.span = rng.uniform(1.5, 4) * self.truth["high"] / self.truth["v"]

    def drift(self, p, c, x):
        return torch.stack([c * p["v"], p["w"]]).expand_as(x)

    def exits(self, p):
        return {"first": lambda x: x[:, 0] - p["high"], "second": lambda x: x[:, 1] - p["high"]}

    def log_densities(self, p, c, t):
        (one, stays), (other, other_stays) = wald(t, c * p["v"], p["high"]), wald(t, p["w"], p["high"])
        return np.stack([one + other_stays, other + stays, stays + other_stays])


class Neuron(Model):
    """Leaky, and perhaps with a drift that bends or a noise that grows with the state."""

    def __init__(self, rng):
        self.truth = {"v": rng.uniform(0.8, 2), "sigma": rng.uniform(0.4, 0.9)}
        self.bend, self.growth = rng.choice(
            [(0, 0), (0, 0), (rng.uniform(0, 0.4), 0), (0, rng.uniform(0, 0.3))]
        )
        self.span = rng.uniform(2, 6)

    def drift(self, p, c, x):
        return c * p["v"] - x + self.bend * x * x if self.bend else c * p["v"] - x

    def sigma(self, p, x):
        return p["sigma"] * (1 + self.growth * x if self.growth else 1 + 0 * x)

    def exits(self, p):
        return {"spike": lambda x: x[:, 0] - 1}

    def log_densities(self, p, c, t):
        knots = np.geomspace(0.02, self.span, 200)
        found = lattice(lambda x: self.drift(p, c, x), lambda x: self.sigma(p, x), -2.0, 1.0, knots, 120)[1:]
        # Before any trial can have left, the lattice's sum has no digits.
        is_sound = knots > 0.025 / self.truth["sigma"] ** 2
        return interpolate.CubicSpline(np.log(knots[is_sound]), found[:, is_sound], 1)(np.log(t))


class Growth(Model):
    """Geometric Brownian motion, until it has grown by a known factor."""

    start = [1.0]

    def __init__(self, rng):
        self.truth, self.high = (
            {"v": rng.uniform(0.5, 2), "sigma": rng.uniform(0.2, 0.6)},
            rng.uniform(1.5, 3),
        )
        self.span = rng.uniform(1.5, 4) * math.log(self.high) / self.truth["v"]

    def drift(self, p, c, x):
        return c * p["v"] * x

    def sigma(self, p, x):
        return p["sigma"] * x

    def exits(self, p):
        return {"grown": lambda x: x[:, 0] - self.high}

    def log_densities(self, p, c, t):
        return np.stack(wald(t, c * p["v"] - p["sigma"] ** 2 / 2, math.log(self.high), p["sigma"]))


class Smooth(Model):
    """A position whose velocity has the noise. That stays far above zero, so a first exit is the only one."""

    start, noise = [0.0, 1.0], [0.0, 1.0]

    def __init__(self, rng):
        self.truth, self.span = (
            {"v": rng.uniform(0.5, 2), "sigma": rng.uniform(0.1, 0.25)},
            rng.uniform(0.9, 1.5),
        )

    def drift(self, p, c, x):
        return torch.stack([x[:, 1], (c * p["v"]).expand(len(x))], 1)

    def sigma(self, p, x):
        return p["sigma"] * super().sigma(p, x)

    def exits(self, p):
        return {"there": lambda x: x[:, 0] - 1}

    def log_densities(self, p, c, t):
        a, sd = c * p["v"], p["sigma"] * np.sqrt(t**3 / 3)
        z = (1 - t - a * t * t / 2) / sd
        speed = np.maximum(1 + a * t + 1.5 * z * sd / t, 1e-300)
        return np.stack([stats.norm.logpdf(z) + np.log(speed / sd), stats.norm.logcdf(z)])


class Scaled(torchsde.SDEIto):
    """The model with other units of state and of time."""

    def __init__(self, model, start, size, pace, dtype):
        super().__init__(noise_type="diagonal")
        self.model, self.size, self.pace = model, size, pace
        for name in model.truth:
            self.register_parameter(name, torch.nn.Parameter(torch.tensor(start[name], dtype=dtype)))
        self.register_buffer("c", torch.ones((), dtype=dtype))

    def f(self, t, x):
        return self.model.drift(self._parameters, self.c, x / self.size) * self.size / self.pace

    def g(self, t, x):
        return self.model.sigma(self._parameters, x / self.size) * self.size / self.pace**0.5

    def shown(self, function):
        if function.__code__.co_argcount == 1:
            return lambda x: function(x / self.size)
        return lambda x, t: function(x / self.size, t / self.pace)


class ExitTimes:
    def __init__(self, rng):
        self.model = model = rng.choice(
            [Decision, Decision, Variable, Moving, Race, Neuron, Neuron, Growth, Smooth]
        )(rng)
        self.count, levels = round(10 ** rng.uniform(1.7, 3)), rng.choice([[1.0], [0.7, 1.0, 1.4]])
        has_delay = type(model) in (Decision, Variable, Moving, Race) and rng.random() < 0.7
        self.truth = model.truth | ({"delay": model.span * rng.uniform(0.03, 0.1)} if has_delay else {})
        self.lapse = rng.choice([0, 0, 0.03])
        self.size, self.pace = 10 ** rng.uniform(-2, 2), 10 ** rng.uniform(-2, 3)
        self.dtype, self.units = (
            rng.choice([torch.float32, torch.float64]),
            torch.tensor([*self.truth.values()], dtype=torch.float64),
        )
        self._draw(np.random.default_rng(rng.getrandbits(32)), levels)
        self.start = {name: value * math.exp(rng.uniform(-0.5, 0.5)) for name, value in self.truth.items()}
        self.start |= {"delay": self.truth["delay"] * rng.uniform(0.3, 0.95)} if has_delay else {}
        peaks = climb(self.log_likelihood, torch.ones_like(self.units)[None])
        if not peaks or not (peaks[0].errors < peaks[0].place / 2.5).all():
            raise Unsuitable("The data leave a parameter open.")
        self.best, self.words = (
            peaks[0],
            (
                f"{type(model).__name__} {vars(model)}, {self.count} trials in {len(levels)} conditions, "
                f"{(self.ways < 0).sum()} censored, lapse {self.lapse}, "
                f"units {self.size:.2g} and {self.pace:.2g}"
            ),
        )

    def _draw(self, rng, levels):
        model, delay = self.model, self.truth.get("delay", 0)
        self.c, self.at, self.ways = rng.choice(levels, self.count), *np.empty((2, self.count))
        times = np.linspace(0, model.span - delay, _TIMES + 1)[1:]
        for c in levels:
            table = np.exp(model.log_densities(self.truth, c, times))
            masses = (table[:-1] * times[0]).ravel()
            masses = np.append(masses, np.nan_to_num(table[-1, -1]))
            if not abs(masses.sum() - 1) < 0.01:
                raise Unsuitable("Too many trials end in another way.")
            picks = rng.choice(len(masses), (own := self.c == c).sum(), p=masses / masses.sum())
            self.ways[own] = np.where(picks < len(masses) - 1, picks // _TIMES, -1)
            self.at[own] = np.where(picks < len(masses) - 1, times[picks % _TIMES] + delay, model.span)
        self.exits, is_lapse = len(table) - 1, rng.random(self.count) < self.lapse
        self.at = np.where(is_lapse, rng.uniform(0, model.span, self.count), self.at).clip(max=model.span)
        self.ways = np.where(is_lapse, rng.integers(self.exits, size=self.count), self.ways).astype(int)

    def log_likelihood(self, ratios):
        """Of parameters as shares of the true ones."""
        totals = []
        for row in (ratios * self.units).tolist():
            p, values = dict(zip(self.truth, row)), np.full(self.count, -math.inf)
            times = self.at - p.get("delay", 0)
            with np.errstate(all="ignore"):
                for c in np.unique(self.c) if min(row) > 0 else ():
                    own = np.flatnonzero((self.c == c) & (times > 0))
                    values[own] = self.model.log_densities(p, c, times[own])[self.ways[own], range(len(own))]
                lapsed = np.log(self.lapse * (self.ways >= 0) / self.exits / self.model.span)
                values = np.logaddexp(np.nan_to_num(values, nan=-math.inf) + math.log1p(-self.lapse), lapsed)
            totals.append(values.sum())
        return ratios.new_tensor(totals)

    def run(self, seed, **options):
        model, sde = self.model, Scaled(self.model, self.start, self.size, self.pace, self.dtype)
        where = {name: sde.shown(one) for name, one in model.exits(sde._parameters).items()}
        delay = torch.tensor(
            self.start.get("delay", 0) * self.pace, dtype=self.dtype, requires_grad="delay" in self.start
        )
        by = np.array([*where, None])[self.ways]
        exits = td.Exits(where, self.at * self.pace, by, delay=delay, lapse=self.lapse)

        def drawn(num):
            return model.start(num).to(self.dtype) * self.size

        x0 = drawn if callable(model.start) else [one * self.size for one in model.start]
        options |= {"per_subject": {"c": self.c}, "exits": exits, "seed": seed, "progress": False}
        return td.estimate(sde, x0, [0, model.span * self.pace], **options)

    def assess(self, found):
        if not found.converged:
            return Verdict("refused", f"Not converged: {' '.join(found.notes)}")
        values, errors = (
            torch.tensor([float(one[name]) / (self.pace if name == "delay" else 1) for name in self.truth])
            / self.units
            for one in (found.values, found.std_errors)
        )
        off, spread = (
            ((values - self.best.place) / self.best.errors).abs().max(),
            (errors / self.best.errors - 1).abs().max(),
        )
        miss = found.log_likelihood + (self.ways >= 0).sum() * math.log(self.pace) - self.best.height
        slack = STANDARD_ERRORS * found.log_likelihood_se + 2 * max(0.05, 0.001 * self.count)
        right = off <= VALUE_SLACK + grid_error(found) and spread <= ERROR_SLACK and abs(miss) <= slack
        detail = (
            f"a value is off by {off:.3f} se, an se by {spread:.1%}, log p by {miss:+.2f} ± "
            f"{found.log_likelihood_se:.2f}; got {rounded(values)} for {rounded(self.best.place)}. "
        )
        return verdict(found, right, off, detail + " ".join(found.notes))
