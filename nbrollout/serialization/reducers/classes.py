"""The reducer for classes that a worker can't import, such as those from cells.

Such a class is created empty and then filled, so that its attributes can refer to it. It has a random id, by which a
process recognises it the next time: a worker then updates the class that it has, and the notebook keeps its own.
"""

import abc
import contextlib
import enum
import functools
import os
import threading
import types
import typing
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from nbrollout.serialization.context import Call, DumpContext, Reduction, build_then
from nbrollout.serialization.identity import IdentityMap
from nbrollout.serialization.introspection import module_name, qualified_name
from nbrollout.serialization.loading import LastWriter
from nbrollout.serialization.modules import is_found_by_name, is_user_module
from nbrollout.serialization.reducers.functions import global_steps

_HEAP_TYPE = 1 << 9  # The flag of a class that was made at run time, unlike `types.FunctionType`.
_BUILTIN_TYPE_NAMES = {value: name for name, value in vars(types).items() if isinstance(value, type)}
# Python reads these while it creates a class, so setting them afterwards would be too late.
_NEEDED_AT_CREATION = ("__module__", "__slots__", "__orig_bases__")
_MADE_BY_PYTHON = frozenset({"__dict__", "__weakref__", "__slotnames__", "_abc_impl", *_NEEDED_AT_CREATION})


@dataclass
class _ClassRecord:
    """What this process knows about a class that it has sent or received by value."""

    id: str
    defined_here: bool
    attribute_names: frozenset[str] = frozenset()  # Those last received, so that a deleted attribute is noticed.
    last_writer: LastWriter = field(default_factory=LastWriter)


_lock = threading.RLock()
_records: IdentityMap[_ClassRecord] = IdentityMap()
_classes: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()


def reduce_class(context: DumpContext, cls: type) -> Reduction:
    if is_found_by_name(cls):
        context.record_name(cls)
        return NotImplemented
    if not cls.__flags__ & _HEAP_TYPE:
        return (getattr, (types, _BUILTIN_TYPE_NAMES[cls])) if cls in _BUILTIN_TYPE_NAMES else NotImplemented

    attributes = _attributes(cls)
    namespace = {name: vars(cls)[name] for name in _NEEDED_AT_CREATION if name in vars(cls)}
    namespace["__qualname__"] = qualified_name(cls)
    members = {}
    if issubclass(cls, enum.Enum):
        namespace |= {name: member._value_ for name, member in cls.__members__.items()}
        members = {name: _without_enum_internals(vars(member)) for name, member in cls.__members__.items()}
    bases = () if typing.is_typeddict(cls) else cls.__bases__
    options = {"boundary": cls._boundary_} if issubclass(cls, enum.Flag) else {}  # type: ignore[attr-defined]

    # Methods get their globals after the class is filled, because a global may hold an instance, and loading that may
    # call a method such as `__hash__`.
    methods = [
        (name, each) for name in attributes for each in functions_of(attributes[name]) if not is_found_by_name(each)
    ]
    context.methods.update(id(function) for _, function in methods)
    method_globals = tuple({name: global_steps(context, function)} for name, function in methods)
    registered = tuple(ref() for ref in abc._get_dump(cls)[0]) if isinstance(cls, abc.ABCMeta) else ()  # type: ignore[attr-defined]
    return build_then(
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
    # Merely reading `__annotations__` adds an empty dict to a class, which would change its fingerprint.
    if not attributes.get("__annotations__"):
        attributes.pop("__annotations__", None)
    if issubclass(cls, enum.Enum):
        return {name: each for name, each in _without_enum_internals(attributes).items() if name not in cls.__members__}
    return attributes


def _without_enum_internals(attributes: Mapping[str, object]) -> dict[str, object]:
    """Drop what the enum metaclass makes itself: the `_sunder_` names other than `_missing_`, and a few more."""
    return {
        name: value
        for name, value in attributes.items()
        if name == "_missing_"
        or not (name in ("__new__", "__new_member__", "__objclass__") or (name[0] == name[-1] == "_" != name[1:2]))
    }


def functions_of(member: Any) -> list[types.FunctionType]:
    """The plain functions behind a class attribute: itself, or those that a method or property object wraps."""
    kind = type(member)
    if kind is staticmethod or kind is classmethod:
        parts = [member.__func__]
    elif kind is property:
        parts = [member.fget, member.fset, member.fdel]
    else:
        parts = [member.func if kind is functools.cached_property else member]
    return [part for part in parts if type(part) is types.FunctionType]


def _empty_class(
    class_id: str,
    metaclass: type,
    name: str,
    bases: tuple[type, ...],
    namespace: dict[str, object],
    options: dict[str, object],
) -> type:
    """The class with this id, which is created without its attributes if this process doesn't have it yet."""

    def create(skips_hooks: Callable[[type], bool]) -> type:
        # The user's metaclasses and `__init_subclass__` hooks have already run in the notebook. They expect the class's
        # body and keyword arguments, which aren't available here.
        creator: Any = next(each for each in metaclass.__mro__ if not skips_hooks(each))
        body = creator.__prepare__(name, bases, **options)
        for key, value in namespace.items():  # An enum's namespace sees members only through __setitem__.
            body[key] = value
        with _without_subclass_hooks({each for base in bases for each in base.__mro__ if skips_hooks(each)}):
            cls = creator.__new__(metaclass, name, bases, body, **options)
        creator.__init__(cls, name, bases, body, **options)
        return cls

    with _lock:
        cls = _classes.get(class_id)
        if cls is None:
            try:  # Hooks from user modules are tried first, because they may fill a registry that isn't sent.
                cls = create(lambda each: _records.get(each) is not None)
            except Exception:
                cls = create(lambda each: _records.get(each) is not None or is_user_module(module_name(each)))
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
    cls: Any, attributes: dict[str, object], members: dict[str, dict[str, object]], registered: tuple[type | None, ...]
) -> None:
    record = _record_of(cls)

    def fill() -> None:
        for name in record.attribute_names - attributes.keys():
            if name in vars(cls):
                delattr(cls, name)
        for name, value in attributes.items():
            setattr(cls, name, value)
        for name, state in members.items():
            vars(cls[name]).update(state)
        for subclass in filter(None, registered):
            cls.register(subclass)
        record.attribute_names = frozenset(attributes)

    if not record.defined_here:
        with _lock:
            record.last_writer.write(fill)
