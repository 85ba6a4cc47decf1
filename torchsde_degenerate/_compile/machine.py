"""The machine code: one loop over lanes for each instruction, and one loop over steps that calls them.

Compiling a whole kernel would take about 0.1 ms for each operation, which is longer than most fits. So each
kind of instruction is compiled once, on first use, and a kernel is a list of calls to them. A call serves a
block of lanes that stays in the processor's cache, which hides its cost. `fusion` compiles a kernel whole.

An instruction is five words: its function, the register that it sets, and three operands. A register is an
offset in bytes, plus one if all lanes share its value. One that touches memory has, in place of its last two
operands, the offset of an `Operand` and an entry.
"""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import llvmlite.binding as llvm

from . import vectors
from .vectors import MASK, REAL, WHOLE, WIDTH, Vector, Writer

BLOCK = 128  # Lanes. With fewer the calls would count, and with more the registers would leave the cache.
WORDS = 5
_GOLDEN = 0x9E3779B97F4A7C15 - 2**64  # The spacing of the keys of random numbers.


class Operand(NamedTuple):
    """Where a program finds one input or result. Entry e is at `address` + row × `stride` + 8 e.

    In a table each lane then skips `size` entries times its number in `places`. A slot has a row of the arena
    for each entry, from row `address` on. Random numbers have a salt as their `address`.
    """

    address: int
    stride: int = 0
    size: int = 0
    places: int = 0


# What the loop over steps keeps for the instructions, a word each. The caller sets those from "arena" on.
FRAME = "lane", "count", "row", "step", "sources", "arena", "pitch", "seed"

_C_FUNCTIONS = dict.fromkeys(("asin", "acos", "atan", "acosh", "erf", "erfc"), 1)
_C_FUNCTIONS |= dict.fromkeys(("atan2", "fmod", "hypot"), 2)
_SPELT_OUT = (
    "single",
    "exp",
    "expm1",
    "log",
    "log1p",
    "lgamma",
    "sin",
    "cos",
    "tan",
    "sinh",
    "cosh",
    "asinh",
    "atanh",
)
ARITHMETIC: dict[str, tuple[int, Callable[..., Vector]]] = {
    "add": (2, lambda a, b: a + b),
    "sub": (2, lambda a, b: a - b),
    "mul": (2, lambda a, b: a * b),
    "div": (2, lambda a, b: a / b),
    "sqrt": (1, lambda a: a.intrinsic("sqrt")),
    "abs": (1, lambda a: a.intrinsic("fabs")),
    "floor": (1, lambda a: a.intrinsic("floor")),
    "round": (1, lambda a: a.intrinsic("rint")),
    "copysign": (2, lambda a, b: a.intrinsic("copysign", b)),
    "max": (2, lambda a, b: ((a > b) | a.compare("uno", a)).where(a, b)),
    "min": (2, lambda a, b: ((a < b) | a.compare("uno", a)).where(a, b)),
    "lt": (2, lambda a, b: (a < b).where(1.0, 0.0)),
    "le": (2, lambda a, b: a.compare("ole", b).where(1.0, 0.0)),
    "eq": (2, lambda a, b: a.compare("oeq", b).where(1.0, 0.0)),
    "ne": (2, lambda a, b: a.compare("une", b).where(1.0, 0.0)),
    "or": (2, lambda a, b: (a > b).where(a, b)),
    "where": (3, lambda mask, a, b: mask.compare("une", 0).where(a, b)),
    "pow": (2, vectors.power),
    **{name: (1, getattr(vectors, name)) for name in _SPELT_OUT},
    **{name: (count, partial(vectors.by_lane, name)) for name, count in _C_FUNCTIONS.items()},
    # Pairs that are so common that one call for both pays.
    "add mul": (3, lambda a, b, c: a * b + c),
    "sub mul": (3, lambda a, b, c: c - a * b),
    "single add": (2, lambda a, b: vectors.single(a + b)),
    "single sub": (2, lambda a, b: vectors.single(a - b)),
    "single mul": (2, lambda a, b: vectors.single(a * b)),
}


