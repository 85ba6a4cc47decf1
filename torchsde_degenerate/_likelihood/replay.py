"""The user's model as a deterministic function: each step from given states, under given noise.

The sampler's own choices (ancestors, candidates, roots) jump as a parameter moves, without making its
gradient wrong. A replay has none of them, so whatever jumps in it belongs to the model.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from .._base.random import make_generator
from .._conditions.product import Product
from .._conditions.term import Term
from .._drawing import weighed_steps
from .._proposals.model import Model
from .._sde.chain import START, Move
from .._sde.start import Start
from .._smc.protocols import Condition, Draw, Memory, Particles, StepLaw
from .._smc.step import run, unborn


def chosen_steps(model: Model, most: int, generator: torch.Generator) -> list[int]:
    """Enough steps to run all of the user's code. If it ignores time, `most` of each kind will do."""
    steps = list(range(weighed_steps(model)))
    if model.dynamics.reads_time or model.evidence.route is not None:
        return steps
    changes = model.chain.grid.changes[: len(steps)].any(1).nonzero()[:, 0].tolist()
    terms = (one for one in model.evidence.given(model.data).terms if isinstance(one, Term))
    kinds = [steps, changes, *([node - 1 for node in term.nodes if node] for term in terms)]
    orders = (torch.randperm(len(kind), generator=generator, device=generator.device) for kind in kinds)
    return sorted({kind[place] for kind, order in zip(kinds, orders) for place in order[:most].tolist()})


@dataclass
class Replay:
    """Each of `steps` starts from its `states` `(N, n)`. `noises` are by step, and zero where missing."""

    model: Model
    steps: Sequence[int]
    states: Tensor
    noises: Mapping[int, Tensor | None] = field(default_factory=dict)

    def __call__(self) -> Tensor:
        """`(steps + 1, N, n + columns + 1)`: each step's increment, G after it, and its log potential.

        The start comes first, with its log density. A step that blows up gives NaN.
        """
        model, groups, device = self.model, len(self.model.data), self.states.device
        # An exact value has no potential away from y. Its G stands for it.
        goals, every = model.evidence.given(model.data).goals, range(model.dynamics.K)
        forced = _Forced(self, Product([one for one in goals if not any(map(one.dictates, every))]))
        first, generator = unborn(groups, self.states.shape[1] // groups, device), make_generator(0, device)
        run(model.chain, forced, forced, [START, *self.steps], first, generator, [forced.reset], 0)
        return torch.stack(forced.outputs)


@dataclass
class _Forced(Condition[Move]):
    """The condition, the proposal and the observer of a replay. The noise is given, so nothing steers."""

    replay: Replay
    condition: Condition
    outputs: list[Tensor] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._states = iter(self.replay.states.unbind())
        self._nodes = {node: place for place, node in enumerate(self.replay.model.evidence.nodes)}

    def law(self, k: int, particles: Particles, transition: Move) -> Any:
        return None

    def log_twist(self, k: int, particles: Particles, transition: Move) -> Tensor | None:
        return None

    def draw(
        self, k: int, particles: Particles, transition: Move, law: StepLaw, generator: torch.Generator | None
    ) -> Draw:
        x, noise = particles.x, self.replay.noises.get(k)
        self._before, self._log_density = (0 if k == START else x), x.new_zeros(len(x))
        if isinstance(transition, Start) and not transition.has_density:
            return Draw(transition.draw_noise(len(x), generator), 0.0)
        noise = x.new_zeros(len(x), transition.d) if noise is None else noise
        if k == START:
            self._log_density = transition.log_density(noise)
        return Draw(noise, 0.0)

    def update(
        self, k: int, memory: Memory, transition: Move, x: Tensor, generator: torch.Generator | None
    ) -> tuple[Memory, Tensor | None]:
        changed, log_potential = self.condition.update(k, memory, transition, x, generator)
        total = self._log_density if log_potential is None else self._log_density + log_potential
        if (observation := self.replay.model.evidence.observation) is None:
            g = x[:, :0]
        elif k + 1 in self._nodes:
            g = observation.value(x, None, x.new_tensor([self._nodes[k + 1]], dtype=torch.long))
        else:
            g = x.new_zeros(len(x), observation.g.shape[1])
        self.outputs.append(torch.cat([x - self._before, g, total[:, None]], 1))
        return changed, None

    def reset(self, k: int, particles: Particles) -> Particles | None:
        if particles.blown is not None:
            self.outputs[-1] = self.outputs[-1].masked_fill(particles.blown[:, None], math.nan)
        if (x := next(self._states, None)) is None:
            return None
        return replace(particles, x=x, log_weights=torch.zeros_like(particles.log_weights))
