"""A problem's answer, by a forward recursion on a grid and again on a finer one."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from problems.generated.continuous import line_of
from problems.generated.grids import NEGLIGIBLE, Lattice, Line, Unsuitable

ACCURACY = 0.01  # How far the two grids may differ: in log p, and in a mean or an sd, in sds.


@dataclass
class Answer:
    log_p: float
    means: Tensor  # Of the first coordinate, at each of the steps that were asked for.
    sds: Tensor
    error: float = 0.0  # Of log p.


def at_nodes(function, z):
    """The mean of the values on either side, so that a node on a threshold counts for half."""
    return (function(z - 1e-9).double() + function(z + 1e-9).double()) / 2


def holds(barrier, z):
    return at_nodes(lambda z: barrier.margin(z) > 0, z)


def path_step(grid, k, waiting, done, condition):
    """Move the masses that have yet to meet `reach`, or must still `stay`, and those that are free."""
    reach, stay, z = condition.reach, condition.stay, grid.states(k + 1)
    watched = next((barrier for barrier in (reach, stay) if barrier and barrier.watched), None)
    moved = grid.step(k, waiting, watched)
    if reach:
        arriving = grid.step(k, waiting) if watched else moved
        moved = moved * (1 - holds(reach, z))
        done = grid.step(k, done) + (arriving - moved)
    return moved * holds(stay, z) if stay else moved, done


def potential(grid, k, condition):
    observation, y = condition.observation, condition.ys.get(k)
    if y is None or y.isnan().all():
        return 1.0
    if observation.exact:
        return grid.pin(k, observation, y)
    return at_nodes(lambda z: observation.potential(z, y), grid.states(k))


def recurse(grid, condition, probes):
    """Beside the mass itself, carry it times z and z² at each probe, which gives their conditioned means."""
    waiting = grid.start().repeat(1 + 2 * len(probes), 1)
    done = waiting * (holds(condition.reach, grid.states(0)) if condition.reach else 0)
    waiting = waiting - done
    for k in range(grid.model.steps + 1):
        if k:
            waiting, done = path_step(grid, k - 1, waiting, done, condition)
        factor = torch.ones_like(waiting) * potential(grid, k, condition)
        if k in probes:
            row, z = 1 + 2 * probes.index(k), grid.states(k)[:, 0]
            factor[row : row + 2] *= torch.stack([z, z**2])
        waiting, done = waiting * factor, done * factor if condition.reach else done
    totals = (done if condition.reach else waiting).sum(1)
    if not 0 < totals[0] < math.inf:
        raise Unsuitable("The condition is impossible.")
    means, squares = totals[1::2] / totals[0], totals[2::2] / totals[0]
    return Answer(math.log(totals[0]), means, (squares - means**2).sqrt())


def free_law(model):
    """Roughly, without any condition: the states, their masses at the end, and the range of z₁ on the way."""
    grid = Lattice(model, fine=False) if model.n == 2 else Line.pilot(model)
    mass, visited = grid.start()[None], []
    for k in range(model.steps + 1):
        if k:
            mass = grid.step(k - 1, mass)
        visited.append(grid.states(k)[mass[0] > NEGLIGIBLE, 0])
    if abs(mass.sum() - 1) > 0.02:  # This rough grid itself loses up to that much where noise vanishes.
        raise Unsuitable("Paths leave the grid.")
    return grid.states(model.steps), mass[0], [float(bound) for bound in torch.cat(visited).aminmax()]


def solve(model, condition, probes, bounds, is_euler=True):
    """In continuous time the two answers are extrapolated, which leaves under a third of their gap."""
    line = Line if is_euler else line_of(model)
    coarse, fine = (
        recurse(
            Lattice(model, fine) if model.n == 2 else line.fitted(model, condition, bounds, fine),
            condition,
            probes,
        )
        for fine in (False, True)
    )
    gaps = [
        (getattr(fine, name) - getattr(coarse, name)) / (1 if is_euler else 3)
        for name in ("log_p", "means", "sds")
    ]
    if not (abs(gaps[0]) <= ACCURACY and (torch.cat(gaps[1:]).abs() <= ACCURACY * fine.sds.repeat(2)).all()):
        raise Unsuitable("The grids disagree.")
    if not is_euler:
        fine = Answer(fine.log_p + gaps[0], fine.means + gaps[1], fine.sds + gaps[2])
    fine.error = abs(gaps[0])
    return fine
