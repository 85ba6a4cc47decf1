"""From weighted paths to samples that can be trusted, or to an error that says why not."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from .._base.guarding import with_cause
from .._base.limits import CALL_VALUES
from .._base.random import systematic
from .._proposals.model import Model
from .._smc.splitting import Marginals
from .._smc.tally import Tally
from .._smc.weights import HEAVIEST_TAIL, distances, log_mean, normalised, tail_index
from .drawing import Drawer, Picks

_MARGIN, _MOST_GROWTH = 1.2, 8  # On the paths that seem to be missing, and their limit over those drawn.
_WATCHED_TIMES = 8  # At which variances are looked after.
LEAST_PATHS = 1024  # Even one sample is picked from this many, or it would not be corrected.
MOST_DRAWN = 64 * LEAST_PATHS  # For one y, before it is refused.
JUDGED_FROM = 100  # Paths, from which the tail of their weights can be judged.
_WANTED_SIZE, _WANTED_SHARE = 200, 1 / 4  # What the paths must be worth: this many, and this share of N.
_LEAST_SIZE, _LEAST_SHARE = 100, 1 / 20  # What is accepted once the budget is spent.
# Training that ends under this ESS has met a law that the control cannot take, such as one sudden leap. The
# weights seen then understate the rest, and must be worth this many paths.
_FAILED_ESS, _SIZE_IF_FAILED = 0.015, 2500
_MOST_SHARE = 0.02  # Of the total weight, that one path under a heavy tail may then hold.
_MOST_LEVERAGE, _LEVERAGE_PATHS = 0.02, 400  # One path's share of a variance: this, or that many over N.
_MOST_FOR_LEVERAGE = 12  # Times N, the paths that are drawn to bring it down.
# Where paths beyond that many sds hold this share of a variance, rarer ones that were not drawn may hold as
# much again. The leverage must then be lower by this factor.
_FAR_SDS, _FAR_SHARE, _STRICTER = 6, 0.1, 8


class _Leverage(NamedTuple):
    """The largest share of a variance that one path holds."""

    found: float
    allowed: float
    is_far: bool  # Whether the law has a far tail.


@dataclass
class Sampler(Drawer):
    """`is_tuned` says that the model was fitted to this very y."""

    is_tuned: bool

    def weighted(self, num: int) -> list[Picks]:
        return [picks for model in self.groups(num) for picks in self.draw(model, num)]

    def corrected(self, num: int, budget: int) -> list[Picks]:
        count, results = max(num, min(LEAST_PATHS, self.at_once, budget)), []
        for group in self.groups(count):
            rows = torch.arange(len(group.data), device=group.data.device).split(1)
            for row, picks in zip(rows, self.draw(group, count)):
                model, split = group if len(rows) == 1 else group.select(row), None
                leverage = self._leverage(picks, num)
                if leverage.is_far and leverage.found > leverage.allowed and not model.is_smoothed:
                    # These paths only say where to split. Their own heavy ones would spoil the rest.
                    split = self._marginals(picks)
                    (picks,) = self.draw(model, count, split)
                results.append(self._complete(model, picks, num, budget, leverage.allowed, split))
        return results

    def _complete(
        self, model: Model, picks: Picks, num: int, budget: int, most_leverage: float, split: Marginals | None
    ) -> Picks:
        """Draw until the weights are sound and no one path decides a variance, keeping `num` survivors."""
        xs, log_weights, marks, tally, _ = picks
        fresh, leverage = 0, -math.inf
        while True:
            shares = normalised(log_weights)
            outlyingness = self._outlyingness(xs, shares)
            # In this order a minor mode gets its share of the picks, give or take one.
            order = outlyingness.argsort()
            rows = order[systematic(shares[order], num, self.generator)]
            xs, marks = _select(xs, rows), marks[rows]
            leverage, fresh = max(leverage, float((log_weights + outlyingness.log())[fresh:].max())), num
            level = log_weights.new_full((num,), tally.log_likelihood)
            total = tally.log_likelihood + math.log(tally.drawn)
            is_steady = leverage - total <= math.log(most_leverage) or tally.drawn >= _MOST_FOR_LEVERAGE * num
            if not (count := self.missing(tally, num, budget, is_steady)):
                refusal = None if self.is_enough(tally, num) else self.refusal(model, tally)
                return Picks(xs, level, marks, tally, refusal)
            (more,) = self.draw(model, count, split)
            log_weights = torch.cat([level + math.log(tally.drawn / num), more.log_weights])
            xs, marks, tally = torch.cat([xs, more.xs], 1), torch.cat([marks, more.marks]), tally + more.tally

    def missing(self, tally: Tally, num: int, budget: int, is_steady: bool = True) -> int:
        """How many more paths to draw for `num` samples: none once they are sound, or the budget is spent."""
        wanted = max(_WANTED_SIZE, _WANTED_SHARE * num, self._least_size(tally))
        if is_steady and tally.drawn >= LEAST_PATHS and tally.is_worth(wanted):
            return 0
        return max(0, min(_missing(tally, wanted), max(self.at_once, num), budget - tally.drawn))

    def is_enough(self, tally: Tally, num: int) -> bool:
        return tally.is_worth(max(self._least_size(tally), _LEAST_SHARE * num), _MOST_SHARE)

    def _least_size(self, tally: Tally) -> int:
        is_trained = self.is_tuned and not self.model.evidence.is_series and self.model.leaps is None
        return _SIZE_IF_FAILED if is_trained and tally.size < _FAILED_ESS * tally.drawn else _LEAST_SIZE

    def _leverage(self, picks: Picks, num: int) -> _Leverage:
        shares = normalised(picks.log_weights)
        outlyingness = self._outlyingness(picks.xs, shares)
        is_far = bool(shares @ (outlyingness * (outlyingness > _FAR_SDS**2)) > _FAR_SHARE)
        allowed = max(_MOST_LEVERAGE, _LEVERAGE_PATHS / num) / (_STRICTER if is_far else 1)
        return _Leverage(float((shares * outlyingness).max()), allowed, is_far)

    @cached_property
    def _watched(self) -> list[int]:
        """A few of the kept times, by their place among those. An exact value has no spread."""
        evidence = self.model.evidence
        may_be_exact = evidence.observation is not None and evidence.observation.may_be_exact
        observed = set(evidence.nodes if may_be_exact else ())
        slots = [slot for slot, node in enumerate(self.keep) if node not in observed]
        return slots[:: math.ceil(len(self.keep) / _WATCHED_TIMES)]

    def _outlyingness(self, xs: Tensor, shares: Tensor) -> Tensor:
        """Each path's largest squared distance in sds."""
        largest = torch.zeros_like(shares)
        for slot in self._watched if shares.any() else ():
            largest = torch.maximum(largest, distances(xs[slot].double(), shares))
        return largest

    def _marginals(self, picks: Picks) -> Marginals:
        shares, xs = normalised(picks.log_weights), picks.xs[self._watched].double()
        means = shares @ xs
        moments = zip(means, shares @ (xs - means[:, None]).square())
        return dict(zip((self.keep[slot] for slot in self._watched), moments))

    def refusal(
        self, model: Model, tally: Tally, result: str = "The samples", more: str = "raise max_paths"
    ) -> Exception:
        evidence = model.evidence
        what = "the condition" if evidence.observation is None else f"y = {model.data[0, 0].tolist()!s:.200}"
        remedy = "Fit with a higher ess=" if self.is_tuned else "Tune the control to it with fit(..., y=y)"
        if evidence.is_series:
            what = f"the series, at {evidence.datum_from(tally.runs[-1].bottleneck)}"
            remedy = "Check that value, fit to this y with a higher ess="
        if model.chain.start.random and not model.chain.start.has_density:
            remedy += ", give a random x0 as a torch distribution"
        if tally.blown:
            remedy += f", keep f and g finite or take shorter steps ({tally.blown} paths blew up)"
        if not tally.size:
            message = (
                f"None of {tally.drawn} paths met {what}: either the SDE cannot reach it, or it is too rare "
                f"for this control. {remedy}, or check y."
            )
            return with_cause(ValueError(message))
        worth, index = min(tally.size, tally.founders), tail_index(tally.log_weights)
        message = (
            f"{result} for {what} cannot be trusted: {tally.drawn} paths are worth {worth:.0f} "
            f"independent ones (ESS {tally.size / tally.drawn:.2g}), and the tail index of their weights is "
            f"{index:.2f} (at most {HEAVIEST_TAIL} is sound). The control is poor for this y, or the SDE "
            f"cannot reach it. {remedy}, or {more}."
        )
        return with_cause(RuntimeError(message))


