"""`TurnBased`, against plain PettingZoo loops."""

import copy
import functools
import gc
import sys

import gymnasium as gym
import numpy as np
import psutil
import pytest
from game_envs import Relay, inline, pettingzoo
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env

import nbrollout as nbr
from nbrollout.policy.acting.opponents import Opponent

LEGAL = nbr.Random("action_mask")


def game(name="tictactoe_v3"):
    return functools.partial(pettingzoo.make, "aec", f"classic/{name}")


def last_legal(observation):
    return np.flatnonzero(observation["action_mask"])[-1]


class Payer(pettingzoo.AECEnv):
    """Three players. Each move pays every player, and the first player is out after its second move."""

    metadata, possible_agents = {"name": "payer"}, ["a", "b", "c"]

    def __init__(self):
        self.scale = 1.0

    def observation_space(self, agent):
        return spaces.Discrete(20)

    def action_space(self, agent):
        return spaces.Discrete(3)

    def observe(self, agent):
        return np.int64(self.moves)

    def reset(self, seed=None, options=None):
        self.rng, self.agents, self.agent_selection, self.moves = np.random.default_rng(seed), ["a", "b", "c"], "a", 0
        self.rewards, self._cumulative_rewards = dict.fromkeys("abc", 0.0), dict.fromkeys("abc", 0.0)
        self.terminations, self.truncations = dict.fromkeys("abc", False), dict.fromkeys("abc", False)
        self.infos = {name: {} for name in "abc"}

    def step(self, action):
        agent = self.agent_selection
        if self.terminations[agent] or self.truncations[agent]:
            return self._was_dead_step(action)
        self.moves, self._cumulative_rewards[agent] = self.moves + 1, 0.0
        self.rewards = {name: self.scale * (action + self.rng.random()) for name in self.agents}
        self.terminations[agent] = self.moves == 4
        self.truncations = dict.fromkeys(self.agents, self.moves == 9)
        self.agent_selection = self.agents[(self.agents.index(agent) + 1) % len(self.agents)]
        self._accumulate_rewards()
        return self._deads_step_first()


def replay(make, episode, opponent):
    """The learner's observations and rewards in a plain loop. A reward is read from the step that paid it."""
    env, seat, moves = make(), episode.infos[0]["seat"], iter(episode.actions)
    env.reset(seed=episode.seed)
    observations, rewards = [], [0.0]
    for agent in env.agent_iter():
        observation, _, terminated, truncated, _ = env.last()
        if agent == seat:
            observations.append(observation)
            if terminated or truncated:
                return observations, rewards, (terminated, truncated)
            rewards += [0.0] * (len(observations) > 1)
        is_out = terminated or truncated
        env.step(None if is_out else next(moves) if agent == seat else opponent(observation))
        rewards[-1] += 0 if is_out else env.rewards[seat]


@pytest.mark.parametrize("name", ["tictactoe_v3", "connect_four_v3", "payer"])
def test_every_reward_and_observation_is_that_of_a_plain_loop(name):
    make, opponent, policy = (
        (Payer, lambda moves: moves % 3, None) if name == "payer" else (game(name), last_legal, LEGAL)
    )
    with inline(nbr.TurnBased(make, opponent), policy) as pool:
        episodes = pool.episodes(30)
    for episode in episodes:
        observations, rewards, flags = replay(make, episode, opponent)
        np.testing.assert_allclose(episode.rewards, rewards)
        assert (episode.terminated, episode.truncated) == flags
        if name != "payer":
            np.testing.assert_array_equal(episode.observations["observation"], [e["observation"] for e in observations])
    assert {episode.infos[-1]["seat"] for episode in episodes} == set(make().possible_agents)
    assert name == "payer" or {-1, 1} <= set(episodes.returns)


@pytest.mark.filterwarnings("ignore")
def test_it_is_a_gymnasium_env_whose_copies_must_be_reset():
    check_env(env := nbr.TurnBased(Payer), skip_render_check=True)
    env.reset()
    with pytest.raises(gym.error.ResetNeeded):
        copy.deepcopy(env).step(0)
    with nbr.ParallelVectorEnv([lambda: nbr.TurnBased(game(), seat=np.int64(1))] * 2, backend="inline") as envs:
        observations, infos = envs.reset(seed=0)
    assert list(infos["seat"]) == ["player_2"] * 2 and observations["action_mask"].sum() == 16


