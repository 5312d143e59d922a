"""Hashes an object, taking it apart with the same reducers as the pickler."""

import hashlib
import pickle
from collections.abc import Callable, Mapping
from types import FunctionType, MethodType, SimpleNamespace
from typing import Any

import numpy as np

from nbrollout.serialization.context import Call, DumpContext, Reduction, noop
from nbrollout.serialization.reducers.arrays import is_plain_array
from nbrollout.serialization.reducers.registry import reducer_for


class Hasher(pickle.Pickler):
    """A C pickler that writes into a hash instead of a file. Its output is never loaded."""

    def __init__(
        self, write: Callable[[bytes], None] | None = None, stand_ins: Mapping[int, int] | None = None
    ) -> None:
        self._stand_ins = stand_ins or {}
        self.hash = hashlib.sha256()
        self.context = DumpContext(hashing=True)
        super().__init__(SimpleNamespace(write=write or self.hash.update), protocol=4)

    def reducer_override(self, obj: Any) -> Reduction:
        kind = type(obj)
        if obj is noop:
            return NotImplemented
        if id(obj) in self._stand_ins:
            return noop, (self._stand_ins[id(obj)],)
        # Most policies refer to these two types, and hashing just their names is quicker than `reduce_class`.
        if obj is FunctionType or obj is MethodType:
            return noop, (obj.__name__,)
        if kind is Call:
            return noop, (obj.function.__name__, obj.args)
        # Our own loading functions never change, so their names are enough.
        if kind is FunctionType and str(obj.__globals__.get("__package__")).startswith(__package__):
            return noop, (obj.__name__,)
        if is_plain_array(obj):
            self.add_array(obj)
            return noop, (obj.shape, str(obj.dtype) if obj.dtype.kind == "V" else obj.dtype.str)
        try:
            reduction = reducer_for(kind)(self.context, obj)
        except RecursionError:
            raise
        except Exception:
            reduction = NotImplemented
        return self.reduce_by_identity(obj) if reduction is NotImplemented else reduction

    def add_array(self, array: np.ndarray) -> None:
        self.hash.update(bytes_of(array).data)

    def reduce_by_identity(self, obj: object) -> Reduction:
        """Hash which object this is, not what it holds. This is for what is pickled by name or can't be pickled."""
        return noop, (self.context.token(obj),)


def bytes_of(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
