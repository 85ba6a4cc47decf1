"""A model's Euler chain as a chain on finitely many states, by quadrature.

Each class has `states(k)`, `(S, n)`, and carries masses `(rows, S)` through `start`, `step` and `pin`, which
applies an exact observation. `fine` halves the spacing, or nearly, so that two answers show their own error.
"""

import math

import torch

from problems.generated.models import TICK

NEGLIGIBLE = 1e-15  # A cell that never holds this much mass lies outside the grid.
_WIDEST = 14.0
_CELLS = 300  # On the coarse grid, before those that are added where the noise vanishes.


class Unsuitable(Exception):
    """The problem has no answer, or none that a grid gives accurately."""


def normal_density(x, mean, sd):
    """Exactly zero far out, which keeps slow subnormal numbers from the products."""
    squares = ((x - mean) / sd).square_()
    far = squares > 400
    return squares.clamp_max_(400).mul_(-0.5).exp_().div_(sd * math.sqrt(2 * math.pi)).masked_fill_(far, 0)


def roots(g, y, low, high):
    """Every z in (low, high) with g(z) = y, and |g'| there, by a scan and bisection."""

    def gap(z):
        return g(z[:, None])[:, 0] - y

    scan = torch.linspace(low, high, 20_001, dtype=torch.float64)
    changes = (gap(scan) > 0).diff()
    left, right = scan[:-1][changes], scan[1:][changes]
    for _ in range(40):
        middle = (left + right) / 2
        same = (gap(middle) > 0) == (gap(left) > 0)
        left, right = torch.where(same, middle, left), torch.where(same, right, middle)
    found = left[gap(left).abs() < 1e-8]  # A change of sign across a jump is no root.
    slopes = (gap(found + 1e-7) - gap(found - 1e-7)).abs() / 2e-7
    if not len(found) or (len(found) > 1 and found.diff().min() < 0.01):
        raise Unsuitable("y is out of range, or at a fold of G.")
    return found, slopes


