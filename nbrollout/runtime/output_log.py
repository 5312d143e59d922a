"""What workers printed: kept for the dashboard and for errors, and echoed to the cell at a bounded rate."""

import contextlib
import re
import sys
from collections import deque

from nbrollout.platform.rate_limit import RateLimiter

_BURST, _LINES_PER_SECOND = 200, 20
_STARTUP_NOISE = re.compile(
    r"[IWE]\d{4} [\d:.]+ +\d+ |WARNING: All log messages before absl|INFO: Created TensorFlow Lite"
    r"|To enable the following instructions|A\.L\.E: Arcade|\[Powered by Stella\]|\s*$"
)


def is_startup_noise(line: str) -> bool:
    """Whether native code printed this only to say that it has loaded."""
    return _STARTUP_NOISE.match(line) is not None


class OutputLog:
    def __init__(self) -> None:
        self.recent: deque[tuple[int, str]] = deque(maxlen=200)
        self.unshown: deque[str] = deque()
        self._skipped = 0
        self._limiter = RateLimiter(_LINES_PER_SECOND, _BURST)

    def add(self, worker: int, line: str, *, skipped: int = 0) -> None:
        self.recent.append((worker, line))
        self._skipped += skipped
        if len(self.unshown) < _BURST and self._limiter.allows():
            self.unshown.append(f"[worker {worker}] {line}\n")
        else:
            self._skipped += 1

    def show(self, *, last: bool = False) -> None:
        """Prints from the caller's thread, which is how a line finds the right cell."""
        lines = []
        with contextlib.suppress(IndexError):
            while True:
                lines.append(self.unshown.popleft())
        if self._skipped and (last or self._skipped > 100_000):
            lines.append(f"[nbrollout] {self._skipped:,} more lines from workers were not shown\n")
            self._skipped = 0
        if lines and sys.stdout is not None:
            with contextlib.suppress(OSError, ValueError):
                sys.stdout.write("".join(lines))
