"""`ParallelVectorEnv` beside other vector envs: steps per second, and the time from nothing to the first steps."""

import contextlib
import importlib
import itertools
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

import nbrollout as nbr
from benchmarks.harness import Row, against_fastest, race, rate, seconds

ENVS = 8
SEAQUEST = "ale_py:SeaquestNoFrameskip-v4"
# EnvPool preprocesses Atari by default. These settings make it do the same work as the others.
RAW_FRAMES = {"frame_skip": 1, "stack_num": 1, "gray_scale": False, "img_height": 210, "img_width": 160, "noop_max": 1}
STEPPED = (
    ("CartPole-v1", 3.5, "CartPole-v1", {}),
    ("HalfCheetah-v5", 2.0, "HalfCheetah-v5", {}),
    (SEAQUEST, 1.3, "Seaquest-v5", RAW_FRAMES),
)
CONTEXTS = ("fork", "forkserver", "spawn")
STEP_COUNTS = (0, 1_000, 10_000)


def rows(quick: bool) -> Iterator[Row]:
    yield from start_rows(quick)
    for name, must, envpool_name, envpool_settings in STEPPED:
        rates = step_rates(name, envpool_name, envpool_settings, quick)
        yield against_fastest(f"`ParallelVectorEnv.step`, {ENVS} × {short(name)}", rates, ["Async"], must, None)


def short(name: str) -> str:
    return name.rpartition(":")[2]


def step_rates(name: str, envpool_name: str, envpool_settings: dict[str, Any], quick: bool) -> dict[str, float]:
    import envpool
    from stable_baselines3.common.vec_env import SubprocVecEnv

    makers: dict[str, Callable[[], Any]] = {
        # Those that fork come first, while there are no threads.
        "Async": partial(gym.make_vec, name, ENVS, "async"),
        "SubprocVecEnv": partial(SubprocVecEnv, [partial(gym.make, name)] * ENVS, "fork"),
        "Sync": partial(gym.make_vec, name, ENVS, "sync"),
        "nbrollout": partial(nbr.make_vec, name, ENVS),
        "EnvPool": partial(envpool.make_gymnasium, envpool_name, num_envs=ENVS, **envpool_settings),
    }
    with contextlib.ExitStack() as stack:
        # Simulators print greetings, which don't belong in the table, and MuJoCo writes a log where it runs.
        stack.enter_context(contextlib.redirect_stdout(sys.stderr))
        stack.enter_context(contextlib.chdir(stack.enter_context(tempfile.TemporaryDirectory())))
        made = {label: stack.enter_context(contextlib.closing(make())) for label, make in makers.items()}
        actions = sampled(made["Sync"].action_space)
        contenders = {}
        for label, envs in made.items():
            envs.reset()
            contenders[label] = rate(partial(take, envs, itertools.cycle(actions), 20), 20 * ENVS, 0.2 if quick else 1)
        return race(contenders, 2 if quick else 7)


def sampled(space: gym.Space) -> list[np.ndarray]:
    space.seed(0)
    return [space.sample() for _ in range(500)]


def take(envs: Any, actions: Iterator[np.ndarray], count: int) -> None:
    for each in itertools.islice(actions, count):
        envs.step(each)


def start_rows(quick: bool) -> Iterator[Row]:
    """One run gives several step counts: the clock is read as it passes each. Short runs are repeated more often."""
    labels = {"nbrollout": "nbrollout"} | {f"Async with {context}": context for context in CONTEXTS}
    close_race = dict(itertools.islice(labels.items(), 2))
    plans = [(close_race, 1)] * 20 + [(labels, 2)] * 3 + [(labels, 3)] * 2 if not quick else [(labels, 2)]
    runs = [{label: timed_run(how, STEP_COUNTS[:far]) for label, how in who.items()} for who, far in plans]
    for at, count in enumerate(STEP_COUNTS[: plans[-1][1]]):
        reached = {label: [run[label][at] for run in runs if len(run.get(label, ())) > at] for label in labels}
        times = {label: float(np.median(each)) for label, each in reached.items()}
        ours = times.pop("nbrollout")
        peer = min((f"Async with {context}" for context in CONTEXTS[: 3 if count else 1]), key=times.__getitem__)
        theirs = times.pop(peer)
        work = f"{ENVS} × {short(SEAQUEST)}, start to " + (f"step {count:,}" if count else "first reset")
        if count:
            yield Row(work, "s", ours, peer, theirs, theirs / ours, 1.0 if count == 1_000 else None, others=times)
        else:
            yield Row(work, "s", ours, peer, theirs, ours / theirs, 1.25, 1.0, lower_is_better=True, others=times)


def timed_run(how: str, counts: tuple[int, ...]) -> list[float]:
    """In a new process, so that no one finds a fork server running or its own modules loaded."""
    command = [sys.executable, "-m", "benchmarks.vector", how, *map(str, counts)]
    finished = subprocess.run(command, capture_output=True, text=True, check=False)
    if finished.returncode:
        raise RuntimeError(f"The run with {how} failed:\n{finished.stderr}")
    return [float(word) for word in finished.stdout.splitlines()[-1].split()]


def run_here(how: str, counts: list[int]) -> list[float]:
    import ale_py  # noqa: F401  # A notebook has imported it by then, and forked workers inherit it.

    if how == "nbrollout":
        importlib.import_module("nbrollout.vector")  # Before the clock starts, like Gymnasium's own.
    made = []

    def start() -> None:
        if how not in CONTEXTS:
            made.append(nbr.make_vec(SEAQUEST, ENVS))
        else:
            made.append(gym.make_vec(SEAQUEST, ENVS, "async", {"context": how}))
        made[0].reset(seed=0)

    elapsed, times = seconds(start), []
    with contextlib.closing(made[0]) as envs:
        actions = itertools.cycle(sampled(envs.action_space))
        for before, count in itertools.pairwise([0, *counts]):
            elapsed += seconds(partial(take, envs, actions, count - before))
            times.append(elapsed)
    return times


if __name__ == "__main__":
    print(*run_here(sys.argv[1], list(map(int, sys.argv[2:]))))
