"""A `System` as users might write it: in their units and coordinates, and in their own style of code."""

import math

import torch
from torch import nn

STYLES = ("attributes", "attributes", "vector", "stored views", "vmap", "script")
_SCRIPTS = torch.jit.CompilationUnit("def copied(value):\n    return value.clone()\n")


def _standardised(value, origin, unit):
    """With no needless operation, since they are most of the time of a call."""
    value = value - origin if origin else value
    return value if unit == 1 else value / unit


class Written(nn.Module):
    """X = offset + unit φ(z), at the time t0 + second τ. An unknown is its origin plus its scale times ours.

    A curved φ makes the drift nonlinear and the noise depend on the state, and leaves the answer exact.
    """

    sde_type = "ito"

    def __init__(self, system, rng, unknowns=None, may_warp=False, styles=STYLES):
        super().__init__()
        self.system, self.dtype = system, rng.choice([torch.float32, torch.float32, torch.float64])
        self.unit, self.second = (rng.choice([1, 1, 10 ** rng.uniform(-3, 3)]) for _ in range(2))
        furthest = 10 if self.dtype == torch.float32 else 1e5
        self.offset = self.unit * rng.choice([0, 0, rng.uniform(-furthest, furthest)])
        self.t0 = self.second * rng.choice([0, 0, 1900 if self.dtype == torch.float32 else 2459000.5])
        self.warp = rng.choice(["", "sinh", "shear" * (system.n > 1)]) if may_warp else ""
        self.noise_type = "general" if self.warp == "shear" else rng.choice(["diagonal", "general"])
        self.style, form = rng.choice(styles) if unknowns else "attributes", rng.choice(["f", "f", "f_and_g"])
        if form == "f":
            self.f, self.g = self._drift, self._diffusion
        else:
            self.f_and_g = lambda t, x: (self._drift(t, x), self._diffusion(t, x))
        self._hold(unknowns or {}, rng)
        self.words = (
            f"{self.style}, {form}, {self.noise_type} σ, {self.warp or 'no'} warp, {str(self.dtype)[6:]}, "
            f"x = {self.offset:.3g} + {self.unit:.3g} z, t = {self.t0:.3g} + {self.second:.3g} τ"
        )

    def _hold(self, unknowns, rng):
        """`unknowns` holds their first values. `noise` and a random effect's sd are no part of the SDE."""
        self.scales = {name: rng.choice([1, 1, 10 ** rng.uniform(-3, 3)]) for name in self.system.constants}
        self.scales |= {"noise": self.unit, "dose": 1, "sd(level)": self.scales["level"]}
        self.origins = dict.fromkeys(self.scales, 0.0) | {
            "level": self.scales["level"] * self.offset / self.unit
        }
        self.own = [name for name in unknowns if name not in ("noise", "sd(level)")]
        values = torch.tensor([self.shown(name, unknowns[name]) for name in self.own], dtype=self.dtype)
        if self.style in ("vector", "stored views") and self.own:
            self.theta = nn.Parameter(values)
            self.views = [self.theta[i] for i in range(len(values))] if self.style == "stored views" else None
        else:
            for name, value in zip(self.own, values):
                self.register_parameter(name, nn.Parameter(value.clone()))
        if "dose" in self.system.constants:
            self.register_buffer("dose", torch.ones((), dtype=self.dtype))

    def shown(self, name, value):
        return self.origins[name] + self.scales[name] * value

    def entry(self, tensors, name):
        """That unknown, in a dict like `Estimate.values`."""
        if name in self.own and hasattr(self, "theta"):
            return tensors["theta"][self.own.index(name)]
        return tensors["noise_std" if name == "noise" else name]

    def read(self, results, names, is_spread=False):
        """Those unknowns in standard units."""
        rows = [(float(self.entry(results, name)), self.origins[name], self.scales[name]) for name in names]
        values, origins, scales = torch.tensor(rows, dtype=torch.float64).T
        return (values if is_spread else values - origins) / scales

    def constants(self):
        held = (self.views or self.theta) if hasattr(self, "theta") else map(self.__getattr__, self.own)
        values = self.system.constants | ({"dose": self.dose} if "dose" in self.system.constants else {})
        for name, one in zip(self.own, held):
            values[name] = _standardised(one, self.origins[name], self.scales[name])
            if self.style == "script":
                values[name] = _SCRIPTS.copied(values[name])
        return values

    @property
    def ts(self):
        steps = torch.arange(self.system.steps + 1, dtype=torch.float64)
        return self.t0 + self.second * self.system.h * steps

    def state(self, z):
        return (
            self.offset + self.unit * self._sheared(2 * (z / 2).sinh() if self.warp == "sinh" else z, 1)
        ).to(self.dtype)

    def standard(self, x):
        w = _standardised(x, self.offset, self.unit)
        return 2 * (w / 2).asinh() if self.warp == "sinh" else self._sheared(w, -1)

    def _sheared(self, z, sign):
        if self.warp != "shear":
            return z
        return torch.cat([z[..., :-1], z[..., -1:] + sign * (2 * z[..., :1]).sin() / 2], -1)

    def _drift(self, t, x):
        p, z = self.constants(), self.standard(x)
        tau = _standardised(t, self.t0, self.second).to(x.dtype) if self.system.reads_time else None
        if self.style == "vmap":
            own = {name: p[name] for name in self.own}
            b = torch.vmap(lambda own, row: self.system.drift(p | own, tau, row), (None, 0))(own, z)
        else:
            b = self.system.drift(p, tau, z)
        if self.warp == "sinh":  # By Itô's formula, as below.
            b = (z / 2).cosh() * b + (z / 2).sinh() * self.system.noise(p, z) ** 2 / 4
        if self.warp == "shear":
            bend = (2 * z[:, :1]).cos() * b[:, :1] - (2 * z[:, :1]).sin() * self.system.noise(p, z)[
                :, :1
            ] ** 2
            b = torch.cat([b[:, :-1], b[:, -1:] + bend], 1)
        return b * (self.unit / self.second)

    def _diffusion(self, t, x):
        z = self.standard(x)
        sd = self.system.noise(self.constants(), z) * (self.unit / math.sqrt(self.second))
        sd = (z / 2).cosh() * sd if self.warp == "sinh" else sd
        if self.noise_type == "diagonal":
            return sd
        eye = torch.eye(self.system.n).to(sd)
        if self.warp == "shear":
            eye = eye + (2 * z[:, :1, None]).cos() * torch.outer(eye[-1], eye[0])
        return eye * sd[:, None]
