"""Every way to change something, against every place that must see the change."""

import importlib
import os
import sys
from types import SimpleNamespace

import gymnasium as gym
import keras
import numpy as np
import psutil
import pytest
import tensorflow as tf

import nbrollout as nbr
from nbrollout import learn

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::nbrollout.WorkerWarning")]

HELPER = "import numpy as np\nARRAY = np.ones(1, 'f4')\nCONFIG = {'factor': 3 / 3}\n"


@pytest.fixture
def world(tmp_path, monkeypatch):
    """The reward is the product of many factors, which are all 1 at first."""
    (tmp_path / "factors.py").write_text(HELPER)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "factors", raising=False)
    monkeypatch.setenv("PAY", "1")
    helper, table = importlib.import_module("factors"), {"factor": 1.0}

    class Paying(gym.Env):
        observation_space, action_space = gym.spaces.Box(0, 9, (1,)), gym.spaces.Box(-99, 99, (1,))
        gain = 1.0

        def set_gain(self, gain):
            self.gain = gain

        def reset(self, *, seed=None, options=None):
            return np.ones(1, "f4"), {}

        def step(self, action):
            return np.ones(1, "f4"), float(action[0]) * self.gain * float(os.environ["PAY"]), True, False, {}

    class Scaled(keras.layers.Layer):
        factor = 1.0

        def call(self, x):
            return x * self.factor * table["factor"] * helper.ARRAY * helper.CONFIG["factor"]

    class Actor(tf.Module):
        def __init__(self, weight):
            self.weight, self.layer, self.factor = tf.Variable([weight]), Scaled(), 1.0

        @tf.function(input_signature=[tf.TensorSpec((None, 1))])
        def __call__(self, x):
            return self.layer(x) * self.weight * self.factor

    critic = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    head = nbr.Gaussian(Actor(1.0), -4.0, critic=critic, normalize=nbr.RunningNorm())
    return SimpleNamespace(env=Paying, head=head, Actor=Actor, Scaled=Scaled, helper=helper, table=table)


def doubling(norm):
    norm.mean, norm.var = np.array([-1.0]), np.array([1.0])
    return norm


# Each doubles the reward.
WAYS = {
    "a variable": lambda world, pool: world.head.net.weight.assign([2.0]),
    "set_flat": lambda world, pool: world.head.set_flat([2.0]),
    "a layer's attribute": lambda world, pool: setattr(world.head.net.layer, "factor", 2.0),
    "a class's attribute": lambda world, pool: setattr(world.Scaled, "factor", 2.0),
    "an attribute that a tf.function read": lambda world, pool: setattr(world.head.net, "factor", 2.0),
    "a dict that the code names": lambda world, pool: world.table.update(factor=2.0),
    "an array in the user's module": lambda world, pool: world.helper.ARRAY.fill(2),
    "a dict in the user's module": lambda world, pool: world.helper.CONFIG.update(factor=2.0),
    "the normaliser's statistics": lambda world, pool: doubling(world.head.normalize),
    "another normaliser": lambda world, pool: setattr(world.head, "normalize", doubling(nbr.RunningNorm())),
    "another network": lambda world, pool: setattr(world.head, "net", world.Actor(2.0)),
    "set_attr": lambda world, pool: pool.set_attr("gain", 2.0),
    "call_everywhere": lambda world, pool: pool.call_everywhere("set_gain", 2.0),
    "os.environ": lambda world, pool: os.environ.update(PAY="2"),
}


def streamed(pool):
    for batch in pool.stream(4):
        return batch.rewards


def by_a_replacement(pool):
    psutil.Process(pool.workers[0].pid).kill()
    with pytest.warns(nbr.WorkerWarning, match="was replaced"):
        return pool.collect(4).rewards


PLACES = {
    "collect": lambda pool: pool.collect(4).rewards,
    "episodes": lambda pool: pool.episodes(4).returns,
    "evaluate": lambda pool: pool.evaluate([pool.policy.get_flat()] * 2),
    "stream": streamed,
    "a replacement": by_a_replacement,
}


@pytest.mark.parametrize("engine", ["litert", "tensorflow"])
@pytest.mark.parametrize("way", WAYS)
def test_a_change_reaches_every_place(world, way, engine):
    with nbr.RolloutPool(world.env, world.head, num_envs=2, num_workers=1, seed=0, engine=engine) as pool:
        for expected in (1, 2):
            found = {name: np.mean(place(pool)) for name, place in PLACES.items() if expected == 2 or name[0] != "a"}
            assert found == pytest.approx(dict.fromkeys(found, expected), abs=0.1)
            batch = pool.collect(4)
            log_probs = world.head.log_prob(batch.observations, batch.actions)
            np.testing.assert_allclose(log_probs, batch.extras["log_probs"], atol=1e-2)
            WAYS[way](world, pool)


def changing_in_turn(world, pool, changes):
    """A callback that makes the next change after each update, once the statistics that it moved are put back."""
    waiting = list(changes)

    def callback(history):
        world.head.normalize.count, world.head.normalize.mean = 0, None
        return not waiting or waiting.pop(0)(world, pool) is True

    return callback