class Instruction(Writer):
    """Writes one instruction's function. Its `lines` run for each vector, and those `before` once."""

    def __init__(self, declarations: set[str]) -> None:
        super().__init__(declarations)
        self.before: list[str] = []

    def once(self, text: str, kind: str = "i64") -> Vector:
        with self.outside():
            return self.emit(text, kind)

    @contextmanager
    def outside(self) -> Iterator[None]:
        lines, self.lines = self.lines, self.before
        yield
        self.lines = lines

    def word(self, index: int) -> Vector:
        return self.read("%code", index)

    def operand(self, index: int) -> Vector:
        return self.load(self.register(index))

    def value(self, name: str) -> Vector:
        if name in READS:
            return READS[name](self)
        count, function = ARITHMETIC[name]
        return function(*(self.operand(2 + j) for j in range(count)))

    def last(self) -> Vector:
        """The offset at which its loop ends."""
        return self.once(f"select {self.once(f'trunc {self.word(1)} to i1', 'i1')}, i64 0, i64 %bytes")

    def read(self, pointer: str, index: int, kind: str = "i64") -> Vector:
        return self.once(
            f"load {kind}, {self.once(f'getelementptr i64, ptr {pointer}, i64 {index}', 'ptr')}", kind
        )

    def frame(self, name: str, kind: str = "i64") -> Vector:
        return self.read("%frame", FRAME.index(name), kind)

    def source(self, name: str, kind: str = "i64") -> Vector:
        own = self.once(f"getelementptr i8, {self.frame('sources', 'ptr')}, {self.word(3)}")
        return self.read(own.name, Operand._fields.index(name), kind)

    def product(self, a: Vector, b: Vector | int) -> Vector:
        return self.once(f"mul {a}, {b if isinstance(b, int) else b.name}")

    def moved(self, pointer: Vector, *offsets: Vector) -> Vector:
        for offset in offsets:
            pointer = self.once(f"getelementptr i8, {pointer}, {offset}", "ptr")
        return pointer

    def register(self, word: int) -> Vector:
        """The address of that operand's present vector."""
        code = self.word(word)
        start = self.moved(Vector(self, "%registers", "ptr"), self.once(f"and {code}, -2"))
        mask = self.once(f"add {self.once(f'and {code}, 1')}, -1")
        return self.emit(f"getelementptr i8, {start}, {self.emit(f'and {mask}, %at', 'i64')}", "ptr")

    def load(self, pointer: Vector, kind: str = REAL) -> Vector:
        return self.emit(f"load {kind}, {pointer}, align 8", kind)

    def store(self, value: Vector, pointer: Vector) -> None:
        self.lines.append(f"store {value}, {pointer}, align 8")

    def spread(self, value: Vector) -> Vector:
        kind = REAL if value.kind == "double" else WHOLE
        first = self.emit(f"insertelement {kind} poison, {value}, i32 0", kind)
        return self.emit(f"shufflevector {first}, {kind} poison, <{WIDTH} x i32> zeroinitializer", kind)

    def by_lane(self, start: Vector) -> Vector:
        """The address of the present vector in an array with a word for each lane."""
        return self.emit(
            f"getelementptr i8, {self.moved(start, self.product(self.frame('lane'), 8))}, i64 %at", "ptr"
        )

    def row(self) -> Vector:
        return self.moved(
            self.source("address", "ptr"), self.product(self.frame("row"), self.source("stride"))
        )

    def slot(self) -> Vector:
        row = self.once(f"add {self.source('address')}, {self.word(4).name}")
        return self.by_lane(self.moved(self.frame("arena", "ptr"), self.product(row, self.frame("pitch"))))

    def places(self) -> Vector:
        return self.load(self.by_lane(self.source("places", "ptr")), WHOLE)

    def gathered(self, start: Vector, entries: Vector) -> Vector:
        pointers = self.emit(f"getelementptr double, {start}, {entries}", f"<{WIDTH} x ptr>")
        result = "poison"
        for lane in range(WIDTH):
            value = self.load(self.emit(f"extractelement {pointers}, i32 {lane}", "ptr"), "double")
            result = self.emit(f"insertelement {REAL} {result}, {value}, i32 {lane}").name
        return Vector(self, result, REAL)

    def text(self, name: str) -> str:
        last = self.last()
        return "\n".join(
            [
                f'define i64 @"own {name}"(ptr %code, ptr %frame, ptr %registers, i64 %bytes) #0 {{\nentry:',
                *self.before,
                f"br label %body\nbody:\n%at = phi i64 [0, %entry], [%next, %{self.block}]",
                *self.lines,
                f"%next = add i64 %at, {8 * WIDTH}\n%more = icmp slt i64 %next, {last.name}",
                "br i1 %more, label %body, label %end\nend:\nret i64 0\n}",
            ]
        )


