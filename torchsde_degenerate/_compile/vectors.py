"""Arithmetic on vectors of lanes, written in Python and emitted as LLVM's intermediate code.

LLVM would compute exp, log and sin one lane at a time, so they are spelt out here. Each is right to a few
roundings. LLVM maps the vectors onto whatever registers the processor has.
"""

from __future__ import annotations

import itertools
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

WIDTH = 8
REAL, WHOLE, MASK = (f"<{WIDTH} x {entry}>" for entry in ("double", "i64", "i1"))
_FLOAT, _INT = (f"<{WIDTH} x {entry}>" for entry in ("float", "i32"))

_RARELY = '!{!"branch_weights", i32 1, i32 20}'
_ROUNDER = 1.5 * 2**52  # Adding it rounds to an integer, which the low bits then hold.
_LOG_2 = 0.6931471803691238, 1.9082149292705877e-10  # In two parts, so that multiples of the first are exact.
_HALF_PI = 1.5707963267341256, 6.077100506303966e-11, 2.0222662487959506e-21  # Likewise.
_STIRLING, _STIRLING_TERMS = 10, [1 / 12, -1 / 360, 1 / 1260, -1 / 1680, 1 / 1188, -691 / 360360, 1 / 156]
_LONGEST_CHAIN = 8  # Terms of a polynomial that are summed in one sequence.
_LARGEST_EXPONENT = 700.0  # Whose exponential is finite.
_LARGEST_ANGLE = 1e6  # Up to which those multiples are exact.


class Writer:
    """The body of one function, and the `declarations` that it needs."""

    def __init__(self, declarations: set[str]) -> None:
        self.lines, self.declarations, self.block = list[str](), declarations, "body"
        self.names, self.known = (f"v{number}" for number in itertools.count()), dict[str, Vector]()

    def emit(self, text: str, kind: str = REAL) -> Vector:
        """Each distinct line once. That holds for loads too, since all stores come last."""
        if text not in self.known:
            self.lines.append(f"%{(name := next(self.names))} = {text}")
            self.known[text] = Vector(self, f"%{name}", kind)
        return self.known[text]

    def call(self, name: str, kind: str, *args: Vector) -> Vector:
        self.declarations.add(f"declare {kind} @{name}({', '.join(one.kind for one in args)})")
        return self.emit(f"call {kind} @{name}({', '.join(map(str, args))})", kind)

    def begin(self, block: str) -> None:
        self.lines.append(f"{block}:")
        self.block = block


class Vector:
    def __init__(self, writer: Writer, name: str, kind: str) -> None:
        self.writer, self.name, self.kind = writer, name, kind

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"

    def like(self, value: Any) -> Vector:
        if isinstance(value, Vector):
            return value
        if self.kind == "i64":
            return Vector(self.writer, str(value), self.kind)
        if self.kind in (REAL, _FLOAT):
            value = f"0x{struct.pack('>d', value if self.kind == REAL else np.float32(value)).hex()}"
        return Vector(self.writer, f"splat ({self.kind.split()[-1][:-1]} {value})", self.kind)

    def binary(self, op: str, other: Any, kind: str | None = None) -> Vector:
        op = f"f{op}" if self.kind in (REAL, _FLOAT) else op
        return self.writer.emit(f"{op} {self}, {self.like(other).name}", kind or self.kind)

    def compare(self, how: str, other: Any) -> Vector:
        return self.binary(f"cmp {how}", other, MASK)

    def cast(self, how: str, kind: str) -> Vector:
        return self.writer.emit(f"{how} {self} to {kind}", kind)

    def intrinsic(self, name: str, *others: Vector) -> Vector:
        return self.writer.call(
            f"llvm.{name}.v{WIDTH}f{64 if self.kind == REAL else 32}", self.kind, self, *others
        )

    def where(self, yes: Any, no: Any) -> Vector:
        like = next((one for one in (yes, no) if isinstance(one, Vector)), Vector(self.writer, "", REAL))
        return self.writer.emit(f"select {self}, {like.like(yes)}, {like.like(no)}", like.kind)

    def any(self) -> Vector:
        return self.writer.call(f"llvm.vector.reduce.or.v{WIDTH}i1", "i1", self)

    def seldom(self, yes: Callable[[], Vector], no: Vector) -> Vector:
        """As `where`, but `yes` is computed only if some lane needs it."""
        writer, is_needed = self.writer, self.any()
        before, label, known = writer.block, next(writer.names), writer.known.copy()
        writer.lines.append(f"br {is_needed}, label %{label}, label %{label}.end, !prof {_RARELY}")
        writer.begin(label)
        mixed, writer.known = self.where(yes(), no), known
        writer.lines.append(f"br label %{label}.end")
        writer.begin(f"{label}.end")
        return writer.emit(f"phi {REAL} [{mixed.name}, %{label}], [{no.name}, %{before}]")

    def __add__(self, other: Any) -> Vector:
        return self.binary("add", other)

    def __sub__(self, other: Any) -> Vector:
        return self.binary("sub", other)

    def __mul__(self, other: Any) -> Vector:
        return self.binary("mul", other)

    def __truediv__(self, other: Any) -> Vector:
        return self.binary("div", other)

    def __and__(self, other: Any) -> Vector:
        return self.binary("and", other)

    def __or__(self, other: Any) -> Vector:
        return self.binary("or", other)

    def __xor__(self, other: Any) -> Vector:
        return self.binary("xor", other)

    def __lshift__(self, other: int) -> Vector:
        return self.binary("shl", other)

    def __rshift__(self, other: int) -> Vector:
        return self.binary("lshr", other)

    def __lt__(self, other: Any) -> Vector:
        return self.compare("olt", other)

    def __gt__(self, other: Any) -> Vector:
        return self.compare("ogt", other)


