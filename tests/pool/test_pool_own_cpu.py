"""`collect` may wake each worker on a CPU of its own. That must never limit where the user's code runs."""

import contextlib
import os
import subprocess
import sys
import time

import gymnasium as gym
import pytest
from pool_envs import contents, same
from support.marks import linux_only

import nbrollout as nbr
from nbrollout.core import shortcuts
from nbrollout.platform import scheduling
from nbrollout.worker import protocol

pytestmark = linux_only


class TellsItsCpus(gym.Wrapper):
    def __init__(self, only=None):
        super().__init__(gym.make("CartPole-v1"))
        if only is not None:
            os.sched_setaffinity(0, {only})

    def step(self, action):
        *outcome, _ = self.env.step(action)
        return *outcome, {"cpus": sorted(os.sched_getaffinity(0))}


@pytest.fixture
def cpus():
    """Two CPUs, to which this test and its workers keep."""
    usual = os.sched_getaffinity(0)
    if len(usual) < 2:
        pytest.skip("needs two CPUs")
    two = sorted(usual)[-2:]
    os.sched_setaffinity(0, two)
    yield two
    os.sched_setaffinity(0, usual)


@pytest.fixture
def idle_machine(monkeypatch, tmp_path):
    """Other tests run at the same time, so the real machine is seldom idle. It gives the file that says otherwise."""
    path = tmp_path / "loadavg"
    path.write_text("0.61 0.52 0.40 1/203 4711\n")
    monkeypatch.setattr(scheduling, "_LOAD_PATH", path)
    return path


def one_free_cpu_each(workers):
    with contextlib.closing(scheduling.FreeCpus(workers)) as free:
        return free.one_each()


def cpus_of_steps(batch):
    return {tuple(info["cpus"]) for row in batch.infos for info in row}


def cpus_of_workers(pool):
    return [sorted(os.sched_getaffinity(worker.pid)) for worker in pool.workers]


def wait_until_readers_are_on(pool, *cpus):
    """The threads that read the workers' replies move only after they have passed one on."""
    threads = [slot.worker.link._reader.native_id for slot in pool._supervisor._slots]
    deadline = time.monotonic() + 20
    while [sorted(os.sched_getaffinity(thread)) for thread in threads] != list(cpus):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_worker_is_held_to_its_cpu_only_as_it_is_woken_and_gives_the_same_data(cpus, idle_machine, monkeypatch):
    at_sending = []
    write = protocol.write

    def watched_write(connection, packet):
        at_sending.append(cpus_of_workers(pool)[len(at_sending) % 2])
        write(connection, packet)

    with nbr.RolloutPool(TellsItsCpus, num_envs=2, num_workers=2, seed=0) as pool:
        batches = []
        with monkeypatch.context() as patch:
            patch.setattr(protocol, "write", watched_write)
            for _ in range(3):
                batches.append(pool.collect(20))
                assert cpus_of_steps(batches[-1]) == {tuple(cpus)}
                assert cpus_of_workers(pool) == [cpus, cpus]
                assert os.sched_getaffinity(0) == set(cpus)
        assert at_sending == [cpus[:1], cpus[1:]] * 3
        wait_until_readers_are_on(pool, cpus[:1], cpus[1:])

        monkeypatch.setattr(shortcuts.OWN_CPU, "is_on", False)
        pool.reset(seed=0)
        for batch in batches:
            assert same(contents(pool.collect(20)), contents(batch))
        wait_until_readers_are_on(pool, cpus, cpus)


@pytest.mark.parametrize("was_sent", [False, True])
def test_a_stop_while_a_worker_is_held_leaves_it_all_of_its_cpus(cpus, idle_machine, monkeypatch, was_sent):
    write = protocol.write

    def stopped_write(connection, packet):
        monkeypatch.setattr(protocol, "write", write)
        if was_sent:
            write(connection, packet)
        raise KeyboardInterrupt

    with nbr.RolloutPool(TellsItsCpus, num_envs=2, num_workers=2) as pool:
        monkeypatch.setattr(protocol, "write", stopped_write)
        with pytest.raises(KeyboardInterrupt):
            pool.collect(2)
        assert cpus_of_steps(pool.collect(2)) == {tuple(cpus)}
        assert cpus_of_workers(pool) == [cpus, cpus]


def test_cpus_that_the_user_has_chosen_for_a_worker_are_kept(cpus, idle_machine):
    with nbr.RolloutPool(lambda: TellsItsCpus(only=cpus[1]), num_envs=2, num_workers=2) as pool:
        for _ in range(3):
            assert cpus_of_steps(pool.collect(2)) == {(cpus[1],)}

    with nbr.RolloutPool(TellsItsCpus, num_envs=2, num_workers=2) as pool:
        pool.collect(2)
        for cpu in cpus:
            for worker in pool.workers:
                os.sched_setaffinity(worker.pid, {cpu})
            for _ in range(2):
                assert cpus_of_steps(pool.collect(2)) == {(cpu,)}


def test_a_stream_holds_no_worker_since_the_caller_needs_a_cpu_meanwhile(cpus, idle_machine):
    with nbr.RolloutPool("CartPole-v1", num_envs=2, num_workers=2) as pool:
        before = shortcuts.OWN_CPU.uses
        for _ in zip(range(3), pool.stream(2)):
            pass
        assert shortcuts.OWN_CPU.uses == before
        pool.collect(2)
        assert shortcuts.OWN_CPU.uses == before + 1


def test_cpus_are_handed_out_only_if_there_is_just_one_for_each_worker(cpus, idle_machine):
    assert [one_free_cpu_each(workers) for workers in (1, 2, 3)] == [None, cpus, None]


def test_no_cpu_is_free_while_another_program_runs(cpus):
    command = [sys.executable, "-uc", "print()\nwhile True: pass"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as busy:
        try:
            busy.stdout.readline()
            assert not any(one_free_cpu_each(2) for _ in range(100))
        finally:
            busy.kill()


@pytest.mark.parametrize(
    ("text", "is_free"),
    [
        ("3.61 2.52 9.40 1/203 4711\n", True),
        ("1.00 1.00 1.00 11/203 1\n", False),
        ("0.00 0.00 0.00 0/0 0\n", False),  # This is what gVisor's sandbox always says.
        ("", False),  # Containers hide a file by putting /dev/null in its place.
    ],
)
def test_the_machine_is_idle_only_if_linux_counts_one_running_thread(cpus, idle_machine, text, is_free):
    idle_machine.write_text(text)
    assert one_free_cpu_each(2) == (cpus if is_free else None)


def test_a_pool_works_where_the_load_can_not_be_read(cpus, idle_machine):
    idle_machine.unlink()
    assert one_free_cpu_each(2) is None
    with nbr.RolloutPool(TellsItsCpus, num_envs=2, num_workers=2) as pool:
        assert cpus_of_steps(pool.collect(2)) == {tuple(cpus)}
