"""The user's code is never stored, only its values at a few points, by which it is recognised again."""

from __future__ import annotations

import copy
from dataclasses import replace

import torch
from torch import Tensor

from .._base.calculus import zeroed
from .._base.random import normal
from .._conditions.likelihood import Likelihood
from .._guides.forecast import ForecastGuide
from .._proposals.model import Model
from .._smc.genealogy import History

Tensors = dict[str, Tensor]

_TIMES = 5
_TOLERANCE = 1e-4
# Random streams differ between versions of torch, so a random start is known by its quantiles.
_QUANTILES = 0.02, 0.3, 0.7, 0.98
_QUANTILE_SLACK = 0.15  # As a share of their range.


def probe(model: Model) -> Tensors:
    """Probe points along a few paths, and what the user's code gives there."""
    dynamics, evidence, generator = model.dynamics, model.evidence, torch.Generator().manual_seed(0)
    nodes, num = _nodes(dynamics.K), max(2, min(16, 2**16 // dynamics.n))
    with model.running():
        xs = model.chain.simulate(num, generator, dynamics.like.dtype)[0][nodes]
        xs = torch.where(xs.isfinite().all(2, keepdim=True), xs, xs[0])
        if model.y is not None and not evidence.is_series:
            # Half of the points lie where conditioned paths go.
            history = History(kept := sorted(set(nodes)), (num // 2, dynamics.n), dynamics.like)
            model.draw(*model.prepared(model.y), num // 2, generator, [history])
            xs[:, : num // 2] = history.paths()[[kept.index(node) for node in nodes]]
        if model.y is None:
            y = evidence.observed.simulate(evidence.observed.value(xs[-1]), generator)
        else:
            y = model.y.flatten(0, 1).nanmedian(0).values.expand(num, -1)
    points = {"probe.xs": xs, "probe.noise": normal((num, dynamics.d), xs, generator), "probe.y": zeroed(y)}
    return points | {f"probe.{name}": zeroed(value) for name, value in _evaluate(model, points).items()}


def verify(model: Model, tensors: Tensors) -> None:
    for name, now in _evaluate(model, tensors).items():
        saved = tensors[f"probe.{name}"]
        if name == "x0":
            slack = _QUANTILE_SLACK * (saved[-1] - saved[0]) + 1e-5 * saved.abs()
        else:
            slack = _TOLERANCE * (saved.abs() + saved.abs().mean(-2, keepdim=True))
        # Format 1 took no heed of a likelihood's support.
        agrees = now.shape == saved.shape and (((zeroed(now) - saved).abs() <= slack) | now.isneginf()).all()
        if not agrees:
            raise ValueError(
                f"{name}= differs from the one that this model was fitted with: it gives other values at the "
                "stored probe points. Pass the original, with the same parameters (after `estimate`, its "
                "`values`), or fit again."
            )


def _nodes(K: int) -> list[int]:
    return [round(j * K / (_TIMES - 1)) for j in range(_TIMES)]


def _evaluate(model: Model, points: Tensors) -> Tensors:
    grid = copy.copy(model.chain.grid)
    grid.events = grid.events[..., :1]  # Release 0.3.0 applied only the first of those at one time.
    dynamics, chain, guide = model.dynamics, replace(model.chain, grid=grid), model.control.guide
    observation, route = model.evidence.observation, model.evidence.route
    xs, noise, y = (points[f"probe.{name}"].double() for name in ("xs", "noise", "y"))
    steps = [min(k, dynamics.K - 1) for k in _nodes(dynamics.K)]
    with model.running():
        transitions = [chain.transition(k, x) for k, x in zip(steps, xs)]
        values = {"sde": torch.cat([torch.cat([one.b, one.sigma.apply(noise)], 1) for one in transitions])}
        if chain.change is not None:
            due = chain.grid.changes[:-1].any(1).nonzero()[:_TIMES, 0].tolist() or [0]
            values["interventions"] = torch.cat([chain.transition(k, xs[-1]).mean for k in due])
        if observation is not None:
            values["observe"] = observation.value(xs.flatten(0, 1))
            if values["observe"].shape != points.get("probe.observe", values["observe"]).shape:
                return values
            scores = [
                Likelihood(observation, one, [dynamics.K], own, own.isfinite()).log_potential(xs[-1])
                for one in observation.measurements
                for own in [y[None, :, one.columns]]
            ]
            values |= {"likelihood": torch.stack(scores, 1)} if scores else {}
        for level in (route.reach, route.stay) if route else ():
            values |= {level.name: level(xs.flatten(0, 1))[:, None]} if level else {}
        if model.code()["network"] is not None and (guide is None or isinstance(guide, ForecastGuide)):
            flag = torch.zeros_like(y[:, :1]) if route and route.reach else None
            shifts = (model.control.shift(k, one, y, flag) / one.h**0.5 for k, one in zip(steps, transitions))
            values["network"] = torch.cat(list(shifts))
        if chain.start.is_drawn:
            count = max(64, min(8192, 2**24 // dynamics.n))
            starts = chain.start.draw(count, torch.Generator().manual_seed(0))[:, :16]
            values["x0"] = starts.quantile(starts.new_tensor(_QUANTILES), 0)
        elif callable(chain.start.x0):
            values["x0"] = chain.start.present.flatten(1).expand(len(_QUANTILES), -1)
    return values
