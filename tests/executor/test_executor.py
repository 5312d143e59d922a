import asyncio
import concurrent.futures as cf
import functools
import gc
import os
import signal
import subprocess
import sys
import threading
import time

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.waiting import until

import nbrollout as nbr


@pytest.fixture(scope="module")
def shared():
    with nbr.Executor(2) as executor:
        yield executor


@pytest.fixture
def make():
    made = []
    yield lambda *args, **kwargs: made.append(nbr.Executor(*args, **kwargs)) or made[-1]
    for executor in made:
        executor.close()


def cell(source, **names):
    """Definitions that, like a cell's, no worker can import."""
    namespace = {"__name__": "__main__", "os": os, "time": time, "np": np, **names}
    exec(source, namespace)
    return namespace


wait_for_file = cell("""
def wait_for_file(path):
    path.with_suffix(".began").touch()
    while not path.exists():
        time.sleep(0.01)
    return os.getpid()
""")["wait_for_file"]


def began(path):
    until(path.with_suffix(".began").exists)


def gone(pid):
    return not psutil.pid_exists(pid)


def interrupt_once_begun(path):
    def interrupt():
        began(path)
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()


@pytest.mark.parametrize("backend", ["spawn", "thread", "inline"])
def test_submit_and_map_work_on_each_local_backend(backend):
    with nbr.Executor(1, backend) as executor:
        assert isinstance(executor, cf.Executor)
        assert executor.submit(lambda a, fn: a - fn, 5, fn=3).result() == 2
        assert list(executor.map(pow, [2, 3, 4], [3, 2])) == [8, 9]
        assert (executor.submit(os.getpid).result() == os.getpid()) == (backend != "spawn")
        with pytest.raises(ZeroDivisionError):
            executor.submit(lambda: 1 / 0).result()
        assert executor.workers[0].steps == 5
    assert executor.workers[0].state == "closed"


@settings(derandomize=True, deadline=None, database=None, max_examples=25)
@given(st.lists(st.integers(), max_size=12), st.integers(1, 5), st.none() | st.integers(1, 3))
def test_map_equals_the_builtin_for_any_chunks_and_buffer(shared, items, chunksize, buffersize):
    results = shared.map(lambda x: [x, -x], items, chunksize=chunksize, buffersize=buffersize)
    assert list(results) == [[x, -x] for x in items]


def test_map_with_a_buffer_takes_an_endless_iterable(shared):
    results = shared.map(lambda x: x + 1, iter(lambda: 1, None), buffersize=2)
    assert [next(results) for _ in range(5)] == [2] * 5


def test_each_submit_sees_globals_and_arguments_as_they_were_then(make, tmp_path):
    executor, notebook = make(1), cell("def scaled(x): return scale * x.sum()")
    executor.submit(wait_for_file, tmp_path / "go")
    values, futures = np.ones(100_000), []
    for notebook["scale"] in (1, 2, 3):
        futures.append(executor.submit(notebook["scaled"], values))
        values += 1
    (tmp_path / "go").touch()
    assert [future.result() for future in futures] == [1e5, 4e5, 9e5]


def test_map_packs_its_function_once_and_opens_it_once_per_worker(shared, tmp_path):
    notebook = cell(
        """
def note(what):
    with open(log, "a") as file:
        file.write(what)
    return 7
class Heavy:
    def __reduce__(self):
        note("p")
        return note, ("o",)
heavy = Heavy()
def add(x): return heavy + x
""",
        log=tmp_path / "log",
    )
    assert list(shared.map(notebook["add"], range(30))) == list(range(7, 37))
    assert (tmp_path / "log").read_text() in ("po", "poo")


def test_futures_work_with_as_completed_wait_callbacks_and_asyncio(shared, tmp_path):
    slow, quick = shared.submit(wait_for_file, tmp_path / "go"), shared.submit(abs, -1)
    finished = cf.as_completed([slow, quick])
    assert next(finished) is quick
    assert slow.running() and not slow.cancel()
    with pytest.raises(TimeoutError):
        slow.result(0.25)
    chained = cf.Future()
    slow.add_done_callback(lambda _: chained.set_result(shared.submit(abs, -2)))
    (tmp_path / "go").touch()
    assert next(finished) is slow
    assert chained.result().result() == 2

    async def through_a_loop():
        return await asyncio.get_running_loop().run_in_executor(shared, abs, -3)

    assert asyncio.run(through_a_loop()) == 3


def test_threads_that_submit_together_each_get_their_own_results(shared):
    with cf.ThreadPoolExecutor(4) as threads:
        results = threads.map(lambda k: list(shared.map(lambda x: k * x, range(10))), range(8))
    assert list(results) == [[k * x for x in range(10)] for k in range(8)]


