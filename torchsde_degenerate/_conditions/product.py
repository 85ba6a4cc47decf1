"""Several conditions at once."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from .._compile.scan import Stages
from .._sde.chain import Move
from .._smc.protocols import Condition, Memory
from .._smc.step import System


class Product(Condition[Move]):
    def __init__(self, parts: Sequence[Condition]) -> None:
        self.parts = parts

    @property
    def dictated(self) -> Collection[int]:
        return {k for part in self.parts for k in part.dictated}

    def draws(self, system: System) -> Stages:
        return [stage for part in self.parts for stage in part.draws(system)]

    def updates(self, system: System) -> Stages:
        return [stage for part in self.parts for stage in part.updates(system)]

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
