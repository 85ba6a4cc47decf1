"""After 20 days about 300 of 1,000 people have recovered. How many were ill along the way?"""

import torch
import torchsde

import torchsde_degenerate as td
from examples import drawing


class SIR(torchsde.SDEIto):
    """Three compartments and two reactions, whose noise vanishes with the infection."""

    def __init__(self):
        super().__init__(noise_type="general")
        self.register_buffer("reactions", torch.tensor([[-1.0, 0], [1, -1], [0, 1]]))

    def f_and_g(self, t, x):
        s, i, _ = x.unbind(1)
        rates = torch.stack([0.0005 * s * i, 0.25 * i], 1).clamp_min(0)
        return rates @ self.reactions.T, self.reactions * rates.sqrt()[:, None]


torch.manual_seed(0)
x0, ts = torch.tensor([980.0, 20, 0]), torch.linspace(0, 20, 201)
bridge = td.fit(SIR(), x0, ts, observe=lambda x: x[:, 2], noise_std=5, y=300)
out = bridge.sample(300, 10_000)
low, high = out.xs[100, :, 1].quantile(torch.tensor([0.05, 0.95]))
print(f"On day 10, between {low:.0f} and {high:.0f} were ill (90%); ESS {out.ess:.2f}")

usual = td.record(SIR(), x0.expand(2000, 3), ts).xs.mean(1)
for ax, coordinate, title in zip(
    drawing.panels(2), (1, 2), ("Ill (hidden)", "Recovered (counted on day 20)")
):
    ax.plot(ts, usual[:, coordinate], color="grey", linestyle=":", label="mean without the count")
    td.plot_paths(out, coordinate, ax=ax).set(xlabel="day", ylabel="people", title=title)
drawing.save("epidemic.png")
