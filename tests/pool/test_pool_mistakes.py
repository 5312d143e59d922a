import gymnasium as gym
import numpy as np
import pytest
from pool_envs import Counter, constant_network, inline

import nbrollout as nbr


class OldStep(Counter):
    def step(self, action):
        return self.array, 0.0, False, {}


class OldReset(Counter):
    observation_space = gym.spaces.Box(0, 1, (2,))

    def reset(self, *, seed=None, options=None):
        return np.zeros(2, np.float32)


class OldestReset(Counter):
    def reset(self):
        return self.array


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("env", [OldStep, OldReset, OldestReset])
@pytest.mark.parametrize("registered", [False, True])
def test_the_old_gym_interface_is_named(env, registered):
    spec = gym.envs.registration.EnvSpec("Old-v0", env, max_episode_steps=5)
    with pytest.raises(nbr.WorkerError, match=r"old Gym interface.*return observation"):
        inline(spec if registered else env).collect(2)


def test_a_misspelt_id_gets_the_near_one():
    with pytest.raises(ValueError, match="Did you mean 'CartPole-v1'"):
        nbr.RolloutPool("Cartpole-v1")


@pytest.mark.parametrize(
    ("policy", "text"),
    [
        (nbr.NumpyMLP([3, 2]), r"\(None, 3\).*\(4,\)"),
        (nbr.Categorical(nbr.NumpyMLP([4, 5])), r"\(None, 5\).*\(None, 2\)"),
        (nbr.Gaussian(nbr.NumpyMLP([4, 2])), "Use nbr.Categorical"),
        (nbr.Categorical(nbr.NumpyMLP([4, 2]), critic=nbr.NumpyMLP([4, 2])), "critic's output"),
    ],
)
def test_a_network_that_does_not_fit_gets_both_shapes(policy, text):
    with pytest.raises(ValueError, match=text):
        inline("CartPole-v1", policy)


@pytest.mark.parametrize("policy", [lambda o: int(o[2] > 0), lambda o: (o[2] > 0).astype(int), lambda o: 1])
@pytest.mark.parametrize("num_envs", [2, 4, 5])
def test_a_function_of_one_observation_is_pointed_to_unbatched(policy, num_envs):
    with pytest.raises(nbr.WorkerError, match="Unbatched"):
        inline("CartPole-v1", policy, num_envs=num_envs).collect(2)


def test_checking_for_that_does_not_count_as_a_call():
    calls = []

    def policy(observations):
        calls.append(None)
        return np.zeros(len(observations), int), {"call": len(calls)}

    assert inline("CartPole-v1", policy, num_envs=4).collect(2).extras["call"][:, 0].tolist() == [1, 2]


@pytest.mark.parametrize(
    ("env", "policy"),
    [
        ("CartPole-v1", nbr.Categorical(constant_network(4, [0, np.nan]))),
        ("CartPole-v1", nbr.Categorical(constant_network(4, [0, 0]), from_logits=False)),
        ("CartPole-v1", nbr.EpsilonGreedy(constant_network(4, [np.nan, 0]), 1.0)),
        ("Pendulum-v1", nbr.SquashedGaussian(constant_network(3, [np.nan]))),
        ("Pendulum-v1", lambda o: np.full((len(o), 1), np.nan)),
    ],
)
def test_nan_from_the_policy_is_an_error(env, policy):
    pool = inline(env, policy)
    for call in (pool.collect, pool.episodes):
        with pytest.raises(nbr.WorkerError, match="NaN"):
            call(2)


@pytest.mark.parametrize(("action", "text"), [(2, "outside Discrete"), (0.5, "can't hold")])
def test_an_action_outside_a_discrete_space_is_an_error(action, text):
    with pytest.raises(nbr.WorkerError, match=text):
        inline(Counter, nbr.Unbatched(lambda _: action)).collect(1)


@pytest.mark.parametrize(("observation", "text"), [(0, r"shape \(\)"), ([0.5, 0.5], "can't hold"), (None, "shape")])
def test_an_observation_is_never_broadcast_or_rounded(observation, text):
    class Loose(Counter):
        observation_space = gym.spaces.Box(0, 9, (2,), np.uint8)

        def reset(self, *, seed=None, options=None):
            return [0, 0], {}

        def step(self, action):
            return observation, 0, False, False, {}

    with pytest.raises(nbr.WorkerError, match=text):
        inline(Loose).collect(1)


def test_an_error_says_where_and_leaves_the_pool_usable():
    class Dividing(Counter):
        def step(self, action):
            return self.array, 1 / self.pay, False, False, {}

    with inline(Dividing, backend="spawn", num_workers=2) as pool:
        pool.set_attr("pay", [1, 1, 0])
        with pytest.raises(nbr.WorkerError, match=r"env 2 \(worker 1\) raised at step 0 of the episode") as caught:
            pool.collect(2)
        assert "1 / self.pay" in str(caught.value) and isinstance(caught.value.__cause__, ZeroDivisionError)
        pool.set_attr("pay", 2)
        assert pool.collect(2).first[0].all()


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda: inline(Counter).collect(10**10), "the limit is"),
        (lambda: inline(Counter).stream(10**10), "the limit is"),
        (lambda: inline(Counter).collect(0), "at least 1"),
        (lambda: inline(Counter).episodes(-1), "at least 1"),
        (lambda: inline(Counter).episodes(10**10), "limit of"),
        (lambda: inline(Counter).episodes(1, max_steps=0), "at least 1"),
        (lambda: inline(Counter).call("reset"), "pool's own"),
        (lambda: nbr.RolloutPool(Counter, num_workers=10_000), "limit of 256"),
        (lambda: nbr.RolloutPool(Counter, num_envs=0), "at least 1"),
        (lambda: nbr.RolloutPool(Counter, seed=-1), "at least 0"),
        (lambda: nbr.RolloutPool(Counter, backend="fork"), "hangs"),
        (lambda: nbr.RolloutPool(Counter, engine="jax"), "litert"),
        (lambda: nbr.RolloutPool([Counter], num_envs=8), "list of 1"),
        (lambda: inline([Counter, "CartPole-v1"], num_envs=2), "same observation space"),
        (lambda: nbr.EpsilonGreedy(nbr.NumpyMLP([1, 2]), 2), "from 0 to 1"),
    ],
)
def test_bad_values_are_refused_with_the_limit(call, text):
    with pytest.raises(ValueError, match=text):
        call()


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda: inline(Counter).collect(1.5), "whole number"),
        (lambda: nbr.RolloutPool(3), "an EnvSpec"),
        (lambda: nbr.RolloutPool(gym.make_vec("CartPole-v1", 2)), "Batched"),
        (lambda: nbr.RolloutPool(Counter, nbr.Categorical), "Give it a network"),
        (lambda: nbr.Categorical(lambda x: x), "needs no head"),
    ],
)
def test_bad_types_are_refused_with_the_fix(call, text):
    with pytest.raises(TypeError, match=text):
        call()
