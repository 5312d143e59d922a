"""Every game and every reward counts, in `collect`, `episodes` and `evaluate`, as in a plain PettingZoo loop."""

import functools

import gymnasium as gym
import numpy as np
import pytest
from game_envs import inline, pettingzoo
from generated_games import Expedition, Table, play_parallel, play_turns
from gymnasium import spaces

import nbrollout as nbr
from nbrollout.core.spaces import map_nested
from nbrollout.envs import seeding
from nbrollout.rollout.episodes import runner as episode_runner


def by_rule(observation, info):
    """A legal move that depends only on what the seat sees."""
    is_dict = isinstance(observation, dict)
    legal = np.flatnonzero((observation if is_dict else info)["action_mask"])
    seen = np.ravel(observation["observation"] if is_dict else observation)
    return legal[int(1001 * (seen @ np.arange(seen.size))) % len(legal)]


class KeepsSeeds(gym.Wrapper):
    """Gives each game a seed of its own, and tells it in every info."""

    def reset(self, *, seed=None, options=None):
        self.last_seed = self.last_seed + 1 if seed is None else seed % 2**31
        return self.env.reset(seed=self.last_seed)

    def step(self, action):
        *result, info = self.env.step(action)
        return *result, info | {"seed": self.last_seed}


def check_turn_based(make, games):
    """Returns how many of the games were over before the learner's turn."""
    plain = make()
    shape = spaces.flatdim(plain.observation_space(agent := plain.possible_agents[0]))
    actions = int(plain.action_space(agent).n)
    inputs = shape - actions if isinstance(plain.observation_space(agent), spaces.Dict) else shape
    policy = nbr.Categorical(nbr.NumpyMLP([inputs, actions], 0), mask="action_mask")
    with inline(lambda: KeepsSeeds(nbr.TurnBased(make, by_rule)), policy, num_envs=2) as pool:
        episodes = pool.episodes(games, seed=0)
        score = pool.evaluate([policy.get_flat()], episodes=games, seed=0, deterministic=False)[0]
        batch = pool.collect(games)
    assert score == pytest.approx(episodes.returns.mean())
    without_turn = 0
    for episode in episodes:
        last = episode.infos[-1]
        observations, rewards, flags = play_turns(plain, last["seed"], last["seat"], episode.actions, by_rule)
        assert episode.rewards.tolist() == rewards and (episode.terminated, episode.truncated) == flags
        assert ("no_turn" in last) == (not observations)
        for t, observation in enumerate(observations):
            np.testing.assert_equal(map_nested(lambda part, t=t: part[t], episode.observations), observation)
        without_turn += not observations
    returns = []
    for stop, column in np.argwhere(batch.terminated | batch.truncated):
        rows = slice(np.flatnonzero(batch.first[: stop + 1, column])[-1], stop + 1), column
        last = batch.infos[stop][column]
        observations, rewards, _ = play_turns(plain, last["seed"], last["seat"], batch.actions[rows], by_rule)
        assert batch.rewards[rows].tolist() == rewards and batch.alive[rows].sum() == len(observations)
        returns.append(sum(rewards))
    assert batch.episode_returns.tolist() == returns != []
    return without_turn


@pytest.mark.parametrize("rules", range(10))
def test_a_generated_turn_based_game_is_that_of_a_plain_loop(rules):
    assert check_turn_based(functools.partial(Table, rules), 40) > 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [("leduc_holdem", {}), ("texas_holdem", {}), ("texas_holdem", {"num_players": 3}), ("connect_four", {})],
)
def test_a_real_turn_based_game_is_that_of_a_plain_loop(name, options):
    pytest.importorskip("rlcard")
    without_turn = check_turn_based(functools.partial(pettingzoo.make, "aec", f"classic/{name}", **options), 60)
    assert (without_turn > 0) == (name != "connect_four")


