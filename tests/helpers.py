"""Small SDEs, and answers that owe nothing to the package."""

import functools
import math
import os
import subprocess
import sys
from pathlib import Path

import torch
import torchsde
from scipy.stats import ncx2

import torchsde_degenerate as td

ROOT = Path(__file__).parent.parent
TS = torch.linspace(0, 1, 21, dtype=torch.float64)
fit = functools.partial(td.fit, seed=0, progress=False)
euler_fit = functools.partial(fit, method="euler")
estimate = functools.partial(td.estimate, seed=0, progress=False)


class SDE(td.DegenerateSDEMixin, torchsde.BaseSDE):
    def __init__(self, f, g, noise_type="diagonal", sde_type="ito"):
        super().__init__(noise_type, sde_type)
        self.f, self.g = f, g


class Linear(td.DegenerateSDEMixin, torchsde.SDEIto):
    """dX = A X dt + S dB."""

    def __init__(self, A, S):
        super().__init__("additive")
        self.A = torch.nn.Parameter(torch.tensor(A, dtype=torch.float32))
        self.register_buffer("S", torch.tensor(S, dtype=torch.float32))

    def f(self, t, x):
        return x @ self.A.T

    def g(self, t, x):
        return self.S.expand(len(x), -1, -1)

    def transition(self, ts, euler=False):
        """The SDE, or its Euler chain over `ts`, maps x to N(M x, C)."""
        A, S = self.A.detach().double().cpu(), self.S.double().cpu()
        M, C = torch.eye(len(A)).double(), 0 * A
        for h in ts.diff():
            step, added = linear_step(A, S, h, euler)
            M, C = step @ M, step @ C @ step.T + added
        return M, C

    def conditioned(self, x0, ts, k, H, y, noise=0.0, prior_sd=0.0, euler=False):
        """The mean and sd of X_k given H X_K + noise = y, and log p(y)."""
        x0, H, y = (torch.as_tensor(value).double() for value in (x0, H, y))
        (M, C), (N, D) = self.transition(ts[: k + 1], euler), self.transition(ts[k:], euler)
        mean, C = M @ x0, C + prior_sd**2 * M @ M.T
        total = H @ (N @ C @ N.T + D) @ H.T + torch.eye(len(H)) * torch.as_tensor(noise) ** 2
        gain = C @ N.T @ H.T @ total.inverse()
        log_p = torch.distributions.MultivariateNormal(H @ N @ mean, total).log_prob(y)
        return mean + gain @ (y - H @ N @ mean), (C - gain @ H @ N @ C).diag().sqrt(), float(log_p)


def linear_step(A, S, h, euler=False):
    """Of dX = A X dt + S dB: the matrix, and the covariance that it adds (Van Loan, 1978)."""
    if euler:
        return torch.eye(len(A)) + h * A, h * S @ S.T
    both = (h * torch.cat([torch.cat([-A, S @ S.T], 1), torch.cat([0 * A, A.T], 1)])).matrix_exp()
    step = both[len(A) :, len(A) :].T
    return step, step @ both[: len(A), len(A) :]


def oscillator():
    """Two states and three channels, of rank one."""
    return Linear([[-1.0, 0.5], [-0.5, -0.3]], [[1.0, 1, 0], [0.5, 0.5, 0]])


def brownian(sd=1.0):
    return SDE(lambda t, x: 0 * x, lambda t, x: sd + 0 * x)


def bistable(drift=lambda x: 3 * x * (1 - x**2)):
    return SDE(lambda t, x: drift(x), lambda t, x: torch.ones_like(x))


def first(x):
    return x[:, :1]


def whole(x):
    return x


def rng(seed=0):
    return torch.Generator().manual_seed(seed)


def log_normal(x, mean, sd):
    return -0.5 * ((x - mean) / sd) ** 2 - torch.as_tensor(sd * math.sqrt(2 * math.pi)).log()


def log_cir(y, x0, rate, level, sd):
    """The density of X_1 under dX = rate (level − X) dt + sd √X dB, from the noncentral chi-squared law."""
    scale = sd**2 * -math.expm1(-rate) / (4 * rate)
    return float(ncx2.logpdf(y, 4 * rate * level / sd**2, x0 * math.exp(-rate) / scale, scale=scale))


def on_grid(sde, x0, ts, k, y=None, likelihood=None, grid=None, euler=False):
    """For a scalar SDE that ignores time: X_k's mean and sd given X_K = y or its `likelihood`, and log p.

    The SDE's own are extrapolated from two finer Euler chains.
    """
    x = torch.linspace(-5, 5, 1001).double() if grid is None else grid.double()
    dx = x[1] - x[0]

    def density(start, end, h):
        start = start[:, None]
        return log_normal(end, start + h * sde.f(ts[0], start), h**0.5 * sde.g(ts[0], start).abs()).exp()

    def chain(count):
        before, after = k * count, (len(ts) - 1 - k) * count
        h = float(ts[k] - ts[0]) / before
        ahead, kernel = density(x.new_tensor([x0]), x, h)[0] * dx, density(x, x, h) * dx
        for _ in range(1, before):
            ahead = ahead @ kernel
        kernel = density(x, x, h := float(ts[-1] - ts[k]) / after) * dx
        behind = density(x, y, h)[:, 0] if likelihood is None else kernel @ likelihood(x)
        for _ in range(1, after):
            behind = kernel @ behind
        total = ahead @ behind
        mean = (ahead * behind) @ x / total
        return mean, ((ahead * behind) @ (x - mean) ** 2 / total).sqrt(), float(total.log())

    return chain(1) if euler else tuple(2 * fine - coarse for fine, coarse in zip(chain(8), chain(4)))


def assert_law(samples, k, mean, sd, log_p, least_ess=0.25, least_drawn=None):
    """Within 4.5 Monte Carlo errors of a sampler whose ESS is `least_ess`, which this one must reach.

    The tolerance owes nothing to the error that the sampler reports, so a worse sampler gets no more room.
    `least_drawn` is for one that must draw more paths than it returns.
    """
    x = samples.xs[k].double().cpu().flatten(1)
    assert_log_p(samples, log_p, least_ess, least_drawn)
    error = math.sqrt(1 / len(x) + 1 / (least_ess * (least_drawn or len(x))))  # Resampling, and weighting.
    assert ((x.mean(0) - mean).abs() <= 4.5 * error * sd).all(), (x.mean(0), mean)
    assert ((x.std(0) / sd - 1).abs() <= 4.5 * error).all(), (x.std(0), sd)


def assert_log_p(samples, log_p, least_ess=0.25, least_drawn=None):
    """As `assert_law`, for log p(y) alone. The reference may be off by 0.01, and the steps by 0.05."""
    drawn = least_drawn or len(samples.log_weights)
    assert samples.ess >= least_ess and samples.num_drawn >= drawn, (samples.ess, samples.num_drawn)
    error = math.sqrt((1 / least_ess - 1) / drawn)
    allowed = 4.5 * error + 0.01 + min(samples.grid_error, 0.05)
    assert abs(samples.log_likelihood - log_p) <= allowed, (samples.log_likelihood, log_p)


def python(*args, cwd=ROOT, **environment):
    """Run Python in a fresh process and return what it printed."""
    env = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1", "MPLBACKEND": "agg"} | environment
    done = subprocess.run([sys.executable, *map(str, args)], cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout
