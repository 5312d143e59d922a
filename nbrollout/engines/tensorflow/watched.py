"""A fingerprint that can tell that a Keras model is unchanged without hashing all of it again.

This is a shortcut. It leans on Keras's private attributes, and if one is missing, the model is hashed at every call. On
two cores it makes `collect(1)` on 8 CartPoles with new weights 1.32 times as fast (1.22 ms against 1.61).
`python -m benchmarks shortcuts` measures it.
"""

import contextlib
import gc
from collections.abc import Iterable
from itertools import chain
from operator import attrgetter, is_
from types import FunctionType
from typing import Any

import numpy as np

from nbrollout.core import shortcuts
from nbrollout.serialization import modules
from nbrollout.serialization.fingerprints import fingerprint
from nbrollout.serialization.introspection import module_name
from nbrollout.serialization.reducers import keras_objects, rng, stdlib
from nbrollout.serialization.reducers.registry import reducer_for

_IMMUTABLE = frozenset({type(None), bool, int, float, complex, str, bytes, np.float32, np.float64, np.int32, np.int64})
_HASHED_OF_VARIABLE = attrgetter("_value", "_trainable")
_PLAIN = ("DTypePolicy", "KerasTensor", "DynamicBackend")
"""Classes of Keras that hold nothing but their attributes, as its initializers do too."""
_LIST_WRAPPER = "tensorflow.python.trackable.data_structures", "ListWrapper"


class WatchedFingerprint:
    """An object's `fingerprint`, and a quick way to see that it still holds."""

    def __init__(self, obj: Any) -> None:
        self.digest = fingerprint(obj)
        self._obj = obj
        self._contents: _WatchedContents | None = None
        with contextlib.suppress(AttributeError):
            self._contents = _WatchedContents(obj) if _collector_lists_contents() else None

    def refreshed(self, obj: Any) -> "WatchedFingerprint":
        """This one if it is still that of `obj`, and otherwise a new one."""
        if obj is not self._obj:
            return WatchedFingerprint(obj)
        if self._contents is None or not shortcuts.WATCHED_MODEL.is_on:
            return self if fingerprint(obj) == self.digest else WatchedFingerprint(obj)
        if not self._contents.are_unchanged():
            return WatchedFingerprint(obj)
        shortcuts.WATCHED_MODEL.uses += 1
        return self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, WatchedFingerprint) and self.digest == other.digest


def _collector_lists_contents() -> bool:
    """Python promises only that `gc.get_referents` lists what can be part of a cycle, though it lists numbers too."""
    return all(1.5 in gc.get_referents(container) for container in ([1.5], {1.5}, {"key": 1.5}))


class _WatchedContents:
    """The contents of every dict and list in a model that may change its fingerprint.

    While those hold the very same objects, the fingerprint is the same. What isn't Keras's own, such as a class or a
    function from a cell, can't be followed in this way, and is hashed each time.
    """

    def __init__(self, obj: Any) -> None:
        self._containers: list[Any] = []
        self._dicts: list[dict[Any, Any]] = []
        self._instances: list[Any] = []
        self._variables: list[Any] = []
        self._others: list[Any] = []
        waiting = [obj]
        seen = dict[int, Any]()
        while waiting:
            each = waiting.pop()
            if id(each) not in seen:
                seen[id(each)] = each
                waiting += self._watch(each)
        self._objects, self._layout = self._read()
        self._others_digest = fingerprint(self._others) if self._others else None

    def are_unchanged(self) -> bool:
        objects, layout = self._read()
        is_same = all(map(is_, objects, self._objects)) and layout == self._layout
        return is_same and (not self._others or fingerprint(self._others) == self._others_digest)

    def _read(self) -> tuple[list[Any], list[Any]]:
        """The objects that must stay the very same; and what must stay equal: the counts, and the keys of the dicts."""
        # The garbage collector lists the items of a container, and an instance's class, faster than any loop.
        objects = gc.get_referents(*self._containers, *self._instances)
        objects += chain.from_iterable(map(_HASHED_OF_VARIABLE, self._variables))
        return objects, [len(objects), *map(len, self._containers), *map(tuple, self._dicts)]

    def _watch(self, obj: Any) -> Iterable[Any]:
        """Notes how to see a change in this object, and returns the objects that it holds."""
        kind = type(obj)
        if kind in _IMMUTABLE:
            return ()
        if kind is tuple or (issubclass(kind, tuple) and not hasattr(obj, "__dict__") and _is_from_keras(kind)):
            return obj
        reducer = reducer_for(kind)
        if kind in (list, set, dict) or reducer is keras_objects.reduce_tracked:
            self._containers.append(obj)
            if not isinstance(obj, dict):
                return list(obj)
            self._dicts.append(obj)
            return [*obj, *obj.values()]
        if (module_name(kind), kind.__name__) == _LIST_WRAPPER:  # A functional model keeps its layers in one.
            self._watch_attributes(obj)
            return [obj._storage]
        if (kind is FunctionType or issubclass(kind, type)) and _is_from_keras(obj):
            return ()
        if reducer is rng.reduce_seed_generator:  # A fingerprint holds only which generator it is.
            return ()
        if reducer is keras_objects.reduce_keras_variable:
            self._variables.append(obj)
            return ()
        is_layer = reducer is keras_objects.reduce_operation and not keras_objects.pickles_itself(kind)
        is_plain = reducer is stdlib.reduce_instance and _is_from_keras(kind)
        is_plain = is_plain and (kind.__name__ in _PLAIN or module_name(kind).startswith("keras.src.initializers."))
        if not (is_layer or is_plain):
            self._others.append(obj)
            return ()
        self._watch_attributes(obj)
        if is_layer:
            return [kind, *keras_objects.hashed_attributes(vars(obj)).values()]
        return list(vars(obj).values())

    def _watch_attributes(self, obj: Any) -> None:
        self._instances.append(obj)
        self._containers.append(vars(obj))
        self._dicts.append(vars(obj))


def _is_from_keras(obj: Any) -> bool:
    return module_name(obj).startswith("keras.") and modules.is_found_by_name(obj)
