"""A head that isn't for the action space says so, with advice that works when it is followed."""

import gymnasium as gym
import keras
import numpy as np
import pytest
from gymnasium import spaces
from keras import layers

import nbrollout as nbr

pytestmark = pytest.mark.slow


class Acts(gym.Env):
    observation_space = spaces.Box(0, 1, (1,))

    def __init__(self, action_space):
        self.action_space = action_space

    def reset(self, *, seed=None, options=None):
        return np.float32([1]), {}

    def step(self, action):
        return np.float32([1]), 0.0, False, False, {}


def actions_of(space, head):
    with nbr.RolloutPool(Acts(space), head, num_envs=1, seed=0, backend="inline") as pool:
        return pool.collect(20).actions


@pytest.mark.parametrize("head", [nbr.Categorical, lambda net: nbr.EpsilonGreedy(net, 0.1)])
def test_dict_actions_are_for_hybrid(head):
    space = spaces.Dict(fire=spaces.Discrete(2), move=spaces.Discrete(3))
    x = keras.Input((1,))
    net = keras.Model(x, {"move": layers.Dense(3, kernel_initializer="zeros")(x), "fire": layers.Dense(2)(x)})
    with pytest.raises(ValueError, match="is for Discrete actions, but the action space is Dict.*nbr.Hybrid"):
        actions_of(space, head(net))
    assert set(actions_of(space, nbr.Hybrid(net))["move"].ravel()) == {0, 1, 2}


def test_multi_binary_actions_are_for_hybrid():
    net = nbr.NumpyMLP([1, 3], 0)
    with pytest.raises(ValueError, match=r"the action space is MultiBinary\(3\). Use nbr.Hybrid"):
        actions_of(spaces.MultiBinary(3), nbr.Categorical(net))
    sampled = actions_of(spaces.MultiBinary(3), nbr.Hybrid(net))
    assert sampled.shape == (20, 1, 3) and set(sampled.ravel()) == {0, 1}
