"""`collect` with a Keras policy, beside vector envs whose user calls the same network through a `tf.function`."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing
from functools import partial
from multiprocessing import get_context
from typing import Any

import envpool
import gymnasium as gym
import numpy as np

import nbrollout as nbr
from benchmarks import setups
from benchmarks.harness import Row, against_fastest, race, rate, seconds
from nbrollout.runtime.resources import cpus

STEPS = 128
PEERS = ["Sync", "Async", "EnvPool"]


def bare_steps_per_second(duration: float) -> float:
    env, count = gym.make("CartPole-v1"), 0
    actions = list(np.random.default_rng(0).integers(2, size=1000))
    env.reset(seed=0)
    began = time.perf_counter()
    while (elapsed := time.perf_counter() - began) < duration:
        for action in actions:
            _, _, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                env.reset()
        count += len(actions)
    return count / elapsed


def peers(held: ExitStack, make: Any, net: Any, count: int, names: list[str], steps: int = STEPS) -> dict[str, Any]:
    makers = {
        "Sync": lambda: gym.vector.SyncVectorEnv([make] * count),
        "Async": lambda: gym.vector.AsyncVectorEnv([make] * count, context="forkserver"),
        "EnvPool": lambda: envpool.make_gymnasium("CartPole-v1", num_envs=count),
    }
    with closing(make()) as env:
        sample = setups.sampling_function(net, is_discrete=isinstance(env.action_space, gym.spaces.Discrete))
    return {name: setups.vector_loop(held.enter_context(closing(makers[name]())), sample, steps) for name in names}


def ours(held: ExitStack, env: Any, policy: Any, count: int, steps: int = STEPS) -> Callable[[], Any]:
    pool = held.enter_context(nbr.RolloutPool(env, policy, num_envs=count, seed=0))
    assert pool.engine == "litert" and pool.dashboard is not None  # From here on, it is kept painted.
    return lambda: pool.collect(steps).next_observations


def cartpole(repeats: int) -> Iterator[Row]:
    net, make = setups.mlp(4, 64, 2), partial(gym.make, "CartPole-v1")
    with ExitStack() as held:
        loops = {"nbrollout": ours(held, "CartPole-v1", nbr.Categorical(net), 8), **peers(held, make, net, 8, PEERS)}
        rates = race({name: rate(loop, 8 * STEPS) for name, loop in loops.items()}, repeats)
        yield against_fastest("`collect`, CartPole-v1, 8 envs", rates, PEERS, 7, 10)
    with ExitStack() as held:
        batched = nbr.Batched(lambda n: gym.make_vec("CartPole-v1", n))
        loops = {
            "nbrollout": ours(held, "CartPole-v1", nbr.Categorical(net), 64),
            "Batched": ours(held, batched, nbr.Categorical(net), 64),
            **peers(held, make, net, 64, ["Sync", "EnvPool"]),
        }
        cores = held.enter_context(ProcessPoolExecutor(cpus(), get_context("spawn")))
        contenders = {name: rate(loop, 64 * STEPS) for name, loop in loops.items()}
        contenders["bare steps"] = lambda: sum(cores.map(bare_steps_per_second, [0.5] * cpus()))
        contenders["bare steps"]()
        rates = race(contenders, repeats)
        plain, work = (
            {name: rates[name] for name in ("nbrollout", "Sync", "EnvPool")},
            "`collect`, CartPole-v1, 64 envs",
        )
        yield against_fastest(work, plain, ["Sync"], 2.3, 4)
        limit = {name: rates[name] for name in ("nbrollout", "bare steps")}
        yield against_fastest(f"{work}, beside bare `env.step` on all cores", limit, ["bare steps"], 0.55, 0.85)
        native = {"nbrollout": rates["Batched"], "EnvPool": rates["EnvPool"]}
        yield against_fastest("`collect`, `Batched` NumPy CartPole, 64 envs", native, ["EnvPool"], 5, 10)


def with_new_weights(work: str, make: Any, head: Any, repeats: int) -> Row:
    def contender(loop: Callable[[], Any]) -> Callable[[], float]:
        def measure() -> float:
            spent = calls = 0.0
            while spent < 0.5:
                setups.nudge(head.net)
                spent, calls = spent + seconds(loop), calls + 1
            return calls * 8 * STEPS / spent

        loop()
        return measure

    with ExitStack() as held:
        loops = {"nbrollout": ours(held, make, head, 8), **peers(held, make, head.net, 8, PEERS[:2])}
        rates = race({name: contender(loop) for name, loop in loops.items()}, repeats)
    return against_fastest(f"`collect`, {work}, 8 envs, new weights each call", rates, PEERS[:2], 1.5, 2)


def rows(quick: bool) -> Iterator[Row]:
    repeats = 3 if quick else 7
    yield from cartpole(3 * repeats)
    cheetah = partial(gym.make, "HalfCheetah-v5")
    yield with_new_weights("HalfCheetah-v5, 256×256", cheetah, nbr.Gaussian(setups.mlp(17, 256, 6)), repeats)
    yield with_new_weights("Seaquest, Atari CNN", setups.seaquest, nbr.Categorical(setups.atari_cnn(18)), repeats)
