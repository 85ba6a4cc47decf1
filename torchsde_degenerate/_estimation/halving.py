"""Halving the steps until the estimates are the SDE's own.

Each grid is solved from the last one's peak. While the Gaussian model has next to nothing wrong, its
correction is carried along, and a grid costs no paths.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._base.calculus import zeroed
from .._base.random import systematic
from .._base.substitution import changed
from .._ladder.extrapolation import extrapolated
from .._ladder.jumps import fastest_rate, jump_error
from .._ladder.resolution import MOST_UNRESOLVED, unresolved_steps, with_clocks_reset
from .._proposals.model import Model
from .._smc.weights import normalised
from .effort import PRECISION
from .findings import Findings
from .newton import Quadratic, jackknife
from .objective import Objective
from .refinement import SHIFT, Optimum, resumed

_MOST_HALVINGS = 6
_TRIED_DRAWS, _OFFSETS = 96, [half / 2 for half in range(-12, 13)]  # And points on a line, in posterior sds.
_REMAINDER = 1.5  # A grid's error over what one halving changes: 4/3 at second order, and 2 at first.
_WIDTH = 0.05  # The change of a standard error, as a share of it, from which the steps are halved again.
_UNRESOLVED = 10.0  # Tolerances: the least error that is put down to steps which pass over a feature.
UNSOUND = 0.3  # In standard errors: an error from the steps at which the search has not converged.

# Finds the peak near a quadratic, unless it is given an optimum that will do.
Solver = Callable[[Quadratic, Optimum | None], Findings]


class _Rung(NamedTuple):
    """A peak's coordinates and then its height, with their Monte Carlo errors."""

    values: Tensor
    errors: Tensor


def on_fine_steps(
    objective: Objective, local: Quadratic, solve: Solver, prefers_coarse: bool = False
) -> Findings:
    """Leaves the objective on the grid of the result.

    That is the finer of the last two, unless `prefers_coarse` and the coarser will do.
    """
    objective.adapt()
    found = solve(local, None)
    if objective.steps is None or found.optimum is None:
        return found
    rungs, model = [_measured(found)], objective.surface.model
    with model.running():
        fastest = fastest_rate(model, model.data)
        has_jumps = model.dynamics.jumps_in(objective.unknowns.parameters)
    for _ in range(_MOST_HALVINGS):
        coarse, optimum, grid = found, found.optimum, objective.grid
        assert optimum is not None
        objective.announce("halving the steps")
        objective.halve()
        if (
            found := solve(optimum.local, resumed(objective, optimum, PRECISION * (1 + prefers_coarse)))
        ).optimum is None:
            return found
        rungs.append(_measured(found))
        errors, rates = _errors(objective, local := found.optimum.local, rungs, fastest)
        if any(map(_is_unresolved, objective.surface.cohorts)):
            errors = errors.clamp_min(_UNRESOLVED)
        is_as_wide = (
            prefers_coarse
            or not has_jumps
            or _is_as_wide(coarse, found, optimum.local.sd_error + local.sd_error)
        )
        if prefers_coarse and (errors * rates).max() <= 1:
            found, errors, objective.grid = coarse, errors * rates, grid
        if errors.max() <= 1 and is_as_wide or not objective.may_halve:
            break
    return judged(objective, found, errors + _beside_jumps(objective, local))


def _is_as_wide(coarse: Findings, fine: Findings, noise: float) -> bool:
    """Whether the standard errors agree. That of an onset settles later than its estimate."""
    changes = zeroed((fine.covariance.diagonal() / coarse.covariance.diagonal()).log() / 2)
    return bool(changes.abs().max() < _WIDTH + 2 * noise)


def _is_unresolved(model: Model) -> bool:
    """Whether the SDE's own states meet a feature that is thinner than the steps."""
    (x, usual), chain = model.evidence.observed.pool, model.chain
    if usual < (size := chain.context.size):
        return False
    with model.running():
        x = with_clocks_reset(chain, x[: usual - usual % size]).view(1, size, -1, x.shape[1])
        weights = torch.ones_like(x[0, ..., 0]) / x.shape[2]
        return unresolved_steps(chain, [0], x, weights) > MOST_UNRESOLVED


def judged(objective: Objective, found: Findings, errors: Tensor) -> Findings:
    """`errors` are those of the estimates and then of the log likelihood, over their tolerances."""
    found.grid_error = SHIFT * float(errors[:-1].max())
    if errors.max() > 1:
        text = (
            f"the answers converge slowly as the steps shrink. The estimates may be off by "
            f"{found.grid_error:.2g} standard errors, and the log likelihood by "
            f"{float(errors[-1]) * objective.tolerance:.2g}."
        )
        if found.grid_error > UNSOUND and found.failure is None:
            found.failure = text
        else:
            found.notes.append(text[0].upper() + text[1:])
    return found


