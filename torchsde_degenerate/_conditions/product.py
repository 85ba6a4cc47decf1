"""Several conditions at once."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from .._sde.chain import Move
from .._smc.protocols import Condition, Draw, Memory, Particles, StepLaw


class Product(Condition[Move]):
    def __init__(self, parts: Sequence[Condition]) -> None:
        self.parts = parts

    def dictates(self, k: int) -> bool:
        return any(part.dictates(k) for part in self.parts)

    def draw(
        self, k: int, particles: Particles, transition: Move, law: StepLaw, generator: torch.Generator | None
    ) -> Draw:
        for part in self.parts:
            if part.dictates(k):
                return part.draw(k, particles, transition, law, generator)
        return law.sample(generator)

    def update(
        self, k: int, memory: Memory, transition: Move, x: Tensor, generator: torch.Generator | None
    ) -> tuple[Memory, Tensor | None]:
        changed: Memory = {}
        total = None
        for part in self.parts:
            entries, log_potential = part.update(k, memory, transition, x, generator)
            changed |= entries
            if log_potential is not None:
                total = log_potential if total is None else total + log_potential
        return changed, total
