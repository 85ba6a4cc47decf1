"""One call from an SDE and what is known of its path to a `Bridge`."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from tqdm.auto import tqdm

from ._base.calculus import differentiating
from ._base.deadline import cause, deadline, end_after
from ._base.inputs import check_count, check_positive
from ._base.random import make_generator
from ._bridge import Bridge
from ._compile.session import session
from ._conditions.measurement import Likelihoods
from ._exits.bridge import ExitBridge
from ._exits.trials import Exits
from ._ladder.grid_plan import GridPlan
from ._paper.targets import check_target
from ._proposals.model import Model
from ._sde.schemes import EULER
from ._training.regression import Trainer
from ._training.schedule import Schedule
from ._training.setup import Problem
from ._training.trial import Trial

StateFunction = Callable[[Tensor], Any]

_BATCH = 1024
_ESS_FOR_A_LAW = 0.9  # There the control itself is what is wanted.
_RATE_FOR_ALL, _RATE_FOR_ONE, _RATE_FOR_OWN = 2e-2, 2.5e-2, 2e-3


def fit(
    sde: Any,
    x0: Any,
    ts: Any,
    observe: StateFunction | None = None,
    *,
    noise_std: Any = 0.0,
    likelihood: Likelihoods | None = None,
    y: Any = None,
    at: Any = None,
    per_subject: Mapping[str, Any] | None = None,
    per_datum: Mapping[str, Any] | None = None,
    interventions: Sequence[Any] | None = None,
    random_effects: Mapping[str | tuple[str, ...], Any] | None = None,
    reach: StateFunction | None = None,
    stay: StateFunction | None = None,
    toward: StateFunction | None = None,
    exits: Exits | None = None,
    method: str | None = None,
    ess: float | None = None,
    max_seconds: float | None = None,
    seed: int | None = None,
    progress: bool = True,
    target: str | None = None,
    window: float | None = None,
    network: nn.Module | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    names: Mapping[str, str] | None = None,
) -> Bridge:
    """Condition `sde` on Y = observe(X) + noise, at the end or at the times `at`, and on `reach` and `stay`.

    Ctrl-C returns what has been learned so far.

    Args:
        sde: A torchsde SDE of any noise type, Itô or Stratonovich.
        x0: One state, a callable `num -> (num, *state)`, a torch distribution, or a function of no
            arguments that returns a state or a distribution.
        ts: The times at which states are returned. The start and the end are enough.
        observe: G, from `(N, *state)` to `(N, k)` or `(N,)`. A bool or integer result is an event. It is
            optional with `reach` or `stay`.
        noise_std: The Gaussian noise on Y: one number, `(k,)`, or for a series `(M, k)`. Zero means exact.
        likelihood: In place of `noise_std`: a function from G's values to the torch distribution of Y.
            Or a list with one for each column, which it gets as `(N,)`; `None` leaves it to `noise_std`.
        y: Tune the control to this one condition, however rare. By default it serves every likely y. With
            `at`, the series: `(M, k)`, `(M,)` or a batch `(B, M, k)`, with NaN where a value is missing.
        at: The M sorted times of a series. They are added to `ts`, and any `ts` after them is a forecast.
            For subjects with their own times, `at` and `y` hold one array for each, or are a frame's groups.
        per_subject: By the name of a buffer or a fixed parameter, its values `(B, *shape)` for each subject.
        per_datum: By name, values shaped like `at`. Each `observe` or `likelihood` with such an argument
            gets them as `(N, ...)`.
        interventions: `(times, change)`. At each time, after any datum there, x becomes `change(t, x)`.
            The times may be each subject's own. With a third part `{name: values}`, shaped like the times,
            `change` gets each event's own by keyword, as `(N, ...)`. Events at one time apply in order.
        random_effects: `{"c": sd, ("a", "b"): covariance}`. Those tensors are normal between subjects, around
            their present values. `noise_std` is log-normal.
        reach: From states to `(N,)`; it must hold at some time. A bool is judged at the times `ts`. A float
            holds where it is positive, and is also watched between them.
        stay: Likewise; it must hold at all times after the start, or until `reach` is first met.
        toward: From states to `(N,)`, growing as a rare event nears. It affects only efficiency.
        exits: When and how each trial first left a region. Trials are subjects, and may have a series.
            Nothing is trained, so `seed` and `max_seconds` then apply to the bridge's calls.
        method: By default the answer is the SDE's own: the steps are halved until their error is small. With
            "euler" it is that of the Euler chain with one step for each interval of `ts`.
        ess: Train until the ESS is this high, or no longer rises. By default, until sampling is cheap.
        max_seconds: After that long, return what has been learned so far, as on Ctrl-C.
        seed: By default it is drawn from torch's global state. With one, that state is left alone.
        progress: Show a progress bar.
        target, window: Train on this target of `DegenerateBridgeLoss` alone, and so on Euler's chain. They
            apply only without `y`.
        network: Your own `(t, x, y) -> (M, *noise)`, trained in place on standardised inputs, t in [0, 1].
            Its output is scaled and added to a Gaussian guide. A series takes none. The default has three
            layers of 64, or of 32 for one y and a small state.
        steps: The exact number of updates, in place of `ess`.
        batch_size: States in each update. The default is 1,024.
        learning_rate: Adam's first. The default is 0.02; 0.025 with `y`; 0.002 for your own network.
        names: Renamed methods, as in `torchsde.sdeint`.
    """
    problem = Problem(
        sde, x0, ts, observe, noise_std, likelihood, y, names, at, reach, stay, toward, method=method
    )
    problem = replace(problem, per_subject=per_subject, per_datum=per_datum, interventions=interventions)
    if random_effects is not None and len(random_effects):
        if not isinstance(random_effects, Mapping) or any(one is None for one in random_effects.values()):
            raise TypeError(
                "fit takes random_effects with known sizes, as in {'c': sd, ('a', 'b'): covariance}; got "
                f"{random_effects!r:.80}. To learn those, use estimate."
            )
        problem = problem.with_effects(random_effects)
    if exits is not None:
        if any(one is not None for one in (network, steps, batch_size, learning_rate, ess, target, window)):
            raise ValueError("With exits nothing is trained, so leave out the arguments about training.")
        return ExitBridge(problem, exits, seed, max_seconds)
    return fit_problem(
        problem, seed, progress, network, steps, batch_size, learning_rate, ess, target, window, max_seconds
    )


def fit_endpoint_law(
    sde: Any,
    x0: Any,
    ts: Any,
    log_ratio: Callable[[Tensor], Tensor],
    *,
    method: str | None = None,
    ess: float | None = None,
    seed: int | None = None,
    progress: bool = True,
    network: nn.Module | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    names: Mapping[str, str] | None = None,
) -> Bridge:
    """The least-energy control whose endpoint law is the SDE's own times exp(log_ratio(x)) (Theorem 10).

    `log_ratio` maps `(N, *state)` to `(N,)` and need not be normalised: `log_likelihood` reports the log of
    its normaliser. The bridge takes no y, as in `bridge.sample(num_samples=1000)`. The rest is as in `fit`.
    """
    problem = Problem(sde, x0, ts, log_ratio, y=0.0, names=names, tilt=True, method=method)
    ess = _ESS_FOR_A_LAW if ess is None and steps is None else ess
    return fit_problem(problem, seed, progress, network, steps, batch_size, learning_rate, ess)


def fit_problem(
    problem: Problem,
    seed: int | None,
    progress: bool,
    network: nn.Module | None = None,
    steps: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    ess: float | None = None,
    target: str | None = None,
    window: float | None = None,
    max_seconds: float | None = None,
) -> Bridge:
    end = end_after(max_seconds)
    is_for_all = problem.y is None and problem.observe is not None
    window = check_target(target or "projected", window)
    if not is_for_all and (target or window):
        raise ValueError("target and window are for a control that serves every y; leave them or y out.")
    if network is not None and not isinstance(network, nn.Module):
        raise TypeError("network must be an nn.Module. For a finished control, use Bridge.from_control.")
    if network is not None and problem.at is not None:
        raise ValueError(
            "A series takes no network of your own, as its control reads the guide. Leave it out."
        )
    if ess is not None and (check_positive(ess, "ess") > 1 or steps is not None):
        raise ValueError(
            f"ess is a share in (0, 1], and stands in place of steps; got ess={ess}, steps={steps}."
        )
    steps = None if steps is None else check_count(steps, "steps")
    batch_size = _BATCH if batch_size is None else check_count(batch_size, "batch_size")
    usual = _RATE_FOR_OWN if network is not None else _RATE_FOR_ALL if is_for_all else _RATE_FOR_ONE
    rate = check_positive(usual if learning_rate is None else learning_rate, "learning_rate")
    if target or window:  # The paper's targets are those of Euler's chain.
        problem = replace(problem, method=problem.method or EULER.name)
    with differentiating(), session():
        chain = problem.chain()[0]
        if hasattr(problem.sde, "check_cost"):  # A frozen network may be far too slow.
            problem.sde.check_cost(chain.start.example)
        generator = make_generator(seed, chain.dynamics.like.device)
        with tqdm(desc="Fitting", unit="step", disable=not progress) as bar:

            def plan(model: Model, trial: Trial) -> Schedule:
                trainer = Trainer(model, rate, batch_size, steps, bar, generator)
                return Schedule(trainer, trial, ess, network, target, window)

            grids = GridPlan(problem, chain, plan, generator, trains_once=bool(steps or ess))
            try:
                with deadline(end, lambda: grids.schedule):
                    grids.run()
                if not grids.begun.trainer.losses:
                    bar.bar_format = "Fitted in {elapsed}, with no training needed"
            except KeyboardInterrupt as interrupt:
                warnings.warn(
                    f"fit {cause(interrupt)} after {len(grids.begun.trainer.losses)} updates. The bridge's "
                    "samples are still corrected, but may be slow or refused.",
                    stacklevel=3,
                )
            model, schedule = grids.result(), grids.begun
        is_batch = problem.at is not None and problem.data(model.evidence)[1]
        return Bridge(model, schedule.trainer.losses, schedule.target, is_batch, schedule.parts)
