"""Timeouts, interrupts, lost workers and closing, with real processes."""

import contextlib
import gc
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from functools import partial

import gymnasium as gym
import numpy as np
import psutil
import pytest
from support.marks import linux_only, posix_only
from support.waiting import is_running, until, until_ended
from vector_envs import Counter

import nbrollout as nbr
from nbrollout import serialization
from nbrollout.platform import system
from nbrollout.vector import channel, client, step_session

ONES = np.ones(3, int)
Endless = partial(Counter, 10**6)


def started(make=Counter, **settings):
    envs = nbr.ParallelVectorEnv([make] * 3, num_workers=2, **settings)
    envs.reset(seed=0)
    return envs


def kill_worker(envs, index):
    psutil.Process(envs.workers[index].pid).kill()
    until(lambda: envs.workers[index].state == "failed")


@pytest.mark.slow
@pytest.mark.parametrize("shared_memory", [True, False])
def test_a_late_reply_is_never_taken_for_the_next(shared_memory):
    with started(Endless, shared_memory=shared_memory) as envs:
        envs.step_async(ONES * Counter.SLOW)
        with pytest.raises(multiprocessing.TimeoutError):
            envs.step_wait(timeout=0.01)
        assert envs.step(2 * ONES)[0].tolist() == [[2, 2, 1]] * 3

        envs.call_async("apply", lambda env: time.sleep(0.2) or "late")
        with pytest.raises(multiprocessing.TimeoutError):
            envs.call_wait(timeout=0)
        assert envs.get_attr("gain") == (1.0, 1.0, 1.0)

        envs.reset_async(options={"sleep": 0.2})
        with pytest.raises(multiprocessing.TimeoutError):
            envs.reset_wait(timeout=0.01)
        time.sleep(0.6)
        assert envs.step(3 * ONES)[0].tolist() == [[1, 3, 2]] * 3
        assert [worker.restarts for worker in envs.workers] == [0, 0]


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_an_episode_that_ended_in_a_dropped_step_is_reported_as_truncated(mode):
    with started(Endless, autoreset_mode=mode, backend="thread") as envs:
        envs.step(ONES)
        envs.step_async(np.array([Counter.SLOW_END, 1, 1]))
        with pytest.raises(multiprocessing.TimeoutError):
            envs.step_wait(timeout=0.01)
        observations, _, _, truncated, infos = envs.step(ONES)
        assert truncated.tolist() == infos["step_lost"].tolist() == [True, False, False]
        assert (infos["final_obs"] if mode == "SameStep" else observations)[0].tolist() == [1, 1, 1]
        observations, _, _, truncated, infos = envs.step(ONES)
        assert observations[:, 0].tolist() == [mode == "SameStep", 4, 4]
        assert not truncated.any() and "step_lost" not in infos


@pytest.mark.slow
@pytest.mark.parametrize("shared_memory", [True, False])
@pytest.mark.parametrize("mode", ["NextStep", "SameStep", "Disabled"])
def test_a_worker_that_dies_in_a_step_leaves_its_envs_truncated(mode, shared_memory):
    with started(Endless, autoreset_mode=mode, shared_memory=shared_memory) as envs:
        envs.set_attr("gain", [5.0, 6.0, 7.0])
        envs.step(ONES)
        with pytest.warns(nbr.WorkerWarning, match="worker 0 exited with code 7") as caught:
            observations, rewards, terminated, truncated, infos = envs.step(np.array([2, Counter.EXIT, 2]))
        assert len(caught) == 1
        assert truncated.tolist() == infos["worker_lost"].tolist() == infos["_worker_lost"].tolist() == [1, 1, 0]
        assert rewards.tolist() == [0, 0, 7] and not terminated.any()
        last = infos["final_obs"] if mode == "SameStep" else observations
        assert [last[0].tolist(), last[1].tolist(), observations[2].tolist()] == [[1, 1, 1], [1, 1, 1], [2, 2, 1]]

        if mode == "Disabled":
            observations = envs.reset(options={"reset_mask": truncated})[0]
        elif mode == "NextStep":
            observations = envs.step(ONES)[0]
        assert observations[:2, 0].tolist() == [0, 0]
        observations, rewards, _, truncated, infos = envs.step(ONES)
        assert observations[:2, 0].tolist() == [1, 1] and rewards.tolist() == [5, 6, 7]
        assert not truncated.any() and "worker_lost" not in infos
        assert [worker.restarts for worker in envs.workers] == [1, 0]


