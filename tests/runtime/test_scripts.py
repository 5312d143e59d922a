"""Scripts need no main guard, and end quickly and silently with pools still open."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from fault_tools import BACKENDS, processes
from support.marks import posix_only
from support.waiting import patience, until_ended

import nbrollout as nbr

BODY = """
import gymnasium as gym, nbrollout as nbr
with open("runs", "a") as file: file.write("top level\\n")

class Doubled(gym.RewardWrapper):
    def reward(self, reward): return 2 * reward

def total():
    pool = nbr.RolloutPool(lambda: Doubled(gym.make("CartPole-v1")), num_envs=2, backend={backend!r}, progress=False)
    return pool.collect(5).rewards.sum()
"""
WAYS = {
    "script": (["work.py"], "print(total())"),
    "module": (["-m", "work"], "print(total())"),
    "python -c": (["-c"], "print(total())"),
    "click": (["work.py", "x"], "from click import *\ncommand()(argument('name')(lambda name: print(total())))()"),
}


def python(folder, *arguments):
    command = [sys.executable, "-X", "dev", *arguments]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=100, check=False)


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_a_script_with_no_main_guard_runs_once(tmp_path, way):
    arguments, ending = WAYS[way]
    (tmp_path / "work.py").write_text(code := BODY.format(backend="auto") + ending)
    done = python(tmp_path, *arguments, *[code] * (way == "python -c"))
    assert (done.returncode, done.stdout, done.stderr) == (0, "20.0\n", "")
    assert (tmp_path / "runs").read_text() == "top level\n"


@pytest.mark.slow
def test_a_test_module_with_no_main_guard_runs_once(tmp_path):
    body = BODY.replace('Doubled(gym.make("CartPole-v1"))', "gym.make('CartPole-v1')")
    (tmp_path / "test_work.py").write_text(body.format(backend="auto") + "def test_it(): assert total() == 10")
    done = python(tmp_path, "-m", "pytest", "-q", "-p", "no:cacheprovider")
    assert done.returncode == 0, done.stdout
    assert (tmp_path / "runs").read_text() == "top level\n"


@pytest.mark.slow
def test_a_module_that_starts_workers_as_it_is_imported_does_not_start_them_without_end(tmp_path):
    (tmp_path / "work.py").write_text(
        "import gymnasium as gym, nbrollout as nbr\n"
        "with open('runs', 'a+') as file: file.write('x'); assert file.tell() < 4\n"
        "def make(): return gym.make('CartPole-v1')\n"
        "other = nbr.RolloutPool('CartPole-v1', num_envs=1)"
    )
    done = python(tmp_path, "-c", "import work; work.nbr.RolloutPool(work.make, num_envs=1)")
    assert "importing it starts workers again. Move the lines of 'work'" in done.stderr
    assert (tmp_path / "runs").read_text() == "xx"


OPEN_POOLS = """
import ctypes, os, signal, sys, threading, time, gymnasium as gym, nbrollout as nbr
signal.signal(signal.SIGINT, signal.default_int_handler)

class Closes(gym.Wrapper):
    is_stuck = False
    def step(self, action):
        if self.is_stuck:
            open("stuck", "w").close(); time.sleep(100)
        return self.env.step(action)
    def close(self):
        open("closed", "w").close()

make = lambda: nbr.RolloutPool(lambda: Closes(gym.make("CartPole-v1")), num_envs=1, backend=sys.argv[1], progress=False)
idle, streaming, stuck = make(), make(), make()
stream = streaming.stream(10); next(stream)
stuck.set_attr("is_stuck", True)
def quietly():
    try: stuck.collect(5)
    except RuntimeError: pass
threading.Thread(target=quietly, daemon=True).start()
while not os.path.exists("stuck"): time.sleep(0.01)
print("ready", flush=True)
sys.stdin.readline()
"""


@pytest.mark.slow
@pytest.mark.parametrize("backend", [*BACKENDS, "thread"])
def test_exit_with_open_pools_is_quick_and_silent_and_closes_the_envs(tmp_path, backend):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-X", "dev", "-c", OPEN_POOLS, backend], cwd=tmp_path, **pipes) as script:
        try:
            assert script.stdout.readline().strip() == b"ready", script.stderr.read()
            family, began = psutil.Process(script.pid).children(recursive=True), time.monotonic()
            assert script.communicate(b"\n", timeout=60) == (b"", b"")
        finally:
            script.kill()
    assert time.monotonic() - began < patience(3)
    assert script.returncode == 0
    until_ended(family)
    assert (tmp_path / "closed").exists()


GUARDED = """
import ctypes, subprocess
from nbrollout.platform import system
system.die_with_parent(by_signal=False)
print(subprocess.Popen(["sleep", "100"]).pid, flush=True)
ctypes.PyDLL(None).sleep(100)
"""


@posix_only
def test_dying_with_the_parent_without_linuxs_signals_ends_native_code_and_children():
    pipes = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", GUARDED], start_new_session=True, **pipes) as worker:
        family = processes([worker.pid, int(worker.stdout.readline())])
        worker.stdin.close()
        try:
            until_ended(family, patience(3))
        except AssertionError:
            os.killpg(worker.pid, signal.SIGKILL)
            raise


def test_a_dead_worker_is_replaced_and_closing_ends_the_new_one():
    with nbr.RolloutPool("CartPole-v1", num_envs=1, seed=0) as pool:
        expected = pool.episodes(3, seed=1).lengths
        psutil.Process(pool.workers[0].pid).kill()
        with pytest.warns(nbr.WorkerWarning, match="was replaced"):
            assert (pool.episodes(3, seed=1).lengths == expected).all()
        workers = processes([pool.workers[0].pid])
    until_ended(workers)
