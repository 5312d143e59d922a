"""Time and memory at ten times the size of a job. Memory is the peak that the call allocates, workers included."""

import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
import pettingzoo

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


class Crowd(pettingzoo.ParallelEnv):
    """A game that does nothing, so that all of the time is the pool's."""

    def __init__(self, agents: int) -> None:
        self.possible_agents = [f"agent_{number}" for number in range(agents)]
        self.spaces = gym.spaces.Box(0, 1, (4,)), gym.spaces.Discrete(2)

    def observation_space(self, agent: str) -> gym.Space:
        return self.spaces[0]

    def action_space(self, agent: str) -> gym.Space:
        return self.spaces[1]

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict, dict]:
        self.agents = list(self.possible_agents)
        return dict.fromkeys(self.agents, np.zeros(4, np.float32)), {agent: {} for agent in self.agents}

    def step(self, actions: dict) -> tuple[dict, ...]:
        values = np.zeros(4, np.float32), 0.0, False, False
        return *[dict.fromkeys(self.agents, value) for value in values], {agent: {} for agent in self.agents}


def fill_and_sample(batch: nbr.Batch, batches: int) -> None:
    buffer, rng = nbr.learn.ReplayBuffer(batches * batch.rewards.size), np.random.default_rng(0)
    for _ in range(batches):
        buffer.add(batch)
        buffer.sample(256, rng, n_step=3)


def job(grown: str, times: int, backend: str) -> Callable[[], Any]:
    steps, envs, candidates, size, agents, capacity = (times if grown == name else 1 for name in GROWN)
    if grown == "replay buffer":
        with nbr.RolloutPool("CartPole-v1", seed=0, backend="inline") as pool:
            return partial(fill_and_sample, pool.collect(128), 100 * capacity)
    if grown == "candidates":
        head = nbr.Gaussian(setups.mlp(3, 32, 1))
        population = np.random.default_rng(0).normal(size=(100 * candidates, len(head.get_flat())))
        return partial(nbr.RolloutPool("Pendulum-v1", head, backend=backend).evaluate, population, max_steps=100)
    if grown == "observation size":
        pool = nbr.RolloutPool(partial(Pictures, 84 * size), backend=backend)
    elif grown == "agents":
        game = nbr.MultiAgent(partial(Crowd, 8 * agents))
        pool = nbr.RolloutPool(game, nbr.Categorical(setups.mlp(4, 64, 2)), backend=backend)
    else:
        pool = nbr.RolloutPool(
            "CartPole-v1", nbr.Categorical(setups.mlp(4, 64, 2)), num_envs=64 * envs, backend=backend
        )
    return lambda: pool.collect(128 * steps).next_observations


GROWN = ("steps", "envs", "candidates", "observation size", "agents", "replay buffer")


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
