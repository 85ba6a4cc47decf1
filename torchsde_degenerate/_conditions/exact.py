"""y is G itself, with no noise. Landings hit it, and every path is then checked against it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from .._base.errors import FINER, TooCoarse
from .._sde.chain import Move
from .._smc.protocols import Draw, Memory, Particles, StepLaw
from .gaussian import Gaussian
from .landing import LANDED, Landing
from .observation import Observation
from .term import Site

_ROUNDINGS = 32  # Within which a path is on y.
_GUIDE_WIDTH = 1e-4  # A guide treats an exact value as Gaussian, with this share of one step's spread.
_MOST_STRAYS = 0.002  # The share of landed paths that may be off y before the landing is in doubt.


class Exact(Gaussian):
    """To the search it is Gaussian with no noise. `slack` and `log_area` come from implied coordinates.

    `units` `(nodes, k)` holds how far a landing's noise moves each value, or zero if none solves for it.
    `too_soon` holds the grid points with a value that noise has yet to reach, and the steps that it needs.
    """

    def __init__(
        self,
        observation: Observation,
        nodes: Sequence[int],
        y: Tensor,
        mask: Tensor,
        landings: Sequence[Landing],
        units: Tensor,
        slack: Tensor,
        log_area: Tensor,
        too_soon: Mapping[int, int],
    ) -> None:
        super().__init__(observation, nodes, y, mask, torch.zeros_like(slack)[:, None])
        self.landings = {k: landing for landing in landings for k in landing.steps}
        solved = mask & (units > 0)[:, None]
        self._site = (
            Gaussian(observation, nodes, y, solved, _GUIDE_WIDTH * units[:, None]) if landings else None
        )
        self._too_soon = too_soon
        rounding = observation.rounding(self.y)
        tolerance = _ROUNDINGS * rounding + slack[self.used, None, None]
        self._tolerance = torch.where(self.mask, tolerance, math.inf)
        self._log_area = log_area[self.used].tolist()
        self._solved = (units > 0)[self.used, None, None]

    def dictates(self, k: int) -> bool:
        return k in self.landings

    def draw(
        self, k: int, particles: Particles, transition: Move, law: StepLaw, generator: torch.Generator | None
    ) -> Draw:
        return self.landings[k].draw(k, particles, transition, law, generator)

    def update(
        self, k: int, memory: Memory, transition: Move, x: Tensor, generator: torch.Generator | None
    ) -> tuple[Memory, Tensor | None]:
        if (rows := self._rows.get(k)) is None:
            return {}, None
        off = ~((self.grouped(self.value(x.detach(), rows)) - self.y[rows]).abs() <= self._tolerance[rows])
        off &= self.mask[rows]
        log_potential = torch.full_like(x[:, 0], -self._log_area[rows.start])
        if not off.any():
            return {}, log_potential
        time = float(self.observation.dynamics.ts[k + 1])
        if k + 1 in self._too_soon and (off & ~self._solved[rows]).any(3).all(2).any():
            raise TooCoarse(
                f"The exact value at t = {time:.10g} comes too soon after the start for the noise to move "
                f"it. Give it a small noise_std. {FINER}, with at least {self._too_soon[k + 1]} steps "
                "between observations."
            )
        landed = memory.get(LANDED, torch.ones_like(log_potential, dtype=torch.bool))
        strays = int(((off & self._solved[rows]).any(3).flatten() & landed).sum())
        off = off.any(3).flatten()
        if strays > _MOST_STRAYS * int(landed.sum()) or (
            self._solved[rows].any() and landed.any() and off[landed].all()
        ):
            raise ValueError(
                f"Paths that were steered onto the exact value at t = {time:.10g} end off it: noise moves a "
                "coordinate of observe that it did not move on the trial paths. If the SDE or observe has "
                "changed, fit again. Otherwise pass this y to fit, or give it a small noise_std."
            )
        return {}, log_potential.masked_fill(off, -math.inf)

    def sites(self) -> list[Site]:
        return [] if self._site is None else [self._site]
