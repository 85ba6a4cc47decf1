"""The maximum of the likelihood of exit times, from paths with common random numbers.

The search takes its curvature from the outer products of the trials' scores (Berndt, Hall, Hall and Hausman,
1974). Few paths measure those well, and they vanish along a ridge. The standard errors come from the Hessian.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.distributions import constraints

from .._base.deadline import cause, deadline
from .._base.random import draw_seed, make_generator
from .._base.substitution import changed
from .._exits.bridge import ExitBridge
from .._exits.likelihood import check_reached
from .._exits.nodes import Nodes
from .._exits.paths import PANELS, REPLICATES, TrialPaths, allotted, most_halvings, pilot, stable_halvings
from .._exits.process import ROUNDING
from .._exits.renewal import solved
from .._exits.simulation import some_trials
from .._exits.survey import surveyed
from .._exits.trials import INSIDE, Exits
from .._ladder.climbing import TOLERANCE, TOLERANCE_PER_DATUM
from .._ladder.extrapolation import extrapolated
from .._sde.context import Table
from .._smc.weights import jackknife, jackknifed
from .._training.setup import Problem
from .coordinates import Coordinates
from .findings import Findings, masked
from .halving import UNSOUND
from .maximum import INVOLVED
from .newton import FLAT, LEVEL, WIDTH, Quadratic, Undefined, principal_axes, quadratic
from .refinement import SHIFT
from .result import Estimate, report
from .unknowns import Unknowns, named_unknowns

# (Monte Carlo error in standard errors, steps of paths that one quadratic may take to reach it).
_GOALS = (0.05, 2**22), (0.08, 2**24), (0.11, 2**28)
_DISAGREEMENT = 0.1  # Between two runs' standard errors, as a share of those.
_NOISY = 0.15  # The error at which there is no result.
_NEAR, _WIDTH = 0.3, 0.5  # In standard errors: where the search ends, and the span of a difference.
_WELL_KNOWN = 10.0  # The curvature in u from which a boundary is so far that the search may end one sd short.
_FIRST_EFFORT = 2048  # Paths for one θ.
_OWN = 100  # Paths for each trial, from which it may have its own.
_MOST_STEPS, _MOST_ROUNDS = 100, 12
_SHARES = (0.03, 0.2, 0.6, 1.0, 2.0, 6.0)  # Of a step, that are tried together.
_COARSE = 0.05  # The mean change of a trial's log likelihood from which steps are too long to search on.
_MOVE, _JUMPS_TRIED = 0.01, 8  # To see if a jump moves: a relative change of θ, and the kinds of trial.
_OFFSETS = (0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0)  # In u, at which each parameter is tried around a peak.


class ExitUnknowns(Unknowns):
    """`y` holds every number of the data."""

    def __init__(self, problem: Problem, exits: Exits) -> None:
        self.problem, self.exits, process = problem, exits, surveyed(problem, exits)
        with process.running():
            named = named_unknowns(process.owners, list(process.probes().values()))
            if not named:
                raise ValueError("There is nothing to estimate. Make each unknown an nn.Parameter.")
            self.names, self.parameters, self.matrices = list(named), list(named.values()), []
            self.start = torch.cat([one.detach().flatten().double().cpu() for one in self.parameters])
            if not self.start.all():  # An input whose size starts at zero shows its breaks only at another.
                with suppress(ValueError), changed(self.parameters, self.split(self.lively)):
                    process.breaks = process.found_breaks()
            self.process = process.with_unknowns(Table(self.parameters, self.split(self.start[None])))
            self._check_jumps()
        series = [] if process.observation is None else [process.y.flatten(1).cpu()]
        self.y = torch.cat([process.trials.times[:, None], *series], 1)[..., None]

    def _check_jumps(self) -> None:
        """The steps keep the breaks that they start with, so the likelihood would not see a jump move."""
        if not self.process.breaks.numel():
            return
        moves = torch.cat([self.start[None] * 0, torch.ones_like(self.start).diag()]) + 1
        thetas = self.lively * (1 + _MOVE * moves)
        kinds = some_trials(self.process, _JUMPS_TRIED)
        first, *others = (self.process.changes(kinds, self.split(theta[None]), True)[0] for theta in thetas)
        names = [name for name, one in zip(self.names, self.parameters) for _ in range(one.numel())]
        for name, other in zip(names, others):
            if other.shape == first.shape and ((other - first).abs() > ROUNDING * self.process.span).any():
                raise ValueError(
                    f"{name} sets the time of a jump in the SDE or in an exit, so the likelihood is rough. "
                    "Hold it fixed, or smooth the jump, as in torch.sigmoid((t - onset) / width)."
                )

    @property
    def subject_names(self) -> tuple[str, ...]:
        return ()

    @property
    def supports(self) -> dict[str, Any]:
        """Without lapses, no exit can come before the delay."""
        (at, ways, _), exits = self.process.trials, self.exits
        latest = (
            self.process.span if exits.lapse > 0 else at.masked_fill(ways == INSIDE, self.process.span).min()
        )
        known = {
            id(exits.delay): constraints.interval(0, float(latest)),
            id(exits.lapse): constraints.unit_interval,
        }
        return {name: known[id(one)] for name, one in zip(self.names, self.parameters) if id(one) in known}


class ExitSearch:
    """It climbs over v, where u = `centre` + v `basis`. That leaves out the directions which are level.

    Attributes:
        effort: The number of paths for each θ.
        least: The halvings from which the steps are stable.
        bounded, level: As rows: the directions that are left out, for a boundary or for having no effect.
    """

    def __init__(
        self, unknowns: ExitUnknowns, coordinates: Coordinates, generator: torch.Generator, bar: Any
    ) -> None:
        self.unknowns, self.coordinates, self.generator, self.bar = unknowns, coordinates, generator, bar
        self.process, self.halvings, self.effort = unknowns.process, 0, float(_FIRST_EFFORT)
        self.least, self.centre = 0, coordinates.u(unknowns.start)
        self.basis = torch.ones_like(self.centre).diag()
        self.bounded = self.level = self.basis[:0]
        self.local: Quadratic | None = None
        self.error: Exception | None = None
        self.seed = draw_seed(generator)

    def run(self, end: float | None) -> Estimate:
        with self.process.running():
            try:
                with deadline(end):
                    found = self._maximum()
            except KeyboardInterrupt as interrupt:
                found = self._findings(f"it {cause(interrupt)}. These are the best values so far.")
            except Undefined:
                found = self._findings(
                    "the likelihood is zero or undefined right beside these values. If a parameter has a "
                    f"bound there, give it in constraints. {self.error or ''}".rstrip()
                )
        problem = self.unknowns.problem_at(found.theta)
        fit = partial(ExitBridge, problem, self.unknowns.exits, process=self.process)
        result = report(self, found, None, 0, fit)  # type: ignore[arg-type]
        result._profile = _no_profile
        return result

    def each(self, u: Tensor, error: float | None = None) -> Tensor:
        """`(G, 1 + replicates, B)`, as a jackknife's columns. Paths are allotted for the first of u."""
        values = self.unknowns.split(self.coordinates.theta(u))
        known = solved(self.process, values)
        found = known.values[:, None].repeat(1, 1 + REPLICATES, 1)
        if len(known.rest):
            found[..., known.rest] = self._from_paths(values, known.rest, error)
        self.bar.update(len(u))
        return found

    def _from_paths(self, values: Sequence[Tensor], rows: Tensor, error: float | None) -> Tensor:
        process = self.process
        # A lattice's noise has a slope, which a delay would feel. Among many paths, sharing saves little.
        is_shared = (
            self.effort < _OWN * len(self.unknowns.y) or len(process.value_of("delay", values).unique()) == 1
        )
        nodes = Nodes.of(process, values, self.halvings if is_shared else None, rows)
        generator = make_generator(self.seed, rows.device)
        found = pilot(process, nodes, values, self.halvings, generator)
        counts = allotted(found, nodes.influences(found.values, "sum"), error, self.effort)
        runs = TrialPaths(process, nodes, values, self.halvings, found.reference).log_densities(
            counts, generator
        )
        return nodes.log_likelihoods(jackknifed(runs))

    def defined(self, u: Tensor) -> Tensor:
        """As `each`. The search strays far, so an error of the model only makes that θ impossible."""
        try:
            return self.each(u).nan_to_num(-math.inf, -math.inf, -math.inf)
        except ValueError as error:
            self.error = error
        if len(u) == 1:
            return u.new_full((1, 1 + REPLICATES, len(self.unknowns.y)), -math.inf)
        return torch.cat([self.defined(some) for some in u.chunk(2)])

    def __call__(self, v: Tensor) -> Tensor:
        return self.defined(self.centre + v @ self.basis).sum(2)

    def _maximum(self) -> Findings:
        self._check_start()
        guess = Quadratic.guess(self.centre * 0, self.coordinates.resolution(self.centre))
        for _ in range(_MOST_ROUNDS):
            guess = self._climb(guess)
            if self._halve_if_coarse():
                continue
            if (higher := self._look_around(guess)) is None:
                return self._refined()
            guess = replace(guess, u=higher - self.centre)
        return self._findings("each look around has found a higher point. Start from other values.")

    def _climb(self, near: Quadratic) -> Quadratic:
        """From the point of `near`, to about a peak."""
        for _ in range(_MOST_STEPS):
            self.local = near = self._scores(near)
            if near.peak_error > 1 and near.is_within_noise and self.effort < _FIRST_EFFORT * 4**3:
                self.effort *= 4
                continue
            reach = _NEAR if near.information[0].diagonal().min() < _WELL_KNOWN else 1
            if near.distance < (1 / _NEAR if near.is_within_noise else reach):
                break
            steps = near.u.new_tensor((0, *_SHARES))[:, None] * near.step
            steps = steps / steps.norm(dim=1, keepdim=True).clamp_min(1)
            gains = (values := self(near.u + steps)[:, 0]) - values[0]
            if not gains.max() > LEVEL:
                break
            near = replace(near, u=near.u + steps[gains.argmax()])
        return near

    def _scores(self, near: Quadratic) -> Quadratic:
        """At the point of `near`, in its frame."""
        for shrinkage in 1, 1 / 16, 1 / 256:
            frame = shrinkage * near.frame(_WIDTH)
            values = self.defined(self.centre + near.u + torch.cat([frame[:1] * 0, frame, -frame]))
            if values.isfinite().all():
                up, down = values[1:].chunk(2)
                scores = frame.inverse() @ (up - down).transpose(0, 1) / 2
                gradient = scores.sum(2)
                return Quadratic(near.u, values[0].sum(1), gradient, scores @ scores.mT, near.resolution)
        raise Undefined(False)

    def _check_start(self) -> None:
        """Steps may be so long that they make a trial impossible."""
        self._stabilise()
        while not (is_found := self.each(self.centre[None])[0].isfinite().all(0)).all():
            if self.halvings >= self._most - 2:
                check_reached(self.process, is_found, is_found)
            self.halvings += 1

    def _stabilise(self) -> None:
        values = self.unknowns.split(self.coordinates.theta(self._u[None]))
        rows, generator = solved(self.process, values).rest, make_generator(self.seed, self.centre.device)
        self.least = stable_halvings(self.process, values, rows, generator)
        self.halvings = max(self.halvings, self.least)

    def _halve_if_coarse(self) -> bool:
        """Until the steps are good enough to search on. Gives whether they were not."""
        before = self.halvings
        self._stabilise()
        coarse = self.each(self._u[None])[0]
        while self.halvings < self._most - 2:
            self.halvings += 1
            changes = (fine := self.each(self._u[None])[0]) - coarse
            if (changes[0].abs() - 2 * jackknife(changes)).clamp_min(0).mean() < _COARSE:
                self.halvings -= 1
                break
            coarse = fine
        return self.halvings > before

    def _look_around(self, local: Quadratic) -> Tensor | None:
        """A higher point along any parameter. Without one, the level directions are left out from now on."""
        u, axes, information = self.centre + local.u, self.basis, local.information[0]
        offsets = u.new_tensor(_OFFSETS).repeat(2 * len(u))
        points = (
            u
            + torch.stack([axes, -axes], 1).repeat_interleave(len(_OFFSETS), 1).flatten(0, 1)
            * offsets[:, None]
        )
        is_weak = (information.diagonal() < 1).repeat_interleave(2 * len(_OFFSETS))
        is_tried = is_weak | (offsets <= 1)
        values = self.defined(torch.cat([u[None], points[is_tried]])).sum(2)
        changes = values.new_full((values.shape[1], len(points)), -math.inf)
        changes[:, is_tried] = (values[1:] - values[0]).T
        errors = jackknife(changes).nan_to_num(posinf=0)
        if (gains := changes[0] - 3 * errors).max() > _NEAR**2 + local.distance**2:
            return points[gains.argmax()]
        # Far out, a model may cease to be defined although it stays level.
        is_level = is_weak & (
            (changes[0] > -LEVEL - 2 * errors) | ((changes[0] == -math.inf) & (offsets > 4))
        )
        sides = is_level.view(len(u), 2, -1).all(2).sum(1)
        self.bounded, self.level, free = axes[sides == 1], axes[sides == 2], axes[sides == 0]
        axes = principal_axes(free @ information @ free.T, 1.0)[1] @ free
        axes = axes / axes.norm(dim=1, keepdim=True)
        # One parameter alone has just been tried. Its scores also vanish at a point of symmetry.
        is_ridge = ((axes @ information * axes).sum(1) < FLAT) & (axes.abs().amax(1) < 1 - INVOLVED)
        self.level, self.centre, self.basis = torch.cat([self.level, axes[is_ridge]]), u, axes[~is_ridge]
        resolution, basis = 1 / (self.basis / local.resolution).norm(dim=1), self.basis
        turned = local.gradient @ basis.T, basis @ local.information @ basis.T
        self.local = Quadratic(basis[:, 0] * 0, local.value, *turned, resolution) if len(basis) else None
        return None

    def _refined(self) -> Findings:
        """More paths and shorter steps, until neither matters."""
        if (local := self.local) is None:
            return self._findings(None)
        rungs, is_curved, count = list[Tensor](), False, len(local.u)
        for _ in range(2 * _MOST_ROUNDS):
            self.seed = draw_seed(self.generator)
            work = (1 + count * (2 if is_curved else count + 1)) * self._steps
            self.effort = min(self.effort, _GOALS[-1][1] / work)
            # Wide differences have less noise, and narrow ones less bias.
            width, reach = (_WIDTH, _NEAR) if self.effort * work > _GOALS[0][1] / 2 else (WIDTH, SHIFT)
            near = local.u + local.step * (local.peak_error < 1)
            fresh = quadratic(self, near, local, width, 0 if is_curved else 2)
            # A jackknife can look small by chance, so a Hessian that is kept must be borne out.
            if is_curved and not _agree(local, fresh, local.frame(width)):
                self.effort, is_curved = 2 * self.effort, False
                continue
            # A Hessian that is mostly noise would mislead the next step.
            is_kept = is_curved or fresh.sd_error > UNSOUND
            self.local = local = replace(fresh, information=local.information) if is_kept else fresh
            noise = max(local.peak_error, 0 if is_curved else min(fresh.sd_error, UNSOUND))
            wanted = max(min(1.3 * (noise / goal) ** 2, most / work / self.effort) for goal, most in _GOALS)
            if wanted > 2:
                self.effort *= min(wanted, 8)
            elif local.distance > (1 if is_curved or local.is_within_noise else reach):
                is_curved = False
            else:
                is_curved = is_curved or local.distance < SHIFT  # On a ridge it changes within a short way.
                rungs.append(
                    torch.stack([local.u + local.step, jackknife(local.gradient @ local.covariance)])
                )
                if len(rungs) > 1:
                    shift = float((_excess(rungs) / local.covariance.diagonal().sqrt()).max())
                    if shift <= SHIFT or self.halvings >= self._most:
                        return self._judged(local, shift)
                self.halvings = min(self.halvings + 1, self._most)
        return self._findings("it has not come to rest. Start again from these values.")

    def _judged(self, local: Quadratic, shift: float) -> Findings:
        failure = None
        if (torch.linalg.eigvalsh(local.information[0]) <= 0).any():
            failure = "the likelihood has no smooth peak here. Start again from other values."
        elif max(local.peak_error, local.sd_error) > _NOISY:
            failure = (
                f"the likelihood is too noisy, even from {self.effort:,.0f} paths. The estimates are "
                f"uncertain by {local.peak_error:.2g} standard errors, and those by {local.sd_error:.0%}."
            )
        elif shift > UNSOUND:
            failure = f"the steps may leave an error of {shift:.2g} standard errors, however short they are."
        self.local = replace(local, u=local.u + local.step * (failure is None))
        return replace(self._findings(failure), grid_error=shift)

    def _height(self) -> tuple[float, float]:
        """The log likelihood and its error. It needs more paths than the peak's place, and shorter steps."""
        rungs, effort = list[Tensor](), 16 * max(self.effort, 4 * _FIRST_EFFORT)
        self.halvings = max(self.halvings - 1, self.least)
        while True:
            self.effort, self.seed = min(effort, _GOALS[0][1] / self._steps), draw_seed(self.generator)
            values = self.each(self._u[None], self._tolerance / 2)[0].sum(1, keepdim=True)
            rungs.append(torch.stack([values[0], jackknife(values)]))
            # Errors of two orders may cancel between two grids.
            if len(rungs) > 2 and (
                (excess := _excess(rungs)) <= self._tolerance or self.halvings >= self._most
            ):
                known = solved(self.process, self.unknowns.split(self.coordinates.theta(self._u[None])))
                return float(values[0]), math.hypot(rungs[-1][1], excess, known.errors.sum())
            self.halvings += 1

    @property
    def _most(self) -> int:
        return most_halvings(self.least)

    @property
    def _steps(self) -> int:
        return (PANELS + self.process.breaks.shape[1]) * 2**self.halvings + self.process.at.shape[1]

    @property
    def _tolerance(self) -> float:
        """Of the log likelihood."""
        return max(TOLERANCE, TOLERANCE_PER_DATUM * len(self.unknowns.y))

    @property
    def _u(self) -> Tensor:
        return self.centre if self.local is None else self.centre + self.local.u @ self.basis

    def _findings(self, failure: str | None) -> Findings:
        height, error = self._height() if failure is None else (math.nan, math.nan)
        slopes = self.coordinates.slopes(self._u)
        sizes, free = slopes.norm(dim=1), slopes @ self.basis.T
        covariance = (
            slopes @ slopes.T * math.nan if self.local is None else free @ self.local.covariance @ free.T
        )
        for axes, variance in (self.level, math.inf), (self.bounded, math.nan):
            covariance = masked(covariance, (slopes @ axes.T).norm(dim=1) > INVOLVED * sizes, variance)
        return Findings(self.coordinates.theta(self._u), covariance, height, failure, height_error=error)


def _agree(one: Quadratic, other: Quadratic, frame: Tensor) -> bool:
    """In their sds along each row of `frame`."""
    ratios = other.curvatures(frame)[0] / one.curvatures(frame)[0]
    return bool((ratios.log().abs() / 2 < _DISAGREEMENT).all())


def _excess(rungs: list[Tensor]) -> Tensor:
    """From values and their noise on some grids: the last one's error that chance does not explain."""
    error = extrapolated(*torch.stack(rungs[-3:], 1))
    return (error.size - 2 * error.noise).clamp_min(0).nan_to_num()


def _no_profile(z: float) -> NoReturn:
    raise ValueError("Exit times have no profile intervals. Leave out profile=True for Wald's.")
