"""A small game with lives, and wrappers like those that are used for Atari."""

import gymnasium as gym
import numpy as np


class Lives(gym.Env):
    """A game whose lives last as many steps as `spans` says. A step pays 10, and 1 more for the action 1."""

    observation_space = gym.spaces.Box(0, 1000, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, spans=(2, 2, 2)):
        self.deaths = np.cumsum(spans)

    @property
    def lives(self):
        return int((self.deaths > self.time).sum())

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.float32([0]), {}

    def step(self, action):
        self.time += 1
        return np.float32([self.time]), 10.0 + action, self.lives == 0, False, {}


class EpisodePerLife(gym.Wrapper):
    """Ends an episode at each lost life, and clips rewards. With `steps_in_reset`, the next life begins with a step."""

    is_over = True

    def __init__(self, env, steps_in_reset=False):
        super().__init__(env)
        self.steps_in_reset = steps_in_reset

    def reset(self, **arguments):
        if self.steps_in_reset and not self.is_over:
            self.step(0)
        return self.env.reset(**arguments) if self.is_over else (self.seen, {})

    def step(self, action):
        before = self.unwrapped.lives
        self.seen, reward, self.is_over, truncated, info = self.env.step(action)
        return self.seen, np.sign(reward), self.unwrapped.lives < before, truncated, info


class OwnRecorder(gym.Wrapper):
    def reset(self, **arguments):
        self.total = 0.0
        return self.env.reset(**arguments)

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.total += reward
        if terminated:
            info = {"episode": {"r": self.total}}
        return observation, reward, terminated, truncated, info


def arcade(spans=(2, 2, 2), steps_in_reset=False, recorder=gym.wrappers.RecordEpisodeStatistics):
    return EpisodePerLife(recorder(Lives(spans)), steps_in_reset)
