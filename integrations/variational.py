"""The neural SDE of `integrations/neural_likelihood.py`, trained by the bound that torchsde's `logqp` gives.

As in torchsde's latent SDE example, a recurrent network reads each series backwards and steers the paths.
"""

import torch
import torchsde
from torch import nn
from torch.distributions import Normal

from integrations.neural_likelihood import END, NOISE_STD, X0

TS = torch.linspace(0, END, 61)
_STEP = float(TS[1])


class Posterior(torchsde.SDEIto):
    def __init__(self, prior, width=64):
        super().__init__(noise_type="diagonal")
        self.prior, self.encoder = prior, nn.GRU(2, width, batch_first=True)
        self.control = nn.Sequential(
            nn.Linear(width + 4, width),
            nn.Softplus(),
            nn.Linear(width, width),
            nn.Softplus(),
            nn.Linear(width, 1),
        )

    def f(self, t, x):
        """The control sees the data from the next on, how far that is, and how long until then."""
        following = (self.at <= t).sum(1).clamp_max(self.at.shape[1] - 1)
        place = torch.arange(len(x)), following
        inputs = x, self.context[place], self.y[place][:, None] - x[:, :1], self.at[place][:, None] - t
        u = self.control(torch.cat(inputs, 1)) * (inputs[-1] > 0)
        return self.h(t, x) + nn.functional.pad(u, (1, 0))

    def h(self, t, x):
        return self.prior.f(t, x)

    def g(self, t, x):
        return self.prior.g(t, x)[..., 0].clamp_min(1e-6)  # `logqp` divides by it.

    def paths(self, at, y):
        """Positions `(B, times)` at `TS`, and each path's KL divergence."""
        inputs = torch.stack([y, at.diff(dim=1, append=at[:, -1:])], 2)
        self.at, self.y, self.context = at, y, self.encoder(inputs.flip(1))[0].flip(1)
        bm = torchsde.BrownianInterval(
            0, END + _STEP, (len(y), 3), dt=_STEP, entropy=int(torch.randint(2**31, ()))
        )
        xs, kl = torchsde.sdeint(self, X0.expand(len(y), 2), TS, bm, "euler", _STEP, logqp=True)
        return xs[..., 0].T, kl.sum(0)

    def forward(self, at, y):
        """Minus the bound."""
        positions, kl = self.paths(at, y)
        return (kl - Normal(interpolated(positions, at), NOISE_STD).log_prob(y).sum(1)).mean()


def interpolated(values, at):
    """From `(B, times)` at `TS`."""
    left = (at / _STEP).long().clamp_max(len(TS) - 2)
    return torch.lerp(values.gather(1, left), values.gather(1, left + 1), at / _STEP - left)
