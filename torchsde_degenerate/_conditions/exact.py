"""y is G itself, with no noise. Landings hit it, and every path is then checked against it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import cast

import torch
from torch import Tensor

from .._base.errors import FINER, TooCoarse
from .._base.linalg import for_rows
from .._compile.scan import FLAG, Hook, Stages
from .._compile.state import State
from .._compile.trees import row_of
from .._sde.chain import Move
from .._smc.protocols import Draw, Memory, Particles, StepLaw
from .._smc.step import System
from .gaussian import Gaussian
from .landing import LANDED, Landing
from .landing_stages import landing_stages
from .observation import Observation
from .term import Potential, Site

_ROUNDINGS = 32  # Within which a path is on y.
_GUIDE_WIDTH = 1e-4  # A guide treats an exact value as Gaussian, with this share of one step's spread.
_MOST_STRAYS = 0.002  # The share of landed paths that may be off y before the landing is in doubt.


@dataclass
class _Hit(Potential):
    tolerance: Tensor
    log_area: Tensor

    def is_off(self, x: Tensor) -> Tensor:
        y, mask, tolerance = (for_rows(one, x) for one in (self.y, self.mask, self.tolerance))
        return ~((self.reading(x.detach()) - y).abs() <= tolerance) & mask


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
        self.landings = landings
        solved = mask & (units > 0)[:, None]
        self._site = (
            Gaussian(observation, nodes, y, solved, _GUIDE_WIDTH * units[:, None]) if landings else None
        )
        self._too_soon = too_soon
        tolerance = _ROUNDINGS * observation.rounding(self.y) + slack[self.places, None]
        self.potential = _Hit(*self.fields, tolerance, log_area[self.places, None])
        self._solved = (units > 0)[self.places]

    @cached_property
    def dictated(self) -> dict[int, Landing]:
        return {k: landing for landing in self.landings for k in landing.steps}

    def draw(
        self, k: int, particles: Particles, transition: Move, law: StepLaw, generator: torch.Generator | None
    ) -> Draw:
        return self.dictated[k].draw(k, particles, transition, law, generator)

    def draws(self, system: System) -> Stages:
        def begin(k: int, state: State) -> None:
            state[LANDED] = torch.ones_like(state["log_weights"], dtype=torch.bool)

        stages, others = landing_stages(self.landings, system)
        return [Hook(begin, system.steps[:1]), *stages, self.drawing(system, others)]

    def updates(self, system: System) -> Stages:
        checking = self.kernel(_checked, on_flag=lambda k, state: self._explain(k, state["x"], state[LANDED]))
        return [checking, system.weighing(checking.steps)]

    def update(
        self, k: int, memory: Memory, transition: Move, x: Tensor, generator: torch.Generator | None
    ) -> tuple[Memory, Tensor | None]:
        """With no regard to why a path is off y."""
        if (row := self.row(k)) is None:
            return {}, None
        return {}, _checked(row_of(self.potential, row), x, x[:, 0].isnan())["log_potential"]

    def _explain(self, k: int, x: Tensor, landed: Tensor) -> None:
        """Some paths that should be on y are not. Refuse, unless that is rare."""
        row = cast(int, self.row(k))
        off = row_of(self.potential, row).is_off(x).unflatten(0, (self.y.shape[1], -1))
        solved = self._solved[row]
        time = float(self.observation.dynamics.ts[k + 1])
        if k + 1 in self._too_soon and (off & ~solved).any(2).all(1).any():
            raise TooCoarse(
                f"The exact value at t = {time:.10g} comes too soon after the start for the noise to move "
                f"it. Give it a small noise_std. {FINER}, with at least {self._too_soon[k + 1]} steps "
                "between observations."
            )
        strays = int(((off & solved).any(2).flatten() & landed).sum())
        if strays > _MOST_STRAYS * int(landed.sum()) or solved.any() and off.any(2).flatten()[landed].all():
            raise ValueError(
                f"Paths that were steered onto the exact value at t = {time:.10g} end off it: noise moves a "
                "coordinate of observe that it did not move on the trial paths. If the SDE or observe has "
                "changed, fit again. Otherwise pass this y to fit, or give it a small noise_std."
            )

    def sites(self) -> list[Site]:
        return [] if self._site is None else [self._site]


def _checked(potential: _Hit, x: Tensor, has_landed: Tensor) -> dict[str, Tensor]:
    is_off = potential.is_off(x).any(1)
    return {"log_potential": torch.where(is_off, -math.inf, -potential.log_area), FLAG: is_off & has_landed}
