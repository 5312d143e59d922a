"""`AsyncVectorEnv`'s arguments, calls and exception types."""

import inspect
import pickle
import random
import threading
import time
from functools import partial

import gymnasium as gym
import numpy as np
import psutil
import pytest
from gymnasium import spaces
from gymnasium.error import AlreadyPendingCallError, ClosedEnvironmentError, NoAsyncCallError
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from support.waiting import until
from vector_envs import Counter, Sampler, assert_same

import nbrollout as nbr

ONES = np.ones(3, int)


@pytest.fixture(scope="module", params=[True, False], ids=["shared memory", "messages"])
def running(request):
    def make():
        return gym.wrappers.TimeLimit(Counter(render_mode="rgb_array"), 100)

    settings = {"context": "fork", "autoreset_mode": "SameStep", "num_workers": 2}
    with nbr.ParallelVectorEnv([make] * 3, request.param, **settings) as envs:
        yield envs


@pytest.fixture
def envs(running):
    running.set_attr("gain", 1.0)
    running.reset(seed=0)
    return running


def inline(env_fns, **settings):
    return nbr.ParallelVectorEnv(env_fns, backend="inline", **settings)


def test_takes_asyncs_arguments_in_the_same_order():
    def described(cls):
        return [(each.name, each.default) for each in inspect.signature(cls).parameters.values()]

    theirs = described(AsyncVectorEnv)
    assert described(nbr.ParallelVectorEnv)[: len(theirs)] == theirs


def test_fork_is_served_by_fresh_interpreters(envs):
    assert isinstance(envs, gym.vector.VectorEnv)
    assert [worker.envs for worker in envs.workers] == [2, 1]
    assert all("nbrollout.worker" in psutil.Process(worker.pid).cmdline() for worker in envs.workers)


def test_the_reset_does_not_overwrite_the_final_observation_or_info(envs):
    for _ in range(3):
        observations, _, terminated, _, infos = envs.step(ONES)
    assert terminated.all()
    assert [each[0] for each in infos["final_obs"]] == [3, 3, 3]
    assert infos["final_info"]["t"].tolist() == [3, 3, 3]
    assert observations[:, 0].tolist() == infos["t"].tolist() == [0, 0, 0]
    assert_same(envs.observations, observations)


@pytest.mark.parametrize("seed", [np.int64(5), np.uint8(5), np.arange(5, 8), (5, np.int32(6), 7), range(5, 8)])
def test_numpy_seeds_are_taken(envs, seed):
    envs.reset(seed=seed)
    assert envs.np_random_seed == (5, 6, 7)


def test_the_callers_options_are_left_alone_and_each_env_gets_its_own(envs):
    options = {"reset_mask": np.array([True, True, False]), "sleep": 0}
    envs.reset(options=options)
    assert list(options) == ["reset_mask", "sleep"]
    assert envs.get_attr("options") == ({"sleep": 0}, {"sleep": 0}, None)


def test_envs_in_one_worker_do_not_share_what_was_set(envs):
    envs.set_attr("options", {"seen": []})
    envs.call("apply", lambda env, own: env.options["seen"].append(own.pop()), ["once"])
    assert envs.get_attr("options") == ({"seen": ["once"]},) * 3


def test_attributes_are_reached_through_wrappers(envs):
    envs.set_attr("gain", [1.0, 2.0, 3.0])
    assert envs.step(ONES)[1].tolist() == [1, 2, 3]
    envs.call_async("apply", lambda env, a, name: env.gain * a + name, 10, name=1)
    assert envs.call_wait() == (11, 21, 31)
    assert [frame.max() for frame in envs.render()] == [1, 1, 1]
    assert envs.render_mode == "rgb_array" and envs.metadata["render_fps"] == 4


def test_messages_larger_than_the_mailbox_go_both_ways(envs):
    large = np.arange(1_000_000.0)
    assert envs.call("apply", lambda env, array: array[-1], large) == (999_999,) * 3
    for each in envs.call("apply", lambda env: np.arange(1_000_000.0)):
        assert_same(each, large)
        assert each.flags.writeable
    assert envs.step(ONES)[0][:, 0].tolist() == [1, 1, 1]


def test_an_envs_exception_has_its_own_type_and_the_envs_go_on(envs):
    pids = [worker.pid for worker in envs.workers]
    with pytest.raises(KeyError, match=r"(?s)env 0 \(worker 0\) raised at step 0 .*raise KeyError") as caught:
        envs.step(np.array([Counter.RAISE, 1, 1]))
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert isinstance(error, nbr.WorkerError) and isinstance(error, KeyError)
        assert error.__cause__.args == ("no such move",)
    assert envs.step(2 * ONES)[0][:, :2].tolist() == [[1, 2], [2, 2], [2, 2]]
    assert [worker.pid for worker in envs.workers] == pids