class Line:
    """Cells for a scalar state, and after them, at some steps, single points.

    At an exact observation the points are its roots. They hold densities, which `pin` turns into masses. A
    root can also be reached from where there is no noise, so the steps before it hold the points that drift
    onto it, with their densities.
    """

    def __init__(self, model, edges, exact=None):
        """`exact` maps a step to its roots and slopes."""
        self.model, self.exact, self.kernels = model, exact or {}, {}
        self.nodes, self.widths = (edges[1:] + edges[:-1]) / 2, edges.diff()
        self.points = {k: found for k, (found, _) in self.exact.items()}
        if not model.random_start:
            self.points[0] = torch.tensor(model.start, dtype=torch.float64)
        self.pinned, self.drifts_onto = set(self.points), {}
        if model.vanishes:
            self.trace_back()

    @classmethod
    def pilot(cls, model):
        return cls(model, torch.linspace(-_WIDEST, _WIDEST, 561, dtype=torch.float64))

    @classmethod
    def fitted(cls, model, condition, bounds, fine):
        low, high = math.floor(bounds[0] / TICK) - 1, math.ceil(bounds[1] / TICK) + 1
        cells = max(3, round(_CELLS / (high - low))) * (2 if fine else 1)
        margin = (high - low) // 10 if fine else 0  # So that a range too narrow shows as a difference too.
        low, high, edges = low - margin, high + margin, []
        for tick in range(low, high):
            count = cells * (8 if model.vanishes and -2 <= tick < 2 else 1)
            edges += [TICK * (tick + i / count) for i in range(count)]
        observation, exact = condition.observation, {}
        if observation and observation.exact:
            seen = {k: y for k, y in condition.ys.items() if not y.isnan()}
            exact = {k: roots(observation.g, y, edges[0], edges[-1]) for k, y in seen.items()}
        return cls(model, torch.tensor([*edges, TICK * high], dtype=torch.float64), exact)

    def trace_back(self):
        intercept, at_one = self.moments(torch.tensor([0.0, 1.0], dtype=torch.float64))[0][:, 0]
        self.contraction = at_one - intercept
        for k in reversed(range(self.model.steps)):
            if k + 1 not in self.points:
                continue
            if k not in self.pinned:
                before = (self.points[k + 1] - intercept) / self.contraction
                self.points[k], self.drifts_onto[k] = before[before <= 0], before <= 0
            elif (self.points[k] <= 0).any():
                raise Unsuitable("What follows an exact state without noise has no density.")

    def points_at(self, k):
        return self.points.get(k, self.nodes[:0])

    def states(self, k):
        return torch.cat([self.nodes, self.points_at(k)])[:, None]

    def start(self):
        if not self.model.random_start:
            return torch.cat([torch.zeros_like(self.nodes), torch.ones(1)])
        law = self.model.start
        inside = law.support.check(self.nodes).flatten()
        return law.log_prob(torch.where(inside, self.nodes, law.mean)).exp() * inside * self.widths

    def moments(self, z):
        z, h = z[:, None], self.model.h
        return z + h * self.model.drift(z)[:, None], math.sqrt(h) * self.model.sd(z)[:, None]

    def densities(self, sources, ends, watched):
        """`(sources, ends)`. With a barrier, of the steps whose Brownian bridge does not cross it."""
        mean, sd = self.moments(sources)
        noisy, sd = sd > 0, sd.clamp_min(1e-100)
        density = normal_density(ends, mean, sd) * noisy
        if watched:
            product = watched.margin(sources[:, None, None]) * watched.margin(ends[:, None])
            density *= -torch.expm1(-2 * product.clamp_min(0) / sd**2)
        return density

    def moves(self, sources, watched):
        """The mass that goes to each cell. A step too narrow to resolve is split between two nodes."""
        moves, (mean, sd) = self.densities(sources, self.nodes, watched) * self.widths, self.moments(sources)
        right = torch.searchsorted(self.nodes, mean[:, 0].contiguous()).clamp(1, len(self.nodes) - 1)
        share = (mean[:, 0] - self.nodes[right - 1]) / self.nodes.diff()[right - 1]
        rows = ((sd[:, 0] < self.widths[right] / 2) & (share >= 0) & (share <= 1)).nonzero()[:, 0]
        moves[rows] = 0
        moves[rows, right[rows] - 1], moves[rows, right[rows]] = 1 - share[rows], share[rows]
        return moves

    def step(self, k, mass, watched=None):
        if bool(watched) not in self.kernels:
            self.kernels[bool(watched)] = self.moves(self.nodes, watched)
        in_cells, at_points = mass.tensor_split([len(self.nodes)], 1)
        ends = self.points_at(k + 1)
        cells, points = (
            in_cells @ self.kernels[bool(watched)],
            in_cells @ self.densities(self.nodes, ends, watched),
        )
        if k in self.pinned:
            cells += at_points @ self.moves(self.points[k], watched)
            points += at_points @ self.densities(self.points[k], ends, watched)
        elif k in self.drifts_onto:
            points[:, self.drifts_onto[k]] += at_points / self.contraction
        return torch.cat([cells, points], 1)

    def pin(self, k, observation, y):
        return torch.cat([torch.zeros_like(self.nodes), 1 / self.exact[k][1]])


class Lattice:
    """Positions and velocities. The positions are h times as close, so a step keeps them on the lattice."""

    def __init__(self, model, fine):
        per_unit, furthest, fastest = (6, 5, 7) if fine else (4, 4, 6)
        self.model, self.spacing = model, torch.tensor([model.h, 1], dtype=torch.float64) / per_unit
        last = round(furthest * per_unit / model.h)
        q, v = torch.arange(-last, last + 1), torch.arange(-fastest * per_unit, fastest * per_unit + 1)
        self.shape, self.nodes = (len(q), len(v)), torch.cartesian_prod(q, v) * self.spacing
        # The kernel is indexed by the new position, the old velocity and the new one.
        came_from = torch.arange(len(q))[:, None] - v
        self.sources = came_from.clamp(0, len(q) - 1) * len(v) + torch.arange(len(v))
        z = self.nodes[self.sources.flatten()]
        mean, sd = z[:, 1] + model.h * model.drift(z), math.sqrt(model.h) * model.sd(z)
        kernel = normal_density(v * self.spacing[1], mean[:, None], sd[:, None]).view(*self.shape, -1)
        self.kernel = kernel.mul_(((came_from >= 0) & (came_from < len(q)))[..., None] * self.spacing[1])

    def states(self, k):
        return self.nodes

    def start(self):
        return ((self.nodes - torch.tensor(self.model.start)).abs() < 1e-6).all(1).double()

    def step(self, k, mass, watched=None):
        """A barrier on the position has no noise across it, so watching it changes nothing."""
        return (mass[:, self.sources].transpose(0, 1) @ self.kernel).transpose(0, 1).flatten(1)

    def pin(self, k, observation, y):
        hits = ((observation.g(self.nodes) - y).abs() < 1e-6) / self.spacing[observation.coordinates]
        return hits.masked_fill(y.isnan(), 1).prod(1)
