import base64
import io
import re

import numpy as np
import pytest
from fake_reports import HOSTILE
from PIL import Image, ImageSequence

from nbrollout.display import gif
from nbrollout.display.gif import animation_html, to_gif


def sweep(count):
    frames = np.zeros((count, 8, count, 3), np.uint8)
    frames[np.arange(count), :, np.arange(count)] = (255, 0, 0)
    return frames


def played(gif):
    """The frames, and the seconds that they last."""
    frames = [frame.convert("RGB") for frame in ImageSequence.Iterator(Image.open(io.BytesIO(gif)))]
    return np.stack(frames), sum(frame.info["duration"] for frame in frames) / 1000


@pytest.mark.parametrize(("count", "fps"), [(1, 10), (30, 30), (50, 50)])
def test_gif_holds_every_frame_at_the_right_speed(count, fps):
    frames, seconds = played(to_gif(sweep(count), fps))
    np.testing.assert_array_equal(frames, sweep(count))
    assert seconds == pytest.approx(count / fps)


def test_gif_faster_than_browsers_play_drops_frames_to_keep_time():
    frames, seconds = played(to_gif(sweep(100), 200))
    assert (len(frames), seconds) == (25, 0.5)
    np.testing.assert_array_equal(frames[-1], sweep(100)[-1])


def test_heavy_inline_animation_is_cut_to_size_and_lasts_as_long(monkeypatch):
    monkeypatch.setattr(gif, "_INLINE_BYTES", 50_000)
    noise = np.random.default_rng(0).integers(0, 256, (60, 64, 64, 3), np.uint8)
    html = animation_html(noise, 20, HOSTILE)
    data = base64.b64decode(re.search(r'base64,([^"]+)', html)[1])
    assert len(data) <= 50_000 and played(data)[1] == pytest.approx(3)
    assert html.count("<img") == 1 and "<script" not in html


@pytest.mark.parametrize(
    ("frames", "fps", "said"),
    [(sweep(2) / 255, 10, "uint8"), (sweep(2)[0], 10, "shape"), (sweep(2)[:0], 10, "non-empty"), (sweep(2), 0, "fps")],
)
def test_bad_frames_or_speed_are_refused(frames, fps, said):
    with pytest.raises(ValueError, match=said):
        to_gif(frames, fps)
