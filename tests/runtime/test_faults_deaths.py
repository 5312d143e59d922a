"""Envs that raise, crash, stall, leak and chatter, in a real kernel."""

import re
import subprocess
import sys

import pytest
from fault_tools import processes, warnings_in
from support.marks import posix_only
from support.waiting import until_ended

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300), posix_only]

DEATHS = {"kill": "signal SIGKILL (9)", "segfault": "signal SIGSEGV (11)", "exit": "exited with code 7"}


def test_a_step_that_raises_shows_the_cells_line_and_the_pool_goes_on(nb):
    nb.run("pool, auditor = make(), Auditor(); auditor.check(pool.collect(30), 30, 1); set_trap(TRAP, 'raise')")
    cell = nb.execute("pool.collect(30)")
    assert cell.error == "WorkerError"
    assert re.match(r"env \d \(worker \d\) raised at step 2 ", cell.message)
    assert re.search(r"Cell In\[\d+\], line \d+, in misbehave\n +raise ZeroDivisionError", cell.message)
    assert nb.value("type(sys.last_value.__cause__).__name__") == "ZeroDivisionError"
    nb.run("batch = pool.collect(30); auditor.check(batch, 30, 1)")
    assert nb.value("batch.first[0].all(), restarts(pool)") == [True, 0]


@pytest.mark.parametrize("fault", DEATHS)
def test_a_death_gives_one_warning_and_changes_no_answer(nb, fault):
    nb.run("""
pool, auditor = make(), Auditor()
pool.set_attr("bonus", 10.0)
pool.policy.set_flat(weights_for(2))
auditor.check(pool.collect(30), 30, 2, 10.0)
rows = [weights_for(action) for action in range(3)]
calls = {
    "episodes": lambda: [each.observations.tolist() + [each.rewards.tolist()] for each in pool.episodes(9, seed=3)],
    "evaluate": lambda: pool.evaluate(rows, episodes=4, seed=3).tolist(),
}
expected = {name: call() for name, call in calls.items()}
""")
    for deaths, code in enumerate(
        [
            "auditor.check(pool.collect(30), 30, 2, 10.0)",
            "assert calls['episodes']() == expected['episodes']",
            "assert calls['evaluate']() == expected['evaluate']",
            "for _, batch in zip(range(3), pool.stream(30)): auditor.check(batch, 30, 2, 10.0)",
        ],
        1,
    ):
        (warning,) = warnings_in(nb.run(f"set_trap(TRAP, {fault!r})\n{code}"))
        assert DEATHS[fault] in warning
        assert nb.value("restarts(pool)") == deaths


def test_only_a_dead_workers_envs_begin_new_episodes(nb):
    nb.run("pool, auditor = make(), Auditor(); auditor.check(pool.collect(1), 1, 1); os.kill(pids(pool)[1], 9)")
    assert len(warnings_in(nb.run("batch = pool.collect(1); auditor.check(batch, 1, 1)"))) == 1
    assert nb.value("batch.first[0]") == [False, False, True, True]
    assert not warnings_in(nb.run("auditor.check(pool.collect(9), 9, 1)"))


def test_a_replacement_gets_the_newest_weights_of_a_keras_policy(nb):
    nb.run("""
net = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3, kernel_initializer="zeros")])
pool = make(policy=nbr.Deterministic(net))
pool.collect(2)
net.layers[0].bias.assign([0, 0, 1])
pool.collect(2)
for pid in pids(pool): os.kill(pid, 9)
""")
    assert len(warnings_in(nb.run("Auditor().check(pool.collect(30), 30, 2)"))) == 2


def test_a_worker_that_always_dies_is_given_up_with_its_last_output(nb):
    nb.run("""
class Doomed(Ledger):
    def step(self, action):
        if not self.bonus:
            print("last words from Python")
            ctypes.CDLL(None).puts(b"last words from C")
            ctypes.string_at(0)
        return super().step(action)
pool = make(Doomed, num_workers=1)
""")
    cell = nb.execute("pool.collect(5)")
    assert cell.error == "WorkerDied"
    for words in ("SIGSEGV", "3 tries", "last words from Python", "last words from C"):
        assert words in cell.message
    assert re.search(r"Cell In\[\d+\], line \d+ in step", cell.message)
    assert nb.value("restarts(pool)") == 2
    assert not warnings_in(nb.run("pool.set_attr('bonus', 1.0); Auditor().check(pool.collect(5), 5, 1, 1.0)"))


