"""Decides, in the notebook, which variables of user modules are sent to the workers.

A variable that the sent code can read is offered to the worker, which takes it if its own import gave another value.
One that belongs to a process, as a cache or a "loaded" flag does, isn't sent, and a difference causes a warning.
"""

import enum
import functools
import hashlib
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import PurePath
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from nbrollout.serialization.bytecode import references
from nbrollout.serialization.context import Call, DumpContext, NotSerializable, Pickled, noop
from nbrollout.serialization.introspection import (
    class_attribute,
    class_variables,
    module_name,
    mro,
    namespace_of,
    qualified_name,
)
from nbrollout.serialization.modules import is_importable, is_pip_installed, version_of
from nbrollout.serialization.reducers.gymnasium_objects import is_env_registry
from nbrollout.serialization.user_modules import offers
from nbrollout.serialization.user_modules.bindings import Bindings, bindings_in
from nbrollout.serialization.user_modules.digests import MAX_BYTES, portable_digest, summarize
from nbrollout.serialization.user_modules.reachable_code import functions_in, record_reachable_code, unwrap_method

# A policy is sent once for each change, but an Executor's task carries its variables every time.
_MAX_BYTES_PER_TASK = 4 * 10**6
_CACHED_FUNCTION = type(functools.cache(noop))


@dataclass
class _VariableHistory:
    """What this process has seen of one variable since its module was last loaded."""

    module_version: object
    first_digest: bytes | None = None
    has_changed: bool = False
    too_large: int | None = None  # The id of a value that couldn't be read to the end, and so isn't read again.
    # Two results that are costly to make. Each is paired with the digest of the value that it was made from.
    portable: tuple[bytes, bytes] = b"", b""
    pickled: tuple[bytes, Any] = b"", None


_histories: dict[tuple[str, str], _VariableHistory] = {}


def variable_steps(context: DumpContext) -> tuple[Call, ...]:
    """The loading steps for the variables that the code met so far can read. Each variable is handled only once."""
    steps: dict[tuple[str, str], Call | None] = {}
    compared = []
    size = None
    while size != (len(context.modules), len(context.names)):  # A value can hold code that names more variables.
        modules = record_reachable_code(context)
        size = len(context.modules), len(context.names)
        for module in sorted(filter(is_importable, modules)):
            namespace = namespace_of(sys.modules[module])
            named = _variables(module, namespace, context.names)
            new = [(path, value) for path, value in named if (module, path) not in context.module_variables]
            bindings = bindings_in(namespace.get("__file__")) if new else Bindings()
            for path, value in new:
                context.module_variables.add((module, path))
                if path in bindings.literals and context.pickling_error(value) is None:
                    steps[module, path] = Call(offers.take_literal, module, {path: value})
                elif not is_pip_installed(module) and not is_env_registry(value):  # Env ids are sent one by one.
                    compared.append(_ModuleVariable(context, module, path, value, bindings))
    # What is done with a variable depends on which code writes to it, so that is decided once all code is known.
    steps |= {(each.module, each.path): each.step() for each in compared}
    ordered = [step for _, step in sorted(steps.items()) if step]
    linked = tuple(step for step in ordered if step.function is offers.LinkedValue)
    others = tuple(step for step in ordered if step.function is not offers.LinkedValue)
    return (*others, Call(offers.take_linked, linked)) if linked else others


def _variables(
    module: str, variables: Mapping[str, Any], names: set[str], prefix: str = ""
) -> Iterator[tuple[str, Any]]:
    """The dotted path and value of each of `names`, in the module and in the classes and functions that it defines."""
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
            if type(unwrap_method(value)) is _CACHED_FUNCTION and kind is not classmethod:
                yield path, unwrap_method(value)
            elif not prefix or is_definition or class_attribute(kind, "__get__") is None:
                yield path, value


