"""A series' guide without the pilot runs: fitted alone, or carried with its defences from another grid."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from .._base.limits import LARGEST_STATE
from .._guides.mixture import MixtureGuide
from .._guides.smoother import SeriesGuide
from .._guides.smoother_fit import Smoother
from .._proposals.defensive import Shares
from .._proposals.model import Model
from .modes import references
from .series import Part


def like_fitted(model: Model, parts: list[Part], y: Tensor) -> list[Part] | None:
    """For other series, if the fitted ones showed that a guide is enough."""
    is_enough = not any(part.has_poor_guide or part.model.uneven_nodes for part in parts)
    return guided(model, y) if is_enough else None


def guided(model: Model, y: Tensor, earlier: Sequence[Part] = ()) -> list[Part] | None:
    """For series `y`. Each part goes on from its `earlier` one, if any."""
    if not model.evidence.is_series or model.dynamics.n > LARGEST_STATE:
        return None
    found = []
    for rows, before in itertools.zip_longest(model.evidence.alike(y), earlier):
        own = replace(model.for_rows(y, rows), shares=Shares())
        if before and (moved := carried(before.model, own)):
            found.append(before._replace(model=moved))
            continue
        smoother = _smoother(own)
        if smoother is None or (guide := smoother.fit()) is None:
            return None
        found.append(Part(rows, own.steered(guide=guide)))
    return found


def carried(old: Model, new: Model) -> Model | None:
    """`new`, with the modes and defences that `old` has for the same data. That also saves the filter."""
    guide, smoother = old.control.guide, _smoother(new)
    if smoother is None or not isinstance(guide, SeriesGuide) or len(guide.nodes) != len(smoother.nodes):
        return None
    known, wanted = (one.chain.grid.drift_clock.mean(1) for one in (old, new))
    known, wanted, modes = known[: len(guide.twists.mean)], wanted[: smoother.K + 1], []
    for mode, belief in zip(guide.modes, references(old, wanted)):
        moved = replace(mode, twists=mode.twists._replace(**belief._asdict()))
        if len(mode.factors) != len(smoother.sites) or (refitted := smoother.refit(moved)) is None:
            return None
        modes.append(refitted)
    fresh = modes[0].muted() if guide.is_muted else modes[0]
    if isinstance(guide, MixtureGuide):  # Its levels jump at the data.
        before = torch.searchsorted(known, wanted + 1e-6 * wanted.diff().mean(), right=True) - 1
        fresh = MixtureGuide.of(modes, guide.levels[before])
    places = {0: 0} | dict(zip(guide.nodes, smoother.nodes))
    uneven_nodes = frozenset(places[node] for node in old.uneven_nodes if node in places)
    return replace(new.steered(guide=fresh), shares=old.shares, uneven_nodes=uneven_nodes)


def _smoother(model: Model) -> Smoother | None:
    sites = model.evidence.given(model.data).sites()
    return Smoother(model.chain, model.evidence.observed, sites, len(model.data)) if sites else None
