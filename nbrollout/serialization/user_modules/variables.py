"""Decides which variables of user modules are sent to the workers.

A variable that the sent code can read is offered to the worker, which takes it if its own import gave another value.
One that belongs to a process, as its id, a connection or a "loaded" flag does, isn't sent. Any other that differs and
can't be sent is an error.
"""

import enum
import functools
import hashlib
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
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
from nbrollout.serialization.module_files import is_pip_installed
from nbrollout.serialization.modules import (
    is_disguised_patch,
    is_importable,
    is_user_module,
    package_of,
    version_of,
)
from nbrollout.serialization.reducers.gymnasium_objects import is_env_registry
from nbrollout.serialization.reducers.rng import is_generator
from nbrollout.serialization.user_modules import offers
from nbrollout.serialization.user_modules.bindings import PROCESS_NAMES, Bindings, bindings_in
from nbrollout.serialization.user_modules.digests import MAX_BYTES, portable_digest, summarize
from nbrollout.serialization.user_modules.reachable_code import functions_in, record_reachable_code, unwrap_method

# A policy is sent once for each change, but an Executor's task carries its variables every time.
_MAX_BYTES_PER_TASK = 4 * 10**6
_CACHED_FUNCTION = type(functools.cache(noop))
_CONTAINERS = (dict, list, set, tuple, deque, SimpleNamespace, np.ndarray)
# An object from one of these packages, such as a temporary folder, can belong to the process that made it.
_PROCESS_PACKAGES = ("logging", "multiprocessing", "tempfile", "threading", "uuid")


@dataclass
class _VariableHistory:
    """What this process has seen of one variable since its module was last loaded."""

    module_version: object
    first_digest: bytes | None = None
    has_changed: bool = False
    too_large: int | None = None  # The id of a value that couldn't be read to the end, and so isn't read again.
    # Two results that are costly to make. Each is paired with the digest of the value that it was made from.
    portable: tuple[bytes, bytes] = b"", b""
    pickled: tuple[bytes, Pickled | Exception] | None = None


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
    loaders: dict[int, Call] = {}
    steps |= {(each.module, each.path): each.step(loaders) for each in compared}
    ordered = [step for _, step in sorted(steps.items()) if step]
    linked = tuple(step for step in ordered if step.function is offers.LinkedValue)
    others = tuple(step for step in ordered if step.function is not offers.LinkedValue)
    taken = (*others, Call(offers.take_linked, linked)) if linked else others
    written = sorted((each.module, each.path) for each in compared if each.is_written and not context.hashing)
    return (*taken, *[Call(offers.keep_own_value, module, path) for module, path in written])


