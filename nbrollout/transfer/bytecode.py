"""What a piece of code refers to."""

import dis
import re
from collections.abc import Iterable
from dataclasses import dataclass
from types import CodeType

from nbrollout.transfer.identity import IdentityMap

_GLOBAL_OPERATIONS = frozenset({"LOAD_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"})


@dataclass(frozen=True)
class References:
    globals: tuple[str, ...]
    names: frozenset[str]  # Attributes too.
    imports: frozenset[str]
    strings: frozenset[str]
    evaluates: bool  # It can reach globals by names that are only known when it runs.
    assigns_globals: bool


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
    evaluates = not {"eval", "exec", "globals"}.isdisjoint(global_names)
    return References(
        tuple(dict.fromkeys(global_names)), frozenset(names), frozenset(imports), frozenset(strings), evaluates, assigns
    )
