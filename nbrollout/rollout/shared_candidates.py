"""Memory in which the notebook leaves `evaluate`'s candidates for its local workers, which read them in place.

It spares the two copies that a connection makes. Only Linux has it, and elsewhere the candidates travel in the tasks.
"""

import functools
import mmap
import os
import weakref
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbrollout.platform import system

MIN_BYTES, MAX_BYTES = 64 << 10, 16 << 20
"""Smaller candidates are as quick to send. The upper limit bounds the memory that stays in use between calls."""

Address = tuple[int, int, int]
"""The notebook's pid, and the descriptor and inode of the memory's file."""


class SharedCandidates:
    """The notebook's side. The memory is freed once this object and the workers are gone."""

    def __init__(self) -> None:
        """Raises `OSError` if the system has no such memory."""
        file = system.nameless_file(MAX_BYTES)
        weakref.finalize(self, file.close)
        self.address: Address = os.getpid(), file.fileno(), os.fstat(file.fileno()).st_ino
        self._memory = mmap.mmap(file.fileno(), 0)

    def put(self, rows: np.ndarray, first: int, dtype: Any) -> tuple[np.ndarray, tuple[Address, int]]:
        """Copies in the candidates from the `first` on. It returns the copy, and the place at which workers find it.

        A worker may still be reading an earlier call's candidates there, but that call's results are never used.
        """
        offset = first * rows.shape[1] * np.dtype(dtype).itemsize
        copy = np.ndarray(rows.shape, dtype, self._memory, offset)
        copy[...] = rows
        return copy, (self.address, offset)


@functools.lru_cache(1)
def memory_at(address: Address) -> mmap.mmap:
    """The worker's side. It raises `OSError` if this process may not open the notebook's files."""
    with system.reopen(*address) as file:
        return mmap.mmap(file.fileno(), 0)


@dataclass(frozen=True)
class CanOpen:
    """A task that returns whether the worker can open the memory."""

    address: Address

    def run(self, context: Any) -> bool:
        try:
            memory_at(self.address)
        except OSError:
            return False
        return True
