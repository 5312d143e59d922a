"""What a cell patches in an env's module holds in the workers too, however they come to that module."""

import importlib
import sys

import gymnasium as gym
import pytest
from gymnasium.envs.classic_control import acrobot, cartpole, pendulum
from gymnasium.envs.toy_text import frozen_lake
from real_workers import cell, pool_for, seen

import nbrollout as nbr

PATCH = """
import functools
@functools.wraps(original)
def step(self, action):
    observation, reward, *rest = original(self, action)
    return observation, 7 * reward, *rest
def make(): return gym.make("CartPole-v1")
def reward():
    (env := make()).reset()
    return env.step(0)[1]
"""


@pytest.fixture
def notebook():
    return cell(PATCH, original=cartpole.CartPoleEnv.step)


@pytest.mark.parametrize("form", ["id", "class", "factory", "instance"])
def test_a_replaced_method_is_the_one_that_workers_run(notebook, monkeypatch, form):
    monkeypatch.setattr(cartpole.CartPoleEnv, "step", notebook["step"])
    env = {
        "id": "CartPole-v1",
        "class": cartpole.CartPoleEnv,
        "factory": notebook["make"],
        "instance": notebook["make"](),
    }
    with nbr.RolloutPool(env[form], num_envs=1, backend="spawn") as pool:
        assert pool.collect(2).rewards.tolist() == [[7], [7]]


def test_changed_constants_reach_the_workers(monkeypatch):
    monkeypatch.setitem(frozen_lake.MAPS, "4x4", ["SF", "FG"])
    monkeypatch.setattr(acrobot.AcrobotEnv, "LINK_MASS_1", 5.0)
    with nbr.RolloutPool("FrozenLake-v1", num_envs=1, backend="spawn") as pool:
        assert pool.observation_space == gym.spaces.Discrete(4)
    with nbr.RolloutPool("Acrobot-v1", num_envs=1, backend="spawn") as pool:
        assert pool.get_attr("LINK_MASS_1") == (5.0,)


def test_a_patch_that_is_undone_is_undone_in_a_worker(notebook):
    with nbr.Executor(1) as executor:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(cartpole.CartPoleEnv, "step", notebook["step"])
            assert [executor.submit(notebook["reward"]).result() for _ in range(2)] == [7, 7]
        assert executor.submit(notebook["reward"]).result() == 1


def test_a_constant_that_the_source_computes_reaches_the_workers(monkeypatch):
    monkeypatch.setattr(pendulum, "DEFAULT_X", 0.001)
    with nbr.RolloutPool("Pendulum-v1", num_envs=3, num_workers=1, backend="spawn") as pool:
        assert abs(pool.collect(1).observations[0, :, 1]).max() <= 0.001


GRID = """
import gymnasium as gym, {settings}
class Grid(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(2)
    def reset(self, seed=None, options=None): return 0, {{}}
    def step(self, action): return 0, {settings}.REWARD, True, False, {{}}
"""


@pytest.mark.parametrize("form", ["id", "factory", "vector", "not imported"])
def test_a_modules_variable_reaches_an_env_that_is_made_by_its_id(module, monkeypatch, form):
    settings = module("REWARD = 1.0")
    name = module(GRID.format(settings=settings.__name__)).__name__
    monkeypatch.setitem(gym.registry, "Grid-v0", gym.envs.registration.EnvSpec("Grid-v0", f"{name}:Grid"))
    if form == "not imported":
        del sys.modules[name]
    settings.REWARD = 5.0
    if form == "vector":
        envs = nbr.make_vec("Grid-v0", 1)
        envs.reset()
        rewards = envs.step([0])[1]
        envs.close()
    else:
        env = cell("make = lambda: gym.make('Grid-v0')")["make"] if form == "factory" else "Grid-v0"
        with nbr.RolloutPool(env, num_envs=1, backend="spawn") as pool:
            rewards = pool.collect(1).rewards[0]
    assert rewards.tolist() == [5.0]


GAME = """
import gymnasium as gym, pettingzoo
WIN = 1.0
class Game(pettingzoo.ParallelEnv):
    metadata, possible_agents = {}, ["a"]
    observation_space = action_space = lambda self, agent: gym.spaces.Discrete(2)
    def reset(self, seed=None, options=None):
        self.agents = ["a"]
        return {"a": 0}, {"a": {}}
    def step(self, actions):
        self.agents = []
        return {"a": 0}, {"a": WIN}, {"a": True}, {"a": False}, {"a": {}}
"""


def test_a_modules_variable_reaches_a_game_that_is_made_by_its_id(module):
    pettingzoo = pytest.importorskip("pettingzoo")
    own = module(GAME)
    pettingzoo.register("parallel", "mine/game-v0", entry_point=f"{own.__name__}:Game")
    own.WIN = 3.0
    try:
        with nbr.RolloutPool(nbr.MultiAgent("mine/game-v0"), num_envs=1, backend="spawn") as pool:
            assert pool.episodes(1).returns.tolist() == [3.0]
    finally:
        del pettingzoo.parallel_registry["mine/game-v0"]


@pytest.mark.parametrize(
    "statement",
    ["import lazy.reward as reward", "from lazy import reward", "from . import reward", "from .. import reward"],
)
def test_a_variable_reaches_code_that_only_the_worker_imports(tmp_path, monkeypatch, statement):
    home = "lazy/inner/policy.py" if ".." in statement else "lazy/policy.py"
    files = {"lazy/__init__.py": "", "lazy/inner/__init__.py": "", "lazy/settings.py": "V = 1"}
    files["lazy/reward.py"] = "def get():\n from .settings import V\n return V"
    files[home] = f"def read():\n {statement}\n return reward.get()"
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    try:
        settings = importlib.import_module("lazy.settings")
        with pool_for(importlib.import_module(home.removesuffix(".py").replace("/", ".")).read) as pool:
            for settings.V in (5, 6):
                assert seen(pool) == settings.V
        assert "lazy.reward" not in sys.modules
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == "lazy"]:
            del sys.modules[name]
