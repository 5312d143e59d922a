"""Decides when the dashboard is redrawn, and sends each frame to the cells and the widget that show it.

    there is work ─────────────────────────▶ live frames, each of which ages by itself unless another follows
    the work or its cell ends, or it closes ─▶ one still picture, with its time

Cells get plain HTML and not the widget, because a notebook that is saved with a widget shows "model not found".

Drawing happens in the caller's thread, on `tick`, since some Jupyter front ends ignore other threads. A background
thread draws when the caller is busy with something else. While the workers are idle, it sends nothing unless their
state changes.
"""

import itertools
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any

from nbrollout.core.status import State, StatusReport
from nbrollout.display import ageing, assets, outputs
from nbrollout.display.dashboard.page import Page
from nbrollout.display.dashboard.series import local_bytes
from nbrollout.display.host import SuppressDrawErrors
from nbrollout.display.text import error_text, workers_text
from nbrollout.platform import cells, threads

if TYPE_CHECKING:
    from nbrollout.display.dashboard.widget import Dashboard

SHARE_OF_A_CORE = 0.015
SHORTEST_PAUSE = ageing.FRAME_SECONDS
MOST_SHOWINGS = 8
_QUICK_SECONDS = 4.0
"""Work that has lasted longer is redrawn half as often, since painting a frame is most of what the browser spends."""
_SETTLING_SECONDS = 3.0
"""For this long after a cell, the memory that it took or freed may still be turning up in the measurements."""
_BUSY = (State.STARTING, State.RESTARTING, State.RUNNING, State.STALLED)


@dataclass(frozen=True)
class _Showing:
    """One place where the dashboard is shown.

    The logs have an output of their own, so that text selected in a traceback stays selected while the figures change.
    """

    figures: outputs.CellOutput
    logs: outputs.CellOutput
    cell_id: str | None
    run_id: str | None


