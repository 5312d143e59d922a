"""A learner reuses a pool's trace of the network, and one trace of Adam's step. Neither may change a result."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import nbrollout as nbr
from nbrollout import learn
from nbrollout.core.shortcuts import REUSED_TRACES, SwitchOff
from nbrollout.learn.parts import adam

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def switch_back_on():
    yield
    SwitchOff().run()


def small_net(**options):
    return keras.Sequential([keras.Input((4,)), layers.Dense(5, "tanh", **options), layers.Dense(2)])


@pytest.mark.parametrize("jit_compile", [False, True])
def test_ppo_gives_the_same_bits_with_and_without(jit_compile):
    def trained(*off):
        SwitchOff(off).run()
        keras.utils.set_random_seed(0)
        policy = nbr.Categorical(small_net())
        with nbr.RolloutPool("CartPole-v1", policy, backend="inline", seed=0) as pool:
            learn.ppo(pool, total_steps=256, batch_size=128, minibatch_size=32, jit_compile=jit_compile, progress=False)
        return policy.get_flat(), REUSED_TRACES.uses

    quick, uses = trained()
    general, general_uses = trained(REUSED_TRACES.name)
    np.testing.assert_array_equal(quick, general)
    assert uses >= 2, "once for the network, and once for Adam"
    assert general_uses == 0


@pytest.mark.parametrize("seed", range(3))
def test_adams_step_is_keras_own_for_any_settings(seed):
    rng = np.random.default_rng(seed)
    settings = {"beta_1": rng.uniform(0.5, 0.95), "beta_2": rng.uniform(0.9, 0.999), "epsilon": 10.0 ** -(3 + seed)}
    starts = [rng.normal(size=shape).astype("f4") for shape in [(), (3,), (2, 3)]]
    ours = [tf.Variable(each) for each in starts]
    theirs = [tf.Variable(each) for each in starts]
    built = keras.optimizers.Adam(0.01, **settings)
    built.build(ours)
    plain = adam.PlainAdam(built, ours)
    oracle = keras.optimizers.Adam(0.01, **settings)
    for _ in range(5):
        gradients = [tf.constant(rng.normal(size=each.shape), tf.float32) for each in starts]
        assert plain.takes(gradients, ours)
        plain.apply(gradients, ours, None)
        oracle.apply(gradients, theirs)
    for got, expected in zip([*ours, *built.variables], [*theirs, *oracle.variables], strict=True):
        np.testing.assert_allclose(got.numpy(), expected.numpy(), rtol=1e-6)


def is_taken(optimizer, net, change=list):
    weights = net.trainable_variables
    optimizer.build(weights)
    return adam.PlainAdam(optimizer, weights).takes(change([tf.ones(each.shape) for each in weights]), weights)


@pytest.mark.parametrize(
    "options",
    [
        {"amsgrad": True},
        {"weight_decay": 0.1},
        {"clipnorm": 1.0},
        {"clipvalue": 1.0},
        {"global_clipnorm": 1.0},
        {"use_ema": True},
        {"loss_scale_factor": 2.0},
        {"gradient_accumulation_steps": 2},
    ],
    ids=str,
)
def test_an_adam_with_an_option_is_left_to_keras(options):
    assert not is_taken(keras.optimizers.Adam(**options), small_net())


def test_other_optimizers_weights_and_gradients_are_left_to_keras():
    def with_sparse(gradients):
        return [tf.IndexedSlices(gradients[0][:1], tf.constant([0])), *gradients[1:]]

    assert is_taken(keras.optimizers.Adam(), small_net())
    assert not is_taken(keras.optimizers.Nadam(), small_net())
    assert not is_taken(keras.optimizers.Adam(), small_net(kernel_constraint="non_neg"))
    assert not is_taken(keras.optimizers.Adam(), small_net(dtype="float64"))
    assert not is_taken(keras.optimizers.Adam(), small_net(), with_sparse)
    assert not is_taken(keras.optimizers.Adam(), small_net(), lambda gradients: [None, *gradients[1:]])


@pytest.mark.parametrize("is_edited", [False, True])
def test_a_loss_uses_a_pools_trace_only_while_the_network_is_unchanged(is_edited):
    net = small_net()
    policy = nbr.Categorical(net)
    with nbr.RolloutPool("CartPole-v1", policy, backend="inline", num_envs=1, seed=0) as pool:
        batch = pool.collect(8)
        observations = batch.observations[:, 0]
        actions = batch.actions[:, 0]
        if is_edited:
            net.layers[0].activation = keras.activations.relu
        SwitchOff().run()
        got = policy.log_prob(observations, actions)
    expected = tf.nn.log_softmax(net(observations)).numpy()[np.arange(8), actions]
    np.testing.assert_allclose(got, expected, atol=1e-6)
    assert REUSED_TRACES.uses == (0 if is_edited else 1)
