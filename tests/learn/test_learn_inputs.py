"""A user's critics and gradient steps get the inputs and the settings that their names ask for."""

import gymnasium as gym
import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from keras import layers

import nbrollout as nbr
from nbrollout.learn import compile_steps

ONES = {"x": np.ones(4, "f")}


class Still(gym.Env):
    observation_space = spaces.Dict(goal=spaces.Box(0, 9, (1,)), place=spaces.Box(0, 200, (1,)))
    action_space = spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        return self._observation(), {}

    def step(self, action):
        return self._observation(), 0.0, False, True, {}

    def _observation(self):
        return {"goal": np.float32([3]), "place": np.float32([100])}


def sac(critic, **options):
    x = keras.Input((1,), name="place")
    policy = nbr.SquashedGaussian(keras.Model(x, layers.Dense(1, kernel_initializer="zeros")(x)), **options)
    with nbr.RolloutPool(Still, policy, num_envs=2, seed=0, backend="inline") as pool:
        settings = {"batch_size": 4, "minibatch_size": 4, "learning_rate": 1e-9, "jit_compile": False}
        return nbr.learn.sac(pool, total_steps=8, critics=[critic], progress=False, **settings)


def critic_of(arrange, value=lambda place, goal: place):
    goal, place, actions = (keras.Input((1,), name=name) for name in ("goal", "place", "action_input"))
    return keras.Model(arrange(goal, place, actions), value(place, goal) + 0 * layers.Dense(1)(actions + place + goal))


@pytest.mark.parametrize(
    "arrange",
    [
        lambda goal, place, actions: [actions, {"goal": goal, "place": place}],
        lambda goal, place, actions: [place, goal, actions],
        lambda goal, place, actions: {"observations": {"goal": goal, "place": place}, "actions": actions},
    ],
)
@pytest.mark.filterwarnings("ignore:When providing `inputs` as a dict")
def test_a_critic_whose_inputs_are_named_in_another_order_is_refused(arrange):
    with pytest.raises(ValueError, match=r"in this order: observations\['goal'\], observations\['place'\], actions"):
        sac(critic_of(arrange))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The structure of `inputs`")
def test_the_order_that_is_advised_feeds_each_input_its_own():
    history = sac(critic_of(lambda goal, place, actions: [goal, place, actions]))
    assert history[-1]["policy_loss"] == pytest.approx(-100, abs=1)


@pytest.mark.slow
def test_an_id_that_only_sac_s_critic_looks_up_is_not_scaled():
    table = layers.Embedding(10, 1, embeddings_initializer=keras.initializers.Constant(100 * np.arange(10.0)[:, None]))
    critic = critic_of(
        lambda goal, place, actions: [{"place": place, "goal": goal}, actions], lambda place, goal: table(goal)[:, 0]
    )
    assert sac(critic, normalize=nbr.RunningNorm())[-1]["policy_loss"] == pytest.approx(-300, abs=1)


@pytest.mark.parametrize(
    ("rows", "message"),
    [([[True, False, True, True]], "np.flatnonzero"), ([[0.5, 1.5]], "whole indices"), ([[0, 2**32]], "4294967296")],
)
def test_rows_that_are_no_indices_are_refused(rows, message):
    update = compile_steps(lambda rows: {"y": tf.reduce_mean(rows["x"])})
    with pytest.raises(ValueError, match=message):
        update(ONES, rows)


def test_a_list_in_place_of_an_array_is_named_as_the_cause():
    with pytest.raises(ValueError, match="x must hold arrays"):
        compile_steps(lambda rows: {"y": tf.reduce_mean(rows["x"])})({"x": [1.0, 2.0]}, [[0, 1]])


def test_minibatches_of_unequal_sizes_are_named_as_the_cause():
    update = compile_steps(lambda rows: {"y": tf.reduce_mean(rows["x"])})
    with pytest.raises(ValueError, match=r"must be of one size, but have \[1, 2\] indices"):
        update(ONES, np.array_split(np.arange(4), 3))
