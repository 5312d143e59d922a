"""`set_attr` and `call_everywhere` reach every copy of an env, or none."""

import os
import signal
import time
import warnings
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
from pool_envs import constant_network, contents, inline, same

import nbrollout as nbr

pytestmark = pytest.mark.filterwarnings("error::nbrollout.WorkerWarning")


class Levels(gym.Env):
    """Pays its level for each of two steps, and observes a random number."""

    observation_space = gym.spaces.Box(0, 1, (1,), np.float64)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, highest=100):
        self.highest, self.level, self.base = highest, 1.0, 0.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.np_random.random(1), {}

    def step(self, action):
        self.t += 1
        return self.np_random.random(1), float(self.level), self.t == 2, False, {}

    def set_level(self, level, *, plus=0):
        self.level = level + plus + self.base
        if self.level > self.highest:
            raise ValueError("too high")
        return self.level

    def add(self, more):
        self.level += more

    def next_level(self):
        self.level += 1

    def pop_time(self):
        time, self.t = self.t, 0
        return time

    def draw(self):
        self.level = np.random.randint(1000)

    def look_back(self):
        self.level = self.t

    def interrupt(self, level, pid, path):
        self.level = level
        if not Path(path).exists():
            Path(path).touch()
            os.kill(pid, signal.SIGINT)
            time.sleep(0.3)

    checked = property(lambda self: self.level, set_level)


def batched(make=Levels, mode="SameStep"):
    return nbr.Batched(lambda n: gym.vector.SyncVectorEnv([make] * n, autoreset_mode=mode))


def pool_of(env, backend="spawn"):
    return inline(env, nbr.Categorical(constant_network(1, [0.0, 0.0])), backend=backend, num_envs=4, num_workers=2)


def assert_everywhere(pool, levels):
    levels = np.broadcast_to(levels, 4).tolist()
    assert pool.collect(1).rewards[0].tolist() == levels
    assert (pool.episodes(8).returns / 2).tolist() == levels * 2
    assert pool.evaluate([pool.policy.get_flat()], episodes=4)[0] / 2 == np.mean(levels)
    for batch in pool.stream(1):
        assert batch.rewards[0].tolist() == levels
        break
    if pool.backend == "spawn":
        psutil.Process(pool.workers[1].pid).kill()
        with pytest.warns(nbr.WorkerWarning, match="was replaced"):
            assert pool.collect(1).rewards[0].tolist() == levels


@pytest.mark.parametrize("backend", ["spawn", "thread", "inline"])
@pytest.mark.parametrize("env", [lambda: gym.wrappers.TimeLimit(Levels(), 9), batched()], ids=["wrapped", "batched"])
@pytest.mark.slow
def test_the_latest_call_holds_everywhere(env, backend):
    with pool_of(env, backend) as pool:
        pool.episodes(4)
        pool.call_everywhere("set_level", 3)
        assert pool.call_everywhere("set_level", 4, plus=1) == (5, 5, 5, 5)
        assert_everywhere(pool, 5)


def test_calls_and_values_keep_their_order():
    with pool_of(Levels) as pool:
        pool.set_attr("level", 9)
        pool.set_attr("base", [10, 20, 30, 40])
        pool.call_everywhere("set_level", 2)
        pool.set_attr("base", 0)
        assert_everywhere(pool, [12, 22, 32, 42])
        pool.set_attr("level", 7)
        assert_everywhere(pool, 7)


def test_a_call_runs_once_per_env_and_again_when_it_is_repeated():
    with pool_of(Levels) as pool:
        pool.call_everywhere("add", 2)
        assert_everywhere(pool, 3)
        pool.call_everywhere("add", 2)
        assert pool.get_attr("level") == (5, 5, 5, 5)
        assert_everywhere(pool, 5)


@pytest.mark.parametrize("way", ["call", "call_everywhere"])
def test_many_calls_all_count_and_only_those_that_matter_are_kept(way):
    adding, setting = pool_of(Levels, "inline"), pool_of(Levels, "inline")
    for level in range(2, 60):
        getattr(adding, way)("add", 1)
        getattr(setting, way)("set_level", level)
    assert_everywhere(adding, 59)
    assert_everywhere(setting, 59)
    assert len(setting._core.sync.log.changes) < 16


