"""How much training a problem gets, and of which kind."""

from __future__ import annotations

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor, nn

from .._base.limits import LARGEST_STATE
from .._guides.forecast import ForecastGuide
from .._guides.smoother_end import EndGuide, fit_end_guide
from .._proposals.defensive import Shares
from .._proposals.model import Model
from . import amortised, intervals, series
from .leaps import with_leaps
from .refining import has_small_sigma, may_refine, pilot_variance, refine
from .refitting import typical_paths
from .regression import Trainer
from .search import search
from .series import Part
from .setup import with_forecast, with_networks
from .shortcuts import guided_if_common, is_exact, likely_efficiency
from .tails import check_start_tail
from .trial import Trial
from .tuning import efficiency, tune

_FORWARD_STEPS = 1300  # For the transported target. The noisier increments get twice as many.
_STEPS_PER_DRAW = 325
_MOST_STEPS, _MOST_SERIES_STEPS = 4500, 3600
_GOOD_FOR_ONE, _GOOD_FOR_ALL = 0.4, 0.8  # The ESS that ends training, unless another is wanted.
_GOOD_GUIDE = 0.5  # The ESS at which training does not begin.
_MANY_VALUES = 5  # Of noise or of y, from which a system counts as large.
_COMPARED = 64  # Trial paths, on which σ is compared.
_LIKELY_OF = 512  # Trial conditions, among which y must be no outlier.
_TYPICAL = 4  # Trial conditions that stand for all, when the steps are chosen.
_KEPT = 0.7  # The share of its ESS that a control must keep on another grid.
_WHOLE_PATHS = 0.1  # The ESS of a series without resampling, from which whole paths can be learned from.
# The relative variance of a weight up to which more compiled paths beat a network: with a guide, and without.
_MOST_COST, _MOST_UNGUIDED_COST = 50.0, 200.0
_RARE_ROUTE = 0.03  # The share of that which a route leaves, below which it must be searched for.


