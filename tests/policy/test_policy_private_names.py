"""A release of TensorFlow, Keras or LiteRT without one of the private names that the engines use gives the same data.

The libraries need those names themselves, so most are hidden only from the engines' code, as a rename would do.
"""

import builtins
import gc
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from keras import layers
from tensorflow.python.eager import execute
from tensorflow.python.eager.polymorphic_function.concrete_function import ConcreteFunction
from tensorflow.python.framework.ops import EagerTensor

import nbrollout as nbr
from nbrollout.engines.tensorflow import added_losses, networks, row_mixing

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::nbrollout.WorkerWarning")]

SAMPLES = Path(__file__).parents[1] / "keep" / "samples"


def is_called_by_the_package():
    frame = sys._getframe(2)
    if frame.f_code.co_name == "__getattr__":  # A tensor asks itself again when it finds no such attribute.
        frame = frame.f_back
    return frame.f_globals["__name__"].startswith(("nbrollout.engines.", "nbrollout.learn.parts."))


@pytest.fixture
def hide(monkeypatch):
    """Hides an attribute of a class or its instances, or gives the engines `changed(value)` in its place."""
    asked = {}

    def hide(owner, name, changed=None):
        of_class = getattr(owner, name, None)
        asked[name] = 0

        def get(self):
            if of_class is None and name not in vars(self):
                raise AttributeError(name)
            value = vars(self)[name] if of_class is None else of_class.__get__(self)
            if not is_called_by_the_package():
                return value
            asked[name] += 1
            if changed is None:
                raise AttributeError(name)
            return changed(value)

        def put(self, value):
            vars(self)[name] = value

        monkeypatch.setattr(owner, name, property(get, put), raising=False)

    yield hide
    assert 0 not in asked.values(), "The test didn't reach the code that uses this name."


def dense(*hidden):
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input((4,)), layers.Dense(8, "tanh"), *hidden, layers.Dense(2)])


def story(head, env):
    """What short and long calls, `evaluate` and the head itself give while the weights and a setting change."""
    start = np.random.default_rng(0).uniform(-1, 1, len(head.get_flat()))
    found = []
    with nbr.RolloutPool(env, head, num_envs=3, seed=0, backend="inline") as pool:
        for number, steps in enumerate((2, 1, 40), 1):
            head.set_flat(start / number)
            if isinstance(head.net.layers[1], layers.Rescaling):
                head.net.layers[1].scale = 2.0 if number == 3 else 1.0
            batch = pool.collect(steps)
            found += [batch.actions, batch.extras["log_probs"], head.frozen()(batch.observations, deterministic=True)]
        found.append(pool.evaluate([start, -start], episodes=2, max_steps=30, seed=0))
        assert pool.engine == "litert"
    return found


def stories():
    """One network is dense. The other is too large to be read joined, and has a graph that prepares constants."""
    nets = dense(), dense(layers.Rescaling(1.0), layers.Dense(400), layers.BatchNormalization(), layers.Dense(400))
    found = [story(nbr.Categorical(net), "CartPole-v1") for net in nets]
    for path in sorted(SAMPLES.glob("policy_*_keras.zip")):
        policy = nbr.load_policy(path)
        policy.observation_space.seed(0)
        observations = [policy.observation_space.sample() for _ in range(5)]
        found.append([policy(each, deterministic=True) for each in observations])
    assert len(found) > 2
    return found


@pytest.fixture(scope="module")
def expected():
    return stories()


def test_without_any_of_them(expected, hide, monkeypatch):
    hide(Interpreter, "_interpreter")
    hide(EagerTensor, "_numpy")
    hide(ConcreteFunction, "_call_flat")
    hide(keras.Variable, "_value")
    for name in ("_flatten_layers", "_trainable_variables"):
        hide(keras.Layer, name)
    real_import = builtins.__import__

    def import_(name, *args, **kwargs):
        if name.startswith("tensorflow.python.eager") and is_called_by_the_package():
            raise ImportError(name)
        return real_import(name, *args, **kwargs)

    monkeypatch.setattr(builtins, "__import__", import_)
    np.testing.assert_equal(stories(), expected)


