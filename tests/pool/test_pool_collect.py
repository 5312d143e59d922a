import pickle

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from pool_envs import Counter, GlobalNoise, contents, inline, same, sampler

import nbrollout as nbr
from nbrollout.core.spaces import map_nested

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=25)
LEAVES = [
    spaces.Box(-1, 1, (2,), np.float16),
    spaces.Box(-np.inf, np.inf, (), np.float64),
    spaces.Box(0, 255, (2, 3), np.uint8),
    spaces.Discrete(3, start=-1),
    spaces.MultiDiscrete([2, 5], start=[1, -2]),
    spaces.MultiBinary(3),
    spaces.Text(5),
    spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(2)),
    spaces.Sequence(spaces.Discrete(4)),
    spaces.OneOf([spaces.Discrete(2), spaces.Box(0, 1, (1,))]),
]
any_space = st.recursive(
    st.sampled_from(LEAVES),
    lambda inner: (
        st.lists(inner, min_size=1, max_size=2).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from("ab"), inner, min_size=1).map(spaces.Dict)
    ),
    max_leaves=3,
)


def test_reused_array_gives_each_step_its_own_values():
    batch = inline(Counter).collect(6)
    assert batch.observations[:, 0, 0].tolist() == [0, 1, 2, 0, 1, 2]
    assert batch.next_observations[:, 0, 0].tolist() == [1, 2, 3, 1, 2, 3]
    assert batch.first[:, 0].tolist() == [True, False, False, True, False, False]
    assert [row[1]["seen"] for row in batch.infos] == [[1], [1, 2], [1, 2, 3]] * 2


def test_both_flags_are_kept_on_a_batch_s_last_row():
    pool = inline(lambda: Counter(ending=(True, True)))
    batch = pool.collect(3)
    assert batch.terminated[-1].all() and batch.truncated[-1].all()
    assert batch.next_observations[-1, :, 0].tolist() == [3, 3, 3]
    assert pool.collect(1).first.all()


def test_episodes_that_span_batches_are_counted_whole_by_step_then_env():
    pool = inline([lambda n=n: Counter(n) for n in (5, 3, 4)], num_workers=2)
    assert pool.collect(2).episode_returns.shape == (0,)
    batch = pool.collect(4)
    assert batch.episode_lengths.tolist() == [3, 4, 5, 3]
    assert batch.episode_returns.tolist() == [3, 4, 5, 3]
    assert not batch.first[0].any()


@seeded
@given(st.lists(st.integers(1, 4), min_size=1, max_size=8))
def test_first_marks_each_episode_s_start_however_the_steps_are_split(sizes):
    pool = inline([lambda n=n: Counter(n) for n in (5, 3, 4)], num_workers=2)
    first = np.concatenate([pool.collect(size).first for size in sizes])
    assert same(first, np.arange(sum(sizes))[:, None] % [5, 3, 4] == 0)


def test_editing_one_field_changes_no_other():
    batch = inline(Counter).collect(3)
    batch.observations[:] = -1
    batch.terminated[:] = False
    assert batch.next_observations[:, 0, 0].tolist() == [1, 2, 3]
    assert batch.first[0].all()
    assert same(contents(pickle.loads(pickle.dumps(batch))), contents(batch))


def test_infos_stay_with_their_step_and_keep_their_types():
    class Sparse(Counter):
        def step(self, action):
            *result, _ = super().step(action)
            return *result, {"score": self.pay, "x": np.float32(2)} if result[2] else {}

    pool = inline(Sparse, num_envs=2)
    pool.set_attr("pay", [0, 0.7])
    infos = pool.collect(3).infos
    assert infos == [[{}, {}], [{}, {}], [{"score": 0, "x": 2}, {"score": 0.7, "x": 2}]]
    assert [type(value) for value in infos[2][0].values()] == [int, np.float32]


@seeded
@given(any_space, any_space)
@pytest.mark.slow
def test_every_space_keeps_its_structure_for_any_worker_count(observations, actions):
    one, two = (inline(sampler(observations, actions), num_workers=count).collect(6) for count in (1, 2))
    assert same(contents(one), contents(two))
    for t, env in [(0, 0), (5, 2)]:
        assert observations.contains(map_nested(lambda part: part[t, env], one.next_observations))  # noqa: B023
        assert same(map_nested(lambda part: part[t, env], one.actions), one.infos[t][env]["action"])  # noqa: B023


@seeded
@given(st.lists(st.integers(1, 600), min_size=1, max_size=3), st.integers(1, 3))
@pytest.mark.slow
def test_data_does_not_depend_on_how_it_is_cut_into_calls(cuts, workers):
    policy = nbr.Categorical(nbr.NumpyMLP([4, 8, 2], seed=0), critic=nbr.NumpyMLP([4, 8, 1], seed=1))
    whole, pool = inline("CartPole-v1", policy).collect(sum(cuts)), inline("CartPole-v1", policy, num_workers=workers)
    parts = [contents(pool.collect(steps)) for steps in cuts]
    assert same(map_nested(lambda *each: np.concatenate(each), *parts), contents(whole))


@pytest.mark.parametrize("backend", ["spawn", "thread"])
def test_every_backend_gives_the_same_data(backend):
    env = sampler(spaces.Tuple([spaces.Dict(a=LEAVES[0], b=LEAVES[6]), LEAVES[7]]), spaces.Tuple(LEAVES[3:5]))
    with inline(env, backend=backend, num_envs=5, num_workers=2) as pool:
        assert same(contents(pool.collect(9)), contents(inline(env, num_envs=5).collect(9)))


