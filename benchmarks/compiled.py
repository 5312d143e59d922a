"""Compiled envs against gymnax and rejax, which run in venvs of their own."""

import random
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

import nbrollout as nbr
from benchmarks import setups
from benchmarks.harness import Row, peer_process, race, rate, seconds
from benchmarks.learn import keras_mlp
from benchmarks.peers import python_with

PEER_SCRIPT = Path(__file__).with_name("jax_peers.py")
STEPS = 128
TARGETS = {"CartPole-v1": (1.1, 1.2, 1.7), "Pendulum-v1": (0.8, 1.1, 1.7)}


def jax_peer(peer: str, size: int, env: str = "CartPole-v1") -> AbstractContextManager[Callable[[], float]]:
    return peer_process([python_with(peer), PEER_SCRIPT, peer, str(size), env])


def collecting_rate(pool: nbr.RolloutPool) -> Callable[[], float]:
    """Steps a second, with new weights at each call. The time that changing them takes is left out."""
    assert pool.compiled
    pool.collect(STEPS)

    def measure() -> float:
        spent = 0.0
        calls = 0
        while spent < 0.25:
            setups.nudge(pool.policy.net)
            spent += seconds(partial(pool.collect, STEPS))
            calls += 1
        return calls * STEPS * pool.num_envs / spent

    return measure


def collecting(repeats: int) -> Iterator[Row]:
    heads = {"CartPole-v1": nbr.Categorical(setups.mlp(4, 64, 2)), "Pendulum-v1": nbr.Gaussian(setups.mlp(3, 64, 1))}
    for env, head in heads.items():
        for envs, must, goal in zip((8, 64, 1024), TARGETS[env], (2, 3, 4)):
            with (
                nbr.RolloutPool(nbr.compiled(env), head, num_envs=envs) as pool,
                nbr.RolloutPool(nbr.compiled(env), head, num_envs=envs, num_workers=1) as single,
                jax_peer("gymnax", envs, env) as peer,
            ):
                contenders = {"ours": collecting_rate(pool), "gymnax": peer, "single": collecting_rate(single)}
                ours, theirs, with_one = race(contenders, repeats).values()
            work = f"`collect({STEPS})`, {envs:,} × compiled {env}"
            others = {"with `num_workers=1`": with_one}
            yield Row(work, "steps/s", ours, "gymnax", theirs, ours / theirs, must, goal, others=others)


def with_options(repeats: int) -> Iterator[Row]:
    class Masked(type(nbr.compiled("CartPole-v1"))):  # type: ignore[misc]
        def legal(self, out: np.ndarray) -> None:
            out[:] = 1

    net = setups.mlp(4, 64, 2)
    normalize = nbr.RunningNorm()
    normalize.update(np.random.default_rng(0).normal(size=(100, 4)))
    heads = {
        "plain logits": nbr.Categorical(net),
        "a softmax": nbr.Categorical(setups.mlp(4, 64, 2, "softmax")),
        "`EpsilonGreedy`": nbr.EpsilonGreedy(net, 0.1),
        "`normalize=`": nbr.Categorical(net, normalize=normalize),
        "a mask": nbr.Categorical(net, mask="action_mask"),
    }
    for envs in (8, 64):
        with ExitStack() as held:
            contenders = {}
            for name, head in heads.items():
                env = partial(Masked, gym.spec("CartPole-v1"), None) if head.mask else nbr.compiled("CartPole-v1")
                contenders[name] = collecting_rate(held.enter_context(nbr.RolloutPool(env, head, num_envs=envs)))
            rates = race(contenders, repeats)
        plain = rates.pop("plain logits")
        for name, ours in rates.items():
            yield Row(f"{envs} × compiled CartPole, {name}", "steps/s", ours, "logits", plain, ours / plain, 0.8, 0.95)


