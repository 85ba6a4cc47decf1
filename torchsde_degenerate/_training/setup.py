"""From a user's problem to an untrained model."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .._base.inputs import as_conditions, as_data, as_grid, check_choice
from .._base.limits import LARGEST_STATE
from .._base.naming import keywords
from .._base.random import draw_seed, seeded
from .._base.substitution import changed, tensors_in
from .._compile.tracer import storage
from .._conditions.data import as_series, with_error_bars
from .._conditions.effects import read_effects
from .._conditions.evidence import Evidence, check_read
from .._conditions.interventions import FIXED_TIMES, Interventions, read_values
from .._conditions.labels import entries, is_listed
from .._conditions.measurement import NOISE, Likelihoods, as_noise
from .._conditions.observation import Observation, Pool, call_observe
from .._conditions.route import Route, check_off_barrier, make_route
from .._conditions.rows import check_pairing
from .._conditions.study import Study, code_owners, read_data, with_events
from .._conditions.subjects import (
    Times,
    are_own_times,
    check_column_order,
    column_labels,
    find_tensor,
    read_times,
)
from .._guides.forecast_fit import GUIDE_PATHS, fit_forecast
from .._proposals.control import Control
from .._proposals.model import DEFENSIVE, Model
from .._proposals.network import standardised
from .._sde.chain import Chain
from .._sde.context import Context, Table
from .._sde.effects import Effect
from .._sde.first_steps import first_steps
from .._sde.grid import Grid, Steps
from .._sde.modes import few_threads, simulating
from .._sde.schemes import EULER
from .._sde.start import Start
from .trial import Trial, check_resolution, needs_projection, try_paths

_MOST_RESHAPED = 4  # Channels of noise whose covariance a network learns. With more, that is mostly noise.
_SMALL_STATE, _NARROW = 8, 32  # For one y of so small a state, a wider network is slower and no better.
_LATE_PATHS, _LATE_TIMES = 64, 8  # Enough for an atom to repeat, and few beside the ordinary trial states.
_MOST_GROWTH = 1e3  # Late states this much larger than early ones are blowing up, which data would prevent.


@dataclass
class Problem:
    """What the user gives."""

    sde: Any
    x0: Any
    ts: Any
    observe: Callable[[Tensor], Any] | None
    noise_std: Any = 0.0
    likelihood: Likelihoods | None = None
    y: Any = None
    names: Mapping[str, str] | None = None
    at: Any = None
    reach: Callable[[Tensor], Any] | None = None
    stay: Callable[[Tensor], Any] | None = None
    toward: Callable[[Tensor], Any] | None = None
    tilt: bool = False
    method: str | None = "euler"
    steps: Steps | None = None  # In place of those that `method` chooses.
    longest: float = math.inf  # The longest panel that is worth trying, if earlier work has shown one.
    per_subject: Mapping[str, Any] | None = None
    per_datum: Mapping[str, Any] | None = None
    interventions: Any = None
    effects: Sequence[Effect] = ()
    pinned: Table = Table()  # Values that stand in for the user's parameters.
    _noises: tuple[Any, Any] = field(default=(None, None), repr=False)  # As a tensor, and with its labels.
    _reading: tuple[tuple[Any, ...], Study] | None = field(default=None, repr=False)  # And what it is of.

    def __post_init__(self) -> None:
        """The noise becomes one tensor for all copies of this problem, so that `per_subject` can name it."""
        if not isinstance(self.noise_std, Tensor) and not is_listed(self.noise_std):
            given = 0.0 if self.noise_std is None else self.noise_std
            self.noise_std = as_data(given, "noise_std")
            self._noises = self.noise_std, given

    def chain(self) -> tuple[Chain, tuple[int, ...]]:
        """The chain, and the grid points at which it is observed."""
        has_route = self.reach is not None or self.stay is not None
        if not callable(self.observe) and not (self.observe is None and has_route):
            raise TypeError(
                f"observe must be a function, like lambda x: x[:, :1], unless there is reach= or stay=; got "
                f"{self.observe!r:.80}."
            )
        if self.observe is None and any(part is not None for part in (self.y, self.at, self.likelihood)):
            raise ValueError("y, at and likelihood describe an observation, so they need observe.")
        if self.y is None and self.observe is not None and (has_route or self.at is not None):
            raise ValueError("With at=, reach= or stay=, the bridge is fitted to given data. Pass y.")
        if (self.per_subject is not None or self.per_datum is not None) and (self.at is None or has_route):
            raise ValueError("per_subject and per_datum describe a series: pass at=, and no reach= or stay=.")
        ts, study, (times, change, values) = as_grid(self.ts), self._study, self._interventions
        if study is not None:
            at, acts = study.at.values, study.interventions
        elif are_own_times(times, None):
            raise ValueError("interventions has times for each subject, so the data need at=.")
        else:
            at, acts = None, None if times is None else read_times(ts, times, "interventions")
        with changed(*self.pinned):
            start = Start(self.x0, self.sde, context=Context(effects=self.effects, pinned=self.pinned))
            if study is not None:
                start = start.within(study.context(start.context, self._owners(start), start.example))
            elif acts is not None:
                start = start.within(
                    with_events(start.context, read_values(values, acts, times), start.example)
                )
            chain_on = partial(Chain.on, sde=self.sde, start=start, names=self.names, change=change)
            grid = Grid(ts, at, self.steps or self._steps(chain_on, ts, at), acts and acts.values)
            return chain_on(grid), grid.nodes

    @property
    def _study(self) -> Study | None:
        """The tables are read once. Copies of this problem share that, whatever becomes of the user's."""
        if self.at is None:
            return None
        noise = self._noises[1] if self.noise_std is self._noises[0] else self.noise_std
        given = self.at, self.y, self.per_subject, self.per_datum, self.interventions, noise
        if self._reading is None or any(new is not old for new, old in zip(given, self._reading[0])):
            self._reading = given, Study.read(as_grid(self.ts), *given[:4], self._interventions, noise)
        return self._reading[1]

    @property
    def _interventions(self) -> Interventions:
        return Interventions.of(self.interventions)

    @property
    def _has_error_bars(self) -> bool:
        """Whether `noise_std` has a value for each datum of each subject."""
        return self._study is not None and self._study.at.labels is not None and is_listed(self.noise_std)

    @property
    def _noise(self) -> Tensor:
        noise = 0.0 if self._has_error_bars else self.noise_std
        return noise if isinstance(noise, Tensor) else as_data(noise, "noise_std")

    def _owners(self, start: Start) -> dict[str, Any]:
        return code_owners(
            self.sde, self.observe, self.likelihood, self._noise, start.x0, self._interventions.change
        )

    def with_effects(
        self, given: Any, named: Mapping[str, Tensor] | None = None, supports: Mapping[str, Any] | None = None
    ) -> Problem:
        """With the user's `random_effects`, among the model's tensors or those that are `named`."""
        start, study = Start(self.x0, self.sde), self._study
        if study is None:
            raise ValueError("random_effects describe a series: pass at=.")
        owners, named = self._owners(start), named or {}
        covariates = study.context(start.context, owners, start.example).by_subject.tensors

        def find(name: str) -> Tensor:
            return named[name] if name in named else find_tensor(name, owners, "random_effects")

        effects = read_effects(given, find, covariates, self._noise, supports or {})
        if any(
            storage(one) == storage(effect.tensor)
            for one in tensors_in(self._interventions.times)
            for effect in effects
        ):
            raise ValueError(FIXED_TIMES)
        # A start that was given as numbers has become a tensor, which an effect may name.
        x0 = start.x0 if any(effect.tensor is start.x0 for effect in effects) else self.x0
        return replace(self, x0=x0, effects=effects)

    def _steps(self, chain_on: Callable[[Grid], Chain], ts: Tensor, at: Tensor | None) -> Steps:
        if self.method is not None:
            check_choice(self.method, "method", [EULER.name, None])
        if self.method is not None or hasattr(self.sde, "check_grid"):  # It stands for a discrete chain.
            return Steps()
        chain = chain_on(Grid(ts[[0, -1]]))
        with self._running(chain):
            steps = first_steps(chain_on, ts, at, self._exact_values(chain))
        return steps._replace(
            halvings=max(steps.halvings, int(math.log2(max(1, steps.longest / self.longest))))
        )

    def _exact_values(self, chain: Chain) -> int:
        """At most how many a datum has."""
        if self.observe is None or self.tilt or callable(self.likelihood) or not self._may_be_exact(chain):
            return 0
        return self._first_values(chain).shape[1]

    def _may_be_exact(self, chain: Chain) -> bool:
        return not callable(self.likelihood) and not chain.context.all_of(NOISE, self._noise).all()

    def _first_values(self, chain: Chain) -> Tensor:
        """G at a few starts."""
        x, context = chain.start.draw(3, torch.Generator().manual_seed(0)), chain.context
        observe: Any = self.observe
        names = keywords(observe, context.by_datum)
        observe = partial(observe, **dict(zip(names, context.datum(names, None, None, x))))
        return call_observe(observe, chain.dynamics.shown(x)).double()

    @contextmanager
    def _running(self, chain: Chain) -> Iterator[None]:
        likelihoods = self.likelihood if isinstance(self.likelihood, list | tuple) else [self.likelihood]
        functions = self.observe, self.reach, self.stay, self.toward, chain.change, *likelihoods
        with changed(*self.pinned), simulating(chain.dynamics, *functions), few_threads(chain.dynamics):
            yield

    def set_up(self, chain: Chain, nodes: tuple[int, ...], generator: torch.Generator) -> tuple[Model, Trial]:
        """A model with no guide or network yet."""
        with self._running(chain):
            route = make_route(chain, self.reach, self.stay, self.toward)
            self._checked_noise(chain)
            trial = try_paths(chain, generator, nodes[-1] if self.at is not None and route is None else None)
            if self.at is not None and self._may_be_exact(chain):
                trial = _with_late_states(trial, chain, nodes[-1])
            projects = needs_projection(chain, trial.xs)
        return self.model(chain, trial.pool, route).steered(projects=projects), trial

    def model(self, chain: Chain, pool: Pool, route: Route | None = None) -> Model:
        """As `set_up`, given trial states."""
        dynamics, is_series, is_new = chain.dynamics, self.at is not None, not chain.context.dependences
        with self._running(chain):
            noise_std = self._checked_noise(chain)
            measured = self.observe, noise_std, self.likelihood, self.tilt, chain.context
            observed = None if self.observe is None else partial(Observation, dynamics, pool, *measured)  # type: ignore[arg-type]
            evidence = Evidence.of(chain, observed, is_series, route)
            if (observation := evidence.observation) is not None:
                is_numeric = observation.dtype.is_floating_point and not self.tilt
                if observation.is_constant.all() and is_numeric and not is_series:
                    raise ValueError(
                        f"observe is constant: it gave {observation.g[0, :8].tolist()} on every trial path, "
                        "far-flung ones too. Observe something that the noise affects, or for a rare event "
                        "return a bool."
                    )
            if chain.context.names and is_new:
                check_read(chain.context, evidence.probes())
            check_resolution(chain, pool, observation)
            y = None if self.y is None and observation is not None else self.data(evidence)[0]
            if y is not None and len(y) > 1 and (not is_series or route is not None):
                raise ValueError(f"fit tunes to one y; got {len(y)}. Leave y out to serve many.")
            if route is not None and observation is not None and y is not None:
                check_off_barrier(route, observation, y[0, -1])
        return Model(
            evidence, Control(chain, None), y, shares=DEFENSIVE, labels=column_labels(self.at, self.y)
        )

    def data(self, evidence: Evidence) -> tuple[Tensor, bool]:
        return read_y(evidence, self.y if self._study is None else self._study.y)

    def _checked_noise(self, chain: Chain) -> Any:
        """Faults of shape are named before any path is drawn."""
        if self.observe is None:
            return 0.0
        g, noise, study = self._first_values(chain), self._noise, self._study
        if self.y is not None and not callable(self.likelihood):
            if study is None:
                as_conditions(self.y, g.shape[1], g)
            else:
                y = as_series(study.y, study.at.values.shape[1], g.shape[1], g.device)[0]
                noise = with_error_bars(noise, y)
        is_scored = callable(self.likelihood) or bool(self.likelihood and all(self.likelihood))
        times = len(chain.grid.nodes) if study is not None and chain.grid.subjects == 1 else None
        if as_noise(noise, g, times).any() and is_scored:
            raise ValueError("Pass noise_std or likelihood, not both, or put None in a list of likelihoods.")
        return noise if noise.requires_grad or chain.context.varies(NOISE) else noise.clone()


