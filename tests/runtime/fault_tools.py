"""What the tests of faults share."""

import inspect
from pathlib import Path

import psutil
import pytest
from support.marks import linux_only
from support.waiting import until

ROOT = Path(__file__).parents[2]

BACKENDS = ["spawn", pytest.param("forkserver", marks=linux_only)]

LEDGER_CELL = (ROOT / "tests" / "support" / "ledger.py").read_text()
TOOLS_CELL = (
    inspect.getsource(until)
    + """
import functools, psutil, subprocess, sys, threading
TRAP, BACKEND = os.path.abspath("trap"), "spawn"

def make(env=None, policy=None, **options):
    options = {"num_envs": 4, "num_workers": 2, "seed": 0, "backend": BACKEND, "progress": False, **options}
    return nbr.RolloutPool(env or functools.partial(Ledger, TRAP), policy or always(1), **options)

def pids(pool):
    return [worker.pid for worker in pool.workers]

def restarts(pool):
    return sum(worker.restarts for worker in pool.workers)

def go_when(condition):
    "Leaves a file, for the test to press Stop."
    wait = functools.partial(until, condition, sleep=lambda: time.sleep(0.002))
    threading.Thread(target=lambda: (wait(), Path("go").touch()), daemon=True).start()
"""
)


def processes(pids):
    return [psutil.Process(pid) for pid in pids]


def warnings_in(cell):
    return [line.partition("WorkerWarning: ")[2] for line in cell.stderr.splitlines() if "WorkerWarning: " in line]
