"""Kalman's filter, for a model that its graph shows to be linear and Gaussian.

An SDE that does not read the time goes from one datum or intervention to the next by its exact law, which
scaling and squaring gives however stiff it is (Moler and Van Loan, 2003). Any other takes the chain's steps.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from .._base.linalg import for_rows, identity_like, matvec, symmetric
from .._compile.scan import FLAG, Kernel, Scan, Stages
from .._compile.state import State
from .._compile.trees import Grouped
from .._conditions.gaussian import Noisy
from .._proposals.model import Model
from .._sde.calls import in_double
from .._sde.chain import START, Chain
from .._sde.transitions import Step

# A line has one slope at any distance, and a long one loses the fewest digits. The dtype limits it.
_FAR = {torch.float32: 2.0**50, torch.float64: 2.0**250}
_ORDER, _LEAST_SQUARINGS = 4, 5  # Together they leave a relative error of about 1e-7.
_MOST_SQUARINGS = 200
_EQUAL = 1e-8  # The relative difference of two intervals that only rounding has made.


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


class _Probe(NamedTuple):
    """Finds an affine function of the state, given the effects `z`, from points that are so `far` apart."""

    z: Tensor
    far: float

    def points(self, mean: Tensor) -> Tensor:
        """For each lane, rows of states: the origin, and a point along each axis."""
        own = self.far * pad(identity_like(mean), (0, 0, 1, 0)).expand(len(mean), -1, -1)
        return torch.cat([own, self.z[:, None].expand(-1, own.shape[1], -1)], 2).flatten(0, 1)

    def line(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """From the `values` at those points: the one at the origin, and the slopes."""
        values = values.unflatten(0, (len(self.z), -1))
        return values[:, 0], (values[:, 1:] - values[:, :1]).mT / self.far


class _Rates(NamedTuple):
    """The drift A x + a, and the noise's covariance Q in a unit of time."""

    A: Tensor
    a: Tensor
    Q: Tensor


class _Map(NamedTuple):
    """From x to N(x + E x + a, Q). Over a short time, I + E would lose the digits of E."""

    E: Tensor
    a: Tensor
    Q: Tensor

    def applied(self, mean: Tensor, covariance: Tensor) -> tuple[Tensor, Tensor]:
        A = self.E + identity_like(self.E)
        return mean + matvec(self.E, mean) + self.a, symmetric(A @ covariance @ A.mT + self.Q)


def filtered(model: Model, mean: Tensor, covariance: Tensor, z: Tensor) -> FinalLaw:
    """From that law of the start in each lane. `z` has the random effects that are not a part of it."""
    if (term := model.evidence.given(model.data).gaussian) is None:
        raise ValueError("A noise_std has become zero.")
    # Paths average over their roundings, but here those would make the likelihood rough.
    term.potential = in_double(term.potential)
    chain = model.chain
    if chain.dynamics.reads_time or chain.grid.steps.are_given:
        moves: Stages = [Kernel(_stepped, steps, {"step": in_double(one)}) for steps, one in chain.kinds()]
    else:
        moves = _exact_moves(chain)
    stages, total = [*moves, term.kernel(_updated)], torch.zeros_like(mean[:, 0])
    probe = _Probe(z, _FAR[chain.dynamics.like.dtype])
    state = State(len(z), z.device, mean=mean, covariance=covariance, probe=probe, total=total)
    state = Scan(stages, state, range(START, term.nodes[-1]), is_hot=True).run()
    return FinalLaw(*(state[name] for name in FinalLaw._fields))


def _exact_moves(chain: Chain) -> Stages:
    """Each is taken at the first step after a datum or at an intervention. Equal ones share their map."""
    changed, step = np.flatnonzero(chain.is_changed), in_double(chain.steps())
    ends = np.union1d(changed, [0, *chain.grid.nodes])
    firsts, lengths = ends[:-1], chain.grid.drift_clock[ends].diff(dim=0)
    is_same = lengths[1:].isclose(lengths[:-1], _EQUAL, 0).all(1).numpy()
    rows = np.flatnonzero(np.append(True, ~is_same)[: len(firsts)])
    table = Grouped(lengths[..., None].to(step.h), chain.context.subjects)
    return [
        Kernel(_at_instant, [0], {"step": step.instant()}),
        Kernel(_changed, changed, {"step": in_double(chain.steps(False, len(changed) > 0))}),
        Kernel(_scaled, firsts[rows], {"length": table}, rows),
        Kernel(_squared, firsts[rows], repeats=_MOST_SQUARINGS),
        Kernel(_applied, firsts),
    ]


def _rates(step: Step, mean: Tensor, probe: _Probe) -> _Rates:
    (b, sigma), n = step.at(probe.points(mean), None), mean.shape[1]
    (b, slopes), F = probe.line(b[:, :n]), sigma.matrix().to(mean)[:: n + 1, :n]
    return _Rates(slopes, b, (F @ F.mT).expand_as(slopes))


def _stepped(step: Step, mean: Tensor, covariance: Tensor, probe: _Probe) -> dict[str, Tensor]:
    (A, a, Q), h = _rates(step, mean, probe), for_rows(step.h, mean).to(mean)
    return _applied(_Map(h[..., None] * A, h * a, h[..., None] * Q), mean, covariance)


def _at_instant(step: Step, mean: Tensor, probe: _Probe) -> dict[str, _Rates]:
    return {"rates": _rates(step, mean, probe)}


def _changed(step: Step, mean: Tensor, covariance: Tensor, probe: _Probe) -> dict[str, Tensor]:
    before, effects = (points := probe.points(mean)).tensor_split([step.size], 1)
    moves = pad(step.changed(before, effects, None) - before, (0, mean.shape[1] - step.size))
    a, E = probe.line(moves.to(points))
    return _applied(_Map(E, a, torch.zeros_like(E)), mean, covariance)


def _scaled(length: Grouped, rates: _Rates) -> dict[str, Any]:
    """Taylor's series, over the time that so many `squarings` bring to that `length`."""
    A, a, Q = rates
    whole = for_rows(length.of(None), a)
    squarings = (A.abs().sum((1, 2))[:, None] * whole).clamp_min(1).log2().ceil() + _LEAST_SQUARINGS
    h = (whole / 2**squarings)[..., None]
    terms = total = _Map(h * A, h[..., 0] * a, h * Q)
    for order in range(2, _ORDER + 1):
        factor = h / order * A
        terms = _Map(factor @ terms.E, matvec(factor, terms.a), 2 * symmetric(factor @ terms.Q))
        total = _Map(*map(torch.add, total, terms))
    return {"move": total, "squarings": squarings[:, 0]}


def _squared(move: _Map, squarings: Tensor) -> dict[str, Any]:
    twice, is_due = _Map(2 * move.E + move.E @ move.E, *move.applied(move.a, move.Q)), squarings > 0
    kept = (torch.where(is_due.view(-1, *[1] * (old.ndim - 1)), new, old) for new, old in zip(twice, move))
    return {"move": _Map(*kept), "squarings": squarings - 1, FLAG: squarings > 1}


def _applied(move: _Map, mean: Tensor, covariance: Tensor) -> dict[str, Tensor]:
    return dict(zip(FinalLaw._fields, move.applied(mean, covariance)))


def _updated(
    potential: Noisy, mean: Tensor, covariance: Tensor, probe: _Probe, total: Tensor
) -> dict[str, Tensor]:
    """One column at a time, in units of its noise. Joseph's form keeps the digits that sharp data need."""
    g, slopes = probe.line(potential.value(probe.points(mean)))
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
