"""`ppo` as it runs by default, against itself with `jit_compile=False`, for networks that XLA suits and doesn't."""

import _thread
import contextlib
import signal
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium as gym
import keras
import numpy as np
from gymnasium import spaces
from keras import layers

import nbrollout as nbr
from benchmarks.harness import Row
from benchmarks.learn import keras_mlp

_STOP_SECONDS = 2.0


class Noise(gym.Env):
    """Costs next to nothing, so that the time is the learner's."""

    action_space = spaces.Discrete(4)

    def __init__(self, observation_space: gym.Space) -> None:
        self.observation_space = observation_space

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.observation = self.observation_space.sample()
        return self.observation, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        return self.observation, float(action == 0), self.np_random.random() < 0.05, False, {}


def dict_with_image() -> tuple[Any, Any]:
    image, vector = keras.Input((10, 10, 3), name="image"), keras.Input((3,), name="vector")
    pixels = layers.Flatten()(layers.Conv2D(16, 3, activation="relu")(image / 255))
    net = keras.Model([image, vector], layers.Dense(4)(layers.Concatenate()([pixels, vector])))
    return Noise(spaces.Dict(image=spaces.Box(0, 255, (10, 10, 3), np.uint8), vector=spaces.Box(-1, 1, (3,)))), net


def large_image() -> tuple[Any, Any]:
    convolutions = [layers.Conv2D(16, 8, 4, activation="relu"), layers.Conv2D(32, 4, 2, activation="relu")]
    net = keras.Sequential(
        [keras.Input((64, 64, 3)), layers.Rescaling(1 / 255), *convolutions, layers.Flatten(), layers.Dense(4)]
    )
    return Noise(spaces.Box(0, 255, (64, 64, 3), np.uint8)), net


CASES: dict[str, Callable[[], tuple[Any, Any]]] = {
    "64×64 MLP, CartPole-v1": lambda: ("CartPole-v1", keras_mlp(4, 2, 0)),
    "`Embedding`, FrozenLake-v1": lambda: (
        "FrozenLake-v1",
        keras.Sequential([keras.Input((), dtype="int32"), layers.Embedding(16, 32), layers.Dense(4)]),
    ),
    "LSTM over 8 frames": lambda: (
        Noise(spaces.Box(-1, 1, (8, 4))),
        keras.Sequential([keras.Input((8, 4)), layers.LSTM(32), layers.Dense(4)]),
    ),
    "Dict with a 10×10×3 image": dict_with_image,
    "CNN over 64×64×3": large_image,
}


def train(case: str, updates: int, **options: Any) -> Any:
    env, net = CASES[case]()
    with nbr.RolloutPool(env, nbr.Categorical(net), seed=0) as pool:
        return nbr.learn.ppo(pool, total_steps=2048 * updates, progress=False, **options)


def seconds_to_stop(case: str, after: float) -> float:
    """From an interrupt that comes `after` seconds into a run, to the run's end."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell starts background jobs with it ignored.
    env, net = CASES[case]()
    with nbr.RolloutPool(env, nbr.Categorical(net), seed=0) as pool:
        pool.policy.critic = nbr.learn.make_critic(pool)
        pool.collect(1)
        due = time.monotonic() + after
        threading.Timer(after, _thread.interrupt_main).start()
        with contextlib.suppress(KeyboardInterrupt):
            nbr.learn.ppo(pool, total_steps=10**9, progress=False)
        return time.monotonic() - due


def rows(quick: bool) -> Iterator[Row]:
    for case in CASES:
        runs: dict[bool, list[np.ndarray]] = {True: [], False: []}
        for _ in range(1 if quick else 2):
            for jit_compile, found in runs.items():
                found.append(np.diff([0, *train(case, 4, jit_compile=jit_compile)["seconds"]]))
        ours, plain = (float(np.median([each[1:] for each in found])) for found in runs.values())
        first, plain_first = (statistics.median(each[0] for each in found) for found in runs.values())
        others = {"the first update": first, "the first with `jit_compile=False`": plain_first}
        yield Row(
            f"a `ppo` update, {case}", "s", ours, "`jit_compile=False`", plain, plain / ours, 0.8, 1, others=others
        )
    slowest = max(seconds_to_stop(case, after) for case in list(CASES)[-2:] for after in (1, 2, 4, 8))
    yield Row("Stop during `ppo`", "s", slowest, "the limit", _STOP_SECONDS, slowest / _STOP_SECONDS, 1, None, True)
