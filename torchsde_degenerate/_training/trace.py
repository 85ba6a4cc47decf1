"""Learning from the control's own paths, weighted back to the conditioned law.

The target is ΔB/h under the weights w. Since the proposal's own ΔB/h has mean u, a baseline b may be
taken off: u + (w − b)/max(w, b) (ΔB/h − u), weighted by max(w, b), has the same fixed point, and its noise
vanishes as the weights become equal. Nothing here needs a derivative.
"""

from __future__ import annotations

import math
from typing import Any, cast

import torch
from torch import Tensor

from .._compile.scan import Kernel, Stages
from .._proposals.control import Projector, scale_scores
from .._proposals.defensive import CONTROLLED, Shares
from .._proposals.model import Model
from .._proposals.proposal import ControlledProposal
from .._sde.noise import Sigma
from .._smc.laws import GaussianLaw
from .._smc.protocols import Condition, Observer
from .._smc.step import System
from .regression import Trainer

UPDATES = 60  # Between fresh paths.
_LARGEST_SCORE = 12.0  # That of noise at four sds, beyond which one step would decide a variance.
EXPLORING = Shares(free=1 / 32, amplified=1 / 8, kicked=1 / 24)


class Trace(Observer):
    """Keeps, for each of `steps` steps of `num` paths, what the regression needs."""

    def __init__(
        self, model: Model, condition: Condition, num: int, steps: int | None = None, reshapes: bool = True
    ) -> None:
        dynamics, like = model.dynamics, model.dynamics.like
        self.control, self.condition, K = model.control, condition, steps or dynamics.K
        self.reshapes = reshapes
        self.xs = like.new_empty(K + 1, num, dynamics.n, dtype=torch.float64)
        self.paces = like.new_ones(K)
        if model.control.network is not None:
            self.features = like.new_zeros(K, num, model.control.learned.size)
            self.learned, self.surprise = like.new_zeros(2, K, num, model.control.learned.outputs)
            self.paces[: model.control.steered] = model.control.inputs.pace.flatten()[:K]
        # Whether the step can teach, whether its noise had the control's mean, and whether it lived.
        self._marks = like.new_zeros(K, num, 3, dtype=torch.float32)

    @property
    def marks(self) -> tuple[Tensor, ...]:
        return self._marks.bool().unbind(2)

    def stages(self, system: System) -> Stages:
        control, proposal, steps = self.control, cast(ControlledProposal, system.proposal), system.steps
        path = Kernel(_state, steps, rows=range(len(steps)), records={"xs": self.xs})
        if control.network is None:
            return [path]
        is_free = torch.ones_like(self.paces, dtype=torch.bool)
        is_free[[k for k in self.condition.dictated if 0 <= k < len(is_free)]] = False
        is_centred = is_free.clone()
        is_centred[-1] &= proposal.last_potential is None
        tables: dict[str, Any] = {"projector": control.projector, "reshapes": self.reshapes}
        tables |= {"is_free": is_free[:, None], "is_centred": is_centred[:, None]}
        tables |= {} if proposal.reaches and proposal.rests else {"was_reached": None}
        records = {name: getattr(self, name) for name in ("learned", "surprise")} | {
            "seen": self.features,
            "marks": self._marks,
        }
        return [path, Kernel(_lesson, range(control.steered), tables, records=records)]


def _state(x: Tensor) -> dict[str, Tensor]:
    return {"xs": x}


def _lesson(
    projector: Projector | None,
    is_free: Tensor,
    is_centred: Tensor,
    reshapes: bool,
    was_reached: Tensor | None,
    law: GaussianLaw,
    guided: GaussianLaw,
    features: Tensor,
    reshaping: Tensor,
    noise: Tensor,
    sigma: Sigma,
    component: Tensor,
    log_weights: Tensor,
) -> dict[str, Tensor]:
    surprise, scores = noise - law.mean, torch.zeros_like(reshaping)
    if reshapes and reshaping.shape[1]:
        scores = scale_scores(law.whiten(surprise), reshaping.shape[1]).clamp_max(_LARGEST_SCORE)
        scores = torch.where(is_free, scores, 0)
    is_alive = log_weights > -math.inf
    is_open = torch.ones_like(is_alive) if was_reached is None else ~was_reached
    return {
        "learned": torch.cat([law.mean - guided.mean, reshaping], 1),
        "surprise": torch.cat([surprise if projector is None else projector(sigma, surprise), scores], 1),
        "seen": features,
        "marks": torch.stack([is_open, is_centred & (component <= CONTROLLED), is_alive], 1),
    }


def learn(
    trainer: Trainer, trace: Trace, weights: Tensor, updates: int, rates: tuple[float, float] = (0, 0)
) -> None:
    """`weights` `(N,)` or `(K, N)` average one, which is the baseline."""
    if not updates or not weights.any():
        return
    like, dynamics = trace.learned, trainer.model.dynamics
    is_open, is_centred, is_alive = trace.marks
    weights, baseline = weights.to(like) * is_open, (is_centred & is_open).to(like)
    baseline[1:] *= is_alive[:-1]
    larger = torch.maximum(weights, baseline)
    if not larger.any():
        return
    pull = weights.sub_(baseline).div_(larger.clamp_min(1e-30))
    residuals = trace.learned.addcmul_(trace.surprise, pull[..., None])
    residuals /= dynamics.clock.diff()[: len(like), None, None].sqrt().to(like)
    points = trainer.select(trace.features, residuals, trace.paces, larger, updates)
    trainer.regress_fading(points, rates)
