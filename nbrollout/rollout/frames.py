"""Records an episode's frames in a worker, as RGB bytes that stay compressed until they reach the notebook."""

import math
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

_EXPECTED = (
    "It must give an image of shape (height, width), or with a last axis of 1, 3 or 4 channels, "
    "in whole numbers from 0 to 255 or in floats from 0 to 1 or to 255."
)
_LEAST_FOR_255_SCALE = 2.0
_OVERSHOOT = 0.1
"""Resizing and blending leave floats a little outside their range, and this share of it is clipped."""
_SLICE_BYTES = 1 << 14


class FrameRecorder:
    """Wraps an env, and renders a frame after every reset and step.

    `reserve` is called with each frame's raw and compressed size, and raises if there is no room for it.
    """

    def __init__(self, env: Any, reserve: Callable[[int, int], None]) -> None:
        self.fps = float((getattr(env, "metadata", None) or {}).get("render_fps") or 30)
        self.recorded, self._reserve = env, reserve
        self._compressor, self._compressed = zlib.compressobj(1), bytearray()
        self._count = self._overexposed = 0
        self._shape: tuple[int, ...] = ()
        self._white = 1.0
        """The float that stands for full brightness. It holds for the whole episode, so dark frames stay dark."""

    def reset(self, **options: Any) -> Any:
        return self._record(self.recorded.reset(**options))

    def step(self, action: Any) -> Any:
        return self._record(self.recorded.step(action))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.recorded, name)

    def finish(self) -> Any:
        """Returns an object that turns into the array of all frames when it is unpickled."""
        self._compressed += self._compressor.flush()
        return _CompressedFrames(
            np.frombuffer(self._compressed, np.uint8), (self._count, *self._shape), self._overexposed
        )

    def discard(self) -> None:
        self._compressed = bytearray()

    def _record(self, result: Any) -> Any:
        frame = self._as_bytes(_without_alpha(self.recorded.render()))
        shape = (*frame.shape[:2], 3)
        if self._shape not in ((), shape):
            raise ValueError(f"render() gave a frame of shape {shape} after one of {self._shape}. Keep to one size.")
        chunk = self._compressor.compress(np.ascontiguousarray(np.broadcast_to(frame, shape)).data)
        self._reserve(math.prod(shape), len(chunk))
        self._compressed += chunk
        self._shape, self._count = shape, self._count + 1
        return result

    def _as_bytes(self, frame: np.ndarray) -> np.ndarray:
        if frame.dtype == np.uint8:
            return frame
        if frame.dtype == bool:
            return frame * np.uint8(255)
        low, high, is_float = float(frame.min()), float(frame.max()), frame.dtype.kind == "f"
        white = 255.0 if not is_float or high >= _LEAST_FOR_255_SCALE else self._white
        slack = _OVERSHOOT * white if is_float else 0
        if not (-slack <= low and high <= 255 + slack):
            found = "NaN in it" if np.isnan(low) else f"values from {low:g} to {high:g}"
            raise ValueError(f"render() gave a {frame.dtype} frame with {found}. {_EXPECTED}")
        if not is_float:
            return frame.astype(np.uint8)
        if white != self._white:
            self._white, self._overexposed = white, self._count
        return np.rint(frame.astype(np.float32) * (255 / white)).clip(0, 255).astype(np.uint8)


@dataclass(frozen=True)
class _CompressedFrames:
    """Frames on their way. Uncompressed, they would take their memory in both the worker and the notebook."""

    compressed: np.ndarray
    shape: tuple[int, ...]
    overexposed: int
    """How many frames at the start were scaled from 0..1, before a later one showed that the range is 0..255."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _decompressed, (self.compressed, self.shape, self.overexposed)


def _decompressed(compressed: np.ndarray, shape: tuple[int, ...], overexposed: int) -> np.ndarray:
    frames, decompressor, filled = np.empty(shape, np.uint8), zlib.decompressobj(), 0
    for start in range(0, len(compressed), _SLICE_BYTES):
        chunk = np.frombuffer(decompressor.decompress(compressed[start : start + _SLICE_BYTES].data), np.uint8)
        frames.reshape(-1)[filled : filled + len(chunk)] = chunk
        filled += len(chunk)
    for frame in frames[:overexposed]:
        frame[...] = frame > 127
    return frames


def _without_alpha(rendered: Any) -> np.ndarray:
    """The image with a last axis of one channel or three."""
    try:
        image = np.asarray(rendered)
    except ValueError:
        image = np.array(None)
    frame = image[..., None] if image.ndim == 2 else image
    if frame.ndim != 3 or frame.shape[2] not in (1, 3, 4) or frame.dtype.kind not in "biuf" or not frame.size:
        found = f"{image.dtype} of shape {image.shape}" if image.ndim else f"{rendered!r:.80}"
        raise TypeError(f"render() gave {found}. {_EXPECTED}")
    return frame[..., :3]
