"""Paths that stay inside until a given time, and then leave by a given exit or are censored.

The density of a first exit is that of lying on the exit then, having stayed inside, times the speed of the
approach. So the last step lands on the exit, and gets the last gap over its length as a factor. That is the
inverse Gaussian law where noise acts across the exit, and Rice's formula where none does.

Before that, a Gaussian guide aims at the exit, and the gap is drawn as the length of a Gaussian in three
dimensions. For a constant drift and σ this is the Bessel bridge, whose weights are all equal. A push keeps
paths off the other exits. No step decides between two outcomes, so with common random numbers the weights are
smooth in θ.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._base.calculus import zeroed
from .._base.linalg import cholesky_pair, identity_like, log_diagonal
from .._compile.scan import Kernel, Random, Stages
from .._compile.state import State
from .._compile.trees import Grouped
from .._conditions.crossing import log_touching
from .._smc.protocols import Condition
from .._smc.resampling import Resampling, resampled
from .._smc.step import System
from .guide import ExitGuide
from .panels import Panel, Planes, applied, dot, own

# Where the guide may be wrong, this share of paths goes unguided up to a random step, to bound the weights.
_DEFENSIVE = 0.15
_NEWTON_STEPS, _SECANT, _LANDED = 3, 0.5, 0.1  # Of a curved landing. The last two are in sds of its noise.
_MOST_PUSH = 3.0  # Away from other exits, in sds of a step.
_FAR = 30.0  # In sds: a gap that is all but sure to be closed.
_TINY, _NARROW = 1e-300, 1e-9


@dataclass
class Passage(Condition):
    """The chain, the condition and the proposal of a `System` with that many `steps`.

    `exit` `(1, groups, E)` marks each group's, unless they are all censored.
    """

    panel: Panel
    guide: ExitGuide
    exit: Grouped
    series: Sequence[Condition]
    steps: int
    is_censored: bool
    is_linear: bool
    largest: float

    @property
    def dictated(self) -> Collection[int]:
        return [] if self.is_censored else [self.steps - 1]

    @property
    def checkpoints(self) -> Collection[int]:
        return range(1, self.steps, 1 if self.series else 2)

    def transitions(self) -> Stages:
        return []

    def moves(self) -> Stages:
        return [Kernel(_moved, range(self.steps), {"panel": self.panel})]

    def draws(self, system: System, free: np.ndarray | None = None) -> Stages:
        """As the proposal at the `free` steps, and as the condition at the last."""
        tables: dict[str, Any] = {
            "panel": self.panel,
            "exit": self.exit,
            "xi": Random("normal", (self.panel.size,)),
        }
        if free is None:
            return [Kernel(_landed, sorted(self.dictated), tables | {"is_linear": self.is_linear})]
        left = torch.arange(self.steps, 0, -1, dtype=torch.float64, device=system.device)
        hazard = torch.where(
            left == self.steps, 1 - _DEFENSIVE, 1 / left.minimum(2 * (self.steps - left) + 1)
        )[:, None]
        tables |= {
            "guide": self.guide,
            "u": Random("uniform", (2,)),
            "hazard": None if self.is_linear else hazard,
        }
        return [Kernel(_steered, free, tables)]

    def updates(self, system: System) -> Stages:
        tables, free = {"panel": self.panel, "exit": self.exit}, range(self.steps - len(self.dictated))
        return [
            Kernel(_survived, free, tables | {"is_last": False}),
            Kernel(_survived, sorted(self.dictated), tables | {"is_last": True}),
            system.weighing(range(self.steps)),
            *(stage for one in self.series for stage in one.updates(system)),
        ]

    def twists(self) -> Stages:
        tables = {"panel": self.panel, "guide": self.guide, "exit": self.exit}
        return [Kernel(_twist, [k - 1 for k in self.checkpoints], tables)]

    def log_twist(self, k: int, state: State) -> Tensor:
        return state["twist"]


@dataclass
class Coupled(System):
    """Its groups are that many `copies`, at nearby θ. They share ancestors, so differences are smooth."""

    copies: int = 1

    def resampling(self, log_weights: Tensor, log_twist: Tensor) -> Resampling | None:
        groups, each = self.groups // self.copies, len(log_weights) // self.copies
        log_shares = (
            (log_weights + log_twist).view(self.copies, groups, -1).softmax(2).nan_to_num_().mean(0).log_()
        )
        log_shares = log_shares.flatten()
        if not (
            found := resampled(
                log_shares, log_shares.new_zeros(()), groups, self.resample_below, self.generator
            )
        ):
            return None
        ancestors = (
            found.ancestors + torch.arange(0, len(log_weights), each, device=self.device)[:, None]
        ).flatten()
        changes = zeroed(found.log_weights - log_shares[found.ancestors])
        return Resampling(ancestors, (log_weights[ancestors].view(-1, each) + changes).flatten(), found.sizes)


def _moved(panel: Panel, x: Tensor, noise: Tensor) -> dict[str, Tensor]:
    return {"moved": panel.moved(x[:, None], noise[:, None])[:, 0]}


def _steered(
    panel: Panel,
    guide: ExitGuide,
    exit: Grouped,
    hazard: Tensor | None,
    xi: Tensor,
    u: Tensor,
    x: Tensor,
    defence: Tensor,
) -> dict[str, Tensor]:
    """`defence` holds whether a lane is guided by now, and the chance of that given its path.

    "variance" is that of the gap to the exit, over this step.
    """
    (mean, B), marks, found = panel.linearised(x), own(exit, x), dict[str, Tensor]()
    across = applied(B.mT, panel.planes(x, panel.end).of(marks)[1])
    if guide.sites is not None:  # The noise is shift + root ω, where the data to come make ω standard.
        H, F = own(guide.sites, x).split(x.shape[1], 2)
        root = cholesky_pair(identity_like(B) + zeroed(B.mT @ H @ B))[1].mT
        shift = zeroed(applied(root, applied((B @ root).mT, F[..., 0] - applied(H, mean))))
        mean, B = mean + applied(B, shift), B @ root
    is_on, chance = torch.ones_like(marks[:, 0]), defence[:, 1]
    if hazard is not None:
        is_on, chance = (defence[:, 0] > 0) | (u[:, 1] < hazard), chance + (1 - chance) * hazard
    noise, log_q = _aimed(panel, guide, marks, x, mean, B, xi, u[:, 0], is_on)
    if hazard is not None:
        log_on = chance.log() + log_q
        log_q = torch.logaddexp(log_on, (1 - chance).clamp_min(0).log())
        found["defence"] = torch.stack([is_on.to(x), (log_on - log_q).exp()], 1)
    if guide.sites is not None:
        omega, noise = noise, shift + applied(root, noise)
        log_q = log_q - log_diagonal(root) - (dot(omega, omega) - dot(noise, noise)) / 2
    return found | {"noise": noise, "log_ratio": -log_q, "variance": dot(across, across)}


def _avoiding(
    exit: Tensor, gaps: Tensor, bridges: Tensor, ends: Planes, C: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """About the log chance of staying off the other exits, and its slopes in the `gaps` and the last state.

    The last state has covariance C, and `ends` are at its mean. The gaps are bridges of those variances,
    or of less where the drift holds them in. Then a wide gap to its own exit is no better than a narrow
    one, so this takes back what the Bessel bridge gives for it.
    """
    held = torch.minimum(bridges, 2 * ((ends.slopes @ C) * ends.slopes).sum(2))
    widths = (2 * gaps * ends.gaps / held * (1 - held / bridges)).clamp_min(_NARROW)
    taken = (-(-widths).expm1() / widths).log(), (widths / widths.expm1() - 1) / gaps, torch.zeros_like(gaps)
    miss, slope = ends.of(exit)
    pull = applied(C, slope)
    shares = zeroed(
        applied(ends.slopes, pull) / dot(slope, pull)[:, None]
    )  # Given that it ends on its own exit.
    means, slopes = ends.gaps - shares * miss[:, None], ends.slopes - shares[..., None] * slope[:, None]
    sds = ((slopes @ C) * slopes).sum(2).clamp_min(_TINY).sqrt()
    mills = torch.nn.functional.softplus(-means / sds).clamp_max(_FAR)  # About φ / Φ.
    rates = 2 * (means + sds * mills).clamp_min(_TINY) / held
    staying = -log_touching(gaps, rates / 2).expm1()
    values = staying.log() - mills * (1 + mills) / 2, rates * (1 / staying - 1), mills / sds
    log_chance, by_gap, by_end = (zeroed(torch.where(exit, *pair)) for pair in zip(taken, values))
    return log_chance.sum(1), by_gap, applied(slopes.mT, by_end)


def _aimed(
    panel: Panel,
    guide: ExitGuide,
    exit: Tensor,
    x: Tensor,
    mean: Tensor,
    B: Tensor,
    xi: Tensor,
    u: Tensor,
    is_on: Tensor,
) -> tuple[Tensor, Tensor]:
    """Noise ω for the step to `mean` + B ω, and the log of the guide's density there over the standard one.

    The next gap is `gap` + αᵀω. The last one is about `miss` + gᵀω, with the variance `later` still to come.
    """
    (M, C, forecast), here = guide.forecast(mean), panel.planes(x, panel.end)
    ends, gains = panel.planes(x, panel.last).moved(forecast - x), M @ B
    (miss, last_slope), (gap, slope) = ends.of(exit), here.moved(mean - x).of(exit)
    g = zeroed(applied(gains.mT, last_slope))
    later = torch.maximum(zeroed(dot(last_slope, applied(C, last_slope))), 1e-9 * dot(g, g)).clamp_min(_TINY)
    total, steps = later + dot(g, g), (panel.noise_across(x, panel.end, here)).square()

    bridges = steps * own(panel.left, x) / own(panel.length, x)
    _, by_gap, by_end = _avoiding(
        exit, (here.gaps.square() + steps).sqrt(), bridges, ends, C + gains @ gains.mT
    )
    push = zeroed(applied(B.mT, applied(here.slopes.mT, by_gap)) + applied(gains.mT, by_end)).clamp(
        -_MOST_PUSH, _MOST_PUSH
    )
    shift = push - g * (zeroed(miss + dot(g, push)) / total)[:, None]
    spread = xi - g * (dot(g, xi) / (total + total * (later / total).sqrt()))[:, None]

    # Under that law, the gap is a + N(0, 1) sds, and noise along `way` moves it alone.
    alpha = zeroed(applied(B.mT, slope))
    way = alpha - g * (dot(g, alpha) / total)[:, None]
    has_noise = (variance := dot(alpha, way)) > 0
    scale = torch.where(has_noise, variance.rsqrt(), 0)
    a, alpha, way = (gap + dot(alpha, shift)) * scale, alpha * scale[:, None], way * scale[:, None]
    shift, a = shift - way * a.clamp_max(0)[:, None], a.clamp_min(0)
    b = a + dot(alpha, spread)
    spread = spread + way * ((b * b - 2 * (1 - u).log()).sqrt() - b)[:, None]

    spread = torch.where(is_on[:, None], spread, xi - shift)
    omega, b = shift + spread, (a + dot(alpha, spread)).clamp_min(0)
    y = (2 * a * b).clamp_min(1e-12)
    bessel = torch.where(has_noise, -2 * b * b * (-y).expm1() / y, 1)
    squares = dot(omega, omega) - dot(spread, spread) - dot(g, spread).square() / later
    return omega, squares / 2 + (bessel * (total / later).sqrt()).log()


def _landed(panel: Panel, exit: Grouped, is_linear: bool, xi: Tensor, x: Tensor) -> dict[str, Tensor]:
    """The noise z along the exit's normal is solved for, and the rest is free."""
    marks, (mean, B) = own(exit, x), panel.linearised(x)
    gap, slope = panel.planes(x, panel.end).of(marks)
    alpha = applied(B.mT, slope)
    rise = dot(alpha, alpha).sqrt()
    normal, z = alpha / rise[:, None], -(gap + dot(slope, mean - x)) / rise
    free, change = xi - normal * dot(normal, xi)[:, None], torch.zeros_like(z)
    for _ in range(0 if is_linear else _NEWTON_STEPS):
        tried = z[:, None] + z.new_tensor([-_SECANT, 0, _SECANT])
        moved = panel.moved(x[:, None], free[:, None] + tried[..., None] * normal[:, None])
        low, middle, high = torch.where(marks[:, None], panel.gaps_at(moved, panel.end), 0).sum(2).unbind(1)
        rise = (high - low) / (2 * _SECANT)
        z = z - (change := middle / rise)
    log_density = -(z * z + math.log(2 * math.pi)) / 2 - rise.log()
    has_landed = (change.abs() < _LANDED) & log_density.isfinite()
    return {
        "noise": torch.where(has_landed[:, None], free + normal * z[:, None], 0),
        "log_ratio": torch.where(has_landed, log_density, -math.inf),
    }


