"""Requests and replies: plain pickle, with large arrays as frames of their own, wherever that is right."""

import io
import pickle
import threading
from collections.abc import Sequence
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np

from nbrollout.serialization import modules
from nbrollout.serialization.context import Call, Reduction
from nbrollout.serialization.fingerprints import fingerprint
from nbrollout.serialization.identity import is_origin
from nbrollout.serialization.payload import Payload, pack_with_variables, unpack
from nbrollout.serialization.reducers import rng, stdlib
from nbrollout.serialization.reducers.cached_functions import Caches
from nbrollout.serialization.reducers.registry import rule_for

_FRAME_BYTES = 2**14

# By id, for speed. Only what installed modules define is listed, and it is kept alive so that the id stays its own.
_plain_types: dict[int, type] = {id(BuiltinFunctionType): BuiltinFunctionType}
_plain_names: dict[int, object] = {}
_thread = threading.local()


class _NotPlain(Exception):
    pass


class _PlainPickler(pickle.Pickler):
    def reducer_override(self, obj: Any) -> Reduction:
        kind = type(obj)
        if id(kind) in _plain_types or id(obj) in _plain_names:
            return NotImplemented
        if kind is np.ndarray:
            # A read-only array would arrive read-only, and a strided one would be copied into the first frame.
            flags = obj.flags
            return NotImplemented if flags.writeable and flags.forc else obj.copy().__reduce_ex__(5)
        if kind is FunctionType or issubclass(kind, type) or kind.__name__ == "cython_function_or_method":
            _check_name(obj)
        elif rule_for(kind) is not rng.reduce_bit_generator or obj is rng.global_bits():
            _check_type(kind)
        return NotImplemented


def _check_name(obj: Any) -> None:
    if not modules.goes_by_name(obj) or obj.__module__ == "gymnasium.envs.registration":
        raise _NotPlain
    if not modules.is_local(obj.__module__):
        _plain_names[id(obj)] = obj
    elif type(obj) is FunctionType or modules.reloads():  # It may need registered ids, or a reload, on arrival.
        raise _NotPlain


def _check_type(cls: type) -> None:
    _check_name(cls)
    rule = rule_for(cls)
    if rule is stdlib.reduce_exception:
        plain = not stdlib.has_own_constructor(cls)
    else:  # A message is opened without streams, so generators keep their state, as they do under plain pickle.
        usual = (stdlib.reduce_instance, rng.reduce_generator, rng.reduce_space)
        installed = id(cls) in _plain_names and rule in (stdlib.reduce_dict, stdlib.reduce_array_subclass)
        plain = (installed or rule in usual) and not stdlib.forwards_attributes(cls)
    if not plain:
        raise _NotPlain
    if id(cls) in _plain_names:
        _plain_types[id(cls)] = cls


def encode(obj: object, name: str) -> list[bytes | memoryview]:
    """Frames for `decode`. Those after the first are views of `obj`'s arrays: send them before changing it."""
    is_origin(sending=True)
    frames: list[bytes | memoryview] = [b""]

    def in_band(buffer: pickle.PickleBuffer) -> bool:
        view = buffer.raw()
        if view.nbytes < _FRAME_BYTES:
            return True
        frames.append(view)
        return False

    file = io.BytesIO()
    try:
        _PlainPickler(file, 5, buffer_callback=in_band).dump(obj)
    except Exception:  # Our pickler either manages, or says where the trouble is.
        payload, _ = pack_with_variables(obj, name, large_data_expected=True)
        return [pickle.dumps(Call(_open, payload), 5)]
    frames[0] = file.getvalue()
    return frames


def _open(payload: Payload) -> Any:
    caches = vars(_thread).setdefault("caches", Caches(fingerprint))
    return unpack(payload, None, refill=True, caches=caches)[0]


def decode(frames: Sequence[Any]) -> Any:
    """The object that `encode` was given. Its arrays are writable: views of writable frames, copies of others."""
    is_origin(sending=False)
    if len(frames) == 1:
        return pickle.loads(frames[0])
    buffers = [bytearray(frame) if memoryview(frame).readonly else frame for frame in frames[1:]]
    return pickle.loads(frames[0], buffers=buffers)
