"""Making a model ready for given data. For a series, that fits its guide and checks it by short runs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from .._base.errors import FINER, TooCoarse
from .._base.limits import LARGEST_STATE
from .._conditions.evidence import Given
from .._guides.forecast import ForecastGuide
from .._guides.mixture import MixtureGuide
from .._guides.sigma_points import Belief
from .._guides.smoother import SeriesGuide
from .._guides.smoother_fit import Smoother
from .._guides.surprises import explaining
from .._proposals.defensive import Shares
from .._proposals.model import Model
from .._proposals.starts import far_starts
from .intervals import SMOOTH
from .modes import references, with_other_modes
from .pilots import Pilot, run_pilot
from .tails import check_start_tail

CAUTIOUS = Shares(free=0.06, kicked=0.03)
_EXPLORING = Shares(free=0.4, kicked=0.3)  # In a pilot run that looks for modes which the guide lacks.
_PILOT_PATHS, _EXPLORING_PATHS, _DECIDING_PATHS = 512, 1024, 2048
_CHEAP_WORK, _MOST_PATHS = 2**19, 2**14  # Steps of compiled paths that take about 20 ms, and paths in them.
_MOST_WORK = 2**24  # Steps of compiled paths, for a second opinion that is in doubt.
_SUSPICIOUS = 1e-4  # The share of a filter's weight far from the guide, from which other modes are sought.
_MOST_STRAYED = 0.01  # The share of the law that may lie outside the guide's modes.
# Relative variances of the weights, from which something is done. Caution costs little at the start.
_UNEVEN_TOTAL, _UNEVEN_INTERVAL, _UNEVEN_START = 10.0, 0.5, 0.1
_CAUTION_COST = 0.25  # The share by which free paths may raise the variance of a guide that is mostly sound.
_LOST = 2.0  # The shortfall in log Z from which a run has lost the data, and its strays prove nothing.
_AS_GOOD = 1.5  # Times the cost of a mixture, up to which one guide is preferred.
_FLUKE = 0.1  # Of one effective path's share. In a noisy run, strays can gather that much by chance.
_DEARER = 3.0  # Times the cost of a defended guide, up to which a filter with none is preferred as safer.
_HARMLESS_GAP, _CHANCE_SDS = 0.1, 4  # Two runs' log Z must differ by the first, plus the second in sds.


class Part(NamedTuple):
    """The model for those `rows` of y, and whether its guide alone leaves much to gain."""

    rows: Tensor
    model: Model
    has_poor_guide: bool = False
    cost: float = 0.0  # The relative variance of a path's weight.


def adapt(
    model: Model, y: Tensor, negligible: float = _SUSPICIOUS, earlier: Sequence[Part] = ()
) -> list[Part]:
    """`model`, made ready to sample `y` `(B, times, k)`. It depends on no seed.

    Further modes are left to free paths if they hold a `negligible` share of the law. Those of `earlier`
    parts for the same y, on other steps or at other parameters, are looked for again.
    """
    parts = [Part(rows, model.for_rows(y, rows)) for rows in model.evidence.alike(y)]
    if not model.evidence.is_series:
        return [_for_end(model, part) for part in parts]
    return adapt_series(parts, negligible, earlier)


def adapt_series(parts: Sequence[Part], negligible: float, earlier: Sequence[Part]) -> list[Part]:
    """As `adapt`, for `parts` that may each have their own steps."""
    known = {
        tuple(one.rows.tolist()): one.model
        for one in earlier
        if isinstance(one.model.control.guide, MixtureGuide)
    }
    return [_guided(one.rows, one.model, negligible, known.get(tuple(one.rows.tolist()))) for one in parts]


def _for_end(fitted: Model, part: Part) -> Part:
    model = part.model
    if model.is_smoothed and not torch.equal(fitted.data, model.data):
        return part._replace(model=model.aimed(model.data))
    # A control that steers onto a value would miss most of the paths that rest on an atom there.
    guide = model.control.guide
    if not isinstance(guide, ForecastGuide) or not any(map(len, guide.observation.atoms)):
        return part
    if torch.isin(guide.columns, model.evidence.continuous_columns(model.y)).all():
        return part
    return part._replace(model=replace(model.steered(guide=None, network=None), scorer=None))


def refreshed(part: Part) -> Part:
    """With the guide brought up to date with the SDE's parameters, and everything else as it was."""
    model, guide = part.model, part.model.control.guide
    if not isinstance(guide, SeriesGuide):
        return part
    smoother = _smoother(model, model.evidence.given(model.data))
    fresh = guide.with_modes([smoother.refit(mode) or smoother.fit() or mode for mode in guide.modes])
    return part._replace(model=model.steered(guide=fresh.muted() if guide.is_muted else fresh))


def _smoother(model: Model, given: Given) -> Smoother:
    return Smoother(model.chain, model.evidence.observed, given.sites(), len(model.data))


