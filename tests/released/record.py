"""What a release offers and gives. Run with a release's code, it writes the files that the tests beside it read:

PYTHONPATH=<a checkout of the release> python tests/released/record.py <its version>
"""

import inspect
import json
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np

import nbrollout as nbr


def public_objects(*, with_sb3=False):
    """Every public class and function by its dotted name, with each class's own public methods and properties."""
    found = {name: getattr(nbr, name) for name in nbr.__all__}
    found |= {f"learn.{name}": getattr(nbr.learn, name) for name in nbr.learn.__all__}
    found |= {"sb3.ParallelVecEnv": nbr.sb3.ParallelVecEnv} if with_sb3 else {}
    for name, kind in list(found.items()):
        for base in reversed(kind.__mro__) if isinstance(kind, type) else ():
            own = vars(base) if base.__module__.startswith("nbrollout") else {}
            members = {key: getattr(kind, key) for key in own if key[0] != "_" or key == "__call__"}
            found |= {
                f"{name}.{key}": each for key, each in members.items() if inspect.isroutine(each) or _is_property(each)
            }
    return found


def _is_property(member):
    return isinstance(member, property)


def parameters(member):
    """A row for each: its name, its kind, and its default as text or None."""
    if not callable(member) or (isinstance(member, type) and issubclass(member, BaseException)):
        return []
    listed = inspect.signature(member).parameters.values()
    return [[each.name, each.kind.name, None if each.default is each.empty else repr(each.default)] for each in listed]


def keras_net(inputs, outputs):
    import keras

    net = keras.Sequential([keras.Input((inputs,)), keras.layers.Dense(8, "tanh"), keras.layers.Dense(outputs)])
    net.set_weights(nbr.NumpyMLP([inputs, 8, outputs], seed=0).get_weights())
    return net


POOLS = {
    "random": lambda: ("CartPole-v1", None),
    "random-box": lambda: ("Pendulum-v1", None),
    "categorical": lambda: ("CartPole-v1", nbr.Categorical(nbr.NumpyMLP([4, 8, 2], 0), critic=nbr.NumpyMLP([4, 1], 1))),
    "epsilon": lambda: ("CartPole-v1", nbr.EpsilonGreedy(nbr.NumpyMLP([4, 8, 2], 0), 0.5)),
    "squashed": lambda: ("Pendulum-v1", nbr.SquashedGaussian(nbr.NumpyMLP([3, 8, 2], 0))),
    "function": lambda: ("FrozenLake-v1", lambda observations: np.random.randint(4, size=len(observations))),
    "batched": lambda: (nbr.Batched(lambda n: gym.make_vec("CartPole-v1", n)), None),
    "keras": lambda: ("Pendulum-v1", nbr.Gaussian(keras_net(3, 1), -1.0, critic=keras_net(3, 1))),
}


def seeded_data(name):
    with nbr.RolloutPool(*POOLS[name](), num_envs=3, num_workers=2, seed=7) as pool:
        data = pool.collect(25).flatten()
        episodes = pool.episodes(3, seed=1, max_steps=20)
        data |= {"returns": episodes.returns, "seeds": np.array([each.seed for each in episodes])}
        if hasattr(pool.policy, "get_flat"):
            data["scores"] = pool.evaluate(pool.policy.get_flat() * np.array([[1], [-1]]), max_steps=20)
    return data


if __name__ == "__main__":
    stem = Path(__file__).with_name(sys.argv[1])
    rows = [
        f"{json.dumps(name)}: {json.dumps(parameters(each))}" for name, each in public_objects(with_sb3=True).items()
    ]
    Path(f"{stem}.json").write_text("{\n" + ",\n".join(rows) + "\n}\n")
    arrays = {f"{name}/{field}": array for name in POOLS for field, array in seeded_data(name).items()}
    np.savez_compressed(f"{stem}.npz", **arrays)
