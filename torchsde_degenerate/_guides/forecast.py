"""The guide to one observation at the end, for any y: a Kalman smoother for a linear approximation.

The drift is regressed on the state along trial paths, so no derivative is needed. That gives, at step k,
a forecast of G(X_K) that is linear in the step's standard noise w:

    y = forecast(x) + F w + N(0, C),    F = √h H L σ(x),

where L carries the next state to the end, H is G's slope, and C holds the later noise, the observation's
noise and the measured error of the approximation. The law of w given y is the guide's proposal. It is
exact for a linear SDE, and for any smooth one in the last steps, where the control is stiffest.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.calculus import jacobian, zeroed
from .._base.limits import CACHE_VALUES
from .._base.linalg import cholesky_pair, for_rows, log_diagonal, matvec
from .._compile.trees import mapped, row_of
from .._conditions.observation import Observation, Reading
from .._sde.chain import Chain
from .._sde.transitions import Transition
from .._smc.laws import LowRankScale
from .guide import Advice

_JITTER = 1e-10  # Relative to its diagonal, which keeps a covariance positive definite.
_DISTRUST = 1.6  # The distance, in units of 1 / `reach`, at which trust has fallen to nothing.


class Gain(NamedTuple):
    """One step's algebra, with A Aᵀ = C + F Fᵀ and B Bᵀ = C. The leading axis is N or 1."""

    whiten: Tensor  # A⁻¹. The mean of w is rowsᵀ z, with z = A⁻¹ (y − forecast).
    rows: Tensor  # A⁻¹ F.
    shrink: Tensor  # (A + B)⁻¹ F. S = I − rowsᵀ shrink is a square root of w's covariance,
    grow: Tensor  # and S⁻¹ = I + shrinkᵀ grow, with grow = B⁻¹ F.
    log_shrink: Tensor  # log det S.
    log_width: Tensor  # log det A.
    slope: Tensor | None = None  # H, where it is not already part of L.


class Tables(NamedTuple):
    """By step. They forecast p numbers: G itself if it is affine, and otherwise the state."""

    offset: Tensor  # The forecast is offset + on_state x + (h + persistence) ∘ L b.
    on_state: Tensor
    carry: Tensor  # L.
    persistence: Tensor  # For how long the part of the drift that the line misses goes on acting.
    centre: Tensor  # Of the trial states.
    reach: Tensor  # The reciprocal of the distance from there at which the line is no longer believed.
    future: Tensor  # The covariance that later noise adds, (K, p, p).
    present: Tensor  # The usual variance that this step adds, (K, p).
    bias: Tensor
    rest: Tensor  # The covariance of the observation's noise and the approximation's error.
    floor: Tensor  # The least step for differences of G.


@dataclass
class ForecastStep:
    """A `ForecastGuide` as a kernel's tables, or one row of them.

    Attributes:
        reading: G, unless the `tables` forecast it directly.
        near: How far along the grid the step is, if σ depends on the state.
        whole: The step's length, of which a transition may take only the rest.
        shared: The gain, if all states have the same.
    """

    tables: Tables
    columns: Tensor
    reading: Reading | None
    near: Tensor | None
    whole: Tensor
    shared: Gain | None

    def advise(self, transition: Transition, y: Tensor) -> Advice:
        """Unless the SDE is linear, trust falls to zero far from the trial paths.

        A guide that pushed on there would turn back every path of a mode that its trial paths missed.
        """
        z, gain = self.surprise(transition, y)
        distance = (
            ((transition.x - self.tables.centre) * self.tables.reach).abs().amax(1, keepdim=True).detach()
        )
        z = z * distance.clamp_max_(_DISTRUST).square_().square_().square_().neg_().exp_().to(z)
        scale = LowRankScale(gain.rows, gain.shrink, gain.grow, gain.log_shrink)
        return Advice(matvec(gain.rows.mT, z), scale, z)

    def surprise(self, transition: Transition, y: Tensor) -> tuple[Tensor, Gain]:
        """z, and the gain."""
        forecast, H = self.forecast(transition)
        gain, wanted = self.gain(transition, H), y.index_select(1, self.columns[0]) - self.tables.bias
        return zeroed(matvec(gain.whiten, for_rows(wanted, forecast).to(forecast) - forecast)), gain

    def forecast(self, transition: Transition) -> tuple[Tensor, Tensor | None]:
        """The forecast of G, and H where it is not already part of L."""
        tables, x = self.tables, transition.x
        pull = (tables.persistence + transition.h).to(x) * matvec(tables.carry.to(x), transition.b)
        forecast = tables.offset.to(x) + matvec(tables.on_state.to(x), x) + pull
        if self.reading is None:
            return forecast, None
        variance = tables.future[0].diagonal() + tables.present[0]
        return through_observe(self.reading, self.columns[0], forecast, variance, tables.floor[0])

    def gain(self, transition: Transition, H: Tensor | None) -> Gain:
        like, tables = transition.x, self.tables
        if self.shared is not None:
            return Gain(*(one.to(like) for one in self.shared[:-1]))
        F, C = transition.sigma.left(tables.carry) * transition.h**0.5, tables.future
        if self.near is not None:
            # Near the end, later noise is as strong as it is here; far from it, as it usually is.
            ratio = F.detach().square().sum(2) * (self.whole / transition.h) / tables.present
            scale = (self.near * torch.where(ratio.isfinite(), ratio, 1) + 1 - self.near).sqrt()
            C = C * scale[:, :, None] * scale[:, None]
        if H is not None:
            F, C = H.double() @ F, H.double() @ C @ H.double().mT
        gain = Gain(*_gain_parts(F, C + tables.rest, like))
        return gain if H is None else gain._replace(slope=H.to(like))