def evaluating(repeats: int) -> Iterator[Row]:
    """The candidates of a search's first generation mostly fall at once, and those of its last mostly don't."""
    policy = nbr.Categorical(keras_mlp(4, 2, 0))
    with (
        nbr.RolloutPool(nbr.compiled("CartPole-v1"), policy, seed=0) as pool,
        nbr.RolloutPool("CartPole-v1", policy) as by_id,
    ):
        for which, spread in (("untrained", 1.0), ("trained", 0.1)):
            if which == "trained":
                nbr.learn.cem(pool, generations=15, progress=False)
            flat = policy.get_flat()
            candidates = (flat + spread * np.random.default_rng(0).normal(size=(100, len(flat)))).astype(np.float32)
            calls = {each.compiled: partial(each.evaluate, candidates, seed=0) for each in (pool, by_id)}
            assert np.array_equal(calls[True](), calls[False]())
            ours, theirs = race({name: rate(call, 100, 0.2) for name, call in calls.items()}, repeats).values()
            work = f"`evaluate`, 100 {which} candidates, compiled CartPole"
            yield Row(work, "episodes/s", ours, "by id", theirs, ours / theirs, 10, 30)


def train(pool: Any, steps: int, **settings: float) -> None:
    nbr.learn.ppo(pool, total_steps=steps, progress=False, **settings)


def first_run(steps: int) -> None:
    """Runs in a new process. It prints the seconds for the network and the workers, compiling the env, and `ppo`."""
    import keras  # noqa: F401

    began = time.perf_counter()
    policy = nbr.Categorical(keras_mlp(4, 2, 0))
    made = time.perf_counter()
    with nbr.RolloutPool(nbr.compiled("CartPole-v1"), policy, num_envs=16) as pool:
        opened, call = time.perf_counter(), seconds(partial(train, pool, steps))
    # Compiling the env is taken to be all the time that a pool by id doesn't need to open.
    ended = time.perf_counter()
    with nbr.RolloutPool("CartPole-v1", policy, num_envs=16):
        starting = time.perf_counter() - ended
    print(made - began + starting, opened - made - starting, call)


def training(repeats: int) -> Iterator[Row]:
    command, phases = [sys.executable, "-c", "from benchmarks.compiled import first_run; first_run(409_600)"], []

    def ours() -> float:
        phases.append([float(each) for each in subprocess.run(command, check=True, capture_output=True).stdout.split()])
        return sum(phases[-1][1:])

    def theirs() -> float:
        with jax_peer("rejax", 409_600) as rejax:
            return rejax()

    own, peer = race({"ours": ours, "rejax": theirs}, repeats).values()
    others = {
        "the `ppo` call alone": float(np.median(phases, 0)[2]),
        "with making the network and starting the workers": float(np.median(np.sum(phases, 1))),
    }
    work = "`ppo`, compiled CartPole, 409,600 steps, compilation included"
    yield Row(work, "s", own, "rejax", peer, peer / own, 1, 2, others=others)

    policy = nbr.Categorical(keras_mlp(4, 2, 0))
    with (
        nbr.RolloutPool(nbr.compiled("CartPole-v1"), policy, num_envs=16) as pool,
        jax_peer("rejax", 40_960) as rejax,
    ):

        def again() -> None:
            pool.policy = nbr.Categorical(setups.mlp(4, 64, 2))
            train(pool, 40_960)

        def with_other_numbers() -> None:
            pool.policy = nbr.Categorical(setups.mlp(4, 64, 2))
            names = ("learning_rate", "clip_range", "entropy_coef", "value_coef", "max_grad_norm")
            train(pool, 40_960, gamma=random.uniform(0.9, 1), **{name: random.uniform(0, 0.01) for name in names})

        train(pool, 40_960)
        rejax()
        runs = {"ours": partial(seconds, again), "rejax": rejax, "other": partial(seconds, with_other_numbers)}
        own, peer, other = race(runs, 7 * repeats - 6).values()
    yield Row(
        "`ppo` again, with other numbers for its settings", "s", other, "the same", own, other / own, 1.15, 1, True
    )
    yield Row("`ppo`, 40,960 steps, a second network of the same shape", "s", own, "rejax", peer, peer / own, 0.65, 1)


def rows(quick: bool) -> Iterator[Row]:
    # Calls of a few milliseconds feel a busy host most, so they take many turns.
    yield from collecting(1 if quick else 15)
    yield from with_options(1 if quick else 9)
    yield from evaluating(1 if quick else 15)
    yield from training(1 if quick else 3)
