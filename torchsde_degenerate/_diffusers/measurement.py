"""Gaussian updates on a linear measurement y = A x + noise, where A is known only as a function.

No iteration waits for the device. A solve that runs until it converges reads one flag after each round.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .operators import Inputs, probes
from .spectrum import Cosines

_ROUND = 8  # Iterations between two reads of the flag.
_SOLVER_STEPS, _SOLVER_TOLERANCE = 100, 1e-4
_MOST_STEPS = 3000  # For the last image. An exact blur needs thousands, and a mask a few.
# The most iterations for an image that will get more noise. On photographs, a full solve gains little.
_EASY_STEPS, _HOLE_STEPS, _BLUR_STEPS = 6, 16, 20
# The root of the condition number grows as the image's noise level, and so do the iterations that it needs.
_FEWEST_STEPS, _STEPS_PER_LEVEL = 4, 8
_STEPS_PER_RATIO = 1.5  # For a blur, that root is the level over the noise of y.
_STEPS_TIMES_NOISE = 0.16  # The less the noise, the more patterns of a blur are worth recovering.
_DECISIVE_RATIO = 16  # Of signal to noise. The update is then within 0.4% of its limit.
_LEAST_DECISIVE = 0.6  # Narrower deviations still count, as they choose between patterns that look alike.
_EASY_MISS = 3e-3  # The share of y that one round leaves under C = I, unless A nearly erases some patterns.
_ROUNDING = 1e-6
_MOST_NOISE = 1e6  # Such a y says nothing, and the square of more could overflow.
_LARGEST_MISS = 2e-4  # In [−1, 1].


class Update(NamedTuple):
    """For a residual r of y, and a covariance C of the image.

    Attributes:
        update: C Aᵀ (A C Aᵀ + s²)⁻¹ r, as cosine coefficients in units of their deviations.
        distance: rᵀ (A C Aᵀ + s²)⁻¹ r, `(N,)`.
        left: The part of r that the iterations have yet to explain.
    """

    update: Tensor
    distance: Tensor
    left: Tensor


class Effort(NamedTuple):
    """A rough update takes `per_level` iterations for each unit of the image's noise, up to the `most`."""

    per_level: float
    most: float
    widest_std: Tensor | None = None


