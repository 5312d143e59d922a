"""Draws a learning curve, either finished or updated as training goes on."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from nbrollout.display import ageing, assets
from nbrollout.display.charts import PICTURE_WIDTH, Series, chart_html
from nbrollout.display.host import SuppressDrawErrors, progress_wanted
from nbrollout.display.markup import literal, printable
from nbrollout.display.outputs import CellOutput
from nbrollout.display.progress import bar_html, open_bar, status_line_html
from nbrollout.display.summaries import heading_html
from nbrollout.display.text import duration
from nbrollout.platform import cells
from nbrollout.platform.ipython import kernel_shell
from nbrollout.platform.rate_limit import RateLimiter

_MOST_DOTS = 60
_STALL_SECONDS = 5.0
"""A run has stalled when it has made no progress for this long, and for three times as long as it usually takes."""


def curve_html(title: str, x: ArrayLike, series: Mapping[str, ArrayLike], *, x_label: str, y_label: str) -> str:
    """Returns a titled chart with a line for each series. Points that are NaN, infinite or None are left out."""
    return f'<div style="max-width:{PICTURE_WIDTH}px">{heading_html(title)}{_chart(x, series, x_label, y_label)}</div>'


def _chart(x: ArrayLike, series: Mapping[str, ArrayLike], x_label: str, y_label: str) -> str:
    lines = []
    for name, values in series.items():
        y = np.asarray(values, float)
        # A series that has a value only now and then, as evaluations do, shows where it was measured.
        is_sparse = 0 < np.isfinite(y).sum() <= min(len(y) / 2, _MOST_DOTS)
        lines.append(Series(str(name), x, y, dots=bool(is_sparse)))
    return chart_html(lines, x_label=x_label, y_label=y_label)


@dataclass(frozen=True)
class _CurveData:
    """What one update was given."""

    draw: Callable[[], str]
    done: int
    total: int | None
    note: str

    @cached_property
    def chart(self) -> str:
        return self.draw()


class _RunSpeed:
    """How fast a run goes. A resumed run starts above zero, and what it had done before took none of this time."""

    def __init__(self, done: int) -> None:
        self.first_done = done
        self._done = done
        self._advances = 0
        self._began = time.monotonic()
        self._advanced_at = self._began
        self._paused_at: float | None = None

    def advance(self, done: int) -> None:
        now = time.monotonic()
        if self._paused_at is not None:
            self._began += now - self._paused_at
            self._advanced_at += now - self._paused_at
            self._paused_at = None
        if done > self._done:
            self._done = done
            self._advances += 1
            self._advanced_at = now

    def pause(self) -> None:
        if self._paused_at is None:
            self._paused_at = time.monotonic()

    def seconds(self) -> float:
        return (time.monotonic() if self._paused_at is None else self._paused_at) - self._began

    def outlook(self, total: int | None) -> str:
        """Returns the time that is left, or says that the run has stalled."""
        if self._paused_at is not None or not self._advances:
            return ""
        taken = self._advanced_at - self._began
        waited = time.monotonic() - self._advanced_at
        if waited > max(_STALL_SECONDS, 3 * taken / self._advances):
            return f"no progress for {duration(waited)}"
        if not total or self._done >= total or taken < 2:
            return ""
        return f"about {duration(taken * (total - self._done) / (self._done - self.first_done))} to go"


class LiveCurve(AbstractContextManager["LiveCurve"]):
    """Shows training as it runs: as a chart in a notebook, and as a progress bar in a terminal. No method raises.

    With `show`, each frame's HTML goes to that function and to no cell. It has no title, and leaves ageing to the
    widget that shows it. Any thread may call `show`.
    """

    def __init__(
        self, title: str, *, x_label: str, y_label: str, show: Callable[[str], None] | None = None, unit: str = ""
    ) -> None:
        self.run_id: str | None = None
        """The run of the notebook's cell in which the curve was drawn, or None if it wasn't."""
        self._title = title
        self._x_label = x_label
        self._y_label = y_label
        self._show = show
        self._unit = unit
        self._shell = kernel_shell()
        self._is_in_terminal = self._shell is None and show is None
        self._is_open = progress_wanted()
        self._suppress_errors = SuppressDrawErrors()
        self._limiter = RateLimiter(per_second=1 / ageing.FRAME_SECONDS)
        self._lock = threading.RLock()
        self._pulse = ageing.Pulse(self._beat)
        self._output: CellOutput | None = None
        self._bar: Any = None
        self._data: _CurveData | None = None
        self._pace = _RunSpeed(0)

    def update(
        self,
        x: Sequence[float],
        series: Mapping[str, Sequence[float]],
        *,
        done: int,
        total: int | None,
        note: str = "",
        y_label: str | None = None,
    ) -> None:
        """Takes all the points so far. Call it as often as you like, since it doesn't draw every time."""
        if not self._is_open:
            return
        with self._suppress_errors:
            # The data is copied because an interrupt may leave the caller's lists with unequal lengths for `close`.
            copies = {name: np.array(y, float) for name, y in series.items()}
            draw = partial(_chart, np.array(x, float), copies, self._x_label, y_label or self._y_label)
            self.update_picture(draw, done=done, total=total, note=note)

    def update_picture(self, draw: Callable[[], str], *, done: int, total: int | None, note: str = "") -> None:
        """As `update`, for any HTML in the chart's place. `draw` is called at most once, and by any thread."""
        if not self._is_open:
            return
        with self._suppress_errors, self._lock:
            if self._data is None:
                self._pace = _RunSpeed(done)
            self._pace.advance(done)
            self._data = _CurveData(draw, done, total, note)
            if not self._is_in_terminal:
                self._pulse.start()
            if self._limiter.allows():
                self._draw()

    def pause(self) -> None:
        """Draws the last update and then nothing more. Until the next update, the run's clock stands still."""
        with self._suppress_errors, self._lock:
            self._pulse.stop()
            self._pace.pause()
            if self._is_open:
                self._draw()

    def close(self) -> None:
        """Draws the last update, which is what a saved notebook keeps."""
        self._pulse.stop()
        if not self._is_open:
            return
        self._is_open = False
        with self._suppress_errors, self._lock:
            self._draw()
        if self._bar is not None:
            with self._suppress_errors:
                self._bar.close()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _beat(self) -> None:
        with self._suppress_errors, self._lock:
            if self._is_open:
                self._draw()

    def _draw(self) -> None:
        data = self._data
        if data is None:
            return
        if self._is_in_terminal:
            self._draw_in_terminal(data)
            return
        self._pulse.postpone()
        amount = f"{data.done:,} of {data.total:,}" if data.total else f"{data.done:,}"
        status = " · ".join(filter(None, [f"{amount} {self._unit}".strip(), duration(self._pace.seconds()), data.note]))
        outlook = self._pace.outlook(data.total) if self._is_open else ""
        ages = self._is_open and self._show is None
        corner = ageing.status_html(literal(outlook), time.time()) if ages else literal(outlook)
        bar = bar_html(data.done / data.total) if data.total else ""
        line = status_line_html(status, corner)
        if self._show is not None:
            self._show(f"{bar}{line}{data.chart}")
            return
        html = f'{heading_html(self._title)}{bar}{line}<div class="nbr-fades">{data.chart}</div>'
        if ages:
            html = ageing.live_frame(html)
        if self._output is None:
            self._output = CellOutput(self._shell, style=assets.style_html())
            self.run_id = cells.clock.run_id
        text = " · ".join(filter(None, [f"{self._title}: {status}", outlook]))
        self._output.send(f'<div class="nbr-saved" style="max-width:{PICTURE_WIDTH}px">{html}</div>', printable(text))

    def _draw_in_terminal(self, data: _CurveData) -> None:
        if self._bar is None:
            pace = self._pace
            self._bar = open_bar(
                printable(self._title), data.total, self._unit, pace.seconds(), initial=pace.first_done
            )
        self._bar.total = data.total
        self._bar.n = data.done
        self._bar.set_postfix_str(printable(data.note))
