"""The user's `observe`, G, with its noise, and what trial states show of it.

What they show (labels, atoms, affine relations, a constant slope) is only a guess. The conditions that are
built from it check the paths that they weigh.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._base.calculus import jacobian, magnitude, spread, zeroed
from .._base.densities import log_density
from .._base.guarding import guarded, guarded_values
from .._base.inputs import as_data, check_real
from .._base.linalg import by_row
from .._base.naming import keywords
from .._base.random import draw_seed, normal, seeded
from .._compile.trees import Leaf
from .._sde.calls import Call
from .._sde.context import Context, Probe
from .._sde.dynamics import Dynamics
from .atoms import Limits, nearest, outer_limits, repeated
from .measurement import NOISE, Likelihoods, Measurement, as_noise, measurements, with_normals

_ROUNDINGS = 100  # Errors within this many roundings are taken to be rounding.
_LEAST_MOVERS = 3  # Trial states at which a float G must vary continuously, or it is a label.

_SEGMENTS = 256  # Between trial states, on which folds are looked for.


class Pool(NamedTuple):
    """Trial states `(N, n)` in float64: `usual` ordinary ones, then far-flung ones."""

    states: Tensor
    usual: int


@dataclass
class Reading:
    """G at one datum, for states whose first `size` coordinates are the SDE's."""

    observe: Call
    covariates: tuple[Leaf, ...]
    size: int

    def __call__(self, x: Tensor, groups: Tensor | None = None) -> Tensor:
        states, z = x.tensor_split([self.size], 1)
        return self.observe(states, *self.covariates, groups=groups, z=z)[0].to(x.dtype).expand(len(x), -1)


def call_observe(observe: Callable[[Tensor], Any], states: Tensor, name: str = "observe") -> Tensor:
    """G as `(N, k)`, in the dtype that it came in."""
    g = torch.as_tensor(observe(states), device=states.device)
    check_real(g, f"The result of {name}")
    if g.shape[:1] != states.shape[:1] or not g.numel():
        raise ValueError(
            f"{name} must map states {tuple(states.shape)} to ({len(states)}, k) or ({len(states)},); got "
            f"{tuple(g.shape)}. Keep the batch axis first, as in x[:, :1]."
        )
    return g.reshape(len(g), -1)


