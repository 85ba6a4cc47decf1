"""The coarsest steps that are worth trying, judged from the SDE alone.

They are stable, meet every jump in time, and let noise reach exact values. How accurate they are is measured
later, on the conditioned paths.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from .._base.calculus import zeroed
from .._base.limits import LARGEST_STATE, paths_within_budget
from .._base.naming import named_tensors
from .._base.random import normal
from .breaks import find_breaks, with_shifted
from .chain import Chain
from .clocks import Clocks
from .grid import Grid, Steps
from .projection import row_basis
from .schemes import SPLITTING

LEAST_PANELS = 16  # A control needs about so many steps to steer with.
_TRIED_PANELS, _MOST_TRIED = 32, 128  # Of a long series, that stand for the rest: at first, and once halved.
_PATHS, _TRUSTED = 64, 0.9  # Trial paths, and the share of them that must be sound.
_MOST_ERROR = 0.1  # Of the drift's flow over one panel, in sds of the paths.
_LEAST_SPREAD = 1e-3  # Of a coordinate's size: what stands in for its sd if noise hardly moves it.
_FIRST_TESTED, _THEN_EVERY = 8, 3  # The panels on which the flow is tested.
_MOST_HALVINGS = 12
_MOST_GROWTH = 1e6  # Of a trial path, beyond which its steps were unstable.
_FUTILE_HALVINGS = 4  # After which paths that still blow up in mid-course are taken to do so in the SDE too.
_MOST_STAGES, _LINKS_PER_STAGE = 16, 4  # Of a landing, and through how many coordinates one carries noise.
_DEEP, _FIRST_PANELS = 3, 4  # From so many coordinates with no noise, so many panels precede any result.


def first_steps(
    chain_on: Callable[[Grid], Chain], ts: Tensor, at: Tensor | None, exact_values: int = 0
) -> Steps:
    """For data at the times `at` `(S, M)`, each with at most that many `exact_values`.

    `chain_on` puts the SDE on a trial grid. Call it with no graph, and the SDE in eval mode.
    """
    span, data = float(ts[-1] - ts[0]), ts[None, -1:] if at is None else at
    gaps = torch.cat([ts[:1].expand(len(data), 1), data], 1).diff(dim=1).nan_to_num(0)
    longest = max(float(gaps.max()), 0.0) or span
    padded = max(span, float(gaps.amax(0).sum()))  # Each interval has the panels of its longest subject.
    longest /= 2 ** max(0, math.ceil(math.log2(longest * LEAST_PANELS / padded) - 1e-3))

    chain, generator = chain_on(Grid(ts[[0, -1]])), torch.Generator().manual_seed(0)
    n, d = chain.dynamics.n, chain.dynamics.d
    x = chain.start.draw(max(8, min(_PATHS, paths_within_budget(64 * (n + d)))), generator).double()
    steps = with_breaks(Steps(SPLITTING, longest), chain_on, ts, at)
    longest, x = _stable(chain_on, ts, steps, x, at is not None)
    halvings, without = 0, _noiseless_coordinates(chain, x) if exact_values or n <= LARGEST_STATE else 0
    if without >= _DEEP:
        early = _early_breaks(torch.cat([ts, data[0]]).unique() if len(data) == 1 else ts, longest)
        steps = steps._replace(breaks=tuple(sorted({*steps.breaks, *early})))
    if exact_values and (gaps > 0).any():
        stages = len(SPLITTING.drift_shares) * math.ceil(float(gaps[gaps > 0].min()) / longest - 1e-3)
        # A bound on the steps whose noise moves that many values apart.
        needed = min(without + 1, exact_values + math.ceil(without / _LINKS_PER_STAGE), _MOST_STAGES)
        halvings = math.ceil(math.log2(max(1, needed / max(stages, 1))))
    return steps._replace(longest=longest, halvings=halvings)


def _early_breaks(times: Tensor, longest: float) -> list[float]:
    """Noise takes several steps to pass down a chain, and the ladder cannot judge so small a spread."""
    found, elapsed = list[float](), times - times[0]
    for begin, end in itertools.pairwise(elapsed[elapsed < _FIRST_PANELS * longest].tolist()):
        count = math.ceil(_FIRST_PANELS * (1 - begin / end) - 1e-3)
        found += [float(times[0]) + begin + (end - begin) * j / count for j in range(1, count)]
    return found


def with_breaks(steps: Steps, chain_on: Callable[[Grid], Chain], ts: Tensor, at: Tensor | None) -> Steps:
    """With those that the SDE has now. Subjects that have their own times may have their own breaks."""
    panels = math.ceil(float(ts[-1] - ts[0]) / steps.longest)
    trial = Steps(SPLITTING, max(steps.longest, float(ts[-1] - ts[0]) / _TRIED_PANELS))
    chain = chain_on(Grid(ts[[0, -1]], None, trial))
    dynamics = chain.dynamics
    if steps.are_given or not (dynamics.reads_time or dynamics.may_read_a_clock):
        return steps
    xs = chain.simulate(2 * chain.context.size, torch.Generator().manual_seed(0), torch.float64)[0]
    clocks = Clocks.of(xs, chain.grid.drift_clock[:, 0].to(xs), torch.finfo(dynamics.like.dtype).eps)
    is_clock = (clocks.rates[0] != 0) & dynamics.may_read_a_clock
    if not dynamics.reads_time and not is_clock.any():
        return steps
    # An input may act only on states that are far from the start.
    states = torch.stack([xs[0, 0], xs[len(xs) // 2, 0], xs[-1, -1]])
    states = with_shifted(
        torch.where(states.abs() < _MOST_GROWTH * (1 + states[0].abs().max()), states, states[0])
    )
    times = ts if at is None else torch.cat([ts, at[~at.isnan()]]).unique()

    def find(starts: Tensor, rates: Tensor, panels: int | None = None) -> list[tuple[float, ...]]:
        return find_breaks(chain_on, torch.where(is_clock, starts, states), rates * is_clock, times, panels)

    found = find(clocks.starts[0], clocks.rates[0], panels)
    if is_clock.any() and any(dynamics.may_jump):
        slivers = clocks.slivers(find)
        first, last = ts[[0, -1]].tolist()
        found = [
            tuple(sorted(t for t in {*own, *more} if first < t < last)) for own, more in zip(found, slivers)
        ]
        unknowns = (one for _, one in named_tensors({"": dynamics.sde}) if one.requires_grad)
        if not clocks.are_alike or chain.change is not None or dynamics.jumps_in(unknowns):
            # No times are sure to mark a pulse then, so no step may be longer than one.
            steps = steps._replace(longest=min(steps.longest, clocks.briefest_pulse(find)))
    if at is not None and len(at) > 1 and len(set(found)) > 1:
        return steps._replace(breaks=(), own_breaks=tuple(found))
    return steps._replace(breaks=tuple(sorted(set().union(*found))), own_breaks=())


def _stable(
    chain_on: Callable[[Grid], Chain], ts: Tensor, steps: Steps, x: Tensor, is_series: bool
) -> tuple[float, Tensor]:
    """The longest panel on which the paths from `x` follow the drift, and some states that they reach."""
    tried: list[tuple[float, Tensor]] = []
    for halvings in range(_MOST_HALVINGS + 1):
        own = steps._replace(longest=steps.longest / 2**halvings)
        span = min(_TRIED_PANELS * steps.longest, _MOST_TRIED * own.longest) if is_series else math.inf
        ends = torch.stack([ts[0], ts[-1].clamp_max(ts[0] + span)])
        coarse, fine = (chain_on(Grid(ends, None, own._replace(halvings=more))) for more in (0, 1))
        passed, states = _sound_panels(coarse, fine, x)
        if passed * len(SPLITTING.drift_shares) == coarse.dynamics.K:
            return own.longest, states
        if passed >= LEAST_PANELS:
            tried.append((own.longest, states))
        if len(tried) > _FUTILE_HALVINGS:
            break
    return tried[0] if tried else (steps.longest, x)


def _sound_panels(coarse: Chain, fine: Chain, x: Tensor) -> tuple[int, Tensor]:
    """For how many panels the drift's flow agrees with that over two halves, and the last states."""
    stages, generator = len(SPLITTING.drift_shares), torch.Generator().manual_seed(0)
    size, levels = zeroed(x).abs().median(0).values, x.new_tensor([0.16, 0.5, 0.84])
    groups = coarse.context.blocks(None, x).repeat(2)
    # A path leaves a stiff state, but a subject keeps its random effects. No step is exact for a random lag.
    effects = [one.tensor for one in coarse.context.effects]
    needed = 1 if effects and not coarse.dynamics.jumps_in(effects) else _TRUSTED
    for panel in range(coarse.dynamics.K // stages):
        moved = once = twice = x
        for k in range(panel * stages, (panel + 1) * stages):
            both = coarse.transition(k, torch.cat([moved, once]), groups)
            noise = normal((2 * len(x), coarse.dynamics.d), x, generator)
            moved, once = both.next(noise)[: len(x)], both.mean[len(x) :]
        if panel >= _FIRST_TESTED and panel % _THEN_EVERY and (moved.abs() <= coarse.largest).all():
            x = moved
            continue
        for k in range(2 * panel * stages, 2 * (panel + 1) * stages):
            twice = fine.transition(k, twice).mean
        low, middle, high = moved.nanquantile(levels, 0)
        size = torch.fmax(size, middle.abs())
        allowed = _MOST_ERROR * ((high - low) / 2 + _LEAST_SPREAD * size)
        # What a coordinate gains in its first panel may all be error, and still be nothing to its later size.
        allowed = allowed + _MOST_ERROR * (twice - x).abs() * (panel == 0)
        is_sound = ((once - twice).abs() <= allowed).all(1) & (moved.abs() <= coarse.largest).all(1)
        if is_sound.double().mean() < needed:
            return panel, x
        x = moved
    return coarse.dynamics.K // stages, x


def _noiseless_coordinates(chain: Chain, x: Tensor) -> int:
    """The size of the state, less the rank of σ."""
    sigma = chain.at(0, x[:8])[1]
    if chain.dynamics.diagonal:
        rank = int((zeroed(sigma.values()) != 0).sum(1).max())
    else:
        rank = int(row_basis(zeroed(sigma.matrix()).to(chain.dynamics.like)).any(1).sum(0).max())
    return chain.dynamics.n - rank
