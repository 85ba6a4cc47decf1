"""Telling a fault in the user's code from a path that it was never meant for."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._base.guarding import raised_by
from .protocols import EXPLORATORY, Observer, Particles

_FAR = 30  # In median absolute deviations. A path this far from the rest is blowing up.
_NEGLIGIBLE = 20  # Below the median log weight. The SDE itself all but never takes such a path.
_SUSPECTS = 16  # That are looked into at one time.


def is_ordinary(particles: Particles) -> Tensor:
    """The particles on which the user's code must work: those that we did not send far afield."""
    x, log_weights, memory = particles.x, particles.log_weights, particles.memory
    counts = log_weights > -math.inf
    counts = counts & ~memory[EXPLORATORY] if EXPLORATORY in memory else counts
    rows = torch.cat([log_weights[:, None], x], 1).detach().masked_fill(~counts[:, None], math.nan)
    rows = rows.unflatten(0, (particles.groups, -1))
    centre = rows.nanmedian(1, keepdim=True).values
    gaps = (rows - centre)[..., 1:].abs()
    spread = gaps.nanmedian(1, keepdim=True).values
    is_far = ((gaps > _FAR * spread) & (spread > 0)).any(2)
    return ((rows[..., 0] > centre[..., 0] - _NEGLIGIBLE) & ~is_far).flatten()


def undefined_faults(particles: Particles, log_potential: Tensor) -> int:
    """The number of ordinary particles whose potential is undefined, or zero if that does no harm.

    It does none where the potential of their nearest neighbours has all but vanished, as that of a large
    count does before a rate turns negative.
    """
    is_defined, count = log_potential < math.inf, len(particles.x) // particles.groups
    suspects = (~is_defined & is_ordinary(particles)).nonzero()[:, 0]
    for row in suspects[:: 1 + len(suspects) // _SUSPECTS].tolist():
        group = slice(row - row % count, row - row % count + count)
        gaps = (particles.x[group] - particles.x[row])[is_defined[group]].detach().abs()
        if not len(gaps):
            return len(suspects)
        nearest = (gaps / gaps.median(0).values).nan_to_num(0).amax(1).argmin()
        others = log_potential[group][is_defined[group]]
        if others[nearest] >= others.max() - _NEGLIGIBLE:
            return len(suspects)
    return 0


@dataclass
class Faults(Observer):
    """The paths that blow up, or on which the SDE raises an error.

    Attributes:
        move: Evaluates the SDE at a step and some states, if it can raise an error.
        blown: Their number in each group, without those that we sent far afield.
        error: What the SDE raised on an ordinary path, if it did.
        failed: The number of ordinary paths that were lost from then on.
    """

    move: Callable[[int, Tensor], Any] | None
    blown: Tensor
    error: Exception | None = None
    failed: int = 0

    def blew_up(self, k: int, before: Particles, lost: Tensor) -> None:
        blown = lost & ~before.memory.get(EXPLORATORY, torch.zeros_like(lost))
        self.blown += blown.view(before.groups, -1).sum(1)
        if self.move is None or not blown.any():
            return
        suspects, x = blown & is_ordinary(before), before.x.detach()
        if self.error is None and suspects.any():
            x = torch.where(suspects[:, None], x, x[suspects][0])  # Every row keeps its place in its group.
            self.error = raised_by(partial(self.move, k, x))
        self.failed += 0 if self.error is None else int(suspects.sum())
