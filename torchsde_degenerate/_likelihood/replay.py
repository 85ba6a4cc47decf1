"""The user's model as a deterministic function: each step from given states, under given noise.

The sampler's own choices (ancestors, candidates, roots) jump as a parameter moves, without making its
gradient wrong. A replay has none of them, so whatever jumps in it belongs to the model.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from .._base.random import make_generator
from .._compile.facts import may_jump
from .._conditions.product import Product
from .._conditions.term import Term
from .._proposals.model import Model
from .._sampling.drawing import weighed_steps
from .._sde.chain import START
from .._sde.start import Start
from .._smc.protocols import Memory


def chosen_steps(model: Model, most: int, generator: torch.Generator) -> list[int]:
    """Enough to run all of the user's code: `most` of each kind, unless it may hide a change in time."""
    steps, dynamics, grid = list(range(weighed_steps(model))), model.dynamics, model.chain.grid
    if (
        model.evidence.route is not None
        or dynamics.reads_time
        and (not dynamics.is_compiled or grid.steps.are_given or grid.subjects > 1)
    ):
        return steps
    changes = grid.changes[: len(steps)].any(1).nonzero()[:, 0].tolist()
    terms = (one for one in model.evidence.given(model.data).terms if isinstance(one, Term))
    kinds = [changes, *([node - 1 for node in term.nodes if node] for term in terms)]
    # The grid has a break wherever the graph compares the time. Each piece counts, and each step beside one.
    clock = grid.drift_clock.mean(1)[: len(steps)]
    is_smooth = dynamics.code.listing is not None and not any(may_jump(dynamics.code.listing, [1]))
    edges = torch.searchsorted(clock, clock.new_tensor(() if is_smooth else grid.steps.breaks)).tolist()
    kinds += [steps[first:last] for first, last in itertools.pairwise([0, *sorted(edges), len(steps)])]
    kinds += [[k] for edge in edges for k in steps[max(edge - 2, 0) : edge + 2]]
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
        model, chain, observation = self.model, self.model.chain, self.model.evidence.observation
        # An exact value has no potential away from y. Its G stands for it.
        condition = Product(
            [one for one in model.evidence.given(model.data).goals if max(one.dictated, default=START) < 0]
        )
        generator, memory, outputs = make_generator(0, self.states.device), Memory(), []
        places = {node: place for place, node in enumerate(model.evidence.nodes)}
        for k, before in zip(
            [START, *self.steps], [self.states.new_zeros(self.states.shape[1], 0), *self.states]
        ):
            transition = chain.move(k, before)
            noise = self.noises.get(k)
            total = before.new_zeros(len(before))
            if isinstance(transition, Start) and not transition.has_density:
                noise = transition.draw_noise(len(before), generator)
            else:
                noise = before.new_zeros(len(before), transition.d) if noise is None else noise
                total = transition.log_density(noise) if k == START else total
            x = transition.next(noise)
            is_blown = ~(x.abs() <= chain.largest).all(1, keepdim=True)
            x, before = torch.where(is_blown, 0 if k == START else before, x), 0 if k == START else before
            changed, log_potential = condition.update(k, memory, transition, x, generator)
            memory, total = memory | changed, total if log_potential is None else total + log_potential
            g = x.new_zeros(len(x), 0 if observation is None else observation.g.shape[1])
            if observation is not None and k + 1 in places:
                g = observation.value(x, None, x.new_tensor([places[k + 1]], dtype=torch.long))
            outputs.append(torch.cat([x - before, g, total[:, None]], 1).masked_fill(is_blown, math.nan))
        return torch.stack(outputs)
