"""The law of an SDE, or of its Euler chain, given a series, by methods that owe nothing to the package."""

import math
from typing import NamedTuple

import torch
from torch.nn.functional import pad

from tests.helpers import assert_log_p, linear_step, log_normal

NAN = math.nan
SUBSTEPS = 32  # Of Euler's, that stand for one step of the SDE itself.


class Answer(NamedTuple):
    mean: torch.Tensor  # (K + 1, n), as is the next.
    sd: torch.Tensor
    log_p: float
    kurtosis: torch.Tensor | float = 3.0


def double(value):
    return torch.as_tensor(value, dtype=torch.float64)


def grid(end, steps, start=0.0):
    return torch.linspace(start, end, steps + 1, dtype=torch.float64)


def kalman(sde, x0, ts, H, at, y, noise=0.0, prior_sd=0.0, euler=False):
    """For an affine SDE. The filter's state is the whole path, so it smooths too. `noise` may be exact zero.

    A value that is already certain adds nothing to log p. `ts` must hold the times `at`.
    """
    x0, ts, H, at = map(double, (x0, ts, H, at))
    y, n = double(y).reshape(len(at), -1), len(x0)
    like = next(sde.parameters(), x0) if isinstance(sde, torch.nn.Module) else x0
    basis = torch.cat([torch.zeros(1, n), torch.eye(n)]).to(like)
    means, roots = [x0], [torch.diag(double(prior_sd).expand(n))]
    for t, h in zip(ts, ts.diff()):
        f, g = (one(t if euler else t + h / 2, basis).detach().double() for one in (sde.f, sde.g))
        # A last coordinate that stays at one carries the drift's constant.
        slopes, S = torch.cat([f[1:] - f[0], f[:1]]).T, g[0].diag() if g.ndim == 2 else g[0]
        step, added = linear_step(pad(slopes, (0, 0, 0, 1)), pad(S, (0, 0, 0, 1)), h, euler)
        variances, axes = torch.linalg.eigh(added[:n, :n])
        own = axes * torch.where(variances > 1e-14 * variances[-1], variances, 0).sqrt()
        means.append(step[:n, :n] @ means[-1] + step[:n, n])
        roots.append(torch.cat([step[:n, :n] @ roots[-1], own], 1))
    root = torch.cat([pad(one, (0, roots[-1].shape[1] - one.shape[1])) for one in roots])
    mean, log_p = torch.cat(means), 0.0
    for time, row, sds in zip(at, y, double(noise).expand_as(y)):
        k = int((ts - time).abs().argmin())
        for weights, value, sd in zip(H, row, sds):
            slope, guess = weights @ root[k * n : k * n + n], weights @ mean[k * n : k * n + n]
            variance = slope @ slope + sd**2
            if not value.isnan() and variance > 1e-18:
                log_p += float(log_normal(value, guess, variance.sqrt()))
                gain = root @ slope / variance
                mean = mean + gain * (value - guess)
                root = root - torch.outer(gain, slope) / (1 + sd / variance.sqrt())  # Potter's update.
    return Answer(mean.view(-1, n), root.norm(dim=1).view(-1, n), log_p)


def forward_backward(sde, x0, ts, at, y, log_potential, reach=4.0, points=801, euler=False):
    """For a scalar SDE that ignores time, on an even `ts`. `log_potential(x, y)` scores one datum."""
    x, h = (torch.arange(points - 1).double() + 0.5) * 2 * reach / (points - 1) - reach, float(ts[1] - ts[0])
    count = 1 if euler else SUBSTEPS
    h /= count

    def moves(start):
        mean, sd = start + h * sde.f(ts[0], start), h**0.5 * sde.g(ts[0], start).abs()
        return log_normal(x, mean, sd).exp() * (x[1] - x[0])

    kernel, potentials = moves(x[:, None]), torch.ones(len(ts), len(x)).double()
    first, kernel = moves(double([[x0]]))[0] @ kernel.matrix_power(count - 1), kernel.matrix_power(count)
    for time, value in zip(at, double(y)):
        if not value.isnan():
            potentials[(ts - time).abs().argmin()] = log_potential(x, value).exp()
    ahead, log_p = [], 0.0
    for potential in potentials[1:]:
        law = (ahead[-1] @ kernel if ahead else first) * potential
        log_p += float(law.sum().log())
        ahead.append(law / law.sum())
    behind = [torch.ones_like(x)]
    for potential in potentials[2:].flip(0):
        law = kernel @ (potential * behind[0])
        behind.insert(0, law / law.max())
    laws = torch.stack(ahead) * torch.stack(behind)
    laws = laws / laws.sum(1, keepdim=True)
    mean = laws @ x
    sd = (laws @ x**2 - mean**2).sqrt()
    kurtosis = (laws * (x - mean[:, None]) ** 4).sum(1) / sd**4
    mean, sd, kurtosis = (
        torch.cat([double([a]), b])[:, None] for a, b in [(x0, mean), (0, sd), (3, kurtosis)]
    )
    return Answer(mean, sd, log_p, kurtosis)


def assert_smooths(samples, answer, least_ess=0.5, least_drawn=None):
    """At every time, within 5 Monte Carlo errors of a sampler whose ESS is `least_ess`, and rounding."""
    xs = samples.xs.double().flatten(2)
    error = math.sqrt(1 / xs.shape[1] + 1 / (least_ess * (least_drawn or xs.shape[1])))
    allowed = 5 * error * answer.sd + 1e-4 * (1 + answer.mean.abs())
    assert_log_p(samples, answer.log_p, least_ess, least_drawn)
    assert ((xs.mean(1) - answer.mean).abs() / allowed).max() <= 1
    tails = ((answer.kurtosis - 1) / 4) ** 0.5  # The error of an sd, over that of a mean.
    assert ((xs.std(1) - answer.sd).abs() / (allowed * tails)).max() <= 1
