"""Turns a function's bytecode into a few instructions that are the same for every version of Python.

The translator reads bytecode and not source, because some code has no source, and a file may have been edited since.
"""

import dis
import functools
import inspect
import operator
import sys
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

_ARITHMETIC = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": operator.pow,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "<<": operator.lshift,
    ">>": operator.rshift,
    "@": operator.matmul,
}
_COMPARISONS = {
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">": operator.gt,
    ">=": operator.ge,
}
_OPERATORS: dict[str, tuple[object, int]] = {
    "UNARY_NEGATIVE": (operator.neg, 1),
    "UNARY_POSITIVE": (operator.pos, 1),
    "UNARY_INVERT": (operator.invert, 1),
    "UNARY_NOT": (operator.not_, 1),
    "TO_BOOL": (bool, 1),
    "GET_ITER": (iter, 1),
    "LIST_TO_TUPLE": (tuple, 1),
    "BINARY_SUBSCR": (operator.getitem, 2),
}
"""The instructions that only apply a function, with that function and the number of its operands."""
_IGNORED = {"RESUME", "NOP", "PRECALL", "EXTENDED_ARG", "MAKE_CELL", "COPY_FREE_VARS", "NOT_TAKEN", "KW_NAMES"}
_COMMON_CONSTANTS = {"tuple": tuple, repr(all): all, repr(any): any}
_ADVICE = {
    "IMPORT_": "An import doesn't compile. Move it to the top of the cell.",
    "STORE_GLOBAL": "A global can't be assigned. Keep the value in a field, as self.name.",
    "STORE_DEREF": "An outer function's variable can't be assigned. Return the value, or keep it in a field.",
    "FORMAT_": "Formatting text doesn't compile. Do it in render, which runs in Python.",
    "BUILD_STRING": "Formatting text doesn't compile. Do it in render, which runs in Python.",
    "MAP_ADD": "Filling a dict doesn't compile. Use an array or a list, or make the dict in __init__.",
    "UNPACK_EX": "A starred target doesn't compile. Use a slice, as in rest = items[1:].",
}


class Instruction(NamedTuple):
    """`Interpreter` has a method for each name. The argument of a jump is the position of an instruction."""

    name: str
    argument: Any
    line: int


_JUMPS = ("jump", "jump_if_true", "jump_if_false", "next_or_jump")
_ENDS = ("jump", "return", "raise")


class Routine:
    """A function's instructions, and what is known of its variables at each."""

    def __init__(self, code: CodeType) -> None:
        self.is_generator = bool(code.co_flags & inspect.CO_GENERATOR)
        instructions = _instructions(code)
        self.instructions = instructions
        jumps = [(at, each.argument) for at, each in enumerate(instructions) if each.name in _JUMPS]
        self.loops: dict[int, set[str]] = {}
        """For the start of each loop, the variables that the loop assigns."""
        for at, target in jumps:
            if target <= at:
                stored = {each.argument for each in instructions[target:at] if each.name in ("store", "delete")}
                self.loops[target] = self.loops.get(target, set()) | stored
        statement_ends = {at + 1 for at, each in enumerate(instructions) if each.name in ("store", "pop")}
        self.meeting_points = {target for _, target in jumps} | statement_ends
        """Where paths through the code are joined again."""
        self.live = [sorted(names | set(code.co_cellvars)) for names in _live_variables(instructions)]
        """The variables that may still be read at each instruction."""


@functools.lru_cache(1024)
def _routine_of(code: CodeType, first_line: int, file: str) -> Routine:
    return Routine(code)


def routine_of(code: CodeType) -> Routine:
    # Code objects from different cells can be equal, so their place is part of the key. Messages name the right line.
    return _routine_of(code, code.co_firstlineno, code.co_filename)


def _live_variables(instructions: list[Instruction]) -> list[set[str]]:
    """For each instruction, the variables that may be read before they are next assigned."""
    live: list[set[str]] = [set() for _ in range(len(instructions) + 1)]
    has_changed = True
    while has_changed:
        has_changed = False
        for at, (name, argument, _) in reversed(list(enumerate(instructions))):
            names = set() if name in _ENDS else set(live[at + 1])
            if name in _JUMPS:
                names |= live[argument]
            elif name == "store":
                names.discard(argument)
            elif name in ("load", "load_unchecked", "delete"):
                names.add(argument)
            if names != live[at]:
                live[at] = names
                has_changed = True
    return live


