"""Where a chain's steps lie, and how the times of data fall on them.

Subjects with their own times share one sequence of steps. Between two of the requested times, each subject's
j-th event ends the same step, and a subject with fewer events takes steps of length zero. So the number of
steps hardly grows with the subjects, and no subject steps to another's times.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

from .._base.limits import check_memory
from .schemes import EULER, Scheme

_SLIVER = 1e-6  # Of a step: times this close are one, whatever their dtype.
_HARMLESS = 1e-3  # Of a step: a move that changes nothing,
_MOST_ROUNDING = 0.02  # and the most that rounding may be.
_ROUND = 1 / 16  # Times on its multiples, such as mid-years, are as people write them.
_SHARP = 1e-4  # Of its time: a step that is under a thousand roundings of float32 long.
_TABLES = 8  # With a number for each step of each subject.


class Steps(NamedTuple):
    """Each interval between two events is cut into panels of at most `longest`, which are then halved.

    A requested time is no event: it ends a panel, and only shortens those that would be there anyway.
    `breaks` are times at which the SDE jumps, so that no panel may span them. `own_breaks` has such times for
    each subject.
    """

    scheme: Scheme = EULER
    longest: float = math.inf
    halvings: int = 0
    breaks: tuple[float, ...] = ()
    own_breaks: tuple[tuple[float, ...], ...] = ()

    @property
    def are_given(self) -> bool:
        """Whether these are the user's own, so that the chain is the model and has no error."""
        return self.longest >= sys.float_info.max


