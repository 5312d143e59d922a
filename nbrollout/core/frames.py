"""An episode's rendered frames, which stay compressed in memory and read like a uint8 array."""

import math
import operator
import weakref
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from nbrollout.core.validation import TooLarge, check_fits_in_memory


def pack(frame: np.ndarray) -> bytes:
    """Compresses one frame without loss, and apart from the others, so that any one of them is quick to read."""
    return zlib.compress(np.ascontiguousarray(frame).data, 1)


class _StoredFrame:
    """One compressed frame. It is unpacked only while someone holds an array of it, and keeps what they draw on it."""

    def __init__(self, packed: bytes) -> None:
        self._packed = packed
        self._checksum = 0
        self._lent: weakref.ref[np.ndarray] | None = None

    def pixels(self, shape: tuple[int, ...]) -> np.ndarray:
        frame = self._lent() if self._lent else None
        if frame is None:
            memory = self._unpacked(math.prod(shape))
            frame = np.ndarray(shape, np.uint8, memory)
            self._checksum = zlib.crc32(memory)
            self._lent = weakref.ref(frame)
            # Every view of `frame` keeps it alive, so this runs once nothing can change the memory any more.
            weakref.finalize(frame, self._keep_changes, memory).atexit = False
        return frame

    def packed(self) -> bytes:
        frame = self._lent() if self._lent else None
        if frame is not None:
            self._keep_changes(frame.data)
        return self._packed

    def _unpacked(self, size: int) -> bytearray:
        # The limit keeps a frame from a stranger's file from filling the memory.
        try:
            memory = bytearray(zlib.decompressobj().decompress(self._packed, size + 1))
        except zlib.error:
            memory = bytearray()
        if len(memory) != size:
            raise ValueError("A frame of this episode is damaged. Copy or save its file again.")
        return memory

    def _keep_changes(self, memory: bytearray | memoryview) -> None:
        checksum = zlib.crc32(memory)
        if checksum != self._checksum:
            self._packed = pack(np.frombuffer(memory, np.uint8))
            self._checksum = checksum


class PackedFrames(NDArrayOperatorsMixin):
    """Stands for a uint8 array of shape `[time, height, width, 3]`, and unpacks only the frames that are read.

    An index gives that frame as an array, and a slice gives those frames, still compressed. `np.asarray(frames)`
    copies them all into one array, and so do NumPy's functions and an array's other methods.
    """

    dtype = np.dtype(np.uint8)
    ndim = 4

    def __init__(self, packed: Iterable[bytes], frame_shape: tuple[int, ...]) -> None:
        self._stored = list(map(_StoredFrame, packed))
        self._frame_shape = frame_shape

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self._stored), *self._frame_shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The size of the array that this stands for, and not the memory that it takes."""
        return self.size

    def __len__(self) -> int:
        return len(self._stored)

    def __iter__(self) -> Iterator[np.ndarray]:
        return (each.pixels(self._frame_shape) for each in self._stored)

    def __getitem__(self, key: Any) -> Any:
        split = _time_and_rest(key)
        if split is None:
            return np.asarray(self)[key]
        time, rest = split
        if np.ndim(time) == 0 and not isinstance(time, slice):
            return self._stored[operator.index(time)].pixels(self._frame_shape)[rest]
        chosen = self._chosen(time)
        return chosen._stacked(rest) if rest or not isinstance(time, slice) else chosen

    def __setitem__(self, key: Any, value: Any) -> None:
        split = _time_and_rest(key)
        if split is None:
            whole = np.asarray(self)
            whole[key] = value
            self[:] = whole
            return
        time, rest = split
        if np.ndim(time) == 0 and not isinstance(time, slice):
            self[time][rest] = value
            return
        chosen = self._chosen(time)
        for frame, part in zip(chosen, np.broadcast_to(value, (len(chosen), *self._shape_of(rest)))):
            frame[rest] = part

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("The frames are compressed, so an array of them is always a copy.")
        return self._stacked(()).astype(dtype or np.uint8, copy=False)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        arrays = [np.asarray(each) if isinstance(each, PackedFrames) else each for each in inputs]
        if any(each is self for each in options.get("out", ())):  # This is how `frames //= 2` arrives.
            self[:] = getattr(ufunc, method)(*arrays, **options | {"out": np.asarray(self)})
            return self
        return getattr(ufunc, method)(*arrays, **options)

    def __getattr__(self, name: str) -> Any:
        # IPython, pickle and NumPy ask for many private names, and none of those should unpack the frames.
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(f"The frames have no attribute {name!r}.")
        return getattr(np.asarray(self), name)

    def __reduce__(self) -> tuple[Any, ...]:
        return PackedFrames, (packed_frames(self), self._frame_shape)

    def __repr__(self) -> str:
        return f"<frames: uint8{list(self.shape)}, compressed to {bytes_held(self) / 2**20:,.1f} MiB>"

    def _chosen(self, time: Any) -> "PackedFrames":
        chosen = PackedFrames((), self._frame_shape)
        chosen._stored = [self._stored[at] for at in np.arange(len(self))[time]]
        return chosen

    def _shape_of(self, rest: tuple[Any, ...]) -> tuple[int, ...]:
        return np.shape(np.broadcast_to(0, self._frame_shape)[rest])

    def _stacked(self, rest: tuple[Any, ...]) -> np.ndarray:
        """The same part of every frame. Only one whole frame is unpacked at a time."""
        shape = (len(self), *self._shape_of(rest))
        try:
            check_fits_in_memory(math.prod(shape), "Unpacked, these frames")
        except TooLarge as error:
            raise MemoryError(f"{error}. Read one at a time: for frame in episode.frames.") from None
        stacked = np.empty(shape, np.uint8)
        for at, frame in enumerate(self):
            stacked[at] = frame[rest]
        return stacked


def _time_and_rest(key: Any) -> tuple[Any, tuple[Any, ...]] | None:
    """Splits an index into its choice of frames and what it takes of each. It is None if the two are entangled."""
    time, *rest = key if isinstance(key, tuple) and key else (key,)
    if time is Ellipsis and len(rest) <= 3 and not any(each is None for each in rest):
        time = slice(None)
        rest = [Ellipsis, *rest]
    is_plain = all(each is None or each is Ellipsis or isinstance(each, int | np.integer | slice) for each in rest)
    if isinstance(time, slice) or (isinstance(time, int | np.integer) and not isinstance(time, bool)):
        return (time, tuple(rest)) if is_plain else None
    return (time, ()) if not rest and isinstance(time, list | range | np.ndarray) and np.ndim(time) == 1 else None


def is_video(frames: Any) -> bool:
    """Whether these are frames of RGB bytes, packed or not."""
    is_array = isinstance(frames, PackedFrames | np.ndarray)
    return is_array and frames.ndim == 4 and frames.shape[-1] == 3 and frames.dtype == np.uint8 and frames.size > 0


def is_text(frames: Any) -> bool:
    """Whether these are the frames of an env that renders text."""
    return isinstance(frames, list | tuple) and len(frames) > 0 and all(isinstance(each, str) for each in frames)


def packed_frames(frames: PackedFrames | np.ndarray) -> list[bytes]:
    if isinstance(frames, PackedFrames):
        return [each.packed() for each in frames._stored]
    return list(map(pack, frames))


def bytes_held(frames: PackedFrames | list[str] | None) -> int:
    """The memory that a worker's frames take."""
    return sum(map(len, packed_frames(frames) if isinstance(frames, PackedFrames) else frames or ()))