def _guided(rows: Tensor, model: Model, negligible: float, earlier: Model | None) -> Part:
    given, generator = model.evidence.given(model.data), torch.Generator(rows.device).manual_seed(0)
    bare = replace(model.steered(guide=None, network=None), shares=Shares(), uneven_nodes=frozenset())
    if not given.sites():
        return Part(rows, model.steered(guide=None) if model.evidence.route else bare)
    if model.dynamics.n > LARGEST_STATE:
        raise ValueError(
            f"A series needs a state of at most {LARGEST_STATE} numbers; got {model.dynamics.n}."
        )
    smoother = _smoother(model, given)
    if (guide := smoother.fit()) is None:
        raise TooCoarse(
            "The SDE blows up on its way through these data, so no guide could be fitted. Check the units "
            f"of y. {FINER}."
        )
    bare = replace(bare.steered(guide=guide), evidence=replace(model.evidence, route=None), resamples=True)
    check_start_tail(bare, generator)
    pilot = explorer = run_pilot(bare, _PILOT_PATHS, generator)
    if not _is_linear(bare, given):
        pilot, explorer = _explored(pilot, smoother, negligible, generator, earlier)
        explorer = _second_opinion(pilot, explorer, given, generator)
    is_poor = pilot.cost > max(_UNEVEN_TOTAL, SMOOTH * len(pilot.costs))
    if has_poor_guide := is_poor or _lacks_a_mode(pilot, explorer, max(negligible, _MOST_STRAYED)):
        chosen = _safest(pilot, explorer, generator)
        if len(lost := (chosen.log_z == -math.inf).nonzero()):
            row = int(lost[0])
            cause = model.evidence.impossible(int(chosen.bottleneck[row]), int(rows[row]), row)
            raise (
                TooCoarse(f"{cause} Paths also blew up. {FINER}.") if chosen.has_blown else ValueError(cause)
            )
        best, cost = chosen.model, chosen.cost
    else:
        uneven_nodes = frozenset(node for node, cost in pilot.costs.items() if cost > _UNEVEN_INTERVAL)
        if (
            model.chain.start.is_drawn
            and explorer is not pilot
            and next(iter(pilot.costs.values()), 0) > _UNEVEN_START
        ):
            uneven_nodes |= {0}
        has_poor_guide = len(pilot.model.series_guide.modes) > 1
        shares = _caution(pilot, given) if uneven_nodes - {0} else Shares()
        shares = CAUTIOUS if has_poor_guide or _lacks_a_mode(pilot, explorer) else shares
        best, cost = replace(pilot.model, uneven_nodes=uneven_nodes, shares=shares), pilot.cost
    evidence = replace(model.evidence, early_steps=best.evidence.early_steps)
    best = best.steered(network=model.control.network)
    if not model.resamples:  # It was trained on whole paths.
        best = replace(best, shares=model.shares, uneven_nodes=frozenset(), resamples=False)
    return Part(rows, replace(best, evidence=evidence), has_poor_guide, cost)


def _is_linear(model: Model, given: Given) -> bool:
    """Whether the graph shows that the guide's linear-Gaussian model is the true one."""
    (drift, noise), sites = model.dynamics.degrees(), given.sites()
    if drift > 1 or noise > 0 or model.chain.change is not None or model.chain.context.effects:
        return False
    return all(one.potential.gaussian() and one.potential.reading.observe.is_affine() for one in sites)


def _work(model: Model) -> int:
    """The steps that a pilot run takes for each of its paths."""
    return (model.series_guide.nodes[-1] + 1) * math.isqrt(len(model.data))


def _many(model: Model, least: int) -> int:
    """Paths for a run that looks for rare routes. Compiled steps on a short grid allow many."""
    affordable = _CHEAP_WORK // _work(model) * model.dynamics.is_compiled
    return max(least, min(affordable, _MOST_PATHS))


def _second_opinion(pilot: Pilot, explorer: Pilot, given: Given, generator: torch.Generator) -> Pilot:
    """A filter of the SDE's own paths if it sees a route that the guide loses, and otherwise `explorer`.

    It owes nothing to the guide. It is tried where paths are cheap, or an intervention can part them.
    """
    model, guide = pilot.model, pilot.model.series_guide
    has_threshold = any(step.change and step.change.has_threshold for _, step in model.chain.kinds())
    paths = _many(model, _EXPLORING_PATHS * has_threshold)
    if given.landings or paths < _EXPLORING_PATHS or _lacks_a_mode(pilot, explorer):
        return explorer
    has_forks = has_threshold or any(model.dynamics.may_jump)
    while True:
        plain = run_pilot(model.steered(guide=guide.muted()), paths, generator, guide)
        if _lacks_a_mode(pilot, plain):
            return plain
        # A run that leaves room for a lost route is repeated with more paths, while those are cheap.
        gaps, sds = plain.log_z - pilot.log_z, (plain.variance + pilot.variance).sqrt()
        chance = math.sqrt(1 + 2 * math.log(len(gaps)))  # In sds, for the highest of so many series.
        is_open = (gaps > _HARMLESS_GAP + chance * sds) | (has_forks & (gaps + 2 * sds > 2 * _HARMLESS_GAP))
        paths *= 4
        if not is_open.any() or paths * _work(model) > _MOST_WORK * model.dynamics.is_compiled:
            return explorer


