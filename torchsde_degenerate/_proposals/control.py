"""The whole control, u = P (guide + network), and the law of a step's noise that it gives."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from .._base.calculus import zeroed
from .._base.inputs import check_shape
from .._base.linalg import by_row, for_rows, row_sums
from .._compile.scan import FLAG, Handler, Hook, Kernel, Stages
from .._compile.state import State
from .._compile.trees import mapped, row_of
from .._conditions.route import REACHED_AT
from .._guides.guide import Advice, Guide, StepGuide
from .._guides.smoother import SeriesGuide
from .._sde.chain import Chain
from .._sde.noise import Dense, Diagonal, Sigma
from .._sde.transitions import Transition
from .._smc.laws import GaussianLaw, TriangularScale, lower_entries
from .network import ControlNetwork, Moment

ControlFunction = Callable[[Tensor, Tensor, Tensor], Tensor]

_MOST_RESHAPING = 0.8  # A law much narrower than the truth would give weights of infinite variance.
_MOST_PROJECTED = 64  # Entries of σ, up to which factoring it for each path is cheap.


@dataclass
class Projector:
    """v ↦ P v, with σ's rank judged in its own `dtype`. For a large σ, `dynamics` does that."""

    dtype: torch.dtype
    dynamics: Any

    def __call__(self, sigma: Sigma, v: Tensor) -> Tensor:
        if self.dynamics is not None:
            return self.dynamics.projection(sigma)(v).to(v)
        return (
            (sigma if isinstance(sigma, Diagonal) else Dense(sigma.matrix().to(self.dtype)))
            .projection()(v)
            .to(v)
        )


class Inputs(NamedTuple):
    """What a step's features need beside the guide's advice, as a kernel's tables or one row of them."""

    moment: Moment
    pace: Tensor
    drift_gain: Tensor | None  # For a network that sees each channel's own guide and drift.

    def __call__(
        self, advice: Advice | None, transition: Transition, y: Tensor, flag: Tensor | None
    ) -> tuple[GaussianLaw, Tensor]:
        """The guide's law, and the features. `flag` `(N, 1)` marks the paths that have met `reach`."""
        law, x = _guided(advice, transition), transition.x
        extra = [one for one in (advice and advice.inputs, flag) if one is not None]
        if self.drift_gain is not None:
            extra += [law.mean / (self.pace * transition.h**0.5), zeroed(transition.b) * self.drift_gain]
        return law, self.moment.features(x, for_rows(y, x), torch.cat(extra, 1) if extra else None)


@dataclass(frozen=True)
class Control:
    """A guide, a network, both or neither.

    Attributes:
        is_external: The network was trained elsewhere. It takes raw inputs, and needs no guide.
        projects: Whether P is worth applying while sampling. Any u has exact weights.
    """

    chain: Chain
    guide: Guide | None
    network: ControlFunction | None = None
    is_external: bool = False
    projects: bool = True

    @property
    def learned(self) -> ControlNetwork:
        if not isinstance(self.network, ControlNetwork):
            raise TypeError("This control is not a ControlNetwork.")
        return self.network

    @property
    def steered(self) -> int:
        """The number of steps that it steers."""
        return self.guide.steered if self.guide else 0 if self.network is None else self.chain.dynamics.K

    @property
    def projector(self) -> Projector | None:
        dynamics = self.chain.dynamics
        is_large = dynamics.n * dynamics.d > _MOST_PROJECTED
        return Projector(dynamics.like.dtype, dynamics if is_large else None) if self.projects else None

    @cached_property
    def inputs(self) -> Inputs:
        """By step."""
        with torch.inference_mode(False):
            inputs = self._inputs_at(self.chain.dynamics.ts[: self.steered], slice(None))
            return mapped(lambda one: one[:, None].clone(), inputs)

    def stages(self, y: Tensor, reaches: bool, rests: bool, on_nan: Handler) -> Stages:
        """They set the "law". With `rests`, nothing is left to steer for once a path has met `reach`."""
        chain, steps = self.chain, range(self.steered)
        if self.is_external:
            return [Hook(partial(self._external, y, on_nan), range(chain.dynamics.K))]
        if self.network is None and isinstance(self.guide, SeriesGuide) and self.guide.is_muted:
            return [Kernel(_unsteered, range(chain.dynamics.K))]
        stages = [Kernel(_unsteered, range(len(steps), chain.dynamics.K))]
        tables = {
            "guide": self.guide and self.guide.by_step(self.network is not None),
            "h": chain.hs,
            "y": y[None],
        }
        if self.network is None:
            return [*stages, Kernel(_advised, steps, tables)]
        return [
            *stages,
            Kernel(
                _featured, steps, tables | {"inputs": self.inputs} | ({} if reaches else {REACHED_AT: None})
            ),
            Hook(partial(self._outputs, reaches and rests), steps),
            Kernel(
                _learned,
                steps,
                {"gain": self.inputs.pace * chain.hs[: len(steps)].sqrt(), "projector": self.projector},
                on_flag=on_nan,
            ),
        ]

    def at(self, t: float, x: Tensor, y: Tensor, flag: Tensor | None) -> Tensor:
        """P u at any time. Times within rounding of the grid count as on it."""
        dynamics = self.chain.dynamics
        ts, k = dynamics.ts, int((dynamics.ts - t).abs().argmin())
        on_grid = abs(t - float(ts[k])) <= 1e-3 * dynamics.hs[min(k, dynamics.K - 1)]
        k = min(k if on_grid else max(k - (t < ts[k].item()), 0), dynamics.K - 1)
        # The last step is always taken whole, which keeps u finite at T.
        h = dynamics.hs[k] if on_grid or k + 1 == dynamics.K else float(ts[k + 1]) - t
        transition = Transition(x, *dynamics(dynamics.times.new_tensor(t), x), h)
        shift = self.shift(k, transition, y, flag, None if on_grid else t)
        return dynamics.projection(transition.sigma)(shift / math.sqrt(h))

    def shift(
        self, k: int, transition: Transition, y: Tensor, flag: Tensor | None, t: float | None = None
    ) -> Tensor:
        """The mean of the noise, before P. At t_k, or at `t` within step k."""
        dynamics, x, root = self.chain.dynamics, transition.x, math.sqrt(transition.h)
        if self.is_external and self.network is not None:
            time, like = dynamics.times[k] if t is None else dynamics.times.new_tensor(t), dynamics.like
            u = self.network(time.to(like).expand(len(x)), dynamics.shown(x), by_row(y, x).to(like))
            return root * check_shape(u, "The control's output", (len(x), *dynamics.noise_shape)).flatten(
                1
            ).to(x)
        if k >= self.steered:
            return x.new_zeros(len(x), transition.d)
        advice = None if self.guide is None else self.guide.advise(k, transition, y, self.network is not None)
        if self.network is None:
            return _guided(advice, transition).mean
        inputs = row_of(self.inputs, k) if t is None else self._inputs_at(t, slice(k, k + 1))
        law, features = inputs(advice, transition, y, flag)
        return _corrected(law, self.learned.body(features), inputs.pace * root)[0].mean

    def _inputs_at(self, t: Tensor | float, steps: slice) -> Inputs:
        network, paces = self.learned, self.guide.paces if self.guide else None
        span = network.config["t1"] - network.config["t0"]
        pace = (network.scale(t) if paces is None else paces[steps]).double().reshape(-1, 1)
        return Inputs(network.moment(t), pace, None if network.channels is None else span * network.gain[:1])

    def _external(self, y: Tensor, on_nan: Handler, k: int, state: State) -> None:
        transition = cast(Transition, self.chain.current(k, state["x"], state))
        mean, projector = self.shift(k, transition, y, None), self.projector
        state["law"] = GaussianLaw(mean if projector is None else projector(transition.sigma, mean))
        if mean.sum().isnan():
            on_nan(k, state)

    def _outputs(self, rests: bool, k: int, state: State) -> None:
        network, features = self.learned, state["features"]
        if not rests or len(rows := (state[REACHED_AT] == math.inf).nonzero()[:, 0]) == len(features):
            state["outputs"] = network.body(features)
            return
        outputs = features.new_zeros(len(features), network.outputs)
        state["outputs"] = outputs.index_copy(0, rows, network.body(features[rows])) if len(rows) else outputs


