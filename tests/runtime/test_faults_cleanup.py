"""Nothing is left behind, and nothing is open to others: kernels that die, cells that are run again."""

import contextlib
import os
import stat
from pathlib import Path

import psutil
import pytest
from fault_tools import LEDGER_CELL, TOOLS_CELL, processes, warnings_in
from support.kernel import IMPORTS, Kernel
from support.marks import linux_only, posix_only
from support.waiting import is_running, patience, until, until_ended

pytestmark = [pytest.mark.slow, pytest.mark.timeout(300), posix_only]

PARENT = """
class Parent(Ledger):
    "Starts a plain child, and one in a session of its own that has a child too."
    def __init__(self):
        super().__init__()
        self.children = [
            subprocess.Popen(["sleep", "200"]),
            subprocess.Popen(["sh", "-c", "sleep 200 & wait"], start_new_session=True),
        ]
    def step(self, action):
        if self.bonus:
            self.children.append(subprocess.Popen(["sleep", "200"], start_new_session=True))
            Path(f"stuck {os.getpid()}").touch()
            misbehave("hang in C")
        return super().step(action)
"""


@linux_only
@pytest.mark.parametrize("end", ["kill", "restart"])
def test_workers_in_native_code_and_their_children_end_with_the_kernel(end):
    segments = set(os.listdir("/dev/shm"))
    with Kernel() as kernel:
        kernel.run(IMPORTS)
        kernel.run(LEDGER_CELL)
        kernel.run(TOOLS_CELL + PARENT)
        kernel.run("""
pools = [make(Parent, num_envs=2, backend=backend) for backend in ("spawn", "forkserver")]
for pool in pools:
    pool.set_attr("bonus", 1.0)
    threading.Thread(target=pool.collect, args=(5,), daemon=True).start()
until(lambda: len(list(Path().glob("stuck *"))) == 4)
if not (bystander := os.fork()):  # The user's own, which must not keep ours alive.
    os.setsid(); time.sleep(200); os._exit(0)
time.sleep(2)
""")
        bystander = psutil.Process(kernel.value("bystander"))
        ours = set(kernel.descendants()) - {bystander}
        segments |= set(os.listdir("/dev/shm")) - {Path(m.path).name for each in ours for m in each.memory_maps()}
        try:
            assert len(ours) == 1 + 4 * 5
            kernel.kill() if end == "kill" else kernel.restart()
            until_ended(ours, patience(3))
        finally:
            for process in filter(is_running, [bystander, *ours]):
                process.kill()
    assert not [name for name in set(os.listdir("/dev/shm")) - segments if "nbr" in name or name.startswith("psm")]


@linux_only
@pytest.mark.parametrize("end", ["pool.close()", "os.kill(pids(pool)[0], 9)"])
def test_a_worker_takes_its_children_with_it(nb, end):
    nb.run(PARENT + "pool = make(Parent, num_envs=1)")
    (worker,) = processes(nb.value("pids(pool)"))
    until(lambda: len(worker.children(recursive=True)) == 3)
    family = [worker, *worker.children(recursive=True)]
    nb.run(end)
    until_ended(family, patience(3))


def test_a_pool_outlives_the_thread_that_made_it(nb):
    nb.run("""
made = []
thread = threading.Thread(target=lambda: made.append(make())); thread.start(); thread.join()
pool = made.pop(); before = pids(pool); time.sleep(0.5)
Auditor().check(pool.collect(5), 5, 1)
assert pids(pool) == before
""")


def test_two_threads_on_one_pool_each_get_their_own_answers(nb):
    nb.run("""
from concurrent.futures import ThreadPoolExecutor
pool = make()
names = lambda seed: [each.observations[0, 0] for each in pool.episodes(5, seed=seed)]
expected = {seed: names(seed) for seed in (3, 4, 5)}
def use(number):
    for _ in range(30):
        batch = pool.collect(number)
        assert len(batch.rewards) == number and names(number) == expected[number] and len(pool.workers) == 2
        check_steps(batch.observations, batch.next_observations, batch.actions, batch.rewards, 1, 0.0)
with ThreadPoolExecutor(3) as threads:
    list(threads.map(use, expected))
    auditor = Auditor()
    for count, batch in zip(range(5), pool.stream(4)):
        assert "A stream is open" in str(threads.submit(pool.collect, 3).exception())
        assert count == 0 or (batch.observations[0] == last)[~batch.first[0]].all()
        last = batch.next_observations[-1]
    pool.set_attr("pause", 0.01)
    waiting = threads.submit(pool.collect, 10_000)
    until(lambda: pool.workers[0].state == "running")
    pool.close()
    assert "closed" in str(waiting.exception(30))
""")


