"""What a piece of code refers to."""

import dis
import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from types import CodeType

from nbrollout.serialization.identity import IdentityMap

_GLOBAL_OPERATIONS = frozenset({"LOAD_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"})
_STORES = frozenset({"STORE_ATTR", "DELETE_ATTR", "STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"})
_MUTATORS = frozenset(
    {"add", "append", "appendleft", "clear", "discard", "extend", "insert", "pop", "popitem", "popleft", "remove"}
    | {"setdefault", "update"}
)


@dataclass(frozen=True)
class References:
    globals: tuple[str, ...]
    names: frozenset[str]  # Attributes too.
    imports: frozenset[str]
    strings: frozenset[str]
    evaluates: bool  # It can reach globals by names that are only known when it runs.
    assigns_globals: bool
    rebinds: frozenset[str]  # As in `global count` and `Env.count = 1`, but not `self.count = 1`.
    mutates: frozenset[str]  # As in `cache[key] = 1`, `state.is_loaded = True` and `log.append(1)`.


_known: IdentityMap[References] = IdentityMap()


def references(code: CodeType) -> References:
    """What `code` and the functions, classes and comprehensions inside it name."""
    return _known.get(code) or _known.put(code, _read(code))


def identifiers(strings: Iterable[str]) -> list[str]:
    return sorted({word for text in strings for word in re.findall(r"[^\W\d]\w*", text)})


def _read(code: CodeType) -> References:
    instructions = list(dis.get_instructions(code))
    global_names = [each.argval for each in instructions if each.opname in _GLOBAL_OPERATIONS]
    imports = {each.argval for each in instructions if each.opname == "IMPORT_NAME"}
    assigns = any(each.opname == "STORE_GLOBAL" for each in instructions)
    names, strings = set(code.co_names), set()
    rebinds, mutates = _writes(instructions)
    constants = list(code.co_consts)
    while constants:
        constant = constants.pop()
        if isinstance(constant, str):
            strings.add(constant)
        elif isinstance(constant, tuple | frozenset):
            constants.extend(constant)
        elif isinstance(constant, CodeType):
            inner = references(constant)
            global_names += inner.globals
            names |= inner.names
            imports |= inner.imports
            strings |= inner.strings
            assigns |= inner.assigns_globals
            rebinds |= inner.rebinds
            mutates |= inner.mutates
    evaluates = not {"eval", "exec", "globals"}.isdisjoint(global_names)
    return References(
        tuple(dict.fromkeys(global_names)),
        frozenset(names),
        frozenset(imports),
        frozenset(strings),
        evaluates,
        assigns,
        frozenset(rebinds),
        frozenset(mutates),
    )


def start_of(instruction: dis.Instruction) -> tuple[int | None, int | None]:
    """Where its expression begins in the source. The parts of `a.b[c].d` all begin at `a`."""
    positions = instruction.positions
    return (positions.lineno, positions.col_offset) if positions else (None, None)


def _writes(instructions: list[dis.Instruction]) -> tuple[set[str], set[str]]:
    rebinds, mutates = set(), set()
    loaded: dict[object, list[str]] = {}  # By where the expression begins.
    for before, each in itertools.pairwise(instructions):
        chain = loaded.setdefault(start_of(each), [])
        is_attribute = each.opname in ("LOAD_ATTR", "LOAD_METHOD")
        if each.opname in _STORES or (is_attribute and each.argval in _MUTATORS):
            mutates.update(chain)
        # From Python 3.13, one instruction can load two locals.
        is_on_self = chain[:1] == ["self"] or (
            before.opname.startswith("LOAD_FAST") and before.argrepr.endswith("self")
        )
        if each.opname == "STORE_GLOBAL" or (each.opname == "STORE_ATTR" and (not is_on_self or "__class__" in chain)):
            rebinds.add(each.argval)
        if is_attribute or each.opname == "LOAD_GLOBAL" or (each.opname.startswith("LOAD_") and each.argval == "self"):
            chain.append(each.argval)
    return rebinds, mutates
