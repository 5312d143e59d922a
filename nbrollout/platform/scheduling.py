"""Tells the operating system when a worker should run, and on which CPU."""

import contextlib
import io
import os
import sys
from collections.abc import Collection

_LOAD_PATH = "/proc/loadavg"
"""It reads like "0.61 0.52 0.40 1/203 4711". The 1 counts the machine's running threads, the reader included."""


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


class FreeCpus:
    """Finds out whether each of so many workers could have a CPU to itself right now."""

    def __init__(self, workers: int) -> None:
        self._workers = workers
        self._load_file: io.FileIO | None = None
        """It stays open, since opening it would take longer than reading it."""

    def one_each(self) -> list[int] | None:
        """On Linux, this thread's CPUs, if there are just as many as workers and nothing else is running.

        A worker that is held to a busy CPU would wait there for milliseconds. With CPUs to spare, the system knows
        better which to leave out, since some share a core or are slower.
        """
        cpus = cpus_of(0)
        if sys.platform != "linux" or not 1 < self._workers == len(cpus):
            return None
        try:
            self._load_file = self._load_file or io.FileIO(_LOAD_PATH)
            load = os.pread(self._load_file.fileno(), 128, 0)
        except (OSError, ValueError):  # A sandbox may refuse the file, and another thread may have closed it.
            return None
        return sorted(cpus) if b" 1/" in load else None

    def close(self) -> None:
        if self._load_file is not None:
            self._load_file.close()


def cpus_of(pid: int) -> tuple[int, ...]:
    """The CPUs of a process's main thread, or for 0 this thread's. There are none off Linux, or if it has ended."""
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
