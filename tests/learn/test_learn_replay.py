"""`ReplayBuffer`, against a list of all that was added."""

import dataclasses

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from learn_envs import Sampled

import nbrollout as nbr
from nbrollout.core.spaces import leaves_of
from nbrollout.learn import ReplayBuffer, Run
from nbrollout.runtime import resources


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
@pytest.mark.slow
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


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(seed=st.integers(0, 1000), share=st.sampled_from([0.2, 1]))
def test_edited_fields_are_stored_as_given(seed, share):
    rng, buffer, given_rows = np.random.default_rng(seed), ReplayBuffer(100), {}
    with inline() as pool:
        for number in range(3):
            batch = pool.collect(4)
            batch.next_observations["image"][rng.random((4, 3)) < share] = 200
            batch.observations["image"][rng.random((4, 3)) < share] = 100
            batch.rewards = np.where(batch.rewards > 0.5, 1, 0) if number == 0 else batch.rewards.astype("f4")
            batch.terminated = np.int8(rng.random((4, 3)) < 0.2)
            buffer.add(batch)
            rows = batch.flatten()
            given_rows |= {tuple(key): (rows, at) for at, key in enumerate(rows["observations"]["id"])}
    found = buffer.sample(100, 0)
    for at, key in enumerate(found["observations"]["id"]):
        rows, row = given_rows[tuple(key)]
        for name in ("observations", "next_observations", "rewards", "terminated"):
            for stored, given_part in zip(leaves_of(found[name]), leaves_of(rows[name])):
                np.testing.assert_array_equal(stored[at], given_part[row])


def test_edited_text_is_stored_as_given_and_other_text_still_links_steps():
    with inline(Sampled(spaces.Text(30, min_length=20), spaces.Discrete(2)), num_envs=1) as pool:
        batch = pool.collect(3)
    batch.next_observations[0, 0] = "edited"
    buffer = ReplayBuffer(10)
    buffer.add(batch)
    rows, texts = buffer.sample(50, 0, n_step=2), batch.observations[:, 0]
    last = batch.next_observations[2, 0]
    assert dict(zip(rows["observations"], rows["next_observations"])) == dict(zip(texts, ["edited", last, last]))


@pytest.mark.parametrize("name", ["observations", "next_observations", "rewards"])
def test_a_batch_with_nan_is_refused_whole(name):
    buffer = ReplayBuffer(100)
    with inline("CartPole-v1") as pool:
        buffer.add(pool.collect(2))
        batch = pool.collect(2)
    getattr(batch, name)[1, 1] = np.nan
    with pytest.raises(FloatingPointError, match=f"in {name}"):
        buffer.add(batch)
    assert len(buffer) == 6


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


def test_episodes_are_stored_whole_between_batches_with_the_actions_that_the_env_got():
    buffer = ReplayBuffer(1000)
    with inline(num_envs=1) as pool:
        parts = [pool.collect(2), pool.episodes(3), pool.collect(9), pool.episodes(1)[0], nbr.Episodes([])]
    for part in parts:
        buffer.add(part)
    steps = [parts[0].flatten(), parts[1].flatten(), parts[2].flatten(), nbr.Episodes([parts[3]]).flatten()]
    ids = [tuple(each) for rows in steps for each in rows["observations"]["id"]]
    rows = buffer.sample(500, 0, n_step=9)
    assert len(buffer) == len(ids) and set(map(tuple, rows["observations"]["id"])) == set(ids)
    for (name, _), end in zip(rows["observations"]["id"], rows["next_observations"]["id"]):
        assert tuple(end) == (name, 1 + max(t for other, t in ids if other == name))

    with inline("Pendulum-v1", nbr.Gaussian(nbr.NumpyMLP([3, 1], seed=0), log_std=2)) as pool:
        (wild := ReplayBuffer(100)).add(episodes := pool.episodes(1, max_steps=20))
    assert abs(episodes[0].actions).max() > 2 and abs(wild.sample(100, 0)["actions"]).max() == 2
    with pytest.raises(TypeError, match="add takes a Batch from pool.collect, or Episodes"):
        buffer.add(steps[0])