def _shared(own: Instruction) -> Vector:
    """From a table that all lanes share."""
    return own.spread(own.load(own.moved(own.row(), own.product(own.word(4), 8)), "double"))


def _table(own: Instruction) -> Vector:
    """Neighbouring lanes are mostly in one group, and then one read serves them all."""
    start, places = own.moved(own.row(), own.product(own.word(4), 8)), own.places()
    first, size = own.emit(f"extractelement {places}, i32 0", "i64"), own.source("size")
    value = own.spread(own.load(own.emit(f"getelementptr double, {start}, {first * size}", "ptr"), "double"))
    differs = own.emit(f"icmp ne {places}, {own.spread(first).name}", MASK)
    return differs.seldom(lambda: own.gathered(start, places * own.spread(size)), value)


def _lookup(own: Instruction) -> Vector:
    """An entry that is NaN or out of range reads the nearest end of the table."""
    entry, size = own.operand(2), own.spread(own.source("size"))
    last = (size - 1).cast("sitofp", REAL)
    entry = (entry > 0).where((entry < last).where(entry, last), 0.0).cast("fptosi", WHOLE)
    return own.gathered(own.row(), own.places() * size + entry)


def _bits(own: Instruction, places: Vector) -> Vector:
    """A function of the seed, the step, the salt, the entry and the lanes' `places`, and of nothing else."""
    key = own.frame("seed")
    with own.outside():  # The key is the same for all lanes.
        for part in own.frame("step"), own.source("address"), own.word(4):
            key = vectors.mixed(key + part * _GOLDEN)
    return vectors.mixed(own.spread(key) + places * _GOLDEN)


def _normal(own: Instruction) -> Vector:
    """The complement of a place gives the opposite number."""
    signs = own.places().binary("ashr", 63)
    value = vectors.normal(_bits(own, own.places() ^ signs))
    return (value.cast("bitcast", WHOLE) ^ (signs << 63)).cast("bitcast", REAL)


READS: dict[str, Callable[[Instruction], Vector]] = {
    "shared": _shared,
    "table": _table,
    "lookup": _lookup,
    "slot": lambda own: own.load(own.slot()),
    "uniform": lambda own: vectors.uniform(_bits(own, own.places())),
    "normal": _normal,
}


def _function(name: str, declarations: set[str]) -> str:
    own = Instruction(declarations)
    if name in ARITHMETIC or name in READS:
        own.store(own.value(name), own.register(1))
    elif name == "put":
        own.store(own.operand(2), own.slot())
    elif name == "flag":
        return _FLAG
    else:
        return _RECORD.format(name=name, **dict(zip(("kind", "cast"), _RECORDS[name])))
    return own.text(name)


def _lanes_of(operand: int) -> str:
    """The start of a scalar loop over the lanes that are in use, which loads that `operand` as %value."""
    return f"""
  %operand.at = getelementptr i64, ptr %code, i64 {operand}
  %operand = load i64, ptr %operand.at
  %offset = and i64 %operand, -2
  %register = getelementptr i8, ptr %registers, i64 %offset
  %is_shared = and i64 %operand, 1
  %mask = add i64 %is_shared, -1
  {_fields("%frame", FRAME, "count")}
  br label %lanes
lanes:
  %i = phi i64 [0, %entry], [%i.next, %next]
  %own = and i64 %i, %mask
  %value.at = getelementptr double, ptr %register, i64 %own
  %value = load double, ptr %value.at"""


