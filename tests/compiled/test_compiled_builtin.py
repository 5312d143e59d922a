"""Each built-in compiled env against Gymnasium's own."""

import gymnasium as gym
import numpy as np
import pytest
from compiled_envs import assert_same_batches, assert_same_episodes, inline
from gymnasium.utils.env_checker import check_env

import nbrollout as nbr

pytest.importorskip("numba")
pytestmark = pytest.mark.slow
CASES = [
    ("CartPole-v1", {}),
    ("CartPole-v1", {"sutton_barto_reward": True, "max_episode_steps": 15}),
    ("Pendulum-v1", {"g": 3}),
    ("Acrobot-v1", {}),
    ("MountainCar-v0", {}),
    ("MountainCarContinuous-v0", {}),
    ("FrozenLake8x8-v1", {}),
    ("FrozenLake-v1", {"desc": ["SFS", "HFG"], "is_slippery": False}),
    ("CliffWalking-v1", {"is_slippery": True}),
    ("Taxi-v4", {"is_rainy": True}),
]


def swing(observations):
    """Pushes the way that it is moving, which reaches the goal, the walls and the top speed."""
    return 2 * (observations[:, -1] > 0)


@pytest.mark.parametrize("name, kwargs", CASES)
def test_it_gives_the_data_of_the_id(name, kwargs):
    policies = [None, swing] if name in ("MountainCar-v0", "Acrobot-v1") else [None]
    policies += [lambda rows: (swing(rows)[:, None] - 1) * 0.9] * ("Continuous" in name)
    policies += [nbr.Random("action_mask")] * ("Taxi" in name)
    with inline(nbr.compiled(name, **kwargs)) as ours, inline(name, env_kwargs=kwargs) as theirs:
        assert ours.compiled and not theirs.compiled
        assert (ours.observation_space, ours.action_space) == (theirs.observation_space, theirs.action_space)
        for ours.policy in policies:
            theirs.policy = ours.policy
            one, other = ours.collect(2100), theirs.collect(2100)
            assert len(one.episode_returns) or name == "CliffWalking-v1"
            assert_same_batches(one, other)
        played = [pool.episodes(3, max_steps=150) for pool in (ours, theirs)]
        assert_same_episodes(*played)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name, kwargs", CASES[1:])
def test_it_is_an_ordinary_env_with_gymnasium_s_pictures(name, kwargs, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    check_env(nbr.compiled(name, **kwargs), skip_render_check=True)
    frames = []
    for make in (nbr.compiled, gym.make):
        with make(name, render_mode="rgb_array", **kwargs) as env:
            env.reset(seed=1), env.action_space.seed(1)
            frames.append([env.render(), *[env.step(env.action_space.sample()) and env.render() for _ in range(2)]])
    np.testing.assert_array_equal(*frames)


def test_settings_and_options_have_gymnasium_s_names():
    with inline(nbr.compiled("CartPole-v1")) as ours, inline("CartPole-v1") as theirs:
        for pool in (ours, theirs):
            pool.collect(7)
            pool.set_attr("force_mag", [1, 2.5, np.float64(4), 8, 16])
            pool.reset(options={"low": -0.15, "high": 0.1})
        assert_same_batches(ours.collect(100), theirs.collect(100))
        np.testing.assert_array_equal(ours.get_attr("state"), theirs.get_attr("state"))
        assert ours.compiled and ours.episodes(1, render=True, max_steps=2)[0].frames.shape == (3, 400, 600, 3)


def test_tables_and_methods_are_those_of_the_id():
    with inline(nbr.compiled("FrozenLake-v1")) as ours, inline("FrozenLake-v1") as theirs:
        for name in ("P", "desc", "nrow", "initial_state_distrib"):
            np.testing.assert_equal(ours.get_attr(name), theirs.get_attr(name))
        for pool in (ours, theirs):
            pool.set_attr("P", gym.make("FrozenLake-v1", is_slippery=False).unwrapped.P)
        assert_same_batches(ours.collect(200), theirs.collect(200))
        assert ours.compiled and ours.get_attr("P") == theirs.get_attr("P")
    taxi, original = nbr.compiled("Taxi-v4"), gym.make("Taxi-v4").unwrapped
    assert list(taxi.decode(123)) == list(original.decode(123)) and taxi.encode(1, 2, 3, 0) == original.encode(
        1, 2, 3, 0
    )


def test_what_it_lacks_is_refused_by_name():
    with pytest.raises(ValueError, match="no compiled version of Blackjack-v1, only of CartPole.*Taxi-v4"):
        nbr.compiled("Blackjack-v1")
    with pytest.raises(ValueError, match="fickle_passenger"):
        nbr.compiled("Taxi-v4", fickle_passenger=True)
    with pytest.raises(ValueError, match="render_mode must be one of"):
        nbr.compiled("CartPole-v1", render_mode="human")
    with pytest.raises(TypeError, match="wind"):
        nbr.compiled("Pendulum-v1", wind=2)
