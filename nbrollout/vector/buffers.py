"""The arrays that a vector env's step reads and writes, laid out alike in the notebook and in every worker."""

import math
import mmap
from dataclasses import dataclass

import gymnasium as gym
import numpy as np
from numpy.typing import DTypeLike

from nbrollout.core.spaces import FlatSpace

# An env gets its action in the dtype that the caller gave, which is often not the space's.
ACTION_TYPES = tuple(np.dtype(name) for name in ("?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8"))
# Each array's size is rounded up to a whole cache line, so that the next one is aligned for any dtype.
_CACHE_LINE = 64
# Rows below this size are sent as bytes. For larger ones, the copy would cost more than pickling an array does.
_SMALL_BYTES = 1 << 14


@dataclass(frozen=True)
class BufferSpec:
    """All that decides the layout of `SharedBuffers`."""

    observation_space: gym.Space
    action_space: gym.Space
    count: int
    slots: int
    """How many sets of observations there are. With two, a failed step can't overwrite those the caller saw last."""


class SharedBuffers:
    """Arrays with a row for every env. Those that are not in `memory`, which may be None, travel in messages."""

    def __init__(self, spec: BufferSpec, memory: mmap.mmap | None = None) -> None:
        self._memory = memory
        self.nbytes = 0
        count = spec.count
        self.flat_space = FlatSpace(spec.observation_space)
        self.is_ragged = any(leaf.is_ragged for leaf in self.flat_space.leaves)
        if self.is_ragged:
            self.flat_space = FlatSpace(gym.Space())  # Each observation is then one object.
        self.rewards, self.returns = self._allocate((2, count), np.float64)
        self.flags = self._allocate((2, count), np.bool_)
        self.terminated, self.truncated = self.flags
        self.slots = [
            [self._allocate((count, *leaf.shape), leaf.dtype) for leaf in self.flat_space.leaves]
            for _ in range(spec.slots)
        ]
        self.actions: list[np.ndarray] = []
        """Views of the same bytes, one for each of `ACTION_TYPES`. It is empty unless the actions are one array."""
        actions = FlatSpace(spec.action_space)
        if actions.is_single and not actions.leaves[0].is_ragged:
            shape = (count, *actions.leaves[0].shape)
            raw = self._allocate((math.prod(shape),), np.float64)
            self.actions = [raw.view(dtype)[: len(raw)].reshape(shape) for dtype in ACTION_TYPES]

    def unshared(self, slot: int) -> list[np.ndarray]:
        """The arrays whose rows a worker must send, because the notebook can't see them."""
        if self._memory is None:
            return [self.rewards, self.returns, self.terminated, self.truncated, *self.slots[slot]]
        return self.slots[slot] if self.is_ragged else []

    def _allocate(self, shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
        dtype = np.dtype(dtype)
        offset = self.nbytes
        if dtype.hasobject:
            return np.full(shape, None, object)
        lines = (math.prod(shape) * dtype.itemsize + _CACHE_LINE - 1) // _CACHE_LINE
        self.nbytes += lines * _CACHE_LINE
        if self._memory is None:
            return np.zeros(shape, dtype)
        return np.frombuffer(self._memory, dtype, math.prod(shape), offset).reshape(shape)


def pack_rows(rows: np.ndarray) -> np.ndarray | bytes:
    """Turns a small array into bytes, which pickle far faster. A large array is sent as it is, without a copy."""
    return rows if rows.dtype.hasobject or not 0 < rows.nbytes < _SMALL_BYTES else rows.tobytes()


def unpack_rows(rows: np.ndarray | bytes, like: np.ndarray) -> np.ndarray:
    return np.frombuffer(rows, like.dtype).reshape(-1, *like.shape[1:]) if isinstance(rows, bytes) else rows
