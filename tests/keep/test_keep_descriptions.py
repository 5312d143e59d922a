"""What tells one experiment's envs and networks from another's."""

import functools
import importlib
import random
import sys

import gymnasium as gym
import numpy as np
import pytest

import nbrollout as nbr
from nbrollout.serialization.describing import describe, is_alike

CELL = '''
import collections, os, time
import pandas as pd
import gymnasium as gym
import numpy as np

PRIZE = 10
WALLS = {"north", "south", "east"}
PRICES = np.arange(100.0)
COSTS = collections.defaultdict(lambda: 4, a=pd.Series([1, 2], ["up", "down"]))
visits = []
rng = np.random.default_rng()

def bonus(position, scale=0.5):
    return scale * position if position in {"a", "b", "c", 3} else 0

class Base(gym.Env):
    def cost(self):
        return -1 * len(COSTS) * len(os.environ.get("WALK_SPEED", ""))

class Walk(Base):
    """Walks."""
    made = 0
    observation_space = gym.spaces.Box(0, 9, (1,))
    action_space = gym.spaces.Discrete(2)

    def __init__(self, length=9, level=1):
        Walk.made += 1
        self.length = length
        self.level = level
        self.began = time.time()
        self.path = []
        self.trail = np.zeros(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if options:
            self.length = options["length"]
        self.position = rng.random()
        return self.observation_space.sample(), {}

    def step(self, action):
        visits.append(self.position)
        self.path.append(action)
        trail = self.trail
        trail[0] = self.position
        self.position += action * len(WALLS)
        self.level += self.position > 1e9
        reward = PRIZE * PRICES[7] + bonus(self.position) + self.cost()
        return self.observation_space.sample(), reward, False, False, {}

    def render(self):
        return "picture"

class Restart(gym.Wrapper):
    def reset(self, **arguments):
        self.env.unwrapped.start = rng.random()
        return self.env.reset(**arguments)

env = gym.wrappers.TransformReward(Restart(Walk(length=5, level=2)), lambda reward: reward * 2)
'''
EDITS = [
    ("PRIZE = 10", "PRIZE = 11"),
    ('"east"}', '"west"}'),
    ("np.arange(100.0)", "np.arange(100.0) ** 2"),
    ("lambda: 4", "lambda: 5"),
    ('["up", "down"]', '["down", "up"]'),
    ("scale=0.5", "scale=0.25"),
    ("scale * position", "scale + position"),
    ("return -1", "return -2"),
    ("Box(0, 9", "Box(0, 8"),
    ("length=5", "length=6"),
    ("level=2", "level=3"),
    ("reward * 2", "reward * 3"),
    ("False, False", "False, True"),
]


def described(source, rng):
    """Runs the cell under a name of its own, and plays with the env for a while, as a user would."""
    namespace = {"__name__": "__main__"}
    exec(compile(source, f"<cell {rng.random()}>", "exec"), namespace)
    env = namespace["env"]
    env.reset()
    for _ in range(rng.randrange(5)):
        namespace["Walk"]()
        env.step(env.action_space.sample())
    return describe(env, "env")


def laid_out_anew(source, rng):
    lines = [line + rng.choice(["", "  # Why?", "\n", "\n# A note."]) for line in source.splitlines()]
    source = "\n" * rng.randrange(9) + "\n".join(lines)
    return source.replace('"""Walks."""', f'"""{rng.random()}"""').replace('"picture"', repr(rng.random()))


@pytest.mark.parametrize("seed", range(5))
def test_comments_layout_and_use_change_nothing_and_every_edit_does(seed):
    rng = random.Random(seed)
    original = described(CELL, rng)
    assert described(laid_out_anew(CELL, rng), rng) == original
    for old, new in EDITS:
        assert not is_alike(described(laid_out_anew(CELL.replace(old, new), rng), rng), original), new


@pytest.mark.parametrize("name", ["CartPole-v1", "Taxi-v4", "LunarLander-v3", "HalfCheetah-v5", "ale_py:ALE/Pong-v5"])
def test_an_instance_of_a_library_s_env_is_the_same_whatever_it_has_played(name):
    descriptions = []
    for steps in (1, 7):
        env = gym.wrappers.RecordEpisodeStatistics(gym.wrappers.FrameStackObservation(gym.make(name), 2))
        env.reset()
        for _ in range(steps):
            env.step(env.action_space.sample())
        descriptions.append(describe(env, "env"))
    assert descriptions[0] == descriptions[1]
    shorter = gym.wrappers.FrameStackObservation(gym.make(name, 3), 2)
    assert not is_alike(descriptions[0], describe(gym.wrappers.RecordEpisodeStatistics(shorter), "env"))


