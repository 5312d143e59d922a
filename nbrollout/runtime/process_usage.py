"""Reads a process's memory and CPU time cheaply enough to do so many times a second."""

import contextlib
from time import monotonic
from typing import NamedTuple

import psutil


class Usage(NamedTuple):
    """A process's current memory, and the CPU time that it has used so far."""

    memory_bytes: int = 0
    cpu_seconds: float = 0.0


class ProcessUsage:
    """Measures one process, up to many times a second.

    On Linux, memory is the proportional set size (PSS), in which a page that n processes share counts 1/n for each.
    Elsewhere it is the resident size.
    """

    def __init__(self, pid: int) -> None:
        self._process: psutil.Process | None = None
        with contextlib.suppress(psutil.Error):
            self._process = psutil.Process(pid)
        self._shared_bytes = 0
        self._resident = 0
        self._next_full_read = 0.0

    def read(self) -> Usage:
        if self._process is None:
            return Usage()
        try:
            resident = self._process.memory_info().rss
            times = self._process.cpu_times()
            # The last measure of the shared part is out of date once the resident size has changed by a quarter.
            moved = abs(resident - self._resident) > self._resident // 4
            if psutil.LINUX and (moved or monotonic() >= self._next_full_read):
                self._read_pss(self._process, resident)
        except psutil.Error:
            return Usage()
        return Usage(max(resident - self._shared_bytes, 0), times.user + times.system)

    def _read_pss(self, process: psutil.Process, resident: int) -> None:
        """Measures how much of the resident size is shared. This walks every page, so it is done only now and then."""
        began = monotonic()
        with contextlib.suppress(psutil.AccessDenied):
            full = process.memory_full_info()
            self._shared_bytes = full.rss - getattr(full, "pss", full.rss)
        self._resident = resident
        # Waiting 1000 times as long as the read took keeps its cost to about 0.1% of a core.
        self._next_full_read = began + min(max(2.0, 1000 * (monotonic() - began)), 30.0)
