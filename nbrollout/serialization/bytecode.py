"""Reads from bytecode which names some code uses, writes to and calls."""

import dis
import itertools
from collections.abc import Iterator
from types import CodeType

from nbrollout.serialization.identity import IdentityMap

# These instructions need a global to exist already. A class's body uses the last two in place of LOAD_GLOBAL.
_GLOBAL_OPERATIONS = frozenset({"LOAD_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"})
_ATTRIBUTE_LOADS = ("LOAD_ATTR", "LOAD_METHOD")
_STORES = frozenset({"STORE_ATTR", "DELETE_ATTR", "STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"})
# A call of a method with one of these names is taken to change its object in place.
_MUTATORS = frozenset(
    {"add", "append", "appendleft", "clear", "discard", "extend", "insert", "pop", "popitem", "popleft", "remove"}
    | {"setdefault", "update"}
)


class References:
    """The names that some code uses, and those that it writes to."""

    def __init__(self) -> None:
        self.modules: set[str] = set()  # The modules that it may import.
        # Each import with its leading dots, and with each name that it takes, since that may be a submodule.
        self.imports: set[str] = set()
        self.names: set[str] = set()  # Every global and attribute that it names.
        self.strings: set[str] = set()
        self.rebinds: set[str] = set()  # Assigned, as in `global count` and `Env.count = 1`, but not `self.count = 1`.
        self.mutates: set[str] = set()  # Changed in place, as in `cache[key] = 1`, `state.on = True`, `log.append(1)`.

    def include(self, other: "References") -> None:
        self.modules |= other.modules
        self.imports |= other.imports
        self.names |= other.names
        self.strings |= other.strings
        self.rebinds |= other.rebinds
        self.mutates |= other.mutates


class CodeReferences(References):
    """The references of one code object, and of the functions, classes and comprehensions inside it."""

    def __init__(self, code: CodeType) -> None:
        super().__init__()
        instructions = list(dis.get_instructions(code))
        # A dict keeps the order of first use, which decides the order in which random generators are seeded.
        self.globals = dict.fromkeys(each.argval for each in instructions if each.opname in _GLOBAL_OPERATIONS)
        self.assigns_globals = any(each.opname == "STORE_GLOBAL" for each in instructions)
        self.modules.update(each.argval for each in instructions if each.opname == "IMPORT_NAME")
        self.imports.update(_imports_in(instructions))
        self.names.update(code.co_names)
        self._find_writes(instructions)
        constants = list(code.co_consts)
        while constants:
            constant = constants.pop()
            if isinstance(constant, str):
                self.strings.add(constant)
            elif isinstance(constant, tuple | frozenset):
                constants.extend(constant)
            elif isinstance(constant, CodeType):
                inner = references(constant)
                self.include(inner)
                self.globals |= inner.globals
                self.assigns_globals |= inner.assigns_globals
        # With one of these, the code can reach globals by names that are only known when it runs.
        self.evaluates = not {"eval", "exec", "globals"}.isdisjoint(self.globals)

    def _find_writes(self, instructions: list[dis.Instruction]) -> None:
        chains: dict[object, list[str]] = {}  # The names in each expression such as `a.b.c`, by where it begins.
        for before, each in itertools.pairwise(instructions):
            chain = chains.setdefault(_start_of(each), [])
            operation = each.opname
            name = each.argval
            if operation in _STORES or (operation in _ATTRIBUTE_LOADS and name in _MUTATORS):
                self.mutates.update(chain)
            # From Python 3.13, one instruction can load two locals, and its position is that of the first.
            follows_self = before.opname.startswith("LOAD_FAST") and before.argrepr.endswith("self")
            is_on_instance = (chain[:1] == ["self"] or follows_self) and "__class__" not in chain
            if operation == "STORE_GLOBAL" or (operation == "STORE_ATTR" and not is_on_instance):
                self.rebinds.add(name)
            if operation in (*_ATTRIBUTE_LOADS, "LOAD_GLOBAL") or (operation.startswith("LOAD_") and name == "self"):
                chain.append(name)


def _imports_in(instructions: list[dis.Instruction]) -> Iterator[str]:
    """`from ..a import b` gives "..a" and "..a.b"."""
    plain = [each for each in instructions if each.opname != "EXTENDED_ARG"]
    for level, taken, each in zip(plain, plain[1:], plain[2:]):
        if each.opname == "IMPORT_NAME":
            module = "." * level.argval + each.argval
            yield module
            prefix = f"{module}." if each.argval else module
            yield from (prefix + name for name in taken.argval or ())


_cache: IdentityMap[CodeReferences] = IdentityMap()


def references(code: CodeType) -> CodeReferences:
    """The references of `code`. The result is cached, so don't change it."""
    return _cache.get(code) or _cache.put(code, CodeReferences(code))


def calls_in(method: CodeType) -> Iterator[tuple[tuple[str, ...], list[str], str]]:
    """For each call in a method: the function's dotted name, the attributes of `self` passed, and the one assigned.

    `self.a = lib.f(self.b)` gives `("lib", "f"), ["b"], "a"`. The last is "" if no attribute takes the result.
    """
    instructions = list(dis.get_instructions(method))
    chains: dict[object, list[str]] = {}  # By where the expression begins, in the order of evaluation.
    for index, each in enumerate(instructions):
        start = _start_of(each)
        if each.opname.startswith(("LOAD_GLOBAL", "LOAD_DEREF", "LOAD_FAST")):
            chains.pop(start, None)
            chains[start] = [each.argval if type(each.argval) is str else each.argval[-1]]
        elif each.opname in _ATTRIBUTE_LOADS and start in chains:
            chains[start].append(each.argval)
        elif each.opname in ("CALL", "CALL_KW") and start in chains:
            arguments = list(chains.values())[list(chains).index(start) + 1 :]
            passed = [chain[1] for chain in arguments if len(chain) == 2 and chain[0] == method.co_varnames[0]]
            is_kept = (
                instructions[index + 1].opname.startswith("LOAD_") and instructions[index + 2].opname == "STORE_ATTR"
            )
            yield tuple(chains[start]), passed, instructions[index + 2].argval if is_kept else ""


def _start_of(instruction: dis.Instruction) -> tuple[int | None, int | None]:
    """Where the instruction's expression begins in the source. The parts of `a.b[c].d` all begin at `a`."""
    positions = instruction.positions
    return (positions.lineno, positions.col_offset) if positions else (None, None)
