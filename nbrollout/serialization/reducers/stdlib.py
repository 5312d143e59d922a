"""The default reducer, and those for standard library objects that pickle gets wrong.
Runs in the notebook and in workers.
"""

import copyreg
import io
import os
import struct
import sys
import typing
import weakref
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any

from nbrollout.serialization.context import DumpContext, NotSerializable, Reduction, call_by_name
from nbrollout.serialization.introspection import class_attribute, module_name
from nbrollout.serialization.modules import is_found_by_name


def reduce_instance(context: DumpContext, obj: object) -> Reduction:
    """The default reducer. It does what pickle would, but is safe for classes that define `__getattr__`."""
    cls: Any = type(obj)
    reducer = copyreg.dispatch_table.get(cls)
    reduction = reducer(obj) if reducer else cls.__reduce_ex__(obj, 4)
    if isinstance(reduction, str):
        return NotImplemented
    if forwards_attributes(cls) and 3 <= len(reduction) <= 5:
        # Pickle would ask the still empty copy for `__setstate__`, and `__getattr__` would recurse without end.
        padding = [None] * (5 - len(reduction))  # The function that sets the state is a reduction's sixth item.
        return (*reduction, *padding, set_state)
    return reduction


def reduce_dict(context: DumpContext, obj: dict[object, object]) -> Reduction:
    if type(obj).__dictoffset__ and vars(obj) is obj:  # The class does `self.__dict__ = self`.
        return _new_attribute_dict, (type(obj),), None, None, iter(obj.items())
    return reduce_instance(context, obj)


def _new_attribute_dict(cls: type[dict[object, object]]) -> object:
    obj = dict.__new__(cls)
    object.__setattr__(obj, "__dict__", obj)
    return obj


def forwards_attributes(cls: type) -> bool:
    """Whether pickle's search for `__setstate__` on a copy would end up in the class's own `__getattr__`."""
    return class_attribute(cls, "__getattr__") is not None and class_attribute(cls, "__setstate__") is None


def set_state(obj: object, state: Any) -> None:
    """Set the attributes and slots in `state` as pickle would, but without looking anything up on `obj`."""
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    if attributes:
        vars(obj).update(attributes)
    for name, value in slots.items():
        object.__setattr__(obj, name, value)


def has_own_constructor(cls: type[BaseException]) -> bool:
    """Whether pickle's way to rebuild this exception, `cls(*error.args)`, may fail or may change the message."""
    init, new, reduce = (isinstance(getattr(cls, name), FunctionType) for name in ("__init__", "__new__", "__reduce__"))
    return (init or new) and not reduce


def reduce_exception(context: DumpContext, error: BaseException) -> Reduction:
    if not has_own_constructor(type(error)):
        return reduce_instance(context, error)
    reduction: Any = error.__reduce__()
    _, args, *state = reduction
    return _new_exception, (type(error), args), *state


def _new_exception(cls: type[BaseException], args: tuple[object, ...]) -> BaseException:
    base: Any = next(base for base in cls.__mro__ if module_name(base) == "builtins")
    error = base.__new__(cls, *args)
    base.__init__(error, *args)
    return error


def reduce_file(context: DumpContext, file: object) -> Reduction:
    """Open a file for reading again, at the same position. Refuse one for writing, which every worker would share."""
    for stream in ("stdout", "stderr"):
        if file is getattr(sys, stream) or file is getattr(sys, f"__{stream}__"):
            return getattr, (sys, stream)
    if not isinstance(file, io.TextIOWrapper | io.BufferedReader | io.BufferedWriter | io.BufferedRandom | io.FileIO):
        return reduce_instance(context, file)
    if file.closed:
        return closed_file, ()
    name = getattr(file, "name", None)
    if file.writable():
        raise NotSerializable(
            f"a file open for writing ({name!r})",
            "Open it inside the function that writes, under a name of each worker's own, or return the data instead.",
        )
    raw = getattr(file, "buffer", file)
    if not (isinstance(name, str) and os.path.isfile(name) and isinstance(getattr(raw, "raw", raw), io.FileIO)):
        raise NotSerializable(
            "an open stream", "Read it in the notebook, or open it inside the function that reads it."
        )
    text = (file.encoding, file.errors) if isinstance(file, io.TextIOWrapper) else None
    return _reopen, (os.path.abspath(name), file.tell(), text)


