"""Reads from bytecode what code does apart from its layout, and what it writes to."""

import dis
import hashlib
import importlib.util
import itertools
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from types import CodeType, FunctionType

from nbrollout.serialization import module_files, modules
from nbrollout.serialization.bytecode import references
from nbrollout.serialization.identity import IdentityMap
from nbrollout.serialization.introspection import module_name

PYTHON = f"Python {sys.version_info.major}.{sys.version_info.minor}"
"""Each version of Python compiles the same source to other bytecode."""

_FILLERS = frozenset({"NOP", "EXTENDED_ARG", "PUSH_NULL"})
"""These instructions come and go with line breaks and with the place of an import, and compute nothing."""
_NOTES = frozenset({"__doc__", "__firstlineno__"})
"""A body stores its docstring and its line number under these names, and neither changes what the code does."""
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_VARIABLE_LOADS = ("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST")
# The methods that add to a container. A global on which code calls one of them is taken for a log, not a setting.
_GROWERS = frozenset({"add", "append", "appendleft", "extend", "setdefault"})
_SCALINGS = ("*", "/", "*=", "/=", "**=")
"""A number that code multiplies, such as a bonus that decays, is a setting and no count."""
_OTHER_MUTATORS = frozenset({"clear", "discard", "fill", "insert", "pop", "popleft", "remove", "sort", "update"})


def digest(data: bytes | memoryview | str) -> str:
    encoded = data.encode(errors="backslashreplace") if isinstance(data, str) else data
    return "#" + hashlib.sha256(encoded).hexdigest()[:16]


def is_users(module: str) -> bool:
    """Whether code of this module is the user's to edit: a cell's, a script's, or that of a file of their own."""
    if module in ("__main__", "__mp_main__") or module not in sys.modules:
        return True
    return modules.is_user_module(module) and not module_files.is_pip_installed(module)


def is_written_by_user(value: type | FunctionType) -> bool:
    if isinstance(value, FunctionType):  # A decorator's wrapper copies `__module__` from the function that it wraps.
        return is_users(value.__globals__.get("__name__", "__main__"))
    return is_users(module_name(value))


@dataclass
class CodeSummary:
    """What one code object, with the functions and classes inside it, does."""

    digest: str = ""
    """A hash of the code that doesn't depend on the file's name, on line numbers, on comments or on docstrings."""
    written: set[str] = field(default_factory=set)
    """The attributes of `self` that it assigns or changes in place."""
    renewed: set[str] = field(default_factory=set)
    """The written attributes that it always assigns, whatever branches it takes, before it has read them."""
    written_inside: set[str] = field(default_factory=set)
    """The attributes that it writes on other objects, such as `state` in `self.env.state = 0`."""
    tallies: set[str] = field(default_factory=set)
    """The global and enclosing variables that it assigns, counts in or appends to, such as a log.

    Where the code names one attribute or one key, as in `stats["resets"] += 1`, only that part is listed.
    """


_summaries: IdentityMap[CodeSummary] = IdentityMap()


def summary_of(code: CodeType) -> CodeSummary:
    return _summaries.get(code) or _summaries.put(code, _summarize(code))


def _summarize(code: CodeType) -> CodeSummary:
    summary = CodeSummary()
    instructions = list(dis.get_instructions(code))
    arguments = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    summary.digest = digest(repr([arguments, *_operations(instructions)]))
    _find_writes(instructions, code, summary)
    summary.renewed = summary.written & _always_assigned(instructions)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            summary.written |= summary_of(constant).written
            summary.written_inside |= summary_of(constant).written_inside
            summary.tallies |= summary_of(constant).tallies
    return summary


def _operations(instructions: list[dis.Instruction]) -> list[tuple[str, str]]:
    """The instructions with their arguments spelt out. A jump gives the position of its target among them."""
    kept: list[dis.Instruction] = []
    positions: dict[int, int] = {}
    for each in instructions:
        positions[each.offset] = len(kept)
        if each.opname == "STORE_NAME" and each.argval in _NOTES:
            kept.pop()
        elif each.opname not in _FILLERS:
            kept.append(each)
    operations = []
    for each in kept:
        argument = positions[each.argval] if each.opcode in dis.hasjrel else each.argval
        operations.append(("LOAD_ATTR" if each.opname in _ATTRIBUTE_LOADS else each.opname, _constant_text(argument)))
    return operations


def _constant_text(value: object) -> str:
    if isinstance(value, CodeType):
        return summary_of(value).digest
    if isinstance(value, frozenset):  # Its order differs from one process to the next.
        return repr(sorted(map(_constant_text, value)))
    return repr(value)


def _always_assigned(instructions: list[dis.Instruction]) -> set[str]:
    """The attributes that the code assigns before it reads them, at a place that no forward jump can skip."""
    found: set[str] = set()
    read: set[str] = set()
    skipped_until = 0
    for each in instructions:
        if each.opcode in dis.hasjrel:
            skipped_until = max(skipped_until, each.argval)
        elif each.opname in _ATTRIBUTE_LOADS:
            read.add(each.argval)
        elif each.opname == "STORE_ATTR" and each.offset >= skipped_until and each.argval not in read:
            found.add(each.argval)
    return found


