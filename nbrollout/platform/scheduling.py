"""Tells the operating system when a worker should run, and on which CPU."""

import contextlib
import functools
import os
import sys
from collections.abc import Collection


def yield_to_waker() -> None:
    """Asks Linux not to give this process the CPU of one that wakes it, which may still have other workers to wake."""
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def lower_priority() -> None:
    """Has this process give way to others when the CPUs are busy, without being starved by them."""
    with contextlib.suppress(OSError):
        if sys.platform == "win32":
            import psutil

            psutil.Process().nice(psutil.BELOW_NORMAL_PRIORITY_CLASS)
        else:
            os.nice(5)


def give_way() -> None:
    """Lets whatever else is waiting for this CPU run."""
    if sys.platform != "win32":
        os.sched_yield()


def one_free_cpu_each(workers: int) -> list[int] | None:
    """On Linux, this thread's CPUs, if there are just as many as `workers` and nothing else on the machine is running.

    A worker that is held to a busy CPU would wait there for milliseconds. With CPUs to spare, the system knows better
    which to leave out, since some share a core or are slower.
    """
    if sys.platform != "linux":
        return None
    try:
        cpus = os.sched_getaffinity(0)
        return sorted(cpus) if 1 < workers == len(cpus) and running_threads() == 1 else None
    except (OSError, IndexError):  # A sandbox may refuse the count of threads, or leave it empty.
        return None


def running_threads() -> int:
    """How many threads of a Linux machine have a CPU or are waiting for one, the caller included."""
    if sys.platform != "linux":
        raise OSError("This system doesn't count its running threads.")
    # The file reads like "0.61 0.52 0.40 1/203 4711", in which the 1 is the count.
    return int(os.pread(_load_file(), 128, 0).partition(b"/")[0].split()[-1])


@functools.cache
def _load_file() -> int:
    """It stays open, since opening it would take longer than reading it."""
    return os.open("/proc/loadavg", os.O_RDONLY)


def cpus_of(pid: int) -> tuple[int, ...]:
    """The CPUs that the main thread of a process may use. There are none except on Linux, or if it has ended."""
    if sys.platform != "linux":
        return ()
    try:
        return tuple(os.sched_getaffinity(pid))
    except OSError:
        return ()


def set_cpus(cpus: Collection[int], pid: int = 0) -> None:
    """Sets the CPUs of this thread, or of the main thread of a process, if the system allows it."""
    if sys.platform != "linux":
        return
    try:
        os.sched_setaffinity(pid, cpus)
    except OSError:
        return
