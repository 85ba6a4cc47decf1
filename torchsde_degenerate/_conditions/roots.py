"""An unbiased sum over the roots of a function, with no list of them all.

Newton's method runs from zero and from random starts. One root is drawn from those that it finds, and its
weight is multiplied by the number of fresh searches that it takes to find it again. That count has mean
1 / P(finding it), so a root that is often missed counts for as much more (Zeltner, Georgiev and Jakob, 2020).
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.errors import FINER, TooCoarse
from .._base.limits import CALL_VALUES
from .._base.linalg import by_row, for_rows, identity_like, inverse_and_logdet, matvec
from .._base.random import choose, normal, uniform
from .._compile.scan import FLAG, Kernel, Scan
from .._compile.state import State
from .._compile.trees import fixed

RowFunction = Callable[
    [Tensor, Tensor], Tensor
]  # Of the particles' indices, and equal runs of points for each.

START_SD = 2.2  # Wider than the standard normal that weighs the roots.
_SPARSE_START_SD = 4.5  # Where a start must itself fall as far out as the root, or be dropped.
MOST_ITERATIONS = 40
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

    def hold(self, a: Tensor, sign: Tensor, radius: Tensor | float) -> Tensor:
        """Whether any of each particle's `(N, starts, ...)` is the root at `a`."""
        close = (self.limit - a[:, None]).abs().amax(2) < radius
        return (close & (self.sign == sign[:, None]) & self.logdet.isfinite()).any(1)


class Limits(NamedTuple):
    unit: Tensor  # The usual slope of each of the k values, `(1, k)`.
    rounding: Tensor  # The miss `(N, k)` that rounding may explain,
    enough: Tensor  # and that which needs no further step.
    delta: Tensor  # The step of finite differences, `(1, 1)`.

    def select(self, rows: Tensor) -> Limits:
        return self._replace(rounding=self.rounding[rows], enough=self.enough[rows])


class RootSearch(NamedTuple):
    """Where Newton's method stands, from one start. It has `found` a root, or `is_going`, or has failed."""

    a: Tensor
    miss: Tensor
    slopes: Tensor
    step: Tensor
    share: Tensor  # Of that step, which is tried next.
    longest: Tensor
    best: Tensor  # The size of the miss.
    failures: Tensor
    found: Tensor
    is_going: Tensor

    @classmethod
    def at(cls, a: Tensor) -> RootSearch:
        zero, one = torch.zeros_like(a), torch.ones_like(a[:, 0])
        slopes = a.new_zeros(*a.shape, a.shape[1])
        return cls(
            a,
            zero + math.inf,
            slopes,
            zero,
            one,
            _LONGEST_STEP * one,
            math.inf * one,
            0 * one,
            one < 0,
            one > 0,
        )

    def roots(self, starts: int) -> Roots:
        """For particles that have so many searches each."""
        slopes = self.slopes
        sign, logdet = slopes.slogdet() if slopes.shape[1] > 1 else (slopes.sign(), slopes.abs().log())
        columns = (
            self.a,
            self.a + self.step,
            torch.where(self.found, logdet.flatten(), math.nan),
            sign.flatten(),
        )
        return Roots(*(one.unflatten(0, (-1, starts)) for one in columns))

    def improved(self, miss: Callable[[Tensor], Tensor], limits: Limits, is_traced: bool) -> RootSearch:
        """A step is kept only if it brings the miss down."""
        unit, rounding, enough, _ = (for_rows(one, self.a) for one in limits)
        trial = torch.addcmul(self.a, self.step, self.share[:, None])
        new_miss, new_slopes = _linearised(miss, trial, limits, is_traced)
        size = (new_miss / unit).norm(dim=1)
        better = self.is_going & (size < self.best)
        a, missed = (torch.where(better[:, None], *pair) for pair in ((trial, self.a), (new_miss, self.miss)))
        slopes = torch.where(better[:, None, None], new_slopes, self.slopes)
        step = -matvec(inverse_and_logdet(slopes)[0], missed)
        length, failures = step.norm(dim=1), self.failures + ~better
        stalled = (~better | (length < 1e-12)) & (missed.abs() <= rounding).all(1)
        found = self.found | self.is_going & ((missed.abs() <= enough).all(1) | stalled) & (
            length < _SHORT_STEP
        )
        retreat = torch.where(better, failures.clamp_max(1), failures.clamp_max(len(_RETREATS) - 1))
        share = a.new_tensor(_RETREATS)[retreat.long()] * (self.longest / length).clamp_max(1)
        is_going = self.is_going & ~found & length.isfinite() & (failures < len(_RETREATS))
        best = torch.where(better, size, self.best)
        return RootSearch(a, missed, slopes, step, share, 2 * self.longest, best, failures, found, is_going)


def _improved(line: Any, limits: Limits, search: RootSearch) -> dict[str, Any]:
    search = search.improved(line.miss, limits, True)
    return {"search": search, FLAG: search.is_going}


