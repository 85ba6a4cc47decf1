"""The last step before an event or a likelihood, whose law given y can be far from any Gaussian.

Each particle draws several candidates, and keeps one with probability π in proportion to its weight. Dividing
that weight by π times their number leaves every expectation as it was.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._base.random import uniform
from .._sde.chain import Transition
from .._smc.protocols import Draw, StepLaw
from .control import ControlledLaw

_CANDIDATES = 8
_EXTREME = 1e6  # Stands for an infinite log potential.


@dataclass
class CandidateLaw:
    """`log_potential` scores the states that `transition` leads to."""

    law: StepLaw
    controlled: ControlledLaw
    transition: Transition
    log_potential: Callable[[Tensor], Tensor]

    def sample(self, generator: torch.Generator | None) -> Draw:
        # If the first is undefined it wins, so that the step reports that as often as without candidates.
        kept, score = self._scored(generator, _EXTREME)
        total = score
        for _ in range(_CANDIDATES - 1):
            new, new_score = self._scored(generator, -_EXTREME)
            total = total.logaddexp(new_score)
            wins = uniform(total.shape, total, generator) < (new_score - total).exp()
            memory = {name: _chosen(wins, value, kept.memory[name]) for name, value in new.memory.items()}
            noise, log_ratio = (_chosen(wins, *pair) for pair in zip(new[:2], kept[:2]))
            kept, score = Draw(noise, log_ratio, memory), torch.where(wins, new_score, score)
        return kept._replace(log_ratio=kept.log_ratio + (total - score - math.log(_CANDIDATES)))

    def sample_across(self, frame: Tensor, generator: torch.Generator | None) -> tuple[Tensor, Tensor]:
        return self.law.sample_across(frame, generator)

    def _scored(self, generator: torch.Generator | None, if_undefined: float) -> tuple[Draw, Tensor]:
        draw = self.law.sample(generator)
        with torch.no_grad():
            score = self.log_potential(self.transition.next(draw.noise)) + draw.log_ratio
        return draw, score.nan_to_num(if_undefined, if_undefined, -_EXTREME)


def _chosen(wins: Tensor, new: Any, old: Any) -> Tensor:
    return new if new is old else torch.where(wins.view(-1, *[1] * (new.ndim - 1)), new, old)