class LinearMeasurement:
    """`y` for each of the images `like`, which are in [−1, 1] and grouped by input.

    Each input's A is scaled to a norm of one. Its values are flat, and padded with zeros to one length.

    Attributes:
        noise_std: `(N, 1)`, with any rounding to 8 bits. It is zero if `is_exact`.
        is_exact: Whether y is to be met exactly. A rounded one is not where that would amplify its rounding.
    """

    def __init__(self, inputs: Sequence[Inputs], noise_std: float, like: Tensor) -> None:
        copies = len(like) // sum(len(one.y) for one in inputs)
        self.parts = [one.linear(like[:1], copies) for one in inputs]
        self.cosines, self.rows = Cosines(like), [copies * len(part.y) for part in self.parts]
        settings = [(part.gain, part.rounding, part.y.shape[1]) for part in self.parts for _ in part.y]
        self.gain, rounding, self.length = like.new_tensor(settings).repeat_interleave(copies, 0).split(1, 1)
        y = _joined([part.y for part in self.parts]).repeat_interleave(copies, 0)
        self.y = 2 * y / self.gain - self(torch.ones_like(like))
        with torch.enable_grad():
            self._input = torch.zeros(like.shape, dtype=like.dtype, device=like.device, requires_grad=True)
            self._output = self(self._input)
        self._given_noise = (2 * rounding.hypot(like.new_tensor(noise_std)) / self.gain).clamp_max(
            _MOST_NOISE
        )
        self.noise_std, self.is_exact = torch.zeros_like(self.gain), True  # For the trial that follows.
        is_easy = self._is_easy()
        if noise_std or (rounding.any() and not is_easy):
            self.noise_std, self.is_exact = self._given_noise, False
        self._rough = self._effort(is_easy)

    def __call__(self, x: Tensor) -> Tensor:
        batches = x.split(self.rows) if len(self.rows) > 1 else [x]
        return _joined([part.apply(batch) for part, batch in zip(self.parts, batches)]) / self.gain

    def adjoint(self, v: Tensor) -> Tensor:
        return torch.autograd.grad(self._output, self._input, v, retain_graph=True)[0]

    def solve(
        self, residual: Tensor, std: Tensor | float, steps: int = _SOLVER_STEPS, is_watched: bool = True
    ) -> Update:
        """The Gaussian update under a covariance C that gives each cosine coefficient the deviation `std`.

        It comes from the least (a, b) for which A std a + s b = r. Conjugate gradients find that in their
        least-squares form, which stays stable where A has no full rank. Unless `is_watched`, all the `steps`
        are taken, and no flag is read.
        """

        def forward(v: Tensor) -> Tensor:
            values = self(self.cosines.synthesise(std * v[:, :n].view(shape)))
            return values if self.is_exact else values.addcmul_(s, v[:, n:])

        def backward(v: Tensor) -> Tensor:
            a = self.cosines.analyse(self.adjoint(v)).mul_(std).flatten(1)
            return a if self.is_exact else torch.cat([a, s * v], 1)

        s, shape, n = self.noise_std, self._input.shape, self._input[0].numel()
        residual, direction = residual.clone(), backward(residual)
        solution, slope = torch.zeros_like(direction), _power(direction)
        least_residual, least_slope = _SOLVER_TOLERANCE**2 * _power(residual), _ROUNDING**2 * slope
        is_open = slope > 0
        for k in range(1, steps + 1):
            change = forward(direction)
            length = (is_open * slope / _power(change)).nan_to_num_(0, 0)
            solution.addcmul_(length, direction)
            residual.addcmul_(length, change, value=-1)
            if k == steps:
                break
            gradient = backward(residual)
            slope, before = _power(gradient), slope
            is_open = is_open & (_power(residual) > least_residual) & (slope > least_slope)
            if is_watched and k % _ROUND == 0 and not is_open.any():
                break
            direction = gradient.addcmul_(torch.where(is_open, slope / before, 0), direction)
        return Update(solution[:, :n].view(shape), _power(solution)[:, 0], residual)

    def corrected(self, x: Tensor, std: Tensor | float, steps: int = _SOLVER_STEPS) -> Tensor:
        """`x` after the Gaussian update on y."""
        return x + self.cosines.synthesise(std * self.solve(self.y - self(x), std, steps).update)

    def roughly_corrected(self, x: Tensor, std: Tensor, level: float, noise: Tensor | float = 0.0) -> Tensor:
        """The update on y + `noise`, of a prediction from that noise `level` which will get noise again.

        Conjugate gradients settle the most uncertain patterns first. For an exact y, a plain step then fits
        the fine detail, which says little about its surroundings.
        """
        steps = min(max(self._rough.per_level * level, _FEWEST_STEPS), self._rough.most)
        std = std if self._rough.widest_std is None else std.minimum(self._rough.widest_std)
        found = self.solve(self.y + noise - self(x), std, round(steps), is_watched=False)
        x = x + self.cosines.synthesise(std * found.update)
        return x + self.adjoint(found.left) if self.is_exact else x

    def finished(self, x: Tensor, std: Tensor | float) -> Tensor:
        """The last update, solved in full and kept in [−1, 1]. It meets an exact y to rounding."""
        x = self.corrected(x, std, steps=_MOST_STEPS)
        if self.is_exact:
            return self._projected(x, _ROUNDING, lambda miss: _largest(miss / (1 + self.y.abs())))
        # Clamping can take an image far from y. One whose miss the noise explains is left where it is.
        explained = self.noise_std * (1.5 + 10 / self.length.sqrt())
        return self._projected(x, explained + _ROUNDING, self._root_mean_square)

    def check_reachable(self) -> None:
        allowed = _LARGEST_MISS + 5 * self._given_noise
        nearest = self._projected(torch.zeros_like(self._input), allowed, self._root_mean_square)
        misses = self._root_mean_square(self.y - self(nearest))
        if (misses > allowed).any():
            row = (misses / allowed).argmax()
            miss, noise = (float(v[row] * self.gain[row] / 2) for v in (misses, self._given_noise))
            raise ValueError(
                f"No image in [0, 1] gives y with noise of {noise:.2g}: the nearest found is off by "
                f"{miss:.2g}. Measure images in [0, 1], and give y's noise as noise_std."
            )

    def _is_easy(self) -> bool:
        """Masks, averages and Fourier samples are. A blur is not."""
        values = self((probes(1, self._input) - 0.5).expand_as(self._input))
        return bool((_power(self.solve(values, 1.0, _ROUND).left) <= _EASY_MISS**2 * _power(values)).all())

    def _effort(self, is_easy: bool) -> Effort:
        # An update has far to travel where some pixels are hardly measured.
        seen = self.adjoint(self(torch.ones_like(self._input))).flatten(1)
        has_hole = bool((seen.amin(1) < seen.amax(1) / 10).any())
        if is_easy:
            return Effort(_STEPS_PER_LEVEL, _HOLE_STEPS if has_hole else _EASY_STEPS)
        sharpness = float(1 / self.noise_std.min())  # Infinite for an exact y.
        most = min(max(_STEPS_TIMES_NOISE * sharpness, _BLUR_STEPS), _SOLVER_STEPS)
        widest = None if has_hole or self.is_exact else self._widest_std()
        return Effort(max(_STEPS_PER_RATIO * sharpness, _STEPS_PER_LEVEL), most, widest)

    def _widest_std(self) -> Tensor:
        """The deviation at which y alone decides a cosine pattern. A wider one only slows the solver.

        A blur is nearly diagonal in those patterns, so random signs show its gain on each.
        """
        signs = (probes(2, self._input) - 0.5).sign()
        images = (self.cosines.synthesise(one.expand_as(self._input)) for one in signs)
        squares = torch.stack([self.cosines.analyse(self.adjoint(self(one))) ** 2 for one in images])
        decisive = (_DECISIVE_RATIO * self.noise_std).clamp_min(_LEAST_DECISIVE)
        return decisive[..., None, None] / squares.mean(0) ** 0.25

    def _projected(self, x: Tensor, tolerance: Tensor | float, size: Callable[[Tensor], Tensor]) -> Tensor:
        """Accelerated projected gradients (Beck and Teboulle, 2009) on |A x − y|², within [−1, 1]."""
        x = ahead = x.clamp(-1, 1)
        is_open = torch.ones_like(self.gain, dtype=torch.bool)
        for k in range(_MOST_STEPS):
            moved = (ahead + self.adjoint(self.y - self(ahead))).clamp_(-1, 1)
            if k % _ROUND == 0:
                is_moving = _largest((moved - x).flatten(1)) > _ROUNDING / 10
                is_open = is_open & is_moving & (size(self.y - self(x)) > tolerance)
                if not is_open.any():
                    break
            moved = torch.where(is_open[..., None, None], moved, x)
            x, ahead = moved, x.lerp(moved, 1 + k / (k + 3))
        return x

    def _root_mean_square(self, v: Tensor) -> Tensor:
        return (_power(v) / self.length).sqrt()


def _joined(batches: list[Tensor]) -> Tensor:
    if len(batches) == 1:
        return batches[0]
    length = max(batch.shape[1] for batch in batches)
    return torch.cat([nn.functional.pad(batch, (0, length - batch.shape[1])) for batch in batches])


def _power(v: Tensor) -> Tensor:
    return v.square().sum(1, keepdim=True)


def _largest(v: Tensor) -> Tensor:
    return v.abs().amax(1, keepdim=True)
