"""The SDE on a grid, as a Markov chain that is driven by standard noise w ~ N(0, I).

Whatever the scheme, a step is X_{k+1} = X_k + h b + √h σ w, plus a small skew where σ depends on the state. h
is the step of the grid's common clock, and b and σ are the scheme's, not the SDE's own. States are float64
whatever the user's dtype, so that a small drift is not lost under a large state.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from .._base.guarding import guarded
from .._base.inputs import check_shape
from .._base.linalg import row_sums
from .._base.random import normal
from .._base.tracing import Function, tracing
from .context import Context, by_row
from .dynamics import Dynamics, scale_noise
from .grid import Grid
from .noise import Dense, Diagonal, Sigma
from .start import Start

START = -1  # The step that draws X_0.
_INSIDE, _MOST_INSIDE = 1e-4, 0.01  # Of a step: how far within it its ends are, in case the SDE jumps there.

Change = Callable[[Tensor, Tensor], Tensor]
Skew = Callable[[Tensor, Tensor, Tensor | None], Tensor]


@dataclass
class Transition:
    """One step from the states `x`, whose `groups` are as in `Context`. Guides steer by N(`mean`, h σ σᵀ)."""

    x: Tensor
    b: Tensor
    sigma: Sigma
    h: float
    d: int
    skew: Skew | None = None
    groups: Tensor | None = None

    def __post_init__(self) -> None:
        self.mean = torch.add(self.x, self.b, alpha=self.h)

    def next(self, noise: Tensor) -> Tensor:
        x = torch.add(self.mean, self.sigma.apply(noise), alpha=math.sqrt(self.h))
        return x if self.skew is None else x + self.skew(self.mean, noise, self.groups)

    def select(self, rows: Tensor) -> Transition:
        x, b = self.x.index_select(0, rows), self.b.index_select(0, rows)
        groups = None if self.groups is None else by_row(self.groups, self.x)[rows]
        return Transition(x, b, self.sigma.select(rows), self.h, self.d, self.skew, groups)

    def log_density(self, noise: Tensor) -> Tensor:
        return standard_log_density(noise)


Move = Transition | Start


def standard_log_density(noise: Tensor) -> Tensor:
    return -0.5 * (row_sums(noise.square()) + noise.shape[1] * math.log(2 * math.pi))


def _unbound(times: Tensor | None) -> Sequence[Any]:
    """An SDE that does not read the time gets none."""
    return [None] * 4 if times is None else times.unbind()


class _Stages(NamedTuple):
    """`(K, subjects, ...)`."""

    times: Tensor  # As a scheme takes them.
    lengths: Tensor  # For how long each has drift, the root of how long it has noise, and their shares.
    changes: Tensor  # Whether it begins with an intervention.


@dataclass(frozen=True)
class Chain:
    """`dynamics` is on the common clock of the `grid`. `change` is what an intervention does."""

    dynamics: Dynamics
    start: Start
    grid: Grid
    change: Change | None = None
    _shared: dict[str, Any] = field(default_factory=dict, init=False, repr=False)  # With its other contexts.

    @classmethod
    def on(
        cls,
        grid: Grid,
        sde: Any,
        start: Start,
        names: Any = None,
        noise_size: int | None = None,
        change: Change | None = None,
    ) -> Chain:
        dynamics = Dynamics(sde, start.example, grid.ts, names, noise_size, start.context.effect_size)
        return cls(dynamics, start.within(replace(start.context, places=grid.places)), grid, change)

    def regridded(self, grid: Grid) -> Chain:
        return Chain.on(
            grid, self.dynamics.sde, self.start, self.dynamics.names, self.dynamics.d, self.change
        )

    @property
    def context(self) -> Context:
        return self.start.context

    def within(self, context: Context) -> Chain:
        """For other groups, of the same subjects."""
        chain = copy.copy(self)
        vars(chain)["start"] = self.start.within(context)
        return chain

    @property
    def largest(self) -> float:
        return torch.finfo(self.dynamics.like.dtype).max

    def move(self, k: int, x: Tensor, groups: Tensor | None = None) -> Move:
        """The `transition`, or at step −1 the start."""
        if k != START:
            return self.transition(k, x, groups)
        return self.start.for_groups(by_row(self.context.blocks(groups, x), x))

    def transition(self, k: int, x: Tensor, groups: Tensor | None = None) -> Transition:
        groups = self.context.blocks(groups, x) if self.context.size > 1 else None
        skew = partial(self._skew, k) if k in self._skewed else None
        return Transition(x, *self.at(k, x, groups), self.dynamics.hs[k], self.dynamics.d, skew, groups)

    def at(self, k: int, x: Tensor, groups: Tensor | None = None) -> tuple[Tensor, Sigma]:
        """b and σ. Where the SDE raises an error, b is NaN, so that the path counts as blown up."""
        moved = self._intervened(k, x, groups)
        if self._is_plain:
            times, duration, root = self._plain_stages[k]
            coefficients = partial(self.grid.steps.scheme.coefficients, self.dynamics, times, duration)
            (b, sigma), failed = guarded(coefficients, moved, self._safe)
            b = b if failed is None else b.masked_fill(failed[:, None], torch.nan)
            h = self.dynamics.hs[k]
            b = b if duration == h else b * (duration / h)
            sigma = sigma if root == math.sqrt(h) else sigma.scaled(root / math.sqrt(h))
        else:
            b, sigma = self._coefficients(k, moved, self.context.blocks(groups, x))
        return b if moved is x else torch.add(b, moved - x, alpha=1 / self.dynamics.hs[k]), sigma

    def across(self, first: int, xs: Tensor) -> tuple[Tensor, Tensor]:
        """b and σ as a matrix at `xs` `(steps, N, n)`, from step `first` on, in one call if possible.

        The leading axes of σ are those of `xs`, or ones where all share it.
        """
        if (count := len(xs)) == 1 or not self._takes_many_times(xs):
            drifts, sigmas = zip(*(self.at(k, x) for k, x in enumerate(xs, first)))
            return torch.stack(drifts), torch.stack(
                torch.broadcast_tensors(*(one.matrix() for one in sigmas))
            )
        groups, moved = self.context.blocks(None, xs[0]), xs
        if self.change is not None:
            moved = torch.stack([self._intervened(k, x, None) for k, x in enumerate(xs, first)])
        steps = torch.arange(first, first + count, device=xs.device).repeat_interleave(len(groups))
        b, sigma = self._coefficients(steps, moved.flatten(0, 1), groups.repeat(count))
        b, matrix = b.reshape(xs.shape), sigma.matrix()
        if moved is not xs:
            b = b + (moved - xs) / self.dynamics.clock.diff()[first:][:count, None, None]
        return b, matrix[None] if len(matrix) == 1 else matrix.unflatten(0, xs.shape[:2])

    def simulate(
        self, num: int, generator: torch.Generator, dtype: torch.dtype, steps: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """The SDE's own paths `(steps + 1, N, n)`, and their increments. Some may have blown up."""
        dynamics = self.dynamics
        noise = normal((steps or dynamics.K, num, dynamics.d), dynamics.like, generator).to(dtype)
        return self.replay(scale_noise(dynamics, noise), generator), noise

    def replay(self, dB: Tensor, generator: torch.Generator) -> Tensor:
        """The paths that the increments `dB` drive from the start."""
        xs = dB.new_empty(len(dB) + 1, dB.shape[1], self.dynamics.n)
        xs[0] = self.start.draw(dB.shape[1], generator)
        with tracing():
            for k, (increment, h) in enumerate(zip(dB, self.dynamics.hs)):
                xs[k + 1] = self.transition(k, xs[k]).next(increment / math.sqrt(h))
        return xs

    def probe(self, x: Tensor, times: Tensor | None = None) -> list[Tensor]:
        """What the user's own code gives at the states `x`, outside any group. By default, at all times."""
        dynamics, x, results = self.dynamics, x[:, : self.dynamics.size], []
        every = dynamics.times if dynamics.reads_time else dynamics.times[:1]
        for t in every if times is None else times:
            b, sigma = guarded(partial(dynamics.given, t), x, self._safe)[0]
            results += [b, sigma.values()]
        for t in self._stages.times[self._stages.changes][:, 0].unique() if times is None else ():
            results += guarded(partial(self._changed, t=t), x, self._safe)[0]
        return [torch.cat([one.flatten() for one in results])]

    def _takes_many_times(self, xs: Tensor) -> bool:
        """An SDE that reads the time must be mapped over it, which one row is enough to try."""
        if self.dynamics.reads_time and self.context.maps("sde", over_groups=False):
            first = xs.new_zeros(1, dtype=torch.long)
            self._coefficients(first, xs[0, :1], first)
        return not self.dynamics.reads_time or self.context.maps("sde", over_groups=False)

    def _coefficients(self, steps: Tensor | int, x: Tensor, groups: Tensor) -> tuple[Tensor, Sigma]:
        """With each block in its own group, and at its own step."""
        b, g = self._staged(self._stage_coefficients, steps, groups, x)
        sigma: Sigma = Diagonal(g) if self.dynamics.diagonal else Dense(g)
        if effects := self.dynamics.n - self.dynamics.size:
            return pad(b, (0, effects)), Dense(pad(sigma.matrix(), (0, 0, 0, effects)))
        return b, sigma

    def _skew(self, k: int, mean: Tensor, noise: Tensor, groups: Tensor | None) -> Tensor:
        (values,) = self._staged(self._stage_skew, k, self.context.blocks(groups, mean), mean, noise)
        effects = mean.shape[1] - values.shape[1]
        return pad(values.nan_to_num(0), (0, effects)) if effects else values.nan_to_num(0)

    def _stage_coefficients(self, x: Tensor, lengths: Tensor, times: Tensor | None = None) -> list[Tensor]:
        duration, _, share, root_share = lengths.split(1, 1)
        b, sigma = self.grid.steps.scheme.coefficients(self.dynamics, _unbound(times), duration, x)
        sigma = sigma.scaled(root_share) if self.grid.subjects > 1 else sigma
        return [b * share, sigma.values() if self.dynamics.diagonal else sigma.matrix()]

    def _stage_skew(
        self, mean: Tensor, lengths: Tensor, noise: Tensor, times: Tensor | None = None
    ) -> list[Tensor]:
        return [self.grid.steps.scheme.skew(self.dynamics, _unbound(times), lengths[:, 1:2], mean, noise)]

    def _staged(
        self, function: Function, steps: Tensor | int, groups: Tensor, x: Tensor, *more: Tensor
    ) -> Sequence[Tensor]:
        """`function(states, lengths, *more, times)`, with each block's own stage."""
        context, stages, (states, z), times = self.context, self._stages, self.dynamics.parted(x), None
        if isinstance(steps, int) and self.grid.subjects == 1:
            lengths = stages.lengths[steps]
            if self.dynamics.reads_time and context.varies("sde") and context.maps("sde", over_groups=True):
                times = stages.times[steps].expand(len(groups), -1)  # So that a trace can serve every step.
            elif self.dynamics.reads_time:
                function = partial(function, times=stages.times[steps, 0])
        else:
            places = steps, context.subject_of(groups) % self.grid.subjects
            lengths = by_row(stages.lengths[places], x)
            times = stages.times[places] if self.dynamics.reads_time else None
        return context.guarded_call("sde", function, [states, lengths, *more], self._safe, groups, z, times)

    def _intervened(self, k: int, x: Tensor, groups: Tensor | None) -> Tensor:
        if k not in self._intervening:
            return x
        groups, (states, z) = self.context.blocks(groups, x), self.dynamics.parted(x)
        places = k, self.context.subject_of(groups) % self.grid.subjects
        times, is_due = self._stages.times[places][:, 0], by_row(self._stages.changes[places], x)
        if self.grid.subjects == 1:
            call = partial(self._changed, t=times[0]), [states], self._safe, groups, z
            (moved,) = self.context.guarded_call("sde", *call)
        else:
            (moved,) = self.context.guarded_call("sde", self._changed, [states], self._safe, groups, z, times)
        return torch.cat([torch.where(is_due[:, None], moved, states), z], 1)

    def _changed(self, x: Tensor, t: Tensor) -> list[Tensor]:
        """Coordinates that the intervention leaves alone keep their digits."""
        before = self.dynamics.shown(x)
        after = before if self.change is None else self.change(t, before.clone())
        check_shape(after, "The result of the interventions' change(t, x)", before.shape)
        return [torch.where((after == before).flatten(1), x, after.flatten(1).to(x))]

    @property
    def _is_plain(self) -> bool:
        return self.grid.subjects == 1 and not self.context.effects and not self.context.varies("sde")

    @cached_property
    def _safe(self) -> Tensor:
        return self.start.example.flatten(1)

    @property
    def _skewed(self) -> frozenset[int]:
        """A step that ends on a datum stays Gaussian, to be steered onto it. One a datum leaves the order."""
        if "skewed" not in self._shared:
            steps = range(self.dynamics.K) if self.grid.steps.scheme.skews(self.dynamics) else ()
            self._shared["skewed"] = frozenset(steps) - {node - 1 for node in self.grid.nodes}
        return self._shared["skewed"]

    @property
    def _intervening(self) -> frozenset[int]:
        if "intervening" not in self._shared:
            self._shared["intervening"] = frozenset(self.grid.changes.any(1).nonzero()[:, 0].tolist())
        return self._shared["intervening"]

    @property
    def _stages(self) -> _Stages:
        if "stages" not in self._shared:
            grid, like = self.grid, self.dynamics.times
            with torch.inference_mode(False):
                begin, end, durations = (
                    grid.drift_clock[:-1],
                    grid.drift_clock[1:],
                    grid.drift_clock.diff(dim=0),
                )
                rounding = 8 * torch.finfo(like.dtype).eps * torch.maximum(begin.abs(), end.abs())
                inside = rounding.clamp(_INSIDE * durations, _MOST_INSIDE * durations)
                times = torch.stack([begin, begin + inside, (begin + end) / 2, end - inside], 2).to(like)
                roots, hs = grid.noise_clock.diff(dim=0).sqrt(), grid.ts.diff()[:, None]
                lengths = torch.stack([durations, roots, durations / hs, roots / hs.sqrt()], 2).to(
                    like.device
                )
                self._shared["stages"] = _Stages(times, lengths, grid.changes[:-1].to(like.device))
        return self._shared["stages"]

    @property
    def _plain_stages(self) -> list[tuple[tuple[Tensor, ...], float, float]]:
        """Those of the first subject, in lists, which are far faster to index."""
        if "plain" not in self._shared:
            with torch.inference_mode(False):
                times = zip(*(one.unbind() for one in self._stages.times[:, 0].T))
            self._shared["plain"] = list(zip(times, *self._stages.lengths[:, 0, :2].T.tolist()))
        return self._shared["plain"]
