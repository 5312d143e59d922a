"""Decides when the dashboard is drawn, and whether a cell holds the widget or a still picture of it.

    a cell shows the pool, or has made calls for a moment ──▶ the output is the widget
    the cell ends, or the pool closes ──────────────────────▶ the output is a still picture

A saved widget is "model not found", and a notebook run headless is saved the instant its last cell ends. So between
cells the output is always a still; work that carries on there moves the dashboard by replacing the still.

Drawing happens in the caller's thread, on `tick`, since some front ends ignore other threads; and in a thread that
lasts while the report is active, for when the caller is busy with something else.
"""

import contextvars
import itertools
import threading
import time
import uuid
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from nbrollout.runtime.status import Report
from nbrollout.view.page import Page
from nbrollout.view.text import report_text
from nbrollout.view.widget import Dashboard

SHARE_OF_A_CORE = 0.01
SHORTEST_PAUSE = 0.5


class Painter:
    def __init__(
        self,
        report: Callable[[], Report],
        shell: Any,
        display: Callable[[], None],
        shielded: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self.widget = Dashboard(display)
        self.in_notebook = shell is not None
        self._report = report
        self._shell = shell
        self._shielded = shielded
        # Re-entrant, because the garbage collector may close the pool in the middle of a paint.
        self._lock = threading.RLock()
        self._context = contextvars.copy_context()
        self._thread: threading.Thread | None = None
        self._display_id: str | None = None
        self._live = False
        self._in_cell = True
        self._hooked = False
        self._looks = itertools.count()
        self._newest = -1
        self._wakes = 0
        self._cost = 0.0
        self._due = 0.0
        with shielded():
            self._hook(True)
            if self._paint().active:
                self._follow()

    def show(self) -> None:
        """Add the dashboard to the running cell's output. All its outputs share an id, and so change together."""
        report = self._report()
        with self._lock:
            self._context = contextvars.copy_context()
            self._display_id = self._display_id or uuid.uuid4().hex
            page = Page(report)
            self.widget.paint(page)
            self._publish(page, live=self._in_cell and not report.closed, update=False)
        if report.active:
            self._follow()

    def tick(self) -> None:
        self._follow()
        if time.monotonic() >= self._due:
            self._paint()

    def settle(self) -> None:
        if self._report().closed:
            self._paint()
        else:
            self.tick()

    def _cell_began(self, *_: Any) -> None:
        with self._lock:
            self._in_cell = True
            self._context = contextvars.copy_context()

    def _cell_ended(self, *_: Any) -> None:
        with self._lock:
            self._in_cell = False
            stale = self._live or self._thread is not None
        if stale:
            with self._shielded():
                self._paint()

    def _hook(self, wanted: bool) -> None:
        if self._shell is not None and wanted != self._hooked:
            self._hooked = wanted
            change = self._shell.events.register if wanted else self._shell.events.unregister
            change("pre_run_cell", self._cell_began)
            change("post_run_cell", self._cell_ended)

    def _follow(self) -> None:
        with self._lock:
            self._wakes += 1
            if self._thread is None or not self._thread.is_alive():
                # A cell that is over in a moment shouldn't flash from still to widget and back.
                self._due = max(self._due, time.monotonic() + SHORTEST_PAUSE / 2)
                self._thread = threading.Thread(target=self._run, name="nbrollout-dashboard", daemon=True)
                self._thread.start()

    def _run(self) -> None:
        while True:
            # A little late, so that where ticks are coming they do the painting.
            time.sleep(max(0.0, self._due - time.monotonic()) + 0.15)
            if time.monotonic() < self._due:
                continue
            wakes, active = self._wakes, False
            with self._shielded():
                active = self._paint(wake=False).active
            with self._lock:
                # A call that began after the report was taken is counting on this thread.
                if not active and wakes == self._wakes:
                    self._thread = None
                    return

    def _paint(self, *, wake: bool = True) -> Report:
        began = time.thread_time()
        self._due = time.monotonic() + self._pause()
        look = next(self._looks)
        # Outside the lock: the caller of `tick` may hold one that the report needs.
        report = self._report()
        with self._lock:
            if look > self._newest:
                self._newest = look
                # ipykernel 7 finds the cell that a message belongs to in the context, which other threads lack.
                self._context.copy().run(self._draw, report, wake)
            self._cost += (time.thread_time() - began - self._cost) / 2
            self._due = time.monotonic() + self._pause()
        return report

    def _pause(self) -> float:
        return max(SHORTEST_PAUSE, self._cost / SHARE_OF_A_CORE)

    def _draw(self, report: Report, wake: bool) -> None:
        page = Page(report)
        self.widget.paint(page)
        if self._display_id is not None:
            working = wake or report.call is not None or any(worker.state == "running" for worker in report.workers)
            live = self._in_cell and not report.closed and (self._live or working)
            if not (live and self._live):
                self._publish(page, live=live, update=True)
        if report.closed:
            self._hook(False)

    def _publish(self, page: Page, *, live: bool, update: bool) -> None:
        bundle: dict[str, Any] = {"text/plain": report_text(page.report), "text/html": page.still()}
        if live:
            view = {"version_major": 2, "version_minor": 0, "model_id": self.widget.model_id}
            bundle["application/vnd.jupyter.widget-view+json"] = view
        # Set first: after an interrupt here, a needless still does less harm than a widget left in the file.
        self._live = self._live or live
        self._shell.display_pub.publish(bundle, {}, transient={"display_id": self._display_id}, update=update)
        self._live = live
