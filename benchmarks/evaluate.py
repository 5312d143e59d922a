"""A generation of an evolution strategy, beside warm loky workers that keep the network and its `tf.function`."""

import functools
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import loky
import numpy as np

import nbrollout as nbr
from benchmarks import setups
from benchmarks.harness import Row, race, seconds
from nbrollout.runtime.resources import cpus

CANDIDATES, STEPS = 100, 100


@functools.cache
def peer_setup() -> tuple[Any, ...]:
    net = setups.mlp(3, 32, 1)
    return nbr.Gaussian(net), setups.sampling_function(net, is_discrete=False), gym.make("Pendulum-v1")


def peer_return(row: np.ndarray) -> float:
    head, sample, env = peer_setup()
    head.set_flat(row)
    observation, total = env.reset(seed=0)[0], 0.0
    for _ in range(STEPS):
        observation, reward, *_ = env.step(sample(observation[None])[0][0])
        total += reward
    return total


def rows(quick: bool) -> Iterator[Row]:
    head = nbr.Gaussian(setups.mlp(3, 32, 1))
    population = np.random.default_rng(0).normal(size=(CANDIDATES, len(head.get_flat())))
    with (
        nbr.RolloutPool("Pendulum-v1", head) as pool,
        nbr.RolloutPool("Pendulum-v1", nbr.Gaussian(nbr.NumpyMLP([3, 32, 32, 1]))) as plain,
        loky.ProcessPoolExecutor(cpus()) as workers,
    ):
        assert pool.dashboard is not None
        contenders = {
            "ours": lambda: seconds(lambda: pool.evaluate(population, max_steps=STEPS)),
            "NumpyMLP": lambda: seconds(lambda: plain.evaluate(population, max_steps=STEPS)),
            "loky": lambda: seconds(lambda: list(workers.map(peer_return, population, chunksize=5))),
        }
        race(contenders, 1)
        times = race(contenders, 3 if quick else 7)
    work = "`evaluate`, Pendulum-v1, 100 candidates × 100 steps, 32×32"
    own, peer = times["ours"], times["loky"]
    yield Row(work, "s", own, "warm loky", peer, peer / own, 15, 35, others={"with `NumpyMLP`": times["NumpyMLP"]})
