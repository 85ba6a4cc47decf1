"""Torch's elementwise operations as scalar ones. Each function takes that operation's arguments, as nodes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from .graph import BOOL, DOUBLE, SINGLE, Node, Untraceable

Nodes = np.ndarray  # Of `Node`s.

_KINDS = {torch.float64: DOUBLE, torch.float32: SINGLE, torch.bool: BOOL}
_KINDS |= dict.fromkeys((torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8), DOUBLE)
_MOST_FACTORS = 16  # Up to this, an integer power is a product.


def array(nodes: Sequence[Node], shape: Sequence[int]) -> Nodes:
    return np.fromiter(nodes, object, len(nodes)).reshape(shape)


def kind_of(dtype: torch.dtype) -> int:
    if dtype not in _KINDS:
        raise Untraceable(f"it computes in {dtype}")
    return _KINDS[dtype]


def rounded(x: Node, dtype: torch.dtype) -> Node:
    """A result, as that dtype holds it."""
    kind = kind_of(dtype)
    if kind == DOUBLE:
        if x.kind != BOOL and x.op != "input" and dtype.itemsize < 4:
            raise Untraceable(f"it computes in {dtype}, which wraps around")
        return x
    return x.apply("single") if kind == SINGLE else x.differs(0)


def converted(x: Node, source: torch.dtype, dtype: torch.dtype) -> Node:
    is_cut = source.is_floating_point and not dtype.is_floating_point and dtype != torch.bool
    return rounded(_trunc(x) if is_cut else x, dtype)


def is_nan(x: Node) -> Node:
    return x.differs(x)


def exp(x: Node) -> Node:
    return x.apply("exp")


def log(x: Node) -> Node:
    return x.apply("log")


def sqrt(x: Node) -> Node:
    return x.apply("sqrt")


def maximum(x: Node, y: Any) -> Node:
    return x.apply("max", y)


def minimum(x: Node, y: Any) -> Node:
    return x.apply("min", y)


def _trunc(x: Node) -> Node:
    return x if x.kind == BOOL or x.op in ("floor", "round") else abs(x).apply("floor").apply("copysign", x)


def _sign(x: Node) -> Node:
    return (x > 0).where(1.0, (x < 0).where(-1.0, 0.0))


def power(x: Node, y: Node) -> Node:
    if y.op != "constant" or not abs(y.value) <= _MOST_FACTORS:
        return x.apply("pow", y)
    if y.value < 0 and (y.value == -0.5 or y.value.is_integer()):
        return 1 / power(x, y.graph.constant(-y.value))
    if y.value == 0.5 or not y.value.is_integer():
        return sqrt(x) if y.value == 0.5 else x.apply("pow", y)
    if y.value < 2:
        return x if y.value else y.graph.constant(1)
    half = power(x, y.graph.constant(y.value // 2))
    return half * half * x if y.value % 2 else half * half


def _remainder(x: Node, y: Node) -> Node:
    rest = x.apply("fmod", y)
    return (rest.differs(0) & (rest < 0).differs(y < 0)).where(rest + y, rest)


def _divide(x: Node, y: Node, rounding_mode: str | None = None, *, fits: Callable[[Node], Node]) -> Node:
    if rounding_mode != "floor":
        return _trunc(fits(x / y)) if rounding_mode else x / y
    return y.equals(0).where(x / y, ((x - _remainder(x, y)) / y).apply("round"))


def _clamp(x: Node, min: Node | None = None, max: Node | None = None) -> Node:
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def _tanh(x: Node) -> Node:
    e = (-2 * abs(x)).apply("expm1")
    return (e / (e + 2)).apply("copysign", x)


def _sigmoid(x: Node) -> Node:
    return 1 / (1 + exp(-x))


def _softplus(x: Node, beta: Any = 1.0, threshold: Any = 20.0) -> Node:
    return (x * beta > threshold).where(x, exp(x * beta).apply("log1p") / beta)


def _log_sigmoid(x: Node) -> Node:
    return minimum(x, 0) - exp(-abs(x)).apply("log1p")


def _logaddexp(x: Node, y: Node) -> Node:
    is_infinite = x.equals(y) & abs(x).equals(math.inf)
    return is_infinite.where(x, maximum(x, y) + exp(-abs(x - y)).apply("log1p"))


def _logit(x: Node, eps: Node | None = None) -> Node:
    x = x if eps is None else _clamp(x, eps, 1 - eps)
    return log(x / (1 - x))


def _gelu(x: Node, approximate: str = "none") -> Node:
    if approximate == "tanh":
        return 0.5 * x * (1 + _tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1 + (x * math.sqrt(0.5)).apply("erf"))


def _times_log(name: str, x: Node, y: Node) -> Node:
    return (x.equals(0) & y.equals(y)).where(0.0, x * y.apply(name))


def _lerp(a: Node, b: Node, weight: Node) -> Node:
    return (abs(weight) < 0.5).where(a + weight * (b - a), b - (b - a) * (1 - weight))


def _nan_to_num(x: Node, nan: Any = None, posinf: Any = None, neginf: Any = None, *, largest: float) -> Node:
    high, low = largest if posinf is None else posinf, -largest if neginf is None else neginf
    nan = x.graph.constant(0) if nan is None else nan
    if nan is high is low:
        return (abs(x) < math.inf).where(x, nan)
    return is_nan(x).where(nan, x.equals(math.inf).where(high, x.equals(-math.inf).where(low, x)))


def _cross_entropy(
    x: Node, y: Node, weight: Any = None, pos_weight: Any = None, reduction: Any = None
) -> Node:
    if weight is not None or pos_weight is not None or reduction is None or reduction.value:
        raise Untraceable("it weights or reduces a cross-entropy")
    return (1 - y) * x - _log_sigmoid(x)


def _bitwise(op: str, *operands: Node) -> Node:
    if any(one.kind != BOOL for one in operands):
        raise Untraceable("it works on the bits of integers")
    return ~operands[0] if op == "not" else operands[0].apply(op, operands[1])


_SAME_NAME = "abs floor sqrt exp expm1 log log1p sin cos tan asin acos atan sinh cosh asinh acosh atanh"
FUNCTIONS: dict[str, Callable[..., Node]] = {
    **{
        name: lambda x, *others, name=name: x.apply(name, *others)
        for name in f"{_SAME_NAME} erf erfc lgamma atan2 fmod hypot copysign lt le eq ne".split()
    },
    "add": lambda a, b, alpha=1.0: a + b * alpha,
    "sub": lambda a, b, alpha=1.0: a - b * alpha,
    "rsub": lambda a, b, alpha=1.0: b - a * alpha,
    "mul": lambda a, b: a * b,
    "div": _divide,
    "floor_divide": partial(_divide, rounding_mode="floor"),
    "remainder": _remainder,
    "addcmul": lambda a, b, c, value=1.0: a + b * value * c,
    "addcdiv": lambda a, b, c, value=1.0: a + b * value / c,
    "lerp": _lerp,
    "neg": lambda x: -x,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: 1 / sqrt(x),
    "pow": power,
    "exp2": lambda x: exp(x * math.log(2)),
    "log2": lambda x: log(x) / math.log(2),
    "log10": lambda x: log(x) / math.log(10),
    "logaddexp": _logaddexp,
    "xlogy": partial(_times_log, "log"),
    "special_xlog1py": partial(_times_log, "log1p"),
    "logit": _logit,
    "sinc": lambda x: x.equals(0).where(1.0, (math.pi * x).apply("sin") / (math.pi * x)),
    "ceil": lambda x: -(-x).apply("floor"),
    "round": lambda x, decimals=None: (
        x.apply("round") if decimals is None else _unsupported("round to decimals")
    ),
    "trunc": _trunc,
    "frac": lambda x: x - _trunc(x),
    "sign": _sign,
    "sgn": _sign,
    "heaviside": lambda x, value: x.equals(0).where(value, x > 0),
    "maximum": maximum,
    "minimum": minimum,
    "fmax": lambda a, b: ((a > b) | is_nan(b)).where(a, b),
    "fmin": lambda a, b: ((a < b) | is_nan(b)).where(a, b),
    "clamp": _clamp,
    "clamp_min": maximum,
    "clamp_max": minimum,
    "nan_to_num": _nan_to_num,
    "gt": lambda a, b: a > b,
    "ge": lambda a, b: a >= b,
    "isnan": is_nan,
    "isinf": lambda x: abs(x).equals(math.inf),
    "isposinf": lambda x: x.equals(math.inf),
    "isneginf": lambda x: x.equals(-math.inf),
    "logical_not": lambda x: ~x,
    "logical_and": lambda a, b: a.differs(0) & b.differs(0),
    "logical_or": lambda a, b: a.differs(0) | b.differs(0),
    "logical_xor": lambda a, b: a.differs(0).differs(b.differs(0)),
    **{f"bitwise_{name}": partial(_bitwise, name) for name in ("and", "or", "not")},
    "bitwise_xor": partial(_bitwise, "ne"),
    "where": lambda mask, a, b: mask.where(a, b),
    "masked_fill": lambda x, mask, value: mask.where(value, x),
    "fill": lambda x, value: value,
    "zero": lambda x: x.graph.constant(0),
    "relu": lambda x: maximum(x, 0),
    "threshold": lambda x, limit, value: (x <= limit).where(value, x),
    "hardtanh": lambda x, low=-1.0, high=1.0: _clamp(x, low, high),
    "leaky_relu": lambda x, slope=0.01: (x > 0).where(x, x * slope),
    "elu": lambda x, alpha=1.0, scale=1.0, gain=1.0: (
        (x > 0).where(x, (x * gain).apply("expm1") * alpha) * scale
    ),
    "tanh": _tanh,
    "sigmoid": _sigmoid,
    "silu": lambda x: x * _sigmoid(x),
    "mish": lambda x: x * _tanh(exp(x).apply("log1p")),
    "gelu": _gelu,
    "softplus": _softplus,
    "log_sigmoid_forward": _log_sigmoid,
    "binary_cross_entropy_with_logits": _cross_entropy,
    # For a force that autograd takes from a potential.
    "tanh_backward": lambda g, y: g * (1 - y * y),
    "sigmoid_backward": lambda g, y: g * y * (1 - y),
    "silu_backward": lambda g, x: g * _sigmoid(x) * (1 + x * (1 - _sigmoid(x))),
    "threshold_backward": lambda g, x, limit: (x <= limit).where(0.0, g),
    "softplus_backward": lambda g, x, beta, limit: (x * beta > limit).where(g, g * _sigmoid(x * beta)),
}


def _unsupported(what: str) -> Node:
    raise Untraceable(f"{what} is not among the operations that compile")
