"""`make_optimizer` in a step that calls its networks directly, and not through a head."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import nbrollout as nbr
from nbrollout.learn import Run, compile_steps, make_optimizer, penalty

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("like", [None, "rmsprop"])]


@pytest.fixture
def run():
    with nbr.RolloutPool("CartPole-v1", nbr.Categorical(nbr.NumpyMLP([4, 2], seed=0)), backend="inline") as pool:
        yield Run("own", pool, total=1, progress=False)


@pytest.mark.parametrize("starts_frozen", [False, True])
@pytest.mark.parametrize("wrap", [lambda step: step, tf.function], ids=["plain", "tf.function"])
def test_only_the_layers_that_it_follows_move(run, like, starts_frozen, wrap):
    net = keras.Sequential([keras.Input((4,)), keras.layers.Dense(8, "tanh"), keras.layers.Dense(2)])
    first = net.layers[0]
    first.trainable = not starts_frozen
    optimizer = make_optimizer(run, net.trainable_variables, owners=[net], like=like)

    @wrap
    def step(rows):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((net(rows) - 1) ** 2)
        optimizer.apply(tape.gradient(loss, optimizer.variables))
        return {"loss": loss}

    update = compile_steps(step, jit_compile=False)
    for _ in range(3):
        optimizer.follow(net.trainable_variables)
        before = [layer.kernel.numpy() for layer in net.layers]
        update(np.ones((2, 4), "f4"), [[0, 1]])
        has_moved = [(layer.kernel.numpy() != old).any() for layer, old in zip(net.layers, before)]
        assert has_moved == [first.trainable, True]
        first.trainable = not first.trainable


def test_autograph_has_nothing_to_warn_of_in_a_step(run, like, caplog):
    net = keras.Sequential([keras.Input((4,)), keras.layers.Dense(2, activity_regularizer="l2")])
    policy = nbr.Categorical(net)
    policy.observation_space = spaces.Box(-1, 1, (4,))
    policy.action_space = spaces.Discrete(2)
    optimizer = make_optimizer(run, net.trainable_variables, owners=[policy], like=like, target="slow")

    @tf.function
    def step(rows):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(policy.entropy(rows)) + penalty(policy, [net], rows)
        optimizer.apply(tape.gradient(loss, optimizer.variables))
        optimizer.move_targets(1.0)
        return {"loss": loss}

    before = net.get_weights()[0]
    compile_steps(step)(np.ones((2, 4), "f4"), [[0, 1]])
    assert "AutoGraph" not in caplog.text
    assert (net.get_weights()[0] != before).all()
    np.testing.assert_allclose(optimizer.targets[0][1], net.get_weights()[0], atol=1e-6)


def test_an_embeddings_repeated_rows_count_as_their_sum(run, like):
    def moved_by(gradient):
        table = tf.Variable(np.zeros((3, 1), "f4"))
        make_optimizer(run, [table], owners=[table], like=like).apply([gradient])
        return table.numpy()

    sparse = tf.IndexedSlices(tf.constant([[3.0], [-1.0], [2.0]]), tf.constant([0, 0, 2]), tf.constant([3, 1]))
    expected = moved_by(tf.constant([[2.0], [0.0], [2.0]]))
    assert expected[0] < 0
    np.testing.assert_array_equal(moved_by(sparse), expected)
