"""Decides which variables of the user's modules travel. A worker imports those, and would miss `helper.W[0] = 5`.

A variable that the sent code can read is offered to the worker, which takes it if its own import gave something else.
One that belongs to a process, as a cache or a flag that says "loaded" does, stays behind, and a difference is reported.
"""

import enum
import functools
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import PurePath
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from nbrollout.serialization.bytecode import references
from nbrollout.serialization.context import Call, DumpContext, NotSerializable, nothing
from nbrollout.serialization.introspection import (
    class_attribute,
    class_variables,
    module_name,
    mro,
    namespace_of,
    qualified_name,
)
from nbrollout.serialization.modules import is_importable, is_installed, version_of
from nbrollout.serialization.user_modules import offers
from nbrollout.serialization.user_modules.bindings import Bindings, bindings_in
from nbrollout.serialization.user_modules.contents import MOST_BYTES, Contents, examine, portable_digest
from nbrollout.serialization.user_modules.reachable_code import follow, functions_in, without_static

_MOST_BYTES_PER_TASK = 4 * 10**6
"""A policy is sent once for each change, but an Executor's task brings its variables every time."""
_CACHED_FUNCTION = type(functools.cache(nothing))

_WRITTEN = "the code that runs in the workers also writes to it, so each worker keeps its own"
_COMPUTED = "the module computes it as it is imported, so each worker keeps its own"


@dataclass
class _VariableHistory:
    """What this process has seen of one variable since its module was last loaded."""

    version: object
    first: bytes
    has_changed: bool = False
    too_large: int | None = None  # The id of a value that isn't worth reading again.
    prepared: tuple[bytes, bytes] = b"", b""  # A digest in this process, and the portable one for it.
    packed: tuple[bytes, Any] = b"", None


_histories: dict[tuple[str, str], _VariableHistory] = {}


def steps(walk: DumpContext, done: set[tuple[str, str]]) -> tuple[Call, ...]:
    """The steps for each variable which the code met so far could read, other than those `done`."""
    found: dict[tuple[str, str], tuple[Any, Bindings, Contents | None]] = {}
    size = None
    while size != (len(walk.modules), len(walk.names)):  # A value can lead to more code.
        own = follow(walk)
        size = len(walk.modules), len(walk.names)
        for module in sorted(filter(is_importable, own)):
            namespace = namespace_of(sys.modules[module])
            new = [each for each in _variables(module, namespace, walk.names) if (module, each[0]) not in done]
            bindings = bindings_in(namespace.get("__file__")) if new else Bindings()
            for path, value in new:
                done.add((module, path))
                found[module, path] = value, bindings, _examined(walk, module, path, value, bindings)
    made = [step for (module, path), each in sorted(found.items()) if (step := _step(walk, module, path, *each))]
    together = tuple(step for step in made if step.function is offers.Linked)
    apart = tuple(step for step in made if step.function is not offers.Linked)
    return (*apart, Call(offers.apply_together, together)) if together else apart


def _variables(
    module: str, variables: Mapping[str, Any], names: set[str], prefix: str = ""
) -> Iterator[tuple[str, Any]]:
    """Each of `names` in the module, and in the classes and functions that it defines, with its path."""
    for name, value in list(variables.items()):
        if type(name) is not str or name.startswith("__"):
            continue
        kind = type(value)
        if name not in names and not issubclass(kind, type):
            continue
        path, is_definition = prefix + name, kind is FunctionType or issubclass(kind, type)
        if is_definition and (module_name(value), qualified_name(value)) == (module, path):
            if kind is not FunctionType and not issubclass(kind, enum.EnumType):
                yield from _variables(module, class_variables(value), names, f"{path}.")
            elif kind is FunctionType:
                yield from _variables(module, vars(value), names - {"cache_clear"}, f"{path}.")
                if not _is_simple(value.__defaults__):
                    yield f"{path}.__defaults__", value.__defaults__
                if not _is_simple(tuple((value.__kwdefaults__ or {}).values())):
                    yield f"{path}.__kwdefaults__", value.__kwdefaults__
        elif name in names and not issubclass(kind, ModuleType):
            if type(without_static(value)) is _CACHED_FUNCTION and kind is not classmethod:
                yield path, without_static(value)
            elif not prefix or is_definition or class_attribute(kind, "__get__") is None:
                yield path, value


def _examined(walk: DumpContext, module: str, path: str, value: Any, bindings: Bindings) -> Contents | None:
    """None for a value that needs no comparison with the worker's."""
    if value is not None and value is namespace_of(sys.modules.get("gymnasium.envs.registration")).get("registry"):
        return None  # Env ids travel by a rule of their own.
    if is_installed(module) or (path in bindings.settings and walk.trouble_with(value, None) is None):
        return None
    history, version = _histories.get((module, path)), version_of(module)
    is_current = history is not None and history.version == version
    contents = examine(value, skip=history is not None and is_current and history.too_large == id(value))
    if history is None or not is_current:
        history = _histories[module, path] = _VariableHistory(version, contents.digest)
    history.has_changed |= contents.digest != history.first
    history.too_large = None if contents.is_complete else id(value)
    walk.include(contents.walk)
    return contents


