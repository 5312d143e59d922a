"""A function policy's own state goes on through updates, and `episodes` neither sees nor changes it."""

import importlib

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import nbrollout as nbr

CELL = """
import collections, functools, itertools, types
import numpy as np
weights = np.zeros(1)

def acted(observations, step):
    return np.tile([float(step), weights[0]], (len(observations), 1))
"""
POLICIES = {
    "attribute": """
class Agent:
    def __init__(self): self.weights, self.step = weights, -1
    def __call__(self, observations):
        self.step += 1
        return np.tile([self.step, self.weights[0]], (len(observations), 1))
policy = Agent()
""",
    "attribute that is made on first use": """
class Agent:
    __slots__ = ("weights", "step")
    def act(self, observations):
        self.step = getattr(self, "step", -1) + 1
        return np.tile([self.step, self.weights[0]], (len(observations), 1))
agent = Agent()
agent.weights, policy = weights, agent.act
""",
    "global": """
step = -1
def policy(observations):
    global step
    step += 1
    return acted(observations, step)
""",
    "closure": """
def make(step):
    def policy(observations):
        nonlocal step
        step += 1
        return acted(observations, step)
    return policy
policy = make(-1)
""",
    "array in a dict": """
parts = {"noise": types.SimpleNamespace(x=np.full(1, -1)), "weights": weights}
def policy(observations):
    parts["noise"].x[0] += 1
    return acted(observations, parts["noise"].x[0])
""",
    "default": "policy = lambda rows, seen=collections.deque(): acted(rows, seen.append(0) or len(seen) - 1)",
    "iterator": "policy = functools.partial(lambda steps, rows: acted(rows, next(steps)), itertools.count())",
}
OF_A_CLASS = """
class Agent:
    step = -1
    def __call__(self, observations):
        Agent.step += 1
        return acted(observations, Agent.step)
policy = Agent()
"""
THROUGH_ITS_DICT = """
class Agent:
    def __init__(self, **fields): self.__dict__.update(fields)
    def __setstate__(self, fields): self.__dict__.update(fields)
    def __call__(self, observations):
        self.__dict__["step"] += 1
        return np.tile([self.step, self.weights[0]], (len(observations), 1))
policy = Agent(weights=weights, step=-1)
"""
IN_TENSORFLOW = """
import tensorflow as tf
step = tf.Variable(-1.0)
policy = lambda observations: acted(observations, step.assign_add(1.0))
"""


class ThreeSteps(gym.Env):
    observation_space = spaces.Box(-1, 1, (1,))
    action_space = spaces.Box(-np.inf, np.inf, (2,))

    def reset(self, *, seed=None, options=None):
        self.steps = 0
        return np.zeros(1, "f4"), {}

    def step(self, action):
        self.steps += 1
        return np.zeros(1, "f4"), 0.0, self.steps == 3, False, {}


def run(source):
    exec(CELL + source, cell := {"__name__": "__main__"})
    return cell


def pool_of(policy, backend="inline"):
    return nbr.RolloutPool(ThreeSteps, policy, num_envs=2, num_workers=1, seed=0, backend=backend)


def played(pool):
    return pool.collect(2).actions[:, 0].tolist()


@pytest.mark.parametrize(
    ("source", "backend"),
    [
        *[pytest.param(source, "inline", id=name) for name, source in POLICIES.items()],
        pytest.param(OF_A_CLASS, "spawn", id="class attribute", marks=pytest.mark.slow),
        pytest.param(THROUGH_ITS_DICT, "spawn", id="through __dict__", marks=pytest.mark.slow),
        pytest.param(IN_TENSORFLOW, "inline", id="variable", marks=pytest.mark.slow),
    ],
)
def test_state_goes_on_through_updates_and_episodes(source, backend):
    cell = run(source)
    with pool_of(cell["policy"], backend) as pool:
        assert played(pool) == [[0, 0], [1, 0]]
        cell["weights"][0] = 7
        assert played(pool) == [[2, 7], [3, 7]]
        assert [each.actions.tolist() for each in pool.episodes(4)] == [[[0, 7], [1, 7], [2, 7]]] * 4
        assert played(pool) == [[4, 7], [5, 7]]
        pool.reset(seed=0)
        assert played(pool) == [[0, 7], [1, 7]]


def test_a_value_that_the_notebook_changes_replaces_the_workers():
    agent = run(POLICIES["attribute"])["policy"]
    with pool_of(agent) as pool:
        played(pool)
        agent.step = 99
        assert played(pool) == [[100, 0], [101, 0]]


def test_a_policy_that_is_assigned_starts_afresh():
    cell = run(POLICIES["closure"])
    with pool_of(cell["policy"]) as pool:
        played(pool)
        pool.policy = cell["make"](-1)
        assert played(pool) == [[0, 0], [1, 0]]


def test_what_is_built_on_first_use_is_built_again_from_new_weights():
    cell = run("""
model, is_built = None, False
def policy(observations):
    global model, is_built
    if not is_built:
        model, is_built = functools.partial(np.add, weights[0]), True
    return model(np.zeros((len(observations), 2)))
""")
    with pool_of(cell["policy"]) as pool:
        played(pool)
        cell["weights"][0] = 7
        assert played(pool) == [[7, 7], [7, 7]]


@pytest.mark.slow
def test_a_global_of_the_users_module_is_state_too(tmp_path, monkeypatch):
    (tmp_path / "counting_agent.py").write_text(CELL + POLICIES["global"])
    monkeypatch.syspath_prepend(tmp_path)
    agent = importlib.import_module("counting_agent")
    with pool_of(agent.policy, "spawn") as pool:
        assert played(pool) == [[0, 0], [1, 0]]
        agent.weights[0] = 7
        assert [each.actions.tolist() for each in pool.episodes(2)] == [[[0, 7], [1, 7], [2, 7]]] * 2
        assert played(pool) == [[2, 7], [3, 7]]
