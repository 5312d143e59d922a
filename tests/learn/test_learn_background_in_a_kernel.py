"""A background job beside the cells of a real kernel."""

import json
import time

import pytest
from support.kernel import IMPORTS, Kernel
from support.waiting import until, until_ended

pytestmark = pytest.mark.slow

START = """
pool = nbr.RolloutPool("CartPole-v1", nbr.NumpyMLP([4, 2], seed=0), num_workers=1, seed=0)
job = nbr.learn.start(nbr.learn.cem, pool, generations=10**6, population=4, max_steps=20{})
"""
OUR_THREADS = "[t.name for t in threading.enumerate() if t.name in ('nbrollout_job', 'nbrollout_pulse')]"


@pytest.fixture(scope="module")
def kernel():
    with Kernel() as kernel:
        kernel.run(IMPORTS)
        yield kernel


def wait_for_rows(kernel, more=2):
    kernel.run(f"rows = len(job.history)\nwhile len(job.history) < rows + {more} and not job.done(): time.sleep(0.01)")


@pytest.mark.parametrize("progress", [True, False])
def test_what_a_job_prints_warns_of_and_fails_with_goes_to_its_own_display(kernel, progress):
    kernel.run("""
may_speak = threading.Event()
def speak(history):
    may_speak.wait()
    print("printed <b>words</b>")
    warnings.warn(f"warned words {time.time()}")
    nbr.errors.warn("our own words")
    raise KeyError("failing words")
""")
    kernel.run(START.format(f", callback=speak, progress={progress}"))
    other = kernel.run("may_speak.set()\nwhile not job.done(): time.sleep(0.01)\nprint('mine'); sys.stdout.flush()")
    assert (other.stdout, other.stderr) == ("mine\n", "")
    assert not [each for each in other.messages if each["msg_type"] == "display_data"]
    shown = other.displays[-1]["text/html"]
    for text in ("printed &lt;b&gt;words", "warned words", "WorkerWarning: our own words", "failing words", "in speak"):
        assert text in shown
    assert "threading.py" not in shown and "run.py" not in shown
    failed = kernel.execute("job.result()")
    assert failed.error == "KeyError" and "in speak\n" in failed.traceback and "Cell In[" in failed.traceback
    assert "failed resolving" not in failed.traceback
    assert kernel.value("[type(sys.stdout).__name__, type(sys.stderr).__name__]") == ["OutStream"] * 2
    until(lambda: kernel.value(OUR_THREADS) == [], seconds=5)


def test_stop_in_another_cell_leaves_the_job_alone(kernel):
    shown = kernel.run(START.format("") + "job")
    assert json.dumps(shown.displays).count("widget-view") == 1
    for waiting in ("job.result()", "while True: pool.episodes(50)", "while True: pool.policy.get_flat()"):
        request = kernel.start(f"print('waiting', flush=True)\n{waiting}")
        kernel.wait_for_output(request, "waiting")
        time.sleep(0.3)  # Stop must land in the call, and not in the print before it.
        kernel.interrupt()
        cell = kernel.wait(request)
        assert cell.error == "KeyboardInterrupt"
        if waiting == "job.result()":
            assert "cem goes on in the background" in cell.traceback and "job.py" not in cell.traceback
        wait_for_rows(kernel)
    kernel.run("""
job.stop()
with nbr.RolloutPool("CartPole-v1", nbr.NumpyMLP([4, 2], seed=0), num_workers=1, seed=0) as twin:
    settings = {"generations": 10**6, "population": 4, "max_steps": 20, "progress": False}
    alone = nbr.learn.cem(twin, callback=lambda history: len(history) == len(job.history), **settings)
assert job.history.ending == "interrupted" and (alone["mean_return"] == job.history["mean_return"]).all()
""")


def test_running_the_cell_again_or_restarting_leaves_no_thread_or_worker(kernel):
    cell = START.format(", checkpoint='again'")
    kernel.run(cell)
    wait_for_rows(kernel)
    old_workers = kernel.value("[worker.pid for worker in pool.workers]")
    kernel.run("old = job")
    kernel.run(cell)
    until_ended(old_workers)
    wait_for_rows(kernel)
    assert kernel.value("[old.done(), old.history.ending, job.done()]") == [True, "interrupted", False]
    assert kernel.value("job.history[: len(old.history)] == list(old.history)")
    assert kernel.value(OUR_THREADS).count("nbrollout_job") == 1
    family = kernel.descendants()
    kernel.restart()
    until_ended(family)
