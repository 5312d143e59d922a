"""Small envs and games whose right answers are known."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import nbrollout as nbr

pettingzoo = pytest.importorskip("pettingzoo")
STATES = 12


def inline(env, policy=None, **options):
    return nbr.RolloutPool(env, policy, **{"backend": "inline", "seed": 0, "num_envs": 3, **options})


def legal(state, sizes):
    """The mask of a state. Each part allows at least one choice, and state 0, which is terminal, allows nothing."""
    rng = np.random.default_rng(int(state))
    parts = [(rng.random(size) < 0.4) | (np.arange(size) == rng.integers(size)) for size in sizes]
    return np.concatenate(parts) & (state != 0)


class Maze(gym.Env):
    """Jumps among a few states, and raises on an illegal action. `source` says how it gives its mask."""

    def __init__(self, source="info", sizes=(4,), start=0):
        self.source, self.sizes, self.start = source, sizes, start
        is_multi = len(sizes) > 1
        self.action_space = (
            spaces.MultiDiscrete(sizes, start=[start] * len(sizes))
            if is_multi
            else spaces.Discrete(sizes[0], start=start)
        )
        self.observation_space = spaces.Discrete(STATES)
        if source == "observation":
            self.observation_space = spaces.Dict(legal=spaces.MultiBinary(sum(sizes)), state=self.observation_space)
        if source == "method":
            self.legal = self._mask
        self.array = np.zeros(sum(sizes), np.int8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.steps = int(self.np_random.integers(1, STATES)), 0
        return self._shown()

    def step(self, action):
        offsets = np.cumsum([0, *self.sizes[:-1]])
        assert self._mask()[offsets + action - self.start].all(), "an illegal action"
        self.state, self.steps = int(self.np_random.integers(STATES)), self.steps + 1
        observation, info = self._shown()
        return observation, float(np.sum(action)), self.state == 0, self.steps == 5, info

    def _mask(self):
        self.array[:] = legal(self.state, self.sizes)
        return self.array

    def _shown(self):
        if self.source == "observation":
            return {"legal": self._mask().copy(), "state": self.state}, {}
        if self.source == "parts":
            return self.state, {"legal": tuple(np.split(self._mask().copy(), np.cumsum(self.sizes)[:-1]))}
        return self.state, {"legal": self._mask()} if self.source == "info" else {}


class Relay(pettingzoo.ParallelEnv):
    """Its agents leave at different times, and the last joins late. Each observes its number and the step."""

    metadata = {"name": "relay", "render_modes": ["rgb_array"]}
    possible_agents = ["a", "b", "c", "late"]

    def __init__(self, render_mode=None, fault=None):
        self.render_mode, self.fault, self.bonus = render_mode, fault, 0.0

    def observation_space(self, agent):
        return spaces.Box(0, 99, (3 if (self.fault, agent) == ("spaces", "b") else 2,))

    def action_space(self, agent):
        return spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        if seed is not None:
            self.rng = np.random.default_rng(seed)
        self.agents, self.t = ["a", "b", "c"], 0
        self.ends = dict(zip(self.possible_agents, self.rng.integers([1, 1, 3, 3], 9).tolist()))
        return self._observations(), self._infos()

    def step(self, actions):
        assert sorted(actions) == sorted(self.agents), "an action for an agent that is out, or none for one that is in"
        assert all(self._infos()[name]["legal"][action] or self.fault != "masked" for name, action in actions.items())
        self.t += 1
        self.agents += ["late"] * (self.t == 2)
        rewards = {name: self.bonus + self.rng.random() + actions.get(name, 0) for name in self.agents}
        terminations = {name: self.t == self.ends[name] and name != "b" for name in self.agents}
        truncations = {name: self.t == self.ends[name] and name == "b" for name in self.agents}
        observations, infos = self._observations(), self._infos()
        self.agents = [name for name in self.agents if self.t < self.ends[name] or self.fault == "stays"]
        return observations, rewards, {} if self.fault == "vanishes" else terminations, truncations, infos

    def render(self):
        return np.full((4, 4, 3), self.t, np.uint8)

    def _observations(self):
        return {name: np.float32([self.possible_agents.index(name), self.t]) for name in self.agents}

    def _infos(self):
        return {name: {"legal": np.arange(3) != (self.t + len(name)) % 3, "t": self.t} for name in self.agents}
