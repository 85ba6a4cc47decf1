"""An unbiased sum over the roots of a function, with no list of them all.

Newton's method runs from zero and from random starts. One root is drawn from those that it finds, and its
weight is multiplied by the number of fresh searches that it takes to find it again. That count has mean
1 / P(finding it), so a root that is often missed counts for as much more (Zeltner, Georgiev and Jakob, 2020).
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .._base.errors import FINER, TooCoarse
from .._base.limits import CALL_VALUES
from .._base.linalg import inverse_and_logdet, matvec
from .._base.random import choose, normal, uniform

RowFunction = Callable[[Tensor, Tensor], Tensor]  # Of the particles' indices `(R,)`, and points `(R, k)`.

_START_SD = 2.2  # Wider than the standard normal that weighs the roots.
_SPARSE_START_SD = 4.5  # Where a start must itself fall as far out as the root, or be dropped.
_MOST_ITERATIONS = 40
_LONGEST_STEP = 4.0  # At first. It doubles with each iteration.
# Shares of Newton's step after each failure; a root may lie on a jump.
_RETREATS = (1.0, 0.98, 0.5, 0.2, 0.05)
_SHORT_STEP = 0.03  # Within this of a root, a step that does not help has met rounding.
_JUMP = 8  # A one-sided difference this many times the other is taken to cross a jump.
_KINKED = 0.05  # One-sided differences that differ by this share of their sum may lie across a kink.
_MOST_RETRIES = 255
_NEGLIGIBLE = 15.0  # A root with a log weight this far below the best is not worth finding again.
_REMOTE = 7.0  # In sds. Random starts seldom come near such a root, and its weight is next to nothing.
_MOST_LOST = 0.01  # The share of the weight that may belong to roots which were never found again.


class Roots(NamedTuple):
    a: Tensor
    limit: Tensor  # Where one more step would lead, by which a root is known again.
    logdet: Tensor  # Of the function's slopes there; NaN where no root was found.
    sign: Tensor  # Of their determinant, which tells the two sides of a fold apart.


@dataclass
class Solver:
    """Solves `miss` = 0 for each particle. `miss` is NaN where no root may lie.

    Attributes:
        log_prior: The log density that weighs a point.
        unit: The usual slope of each of the k values.
        rounding, enough: `(N, k)`, the miss that rounding may explain, and that which needs no further step.
        delta: The step of finite differences.
        radius: Roots closer than this, on the same side of a fold, are one.
        starts: The number of random starts in a search.
        width: The number of values that one evaluation of one row takes.
        is_sparse: Whether `miss` is NaN at most starts, which are then dropped before any slope is taken.
    """

    miss: RowFunction
    log_prior: RowFunction
    unit: Tensor
    rounding: Tensor
    enough: Tensor
    delta: float
    radius: float
    starts: int
    width: int
    generator: torch.Generator | None
    is_sparse: bool = False

    def draw(self) -> tuple[Tensor, Tensor]:
        """One root `(N, k)` for each particle, and the log of an unbiased Σ_roots prior / |det slopes|."""
        rows = torch.arange(len(self.enough), device=self.unit.device)
        roots = self._search(rows, from_zero=True)
        count = roots.a.shape[1]
        log_priors = self.log_prior(rows.repeat_interleave(count), roots.a.flatten(0, 1)).view(-1, count)
        weights = log_priors - roots.logdet
        weights = weights.masked_fill(~weights.isfinite(), -math.inf)
        for j in range(1, count):
            earlier = Roots(*(part[:, :j] for part in roots))
            weights[:, j].masked_fill_(self._holds(earlier, roots.limit[:, j], roots.sign[:, j]), -math.inf)
        total = weights.logsumexp(1)
        found = total > -math.inf
        picks = choose((weights - torch.where(found, total, 0)[:, None]).exp(), self.generator)
        a, limit, _, sign = (part[rows, picks] for part in roots)
        # The search from zero is not random, so its root is always found.
        unsure = rows[found & (picks > 0) & (total > total.max() - _NEGLIGIBLE)]
        tries, lost = self._count_tries(unsure, limit[unsure], sign[unsure])
        total[unsure] += tries.log()
        lost = lost[a[lost].abs().amax(1) < _REMOTE]
        # A few are lost to rounding, on far-flung particles whose own weight is negligible.
        are_many = len(lost) > max(2, _MOST_LOST * int(found.sum()) / 4)
        if are_many and total[lost].logsumexp(0) > total.logsumexp(0) + math.log(_MOST_LOST):
            cause = (
                "The noise vanishes in so many places"
                if self.is_sparse
                else "observe folds or jumps so often"
            )
            raise TooCoarse(
                f"{cause} within one step that the ways to hit y cannot all be found. Give the observation a "
                f"small noise_std. {FINER}."
            )
        return torch.where(found[:, None], a, 0), total

    def _count_tries(self, rows: Tensor, a: Tensor, sign: Tensor) -> tuple[Tensor, Tensor]:
        """How many searches it took to find each root again, and the rows for which none did."""
        tries, left, done = a.new_zeros(len(rows)), torch.arange(len(rows), device=rows.device), 0
        while len(left) and done < _MOST_RETRIES:
            batch = min(3 * done + 3 if len(left) < len(self.enough) / 4 else done + 1, _MOST_RETRIES - done)
            again = left.repeat_interleave(batch)
            hits = self._holds(self._search(rows[again]), a[again], sign[again]).view(-1, batch)
            tries[left] += (hits.cumsum(1) == 0).sum(1) + hits.any(1)
            left, done = left[~hits.any(1)], done + batch
        return tries, rows[left]

    def _holds(self, roots: Roots, a: Tensor, sign: Tensor) -> Tensor:
        close = (roots.limit - a[:, None]).abs().amax(2) < self.radius
        return (close & (roots.sign == sign[:, None]) & roots.logdet.isfinite()).any(1)

    def _search(self, rows: Tensor, from_zero: bool = False) -> Roots:
        """`(rows, starts, ...)`. The random starts are stratified along the first axis."""
        k, unit, generator = len(self.unit), self.unit, self.generator
        count = self.starts
        starts = normal((len(rows), count, k), unit, generator)
        strata = torch.arange(count, device=unit.device) + uniform((len(rows), count), unit, generator)
        starts[..., 0] = torch.special.ndtri((strata / count).clamp(1e-12, 1 - 1e-12))
        starts *= _SPARSE_START_SD if self.is_sparse else _START_SD
        starts = torch.cat([torch.zeros_like(starts[:, : int(from_zero)]), starts], 1)
        chunk = max(1, CALL_VALUES // ((2 * k + 1) * self.width))
        pieces = zip(rows.repeat_interleave(starts.shape[1]).split(chunk), starts.flatten(0, 1).split(chunk))
        columns = zip(*(self._newton(*piece) for piece in pieces))
        return Roots(*(torch.cat(column).unflatten(0, starts.shape[:2]) for column in columns))

    def _newton(self, rows: Tensor, a: Tensor) -> Roots:
        """A step is kept only if it brings the miss down."""
        result = Roots(a.clone(), a.clone(), torch.full_like(a[:, 0], math.nan), torch.zeros_like(a[:, 0]))
        todo, retreats = torch.arange(len(a), device=a.device), a.new_tensor(_RETREATS)
        if self.is_sparse:
            todo = todo[self.miss(rows, a).isfinite().all(1)]
            rows, a = rows[todo], a[todo]
            if not len(todo):
                return result
        step, failures = torch.zeros_like(a), torch.zeros_like(todo)
        best, miss = torch.full_like(a[:, 0], math.inf), a + math.inf
        slopes, share = a.new_zeros(*a.shape, a.shape[1]), torch.ones_like(best)
        for iteration in range(_MOST_ITERATIONS):
            trial = torch.addcmul(a, step, share[:, None])
            new_miss, new_slopes = self._linearise(rows, trial)
            size = (new_miss / self.unit).norm(dim=1)
            better = size < best
            a, miss = (torch.where(better[:, None], *pair) for pair in ((trial, a), (new_miss, miss)))
            best = torch.where(better, size, best)
            slopes = torch.where(better[:, None, None], new_slopes, slopes)
            inverse, logdet = inverse_and_logdet(slopes)
            step = -matvec(inverse, miss)
            length = step.norm(dim=1)
            settled = (miss.abs() <= self.enough[rows]).all(1)
            stalled = (~better | (length < 1e-12)) & (miss.abs() <= self.rounding[rows]).all(1)
            done = (settled | stalled) & (length < _SHORT_STEP)
            if done.any():
                solved = todo[done]
                result.a[solved], result.logdet[solved] = a[done], logdet[done]
                result.limit[solved], result.sign[solved] = (a + step)[done], slopes[done].det().sign()
            failures = failures + ~better
            retreat = torch.where(better, failures.clamp_max(1), failures.clamp_max(len(retreats) - 1))
            share = retreats[retreat] * (_LONGEST_STEP * 2**iteration / length).clamp_max(1)
            going = (~done & length.isfinite() & (failures < len(retreats))).nonzero()[:, 0]
            if not len(going):
                break
            state = todo, rows, a, miss, slopes, step, share, best, failures
            todo, rows, a, miss, slopes, step, share, best, failures = (part[going] for part in state)
        return result

    def _linearise(self, rows: Tensor, a: Tensor) -> tuple[Tensor, Tensor]:
        """The miss and its slopes. Beside a jump, a kink or an edge, they are taken on the smooth side."""
        num, k = a.shape
        shifts = self.delta * torch.eye(k, dtype=a.dtype, device=a.device)[:, None]
        points = torch.cat([a[None], a + shifts, a - shifts]).flatten(0, 1)
        here, above, below = self.miss(rows.repeat(2 * k + 1), points).view(-1, num, k).split([1, k, k])
        up, down = above - here, here - below
        up_size, down_size = ((side / self.unit).norm(dim=2, keepdim=True) for side in (up, down))
        slopes = torch.where(~(up_size < _JUMP * down_size) & ~down_size.isnan(), down, (up + down) / 2)
        slopes = torch.where(~(down_size < _JUMP * up_size) & ~up_size.isnan(), up, slopes)
        bend = ((up - down) / self.unit).norm(dim=2)
        axes, near = (bend > _KINKED * (up_size + down_size)[..., 0]).nonzero().unbind(1)
        if len(near):  # A smooth fold bends as much beyond the stencil. Beside a kink, one side is straight.
            further = torch.cat([a[near] + 2 * shifts[axes, 0], a[near] - 2 * shifts[axes, 0]])
            beyond, before = self.miss(rows[near].repeat(2), further).chunk(2)
            at = axes, near
            outer = torch.stack([beyond - above[at] - up[at], below[at] - before - down[at]])
            least, side = (outer / self.unit).norm(dim=2).nan_to_num(math.inf).min(0)
            straighter = torch.where(side[:, None] == 0, up[at], down[at])
            slopes[at] = torch.where((_JUMP * least < bend[at])[:, None], straighter, slopes[at])
        return here[0], slopes.permute(1, 2, 0) / self.delta
