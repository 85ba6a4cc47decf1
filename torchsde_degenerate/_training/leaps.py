"""Learning the leap by which `reach` is met, where that takes a few steps and may come at any time.

The best law of such a step has two peaks, to wait and to leap, which no control can give. So most paths are
delayed instead: they follow the SDE, and get the same few pushes before a random step (Au and Beck, 2001).
The pushes are fitted by the cross-entropy method, as a mixture, since there may be several ways in.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .._base.limits import paths_within_budget
from .._compile.scan import Kernel, Stages
from .._conditions.route import REACHED_AT
from .._proposals.defensive import Shares
from .._proposals.model import Model
from .._proposals.runs import checked_run
from .._smc.protocols import Observer
from .._smc.step import System
from .._smc.tempering import tempered
from .._smc.weights import effective_size, normalised

_POOR, _PILOT_PATHS = 0.1, 1024  # The ESS of a control, in so many paths, below which leaps are tried.
_GAIN = 1.5  # The factor by which they must raise it.
_WAYS, _MOST_STEPS, _MOST_VALUES = 4, 8, 32  # Leaps, and the steps and values of noise in each.
_ROUNDS, _PATHS, _LEAST_SIZE = 4, 2**14, 100
_MOST_WORK = 2**19  # Steps of paths in a round. On a grid so fine that this binds, a leap gains little.
_EXPLORING = Shares(free=1 / 32, amplified=1 / 8, kicked=1 / 8)


def with_leaps(model: Model, generator: torch.Generator) -> Model:
    """`model`, with leaps if they do better than its control alone."""
    dynamics, route = model.dynamics, model.evidence.route
    steps = min(_MOST_STEPS, _MOST_VALUES // dynamics.d, dynamics.K)
    if route is None or route.reach is None or not steps or model.evidence.early_steps:
        return model

    def size(model: Model, count: int) -> float:
        log_weights = _arrivals(model, None, count, steps, generator)[1]
        return float(effective_size(log_weights)) if len(log_weights) else 0.0

    if size(model, _PILOT_PATHS) > _POOR * _PILOT_PATHS:
        return model
    count = max(_LEAST_SIZE, min(_PATHS, paths_within_budget(2 * dynamics.K * dynamics.d + 32 * dynamics.n)))
    count = min(count, max(_PILOT_PATHS, _MOST_WORK // dynamics.K))
    leaping, ways = model, None
    for _ in range(_ROUNDS):
        noise, log_weights = _arrivals(leaping, _EXPLORING if ways is None else None, count, steps, generator)
        if len(noise) < _WAYS:
            return model
        ways = _spread_out(noise, log_weights) if ways is None else ways
        shares = (
            torch.einsum("nld,cld->cn", noise, ways) - 0.5 * ways.square().sum((1, 2))[:, None]
        ).log_softmax(0)
        ways = torch.einsum("cn,nld->cld", normalised(tempered(log_weights, _LEAST_SIZE) + shares), noise)
        leaping = replace(model, leaps=ways)
    return leaping if size(leaping, count) > _GAIN * size(model, count) else model


@dataclass
class _Noises(Observer):
    noises: Tensor

    def stages(self, system: System) -> Stages:
        return [Kernel(_noise, system.steps[1:], records={"noises": self.noises})]


def _noise(noise: Tensor) -> dict[str, Tensor]:
    return {"noises": noise}


def _arrivals(
    model: Model, shares: Shares | None, count: int, steps: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """For paths that count: the noise `(N, steps, d)` back from their arrival, and their log weights."""
    whole = replace(model, resamples=False)
    kept = _Noises(model.dynamics.clock.new_empty(model.dynamics.K, count, model.dynamics.d))
    particles = checked_run(
        whole, *whole.prepared(model.data, shares), count, generator, [kept], audits=False
    ).particles
    rows = (particles.log_weights > -torch.inf).nonzero()[:, 0]
    last = torch.searchsorted(model.dynamics.clock, particles.memory[REACHED_AT][rows]) - 1
    taken = last[:, None] - torch.arange(steps, device=last.device)
    noise = kept.noises[taken.clamp(0, len(kept.noises) - 1), rows[:, None]] * (taken >= 0)[..., None]
    return noise, particles.log_weights[rows]


def _spread_out(noise: Tensor, log_weights: Tensor) -> Tensor:
    """First guesses: the last steps of heavy paths, each as far as can be from those before it."""
    last = noise[log_weights.topk(min(len(noise), 4 * _LEAST_SIZE)).indices, 0]
    rows = [0]
    while len(rows) < _WAYS:
        directions = torch.nn.functional.normalize(last, dim=1)
        rows.append(int((directions @ directions[rows].T).amax(1).argmin()))
    return torch.nn.functional.pad(last[rows, None], (0, 0, 0, noise.shape[1] - 1))
