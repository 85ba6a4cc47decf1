"""A scalar model in continuous time, on the cells of a `Line`."""

import math

import numpy as np
import torch
from scipy.special import ive

from problems.generated.grids import Line, Unsuitable

_MOST_CELLS = 1400
_TERMS = 18  # Of the exponential's series, over a time in which a cell is left about once.


def exponential(down, up, leaving, time):
    """exp(time Q) for a tridiagonal generator. Every term is positive, so tiny chances keep their digits."""
    halvings = max(0, math.ceil(math.log2(time * leaving.max())))
    short, rate = time / 2**halvings, leaving.max()
    total = term = torch.eye(len(up), dtype=torch.float64)
    for order in range(1, _TERMS + 1):
        moved = term * (rate - leaving)
        moved[:, 1:].addcmul_(term[:, :-1], up[:-1])
        moved[:, :-1].addcmul_(term[:, 1:], down[1:])
        term = moved.mul_(short / order)
        total = total + term
    total = total * math.exp(-rate * short)
    for _ in range(halvings):
        total = total @ total.masked_fill_(total < 1e-100, 0)  # Subnormal numbers are slow.
    return total


class BirthDeath(Line):
    """Jumps to neighbouring cells, at Scharfetter and Gummel's rates. Its error is of second order."""

    def kernel(self, watched):
        if len(self.nodes) > _MOST_CELLS:
            raise Unsuitable("The paths range too widely for a quick answer.")
        if bool(watched) not in self.kernels:
            z, width = self.nodes[:, None], self.widths[0]
            spread = self.model.sd(z) ** 2 / (2 * width**2)
            peclet = self.model.drift(z) / (width * spread)
            peclet = torch.where(peclet.abs() < 1e-9, 1e-9, peclet)
            down, up = spread * peclet / peclet.expm1(), -spread * peclet / (-peclet).expm1()
            side = watched.margin(z) > 0 if watched else torch.ones_like(up).bool()
            ends_below, ends_above = side != side.roll(1), side != side.roll(-1)
            # The barrier lies on a cell's edge, half as far as the next cell, so it is met twice as often.
            leaving = down + up + down * ends_below + up * ends_above
            self.kernels[bool(watched)] = exponential(
                down * ~ends_below, up * ~ends_above, leaving, self.model.h
            )
        return self.kernels[bool(watched)]

    def stencils(self, k):
        """Cubic interpolation `(points, cells)`. It reads a density at a point, or spreads a mass from it."""
        s = ((self.points_at(k)[:, None] - self.nodes) / self.widths[0]).abs()
        near, far = (s + 1) * (s - 1) * (s - 2) / 2, -(s - 1) * (s - 2) * (s - 3) / 6
        return torch.where(s < 1, near, far * (s < 2))

    def step(self, k, mass, watched=None):
        in_cells, at_points = mass.tensor_split([len(self.nodes)], 1)
        cells = (in_cells + at_points @ self.stencils(k)) @ self.kernel(watched)
        return torch.cat([cells, cells @ self.stencils(k + 1).T / self.widths[0]], 1)


class SquareRoot(Line):
    """The noncentral chi-squared steps of Cox, Ingersoll and Ross."""

    def trace_back(self):
        """No path is below zero, so none drifts onto a value."""

    def densities(self, sources, ends, watched):
        if watched:
            raise Unsuitable("There is no closed form with a barrier.")
        corners = torch.tensor([[0.0], [0.25], [1.0]], dtype=torch.float64)
        (push, _, at_one), (_, quarter, size) = (
            self.model.drift(corners).tolist(),
            self.model.sd(corners).tolist(),
        )
        if quarter == size:
            raise Unsuitable("Noise that is switched off makes a sticky boundary.")
        decay, order = math.exp((at_one - push) * self.model.h), 2 * push / size**2 - 1
        c = 2 * (push - at_one) / (size**2 * (1 - decay))
        u, v = torch.broadcast_tensors(
            c * decay * sources.clamp_min(1e-12)[:, None], c * ends.clamp_min(1e-12)
        )
        gaps = (u.sqrt() - v.sqrt()).square()
        kept = (gaps < 100) & (ends > 0) & (sources[:, None] > 0)
        u, v, density = u[kept], v[kept], torch.zeros_like(gaps)
        bessel = torch.from_numpy(np.asarray(ive(order, 2 * (u * v).sqrt().numpy())))
        density[kept] = c * (-gaps[kept]).exp() * (v / u) ** (order / 2) * bessel
        return density

    def moves(self, sources, watched):
        """The density may be infinite at zero, so the first cell takes what the others leave."""
        moves = self.densities(sources, self.nodes, watched) * self.widths
        first = int((self.nodes <= 0).sum())
        moves[:, first] += (1 - moves.sum(1)) * (moves[:, first] > 1e-3)
        return moves


def line_of(model):
    if model.n != 1:
        raise Unsuitable("Only a scalar state has a lattice in continuous time.")
    return SquareRoot if model.vanishes else BirthDeath
