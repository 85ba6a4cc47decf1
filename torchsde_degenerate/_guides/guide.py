"""What the analytic part of a proposal gives at each step."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from .._sde.transitions import Transition
from .._smc.laws import Scale


class Advice(NamedTuple):
    shift: Tensor  # The mean of the standard noise, (N, d).
    scale: Scale  # The root of its covariance.
    inputs: Tensor | None  # For the network, each of order one.


class StepGuide(Protocol):
    """A guide as a kernel's tables, or one row of them."""

    def advise(self, transition: Transition, y: Tensor) -> Advice: ...


class Guide(Protocol):
    @property
    def num_inputs(self) -> int: ...

    @property
    def steered(self) -> int:
        """The number of steps before nothing is left to steer for."""

    @property
    def paces(self) -> Tensor | None:
        """The usual size of a control at each of those, if not 1/√(T − t)."""

    def by_step(self, with_inputs: bool) -> StepGuide: ...

    def advise(self, k: int, transition: Transition, y: Tensor, with_inputs: bool) -> Advice:
        """`transition.h` may be only what is left of step k."""

    def select(self, rows: Tensor) -> Guide:
        """The guide for those rows of y."""


@dataclass
class ByNumber:
    """The `StepGuide` of one that is too large to compile. Its table holds only the `steps`."""

    advice: Callable[..., Any]
    steps: Tensor
    with_inputs: bool

    def advise(self, transition: Transition, y: Tensor) -> Advice:
        return self.advice(int(self.steps), transition, y, self.with_inputs)
