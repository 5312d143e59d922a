"""A learner reuses a pool's trace of the network, and one trace of Adam's step. Neither may change a result."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import nbrollout as nbr
from nbrollout import learn
from nbrollout.core.shortcuts import REUSED_TRACES, SwitchOff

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
