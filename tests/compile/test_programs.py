"""Traced code against the same code in torch."""

import math
import random
import re

import numpy as np
import pytest
import torch
from torch import distributions as laws
from torch.nn import functional

from tests.helpers import rng
from torchsde_degenerate._compile.code import Code, _agrees
from torchsde_degenerate._compile.facts import degrees, may_jump

TABLE = torch.linspace(-1, 2, 200).double() ** 3
TABLES = {torch.float64: TABLE, torch.float32: TABLE.float()}
UNARY = [
    *(
        getattr(torch, name)
        for name in ["abs", "floor", "ceil", "round", "trunc", "sign", "sqrt", "rsqrt", "reciprocal", "neg"]
    ),
    *(
        getattr(torch, name)
        for name in [
            "exp",
            "expm1",
            "log",
            "log1p",
            "log2",
            "sin",
            "cos",
            "tan",
            "atan",
            "asin",
            "sinh",
            "tanh",
        ]
    ),
    *(
        getattr(torch, name)
        for name in ["erf", "erfc", "lgamma", "sigmoid", "relu", "square", "nan_to_num", "logit"]
    ),
    *(
        getattr(functional, name)
        for name in ["softplus", "silu", "elu", "leaky_relu", "logsigmoid", "hardtanh"]
    ),
    lambda a: a**3,
    lambda a: a**-2,
    lambda a: a**1.7,
    lambda a: 2.5**a,
    lambda a: a.clamp(-0.5, 2),
    lambda a: a.flip(1),
    lambda a: a.roll(1, 1),
    lambda a: a.cumsum(1),
    lambda a: a.amax(1, keepdim=True).expand_as(a),
    lambda a: a[:, [2, 0, 0]],
    lambda a: a.isnan().to(a),
    lambda a: a.masked_fill(a > 0.3, -1),
    lambda a: a.clone().mul_(2).sub_(1),
    lambda a: TABLES[a.dtype][a.nan_to_num(0).clamp(0, 19).mul(10).long()],
    lambda a: torch.bucketize(a.nan_to_num(0).contiguous(), TABLES[a.dtype]).to(a),
]
BINARY = [
    *(
        getattr(torch, name)
        for name in ["add", "sub", "mul", "div", "maximum", "minimum", "fmax", "atan2", "logaddexp"]
    ),
    *(getattr(torch, name) for name in ["pow", "xlogy", "hypot", "fmod"]),
    lambda a, b: torch.where(a < b, a, 2 * b),
    lambda a, b: ((a >= b) | (a == 0)).to(a),
    lambda a, b: torch.cat([a[:, :1], b[:, 1:]], 1),
]


def traced(function, x):
    return Code(lambda x: [function(x)], [x], [], x[:1])


def run(code, x):
    return code([x, *(one[None] for one in code.captured)], len(x), x.device)[0].expand(len(x), -1)


def hard_inputs(dtype):
    special = torch.tensor([0.0, -0.0, 1, -1, 0.5, 1e-30, 80, -80, 1e30, math.inf, -math.inf, math.nan])
    picks = special[torch.randint(len(special), (200, 3), generator=rng())]
    return torch.cat(
        [torch.rand(77, 3, generator=rng()), 3 * torch.randn(200, 3, generator=rng()), picks]
    ).to(dtype)


