"""`learn.start`: a background run is the run in a cell, whatever other threads do meanwhile."""

import gc
import itertools
import random
import subprocess
import sys
import threading
import time
import warnings
import weakref

import gymnasium as gym
import numpy as np
import pytest
from support.interrupting import interrupted_at
from support.waiting import until, until_ended

import nbrollout as nbr
from nbrollout import learn
from nbrollout.engines import quiet

QUIET = {"progress": False}
SEARCH = {"generations": 6, "population": 6, "episodes": 1, "max_steps": 20, "eval_every": 2, "eval_episodes": 2}
STEPS = {"total_steps": 256, "batch_size": 64, "minibatch_size": 16, "eval_every": 128, "eval_episodes": 2}
STEPS |= {"jit_compile": False}


def small_pool(env="CartPole-v1", backend="thread"):
    policy = nbr.Categorical(nbr.NumpyMLP([4, 2], seed=0))
    return nbr.RolloutPool(env, policy, num_envs=2, num_workers=1, seed=0, backend=backend)


def counting(pool, *, updates=10**6, **options):
    """Sets all weights to the number of the update, one at a time, and asks the workers something halfway."""
    with learn.Run("counting", pool, total=4 * updates, progress=False, **options) as run:
        while run.going:
            batch = run.collect(4)
            for weight in pool.policy.net.weights:
                weight[...] = run.done / 4 + 1
                pool.get_attr("gravity")
                time.sleep(0.002)
            run.record(batch, unseeded=pool.episodes(1, max_steps=1)[0].seed)
    return run.history


def rows_of(history):
    return {name: history[name] for name in history.columns if name != "seconds"}


def job_threads():
    return [thread for thread in threading.enumerate() if thread.name == "nbrollout_job"]


@pytest.fixture
def pool():
    with small_pool() as pool:
        yield pool
    assert job_threads() == []


@pytest.fixture(scope="module")
def process_pool():
    class Gusty(gym.Wrapper):
        """It draws from the global generators, as many a student's env does."""

        def step(self, action):
            observation, reward, *rest = self.env.step(action)
            return observation, reward + np.random.rand() + random.random(), *rest

    envs = {"discrete": "CartPole-v1", "box": "Pendulum-v1"}
    pools = {
        kind: nbr.RolloutPool(lambda name=name: Gusty(gym.make(name, max_episode_steps=20)), num_workers=1, seed=0)
        for kind, name in envs.items()
    }
    yield pools
    for pool in pools.values():
        pool.close()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["cem", "cma_es", "ppo", "trpo", "dqn", "sac"])
def test_a_job_gives_the_result_of_a_cell_while_others_use_the_pool_and_the_policy(name, process_pool, tmp_path):
    import keras

    pool = process_pool["box" if name == "sac" else "discrete"]
    settings = QUIET | (SEARCH if name in ("cem", "cma_es") else STEPS)
    learner = getattr(learn, name)

    def fresh_policy():
        size = pool.observation_space.shape[0]
        net = nbr.NumpyMLP([size, 2], seed=0)
        if "total_steps" in settings:
            weights = net.get_weights()
            net = keras.Sequential([keras.Input((size,)), keras.layers.Dense(2)])
            net.set_weights(weights)
        heads = {"dqn": lambda net: nbr.EpsilonGreedy(net, 1.0), "sac": nbr.SquashedGaussian}
        pool.policy = heads.get(name, nbr.Categorical)(net)
        pool.reset(seed=0)
        if name == "sac":
            settings["critics"] = [learn.make_critic(pool, with_actions=True, hidden=[8], seed=0)]
            settings["jit_compile"] = True  # One learner of these runs under XLA.
        return pool.policy

    policy = fresh_policy()
    versions = [policy.get_flat().tobytes()]
    expected = learner(pool, callback=lambda _: versions.append(policy.get_flat().tobytes()), **settings)

    policy = fresh_policy()
    observation = pool.observation_space.sample()
    seen = set()
    job = learn.start(learner, pool, checkpoint=tmp_path / "run", **settings)
    while not job.done():
        np.random.seed(len(seen))
        random.random()
        seen.add(policy.get_flat().tobytes())
        pool.episodes(2)[0].inspect(policy)
        policy(observation)
        policy.frozen()
        if name != "sac":
            policy.probabilities(observation)
        policy.save(tmp_path / "policy.zip")
    np.testing.assert_equal(rows_of(job.result()), rows_of(expected))
    assert policy.get_flat().tobytes() == versions[-1]
    assert len(seen) > 1 and seen <= set(versions)


