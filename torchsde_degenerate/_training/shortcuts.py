"""Telling when the guide alone will do, so that nothing need be trained."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from .._base.calculus import spread
from .._base.random import systematic
from .._guides.forecast import ForecastGuide
from .._guides.forecast_fit import GUIDE_PATHS
from .._proposals.defensive import Shares
from .._proposals.model import Model
from .._smc.protocols import Particles
from .._smc.weights import effective_size, has_heavy_tail, normalised
from .regression import Trainer
from .setup import with_forecast
from .tuning import efficiency, sampling_efficiency

_CHECKED = 16  # Likely conditions on which a control for all is judged.
_EXACT = 0.999  # The ESS of a guide that needs no defensive paths either.
_LINEAR = 0.02  # A guide's reach, times the spread of paths, below which only rounding bends the drift.
_NEAR, _COMMON = 0.1, 0.02  # A y is common if that share of trial paths ends that near to it.
_DOUBTING = Shares(free=1 / 3, amplified=1 / 8, kicked=1 / 24)  # The free paths show what a guide avoids.
_JUDGING_PATHS = 1024


def likely_efficiency(trainer: Trainer, y: Tensor, paths: int) -> Tensor:
    """The ESS, without defensive paths, for some of the conditions `y` `(N, k)`."""
    y = y[:_CHECKED, None]
    y = y[max(trainer.model.evidence.alike(y), key=len)]
    count = max(4, trainer.paths_per_round(paths) // len(y))
    return efficiency(trainer.model, y, count, trainer.generator, Shares())


def is_exact(trainer: Trainer, xs: Tensor, ends: Callable[[], Tensor]) -> bool:
    """Whether the guide leaves nothing to learn, as for a linear SDE. `ends` gives the trial paths' y."""
    model, guide = trainer.model, trainer.model.control.guide
    if not isinstance(guide, ForecastGuide) or not (guide.is_affine and guide.is_additive):
        return False
    if model.chain.start.random or model.evidence.route:
        return False
    reach = guide.tables.reach
    if (reach[len(reach) // 2] * spread(xs[(len(xs) - 1) // 2])).max() > _LINEAR:
        return False
    # The guide's paths could miss a second way to y. If the SDE's are linear too, none is in reach.
    ys = [ends(), *([] if model.y is None else [model.y[0]])]
    return all(likely_efficiency(trainer, one, 256).min() >= _EXACT for one in ys)


def guided_if_common(trainer: Trainer, xs: Tensor, wanted: float) -> Model | None:
    """The model with its guide fitted along the trial paths that come near y, if that gives the ESS wanted.

    Only a common y qualifies: the SDE's own paths then take every route that matters.
    """
    model, guide, generator = trainer.model, trainer.model.control.guide, trainer.generator
    if not isinstance(guide, ForecastGuide) or model.evidence.route:
        return None
    ends = Particles(xs[-1], torch.zeros_like(xs[-1, :, 0]))
    nearness = torch.stack(
        [goal.relaxed(ends, _NEAR) for goal in model.evidence.given(model.data).goals]
    ).sum(0)
    if not effective_size(nearness) >= _COMMON * len(nearness):
        return None
    near = xs[:, systematic(normalised(nearness), min(GUIDE_PATHS, len(nearness)), generator)]
    model, count = with_forecast(model, near, generator), trainer.paths_per_round(_JUDGING_PATHS, 2**16)
    given, proposal = model.prepared(model.data, _DOUBTING)
    particles = model.draw(given, proposal, count, generator)
    trainer.report(ess := sampling_efficiency(model, proposal, particles))
    is_sound = ess >= wanted and not given.audit.needed and not has_heavy_tail(particles.log_weights)
    return model if is_sound else None
