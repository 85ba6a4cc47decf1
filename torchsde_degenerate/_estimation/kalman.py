"""Kalman's filter on the chain's own steps, for a model that its graph shows to be linear and Gaussian.

An SDE that does not read the time repeats one panel from one datum to the next. That is raised to its power
by squaring, so that short steps cost little.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._base.linalg import for_rows, identity_like, symmetric
from .._compile.scan import Kernel, Scan
from .._compile.state import State
from .._conditions.gaussian import Noisy
from .._proposals.model import Model
from .._sde.calls import in_double
from .._sde.chain import START, Chain
from .._sde.transitions import Step

_FAR = 2.0**50  # A line has one slope at any distance, and a long one loses the fewest digits.


def is_gaussian(model: Model, effects: Sequence[Tensor]) -> bool:
    """Whether it is linear in the state and those `effects` together, at every θ, with noisy data alone."""
    dynamics, chain, evidence = model.dynamics, model.chain, model.evidence
    with model.running():
        drift, noise = dynamics.degrees([0, *dynamics.code.inputs(effects)])
        if drift > 1 or noise > 0 or dynamics.code.can_fail or len(evidence.alike(model.data)) > 1:
            return False
        if (term := evidence.given(model.data).gaussian) is None or not chain.start.is_gaussian(effects):
            return False
        for steps, _ in chain.kinds():  # The trial paths may not have come to an intervention.
            chain.at(int(steps[0]), evidence.observed.pool.states[:1].double())
        calls = term.potential.reading.observe, *(step.change for _, step in chain.kinds())
        return all(one.is_affine(effects) for one in calls if one is not None)


class FinalLaw(NamedTuple):
    """The law after the last datum, and the log likelihood."""

    mean: Tensor
    covariance: Tensor
    total: Tensor


class _Map(NamedTuple):
    """From x to N(A x + a, Q)."""

    A: Tensor
    a: Tensor
    Q: Tensor

    def then(self, later: _Map) -> _Map:
        return _Map(later.A @ self.A, *later.applied(self.a, self.Q))

    def applied(self, mean: Tensor, covariance: Tensor) -> tuple[Tensor, Tensor]:
        return (self.A @ mean[..., None])[..., 0] + self.a, symmetric(
            self.A @ covariance @ self.A.mT + self.Q
        )


def filtered(model: Model, mean: Tensor, covariance: Tensor, z: Tensor) -> FinalLaw:
    """From that law of the start in each lane. `z` has the random effects that are not a part of it."""
    if (term := model.evidence.given(model.data).gaussian) is None:
        raise ValueError("A noise_std has become zero.")
    # Paths average over their roundings, but here those would make the likelihood rough.
    term.potential = in_double(term.potential)
    firsts, later, applied, squared = _schedule(model.chain)
    used = np.union1d(firsts, later)
    stages = [
        *(
            Kernel(_stepped, np.intersect1d(steps, used), {"step": in_double(one)})
            for steps, one in model.chain.kinds()
        ),
        Kernel(_begun, firsts),
        Kernel(_composed, later),
        Kernel(_applied, applied),
        Kernel(_squared, squared),
        term.kernel(_updated),
    ]
    state = State(len(z), z.device, mean=mean, covariance=covariance, z=z, total=torch.zeros_like(mean[:, 0]))
    state = Scan(stages, state, range(START, term.nodes[-1]), is_hot=True).run()
    return FinalLaw(*(state[name] for name in FinalLaw._fields))


def _schedule(chain: Chain) -> list[np.ndarray]:
    """The steps that begin a run's first panel, and its others. Then those that apply it, and square it."""
    stages = len(chain.grid.steps.scheme.drift_shares)
    firsts = np.arange(0, chain.dynamics.K, stages) if chain.dynamics.reads_time else chain.grid.run_starts
    counts = np.diff(firsts, append=chain.dynamics.K) // stages
    powers = np.arange(int(counts.max()).bit_length())
    steps, digits = firsts[:, None] + stages - 1 + powers, counts[:, None] >> powers
    return [
        firsts,
        (firsts[:, None] + np.arange(1, stages)).ravel(),
        steps[digits % 2 > 0],
        steps[digits > 1],
    ]


def _points(mean: Tensor, z: Tensor) -> Tensor:
    """For each lane, rows of states: the origin, and a point along each axis."""
    own = _FAR * torch.cat([0 * (identity := identity_like(mean))[:1], identity]).expand(len(mean), -1, -1)
    return torch.cat([own, z[:, None].expand(-1, own.shape[1], -1)], 2).flatten(0, 1)


def _line(values: Tensor, lanes: int) -> tuple[Tensor, Tensor]:
    """From the `values` at those points: the one at the origin, and the slopes."""
    values = values.unflatten(0, (lanes, -1))
    return values[:, 0], (values[:, 1:] - values[:, :1]).mT / _FAR


def _stepped(step: Step, mean: Tensor, z: Tensor) -> dict[str, _Map]:
    (b, sigma), h, n = step.at(_points(mean, z), None), for_rows(step.h, mean).to(mean), mean.shape[1]
    (b, slopes), F = _line(b[:, :n], len(mean)), sigma.matrix().to(mean)[:: n + 1, :n]
    Q = (h[..., None] * F @ F.mT).expand_as(slopes)
    return {"one": _Map(identity_like(mean) + h[..., None] * slopes, h * b, Q)}


def _begun(one: _Map) -> dict[str, _Map]:
    return {"power": one}


def _composed(power: _Map, one: _Map) -> dict[str, _Map]:
    return {"power": power.then(one)}


def _applied(power: _Map, mean: Tensor, covariance: Tensor) -> dict[str, Tensor]:
    return dict(zip(FinalLaw._fields, power.applied(mean, covariance)))


def _squared(power: _Map) -> dict[str, _Map]:
    return {"power": power.then(power)}


def _updated(
    potential: Noisy, mean: Tensor, covariance: Tensor, z: Tensor, total: Tensor
) -> dict[str, Tensor]:
    """One column at a time, in units of its noise. Joseph's form keeps the digits that sharp data need."""
    g, slopes = _line(potential.value(_points(mean, z)), len(mean))
    y, mask, gain, level = (
        for_rows(one, g)[..., None] for one in (potential.y, potential.mask, potential.gain, potential.level)
    )
    wanted, slopes = (torch.where(mask, one, 0) * gain for one in (y - g[..., None], slopes))
    mean = mean[..., None]
    for datum, H in zip(wanted.split(1, 1), slopes.split(1, 1)):
        miss, variance = datum - H @ mean, H @ covariance @ H.mT + 1
        K = covariance @ H.mT / variance
        kept, mean = identity_like(covariance) - K @ H, mean + K * miss
        covariance = kept @ covariance @ kept.mT + K @ K.mT
        total = total - (miss.square() / variance + variance.log())[:, 0, 0] / 2
    return {"mean": mean[..., 0], "covariance": covariance, "total": total + level.sum((1, 2))}
