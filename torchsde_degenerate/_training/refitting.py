"""Models that are made from something finished, with no training of the control."""

from __future__ import annotations

import copy
import math
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from tqdm.auto import tqdm

from .._base.calculus import interpolated
from .._base.inputs import as_grid
from .._base.limits import paths_within_budget
from .._base.random import make_generator, systematic
from .._conditions.evidence import Evidence
from .._conditions.interventions import EVENTS, Interventions, all_numbers
from .._conditions.labels import columns, entries, is_listed, names_of
from .._conditions.measurement import NOISE
from .._conditions.observation import Observation
from .._conditions.study import Study
from .._conditions.subjects import Times, check_column_order
from .._guides.forecast import ForecastGuide
from .._guides.forecast_fit import GUIDE_PATHS
from .._proposals.control import ControlFunction
from .._proposals.model import Model
from .._sde.chain import Chain
from .._sde.first_steps import with_breaks
from .._sde.grid import Grid, Steps
from .._sde.modes import evaluating
from .._smc.genealogy import History
from .._smc.tempering import tempered
from .._smc.weights import normalised
from . import amortised, series
from .refining import better_guided
from .regression import Trainer
from .series import Part
from .setup import Problem, read_y, with_forecast, with_networks

_SCORER_STEPS = 200


def around_control(problem: Problem, control: ControlFunction, seed: int | None) -> Model:
    chain, nodes = problem.chain()
    generator = make_generator(seed, chain.dynamics.like.device)
    model, trial = problem.set_up(chain, nodes, generator)
    with model.running(), evaluating(control):
        forward = amortised.observed(model, trial.xs, trial.dB, generator)
        if chain.start.random:  # The guide's forecast is the better part of the start's score.
            model = with_networks(
                with_forecast(model, trial.xs, generator), forward.xs, forward.y, generator, None
            )
        model = model.steered(network=control, is_external=True)
        if model.control.at(float(chain.dynamics.ts[0]), trial.xs[0, :3], forward.y[:3], None).isnan().any():
            raise ValueError("The control gave NaN at the start. It must be finite wherever the SDE goes.")
        trainer = Trainer(model, 1e-2, 1, None, tqdm(disable=True), generator)
        trainer.score_starts(
            forward.xs[0], forward.y, torch.ones_like(forward.y[:, 0]), _SCORER_STEPS, (0, 1)
        )
    return model


def refreshed(model: Model, parts: list[Part] | None) -> tuple[Model, list[Part] | None]:
    """For the parameters as they are now. `parts` are those of a series."""
    grid = model.chain.grid
    steps = with_breaks(grid.steps, model.chain.regridded, grid.requested, grid.at)
    if set(steps.breaks) - set(grid.steps.breaks) or steps._replace(breaks=()) != grid.steps._replace(
        breaks=()
    ):
        return regridded(model, grid.requested, steps), None
    evidence, observation = model.evidence, model.evidence.observation
    if observation is not None and not torch.equal(observation.value(observation.pool.states), observation.g):
        evidence = _on(model.chain, evidence)
    if parts is None and model.is_smoothed:
        return _aimed_again(replace(model, evidence=evidence)), None
    if parts is None:
        return _along(replace(model, evidence=evidence), typical_paths(model)), None
    if evidence is not model.evidence:
        moved = (replace(part.model, evidence=evidence).within(part.model.chain.context) for part in parts)
        parts = [part._replace(model=one) for part, one in zip(parts, moved)]
    return replace(model, evidence=evidence), [series.refreshed(part) for part in parts]


def regridded(model: Model, ts: Any, steps: Steps | None = None, paths: Tensor | None = None) -> Model:
    """For other requested times, or with other `steps` between them. `paths` are its `typical_paths`."""
    evidence, ts, grid = model.evidence, as_grid(ts), model.chain.grid
    first, last = grid.requested[[0, -1]].tolist()
    if (ts[0] - first).abs() + (ts[-1] - last).abs() > 1e-3 * ts.diff().min():
        raise ValueError(f"ts must run from {first:g} to {last:g}; got {ts[0]:g} to {ts[-1]:g}.")
    at = None if grid.at is None else grid.at.clamp(ts[0], ts[-1])
    chain = model.chain.regridded(grid := Grid(ts, at, steps or grid.steps, grid.interventions))
    y = None if model.y is None else grid.spread_out(model.chain.grid.gathered(model.y))
    moved = replace(model.steered(chain=chain), evidence=_on(chain, evidence), y=y, uneven_nodes=frozenset())
    moved = moved if torch.equal(chain.grid.ts, model.chain.grid.ts) else replace(moved, leaps=None)
    if not isinstance(model.control.guide, ForecastGuide):
        return _aimed_again(moved) if moved.is_smoothed and not evidence.is_series else moved
    clocks = (one.drift_clock.mean(1) for one in (model.chain.grid, grid))
    return _along(moved, interpolated(typical_paths(model) if paths is None else paths, *clocks))


def _aimed_again(model: Model) -> Model:
    """With its refiner, unless that has gone stale."""
    return better_guided(model.aimed(model.data, model.refiner), make_generator(0, model.data.device))


