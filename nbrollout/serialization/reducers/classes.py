"""Classes that can't be imported: sent as an empty class that is then filled, and known again by an id."""

import abc
import contextlib
import enum
import functools
import os
import threading
import types
import typing
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from nbrollout.serialization.context import Call, DumpContext, LastWriter, Reduction, load_context, staged
from nbrollout.serialization.identity import IdentityMap
from nbrollout.serialization.introspection import module_name, qualified_name
from nbrollout.serialization.modules import goes_by_name, is_local
from nbrollout.serialization.reducers.functions import globals_of

_HEAP_TYPE = 1 << 9
_BUILTIN = {value: name for name, value in vars(types).items() if isinstance(value, type)}
_NEEDED_AT_CREATION = ("__module__", "__slots__", "__orig_bases__")
_MADE_BY_PYTHON = frozenset({"__dict__", "__weakref__", "__slotnames__", "_abc_impl", *_NEEDED_AT_CREATION})


@dataclass
class _ClassRecord:
    id: str
    defined_here: bool
    filled_with: frozenset[str] = frozenset()
    filling: LastWriter = field(default_factory=LastWriter)


_lock = threading.RLock()
_records: IdentityMap[_ClassRecord] = IdentityMap()
_classes: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()


def reduce_class(walk: DumpContext, cls: type) -> Reduction:
    if goes_by_name(cls):
        walk.modules.add(module := module_name(cls))
        if is_local(module):
            walk.names.update(qualified_name(cls).split("."))
        return NotImplemented
    if not cls.__flags__ & _HEAP_TYPE:
        return (getattr, (types, _BUILTIN[cls])) if cls in _BUILTIN else NotImplemented

    attributes = _attributes(cls)
    namespace = {name: vars(cls)[name] for name in _NEEDED_AT_CREATION if name in vars(cls)}
    namespace["__qualname__"] = qualified_name(cls)
    members = {}
    if issubclass(cls, enum.Enum):
        namespace |= {name: member._value_ for name, member in cls.__members__.items()}
        members = {name: _without_enum_machinery(vars(member)) for name, member in cls.__members__.items()}
    bases = () if typing.is_typeddict(cls) else cls.__bases__
    options = {"boundary": cls._boundary_} if issubclass(cls, enum.Flag) else {}  # type: ignore[attr-defined]

    # Methods get their globals after the class is filled: those may hold instances, which need the methods to load.
    methods = [(name, function) for name, function in methods_in(attributes) if not goes_by_name(function)]
    walk.methods.update(id(function) for _, function in methods)
    method_globals = tuple({name: globals_of(walk, function)} for name, function in methods)
    registered = tuple(ref() for ref in abc._get_dump(cls)[0]) if isinstance(cls, abc.ABCMeta) else ()  # type: ignore[attr-defined]
    return staged(
        _empty_class,
        (_record_of(cls).id, type(cls), cls.__name__, bases, namespace, options),
        Call(_fill_class, cls, attributes, members, registered),
        Call(tuple, method_globals),
    )


def _record_of(cls: type) -> _ClassRecord:
    with _lock:
        record = _records.get(cls) or _records.put(cls, _ClassRecord(os.urandom(12).hex(), defined_here=True))
        _classes[record.id] = cls
        return record


def _attributes(cls: type) -> dict[str, Any]:
    attributes = {
        name: value
        for name, value in vars(cls).items()
        if name not in _MADE_BY_PYTHON and type(value) is not types.MemberDescriptorType
    }
    if not attributes.get("__annotations__"):  # Merely asking for them creates an empty dict.
        attributes.pop("__annotations__", None)
    if issubclass(cls, enum.Enum):
        return {
            name: value for name, value in _without_enum_machinery(attributes).items() if name not in cls.__members__
        }
    return attributes


def _without_enum_machinery(attributes: Any) -> dict[str, Any]:
    return {
        name: value
        for name, value in attributes.items()
        if name == "_missing_"
        or not (name in ("__new__", "__new_member__", "__objclass__") or (name[0] == name[-1] == "_" != name[1:2]))
    }


def methods_in(attributes: dict[str, Any]) -> Iterator[tuple[str, types.FunctionType]]:
    for name, value in attributes.items():
        kind = type(value)
        if kind is staticmethod or kind is classmethod:
            parts = [value.__func__]
        elif kind is property:
            parts = [value.fget, value.fset, value.fdel]
        else:
            parts = [value.func if kind is functools.cached_property else value]
        yield from ((name, part) for part in parts if type(part) is types.FunctionType)


def _empty_class(
    class_id: str,
    metaclass: type,
    name: str,
    bases: tuple[type, ...],
    namespace: dict[str, Any],
    options: dict[str, Any],
) -> type:
    def create(is_users: Callable[[type], bool]) -> type:
        # The user's hooks have run in the notebook, and they expect a body and arguments that aren't here.
        maker: Any = next(each for each in metaclass.__mro__ if not is_users(each))
        body = maker.__prepare__(name, bases, **options)
        for key, value in namespace.items():  # An enum's namespace sees members only through __setitem__.
            body[key] = value
        with _without_subclass_hooks({each for base in bases for each in base.__mro__ if is_users(each)}):
            cls = maker.__new__(metaclass, name, bases, body, **options)
        maker.__init__(cls, name, bases, body, **options)
        return cls

    with _lock:
        cls = _classes.get(class_id)
        if cls is None:
            try:  # A helper module's hooks get their chance: what they record doesn't travel.
                cls = create(lambda each: _records.get(each) is not None)
            except Exception:
                cls = create(lambda each: _records.get(each) is not None or is_local(module_name(each)))
            _classes[class_id] = cls
            _records.put(cls, _ClassRecord(class_id, defined_here=False))
        return cls


@contextlib.contextmanager
def _without_subclass_hooks(classes: set[type]) -> Iterator[None]:
    hooks = {cls: vars(cls)["__init_subclass__"] for cls in classes if "__init_subclass__" in vars(cls)}
    try:
        for cls in hooks:
            del cls.__init_subclass__
        yield
    finally:
        for cls, hook in hooks.items():
            cls.__init_subclass__ = hook  # type: ignore[method-assign]


def _fill_class(
    cls: Any, attributes: dict[str, Any], members: dict[str, dict[str, Any]], registered: tuple[type | None, ...]
) -> None:
    record = _record_of(cls)

    def fill() -> None:
        for name in record.filled_with - attributes.keys():
            if name in vars(cls):
                delattr(cls, name)
        for name, value in attributes.items():
            setattr(cls, name, value)
        for name, state in members.items():
            vars(cls[name]).update(state)
        for subclass in filter(None, registered):
            cls.register(subclass)
        record.filled_with = frozenset(attributes)

    if not record.defined_here:
        with _lock:
            load_context.get().fill(record.filling, fill)
