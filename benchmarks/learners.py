"""`python -m benchmarks.learners`: what DQN, TRPO and the other forms of PPO reach, beside Stable-Baselines3.

As the suite `learners`, it compares the speeds of DQN and of recurrent PPO on shorter runs.
"""

import argparse
import dataclasses
import inspect
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

import nbrollout as nbr
from benchmarks import sb3_learners
from benchmarks.harness import Row, race
from benchmarks.learn import HELD_OUT_EPISODES, HELD_OUT_SEED, keras_mlp

NUM_ENVS, MEMORY = 8, 32


def cartpole_without_velocities() -> gym.Env:
    env = gym.make("CartPole-v1")
    return gym.wrappers.TransformObservation(env, lambda full: full[::2], gym.spaces.Box(-5, 5, (2,)))


def breakout() -> gym.Env:
    from minatar.gym import BaseEnv

    env = gym.wrappers.TimeLimit(BaseEnv("breakout", use_minimal_action_set=True), 2000)
    return gym.wrappers.TransformObservation(env, np.float32, gym.spaces.Box(0, 1, (10, 10, 4)))


def q_network(inputs: int, actions: int) -> Any:
    import keras

    hidden = [keras.layers.Dense(64, "relu") for _ in range(2)]
    return nbr.EpsilonGreedy(keras.Sequential([keras.Input((inputs,)), *hidden, keras.layers.Dense(actions)]), 1.0)


def small_cnn() -> Any:
    import keras
    from keras import layers

    hidden = [layers.Conv2D(16, 3, activation="relu"), layers.Flatten(), layers.Dense(128, "relu")]
    return nbr.EpsilonGreedy(keras.Sequential([keras.Input((10, 10, 4)), *hidden, layers.Dense(3)]), 1.0)


def shared_model() -> Any:
    import keras
    from keras import layers

    observations = keras.Input((4,))
    common = layers.Dense(128, "relu")(observations)
    net = keras.Model(observations, [layers.Dense(2, "softmax")(common), layers.Dense(1)(common)])
    return nbr.Categorical(net, critic=net)


def gru() -> Any:
    import keras
    from keras import layers

    observations, state = keras.Input((2,)), keras.Input((MEMORY,))
    output, (new_state,) = layers.GRUCell(MEMORY)(layers.Dense(MEMORY, "tanh")(observations), [state])
    net = keras.Model([observations, state], [layers.Dense(2)(output), new_state])
    return nbr.Categorical(net, state=np.zeros(MEMORY))


def mlp(head: Any, inputs: int, outputs: int) -> Callable[[], Any]:
    return lambda: head(keras_mlp(inputs, outputs, int(np.random.randint(2**31))))


class Outcome(NamedTuple):
    mean_return: float
    seconds: float


@dataclass(frozen=True)
class Task:
    title: str
    learner: str
    env: Callable[[], gym.Env]
    head: Callable[[], Any]
    steps: int
    threshold: float | None
    """None where the mean over seeds must reach the peer's, or where there is nothing to reach."""
    peer: Callable[..., Any] | None
    settings: dict[str, Any] = field(default_factory=dict)

    def ours(self, seed: int, episodes: int = HELD_OUT_EPISODES) -> Outcome:
        import keras

        keras.utils.set_random_seed(seed)
        began = time.perf_counter()
        with nbr.RolloutPool(self.env, self.head(), num_envs=NUM_ENVS, seed=seed, progress=False) as pool:
            getattr(nbr.learn, self.learner)(pool, total_steps=self.steps, progress=False, **self.settings)
            seconds = time.perf_counter() - began
            return Outcome(pool.episodes(episodes, seed=HELD_OUT_SEED, deterministic=True).returns.mean(), seconds)

    def theirs(self, seed: int, episodes: int = HELD_OUT_EPISODES) -> Outcome:
        """The peer gets every setting of ours that it has, defaults included."""
        assert self.peer is not None
        parameters = inspect.signature(getattr(nbr.learn, self.learner)).parameters
        settings = {name: parameter.default for name, parameter in parameters.items()} | self.settings
        began = time.perf_counter()
        model = self.peer(sb3_learners.envs(self.env, NUM_ENVS, seed), settings, seed).learn(self.steps)
        seconds = time.perf_counter() - began
        return Outcome(sb3_learners.mean_return(model, self.env, episodes), seconds)


