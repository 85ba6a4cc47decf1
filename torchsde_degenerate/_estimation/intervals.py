"""Where each datum is the whole state, exactly, the intervals between data are independent.

They then run side by side, as subjects with one datum each. That takes as many steps as the longest interval
has. If every step is observed, nothing is left to draw, and the likelihood is a plain sum.
"""

from __future__ import annotations

import copy
from dataclasses import dataclass, fields

import torch
from torch import Tensor

from .._conditions.evidence import Evidence
from .._conditions.measurement import NOISE
from .._conditions.study import Study
from .._conditions.subjects import Times
from .._proposals.model import Model
from .._sde.chain import Chain
from .._sde.context import Context
from .._sde.grid import Grid
from .._training.setup import Problem

_LEAST_INTERVALS = 4  # For each subject. Fewer would save less than setting them up costs.
_MOST_PADDING = 4  # Times the steps that there are, with every interval padded to the longest.
_CONGRUENT = 1e-6  # Of a step.


@dataclass
class _Intervals(Problem):
    """Its tables come from ones that were checked, and are too long to read again subject by subject."""

    grid: Grid | None = None

    def chain(self) -> tuple[Chain, tuple[int, ...]]:
        assert self.grid is not None
        return super().chain()[0].regridded(self.grid), self.grid.nodes

    def data(self, evidence: Evidence) -> tuple[Tensor, bool]:
        return self.y, True

    @property
    def _study(self) -> Study:
        at = Times(self.y.new_ones(1, 1).cpu())
        return Study(at, self.y, None, range(len(self.y)), self.per_subject, None, None)


def has_independent_intervals(problem: Problem, model: Model, context: Context) -> bool:
    """From a known start, too. `context` has the unknowns."""
    observation, y = model.evidence.observed, model.data
    if context.effects or context.by_datum or problem.interventions or problem.likelihood:
        return False
    if context.varies("observe") or context.varies(NOISE) or observation.noise_std.any():
        return False
    if model.chain.start.random or callable(problem.x0) or getattr(problem.x0, "requires_grad", False):
        return False
    states, is_missing = observation.pool.states, y.isnan()
    is_whole = observation.g.shape == states.shape and torch.allclose(observation.g, states, 1e-6, 0, True)
    return is_whole and bool((is_missing.all(2) == is_missing.any(2)).all())


def side_by_side(problem: Problem, data: Tensor) -> Problem:
    """`problem`, whose `data` `(B, M, n)` these are. As it is, if nothing would be gained."""
    chain = problem.chain()[0]
    grid, context, y = chain.grid, chain.context, chain.grid.spread_out(data)
    starts = chain.start.typical()[:, 0].expand(len(y), -1)
    states, nodes = torch.cat([starts[:, None], y], 1), torch.tensor([0, *grid.nodes], device="cpu")
    whose, which = (~states[..., 0].isnan()).cpu().nonzero().unbind(1)
    follows = whose[1:] == whose[:-1]
    whose, first, last = whose[1:][follows], which[:-1][follows], which[1:][follows]
    columns = whose % grid.subjects
    is_instant = grid.noise_clock[nodes[first], columns] == grid.noise_clock[nodes[last], columns]
    if not torch.allclose(states[whose, first][is_instant], states[whose, last][is_instant], 1e-6, 0):
        return problem  # These data are impossible, which the sampler will say.
    whose, first, last, columns = (one[~is_instant] for one in (whose, first, last, columns))
    lengths = nodes[last] - nodes[first]
    if len(whose) < _LEAST_INTERVALS * len(y) or lengths.max() > _MOST_PADDING * lengths.double().mean():
        return problem

    # A shorter interval begins with steps of length zero, so that all end together.
    points = (nodes[last] + torch.arange(-int(lengths.max()), 1, device="cpu")[:, None]).maximum(nodes[first])
    clocks = torch.stack([grid.drift_clock[points, columns], grid.noise_clock[points, columns]])
    if not chain.dynamics.reads_time:
        clocks = clocks - clocks[:, :1]
        if (clocks - clocks[..., :1]).abs().max() <= _CONGRUENT * clocks.max() / len(points):
            clocks = clocks[..., :1]

    x0 = chain.start.example[0].clone()
    tables = {name: table[whose] for name, table in zip(context.names, context.by_subject.values)}
    tables["x0"] = states[whose, first].view(-1, *x0.shape)
    given = {field.name: getattr(problem, field.name) for field in fields(problem)}
    given |= {"x0": x0, "ts": [0, 1], "at": [1], "y": states[whose, last, None], "per_subject": tables}
    given |= {"noise_std": 0.0, "method": "euler", "steps": None}
    return _Intervals(**given, grid=_grid(grid, *clocks))


def _grid(like: Grid, drift_clock: Tensor, noise_clock: Tensor) -> Grid:
    """With those clocks, observed at their end."""
    grid, (points, subjects) = copy.copy(like), drift_clock.shape
    grid.drift_clock, grid.noise_clock, grid.ts = drift_clock, noise_clock, noise_clock.mean(1)
    grid.requested, grid.at = grid.ts[[0, -1]], noise_clock[-1:].T
    grid.nodes, grid.shown = (points - 1,), [0, points - 1]
    grid.rows = grid.places = torch.zeros(subjects, 1, dtype=torch.long, device="cpu")
    grid.changes = torch.zeros_like(drift_clock, dtype=torch.bool)
    return grid
