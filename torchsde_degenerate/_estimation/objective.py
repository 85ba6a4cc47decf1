"""What the search climbs: the log likelihood as a function of u, plus any log prior."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from .._base.deadline import check_time
from .._base.random import draw_seed
from .._ladder.climbing import TOLERANCE, TOLERANCE_PER_DATUM
from .._sde.grid import Steps
from .._smc.weights import jackknifed
from .cohorts import own_halvings
from .coordinates import Coordinates
from .integrated import IntegratedSurface, is_integrable
from .linear import KalmanSurface, is_linear
from .newton import Quadratic, jackknife
from .priors import Prior
from .surface import Coupling, Surface
from .unknowns import Unknowns

REPLICATES = 8  # Independent runs, whose spread gives the Monte Carlo error.
_FIRST_PATHS = 24  # In each.
_MOST_STEPS, _MOST_WORK = 2**13, 2**21  # Of a grid that is chosen, and of a path for every subject on it.
_ENDS = 12  # Steps, that cost as much as a path's start and its landing.
_STIFFNESS = 100.0  # The curvature that stands in for the likelihood's along a coordinate that is held.


class Objective:
    """Attributes:
    theta, local: The best values so far and the last quadratic around them, for a search that is cut short.
    is_smooth: Whether the search may follow `approximate`.
    is_faithful: Whether paths have yet to show that `approximate` is far off.
    count: The number of paths in each replicate of `simulated`.
    spread: The largest sd between the replicates of a subject, at each point of the last call of `simulated`.
    variances: Those of every subject, at the first of these points.
    spent: The work of all its calls so far.
    held: The values of those of u that are held fixed, and NaN for the others.
    is_idle: Those of them that have no effect at all.
    steps: Those of the surface, or `None` for Euler's on the user's grid.
    keeps_paths: Whether new surfaces must give whole paths at the user's times.
    """

    keeps_paths = False

    def __init__(
        self,
        unknowns: Unknowns,
        coordinates: Coordinates,
        priors: Mapping[str, Distribution] | None,
        generator: torch.Generator,
        bar: Any,
    ) -> None:
        self.unknowns, self.coordinates = unknowns, coordinates
        self.generator, self.bar = generator, bar
        self.prior = None if priors is None else Prior(priors, coordinates, unknowns.matrices)
        self.theta, self.seed = unknowns.start, draw_seed(generator)
        self.local: Quadratic | None = None
        self.spread = self.variances = self.theta[:0]
        self.held = torch.full_like(coordinates.scales, math.nan)
        self.is_idle = ~self.held.isnan()
        self.steps = unknowns.steps
        self._kind = (
            KalmanSurface
            if is_linear(unknowns)
            else IntegratedSurface
            if is_integrable(unknowns)
            else Surface
        )
        self.surface = self._kind(unknowns, self.theta, self.steps, like=unknowns.model)
        self.is_smooth = self.surface.is_smooth
        self.count, self.is_faithful, self.spent = self.first_count, True, 0

    @property
    def first_count(self) -> int:
        """The errors of many subjects average out."""
        return max(2, min(_FIRST_PATHS, int(_FIRST_PATHS * (8 / len(self.surface.model.data)) ** 0.5)))

    @property
    def follows_model(self) -> bool:
        """Whether the Gaussian model is worth correcting."""
        return self.is_smooth and self.is_faithful and not self.surface.has_poor_guide

    @property
    def grid(self) -> tuple[Steps | None, Surface]:
        """The steps and what goes with them, to come back to."""
        return self.steps, self.surface

    @grid.setter
    def grid(self, grid: tuple[Steps | None, Surface]) -> None:
        self.steps, self.surface = grid

    @property
    def may_halve(self) -> bool:
        is_short = 2 * self.surface.longest <= _MOST_STEPS and 2 * self.work <= _MOST_WORK
        return self.steps is not None and is_short

    @property
    def longest_panel(self) -> float:
        """That `fit` need try. The last two halvings only confirmed it."""
        if self.steps is None:
            return math.inf
        return self.steps.longest / 2 ** (self.steps.halvings + int(self.surface.halvings.max()) - 2)

    @property
    def tolerance(self) -> float:
        """Of the log likelihood's error from the steps."""
        return max(TOLERANCE, TOLERANCE_PER_DATUM * self.unknowns.num_times)

    @property
    def work(self) -> int:
        """The cost of one path for each subject, in steps of one coordinate."""
        return self.surface.total_steps * self.surface.model.dynamics.n + 1

    @property
    def path_work(self) -> int:
        """With what it takes to start and end each path, which is most of a short interval's cost."""
        model = self.surface.model
        return self.work + _ENDS * len(model.data) * model.dynamics.n

    def log_prior(self, u: Tensor) -> Tensor:
        return u.new_zeros(len(u)) if self.prior is None else self.prior.log_factors(u).sum(1)

    def approximate(self, u: Tensor, is_cold: bool = False) -> Tensor:
        """From the guide's Gaussian model, `(G, 1)`. It draws no random number, and no result rests on it."""
        return self._completed(u, lambda thetas: self.surface.approximate(thetas, is_cold)[:, None])

    def simulated(self, u: Tensor, count: int | None = None, are_near: bool = True) -> Tensor:
        """From paths, with the same random numbers at all of u, and with the columns of a jackknife.

        Points that `are_near` each other get the same numbers in every call. Others get fresh ones.
        """
        seed = self.seed if are_near else draw_seed(self.generator)
        coupling = Coupling.ANCESTORS if are_near else Coupling.NOISE

        def values(thetas: Tensor) -> Tensor:
            thetas, rows = thetas.unique(dim=0, return_inverse=True)  # Some differ only in what is held.
            runs = self.surface.simulate(thetas, count or self.count, REPLICATES, seed, coupling)[rows]
            self.spent += len(thetas) * (count or self.count) * REPLICATES * self.path_work
            self.spread, self.variances = runs.std(1).amax(1).nan_to_num(math.inf), runs[0].var(0)
            return with_jackknife(runs)

        return self._completed(u, values)

    def cheap(self, u: Tensor) -> Tensor:
        return self.approximate(u) if self.is_smooth else self.simulated(u)

    def guess(self, u: Tensor) -> Quadratic:
        return Quadratic.guess(u, self.coordinates.resolution(u))

    def move(self, u: Tensor) -> Callable[[], None]:
        """Fit the guides at `u`. Returns what puts them back."""
        anchors = self.surface.anchors()
        self.surface.settle(self.coordinates.theta(u))
        return lambda: self.surface.restore(anchors)

    def adapted(self, theta: Tensor) -> Surface:
        """A surface whose guides and defences are those that `fit` would take at `theta`."""
        surface = (Surface if self.keeps_paths else self._kind)(
            self.unknowns, theta, self.steps, self.keeps_paths, halvings=self.surface.halvings
        )
        # Paths have other data where the intervals between exact states are not run side by side.
        surface.adapt(() if self.keeps_paths else self.surface.subsets)
        return surface

    def adapt(self) -> None:
        """At the best values so far. Where `fit` would refuse them, the present guides must do."""
        try:
            self.surface = self.surface if self.surface.is_exact else self.adapted(self.theta)
        except ValueError as error:
            self.surface.error = error

    def own_halvings(self, steps: Steps) -> Tensor:
        """Of those `steps` for each subject, at the best values so far."""
        if self._kind is Surface and self.is_smooth and self.unknowns.model.chain.context.size > 1:
            with suppress(ValueError):
                return own_halvings(self.surface, self.theta, steps, self.tolerance)
        return self.surface.halvings

    def regrid(self, steps: Steps, halvings: Tensor | None = None) -> None:
        """At the best values so far. By default, subjects keep their own `halvings`."""
        earlier, self.steps = self.surface, steps
        halvings = earlier.halvings if halvings is None else halvings
        self.surface = type(earlier)(
            self.unknowns, self.theta, steps, self.keeps_paths, earlier.model, halvings
        )
        self.surface.inherit(earlier)

    def halve(self) -> None:
        assert self.steps is not None
        self.regrid(self.steps._replace(halvings=self.steps.halvings + 1))

    def keep(self, local: Quadratic) -> None:
        self.theta, self.local = self.coordinates.theta(local.u), local
        if len(local.value) > 1 and jackknife(local.value) < 1:
            self.bar.set_postfix_str(f"log p {float(local.value[0] - self.log_prior(local.u[None])):.2f}")

    def named(self, theta: Tensor) -> str:
        return ", ".join(f"{label} = {one:.4g}" for label, one in zip(self.unknowns.labels(), theta.tolist()))

    def announce(self, stage: str) -> None:
        self.bar.set_description_str(f"Estimating ({stage})")

    def _completed(self, u: Tensor, log_likelihood: Callable[[Tensor], Tensor]) -> Tensor:
        check_time()
        self.bar.update(len(u))
        used = torch.where(self.held.isnan(), u, self.held)
        rest = self.log_prior(used) - _STIFFNESS / 2 * (u - used).square().sum(1)
        values = log_likelihood(self.coordinates.theta(used)) + rest[:, None]
        return values.masked_fill(~values.isfinite(), -math.inf)


def with_jackknife(runs: Tensor) -> Tensor:
    """`jackknifed`, in total over the subjects."""
    return jackknifed(runs).sum(2)
