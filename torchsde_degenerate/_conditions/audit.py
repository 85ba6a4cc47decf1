"""Noticing the paths that a landing cannot steer.

Where noise can vanish, some paths are done moving before a landing begins. If their values lie around y, they
are part of its density, and the landing must be tried at earlier steps too.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from .._base.calculus import zeroed
from .._base.linalg import inverse_and_logdet, matvec, row_sums
from .._sde.chain import Move
from .._sde.transitions import Transition
from .._smc.protocols import Particles
from .._smc.weights import effective_size, normalised
from .window import Shape, Window

_FAINT = 0.02  # A step is faint if it moves the values this much less than a middling one.
_NEAR = 2.0  # In sds of a middling step.
_TAIL_SDS = 3.0  # Beyond the stuck values seen, where rarer ones may lie that matter for a rare y.
_LEAST_SHARE, _LEAST_COUNT = 1e-4, 2  # Of the particles, that must be stuck near y for it to matter.
# Early landings have failed if they find this many times too little, unless that is this share of the whole.
_SHORTFALL, _HARMLESS = 3, 0.01
_WITNESSES = 2.5  # The effective number of paths that must show it.
_LOG_TAU = math.log(math.tau)


class EarlySteps(NamedTuple):
    """A landing is also tried at that many `steps` before its own. Slopes under `floor` `(k,)` are faint."""

    steps: int
    floor: Tensor


def strength(slopes: Tensor, floor: Tensor) -> Tensor:
    """About the least singular value of `slopes` `(N, k, p)`, in units of `floor`."""
    slopes = slopes / floor[:, None]
    if slopes.shape[1] == 1:
        return slopes[:, 0].norm(dim=1)
    trace = inverse_and_logdet(slopes @ slopes.mT)[0].diagonal(0, 1, 2).sum(1)
    return torch.where(trace > 0, trace.rsqrt(), 0)


def may_be_faint(slopes: Tensor) -> bool:
    """False only if none of the square `slopes` `(N, k, k)` is, which is quick to see for one value."""
    if slopes.shape[1] > 1:
        return True
    least, most = slopes.abs().aminmax()
    return least.item() <= _FAINT * most.item()


@dataclass
class Audit:
    """Collects, by each window's last step, the earlier landings that a run has shown to be needed."""

    early_steps: Mapping[int, EarlySteps]
    needed: dict[int, EarlySteps] = field(default_factory=dict)
    stuck: Tensor | None = None  # The particles that last showed it.

    def inspect(
        self, window: Window, shape: Shape, slopes: Tensor, miss: Tensor, y: Tensor, move: Move
    ) -> None:
        """`slopes` `(N or 1, k, k)` and the `miss` of `y` `(N, k)` are of the first `move` that tries it."""
        early = self.early_steps.get(window.last)
        if len(slopes) == 1 and slopes.any() or early is None and not may_be_faint(slopes):
            return
        if _is_elliptic(window, move):
            return
        floor = _floor(slopes, shape.unit) if early is None else early.floor
        strengths = strength(slopes, floor).expand(len(miss))
        if early is None and (strengths < 1).any():
            strengths = _beside_own_noise(strengths, window, move)
        stuck = (strengths < 1) & ((miss / floor).abs().amax(1) < _NEAR / _FAINT)
        rounding = 4 * window.observation.rounding(y, window.columns)
        limits = window.observation.limits
        for j, column in enumerate(window.columns):  # A path that rests on an atom is no part of a density.
            atoms = torch.cat([window.observation.atoms[column], limits[:, :, column].flatten()])
            if len(atoms := atoms[atoms.isfinite()].unique()):
                stuck &= ((miss + y)[:, j, None] - atoms).abs().amin(1) > rounding[:, j]
        if int(stuck.sum()) < max(_LEAST_COUNT, _LEAST_SHARE * len(miss)):
            return
        # A range falls short of its law's by about one gap. The misses of a batch also spread because y
        # does, and values that a boundary holds spread to one side only.
        miss, values = miss[stuck], (miss + y)[stuck]
        sides = torch.stack(values.aminmax(dim=0)) - values.quantile(0.5, 0)
        spread = torch.minimum(sides.abs(), torch.minimum(miss.std(0), values.std(0)))
        rounding = window.observation.rounding(0 * floor, window.columns)
        below, above = max(10 / len(miss), _TAIL_SDS) * spread + 4 * rounding
        if ((miss.amin(0) <= below) & (miss.amax(0) >= -above)).all():
            self.needed[window.last], self.stuck = (
                EarlySteps(3 * (early.steps if early else 0) + 2, floor),
                stuck,
            )

    def weigh_faint(
        self, last: int, slopes: Tensor, miss: Tensor, particles: Particles, committed: Tensor, gains: Tensor
    ) -> None:
        """Ask for a lower floor if faint noise decides the values, as after a drift has erased the past.

        The paths whose last step is faint, but not silent, are weighed twice: as landed early, which the
        `committed` were, and by the density of that step. `gains` are what a landing now adds to the others.
        """
        early = self.early_steps[last]
        strengths = strength(slopes, early.floor)
        if not (is_faint := (strengths > 0) & (strengths < 1)).any():
            return
        inverse, logdet = inverse_and_logdet(slopes @ slopes.mT)
        log_density = -0.5 * (row_sums(miss * matvec(inverse, miss)) + logdet + miss.shape[1] * _LOG_TAU)

        def where(mask: Tensor, gain: Tensor | float) -> Tensor:
            total = particles.log_weights + gain
            return total.masked_fill(~(mask & total.isfinite()), -math.inf).view(particles.groups, -1)

        direct = where(is_faint & ~committed, log_density)
        faint, landed, waiting = (
            where(*pair).logsumexp(1)
            for pair in ((is_faint & committed, 0), (committed, 0), (~committed, gains))
        )
        noticed = (faint + math.log(_SHORTFALL)).logaddexp(landed.logaddexp(waiting) + math.log(_HARMLESS))
        if (is_lost := (direct.logsumexp(1) > noticed) & (effective_size(direct) >= _WITNESSES)).any():
            counts = normalised(direct[is_lost]) > _HARMLESS / direct.shape[1]
            least = strengths.view_as(direct)[is_lost][counts].min()
            self.needed.setdefault(last, early._replace(floor=early.floor * least / 2))


