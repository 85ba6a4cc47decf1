"""Studies as users bring them: poor starts, weak parameters, hidden variances and long records.

Each function gives the arguments of `estimate`. The counts are simulated, to resemble well-known series.
"""

import torch
import torchsde
from torch import nn
from torch.distributions import NegativeBinomial, Normal, Poisson

from problems.endpoints import first, whole
from problems.series import Rate, grid, read


class Study(torchsde.SDEIto):
    def __init__(self, **starts):
        super().__init__(noise_type="diagonal")
        for name, value in starts.items():
            setattr(self, name, nn.Parameter(torch.tensor(value)))

    def simulate(self, x0, ts, seed):
        xs, generator = [torch.tensor([x0])], torch.Generator().manual_seed(seed)
        with torch.no_grad():
            for t, h in zip(ts, ts.diff().tolist()):
                noise = h**0.5 * torch.randn(xs[-1].shape, generator=generator)
                xs.append(xs[-1] + h * self.f(t, xs[-1]) + self.g(t, xs[-1]) * noise)
        return torch.cat(xs)


class Logistic(Study):
    def f(self, t, x):
        return self.r * x * (1 - x / self.K)

    def g(self, t, x):
        return self.sigma * x


class Gompertz(Study):
    """The log of a population."""

    def f(self, t, x):
        return self.theta * (self.mu - x)

    def g(self, t, x):
        return self.beta * torch.ones_like(x)

    def stationary(self):
        """Of the Euler chain with steps of one."""
        return Normal(self.mu[None], self.beta.abs() / (1 - (1 - self.theta) ** 2).sqrt())


class PredatorPrey(Study):
    def f(self, t, x):
        hares, lynx = x.unbind(1)
        return torch.stack([hares * (self.a - self.b * lynx), lynx * (self.d * hares - self.c)], 1)

    def g(self, t, x):
        return self.sigma * x


class Volatility(Study):
    """A log price in percent, and the log of its variance."""

    def f(self, t, x):
        return torch.stack([self.mu.expand(len(x)), self.kappa * (self.theta - x[:, 1])], 1)

    def g(self, t, x):
        return torch.stack([(x[:, 1] / 2).exp(), self.xi.expand(len(x))], 1)


class Leverage(Study):
    """The same, with the two noises correlated."""

    f = Volatility.f

    def __init__(self, **starts):
        super().__init__(**starts)
        self.noise_type = "general"

    def g(self, t, x):
        own, zero = (x[:, 1] / 2).exp(), torch.zeros_like(x[:, 1])
        rest = self.xi * (1 - self.rho**2).sqrt()
        return torch.stack([own, zero, self.xi * self.rho + zero, rest + zero], 1).view(-1, 2, 2)

    def stationary(self):
        sd = self.xi.abs() / (2 * self.kappa).sqrt()
        return Normal(torch.stack([0 * sd, self.theta]), torch.stack([0 * sd + 1e-4, sd]))


class Measles(Study):
    """Susceptibles, cases, this week's new cases, and the log of the reproduction number."""

    def f(self, t, x):
        s, i, _, r = x.unbind(1)
        new = 0.5 * r.exp() * s * i / 2280
        return torch.stack([-new, new - 0.5 * i, new, 0 * r], 1)

    def g(self, t, x):
        return self.sigma * x.new_tensor([0, 0, 0, 1]).expand_as(x)

    def start(self):
        return torch.cat([torch.tensor([2280.0, 1, 0]), self.r0[None]])

    def reports(self, mean):
        return NegativeBinomial(self.k, logits=(mean / self.k).log())


def positive(x):
    return x.clamp_min(1e-3)


def logs(x):
    return positive(x).log()


def parus(y=None):
    ts = grid(1960, 1986, 0.1)
    if y is None:
        y = torch.poisson(
            Logistic(r=2.5, K=210.0, sigma=0.5).simulate([148.0], ts, 0)[::10, 0],
            torch.Generator().manual_seed(0),
        )
    data = {"at": ts[::10], "y": y, "likelihood": Poisson}
    return (Logistic(r=0.5, K=200.0, sigma=0.2), [148.0], ts, positive), data


