"""Objects of the standard library and NumPy that plain pickle refuses or gets wrong."""

import copyreg
import dataclasses
import io
import os
import struct
import sys
import threading
import typing
import weakref
from types import FunctionType
from typing import Any

import numpy as np

from nbrollout.serialization.context import Call, DumpContext, NotSerializable, Reduction, load_context, nothing
from nbrollout.serialization.identity import token
from nbrollout.serialization.introspection import class_attribute, module_name
from nbrollout.serialization.modules import goes_by_name, is_local


def reduce_instance(walk: DumpContext, obj: Any) -> Reduction:
    """What pickle would do, made safe for classes that pass unknown attributes on to something they hold."""
    cls: Any = type(obj)
    reducer = copyreg.dispatch_table.get(cls)
    reduction = reducer(obj) if reducer else cls.__reduce_ex__(obj, 4)
    if isinstance(reduction, str):
        return NotImplemented
    if forwards_attributes(cls) and 3 <= len(reduction) <= 5:
        # Pickle would ask the still empty copy for `__setstate__`, and `__getattr__` would recurse without end.
        return (*reduction, *[None] * (5 - len(reduction)), set_state)
    return reduction


def reduce_dict(walk: DumpContext, obj: Any) -> Reduction:
    if type(obj).__dictoffset__ and vars(obj) is obj:  # `self.__dict__ = self`
        return _own_namespace, (type(obj),), None, None, iter(obj.items())
    return reduce_instance(walk, obj)


def _own_namespace(cls: Any) -> Any:
    obj = dict.__new__(cls)
    object.__setattr__(obj, "__dict__", obj)
    return obj


def reduce_array_subclass(walk: DumpContext, array: Any) -> Reduction:
    """NumPy leaves out a subclass's attributes."""
    cls, reduction = type(array), reduce_instance(walk, array)
    if (goes_by_name(cls) and not is_local(module_name(cls))) or cls.__reduce__ is not np.ndarray.__reduce__:
        return reduction
    return *reduction[:2], (reduction[2], getattr(array, "__dict__", {})), None, None, _fill_array


def _fill_array(array: Any, state: tuple[Any, dict[str, Any]]) -> None:
    array.__setstate__(state[0])
    set_state(array, state[1])


def reduce_npz(walk: DumpContext, archive: Any) -> Reduction:
    if walk.hashing:
        return nothing, (token(archive),)
    return (_closed_file, ()) if archive.zip is None else (_new_npz, (dict(archive),))


def _new_npz(arrays: dict[str, Any]) -> Any:
    file = io.BytesIO()
    np.savez(file, **arrays)
    return np.load(io.BytesIO(file.getvalue()), allow_pickle=True)


def forwards_attributes(cls: type) -> bool:
    return class_attribute(cls, "__getattr__") is not None and class_attribute(cls, "__setstate__") is None


def set_state(obj: object, state: Any) -> None:
    attributes, slots = state if isinstance(state, tuple) else (state, {})
    if attributes:
        vars(obj).update(attributes)
    for name, value in slots.items():
        object.__setattr__(obj, name, value)


def has_own_constructor(cls: type[BaseException]) -> bool:
    """Pickle calls an exception's class with its `args`, which such a constructor may not take, or may reword."""
    written = [isinstance(getattr(cls, name), FunctionType) for name in ("__init__", "__new__", "__reduce__")]
    return (written[0] or written[1]) and not written[2]


def reduce_exception(walk: DumpContext, error: BaseException) -> Reduction:
    if not has_own_constructor(type(error)):
        return reduce_instance(walk, error)
    reduction: Any = error.__reduce__()
    _, args, *state = reduction
    return _new_exception, (type(error), args), *state


def _new_exception(cls: type[BaseException], args: tuple[Any, ...]) -> BaseException:
    base: Any = next(base for base in cls.__mro__ if module_name(base) == "builtins")
    error = base.__new__(cls, *args)
    base.__init__(error, *args)
    return error


def reduce_file(walk: DumpContext, file: Any) -> Reduction:
    for stream in ("stdout", "stderr"):
        if file is getattr(sys, stream) or file is getattr(sys, f"__{stream}__"):
            return getattr, (sys, stream)
    if not isinstance(file, io.TextIOWrapper | io.BufferedReader | io.BufferedWriter | io.BufferedRandom | io.FileIO):
        return reduce_instance(walk, file)
    if file.closed:
        return _closed_file, ()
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


def _closed_file() -> io.StringIO:
    with io.StringIO() as file:
        return file


