"""A fitted control with everything needed to sample from it."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torchsde
from torch import Tensor

from ._base.calculus import differentiating
from ._base.errors import FINER
from ._base.inputs import as_tensor, check_count, check_shape
from ._base.limits import check_memory
from ._compile.session import session
from ._compiled import Compiled, compiled
from ._conditions.measurement import Likelihoods
from ._filtering.design import on_short_steps
from ._filtering.filter import run_filter
from ._filtering.result import Filtered
from ._filtering.simulation import simulate
from ._io import bridge as saved
from ._io.folder import read_folder, write_folder
from ._ladder.climbing import Carried, checked
from ._ladder.settings import has_moved, settings
from ._likelihood.check import Checks
from ._likelihood.value import log_likelihood
from ._proposals.control import ControlFunction
from ._proposals.model import Model
from ._proposals.runs import completely
from ._sampling.drawing import Picks, StepCallback
from ._sampling.samples import Samples
from ._sampling.trusted import JUDGED_FROM, MOST_DRAWN, Sampler, is_collapsed
from ._sde.schemes import EULER
from ._sde.torchsde import FlatSDE
from ._training.carrying import like_fitted
from ._training.refitting import around_control, refreshed, regridded, restudied
from ._training.series import Part, adapt
from ._training.setup import Problem, read_y


class Bridge:
    """An SDE conditioned on what was observed. `fit` and `Bridge.from_control` make one.

    Wherever `y` is optional, it defaults to the one that the bridge was fitted to.

    Attributes:
        losses: The training loss of each update. It is empty if the guide alone was enough.
        target: The name of the regression target that `fit` used.
    """

    def __init__(
        self,
        model: Model,
        losses: list[float] | None = None,
        target: str | None = None,
        is_batch: bool = False,
        parts: list[Part] | None = None,
    ) -> None:
        self._model, self.losses, self.target, self._is_batch = model, losses or [], target, is_batch
        self._parts = parts  # The model, made ready for its own y.
        self._checks = Checks()
        self._on_euler: Bridge | None = None
        self._carried: Carried = {}
        self._checked_at = settings(model)  # The parameters may move after the steps were checked.

    @classmethod
    def from_control(
        cls,
        control: ControlFunction,
        sde: Any,
        x0: Any,
        ts: Any,
        observe: Callable[[Tensor], Any],
        *,
        noise_std: Any = 0.0,
        likelihood: Likelihoods | None = None,
        names: Mapping[str, str] | None = None,
        seed: int | None = None,
    ) -> Bridge:
        """Wrap a `control(t, x, y)` that was trained elsewhere, for the Euler chain on `ts`.

        The other arguments are those of `fit`.
        """
        with differentiating():
            return cls(
                around_control(
                    Problem(sde, x0, ts, observe, noise_std, likelihood, names=names), control, seed
                )
            )

    @property
    def ts(self) -> Tensor:
        """The times at which states are returned."""
        return self._model.chain.grid.shown_times

    @property
    def device(self) -> torch.device:
        """That of the states."""
        return self._model.dynamics.like.device

    @property
    def dtype(self) -> torch.dtype:
        """That of the states which your code sees."""
        return self._model.dynamics.like.dtype

    @property
    def compiled(self) -> Compiled:
        """True if your model runs as compiled loops. Printed, it names any line that prevents that."""
        with self._model.running():
            return compiled(self._model if self._model.y is None else self._ready(self._model.data)[0].model)

    @session()
    def sample(
        self,
        y: Any = None,
        num_samples: int = 1,
        *,
        at: Any = None,
        per_subject: Mapping[str, Any] | None = None,
        per_datum: Mapping[str, Any] | None = None,
        interventions: Any = None,
        resample: bool = True,
        generator: torch.Generator | None = None,
        times: Any = None,
        max_paths: int | None = None,
        callback: StepCallback | None = None,
    ) -> Samples:
        """Paths given y, or given each of a batch.

        If some of a batch are refused, the error's attribute `samples` holds the others, with NaN for those.

        Args:
            y: `(k,)` or a batch `(B, k)`. For a series, `(M, k)` or `(B, M, k)`.
            at, per_subject, per_datum: Those of other subjects, as in `fit`, at any times within `ts`.
            interventions: Theirs, if not those that were fitted: as in `fit`, or without `change` as `times`
                or `(times, {name: values})`.
            resample: Correct the paths, so that a plain mean is right. Otherwise exactly `num_samples` are
                drawn, to be used with their `log_weights`.
            generator: The source of all randomness. The default is torch's global state.
            times: Those of `ts` at which to keep the states. The default is all.
            max_paths: How many paths to draw for one y before giving up with an error. The default is
                16 × `num_samples`, and at least 65,536.
            callback: Called as `(k, states)` as the first paths drawn come to `ts[k + 1]`.
        """
        if (other := self._for_others(y, at, per_subject, per_datum, interventions)) is not None:
            options: dict[str, Any] = {"generator": generator, "times": times, "max_paths": max_paths}
            return other.sample(None, num_samples, resample=resample, callback=callback, **options)
        dynamics, num = self._model.dynamics, check_count(num_samples, "num_samples")
        budget = max(16 * num, MOST_DRAWN) if max_paths is None else check_count(max_paths, "max_paths")
        places = range(len(self.ts)) if times is None else nodes_at(self.ts, times)
        data, is_batch = self._read(y)
        values = len(places) * dynamics.n + 8
        check_memory(
            (len(data), num, values), self.dtype, "These samples", "Ask for fewer, keep fewer times="
        )
        bridge = self._accurate_for(data)
        shown = bridge._model.chain.grid.shown
        keep, callback = [shown[place] for place in places], callback and _at_shown(callback, shown)

        def draw(model: Model) -> list[Picks]:
            nonlocal callback
            sampler, callback = Sampler(model, keep, generator, callback, self._is_own(data)), None
            if resample:
                return sampler.corrected(num, budget)
            picks = sampler.weighted(num)
            is_lost = [num >= JUDGED_FROM and not one.tally.size for one in picks]
            rows = torch.arange(len(picks), device=self.device).split(1)
            return [
                one._replace(refusal=sampler.refusal(model.select(row), one.tally)) if lost else one
                for one, row, lost in zip(picks, rows, is_lost)
            ]

        found: dict[int, Picks] = {}
        with self._model.running():
            for part in bridge._ready(data):
                found |= zip(part.rows.tolist(), completely(part.model, draw))
        picks = [found[row] for row in range(len(data))]
        samples = bridge._assembled(picks, data, keep, is_batch)
        if refused := [row for row, one in enumerate(picks) if one.refusal is not None]:
            error = picks[refused[0]].refusal or ValueError()
            if len(picks) > 1:
                error = type(error)(
                    f"{error} Rows {refused!s:.200} of the batch were refused; this error's `samples` has "
                    "the rest."
                )
                error.samples = samples  # type: ignore[attr-defined]
            raise error
        _warn(picks, resample or num < JUDGED_FROM)
        return samples

    @session()
    def log_likelihood(
        self,
        y: Any = None,
        *,
        at: Any = None,
        per_subject: Mapping[str, Any] | None = None,
        per_datum: Mapping[str, Any] | None = None,
        interventions: Any = None,
        num_paths: int | None = None,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """An estimate of log p(y): 0-d, or `(B,)` for a batch.

        It uses the parameters of the SDE, `observe`, `likelihood`, `noise_std` and `x0` as they are now, and
        is differentiable in them. After they have moved far, `refresh` makes it precise again. Where autograd
        would be wrong, as for `sign` or an event, backward takes differences, or refuses if there are too
        many.

        Args:
            at, per_subject, per_datum, interventions: Those of other subjects, as in `sample`.
            num_paths: Exactly this many for each y, so that the exponential is unbiased, with a warning if
                their weights collapse. By default paths are drawn until they can be trusted, as in `sample`.
        """
        num_paths = None if num_paths is None else check_count(num_paths, "num_paths")
        other = self._for_others(y, at, per_subject, per_datum, interventions)
        data, is_batch = self._read(y) if other is None else other._read(None)
        # A training loop chooses its own number of paths, and skips the checks of the steps and the guide.
        bridge = (other or self) if num_paths else (other or self)._accurate_for(data)
        data = data if other is None else bridge._model.data
        with torch.inference_mode(False), self._model.running():
            is_quick = num_paths and (other is not None or not self._is_own(data, 0))
            quick = is_quick and self._parts and like_fitted(bridge._model, self._parts, data.clone())
            parts = quick or bridge._ready(data)
        values = log_likelihood(parts, num_paths, generator, self._is_own(data), self._checks)
        return values if is_batch else values[0]

    @session()
    def filter(
        self,
        y: Any = None,
        *,
        at: Any = None,
        per_subject: Mapping[str, Any] | None = None,
        per_datum: Mapping[str, Any] | None = None,
        interventions: Any = None,
        generator: torch.Generator | None = None,
    ) -> Filtered:
        """The state given the data so far, and each datum's prediction, likelihood and residual.

        The arguments are those of `sample`.
        """
        if (other := self._for_others(y, at, per_subject, per_datum, interventions)) is not None:
            return other.filter(generator=generator)
        self._check_measured("filter")
        data, is_batch = self._read(y)
        bridge = self._accurate_for(data)
        with bridge._model.running():
            answers = run_filter(bridge._model, data, bridge._ready(data), generator)
        return Filtered.of(answers, bridge._model, data, is_batch)

    def simulate(
        self,
        num: int = 1,
        *,
        at: Any = None,
        per_subject: Mapping[str, Any] | None = None,
        per_datum: Mapping[str, Any] | None = None,
        interventions: Any = None,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """New data sets from the model, with the measurement's noise, and no regard to the data that it has.

        They are `(num, M, k)`, or `(num, B, M, k)` for a batch, so that each can be passed as y. For a bridge
        with no series, they are `(num, k)`. Random effects are drawn afresh.

        Args:
            at, per_subject, per_datum, interventions: Another design, as in `sample`. It may go on after the
                last of `ts`. Without `per_subject`, times that all share are for the bridge's own subjects.
        """
        self._check_measured("simulate")
        model, is_batch, num = self._model, self._is_batch, check_count(num, "num")
        rows = len(model.data) if is_batch else 1
        if any(one is not None for one in (at, per_subject, per_datum, interventions)):
            with torch.inference_mode(False), model.running():
                model, has_subjects = restudied(model, None, at, per_subject, per_datum, interventions, True)
                model = on_short_steps(model)
            is_batch, rows = has_subjects or is_batch, len(model.data) if has_subjects else rows
        with model.running():
            data = simulate(model.evidence, rows, num, generator)
        data = model.chain.grid.gathered(data).movedim(2, 0).to(self.dtype)
        return data if is_batch else data[:, 0] if model.evidence.is_series else data[:, 0, 0]

    def refresh(self) -> Bridge:
        """A bridge whose guide and steps fit the parameters as they are now. Nothing is trained."""
        with differentiating(), self._model.running():
            model, parts = refreshed(
                self._model, self._ready(self._model.data) if self._model.evidence.is_series else None
            )
        bridge = Bridge(replace(model, grid_error=None), self.losses, self.target, self._is_batch, parts)
        if model.y is not None:
            bridge = bridge._accurate_for(model.y)
        bridge._checks = self._checks
        return bridge

    def regrid(self, ts: Any) -> Bridge:
        """The same control with other `ts` from t0 to T. Under `method="euler"`, that is another chain."""
        with differentiating(), self._model.running():
            return Bridge(regridded(self._model, ts), self.losses, self.target, self._is_batch)

    def control(self, t: Any, x: Any, y: Any = None) -> Tensor:
        """u `(N, *noise)`, with P u = u, at states `(N, *state)`. `t` and `y` are shared, or one each.

        With `reach`, it is the control of a path that has yet to meet it.
        """
        dynamics, control = self._model.dynamics, self._controller(y)
        x = as_tensor(x, "x").to(dynamics.like)
        x = check_shape(x, "x", (len(x) if x.ndim else 1, *dynamics.state_shape)).flatten(1)
        t = as_tensor(t, "t").to(dynamics.clock)
        if t.shape not in ((), (1,), (len(x),)):
            raise ValueError(f"t must be one time, or have shape ({len(x)},); got {tuple(t.shape)}.")
        first, last = dynamics.ts[0] - dynamics.hs[0] / 2, dynamics.ts[-1] + dynamics.hs[-1] / 2
        if t.min() < first or t.max() > last:
            raise ValueError(
                f"t must lie in [{dynamics.ts[0]:g}, {dynamics.ts[-1]:g}]; got {t.min():g} to {t.max():g}."
            )
        u = x.new_empty(len(x), dynamics.d)
        for time in t.unique().tolist():  # An SDE takes one time in each call.
            rows = (t == time).expand(len(x))
            u[rows] = control(time, x, rows)
        return u.unflatten(1, dynamics.noise_shape)

    def sde(self, y: Any = None) -> torchsde.BaseSDE:
        """dX = (b + σu) dt + σ dB for `torchsde.sdeint`, on flat states. Its paths are not corrected."""
        control = self._controller(y)
        return FlatSDE(
            self._model.dynamics,
            lambda t, x: control(float(t), x, slice(None)),
            self._model.chain.context.holding,
        )

    def to(self, *args: Any, **kwargs: Any) -> Bridge:
        """As `nn.Module.to`, in place and with the SDE. Half precision is for the network's layers only."""
        self._model = saved.moved(self._model, self._model.dynamics.like.to(*args, **kwargs))
        self._parts = None
        self._on_euler, self._carried = None, {}
        return self

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write the folder that `load` and `DegenerateBridgePipeline.from_pretrained` read."""
        write_folder(Path(folder), {"scheduler": saved.scheduler_part(self.ts), "bridge": self._pack()})

    @classmethod
    def load(
        cls,
        folder: str | os.PathLike[str],
        *,
        sde: Any = None,
        observe: Any = None,
        x0: Any = None,
        likelihood: Any = None,
        network: Any = None,
        reach: Any = None,
        stay: Any = None,
        toward: Any = None,
        interventions: Any = None,
    ) -> Bridge:
        """Code is never saved, so pass again what the bridge was fitted with.

        `x0` is needed only if random.
        """
        parts = read_folder(Path(folder))
        if "estimate" in parts:
            raise ValueError(f"{folder} holds an estimate. Load it with Estimate.load, and take its bridge.")
        if "bridge" not in parts:
            raise ValueError(
                f"{folder} holds an image model. Load it with DegenerateBridgePipeline.from_pretrained."
            )
        code = {"sde": sde, "observe": observe, "x0": x0, "likelihood": likelihood, "network": network}
        try:
            return cls._unpack(
                *parts["bridge"],
                code | {"reach": reach, "stay": stay, "toward": toward, "interventions": interventions},
            )
        except (KeyError, TypeError, RuntimeError) as error:
            raise ValueError(f"The model in {folder} is incomplete or does not fit: {error!r}") from error

    def _pack(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        with self._model.running():
            return saved.write(self._model, self.losses, self.target, self._is_batch)

    @classmethod
    def _unpack(cls, config: dict[str, Any], tensors: dict[str, Tensor], code: dict[str, Any]) -> Bridge:
        return cls(*saved.read(config, tensors, code))

    def _read(self, y: Any) -> tuple[Tensor, bool]:
        """`(B, times, k)`, and whether it is a batch."""
        return (
            (self._model.data, self._is_batch)
            if y is None
            else read_y(self._model.evidence, y, self._model.labels)
        )

    def _conditions(self, y: Any) -> tuple[Any, bool]:
        """y as a batch that `sample` takes."""
        data, is_batch = self._read(y)
        is_series, grid = self._model.evidence.is_series, self._model.chain.grid
        return grid.gathered(data) if is_series else data[:, 0], is_batch

    def _check_measured(self, name: str) -> None:
        evidence = self._model.evidence
        if evidence.route is not None or evidence.observation is None or evidence.observation.tilt:
            raise ValueError(
                f"{name} is for a bridge that is given data alone, with no reach, stay or endpoint law."
            )

    def _for_others(self, y: Any, *study: Any) -> Bridge | None:
        """The same control for other subjects, if the `study` differs in any more than y."""
        if all(one is None for one in study):
            return None
        with differentiating(), self._model.running():
            model, is_batch = restudied(self._model, y, *study)
        return Bridge(model, self.losses, self.target, is_batch and (y is not None or self._is_batch))

    def _accurate_for(self, y: Tensor) -> Bridge:
        """With steps that are short enough for y, and their error."""
        is_own, grid = self._is_own(y), self._model.chain.grid
        if has_moved(self._model, self._checked_at):
            fresh = self.refresh()
            self._model, self._parts, self._carried = fresh._model, fresh._parts, {}
            self._checked_at, self._on_euler, grid = fresh._checked_at, None, fresh._model.chain.grid
            is_own = self._is_own(y)
        if is_own and self._model.grid_error is not None:
            return self
        model = checked(self._model, y, None if is_own else self._carried)
        parts = self._parts if model.chain.grid is grid else None
        if not is_own:
            return Bridge(model, self.losses, self.target, self._is_batch, parts)
        self._model, self._parts = model, parts
        return self

    def _is_own(self, y: Tensor, tolerance: float = 1e-6) -> bool:
        own = self._model.y
        return own is not None and own.shape == y.shape and bool(own.isclose(y, tolerance, 0, True).all())

    def _ready(self, y: Tensor) -> list[Part]:
        with torch.inference_mode(False), torch.no_grad():
            if not self._is_own(y, 0):
                return adapt(self._model, y.clone())
            if self._parts is None:
                self._parts = adapt(self._model, self._model.data)
        return self._parts

    def _controller(self, y: Any) -> Callable[[float, Tensor, Any], Tensor]:
        """u at one time, for some rows of a batch of states."""
        if (grid := self._model.chain.grid).steps.scheme != EULER:
            if self._on_euler is None:  # Only there is a step's control that of the SDE.
                steps = grid.steps._replace(scheme=EULER, halvings=max(grid.steps.halvings + 1, 3))
                with differentiating(), self._model.running():
                    self._on_euler = Bridge(regridded(self._model, grid.requested, steps))
            return self._on_euler._controller(y)
        model, data = self._model, self._read(y)[0]
        if model.chain.context.names or model.chain.context.effects or model.chain.change is not None:
            raise ValueError(
                "With per_subject, random effects or interventions, no one SDE has the control. Use sample."
            )
        if model.is_smoothed:
            if len(data) > 1:
                raise ValueError(f"This control is made for one y at a time; got {len(data)}.")
            with model.running():
                model = self._ready(data)[0].model
        route, shown = model.evidence.route, model.shown(data)

        def control(t: float, x: Tensor, rows: Any) -> Tensor:
            if len(shown) not in (1, len(x)):
                raise ValueError(
                    f"y must be one condition, or one for each of the {len(x)} states; got {len(shown)}."
                )
            states = x[rows].double()
            flag = torch.zeros_like(states[:, :1]) if route and route.reach else None
            with model.running():
                return model.control.at(t, states, shown.expand(len(x), -1)[rows], flag).to(x)

        return control

    def _assembled(self, picks: list[Picks], y: Tensor, keep: list[int], is_batch: bool) -> Samples:
        evidence, dynamics = self._model.evidence, self._model.dynamics
        for one in picks:
            if one.refusal is not None:
                one.xs.fill_(math.nan)
        xs = torch.stack([one.xs for one in picks], 1) if len(picks) > 1 else picks[0].xs[:, None]
        marks = torch.stack([one.marks for one in picks])
        if math.isnan(self._model.grid_error or 0) and not all(one.refusal for one in picks):
            warnings.warn(
                "The steps are unchecked, since no path of that check met the condition. To judge them, "
                "compare log p(y) with that of a fit on closer ts.",
                stacklevel=3,
            )

        def each(measure: Callable[[Picks], float]) -> Tensor:
            return dynamics.like.new_tensor([math.nan if one.refusal else measure(one) for one in picks])

        fields = {
            "log_weights": torch.stack([one.log_weights for one in picks]).to(self.dtype),
            "ess": each(lambda one: one.tally.size / one.tally.drawn),
            "log_likelihood": each(lambda one: one.tally.log_likelihood),
            "log_likelihood_se": each(lambda one: one.tally.standard_error),
            "grid_error": each(lambda _: self._model.grid_error or 0.0),
            "energy": marks[..., 0].to(self.dtype),
            "y": (evidence.chain.grid.gathered(y) if evidence.is_series else y[:, 0]).to(self.dtype),
            "num_drawn": torch.tensor([one.tally.drawn for one in picks], device=self.device),
            "num_blown": torch.tensor([one.tally.blown for one in picks], device=self.device),
        }
        if evidence.route and evidence.route.reach:
            fields["reached_at"] = marks[..., 1].to(dynamics.times)
        fields = {name: value if is_batch else value[0] for name, value in fields.items()}
        grid = self._model.chain.grid
        at = None if grid.at is None else grid.at.squeeze(0).clone()
        return Samples(
            grid.drift_clock[keep, 0],
            dynamics.shaped(xs if is_batch else xs[:, 0]),
            at=at,
            labels=self._model.labels,
            subjects=self._model.chain.context.subject_names,
            **fields,
        )


def _warn(picks: list[Picks], is_judged: bool) -> None:
    if not is_judged and any(is_collapsed(one.tally) for one in picks):
        warnings.warn(
            "The weights have collapsed or have a heavy tail, so estimates from these paths cannot be "
            "trusted. Sample with resample=True, which draws more, or fit with this y.",
            stacklevel=3,
        )
    if blown := sum(one.tally.blown for one in picks):
        warnings.warn(
            f"{blown} of {sum(one.tally.drawn for one in picks)} paths blew up, and have weight zero. Check "
            f"that f and g are finite wherever a step can land. {FINER}.",
            stacklevel=3,
        )


def _at_shown(callback: StepCallback, shown: list[int]) -> StepCallback:
    places = {node - 1: place for place, node in enumerate(shown[1:])}
    return lambda k, x: k in places and callback(places[k], x)


def nodes_at(ts: Tensor, times: Any) -> list[int]:
    wanted = as_tensor(times, "times").to(ts).flatten().contiguous()
    nodes = torch.searchsorted((ts[1:] + ts[:-1]) / 2, wanted)
    if (
        not len(nodes)
        or ((ts[nodes] - wanted).abs() > 0.02 * ts.diff().median()).any()
        or (nodes.diff() <= 0).any()
    ):
        raise ValueError(
            f"times must be increasing points of the grid; got {wanted.tolist()}, and the nearest are "
            f"{ts[nodes].tolist()}."
        )
    return nodes.tolist()
