"""Training for every likely y at once: regression along the SDE's own paths, each towards its own end."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ._paths import Paths
from ._proposal import Proposal
from ._regression import Trainer
from ._setup import TRIAL, Forward, forward_paths
from ._targets import paper_target
from ._transport import is_differentiable, transported

Target = Callable[[Forward], Tensor]


def choose_target(
    proposal: Proposal, trial: Forward, name: str | None, window: float | None
) -> tuple[str, Target]:
    """The target `name`, or by default the transported one where it is valid and less noisy than the paper's."""
    dynamics, observation, guide = proposal.dynamics, proposal.observation, proposal.control.guide

    def paper(forward: Forward) -> Tensor:
        paths = Paths(dynamics.ts, dynamics.shaped(forward.xs), forward.dB, dynamics.sde, dynamics.names)
        return paper_target(name if name and name != "transported" else "projected", paths, window)

    def transport(horizon: int) -> Target:
        return lambda f: transported(observation, guide, proposal.landing, f.xs, f.dB, f.y, horizon)

    if name not in (None, "transported") or window is not None:
        return name or "projected", paper
    if is_differentiable(observation, trial.xs, trial.dB):
        some = Forward(trial.xs[:, :TRIAL], trial.dB[:, :TRIAL], trial.y[:TRIAL])
        features, guided = proposal.control.regressors(some.xs, some.y)
        plain, hs = paper(some), dynamics.ts.diff().to(guided)

        def noise(target: Tensor) -> float:
            return float((hs @ (target - guided).square().sum(2)).mean().nan_to_num(math.inf))

        # A shorter horizon tames unstable paths, at the price of more of the increments' own noise.
        best, least, values = dynamics.K, math.inf, plain
        for horizon in (dynamics.K, dynamics.K // 4, dynamics.K // 16):
            if not horizon or (level := noise(tried := transport(horizon)(some))) >= least:
                break
            best, least, values = horizon, level, tried
        if _agree(values, plain, features, hs) and (name or least < 0.5 * noise(plain)):
            return "transported", transport(best)
    if name:
        raise ValueError(
            "The transported target is biased here: autograd misses part of how b, σ or G depend on the state "
            "(sign, round, detach, numpy or an event). Leave target out, and fit will choose a valid one."
        )
    return "projected", paper


def _agree(target: Tensor, plain: Tensor, features: Tensor, hs: Tensor) -> bool:
    """Whether two targets have the same mean against each feature, within what chance allows."""
    moments = torch.einsum(
        "knd,knf->ndf", ((target - plain) * hs[:, None, None])[..., :16], features[..., :64]
    )
    z = moments.mean(0) / moments.std(0) * len(moments) ** 0.5
    return bool(moments.isfinite().all() and (z.nan_to_num(0).abs() < 5.5).all())


def train_forward(trainer: Trainer, trial: Forward, target: Target, steps: int, per_round: int) -> None:
    """`steps` updates, with fresh paths after every `per_round`."""
    proposal, num = trainer.proposal, trainer.paths_per_round(4096)
    for index, (count, rates) in enumerate(trainer.rounds(steps, per_round)):
        forward = forward_paths(proposal, num, trainer.generator) if index else trial
        features, guided = proposal.control.regressors(forward.xs, forward.y)
        trainer.regress(features, target(forward) - guided, None, count, rates)
        trainer.score_starts(forward.xs[0], forward.y, None, 1 + count // 8, rates)
