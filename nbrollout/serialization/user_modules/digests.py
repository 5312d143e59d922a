"""Hashes the value of a variable in a user module.

`summarize` detects a change within one process, and `portable_digest` compares the values of two processes.
"""

import hashlib
import math
import os
import sys
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import numpy as np

from nbrollout.serialization.context import DumpContext, Reduction, noop
from nbrollout.serialization.hasher import Hasher, bytes_of
from nbrollout.serialization.identity import this_process, token
from nbrollout.serialization.introspection import attribute, module_name, namespace_of, qualified_name, short_name
from nbrollout.serialization.modules import package_of
from nbrollout.serialization.recursion import retry_on_large_stack

# A larger value is never sent with the code, since every worker would get a copy of it.
MAX_BYTES = 100 * 10**6
# An array of at least this size gets a quick checksum in place of a hash, over rows of `_ROW_WORDS` words.
_CHECKSUM_BYTES = 2**22
_ROW_WORDS = 509


@dataclass(frozen=True)
class ValueSummary:
    """The digest and size of a value."""

    digest: bytes
    nbytes: int
    # False if the value couldn't be read to the end. The digest then changes only when another object replaces it.
    is_complete: bool
    context: DumpContext  # Describes the code that the value holds.
    has_arrays: bool = False


class _LimitedHasher(Hasher):
    """A hasher that counts bytes, gives up after `MAX_BYTES` of pickle, and takes shortcuts for large arrays."""

    max_bytes: float = MAX_BYTES

    def __init__(self) -> None:
        super().__init__(self._write)
        self.context.imports_user_modules = True
        self.written = 0
        self.array_bytes = 0

    def _write(self, data: bytes) -> None:
        self.written += len(data)
        if self.written > self.max_bytes:
            raise OverflowError
        self.hash.update(data)

    def reducer_override(self, obj: Any) -> Reduction:
        # Workers map the same file, so it counts as too large to send.
        if type(obj) is np.memmap and obj.filename is not None:
            self.array_bytes += MAX_BYTES + 1
            return noop, (os.path.basename(obj.filename), obj.offset, obj.shape)
        reduction = super().reducer_override(obj)
        is_proxy = reduction is not NotImplemented and attribute(obj, "__class__") is not type(obj)
        # A proxy reports the class of its target, and pickle refuses to build an object of any other class.
        return (
            self.reduce_by_identity(obj) if is_proxy and short_name(reduction[0]).startswith("__newobj") else reduction
        )

    def add_array(self, array: np.ndarray) -> None:
        self.array_bytes += array.nbytes
        if array.nbytes < _CHECKSUM_BYTES:
            super().add_array(array)
        elif array.nbytes > self.max_bytes and not array.flags.writeable:
            self.hash.update(b"%d" % self.context.token(array))
        else:  # Row and column sums are several times quicker than a hash, and still change when a value moves.
            data = bytes_of(array)
            whole = len(data) - len(data) % (8 * _ROW_WORDS)
            rows = data[:whole].view(np.uint64).reshape(-1, _ROW_WORDS)
            for part in (rows.sum(0), rows.sum(1), data[whole:]):
                self.hash.update(part.data)


class _PortableHasher(_LimitedHasher):
    """A hasher that ignores what differs between two imports of a file: string identity, set order and the folder."""

    # There is no limit, because a value that is too large to send must still be compared with the worker's own.
    max_bytes = math.inf

    def __init__(self, folder: str) -> None:
        super().__init__()
        self._folder = folder
        self.context.token = lambda obj: 0

    def persistent_id(self, obj: Any) -> bytes | list[object] | None:
        kind = type(obj)
        if kind is str or issubclass(kind, PurePath):
            text = "" if obj is this_process() else str(obj).replace(self._folder, "")
            return b"text " + text.encode(errors="backslashreplace")
        if kind is set or kind is frozenset:
            return [kind.__name__, *sorted(obj, key=repr)]
        return None

    def reduce_by_identity(self, obj: object) -> Reduction:
        return noop, (short_name(type(obj)), module_name(obj), qualified_name(obj) or short_name(obj))


def summarize(value: object, *, skip: bool = False) -> ValueSummary:
    """Hash and measure `value`. With `skip`, return an incomplete summary without reading it."""
    if not skip:
        hasher = _LimitedHasher()
        try:
            hasher.dump(value)
            size = hasher.written + hasher.array_bytes
            return ValueSummary(hasher.hash.digest(), size, True, hasher.context, has_arrays=hasher.array_bytes > 0)
        except Exception:
            pass
    return ValueSummary(b"%d" % token(value), 0, False, DumpContext())


def portable_digest(value: object, module: str) -> bytes:
    """A digest that two processes can compare. Generators' states and TensorFlow variables' values don't count."""
    file = str(namespace_of(sys.modules.get(package_of(module))).get("__file__"))

    def digest() -> bytes:
        hasher = _PortableHasher(os.path.dirname(file))
        hasher.dump(value)
        return hasher.hash.digest()

    try:
        return retry_on_large_stack(digest)
    except Exception:
        # Its own `__reduce__` has failed, so the type is all that can be compared.
        return hashlib.sha256(short_name(type(value)).encode()).digest()
