"""A network whose result for a row depends on the rest of its batch is refused, and no other is."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, ops

import nbrollout as nbr
from nbrollout.engines.tensorflow import row_mixing

pytestmark = pytest.mark.slow


class Applies(keras.Layer):
    def __init__(self, function, **options):
        super().__init__(**options)
        self.function = function

    def call(self, x):
        return self.function(x)

    def compute_output_shape(self, shape):
        return shape


class AlwaysTraining(keras.Layer):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def call(self, x):
        return self.inner(x, training=True)


def around(*middle, outputs=2, **first):
    return keras.Sequential([keras.Input((4,)), layers.Dense(8, **first), *middle, layers.Dense(outputs)])


def collect(policy, engine="tensorflow"):
    with nbr.RolloutPool("CartPole-v1", policy, num_envs=2, backend="inline", engine=engine) as pool:
        return pool.collect(1)


def centred():
    return Applies(lambda x: x - ops.mean(x), name="culprit")


MIXING = {
    "a softmax over the batch": lambda: around(layers.Softmax(axis=0, name="culprit")),
    "a running sum": lambda: around(Applies(lambda x: ops.cumsum(x, 0), name="culprit")),
    "the batch's statistics": lambda: around(AlwaysTraining(layers.BatchNormalization(name="culprit"))),
    "weights that start as zeros": lambda: around(centred(), kernel_initializer="zeros"),
    "behind noise": lambda: around(Applies(lambda x: x + tf.random.normal(tf.shape(x))), centred()),
}


@pytest.mark.parametrize("kind", MIXING)
def test_a_network_that_mixes_rows_is_refused_with_the_layer(kind):
    net = MIXING[kind]()
    before = net.get_weights()[0]
    with pytest.raises(ValueError, match="The network mixes the rows of a batch in its layer 'culprit'"):
        collect(nbr.Categorical(net))
    assert (net.get_weights()[0] == before).all()


@pytest.mark.parametrize("engine", ["auto", "tensorflow"])
def test_a_dueling_mean_needs_its_axis(engine):
    def dueling(axis):
        x = keras.Input((4,))
        advantages = layers.Dense(2)(x)
        net = keras.Model(x, layers.Dense(1)(x) + advantages - ops.mean(advantages, axis, keepdims=True))
        return nbr.EpsilonGreedy(net, 0.0)

    with pytest.raises(ValueError, match=r"mixes the rows of a batch in the operation mean.*axis=1"):
        collect(dueling(None), engine)
    batch = collect(head := dueling(1), engine)
    assert (batch.actions[0] == np.argmax(head.net(batch.observations[0]), 1)).all()


def test_a_critic_that_mixes_rows_is_refused():
    with pytest.raises(ValueError, match=r"The critic mixes the rows.*'culprit'"):
        collect(nbr.Categorical(around(), critic=around(centred(), outputs=1)))
    rows = np.random.default_rng(0).normal(size=(12, 4)).astype("f4")
    with pytest.raises(ValueError, match=r"Critic 1 mixes the rows.*'culprit'"):
        row_mixing.refuse_for_argument(around(centred()), rows, "Critic 1")


class Attends(keras.Layer):
    def __init__(self):
        super().__init__()
        self.attention = layers.MultiHeadAttention(2, 4, dropout=0.1)

    def call(self, x):
        tokens = ops.reshape(x, (-1, 4, 2))
        return ops.reshape(self.attention(tokens, tokens), (-1, 8))


def stable_softmax(x):
    powers = ops.exp(x - ops.max(x))
    return powers / ops.sum(powers, 1, keepdims=True)


SEPARATE = {
    "normalisation and dropout": lambda: [
        layers.BatchNormalization(),
        layers.LayerNormalization(),
        layers.Dropout(0.5),
    ],
    "attention": lambda: [Attends()],
    "a maximum that only changes the rounding": lambda: [Applies(stable_softmax)],
    "Keras's noise": lambda: [AlwaysTraining(layers.Dropout(0.5))],
    "TensorFlow's noise": lambda: [Applies(lambda x: tf.nn.dropout(x, 0.1))],
}


@pytest.mark.parametrize("kind", SEPARATE)
def test_a_network_that_keeps_rows_apart_is_accepted(kind):
    assert collect(nbr.Categorical(around(*SEPARATE[kind]()))).actions.shape == (1, 2)