def test_rows_replay_on_a_plain_env():
    batch = inline("Pendulum-v1", nbr.Gaussian(nbr.NumpyMLP([3, 1], seed=0), 1.0)).collect(50)
    assert np.abs(batch.actions).max() > 2
    env = gym.make("Pendulum-v1").unwrapped
    cos, sin, speed = batch.observations[0, 1]
    env.state = np.array([np.arctan2(sin, cos), speed], float)
    for t in range(10):
        observation, reward, *_ = env.step(batch.actions[t, 1].clip(-2, 2))
        assert observation == pytest.approx(batch.next_observations[t, 1], abs=1e-4)
        assert reward == pytest.approx(batch.rewards[t, 1], abs=1e-4)


def test_more_workers_than_envs_is_fine():
    pool = inline(Counter, num_envs=1, num_workers=4)
    assert pool.collect(2).rewards.shape == (2, 1)
    assert len(pool.workers) == 1


def test_neighbouring_seeds_share_no_env_stream():
    starts = [inline("CartPole-v1", seed=seed, num_envs=8).collect(1).observations[0] for seed in (0, np.int64(1))]
    assert len(np.unique(np.concatenate(starts), axis=0)) == 16


def test_a_pool_without_a_seed_tells_the_one_it_used():
    pool = inline("CartPole-v1", seed=None)
    assert same(contents(pool.collect(5)), contents(inline("CartPole-v1", seed=pool.seed).collect(5)))


def test_reset_starts_new_episodes_and_with_a_seed_repeats():
    pool = inline("CartPole-v1", seed=3)
    first = pool.collect(4)
    pool.reset()
    second = pool.collect(4)
    assert second.first[0].all() and not same(first.observations, second.observations)
    pool.reset(seed=3)
    assert same(contents(pool.collect(4)), contents(first))


@pytest.mark.parametrize("backend", ["inline", pytest.param("spawn", marks=pytest.mark.slow)])
def test_global_generators_differ_by_worker_and_repeat(backend):
    before = np.random.get_state()[1].copy(), np.random.get_state()[2]
    first, again = (inline(GlobalNoise, backend=backend, num_envs=2, num_workers=2).collect(4) for _ in range(2))
    assert len(set(first.rewards.flat)) == 8
    assert same(first.rewards, again.rewards)
    assert same(before, np.random.get_state()[1:3])


def test_a_carried_generator_differs_by_worker_and_is_never_rewound():
    rng, settings = np.random.default_rng(0), {"unused": 0}

    def policy(observations):
        return np.zeros(len(observations), int), {"draw": rng.random(len(observations)), "n": settings["unused"]}

    pool = inline(Counter, policy, num_envs=2, num_workers=2)
    first = pool.collect(3)
    settings["unused"] = 1
    second = pool.collect(3)
    assert second.extras["n"].all() and second.policy_version > first.policy_version
    assert len({*first.extras["draw"].flat, *second.extras["draw"].flat}) == 12
    assert rng.random() == np.random.default_rng(0).random()


def test_every_form_of_env_works():
    gym.register("PoolCounter-v0", Counter, kwargs={"last": 2}, disable_env_checker=True)
    instance = Counter(4)
    pool = nbr.RolloutPool(
        ["PoolCounter-v0", "PoolCounter", gym.spec("PoolCounter-v0"), Counter, lambda: Counter(5), instance],
        backend="inline",
    )
    assert pool.collect(5).terminated.argmax(0).tolist() == [1, 1, 1, 2, 4, 3]
    assert instance.array[0] == 0


def test_attributes_are_reached_through_wrappers():
    pool = inline(lambda: gym.wrappers.TimeLimit(Counter(), 10), num_workers=2)
    pool.episodes(3)
    pool.set_attr("pay", [1.0, 2.0, 3.0])
    assert pool.get_attr("pay") == (1, 2, 3)
    assert pool.call("scaled", 2, plus=1) == (3, 5, 7)
    assert pool.collect(1).rewards.tolist() == [[1, 2, 3]]
    assert pool.episodes(7).returns.tolist() == [3, 6, 9, 3, 6, 9, 3]
    with pytest.raises(AttributeError, match="Did you mean 'pay'"):
        pool.set_attr("pya", 1)
    with pytest.raises(ValueError, match="2 for 3 envs"):
        pool.set_attr("pay", [1, 2])


def test_stream_is_one_version_behind_and_shuts_out_other_calls():
    knob = {"action": 0}
    pool = inline(Counter, lambda observations: np.full(len(observations), knob["action"]), backend="thread")
    seen = []
    for number, batch in enumerate(pool.stream(2)):
        seen.append((int(batch.actions[0, 0]), int(batch.observations[0, 0, 0])))
        knob["action"] = 1
        with pytest.raises(RuntimeError, match="stream is open"):
            pool.collect(1)
        with pytest.raises(TypeError):
            pool.policy = 3
        if number == 2:
            break
    assert seen == [(0, 0), (0, 2), (1, 1)]
    assert pool.collect(1).first.all()


def test_a_closed_pool_says_so():
    with inline(Counter) as pool:
        pass
    pool.close()
    with pytest.raises(RuntimeError, match="closed"):
        pool.collect(1)


def test_results_show_themselves_briefly_and_as_text():
    pool = inline(Counter, lambda o: (np.zeros(len(o), int), {"<img src=x>": np.ones(len(o))}))
    batch, episodes = pool.collect(300), pool.episodes(2)
    assert "300 steps × 3 envs" in repr(batch) and len(repr(batch)) < 120
    assert "<img" not in batch._repr_html_() and "&lt;img" in batch._repr_html_()
    assert "2 episodes" in episodes._repr_html_() and "3 steps" in repr(episodes[0])