@dataclass(frozen=True)
class ForecastGuide:
    """Steers the `columns` of G. `is_additive` says that σ was the same on all trial paths."""

    chain: Chain
    observation: Observation
    columns: Tensor
    is_affine: bool
    is_additive: bool
    tables: Tables

    paces = None

    @property
    def num_inputs(self) -> int:
        return len(self.columns)

    @property
    def steered(self) -> int:
        return self.chain.dynamics.K

    def by_step(self, with_inputs: bool) -> ForecastStep:
        return self._steps

    def advise(self, k: int, transition: Transition, y: Tensor, with_inputs: bool = True) -> Advice:
        return self._at(k, transition).advise(transition, y)

    def select(self, rows: Tensor) -> ForecastGuide:
        return self

    def surprise(self, k: int, transition: Transition, y: Tensor) -> tuple[Tensor, Gain]:
        return self._at(k, transition).surprise(transition, y)

    def gain(self, k: int, transition: Transition) -> Gain:
        step = self._at(k, transition)
        return step.gain(transition, None if self.is_affine else step.forecast(transition)[1])

    def sensitivity(self, k: int, gain: Gain) -> Tensor:
        """−∂z/∂(next state), `(N or 1, k, n)`."""
        carry = self._carry(k).to(gain.whiten)
        return gain.whiten @ (carry if gain.slope is None else gain.slope @ carry)

    def _carry(self, k: int) -> Tensor:
        return self.tables.carry[min(k, len(self.tables.carry) - 1)]

    def _at(self, k: int, transition: Transition) -> ForecastStep:
        step = row_of(self._steps, k)
        return step if transition.h == self.chain.dynamics.hs[k] else replace(step, shared=None)

    @cached_property
    def _steps(self) -> ForecastStep:
        clock = self.chain.dynamics.clock[:, None]
        with torch.inference_mode(False), torch.no_grad():
            step = ForecastStep(
                self.tables._replace(floor=self.tables.floor[None]),
                self.columns[None],
                None if self.is_affine else self.observation.reading(self.columns[:0]),
                None if self.is_additive else (clock[:-1] - clock[0]) / (clock[-1] - clock[0]),
                clock.diff(dim=0),
                self._shared_gains() if self.is_additive and self.is_affine else None,
            )
            return mapped(lambda table: table[:, None], step)

    def _shared_gains(self) -> Gain:
        """Those of all steps, a block at a time."""
        dynamics, tables, blocks = self.observation.dynamics, self.tables, []
        x = self.observation.pool.states[:1].clone()
        size = 1 + CACHE_VALUES // (len(self.columns) * dynamics.d)
        for steps in torch.arange(dynamics.K, device=x.device).split(size):
            Fs = [self.chain.at(k, x)[1].left(self._carry(k)[None]) for k in steps.tolist()]
            F = torch.cat(Fs) * dynamics.clock.diff()[steps, None, None].sqrt()
            blocks.append(_gain_parts(F, tables.future[steps] + tables.rest[steps], x))
        return Gain(*map(torch.cat, zip(*blocks)))


def _gain_parts(F: Tensor, C: Tensor, like: Tensor) -> list[Any]:
    """The fields of a `Gain`, but for its slope."""
    if F.shape[1] == 1:
        B, A = C.sqrt(), (C + F.square().sum(2, keepdim=True)).sqrt()
        parts = [1 / A, F / A, F / (A + B), F / B]
    else:
        step = F @ F.mT
        C = C + torch.diag_embed(_JITTER * (C + step).diagonal(0, 1, 2))
        (B, narrow), (A, whiten) = cholesky_pair(C), cholesky_pair(C + step)
        parts = [whiten, whiten @ F, torch.linalg.solve_triangular(A + B, F, upper=False), narrow @ F]
    log_a, log_b = log_diagonal(A), log_diagonal(B)
    parts += [log_b - log_a, log_a]
    sound = (log_a + log_b).isfinite()
    # Where the forecast overflows, there is no advice.
    return [torch.where(sound.view(-1, *[1] * (part.ndim - 1)), part, 0).to(like) for part in parts]


def through_observe(
    reading: Callable[[Tensor], Tensor], columns: Tensor, state: Tensor, variance: Tensor, floor: Tensor
) -> tuple[Tensor, Tensor]:
    """G and H at a forecast of the state, with H a secant over the `variance` still to come."""

    def observe(x: Tensor) -> Tensor:
        return reading(x).index_select(1, columns)

    with torch.no_grad():
        slopes = jacobian(observe, state.detach(), (0.5 * variance.sqrt() + floor).to(state), len(columns))
    return observe(state), zeroed(slopes)
