"""Reducers for NumPy's arrays, views and .npz archives."""

import io
from typing import Any, Literal

import numpy as np

from nbrollout.serialization.context import Call, DumpContext, Reduction, noop
from nbrollout.serialization.introspection import module_name
from nbrollout.serialization.loading import load_context
from nbrollout.serialization.modules import is_found_by_name, is_user_module
from nbrollout.serialization.reducers.stdlib import closed_file, reduce_instance, set_state


def is_plain_array(obj: object) -> bool:
    """Whether `obj` is an array that its bytes, dtype and shape describe completely."""
    return type(obj) is np.ndarray and not obj.dtype.hasobject and obj.dtype.itemsize > 0


def reduce_array(array: np.ndarray, data: bytes | Call) -> Reduction:
    """Reduce a plain array. `data` is, or loads as, `array.tobytes("A")`."""
    return _new_array, (data, array.dtype, array.shape, "F" if np.isfortran(array) else "C")


def _new_array(data: bytes, dtype: np.dtype, shape: tuple[int, ...], order: Literal["C", "F"]) -> np.ndarray:
    return np.ndarray(shape, dtype, data, order=order).copy(order)


def writable_base(array: np.ndarray) -> np.ndarray | None:
    """The array that a write to this view would change, if the view can be rebuilt from a copy of that array."""
    base: Any = array.base
    return base if array.size and array.flags.writeable and is_plain_array(base) and base.flags.forc else None


def any_overlap(views: list[np.ndarray]) -> bool:
    """Whether two of these views share an entry.

    Each is compared only with the eight that begin next after it in memory, so the work doesn't grow with the square of
    their number.
    """
    ordered = sorted(views, key=lambda view: view.ctypes.data)
    return any(np.shares_memory(view, later) for at, view in enumerate(ordered) for later in ordered[at + 1 : at + 9])


def reduce_view(view: np.ndarray, base: np.ndarray) -> Reduction:
    return np.ndarray, (view.shape, view.dtype, base, view.ctypes.data - base.ctypes.data, view.strides)


def blob(key: bytes) -> bytes:
    """The contents of a large array, which the payload being loaded keeps outside its pickle."""
    return load_context.get().blobs[key]


def reduce_array_subclass(context: DumpContext, array: Any) -> Reduction:
    """Add the instance's attributes, which NumPy's own reduction leaves out."""
    cls = type(array)
    reduction = reduce_instance(context, array)
    if (is_found_by_name(cls) and not is_user_module(module_name(cls))) or cls.__reduce__ is not np.ndarray.__reduce__:
        return reduction
    return *reduction[:2], (reduction[2], getattr(array, "__dict__", {})), None, None, _fill_array


def _fill_array(array: np.ndarray, state: tuple[Any, dict[str, Any]]) -> None:
    array.__setstate__(state[0])
    set_state(array, state[1])


def reduce_npz(context: DumpContext, archive: Any) -> Reduction:
    if context.hashing:
        return noop, (context.token(archive),)
    return (closed_file, ()) if archive.zip is None else (_new_npz, (dict(archive),))


def _new_npz(arrays: dict[str, Any]) -> object:
    file = io.BytesIO()
    np.savez(file, **arrays)
    return np.load(io.BytesIO(file.getvalue()), allow_pickle=True)