def test_own_exception_is_raised_as_itself_with_the_remote_traceback(shared):
    class Diverged(Exception):
        def __init__(self, step, loss):
            super().__init__(f"loss {loss} at {step}")
            self.step = step

    def train():
        raise Diverged(12, 1e9)

    with pytest.raises(Diverged) as caught:
        shared.submit(train).result()
    assert caught.value.step == 12
    assert "raise Diverged(12, 1e9)" in str(caught.value.__cause__)
    assert isinstance(shared.submit(sys.exit, 3).exception(), SystemExit)


def test_inline_exception_keeps_its_frames_for_the_debugger(make):
    with pytest.raises(KeyError) as caught:
        make(backend="inline").submit(lambda secret: {}[secret], 41).result()
    assert caught.traceback[-1].locals["secret"] == 41


def test_what_cannot_be_sent_is_named_and_costs_nothing_else(shared):
    notebook = cell("numbers = (x for x in [1])\ndef first(): return next(numbers)")
    with pytest.raises(nbr.TransferError, match="first → numbers"):
        shared.submit(notebook["first"])
    with pytest.raises(nbr.TransferError, match="the result"):
        shared.submit(lambda: (x for x in [1])).result()
    assert shared.submit(abs, -1).result() == 1


@pytest.mark.parametrize(
    ("mistake", "error", "text"),
    [
        (lambda _: nbr.Executor(0), ValueError, "max_workers must be at least 1"),
        (lambda _: nbr.Executor(10_000), ValueError, "over the limit"),
        (lambda _: nbr.Executor(backend="fork"), ValueError, "refused"),
        (lambda _: nbr.Executor(initializer=3), TypeError, "initializer must be a function"),
        (lambda _: nbr.Executor(initargs=(1,)), ValueError, "without an initializer"),
        (lambda executor: executor.submit(None), TypeError, "must be a function"),
        (lambda executor: executor.map(abs, [1], chunksize=0), ValueError, "chunksize"),
    ],
)
def test_bad_arguments_are_refused_at_once(shared, mistake, error, text):
    with pytest.raises(error, match=text):
        mistake(shared)


def test_prints_are_shown_before_the_result_arrives(shared, capsys):
    shared.submit(print, "epoch 1").result()
    assert "] epoch 1\n" in capsys.readouterr().out


def test_cancelled_tasks_never_run_and_count_as_done_at_once(make, tmp_path):
    executor = make(1)
    running = executor.submit(wait_for_file, tmp_path / "go")
    first, second = (executor.submit((tmp_path / name).touch) for name in "ab")
    began(tmp_path / "go")
    assert first.cancel()
    assert cf.wait([first], timeout=0).done == {first}
    executor.shutdown(wait=False, cancel_futures=True)
    assert second.cancelled()
    with pytest.raises(RuntimeError, match="shut down"):
        executor.submit(abs, 1)
    (tmp_path / "go").touch()
    executor.shutdown()
    assert gone(running.result(0))
    assert not (tmp_path / "a").exists() and not (tmp_path / "b").exists()


def test_map_timeout_raises_and_cancels_the_rest(make, tmp_path):
    executor = make(1)
    with pytest.raises(TimeoutError):
        list(executor.map(wait_for_file, [tmp_path / "go", tmp_path / "never"], timeout=0.2))
    (tmp_path / "go").touch()
    executor.shutdown()
    assert not (tmp_path / "never.began").exists()


def test_dead_worker_fails_only_its_own_task_and_is_not_retried(make, tmp_path):
    def crash():
        with open(tmp_path / "tries", "a") as file:
            file.write("x")
        print("last words")
        os._exit(7)

    executor = make(2)
    beside, doomed = executor.submit(wait_for_file, tmp_path / "go"), executor.submit(crash)
    behind = executor.submit(abs, -1)
    with pytest.raises(nbr.WorkerDied, match=r"(?s)code 7.*last words"):
        doomed.result()
    assert behind.result() == 1
    (tmp_path / "go").touch()
    assert beside.result() == executor.workers[0].pid
    assert (tmp_path / "tries").read_text() == "x"


@pytest.mark.skipif(not psutil.POSIX, reason="needs POSIX signals")
def test_worker_that_died_while_idle_fails_no_task(make):
    executor = make(1)
    pid = executor.submit(os.getpid).result()
    os.kill(pid, signal.SIGSTOP)
    with pytest.warns(nbr.WorkerWarning, match="SIGKILL"):
        future = executor.submit(os.getpid)
        until(lambda: executor.workers[0].state == "running")
        os.kill(pid, signal.SIGKILL)
        assert future.result() != pid


