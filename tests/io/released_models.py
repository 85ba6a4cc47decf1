"""The code behind each model in tests/fixtures/format-1-kinds, and its right answer.

The first release wrote those folders by running this file. They are never written again.
"""

import json
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from safetensors.torch import save_file
from torch import nn
from torch.distributions import Normal, Poisson

import torchsde_degenerate as td
from tests.helpers import ROOT, SDE, Linear, bistable, brownian, first, log_normal, on_grid, rng, whole

FOLDER = ROOT / "tests" / "fixtures" / "format-1-kinds"
TS = torch.linspace(0, 1, 11, dtype=torch.float64)
MIDDLE = 5


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 16), nn.Tanh(), nn.Linear(16, 1))

    def forward(self, t, x, y):
        return self.layers(torch.cat([t[:, None], x, y], 1))


def straight(t, x, y):
    return 0.8 * (y - x) / (1.1 - t[:, None])


@dataclass
class Model:
    code: dict  # What loading needs again.
    x0: object
    y: object
    law: Callable  # The mean and sd at step `judged_at`, and log p(y).
    options: dict = field(default_factory=dict)
    ts: torch.Tensor = TS
    was_right: bool = True
    judged_at: int = MIDDLE


def counts(g):
    return Poisson((2 * g).exp())


def tilt(x):
    return -2 * (x[:, 0] + 1) ** 2


def well(**condition):
    return on_grid(bistable(), 0.5, TS, MIDDLE, **condition, euler=True)


def from_roots(roots, slopes, x0):
    """The law of Brownian motion given that G, which has these slopes at its roots, equals y."""
    terms = log_normal(roots, x0, 1.0) - slopes.abs().log()
    shares, middles = terms.softmax(0), (x0 + roots) / 2
    mean = shares @ middles
    return mean, (0.25 + shares @ (middles - mean) ** 2).sqrt(), float(terms.logsumexp(0))


def sine_law(frequency):
    """Brownian motion from 0, given sin(frequency X) = 0.5."""
    turns = 2 * math.pi * torch.arange(-60, 61, dtype=torch.float64)
    roots = torch.cat([math.pi / 6 + turns, 5 * math.pi / 6 + turns]) / frequency
    return from_roots(roots, frequency * (frequency * roots).cos(), 0.0)


def cir_low():
    return SDE(lambda t, x: 0.1 - x, lambda t, x: 0.8 * x.clamp_min(0).sqrt())


def models():
    """Made afresh for each use, because loading writes into a network."""
    decay, prior = Linear([[-0.2]], [[0.3]]), Normal(torch.ones(1), 2.0)
    line = Linear([[0.0, 0], [0, 0]], [[1.0, 1], [2, 2]])
    spring = Linear([[0.0, 1], [-2, -0.5]], [[0.0], [1]]).requires_grad_(False)
    growth = SDE(lambda t, x: 0.1 * x, lambda t, x: 0.4 * x)
    plain, roots = {"sde": bistable(), "observe": whole}, torch.tensor([1.0, -1])

    def draw(num):
        return prior.sample((num,))

    def started():
        return decay.conditioned([1.0], TS, MIDDLE, [[1]], [2.0], prior_sd=2.0, euler=True)

    def along_the_line():
        mean, sd, log_p = line.conditioned([0, 1], TS, MIDDLE, [[1, 0]], [1.0], euler=True)
        return mean, sd, log_p - math.log(5) / 2

    def tilted():
        return well(likelihood=lambda x: tilt(x[:, None]).exp())

    return {
        "tuned": Model(plain, 0.5, -1.0, lambda: well(y=-1.0), {"y": -1.0}),
        "start-law": Model({"sde": decay, "observe": whole, "x0": prior}, prior, 2.0, started),
        "start-callable": Model({"sde": decay, "observe": whole, "x0": draw}, draw, 2.0, started),
        "likelihood": Model(
            plain | {"likelihood": counts},
            0.5,
            4.0,
            lambda: well(likelihood=lambda x: counts(x).log_prob(torch.tensor(4.0)).exp()),
        ),
        "event": Model(
            plain | {"observe": lambda x: x[:, 0] < -0.505},
            0.5,
            True,
            lambda: well(likelihood=lambda x: (x < -0.505).double()),
            {"y": True},
        ),
        "curved-landing": Model(
            {"sde": brownian(), "observe": torch.square}, 0.3, 1.0, lambda: from_roots(roots, 2 * roots, 0.3)
        ),
        "several-step-landing": Model(
            {"sde": spring, "observe": whole},
            [0, 0],
            [0.4, 0.2],
            lambda: spring.conditioned([0, 0], TS, MIDDLE, torch.eye(2), [0.4, 0.2], euler=True),
        ),
        "own-network": Model(plain | {"network": Small()}, 0.5, 0.8, lambda: well(y=0.8)),
        "from-control": Model(plain | {"network": straight}, 0.5, 0.8, lambda: well(y=0.8)),
        "endpoint-law": Model(plain | {"observe": tilt}, 0.5, None, tilted),
        "implied": Model({"sde": line, "observe": whole}, [0, 1], [1.0, 3.0], along_the_line),
        "float64": Model(plain, torch.tensor([0.5], dtype=torch.float64), 0.8, lambda: well(y=0.8)),
        "linear": Model(
            {"sde": spring, "observe": first},
            [0, 0],
            0.5,
            lambda: spring.conditioned([0, 0], TS, MIDDLE, [[1, 0]], [0.5], 0.1, euler=True),
            {"noise_std": 0.1, "steps": None},
        ),
        "state-dependent-noise": Model(
            {"sde": growth, "observe": whole},
            1.0,
            1.8,
            lambda: on_grid(growth, 1.0, TS, MIDDLE, y=1.8, grid=torch.linspace(0.2, 5, 1001), euler=True),
        ),
        "cir-low": Model(
            {"sde": cir_low(), "observe": whole},
            0.1,
            0.02,
            lambda: cir_law(0.02, MIDDLE),
            ts=torch.linspace(0, 1, 21, dtype=torch.float64),
            was_right=False,
        ),
        "sine": Model(
            {"sde": brownian(), "observe": lambda x: (12 * x).sin()},
            0.0,
            0.5,
            lambda: sine_law(12),
            was_right=False,
        ),
    }