def _aliases(instructions: list[dis.Instruction]) -> dict[str, str]:
    """The attribute behind each local variable that is assigned as in `position = self.position`."""
    return {
        store.argval if isinstance(store.argval, str) else store.argval[0]: load.argval
        for load, store in itertools.pairwise(instructions)
        if load.opname == "LOAD_ATTR" and store.opname.startswith("STORE_FAST")
    }


def _is_counting(operator: str) -> bool:
    return operator.endswith("=") and operator not in _SCALINGS


def _constant_keys(instructions: list[dis.Instruction]) -> dict[int, str | int]:
    """The key in each expression such as `stats["resets"]`, by the offset at which its variable is loaded."""
    return {
        load.offset: key.argval
        for load, key, use in zip(instructions, instructions[1:], instructions[2:])
        if key.opname == "LOAD_CONST" and type(key.argval) in (str, int) and use.opname in ("BINARY_SUBSCR", "COPY")
    }


def _find_writes(instructions: list[dis.Instruction], code: CodeType, summary: CodeSummary) -> None:
    """Record in `summary` which attributes and variables the instructions assign or change in place."""
    # All the instructions of `a.b[c] += d` that concern `a` begin at the same place in the source.
    expressions: dict[object, list[dis.Instruction]] = {}
    for before, each in itertools.pairwise(instructions):
        if each.positions is not None:
            expressions.setdefault((each.positions.lineno, each.positions.col_offset), []).append(each)
        is_outer = each.opname == "STORE_GLOBAL" or (each.opname == "STORE_DEREF" and each.argval in code.co_freevars)
        if is_outer and not (before.opname == "BINARY_OP" and before.argrepr in _SCALINGS):
            summary.tallies.add(each.argval)
    keys = _constant_keys(instructions)
    self_names = {"self", *code.co_varnames[: min(1, code.co_argcount)]}
    aliases = _aliases(instructions)
    for parts in expressions.values():
        first = next((each for each in parts if each.opname.startswith(_VARIABLE_LOADS)), None)
        # From Python 3.13, one instruction can load two locals, and its position is that of the other one.
        loaded = "self" if first is None else first.argval
        variable = loaded if isinstance(loaded, str) else loaded[0]
        attributes = [each.argval for each in parts if each.opname in (*_ATTRIBUTE_LOADS, "STORE_ATTR")]
        is_stored = any(each.opname in ("STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE") for each in parts)
        is_counted = any(each.opname == "BINARY_OP" and _is_counting(each.argrepr) for each in parts)
        is_grown = not _GROWERS.isdisjoint(attributes)
        if first is not None and not first.opname.startswith("LOAD_FAST") and variable not in self_names:
            if (is_counted or is_grown) and first.offset in keys:
                summary.tallies.add(f"{variable}[{keys[first.offset]!r}]")
            elif is_counted or is_grown:
                summary.tallies.add(".".join([variable, *attributes[:1]]))
                if _GROWERS.issuperset(attributes):
                    summary.tallies.add(variable)
        elif is_stored or is_grown or not _OTHER_MUTATORS.isdisjoint(attributes):
            # Repeats are dropped, because `self.count += 1` names its attribute twice: to load it and to store it.
            path = list(dict.fromkeys(name for name in attributes if name not in _GROWERS | _OTHER_MUTATORS))
            if variable in aliases and not path:
                summary.written.add(aliases[variable])
            elif variable in self_names and len(path) == 1:
                summary.written.add(path[0])
            else:
                summary.written_inside.update(path[-1:])


def own_files(module: str, seen: set[str]) -> Iterator[tuple[str, CodeType]]:
    """The name and code of a module of the user's, and of those that it imports, without importing it."""
    package = modules.package_of(module)
    if not module or module in seen or package in sys.stdlib_module_names or not _is_own_package(package):
        return
    seen.add(module)
    try:
        spec = importlib.util.find_spec(module)
        code = spec.loader.get_code(module)  # type: ignore[union-attr]
    except (ImportError, AttributeError, ValueError, SyntaxError):  # The name was a guess, as for a relative import.
        return
    assert spec is not None
    yield module, code
    for name in sorted(references(code).modules):
        yield from own_files(name, seen)
        yield from own_files(f"{spec.parent}.{name}" if spec.parent else "", seen)


def _is_own_package(package: str) -> bool:
    """Whether the package is the user's to edit. Unlike `is_users`, this also judges one that isn't imported."""
    if package in sys.modules:
        return package != "__main__" and is_users(package)
    spec = importlib.util.find_spec(package) if package else None
    if spec is None:
        return False
    location = spec.origin or next(iter(spec.submodule_search_locations or ()), "")
    return modules.is_user_location(location) and not module_files.is_in_pip_record(package, location)
