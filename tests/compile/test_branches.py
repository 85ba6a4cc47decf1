"""Python's own branches on the time, traced each way."""

import bisect
import math
import random
import re

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from torch import nn
from torch.distributions import MultivariateNormal, Normal

from tests.helpers import SDE, assert_log_p, estimate, fit, rng, whole
from torchsde_degenerate._compile.code import Code

X, RATES = torch.rand(5, 2, generator=rng()).double(), torch.tensor([0.3, 1.1, 2.0]).double()
DOSES = [0.5 * j for j in range(12)]


def traced(function, t=0.0):
    return Code(lambda x, t: [function(t, x)], [X], [torch.tensor(t).double()], X[:1])


def assert_same_at(code, function, times):
    assert code.reason is None
    for t in torch.tensor(times).double():
        found = code([X, *(one[None] for one in (t, *code.captured))], len(X), X.device)[0]
        torch.testing.assert_close(found.expand_as(X), function(t, X))


def phases(t, x):
    if t < 1:
        return RATES[0] * x
    elif t <= 3:
        return x.sin()
    return (t - 3).sqrt() * x  # Undefined on the other ways.


def dosed(t, x):
    rate = -x
    for start in DOSES:
        if start <= t < start + 0.1:
            rate += 10
    return rate


WRITTEN = {
    "phases": phases,
    "doses": dosed,
    "max": lambda t, x: x * max(t - 1, 0) * min(t, 3),
    "bisect": lambda t, x: x * RATES[bisect.bisect([1, 3], t)],
    "by day": lambda t, x: x if t % 2 < 1 or not t > 0.5 else -x,
    "onset": lambda t, x: x if RATES[1] < t < RATES[1] + RATES[2] else 0 * x,
    "as a number": lambda t, x: x * float(1 < t < 3) + (t > 2).item() + [4, 5][t > 4],
    "truth": lambda t, x: x / t if t else x,
}


@pytest.mark.parametrize("start", [0.0, 2.05, 9.0])
@pytest.mark.parametrize("name", WRITTEN)
def test_a_branch_on_the_time_compiles(name, start):
    assert_same_at(traced(WRITTEN[name], start), WRITTEN[name], [j / 20 for j in range(-2, 130)])


@pytest.mark.parametrize("seed", range(20))
def test_random_nested_branches_give_what_python_does(seed):
    choose = random.Random(seed)

    def nested(depth):
        if not depth:
            return f"({choose.randint(1, 99)} * x)"
        sides = choose.sample(["t", str(choose.randint(0, 3))], 2)
        test = choose.choice(["<", "<=", ">", ">=", "==", "!="]).join(sides)
        return f"({nested(depth - 1)} if {test} else {nested(choose.randrange(depth))})"

    function = eval(f"lambda t, x: {nested(3)} + {nested(2)}")
    assert_same_at(traced(function, choose.randint(0, 3)), function, [j / 2 for j in range(-1, 8)])


def checked(t, x):
    if t < 0:
        raise ValueError
    return x


def looping(t, x):
    while t > 2:
        t = t - 2
    return t * x


def writing_late(t, x):
    if t > 2:
        RATES.zero_()
    return x


def editing_late(t, x):
    return x.mul_(2) if t > 2 else x


class Remembering:
    is_late = False

    def __call__(self, t, x):
        if t > 2:
            self.is_late = True
        return x * (2 if t > 2 else 1)


@pytest.mark.parametrize(
    "function",
    [
        checked,
        looping,
        writing_late,
        editing_late,
        Remembering(),
        lambda t, x: x if t < 2 else x * float(t),
        lambda t, x: x if t < 2 else x + torch.rand_like(x),
        lambda t, x: x if t < 2 else x.float(),
        lambda t, x: x if t < 2 else Normal(0, x - 5).log_prob(x),
        lambda t, x: x if t < 2 or x[0, 0] > 5 else -x,
        lambda t, x: x * sum(1 for j in range(1, 9) if t % j < 0.5),
    ],
)
def test_other_branches_are_left_to_torch_and_change_nothing(function):
    code = traced(function)
    assert code.listing is None and all(code.may_read)
    assert re.search(r"test_branches.py, line \d+: ", code.reason)
    assert RATES.all() and not getattr(function, "is_late", False)