@pytest.mark.parametrize(
    "error",
    [OSError(2, "gone", "a.txt"), UnicodeDecodeError("ascii", b"x", 0, 1, "bad"), RuntimeError("x"), StopIteration(1)],
    ids=lambda error: type(error).__name__,
)
def test_exceptions_with_unusual_constructors_keep_their_type(envs, error):
    def fail(env):
        raise error

    with pytest.raises(type(error), match="in fail") as caught:
        envs.call("apply", fail)
    assert isinstance(caught.value, nbr.WorkerError)


@pytest.mark.parametrize(
    ("mistake", "kind", "text"),
    [
        (lambda envs: envs.step(np.ones(2, int)), ValueError, "each of 3 envs, and got 2"),
        (lambda envs: envs.step(1), TypeError, "iterate"),
        (lambda envs: envs.reset(seed=[1, 2]), ValueError, "num_envs=3"),
        (lambda envs: envs.reset(seed=1.5), TypeError, "whole number"),
        (lambda envs: envs.reset(seed=-1), ValueError, "at least 0"),
        (lambda envs: envs.reset(options={"reset_mask": [True] * 3}), TypeError, "numpy array"),
        (lambda envs: envs.reset(options={"reset_mask": np.ones(2, bool)}), ValueError, "shape"),
        (lambda envs: envs.reset(options={"reset_mask": np.ones(3)}), TypeError, "dtype"),
        (lambda envs: envs.reset(options={"reset_mask": np.zeros(3, bool)}), ValueError, "at least one"),
        (lambda envs: envs.set_attr("gain", [1, 2]), ValueError, "length equal"),
        (lambda envs: envs.set_attr("gain", (each for each in "a")), nbr.TransferError, "generator"),
        (lambda envs: envs.call("step", 1), ValueError, "directly"),
        (lambda envs: envs.get_attr("gian"), AttributeError, "gian"),
        (lambda envs: envs.call("apply", lambda env: (each for each in "a")), nbr.TransferError, "generator"),
        (lambda envs: envs.step_wait(), NoAsyncCallError, "step_async"),
        (lambda envs: envs.reset_wait(), NoAsyncCallError, "reset_async"),
        (lambda envs: envs.call_wait(), NoAsyncCallError, "call_async"),
    ],
)
def test_a_mistake_is_named_and_costs_nothing(envs, mistake, kind, text):
    with pytest.raises(kind, match=text):
        mistake(envs)
    observations, rewards, _, truncated, _ = envs.step(ONES)
    assert observations[:, 0].tolist() == rewards.tolist() == [1, 1, 1] and not truncated.any()


def test_a_second_call_is_refused_while_one_is_pending(envs):
    actions = ONES.copy()
    envs.step_async(actions)
    actions[:] = 5
    for second in (envs.reset, partial(envs.step, ONES), envs.render, partial(envs.set_attr, "gain", 2)):
        with pytest.raises(AlreadyPendingCallError) as caught:
            second()
        assert caught.value.name == "step"
    assert envs.workers[0].restarts == 0
    assert envs.step_wait(timeout=60)[0][:, 1].tolist() == [1, 1, 1]


def test_time_between_steps_counts_as_waiting(envs):
    before = envs.workers[0].time_spent.waiting
    for _ in range(10):
        envs.step(ONES)
        time.sleep(0.01)
    assert envs.workers[0].time_spent.waiting > before + 0.05


def test_step_counts_are_exact_and_workers_go_idle(envs):
    before = sum(worker.steps for worker in envs.workers)
    for _ in range(10):
        envs.step(ONES)
    assert sum(worker.steps for worker in envs.workers) == before + 30
    envs.step(ONES)
    seen = []

    def look():  # From another thread, where looking doesn't ask the workers to stop.
        until(lambda: all(worker.state == "idle" for worker in envs.workers))
        seen.append("idle")

    (thread := threading.Thread(target=look)).start()
    thread.join()
    assert seen == ["idle"]
    until(lambda: envs.step(ONES) and any(row["episode_return"] == 3 for row in envs.history()))


def test_what_an_env_prints_is_shown(envs, capsys):
    envs.step(np.array([1, 1, Counter.PRINT]))
    shown = []
    until(lambda: envs.step(ONES) and (shown.append(capsys.readouterr().out) or any(shown)))
    assert "".join(shown) == "[worker 1] hello from an env\n"


def test_a_seeded_reset_repeats_the_global_generators(envs):
    def draws(seed):
        envs.reset(seed=seed)
        return envs.call("apply", lambda env: (np.random.random(), random.random()))

    assert draws(1) == draws(1) != draws(2)
    assert len(set(draws(1))) == 3


def test_inline_envs_leave_the_callers_generator_alone():
    rng = np.random.default_rng(0)

    class Noisy(Counter):
        def __init__(self, rng):
            super().__init__()
            self.rng = rng

        def step(self, action):
            return self.shown, np.random.random() + self.rng.random(), False, False, {}

    before = np.random.get_state()[1].tolist(), np.random.get_state()[2], rng.bit_generator.state
    with inline([partial(Noisy, rng)] * 3) as envs:
        first, second = [envs.reset(seed=0) and envs.step(ONES)[1].tolist() for _ in range(2)]
    assert first == second and len(set(first)) == 3
    assert (np.random.get_state()[1].tolist(), np.random.get_state()[2], rng.bit_generator.state) == before


