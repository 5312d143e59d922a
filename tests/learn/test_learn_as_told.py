"""A learner does what the network and the callback say: penalties, constraints, shared and frozen layers."""

import gymnasium as gym
import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from keras import layers
from learn_envs import Echo, Endless, Sampled

import nbrollout as nbr
from nbrollout import learn
from nbrollout.learn import penalty
from nbrollout.learn.parts import loops

pytestmark = pytest.mark.slow
BOX = spaces.Box(-1, 1, (3,))
QUICK = {"batch_size": 32, "minibatch_size": 16, "jit_compile": False, "progress": False}
OPTIONS = {
    "ppo": QUICK | {"epochs": 2, "anneal": False},
    "trpo": QUICK | {"epochs": 2},
    "dqn": QUICK | {"learning_starts": 0, "anneal": False, "updates_per_step": 0.125},
    "sac": QUICK | {"learning_starts": 0, "updates_per_step": 0.125},
    "cem": {"population": 12, "elite_fraction": 0.25, "episodes": 1, "progress": False},
    "cma_es": {"population": 12, "elite_fraction": 0.25, "episodes": 1, "progress": False},
}


class Pull(layers.Layer):
    """Adds a loss that pulls its weight toward 3. Its output doesn't depend on the weight."""

    def build(self, shape):
        self.weight = self.add_weight(shape=(), initializer="zeros")

    def call(self, x):
        self.add_loss(100 * keras.ops.square(self.weight - 3))
        return x + 0 * self.weight


def inline(env, policy):
    return nbr.RolloutPool(env, policy, num_envs=2, seed=0, backend="inline")


def pool_for(name, net, **options):
    if name == "dqn":
        return inline(Sampled(BOX, spaces.Discrete(2)), nbr.EpsilonGreedy(net, 1.0))
    return inline(Sampled(BOX, spaces.Box(-1, 1, (2,))), nbr.SquashedGaussian(net, **options))


def train(name, pool, rows, **options):
    total = {"generations": rows} if name in ("cem", "cma_es") else {"total_steps": 32 * rows}
    return getattr(learn, name)(pool, **total, **OPTIONS[name] | options)


def two_layers():
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input((3,)), layers.Dense(2, "tanh"), layers.Dense(2)])


def test_the_penalty_is_what_keras_adds_to_the_loss():
    x = keras.Input((3,))
    common = layers.Dense(4, kernel_regularizer="l2", bias_regularizer="l1", bias_initializer="ones")(x)
    actions = layers.Dense(2, activity_regularizer="l1")(Pull()(common))
    value = layers.Dense(1, activity_regularizer="l2", kernel_regularizer="l1")(common)
    policy = nbr.Gaussian(keras.Model(x, actions), critic=keras.Model(x, value))
    with inline(Sampled(BOX, spaces.Box(-1, 1, (2,))), policy) as pool:
        observations = pool.collect(4).flatten()["observations"]
    both = keras.Model(x, [actions, value])
    both.compile(loss=[lambda y, output: 0 * output] * 2, run_eagerly=True)
    expected = both.test_on_batch(observations, [observations[:, :2], observations[:, :1]], return_dict=True)["loss"]

    def step(rows):
        policy.distribution(rows).value()
        return {"penalty": penalty(policy, [policy.net, policy.critic], rows)}

    assert learn.compile_steps(step)(observations, [range(8)])["penalty"] == pytest.approx(expected, rel=1e-6)


def test_the_penalty_covers_a_module_with_an_if_and_every_step_of_a_long_sequence():
    class Actor(tf.Module):
        def __init__(self):
            self.dense = layers.Dense(2, activity_regularizer=keras.regularizers.L2(1.0))
            self.dense.build((None, 3))

        def __call__(self, inputs):
            observations, state = inputs
            output = self.dense(observations)
            if tf.size(tf.where(state > 1e9)) > 0:
                output = -output
            return [output, state + 1]

    policy = nbr.Categorical(Actor(), state=np.zeros(1))
    with nbr.RolloutPool(Sampled(BOX, spaces.Discrete(2)), policy, backend="inline", engine="tensorflow") as pool:
        batch = pool.collect(40)

    def step(rows):
        policy.distribution(rows["observations"], rows["state"], first=rows["first"])
        return {"penalty": penalty(policy, [policy.net], rows["observations"], rows["state"])}

    data = {"observations": batch.observations, "state": batch.extras["state"], "first": batch.first}
    expected = np.square(batch.observations @ policy.net.dense.kernel.numpy()).sum(-1).mean()
    assert learn.compile_steps(step, jit_compile=False)(data, [range(40)])["penalty"] == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize("name", OPTIONS)
