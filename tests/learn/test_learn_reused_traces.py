"""A learner reuses traces: a pool's of the network, Adam's, and all of `ppo`'s step. None may change a result."""

import copy

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from keras import layers
from learn_envs import Sampled

import nbrollout as nbr
from nbrollout import learn
from nbrollout.core.shortcuts import REUSED_TRACES, SwitchOff
from nbrollout.learn.parts import loops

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


BOX = spaces.Box(-1, 1, (4,))
TWO = spaces.Discrete(2)


def frozen(layer):
    layer.trainable = False
    return layer


def with_layer(layer):
    return keras.Sequential([keras.Input((4,)), layer, layers.Dense(2)])


def two_headed():
    x = keras.Input((4,))
    hidden = layers.Dense(5, "tanh")(x)
    return keras.Model(x, layers.Dense(2)(hidden)), keras.Model(x, layers.Dense(1)(hidden))


def own_critic():
    x = keras.Input((4,))
    hidden = layers.Dense(5, "tanh")(x)
    net = keras.Model(x, [layers.Dense(2)(hidden), layers.Dense(1)(hidden)])
    return nbr.Categorical(net, critic=net)


def small_critic():
    return keras.Sequential([keras.Input((4,)), layers.Dense(5, "tanh"), layers.Dense(1)])


def recurrent(start):
    x, state = keras.Input((4,)), keras.Input((3,))
    new = layers.Dense(3, "tanh")(layers.Concatenate()([x, state]))
    return nbr.Categorical(keras.Model([x, state], [layers.Dense(2)(new), new]), state=np.full(3, start, "f4"))


def scaled_gradient(factor):
    @tf.custom_gradient
    def same(x):
        return tf.identity(x), lambda gradient: factor * gradient

    return lambda x: same(x)


class Own(nbr.Categorical):
    """A subclass may replace a method that a loss calls."""


def run_of(head, actions=TWO, **settings):
    return head, actions, settings


def plain():
    return run_of(nbr.Categorical(small_net()))


def gaussian(kind=nbr.Gaussian, high=1, **options):
    return run_of(kind(small_net(), **options), spaces.Box(-1, high, (2,)))


def shared_trunk():
    net, critic = two_headed()
    return run_of(nbr.Categorical(net, critic=critic))


def activated(activation):
    return run_of(nbr.Categorical(with_layer(layers.Dense(5, activation))))


def with_options(**options):
    return run_of(nbr.Categorical(small_net(**options)))


# Each family's runs are much alike. The number is how many of them need no trace, after those before them.
FAMILIES = {
    "networks": (2, [plain, plain, lambda: activated("relu"), lambda: activated("relu")]),
    "losses": (
        1,
        [
            plain,
            lambda: with_options(kernel_regularizer="l2"),
            lambda: with_options(activity_regularizer="l2"),
            lambda: with_options(kernel_constraint="non_neg"),
            lambda: run_of(Own(small_net())),
            lambda: run_of(nbr.Categorical(small_net()), value_coef=2, entropy_coef=0.3, max_grad_norm=0.01),
        ],
    ),
    "gradients": (0, [lambda: activated(scaled_gradient(1.0)), lambda: activated(scaled_gradient(-1.0))]),
    "what is trained": (
        2,
        [
            plain,
            *[lambda: run_of(nbr.Categorical(with_layer(frozen(layers.Dense(5, "tanh")))))] * 2,
            lambda: run_of(nbr.Categorical(small_net()), optimizer=keras.optimizers.Adam(beta_1=0.5)),
            lambda: run_of(nbr.Categorical(small_net(), critic=small_critic())),
            *[shared_trunk] * 2,
        ],
    ),
    "heads": (
        2,
        [
            lambda: run_of(nbr.Categorical(small_net()), spaces.Discrete(2, start=1)),
            plain,
            *[lambda: run_of(nbr.Categorical(small_net(), normalize=nbr.RunningNorm()))] * 2,
            *[lambda: run_of(own_critic())] * 2,
        ],
    ),
    "boxes": (
        2,
        [
            *[gaussian] * 2,
            *[lambda: gaussian(nbr.SquashedGaussian)] * 2,
            lambda: gaussian(nbr.SquashedGaussian, high=3),
        ],
    ),
    "memory": (
        1,
        [*[lambda: run_of(recurrent(0), sequence_length=4)] * 2, lambda: run_of(recurrent(1), sequence_length=4)],
    ),
}


def train_one(make, seed, **more):
    keras.utils.set_random_seed(seed)
    policy, actions, settings = make()
    observations = copy.deepcopy(BOX)
    observations.seed(seed)
    with nbr.RolloutPool(Sampled(observations, actions), policy, backend="inline", num_envs=2, seed=seed) as pool:
        sizes = {"total_steps": 48, "batch_size": 16, "minibatch_size": 8, "epochs": 2}
        learn.ppo(pool, progress=False, **sizes, **settings, **more)
    return policy


def weights_of(policy):
    return [policy.get_flat(), *policy.critic.get_weights()]


@pytest.fixture
def traces(monkeypatch):
    """It gets an entry for each step that is traced."""
    found, traced = [], loops._traced
    monkeypatch.setattr(loops, "_traced", lambda *args, **options: found.append(1) or traced(*args, **options))
    monkeypatch.setattr(loops, "_kept", {})
    return found


@pytest.mark.parametrize("family", FAMILIES)
def test_ppo_skips_the_trace_only_where_it_would_give_a_known_graph(family, traces, monkeypatch):
    skipped, runs = FAMILIES[family]
    policies = [train_one(make, seed) for seed, make in enumerate(runs)]
    assert len(traces) == len(runs) - skipped
    monkeypatch.setattr(loops, "form_of", lambda step: None)
    for seed, make in enumerate(runs):
        np.testing.assert_equal(weights_of(policies[seed]), weights_of(train_one(make, seed)))


@pytest.mark.parametrize("edit", ["freeze", "activation", "critic's activation"])
def test_a_step_that_was_not_traced_still_follows_a_callback(edit, traces, monkeypatch):
    def edited():
        policy, actions, settings = plain()

        def callback(history):
            layer = policy.critic.layers[1] if "critic" in edit else policy.net.layers[0]
            if edit == "freeze":
                layer.trainable = False
            else:
                layer.activation = keras.activations.relu

        return policy, actions, settings | {"callback": callback}

    unedited = train_one(plain, 0)
    quick = train_one(edited, 0)
    assert len(traces) == 2, "the first run, and the second one after its edit"
    assert not np.array_equal(quick.critic.get_weights()[0], unedited.critic.get_weights()[0])
    monkeypatch.setattr(loops, "form_of", lambda step: None)
    np.testing.assert_equal(weights_of(quick), weights_of(train_one(edited, 0)))
