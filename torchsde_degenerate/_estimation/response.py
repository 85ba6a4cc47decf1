"""A smooth surface through many noisy log likelihoods (Ionides, Bretó, Park, Smith and King, 2017).

Resampling makes a likelihood rough, and differences magnify that. A regression on points that are a standard
error or two apart does not. Its quadratic is free, and higher terms are shrunk as in a Gaussian process.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from .._smc.weights import jackknife
from .mixture import sobol
from .newton import Function

_POINTS_PER_TERM, _LEAST_POINTS = 3, 32
_NEAREST = 0.2  # Of the radius. Inner points tell the peak's own slope and curvature from higher terms.
_HIGHER = 0.25  # The variance of each further order of terms, over that of the one before.
_AMPLITUDES = 2.0 ** torch.arange(-14, 4, device="cpu").double()  # Of the cubic terms, that are tried.
_DOUBT = 0.5  # The prior sd of the factor on a guess's shape, whose mean is one.
_ROUNDING = 1e-4  # The least noise of a value.


class Batch(NamedTuple):
    """Points `(G, q)` that share their random numbers, and their values with a jackknife's columns."""

    u: Tensor
    values: Tensor
    count: int  # Of the paths in each replicate.

    @property
    def variances(self) -> Tensor:
        """Of each value, apart from the error that all share. One that looks small may be so by chance."""
        own = jackknife((self.values - self.values.median(0).values).T).square()
        return own.clamp_min(own.quantile(0.6)) + _ROUNDING**2


class Response(NamedTuple):
    function: Function
    amplitude: float  # Of what is no quadratic, at a distance of one.


def design_size(q: int) -> int:
    return 2 * (max(_LEAST_POINTS, _POINTS_PER_TERM * (q + 1) * (q + 2) // 2) // 2)


def design(q: int, generator: torch.Generator) -> Tensor:
    """Points `(G, q)` in the unit ball, in opposite pairs after the centre."""
    levels = sobol(design_size(q) // 2, q + 1, generator).clamp(1e-9, 1 - 1e-9)
    directions = torch.special.ndtri(levels[:, 1:])
    half = directions / directions.norm(dim=1, keepdim=True) * levels[:, :1].sqrt().clamp_min(_NEAREST)
    return torch.cat([0 * half[:1], half, -half])


def response(
    batches: list[Batch], coarser: list[Batch], centre: Tensor, frame: Tensor, guess: Function | None
) -> Response:
    """In the coordinates z of `centre` + z `frame`.

    Batches from `coarser` steps have a quadratic of their own, and so tell only of the higher terms. A `guess`
    may know those too.
    """
    size, every = (len(centre) + 1) * (len(centre) + 2) // 2, [*batches, *coarser]
    if coarser and sum(len(one.u) for one in coarser) < 2 * size:
        return response(batches, [], centre, frame, guess)
    u, values = torch.cat([one.u for one in every]), torch.cat([one.values for one in every])
    z = (u - centre) @ (inverse := frame.inverse())
    sizes = [sum(len(one.u) for one in some) for some in (batches, coarser) if some]
    terms = torch.block_diag(*_quadratic_terms(z).split(sizes))
    shape = guess(u) if guess else u.new_zeros(len(u), 1)
    if not shape.isfinite().all():
        return response(batches, coarser, centre, frame, None)
    level = shape.mean()
    shape, values = shape - level, values - (shape - level)
    shared = [jackknife(one.values.median(0).values).square().expand(len(one.u), len(one.u)) for one in every]
    noise = torch.cat([one.variances for one in every]).diag() + torch.block_diag(*shared)
    noise, higher = noise + _DOUBT**2 * shape @ shape.T, _higher_terms(z, z)

    # Restricted maximum likelihood: the amplitude is judged on the contrasts that no quadratic has.
    contrasts = torch.linalg.qr(terms, "complete").Q[:, terms.shape[1] :]
    root, failed = torch.linalg.cholesky_ex(contrasts.T @ noise @ contrasts)
    if failed:  # The guess is so wild that rounding hides the noise.
        return response(batches, coarser, centre, frame, None)
    contrasts = torch.linalg.solve_triangular(root, contrasts.T, upper=False)
    spectrum, axes = torch.linalg.eigh(contrasts @ higher @ contrasts.T)
    contrasts = axes.T @ contrasts
    variances, scores = 1 + _AMPLITUDES[:, None] ** 2 * spectrum.clamp_min(0), contrasts @ values
    deviances = (variances.log() + scores[:, 0] ** 2 / variances).sum(1)
    # Too small an amplitude would bias the peak, so the largest that fits about as well is taken.
    best = int((deviances < deviances.min() + 1).nonzero().max())
    weights, amplitude = contrasts.T @ (scores / variances[best, :, None]), float(_AMPLITUDES[best])
    quadratic = torch.linalg.lstsq(terms, values - (noise + amplitude**2 * higher) @ weights).solution[:size]
    factor = 1 + _DOUBT**2 * shape.T @ weights

    def function(points: Tensor) -> Tensor:
        own = (points - centre) @ inverse
        fitted = _quadratic_terms(own) @ quadratic + amplitude**2 * _higher_terms(own, z) @ weights
        return fitted + (guess(points) - level) * factor if guess else fitted

    return Response(function, amplitude)


def _quadratic_terms(z: Tensor) -> Tensor:
    i, j = torch.triu_indices(z.shape[1], z.shape[1], device="cpu")
    return torch.cat([torch.ones_like(z[:, :1]), z, z[:, i] * z[:, j]], 1)


def _higher_terms(z: Tensor, other: Tensor) -> Tensor:
    """Their covariance, for an amplitude of one. They have no slope or curvature at the centre."""
    products = z @ other.T
    return products**3 * (1 + _HIGHER * products + (_HIGHER * products) ** 2)
