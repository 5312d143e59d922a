"""The Stop button, in a real kernel."""

import time

import pytest
from fault_tools import warnings_in
from support.marks import linux_only, posix_only
from support.waiting import patience, until, until_ended

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300), posix_only]


def stop(nb, code, when, within=0.5):
    """Runs a cell, and interrupts it once `when` is true in the kernel."""
    go = nb.cwd / "go"
    go.unlink(missing_ok=True)
    request = nb.start(f"go_when(lambda: {when})\ntry:\n    {code}\nfinally:\n    back_at = time.time()")
    until(go.exists, seconds=90)
    pressed_at = time.time()
    nb.interrupt()
    cell = nb.wait(request)
    assert cell.error == "KeyboardInterrupt", cell.traceback
    assert nb.value("back_at") - pressed_at < patience(within)
    return cell


def is_whole(nb, bonus=0.0):
    cell = nb.run(f"auditor.check(pool.collect(7), 7, 1, {bonus}); check_episodes(pool.episodes(3), 1, {bonus})")
    return not warnings_in(cell) and nb.value("restarts(pool)") == 0


@pytest.mark.parametrize(
    "code",
    [
        "pool.collect(50_000)",
        "for batch in pool.stream(50_000): pass",
        "for batch in pool.stream(10): auditor.check(batch, 10, 1); time.sleep(100)",
    ],
)
def test_an_interrupted_batch_never_arrives_late(nb, code):
    nb.run("pool, auditor = make(), Auditor(); pool.set_attr('pause', 0.001); auditor.check(pool.collect(1), 1, 1)")
    stop(nb, code, "min(worker.steps for worker in pool.workers) > 30")
    until(lambda: nb.value("[worker.state for worker in pool.workers]") == ["idle", "idle"])
    nb.run("batch = pool.collect(3); auditor.check(batch, 3, 1)")
    assert nb.value("batch.first[0].all()")
    assert is_whole(nb)


def test_leaving_a_streams_loop_stops_its_work(nb):
    nb.run("pool = make(); pool.set_attr('pause', 0.002)\nfor batch in pool.stream(300): break")
    until(lambda: nb.value("[worker.state for worker in pool.workers]") == ["idle", "idle"])
    assert nb.value("max(worker.steps for worker in pool.workers)") < 2 * 600


def test_interrupted_episodes_and_evaluate_leave_what_was_finished(nb):
    nb.run("pool, auditor = make(), Auditor(); whole = pool.episodes(3000, seed=1); pool.set_attr('pause', 0.001)")
    stop(nb, "pool.episodes(3000, seed=1)", "len(pool.partial or ()) > 5")
    nb.run("check_episodes(pool.partial, 1, 0.0); seeds = [each.seed for each in pool.partial]")
    assert nb.value("5 < len(seeds) < 3000, seeds == [each.seed for each in whole if each.seed in seeds]") == [True] * 2

    finished = "type(found := pool.partial) is np.ndarray and np.isfinite(found).sum() > 2"
    stop(nb, "pool.evaluate([weights_for(2)] * 900, episodes=2, seed=1)", finished)
    assert nb.value("set(pool.partial[np.isfinite(pool.partial)]) == {whole.lengths[:2].sum()}")
    assert nb.value("len(pool.partial), np.isnan(pool.partial).any()") == [900, True]
    assert is_whole(nb)
    assert nb.value("pool.partial") is None


def test_an_interrupted_set_attr_reaches_all_envs(nb):
    nb.run("""
class Slow(Ledger):
    def __setattr__(self, name, value):
        if name == "bonus" and value:
            Path("setting").touch(); time.sleep(0.4)
        super().__setattr__(name, value)
Path("setting").unlink(missing_ok=True)
pool, auditor = make(Slow), Auditor()
""")
    stop(nb, "pool.set_attr('bonus', 5.0)", "os.path.exists('setting')")
    assert nb.value("pool.get_attr('bonus')") == [5.0] * 4
    assert is_whole(nb, 5.0)


IN_TRANSIT = """
def in_transit(function):
    "Whether some thread is in the middle of a large message."
    return any(frame.f_code.co_name == function for frame in sys._current_frames().values())
pool, auditor, big_array = make(num_envs=1), Auditor(), np.arange(1 << 23)
worker = psutil.Process(pids(pool)[0])
"""