def redstart(y=None):
    ts, sde = grid(1966, 1995, 1), Gompertz(theta=0.5, mu=2.0, beta=0.5)
    if y is None:
        y = Gompertz(theta=0.2, mu=1.9, beta=0.3).simulate([2.6], ts, 0)[:, 0]
        y = y + 0.48 * torch.randn(len(ts), generator=torch.Generator().manual_seed(10))
    return (sde, sde.stationary, ts, whole), {"at": ts, "y": y, "noise_std": nn.Parameter(torch.tensor(0.3))}


def hare_lynx(y=None):
    ts = grid(1900, 1920, 0.1)
    if y is None:
        y = PredatorPrey(a=0.5, b=0.025, c=0.85, d=0.026, sigma=0.2).simulate([30.0, 4.0], ts, 0)[::10].log()
    sde = PredatorPrey(a=0.55, b=0.028, c=0.8, d=0.024, sigma=0.1)
    data = {"at": ts[10::10], "y": y[1:], "noise_std": nn.Parameter(torch.tensor(0.15))}
    return (sde, [30.0, 4.0], ts, logs), data


def daily_rates():
    ts, normals = (
        grid(0, 14_800 / 250, 1 / 250),
        torch.randn(14_800, generator=torch.Generator().manual_seed(0)).tolist(),
    )
    rates = [5.0]
    for normal in normals:
        rates.append(
            rates[-1] + 0.2 * (5 - rates[-1]) / 250 + 0.7 * (max(rates[-1], 0) / 250) ** 0.5 * normal
        )
    sde = Rate(*(nn.Parameter(torch.tensor(start)) for start in (0.6, 1.7, 2.1)))
    return (sde, rates[:1], ts, whole), {"at": ts[1:], "y": torch.tensor(rates[1:])}


def dax():
    closes = read("dax").reshape(1001, -1)[:, -1]
    ts, sde = grid(0, 1000, 1), Volatility(mu=0.05, kappa=0.05, theta=0.0, xi=0.2)
    return (sde, [0.0, 0.0], ts, first), {"at": ts[1:], "y": 100 * (closes[1:] / closes[0]).log()}


def measles():
    """Weekly reports in Consett in 1948, from King and Ionides' course on simulation-based inference."""
    y = [0, 0, 2, 0, 3, 0, 1, 0, 2, 4, 2, 4, 7, 34, 35, 22, 18, 75, 43, 47, 44, 63, 49, 17, 19, 16, 1, 2, 0]
    y += [1, 1, 1, 1, 1, 4, 1, 0, 1, 0, 0, 0, 0]
    sde, ts = Measles(r0=0.8, sigma=0.5, k=20.0), grid(0, 42, 1)
    resets = ts[1:-1], lambda t, x: x * x.new_tensor([1, 1, 0, 1])
    data = {"at": ts[1:], "y": y, "likelihood": sde.reports, "interventions": resets}
    return (sde, sde.start, ts, lambda x: 0.5 * x[:, 2].clamp_min(1e-6)), data


def leverage(returns=None):
    ts = grid(0, 250, 1)
    if returns is None:
        h = Gompertz(theta=0.03, mu=-0.4, beta=0.15).simulate([-0.4], ts, 0)[:, 0]
        own = (h.diff() - 0.03 * (-0.4 - h[:-1])) / 0.15
        returns = 0.1 + (h[:-1] / 2).exp() * (
            -0.7 * own + 0.51**0.5 * torch.randn(250, generator=torch.Generator().manual_seed(1))
        )
    sde = Leverage(mu=0.05, theta=-0.3, kappa=0.1, xi=0.2, rho=-0.3)
    return (sde, sde.stationary, ts, first), {"at": ts[1:], "y": returns.cumsum(0)}


STUDIES = {
    "parus": parus,
    "redstart": redstart,
    "hare-lynx": hare_lynx,
    "daily-rates": daily_rates,
    "dax": dax,
    "measles": measles,
    "leverage": leverage,
}