def _step(
    walk: DumpContext, module: str, path: str, value: Any, bindings: Bindings, contents: Contents | None
) -> Call | None:
    if contents is None:
        is_setting = path in bindings.settings and walk.trouble_with(value, None) is None
        return Call(offers.apply_setting, module, {path: value}) if is_setting else None
    if type(value) is _CACHED_FUNCTION and (module_name(value), qualified_name(value)) == (module, path):
        return Call(nothing, value)  # Its own rule repeats `cache_clear()` in the worker.

    history, name = _histories[module, path], path.rpartition(".")[2]
    is_private = name.startswith("_") and not name.startswith("__")
    is_written = (
        name in walk.rebinds
        or (name in walk.mutates and (is_private or type(value) is not np.ndarray))
        or class_attribute(type(value), "__next__") is not None
    )
    is_computed = path in bindings.per_process or (_is_simple(value) and bindings.may_compute(path))
    most_bytes = MOST_BYTES if walk.watching or history.has_changed else _MOST_BYTES_PER_TASK
    if walk.hashing:
        walk.has_moving_parts |= contents.walk.has_moving_parts and not is_written
        return Call(nothing, module, path, history.has_changed if is_written else contents.digest)

    def offer(packed: Any, reason: str) -> Call:
        return Call(offers.consider, module, path, _digest(history, module, value, contents), packed, reason)

    if is_written:
        is_internal = is_private and not _other_writers(walk, module, name)
        return Call(nothing, Call(offers.leave, module, path), None if is_internal else offer(None, _WRITTEN))
    if not history.has_changed and _is_registry(walk, module, name, value):
        return offer(None, "it is a registry, which each worker's own imports fill")
    if is_computed and not history.has_changed:
        return None if path in bindings.per_process and _is_simple(value) else offer(None, _COMPUTED)
    if not contents.is_complete or contents.nbytes > most_bytes:
        return offer(None, "it is too large, or too deeply nested, to send with the code")
    if contents.walk.has_moving_parts or contents.walk.has_tf_function:
        # Its variables must be the very ones that other objects hold and updates assign, so it isn't packed apart.
        if isinstance(digest := walk.digest_when_packed(value), Exception):
            return offer(None, _cannot_travel(digest))
        return Call(offers.Linked, module, {path: value}, digest, history.has_changed)
    if history.packed[0] != contents.digest:
        history.packed = contents.digest, walk.packed_apart(value)
    if isinstance(packed := history.packed[1], Exception):
        return offer(None, _cannot_travel(packed))
    return offer((walk.attach(packed), history.has_changed), "it failed to load in a worker")


def _cannot_travel(trouble: Exception) -> str:
    return (
        f"it can't be sent: it is or holds {trouble.what}"
        if isinstance(trouble, NotSerializable)
        else "it can't be pickled"
    )


def _digest(history: _VariableHistory, module: str, value: Any, contents: Contents) -> bytes:
    """What a worker compares with its own value. Once the notebook has changed it, no import matches."""
    if history.has_changed or not contents.is_complete:
        return contents.digest
    if history.prepared[0] != contents.digest:
        history.prepared = contents.digest, portable_digest(value, module)
    return history.prepared[1]


def _other_writers(walk: DumpContext, module: str, name: str) -> list[str]:
    """The module's functions that aren't sent, such as one that trains or loads, and that write to this variable."""
    values = list(namespace_of(sys.modules.get(module)).values())
    codes = (function.__code__ for value in values for function in functions_in(value, {}))
    unsent = ((code.co_name, references(code)) for code in codes if id(code) not in walk.codes)
    return [writer for writer, found in unsent if name in found.rebinds or name in found.mutates]


def _is_registry(walk: DumpContext, module: str, name: str, value: Any) -> bool:
    """Whether imports fill it. A worker's own imports would find their entries already there, and may refuse that."""
    is_container = issubclass(type(value), dict | list | set)
    return is_container and any("regist" in writer for writer in _other_writers(walk, module, name))


def _is_simple(value: Any) -> bool:
    """Whether it is a number, a string, a path or the like, which only an assignment can change."""
    kind = type(value)
    if issubclass(kind, tuple | frozenset):
        return all(map(_is_simple, value))
    has_attributes = any("__dict__" in each or each.get("__slots__") for each in map(class_variables, mro(kind)))
    return issubclass(kind, PurePath) or (class_attribute(kind, "__hash__") is not None and not has_attributes)
