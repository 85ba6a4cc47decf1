"""The guide for a series whose paths have several modes: a mixture of smoothers, one around each.

Its twist is the sum of theirs, so a step's best law is the mixture of theirs, in proportion to each one's
share of the twist at that state. The Gaussian with the same moments stands in for it.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.calculus import zeroed
from .._base.linalg import cholesky_pair, for_rows, identity_like, log_diagonal
from .._sde.transitions import Transition
from .._smc.laws import FullScale
from .smoother import SeriesGuide, Twist


class _Twists(NamedTuple):
    """Those of the modes with their `levels`, as a kernel's tables or one row of them."""

    parts: tuple[Twist, ...]
    levels: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return self.each(x).logsumexp(1)

    def each(self, x: Tensor) -> Tensor:
        return torch.stack([part(x) for part in self.parts], 1) + for_rows(self.levels, x)


class _MixedLaw(NamedTuple):
    parts: tuple[Any, ...]
    twists: _Twists

    def __call__(self, transition: Transition) -> tuple[Tensor, FullScale]:
        shifts, scales = zip(*(part(transition) for part in self.parts))
        shares = zeroed(self.twists.each(transition.x.detach()).softmax(1))[..., None]
        shift = (shares * (each := zeroed(torch.stack(shifts, 1)))).sum(1)
        gaps = each - shift[:, None]
        covariance = (shares * gaps).mT @ gaps
        for share, scale in zip(shares.unbind(1), scales):
            covariance = covariance + share[..., None] * for_rows(scale.matrix @ scale.matrix.mT, shift)
        root, inverse = cholesky_pair(covariance)
        is_sound = (root + inverse).sum((1, 2), keepdim=True).isfinite()
        root, inverse = (torch.where(is_sound, one, identity_like(root)) for one in (root, inverse))
        return shift, FullScale(root, inverse, log_diagonal(root))


@dataclass(frozen=True)
class MixtureGuide(SeriesGuide):
    """Its own tables are those of its first mode, muted, since they alone would lose the others.

    Attributes:
        levels: `(nodes, B, modes)`: the log of each mode's twist on its own reference path.
    """

    parts: Sequence[SeriesGuide]
    levels: Tensor

    @classmethod
    def of(cls, parts: Sequence[SeriesGuide], levels: Tensor) -> MixtureGuide:
        first = parts[0].muted()
        return cls(first.dynamics, first.nodes, False, first.twists, first.factors, parts, levels)

    @property
    def modes(self) -> Sequence[SeriesGuide]:
        return self.parts

    def select(self, rows: Tensor) -> MixtureGuide:
        return self.of([part.select(rows) for part in self.parts], self.levels[:, rows])

    def muted(self) -> SeriesGuide:
        return self.parts[0].muted()

    def with_modes(self, parts: Sequence[SeriesGuide]) -> MixtureGuide:
        return replace(self, parts=parts)

    @property
    def later(self) -> _Twists:
        return _Twists(tuple(part.later for part in self.parts), self.levels)

    @property
    def laws(self) -> _MixedLaw:
        return _MixedLaw(tuple(part.laws for part in self.parts), self.later)

    @property
    def _own(self) -> _MixedLaw:
        return _MixedLaw(tuple(part._own for part in self.parts), self.later)

    def start_score(self, x: Tensor) -> Tensor:
        return _Twists(tuple(part.start_tables() for part in self.parts), self.levels[0])(x)
