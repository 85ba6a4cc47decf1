"""The SDE's own paths, until they leave."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .._base.calculus import zeroed
from .._base.limits import check_memory
from .._base.random import make_generator
from .._compile.scan import Kernel, Random, Scan
from .._compile.state import State
from .._compile.trees import Grouped
from .._conditions.crossing import first_touch, log_touching
from .panels import Panel, own
from .process import Process, halved, merged
from .stiffness import stiffness
from .trials import INSIDE

LOST = -2  # In place of an exit, for a path on which the user's code gave NaN.
_PANELS, _MOST_HALVINGS = 128, 7
_TRIED = 2**13  # Paths on which the steps are judged.
_CHANCE = 2.0  # Kolmogorov's statistic, that two samples of one law seldom exceed.


class Fates(NamedTuple):
    """For each path: how long it stayed and how it left, its first and last states, and those at the data."""

    times: Tensor
    exits: Tensor
    starts: Tensor
    ends: Tensor
    seen: Tensor


def wander(
    process: Process, trials: Tensor, count: int, halvings: int, generator: torch.Generator | None
) -> Fates:
    """That many paths for each of those trials, one after another."""
    context, device = process.within(trials), process.clock.device
    kinds, rows = process.kinds[trials].unique(return_inverse=True)
    # The steps begin short, since most trials may end long before `ts` does.
    grid = (
        process.span * torch.linspace(0, 1, 1 + _PANELS * 2**halvings, dtype=torch.float64, device="cpu") ** 2
    )
    check_memory(
        (len(grid), len(kinds), 32), torch.float64, "The trials' steps", "Simulate fewer trials at once"
    )
    events = torch.cat([process.at[kinds], halved(process.breaks[kinds], halvings)], 1)
    edges, places = merged(grid.expand(len(kinds), -1), events)
    panel, steps = process.panels(context, edges, rows.to(device)), range(len(edges) - 1)
    ways, slots = len(process.exits.where), process.at.shape[1]
    tables = {
        "panel": panel,
        "begin": Grouped(edges[:-1, :, None].to(device), rows.to(device)),
        "node": torch.arange(1, len(edges), device=device)[:, None, None],
        "places": Grouped(places[None, :, :slots].to(device), rows.to(device)) if slots else None,
        "xi": Random("normal", (panel.size + ways,)),
        "u": Random("uniform", (2, ways)),
    }
    x = process.chain.start.within(context).draw(len(trials) * count, generator).double()
    fate = x.new_tensor([[process.span, INSIDE]])
    state = State(
        len(x), device, x=x, fate=fate.expand(len(x), -1), seen=x[:, None].expand(-1, max(slots, 1), -1)
    )
    scan = Scan([Kernel(_wandered, steps, tables)], state, steps, generator)
    for stop in range(len(steps) // 8, len(steps) * 9 // 8 + 1, len(steps) // 8):
        if (scan.run(stop)["fate"][:, 1] != INSIDE).all():
            break
    return Fates(state["fate"][:, 0], state["fate"][:, 1].long(), x, state["x"], state["seen"])


def first_halvings(process: Process, trials: Tensor) -> int:
    """Those of `wander` whose longest step is stable at the start of those trials."""
    context, longest = process.within(trials), 2 * process.span / _PANELS
    x = process.chain.start.within(context).draw(len(trials), make_generator(0, process.clock.device))
    excess = stiffness(
        process.panels(context, process.ts.new_tensor([[0], [longest]]), None), x.double()[None]
    )
    return min(math.ceil(math.log2(max(excess, 1))), _MOST_HALVINGS)


def sound_halvings(process: Process, generator: torch.Generator | None) -> int:
    """Those on which the law of the time and the exit no longer changes."""
    trials, earlier = some_trials(process, _TRIED), None
    for halvings in range(first_halvings(process, trials), _MOST_HALVINGS + 1):
        fates = wander(process, trials, _TRIED // len(trials), halvings, generator)
        keys = (fates.times / process.span + 2 * fates.exits).sort().values
        if earlier is not None and not (fates.exits == LOST).any():
            gaps = torch.searchsorted(earlier, keys, right=True) - torch.searchsorted(keys, keys, right=True)
            if gaps.abs().max() < _CHANCE * math.sqrt(2 * len(keys)):
                return halvings
        earlier = keys
    check_defined(fates)
    raise RuntimeError(
        f"The exit times still change with {_PANELS * 2**_MOST_HALVINGS:,} steps. End ts sooner, or make the "
        "SDE less stiff."
    )


def some_trials(process: Process, most: int) -> Tensor:
    """With different covariates."""
    kinds = process.kinds.unique()
    return kinds[:: math.ceil(len(kinds) / most)]


def check_defined(fates: Fates) -> None:
    if lost := int((fates.exits == LOST).sum()):
        raise ValueError(
            f"f, g or an exit gave NaN or infinity, or raised an error, on {lost} of {len(fates.exits)} "
            "paths that were still inside. Clamp what goes into a log or a root, or make the SDE less stiff."
        )


def _wandered(
    panel: Panel,
    begin: Grouped,
    node: Tensor,
    places: Grouped | None,
    xi: Tensor,
    u: Tensor,
    x: Tensor,
    fate: Tensor,
    seen: Tensor,
) -> dict[str, Tensor]:
    """`fate` holds the time and the exit."""
    moved = panel.moved(x[:, None], xi[:, None, : panel.size])[:, 0]
    first, last, variances = panel.sides(x, moved)
    sds = torch.maximum(zeroed(variances).sqrt(), 1e-9 * zeroed(first.gaps - last.gaps).abs()).clamp_min(
        1e-150
    )
    a, b = first.gaps / sds, last.gaps / sds
    shares = zeroed(first_touch(a, b, xi[:, panel.size :], u[:, 0]))
    shares = torch.where(a <= 0, 0, torch.where(u[:, 1] <= log_touching(a, b).exp(), shares, math.inf))
    (share, exit), is_inside = shares.min(1, keepdim=True), fate[:, 1:] == INSIDE
    is_lost = (share > 1) & ~(torch.cat([moved, b], 1).isnan().logical_not().all(1, keepdim=True))
    found = torch.cat(
        [own(begin, x) + share.clamp_max(1) * own(panel.length, x), torch.where(is_lost, LOST, exit)], 1
    )
    x = torch.where(is_inside & ~is_lost, moved, x)
    changed = {"x": x, "fate": torch.where(is_inside & (is_lost | (share <= 1)), found, fate)}
    if places is not None:
        changed["seen"] = torch.where((own(places, x) == node)[..., None], x[:, None], seen)
    return changed