@pytest.mark.slow
@posix_only
def test_a_worker_lost_between_calls_costs_no_more_than_it_must():
    with started() as envs:
        for _ in range(3):
            envs.step(ONES)
        kill_worker(envs, 1)
        with pytest.warns(nbr.WorkerWarning, match="SIGKILL"):
            observations, _, _, truncated, infos = envs.step(ONES)
        # Its episode had ended, so there is none to truncate.
        assert observations[:, 0].tolist() == [0, 0, 0] and not truncated.any()
        assert infos["worker_lost"].tolist() == [False, False, True]

        kill_worker(envs, 1)
        with pytest.warns(nbr.WorkerWarning):
            assert envs.get_attr("length") == (3, 3, 3)
        assert envs.step(ONES)[3].tolist() == [False, False, True]

        kill_worker(envs, 0)
        with pytest.warns(nbr.WorkerWarning):
            envs.reset(seed=4)
        assert envs.np_random_seed == (4, 5, 6)
        assert not envs.step(ONES)[3].any()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::nbrollout.WorkerWarning")
def test_a_worker_that_dies_every_time_is_given_up_on():
    with started() as envs:
        with pytest.raises(nbr.WorkerDied, match="exited with code 7, and each of 3 tries"):
            for _ in range(6):
                envs.step(np.array([1, 1, Counter.EXIT]))
        envs.reset()
        assert envs.step(ONES)[0][:, 0].tolist() == [1, 1, 1]


@pytest.mark.slow
def test_a_hung_step_times_out_with_its_line_and_a_pause_does_not():
    with started(Endless, timeout=1) as envs:
        envs.step(ONES)
        time.sleep(1.6)
        with pytest.raises(nbr.WorkerTimeout, match=r"time\.sleep\(3600"):
            envs.step(np.array([1, 1, Counter.HANG]))
        assert envs.step(ONES)[3].tolist() == [False, False, True]
        assert [worker.restarts for worker in envs.workers] == [0, 1]


@pytest.mark.slow
def test_a_leaking_worker_is_recycled_while_steps_keep_coming():
    class Leaky(Counter):
        def step(self, action):
            if action == 2:
                self.hoard = np.ones(100 << 20, np.uint8)
            return super().step(action)

    with started(partial(Leaky, 10**9), memory_limit="110MB") as envs:
        with pytest.warns(nbr.WorkerWarning, match="memory_limit"):
            infos = envs.step(np.array([1, 1, 2]))[4]
            while "worker_lost" not in infos:
                infos = envs.step(ONES)[4]
        assert infos["worker_lost"].tolist() == [False, False, True]


@pytest.mark.slow
def test_a_step_that_was_given_up_on_does_not_block_the_next_call_for_good():
    with started() as envs:
        envs.step_async(np.array([1, 1, Counter.HANG]))
        with pytest.raises(multiprocessing.TimeoutError):
            envs.step_wait(0.05)
        with pytest.warns(nbr.WorkerWarning, match="did not stop"):
            assert envs.reset()[0][:, 0].tolist() == [0, 0, 0]


