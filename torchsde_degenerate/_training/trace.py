"""Learning from the control's own paths, weighted back to the conditioned law.

The target is ΔB/h under the weights w. Since the proposal's own ΔB/h has mean u, a baseline b may be
taken off: u + (w − b)/max(w, b) (ΔB/h − u), weighted by max(w, b), has the same fixed point, and its noise
vanishes as the weights become equal. Nothing here needs a derivative.
"""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .._proposals.candidates import CandidateLaw
from .._proposals.control import scale_scores
from .._proposals.defensive import COMPONENT, CONTROLLED, Shares
from .._proposals.model import Model
from .._proposals.proposal import controlled_part
from .._sde.chain import START
from .._smc.protocols import Condition, Particles
from .regression import Trainer

UPDATES = 60  # Between fresh paths.
_LARGEST_SCORE = 12.0  # That of noise at four sds, beyond which one step would decide a variance.
EXPLORING = Shares(free=1 / 32, amplified=1 / 8, kicked=1 / 24)


class Trace:
    """An observer that keeps, for each of `steps` steps of `num` paths, what the regression needs."""

    def __init__(
        self, model: Model, condition: Condition, num: int, steps: int | None = None, reshapes: bool = True
    ) -> None:
        dynamics, like = model.dynamics, model.dynamics.like
        self.control, self.condition, K = model.control, condition, steps or dynamics.K
        self.reshapes = reshapes
        self.xs = like.new_empty(K + 1, num, dynamics.n, dtype=torch.float64)
        self.is_open = like.new_ones(K, num, dtype=torch.bool)  # Whether the step has anything to teach.
        self.is_centred = torch.zeros_like(self.is_open)  # Whether its noise had the control's mean.
        self.is_alive = torch.ones_like(self.is_open)  # After it.
        self.paces = [1.0] * K
        if model.control.network is not None:
            self.features = like.new_empty(K, num, model.control.learned.size)
            self.learned, self.surprise = like.new_zeros(2, K, num, model.control.learned.outputs)

    def __call__(self, k: int, particles: Particles) -> None:
        self.xs[k + 1] = particles.x
        if k == START:
            return
        torch.gt(particles.log_weights, -math.inf, out=self.is_alive[k])
        if self.control.network is None or particles.noise is None:
            return
        law = controlled_part(particles.law)
        if law.rows is None:
            self.features[k], self.paces[k] = law.features, law.pace
        else:
            self.is_open[k].zero_().index_fill_(0, law.rows, True)
            if len(law.rows):
                self.features[k].index_copy_(0, law.rows, law.features)
                self.paces[k] = law.pace
        d, surprise = law.mean.shape[1], particles.noise - law.mean
        self.learned[k, :, :d] = law.mean if law.guided is None else law.mean - law.guided
        self.surprise[k, :, :d] = self.control.project(law.transition, surprise)
        if law.reshaping is not None:
            self.learned[k, :, d:] = law.reshaping
            if self.reshapes and not self.condition.dictates(k):
                scores = scale_scores(law.whiten(surprise), law.reshaping.shape[1])
                self.surprise[k, :, d:] = scores.clamp_max(_LARGEST_SCORE)
        if not self.condition.dictates(k) and not isinstance(particles.law, CandidateLaw):
            self.is_centred[k] = particles.memory.get(COMPONENT, CONTROLLED) <= CONTROLLED


def learn(
    trainer: Trainer, trace: Trace, weights: Tensor, updates: int, rates: tuple[float, float] = (0, 0)
) -> None:
    """`weights` `(N,)` or `(K, N)` average one, which is the baseline."""
    if not updates or not weights.any():
        return
    like, dynamics = trace.learned, trainer.model.dynamics
    weights, baseline = weights.to(like) * trace.is_open, (trace.is_centred & trace.is_open).to(like)
    baseline[1:] *= trace.is_alive[:-1]
    larger = torch.maximum(weights, baseline)
    if not larger.any():
        return
    pull = weights.sub_(baseline).div_(larger.clamp_min(1e-30))
    residuals = trace.learned.addcmul_(trace.surprise, pull[..., None])
    residuals /= dynamics.clock.diff()[: len(like), None, None].sqrt().to(like)
    points = trainer.select(trace.features, residuals, like.new_tensor(trace.paces), larger, updates)
    trainer.regress_fading(points, rates)
