"""Finding a rare y, with no hint of where it lies.

Two things are tempered until some paths count, and brought back as the control learns from those, as in the
cross-entropy method. A kernel's *bandwidth* widens the condition, and needs a sense of distance. *Inflation*
multiplies the SDE's noise, and needs none: an event of probability p then has about p^(1/inflation²), by
every route, and the control that leads to it stays much the same.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from .._base.calculus import zeroed
from .._base.random import systematic
from .._conditions.evidence import Given
from .._conditions.product import Product
from .._conditions.term import Goal
from .._guides.forecast import ForecastGuide
from .._guides.forecast_fit import GUIDE_PATHS
from .._proposals.defensive import COMPONENT, FREE
from .._proposals.model import Model
from .._sde.transitions import Transition
from .._smc.protocols import Condition, Particles
from .._smc.tempering import furthest, tempered
from .._smc.weights import effective_size, normalised
from .regression import Trainer
from .setup import with_forecast, with_networks
from .sightings import Sightings, isolation
from .trace import EXPLORING, UPDATES, Trace, learn
from .tuning import efficiency

_INFLATIONS = (1.0, 1.5, 2.2, 3.2, 4.7, 7.0, 10.0, 15.0)
_INFLATION_FOR_ROOTS = 3.2
_DEFLATION = 1.35  # The factor by which inflation falls in a round that went well.
_ENOUGH = 0.03  # The share of paths that must count in a round.
_FEW = 4  # Paths that met the condition, below which they are no better a guide than its kernel.
_WIDEST, _NARROWEST = 1e3, 1e-4  # Bandwidths.
_ARRIVED = 0.8  # The weighted share of paths that must meet the condition.
_MOST_FAVOUR = 100  # For an isolated path: a route with 1% of the weight then teaches as much as the rest.
# The miss that counts, in spreads of the paths. It grows as inflation², since the density's slope falls so.
_HALO, _WIDEST_HALO = 0.015, 0.2
_MOST_ROUNDS, _MOST_STALLS = 60, 3


@dataclass
class _Widened:
    """`kept` weighs the paths as usual; the `goals` are only watched, and scored afterwards."""

    goals: Sequence[Goal]
    kept: Sequence[Condition]
    given: Given
    sightings: Sequence[Sightings]
    may_fold: bool  # Whether far-apart states may give the same y.

    @property
    def condition(self) -> Condition:
        return Product([*self.kept, *(goal.watcher() for goal in self.goals)])

    def is_met(self, particles: Particles) -> Tensor:
        is_alive = particles.log_weights > -math.inf
        return torch.stack([is_alive, *(goal.is_met(particles) for goal in self.goals)]).all(0)

    def log_weights(self, particles: Particles, bandwidth: float, lag: Tensor) -> Tensor:
        relaxed = sum(goal.relaxed(particles, bandwidth) for goal in self.goals)
        total = particles.log_weights + relaxed - lag / bandwidth**2
        return total.masked_fill(~(total < math.inf), -math.inf)

    def lag(self, particles: Particles, xs: Tensor) -> Tensor:
        """How far behind the most advanced path each one that failed is, by the kindest measure.

        So a `toward` that knows one route only does not hide the others.
        """
        distances = [distance for one in self.sightings if (distance := one.distance(xs)) is not None]
        progress = self.given.route.progress(particles) if self.given.route else None
        measures = [-torch.stack(distances).sum(0)] if distances else []
        if progress is not None:
            measures.append(progress)
        if not measures:
            return torch.zeros_like(particles.log_weights)
        return torch.stack([_behind(one) for one in measures]).amin(0) * ~self.is_met(particles)


def _behind(progress: Tensor) -> Tensor:
    if not (finite := progress.isfinite()).any():
        return torch.zeros_like(progress)
    progress = torch.where(finite, progress, progress[finite].min())
    return zeroed((progress.max() - progress) / progress.std())


def search(trainer: Trainer, y: Tensor, trial: Tensor, own: nn.Module | None) -> None:
    """Give the model its networks, and train them until its paths come to `y` at the SDE's own noise.

    The guide ends up fitted along the paths found, also when this is interrupted.
    """
    generator, given = trainer.generator, trainer.model.evidence.given(y)
    kept = given.terms if trainer.model.evidence.is_series else []  # A series has a guide of its own.
    goals = [goal for goal in given.goals if all(goal is not one for one in kept)]
    observation = trainer.model.evidence.observation
    may_fold = observation is not None and not observation.is_affine.all()
    widened = _Widened(goals, kept, given, Sightings.of(goals), may_fold)
    bandwidth, paths, stalls = _WIDEST, trial, 0
    misleads = _may_mislead(trainer.model, trial[-1])

    def guide(xs: Tensor, bandwidth: float = 0.0) -> None:
        model = trainer.model
        trainer.model = (
            model.steered(guide=None) if misleads else with_forecast(model, xs, generator, bandwidth)
        )

    try:
        guide(trial, bandwidth)
        inflation, paths = _first_inflation(trainer, widened, y, trial)
        trainer.model = with_networks(trainer.model, paths, trainer.model.shown(y), generator, own)
        for _ in range(_MOST_ROUNDS):
            particles, trace = _draw(trainer, widened, y, inflation)
            num, lag = len(particles.x), widened.lag(particles, trace.xs)
            bandwidth = _sharpened(
                widened, particles, lag, bandwidth if stalls == 0 and inflation == 1 else max(bandwidth, 1.0)
            )
            weights = normalised(tempered(widened.log_weights(particles, bandwidth, lag), _ENOUGH * num))
            if weights.any():
                taught = _broadened(widened, particles, trace.xs, weights, bandwidth, lag, inflation)
                paths = trace.xs[:, systematic(taught, min(num, GUIDE_PATHS), generator)]
                most = UPDATES if trainer.budget is None else min(UPDATES, 1 + trainer.budget // 5)
                learn(trainer, trace, num * taught, trainer.updates_per_round(most))
                trainer.score_starts(trace.xs[0], trainer.model.shown(y), taught, 1 + UPDATES // 4, (0, 0))
            is_near = all(goal.is_near(particles, weights, bandwidth) for goal in widened.goals)
            if weights @ widened.is_met(particles).to(weights) >= _ARRIVED and is_near:
                if inflation == 1:
                    return
                inflation, stalls = inflation / _DEFLATION if inflation > 1.1 * _DEFLATION else 1.0, 0
            elif bandwidth < 2 * _NARROWEST or not weights.any():  # Nothing tells these paths apart.
                if (stalls := stalls + 1) > _MOST_STALLS:
                    break
                inflation, bandwidth = inflation * _DEFLATION**2, _WIDEST
            if trainer.model.control.guide is None and not trainer.updates_per_round(1):
                break  # The budget is spent, and there is no guide that could improve without it.
            guide(paths, bandwidth)
    finally:
        guide(paths)
    # The guide may yet cover the last of the way.
    if not efficiency(trainer.model, y, num, generator).any():
        raise ValueError(_failure(trainer.model, widened, particles, y, trainer.budget))


def _may_mislead(model: Model, x: Tensor) -> bool:
    """A forecast knows nothing of a barrier, so it may pull the paths of a detour to the wrong root of G.

    The network does as well alone for one value that has noise of its own at the states `x`.
    """
    guide, dynamics = model.control.guide, model.dynamics
    if model.evidence.route is None or not isinstance(guide, ForecastGuide):
        return False
    if guide.is_affine or len(guide.columns) > 1:
        return False
    step = Transition(x, *model.chain.at(dynamics.K - 1, x), dynamics.hs[-1])
    shaken = step.next(x.new_ones(len(x), dynamics.d))
    moved = guide.observation.value(shaken) - guide.observation.value(step.mean)
    return bool(zeroed(moved[:, guide.columns]).any())


def _broadened(
    widened: _Widened,
    particles: Particles,
    xs: Tensor,
    weights: Tensor,
    bandwidth: float,
    lag: Tensor,
    inflation: float,
) -> Tensor:
    """Weights to learn from, which keep a route alive that is minor now and may not be at the true noise.

    A small target is seldom hit with inflated noise, so near misses count. Isolated paths count for more.
    """
    if not widened.sightings and not widened.may_fold:
        return weights
    for one in widened.sightings:
        if not one.region.is_any_time and (distance := one.distance(xs)) is not None:
            others = replace(widened, goals=[goal for goal in widened.goals if goal is not one.goal])
            halo = min(_HALO * inflation**2, _WIDEST_HALO)
            near = others.log_weights(particles, bandwidth, 0 * lag) - 0.5 * (distance / halo).square()
            log_weights = torch.fmax(widened.log_weights(particles, bandwidth, lag), near)
            weights = normalised(tempered(log_weights, _ENOUGH * len(weights)))
    weights = weights * isolation(xs, weights).clamp(1, _MOST_FAVOUR)
    return weights / weights.sum()


def _draw(trainer: Trainer, widened: _Widened, y: Tensor, inflation: float) -> tuple[Particles, Trace]:
    model, condition, num = trainer.model, widened.condition, trainer.paths_per_round(1536, 2**17)
    trace = Trace(model, condition, num, reshapes=False)
    trainer.bar.set_postfix(searching=f"noise × {inflation:.2g}")
    proposal = model.proposal(y, condition, EXPLORING, inflation)
    particles = model.draw(condition, proposal, num, trainer.generator, [trace])
    for sightings in widened.sightings:
        sightings.look(trace.xs)
    return particles, trace


def _first_inflation(trainer: Trainer, widened: _Widened, y: Tensor, trial: Tensor) -> tuple[float, Tensor]:
    """The least inflation at which enough paths meet the condition, or else the best; and typical paths."""
    if not any(goal.is_all_or_nothing for goal in widened.goals):
        return 1.0, trial
    best, most, paths = 1.0, _FEW - 1, trial
    # The kernel alone leads to the nearest root of G, which after a detour need not be the likeliest.
    has_roots = widened.may_fold and not all(goal.is_all_or_nothing for goal in widened.goals)
    for inflation in (
        inflation for inflation in _INFLATIONS if inflation >= _INFLATION_FOR_ROOTS or not has_roots
    ):
        particles, trace = _draw(trainer, widened, y, inflation)
        met = widened.is_met(particles)
        if (count := int(met.sum())) > most:
            some = trace.xs[:, met][:, :GUIDE_PATHS]
            best, most, paths = inflation, count, torch.cat([some, trial[:, : some.shape[1]]], 1)
        # Amplified paths meet it sooner, but a few of them would hold all the weight.
        plain = met & (particles.memory[COMPONENT] <= FREE) if COMPONENT in particles.memory else met
        if int(plain.sum()) >= _ENOUGH * len(met) or count < most / 2 and most >= _FEW:
            break
    return best, paths


def _sharpened(widened: _Widened, particles: Particles, lag: Tensor, bandwidth: float) -> float:
    """The least bandwidth that leaves enough of the paths that count now."""
    num, now = len(particles.x), widened.log_weights(particles, bandwidth, lag)
    relief = zeroed(tempered(now, 2 * _ENOUGH * num) - now)

    def weigh(log_bandwidth: Tensor | float) -> Tensor:
        return widened.log_weights(particles, math.exp(log_bandwidth), lag) + relief

    size = min(2 * _ENOUGH * num, 0.5 * float(effective_size(now + relief)))
    return math.exp(furthest(weigh, size, now.new_tensor([math.log(bandwidth)]), math.log(_NARROWEST)))


def _failure(model: Model, widened: _Widened, particles: Particles, y: Tensor, budget: int | None) -> str:
    observation, wanted, nearest = model.evidence.observation, "the condition", ""
    if observation is not None and not model.evidence.is_series:
        no_lag = torch.zeros_like(particles.log_weights)
        best = widened.log_weights(particles, 1.0, no_lag) - particles.log_weights
        g = observation.value(particles.x)[zeroed(best).masked_fill(~best.isfinite(), -math.inf).argmax()]
        wanted, nearest = f"y = {y[0, 0].tolist()}", f" The nearest that it came was G = {g.tolist()}."
    more = "" if budget is None else ", allow more steps"
    is_numeric = observation is not None and observation.dtype.is_floating_point
    gap = ", allow for a gap with noise_std" if is_numeric else ""
    return (
        f"The search found no path that meets {wanted}, even with the noise amplified.{nearest} Either the "
        f"SDE cannot reach it, or the search failed to find the way. Check the condition{more}{gap}, or pass "
        "toward=, a function of the state that grows as the event nears."
    )