class Fold(pettingzoo.AECEnv):
    """Each player in turn may fold, and then pays the other 1. All states look alike, the last one too."""

    metadata = {}
    possible_agents = ["a", "b"]

    def observation_space(self, agent):
        return spaces.Discrete(1)

    def action_space(self, agent):
        return spaces.Discrete(2)

    def observe(self, agent):
        return 0

    def reset(self, seed=None, options=None):
        self.agents = ["a", "b"]
        self.agent_selection = "a"
        self.infos = {name: {"legal": [1, 1]} for name in "ab"}
        self.rewards, self._cumulative_rewards, self.terminations, self.truncations = (
            dict.fromkeys("ab", 0) for _ in range(4)
        )

    def step(self, action):
        mover, other = "ab" if self.agent_selection == "a" else "ba"
        if self.terminations[mover]:
            return self._was_dead_step(action)
        if action == 0:
            self.rewards = {mover: -1, other: 1}
            self.terminations = dict.fromkeys("ab", True)
            self.infos = {name: {"legal": [0, 0]} for name in "ab"}
        self.agent_selection = other
        return self._accumulate_rewards()


@pytest.mark.slow
def test_a_fair_game_averages_zero_and_no_transition_says_that_folding_wins():
    with inline(nbr.TurnBased(Fold), nbr.Random("legal")) as pool:
        episodes = pool.episodes(1500, seed=0)
        batch = pool.collect(1000)
    assert abs(episodes.returns.mean()) < 0.08 and abs(batch.episode_returns.mean()) < 0.08
    assert {reward for _, action, reward, *_ in batch.transitions() if action == 0} == {-1}
    env = nbr.TurnBased(Fold)
    for episode in episodes[:50]:
        env.reset(seed=episode.seed)
        assert [env.step(action)[1] for action in episode.actions] == episode.rewards.tolist()
        with pytest.raises(gym.error.ResetNeeded):
            env.step(0)


def test_rows_without_a_turn_are_marked_where_only_some_workers_have_them():
    games = [nbr.TurnBased(Fold, lambda observation: 0, seat=seat) for seat in "ab"]
    with inline(games, num_envs=2, num_workers=2, backend="thread") as pool:
        batch = pool.collect(4)
    assert batch.alive.tolist() == [[True, False]] * 4 and batch.rewards[:, 1].tolist() == [1] * 4


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_a_batched_simulator_marks_the_rows_without_a_turn_too(mode):
    def make(n):
        games = [functools.partial(nbr.TurnBased, Fold, lambda observation: 0)] * n
        return gym.vector.SyncVectorEnv(games, autoreset_mode=mode)

    with inline(nbr.Batched(make), nbr.Unbatched(lambda observation: 0)) as pool:
        batch = pool.collect(30)
    assert set(batch.rewards[batch.alive]) == {-1} and set(batch.rewards[~batch.alive]) == {1}


@pytest.mark.slow
def test_dqn_learns_the_true_values_from_batches_that_may_hold_no_turn():
    import keras

    net = keras.Sequential([keras.Input((1,)), keras.layers.Dense(2, kernel_initializer="zeros")])
    policy = nbr.EpsilonGreedy(net, 1.0)
    with inline(nbr.TurnBased(Fold, lambda observation: 0), policy, num_envs=1) as pool:
        settings = {"batch_size": 1, "minibatch_size": 16, "learning_rate": 0.05, "final_epsilon": 1.0}
        history = nbr.learn.dqn(pool, total_steps=300, jit_compile=False, progress=False, **settings)
    np.testing.assert_allclose(policy.action_values(np.array([0])), [[-1, 1]], atol=0.05)
    assert history[-1]["episodes"] > 500


def legal_by_rule(name, observation):
    return (int(observation[1]) + 1 + int(observation[2] * 1000) % 2) % 3


def marking_policy(observation):
    return legal_by_rule(None, observation), {"seen": observation}


@pytest.mark.parametrize("rules", range(12))
def test_batches_of_any_length_hold_each_step_of_a_generated_game_once_with_all_that_it_earned(rules):
    make = functools.partial(Expedition, rules)
    lengths = np.random.default_rng(rules).integers(1, 9, 12).tolist()
    games = sum(lengths) // make().longest + 1
    lengths.append(games * make().longest - sum(lengths))
    with inline(nbr.MultiAgent(make), nbr.Unbatched(marking_policy), num_envs=2) as pool:
        batches = [pool.collect(length) for length in lengths]
    returns = []
    for number in range(2):
        env = make()
        seeds = [seeding.env_seed(0, number, 0), *[None] * (games - 1)]
        played = [play_parallel(env, legal_by_rule, seed) for seed in seeds]
        returns += [(sum(step.reward for step in own), len(own)) for game in played for own in game.values()]
        for column, name in enumerate(env.possible_agents, number * len(env.possible_agents)):
            found = []
            for batch in batches:
                fields = batch.observations, batch.actions, batch.rewards, batch.next_observations
                for t in np.flatnonzero(batch.alive[:, column]):
                    row = [each[t, column] for each in (*fields, batch.terminated, batch.truncated)]
                    found.append([*row, batch.infos[t][column]])
                    assert (batch.extras["seen"][t, column] == row[0]).all()
            np.testing.assert_equal(found, [list(step) for game in played for step in game.get(name, ())])
    found = [pair for batch in batches for pair in zip(batch.episode_returns, batch.episode_lengths)]
    assert sorted(found) == sorted(returns)
    for batch in batches:
        assert not batch.rewards[~batch.alive].any()
        assert len(batch.episode_returns) == (batch.terminated | batch.truncated).sum()


