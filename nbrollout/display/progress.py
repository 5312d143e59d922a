"""Shows a progress bar, in a cell or a terminal, for a call that turns out to be long."""

import sys
import threading
import time
from collections.abc import Callable
from functools import cache
from typing import Any

from nbrollout.core.status import CallStatus, State, StatusReport
from nbrollout.display import ageing, assets
from nbrollout.display.charts import PALETTE, PICTURE_WIDTH
from nbrollout.display.markup import literal, printable
from nbrollout.display.outputs import CellOutput
from nbrollout.display.text import duration, number
from nbrollout.platform import cells
from nbrollout.platform.ipython import kernel_shell
from nbrollout.platform.rate_limit import RateLimiter

DELAY_SECONDS = 2.0
"""Seconds that a call may last before it gets a bar."""
FIRST_MOVE_SECONDS = 8.0
"""Seconds after which a cell's bar first moves to a new output."""


class ProgressBar:
    """Shows a bar once the current call has lasted `DELAY_SECONDS`, and updates it on each tick."""

    def __init__(self, report: Callable[[], StatusReport]) -> None:
        self._report = report
        self._bar: _CellBar | _TerminalBar | None = None
        self._number = -1
        self._limiter = RateLimiter(per_second=1 / ageing.FRAME_SECONDS)

    def tick(self) -> None:
        if not self._limiter.allows():
            return
        report = self._report()
        call = report.call
        if call is None or call.number != self._number:
            self.close()
        if call is None or call.seconds < DELAY_SECONDS:
            return
        if self._bar is None:
            self._number = call.number
            self._bar = _TerminalBar(call) if kernel_shell() is None else _cell_bar
        self._bar.draw(call, is_stalled=any(worker.state == State.STALLED for worker in report.workers))

    def close(self) -> None:
        bar = self._bar
        self._bar = None
        if bar is not None:
            bar.close()


class _TerminalBar:
    """A tqdm bar on standard error, which is wiped when it closes."""

    def __init__(self, call: CallStatus) -> None:
        options = {"file": sys.stderr, "leave": False, "delay": DELAY_SECONDS}
        self._bar = open_bar(call.name, call.total, f" {call.unit}", call.seconds, **options)

    def draw(self, call: CallStatus, *, is_stalled: bool = False) -> None:
        self._bar.total = call.total
        self._bar.n = call.done
        self._bar.bar_format = "{l_bar}{bar}| {n_fmt}/{total_fmt} [{elapsed}, stalled]" if is_stalled else None
        self._bar.refresh()

    def close(self) -> None:
        self._bar.close()


class _CellBar:
    """The bar of the running cell, as HTML. Text on standard error would leave a red strip behind.

    A cell's calls share one output, since an output can be emptied but not removed. The kernel isn't told when the user
    clears it, so the bar moves to a new output now and then: at doubling intervals, which leaves few empty ones.
    """

    def __init__(self) -> None:
        self._output: CellOutput | None = None
        self._run_id: str | None = None
        self._moves_at = 0.0
        self._interval = 0.0

    def draw(self, call: CallStatus, *, is_stalled: bool = False) -> None:
        now = time.monotonic()
        run_id = cells.clock.run_id
        if run_id != self._run_id or now >= self._moves_at or self._output is None:
            self.close()
            self._interval = 2 * self._interval if run_id == self._run_id and self._output else FIRST_MOVE_SECONDS
            self._output = CellOutput(kernel_shell(), style=assets.style_html())
            self._run_id = run_id
            self._moves_at = now + self._interval
        amount = f"{call.done:,} of {call.total:,}" if call.total else f"{call.done:,}"
        text = f"{call.name} · {amount} {call.unit} · {duration(call.seconds)}"
        outlook = "<b>stalled</b>" if is_stalled else literal(_outlook(call))
        bar = bar_html(call.done / call.total if call.total else 0)
        frame = ageing.live_frame(bar + status_line_html(text, ageing.status_html(outlook, time.time())))
        html = f'<div class="nbr-saved nbr-progress" style="max-width:{PICTURE_WIDTH}px;padding-top:6px">{frame}</div>'
        self._output.send(html, printable(text))

    def close(self) -> None:
        if self._output is not None:
            self._output.send("", "")


_cell_bar = _CellBar()


def _outlook(call: CallStatus) -> str:
    phrases = [f"{number(call.done / call.seconds)} {call.unit}/s"] if call.done else []
    if call.total and 0 < call.done < call.total:
        phrases.append(f"about {duration(call.seconds * (call.total - call.done) / call.done)} to go")
    return " · ".join(phrases)


def bar_html(share: float) -> str:
    return (
        '<div class="nbr-fades" style="height:4px;background-color:rgba(128,128,128,0.25)">'
        f'<div style="height:4px;width:{100 * min(max(share, 0), 1):.0f}%;background-color:{PALETTE[0]}"></div></div>'
    )


def status_line_html(text: str, corner_html: str) -> str:
    """Returns the line under a bar."""
    return (
        '<div style="display:flex;flex-wrap:wrap;justify-content:space-between;column-gap:12px;padding:4px 0 6px 0;'
        f'font-size:12px"><div>{literal(text)}</div><div>{corner_html}</div></div>'
    )


def open_bar(title: str, total: int | None, unit: str, elapsed: float, **options: Any) -> Any:
    """Opens a tqdm bar for work that began `elapsed` seconds ago. Its clock and rate are those of the whole work."""
    is_large = (total or 0) >= 10_000
    bar = bar_class()(desc=title, total=total, unit=unit, unit_scale=is_large, dynamic_ncols=True, **options)
    if not bar.disable:
        bar.start_t -= elapsed
    return bar


@cache
def bar_class() -> Any:
    from tqdm import tqdm

    class Bar(tqdm):
        monitor_interval = 0

    # tqdm's default lock is a multiprocessing one, which fixes the start method and may start a tracker process.
    Bar.set_lock(threading.RLock())
    return Bar
