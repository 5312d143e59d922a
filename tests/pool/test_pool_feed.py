"""The newest whole version of a pool's policy, as a watching thread reads it."""

import contextlib

import numpy as np

import nbrollout as nbr


def weights_of(version):
    return np.concatenate([np.ravel(each) for each in version.actor.weights])


def test_a_watcher_gets_each_generation_of_a_search_and_changes_no_batch():
    def train(*, is_watched):
        policy = nbr.Categorical(nbr.NumpyMLP([4, 2], seed=0))
        seen = []
        trained = []
        with nbr.RolloutPool("CartPole-v1", policy, num_envs=2, seed=0, backend="inline") as pool:
            feed = pool._core.feed

            def look(history):
                seen.append(feed.newest)
                trained.append(policy.get_flat())

            with feed.watched() if is_watched else contextlib.nullcontext():
                nbr.learn.cem(pool, generations=3, population=4, max_steps=5, callback=look, progress=False)
            seen.append(feed.newest)
            batch = pool.collect(3)
            assert feed.newest.number >= seen[-1].number
        return seen[1:], trained, batch

    seen, trained, batch = train(is_watched=True)
    np.testing.assert_array_equal([weights_of(version) for version in seen], trained)
    assert [version.number for version in seen] == [1, 2, 3]
    alone = train(is_watched=False)[2]
    assert batch.policy_version == alone.policy_version and (batch.actions == alone.actions).all()


def test_an_edit_that_only_a_watcher_has_seen_is_no_version_of_the_pool():
    settings = {"action": 0}

    def policy(observations):
        return np.full(len(observations), settings["action"])

    with nbr.RolloutPool("CartPole-v1", policy, num_envs=1, backend="inline") as pool, pool._core.feed.watched():
        for action in (1, 0):
            settings["action"] = action
            pool.training.publish_policy()
        assert pool.collect(1).policy_version == 0
        seen = pool._core.feed.newest.number
        settings["action"] = 1
        assert pool.collect(1).policy_version == 1
        assert pool._core.feed.newest.number == seen + 1 == 3
