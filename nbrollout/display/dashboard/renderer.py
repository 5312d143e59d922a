"""Decides when the notebook's dashboard is redrawn, and whether its output is the widget or a static snapshot.

    a cell shows the pool, or has made calls for a moment ──▶ the output is the widget
    the cell ends, or the pool closes ──────────────────────▶ the output is a snapshot

A saved widget shows "model not found", and a notebook that runs headless is saved the instant its last cell ends. So
between cells the output is always a snapshot, which is replaced if work goes on in the background.

Drawing happens in the caller's thread, on `tick`, since some Jupyter front ends ignore other threads. A background
thread draws when the caller is busy with something else. While the workers are idle, it sends nothing unless their
state changes.
"""

import contextvars
import itertools
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any

from nbrollout.display.dashboard.page import Page
from nbrollout.display.dashboard.widget import Dashboard
from nbrollout.display.host import SuppressDrawErrors
from nbrollout.display.text import report_text
from nbrollout.platform import threads
from nbrollout.status import State, StatusReport

SHARE_OF_A_CORE = 0.015
SHORTEST_PAUSE = 0.5
_WIDGET = "application/vnd.jupyter.widget-view+json"


class Renderer:
    """Keeps one dashboard's widget and cell outputs up to date, using at most `SHARE_OF_A_CORE` of a CPU."""

    def __init__(
        self, report: Callable[[], StatusReport], shell: Any, show: Callable[[], None], quietly: SuppressDrawErrors
    ) -> None:
        self.widget = Dashboard(show)
        self.in_notebook = shell is not None
        self._report, self._shell, self._suppress_errors = report, shell, quietly
        # The lock is re-entrant because garbage collection may close the pool in the middle of a redraw.
        self._lock = threading.RLock()
        self._drawing = False
        self._context = contextvars.copy_context()
        self._page: Page | None = None
        self._display_id: str | None = None
        self._live = self._ticked = self._closed = False
        self._in_cell = True
        self._refresh_numbers, self._newest = itertools.count(), -1
        self._cost = self._due = 0.0
        self._stop: SimpleQueue[None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="nbrollout_dashboard", daemon=True)
        self._hooks = {"pre_run_cell": self._cell_began, "post_run_cell": self._cell_ended} if shell else {}
        for event, hook in self._hooks.items():
            shell.events.register(event, hook)
        with self._suppress_errors:
            self._refresh()
        # The first redraw is slowed by one-time set-up, so its cost is not used to pace the later ones.
        self._cost, self._due = 0.0, time.monotonic() + SHORTEST_PAUSE
        if not self._closed:
            self._thread.start()

    def show(self) -> None:
        """Adds the dashboard to the running cell's output. All its outputs share an id, and so change together."""
        report = self._report()
        with self._lock:
            self._context = contextvars.copy_context()
            self._display_id = self._display_id or uuid.uuid4().hex
            self._draw(report, update=False)

    def tick(self) -> None:
        if not self._ticked:
            self._ticked = True
            # The first redraw is delayed, so that a very short cell doesn't flash from snapshot to widget and back.
            self._due = max(self._due, time.monotonic() + SHORTEST_PAUSE / 2)
        if time.monotonic() >= self._due:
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

    def _cell_began(self, *_: Any) -> None:
        with self._lock:
            self._in_cell, self._ticked = True, False
            self._context = contextvars.copy_context()

    def _cell_ended(self, *_: Any) -> None:
        with self._lock:
            self._in_cell = False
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

    def _refresh(self) -> None:
        """Takes a report, and draws it unless it has nothing new."""
        if self._closed:
            return
        began = time.thread_time()
        self._due = time.monotonic() + self._pause()
        number = next(self._refresh_numbers)
        # The report is taken outside the lock, because the caller of `tick` may hold another lock that it needs.
        report = self._report()
        with self._lock:
            if self._closed or self._drawing or number < self._newest:
                return
            self._newest = number
            is_unchanged = self._page and not report.active and _change_key(report) == _change_key(self._page.report)
            if is_unchanged and (self._in_cell or not self._live):
                return
            # ipykernel 7 reads a message's cell from context variables, which a background thread lacks.
            self._context.copy().run(self._draw, report, update=True)
            self._cost += (time.thread_time() - began - self._cost) / 4
            self._due = time.monotonic() + self._pause()

    def _pause(self) -> float:
        return max(SHORTEST_PAUSE, self._cost / SHARE_OF_A_CORE)

    def _draw(self, report: StatusReport, *, update: bool) -> None:
        try:
            self._drawing = True
            page = Page(report, self._page)
            self.widget.draw(page)
            if self._display_id is not None:
                working = self._ticked or any(worker.state == State.RUNNING for worker in report.workers)
                live = self._in_cell and not (report.closed or self._closed) and (self._live or working or not update)
                if not (update and live and self._live):
                    self._publish(page, live=live, update=update)
            self._page = page
        finally:
            self._drawing = False
            if report.closed and not self._closed:
                self._release()

    def _publish(self, page: Page, *, live: bool, update: bool) -> None:
        bundle: dict[str, Any] = {"text/plain": report_text(page.report), "text/html": page.snapshot()}
        if live:
            bundle[_WIDGET] = {"version_major": 2, "version_minor": 0, "model_id": self.widget.model_id}
        # This is set before publishing. After an interrupt here, a needless snapshot does less harm than a widget left
        # in the saved file.
        self._live = self._live or live
        self._shell.display_pub.publish(bundle, {}, transient={"display_id": self._display_id}, update=update)
        self._live = live

    def _release(self) -> None:
        self._closed = True
        self._stop.put(None)
        hooks, self._hooks = self._hooks, {}
        for event, hook in hooks.items():
            self._shell.events.unregister(event, hook)
        self.widget.release()


def _change_key(report: StatusReport) -> object:
    """Returns what is worth a redraw while the workers are idle. Memory always drifts, so it is left out."""
    workers = [(worker.state, worker.pid, worker.steps, worker.restarts) for worker in report.workers]
    return workers, report.engine, report.last_error, report.active, report.closed, report.call is None
