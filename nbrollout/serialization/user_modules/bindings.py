"""Reads how a module's source gives each of its variables a first value."""

import ast
import collections
import contextlib
import functools
import os
import tokenize
from collections.abc import Iterator
from dataclasses import dataclass, field

_DEFINITIONS = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
# A value that is computed from constants with only these names is taken to be the same in every process.
_ARITHMETIC = frozenset(
    {"math", "np", "numpy", "abs", "bool", "float", "int", "len", "max", "min", "round", "str", "sum"}
)
# A value that is computed with one of these describes the process that computed it, or something that it has opened.
PROCESS_NAMES = frozenset(
    {"getpid", "getppid", "current_process", "get_ident", "gethostname", "uuid1", "uuid4", "mkdtemp", "mkstemp"}
    | {"TemporaryDirectory", "NamedTemporaryFile", "connect", "getsockname", "fileno", "pipe", "O_RDONLY", "O_WRONLY"}
    | {"O_RDWR", "ctypes", "CDLL", "cdll", "dlopen"}
)
# Workers don't see the notebook's GPU, so they must find their own device.
_DEVICE_NAMES = frozenset({"cuda", "mps", "list_physical_devices", "list_logical_devices", "devices"})


@dataclass
class Bindings:
    """The variables of a module, grouped by how they are first assigned. Each is a path like "GAIN" or "Agent.eps"."""

    # Public, bound once to a literal that isn't an empty container, and never assigned by the module's functions.
    # Each has the literal's value.
    literals: dict[str, object] = field(default_factory=dict)
    # Public, bound once by a plain assignment, and never assigned by the module's functions.
    settings: set[str] = field(default_factory=set)
    # Bound once, to a literal or to arithmetic on other constants, so every import gives the same value.
    constants: set[str] = field(default_factory=set)
    # Computed from one of `PROCESS_NAMES` or `_DEVICE_NAMES`, directly or by way of other variables and functions.
    per_process: set[str] = field(default_factory=set)
    # Bound to None, False or -1, which say that something has not been set up yet.
    unset: set[str] = field(default_factory=set)
    # The last parts of the paths to which a function assigns one of its arguments.
    settable: set[str] = field(default_factory=set)


def bindings_in(file: object) -> Bindings:
    """The bindings of a source file. If it can't be read, nothing is known of any variable."""
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        if type(file) is str and file.endswith(".py"):
            return _read(file, os.stat(file).st_mtime_ns)
    return Bindings()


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
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            found.settable.update(_set_from_arguments(node))
    _read_scope(tree.body, "", rebound, set(PROCESS_NAMES | _DEVICE_NAMES), found)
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
            if is_per_process:
                per_process.add(statement.name)
            continue
        if is_per_process:
            per_process.update(_names_bound(statement))
            found.per_process.update(prefix + name for name in _names_bound(statement))
        for name, value in _assignments(statement):
            if isinstance(value, ast.Constant | ast.UnaryOp) and ast.unparse(value) in ("None", "False", "-1"):
                found.unset.add(prefix + name)
            is_setting = times_bound[name] == 1 and name[0] != "_" and name not in rebound
            if is_setting:
                found.settings.add(prefix + name)
            if times_bound[name] == 1 and _is_constant(value, prefix, found):
                found.constants.add(prefix + name)
                if is_setting and _is_nonempty_literal(value):
                    found.literals[prefix + name] = ast.literal_eval(value)


def _assignments(statement: ast.stmt) -> Iterator[tuple[str, ast.expr]]:
    match statement:
        case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
            yield name, value
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
            yield from ((each.id, value) for each, value in zip(targets, values) if isinstance(each, ast.Name))


def _set_from_arguments(function: ast.FunctionDef) -> Iterator[str]:
    arguments = {each.arg for each in ast.walk(function.args) if isinstance(each, ast.arg)}
    for node in ast.walk(function):
        match node:
            case ast.Assign([ast.Name(name) | ast.Attribute(_, name)], ast.Name(argument)) if argument in arguments:
                yield name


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
