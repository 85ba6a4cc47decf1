"""Least squares for the control's network, and a contrastive loss for the start's scorer."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from tqdm.auto import tqdm

from ._calculus import magnitude
from ._proposal import Proposal
from ._random import systematic

MEMORY = 2**28  # Bytes for the paths of one round, with their features and targets.
_RIVALS = 15  # Starts from the prior that the scorer must tell each true start from.


class Trainer:
    """Adam on the networks of `proposal`. `rates` places the two ends of a call on the decay."""

    def __init__(
        self, proposal: Proposal, learning_rate: float, batch_size: int, bar: tqdm, generator: torch.Generator
    ) -> None:
        self.proposal, self.learning_rate = proposal, learning_rate
        self.batch_size = max(2, min(batch_size, 2**18 // proposal.dynamics.n))
        self.bar, self.generator = bar, generator
        self.losses: list[Tensor] = []
        self._optimizers: dict[nn.Module, torch.optim.Optimizer] = {}

    def paths_per_round(self, wanted: int) -> int:
        dynamics = self.proposal.dynamics
        floats = dynamics.K * (dynamics.n + self.proposal.control.learned.size + 5 * dynamics.d)
        return max(8, min(wanted, MEMORY // (floats * dynamics.like.element_size())))

    def steps_per_round(self, wanted: int) -> int:
        dynamics = self.proposal.dynamics
        floats = self.batch_size * (self.proposal.control.learned.size + dynamics.d + 3)
        return max(1, min(wanted, MEMORY // (floats * dynamics.like.element_size())))

    def rounds(self, steps: int, each: int, start: float = 0.0) -> Iterator[tuple[int, tuple[float, float]]]:
        """Split `steps` updates into rounds, as (updates, rates), decaying from `start` to the end."""
        self.bar.total, each = self.bar.n + steps, self.steps_per_round(each)
        for done in range(0, steps, each):
            count = min(each, steps - done)
            yield count, (start + (1 - start) * done / steps, start + (1 - start) * (done + count) / steps)

    def select(self, features: Tensor, residuals: Tensor, weights: Tensor | None, steps: int) -> Tensor:
        """The points for `steps` updates that fit network × scale to `residuals` `(K, N, d)`.

        The norm is Σ_k h_k |·|², with the paths' `weights`. Each row holds features, a target and a factor.
        """
        dynamics, network = self.proposal.dynamics, self.proposal.control.learned
        hs, scale = dynamics.clock.diff().to(residuals)[:, None], network.scale(dynamics.clock[:-1])[:, None]
        # One path on the brink of blowing up must not decide a whole round.
        limit = 10 / hs.sqrt() + 50 * magnitude(residuals[:, :256].nan_to_num(0).abs().amax(2).T)[:, None]
        residuals.nan_to_num_(0).clamp_(-limit[..., None], limit[..., None])
        # Points are drawn in proportion to their likely share of the gradient, and weighted back.
        pull = torch.linalg.vector_norm(residuals, dim=2)
        pull += pull.mean() + 1e-6 * scale
        odds = pull * (hs * scale) * (1 if weights is None else (weights / weights.mean()).to(pull))
        rows = systematic(odds.flatten(), steps * self.batch_size, self.generator)
        factors = pull.reciprocal_().mul_(scale * odds.sum() / (self.batch_size * odds.shape[1]))
        columns = features, residuals.div_(scale[..., None]), factors[..., None]
        return torch.cat([part.flatten(0, 1).index_select(0, rows) for part in columns], 1).nan_to_num_(0)

    def regress(self, points: Tensor, rates: tuple[float, float]) -> None:
        """One pass over `points` from `select`, in random order."""
        network, steps = self.proposal.control.learned, len(points) // self.batch_size
        order = torch.randperm(len(points), generator=self.generator, device=points.device)
        with _training(network):
            for rows, rate in zip(order.view(steps, -1), _cosine(rates, steps)):
                batch = points.index_select(0, rows)
                errors = network.body(batch[:, : network.size]) - batch[:, network.size : -1]
                self.losses.append(self._descend(network, (batch[:, -1] @ errors.square()).sum(), rate))
                self.bar.update()
        loss = float(torch.stack(self.losses[-steps:]).mean())
        if not math.isfinite(loss):
            raise RuntimeError(f"Training diverged; try a learning_rate below {self.learning_rate:g}.")
        self.bar.set_postfix(loss=f"{loss:.3g}", refresh=False)

    def score_starts(
        self, x0: Tensor, y: Tensor, weights: Tensor | None, steps: int, rates: tuple[float, float]
    ) -> None:
        """Teach the scorer log p(y | x0), as the log odds that x0 and not a rival began the path to y."""
        proposal, generator = self.proposal, self.generator
        if (scorer := proposal.scorer) is None:
            return
        size = max(2, min(128, 2**17 // x0.shape[1]))
        picks = systematic(torch.ones_like(x0[:, 0]) if weights is None else weights, steps * size, generator)
        for rows, rate in zip(picks.view(steps, size), _cosine(rates, steps)):
            x = torch.cat([x0[rows], proposal.start.draw(_RIVALS * size, generator)])
            features, base = proposal.control.start_inputs(scorer, x, y[rows].repeat(1 + _RIVALS, 1))
            with _training(scorer):
                logits = (base + scorer.body(features.nan_to_num(0, 0, 0))[:, 0]).view(-1, size)
                self._descend(scorer, -logits.log_softmax(0)[0].mean(), rate / 2)

    def _descend(self, network: nn.Module, loss: Tensor, rate: float) -> Tensor:
        if network not in self._optimizers:
            trainable = [parameter for parameter in network.parameters() if parameter.requires_grad]
            self._optimizers[network] = torch.optim.Adam(trainable, betas=(0.9, 0.99), fused=True)
        optimizer = self._optimizers[network]
        group = optimizer.param_groups[0]
        group["lr"] = rate * self.learning_rate
        optimizer.zero_grad()
        loss.backward(inputs=group["params"])
        optimizer.step()
        return loss.detach()


def _cosine(rates: tuple[float, float], steps: int) -> list[float]:
    """Learning rates along cos², where a share of 0 is the start of the decay and 1 its end."""
    return [math.cos(math.pi / 2 * (rates[0] + (rates[1] - rates[0]) * j / steps)) ** 2 for j in range(steps)]


@contextmanager
def _training(network: nn.Module) -> Iterator[None]:
    network.train()
    try:
        with torch.enable_grad():
            yield
    finally:
        network.eval()
