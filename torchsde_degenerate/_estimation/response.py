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
_ROUNDING = 1e-4  # The least noise of a value.
_RIDGE = 1e-13  # Keeps the noise positive definite in rounding, beside a batch that is far noisier.


class Batch(NamedTuple):
    """Points `(G, q)` that share their random numbers, and their values with a jackknife's columns."""

    u: Tensor
    values: Tensor
    paths: int  # In each replicate.
    covariance: Tensor  # Of the values.

    @classmethod
    def of(cls, u: Tensor, z: Tensor, values: Tensor, paths: int) -> Batch:
        """`z` are the points in the design's own coordinates.

        Shared random numbers give an error that is partly smooth: it tilts and bends the whole surface. The
        rest is each point's own, and may look small by chance.
        """
        terms, errors = _quadratic_terms(z), values - values[:, :1]
        projection = torch.linalg.pinv(terms)
        coefficients = projection @ errors
        own = jackknife((errors - terms @ coefficients).T).square() / (1 - terms.shape[1] / len(z))
        usual = own.quantile(0.6)
        own = own.clamp_min(usual) + _ROUNDING**2
        smooth = (jackknife(coefficients.T).square() - projection.square() @ own).clamp_min(0)
        # The log of one replicate is too low by half its variance. Under a heavy tail their mean is too.
        bias = usual * (values.shape[1] - 1) / 2
        return cls(u, values, paths, own.diag() + terms * smooth @ terms.T + bias.square())

    def select(self, rows: Tensor) -> Batch:
        return Batch(self.u[rows], self.values[rows], self.paths, self.covariance[rows][:, rows])


class Response(NamedTuple):
    function: Function
    doubt: Function  # The same, with columns whose jackknife is the regression's own error.
    amplitude: float  # Of what is no quadratic, at a distance of one.


def design_size(q: int) -> int:
    return 2 * (max(_LEAST_POINTS, _POINTS_PER_TERM * (q + 1) * (q + 2) // 2) // 2)


def design(q: int, generator: torch.Generator) -> Tensor:
    """Points `(G, q)` in the unit ball, in opposite pairs after the centre."""
    levels = sobol(design_size(q) // 2, q + 1, generator).clamp(1e-9, 1 - 1e-9)
    directions = torch.special.ndtri(levels[:, 1:])
    half = directions / directions.norm(dim=1, keepdim=True) * levels[:, :1].sqrt().clamp_min(_NEAREST)
    return torch.cat([0 * half[:1], half, -half])


def response(batches: list[Batch], coarser: list[Batch], centre: Tensor, frame: Tensor) -> Response:
    """In the coordinates z of `centre` + z `frame`.

    Batches from `coarser` steps have a quadratic of their own, and so tell only of the higher terms.
    """
    size, inverse = (len(centre) + 1) * (len(centre) + 2) // 2, frame.inverse()
    levels = [batches, coarser] if sum(len(one.u) for one in coarser) >= 2 * size else [batches]
    every = [one for level in levels for one in level]
    z = (torch.cat([one.u for one in every]) - centre) @ inverse
    values = torch.cat([one.values for one in every])
    terms = torch.block_diag(
        *_quadratic_terms(z).split([sum(len(one.u) for one in level) for level in levels])
    )
    noise, higher = torch.block_diag(*(one.covariance for one in every)), _higher_terms(z, z)
    noise.diagonal().add_(_RIDGE * noise.trace())

    # Restricted maximum likelihood: the amplitude is judged on the contrasts that no quadratic has. They are
    # turned so as to be independent at every amplitude.
    contrasts = torch.linalg.qr(terms, "complete").Q[:, terms.shape[1] :]
    root = torch.linalg.cholesky(contrasts.T @ noise @ contrasts)
    contrasts = torch.linalg.solve_triangular(root, contrasts.T, upper=False)
    spectrum, axes = torch.linalg.eigh(contrasts @ higher @ contrasts.T)
    contrasts = axes.T @ contrasts
    variances, scores = 1 + _AMPLITUDES[:, None] ** 2 * spectrum.clamp_min(0), contrasts @ values
    deviances = (variances.log() + scores[:, 0] ** 2 / variances).sum(1)
    # Too small an amplitude would bias the peak, so the largest that fits about as well is taken.
    best = int((deviances < deviances.min() + 1).nonzero().max())
    weights, amplitude = contrasts.T @ (scores / variances[best, :, None]), float(_AMPLITUDES[best])

    covariance, projection = noise + amplitude**2 * higher, torch.linalg.pinv(terms)[:size]
    quadratic = projection @ (values - covariance @ weights)
    explained = projection @ covariance @ contrasts.T / variances[best].sqrt()
    errors = _jackknife_columns(projection @ covariance @ projection.T - explained @ explained.T)

    def function(u: Tensor) -> Tensor:
        own = (u - centre) @ inverse
        return _quadratic_terms(own) @ quadratic + amplitude**2 * _higher_terms(own, z) @ weights

    def doubt(u: Tensor) -> Tensor:
        return function(u)[:, :1] + _quadratic_terms((u - centre) @ inverse) @ errors

    return Response(function, doubt, amplitude)


def _jackknife_columns(covariance: Tensor) -> Tensor:
    """Zero, and then deviations whose jackknife gives that `covariance`."""
    (spectrum, axes), size = torch.linalg.eigh(covariance), len(covariance)
    root = axes * (spectrum.clamp_min(0) * size / (2 * size - 1)).sqrt()
    return torch.cat([0 * root[:, :1], root, -root], 1)


def _quadratic_terms(z: Tensor) -> Tensor:
    i, j = torch.triu_indices(z.shape[1], z.shape[1], device="cpu")
    return torch.cat([torch.ones_like(z[:, :1]), z, z[:, i] * z[:, j]], 1)


def _higher_terms(z: Tensor, other: Tensor) -> Tensor:
    """Their covariance, for an amplitude of one. They have no slope or curvature at the centre."""
    products = z @ other.T
    return products**3 * (1 + _HIGHER * products + (_HIGHER * products) ** 2)
