"""Filtering until every datum's answers can be trusted.

Particles that have seen only the data so far miss an outlier's aftermath: the next datum needs them far out
in their law's tail. There they look several data ahead, as in block sampling (Doucet, Briers and Sénécal,
2006). The data inside such a block get their answers from further sweeps, which end at each in turn.
"""

from __future__ import annotations

import bisect
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from .._base.limits import MOST_PATHS, check_memory, paths_within_budget
from .._proposals.defensive import Shares
from .._proposals.model import Model
from .._proposals.runs import completely
from .._sampling.drawing import Drawer
from .._smc.protocols import Particles
from .._smc.tally import Tally
from .._training.series import Part
from .kin import renewals
from .sweep import PREDICTED, Answers, Sweep

_PATHS, _MOST_PATHS, _GROWTH = 4096, 2**16, 4  # In the first sweep, in the last, and from one to the next.
_WANTED, _LEAST = 200, 100  # Independent paths behind each datum's answers: at first, and at the last try.
_LONGEST_BLOCK, _MERGES = 24, 5  # In data, and the rounds in which blocks are joined for one number of paths.
_DEFENSIVE = Shares(free=0.25, kicked=0.03)  # So that no mode fares much worse than in a bootstrap filter.
_MOSTLY_FREE = Shares(free=0.8)
_NOISE = 0.03  # The usual error of a datum's log likelihood, from which compiled paths are added.
_CHECK_PATHS = 512
_CHANCE, _HARMLESS = 4.0, 0.1  # Two estimates of log p may differ by so many sds, and this much more.


