"""Encodes rendered frames as a GIF, without ffmpeg or a screen."""

import base64
import io
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from nbrollout.core.frames import PackedFrames, is_video
from nbrollout.display.markup import escape, literal
from nbrollout.files.archive import AnyPath, replacing

Video = PackedFrames | np.ndarray

# GIF delays are whole hundredths of a second, and browsers play anything under two of them as ten.
_FASTEST = 50.0
_LONGEST_DELAY = 65_535
_INLINE_FRAMES = 500
_INLINE_SIDE = 480
_INLINE_BYTES = 2_000_000
_MOST_ANIMATIONS = 4


def to_gif(frames: Video, fps: float) -> bytes:
    """Encodes uint8 frames of shape `[time, height, width, 3]` as a looping GIF. Above 50 fps it drops frames."""
    frames = checked_video(frames, fps)
    return _encode(frames, fps, len(frames), max(frames.shape[1:3]))


def save_gif(path: AnyPath, frames: Video, fps: float) -> None:
    """Writes `to_gif`'s bytes, unless the name promises another format. After an error, `path` is as it was."""
    check_suffix(path, ".gif", "save_gif writes a GIF")
    gif = to_gif(frames, fps)
    with replacing(path) as file:
        file.write(gif)


def check_suffix(path: AnyPath, expected: str, what: str) -> None:
    """Refuses a name that promises another format. It may have no ending, or a number as "rate_0.5" has."""
    suffix = Path(path).suffix
    if suffix.lower() != expected and any(map(str.isalpha, suffix)):
        name = Path(path).with_suffix(expected).name
        raise ValueError(f"{what}, which no program would open as {suffix}. Name the file {name!r}.")


def animations_html(films: Sequence[tuple[Video, float, str]]) -> str:
    """Returns the first few of some animations side by side. Each is given as its frames, their rate and a caption."""
    shown = films[:_MOST_ANIMATIONS]
    pictures = "".join(animation_html(*film, among=len(shown)) for film in shown)
    html = f'<div style="display:flex;flex-wrap:wrap;column-gap:12px;row-gap:8px">{pictures}</div>'
    if len(films) > len(shown):
        note = f"These are the first {len(shown)} of {len(films):,}. To watch another, show it by its index."
        html += f'<div style="font-size:12px;opacity:0.7;padding-top:6px">{note}</div>'
    return html


def animation_html(
    frames: Video, fps: float, caption: str, *, among: int = 1, most_frames: int = _INLINE_FRAMES
) -> str:
    """Returns HTML with an embedded GIF. A large one loses frames and pixels to fit 2 MB, but lasts just as long.

    One that is `among` several is drawn smaller, and shares the 2 MB with the others.
    """
    most_bytes = _INLINE_BYTES // among
    most_side = _INLINE_SIDE if among == 1 else _INLINE_SIDE * 2 // 3
    frames = checked_video(frames, fps)
    height, width = frames.shape[1:3]
    count = min(len(frames), most_frames)
    side = min(max(height, width), most_side)
    shown_width = max(1, round(width * max(side, 240) / max(height, width)))

    # The size is first estimated from a few frames, which saves encoding a large episode twice.
    trial = frames[:: max(1, len(frames) // 8)]
    size = len(_encode(trial, 1, len(trial), side)) * count / len(trial)
    while True:
        if size > most_bytes:
            shrink = (0.9 * most_bytes / size) ** (1 / 3)
            count = max(2, int(count * shrink))
            side = max(16, int(side * shrink))
        gif = _encode(frames, fps, count, side)
        size = len(gif)
        if size <= most_bytes:
            break
    return (
        f'<div><img src="data:image/gif;base64,{base64.b64encode(gif).decode()}" alt="{escape(caption)}" '
        f'width="{shown_width}" style="max-width:100%">'
        f'<div style="font-size:12px;opacity:0.7">{literal(caption)}</div></div>'
    )


def checked_video(frames: Video, fps: float) -> Video:
    frames = frames if isinstance(frames, PackedFrames) else np.asarray(frames)
    if not is_video(frames):
        raise ValueError(
            f"frames must be a non-empty uint8 array of shape [time, height, width, 3], as render_mode='rgb_array' "
            f"gives; got {frames.dtype} of shape {list(frames.shape)}."
        )
    if not 0 < fps < math.inf:
        raise ValueError(f"fps must be a positive number; got {fps!r}.")
    return frames


def _encode(frames: Video, fps: float, most: int, side: int) -> bytes:
    from PIL import Image

    seconds = len(frames) / fps
    count = max(1, min(len(frames), most, int(seconds * _FASTEST + 1e-6)))
    chosen = np.linspace(0, len(frames) - 1, count).round().astype(int)
    # The frames' start times are rounded, not their delays, so that rounding errors don't add up.
    moments = np.floor(np.linspace(0, seconds * 100, count + 1) + 0.5 + 1e-6)
    delays = np.diff(moments).clip(2, _LONGEST_DELAY).astype(int) * 10

    def picture(index: int) -> Image.Image:
        image = Image.fromarray(frames[index])
        image.thumbnail((side, side), Image.Resampling.BOX)
        return image.quantize(256, Image.Quantize.FASTOCTREE)

    file = io.BytesIO()
    rest = map(picture, chosen[1:])
    duration = delays.tolist() if count > 1 else int(delays[0])
    picture(chosen[0]).save(file, "GIF", save_all=True, append_images=rest, duration=duration, loop=0)
    return file.getvalue()
