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
from .._base.random import draw_seed, quick_normal, seeded
from .._proposals.defensive import Shares
from .._proposals.model import Model
from .._proposals.refinement import RefinedGuide, refined
from .._proposals.smoother_end import EndGuide
from .._sde.chain import EulerChain, EulerTransition
from .._smc.laws import GaussianLaw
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
_FAIR = 2.5  # The variance of log weights up to which the dear paths of the unrefined guide are not tried.
_CHEAPER = 0.7  # A refined guide's paths cost under half as much, which is worth this much variance.
_SETBACK = 3.0  # If that grows by this factor, training goes back to its best weights at half the rate.


class _Lesson(NamedTuple):
    """`(steps, N, ...)`."""

    x: Tensor
    xi: Tensor
    target: Tensor  # For v.


def refine(trainer: Trainer, guide: EndGuide, wanted: float) -> bool:
    """Give the model a refined `guide`. Returns whether that could be trained, and proved the better."""
    model, generator = trainer.model, trainer.generator
    if model.dynamics.K < 2 or not _is_differentiable(model.chain, guide):
        return False
    with seeded(draw_seed(generator)):
        better = refined(guide)
    better.refiner.requires_grad_(False)
    trainer.model = model.steered(guide=better)
    _train(trainer, better, wanted)
    variance = _pilot_variance(trainer.model, generator)
    if not (variance <= _FAIR or variance <= _pilot_variance(model, generator) + _CHEAPER):
        trainer.model = model
    return trainer.model is not model


def _pilot_variance(model: Model, generator: torch.Generator) -> float:
    """So few paths could not tell one low ESS from another."""
    return _variance(model.draw(*model.prepared(model.data, Shares()), _PATHS, generator).log_weights)


def _is_differentiable(chain: EulerChain, guide: EndGuide) -> bool:
    x = guide.twists.mean[:-1, 0]
    try:
        with torch.enable_grad():
            for k in (0, len(x) // 2, len(x) - 1):
                state = x[k].repeat(2, 1).requires_grad_()
                values = chain.dynamics.at(k, state)[1].values()
                if values.requires_grad:
                    return torch.autograd.grad(values.sum(), state)[0] is not None
    except (RuntimeError, TypeError):  # As from NumPy, or an operation in place.
        pass
    return False


def _train(trainer: Trainer, guide: RefinedGuide, wanted: float) -> None:
    """`guide` follows the average of a pupil's weights."""
    pupil = replace(guide, refiner=copy.deepcopy(guide.refiner).requires_grad_())
    weights, averages = list(pupil.refiner.parameters()), list(guide.refiner.parameters())
    optimizer, rate, total = Optimizer(weights, True), _RATE, _MOST_ROUNDS * _UPDATES
    lessons: deque[tuple[_Lesson, Tensor]] = deque(maxlen=_KEPT)
    variances: deque[float] = deque(maxlen=_JUDGED)
    least, best = math.inf, copy.deepcopy(guide.refiner.state_dict())
    trainer.bar.total = trainer.bar.n + total
    for round_ in range(_MOST_ROUNDS):
        lesson, odds, log_weights = _explore(trainer.model.chain, guide, trainer.generator)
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
        elif not lessons:  # No gradient is finite.
            return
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


def _advance(chain: EulerChain, guide: RefinedGuide, k: int, x: Tensor, xi: Tensor) -> tuple[Tensor, Tensor]:
    """The next state, and the step's log ratio. σ is the bulk of the work, so it keeps the user's dtype."""
    dynamics = chain.dynamics
    b, sigma = chain.at(k, x.to(dynamics.like))
    transition = EulerTransition(x, b.to(x), sigma, dynamics.hs[k], dynamics.d)
    advice = guide.advise(k, transition, x, False)
    noise, log_ratio, _ = GaussianLaw(advice.shift, [advice.scale]).at(xi)
    return transition.next(noise.to(b)), torch.as_tensor(log_ratio)


def _finish(chain: EulerChain, guide: RefinedGuide, x: Tensor) -> tuple[Tensor, Tensor]:
    """The log likelihood from the states before the last step, and its gradient."""
    with torch.enable_grad():
        x = x.clone().requires_grad_()
        score = guide.last_score(chain.transition(chain.dynamics.K - 1, x))
        return score.detach(), torch.autograd.grad(score.sum(), x)[0]


def _explore(
    chain: EulerChain, guide: RefinedGuide, generator: torch.Generator
) -> tuple[_Lesson, Tensor, Tensor]:
    """Fresh paths: what they teach, how much each should count, and their log weights given the start."""
    dynamics, twists = chain.dynamics, guide.twists
    xis = quick_normal((dynamics.K - 1, _PATHS, dynamics.d), twists.mean, generator)
    values, axes = torch.linalg.eigh(twists.covariance[0, 0])  # Zero, unless the start is random.
    spread = quick_normal((_PATHS, dynamics.n), values, generator) * values.clamp_min(0).sqrt()
    xs = [twists.mean[0] + spread @ axes.T]
    log_weights = -guide.start_score(0, xs[0])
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
