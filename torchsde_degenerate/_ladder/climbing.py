"""Halving the steps until the answers for some y are the SDE's own, or the work is spent.

The rungs ignore the user's `ts`, so they are cheap however many states are asked for. Adding `ts` afterwards
only shortens steps. One control serves all the rungs: it is carried from each to the next.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from .._base.errors import TooCoarse
from .._conditions.route import Route
from .._guides.forecast import ForecastGuide
from .._proposals.model import Model
from .._sde.grid import Grid, Steps
from .._training.carrying import guided
from .._training.refitting import regridded, typical_paths
from .._training.series import Part, adapt
from .extrapolation import Error, extrapolated
from .jumps import fastest_rate, jump_error
from .resolution import MOST_UNRESOLVED
from .rows import checked_rows
from .rung import Rung

TOLERANCE, TOLERANCE_PER_DATUM = 0.05, 0.001  # In log p. The larger holds.
MOST_BROKEN = 3  # Grids in a row on which the SDE blows up or y cannot be hit, before that is believed.
_MOST_SHIFT = 0.05  # Of a mean, in sds.
_MOST_NOISE = 0.6  # Of the tolerance: the standard error with which the steps' error is measured.
_TIMES = 12  # Of a path, that are checked.
_PATHS, _LEAST_PATHS = 1024, 128  # With which a rung begins.
_MOST_PATHS, _MOST_WORK = 2**14, 2**23  # On one rung. The second is in their steps, for a small state.
_MOST_HALVINGS, _LEAST_HALVINGS = 7, 2  # The second are allowed whatever they cost.
_MOST_STEPS, _MOST_SERIES_STEPS = 2**11, 2**13  # A series needs no training on them.
_MOST_IF_NOISE_JUMPS = 2**10  # Each halving then gains little.
_MOST_PASSED = 1.0  # Unresolved steps of a path on the last rung, from which there is no answer.
_UNCONFIRMED = 3.0  # Tolerances. So large an error is reported, even if it may be the paths' own noise.
_LEAST_IF_NOISE_JUMPS = 4  # Rungs. Neighbours differ so little then that they may agree and both be far off.
_UNSTABLE = 0.5  # The share of paths that blow up, from which a y that none meets is put down to the steps.
_RECALLED = 6  # Rungs, where σ jumps.
_MOST_THINNING = 4
_POOR = 10.0  # The relative variance of a path's weight, from which a rung's proposal is improved.
_IF_COMPILED = 8  # Times as many steps are allowed, if no network runs at each step.

Carried = dict[tuple[int, int], Model]  # By the number of requested times, and of halvings.


@dataclass
class Ladder:
    """For a `model` and conditions `y`. Call `climb` within `model.running()`.

    Attributes:
        lower: How many grids coarser than the model's own to begin with.
        improve: Trains the control of a model whose grid it does not suit.
        is_thorough: Draw until the tolerance is confirmed, and not just while it seems to be missed.
        carried: The model on other grids, which a later ladder for it may use again.
        has_poor_guide: One smoother is not enough, so the first rung needs pilot runs. Set once seen.
    """

    model: Model
    y: Tensor
    lower: int = 0
    improve: Callable[[Model], Model] | None = None
    is_thorough: bool = True
    carried: Carried = field(default_factory=dict)
    has_poor_guide: bool = False
    _is_slow: bool = False
    _is_adapted: bool = False  # Whether a rung has had pilot runs, whose findings the next ones carry on.
    _source: Model | None = None  # The last that was carried, and its typical paths.
    _paths: Tensor | None = None
    _rungs: list[Rung] = field(default_factory=list)

    def __post_init__(self) -> None:
        grid = self.model.chain.grid
        self._all = grid.gathered(self.y)
        self._rows = checked_rows(self.model, self._all)
        self.y = self._all[self._rows]
        self._ts = _thinned(grid) if judges_at_ts(self.model.evidence.route) else grid.requested[[0, -1]]
        self._steps = grid.steps._replace(breaks=(*grid.steps.breaks, *self._ts[1:-1].tolist()))
        self._fastest = fastest_rate(self.model, self.y)
        is_cheap = self.model.dynamics.is_compiled and self.model.control.network is None
        self._allowance = _IF_COMPILED if is_cheap else 1
        self._generator = torch.Generator(self.y.device).manual_seed(0)
        data = (~self.y.isnan()).any(2).sum(1).cpu()
        self._tolerance = (TOLERANCE_PER_DATUM * data.double()).clamp_min(TOLERANCE)
        # A study's log p is the sum over its subjects, and has the tolerance of one series of that length.
        usual = TOLERANCE_PER_DATUM * float(data.double().mean())
        self._mean_tolerance = max(usual, TOLERANCE / len(self._all))
        coarsest = self._grid(self._ts, self._steps._replace(halvings=0))
        ends = _clock(coarsest)[:: len(grid.steps.scheme.drift_shares)]
        self._times = ends[torch.linspace(0, len(ends) - 1, _TIMES + 1, device="cpu").round().long()].unique()

    def climb(self, ts: Tensor) -> Model:
        """The model on the coarsest grid through `ts` that will do, and with its `grid_error`."""
        own, rungs, broken = self._steps.halvings, self._rungs, 0
        last = own + _MOST_HALVINGS + self._allowance.bit_length() - 1
        for halvings in range(max(own - self.lower, 0), last + 1):
            try:
                rungs.append(self._rung(halvings))
                broken = 0
            except TooCoarse:
                # Steps that are longer than the user's own intervals prove nothing.
                broken += halvings >= own and self._steps.longest / 2**halvings <= float(ts.diff().max())
                if broken > MOST_BROKEN or halvings == last:
                    raise
                rungs.clear()
            if len(rungs) < 2:
                continue
            if rungs[-1].unresolved <= MOST_UNRESOLVED and (found := self._settled(ts)) is not None:
                return self._placed(ts, *found)
            if halvings >= own + _LEAST_HALVINGS and self._is_futile():
                break
        if rungs and rungs[-1].unresolved > _MOST_PASSED:
            raise ValueError(
                "The SDE has a feature, such as a thin barrier or a pole, that even "
                f"{rungs[-1].model.dynamics.K} steps pass over: {rungs[-1].unresolved:.2g} times on an "
                'average path. Widen it, shorten the span of time, or pass method="euler" with ts that are '
                "close enough to resolve it."
            )
        return self._placed(ts, rungs[-1], self._unsettled(ts))

    @property
    def parts(self) -> list[Part]:
        """Those of the last rung."""
        return self._rungs[-1].parts if self._rungs else []

    def reported(self, model: Model) -> Model:
        """That which `climb` gave, with a warning if the work was spent first."""
        if self._is_slow:
            warnings.warn(
                f"The answers converge slowly as the steps shrink, and at {model.dynamics.K} steps they are "
                f"not known to be within the tolerance. log p(y) may be off by {model.grid_error:.2g}, "
                "which is the samples' grid_error. Noise that vanishes or jumps can do this, or a very stiff "
                "drift.",
                stacklevel=2,
            )
        return model

    def _settled(self, ts: Tensor) -> tuple[Rung, Tensor] | None:
        """The rung to keep and its error, unless a finer one is needed."""
        (coarse, fine), own = self._rungs[-2:], self._steps.halvings
        if not fine.is_met.all() and fine.blown_share > _UNSTABLE:
            return None
        if not fine.is_met.any():
            # A control that works on all the `ts` may fail on some of them. Otherwise sampling says why.
            is_thinned = judges_at_ts(self.model.evidence.route) and len(self._ts) < len(ts)
            return None if _halvings(fine) < own + is_thinned else (fine, fine.log_p * math.nan)
        if (fine.is_met & ~coarse.is_met).any() or 0 < fine.blown_share < coarse.blown_share / 2:
            return None
        if self._fastest < 2 and self.is_thorough and len(self._rungs) < _LEAST_IF_NOISE_JUMPS:
            return None
        gain, coarse_gain = self._gain(ts, fine), self._gain(ts, coarse)
        may_be_coarse = _halvings(coarse) >= own and coarse.blown_share <= 2 * fine.blown_share
        may_be_coarse = may_be_coarse and coarse.unresolved <= MOST_UNRESOLVED
        if self.model.evidence.is_series and len(self.y) > 1 and fine.is_met.all():
            mean = self._mean_error(gain * self._mean_tolerance)
            if mean.size - mean.noise > gain * self._mean_tolerance:
                return None
            may_be_coarse &= bool(mean.rate * mean.size <= coarse_gain * self._mean_tolerance)
        while True:
            error, shift, allowed = self._error(), self._shift(), gain * self._tolerance
            coarse_error = error.rate * (error.size + error.noise) / coarse_gain
            # `shift` is only the excess over chance, so with few paths any at all may be a large one.
            if may_be_coarse and not shift and (coarse_error <= self._tolerance).all():
                return coarse, coarse_error
            # Two grids may agree by luck, unless they agree well.
            is_short = error.size * (1 + (len(self._rungs) == 2) * error.is_shown) > allowed
            if shift > gain * _MOST_SHIFT or (error.is_shown & is_short).any():
                return None
            bound = torch.maximum(error.size, error.noise) / gain
            found = fine, torch.where(error.is_shown, bound, bound.mean())
            if not (is_short | (error.noise > _MOST_NOISE * allowed) & self.is_thorough).any():
                return found
            is_hopeless = self._is_poor(coarse) and (coarse.standard_error > 3 * fine.standard_error).any()
            if is_hopeless or _halvings(fine) < own:
                return None
            if not self._drew_more(_MOST_NOISE * allowed * (error.rate - 1) / 1.5):
                # What may be noise is worth one more halving, and no more. Its control is trained further.
                is_open = is_short | (found[1] > _UNCONFIRMED * self._tolerance)
                return None if self.is_thorough and len(self._rungs) == 2 and is_open.any() else found

    def _is_futile(self) -> bool:
        """Whether the next rung costs too much, or log p runs away, as when only a long step can reach y."""
        most = _MOST_SERIES_STEPS if self.model.evidence.is_series else _MOST_STEPS
        most = self._allowance * (_MOST_IF_NOISE_JUMPS if self._fastest < 2 else most)
        changes = torch.stack([rung.log_p for rung in self._rungs[-4:]]).diff(dim=0)
        runs_away = len(changes) == 3 and ((changes < 0).all(0) & (changes.diff(dim=0) < 0).all(0)).any()
        is_resolved = self._rungs[-1].unresolved <= MOST_UNRESOLVED
        return bool(runs_away) and is_resolved or most < 2 * self._rungs[-1].model.dynamics.K

    def _unsettled(self, ts: Tensor) -> Tensor:
        """The finest rung's error, with a margin, since its rate of convergence may be slowing."""
        self._is_slow = True
        if len(self._rungs) < 2:
            return torch.full_like(self._tolerance, math.inf)
        error, last = self._error(), self._rungs[-1]
        total = 2 * (error.size + error.noise) / self._gain(ts, last) + last.unresolved
        return total.nan_to_num(math.inf, math.inf)

    def _error(self) -> Error:
        is_met, rungs = self._rungs[-1].is_met, self._rungs[-3:]
        rungs = rungs if rungs[0].is_met[is_met].all() else rungs[-2:]
        values = torch.stack([rung.log_p.masked_fill(~is_met, 0) for rung in rungs])
        return extrapolated(values, torch.stack([rung.standard_error for rung in rungs]), self._fastest)

    def _mean_error(self, allowed: float) -> Error:
        """Of the subjects' mean log p. Paths are added until it is clear whether that is `allowed`."""
        while True:
            rungs = [rung for rung in self._rungs[-3:] if rung.is_met.all()]
            values = torch.stack([rung.log_p.mean(0, True) for rung in rungs])
            noises = torch.stack([rung.standard_error.norm(dim=0, keepdim=True) for rung in rungs])
            error = extrapolated(values, noises / len(self.y), self._fastest)
            is_clear = error.noise < _MOST_NOISE * allowed or error.size > allowed + 2 * error.noise
            wanted = _MOST_NOISE * allowed * (error.rate - 1) * (len(self.y) / 2) ** 0.5
            if is_clear or not self.is_thorough or not self._drew_more(wanted):
                return error

    def _shift(self) -> float:
        """How far the last rung's moments may be from the SDE's, in sds."""
        if self._fastest >= 2:
            return self._rungs[-1].shift_from(self._rungs[-2])
        # Each halving gains so little that chance hides it, but the gains of several add up.
        fine, *earlier = self._rungs[::-1][:_RECALLED]
        return max(fine.shift_from(one) / (self._fastest**j - 1) for j, one in enumerate(earlier, 1))

    def _drew_more(self, wanted: Tensor) -> bool:
        """Bring the last two rungs towards those standard errors, if the work allows."""
        has_drawn = False
        rungs = self._rungs[-2:]
        excesses = [float((rung.standard_error / wanted).max()) ** 2 for rung in rungs]
        for rung, excess in zip(rungs, excesses):
            count = min(
                int(rung.count * min(max(excess - 1, 1), 7)), self._most_paths(rung.model) - rung.count
            )
            if excess >= max(excesses) / 3 and count >= rung.count // 2:
                rung.draw(count)
                has_drawn = True
        return has_drawn

    def _rung(self, halvings: int) -> Rung:
        model = self._on(self._ts, self._steps._replace(halvings=halvings), halvings - 1)
        keep = torch.searchsorted(_clock(model.chain.grid), self._times - 1e-9 * self._times.diff().min())
        keep = keep.clamp_max(model.dynamics.K).unique().tolist()
        is_easy = bool(self._rungs) and (self._rungs[-1].standard_error < self._tolerance / 6).all()
        count = _PATHS // math.isqrt(len(self.y)) // (2 if is_easy or not self.is_thorough else 1)
        count = max(_LEAST_PATHS, min(count, self._most_paths(model) // 2))
        own = model.for_rows(model.chain.grid.spread_out(self._all), self._rows)
        last = self._rungs[-1] if self._rungs else None
        if model.evidence.route is None and (last or not self.has_poor_guide):
            parts = guided(own, own.data, self.parts)
            rung = parts and Rung(parts, keep, self._generator).draw(count)
            if rung and (not self._is_poor(rung) or (last and self._is_adapted and rung.is_as_good_as(last))):
                return rung
        rung = Rung(adapt(own, own.data, earlier=self.parts), keep, self._generator).draw(count)
        self._is_adapted = True
        self.has_poor_guide = any(part.has_poor_guide for part in rung.parts)
        if self.improve is None or halvings <= self._steps.halvings or not self._is_poor(rung):
            return rung
        self.carried[len(self._ts), halvings] = model = self.improve(model)
        own = model.for_rows(model.chain.grid.spread_out(self._all), self._rows)
        return Rung(adapt(own, own.data), keep, self._generator).draw(count)

    def _placed(self, ts: Tensor, rung: Rung, errors: Tensor) -> Model:
        steps = self._kept(rung)
        unseen = jump_error(rung.model, self.y)
        self._is_slow |= bool((unseen > self._tolerance).any())
        self._is_slow |= self.is_thorough and bool((errors + unseen > _UNCONFIRMED * self._tolerance).any())
        return replace(self._on(ts, steps, steps.halvings), grid_error=float((errors + unseen).max()))

    def _kept(self, rung: Rung) -> Steps:
        """The steps to go on with, if that rung will do. They are never longer than the model's own."""
        steps = self.model.chain.grid.steps
        return steps._replace(halvings=max(steps.halvings, _halvings(rung)))

    def _on(self, ts: Tensor, steps: Steps, source: int) -> Model:
        """Carried from the rung with `source` halvings, if that is finer than the model's own grid."""
        model, key = self.model, (len(ts), steps.halvings)
        if source > self._steps.halvings:
            model = self.carried.get((len(self._ts), source), model)
        if model.chain.grid.steps == steps and len(model.chain.grid.requested) == len(ts):
            return model
        if key not in self.carried:
            if self._source is not model and isinstance(model.control.guide, ForecastGuide):
                self._source, self._paths = model, typical_paths(model)
            self.carried[key] = regridded(model, ts, steps, self._paths)
        return self.carried[key]

    def _gain(self, ts: Tensor, rung: Rung) -> float:
        """By how much the grid to go on with is finer than the rung, or its root if σ jumps.

        The error falls as much, or more.
        """
        stages, grid = len(self._steps.scheme.drift_shares), rung.model.chain.grid
        if grid.subjects > 1:
            return 1.0
        through_ts = self._grid(ts, self._kept(rung))
        own, final = (_clock(one)[::stages].unique() for one in (grid, through_ts))
        around = own.diff()[torch.searchsorted(own, (final[1:] + final[:-1]) / 2) - 1]
        return max(1.0, float((around / final.diff()).min())) ** min(math.log2(self._fastest), 1)

    def _grid(self, ts: Tensor, steps: Steps) -> Grid:
        grid = self.model.chain.grid
        return Grid(ts, grid.at, steps, grid.interventions)

    def _most_paths(self, model: Model) -> int:
        most = _MOST_WORK // (len(self.y) * model.dynamics.K * max(1, model.dynamics.n // 8))
        return min(most, (_MOST_PATHS if self.is_thorough else 4 * _PATHS) // math.isqrt(len(self.y)))

    def _is_poor(self, rung: Rung) -> bool:
        variances = rung.count * (rung.standard_error * TOLERANCE / self._tolerance).square()
        return not (rung.is_met & (variances <= _POOR)).all()


def checked(model: Model, y: Tensor, carried: Carried | None = None) -> Model:
    """For conditions or parameters that its steps were not chosen for. Its grid stays, if that will do."""
    if model.chain.grid.steps.are_given:
        return replace(model, grid_error=0.0)
    with torch.inference_mode(False), model.running():
        # A series gets a guide of its own, so its paths are precise enough to confirm the tolerance.
        is_thorough, carried = model.evidence.is_series, {} if carried is None else carried
        ladder = Ladder(model, y.clone(), 2, is_thorough=is_thorough, carried=carried)
        return ladder.reported(ladder.climb(model.chain.grid.requested))


def judges_at_ts(route: Route | None) -> bool:
    """Whether `ts` is part of the question, as it is for a bool `reach` or `stay`."""
    return route is not None and any(one and not one.is_watched for one in (route.reach, route.stay))


def _thinned(grid: Grid) -> Tensor:
    """Some of the `ts`, where they are much closer than the panels need to be."""
    ts = grid.requested
    every = max(1, min(int(grid.steps.longest / ts.diff().max()), _MOST_THINNING))
    return torch.cat([ts[:-1:every], ts[-1:]])


def _clock(grid: Grid) -> Tensor:
    return grid.drift_clock.mean(1)


def _halvings(rung: Rung) -> int:
    return rung.model.chain.grid.steps.halvings