def single(x: Vector) -> Vector:
    return x.cast("fptrunc", _FLOAT).cast("fpext", REAL)


def exp(x: Vector) -> Vector:
    return _exponential(x)[0]


def expm1(x: Vector) -> Vector:
    whole, less_one = _exponential(x)
    return (x.intrinsic("fabs") < 0.34).where(less_one, whole - 1)


def log(x: Vector) -> Vector:
    is_tiny = x < 1e-300
    bits = is_tiny.where(x * 2.0**100, x).cast("bitcast", WHOLE)
    # The mantissa is taken in [√½, √2), where the series of 2 atanh s is short.
    exponent = (bits + (_bits(1.0) - _bits(math.sqrt(0.5)))) >> 52
    mantissa = (bits - (exponent << 52) + _bits(1.0)).cast("bitcast", REAL)
    twos = (exponent + _bits(_ROUNDER)).cast("bitcast", REAL) - is_tiny.where(
        _ROUNDER + 1123, _ROUNDER + 1023
    )
    s = (mantissa - 1) / (mantissa + 1)
    value = twos * math.log(2) + s * _polynomial(s * s, [2 / k for k in range(1, 22, 2)])
    return (x > 0).where((x < math.inf).where(value, x), x.compare("oeq", 0).where(-math.inf, math.nan))


def log1p(x: Vector) -> Vector:
    """The quotient undoes the rounding of 1 + x."""
    u = x + 1
    return (u.compare("oeq", 1) | u.compare("oeq", math.inf)).where(x, log(u) * (x / (u - 1)))


def sin(x: Vector) -> Vector:
    return (x.intrinsic("fabs") > _LARGEST_ANGLE).seldom(lambda: x.intrinsic("sin"), _sine(x, 0))


def cos(x: Vector) -> Vector:
    return (x.intrinsic("fabs") > _LARGEST_ANGLE).seldom(lambda: x.intrinsic("cos"), _sine(x, 1))


def tan(x: Vector) -> Vector:
    return sin(x) / cos(x)


def sinh(x: Vector) -> Vector:
    grown = expm1(size := x.intrinsic("fabs"))
    value = ((grown + grown / (grown + 1)) * 0.5).intrinsic("copysign", x)
    return (size > _LARGEST_EXPONENT).seldom(lambda: by_lane("sinh", x), value)


def cosh(x: Vector) -> Vector:
    grown = exp(size := x.intrinsic("fabs"))
    return (size > _LARGEST_EXPONENT).seldom(lambda: by_lane("cosh", x), grown * 0.5 + x.like(0.5) / grown)


def asinh(x: Vector) -> Vector:
    size, square = x.intrinsic("fabs"), x * x
    value = log1p(size + square / ((square + 1).intrinsic("sqrt") + 1)).intrinsic("copysign", x)
    return (square > 1e300).seldom(lambda: by_lane("asinh", x), value)


def atanh(x: Vector) -> Vector:
    size = x.intrinsic("fabs")
    return (log1p(size * 2.0 / (x.like(1.0) - size)) * 0.5).intrinsic("copysign", x)


def power(x: Vector, y: Vector) -> Vector:
    exponent = y * log(x)
    is_special = exponent.compare("uno", exponent) | (x.cast("bitcast", WHOLE) >> 63).cast("trunc", MASK)
    return is_special.seldom(lambda: x.intrinsic("pow", y), exp(exponent))


