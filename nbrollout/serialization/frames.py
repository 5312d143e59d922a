"""Encodes the requests and replies between the notebook and a worker.

Most messages are plain pickles, with each large array in a frame of its own so that it isn't copied. A message that
plain pickle would get wrong is packed as a `Payload` instead, and one that is `Compact` is written by `marshal`.
"""

import io
import marshal
import pickle
import threading
from collections.abc import Sequence
from types import BuiltinFunctionType, FunctionType
from typing import Any, Self

import numpy as np

from nbrollout.core import shortcuts
from nbrollout.serialization import modules
from nbrollout.serialization.context import Call, Reduction
from nbrollout.serialization.fingerprints import fingerprint
from nbrollout.serialization.identity import is_notebook
from nbrollout.serialization.payload import Payload, pack_with_variables, unpack
from nbrollout.serialization.reducers import arrays, rng, stdlib
from nbrollout.serialization.reducers.cached_functions import FunctionCaches
from nbrollout.serialization.reducers.registry import reducer_for

# An array below this size stays inside the pickle, where copying it costs less than a frame of its own.
_FRAME_BYTES = 2**14

# The types, and the classes and functions, that have passed the checks below. They are keyed by id for speed, and kept
# alive so that no id is reused. Nothing from a user module is listed, because it may be reloaded.
_plain_types: dict[int, type] = {id(BuiltinFunctionType): BuiltinFunctionType}
_plain_names: dict[int, object] = {}
_thread = threading.local()
_compact_types: dict[str, type["Compact"]] = {}


class Compact:
    """The base of the few messages that most calls of `collect` and `evaluate` send, for which pickle is too slow.

    With it, a `collect(1)` is 1.16 times as fast as without, and `evaluate` of short compiled episodes 1.36 times.
    Pickle looks each class up by its module, on both sides. By default, a subclass must be a dataclass of plain fields.
    """

    def __init_subclass__(cls) -> None:
        _compact_types[cls.__name__] = cls

    def to_plain(self, frames: list[Any]) -> Any:
        """The message as Python's own numbers, bytes, strings and containers, or None if it must be pickled.

        A NumPy array in the result would arrive as bytes, without its shape and dtype. Large buffers may be appended to
        `frames`, so that they aren't copied. `from_plain` gets those after the plain data.
        """
        return tuple(vars(self).values())

    @classmethod
    def from_plain(cls, plain: Any, *frames: Any) -> Self:
        return cls(*plain)


class _NotPlain(Exception):
    """Raised for an object that plain pickle would get wrong."""


class _PlainPickler(pickle.Pickler):
    """The C pickler, which raises `_NotPlain` at the first object that needs one of our reducers."""

    def reducer_override(self, obj: Any) -> Reduction:
        kind = type(obj)
        if id(kind) in _plain_types or id(obj) in _plain_names:
            return NotImplemented
        if kind is np.ndarray:
            flags = obj.flags
            dtype = obj.dtype
            if flags.writeable and flags.c_contiguous and dtype.isbuiltin == 1 and dtype.kind in "biuf" and obj.size:
                return np.ndarray, (obj.shape, dtype.str, pickle.PickleBuffer(obj))  # NumPy's own way is slower.
            # A read-only array would arrive read-only, and a strided one would be copied into the first frame.
            return NotImplemented if flags.writeable and flags.forc else obj.copy().__reduce_ex__(5)
        if kind is FunctionType or issubclass(kind, type) or kind.__name__ == "cython_function_or_method":
            _check_name(obj)
        elif reducer_for(kind) is not rng.reduce_bit_generator or obj is rng.global_bit_generator():
            _check_type(kind)
        return NotImplemented


def _check_name(obj: Any) -> None:
    """Raise `_NotPlain` unless plain pickle can send this class or function."""
    if not modules.is_found_by_name(obj) or obj.__module__ == "gymnasium.envs.registration":
        raise _NotPlain
    if not modules.is_user_module(obj.__module__):
        _plain_names[id(obj)] = obj
    # The receiver may need an env id or a reload first, and only a payload carries those.
    elif type(obj) is FunctionType or modules.reloads():
        raise _NotPlain


def _check_type(cls: type) -> None:
    """Raise `_NotPlain` unless plain pickle can send instances of `cls`."""
    _check_name(cls)
    reducer = reducer_for(cls)
    if reducer is stdlib.reduce_exception:
        plain = not stdlib.has_own_constructor(cls)
    else:  # Messages are loaded without a `RngRegistry`, so our reducers do the same to generators as pickle does.
        same_as_pickle = (stdlib.reduce_instance, rng.reduce_generator, rng.reduce_space)
        installed = id(cls) in _plain_names and reducer in (stdlib.reduce_dict, arrays.reduce_array_subclass)
        plain = (installed or reducer in same_as_pickle) and not stdlib.forwards_attributes(cls)
    if not plain:
        raise _NotPlain
    if id(cls) in _plain_names:
        _plain_types[id(cls)] = cls


def encode(obj: Any, name: str) -> list[bytes | memoryview]:
    """Encode `obj` as frames for `decode`. An error message calls the object `name`.

    The frames after the first are views of `obj`'s arrays, so send them before changing those.
    """
    is_notebook(sending=True)
    if issubclass(type(obj), Compact) and shortcuts.COMPACT_MESSAGES.is_on:
        compact = _compact_frames(obj)
        if compact is not None:
            return compact
    frames: list[bytes | memoryview] = [b""]

    def keep_in_band(buffer: pickle.PickleBuffer) -> bool:
        view = buffer.raw()
        if view.nbytes < _FRAME_BYTES:
            return True
        frames.append(view)
        return False

    file = io.BytesIO()
    try:
        _PlainPickler(file, 5, buffer_callback=keep_in_band).dump(obj)
    except Exception:  # Our own pickler either succeeds or raises an error that says which object is at fault.
        payload, _ = pack_with_variables(obj, name, large_data_expected=True)
        return [pickle.dumps(Call(_open, payload), 5)]
    frames[0] = file.getvalue()
    return frames


def _compact_frames(message: Compact) -> list[bytes | memoryview] | None:
    """The frames of a compact message, or None if this one must be pickled after all."""
    frames: list[bytes | memoryview] = []
    try:
        plain = message.to_plain(frames)
        if plain is None:
            return None
        # Version 2 of marshal's format is used because later versions take time to look for shared objects.
        frames.insert(0, marshal.dumps((type(message).__name__, plain), 2))
    except Exception:  # It holds something that isn't plain. Pickle either sends that, or says what it is.
        return None
    shortcuts.COMPACT_MESSAGES.uses += 1
    return frames


def _open(payload: Payload) -> Any:
    caches = vars(_thread).setdefault("caches", FunctionCaches(fingerprint))
    return unpack(payload, None, refill=True, caches=caches)[0]


def decode(frames: Sequence[Any]) -> Any:
    """The object that `encode` was given. Its arrays are writable: views of writable frames, copies of others."""
    is_notebook(sending=False)
    if frames[0][0] != pickle.PROTO[0]:  # Every pickle begins with this byte, so the message is a compact one.
        name, plain = marshal.loads(frames[0])
        return _compact_types[name].from_plain(plain, *frames[1:])
    if len(frames) == 1:
        return pickle.loads(frames[0])
    buffers = [bytearray(frame) if memoryview(frame).readonly else frame for frame in frames[1:]]
    return pickle.loads(frames[0], buffers=buffers)
