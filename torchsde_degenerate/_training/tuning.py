"""Improving a control on its own weighted paths, until they are worth as much as is wanted."""

from __future__ import annotations

import torch
from torch import Tensor

from .._base.calculus import zeroed
from .._proposals.defensive import Shares
from .._proposals.model import Model
from .._proposals.proposal import ControlledProposal
from .._proposals.runs import checked_run, completely
from .._smc.protocols import Particles
from .._smc.tempering import tempered
from .._smc.weights import distances, effective_size, log_mean, normalised
from .regression import Plateau, Trainer
from .trace import EXPLORING, UPDATES, Trace, learn

_OUTLYING = 16  # The squared distance in sds beyond which a path counts for more,
_MOST_FAVOUR = 30  # and by how much at most.
_LEAST_SHARE = 0.1  # Of the paths, that are made to count in each round.
_LEAST_ROUNDS = 2  # The first gains so much that the ESS measured before it says little.
_PATIENCE = 10
_EARLY_PATHS, _EARLY_PATIENCE = 1024, 4
_THOROUGH = 0.5  # The wanted ESS above which rounds are larger.


def efficiency(
    model: Model, y: Tensor, count: int, generator: torch.Generator, shares: Shares | None = None
) -> Tensor:
    """The ESS for each row of `y`."""
    particles = model.draw(*model.prepared(y, shares), count, generator)
    return effective_size(particles.log_weights.view(-1, count)) / count


def sampling_efficiency(model: Model, proposal: ControlledProposal, particles: Particles) -> float:
    """The ESS that `model` has with its own shares, from the paths of a bolder `proposal`.

    With weights w under that and v under the model, it is (mean w)² / mean(w v). The paths that explore
    show a heavy tail sooner than the model's own would.
    """
    log_weights = own = particles.log_weights
    if proposal.stretches:
        (steps, bold), defence = proposal.stretches[-1], particles.memory["defence"]
        length, usual = own.new_tensor([len(steps)]), model.effective(model.shares)
        bolder, mixture = (defence.log_mixture(own.new_tensor([shares]), length) for shares in (bold, usual))
        own = log_weights + zeroed(bolder - mixture)
    ratio = 2 * log_mean(log_weights) - log_mean(log_weights + own)
    return min(float(zeroed(ratio.exp())), 1.0)


def tune(trainer: Trainer, y: Tensor, steps: int, wanted: float) -> None:
    """At most `steps` updates on the one condition y, until its ESS is `wanted`.

    Outlying paths count for more than their weight, so that the control learns to draw a minor mode too
    often rather than too rarely.
    """
    plateau = Plateau(_PATIENCE)
    is_thorough = wanted > _THOROUGH
    num = trainer.paths_per_round(3072, 2**19) if is_thorough else trainer.paths_per_round(1536, 2**17)
    # Every state's noise is independent, so a long fit gains by using more of each round's states.
    each = max(2 * UPDATES, min(steps // 8, 300)) if is_thorough else UPDATES
    for done, (updates, rates) in enumerate(trainer.rounds(steps, each), 1):
        if trainer.model.evidence.early_steps:  # They make each path dear, and limit the ESS anyway.
            num, plateau.patience = min(num, _EARLY_PATHS), _EARLY_PATIENCE
        proposal, trace, particles = _drawn(trainer, y, num)
        model = trainer.model
        trainer.report(ess := sampling_efficiency(model, proposal, particles))
        weights = num * normalised(tempered(particles.log_weights, _LEAST_SHARE * num))
        if not weights.any():
            continue
        outlyingness = distances(trace.xs[1:-1].to(model.dynamics.like), weights) * trace.marks[0][1:]
        if len(outlyingness):
            weights *= (outlyingness.amax(0) / _OUTLYING).clamp(1, _MOST_FAVOUR)
            weights /= weights.mean()
        trainer.score_starts(trace.xs[0], model.shown(y), weights, 1 + max(UPDATES, updates // 2) // 4, rates)
        learn(trainer, trace, weights, updates, rates)
        is_done = plateau.is_reached(ess) or ess >= wanted
        if trainer.budget is None and done >= _LEAST_ROUNDS and is_done:
            return


def _drawn(trainer: Trainer, y: Tensor, num: int) -> tuple[ControlledProposal, Trace, Particles]:
    """With complete landings. Otherwise the control would learn to avoid the paths that they leave out."""

    def draw(model: Model) -> tuple[ControlledProposal, Trace, Particles]:
        trainer.model = model
        given, proposal = model.prepared(y, EXPLORING)
        trace = Trace(model, given, num)
        return proposal, trace, checked_run(model, given, proposal, num, trainer.generator, [trace]).particles

    return completely(trainer.model, draw)
