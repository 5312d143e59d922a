"""The `nbrollout demo` command, which collects from CartPole with a Keras policy and then trains it briefly."""

import argparse
import contextlib
import math
import time
from typing import Any

import nbrollout as nbr
from nbrollout.cli.quiet import small_network
from nbrollout.display.text import counted

HELP = "Run a Keras policy on CartPole in parallel, then train it for a moment."
_BAR = "{desc} {percentage:3.0f}%|{bar:30}| {unit}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--envs", type=_count, default=16, help="how many envs (default: 16)")
    parser.add_argument("--workers", type=_count, help="how many workers (default: one per CPU, at most 8)")
    parser.add_argument("--backend", default="auto", choices=["auto", "spawn", "forkserver", "thread", "inline", "ray"])
    parser.add_argument("--seconds", type=_seconds, default=4.0, help="how long to collect and train (default: 4)")


def run(options: argparse.Namespace) -> int:
    print("Loading TensorFlow...", flush=True)
    policy = nbr.Categorical(small_network(4, 2, 16))
    with nbr.RolloutPool(
        "CartPole-v1",
        policy,
        num_envs=options.envs,
        num_workers=options.workers,
        backend=options.backend,
        seed=0,
        progress=False,
    ) as pool:
        workers = f"{counted(pool.num_workers, 'worker')} (backend {pool.backend}, engine {pool.engine})"
        print(f"CartPole-v1 with a Keras policy: {pool.num_envs} envs on {workers}", flush=True)
        _collect(pool, options.seconds / 2)
        _train(pool, options.seconds / 2)
        for worker in pool.workers:
            memory = f", {worker.memory_bytes / 2**20:.0f} MiB" if worker.memory_bytes else ""
            print(f"  worker {worker.index}: pid {worker.pid}, {worker.steps:,} steps{memory}")
    print("In a notebook: pool = nbr.RolloutPool(env, nbr.Categorical(model)); batch = pool.collect(128)")
    return 0


def _collect(pool: "nbr.RolloutPool", seconds: float) -> None:
    pool.collect(1)  # The first call resets the envs, which should not count in the rate.
    steps = 0
    elapsed = 0.0
    began = time.perf_counter()
    with _bar("collecting", seconds) as bar:
        while elapsed < seconds:
            steps += pool.collect(256).rewards.size
            elapsed = time.perf_counter() - began
            _advance(bar, elapsed, f"{steps / elapsed:,.0f} steps/s")
    print(f"Collected {steps:,} steps in {elapsed:.1f} s: {steps / elapsed:,.0f} steps per second.", flush=True)


def _train(pool: "nbr.RolloutPool", seconds: float) -> None:
    """Trains the policy with the cross-entropy method for about `seconds`."""
    import numpy as np

    rng = np.random.default_rng(0)
    before = pool.episodes(20, seed=1).returns.mean()
    mean = pool.policy.get_flat()
    spread = 0.5
    generations = 0
    elapsed = 0.0
    began = time.perf_counter()
    with _bar("training  ", seconds) as bar:
        while elapsed < seconds:
            candidates = rng.normal(mean, spread, (50, len(mean)))
            returns = pool.evaluate(candidates)
            best = candidates[np.argsort(returns)[-5:]]
            mean = best.mean(0)
            spread = best.std(0) + 0.05
            generations += 1
            elapsed = time.perf_counter() - began
            _advance(bar, elapsed, f"mean return {returns.mean():.0f}")
    pool.policy.set_flat(mean)
    after = pool.episodes(20, seed=1).returns.mean()
    print(f"Trained for {generations} generations: the mean return went from {before:.0f} to {after:.0f}, of 500.")


def _bar(name: str, seconds: float) -> Any:
    from nbrollout.display.host import progress_wanted
    from nbrollout.display.progress import bar_class

    return bar_class()(desc=name, total=seconds, unit="", bar_format=_BAR, leave=False, disable=not progress_wanted())


def _advance(bar: Any, elapsed: float, note: str) -> None:
    if not bar.disable:
        bar.unit = note  # The note goes in the unit, because tqdm would put a comma before a postfix.
        bar.update(0.9999 * min(elapsed, bar.total) - bar.n)  # tqdm warns when rounding takes it past the total.


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)


def _seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise argparse.ArgumentTypeError(f"must be a number of seconds above 0, not {text!r}")
