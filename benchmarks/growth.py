"""Time and memory at ten times the size of a job. Memory is the peak that the call allocates, workers included."""

import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

import nbrollout as nbr
from benchmarks import setups
from benchmarks.harness import Row, race, rate


class Pictures(gym.Env):
    action_space = gym.spaces.Discrete(2)

    def __init__(self, rows: int) -> None:
        self.observation_space = gym.spaces.Box(0, 255, (rows, 84), np.uint8)
        self.picture = self.observation_space.sample()

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict]:
        return self.picture, {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict]:
        return self.picture, 0.0, False, False, {}


def job(grown: str, times: int, backend: str) -> Callable[[], Any]:
    steps, envs, candidates, size = (times if grown == name else 1 for name in GROWN)
    if grown == "candidates":
        head = nbr.Gaussian(setups.mlp(3, 32, 1))
        population = np.random.default_rng(0).normal(size=(100 * candidates, len(head.get_flat())))
        return partial(nbr.RolloutPool("Pendulum-v1", head, backend=backend).evaluate, population, max_steps=100)
    if grown == "observation size":
        pool = nbr.RolloutPool(partial(Pictures, 84 * size), backend=backend)
    else:
        pool = nbr.RolloutPool(
            "CartPole-v1", nbr.Categorical(setups.mlp(4, 64, 2)), num_envs=64 * envs, backend=backend
        )
    return lambda: pool.collect(128 * steps).next_observations


GROWN = ("steps", "envs", "candidates", "observation size")


def peak_megabytes(work: Callable[[], Any]) -> float:
    """The median of three, since now and then the interpreter grows a table of its own by megabytes."""

    def traced() -> float:
        tracemalloc.start()
        try:
            work()
            return tracemalloc.get_traced_memory()[1] / 1e6
        finally:
            tracemalloc.stop()

    work()
    return race({"peak": traced}, 3)["peak"]


def rows(quick: bool) -> Iterator[Row]:
    for grown in GROWN:
        rates = race({str(times): rate(job(grown, times, "auto"), 1) for times in (1, 10)}, 3 if quick else 15)
        small, large = 1000 / rates["1"], 1000 / rates["10"]
        yield Row(f"10× the {grown}: time", "ms", large, "usual size", small, large / small, 11, None, True)
        # Inline, one tracer sees the workers' allocations too.
        small, large = (peak_megabytes(job(grown, times, "inline")) for times in (1, 10))
        yield Row(f"10× the {grown}: memory", "MB", large, "usual size", small, large / small, 11, None, True)
