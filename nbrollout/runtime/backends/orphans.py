"""Ends the processes that a worker started in sessions or groups of their own, as simulators' launchers often do.

Killing the worker's group misses them, and once the worker is dead nothing shows whose they were. So they are looked
for while it lives, and each gets a tripwire, which goes off even if this process is killed.
"""

import contextlib
import threading
from time import monotonic, thread_time
from typing import Any

from nbrollout.platform import system

_SURVEY_SECONDS = 0.3
_MOST_GROUPS = 64
"""A tripwire takes two descriptors."""


class OrphanTracker:
    def __init__(self, worker: int) -> None:
        self._worker = worker
        self._tripwires: dict[int, list[Any]] = {}
        self._lock = threading.RLock()
        self._due, self._closed = 0.0, False

    def survey(self, *, now: bool = False) -> None:
        if not now and monotonic() < self._due:
            return
        began = thread_time()
        with self._lock, contextlib.suppress(OSError):
            if self._closed:
                return
            for group in [group for group in self._tripwires if not system.group_exists(group)]:
                self._trip(group)
            for group in system.groups_below(self._worker) - self._tripwires.keys():
                if len(self._tripwires) < _MOST_GROUPS:
                    self._tripwires[group] = system.kill_on_close(group)
        self._due = monotonic() + min(max(_SURVEY_SECONDS, 500 * (thread_time() - began)), 5.0)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for group in list(self._tripwires):
                system.kill_group(group)
                self._trip(group)

    def _trip(self, group: int) -> None:
        for end in self._tripwires.pop(group, ()):
            end.close()