def is_collapsed(tally: Tally) -> bool:
    """Whether weights whose number the user chose deserve a warning."""
    is_few = tally.size < min(_LEAST_SIZE, _LEAST_SHARE * tally.drawn)
    if is_few or tally.drawn >= JUDGED_FROM:
        return is_few or not tally.is_worth(1)
    if tally.drawn * _LEAST_SHARE <= 1 or tally.size >= _LEAST_SIZE / 10:
        return False
    # Few weights often miss their tail and seem even enough, but their median lies far below their mean.
    alive = tally.log_weights[tally.log_weights.isfinite()]
    return float(alive.median() - log_mean(alive)) < math.log(_LEAST_SHARE)


def _missing(tally: Tally, wanted: float) -> int:
    """How many more paths to draw. If only their tail is in doubt, as many again."""
    worth = min(tally.size, tally.founders)
    growth = _MARGIN * wanted / max(worth, 1) - 1 if worth < wanted else 1
    return max(LEAST_PATHS // 2, int(tally.drawn * min(growth, _MOST_GROWTH)))


def _select(xs: Tensor, rows: Tensor) -> Tensor:
    """`xs[:, rows]`, in place where that halves the memory."""
    if len(rows) != xs.shape[1] or xs.numel() < 8 * CALL_VALUES:
        return xs.index_select(1, rows)
    for states in xs:
        states.copy_(states.index_select(0, rows))
    return xs
