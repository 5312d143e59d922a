"""Tells the operating system when a worker should run, and on which CPU."""

import contextlib
import functools
import os
import sys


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


class CpuHold:
    """Holds the thread that uses it to one of its CPUs, so that it wakes there. It does nothing except on Linux."""

    def __init__(self) -> None:
        self._cpu: int | None = None
        self._usual: set[int] = set()

    def move_to(self, cpu: int | None) -> None:
        """With None, or with a CPU that the thread may not use, it has all of its usual ones."""
        if cpu == self._cpu or sys.platform != "linux":
            return
        with contextlib.suppress(OSError):
            present = os.sched_getaffinity(0)
            if present != {self._cpu}:  # It isn't held, or `taskset` or the like has given it others meanwhile.
                self._usual = present
            os.sched_setaffinity(0, {cpu} if cpu in self._usual else self._usual)
            self._cpu = cpu
