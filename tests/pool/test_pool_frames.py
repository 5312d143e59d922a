"""What `render=True` makes of an env's frames, and the memory that they take."""

import json
import os
import pickle
import subprocess
import sys
import tracemalloc

import gymnasium as gym
import numpy as np
import psutil
import pytest
from pool_envs import Counter, inline, same

import nbrollout as nbr
from nbrollout.runtime import resources


class Shows(Counter):
    render_mode = "rgb_array"

    def __init__(self, *frames, last=1):
        super().__init__(last)
        self.frames = frames

    def render(self):
        return self.frames[int(self.array[0]) % len(self.frames)]


def filmed(*frames):
    return inline(lambda: Shows(*frames)).episodes(1, render=True)[0]


def image(pixel, dtype=None):
    return np.full((5, 6, *np.shape(pixel)), pixel, dtype)


@pytest.mark.parametrize(
    ("frame", "pixel"),
    [
        (image([0.0, 0.2, 1.0]), [0, 51, 255]),
        (image([-0.01, 0.2, 1.01], np.float16), [0, 51, 255]),
        (image([0, 50.6, 255], np.float32), [0, 51, 255]),
        (image([0, 1, 255], np.int64), [0, 1, 255]),
        (image([0, 1, 1], np.uint16), [0, 1, 1]),
        (image([1, 2, 3, 255], np.uint8), [1, 2, 3]),
        (image([0.0, 0.2, 1.0, 1.0]), [0, 51, 255]),
        (image(7, np.uint8), [7, 7, 7]),
        (image([0.2]), [51, 51, 51]),
        (image(True), [255, 255, 255]),
        (image([1, 2, 3]).tolist(), [1, 2, 3]),
        (np.asfortranarray(image([1, 2, 3], np.uint8)), [1, 2, 3]),
    ],
)
def test_any_usual_image_becomes_rgb_bytes(frame, pixel):
    episode = filmed(frame)
    assert same(episode.frames, np.stack([image(pixel, np.uint8)] * 2)) and episode.frames.flags.writeable
    assert "data:image/gif" in episode._repr_html_()


@pytest.mark.parametrize("levels", [(1, 200), (200, 1)])
def test_a_dark_frame_among_floats_up_to_255_stays_dark(levels):
    assert filmed(*[image(level, float) for level in levels]).frames[:, 0, 0, 0].tolist() == list(levels)


@pytest.mark.parametrize(
    ("frames", "text"),
    [
        ([image(np.nan)], "frame with NaN"),
        ([image(np.inf)], "values from inf"),
        ([image([-1.0, 0, 1])], "values from -1 to 1"),
        ([image(256)], "values from 256"),
        ([None], "gave None"),
        (["a board"], "gave 'a board'"),
        ([[[1], [1, 2]]], r"gave \[\[1\], "),
        ([np.zeros((3, 8, 8))], r"shape \(3, 8, 8\)"),
        ([np.zeros((4, 4)), np.zeros((4, 5))], "Keep to one size"),
    ],
)
def test_what_is_no_image_is_named(frames, text):
    with pytest.raises(nbr.WorkerError, match=text):
        filmed(*frames)


def test_frames_of_noise_arrive_unchanged():
    frames = np.random.default_rng(0).integers(256, size=(2, 300, 200, 3), dtype=np.uint8)
    assert same(filmed(*frames).frames, frames)


def noise(*shape):
    return np.random.default_rng(0).integers(256, size=shape, dtype=np.uint8)


KEYS = [
    *(0, -1, np.int64(2), np.s_[:], np.s_[::-2], np.s_[9:], np.s_[1, 2], np.s_[1, 2, 3, 0], np.s_[:, 0, 0, 0]),
    *(np.s_[..., ::-1], np.s_[...], np.s_[None], np.s_[:, None, 1], np.s_[..., 1, 2, 3, 0], np.s_[1:, ..., 0], ()),
    *([0, 3], [], np.arange(4) > 1, np.s_[[0, 1], [2, 3]], np.s_[1, :, [0, 2]], noise(4, 5, 6, 3) > 99, np.array(1)),
]


def test_packed_frames_are_read_and_written_as_the_array_is():
    array = noise(4, 5, 6, 3)
    frames = inline(lambda: Shows(*array, last=3)).episodes(1, render=True)[0].frames
    for number, key in enumerate(KEYS):
        np.testing.assert_array_equal(frames[key], array[key], strict=True, err_msg=str(key))
        frames[key] = array[key] = array[key] // 2 + number
        np.testing.assert_array_equal(frames, array, strict=True, err_msg=str(key))
    frames //= 2
    array //= 2
    uses = [np.stack, list, np.mean, lambda x: x / 255, lambda x: x == x[0], lambda x: x.transpose(0, 3, 1, 2)]
    uses += [
        lambda x: np.concatenate([x, x]),
        lambda x: list(reversed(x)),
        lambda x: x.astype("f4"),
        lambda x: x.nbytes,
    ]
    for use in uses:
        np.testing.assert_array_equal(use(frames), use(array), strict=True)
    with pytest.raises(IndexError):
        frames[4]


