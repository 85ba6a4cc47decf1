"""How far a piece of a path is from the zero of a level, and so the chance that it touched that unseen.

The piece is a Brownian bridge. If its ends lie a and b sds of its noise from a flat barrier, it touches that
with probability exp(−2ab). A level that is straight gives a and b by its slope. One that bends is searched
for its zeros, on both sides, so that only where it is positive matters. Probes in other directions find a
face that the level's slope does not show, and tell whether the barrier is flat at all.

`glance` has no branch, so that it compiles. It says for which pieces `find_barrier` would know better.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._base.calculus import jacobian, zeroed
from .._base.random import quick_normal
from .._compile.tracer import active
from .._sde.noise import Sigma

LevelFunction = Callable[[Tensor], Tensor]

# All lengths are in sds of the piece's noise.
_SECANT, _WIDE_SECANT = 0.25, 3.0  # For the level's slope; the second where the first finds it flat.
_ACROSS = (-3.0, -1.0, 1.0, 3.0)  # From the piece's middle. A barrier beyond them is all but never touched.
_PROBE, _MOST_PROBES = 2.5, 8  # From each end along each channel, or along this many diagonals.
_SCAN = (0.0, 0.01, 0.5, 1.0, 1.5, 2.0, 3.0, 4.5, 7.0, 12.0)  # From each end.
_PARTS = 16  # Into which the stretch that holds a zero is cut, twice, before interpolating.
_ZOOMS = 3  # Into a dip of the level, which may hide a thin set. Each narrows it eightfold.
_NO_BARRIER = 1e3
_STRAIGHT, _FLAT = 0.01, 0.25  # The errors within which a level counts as straight, and a barrier as flat.
_NEGLIGIBLE = 1e-7  # A chance that is not worth a scan.


class Pieces(NamedTuple):
    """Brownian bridges from `begin` to `end` `(N, n)`. Their noise is `root` σ times `d` normals."""

    begin: Tensor
    end: Tensor
    sigma: Sigma
    root: float | Tensor
    d: int

    def move(self, noise: Tensor) -> Tensor:
        return self.root * self.sigma.apply(noise)

    def select(self, rows: Tensor) -> Pieces:
        return Pieces(self.begin[rows], self.end[rows], self.sigma.select(rows), self.root, self.d)

    def split(self, parts: int, generator: torch.Generator | None) -> Pieces:
        """Each as `parts` consecutive rows, through points drawn from its law."""
        rows = torch.arange(len(self.end), device=self.end.device).repeat_interleave(parts)
        short = self.select(rows)._replace(root=self.root / math.sqrt(parts))
        moves = short.move(quick_normal((len(rows), self.d), self.end, generator)).view(
            len(self.end), parts, -1
        )
        moves = moves - moves.mean(1, keepdim=True) + (self.end - self.begin)[:, None] / parts
        inner = self.begin[:, None] + moves[:, :-1].cumsum(1)
        points = torch.cat([self.begin[:, None], inner, self.end[:, None]], 1)
        return short._replace(begin=points[:, :-1].flatten(0, 1), end=points[:, 1:].flatten(0, 1))


class Barrier(NamedTuple):
    """Attributes:
    gaps: `(N, 2, 2)`: from each piece's two ends (last axis) to the barrier on either side of it. The
        second end's is negative if the piece has passed through.
    is_flat: Whether those two planes account for all that was seen of the barrier.
    """

    gaps: Tensor
    is_flat: Tensor

    def sides(self) -> Tensor:
        """The chance `(N, 2)` of touching each side, were it alone."""
        return log_touching(self.gaps[..., 0], self.gaps[..., 1]).exp()

    def chance(self) -> Tensor:
        """Of touching either, by the method of images."""
        a, b, other_a, other_b = self.gaps.clamp_min(0).flatten(1).unbind(1)
        first, last = a + other_a, b + other_b
        width = (first + last) / 2
        twice = (-2 * width * (other_a + b)).exp() + (-2 * width * (a + other_b)).exp()
        thrice = (-2 * (first + a) * (last + b)).exp() + (-2 * (first + other_a) * (last + other_b)).exp()
        once = self.sides()
        return torch.maximum(once.sum(1) - twice + thrice, once.amax(1)).clamp_max(1)

    def time(self, normal: Tensor, uniform: Tensor) -> Tensor:
        """`first_touch` of the likelier side."""
        gaps, sides = self.gaps.detach(), self.sides()
        a, b = torch.where(sides[:, :1] >= sides[:, 1:], gaps[:, 0], gaps[:, 1]).unbind(1)
        return first_touch(a, b, normal, uniform)


def log_touching(a: Tensor, b: Tensor) -> Tensor:
    """The log chance that a piece touches a flat barrier, from which its ends are a and b sds."""
    return -2 * (a * b).clamp_min(0)


def first_touch(a: Tensor, b: Tensor, normal: Tensor, uniform: Tensor) -> Tensor:
    """From those random numbers, the share τ of such a piece at which it first touches, if it does.

    τ / (1 − τ) is inverse Gaussian, with mean a / |b| and shape a².
    """
    a, b = a.abs().clamp_min(1e-12), b.abs().clamp_min(1e-12)
    q = normal.square() / (2 * a * b)
    ratio = 1 + q + (q * (q + 2)).sqrt()
    ratio = torch.where(uniform * (1 + ratio) < 1, ratio, 1 / ratio)
    return a * ratio / (a * ratio + b)


def glance(level: LevelFunction, pieces: Pieces, holds: bool) -> Barrier:
    """As `find_barrier`, for a level that is straight. Any other does not count as flat."""
    values = _at_ends(level, pieces)
    gaps, normal, is_bent = _plane(level, pieces, values, holds, (pieces.begin + pieces.end) / 2)
    if pieces.d > 1:
        is_bent = is_bent | _Probes.of(level, pieces, values, holds).unexplained(gaps, normal).any(1)
    return Barrier(gaps, ~is_bent)


def find_barrier(level: LevelFunction, pieces: Pieces, holds: bool) -> Barrier:
    """For the pieces that begin where the level is positive or, unless it `holds`, where it is not."""
    values = _at_ends(level, pieces)
    gaps, normal = _gaps(level, pieces, values, holds, (pieces.begin + pieces.end) / 2)
    if pieces.d == 1:
        return Barrier(gaps, torch.ones_like(values[:, 0], dtype=torch.bool))

    probes = _Probes.of(level, pieces, values, holds)
    odd = probes.unexplained(gaps, normal)
    found, is_past = Barrier(gaps, ~odd.any(1)), odd & probes.is_beyond
    if not len(rows := is_past.any(1).nonzero()[:, 0]):
        return found
    # Where a probe has passed an unknown face, the level's slope is that face's.
    beyond = probes.points[rows, is_past[rows].byte().argmax(1)]
    gaps, normal = _gaps(level, pieces.select(rows), values[rows], holds, beyond)
    other = Barrier(gaps, ~_Probes(*(one[rows] for one in probes)).unexplained(gaps, normal).any(1))
    is_nearer = other.chance() >= found.chance()[rows]
    return Barrier(*(old.index_copy(0, rows[is_nearer], new[is_nearer]) for old, new in zip(found, other)))


class _Probes(NamedTuple):
    """`points` `(N, p, n)` around both ends of each piece, and what the level is there."""

    points: Tensor
    counts: Tensor
    is_beyond: Tensor

    @classmethod
    def of(cls, level: LevelFunction, pieces: Pieces, values: Tensor, holds: bool) -> _Probes:
        ends = torch.stack([pieces.begin, pieces.end], 1)
        moves = torch.stack([pieces.move(one.expand(len(ends), -1)) for one in _probes(pieces.d, ends)], 1)
        points = (ends[:, :, None] + moves[:, None]).flatten(1, 2)
        seen = level(points.flatten(0, 1)).view(len(ends), -1)
        return cls(points, ((values > 0) == holds).all(1, keepdim=True) & ~seen.isnan(), (seen > 0) != holds)

    def unexplained(self, gaps: Tensor, normal: Tensor) -> Tensor:
        """Those that are on the wrong side of such planes."""
        along = (normal @ _probes(normal.shape[1], normal).T)[:, None]
        depths = torch.maximum(along - gaps[:, 0, :, None], -along - gaps[:, 1, :, None]).flatten(1)
        return self.counts & torch.where(self.is_beyond, depths < -_FLAT, depths > _FLAT)


def _at_ends(level: LevelFunction, pieces: Pieces) -> Tensor:
    return level(torch.stack([pieces.begin, pieces.end], 1).flatten(0, 1)).view(-1, 2)


def slopes(level: LevelFunction, pieces: Pieces, x: Tensor) -> Tensor:
    """Of the level at `x` in the pieces' noise, `(N, d)`."""

    def nudged(noise: Tensor) -> Tensor:
        return level(torch.cat([x + pieces.move(one) for one in noise.split(len(x))]))[:, None]

    zero = x.new_zeros(len(x), pieces.d)
    found = zeroed(jacobian(nudged, zero, _SECANT, 1)[:, 0])
    is_level = ~found.any(1, keepdim=True)
    if active() or is_level.any():
        found = torch.where(is_level, zeroed(jacobian(nudged, zero, _WIDE_SECANT, 1)[:, 0]), found)
    return found


