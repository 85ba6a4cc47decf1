"""A learned correction of an `EndGuide`, for a dense σ that depends on the state.

The step's noise is w = μ(x) + S v. μ and S are the linear chain's, so no path factors a matrix of its own.
A network of the state then makes v from ξ ~ N(0, I): it shifts ξ, and mixes its leading channels by a
triangular matrix. Every table below is by step, and leaves out the last, where the smoother is exact.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._base.calculus import zeroed
from .._base.linalg import identity_like, log_diagonal, shrinkage, symmetric
from .._compile.trees import row_of
from .._sde.transitions import Transition
from .._smc.laws import MixedScale, Scale
from .smoother import Twists
from .smoother_end import EndGuide

_WIDTH, _DEPTH = 128, 2
_KNOTS = 8  # Times between which the first layer and all biases are interpolated.
_CROWDING = 0.3  # They are evenly spaced in this power of the time left, since the law changes fastest last.
_MIXED = 22  # Channels whose covariance is learned. The outputs grow as the square of this.
_MOST_MIXING = 0.7  # Under 1, so that the triangle stays invertible.
_SHIFT_UNIT, _MIXING_UNIT = 0.5, 0.15  # The usual size of each correction, times √(steps left).
_FELT = 2.0  # A deviation counts as an input once it is about the root of this many widths of the twist.
_HEEDED = 0.25  # A channel gets a full-sized shift once the data explain about this share of its noise.


class Refiner(nn.Module):
    """Gated layers, since the leading error of a linear chain is a product of two deviations.

    `channels` `(d, d)` is an orthonormal basis of the noise, with those that matter most first.
    """

    channels: Tensor

    def __init__(self, n: int, channels: Tensor) -> None:
        super().__init__()
        self.register_buffer("channels", channels)
        self.rank = min(len(channels), _MIXED)

        def drawn(sd: float, rows: int, columns: list[int]) -> nn.ParameterList:
            like = {"dtype": torch.float32, "device": channels.device}
            return nn.ParameterList(sd * torch.randn(rows, size, **like) for size in columns)  # type: ignore

        # Weights are kept in square blocks or smaller, which the optimiser can precondition.
        outputs = len(channels) + self.rank * (self.rank + 1) // 2
        blocks = [min(_WIDTH, outputs - done) for done in range(0, outputs, _WIDTH)]
        self.first = drawn(min(n, _MIXED) ** -0.5, n, [_WIDTH])
        self.first_by_knot = drawn(0, n, [_WIDTH] * _KNOTS)
        self.gates, self.values = (drawn(_WIDTH**-0.5, _WIDTH, [_WIDTH] * _DEPTH) for _ in range(2))
        self.merges = drawn(0.5 * _WIDTH**-0.5, _WIDTH, [_WIDTH] * _DEPTH)
        self.last = drawn(0, _WIDTH, blocks)
        self.biases = drawn(0.3, _KNOTS, [_WIDTH] * (1 + 2 * _DEPTH))
        self.last_biases = drawn(0, _KNOTS, blocks)

    def forward(self, z: Tensor, knots: Tensor) -> Tensor:
        """For inputs `(steps, N, n)`, with each step's share `(steps, 1, knots)` in each knot."""
        by_knot = torch.tensordot(knots[:, 0], torch.stack([*self.first_by_knot]), 1)
        biases = iter((knots @ torch.cat([*self.biases], 1)).split(_WIDTH, 2))
        hidden = torch.baddbmm(next(biases), z, by_knot.add_(self.first[0]))
        for gate, value, merge in zip(self.gates, self.values, self.merges):
            # Products of bounded terms, so that the shift grows no faster than the state.
            bounded = hidden * (1 + hidden.square().mean(2, keepdim=True) / 4).rsqrt()
            opened = nn.functional.silu(bounded @ gate + next(biases))
            hidden = hidden + (opened * (bounded @ value + next(biases))) @ merge
        return hidden @ torch.cat([*self.last], 1) + knots @ torch.cat([*self.last_biases], 1)


class Frames(NamedTuple):
    """The units in which the network works, `(steps, ...)`. Matrices act on rows from the right."""

    centre: Tensor
    whitening: Tensor  # From a state's deviation to the inputs.
    knots: Tensor
    shifting: Tensor  # From the first d outputs to the shift of v.
    mixing: Tensor  # The size of the other outputs.
    root: Tensor  # S, from v in the basis of the channels to w. It acts from the left, as a scale does.
    inverse: Tensor
    log_det: Tensor


