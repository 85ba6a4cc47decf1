"""One call from an SDE with unknowns, and data, to their estimates."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.distributions.constraints import Constraint, positive
from tqdm.auto import tqdm

from .._base.calculus import differentiating
from .._base.deadline import cause, deadline, end_after
from .._base.inputs import as_grid, check_count
from .._base.random import draw_seed, make_generator, systematic
from .._compile.session import session
from .._conditions.measurement import Likelihoods
from .._exits.process import NO_EFFECTS
from .._exits.trials import Exits
from .._fitting import fit_problem
from .._training.setup import Problem, read_y
from .coordinates import Coordinates, PositiveOrFixed
from .correlations import correlation_supports
from .exits import ExitSearch, ExitUnknowns
from .findings import Findings, unfinished
from .maximum import maximise
from .objective import Objective
from .posterior import LEAST_SIZE, Importance, fit_steps, prepare, summarise
from .priors import checked, support
from .result import Estimate, report
from .search import Search
from .unknowns import Unknowns, set_up

_COARSEST_TIME = 2e-3  # Of the span: the rounding of an unknown time, beyond which it cannot be placed.
_MOST_UNKNOWNS = 32  # The observed information takes their square in likelihoods.
_MOST_DRAWS = 10**6
_EFFECT_PATHS, _EFFECT_DRAWS = 2048, 64  # Behind a subject's mean effect, and the θ that share them.


def estimate(
    sde: Any,
    x0: Any,
    ts: Any,
    observe: Callable[[Tensor], Any] | None = None,
    *,
    y: Any = None,
    at: Any = None,
    noise_std: Any = 0.0,
    likelihood: Likelihoods | None = None,
    per_subject: Mapping[str, Any] | None = None,
    per_datum: Mapping[str, Any] | None = None,
    interventions: Sequence[Any] | None = None,
    exits: Exits | None = None,
    random_effects: Sequence[str | Sequence[str]] | Mapping[str | tuple[str, ...], Any] = (),
    priors: Mapping[str, Distribution] | None = None,
    constraints: Mapping[str, Constraint] | None = None,
    method: str | None = None,
    num_draws: int = 1000,
    max_seconds: float | None = None,
    seed: int | None = None,
    progress: bool = True,
    names: Mapping[str, str] | None = None,
) -> Estimate:
    """Estimate every parameter that requires a gradient, from its present value. Yours are left as they are.

    Those of the SDE go by their names in `named_parameters()`. Those of a module passed as `observe`,
    `likelihood` or `x0` have that prefix, and a bare parameter is "noise_std" or "x0". One that a function
    closes over has its variable's name. Ctrl-C returns the best so far. Arguments not listed here are those
    of `fit`.

    Args:
        y: One series `(M, k)`, or `(B, M, k)` for subjects that share the parameters. Without `at`, what was
            observed at the end: `(k,)` or `(B, k)`.
        random_effects: The names of those that are normal between subjects, on their unconstrained scale.
            Each adds the unknown "sd(name)". An inner list is correlated, which adds "corr(a, b)" for each
            pair. A dict as in `fit` says where to start.
        priors: A torch distribution for each parameter, whose support is its constraint. With them the result
            is the posterior, and without them the maximum of the likelihood.
        constraints: From `torch.distributions.constraints`, for any of the parameters.
        num_draws: Of the posterior. Sampling goes on until they are worth about as many independent ones.
        max_seconds: After that long, return the best so far, as on Ctrl-C.
    """
    has_effects = random_effects is not None and len(random_effects) > 0
    if exits is not None:
        if priors is not None or has_effects:
            raise ValueError(NO_EFFECTS)
        problem = Problem(sde, x0, ts, observe, noise_std, likelihood, y, names, at, method=method)
        problem = replace(problem, per_subject=per_subject, per_datum=per_datum, interventions=interventions)
        return _from_exits(problem, exits, constraints, end_after(max_seconds), seed, progress)
    if y is None:
        raise ValueError("estimate needs data: pass y, or exits.")
    num_draws, end = check_count(num_draws, "num_draws"), end_after(max_seconds)
    with torch.inference_mode(False), torch.no_grad(), session():
        problem = Problem(sde, x0, ts, observe, noise_std, likelihood, y, names, at)
        problem = replace(problem, method=method, interventions=interventions)
        problem = problem if at is not None else _as_series(problem)
        problem = replace(problem, per_subject=per_subject, per_datum=per_datum)
        with differentiating():
            # The SDE's first call has a graph, so that any value which it keeps shows its origin.
            replace(problem, method="euler").chain()
        model = set_up(problem)
        with model.running():
            unknowns = Unknowns(
                problem, model, random_effects if has_effects else None, _supports(priors, constraints)
            )
        with tqdm(desc="Estimating", unit=" likelihoods", disable=not progress) as bar:
            generator = make_generator(seed, torch.device("cpu"))
            coordinates, priors = _coordinates(unknowns, priors, constraints, num_draws)
            objective = Objective(unknowns, coordinates, priors, generator, bar)
            with deadline(end):
                findings, importance = _run(objective, num_draws)
        problem_found = replace(unknowns.problem_at(findings.theta), longest=objective.longest_panel)
        fitted = partial(fit_problem, problem_found, draw_seed(generator), progress)
        found = report(objective, findings, importance, num_draws, fitted)
        for name, (mean, sd) in _effects(objective, findings, importance).items():
            found.effects[name], found._effect_sds[name] = mean, sd
    found._is_batch = problem.data(model.evidence)[1]
    for note in found.notes:
        warnings.warn(note, stacklevel=2)
    return found


def _from_exits(
    problem: Problem, exits: Exits, constraints: Any, end: float | None, seed: int | None, progress: bool
) -> Estimate:
    with torch.inference_mode(False), torch.no_grad(), session():
        unknowns = ExitUnknowns(problem, exits)
        coordinates = _coordinates(unknowns, None, constraints, 0)[0]
        with tqdm(desc="Estimating", unit=" likelihoods", disable=not progress) as bar:
            search = ExitSearch(unknowns, coordinates, make_generator(seed, torch.device("cpu")), bar)
            found = search.run(end)
    for note in found.notes:
        warnings.warn(note, stacklevel=3)
    return found


def _as_series(problem: Problem) -> Problem:
    """An observation of the end is a series of one, whose guide needs no training."""
    y, is_batch = read_y(set_up(replace(problem, y=None)).evidence, problem.y)
    return replace(problem, at=as_grid(problem.ts)[-1:], y=y if is_batch else y[0])


def _supports(priors: Any, constraints: Any) -> dict[str, Any]:
    """Those that the user gave. `_coordinates` names any fault in them."""
    if not isinstance(priors, Mapping):
        return dict(constraints) if isinstance(constraints, Mapping) else {}
    return {name: support(prior) for name, prior in priors.items() if isinstance(prior, Distribution)}


def _noise_support(noise: Tensor) -> Any:
    return PositiveOrFixed(noise != 0) if noise.any() and not noise.all() else positive


def _effects(objective: Objective, findings: Findings, importance: Importance | None) -> dict[str, Tensor]:
    if not objective.unknowns.problem.effects:
        return {}
    thetas, generator = findings.theta[None], objective.generator
    if importance is not None:
        rows = systematic(importance.log_weights.softmax(0), _EFFECT_DRAWS, generator)
        thetas = objective.coordinates.theta(importance.u[rows])
    return objective.surface.effects(thetas, _EFFECT_PATHS // len(thetas), draw_seed(generator))


def _check_times(parameters: Mapping[str, Tensor], ts: Tensor) -> None:
    """A search cannot place a time whose roundings are a visible share of `ts`."""
    first, last = float(ts[0]), float(ts[-1])
    for name, one in parameters.items():
        is_coarse = torch.finfo(one.dtype).eps * one.abs() > _COARSEST_TIME * (last - first)
        if (is_coarse & (one >= first) & (one <= last)).any():
            raise ValueError(
                f"{name} seems to be a time, and {one.dtype} is too coarse for it between {first:.10g} and "
                f"{last:.10g}. Use float64, or count time from a nearer origin."
            )


def _coordinates(
    unknowns: Unknowns,
    priors: Mapping[str, Distribution] | None,
    constraints: Mapping[str, Constraint] | None,
    num_draws: int,
) -> tuple[Coordinates, Mapping[str, Distribution] | None]:
    names, parameters = unknowns.names, dict(zip(unknowns.names, unknowns.parameters))
    if len(unknowns.start) > _MOST_UNKNOWNS:
        raise ValueError(
            f"estimate takes at most {_MOST_UNKNOWNS} unknown numbers; got {len(unknowns.start)}, in "
            f"{names!s:.200}. Fix some with requires_grad_(False), or train them with an optimiser on "
            "Bridge.log_likelihood."
        )
    _check_times(parameters, as_grid(unknowns.problem.ts))
    for what, given in {"priors": priors, "constraints": constraints}.items():
        if given is not None and not isinstance(given, Mapping):
            raise TypeError(f"{what} must be a dict by the parameters' names, {names}; got {given!r:.80}.")
        if strangers := [name for name in given or () if name not in names]:
            raise ValueError(f"{what} names {strangers}, but the parameters are {names}.")
    supports = {name: _noise_support(parameters[name]) for name in unknowns.positive}
    supports |= unknowns.supports | _supports(None, constraints)
    supports |= correlation_supports(unknowns.matrices, supports)
    if priors is not None:
        if constraints:
            raise ValueError("Pass priors or constraints, not both: a prior's support is its constraint.")
        if num_draws > _MOST_DRAWS:
            raise ValueError(
                f"num_draws may be at most {_MOST_DRAWS:,}, as each takes a likelihood; got {num_draws:,}."
            )
        priors = checked(priors, parameters)
        supports = {name: support(prior) for name, prior in priors.items()}
    matrices = unknowns.matrices if priors is None else ()
    return Coordinates(parameters, unknowns.start, supports, matrices), priors


def _run(objective: Objective, num_draws: int) -> tuple[Findings, Importance | None]:
    search, importance = Search(objective), None
    try:
        search.run()
        if objective.prior is None:
            return maximise(search), None
        importance, at_peak = prepare(search)
        fit_steps(importance, at_peak)
        importance.run(num_draws)
        return summarise(importance, at_peak), importance
    except KeyboardInterrupt as interrupt:
        if importance is not None and importance.is_worth(LEAST_SIZE):
            return summarise(importance, at_peak, cause(interrupt)), importance
        failure = (
            f"it {cause(interrupt)}. These are the best values so far, with approximate standard errors."
        )
        return unfinished(objective, failure), None