OF_THE_HEAD = [
    lambda world, pool: setattr(world.head, "log_std", -1.0),
    lambda world, pool: setattr(world.head, "log_std", np.array([-2.0])),
    lambda world, pool: setattr(world.head, "log_std", tf.Variable([0.5], trainable=False)),
    lambda world, pool: setattr(world.head, "critic", learn.make_critic(pool, hidden=[2])),
]


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_change_by_a_callback_reaches_ppos_loss(world, jit_compile):
    changes = [*OF_THE_HEAD, *[change for way, change in WAYS.items() if way != "set_flat"]]
    with nbr.RolloutPool(world.env, world.head, num_envs=2, seed=0, backend="inline") as pool:
        options = {"batch_size": 16, "epochs": 1, "learning_rate": 1e-9, "jit_compile": jit_compile, "progress": False}
        history = learn.ppo(pool, total_steps=10**6, callback=changing_in_turn(world, pool, changes), **options)
    assert len(history) == len(changes) + 1 and history["kl"].max() < 1e-4
    assert history["entropy"][:4] == pytest.approx(np.array([-4, -1, -2, 0.5]) + 1.4189, abs=1e-3)


@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_a_learner_trains_the_layers_and_the_network_that_a_callback_leaves_trainable(name):
    def mlp():
        return keras.Sequential([keras.Input((3,)), keras.layers.Dense(2), keras.layers.Dense(1)])

    keras.utils.set_random_seed(0)
    head, other, seen = nbr.SquashedGaussian(mlp()), mlp(), []
    first = head.net.layers[0]
    changes = [(first, "trainable", False), (first, "trainable", True), (head, "net", other), (head, "log_std", -1)]

    def callback(history):
        # One weight each, because Adam's first steps are all of one size, and can cancel in a sum.
        seen.append([first.kernel.numpy()[0, 0], other.layers[0].kernel.numpy()[0, 0], head.log_std.numpy().sum()])
        return not changes or setattr(*changes.pop(0))

    with nbr.RolloutPool("Pendulum-v1", head, num_envs=2, seed=0, backend="inline") as pool:
        options = {"batch_size": 8, "jit_compile": False, "progress": False} | {"sac": {"learning_starts": 0}}.get(
            name, {}
        )
        getattr(learn, name)(pool, total_steps=10**4, callback=callback, **options)
    assert (np.diff(seen, axis=0) != 0).T.tolist() == [
        [False, True, False, False],
        [False, False, True, True],
        [True] * 4,
    ]
    assert seen[-1][-1] == pytest.approx(-1, abs=0.05) and seen[-1][-1] != -1


def test_a_callback_that_leaves_another_policy_in_the_pool_is_stopped(world):
    with nbr.RolloutPool(world.env, world.head, num_envs=2, seed=0, backend="inline") as pool:

        def swap(history):
            pool.policy = nbr.Gaussian(world.Actor(2.0))

        with pytest.raises(RuntimeError, match="left another policy in the pool"):
            learn.ppo(pool, total_steps=32, batch_size=16, callback=swap, jit_compile=False, progress=False)


def test_a_users_own_compiled_step_follows_a_number_on_the_head():
    head = nbr.EpsilonGreedy(keras.Sequential([keras.Input((4,)), keras.layers.Dense(2)]), 1.0)
    update = learn.compile_steps(
        lambda rows: {
            "gap": tf.reduce_max(tf.abs(head.log_prob(rows["observations"], rows["actions"]) - rows["log_probs"]))
        }
    )
    with nbr.RolloutPool("CartPole-v1", head, seed=0, backend="inline") as pool:
        for head.epsilon in (1.0, 0.5, 0.1):
            assert update(pool.collect(2).flatten(), [range(16)])["gap"] < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize("is_functional", [False, True])
def test_the_quick_fingerprint_changes_exactly_when_the_full_one_does(is_functional):
    import keras

    from nbrollout import serialization
    from nbrollout.engines.tensorflow.watched import WatchedFingerprint

    settings = {"scale": 1.0}

    class Scaled(keras.layers.Layer):
        def call(self, x):
            return x * settings["scale"]

    first, own = keras.layers.Dense(3, "tanh"), Scaled()
    norm, inputs = keras.layers.LayerNormalization(), keras.Input((2,))
    layers = [first, own, norm, keras.layers.Dropout(0.1)]
    net = (
        keras.Model(inputs, layers[-1](norm(own(first(inputs)))))
        if is_functional
        else keras.Sequential([inputs, *layers])
    )
    first.notes, first.table, first.other = [1, [2]], np.zeros(2), []
    changes = [
        lambda: setattr(first, "activation", keras.activations.relu),
        lambda: setattr(first, "temperature", 1),
        lambda: setattr(first, "temperature", 1.0),
        lambda: vars(first).update(warmth=vars(first).pop("temperature")),
        lambda: delattr(first, "warmth"),
        lambda: setattr(first, "options", {"a": None}),
        lambda: first.options.update({"b": first.options.pop("a")}),
        lambda: first.notes[1].append(3),
        lambda: first.other.append(first.notes.pop()),
        lambda: first.table.fill(2),
        lambda: setattr(first.kernel, "trainable", False),
        lambda: setattr(first, "dtype_policy", "float64"),
        lambda: setattr(first.dtype_policy, "_compute_dtype", "float32"),
        lambda: settings.update(scale=2.0),
        lambda: setattr(Scaled, "call", lambda self, x: x),
        lambda: setattr(own, "__class__", keras.layers.Identity),
        lambda: setattr(norm.gamma_initializer, "scale", 2),
        lambda: vars(layers[-1]).update(seed_generator=keras.random.SeedGenerator(1)),
        lambda: net._operations.append(keras.layers.Dense(2)) if is_functional else net.add(keras.layers.Dense(2)),
    ]
    watched = WatchedFingerprint(net)
    for number, change in enumerate(changes):
        first.bias.assign_add(np.ones(3, "f4"))
        assert watched.refreshed(net) is watched
        change()
        before, watched = watched, watched.refreshed(net)
        assert watched != before and watched.digest == serialization.fingerprint(net), number
