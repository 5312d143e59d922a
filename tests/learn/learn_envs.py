"""Small envs whose right answers are known."""

import copy

import gymnasium as gym
import numpy as np


class Sampled(gym.Env):
    """Random observations and rewards, for three steps."""

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = copy.deepcopy(observation_space), copy.deepcopy(action_space)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.steps += 1
        return self.observation_space.sample(), self.np_random.random(), self.steps == 3, False, {}


class Echo(gym.Env):
    """One step, which pays for an action near the observation less `offset`. Acting blindly gets -1/3 at best."""

    action_space = gym.spaces.Box(-2, 2, (1,))

    def __init__(self, offset=0.0):
        self.offset, self.observation_space = offset, gym.spaces.Box(offset - 1, offset + 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.goal = self.np_random.uniform(-1, 1, 1).astype("f4")
        return self.goal + self.offset, {}

    def step(self, action):
        return self.goal + self.offset, -float(np.square(action - self.goal).sum()), True, False, {}


class Homing(gym.Env):
    """Two steps from a random place. Only the second pays, for ending near 0, and it can't be steered.

    So the first action is learnt only through the value of where it leads. Standing still gets -1.
    """

    observation_space = gym.spaces.Box(-4, 4, (2,))
    action_space = gym.spaces.Box(-2, 2, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position = self.np_random.choice([-1.0, 1.0])
        self.has_moved = False
        return np.float32([self.position, 0]), {}

    def step(self, action):
        if self.has_moved:
            return np.float32([self.position, 1]), -float(self.position**2), True, False, {}
        self.position += action[0]
        self.has_moved = True
        return np.float32([self.position, 1]), 0.0, False, False, {}


class Endless(gym.Env):
    """Pays 1 for its one step, which is cut short, or else ends the episode for good."""

    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, terminates, reward=1.0):
        self.terminates, self.reward = terminates, reward

    def reset(self, *, seed=None, options=None):
        return np.ones(1, "f4"), {}

    def step(self, action):
        return np.ones(1, "f4"), self.reward, self.terminates, not self.terminates, {}