def run_filter(model: Model, y: Tensor, parts: Sequence[Part], generator: torch.Generator | None) -> Answers:
    """`parts` look at all the data. Their likelihood shows whether the filter has lost a mode."""
    shape = *y.shape[:2], PREDICTED, y.shape[2]
    check_memory(shape, torch.float64, "The filter's predictions", "Filter fewer subjects at once")
    whole: dict[int, Tally] = {}
    for part in parts:
        whole |= zip(part.rows.tolist(), completely(part.model, partial(_tallies, generator=generator)))
    control = replace(model.control, guide=None, network=None, is_external=False)
    model = Model(replace(model.evidence, is_series=True), control, y, shares=_DEFENSIVE)
    found: dict[int, Answers] = {}
    for alike in model.evidence.alike(y):
        for rows in alike.split(max(1, min(_room(model), 2 * MOST_PATHS) // _PATHS)):
            some, is_seen = model.for_rows(y, rows), ~y[rows].isnan().all(2)
            _, answers, variances = _swept(some, is_seen, _PATHS, generator)
            is_cheap = model.dynamics.is_compiled and len(rows) * _GROWTH * _PATHS <= _room(model)
            if is_cheap and (variances > _NOISE**2 * is_seen.sum(1).to(variances)).any():
                _, answers, variances = _swept(some, is_seen, _GROWTH * _PATHS, generator)
            for place, row in enumerate(rows.tolist()):
                own = Answers(*(table[place, None] for table in answers))
                if _worth(own).min() < _WANTED or _falls_short(own, variances[place], whole[row]):
                    own = _mended(model.for_rows(y, rows[place, None]), own, whole[row], row, generator)
                found[row] = own
    return Answers(*map(torch.cat, zip(*(found[row] for row in range(len(y))))))


def _mended(
    model: Model, answers: Answers, whole: Tally, row: int, generator: torch.Generator | None
) -> Answers:
    """For one series: by longer blocks where paths collapse, fresh ones where they go stale, and more."""
    is_seen = ~model.data[0].isnan().all(1)
    is_cut, sizes, count, is_stale = is_seen, answers.sizes[0], _PATHS, False
    while True:
        is_last = count * _GROWTH > min(_MOST_PATHS, 4 * _room(model))
        wanted = _LEAST if is_last else _WANTED
        is_stale = is_stale or bool(answers.variety.min() < _WANTED <= answers.sizes.min())
        restarts = renewals(model, count, generator) if is_stale else {}
        if count > _PATHS and model.evidence.observed.folds:
            # A guide or a block follows one mode, and only free paths keep the others.
            model, is_cut, sizes = replace(model, shares=_MOSTLY_FREE), is_seen, sizes + math.inf
        for merges in range(_MERGES):
            is_cut, before = _merged(is_cut, is_seen, sizes < wanted, 2 ** max(merges - 1, 0)), is_cut
            if merges and torch.equal(is_cut, before):
                break
            sweep, answers, variance = _swept(model, is_cut[None], count, generator, restarts)
            sizes = answers.sizes[0]
        if sizes.min() >= wanted:
            answers = _within_blocks(sweep, answers, is_seen)
        size, place = _worth(answers)[0].min(0)
        if size >= wanted and not _falls_short(answers, variance[0], whole):
            return answers
        if not is_last:
            count *= _GROWTH
            continue
        cause = "That value may be an outlier, which NaN would leave out."
        if size < answers.sizes[0, place]:
            cause = "They share too few ancestors, as where a coordinate hardly moves or has several modes."
        doubt = (
            f"at {model.evidence.datum_from(model.evidence.nodes[int(place)])} they are worth {size:.0f} "
            f"independent ones. {cause} `sample` gives the paths given all the data."
        )
        if size >= wanted:
            doubt = (
                f"its log likelihoods sum to {answers.log_likelihood[0, -1]:.2f}, but that of the whole is "
                f"{whole.log_likelihood:.2f}. Later data revive paths that earlier ones all but ruled out, "
                "or a datum needs a state that is very rare. `sample` gives the paths given all the data."
            )
        raise RuntimeError(f"The filter for series {row} cannot be trusted, even with {count} paths: {doubt}")


def _worth(answers: Answers) -> Tensor:
    return torch.minimum(answers.sizes, answers.variety)


def _merged(is_cut: Tensor, is_seen: Tensor, is_poor: Tensor, times: int) -> Tensor:
    """Without that many of the cuts before each poor datum, as far as blocks may grow."""
    cuts, ranks = is_cut.nonzero()[:, 0].tolist(), [0, *is_seen.cumsum(0).tolist()]
    for place in is_poor.nonzero()[:, 0].tolist() * times:
        if (last := bisect.bisect_left(cuts, place) - 1) >= 0:
            begin = cuts[last - 1] + 1 if last else 0
            if ranks[cuts[last + 1] + 1] - ranks[begin] <= _LONGEST_BLOCK:
                del cuts[last]
    return torch.zeros_like(is_cut).index_fill(0, is_cut.new_tensor(cuts, dtype=torch.long), True)


def _within_blocks(sweep: Sweep, answers: Answers, is_seen: Tensor) -> Answers:
    """Fill in the data that `sweep` looked past: the first of every block, then the second, and so on."""
    counts, is_cut = is_seen.cumsum(0), sweep.is_cut[0]
    depths = counts - (counts * is_cut).cummax(0).values  # Of the last datum so far, within its block.
    earlier = torch.cat([depths.new_zeros(1), depths[:-1]])
    for depth in range(1, int(depths.max()) + 1):
        cuts = is_cut | (is_seen & (depths == depth))
        found = _swept(
            sweep.model, cuts[None], sweep.count, sweep.generator, {**sweep.kept, **sweep.restarts}
        )[1]
        for name, table, new in zip(Answers._fields, answers, found):
            places = (earlier if name.startswith(("predicted", "residuals")) else depths) == depth
            table[:, places] = torch.minimum(table, new)[:, places] if name == "sizes" else new[:, places]
    return answers


def _swept(
    model: Model,
    is_cut: Tensor,
    count: int,
    generator: torch.Generator | None,
    restarts: Mapping[int, Particles] | None = None,
) -> tuple[Sweep, Answers, Tensor]:
    def work(model: Model) -> tuple[Sweep, Answers, Tensor]:
        sweep = Sweep(model, is_cut, count, generator, restarts or {})
        return sweep, *sweep.run()

    return completely(model, work)


def _falls_short(answers: Answers, variance: Tensor, whole: Tally) -> bool:
    allowed = _CHANCE * math.sqrt(float(variance) + whole.standard_error**2) + _HARMLESS
    return whole.log_likelihood - float(answers.log_likelihood[0, -1]) > allowed


def _tallies(model: Model, generator: torch.Generator | None) -> list[Tally]:
    drawer = Drawer(model, (), generator, None)
    return [
        picks.tally for group in drawer.groups(_CHECK_PATHS) for picks in drawer.draw(group, _CHECK_PATHS)
    ]


def _room(model: Model) -> int:
    n, d = model.dynamics.n, model.dynamics.d
    return paths_within_budget(32 * (n + d) + 8 * n * d)