def _probes(d: int, like: Tensor) -> Tensor:
    """Noise `(p, d)` that moves each channel far enough, both ways."""
    if d <= _MOST_PROBES:
        directions = torch.eye(d, device=like.device)
    else:
        directions = (
            torch.arange(1, _MOST_PROBES * d + 1, device=like.device).square().sin().sign().view(-1, d)
        )
    return _PROBE * torch.cat([directions, -directions]).to(like)


def _plane(
    level: LevelFunction, pieces: Pieces, values: Tensor, holds: bool, at: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """`_gaps`, were the level straight. Also the pieces for which it bends, and may be met."""
    sign, (begins_inside, ends_inside) = 1 if holds else -1, ((values > 0) == holds).unbind(1)
    outward = -sign * slopes(level, pieces, at)
    has_noise = (variance := outward.square().sum(1, keepdim=True)) > 0  # It may not act across the barrier.
    slope = torch.where(has_noise, variance, 1).sqrt()
    normal, counts = outward / slope, begins_inside & ~values.isnan().any(1)
    # Without noise, a piece that ends outside has crossed where its chord does.
    is_sloped, rise = has_noise | (begins_inside & ~ends_inside)[:, None], zeroed(values).diff(dim=1).abs()
    slope = torch.where(is_sloped & ~has_noise, rise / _NO_BARRIER, slope)
    near = torch.where(is_sloped & counts[:, None], sign * zeroed(values) / slope, _NO_BARRIER)
    gaps = torch.stack([near, torch.full_like(near, _NO_BARRIER)], 1)

    across, lengths = pieces.move(normal), at.new_tensor(_ACROSS)
    seen = _along(level, (pieces.begin + pieces.end) / 2, across, lengths)
    errors = seen - values.mean(1, keepdim=True) + sign * slope * has_noise * lengths
    is_straight = (errors.abs() <= _STRAIGHT * torch.where(has_noise, slope, rise)).all(1) & is_sloped[:, 0]
    is_near = ((seen > 0) != holds).any(1) | (2 * near.prod(1) < -math.log(_NEGLIGIBLE)) | _dips(seen)
    return gaps, normal, counts & ~is_straight & (is_near | ~ends_inside)


def _gaps(
    level: LevelFunction, pieces: Pieces, values: Tensor, holds: bool, at: Tensor
) -> tuple[Tensor, Tensor]:
    """`Barrier.gaps` along the level's slope `at` those states, and that direction of the noise `(N, d)`."""
    gaps, normal, is_bent = _plane(level, pieces, values, holds, at)
    if not len(rows := is_bent.nonzero()[:, 0]):
        return gaps, normal

    ends, across = torch.cat([pieces.begin[rows], pieces.end[rows]]), pieces.move(normal)[rows].repeat(2, 1)
    chords = (ends.roll(len(rows), 0) - ends) / _SCAN[-1]
    distances = _distances(level, ends.repeat(3, 1), torch.cat([across, -across, chords])).view(3, 2, -1)
    scanned, (forth, back) = distances[:2].permute(2, 0, 1), distances[2] / _SCAN[-1]
    # A chord that meets the barrier has passed through, if only over a set that is thinner than the step.
    share = torch.where(forth <= 1, forth, 1 - back).clamp(1e-6, 1)
    first = scanned[..., 0].amin(1)
    passed = torch.stack([torch.stack([first, first - first / share], 1), gaps[rows, 1]], 1)
    has_passed = (forth <= 1) | (back <= 1) | ((values[rows, 1] > 0) != holds)
    return gaps.index_copy(0, rows, torch.where(has_passed[:, None, None], passed, scanned)), normal


def _along(level: LevelFunction, x: Tensor, move: Tensor, lengths: Tensor) -> Tensor:
    """The level `(N, p)` at `x` plus `lengths` `(p,)` or `(N, p)` times `move`."""
    return level((x[:, None] + lengths[..., None] * move[:, None]).flatten(0, 1)).view(len(x), -1)


def _distances(level: LevelFunction, x: Tensor, move: Tensor) -> Tensor:
    """How many times `move` takes `x` to the first zero."""
    rows, lengths = torch.arange(len(x), device=x.device), x.new_tensor(_SCAN).expand(len(x), -1)
    distances = torch.full_like(x[:, 0], _NO_BARRIER)
    parts = torch.linspace(0, 1, _PARTS + 1, device=x.device).to(x)
    for zoom in range(_ZOOMS + 1):
        values = _along(level, x[rows], move[rows], lengths)
        found, index = _first_change(values)
        low, high = lengths.gather(1, index - 1), lengths.gather(1, index)
        if zoom:
            near, far = (zeroed(values.gather(1, one)).abs() for one in (index - 1, index))
            is_sloped = (near > 0) & (far > 0)  # A level that rests on zero does not show where it left it.
            share = torch.where(is_sloped, near / torch.where(is_sloped, near + far, 1), 0.5)
            distances = distances.index_copy(0, rows[found], torch.lerp(low, high, share)[found, 0])
        least = values.detach().abs().argmin(1, keepdim=True).clamp(1, lengths.shape[1] - 2)
        low = torch.where(found[:, None], low, lengths.gather(1, least - 1))
        high = torch.where(found[:, None], high, lengths.gather(1, least + 1))
        goes_on = torch.where(found, zoom < 2, _dips(values))
        rows, lengths = rows[goes_on], torch.lerp(low, high, parts)[goes_on]
        if not len(rows):
            break
    return distances


def _dips(values: Tensor) -> Tensor:
    """Whether each row nears zero and recedes."""
    sizes = values.detach().abs()
    return sizes.amin(1) < torch.minimum(sizes[:, 0], sizes[:, -1])


def _first_change(values: Tensor) -> tuple[Tensor, Tensor]:
    """Whether each row leaves the side that it begins on, and the column `(N, 1)` at which it does."""
    changed = ((values > 0) != (values[:, :1] > 0)) & ~values.isnan()
    return changed.any(1), changed.byte().argmax(1, keepdim=True).clamp_min(1)
