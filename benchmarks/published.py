"""`python -m benchmarks.published`: scores beside RL Zoo's, and what hindsight and persistent noise add."""

import argparse
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

import nbrollout as nbr
from benchmarks.learn import HELD_OUT_EPISODES, HELD_OUT_SEED

Trained = tuple[nbr.RolloutPool, nbr.learn.History]


class BitFlipping(gym.Env):
    """Flip one bit at a time until all match the goal, in at most as many steps (Andrychowicz et al., 2017)."""

    def __init__(self, bits: int = 12) -> None:
        self.bits = bits
        row = gym.spaces.MultiBinary(bits)
        self.observation_space = gym.spaces.Dict(achieved_goal=row, desired_goal=row)
        self.action_space = gym.spaces.Discrete(bits)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        super().reset(seed=seed)
        self.state, self.goal = self.np_random.integers(2, size=(2, self.bits), dtype=np.int8)
        self.steps = 0
        return {"achieved_goal": self.state.copy(), "desired_goal": self.goal}, {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        self.state[action] ^= 1
        self.steps += 1
        reward = float(self.compute_reward(self.state, self.goal, {}))
        observation = {"achieved_goal": self.state.copy(), "desired_goal": self.goal}
        return observation, reward, reward == 0, self.steps == self.bits, {"success": reward == 0}

    @staticmethod
    def compute_reward(achieved: np.ndarray, desired: np.ndarray, info: Any) -> np.ndarray:
        return -1.0 * (achieved != desired).any(-1)


def network(env: Any, outputs: int, hidden: list[int], activation: str) -> Any:
    import keras

    space = (gym.make(env) if isinstance(env, str) else env()).observation_space
    if isinstance(space, gym.spaces.Dict):
        inputs = {key: keras.Input(part.shape, name=key) for key, part in space.items()}
        x = keras.layers.Concatenate()(list(inputs.values()))
    else:
        x = inputs = keras.Input(space.shape)
    for width in hidden:
        x = keras.layers.Dense(width, activation)(x)
    return keras.Model(inputs, keras.layers.Dense(outputs)(x))


def car_by_sac(seed: int, persistence: float = 0.95) -> Trained:
    env = "MountainCarContinuous-v0"
    policy = nbr.SquashedGaussian(
        network(env, 2, [64, 64], "relu"), persistence=persistence, normalize=nbr.RunningNorm()
    )
    pool = nbr.RolloutPool(env, policy, seed=seed)
    return pool, nbr.learn.sac(pool, total_steps=50_000, learning_starts=10_000, gamma=0.995, updates_per_step=0.5)


def car_by_dqn(seed: int) -> Trained:
    env = "MountainCar-v0"
    pool = nbr.RolloutPool(env, nbr.EpsilonGreedy(network(env, 3, [256, 256], "relu"), 1.0), num_envs=1, seed=seed)
    history = nbr.learn.dqn(
        pool,
        total_steps=120_000,
        batch_size=16,
        updates_per_step=0.5,
        buffer_size=10_000,
        learning_rate=4e-3,
        gamma=0.98,
        n_step=1,
        tau=0.01,
        final_epsilon=0.07,
        eval_every=4_000,
        eval_episodes=20,
    )
    pool.policy = history.best
    return pool, history


def lander_by_ppo(seed: int) -> Trained:
    env = "LunarLanderContinuous-v3"
    policy = nbr.Gaussian(network(env, 2, [64, 64], "tanh"))
    pool = nbr.RolloutPool(env, policy, num_envs=16, seed=seed)
    history = nbr.learn.ppo(
        pool, total_steps=1_000_000, gamma=0.999, lam=0.98, entropy_coef=0.01, batch_size=8192, minibatch_size=256
    )
    return pool, history


def bits_by_dqn(seed: int, goals: int = 4) -> Trained:
    pool = nbr.RolloutPool(BitFlipping, nbr.EpsilonGreedy(network(BitFlipping, 12, [256], "relu"), 1.0), seed=seed)
    buffer = nbr.learn.HindsightBuffer(100_000, BitFlipping.compute_reward, goals)
    return pool, nbr.learn.dqn(pool, total_steps=100_000, buffer=buffer)


def maze_by_sac(seed: int, goals: int = 4) -> Trained:
    env = "gymnasium_robotics:PointMaze_UMaze-v3"
    policy = nbr.SquashedGaussian(network(env, 4, [128, 128], "relu"), persistence=0.9)
    pool = nbr.RolloutPool(env, policy, seed=seed, env_kwargs={"continuing_task": False})
    buffer = nbr.learn.HindsightBuffer(100_000, gym.make(env).unwrapped.compute_reward, goals)
    return pool, nbr.learn.sac(pool, total_steps=40_000, buffer=buffer, updates_per_step=0.5)


class Task(NamedTuple):
    train: Callable[..., Trained]
    must: float | None
    counts_successes: bool = False
    settings: dict[str, Any] = {}  # noqa: RUF012


TASKS = {
    "sac-car": Task(car_by_sac, 90),
    "sac-car-fresh-noise": Task(car_by_sac, None, settings={"persistence": 0.0}),
    "dqn-car": Task(car_by_dqn, -110),
    "ppo-lander": Task(lander_by_ppo, 250),
    "dqn-bits": Task(bits_by_dqn, 95, counts_successes=True),
    "dqn-bits-no-hindsight": Task(bits_by_dqn, None, counts_successes=True, settings={"goals": 0}),
    "sac-maze": Task(maze_by_sac, None, counts_successes=True),
    "sac-maze-no-hindsight": Task(maze_by_sac, None, counts_successes=True, settings={"goals": 0}),
}


def scored(seed: int, name: str) -> nbr.learn.History:
    """Trains, and adds the column `score`: the mean over held-out deterministic episodes, or the % of successes."""
    import keras

    keras.utils.set_random_seed(seed)
    task = TASKS[name]
    pool, history = task.train(seed, **task.settings)
    with pool:
        episodes = pool.episodes(HELD_OUT_EPISODES, seed=HELD_OUT_SEED, deterministic=True)
        successes = [100 * each.infos[-1].get("success", False) for each in episodes]
    history[-1]["score"] = np.mean(successes if task.counts_successes else episodes.returns)
    return history


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.published", description=__doc__)
    parser.add_argument("tasks", nargs="*", metavar="task", help=f"any of: {', '.join(TASKS)}; by default all")
    parser.add_argument("--seeds", type=int, default=5)
    options = parser.parse_args()
    if unknown := set(options.tasks) - set(TASKS):
        parser.error(f"there is no task {unknown.pop()!r}; choose from {', '.join(TASKS)}")

    print("| task | mean | each seed | must reach | result |\n|---|---|---|---|---|", flush=True)
    missed = False
    for name in options.tasks or TASKS:
        scores = nbr.learn.sweep(scored, seeds=options.seeds, name=name).to_dataframe()["score"]
        must = TASKS[name].must
        result = "" if must is None else "met" if scores.mean(skipna=False) >= must else "MISSED"
        missed |= result == "MISSED"
        each = ", ".join(f"{score:.1f}" for score in scores)
        print(f"| {name} | {scores.mean():.1f} | {each} | {'' if must is None else must} | {result} |", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
