"""Landings on values that are affine in the noise, as kernels. All windows of one kind share them."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._base.linalg import by_row
from .._compile.scan import FLAG, Hook, Kernel, Random, Stages
from .._compile.session import may_compile
from .._compile.state import State
from .._compile.trees import rows_of
from .._sde.chain import START
from .._sde.noise import Sigma
from .._sde.transitions import Step, Transition
from .._smc.laws import GaussianLaw
from .._smc.step import System
from .audit import may_be_faint
from .landing import LANDED, Aim, Landing, Line


def landing_stages(landings: Sequence[Landing], system: System) -> tuple[Stages, list[int]]:
    """Also the steps that they leave to `Landing.draw`."""
    kinds: dict[Hashable, list[Landing]] = {}
    for one in landings:
        kinds.setdefault(
            (one.is_sparse or one.window.first == START, one.shape.is_affine, one.window.kind), []
        ).append(one)
    stages, others = list[Kernel | Hook](), list[int]()
    for number, own in enumerate(kinds.values()):
        if own[0].is_sparse or own[0].window.first == START:
            others += [k for one in own for k in one.steps]
            continue
        aims = Aim.of(own)
        for row, one in enumerate(own):
            one.aims = aims, row
        if own[0].shape.is_affine and may_compile():
            stages += _Kind({one.window.first: one for one in own}, system, f"seen {number}").stages(aims)
        else:
            others += [k for one in own for k in one.steps]
    return stages, sorted(others)


@dataclass
class _Kind:
    """The `landings` by their first step. The entry `seen` holds what their kernel saw, for the audit."""

    landings: dict[int, Landing]
    system: System
    seen: str

    def stages(self, aims: Aim) -> Stages:
        first, steps = next(iter(self.landings.values())), np.array(list(self.landings))
        window, chain = first.window, first.window.chain
        rows = torch.as_tensor(steps, device=aims.y.device)
        tables = {"aim": aims, "h": rows_of(chain.hs, rows), "xi": Random("normal", (window.size,))}
        tables |= {"skew": rows_of(chain.steps(True), rows) if chain.is_skewed[window.first] else None}
        tables |= {"probe": Random("normal", (len(window.columns),))}
        names, later = (
            {"seen": self.seen, "plan": first.plan},
            (steps[:, None] + range(1, len(first.steps))).ravel(),
        )
        is_steady = window.is_direct and not chain.dynamics.noise_may_vary and chain.context.size == 1
        return [
            Kernel(_landed, steps, tables, range(len(steps)), on_flag=self._on_curve, names=names),
            Hook(self._inspect, () if is_steady and not chain.dynamics.reads_time else steps),
            Kernel(_planned, later, {"d": window.d}, names=names),
        ]

    def _on_curve(self, k: int, state: State) -> None:
        landing, (*_, free, log_free, frame, landed) = self.landings[k], state[self.seen]
        transition, y = self.system.chain.current(k, state["x"], state), by_row(landing.aim.y, free)
        line = Line(landing.aim.ahead, transition, free, log_free, frame, y)
        landing.along(line, None, landed, self.system.generator).enter(state)

    def _inspect(self, k: int, state: State) -> None:
        if may_be_faint((seen := state[self.seen])[0]) and not state[FLAG].any():
            self.landings[k].inspect(seen[0], seen[1], self.system.chain.current(k, state["x"], state))


def _landed(
    aim: Aim,
    h: Tensor,
    skew: Step | None,
    xi: Tensor,
    probe: Tensor,
    x: Tensor,
    b: Tensor,
    sigma: Sigma,
    law: GaussianLaw,
    has_landed: Tensor,
) -> dict[str, Any]:
    line, slopes = aim.line(Transition(x, b, sigma, h, skew), law, xi)
    root, miss, is_bent = aim.solved(line, slopes, probe)
    noise, d = line.noise(root.a), sigma.channels
    return {
        "noise": noise[:, :d],
        "log_ratio": root.log_weight - line.log_free,
        "plan": noise.roll(-d, 1),
        LANDED: has_landed & root.hits,
        "seen": (slopes, miss, line.free, line.log_free, line.frame, has_landed),
        FLAG: is_bent,
    }


def _planned(d: int, plan: Tensor) -> dict[str, Tensor]:
    return {"noise": plan[:, :d], "log_ratio": torch.zeros_like(plan[:, 0]), "plan": plan.roll(-d, 1)}
