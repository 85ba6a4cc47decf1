"""Sets of subjects that are sampled together. One splits where a few of them need more than the rest."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from torch import Tensor

from .._base.random import make_generator
from .._conditions.evidence import Given
from .._guides.smoother import SeriesGuide
from .._proposals.defensive import Shares
from .._proposals.model import Model
from .._proposals.runs import checked_run
from .._training.carrying import carried
from .._training.series import CAUTIOUS

_FEW = 16  # Subjects, that are not worth splitting up. Nor does one get more times the paths of another.
_PILOT_PATHS, _UNEVEN = 128, 0.5  # And the relative variance of a weight from which a subject needs defences.
_NEARLY_EXACT = 3.0  # A relative variance of the weights at which a run is seldom resampled.
_DEFENDED_PATHS = 16  # With fewer in a run, too many would be defensive.


@dataclass
class Subset:
    """Those `rows` of y, and their `model` at one θ.

    `anchor` is their guide at the θ that the search has reached. `effort` multiplies their paths.
    """

    rows: Tensor
    model: Model
    has_sites: bool
    anchor: SeriesGuide | None = None
    has_poor_guide: bool = False
    effort: int = 1
    cost: float = math.inf  # The relative variance of a path's weight, once a pilot run has shown it.

    @property
    def has_defences(self) -> bool:
        return self.has_poor_guide or bool(self.model.uneven_nodes) or any(self.model.shares)

    @property
    def is_paired(self) -> bool:
        """The errors of a nearly exact guide are mostly odd in the noise, so antithetic pairs cancel them."""
        return self.cost < _NEARLY_EXACT and not self.has_defences

    @property
    def is_guided(self) -> bool:
        """Pilot runs may have found that no guide does best."""
        return self.anchor is not None and not self.anchor.is_muted

    def paths(self, count: int) -> int:
        paths = max(count * self.effort, _DEFENDED_PATHS * self.has_defences)
        return paths + paths % 2 * self.is_paired

    def select(self, own: Tensor) -> Subset:
        model = self.model.select(own)
        with model.running():
            sites = model.evidence.given(model.data).sites()
        anchor = self.anchor.select(own).for_sites(sites) if self.anchor and sites else None
        return replace(self, rows=self.rows[own], model=model, has_sites=bool(sites), anchor=anchor)

    def carried_to(self, whole: Model) -> Subset:
        """On the steps of `whole`, which is for all the subjects."""
        model = whole.for_rows(whole.data, self.rows)
        model = carried(self.model.steered(guide=self.anchor), model) or model
        anchor = guide if isinstance(guide := model.control.guide, SeriesGuide) else None
        return replace(self, model=model, anchor=anchor, has_poor_guide=self.has_poor_guide and bool(anchor))

    def defend(self, variances: Tensor) -> None:
        """Mix in paths of the SDE itself, since more paths are no help against weights with a heavy tail.

        `variances` are those of one path's weight. Where they are small, that would only add to them.
        """
        if self.is_guided and not variances.mean() * self.effort / len(self.model.evidence.nodes) < sum(
            CAUTIOUS
        ):
            self.model = replace(self.model, shares=CAUTIOUS)

    def spared(self) -> list[Subset]:
        """With defences only for those whose weights are uneven without them."""
        if self.has_poor_guide or not self.model.uneven_nodes or len(self.rows) < _FEW:
            return [self]
        model, generator = _undefended(self.model), make_generator(0, self.rows.device)
        run = checked_run(model, *model.prepared(model.data), _PILOT_PATHS, generator, audits=False)
        *rest, hard = self._split(~(_PILOT_PATHS * run.families.variance(run.particles) < _UNEVEN))
        return [*(replace(one, model=_undefended(one.model)) for one in rest), hard]

    def allocated(self, variances: Tensor) -> list[Subset]:
        """With more paths for the few that have most of the `variances`, if that halves the work."""
        is_hard = variances > 2 * variances.mean()
        hard, easy = variances[is_hard].mean().sqrt(), variances[~is_hard].mean().sqrt()
        # The work for a given precision is the square of the sum of the sds (Neyman).
        if self.effort > 1 or not hard.where(is_hard, easy).mean() ** 2 < variances.mean() / 2:
            return [self]
        *rest, apart = self._split(is_hard)
        return [*rest, replace(apart, effort=round(float((hard / easy).clamp_max(_FEW))) if rest else 1)]

    def widened(self, given: Given, count: int) -> list[Subset]:
        """With the earlier landings that a run of `count` paths called for. They are dear, so not for all."""
        stuck, evidence = given.audit.stuck, self.model.evidence.widened(given)
        *rest, apart = (
            [self] if stuck is None else self._split(stuck.view(-1, len(self.rows), count).any(2).any(0))
        )
        return [*rest, replace(apart, model=replace(apart.model, evidence=evidence))]

    def _split(self, is_apart: Tensor) -> list[Subset]:
        """The others and then those, if they are a minority of many."""
        if len(self.rows) < _FEW or not 0 < 2 * is_apart.sum() < len(self.rows):
            return [self]
        return [self.select(mask.nonzero()[:, 0].to(self.rows)) for mask in (~is_apart, is_apart)]


def _undefended(model: Model) -> Model:
    return replace(model, shares=Shares(), uneven_nodes=frozenset())
