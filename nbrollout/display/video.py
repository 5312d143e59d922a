"""Writes rendered frames as an mp4 video, with the ffmpeg that the package imageio-ffmpeg brings."""

import contextlib
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from nbrollout.display.gif import Video, check_suffix, checked_video
from nbrollout.errors import import_extra
from nbrollout.files.archive import AnyPath, replacing


def save_video(path: AnyPath, frames: Video, fps: float) -> None:
    """Writes H.264 in the form that browsers and slide shows play. After an error, `path` is as it was."""
    check_suffix(path, ".mp4", "save_video writes mp4")
    frames = checked_video(frames, fps)
    ffmpeg = import_extra("imageio_ffmpeg", "video", "save_video")
    with replacing(path) as file, tempfile.TemporaryDirectory() as folder:
        draft = Path(folder, "video.mp4")
        _encode(ffmpeg.get_ffmpeg_exe(), frames, float(fps), draft)
        with draft.open("rb") as video:
            shutil.copyfileobj(video, file)


def _encode(ffmpeg: str, frames: Video, fps: float, target: Path) -> None:
    """Runs ffmpeg itself, because imageio-ffmpeg's writer rounds the rate and ignores a failure at the end."""
    height, width = frames.shape[1:3]
    # This format stores one colour for each 2 × 2 pixels, so an odd size gets its last row or column twice.
    padding = ((0, height % 2), (0, width % 2), (0, 0))
    size = f"{width + width % 2}x{height + height % 2}"
    source = ["-f", "rawvideo", "-pix_fmt", "rgb24", "-s", size, "-framerate", repr(fps), "-i", "-"]
    encoding = ["-c:v", "libx264", "-preset", "veryfast", "-crf", "18", "-pix_fmt", "yuv420p"]
    command = [ffmpeg, "-loglevel", "error", *source, *encoding, "-movflags", "+faststart", str(target)]
    log = target.with_suffix(".log")
    with (
        log.open("wb") as errors,
        # If ffmpeg fails, writing to it fails too, and its log has the reason.
        contextlib.suppress(BrokenPipeError),
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=errors, stderr=errors) as process,
    ):
        assert process.stdin is not None
        for frame in frames:
            process.stdin.write(np.pad(frame, padding, "edge").tobytes())
    if process.wait():
        raise OSError(f"ffmpeg could not write the video: {log.read_text(errors='replace')[-500:].strip()}")