def test_an_interrupt_leaves_no_message_half_sent(nb):
    nb.run(IN_TRANSIT + "worker.suspend()")
    stop(nb, "pool.call('__setattr__', 'payload', big_array)", "in_transit('write_message')")
    nb.run("worker.resume(); pool.set_attr('payload', big_array[::-1])")
    assert nb.value("np.array_equal(pool.get_attr('payload')[0], big_array[::-1])")
    assert is_whole(nb)


def test_an_interrupt_leaves_no_message_half_read(nb):
    nb.run(IN_TRANSIT + "pool.set_attr('payload', big_array)")
    stop(nb, "while True: pool.get_attr('payload')", "in_transit('read_into') and not worker.suspend()")
    nb.run("worker.resume()")
    assert nb.value("pool.get_attr('bonus'), np.array_equal(pool.get_attr('payload')[0], big_array)") == [[0.0], True]
    assert is_whole(nb)


@pytest.mark.parametrize("fault", ["hang", "hang in C"])
def test_after_interrupting_a_stuck_step_the_next_call_does_not_wait_for_it(nb, fault):
    nb.run(f"pool = make(timeout=None); set_trap(TRAP, {fault!r})")
    stop(nb, "pool.collect(30)", "not os.path.exists(TRAP)")
    assert len(warnings_in(nb.run("Auditor().check(pool.collect(5), 5, 1)"))) == 1


@pytest.mark.parametrize("when", ["len(psutil.Process().children(True)) > before", "os.path.exists('building')"])
def test_an_interrupted_start_leaves_no_worker(nb, when):
    nb.run("make().close(); before = len(psutil.Process().children(True)); Path('building').unlink(missing_ok=True)")
    before = nb.descendants()
    stop(nb, "pool = make(lambda: Path('building').touch() or ctypes.PyDLL(None).sleep(100))", when)
    until_ended(set(nb.descendants()) - set(before))
    nb.run("pool, auditor = make(), Auditor()")
    assert is_whole(nb)


@linux_only
def test_an_interrupt_does_not_wait_for_the_fork_server_to_start(notebook):
    notebook.run("""
make(backend="forkserver").close()
from nbrollout.runtime.backends import forkserver
server = psutil.Process(forkserver.server_pids()[-1])
server.suspend()
readers = lambda: sum(thread.name == "nbrollout_read" for thread in threading.enumerate())
""")
    try:
        stop(notebook, "make(backend='forkserver')", "readers() == 2")
        assert notebook.value("readers()") == 0
    finally:
        notebook.run("server.resume()")
    notebook.run("make(backend='forkserver').close(); until(lambda: not server.children())")


def test_an_interrupted_conversion_is_neither_lost_nor_harmful(nb):
    nb.run("""
def in_function(name):
    import traceback
    main = sys._current_frames()[threading.main_thread().ident]
    return any(frame.f_code.co_name == name for frame, _ in traceback.walk_stack(main))
widths = np.random.default_rng().integers(3, 99, 12).tolist()  # New to the kernel, so that it must be converted.
net = keras.Sequential([keras.Input((4,)), *[keras.layers.Dense(n, "tanh") for n in widths], keras.layers.Dense(2)])
stderr = os.fstat(2).st_ino
""")
    code = "pool = make('CartPole-v1', nbr.Deterministic(net))"
    stop(nb, f"{code}; time.sleep(100)", "in_function('_flatbuffer')", within=10)
    assert not warnings_in(nb.run(f"{code}; batch = pool.collect(5)"))
    assert nb.value("pool.engine, tf.executing_eagerly(), os.fstat(2).st_ino == stderr") == ["litert", True, True]
    assert nb.value("np.array_equal(batch.actions[0], np.argmax(net(batch.observations[0]), 1))")


@pytest.mark.parametrize("block", ["contextlib.nullcontext()", "interrupts.never_lost()"])
def test_a_stop_that_lands_in_anybodys_finaliser_ends_the_cell_once(nb, block):
    nb.run("""
import contextlib, signal
from nbrollout.platform import interrupts

nbr.RolloutPool("CartPole-v1", backend="inline").close()

class Garbage:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)
""")
    cell = nb.run(f"""
stops = 0
for is_first in (True, False):
    try:
        if is_first:
            with {block}:
                Garbage()
        time.sleep(10 if is_first else 0.5)
    except KeyboardInterrupt:
        stops += 1
""")
    assert nb.value("stops") == 1 and cell.stderr == ""
    other = nb.run("Garbage.__del__ = lambda self: 1 / 0\n_ = len([Garbage()])")
    assert "ZeroDivisionError" in other.stderr
