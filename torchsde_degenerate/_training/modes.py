"""Finding the modes of a series, by smoothers that begin from random paths.

Each filter follows a draw of the SDE's noise, and its smoother settles on the nearest mode. Where two
reference paths meet at a datum, a path may go on along either. So the modes form a lattice, in which a few
references stand for every combination of choices, and each is judged by the best route through it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .._base.calculus import interpolated, zeroed
from .._base.limits import paths_within_budget
from .._base.linalg import matvec
from .._base.random import normal
from .._compile.scan import Kernel, Random
from .._guides.mixture import MixtureGuide
from .._guides.sigma_points import Belief, SigmaPoints
from .._guides.smoother import SeriesGuide, Twists
from .._guides.smoother_fit import is_finite, kept
from .._guides.smoother_score import ScoringSmoother
from .._proposals.model import Model
from .._proposals.starts import far_starts

_TRIES, _TRIES_IF_LARGE, _LARGE = 32, 4, 8  # Smoothers for each series; fewer for a state above that size.
_MOST_MODES, _ROUNDS = 6, 12
_LEAST_SHARE = 1e-4  # Of the law at some datum, by the linear models, for which a mode is kept.
_SAME_SDS = 3.0  # References within this distance are in one mode.
_FAILED, _OUTSIDE = -1e9, -5.0  # Log likelihoods of a smoother that fails, and of one that misses an event.
_DRAWN = 0.8  # The share of each step's variance that a filter draws. It stays unsure of the rest.
_BOLDEST = 2.0  # The factor on those draws in the last filter. In the first it is one.


def references(model: Model, times: Tensor) -> list[Belief]:
    """Those of each mode of its guide, at other `times`."""
    modes, clock = model.series_guide.modes, model.chain.grid.drift_clock.mean(1)
    return [
        Belief(*(interpolated(one, clock[: len(one)], times) for one in mode.twists[:2])) for mode in modes
    ]


def with_other_modes(
    model: Model, rows: Tensor, generator: torch.Generator, hints: Sequence[Belief]
) -> SeriesGuide:
    """The guide of `model`, with the other modes of those `rows` of its y. With none, it is the same.

    Some smoothers begin from the `hints`.
    """
    guide, n = model.series_guide, model.dynamics.n
    tries = _TRIES if n <= _LARGE else _TRIES_IF_LARGE
    known = [Belief(*guide.twists[:2]), *hints][: tries // 2]
    at_once = max(1, paths_within_budget(len(guide.twists.mean) * tries * n * (24 * n + 3 * tries)))
    parts = [guide] * _MOST_MODES
    levels = guide.twists.mean.new_zeros(*guide.twists.mean.shape[:2], _MOST_MODES)
    levels[..., 1:], most, is_new = -math.inf, 1, False
    for some in rows[~model.data[rows].isnan().flatten(1).all(1)].split(at_once):
        starts = [Belief(*(table[:, some] for table in one)) for one in known]
        found, terms = _tried(model.select(some.repeat_interleave(tries)), tries, starts, generator)
        picks, own = _chosen(found, terms, tries)
        most, is_new = max(most, picks.shape[1]), is_new or bool(picks.any())
        levels[:, some, : picks.shape[1]] = own
        for j, pick in enumerate(picks.T + tries * torch.arange(len(some), device=some.device)):
            parts[j] = parts[j].with_rows(some, found.select(pick))
    if not is_new:
        return guide
    return parts[0] if most == 1 else MixtureGuide.of(parts[:most], levels[..., :most])


class _RandomSmoother(ScoringSmoother):
    """`boldness` `(groups, 1)` scales what each group's filter draws."""

    boldness: Tensor

    def _noising(self) -> Kernel:
        return Kernel(
            _drawn, range(self.K), {"boldness": self.boldness[None], "xi": Random("normal", self.floor.shape)}
        )


def _drawn(
    boldness: Tensor, xi: Tensor, mean: Tensor, covariance: Tensor, added: Tensor
) -> dict[str, Tensor]:
    root = SigmaPoints(Belief(mean, _DRAWN * added), torch.zeros_like(mean), 0).root
    return {
        "mean": mean + boldness * zeroed(matvec(root, xi)),
        "covariance": covariance + (1 - _DRAWN) * added,
    }


