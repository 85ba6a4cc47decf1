"""Points from which a climb may reach another peak than the one at hand."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from .coordinates import Coordinates
from .newton import FLAT, LEVEL, Quadratic
from .objective import Objective

REACH = 1.6  # In u, about a factor of five: how far from the start and from a peak others are sought.
_FAR = 12.8  # The same for a coordinate of so little curvature that it may be on a plateau.
_IDLE = 1e-6  # A curvature that shows no effect at all, so that nothing gives a scale to the first rung.
_LEAST_POINTS, MOST_POINTS = 32, 4096  # Of a scan along one coordinate.
_DEEP = 5.0  # In log likelihood, under the lower rim of a valley.
_MOST_IMAGES = 128  # Of each kind and size.


def ladder(peak: Quadratic, i: int, low: float, high: float) -> Tensor:
    """Values of coordinate i, in order and with the peak's own, whose distance from it doubles."""
    centre, curvature = float(peak.u[i]), abs(float(peak.information[0, i, i]))
    first = min(3 / max(curvature, _IDLE) ** 0.5, REACH / 2)
    if curvature < 1:
        low, high = min(low, centre - _FAR), max(high, centre + _FAR)
        first = first if curvature > _IDLE else max(float(peak.resolution[i]), 1e-5)
    rungs = first * 2.0 ** np.arange(max(1, math.ceil(math.log2((high - low) / first))))
    below, above = ([*rungs[rungs < 0.75 * end], end] for end in (centre - low, high - centre))
    return centre + peak.u.new_tensor([-one for one in reversed(below)] + [0, *above])


def along(u: Tensor, i: int, places: Tensor) -> Tensor:
    points = u.repeat(len(places), 1)
    points[:, i] = places
    return points


def fine_scan(
    peak: Quadratic, i: int, rungs: Tensor, values: Tensor, span: tuple[float, float], objective: Objective
) -> tuple[Tensor, bool]:
    """More values of coordinate i within `span`, and whether they suffice.

    There are none if the likelihood on the ladder only falls from its top. Otherwise it has a floor, as for a
    frequency, on which a peak as narrow as this one could stand anywhere. The scan is then even in θ, at
    about the peak's width half way down to that floor.
    """
    u = peak.u
    coordinates = objective.coordinates
    step = abs(float(peak.information[0, i, i]) + FLAT) ** -0.5 / 4
    priors = objective.log_prior(along(u, i, torch.cat([u[i] + step * u.new_tensor([-1, 0, 1]), rungs])))
    curvature = abs(float((peak.information[0, i, i] + priors[:3].diff(n=2) / step**2).nan_to_num(0, 0, 0)))
    values = values - priors[3:]
    rungs, values = rungs[values.isfinite()], values[values.isfinite()]
    if len(changes := (values.diff().abs() > LEVEL / 10).nonzero()[:, 0]) == 0:
        return rungs[:0], True
    is_floor = (
        values < torch.minimum(values.cummax(0).values, values.flip(0).cummax(0).values.flip(0)) - LEVEL / 2
    )
    if not _IDLE < curvature < 1:  # A plateau, unless it is the way to a boundary.
        is_floor[1:] |= values.diff().abs() < 1e-9
    low, high = max(span[0], float(rungs[changes[0]])), min(span[1], float(rungs[changes[-1] + 1]))
    if low >= high or not is_floor.any():
        return rungs[:0], True
    depth = max(float(values.max() - values[is_floor].median()), LEVEL)
    spacing = 1.5 * math.sqrt(depth / max(curvature, _IDLE)) * float(coordinates.slopes(u)[:, i].norm())
    places = (
        torch.lerp(rungs[:-1], rungs[1:], u.new_tensor(range(17))[:, None] / 16).clamp(low, high).unique()
    )
    lengths = coordinates.theta(along(u, i, places)).diff(dim=0).norm(dim=1).cumsum(0).numpy()
    wanted = max(_LEAST_POINTS, lengths[-1] / max(spacing, 1e-300))
    even = np.linspace(0, lengths[-1], int(min(wanted, MOST_POINTS)))
    return torch.from_numpy(np.interp(even, [0, *lengths], places.numpy())), wanted <= MOST_POINTS


def local_maxima(values: Tensor) -> Tensor:
    """Which of a sequence are higher than the one before, and no lower than the next."""
    padded = torch.nn.functional.pad(values, (1, 1), value=-math.inf)
    return (values > padded[:-2]) & (values >= padded[2:])


def trough(places: Tensor, values: Tensor, centre: float) -> Tensor | None:
    """`(1,)`: the lowest place of the nearest deep valley of a scan, if it has one."""
    rims = torch.minimum(values.cummax(0).values, values.flip(0).cummax(0).values.flip(0))
    found = places[local_maxima(-values) & (rims - values > _DEEP) & values.isfinite()]
    return found[(found - centre).abs().argmin()][None] if len(found) else None


def images(u: Tensor, coordinates: Coordinates) -> Tensor:
    """Where a symmetry would put the same peak, with signs flipped or labels swapped, simplest first."""
    theta = coordinates.theta(u)

    def is_allowed(thetas: Tensor) -> Tensor:
        return torch.isclose(coordinates.theta(coordinates.u(thetas)), thetas, 1e-6, 0).all(1)

    def flipped(some: Sequence[int]) -> Tensor:
        return theta.index_put((theta.new_tensor(some).long(),), -theta[list(some)])

    signed = is_allowed(theta - 2 * theta.diag()).nonzero()[:, 0].tolist()
    found = [flipped(signed)]
    for size in range(1, len(theta) + 1):
        if size < len(signed):
            found += map(flipped, itertools.islice(itertools.combinations(signed, size), _MOST_IMAGES))
        for first, second in itertools.islice(_swaps(len(theta), size), _MOST_IMAGES):
            found.append(theta.index_put((theta.new_tensor(first + second).long(),), theta[second + first]))
    thetas = torch.stack(found)
    return coordinates.u(thetas[is_allowed(thetas) & (thetas != theta).any(1)])


def _swaps(total: int, size: int) -> Iterator[tuple[list[int], list[int]]]:
    """Two components with `size` parameters each have them evenly spaced, in blocks or across vectors."""
    for stride in range(1, total if size > 1 else 2):
        for a, b in itertools.combinations(range(total - (size - 1) * stride), 2):
            if (b - a) % stride or b - a >= size * stride:
                yield list(range(a, a + size * stride, stride)), list(range(b, b + size * stride, stride))