def _fields(pointer: str, layout: Iterable[str], *names: str, prefix: str = "") -> str:
    """Loads those words of a structure, under their own names."""
    places = {name: place for place, name in enumerate(layout)}
    return "\n".join(
        f"%{prefix}{name}.at = getelementptr i64, ptr {pointer}, i64 {places[name]}\n"
        f"%{prefix}{name} = load i64, ptr %{prefix}{name}.at"
        for name in names
    )


_NEXT_LANE = """
next:
  %i.next = add i64 %i, 1
  %more = icmp slt i64 %i.next, %count
  br i1 %more, label %lanes, label %end"""

_FLAG = f"""define i64 @"own flag"(ptr %code, ptr %frame, ptr %registers, i64 %bytes) #0 {{
entry:{_lanes_of(2)}
  %is_set = fcmp une double %value, 0.0
  br i1 %is_set, label %raised, label %next{_NEXT_LANE}
raised:
  ret i64 1
end:
  ret i64 0
}}"""

# A record has the layout of a torch tensor (rows, lanes, entries).
_RECORDS = {"record64": ("double", "bitcast"), "record32": ("float", "fptrunc")}
_RECORD = f"""define i64 @"own {{name}}"(ptr %code, ptr %frame, ptr %registers, i64 %bytes) #0 {{{{
entry:
  {_fields("%frame", FRAME, "lane", "row", "sources")}
  {_fields("%code", ("", "", "", "source", "entry"), "source", "entry", prefix="own.")}
  %source.address = add i64 %sources, %own.source
  %source = inttoptr i64 %source.address to ptr
  {_fields("%source", Operand._fields, "address", "stride", "size")}
  %skipped = mul i64 %row, %stride
  %start.address = add i64 %address, %skipped
  %start = inttoptr i64 %start.address to ptr{_lanes_of(2)}
  %absolute = add i64 %lane, %i
  %first = mul i64 %absolute, %size
  %place = add i64 %first, %own.entry
  %target = getelementptr {{kind}}, ptr %start, i64 %place
  %rounded = {{cast}} double %value to {{kind}}
  store {{kind}} %rounded, ptr %target
  br label %next{_NEXT_LANE}
end:
  ret i64 0
}}}}"""

