"""Training a `RefinedGuide` on the gradients of its own paths' log weights.

Under the exact law every path has the same weight, so the gradient of a log weight in each ξ is pure error.
It points to a better draw for that step, and the network is regressed on those. One path thus teaches
K d numbers where its weight would teach one, which is what makes a few thousand dear paths enough.
"""

from __future__ import annotations

import copy
import math
from collections import deque
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from .._base.calculus import zeroed
from .._base.limits import paths_within_budget
from .._base.random import draw_seed, quick_normal, seeded
from .._guides.refined import RefinedGuide, is_refinable, refined
from .._guides.smoother_end import EndGuide
from .._proposals.defensive import Shares
from .._proposals.model import Model
from .._sde.chain import Chain
from .._sde.transitions import Transition
from .._smc.laws import GaussianLaw
from .intervals import around_reference
from .optimizer import Optimizer
from .regression import Trainer

_PATHS, _MOST_ROUNDS = 128, 56  # Each round's, and each pilot run's.
_UPDATES, _BATCH = 20, 1200  # In each round, and the states in each.
_KEPT = 14  # Rounds whose paths are learned from.
_RATE, _DECAY, _FADING = 0.01, 1.0, 2 / 3  # The rate falls to zero over that last share of the rounds.
_AVERAGED = 32  # Updates, over which the weights that draw the paths are averaged.
_DAMPING = 0.7  # A whole step along the gradient would overshoot the covariance.
_MOST_PULL = 2.0  # A path whose gradient is over this many times the median counts for less.
_TEMPER, _FAVOUR_SD = 0.4, 0.6  # A path counts as this power of its weight, or less if logs spread more.
_CACHED_VALUES = 2**17  # Of σ, that are factored at once. More would leave the processor's cache.
_JUDGED = 4  # Rounds, over which the variance of the log weights is averaged.
_SMALL_SIGMA = 256  # Entries.
_COMPARED, _MOST_BEND = 64, 0.5  # Paths, and the share of their spread up to which a drift is straight.
_FAIR = 2.5  # The variance of log weights up to which the dear paths of the unrefined guide are not tried.
_CHEAPER = 0.7  # A refined guide's paths cost under half as much, which is worth this much variance.
_SETBACK = 3.0  # If that grows by this factor, training goes back to its best weights at half the rate.


class _Lesson(NamedTuple):
    """`(steps, N, ...)`."""

    x: Tensor
    xi: Tensor
    target: Tensor  # For v.


def may_refine(model: Model, guide: EndGuide, trial: Tensor) -> bool:
    """A refiner evens out the weights on its own route, which would hide any other that the drift makes."""
    return is_refinable(guide) and not any(_is_curved(model, xs) for xs in (trial, around_reference(model)))


def refine(trainer: Trainer, guide: EndGuide, wanted: float) -> None:
    """Train a refiner for `guide` until the ESS is `wanted`. The model keeps it if it does better."""
    model, generator = trainer.model, trainer.generator
    with seeded(draw_seed(generator)):
        guide = refined(guide)
    guide.refiner.requires_grad_(False)
    trainer.model = model.steered(guide=guide)
    try:
        _train(trainer, guide, wanted)
    except _NoGradient:
        trainer.model = model
    trainer.model = better_guided(trainer.model, generator)


def better_guided(model: Model, generator: torch.Generator) -> Model:
    """With its refiner or without."""
    if not isinstance(guide := model.control.guide, RefinedGuide):
        return model
    plain, variance = model.steered(guide=guide.plain()), pilot_variance(model, generator)
    if has_small_sigma(model):
        return model if variance <= pilot_variance(plain, generator) else plain
    return model if variance <= _FAIR or variance <= pilot_variance(plain, generator) + _CHEAPER else plain


def has_small_sigma(model: Model) -> bool:
    """So small that each path can afford to factor its own."""
    return model.dynamics.n * model.dynamics.d <= _SMALL_SIGMA


