"""Writes the sample files of each format whose present version has none yet: `python record.py`. None is replaced."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
from gymnasium import spaces

import nbrollout as nbr
from nbrollout.data import episodes_io
from nbrollout.learn.run import checkpoints
from nbrollout.learn.sweeping import folder as sweep_folder
from nbrollout.policy.keeping import saved

OBSERVATIONS = np.linspace(-2, 2, 12).reshape(4, 3)


def keras_network(outputs, inputs=3):
    import keras

    return keras.Sequential([keras.Input((inputs,)), keras.layers.Dense(4, "tanh"), keras.layers.Dense(outputs)])


def torch_head():
    from torch import nn

    return nbr.Gaussian(nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)), critic=nn.Linear(3, 1))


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


def episodes_of_format_3():
    """Those, and what format 3 added: more kinds of info, compressed pictures, and frames of text."""
    infos = [{"seen": {1, (2, 3)}, "key": frozenset("a"), "raw": b"\0\xff"}, {"z": 1j, "on": np.datetime64("2020-01")}]
    step = np.zeros((2, 4), "f4"), np.zeros(1, int), np.ones(1), True, False, 0
    pictures = nbr.Episode(*step, np.arange(24, dtype="u1").reshape(2, 2, 2, 3), 50.0, infos)
    return episodes_by_hand() + nbr.Episodes([pictures, nbr.Episode(*step, ["x.", ".x"], 4.0)])


def write_policy(folder, name, head):
    """Returns its actions."""
    head.observation_space = spaces.Box(-5, 5, (3,))
    head.action_space = spaces.Box(-2, 2, (2,))
    head.log_std = [-1, -2]
    head.normalize = nbr.RunningNorm()
    head.normalize.update(OBSERVATIONS[::3] + 1)
    head.save(folder / f"policy_{saved.FORMAT.version}_{name}.zip")
    return head(OBSERVATIONS, deterministic=True)


def write_policies(folder):
    actions = {name: write_policy(folder, name, make()) for name, make in HEADS.items()}
    np.savez(folder / f"policy_{saved.FORMAT.version}_actions.npz", **actions)


def write_torch_policy(folder):
    np.save(folder / f"policy_{saved.FORMAT.version}_torch_actions.npy", write_policy(folder, "torch", torch_head()))


def write_episodes(folder):
    episodes_by_hand().save(folder / f"episodes_{episodes_io.FORMAT.version}.zip")


def write_checkpoints(folder):
    for name in LEARNERS:
        with tempfile.TemporaryDirectory() as run:
            train(name, 2, run)
            shutil.copy(Path(run, "checkpoint.zip"), folder / f"checkpoint_{checkpoints.FORMAT.version}_{name}.zip")


def write_sweep(folder):
    def search(seed):
        with nbr.RolloutPool("CartPole-v1", nbr.NumpyMLP([4, 2], seed), seed=seed, backend="inline") as pool:
            return nbr.learn.cem(pool, **LEARNERS["cem"](2))

    with tempfile.TemporaryDirectory() as kept:
        nbr.learn.sweep(search, seeds=1, folder=kept)
        shutil.copy(*Path(kept).iterdir(), folder / f"sweep_{sweep_folder.FORMAT.version}.zip")


if __name__ == "__main__":
    here = Path(__file__).parent
    for start, write in [
        (f"policy_{saved.FORMAT.version}", write_policies),
        (f"policy_{saved.FORMAT.version}_torch", write_torch_policy),
        (f"episodes_{episodes_io.FORMAT.version}", write_episodes),
        (f"checkpoint_{checkpoints.FORMAT.version}", write_checkpoints),
        (f"sweep_{sweep_folder.FORMAT.version}", write_sweep),
    ]:
        if not any(here.glob(f"{start}[_.]*")):
            write(here)
            print(f"Wrote the samples of {start}.")
