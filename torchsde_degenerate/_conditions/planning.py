"""Which steps' noise is spent on hitting which exact values.

A value is solved for at the last step whose noise moves it, which for a coordinate with no noise of its own
is earlier than its time. Values that share that step are solved for together, and where one step has too few
directions for them, the window takes in earlier ones.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .._base.calculus import magnitude, spread
from .._base.errors import FINER, TooCoarse
from .._base.limits import CALL_VALUES, LARGEST_STATE
from .._base.random import normal
from .._sde.chain import START, Chain, Move
from .._sde.projection import row_basis
from .observation import Observation
from .window import SECANT_STEP, Shape, Target, Window

_LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16)  # Of the windows that are tried.
_NEVER = START - 1  # The last step of a value that no noise moves.
_MOVED, _LEAST, _WANTED = 8, 25, 200  # How many roundings of G a unit of noise must span.
_TANGENT_STEP = 0.02  # In sds of the noise.
_AFFINE_ANGLE, _CURVED_ANGLE = 1e-6, 3e-4  # Within which the values' slopes count as dependent.
_FINER = 1e-3  # The rounding of a G that sees float64 states, over that of the user's dtype.
_STATES = 192  # Trial states on which windows are tried.
_COUPLING_STATES = 2  # At which the drift's slopes are taken: two tell a line from a curve.
_MOST_PROBED = 4  # Values that are probed for folds,
_FOLD_SDS = (-8, -3, -1, 0, 1, 3, 8)  # and where, along the noise that moves each.
_MOST_MERGES = 3  # Windows that keep running into earlier ones have too few steps between them.


class Planner:
    """Tries windows on trial states. Stretches of the grid that look alike are tried once."""

    def __init__(self, chain: Chain, observation: Observation) -> None:
        self.chain, self.observation = chain, observation
        states, usual = observation.pool
        count = max(4, min(_STATES, CALL_VALUES // (8 * states.shape[1])))
        far = states[usual:][:: math.ceil(3 * max(len(states) - usual, 1) / count)]
        self.usual = states[: usual : math.ceil(usual / count)]
        self.states = torch.cat([self.usual, far])
        self._probes = self.states[:0]
        self._signatures: dict[Any, tuple[int, bool]] = {}
        self._kinds: dict[Any, int] = {}
        # Unless the SDE reads the time or is changed, steps of about the same lengths are the same step.
        lengths = chain.steps().lengths.values[..., :2].flatten(1).log2().mul(4).round().numpy(force=True)
        is_own = chain.is_changed | chain.dynamics.reads_time
        self._keys = [k if own else row.tobytes() for k, (own, row) in enumerate(zip(is_own, lengths))]
        self._known: dict[Any, Any] = {}

    def plan(self, targets: Sequence[Target]) -> list[tuple[Window, Shape]]:
        """Windows that do not overlap. A value that no noise moves is in none of them."""
        if len(targets) > 1 and self.states.shape[1] <= LARGEST_STATE:
            nudges = torch.diag(spread(self.usual) + 0.1 * magnitude(self.usual))
            self._probes = self.usual[:_COUPLING_STATES, None] + torch.cat([0 * nudges[:1], nudges])
        groups: dict[int, list[Target]] = {}
        earlier: dict[int, tuple[int, int]] = {}
        for target in targets:
            lasts = dict.fromkeys(target.columns, _NEVER)
            for last, columns in self._last_steps(target, earlier).items():
                groups.setdefault(last, []).append(target._replace(columns=columns))
                lasts |= dict.fromkeys(columns, last)
            earlier |= {column: (target.node, last) for column, last in lasts.items()}
        planned: list[tuple[Window, Shape]] = []
        for last in sorted(groups):
            group = self._without_repeats(groups[last], last)
            for _ in range(_MOST_MERGES + 1):
                floor = planned[-1][0].last + 1 if planned else 0
                if (found := self._shortest(group, last, floor)) is not None or not planned:
                    break
                group = sorted([*planned.pop()[0].targets, *group], key=lambda target: target.node)
            if found is None:
                raise self._refusal(next(one for one in targets if one.row == groups[last][0].row))
            planned.append(found)
        return planned

    def too_soon(self, unmoved: Sequence[Target]) -> dict[int, int]:
        """By grid point, the steps after the start that noise needs to move these values, if more help."""
        early = [target for target in unmoved if 0 < target.node < _LENGTHS[-1]]
        needed = {target: self._steps_needed(target) or 0 for target in early}
        return {target.node: steps for target, steps in needed.items() if steps > target.node}

    def _without_repeats(self, group: list[Target], last: int) -> list[Target]:
        """A value that stays as it was is solved for once, and only checked after that."""
        window = Window(self.chain, self.observation, last, last, tuple(group))
        if len(set(window.columns)) == len(window.columns):
            return group
        _, values, slopes, resolution = self._trial(window)
        traits, places = torch.cat([values[..., None], slopes], 2), itertools.count()
        latest: dict[int, int] = {}

        def is_new(column: int) -> bool:
            i, j = latest.get(column), next(places)
            latest[column] = j
            if i is None:
                return True
            return bool(((traits[:, i] - traits[:, j]).abs() > _MOVED * resolution[:, j, None]).any())

        kept = [target._replace(columns=tuple(filter(is_new, target.columns))) for target in group]
        return [target for target in kept if target.columns]

    def _last_steps(
        self, target: Target, earlier: Mapping[int, tuple[int, int]]
    ) -> dict[int, tuple[int, ...]]:
        """The columns by the last step that moves them. `earlier` has each one's last node and step."""
        found: dict[int, tuple[int, ...]] = {}
        left, passed = target.columns, 0
        for k in range(target.node - 1, START - 1 if self.chain.start.random else START, -1):
            if k != START and not self._signature(k)[1]:
                continue
            # Steps long before the last value that did not move it will not move this one either.
            is_idle = all(
                column in earlier and earlier[column][1] < k < earlier[column][0] for column in left
            )
            if is_idle and (passed := passed + 1) > _LENGTHS[-1]:
                continue
            window = Window(self.chain, self.observation, k, k, (target._replace(columns=left),))
            moved = self._remembered(self._moved, window)
            if moved and k == START and (self.chain.start.is_rounded or not self.chain.start.has_density):
                raise ValueError(
                    f"The exact value at t = {self._time(target)} is decided by the random start, which "
                    "needs a density to be conditioned on it. Give x0 as a continuous torch distribution, or "
                    "give that value a small noise_std."
                )
            found |= {k: moved} if moved else {}
            if not (left := tuple(column for column in left if column not in moved)):
                break
        return found

    def _shortest(self, targets: Sequence[Target], last: int, floor: int) -> tuple[Window, Shape] | None:
        best: tuple[float, Window, Shape] | None = None
        latest = min(last, targets[0].node - 1)
        for first in sorted({min(latest, max(last + 1 - size, floor)) for size in _LENGTHS}, reverse=True):
            window = Window(self.chain, self.observation, first, last, tuple(targets))
            precision, shape = self._remembered(self._try, window)
            if precision >= _LEAST and (best is None or precision > 2 * best[0]):
                best = precision, window, shape
            if precision >= _WANTED:
                break
        return None if best is None else best[1:]

    def _remembered(self, method: Callable[[Window], Any], window: Window) -> Any:
        signatures = tuple(self._signature(k) for k in range(window.first, window.targets[-1].node))
        targets = tuple((target.node - window.last, target.columns) for target in window.targets)
        key = method.__name__, window.last - window.first, targets, signatures
        if key not in self._known:
            self._known[key] = method(window)
        return self._known[key]

    def _signature(self, k: int) -> tuple[int, bool]:
        """A number for steps of about the same length, noise and couplings as k, and whether it has noise."""
        if k == START:
            return START, True
        if (key := self._keys[k]) not in self._signatures:
            values = self.chain.at(k, self.states)[1].values().abs().flatten(1)
            sizes = values.masked_fill(~values.isfinite(), 0).amax(0)
            octaves = _octaves(sizes[:: math.ceil(len(sizes) / 256)])
            kind = round(math.log2(self.chain.dynamics.hs[k])), octaves, self._couplings(k)
            self._signatures[key] = self._kinds.setdefault(kind, len(self._kinds)), bool(sizes.any())
        return self._signatures[key]

    def _couplings(self, k: int) -> bytes:
        """How each coordinate drives each other one. That decides when noise reaches a value."""
        if not len(self._probes):
            return b""
        b = self.chain.at(k, self._probes.flatten(0, 1))[0].view_as(self._probes)
        return _octaves(b[:, 1:] - b[:, :1])

    def _trial(self, window: Window, step: float = SECANT_STEP) -> tuple[Move, Tensor, Tensor, Tensor]:
        """The first step, the values, their slopes, and how finely they resolve, on the trial states."""
        observation, transition = self.observation, self.chain.move(window.first, self.states)
        zero = self.states.new_zeros(len(self.states), window.size)
        values, slopes = window.ahead.ends(transition, zero), window.ahead.slopes(transition, zero, step)
        slopes = slopes.masked_fill(~slopes.isfinite() | ~values.isfinite()[..., None], 0)
        size = torch.fmax(observation.size[window.columns], values.abs()).clamp_min(1e-300)
        finer = observation.is_precise and observation.eps > torch.finfo(size.dtype).eps
        return transition, values, slopes, observation.eps * size * (_FINER if finer else 1)

    def _moved(self, window: Window) -> tuple[int, ...]:
        _, _, slopes, resolution = self._trial(window)
        moved = (slopes.abs().amax(2) > (_MOVED if self.observation.is_precise else 0) * resolution).any(0)
        return tuple(column for column, moves in zip(window.columns, moved.tolist()) if moves)

    def _try(self, window: Window) -> tuple[float, Shape | None]:
        """How many roundings the weakest direction spans, on a middling state among those that it moves."""
        if window.size < len(window.columns):
            return 0.0, None
        transition, values, slopes, resolution = self._trial(window)
        spans = torch.linalg.svdvals(slopes / resolution[..., None])
        # Secants of a curve differ a little from its tangents, which can pass for one more direction.
        is_affine = self._is_affine(window, transition, values, slopes, resolution)
        tangents = slopes if is_affine else self._trial(window, _TANGENT_STEP)[2]
        directions = torch.linalg.svdvals(tangents / tangents.norm(dim=2, keepdim=True).clamp_min(1e-300))
        moving = spans[:, -1] > _MOVED
        alive = moving & (directions[:, -1] > (_AFFINE_ANGLE if is_affine else _CURVED_ANGLE))
        if alive.sum() <= moving.sum() / 5:
            return 0.0, None
        precision, middle = spans[alive, -1].median(0)
        unit = slopes[alive].norm(dim=2).median(0).values
        is_folded = not is_affine and self._is_folded(window, transition, slopes)
        frame = row_basis(slopes[alive][middle][None])[..., 0]
        delta = min(max(10 * _WANTED / float(precision), 1e-4), SECANT_STEP)
        radius = max(_MOVED / float(precision), 0.005)
        return float(precision), Shape(unit, frame, delta, radius, is_folded, is_affine)

    def _is_folded(self, window: Window, transition: Move, slopes: Tensor) -> bool:
        """Whether moving further along a value's slope ever takes it back."""
        along = slopes / slopes.norm(dim=2, keepdim=True).clamp_min(1e-300)
        for j, direction in enumerate(along.unbind(1)[:_MOST_PROBED]):
            levels = torch.stack([window.ahead.ends(transition, sds * direction)[:, j] for sds in _FOLD_SDS])
            if (levels.diff(dim=0) < -1e-3 * slopes[:, j].norm(dim=1)).any():
                return True
        return False

    def _is_affine(
        self, window: Window, transition: Move, values: Tensor, slopes: Tensor, resolution: Tensor
    ) -> bool:
        noise = 3 * normal((len(values), window.size), values, torch.Generator().manual_seed(0))
        change = (slopes @ noise[..., None])[..., 0]
        error = (window.ahead.ends(transition, noise) - values - change).abs()
        allowed = 100 * resolution * math.sqrt(window.size) + 1e-4 * slopes.norm(dim=2)
        return bool((error <= allowed)[: len(self.usual)].all() and not (error > allowed).any())

    def _refusal(self, whole: Target) -> ValueError:
        steps = self._steps_needed(whole)
        if steps is not None:
            return TooCoarse(
                f"The exact values at t = {self._time(whole)} come too soon after the start or the values "
                f"before them to be hit: the noise needs {steps} steps to move them in every direction. Give "
                f"them a small noise_std. {FINER}, with at least {steps} steps between observations."
            )
        if len(whole.columns) == 1 or self._is_unresolved(whole):
            wider = ", or use float64" if self.observation.eps > torch.finfo(torch.float64).eps else ""
            return ValueError(
                f"Before t = {self._time(whole)} the noise moves the exact observation by no more than "
                f"rounding. Give it a small noise_std{wider}."
            )
        return ValueError(
            f"The noise cannot move the {len(whole.columns)} exact values at t = {self._time(whole)} in "
            f"{len(whole.columns)} directions: some are functions of the others, or move only with products "
            "of the noise, as an area does. Drop those from observe, or give them a small noise_std."
        )

    def _steps_needed(self, target: Target) -> int | None:
        """For these values alone, with the whole grid before them."""
        K, d = self.chain.dynamics.K, self.chain.dynamics.d
        if K * d < len(target.columns):
            return math.ceil(len(target.columns) / d)
        for length in sorted({min(length, K) for length in _LENGTHS}):
            window = Window(self.chain, self.observation, K - length, K - 1, (target._replace(node=K),))
            if self._remembered(self._try, window)[0] >= _LEAST:
                return length
        return None

    def _is_unresolved(self, target: Target) -> bool:
        first = max(0, target.node - _LENGTHS[-1])
        window = Window(self.chain, self.observation, first, target.node - 1, (target,))
        _, _, slopes, resolution = self._trial(window)
        return bool(((slopes.norm(dim=2) / resolution).median(0).values < _WANTED).any())

    def _time(self, target: Target) -> str:
        return f"{float(self.chain.dynamics.ts[target.node]):.10g}"


def _octaves(values: Tensor) -> bytes:
    """Their sizes to within a factor of two, with zero apart."""
    return values.abs().log2().round().half().cpu().numpy().tobytes()
