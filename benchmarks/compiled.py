"""Compiled CartPole against gymnax and rejax, which run in venvs of their own."""

import os
import subprocess
import sys
import time
import venv
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import nbrollout as nbr
from benchmarks import setups
from benchmarks.harness import Row, peer_process, race, rate, seconds
from benchmarks.learn import keras_mlp

PEERS = {"gymnax": ["gymnax==1.1.*"], "rejax": ["rejax==0.1.3", "gymnax<1"]}
PEER_SCRIPT = Path(__file__).with_name("jax_peers.py")


def python_with(peer: str) -> Path:
    """The two peers need different versions of gymnax. Each is installed once, under ~/.cache."""
    folder = Path.home() / ".cache" / "nbrollout-benchmarks" / peer
    python = folder / ("Scripts" if os.name == "nt" else "bin") / "python"
    if not (folder / "ready").exists():
        venv.create(folder, with_pip=True, clear=True)
        subprocess.run([python, "-m", "pip", "install", "-q", *PEERS[peer]], check=True, stdout=sys.stderr)
        (folder / "ready").touch()
    return python


def jax_peer(peer: str, size: int) -> AbstractContextManager[Callable[[], float]]:
    return peer_process([python_with(peer), PEER_SCRIPT, peer, str(size)])


def collecting(repeats: int) -> Iterator[Row]:
    net = setups.mlp(4, 64, 2)
    for envs, must, goal in ((8, 0.5, 1.5), (64, 1, 3), (1024, 1.5, 4)):
        with (
            nbr.RolloutPool(nbr.compiled("CartPole-v1"), nbr.Categorical(net), num_envs=envs) as pool,
            jax_peer("gymnax", envs) as gymnax,
        ):
            assert pool.compiled
            ours, theirs = race({"ours": rate(partial(pool.collect, 128), 128 * envs), "": gymnax}, repeats).values()
        work = f"`collect(128)`, {envs:,} × compiled CartPole"
        yield Row(work, "steps/s", ours, "gymnax", theirs, ours / theirs, must, goal)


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


def train(pool: Any, steps: int) -> None:
    nbr.learn.ppo(pool, total_steps=steps, progress=False)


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

        train(pool, 40_960)
        rejax()
        own, peer = race({"ours": partial(seconds, again), "rejax": rejax}, 2 * repeats - 1).values()
    yield Row("`ppo`, 40,960 steps, a second network of the same shape", "s", own, "rejax", peer, peer / own, 0.4, 1)


def rows(quick: bool) -> Iterator[Row]:
    # Calls of a few milliseconds feel a busy host most, so they take many turns.
    yield from collecting(1 if quick else 31)
    yield from evaluating(1 if quick else 101)
    yield from training(1 if quick else 11)
