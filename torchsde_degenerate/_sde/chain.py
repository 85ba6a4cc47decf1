"""The SDE on a grid, as a Markov chain that is driven by standard noise w ~ N(0, I).

Whatever the scheme, a step is X_{k+1} = X_k + h b + √h σ w, plus a small skew where σ depends on the state. h
is the step of the grid's common clock, and b and σ are the scheme's, not the SDE's own. States are float64
whatever the user's dtype, so that a small drift is not lost under a large state.
"""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._base.guarding import guarded, is_guarded
from .._base.inputs import check_shape
from .._base.linalg import by_row
from .._base.random import normal
from .._compile.kernels import MOST_ENTRIES
from .._compile.scan import Hook, Kernel, Random, Scan, Stages
from .._compile.state import State
from .._compile.trees import Grouped, row_of
from .calls import Call, side_by_side
from .context import Context
from .dynamics import Dynamics, mentions_time, scale_noise
from .grid import Grid
from .noise import Implicit, Sigma
from .start import Start
from .transitions import Step, Transition

START = -1  # The step that draws X_0.
_INSIDE, _MOST_INSIDE = 1e-4, 0.01  # Of a step: how far within it its ends are, in case the SDE jumps there.
_ENDS = 1, 3  # Their places in `stage_times`.
_PROBED = 16  # Times, and as many pieces between breaks.
_CHECKED = 256  # Paths, on which the interventions are checked.

Change = Callable[..., Tensor]
Move = Transition | Start


