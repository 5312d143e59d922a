"""Interrupts at every point of a call, and random schedules of calls, interrupts and deaths."""

import functools
import gc
import itertools
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest
from fault_tools import BACKENDS, ROOT
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from support import fault_trial, ledger
from support.interrupting import interrupted_at
from support.marks import linux_only, posix_only
from support.waiting import until, until_ended

import nbrollout as nbr
from nbrollout.platform import system

pytestmark = [posix_only, pytest.mark.timeout(300)]


@pytest.fixture(autouse=True)
def _interruptible():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def two_batches(pool, keep):
    for count, batch in enumerate(pool.stream(3)):
        keep.append(batch)
        if count:
            break


@pytest.mark.slow
@pytest.mark.filterwarnings("error::nbrollout.WorkerWarning")
@pytest.mark.parametrize("backend", ["spawn", "thread", "inline"])
@pytest.mark.parametrize("call", ["collect", "stream", "episodes", "set_attr"])
def test_an_interrupt_at_any_point_of_a_call_leaves_the_pool_right(backend, call):
    big_array = np.arange(4000)
    with nbr.RolloutPool(ledger.Ledger, ledger.always(0), num_envs=2, num_workers=2, backend=backend, seed=0) as pool:
        auditor, batches, lengths = ledger.Auditor(), [], pool.episodes(2, seed=1).lengths
        calls = {
            "collect": lambda: batches.append(pool.collect(3)),
            "stream": lambda: two_batches(pool, batches),
            "episodes": lambda: pool.episodes(2, seed=1),
            "set_attr": lambda: pool.set_attr("payload", big_array + point),
        }
        # Inline, the worker's own code adds thousands of points.
        for point in itertools.count(0, {"spawn": 1, "thread": 5, "inline": 11}[backend]):
            action = point % 3
            pool.policy.set_flat(ledger.weights_for(action))
            if not interrupted_at(point, calls[call], []):
                break
            batches.append(pool.collect(3))
            while batches:
                auditor.check(batches.pop(0), 3, action)
            if call == "episodes":
                ledger.check_episodes(pool.partial or (), action, 0.0)
                ledger.check_episodes(again := pool.episodes(2, seed=1), action, 0.0)
                assert (again.lengths == lengths).all()
            if call == "set_attr":
                assert np.array_equal(*pool.get_attr("payload"))
        assert point > 100
        assert not any(worker.restarts for worker in pool.workers)


def ours():
    return [thread for thread in threading.enumerate() if thread.name.startswith("nbrollout")]


@pytest.mark.slow
def test_an_interrupt_at_any_point_of_starting_or_closing_leaves_nothing():
    before, threads = set(psutil.Process().children()), len(ours())
    make = functools.partial(nbr.RolloutPool, ledger.Ledger, num_envs=1, progress=False)
    make().close()
    for point in itertools.count(0, 31):
        if not interrupted_at(point, make, []):
            break
        gc.collect(1)
        until_ended(set(psutil.Process().children()) - before)
    for point in itertools.count(0, 29):
        pool = make()
        is_interrupted = interrupted_at(point, pool.close, [])
        pool.close()
        until_ended(set(psutil.Process().children()) - before)
        if not is_interrupted:
            break
    until(lambda: len(ours()) <= threads)


@pytest.mark.slow
def test_an_interrupt_while_a_dropped_pool_closes_still_stops_the_caller():
    caller, started = os.getpid(), system.start_time(os.getpid())

    class Lingers(ledger.Ledger):
        def close(self):
            # The worker's parent may be a fork server or, once the test has ended, a process that adopted it.
            if system.start_time(caller) == started:
                os.kill(caller, signal.SIGINT)
            time.sleep(100)

    pool = nbr.RolloutPool(Lingers, num_envs=1)
    worker = psutil.Process(pool.workers[0].pid)
    with pytest.raises(KeyboardInterrupt):
        del pool
        time.sleep(30)
    until_ended([worker])


@pytest.mark.slow
def test_a_stuck_thread_times_out_and_is_left_to_run_on(tmp_path):
    class Waits(ledger.Ledger):
        def spring(self, trap):
            trap.unlink()
            while not (tmp_path / "released").exists():
                time.sleep(0.01)

    (trap := tmp_path / "trap").touch()
    with nbr.RolloutPool(lambda: Waits(str(trap)), ledger.always(1), num_envs=1, backend="thread", timeout=1) as pool:
        try:
            with pytest.raises(nbr.WorkerTimeout, match="in spring"):
                pool.collect(30)
            ledger.Auditor().check(pool.collect(30), 30, 1)
        finally:
            (tmp_path / "released").touch()


@pytest.fixture(scope="module", params=BACKENDS)
def trial(request, tmp_path_factory):
    trial = fault_trial.Trial(request.param, str(tmp_path_factory.mktemp("trial")), timeout=60)
    with trial.pool:
        yield trial


FAULTS = st.sampled_from([fault for fault in fault_trial.FAULTS if "hang" not in fault])


@pytest.mark.slow
@settings(
    max_examples=10,
    derandomize=True,
    deadline=None,
    database=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(st.lists(st.tuples(st.sampled_from(fault_trial.CALLS), FAULTS, st.floats(0.001, 0.03)), min_size=2, max_size=5))
def test_any_schedule_of_calls_interrupts_and_deaths_gives_right_data(trial, schedule):
    for call, fault, delay in schedule:
        trial.suffer(call, fault, delay)


@pytest.mark.parametrize("spoil", ["successor", "gap", "policy"])
def test_the_soaks_auditor_notices_wrong_data(spoil):
    with nbr.RolloutPool(ledger.Ledger, ledger.always(1), num_envs=2, seed=0, backend="inline") as pool:
        auditor = ledger.Auditor()
        auditor.check(pool.collect(1), 1, 1)
        if spoil == "gap":
            pool.collect(1)
        batch = pool.collect(5)
    batch.next_observations[2, 1, 2] += spoil == "successor"
    with pytest.raises(AssertionError, match=spoil):
        auditor.check(batch, 5, 2 if spoil == "policy" else 1)


@linux_only
@pytest.mark.slow
def test_the_soak_command_runs():
    command = [sys.executable, "tests/soak.py", "--faults=5", "--backends=spawn", "--pools=2", "--timeout=5"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert "spawn: 5 faults" in done.stdout
    assert "2 pools at once: 4 workers" in done.stdout
