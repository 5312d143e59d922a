"""PPO's speed against Stable-Baselines3; and, as `python -m benchmarks.learn`, what each learner reaches."""

import argparse
import os
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import psutil

import nbrollout as nbr
from benchmarks.harness import Row, race, seconds

VALIDATION_SEED, HELD_OUT_SEED, HELD_OUT_EPISODES = 2**39, 2**40, 100


def keras_mlp(inputs: int, outputs: int, seed: int) -> Any:
    import keras

    keras.utils.set_random_seed(seed)
    hidden = [keras.layers.Dense(64, "tanh") for _ in range(2)]
    return keras.Sequential([keras.Input((inputs,)), *hidden, keras.layers.Dense(outputs)])


def rows(quick: bool) -> Iterator[Row]:
    """From nothing to a trained policy: making the envs, starting workers and compiling are all counted."""
    import keras  # noqa: F401  Like torch, it is imported before the clock starts.
    import stable_baselines3 as sb3
    import torch
    from stable_baselines3.common.env_util import make_vec_env

    steps, envs, per_env = 8_192 if quick else 40_960, 8, 256
    shared: dict[str, Any] = {"learning_rate": 3e-4, "gamma": 0.99, "clip_range": 0.2, "max_grad_norm": 0.5, "seed": 0}

    def ours() -> None:
        with nbr.RolloutPool("CartPole-v1", nbr.Categorical(keras_mlp(4, 2, 0)), num_envs=envs, seed=0) as pool:
            nbr.learn.ppo(
                pool,
                total_steps=steps,
                batch_size=envs * per_env,
                minibatch_size=64,
                epochs=10,
                lam=0.95,
                anneal=False,
                scale_rewards=False,
                progress=False,
                **shared,
            )

    def theirs(threads: int) -> None:
        torch.set_num_threads(threads)
        env = make_vec_env("CartPole-v1", envs, seed=0)
        model = sb3.PPO(
            "MlpPolicy", env, n_steps=per_env, batch_size=64, n_epochs=10, gae_lambda=0.95, device="cpu", **shared
        )
        model.learn(steps)
        env.close()

    peers = {"Stable-Baselines3": torch.get_num_threads(), "Stable-Baselines3, one thread": 1}
    contenders = {name: lambda threads=threads: seconds(lambda: theirs(threads)) for name, threads in peers.items()}
    times = race({"nbrollout": lambda: seconds(ours), **contenders}, 1 if quick else 3)
    own, peer = times.pop("nbrollout"), min(peers, key=times.__getitem__)
    best = times.pop(peer)
    yield Row(f"`ppo`, CartPole-v1, {steps:,} steps", "s", own, peer, best, best / own, 2, 5, others=times)


class Outcome(NamedTuple):
    sampled: float
    deterministic: float
    spent: int
    cpu_seconds: float
    """Of this process and the workers together."""


@dataclass(frozen=True)
class Task:
    learner: str
    env: str
    head: str
    network: str
    budget: dict[str, int]
    threshold: float

    def train(self, seed: int, *, whole_budget: bool = False, **options: Any) -> Outcome:
        """A search stops at the first generation that is perfect on validation episodes, unless `whole_budget`."""
        with gym.make(self.env) as env:
            inputs, actions = gym.spaces.flatdim(env.observation_space), gym.spaces.flatdim(env.action_space)
        is_keras = self.network == "Keras"
        net = keras_mlp(inputs, actions, seed) if is_keras else nbr.NumpyMLP([inputs, 64, 64, actions], seed)
        began = time.process_time()
        with nbr.RolloutPool(self.env, getattr(nbr, self.head)(net), seed=seed, progress=False, **options) as pool:

            def is_perfect(_: Any) -> bool:
                return all(pool.episodes(n, seed=VALIDATION_SEED + seed).returns.min() == 500 for n in (4, 50))

            callback = is_perfect if "generations" in self.budget and not whole_budget else None
            history = getattr(nbr.learn, self.learner)(pool, **self.budget, callback=callback, progress=False)
            workers = {worker.pid for worker in pool.workers} - {os.getpid(), None}
            used = time.process_time() - began + sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in workers)
            sampled, deterministic = (
                pool.episodes(HELD_OUT_EPISODES, seed=HELD_OUT_SEED + seed, deterministic=flag).returns.mean()
                for flag in (False, True)
            )
        return Outcome(sampled, deterministic, history[-1][history.unit], used)


TASKS = {
    "cem-keras": Task("cem", "CartPole-v1", "Categorical", "Keras", {"generations": 30}, 475),
    "cem-numpy": Task("cem", "CartPole-v1", "Categorical", "NumPy", {"generations": 30}, 475),
    "cma-keras": Task("cma_es", "CartPole-v1", "Categorical", "Keras", {"generations": 30}, 475),
    "cma-numpy": Task("cma_es", "CartPole-v1", "Categorical", "NumPy", {"generations": 30}, 475),
    "ppo-cartpole": Task("ppo", "CartPole-v1", "Categorical", "Keras", {"total_steps": 100_000}, 475),
    "ppo-pendulum": Task("ppo", "Pendulum-v1", "Gaussian", "Keras", {"total_steps": 300_000}, -250),
    "sac-pendulum": Task("sac", "Pendulum-v1", "SquashedGaussian", "Keras", {"total_steps": 20_000}, -200),
}


def span(values: Sequence[float]) -> str:
    return " to ".join(dict.fromkeys(f"{each:,.0f}" for each in (min(values), max(values))))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.learn", description="Trains with default settings.")
    parser.add_argument("tasks", nargs="*", metavar="task", help=f"any of: {', '.join(TASKS)}; by default all")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--workers", type=int, default=1)
    parser.add_argument("--whole-budget", action="store_true", help="run all 30 generations, also once it is solved")
    options = parser.parse_args()
    if unknown := set(options.tasks) - set(TASKS):
        parser.error(f"there is no task {unknown.pop()!r}; choose from {', '.join(TASKS)}")
    if options.seeds < 1:
        parser.error("--seeds must be at least 1")

    print("| learner | env | network | trained for | must reach | sampled | deterministic | CPU seconds | result |")
    print("|---|---|---|---|---|---|---|---|---|", flush=True)
    missed = False
    for task in map(TASKS.__getitem__, options.tasks or TASKS):
        train = partial(task.train, whole_budget=options.whole_budget, num_workers=options.workers)
        sampled, deterministic, spent, used = zip(*map(train, range(options.seeds)))
        is_met = min(*sampled, *deterministic) >= task.threshold
        missed |= not is_met
        unit = next(iter(task.budget)).removeprefix("total_")
        cells = [f"`{task.learner}`", task.env, task.network, f"{span(spent)} {unit}", f"{task.threshold:g}"]
        cells += [", ".join(f"{each:.0f}" for each in returns) for returns in (sampled, deterministic)]
        print("| " + " | ".join([*cells, span(used), "met" if is_met else "MISSED"]) + " |", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