@dataclass
class Schedule:
    """`parts` and `trainer.model` hold a usable result from early on, in case of an interrupt."""

    trainer: Trainer
    trial: Trial
    wanted: float | None
    network: nn.Module | None
    target: str | None
    window: float | None
    parts: list[Part] | None = None

    def run(self, earlier: Sequence[Part] = ()) -> None:
        """A series' `earlier` parts are as for `adapt`."""
        model = self.trainer.model
        if model.evidence.is_series:
            self._series(model.data, earlier)
            return
        if model.y is not None:
            model.evidence.given(model.y)  # Names a y that no landing can hit, before any training.
        is_chosen = any(
            one is not None for one in (self.network, self.trainer.budget, self.target, self.window)
        )
        has_many = model.y is not None and self._has_many_values(model)
        if has_many and self._has_own_dense_noise and (guide := self._smoothed(model.data)):
            self._for_own_dense_noise(guide, model.data)
            return
        self.trainer.model = model = with_forecast(model, self.trial.xs, self.trainer.generator)
        if not is_chosen and is_exact(self.trainer, self.trial.xs, lambda: self._forward.y):
            self.trainer.model = replace(model, shares=Shares())
        elif model.y is None:
            self._for_all()
        elif not is_chosen and (
            guided := guided_if_common(self.trainer, self.trial.xs, self.wanted or _GOOD_GUIDE)
        ):
            self.trainer.model = guided
        elif self._is_likely_in_large_system(model):
            self._for_all_then_one(model.y)
        elif has_many and self._smoothed(model.y):
            self._tune_smoother(model.y)
        else:
            self._for_one(model.y)

    def conditions(self) -> Tensor:
        """Those that the control is for: its y, or some that are likely."""
        y = self.trainer.model.y
        return self._forward.y[:_TYPICAL, None] if y is None else y

    def carried(self, model: Model) -> Model:
        """`model` has the trained control on another grid. It is tuned again if it has lost much by that."""
        trainer, before = self.trainer, self.trainer.model
        trainer.model, self.parts = model, None
        has_network = model.control.network is not None
        if (
            trainer.budget
            or not (has_network or self.wanted)
            or (model.evidence.is_series and model.resamples)
        ):
            return model
        wanted = self.wanted or (_GOOD_FOR_ALL if model.y is None else _GOOD_FOR_ONE)
        enough = min(wanted, 0.97 * trainer.ess) if self.wanted else _KEPT * min(wanted, trainer.ess)
        if model.y is None:
            if has_network and likely_efficiency(trainer, self._forward.y, 512).mean() < enough:
                amortised.refine(trainer, _FORWARD_STEPS, wanted)
            return trainer.model
        if model.evidence.is_series:
            trainer.model = model = series.adapt(model, model.y)[0].model
        count = trainer.paths_per_round(512)
        if before.evidence.early_steps or efficiency(model, model.data, count, trainer.generator) < enough:
            if not has_network:
                paths, shown = typical_paths(model), model.shown(model.data)
                trainer.model = with_networks(model, paths, shown, trainer.generator, None)
            tune(trainer, model.data, _MOST_STEPS if self.wanted else _FORWARD_STEPS, wanted)
        return trainer.model

    def finish(self, model: Model) -> None:
        """On the grid of `model`, which has the trained control."""
        if model.chain.grid is self.trainer.model.chain.grid:
            self.trainer.model = model
        else:
            self.carried(model)
        if self.trainer.model.leaps is None and not self.parts:
            self.trainer.model = with_leaps(self.trainer.model, self.trainer.generator)

    def _is_likely_in_large_system(self, model: Model) -> bool:
        """With many channels, the SDE's own paths teach more than weighted ones, if they come near y."""
        guide, dynamics = model.control.guide, model.dynamics
        if dynamics.d < _MANY_VALUES or not isinstance(guide, ForecastGuide) or model.evidence.route:
            return False
        if not (guide.is_additive or dynamics.diagonal) or len(guide.columns) < model.evidence.observed.k:
            return False
        some = self._forward.y[:_LIKELY_OF]
        start = model.chain.transition(0, self.trial.xs[0, :1].expand(len(some) + 1, -1))
        surprises = guide.surprise(0, start, torch.cat([model.data[0], some]))[0].square().sum(1)
        return bool(surprises[0] < surprises[1:].quantile(0.99)) and not self.trainer.budget

    def _for_all_then_one(self, y: Tensor) -> None:
        trainer, wanted = self.trainer, self.wanted or _GOOD_FOR_ALL
        trainer.model = replace(trainer.model, y=None)
        self._for_all(refines=False)
        trainer.model = model = replace(trainer.model, y=y)
        count = trainer.paths_per_round(1024)
        if (before := efficiency(model, y, count, trainer.generator)) < wanted:
            weights = copy.deepcopy(model.control.learned.state_dict())
            tune(trainer, y, _MOST_STEPS if self.wanted else _FORWARD_STEPS, wanted)
            if efficiency(model, y, count, trainer.generator) < before:
                model.control.learned.load_state_dict(weights)

    def _has_many_values(self, model: Model) -> bool:
        """So many that no path comes near y by chance, which a search needs."""
        observation = model.evidence.observation
        if observation is None or model.evidence.route or self.network is not None:
            return False
        is_unfolded = bool(observation.is_affine.all())  # A smoother follows one mode.
        return observation.g.shape[1] >= _MANY_VALUES and is_unfolded and model.dynamics.n <= LARGEST_STATE

    @cached_property
    def _has_own_dense_noise(self) -> bool:
        dynamics = self.trainer.model.dynamics
        return not dynamics.diagonal and not dynamics.is_additive(self.trial.xs[:, :_COMPARED])

    def _smoothed(self, y: Tensor) -> EndGuide | None:
        """Give the model a smoother for y, if one can be fitted."""
        if (guide := fit_end_guide(self.trainer.model.evidence, y)) is not None:
            self.trainer.model, self.target = self.trainer.model.steered(guide=guide), "projected"
        return guide

    def _for_own_dense_noise(self, guide: EndGuide, y: Tensor) -> None:
        """A path costs n³ a step, and a network would see too few. So it is tuned only on request."""
        trainer, model, wanted = self.trainer, self.trainer.model, self.wanted or _GOOD_FOR_ONE
        is_good = has_small_sigma(model) and pilot_variance(model, trainer.generator) < -math.log(wanted)
        if not trainer.budget and not is_good and may_refine(model, guide, self.trial.xs):
            refine(trainer, guide, wanted)
        if trainer.budget or (self.wanted and efficiency(trainer.model, y, 256, trainer.generator) < wanted):
            self._tune_smoother(y)

    def _tune_smoother(self, y: Tensor) -> None:
        trainer, model = self.trainer, self.trainer.model
        paths = intervals.around_reference(model)
        trainer.model = with_networks(model, paths, model.shown(y), trainer.generator, None)
        tune(trainer, y, trainer.budget or _MOST_STEPS, self.wanted or _GOOD_FOR_ONE)

    @cached_property
    def _forward(self) -> amortised.Forward:
        return amortised.observed(self.trainer.model, self.trial.xs, self.trial.dB, self.trainer.generator)

    def _for_all(self, refines: bool = True) -> None:
        trainer, forward = self.trainer, self._forward
        generator, evidence = trainer.generator, trainer.model.evidence
        evidence.given(forward.y[:1, None])  # Names a G that no landing can hit, before any training.
        reshapes = self.wanted is not None or trainer.model.control.guide is None
        trainer.model = with_networks(trainer.model, forward.xs, forward.y, generator, self.network, reshapes)
        is_named = self.target is not None or self.window is not None
        self.target, target = amortised.choose_target(trainer.model, forward, self.target, self.window)
        is_transported, budget = self.target == "transported", trainer.budget
        first = _FORWARD_STEPS if is_transported else 2 * _FORWARD_STEPS
        if budget is not None:
            first = budget if is_named else 1 + budget // 2
        amortised.train_forward(trainer, target, first, _STEPS_PER_DRAW)
        wanted = self.wanted or _GOOD_FOR_ALL
        if budget is not None:
            amortised.refine(trainer, budget - first, wanted)
        elif refines and not is_named:
            trainer.report(ess := float(likely_efficiency(trainer, forward.y, 512).mean()))
            if ess < wanted:
                amortised.refine(trainer, 2 * _FORWARD_STEPS, wanted)

    def _for_one(self, y: Tensor) -> None:
        trainer, self.target = self.trainer, "projected"
        check_start_tail(trainer.model, trainer.generator)
        search(trainer, y, self.trial.xs, self.network)
        steps = _MOST_STEPS if trainer.budget is None else trainer.budget - len(trainer.losses)
        tune(trainer, y, steps, self.wanted or _GOOD_FOR_ONE)
        trainer.model = with_leaps(trainer.model, trainer.generator)

    def _series(self, y: Tensor, earlier: Sequence[Part]) -> None:
        trainer = self.trainer
        self.parts = parts = series.adapt(trainer.model, y, earlier=earlier)
        guided = [part.model for part in parts if part.model.control.guide is not None]
        if self._needs_search(parts[0].model):
            # The twist knows nothing of the route, so whole paths are weighted.
            self.parts = None
            trainer.model = replace(parts[0].model, resamples=False, shares=trainer.model.shares)
            self._for_one(y)
        elif guided and (any(map(_needs_network, parts)) or trainer.budget or self.wanted):
            paths, shown = intervals.around_reference(guided[0]), guided[0].shown(y)[:1]
            network = with_networks(guided[0], paths, shown, trainer.generator, None).control.network

            def steered(model: Model) -> Model:
                return model if model.control.guide is None else model.steered(network=network)

            self.parts = [part._replace(model=steered(part.model)) for part in parts]
            self.target = "projected"
            trainer.model = steered(guided[0])
            intervals.train(
                trainer, [*map(steered, guided)], trainer.budget or _MOST_SERIES_STEPS, self.wanted
            )

    def _needs_search(self, model: Model) -> bool:
        """Whether a series has a route that resampling at its data does not take care of."""
        route = model.evidence.route
        if route is None or route.reach is not None or model.control.guide is None:
            return route is not None
        whole = replace(model, resamples=False)
        free = replace(whole, evidence=replace(model.evidence, route=None))
        with_route, without = (
            efficiency(one, one.data, 1024, self.trainer.generator) for one in (whole, free)
        )
        return bool(without > _WHOLE_PATHS and with_route < _RARE_ROUTE * without)


def _needs_network(part: Part) -> bool:
    if not part.has_poor_guide:
        return False
    most = _MOST_UNGUIDED_COST if part.model.series_guide.is_muted else _MOST_COST
    return part.cost > most or not part.model.dynamics.is_compiled
