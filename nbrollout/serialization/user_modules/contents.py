"""Digests of a module's variable: one shows a change in this process, and one can be compared with a worker's."""

import os
import sys
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any

import numpy as np

from nbrollout.serialization.context import DumpContext, Reduction, nothing
from nbrollout.serialization.hasher import Hasher, bytes_of
from nbrollout.serialization.identity import this_process, token, without_tokens
from nbrollout.serialization.introspection import attribute, module_name, namespace_of, qualified_name, short_name
from nbrollout.serialization.modules import package_of

MOST_BYTES = 100 * 10**6
_CHECKSUM_BYTES = 2**22
_ROW_WORDS = 509


@dataclass(frozen=True)
class Contents:
    digest: bytes
    nbytes: int
    is_complete: bool
    """False if it couldn't be read to the end. Its digest then shows only that another object has taken its place."""
    walk: DumpContext


class _Measuring(Hasher):
    def __init__(self) -> None:
        super().__init__(self._write)
        self.walk.shares_modules = True
        self.written = self.array_bytes = 0

    def _write(self, data: Any) -> None:
        self.written += len(data)
        if self.written > MOST_BYTES:
            raise OverflowError
        self.hash.update(data)

    def reducer_override(self, obj: Any) -> Reduction:
        if type(obj) is np.memmap and obj.filename is not None:  # Workers read the same file.
            self.array_bytes += MOST_BYTES + 1
            return nothing, (os.path.basename(obj.filename), obj.offset, obj.shape)
        reduction = super().reducer_override(obj)
        is_proxy = reduction is not NotImplemented and attribute(obj, "__class__") is not type(obj)
        # Pickle refuses to make an instance of a class other than the one that the object claims to have.
        return self.by_identity(obj) if is_proxy and short_name(reduction[0]).startswith("__newobj") else reduction

    def add_array(self, array: np.ndarray) -> None:
        self.array_bytes += array.nbytes
        if array.nbytes < _CHECKSUM_BYTES:
            super().add_array(array)
        elif array.nbytes > MOST_BYTES and not array.flags.writeable:
            self.hash.update(b"%d" % token(array))
        else:  # Sums by row and by column are several times quicker than a hash, and still show a value that moved.
            data = bytes_of(array)
            whole = len(data) - len(data) % (8 * _ROW_WORDS)
            rows = data[:whole].view(np.uint64).reshape(-1, _ROW_WORDS)
            for part in (rows.sum(0), rows.sum(1), data[whole:]):
                self.hash.update(part.data)


class _Portable(_Measuring):
    """Leaves out what differs between two imports of one file: which strings are one object, order in sets, folders."""

    def __init__(self, folder: str) -> None:
        super().__init__()
        self._folder = folder

    def persistent_id(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is str or issubclass(kind, PurePath):
            text = "" if obj is this_process() else str(obj).replace(self._folder, "")
            return b"text " + text.encode(errors="backslashreplace")
        if kind is set or kind is frozenset:
            return [kind.__name__, *sorted(obj, key=repr)]
        return None

    def by_identity(self, obj: object) -> Reduction:
        return nothing, (short_name(type(obj)), module_name(obj), qualified_name(obj) or short_name(obj))


def examine(value: object, *, skip: bool = False) -> Contents:
    if not skip:
        hasher = _Measuring()
        try:
            hasher.dump(value)
            return Contents(hasher.hash.digest(), hasher.written + hasher.array_bytes, True, hasher.walk)
        except Exception:
            pass
    return Contents(b"%d" % token(value), 0, False, DumpContext())


def portable_digest(value: object, module: str) -> bytes:
    """Equal in two processes that hold the same data. Generators' states and variables' values don't count."""
    file = str(namespace_of(sys.modules.get(package_of(module))).get("__file__"))
    hasher = _Portable(os.path.dirname(file))
    try:
        with without_tokens():
            hasher.dump(value)
    except Exception:
        return os.urandom(32)
    return hasher.hash.digest()
