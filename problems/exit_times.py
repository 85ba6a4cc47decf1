"""Densities of exit times that owe nothing to the package: closed forms, and a lattice in one dimension."""

import math

import numpy as np
from scipy import linalg, special, stats


def wiener(t, v, low, high, sigma=1.0):
    """The log density of leaving (low, high) at the top at `t`, from zero, by the method of images."""
    t, width = np.asarray(t, float), high - low
    images = high + 2 * width * np.arange(-40, 41).reshape(-1, *[1] * t.ndim)
    series = special.logsumexp(-(images**2) / (2 * sigma**2 * t), 0, images)
    return series + (v * high - v * v * t / 2) / sigma**2 - np.log(2 * math.pi * sigma**2 * t**3) / 2


def wald(t, v, high, sigma=1.0):
    """The log density of first reaching `high` at `t`, and the log chance of not having done so."""
    sd = sigma * np.sqrt(t)
    below, mirrored = stats.norm.logcdf((high - v * t) / sd), stats.norm.logcdf((-high - v * t) / sd)
    staying = below + np.log1p(-np.exp(2 * v * high / sigma**2 + mirrored - below))
    return stats.norm.logpdf(high, v * t, sd) + np.log(high / t), staying


def lattice(drift, sigma, low, high, times, cells=400):
    """From zero: the log densities `(3, times)` of leaving at the bottom and the top, and of staying.

    The generator of a birth and death process is diagonalised. Two spacings are extrapolated.
    """

    def solve(split):
        above = max(2, round(cells * high / (high - low)))
        x = np.concatenate(
            [np.linspace(low, 0, split * (cells - above) + 1)[:-1], np.linspace(0, high, split * above + 1)]
        )
        left, right, b, a = np.diff(x)[:-1], np.diff(x)[1:], drift(x[1:-1]), sigma(x[1:-1]) ** 2
        peclet = abs(b) * np.maximum(left, right) / a + 1e-12
        a = a * peclet / np.tanh(peclet)  # Scharfetter and Gummel's choice, so that no rate is negative.
        down, up = (a - b * right) / (left * (left + right)), (a + b * left) / (right * (left + right))
        rates, modes = linalg.eigh_tridiagonal(-down - up, np.sqrt(up[:-1] * down[1:]))
        scales, start = (
            np.concatenate([[0], np.cumsum(np.log(up[:-1] / down[1:]))]) / 2,
            split * (cells - above) - 1,
        )
        scales = np.exp(scales - scales[start])
        ends = np.stack([down[0] * scales[0] * modes[0], up[-1] * scales[-1] * modes[-1], scales @ modes])
        decay = np.exp((rates - rates[-1])[:, None] * times)
        return np.log(np.maximum((ends * modes[start]) @ decay, 1e-300)) + rates[-1] * np.asarray(times)

    return (4 * solve(2) - solve(1)) / 3
