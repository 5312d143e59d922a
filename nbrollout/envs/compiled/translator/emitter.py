"""Writes functions as text in LLVM's language.

Every value is a word: a 64-bit integer or a double. Addresses and truth values are integers.
"""

import contextlib
import ctypes
import operator
import struct
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import DTypeLike

from nbrollout.envs.compiled.interface import PYTHON_ERROR

Word = Any
"""A Python int or float if the value is known already. Otherwise a register: `%i7`, or `%f7` for a double."""

_FOLDED = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
}
_PREDICATES = {
    "==": (operator.eq, "eq", "oeq"),
    "!=": (operator.ne, "ne", "une"),
    "<": (operator.lt, "slt", "olt"),
    "<=": (operator.le, "sle", "ole"),
    ">": (operator.gt, "sgt", "ogt"),
    ">=": (operator.ge, "sge", "oge"),
}
"""For each comparison: Python's function, and LLVM's names for it on integers and on doubles."""
_LOOPS_PER_POLL = 1 << 20
"""A `while` loop checks for an interrupt once in this many rounds, since the check needs Python's lock."""
_MAX_REGISTERS = 300_000
"""A longer program is refused, because LLVM would take too long to compile it."""


class Refusal(Exception):
    """Says that something isn't known to agree with Python, and how to write it instead."""


class DeadEnd(Exception):
    """The path that is being translated goes no further, because it always ends in a doubt."""


class Place(NamedTuple):
    """A line of the user's code."""

    file: str
    line: int
    function: str


@dataclass(eq=False)
class Block:
    """Instructions that run one after another. The last one jumps or returns."""

    name: str
    lines: list[str] = field(default_factory=list)


def is_known(word: Word) -> bool:
    return not isinstance(word, str)


def is_real(word: Word) -> bool:
    return word[1] == "f" if isinstance(word, str) else isinstance(word, float)


def _type(word: Word) -> str:
    return "double" if is_real(word) else "i64"


def _text(word: Word) -> str:
    return "0x" + struct.pack(">d", word).hex() if isinstance(word, float) else str(word)


def _typed(word: Word) -> str:
    return f"{_type(word)} {_text(word)}"


