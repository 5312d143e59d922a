"""A reported score is the one that the env records, over whole games."""

import gymnasium as gym
import numpy as np
import psutil
import pytest
from arcade_envs import Lives, OwnRecorder, arcade
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from hypothesis import given, settings
from hypothesis import strategies as st
from pool_envs import constant_network, contents, inline, same

import nbrollout as nbr


def always(action):
    return nbr.Deterministic(constant_network(1, np.eye(2)[action].tolist()))


def own_score(pool, **options):
    return pool.training.score([pool.policy.get_flat()], **options)


def batched(make, mode=AutoresetMode.NEXT_STEP, kind=SyncVectorEnv):
    return nbr.Batched(lambda n: kind([make] * n, autoreset_mode=mode))


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(
    st.lists(st.integers(1, 4), min_size=1, max_size=4),
    st.booleans(),
    st.sampled_from([None, *AutoresetMode]),
    st.lists(st.integers(1, 12), min_size=1, max_size=4),
)
@pytest.mark.slow
def test_batches_list_each_game_that_was_recorded_once(spans, steps_in_reset, mode, cuts):
    def make():
        return arcade(spans, steps_in_reset)

    pool = inline(batched(make, mode) if mode else make, num_workers=2)
    batches = [pool.collect(steps) for steps in cuts]
    recorded = [score for scores in pool.get_attr("return_queue") for score in scores]
    assert sorted(score for batch in batches for score in batch._scores.returns) == sorted(recorded)
    assert {length for batch in batches for length in batch._scores.lengths} <= {sum(spans)}
    assert all(
        (batch.rewards == 1).all() and same(batch.episode_returns, 1.0 * batch.episode_lengths) for batch in batches
    )


def test_scores_come_in_the_same_order_for_any_number_of_workers():
    one, three = (inline(arcade, num_workers=workers).collect(40)._scores for workers in (1, 3))
    assert len(set(one.returns)) > 2 and one.returns.tolist() == three.returns.tolist()


def clipped_vector(n, mode):
    recorded = wrappers.vector.RecordEpisodeStatistics(SyncVectorEnv([Lives] * n, autoreset_mode=mode))
    return wrappers.vector.ClipReward(recorded, 0, 1)


RECORDED = {
    "an episode per life": arcade,
    "a last life that ends in reset": lambda: arcade((5, 1), steps_in_reset=True),
    "a recorder of one's own": lambda: arcade(recorder=OwnRecorder),
    "clipped": lambda: wrappers.ClipReward(wrappers.RecordEpisodeStatistics(Lives()), 0, 1),
    "cut by an outer limit": lambda: wrappers.TimeLimit(
        wrappers.ClipReward(wrappers.RecordEpisodeStatistics(Lives([99])), 0, 1), 6
    ),
    "in a vector env": batched(arcade),
    "on a vector env": nbr.Batched(lambda n: clipped_vector(n, AutoresetMode.NEXT_STEP)),
    "on a vector env that resets at once": nbr.Batched(lambda n: clipped_vector(n, AutoresetMode.SAME_STEP)),
}


@pytest.mark.parametrize("way", RECORDED)
def test_every_call_and_the_dashboard_give_the_whole_game_s_score(way, monkeypatch):
    pool, charted = inline(RECORDED[way], always(0)), []
    monkeypatch.setattr(pool._supervisor.monitor, "add_scores", charted.extend)
    assert len(pool.collect(4)._scores.returns) == 0
    assert pool.collect(2)._scores.returns.tolist() == [60] * 3
    assert pool.episodes(2).returns.tolist() == [60] * 2
    assert pool.evaluate([pool.policy.get_flat()] * 2).tolist() == [60] * 2
    assert own_score(pool).returns.tolist() == [[60]]
    assert charted == [60] * 8


@pytest.mark.parametrize("way", ["an episode per life", "in a vector env", "on a vector env"])
def test_a_game_that_is_cut_gives_its_unclipped_score_so_far(way):
    scores = own_score(inline(RECORDED[way], always(1)), max_steps=3)
    assert (scores.returns.tolist(), scores.lengths.tolist()) == ([[33]], [[3]])


@pytest.mark.slow
def test_envs_in_processes_of_their_own_give_whole_games_too():
    with inline(batched(arcade, kind=AsyncVectorEnv), always(0), backend="spawn", num_envs=2, num_workers=1) as pool:
        assert pool.collect(7)._scores.returns.tolist() == [60] * 2
        assert pool.episodes(2).returns.tolist() == [60] * 2


@pytest.mark.slow
def test_envpool_s_atari_gives_unclipped_scores_of_whole_games():
    envpool = pytest.importorskip("envpool")

    def make(n, seed):
        settings = {"episodic_life": True, "reward_clip": True, "num_threads": 1}
        return envpool.make_gymnasium("SpaceInvaders-v5", num_envs=n, seed=seed, **settings)

    with inline(nbr.Batched(make), num_envs=1) as pool:
        batch, games = pool.collect(900), pool.episodes(1, seed=1)
    infos = [info for (info,) in batch.infos]
    end = [info["terminated"] for info in infos].index(1)
    assert batch._scores.returns[0] == sum(info["reward"] for info in infos[: end + 1]) > batch.rewards[:end].sum()
    assert sorted({int(info["lives"]) for info in games[0].infos}) == [0, 1, 2, 3]
    assert games.returns[0] == sum(info["reward"] for info in games[0].infos) > games[0].rewards.sum()


