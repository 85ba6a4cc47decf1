"""Random SDEs with named constants, in standard units. The constants may be batches, to be tried at once."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch


@dataclass
class System:
    """dz = (force(p, z) + input on the last coordinate) dt + diag(sd(p, z)) dB, for constants p.

    `force` and `sd` map the n coordinates to a list of n. Data lie on a grid of `steps` of length `h`.
    """

    words: str
    n: int
    constants: dict
    force: Callable
    sd: Callable
    h: float
    steps: int
    is_linear: bool = True
    pulse: tuple = (0.0, 0.0)  # When the input `pulse` is on.

    @property
    def reads_time(self):
        return not self.constants.keys().isdisjoint(("amplitude", "pulse", "dose"))

    def input(self, p, t):
        total = p["level"]
        if "amplitude" in p:
            total = total + p["amplitude"] * (p["frequency"] * t + p["phase"]).sin()
        if "pulse" in p:
            total = total + p["pulse"] * ((t > self.pulse[0]) & (t < self.pulse[1]))
        return total + p["dose"] * (-t / 2).exp() if "dose" in p else total

    def drift(self, p, t, z):
        *others, last = self.force(p, *z.unbind(-1))
        return stacked([*others, last + self.input(p, t)], z)

    def noise(self, p, z):
        return stacked(self.sd(p, *z.unbind(-1)), z)

    def simulate(self, p, z, substeps):
        """Paths `(steps + 1, N, n)` from the states `z`, by torch's global generator."""
        zs, h = [z], self.h / substeps
        for k in range(self.steps * substeps):
            kick = math.sqrt(h) * self.noise(p, z) * torch.randn_like(z)
            zs.append(z := z + h * self.drift(p, z.new_tensor(k * h), z) + kick)
        return torch.stack(zs[::substeps])


def stacked(columns, z):
    tensors = (one if isinstance(one, torch.Tensor) else z.new_tensor(one) for one in columns)
    return torch.stack(torch.broadcast_tensors(z[..., 0], *tensors)[1:], -1)


def draw_linear_system(rng, steps, is_euler, inputs=("none", "none", "wave", "wave", "pulse")):
    h, u = rng.choice([0.1, 0.2]) * (1 if is_euler else 2), rng.uniform
    kinds = {
        "mean-reverting": (1, {}, lambda p, x: [-p["rate"] * x], lambda p, x: [p["sigma"]]),
        "oscillator": (
            2,
            {"stiffness": u(1, 3)},
            lambda p, x, v: [v, -p["stiffness"] * x - p["rate"] * v],
            lambda p, x, v: [0, p["sigma"]],
        ),
        "two noisy compartments": (
            2,
            {"coupling": u(0.7, 1.5)},
            lambda p, x, w: [p["coupling"] * w - 2 * x, -p["rate"] * w],
            lambda p, x, w: [0.2, p["sigma"]],
        ),
        "chain of three": (
            3,
            {},
            lambda p, x, v, w: [v - x, 2 * w - v, -p["rate"] * w],
            lambda p, x, v, w: [0, 0, p["sigma"]],
        ),
    }
    if not is_euler:
        kinds["stiff"] = (
            2,
            {},
            lambda p, x, w: [25 * (w - x), -p["rate"] * w],
            lambda p, x, w: [1, p["sigma"]],
        )
    name, (n, own, force, sd) = rng.choice(list(kinds.items()))
    constants = {"rate": u(0.6, 1.5), "sigma": u(0.3, 0.9), "level": u(-0.5, 0.5)} | own
    kind, on = rng.choice(inputs), (rng.randrange(steps // 2) + 0.25) * h
    constants |= {
        "none": {},
        "wave": {"amplitude": rng.choice([-1, 1]) * u(1, 2), "frequency": u(0.6, 2), "phase": u(-3, 3)},
        "pulse": {"pulse": u(1, 2) / h},
        "dose": {"dose": 1.0},
    }[kind]
    pulse = on, on + h * (1 if is_euler else 0.5)  # Under Euler's step it must hold a time of the grid.
    return System(name + f" with a {kind}" * (kind != "none"), n, constants, force, sd, h, steps, True, pulse)


def draw_nonlinear_system(rng, steps):
    forces = {
        "double-well": lambda p, z: [p["rate"] * (1.3 * (2 * z).tanh() - z)],
        "saturating": lambda p, z: [-p["rate"] * (2 * z).tanh() - 0.2 * z],
        "rippled": lambda p, z: [-0.7 * (2 * z).sin() - p["rate"] * z],
    }
    (name, force), wave = rng.choice(list(forces.items())), rng.choice([0, 0.3])
    constants = {
        "rate": rng.uniform(0.8, 1.5),
        "sigma": rng.uniform(0.6, 0.9),
        "level": rng.uniform(-0.2, 0.2),
    }

    def sd(p, z):
        return [p["sigma"] * (1 + wave * (2 * z).sin())]

    return System(f"{name} drift{', wavy noise' * bool(wave)}", 1, constants, force, sd, 0.1, steps, False)
