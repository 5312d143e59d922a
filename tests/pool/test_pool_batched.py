import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from hypothesis import given, settings
from hypothesis import strategies as st
from pool_envs import Counter, contents, inline, same, stories

import nbrollout as nbr


class Telling(Counter):
    ended = ()

    def step(self, action):
        observation, _, terminated, truncated, _ = super().step(action)
        if terminated:
            self.ended += (self.last,)
        return observation.copy(), float(observation[0]), terminated, truncated, {"count": int(observation[0])}


@settings(derandomize=True, deadline=None, database=None, max_examples=40)
@given(
    st.sampled_from(list(AutoresetMode)),
    st.lists(st.integers(1, 6), min_size=1, max_size=3),
    st.lists(st.integers(1, 12), min_size=1, max_size=4),
)
@pytest.mark.slow
def test_every_row_is_a_real_transition_and_every_gap_is_marked(mode, lasts, cuts):
    env = nbr.Batched(lambda n: SyncVectorEnv([lambda k=k: Telling(k) for k in lasts], autoreset_mode=mode))
    critic = nbr.NumpyMLP([1, 1], seed=0)
    pool = inline(env, nbr.Categorical(nbr.NumpyMLP([1, 2]), critic=critic), num_envs=len(lasts))
    before, reported = np.full(len(lasts), -1.0), []
    for steps in cuts:
        batch = pool.collect(steps)
        now, after = batch.observations[..., 0], batch.next_observations[..., 0]
        assert now.shape == (steps, len(lasts))
        assert same(after, now + 1) and (batch.rewards == after).all()
        assert same(batch.terminated, after == lasts)
        assert [[info["count"] for info in row] for row in batch.infos] == after.tolist()
        continued = np.concatenate([before[None], after[:-1]]) == now
        assert (continued | batch.first).all() and batch.first[now == 0].all()
        assert same(batch.first[1:], now[1:] == 0)
        delivered, lengths = after[batch.terminated], batch.episode_lengths
        assert lengths[: len(delivered)].tolist() == delivered.tolist()
        assert batch.episode_returns.tolist() == (lengths * (lengths + 1) / 2).tolist()
        reported += lengths.tolist()
        assert np.allclose(batch.extras["next_values"].ravel(), critic(after.reshape(-1, 1)).ravel())
        before = after[-1]
    assert sorted(reported) == sorted(length for ended in pool.get_attr("ended") for length in ended)


def test_numpy_cartpole_repeats_and_plays_episodes():
    env = nbr.Batched(lambda n: gym.make_vec("CartPole-v1", n))
    pool, again = inline(env, num_envs=5, num_workers=2), inline(env, num_envs=5, num_workers=2)
    batch = pool.collect(60)
    assert (batch.rewards == 1).all() and len(np.unique(batch.observations[0], axis=0)) == 5
    assert same(contents(batch), contents(again.collect(60)))
    assert same(stories(pool.episodes(6, seed=1)[:3]), stories(again.episodes(3, seed=1)))
    pool.set_attr("gravity", 1.0)
    assert pool.get_attr("gravity") == (1.0,) * 5
    with pytest.raises(ValueError, match="one value for all"):
        pool.set_attr("gravity", [1.0, 2.0, 3.0, 4.0, 5.0])


@pytest.mark.slow
@pytest.mark.parametrize("takes_seed", [True, False])
def test_envpool_is_seeded_whether_or_not_make_takes_a_seed(takes_seed):
    envpool = pytest.importorskip("envpool")

    def make(n, seed=42):
        return envpool.make_gymnasium("CartPole-v1", num_envs=n, seed=seed, num_threads=1)

    env = nbr.Batched(make if takes_seed else lambda n: make(n))
    with inline(env, backend="spawn", num_envs=4, num_workers=2) as pool:
        first = pool.collect(80)
        assert len(np.unique(first.observations[0], axis=0)) == 4
        assert np.allclose(first.next_observations[..., 0], first.observations @ [1, 0.02, 0, 0], atol=1e-5)
        assert first.infos[3][1]["elapsed_step"] == 4
        pool.reset(seed=1)
        assert not same(pool.collect(80).observations, first.observations)
        pool.reset(seed=0)
        assert same(contents(pool.collect(80)), contents(first))
        assert same(stories(pool.episodes(4, seed=1)), stories(pool.episodes(4, seed=1)))


def test_make_must_give_that_many_envs():
    with pytest.raises(nbr.WorkerError, match="vector env of 3 envs, but it gave 2"):
        inline(nbr.Batched(lambda n: gym.make_vec("CartPole-v1", 2)))
