"""log p(y) from paths whose weights are judged, and its gradient.

The value keeps no graph. A backward pass draws the same paths again in torch, a few at a time, and
differentiates their weights with the standard noise fixed. Where that would be wrong, it takes
differences instead.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from .._base.calculus import differentiating
from .._base.limits import MOST_PATHS, check_memory, paths_within_budget
from .._base.random import draw_seed, make_generator
from .._compile.session import eagerly
from .._proposals.model import Model
from .._proposals.runs import completely
from .._sampling.drawing import Drawer
from .._sampling.trusted import LEAST_PATHS, MOST_DRAWN, Sampler, is_collapsed
from .._smc.tally import Tally
from .._smc.weights import log_mean
from .._training.series import Part
from .check import Checks
from .differences import MOST_DIFFERENCES, slopes
from .inputs import SafeRoots, find_inputs, is_stale, partial_gradients

_GRAPH_ROUNDS = 4  # Budgets of memory that one graph may take.
_LEAST_TOGETHER = 256  # Fewer paths than this are too few to resample among.
_AGREEMENT = 1e-4  # Relative, of a value with its repetition under autograd.


class _Run(NamedTuple):
    """Paths that can be drawn again, and whose graph fits in memory."""

    rows: Tensor  # Of y.
    model: Model
    paths: int
    seed: int

    def draw(self) -> tuple[_Run, list[Tally]]:
        """Also the run with any landings that it found it needs."""

        def work(model: Model) -> tuple[_Run, list[Tally]]:
            drawer = Drawer(model, (), make_generator(self.seed, self.rows.device), None)
            return self._replace(model=model), [picks.tally for picks in drawer.draw(model, self.paths)]

        return completely(self.model, work)


def log_likelihood(
    parts: Sequence[Part],
    num_paths: int | None,
    generator: torch.Generator | None,
    is_tuned: bool,
    checks: Checks,
) -> Tensor:
    """`(B,)`, in float64. Without `num_paths`, paths are drawn until their weights are sound."""
    size, is_wanted = sum(len(part.rows) for part in parts), torch.is_grad_enabled()
    check_memory(
        (size, num_paths or LEAST_PATHS), torch.float64, "The weights of these paths", "Lower num_paths"
    )
    drawn: list[tuple[_Run, Tensor]] = []
    tallies = [Tally(())] * size

    def draw(rows: Tensor, model: Model, count: int) -> None:
        for run, found in map(_Run.draw, _runs(rows, model, count, generator)):
            drawn.append((run, _values(found)))
            for row, tally in zip(run.rows.tolist(), found):
                tallies[row] += tally

    with torch.inference_mode(False), parts[0].model.running():
        inputs = find_inputs(parts[0].model) if is_wanted else []
        for rows, model, *_ in parts:
            draw(rows, model, num_paths or LEAST_PATHS)
            sampler = Sampler(model, (), None, None, is_tuned)
            for place, row in enumerate(() if num_paths else rows.tolist()):
                own = torch.tensor([place], device=rows.device)
                while (count := sampler.missing(tallies[row], 1, MOST_DRAWN)) > 0:
                    draw(rows[own], model.select(own), count)
                if not sampler.is_enough(tallies[row], 1):
                    what = "The likelihood" if size == 1 else f"The likelihood of row {row}"
                    raise sampler.refusal(model.select(own), tallies[row], what, "give a large num_paths")
    # The text is constant, so that a training loop shows it once.
    if num_paths and any(map(is_collapsed, tallies)):
        warnings.warn(
            "The weights have collapsed or have a heavy tail, so this likelihood cannot be trusted. Refresh "
            "the bridge, fit it to this y, or leave num_paths out.",
            stacklevel=3,
        )
    runs, each = zip(*drawn)
    return _LogLikelihood.apply(parts, runs, each, checks, *inputs) if inputs else _pooled(runs, each)[0]


class _LogLikelihood(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        parts: Sequence[Part],
        runs: Sequence[_Run],
        each: Sequence[Tensor],
        checks: Checks,
        *inputs: Tensor,
    ) -> Tensor:
        ctx.parts, ctx.runs, ctx.each, ctx.checks, ctx.inputs = parts, runs, each, checks, inputs
        ctx.is_stale = any(map(is_stale, inputs))
        ctx.save_for_backward(*inputs)
        return _pooled(runs, each)[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        runs, inputs, _ = ctx.runs, ctx.inputs, ctx.saved_tensors  # Torch refuses any that changed in place.
        (total, shares), wanted = _pooled(runs, ctx.each), upstream != 0
        if ctx.is_stale:
            raise RuntimeError(
                "The model holds a tensor that was computed from a parameter before that parameter changed, "
                "so the likelihood no longer follows it. Compute it inside the function that uses it."
            )
        if not total[wanted].isfinite().all():
            raise RuntimeError(
                "No path met the data, so the likelihood is zero and has no gradient. Refresh the bridge."
            )
        if any(run.model.evidence.early_steps for run in runs):
            fault = "the noise vanishes on some paths, so the step at which they land jumps"
        elif (fault := ctx.checks.fault(ctx.parts, inputs)) is None:
            weights = [share * upstream[run.rows] for run, share in zip(runs, shares)]
            for mode in (nullcontext(), SafeRoots()):
                gradients = _pathwise(runs, ctx.each, weights, inputs, mode)
                if all(one is None or one.isfinite().all() for one in gradients):
                    return None, None, None, None, *gradients
            fault = "the slope of the model is not finite on some paths"
        if (size := sum(one.numel() for one in inputs)) > MOST_DIFFERENCES:
            raise RuntimeError(
                f"Autograd's gradient of this likelihood would be wrong, because {fault}. Differences "
                f"stand in for up to {MOST_DIFFERENCES} parameters, but there are {size}. Make the model "
                "continuous and keep it in torch, with no detach, or fix some with requires_grad_(False)."
            )

        def objective() -> Tensor:
            with runs[0].model.running():
                return _pooled(runs, [_values(run.draw()[1]) for run in runs])[0][wanted]

        return None, None, None, None, *slopes(objective, inputs, total[wanted], upstream[wanted])


def _pathwise(
    runs: Sequence[_Run],
    each: Sequence[Tensor],
    weights: Sequence[Tensor],
    inputs: Sequence[Tensor],
    mode: AbstractContextManager[Any],
) -> list[Tensor | None]:
    gradients: list[Tensor | None] = [None] * len(inputs)
    for run, before, weight in zip(runs, each, weights):
        if not (counts := weight != 0).any():
            continue
        with run.model.running(), differentiating(), eagerly():
            with mode:
                tallies = run.draw()[1]
            values = _values([tally for tally, kept in zip(tallies, counts.tolist()) if kept])
            found = partial_gradients(values, inputs, weight[counts])
        if not torch.allclose(values, before[counts], _AGREEMENT, _AGREEMENT):
            _check_unchanged(run, before)
        gradients = [
            new if old is None else old if new is None else old + new for old, new in zip(gradients, found)
        ]
    return gradients


def _check_unchanged(run: _Run, before: Tensor) -> None:
    """Torch rounds otherwise than compiled code, and may then resample other paths. That is no change."""
    with run.model.running():
        if not torch.allclose(_values(run.draw()[1]), before, _AGREEMENT, _AGREEMENT):
            raise RuntimeError(
                "The model gives another likelihood in backward than it gave before. Do not change it "
                "between the two, and draw no random numbers in f, g or observe."
            )


def _values(tallies: Sequence[Tally]) -> Tensor:
    return log_mean(torch.stack([tally.log_weights for tally in tallies]))


def _pooled(runs: Sequence[_Run], each: Sequence[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """log p(y) for each row of y, and each run's shares in its rows' estimates."""
    size = 1 + max(int(run.rows.max()) for run in runs)
    total, paths = each[0].new_full((size,), -math.inf), each[0].new_zeros(size)
    sums = [value + math.log(run.paths) for run, value in zip(runs, each)]
    for run, value in zip(runs, sums):
        total[run.rows] = total[run.rows].logaddexp(value)
        paths[run.rows] += run.paths
    return total - paths.log(), [
        (value - total[run.rows]).exp().nan_to_num() for run, value in zip(runs, sums)
    ]


def _runs(rows: Tensor, model: Model, num_paths: int, generator: torch.Generator | None) -> Iterator[_Run]:
    dynamics = model.dynamics
    weights = (
        sum(one.numel() for one in dynamics.sde.parameters()) if isinstance(dynamics.sde, nn.Module) else 0
    )
    # Roughly what a step's graph keeps of each path, with a network's hidden layers.
    values = 12 * (dynamics.n + dynamics.d) + 3 * dynamics.n * dynamics.d + 2 * math.isqrt(weights)
    at_once = min(MOST_PATHS, max(_LEAST_TOGETHER, _GRAPH_ROUNDS * paths_within_budget(dynamics.K * values)))
    at_once = min(at_once, Drawer(model, (), None, None).at_once)
    pieces = math.ceil(num_paths / at_once)
    counts = [(num_paths + piece) // pieces for piece in range(pieces)]
    for chosen in torch.arange(len(rows), device=rows.device).split(max(1, at_once // counts[-1])):
        some = model if len(chosen) == len(rows) else model.select(chosen)
        yield from (_Run(rows[chosen], some, count, draw_seed(generator)) for count in counts)
