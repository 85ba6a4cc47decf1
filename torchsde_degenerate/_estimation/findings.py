"""What a search or a posterior comes to, before it is put in the user's terms."""

from __future__ import annotations

import math
from dataclasses import dataclass, field

from torch import Tensor

from .objective import Objective
from .refinement import Optimum


@dataclass
class Findings:
    """`covariance` `(p, p)` is infinite where the data determine nothing, and NaN on a boundary."""

    theta: Tensor
    covariance: Tensor
    height: float  # The log likelihood.
    failure: str | None = None
    notes: list[str] = field(default_factory=list)
    optimum: Optimum | None = None
    grid_error: float = 0.0
    height_error: float = math.nan  # From Monte Carlo.


def unfinished(objective: Objective, failure: str) -> Findings:
    """The best values so far, with the standard errors that the last quadratic gives."""
    theta, local = objective.theta, objective.local
    covariance = theta.new_full((len(theta), len(theta)), math.nan)
    if local is not None:
        slopes = objective.coordinates.slopes(local.u) * objective.held.isnan()
        covariance = masked(slopes @ local.covariance @ slopes.T, ~slopes.any(1), math.nan)
    return Findings(theta, covariance, math.nan, failure, grid_error=math.nan if objective.steps else 0.0)


def masked(covariance: Tensor, rows: Tensor, variance: float) -> Tensor:
    covariance = covariance.masked_fill(rows | rows[:, None], math.nan)
    return covariance.masked_fill(rows.diag(), variance)
