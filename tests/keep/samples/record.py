"""Writes the sample files of a new format version: `python record.py <version>`. Older ones must never change."""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from gymnasium import spaces

import nbrollout as nbr
from nbrollout.data import episodes_io

OBSERVATIONS = np.linspace(-2, 2, 12).reshape(4, 3)


def keras_network(outputs, inputs=3):
    import keras

    return keras.Sequential([keras.Input((inputs,)), keras.layers.Dense(4, "tanh"), keras.layers.Dense(outputs)])


HEADS = {
    "numpy": lambda: nbr.Gaussian(nbr.NumpyMLP([3, 4, 2]), critic=nbr.NumpyMLP([3, 1])),
    "keras": lambda: nbr.SquashedGaussian(keras_network(2), critic=keras_network(1)),
}
LEARNERS = {
    "cem": lambda rows: {"generations": rows, "population": 4, "episodes": 1, "max_steps": 5, "eval_every": 1},
    "cma_es": lambda rows: {"generations": rows, "population": 4, "episodes": 1, "max_steps": 5},
    "ppo": lambda rows: {"total_steps": 16 * rows, "batch_size": 16, "jit_compile": False},
    "trpo": lambda rows: {"total_steps": 16 * rows, "batch_size": 16, "jit_compile": False},
    "dqn": lambda rows: {"total_steps": 16 * rows, "batch_size": 16, "learning_starts": 0, "jit_compile": False},
    "sac": lambda rows: {"total_steps": 16 * rows, "batch_size": 16, "learning_starts": 0, "jit_compile": False},
}


def train(name, rows, folder):
    options = LEARNERS[name](rows)
    policy = nbr.SquashedGaussian(keras_network(1), critic=keras_network(1) if "po" in name else None)
    policy = nbr.EpsilonGreedy(keras_network(3, 2), 1.0) if name == "dqn" else policy
    with nbr.RolloutPool(
        "MountainCar-v0" if name == "dqn" else "Pendulum-v1", policy, num_envs=2, backend="inline"
    ) as pool:
        if name == "sac":
            options["critics"] = [nbr.learn.make_critic(pool, with_actions=True, hidden=[4]) for _ in range(2)]
        return getattr(nbr.learn, name)(pool, checkpoint=folder, progress=False, **options)


def episodes_by_hand():
    """An ordinary episode with infos and extras, and a game."""
    infos = [{"mask": np.int8([1, 0])}, {"mask": np.int8([0, 1]), "lives": 3, "note": "é"}, {"lives": 2}]
    extras = {"log_probs": np.float32([-0.5, -1]), "state": [np.ones((2, 1), "f4")]}
    one = nbr.Episode(np.arange(3), np.arange(2), np.array([0.5, 2.0]), True, False, 7, infos=infos, extras=extras)
    game = nbr.Episode({"a": one.observations}, {"a": one.actions}, one.rewards, True, False, 7, agents={"a": one})
    return nbr.Episodes([one, game])


if __name__ == "__main__":
    here, version, actions = Path(__file__).parent, sys.argv[1], {}
    for name, make in HEADS.items():
        head = make()
        head.observation_space, head.action_space = spaces.Box(-5, 5, (3,)), spaces.Box(-2, 2, (2,))
        head.log_std, head.normalize = [-1, -2], nbr.RunningNorm()
        head.normalize.update(OBSERVATIONS[::3] + 1)
        head.save(here / f"policy_{version}_{name}.zip")
        actions[name] = head(OBSERVATIONS, deterministic=True)
    np.savez(here / f"policy_{version}_actions.npz", **actions)
    episodes_by_hand().save(here / f"episodes_{episodes_io.FORMAT.version}.zip")
    for name in LEARNERS:
        with tempfile.TemporaryDirectory() as folder:
            train(name, 2, folder)
            shutil.copy(Path(folder, "checkpoint.zip"), here / f"checkpoint_{version}_{name}.zip")
