"""Random regressions whose unknowns are coordinates of the state that never move, or hardly.

The state is two weights, and maybe a level that relaxes and the log of its rate. Given that rate, all is
linear and Gaussian, so the answer is a mixture of Kalman filters over nodes of quadrature.
"""

import math

import numpy as np
import torch
from scipy.special import logsumexp, softmax
from torch.distributions import Normal

from problems.generated.plain import Case, Diagonal
from problems.generated.reference import Answer

_RATE_SD, _NODES = 0.5, 201


def transition(h, log_rates, creep, sigma):
    """The factors and variances `(nodes, 3)` of a step."""
    rates, ones = np.exp(log_rates), np.ones_like(log_rates)
    decay = np.exp(-rates * h)
    variances = [creep**2 * h * ones] * 2 + [sigma**2 * (1 - decay**2) / (2 * rates)]
    return np.stack([ones, ones, decay], 1), np.stack(variances, 1)


def solve(at, y, rows, noise, sds, creep, sigma, probe):
    """The answers at `at[probe]` and the end, and at each datum. `rows` `(M, 3)` map the state to y."""
    z = np.linspace(-6, 6, _NODES)
    log_rates, log_weights = sds[3] * z, -(z**2) / 2 - logsumexp(-(z**2) / 2)
    # The last three coordinates become a copy of the first three at the probe.
    mean, C, moments = np.zeros((_NODES, 6)), np.tile(np.diag([*sds[:3], 0, 0, 0]) ** 2, (_NODES, 1, 1)), []

    def mixed(part):
        weights, means = softmax(log_weights), np.c_[mean[:, part], log_rates]
        variances = np.c_[C.diagonal(0, 1, 2)[:, part], 0 * z]
        return weights @ means, np.sqrt(weights @ (variances + (means - weights @ means) ** 2))

    for i, h in enumerate(np.diff(at, prepend=0)):
        factors, variances = transition(h, log_rates, creep, sigma)
        factors = np.c_[factors, np.ones_like(factors)]
        mean, C = factors * mean, factors[:, :, None] * C * factors[:, None]
        C[:, range(3), range(3)] += variances
        if i == probe:
            mean, C = np.tile(mean[:, :3], 2), np.tile(C[:, :3, :3], (2, 2))
        column, miss = C[:, :, :3] @ rows[i], y[i] - mean[:, :3] @ rows[i]
        variance = column[:, :3] @ rows[i] + noise**2
        log_weights = log_weights - (miss**2 / variance + np.log(2 * math.pi * variance)) / 2
        gain = column / variance[:, None]
        mean, C = mean + gain * miss[:, None], C - gain[:, :, None] * column[:, None]
        moments.append(mixed(slice(3)))
    tables = [mixed(slice(3, 6)), moments[-1]], moments
    return [Answer(logsumexp(log_weights), *map(np.stack, zip(*table))) for table in tables]


def draw_static(rng, most=60):
    n, count, noise = rng.choice([2, 2, 3, 4]), rng.randint(most // 6, most), rng.uniform(0.3, 1)
    creep, sigma = rng.choice([0, 0, 10 ** rng.uniform(-3, -1.5)]), rng.uniform(0.5, 1.5) * (n > 2)
    sds = np.array([*[rng.choice([1.0, 10.0])] * 2, 1.0 * (n > 2), _RATE_SD * (n > 3)])
    at = np.cumsum([rng.uniform(0.1, 0.5) for _ in range(count)])
    regressors = {"a trend": at / 10, "a season": np.sin(at), "a late switch": 1.0 * (at > 0.7 * at[-1])}
    rows = np.c_[np.ones(count), regressors[name := rng.choice(list(regressors))], np.ones(count)]
    x, y = np.array([rng.gauss(0, sd) for sd in sds]), []
    for h, row in zip(np.diff(at, prepend=0), rows):
        (factors,), (variances,) = transition(h, x[3:], creep, sigma)
        x[:3] = factors * x[:3] + [rng.gauss(0, math.sqrt(one)) for one in variances]
        y.append(rng.gauss(row @ x[:3], noise))
    answers = solve(at, y, rows, noise, sds, creep, sigma, count // 2)
    for answer in answers:
        answer.means, answer.sds = answer.means[:, :n], answer.sds[:, :n]

    def drift(x):
        pull = -x[:, 2:3] * (x[:, 3:].exp() if n > 3 else 1)
        return torch.cat([torch.zeros_like(x[:, :2]), pull, torch.zeros_like(x[:, 3:])], 1)

    spread = torch.tensor(sds[:n], dtype=rng.choice([torch.float32, torch.float64]))
    keywords = {
        "sde": Diagonal(drift, lambda x: x.new_tensor([creep, creep, sigma, 0][:n]).expand_as(x)),
        "x0": Normal(0 * spread, spread),
        "ts": [0, at[count // 2], at[-1]],
        "observe": lambda x, u: x[:, 0] + u * x[:, 1] + x[:, 2:3].sum(1),
        "at": at,
        "y": y,
        "noise_std": noise,
        "per_datum": {"u": rows[:, 1]},
    }
    level = ["", ", a level that relaxes", ", a level that relaxes at an unknown rate"][n - 2]
    weights = f"weights of sd {sds[0]:g}{f' that creep by {creep:.1g}' * bool(creep)}"
    return Case(f"{weights} on {name}{level}; {count} data, in {spread.dtype}", keywords, *answers)