def test_a_constructor_that_always_dies_leaves_no_process(nb):
    nb.run("make().close()")
    before = nb.descendants()
    cell = nb.execute("make(lambda: os._exit(3))")
    assert cell.error == "WorkerDied"
    assert "exited with code 3" in cell.message
    until_ended(set(nb.descendants()) - set(before))


@pytest.mark.parametrize(("fault", "line"), [("hang", "time.sleep(3600)"), ("hang in C", "PyDLL(None).sleep(3600)")])
def test_a_step_that_never_returns_times_out_with_its_line(nb, fault, line):
    nb.run(f"pool = make(timeout=1.5); pool.collect(1); set_trap(TRAP, {fault!r})")
    workers = processes(nb.value("pids(pool)"))
    cell = nb.execute("pool.collect(30)")
    assert cell.error == "WorkerTimeout"
    assert re.search(rf"Cell In\[\d+\], line \d+, in misbehave\n.*{re.escape(line)}", cell.message)
    until_ended([workers[int(re.match(r"worker (\d)", cell.message)[1])]])
    assert not warnings_in(nb.run("Auditor().check(pool.collect(30), 30, 1)"))
    assert nb.value("restarts(pool)") == 1


def test_the_timeout_is_for_one_step_and_not_for_the_call_or_the_constructor(notebook):
    notebook.run("pool = make(lambda: time.sleep(2) or Ledger(), num_envs=2, timeout=1); pool.set_attr('pause', 0.1)")
    assert not warnings_in(notebook.run("Auditor().check(pool.collect(20), 20, 1)"))


def test_a_stopped_worker_times_out_and_a_stream_reports_it(nb):
    nb.run("pool = make(timeout=1)")
    cell = nb.execute("""
for count, batch in enumerate(pool.stream(10)):
    if not count: os.kill(pids(pool)[0], signal.SIGSTOP)
""")
    assert cell.error == "WorkerTimeout"
    nb.run("Auditor().check(pool.collect(5), 5, 1)")


def test_a_death_is_noticed_although_the_workers_child_holds_its_connection(nb):
    nb.run("""
class Forks(Ledger):
    def step(self, action):
        if self.bonus and not os.path.exists("go"):
            if not (child := ctypes.PyDLL(None).fork()):  # As C would, with none of Python's fork handlers.
                os.setsid(); time.sleep(100); os._exit(0)
            Path("go").write_text(str(child))
            until(lambda: os.getpgid(child) == child)
            os._exit(7)
        return super().step(action)
pool = make(Forks, num_workers=1); pool.set_attr("bonus", 1.0)
""")
    try:
        assert len(warnings_in(nb.run("Auditor().check(pool.collect(5), 5, 1, 1.0)", timeout=50))) == 1
    finally:
        # The child may have been ended already, and its id given to another process.
        nb.execute("if (left := psutil.Process(int(Path('go').read_text()))).cwd() == os.getcwd(): left.kill()")


def test_a_child_that_an_env_forks_can_not_answer_for_the_worker(nb):
    nb.run("""
class Forks(Ledger):
    def step(self, action):
        if not (child := os.fork()):
            sys.exit()
        os.waitpid(child, 0)
        return super().step(action)
pool, auditor = make(Forks, num_envs=2), Auditor()
for _ in range(2): auditor.check(pool.collect(2), 2, 1)
""")


def test_a_child_that_is_forked_in_the_middle_of_a_heartbeat_does_not_hang():
    script = """
import os, signal
from nbrollout.worker.output import PacketSender
sender = PacketSender(lambda packet: os._exit(7))
with sender._lock:
    if not (child := os.fork()):
        signal.alarm(5)
        sender.send(None)
os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) % 256)
"""
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 7


LEAKY = """
class Leaky(Ledger):
    hoard = None
    def step(self, action):
        self.hoard = [self.hoard, np.ones(1 << 20, np.uint8)]
        time.sleep(0.002)
        return super().step(action)
"""


