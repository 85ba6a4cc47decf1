"""Exact likelihoods of a `System`, for a batch of constants. Each constant is a tensor `(P, 1)`."""

import math

import numpy as np
import torch

from problems.generated.grids import normal_density

_PANELS = 4  # Of a step, for the response to the input. A pulse begins and ends on their edges.
NODES = torch.linspace(-4.5, 4.5, 91, dtype=torch.float64)


def transitions(system, p, is_euler):
    """z' = M z + m_k + N(0, Q) in step k: M and Q `(P, n, n)`, m `(steps, P, n)`, and ∂m/∂level."""
    n, h, size = system.n, system.h, len(p["level"])
    eye, times = torch.eye(n, dtype=torch.float64), h * torch.arange(system.steps, dtype=torch.float64)
    corners = torch.cat([0 * eye[:1], eye]).expand(size, -1, -1)
    drifts = system.drift(p, times[0], corners)
    A, C = (drifts[:, 1:] - drifts[:, :1]).mT, system.noise(p, corners)[:, 0].square().diag_embed()
    if is_euler:
        M, Q, lags, responses = eye + h * A, h * C, times[:1], (h * eye[-1]).expand(1, size, n)
    else:  # Van Loan's method, on one panel so that a stiff A stays in range.
        panel = h / _PANELS
        block = torch.cat([torch.cat([-A, C], 2), torch.cat([0 * A, A.mT], 2)], 1).mul(panel).matrix_exp()
        short = block[:, n:, n:].mT
        M, Q, added = short, short @ block[:, :n, n:], short @ block[:, :n, n:]
        roots, weights = map(torch.from_numpy, np.polynomial.legendre.leggauss(4))
        lags = panel * (roots + 1) / 2
        responses = (A * (panel - lags)[:, None, None, None]).matrix_exp()[..., -1:]
        responses = own = responses * (weights * panel / 2)[:, None, None, None]
        for _ in range(_PANELS - 1):
            M, Q = short @ M, short @ Q @ short.mT + added
            responses, lags = torch.cat([short @ responses, own]), torch.cat([lags[:4], lags + panel])
        responses = responses[..., 0]
    inputs = system.input(p, (times[:, None] + lags).flatten()).expand(size, len(times) * len(lags))
    inputs = inputs.reshape(size, len(times), len(lags))
    return M, Q, torch.einsum("pkj,jpn->kpn", inputs, responses), responses.sum(0)


def kalman(system, p, is_euler, start, spread, y, noise, probes=(), coordinate=0):
    """log p(y) `(P,)`, and the means and variances `(P, probes)` of a coordinate at those steps given y.

    y `(steps + 1, P)` is `gain` times the first coordinate plus `noise`, or NaN. The start is normal. The
    filter's state also holds a random effect on `level`, and a copy of the coordinate at each probe.
    """
    step, Q, offsets, slope = transitions(system, p, is_euler)
    n, size, extra = system.n, y.shape[1], len(probes) + ("sd(level)" in p)
    M = torch.eye(n + extra, dtype=torch.float64).repeat(size, 1, 1)
    M[:, :n, :n], Q = step, torch.nn.functional.pad(Q, (0, extra, 0, extra))
    mean, C = M.new_zeros(size, n + extra, 1), torch.zeros_like(M)
    mean[:, :n, 0], C[:, :n, :n] = start, spread**2 * torch.eye(n)
    if "sd(level)" in p:
        M[:, :n, -1], C[:, -1, -1] = slope, p["sd(level)"][:, 0] ** 2
    gain, log_p, seen = p["gain"][:, 0], M.new_zeros(size), ~y.isnan()
    for k, is_seen in enumerate(seen.any(1).tolist()):
        if k:
            mean, C = M @ mean, M @ C @ M.mT + Q
            mean[:, :n, 0] += offsets[k - 1]
        if k in probes:
            slot = n + probes.index(k)
            mean[:, slot], C[:, slot] = mean[:, coordinate], C[:, coordinate]
            C[:, :, slot] = C[:, :, coordinate]
        if is_seen:
            variance = torch.where(seen[k], gain**2 * C[:, 0, 0] + noise[k] ** 2, 1)
            miss, column = (
                (y[k] - gain * mean[:, 0, 0]).nan_to_num(),
                C[:, :, :1] * (gain * seen[k])[:, None, None],
            )
            log_p -= 0.5 * (miss**2 / variance + (2 * math.pi * variance).log()) * seen[k]
            mean = mean + column * (miss / variance)[:, None, None]
            C = C - column * column.mT / variance[:, None, None]
    slots = slice(n, n + len(probes))
    return log_p, mean[:, slots, 0], C.diagonal(0, 1, 2)[:, slots]


def on_nodes(system, p, is_euler, spread, y, law, is_fine=False):
    """log p(y) `(P,)` for a smooth scalar system from N(0, `spread`²). `law(p, z)` is that of a datum."""
    nodes = torch.linspace(NODES[0], NODES[-1], (1 + is_fine) * len(NODES), dtype=torch.float64)
    z, width = nodes.expand(len(p["level"]), -1)[..., None], nodes[1] - nodes[0]
    b, sd = system.drift(p, z.new_zeros(()), z), system.noise(p, z).abs()
    if is_euler:
        kernel = normal_density(nodes, z + system.h * b, math.sqrt(system.h) * sd) * width
    else:  # The generator, with the derivatives of sinc interpolation.
        gaps = (nodes[:, None] - nodes) / width
        signs = 1 - 2 * (gaps.round() % 2)
        first = (signs / gaps).fill_diagonal_(0) / width
        second = (-2 * signs / gaps**2).fill_diagonal_(-(math.pi**2) / 3) / width**2
        kernel = (system.h * (b * first + sd**2 / 2 * second)).matrix_exp()
    mass, log_p, datum = (normal_density(z[..., 0], 0, spread) * width)[:, None], 0, law(p, z[..., 0])
    for value in y[1:]:
        mass = mass @ kernel
        if not value.isnan():
            mass = mass * datum.log_prob(value).exp()[:, None]
            total = mass.sum(2, keepdim=True)
            mass, log_p = mass / total, log_p + total.log().flatten()
    return log_p
