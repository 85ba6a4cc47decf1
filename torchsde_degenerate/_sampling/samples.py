"""The result of `Bridge.sample`."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor


@dataclass
class Samples:
    """N conditioned paths.

    For a batch of B conditions, every field but `ts` and `at` gains that axis, after time.

    Attributes:
        ts: `(K + 1,)`, or the times that were asked for.
        xs: `(K + 1, N, *state)`.
        log_weights: `(N,)`. Their mean weight estimates p(y). They are equal after resampling.
        ess: In (0, 1]: log p(y) is as precise as from `ess * num_drawn` independent paths.
        log_likelihood: log p(y): a probability for events, and otherwise a density.
        log_likelihood_se: Its standard error.
        energy: ½∫|u|² dt along each path, `(N,)`.
        y: The condition.
        num_drawn: How many paths were simulated.
        num_blown: How many of those blew up, and so have weight zero.
        reached_at: `(N,)`: when each path first met `reach`, if there is one.
        at: The times of a series: `(M,)`, or `(B, M)` with NaN after each subject's last.
        grid_error: The estimated error of log p(y) that is due to the steps. Zero under `method="euler"`.
        labels: The names of time and of y's columns, where they came with names.
        subjects: The names of the subjects in the order of the batch, if they have any.
    """

    ts: Tensor
    xs: Tensor
    log_weights: Tensor
    ess: Tensor
    log_likelihood: Tensor
    log_likelihood_se: Tensor
    energy: Tensor
    y: Tensor
    num_drawn: Tensor
    num_blown: Tensor | None = None
    reached_at: Tensor | None = None
    at: Tensor | None = None
    grid_error: Tensor | None = None
    labels: tuple[str | None, ...] = ()
    subjects: tuple[str, ...] = ()
