"""`persistence=`, against a plain loop over the noise that the same seed gives without it."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import nbrollout as nbr


class Short(gym.Env):
    """Its episodes last a few steps, whatever the actions."""

    observation_space = spaces.Box(-1, 1, (3,))
    action_space = spaces.Box(-1, 1, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros(3, "f4"), {}

    def step(self, action):
        return np.zeros(3, "f4"), float(action.sum()), self.np_random.random() < 0.2, False, {}


def noise_head(persistence, outputs=2, kind=nbr.Gaussian):
    """Its mean is 0 and its deviation 1, so a Gaussian's action is the noise itself."""
    net = nbr.NumpyMLP([3, outputs])
    net.set_weights([np.zeros((3, outputs)), np.zeros(outputs)])
    return kind(net, persistence=persistence)


def inline(policy, env=Short, seed=0, num_envs=3):
    return nbr.RolloutPool(env, policy, num_envs=num_envs, seed=seed, backend="inline")


def persisted(fresh, first, persistence):
    noise = fresh.astype(float)
    for t, env in np.ndindex(first.shape):
        if not first[t, env]:
            noise[t, env] = persistence * noise[t - 1, env] + np.sqrt(1 - persistence**2) * fresh[t, env]
    return noise


def collected(pool, calls):
    batches = [pool.reset() if call == "reset" else pool.collect(call) for call in calls]
    batches = [each for each in batches if isinstance(each, nbr.Batch)]
    return [np.concatenate([getattr(each, name) for each in batches]) for name in ("actions", "first")]


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(
    persistence=st.sampled_from([0.3, 0.9, 1]),
    calls=st.lists(st.integers(1, 20) | st.just("reset"), max_size=6),
    seed=st.integers(0, 99),
)
@pytest.mark.slow
def test_the_noise_follows_its_rule_however_the_steps_are_cut(persistence, calls, seed):
    with inline(noise_head(0), seed=seed) as plain, inline(noise_head(persistence), seed=seed) as pool:
        fresh, first = collected(plain, [1, *calls])
        found, _ = collected(pool, [1, *calls])
    np.testing.assert_allclose(found, persisted(fresh, first, persistence), atol=1e-5)


def pendulums(mode, count):
    return gym.make_vec("Pendulum-v1", count, "sync", {"autoreset_mode": mode}, max_episode_steps=7)


OTHER_ENVS = {
    "next step": lambda: nbr.Batched(partial(pendulums, gym.vector.AutoresetMode.NEXT_STEP)),
    "same step": lambda: nbr.Batched(partial(pendulums, gym.vector.AutoresetMode.SAME_STEP)),
    "compiled": lambda: nbr.compiled("Pendulum-v1", max_episode_steps=7),
    "many": lambda: partial(gym.make, "Pendulum-v1", max_episode_steps=7),
}


@pytest.mark.parametrize(
    "kind", [pytest.param(each, marks=[pytest.mark.slow] * (each == "compiled")) for each in OTHER_ENVS]
)
def test_every_kind_of_env_starts_each_episode_afresh(kind):
    if kind == "compiled":
        pytest.importorskip("numba")
    with inline(noise_head(0, 1), OTHER_ENVS[kind](), num_envs=50 if kind == "many" else 3) as pool:
        fresh, first = collected(pool, [40])
        pool.policy.persistence = 0.9
        pool.reset(seed=0)
        found, _ = collected(pool, [7, 1, 20, 12])
        assert pool.compiled == (kind == "compiled")
    assert first[::7].all()
    np.testing.assert_allclose(found, persisted(fresh, first, 0.9), atol=1e-5)


def test_each_agent_of_a_game_has_noise_of_its_own():
    spread = pytest.importorskip("mpe2.simple_spread_v4")
    net = nbr.NumpyMLP([18, 5])
    net.set_weights([np.zeros((18, 5)), np.zeros(5)])
    game = nbr.MultiAgent(partial(spread.parallel_env, continuous_actions=True, max_cycles=4))
    with inline(nbr.Gaussian(net), game, num_envs=2) as pool:
        fresh, first = collected(pool, [14])
        pool.policy.persistence = 0.9
        pool.reset(seed=0)
        found, _ = collected(pool, [3, 11])
    np.testing.assert_allclose(found, persisted(fresh, first, 0.9), atol=1e-5)


def test_samples_stay_standard_normal_and_their_log_probs_true():
    with inline(noise_head(0.8), num_envs=20) as pool:
        batch = pool.collect(1000)
    noise = batch.actions
    goes_on = ~batch.first[1:]
    assert noise.std() == pytest.approx(1, abs=0.03) and noise[batch.first].std() == pytest.approx(1, abs=0.03)
    assert (noise[1:] * noise[:-1])[goes_on].mean() == pytest.approx(0.8, abs=0.04)
    assert (noise[1:] * noise[:-1])[~goes_on].mean() == pytest.approx(0, abs=0.04)
    np.testing.assert_allclose(batch.extras["log_probs"], -0.5 * (noise**2 + np.log(2 * np.pi)).sum(2), atol=1e-4)


def test_whole_episodes_persist_across_blocks_and_not_when_deterministic():
    env = partial(gym.make, "Pendulum-v1", max_episode_steps=300)
    with inline(noise_head(0, 1), env) as pool:
        plain = pool.episodes(3, seed=1)
        pool.policy.persistence = 0.9
        episodes = pool.episodes(3, seed=1)
        assert pool.evaluate([pool.policy.get_flat()], episodes=3, seed=1)[0] == pytest.approx(episodes.returns.mean())
        assert not pool.episodes(1, deterministic=True)[0].actions.any()
    first = np.arange(300)[:, None] == 0
    for fresh, episode in zip(plain, episodes):
        np.testing.assert_allclose(episode.actions[:, None], persisted(fresh.actions[:, None], first, 0.9), atol=1e-5)


def test_a_file_keeps_it_and_the_number_of_workers_does_not_matter(tmp_path):
    with inline(noise_head(np.float32(0.5), kind=nbr.SquashedGaussian)) as pool:
        expected, _ = collected(pool, [30])
        pool.policy.save(tmp_path / "policy.zip")
    with nbr.RolloutPool(Short, nbr.load_policy(tmp_path / "policy.zip"), num_envs=3, num_workers=2, seed=0) as pool:
        np.testing.assert_array_equal(collected(pool, [11, 19])[0], expected)
    head = noise_head(0, kind=nbr.SquashedGaussian)
    head.load(tmp_path / "policy.zip")
    assert head.persistence == 0.5
    with pytest.raises(ValueError, match="has persistence=0.5, and this head has persistence=0.9"):
        noise_head(0.9, kind=nbr.SquashedGaussian).load(tmp_path / "policy.zip")


@pytest.mark.parametrize("value", [-0.1, 1.5, np.nan, "high", None])
def test_a_value_that_is_no_correlation_is_named(value):
    with pytest.raises((TypeError, ValueError), match="persistence must be"):
        noise_head(value)
