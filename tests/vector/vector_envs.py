"""Envs for the vector tests, and a strict comparison of what vector envs return."""

import copy
import os
import time

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Counter(gym.Env):
    """Shows [step, action, episode] in one reused array, and reuses its info dict. Some actions make it misbehave."""

    RAISE, SLOW, HANG, EXIT, PRINT, SLOW_END = range(10, 16)
    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}

    def __init__(self, length=3, render_mode=None):
        self.observation_space = spaces.Box(0, 1e6, (3,), np.float32)
        self.action_space = spaces.Discrete(20)
        self.length, self.render_mode, self.gain = length, render_mode, 1.0
        self.shown, self.info, self.episode = np.zeros(3, np.float32), {}, 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.options = copy.deepcopy(options)
        if options:
            time.sleep(options.pop("sleep", 0))
        self.episode += 1
        self.shown[:] = 0, 0, self.episode
        self.info["t"] = 0
        return self.shown, self.info

    def step(self, action):
        if action == self.RAISE:
            raise KeyError("no such move")
        if action in (self.SLOW, self.SLOW_END, self.HANG):
            time.sleep(3600 if action == self.HANG else 0.3)
        if action == self.EXIT:
            os._exit(7)
        if action == self.PRINT:
            print("hello from an env")
        self.shown[:2] = self.shown[0] + 1, action
        self.info["t"] = int(self.shown[0])
        return self.shown, self.gain, self.shown[0] >= self.length or action == self.SLOW_END, False, self.info

    def render(self):
        return np.full((4, 6, 3), self.shown[0], np.uint8)

    def apply(self, function, *args, **kwargs):
        return function(self, *args, **kwargs)


class Sampler(gym.Env):
    """Everything that it gives depends on its seed and on every action so far, types included."""

    def __init__(self, observation_space, action_space, infos):
        self.observation_space, self.action_space = copy.deepcopy(observation_space), copy.deepcopy(action_space)
        self.infos, self.gain = infos, 1.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.took = None
        return self._observe(), self._info() | ({"option": options["x"]} if options else {})

    def step(self, action):
        self.took = action
        self.np_random.random(sum(repr(action).encode()) % 17)
        draw = self.np_random.random(3)
        reward = [float, np.float32, int][int(draw[0] * 30) % 3](draw[0] * 10 * self.gain)
        return self._observe(), reward, draw[1] < 0.25, bool(draw[2] < 0.15), self._info()

    def _observe(self):
        self.observation_space.seed(int(self.np_random.integers(1 << 30)))
        return self.observation_space.sample()

    def _info(self):
        x = self.np_random.random()
        if self.infos == "none":
            return {}
        info = {"x": x, "small": np.float32(x), "count": int(x * 9), "odd": x < 0.5, "byte": np.uint8(x * 200)}
        if self.infos == "numbers":
            return info
        info |= {"word": str(x), "array": np.full((2, 2), x), "nested": {"y": x, "deep": {"z": [x]}}, "b": np.bool_(x)}
        return {key: value for key, value in info.items() if self.np_random.random() < 0.5}


def assert_same(ours, theirs, where="result"):
    """Equal in value, type, dtype and order of keys."""
    assert type(ours) is type(theirs), f"{where}: {ours!r} against {theirs!r}"
    if isinstance(ours, dict):
        assert list(ours) == list(theirs), where
        for key in ours:
            assert_same(ours[key], theirs[key], f"{where}[{key!r}]")
    elif isinstance(ours, tuple | list) or (isinstance(ours, np.ndarray) and ours.dtype == object):
        assert getattr(ours, "dtype", None) == getattr(theirs, "dtype", None), where
        for index, pair in enumerate(zip(ours, theirs, strict=True)):
            assert_same(*pair, f"{where}[{index}]")
    else:
        np.testing.assert_array_equal(ours, theirs, where, strict=True)
