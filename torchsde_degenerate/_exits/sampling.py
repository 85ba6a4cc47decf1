"""The paths behind each trial."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .._base.limits import check_memory
from .._base.random import systematic, uniform
from .._sampling.samples import Samples
from .._smc.weights import effective_size, log_mean, normalised
from .likelihood import Likelihoods, check_reached, settled
from .nodes import Nodes
from .paths import TrialPaths, pilot
from .process import ROUNDING, Process
from .trials import INSIDE

_GROUP = 128  # Paths that are resampled together.
_LEAST_SIZE = 32  # Effective paths for one trial, however few are wanted.
_ROUNDS, _MOST_GROWTH = 3, 8  # Of drawing more, and by how many times in each.


def sampled(
    process: Process, ts: Tensor, num: int, generator: torch.Generator | None, max_seconds: float | None
) -> Samples:
    ways, shown, like = process.trials.exits, ts - process.ts[0], process.dynamics.like
    _check_size(len(ways) * max(num, _GROUP), len(ts), process)
    found, nodes = settled(process, generator, max_seconds), Nodes.of(process, (), None)
    xs, drawn, sizes = _drawn(process, nodes, found, shown, num, generator)
    own = nodes.places[0, :, 0]
    ends, is_lapse = nodes.times[0, own], uniform((len(ways), num), shown, generator) >= found.shares[:, None]
    is_unknown = is_lapse | ((ways == INSIDE) & (shown[:, None] > ends * (1 + ROUNDING)))[..., None]
    reached_at = (ends + process.ts[0]).masked_fill(ways == INSIDE, math.inf)[:, None].expand(-1, num)
    return Samples(
        ts,
        process.dynamics.shaped(xs.masked_fill(is_unknown[..., None].to(xs.device), math.nan).to(like)),
        found.values[:, None].repeat(1, num).to(like),
        (sizes / drawn)[own].to(like),
        found.values.to(like),
        found.errors.to(like),
        like.new_full(is_lapse.shape, math.nan),
        like.new_empty(len(ways), 0) if process.observation is None else process.y.to(like),
        drawn[own].to(like.device),
        reached_at=reached_at.masked_fill(is_lapse, math.nan).to(process.dynamics.times),
        at=None if process.observation is None else process.at + process.ts[0],
        grid_error=found.grid_errors.to(like),
        subjects=process.context.subject_names,
    )


def _drawn(
    process: Process,
    nodes: Nodes,
    found: Likelihoods,
    shown: Tensor,
    num: int,
    generator: torch.Generator | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Paths `(times, B, num, n)`. Then for each node, how many were drawn, and what they are worth."""
    first, own = pilot(process, nodes, (), found.halvings, generator, shown), nodes.places[0, :, 0]
    paths = TrialPaths(process, nodes, (), found.halvings, first.reference, shown)
    shares = torch.zeros_like(first.sds).index_add(0, own, found.shares)
    wanted = (num * shares).maximum(_LEAST_SIZE * shares.clamp_max(1))
    pools = [list[tuple[Tensor, Tensor]]() for _ in shares]
    groups, sizes = torch.zeros_like(shares).long(), torch.zeros_like(shares)
    more = (wanted * (1 + first.sds.square()).clamp_max(_MOST_GROWTH) / _GROUP).ceil().long().clamp_min(1)
    for _ in range(_ROUNDS):
        every, groups = torch.arange(len(more), device="cpu").repeat_interleave(more), groups + more
        _check_size(int(groups.sum()) * _GROUP, len(shown), process)
        for run in paths.runs(every, torch.full_like(every, _GROUP), generator, True):
            assert run.xs is not None
            for row, node in enumerate(run.nodes.tolist()):
                pools[node].append((run.log_weights[0, row], run.xs[paths.shown_places[0][node] - 1, 0, row]))
        for node in more.nonzero()[:, 0].tolist():
            sizes[node] = _worth(torch.stack([log_weights for log_weights, _ in pools[node]]))
        if not (
            more := (groups * ((wanted / sizes).nan_to_num().clamp(1, _MOST_GROWTH) - 1)).ceil().long()
        ).any():
            break
    check_reached(process, ((sizes > 0) | (wanted < 1))[own], (4 * sizes + 1 >= wanted)[own])
    xs = process.clock.new_empty(len(shown), len(own), num, process.dynamics.n)
    for node, pool in enumerate(pools):
        rows, (log_weights, kept) = (own == node).nonzero()[:, 0], zip(*pool)
        picks = systematic(normalised(torch.cat(log_weights)), len(rows) * num, generator)
        xs[:, rows] = torch.cat(kept, 1)[:, picks].unflatten(1, (-1, num))
    return xs, groups * _GROUP, sizes


def _worth(log_weights: Tensor) -> Tensor:
    """Of groups `(R, N)`, in independent paths. Resampling evens the weights, but not the groups' means."""
    size = effective_size(log_weights.flatten())
    variance = (
        (normalised(log_mean(log_weights)) * len(log_weights)).var() if len(log_weights) > 1 else size * 0
    )
    return torch.minimum(size, len(log_weights) / variance)


def _check_size(paths: int, times: int, process: Process) -> None:
    remedy = "Ask for fewer, keep fewer times="
    check_memory((paths, times, process.dynamics.n), torch.float64, "These samples", remedy)
