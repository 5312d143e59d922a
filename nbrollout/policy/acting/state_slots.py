"""Finds the slots in which a function policy can keep a state: attributes, variables and items."""

import collections
import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from types import CellType, FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import gymnasium
import numpy as np

from nbrollout.engines.registry import is_network
from nbrollout.serialization import modules
from nbrollout.serialization.bytecode import references
from nbrollout.serialization.introspection import module_name

MISSING = object()
"""What a slot holds when there is no such attribute, variable or key."""
SCALARS = (type(None), bool, int, float, complex, str, bytes, range, np.generic)

_SEQUENCES = (list, tuple, set, frozenset, collections.deque)
_MOST_KEYS = 256
"""A larger dict of plain data counts as one value, and not as a slot for each key."""
_NEVER_STATE = {"gymnasium", "keras", "tensorflow", "tf_keras", *sys.stdlib_module_names}
"""The packages whose objects keep caches and bookkeeping in their attributes, which must be left alone."""

Route = tuple[Any, ...]
"""The names that lead from the policy to something. It is the same in every copy of the policy."""


class Holder(NamedTuple):
    """Something with named slots. Writing `MISSING` removes one."""

    read: Callable[[], dict[Any, Any]]
    write: Callable[[Any, Any], None]


def _is(value: Any, kinds: Any) -> bool:
    """Unlike `isinstance`, it doesn't ask for `__class__`, which in a proxy may run any code."""
    return issubclass(type(value), kinds)


def is_data(value: Any) -> bool:
    """Whether it is numbers, text and arrays in plain containers, which can be copied and compared."""
    if _is(value, SCALARS):
        return True
    if _is(value, np.ndarray):
        return not (value.dtype.hasobject or _is(value, np.memmap))
    if _is(value, dict):
        return all(map(is_data, value.values()))
    if _is(value, _SEQUENCES):
        return all(map(is_data, value))
    return module_name(type(value)) == "itertools" or type(value).__name__.endswith("_iterator")


def has_slots_for_keys(value: Any) -> bool:
    return _is(value, dict) and (len(value) <= _MOST_KEYS or not is_data(value))


def holders_in(policy: Any, *, owns_process: bool) -> dict[Route, Holder]:
    """Classes and imported functions exist once per process, so they count only if that isn't the notebook."""
    found: dict[Route, Holder] = {}
    seen: dict[int, Any] = {}
    waiting: collections.deque[tuple[Route, Any, bool]] = collections.deque([((), policy, False)])
    while waiting:
        route, obj, is_of_class = waiting.popleft()
        if id(obj) in seen or _is(obj, SCALARS):
            continue
        seen[id(obj)] = obj
        is_imported = _is(obj, FunctionType) and modules.is_found_by_name(obj)
        is_shared = is_of_class or is_imported or _is(obj, type)
        if is_shared and not (owns_process and _is_users(obj)):
            continue
        for label, holder in _shared_holders(obj) if is_shared else _own_holders(obj):
            found[*route, label] = holder
            waiting += [((*route, label, name), value, False) for name, value in holder.read().items()]
        waiting += [((*route, label), part, _is(obj, type)) for label, part in _fixed_parts(obj)]
    return found


def _own_holders(obj: Any) -> Iterator[tuple[str, Holder]]:
    if has_slots_for_keys(obj):
        yield "items", _of_dict(obj)
    elif _is(obj, CellType):
        yield "contents", _of_attributes(obj, lambda: ["cell_contents"])
    elif _is(obj, FunctionType):
        code = references(obj.__code__)
        yield "globals", _of_dict(obj.__globals__, [*code.globals, *sorted(code.rebinds)])
        yield "attributes", _of_dict(vars(obj))
        yield "defaults", _of_tuple(lambda: obj.__defaults__ or (), functools.partial(setattr, obj, "__defaults__"))
        yield "keyword defaults", _of_dict(obj.__kwdefaults__ or {})
    elif _is(obj, functools.partial):
        yield "args", _of_tuple(lambda: obj.args, functools.partial(_set_args, obj))
        yield "keywords", _of_dict(obj.keywords)
    elif _has_state_in_attributes(obj):
        yield "attributes", _of_dict(getattr(obj, "__dict__", {}))
        members = [(name, each) for cls in type(obj).__mro__ for name, each in vars(cls).items()]
        slots = [name for name, each in members if _is(each, MemberDescriptorType) and name[:2] != "__"]
        yield "slots", _of_attributes(obj, lambda: slots)


