"""A FitzHugh–Nagumo neuron is caught in a spike at t = 2. What did it do before?"""

import torch
import torchsde

import torchsde_degenerate as td
from examples import drawing


class Neuron(torchsde.SDEIto):
    """Noise drives only the recovery variable w, and we see only the voltage v."""

    def __init__(self):
        super().__init__(noise_type="additive")

    def f(self, t, x):
        v, w = x.unbind(1)
        return torch.stack([10 * (v - w - v**3), 1.5 * v - w + 0.8], 1)

    def g(self, t, x):
        return x.new_tensor([[0.0], [0.3]]).expand(len(x), 2, 1)


torch.manual_seed(0)
x0, ts = torch.tensor([-0.5, -0.6]), torch.linspace(0, 2, 201)
bridge = td.fit(Neuron(), x0, ts, observe=lambda x: x[:, 0], noise_std=0.02, y=1.1)
out = bridge.sample(1.1, 10_000)
print(f"log p(y) = {out.log_likelihood:.2f}; ESS {out.ess:.2f}")
print(f"It had fired once already with probability {(out.xs[50, :, 0] > 0).float().mean():.2f}.")

left, right = drawing.panels(2)
left.plot(ts, td.record(Neuron(), x0.expand(60, 2), ts).xs[..., 0], color="grey", linewidth=0.6, alpha=0.4)
left.set(xlabel="t", ylabel="voltage", title="Left alone")
td.plot_paths(out, ax=right).set(ylabel="", title=f"Given v(2) = 1.1 (ESS {out.ess:.2f})")
drawing.save("spike.png")