@pytest.mark.parametrize("rules", [1, 2])
def test_a_last_step_that_waited_keeps_its_extras_and_advantages_don_t_cross_its_gap(rules):
    policy = nbr.Categorical(nbr.NumpyMLP([3, 3], 0), critic=nbr.NumpyMLP([3, 1], 1), mask="legal")
    with inline(nbr.MultiAgent(functools.partial(Expedition, rules)), policy) as pool:
        batches = [pool.collect(4) for _ in range(12)]
    assert any((batch.first & ~batch.alive).any() for batch in batches)
    for batch in batches:
        rows = batch.flatten()
        assert (rows["mask"].argmin(1) == rows["observations"][:, 1] % 3).all()
        for states, values in (("observations", "values"), ("next_observations", "next_values")):
            np.testing.assert_allclose(rows[values], policy.critic(rows[states])[:, 0], atol=1e-5)
        logits = np.where(rows["mask"], policy.net(rows["observations"]), -np.inf)
        log_probs = logits - np.log(np.exp(logits).sum(1, keepdims=True))
        np.testing.assert_allclose(rows["log_probs"], log_probs[np.arange(len(logits)), rows["actions"]], atol=1e-5)
        spoiled = np.where(batch.alive, batch.rewards, np.nan)
        values = batch.extras["values"], batch.extras["next_values"]
        advantages = nbr.gae(spoiled, *values, batch.terminated, batch.truncated, first=batch.first)
        assert np.isfinite(advantages[batch.alive]).all()


def test_a_late_reward_that_no_trial_game_shows_is_not_lost():
    class Surprise(Expedition):
        def reset(self, seed=None, options=None):
            self.pays_absent = "never" if seed == 0 else "at the end"
            return super().reset(seed)

    env = Surprise(1)
    seeds = [seeding.env_seed(0, 0, 0), None, None]
    played = [play_parallel(env, legal_by_rule, seed) for seed in seeds]
    with inline(nbr.MultiAgent(lambda: Surprise(1)), nbr.Unbatched(marking_policy), num_envs=1) as pool:
        totals = [sum(pool.collect(1).flatten()["rewards"].sum() for _ in range(env.longest)) for _ in seeds]
    assert totals == [sum(step.reward for own in game.values() for step in own) for game in played]


@pytest.mark.parametrize("block", [128, 2])
@pytest.mark.parametrize("rules", range(6))
def test_whole_generated_games_are_those_of_a_plain_loop(rules, block, monkeypatch):
    monkeypatch.setattr(episode_runner, "_BLOCK_STEPS", block)
    make = functools.partial(Expedition, rules)
    policy = nbr.Categorical(nbr.NumpyMLP([3, 3], 0), mask="legal")
    with inline(nbr.MultiAgent(make), policy) as pool:
        games = pool.episodes(6, seed=0)
        score = pool.evaluate([policy.get_flat()], episodes=6, seed=0, deterministic=False)[0]
    returns = []
    for game in games:
        moves = {name: iter(own.actions) for name, own in game.agents.items()}
        played = play_parallel(make(), lambda name, observation, moves=moves: next(moves[name]), game.seed)
        expected = {name: [step.reward for step in own] for name, own in played.items()}
        assert {name: own.rewards.tolist() for name, own in game.agents.items()} == expected
        returns.append(np.mean([sum(own) for own in expected.values()]))
    assert games.returns.tolist() == pytest.approx(returns) and score == pytest.approx(np.mean(returns))
