"""Studies from many fields, with simulated data and rough starts. Each gives the arguments of `estimate`.

The first group once gave no answer in 40 s. `NEW` are models that no default was chosen for.
"""

import torch
import torchsde
from torch import nn
from torch.distributions import (
    Bernoulli,
    Binomial,
    Gamma,
    LogNormal,
    MultivariateNormal,
    Normal,
    Poisson,
    StudentT,
    constraints,
)

from problems.endpoints import first, whole


class Written(torchsde.SDEIto):
    """`f` and `g` take the model, t and the coordinates. They give a list of coordinates, or `g` of rows."""

    def __init__(self, f, g, noise_type="diagonal", **values):
        super().__init__(noise_type)
        self.drift, self.noise = f, g
        for name, value in values.items():
            setattr(self, name, nn.Parameter(torch.tensor(float(value))))

    def f(self, t, x):
        return _stacked(self.drift(self, t, *x.unbind(1)), x)

    def g(self, t, x):
        return _stacked(self.noise(self, t, *x.unbind(1)), x)

    def truth(self, x0, at, subjects=1, dt=0.01, **values):
        """States `(subjects, times, n)` under those values, each a number or one for each subject."""
        true = Written(self.drift, self.noise, self.noise_type)
        vars(true).update({name: torch.as_tensor(value) for name, value in values.items()})
        x0, ts = torch.as_tensor(x0).expand(subjects, -1), torch.cat([torch.zeros(1), at])
        channels = true.g(ts[0], x0).shape[-1]
        bm = torchsde.BrownianInterval(0, ts[-1], (subjects, channels), entropy=int(torch.randint(999, ())))
        return torchsde.sdeint(true, x0, ts, bm, "euler", dt)[1:].transpose(0, 1)


def _stacked(entries, x):
    each = [_stacked(one, x) if isinstance(one, list) else one + torch.zeros_like(x[:, 0]) for one in entries]
    return torch.stack(each, 1)


def times(count, gap=1.0):
    return gap * torch.arange(1, count + 1)


def noisy(x, sd):
    return x + sd * torch.randn_like(x)


def unknown(value):
    return nn.Parameter(torch.tensor(value))


def root(x):
    return x.clamp_min(0).sqrt()


def study(sde, x0, observe, at, y, **more):
    return (sde, x0, [0, float(at.max())], observe), {"at": at, "y": y, **more}


def positive(*names):
    return dict.fromkeys(names, constraints.positive)


def effect_on_sigma():
    sde, at = Written(lambda p, t, x: [-p.k * x], lambda p, t, x: [p.s], k=0.5, s=0.5), times(20, 0.5)
    y = noisy(sde.truth([0.0], at, 10, k=1.0, s=(0.4 * torch.randn(10)).exp()), 0.2)
    return study(sde, [0.0], whole, at, y, noise_std=0.2, random_effects=["s"], constraints=positive("s"))


def random_lag():
    sde = Written(lambda p, t, x: [2.0 * (t > p.lag) - p.k * x], lambda p, t, x: [0.1], lag=1.0, k=0.5)
    y = noisy(sde.truth([0.0], at := times(10, 0.5), 8, lag=1.5 + 0.4 * torch.randn(8), k=1.0), 0.1)
    return study(sde, [0.0], whole, at, y, noise_std=0.1, random_effects=["lag"])


def squared_effect():
    sde, at = Written(lambda p, t, x: [p.a**2 - x], lambda p, t, x: [0.3], a=0.5), times(5)
    y = noisy(sde.truth([0.0], at, 20, a=1 + 0.5 * torch.randn(20)), 0.2)
    return study(sde, [0.0], whole, at, y, noise_std=0.2, random_effects=["a"])


def gompertz_populations():
    def drift(p, t, x):
        return [p.r * x * (p.K / x.clamp_min(1e-3)).log()]

    sde, at = Written(drift, lambda p, t, x: [p.s * x], r=0.3, K=60, s=0.3), times(4)
    y = noisy(sde.truth([20.0], at, 150, r=0.6, K=100.0, s=0.15).log(), 0.1).exp()
    return study(
        sde, [20.0], lambda x: x.clamp_min(1e-3).log(), at, y, likelihood=lambda g: LogNormal(g, 0.1)
    )


