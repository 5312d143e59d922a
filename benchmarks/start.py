"""The time to a first batch, and workers' memory (PSS, so Linux only)."""

import time
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
import loky
import psutil

import nbrollout as nbr
from benchmarks import setups
from benchmarks.harness import Row, race
from nbrollout.engines.litert import convert
from nbrollout.runtime.backends import forkserver

STEPS = 128


def megabytes(pids: list[Any]) -> float:
    return sum(psutil.Process(pid).memory_full_info().pss for pid in pids) / 1e6


def peer_batch(weights: list[Any]) -> int:
    net = setups.mlp(4, 64, 2)
    net.set_weights(weights)
    envs = gym.make_vec("CartPole-v1", 4, vectorization_mode="sync")
    setups.vector_loop(envs, setups.sampling_function(net, is_discrete=True), STEPS)()
    return psutil.Process().pid


def first_batch(repeats: int) -> Iterator[Row]:
    memory = {}

    def ours(*, is_converted: bool = False) -> float:
        net = setups.mlp(4, 64, 2)
        if not is_converted:
            convert._cache.clear()
        began = time.perf_counter()
        with nbr.RolloutPool("CartPole-v1", nbr.Categorical(net), num_workers=2) as pool:
            pool.collect(STEPS)
            took = time.perf_counter() - began
            memory["ours"] = megabytes([worker.pid for worker in pool.workers]) / 2
        return took

    def theirs() -> float:
        weights = setups.mlp(4, 64, 2).get_weights()
        began = time.perf_counter()
        with loky.ProcessPoolExecutor(2) as workers:
            pids = set(workers.map(peer_batch, [weights] * 2))
            took = time.perf_counter() - began
            memory["loky"] = megabytes(list(pids)) / len(pids)
        return took

    times = race({"ours": ours, "again": lambda: ours(is_converted=True), "loky": theirs}, repeats)
    work, others = "new pool to first batch, 2 workers", {"with the graph already converted": times["again"]}
    yield Row(work, "s", times["ours"], "loky", times["loky"], times["loky"] / times["ours"], 6, 25, others=others)
    own, peer = memory["ours"], memory["loky"]
    must, goal = round(34.5 / peer, 4), round(30 / peer, 4)
    work = "memory of a LiteRT worker (must: 34 MB to the nearest, goal: 30 MB)"
    yield Row(work, "MB", own, "loky", peer, own / peer, must, goal, lower_is_better=True)


def tensorflow_workers(repeats: int) -> Iterator[Row]:
    memory, head = {}, nbr.Categorical(setups.mlp(4, 64, 2))

    def start(backend: str) -> float:
        began = time.perf_counter()
        with nbr.RolloutPool("CartPole-v1", head, num_workers=8, backend=backend, engine="tensorflow") as pool:
            pool.collect(1)
            took = time.perf_counter() - began
            servers = forkserver.server_pids() if backend == "forkserver" else []
            memory[backend] = megabytes([*[worker.pid for worker in pool.workers], *servers])
        return took

    first = start("forkserver")
    times = race({backend: lambda backend=backend: start(backend) for backend in ("forkserver", "spawn")}, repeats)
    own, peer, work = memory["forkserver"], memory["spawn"], "8 TensorFlow workers on `forkserver`"
    yield Row(f"{work}: memory, server included", "MB", own, "`spawn`", peer, own / peer, 0.45, 0.3, True)
    own, peer = times["forkserver"], times["spawn"]
    yield Row(f"{work}: second pool's start", "s", own, "`spawn`", peer, peer / own, 4, 15, others={"first": first})


def rows(quick: bool) -> Iterator[Row]:
    yield from first_batch(1 if quick else 5)
    yield from tensorflow_workers(1 if quick else 3)