@dataclass(frozen=True)
class RefinedGuide(EndGuide):
    refiner: Refiner
    frames: Frames

    def plain(self) -> EndGuide:
        return EndGuide(**_inherited(self))

    def corrections(self, steps: slice, x: Tensor) -> tuple[Tensor, Tensor]:
        """The shift of v and its triangle, for states `(steps, N, n)`."""
        frames, rank = Frames(*(table[steps] for table in self.frames)), self.refiner.rank
        outputs = self.refiner((x - frames.centre).float() @ frames.whitening, frames.knots)
        shift, entries = zeroed(outputs).tensor_split([self.dynamics.d], 2)
        rows, columns = torch.tril_indices(rank, rank, device=x.device)
        entries = (entries * frames.mixing).clamp(-_MOST_MIXING, _MOST_MIXING)
        triangle = entries.new_zeros(*x.shape[:2], rank**2).index_copy(2, rows * rank + columns, entries)
        triangle = triangle.unflatten(2, (rank, rank))
        return shift @ frames.shifting, triangle + identity_like(triangle)

    def step_law(self, k: int, transition: Transition) -> tuple[Tensor, Scale]:
        if k == len(self.frames.root):
            return super().step_law(k, transition)
        step, usual = slice(k, k + 1), row_of(self._shared, k)(transition)[0]
        shift, triangle = (part[0].to(usual) for part in self.corrections(step, transition.x[None]))
        root, inverse = self.frames.root[step], self.frames.inverse[step]
        mean = usual + shift @ root[0].T
        scale = MixedScale(triangle, root, inverse, self.frames.log_det[k] + log_diagonal(triangle))
        return mean * (transition.h / self.dynamics.hs[k]) ** 0.5, scale


def is_refinable(guide: EndGuide) -> bool:
    """Whether the last step alone meets the data, and some step comes before it."""
    return list(guide.nodes) == [guide.dynamics.K] and guide.dynamics.K > 1


def refined(guide: EndGuide, refiner: Refiner | None = None) -> RefinedGuide:
    """`guide`, which is for one y, with `refiner` or a fresh one that corrects nothing yet."""
    twists, clock = Twists(*(table[:, 0] for table in guide.twists)), guide.dynamics.clock
    F, J, covariance = twists.F[:-1], twists.J[1:-1], twists.covariance[:-2]
    time_left = (clock[-1] - clock[:-2])[:, None, None]
    steps_left, curvature = time_left / clock.diff()[:-1, None, None], F.mT @ J @ F
    heed = _applied(lambda value: (value / (value + _HEEDED)).sqrt(), curvature * steps_left)
    if refiner is None:
        refiner = Refiner(guide.dynamics.n, torch.linalg.eigh((heed @ heed).mean(0)).eigenvectors.flip(1))
    root = _applied(lambda value: (1 + value).rsqrt(), curvature) @ refiner.channels

    # A symmetric root changes smoothly with time. It is taken in sds, so that units do not matter.
    sds = twists.covariance.diagonal(0, 1, 2).amax(0).clamp_min(1e-60).sqrt()
    felt = _applied(lambda value: value / _FELT, J * sds * sds[:, None])
    precision = shrinkage(felt, covariance / sds / sds[:, None]) @ felt
    whitening = _applied(torch.sqrt, precision) / sds[:, None]

    place = time_left**_CROWDING
    place = (_KNOTS - 1) * zeroed((place - place[-1]) / (place[0] - place[-1]))
    knots = (1 - (place - torch.arange(_KNOTS, device=place.device)).abs()).clamp_min(0)
    pace = steps_left.rsqrt()
    frames = Frames(
        centre=twists.mean[:-2, None],
        whitening=whitening.float(),
        knots=knots.float(),
        shifting=(_SHIFT_UNIT * pace * heed @ refiner.channels).float(),
        mixing=(_MIXING_UNIT * pace).float(),
        root=root,
        inverse=torch.linalg.inv(root),
        log_det=root.slogdet().logabsdet,
    )
    return RefinedGuide(**_inherited(guide), refiner=refiner, frames=frames)


def _inherited(guide: EndGuide) -> dict[str, Any]:
    return {one.name: getattr(guide, one.name) for one in fields(EndGuide)}


def _applied(function: Callable[[Tensor], Tensor], matrix: Tensor) -> Tensor:
    """To the sizes of its eigenvalues, since a twist's curvature can be slightly negative."""
    values, axes = torch.linalg.eigh(symmetric(zeroed(matrix)))
    return axes * function(values.abs())[..., None, :] @ axes.mT
