"""Wrappers that keep running statistics, such as `NormalizeObservation`."""

import gymnasium as gym
import numpy as np
import psutil
import pytest
from gymnasium import wrappers
from pool_envs import inline, same, stories

import nbrollout as nbr


class Holder:
    """A wrapper that is none of Gymnasium's."""

    def __init__(self, env):
        self.env, self.observation_space, self.action_space = env, env.observation_space, env.action_space

    def reset(self, **options):
        return self.env.reset(**options)

    def step(self, action):
        return self.env.step(action)


def cartpole(name):
    return getattr(wrappers, name)(gym.make("CartPole-v1"))


def on_top(name, mode):
    return nbr.Batched(lambda n: getattr(wrappers.vector, name)(gym.make_vec("CartPole-v1", n, mode)))


def inside(name, kind):
    return nbr.Batched(lambda n: wrappers.vector.ClipReward(kind([lambda: cartpole(name)] * n), 0, 9))


WRAPPINGS = {
    "under others": lambda name: lambda: wrappers.TimeLimit(wrappers.RecordEpisodeStatistics(cartpole(name)), 9),
    "under a plain class": lambda name: lambda: Holder(cartpole(name)),
    "a subclass": lambda name: lambda: type("Mine", (getattr(wrappers, name),), {})(gym.make("CartPole-v1")),
    "one of a list": lambda name: ["CartPole-v1", "CartPole-v1", lambda: unbounded_as_before(cartpole(name))],
    "on a sync vector env": lambda name: on_top(name, "sync"),
    "on a native vector env": lambda name: on_top(name, "vector_entry_point"),
    "in a sync vector env": lambda name: inside(name, gym.vector.SyncVectorEnv),
    "in an async vector env": lambda name: inside(name, gym.vector.AsyncVectorEnv),
}


def unbounded_as_before(env):
    env.observation_space = env.unwrapped.observation_space
    return env


WAYS = [pytest.param(way, marks=[pytest.mark.slow] * ("async" in way)) for way in WRAPPINGS]


def pool_of(way, name):
    return inline(WRAPPINGS[way](name), backend="spawn" if "async" in way else "inline")


def head():
    return nbr.Categorical(nbr.NumpyMLP([4, 2], seed=0))


@pytest.mark.parametrize("way", WAYS)
def test_episodes_are_normalised_with_the_frozen_statistics_of_training(way):
    with pool_of(way, "NormalizeObservation") as pool:
        pool.collect(100)
        records = pool.training.read_statistics()
        episode = pool.episodes(3, seed=1)[2]
        assert same(pool.training.read_statistics(), records)
    counts = [record["count"] for record in records]
    assert sum(counts) > 100
    mean = np.average([record["mean"] for record in records], 0, counts)
    square = np.average([record["var"] + record["mean"] ** 2 for record in records], 0, counts)
    plain = gym.make("CartPole-v1")
    raw = np.array([plain.reset(seed=episode.seed)[0], *[plain.step(action)[0] for action in episode.actions]])
    np.testing.assert_allclose(episode.observations, (raw - mean) / np.sqrt(square - mean**2), atol=1e-3)


@pytest.mark.slow
def test_normalised_rewards_whose_scores_are_out_of_reach_are_refused():
    with pytest.raises(ValueError, match="Put RecordEpisodeStatistics beneath it"):
        pool_of("in an async vector env", "NormalizeReward")


@pytest.mark.parametrize("way", [way for way in WRAPPINGS if "async" not in way])
def test_scores_under_normalised_rewards_are_unscaled(way):
    with pool_of(way, "NormalizeReward") as pool:
        batch = pool.collect(100)
        episodes = pool.episodes(3, seed=1)
    assert (batch.rewards != 1).any() and (episodes[2].rewards != 1).all()
    assert episodes.returns.tolist() == episodes.lengths.tolist()
    assert batch._scores.returns.tolist() == batch.episode_lengths.tolist() != []


def normalised():
    return cartpole("NormalizeObservation")


def test_episodes_are_the_same_for_any_number_of_workers():
    found = []
    for workers in (1, 3):
        pool = inline(normalised, head(), num_workers=workers)
        pool.collect(50)
        found.append(stories(pool.episodes(7, seed=3)))
    assert same(*found)


def test_an_evaluation_s_own_env_gets_the_statistics_of_training_and_must_have_the_wrapper():
    pool = inline(normalised, head())
    pool.collect(200)
    rows = np.random.default_rng(0).normal(size=(5, 10))
    task = pool.training.evaluation_task(lambda: normalised(), ())
    assert same(
        pool.training.score(rows, episodes=4, seed=1, task=task).returns,
        pool.training.score(rows, episodes=4, seed=1).returns,
    )
    with pytest.raises(ValueError, match="wrapped in NormalizeObservation, and eval_env isn't"):
        pool.training.evaluation_task("CartPole-v1", ())


def test_statistics_go_into_another_pool_of_any_size():
    pool = inline(normalised)
    pool.collect(50)
    records = pool.training.read_statistics()
    larger = inline(normalised, num_envs=5, num_workers=2)
    larger.training.restore_statistics(records)
    restored = larger.training.read_statistics()
    assert same(restored[:3], records)
    assert restored[4]["count"] == pytest.approx(sum(record["count"] for record in records))
    assert inline("CartPole-v1").training.read_statistics() is None


@pytest.mark.slow
def test_a_replaced_worker_goes_on_from_its_statistics():
    with inline(normalised, backend="spawn", num_workers=1) as pool:
        pool.collect(50)
        records = pool.training.read_statistics()
        pool.collect(50)
        psutil.Process(pool.workers[0].pid).kill()
        with pytest.warns(nbr.WorkerWarning, match="was replaced"):
            later = pool.training.read_statistics()
    assert all(new["count"] >= old["count"] + 50 for old, new in zip(records, later, strict=True))


def test_a_head_learns_that_its_file_would_lack_the_statistics():
    assert inline(normalised, head()).policy._env_normalizer == "NormalizeObservation"
    assert inline(lambda: cartpole("NormalizeReward"), head()).policy._env_normalizer is None