def test_regularizers_added_losses_and_constraints_count(name):
    def ones(**options):
        return layers.Dense(1, use_bias=False, kernel_initializer="ones", **options)

    shrunk = ones(kernel_regularizer=keras.regularizers.L2(100.0))
    quiet = ones(activity_regularizer=keras.regularizers.L2(100.0))
    bounded = ones(kernel_constraint=lambda w: keras.ops.maximum(w, 1.0), kernel_regularizer=keras.regularizers.L2(10))
    pull, x = Pull(), keras.Input((3,))
    net = keras.Model(x, pull(layers.Concatenate()([shrunk(x) + bounded(x), quiet(x)])) / 10)
    is_search = name in ("cem", "cma_es")
    with pool_for(name, net) as pool:
        train(name, pool, 5, **{"init_std": 0.3, "population": 30} if is_search else {"learning_rate": 0.02})
    assert np.square(shrunk.kernel).mean() < 0.8 and np.square(quiet.kernel).mean() < 0.9
    assert pull.weight.numpy() > 0.3 and np.min(bounded.kernel) >= 1


@pytest.mark.parametrize("name", ["ppo", "trpo", "sac"])
def test_a_critics_penalties_count(name):
    dense = layers.Dense(1, kernel_initializer="ones", kernel_regularizer=keras.regularizers.L2(1000.0))
    pull, x, actions = Pull(), keras.Input((3,)), keras.Input((2,))
    if name == "sac":
        critic = keras.Model([x, actions], pull(dense(layers.Concatenate()([x, actions]))))
    else:
        critic = keras.Model(x, pull(dense(x)))
    with pool_for(name, two_layers(), critic=None if name == "sac" else critic) as pool:
        train(name, pool, 1, learning_rate=0.01, **{"critics": [critic]} if name == "sac" else {})
    # The penalties decide the sign of each gradient, and each of Adam's four steps is as long as the learning rate.
    np.testing.assert_allclose(dense.kernel, 0.96, atol=1e-3)
    assert pull.weight.numpy() == pytest.approx(0.04, abs=1e-3)


def test_sac_gives_a_shared_layer_one_step():
    keras.utils.set_random_seed(0)
    trunk, joint, x, actions = layers.Dense(4, "tanh"), layers.Dense(4, "tanh"), keras.Input((3,)), keras.Input((2,))
    features = joint(layers.Concatenate()([trunk(x), actions]))
    critics = [keras.Model([x, actions], layers.Dense(1)(features)) for _ in range(2)]
    before = [trunk.kernel.numpy(), joint.kernel.numpy()]
    with pool_for("sac", keras.Model(x, layers.Dense(2)(trunk(x)))) as pool:
        train("sac", pool, 1, updates_per_step=1 / 32, critics=critics)
    for layer, kernel in zip((trunk, joint), before):
        np.testing.assert_allclose(np.abs(layer.kernel.numpy() - kernel), 1e-3, rtol=0.03)


def test_sac_is_the_same_in_any_units_of_actions():
    def run(low, high):
        keras.utils.set_random_seed(0)
        net = keras.Sequential([keras.Input((1,)), layers.Dense(2)])
        bounds = np.float32([low]), np.float32([high])
        with inline(lambda: gym.wrappers.RescaleAction(Echo(), *bounds), nbr.SquashedGaussian(net)) as pool:
            history = train("sac", pool, 3, seed=0, target_entropy=0.5)
        return [*pool.policy.get_flat(), *[history[-1][name] for name in ("entropy", "alpha", "policy_loss")]]

    np.testing.assert_allclose(run(-1000, 3000), run(-1, 1), rtol=1e-3, atol=1e-5)


def test_sac_does_not_pay_for_staying_alive_in_large_units():
    values = []
    for bound in (1, 1000):
        env = Endless(False)
        env.action_space = spaces.Box(-bound, bound, (1,))
        keras.utils.set_random_seed(0)
        with inline(env, nbr.SquashedGaussian(keras.Sequential([keras.Input((1,)), layers.Dense(2)]))) as pool:
            values.append(train("sac", pool, 1, seed=0)[-1]["q_loss"])
    assert values[1] == pytest.approx(values[0], rel=1e-3)


@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_freezing_a_layer_leaves_the_optimizers_state_of_the_others(name):
    """The frozen layer has no effect on the output, so freezing it must change nothing."""

    def run(freezes):
        net, idle = two_layers(), layers.Dense(2)
        x = keras.Input((3,))
        with pool_for(name, keras.Model(x, net(x) + 0 * idle(x))) as pool:
            train(name, pool, 2, callback=lambda _: setattr(idle, "trainable", not freezes))
        return np.concatenate([each.ravel() for each in net.get_weights()])

    np.testing.assert_allclose(run(True), run(False), atol=1e-6)


