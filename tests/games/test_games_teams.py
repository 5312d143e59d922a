"""A team in a pool, held to a plain PettingZoo loop."""

import functools

import numpy as np
import pytest
from game_envs import Relay
from generated_games import Expedition, play_parallel

import nbrollout as nbr
from nbrollout.envs import seeding

pytest.importorskip("mpe2")
TAG = "mpe/simple_tag_v4"
PREDATORS = ["adversary_0", "adversary_1", "adversary_2"]


def pool_of(game, policy=None, **options):
    return nbr.RolloutPool(game, policy, **{"num_envs": 2, "seed": 0, "backend": "inline", **options})


def fixed(observation, count=3):
    """Any function of the observation will do, as long as it follows every change in it."""
    return int(np.abs(observation).sum() * 1000) % count


def same_as_plain(game, make, team, others):
    """`others` gives the move of an agent outside the team."""
    moves = {name: iter(game.agents[name].actions) for name in game.agents}
    plain = play_parallel(
        make(), lambda name, seen: next(moves[name]) if name in team else others(name, seen), game.seed
    )
    assert list(game.agents) == team
    for name, episode in game.agents.items():
        assert episode.rewards.tolist() == [step.reward for step in plain[name]]
        np.testing.assert_array_equal(episode.observations[:-1], [step.observation for step in plain[name]])
        np.testing.assert_array_equal(episode.observations[-1], plain[name][-1].next_observation)
        assert (episode.terminated, episode.truncated) == (plain[name][-1].terminated, plain[name][-1].truncated)


@pytest.mark.parametrize("game_id", [TAG, "mpe/simple_adversary_v3"])
@pytest.mark.parametrize("side", ["adversary", "agent"])
def test_each_side_of_mpe2s_games_earns_what_a_plain_loop_pays(game_id, side):
    make = nbr.MultiAgent(game_id).make
    team = [name for name in make().possible_agents if name.startswith(side)]
    others = functools.partial(fixed, count=5)
    with pool_of(nbr.MultiAgent(game_id, team, others)) as pool:
        assert pool.observation_space == make().observation_space(team[0])
        for game in pool.episodes(2):
            same_as_plain(game, make, team, lambda name, seen: others(seen))
        assert pool.collect(2).agents == tuple(team) * 2


@pytest.mark.parametrize("rules", range(12))
def test_a_team_that_leaves_early_or_joins_late_gets_every_reward(rules):
    make = functools.partial(Expedition, rules)
    names = make().possible_agents
    team = names[1:] if rules % 2 else names[-1:]
    with pool_of(nbr.MultiAgent(make, team, fixed), nbr.Unbatched(fixed), num_envs=1) as pool:
        for game in pool.episodes(3):
            same_as_plain(game, make, team, lambda name, seen: fixed(seen))
        pool.reset(seed=1)
        batches = [pool.collect(steps) for steps in (1, 2, 3, 5) * 4]
    env = make()
    seeds = [seeding.env_seed(1, 0, 0), None, None]
    games = [play_parallel(env, lambda name, seen: fixed(seen), seed) for seed in seeds]
    for column, name in enumerate(team):
        found = np.concatenate([batch.rewards[batch.alive[:, column], column] for batch in batches]).tolist()
        expected = [step.reward for game in games for step in game[name]]
        assert found[: len(expected)] == expected


def frozen_prey(action):
    policy = nbr.Deterministic(nbr.NumpyMLP([14, 5]))
    policy.set_flat(np.append(np.zeros(70), np.arange(5) == action))
    with pool_of(nbr.MultiAgent(TAG, "agent_0"), policy):
        return policy.frozen()


def test_others_can_be_changed_and_must_fit():
    make = nbr.MultiAgent(TAG).make
    with pool_of(nbr.MultiAgent(TAG, others={"agent_0": frozen_prey(1)})) as pool:
        same_as_plain(pool.episodes(1)[0], make, PREDATORS, lambda name, seen: 1)
        pool.set_attr("others", frozen_prey(4))
        with pytest.raises((ValueError, nbr.WorkerError), match="for each of .'agent_0'"):
            pool.set_attr("others", {"agent_1": None})
        same_as_plain(pool.episodes(1)[0], make, PREDATORS, lambda name, seen: 4)
    with pytest.raises(nbr.WorkerError, match="the agent 'adversary_0'"):
        pool_of(nbr.MultiAgent(TAG, "agent_0", frozen_prey(1)))


def test_random_others_keep_to_their_masks_and_env_kwargs_reach_the_game():
    game = nbr.MultiAgent(Relay, ["b", "c"], nbr.Random("legal"))
    with pool_of(game, nbr.Random("legal"), env_kwargs={"fault": "masked"}) as pool:
        assert pool.collect(30).agents == ("b", "c") * 2
        assert pool.get_attr("fault") == ("masked",) * 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"agents": []}, "at least one agent"),
        ({"agents": ["wolf"]}, "no agent 'wolf'.*adversary_0"),
        ({"others": fixed}, "nobody to play"),
        ({"agents": ["adversary_0", "agent_0"]}, "one team in agents="),
        ({"agents": "agent_0", "others": nbr.Categorical(nbr.NumpyMLP([16, 5]))}, r"others is a head.*frozen\(\)"),
    ],
)
def test_a_team_that_cannot_be_is_refused_with_the_cause(arguments, message):
    with pytest.raises((ValueError, TypeError, nbr.WorkerError), match=message):
        pool_of(nbr.MultiAgent(TAG, **arguments))


def test_a_checkpoint_brings_the_other_team_back(tmp_path):
    for is_first_kernel in (True, False):
        with pool_of(nbr.MultiAgent(TAG, PREDATORS), nbr.NumpyMLP([16, 5], seed=0)) as pool:
            with nbr.learn.Run("mine", pool, total=1, unit="rounds", checkpoint=tmp_path, progress=False) as run:
                assert run.going == is_first_kernel
                if run.going:
                    pool.set_attr("others", {"agent_0": frozen_prey(3)})
                    run.record()
            same_as_plain(pool.episodes(1)[0], nbr.MultiAgent(TAG).make, PREDATORS, lambda name, seen: 3)


@pytest.mark.slow
def test_the_data_is_the_same_for_any_number_of_workers_even_if_the_others_remember():
    class Counting:
        moves = 0

        def __call__(self, observation):
            self.moves += 1
            return self.moves % 4

    others = {"adversary_1": None, "adversary_2": Counting(), "agent_0": frozen_prey(2)}
    results = []
    for options in ({}, {"backend": "spawn", "num_workers": 2}):
        with pool_of(nbr.MultiAgent(TAG, others=others), **options) as pool:
            results.append([game.agents["adversary_0"].observations for game in pool.episodes(5, seed=1)])
            results[-1].append(pool.collect(30).observations)
    np.testing.assert_equal(*results)
