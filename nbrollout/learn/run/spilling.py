"""Moves a finished run's large arrays from the notebook's memory to a temporary file, until `resume=` reads them."""

import mmap
import tempfile
from typing import Any

import numpy as np

from nbrollout.core.spaces import leaves_of, map_nested

_MIN_BYTES = 8 << 20
"""Each file takes one of the process's descriptors, of which there may be only 256, so small runs stay in memory."""
_ALIGNMENT = 64


def spilled(nest: Any) -> Any:
    """A copy of `nest` whose arrays take no memory until they are read. The file goes with the last of them.

    It has no name, so not even a killed kernel leaves it behind. If the disk is full, `nest` itself is returned.
    """
    arrays = [part for part in leaves_of(nest) if _is_movable(part)]
    if sum(array.nbytes for array in arrays) < _MIN_BYTES:
        # A buffer's record has views of its arrays, which would keep all of their unused rows alive.
        return map_nested(lambda part: part.copy() if _is_movable(part) else part, nest)
    offsets = {}
    try:
        with tempfile.TemporaryFile() as file:
            for array in arrays:
                file.write(bytes(-file.tell() % _ALIGNMENT))
                offsets[id(array)] = file.tell()
                file.write(np.ascontiguousarray(array).data.cast("B"))
            file.flush()
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except OSError:
        return nest

    def mapped(part: Any) -> Any:
        return np.ndarray(part.shape, part.dtype, memory, offsets[id(part)]) if _is_movable(part) else part

    return map_nested(mapped, nest)


def _is_movable(part: Any) -> bool:
    return isinstance(part, np.ndarray) and part.dtype.kind in "biuf" and part.size > 1