CARTPOLE, LANDER, SWIMMER = (partial(gym.make, name) for name in ("CartPole-v1", "LunarLander-v3", "Swimmer-v5"))
BLIND = "CartPole-v1 without velocities"
TASKS = {
    "dqn-cartpole": Task("CartPole-v1", "dqn", CARTPOLE, partial(q_network, 4, 2), 100_000, 450, sb3_learners.dqn),
    "dqn-lander": Task("LunarLander-v3", "dqn", LANDER, partial(q_network, 8, 4), 300_000, 200, sb3_learners.dqn),
    "dqn-breakout": Task(
        "MinAtar Breakout, a small CNN",
        "dqn",
        breakout,
        small_cnn,
        500_000,
        None,
        partial(sb3_learners.dqn, is_cnn=True),
        {"minibatch_size": 32, "updates_per_step": 1 / 16},
    ),
    "trpo-cartpole": Task("CartPole-v1", "trpo", CARTPOLE, mlp(nbr.Categorical, 4, 2), 100_000, 475, sb3_learners.trpo),
    "trpo-swimmer": Task(
        "Swimmer-v5", "trpo", SWIMMER, mlp(nbr.Gaussian, 8, 2), 500_000, None, sb3_learners.trpo, {"gamma": 0.9999}
    ),
    "ppo-shared": Task("CartPole-v1, one shared model", "ppo", CARTPOLE, shared_model, 100_000, 475, None),
    "ppo-gru": Task(f"{BLIND}, a GRU", "ppo", cartpole_without_velocities, gru, 500_000, 400, None),
    "ppo-blind": Task(
        f"{BLIND}, no memory", "ppo", cartpole_without_velocities, mlp(nbr.Categorical, 2, 2), 500_000, None, None
    ),
}


def rows(quick: bool) -> Iterator[Row]:
    """From nothing to a trained policy: making the envs, starting workers and compiling are all counted."""
    import keras  # noqa: F401  Like PyTorch, it is imported before the clock starts.

    recurrent = partial(sb3_learners.recurrent_ppo, memory=MEMORY)
    for name, peer, task in [
        ("Stable-Baselines3", sb3_learners.dqn, TASKS["dqn-cartpole"]),
        ("sb3-contrib", recurrent, dataclasses.replace(TASKS["ppo-gru"], steps=40_960)),
    ]:
        task = dataclasses.replace(task, peer=peer, steps=4096 if quick else task.steps)
        contenders = {
            side: lambda side=side, task=task: getattr(task, side)(0, 1).seconds for side in ("ours", "theirs")
        }
        ours, theirs = race(contenders, 1).values()
        yield Row(f"`{task.learner}`, {task.title}, {task.steps:,} steps", "s", ours, name, theirs, theirs / ours, 3, 6)


def cells(outcomes: list[Outcome]) -> list[str]:
    if not outcomes:
        return ["", ""]
    returns, seconds = zip(*outcomes)
    return [", ".join(f"{each:.{int(abs(each) < 100)}f}" for each in returns), f"{np.median(seconds):.0f}"]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.learners", description="Trains beside the peers.")
    parser.add_argument("tasks", nargs="*", metavar="task", help=f"any of: {', '.join(TASKS)}; by default all")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--peer-seeds", type=int, default=2)
    options = parser.parse_args()
    if unknown := set(options.tasks) - set(TASKS):
        parser.error(f"there is no task {unknown.pop()!r}; choose from {', '.join(TASKS)}")
    if options.seeds < 1:
        parser.error("--seeds must be at least 1")

    print("| learner | env | steps | mean returns | seconds | the peer's | seconds | result |")
    print("|---|---|---|---|---|---|---|---|", flush=True)
    missed = False
    for task in map(TASKS.__getitem__, options.tasks or TASKS):
        ours = [task.ours(seed) for seed in range(options.seeds)]
        theirs = [task.theirs(seed) for seed in range(options.peer_seeds if task.peer else 0)]
        needed = np.mean(theirs, 0)[0] if task.threshold is None and theirs else task.threshold
        result = "" if needed is None else "met" if np.mean(ours, 0)[0] >= needed else "MISSED"
        missed |= result == "MISSED"
        row = [f"`{task.learner}`", task.title, f"{task.steps:,}", *cells(ours), *cells(theirs), result]
        print("| " + " | ".join(row) + " |", flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
