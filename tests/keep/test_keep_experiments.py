"""A checkpoint belongs to one experiment: the same cell goes on exactly, and a changed one is refused."""

import collections
import gc
import pickle
import tracemalloc
import types

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from kept_policies import dense

import nbrollout as nbr
from nbrollout.learn import cem, compare, dqn, ppo

SEARCH = {"population": 6, "elite_fraction": 0.5, "episodes": 1, "max_steps": 5, "progress": False}
PPO = {"batch_size": 32, "epochs": 1, "jit_compile": False, "progress": False}


class Levels(gym.Env):
    """Pays `level` for each of three steps, and shows what it was last given."""

    observation_space = spaces.Box(-100, 100, (3,))
    action_space = spaces.Box(-1, 1, (1,))
    level = 1.0
    rival = None
    wind = 0

    def __init__(self, bonus=0.0):
        self.bonus = bonus

    def set_wind(self, speed, *, gusts=0):
        self.wind = speed + gusts

    def set_level(self, level):
        self.level = level

    def promote(self):
        self.level += 1

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.np_random.normal(50, 2, 3).astype("f4"), {}

    def step(self, action):
        self.time += 1
        observation = self.np_random.normal(50, 2, 3).astype("f4")
        return observation, self.level + self.bonus, self.time == 3, False, {}


def pool_of(env=Levels, *, net=None, seed=0, num_envs=2, log_std=0.0, clip=10.0, **options):
    normalize = None if clip is None else nbr.RunningNorm(clip=clip)
    policy = nbr.Gaussian(nbr.NumpyMLP([3, 4, 1]) if net is None else net, log_std, normalize=normalize)
    return nbr.RolloutPool(env, policy, num_envs=num_envs, seed=seed, backend="inline", **options)


def search(pool, generations, **options):
    return cem(pool, generations=generations, **SEARCH | options)


@pytest.mark.parametrize(
    ("pool_change", "learner_change", "text"),
    [
        ({"seed": 1}, {}, "the pool's seed was 0, and is 1"),
        ({"seed": None}, {}, "the pool's seed was 0, and is None"),
        ({"num_envs": 3}, {}, "num_envs was 2, and is 3"),
        ({"env_kwargs": {"bonus": 1}}, {}, "env was the class Levels"),
        ({"log_std": -1.0}, {}, "policy.log_std was 0, and is -1"),
        ({"clip": 5}, {}, "policy.normalize.clip was 10, and is 5"),
        ({"clip": None}, {}, "policy.normalize was a RunningNorm, and is None"),
        ({"net": nbr.NumpyMLP([3, 4, 1], activation="relu")}, {}, "activation was 'tanh', and is 'relu'"),
        ({}, {"population": 8}, "population was 6, and is 8"),
        ({}, {"deterministic": True}, "deterministic was False, and is True"),
        ({}, {"seed": 3}, "seed was None, and is 3"),
    ],
)
@pytest.mark.slow
def test_a_changed_cell_is_refused_and_may_resume_on_purpose(pool_change, learner_change, text, tmp_path):
    with pool_of() as pool:
        first = search(pool, 2, checkpoint=tmp_path)
        trained = pool.policy.get_flat()
    before = (tmp_path / "checkpoint.zip").read_bytes()
    with pool_of(**pool_change) as pool:
        head = pickle.dumps(pool.policy)
        with pytest.raises(ValueError, match=r"(?s)another folder.*resume=") as caught:
            search(pool, 3, checkpoint=tmp_path, **learner_change)
        assert text in str(caught.value) and str(caught.value).count("\n  - ") == 1
        assert pickle.dumps(pool.policy) == head and (tmp_path / "checkpoint.zip").read_bytes() == before

        with pytest.warns(nbr.WorkerWarning, match="Raise the total"):
            search(pool, 2, resume=tmp_path, **learner_change)
        assert (pool.policy.get_flat() == trained).all()
        assert pool.policy.log_std == pool_change.get("log_std", 0)
        assert getattr(pool.policy.normalize, "clip", None) == pool_change.get("clip", 10)
        history = search(pool, 3, resume=tmp_path, checkpoint=tmp_path, **learner_change)
        assert list(history)[:2] == list(first) and len(history) == 3
    # The folder belongs to the changed experiment from then on.
    with pool_of(**pool_change | {"net": nbr.NumpyMLP([3, 4, 1], activation=pool.policy.net.activation)}) as pool:
        assert len(search(pool, 4, checkpoint=tmp_path, **learner_change)) == 4
    with pool_of() as pool, pytest.raises(ValueError, match="another experiment"):
        search(pool, 5, checkpoint=tmp_path)


