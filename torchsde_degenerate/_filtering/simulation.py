"""Paths of the SDE itself, and the data that they would give."""

from __future__ import annotations

from dataclasses import dataclass

import torch
from torch import Tensor

from .._base.limits import check_memory, paths_within_budget
from .._base.random import choose, quick_normal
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
        self.x = self.evidence.chain.start.draw(self.groups * self.count, self.generator).double()

    def step(self, k: int) -> None:
        transition = self.evidence.chain.move(k, self.x)
        shape = self.groups, self.count // (1 + self.is_paired), transition.d
        noise = quick_normal(shape, self.x, self.generator)
        self.x = transition.next((torch.cat([noise, -noise], 1) if self.is_paired else noise).flatten(0, 1))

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
                raise ValueError(
                    f"{shares:.0%} of the SDE's own paths blow up, or leave the domain of observe or "
                    f"likelihood, before {self.evidence.datum_from(self.evidence.nodes[place], int(group))}."
                )
            rows, (group, lost) = (
                torch.arange(len(y), device=y.device).view_as(is_sound),
                (~is_sound).nonzero().T,
            )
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
        for node in range(evidence.nodes[-1] + 1):
            if node:
                forecast.step(node - 1)
            if node in places:
                some[:, places[node]] = forecast.measured(places[node])[1][:, : some.shape[2]]
    noise = evidence.observed.noise_at(torch.arange(len(places), device=data.device)).transpose(0, 1)
    return data.masked_fill_((noise == NO_ERROR_BAR)[:, :, None], torch.nan)