class Grid:
    """`at` and `interventions` hold sorted times, `(S or 1, M)`, with NaN after a subject's last.

    Without `at`, the end is observed. All tensors are on the CPU.

    Attributes:
        requested: The user's `ts`.
        drift_clock, noise_clock: `(K + 1, S)`: for how long each subject has had drift, and noise.
            They agree, and the state is the SDE's, at the end of each panel.
        ts: One strictly increasing clock for all, which is the subjects' mean `noise_clock`.
        shown: The grid points at which states are returned.
        nodes: Those at which any subject is observed.
        rows: `(S, M)`: for each time in `at`, its place in `nodes`, or −1.
        places: `(S, nodes)`: for each of `nodes`, its place in `at`, or 0.
        events: `(K + 1, S, R)`: the places in `interventions` of those that follow each grid point, then −1.
        changes: `(K + 1, S)`: whether there is any.
        keeps_digits: Whether the SDE needs its times in float64, to stay on the right side of a jump.
    """

    def __init__(
        self,
        requested: Tensor,
        at: Tensor | None = None,
        steps: Steps | None = None,
        interventions: Tensor | None = None,
    ) -> None:
        self.requested, self.steps = requested, (steps := steps or Steps())
        self.at = None if at is None else snapped(requested, at)
        data = requested[None, -1:] if self.at is None else self.at
        acts = data[:, :0] if interventions is None else snapped(requested, interventions)
        jumps = padded(steps.own_breaks, requested)
        subjects = max(len(data), len(acts), len(jumps))
        # Whether a dose comes before a datum matters however close they are, so only rounding joins them.
        is_single = any(_fits_single(one[~torch.isin(one, requested)], _ROUND) for one in (data, acts))
        data, acts = data.expand(subjects, -1), _joined_to(data, acts, is_single).expand(subjects, -1)
        self.interventions = interventions
        breaks = _placed(padded([steps.breaks], requested), requested, data[:1])[0]
        breaks, jumps = breaks[breaks < requested[-1]], _placed(jumps, requested, data)
        anchors = torch.cat([requested, breaks]).unique()

        # An intervention or a jump at the time of a datum shares its grid point.
        extra = torch.cat([acts, jumps.masked_fill(jumps >= requested[-1], math.nan)], 1)
        extra = extra.masked_fill(_nearest(data, extra) == extra, math.nan)
        times, order = torch.cat([data, extra], 1).nan_to_num(math.inf).sort(dim=1, stable=True)
        knots, places, offsets = _aligned(anchors, times)
        is_event = torch.zeros_like(knots[0], dtype=torch.bool)
        is_event[torch.cat([places[times < math.inf], offsets[torch.isin(anchors, breaks)]])] = True
        points = self._cut(knots, is_event)

        own = places.gather(1, order.argsort(1))[:, : data.shape[1]]
        used = own[~data.isnan()].unique()
        self.nodes = tuple(points[used].tolist())
        self.rows = torch.searchsorted(used, own.contiguous()).masked_fill(data.isnan(), -1)
        self.places = self.spread_out(torch.arange(data.shape[1], device="cpu").expand_as(data), 0)
        shown = offsets[torch.isin(anchors, requested)]
        if subjects == 1:  # The data's own times are returned too, once each.
            shown = torch.searchsorted(knots[0], knots[0, torch.cat([shown, used])].unique())
        self.shown: list[int] = points[shown].tolist()

        last = torch.searchsorted(times, acts.nan_to_num(-math.inf), right=True) - 1
        whose, which = (last >= 0).nonzero().unbind(1)
        acts = acts.nan_to_num(math.inf)
        turns = which - torch.searchsorted(acts, acts)[whose, which]
        self.events = which.new_full((*self.drift_clock.shape, max(turns.tolist(), default=0) + 1), -1)
        self.events[points[places[whose, last[whose, which]]], whose, turns] = which
        self.changes = self.events[..., 0] >= 0
        lengths, has_jumps = self.drift_clock.diff(dim=0), bool(steps.breaks or steps.own_breaks)
        is_short = (lengths > 0) & (lengths < _SHARP * self.drift_clock[1:].abs())
        self.keeps_digits = has_jumps and bool(is_short.any())

    @property
    def subjects(self) -> int:
        """The number that have times of their own, or 1."""
        return self.drift_clock.shape[1]

    @property
    def has_own_interventions(self) -> bool:
        return self.interventions is not None and len(self.interventions) > 1

    @property
    def shown_times(self) -> Tensor:
        return self.drift_clock[self.shown, 0]

    def spread_out(self, values: Tensor, filler: Tensor | float = math.nan) -> Tensor:
        """Values `(B, M, ...)` that go with `at`, as `(B, nodes, ...)`."""
        if self.subjects == 1:
            return values
        result = values.new_empty(self.subjects, len(self.nodes), *values.shape[2:])
        result[:] = filler
        whose, which = (self.rows >= 0).nonzero().unbind(1)
        result[whose, self.rows[whose, which]] = values.expand(self.subjects, *values.shape[1:])[whose, which]
        return result

    def gathered(self, values: Tensor) -> Tensor:
        """The inverse of `spread_out`, with NaN after a subject's last time."""
        if self.subjects == 1:
            return values
        result = values[torch.arange(len(values), device="cpu")[:, None], self.rows]
        result[self.rows < 0] = math.nan
        return result

    def _cut(self, knots: Tensor, is_event: Tensor) -> Tensor:
        """Set the clocks, from the events' times `(S, J + 1)`. Gives the grid point of each event."""
        scheme, lengths = self.steps.scheme, knots.diff(dim=1).amax(0)
        between = is_event[:-1].cumsum(0)
        whole = torch.bincount(between, lengths)[between]
        panels = (whole / self.steps.longest - _HARMLESS).ceil().clamp_min(1) * 2**self.steps.halvings
        panels = (panels * (lengths / whole) - _HARMLESS).ceil().clamp_min(1)
        panels, stages = torch.where(lengths > 0, panels, 1), len(scheme.drift_shares)
        size = _TABLES, stages * int(panels.sum()), len(knots)
        check_memory(size, torch.float64, "The grid", "Use a shorter span of time, or fewer subjects")
        ends = panels.cumsum(0)
        interval = torch.arange(len(panels), device="cpu").repeat_interleave(panels.long())
        done = torch.arange(len(interval), device="cpu") - (ends - panels)[interval]

        def clock(shares: Tensor) -> Tensor:
            share = ((done[:, None] + shares) / panels[interval, None])[..., None]
            times = torch.lerp(knots.T[interval, None], knots.T[interval + 1, None], share)
            return torch.cat([knots.T[:1], times.flatten(0, 1)])

        self.drift_clock = clock(knots.new_tensor(scheme.drift_shares))
        self.noise_clock = clock(knots.new_tensor(scheme.noise_shares))
        self.ts = self.noise_clock.mean(1)
        if (is_idle := (hs := self.ts.diff()) <= 0).any():  # A repeated time.
            least = max(_SLIVER * hs[~is_idle].min(), 16 * torch.finfo(hs.dtype).eps * self.ts.abs().max())
            self.ts = torch.cat([self.ts[:1], self.ts[1:] + least * is_idle.cumsum(0)])
        return torch.cat([ends.new_zeros(1), ends]).long() * stages


def padded(rows: Sequence[Sequence[float]], like: Tensor) -> Tensor:
    """At least one row, with NaN after the end of each."""
    return pad_sequence([like.new_tensor(row) for row in rows or [()]], True, math.nan)