def test_all_differences_are_named_at_once_and_what_is_only_shown_may_differ(tmp_path):
    with pool_of() as pool:
        search(pool, 1, checkpoint=tmp_path)
    with pool_of(seed=1) as pool, pytest.raises(ValueError, match=r"(?s)init_std was 1, and is 2.*seed was 0"):
        search(pool, 2, checkpoint=tmp_path, init_std=2)
    with pool_of(seed=np.int64(0), timeout=9) as pool:
        options = {"max_seconds": 99, "callback": len, "eval_every": 1, "eval_env": Levels, "init_std": np.float32(1)}
        assert len(search(pool, 2, checkpoint=str(tmp_path), **options)) == 2


def test_what_a_callback_gave_the_envs_is_back_and_evaluation_stays_where_it_began(tmp_path):
    rivals = []

    def harder(history):
        rivals.append(pool.policy.frozen())
        pool.set_attr("level", [level + 1 for level in pool.get_attr("level")])
        pool.set_attr("rival", {"league": rivals[-2:]})
        pool.call_everywhere("set_wind", len(history), gusts=10)

    for generations in (2, 4):
        with pool_of() as pool:
            pool.set_attr("level", [1.0, 3.0])
            pool.set_attr("rival", pool.policy.frozen())  # Each kernel draws other starting weights.
            history = search(pool, generations, checkpoint=tmp_path, callback=harder, eval_every=1, eval_episodes=2)
    assert list(history["mean_return"]) == [3, 6, 9, 12] and list(history["eval_return"]) == [6] * 4
    with pool_of() as pool:
        with pytest.raises(ValueError, match=r"set_attr\('level'\) was \[1, 3\], and is not set"):
            search(pool, 4, checkpoint=tmp_path)
        with pytest.warns(nbr.WorkerWarning, match="Raise the total"):
            search(pool, 4, resume=tmp_path)
        assert pool.get_attr("level") == (5, 7) and pool.get_attr("wind") == (14, 14)
        for restored, rival in zip(pool.get_attr("rival")[0]["league"], rivals[-2:], strict=True):
            assert restored(np.ones(3), deterministic=True) == rival(np.ones(3), deterministic=True)
    with pool_of() as pool:
        pool.set_attr("level", 20.0)
        assert search(pool, 5, resume=tmp_path)[-1]["mean_return"] == 60


def test_the_same_call_goes_on_with_the_same_objects_after_stop(tmp_path):
    def harder(history):
        pool.set_attr("level", len(history) + 1)
        pool.policy.log_std = -len(history)
        if len(history) == 2:
            raise KeyboardInterrupt

    with pool_of() as pool:
        with pytest.raises(KeyboardInterrupt, match=r"cem, interrupted: 2 generations.*pool\.partial"):
            search(pool, 4, checkpoint=tmp_path, callback=harder)
        pool.episodes(1)
        cut = pool.partial
        whole = search(pool, 4, checkpoint=tmp_path, callback=harder)
        assert list(whole["mean_return"]) == [3, 6, 9, 12] and pool.partial is None
    lines = repr(compare({"cut": cut, "whole": whole})).splitlines()
    assert "cut short: run 0 (interrupted at 2)" in lines[0] and "cut" not in lines[1]