def _instructions(code: CodeType) -> list[Instruction]:
    originals = list(dis.get_instructions(code))
    handler = next((each for each in originals if each.opname == "PUSH_EXC_INFO"), None)
    if handler:
        later = [each.positions.lineno for each in originals if each.offset > handler.offset and each.positions]
        handler_line = next(filter(None, later), code.co_firstlineno)
        text = "try and with don't compile. Test for the case with an if."
        return [Instruction("refuse", (text, None), handler_line)]
    doomed = _leading_to_raise(originals)
    instructions: list[Instruction] = []
    positions = {}
    line = code.co_firstlineno
    keywords: tuple[str, ...] = ()
    for at, original in enumerate(originals):
        positions[original.offset] = len(instructions)
        if original.positions and original.positions.lineno:
            line = original.positions.lineno
        if original.opname == "KW_NAMES":
            keywords = code.co_consts[original.arg or 0]
        elif original.opname == "CALL_KW":
            keywords = originals[at - 1].argval
        plain = [("raise", None)] if at in doomed else _plain(original, code, keywords)
        instructions += [Instruction(name, argument, line) for name, argument in plain]
        if original.opname in ("CALL", "CALL_KW"):
            keywords = ()
    return [each._replace(argument=positions[each.argument]) if each.name in _JUMPS else each for each in instructions]


def _leading_to_raise(originals: list[dis.Instruction]) -> set[int]:
    """The positions of the instructions that lead straight on to a `raise`.

    Python takes any step that raises, so these need no translation and may use anything, such as an f-string.
    """
    doomed = set()
    for at, each in reversed(list(enumerate(originals))):
        goes_on = each.opcode not in dis.hasjrel and each.opname not in ("RETURN_VALUE", "RETURN_CONST", "YIELD_VALUE")
        if each.opname in ("RAISE_VARARGS", "RERAISE") or (goes_on and at + 1 in doomed):
            doomed.add(at)
    return doomed