def lgamma(x: Vector) -> Vector:
    """Stirling's series, ten further on for a small x. C's serves beside its zeros, and for extreme x."""
    is_small, product = x < _STIRLING, x
    for shift in range(1, _STIRLING):
        product = product * (x + shift)
    z = is_small.where(x + _STIRLING, x)
    inverse = x.like(1.0) / z
    series = inverse * _polynomial(inverse * inverse, _STIRLING_TERMS) + math.log(math.tau) / 2
    value = (z - 0.5) * log(z) - z + series - log(is_small.where(product, 1.0))
    is_zero = x.compare("oeq", 1) | x.compare("oeq", 2)
    is_hard = x.compare("ule", 0) | (x > 1e300) | (is_zero.where(1.0, value).intrinsic("fabs") < 0.05)
    return is_hard.seldom(lambda: by_lane("lgamma", x), is_zero.where(0.0, value))


def by_lane(name: str, *args: Vector) -> Vector:
    """A function of the C library."""
    writer, result = args[0].writer, "poison"
    for lane in range(WIDTH):
        entries = [writer.emit(f"extractelement {one}, i32 {lane}", "double") for one in args]
        value = writer.call(name, "double", *entries)
        result = writer.emit(f"insertelement {REAL} {result}, {value}, i32 {lane}").name
    return Vector(writer, result, REAL)


def mixed(key: Vector) -> Vector:
    """SplitMix64's bijection (Steele, Lea and Flood, 2014). Evenly spaced keys give independent bits."""
    key = (key ^ (key >> 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    key = (key ^ (key >> 27)) * (0x94D049BB133111EB - 2**64)
    return key ^ (key >> 31)


def uniform(bits: Vector) -> Vector:
    """In (0, 1), from the highest 52 of the random `bits`."""
    return ((bits >> 12) | _bits(1.0)).cast("bitcast", REAL) - (1 - 2.0**-53)


def normal(bits: Vector) -> Vector:
    """Box and Muller's in float32, with 31 bits for the radius, which reaches 6.6, and 32 for the angle."""
    level, turn = (one.cast("trunc", _INT).cast("sitofp", _FLOAT) for one in (bits >> 33, bits))
    # As in `log`, the level is a power of two times a mantissa in [√½, √2).
    least = int(np.float32(math.sqrt(0.5)).view(np.int32))
    digits = (level + 1).cast("bitcast", _INT) - least
    mantissa = ((digits & (2**23 - 1)) + least).cast("bitcast", _FLOAT)
    twos, s = ((digits >> 23) - 31).cast("sitofp", _FLOAT), (mantissa - 1) / (mantissa + 1)
    power = twos * (-2 * math.log(2)) - s * _polynomial(s * s, [4 / k for k in range(1, 10, 2)])
    # Half a turn gives the same sines as a whole one, and needs no reduction.
    angle = (turn + 0.5) * (math.pi / 2**32)
    sine = angle * _polynomial(angle * angle, [(-1) ** k / math.factorial(2 * k + 1) for k in range(7)])
    return (power.intrinsic("sqrt") * sine).cast("fpext", REAL)


def _exponential(x: Vector) -> tuple[Vector, Vector]:
    """exp x, and exp r − 1 for the remainder r of x after multiples of log 2."""
    x = (x > 710).where(710.0, (x < -746).where(-746.0, x))
    shifted = x * (1 / math.log(2)) + _ROUNDER
    twos = shifted - _ROUNDER
    r = x - twos * _LOG_2[0] - twos * _LOG_2[1]
    less_one = r * _polynomial(r, [1 / math.factorial(k) for k in range(1, 14)])
    # Two factors, since 2 to the whole power may be out of range where the result is not.
    biased = shifted.cast("bitcast", WHOLE) - (_bits(_ROUNDER) - 2 * 1023)
    first, second = ((one << 52).cast("bitcast", REAL) for one in (biased >> 1, biased - (biased >> 1)))
    return (less_one + 1) * first * second, less_one


def _sine(x: Vector, quarter_turns: int) -> Vector:
    shifted = x * (2 / math.pi) + _ROUNDER
    turns = shifted - _ROUNDER
    r = x - turns * _HALF_PI[0] - turns * _HALF_PI[1] - turns * _HALF_PI[2]
    square, quadrant = r * r, shifted.cast("bitcast", WHOLE) + quarter_turns
    even, odd = (
        _polynomial(square, [(-1) ** k / math.factorial(2 * k + lowest) for k in range(9)])
        for lowest in (0, 1)
    )
    value = quadrant.cast("trunc", MASK).where(even, r * odd)
    return (value.cast("bitcast", WHOLE) ^ ((quadrant >> 1) << 63)).cast("bitcast", REAL)


def _polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    """By Horner's rule. A long one's even and odd terms go apart, so that neither waits for the other."""
    if len(coefficients) > _LONGEST_CHAIN:
        even, odd = (_polynomial(x * x, coefficients[first::2]) for first in (0, 1))
        return odd.intrinsic("fmuladd", x, even)
    total = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total.intrinsic("fmuladd", x, x.like(coefficient))
    return total


def _bits(value: float) -> int:
    return int.from_bytes(struct.pack(">d", value), "big")