def test_what_a_file_cannot_hold_stops_the_run_until_it_is_set(tmp_path):
    def greedy(observation):
        return 1

    with pool_of() as pool:
        search(pool, 2, checkpoint=tmp_path, callback=lambda history: pool.set_attr("rival", greedy))
    with pool_of() as pool:
        weights = pool.policy.get_flat()
        with pytest.raises(ValueError, match=r"pool\.set_attr\('rival', \.\.\.\)  # It was greedy"):
            search(pool, 3, checkpoint=tmp_path)
        assert (pool.policy.get_flat() == weights).all()
        pool.set_attr("rival", greedy)
        assert len(search(pool, 3, checkpoint=tmp_path)) == 3


def test_a_wrapper_s_statistics_are_back(tmp_path):
    def make():
        return gym.wrappers.NormalizeObservation(Levels())

    counts = []
    for total in (64, 128):
        with pool_of(make, clip=None) as pool, nbr.learn.Run("mine", pool, total=total, checkpoint=tmp_path) as run:
            while run.going:
                run.record(run.collect(64))
            counts.append(pool.get_attr("obs_rms")[0].count)
    assert counts[0] > 32 and counts[1] > counts[0] + 32


@pytest.mark.parametrize("later", ["resumed", "anew", "by hand"])
def test_going_back_never_overwrites_later_training(later, tmp_path):
    with pool_of() as pool:
        history = search(pool, 2, checkpoint=tmp_path)
        if later == "by hand":
            pool.policy.set_flat(np.ones(21))
        else:
            search(pool, 4, resume=history if later == "resumed" else None)
        weights = pool.policy.get_flat()
        pool.policy = nbr.Gaussian(pool.policy.net, normalize=nbr.RunningNorm())
        for source in [{"checkpoint": tmp_path}, *([] if later == "by hand" else [{"resume": history}])]:
            with pytest.raises(ValueError, match="would overwrite"):
                search(pool, 3, **source)
            assert (pool.policy.get_flat() == weights).all()


def test_a_cell_with_two_stages_can_be_run_again(tmp_path):
    def cell(pool):
        search(pool, 2, checkpoint=tmp_path / "first")
        return search(pool, 2, checkpoint=tmp_path / "second", init_std=0.1), pool.policy.get_flat()

    with pool_of() as pool, pool_of() as new:
        (first, weights), *again = cell(pool), cell(pool), cell(new)
    for history, found in again:
        assert list(history) == list(first) and (found == weights).all()


def test_a_folder_in_use_is_refused_and_is_free_after_any_ending(tmp_path):
    def second_notebook(history):
        with pool_of() as other, pytest.raises(ValueError, match="Another run is using"):
            search(other, 40, checkpoint=tmp_path)
        raise ZeroDivisionError

    with pool_of() as pool:
        with pytest.raises(ValueError, match="population") as kept_traceback:
            search(pool, 2, checkpoint=tmp_path, population=0)
        with pytest.raises(ZeroDivisionError) as other_traceback:
            search(pool, 2, checkpoint=tmp_path, callback=second_notebook)
        assert len(search(pool, 2, checkpoint=tmp_path)) == 2
    del kept_traceback, other_traceback


def test_a_callback_s_columns_are_in_the_checkpoint(tmp_path):
    def note(history):
        history[-1].update(level=np.float32(2), solved=np.True_, stage="easy")

    for generations in (1, 2):
        with pool_of() as pool:
            history = search(pool, generations, checkpoint=tmp_path, callback=note)
    assert [(row["level"], row["solved"], row["stage"]) for row in history] == [(2, 1, "easy")] * 2


