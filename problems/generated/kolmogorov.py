"""A series in continuous time, by Kolmogorov's forward and backward equations on a line or in the plane."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from scipy import sparse, stats

from problems.generated.continuous import exponential
from problems.generated.grids import Unsuitable
from problems.generated.plain import LEAST_SD
from problems.generated.reference import ACCURACY, Answer

TICK = 0.25  # Data, interventions and probes come at its multiples.
ROUND = 0.1  # Starts and thresholds are its multiples, and so lie on a line's nodes.
_LINE_NODES, _PLANE_NODES = 320, (64, 96)
_WITHIN = 24  # Points of quadrature in a cell of the line.


@dataclass
class Scene:
    """The functions map states `(N, n)` to the same shape. The first coordinate is observed."""

    drift: Any
    noise: Any
    start: list
    spread: float = 0.0  # Of a normal start.
    ticks: int = 8
    data: dict = field(default_factory=dict)  # By tick.
    noise_std: float = 0.0
    changes: list = field(default_factory=list)  # Their ticks, which may repeat.
    change: Any = None
    absorbs: bool = False  # At zero.


def on(function, states):
    return function(torch.from_numpy(states)).double().numpy()


def stencil(nodes, point):
    """Lagrange's weights on six nodes. They read a function at `point`, or spread a mass from it."""
    first = np.searchsorted(nodes, point) - 3
    near, weights = nodes[first : first + 6], np.zeros_like(nodes)
    for i, node in enumerate(near):
        others = np.delete(near, i)
        weights[first + i] = np.prod((point - others) / (node - others))
    return weights


class Line:
    """Jumps between nodes, with the diffusion's own chances and mean times of reaching a neighbour.

    Those come from its scale function and speed measure, so a feature that is thinner than a cell counts.
    """

    def __init__(self, scene, box, is_fine):
        (low,), (high,) = box
        low = 0 if scene.absorbs else low
        h = ROUND / max(2, int(_LINE_NODES * ROUND / (high - low))) / (1 + is_fine)
        nodes = h * np.arange(math.floor(low / h), math.ceil(high / h) + 1)
        self.axes, self.states, dx = [nodes], nodes[:, None], h / _WITHIN
        x = (nodes[:-1, None] + dx * (np.arange(_WITHIN) + 0.5)).reshape(-1, 1)
        b, variance = (one.reshape(-1, _WITHIN) for one in (on(scene.drift, x), on(scene.noise, x) ** 2))
        rises = 2 * b / variance * dx
        potential, across = rises.cumsum(1) - rises / 2, np.exp(rises.sum(1))
        scale, speed = np.exp(-potential) * dx, 2 / variance * np.exp(potential) * dx
        lengths = scale.sum(1)
        rightward = (scale.cumsum(1) - scale / 2) / lengths[:, None]
        masses = np.r_[((1 - rightward) * speed).sum(1), 0] + np.r_[0, (rightward * speed).sum(1) / across]
        up, down = np.r_[1 / lengths, 0] / masses, np.r_[0, 1 / (lengths * across)] / masses
        up[0] *= not scene.absorbs
        self.kernel = exponential(*map(torch.from_numpy, (down, up, down + up)), TICK).numpy()

    def forward(self, mass):
        return mass @ self.kernel

    def backward(self, values):
        return self.kernel @ values

    def moved(self, change):
        """Each mass is shared by the nodes around its image. One on a threshold goes half each way."""
        (nodes,), total = self.axes, 0
        for side in -1e-9, 1e-9:
            places = np.interp(on(change, self.states + side)[:, 0], nodes, np.arange(len(nodes)))
            total = total + (1 - np.abs(places[:, None] - np.arange(len(nodes)))).clip(0) / 2
        return sparse.csr_array(total)


