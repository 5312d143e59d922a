"""Needs the real `gym` 0.26 and `shimmy`. `.ci/run` installs them apart from the rest, and names this file."""

import gym
import pytest
import shimmy
from pool_envs import inline

import nbrollout as nbr


@pytest.mark.parametrize("front", [lambda env: nbr.RolloutPool(env, num_envs=1), lambda e: nbr.ParallelVectorEnv([e])])
def test_an_env_of_the_old_gym_is_named_in_every_form(front):
    env = gym.make("CartPole-v1")
    for form in (env, type(env.unwrapped), lambda: gym.make("CartPole-v1"), env.spec):
        with pytest.raises((TypeError, nbr.WorkerError), match="old `gym` package.*shimmy.GymV26CompatibilityV0"):
            front(form)


def test_so_are_its_ids_spaces_and_vector_envs():
    gym.register("OnlyOld-v0", "gym.envs.classic_control:CartPoleEnv")
    with pytest.raises(ValueError, match="registered with the old `gym`"):
        inline("OnlyOld-v0")
    with pytest.raises(nbr.WorkerError, match="vector env of the old `gym`"):
        inline(nbr.Batched(lambda n: gym.vector.make("CartPole-v1", n, asynchronous=False)))

    def half_converted():
        env = shimmy.GymV26CompatibilityV0("CartPole-v1")
        env.action_space = gym.spaces.Discrete(2)
        return env

    with pytest.raises(nbr.WorkerError, match="spaces of the old `gym`"):
        inline(half_converted)


def test_the_advice_works():
    def make():
        return shimmy.GymV26CompatibilityV0(env=gym.make("CartPole-v1", disable_env_checker=True))

    with inline(make, backend="spawn") as pool:
        assert pool.collect(30).rewards.sum() == 90