def _with_late_states(trial: Trial, chain: Chain, last_node: int) -> Trial:
    """With states from after a short trial among its far-flung ones. Atoms and relations change with time."""
    first, (states, usual) = len(trial.xs) - 1, trial.pool
    x, generator = trial.xs[-1, :_LATE_PATHS], torch.Generator(states.device).manual_seed(0)
    every, found = math.ceil((last_node - first) / _LATE_TIMES), [states]
    limit = _MOST_GROWTH * (1 + states[:usual].abs().max())
    for k in range(first, last_node, max(every, 1)):
        x = chain.walked(x, range(k, min(k + every, last_node)), generator)
        if not len(x := x[(x.abs() <= limit).all(1)]):
            break
        found.append(x)
    return trial._replace(pool=Pool(torch.cat(found), usual))


def read_y(evidence: Evidence, y: Any, labels: tuple[str | None, ...] = ()) -> tuple[Tensor, bool]:
    """The user's y as `(B, times, k)`, and whether it is a batch. `labels` are a fitted model's."""
    check_column_order(y, labels)
    like, observation = evidence.chain.dynamics.like, evidence.observation
    if observation is None:
        if y is not None:
            raise ValueError("This bridge observes nothing, so it takes no y. Pass num_samples by name.")
        return like.new_zeros(1, 1, 1, dtype=torch.float64), False
    if evidence.is_series:
        grid, context = evidence.chain.grid, evidence.chain.context
        at = Times(grid.at if grid.at is not None else grid.ts[None, -1:])
        split = {"y": entries(y, "y")} if context.size > 1 else {}
        given, y = y, read_data(at, split["y"], context.labels) if split else y
        check_pairing({"y": given}, split, at.values, context.labels)
        y, is_batch = as_series(y, at.values.shape[1], observation.k, like.device)
        return grid.spread_out(y), is_batch
    rows, is_batch = as_conditions(y, observation.k, like)
    return rows[:, None], is_batch