@pytest.mark.parametrize(
    ("name", "was_frozen"),
    [("ppo", False), ("trpo", True), ("dqn", True), ("sac", False), ("cem", True), ("cma_es", False)],
)
def test_a_checkpoint_goes_on_as_its_history_does_after_a_callback_froze_or_unfroze_a_layer(name, was_frozen, tmp_path):
    def cell():
        net = two_layers()
        net.layers[0].trainable = not was_frozen
        return pool_for(name, net)

    def flip(history):
        pool.policy.net.layers[0].trainable = was_frozen
        return True

    def weights(pool):
        return [weight for layer in pool.policy.net.layers for weight in layer.get_weights()]

    with cell() as pool, cell() as fresh:
        history = train(name, pool, 2, callback=flip, checkpoint=tmp_path)
        first = weights(pool)
        train(name, fresh, 2, checkpoint=tmp_path)
        pool.reset(seed=fresh.seed)
        train(name, pool, 2, resume=history)
    np.testing.assert_equal(weights(fresh), weights(pool))
    assert [not np.array_equal(*pair) for pair in zip(first, weights(fresh))] == [was_frozen] * 2 + [True] * 2


def test_a_resumed_run_follows_what_the_cell_has_frozen_since():
    net = two_layers()
    with pool_for("ppo", net) as pool:
        history = train("ppo", pool, 1)
        net.layers[0].trainable = False
        pool.policy.log_std = keras.Variable([-1.0, -1.0], trainable=False)
        before = [layer.kernel.numpy() for layer in net.layers]
        train("ppo", pool, 2, resume=history)
    assert [np.array_equal(layer.kernel.numpy(), old) for layer, old in zip(net.layers, before)] == [True, False]
    assert pool.policy.log_std.numpy().tolist() == [-1, -1]


def test_ppo_trains_an_output_that_is_named_for_the_value():
    x, value = keras.Input((3,)), layers.Dense(1, name="value", kernel_initializer="zeros")
    net = keras.Model(x, [layers.Dense(2)(x), value(x)])
    with inline(Sampled(BOX, spaces.Discrete(2)), nbr.Categorical(net)) as pool:
        train("ppo", pool, 1)
    assert pool.policy.critic is net and value.kernel.numpy().all()


def test_sac_stops_training_a_critic_that_a_callback_freezes():
    seen = []

    def freeze(history):
        critics[0].trainable = False
        seen.append([q.layers[-1].kernel.numpy()[0, 0] for q in critics])

    with pool_for("sac", two_layers()) as pool:
        critics = [learn.make_critic(pool, with_actions=True, hidden=[2], seed=seed) for seed in range(2)]
        train("sac", pool, 2, critics=critics, callback=freeze)
    assert np.equal(*seen).tolist() == [True, False]


def test_sac_traces_its_step_again_only_when_a_callback_has_edited_a_critic(monkeypatch):
    x, actions, scale = keras.Input((3,)), keras.Input((2,)), layers.Rescaling(1.0)
    critic = keras.Model([x, actions], scale(layers.Dense(1)(layers.Concatenate()([x, actions]))))
    builds, build = [], loops.StepLoop._build
    monkeypatch.setattr(loops.StepLoop, "_build", lambda loop, **options: builds.append(build(loop, **options)))
    with pool_for("sac", two_layers()) as pool:
        history = train(
            "sac", pool, 4, critics=[critic], callback=lambda rows: len(rows) == 3 and setattr(scale, "offset", 1e3)
        )
    assert len(builds) == 2 and history["policy_loss"][2] > -10 and history["policy_loss"][3] < -900


def test_trpo_fits_the_critic_alone_while_the_whole_policy_is_frozen():
    net = two_layers()
    with inline(Sampled(BOX, spaces.Discrete(2)), nbr.Categorical(net)) as pool:
        history = train("trpo", pool, 2, callback=lambda _: setattr(net, "trainable", False))
    assert history[0]["kl"] > history[1]["kl"] == 0 and history[1]["value_loss"] > 0


def test_sac_refuses_a_critic_that_mixes_rows():
    x, actions = keras.Input((3,)), keras.Input((2,))
    q = layers.Dense(1)(layers.Concatenate()([x, actions]))
    with pool_for("sac", two_layers()) as pool, pytest.raises(ValueError, match=r"critics\[0\] mixes the rows"):
        train("sac", pool, 1, critics=[keras.Model([x, actions], q - keras.ops.mean(q, keepdims=True))])
