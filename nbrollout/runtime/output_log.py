"""Collects what workers print: for the dashboard, and to echo in the cell at a bounded rate."""

import contextlib
import re
import sys
from collections import deque

from nbrollout.platform.rate_limit import RateLimiter

_SIMULATOR_BANNERS = r"A\.L\.E: Arcade|\[Powered by Stella\]"
"""Matches the lines that simulators print as they load, which are not shown."""

# An env that prints at every step would freeze the browser, so the lines that are echoed are limited.
_BURST = 200
_LINES_PER_SECOND = 20
_STARTUP_NOISE = re.compile(
    r"[IWE]\d{4} [\d:.]+ +\d+ |WARNING: All log messages before absl|INFO: Created TensorFlow Lite"
    rf"|To enable the following instructions|{_SIMULATOR_BANNERS}|\s*$"
)


def is_startup_noise(line: str) -> bool:
    """Returns whether this is a line that a native library prints only to say that it has loaded."""
    return _STARTUP_NOISE.match(line) is not None


class OutputLog:
    """The latest lines that a set of workers printed, and the lines that are still to be echoed in the cell."""

    def __init__(self) -> None:
        self.recent: deque[tuple[int, str]] = deque(maxlen=200)
        self.unshown: deque[str] = deque()
        self.echoes = True
        """Whether lines are also printed in the cell."""
        self._skipped = 0
        self._limiter = RateLimiter(_LINES_PER_SECOND, _BURST)

    def add(self, worker: int, line: str, *, skipped: int = 0) -> None:
        """Records a line, from any thread. `skipped` is how many lines the worker itself dropped before it."""
        self.recent.append((worker, line))
        if not self.echoes:
            return
        self._skipped += skipped
        if len(self.unshown) < _BURST and self._limiter.allows():
            self.unshown.append(f"[worker {worker}] {line}\n")
        else:
            self._skipped += 1

    def show(self, *, last: bool = False) -> None:
        """Prints the waiting lines, and with `last` also how many were dropped.

        Call it from the cell's own thread: what a background thread prints can end up under another cell.
        """
        lines = []
        while self.unshown:
            with contextlib.suppress(IndexError):  # Another thread that closes the pool may have taken the line.
                lines.append(self.unshown.popleft())
        if self._skipped and (last or self._skipped > 100_000):
            lines.append(f"[nbrollout] {self._skipped:,} more lines from workers were not shown\n")
            self._skipped = 0
        if lines and sys.stdout is not None:
            with contextlib.suppress(OSError, ValueError):
                sys.stdout.write("".join(lines))