class Renderer:
    """Keeps one dashboard's cell outputs and widget up to date, using at most `SHARE_OF_A_CORE` of a CPU."""

    def __init__(
        self, report: Callable[[], StatusReport], shell: Any, show: Callable[[], None], quietly: SuppressDrawErrors
    ) -> None:
        self._report = report
        self._shell = shell
        self._show = show
        self._suppress_errors = quietly
        # The lock is re-entrant because garbage collection may close the pool in the middle of a redraw.
        self._lock = threading.RLock()
        self._drawing = False
        self._closed = False
        self._has_cell_ended = False
        self._page: Page | None = None
        self._widget: Dashboard | None = None
        self._showings: list[_Showing] = []
        self._refresh_numbers = itertools.count()
        self._newest = -1
        self._cost = 0.0
        self._settled_at = 0.0
        self._at_rest_until = time.monotonic()
        self._due = time.monotonic() + SHORTEST_PAUSE
        self._stop: SimpleQueue[None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="nbrollout_dashboard", daemon=True)
        self._hooks = {"post_run_cell": self._cell_ended} if shell else {}
        for event, hook in self._hooks.items():
            shell.events.register(event, hook)
        self._thread.start()

    @property
    def widget(self) -> "Dashboard":
        """The widget, which is made when it is first asked for."""
        if self._widget is None:
            from nbrollout.display.dashboard.widget import Dashboard

            self._widget = Dashboard(self._show)
            with self._suppress_errors:
                report = self._current_report()
                with self._lock:
                    self._draw(report)
            if self._closed:
                self._widget.release()
        return self._widget

    def show(self) -> None:
        """Adds the dashboard to the running cell's output."""
        report = self._current_report()
        shell = self._shell
        new = _Showing(
            figures=outputs.CellOutput(shell, style=assets.style_html("dashboard.css")),
            logs=outputs.CellOutput(shell),
            cell_id=outputs.cell_id(shell),
            run_id=cells.clock.run_id,
        )
        with self._lock:
            # Running a cell again removes its earlier outputs.
            kept = [s for s in self._showings if not new.cell_id or s.cell_id != new.cell_id or s.run_id == new.run_id]
            self._showings = [*kept, new][-MOST_SHOWINGS:]
            self._draw(report)

    def tick(self) -> None:
        if self._has_cell_ended:
            self._has_cell_ended = False
            # The first redraw is delayed, so that a very short cell doesn't flash from still to live and back.
            self._due = max(self._due, time.monotonic() + SHORTEST_PAUSE / 4)
        if time.monotonic() >= self._due and not self._drawing:
            self._refresh()

    def call_ended(self) -> None:
        if not self._report().closed:
            self.tick()
            return
        try:
            self._refresh()
        finally:
            # If the pool closed in the middle of a redraw, the background thread has to make the last one.
            self._stop.put(None)
            if self._closed:
                threads.join(self._thread, 1.0)

    def _cell_ended(self, *_: Any) -> None:
        self._has_cell_ended = True
        self._settled_at = time.monotonic() + _SETTLING_SECONDS
        with self._suppress_errors:
            self._refresh()

    def _run(self) -> None:
        while not self._closed:
            # This thread wakes a little late, so that the caller's thread draws whenever it is ticking.
            with suppress(Empty):
                self._stop.get(timeout=max(0.0, self._due - time.monotonic()) + 0.15)
                self._due = 0.0
            if time.monotonic() >= self._due:
                with self._suppress_errors:
                    self._refresh()

    def _current_report(self) -> StatusReport:
        """Returns a report that is at rest as soon as the cell has ended, since a headless run is saved right then."""
        report = self._report()
        is_over = self._has_cell_ended and not any(worker.state in _BUSY for worker in report.workers)
        return replace(report, active=False) if is_over else report

    def _refresh(self) -> None:
        """Takes a report, and draws it unless it has nothing new."""
        if self._closed:
            return
        began = time.thread_time()
        self._due = time.monotonic() + self._pause()
        number = next(self._refresh_numbers)
        # The report is taken outside the lock, because the caller of `tick` may hold another lock that it needs.
        report = self._current_report()
        if not report.active:
            self._at_rest_until = time.monotonic()
        with self._lock:
            if self._closed or self._drawing or number < self._newest:
                return
            self._newest = number
            if self._page is None or self._is_news(report, self._page.report):
                # A widget's message must name the cell that is running, or a headless run ignores it. ipykernel 7
                # reads that from context variables, which a background thread lacks.
                cells.clock.context.copy().run(self._draw, report)
                self._cost += (time.thread_time() - began - self._cost) / 4
                self._due = time.monotonic() + self._pause()

    def _is_news(self, report: StatusReport, shown: StatusReport) -> bool:
        if report.active or _change_key(report) != _change_key(shown):
            return True
        # Memory always drifts. It is news only if it has moved far, and while the kernel is being used anyway.
        is_in_use = cells.clock.run_id is not None or time.monotonic() < self._settled_at
        return is_in_use and abs(local_bytes(report) - local_bytes(shown)) > report.memory_limit / 50

    def _pause(self) -> float:
        is_long_work = time.monotonic() - self._at_rest_until > _QUICK_SECONDS
        return max(2 * SHORTEST_PAUSE if is_long_work else SHORTEST_PAUSE, self._cost / SHARE_OF_A_CORE)

    def _draw(self, report: StatusReport) -> None:
        try:
            self._drawing = True
            page = Page(report, self._page, self._pause())
            if self._widget is not None:
                self._widget.draw(page)
            if self._showings:
                figures = (page.figures_html(), workers_text(report))
                logs = (page.logs_html(), error_text(report))
                for showing in self._showings:
                    showing.figures.send(*figures)
                    showing.logs.send(*logs)
            self._page = page
        finally:
            self._drawing = False
            if report.closed:
                self._release()

    def _release(self) -> None:
        self._showings = []
        if self._closed:
            return
        self._closed = True
        self._stop.put(None)
        hooks = self._hooks
        self._hooks = {}
        for event, hook in hooks.items():
            self._shell.events.unregister(event, hook)
        if self._widget is not None:
            self._widget.release()


def _change_key(report: StatusReport) -> object:
    """Returns what is worth a redraw while the workers are idle."""
    workers = [(worker.state, worker.pid, worker.steps, worker.restarts) for worker in report.workers]
    return (
        workers,
        report.engine,
        report.is_compiled,
        report.last_error,
        report.active,
        report.closed,
        report.call is None,
    )