def _tried(
    model: Model, tries: int, known: Sequence[Belief], generator: torch.Generator
) -> tuple[SeriesGuide, Tensor]:
    """Smoothers for a model with that many copies of each series, and their log likelihoods node by node.

    The first of each begin from the `known` references.
    """
    guide, groups, given = model.series_guide, len(model.data), model.evidence.given(model.data)
    smoother = _RandomSmoother(model.chain, model.evidence.observed, given.sites(), groups)
    smoother.K = len(guide.twists.mean) - 1  # Other series of the batch may end later.
    order = torch.arange(groups, device=model.data.device) % tries
    smoother.boldness, smoother.generator = (1 + (_BOLDEST - 1) * order / tries)[:, None], generator
    # A far peak of the start's law gets a prior of its own, in a third of the tries.
    prior = smoother.prior
    starts, log_priors = far_starts(model.chain.start, prior, generator)
    is_far = (order % 3 == 2) & (order >= len(known)) & (log_priors > -math.inf)
    prior = prior._replace(mean=torch.where(is_far[:, None], starts, prior.mean))
    xi = normal(prior.mean.shape, prior.mean, generator)
    smoother.prior = Belief(
        **_drawn(smoother.boldness, xi, prior.mean, 0 * prior.covariance, prior.covariance)
    )
    belief, smoother.prior = smoother._filtered(), prior
    for place, (mean, covariance) in enumerate(known):
        belief.mean[:, order == place], belief.covariance[:, order == place] = mean, covariance
    belief = kept(belief, Belief(guide.twists.mean, guide.twists.covariance))
    found = smoother.fit(belief, _ROUNDS, is_strict=False) or guide
    terms = smoother.log_terms(Belief(found.twists.mean, found.twists.covariance))
    terms[0] += torch.where(is_far, log_priors, 0)
    terms = terms.nan_to_num(_FAILED, _FAILED, _OUTSIDE).clamp_min(_FAILED)
    return found, terms.masked_fill(~is_finite(found.twists), _FAILED)


def _chosen(guide: SeriesGuide, terms: Tensor, tries: int) -> tuple[Tensor, Tensor]:
    """For each series, the tries `(B, modes)` that cover its law, and their `MixtureGuide.levels`."""
    nodes = sorted({0, *guide.nodes})
    distances = _distances(guide.twists, nodes, tries)
    terms = terms.unflatten(1, (-1, tries))
    later, masses = _lattice(terms, nodes, distances)
    shares = (masses - masses.amax(2, keepdim=True)).exp()
    is_near, shares = distances < _SAME_SDS**2, torch.where(shares > _LEAST_SHARE, shares.sqrt(), 0)
    picks, counts = list[Tensor](), list[Tensor]()
    while len(picks) < _MOST_MODES and shares.any():
        # Of references that cover as much, the likeliest. The guide's own comes first, unless it is useless.
        gains = (is_near * shares[..., None]).sum((0, 2)) + 0.1 * shares.sum(0)
        gains[:, 0] = torch.where(shares[..., 0].any(0), math.inf, gains[:, 0])
        picks.append(pick := gains.argmax(1))
        counts.append(shares.any(2).any(0))
        shares = shares * ~is_near.take_along_dim(pick[None, :, None, None], 3)[..., 0]
    chosen, is_used = torch.stack(picks, 1), torch.stack(counts, 1)
    # References that coincide at the next datum share one mode's weight.
    is_near = is_near.take_along_dim(chosen[None, :, :, None], 2).take_along_dim(chosen[None, :, None], 3)
    copies = (is_near & is_used[:, None]).sum(3).clamp_min(1)
    points = torch.arange(len(terms), device=terms.device)
    following = torch.bucketize(points, points[nodes], right=True).clamp_max(len(nodes) - 1)
    levels = later.take_along_dim(chosen[None], 2) - copies[following].log()
    levels = levels.masked_fill(~is_used, -math.inf)
    return chosen, levels - levels.amax(2, keepdim=True)


def _distances(twists: Twists, nodes: list[int], tries: int) -> Tensor:
    """`(nodes, B, tries, tries)`: the squared distance between two references, in the narrower one's sds."""
    means, sds = (one[nodes].unflatten(1, (-1, tries)) for one in (twists.mean, twists.spread()))
    distances = ((means[..., None, :] - means[:, :, None]) / sds[:, :, None]).square().amax(4).nan_to_num(0)
    return torch.maximum(distances, distances.mT)


def _lattice(terms: Tensor, nodes: list[int], distances: Tensor) -> tuple[Tensor, Tensor]:
    """By Viterbi's recursion, which changes reference only at the `nodes`.

    Gives the log likelihood of the best way on from each grid point, and of the best route through each node.
    """
    costs = torch.where(distances < _SAME_SDS**2, distances / 2, math.inf)
    totals = terms.cumsum(0)
    gains = totals[nodes].diff(dim=0, prepend=torch.zeros_like(totals[:1]))
    before, after = [gains[0]], [torch.zeros_like(gains[0])]
    later = torch.zeros_like(terms)
    for j in range(1, len(nodes)):
        before.append((before[-1][:, None] - costs[j - 1]).amax(2) + gains[j])
        span = slice(nodes[-j - 1], nodes[-j])
        later[span] = after[-1] + totals[nodes[-j]] - totals[span]
        after.append((later[span.start, :, None] - costs[-j - 1]).amax(2))
    return later, torch.stack(before) + torch.stack(after[::-1])
