"""Shows a progress bar, in the notebook or a terminal, for a call that turns out to be long."""

import sys
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

from nbrollout.platform.rate_limit import RateLimiter
from nbrollout.status import StatusReport

DELAY_SECONDS = 2.0
"""Seconds that a call may last before it gets a bar."""


class ProgressBar:
    """Opens a tqdm bar once the current call has lasted `DELAY_SECONDS`, and updates it on each tick."""

    def __init__(self, report: Callable[[], StatusReport]) -> None:
        self._report = report
        self._bar: Any = None
        self._number = -1
        self._limiter = RateLimiter(per_second=4)

    def tick(self) -> None:
        if not self._limiter.allows():
            return
        call = self._report().call
        if call is None or call.number != self._number:
            self.close()
        if call is None or call.seconds < DELAY_SECONDS:
            return
        if (bar := self._bar) is None:
            self._number = call.number
            options = {"file": sys.stderr, "leave": False, "delay": DELAY_SECONDS}
            self._bar = bar = open_bar(call.name, call.total, f" {call.unit}", call.seconds, **options)
        bar.total, bar.n = call.total, call.done
        bar.refresh()

    def close(self) -> None:
        bar, self._bar = self._bar, None
        if bar is not None:
            bar.close()


def open_bar(title: str, total: int | None, unit: str, elapsed: float, **options: Any) -> Any:
    """Opens a tqdm bar for work that began `elapsed` seconds ago. Its clock and rate are those of the whole work."""
    is_large = (total or 0) >= 10_000
    bar = bar_class()(desc=title, total=total, unit=unit, unit_scale=is_large, dynamic_ncols=True, **options)
    if not bar.disable:
        bar.start_t -= elapsed
    return bar


@cache
def bar_class() -> Any:
    # This is tqdm's text bar even in notebooks, because its widget shows "model not found" in a reopened notebook.
    from tqdm import tqdm

    class Bar(tqdm):
        monitor_interval = 0

    # tqdm's default lock is a multiprocessing one, which fixes the start method and may start a tracker process.
    Bar.set_lock(threading.RLock())
    return Bar
