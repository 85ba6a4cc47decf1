"""Least squares for the control's network, and a contrastive loss for the start's scorer."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from .._base.calculus import magnitude, zeroed
from .._base.deadline import check_time
from .._base.limits import BATCH_VALUES, CALL_VALUES, paths_within_budget
from .._base.random import draw_seed, seeded, systematic
from .._proposals.model import Model
from .._proposals.network import ControlNetwork
from .._proposals.starts import Source
from .optimizer import Optimizer

_RIVALS = 15  # Starts that the scorer must tell each true start from.
_RIVAL_CAUTION = 0.3  # The share of those that come from the prior.
_LARGEST_RESIDUAL = 1e4  # In sds of one step's noise.
_BATCH_CHANNELS = 2**14  # Each channel of noise is a target of its own, so many need fewer states.
_LEAST_GAIN = 0.05  # In ESS, as a share of its distance from 0 or from 1, whichever is nearer.


@dataclass
class Plateau:
    """Says when `patience` rounds in a row have barely raised the best ESS."""

    patience: int
    best: float = 0.0
    stale: int = 0

    def is_reached(self, ess: float) -> bool:
        has_gained = ess > self.best + _LEAST_GAIN * min(self.best, 1 - self.best)
        self.best, self.stale = (ess, 0) if has_gained else (self.best, self.stale + 1)
        return self.stale >= self.patience


class Trainer:
    """Trains the networks of `model`, which the schedules replace as they go.

    `budget` is the number of updates that the user asked for, if any. `rates` places the two ends of a call
    on the learning rate's decay.
    """

    def __init__(
        self,
        model: Model,
        learning_rate: float,
        batch_size: int,
        budget: int | None,
        bar: tqdm,
        generator: torch.Generator,
    ) -> None:
        self.model, self.learning_rate, self.budget = model, learning_rate, budget
        most = min(BATCH_VALUES // model.dynamics.n, _BATCH_CHANNELS // min(model.dynamics.d, 64))
        self.batch_size = max(2, min(batch_size, most))
        self.bar, self.generator = bar, generator
        self.losses: list[float] = []
        self.ess = 1.0  # As last reported.
        self._optimizers: dict[nn.Module, Optimizer] = {}

    def paths_per_round(self, wanted: int, points: int = 0) -> int:
        """`wanted` paths, or on a coarse grid enough for `points` states, as far as memory allows."""
        dynamics = self.model.dynamics
        wanted = max(wanted, min(8 * wanted, points // dynamics.K))
        size = getattr(self.model.control.network, "size", 0)
        values = dynamics.K * (dynamics.n + size // 2 + 2 * dynamics.d)
        return max(8, min(wanted, paths_within_budget(values), CALL_VALUES // self.model.dynamics.n))

    def updates_per_round(self, wanted: int) -> int:
        """As far as memory and the budget allow."""
        network = self.model.control.learned
        values = self.batch_size * (network.size + network.outputs + 3) // 2
        left = wanted if self.budget is None else self.budget - len(self.losses)
        return min(wanted, max(1, paths_within_budget(values)), left)

    def rounds(self, steps: int, each: int, start: float = 0.0) -> Iterator[tuple[int, tuple[float, float]]]:
        """Split `steps` updates into rounds, as (updates, rates), decaying from `start` to the end."""
        self.bar.total, each = self.bar.n + steps, max(1, self.updates_per_round(each))
        for done in range(0, steps, each):
            count = min(each, steps - done)
            yield count, (start + (1 - start) * done / steps, start + (1 - start) * (done + count) / steps)

    def report(self, ess: float) -> None:
        self.ess = ess
        self.bar.set_postfix(ess=f"{ess:.2g}")

    def select(
        self, features: Tensor, residuals: Tensor, paces: Tensor, weights: Tensor, batches: int
    ) -> Tensor:
        """Points that fit network × pace to `residuals` `(K, N, d)`, in the norm Σ_k h_k |·|².

        `weights` are `(K or 1, N)`. Each row holds features, a target and a factor.
        """
        hs = self.model.dynamics.clock.diff()[: len(paces), None].to(residuals)
        paces = paces[:, None].to(residuals)
        residuals = zeroed(residuals)
        # One path on the brink of blowing up must not decide a whole round.
        limit = 10 / hs.sqrt() + 50 * magnitude(residuals[:, :256].abs().amax(2).T)[:, None]
        limit = torch.minimum(limit, _LARGEST_RESIDUAL / hs.sqrt())
        residuals.clamp_(-limit[..., None], limit[..., None])
        # Points are drawn in proportion to their likely share of the gradient, and weighted back.
        pull = (residuals.square() @ residuals.new_ones(residuals.shape[2])).sqrt_()
        pull += pull.mean() + 1e-6 * paces
        columns = features, residuals.div_(paces[..., None]), (paces / pull)[..., None]
        odds = pull * (hs * paces) * (weights * (len(weights) / weights.sum())).to(pull)
        rows = systematic(odds.flatten(), batches * self.batch_size, self.generator)
        points = zeroed(torch.cat([part.flatten(0, 1).index_select(0, rows) for part in columns], 1))
        points[:, -1] *= odds.sum() / self.batch_size
        return points

    def regress_fading(self, points: Tensor, rates: tuple[float, float]) -> None:
        """Fresh paths are drawn with the last weights, so these must not carry the last batches' noise."""
        steps = len(points) // self.batch_size
        self._pass(
            points, None, [rate * min(1, 2 * (1 - j / steps)) for j, rate in enumerate(_cosine(rates, steps))]
        )

    def regress(self, points: Tensor, rates: tuple[float, float]) -> None:
        """One pass over `points` from `select`, in random order."""
        order = torch.randperm(len(points), generator=self.generator, device=points.device)
        self._pass(points, order, _cosine(rates, len(points) // self.batch_size))

    def _pass(self, points: Tensor, order: Tensor | None, rates: list[float]) -> None:
        network, steps = self.model.control.learned, len(rates)
        # A small tensor kept from each update would pin the heap, and memory would grow with the steps.
        losses, done = points.new_empty(steps), 0
        try:
            with self._training(network):
                for rate in rates:
                    check_time()
                    rows = slice(done * self.batch_size, (done + 1) * self.batch_size)
                    batch = points[rows] if order is None else points.index_select(0, order[rows])
                    losses[done] = self._descend(network, self._squared_error(batch), rate)
                    done += 1
                    self.bar.update()
        finally:
            self.losses += losses[:done].tolist()
        if not losses.isfinite().all():
            raise RuntimeError(
                f"Training gave NaN or infinity. Check any network of your own, or try a learning_rate below "
                f"{self.learning_rate:g}."
            )

    def score_starts(
        self, x0: Tensor, y: Tensor, weights: Tensor, steps: int, rates: tuple[float, float]
    ) -> None:
        """Teach the scorer log p(y | x0), as the log odds that x0 and not a rival began the path to y."""
        model, generator = self.model, self.generator
        if (scorer := model.scorer) is None or not weights.any():
            return

        # For one y, rivals come from where its starts are now drawn, or a rare start would have none near it.
        start = model.chain.start
        source = Source(start)
        if model.y is not None:
            source = replace(model.source(model.y), caution=_RIVAL_CAUTION)

        size = max(2, min(128, BATCH_VALUES // 2 // x0.shape[1]))
        for rate in _cosine(rates, steps):
            rows = systematic(weights, size, generator)
            noise = torch.cat([start.noise_of(x0[rows].double()), source.draw(_RIVALS * size, generator)[0]])
            ys = y.expand(len(x0), -1)[rows].repeat(1 + _RIVALS, 1)
            features, base = model.start_inputs(scorer, start.next(noise), ys)
            base = (base + source.log_ratio(noise)).clamp_min(-1e6)
            with self._training(scorer):
                scores = (base + scorer.body(features)[:, 0]).view(-1, size)
                self._descend(scorer, -scores.log_softmax(0)[0].mean(), rate / 2)

    def _squared_error(self, points: Tensor) -> Tensor:
        network = self.model.control.learned
        errors = network.body(points[:, : network.size]) - points[:, network.size : -1]
        return (points[:, -1] @ errors.square()).sum()

    def _descend(self, network: ControlNetwork, loss: Tensor, rate: float) -> Tensor:
        if network not in self._optimizers:
            trainable = [parameter for parameter in network.parameters() if parameter.requires_grad]
            # For every y at once, the targets' noise sets the error, and rotating gains nothing.
            self._optimizers[network] = Optimizer(trainable, network.own is None and self.model.y is not None)
        self._optimizers[network].descend(loss, rate * self.learning_rate)
        return loss.detach()

    @contextmanager
    def _training(self, network: nn.Module) -> Iterator[None]:
        network.train()
        try:
            with seeded(draw_seed(self.generator)), torch.enable_grad():  # The user's network may drop out.
                yield
        finally:
            network.eval()


def _cosine(rates: tuple[float, float], steps: int) -> list[float]:
    """Learning rates along cos², where a share of 0 is the start of the decay and 1 its end."""
    return [math.cos(math.pi / 2 * (rates[0] + (rates[1] - rates[0]) * j / steps)) ** 2 for j in range(steps)]
