"""A quick answer to "would packing this again send anything new?"."""

import hashlib
import os
import pickle
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np

from nbrollout.transfer import envs, modules, settings
from nbrollout.transfer.context import Call, Reduction, Walk, nothing
from nbrollout.transfer.depth import with_room
from nbrollout.transfer.identity import token
from nbrollout.transfer.objects import is_plain_array
from nbrollout.transfer.rules import rule_for


class _Hasher(pickle.Pickler):
    """The C pickler, writing into a hash. What it writes is never loaded."""

    def __init__(self) -> None:
        self.hash = hashlib.sha256()
        self.walk = Walk(hashing=True)
        super().__init__(SimpleNamespace(write=self.hash.update), protocol=4)

    def reducer_override(self, obj: Any) -> Reduction:
        kind = type(obj)
        if obj is nothing:
            return NotImplemented
        if kind is Call:
            return nothing, (obj.function.__name__, obj.args)
        if kind is FunctionType and obj.__globals__.get("__package__") == __package__:
            return nothing, (obj.__name__,)
        if is_plain_array(obj):
            self.hash.update(np.ascontiguousarray(obj).reshape(-1).view(np.uint8).data)
            return nothing, (obj.shape, str(obj.dtype) if obj.dtype.kind == "V" else obj.dtype.str)
        try:
            reduction = rule_for(kind)(self.walk, obj)
        except RecursionError:
            raise
        except Exception:
            reduction = NotImplemented
        # What goes by name, and what can't go at all, counts by identity.
        return (nothing, (token(obj),)) if reduction is NotImplemented else reduction


def fingerprint(obj: object) -> bytes:
    """A digest of all that `pack` would send, but for variables' values, generators' states and training records.

    Digests can be compared only within one process.
    """

    return _examine(obj)[0]


def lasting_fingerprint(obj: object) -> bytes | None:
    """The fingerprint, unless `obj` leads to variables or assigns globals, which tie a copy to its own message."""
    digest, has_moving_parts = _examine(obj)
    return None if has_moving_parts else digest


def _examine(obj: object) -> tuple[bytes, bool]:
    def attempt() -> tuple[bytes, bool]:
        hasher = _Hasher()
        hasher.dump(obj)
        walk = hasher.walk
        registered: set[str] = set()
        applied: set[tuple[str, str]] = set()
        while steps := settings.steps(walk, applied) or (walk.makes_envs and envs.registrations(walk, registered)):
            hasher.dump(steps)
        if any(map(modules.is_local, walk.modules)):
            hasher.hash.update(repr(modules.reloads()).encode())
        return hasher.hash.digest(), walk.has_moving_parts

    try:
        return with_room(attempt)
    except Exception:  # It can't be read to the end, so it may have changed.
        return os.urandom(32), True
