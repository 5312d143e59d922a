"""Kills the processes that a worker started outside its own process group.

Simulators' launchers often start such processes. Killing the worker's group misses them, and once the worker is dead
nothing shows whose they were. So they are looked for while it lives, and each group gets a pipe from
`system.kill_on_close`, which kills it even if the notebook itself is killed.
"""

import contextlib
import threading
from io import FileIO
from time import monotonic, thread_time

from nbrollout.platform import system

_SCAN_SECONDS = 0.3
"""The shortest pause between two scans. A group that is made after the last scan of a worker's life is missed."""
_MAX_GROUPS = 64
"""The number of groups is limited because each takes two of the notebook's file descriptors."""


class OrphanTracker:
    """The process groups that one worker's descendants have made, all of which `close` kills."""

    def __init__(self, worker: int) -> None:
        self._worker = worker
        self._worker_started = system.start_time(worker)
        self._kill_pipes: dict[int, list[FileIO]] = {}
        self._leaders_started: dict[int, float | None] = {}
        self._lock = threading.RLock()
        self._due = 0.0
        self._closed = False

    def scan(self, *, now: bool = False) -> None:
        """Looks for new groups. Unless `now` is true, it skips most calls, so that scanning takes little CPU."""
        if not now and monotonic() < self._due:
            return
        began = thread_time()
        with self._lock, contextlib.suppress(OSError):
            if self._closed:
                return
            for group in [group for group in self._kill_pipes if not system.group_exists(group)]:
                self._close_pipe(group)
            groups = system.groups_below(self._worker) - self._kill_pipes.keys()
            if groups and system.start_time(self._worker) != self._worker_started:
                return  # The worker has died, so these may be the children of a stranger that has its id.
            for group in groups:
                if len(self._kill_pipes) < _MAX_GROUPS:
                    self._leaders_started[group] = system.start_time(group)
                    self._kill_pipes[group] = system.kill_on_close(group)
        # Waiting 500 times as long as the scan took keeps its cost to about 0.2% of a core.
        self._due = monotonic() + min(max(_SCAN_SECONDS, 500 * (thread_time() - began)), 5.0)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for group in list(self._kill_pipes):
                system.kill_group(group, self._leaders_started[group])
                self._close_pipe(group)

    def _close_pipe(self, group: int) -> None:
        self._leaders_started.pop(group, None)
        for end in self._kill_pipes.pop(group, ()):
            end.close()
