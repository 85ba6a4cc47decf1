"""States at which σ jumps. A chain then converges only like the root of its step.

Beside one, the density of an exact datum jumps too. A chain smooths that over until its steps are shorter
than the distance, so halving cannot see that error at all.
"""

from __future__ import annotations

import math
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._base.calculus import Bracket, zeroed
from .._base.guarding import guarded
from .._base.limits import LARGEST_STATE
from .._base.random import make_generator, normal
from .._proposals.model import Model
from .._sde.noise import Sigma

_LINES, _BISECTIONS = 128, 16
_LEAST_JUMP = 0.05  # Of the largest σ at the ends of a line.
_SAME, _LEAST_SAME = 0.02, 3  # Jumps count if that many lines meet them at one value of G, to that many sds.


class Jumps(NamedTuple):
    states: Tensor  # On the noisier side of each.
    sizes: Tensor  # In the log of σ.


def find_jumps(model: Model) -> Jumps | None:
    """Along lines between the SDE's own states. One to no noise at all does no such harm."""
    dynamics, observation = model.dynamics, model.evidence.observation
    if not dynamics.noise_may_vary or dynamics.n > LARGEST_STATE:
        return None
    if observation is None:
        states = model.chain.simulate(_LINES, make_generator(0, dynamics.like.device), torch.float64)[0][-1]
    else:
        states = observation.pool.states[: observation.pool.usual]

    def size(x: Tensor) -> Tensor:
        return zeroed(_sigma(model, x).values().flatten(1).norm(dim=1)).expand(len(x))

    ends = states[states.isfinite().all(1)][:: 1 + len(states) // _LINES]
    lines = Bracket(ends, ends.flip(0), size(ends), size(ends.flip(0)))
    least = _LEAST_JUMP * torch.maximum(lines.before, lines.after)
    for _ in range(_BISECTIONS):
        lines = lines.halved(size(lines.middle))
        if not (kept := (lines.change > least) & (torch.minimum(lines.before, lines.after) > 0)).any():
            return None
    low, high, before, after = lines.select(kept)
    return Jumps(torch.where((after > before)[:, None], high, low), (after / before).log().abs())


def jump_error(model: Model, jumps: Jumps | None, y: Tensor) -> Tensor:
    """About how far log p may be off for each row of `y` `(B, times, k)`, by its exact data."""
    observation, grid = model.evidence.observation, model.chain.grid
    if jumps is None or observation is None or not observation.may_be_exact:
        return y.new_zeros(len(y)).cpu()
    x, panel = jumps.states, grid.noise_clock[:: len(grid.steps.scheme.noise_shares)].diff(dim=0).max()
    moves = _sigma(model, x).apply(normal((len(x), model.dynamics.d), x, make_generator(0, x.device)))
    g = observation.value(x)
    moved = observation.value(x + math.sqrt(panel) * pad(moves, (0, x.shape[1] - moves.shape[1])))
    sds = 1.5 * (moved - g).abs().median(0).values
    is_level = (zeroed((g[:, None] - g) / sds).abs().amax(2) < _SAME).sum(1) >= _LEAST_SAME
    distances = ((y[:, :, None] - g) / sds).square().sum(3)
    return (jumps.sizes * is_level * zeroed((-distances / 2).exp())).amax(2).sum(1).cpu()


def _sigma(model: Model, x: Tensor) -> Sigma:
    dynamics, safe = model.dynamics, model.chain.start.example.flatten(1)
    return guarded(partial(dynamics.diffusion, dynamics.times[-2]), dynamics.parted(x)[0], safe)[0]
