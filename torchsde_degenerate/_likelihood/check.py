"""Whether autograd's gradient of a likelihood is right, by comparison with the model really changed.

With the noise held fixed, it is right if each step and potential is continuous in the parameters and the
state, and autograd sees all of its slope. Both are tested on a replay of the conditioned paths, path by path.
No Monte Carlo error enters, so chance alone cannot fail a smooth or kinked model.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .._base.calculus import differentiating, zeroed
from .._base.random import make_generator, normal
from .._base.substitution import changed
from .._compile.scan import Hook, Stages
from .._proposals.defensive import Shares
from .._proposals.model import Model
from .._sampling.drawing import weighed_steps
from .._sde.chain import START
from .._smc.protocols import Observer
from .._smc.step import System
from .._training.series import Part
from .differences import MOST_DIFFERENCES
from .inputs import SafeRoots, partial_gradients
from .replay import Replay, chosen_steps

Direction = list[tuple[Tensor, Tensor]]  # Tensors, each with its shift.

_PATHS, _MOST_SERIES, _STEPS = 256, 64, 12  # That are replayed.
_SPAN = 0.25  # The share of its size by which a parameter moves each way in the search for a jump.
_LEAP = 0.5  # A relative change of the parameters between two calls that no optimiser makes.
_LEAST_JUMP = 0.02  # As a share of the usual change along a segment, which is also about the bias it leaves.
_COARSE, _FINE = 5, 12  # Trisections. A jump is the same across both brackets; a slope or rounding is not.
_MOST_MISSED = 1e-3  # The share of a squared slope that autograd may miss.
_FIRST_STEP = (
    3e-3  # Of a difference, as a share of the size. It suits float32, and most models agree at once.
)
_ROUNDINGS = 300  # Of a value, below which its changes count for little.
_NEGLIGIBLE = 5.0  # A log potential so far under the usual one is as good as zero weight.


@dataclass
class Checks:
    """Repeats the check ever more rarely in a training loop, and at once after a large change by hand."""

    calls: int = 0
    cause: str | None = None
    key: tuple[object, ...] = ()
    values: Tensor | None = None

    def fault(self, parts: Sequence[Part], inputs: Sequence[Tensor]) -> str | None:
        """Why autograd would be wrong, if it would."""
        key = tuple(id(one) if one.is_leaf else one.shape for one in inputs)
        if key != self.key:
            self.calls, self.cause, self.key, self.values = 0, None, key, None
        values = torch.cat(
            [one.detach().flatten().cpu().double() for one in inputs if one.is_leaf]
            or [torch.ones(1, device="cpu")]
        )
        has_leapt = self.values is None or (values - self.values).norm() > _LEAP * self.values.norm()
        self.calls, self.values = self.calls + 1, values
        if self.cause is None and (has_leapt or math.log(self.calls, 4) % 1 == 0):
            self.cause = next(_faults(parts, inputs, self.calls), None)
        return self.cause


def _faults(parts: Sequence[Part], inputs: Sequence[Tensor], seed: int) -> Iterator[str]:
    generator, total = make_generator(seed, parts[0].rows.device), sum(len(part.rows) for part in parts)
    chosen = torch.randperm(total, generator=generator, device=generator.device)[:_MOST_SERIES]
    for part in parts:
        if part.model.evidence.route is not None:
            yield "`reach` and `stay` have edges"
        if len(rows := torch.isin(part.rows, chosen).nonzero()[:, 0]):
            model = part.model.select(rows)
            with model.running(), torch.inference_mode(False), torch.no_grad():
                fault = _Check(model, inputs, _PATHS // len(chosen), generator).fault()
            if fault:
                yield fault


class _Step(NamedTuple):
    before: Tensor
    noise: Tensor
    x: Tensor
    log_ratio: Tensor


class _Check(Observer):
    def __init__(
        self, model: Model, inputs: Sequence[Tensor], count: int, generator: torch.Generator
    ) -> None:
        self.model, self.inputs, self.generator = model, inputs, generator
        self.eps = torch.finfo(model.dynamics.like.dtype).eps
        self.given, proposal = model.prepared(model.data, Shares())
        self.steps: list[_Step] = []
        model.draw(self.given, proposal, count, generator, [self], weighed_steps(model))
        steps = chosen_steps(model, _STEPS, generator)
        self.states = (
            torch.stack([self.steps[k + 1].before for k in steps]) if steps else self.steps[0].x[None][:0]
        )
        noises = {k: one.noise for k, one in enumerate(self.steps, START)}
        self.replay = Replay(model, steps, self.states.requires_grad_(), noises)
        with differentiating(), SafeRoots():
            raw = self.replay()
            potentials = raw[..., -1:].detach().unflatten(1, (len(model.data), -1))
            usual = potentials.nan_to_num(math.nan, math.nan, math.nan).nanmedian(2, keepdim=True).values
            self.floor = (zeroed(usual) - _NEGLIGIBLE).expand_as(potentials).flatten(1, 2)
            self.graph = self._floored(raw)
        self.centre = self.graph.detach()
        sizes = zeroed(self.centre).abs().mean((0, 1))
        sizes[: model.dynamics.n] += torch.stack([one.x for one in self.steps]).abs().mean((0, 1))
        self.rounding = _ROUNDINGS * self.eps * sizes + 1e-300

    def stages(self, system: System) -> Stages:
        return [
            Hook(
                lambda k, state: self.steps.append(_Step(*(state[name] for name in _Step._fields))),
                system.steps,
            )
        ]

    def fault(self) -> str | None:
        for k in self.given.dictated:
            if 0 <= k < len(self.steps) - 1 and (self.steps[k + 1].log_ratio == -math.inf).any():
                return "some paths cannot land on an exact value, and which ones depends on the parameters"
        together = [(one, _size(one) * normal(one.shape, one, self.generator).sign()) for one in self.inputs]
        for span in (_SPAN, _SPAN**3, _SPAN**6):  # The longest that stays in the model's domain.
            ends = self.at(together, -span), self.at(together, span)
            if all(one.isfinite().any() for one in ends):
                break
        if place := self._jump([(one, 2 * span * shift) for one, shift in together], -0.5, ends, False):
            return f"{place} jumps as the parameters change"
        is_few = sum(one.numel() for one in self.inputs) <= MOST_DIFFERENCES
        for one, shift in together:
            shifts = shift.flatten().diag().view(-1, *one.shape) if is_few else [shift]
            if place := next(filter(None, (self._missed_slope([(one, each)]) for each in shifts)), None):
                return f"it misses how {place} depends on a parameter of shape {tuple(one.shape)}"
        # The states matter only if the parameters move them: by a step, or by a landing on G.
        steering = slice(-1 if self.given.landings else self.model.dynamics.n)
        if not len(self.states) or torch.equal(*(one[..., steering] for one in ends)):
            return None
        chords = self._chords()
        if place := self._jump(chords, 0.0, (self.centre, self.at(chords, 1.0)), True):
            return f"{place} jumps as the state changes"
        return (place := self._missed_slope(chords)) and f"it misses how {place} depends on the state"

    def at(self, direction: Direction, step: Tensor | float) -> Tensor:
        with changed([one for one, _ in direction], [one + step * shift for one, shift in direction]):
            try:
                return self._floored(self.replay())
            except (ValueError, RuntimeError):  # A parameter has left the model's domain.
                return torch.full_like(self.centre, math.nan)

    def _floored(self, outputs: Tensor) -> Tensor:
        """A weight that falls smoothly to zero is then continuous, and the edge of a support a jump."""
        return torch.cat([outputs[..., :-1], outputs[..., -1:].clamp_min(self.floor)], 2)

    def _chords(self) -> Direction:
        """From each state to another path's. These cross a jump that few paths come near."""
        states = self.states.detach()
        grouped = states.unflatten(1, (len(self.model.data), -1))
        shifts = grouped.roll(grouped.shape[2] // 2, 2).flatten(1, 2) - states
        return [(self.states, shifts * (shifts.abs() > _ROUNDINGS * self.eps * states.abs()))]

    def _units(self, change: Tensor) -> Tensor:
        """For each column, its usual change where it has any."""
        sizes = zeroed(change).abs()
        return sizes.sum((0, 1)) / sizes.count_nonzero((0, 1)).clamp_min(1) + self.rounding

    def _jump(
        self, direction: Direction, first: float, ends: tuple[Tensor, Tensor], is_by_row: bool
    ) -> str | None:
        """Trisect from `first` to `first` + 1 towards the third that differs most, until all are alike."""
        (low, high), units = ends, self._units(ends[1] - ends[0])
        left = torch.full_like(low[..., :1], first) if is_by_row else low.new_tensor(first)
        for level in range(1, _FINE + 1):
            inner = [self.at(direction, (left[1:] if is_by_row else left) + j * 3.0**-level) for j in (1, 2)]
            values = torch.stack([low, *inner, high])
            changes = zeroed(values.diff(dim=0)) / units
            oddness = (changes - changes.median(0).values).abs().amax(3 if is_by_row else (1, 2, 3), True)
            if oddness.max() < _LEAST_JUMP:
                return None
            third = oddness.argmax(0, keepdim=True)
            left = left + (third[0] if is_by_row else third.sum()).double() * 3.0**-level
            low, high = (values.take_along_dim(third + j, 0)[0] for j in (0, 1))
            if level == _COARSE:
                coarse = (high - low) / units
        fine = (high - low) / units
        return self._place(((fine.abs() > _LEAST_JUMP) & ((coarse - fine).abs() < fine.abs() / 2)) * fine)

    def _missed_slope(self, direction: Direction) -> str | None:
        """Where central differences have converged, and to something else than autograd's slope."""
        ((tensor, shift),) = direction
        if not shift.any():
            return None
        # A parameter near zero may need a step far beyond its size, and one far from its origin a tiny one.
        longest = 0.1 * (1 if tensor is self.states else max(1, 1 / float(shift.abs().max())))
        steps = [longest / 10**j for j in range(round(math.log10(longest / self.eps)))]
        earlier = None
        for index, step in enumerate([_FIRST_STEP, *steps]):
            up, down = self.at(direction, step) - self.centre, self.centre - self.at(direction, -step)
            change, bend = zeroed(up + down) / 2, zeroed(up - down) / 2
            if index and (up == 0).all() and (down == 0).all():
                break
            weights = change / self._units(change) ** 2
            others = [one for one in self.inputs if one is not tensor]
            gradient = partial_gradients(self.graph, [tensor, *others], weights)[0]
            power = float((weights * change).sum())
            missed = abs(power - (0 if gradient is None else step * float((gradient * shift).sum())))
            if missed < _MOST_MISSED * power:
                break
            # The gap between the one-sided differences bounds what kinks, curvature and rounding explain.
            is_unexplained = missed > _MOST_MISSED * power + 3 * float((weights * bend).abs().sum())
            slope = change / step if index and is_unexplained else None
            if slope is not None and earlier is not None:
                gap = (slope - earlier) * step / self._units(change)
                if gap.square().sum() < missed / 4:
                    return self._place(weights * change)
            earlier = slope
        return None

    def _place(self, scores: Tensor) -> str | None:
        """Names the output with the largest score, unless all are zero."""
        if not (scores := zeroed(scores).abs()).any():
            return None
        n = self.model.dynamics.n
        # Whatever goes wrong in a step also shows in G and the potential after it.
        scores = scores[..., :n] if scores[..., :n].any() else scores
        row, _, column = map(int, torch.unravel_index(scores.argmax(), scores.shape))
        node = [START, *self.replay.steps][row] + 1
        if column >= n:
            return f"observe or the likelihood at t = {self.model.evidence.time(node)}"
        return f"f or g at t = {self.model.evidence.time(node - 1)}" if node else "x0"


def _size(tensor: Tensor) -> Tensor:
    return torch.where(tensor == 0, 1, tensor.detach().abs())