def closed_file() -> io.StringIO:
    with io.StringIO() as file:
        return file


def _reopen(path: str, position: int, text: tuple[str, str] | None) -> typing.IO[Any]:
    file = open(path, encoding=text[0], errors=text[1]) if text else open(path, "rb")  # noqa: SIM115
    file.seek(position)
    return file


def reduce_lock(context: DumpContext, lock: object) -> Reduction:
    """A lock arrives released, because the thread that holds it doesn't exist in the other process."""
    return call_by_name, ("threading:RLock" if type(lock).__name__ == "RLock" else "threading:Lock",)


def reduce_thread_local(context: DumpContext, local: object) -> Reduction:
    return type(local), (), dict(vars(local))


def reduce_by_cloudpickle(context: DumpContext, obj: object) -> Reduction:
    """Use cloudpickle's reducer for this exact type. It is imported late, since most messages never need it."""
    import cloudpickle

    reducer = cloudpickle.Pickler._dispatch_table.get(type(obj))
    return reducer(obj) if reducer else reduce_instance(context, obj)


def reduce_environment(context: DumpContext, environment: object) -> Reduction:
    return (getattr, (os, "environ")) if environment is os.environ else reduce_instance(context, environment)


def reduce_library(context: DumpContext, library: Any) -> Reduction:
    """A `ctypes` library is loaded again, since it holds its address in this process as a plain number."""
    functions = {name: each for name, each in vars(library).items() if isinstance(each, library._FuncPtr)}
    signatures = {name: (each.argtypes, each.restype) for name, each in functions.items()}
    return _load_library, (type(library), library._name, signatures)


def _load_library(kind: type, name: str | None, signatures: dict[str, tuple[object, object]]) -> object:
    library = kind(name)
    for function, (argument_types, result_type) in signatures.items():
        getattr(library, function).argtypes = argument_types
        getattr(library, function).restype = result_type
    return library


def reduce_struct(context: DumpContext, packer: struct.Struct) -> Reduction:
    return struct.Struct, (packer.format,)


def reduce_weak_reference(context: DumpContext, reference: weakref.ref[object]) -> Reduction:
    kind = weakref.WeakMethod if isinstance(reference, weakref.WeakMethod) else weakref.ref
    return _weak_reference, (kind, reference())


def _weak_reference(kind: Callable[[object], object], target: object) -> object:
    # A dead reference stays dead, because the empty set is freed at once.
    return weakref.ref(set()) if target is None else kind(target)


def reduce_weak_mapping(context: DumpContext, mapping: Mapping[object, object]) -> Reduction:
    return type(mapping), (), None, None, iter(list(mapping.items()))


def leave_to_dill(context: DumpContext, obj: object) -> Reduction:
    """Mark a type that dill handles and plain pickle silently gets wrong, so that `encode` uses our pickler for it."""
    return NotImplemented


def reduce_new_type(context: DumpContext, alias: Any) -> Reduction:
    if is_found_by_name(alias):
        return NotImplemented
    return typing.NewType, (alias.__name__, alias.__supertype__), vars(alias)


def reduce_type_parameter(context: DumpContext, parameter: typing.ParamSpec | typing.TypeVarTuple) -> Reduction:
    return NotImplemented if is_found_by_name(parameter) else (type(parameter), (parameter.__name__,))


def reduce_type_alias(context: DumpContext, alias: Any) -> Reduction:
    """Send a `type` statement's alias as an alias of `Any`: its value may name itself, and only annotations use it."""
    return call_by_name, ("typing:TypeAliasType", (alias.__name__, Any), {"type_params": alias.__type_params__})


def reduce_forward_reference(context: DumpContext, reference: typing.ForwardRef) -> Reduction:
    """Send only the text. Once evaluated, a reference also holds its target, which need not be sendable."""
    return typing.ForwardRef, (reference.__forward_arg__,)
