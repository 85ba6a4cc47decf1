"""Random series with interventions, thin or absorbing features, or noise in one of two coordinates."""

import math
from dataclasses import replace

import torch
from torch.distributions import Normal

from problems.generated.grids import Unsuitable
from problems.generated.kolmogorov import ROUND, TICK, Scene, solve
from problems.generated.plain import LEAST_ABSORBED_SD, LEAST_SD, Case, Diagonal

_PATHS, _STEPS = 1000, 16  # Euler's steps in a tick. They give plausible data, and the range of the states.


def pick(rng, options):
    name = rng.choice(list(options))
    return name, options[name]


def rounded(value):
    return ROUND * round(float(value) / ROUND)


def simulate(scene, num=_PATHS, steps=_STEPS):
    """The states at each tick before any intervention, `(ticks + 1, num, n)`."""
    x = torch.tensor(scene.start).double() + scene.spread * torch.randn(num, len(scene.start))
    xs, h = [x], TICK / steps
    for k in range(1, scene.ticks + 1):
        for _ in range(steps):
            x = x + h * scene.drift(x) + math.sqrt(h) * scene.noise(x) * torch.randn(x.shape)
            x = x.clamp_min(0) if scene.absorbs else x
        xs.append(x)
        for _ in range(scene.changes.count(k)):
            x = scene.change(x)
    return torch.stack(xs)


