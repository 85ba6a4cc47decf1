"""How many paths a peak or a likelihood needs, within limits of work."""

from __future__ import annotations

import math
from contextlib import suppress

import torch
from torch import Tensor

from .._base.random import draw_seed
from .._ladder.climbing import TOLERANCE
from .newton import Quadratic, jackknife
from .objective import REPLICATES, Objective, with_jackknife
from .surface import Coupling

PRECISION = 0.025  # Wanted of the estimate, in standard errors, and as a share of those.
TRUSTED = 0.1  # The same, up to which the search has converged.
SOUND = 1.0  # The sd between runs of a subject's log likelihood up to which their spread shows their error.
READAPT = 3.0  # In sds: a move after which the guides and defences are chosen again.
_MOST_PATHS = 2**14  # In each replicate.
_MOST_WORK = 2e8  # Steps of one path's one coordinate, in one round: about ten seconds.
_DEAR = 0.05  # Of that.
_POOLED = 3  # Rounds of the largest size, if the result could not be trusted with fewer.
# (The share of that which has been spent after a round, the noise that will do up to there).
_GOALS = ((_DEAR / 3, 1.25), (3 * _DEAR, 1.7), (5 * _DEAR, 2.2), (math.inf, 3.2))
_MOST_GROWTH = 16  # Of the paths in one round. A measured error that calls for more is itself in doubt.
_HEIGHT_ROUNDS, _HEIGHT_REPLICATES = 6, 16  # For a log likelihood that is to be reported.


def noise(objective: Objective, local: Quadratic, precision: float) -> float:
    """Over `precision`. Runs that are far apart do not show their error, so their spread counts too."""
    return max(local.peak_error / precision, local.sd_error / precision, float(objective.spread[0]) / SOUND)


def needed(objective: Objective, noise: float, points: int, kept: float = 0) -> int:
    """The paths for one more round at so many `points`, or zero if that `noise` will do.

    Where rounds are pooled, the noise is that of so many `kept` paths.
    """
    count, work = objective.count, points * REPLICATES * objective.path_work
    most = max(2 * objective.first_count, min(_MOST_PATHS, int(_MOST_WORK / work)))
    for share, goal in _GOALS:
        if noise <= goal or count >= most and (noise < TRUSTED / PRECISION or not 0 < kept < _POOLED * most):
            return 0
        growth = min(_MOST_GROWTH, max(2 - bool(kept) / 2, 1.3 * min(noise / goal, _MOST_GROWTH) ** 2))
        wanted = min(most, math.ceil((kept or count) * growth - kept))
        if objective.spent + wanted * work < share * _MOST_WORK:
            break
    return wanted


def add_paths(objective: Objective, count: int) -> None:
    objective.surface.defend(objective.variances * objective.count)
    objective.count = max(2, round(count / objective.surface.allocate(objective.variances)))


def allowed_error(objective: Objective) -> float:
    """Of a reported log likelihood. People compare AICs, so two must be within the tolerance.

    With random effects that is the least one, since more paths for each short series are cheap.
    """
    return (TOLERANCE if objective.unknowns.problem.effects else objective.tolerance) / 2


def log_likelihood(objective: Objective, theta: Tensor) -> tuple[float, float]:
    """With its standard error. It takes the paths that the allowed one needs, and perhaps another guide."""
    surface, count = objective.surface, max(objective.count // 2, objective.first_count)
    share = _DEAR * (5 if surface.model.dynamics.is_compiled else 1)
    most = share * _MOST_WORK / (_HEIGHT_REPLICATES * objective.path_work)
    allowed, total = allowed_error(objective), 0

    def drawn() -> Tensor:
        seed = draw_seed(objective.generator)
        return surface.simulate(theta[None], count, _HEIGHT_REPLICATES, seed, Coupling.NONE)

    runs = drawn()
    for _ in range(_HEIGHT_ROUNDS):
        is_sound, total = bool(runs.std(1).max() < SOUND), total + count
        excess = min(float(jackknife(with_jackknife(runs)[0])) / allowed, 8) ** 2
        if is_sound and (excess < 1 or total >= most):
            break
        if not is_sound and surface is objective.surface:
            with suppress(ValueError):  # Where `fit` would refuse, there is no value.
                surface, total = objective.adapted(theta), 0
                runs = drawn()
                continue
        gain = surface.allocate(runs[0].var(0))
        wanted = total * (min(1.15 * excess, _MOST_GROWTH) - 1 if is_sound else 4) / gain
        count = math.ceil(min(max(wanted, total / 4, 2), max(most - total, total), 4 * _MOST_PATHS))
        if is_sound and gain == 1:  # Each replicate pools its runs.
            sums = torch.logaddexp(runs + math.log(total), drawn() + math.log(count))
            runs = sums - math.log(total + count)
        else:
            count, total = count + total, 0
            runs = drawn()
    values = with_jackknife(runs)[0]
    return (float(values[0]), float(jackknife(values))) if runs.std(1).max() < SOUND else (math.nan, math.nan)
