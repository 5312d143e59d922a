"""An env's close() gets its time, however its worker is stopped, and a kill that cuts it short is reported."""

import functools
import gc
import os
import signal
import subprocess
import sys
import threading
import time

import gymnasium as gym
import psutil
import pytest
from support.kernel import Kernel
from support.marks import posix_only
from support.waiting import until, until_ended

import nbrollout as nbr

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::nbrollout.WorkerWarning")]


class Recorder(gym.Wrapper):
    def __init__(self, folder, seconds):
        super().__init__(gym.make("CartPole-v1"))
        self.folder, self.seconds = folder, seconds

    def close(self):
        (self.folder / "begun").touch()
        deadline = time.monotonic() + self.seconds
        while time.monotonic() < deadline and not (self.folder / "released").exists():
            time.sleep(0.02)
        (self.folder / "recording").touch()

    def grow(self):
        self.ballast = b"x" * (200 << 20)


def make(folder, seconds=2.5, **options):
    return nbr.RolloutPool(functools.partial(Recorder, folder, seconds), num_envs=1, progress=False, **options)


@pytest.mark.parametrize("options", [{}, {"backend": "thread"}, {"timeout": None}], ids=str)
def test_close_waits(tmp_path, options):
    with make(tmp_path, **options) as pool:
        pool.collect(2)
    assert (tmp_path / "recording").exists()


def test_a_pool_that_is_dropped_with_an_open_stream_waits(tmp_path):
    pool = make(tmp_path)
    next(stream := pool.stream(2))
    del pool, stream
    gc.collect()
    assert (tmp_path / "recording").exists()


def test_a_worker_over_its_memory_limit_closes_its_envs_first(tmp_path):
    with make(tmp_path, memory_limit="200MB") as pool:
        pool.call("grow")
        with pytest.warns(nbr.WorkerWarning, match="memory_limit"):
            until(lambda: pool.collect(1) and pool.workers[0].restarts, seconds=30)
        assert (tmp_path / "recording").exists()
        (tmp_path / "released").touch()


SCRIPT = """
import time, gymnasium as gym, nbrollout as nbr
class Recorder(gym.Wrapper):
    def close(self): time.sleep(2.5); open("recording", "w").close()
pool = nbr.RolloutPool(lambda: Recorder(gym.make("CartPole-v1")), num_envs=1)
pool
"""


def test_exit_waits(tmp_path):
    script = subprocess.run([sys.executable, "-c", SCRIPT], cwd=tmp_path, capture_output=True, text=True)
    assert (script.stderr, (tmp_path / "recording").exists()) == ("", True)


def test_a_pool_that_only_the_output_history_holds_closes_its_envs(tmp_path):
    with Kernel(tmp_path) as kernel:
        kernel.run(SCRIPT + "[pool][0]")
        assert not kernel.run("pool = None").stderr
        assert (tmp_path / "recording").exists()


@pytest.mark.parametrize("backend", ["spawn", "thread"])
def test_a_close_that_passes_the_timeout_is_reported(tmp_path, backend):
    pool = make(tmp_path, 100, timeout=2, backend=backend)
    with pytest.warns(nbr.WorkerWarning, match="worker 0 had not finished closing its envs.*raise timeout="):
        pool.close()
    assert not (tmp_path / "recording").exists()
    (tmp_path / "released").touch()


@posix_only
def test_an_interrupt_kills_the_worker_and_is_raised(tmp_path):
    pool = make(tmp_path, 100, timeout=None)
    worker = psutil.Process(pool.workers[0].pid)

    def interrupt():
        until((tmp_path / "begun").exists, seconds=60)
        time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt).start()
    with pytest.warns(nbr.WorkerWarning, match="at an interrupt"), pytest.raises(KeyboardInterrupt):
        pool.close()
    until_ended([worker], 30)


def test_a_frozen_worker_is_not_waited_for(tmp_path):
    pool = make(tmp_path, timeout=None)
    psutil.Process(pool.workers[0].pid).suspend()
    with pytest.warns(nbr.WorkerWarning, match="had not finished closing"):
        pool.close()
