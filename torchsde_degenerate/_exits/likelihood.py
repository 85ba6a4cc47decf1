"""Each trial's log likelihood, on steps that are halved until their error is small."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .._base.deadline import cause, deadline, end_after
from .._ladder.climbing import TOLERANCE
from .._ladder.extrapolation import extrapolated
from .._smc.weights import jackknife, jackknifed
from .nodes import Nodes, timed
from .paths import REPLICATES, TrialPaths, allotted, most_halvings, pilot, stable_halvings
from .process import Process
from .renewal import Solved, solved
from .trials import INSIDE

_PRECISION, _NOISY = TOLERANCE / 5, 0.25  # The Monte Carlo error of one trial: wanted, and refused.
_DEAR = 3 * _PRECISION  # An error that only the limit on work leaves.
_ROUGH = 4  # Times that precision, which does while the steps are too long.
_MOST_WORK = 2**24  # Steps of paths, for one grid.
_HUGE = 1e300  # Stands for infinity, so that differences are defined.


class Likelihoods(NamedTuple):
    """`(B,)`: log p, its errors from the paths and from the steps, and the chance that it was no lapse."""

    values: Tensor
    errors: Tensor
    grid_errors: Tensor
    shares: Tensor
    halvings: int
    is_sound: bool  # Whether those steps are short enough.


def settled(process: Process, generator: torch.Generator | None, max_seconds: float | None) -> Likelihoods:
    """After that long, or on Ctrl-C, it is the best so far."""
    end, known, found = end_after(max_seconds), solved(process, ()), list[Likelihoods]()
    try:
        with deadline(end, lambda: found):
            found.extend(_refinements(process, known, generator))
        flaw = "The paths are too dear for the usual precision" if found[-1].errors.max() > _DEAR else None
        flaw = flaw if found[-1].is_sound else "The density converges slowly as the steps shrink"
    except KeyboardInterrupt as interrupt:
        if not found:
            raise
        flaw = f"The call {cause(interrupt)}"
    values, errors, sizes, *_ = found[-1]
    check_reached(process, values > -_HUGE, errors < _NOISY)
    if flaw and (worst := (errors + sizes).max()) > TOLERANCE:
        warnings.warn(
            f"{flaw}: a trial's log likelihood may be off by {worst:.2g}. See grid_error.", stacklevel=4
        )
    return found[-1]


def _refinements(process: Process, known: Solved, generator: torch.Generator | None) -> Iterator[Likelihoods]:
    """The first takes three grids, since two that are far too coarse may agree by chance."""
    least = stable_halvings(process, (), known.rest, generator)
    precision, halvings, log_lapse = _ROUGH * _PRECISION, least + 2, timed(process, ())[2][0]

    def measured(halvings: int) -> Tensor:
        found = torch.cat([known.values, torch.zeros_like(known.values)])
        if len(known.rest):
            found[:, known.rest] = _measured(process, known.rest, halvings, precision, generator)
        return found

    rungs = [measured(one) for one in range(least, halvings)]
    while True:
        rungs[halvings - least :] = [measured(halvings)]
        values, errors = torch.stack(rungs[-3:], 1)
        error = extrapolated(values, errors)
        is_sound = bool(((error.size - 2 * error.noise < TOLERANCE / 2) & (errors[1:] < _NOISY).all(0)).all())
        shares = -(log_lapse - values[-1]).expm1().clamp_max(0)
        yield Likelihoods(values[-1], errors[-1], error.size + known.errors, shares, halvings, is_sound)
        is_done = precision == _PRECISION if is_sound else halvings == most_halvings(least)
        if is_done or (values == -_HUGE).all(0).any():
            return
        if is_sound:
            precision = _PRECISION
            rungs[-2] = measured(halvings - 1)
        else:
            halvings += 1


def _measured(
    process: Process, rows: Tensor, halvings: int, precision: float, generator: torch.Generator | None
) -> Tensor:
    """`(2, rows)`: log p and its error. A rough run sizes the one that counts."""
    nodes = Nodes.of(process, (), halvings, rows)
    found = pilot(process, nodes, (), halvings, generator)
    paths = TrialPaths(process, nodes, (), halvings, found.reference)
    influences, sds = nodes.influences(found.values, "amax").clamp_max(1), found.sds
    for wanted in _ROUGH * precision, precision:
        counts = ((sds + sds.median() / 4) * influences / wanted).square() / REPLICATES
        counts = counts * min(1, _MOST_WORK / (REPLICATES * paths.steps * float(counts.sum()) + 1))
        runs = paths.log_densities(counts := counts.maximum(allotted(found, influences, None, 0)), generator)
        sds = torch.fmax((runs[0].var(0) * counts).sqrt().clamp_max(4 * found.sds.max()), found.sds / 4)
    variants = nodes.log_likelihoods(jackknifed(runs))[0]
    return torch.stack([variants[0], jackknife(variants)]).nan_to_num(0, _HUGE, -_HUGE)


def check_reached(process: Process, is_found: Tensor, is_precise: Tensor) -> None:
    """Names the first trial that has no path, or else the first whose paths cannot be trusted."""
    (at, ways, labels), names = process.trials, list(process.exits.where)
    for row in torch.cat([(~is_found).nonzero(), (~is_precise).nonzero()])[:1, 0].tolist():
        fate = "was still inside" if ways[row] == INSIDE else f"left by {names[ways[row]]!r}"
        trial = f"Trial {labels[row]} {fate} at {process.ts[0] + at[row]:.6g}"
        if is_found[row]:
            raise RuntimeError(
                f"{trial}, but the weights of such paths are too uneven to be trusted. It may be far in the "
                "model's tail, where a lapse would explain it, or last for very many time constants. Write "
                "each exit as about a distance, such as x - 1."
            )
        raise ValueError(
            f"{trial}, but no path was found that does so. Either the noise cannot bring the state there, or "
            "another exit always comes first. Check the functions in where, or allow for a lapse."
        )
