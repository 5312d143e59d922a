"""Draws a learning curve in the notebook, either finished or updated as training goes on."""

import time
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from nbrollout.display.charts import PICTURE_WIDTH, Series, picture_html
from nbrollout.display.host import SuppressDrawErrors, progress_wanted
from nbrollout.display.markup import literal, printable
from nbrollout.display.outputs import CellOutput
from nbrollout.display.progress import bar_html, open_bar
from nbrollout.display.summaries import heading_html
from nbrollout.display.text import duration, moment
from nbrollout.platform import cells
from nbrollout.platform.ipython import kernel_shell
from nbrollout.platform.rate_limit import RateLimiter


def curve_html(
    title: str, x: Sequence[float], series: Mapping[str, Sequence[float]], *, x_label: str, y_label: str
) -> str:
    """Returns a titled chart with a line for each series. Points that are NaN, infinite or None are left out."""
    return f"<div>{heading_html(title)}{_picture(title, x, series, x_label, y_label)}</div>"


class LiveCurve(AbstractContextManager["LiveCurve"]):
    """Shows training as it runs: as a chart in a notebook, and as a progress bar in a terminal. No method raises."""

    def __init__(self, title: str, *, x_label: str, y_label: str) -> None:
        self._title, self._x_label, self._y_label = title, x_label, y_label
        self._shell = kernel_shell()
        self._suppress_errors = SuppressDrawErrors()
        self._open = progress_wanted()
        self._began = time.monotonic()
        self._limiter = RateLimiter(per_second=2)
        self._output: CellOutput | None = None
        self.run_id: str | None = None
        """The run of the notebook's cell in which the curve was drawn, or None if it wasn't."""
        self._first_done: int | None = None
        if self._shell is not None:
            cells.clock.follow_cells()
        self._bar: Any = None
        self._data: tuple[np.ndarray, dict[str, np.ndarray]] | None = None
        self._status: tuple[int, int | None, str] = (0, None, "")

    def update(
        self,
        x: Sequence[float],
        series: Mapping[str, Sequence[float]],
        *,
        done: int,
        total: int | None,
        note: str = "",
    ) -> None:
        """Takes all the points so far. Call it as often as you like: it draws at most twice a second."""
        if not self._open:
            return
        with self._suppress_errors:
            # The data is copied because an interrupt may leave the caller's lists with unequal lengths for `close`.
            self._data = np.array(x, float), {name: np.array(y, float) for name, y in series.items()}
            self._status = done, total, note
            if self._first_done is None:
                # A resumed run starts above zero, and what it had done before took none of this run's time.
                self._first_done, self._began = done, time.monotonic()
            if self._limiter.allows():
                self._draw()

    def close(self) -> None:
        """Draws the last update, which is what a saved notebook keeps."""
        if not self._open:
            return
        self._open = False
        with self._suppress_errors:
            self._draw()
        if self._bar is not None:
            with self._suppress_errors:
                self._bar.close()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _draw(self) -> None:
        if self._data is None:
            return
        done, total, note = self._status
        seconds = time.monotonic() - self._began
        if self._shell is None:
            if self._bar is None:
                self._bar = open_bar(printable(self._title), total, "", seconds, initial=self._first_done)
            self._bar.total, self._bar.n = total, done
            self._bar.set_postfix_str(printable(note))
            return
        phrases = [f"{done:,} of {total:,}" if total else f"{done:,}", duration(seconds)]
        gained = done - (self._first_done or 0)
        if self._open and total and gained > 0 and done < total and seconds >= 2:
            phrases.append(f"about {duration(seconds * (total - done) / gained)} to go")
        # A run that dies with its kernel leaves its last frame on show, so every frame but the final one is dated.
        status = " · ".join(filter(None, [*phrases, note, f"as of {moment(time.time())}" * self._open]))
        bar = bar_html(done / total) if total else ""
        html = (
            f'<div style="max-width:{PICTURE_WIDTH}px">{heading_html(self._title)}{bar}'
            f'<div style="font-size:12px;opacity:0.75;padding:4px 0 8px 0">{literal(status)}</div>'
            f"{_picture(self._title, *self._data, self._x_label, self._y_label)}</div>"
        )
        if self._output is None:
            self._output, self.run_id = CellOutput(self._shell), cells.clock.run_id
        self._output.send(html, printable(f"{self._title}: {status}"))


def _picture(title: str, x: Any, series: Mapping[str, Any], x_label: str, y_label: str) -> str:
    lines = [Series(str(name), x, y) for name, y in series.items()]
    return picture_html(lines, f"{title}: {y_label} against {x_label}", x_label=x_label, y_label=y_label)
