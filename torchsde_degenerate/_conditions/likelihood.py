"""y has the user's own torch distribution given G."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.distributions import Distribution, Independent, LowRankMultivariateNormal, MultivariateNormal

from .._base.densities import log_density
from .._base.guarding import guarded
from .._compile.trees import Grouped
from .._sde.calls import Call
from .measurement import Measurement
from .observation import Observation
from .term import Potential, Term

_JointNormal = MultivariateNormal | LowRankMultivariateNormal


@dataclass
class _Scored(Potential):
    """`density` takes the `columns` of G, y, the mask and the `covariates`, and any random effects."""

    density: Call
    covariates: tuple[Grouped, ...]
    columns: tuple[int, int]
    reads_effects: bool
    factors: bool

    def value(self, x: Tensor) -> Tensor:
        g = self.reading(x)[:, slice(*self.columns)]
        return torch.cat([g, x[:, self.reading.size :]], 1) if self.reads_effects else g

    def score(self, g: Tensor) -> Tensor:
        values, z = g.tensor_split([self.columns[1] - self.columns[0]], 1)
        (scores,) = self.density(
            values, self.y, self.mask, *self.covariates, z=z if self.reads_effects else None
        )
        return scores.to(g.dtype) if self.factors else scores.to(g.dtype).sum(1, keepdim=True)


class Likelihood(Term):
    """`y` and `mask` hold only the columns that `measurement` scores."""

    def __init__(
        self,
        observation: Observation,
        measurement: Measurement,
        nodes: Sequence[int],
        y: Tensor,
        mask: Tensor,
    ) -> None:
        super().__init__(observation, nodes, y, mask)
        self.measurement, self._safe = measurement, observation.g[:1, measurement.columns]
        # A gap is filled with a value that was seen, so that its unused score has a finite gradient.
        seen = y.flatten(0, 1).nanmedian(0).values
        self._filled = torch.where(self.mask, self.y, torch.where(seen.isnan(), 0, seen))

        law = self._law(self._safe, *self._covariates(None, self.places[:1], self._safe))
        size = math.prod(law.event_shape)
        seen = self.mask.unflatten(2, (-1, size))
        self._is_partial = bool((seen.any(3) & ~seen.all(3)).any())
        if self._is_partial and not (isinstance(law, _JointNormal) and size == y.shape[2]):
            raise ValueError(
                f"Some times lack only part of y, but a {type(law).__name__} scores {size} values jointly. "
                "Leave those times out whole, or give a likelihood with one factor for each value."
            )
        context, key = observation.context, (id(measurement.function), measurement.column, measurement.dtype)
        reads_effects = context.dependence("likelihood").on_effects
        self.potential = _Scored(
            self.fields[0],
            _shared(self._filled),
            _shared(self.mask),
            Call(context, "likelihood", self._log_densities, (key, self._is_partial), self._safe),
            tuple(context.datum_tables(measurement.covariates, self.places)),
            measurement.columns.indices(observation.g.shape[1])[:2],
            reads_effects,
            not reads_effects and self._is_separable(),
        )

    def _covariates(self, groups: Tensor | None, places: Tensor, like: Tensor) -> list[Tensor]:
        return self.observation.context.datum(self.measurement.covariates, groups, places, like)

    def _law(self, g: Tensor, *covariates: Tensor) -> Distribution:
        law = self.measurement.law(g, *covariates)
        while isinstance(law, Independent):
            law = law.base_dist
        return law

    def _log_densities(self, g: Tensor, y: Tensor, seen: Tensor, *covariates: Tensor) -> list[Tensor]:
        """One column for each factor of the law."""
        covariates = tuple(one.expand(len(g), *one.shape[1:]) for one in covariates)
        law, y = self._law(g, *covariates), y.to(self.measurement.dtype).expand(len(g), -1)
        if isinstance(law, _JointNormal) and self._is_partial:
            return [_marginal(law, y, seen.to(y))]
        scores = log_density(law, y.reshape(law.batch_shape + law.event_shape)).reshape(len(g), -1)
        if scores.shape[1] > y.shape[1]:
            raise ValueError(
                f"likelihood gave {scores.shape[1]} densities for each row of G, but y has {y.shape[1]} "
                "values there, so something has broadcast. Check the shapes of its parts."
            )
        return [torch.where(seen[:, :: y.shape[1] // scores.shape[1]], scores, 0)]

    def _is_separable(self) -> bool:
        """Whether factor j depends on column j of G alone."""
        g = self.observation.g[:8, self.measurement.columns]
        if g.shape[1] == 1:
            return False  # Its one sum has the same shape.

        def log_densities(g: Tensor) -> Tensor:
            return self._log_densities(g, self._filled[0, :1], torch.ones_like(self.mask[0, :1]), *first)[0]

        def scores(g: Tensor) -> Tensor:
            return guarded(log_densities, g, self._safe)[0]

        first = self._covariates(None, self.places[:1], self._safe)
        if (before := scores(g)).shape != g.shape:
            return False
        own = torch.eye(g.shape[1], dtype=torch.bool, device=g.device)
        return all((scores(torch.where(one, g, g.flip(0))) == before)[:, one].all() for one in own)


def _shared(table: Tensor) -> Tensor:
    """For one group, if all have the same data. What depends on those alone is then computed once."""
    return table[:, :1] if (table == table[:, :1]).all() else table


def _marginal(law: _JointNormal, y: Tensor, seen: Tensor) -> Tensor:
    """The log density of the coordinates that were `seen`: the others become standard normals at zero."""
    k = y.shape[1]
    covariance = law.covariance_matrix.reshape(-1, k, k) * seen[:, None] * seen[..., None]
    padded = MultivariateNormal(law.loc.reshape(-1, k) * seen, covariance + torch.diag_embed(1 - seen))
    return (padded.log_prob(y * seen) + 0.5 * math.log(2 * math.pi) * (1 - seen).sum(1))[:, None]
