"""PPO and SAC, on envs small enough that the right answer is known."""

import pickle
import random

import numpy as np
import pytest
from gymnasium import spaces
from learn_envs import Echo, Endless, Sampled

import nbrollout as nbr
from nbrollout import learn

pytestmark = pytest.mark.slow

PPO = {"batch_size": 128, "minibatch_size": 32, "learning_rate": 0.01, "progress": False}
SAC = {"batch_size": 64, "minibatch_size": 32, "learning_starts": 64, "learning_rate": 0.01, "progress": False}


@pytest.fixture
def keras():
    import keras

    keras.utils.set_random_seed(0)
    return keras


def mlp(keras, outputs=1):
    return keras.Sequential([keras.Input((1,)), keras.layers.Dense(8, "tanh"), keras.layers.Dense(outputs)])


def pool_of(env, policy):
    return nbr.RolloutPool(env, policy, num_envs=8, seed=0, backend="inline")


@pytest.mark.parametrize("form", ["number", "variable", "network"])
@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_every_form_of_log_std_is_trained_under_normalize(keras, name, form):
    import tensorflow as tf

    head = nbr.Gaussian if (name, form) == ("ppo", "number") else nbr.SquashedGaussian
    log_std = tf.Variable([0.0]) if form == "variable" else 0.0
    policy = head(mlp(keras, 2)) if form == "network" else head(mlp(keras), log_std)
    policy.normalize, log_std = nbr.RunningNorm(), policy.log_std
    with pool_of(lambda: Echo(offset=1000.0), policy) as pool:
        if name == "ppo":
            history = learn.ppo(pool, total_steps=3000, **PPO)
        else:
            history = learn.sac(pool, total_steps=1000, buffer_size=300, **SAC)
        assert pool.episodes(100, seed=1).returns.mean() > -0.15
    assert history[-1]["steps"] == policy.normalize.count == (3000 if name == "ppo" else 1000)
    assert pool.policy is policy and (policy.log_std is log_std) == (form != "number")


@pytest.mark.parametrize(("terminates", "value"), [(True, 1), (False, 2)])
def test_ppo_bootstraps_after_a_time_limit_but_not_after_an_ending(keras, terminates, value):
    policy = nbr.Gaussian(mlp(keras), critic=mlp(keras))
    with pool_of(Endless(terminates), policy) as pool:
        learn.ppo(pool, total_steps=1500, gamma=0.5, scale_rewards=False, **PPO)
    assert float(policy.value([1.0])) == pytest.approx(value, abs=0.05)


@pytest.mark.parametrize("terminates", [True, False])
def test_sac_bootstraps_after_a_time_limit_but_not_after_an_ending(keras, terminates):
    with pool_of(Endless(terminates), nbr.SquashedGaussian(mlp(keras))) as pool:
        critic = learn.make_critic(pool, with_actions=True, hidden=[8], seed=0)
        learn.sac(pool, total_steps=1000, gamma=0.5, tau=0.1, critics=[critic], **SAC)
    assert critic([np.ones((1, 1)), np.zeros((1, 1))]).numpy().item() == pytest.approx(2 - terminates, abs=0.05)


@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_a_run_repeats_and_leaves_the_global_generators(keras, name):
    import tensorflow as tf

    results = []
    for global_seed in range(2):
        keras.utils.set_random_seed(0)
        with pool_of(Echo, nbr.SquashedGaussian(mlp(keras))) as pool:
            keras.utils.set_random_seed(global_seed)
            expected = float(tf.random.uniform(()))
            keras.utils.set_random_seed(global_seed)
            before = pickle.dumps((np.random.get_state(), random.getstate()))
            getattr(learn, name)(pool, total_steps=128, **PPO if name == "ppo" else SAC)
            assert pickle.dumps((np.random.get_state(), random.getstate())) == before
            assert float(tf.random.uniform(())) == expected
            results.append(pool.policy.get_flat().tolist())
    assert results[0] == results[1]


@pytest.mark.parametrize("name", ["ppo", "sac"])
def test_default_critics_take_nested_discrete_and_image_observations(keras, name):
    class Actor(keras.Model):
        def build(self, shapes):
            self.last = keras.layers.Dense(4)

        def call(self, observations):
            return self.last(observations["z"][0])

    vector, image = spaces.Box(-1, 1, (2,), np.float64), spaces.Box(0, 255, (2, 36, 36), np.uint8)
    space = spaces.Dict(
        z=spaces.Tuple([vector, spaces.MultiDiscrete([2, 3])]), n=spaces.Discrete(3, start=-1), image=image
    )
    with pool_of(Sampled(space, spaces.Box(0, 3, (2, 2))), nbr.SquashedGaussian(Actor())) as pool:
        before = pool.policy.get_flat()
        options = {"epochs": 1} if name == "ppo" else {"learning_starts": 0, "updates_per_step": 0.1}
        history = getattr(learn, name)(pool, total_steps=30, minibatch_size=8, progress=False, **options)
    assert len(history) == 1 and history[0]["steps"] == 32 and np.isfinite(list(history[0].values())).all()
    assert (pool.policy.get_flat() != before).all()