@pytest.mark.parametrize(
    "rest",
    [
        "",
        "pool",
        "display(pool); pool.collect(5);",
        "pool.dashboard",
        "set_trap(TRAP, 'raise'); pool.collect(30)",
        "def train(pool): pool.episodes(1); raise KeyboardInterrupt\ntrain(pool)",
        "pool.itself = pool",
    ],
)
def test_running_a_cell_again_frees_its_old_pool(notebook, rest):
    notebook.execute(f"pool = make(num_envs=1)\n{rest}")
    old = processes(notebook.value("pids(pool)"))
    assert not warnings_in(notebook.run("pool = make(num_envs=1)\npool"))
    until_ended(old)
    assert notebook.value("[worker.state for worker in pool.workers]") == ["idle"]


def test_a_pool_that_only_the_history_holds_rests_and_can_be_taken_up_again(nb):
    cell = nb.run("(lambda pool: print(*pids(pool)) or pool)(make(num_envs=1))")
    workers = processes([int(cell.stdout)])
    number = nb.value("max(Out)")
    until_ended(workers)
    (warning,) = warnings_in(nb.run(f"pool = Out[{number}]; Auditor().check(pool.collect(5), 5, 1)"))
    assert "history" in warning


def test_a_shown_pool_that_a_list_holds_keeps_its_workers(notebook):
    notebook.run("kept = [make(num_envs=1)]; kept[0].collect(1); kept[0]")
    notebook.execute("kept[0].call('missing')")
    assert not notebook.run("pool = kept.pop(); assert not pool.collect(1).first.any()").stderr


def test_pools_that_pile_up_are_pointed_out(notebook):
    assert not warnings_in(notebook.run("pile = [make(num_envs=1) for _ in range(7)]"))
    (warning,) = warnings_in(notebook.run("pile.append(make(num_envs=1))"))
    assert warning.startswith("8 pools are open in this kernel, and their 8 workers take")
    assert not warnings_in(notebook.run("pile[0].collect(1); del pile"))


@linux_only
def test_fifty_dropped_pools_leave_no_process_thread_descriptor_or_segment(nb):
    """The kernel may hold less afterwards: ipykernel keeps a socket for some seconds after a thread that drew ends."""
    nb.run("""
import collections, contextlib
def holdings():
    me = psutil.Process()
    held = [m.path for m in me.memory_maps() if "/dev/shm" in m.path or "memfd" in m.path]
    held += ["process" for _ in me.children(recursive=True)] + [each.name for each in threading.enumerate()]
    for descriptor in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            held.append(os.readlink(descriptor).rstrip("[0123456789]"))
    return collections.Counter(held)
make().collect(1); time.sleep(0.5)
before = holdings()
for number in range(50):
    pool = make(num_envs=1)
    pool.collect(2) if number % 2 else next(pool.stream(2))
del pool
""")
    with contextlib.suppress(AssertionError):
        until(lambda: not nb.value("holdings() - before"), seconds=patience(3))
    assert nb.value("holdings() - before") == {}


@linux_only
def test_images_need_no_shared_memory_and_nobody_can_connect_to_a_worker(nb):
    nb.run("""
class Camera(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 255, (210, 160, 3), np.uint8), gym.spaces.Discrete(2)
    def reset(self, *, seed=None, options=None):
        self.t = 0
        return np.zeros((210, 160, 3), np.uint8), {}
    def step(self, action):
        self.t += 1
        return np.full((210, 160, 3), self.t, np.uint8), 0.0, False, False, {}
sockets = lambda: {each.laddr for each in psutil.net_connections("all") if each.laddr and each.pid == os.getpid()}
before = sockets()
pool = make(Camera, lambda rows: np.zeros(len(rows), int))
images = pool.collect(200).observations
assert images.nbytes > 64 << 20 and (images == np.arange(200, dtype=np.uint8).reshape(-1, 1, 1, 1, 1)).all()
assert sockets() == before
del images
""")
    for process in nb.descendants():
        assert not [
            each for each in psutil.net_connections("all") if each.pid == process.pid and (each.laddr or each.raddr)
        ]
        assert not [each for each in process.memory_maps() if "/dev/shm" in each.path or "SYSV" in each.path]
        for file in Path(f"/proc/{process.pid}/fd").iterdir():
            assert not (stat.S_ISREG(file.stat().st_mode) and file.stat().st_mode & 0o066), file.readlink()


def test_a_process_forked_from_the_kernel_can_not_use_or_close_its_pools(nb):
    nb.run("""
pool = make()
if not (child := os.fork()):
    try:
        pool.collect(1)
    except RuntimeError as error:
        pool.close()
        os._exit(5 if "forked" in str(error) else 1)
    finally:
        os._exit(1)
assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 5
Auditor().check(pool.collect(5), 5, 1)
assert not restarts(pool)
""")