def address_of_c_function(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class Emitter:
    """Adds instructions to `block`, in the function that was begun last.

    Where the operands are known already, it returns the result and adds no instruction.
    """

    def __init__(self) -> None:
        self.doubts: dict[tuple[Place | None, str], int] = {}
        """The number of each doubt, by its line and its cause."""
        self.kept: list[object] = []
        """The Python objects whose addresses are in the code."""
        self.is_trusted = False
        """Whether guards are left out. That is so in our own loop over the envs, whose indices are always in range."""
        self._declarations: dict[str, str] = {}
        self._functions: list[str] = []
        self._count = 0

    def place(self) -> Place | None:
        return None

    @contextlib.contextmanager
    def function(self, name: str, parameters: int) -> Iterator[list[Word]]:
        """Writes a function that takes so many integers, which it yields."""
        self._blocks: list[Block] = []
        self._exits: dict[int, Block] = {}
        self._entry = self.new_block()
        first = self.new_block()
        self.block = first
        names = [self._name("i") for _ in range(parameters)]
        with contextlib.suppress(DeadEnd):
            yield names
        self._entry.lines.append(f"br label %{first.name}")
        body = "\n".join(f"{block.name}:\n" + "\n".join(block.lines) for block in self._blocks)
        self._functions.append(f"define i64 @{name}({', '.join(map(_typed, names))}) nounwind {{\n{body}\n}}")

    def source(self) -> str:
        return "\n".join([*self._declarations.values(), *self._functions])

    @property
    def is_too_long(self) -> bool:
        return self._count > _MAX_REGISTERS

    def _name(self, letter: str) -> str:
        self._count += 1
        return f"%{letter}{self._count}"

    def emit(self, letter: str, text: str) -> Word:
        """Adds an instruction, and returns its register. `letter` is i for an integer, f for a double, t for others."""
        name = self._name(letter)
        self.block.lines.append(f"{name} = {text}")
        return name

    # Arithmetic

    def integer(self, name: str, a: Word, b: Word) -> Word:
        """Integer arithmetic that is known not to overflow."""
        if name in _FOLDED and is_known(a) and is_known(b):
            return (_FOLDED[name](a, b) + 2**63) % 2**64 - 2**63  # This wraps around as the machine's arithmetic does.
        if name in ("mul", "and") and 0 in (a, b):
            return 0
        neutral = {"add": 0, "or": 0, "mul": 1}.get(name)
        if neutral in (a, b):
            return b if a == neutral else a
        return self.emit("i", f"{name} i64 {a}, {b}")

    def add(self, a: Word, b: Word) -> Word:
        return self.integer("add", a, b)

    def subtract(self, a: Word, b: Word) -> Word:
        return self.integer("sub", a, b)

    def multiply(self, a: Word, b: Word) -> Word:
        return self.integer("mul", a, b)

    def checked(self, name: str, a: Word, b: Word) -> Word:
        """Adds, subtracts or multiplies, with a doubt if the result doesn't fit."""
        if self.is_trusted or (is_known(a) and is_known(b) and abs(_FOLDED[name](a, b)) < 2**63):
            return self.integer(name, a, b)
        function = f"@llvm.s{name}.with.overflow.i64"
        self._declarations[function] = f"declare {{i64, i1}} {function}(i64, i64)"
        pair = self.emit("t", f"call {{i64, i1}} {function}(i64 {a}, i64 {b})")
        overflows = self._widened(self.emit("t", f"extractvalue {{i64, i1}} {pair}, 1"))
        self.guard(self.negate(overflows), "a whole number outgrows 64 bits")
        return self.emit("i", f"extractvalue {{i64, i1}} {pair}, 0")

    def real(self, name: str, *operands: Word) -> Word:
        return self.emit("f", f"{name} double {', '.join(map(_text, operands))}")

    def compare(self, sign: str, a: Word, b: Word) -> Word:
        fold, of_integers, of_reals = _PREDICATES[sign]
        if is_known(a) and is_known(b):
            return int(fold(a, b))
        instruction = f"fcmp {of_reals}" if is_real(a) else f"icmp {of_integers}"
        return self._widened(self.emit("t", f"{instruction} {_typed(a)}, {_text(b)}"))

    def is_below(self, index: Word, length: Word) -> Word:
        """Whether `0 <= index < length`."""
        if is_known(index) and is_known(length):
            return int(0 <= index < length)
        return self._widened(self.emit("t", f"icmp ult i64 {index}, {length}"))

    def negate(self, truth: Word) -> Word:
        return self.integer("xor", truth, 1)

    def both(self, *truths: Word) -> Word:
        """Whether all of these hold."""
        result: Word = 1
        for truth in truths:
            if result == 1:
                result = truth
            elif truth != 1:
                result = self.integer("and", result, truth)
        return result

    def either(self, a: Word, b: Word) -> Word:
        return 1 if 1 in (a, b) else self.integer("or", a, b)

    def select(self, truth: Word, a: Word, b: Word) -> Word:
        if is_known(truth) or _text(a) == _text(b):
            return a if truth else b
        return self.emit("f" if is_real(a) else "i", f"select i1 {self._bit(truth)}, {_typed(a)}, {_typed(b)}")

    def smaller(self, a: Word, b: Word) -> Word:
        return self.select(self.compare("<", a, b), a, b)

    def larger(self, a: Word, b: Word) -> Word:
        return self.select(self.compare(">", a, b), a, b)

    def to_real(self, word: Word) -> Word:
        return float(word) if is_known(word) else self.emit("f", f"sitofp i64 {word} to double")

    def to_integer(self, word: Word) -> Word:
        """Cuts off the fraction of a double that is known to fit."""
        if is_known(word) and abs(word) < 2**63:
            return int(word)
        # For a number that doesn't fit, LLVM may assume anything about the result unless it is frozen.
        converted = self.emit("t", f"fptosi {_typed(word)} to i64")
        return self.emit("i", f"freeze i64 {converted}")

    def to_single(self, word: Word) -> Word:
        """Rounds a double to the nearest float32."""
        single = self.emit("t", f"fptrunc {_typed(word)} to float")
        return self.emit("f", f"fpext float {single} to double")

    def _widened(self, bit: str) -> Word:
        return self.emit("i", f"zext i1 {bit} to i64")

    def _bit(self, truth: Word) -> str:
        return self.emit("t", f"icmp ne i64 {truth}, 0")

    # Calls

    def intrinsic(self, name: str, *operands: Word) -> Word:
        """One of LLVM's own functions of doubles, such as `floor`."""
        return self._call_by_name(f"llvm.{name}.f64", "", operands)

    def math(self, name: str, *operands: Word) -> Word:
        """Calls a function of the C library, as Python does. LLVM must not rewrite it, or the last digit may change."""
        return self._call_by_name(name, "nobuiltin nounwind readnone willreturn", operands)

    def single_power(self, base: Word, exponent: Word) -> Word:
        self._declarations["powf"] = "declare float @powf(float, float) nobuiltin nounwind readnone willreturn"
        singles = [self.emit("t", f"fptrunc {_typed(each)} to float") for each in (base, exponent)]
        result = self.emit("t", f"call float @powf(float {singles[0]}, float {singles[1]})")
        return self.emit("f", f"fpext float {result} to double")

    def _call_by_name(self, name: str, attributes: str, operands: tuple[Word, ...]) -> Word:
        self._declarations[name] = f"declare double @{name}({', '.join(map(_type, operands))}) {attributes}"
        return self.emit("f", f"call double @{name}({', '.join(map(_typed, operands))})")

    def call_c(self, address: Word, *arguments: Word, gives_real: bool = False) -> Word:
        """Calls the C function at this address. If it returns nothing, the result means nothing."""
        result = "double" if gives_real else "i64"
        function = self.emit("t", f"inttoptr i64 {address} to {result} ({', '.join(map(_type, arguments))})*")
        return self.emit("f" if gives_real else "i", f"call {result} {function}({', '.join(map(_typed, arguments))})")

    def call_own(self, name: str, *arguments: Word) -> Word:
        """Calls a function that this emitter has written."""
        return self.emit("i", f"call i64 @{name}({', '.join(map(_typed, arguments))})")

    def call_python_api(self, name: str, *arguments: Word, gives_real: bool = False) -> Word:
        return self.call_c(address_of_c_function(getattr(ctypes.pythonapi, name)), *arguments, gives_real=gives_real)

    @contextlib.contextmanager
    def holding_python_lock(self) -> Iterator[None]:
        state = self.call_python_api("PyGILState_Ensure")
        yield
        self.call_python_api("PyGILState_Release", state)

    def poll_for_interrupt(self) -> None:
        """Lets Python handle signals now and then, so that Stop ends an endless loop on the notebook's own thread."""
        counter = self.variable(0, at_entry=True)
        count = self.add(self.read(counter), 1)
        self.write(counter, count)
        with self.when(self.compare("==", self.integer("and", count, _LOOPS_PER_POLL - 1), 0)):
            with self.holding_python_lock():
                result = self.call_python_api("PyErr_CheckSignals")
            with self.when(self.compare("!=", self.integer("and", result, 1), 0)):
                self.leave(PYTHON_ERROR)

    # Memory

    def variable(self, first: Word, *, at_entry: bool = False) -> str:
        """Makes a variable, and gives it its first value here, or else as the function begins."""
        name = self._name("F" if is_real(first) else "I")
        self._entry.lines.append(f"{name} = alloca {_type(first)}")
        block = self._entry if at_entry else self.block
        block.lines.append(f"store {_typed(first)}, {_type(first)}* {name}")
        return name

    def read(self, variable: str) -> Word:
        kind = "double" if variable[1] == "F" else "i64"
        return self.emit(variable[1].lower(), f"load {kind}, {kind}* {variable}")

    def write(self, variable: str, word: Word) -> None:
        self.block.lines.append(f"store {_typed(word)}, {_type(word)}* {variable}")

    def on_stack(self, *words: Word) -> Word:
        """The address of a copy of these words, for a C function."""
        name = self._name("t")
        self._entry.lines.append(f"{name} = alloca i64, i64 {len(words)}")
        address = self.emit("i", f"ptrtoint i64* {name} to i64")
        for at, word in enumerate(words):
            self.store(self.add(address, 8 * at), word)
        return address

    def load(self, address: Word, dtype: DTypeLike = np.int64) -> Word:
        dtype = np.dtype(dtype)
        kind = _machine_type(dtype)
        text = f"load {kind}, {kind}* {self._pointer(address, kind)}"
        letter = "f" if dtype.kind == "f" else "i"
        if dtype.itemsize == 8:
            return self.emit(letter, text)
        widen = {"f": "fpext", "i": "sext"}.get(dtype.kind, "zext")
        narrow = self.emit("t", text)
        wide_kind = "double" if letter == "f" else "i64"
        return self.emit(letter, f"{widen} {kind} {narrow} to {wide_kind}")

    def store(self, address: Word, word: Word, dtype: np.dtype | None = None) -> None:
        kind = _type(word) if dtype is None else _machine_type(np.dtype(dtype))
        text = _text(word)
        if kind != _type(word):
            text = self.emit("t", f"{'fptrunc' if is_real(word) else 'trunc'} {_typed(word)} to {kind}")
        pointer = self._pointer(address, kind)
        self.block.lines.append(f"store {kind} {text}, {kind}* {pointer}")

    def copy_bytes(self, target: Word, source: Word, count: Word) -> None:
        """Copies `count` bytes. The source and the target may overlap."""
        function = "@llvm.memmove.p0i8.p0i8.i64"
        self._declarations[function] = f"declare void {function}(i8*, i8*, i64, i1)"
        to = self._pointer(target, "i8")
        start = self._pointer(source, "i8")
        self.block.lines.append(f"call void {function}(i8* {to}, i8* {start}, i64 {count}, i1 false)")

    def clear_bytes(self, target: Word, count: Word) -> None:
        function = "@llvm.memset.p0i8.i64"
        self._declarations[function] = f"declare void {function}(i8*, i8, i64, i1)"
        pointer = self._pointer(target, "i8")
        self.block.lines.append(f"call void {function}(i8* {pointer}, i8 0, i64 {count}, i1 false)")

    def _pointer(self, address: Word, kind: str) -> str:
        return self.emit("t", f"inttoptr i64 {address} to {kind}*")

    # Control

    def new_block(self) -> Block:
        self._blocks.append(Block(self._name("b")[1:]))
        return self._blocks[-1]

    def jump(self, target: Block) -> None:
        self.block.lines.append(f"br label %{target.name}")

    def branch(self, truth: Word, otherwise: Block | None = None) -> tuple[Block, Block]:
        """Ends the block, and returns those in which it goes on if `truth` holds and if it doesn't."""
        yes = self.new_block()
        no = otherwise or self.new_block()
        bit = self._bit(truth)
        self.block.lines.append(f"br i1 {bit}, label %{yes.name}, label %{no.name}")
        return yes, no

    def leave(self, status: Word) -> NoReturn:
        self.block.lines.append(f"ret i64 {status}")
        raise DeadEnd

    def doubt(self, cause: str) -> NoReturn:
        """Leaves this step to Python. `cause` completes "Python takes the step when ..."."""
        self.leave(self._number_of(cause))

    def guard(self, truth: Word, cause: str) -> None:
        """Leaves the step to Python unless `truth` holds."""
        if self.is_trusted or truth == 1:
            return
        if truth == 0:
            self.doubt(cause)
        number = self._number_of(cause)
        if number not in self._exits:
            self._exits[number] = self.new_block()
            self._exits[number].lines.append(f"ret i64 {number}")
        self._declarations["expect"] = "declare i64 @llvm.expect.i64(i64, i64)"
        likely = self.emit("i", f"call i64 @llvm.expect.i64(i64 {truth}, i64 1)")
        self.block, _ = self.branch(likely, self._exits[number])

    def _number_of(self, cause: str) -> int:
        return self.doubts.setdefault((self.place(), cause), len(self.doubts) + 1)

    @contextlib.contextmanager
    def when(self, truth: Word) -> Iterator[None]:
        """What is emitted inside runs only if `truth` holds. Its registers can't be used afterwards."""
        self.block, after = self.branch(truth)
        with contextlib.suppress(DeadEnd):
            yield
            self.jump(after)
        self.block = after

    @contextlib.contextmanager
    def loop(self, count: Word) -> Iterator[Word]:
        """What is emitted inside runs for each index below `count`, which this yields."""
        counter = self.variable(0)
        start = self.new_block()
        self.jump(start)
        self.block = start
        index = self.read(counter)
        self.block, after = self.branch(self.compare("<", index, count))
        with contextlib.suppress(DeadEnd):
            yield index
            self.write(counter, self.add(index, 1))
            self.jump(start)
        self.block = after


def _machine_type(dtype: np.dtype) -> str:
    return {4: "float", 8: "double"}[dtype.itemsize] if dtype.kind == "f" else f"i{8 * dtype.itemsize}"
