"""Turns one state of an env into what a person sees: its picture or its text, and otherwise its observation."""

import contextlib
import os
import traceback
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbrollout.core.spaces import leaves_of
from nbrollout.display import pictures
from nbrollout.display.markup import printable
from nbrollout.envs import factories
from nbrollout.envs.group import wrapper_chain
from nbrollout.envs.multi_agent import ParallelGame
from nbrollout.rollout.episodes.frames import FrameReader, FrameRecorder

_LONGEST_SIDE = 800
_LONGEST_EXACT_SIDE = 256
"""A smaller picture is enlarged on the page, which would show a JPEG's blur."""
_LONGEST_TEXT = 20_000


@dataclass(frozen=True)
class Scene:
    """What is on show. All of it is JSON."""

    picture: str
    """A data URI, or empty if there is no picture."""
    size: tuple[int, ...]
    """The picture's height and width."""
    text: str
    """Escaped HTML for a `<pre>`, which is shown if there is no picture."""
    details: str
    """The observation and the info."""
    note: str


class Camera:
    """Makes the scenes of one game, and keeps its frames. A game goes on without frames if rendering fails."""

    def __init__(
        self, env: Any, *, may_render: bool, keeps_frames: bool = True, longest_side: int = _LONGEST_SIDE
    ) -> None:
        self.kept_bytes = 0
        self._keeps_frames = keeps_frames
        self._longest_side = longest_side
        self._reader: FrameReader | None = None
        self._recorder: FrameRecorder | None = None
        self._note = ""
        if not may_render:
            self._note = "Rendering crashed this env, so its observation is shown."
        elif getattr(env, "render_mode", None) in factories.RENDER_MODES:
            self._reader = FrameReader(env)
            self._recorder = FrameRecorder(env, self._count)
        else:
            self._note = "This env can't render, so its observation is shown."

    def scene(self, observation: Any, info: Mapping[str, Any]) -> Scene:
        frame = self._render()
        observed = _described(observation)
        details = f"observation: {observed}\ninfo: {_described(info)}"
        if frame is None:
            frame = _image_in(observation)
        if not isinstance(frame, np.ndarray):
            text = observed if frame is None else frame[:_LONGEST_TEXT]
            return Scene("", (), pictures.text_html(text.strip("\n")), details, self._note)
        is_exact = max(frame.shape[:2]) <= _LONGEST_EXACT_SIDE
        picture = pictures.data_uri(frame, is_exact=is_exact, longest_side=self._longest_side)
        return Scene(picture, frame.shape[:2], "", details, self._note)

    def drop_frames(self) -> None:
        """Frees the game's frames so far, and keeps no more."""
        if self._recorder is not None and self._keeps_frames:
            self._keeps_frames = False
            self._recorder.discard()
            self._note = "Memory is short, so this game's episode will have no frames."
        self.kept_bytes = 0

    def finish(self) -> tuple[Any, float | None]:
        """Returns the episode's `frames` and `fps`."""
        if self._recorder is None or not self._keeps_frames:
            return None, None
        return self._recorder.finish(), self._recorder.fps

    def _count(self, size: int) -> None:
        self.kept_bytes += size

    def _render(self) -> np.ndarray | str | None:
        if self._recorder is None or self._reader is None:
            return None
        try:
            return self._recorder.record() if self._keeps_frames else self._reader.read()
        except Exception as error:
            self.drop_frames()
            self._recorder = None
            self._note = f"Rendering failed, so the observation is shown. {_in_one_line(error)}"
            return None


def build_to_render(source: Any) -> Any:
    """Makes an env that renders pictures or text if it can. Call it only in a worker's own process."""
    # With these drivers pygame opens no window, and puts no icon in the Dock, whatever the env asks of it.
    os.environ.update(SDL_VIDEODRIVER="dummy", SDL_AUDIODRIVER="dummy")
    env = None
    # The env may take no `render_mode`. An error with any other cause comes again at the second try.
    with warnings.catch_warnings(), contextlib.suppress(Exception):
        warnings.filterwarnings("ignore", ".*render_mode")
        env = factories.build(source, render=True)
    if env is None:
        env = factories.build(source)
    if getattr(env, "render_mode", None) not in factories.RENDER_MODES:
        set_render_mode(env)
    return env


def set_render_mode(env: Any) -> None:
    """Has the worker's copy of an instance, or a factory's env, render to arrays instead of to nothing or a window."""
    layers = wrapper_chain(env)
    if isinstance(env, ParallelGame):
        layers += wrapper_chain(env.env)
    mode = factories.render_mode_for(layers[-1])
    is_offered = mode in (getattr(layers[-1], "metadata", None) or {}).get("render_modes", ())
    for layer in layers:
        is_settable = not isinstance(getattr(type(layer), "render_mode", None), property)
        if not is_settable or (layer is not layers[-1] and "render_mode" not in getattr(layer, "__dict__", ())):
            continue
        if is_offered:
            layer.render_mode = mode
        elif getattr(layer, "render_mode", None) == "human":
            layer.render_mode = None


def _in_one_line(error: Exception) -> str:
    text = f"{type(error).__name__}: {' '.join(str(error).split()):.300}"
    renders = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "render"]
    if renders:
        text += f" (line {renders[-1].lineno}, in render: {renders[-1].line})"
    return printable(text)


def _image_in(observation: Any) -> np.ndarray | None:
    """The first part of the observation that is plainly a picture. A small grid of bytes reads better as numbers."""
    for part in leaves_of(observation):
        if isinstance(part, np.ndarray) and part.dtype == np.uint8:
            image = part.squeeze()
            has_pixels = image.ndim == 2 or (image.ndim == 3 and image.shape[2] == 3)
            if has_pixels and min(image.shape[:2]) >= 24:
                return image
    return None


def _described(value: Any) -> str:
    if isinstance(value, Mapping):
        lines = "".join(f"\n{key}: {_described(part)}" for key, part in value.items())
        text = lines.replace("\n", "\n  ") or "{}"
    elif isinstance(value, tuple):
        text = f"({', '.join(map(_described, value))})"
    elif isinstance(value, np.ndarray):
        text = np.array2string(value, precision=3, suppress_small=True, floatmode="fixed", sign=" ", threshold=400)
        if value.ndim > 1:
            text = f"\n{text}"
    else:
        text = str(value)
    return printable(text[:_LONGEST_TEXT])