def test_the_envs_of_one_simulator_get_a_call_once():
    class Native(gym.vector.VectorWrapper):
        def lighten(self, by):
            self.unwrapped.gravity -= by

    pool = inline(nbr.Batched(lambda n, seed: Native(gym.make_vec("CartPole-v1", n))))
    pool.call_everywhere("lighten", 1)
    pool.reset(seed=5)
    assert pool.get_attr("gravity") == (8.8,) * 3


def test_a_call_that_draws_global_numbers_gives_each_copy_its_own_env_s():
    with pool_of(Levels) as pool:
        pool.call_everywhere("draw")
        levels = pool.get_attr("level")
        assert len(set(levels)) == 4
        assert_everywhere(pool, levels)


@pytest.mark.parametrize("env", [Levels, batched()], ids=["plain", "batched"])
def test_a_plain_call_that_changes_the_envs_holds_everywhere(env):
    with pool_of(env) as pool:
        pool.episodes(4)
        assert pool.call("set_level", 5) == (5, 5, 5, 5)
        pool.call("add", 1)
        pool.call("next_level")
        assert_everywhere(pool, 7)


def test_a_plain_call_that_only_reads_or_concerns_the_episode_under_way_is_no_change():
    pool = pool_of(Levels, "inline")
    pool.collect(2), pool.collect(1)
    pool.call("get_wrapper_attr", "level")
    assert pool.call("pop_time") == (1, 1, 1, 1)
    assert pool._core.sync.log.changes == ()
    assert pool.episodes(4).returns.tolist() == [2] * 4


def test_a_plain_call_whose_effect_cannot_be_seen_gets_one_warning():
    pool = pool_of(Levels, "inline")
    pool.call("add", 0)
    with pytest.warns(nbr.WorkerWarning, match=r"call_everywhere\('add'"):
        pool.evaluate([pool.policy.get_flat()])
    assert pool.episodes(1).returns == 2


@pytest.mark.parametrize("earlier", [None, 3])
@pytest.mark.parametrize("env", [Levels, batched()], ids=["plain", "batched"])
@pytest.mark.slow
def test_a_refused_value_leaves_the_old_one_everywhere_and_the_episodes_running(env, earlier):
    with pool_of(env) as pool, pool_of(env, "inline") as twin:
        for each in (pool, twin):
            if earlier:
                each.set_attr("checked", earlier)
            each.set_attr("highest", 50)
            each.collect(1), each.episodes(4)
        with pytest.raises(nbr.WorkerError, match="too high"):
            pool.set_attr("checked", [5, 5, 5, 500])
        assert same(contents(pool.collect(3)), contents(twin.collect(3)))
        assert_everywhere(pool, earlier or 1)


class Setters(Levels):
    def __init__(self):
        super().__init__()
        self._array, self._name, self._inner = np.ones(1), None, [1.0]

    def _set_in_place(self, value):
        self._array[:] = value
        self.set_level(self._array[0])

    def _set_name(self, value):
        self.set_level(int(value))
        self._name = value

    def _set_one_way(self, value):
        self._inner[0] += value
        self.set_level(self._inner[0])

    in_place = property(lambda self: self._array, _set_in_place)
    converted = property(lambda self: self.level, lambda self, value: self.set_level(2 * value))
    unset = property(lambda self: self._name, _set_name)
    one_way = property(lambda self: self._inner[0], _set_one_way)


@pytest.mark.parametrize("name", ["in_place", "converted", "unset", "one_way"])
def test_a_refused_value_is_undone_whatever_the_setter_does(name):
    pool = pool_of(Setters, "inline")
    old = pool.get_attr(name)
    pool.collect(1)
    with pytest.raises(nbr.WorkerError, match="too high"):
        pool.set_attr(name, [5, 5, 5, 500])
    assert same(pool.get_attr(name), old)
    assert pool.collect(1).first.all() == (name == "one_way")
    assert_everywhere(pool, 1)


def test_a_worker_that_starts_during_a_refused_value_gets_the_earlier_one():
    with pool_of(Levels) as pool:
        pool.set_attr("checked", 3)
        pool.call_everywhere("add", 1)
        pool.set_attr("checked", 6)
        pool.set_attr("highest", 50)
        psutil.Process(pool.workers[0].pid).kill()
        with warnings.catch_warnings(action="ignore"):
            with pytest.raises(nbr.WorkerError, match="too high"):
                pool.set_attr("checked", [5, 5, 5, 500])
            pool.get_attr("level")
        assert_everywhere(pool, 6)


