"""States at which σ jumps. A chain then converges only like the root of its step.

Beside one, the density of an exact datum jumps too. A chain smooths that over until its steps are shorter
than the distance, so halving cannot see that error at all.
"""

from __future__ import annotations

import math
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import normalize, pad

from .._base.calculus import Bracket, jacobian, spread, zeroed
from .._base.guarding import guarded
from .._base.limits import CALL_VALUES, LARGEST_STATE
from .._base.random import make_generator, normal
from .._proposals.model import Model
from .._sde.dynamics import Dynamics
from .._sde.noise import Sigma

_LINES, _BISECTIONS = 128, 16
_LEAST_JUMP = 0.05  # Of a coordinate's larger noise at the two ends of a line.
_EACH = 5  # Lines through each datum, which differ in the coordinates that it leaves hidden.
_REACH = 3.0  # Of those lines on either side, in sds of one panel's noise.
_CHORDS = 3  # Steps of the chord method, which move a state onto a datum.


def fastest_rate(model: Model, y: Tensor) -> float:
    """The most by which a halving can be trusted to divide the error. Second order needs smoothness."""
    if _noise_jumps(model, y):
        return math.sqrt(2)
    return 2.0 if model.dynamics.is_compiled and any(model.dynamics.may_jump) else 4.0


def _may_jump(dynamics: Dynamics) -> bool:
    return dynamics.noise_may_vary and dynamics.may_jump[1] and dynamics.n <= LARGEST_STATE


def _noise_jumps(model: Model, y: Tensor) -> bool:
    """Whether it does between the SDE's own states, or on their way to the data `y` `(B, times, k)`."""
    dynamics, observation = model.dynamics, model.evidence.observation
    if not _may_jump(dynamics):
        return False
    if observation is None:
        states = model.chain.simulate(_LINES, make_generator(0, dynamics.like.device), torch.float64)[0][-1]
    else:
        states = observation.pool.states[: observation.pool.usual]
    starts = _some(states[states.isfinite().all(1)])
    ends = starts.flip(0)
    if observation is not None and observation.has_noise_std and len(data := y[~y.isnan().all(2)]):
        near = _Trials(model).moved_onto(_some(data).double(), 1)[0]
        moves, far = _REACH * _moves(model, near), starts[torch.arange(len(near)) % len(starts)]
        starts, ends = torch.cat([starts, far, near - moves]), torch.cat([ends, near, near + moves])
    return bool(_jumps(model, starts, ends)[1].any())


def jump_error(model: Model, y: Tensor) -> Tensor:
    """About how far log p may be off for each row of `y` `(B, times, k)`, by its exact data."""
    dynamics, observation, errors = model.dynamics, model.evidence.observation, y.new_zeros(y.shape[:2])
    is_given = ~y.isnan().all(2)
    if _may_jump(dynamics) and is_given.any() and observation and observation.may_be_exact:
        trials = _Trials(model)
        size = max(1, CALL_VALUES // (_EACH * dynamics.n * max(dynamics.d, y.shape[2], 32)))
        errors[is_given] = torch.cat([trials.errors(one.double()) for one in y[is_given].split(size)]).to(y)
    return errors.sum(1).cpu()


class _Trials:
    """Some trial states, far-flung ones too, with G and its slopes there."""

    def __init__(self, model: Model) -> None:
        self.model, observation = model, model.evidence.observed
        first = observation.g.new_zeros(1, dtype=torch.long)
        self.value = partial(observation.value, groups=first, places=first)
        self.x, self.scale = _some(observation.pool.states), observation.scale
        units = (
            spread(observation.pool.states[: observation.pool.usual]) + 1e-3 * self.x.abs().median(0).values
        )
        is_continuous = ~(observation.is_scored | observation.is_label)
        self.slopes = (
            zeroed(jacobian(self.value, self.x, 0.01 * units, observation.k)) * is_continuous[:, None]
        )
        self.g = self.value(self.x)
        self.inverses = (
            units[:, None] * torch.linalg.pinv(self.slopes * units / self.scale[:, None]) / self.scale
        )

    def moved_onto(self, data: Tensor, each: int) -> tuple[Tensor, Tensor]:
        """For each datum in turn, its nearest states, moved until G meets it. Then which they were."""
        distances = zeroed((data[:, None] - self.g) / self.scale).square().sum(2)
        rows = distances.topk(min(each, len(self.x)), largest=False).indices
        x, targets = self.x[rows.flatten()], data.repeat_interleave(rows.shape[1], 0)
        for _ in range(_CHORDS):
            x = x + (self.inverses[rows.flatten()] @ zeroed(targets - self.value(x))[..., None])[..., 0]
        return x, rows

    def errors(self, data: Tensor) -> Tensor:
        """Each datum's. Its lines move G alone: a jump in a hidden coordinate does its density no harm."""
        x, rows = self.moved_onto(data, _EACH)
        slopes = self.slopes[rows] * ~data.isnan()[:, None, :, None]
        slopes, moves = slopes.flatten(0, 1), _moves(self.model, x)
        across = _REACH * (self.inverses[rows.flatten()] @ (slopes @ moves[..., None]))[..., 0]
        shares, sizes = _jumps(self.model, x - across, x + across)
        # A jump to no noise at all does no such harm.
        sizes = (zeroed(sizes) * slopes.any(1)[:, : sizes.shape[1]]).amax(1)
        return (sizes * (-((2 * _REACH * (shares - 0.5)) ** 2) / 2).exp()).view_as(rows).median(1).values


def _jumps(model: Model, starts: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
    """Where each line meets one, as a share of its length, and the jump in each coordinate's log noise."""

    def sds(shares: Tensor) -> Tensor:
        values = _sigma(model, torch.lerp(starts, ends, shares[:, None])).values()
        return zeroed(values.reshape(*values.shape[:2], -1).norm(dim=2)).expand(len(starts), -1)

    low, high = starts.new_zeros(len(starts)), starts.new_ones(len(starts))
    before, after = sds(low), sds(high)
    unit = torch.maximum(before, after)
    lines = Bracket(low, high, zeroed(before / unit), zeroed(after / unit))
    for _ in range(_BISECTIONS):
        if not (lines.change > _LEAST_JUMP).any():
            break
        lines = lines.halved(zeroed(sds(lines.middle) / unit))
    is_jump = (lines.after - lines.before).abs() > _LEAST_JUMP
    return lines.middle, torch.where(is_jump, (lines.after / lines.before).log().abs(), 0)


def _moves(model: Model, x: Tensor) -> Tensor:
    """The noise of the longest panel, in random directions and of a typical size."""
    grid, sigma = model.chain.grid, _sigma(model, x)
    panel = grid.noise_clock[:: len(grid.steps.scheme.noise_shares)].diff(dim=0).max()
    noise = normal((len(x), d := model.dynamics.d), x, make_generator(0, x.device))
    moves = zeroed(math.sqrt(panel * d) * sigma.apply(normalize(noise, dim=1)))
    return pad(moves, (0, x.shape[1] - moves.shape[1]))


def _sigma(model: Model, x: Tensor) -> Sigma:
    dynamics, safe = model.dynamics, model.chain.start.example.flatten(1)
    return guarded(partial(dynamics.diffusion, dynamics.times[-2]), dynamics.parted(x)[0], safe)[0]


def _some(rows: Tensor) -> Tensor:
    return rows[:: 1 + len(rows) // (_LINES + 1)]
