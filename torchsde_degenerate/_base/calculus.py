"""Derivatives of users' functions, which need not have any that autograd can see."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import torch
from torch import Tensor

from .limits import CALL_VALUES


@contextmanager
def differentiating() -> Iterator[None]:
    """Autograd, also inside a caller's `no_grad` or `inference_mode`. Clone what was made outside."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


def jacobian(fn: Callable[[Tensor], Tensor], x: Tensor, step: Tensor | float, k: int) -> Tensor:
    """`(N, k, p)` for `fn` from `(N, p)` to `(N, k)`. `fn` may be given several copies of the batch.

    Central differences, unless p is so much larger than k that backward passes are far cheaper.
    """
    num, p = x.shape
    if p > 32 * k and not torch.is_grad_enabled():
        with suppress(RuntimeError), differentiating():
            leaf = x.clone().requires_grad_()
            rows = [torch.autograd.grad(one, leaf, retain_graph=True)[0] for one in fn(leaf).sum(0)]
            return torch.stack(rows, 1)
    columns = []
    axes = torch.arange(p, device=x.device)
    for chosen in axes.split(max(1, CALL_VALUES // x.numel())):
        shift = ((chosen[:, None] == axes).to(x.dtype) * step)[:, None]
        up, down = x + shift, x - shift
        above, below = fn(torch.cat([up, down]).flatten(0, 1)).reshape(2, len(chosen), num, k)
        columns.append((above - below) / (up - down).sum(2, keepdim=True))
    return torch.cat(columns).permute(1, 2, 0)


class Bracket(NamedTuple):
    """Intervals, with a function's values `(N, ...)` at their ends. A jump keeps its size as they shrink."""

    low: Tensor
    high: Tensor
    before: Tensor
    after: Tensor

    @property
    def middle(self) -> Tensor:
        return (self.low + self.high) / 2

    @property
    def change(self) -> Tensor:
        return _largest(self.after - self.before)

    def halved(self, value: Tensor) -> Bracket:
        """The halves with more of the change, given the `value` in the middle."""
        is_early = _largest(value - self.before) > _largest(self.after - value)
        early, late = (self.low, self.middle, self.before, value), (self.middle, self.high, value, self.after)
        return Bracket(
            *(torch.where(is_early.view(-1, *[1] * (a.ndim - 1)), a, b) for a, b in zip(early, late))
        )

    def select(self, rows: Tensor) -> Bracket:
        return Bracket(*(one[rows] for one in self))


def _largest(changes: Tensor) -> Tensor:
    return changes.abs()[..., None].flatten(1).amax(1)


def spread(x: Tensor) -> Tensor:
    """The standard deviation of each column, in float64 so that neither 1e-25 nor 1e25 is lost."""
    wide = x.double()
    return (wide - wide.mean(0)).square_().mean(0).sqrt().to(x.dtype)


def magnitude(x: Tensor) -> Tensor:
    """A size that nine in ten values of each column stay under; it sets the level of rounding."""
    return x.abs().kthvalue(1 + int(0.9 * (len(x) - 1)), 0).values


def zeroed(values: Tensor) -> Tensor:
    """Zero where not finite. Only for what steers a path, never for what weighs it: no advice is safe."""
    return values.nan_to_num(0, 0, 0)


def interpolated(values: Tensor, known: Tensor, wanted: Tensor) -> Tensor:
    """Along the first axis. Use the drift's clock: a coordinate with no noise is too precise for another."""
    right = torch.searchsorted(known, wanted).clamp(1, len(known) - 1)
    share = ((wanted - known[right - 1]) / known.diff()[right - 1]).nan_to_num(0).clamp(0, 1)
    return torch.lerp(values[right - 1], values[right], share.to(values).view(-1, *[1] * (values.ndim - 1)))