class _Stages(NamedTuple):
    """`(K, subjects, ...)`."""

    times: Tensor  # As a scheme takes them.
    lengths: Tensor  # As a `Step` has them.
    changes: Tensor  # Whether it begins with an intervention.
    hs: Tensor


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
        dynamics = Dynamics(
            sde, start.example, grid.ts, names, noise_size, start.context.effect_size, grid.keeps_digits
        )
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

    def current(self, k: int, x: Tensor, state: State) -> Move:
        """As `move`, in a scan that has just run the `transitions` of step k from `x`."""
        if k == START:
            return self.move(k, x)
        return self.step(k).made(x, state["b"], state["sigma"], self._groups(None, x), self.dynamics.hs[k])

    def transition(self, k: int, x: Tensor, groups: Tensor | None = None) -> Transition:
        step, groups = self.step(k), self._groups(groups, x)
        if not is_guarded():  # The cause of lost paths is being sought.
            self._check_change(k, x, groups)
        return step.made(x, *step.at(x, groups), groups, self.dynamics.hs[k])

    def check_changes(self) -> None:
        """Where the SDE's own paths are lost, raise if an intervention is the cause."""
        generator, done = torch.Generator().manual_seed(0), 0
        x = self.start.draw(self.context.size * max(1, _CHECKED // self.context.size), generator).double()
        for k in np.flatnonzero(self.is_changed).tolist():
            x, done = self.walked(x, range(done, k), generator), k
            self._check_change(k, x)

    def _check_change(self, k: int, x: Tensor, groups: Tensor | None = None) -> None:
        """Raise if the interventions that begin step k make any of these states NaN or infinite."""
        groups = self.context.blocks(groups, x)
        after = self.step(k).changed(*self.dynamics.parted(x), groups)
        is_sound = (x.square() < self.largest).all(1)  # The others are blowing up already.
        if (is_lost := is_sound & ~after.isfinite().all(1)).any():
            row, labels = int(is_lost.nonzero()[0]), self.context.labels
            subject = int(self.context.subject_of(by_row(groups, x))[row])
            raise ValueError(
                "The interventions' change(t, x) gave NaN or infinity, or raised an error, at t = "
                f"{self.grid.drift_clock[k, subject % self.grid.subjects]:.10g}"
                f"{f' for subject {labels[subject]}' * (len(labels) > 1)}, where x = "
                f"{x[row, : self.dynamics.size].tolist()!s:.80}. It must be defined wherever a path can be."
            )

    def at(self, k: int, x: Tensor, groups: Tensor | None = None) -> tuple[Tensor, Sigma]:
        return self.step(k).at(x, groups)

    def step(self, k: int) -> Step:
        return row_of(self.steps(bool(self.is_skewed[k]), bool(self.is_changed[k])), k)

    def steps(self, skews: bool = False, changes: bool = False, as_matrix: bool = False) -> Step:
        """The tables of all steps, with a skew and interventions if they are asked for."""
        dynamics, stages, subjects = self.dynamics, self._stages, self.context.subjects
        key, keeps = (dynamics.key, self.grid.steps.scheme.name), self._keeps_product and not as_matrix

        def call(function: Callable[..., Any], *more: Any) -> Call:
            return Call(self.context, "sde", function, (key, *more), self._safe)

        coefficients = call(partial(self._coefficients, keeps), "coefficients", keeps, self.grid.subjects > 1)
        coefficients.ends = None if self.grid.steps.are_given else _ENDS
        return Step(
            coefficients,
            call(self._skew, "skew") if skews else None,
            call(self._changed, "interventions", id(self.change), *self.context.by_event)
            if changes
            else None,
            Grouped(stages.lengths, subjects),
            Grouped(stages.times if changes or dynamics.reads_time else stages.times[:1, :1], subjects),
            tuple(tuple(Grouped(one, subjects) for one in turn) for turn in self._events) if changes else (),
            self.hs,
            dynamics.size,
            dynamics.diagonal,
        )

    def across(self, steps: range, groups: int) -> Step:
        """Those steps at once with no skew, for states ordered by step and then in that many groups."""
        rows = slice(steps.start, steps.stop)
        return side_by_side(
            self.steps(False, bool(self.is_changed[rows].any()), True), rows, len(steps), groups
        )

    def kinds(self) -> list[tuple[np.ndarray, Step]]:
        """The steps without an intervention and those with one, each with their tables."""
        both = ((np.flatnonzero(self.is_changed == changes), changes) for changes in (False, True))
        return [(steps, self.steps(False, changes)) for steps, changes in both if len(steps)]

    def transitions(self) -> Stages:
        """From x to b and sigma."""
        return [Kernel(_coefficients, steps, {"step": step}) for steps, step in self.kinds()]

    def moves(self) -> Stages:
        """From those and the noise to moved."""
        plain, skewed = np.flatnonzero(~self.is_skewed), np.flatnonzero(self.is_skewed)
        stages: list[Kernel | Hook] = [Hook(self._begin, [START]), Kernel(_moved, plain, {"h": self.hs})]
        return stages + ([Kernel(_skewed, skewed, {"step": self.steps(True)})] if len(skewed) else [])

    def walk(self, noise: Tensor | None = None, xs: Tensor | None = None) -> Stages:
        """The SDE's own steps, under that standard `noise` `(K, N, d)` or fresh noise.

        `xs` gets the state after each.
        """
        steps = range(self.dynamics.K)
        given = Random("normal", (self.dynamics.d,)) if noise is None else noise
        draw = Kernel(_given, steps, {"given": given})
        arrive = Kernel(_arrived, steps) if xs is None else Kernel(_kept, steps, records={"kept": xs})
        return [*self.transitions(), draw, *self.moves(), arrive]

    def walked(self, x: Tensor, steps: range, generator: torch.Generator | None) -> Tensor:
        return Scan(self.walk(), State(len(x), x.device, x=x), steps, generator).run()["x"]

    def simulate(
        self, num: int, generator: torch.Generator, dtype: torch.dtype, steps: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """The SDE's own paths `(steps + 1, N, n)`, and their increments. Some may have blown up."""
        dynamics = self.dynamics
        noise = normal((steps or dynamics.K, num, dynamics.d), dynamics.like, generator).to(dtype)
        return self.replay(noise, generator), scale_noise(dynamics, noise)

    def replay(self, noise: Tensor, generator: torch.Generator) -> Tensor:
        """The paths that standard `noise` drives from the start, in its dtype."""
        xs = noise.new_empty(len(noise) + 1, noise.shape[1], self.dynamics.n)
        xs[0] = x = self.start.draw(noise.shape[1], generator)
        x = x.to(
            noise.dtype if self.dynamics.n > MOST_ENTRIES else torch.float64
        )  # Large states are not widened.
        Scan(self.walk(noise, xs[1:]), State(len(x), x.device, x=x), range(len(noise))).run()
        return xs

    def probe(self, x: Tensor, times: Tensor | None = None) -> list[Tensor]:
        """What the user's own code gives at the states `x`, outside any group."""
        dynamics, x, results = self.dynamics, x[:, : self.dynamics.size], []
        for t in self._probed_times if times is None else times:
            b, sigma = guarded(partial(dynamics.given, t), x, self._safe)[0]
            results += [b, sigma.values()]
        if times is None and self.change is not None:
            due = self._stages.times[self._stages.changes][:, 0].unique()
            for t in due if mentions_time(self.change) else due[:1]:
                results += guarded(partial(self._changed_by_any, t), x, self._safe)[0]
        return [torch.cat([one.flatten() for one in results])]

    @property
    def _probed_times(self) -> Tensor:
        """Code with a graph runs the same operations at all times, so a few and its breaks stand for all."""
        dynamics, steps = self.dynamics, self.grid.steps
        if not dynamics.reads_time or not dynamics.is_compiled or steps.are_given:
            return dynamics.times[: None if dynamics.reads_time else 1]
        ends = dynamics.ts.new_tensor(sorted({*steps.breaks, *(steps.own_breaks or [()])[0]}))
        middles = (ends[1:] + ends[:-1]) / 2
        return torch.cat(
            [one[:: 1 + len(one) // _PROBED].to(dynamics.times) for one in (dynamics.ts, middles)]
        )

    @property
    def hs(self) -> Tensor:
        """As a table `(K, 1, 1)`."""
        return self._stages.hs

    @property
    def is_skewed(self) -> np.ndarray:
        """By step. One that ends on a datum stays Gaussian, so that it can be steered onto it.

        Omitting the skew on one step for each datum keeps weak order two.
        """
        if "skewed" not in self._shared:
            self._shared["skewed"] = skewed = np.full(
                self.dynamics.K, self.grid.steps.scheme.skews(self.dynamics)
            )
            skewed[[node - 1 for node in self.grid.nodes if node]] = False
        return self._shared["skewed"]

    @property
    def is_changed(self) -> np.ndarray:
        """By step: whether it begins with an intervention, for any subject."""
        if "changed" not in self._shared:
            self._shared["changed"] = self.grid.changes[:-1].any(1).numpy()
        return self._shared["changed"]

    def _begin(self, k: int, state: State) -> None:
        moved = self.move(k, state["x"]).next(state["noise"])
        state.update({"moved": moved, "x": torch.zeros_like(moved)})

    def _groups(self, groups: Tensor | None, x: Tensor) -> Tensor | None:
        return self.context.blocks(groups, x) if self.context.size > 1 else None

    def _coefficients(self, keeps_product: bool, x: Tensor, lengths: Tensor, times: Tensor) -> list[Any]:
        duration, _, share, root_share, difference = lengths.split(1, 1)
        dynamics = self.dynamics.with_difference(difference.to(self.dynamics.like.dtype))
        b, sigma = self.grid.steps.scheme.coefficients(dynamics, times.unbind(), duration.to(x), x)
        if keeps_product and isinstance(sigma, Implicit):
            return [b * share.to(b), sigma]
        sigma = sigma.scaled(root_share.to(x)) if self.grid.subjects > 1 else sigma
        return [b * share.to(b), sigma.values() if dynamics.diagonal else sigma.matrix()]

    def _skew(self, mean: Tensor, lengths: Tensor, noise: Tensor, times: Tensor) -> list[Tensor]:
        return [
            self.grid.steps.scheme.skew(self.dynamics, times.unbind(), lengths[:, 1:2].to(mean), mean, noise)
        ]

    def _changed_by_any(self, t: Tensor, x: Tensor) -> list[Tensor]:
        """Each row takes the values of another event."""
        tables = [one.flatten(0, 1) for one in self.context.by_event.values()]
        rows = torch.arange(len(x), device=x.device)
        return self._changed(x, *(one[rows * len(one) // len(x)] for one in tables), t[None])

    def _changed(self, x: Tensor, *rest: Tensor) -> list[Tensor]:
        """Given the events' values and the times. Coordinates that it leaves alone keep their digits."""
        before, (*values, times) = self.dynamics.shown(x), rest
        named = {
            name: one.expand(len(x), *one.shape[1:]).clone()
            for name, one in zip(self.context.by_event, values)
        }
        after = before if self.change is None else self.change(times[0], before.clone(), **named)
        check_shape(after, "The result of the interventions' change(t, x)", before.shape)
        return [torch.where((after == before).flatten(1), x, after.flatten(1).to(x))]

    @property
    def _keeps_product(self) -> bool:
        """Whether a large σ that is given as a product can stay one."""
        is_plain = self.grid.subjects == 1 and not self.context.effects and not self.context.varies("sde")
        return is_plain and self.dynamics.n * self.dynamics.d > MOST_ENTRIES

    @property
    def _safe(self) -> Tensor:
        return self.start.example.flatten(1)

    @property
    def _events(self) -> list[list[Tensor]]:
        """As a `Step` has them, for all subjects."""
        if "events" not in self._shared:
            with torch.inference_mode(False):
                events = self.grid.events[:-1].to(self.dynamics.like.device)
                rows = torch.arange(events.shape[1], device=events.device)
                tables = self.context.by_event.values()
                self._shared["events"] = [
                    [turn >= 0, *(one[rows % len(one), turn.clamp_min(0)] for one in tables)]
                    for turn in events.unbind(2)
                ]
        return self._shared["events"]

    @property
    def _stages(self) -> _Stages:
        if "stages" not in self._shared:
            grid, like = self.grid, self.dynamics.times
            with torch.inference_mode(False):
                begin = grid.drift_clock[:-1]
                end = grid.drift_clock[1:]
                durations = grid.drift_clock.diff(dim=0)
                times = stage_times(begin, end, like)
                roots, hs = grid.noise_clock.diff(dim=0).sqrt(), grid.ts.diff()[:, None]
                difference = torch.full_like(roots, self.dynamics.difference)
                lengths = torch.stack([durations, roots, durations / hs, roots / hs.sqrt(), difference], 2)
                self._shared["stages"] = _Stages(
                    times,
                    lengths.to(like.device),
                    grid.changes[:-1].to(like.device),
                    hs[..., None].to(like.device),
                )
        return self._shared["stages"]


def stage_times(begin: Tensor, end: Tensor, like: Tensor) -> Tensor:
    """As a scheme takes them, along a further axis."""
    rounding = 8 * torch.finfo(like.dtype).eps * torch.maximum(begin.abs(), end.abs())
    inside = rounding.clamp(_INSIDE * (end - begin), _MOST_INSIDE * (end - begin))
    return torch.stack([begin, begin + inside, (begin + end) / 2, end - inside], -1).to(like)


def _coefficients(step: Step, x: Tensor) -> dict[str, Any]:
    b, sigma = step.at(x, None)
    return {"b": b, "sigma": sigma}


def _moved(h: Tensor, x: Tensor, b: Tensor, sigma: Sigma, noise: Tensor) -> dict[str, Tensor]:
    return {"moved": Transition(x, b, sigma, h.to(x)).next(noise)}


def _skewed(step: Step, x: Tensor, b: Tensor, sigma: Sigma, noise: Tensor) -> dict[str, Tensor]:
    return {"moved": step.made(x, b, sigma, None).next(noise)}


def _given(given: Tensor, x: Tensor) -> dict[str, Tensor]:
    return {"noise": given.to(x)}


def _arrived(moved: Tensor) -> dict[str, Tensor]:
    return {"x": moved}


def _kept(moved: Tensor) -> dict[str, Tensor]:
    return {"x": moved, "kept": moved}