class _ModuleVariable:
    """A variable whose value the worker must compare with its own. Making one records the code that the value holds."""

    def __init__(self, context: DumpContext, module: str, path: str, value: Any, bindings: Bindings) -> None:
        self.context, self.module, self.path, self.value, self.bindings = context, module, path, value, bindings
        self.name = path.rpartition(".")[2]
        history, version = _histories.get((module, path)), version_of(module)
        if history is None or history.module_version != version:
            history = _histories[module, path] = _VariableHistory(version)
        self.history, self.summary = history, summarize(value, skip=history.too_large == id(value))
        history.first_digest = history.first_digest or self.summary.digest
        history.has_changed |= self.summary.digest != history.first_digest
        history.too_large = None if self.summary.is_complete else id(value)
        context.include(inner := self.summary.context)
        context.codes |= inner.codes
        context.makes_envs |= inner.makes_envs

    def step(self) -> Call | None:
        """What the worker does about this variable. The table in docs/transfer.md lists the cases."""
        context, module, path, value = self.context, self.module, self.path, self.value
        if type(value) is _CACHED_FUNCTION and (module_name(value), qualified_name(value)) == (module, path):
            return Call(noop, value)  # Pickling it is enough: its reducer repeats `cache_clear()` in the worker.

        is_private = self.name.startswith("_") and not self.name.startswith("__")
        is_written = (
            self.name in context.rebinds
            or (self.name in context.mutates and (is_private or type(value) is not np.ndarray))
            or class_attribute(type(value), "__next__") is not None  # Reading an iterator changes it.
        )
        if context.hashing:
            context.has_mutable_state |= self.summary.context.has_mutable_state and not is_written
            return Call(noop, module, path, self.history.has_changed if is_written else self.summary.digest)
        if is_written:
            reason = "the code that runs in the workers also writes to it, so each worker keeps its own"
            warning = None if is_private and not self._unsent_writers() else self._warn(reason)
            return Call(noop, Call(offers.keep_own_value, module, path), warning)
        if self.history.has_changed:
            return self._send(MAX_BYTES)
        # A worker's own imports would find their entries already in a registry that was sent, and might refuse that.
        if issubclass(type(value), dict | list | set) and any("regist" in name for name in self._unsent_writers()):
            return self._warn("it is a registry, which each worker's own imports fill")
        if path in self.bindings.per_process and _is_simple(value):
            return None  # Something like a process id is meant to differ, so it needs no warning.
        if path in self.bindings.per_process or (_is_simple(value) and self.bindings.may_compute(path)):
            return self._warn("the module computes it as it is imported, so each worker keeps its own")
        return self._send(MAX_BYTES if context.incremental else _MAX_BYTES_PER_TASK)

    def _send(self, max_bytes: int) -> Call:
        """The step that brings the value, or one that warns if the value can't be sent."""
        context, summary, history = self.context, self.summary, self.history
        if not summary.is_complete or summary.nbytes > max_bytes:
            return self._warn("it is too large, or too deeply nested, to send with the code")
        if is_linked := summary.context.has_mutable_state or summary.context.has_tf_function:
            pickled = context.try_pickle(self.value, DumpContext(incremental=context.incremental))
        else:
            pickled = self._separate_pickle()
        if isinstance(pickled, NotSerializable):
            return self._warn(f"it can't be sent: it is or holds {pickled.what}")
        if isinstance(pickled, Exception):
            return self._warn("it can't be pickled")
        if is_linked:
            # The value goes in the main pickle, because other objects there may hold the same TensorFlow variables.
            parts = [pickled.data, *pickled.blobs.values()]
            digest = None if context.incremental else hashlib.sha256(b"".join(parts)).digest()
            return Call(offers.LinkedValue, self.module, {self.path: self.value}, digest, history.has_changed)
        context.blobs |= pickled.blobs
        context.sources |= pickled.sources
        context.strings |= pickled.strings
        return Call(offers.take_if_different, self.module, self.path, self._digest(), pickled.data, history.has_changed)

    def _separate_pickle(self) -> Pickled | Exception:
        """The value as a pickle of its own, which a worker that already has an equal value need not load."""
        if self.history.pickled[0] != self.summary.digest:
            # An incremental dump keys its blobs by content, so they can't collide with those of the main pickle.
            context = DumpContext(incremental=True, keep_views=True)
            context.imports_user_modules = True
            self.history.pickled = self.summary.digest, self.context.try_pickle(self.value, context)
        return self.history.pickled[1]

    def _warn(self, reason: str) -> Call:
        return Call(offers.warn_if_different, self.module, self.path, self._digest(), reason)

    def _digest(self) -> bytes:
        """What a worker compares with its own value's digest. Once the value has changed, no import can match it."""
        if self.history.has_changed or not self.summary.is_complete:
            return self.summary.digest
        if self.history.portable[0] != self.summary.digest:
            self.history.portable = self.summary.digest, portable_digest(self.value, self.module)
        return self.history.portable[1]

    def _unsent_writers(self) -> list[str]:
        """The names of the module's functions that write to this variable and aren't sent, such as one that trains."""
        values = list(namespace_of(sys.modules.get(self.module)).values())
        codes = (function.__code__ for value in values for function in functions_in(value, {}))
        unsent = ((code.co_name, references(code)) for code in codes if id(code) not in self.context.codes)
        return [writer for writer, found in unsent if self.name in found.rebinds or self.name in found.mutates]


def _is_simple(value: Any) -> bool:
    """Whether the value is immutable, like a number, a string or a path, so that only an assignment can change it."""
    kind = type(value)
    if issubclass(kind, tuple | frozenset):
        return all(map(_is_simple, value))
    has_attributes = any("__dict__" in each or each.get("__slots__") for each in map(class_variables, mro(kind)))
    return issubclass(kind, PurePath) or (class_attribute(kind, "__hash__") is not None and not has_attributes)
