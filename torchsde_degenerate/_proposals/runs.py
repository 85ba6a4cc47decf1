"""The one checked run, from a model to weighted paths and their tally."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import Tensor

from .._conditions.evidence import Given
from .._smc.faults import Faults
from .._smc.genealogy import Bottleneck, Families, family_shares
from .._smc.protocols import Observer, Particles
from .._smc.step import RESAMPLE_BELOW
from .._smc.tally import RunWeights, Tally
from .model import Model
from .proposal import ControlledProposal

T = TypeVar("T")


class Incomplete(Exception):
    """A run's audit found that its landings must begin earlier."""

    def __init__(self, given: Given) -> None:
        self.given = given


@dataclass
class Run:
    particles: Particles  # After the last step.
    families: Families
    bottleneck: Bottleneck
    faults: Faults

    @property
    def log_weights(self) -> Tensor:
        """`(groups, count)`."""
        return self.particles.log_weights.view(self.particles.groups, -1)

    def tallies(self) -> list[Tally]:
        """One for each group."""
        founders = 1 / family_shares(self.log_weights, self.families.founders).square().sum(1)
        variance, nodes = self.families.variance(self.particles), self.bottleneck.nodes(self.particles)
        measures = (one.tolist() for one in (variance, founders, self.faults.blown, nodes))
        return [Tally((RunWeights(*own),)) for own in zip(self.log_weights, *measures)]


def checked_run(
    model: Model,
    given: Given,
    proposal: ControlledProposal,
    count: int,
    generator: torch.Generator | None,
    observers: Sequence[Observer] = (),
    steps: int | None = None,
    resample_below: float = RESAMPLE_BELOW,
    audits: bool = True,
    is_hot: bool = False,
) -> Run:
    """As `Model.draw`, within `completely`. If it `audits` the landings, it may raise `Incomplete`.

    One that `is_hot` is one of many, whose spread shows their error. It keeps no genealogy, and has no tally.
    """
    families, bottleneck = Families(), Bottleneck()
    can_raise = not model.dynamics.is_compiled or model.dynamics.code.can_fail or model.chain.change
    blown = proposal.y.new_zeros(proposal.groups, dtype=torch.long)
    faults = Faults(model.chain.move if can_raise else None, blown)
    observers = [*observers, *([faults] * bool(can_raise) if is_hot else [families, bottleneck, faults])]
    particles = model.draw(given, proposal, count, generator, observers, steps, resample_below, is_hot)
    if audits and given.audit.needed:
        raise Incomplete(given)
    return Run(particles, families, bottleneck, faults)


def completely(model: Model, work: Callable[[Model], T]) -> T:
    """`work(model)`, again with earlier landings for as long as one of its runs is `Incomplete`.

    All of the work is repeated, since its earlier runs left out the same paths.
    """
    while True:
        try:
            return work(model)
        except Incomplete as incomplete:
            model = replace(model, evidence=model.evidence.widened(incomplete.given))
