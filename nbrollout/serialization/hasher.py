"""Feeds an object to a hash, taking it apart by the same rules as the pickler."""

import hashlib
import pickle
from collections.abc import Callable
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np

from nbrollout.serialization.context import Call, DumpContext, Reduction, nothing
from nbrollout.serialization.identity import token
from nbrollout.serialization.reducers.registry import rule_for
from nbrollout.serialization.reducers.stdlib import is_plain_array


class Hasher(pickle.Pickler):
    """The C pickler, writing into a hash. What it writes is never loaded."""

    def __init__(self, write: Callable[[Any], None] | None = None) -> None:
        self.hash = hashlib.sha256()
        self.walk = DumpContext(hashing=True)
        super().__init__(SimpleNamespace(write=write or self.hash.update), protocol=4)

    def reducer_override(self, obj: Any) -> Reduction:
        kind = type(obj)
        if obj is nothing:
            return NotImplemented
        if kind is Call:
            return nothing, (obj.function.__name__, obj.args)
        if kind is FunctionType and str(obj.__globals__.get("__package__")).startswith(__package__):
            return nothing, (obj.__name__,)
        if is_plain_array(obj):
            self.add_array(obj)
            return nothing, (obj.shape, str(obj.dtype) if obj.dtype.kind == "V" else obj.dtype.str)
        try:
            reduction = rule_for(kind)(self.walk, obj)
        except RecursionError:
            raise
        except Exception:
            reduction = NotImplemented
        return self.by_identity(obj) if reduction is NotImplemented else reduction

    def add_array(self, array: np.ndarray) -> None:
        self.hash.update(bytes_of(array).data)

    def by_identity(self, obj: object) -> Reduction:
        """For what goes by name, and what can't go at all."""
        return nothing, (token(obj),)


def bytes_of(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
