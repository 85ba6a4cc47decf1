"""Steps that are short beside the time of arrival, however late the end is.

Where `reach` is nearly certain, log p is near zero on any grid, so it cannot ask for them.
"""

from __future__ import annotations

import math

import torch

from .._base.limits import paths_within_budget
from .._base.random import make_generator
from .._conditions.route import Level
from .._sde.chain import Chain
from .._sde.grid import Grid, Steps
from .._sde.modes import simulating

_OCTAVES = 14  # Below the first panel, in which arrivals are sought.
_PATHS, _EARLY = 128, 0.1  # Trial paths, and the share of them whose arrival counts.


def graded(chain: Chain, reach: Level) -> Steps:
    """The chain's, with panels that double from the time at which the SDE's own paths begin to arrive."""
    steps, dynamics = chain.grid.steps, chain.dynamics
    start, end = chain.grid.requested[[0, -1]].tolist()
    delays = [min(steps.longest, end - start) / 2**octave for octave in range(_OCTAVES, -1, -1)]
    ts = chain.grid.requested.new_tensor([start + delay for delay in (0, *delays)]).unique()
    trial = chain.regridded(Grid(ts, None, steps._replace(halvings=1)))
    num = max(8, min(_PATHS, paths_within_budget(2 * trial.dynamics.K * (dynamics.n + dynamics.d))))
    with simulating(trial.dynamics, reach.function):
        xs = trial.simulate(num, make_generator(0, dynamics.like.device), torch.float64)[0]
        has_arrived = torch.stack([reach(x) > 0 for x in xs]).cummax(0).values
    is_late = (has_arrived & ~has_arrived[0]).double().mean(1).cpu() >= _EARLY
    first = float(trial.grid.ts[is_late][0] - trial.grid.ts[0]) if is_late.any() else math.inf
    breaks = {start + delay for delay in delays[:-1] if 2 * delay > first}
    return steps._replace(breaks=tuple(sorted(breaks.union(steps.breaks))))
