"""Paths of the SDE itself, and the data that they would give."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .._base.limits import check_memory, paths_within_budget
from .._base.random import choose
from .._compile.scan import Scan
from .._compile.state import State
from .._conditions.data import NO_ERROR_BAR
from .._conditions.evidence import Evidence

_MOST_LOST = 0.01  # The share of the paths that may blow up, or give no datum.


@dataclass
class Forecast:
    """`count` equally weighted paths for each of the `groups`. With `is_paired`, they are antithetic."""

    evidence: Evidence
    groups: int
    count: int
    generator: torch.Generator | None
    is_paired: bool = False

    def __post_init__(self) -> None:
        chain, lanes = self.evidence.chain, self.groups * self.count
        x, keys = chain.start.draw(lanes, self.generator).double(), np.arange(lanes)
        if self.is_paired:
            keys = np.where(keys % self.count < self.count // 2, keys, ~(keys - self.count // 2))
        state = State(lanes, x.device, x=x)
        self._scan = Scan(chain.walk(), state, range(chain.dynamics.K), self.generator, keys)

    @property
    def x(self) -> Tensor:
        return self._scan.state["x"]

    @x.setter
    def x(self, x: Tensor) -> None:
        self._scan.state["x"] = x

    def advance(self, node: int) -> None:
        self._scan.run(node)

    def measured(self, place: int) -> tuple[Tensor, Tensor]:
        """G and y `(groups, count, ...)` at that place among the observed nodes. Lost paths are replaced."""
        observation, where = self.evidence.observed, self.x.new_tensor([place], dtype=torch.long)
        g = observation.value(self.x, None, where)
        y = observation.simulate(g, self.generator, where, observation.dynamics.parted(self.x)[1])
        is_sound = ((self.x.abs() <= self.evidence.chain.largest).all(1) & y.isfinite().all(1)).view(
            self.groups, -1
        )
        if not is_sound.all():
            shares, group = (~is_sound).double().mean(1).max(0)
            if shares > _MOST_LOST:
                self.evidence.chain.check_changes()
                raise ValueError(
                    f"{shares:.0%} of the SDE's own paths blow up, or leave the domain of observe or "
                    f"likelihood, before {self.evidence.datum_from(self.evidence.nodes[place], int(group))}."
                )
            rows = torch.arange(len(y), device=y.device).view_as(is_sound)
            group, lost = (~is_sound).nonzero().T
            rows[group, lost] = rows[group, choose(is_sound[group].double(), self.generator)]
            self.x, g, y = (one[rows.flatten()] for one in (self.x, g, y))
        return g.unflatten(0, (self.groups, -1)), y.unflatten(0, (self.groups, -1))


def simulate(evidence: Evidence, groups: int, num: int, generator: torch.Generator | None) -> Tensor:
    """`(groups, nodes, num, k)`."""
    dynamics, places = evidence.chain.dynamics, {node: place for place, node in enumerate(evidence.nodes)}
    shape = groups, len(places), num, evidence.observed.k
    check_memory(shape, torch.float64, "These data sets", "Ask for fewer")
    data = dynamics.like.new_empty(shape, dtype=torch.float64)
    at_once = max(1, paths_within_budget(32 * (dynamics.n + dynamics.d)) // groups)
    for some in data.split(at_once, 2):
        # A few lost paths can be told from many only among enough of them.
        forecast = Forecast(evidence, groups, max(some.shape[2], min(at_once, 256)), generator)
        for node, place in places.items():
            forecast.advance(node)
            some[:, place] = forecast.measured(place)[1][:, : some.shape[2]]
    noise = evidence.observed.noise_at(torch.arange(len(places), device=data.device)).transpose(0, 1)
    return data.masked_fill_((noise == NO_ERROR_BAR)[:, :, None], torch.nan)