class Plane:
    """Differences of order five, biased upwind, and Runge and Kutta's steps. What leaves the box is lost."""

    def __init__(self, scene, box, is_fine):
        size = _PLANE_NODES[is_fine]
        self.axes = [np.linspace(low, high, size) for low, high in zip(*box)]
        self.states = np.stack(np.meshgrid(*self.axes, indexing="ij"), -1).reshape(-1, 2)
        b, variance, eye = on(scene.drift, self.states), on(scene.noise, self.states) ** 2, sparse.eye(size)
        generator, fastest = 0, 0
        for i, nodes in enumerate(self.axes):
            h = nodes[1] - nodes[0]
            for factors, weights in (
                (b[:, i] / (60 * h), [-1, 9, -45, 0, 45, -9, 1]),
                (np.abs(b[:, i]) / (60 * h), [1, -6, 15, -20, 15, -6, 1]),
                (variance[:, i] / (360 * h**2), [2, -27, 270, -490, 270, -27, 2]),
            ):
                band = sparse.diags(np.array(weights, float), range(-3, 4), (size, size))
                generator = generator + sparse.diags(factors) @ sparse.kron(*[band, eye][:: 1 - 2 * i])
            fastest = fastest + 1.7 * np.abs(b[:, i]) / h + 3.1 * variance[:, i] / h**2
        self.steps = math.ceil(TICK * fastest.max() / 2.6)  # The method is stable up to 2.78.
        if self.steps > 200:
            raise Unsuitable("The paths are too fast for a quick answer.")
        self.generator = sparse.csr_array(generator * (TICK / self.steps))
        self.adjoint = sparse.csr_array(self.generator.T)

    def forward(self, mass):
        return self._flow(self.adjoint, mass)

    def backward(self, values):
        return self._flow(self.generator, values)

    def _flow(self, matrix, values):
        for _ in range(self.steps):
            term = values
            for order in 4, 3, 2, 1:
                term = values + matrix @ term / order
            values = term
        return values


def observing(space, scene, y):
    """The matrix that weighs masses by a datum. An exact one also gathers them at its value."""
    nodes = space.axes[0]
    if scene.noise_std:
        return sparse.diags(stats.norm.pdf(y, space.states[:, 0], scene.noise_std))
    weights = stencil(nodes, y)
    pin = sparse.csr_array(np.outer(weights, weights) / (nodes[1] - nodes[0]))
    return sparse.kron(pin, sparse.eye(len(space.states) // len(nodes)), "csr")


def answer_from(log_p, masses, states):
    weights = np.stack(masses) / np.sum(masses, 1, keepdims=True)
    means = weights @ states
    return Answer(log_p, means, np.sqrt((weights @ states**2 - means**2).clip(0)))


def recurse(space, scene, probes):
    """The answers given all the data at the ticks `probes`, and at each datum given those up to it."""
    mass = np.ones(1)
    for nodes, x in zip(space.axes, scene.start):
        density = stats.norm.pdf(nodes, x, scene.spread) if scene.spread else stencil(nodes, x)
        mass = np.kron(mass, density / density.sum())
    seen = {k: observing(space, scene, y) for k, y in scene.data.items()}
    moved, masses, log_p = space.moved(scene.change) if scene.changes else None, {}, 0.0
    for k in range(1, scene.ticks + 1):
        mass = space.forward(mass)
        if k in seen:
            if not (total := (mass := seen[k].T @ mass).sum()) > 1e-9:
                raise Unsuitable("A datum is too rare.")
            mass, log_p = mass / total, log_p + math.log(total)
        masses[k] = mass
        for _ in range(scene.changes.count(k)):
            mass = moved.T @ mass
    values, given_all = np.ones_like(mass), {}
    for k in range(scene.ticks, min(probes) - 1, -1):
        values = values if k == scene.ticks else space.backward(values)
        for _ in range(scene.changes.count(k)):
            values = moved @ values
        given_all[k] = masses[k] * values
        values = seen[k] @ values if k in seen else values
    return (
        answer_from(log_p, [given_all[k] for k in probes], space.states),
        answer_from(log_p, [masses[k] for k in sorted(seen)], space.states),
    )


def solve(scene, box, probes):
    """As `recurse`, on the finer of two grids within the `box`, which must agree."""
    kind = Line if len(scene.start) == 1 else Plane
    coarse, fine = (recurse(kind(scene, box, is_fine), scene, probes) for is_fine in (False, True))
    for rough, answer in zip(coarse, fine):
        # The errors fall at least threefold from one grid to the next.
        answer.error = abs(answer.log_p - rough.log_p) / 2
        gaps = np.abs([answer.means - rough.means, answer.sds - rough.sds]) / np.maximum(answer.sds, LEAST_SD)
        if not (answer.error <= ACCURACY and gaps.max() / 2 <= 2 * ACCURACY):
            raise Unsuitable("The grids disagree.")
    return fine
