"""A subject's likelihood as an integral over its random effects z alone, where p(y | z) needs no paths.

Newton's method finds the peak of the integrand. That gives Laplace's approximation, and a proposal for
importance sampling (Pinheiro and Bates, 1995).
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._base.limits import MOST_PATHS
from .._base.linalg import identity_like, matvec
from .._compile.scan import Kernel, Scan
from .._compile.state import State
from .._conditions.term import Potential, Term
from .._proposals.model import Model
from .._sde.chain import START
from .._sde.transitions import Step
from .._smc.weights import log_mean
from .kalman import filtered

_WIDTH, _WIDEST = 0.2, 3.0  # Of a difference, in posterior sds: where those are the prior's, and at most.
_SETTLED = 0.1  # A step, in those, after which the next would be about its square.
_LONGEST = 2.0  # Of a step, in prior sds.
_LEAST_CURVATURE = 0.25  # The prior's is one.
_DEFENSIVE, _WIDER = 8, 2.0  # One pair of draws in so many is from Student's t, at that scale.
LATTICE_REACH = 6.0  # In prior sds.
_FURTHEST = 30.0  # In prior sds. The prior's density is zero there, and the model may be undefined.


class Peaks(NamedTuple):
    """For each group: the peak, a root of the covariance there, and Laplace's log likelihood."""

    z: Tensor
    root: Tensor
    value: Tensor

    @classmethod
    def guess(cls, z: Tensor) -> Peaks:
        root = torch.diag_embed(torch.ones_like(z))
        return cls(z, root, torch.full_like(z[:, 0], -math.inf))

    def select(self, rows: Tensor) -> Peaks:
        return Peaks(*(one[rows] for one in self))


class Integrand(NamedTuple):
    """log p(y | z) − |z|² / 2: along the one path of an SDE with no noise, and else by Kalman's filter."""

    model: Model
    has_noise: bool

    def __call__(self, rows: Tensor, z: Tensor) -> Tensor:
        """For z `(R, N, m)`, in those `rows` of the model's groups."""
        if len(rows) > 1 and len(rows) * z.shape[1] > MOST_PATHS:
            return torch.cat([self(*half) for half in zip(rows.chunk(2), z.chunk(2))])
        model, flat = self.model.for_rows(self.model.data, rows), z.flatten(0, 1)
        total = (_by_filter if self.has_noise else _by_flow)(model, flat) - 0.5 * flat.square().sum(1)
        return total.nan_to_num(-math.inf, -math.inf, -math.inf).view(z.shape[:2])


def climb(log_joint: Integrand, rows: Tensor, start: Peaks, rounds: int) -> Peaks:
    """Every group takes two rounds, so that the result is smooth in θ near the `start`'s own."""
    z, root, identity = start.z.clone(), start.root.clone(), identity_like(start.root[0])
    i, j = torch.triu_indices(len(identity), len(identity), 1, device=z.device)
    moves = torch.cat([identity, identity[i] + identity[j]])
    stencil, size = torch.cat([0 * moves[:1], moves, -moves]), len(identity)
    step, heights = torch.zeros_like(z), torch.full_like(start.value, -math.inf)
    values, active = heights.clone(), torch.arange(len(z), device=z.device)
    for turn in range(rounds):
        # A wide difference would leave a curved ridge, and a narrow one of a sharp peak would be rounding.
        widths = (_WIDTH * root.abs().amax((1, 2)).rsqrt()).clamp(_WIDTH, _WIDEST)[:, None]
        frames = (root.mT * widths[..., None])[active]
        found = log_joint(rows[active], (z + step)[active, None] + stencil @ frames)
        # The differences do not vanish at the very peak, so a small fall is no overshoot.
        is_sound = found.isfinite().all(1) & (found[:, 0] > heights[active] - 1)
        failed, own, found = active[~is_sound], active[is_sound], found[is_sound]
        step[failed] /= 4
        root[failed] /= 2
        up, down = (found[:, 1:] - found[:, :1]).chunk(2, 1)
        bends = -(up + down) / widths[own] ** 2
        information = torch.diag_embed(bends[:, :size])
        information[:, i, j] = information[:, j, i] = (bends[:, size:] - bends[:, i] - bends[:, j]) / 2
        inverse = torch.linalg.inv(root[own])
        curvatures, axes = torch.linalg.eigh(inverse.mT @ information @ inverse)
        curvatures = curvatures.abs().clamp(_LEAST_CURVATURE, 1 / torch.finfo(z.dtype).eps)
        # The symmetric root is smooth in θ, whatever the signs and the order of the axes.
        root[own] = (axes * curvatures.rsqrt()[:, None]) @ axes.mT
        slope = matvec(root[own] @ inverse.mT, (up - down)[:, :size] / (2 * widths[own]))
        z[own], heights[own], move = (z + step)[own], found[:, 0], matvec(root[own], slope)
        step[own] = move / (move.norm(dim=1, keepdim=True) / _LONGEST).clamp_min(1)
        gains = slope.square().sum(1) / 2
        values[own] = found[:, 0] + gains.clamp_max(1) - curvatures.log().sum(1) / 2
        failed = failed[(heights[failed] > -math.inf) | (turn < 2)]  # Not if it is undefined all around.
        if not len(active := torch.cat([failed, own[(gains > _SETTLED**2 / 2) | (turn == 0)]]).sort().values):
            break
    return Peaks(z + step, root, values)