class OtherArguments:
    """LiteRT's native interpreter, in a release whose `SetTensor` needs one more argument."""

    def __init__(self, native):
        self.native = native

    def __getattr__(self, name):
        return getattr(self.native, name)

    def SetTensor(self, index, value, subgraph):
        raise AssertionError("Nothing knows this argument.")


def test_when_they_behave_otherwise(expected, hide, monkeypatch):
    hide(Interpreter, "_interpreter", OtherArguments)
    run = execute.execute
    monkeypatch.setattr(execute, "execute", lambda name, *args, **kw: run(name.replace("_ReadV", "Gone"), *args, **kw))
    referents = gc.get_referents
    monkeypatch.setattr(gc, "get_referents", lambda *objects: list(filter(gc.is_tracked, referents(*objects))))
    np.testing.assert_equal(stories(), expected)


class Block(layers.Layer):
    def __init__(self):
        super().__init__()
        self.frozen = self.add_weight((4,), trainable=False)
        self.parts = {"z": layers.Dense(4), "a": [layers.BatchNormalization(), layers.Dropout(0.5)]}
        self.gain = self.add_weight((4,))

    def call(self, x):
        self.add_loss(keras.ops.sum(x))
        return self.parts["a"][1](self.parts["a"][0](self.parts["z"](x))) * self.gain + self.frozen


class Holder(tf.Module):
    def __init__(self, inner=None):
        self.second = dense()
        self.first = [Block()]
        self.inner = inner

    def __call__(self, x):
        return self.second(self.first[0](x))


def test_layers_and_weights_keep_their_order(hide):
    """Files and checkpoints know them only by their positions."""
    inputs = keras.Input((4,))
    shared = layers.Dense(4, kernel_regularizer="l2")
    functional = keras.Model(inputs, dense(layers.Dense(4), Block())(shared(shared(inputs))))
    nets = [dense(), functional, Holder(Holder()), keras.Sequential([shared])]
    for net in nets:
        net(np.ones((2, 4), "f4"))

    def parts():
        return [
            (
                list(map(id, networks.keras_layers(net))),
                [id(weight) for _, weight in networks.named_weights(net)],
                added_losses.were_added(net),
            )
            for net in nets
        ]

    before = parts()
    assert [each[2] for each in before] == [False, True, True, False]
    assert before[1][0] == list(map(id, functional._flatten_layers()))
    for name in ("_flatten_layers", "_trainable_variables", "_losses"):
        hide(keras.Layer, name)
    hide(tf.Module, "_flatten")
    assert parts() == before


def test_the_penalty_is_the_same(hide):
    regularized = layers.Dense(4, kernel_regularizer="l2", activity_regularizer="l1")
    head = nbr.Categorical(dense(regularized, Block()))
    with nbr.RolloutPool("CartPole-v1", head, num_envs=2, seed=0, backend="inline", engine="tensorflow") as pool:
        observations = pool.collect(1).observations[0]
    head.net(observations)
    expected = float(sum(head.net.losses))
    hide(keras.Layer, "_losses")
    hide(keras.Layer, "_clear_losses")
    assert float(nbr.learn.penalty(head, [head.net], observations)) == pytest.approx(expected)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_compiled_steps_still_run(hide, jit_compile):
    hide(ConcreteFunction, "_call_flat")
    total = tf.Variable(0.0)
    update = nbr.learn.compile_steps(lambda rows: {"sum": total.assign_add(rows[0])}, jit_compile=jit_compile)
    assert update(np.float32([1, 2]), [[0], [1]]) == {"sum": 2}
    assert total.numpy() == 3


def test_a_network_that_mixes_rows_is_still_refused(hide):
    hide(ConcreteFunction, "_call_flat")
    rows = np.random.default_rng(0).normal(size=(19, 4)).astype("f4")
    centred = layers.Lambda(lambda x: x - keras.ops.mean(x), name="centred")
    with pytest.raises(ValueError, match="mixes the rows of a batch in its layer 'centred'"):
        row_mixing.refuse_for_argument(dense(centred), rows, "The critic")
    noisy = layers.Lambda(lambda x: x + tf.random.normal(tf.shape(x)), output_shape=(8,))
    row_mixing.refuse_for_argument(dense(noisy), rows, "The critic")