# The schedule has three words for each entry: the address of a stage or zero, a row, and a step. A stage
# begins with these words, which its sources follow. A flag ends it. If it `repeats`, it then begins again,
# and otherwise no later entry is run. The result is the first entry at which that happened in any block.
STAGE = "code", "end", "repeats"
_RUN = f"""define i64 @"own run"(
  ptr %frame, ptr %registers, ptr %schedule, i64 %from, i64 %to, i64 %first, i64 %last
) #0 {{
entry:
  {_fields("%frame", FRAME, "lane", "count", "row", "step", "sources", prefix="frame.")}
  br label %block
block:
  %lane = phi i64 [%first, %entry], [%lane.next, %block.end]
  %found = phi i64 [%to, %entry], [%found.next, %block.end]
  %after = add i64 %found, 1
  %limit = call i64 @llvm.smin.i64(i64 %after, i64 %to)
  %left = sub i64 %last, %lane
  %count = call i64 @llvm.smin.i64(i64 %left, i64 {BLOCK})
  %padded = add i64 %count, {WIDTH - 1}
  %whole = and i64 %padded, -{WIDTH}
  %bytes = mul i64 %whole, 8
  store i64 %lane, ptr %frame.lane.at
  store i64 %count, ptr %frame.count.at
  br label %entries
entries:
  %position = phi i64 [%from, %block], [%position.next, %stage.end]
  %is_due = icmp slt i64 %position, %limit
  br i1 %is_due, label %stage.begin, label %block.end
stage.begin:
  %item = getelementptr [3 x i64], ptr %schedule, i64 %position
  {_fields("%item", ("address", "row", "step"), "address", "row", "step")}
  %is_idle = icmp eq i64 %address, 0
  br i1 %is_idle, label %stage.end, label %stage.due
stage.due:
  %stage = inttoptr i64 %address to ptr
  {_fields("%stage", STAGE, *STAGE)}
  %sources = add i64 %address, {8 * len(STAGE)}
  store i64 %row, ptr %frame.row.at
  store i64 %step, ptr %frame.step.at
  store i64 %sources, ptr %frame.sources.at
  br label %round
round:
  %rounds = phi i64 [1, %stage.due], [%rounds.next, %repeat]
  br label %instructions
instructions:
  %at = phi i64 [%code, %round], [%at.next, %called]
  %is_done = icmp eq i64 %at, %end
  br i1 %is_done, label %stage.end, label %called
called:
  %instruction = inttoptr i64 %at to ptr
  %function = load ptr, ptr %instruction
  %flag = call i64 %function(ptr %instruction, ptr %frame, ptr %registers, i64 %bytes)
  %at.next = add i64 %at, {8 * WORDS}
  %is_clear = icmp eq i64 %flag, 0
  br i1 %is_clear, label %instructions, label %flagged
flagged:
  %stops = icmp eq i64 %repeats, 0
  br i1 %stops, label %block.end, label %repeat
repeat:
  %rounds.next = add i64 %rounds, 1
  %again = icmp slt i64 %rounds, %repeats
  br i1 %again, label %round, label %stage.end
stage.end:
  %position.next = add i64 %position, 1
  br label %entries
block.end:
  %found.next = call i64 @llvm.smin.i64(i64 %position, i64 %found)
  %lane.next = add i64 %lane, {BLOCK}
  %more = icmp slt i64 %lane.next, %last
  br i1 %more, label %block, label %done
done:
  ret i64 %found.next
}}
declare i64 @llvm.smin.i64(i64, i64)"""

_COMPILING = threading.Lock()
_ADDRESSES: dict[str, int] = {}


def addresses(names: Iterable[str]) -> dict[str, int]:
    """Of at least those instructions."""
    with _COMPILING:
        if missing := sorted(set(names) - _ADDRESSES.keys()):
            declarations: set[str] = set()
            bodies = [_RUN if name == "run" else _function(name, declarations) for name in missing]
            _link(_module(bodies, declarations), missing)
    return _ADDRESSES


def optimised(instruction: Instruction) -> int:
    """The address of a long one. Combining its operations turns bools into masks, and changes no value."""
    with _COMPILING:
        name = f"fused {len(_ADDRESSES)}"
        module, passes = _module([instruction.text(name)], instruction.declarations), llvm.ModulePassManager()
        passes.add_instruction_combine_pass()
        passes.run(module, llvm.create_pass_builder(_host(), llvm.PipelineTuningOptions()))
        _link(module, [name])
        return _ADDRESSES[name]


def _module(bodies: Iterable[str], declarations: set[str]) -> Any:
    attributes = f'attributes #0 = {{ nounwind "min-legal-vector-width"="{64 * WIDTH}" }}'
    return llvm.parse_assembly("\n".join([*bodies, *declarations, attributes]))


def _link(module: Any, names: Iterable[str]) -> None:
    _engine().add_module(module)
    _engine().finalize_object()
    # The prefix keeps them from standing in for the C library's functions.
    _ADDRESSES.update({name: _engine().get_function_address(f"own {name}") for name in names})


@cache
def runner() -> Any:
    """The loop over steps. ctypes releases the GIL for it."""
    return ctypes.CFUNCTYPE(*[ctypes.c_int64] * 8)(addresses(["run"])["run"])


@cache
def _engine() -> Any:
    return llvm.create_mcjit_compiler(llvm.parse_assembly(""), _host())


def _host() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_default_triple()
    return target.create_target_machine(llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten(), 1)