def assert_same(found, expected):
    eps = torch.finfo(expected.dtype).eps
    torch.testing.assert_close(found, expected, rtol=2000 * eps, atol=20 * eps, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("seed", range(30))
def test_a_random_program_gives_what_torch_does(seed, dtype, monkeypatch):
    """Each line is judged from the compiled values before it, since rounding may put those across a jump."""
    draw, lines = random.Random(seed), []
    for count in range(1, 13):
        operation = draw.choice(UNARY + 2 * BINARY)
        lines.append((operation, [draw.randrange(count) for _ in range(1 + (operation in BINARY))]))

    def program(x):
        values = [x]
        for operation, places in lines:
            values.append(operation(*(values[one] for one in places)))
        return torch.cat(values, 1)

    x = hard_inputs(dtype)
    code = Code.__new__(Code)
    code._compare = lambda *_: None  # The check of a trace would hide a wrong one.
    code.__init__(lambda x: [program(x)], [x], [], x[:1])
    assert code.reason is None
    values = run(code, x).split(3, 1)
    for found, (operation, places) in zip(values[1:], lines):
        assert_same(found, operation(*(values[one] for one in places)))
    monkeypatch.setattr("torchsde_degenerate._compile.program.HOT", 0)
    torch.testing.assert_close(run(code, x), torch.cat(values, 1), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["lgamma", "tan", "sinh", "cosh", "asinh", "atanh"])
def test_a_function_keeps_its_digits_from_tiny_to_huge_values(name):
    x = torch.cat([torch.logspace(-300, 305, 3000, dtype=torch.float64), torch.arange(-400, 1400) / 100])
    function = getattr(torch, name)
    found = run(traced(function, x[:3, None]), x[:, None])[:, 0]
    torch.testing.assert_close(found, function(x), rtol=1e-12, atol=0, equal_nan=True)


def covariance(x):
    return x[:, :, None] * x[:, None] + torch.eye(3)


NETWORK = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Tanh(), torch.nn.Linear(8, 3)).double()
WRITTEN = {
    "solve": lambda x: torch.linalg.solve(covariance(x), x[..., None])[..., 0],
    "cholesky": lambda x: torch.linalg.cholesky(covariance(x)).flatten(1),
    "einsum": lambda x: torch.einsum("nij,nj->ni", covariance(x), x),
    "softmax": lambda x: x.softmax(1) + x.logsumexp(1, keepdim=True) + x.norm(dim=1, keepdim=True),
    "network": NETWORK,
    "normal": lambda x: laws.Normal(x, x.exp()).log_prob(x.flip(1)),
    "poisson": lambda x: laws.Poisson(x.exp()).log_prob(x.new_tensor(3)),
    "gamma": lambda x: laws.Gamma(x.exp(), 2).log_prob(x.new_tensor(0.7)),
    "binomial": lambda x: laws.Binomial(10, logits=x).log_prob(x.new_tensor(3)),
    "negative binomial": lambda x: laws.NegativeBinomial(x.exp(), logits=x).log_prob(x.new_tensor(3)),
    "student": lambda x: laws.StudentT(4, x, 0.5).log_prob(x.new_tensor(0.7)),
    "categorical": lambda x: laws.Categorical(logits=x).log_prob(torch.tensor(1))[:, None],
    "joint": lambda x: laws.MultivariateNormal(x, covariance(x)).log_prob(x.flip(1))[:, None],
}


@pytest.mark.parametrize("name", WRITTEN)
def test_what_scientists_write_compiles(name):
    x = torch.randn(300, 3, generator=rng()).double()
    with torch.no_grad():
        code = traced(WRITTEN[name], x)
        assert code.reason is None
        assert_same(run(code, x), WRITTEN[name](x))


def test_rounding_in_a_small_difference_does_not_pass_for_a_state():
    """float32 may round a nudge of the state away, so that it shows no rounding."""
    eager = torch.tensor([4e-6, -2e-5, -1e-5, -2e-5, 4e-5]).double()
    assert _agrees(eager + 2e-9, eager, eager) and not _agrees(eager * 1.01, eager, eager)


def test_strided_inputs_and_wild_indices_read_only_their_own_memory():
    code = traced(lambda x: TABLE[x.long()], torch.ones(4, 1).double())
    x = torch.tensor([3, -2, 200, -201, 1e18, -1e300, math.inf, math.nan]).double().repeat(3, 1).T[:, 1:2]
    assert_same(run(code, x)[:, 0], torch.cat([TABLE[[3, -2]], torch.full((6,), math.nan)]))


def forgiving(x):
    try:
        return TABLE[x.long()]
    except IndexError:
        return 0 * x


def counting():
    calls = []
    return lambda x: x + len(calls.append(0) or calls)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: torch.from_numpy(np.sin(x.numpy())), r"test_programs.py, line \d+: .*NumPy"),
        (lambda x: x if x[0, 0] > 0 else -x, r"test_programs.py, line \d+: .*branch"),
        (lambda x: x + torch.rand_like(x), "random numbers"),
        (lambda x: x - x.mean(0), "other paths"),
        (lambda x: x + torch.Tensor([TABLE[3]]), "out of torch"),
        (lambda x: x + x.new([TABLE[3]]), "into Python"),
        (forgiving, "catch an error"),
        (counting(), "has a state"),
    ],
)
def test_other_code_is_left_to_torch_with_its_reason(function, reason):
    code = traced(function, torch.rand(20, 3, generator=rng()))
    assert code.listing is None
    assert re.search(reason, code.reason)


@pytest.mark.parametrize(
    ("function", "degree", "jumps"),
    [
        (lambda x: torch.zeros_like(x), -1, False),
        (lambda x: TABLE[3].exp() * x.flip(1) / 2 + 1, 1, False),
        (lambda x: x * x.flip(1) * x, 3, False),
        (lambda x: x.clamp_min(0).sqrt(), math.inf, False),
        (lambda x: torch.where(x > 1e9, 0, x), math.inf, True),
        (lambda x: x.floor(), math.inf, True),
        (lambda x: torch.where(2 * x == x, x, 2 * x), 1, True),
        (lambda x: torch.where(x == 1, x, 2 * x), math.inf, True),
    ],
)
def test_facts_hold_for_all_states(function, degree, jumps):
    listing = traced(function, torch.rand(20, 2, generator=rng()).double()).listing
    assert max(degrees(listing, [0])) == degree and any(may_jump(listing, [0])) == jumps
