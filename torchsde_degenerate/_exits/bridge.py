"""What `fit` returns for exit times."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from .._base.inputs import check_count
from .._base.limits import check_memory
from .._base.random import systematic, uniform
from .._bridge import Bridge, nodes_at
from .._compile.session import session
from .._compiled import Compiled
from .._ladder.climbing import TOLERANCE
from .._ladder.extrapolation import extrapolated
from .._samples import Samples
from .._sde.calls import reasons
from .._smc.weights import jackknife, jackknifed, normalised
from .._training.setup import Problem
from .nodes import Nodes
from .paths import REPLICATES, Paths, allotted, pilot
from .process import ROUNDING, Process
from .simulation import check_defined, sound_halvings, wander
from .survey import surveyed
from .trials import INSIDE, Exits

DEBUG = 0
MOST_HALVINGS = 7
_PRECISION, _NOISY = TOLERANCE / 5, 0.25  # Of a trial's log likelihood: wanted, and refused.
_ROUGH = 4  # Times that precision, which does while the steps are too long.
_MOST_WORK = 2**24  # Steps of paths, for one grid.
_GROUP = 64  # Paths that are resampled together for `sample`.


class ExitBridge(Bridge):
    """Trials given when and how they left. Nothing is trained, and each call uses the parameters as they are."""

    def __init__(self, problem: Problem, exits: Exits) -> None:
        self._problem, self._exits, self.losses, self.target = problem, exits, [], None
        self._process = surveyed(problem, exits)

    @property
    def _model(self) -> NoReturn:  # type: ignore[override]
        raise ValueError(
            "A bridge with exits has sample, log_likelihood and simulate, and nothing else. It holds no "
            "trained control, so in place of saving or changing it, call fit again."
        )

    @property
    def ts(self) -> Tensor:
        return self._process.ts.clone()

    @property
    def device(self) -> torch.device:
        return self._process.dynamics.like.device

    @property
    def dtype(self) -> torch.dtype:
        return self._process.dynamics.like.dtype

    @property
    def compiled(self) -> Compiled:
        with self._process.running():
            return Compiled(reasons())

    def refresh(self) -> Bridge:
        return ExitBridge(self._problem, self._exits)

    @session()
    def log_likelihood(  # type: ignore[override]
        self,
        y: Any = None,
        *,
        exits: Exits | None = None,
        at: Any = None,
        per_subject: Mapping[str, Any] | None = None,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """`(B,)`: each trial's log density, or if it is censored its log chance. It has no gradient.

        With `exits`, it is for those trials, with their own covariates and series.
        """
        process = self._for(exits, y, at, per_subject)
        with process.running():
            values = settled(process, generator)[1].to(process.dynamics.like)
        return _NoGradient.apply(values, torch.zeros((), requires_grad=True))

    @session()
    def sample(  # type: ignore[override]
        self,
        y: Any = None,
        num_samples: int = 1,
        *,
        exits: Exits | None = None,
        at: Any = None,
        per_subject: Mapping[str, Any] | None = None,
        generator: torch.Generator | None = None,
        times: Any = None,
    ) -> Samples:
        """The paths behind each trial, `(times, B, N, *state)`. They rest where they left.

        They are NaN after a trial was censored, and where it was a lapse.
        """
        process, num = self._for(exits, y, at, per_subject), check_count(num_samples, "num_samples")
        ts, like = (
            process.ts if times is None else process.ts[nodes_at(process.ts, times)],
            process.dynamics.like,
        )
        (_, ways, labels), shown = process.trials, ts - process.ts[0]
        shape = len(ts), len(ways), num, process.dynamics.n
        check_memory(shape, torch.float64, "These samples", "Ask for fewer, keep fewer times=")
        with process.running():
            halvings, values, errors, grid_errors, shares = settled(process, generator)
            nodes = Nodes.of(process, (), None)
            xs, drawn, ess = _drawn(process, nodes, halvings, shown, num, shares, generator)
        own = nodes.places[0, :, 0]
        ends, is_lapse = nodes.times[0, own], uniform(shape[1:3], shares, generator) >= shares[:, None]
        is_unknown = is_lapse | ((ways == INSIDE) & (shown[:, None] > ends * (1 + ROUNDING)))[..., None]
        reached_at = (ends + process.ts[0]).masked_fill(ways == INSIDE, math.inf)[:, None].expand(-1, num)
        return Samples(
            ts,
            process.dynamics.shaped(xs.masked_fill(is_unknown[..., None].to(xs.device), math.nan).to(like)),
            values[:, None].repeat(1, num).to(like),
            ess[own].to(like),
            values.to(like),
            errors.to(like),
            like.new_full(shape[1:3], math.nan),
            like.new_empty(len(ways), 0) if process.observation is None else process.y.to(like),
            drawn[own].to(like.device),
            reached_at=reached_at.masked_fill(is_lapse, math.nan).to(process.dynamics.times),
            at=None if process.observation is None else process.at + process.ts[0],
            grid_error=grid_errors.to(like),
            subjects=process.context.subject_names,
        )

    @session()
    def simulate(self, num: int = 1, *, generator: torch.Generator | None = None) -> tuple[Any, ...]:  # type: ignore[override]
        """New `at` and `by`, `(num, B)`, for trials with the same covariates. The end of `ts` censors them.

        With a series, y `(num, B, M, k)` follows, with NaN after each exit.
        """
        process, num = self._for(None), check_count(num, "num")
        trials, span = torch.arange(len(process.kinds), device="cpu"), process.span
        with process.running():
            fates = wander(process, trials, num, sound_halvings(process, generator), generator)
            check_defined(fates)
            delay, lapse = (process.value_of(name).T for name in ("delay", "lapse"))
            at, ways = fates.times.cpu().view(-1, num) + delay, fates.exits.cpu().view(-1, num)
            chance, when, which = uniform((3, *at.shape), at, generator)
            ways = torch.where(
                chance < lapse, (which * len(self._exits.where)).long(), ways.masked_fill(at > span, INSIDE)
            )
            at = torch.where(chance < lapse, when * span, at.clamp_max(span))
            names = np.fromiter([*self._exits.where, None], object)
            found = (at.T + process.ts[0]).to(self.device), names[ways.T.numpy()]
            if process.observation is None:
                return found
            observation = process.observation.within(process.within(trials))
            y = observation.simulate(observation.value(fates.seen.flatten(0, 1)), generator)
        is_seen = (process.at[:, None] <= at[..., None]).to(y.device)
        y = y.view(*is_seen.shape, -1).masked_fill(~is_seen[..., None], math.nan)
        return *found, y.transpose(0, 1).to(self.dtype)

    def _for(self, exits: Exits | None, y: Any = None, at: Any = None, per_subject: Any = None) -> Process:
        if exits is not None:
            return surveyed(replace(self._problem, y=y, at=at, per_subject=per_subject), exits)
        if any(one is not None for one in (y, at, per_subject)):
            raise ValueError("Other trials need their exits= too. Pass num_samples by name.")
        return surveyed(self._problem, self._exits)


class _NoGradient(torch.autograd.Function):
    """A sum with other terms would otherwise take the gradient to be zero."""

    @staticmethod
    def forward(context: Any, values: Tensor, _: Tensor) -> Tensor:
        return values.clone()

    @staticmethod
    def backward(context: Any, *_: Tensor) -> NoReturn:
        raise RuntimeError("The log likelihood of exits has no gradient. To learn parameters, use estimate.")


def settled(
    process: Process, generator: torch.Generator | None
) -> tuple[int, Tensor, Tensor, Tensor, Tensor]:
    """Halvings that are enough. Then for each trial: log p, its errors from the paths and from the steps, and
    the chance that it was no lapse.
    """
    rungs, precision, halvings = dict[int, Tensor](), _ROUGH * _PRECISION, 0
    while True:
        rungs[halvings] = _measured(process, halvings, precision, generator)
        values, errors, _ = torch.stack(list(rungs.values())[-3:], 1)
        if halvings > 1:  # Two grids that are far too coarse may agree by chance.
            error, is_lost = extrapolated(values, errors), (values < -1e299).all(0).any()
            is_sound = (error.size - 2 * error.noise < TOLERANCE / 2) & (errors[-2:].amax(0) < _NOISY)
            if (
                is_lost
                or halvings == MOST_HALVINGS
                and not is_sound.all()
                or is_sound.all()
                and precision == _PRECISION
            ):
                break
            if is_sound.all():
                precision = _PRECISION
                rungs[halvings - 1] = _measured(process, halvings - 1, precision, generator)
                continue
        halvings += 1
    values, errors, shares = rungs[halvings]
    values, grid_errors = values.masked_fill(values < -1e299, -math.inf), error.size
    check_reached(process, values, errors)
    if grid_errors.max() > TOLERANCE and halvings == MOST_HALVINGS:
        warnings.warn(
            f"The density converges slowly as the steps shrink: a trial's log likelihood may be off by "
            f"{grid_errors.max():.2g}. See grid_error.",
            stacklevel=3,
        )
    return halvings, values, errors, grid_errors, shares


def _measured(process: Process, halvings: int, precision: float, generator: torch.Generator | None) -> Tensor:
    """`(3, B)`, all finite: log p, its error, and the chance of no lapse. Each run sizes the next."""
    nodes = Nodes.of(process, (), halvings)
    found = pilot(process, nodes, (), halvings, generator)
    paths = Paths(process, nodes, (), halvings, found.reference)
    influences, sds = nodes.influences(found.values, "amax").clamp_max(1), found.sds
    for wanted in _ROUGH * precision, precision:
        counts = ((sds + sds.median() / 4) * influences / wanted).square() / REPLICATES
        counts = counts * min(1, _MOST_WORK / (REPLICATES * paths.steps * float(counts.sum()) + 1))
        counts = counts.maximum(allotted(found, influences, None, 0))
        runs = paths.log_densities(counts, generator)
        sds = torch.fmax((runs[0].var(0) * counts).sqrt().clamp_max(4 * found.sds.max()), found.sds / 4)
    variants = nodes.log_likelihoods(jackknifed(runs))[0]
    if DEBUG:
        print(
            halvings, variants[0].numpy().round(3), jackknife(variants).numpy().round(3), sds.numpy().round(2)
        )
    shares = -(nodes.log_lapse[0] - variants[0]).expm1()
    return torch.stack([variants[0], jackknife(variants), shares]).nan_to_num(0, 1e300, -1e300)


def check_reached(process: Process, values: Tensor, errors: Tensor) -> None:
    (at, ways, labels), names = process.trials, list(process.exits.where)
    for row in (~(values > -math.inf) | ~(errors < _NOISY)).nonzero()[:1, 0].tolist():
        fate = "was still inside" if ways[row] == INSIDE else f"left by {names[ways[row]]!r}"
        trial = f"Trial {labels[row]} {fate} at {process.ts[0] + at[row]:.6g}"
        if values[row] > -math.inf:
            raise RuntimeError(
                f"{trial}, but the weights of such paths are too uneven to give a likelihood. It is far in the "
                "model's tail: check the parameters, or allow for such trials with a lapse."
            )
        raise ValueError(
            f"{trial}, but no path was found that does so. Either the noise cannot bring the state there, or "
            "another exit always comes first. Check the functions in where, or allow for a lapse."
        )


def _drawn(
    process: Process,
    nodes: Nodes,
    halvings: int,
    shown: Tensor,
    num: int,
    shares: Tensor,
    generator: torch.Generator | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Paths `(times, B, num, n)`. Then for each node, how many were drawn, and their effective share."""
    found, own = pilot(process, nodes, (), halvings, generator, shown), nodes.places[0, :, 0]
    paths = Paths(process, nodes, (), halvings, found.reference, shown)
    wanted = num * torch.zeros_like(found.sds).index_add(0, own, shares)
    counts = (wanted * (1 + found.sds.square())).clamp_min(_GROUP)
    groups = (counts / _GROUP).ceil().long()
    every = torch.arange(len(counts), device="cpu").repeat_interleave(groups)
    check_memory(
        (len(shown), len(every), _GROUP, process.dynamics.n), torch.float64, "The paths", "Ask for fewer"
    )
    log_weights = process.clock.new_empty(len(every), _GROUP)
    kept = log_weights.new_empty(len(every), _GROUP, len(shown), process.dynamics.n)
    for run in paths.runs(every, torch.full_like(every, _GROUP), generator, True):
        assert run.xs is not None
        places, rows = (
            paths.shown_places[0][run.nodes] - 1,
            torch.arange(len(run.nodes), device="cpu")[:, None],
        )
        log_weights[run.places], kept[run.places] = (
            run.log_weights[0],
            run.xs[places, 0, rows].transpose(1, 2),
        )
    xs = kept.new_empty(len(own), num, *kept.shape[2:])
    for node, (weights, some) in enumerate(zip(*(one.split(groups.tolist()) for one in (log_weights, kept)))):
        rows = (own == node).nonzero()[:, 0]
        if not (weights := normalised(weights.flatten())).any() and shares[rows].max() > 1e-6:
            check_reached(process, torch.where(own == node, -math.inf, 0), shares * 0)
        xs[rows] = some.flatten(0, 1)[systematic(weights, len(rows) * num, generator)].unflatten(0, (-1, num))
    return xs.permute(2, 0, 1, 3), groups * _GROUP, 1 / (1 + found.sds.square())
