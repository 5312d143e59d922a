"""Reads, in the notebook, how a module's source gives each of its variables a first value."""

import ast
import collections
import contextlib
import functools
import os
import tokenize
from collections.abc import Iterator
from dataclasses import dataclass, field

_DEFINITIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
_ARITHMETIC = frozenset(
    {"math", "np", "numpy", "abs", "bool", "float", "int", "len", "max", "min", "round", "str", "sum"}
)
# A value that is computed with one of these describes the process that computed it, or something that it has opened.
_PER_PROCESS_NAMES = frozenset(
    {"getpid", "getppid", "current_process", "get_ident", "gethostname", "uuid1", "uuid4", "mkdtemp", "mkstemp"}
    | {"TemporaryDirectory", "connect", "cuda", "mps", "list_physical_devices", "list_logical_devices", "devices"}
)


@dataclass
class Bindings:
    """The variables of a module, grouped by how they are first assigned. Each is a path like "GAIN" or "Agent.eps"."""

    # Public, bound once to a literal that isn't an empty container, and never assigned by the module's functions.
    literals: set[str] = field(default_factory=set)
    # Bound once, to a literal or to arithmetic on other constants, so every import gives the same value.
    constants: set[str] = field(default_factory=set)
    # Computed from one of `_PER_PROCESS_NAMES`, directly or by way of other variables and functions.
    per_process: set[str] = field(default_factory=set)
    # Every variable that the source binds. If "*" is among them, there may be others.
    bound: set[str] = field(default_factory=set)

    def may_compute(self, path: str) -> bool:
        """Whether importing the module may give this variable another value each time."""
        return path not in self.constants and not {path, "*"}.isdisjoint(self.bound)


def bindings_in(file: object) -> Bindings:
    """The bindings of a source file. If it can't be read, every variable counts as computed."""
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        if type(file) is str and file.endswith(".py"):
            return _read(file, os.stat(file).st_mtime_ns)
    return Bindings(bound={"*"})


@functools.lru_cache(1024)
def _read(file: str, modified: int) -> Bindings:
    """Parse the file. `modified` only serves as a part of the cache's key."""
    with tokenize.open(file) as text:
        tree = ast.parse(text.read())
    rebound = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Global):
            rebound.update(node.names)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) != "self":
            rebound.add(node.attr)
    found = Bindings()
    _read_scope(tree.body, "", rebound, set(_PER_PROCESS_NAMES), found)
    return found


def _read_scope(body: list[ast.stmt], prefix: str, rebound: set[str], per_process: set[str], found: Bindings) -> None:
    """Add to `found` the variables of a module's or a class's body. `rebound` holds the names that functions assign."""
    times_bound = collections.Counter(
        name for each in body if not isinstance(each, _DEFINITIONS) for name in _names_bound(each)
    )
    for statement in body:
        is_per_process = not per_process.isdisjoint(_names_in(statement))
        if isinstance(statement, _DEFINITIONS):
            if isinstance(statement, ast.ClassDef):
                _read_scope(statement.body, f"{prefix}{statement.name}.", rebound, set(per_process), found)
            per_process.update([statement.name] if is_per_process else [])
            continue
        if is_per_process:
            per_process.update(_names_bound(statement))
            found.per_process.update(prefix + name for name in _names_bound(statement))
        found.bound.update(prefix + name for name in _names_bound(statement))
        for name, value in _assignments(statement):
            if times_bound[name] == 1 and _is_constant(value, prefix, found):
                found.constants.add(prefix + name)
                if _is_nonempty_literal(value) and name[0] != "_" and name not in rebound:
                    found.literals.add(prefix + name)


def _assignments(statement: ast.stmt) -> Iterator[tuple[str, ast.expr]]:
    match statement:
        case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
            yield name, value
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
            yield from ((each.id, value) for each, value in zip(targets, values) if isinstance(each, ast.Name))


def _names_bound(node: ast.AST) -> Iterator[str]:
    for each in ast.walk(node):
        if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store):
            yield each.id
        elif isinstance(each, ast.alias):
            yield each.asname or each.name


def _names_in(node: ast.AST) -> set[str]:
    return {getattr(each, "id", None) or getattr(each, "attr", "") for each in ast.walk(node)}


def _is_constant(value: ast.expr, prefix: str, found: Bindings) -> bool:
    names = {each.id for each in ast.walk(value) if isinstance(each, ast.Name)} - _ARITHMETIC
    return "random" not in _names_in(value) and all({name, prefix + name} & found.constants for name in names)


def _is_nonempty_literal(value: ast.expr) -> bool:
    try:
        return ast.literal_eval(value) not in ([], {}, set())
    except (ValueError, TypeError):
        return False
