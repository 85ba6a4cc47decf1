"""A loop over steps repeats recorded operations, which must give what the user's code does."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.distributions import Normal

from tests.helpers import rng
from torchsde_degenerate._base.tracing import tracing
from torchsde_degenerate._sde.context import Context, Dependence, Table


def filled(p, x, t):
    out = torch.zeros_like(x)
    out[:, 0] = p[0] * x[:, 1]
    out[:, 1] += t.sin()
    return out


def written_into_a_constant(p, x, t):
    rates = p.clone()
    rates[0] = t
    return rates * x


WAYS = {
    "stacked": lambda p, x, t: torch.stack([one * p[0].exp() - t for one in x.unbind(1)], 1),
    "a matrix": lambda p, x, t: x @ (p.outer(p) + x.new_tensor([[0, 1], [-1, 0]])) * (t > 0.4),
    "filled": filled,
    "written into a constant": written_into_a_constant,
    "a density": lambda p, x, t: Normal(x, p.abs() + 0.1).log_prob(t.expand_as(x)),
    "a branch on time": lambda p, x, t: p * x if t < 0.65 else -x,
    "numpy": lambda p, x, t: p * x * float(t.numpy() > 0.65),
    "a branch on θ": lambda p, x, t: x * t if p[0] > 0 else -x,
}


class Model:
    def __init__(self, way):
        self.way, self.p, self.calls = way, torch.zeros(2), 0

    def f(self, x, t):
        self.calls += 1
        return [self.way(self.p, x, t)]


def errors(model, seed, is_substituted=True):
    generator, times = rng(seed), torch.linspace(0, 1, 11)
    values = torch.randn(3, 2, generator=generator)
    context = Context(points=torch.arange(3), by_point=Table([model.p], [values]))
    context.dependences["sde"] = Dependence(True, False, is_substituted)
    with torch.no_grad(), tracing():
        for t, x in zip(times, torch.randn(len(times), 12, 2, generator=generator)):
            (found,) = context.call("sde", model.f, [x], times=t.expand(3))
            yield (
                (found - torch.cat([model.way(p, own, t) for p, own in zip(values, x.chunk(3))])).abs().max()
            )


@pytest.mark.parametrize("name", WAYS)
@given(seed=st.integers(0, 1000), is_substituted=st.booleans())
@settings(max_examples=6, deadline=None, derandomize=True)
def test_every_step_is_that_of_the_code(name, seed, is_substituted):
    assert max(errors(Model(WAYS[name]), seed, is_substituted)) < 1e-4


def test_the_code_itself_runs_only_at_first_and_again_in_the_next_loop():
    model = Model(WAYS["stacked"])
    assert max(errors(model, 0)) < 1e-5 and model.calls == 3
    model.way = WAYS["filled"]
    assert max(errors(model, 0)) < 1e-5
