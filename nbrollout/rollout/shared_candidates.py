"""Memory in which the notebook leaves `evaluate`'s candidates for its local workers, which read them in place.

It spares the two copies that a connection makes. That makes `evaluate` 1.2 times as fast for 100 candidates whose
compiled episodes are short (`python -m benchmarks shortcuts`). Only Linux has such memory. Elsewhere, and wherever a
worker can't open it, the candidates travel in the tasks.
"""

import functools
import mmap
import os
import weakref
from dataclasses import dataclass

import numpy as np

from nbrollout.core.task import WorkerContext
from nbrollout.platform import system

MIN_BYTES = 64 << 10
"""Smaller candidates are as quick to send."""
MAX_BYTES = 16 << 20
"""This bounds the memory that stays in use between calls."""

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

    def put(self, rows: np.ndarray, first: int, dtype: np.dtype) -> tuple[np.ndarray, tuple[Address, int]]:
        """Copies in the candidates from the `first` on. It returns the copy, and the place at which workers find it.

        A worker may still be reading an earlier call's candidates there, but that call's results are never used.
        """
        offset = first * rows.shape[1] * dtype.itemsize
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

    def run(self, context: WorkerContext) -> bool:
        try:
            memory_at(self.address)
        except OSError:
            return False
        return True
