"""`HindsightBuffer`, against a plain loop over a list of all that was added."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import nbrollout as nbr
from nbrollout.learn import HindsightBuffer, ReplayBuffer


def reward_of(achieved, desired, info=None):
    return -1.0 * (achieved != desired).any(-1)


class Walk(gym.Env):
    """Wanders among four places, and observes its episode's random name and the step. It may fall, or time out."""

    place = spaces.Box(0, 3, (1,), np.int64)
    observation_space = spaces.Dict(id=spaces.MultiDiscrete([2**40, 9]), achieved_goal=place, desired_goal=place)
    action_space = spaces.Discrete(2)

    def __init__(self, ends_at_goal=False):
        self.ends_at_goal = ends_at_goal

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.name = int(self.np_random.integers(2**40))
        self.t = 0
        self.goal = self.np_random.integers(4, size=1)
        return self._observation(), {}

    def step(self, action):
        self.t += 1
        observation = self._observation()
        reward = reward_of(observation["achieved_goal"], self.goal)
        terminated = self.ends_at_goal if reward == 0 else self.np_random.random() < 0.1
        return observation, reward, terminated, self.t == 6, {}

    def _observation(self):
        achieved = self.np_random.integers(4, size=1)
        return {"id": np.array([self.name, self.t]), "achieved_goal": achieved, "desired_goal": self.goal}


def inline(env=Walk, **options):
    return nbr.RolloutPool(env, **{"backend": "inline", "seed": 0, "num_envs": 3, **options})


def steps_of(rows):
    """For each transition, its id, its successor's id, the goal it achieved, its real goal and its flags."""
    columns = [
        map(tuple, rows["observations"]["id"].tolist()),
        map(tuple, rows["next_observations"]["id"].tolist()),
        rows["next_observations"]["achieved_goal"][:, 0],
        rows["observations"]["desired_goal"][:, 0],
        rows["terminated"],
        rows["truncated"],
    ]
    return [dict(zip(("id", "next", "achieved", "goal", "terminated", "truncated"), each)) for each in zip(*columns)]


def replayed(steps, goal, n_step, ends_at_goal):
    """The return, discount, termination and successor that the env would have given with this goal."""
    total = 0.0
    for count, step in enumerate(steps[:n_step], 1):
        total -= 0.5 ** (count - 1) * (step["achieved"] != goal)
        has_fallen = step["terminated"] and step["achieved"] != step["goal"]
        terminated = has_fallen or (ends_at_goal and step["achieved"] == goal)
        if terminated:
            break
    return total, 0.5**count, terminated, step["next"]


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(
    capacity=st.integers(1, 60),
    calls=st.lists(st.integers(1, 8) | st.sampled_from(["reset", "skip", "episodes", "resize"]), max_size=10),
    n_step=st.integers(1, 4),
    ends_at_goal=st.booleans(),
)
@pytest.mark.slow
def test_a_sample_is_what_the_env_would_have_given_for_a_goal_reached_later(capacity, calls, n_step, ends_at_goal):
    buffer = HindsightBuffer(capacity, reward_of)
    added = []
    with inline(lambda: Walk(ends_at_goal)) as pool:
        for call in [8, *calls]:
            if call in ("reset", "skip"):
                pool.reset() if call == "reset" else pool.collect(1)
            elif call == "resize":
                record = buffer._to_record()
                buffer = HindsightBuffer(buffer.capacity * 7 % 61, reward_of)
                buffer._restore(record)
            else:
                data = pool.episodes(2) if call == "episodes" else pool.collect(call)
                buffer.add(data)
                added += steps_of(data.flatten())
            added = added[-buffer.capacity :]
    by_id = {step["id"]: step for step in added}
    rows = buffer.sample(300, 0, n_step=n_step, gamma=0.5)
    np.testing.assert_array_equal(rows["observations"]["desired_goal"], rows["next_observations"]["desired_goal"])
    for at, found in enumerate(steps_of(rows)):
        later = [by_id[found["id"]]]
        while later[-1]["next"] in by_id:
            later.append(by_id[later[-1]["next"]])
        assert found["goal"] in [later[0]["goal"], *(step["achieved"] for step in later)]
        outcome = rows["rewards"][at], rows["discounts"][at], found["terminated"], found["next"]
        assert outcome == replayed(later, found["goal"], n_step, ends_at_goal)