def observed(rng, words, scene, xs, path, ticks):
    """With data from one `path` at those `ticks`. `xs` show where the states range."""
    if not xs.abs().max() < 20:
        raise Unsuitable("The paths blow up.")
    data = {k: float(path[k, 0]) + rng.gauss(0, scene.noise_std) for k in sorted(ticks)}
    states = xs.flatten(0, 1)
    states = torch.cat([states, scene.change(states)]) if scene.changes else states
    low, high = states.aminmax(dim=0)
    margin = (0.3 if len(scene.start) == 1 else 0.15) * (high - low) + 0.1
    probes = sorted({scene.ticks // 3, 2 * scene.ticks // 3, scene.ticks})
    answers = solve(replace(scene, data=data), ((low - margin).numpy(), (high + margin).numpy()), probes)
    x0 = torch.tensor(scene.start, dtype=rng.choice([torch.float32, torch.float64]))
    keywords = {
        "sde": Diagonal(scene.drift, scene.noise),
        "x0": Normal(x0, scene.spread) if scene.spread else x0,
        "ts": [TICK * k for k in (0, *probes)],
        "observe": lambda x: x[:, 0],
        "at": [TICK * k for k in data],
        "y": list(data.values()),
        "noise_std": scene.noise_std,
    }
    if scene.changes:
        keywords["interventions"] = [TICK * k for k in scene.changes], lambda t, x: scene.change(x)
    law = f"data with noise {scene.noise_std:.2f}" if scene.noise_std else "exact data"
    return Case(
        f"{words}; {len(data)} {law} to t = {TICK * scene.ticks:g}, in {x0.dtype}",
        keywords,
        *answers,
        LEAST_ABSORBED_SD if scene.absorbs else LEAST_SD,
    )


def draw_smooth(rng, ticks):
    rate, sigma = rng.uniform(0.4, 1.5), rng.uniform(0.25, 0.8)
    drifts = {
        "decay": lambda x: -rate * x,
        "saturating decay": lambda x: -rate * (2 * x).tanh(),
        "double well": lambda x: rate * (x - x**3),
    }
    noises = {
        "": lambda x: torch.full_like(x, sigma),
        ", varying noise": lambda x: sigma * (1 + 0.4 * x.sin()),
    }
    (name, drift), (remark, noise) = pick(rng, drifts), pick(rng, noises)
    start, noise_std = [rounded(rng.uniform(-0.5, 0.5))], rng.uniform(0.1, 0.3)
    return name + remark, Scene(drift, noise, start, ticks=ticks, noise_std=noise_std)


def draw_long(rng):
    words, scene = draw_smooth(rng, rng.randint(40, 150))
    xs = simulate(scene, 100, 4)
    return observed(
        rng, words, scene, xs, xs[:, 0], rng.sample(range(1, scene.ticks + 1), scene.ticks * 2 // 3)
    )


def draw_interventions(rng):
    """The data often come from a path that was beyond a threshold which few paths pass."""
    words, scene = draw_smooth(rng, rng.randint(6, 14))
    ticks = sorted(rng.choices(range(2, scene.ticks - 1), k=rng.randint(1, 3)))
    side, share, size = rng.choice([-1, 1]), 10 ** -rng.uniform(0.3, 2.3), rng.uniform(0.5, 1.5)
    edge = rounded((side * simulate(scene)[ticks[0], :, 0]).quantile(1 - share))
    changes = {
        "a fall beyond a threshold": lambda x: x - side * size * (side * x > edge),
        "a boost beyond a threshold": lambda x: torch.where(side * x > edge, x + side * size, x),
        "a reset beyond a threshold": lambda x: torch.where(side * x > edge, side * (edge - size), x),
        "a cap": lambda x: side * (side * x).clamp_max(edge),
        "a steep smooth response": lambda x: x - side * size * (15 * (side * x - edge)).sigmoid(),
        "a fold": lambda x: size * (x - side * edge).abs(),
    }
    name, change = pick(rng, changes)
    xs = simulate(scene := replace(scene, changes=ticks, change=change))
    is_rare = rng.random() < 0.6
    path = xs[:, (side * xs[ticks[0], :, 0]).argmax() if is_rare else 0]
    seen = {
        scene.ticks,
        *rng.sample(
            range(1 + ticks[0] * is_rare, scene.ticks), rng.randint(1, 1 + (scene.ticks - ticks[0]) // 3)
        ),
    }
    words = f"{words}; {name} at t = {[TICK * k for k in ticks]}{', seldom taken' * is_rare}"
    return observed(rng, words, scene, xs, path, seen)


def draw_features(rng):
    """The data come from a path that ignores a thin feature, so they often lie across it."""
    rate, sigma, ticks = rng.choice([0, rng.uniform(0.2, 1)]), rng.uniform(0.5, 1), rng.randint(4, 16)
    width, height, start = (
        10 ** rng.uniform(-1.9, -1.2),
        rng.uniform(1, 3) * sigma**2,
        rounded(rng.uniform(0.2, 0.9)),
    )

    def bump(x):
        return (-((x / width) ** 2) / 2).exp()

    def level(x):
        return torch.full_like(x, sigma)

    features = {
        "a thin barrier": (lambda x: height * x / width**2 * bump(x) - rate * x, level),
        "a thin well": (lambda x: -0.6 * height * x / width**2 * bump(x) - rate * x, level),
        "a thin layer of little noise": (lambda x: -rate * x, lambda x: sigma * (1 - 0.85 * bump(x))),
        "a drift that jumps": (lambda x: -2 * height * x.sign(), level),
        "absorption where the noise stops": (lambda x: -rate * x * (x > 0), lambda x: sigma * (x > 0).to(x)),
        "absorption under square-root noise": (lambda x: -rate * x.relu(), lambda x: sigma * x.relu().sqrt()),
    }
    name, (drift, noise) = pick(rng, features)
    scene = Scene(
        drift, noise, [start], 0, ticks, noise_std=rng.uniform(0.1, 0.5), absorbs="absorption" in name
    )
    xs = simulate(replace(scene, drift=lambda x: -rate * x, noise=level) if "thin" in name else scene)
    path = xs[:, xs[-1, : rng.choice([1, 10]), 0].argmin()]
    seen = [ticks, *rng.sample(range(1, ticks), rng.randint(0, 3))]
    if path[seen].abs().min() > 0.25 and rng.random() < 0.3:
        scene.noise_std = 0.0
    words = f"{name}{f' of width {width:.3f}' * ('thin' in name)}, decay {rate:.2f}, from {start:.1f}"
    return observed(rng, words, scene, xs, path, seen)


def draw_degenerate(rng):
    """Only the second coordinate has noise, and only the first is observed."""
    a, c, sigma = rng.uniform(0.7, 2), rng.uniform(0.3, 1), rng.uniform(0.5, 1)
    drifts = {
        "a pendulum": lambda x, v: (v, -2 * a * x.sin() - c * v),
        "Duffing's oscillator": lambda x, v: (v, a * (x - x**3) / 2 - c * v),
        "van der Pol's oscillator": lambda x, v: (v, c * (1 - x**2) * v - x),
        "FitzHugh and Nagumo's neuron": lambda x, v: (a * (x - x**3 / 3 - v), c * x - v),
        "a saturating speed": lambda x, v: (a * v.tanh() - c * x, -c * v),
        "an integrated square": lambda x, v: (v**2 - c * x, -a * v),
        "a heading": lambda x, v: (a * v.sin(), -c * v - x / 2),
    }
    noises = {
        "": lambda x, v: torch.full_like(v, sigma),
        ", noise that varies with the first": lambda x, v: sigma * (1 + 0.4 * x.tanh()),
        ", noise that varies with the second": lambda x, v: sigma * (1 + 0.3 * v.sin()),
    }
    (name, drift), (remark, noise) = pick(rng, drifts), pick(rng, noises)
    scene = Scene(
        lambda x: torch.stack(drift(x[:, 0], x[:, 1]), 1),
        lambda x: torch.stack([torch.zeros_like(x[:, 0]), noise(x[:, 0], x[:, 1])], 1),
        [rng.uniform(-1, 1), rng.uniform(-0.7, 0.7)],
        rng.choice([0, 0, 0.25]),
        rng.randint(6, 12),
        noise_std=rng.choice([0.0, rng.uniform(0.1, 0.3)]),
    )
    xs, gap = simulate(scene), rng.randint(2 if scene.noise_std else 4, 8)
    words = f"{name}{remark}{', a random start' * bool(scene.spread)}"
    return observed(rng, words, scene, xs, xs[:, 0], range(scene.ticks, min(gap, scene.ticks) - 1, -gap))
