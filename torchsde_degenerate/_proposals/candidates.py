"""The last step before an event or a likelihood, whose law given y can be far from any Gaussian.

Each particle draws several candidates, and keeps one with probability π in proportion to its weight. Dividing
that weight by π times their number leaves every expectation as it was.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._base.random import uniform
from .._compile.scan import Hook, Scan, Stages
from .._compile.state import State
from .._compile.trees import flatten, rebuild

_CANDIDATES = 8
_EXTREME = 1e6  # Stands for an infinite log potential.
_DRAWN = "noise", "log_ratio", "defence"  # The entries in which candidates differ.


def with_candidates(
    draws: Stages, k: int, log_potential: Callable[[State, Tensor], Tensor], generator: torch.Generator | None
) -> Stages:
    """The `draws`, with a choice at step k. `log_potential` scores the state that some noise leads to."""
    before: dict[str, Any] = {}

    def remember(k: int, state: State) -> None:
        before.update({name: state[name] for name in ("law", "component", "defence") if name in state})

    def scored(state: State, own: State, if_undefined: float) -> tuple[dict[str, Any], Tensor]:
        with torch.no_grad():
            score = log_potential(state, own["noise"]) + own["log_ratio"]
        drawn = {name: own[name] for name in _DRAWN if name in own}
        return drawn, score.nan_to_num(if_undefined, if_undefined, -_EXTREME)

    def choose(k: int, state: State) -> None:
        # If the first is undefined it wins, so that the step reports that as often as without candidates.
        kept, score = scored(state, state, _EXTREME)
        total = score
        for _ in range(_CANDIDATES - 1):
            own = Scan(draws, State(state.lanes, state.device, **before), [k], generator).run()
            new, new_score = scored(state, own, -_EXTREME)
            total = total.logaddexp(new_score)
            wins = uniform(total.shape, total, generator) < (new_score - total).exp()
            kept, score = _chosen(wins, new, kept), torch.where(wins, new_score, score)
        state.update(kept | {"log_ratio": kept["log_ratio"] + (total - score - math.log(_CANDIDATES))})

    return [Hook(remember, [k]), *draws, Hook(choose, [k])]


def _chosen(wins: Tensor, new: Any, old: Any) -> Any:
    news, olds = list[Tensor](), list[Tensor]()
    structure, _ = flatten(new, news), flatten(old, olds)
    return rebuild(
        structure, (torch.where(wins.view(-1, *[1] * (a.ndim - 1)), a, b) for a, b in zip(news, olds))
    )
