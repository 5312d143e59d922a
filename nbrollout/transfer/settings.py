"""The user's own modules. A worker imports them, and so would miss `helper.GAIN = 5` in a cell.

A setting is a public name that the module, or a class in it, binds to a literal and never binds again. Other module
state, such as a cache or a flag that says "loaded", only makes sense in the process that built it.
"""

import ast
import collections
import contextlib
import functools
import importlib
import os
import sys
import tokenize
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from nbrollout.transfer.classes import methods_in
from nbrollout.transfer.context import Call, Filling, Walk, opening
from nbrollout.transfer.functions import note_code
from nbrollout.transfer.identity import is_origin
from nbrollout.transfer.introspection import module_name, namespace_of
from nbrollout.transfer.modules import is_importable, is_local

_fillings: dict[tuple[str, str], Filling] = collections.defaultdict(Filling)


def steps(walk: Walk, done: set[tuple[str, str]]) -> tuple[Call, ...]:
    """The steps that apply each setting which the code met so far could read, other than those `done`."""
    found = []
    for module in sorted(filter(is_importable, _follow(walk))):
        namespace = namespace_of(sys.modules[module])
        for path in _settings_in(namespace.get("__file__")):
            owner, _, name = path.rpartition(".")
            values = getattr(namespace.get(owner), "__dict__", {}) if owner else namespace
            if name in walk.names and name in values and (module, path) not in done:
                done.add((module, path))
                if walk.trouble_with(values[name], None) is None:
                    found.append(Call(_apply, module, {path: values[name]}))
    return tuple(found)


def _follow(walk: Walk) -> set[str]:
    """Read the code in the user's modules that the names met so far lead to, and give those modules."""
    while True:
        size = len(walk.modules), len(walk.names)
        own = set(filter(is_local, walk.modules))
        for module in own:
            namespace = namespace_of(sys.modules.get(module))
            for name in walk.names.intersection(namespace):
                _note(walk, namespace[name])
        if size == (len(walk.modules), len(walk.names)):
            return own


def _note(walk: Walk, value: Any) -> None:
    kind = type(value)
    if issubclass(kind, ModuleType):
        walk.modules.update(filter(is_local, [str(namespace_of(value).get("__name__"))]))
        return
    for part in [value] if kind is FunctionType else (value if issubclass(kind, type) else kind).__mro__:
        if is_local(module_name(part)):
            walk.modules.add(part.__module__)
            for _, function in methods_in({"": part} if kind is FunctionType else dict(vars(part))):
                note_code(walk, function.__code__)


def _settings_in(file: object) -> tuple[str, ...]:
    with contextlib.suppress(OSError, SyntaxError, ValueError):
        if isinstance(file, str) and file.endswith(".py"):
            return _read(file, os.stat(file).st_mtime_ns)
    return ()


@functools.lru_cache(1024)
def _read(file: str, version: int) -> tuple[str, ...]:
    with tokenize.open(file) as text:
        tree = ast.parse(text.read())
    rebound = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Global):
            rebound.update(node.names)
        elif isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) != "self":
            rebound.add(node.attr)
    scopes = [("", tree.body), *((f"{each.name}.", each.body) for each in tree.body if isinstance(each, ast.ClassDef))]
    return tuple(prefix + name for prefix, body in scopes for name in _literals(body) if name not in rebound)


def _literals(body: list[ast.stmt]) -> Iterator[str]:
    plain = [each for each in body if not isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)]
    names = (node for each in plain for node in ast.walk(each) if isinstance(node, ast.Name))
    bound = collections.Counter(node.id for node in names if isinstance(node.ctx, ast.Store))
    for statement in plain:
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, ast.expr() as value):
                with contextlib.suppress(ValueError, TypeError):
                    if ast.literal_eval(value) not in ([], {}, set()) and bound[name] == 1 and name[0] != "_":
                        yield name


def _apply(module: str, setting: dict[str, Any]) -> None:
    [(path, value)] = setting.items()
    this = opening.get()
    if not (this.at_home or is_origin(sending=False)):
        this.fill(_fillings[module, path], functools.partial(_assign, module, path, value))


def _assign(module: str, path: str, value: Any) -> None:
    *owners, name = path.split(".")
    owner = functools.reduce(getattr, owners, importlib.import_module(module))
    old = getattr(owner, name, None)
    # In place where that can be done: other modules may have imported the container by name.
    if type(old) is type(value) is dict or type(old) is type(value) is set:
        old.clear()
        old.update(value)
    elif type(old) is type(value) is list:
        old[:] = value
    elif not isinstance(old, owner if isinstance(owner, type) else ()):  # An enum's members can't be assigned.
        setattr(owner, name, value)