def _linearised(
    miss: Callable[[Tensor], Tensor], a: Tensor, limits: Limits, is_traced: bool
) -> tuple[Tensor, Tensor]:
    """The miss and its slopes. Beside a jump, a kink or an edge, they are taken on the smooth side."""
    k, shifts = a.shape[1], limits.delta * identity_like(a)

    def at(*offsets: Tensor) -> Tensor:
        return miss((a[:, None] + torch.cat(offsets)).flatten(0, 1)).view(len(a), -1, k)

    def size(change: Tensor) -> Tensor:
        return (change / limits.unit).norm(dim=2, keepdim=True)

    here, above, below = at(0 * shifts[:1], shifts, -shifts).split([1, k, k], 1)
    up, down = above - here, here - below
    up_size, down_size, bend = size(up), size(down), size(up - down)
    slopes = torch.where(~(up_size < _JUMP * down_size) & ~down_size.isnan(), down, (up + down) / 2)
    slopes = torch.where(~(down_size < _JUMP * up_size) & ~up_size.isnan(), up, slopes)
    is_bent = bend > _KINKED * (up_size + down_size)
    if (
        is_traced or is_bent.any()
    ):  # A smooth fold bends as much beyond the stencil. Beside a kink, one side is straight.
        beyond, before = at(2 * shifts, -2 * shifts).chunk(2, 1)
        upper, lower = (
            size(one).nan_to_num(math.inf) for one in (beyond - above - up, below - before - down)
        )
        is_kink = is_bent & (_JUMP * torch.minimum(upper, lower) < bend)
        slopes = torch.where(is_kink, torch.where(upper <= lower, up, down), slopes)
    return here[:, 0], slopes.mT / limits.delta


@dataclass
class Solver:
    """Solves `miss` = 0 for each particle. `miss` is NaN where no root may lie.

    Attributes:
        line: For some particles, what has that `miss` in a kernel, if it can be compiled.
        log_prior: The log density that weighs a point, for equal runs of them for each particle.
        radius: Roots closer than this, on the same side of a fold, are one.
        starts: The number of random starts in a search.
        width: The number of values that one evaluation of one row takes.
        is_sparse: Whether `miss` is NaN at most starts, which are then dropped before any slope is taken.
    """

    miss: RowFunction
    line: Callable[[Tensor], Any] | None
    log_prior: Callable[[Tensor], Tensor]
    limits: Limits
    radius: float
    starts: int
    width: int
    generator: torch.Generator | None
    is_sparse: bool = False

    def draw(self, roots: Roots | None = None) -> tuple[Tensor, Tensor]:
        """One root `(N, k)` for each particle, and the log of an unbiased Σ_roots prior / |det slopes|.

        `roots` are those of the first search, if it has been made.
        """
        rows = torch.arange(len(self.limits.enough), device=self.limits.unit.device)
        roots = roots or self._search(rows, from_zero=True)
        count = roots.a.shape[1]
        log_priors = self.log_prior(roots.a.flatten(0, 1)).view(-1, count)
        weights = log_priors - roots.logdet
        weights = weights.masked_fill(~weights.isfinite(), -math.inf)
        for j in range(1, count):
            earlier = Roots(*(part[:, :j] for part in roots))
            weights[:, j].masked_fill_(
                earlier.hold(roots.limit[:, j], roots.sign[:, j], self.radius), -math.inf
            )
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
            batch = min(
                3 * done + 3 if len(left) < len(self.limits.enough) / 4 else done + 1, _MOST_RETRIES - done
            )
            again = left.repeat_interleave(batch)
            hits = self._search(rows[again]).hold(a[again], sign[again], self.radius).view(-1, batch)
            tries[left] += (hits.cumsum(1) == 0).sum(1) + hits.any(1)
            left, done = left[~hits.any(1)], done + batch
        return tries, rows[left]

    def _search(self, rows: Tensor, from_zero: bool = False) -> Roots:
        """`(rows, starts, ...)`. The random starts are stratified along the first axis."""
        k, unit, generator = self.limits.unit.shape[1], self.limits.unit, self.generator
        count = self.starts
        starts = normal((len(rows), count, k), unit, generator)
        strata = torch.arange(count, device=unit.device) + uniform((len(rows), count), unit, generator)
        starts[..., 0] = torch.special.ndtri((strata / count).clamp(1e-12, 1 - 1e-12))
        starts *= _SPARSE_START_SD if self.is_sparse else START_SD
        starts = torch.cat([torch.zeros_like(starts[:, : int(from_zero)]), starts], 1)
        chunk = max(1, CALL_VALUES // ((2 * k + 1) * self.width * starts.shape[1]))
        searches = [
            self._newton(own, some.flatten(0, 1)) for own, some in zip(rows.split(chunk), starts.split(chunk))
        ]
        found = searches[0] if len(searches) == 1 else RootSearch(*map(torch.cat, zip(*searches)))
        return found.roots(starts.shape[1])

    def _newton(self, rows: Tensor, a: Tensor) -> RootSearch:
        """From the starts `a`, which are in equal runs for the particles in `rows`."""
        result = RootSearch.at(a)
        if self.line is not None:
            tables = fixed({"line": self.line(rows), "limits": self.limits.select(rows)})
            kernel = Kernel(_improved, [0], tables, repeats=MOST_ITERATIONS)
            state = State(len(a), a.device, search=result)
            return Scan([kernel], state, [0], is_hot=True).run()["search"]
        # In torch, the searches that have ended are dropped.
        rows = by_row(rows, a)
        todo = torch.arange(len(a), device=a.device)
        result = RootSearch(*(one.clone() for one in result))
        todo = todo[self.miss(rows, a).isfinite().all(1)] if self.is_sparse else todo
        for _ in range(MOST_ITERATIONS):
            if not len(todo):
                break
            own = RootSearch(*(one[todo] for one in result))
            own = own.improved(partial(self.miss, rows[todo]), self.limits.select(rows[todo]), False)
            for table, values in zip(result, own):
                table[todo] = values
            todo = todo[own.is_going]
        return result
