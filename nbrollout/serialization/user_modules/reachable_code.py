"""Finds the code in user modules that the code being sent can reach."""

import re
import sys
from collections.abc import Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any

from nbrollout.serialization.bytecode import references
from nbrollout.serialization.context import DumpContext
from nbrollout.serialization.introspection import class_variables, instance_variables, module_name, mro, namespace_of
from nbrollout.serialization.module_files import unloaded_code
from nbrollout.serialization.modules import is_user_module
from nbrollout.serialization.reducers.classes import functions_of
from nbrollout.serialization.reducers.functions import closure_of, record_code

_ENTRY_POINT = re.compile(r"([^\W\d][\w.]*):([\w.]+)")


def record_reachable_code(context: DumpContext) -> set[str]:
    """Record in `context` all the code that its names lead to, and return the user modules that hold this code."""
    while True:
        size = len(context.modules), len(context.names), len(context.imports)
        _record_entry_points(context)
        _record_imports(context)
        modules = set(filter(is_user_module, context.modules))
        for module in modules:
            namespace = namespace_of(sys.modules.get(module))
            for name in context.names.intersection(namespace):
                value = namespace.get(name)
                if id(value) not in context.followed:
                    _record_value(context, value)
        if size == (len(context.modules), len(context.names), len(context.imports)):
            return modules


def entry_points_in(strings: Iterable[str]) -> list[tuple[str, str]]:
    """The module and the name of each text like "package.module:Name", by which registries refer to code."""
    found = [_ENTRY_POINT.fullmatch(text) for text in strings if ":" in text]
    return [(match[1], match[2]) for match in found if match]


def _record_entry_points(context: DumpContext) -> None:
    for module, name in entry_points_in(context.strings):
        if is_user_module(module) or unloaded_code(module) is not None:
            context.imports.add(module)
            context.names.update(name.split("."))


def _record_imports(context: DumpContext) -> None:
    """Follow the imports that run only in the worker, as one inside `step` does, also of modules not loaded here."""
    if not context.imports:
        return
    # Which code an import came from isn't kept, so a relative one is tried in every package.
    users = [*filter(is_user_module, context.modules), *context.unloaded_modules]
    packages = {package for module in users for package in _with_parents(module)}
    for written in list(context.imports):
        name = written.lstrip(".")
        found = [name] if name == written else [f"{package}.{name}".rstrip(".") for package in packages]
        for module in {each for whole in found for each in _with_parents(whole)}:
            if module in sys.modules:
                if is_user_module(module):
                    context.modules.add(module)
            elif module not in context.unloaded_modules:
                code = unloaded_code(module)
                if code is not None:
                    context.unloaded_modules.add(module)
                    context.names |= references(code).names
                    context.imports |= references(code).imports


def _with_parents(module: str) -> list[str]:
    parts = module.split(".")
    return [".".join(parts[:count]) for count in range(1, len(parts) + 1)]


def _record_value(context: DumpContext, value: object) -> None:
    if issubclass(type(value), ModuleType):
        context.followed[id(value)] = value
        context.modules.update(filter(is_user_module, [str(namespace_of(value).get("__name__"))]))
        return
    context.modules.update(map(module_name, _user_classes(value)))
    for function in functions_in(value, context.followed):
        module = str(function.__globals__.get("__name__"))
        if is_user_module(module):
            context.modules.add(module)
            record_code(context, function.__code__)


def _user_classes(value: Any) -> list[type]:
    return [
        cls for cls in mro(value if issubclass(type(value), type) else type(value)) if is_user_module(module_name(cls))
    ]


def functions_in(value: object, seen: dict[int, object]) -> Iterator[FunctionType]:
    """The function `value`, or the methods of its user classes, and the functions that those decorate.

    Classes in `seen` are skipped. The others, and `value`, are added to it.
    """
    classes = [cls for cls in _user_classes(value) if id(cls) not in seen]
    pending = [value, *(each for cls in classes for each in class_variables(cls).values())]
    seen |= {id(each): each for each in (value, *classes)}
    visited = set()
    while pending:
        each = pending.pop()
        if id(each) in visited:
            continue
        visited.add(id(each))
        if type(each) is FunctionType:
            yield each
            if each.__closure__:
                pending += [held for held in closure_of(each).values() if type(held) is FunctionType]
        else:
            pending += [unwrap_method(each), *functions_of(each)]
        wrapped = instance_variables(each).get("__wrapped__") if callable(each) else None
        if wrapped is not None:
            pending.append(wrapped)


def unwrap_method(value: object) -> object:
    """What a static or class method wraps. Any other value is returned as it is."""
    return value.__func__ if type(value) is staticmethod or type(value) is classmethod else value
