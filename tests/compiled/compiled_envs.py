"""Compiled envs as users write them, and a comparison of two pools."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces

import nbrollout as nbr
from nbrollout.core.spaces import leaves_of

FIELDS = "observations actions rewards terminated truncated next_observations first episode_returns episode_lengths"
PRIZES = np.array([0.5, 2.0])


class Corridor(nbr.CompiledEnv):
    observation_space = spaces.Box(0, 10, (1,), np.float32)
    action_space = spaces.Discrete(2)
    max_episode_steps = 100
    length: int = 10
    position: int = 0

    def start(self, rng):
        self.position = rng.integers(0, 3)

    def advance(self, action, rng):
        self.position = max(0, self.position + (1 if action else -1))
        return -1.0, self.position >= self.length

    def observe(self, out):
        out[0] = self.position

    def render(self):
        return np.full((2, 2, 3), self.position, np.uint8)

    def jump(self, to):
        self.position = to


def inside(row, column, size=4):
    return 0 <= row < size and 0 <= column < size


class Maze(nbr.CompiledEnv):
    """Uses most of what compiles: arrays, tuples, other methods, a property, functions, globals and a mask."""

    observation_space = spaces.Box(0, 9, (4, 4), np.uint8)
    action_space = spaces.Discrete(4, start=1)
    max_episode_steps = 30
    moves = ((0, 1), (1, 0), (0, -1), (-1, 0))
    grid: np.ndarray = np.zeros((4, 4), np.int8)
    place: np.ndarray = np.zeros(2, int)
    energy: float = 0
    is_lucky: bool = False

    def __init__(self, cost=0.25):
        self.cost = cost

    @property
    def is_tired(self):
        return self.energy < 0

    @staticmethod
    def worth(kind):
        return PRIZES[kind - 1]

    def scatter(self, count, kind=1):
        while count:
            row, column = self.np_random.integers(4), self.np_random.choice(4)
            if not self.grid[row, column]:
                self.grid[row, column], count = kind, count - 1

    def start(self, rng):
        self.grid = np.zeros((4, 4), np.int8)
        self.place[:] = rng.integers(0, 4, size=2)
        self.scatter(3)
        self.scatter(1, kind=2)
        self.energy, self.is_lucky = 5 + rng.normal() ** 2, rng.random() < 0.5

    def advance(self, action, rng):
        self.place += np.array(self.moves[action - 1])
        row, column = self.place
        if not inside(row, column):
            raise ValueError("That is a wall.")
        self.energy -= self.cost * rng.choice(PRIZES, p=np.array([0.8, 0.2]))
        found = self.grid[row, column]
        if found:
            self.grid[row, column] = 0
            return self.worth(found) * (1 + self.is_lucky), not self.grid.any()
        return 0, self.is_tired

    def observe(self, out):
        out[:] = self.grid
        out[self.place[0], self.place[1]] += 5

    def legal(self, out):
        for action, (down, right) in enumerate(self.moves):
            out[action] = inside(self.place[0] + down, self.place[1] + right)


def in_python(make):
    """The same env, hidden so that a pool neither compiles it nor warns."""

    class Hidden(gym.Wrapper):
        unwrapped = property(lambda self: self)

    return lambda: Hidden(make())


def assert_same_arrays(ours, theirs):
    for one, other in zip(leaves_of(ours), leaves_of(theirs), strict=True):
        np.testing.assert_array_equal(one, other, strict=True)


def assert_same_batches(ours, theirs):
    for name in [*FIELDS.split(), "extras"]:
        assert_same_arrays(getattr(ours, name), getattr(theirs, name))
    np.testing.assert_equal(ours.infos[-20:], theirs.infos[-20:])


def assert_same_episodes(ours, theirs):
    for one, other in zip(ours, theirs, strict=True):
        for name in ("observations", "actions", "rewards", "terminated", "truncated", "seed", "extras"):
            assert_same_arrays(getattr(one, name), getattr(other, name))
        np.testing.assert_equal(list(one.infos), list(other.infos))


def inline(env, policy=None, **options):
    return nbr.RolloutPool(env, policy, **{"backend": "inline", "seed": 0, "num_envs": 5} | options)


def maze_policy(**options):
    return nbr.Categorical(nbr.NumpyMLP([16, 8, 4], seed=0), mask="action_mask", **options)
