"""Hitting exact values with the noise of a window.

Write that noise as w = w⊥ + Qᵀa, where the rows of Q span the directions that move the values. With w⊥ drawn
freely and a solving G = y, the density of y is the mean of Σ_roots φ(w) / (q(w⊥) |det ∂G/∂a|).
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._base.calculus import jacobian, zeroed
from .._base.linalg import identity_like, inverse_and_logdet, matvec
from .._base.random import quick_normal
from .._sde.chain import Move, Transition, standard_log_density
from .._sde.noise import distinct
from .._sde.projection import row_basis
from .._smc.protocols import Draw, Particles, StepLaw
from .audit import Audit
from .roots import Solver
from .window import SECANT_STEP, Shape, Window

LANDED = "has_landed"  # The entry of memory that marks the particles which must be on y.
_PLAN = "planned_noise"
_FARTHEST = 8.0  # A root beyond this many sds is past the probes, and its weight is negligible.
_FEW_STARTS, _MANY_STARTS = 1, 6  # Any number is unbiased. With several roots, more make the weights even.
_PROBE_SD = 2.5  # Of the point at which a line is checked. It is wide, to cover where roots lie.


class Line(NamedTuple):
    """The noise w⊥ + Qᵀa of each particle, as a function of a."""

    transition: Move
    free: Tensor
    frame: Tensor
    y: Tensor

    def select(self, rows: Tensor) -> Line:
        frame = self.frame if len(self.frame) == 1 else self.frame[rows]
        return Line(self.transition.select(rows), self.free[rows], frame, self.y[rows])

    def noise(self, a: Tensor) -> Tensor:
        return self.free + matvec(self.frame.mT, a)


class Landing:
    """Puts the values of `window` on `y` `(B, k)`."""

    is_sparse = False  # Whether most noise can hold no root.

    def __init__(self, window: Window, shape: Shape, y: Tensor, audit: Audit) -> None:
        self.window, self.shape, self.y, self.audit = window, shape, y, audit
        self.steps = range(window.first, window.last + 1)

    def draw(
        self, k: int, particles: Particles, transition: Move, law: StepLaw, generator: torch.Generator | None
    ) -> Draw:
        window, memory = self.window, particles.memory
        if k > window.first:
            return Draw(memory[_PLAN][:, : window.d], 0.0, {_PLAN: memory[_PLAN][:, window.d :]})
        num = len(particles.x)
        slopes = self._slopes(window, transition, num)
        frame = self._frame(slopes, self.shape.frame)
        if window.size == len(window.columns):
            free, log_free = slopes.new_zeros(num, window.size), slopes.new_zeros(())
        elif window.first == window.last:
            free, log_free = law.sample_across(frame, generator)
        else:
            free, log_free = self._prior_across(frame, num, generator)
        line = Line(transition, free, frame, self._per_particle(num))
        noise, log_weight, landed = self._land(window, line, slopes @ frame.mT, generator)
        changed = {LANDED: landed & memory.get(LANDED, True), _PLAN: noise[:, window.d :]}
        return Draw(noise[:, : window.d], log_weight - log_free, changed)

    def retrace(self, transition: Move, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Recorded `noise` `(N, size)` and its log weight, as functions of the state that keep G on y."""
        with torch.no_grad():
            frame = self._frame(self._slopes(self.window, transition, len(noise)), self.shape.frame)
        a = matvec(frame, noise)
        line = Line(transition, noise - matvec(frame.mT, a), frame, self._per_particle(len(noise)))
        return self._differentiably(self.window, line, a)

    def _per_particle(self, num: int) -> Tensor:
        return self.y.expand(num, -1) if len(self.y) == 1 else self.y.repeat_interleave(num // len(self.y), 0)

    def _slopes(self, window: Window, transition: Move, num: int) -> Tensor:
        """∂G/∂w at w = 0, `(N or 1, k, size)`. They only choose the frame, and suggest the root."""
        with torch.no_grad():
            if self.shape.is_affine and window.is_direct and isinstance(transition, Transition):
                slopes = distinct(window.direct_slopes(transition))
            else:
                step = 1.0 if self.shape.is_affine else SECANT_STEP
                slopes = window.slopes(transition, self.y.new_zeros(num, window.size), step)
        return slopes.masked_fill(~slopes.isfinite(), 0)

    @staticmethod
    def _frame(slopes: Tensor, usual: Tensor) -> Tensor:
        if slopes.shape[1] == slopes.shape[2]:
            return identity_like(slopes)[None]
        frame = row_basis(slopes).permute(2, 0, 1)
        return torch.where((frame[:, -1:] != 0).any(2, keepdim=True), frame, usual)

    @staticmethod
    def _prior_across(frame: Tensor, num: int, generator: torch.Generator | None) -> tuple[Tensor, Tensor]:
        noise = quick_normal((num, frame.shape[2]), frame, generator)
        along = matvec(frame, noise)
        return noise - matvec(frame.mT, along), standard_log_density(noise) - standard_log_density(along)

    def _miss(self, window: Window, line: Line, a: Tensor) -> Tensor:
        return window.ends(line.transition, line.noise(a)) - line.y

    def _land(
        self, window: Window, line: Line, slopes: Tensor | None, generator: torch.Generator | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The window's noise, its log weight, and where it is sure to hit. `slopes` may be a line's."""
        with torch.no_grad():
            solved = self._solve_line(window, line, slopes, generator) if slopes is not None else None
            a, log_weight = solved or self._solve_curve(window, line, generator)
        found = log_weight > -math.inf
        noise, landed = line.noise(a), found & (a.abs().amax(1) < _FARTHEST)
        if torch.is_grad_enabled() and found.any():
            rows = found.nonzero()[:, 0]
            moved, smooth = self._differentiably(window, line.select(rows), a[rows])
            noise = noise.index_copy(0, rows, moved)
            log_weight = log_weight.index_add(0, rows, smooth - smooth.detach())
        return noise, log_weight, landed

    def _solve_line(
        self, window: Window, line: Line, slopes: Tensor, generator: torch.Generator | None
    ) -> tuple[Tensor, Tensor] | None:
        """The one root, if a random probe finds the values affine in a for every particle."""
        if not self.shape.is_affine:
            return None
        probe = _PROBE_SD * quick_normal(line.y.shape, line.y, generator)
        miss = self._miss(window, line, torch.zeros_like(probe))
        error = (self._miss(window, line, probe) - miss - matvec(slopes, probe)).abs()
        allowed = torch.minimum(4 * self._rounding(line.y), 0.02 * self.shape.unit)
        if not ((error <= allowed) | ~miss.isfinite()).all():
            return None
        self.audit.inspect(window, self.shape, slopes, miss, line.y, line.transition)
        inverse, logdet = inverse_and_logdet(slopes)
        a = -matvec(inverse, miss)
        found = (a.sum(1) + logdet).isfinite()
        a = torch.where(found[:, None], a, 0)
        return a, torch.where(found, line.transition.log_density(line.noise(a)) - logdet, -math.inf)

    def _solve_curve(
        self, window: Window, line: Line, generator: torch.Generator | None
    ) -> tuple[Tensor, Tensor]:
        shape, zero = self.shape, torch.zeros_like(line.y)
        if window.first == self.steps[0]:
            slopes, miss = self._along(window, line, zero), self._miss(window, line, zero)
            self.audit.inspect(window, shape, slopes, miss, line.y, line.transition)

        def log_prior(rows: Tensor, a: Tensor) -> Tensor:
            chosen = line.select(rows)
            return chosen.transition.log_density(chosen.noise(a))

        return Solver(
            lambda rows, a: self._miss(window, line.select(rows), a),
            log_prior,
            shape.unit,
            8 * self._rounding(line.y),
            window.observation.eps * line.y.abs(),
            shape.delta,
            shape.radius,
            _MANY_STARTS if shape.is_folded or len(self.steps) > 1 else _FEW_STARTS,
            window.chain.dynamics.n * (1 + window.d) + window.size * len(shape.unit),
            generator,
            self.is_sparse,
        ).draw()

    def _rounding(self, y: Tensor) -> Tensor:
        return self.window.observation.rounding(zeroed(y), self.window.columns)

    def _along(self, window: Window, line: Line, a: Tensor) -> Tensor:
        """∂G/∂a, with a graph."""
        rows = torch.arange(len(a), device=a.device)

        def misses(copies: Tensor) -> Tensor:
            return self._miss(window, line.select(rows.repeat(len(copies) // len(a))), copies)

        return jacobian(misses, a, 1.0 if self.shape.is_affine else self.shape.delta, a.shape[1])

    def _differentiably(self, window: Window, line: Line, a: Tensor) -> tuple[Tensor, Tensor]:
        """The noise and log weight at the root `a`, whose gradient the implicit function theorem gives."""
        with torch.no_grad():
            inverse = inverse_and_logdet(self._along(window, line, a))[0]
        miss = self._miss(window, line, a)
        a = a - matvec(inverse, miss - miss.detach())
        noise = line.noise(a)
        return noise, line.transition.log_density(noise) - inverse_and_logdet(self._along(window, line, a))[1]