def _shared_holders(obj: Any) -> Iterator[tuple[str, Holder]]:
    """An env may write to a module or a class too, so only the names that the policy's code writes to count."""
    functions = [part for _, part in _fixed_parts(obj)] if _is(obj, type) else [obj]
    codes = [references(each.__code__) for each in functions if _is(each, FunctionType)]
    written = sorted({name for code in codes for name in code.rebinds | code.mutates})
    if _is(obj, type):
        yield "attributes", _of_class(obj, written)
    elif _is(obj, FunctionType):
        yield "globals", _of_dict(obj.__globals__, written)


def _fixed_parts(obj: Any) -> Iterable[tuple[Any, Any]]:
    """What an object leads to other than through its slots."""
    if _is(obj, MethodType):
        return [("self", obj.__self__)]
    if _is(obj, functools.partial):
        return [("function", obj.func)]
    if _is(obj, FunctionType):
        named = [(name, obj.__globals__.get(name)) for name in references(obj.__code__).globals]
        code = [(name, value) for name, value in named if _is(value, FunctionType | type)]
        return [*zip(obj.__code__.co_freevars, obj.__closure__ or ()), *code]
    if _is(obj, type):
        members = [(name, getattr(each, "__func__", each)) for name, each in vars(obj).items() if _is_method(each)]
        return [*members, *enumerate(obj.__bases__)]
    if _is(obj, list | tuple | collections.deque):
        return () if is_data(obj) else enumerate(obj)
    return [("class", type(obj))] if _has_state_in_attributes(obj) else ()


def _is_method(member: Any) -> bool:
    return _is(member, FunctionType | classmethod | staticmethod)


def _is_users(obj: Any) -> bool:
    if _is(obj, type) and issubclass(obj, gymnasium.Env):
        return False
    return modules.is_user_module(module_name(obj)) or not modules.is_importable(module_name(obj))


def _has_state_in_attributes(obj: Any) -> bool:
    if _is(obj, ModuleType | type | np.ndarray) or is_network(obj):
        return False
    package = modules.package_of(module_name(type(obj)))
    if package == "nbrollout":
        return type(obj).__name__ in ("Unbatched", "RunningNorm")
    return _is(obj, SimpleNamespace) or package == "__main__" or package not in _NEVER_STATE


def _of_dict(values: dict[Any, Any], names: list[str] | None = None) -> Holder:
    def read() -> dict[Any, Any]:
        return dict(values) if names is None else {name: values[name] for name in names if name in values}

    def write(name: Any, value: Any) -> None:
        if value is MISSING:
            values.pop(name, None)
        else:
            values[name] = value

    return Holder(read, write)


def _of_attributes(obj: Any, names: Callable[[], list[str]]) -> Holder:
    def read() -> dict[Any, Any]:
        found = {}
        for name in names():
            with contextlib.suppress(AttributeError, ValueError):  # An empty cell raises the second.
                found[name] = getattr(obj, name)
        return found

    def write(name: str, value: Any) -> None:
        if value is MISSING:
            delattr(obj, name)
        else:
            setattr(obj, name, value)

    return Holder(read, write)


def _of_class(cls: type, names: list[str]) -> Holder:
    """It reads the class's own dict, as `getattr` makes a new object each time for `__dict__` or a class method."""
    attributes = _of_attributes(cls, lambda: names)
    return attributes._replace(read=lambda: {name: vars(cls)[name] for name in names if name in vars(cls)})


def _of_tuple(get: Callable[[], tuple[Any, ...]], put: Callable[[tuple[Any, ...]], None]) -> Holder:
    return Holder(lambda: dict(enumerate(get())), lambda at, value: put((*get()[:at], value, *get()[at + 1 :])))


def _set_args(function: Any, args: tuple[Any, ...]) -> None:
    function.__setstate__((function.func, args, function.keywords, vars(function)))