def _is_curved(model: Model, xs: Tensor) -> bool:
    """Whether the drift's curvature between pairs of the paths `xs` adds up to much of their spread."""
    dynamics, xs = model.dynamics, xs[:, :_COMPARED]
    bends = []
    for k in range(dynamics.K - 1, -1, -max(1, dynamics.K // 16)):
        x = xs[k + 1]
        b, halfway = (model.chain.at(k, states)[0] for states in (x, (x + x.roll(1, 0)) / 2))
        bends.append((b + b.roll(1, 0) - 2 * halfway).square().mean(0).sqrt())
    spread = xs.std(1).amax(0) + torch.finfo(dynamics.like.dtype).eps * xs.abs().amax((0, 1))
    return not (torch.stack(bends).mean(0) * sum(dynamics.hs) <= _MOST_BEND * spread).all()


def pilot_variance(model: Model, generator: torch.Generator) -> float:
    """Of the log weights. So few paths could not tell one low ESS from another."""
    count = 8 * _PATHS if has_small_sigma(model) else _PATHS
    return _variance(model.draw(*model.prepared(model.data, Shares()), count, generator).log_weights)


class _NoGradient(Exception):
    """Autograd cannot follow the SDE, as through NumPy or an operation in place."""


def _train(trainer: Trainer, guide: RefinedGuide, wanted: float) -> None:
    """`guide` follows the average of a pupil's weights."""
    pupil = replace(guide, refiner=copy.deepcopy(guide.refiner).requires_grad_())
    weights, averages = list(pupil.refiner.parameters()), list(guide.refiner.parameters())
    optimizer, rate, total = Optimizer(weights, True), _RATE, _MOST_ROUNDS * _UPDATES
    lessons: deque[tuple[_Lesson, Tensor]] = deque(maxlen=_KEPT)
    variances: deque[float] = deque(maxlen=_JUDGED)
    least, best = math.inf, copy.deepcopy(guide.refiner.state_dict())
    dynamics = guide.dynamics  # The lessons may take four working budgets, as a round of `tune` does.
    count = max(16, min(_PATHS, paths_within_budget(_KEPT * dynamics.K * (dynamics.n + dynamics.d) // 4)))
    trainer.bar.total = trainer.bar.n + total
    for round_ in range(_MOST_ROUNDS):
        try:
            lesson, odds, log_weights = _explore(trainer.model.chain, guide, count, trainer.generator)
        except (RuntimeError, TypeError) as error:
            raise _NoGradient from error
        variances.append(_variance(log_weights))
        variance = sum(variances) / len(variances)
        if not variance <= _SETBACK * least:
            for one in (guide, pupil):
                one.refiner.load_state_dict(best)
            optimizer, rate = Optimizer(weights, True), rate / 2
            lessons.clear()
            variances.clear()
            if rate < _RATE / 2**_JUDGED:
                return
            continue
        if variance < least:
            least, best = variance, copy.deepcopy(guide.refiner.state_dict())
        trainer.report(math.exp(-variance))  # The ESS of log-normal weights.
        if math.exp(-variance) >= wanted:
            return
        if odds.any():
            lessons.append((lesson, odds))
        elif not lessons:
            raise _NoGradient
        while len(lessons) > max(2, round_ // 3):  # Early lessons soon go stale.
            lessons.popleft()
        for done in range(round_ * _UPDATES, (round_ + 1) * _UPDATES):
            now = rate * min(1, (done + 1) / _UPDATES, (1 - done / total) / _FADING)
            with torch.enable_grad():
                loss = _loss(pupil, lessons, trainer.generator)
                optimizer.descend(loss, now)
            for weight, average in zip(weights, averages):
                average.lerp_(weight.mul_(1 - _DECAY * now), max(1 / _AVERAGED, _UPDATES / (done + _UPDATES)))
            trainer.losses.append(float(loss.detach()))
            trainer.bar.update()


def _variance(log_weights: Tensor) -> float:
    """From the upper half, which alone decides the ESS."""
    log_weights = log_weights.nan_to_num(-math.inf)
    excess = (log_weights - log_weights.median()).clamp_min(0)
    return float(2 * excess.square().mean())


def _advance(chain: Chain, guide: RefinedGuide, k: int, x: Tensor, xi: Tensor) -> tuple[Tensor, Tensor]:
    """The next state, and the step's log ratio. σ is the bulk of the work, so it keeps the user's dtype."""
    dynamics = chain.dynamics
    b, sigma = chain.at(k, x.to(dynamics.like))
    transition = Transition(x, b.to(x), sigma, dynamics.hs[k])
    advice = guide.advise(k, transition, x, False)
    noise, log_ratio, _ = GaussianLaw(advice.shift, [advice.scale]).at(xi)
    return transition.next(noise.to(b)), torch.as_tensor(log_ratio)


def _finish(chain: Chain, guide: RefinedGuide, x: Tensor) -> tuple[Tensor, Tensor]:
    """The log likelihood from the states before the last step, and its gradient."""
    with torch.enable_grad():
        x = x.clone().requires_grad_()
        score = guide.last_score(chain.transition(chain.dynamics.K - 1, x))
        return score.detach(), torch.autograd.grad(score.sum(), x)[0]


def _explore(
    chain: Chain, guide: RefinedGuide, count: int, generator: torch.Generator
) -> tuple[_Lesson, Tensor, Tensor]:
    """Fresh paths: what they teach, how much each should count, and their log weights given the start."""
    dynamics, twists = chain.dynamics, guide.twists
    xis = quick_normal((dynamics.K - 1, count, dynamics.d), twists.mean, generator)
    values, axes = torch.linalg.eigh(twists.covariance[0, 0])  # Zero, unless the start is random.
    spread = quick_normal((count, dynamics.n), values, generator) * values.clamp_min(0).sqrt()
    xs = [twists.mean[0] + spread @ axes.T]
    log_weights = -guide.start_score(xs[0])
    for k, xi in enumerate(xis):
        x, log_ratio = _advance(chain, guide, k, xs[k], xi)
        xs.append(x)
        log_weights = log_weights + log_ratio
    ends = xs.pop().split(max(1, _CACHED_VALUES // (dynamics.n * dynamics.d)))
    score, adjoint = map(torch.cat, zip(*(_finish(chain, guide, some) for some in ends)))

    # Each step is taken again for its gradient, since a graph of the whole path would hold every σ.
    gradients = torch.empty_like(xis)
    for k in reversed(range(len(xis))):
        with torch.enable_grad():
            x, xi = xs[k].clone().requires_grad_(), xis[k].clone().requires_grad_()
            following, log_ratio = _advance(chain, guide, k, x, xi)
            total = log_ratio.sum() + (adjoint * following).sum()
            adjoint, gradients[k] = torch.autograd.grad(total, (x, xi))

    pulls = gradients.square().sum((0, 2)).sqrt()
    log_weights = log_weights + score
    odds = zeroed(_MOST_PULL * pulls.nanmedian() / pulls).clamp_max(1) * _favour(log_weights)
    x, xi = zeroed(torch.stack(xs)), xis.float()
    at_once = math.ceil(_BATCH / len(x))
    drawn = torch.cat([_drawn(guide, *some) for some in zip(x.split(at_once, 1), xi.split(at_once, 1))], 1)
    target = zeroed(drawn + _DAMPING * gradients.float())
    return _Lesson(x, xi, target), odds, log_weights


def _favour(log_weights: Tensor) -> Tensor:
    """Tempered weights. The heavy paths decide the ESS, so the network should be best where they go."""
    gaps = zeroed(log_weights - log_weights.nanmedian())
    return (_TEMPER * gaps / (_TEMPER * gaps.std() / _FAVOUR_SD).clamp_min(1)).clamp(-1.6, 1.2).exp()


def _drawn(guide: RefinedGuide, x: Tensor, xi: Tensor) -> Tensor:
    """v."""
    shift, triangle = guide.corrections(slice(None), x)
    leading, rest = xi.tensor_split([guide.refiner.rank], 2)
    return shift + torch.cat([(triangle * leading[:, :, None]).sum(3), rest], 2)


def _loss(pupil: RefinedGuide, lessons: deque[tuple[_Lesson, Tensor]], generator: torch.Generator) -> Tensor:
    """On a few paths at each step, picked afresh for every step."""
    steps, count = len(pupil.frames.root), math.ceil(_BATCH / len(pupil.frames.root) / len(lessons))
    picked = []
    for lesson, odds in lessons:
        paths = torch.multinomial(odds, steps * count, True, generator=generator).view(steps, count)
        picked.append([part[torch.arange(steps, device=paths.device)[:, None], paths] for part in lesson])
    x, xi, target = (torch.cat(parts, 1) for parts in zip(*picked))
    return (_drawn(pupil, x, xi) - target).square().sum((0, 2)).mean() / 2