def cir_law(y, k, num=1_000_000):
    """`cir_low` from 0.1 over 20 steps given X = y, by forward paths weighted with their last step.

    A path below zero steps without noise, but to no more than h μ = 0.005. For a y above that, the last step
    is therefore the noisy one.
    """
    assert y > 0.005
    sde, h, generator = cir_low(), 0.05, rng()
    x = torch.full((num,), 0.1, dtype=torch.float64)
    for step in range(19):
        x = x + h * sde.f(0, x) + h**0.5 * sde.g(0, x) * torch.randn(num, generator=generator)
        if step + 1 == k:
            kept = x
    weights = torch.where(x > 0, log_normal(y, x + h * sde.f(0, x), h**0.5 * sde.g(0, x)).exp(), 0)
    shares = weights / weights.sum()
    mean = shares @ kept
    return mean, (shares @ (kept - mean) ** 2).sqrt(), float(weights.mean().log())


def fitted(kind, model):
    code = {name: value for name, value in model.code.items() if name != "x0"}
    problem = code.pop("sde"), model.x0, model.ts, code.pop("observe", None)
    options = {"seed": 0, "progress": False, "steps": 300} | code | model.options
    if kind == "from-control":
        return td.Bridge.from_control(straight, *problem, seed=0)
    return (td.fit_endpoint_law if kind == "endpoint-law" else td.fit)(*problem, **options)


def write(kind, model):
    bridge = fitted(kind, model)
    td.DegenerateBridgePipeline.from_bridge(bridge).save_pretrained(FOLDER / kind)
    samples = bridge.sample(model.y, 8000, generator=rng())
    # Four states of conditioned paths at each of five times of the grid, and of three between its points.
    times = torch.tensor([0, 0.2, 0.5, 0.8, 0.9, 0.13, 0.46, 0.77], dtype=torch.float64)
    x = samples.xs[(times * (len(model.ts) - 1)).round().long(), ::2000].flatten(0, 1)
    t = times.repeat_interleave(4)
    save_file({"t": t, "x": x, "u": bridge.control(t, x, model.y)}, FOLDER / kind / "control.safetensors")
    noted = {"ess": round(float(samples.ess), 3), "log_likelihood": round(float(samples.log_likelihood), 3)}
    (FOLDER / kind / "released.json").write_text(json.dumps(noted) + "\n")
    print(kind, noted, "against", model.law()[2], flush=True)


if __name__ == "__main__":
    torch.manual_seed(0)
    for name, each in models().items():
        if not (FOLDER / name).exists():
            write(name, each)