def _variables(
    module: str, variables: Mapping[str, Any], names: set[str], prefix: str = ""
) -> Iterator[tuple[str, object]]:
    """The dotted path and value of each of `names`, in the module and in the classes and functions that it defines."""
    for name, value in list(variables.items()):
        if type(name) is not str or name.startswith("__"):
            continue
        kind = type(value)
        if name not in names and not issubclass(kind, type):
            continue
        path = prefix + name
        is_definition = kind is FunctionType or issubclass(kind, type)
        is_own = is_definition and (module_name(value), qualified_name(value)) == (module, path)
        if is_own and not is_disguised_patch(value):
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

    def __init__(self, context: DumpContext, module: str, path: str, value: object, bindings: Bindings) -> None:
        self.context = context
        self.module = module
        self.path = path
        self.value = value
        self.bindings = bindings
        self.name = path.rpartition(".")[2]
        history = _histories.get((module, path))
        version = version_of(module)
        if history is None or history.module_version != version:
            history = _VariableHistory(version)
            _histories[module, path] = history
        self.history = history
        self.summary = summarize(value, skip=history.too_large == id(value))
        history.first_digest = history.first_digest or self.summary.digest
        history.has_changed |= self.summary.digest != history.first_digest
        history.too_large = None if self.summary.is_complete else id(value)
        inner = self.summary.context
        context.include(inner)
        context.codes |= inner.codes
        context.makes_envs |= inner.makes_envs

    @property
    def is_private(self) -> bool:
        return self.name.startswith("_") and not self.name.startswith("__")

    @property
    def is_written(self) -> bool:
        """Whether the code being sent writes to it."""
        return (
            self.name in self.context.rebinds
            or (self.name in self.context.mutates and (self.is_private or type(self.value) is not np.ndarray))
            or class_attribute(type(self.value), "__next__") is not None  # Reading an iterator changes it.
        )

    def step(self, loaders: dict[int, Call]) -> Call | None:
        """What the worker does about this variable. The table in docs/transfer.md lists the cases.

        `loaders` has the pickles that other variables have sent, by the id of the value.
        """
        context = self.context
        module = self.module
        path = self.path
        value = self.value
        if type(value) is _CACHED_FUNCTION and (module_name(value), qualified_name(value)) == (module, path):
            return Call(noop, value)  # Pickling it is enough: its reducer repeats `cache_clear()` in the worker.
        if self._belongs_to_the_process():
            return None
        if context.hashing:
            context.has_mutable_state |= self.summary.context.has_mutable_state
            return Call(noop, module, path, self.summary.digest)
        is_worth_any_size = context.incremental or self.is_written or self.history.has_changed
        return self._send(MAX_BYTES if is_worth_any_size else _MAX_BYTES_PER_TASK, loaders)

    def _belongs_to_the_process(self) -> bool:
        """Whether the value describes this process or what was set up in it, and so would be false in a worker."""
        if not self.is_written:
            is_plain = _is_simple(self.value) or package_of(module_name(type(self.value))) in _PROCESS_PACKAGES
            return is_plain and self.path in self.bindings.per_process and not self.history.has_changed
        if not (self.is_private or _is_simple(self.value)):
            return False
        if any(not PROCESS_NAMES.isdisjoint(references(code).names) for code in self._writers):
            return True
        is_flag = self.value is True or (self.is_private and _is_simple(self.value))
        is_set_up = self.path in self.bindings.unset and self.name not in self.bindings.settable
        return is_flag and is_set_up and not self._unsent_writers() and not self._guards_weights()

    def _guards_weights(self) -> bool:
        """Whether the code that sets this flag also makes arrays or a network.

        Such a flag must be sent. A worker that found it unset would run that code again, and replace the trained
        weights with new ones.
        """
        namespace = namespace_of(sys.modules.get(self.module))
        names = {name for code in self._writers for name in references(code).rebinds | references(code).mutates}
        made = [namespace[name] for name in sorted(names) if name in namespace]
        made = [value for value in made if not issubclass(type(value), ModuleType)]
        summaries = [summarize(value) for value in made]
        return (
            any(each.has_arrays or each.context.has_mutable_state for each in summaries)
            and all(each.is_complete and each.nbytes <= MAX_BYTES for each in summaries)
            and not any(map(self.context.pickling_error, made))
        )

    def _send(self, max_bytes: int, loaders: dict[int, Call]) -> Call | None:
        """The step that sends the value.

        If the value can't be sent, the step makes the worker raise unless it already has an equal one. There is no step
        if each worker can do with a value of its own.
        """
        context = self.context
        summary = self.summary
        history = self.history
        value = self.value
        is_made_by_workers = self.is_written and not self._unsent_writers()
        if not summary.is_complete or summary.nbytes > max_bytes:
            if is_made_by_workers and (self.is_private or self.path in self.bindings.unset):
                return None
            return self._refuse("it is too large, or too deeply nested, to send with the code")
        # A generator must pass through the main pickle to be seeded. Otherwise every worker would draw the same.
        is_linked = summary.context.has_mutable_state or summary.context.has_tf_function or is_generator(value)
        if is_linked:
            pickled = context.try_pickle(value, DumpContext(incremental=context.incremental))
        else:
            pickled = self._separate_pickle()
        if isinstance(pickled, Exception):
            # A library's object that can't be copied is something like a log file or a window, and holds no settings.
            is_resource = not issubclass(type(value), _CONTAINERS) and not _is_users(type(value))
            if is_made_by_workers or is_resource:
                return None
            is_known = isinstance(pickled, NotSerializable)
            return self._refuse(f"it is or holds {pickled.args[0]}" if is_known else "it can't be pickled")
        if is_linked:
            # The value goes in the main pickle, because other objects there may hold the same TensorFlow variables.
            parts = [pickled.data, *pickled.blobs.values()]
            digest = None if context.incremental or is_generator(value) else hashlib.sha256(b"".join(parts)).digest()
            return Call(offers.LinkedValue, self.module, {self.path: value}, digest, history.has_changed)
        context.blobs |= pickled.blobs
        context.sources |= pickled.sources
        context.strings |= pickled.strings
        is_filled = issubclass(type(value), _CONTAINERS) and any(
            self.name in references(code).mutates for code in self._writers
        )
        offer = offers.Offer(
            module=self.module,
            path=self.path,
            digest=self._digest(),
            has_changed=history.has_changed,
            is_filled_by_code=is_filled,
            may_stay=is_made_by_workers,
        )
        return Call(offers.take_if_different, offer, loaders.setdefault(id(value), Call(offers.loader, pickled.data)))

    def _separate_pickle(self) -> Pickled | Exception:
        """The value as a pickle of its own, which a worker that already has an equal value need not load."""
        if self.history.pickled is None or self.history.pickled[0] != self.summary.digest:
            # An incremental dump keys its blobs by content, so they can't collide with those of the main pickle.
            context = DumpContext(incremental=True, keep_views=True)
            context.imports_user_modules = True
            self.history.pickled = self.summary.digest, self.context.try_pickle(self.value, context)
        return self.history.pickled[1]

    def _refuse(self, reason: str) -> Call:
        return Call(offers.refuse_if_different, self.module, self.path, self._digest(), reason)

    def _digest(self) -> bytes:
        """What a worker compares with its own value's digest. Once the value has changed, no import can match it."""
        if self.history.has_changed and self.summary.is_complete:
            return self.summary.digest
        if self.history.portable[0] != self.summary.digest:
            self.history.portable = self.summary.digest, portable_digest(self.value, self.module)
        return self.history.portable[1]

    @functools.cached_property
    def _writers(self) -> list[CodeType]:
        """The code of the module's functions and methods that write to this variable."""
        values = list(namespace_of(sys.modules.get(self.module)).values())
        codes = (function.__code__ for value in values for function in functions_in(value, {}))
        return [
            code for code in codes if self.name in references(code).rebinds or self.name in references(code).mutates
        ]

    def _unsent_writers(self) -> list[CodeType]:
        """The functions that write to this variable but stay in the notebook, such as one that trains."""
        return [code for code in self._writers if id(code) not in self.context.codes]


def _is_users(cls: type) -> bool:
    return module_name(cls) == "__main__" or is_user_module(module_name(cls))


def _is_simple(value: Any) -> bool:
    """Whether the value is immutable, like a number, a string or a path, so that only an assignment can change it."""
    kind = type(value)
    if issubclass(kind, tuple | frozenset):
        return all(map(_is_simple, value))
    has_attributes = any("__dict__" in each or each.get("__slots__") for each in map(class_variables, mro(kind)))
    return issubclass(kind, PurePath) or (class_attribute(kind, "__hash__") is not None and not has_attributes)
