"""A whole kernel as one loop over lanes, for one that has run for longer than compiling it takes.

It does the same operations in the same order as the separate instructions, so no result depends on whether
or when that happens. Values stay in the processor's registers, and float32 arithmetic is done as such.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np

from . import machine
from .machine import ARITHMETIC, READS, Instruction
from .vectors import Vector, single


class _Fusion(Instruction):
    """Writes one instruction after another into the same loop. `words` are those of the present one."""

    def __init__(self) -> None:
        super().__init__(set())
        self.words: Sequence[int] = ()
        self.values: dict[int, Vector] = {}  # By register.

    def word(self, index: int) -> Vector:
        return Vector(self, str(self.words[index]), "i64")

    def operand(self, index: int) -> Vector:
        return self.values.get(self.words[index]) or super().operand(index)

    def last(self) -> Vector:
        return Vector(self, "%bytes", "i64")


def fused(code: np.ndarray, names: Sequence[str], singles: Collection[int]) -> np.ndarray:
    """`code`, with one instruction for all that work lane by lane. What the lanes share comes before it.

    The instructions at the places `singles` give a float32. Told so, LLVM does float32 arithmetic on them.
    """
    own, before, after = _Fusion(), [], []
    for place, (name, own.words) in enumerate(zip(names, code.tolist())):
        if own.words[1] % 2:
            before.append(own.words)
            if place in singles:
                with own.outside():
                    first = own.moved(Vector(own, "%registers", "ptr"), own.word(1).like(own.words[1] - 1))
                    own.values[own.words[1]] = single(own.load(first))
        elif name in ARITHMETIC or name in READS:
            value = own.value(name)
            own.values[own.words[1]] = single(value) if place in singles and name in READS else value
        elif name == "put":
            own.store(own.operand(2), own.slot())
        else:
            after.append(own.words)
    for own.words in after:  # Records and flags read a register.
        if own.words[2] in own.values and not own.words[2] % 2:
            own.store(own.operand(2), own.register(2))
    return np.array([*before, [machine.optimised(own), *[0] * (machine.WORDS - 1)], *after], np.int64)
