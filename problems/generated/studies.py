"""Random studies with one to three unknowns: the data, their exact likelihood, and a user's call."""

import itertools
import math

import torch
from torch import nn
from torch.distributions import LogNormal, Normal, Poisson, StudentT, Uniform

from problems.generated.filters import kalman, on_nodes
from problems.generated.grids import Unsuitable
from problems.generated.linear import draw_steps
from problems.generated.peaks import climb
from problems.generated.systems import draw_linear_system, draw_nonlinear_system
from problems.generated.writing import STYLES, Written

POSITIVE = ("rate", "sigma", "stiffness", "noise", "sd(level)")
SIGNED = ("amplitude", "gain", "coupling", "level", "pulse")
_GROUPS = ("frequency",), ("phase",), ("frequency", "phase"), ("amplitude", "phase"), ("amplitude", "gain")


class Study:
    """`y` is `(steps + 1, subjects)`, in standard units, and NaN where nothing was seen."""

    def __init__(self, rng, is_euler, has_subjects=False, has_priors=False):
        self.is_euler, self.has_subjects = is_euler, has_subjects
        if has_subjects:
            system = draw_linear_system(rng, rng.randint(15, 30), is_euler, ["dose"])
        elif rng.random() < 0.25:
            system = draw_nonlinear_system(rng, rng.randint(100, 200))
        else:
            system = draw_linear_system(rng, rng.randint(60, 160), is_euler)
        self.system = system
        self.law = rng.choice(
            ["noisy", "noisy", "exact"] if system.is_linear else ["noisy", "counts", "Student"]
        )
        system.constants["gain"] = 1.0
        self.truth = system.constants | {"noise": rng.uniform(0.1 if system.is_linear else 0.2, 0.4)}
        self.truth["noise"] *= self.law != "exact"
        self._choose_unknowns(rng, 3 if system.is_linear else 2)
        self.spread = rng.choice([0, 0, 0.5]) if system.is_linear else 0.5
        self._simulate(rng, rng.randint(6, 20) if has_subjects else 1)
        self.first = {name: self._first_value(rng, name) for name in self.names}
        styles = (
            STYLES if not (has_priors or has_subjects) else ("attributes", "attributes", "vmap", "script")
        )
        self.sde = Written(
            system, rng, self.first, not is_euler and system.is_linear and not self.spread, styles
        )
        self.is_coarse = not is_euler and rng.random() < 0.7
        self.words = (
            f"{system.words}, {int(self.y.isfinite().sum())} {self.law} data"
            f"{f' of {self.y.shape[1]} subjects' * has_subjects}; unknown {', '.join(self.names)}; "
            + self.sde.words
        )

    def _choose_unknowns(self, rng, most):
        names = list(rng.choice(_GROUPS)) if "frequency" in self.truth else []
        if self.has_subjects and rng.random() < 0.6:
            names, self.truth["sd(level)"] = ["level", "sd(level)"], rng.uniform(0.4, 0.8)
        if "gain" in names:  # Then nothing tells the signs of the two apart.
            self.truth["level"] = self.system.constants["level"] = 0.0
        barred = {"dose", "gain", *names} | ({"noise"} if self.law != "noisy" else set())
        others = [name for name in self.truth if name not in barred]
        self.names = names + rng.sample(others, max(0, rng.randint(1, most) - len(names)))

    def _simulate(self, rng, num):
        system, p = self.system, {name: torch.tensor(value).double() for name, value in self.truth.items()}
        self.doses = torch.rand(num, dtype=torch.float64) * 4
        p |= {"dose": self.doses} if "dose" in p else {}
        p["level"] = p["level"] + p.get("sd(level)", 0) * torch.randn(num)
        start = self.spread * torch.randn(num, system.n, dtype=torch.float64)
        zs = system.simulate(p, start, 1 if self.is_euler else 8 if system.is_linear else 2)[..., 0]
        values = zs if self.law == "exact" else self.datum(p, zs).sample()
        self.y = torch.full_like(values, math.nan)
        for subject in range(num):
            steps = draw_steps(rng, system, system.n + 1 if self.law == "exact" and self.is_euler else 2)
            steps = steps[: rng.randint(2, len(steps) + 2)] if self.has_subjects else steps
            self.y[steps, subject] = values[steps, subject]

    def _first_value(self, rng, name):
        truth = self.truth[name]
        if name in ("phase", "level"):
            return truth + rng.uniform(-1.5, 1.5)
        return truth * (1.4 if name == "frequency" else 3) ** rng.uniform(-1, 1)

    def datum(self, p, z):
        if self.law == "counts":
            return Poisson(8 * nn.functional.softplus(2 * z) + 0.1)
        return StudentT(4, z, self.truth["noise"]) if self.law == "Student" else Normal(z, p["noise"].abs())

    def log_likelihood(self, thetas, is_fine=False):
        """`(P,)` for `(P, unknowns)`."""
        size, subjects = len(thetas), self.y.shape[1]
        p = {name: thetas.new_full((size, 1), value) for name, value in self.truth.items()}
        p |= dict(zip(self.names, thetas.split(1, 1)))
        if not self.system.is_linear:
            return on_nodes(self.system, p, self.is_euler, self.spread, self.y[:, 0], self.datum, is_fine)
        p = {name: one.repeat_interleave(subjects, 0) for name, one in p.items()}
        p |= {"dose": self.doses.repeat(size)[:, None]} if "dose" in p else {}
        y = self.y.repeat(1, size)
        values = kalman(self.system, p, self.is_euler, 0, self.spread, y, p["noise"].T.expand_as(y))[0]
        return values.view(size, subjects).sum(1)

    def peaks(self, function):
        """Those near the truth, near its mirror images and shifted phases, and along each unknown's prior."""
        truth = torch.tensor([self.truth[name] for name in self.names], dtype=torch.float64)
        images = {name: [value, -value] for name, value in self.truth.items() if name in SIGNED[:3]}
        images["phase"] = [self.truth.get("phase", 0) + turn * math.pi for turn in range(-2, 3)]
        starts = list(itertools.product(*(images.get(name, [self.truth[name]]) for name in self.names)))
        starts = torch.tensor(starts, dtype=torch.float64)
        for column, name in enumerate(self.names if self.system.is_linear else ()):
            scan, levels = truth.repeat(200, 1), torch.special.ndtr(torch.linspace(-3, 3, 200).double())
            scan[:, column] = self.prior(name).icdf(levels)
            values = function(scan).nan_to_num(-math.inf)
            values = values.masked_fill((values < values.roll(1)) | (values < values.roll(-1)), -math.inf)
            heights, rows = values.topk(3)
            starts = torch.cat([starts, scan[rows[heights > heights[0] - 30]]])
        if not (peaks := climb(function, starts)):
            raise Unsuitable("The likelihood is not finite.")
        coarse, fine = (self.log_likelihood(peaks[0].place[None], is_fine) for is_fine in (False, True))
        if not (fine - coarse).abs() < 0.05:
            raise Unsuitable("The peak is where the nodes are too far apart.")
        sizes = [
            max(abs(value), name not in POSITIVE) for name, value in zip(self.names, peaks[0].place.tolist())
        ]
        if not (peaks[0].errors < 0.4 * truth.new_tensor(sizes)).all():
            raise Unsuitable("The data hardly determine an unknown.")
        return peaks

    def prior(self, name, scale=1.0, origin=0.0):
        scale, origin = torch.tensor([scale, origin], dtype=torch.float64)
        if name in POSITIVE:
            return LogNormal((scale * self.first[name]).log(), 1.0, validate_args=False)
        if name in SIGNED:
            return Normal(origin, scale * (10 if name == "pulse" else 2))
        low, high = (0.3, 3) if name == "frequency" else (-1.5 * math.pi, 1.5 * math.pi)
        return Uniform(scale * low, scale * high, validate_args=False)

    def log_joint(self, thetas, is_bounded=True):
        """Unless `is_bounded`, a uniform prior goes on beyond its ends, so that peaks can be climbed."""
        priors = [(self.prior(name), column) for name, column in zip(self.names, thetas.T)]
        terms = (law.log_prob(column) for law, column in priors if is_bounded or not isinstance(law, Uniform))
        return self.log_likelihood(thetas) + sum(terms)

    def arguments(self):
        """For `estimate` or `fit`, and what the change of units adds to log p."""
        sde, seen = self.sde, self.y.isfinite()
        unit = sde.unit if self.law in ("noisy", "exact") else 1
        x0 = sde.state(torch.zeros(self.system.n, dtype=torch.float64))
        at = [sde.ts[rows] for rows in seen.T]
        y = [unit * column[rows, None] for column, rows in zip(self.y.T, seen.T)]
        keywords = {
            "sde": sde,
            "x0": Normal(x0, sde.unit * self.spread) if self.spread else x0,
            "ts": sde.ts[[0, -1]] if self.is_coarse else sde.ts,
            "observe": lambda x: unit * sde.constants()["gain"] * sde.standard(x)[:, :1],
            "method": "euler" if self.is_euler else None,
        }
        if self.law in ("counts", "Student"):
            keywords["likelihood"] = lambda g: self.datum(None, g)
        elif "noise" in self.names:
            keywords["noise_std"] = nn.Parameter(torch.tensor(unit * self.first["noise"], dtype=sde.dtype))
        else:
            keywords["noise_std"] = unit * self.truth["noise"]
        if self.has_subjects:
            keywords |= {"at": at, "y": y, "per_subject": {"dose": self.doses.to(sde.dtype)}}
        keywords |= {"random_effects": ["level"]} if "sd(level)" in self.names else {}
        return {"at": at[0], "y": y[0]} | keywords, -math.log(unit) * int(seen.sum())