class Counting(Walk):
    """It achieves the number of its step, and never the goal 0."""

    def _observation(self):
        self.goal = np.array([0])
        return super()._observation() | {"achieved_goal": np.array([self.t])}


@pytest.mark.parametrize("goals", [0, 1, np.int64(4)])
def test_goals_sets_the_share_and_each_later_step_is_as_likely(goals):
    buffer = HindsightBuffer(100, lambda achieved, desired: reward_of(achieved, desired), goals)
    with inline(Counting) as pool:
        buffer.add([each for each in pool.episodes(8) if len(each) == 6])
    rows = buffer.sample(30_000, 0)
    drawn = rows["observations"]["desired_goal"][rows["observations"]["id"][:, 1] == 2, 0]
    share = goals / (goals + 1)
    expected = [1 - share, 0, 0, *[share / 4] * 4]
    np.testing.assert_allclose(np.bincount(drawn, minlength=7) / len(drawn), expected, atol=0.025)
    assert not buffer._fields["observations"]["desired_goal"].any()


@pytest.mark.parametrize(
    ("compute_reward", "text"),
    [
        (lambda a, d, info: -float((a != d).any()), r"must give a reward for each, but gave shape \(\)"),
        (lambda a, d, info: -1.0 * (a != d), r"gave shape \(24, 1\)"),
        (lambda a, d, info: 1 + reward_of(a, d), "differs from the env's reward in 24 of 24"),
        (lambda a, d, info: reward_of(a, d) * np.nan, "compute_reward gave NaN"),
        (lambda a, d, info: info[0]["cost"], "in compute_reward, which gets 24 goals at once, and empty infos"),
    ],
)
def test_a_compute_reward_that_is_not_the_env_s_is_named_at_the_first_batch(compute_reward, text):
    buffer = HindsightBuffer(100, compute_reward)
    with inline() as pool, pytest.raises((ValueError, FloatingPointError, KeyError), match=text):
        buffer.add(pool.collect(8))
    assert len(buffer) == 0


def test_what_has_no_goals_is_refused():
    with pytest.raises(TypeError, match="compute_reward must be a function"):
        HindsightBuffer(10, Walk())
    with inline("CartPole-v1") as pool, pytest.raises(ValueError, match="'desired_goal', and this one is no Dict"):
        HindsightBuffer(10, reward_of).add(pool.collect(2))


def test_a_plain_buffer_s_record_can_be_relabelled():
    plain = ReplayBuffer(100)
    with inline(Counting) as pool:
        plain.add(pool.collect(9))
    buffer = HindsightBuffer(100, reward_of)
    buffer._restore(plain._to_record())
    assert buffer.sample(500, 0)["observations"]["desired_goal"].astype(bool).mean() == pytest.approx(0.8, abs=0.06)


@pytest.mark.slow
@pytest.mark.parametrize(("continuing_task", "steps"), [(False, 600), (True, 600), (False, 3), (True, 3)])
def test_point_maze_s_own_methods_agree_with_the_relabelled_transitions(continuing_task, steps):
    pytest.importorskip("gymnasium_robotics")
    options = {"continuing_task": continuing_task, "maze_map": [[1] * 4, [1, 0, 0, 1], [1] * 4]}
    env = gym.make("PointMaze_UMaze-v3", **options).unwrapped
    buffer = HindsightBuffer(5000, env.compute_reward)
    with inline("gymnasium_robotics:PointMaze_UMaze-v3", env_kwargs=options, num_envs=4) as pool:
        buffer.add(batch := pool.collect(steps))
    assert batch.rewards.any() == (steps == 600)
    rows = buffer.sample(500, 0)
    assert rows["rewards"].mean() > batch.rewards.mean() + 0.2
    for at, goals in enumerate(zip(rows["next_observations"]["achieved_goal"], rows["observations"]["desired_goal"])):
        assert rows["rewards"][at] == env.compute_reward(*goals, {})
        assert rows["terminated"][at] == env.compute_terminated(*goals, {})
