"""Calling a policy by hand, the size of a rendered episode, and what checkpoints and an interruption cost a run."""

import pickle
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import nbrollout as nbr
from benchmarks import setups
from benchmarks.harness import Row, race, rate
from benchmarks.learn import HELD_OUT_EPISODES, HELD_OUT_SEED, keras_mlp
from nbrollout.learn.run import checkpoints


def calls(quick: bool) -> Iterator[Row]:
    head, observation = nbr.Categorical(keras_mlp(4, 2, 0)), np.zeros(4, np.float32)
    nbr.RolloutPool("CartPole-v1", head, backend="inline").close()
    frozen, traced = head.frozen(), setups.sampling_function(head.net, is_discrete=True)
    contenders: dict[str, Callable[[], Any]] = {
        "frozen": lambda: frozen(observation),
        "head": lambda: head(observation),
        "Keras": lambda: head.net(observation[None]),
        "`tf.function`": lambda: traced(observation[None]),
    }
    rates = race({name: rate(call, 1, 0.2) for name, call in contenders.items()}, 2 if quick else 5)
    micros = {name: 1e6 / each for name, each in rates.items()}
    for name, work, must in (("frozen", "a `FrozenPolicy`", 10), ("head", "a head", 1)):
        ours, theirs, others = micros[name], micros["Keras"], {"`tf.function`": micros["`tf.function`"]}
        yield Row(f"one action from {work}", "µs", ours, "Keras", theirs, theirs / ours, must, others=others)


def sizes() -> Iterator[Row]:
    """A whole CartPole episode with its frames, and the page that steps through it, against the frames as one array."""
    policy = nbr.Categorical(nbr.NumpyMLP([4, 2]), critic=nbr.NumpyMLP([4, 1], seed=0))
    policy.set_flat([0, 10, 0, 50, 0, 500, 0, 100, 0, 0])  # These weights balance the pole to the end.
    with nbr.RolloutPool("CartPole-v1", policy, num_envs=1, seed=0, progress=False) as pool:
        episode = pool.episodes(1, render=True)[0]
    assert len(episode) == 500
    raw = episode.frames.nbytes / 1e6
    held = len(pickle.dumps(episode)) / 1e6
    page = len(episode.inspect(policy)._repr_html_().encode()) / 1e6
    targets = [("a rendered CartPole episode of 500 steps", held, 15, 3), ("its page from `inspect`", page, 3, 1)]
    for work, ours, must, goal in targets:
        yield Row(work, "MB", ours, "its frames as an array", raw, ours / raw, must / raw, goal / raw, True)


def saving(quick: bool) -> Row:
    """Fills SAC's default buffer without training, and times each save of it. Saves come a minute apart at least."""
    seconds, write = [], checkpoints.CheckpointFolder.write

    def timed(*args: Any) -> None:
        began = time.perf_counter()
        write(*args)
        seconds.append(time.perf_counter() - began)

    checkpoints.CheckpointFolder.write, size = timed, 100_000 if quick else 1_000_000  # type: ignore[method-assign]
    options: dict[str, Any] = {"learning_starts": 10**9, "batch_size": 20_000, "buffer_size": size, "progress": False}
    policy = nbr.SquashedGaussian(keras_mlp(17, 12, 0))
    with nbr.RolloutPool("HalfCheetah-v5", policy, seed=0) as pool, tempfile.TemporaryDirectory() as folder:
        for more in range(3):
            nbr.learn.sac(pool, total_steps=size + 8 * more, checkpoint=folder, **options)
    checkpoints.CheckpointFolder.write = write  # type: ignore[method-assign]
    ours, between = statistics.median(seconds[-3:]), checkpoints.SECONDS_BETWEEN_SAVES
    work = f"a checkpoint of `sac` with {size:,} HalfCheetah transitions"
    return Row(work, "s", ours, "the time between two", between, ours / between, 0.05, None, True)


def final_return(seed: int, *, is_split: bool) -> float:
    """`ppo` on Pendulum-v1. A split run stops half way, and goes on from its checkpoint with new objects."""
    with tempfile.TemporaryDirectory() as folder:
        for part, stop in enumerate([lambda history: len(history) == 73] * is_split + [None]):
            with nbr.RolloutPool("Pendulum-v1", nbr.Gaussian(keras_mlp(3, 1, seed + 100 * part)), seed=seed) as pool:
                nbr.learn.ppo(pool, total_steps=300_000, checkpoint=folder, callback=stop, progress=False)
                returns = pool.episodes(HELD_OUT_EPISODES, seed=HELD_OUT_SEED).returns
    return float(returns.mean())


def rows(quick: bool) -> Iterator[Row]:
    yield from calls(quick)
    yield from sizes()
    yield saving(quick)
    seeds = range(1 if quick else 3)
    split, whole = (statistics.mean(final_return(seed, is_split=flag) for seed in seeds) for flag in (True, False))
    yield Row("`ppo` on Pendulum-v1, split in two", "return", split, "whole", whole, whole / split, 0.9)