def _placed(breaks: Tensor, requested: Tensor, data: Tensor) -> Tensor:
    """On the times that only rounding parts them from. The span's ends count, since a pulse may have one."""
    with_ends = torch.cat([requested[[0, -1]].expand(len(breaks), -1), breaks], 1)
    return _joined_to(data, snapped(requested, with_ends))[:, 2:]


def _aligned(anchors: Tensor, times: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Every subject's knots `(S, J + 1)`, and the places among them of its `times` and of the `anchors`."""
    is_event = times < math.inf
    interval = (torch.searchsorted(anchors, times, right=True) - 1).masked_fill(~is_event, len(anchors))
    first = torch.searchsorted(interval, interval)
    interval = interval.clamp_max(len(anchors) - 1)
    is_anchored = times.gather(1, first) == anchors[interval]
    ranks = (torch.arange(times.shape[1], device="cpu") - first + ~is_anchored) * is_event
    counts = ranks.new_zeros(len(anchors)).scatter_reduce(0, interval.flatten(), ranks.flatten(), "amax")
    offsets = (counts + 1).cumsum(0) - (counts + 1)
    places = offsets[interval] + ranks
    knots = anchors.repeat_interleave(counts + 1).repeat(len(times), 1)
    knots.scatter_reduce_(1, places, times.masked_fill(~is_event, -math.inf), "amax")
    return knots.cummax(1).values, places, offsets


def _nearest(among: Tensor, times: Tensor) -> Tensor:
    """For each of `times` `(S, I)`, the nearest in the same row of `among`."""
    among = among.expand(len(times), -1).nan_to_num(math.inf)
    index = torch.searchsorted((among[:, 1:] + among[:, :-1]) / 2, times.contiguous())
    return among.gather(1, index)


def _spacing(times: Tensor) -> Tensor:
    """From each time to the nearest other one in its row."""
    times = times.nan_to_num(torch.finfo(times.dtype).max).contiguous()
    known = pad(pad(times.sort().values, (1, 0), value=-math.inf), (0, 1), value=math.inf)
    below, above = (torch.searchsorted(known, times, right=right) for right in (False, True))
    return torch.minimum(times - known.gather(-1, below - 1), known.gather(-1, above) - times)


def _joined_to(data: Tensor, times: Tensor, is_single: bool = True) -> Tensor:
    """`times`, moved onto those of the `data` that differ from them by rounding alone, in float32 or not."""
    times = times.expand(max(len(data), len(times)), -1)
    nearest, span = _nearest(data, times), data.nan_to_num(-math.inf).max() - data.nan_to_num(math.inf).min()
    rounding = 4 * torch.finfo(torch.float32).eps * times.abs()
    if not is_single:
        rounding = 4 * torch.finfo(torch.float64).eps * times.abs() + _SLIVER**2 * span
    rounding = rounding.clamp_max(_HARMLESS * span / data.shape[1]).minimum(_MOST_ROUNDING * _spacing(times))
    return torch.where((nearest - times).abs() <= rounding, nearest, times)


def snapped(ts: Tensor, times: Tensor) -> Tensor:
    """`times`, moved onto the points of `ts` that differ from them by rounding alone."""
    times, hs = times.contiguous(), ts.diff()
    nearest = ts[torch.searchsorted((ts[1:] + ts[:-1]) / 2, times)]
    steps = hs[(torch.searchsorted(ts, times) - 1).clamp(0, len(hs) - 1)]
    steps = steps.minimum(_spacing(times))
    single, double = (4 * torch.finfo(dtype).eps * ts.abs().max() for dtype in (torch.float32, torch.float64))
    # Round numbers fit float32 without ever having been in it, so a large move needs more evidence than that.
    was_single = _fits_single(ts) and 0 < hs.max() - hs.min() <= single
    may_be_single = single <= _HARMLESS * steps if _fits_single(ts) or _fits_single(times) else steps < 0
    is_rounded = (nearest.float() == times) & _fits_single(times)
    rounding = torch.where(may_be_single | is_rounded | was_single, single, double)
    is_near = (nearest - times).abs() <= rounding.clamp(_SLIVER * steps, _MOST_ROUNDING * steps)
    return torch.where(is_near, nearest, times)


def _fits_single(times: Tensor, unit: float = 1.0) -> bool:
    """Whether they seem to have been in float32. Multiples of `unit` would fit it anyway."""
    times = times[~times.isnan()]
    return bool((times.float() == times).all() and (times % unit != 0).any())