@pytest.mark.slow
@pytest.mark.parametrize("learner", [ppo, dqn])
def test_one_nan_reward_leaves_the_last_good_state(learner, tmp_path):
    class NanOnce(gym.Wrapper):
        steps = 0

        def step(self, action):
            observation, reward, *rest = self.env.step(action)
            self.steps += 1
            return observation, np.nan if self.steps == 60 else reward, *rest

    def cell():
        net = dense(2, inputs=4)
        policy = nbr.Categorical(net) if learner is ppo else nbr.EpsilonGreedy(net, 1.0)
        with nbr.RolloutPool(lambda: NanOnce(gym.make("CartPole-v1")), policy, num_envs=2, backend="inline") as pool:
            return learner(pool, total_steps=160, batch_size=32, jit_compile=False, checkpoint=tmp_path, progress=False)

    with pytest.raises(FloatingPointError) as caught:
        cell()
    history = cell()
    assert list(history["seconds"][:3]) == list(caught.value.history["seconds"]) and history.ending == "finished"
    assert np.isfinite(history["value_loss" if learner is ppo else "q_loss"][1:]).all()


@pytest.mark.slow
def test_what_a_callback_did_to_layers_is_back_or_asked_for(tmp_path):
    import keras

    class Scale(keras.layers.Layer):
        def __init__(self):
            super().__init__()
            self.temperature = 1.0
            self.squash = keras.ops.tanh

        def call(self, x):
            return self.squash(x / self.temperature)

    def cell(total, callback=None, prepare=lambda layers: None):
        net = keras.Sequential([keras.Input((3,)), keras.layers.Dense(4), keras.layers.Dense(1), Scale()])
        prepare(net.layers)
        with pool_of(net=net) as pool:
            ppo(
                pool,
                total_steps=total,
                checkpoint=tmp_path,
                callback=callback and (lambda h: callback(net.layers)),
                **PPO,
            )
        return net.layers

    def cool(layers):
        layers[0].trainable = False
        layers[2].temperature /= 2

    def replace(layers):
        layers[2].squash = keras.ops.sin

    before = cell(64, cool)
    after = cell(96, replace)
    assert after[2].temperature == 0.25 and not after[0].trainable
    assert np.array_equal(after[0].kernel, before[0].kernel) and not np.array_equal(after[1].kernel, before[1].kernel)
    with pytest.raises(ValueError, match=r"(?s)can't hold.*squash was keras's sin, and is keras's tanh"):
        cell(96)
    assert np.array_equal(cell(96, prepare=replace)[1].kernel, after[1].kernel)


@pytest.mark.slow
def test_a_history_holds_no_replay_buffer_in_memory_and_can_still_resume():
    import keras

    class Pictures(gym.Env):
        observation_space = spaces.Box(0, 255, (128, 128, 1), np.uint8)
        action_space = spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            return np.full((128, 128, 1), 7, np.uint8), {}

        def step(self, action):
            return self.reset()[0], 0.0, False, False, {}

    net = keras.Sequential([keras.Input((128, 128, 1)), keras.layers.GlobalMaxPooling2D(), keras.layers.Dense(2)])
    options = {"learning_starts": 1100, "minibatch_size": 2, "jit_compile": False, "progress": False}
    with nbr.RolloutPool(Pictures, nbr.EpsilonGreedy(net, 1.0), num_envs=1, backend="inline") as pool:
        tracemalloc.start()
        try:
            history = dqn(pool, total_steps=1024, **options)
            gc.collect()
            held = tracemalloc.get_traced_memory()[0]
        finally:
            tracemalloc.stop()
        assert held < 1024 * 128 * 128 / 2
        run = nbr.learn.Run("dqn", pool, total=2000, resume=history)
        run.keep(buffer=(buffer := nbr.learn.ReplayBuffer(2000)))
        assert len(buffer) == 1024 and (buffer.sample(50, 0)["observations"] == 7).all()


