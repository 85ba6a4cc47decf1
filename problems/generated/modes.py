"""Scalar series whose paths have several modes: folded observations, outliers and long gaps."""

import torch
from torch.distributions import Categorical, MixtureSameFamily, Normal, StudentT

from problems.generated.conditions import Condition, Observation
from problems.generated.models import Model, draw_noise, on_tick


def draw_symmetric(rng):
    """A model that is nearly even in z, so that data on |z| leave its sign in doubt."""
    a, tilt = rng.uniform(0.5, 2), rng.choice([0, rng.uniform(-0.1, 0.1)])
    forces = {
        "free": lambda z: tilt + 0 * z,
        "double-well": lambda z: tilt + a * (1.3 * (2 * z).tanh() - z),
        "repelling": lambda z: tilt + 0.5 * a * (3 * z).tanh(),
        "periodic": lambda z: tilt - a * (3 * z).sin() - 0.2 * z,
    }
    name, force = rng.choice(list(forces.items()))
    (noise_name, noise), steps = draw_noise(rng, rng.uniform(0.35, 0.9)), rng.randint(20, 60)
    rare = 10 ** -rng.uniform(0.3, 4)
    places = torch.tensor([rng.uniform(0.5, 1.2), -rng.uniform(0.5, 1.2)], dtype=torch.float64)
    mixture = MixtureSameFamily(Categorical(places.new_tensor([1 - rare, rare])), Normal(places, 0.15))
    starts = {"fixed": [on_tick(rng.uniform(-0.3, 0.3))], f"two-peaked ({rare:.1g})": mixture}
    start = rng.choice(["fixed", *starts])
    words = f"{name} drift, {noise_name} noise, {start} start"
    h = rng.uniform(1, 3.5) / steps
    return Model(words, lambda z: force(z[:, 0]), lambda z: noise(z[:, 0]), starts[start], h, steps)


def draw_ambiguous(rng, model):
    """Observations of one path that several others would explain as well."""
    noise, c, omega = rng.uniform(0.05, 0.3), rng.choice([0, rng.uniform(-0.2, 0.2)]), rng.uniform(2, 5)
    folds = {
        "(z - c)²": lambda z: (z - c) ** 2,
        "|z - c|": lambda z: (z - c).abs(),
        f"cos {omega:.1f} z": lambda z: (omega * z).cos(),
    }
    name, fold = rng.choice(list(folds.items()))
    heavy = Observation("Student likelihood", lambda z: z, likelihood=lambda g: StudentT(3, g, noise))
    noisy = Observation(f"{name} with noise {noise:.2f}", fold, noise)
    observation = rng.choice([noisy, noisy, Observation(f"exact {name}", fold), heavy])
    zs, every = model.simulate(1)[:, 0], rng.randint(2, 6)
    zs = -zs if model.random_start and rng.random() < 0.5 else zs  # As if from the rare peak.
    silent = rng.choice([range(0), range(model.steps // 2), range(model.steps // 4, 3 * model.steps // 4)])
    ys = {k: observation.draw(zs[k]) for k in range(every, model.steps + 1, every) if k not in silent}
    if not observation.exact and rng.random() < (0.9 if observation is heavy else 0.3):
        for k in rng.sample(list(ys), min(rng.randint(1, 2), len(ys))):
            ys[k] += rng.choice([-1, 1]) * rng.uniform(4, 12 if observation is heavy else 6) * noise
        observation.words += " and outliers"
    observation.words += ", a long gap" * bool(silent)
    return Condition(observation, ys)
