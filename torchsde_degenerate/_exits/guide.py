"""Where a path is heading, by the SDE made linear around a reference path.

One backward pass gives, for each step, the Gaussian law of the last state given the next one and the data to
come, and the Gaussian likelihood of those data. It only steers.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .._base.calculus import zeroed
from .._base.linalg import by_row, identity_like, shrinkage
from .._compile.scan import Kernel, Scan
from .._compile.state import State
from .._compile.trees import Grouped
from .._conditions.term import Potential
from .panels import Panel, applied, dot, own

Series = tuple[Potential, Tensor]  # A Gaussian one with a row for each step, and whether that row counts.


class ExitGuide(NamedTuple):
    """Tables by step, about the state x that ends it.

    Attributes:
        ahead: [M, C, c]: the last state is N(M x + c, C).
        sites, later: [H, F]: the data from that state on, and those after it, have log likelihood
            −½ xᵀ H x + Fᵀ x.
    """

    ahead: Grouped
    sites: Grouped | None = None
    later: Grouped | None = None

    def select(self, rows: Tensor) -> ExitGuide:
        return ExitGuide(*(one and Grouped(one.values, rows) for one in self))  # type: ignore[arg-type]

    def forecast(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """M, C and the mean."""
        M, C, c = own(self.ahead, x).split(x.shape[1], 2)
        return M, C, applied(M, x) + c[..., 0]

    def log_later(self, x: Tensor) -> Tensor:
        if self.later is None:
            return torch.zeros_like(x[:, 0])
        H, F = own(self.later, x).split(x.shape[1], 2)
        return dot(x, F[..., 0] - applied(H, x) / 2)


def fit_guide(panel: Panel, reference: Tensor, series: Series | None) -> ExitGuide:
    """Around the states `reference` `(P + 1, J, n)`."""
    steps, (_, lanes, n) = range(len(reference) - 1), reference.shape
    records = {"kept": reference.new_empty(len(steps), lanes, n, 2 * n + 1)}
    ahead = torch.nn.functional.pad(identity_like(reference), (0, n + 1)).expand(lanes, -1, -1)
    state = State(lanes, reference.device, ahead=ahead, later=reference.new_zeros(lanes, n, n + 1))
    if series is not None:
        records |= {name: reference.new_empty(len(steps), lanes, n, n + 1) for name in ("sites", "after")}
    tables = {"panel": panel, "x": reference[:-1], "moved": reference[1:], "series": series}
    Scan([Kernel(_backward, steps, tables, steps[::-1], records)], state, steps, is_hot=True).run()
    return ExitGuide(*(Grouped(zeroed(one)) for one in records.values()))


def _backward(
    panel: Panel, series: Series | None, x: Tensor, moved: Tensor, ahead: Tensor, later: Tensor
) -> dict[str, Tensor]:
    n, (mean, B), (points, nudges) = x.shape[1], panel.linearised(x), panel.around(x)
    up, down = panel.moved(points, x.new_zeros(1, 1, panel.size)).chunk(2, 1)
    A = (up - down).mT / (2 * nudges)
    a, Q, (M, C, c) = (mean - applied(A, x))[..., None], B @ B.mT, ahead.split(n, 2)
    found = {"kept": ahead}
    if series is not None:
        sites = later + _site(panel, series[0], moved) * series[1][:, None, None]
        H, F = sites.split(n, 2)
        T = shrinkage(Q, H)
        found |= {"sites": sites, "after": later, "later": (T @ A).mT @ torch.cat([H @ A, F - H @ a], 2)}
        A, a, Q = T @ A, T @ (a + Q @ F), T @ Q
    return found | {"ahead": torch.cat([M @ A, C + M @ Q @ M.mT, c + M @ a], 2)}


def _site(panel: Panel, series: Potential, x: Tensor) -> Tensor:
    """[H, F] of one datum."""
    points, nudges = panel.around(x)
    values = series.value(torch.cat([x[:, None], points], 1).flatten(0, 1)).unflatten(0, (len(x), -1))
    g, up, down = values.split([1, *[x.shape[1]] * 2], 1)
    J, (y, precision) = (up - down).mT / (2 * nudges), (by_row(one, x) for one in series.gaussian() or ())
    return zeroed((J.mT * precision[:, None]) @ torch.cat([J, (y - g[:, 0] + applied(J, x))[..., None]], 2))
