"""A seeded episode begins a new game and repeats, whatever an env remembers; and ordinary envs aren't made again."""

import itertools
import random

import gymnasium as gym
import numpy as np
import pytest
from arcade_envs import EpisodePerLife, Lives, arcade
from pool_envs import constant_network, contents, inline, same, stories

import nbrollout as nbr


def coin():
    return nbr.Categorical(constant_network(1, [0.0, 0.0]))


class Plain(gym.Env):
    """Pays for three steps what `begin` gave at the reset."""

    observation_space = gym.spaces.Box(-np.inf, np.inf, (1,))
    action_space = gym.spaces.Discrete(2)

    def begin(self):
        return self.np_random.random()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.pay = self.begin()
        self.trail = []
        return np.float32([0]), {}

    def step(self, action):
        self.trail.append(action)
        return np.float32([len(self.trail)]), self.pay + action, len(self.trail) == 3, False, {}


class CountsResets(Plain):
    resets = 0

    def begin(self):
        self.resets += 1
        return self.resets


class TakesTurns(Plain):
    is_first = False

    def begin(self):
        self.is_first = not self.is_first
        return 5 * self.is_first


class DrawsItsMazeOnce(Plain):
    maze = None

    def begin(self):
        self.maze = self.maze or self.np_random.random()
        return self.maze


class CyclesLevels(Plain):
    def __init__(self):
        self.levels = itertools.cycle([1, 2, 3])

    def begin(self):
        return next(self.levels)


class WearsOut(Plain):
    def __init__(self):
        self.parts = {"wheel": np.ones(1000)}

    def begin(self):
        return self.parts["wheel"].sum()

    def step(self, action):
        self.parts["wheel"][-1] -= action
        return super().step(action)


class LoadsBodies(Plain):
    """Its `world` stands for a native simulator, which knows bodies by numbers that it never uses again."""

    body = None

    def __init__(self):
        self.world = [set(), itertools.count()]

    def begin(self):
        bodies, numbers = self.world
        bodies.discard(self.body)
        self.body = next(numbers)
        bodies.add(self.body)
        return len(bodies)


class HasOwnGenerators(Plain):
    def __init__(self):
        self.rngs = [np.random.default_rng(0), np.random.RandomState(0), random.Random(0)]

    def begin(self):
        return sum(rng.random() for rng in self.rngs)


class ForgetsToSeed(Plain):
    def reset(self, *, seed=None, options=None):
        return super().reset()


class DrawsFromGlobals(Plain):
    def begin(self):
        return np.random.random() + self.action_space.sample()


class Heavier(gym.Wrapper):
    def reset(self, **arguments):
        self.unwrapped.force_mag += 1
        return self.env.reset(**arguments)


def counting_bonus():
    steps = itertools.count()
    return gym.wrappers.TransformReward(Plain(), lambda reward: reward + next(steps))


class CompiledCount(nbr.CompiledEnv):
    observation_space = gym.spaces.Box(0, 9, (1,))
    action_space = gym.spaces.Discrete(2)
    starts: int = 0
    visits: np.ndarray = np.zeros(1)

    def start(self, rng):
        self.starts += 1

    def advance(self, action, rng):
        self.visits[0] += 1
        return self.starts + self.visits[0] + action, True

    def observe(self, out):
        out[0] = 0


REMEMBERING = {
    "lives": lambda: EpisodePerLife(Lives()),
    "a count": CountsResets,
    "turns": TakesTurns,
    "a maze": DrawsItsMazeOnce,
    "an iterator": CyclesLevels,
    "a large array": WearsOut,
    "numbers of bodies": LoadsBodies,
    "a closure": counting_bonus,
    "a library's env": lambda: gym.wrappers.TransformObservation(
        Heavier(gym.make("CartPole-v1")), lambda seen: seen[1:2], Plain.observation_space
    ),
}


@pytest.mark.parametrize("way", [*REMEMBERING, pytest.param("compiled", marks=pytest.mark.slow)])
@pytest.mark.slow
def test_each_seeded_episode_is_that_of_a_new_env(way):
    make = REMEMBERING.get(way, CompiledCount)
    pool = inline(make, coin(), num_workers=2)
    for seed in (1, 2, 1):
        episodes = pool.episodes(40, seed=seed)
        for episode in episodes:
            env = make()
            first, _ = env.reset(seed=episode.seed)
            steps = [env.step(action) for action in episode.actions]
            assert episode.observations.tolist() == [first.tolist(), *[step[0].tolist() for step in steps]]
            assert episode.rewards.tolist() == [step[1] for step in steps]
    scores = pool.evaluate([pool.policy.get_flat()] * 3, episodes=40, seed=1)
    assert scores.tolist() == [episodes.returns.mean()] * 3