def restudied(
    model: Model,
    y: Any,
    at: Any,
    per_subject: Any,
    per_datum: Any,
    interventions: Any,
    is_design: bool = False,
) -> tuple[Model, bool]:
    """For other subjects, and whether their y is a batch. What is `None` stays, if it can.

    A design has no data, and may go on after the model's last time.
    """
    old, base, observation = model.chain.grid, model.chain.context, model.evidence.observation
    if old.at is None or observation is None or model.evidence.route is not None:
        raise ValueError(
            "Other times and subjects need a bridge that was fitted with at=, and no reach or stay."
        )
    per_subject = None if per_subject is None else columns(per_subject, "per_subject")
    per_datum = None if per_datum is None else columns(per_datum, "per_datum")
    keeps_subjects = is_design and per_subject is None and not is_listed(at)
    if at is not None:
        noise = torch.as_tensor(observation.noise_std)
        is_by_time = noise.ndim == 2 or (noise.numel() > 1 and observation.k == 1)
        needs_noise = is_by_time and not (noise == noise[:1]).all()
        needed = {"y": y is None and not is_design}
        needed["interventions"] = interventions is None and old.has_own_interventions and not keeps_subjects
        for argument, given, names in (
            ("per_subject", per_subject, () if keeps_subjects else base.names),
            ("per_datum", per_datum, [*base.by_datum, *[NOISE] * needs_noise]),
        ):
            needed |= {f"{argument}={{{name!r}: ...}}": given is None or name not in given for name in names}
        if missing := [name for name, is_missing in needed.items() if is_missing]:
            raise ValueError(f"Other times need {' and '.join(missing)} too, as the fitted ones had.")
        observation = copy.copy(observation)
        observation.noise_std = noise[0] if is_by_time else observation.noise_std
    elif per_subject is not None and (missing := [name for name in base.names if name not in per_subject]):
        raise ValueError(f"per_subject must give {missing} too, as it did when the bridge was fitted.")
    acts = Interventions.instead_of(model.chain.change, interventions)
    keeps_times = interventions is None and old.has_own_interventions
    has_old_data = y is None and not is_design
    are_same = at is None and (has_old_data or per_subject is None or len(old.at) > 1 or keeps_times)
    known = base.labels if (are_same or keeps_subjects) and base.size > 1 else None
    is_untied = keeps_subjects and not (base.names or keeps_times) and at is not None
    if is_untied and known and is_listed(acts.times):  # Only their names tie it to the old subjects.
        keys = entries(acts.times, EVENTS).keys
        known = known if keys and set(keys.labels) == set(names_of(known)) else None
    if at is not None and len(old.at) > 1 and isinstance(at, list | tuple) and is_listed(at):
        known = range(len(at))  # Even if each has one time.
    if interventions is None and old.interventions is not None:
        acts = acts._replace(times=Times(old.interventions, base.labels if keeps_times else None))
    check_column_order(y, model.labels)
    y = old.gathered(model.data) if has_old_data else y
    at = Times(old.at, base.labels if len(old.at) > 1 else None) if at is None else at
    ts = old.requested
    if is_design and not old.steps.are_given:
        last = max(float(ts[-1]), _latest(at, "at"), _latest(acts.times, EVENTS))
        ts = torch.cat([ts, ts.new_tensor([last])]).unique()
    study = Study.read(ts, at, y, per_subject, per_datum, acts, known=known)
    if acts.change is not model.chain.change or (acts.change and not model.chain.is_changed.any()):
        base = replace(base, dependences={})  # What this change reads has not been looked at.
    context = study.context(base, model.owners() | {EVENTS: acts.change}, model.dynamics.like)
    context = (
        context if per_datum is None else replace(context, by_datum={**base.by_datum, **context.by_datum})
    )
    chain, steps = replace(model.chain.within(context), change=acts.change), old.steps
    if per_subject is not None or is_design:
        steps = with_breaks(steps, chain.regridded, ts, study.at.values)
    chain = chain.regridded(
        Grid(ts, study.at.values, steps, study.interventions and study.interventions.values)
    )
    evidence = _on(chain, replace(model.evidence, observation=observation))
    y = study.y.new_full((*study.y.shape[:-1], observation.k), math.nan) if is_design else study.y
    y, is_batch = read_y(evidence, y)
    return replace(model.steered(chain=chain), evidence=evidence, y=y, grid_error=None), is_batch


def _latest(times: Any, name: str) -> float:
    """Of times in any of their forms."""
    if times is None or isinstance(times, Times):
        return -math.inf
    return max(all_numbers(times, name).tolist(), default=-math.inf)


def _on(chain: Chain, evidence: Evidence) -> Evidence:
    """The same evidence on `chain`, with G looked at afresh."""
    old, route, observed = evidence.observation, evidence.route, None
    if old is not None:
        measured = old.observe, old.noise_std, old.likelihood, old.tilt, chain.context
        observed = partial(Observation, chain.dynamics, old.pool, *measured)
    return Evidence.of(chain, observed, evidence.is_series, route and replace(route, chain=chain))


def _along(model: Model, xs: Tensor | None) -> Model:
    has_forecast = isinstance(model.control.guide, ForecastGuide) and xs is not None
    return (
        with_forecast(model, xs, make_generator(0, xs.device)) if has_forecast and xs is not None else model
    )


def typical_paths(model: Model) -> Tensor:
    """Those that its guide should be fitted along."""
    dynamics, generator = model.dynamics, make_generator(0, model.dynamics.like.device)
    num = max(8, min(GUIDE_PATHS, paths_within_budget(4 * dynamics.K * (dynamics.n + dynamics.d))))
    if model.y is None:
        xs = model.chain.simulate(num, generator, torch.float64)[0]
        return xs[:, xs[-1].isfinite().all(1)]
    history = History(range(dynamics.K + 1), (num * len(model.y), dynamics.n), dynamics.clock)
    log_weights = model.draw(*model.prepared(model.y), num, generator, [history]).log_weights
    weights = normalised(tempered(log_weights, num / 4))
    return history.paths()[:, systematic(weights, num, generator)] if weights.any() else history.paths()
