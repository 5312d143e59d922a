import random

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import nbrollout as nbr
from nbrollout.core.spaces import leaves_of

FIELDS = ("observations", "next_observations", "actions", "rewards", "terminated", "truncated", "first", "extras")


def inline(env, policy=None, **options):
    return nbr.RolloutPool(env, policy, **{"backend": "inline", "seed": 0, "num_envs": 3, **options})


def same(a, b):
    a, b = leaves_of(a), leaves_of(b)
    return len(a) == len(b) and all(_same_array(np.asarray(x), np.asarray(y)) for x, y in zip(a, b))


def _same_array(x, y):
    if x.shape != y.shape or x.dtype != y.dtype:
        return False
    return all(map(same, x.flat, y.flat)) if x.dtype.hasobject and x.ndim else bool(np.array_equal(x, y))


def contents(batch):
    return [getattr(batch, name) for name in (*FIELDS, "episode_returns", "episode_lengths")]


def stories(episodes):
    return [(e.observations, e.actions, e.rewards, e.terminated, e.truncated, e.seed) for e in episodes]


class Counter(gym.Env):
    """Counts 0, 1, 2, 3 and ends, in one array and one info dict that it reuses."""

    observation_space = spaces.Box(0, 1e6, (1,), np.float32)
    action_space = spaces.Discrete(2)

    def __init__(self, last=3, ending=(True, False)):
        self.last, self.ending, self.pay = last, ending, 1.0
        self.array, self.info = np.zeros(1, np.float32), {"seen": []}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.array[0] = 0
        self.info["seen"].clear()
        return self.array, {}

    def step(self, action):
        self.array[0] += 1
        self.info["seen"].append(int(self.array[0]))
        flags = self.ending if self.array[0] == self.last else (False, False)
        return self.array, self.pay, *flags, self.info

    def scaled(self, factor, plus=0):
        return self.pay * factor + plus


class Sampler(gym.Env):
    """Observes samples of a space, and tells in its info which action it got."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        return self.observation_space.sample(), 1.0, self.np_random.random() < 0.25, False, {"action": action}


def sampler(observations, actions):
    return lambda: Sampler(observations, actions)


class GlobalNoise(Counter):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, np.random.random() + random.random(), *rest


class LongOrShort(Counter):
    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        self.last = self.np_random.choice([1, 100])
        return result


def constant_network(inputs, output):
    net = nbr.NumpyMLP([inputs, len(output)])
    net.set_weights([np.zeros((inputs, len(output))), output])
    return net
