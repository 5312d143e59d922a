"""Envs as a student first writes them compile, and give the data of their Python."""

import math
from collections import deque

import numpy as np
import pytest
from compiled_envs import assert_same_batches, assert_same_episodes, in_python, inline
from gymnasium import spaces

import nbrollout as nbr

pytest.importorskip("numba")
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:This CompiledEnv")]
DIRECTIONS = [(-1, 0), (0, 1), (1, 0), (0, -1)]
LINES = [[0, 1, 2], [3, 4, 5], [6, 7, 8], [0, 3, 6], [1, 4, 7], [2, 5, 8], [0, 4, 8], [2, 4, 6]]


class Snake(nbr.CompiledEnv):
    observation_space = spaces.Box(0, 3, (5, 5), np.float32)
    action_space = spaces.Discrete(4)
    max_episode_steps = 200
    size: int = 5
    body: list = []
    food = None

    def start(self, rng):
        self.body = [(2, 2)]
        self.place_food(rng)

    def place_food(self, rng):
        free = [(r, c) for r in range(self.size) for c in range(self.size) if (r, c) not in self.body]
        self.food = free[rng.integers(len(free))]

    def advance(self, action, rng):
        dr, dc = DIRECTIONS[action]
        head = (self.body[0][0] + dr, self.body[0][1] + dc)
        if not all(0 <= x < self.size for x in head) or head in self.body[:-1]:
            return -1, True
        self.body.insert(0, head)
        if head == self.food:
            self.place_food(rng)
            return 1, False
        self.body.pop()
        return 0, False

    def observe(self, out):
        for cell in self.body:
            out[cell] = 1
        out[self.body[0]] = 2
        out[self.food] = 3


class Game2048(nbr.CompiledEnv):
    observation_space = spaces.Box(0, 16, (16,), np.float32)
    action_space = spaces.Discrete(4)
    board: np.ndarray = np.zeros((4, 4))

    def start(self, rng):
        self.board = np.zeros((4, 4), dtype=int)
        self.add_tile(rng)
        self.add_tile(rng)

    def add_tile(self, rng):
        empty = list(zip(*np.where(self.board == 0)))
        row, column = empty[rng.integers(len(empty))]
        self.board[row, column] = rng.choice([2, 4], p=[0.9, 0.1])

    def merge(self, row):
        tiles = [tile for tile in row if tile != 0]
        merged, score, i = [], 0, 0
        while i < len(tiles):
            if i + 1 < len(tiles) and tiles[i] == tiles[i + 1]:
                merged.append(tiles[i] * 2)
                score += tiles[i] * 2
                i += 2
            else:
                merged.append(tiles[i])
                i += 1
        return merged + [0] * (4 - len(merged)), score

    def advance(self, action, rng):
        results = [self.merge(row) for row in np.rot90(self.board, action)]
        moved = np.rot90(np.array([row for row, _ in results]), -action)
        if not np.array_equal(moved, self.board):
            self.board = moved
            self.add_tile(rng)
        can_merge = (self.board[1:] == self.board[:-1]).any() or np.any(self.board[:, 1:] == self.board[:, :-1])
        return sum(score for _, score in results), not (can_merge or 0 in self.board)

    def observe(self, out):
        out[:] = np.log2(np.maximum(self.board, 1)).ravel()


class Inventory(nbr.CompiledEnv):
    observation_space = spaces.Box(0, 100, (4,), np.float32)
    action_space = spaces.Discrete(4)
    max_episode_steps = 52
    ORDERS = [0, 5, 10, 20]

    def __init__(self):
        self.costs = {"holding": 0.1, "lost": 2, "order": 1.5}
        self.demands = []

    def start(self, rng):
        self.stock = 20
        self.pipeline = deque([0, 0])
        self.demands.clear()

    def advance(self, action, rng):
        self.pipeline.append(self.ORDERS[action])
        self.stock = min(self.stock + self.pipeline.popleft(), 100)
        demand = rng.poisson(8 + 2 * math.sin(len(self.demands) / 8))
        self.demands.append(demand)
        sold = min(demand, self.stock)
        self.stock -= sold
        cost = self.costs["holding"] * self.stock + self.costs["lost"] * (demand - sold)
        if action:
            cost += self.costs["order"]
        return round(3 * sold - cost, 2), False

    def observe(self, out):
        out[:] = [self.stock, *self.pipeline, np.mean(self.demands[-4:]) if self.demands else 0]