def _plain(original: dis.Instruction, code: CodeType, keywords: tuple[str, ...]) -> Iterator[tuple[str, Any]]:
    """Yields the name and the argument of each of our instructions that one of Python's stands for."""
    name = original.opname.replace("_FORWARD", "").replace("_BACKWARD", "").replace("_BORROW", "")
    if name == "CALL_INTRINSIC_1":
        name = original.argrepr.removeprefix("INTRINSIC_")
    value = original.argval
    number = original.arg or 0
    match name:
        case _ if name in _IGNORED:
            pass
        case _ if name in _OPERATORS:
            yield "apply", _OPERATORS[name]
        case "LOAD_CONST" | "LOAD_SMALL_INT":
            yield "constant", value
        case "LOAD_COMMON_CONSTANT" if original.argrepr in _COMMON_CONSTANTS:
            yield "constant", _COMMON_CONSTANTS[original.argrepr]
        case "LOAD_CLOSURE" | "RETURN_GENERATOR":  # Closures are found by name, so their cells aren't needed.
            yield "constant", None
        case "LOAD_FAST" | "LOAD_FAST_CHECK" | "LOAD_FAST_LOAD_FAST":
            for variable in value if isinstance(value, tuple) else [value]:
                yield _load(variable, code)
        case "LOAD_FAST_AND_CLEAR":
            yield from [("load_unchecked", value), ("delete", value)]
        case "LOAD_DEREF":
            yield "load" if value in code.co_cellvars else "load_outer", value
        case "STORE_FAST":
            yield "store", value
        case "STORE_DEREF" if value in code.co_cellvars:
            yield "store", value
        case "STORE_FAST_STORE_FAST":
            yield from [("store", value[0]), ("store", value[1])]
        case "STORE_FAST_LOAD_FAST":
            yield from [("store", value[0]), _load(value[1], code)]
        case "DELETE_FAST":
            yield from [("load", value), ("pop", 1), ("delete", value)]
        case "LOAD_GLOBAL":
            if number & 1:  # The lowest bit says that a call follows, for which Python pushes an extra value.
                yield "filler", None
            yield "load_global", value
        case "PUSH_NULL":
            yield "filler", None
        case "LOAD_ATTR" | "LOAD_METHOD":
            yield "attribute", value
            if dis.stack_effect(original.opcode, number):
                yield "filler", None
        case "LOAD_SUPER_ATTR":
            yield from [("call", (1, ())), ("attribute", value)]
            if number & 1:
                yield "filler", None
        case "STORE_ATTR":
            yield from [("assign_attribute", value), ("pop", 1)]
        case "POP_TOP" | "END_FOR" | "POP_ITER":
            yield "pop", -dis.stack_effect(original.opcode)
        case "COPY" | "SWAP":
            yield name.lower(), number
        case "BINARY_OP" if original.argrepr == "[]":
            yield "apply", (operator.getitem, 2)
        case "BINARY_OP" if original.argrepr.endswith("="):
            yield from [("constant", _ARITHMETIC[original.argrepr[:-1]]), ("apply", ("in place", 3))]
        case "BINARY_OP":
            yield "apply", (_ARITHMETIC[original.argrepr], 2)
        case "COMPARE_OP":
            yield "apply", (_COMPARISONS[value], 2)
            if original.argrepr.startswith("bool"):
                yield "apply", (bool, 1)
        case "IS_OP" | "CONTAINS_OP":
            yield "apply", (operator.is_ if name == "IS_OP" else "in", 2)
            if number:
                yield "apply", (operator.not_, 1)
        case "BINARY_SLICE":
            yield from [("apply", (slice, 2)), ("apply", (operator.getitem, 2))]
        case "STORE_SLICE":
            yield from [("apply", (slice, 2)), ("apply", ("assign item", 3)), ("pop", 1)]
        case "STORE_SUBSCR":
            yield from [("apply", ("assign item", 3)), ("pop", 1)]
        case "DELETE_SUBSCR":
            yield from [("apply", (operator.delitem, 2)), ("pop", 1)]
        case "BUILD_SLICE":
            yield "apply", (slice, number)
        case "BUILD_TUPLE":
            yield "tuple", number
        case "BUILD_LIST" | "BUILD_SET":
            yield "apply", ("new list" if name == "BUILD_LIST" else "new set", number)
        case "BUILD_MAP":
            yield "apply", ("new dict", 2 * number)
        case "BUILD_CONST_KEY_MAP":
            yield "apply", ("new dict with keys", number + 1)
        case "LIST_APPEND" | "SET_ADD" | "LIST_EXTEND" | "SET_UPDATE":
            how = "add one" if name in ("LIST_APPEND", "SET_ADD") else "add all"
            yield from [("copy", number + 1), ("apply", (how, 2)), ("pop", 1)]
        case "UNPACK_SEQUENCE":
            yield "unpack", number
        # The two lowest bits would mean that the function has defaults, which don't compile. Each other bit stands for
        # a value below the code on the stack, such as its annotations or its cells, which is dropped.
        case "MAKE_FUNCTION" if not number & 3:
            yield "function", number.bit_count()
        case "SET_FUNCTION_ATTRIBUTE" if not number & 3:
            yield from [("swap", 2), ("pop", 1)]
        case "CALL":
            yield "call", (number, keywords)
        case "CALL_KW":
            yield from [("pop", 1), ("call", (number, keywords))]
        case "CALL_FUNCTION_EX" if not number & 1:  # The lowest bit would mean that the call has `**keywords`.
            yield "call_unpacked", 1 - dis.stack_effect(original.opcode, original.arg)
        case "JUMP" | "JUMP_NO_INTERRUPT":
            yield "jump", value
        case "POP_JUMP_IF_TRUE" | "POP_JUMP_IF_FALSE":
            yield name.removeprefix("POP_").lower(), value
        case "POP_JUMP_IF_NONE" | "POP_JUMP_IF_NOT_NONE":
            yield from [("constant", None), ("apply", (operator.is_, 2))]
            yield "jump_if_true" if name == "POP_JUMP_IF_NONE" else "jump_if_false", value
        case "JUMP_IF_TRUE_OR_POP" | "JUMP_IF_FALSE_OR_POP":
            yield from [("copy", 1), (name.removesuffix("_OR_POP").lower(), value), ("pop", 1)]
        case "FOR_ITER":
            yield "next_or_jump", value
        case "RETURN_CONST":
            yield from [("constant", value), ("return", None)]
        case "RETURN_VALUE":
            yield "return", None
        case "YIELD_VALUE":
            yield from [("yield", None), ("constant", None)]
        case _:
            fallback = f"This syntax ({name}) doesn't compile. Write it with assignments, ifs, loops and calls."
            text = next((advice for start, advice in _ADVICE.items() if name.startswith(start)), fallback)
            yield "refuse", (text, dis.stack_effect(original.opcode, original.arg))


def _load(variable: str, code: CodeType) -> tuple[str, str]:
    """From Python 3.13, the instruction that loads a variable also loads a cell, which may still be empty."""
    is_cell = variable in code.co_cellvars or variable in code.co_freevars
    return "load_unchecked" if is_cell else "load", variable


LOOP_END_POPS = sys.version_info >= (3, 12)
"""Whether the code after a `for` loop takes the iterator and one more value off the stack."""
