"""y is an event, a label or an atom of G: a value with a probability."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .._base.linalg import for_rows
from .._smc.protocols import Particles
from .atoms import slack
from .observation import Observation
from .term import Potential, Region, Term


@dataclass
class _Met(Potential):
    slack: Tensor  # Compiled code and torch may round a limit differently.

    def value(self, x: Tensor) -> Tensor:
        return x  # A label has no slope, so a guide must look at the state itself.

    def score(self, x: Tensor) -> Tensor:
        g = torch.where(for_rows(self.mask, x), self.reading(x), 0)
        missed = ((g - for_rows(self.y, x)).abs() > for_rows(self.slack, x)).any(1, keepdim=True)
        undefined = g.isnan().any(1, keepdim=True)
        return torch.zeros_like(x[:, :1]).masked_fill(missed, -torch.inf).masked_fill(undefined, torch.nan)


class Event(Term):
    is_all_or_nothing = True

    def __init__(self, observation: Observation, nodes: Sequence[int], y: Tensor, mask: Tensor) -> None:
        super().__init__(observation, nodes, y, mask)
        self.potential = _Met(
            *self.fields, slack(self.y, observation.scale, 2 * observation.eps * ~observation.is_label)
        )

    def relaxed(self, particles: Particles, bandwidth: float) -> Tensor:
        return -0.5 * self.misses(particles.x, bandwidth * self.observation.scale).sum(1)

    def is_near(self, particles: Particles, weights: Tensor, bandwidth: float) -> bool:
        return True

    def region(self) -> Region:
        return Region(lambda x: self.log_potential(x) > -torch.inf, is_any_time=False)