@pytest.mark.parametrize("env", [HasOwnGenerators, ForgetsToSeed, DrawsFromGlobals])
def test_generators_that_reset_does_not_seed_give_episodes_that_differ_and_repeat(env):
    pool = inline(env, coin())
    episodes = pool.episodes(50, seed=1)
    assert len(set(episodes.returns)) == 50
    assert same(stories(pool.episodes(50, seed=1)), stories(episodes))
    assert same(stories(inline(env, coin(), num_workers=3).episodes(50, seed=1)), stories(episodes))


def turn_based():
    return nbr.TurnBased("classic/tictactoe_v3")


class KeepsNotes(Plain):
    def __init__(self):
        self.episodes = 0
        self.all_actions = []

    def begin(self):
        self.episodes += 1
        return super().begin()

    def step(self, action):
        self.last_action = action
        self.all_actions.append(action)
        return super().step(action)


ORDINARY = {
    "notes that reset leaves": KeepsNotes,
    "a library's env": lambda: gym.wrappers.RecordEpisodeStatistics(gym.make("CartPole-v1")),
    "a wrapper of one's own": lambda: type("Mine", (gym.Wrapper,), {})(gym.make("FrozenLake-v1")),
    "an env of one's own": Plain,
    "its own generators": HasOwnGenerators,
    "global generators": DrawsFromGlobals,
    "normalised": lambda: gym.wrappers.NormalizeReward(gym.wrappers.NormalizeObservation(Plain())),
    "a turn-based game": turn_based,
}


@pytest.mark.parametrize("way", ORDINARY)
def test_an_env_that_remembers_nothing_is_not_made_again(way, capsys):
    def make():
        print("made")
        return ORDINARY[way]()

    pool = inline(make, nbr.Random(mask="action_mask") if "game" in way else None, num_workers=1)
    pool.collect(10)
    pool.episodes(200)
    assert capsys.readouterr().out.count("made") <= 3 + 32 + 1
    pool.episodes(30)
    assert "made" not in capsys.readouterr().out


@pytest.mark.parametrize(
    "env",
    [
        *REMEMBERING.values(),
        arcade,
        HasOwnGenerators,
        nbr.Batched(lambda n: gym.vector.SyncVectorEnv([arcade] * n)),
    ],
)
def test_a_seeded_reset_starts_over_as_a_new_pool_does(env):
    pool = inline(env, coin(), num_workers=2)
    first = contents(pool.collect(9))
    pool.reset(seed=0)
    assert same(contents(pool.collect(9)), first)


def test_a_seeded_reset_keeps_the_changes_and_the_statistics():
    pool = inline(lambda: gym.wrappers.NormalizeObservation(CountsResets()))
    pool.set_attr("resets", 10)
    pool.collect(30)
    counts = [record["count"] for record in pool.training.read_statistics()]
    pool.reset(seed=4)
    assert pool.get_attr("resets") == (11,) * 3
    assert [record["count"] - 1 for record in pool.training.read_statistics()] == pytest.approx(counts)


def space_invaders():
    import ale_py
    from stable_baselines3.common.atari_wrappers import AtariWrapper
    from stable_baselines3.common.monitor import Monitor

    gym.register_envs(ale_py)
    return AtariWrapper(Monitor(gym.make("SpaceInvadersNoFrameskip-v4")))


@pytest.mark.slow
def test_atari_gives_the_scores_that_monitor_records_and_seeded_games_repeat():
    with inline(space_invaders, num_envs=1) as pool:
        batch = pool.collect(900)
        (recorded,) = pool.call("get_episode_rewards")
        assert batch._scores.returns.tolist() == recorded != []
        assert len(batch.episode_returns) >= 3 * len(recorded) and batch.rewards.max() == 1
        cut = pool.episodes(1, seed=1, max_steps=300)[0]
        games = pool.episodes(1, seed=1)
        game = games[0]
        assert same(game.observations[:301], cut.observations)
        assert game.infos[1]["lives"] == 3 and game.infos[-1]["lives"] == 0
        assert games.returns[0] == game.infos[-1]["episode"]["r"] > game.rewards.sum()
        pool.reset(seed=0)
        assert same(pool.collect(50).observations, batch.observations[:50])