def test_equal_values_are_alike_however_they_are_written():
    assert describe([1, 0.001, "a"], "x") == describe((1.0, np.float32(0.001), np.str_("a")), "x")
    assert describe({"a": 1, "b": 2}, "x") == describe({"b": np.int64(2), "a": 1}, "x")
    assert not is_alike(describe(list(range(1000)), "x"), describe([*range(999), 0], "x"))


@pytest.mark.parametrize("form", ["imported", "registered"])
def test_an_edit_in_a_file_of_the_user_s_counts(form, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "walk_env.py").write_text("from walk_rules import pay\ndef make():\n    return pay()\n")
    found = []
    for rules in ["def pay():\n    return 1\n", "# Rules.\ndef pay():\n    return 1\n", "def pay():\n    return 2\n"]:
        (tmp_path / "walk_rules.py").write_text(rules)
        importlib.invalidate_caches()
        if form == "imported":
            env = functools.partial(importlib.import_module("walk_env").make)
        else:
            env = gym.envs.registration.EnvSpec("Walk-v0", "walk_env:make")
        found.append(describe(env, "env"))
        for name in ("walk_env", "walk_rules"):
            sys.modules.pop(name, None)
    assert found[0] == found[1] and not is_alike(found[0], found[2])


@pytest.mark.slow
def test_a_network_is_its_layers_and_constants_and_not_its_names_or_weights():
    import keras

    def network(activation="tanh", scale=0.5, prior=1.0, skip=False, penalty=None, temperature=1.0):
        class Shift(keras.layers.Layer):
            def __init__(self, prior, temperature):
                super().__init__()
                self._prior = np.full(20, prior, "f4")
                self.temperature = keras.Variable(temperature, trainable=False)

            def call(self, x):
                return (x + self._prior) / self.temperature

        x = keras.Input((20,))
        hidden = keras.layers.Dense(20, activation, kernel_regularizer=penalty)(x)
        other = keras.layers.Dense(20)(hidden)
        return keras.Model(x, Shift(prior, temperature)(scale * other + (x if skip else hidden)))

    def description(**options):
        return describe(network(**options), "net", with_weights=False)

    original = description()
    assert description() == original
    edits = {"activation": "relu", "scale": 0.25, "prior": 2.0, "skip": True, "penalty": "l2", "temperature": 2.0}
    for name, value in edits.items():
        assert not is_alike(description(**{name: value}), original), name


@pytest.mark.parametrize("form", ["registered", "imported in a function"])
def test_a_variable_that_a_cell_sets_in_a_file_of_the_user_s_counts(form, tmp_path, monkeypatch):
    def make():
        import prize_env

        return prize_env.make()

    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "prize_env.py").write_text("import prize_rules\ndef make():\n    return prize_rules.PRIZE\n")
    (tmp_path / "prize_rules.py").write_text("PRIZE = 1\n")
    env = gym.envs.registration.EnvSpec("Prize-v0", "prize_env:make") if form == "registered" else make
    rules = importlib.import_module("prize_rules")
    try:
        for _ in range(2):  # Before and after the notebook has imported the env's own file.
            before = describe(env, "env")
            rules.PRIZE += 1
            assert not is_alike(before, describe(env, "env"))
            importlib.import_module("prize_env")
    finally:
        del sys.modules["prize_rules"], sys.modules["prize_env"]


def test_an_environment_variable_counts_and_is_not_written_down(monkeypatch):
    before = described(CELL, random.Random(0))
    monkeypatch.setenv("WALK_SPEED", "secret")
    after = described(CELL, random.Random(0))
    assert not is_alike(before, after) and "secret" not in repr(after)


def test_an_argument_counts_although_the_env_writes_to_it():
    class Deck(gym.Env):
        def __init__(this, cards):
            this.cards = cards

        def reset(this, *, seed=None, options=None):
            super().reset(seed=seed)
            this.cards = this.np_random.permutation(this.cards)

    class Car(nbr.CompiledEnv):
        observation_space = action_space = gym.spaces.Discrete(2)
        fuel: float = 1.0

        def advance(self, action, rng):
            self.fuel -= 1

    assert not is_alike(describe(Deck([1, 2]), "env"), describe(Deck([1, 3]), "env"))
    assert not is_alike(describe(Car(fuel=5.0), "env"), describe(Car(fuel=50.0), "env"))
