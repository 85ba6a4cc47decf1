"""A trial's own steps, as kernels take them. Each is a whole panel of the splitting scheme.

Copies of a lane's state are always consecutive rows, so that they stay in its group.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .._base.calculus import zeroed
from .._base.linalg import by_row
from .._compile.trees import Grouped
from .._sde.calls import Call

_NUDGE = 2**-8  # Of a coordinate's unit, for a slope.
_FELT = 4  # In sds of a step: the furthest exit that it may touch.


class Planes(NamedTuple):
    """`gaps` `(N, E)` are positive inside. Near each exit, its gap has the `slopes` `(N, E, n)`."""

    gaps: Tensor
    slopes: Tensor

    def moved(self, change: Tensor) -> Planes:
        """After that change of the state."""
        return Planes(self.gaps + applied(self.slopes, change), self.slopes)

    def of(self, exit: Tensor) -> tuple[Tensor, Tensor]:
        """For the one that each lane's row of `exit` marks."""
        return torch.where(exit, self.gaps, 0).sum(1), torch.where(exit[..., None], self.slopes, 0).sum(1)


class Instant(NamedTuple):
    """One time for each group, as the SDE takes it and as the exits do. They may not read it."""

    sde: Grouped
    exits: Grouped


@dataclass
class Panel:
    """The user's code, with the tables of all panels or one row of them.

    Attributes:
        move: From states, a length and standard noise `(N, size)` to the next states.
        sigma, gaps: σ and the exits' gaps, at states and a time.
        left: The time from its start to the end of the whole path.
        times: Those of both stages, as a scheme takes them.
        last: The end of the whole path.
        units: `(1, n)`: how far each coordinate moves on its way to an exit.
        is_flat: Whether every gap is known to be affine in the state.
    """

    move: Call
    sigma: Call
    gaps: Call
    length: Grouped
    left: Grouped
    times: Grouped
    begin: Instant
    end: Instant
    last: Instant
    units: Tensor
    size: int
    is_flat: bool

    def moved(self, x: Tensor, noise: Tensor) -> Tensor:
        """`(N, p, n)`, from states and noise that have p copies, or one, along their second axis."""
        count = max(x.shape[1], noise.shape[1])
        x, noise = (one.expand(len(x), count, -1).flatten(0, 1) for one in (x, noise))
        return self.move(x, self.length, noise, times=self.times)[0].expand_as(x).unflatten(0, (-1, count))

    def linearised(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The next state under no noise, and its slopes `(N, n, size)` in the noise."""
        noise = torch.cat([x.new_zeros(1, self.size), torch.eye(self.size, dtype=x.dtype, device=x.device)])
        moved = self.moved(x[:, None], noise[None])
        return moved[:, 0], (moved[:, 1:] - moved[:, :1]).mT

    def around(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """`(N, 2 n, n)`: those states, nudged up and then down each coordinate. Also by how much."""
        nudges = torch.diag_embed(_NUDGE * self.units)
        return x[:, None] + torch.cat([nudges, -nudges], 1), _NUDGE * self.units

    def gaps_at(self, x: Tensor, when: Instant) -> Tensor:
        """`(N, p, E)` for states `(N, p, n)`."""
        (gaps,) = self.gaps(x.flatten(0, 1), times=when.exits)
        return gaps.expand(x.shape[0] * x.shape[1], -1).unflatten(0, x.shape[:2])

    def planes(self, x: Tensor, when: Instant) -> Planes:
        """A gap that bends gets the slope of its secant, to about where the exit is."""
        points = self.around(x)[0]
        gaps, up, down = self.gaps_at(torch.cat([x[:, None], points], 1), when).split(
            [1, *[x.shape[1]] * 2], 1
        )
        gaps, slopes = gaps[:, 0], (up - down).mT / (2 * _NUDGE)
        if not self.is_flat:
            size = slopes.square().sum(2).sqrt()
            normals, reach = zeroed(slopes / size[..., None]), zeroed(gaps / size).clamp(_NUDGE / 8, 1)
            beyond = self.gaps_at(x[:, None] - reach[..., None] * normals * self.units, when).diagonal(
                0, 1, 2
            )
            slopes = normals * torch.where(beyond < gaps, (gaps - beyond) / reach, size)[..., None]
        return Planes(gaps, zeroed(slopes / self.units))

    def noise_across(self, x: Tensor, when: Instant, planes: Planes) -> Tensor:
        """`(N, E)`: the sd that each gap gains over the panel.

        σ is taken half way to the exit, so that a gap over its sd is Lamperti's distance to second order.
        """
        (sigma,), (gaps, slopes), root = self.sigma(x, times=when.sde), planes, own(self.length, x).sqrt()
        here = (across := slopes @ sigma).square().sum(2).sqrt()
        way = zeroed(across @ sigma.mT * (gaps.minimum(_FELT * here * root) / (2 * here * here))[..., None])
        (sigma,) = self.sigma((x[:, None] - way).flatten(0, 1), times=when.sde)
        there = (slopes.flatten(0, 1)[:, None] @ sigma).square().sum(2).sqrt().view_as(here)
        return torch.where(there > 0, there, here) * root

    def sides(self, before: Tensor, x: Tensor) -> tuple[Planes, Planes, Tensor]:
        """At both ends of a step. Then the variance of the Brownian bridge that each gap is between them."""
        first, last = self.planes(before, self.begin), self.planes(x, self.end)
        return (
            first,
            last,
            self.noise_across(before, self.begin, first) * self.noise_across(x, self.end, last),
        )


def own(table: Grouped, x: Tensor) -> Tensor:
    """Each lane's row."""
    return by_row(table.of(None), x)


def dot(one: Tensor, other: Tensor) -> Tensor:
    return (one * other).sum(1)


def applied(matrix: Tensor, v: Tensor) -> Tensor:
    """Each lane's matrix times its vector."""
    return (matrix * v[:, None]).sum(2)
