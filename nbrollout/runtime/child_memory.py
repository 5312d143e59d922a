"""Adds up the memory of all the processes that the kernel has started.

They share one limit with it: the workers of every pool, the fork server, and whatever those or the user have started.
"""

import os
import threading
import weakref
from collections.abc import Callable, Mapping
from time import monotonic, thread_time

from nbrollout.platform import system
from nbrollout.runtime.process_usage import ProcessUsage

# Listing processes is slow, so the pause between two measurements, in seconds, grows with the time that one takes.
_SHARE_OF_A_CORE = 0.003
_SHORTEST_PAUSE = 1.0
_LONGEST_PAUSE = 10.0


class ChildMemory:
    """The memory of this process's descendants. Monitors measure their own workers, and this measures the rest."""

    def __init__(self) -> None:
        self._readers: set[weakref.WeakMethod[Callable[[], Mapping[int, int]]]] = set()
        self._others: dict[int, tuple[ProcessUsage, int]] = {}
        self._due = 0.0
        self._lock = threading.Lock()

    def track(self, bytes_by_pid: Callable[[], Mapping[int, int]]) -> None:
        """Registers a method that returns some workers' memory, for as long as its object lives."""
        self._readers.add(weakref.WeakMethod(bytes_by_pid, self._readers.discard))

    def total(self) -> int:
        """Returns the sum of the latest measurements."""
        workers = self._workers()
        for pid in workers:
            self._others.pop(pid, None)  # A worker that was still starting may have been taken for another process.
        return sum(workers.values()) + sum(size for _, size in self._others.copy().values())

    def measure_if_due(self) -> None:
        """Finds and measures the processes that are not workers, seldom enough to use `_SHARE_OF_A_CORE`."""
        if monotonic() < self._due or not self._lock.acquire(blocking=False):
            return
        try:
            began = thread_time()
            workers = self._workers()
            known = self._others.copy()
            pids = [pid for pid in system.descendants(os.getpid()) if pid not in workers]
            # A new process is first measured in the next round. Until it has loaded its own program it shares this
            # one's memory, which would be counted twice.
            measured = {pid: (known[pid][0], known[pid][0].read().memory_bytes) for pid in pids if pid in known}
            new = {pid: (ProcessUsage(pid), 0) for pid in pids if pid not in known}
            self._others = measured | new
            pause = 0.0 if new else (thread_time() - began) / _SHARE_OF_A_CORE
            self._due = monotonic() + min(max(pause, _SHORTEST_PAUSE), _LONGEST_PAUSE)
        finally:
            self._lock.release()

    def _workers(self) -> dict[int, int]:
        sizes: dict[int, int] = {}
        for reference in self._readers.copy():
            read = reference()
            if read is not None:
                sizes.update(read())
        return sizes


children = ChildMemory()
