"""What a pool warns of, once."""

import warnings

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from pool_envs import Counter, constant_network, inline

import nbrollout as nbr


def warned(*calls):
    with warnings.catch_warnings(record=True, action="always") as caught:
        for call in calls:
            call()
    return [str(each.message) for each in caught if each.category is nbr.WorkerWarning]


class Faulty(gym.Env):
    """Gives `last` and `reward` as its episode ends, if `is_faulty` is set."""

    action_space = spaces.Discrete(2)

    def __init__(self, space, usual, last, reward=1.0):
        self.observation_space, self.usual, self.last, self.reward, self.is_faulty = space, usual, last, reward, False

    def reset(self, *, seed=None, options=None):
        self.t = 0
        return self.usual, {}

    def step(self, action):
        self.t += 1
        result = (self.last, self.reward) if self.t == 2 and self.is_faulty else (self.usual, 1.0)
        return *result, self.t == 2, False, {}


def streamed(pool):
    for _ in pool.stream(4):
        break


CALLS = {
    "collect": lambda pool: pool.collect(4),
    "stream": streamed,
    "episodes": lambda pool: pool.episodes(4),
    "evaluate": lambda pool: pool.evaluate([pool.policy.get_flat()], episodes=4),
}


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("mode", [None, "NextStep", "SameStep"])
@pytest.mark.slow
def test_a_bad_reward_and_a_bad_observation_get_one_warning_each(call, mode):
    def make():
        return Faulty(spaces.MultiBinary(1), np.int8([1]), np.int8([7]), np.nan)

    env = nbr.Batched(lambda n: gym.vector.SyncVectorEnv([make] * n, autoreset_mode=mode)) if mode else make
    policy = nbr.Categorical(constant_network(1, [0.0, 0.0]))
    with inline(env, policy, num_envs=4, num_workers=2, backend="inline" if mode else "spawn") as pool:
        assert warned(lambda: CALLS[call](pool)) == []
        pool.set_attr("is_faulty", [False, False, False, True])
        reward, observation = warned(lambda: CALLS[call](pool))
        assert reward.startswith("env 3 gave the reward NaN")
        assert observation.startswith("env 3 gave 7 in its observation, which is outside MultiBinary(1)")
        assert warned(*[lambda each=each: each(pool) for each in CALLS.values()]) == []


@pytest.mark.parametrize("reward", [np.inf, -np.inf])
def test_an_infinite_reward_of_either_sign_gets_a_warning(reward):
    pool = inline(lambda: Faulty(spaces.Discrete(2), 0, 0, reward))
    pool.set_attr("is_faulty", [False, True, False])
    (text,) = warned(lambda: pool.collect(3))
    assert text.startswith(f"env 1 gave the reward {reward}")


@pytest.mark.parametrize("call", ["collect", "episodes"])
@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ((spaces.Discrete(5), 4, 7), "7 in its observation, which is outside Discrete(5)"),
        ((spaces.Discrete(5), 0, -1), "gave -1"),
        ((spaces.Discrete(5, start=3), 7, 2), "gave 2"),
        ((spaces.MultiDiscrete([2, 9], start=[-1, 0]), [-1, 8], [1, 8]), "gave 1"),
        ((spaces.MultiDiscrete([200], np.uint8, start=[56]), [255], [55]), "gave 55"),
        ((spaces.Dict(a=spaces.Tuple([spaces.Discrete(2)])), {"a": (1,)}, {"a": (2,)}), "observation['a'][0]"),
        ((spaces.Discrete(2), 0, 0, -np.inf), "the reward -inf"),
        ((spaces.Box(0, 1, (1,)), [0.5], [3.0]), None),
    ],
)
def test_each_kind_of_value_is_checked_but_for_a_box_s_bounds(arguments, text, call):
    pool = inline(lambda: Faulty(*arguments))
    assert warned(lambda: CALLS[call](pool)) == []
    pool.set_attr("is_faulty", True)
    assert [text in each for each in warned(lambda: CALLS[call](pool))] == [True] * bool(text)


@pytest.mark.parametrize("policy", [None, lambda rows: np.zeros(len(rows), int), nbr.Unbatched(lambda _: 0)])
def test_deterministic_with_no_head_is_refused(policy):
    with pytest.raises(ValueError, match="deterministic=True takes a head's likeliest action"):
        inline(Counter, policy).episodes(1, deterministic=True)


@pytest.mark.parametrize("call", CALLS)
def test_a_head_does_not_act_on_a_state_that_is_outside_its_discrete_space(call):
    pool = inline(lambda: Faulty(spaces.Discrete(5), 4, 7), nbr.Categorical(constant_network(5, [0.0, 0.0])))
    pool.set_attr("is_faulty", True)
    with pytest.raises(ValueError, match=r"gave 7 in its observation, which is outside Discrete\(5\)"):
        CALLS[call](pool)
