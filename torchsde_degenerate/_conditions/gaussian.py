"""y is G plus Gaussian noise."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .._base.linalg import for_rows
from .._smc.protocols import Particles
from .observation import Observation
from .term import Potential, Term

_SETTLED = 0.3  # A bandwidth under this share of the noise changes nothing that matters.
_GUIDED_BANDWIDTH, _GUIDED_MISS = 0.1, 2.5  # From so many widths of so narrow a kernel, a guide can end.


@dataclass
class Noisy(Potential):
    gain: Tensor
    level: Tensor

    def score(self, g: Tensor) -> Tensor:
        y, mask, gain, level = (for_rows(one, g) for one in (self.y, self.mask, self.gain, self.level))
        z = torch.where(mask, g - y, 0) * gain
        return torch.addcmul(level, z, z, value=-0.5)

    def gaussian(self) -> tuple[Tensor, Tensor]:
        return self.y, self.gain.detach().square()


class Gaussian(Term):
    """`noise` is `(nodes, B or 1, k)`."""

    def __init__(
        self, observation: Observation, nodes: Sequence[int], y: Tensor, mask: Tensor, noise: Tensor
    ) -> None:
        super().__init__(observation, nodes, y, mask)
        self.noise = noise[self.places, :, None]
        sd = torch.where(self.mask, noise[self.places], 1)
        self.potential = Noisy(*self.fields, self.mask / sd, -(math.sqrt(2 * math.pi) * sd).log() * self.mask)

    def relaxed(self, particles: Particles, bandwidth: float) -> Tensor:
        return -0.5 * self.misses(particles.x, self._width(bandwidth)).sum(1)

    def is_met(self, particles: Particles) -> Tensor:
        return torch.ones_like(particles.log_weights, dtype=torch.bool)

    def is_near(self, particles: Particles, weights: Tensor, bandwidth: float) -> bool:
        counted = weights > 0
        misses = (weights[counted] @ self.misses(particles.x[counted], self._width(bandwidth))).sqrt()
        settled = (bandwidth * self.observation.scale < _SETTLED * self.noise[-1]) | ~self.mask[-1, :, None]
        return bool((settled | (misses < _GUIDED_MISS) & (bandwidth < _GUIDED_BANDWIDTH)).all())

    def _width(self, bandwidth: float) -> Tensor:
        return torch.hypot(self.noise[-1], bandwidth * self.observation.scale)