class Treated:
    def __init__(self):
        self.rate, self.table, self.log, self.levels = 1.0, {"rate": 1.0}, [], np.ones(2)
        self.scale = torch.tensor(1.0)

    def treat(self):
        self.rate = 2.0


@pytest.mark.parametrize(
    "change",
    [
        Treated.treat,
        lambda own: own.table.update(rate=2.0),
        lambda own: own.log.append(1),
        lambda own: setattr(own.scale, "data", torch.tensor(2.0)),
        lambda own: own.levels.fill(2),
    ],
)
def test_a_way_that_is_never_taken_changes_no_object(change):
    own = Treated()

    def function(t, x):
        if t > 50:
            change(own)
        return x * own.scale * own.rate * own.table["rate"] * own.levels[0] + len(own.log)

    assert traced(function).listing is None
    assert torch.equal(function(0, X), X)


@pytest.mark.parametrize("read", [lambda t: t, float])
def test_an_sde_that_remembers_a_switch_is_refused(read):
    own = Treated()

    def f(t, x):
        if read(t) > 5:
            own.treat()
        return own.rate - x

    with pytest.raises(ValueError, match="keeps a state"):
        fit(SDE(f, lambda t, x: torch.ones_like(x)), 0.0, [0, 10], whole, at=[4, 10], y=[1.0, 2.0])


AT = torch.arange(1, 21).double() / 2


def law(onset, size):
    """Of dX = (size · [t ≥ onset] − X) dt + 0.1 dB, seen with noise."""
    earlier, gaps = torch.minimum(AT, AT[:, None]), (AT - AT[:, None]).abs()
    covariance = 0.005 * (-gaps).exp() * (1 - (-2 * earlier).exp()) + 0.01 * torch.eye(len(AT))
    return MultivariateNormal(-size * (onset - AT).clamp_max(0).expm1(), covariance)


Y = law(3.2, 1.0).loc + law(3.2, 1.0).scale_tril @ torch.randn(len(AT), generator=rng()).double()


def switched(onset, size):
    sde = SDE(lambda t, x: -x if t < onset else size - x, lambda t, x: torch.full_like(x, 0.1))
    if torch.is_tensor(onset):
        sde.onset, sde.size = onset, size
    return sde, 0.0, [0, 10], whole


def test_a_series_with_a_branch_is_compiled_and_right():
    bridge = fit(*switched(3.2, 1.0), at=AT, y=Y, noise_std=0.1)
    assert bridge.compiled
    assert_log_p(bridge.sample(None, 2000, generator=rng()), law(3.2, 1.0).log_prob(Y))


def test_the_time_of_a_branch_is_estimated():
    model = switched(nn.Parameter(torch.tensor(2.3)), nn.Parameter(torch.tensor(0.5)))
    found = estimate(*model, at=AT, y=Y, noise_std=0.1)
    best = minimize(lambda one: -float(law(*one).log_prob(Y)), [3.2, 1], method="Nelder-Mead")
    assert found.converged and found.log_likelihood == pytest.approx(-best.fun, abs=0.1)
    for name, value in zip(["onset", "size"], best.x):
        assert abs(found.values[name] - value) < 0.15 * found.std_errors[name]


def test_an_intervention_may_branch_on_its_time():
    sde = SDE(lambda t, x: 0 * x, lambda t, x: torch.full_like(x, 0.5))
    doses = [1.0, 2.0], lambda t, x: x + (3 if t < 1.5 else -1)
    bridge = fit(sde, 0.0, [0, 4], whole, at=[4], y=[2.5], interventions=doses)
    assert bridge.compiled
    assert_log_p(bridge.sample(None, 2000, generator=rng()), -(0.5**2 + math.log(2 * math.pi)) / 2)
