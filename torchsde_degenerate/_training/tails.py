"""A start that can only be drawn from may have a far mode that is too rare to be a candidate."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .._base.calculus import spread
from .._base.limits import CALL_VALUES
from .._base.linalg import matvec
from .._guides.forecast import ForecastGuide
from .._guides.smoother import SeriesGuide
from .._proposals.model import Model
from .._smc.weights import log_mean

_BULK, _SCREENED = 2**14, 2**24  # Values drawn.
_FAR_SDS = 8.0
_SURPRISING = -5.0  # The bulk's log fit to y, below which a rare start could explain it better.
_REACHABLE = 1e-4  # A share of the starts that sampling finds by itself.
_MOST_SHARE = 0.05  # Of the likelihood, that may come from rarer ones.


def check_start_tail(model: Model, generator: torch.Generator) -> None:
    """Refuse if far starts, among millions drawn, would account for much of y by the guide's forecast."""
    start, guide = model.chain.start, model.control.guide
    if not start.random or start.has_density or not isinstance(guide, ForecastGuide | SeriesGuide):
        return
    groups = len(model.data) if isinstance(guide, SeriesGuide) else 1

    def fits(x: Tensor) -> Tensor:
        """For each y: the log of the starts' mean fit to it, where a perfect one is zero."""
        if isinstance(guide, SeriesGuide):
            _, J, eta = guide.modes[0].start_tables()
            best = 0.5 * (eta * matvec(torch.linalg.pinv(J, hermitian=True), eta)).sum(1)
            return log_mean(guide.start_score(x.double().repeat(groups, 1)).view(groups, -1)) - best
        z, _ = guide.surprise(0, model.chain.transition(0, x.double()), model.data[0])
        return log_mean(-0.5 * z.square().sum(1))

    bulk = start.draw(max(16, _BULK // start.d // math.isqrt(groups)), generator)
    if ((usual := fits(bulk)) > _SURPRISING).all():
        return
    centre, limit, count = bulk.mean(0), _FAR_SDS * spread(bulk), max(1, CALL_VALUES // start.d)
    draws = (start.draw(count, generator) for _ in range(_SCREENED // CALL_VALUES))
    far = torch.cat([x[((x - centre).abs() > limit).any(1)] for x in draws])
    share = len(far) / (count * (_SCREENED // CALL_VALUES))
    if not 0 < share < _REACHABLE:
        return
    if (fits(far) + math.log(share) > usual + math.log(_MOST_SHARE)).any():
        raise ValueError(
            f"Much of the likelihood of y comes from starts that x0 gives only about {share:.0e} of the "
            "time, too rarely to be drawn. Give x0 as a torch distribution of real numbers or of a few "
            "integers, whose density can be followed."
        )