@pytest.mark.parametrize(
    ("in_the_run", "in_the_cell"),
    [
        (("call_everywhere", "promote"), ("set_attr", "level", 30)),
        (("call_everywhere", "set_level", 7), ("set_attr", "level", 30)),
        (("set_attr", "level", 7), ("call_everywhere", "set_level", 30)),
    ],
)
def test_a_resuming_cell_has_the_last_word_on_its_envs(in_the_run, in_the_cell, tmp_path):
    with pool_of() as pool:
        search(pool, 2, checkpoint=tmp_path, callback=lambda history: getattr(pool, in_the_run[0])(*in_the_run[1:]))
    with pool_of() as pool:
        getattr(pool, in_the_cell[0])(*in_the_cell[1:])
        assert search(pool, 3, resume=tmp_path)[-1]["mean_return"] == 90


def test_a_resuming_cell_s_new_argument_wins_over_the_run_s_change(tmp_path):
    with pool_of(env_kwargs={"bonus": 1}) as pool:
        search(pool, 2, checkpoint=tmp_path, callback=lambda history: pool.set_attr("bonus", 7))
    with pool_of(env_kwargs={"bonus": 29}) as pool:
        assert search(pool, 3, resume=tmp_path)[-1]["mean_return"] == 90


def test_calls_that_add_up_are_all_made_again(tmp_path):
    for generations in (3, 5):
        with pool_of() as pool:
            history = search(pool, generations, checkpoint=tmp_path, callback=lambda h: pool.call_everywhere("promote"))
    assert list(history["mean_return"]) == [3, 6, 9, 12, 15]


def test_a_level_that_the_env_raises_by_itself_is_back(tmp_path):
    class Rising(Levels):
        def __init__(self):
            super().__init__()
            self.recent = collections.deque(maxlen=2)

        def step(self, action):
            result = super().step(action)
            if result[2]:
                self.level += 1
                self.recent.append(self.level)
            return result

    for total in (12, 24):
        with pool_of(Rising, num_envs=1) as pool, nbr.learn.Run("mine", pool, total=total, checkpoint=tmp_path) as run:
            while run.going:
                batch = run.collect(6)
                run.record(batch, level=batch.rewards[0, 0])
            assert pool.get_attr("recent")[0].maxlen == 2
    assert list(run.history["level"]) == [1, 3, 5, 7]


def test_the_total_may_be_raised_in_a_configuration_that_the_env_reads(tmp_path):
    def cell(generations, bonus=2):
        config = types.SimpleNamespace(generations=generations, bonus=bonus)
        with pool_of(lambda: Levels(config.bonus)) as pool:
            return search(pool, config.generations, checkpoint=tmp_path)

    assert [len(cell(generations)) for generations in (1, 2, 2)] == [1, 2, 2]
    with pytest.raises(ValueError, match="bonus was 2, and is 3"):
        cell(3, bonus=3)


@pytest.mark.slow
def test_frozen_pretrained_weights_and_what_a_learner_keeps_are_part_of_the_experiment(tmp_path):
    import keras

    def cell(encoder=None, activation="tanh", **adam):
        net = keras.Sequential(
            [keras.Input((3,)), *[keras.layers.Dense(4, trainable=False) for _ in "12"], dense(1, inputs=4)]
        )
        net.layers[0].kernel.assign(np.full((3, 4), encoder or 1, "f4"))  # The second layer stays as it was drawn.
        target = keras.models.clone_model(net)
        target.set_weights(net.get_weights())
        target.trainable = False
        optimizer = keras.optimizers.Adam(**adam)
        optimizer.build(net.trainable_variables)
        with pool_of(net=net) as pool:
            run = nbr.learn.Run("mine", pool, total=2, unit="updates", checkpoint=tmp_path, progress=False)
            run.keep(optimizer=optimizer, target=target, critic=dense(1, activation=activation))
            with run:
                while run.going:
                    run.record()
        return list(run.history["seconds"])

    assert cell() == cell()
    for change, text in [
        ({"encoder": 5}, "frozen weight"),
        ({"activation": "relu"}, "relu"),
        ({"beta_1": 0.5}, "beta_1"),
    ]:
        with pytest.raises(ValueError, match=text):
            cell(**change)