def _survived(
    panel: Panel, exit: Grouped, is_last: bool, before: Tensor, x: Tensor, variance: Tensor
) -> dict[str, Tensor]:
    (first, last, variances), marks = panel.sides(before, x), own(exit, x)
    # The guide's density vanishes on the exit, so the weight must too.
    variances = torch.where(marks, torch.maximum(variances, variance[:, None] / 2), variances)
    staying = -log_touching(first.gaps / zeroed(variances).clamp_min(_TINY), last.gaps).expm1()
    staying = torch.where((first.gaps <= 0) | (last.gaps <= 0), 0, staying)
    if is_last:
        gaps = panel.gaps_at(x[:, None], panel.begin)[:, 0] + applied(last.slopes, before - x)
        sds = (
            panel.noise_across(before, panel.begin, Planes(gaps, last.slopes)),
            panel.noise_across(x, panel.end, last),
        )
        lamperti = torch.where(sds[0] * sds[1] > 0, sds[1] / sds[0], 1)
        staying = torch.where(marks, gaps.clamp_min(0) * lamperti / own(panel.length, x), staying)
    return {"log_potential": staying.prod(1).log()}


def _twist(panel: Panel, guide: ExitGuide, exit: Grouped, x: Tensor) -> dict[str, Tensor]:
    marks, (_, C, forecast), here = own(exit, x), guide.forecast(x), panel.planes(x, panel.end)
    ends = panel.planes(x, panel.last).moved(forecast - x)
    steps = panel.noise_across(x, panel.end, here).square()
    misses = ends.gaps.square() / (2 * ((ends.slopes @ C) * ends.slopes).sum(2))
    distances = torch.where(steps > 0, here.gaps / here.slopes.square().sum(2).sqrt(), 1)
    bridges = steps * (own(panel.left, x) / own(panel.length, x) - 1)
    total = torch.where(marks, distances.log() - misses, 0).sum(1) + guide.log_later(x)
    total = total + _avoiding(marks, here.gaps, bridges, ends, C)[0]
    return {"twist": total.nan_to_num(-1e6, -1e6, -1e6)}
