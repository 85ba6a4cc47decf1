"""A model as a user would hand it over: a torchsde SDE, in other units and with another form of noise."""

import math

import torch
import torchsde
from torch import nn
from torch.distributions import Categorical, Independent, MixtureSameFamily, Normal, Uniform

# Each form's noise type, and the unit vector along which its channels drive z.
FORMS = {
    "diagonal": ("diagonal", None),
    "scalar": ("scalar", [1.0]),
    "two-channel": ("general", [0.6, -0.8]),
}


class Presented(torchsde.SDEIto):
    """X = offset + unit z, at the time t0 + second τ.

    A passenger is one more coordinate, which follows z₁ and is never observed. Unless the noise is diagonal
    it shares z's noise, so that σ has rank one. It leaves every answer as it was.
    """

    def __init__(self, model, rng):
        form = rng.choice(list(FORMS))
        noise_type, channels = FORMS[form]
        super().__init__(noise_type)
        self.model, self.passenger = model, rng.random() < 0.25
        self.dtype = rng.choice([torch.float32, torch.float32, torch.float64])
        self.unit, self.second = (rng.choice([1, 1, 10 ** rng.uniform(-4, 4)]) for _ in range(2))
        furthest = 30 if self.dtype == torch.float32 else 1e5
        self.offset = self.unit * rng.choice([0, 0, rng.uniform(-furthest, furthest)])
        self.t0 = self.second * rng.choice([0, 0, 1900])
        self.callable_start, learned = rng.random() < 0.3, rng.random() < 0.25
        loadings = torch.tensor([0.0] * (model.n - 1) + [1.0] + [0.5] * self.passenger, dtype=self.dtype)
        loadings = loadings if channels is None else loadings[:, None] * loadings.new_tensor(channels)
        if learned:
            self.loadings = nn.Parameter(loadings)
        else:
            self.register_buffer("loadings", loadings)
        self.words = (
            f"{'learned ' * learned}{form} σ{', a passenger' * self.passenger}, {str(self.dtype)[6:]}, "
            f"x = {self.offset:.3g} + {self.unit:.3g} z, t = {self.t0:.3g} + {self.second:.3g} τ"
        )

    def standard(self, x):
        return (x[..., : self.model.n] - self.offset) / self.unit

    def f(self, t, x):
        drift = self.unit * self.model.full_drift(self.standard(x))
        if self.passenger:
            drift = torch.cat([drift, x[:, :1] - x[:, -1:]], 1)
        return drift / self.second

    def g(self, t, x):
        sd = self.model.sd(self.standard(x)) * self.unit / math.sqrt(self.second)
        return sd.view(-1, *[1] * self.loadings.ndim) * self.loadings

    @property
    def ts(self):
        return self.t0 + self.second * self.model.h * torch.arange(self.model.steps + 1, dtype=torch.float64)

    @property
    def x0(self):
        start = self.model.start

        def state(z):
            z = torch.as_tensor(z, dtype=torch.float64)
            return (self.offset + self.unit * torch.cat([z, z[: int(self.passenger)]])).to(self.dtype)

        if not self.model.random_start:
            return state(start)
        if isinstance(start, Normal):
            law = Normal(state(start.loc), self.unit * float(start.scale))
        elif isinstance(start, MixtureSameFamily):
            peaks, shares = start.component_distribution, start.mixture_distribution.probs.to(self.dtype)
            centres = torch.stack([state(centre[None]) for centre in peaks.loc])
            peaks = Independent(Normal(centres, self.unit * float(peaks.scale[0])), 1)
            law = MixtureSameFamily(Categorical(shares), peaks)
        else:
            law = Uniform(state(start.low), state(start.high))
        return (lambda num: law.sample((num,))) if self.callable_start else law

    def keywords(self, condition, series):
        """What `fit` takes for the condition, and what the change of units adds to log p."""
        barriers = {"reach": condition.reach, "stay": condition.stay}
        keywords = {name: self.on_states(barrier) for name, barrier in barriers.items() if barrier}
        observation, shift = condition.observation, 0.0
        if observation is None:
            return keywords, shift
        y = torch.stack(list(condition.ys.values()))
        keywords["observe"] = self.on_states(observation.g)
        if observation.likelihood:
            keywords["likelihood"] = observation.likelihood
        unit = 1 if observation.coordinates is None else self.unit
        if observation.coordinates is not None:
            keywords["observe"], y = observation.g, self.offset + unit * y
            shift = -math.log(unit) * int(y.isfinite().sum())
        if observation.noise_std:
            keywords["noise_std"] = unit * observation.noise_std
        return keywords | ({"at": self.ts[list(condition.ys)], "y": y} if series else {"y": y[0]}), shift

    def on_states(self, function):
        return lambda x: function(self.standard(x))
