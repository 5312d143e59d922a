import base64
import io
import re
import sys

import numpy as np
import pytest
from fake_reports import HOSTILE
from PIL import Image, ImageSequence

import nbrollout as nbr
from nbrollout.display import gif, pictures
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


def episode_of(frames):
    steps = len(frames) - 1
    return nbr.Episode(np.zeros(steps + 1), np.zeros(steps), np.ones(steps), True, False, 0, frames, 12.5)


def test_a_video_of_odd_size_has_every_frame_at_the_right_speed(tmp_path):
    ffmpeg = pytest.importorskip("imageio_ffmpeg")
    frames = np.zeros((9, 33, 45, 3), np.uint8) + np.uint8([[[[20 * n, 128, 250 - 20 * n]]] for n in range(9)])
    episode_of(frames).save_video(tmp_path / "-a b é.mp4")
    about, *decoded = ffmpeg.read_frames(str(tmp_path / "-a b é.mp4"))
    assert (about["size"], about["fps"], about["codec"]) == ((46, 34), 12.5, "h264")
    decoded = np.frombuffer(b"".join(decoded), np.uint8).reshape(9, 34, 46, 3)
    np.testing.assert_allclose(decoded[:, :33, :45].astype(int), frames, atol=6)
    assert len(list(tmp_path.iterdir())) == 1


def test_a_video_is_refused_under_another_name_or_without_the_extra(tmp_path, monkeypatch):
    with pytest.raises(ValueError, match=r"Name the file 'a\.mp4'"):
        episode_of(sweep(2)).save_video(tmp_path / "a.gif")
    monkeypatch.setitem(sys.modules, "imageio_ffmpeg", None)
    with pytest.raises(ImportError, match=r'imageio_ffmpeg.*pip install "\.\[video\]"'):
        episode_of(sweep(2)).save_video(tmp_path / "a.mp4")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("is_exact", [True, False])
def test_a_picture_for_the_browser_shows_the_frame(is_exact):
    frame = np.zeros((40, 60, 3), np.uint8) + np.uint8([200, 100, 0])
    kind, data = re.fullmatch("data:(.+);base64,(.+)", pictures.data_uri(frame, is_exact=is_exact)).groups()
    image = Image.open(io.BytesIO(base64.b64decode(data)))
    assert image.get_format_mimetype() == kind
    np.testing.assert_allclose(np.asarray(image.convert("RGB"), int), frame, atol=0 if is_exact else 3)