@pytest.mark.parametrize("env", [Levels, batched(mode="NextStep")], ids=["plain", "batched"])
@pytest.mark.slow
def test_no_env_keeps_a_call_that_failed_in_one(env):
    with pool_of(env) as pool:
        pool.set_attr("highest", [100, 100, 100, 10])
        pool.call_everywhere("set_level", 4)
        before = pool.collect(1)
        with pytest.raises(nbr.WorkerError, match=r"(?s)env 3 .*too high.*begin new episodes"):
            pool.call_everywhere("set_level", 50)
        after = pool.collect(1)
        assert after.first.all() and not np.isin(after.observations, before.observations).any()
        assert_everywhere(pool, 4)
        pool.reset(seed=0)
        assert same(pool.collect(1).observations, before.observations)


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        (["set_levl", 1], AttributeError, "Did you mean 'set_level'"),
        (["set_level", 1, 2], nbr.WorkerError, "positional arguments"),
        (["level", 1], TypeError, "set_attr"),
        (["reset"], ValueError, "pool's own"),
        ([3], TypeError, "must be a string"),
        (["set_level", (each for each in "a")], nbr.TransferError, "generator"),
    ],
)
def test_a_call_that_never_ran_disturbs_nothing(arguments, error, text):
    pool = pool_of(Levels, "inline")
    pool.collect(1)
    with pytest.raises(error, match=text):
        pool.call_everywhere(*arguments)
    assert not pool.collect(1).first.any()
    assert_everywhere(pool, 1)


def test_a_call_that_a_new_copy_cannot_repeat_says_so():
    pool = pool_of(Levels, "inline")
    pool.collect(1)
    pool.call_everywhere("look_back")
    with pytest.raises(nbr.WorkerError, match="call_everywhere repeats on a new copy before its first reset"):
        pool.episodes(1)


@pytest.mark.slow
@pytest.mark.skipif(not psutil.POSIX, reason="needs POSIX signals")
@pytest.mark.parametrize("backend", ["spawn", "thread", "inline"])
def test_no_env_keeps_an_interrupted_call(backend, tmp_path):
    with inline(Levels, backend=backend, num_envs=4, num_workers=1) as pool:
        with pytest.raises(KeyboardInterrupt):
            pool.call_everywhere("interrupt", 5, os.getpid(), tmp_path / "sent")
        assert pool.collect(1).rewards.tolist() == [[1] * 4] and pool.episodes(4).returns.tolist() == [2] * 4


@pytest.mark.slow
@pytest.mark.skipif(not psutil.POSIX, reason="needs POSIX signals")
def test_a_value_that_is_interrupted_and_then_refused_is_undone_with_a_warning(tmp_path):
    pid = os.getpid()

    class Slow(Levels):
        def _set(self, value):
            self.interrupt(value, pid, tmp_path / "sent")
            self.set_level(value)

        slow = property(lambda self: self.level, _set)

    with inline(Slow, backend="spawn", num_envs=2, num_workers=1) as pool:
        with pytest.raises(KeyboardInterrupt):
            pool.set_attr("slow", [5, 500])
        with pytest.warns(nbr.WorkerWarning, match="(?s)no env keeps it.*too high"):
            assert pool.collect(1).rewards.tolist() == [[1, 1]]


def test_a_call_that_writes_a_file_is_not_repeated_on_a_copy(tmp_path):
    class Diary(gym.Wrapper):
        steps = 0

        def step(self, action):
            self.steps += 1
            return self.env.step(action)

        def hand_in(self, path):
            self._put(path)
            self.steps = 0

        def _put(self, path):
            path.write_text(str(self.steps))

    with nbr.RolloutPool(lambda: Diary(gym.make("CartPole-v1")), num_envs=1, backend="inline") as pool:
        pool.collect(7)
        pool.call("hand_in", tmp_path / "steps")
        with pytest.warns(nbr.WorkerWarning, match="only in collect's envs"):
            pool.episodes(1)
    assert (tmp_path / "steps").read_text() == "7"
