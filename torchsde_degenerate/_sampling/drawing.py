"""Weighted paths from a model, in runs that fit in memory."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.limits import MOST_PATHS, paths_within_budget
from .._base.linalg import row_sums
from .._compile.scan import Hook, Kernel, Stages
from .._compile.state import State
from .._conditions.evidence import Given
from .._conditions.route import REACHED_AT
from .._proposals.model import Model
from .._proposals.proposal import ControlledProposal
from .._proposals.runs import checked_run
from .._sde.chain import START
from .._sde.dynamics import Dynamics
from .._smc.faults import Faults
from .._smc.genealogy import History
from .._smc.laws import GaussianLaw
from .._smc.protocols import Observer
from .._smc.splitting import Marginals, PathSplitter
from .._smc.step import EVERY_TIME, RESAMPLE_BELOW, System
from .._smc.tally import Tally

StepCallback = Callable[[int, Tensor], Any]
# Of the paths, on which the SDE may raise an error with only a warning.
_TOLERATED_SHARE, _TOLERATED = 1e-3, 2


class Picks(NamedTuple):
    """Paths for one y."""

    xs: Tensor  # (times, N, n).
    log_weights: Tensor
    marks: Tensor  # (N, 2): the energy, and when `reach` was met.
    tally: Tally
    refusal: Exception | None = None


def weighed_steps(model: Model) -> int:
    """Those before the forecast, which has no weight."""
    return model.evidence.nodes[-1] if model.evidence.route is None else model.dynamics.K


class Energy(Observer):
    """Sums each path's, as its entry "energy"."""

    def stages(self, system: System) -> Stages:
        def begin(k: int, state: State) -> None:
            state["energy"] = torch.zeros_like(state["log_weights"])

        return [Hook(begin, [START]), Kernel(_spent, system.steps[1:])]


def _spent(law: GaussianLaw, energy: Tensor) -> dict[str, Tensor]:
    return {"energy": torch.add(energy, row_sums(law.mean.square()), alpha=0.5)}


@dataclass
class _Shown(Observer):
    callback: StepCallback
    dynamics: Dynamics

    def stages(self, system: System) -> Stages:
        def show(k: int, state: State) -> None:
            self.callback(k, self.dynamics.shown(state["x"].clone()))

        return [Hook(show, system.steps[1:])]


def _report(faults: Faults, paths: int) -> None:
    """Paths on which the SDE raised an error are missing from the answer."""
    if faults.error is None:
        return
    if faults.failed > max(_TOLERATED, _TOLERATED_SHARE * paths):
        raise ValueError(
            f"The SDE raised an error on {faults.failed} of {paths} ordinary paths: {faults.error!r}. Its "
            "functions must be defined wherever a step can land."
        ) from faults.error
    warnings.warn(f"The SDE raised {faults.error!r} on a few paths, which have weight zero.", stacklevel=2)


@dataclass
class Drawer:
    """Draws for the y of `model`, and keeps the states at the grid points `keep`."""

    model: Model
    keep: Sequence[int]
    generator: torch.Generator | None
    callback: StepCallback | None

    def __post_init__(self) -> None:
        n, d, k = self.model.dynamics.n, self.model.dynamics.d, self.model.data.shape[2]
        is_shared = getattr(self.model.control.guide, "is_additive", True)
        matrices = 0 if is_shared else 8 * n * d  # Each particle's own σ, and what the guide makes of it.
        values = (len(self.keep) // 2 + 12) * n + 26 * d + 8 * k + matrices
        self.at_once = max(1, min(MOST_PATHS, paths_within_budget(values)))

    def groups(self, count: int) -> list[Model]:
        """The model for as many rows of y at a time as can have `count` paths each."""
        y, at_once = self.model.data, max(1, self.at_once // count)
        if len(y) <= at_once:
            return [self.model]
        return [self.model.select(rows) for rows in torch.arange(len(y), device=y.device).split(at_once)]

    def draw(self, model: Model, count: int, split: Marginals | None = None) -> list[Picks]:
        """`count` paths for each y of one of the `groups`. For one y, those far from `split` are split."""
        given, proposal = model.prepared(model.data)
        if count <= self.at_once:
            return self._run(model, given, proposal, count, split)
        xs = model.dynamics.like.new_empty(len(self.keep), count, model.dynamics.n)
        marks, tally = model.data.new_empty(count, 2), Tally(())
        size = math.ceil(count / math.ceil(count / self.at_once))
        for done in range(0, count, size):
            (picks,) = self._run(model, given, proposal, min(size, count - done), split)
            xs[:, done : done + size], marks[done : done + size] = picks.xs, picks.marks
            tally += picks.tally
        return [Picks(xs, tally.log_weights, marks, tally)]

    def _run(
        self, model: Model, given: Given, proposal: ControlledProposal, count: int, split: Marginals | None
    ) -> list[Picks]:
        dynamics, callback, self.callback = model.dynamics, self.callback, None
        history = History(self.keep, (count * len(model.data), dynamics.n), dynamics.like)
        observers: list[Observer] = [history, Energy(), *([_Shown(callback, dynamics)] if callback else [])]
        last, below = None if self.keep else weighed_steps(model), RESAMPLE_BELOW
        if split is not None:
            observers.append(splitting := PathSplitter(split))
            proposal, below = replace(proposal, splitting=splitting), EVERY_TIME
        run = checked_run(model, given, proposal, count, self.generator, observers, last, below)
        _report(run.faults, len(run.particles.x))
        energy = run.particles.memory["energy"]
        marks = torch.stack([energy, run.particles.memory.get(REACHED_AT, energy)], 1)
        columns = history.paths().split(count, 1), run.log_weights, marks.split(count), run.tallies()
        return [Picks(*picks) for picks in zip(*columns)]
