"""`ReplayBuffer`, against a list of all that was added."""

import dataclasses

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import nbrollout as nbr
from nbrollout.learn import ReplayBuffer, Run
from nbrollout.runtime import resources
from nbrollout.spaces import leaves_of


class Numbered(gym.Env):
    """Observes its episode's random name and the step, beside an image. Episodes last 1 to 6 steps."""

    observation_space = spaces.Dict(id=spaces.MultiDiscrete([2**40, 9]), image=spaces.Box(0, 255, (8, 8), np.uint8))
    action_space = spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.name, self.t = int(self.np_random.integers(2**40)), 0
        return self._observation(), {}

    def step(self, action):
        self.t += 1
        ends = self.t == 1 + self.name % 6
        return self._observation(), self.np_random.random(), ends and self.name % 4 < 2, ends and self.name % 4 > 1, {}

    def _observation(self):
        return {"id": np.array([self.name, self.t]), "image": np.full((8, 8), self.t, np.uint8)}


def inline(env=Numbered, policy=None, **options):
    return nbr.RolloutPool(env, policy, **{"backend": "inline", "seed": 0, "num_envs": 3, **options})


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    capacity=st.integers(1, 60),
    calls=st.lists(st.integers(1, 8) | st.sampled_from(["reset", "skip", "smaller", "larger"]), max_size=12),
    n_step=st.integers(1, 4),
)
def test_samples_are_the_latest_transitions_extended_along_their_episodes(capacity, calls, n_step):
    buffer, added = ReplayBuffer(capacity), []
    with inline() as pool:
        for call in [2, *calls]:
            if call in ("reset", "skip"):
                pool.reset() if call == "reset" else pool.collect(1)
            elif isinstance(call, str):
                capacity, record = capacity * 2 if call == "larger" else capacity // 2 + 1, buffer._to_record()
                (buffer := ReplayBuffer(capacity))._restore(record)
            else:
                buffer.add(batch := pool.collect(call))
                added += batch.transitions()
            added = added[-capacity:]
    by_id = {transition[0]["id"]: transition for transition in added}
    rows = buffer.sample(1500, 0, n_step=n_step, gamma=0.5)
    assert len(buffer) == len(added) and set(map(tuple, rows["observations"]["id"].tolist())) == by_id.keys()
    for at in range(200):
        chain = [by_id[tuple(rows["observations"]["id"][at])]]
        while len(chain) < n_step and chain[-1][3]["id"] in by_id:
            chain.append(by_id[chain[-1][3]["id"]])
        assert rows["rewards"][at] == pytest.approx(sum(0.5**k * each[2] for k, each in enumerate(chain)))
        assert (rows["actions"][at], rows["discounts"][at]) == (chain[0][1], 0.5 ** len(chain))
        assert (rows["terminated"][at], rows["truncated"][at]) == chain[-1][4:]
        np.testing.assert_equal({key: part[at] for key, part in rows["next_observations"].items()}, chain[-1][3])


def test_an_image_is_stored_once_in_its_own_dtype_even_from_short_batches():
    buffer = ReplayBuffer(2000)
    with inline(
        lambda: gym.wrappers.TransformObservation(gym.make("Pendulum-v1"), lambda _: IMAGES.sample(), IMAGES)
    ) as pool:
        for _ in range(1000):
            buffer.add(pool.collect(1))
    held = sum(getattr(part, "nbytes", 0) for part in leaves_of(vars(buffer)))
    assert held < 1.1 * 2000 * 32 * 32 and buffer.sample(1, 0)["next_observations"].dtype == np.uint8


IMAGES = spaces.Box(0, 255, (32, 32), np.uint8)


def test_what_does_not_fit_or_match_is_refused(monkeypatch):
    buffer = ReplayBuffer(10)
    with pytest.raises(ValueError, match="empty"):
        buffer.sample(1, 0)
    with inline("Taxi-v4", nbr.Categorical(np.zeros((500, 6)))) as pool, inline("CartPole-v1") as other:
        buffer.add(pool.collect(1))
        with pytest.raises(ValueError, match=r"observations of int64\[\], and this batch has float32\[4\]"):
            buffer.add(other.collect(1))
        pool.policy.mask = "action_mask"
        with pytest.raises(ValueError, match="Keep mask= as it is"):
            buffer.add(batch := pool.collect(1))
        memory = resources.memory()
        monkeypatch.setattr(resources, "memory", lambda *_: dataclasses.replace(memory, free=1 << 20))
        for use in (lambda large: large.add(batch), lambda large: Run("mine", pool, total=1).keep(buffer=large)):
            with pytest.raises(
                ValueError, match=r"1,000,000 transitions needs \d+.*B, at \d+ bytes each, and 1.*is free"
            ):
                use(ReplayBuffer(1_000_000))
    assert len(buffer) == 3