class Observation:
    """G and the law of y given it. With `tilt`, G is itself the log likelihood, as in Theorem 10.

    Attributes:
        k: The size of y.
        is_scored: Which of its columns have one of the user's likelihoods, which are the `measurements`.
        scale, size: Each column's spread, and the magnitude that sets its rounding.
        slope: H `(columns, n)`, whose rows are G's slopes where `is_affine`.
        is_label: Which columns take separate values only.
        atoms: For each column, the values on which many trial states lie.
        folds: Whether any column turns back on a line between two of them.
    """

    def __init__(
        self,
        dynamics: Dynamics,
        pool: Pool,
        observe: Callable[[Tensor], Any],
        noise_std: Any = 0.0,
        likelihood: Likelihoods | None = None,
        tilt: bool = False,
        context: Context | None = None,
    ) -> None:
        self.dynamics, self.observe = dynamics, observe
        self.likelihood, self.tilt, self.context = likelihood, tilt, context or Context()
        self.covariates = keywords(observe, self.context.by_datum)
        self.noise_std: Any = 0.0 if noise_std is None else noise_std
        self.eps = torch.finfo(dynamics.like.dtype).eps
        self.is_precise = False
        self._safe = dynamics.parted(pool.states[:1])[0]
        self.dtype = guarded(self._plain, dynamics.parted(pool.states)[0], self._safe)[0].dtype
        self.pool = self._defined(pool)
        x, usual = self.pool
        self.g = g = self.value(x)
        self.k = g.shape[1]
        if tilt and self.k != 1:
            raise ValueError(f"log_ratio must return one value for each state; got {self.k}.")
        scale = torch.where((g[:usual] != g[0]).any(0), spread(g[:usual]), spread(g))
        scale = torch.where(scale > 0, scale, g[0].abs())
        self.scale = torch.where((scale > 0) & scale.isfinite(), scale, 1)
        self.is_constant = (g == g[0]).all(0)
        self.size, self.slope = magnitude(g[:usual]), g.new_zeros(self.k, 0)
        self._usual_size = self.scale
        self.is_affine = torch.zeros_like(self.is_constant)
        self.is_label, self.atoms = ~self.is_affine, [g.new_zeros(0)] * self.k
        self._limits: Limits | None = None
        self._outer_limits = g.new_zeros(1, 1, self.k, 0)
        self._shared_atoms: dict[int, Tensor] = {}  # By column. One subject's limit is none for another.
        if self.dtype.is_floating_point and not tilt:
            self._find_slopes()
            self._find_labels()
        self.folds = not self.is_affine.all() and self._turns_back()
        if any(effect.tensor is noise_std for effect in self.context.effects):
            likelihood = with_normals(likelihood, noise_std, self.k)
        self.measurements = measurements(likelihood, g, self.context, dynamics.like.dtype)
        self.k = self.measurements[0].size if callable(likelihood) else self.k
        self.is_scored = g.new_zeros(self.k, dtype=torch.bool)
        for measurement in self.measurements:
            self.is_scored[measurement.columns] = True

    def within(self, context: Context) -> Observation:
        """For other groups of the same subjects. At another θ, G may have another slope."""
        observation = copy.copy(self)
        observation.context = context
        if context.varies("observe"):
            observation.is_affine = torch.zeros_like(self.is_affine)
        return observation

    @property
    def has_noise_std(self) -> bool:
        """Whether any column is left to `noise_std`, and so is Gaussian, exact or an event."""
        return not self.tilt and not self.is_scored.all()

    @property
    def may_be_exact(self) -> bool:
        return self.has_noise_std and self._lacks_noise and not self.is_label.all()

    @property
    def _lacks_noise(self) -> bool:
        """Whether any value has no `noise_std`."""
        return not (
            self.context.all_of(NOISE, torch.as_tensor(self.noise_std, device=self.g.device)) > 0
        ).all()

    def value(self, x: Tensor, groups: Tensor | None = None, places: Tensor | None = None) -> Tensor:
        """G `(N, columns)` in the dtype of `x`; NaN where it raises an error.

        Its blocks of rows are in those `groups`, and at those `places` among the observed nodes.
        """
        return self._reading(self.context.datum(self.covariates, groups, places, x))(x, groups)

    def reading(self, places: Tensor) -> Reading:
        """As a kernel's tables, with a row for each of those places among the observed nodes."""
        return self._reading(self.context.datum_tables(self.covariates, places))

    def _reading(self, covariates: Sequence[Leaf]) -> Reading:
        key = id(self.observe), self.dynamics.key, self.is_precise, *self.covariates
        return Reading(
            Call(self.context, "observe", self._listed, key, self._safe),
            tuple(covariates),
            self.dynamics.size,
        )

    def noise(self, times: int | None = None) -> Tensor:
        return as_noise(self.noise_std, self.g, times)

    def noise_at(self, places: Tensor) -> Tensor:
        """`(places, groups or 1, k)` at those observed nodes. It is NaN where a likelihood scores y."""
        context, like = self.context, self.g.new_empty(len(places) * self.context.size, 0)
        if NOISE in context.by_datum:
            (noise,) = context.datum([NOISE], context.blocks(None, like).repeat(len(places)), places, like)
            noise = noise.view(len(places), context.size, -1)
        else:
            given = self.noise_std if isinstance(self.noise_std, Tensor) else as_data(self.noise_std, NOISE)
            (noise,) = context.call(NOISE, lambda _: [given[None] * 1], [like[: context.size]])
            times = noise.shape[1] if noise.ndim == 3 or (self.k == 1 and noise.ndim == 2) else 1
            noise = noise.to(like).reshape(len(noise), times, -1).transpose(0, 1)[places % times]
        return torch.where(self.is_scored, math.nan, noise)

    def simulate(
        self,
        g: Tensor,
        generator: torch.Generator | None,
        place: Tensor | None = None,
        z: Tensor | None = None,
    ) -> Tensor:
        """y given G's values `g` and random effects `z`, at that `place` `(1,)` among the nodes."""
        y, context = g, self.context
        if self.has_noise_std:
            noise = self.noise()[None] if place is None else self.noise_at(place)[0]
            y = g + by_row(noise, g).to(g) * normal(g.shape, g, generator)
        for one in self.measurements:

            def drawn(g: Tensor, *covariates: Tensor, one: Measurement = one) -> list[Tensor]:
                return [one.law(g, *covariates).sample().reshape(len(g), -1).to(g)]

            rows = [g[:, one.columns], *context.datum(one.covariates, None, place, g)]
            with seeded(draw_seed(generator)):
                safe = self.g[:1, one.columns]
                (values,) = context.guarded_call("likelihood", drawn, rows, safe, None, z, None, "different")
            y = values if one.column is None else y.slice_scatter(values, 1, one.column, one.column + 1)
        return y

    def probes(self, x: Tensor) -> dict[str, Probe]:
        """What the user's own code gives at the states `x`, outside any group, by its part."""
        x, trial = self.dynamics.parted(x)[0], self.g[: len(x)]

        def log_densities(g: Tensor) -> Tensor:
            columns = [g]
            for one in self.measurements:
                law = one.law(g[:, one.columns], *self.context.datum(one.covariates, None, None, g))
                shape = law.batch_shape + law.event_shape
                values = [g.new_full(shape, value, dtype=one.dtype) for value in (0.0, 0.5, 1.0)]
                columns += [log_density(law, value).reshape(len(g), -1).to(g) for value in values]
            return torch.cat(columns, 1)

        return {
            "observe": lambda: [guarded_values(self._plain, x, self._safe)],
            "likelihood": lambda: [guarded_values(log_densities, trial, self.g[:1])],
            NOISE: lambda: [torch.as_tensor(self.noise_std) * 1],
        }

    @property
    def limits(self) -> Tensor:
        """As `Limits.at` gives them."""
        known, outer = self._limits and self._limits.at(self.context), self._outer_limits
        if outer.shape[1] > 1:
            outer = outer[:, self.context.subject_of(torch.arange(self.context.size, device=outer.device))]
        tables = [outer.new_full((1, 1, self.k, 1), math.nan), outer, *([] if known is None else [known])]
        shape = torch.broadcast_shapes(*(one.shape[:3] for one in tables))
        return torch.cat([one.expand(*shape, -1) for one in tables], 3)

    def as_events(self, y: Tensor) -> Tensor:
        """y `(nodes, B, k)` as G gives it where it has a probability rather than a density, and else NaN."""
        y, limits = self.rounded(y), self.limits[:, : y.shape[1]]
        found = nearest(y, limits, self.scale)
        for j, atoms in self._shared_atoms.items():
            found[..., j] = torch.fmax(found[..., j], nearest(y[..., j], atoms, self.scale[j]))
        return torch.where(self.is_label, y, found)

    def rounding(self, y: Tensor, columns: Sequence[int] | slice = slice(None)) -> Tensor:
        """How much of G's `columns` rounding may explain where they are near `y`. It includes the state's."""
        usual = self._usual_size[columns]
        return self.eps * (self.size[columns] + usual) * (1 + y.abs() / usual)

    def rounded(self, y: Tensor) -> Tensor:
        """y as G would give it."""
        return y.to(self.dtype).to(y) if self.dtype.is_floating_point and not self.is_precise else y

    def _call(self, x: Tensor, *covariates: Tensor) -> Tensor:
        states = self.dynamics.shaped(x.double()) if self.is_precise else self.dynamics.shown(x)
        covariates = tuple(one.expand(len(x), *one.shape[1:]) for one in covariates)
        observe = partial(self.observe, **dict(zip(self.covariates, covariates)))
        return call_observe(observe, states, "log_ratio" if self.tilt else "observe")

    def _listed(self, x: Tensor, *covariates: Tensor) -> list[Tensor]:
        return [self._call(x, *covariates)]

    def _plain(self, x: Tensor) -> Tensor:
        return self._call(x, *self.context.datum(self.covariates, None, None, x))

    def _defined(self, pool: Pool) -> Pool:
        g = self.value(pool.states)
        defined = (g < math.inf if self.tilt else g.isfinite()).all(1)
        if not defined[: pool.usual].all():
            raise ValueError(
                f"{'log_ratio' if self.tilt else 'observe'} gave NaN or infinity, or raised an error, for "
                f"{int((~defined[: pool.usual]).sum())} of {pool.usual} trial states. Clamp what goes into "
                "a log or a root."
            )
        return Pool(pool.states[defined], pool.usual)

    def _find_slopes(self) -> None:
        """An affine G has no jump for rounding to cross, so it may see the chain's float64 states."""
        (x, usual), g = self.pool, self.g
        size = magnitude(x[:usual])
        step = spread(x[:usual]) + 0.1 * size
        step = torch.where(step > 0, step, 1)
        slope = jacobian(self.value, x[:1], step, self.k)[0]
        error = (g - g[0] - (x - x[0]) @ slope.T).abs()
        rounding = self.eps * ((x.abs() + size) @ slope.abs().T + g.abs() + g[0].abs())
        is_shared = not self.covariates and not self.context.varies("observe")
        self.is_affine = (error <= _ROUNDINGS * rounding).all(0) & is_shared
        self.slope = torch.where(self.is_affine[:, None], slope, 0)
        # Where G is not affine, a nudge shows how much of the state's rounding it passes on.
        direction = normal(x[:usual].shape, x, torch.Generator().manual_seed(0))
        nudge = _ROUNDINGS * self.eps * x[:usual] * direction
        passed_on = magnitude(zeroed(self.value(x[:usual] + nudge) - g[:usual])) / (_ROUNDINGS * self.eps)
        self._usual_size = torch.maximum(self.size, self.scale)
        self.size = torch.maximum(self.size, torch.where(self.is_affine, self.slope.abs() @ size, passed_on))
        if self.is_affine.all() and not self.is_constant.all():
            with suppress(RuntimeError):  # Its own float32 matrices refuse float64.
                self.is_precise = self._takes_float64(x[:3])
                self.g, self.slope = self.value(x), jacobian(self.value, x[:1], step, self.k)[0]

    def _turns_back(self) -> bool:
        ends = self.pool.states[:: 1 + len(self.pool.states) // _SEGMENTS]
        first, middle, last = map(self.value, (ends, (ends + ends.flip(0)) / 2, ends.flip(0)))
        return bool(((middle - first) * (middle - last) > (0.01 * self.scale).square()).any())

    def _takes_float64(self, x: Tensor) -> bool:
        covariates = dict(zip(self.covariates, self.context.datum(self.covariates, None, None, x)))
        return call_observe(partial(self.observe, **covariates), self.dynamics.shaped(x)).dtype == x.dtype

    def _find_labels(self) -> None:
        (x, usual), g = self.pool, self.g
        nudge = 1e-5 * spread(x[:usual]) + _ROUNDINGS * self.eps * x.abs()
        nudge = nudge * normal(x.shape, x, torch.Generator().manual_seed(0))
        movers = ((self.value(x + nudge) != g) & (self.value(x - nudge) != g)).sum(0)
        # Neighbouring floats among G's values show that its steps are only rounding.
        gaps = g.sort(0).values.diff(dim=0)
        is_rounded = ((gaps > 0) & (gaps <= 4 * self.eps * self.size)).sum(0) >= _LEAST_MOVERS
        self.is_label = (movers < _LEAST_MOVERS) & ~is_rounded & ~self.is_constant
        if (code := self._reading(()).observe.code) is not None:
            self._limits = Limits(code, *self.dynamics.parted(x[:1]), self.covariates)
        if not callable(self.likelihood) and self._lacks_noise:
            found = outer_limits(self.value, x[:usual], self.context, self.covariates)
            self._outer_limits = found.masked_fill(self.is_constant[:, None], math.nan)
        self.atoms = [
            column[:0] if constant else repeated(column, self.eps)
            for column, constant in zip(g.T, self.is_constant)
        ]
        for j, atoms in enumerate(self.atoms):
            if not len(atoms) or self.is_label[j]:
                continue
            # Most paths may rest on an atom, and say nothing of the scale.
            if len(rest := g[~torch.isin(g[:, j], atoms), j]) > 1:
                self.scale[j] = torch.maximum(self.scale[j], (rest - rest.median()).abs().median() / 4)
            if len(own := atoms[nearest(atoms, self.limits[:, :, j].unique(), self.scale[j]).isnan()]):
                self._shared_atoms[j] = own