def _reopen(path: str, position: int, text: tuple[str, str] | None) -> Any:
    file = open(path, encoding=text[0], errors=text[1]) if text else open(path, "rb")  # noqa: SIM115
    file.seek(position)
    return file


def reduce_lock(walk: DumpContext, lock: object) -> Reduction:
    return _new_lock, (type(lock).__name__ == "RLock",)


def _new_lock(reentrant: bool) -> object:
    return threading.RLock() if reentrant else threading.Lock()


def reduce_thread_local(walk: DumpContext, local: Any) -> Reduction:
    return type(local), (), dict(vars(local))


def reduce_by_cloudpickle(walk: DumpContext, obj: Any) -> Reduction:
    import cloudpickle

    reducer = cloudpickle.Pickler._dispatch_table.get(type(obj))
    return reducer(obj) if reducer else reduce_instance(walk, obj)


def reduce_environment(walk: DumpContext, environment: object) -> Reduction:
    return (getattr, (os, "environ")) if environment is os.environ else reduce_instance(walk, environment)


def reduce_library(walk: DumpContext, library: Any) -> Reduction:
    """A `ctypes` library is loaded again, since it holds its address in this process as a plain number."""
    functions = {name: each for name, each in vars(library).items() if isinstance(each, library._FuncPtr)}
    return _load_library, (
        type(library),
        library._name,
        {name: (f.argtypes, f.restype) for name, f in functions.items()},
    )


def _load_library(kind: type, name: str | None, signatures: dict[str, tuple[Any, Any]]) -> Any:
    library = kind(name)
    for function, signature in signatures.items():
        getattr(library, function).argtypes, getattr(library, function).restype = signature
    return library


def reduce_struct(walk: DumpContext, packer: Any) -> Reduction:
    return struct.Struct, (packer.format,)


def reduce_weak_reference(walk: DumpContext, reference: Any) -> Reduction:
    kind = weakref.WeakMethod if isinstance(reference, weakref.WeakMethod) else weakref.ref
    return _weak_reference, (kind, reference())


def _weak_reference(kind: Any, target: object) -> Any:
    return weakref.ref(set()) if target is None else kind(target)


def reduce_weak_mapping(walk: DumpContext, mapping: Any) -> Reduction:
    return type(mapping), (), None, None, iter(list(mapping.items()))


def reduce_dataclass_marker(walk: DumpContext, marker: object) -> Reduction:
    return getattr, (dataclasses, next(name for name, value in vars(dataclasses).items() if value is marker))


def reduce_new_type(walk: DumpContext, alias: Any) -> Reduction:
    return (
        NotImplemented if goes_by_name(alias) else (typing.NewType, (alias.__name__, alias.__supertype__), vars(alias))
    )


def reduce_type_parameter(walk: DumpContext, parameter: Any) -> Reduction:
    return NotImplemented if goes_by_name(parameter) else (type(parameter), (parameter.__name__,))


def reduce_type_alias(walk: DumpContext, alias: Any) -> Reduction:
    """Its value may name the alias itself, and only annotations use it, so it arrives as an alias of `Any`."""
    return _type_alias, (type(alias), alias.__name__, alias.__type_params__)


def _type_alias(kind: Any, name: str, parameters: tuple[Any, ...]) -> Any:
    return kind(name, Any, type_params=parameters)


def reduce_forward_reference(walk: DumpContext, reference: Any) -> Reduction:
    return typing.ForwardRef, (reference.__forward_arg__,)


def is_plain_array(obj: object) -> bool:
    return type(obj) is np.ndarray and not obj.dtype.hasobject and obj.dtype.itemsize > 0


def reduce_array(array: np.ndarray, data: bytes | Call) -> Reduction:
    """`data` gives `array.tobytes("A")`."""
    return _new_array, (data, array.dtype, array.shape, "F" if np.isfortran(array) else "C")


def _new_array(data: bytes, dtype: np.dtype, shape: tuple[int, ...], order: Any) -> np.ndarray:
    return np.ndarray(shape, dtype, data, order=order).copy(order)


def owner_of(array: np.ndarray) -> np.ndarray | None:
    """The array that writing into this view would change, if the view can be made again from a copy of it."""
    base: Any = array.base
    return base if array.size and array.flags.writeable and is_plain_array(base) and base.flags.forc else None


def reduce_view(view: np.ndarray, base: np.ndarray) -> Reduction:
    return np.ndarray, (view.shape, view.dtype, base, view.ctypes.data - base.ctypes.data, view.strides)


def blob(key: bytes) -> bytes:
    return load_context.get().blobs[key]
