"""Finds the code in the user's own modules that the code being sent can reach."""

import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from nbrollout.serialization.context import DumpContext
from nbrollout.serialization.introspection import class_variables, instance_variables, module_name, mro, namespace_of
from nbrollout.serialization.modules import is_local
from nbrollout.serialization.reducers.classes import methods_in
from nbrollout.serialization.reducers.functions import closure_of, note_code


def follow(walk: DumpContext) -> set[str]:
    """Records the code that the names met so far lead to, and gives the user's modules that it is in."""
    while True:
        size = len(walk.modules), len(walk.names)
        own = set(filter(is_local, walk.modules))
        for module in own:
            namespace = namespace_of(sys.modules.get(module))
            for name in walk.names.intersection(namespace):
                if id(value := namespace.get(name)) not in walk.followed:
                    _note(walk, value)
        if size == (len(walk.modules), len(walk.names)):
            return own


def _note(walk: DumpContext, value: Any) -> None:
    if issubclass(type(value), ModuleType):
        walk.followed[id(value)] = value
        walk.modules.update(filter(is_local, [str(namespace_of(value).get("__name__"))]))
        return
    walk.modules.update(map(module_name, _own_classes(value)))
    for function in functions_in(value, walk.followed):
        if is_local(module := str(function.__globals__.get("__name__"))):
            walk.modules.add(module)
            note_code(walk, function.__code__)


def _own_classes(value: Any) -> list[type]:
    return [cls for cls in mro(value if issubclass(type(value), type) else type(value)) if is_local(module_name(cls))]


def functions_in(value: Any, seen: dict[int, object]) -> Iterator[FunctionType]:
    """The function itself, or the methods of the user's own classes, and the functions that those decorate."""
    classes = [cls for cls in _own_classes(value) if id(cls) not in seen]
    pending = [value, *(each for cls in classes for each in class_variables(cls).values())]
    seen |= {id(cls): cls for cls in classes}
    met = set()
    while pending:
        if id(each := pending.pop()) in met:
            continue
        met.add(id(each))
        if each is value:
            seen[id(each)] = each
        if type(each) is FunctionType:
            yield each
            if each.__closure__:
                pending += [held for held in closure_of(each).values() if type(held) is FunctionType]
        elif type(each) is staticmethod or type(each) is classmethod:
            pending.append(each.__func__)
        else:
            pending += [function for _, function in methods_in({"": each})]
        if callable(each) and (wrapped := instance_variables(each).get("__wrapped__")) is not None:
            pending.append(wrapped)


def without_static(value: Any) -> Any:
    return value.__func__ if type(value) is staticmethod or type(value) is classmethod else value
