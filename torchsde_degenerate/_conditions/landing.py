"""Hitting exact values with the noise of a window.

Write that noise as w = w⊥ + Qᵀa, where the rows of Q span the directions that move the values. With w⊥ drawn
freely and a solving G = y, the density of y is the mean of Σ_roots φ(w) / (q(w⊥) |det ∂G/∂a|).
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple, cast

import torch
from torch import Tensor

from .._base.calculus import jacobian, zeroed
from .._base.linalg import by_row, for_rows, identity_like, inverse_and_logdet, matvec, row_sums
from .._base.random import quick_normal
from .._compile.session import may_compile
from .._compile.trees import row_of
from .._sde.calls import for_groups
from .._sde.chain import START, Move
from .._sde.noise import distinct
from .._sde.projection import row_basis
from .._sde.transitions import Transition, standard_log_density
from .._smc.protocols import Draw, Particles, StepLaw
from .audit import Audit
from .roots import Limits, Roots, Solver
from .window import SECANT_STEP, Ahead, Shape, Window

LANDED = "has_landed"  # The entry of memory that marks the particles which must be on y.
_FARTHEST = 8.0  # A root beyond this many sds is past the probes, and its weight is negligible.
_FEW_STARTS, _MANY_STARTS = 1, 6  # Any number is unbiased. With several roots, more make the weights even.
_PROBE_SD = 2.5  # Of the point at which a line is checked. It is wide, to cover where roots lie.


@dataclass
class NoiseLine:
    """The noise w⊥ + Qᵀa of each particle, as a function of a. `log_free` is the log density of w⊥."""

    ahead: Ahead
    transition: Move
    free: Tensor
    log_free: Tensor
    frame: Tensor
    y: Tensor

    def select(self, rows: Tensor) -> NoiseLine:
        frame, y = (one if len(one) == 1 else one[rows] for one in (self.frame, self.y))
        return NoiseLine(
            self.ahead, self.transition.select(rows), self.free[rows], self.log_free[rows], frame, y
        )

    def noise(self, a: Tensor) -> Tensor:
        return self.free + matvec(self.frame.mT, a)

    def miss(self, a: Tensor) -> Tensor:
        """G − y, at one `a` for each particle or at equal runs of them."""
        own = self
        if len(a) > len(self.free):
            own = self.select(by_row(torch.arange(len(self.free), device=a.device), a))
        return own.ahead.ends(own.transition, own.noise(a)) - own.y


class Root(NamedTuple):
    """`log_weight` is −∞ where there is none."""

    a: Tensor
    log_weight: Tensor

    @property
    def hits(self) -> Tensor:
        """Where it is sure to."""
        return (self.log_weight > -math.inf) & (self.a.abs().amax(1) < _FARTHEST)


@dataclass
class Aim:
    """A window with its `y`, as a kernel's tables or one row of them. The last five are its `Shape`'s."""

    ahead: Ahead
    y: Tensor
    rounding: Tensor
    eps: float
    frame: Tensor
    unit: Tensor
    delta: Tensor
    radius: Tensor
    is_affine: bool

    @classmethod
    def of(cls, landings: Sequence[Landing]) -> Aim:
        """With a row for each. They must be of one kind."""
        windows, first = [one.window for one in landings], landings[0]
        rows = [[target.row for target in one.targets for _ in target.columns] for one in windows]
        y = first.data.mT[rows, first.window.columns].mT
        shapes, observation = [one.shape for one in landings], first.window.observation
        frame, unit = (
            torch.stack([getattr(one, name)[None] for one in shapes]) for name in ("frame", "unit")
        )
        delta, radius = y.new_tensor([[[one.delta, one.radius]] for one in shapes]).split(1, 2)
        rounding = observation.rounding(zeroed(y), first.window.columns)
        return cls(
            Ahead.of(windows), y, rounding, observation.eps, frame, unit, delta, radius, first.shape.is_affine
        )

    def limits(self, y: Tensor, rounding: Tensor) -> Limits:
        """Of a search for those values."""
        return Limits(self.unit, 8 * rounding, self.eps * y.abs(), self.delta)

    def slopes(self, transition: Move, num: int) -> Tensor:
        """∂G/∂w at w = 0, `(N or 1, k, size)`. They only choose the frame, and suggest the root."""
        with torch.no_grad():
            if self.is_affine and self.ahead.slope is not None and isinstance(transition, Transition):
                return zeroed(distinct(self.ahead.direct_slopes(transition)))
            zero = self.y.new_zeros(num, self.frame.shape[2])
            return zeroed(self.ahead.slopes(transition, zero, 1.0 if self.is_affine else SECANT_STEP))

    def framed(self, slopes: Tensor) -> Tensor:
        if slopes.shape[1] == slopes.shape[2]:
            return identity_like(slopes)[None]
        frame = row_basis(slopes).permute(2, 0, 1)
        return torch.where(
            (frame[:, -1:] != 0).any(2, keepdim=True), frame, self.frame[..., : frame.shape[2]]
        )

    def line(self, transition: Move, law: StepLaw | None, xi: Tensor) -> tuple[NoiseLine, Tensor]:
        """With w⊥ made from the standard normals `xi`, by `law` if it has one step. Also ∂G/∂a at zero."""
        slopes = self.slopes(transition, len(xi))
        frame = self.framed(slopes)
        if slopes.shape[1] == slopes.shape[2]:
            free, log_free = torch.zeros_like(xi), torch.zeros_like(xi[:, 0])
        else:
            free, log_free = (
                prior_across(frame, xi) if law is None or self.ahead.later else law.across(frame, xi)
            )
        return NoiseLine(
            self.ahead, transition, free, log_free, frame, for_rows(self.y, xi)
        ), slopes @ frame.mT

    def solved(self, line: NoiseLine, slopes: Tensor, probe: Tensor) -> tuple[Root, Tensor, Tensor]:
        """The root if the values are affine in a, the miss at zero, and where a `probe` shows a bend."""
        miss, probe = line.miss(torch.zeros_like(probe)), _PROBE_SD * probe
        error = (line.miss(probe) - miss - matvec(slopes, probe)).abs()
        allowed = torch.minimum(4 * for_rows(self.rounding, probe), 0.02 * self.unit)
        inverse, logdet = inverse_and_logdet(slopes)
        a = -matvec(inverse, miss)
        found = (row_sums(a) + logdet).isfinite()
        a = torch.where(found[:, None], a, 0)
        root = Root(a, torch.where(found, line.transition.log_density(line.noise(a)) - logdet, -math.inf))
        return root, miss, ~((error <= allowed) | ~miss.isfinite()).all(1)


def prior_across(frame: Tensor, xi: Tensor) -> tuple[Tensor, Tensor]:
    along = matvec(frame, xi)
    return xi - matvec(frame.mT, along), standard_log_density(xi) - standard_log_density(along)


class Landing:
    """Puts the values of `window` on theirs in `data` `(times, B, k)`."""

    is_sparse = False  # Whether most noise can hold no root.
    aims: tuple[Aim, int] | None = None  # The tables of all of its kind, once they are made, and its row.

    def __init__(self, window: Window, shape: Shape, data: Tensor, audit: Audit) -> None:
        self.window, self.shape, self.data, self.audit = window, shape, data, audit
        self.steps = range(window.first, window.last + 1)
        self.plan = f"plan of {window.size}"  # The entry of memory with the noise of its later steps.

    @cached_property
    def aim(self) -> Aim:
        return row_of(*self.aims or (Aim.of([self]), 0))

    def draw(
        self, k: int, particles: Particles, transition: Move, law: StepLaw, generator: torch.Generator | None
    ) -> Draw:
        window, memory, num = self.window, particles.memory, len(particles.x)
        if k > window.first:
            return Draw(
                memory[self.plan][:, : window.d], 0.0, {self.plan: memory[self.plan].roll(-window.d, 1)}
            )
        line, slopes = self.aim.line(transition, law, quick_normal((num, window.size), self.data, generator))
        root = None
        if self.shape.is_affine:
            with torch.no_grad():
                probe = quick_normal((num, slopes.shape[1]), self.data, generator)
                root, miss, is_bent = self.aim.solved(line, slopes, probe)
                root = None if is_bent.any() else root
                if root is not None:
                    self.inspect(slopes, miss, transition)
        return self.along(line, root, memory[LANDED], generator)

    def along(
        self, line: NoiseLine, root: Root | Roots | None, landed: Tensor, generator: torch.Generator | None
    ) -> Draw:
        """The window's first step. Without a `root`, one is sought on a curve, after any `Roots` so far."""
        noise, log_weight, hits = self._land(self.window, line, root, generator)
        changed = {LANDED: hits & landed, self.plan: noise.roll(-self.window.d, 1)}
        return Draw(noise[:, : self.window.d], log_weight - line.log_free, changed)

    def inspect(self, slopes: Tensor, miss: Tensor, transition: Move) -> None:
        self.audit.inspect(self.window, self.shape, slopes, miss, by_row(self.aim.y, miss), transition)

    def retrace(self, transition: Move, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Recorded `noise` `(N, size)` and its log weight, as functions of the state that keep G on y."""
        line = self.aim.line(transition, None, noise)[0]
        return self._differentiably(self.window, line, matvec(line.frame, noise))

    def _miss(self, window: Window, line: NoiseLine, a: Tensor) -> Tensor:
        return line.miss(a)

    def _land(
        self, window: Window, line: NoiseLine, root: Root | Roots | None, generator: torch.Generator | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The window's noise, its log weight, and where it is sure to hit."""
        with torch.no_grad():
            root = root if isinstance(root, Root) else self._solve_curve(window, line, root, generator)
        noise, log_weight, found = line.noise(root.a), root.log_weight, root.log_weight > -math.inf
        if torch.is_grad_enabled() and found.any():
            rows = found.nonzero()[:, 0]
            moved, smooth = self._differentiably(window, line.select(rows), root.a[rows])
            noise = noise.index_copy(0, rows, moved)
            log_weight = log_weight.index_add(0, rows, smooth - smooth.detach())
        return noise, log_weight, root.hits

    def _solve_curve(
        self, window: Window, line: NoiseLine, roots: Roots | None, generator: torch.Generator | None
    ) -> Root:
        shape, y = self.shape, by_row(line.y, line.free)
        if window.first == self.steps[0]:
            zero = torch.zeros_like(y)
            self.inspect(self._along(window, line, zero), self._miss(window, line, zero), line.transition)

        def log_prior(a: Tensor) -> Tensor:
            own = line.select(by_row(torch.arange(len(y), device=a.device), a))
            return own.transition.log_density(own.noise(a))

        is_traced = not self.is_sparse and window.first != START and window.chain.dynamics.code.listing
        solver = Solver(
            lambda rows, a: self._miss(window, line.select(by_row(rows, a)), a),
            partial(_for_kernel, line) if is_traced and may_compile() else None,
            log_prior,
            self.aim.limits(y, window.observation.rounding(zeroed(y), window.columns)),
            shape.radius,
            _MANY_STARTS if shape.is_folded or len(self.steps) > 1 else _FEW_STARTS,
            window.chain.dynamics.n * (1 + window.d) + window.size * len(shape.unit),
            generator,
            self.is_sparse,
        )
        return Root(*solver.draw(roots))

    def _along(self, window: Window, line: NoiseLine, a: Tensor) -> Tensor:
        """∂G/∂a, with a graph."""
        rows = torch.arange(len(a), device=a.device)

        def misses(copies: Tensor) -> Tensor:
            return self._miss(window, line.select(rows.repeat(len(copies) // len(a))), copies)

        return jacobian(misses, a, 1.0 if self.shape.is_affine else self.shape.delta, a.shape[1])

    def _differentiably(self, window: Window, line: NoiseLine, a: Tensor) -> tuple[Tensor, Tensor]:
        """The noise and log weight at the root `a`, whose gradient the implicit function theorem gives."""
        with torch.no_grad():
            inverse = inverse_and_logdet(self._along(window, line, a))[0]
        miss = self._miss(window, line, a)
        a = a - matvec(inverse, miss - miss.detach())
        noise = line.noise(a)
        return noise, line.transition.log_density(noise) - inverse_and_logdet(self._along(window, line, a))[1]


def _for_kernel(line: NoiseLine, rows: Tensor) -> NoiseLine:
    """Those rows, with their groups built into its tables, and no number but in a tensor."""
    line = line.select(rows)
    own = cast(Transition, line.transition)
    ahead, skew = for_groups((line.ahead, own.skew), own.groups)
    transition = Transition(own.x, own.b, own.sigma, own.x.new_full((1, 1), own.h), skew)
    return replace(line, ahead=ahead, transition=transition)