def test_a_leak_past_memory_limit_is_recycled_between_calls(nb):
    nb.run(LEAKY + "pool, auditor = make(Leaky, num_envs=1, memory_limit='300MB'), Auditor()")
    (warning,) = warnings_in(nb.run("while not restarts(pool): auditor.check(pool.collect(30), 30, 1)"))
    assert "over the memory_limit of 300 MiB" in warning


def test_a_leak_inside_one_call_is_ended_with_the_figures(nb):
    nb.run(LEAKY + "pool = make(Leaky, num_envs=1, memory_limit='200MB')")
    cell = nb.execute("pool.collect(2000)")
    assert cell.error == "WorkerDied"
    assert re.search(r"it used [\d.]+ [MG]iB of memory, twice the memory_limit of 200 MiB", cell.message)
    nb.run("Auditor().check(pool.collect(5), 5, 1)")


def test_a_leak_toward_the_hubs_limit_is_recycled_or_ended(nb):
    nb.run(LEAKY + "pool, auditor = make(Leaky, num_envs=1), Auditor(); pool.collect(1); pool.reset(); time.sleep(0.5)")
    try:
        # The fork server counts too, once it has been found and measured.
        nb.run("""
import psutil
from nbrollout.runtime.child_memory import children
used = sum(each.memory_full_info().pss for each in psutil.Process().children(True))
while children.total() < used - (30 << 20): time.sleep(0.1)
os.environ["MEM_LIMIT"] = str(pool.history()[-1]["kernel_bytes"] + children.total() + (500 << 20))
""")
        # The pause makes the leak slow enough that memory is seen to be short before it is gone.
        leak = "while not restarts(pool): auditor.check(pool.collect(5), 5, 1); time.sleep(0.05)"
        (warning,) = warnings_in(nb.run(leak))
        assert "while memory ran short" in warning
        cell = nb.execute("pool.collect(2000)")
    finally:
        nb.run("del os.environ['MEM_LIMIT']")
    assert cell.error == "WorkerDied"
    assert "to protect the kernel" in cell.message
    assert "(MEM_LIMIT)" in cell.message


def test_prints_and_warnings_show_in_the_cell_with_their_worker(nb):
    nb.run("""
class Talks(Ledger):
    def step(self, action):
        print("hello", os.getpid())
        warnings.warn("mind the gap")
        return super().step(action)
pool = make(Talks, num_envs=2)
""")
    shown = nb.run("pool.collect(1)").stdout
    for index, pid in enumerate(nb.value("pids(pool)")):
        assert f"[worker {index}] hello {pid}\n" in shown
        assert re.search(rf"\[worker {index}\] .*UserWarning: mind the gap", shown)


@pytest.mark.parametrize(
    "flood", ["for n in range(10**6): print(n)", "for n in range(1000): os.write(1, b'x\\n' * 1000)"]
)
def test_a_million_lines_are_cut_short_and_counted(notebook, flood):
    notebook.run(f"class Floods(Ledger):\n def flood(self):\n  {flood}\npool = make(Floods, num_envs=1)")
    cells = [
        notebook.run("pool.call('flood');"),
        notebook.run("time.sleep(0.5); Auditor().check(pool.collect(5), 5, 1)"),
    ]
    shown = "".join(cell.stdout for cell in cells)
    left_out = sum(int(count.replace(",", "")) for count in re.findall(r"([\d,]+) more lines", shown))
    assert 100 < shown.count("[worker 0]") < 3000
    assert shown.count("[worker 0]") + left_out == 10**6


def test_markup_in_an_exception_is_shown_as_text(nb):
    nb.run("""
class Hostile(Ledger):
    def step(self, action):
        print("<img src=x onerror=alert(2)>")
        raise ValueError("<img src=x onerror=alert(1)>")
pool = make(Hostile)
""")
    cells = [nb.run("pool"), nb.execute("pool.collect(1)"), nb.run("pool")]
    assert "<img src=x onerror=alert(1)>" in cells[1].message
    drawn = [m["content"].get("data", {}) for cell in cells for m in cell.messages]
    html = "".join(str(data.get("text/html", "")) + str(data.get("state", "")) for data in drawn)
    assert "&lt;img src=x onerror=alert(1)&gt;" in html
    assert "<img src=x" not in html
