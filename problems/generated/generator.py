"""From a family and a seed to a problem with its answer."""

import math
import random
from contextlib import suppress
from functools import partial

import torch

from problems.generated.conditions import draw_endpoint, draw_path, draw_series
from problems.generated.continuous import line_of
from problems.generated.dosing import Dosed, Published
from problems.generated.estimates import Gradient, Maximum, Posterior
from problems.generated.exits import ExitTimes
from problems.generated.grids import Unsuitable
from problems.generated.inputs import Driven
from problems.generated.linear import draw_linear
from problems.generated.models import draw_model
from problems.generated.modes import draw_ambiguous, draw_symmetric
from problems.generated.plain import Filtering, Smoothing
from problems.generated.presentation import Presented
from problems.generated.reference import free_law, solve
from problems.generated.sampling import Problem
from problems.generated.scenes import draw_degenerate, draw_features, draw_interventions, draw_long
from problems.generated.static import draw_static
from problems.generated.studies import Study
from problems.generated.tables import Tables

_RAREST = math.log(1e-12)  # Of an endpoint or a path. The grids leave out states that are far rarer.
_ATTEMPTS = 100


def state_in_tail(rng, states, masses, tail):
    """A state whose first coordinate has about the probability `tail` beyond it, on one side or the other."""
    position = states[:, 0]
    order = position.argsort(descending=rng.random() < 0.5, stable=True)
    edge = position[order[torch.searchsorted(masses[order].cumsum(0), tail)]]
    state = states[torch.multinomial(masses * (position == edge), 1)[0]].clone()
    state[0] += rng.uniform(-0.02, 0.02)  # Off the nodes, which are round numbers.
    return state


def on_grid(family, rng, is_euler):
    model = draw_symmetric(rng) if family == "modes" else draw_model(rng)
    if not is_euler:
        line_of(model)
    states, masses, bounds = free_law(model)
    # A control for every likely y is not meant for a rare one, so only a tuned fit meets those.
    tuned, is_series = family != "endpoint" or rng.random() < 0.6, family in ("series", "modes")
    tail = rng.choice([rng.uniform(0.05, 0.5), 10 ** -(rng.uniform(2, 9) if tuned else rng.uniform(1, 2))])
    if family == "path":  # Getting there at any time is far likelier than ending there.
        tail = min(tail, 10 ** -rng.uniform(0, 8))
    if is_series:
        condition = (draw_series if family == "series" else draw_ambiguous)(rng, model)
    else:
        draw = draw_endpoint if family == "endpoint" else draw_path
        condition = draw(rng, model, state_in_tail(rng, states, masses, tail))
    observation = condition.observation
    pinned = set(condition.ys) if observation and observation.exact else set()
    wanted = {model.steps // 3, 2 * model.steps // 3, model.steps} | ({0} if model.random_start else set())
    probes = sorted(wanted - pinned)
    answer = solve(model, condition, probes, bounds, is_euler)
    if not is_series and answer.log_p < _RAREST:
        raise Unsuitable("Too rare.")
    if abs(answer.log_p) < 0.01:
        raise Unsuitable("A condition that is all but certain tests nothing.")
    sde = Presented(model, rng)
    keywords, shift = sde.keywords(condition, is_series)
    answer.log_p += shift
    keywords |= stepping(rng, sde, condition, probes, is_euler)
    words = f"{model.words}, {model.steps} steps; {sde.words}; {describe(condition, is_series)}"
    return Problem(
        words + "; fitted without y" * (not tuned), sde, condition, keywords, tuned, probes, answer
    )


def linear(rng, is_euler):
    sde, condition, probes, coordinate, answer = draw_linear(rng, is_euler)
    observation = condition.observation
    keywords = {
        "observe": lambda x: observation.g(sde.standard(x)),
        "at": sde.ts[list(condition.ys)],
        "y": torch.stack(list(condition.ys.values())),
    } | stepping(rng, sde, condition, probes, is_euler)
    name = "likelihood" if observation.likelihood else "noise_std"
    keywords[name] = getattr(observation, name)
    words = f"{sde.system.words}, {sde.system.steps} steps; {sde.words}; {describe(condition, True)}"
    return Problem(words, sde, condition, keywords, True, probes, answer, coordinate)


def stepping(rng, sde, condition, probes, is_euler):
    """For the SDE's own answer, `ts` is often only where states are wanted. A bool barrier needs them all."""
    has_bool = any(barrier and not barrier.watched for barrier in (condition.reach, condition.stay))
    is_whole = is_euler or has_bool or rng.random() < 0.4
    ts = sde.ts if is_whole else sde.ts[sorted({0, *probes, len(sde.ts) - 1})]
    return {"ts": ts, "method": "euler" if is_euler else None}


def filtering(rng):
    long_static = partial(draw_static, most=200)
    return Filtering(
        rng.choice([long_static, long_static, draw_long, draw_interventions, draw_features])(rng)
    )


def in_continuous_time(draw, rng, is_euler):
    if is_euler:
        raise ValueError("This family has answers for the SDE alone, and none for Euler's chain.")
    return draw(rng)


_CONTINUOUS = {
    "interventions": lambda rng: Smoothing(draw_interventions(rng)),
    "features": lambda rng: Smoothing(draw_features(rng)),
    "degenerate": lambda rng: Smoothing(draw_degenerate(rng)),
    "static": lambda rng: Smoothing(draw_static(rng)),
    "filter": filtering,
    "inputs": lambda rng: Maximum(Driven(rng)),
    "tables": Tables,
    "doses": lambda rng: Maximum(Dosed(rng)),
    "published": lambda rng: Published(Dosed(rng)),
    "exits": ExitTimes,
}
FAMILIES = {
    **{name: partial(on_grid, name) for name in ("endpoint", "series", "path", "modes")},
    "linear": linear,
    "estimate": lambda *given: Maximum(Study(*given)),
    "posterior": lambda *given: Posterior(Study(*given, has_priors=True)),
    "gradient": lambda *given: Gradient(Study(*given)),
    "subjects": lambda *given: Maximum(Study(*given, has_subjects=True)),
    **{name: partial(in_continuous_time, draw) for name, draw in _CONTINUOUS.items()},
}


def describe(condition, is_series):
    parts = [f"{name} {barrier}" for name in ("reach", "stay") if (barrier := getattr(condition, name))]
    if is_series:
        parts.append(f"{condition.observation.words}, {len(condition.ys)} times")
    elif condition.observation:
        (y,) = condition.ys.values()
        parts.append(f"{condition.observation.words}, y = {', '.join(f'{value:.4g}' for value in y)}")
    return ", ".join(parts)


def generate(family, seed, method="euler"):
    """The seed's first problem with a sure answer, for that `method`. Torch's generator is left as it was."""
    if family not in FAMILIES:
        raise ValueError(f"family must be one of {list(FAMILIES)}; got {family!r}.")
    for number in range(_ATTEMPTS):
        rng = random.Random(f"{family} {seed} {number}")
        with torch.random.fork_rng(devices=[]), suppress(Unsuitable):
            torch.manual_seed(rng.getrandbits(32))
            return FAMILIES[family](rng, method == "euler")
    raise RuntimeError(f"None of {_ATTEMPTS} problems from seed {seed} has a sure answer.")