def test_a_recurrent_policy_is_refused_by_trpo_and_sac_and_trained_by_a_search(keras):
    x, state = keras.Input((1,)), keras.Input((1,))
    net = keras.Model([x, state], [keras.layers.Dense(1, kernel_initializer="zeros")(x + state), state + x])
    with pool_of(Echo, nbr.SquashedGaussian(net, -3.0, state=np.zeros(1))) as pool:
        for learner in (learn.trpo, learn.sac):
            with pytest.raises(ValueError, match=r"recurrent.*nbr\.SquashedGaussian without state="):
                learner(pool, total_steps=100)
        learn.cem(pool, generations=4, progress=False)
        assert pool.episodes(50).returns.mean() > -0.1


def test_bad_settings_critics_and_rewards_leave_the_policy_as_it_was(keras):
    with pool_of(Endless(True), nbr.SquashedGaussian(mlp(keras), critic=nbr.NumpyMLP([1, 1]))) as pool:
        before = pool.policy.get_flat()
        for learner in (learn.ppo, learn.sac):
            for wrong in ({"total_steps": 0}, {"gamma": 1.5}, {"learning_rate": -1}, {"minibatch_size": 0.5}):
                with pytest.raises((TypeError, ValueError), match=next(iter(wrong))):
                    learner(pool, **{"total_steps": 64} | wrong)
        with pytest.raises(TypeError, match="critic is a NumpyMLP"):
            learn.ppo(pool, total_steps=64)
        with pytest.raises(TypeError, match=r"\[observations, actions\]"):
            learn.sac(pool, total_steps=64, critics=[mlp(keras)], **SAC)
        pool.set_attr("reward", np.nan)
        with pytest.raises((FloatingPointError, nbr.WorkerError), match="(?i)nan"):
            learn.sac(pool, total_steps=64, **SAC)
    assert (pool.policy.get_flat() == before).all()


@pytest.mark.parametrize("name", ["ppo", "sac"])
@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_a_weight_that_the_network_never_reads_does_not_stop_training(keras, name):
    class Spare(keras.layers.Dense):
        def build(self, shape):
            self.add_weight(shape=(1,), initializer="zeros")
            super().build(shape)

    net = keras.Sequential([keras.Input((1,)), Spare(1)])
    with pool_of(Echo, nbr.SquashedGaussian(net)) as pool:
        before = pool.policy.get_flat()
        getattr(learn, name)(pool, total_steps=64, jit_compile=False, progress=False)
    assert (pool.policy.get_flat() == before).sum() == 1


def test_compiled_steps_run_once_for_each_row_whatever_the_amount_of_data():
    import tensorflow as tf

    digits = tf.Variable(0.0)

    def step(rows):
        digits.assign(10 * digits + tf.reduce_sum(rows["x"]))
        return {"total": tf.reduce_sum(rows["x"])}

    update = learn.compile_steps(step)
    assert update({"x": np.float32([0, 1, 2, 3])}, [[0, 1], [2, 3]]) == {"total": 3}
    assert update({"x": np.float32([4])}, [[0, 0]]) == {"total": 8}
    assert update({"x": np.float32([0, 1, 2, 3, 4])}, [[4, 0], [1, 1], [3, 0]]) == {"total": 3}
    for rows in ([[0, 1]], [[0, -1]]):
        with pytest.raises(ValueError, match=r"but x has shape \(1,\)"):
            update({"x": np.float32([4])}, rows)
    assert digits.numpy() == 158423


def test_steps_run_in_order_and_fall_back_where_xla_cannot_compile_them():
    import tensorflow as tf

    digits = tf.Variable(0.0)

    def step(rows):
        total = tf.reshape(tf.numpy_function(np.sum, [rows["x"]], tf.float32), ())
        digits.assign(10 * digits + total)
        return {"total": total}

    update = learn.compile_steps(step)
    with pytest.warns(RuntimeWarning, match="XLA can't compile"):
        assert update({"x": np.float32([0, 1, 2, 3])}, [[0, 1], [2, 3], [1, 2]]) == {"total": 3}
    assert update({"x": np.float32([4])}, [[0, 0]]) == {"total": 8}
    assert digits.numpy() == 1538
