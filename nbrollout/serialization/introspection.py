"""Reads attributes of arbitrary objects without ever raising.

A SWIG type may have no `__module__`, and a proxy, a lazy module or a metaclass may run any code for an attribute.
"""

from collections.abc import Mapping
from types import ModuleType
from typing import Any


def attribute(obj: object, name: str) -> Any:
    """The attribute, or None if asking for it fails in any way."""
    try:
        return getattr(obj, name)
    except Exception:
        return None


def _of_class(cls: object, name: str) -> Any:
    """The attribute as `type` itself stores it, bypassing whatever the class's metaclass would answer."""
    try:
        return vars(type)[name].__get__(cls)
    except AttributeError:
        return None


def _text(obj: object, name: str) -> str:
    value = _of_class(obj, name) if issubclass(type(obj), type) else attribute(obj, name)
    return value if type(value) is str else ""


def module_name(obj: object) -> str:
    """The `__module__` of a class or function, or "" if that is missing or isn't a string."""
    return _text(obj, "__module__")


def short_name(obj: object) -> str:
    return _text(obj, "__name__")


def qualified_name(obj: object) -> str:
    return _text(obj, "__qualname__")


def mro(cls: type) -> tuple[type, ...]:
    return _of_class(cls, "__mro__") or ()


def class_variables(cls: type) -> Mapping[str, Any]:
    return _of_class(cls, "__dict__") or {}


def class_attribute(cls: type, name: str) -> Any:
    """What the class or its nearest base holds under `name`, or None."""
    return next((variables[name] for variables in map(class_variables, mro(cls)) if name in variables), None)


def instance_variables(obj: object) -> dict[str, Any]:
    try:
        variables = object.__getattribute__(obj, "__dict__")
    except Exception:
        return {}
    return variables if issubclass(type(variables), dict) else {}


def namespace_of(module: object) -> dict[str, Any]:
    """A module's variables, read without making a lazy module import itself. Empty for any other object."""
    return instance_variables(module) if issubclass(type(module), ModuleType) else {}