def _explored(
    pilot: Pilot, smoother: Smoother, negligible: float, generator: torch.Generator, earlier: Model | None
) -> tuple[Pilot, Pilot]:
    """A pilot with all the modes that smoothers find, if there is any sign of them, and one that explores."""
    model, folds = pilot.model, pilot.model.evidence.observed.folds
    explorer = run_pilot(replace(model, shares=_EXPLORING), _EXPLORING_PATHS, generator)
    has_far_start = far_starts(model.chain.start, smoother.prior, generator)[1] > -math.inf
    # Early data say little of a random effect, so there a filter is far from the smoother with one mode too.
    wandered = explorer.strayed if model.chain.context.effects else explorer.wandered
    belief = Belief(*model.series_guide.twists[:2])
    explained, is_surprised = explaining(belief, smoother.sites, model.evidence.observed.pool)
    is_suspect = (wandered > _SUSPICIOUS) | has_far_start | is_surprised | (folds or earlier is not None)
    if not len(rows := is_suspect.nonzero()[:, 0]):
        return pilot, explorer
    # A rare mode is found by luck, so those of an `earlier` model for the same y are tried again.
    times = model.chain.grid.drift_clock.mean(1)[: len(explained.mean)]
    hints = [explained] * bool(is_surprised.any()) + (references(earlier, times) if earlier else [])
    if (guide := with_other_modes(model, rows, generator, hints)) is model.series_guide:
        return pilot, explorer
    if len(guide.modes) > 1:  # Smoothers that have not settled can pass for modes.
        elsewhere = run_pilot(model.steered(guide=guide), _EXPLORING_PATHS, generator, model.series_guide)
        is_as_good = pilot.cost <= _AS_GOOD * elsewhere.cost and not _deficit(pilot, elsewhere)
        if is_as_good and elsewhere.strayed.max() < negligible:
            return pilot, explorer._replace(strayed=explorer.strayed.maximum(elsewhere.strayed))
    better = run_pilot(model.steered(guide=guide), _PILOT_PATHS, generator)
    if _deficit(better, pilot):  # The other modes have been seen all the same.
        return pilot, explorer._replace(strayed=explorer.strayed + (len(guide.modes) > 1))
    return better, run_pilot(replace(better.model, shares=_EXPLORING), _EXPLORING_PATHS, generator)


def _lacks_a_mode(pilot: Pilot, other: Pilot, share: float = _MOST_STRAYED) -> bool:
    """Whether the `other` run has seen one that the guide of `pilot` does not follow."""
    least = share + _FLUKE * other.variance + 2 * pilot.strayed
    has_strays = (other.strayed > least) & (other.log_z > pilot.log_z - _LOST)
    return bool(has_strays.any()) or _deficit(pilot, other) > 0


def _caution(pilot: Pilot, given: Given) -> Shares:
    """Uneven weights may hide a mode that branches off earlier, as when either of two data is an outlier.

    Free paths find that. None is needed where every datum is the whole state, which no mode outlasts.
    """
    pins = sum(len(landing.window.columns) >= pilot.model.dynamics.n for landing in given.landings)
    if pins >= len(pilot.costs):
        return Shares()
    return Shares(free=min(CAUTIOUS.free, _CAUTION_COST * pilot.cost / len(pilot.costs)))


def _safest(pilot: Pilot, explorer: Pilot, generator: torch.Generator) -> Pilot:
    """With the guide or without. Cost decides only among those that keep every mode which any run has seen.

    A run that loses a mode looks cheap for that very reason.
    """
    model, guide, paths = pilot.model, pilot.model.series_guide, _many(pilot.model, _DECIDING_PATHS)
    unguided = run_pilot(model.steered(guide=guide.muted()), paths, generator, guide)
    if _lacks_a_mode(pilot, explorer) or _lacks_a_mode(pilot, unguided):
        guided = run_pilot(replace(model, shares=_EXPLORING), paths, generator)
        is_lost = (unguided.log_z < torch.maximum(guided.log_z, explorer.log_z) - _LOST).any()
        is_blind = (guided.strayed < _MOST_STRAYED).all() and _lacks_a_mode(guided, unguided)
        is_lost |= unguided.cost > _DEARER * guided.cost and not (is_blind or _deficit(guided, unguided))
        return guided if is_lost or _deficit(unguided, guided) else unguided
    guided = run_pilot(replace(model, shares=CAUTIOUS), paths, generator)
    return min(guided, unguided, key=lambda one: one.cost + _DECIDING_PATHS * _deficit(one, guided))


def _deficit(pilot: Pilot, other: Pilot) -> float:
    """By how much its likelihood is short of the other's beyond chance, which shows that it misses a mode."""
    gaps = other.log_z - pilot.log_z - _HARMLESS_GAP - _CHANCE_SDS * (pilot.variance + other.variance).sqrt()
    return float(gaps.masked_fill(gaps.isnan(), 0).max().clamp_min(0))
