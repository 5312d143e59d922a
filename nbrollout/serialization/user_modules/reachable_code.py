"""Finds, in the notebook, the code in user modules that the code being sent can reach."""

import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from nbrollout.serialization.context import DumpContext
from nbrollout.serialization.introspection import class_variables, instance_variables, module_name, mro, namespace_of
from nbrollout.serialization.modules import is_user_module
from nbrollout.serialization.reducers.classes import functions_of
from nbrollout.serialization.reducers.functions import closure_of, record_code


def record_reachable_code(context: DumpContext) -> set[str]:
    """Record in `context` all the code that its names lead to, and return the user modules that hold this code."""
    while True:
        size = len(context.modules), len(context.names)
        modules = set(filter(is_user_module, context.modules))
        for module in modules:
            namespace = namespace_of(sys.modules.get(module))
            for name in context.names.intersection(namespace):
                if id(value := namespace.get(name)) not in context.followed:
                    _record_value(context, value)
        if size == (len(context.modules), len(context.names)):
            return modules


def _record_value(context: DumpContext, value: Any) -> None:
    if issubclass(type(value), ModuleType):
        context.followed[id(value)] = value
        context.modules.update(filter(is_user_module, [str(namespace_of(value).get("__name__"))]))
        return
    context.modules.update(map(module_name, _user_classes(value)))
    for function in functions_in(value, context.followed):
        if is_user_module(module := str(function.__globals__.get("__name__"))):
            context.modules.add(module)
            record_code(context, function.__code__)


def _user_classes(value: Any) -> list[type]:
    return [
        cls for cls in mro(value if issubclass(type(value), type) else type(value)) if is_user_module(module_name(cls))
    ]


def functions_in(value: Any, seen: dict[int, object]) -> Iterator[FunctionType]:
    """The function `value`, or the methods of its user classes, and the functions that those decorate.

    Classes in `seen` are skipped. The others, and `value`, are added to it.
    """
    classes = [cls for cls in _user_classes(value) if id(cls) not in seen]
    pending = [value, *(each for cls in classes for each in class_variables(cls).values())]
    seen |= {id(each): each for each in (value, *classes)}
    visited = set()
    while pending:
        if id(each := pending.pop()) in visited:
            continue
        visited.add(id(each))
        if type(each) is FunctionType:
            yield each
            if each.__closure__:
                pending += [held for held in closure_of(each).values() if type(held) is FunctionType]
        else:
            pending += [unwrap_method(each), *functions_of(each)]
        if callable(each) and (wrapped := instance_variables(each).get("__wrapped__")) is not None:
            pending.append(wrapped)


def unwrap_method(value: Any) -> Any:
    """What a static or class method wraps. Any other value is returned as it is."""
    return value.__func__ if type(value) is staticmethod or type(value) is classmethod else value
