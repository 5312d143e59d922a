"""Reads what an env renders as RGB bytes or as text, and records an episode's frames in compressed form."""

from collections.abc import Callable
from typing import Any

import numpy as np

from nbrollout.core.frames import PackedFrames, pack

_EXPECTED = (
    "It must give an image of shape (height, width), or with a last axis of 1, 3 or 4 channels, "
    "in whole numbers from 0 to 255 or in floats from 0 to 1 or to 255."
)
_LEAST_FOR_255_SCALE = 2.0
_OVERSHOOT = 0.1
"""Resizing and blending leave floats a little outside their range, and this share of it is clipped."""


class FrameReader:
    """Renders an env whose `render_mode` is "rgb_array" or "ansi", and checks what it gives."""

    def __init__(self, env: Any) -> None:
        self._env = env
        self.fps = float((getattr(env, "metadata", None) or {}).get("render_fps") or 30)
        self.white = 1.0
        """The float that stands for full brightness. Once it is 255 it stays so, or dark frames would turn bright."""

    def read(self) -> np.ndarray | str:
        """The env's present picture as uint8 `[height, width, 3]`, which may be the env's own array; or its text."""
        rendered = self._env.render()
        if getattr(self._env, "render_mode", None) == "ansi":
            return _text(rendered)
        frame = self._as_bytes(_without_alpha(rendered))
        return np.ascontiguousarray(np.broadcast_to(frame, (*frame.shape[:2], 3)))

    def _as_bytes(self, frame: np.ndarray) -> np.ndarray:
        if frame.dtype == np.uint8:
            return frame
        if frame.dtype == bool:
            return np.where(frame, np.uint8(255), np.uint8(0))
        low = float(frame.min())
        high = float(frame.max())
        is_float = frame.dtype.kind == "f"
        white = 255.0 if not is_float or high >= _LEAST_FOR_255_SCALE else self.white
        slack = _OVERSHOOT * white if is_float else 0
        if not (-slack <= low and high <= 255 + slack):
            found = "NaN in it" if np.isnan(low) else f"values from {low:g} to {high:g}"
            raise ValueError(f"render() gave a {frame.dtype} frame with {found}. {_EXPECTED}")
        if not is_float:
            return frame.astype(np.uint8)
        self.white = white
        return np.rint(frame.astype(np.float32) * (255 / white)).clip(0, 255).astype(np.uint8)


class FrameRecorder:
    """Wraps an env, and renders a frame after every reset and step.

    `reserve` is called with the bytes that each frame takes, and raises if there is no room for it.
    """

    def __init__(self, env: Any, reserve: Callable[[int], None]) -> None:
        self.recorded = env
        self._reader = FrameReader(env)
        self.fps = self._reader.fps
        self._reserve = reserve
        self._packed: list[bytes] = []
        self._texts: list[str] = []
        self._shape: tuple[int, ...] = ()

    def reset(self, **options: Any) -> Any:
        result = self.recorded.reset(**options)
        self.record()
        return result

    def step(self, action: Any) -> Any:
        result = self.recorded.step(action)
        self.record()
        return result

    def __getattr__(self, name: str) -> Any:
        return getattr(self.recorded, name)

    def finish(self) -> PackedFrames | list[str]:
        return self._texts or PackedFrames(self._packed, self._shape)

    def discard(self) -> None:
        self._packed = []
        self._texts = []

    def record(self) -> np.ndarray | str:
        """Renders and keeps one more frame, and returns it."""
        white = self._reader.white
        frame = self._reader.read()
        if isinstance(frame, str):
            self._reserve(len(frame))
            self._texts.append(frame)
            return frame
        if self._shape not in ((), frame.shape):
            raise ValueError(
                f"render() gave a frame of shape {frame.shape} after one of {self._shape}. Keep to one size."
            )
        self._shape = frame.shape
        if self._reader.white != white:
            # The earlier frames were taken to run from 0 to 1, and this one shows that they were nearly black.
            self._packed = [pack((each > 127).astype(np.uint8)) for each in PackedFrames(self._packed, self._shape)]
        packed = pack(frame)
        self._reserve(len(packed))
        self._packed.append(packed)
        return frame


def _text(rendered: Any) -> str:
    # Gymnasium allows a `StringIO` too.
    text = rendered.getvalue() if hasattr(rendered, "getvalue") else rendered
    if not isinstance(text, str):
        raise TypeError(f'render() gave {rendered!r:.80}. With render_mode="ansi" it must return text, not print it.')
    return text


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
