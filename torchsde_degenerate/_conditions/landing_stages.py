"""Landings that seem to have one root, as kernels. All windows of one kind share them.

A step at which any path shows more roots, or a bend in values that seemed affine, is done again in Python.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._base.linalg import by_row
from .._compile.scan import FLAG, LEAST_STEPS, Hook, Kernel, Random, Stages
from .._compile.session import may_compile
from .._compile.state import State
from .._compile.trees import rows_of
from .._sde.chain import START, Move
from .._sde.noise import Sigma
from .._sde.transitions import Step, Transition
from .._smc.laws import GaussianLaw
from .._smc.step import System
from .audit import may_be_faint
from .landing import LANDED, Aim, Landing, NoiseLine, Root
from .roots import MOST_ITERATIONS, START_SD, Roots, RootSearch

_STARTS = 2  # Of a search for the root on a curve: zero, and a random one.


def landing_stages(landings: Sequence[Landing], system: System) -> tuple[Stages, list[int]]:
    """Also the steps that they leave to `Landing.draw`."""
    kinds: dict[Hashable, list[Landing]] = {}
    for one in landings:
        is_apart = one.is_sparse or one.window.first == START
        kinds.setdefault((is_apart, one.shape.is_affine, one.shape.is_folded, one.window.kind), []).append(
            one
        )
    stages, others = list[Kernel | Hook](), list[int]()
    for number, own in enumerate(kinds.values()):
        if own[0].is_sparse or own[0].window.first == START:
            others += [k for one in own for k in one.steps]
            continue
        aims = Aim.of(own)
        for row, one in enumerate(own):
            one.aims = aims, row
        shape, dynamics = own[0].shape, own[0].window.chain.dynamics
        is_single = dynamics.is_compiled and not shape.is_folded and len(own) >= LEAST_STEPS
        if (shape.is_affine or is_single) and may_compile():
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
        shared = {"aim": aims, "h": rows_of(chain.hs, rows)}
        shared |= {"skew": rows_of(chain.steps(True), rows) if chain.is_skewed[window.first] else None}
        randoms = {"xi": Random("normal", (window.size,)), "probe": Random("normal", (len(window.columns),))}
        names = {"seen": self.seen, "search": f"search of {self.seen}", "plan": first.plan}
        later = (steps[:, None] + range(1, len(first.steps))).ravel()
        kernel = partial(Kernel, steps=steps, rows=range(len(steps)), names=names)
        solving = [kernel(_landed, tables=shared | randoms, on_flag=self._on_curve)]
        if not aims.is_affine:
            solving = [
                kernel(_aimed, tables=shared | randoms),
                kernel(_searched, tables=shared, repeats=MOST_ITERATIONS),
                kernel(_landed_on_curve, tables=shared, on_flag=self._on_curve),
            ]
        is_steady = window.is_direct and not chain.dynamics.noise_may_vary and chain.context.size == 1
        return [
            *solving,
            Hook(self._inspect, () if is_steady and not chain.dynamics.reads_time else steps),
            Kernel(_planned, later, {"d": window.d}, names=names),
        ]

    def _on_curve(self, k: int, state: State) -> None:
        landing, seen = self.landings[k], state[self.seen]
        line = _line(landing.aim, self.system.chain.current(k, state["x"], state), seen)
        search = state.get(f"search of {self.seen}")
        landing.along(
            line, search and _by_search(search).roots(_STARTS), seen[-1], self.system.generator
        ).enter(state)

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
    seen = slopes, miss, line.free, line.log_free, line.frame, has_landed
    return _drawn(line, root, has_landed) | {"seen": seen, FLAG: is_bent}


def _drawn(line: NoiseLine, root: Root, has_landed: Tensor) -> dict[str, Any]:
    noise, d = line.noise(root.a), line.transition.d
    return {
        "noise": noise[:, :d],
        "log_ratio": root.log_weight - line.log_free,
        "plan": noise.roll(-d, 1),
        LANDED: has_landed & root.hits,
    }


def _aimed(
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
    seen = (
        slopes,
        line.miss(zero := torch.zeros_like(probe)),
        line.free,
        line.log_free,
        line.frame,
        has_landed,
    )
    return {
        "seen": seen,
        "search": _by_lane(RootSearch.at(torch.stack([zero, START_SD * probe], 1).flatten(0, 1))),
    }


def _searched(
    aim: Aim, h: Tensor, skew: Step | None, x: Tensor, b: Tensor, sigma: Sigma, seen: Any, search: RootSearch
) -> dict[str, Any]:
    line, search = _line(aim, Transition(x, b, sigma, h, skew), seen), _by_search(search)
    limits = aim.limits(by_row(aim.y, search.a), by_row(aim.rounding, search.a))
    search = _by_lane(search.improved(line.miss, limits, True))
    return {"search": search, FLAG: search.is_going.any(1)}


def _landed_on_curve(
    aim: Aim, h: Tensor, skew: Step | None, x: Tensor, b: Tensor, sigma: Sigma, seen: Any, search: RootSearch
) -> dict[str, Any]:
    """On the root that is found from zero. The flag says that the random start found another."""
    line, roots = _line(aim, Transition(x, b, sigma, h, skew), seen), _by_search(search).roots(_STARTS)
    first, second = Roots(*(one[:, :1] for one in roots)), Roots(*(one[:, 1] for one in roots))
    log_weight = line.transition.log_density(line.noise(first.a[:, 0])) - first.logdet[:, 0]
    found = log_weight.isfinite()
    root = Root(torch.where(found[:, None], first.a[:, 0], 0), torch.where(found, log_weight, -math.inf))
    is_other = second.logdet.isfinite() & ~first.hold(second.limit, second.sign, aim.radius)
    return _drawn(line, root, seen[-1]) | {FLAG: is_other}


def _line(aim: Aim, transition: Move, seen: Any) -> NoiseLine:
    *_, free, log_free, frame, _ = seen
    return NoiseLine(aim.ahead, transition, free, log_free, frame, by_row(aim.y, free))


def _by_lane(search: RootSearch) -> RootSearch:
    return RootSearch(*(one.unflatten(0, (-1, _STARTS)) for one in search))


def _by_search(search: RootSearch) -> RootSearch:
    return RootSearch(*(one.flatten(0, 1) for one in search))


def _planned(d: int, plan: Tensor) -> dict[str, Tensor]:
    return {"noise": plan[:, :d], "log_ratio": torch.zeros_like(plan[:, 0]), "plan": plan.roll(-d, 1)}
