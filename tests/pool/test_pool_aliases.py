"""An env that is used for another episode shares data between its attributes just as a new one does."""

import collections

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import nbrollout as nbr

pytestmark = pytest.mark.filterwarnings("ignore:This CompiledEnv")


def view(env):
    env.read = np.zeros(2)
    env.written = env.read[:1]


def same_array(env):
    env.read = env.written = np.zeros(2)


def same_list(env):
    env.read = env.written = [0.0]


def same_deque(env):
    env.read = env.written = collections.deque([0.0], maxlen=3)


def same_dict(env):
    env.read = env.written = {0: 0.0}


def in_a_list(env):
    env.rows = [np.zeros(2)]
    env.read = env.rows[0][:1]
    env.written = env.rows[0]


def only_in_a_tuple(env):
    env.rows = (np.zeros(2),)


class Counts:
    """No reset puts its count back."""

    observation_space, action_space = spaces.Box(0, np.inf, (1,)), spaces.Discrete(2)

    def count(self):
        written = self.written if hasattr(self, "written") else self.rows[0]
        written[0] += 1
        self.time += 1
        return float((self.read if hasattr(self, "read") else self.rows[0])[0]), self.time == 3


class Ordinary(Counts, gym.Env):
    def __init__(self, set_up):
        set_up(self)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        return np.zeros(1, np.float32), *self.count(), False, {}


class Compiled(Counts, nbr.CompiledEnv):
    def __init__(self, set_up):
        super().__init__()
        set_up(self)

    def start(self, rng):
        self.time = 0

    def advance(self, action, rng):
        return self.count()

    def observe(self, out):
        out[0] = 0


@pytest.mark.parametrize("cls", [Ordinary, Compiled])
@pytest.mark.parametrize("set_up", [view, same_array, same_list, same_deque, same_dict, in_a_list, only_in_a_tuple])
def test_a_reused_env_keeps_its_aliases(cls, set_up):
    with nbr.RolloutPool(lambda: cls(set_up), num_envs=1, backend="inline") as pool:
        for _ in range(3):
            assert pool.episodes(2).returns.tolist() == [1 + 2 + 3] * 2


@pytest.mark.parametrize("base", [Ordinary, Compiled])
def test_data_that_all_envs_share_is_not_put_back(base):
    class Tally(base):
        total = np.zeros(1)

        def __init__(self):
            super().__init__(lambda env: None)
            self.read = self.written = self.total

    with nbr.RolloutPool(Tally, num_envs=1, backend="inline") as pool:
        rewards = [pool.episodes(1)[0].rewards for _ in range(3)]
    assert np.concatenate(rewards).tolist() == list(range(1, 10))
