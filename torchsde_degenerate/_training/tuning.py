"""Improving a control on its own weighted paths, until they are worth as much as is wanted."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .._base.calculus import zeroed
from .._base.random import systematic
from .._conditions.evidence import Given
from .._proposals.defensive import COMPONENT, CONTROLLED, LOG_RATIO, PUSHES, UNMIXED, Shares
from .._proposals.model import Model
from .._proposals.proposal import ControlledProposal
from .._proposals.runs import checked_run, completely
from .._smc.protocols import EXPLORATORY, Memory, Particles
from .._smc.step import Observer
from .._smc.tempering import tempered
from .._smc.weights import distances, effective_size, log_mean, normalised
from .regression import Plateau, Trainer
from .trace import EXPLORING, UPDATES, Trace, learn

_RESTARTED = 16  # Paths from each outlying state.
_KEPT_OF_GROUP, _LEAST_OF_GROUP = 0.4, 0.15  # Of their effective size: after the likelihood, and in all.
_OUTLYING = 16  # The squared distance in sds beyond which a path counts for more,
_MOST_FAVOUR = 30  # and by how much at most.
_MOST_OUTLYING = 200  # Beyond this squared distance, a state is no likelier to be restarted from.
_LEAST_SHARE = 0.1  # Of the paths, that are made to count in each round.
_LEAST_ROUNDS = 2  # The second is the first with restarts, which look after minor routes.
_PATIENCE = 10
_EARLY_PATHS, _EARLY_PATIENCE = 1024, 4
_THOROUGH = 0.5  # The wanted ESS above which rounds are larger.


def efficiency(
    model: Model, y: Tensor, count: int, generator: torch.Generator, shares: Shares | None = None
) -> Tensor:
    """The ESS for each row of `y`."""
    particles = model.draw(*model.prepared(y, shares), count, generator)
    return effective_size(particles.log_weights.view(-1, count)) / count


def sampling_efficiency(
    model: Model, proposal: ControlledProposal, particles: Particles, count: int
) -> float:
    """The ESS that `model` has with its own shares, from the first `count` paths of a bolder `proposal`.

    With weights w under that and v under the model, it is (mean w)² / mean(w v). The paths that explore
    show a heavy tail sooner than the model's own would.
    """
    log_weights = own = particles.log_weights
    if closed := [one for one in proposal.stretches.values() if not one.is_open_ended]:
        usual = replace(closed[-1], shares=model.effective(model.shares))
        own = log_weights + zeroed(
            closed[-1].log_mixture(particles.memory) - usual.log_mixture(particles.memory)
        )
    ratio = 2 * log_mean(log_weights[:count]) - log_mean((log_weights + own)[:count])
    return min(float(zeroed(ratio.exp())), 1.0)


@dataclass
class Restarts:
    """An observer. The last R paths begin again, unweighted, from `states` `(R, n)` at the `nodes`."""

    nodes: Tensor
    states: Tensor

    def __post_init__(self) -> None:
        self._due, self._fresh = set(self.nodes.tolist()), Memory()

    def __call__(self, k: int, particles: Particles) -> Particles | None:
        if k == 0:
            self._fresh = {name: value[-1] for name, value in particles.memory.items()}
            self._fresh |= {
                name: 0 * self._fresh[name] for name in (PUSHES, LOG_RATIO) if name in self._fresh
            }
            self._fresh[COMPONENT] = self.nodes.new_tensor(UNMIXED)
            self._fresh[EXPLORATORY] = self.nodes.new_ones((), dtype=torch.bool)
        if k + 1 not in self._due:
            return None
        own = (self.nodes == k + 1).nonzero()[:, 0]
        rows = (own + (len(particles.x) - len(self.nodes)),)
        memory = dict(particles.memory)
        memory |= {
            name: memory[name].index_put(rows, value) for name, value in self._fresh.items() if name in memory
        }
        x = particles.x.index_put(rows, self.states[own])
        log_weights = particles.log_weights.index_put(rows, x.new_zeros(()))
        return replace(particles, x=x, log_weights=log_weights, memory=memory)


def tune(trainer: Trainer, y: Tensor, steps: int, wanted: float) -> None:
    """At most `steps` updates on the one condition y, until its ESS is `wanted`.

    A minor mode is lost when the control is wrong inside it: its paths all miss y, so none teaches anything.
    A third of each round therefore restarts in groups from outlying states, and each group is weighted on
    its own, so that it teaches the best way onwards from there. Outlying paths also count for more
    than their weight, so that the control learns to draw them too often rather than too rarely.
    """
    generator, restarts, plateau = trainer.generator, None, Plateau(_PATIENCE)
    is_thorough = wanted > _THOROUGH
    num = trainer.paths_per_round(3072, 2**19) if is_thorough else trainer.paths_per_round(1536, 2**17)
    # Every state's noise is independent, so a long fit gains by using more of each round's states.
    each = max(2 * UPDATES, min(steps // 8, 300)) if is_thorough else UPDATES
    for done, (updates, rates) in enumerate(trainer.rounds(steps, each), 1):
        if (
            trainer.model.evidence.early_steps
        ):  # Early landings make each path dear, and limit the ESS anyway.
            num, plateau.patience = min(num, _EARLY_PATHS), _EARLY_PATIENCE
            restarts = None
        given, proposal, trace, particles = _drawn(trainer, y, num, restarts)
        model, log_weights = trainer.model, particles.log_weights
        main = num - (0 if restarts is None else len(restarts.nodes))
        trainer.report(ess := sampling_efficiency(model, proposal, particles, main))
        weights = main * normalised(tempered(log_weights[:main], _LEAST_SHARE * main))
        if not weights.any():
            restarts = None
            continue
        free = next((k for k in range(model.dynamics.K) if given.dictates(k)), model.dynamics.K)
        outlyingness = distances(trace.xs[1:-1].to(model.dynamics.like), weights) * trace.is_open[1:]
        following = _outliers(trace, particles, outlyingness[: max(free - 1, 0)], main, restarts, generator)
        if len(outlyingness):
            weights *= (outlyingness[:, :main].amax(0) / _OUTLYING).clamp(1, _MOST_FAVOUR)
            weights /= weights.mean()
        trainer.score_starts(
            trace.xs[0, :main], model.shown(y), weights, 1 + max(UPDATES, updates // 2) // 4, rates
        )
        if restarts is not None:
            weights = torch.cat([weights, _within_groups(particles, main)])
            taken = torch.arange(model.dynamics.K, device=weights.device)[:, None]
            # From an outlying state, a landing can be a leap of any size.
            trace.is_open[:, main:] &= (taken >= restarts.nodes) & (taken < free)
        learn(trainer, trace, weights, updates, rates)
        restarts = following
        is_done = plateau.is_reached(ess) or ess >= wanted
        if trainer.budget is None and done >= _LEAST_ROUNDS and is_done:
            return


def _drawn(
    trainer: Trainer, y: Tensor, num: int, restarts: Restarts | None
) -> tuple[Given, ControlledProposal, Trace, Particles]:
    """With complete landings. Otherwise the control would learn to avoid the paths that they leave out."""

    def draw(model: Model) -> tuple[Given, ControlledProposal, Trace, Particles]:
        trainer.model = model
        given, proposal = model.prepared(y, EXPLORING)
        trace = Trace(model, given, num)
        observers: list[Observer] = [trace] if restarts is None else [restarts, trace]
        return (
            given,
            proposal,
            trace,
            checked_run(model, given, proposal, num, trainer.generator, observers).particles,
        )

    return completely(trainer.model, draw)


def _within_groups(particles: Particles, main: int) -> Tensor:
    """Weights for the restarted paths. Tempering the likelihood alone keeps the cost of steering in force."""
    whole = particles.log_weights[main:].view(-1, _RESTARTED)
    cost = particles.memory[LOG_RATIO][main:].view_as(whole)
    cost = torch.where(cost.isfinite(), cost, 0)
    softened = tempered(whole - cost, _KEPT_OF_GROUP * effective_size(cost)[:, None], cost)
    return _RESTARTED * normalised(tempered(softened, _LEAST_OF_GROUP * _RESTARTED)).flatten()


def _outliers(
    trace: Trace,
    particles: Particles,
    outlyingness: Tensor,
    main: int,
    restarts: Restarts | None,
    generator: torch.Generator,
) -> Restarts | None:
    """States far from the conditioned law: half from ordinary paths, half from any that went on to meet y."""
    log_weights, nodes = particles.log_weights, len(outlyingness)
    groups = len(log_weights) // (3 * _RESTARTED)
    if not nodes or groups < 2:
        return None
    odds = outlyingness.clamp(1e-3, _MOST_OUTLYING).square_() * (
        trace.is_alive[:nodes] & trace.is_open[1 : nodes + 1]
    )
    times = torch.arange(1, nodes + 1, device=odds.device)[:, None]
    odds *= (1 - (times - 1) / (nodes + 1)) ** 3  # An early restart teaches more.
    if restarts is not None:
        odds[:, main:] *= times >= restarts.nodes
    ordinary = particles.memory[COMPONENT] == CONTROLLED
    success = (log_weights - log_mean(log_weights[:main])).clamp_max(0).exp()
    chances = [(odds * share.to(odds)).flatten() for share in (ordinary, success)]
    if not all(0 < chance.sum() < math.inf for chance in chances):
        return None
    picks = torch.cat([systematic(chance, groups // 2, generator) for chance in chances])
    k, i = (part.repeat_interleave(_RESTARTED) for part in (picks // len(success), picks % len(success)))
    return Restarts(k + 1, trace.xs[k + 1, i])