def with_forecast(
    model: Model, xs: Tensor, generator: torch.Generator | None, bandwidth: float = 0.0
) -> Model:
    """With the guide to its one observation fitted along `xs`. The columns that it steers stay the same."""
    evidence = model.evidence
    if evidence.observation is None or evidence.is_series:
        return model
    columns = getattr(model.control.guide, "columns", None)
    columns = evidence.continuous_columns(model.y) if columns is None else columns
    guide = fit_forecast(
        model.chain, evidence.observation, columns, xs[:, :GUIDE_PATHS], generator, bandwidth
    )
    return model.steered(guide=guide)


def with_networks(
    model: Model,
    xs: Tensor,
    y: Tensor,
    generator: torch.Generator,
    own: nn.Module | None,
    reshapes: bool = True,
) -> Model:
    """With fresh networks, standardised on the paths `xs` and their conditions `y` `(N or 1, k)`."""
    dynamics, guide, route = model.dynamics, model.control.guide, model.evidence.route
    has_effects = dynamics.n > dynamics.size
    shown = dynamics.ts, xs if has_effects else dynamics.shaped(xs), y
    extra, dtype = 0 if guide is None else guide.num_inputs, dynamics.like.dtype
    d, flags = dynamics.d, route is not None and route.reach is not None
    options: dict[str, Any] = {"extra": extra + flags, "own": own}
    if dynamics.n <= _SMALL_STATE and y.shape[0] == 1:
        options["width"] = _NARROW
    if own is None and d <= _MOST_RESHAPED:
        options["reshaping"] = d * (d + 1) // 2 * reshapes
    elif own is None and guide is not None and dynamics.diagonal and d <= LARGEST_STATE and not has_effects:
        options |= {"extra": extra + flags + 2 * d, "reshaping": d, "by_channel": True}
    with seeded(draw_seed(generator)):
        network = standardised(*shown, dynamics.noise_shape, dtype, **options).eval()
        scorer = None
        if model.chain.start.random and not model.is_smoothed:
            scorer = standardised(*shown, (1,), dtype, extra=extra, depth=2).eval()
    for made in (network, scorer):
        if made is not None and made.own is None:
            for part in made.children():
                part.float()  # A proposal needs no more digits, and float64 is three times slower.
    return replace(model.steered(network=network), scorer=scorer)
