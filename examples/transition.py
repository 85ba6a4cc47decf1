"""A molecule crosses the Müller–Brown surface, which left alone it does about once in a billion tries."""

import matplotlib.pyplot as plt
import torch
import torchsde

import torchsde_degenerate as td
from examples import drawing

# The rows are A, a, b, c, x° and y° of V = Σ A exp(a (x − x°)² + b (x − x°)(y − y°) + c (y − y°)²).
CONSTANTS = torch.tensor(
    [
        [-200, -100, -170, 15],
        [-1, -1, -6.5, 0.7],
        [0, 0, 11, 0.6],
        [-10, -10, -6.5, 0.7],
        [1, 0, -0.5, -1],
        [0, 0.5, 1.5, 1],
    ]
)
REACTANT, PRODUCT = [-0.558, 1.442], torch.tensor([0.623, 0.028])


def potential(q):
    height, a, b, c, x, y = CONSTANTS
    x, y = q[:, :1] - x, q[:, 1:] - y
    return (height * (a * x**2 + b * x * y + c * y**2).exp()).sum(1)


class Molecule(torchsde.SDEIto):
    """Underdamped Langevin dynamics. The state is two positions, and then their velocities."""

    def __init__(self, kT, friction):
        super().__init__(noise_type="diagonal")
        self.friction, self.noise = friction, (2 * friction * kT) ** 0.5 * torch.tensor([0, 0, 1, 1])

    def f(self, t, x):
        q, v = x.chunk(2, 1)
        (slope,) = torch.autograd.grad(potential(q).sum(), q)
        return torch.cat([v, -slope - self.friction * v], 1)

    def g(self, t, x):
        return self.noise.expand_as(x)


def in_product(state):
    return 0.2 - (state[:, :2] - PRODUCT).norm(dim=1)


def draw(out):
    left, right = plt.subplots(1, 2, figsize=(8.4, 3.6), layout="constrained")[1]
    x, y = torch.meshgrid(torch.linspace(-1.5, 1.1, 200), torch.linspace(-0.3, 2, 200), indexing="ij")
    energy = potential(torch.stack([x, y], 2).flatten(0, 1)).view_as(x)
    left.contourf(x, y, energy, torch.arange(-150, 31, 10), cmap="Greys_r", alpha=0.6)
    for i in torch.randperm(len(out.reached_at))[:25]:
        left.plot(*out.xs[out.ts <= out.reached_at[i], i, :2].T, color="tab:blue", linewidth=0.6, alpha=0.5)
    left.add_patch(plt.Circle(PRODUCT.tolist(), 0.2, color="tab:red", fill=False))
    left.set(xlabel="q₁", ylabel="q₂", aspect="equal", title="Transition paths")
    right.hist(out.reached_at, torch.linspace(0, 2, 41) + 1e-4, density=True)
    right.set(xlabel="t", ylabel="density", title="When they arrive")
    drawing.save("transition.png")


if __name__ == "__main__":
    torch.manual_seed(0)
    bridge = td.fit(
        Molecule(kT=5, friction=30), [*REACTANT, 0, 0], torch.linspace(0, 2, 101), reach=in_product
    )
    out = bridge.sample(num_samples=4000)
    print(f"log p = {out.log_likelihood:.2f} ± {out.log_likelihood_se:.2f}; ESS {out.ess:.2f}")
    print(f"Arrival at t = {out.reached_at.mean():.2f}, with an sd of {out.reached_at.std():.2f}.")
    draw(out)
