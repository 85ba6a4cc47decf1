"""Unknowns that move a switch, as in `t > onset`.

The likelihood has a kink wherever the switch passes a datum. So it has small peaks side by side, one of which
may be a kink itself, and it is level once the switch is past all the data.
"""

from __future__ import annotations

import itertools
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from .newton import WIDTH, Function, Quadratic, Undefined, ascend, differences, quadratic
from .objective import Objective
from .refinement import Optimum, surrogate
from .scans import REACH, along, local_maxima

_PLACES, _TURNS, _MOST_STEPS = 128, 2, 8  # At which a switch is tried, how often, and Newton's steps between.
_OFFSETS = [quarter / 4 for quarter in range(-16, 17)]  # In sds, at which a neighbouring peak is sought.
_KINKED = 0.6  # The fall at one sd over that of a parabola, under which the peak is a kink.
_SPANS = [2 ** (eighth / 8) for eighth in range(49)]  # In those sds.


def moving(objective: Objective, u: Tensor) -> list[int]:
    """Which of u move one, if that can be seen without noise."""
    unknowns = objective.unknowns
    jumps = [unknowns.model.dynamics.jumps_in([one]) for one in unknowns.parameters]
    if not any(jumps) or not objective.is_smooth:
        return []
    entries = [jump for jump, one in zip(jumps, unknowns.parameters) for _ in range(one.numel())]
    return objective.coordinates.slopes(u)[entries].any(0).nonzero()[:, 0].tolist()


def placed(objective: Objective, u: Tensor) -> Tensor | None:
    """A better start, by turns at the other unknowns and at each switch. A climb may throw one too far."""
    if not (switches := moving(objective, u)):
        return None
    shifts, free = torch.linspace(-REACH, REACH, _PLACES + 1).to(u), objective.held
    is_switch = torch.zeros_like(u).bool().index_fill(0, torch.tensor(switches, device="cpu"), True)
    for _ in range(_TURNS):
        objective.move(u)
        objective.held = torch.where(is_switch, u, free)
        try:
            with suppress(Undefined):
                first = quadratic(objective.approximate, u, objective.guess(u))
                u = ascend(objective.approximate, first, 1.0, _MOST_STEPS, objective.move).u
        finally:
            objective.held = free
        for i in switches:
            points = along(u, i, u[i] + shifts[shifts.abs().argsort(stable=True)])
            u = points[objective.approximate(points, is_cold=True)[:, 0].argmax()]
    return u


def neighbours(objective: Objective, peak: Quadratic) -> Tensor:
    """The tops of any small peaks beside this one, as the other coordinates follow each switch."""
    found, offsets = [peak.u[None][:0]], peak.u.new_tensor(_OFFSETS)
    lines = (peak.covariance / peak.covariance.diagonal().sqrt()[:, None])[moving(objective, peak.u)]
    # A switch may be the sum of two unknowns, as the end of a pulse is.
    pairs = [one + sign * other for one, other in itertools.combinations(lines, 2) for sign in (1, -1)]
    for line in *lines, *pairs:
        points = peak.u + offsets[:, None] * line / peak.distance_to(peak.u + line)
        is_top = local_maxima(objective.approximate(points)[:, 0])
        found.append(points[is_top & (offsets.abs() > 2 * WIDTH)])
    return torch.cat(found)


def on_kinks(objective: Objective, optimum: Optimum) -> Optimum:
    """A kink has no curvature, so its sd is the distance at which the log likelihood has fallen by a half."""
    local = optimum.local
    if optimum.correction is None or not (switches := moving(objective, local.u)):
        return optimum
    function, sds = surrogate(objective, optimum.correction), local.precision.diagonal().rsqrt()
    spans = torch.maximum(WIDTH * sds.clamp_max(1), local.resolution)
    widths = {i: _half_width(function, local.u, i, sds[i]) for i in switches if not local.is_weak[i]}
    if kinks := {i: width for i, width in widths.items() if width > sds[i]}:
        spans[list(kinks)] = torch.stack(list(kinks.values()))
        with suppress(Undefined):
            # Differences along the axes keep the kink out of the others' curvature.
            information = differences(function, local, spans.diag(), 2).information
            gradient = local.gradient @ local.covariance @ information[0]
            return optimum._replace(local=replace(local, gradient=gradient, information=information))
    return optimum


def _half_width(function: Function, u: Tensor, i: int, sd: Tensor) -> Tensor:
    """Of coordinate i with the others fixed, or its `sd` if it falls as a parabola does."""
    spans = sd * u.new_tensor(_SPANS)
    values = function(along(u, i, u[i] + torch.cat([0 * spans[:1], spans, -spans])))[:, 0]
    falls = (values[0] - values[1:]).view(2, -1).sum(0)
    return spans[(falls > 1).byte().argmax()] if falls[0] < _KINKED else sd
