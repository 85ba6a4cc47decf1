"""The sampling step. It is the only code that adds to a weight, so a poor proposal costs time alone.

A step resamples, evaluates the model at "x", draws "noise" with its "log_ratio", moves, and adds each
"log_potential" to the "log_weights". Under `enable_grad` those carry gradients, at fixed standard noise.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from .._compile.scan import FLAG, Hook, Kernel, Scan, Steps
from .._compile.state import State
from .faults import undefined_faults
from .protocols import Condition, MarkovChain, Observer, Particles, Proposal
from .resampling import Resampling, resampled

RESAMPLE_BELOW = 0.5  # The usual share of effective particles at which to resample.
EVERY_TIME = 2.0  # A share that is never reached, so that every step with a twist resamples.
_LATE = 0.35  # A share that shows that it should have been done sooner.
_LONGEST_STRIDE = 8  # In checkpoints.
# These entries last for one step. Any other follows its particle through resampling.
_OF_ONE_STEP = {"b", "sigma", "law", "noise", "log_ratio", "moved", "before", "earlier", "log_potential"}
_OF_ONE_STEP |= {"guided", "features", "outputs", "reshaping", "twist", "blown", "log_weights", FLAG}


@dataclass
class System:
    """One run through those `steps`, from the `first` particles."""

    chain: MarkovChain
    condition: Condition
    proposal: Proposal
    steps: range
    first: Particles
    generator: torch.Generator | None
    observers: Sequence[Observer] = ()
    resample_below: float = RESAMPLE_BELOW
    is_hot: bool = False  # Whether it is one of many, as for a `Scan`.

    @property
    def groups(self) -> int:
        return self.first.groups

    @property
    def device(self) -> torch.device:
        return self.first.log_weights.device

    def run(self) -> Particles:
        first, chain, condition, proposal = self.first, self.chain, self.condition, self.proposal
        free = np.setdiff1d(np.arange(self.steps.start, self.steps.stop), list(condition.dictated))
        checkpoints = sorted(proposal.checkpoints) if self.resample_below else []
        settling = Kernel(_settled, self.steps, {"largest": chain.largest}, on_flag=self._replace_blown)
        if self.is_hot and not self.observers and not condition.dictated:
            # Such a particle troubles nobody here, and each stop for one would repeat the work of all lanes.
            settling = replace(settling, on_flag=None, names={FLAG: "blown"})
        stages = [
            Hook(_Resampler(self, checkpoints), checkpoints),
            *chain.transitions(),
            *proposal.draws(self, free),
            *condition.draws(self),
            *chain.moves(),
            settling,
            *condition.updates(self),
            *proposal.twists(),
            *(stage for observer in self.observers for stage in observer.stages(self)),
        ]
        state = State(len(first.x), self.device, x=first.x, log_weights=first.log_weights)
        state.update({name: first.memory[name] for name in first.memory if name not in state})
        return self.particles(Scan(stages, state, self.steps, self.generator, is_hot=self.is_hot).run())

    def particles(self, state: State) -> Particles:
        return Particles(state["x"], state["log_weights"], self.groups, state)

    def weighing(self, steps: Steps) -> Kernel:
        """Adds the "log_potential" at those steps."""
        return Kernel(_weighed, steps, on_flag=self._check_potential)

    def weigh(self, k: int, state: State, log_potential: Tensor) -> None:
        """The same, from Python."""
        state.update({"log_potential": log_potential, **_weighed(state["log_weights"], log_potential)})
        if state[FLAG].any():
            self._check_potential(k, state)

    def resampling(self, log_weights: Tensor, log_twist: Tensor) -> Resampling | None:
        return resampled(log_weights, log_twist, self.groups, self.resample_below, self.generator)

    def resample(self, k: int, state: State) -> Resampling | None:
        if (log_twist := self.proposal.log_twist(k, state)) is None:
            return None
        if found := self.resampling(state["log_weights"], log_twist):
            state.take([name for name in state if name not in _OF_ONE_STEP], found.ancestors)
            state["log_weights"] = found.log_weights
            for observer in self.observers:
                observer.resampled(k, found.ancestors, found.sizes)
        return found

    def _replace_blown(self, k: int, state: State) -> None:
        """A particle that blows up gets the state of a sound one, so that it troubles nobody."""
        lost, x = state[FLAG], state["x"]
        for observer in self.observers:
            observer.blew_up(k, Particles(state["before"], state["earlier"], self.groups, state), lost)
        count, lost = len(x) // self.groups, lost.to(x.device)
        donors = state["log_weights"].view(-1, count).argmax(1).to(x.device)
        donors = (donors + count * torch.arange(self.groups, device=x.device)).repeat_interleave(count)
        state["x"] = torch.where(lost[:, None], x[donors], x)

    def _check_potential(self, k: int, state: State) -> None:
        before = Particles(state["x"], state["earlier"], self.groups, state)
        if count := undefined_faults(before, state["log_potential"]):
            raise ValueError(
                f"observe, likelihood or another condition gave NaN or infinity, or raised an error, on "
                f"{count} of {state.lanes} paths. It must be defined wherever the SDE goes: clamp "
                "what goes into a log, a root or a rate."
            )


class _Resampler:
    """Tries to resample at the `checkpoints`. A hot run passes over some, while its weights spread slowly."""

    def __init__(self, system: System, checkpoints: Sequence[int]) -> None:
        self.system, self.checkpoints, self.stride = system, checkpoints, 1

    def __call__(self, k: int, state: State) -> int | None:
        found, system = self.system.resample(k, state), self.system
        if not system.is_hot:
            return None
        shares = None if found is None else found.sizes * (system.groups / state.lanes)
        is_late = shares is not None and shares[shares < system.resample_below].mean() < _LATE
        self.stride = max(1, self.stride // 4) if is_late else min(2 * self.stride, _LONGEST_STRIDE)
        place = bisect_left(self.checkpoints, k) + self.stride
        return self.checkpoints[min(place, len(self.checkpoints) - 1)]


def unborn(groups: int, count: int, device: torch.device) -> Particles:
    """Particles of weight one, before the step that draws their start."""
    log_weights = torch.zeros(groups * count, dtype=torch.float64, device=device)
    return Particles(log_weights.new_empty(groups * count, 0), log_weights, groups)


def _settled(
    largest: float, x: Tensor, moved: Tensor, log_weights: Tensor, log_ratio: Tensor
) -> dict[str, Tensor]:
    """One that blows up stays where it was, with weight zero."""
    is_sound = (moved.abs() <= largest).all(1, keepdim=True)
    x, before, is_sound = torch.where(is_sound, moved, x), x, is_sound[:, 0].to(log_weights.device)
    total = log_weights + log_ratio
    return {
        "x": x,
        "before": before,
        "log_weights": torch.where(is_sound & (total < math.inf), total, -math.inf),
        "earlier": log_weights,
        FLAG: ~is_sound & (log_weights > -math.inf),
    }


def _weighed(log_weights: Tensor, log_potential: Tensor) -> dict[str, Tensor]:
    is_defined = (total := log_weights + log_potential) < math.inf
    return {
        "log_weights": torch.where(is_defined, total, -math.inf),
        "earlier": log_weights,
        FLAG: ~is_defined & (log_weights > -math.inf),
    }