def _is_elliptic(window: Window, move: Move) -> bool:
    """Whether the same noise moves every coordinate on all paths. A faint slope is then G's, as at a fold."""
    dynamics = window.chain.dynamics
    if not isinstance(move, Transition) or dynamics.degrees()[1] > 0:
        return False
    sigma = move.sigma.select(torch.zeros(1, dtype=torch.long, device=move.x.device)).matrix().detach()
    return bool(torch.linalg.matrix_rank(zeroed(sigma / sigma.norm(dim=2, keepdim=True))) == dynamics.n)


def _beside_own_noise(strengths: Tensor, window: Window, move: Move) -> Tensor:
    """A θ, a subject or a random effect may give little noise throughout. That is not noise that vanishes."""
    chain = window.chain
    if chain.context.effects and isinstance(move, Transition):
        states, z = chain.dynamics.parted(move.x)
        typical = chain.transition(window.first, torch.cat([states, torch.zeros_like(z)], 1), move.groups)
        own, usual = (one.sigma.values().flatten(1).norm(dim=1) for one in (move, typical))
        strengths = torch.fmax(strengths, strengths * usual / own)
    if chain.context.size == 1:
        return strengths
    own = strengths.reshape(chain.context.size, -1)
    usual = own.masked_fill(own == 0, math.nan).nanmedian(1, keepdim=True).values
    return torch.fmax(own, own / (_FAINT * usual)).flatten()


def _floor(slopes: Tensor, usual: Tensor) -> Tensor:
    sizes = slopes.norm(dim=2)
    unit = sizes.masked_fill(sizes == 0, math.nan).nanmedian(0).values
    unit = torch.where(unit > 0, unit, usual)
    strengths = strength(slopes, unit)
    strengths = strengths[strengths > 0]
    return _FAINT * unit * (strengths.median() if len(strengths) else 1)
