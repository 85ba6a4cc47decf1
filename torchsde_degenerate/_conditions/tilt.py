"""The endpoint's law is the SDE's own times exp(G), as in Theorem 10."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor

from .observation import Observation
from .term import Potential, Term


class _Tilted(Potential):
    def score(self, g: Tensor) -> Tensor:
        return g


class Tilt(Term):
    def __init__(self, observation: Observation, nodes: Sequence[int], y: Tensor, mask: Tensor) -> None:
        super().__init__(observation, nodes, y, mask)
        self.potential = _Tilted(*self.fields)