@pytest.mark.slow
def test_a_monitor_s_file_has_the_games_of_training_and_no_others(tmp_path):
    from stable_baselines3.common.monitor import Monitor, load_results

    def make():
        return arcade(recorder=lambda env: Monitor(env, str(tmp_path / "log")))

    with inline(make, num_envs=1) as pool:
        scores = pool.collect(20)._scores.returns.tolist()
        pool.episodes(5)
        pool.reset(seed=1)
        scores += pool.collect(20)._scores.returns.tolist()
    assert load_results(str(tmp_path))["r"].tolist() == scores and len(scores) == 6


def test_an_episode_is_a_whole_game_with_the_env_s_rewards_and_keeps_its_score_in_a_file(tmp_path):
    episodes = inline(arcade, always(1)).episodes(1)
    assert episodes[0].observations.ravel().tolist() == list(range(7))
    assert episodes[0].rewards.tolist() == [1] * 6 and "return 66" in repr(episodes[0])
    episodes.save(tmp_path / "games.zip")
    assert nbr.Episodes.load(tmp_path / "games.zip").returns.tolist() == [66]


class Target(gym.Env):
    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Discrete(2)
    prize = 10.0

    def reset(self, *, seed=None, options=None):
        return np.float32([1]), {}

    def step(self, action):
        return np.float32([1]), self.prize * action, True, False, {"is_success": action == 1}

    def double(self):
        self.prize *= 2


@pytest.mark.parametrize("env", [Target, batched(Target), batched(Target, AutoresetMode.SAME_STEP)])
def test_success_is_read_from_the_last_info(env):
    pool = inline(env, nbr.Categorical(constant_network(1, [0.0, 0.0])))
    for scores in (pool.collect(20)._scores, own_score(pool, episodes=20)):
        assert same(scores.successes, scores.returns / 10) and set(scores.successes.flat) == {0, 1}


def test_a_game_of_several_agents_has_each_agent_s_success_in_batches_and_their_mean_in_evaluation():
    from pettingzoo import ParallelEnv

    class Pair(ParallelEnv):
        possible_agents = ("winner", "loser")

        def observation_space(self, agent):
            return Target.observation_space

        def action_space(self, agent):
            return Target.action_space

        def reset(self, seed=None, options=None):
            self.agents = list(self.possible_agents)
            return dict.fromkeys(self.agents, np.float32([1])), {}

        def step(self, actions):
            self.agents = []
            infos = {agent: {"is_success": agent == "winner"} for agent in actions}
            ended = dict.fromkeys(actions, True)
            return dict.fromkeys(actions, np.float32([1])), {"winner": 4, "loser": 0}, ended, {}, infos

    pool = inline(nbr.MultiAgent(Pair), always(0), num_envs=1)
    assert np.array(pool.collect(1)._scores).tolist() == [[4, 0], [1, 0], [1, 1]]
    assert np.ravel(own_score(pool)).tolist() == [2, 0.5, 1]


def test_without_a_record_scores_are_the_episodes_returns():
    batch = inline("CartPole-v1").collect(60)
    assert same(batch._scores.returns, batch.episode_returns) and np.isnan(batch._scores.successes).all()


def test_a_task_keeps_the_changes_that_it_began_with_and_leaves_collect_alone():
    pool, twin = (inline(Target, always(1), num_workers=2) for _ in range(2))
    pool.set_attr("prize", [1.0, 2.0, 3.0])
    task = pool.training.evaluation_task(None, pool.training.changes)
    assert own_score(pool, episodes=3, task=task).returns.tolist() == [[1, 2, 3]]
    for each in (pool, twin):
        each.set_attr("prize", 7.0)
        each.call_everywhere("double")
    assert own_score(pool, episodes=3, task=task).returns.tolist() == [[1, 2, 3]]
    assert own_score(pool, episodes=3).returns.tolist() == [[14] * 3]
    task.close()
    assert same(contents(pool.collect(5)), contents(twin.collect(5)))
    assert pool._core.sync.evaluation_envs is None


@pytest.mark.slow
def test_a_task_of_other_envs_survives_a_replaced_worker():
    with inline(lambda: arcade((1,)), always(0), backend="spawn", num_workers=1) as pool:
        task = pool.training.evaluation_task([arcade, lambda: Lives([4])], ())
        psutil.Process(pool.workers[0].pid).kill()
        with pytest.warns(nbr.WorkerWarning, match="was replaced"):
            assert own_score(pool, episodes=4, task=task).returns.tolist() == [[60, 40] * 2]


@pytest.mark.parametrize(
    ("env", "error", "text"),
    [
        ("CartPole-v1", ValueError, "eval_env has the observation space"),
        (
            lambda: type("Wide", (Target,), {"action_space": gym.spaces.Discrete(3)})(),
            ValueError,
            "eval_env has the ac",
        ),
        (3, TypeError, "eval_env must be"),
        (lambda: 1 / 0, nbr.WorkerError, "in eval_env"),
    ],
)
def test_an_evaluation_env_that_does_not_fit_is_refused_at_once(env, error, text):
    pool = inline(Target, always(1))
    with pytest.raises(error, match=text):
        pool.training.evaluation_task(env, ())
    assert own_score(pool).returns == 10
