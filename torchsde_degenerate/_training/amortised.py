"""Training for every likely y at once: regression along the SDE's own paths, each towards its own end."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._base.calculus import zeroed
from .._compile.trees import row_of
from .._guides.forecast_fit import GUIDE_PATHS
from .._paper.targets import paper_target
from .._paper.transport import Transport, is_differentiable, power
from .._proposals.defensive import Shares
from .._proposals.model import Model
from .._sde.paths import Paths
from .._smc.weights import effective_size, normalised
from .regression import Plateau, Trainer
from .trace import UPDATES, Trace, learn

_GROUP = 32  # Paths for each y, when the control's own paths are used.
_MOST_SOURCES = 16  # Conditions in a round, where each needs a proposal of its own for the start.
_PATIENCE = 5
_LEAST_FINITE = 0.99  # The share of paths that must give a finite y, or the likelihood is at fault.
_MOST_Z = 5.5  # Standard errors by which two targets' means may differ, over about a thousand comparisons.


class Forward(NamedTuple):
    """Paths of the SDE itself, with their conditions `(N, k)`."""

    xs: Tensor
    dB: Tensor
    y: Tensor


Target = Callable[[Forward], Tensor]


def observed(model: Model, xs: Tensor, dB: Tensor, generator: torch.Generator) -> Forward:
    """The trial paths showed that few blow up, and those few meet no y, so they are left out."""
    observation = model.evidence.observed
    y = observation.simulate(observation.value(xs[-1].double()), generator)
    if not (finite := xs[-1].isfinite().all(1) & y.isfinite().all(1)).all():
        if finite.double().mean() < _LEAST_FINITE:
            raise ValueError(
                f"likelihood gave NaN or infinity, or raised an error, on {int((~finite).sum())} of "
                f"{len(finite)} paths. It must be defined wherever the SDE goes: clamp what goes into a log, "
                "a root or a rate."
            )
        xs, dB, y = xs[:, finite], dB[:, finite], y[finite]
    return Forward(xs.to(model.dynamics.like), dB.to(model.dynamics.like), y)


def forward_paths(model: Model, num: int, generator: torch.Generator) -> Forward:
    return observed(model, *model.chain.simulate(num, generator, model.dynamics.like.dtype), generator)


def choose_target(model: Model, trial: Forward, name: str | None, window: float | None) -> tuple[str, Target]:
    """The target `name`. The default is the transported one, where it is valid and the less noisy."""
    dynamics = model.dynamics

    def paper(forward: Forward) -> Tensor:
        paths = Paths(dynamics.ts, dynamics.shaped(forward.xs), forward.dB, dynamics.sde, dynamics.names)
        return paper_target(name if name and name != "transported" else "projected", paths, window)

    if name not in (None, "transported") or window is not None:
        return name or "projected", paper
    if is_differentiable(model.evidence.observed, trial.xs, trial.dB):
        some = Forward(trial.xs[:, :GUIDE_PATHS], trial.dB[:, :GUIDE_PATHS], trial.y[:GUIDE_PATHS])
        features, guided, _ = _regressors(model, some)
        transport, transported = Transport.fit(model.evidence, model.control.guide, *some)
        plain = paper(some)
        helps = power(dynamics, transported - guided) < 0.5 * power(dynamics, plain - guided)
        if _agree(transported, plain, features, dynamics.ts.diff().to(plain)) and (name or helps):
            return "transported", lambda forward: transport(*forward)
    if name:
        raise ValueError(
            "The transported target is biased here: autograd misses part of how b, σ or G depend on the "
            "state (sign, round, detach, numpy or an event). Leave target out, and fit will choose."
        )
    return "projected", paper


def _agree(target: Tensor, plain: Tensor, features: Tensor, hs: Tensor) -> bool:
    """Whether two targets have the same mean against each feature, within what chance allows."""
    gaps = (target - plain)[..., :16] * hs[:, None, None]
    moments = torch.einsum("knd,knf->ndf", gaps, features[..., :64])
    z = moments.mean(0) / moments.std(0) * len(moments) ** 0.5
    return bool(moments.isfinite().all() and (zeroed(z).abs() < _MOST_Z).all())


def _regressors(model: Model, forward: Forward) -> tuple[Tensor, Tensor, Tensor]:
    """Along the paths: the features `(K, N, size)`, the guide's control `(K, N, d)`, and the paces `(K,)`."""
    dynamics, control, xs = model.dynamics, model.control, forward.xs
    network, y = control.learned, forward.y.to(xs)
    features = xs.new_empty(dynamics.K, len(y), network.size)
    guided = xs.new_zeros(dynamics.K, len(y), dynamics.d)
    for k, h in enumerate(dynamics.hs):
        if control.guide is None:  # The SDE may be a large network, so it is not called for nothing.
            features[k] = network.features(dynamics.clock[k], xs[k], y)
        else:
            advice = control.guide.advise(k, transition := model.chain.transition(k, xs[k]), y, True)
            law, features[k] = row_of(control.inputs, k)(advice, transition, y, None)
            torch.div(law.mean, h**0.5, out=guided[k])
    return features, guided, network.scale(dynamics.clock[:-1])


def train_forward(trainer: Trainer, target: Target, steps: int, per_draw: int) -> None:
    """`steps` updates, with a fresh draw of paths for every `per_draw`.

    As many draws as memory allows are shuffled together, or the last updates would fit one draw's noise.
    """
    model, num = trainer.model, trainer.paths_per_round(6144)
    width = model.control.learned.size + model.control.learned.outputs + 1
    for count, rates in trainer.rounds(steps, steps):
        # One block: separate pieces would fragment the heap between the draws.
        pool = model.dynamics.like.new_empty(count, trainer.batch_size, width)
        for part in pool.split(per_draw):
            forward = forward_paths(model, num, trainer.generator)
            features, guided, paces = _regressors(model, forward)
            equal = forward.y.new_ones(len(forward.y))
            residuals = target(forward) - guided
            if unused := model.control.learned.outputs - model.dynamics.d:
                residuals = torch.nn.functional.pad(residuals, (0, unused))
            points = trainer.select(features, residuals, paces, equal[None], len(part))
            part.copy_(points.view_as(part))
            trainer.score_starts(forward.xs[0], forward.y, equal, 60, rates)
            trainer.bar.refresh()
        trainer.regress(pool.flatten(0, 1), rates)


def refine(trainer: Trainer, steps: int, wanted: float) -> None:
    """At most `steps` updates on the control's own paths to likely conditions, a small group for each."""
    model, generator = trainer.model, trainer.generator
    num = trainer.paths_per_round(2048, 2**18)
    count = min(max(_GROUP, num // _MOST_SOURCES if model.chain.start.random else 0), num)
    plateau = Plateau(_PATIENCE)
    for updates, rates in trainer.rounds(steps, 2 * UPDATES, start=0.55):
        y = forward_paths(model, num // count, generator).y[:, None]
        y = y[max(model.evidence.alike(y), key=len)]
        given, proposal = model.prepared(y, Shares())
        trace = Trace(model, given, len(y) * count)
        log_weights = model.draw(given, proposal, count, generator, [trace]).log_weights.view(-1, count)
        trainer.report(ess := float(effective_size(log_weights).mean()) / count)
        if trainer.budget is None and (ess >= wanted or plateau.is_reached(ess)):
            return
        weights = count * normalised(log_weights).flatten()
        trainer.score_starts(
            trace.xs[0], y[:, 0].repeat_interleave(count, 0), weights, 1 + updates // 8, rates
        )
        learn(trainer, trace, weights, updates, rates)