def errors_over_draws(objective: Objective, u: Tensor, log_weights: Tensor, peak: Tensor) -> Tensor:
    """Of a posterior's means, sds and evidence, over their tolerances. Its tails may be the stiffest part.

    The steps are left halved if any is over one. Paths have judged the height of the `peak`, at which the
    Gaussian model may converge more slowly than they do, so other heights are taken from there.
    """
    odds = normalised(log_weights / 2)  # So that the tails are tried more often than they occur.
    rows, counts = systematic(odds, _TRIED_DRAWS, objective.generator).unique(return_counts=True)
    # Where the steps are unstable, draws have no weight. Lines through the tails show what is lost there.
    # They start from the peak, since the mean may lie in a valley between two.
    shares, offsets = normalised(log_weights), u.new_tensor(_OFFSETS)
    gaps = u[shares > 0] - shares[shares > 0] @ u[shares > 0]
    covariance = (gaps.T * shares[shares > 0]) @ gaps
    lines = peak + offsets[:, None] * (covariance / covariance.diagonal().sqrt()[:, None])[:, None]
    grid, points = objective.grid, torch.cat([u[rows], lines.flatten(0, 1), peak[None]])
    coarse = objective.approximate(points)[:, 0]
    objective.halve()
    fine, thetas = objective.approximate(points)[:, 0], objective.coordinates.theta(points[:-1])
    coarse, fine = coarse[:-1], fine[:-1] - zeroed(fine[-1] - coarse[-1])
    values = torch.stack([coarse, fine])
    drawn = log_weights[rows] + (counts / odds[rows]).log() + zeroed(values - coarse)[:, : len(rows)]
    sizes = [len(rows), *[len(offsets)] * len(lines)]
    sets = zip([drawn, *values.split(sizes, 1)[1:]], thetas.split(sizes))
    scales = objective.coordinates.theta(u[shares > 0]).T.cov(correction=0, aweights=shares[shares > 0])
    changes = torch.stack([_changes(*one) for one in sets]).amax(0)
    tolerances = torch.hstack(
        [SHIFT * torch.atleast_2d(scales).diagonal().sqrt().repeat(2), u.new_tensor(objective.tolerance)]
    )
    if (errors := _REMAINDER * zeroed(changes / tolerances)).max() <= 1:
        objective.grid = grid
    return errors


def _changes(log_weights: Tensor, thetas: Tensor) -> Tensor:
    """Of the means, the sds and the log of the total, between two rows of weights."""
    weights = normalised(log_weights)
    means = weights @ thetas
    sds = (weights[..., None] * (thetas - means[:, None]).square()).sum(1).sqrt()
    return zeroed(torch.cat([means, sds, log_weights.logsumexp(1, keepdim=True)], 1).diff(dim=0)[0].abs())


def _measured(found: Findings) -> _Rung:
    assert found.optimum is not None
    local = found.optimum.local
    errors = jackknife(local.gradient @ local.covariance), jackknife(local.value)
    return _Rung(torch.cat([local.u + local.step, local.u.new_tensor([found.height])]), torch.hstack(errors))


def _errors(
    objective: Objective, local: Quadratic, rungs: list[_Rung], fastest: float
) -> tuple[Tensor, Tensor]:
    """Those of the last rung that chance does not explain, over their tolerances. Then how fast they fall."""
    values, errors = (torch.stack(column) for column in zip(*rungs[-3:]))
    error = extrapolated(values, errors, fastest)
    shifts = torch.where(objective.held.isnan(), SHIFT * local.covariance.diagonal().sqrt(), torch.inf)
    tolerances = torch.cat([shifts, shifts.new_tensor([objective.tolerance])])
    return ((error.size - error.noise).clamp_min(0) / tolerances).nan_to_num(0), error.rate


def _beside_jumps(objective: Objective, local: Quadratic) -> Tensor:
    """The errors that halving cannot see. An estimate is off by the slope of the log likelihood's error."""
    model, unknowns = objective.surface.model, objective.unknowns

    def at(u: Tensor) -> float:
        with model.running(), changed(unknowns.parameters, unknowns.split(objective.coordinates.theta(u))):
            return sum(float(jump_error(one, one.data).sum()) for one in objective.surface.cohorts)

    lines = local.covariance / local.covariance.diagonal().sqrt()[:, None]
    if not (height := at(local.u)):
        return local.u.new_zeros(len(lines) + 1)
    shifts = [abs(at(local.u + line) - at(local.u - line)) / 2 / SHIFT for line in lines]
    return local.u.new_tensor([*shifts, height / objective.tolerance])
