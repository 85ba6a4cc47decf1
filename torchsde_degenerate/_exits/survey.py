"""A first look at the SDE's own paths, which sets the scales and names what is wrong with a problem."""

from __future__ import annotations

import torch
from torch import Tensor

from .._base.calculus import zeroed
from .._base.random import make_generator
from .._compile.session import session
from .._conditions.evidence import check_read
from .._conditions.observation import Pool
from .._training.setup import Problem
from .panels import Panel
from .process import ROUNDING, Process
from .simulation import LOST, Fates, check_defined, first_halvings, some_trials, wander
from .trials import INSIDE, Exits

_PATHS, _FINER = 256, 4  # Trial paths, and the least halvings of a second try if any were lost.
_LEAST_UNIT = 0.01  # Of a coordinate's size, so that a nudge survives float32.
_NEAR, _BENT = 2**-10, 0.25  # Of the way to an exit, and by how much its slope may change so near to it.


def surveyed(problem: Problem, exits: Exits) -> Process:
    with session(), (process := Process(problem, exits)).running():
        _check_times(process)
        _check_starts(process)
        trials = some_trials(process, _PATHS)
        first = first_halvings(process, trials)
        for halvings in first, max(first + 1, _FINER), max(first + 2, 2 * _FINER):
            generator = make_generator(0, process.clock.device)
            fates = wander(process, trials, _PATHS // len(trials), halvings, generator)
            if not (fates.exits == LOST).any():
                break
        check_defined(fates)
        moves = zeroed(fates.ends - fates.starts.mean(0)).abs().quantile(0.7, 0, keepdim=True)
        units = torch.maximum(moves, _LEAST_UNIT * fates.starts.abs().amax(0))
        process.units = torch.where(units > 0, units, 1)
        if not process.is_linear:
            _check_crossings(process, trials, fates)
        states = torch.cat([fates.starts, fates.seen[:, 0]])
        process.observe(Pool(states := states[states.isfinite().all(1)], len(states)))
        check_read(process.context, process.probes())
    return process


def _check_times(process: Process) -> None:
    (at, exits, labels), start = process.trials, float(process.ts[0])
    delay, lapse = (process.value_of(name)[0].expand_as(at) for name in ("delay", "lapse"))
    if len(rows := ((at <= delay) & (exits != INSIDE) & (lapse == 0)).nonzero()):
        row = int(rows[0])
        raise ValueError(
            f"Trial {labels[row]} left at {start + at[row]:.6g}, which is not after the start plus the "
            f"delay, {start + delay[row]:.6g}. Give a shorter delay, or a lapse for such trials."
        )
    if not process.at.numel():
        return
    if process.exits.delay.requires_grad or process.exits.lapse.requires_grad or delay.any() or lapse.any():
        raise ValueError("A trial with a series has its own clock, so it takes no delay or lapse.")
    is_seen = process.y.reshape(*process.at.shape, -1).isnan().all(2).logical_not().cpu()
    gaps = (process.at / at[:, None] - 1).nan_to_num(0, 1).masked_fill(~is_seen, -1)
    if len(rows := ((gaps > ROUNDING).any(1) | ((gaps >= -ROUNDING).sum(1) > 1)).nonzero()):
        raise ValueError(
            f"Trial {labels[int(rows[0])]} ends at {start + at[int(rows[0])]:.6g}, but its series has a "
            "value after that, or several then. Drop those, or set them to NaN."
        )


def _check_starts(process: Process) -> None:
    """Part of a random start may lie outside, and leaves at once."""
    kinds, start = process.kinds.unique(), process.chain.start
    context, count = process.within(kinds), max(16, _PATHS // len(kinds)) if start.random else 1
    x = start.within(context).draw(len(kinds) * count, make_generator(0, process.clock.device)).double()
    panel = process.first_panel(context)
    is_outside = ~(panel.gaps_at(x[:, None], panel.begin) > 0).view(len(kinds), count, -1).any(1)
    for kind, way in is_outside.nonzero()[:1].tolist():
        raise ValueError(
            f"Trial {process.trials.labels[int(kinds[kind])]} starts outside: the exit "
            f"{list(process.exits.where)[way]!r} is not negative at x0. Each function in where must be "
            "negative inside, and positive beyond its exit."
        )


def _check_crossings(process: Process, trials: Tensor, fates: Fates) -> None:
    """The density needs each gap's slope and noise at its zero. That is sought on rays from the starts."""
    panel, x = process.first_panel(process.within(trials)), fates.starts
    rays = process.units * torch.randn(x.shape, generator=make_generator(0), device="cpu").to(x)
    rays = torch.where(fates.exits[:, None] >= 0, zeroed(fates.ends - x), rays)
    for way, name in enumerate(process.exits.where):

        def gaps(lengths: Tensor, way: int = way) -> Tensor:
            return panel.gaps_at(x[:, None] + lengths[..., None] * rays[:, None], panel.begin)[..., way]

        low, width, parts = torch.zeros_like(x[:, :1]), 64.0, torch.linspace(0, 1, 65, device=x.device).to(x)
        for _ in range(4):
            low = low + width * parts[(gaps(low + width * parts) <= 0).byte().argmax(1, True) - 1]
            width = width / 64
        far, near, past = gaps(low * (1 + _NEAR * x.new_tensor([-2, -1, 1]))).unbind(1)
        is_met = (near > 0) & (past <= 0)
        bends = torch.maximum((far / near - 2).abs(), (past / near + 1).abs())[is_met]
        if len(bends) and bends.median() > _BENT:
            raise ValueError(
                f"The exit {name!r} must pass through zero with a slope, as x - 1 does. Remove any power, "
                "clamp or sign around it."
            )
        on, before = (_noise(panel, x + share * low * rays)[is_met, way] for share in (1, 1 - _NEAR))
        if (process.trials.exits == way).any() and (on < before / 2).double().mean() > 0.5:
            raise ValueError(
                f"The noise vanishes on the exit {name!r}, as it does at extinction, so no path can land "
                "there. Move the exit a little inside."
            )


def _noise(panel: Panel, x: Tensor) -> Tensor:
    """`(N, E)`: its size across each exit."""
    return (panel.planes(x, panel.begin).slopes @ panel.sigma(x, times=panel.begin.sde)[0]).norm(dim=2)
