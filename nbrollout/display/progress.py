"""A progress bar for a call that turns out to be long."""

import sys
import threading
import time
from collections.abc import Callable
from functools import cache
from typing import Any

from nbrollout.runtime.status import CallStatus, StatusReport

DELAY_SECONDS = 2.0
"""Seconds that a call may last before it gets a bar."""


class ProgressBar:
    def __init__(self, report: Callable[[], StatusReport]) -> None:
        self._report = report
        self._bar: Any = None
        self._number = -1
        self._due = 0.0

    def tick(self) -> None:
        now = time.monotonic()
        if now < self._due:
            return
        self._due = now + 0.25
        call = self._report().call
        if call is None or call.number != self._number:
            self.close()
        if call is None or call.seconds < DELAY_SECONDS:
            return
        bar = self._bar
        if bar is None:
            self._number = call.number
            self._bar = bar = _open(call)
        bar.total, bar.n = call.total, call.done
        bar.refresh()

    def close(self) -> None:
        bar, self._bar = self._bar, None
        if bar is not None:
            bar.close()


def _open(call: CallStatus) -> Any:
    bar = bar_class()(
        desc=call.name,
        total=call.total,
        unit=f" {call.unit}",
        unit_scale=(call.total or 0) >= 10_000,
        file=sys.stderr,
        leave=False,
        dynamic_ncols=True,
        delay=DELAY_SECONDS,
    )
    # The bar is late, and its clock and rate should be those of the whole call.
    if not bar.disable:
        bar.start_t -= max(call.seconds, DELAY_SECONDS)
    return bar


@cache
def bar_class() -> Any:
    # The text bar, in notebooks too: the widget one is "model not found" once the notebook is reopened.
    from tqdm import tqdm

    class Bar(tqdm):
        monitor_interval = 0

    # tqdm's default lock is a multiprocessing one, which fixes the start method and may start a tracker process.
    Bar.set_lock(threading.RLock())
    return Bar