class Gridworld(nbr.CompiledEnv):
    observation_space = spaces.Discrete(16)
    action_space = spaces.Discrete(4)
    max_episode_steps = 40
    WALLS = {(1, 1), (1, 2), (2, 1)}
    MAP = ["....", ".##.", ".#.T", "...G"]
    MOVES = {0: np.array([-1, 0]), 1: np.array([0, 1]), 2: np.array([1, 0]), 3: np.array([0, -1])}
    position: np.ndarray = np.zeros(2, dtype=int)
    visited: set = set()

    def start(self, rng):
        self.position = np.array([0, 0])
        self.visited = set()

    def advance(self, action, rng):
        old = self.position
        self.position = np.clip(self.position + self.MOVES[action], 0, 3)
        if tuple(self.position) in self.WALLS:
            self.position = old
        row, column = self.position
        bonus = 0.1 * ((row, column) not in self.visited)
        self.visited.add((row, column))
        cell = self.MAP[row][column]
        return {"G": 1, "T": -1}.get(cell, bonus), cell in "GT"

    def observe(self, out):
        out[0] = self.position[0] * 4 + self.position[1]


class TicTacToe(nbr.CompiledEnv):
    observation_space = spaces.Box(-1, 1, (9,), np.int8)
    action_space = spaces.Discrete(9)

    def start(self, rng):
        self.board = [" "] * 9

    def winner(self):
        for a, b, c in LINES:
            if self.board[a] == self.board[b] == self.board[c] != " ":
                return self.board[a]
        return None

    def advance(self, action, rng):
        if self.board[action] != " ":
            raise ValueError(f"Square {action} is taken.")
        self.board[action] = "X"
        free = [i for i, cell in enumerate(self.board) if cell == " "]
        if self.winner() is None and free:
            self.board[rng.choice(free)] = "O"
        if winner := self.winner():
            return 1.0 if winner == "X" else -1.0, True
        return 0.0, " " not in self.board

    def observe(self, out):
        for i, cell in enumerate(self.board):
            out[i] = {"X": 1, "O": -1, " ": 0}[cell]

    def legal(self, out):
        out[:] = [cell == " " for cell in self.board]


class Reacher(nbr.CompiledEnv):
    observation_space = spaces.Box(-2, 2, (4,), np.float32)
    action_space = spaces.Box(-1, 1, (2,))
    max_episode_steps = 30

    def start(self, rng):
        self.position = np.zeros(2, np.float32)
        self.goal = rng.uniform(-1, 1, size=2)

    def advance(self, action, rng):
        self.position += 0.1 * np.clip(action, self.action_space.low, self.action_space.high) + rng.normal(0, 0.01, 2)
        distance = np.linalg.norm(self.goal - self.position)
        return np.exp(-distance) - 0.01 * np.sum(action**2), distance < 0.1

    def observe(self, out):
        out[:] = np.concatenate([self.position, self.goal])


class WindyReacher(Reacher):
    def advance(self, action, rng):
        action[0] += 0.1
        reward, has_ended = super().advance(action, rng)
        return 2 * reward, has_ended


@pytest.mark.parametrize("env", [Snake, Game2048, Inventory, Gridworld, TicTacToe, WindyReacher])
def test_it_compiles_and_gives_its_python_s_data(env):
    policy = nbr.Random("action_mask") if env is TicTacToe else None
    with inline(env, policy) as ours, inline(in_python(env), policy) as theirs:
        assert ours.compiled
        for steps in (3, 250):
            assert_same_batches(batch := ours.collect(steps), theirs.collect(steps))
        assert len(batch.episode_returns)
        assert_same_episodes(ours.episodes(4, seed=1), theirs.episodes(4, seed=1))
        assert ours.compiled


class Careless(nbr.CompiledEnv):
    observation_space = spaces.Discrete(3)
    action_space = spaces.Discrete(2)

    def start(self, rng):
        self.counts = {}
        self.place = np.random.randint(3)

    def advance(self, action, rng):
        self.counts[action] = 1
        if self.place > 5:
            print("far")
        DIRECTIONS.append((0, 0)) if self.place > 5 else None
        return np.median([self.place, action]), False

    def observe(self, out):
        out[0] = int(f"{self.place}")


def test_all_reasons_come_at_once_with_their_lines():
    with pytest.warns(nbr.WorkerWarning, match="runs in Python") as caught, inline(Careless) as pool:
        assert not pool.compiled and pool.collect(5).steps == 5
    (text,) = [str(each.message) for each in caught]
    reasons = text.split("\n- ")[1:]
    expected = [
        ("A field can hold", "self.counts = {}"),
        ("Use the rng", "np.random.randint(3)"),
        ("print doesn't compile. Step the env in a cell", 'print("far")'),
        ("all envs share", "DIRECTIONS.append"),
        ("np.median doesn't compile", "return np.median"),
        ("Formatting text", 'int(f"'),
    ]
    assert len(reasons) == len(expected), text
    for reason, (advice, line) in zip(reasons, expected):
        assert advice in reason and line in reason and ", line " in reason