def test_others_see_only_whole_updates_of_a_learner_of_your_own_and_leave_its_seeds_alone(pool):
    with small_pool() as twin:
        expected = counting(twin, updates=20)
    job = learn.start(counting, pool, updates=20)
    history = job.history
    until(lambda: history)
    seen = []
    while not job.done():
        seen.append(pool.policy.get_flat())
        seen.append(np.concatenate([np.ravel(each) for each in pool.policy.frozen()._saved.actor.weights]))
        pool.episodes(1, max_steps=1)
    assert all(len(set(weights)) == 1 for weights in seen) and len({weights[0] for weights in seen}) > 3
    assert job.result() is history and history.ending == "finished"
    np.testing.assert_equal(rows_of(history), rows_of(expected))


def test_a_loop_of_calls_gets_more_than_one_for_each_update(pool):
    job = learn.start(counting, pool)
    until(lambda: job.history)
    before = len(job.history)
    for _ in range(300):
        pool.policy.get_flat()
    assert len(job.history) - before < 30


def test_a_pause_holds_the_weights_and_takes_none_of_the_time(pool):
    job = learn.start(counting, pool, max_seconds=0.5)
    job.pause()
    rows = len(job.history)
    weights = pool.policy.get_flat()
    time.sleep(0.6)
    assert len(pool.episodes(1)) == 1 and "paused" in repr(job)
    assert len(job.history) == rows and (pool.policy.get_flat() == weights).all()
    with pytest.raises(TimeoutError, match="still running"):
        job.result(timeout=0)
    with pytest.raises(RuntimeError, match="paused"):
        job.result()
    job.resume()
    history = job.result()
    assert history.ending == "out of time" and len(history) > rows + 1


@pytest.mark.parametrize("goes_on_by", ["checkpoint", "resume"])
def test_a_stopped_job_goes_on_as_if_it_had_not_been(goes_on_by, pool, tmp_path):
    with small_pool() as twin:
        expected = learn.cem(twin, **SEARCH, **QUIET)
    may_begin = threading.Event()

    def stop_at_3(history):
        may_begin.wait()
        if len(history) == 3:
            job.stop()

    job = learn.start(learn.cem, pool, checkpoint=tmp_path, callback=stop_at_3, **SEARCH, **QUIET)
    may_begin.set()
    stopped = job.result()
    assert (len(stopped), stopped.ending) == (3, "interrupted") and pool.partial is stopped
    with pytest.raises(RuntimeError, match="was stopped.*resume=job.result"):
        job.resume()
    way = {"checkpoint": tmp_path} if goes_on_by == "checkpoint" else {"resume": stopped}
    history = learn.start(learn.cem, pool, **way, **SEARCH, **QUIET).result()
    np.testing.assert_equal(rows_of(history), rows_of(expected))


def test_calls_that_would_spoil_a_job_are_refused_by_name_and_leave_no_mark(pool, tmp_path):
    with small_pool() as twin:
        expected = counting(twin, updates=10)
    policy = pool.policy
    policy.save(tmp_path / "policy.zip")
    stream = pool.stream(2)
    may_go_on = threading.Event()
    job = learn.start(counting, pool, updates=10, callback=lambda _: may_go_on.wait() and None)
    until(lambda: job.history)
    with nbr.RolloutPool("CartPole-v1", nbr.Deterministic(policy.net), backend="thread") as other:
        calls = [
            ("pool.collect", lambda: pool.collect(1)),
            ("pool.stream", lambda: pool.stream(1)),
            ("pool.stream", lambda: next(stream)),
            ("pool.reset", pool.reset),
            ("pool.set_attr", lambda: pool.set_attr("gravity", 1.0)),
            ("pool.call", lambda: pool.call("render")),
            ("pool.call_everywhere", lambda: pool.call_everywhere("render")),
            ("Assigning pool.policy", lambda: setattr(pool, "policy", None)),
            ("policy.set_flat", lambda: policy.set_flat(policy.get_flat())),
            ("policy.load", lambda: policy.load(tmp_path / "policy.zip")),
            ("A second learner, cem,", lambda: learn.cem(pool, generations=1)),
            ("A second learner, cem,", lambda: learn.cem(other, generations=1)),
            ("A second learner, cem,", lambda: learn.start(learn.cem, pool, generations=1)),
        ]
        for name, call in calls:
            with pytest.raises(RuntimeError, match=f"^{name} would spoil counting, which is training in the back"):
                call()
        assert len(other.episodes(1)) == len(pool.evaluate([policy.get_flat()])) == 1
    may_go_on.set()
    np.testing.assert_equal(rows_of(job.result()), rows_of(expected))
    assert pool.collect(1).steps == 1


def test_a_learner_gets_its_other_arguments_by_position_too(pool):
    job = learn.start(lambda pool, updates: counting(pool, updates=updates), pool, 2)
    assert len(job.result()) == 2
    job.resume()  # A job may finish before the pause that it was asked for, so this is no error.


