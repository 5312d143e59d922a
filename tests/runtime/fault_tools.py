"""What the tests of faults share."""

import sys
from pathlib import Path

import psutil
import pytest
from kernels import eventually, still_running

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT))  # For `benchmarks`, which is not installed.

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
posix_only = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
BACKENDS = ["spawn", pytest.param("forkserver", marks=linux_only)]

LEDGER_CELL = (ROOT / "benchmarks" / "ledger.py").read_text()
TOOLS_CELL = """
import functools, psutil, subprocess, sys, threading
TRAP, BACKEND = os.path.abspath("trap"), "spawn"

def make(env=None, policy=None, **options):
    options = {"num_envs": 4, "num_workers": 2, "seed": 0, "backend": BACKEND, "progress": False, **options}
    return nbr.RolloutPool(env or functools.partial(Ledger, TRAP), policy or always(1), **options)

def pids(pool):
    return [worker.pid for worker in pool.workers]

def restarts(pool):
    return sum(worker.restarts for worker in pool.workers)

def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)

def go_when(condition):
    "Leaves a file, for the test to press Stop."
    threading.Thread(target=lambda: (wait_for(condition), Path("go").touch()), daemon=True).start()
"""


def gone(processes, seconds=3):
    return eventually(lambda: not still_running(processes), seconds)


def processes(pids):
    return [psutil.Process(pid) for pid in pids]


def patience(seconds):
    """Stretches a promised delay by the machine's load, but at most fourfold, so that a slow path still fails."""
    return seconds * min(max(1.0, 2 * psutil.getloadavg()[0] / psutil.cpu_count()), 4.0)


def warnings_in(cell):
    return [line.partition("WorkerWarning: ")[2] for line in cell.stderr.splitlines() if "WorkerWarning: " in line]
