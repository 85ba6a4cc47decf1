"""Series of a linear system, perhaps in curved coordinates. Each of its modes has its own filter."""

import math

import torch
from torch.distributions import Categorical, Independent, MixtureSameFamily, Normal

from problems.generated.conditions import Condition, Observation
from problems.generated.filters import kalman
from problems.generated.reference import Answer
from problems.generated.systems import draw_linear_system
from problems.generated.writing import Written

_MOST_AMBIGUOUS = 8  # Data, each of which doubles the modes.
_OUTLYING, _WIDER = 0.05, 15  # The share of outliers, and their sd over the usual one.


def draw_steps(rng, system, least):
    """Uneven steps at least `least` apart, perhaps with a long gap."""
    widest, steps = least + rng.choice([0, 2, 5]), [rng.randint(least, least + 2)]
    while (following := steps[-1] + rng.randint(least, widest)) <= system.steps:
        steps.append(following)
    silent = range(system.steps // 4, system.steps // 2) if rng.random() < 0.3 else ()
    return [step for step in steps if step not in silent]


def contaminated(noise):
    def law(g):
        shares = g.new_tensor([1 - _OUTLYING, _OUTLYING]).expand(*g.shape, 2)
        return MixtureSameFamily(
            Categorical(shares), Normal(g[..., None], g.new_tensor([noise, _WIDER * noise]))
        )

    return law


def draw_linear(rng, is_euler):
    """The SDE with its `x0`, the condition, the probed steps and coordinate, and the answer."""
    system = draw_linear_system(rng, rng.randint(15, 50), is_euler)
    p = {name: torch.tensor([[value]]).double() for name, value in (system.constants | {"gain": 1}).items()}
    start = rng.choice(["fixed", "fixed", "normal", "two-peaked"])
    sde = Written(system, rng, may_warp=not is_euler and start == "fixed")
    sde.words += f", {start} start"
    centres, spread = torch.randn(1 + (start == "two-peaked"), system.n).double(), 0.2 * (start != "fixed")
    shares = torch.tensor([1, 10 ** -rng.uniform(0, 4)]).double()[: len(centres)]
    sde.x0 = sde.state(centres[0])
    if spread:
        peaks = Independent(Normal(sde.state(centres), sde.unit * spread), 1)
        two = MixtureSameFamily(Categorical(shares.to(sde.dtype)), peaks)
        sde.x0 = Normal(sde.x0, sde.unit * spread) if start == "normal" else two

    noise = math.exp(rng.uniform(math.log(0.02), math.log(0.4)))
    observation = rng.choice(
        [
            Observation(f"z with noise {noise:.2f}", lambda z: z[:, :1], noise),
            Observation("exact z", lambda z: z[:, :1]),
            folded := Observation("exact |z|", lambda z: z[:, :1].abs()),
            outlying := Observation("z with outliers", lambda z: z[:, :1], likelihood=contaminated(noise)),
        ]
    )
    steps = draw_steps(rng, system, system.n + 1 if observation.exact and is_euler else 1)
    is_ambiguous = observation in (folded, outlying)
    steps = sorted(rng.sample(steps, min(len(steps), _MOST_AMBIGUOUS))) if is_ambiguous else steps
    first = centres[-1:] + spread * torch.randn(1, system.n)
    zs = system.simulate({name: one[0] for name, one in p.items()}, first, 1 if is_euler else 20)[:, 0]
    ys = {k: observation.draw(zs[k]) for k in steps}
    if observation is outlying:
        ys[rng.choice(steps)] += rng.choice([-1, 1]) * rng.uniform(3, 10) * noise

    # One row for each peak of the start and each choice of the data's signs, or of which are outliers.
    choices = (
        torch.arange(2 ** (len(steps) * is_ambiguous))[:, None] >> torch.arange(len(steps)).clamp_max(60)
    ) % 2
    peak, choices = (
        torch.arange(len(centres)).repeat_interleave(len(choices)),
        choices.repeat(len(centres), 1).T,
    )
    y = zs.new_full((system.steps + 1, len(peak)), math.nan)
    y[steps] = torch.stack(list(ys.values())) * (1 - 2 * choices * (observation is folded))
    sds, log_priors = torch.full_like(y, noise * (not observation.exact)), (shares / shares.sum()).log()[peak]
    if observation is outlying:
        sds[steps] *= torch.where(choices > 0, _WIDER, 1)
        log_priors = log_priors + torch.where(choices > 0, _OUTLYING, 1 - _OUTLYING).log().sum(0)
    coordinate = rng.choice([0, system.n - 1])
    probes = {system.steps // 3, 2 * system.steps // 3, system.steps} | ({0} if spread else set())
    probes = sorted(probes - set(steps if observation.exact and not coordinate else ()))
    log_ps, means, variances = kalman(system, p, is_euler, centres[peak], spread, y, sds, probes, coordinate)
    weights = (log_ps + log_priors).softmax(0)
    mean = weights @ means
    sd = (weights @ (variances + (means - mean) ** 2)).sqrt()
    answer = Answer(float((log_ps + log_priors).logsumexp(0)), mean, sd)
    return sde, Condition(observation, ys), probes, coordinate, answer
