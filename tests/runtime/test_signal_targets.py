"""Nothing that nbrollout didn't start can be signalled. Every call that could send a signal is replaced by a mock."""

import os
import signal
import types
from unittest import mock

import psutil
import pytest
from support.marks import linux_only

from nbrollout.platform import system
from nbrollout.runtime.backends import orphans, spawn
from nbrollout.worker.protocol import Packet, PacketKind

pytestmark = linux_only

# No process has one of these ids, since Linux's end at 2**22.
NOTEBOOK, OUR_GROUP, OUR_SESSION, WORKER, CHILD = range(5_000_000, 5_000_005)


@pytest.fixture
def machine(monkeypatch):
    """Made-up processes, by id: their group, session and start time. `signalled` has each group that was aimed at."""
    machine = types.SimpleNamespace(signalled=[], below={})
    machine.processes = {NOTEBOOK: (OUR_GROUP, OUR_SESSION, 1.0), WORKER: (WORKER, WORKER, 2.0)}

    def setsid():
        machine.processes[NOTEBOOK] = (NOTEBOOK, NOTEBOOK, 1.0)

    fake = mock.Mock(spec=os, devnull=os.devnull, pipe=os.pipe)
    fake.getpid = lambda: NOTEBOOK
    fake.getpgid = lambda pid: machine.processes[pid or NOTEBOOK][0]
    fake.getpgrp = lambda: fake.getpgid(0)
    fake.getsid = lambda pid: machine.processes[pid or NOTEBOOK][1]
    fake.setsid = setsid
    fake.killpg = lambda group, number: number == signal.SIGKILL and machine.signalled.append(group)
    fake.read.side_effect = BlockingIOError
    fake.posix_spawn = lambda *arguments, **options: machine.signalled.append(fake.getpgrp())
    monkeypatch.setattr(system, "os", fake)
    monkeypatch.setattr(system, "_kill_when_other_end_closes", lambda end, group: machine.signalled.append(group))
    monkeypatch.setattr(system, "descendants", lambda pid: machine.below.get(pid, []))
    monkeypatch.setattr(system, "start_time", lambda pid: machine.processes.get(pid, [None])[-1])
    return machine


@pytest.mark.parametrize("group", [-WORKER, -1, 0, 1, OUR_GROUP, OUR_SESSION])
def test_a_group_that_no_worker_can_have_made_is_never_signalled(machine, group):
    system.kill_group(group, None)
    assert system.kill_on_close(group) == []
    assert not system.group_exists(group)
    assert machine.signalled == []


@pytest.mark.parametrize("place", [(0, 0), (1, 1), (OUR_GROUP, OUR_SESSION), (CHILD, OUR_SESSION)])
def test_a_descendant_never_leads_to_a_strangers_group(machine, place):
    machine.processes[CHILD] = (*place, 3.0)
    machine.below[WORKER] = [CHILD]
    tracker = orphans.OrphanTracker(WORKER)
    tracker.scan(now=True)
    tracker.close()
    assert machine.signalled == []


@pytest.mark.parametrize(("leader", "killed"), [("lives", [CHILD]), ("has ended", [CHILD]), ("is a stranger", [])])
def test_a_descendants_group_is_killed_unless_a_stranger_has_got_its_number(machine, leader, killed):
    machine.processes[CHILD] = (CHILD, CHILD, 3.0)
    machine.below[WORKER] = [CHILD]
    tracker = orphans.OrphanTracker(WORKER)
    tracker.scan(now=True)
    assert machine.signalled == [CHILD, CHILD]  # The pipe's two ends, which Linux ties to the group and not its number.
    machine.signalled.clear()
    if leader == "has ended":
        del machine.processes[CHILD]
    elif leader == "is a stranger":
        machine.processes[CHILD] = (CHILD, CHILD, 9.0)
    tracker.close()
    assert machine.signalled == killed


def test_the_children_of_a_stranger_with_a_dead_workers_id_are_left_alone(machine):
    tracker = orphans.OrphanTracker(WORKER)
    machine.processes |= {WORKER: (WORKER, WORKER, 8.0), CHILD: (CHILD, CHILD, 9.0)}
    machine.below[WORKER] = [CHILD]
    tracker.scan(now=True)
    tracker.close()
    assert machine.signalled == []


def test_a_worker_that_takes_itself_for_process_1_does_not_lead_to_all_the_machine(machine, monkeypatch):
    machine.processes |= {1: (1, 1, 0.0), CHILD: (CHILD, CHILD, 3.0)}
    machine.below[1] = [CHILD]
    monkeypatch.setattr(spawn.threads, "start_daemon", mock.Mock())
    monkeypatch.setattr(spawn, "ProcessUsage", mock.Mock())
    link = spawn.ProcessLink(None, mock.Mock())
    link._child = mock.Mock(pid=WORKER)
    link._receive(Packet(PacketKind.READY, 1))
    link._receive(Packet(PacketKind.RESULT, 1))
    link._orphans.close()
    assert machine.signalled == []


@pytest.mark.parametrize("by_signal", [True, False])
def test_a_worker_that_was_started_by_hand_does_not_take_its_callers_group_along(machine, by_signal):
    system.exit_with_children()
    assert machine.signalled == []
    system.die_with_parent(by_signal=by_signal)
    assert machine.signalled == [NOTEBOOK]


def test_start_times_tell_processes_apart():
    ticks = system.start_time(os.getpid())
    assert ticks / os.sysconf("SC_CLK_TCK") == pytest.approx(psutil.Process().create_time() - psutil.boot_time(), abs=2)
    assert system.start_time(CHILD) is None