def test_bad_settings_fail_at_once_or_as_the_job_begins(pool, capsys):
    with pytest.raises(TypeError, match="cem can't be started.*'populaton'"):
        learn.start(learn.cem, pool, generations=1, populaton=4)
    with pytest.raises(TypeError, match="'generatons'"):
        learn.start(learn.cem, pool, generatons=1)
    with pytest.raises(TypeError, match="'generations'"):
        learn.start(learn.cem, pool)
    with pytest.raises(TypeError, match="the learner itself"):
        learn.start("cem", pool)
    job = learn.start(learn.cem, pool, generations=1, population=-4)
    with pytest.raises(ValueError, match="population"):
        job.result(timeout=5)
    assert job.history.ending == "failed" and "cem has failed in the background" in capsys.readouterr().err
    with pytest.raises(RuntimeError, match="has failed"):
        job.resume()
    with pytest.raises(IndexError, match="no row yet"):
        job.history[-1]
    assert learn.start(counting, pool, updates=1).result().ending == "finished"
    pool.close()
    with pytest.raises(RuntimeError, match="closed"):
        learn.start(counting, pool)


def test_what_hides_a_library_s_warnings_in_a_job_hides_none_of_a_cell_s(pool):
    is_inside = threading.Event()
    may_leave = threading.Event()

    def converting(pool):
        with quiet.without_warnings():
            warnings.warn("hidden", stacklevel=1)
            is_inside.set()
            may_leave.wait()

    with warnings.catch_warnings(record=True, action="always") as caught:
        filters = list(warnings.filters)
        job = learn.start(converting, pool)
        until(is_inside.is_set)
        warnings.warn("shown", stacklevel=1)
        may_leave.set()
        job.result()
        assert [str(each.message) for each in caught] == ["shown"] and warnings.filters == filters


def test_a_function_without_a_run_can_be_paused_and_stopped(pool):
    def collecting(pool):
        while True:
            pool.collect(2)

    job = learn.start(collecting, pool)
    assert len(pool.episodes(1)) == 1
    job.pause()
    job.stop()
    assert job.done() and job.result().ending == "interrupted"


@pytest.mark.slow
def test_closing_the_pool_cuts_a_long_batch_off_and_leaves_no_thread_or_worker(tmp_path):
    def slow():
        return gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda reward: time.sleep(0.01) or reward)

    def growing(pool):
        with learn.Run("growing", pool, total=10**6, checkpoint=tmp_path, progress=False) as run:
            run.record(run.collect(2))
            run.record(run.collect(10**5))

    with small_pool(slow, "auto") as pool:
        pids = [worker.pid for worker in pool.workers]
        job = learn.start(growing, pool)
        until(lambda: (tmp_path / "checkpoint.zip").exists() and pool.workers[0].steps > 10)
        assert np.isfinite(pool.policy.get_flat()).all()  # This doesn't wait for the batch.
    assert job.done() and job_threads() == []
    assert (len(job.result()), job.history.ending) == (1, "interrupted")
    until_ended(pids)


@pytest.mark.parametrize("callback", [None, lambda _: 1 / 0])
def test_a_job_that_has_ended_does_not_keep_its_pool(callback):
    pool = small_pool()
    job = learn.start(learn.cem, pool, callback=callback, **SEARCH, **QUIET)
    until(job.done)
    reference = weakref.ref(pool)
    del pool
    gc.collect()
    assert reference() is None and len(job.history) > 0


@pytest.mark.slow
def test_a_script_that_ends_stops_its_job_and_keeps_the_checkpoint(tmp_path):
    script = """
import sys, time, nbrollout as nbr
pool = nbr.RolloutPool("CartPole-v1", nbr.NumpyMLP([4, 2]), num_workers=1)
job = nbr.learn.start(nbr.learn.cem, pool, generations=10**6, population=4, checkpoint=sys.argv[1], progress=False)
while len(job.history) < 3:
    time.sleep(0.01)
print(pool.workers[0].pid)
"""
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    until_ended([int(done.stdout)])
    with nbr.RolloutPool("CartPole-v1", nbr.NumpyMLP([4, 2]), backend="inline") as pool:
        assert len(learn.cem(pool, generations=1, population=4, checkpoint=tmp_path, **QUIET)) >= 3


@pytest.mark.slow
@pytest.mark.parametrize("call", ["get_flat", "get_attr"])
def test_an_interrupt_at_any_point_of_another_cell_s_call_leaves_the_job_running(pool, call):
    calls = {"get_flat": pool.policy.get_flat, "get_attr": lambda: pool.get_attr("gravity")}
    job = learn.start(learn.cem, pool, generations=10**6, population=2, episodes=1, max_steps=2, **QUIET)
    for point in itertools.count():
        rows = len(job.history)
        until(lambda rows=rows: len(job.history) > rows + 1, seconds=10)
        if not interrupted_at(point, calls[call], []):
            break
    job.stop()
    assert point > 20 and job.result().ending == "interrupted"