def test_without_copy_the_buffer_is_reused_and_outlives_close():
    with nbr.ParallelVectorEnv([Counter] * 3, copy=False, max_concurrency=1, num_workers=2) as envs:
        assert len(envs.workers) == 1
        first, second = envs.reset()[0], envs.step(ONES)[0]
    assert np.shares_memory(first, second)
    assert first.tolist() == [[1, 1, 1]] * 3
    envs.close()
    for call in (envs.reset, partial(envs.step, ONES), envs.step_wait, envs.render, partial(envs.set_attr, "a", 1)):
        with pytest.raises(ClosedEnvironmentError):
            call()


def test_observation_modes_batch_spaces_as_sync_does():
    env_fns = [partial(Sampler, spaces.Box(0, high, (2,)), spaces.Discrete(2), "none") for high in (1, 2)]
    with pytest.raises(RuntimeError, match="observation_mode='different'"):
        inline(env_fns)
    for mode in ("different", (spaces.Box(0, 9, (2, 2)), spaces.Box(0, 9, (2,)))):
        with inline(env_fns, observation_mode=mode) as envs:
            oracle = SyncVectorEnv(env_fns, observation_mode=mode)
            assert envs.observation_space == oracle.observation_space
            assert envs.single_observation_space == oracle.single_observation_space
            assert_same(envs.reset(seed=0), oracle.reset(seed=0))
    with pytest.raises(RuntimeError, match="common shape and dtype"):
        inline([*env_fns, Counter], observation_mode="different")


def test_a_space_of_the_users_own_works():
    class Words(gym.Space):
        def sample(self):
            return {"word"}

    with nbr.ParallelVectorEnv([partial(Sampler, Words(), Words(), "none")] * 2, num_workers=1) as envs:
        assert envs.reset()[0] == envs.step(("a", "b"))[0] == ({"word"}, {"word"})
        assert envs.get_attr("took") == ("a", "b")


def test_an_observation_that_does_not_fit_is_never_broadcast():
    class Flat(Counter):
        def step(self, action):
            return np.ones(1, np.float32), 0.0, False, False, {}

    with inline([Flat]) as envs, pytest.raises(ValueError, match=r"has shape \(1,\)"):
        envs.reset()
        envs.step([0])


@pytest.mark.parametrize(
    ("env_fns", "settings", "kind", "text"),
    [
        ([Counter], {"worker": print}, ValueError, "several envs"),
        ([Counter], {"context": "thread"}, ValueError, "'spawn'"),
        ([Counter], {"observation_mode": "any"}, ValueError, "observation_mode"),
        ([Counter], {"observation_mode": (1, 2)}, TypeError, "observation_mode"),
        ([Counter], {"autoreset_mode": "Never"}, ValueError, "AutoresetMode"),
        ([Counter], {"max_concurrency": 0}, ValueError, "max_concurrency"),
        ([Counter], {"num_workers": 0}, ValueError, "num_workers"),
        ([], {}, ValueError, "at least 1"),
        (Counter, {}, TypeError, "one function per env"),
        ([Counter, 3], {}, TypeError, "function that returns an env"),
        ([lambda: 1 / 0], {}, ZeroDivisionError, "as it was made"),
        ([Counter, partial(Sampler, Counter().observation_space, spaces.Discrete(2), "")], {}, RuntimeError, "action"),
    ],
)
def test_bad_arguments_are_refused_with_the_reason(env_fns, settings, kind, text):
    with pytest.raises(kind, match=text):
        inline(env_fns, **settings)


def test_make_vec_takes_gymnasiums_arguments_and_records_the_same_spec():
    arguments = {"vector_kwargs": {"copy": False}, "wrappers": [gym.wrappers.TimeAwareObservation], "g": 1.5}
    oracle = gym.make_vec("Pendulum-v1", 2, "sync", **arguments)
    with nbr.make_vec("Pendulum-v1", 2, "async", num_workers=1, **arguments) as envs:
        assert repr(envs) == "ParallelVectorEnv(Pendulum-v1, num_envs=2)"
        assert envs.spec.kwargs == oracle.spec.kwargs | {"vectorization_mode": "async"}
        assert envs.get_attr("g") == (1.5, 1.5) and envs.copy is False
        assert_same(envs.reset(seed=0), oracle.reset(seed=0))
    with nbr.make_vec(envs.spec, num_workers=1) as again:
        assert_same(again.reset(seed=0), oracle.reset(seed=0))
    assert gym.spec("Pendulum-v1").kwargs == {}
    with pytest.raises(ValueError, match="Did you mean 'CartPole-v1'"):
        nbr.make_vec("CartPol-v1", 2)
    with pytest.raises(ValueError, match="vector_entry_point"):
        nbr.make_vec("CartPole-v1", 2, gym.VectorizeMode.VECTOR_ENTRY_POINT)