def _sir(size, **values):
    def flows(p, t, s, i):
        return (p.beta * s * i / size).clamp_min(0), (p.gamma * i).clamp_min(0)

    def drift(p, t, s, i):
        new, gone = flows(p, t, s, i)
        return [-new, new - gone]

    def noise(p, t, s, i):
        new, gone = map(torch.sqrt, flows(p, t, s, i))
        return [[-new, 0], [new, -gone]]

    return Written(drift, noise, "general", **values)


def farms():
    sde, at = _sir(200, beta=1.5, gamma=0.4), times(8, 2.0)

    def reported(x):
        return 0.5 * x[..., 1:].clamp_min(0) + 0.05

    y = torch.poisson(reported(sde.truth([198.0, 2], at, 6, beta=(0.3 * torch.randn(6)).exp(), gamma=0.5)))
    more = {"random_effects": ["beta"], "constraints": positive("beta", "gamma")}
    return study(sde, [198.0, 2], reported, at, y, likelihood=Poisson, **more)


def unknown_start():
    sde, at = Written(lambda p, t, x, v: [v, -p.k * x], lambda p, t, x, v: [0, 0.3], k=0.5), times(4, 0.5)
    starts = MultivariateNormal(torch.zeros(2), torch.tensor([[1, 0.5], [0.5, 1]])).sample((40,))
    y, entries = noisy(sde.truth(starts, at, 40, k=1.0)[..., :1], 0.2), unknown([0.6, 0.1, 0.6])

    def start():
        a, b, c = entries
        return MultivariateNormal(torch.zeros(2), scale_tril=torch.stack([a, 0 * a, b, c]).view(2, 2))

    return study(sde, start, first, at, y, noise_std=0.2)


def daily_cases():
    """The drift reads t as a Python number, so it does not compile."""

    def drift(p, t, s, i, c):
        new = p.beta * (1 if float(t) < 15 else 0.5) * s * i / 1000
        return [-new, new - p.gamma * i, new]

    sde, at = Written(drift, lambda p, t, s, i, c: [0, 0.1 * i, 0], beta=0.7, gamma=0.3), times(30)
    total = sde.truth([995.0, 5, 0], at, beta=0.5, gamma=0.2)[0, :, 2]
    y, resets = torch.poisson(total.diff(prepend=torch.zeros(1))), lambda t, x: x * x.new_tensor([1, 1, 0])
    more = {"likelihood": Poisson, "interventions": (at[:-1], resets)}
    return study(sde, [995.0, 5, 0], lambda x: x[:, 2].clamp_min(0.01), at, y, **more)


def building():
    """Indoor air and walls, heated by day."""

    def drift(p, t, air, wall):
        return [p.a * (wall - air) + p.heat * (t * 0.26).sin(), p.b * (air - wall) + p.c * (5 - wall)]

    sde = Written(drift, lambda p, t, air, wall: [p.s, 0], a=1, b=0.3, c=0.02, heat=0.5, s=0.1)
    states = sde.truth([20.0, 15], at := times(200), dt=0.1, a=0.5, b=0.1, c=0.05, heat=1.0, s=0.3)
    return study(sde, [20.0, 15], first, at, noisy(states[0, :, 0], 0.1), noise_std=unknown(0.3))


def tumour():
    def drift(p, t, x):
        return [p.r * x.clamp_min(0) ** (2 / 3) - p.d * x]

    sde, at = Written(drift, lambda p, t, x: [p.s * x], r=1, d=0.3, s=0.2), times(12, 2.0)
    y = noisy(sde.truth([1.0], at, 15, dt=0.05, r=0.6, d=0.1, s=0.08).log(), 0.1)
    return study(sde, [1.0], lambda x: x.clamp_min(1e-3).log(), at, y, noise_std=unknown(0.2))


def allele():
    """Selection and drift, from samples of 50 chromosomes."""
    sde = Written(
        lambda p, t, x: [p.s * x * (1 - x)], lambda p, t, x: [p.v * root(x * (1 - x))], s=0.02, v=0.2
    )
    y = Binomial(50, sde.truth([0.3], at := times(10, 2.0), 6, dt=0.1, s=0.05, v=0.07).clamp(0, 1)).sample()
    return study(sde, [0.3], lambda x: x.clamp(1e-4, 1 - 1e-4), at, y, likelihood=lambda g: Binomial(50, g))


def gene():
    """Messenger and protein under the chemical Langevin equation. Only the protein glows."""

    def noise(p, t, m, q):
        return [root(p.k + p.d * m), root(p.b * m + 0.1 * q)]

    sde = Written(lambda p, t, m, q: [p.k - p.d * m, p.b * m - 0.1 * q], noise, k=20, d=0.3, b=0.5)
    y = noisy(sde.truth([10.0, 50], at := times(60), 3, dt=0.05, k=10.0, d=0.5, b=1.0)[..., 1:], 3)
    return study(sde, [10.0, 50], lambda x: x[:, 1], at, y, noise_std=3.0)


