"""A history's returns are the task's own scores, on a task that doesn't move."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import nbrollout as nbr
from nbrollout.learn import Run, cem

SEEN = np.float32([1])


class Target(gym.Env):
    """One step, which pays `prize` for the right action. Only then does it mention success."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Discrete(2)
    goal = 0
    prize = 10.0

    def reset(self, *, seed=None, options=None):
        return SEEN, {}

    def step(self, action):
        is_right = action == self.goal
        return SEEN, self.prize * is_right, True, False, {"is_success": True} if is_right else {}


def pool_of(env):
    return nbr.RolloutPool(env, nbr.Categorical(nbr.NumpyMLP([1, 2], 0)), num_envs=2, seed=0, backend="inline")


def play(pool, choices, **options):
    """A learner whose policy prefers the next of `choices` in each row, more strongly each time."""
    with Run("mine", pool, total=4 * len(choices), progress=False, eval_every=4, **options) as run:
        while run.going:
            pool.policy.set_flat(np.r_[0, 0, np.eye(2)[choices[len(run.history)]] * (1 + len(run.history))])
            run.record(run.collect(4))
    return run.history


def preference(policy):
    return policy._saved.actor.weights[1].tolist()


def test_clipped_rewards_are_reported_as_the_env_recorded_them():
    def make():
        return gym.wrappers.ClipReward(gym.wrappers.RecordEpisodeStatistics(Target()), 0, 1)

    with pool_of(make) as pool:
        history = play(pool, [0] * 8)
        assert set(history["eval_return"]) == {10} and set(history["eval_success_rate"]) == {1}
        np.testing.assert_allclose(history["mean_return"], 10 * history["success_rate"])
        assert 0.5 < history["success_rate"][-2] < 1
        searched = cem(pool, generations=2, population=20, init_std=20, progress=False)
        np.testing.assert_allclose(searched["mean_return"], 10 * searched["success_rate"])
        assert 0 < searched[0]["success_rate"] < 1


def test_an_env_that_never_mentions_success_has_no_such_column():
    with nbr.RolloutPool("CartPole-v1", nbr.Categorical(nbr.NumpyMLP([4, 2])), backend="inline") as pool:
        history = cem(pool, generations=1, population=4, max_steps=5, eval_every=1, progress=False)
    assert [name for name in history.columns if "success" in name] == []


def test_best_is_the_latest_of_equals():
    with pool_of(Target) as pool:
        assert preference(play(pool, [0, 0, 0, 1]).best) == [3, 0]


@pytest.mark.parametrize("eval_env", [None, Target])
def test_best_is_from_the_present_stage_unless_evaluation_has_its_own_env(eval_env, tmp_path):
    def harder(history):
        pool.set_attr("goal", int(len(history) >= 2))

    for rows in (4, 5):
        with pool_of(Target) as pool:
            history = play(pool, [0, 0, 0, 1, 0][:rows], callback=harder, eval_env=eval_env, checkpoint=tmp_path)
    assert list(history["eval_return"]) == [10, 10, 10, 0, 10]
    assert preference(history.best) == ([5, 0] if eval_env else [0, 4])


def test_setting_the_same_value_again_is_no_new_stage():
    with pool_of(Target) as pool:
        pool.set_attr("prize", 5.0)
        history = play(pool, [0, 1, 1], callback=lambda history: pool.set_attr("prize", 5))
    assert preference(history.best) == [1, 0]


def test_eval_env_is_played_in_place_of_the_training_envs():
    with pool_of(lambda: gym.wrappers.TransformReward(Target(), lambda reward: reward + 100)) as pool:
        row = play(pool, [0], eval_env=Target)[-1]
        assert row["eval_return"] == 10 and row["mean_return"] >= 100
        with pytest.raises(ValueError, match="eval_env"):
            play(pool, [0], eval_env="CartPole-v1")


@pytest.mark.parametrize(("bias", "action"), [([0, 1e-11], 0), ([1e-11, 0], 0), ([0, 1e-6], 1), ([-5, -4.999999], 1)])
def test_the_likeliest_action_is_the_first_of_those_with_the_highest_probability(bias, action):
    chances = np.exp(np.float32(bias) - np.float32(bias).max())
    with pool_of(Target) as pool:
        pool.policy.set_flat(np.r_[0, 0, bias])
        assert pool.episodes(1, deterministic=True)[0].actions[0] == action == chances.argmax()
        assert pool.policy(SEEN, deterministic=True) == action
