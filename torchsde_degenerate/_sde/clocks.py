"""Coordinates that only keep the time, such as an age or the time since a dose, and may switch inputs on."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

_EVEN = 1e-6  # Of its range: how far rounding may take a clock from a straight line.
_SLIVER = 1e-10  # Of the span: more than the error of a jump's time.
_MOST_PULSES = 2**13  # That would fill the span, if every step must be as short as one.

# From the clocks' readings at the start and their rates: for each subject, the times of the SDE's jumps.
JumpFinder = Callable[[Tensor, Tensor], list[tuple[float, ...]]]


class Clocks(NamedTuple):
    """`starts` and `rates` are `(paths, n)`, and zero for the other coordinates."""

    starts: Tensor
    rates: Tensor
    span: float
    eps: float  # Of the dtype in which the SDE reads them.

    @classmethod
    def of(cls, xs: Tensor, times: Tensor, eps: float) -> Clocks:
        """Those that grow evenly on each of the paths `xs`."""
        rates = (xs[-1] - xs[0]) / (span := float(times[-1] - times[0]))
        gaps = xs - xs[0] - rates * (times - times[0])[:, None, None]
        is_clock = (gaps.abs() < _EVEN * rates.abs() * span).flatten(0, 1).all(0)
        return cls(torch.where(is_clock, xs[0], 0), torch.where(is_clock, rates, 0), span, eps)

    @property
    def are_alike(self) -> bool:
        return bool(
            (self.starts == self.starts[0]).all() and torch.allclose(self.rates, self.rates[0], _EVEN, 0)
        )

    def slivers(self, find: JumpFinder) -> list[list[float]]:
        """A step that ends on a jump may read the clock on either side, so these times make it a sliver."""
        age = float((self.starts / self.rates).nan_to_num(0).abs().max())
        width = 4 * self.eps * (age + self.span) + _SLIVER * self.span
        return [
            [one + side for one in own for side in (-width, width)]
            for own in find(self.starts[0], self.rates[0])
        ]

    def briefest_pulse(self, find: JumpFinder) -> float:
        """The shortest time between two jumps, over all that the clocks may read. Any may be set to zero."""
        fastest = self.rates.abs().amax(0)
        low, high = self.starts.amin(0).clamp_max(0), self.starts.amax(0).clamp_min(0)
        rates = (high - low) / self.span + 2 * fastest
        every, of_time = (find(low - fastest * self.span, one) for one in (rates, 0 * rates))
        found = [
            torch.tensor(sorted({*own} - {*timed}), dtype=torch.float64, device="cpu")
            for own, timed in zip(every, of_time)
        ]
        gaps = torch.cat([one.diff() for one in found])
        # One jump may be found twice, a rounding apart.
        briefest = min(gaps[gaps > (4 * self.eps + _SLIVER) * self.span].tolist(), default=math.inf)
        briefest *= float((rates / fastest)[fastest > 0].min())
        if briefest < self.span / _MOST_PULSES:
            raise ValueError(
                f"A clock among the states switches an input on for only {briefest:.2g}, at times that its "
                "start, an intervention or a parameter moves. Write that input in t, or as an intervention."
            )
        return briefest