def seal():
    """A correlated random walk, with outliers among its fixes."""
    sde = Written(lambda p, t, x, v: [v, -p.b * v], lambda p, t, x, v: [0, p.s], b=2, s=0.4)
    at = torch.rand(120).add(0.2).cumsum(0)
    y = StudentT(3, sde.truth([0.0, 0], at, dt=0.05, b=0.7, s=1.0)[0, :, 0], 0.3).sample()
    return study(sde, [0.0, 0], first, at, y, likelihood=lambda g: StudentT(3, g, 0.3))


def reservoir():
    def drift(p, t, x):
        return [1 + (t / 3).sin() - p.k * x.clamp_min(0) ** p.power]

    sde, at = Written(drift, lambda p, t, x: [p.s * x], k=0.5, power=1, s=0.3), times(100)
    y = Gamma(50, 50 / sde.truth([2.0], at, dt=0.05, k=0.2, power=1.6, s=0.1)[0, :, 0]).sample()
    return study(sde, [2.0], lambda x: x.clamp_min(0.01), at, y, likelihood=lambda g: Gamma(50, 50 / g))


def mood():
    """A hidden level, seen through yes or no."""
    sde, at = Written(lambda p, t, x: [p.k * (p.m - x)], lambda p, t, x: [p.s], k=1, m=0, s=0.5), times(30)
    y = Bernoulli(logits=sde.truth([0.0], at, 30, dt=0.1, k=0.2, m=0.8, s=1.0)).sample()
    return study(sde, [0.0], whole, at, y, likelihood=lambda g: Bernoulli(logits=g))


def oscillator():
    """Van der Pol's, seen exactly."""

    def drift(p, t, x, v):
        return [v, p.mu * (1 - x**2) * v - p.w**2 * x]

    sde, at = Written(drift, lambda p, t, x, v: [0, p.s], mu=0.4, w=1.5, s=1), times(100, 0.25)
    return study(sde, [1.0, 0], first, at, sde.truth([1.0, 0], at, dt=0.002, mu=1.0, w=1.0, s=0.4)[0, :, 0])


def convection():
    """Lorenz's, in chaos."""

    def drift(p, t, x, y, z):
        return [p.a * (y - x), x * (p.r - z) - y, x * y - p.b * z]

    sde, at = Written(drift, lambda p, t, *_: [p.s] * 3, a=7, r=22, b=2, s=4), times(80, 0.1)
    y = noisy(sde.truth([1.0, 3, 15], at, dt=0.001, a=10.0, r=28.0, b=8 / 3, s=2.0)[0, :, 0], 0.5)
    return study(sde, [1.0, 3, 15], first, at, y, noise_std=0.5)


def spikes():
    """Counts at a rate whose log relaxes."""
    sde, at = Written(lambda p, t, x: [p.k * (p.m - x)], lambda p, t, x: [p.s], k=1, m=0, s=1), times(400)
    y = torch.poisson(sde.truth([1.0], at, dt=0.2, k=0.1, m=1.0, s=0.3)[0].exp())
    return study(sde, [1.0], torch.exp, at, y, likelihood=Poisson)


def sleep(process_noise=False):
    """Lines with a correlated level and slope, like `sleepstudy`."""
    sde = Written(lambda p, t, x: [p.slope], lambda p, t, x: [p.s], slope=5, level=200, s=5 * process_noise)
    sde.s.requires_grad_(process_noise)
    at = torch.arange(10.0)
    y = Normal(250 + 24 * torch.randn(18, 1) + (10 + 6 * torch.randn(18, 1)) * at, 25).sample()[..., None]
    more = {"noise_std": unknown(20.0), "random_effects": [["level", "slope"]]}
    return study(sde, lambda: sde.level, whole, at, y, **more)


SLOW = effect_on_sigma, random_lag, squared_effect, gompertz_populations, farms, unknown_start, daily_cases
NEW = building, tumour, allele, gene, seal, reservoir, mood, oscillator, convection, spikes


def seeded(make):
    def made():
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.manual_seed(0)
            return make()

    return made


FIELDS = {make.__name__.replace("_", "-"): seeded(make) for make in (sleep, *SLOW, *NEW)}