def _guided(advice: Advice | None, transition: Transition) -> GaussianLaw:
    x = transition.x
    return (
        GaussianLaw(x.new_zeros(len(x), transition.d))
        if advice is None
        else GaussianLaw(advice.shift, (advice.scale,))
    )


def _corrected(guided: GaussianLaw, outputs: Tensor, gain: Tensor) -> tuple[GaussianLaw, Tensor]:
    """By the network's `outputs`. Also gives those that shape the covariance."""
    shift, reshaping = (outputs.to(guided.mean) * gain.to(guided.mean)).tensor_split(
        [guided.mean.shape[1]], 1
    )
    reshaping = reshaping.clamp(-_MOST_RESHAPING, _MOST_RESHAPING)
    own = [_learned_scale(reshaping, shift.shape[1])] if reshaping.shape[1] else []
    return GaussianLaw(guided.mean + shift, (*own, *guided.scales)), reshaping


def _unsteered(x: Tensor, sigma: Sigma) -> dict[str, Any]:
    return {"law": GaussianLaw(x.new_zeros(len(x), sigma.channels))}


def _advised(guide: StepGuide, h: Tensor, y: Tensor, x: Tensor, b: Tensor, sigma: Sigma) -> dict[str, Any]:
    transition = Transition(x, b, sigma, h)
    return {"law": _guided(guide.advise(transition, y), transition)}


def _featured(
    guide: StepGuide | None,
    h: Tensor,
    y: Tensor,
    inputs: Inputs,
    x: Tensor,
    b: Tensor,
    sigma: Sigma,
    reached_at: Tensor | None,
) -> dict[str, Any]:
    transition = Transition(x, b, sigma, h)
    known = {} if reached_at is None else {"was_reached": reached_at < math.inf}
    flag = known["was_reached"][:, None].to(x) if known else None
    guided, features = inputs(None if guide is None else guide.advise(transition, y), transition, y, flag)
    return {"guided": guided, "features": features, **known}


def _learned(
    gain: Tensor, projector: Projector | None, guided: GaussianLaw, outputs: Tensor, sigma: Sigma
) -> dict[str, Any]:
    law, reshaping = _corrected(guided, outputs, gain)
    law.mean = law.mean if projector is None else projector(sigma, law.mean)
    return {"law": law, "reshaping": reshaping, FLAG: row_sums(law.mean).isnan()}


def _learned_scale(outputs: Tensor, d: int) -> TriangularScale:
    return TriangularScale(outputs[:, :d] / math.sqrt(2), outputs[:, d:])


def scale_scores(xi: Tensor, count: int) -> Tensor:
    """The gradient of a step's log density in the `count` outputs that shape its covariance.

    `xi` is the step's standard noise. Each column has variance one.
    """
    entries = lower_entries(xi.shape[1]) if count > xi.shape[1] else []
    products = [xi[:, i : i + 1] * xi[:, j : j + 1] for i, j in entries]
    return torch.cat([(xi.square() - 1) / math.sqrt(2), *products], 1)