def test_what_is_drawn_on_a_frame_stays_in_the_episode():
    episode = filmed(image([1, 2, 3], np.uint8))
    for frame in episode.frames[:1]:
        frame[0] = 9
    del frame
    corner = episode.frames[1][:1, :1]
    corner[:] = 7
    assert pickle.loads(pickle.dumps(episode)).frames[:, 0, 0, 0].tolist() == [9, 7]


@pytest.mark.slow
def test_a_cartpole_episode_stays_under_three_megabytes_wherever_it_goes(tmp_path):
    balance = nbr.Unbatched(lambda observation: int(observation @ [0.1, 0.5, 5, 1] > 0))
    with nbr.RolloutPool("CartPole-v1", balance, num_envs=1, seed=0, backend="inline") as pool:
        pool.episodes(1, render=True, max_steps=1).save(tmp_path / "a.zip")
        tracemalloc.start()
        try:
            episodes = pool.episodes(1, render=True)
            held = tracemalloc.get_traced_memory()[0]
            (pickle.loads(pickle.dumps(episodes))[:1] + episodes[1:]).save(tmp_path / "a.zip")
            frames = nbr.Episodes.load(tmp_path / "a.zip")[0].frames[1:]
            last = frames[-1]
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert frames.shape == (500, 400, 600, 3) and held < 3e6 and peak < 15e6, (held, peak)
    env = gym.make("CartPole-v1", render_mode="rgb_array")
    env.reset(seed=episodes[0].seed)
    for action in episodes[0].actions:
        env.step(action)
    assert same(last, env.render())


class Writes(Counter):
    metadata = {"render_modes": ["human", "ansi"]}

    def __init__(self, render_mode=None):
        super().__init__(2)
        self.render_mode = render_mode

    def render(self):
        return f"at {int(self.array[0])}" if self.render_mode == "ansi" else None


WRITES = gym.envs.registration.EnvSpec("Writes-v0", Writes, disable_env_checker=True)


@pytest.mark.parametrize("env", [Writes, WRITES, lambda: Writes("ansi")])
def test_an_env_that_renders_only_text_gives_text_frames(env, tmp_path):
    inline(env).episodes(1, render=True).save(tmp_path / "a.zip")
    (episode,) = episodes = nbr.Episodes.load(tmp_path / "a.zip")
    assert episode.frames == ["at 0", "at 1", "at 2"] and "2 steps" in episode._repr_html_() and episodes._repr_html_()
    with pytest.raises(ValueError, match="only text"):
        episode.save_gif(tmp_path / "a.gif")


def test_episodes_that_fit_only_one_at_a_time_are_played_so_and_beyond_that_the_frames_are_named(monkeypatch):
    with inline(lambda: Shows(noise(256, 342, 3), last=9), backend="spawn", num_workers=2) as pool:
        monkeypatch.setattr(resources, "memory", lambda *_: resources.Memory(24 << 20, "machine", 24 << 20))
        assert [len(each.frames) for each in pool.episodes(4, render=True)] == [10] * 4
        with pytest.raises(ValueError, match=r"The frames of the episode .* each takes 257 KiB"):
            pool.episodes(9, render=True)
        assert len(pool.partial) == 6


ON_A_SMALL_HUB = """
import json, sys, threading, time, warnings, psutil, nbrollout as nbr
warnings.simplefilter("error", nbr.WorkerWarning)
workers, count, with_keras = map(int, sys.argv[1:])
policy = nbr.Unbatched(lambda observation: int(observation @ [0.1, 0.5, 5, 1] > 0))
if with_keras:
    import keras, numpy as np
    net = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2, use_bias=False)])
    net.set_weights([np.array([[0, 0.1], [0, 0.5], [0, 5], [0, 1]])])
    policy = net
pool, peak = nbr.RolloutPool("CartPole-v1", policy, num_workers=workers, seed=0, progress=False), 0
processes = [psutil.Process(), *[psutil.Process(worker.pid) for worker in pool.workers]]
def watch():
    global peak
    while not time.sleep(0.01):
        peak = max(peak, sum(each.memory_info().rss for each in processes))
threading.Thread(target=watch, daemon=True).start()
episodes = pool.episodes(count, render=True)
pool.collect(1)
is_gif = "data:image/gif" in episodes[0]._repr_html_()
print(json.dumps([[len(each.frames) for each in episodes], is_gif, peak]))
"""


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.skipif(psutil.virtual_memory().available < 3 << 30, reason="needs 2 GB of free memory")
@pytest.mark.parametrize(("workers", "count", "with_keras"), [(1, 1, 0), (2, 2, 1)])
def test_whole_cartpole_episodes_are_rendered_within_two_gigabytes(workers, count, with_keras):
    command = [sys.executable, "-c", ON_A_SMALL_HUB, *map(str, (workers, count, with_keras))]
    done = subprocess.run(command, env=os.environ | {"MEM_LIMIT": "2G"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    lengths, is_gif, peak = json.loads(done.stdout.splitlines()[-1])
    assert lengths == [501] * count and is_gif and peak < 2 << 30