def test_the_seat_the_opponent_and_the_game_s_own_attributes_can_be_set():
    with inline(nbr.TurnBased(lambda: pettingzoo.utils.OrderEnforcingWrapper(Payer()), seat="b")) as pool:
        pool.set_attr("seat", 2)
        pool.set_attr("scale", 0.0)
        episodes = pool.episodes(4)
        assert {episode.infos[0]["seat"] for episode in episodes} == {"c"} and not episodes.returns.any()
        for name, value, text in [("seat", "d", "seat must be one of"), ("opponent", 3, "opponent must be")]:
            with pytest.raises(nbr.WorkerError, match=text):
                pool.set_attr(name, value)


@pytest.mark.slow
def test_new_opponents_leave_nothing_behind_in_a_worker():
    policy = nbr.Categorical(nbr.NumpyMLP([18, 9]), mask="action_mask")
    with inline(nbr.TurnBased(game()), policy) as pool:
        counts = []
        for _ in range(4):
            pool.set_attr("opponent", policy.frozen())
            pool.collect(2)
            gc.collect()
            counts.append(
                sum(type(each) in (nbr.FrozenPolicy, Opponent, np.random.SeedSequence) for each in gc.get_objects())
            )
    assert counts[3] <= counts[1]


def test_mistakes_name_the_right_wrapper_or_the_cause():
    for make, text in [
        (Relay, "nbr.MultiAgent"),
        (Relay(), "nbr.MultiAgent"),
        (lambda: gym.make("CartPole-v1"), "RolloutPool itself"),
        ("CartPole-v1", "goes to the pool as it is"),
        (game()(), "a function that returns the game"),
    ]:
        with pytest.raises(TypeError, match=text):
            nbr.TurnBased(make)
    head = nbr.Categorical(nbr.NumpyMLP([4, 2]))
    inline("CartPole-v1", head).close()
    with pytest.raises(TypeError, match=r"policy\.frozen\(\)"):
        nbr.TurnBased(game(), head)
    with pytest.raises(ValueError, match="The opponent is for the observation space Box"):
        nbr.TurnBased(game(), head.frozen())
    with pytest.raises(nbr.WorkerError, match="opponent played 0 as 'player_1', but the legal moves are"):
        inline(nbr.TurnBased(game(), lambda observation: 0, seat=1), LEGAL).collect(3)
    with inline(nbr.TurnBased(game())) as pool, pytest.warns(nbr.WorkerWarning, match='mask="action_mask"'):
        pool.collect(20)


@pytest.mark.slow
def test_self_play_needs_no_tensorflow_in_workers_and_is_the_same_for_any_number_of_them(tmp_path):
    from keras import Input, Sequential, layers

    class Spy(nbr.TurnBased):
        def has_tensorflow(self):
            return "tensorflow" in sys.modules

    policy = nbr.Categorical(Sequential([Input((3, 3, 2)), layers.Flatten(), layers.Dense(9)]), mask="action_mask")
    found = []
    for workers in (1, 2):
        with inline(Spy(game()), policy, backend="spawn", num_workers=workers) as pool:
            pool.set_attr("opponent", policy.frozen())
            found.append(pool.collect(30).flatten())
            assert pool.call("has_tensorflow") == (False,) * 3
            expected = pool.episodes(6, seed=0).returns
            psutil.Process(pool.workers[0].pid).kill()
            with pytest.warns(nbr.WorkerWarning):
                episodes = pool.episodes(6, seed=0, render=workers == 1)
            assert (episodes.returns == expected).all() and isinstance(pool.get_attr("opponent")[0], nbr.FrozenPolicy)
            assert workers == 2 or len({frame.tobytes() for frame in episodes[0].frames}) == len(episodes[0]) + 1
    np.testing.assert_equal(*found)
    episodes.save(tmp_path / "games.zip")
    np.testing.assert_equal(nbr.Episodes.load(tmp_path / "games.zip")[0].infos, episodes[0].infos)
