"""Fitting a `ForecastGuide` along paths, from the last step back to the first.

Only the SDE's own methods and one recursion go step by step. All else works on blocks of steps at once.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from .._base.calculus import magnitude, spread, zeroed
from .._base.limits import CACHE_VALUES, LARGEST_STATE, check_memory
from .._base.linalg import identity_like, matvec
from .._base.random import quick_normal
from .._conditions.observation import Observation
from .._sde.chain import Chain
from .forecast import ForecastGuide, Tables, through_observe

GUIDE_PATHS = 512  # That a guide is fitted on.
_JITTER = 0.2  # In sds. It lets the regression see directions in which the paths do not spread.
_TRUSTED_SDS = 3  # How far the line is believed when it misses as much as the noise adds.
_MISFIT_CAP = 16  # A line that misses everything has a misfit of this to the power −¼.


def fit_forecast(
    chain: Chain,
    observation: Observation,
    columns: Tensor,
    xs: Tensor,
    generator: torch.Generator | None,
    bandwidth: float = 0.0,
) -> ForecastGuide | None:
    """Linearise along `xs` `(K + 1, N, n)`, for the observation widened by `bandwidth`."""
    dynamics, xs, is_affine = chain.dynamics, xs.double(), bool(observation.is_affine[columns].all())
    if not len(columns) or (dynamics.n > LARGEST_STATE and not is_affine):
        return None
    p = len(columns) if is_affine else dynamics.n
    check_memory((4, dynamics.K, p, p), torch.float64, "The guide's tables", "Observe fewer values")
    sweep = _Sweep(chain, observation, columns, xs, generator, bandwidth)
    size = max(1, CACHE_VALUES // xs[0].numel())
    blocks = [sweep.block(range(max(0, stop - size), stop)) for stop in range(dynamics.K, 0, -size)][::-1]
    tables = {name: torch.cat([block[name] for block in blocks if name in block]) for name in blocks[0]}
    return ForecastGuide(
        chain, observation, columns, is_affine, sweep.is_additive, Tables(floor=sweep.floor, **tables)
    )


@dataclass
class _Sweep:
    """Holds, for the steps after those of the next block, what they add up to."""

    chain: Chain
    observation: Observation
    columns: Tensor
    xs: Tensor
    generator: torch.Generator | None
    bandwidth: float

    def __post_init__(self) -> None:
        observation, columns, xs = self.observation, self.columns, self.xs
        self.is_affine = bool(observation.is_affine[columns].all())
        self.is_additive = self.chain.dynamics.is_additive(xs)
        self.is_large = xs.shape[2] > LARGEST_STATE  # Then the drift gets no line, and L stays as it is.
        self.g = observation.value(xs[-1])[:, columns]
        floor = 1e-3 * spread(xs[:, :64].flatten(0, 1)) + 100 * observation.eps * magnitude(xs[-1])
        self.floor = torch.where(floor > 0, floor, 1)
        scale = observation.scale[columns]
        rounding = observation.eps * (scale + (0 if observation.is_precise else magnitude(self.g)))
        self.noise = observation.noise()[columns].detach() ** 2 + (self.bandwidth * scale) ** 2 + rounding**2

        self.L = observation.slope[columns] if self.is_affine else identity_like(xs)
        self.ends = self.g if self.is_affine else xs[-1]
        self.constant = (self.ends - xs[-1] @ self.L.T).mean(0)
        self.driven = torch.zeros_like(self.ends)  # How far each path's later noise moves its forecast.
        self.future, self.misfit = xs.new_zeros(len(self.L), len(self.L)), xs.new_zeros(1)

    def block(self, steps: range) -> dict[str, Tensor]:
        """The rows of the tables for those steps. Paths go along the last axis, where sums are fast."""
        dynamics, span = self.chain.dynamics, slice(steps.start, steps.stop + 1)
        xs, clock = self.xs[span].mT.contiguous(), dynamics.clock[span, None]
        x, hs, left = xs[:-1], clock.diff(dim=0), dynamics.clock[-1] - clock[1:]
        centre, width = x.mean(2), _centred(x).square().mean(2).sqrt()
        b, L, intercept, B, added = self._lines(steps, x, width)

        pull = zeroed(L @ b)
        unexplained, here = pull - intercept[..., None] - B @ x, L @ x + hs[..., None] * pull
        moved, shifted = L @ xs[1:] - here, hs * intercept
        driven = self.driven.T + _from_each(moved)
        constant = self.constant + _from_each(shifted) - shifted
        future = self.future + torch.cat([_from_each(added)[1:], torch.zeros_like(added[:1])])
        self.driven, self.constant, self.future = driven[0].T, constant[0] + shifted[0], future[0] + added[0]

        error = self.ends.T - constant[..., None] - here - driven
        power = unexplained.square().mean(2)
        persistence = torch.minimum(zeroed((error * unexplained).mean(2) / power).clamp_min(0), left)
        error = error - persistence[..., None] * unexplained
        variance, missed = (future + added).diagonal(0, 1, 2), left**2 * power
        usual = variance + _centred(error).square().mean(2) + (L.abs() @ self.floor) ** 2
        misfit = zeroed(missed / (usual + _MISFIT_CAP * missed)).amax(1) ** 0.25
        misfit = torch.maximum(misfit.flip(0).cummax(0).values.flip(0), self.misfit)
        self.misfit = misfit[:1]
        if not self.is_affine:
            states = constant[..., None] + here + persistence[..., None] * unexplained
            error = torch.stack([self._error_in_g(*each) for each in zip(states.mT, variance, driven.mT)]).mT
        rows = {
            "offset": constant - persistence * intercept,
            "persistence": persistence,
            "future": future,
            "bias": error.mean(2),
            "present": added.diagonal(0, 1, 2),
            "rest": self.noise.diag() + _centred(error) @ _centred(error).mT / error.shape[2],
        }
        # What the line misses grows like the square of the distance.
        reach = misfit[:, None] / (_TRUSTED_SDS * width + self.floor) * (not self.is_large)
        line = {"carry": L, "on_state": L - persistence[..., None] * B, "centre": centre, "reach": reach}
        if not self.is_large:
            return rows | line
        return rows | {name: table[:1] for name, table in line.items() if not steps.start}

    def _lines(self, steps: range, x: Tensor, width: Tensor) -> tuple[Tensor, ...]:
        """By step: b, L, the line L b ≈ intercept + B x, and the covariance that the step's noise adds."""
        dynamics, num = self.chain.dynamics, x.shape[2]
        scale, points = _JITTER * width + self.floor, x
        if not self.is_large:
            near = (x + scale[..., None] * quick_normal(x.shape, x, self.generator)).to(dynamics.like).to(x)
            points = torch.cat([x, near], 2)
        drifts, sigmas = zip(*map(self.chain.at, steps, points.mT.contiguous()))
        b, b_near = torch.stack([drift.T for drift in drifts]).tensor_split([num], 2)
        carries, own = [], torch.arange(1 if self.is_additive else num, device=x.device)
        if self.is_large:
            L = self.L.expand(len(x), -1, -1)
            intercept, B = zeroed(L @ b).mean(2), 0 * L
        else:
            level, slopes = _regress(near, b_near, scale)
            for k, slope in zip(reversed(steps), slopes.flip(0)):
                carries.append(self.L)
                self.L = torch.addmm(self.L, self.L, slope, alpha=dynamics.hs[k])
            L = torch.stack(carries[::-1])
            intercept, B = (L @ level)[..., 0], L @ slopes
        Fs = (sigma.select(own).left(one).transpose(0, 1) for sigma, one in zip(sigmas, L.split(1)))
        added = [F.flatten(1) @ F.flatten(1).T * (dynamics.hs[k] / F.shape[1]) for k, F in zip(steps, Fs)]
        return b, L, intercept, B, torch.stack(added)

    def _error_in_g(self, state: Tensor, variance: Tensor, driven: Tensor) -> Tensor:
        forecast, H = through_observe(self.observation.value, self.columns, state, variance, self.floor)
        return zeroed(self.g - forecast - matvec(H, driven))


def _regress(x: Tensor, b: Tensor, scale: Tensor) -> tuple[Tensor, Tensor]:
    """The lines b ≈ level + slopes x through the finite points of each step `(steps, n, N)`."""
    finite = b.sum(1, keepdim=True).isfinite()
    shares, b = finite.to(x) / finite.sum(2, keepdim=True).clamp_min(1), zeroed(b)
    centre, level = x @ shares.mT, b @ shares.mT
    z = (x - centre) * (finite / scale[..., None])
    slopes = torch.linalg.solve(z @ z.mT + 1e-9 * identity_like(z.mT), z @ (b - level).mT).mT / scale[:, None]
    return level - slopes @ centre, slopes


def _centred(values: Tensor) -> Tensor:
    return values - values.mean(-1, keepdim=True)


def _from_each(values: Tensor) -> Tensor:
    """The sum over each step and those after it."""
    return values.flip(0).cumsum(0).flip(0)