def standard_draws(levels: Tensor) -> tuple[Tensor, Tensor]:
    """From `levels` `(..., pairs, m + 1)`: antithetic draws, and their log density plus m log √2π.

    The first pairs are from Student's t with two degrees of freedom, whose tails keep the weights bounded.
    """
    pairs, size = levels.shape[-2], levels.shape[-1] - 1
    wide, draws = math.ceil(pairs / _DEFENSIVE), torch.special.ndtri(levels[..., :size])
    draws[..., :wide, :] *= _WIDER * (-levels[..., :wide, size:].log()).rsqrt()
    power, share = draws.square().sum(-1), wide / pairs
    heavy = math.lgamma(1 + size / 2) - size * math.log(_WIDER)
    heavy = heavy - (1 + size / 2) * (power / 2 / _WIDER**2).log1p()
    densities = torch.logaddexp(math.log(1 - share) - power / 2, math.log(share) + heavy)
    return torch.cat([draws, -draws], -2), torch.cat([densities, densities], -1)


class Draws(NamedTuple):
    """For each group, z `(R, N, m)`, and log weights for the integrand and for a normal law at its peak."""

    z: Tensor
    log_weights: Tensor
    normal: Tensor

    @classmethod
    def around(cls, peaks: Peaks, log_joint: Integrand, draws: Tensor, densities: Tensor) -> Draws:
        """From `standard_draws`."""
        z, rows = peaks.z[:, None] + draws @ peaks.root.mT, torch.arange(len(draws), device=draws.device)
        is_far = z.norm(dim=2) > peaks.z.norm(dim=1, keepdim=True) + _FURTHEST
        z = torch.where(is_far[..., None], peaks.z[:, None], z)
        log_weights = log_joint(rows, z) - densities + peaks.root.logdet()[:, None]
        return cls(z, log_weights.masked_fill(is_far, -math.inf), -draws.square().sum(2) / 2 - densities)

    def log_likelihoods(self, peaks: Peaks, replicates: int) -> Tensor:
        """`(R, replicates)`. Laplace's integrand is a control variate, unless that is far too large."""
        plain, normal = (log_mean(one.unflatten(1, (replicates, -1))) for one in self[1:])
        change = -normal.expm1() * (peaks.value[:, None] - plain).exp()
        return torch.where(change.abs() < 1 / 2, plain + change.log1p(), plain)


def on_lattice(log_joint: Integrand, shifts: Tensor, spacing: float) -> tuple[Tensor, Tensor]:
    """For one effect: z `(R, replicates × N, 1)` and log weights, from `shifts` `(R, replicates)` in (0, 1).

    The trapezoid rule at a random shift is unbiased, and needs no peak.
    """
    count = math.ceil(2 * LATTICE_REACH / spacing)
    places = shifts[..., None] + torch.arange(count, device=shifts.device) - count / 2
    z = spacing * places.view(len(shifts), -1, 1)
    values = log_joint(torch.arange(len(z), device=z.device), z)
    return z, values + math.log(count * spacing / math.sqrt(math.tau))


def _by_filter(model: Model, z: Tensor) -> Tensor:
    mean, root = model.chain.start.given_effects(z)
    return filtered(model, mean, root @ root.mT, z).total


def _by_flow(model: Model, z: Tensor) -> Tensor:
    terms = [one for one in model.evidence.given(model.data).terms if isinstance(one, Term)]
    stages = [Kernel(_flowed, steps, {"step": step}) for steps, step in model.chain.kinds()]
    stages += [term.kernel(_scored) for term in terms]
    state = State(len(z), z.device, x=model.chain.start.next(z), total=torch.zeros_like(z[:, 0]))
    steps = range(START, max((term.nodes[-1] for term in terms), default=0))
    return Scan(stages, state, steps, is_hot=True).run()["total"]


def _flowed(step: Step, x: Tensor) -> dict[str, Tensor]:
    return {"x": step.transition(x).mean}


def _scored(potential: Potential, x: Tensor, total: Tensor) -> dict[str, Tensor]:
    return {"total": total + potential(x)}