@pytest.mark.slow
def test_a_request_that_crosses_with_the_end_of_a_session_runs_once(monkeypatch):
    crossings, read_reply = [], client._WorkerConnection._read_reply

    def counting(*arguments):
        size = read_reply(*arguments)
        crossings.append(size == channel.END)  # The request was written, and its session ended without running it.
        return size

    def until_the_session_has_ended(request):
        until(lambda: request.done)
        return False

    def check_step(number):
        assert envs.step(ONES * (number % 10))[0].tolist() == [[number, number % 10, 1]] * 3

    monkeypatch.setattr(client._WorkerConnection, "_read_reply", counting)
    with started(Endless) as envs:
        for number, offset in enumerate(np.linspace(-0.001, 0.002, 60), 1):
            time.sleep(step_session.IDLE_MILLISECONDS / 1000 + offset)
            check_step(number)
        # Timing alone may never hit the race. This is the last thing asked between finding a session open and writing.
        monkeypatch.setattr(envs._supervisor, "has_old_environ", until_the_session_has_ended)
        crossings.clear()
        for number in range(61, 71):
            check_step(number)
        assert any(crossings)


@pytest.mark.slow
@pytest.mark.parametrize("shared_memory", [True, False])
def test_after_an_interrupt_at_any_line_the_next_step_gets_its_own_answer(shared_memory):
    def interrupt_at(line):
        def trace(frame, event, _):
            nonlocal line
            if f"nbrollout{os.sep}vector" not in frame.f_code.co_filename:
                return None
            line -= event == "line"
            if line == 0:
                raise KeyboardInterrupt
            return trace

        return trace

    with started(Endless, shared_memory=shared_memory) as envs:
        line, count = 0, 0
        while True:
            line += 1
            if line % 2:
                assert envs.workers  # Ends the sessions, so that starting one is interrupted too.
            before = sys.gettrace()
            sys.settrace(interrupt_at((line + 1) // 2))
            try:
                envs.step(ONES)
                if line % 2:
                    break
            except KeyboardInterrupt:
                count += 1
            finally:
                sys.settrace(before)
            observations, _, _, truncated, infos = envs.step(2 * ONES)
            assert observations[:, 1].tolist() == [2, 2, 2] and not truncated.any()
            assert observations[:, 0].tolist() == infos["t"].tolist()
        assert count > 100
        assert [worker.restarts for worker in envs.workers] == [0, 0]


@posix_only
def test_a_real_interrupt_ends_the_wait_and_the_envs_go_on():
    with started(Endless) as envs:
        threading.Timer(0.1, signal.pthread_kill, (threading.get_ident(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            while True:
                envs.step(ONES * Counter.SLOW)
        assert envs.step(2 * ONES)[0][:, 1].tolist() == [2, 2, 2]


@linux_only
def test_plain_steps_pickle_nothing_and_need_no_dev_shm(monkeypatch):
    with started(lambda: gym.make("CartPole-v1")) as envs:
        decoded, decode = [], serialization.decode
        monkeypatch.setattr(serialization, "decode", lambda frames: decoded.append(decode(frames)) or decoded[-1])
        for _ in range(50):
            envs.step(ONES)
        assert not any(decoded)  # Only a session that ended, on a busy machine.
        for pid in (os.getpid(), envs.workers[0].pid):
            paths = [each.path for each in psutil.Process(pid).memory_maps()]
            assert any("memfd:nbrollout" in path for path in paths)
        assert not any(path.startswith("/dev/shm") for path in paths)


@pytest.mark.parametrize("missing", ["the system's support", "a worker's access"])
def test_without_shared_memory_the_ordinary_route_is_taken(monkeypatch, missing):
    def refuse(size):
        raise OSError("No space left on device")

    def make():
        if missing == "a worker's access":
            from nbrollout.platform import system

            system.reopen = lambda *_: refuse(0)
        return Counter()

    if missing == "the system's support":
        monkeypatch.setattr(system, "nameless_file", refuse)
    with started(make) as envs:
        assert envs.step(2 * ONES)[0].tolist() == [[1, 2, 1]] * 3
        if psutil.LINUX:
            assert not any("memfd:nbrollout" in each.path for each in psutil.Process(envs.workers[0].pid).memory_maps())


@pytest.mark.slow
def test_close_lets_envs_finish_unless_told_to_terminate(tmp_path):
    class Tidy(Counter):
        def close(self):
            time.sleep(0.5)
            with open(tmp_path / "closed", "a") as file:
                file.write("x")

    envs = started(Tidy)
    envs.step_async(ONES * Counter.SLOW)
    with pytest.warns(UserWarning, match="pending call to `step`"):
        envs.close()
    assert (tmp_path / "closed").read_text() == "xxx"

    for settings in ({"terminate": True}, {"timeout": 0.1}):
        envs = started()
        pids = [worker.pid for worker in envs.workers]
        envs.step_async(ONES * Counter.HANG)
        with pytest.warns(UserWarning):
            envs.close(**settings)
        assert envs.closed and not any(map(is_running, pids))


def test_closing_from_another_thread_ends_a_wait():
    envs = started()
    (timer := threading.Timer(0.2, envs.close, kwargs={"terminate": True})).start()
    with pytest.raises(RuntimeError, match="closed"):
        envs.step(ONES * Counter.HANG)
    timer.join()


def held():
    """Lists what this process holds by identity, so that nothing that an earlier test frees can hide a leak."""
    me = psutil.Process()
    found = {("thread", each) for each in threading.enumerate()}
    found |= {("process", each) for each in me.children(recursive=True)}
    found |= {("memory", each.addr) for each in me.memory_maps(grouped=False) if "memfd:nbrollout" in each.path}
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):  # The descriptor of the listing itself is closed by now.
            found.add(("descriptor", number, os.readlink(f"/proc/self/fd/{number}")))
    return found


def assert_holds_only(before):
    deadline = time.monotonic() + 2  # A thread may still be ending, or have a file in /proc open for a moment.
    while (leaked := held() - before) and time.monotonic() < deadline:
        time.sleep(0.02)
    assert leaked == set()


@pytest.mark.slow
@linux_only
def test_nothing_is_left_by_dropping_closing_or_failing_to_start():
    gc.collect()
    before = held()
    gc.disable()
    try:
        envs = started()
        with pytest.raises(KeyError):
            envs.step(ONES * Counter.RAISE)
        envs.step(ONES)
        assert {each[0] for each in held() - before} == {"thread", "process", "memory", "descriptor"}
        del envs
        assert_holds_only(before)
        closed = started()
        closed.close()
        with pytest.raises(ZeroDivisionError) as kept:
            nbr.ParallelVectorEnv([Counter, lambda: 1 / 0], num_workers=2)
        assert_holds_only(before)
        assert closed.closed and kept.value
    finally:
        gc.enable()


SCRIPT = """
import time, gymnasium as gym, nbrollout as nbr

class Mine(gym.Env):
    observation_space = action_space = gym.spaces.Discrete(5)
    def reset(self, *, seed=None, options=None):
        return START, {}
    def step(self, action):
        time.sleep(3600)

START = 4
gym.register("Mine-v0", Mine)
envs = nbr.make_vec("Mine-v0", 2, num_workers=2)
print(*envs.reset()[0], *[worker.pid for worker in envs.workers], flush=True)
envs.step([0, 0])
"""


@pytest.mark.slow
def test_a_script_needs_no_guard_and_its_workers_die_with_it(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    with subprocess.Popen([sys.executable, tmp_path / "script.py"], stdout=subprocess.PIPE, text=True) as script:
        try:
            first, second, *pids = map(int, script.stdout.readline().split())
            time.sleep(0.2)
        finally:
            script.kill()
    assert (first, second, len(pids)) == (4, 4, 2)
    until_ended(pids, 20)


@pytest.mark.slow
def test_each_worker_seeds_tensorflow_for_itself():
    tf = pytest.importorskip("tensorflow")

    class Noisy(Counter):
        def draw(self):
            from tensorflow.python.framework import random_seed

            return random_seed.get_seed(None)[0], float(tf.random.uniform(()))

    with nbr.ParallelVectorEnv([Noisy] * 2, num_workers=2) as envs:
        seeds, numbers = zip(*envs.call("draw"))
    assert None not in seeds and len(set(seeds)) == len(set(numbers)) == 2