def test_tasks_see_what_the_initializer_set_up_also_in_a_replacement(make):
    notebook = cell("""
model, cache, scale = None, {}, 1
def load(name):
    global model, calls
    model, calls, cache["lock"] = name * scale, 0, open(os.devnull)
def use(_=None):
    global calls
    calls += 1
    return model, list(cache), scale, calls
""")
    executor = make(1, initializer=functools.partial(notebook["load"]), initargs=["net"])
    assert executor.submit(notebook["use"]).result() == ("net", ["lock"], 1, 1)
    notebook["scale"] = 2
    assert list(executor.map(notebook["use"], range(2))) == [("net", ["lock"], 2, 2), ("net", ["lock"], 2, 3)]
    assert isinstance(executor.submit(os._exit, 1).exception(), nbr.WorkerDied)
    assert executor.submit(notebook["use"]).result() == ("net", ["lock"], 2, 1)
    assert notebook["model"] is None and not notebook["cache"]


def test_failing_initializer_is_blamed_and_no_task_runs_without_it(make):
    executor = make(1, "thread", initializer=lambda: 1 / 0)
    for _ in range(2):
        with pytest.raises(nbr.WorkerError, match="the initializer") as caught:
            executor.submit(abs, 1).result()
        assert isinstance(caught.value.__cause__, ZeroDivisionError)


def test_timeout_fails_only_the_task_that_overran(make):
    executor = make(1, timeout=0.3)
    stuck, behind = executor.submit(lambda: time.sleep(600)), executor.submit(abs, -1)
    with pytest.raises(nbr.WorkerTimeout, match=r"time\.sleep\(600\)"):
        stuck.result()
    assert behind.result() == 1


@pytest.mark.slow
def test_long_task_shows_as_running_and_not_as_stalled(shared):
    future = shared.submit(time.sleep, 7)
    future.result()
    states = {row["state"] for row in shared.history()}
    assert "running" in states and "stalled" not in states


def test_dropped_executor_finishes_its_futures_and_then_ends_its_workers(tmp_path):
    executor = nbr.Executor(1)
    futures = [executor.submit(wait_for_file, tmp_path / "go") for _ in range(3)]
    del executor
    gc.collect()
    (tmp_path / "go").touch()
    (pid,) = {future.result() for future in futures}
    until(lambda: gone(pid))


def test_dropped_idle_executor_ends_its_workers():
    executor = nbr.Executor(1)
    future = executor.submit(os.getpid)
    pid = future.result()
    del executor
    until(lambda: gone(pid))


@pytest.mark.skipif(not psutil.POSIX, reason="needs POSIX signals")
@pytest.mark.parametrize("where", ["body", "exit"])
def test_interrupt_in_a_with_block_settles_every_future_and_ends_the_workers(where, tmp_path):
    interrupt_once_begun(tmp_path / "never")
    with pytest.raises(KeyboardInterrupt), nbr.Executor(1) as executor:
        futures = [executor.submit(wait_for_file, tmp_path / "never") for _ in range(3)]
        if where == "body":
            futures[0].result()
    assert not cf.wait(futures, timeout=0).not_done
    assert isinstance(futures[0].exception(), cf.CancelledError) and futures[2].cancelled()
    assert gone(executor.workers[0].pid)


@pytest.mark.skipif(not psutil.POSIX, reason="needs POSIX signals")
def test_interrupted_map_frees_its_workers_for_the_next_task(make, tmp_path):
    executor = make(1)
    interrupt_once_begun(tmp_path / "never")
    with pytest.raises(KeyboardInterrupt):
        list(executor.map(wait_for_file, [tmp_path / "never"] * 3))
    assert executor.submit(abs, -1).result() == 1


SCRIPT = """
import pathlib, sys, time, nbrollout as nbr
print("top level", flush=True)
def work(path, seconds):
    time.sleep(seconds)
    path.touch()
executor = nbr.Executor(1)
executor.submit(work, pathlib.Path(sys.argv[1]), float(sys.argv[2]))
"""


@pytest.mark.slow
def test_script_with_no_main_guard_waits_at_exit_for_its_futures(tmp_path):
    output = subprocess.check_output([sys.executable, "-c", SCRIPT, tmp_path / "done", "0.5"], timeout=60)
    assert output.count(b"top level") == 1 and (tmp_path / "done").exists()


@pytest.mark.slow
def test_script_stopped_by_ctrl_c_does_not_wait_for_its_futures(tmp_path):
    command = [sys.executable, "-c", SCRIPT + "raise KeyboardInterrupt", tmp_path / "done", "600"]
    assert subprocess.run(command, timeout=60, capture_output=True).returncode != 0
