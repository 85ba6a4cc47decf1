"""What weighted paths on one grid say of log p(y), and of the moments of states and times of arrival."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from .._base.calculus import zeroed
from .._proposals.model import Model
from .._proposals.runs import completely
from .._sampling.drawing import Drawer, Picks
from .._smc.weights import normalised
from .._training.series import Part
from .resolution import unresolved_steps

_COORDINATES = 64  # Of a large state, that stand for the rest.
_JUDGED = 1024  # Paths, on which thin features are looked for.
_CHANCE = 4.0  # Standard errors by which one of many moments may differ by chance.
_LEAST_SD = 0.01  # Of a coordinate's range over time: what stands in for its sd where it is known exactly.
_LEAST_WORTH = 30  # Independent paths, below which moments and their errors mean nothing.
_AS_GOOD = 3  # Times the variance of a weight, which is itself known only roughly.


class _Moments(NamedTuple):
    """`(2, times, coordinates)`: the means, and the mean distances from them."""

    values: Tensor
    variances: Tensor  # Of those estimates.
    unit: Tensor


class Rung:
    """The paths drawn so far for the rows of y in `parts`, with their states at the grid points `keep`."""

    def __init__(self, parts: Sequence[Part], keep: Sequence[int], generator: torch.Generator) -> None:
        self.parts, self.keep, self.generator = list(parts), keep, generator
        self.count = 0
        self._picks: dict[int, Picks] = {}

    @property
    def model(self) -> Model:
        return self.parts[0].model

    def draw(self, count: int) -> Rung:
        """That many more paths for each row."""

        def work(model: Model) -> tuple[Model, list[Picks]]:
            drawer = Drawer(model, self.keep, self.generator, None)
            return model, [one for group in drawer.groups(count) for one in drawer.draw(group, count)]

        for place, part in enumerate(self.parts):
            model, found = completely(part.model, work)
            self.parts[place] = part._replace(model=model)
            for row, picks in zip(part.rows.tolist(), found):
                picks = picks._replace(xs=picks.xs[..., :: math.ceil(picks.xs.shape[2] / _COORDINATES)])
                if (old := self._picks.get(row)) is not None:
                    xs, marks = torch.cat([old.xs, picks.xs], 1), torch.cat([old.marks, picks.marks])
                    picks = picks._replace(xs=xs, marks=marks, tally=old.tally + picks.tally)
                self._picks[row] = picks
        self.count += count
        return self

    @property
    def log_p(self) -> Tensor:
        return torch.tensor(
            [one.tally.log_likelihood for one in self._rows], dtype=torch.float64, device="cpu"
        )

    @property
    def is_met(self) -> Tensor:
        """Whether any path met each row."""
        return self.log_p.isfinite()

    @property
    def standard_error(self) -> Tensor:
        """Zero for a row that is not met, so that it holds up no other."""
        errors = [one.tally.standard_error if one.tally.size else 0.0 for one in self._rows]
        return torch.tensor(errors, dtype=torch.float64, device="cpu")

    @property
    def blown_share(self) -> float:
        return max(one.tally.blown for one in self._rows) / self.count

    @cached_property
    def unresolved(self) -> float:
        """The steps of a path that pass over a feature of the drift."""
        found = [0.0]
        for part in self.parts if self.model.dynamics.n <= _COORDINATES else ():
            own = [self._picks[row] for row in part.rows.tolist()]
            xs = torch.stack([one.xs[:, :_JUDGED] for one in own], 1)
            weights = normalised(torch.stack([one.tally.log_weights[:_JUDGED] for one in own]))
            found.append(unresolved_steps(part.model.chain, self.keep, xs, weights))
        return max(found)

    def is_as_good_as(self, other: Rung) -> bool:
        """Whether its paths are worth about as much."""
        own, theirs = (one.count * one.standard_error.square() for one in (self, other))
        return bool((self.is_met & (own <= _AS_GOOD * theirs.clamp_min(1))).all())

    def shift_from(self, other: Rung) -> float:
        """The largest difference of a mean or a spread that chance does not explain, in sds."""
        shifts, route = [0.0], self.model.evidence.route
        pairs = [pair for pair in zip(self._rows, other._rows) if min(map(_worth, pair)) >= _LEAST_WORTH]
        if route is not None and route.reach is not None:
            pairs += [(_arrivals(own), _arrivals(theirs)) for own, theirs in pairs]
        for own, theirs in (map(_moments, pair) for pair in pairs):
            chance = _CHANCE * (own.variances + theirs.variances).sqrt()
            gaps = (own.values - theirs.values).abs() - chance
            shifts.append(float((gaps / own.unit).nan_to_num(0, 0, 0).max()))
        return max(shifts)

    @property
    def _rows(self) -> list[Picks]:
        return [self._picks[row] for row in sorted(self._picks)]


def _worth(picks: Picks) -> float:
    return min(picks.tally.size, picks.tally.founders)


def _arrivals(picks: Picks) -> Picks:
    """With `reached_at` in place of the states."""
    return picks._replace(xs=zeroed(picks.marks[None, :, 1:]))


def _moments(picks: Picks) -> _Moments:
    weights, xs = normalised(picks.tally.log_weights), picks.xs.double()
    means = weights @ xs
    both = torch.stack([xs, (xs - means[:, None]).abs()])
    values = weights @ both
    squares = (both - values[:, :, None]).square_()
    # The first allows for heavy weights on far paths, and the second for ancestors that paths share.
    variances = torch.maximum(weights.square() @ squares, weights @ squares / _worth(picks))
    sds, rounding = (weights @ squares[0]).sqrt(), 1e3 * torch.finfo(picks.xs.dtype).eps * means.abs()
    extent = means.amax(0) - means.amin(0) + sds.amax(0)
    return _Moments(values, variances, sds + _LEAST_SD * extent + rounding)
