"""Reports a run's rows as they come: on the live curve, and to TensorBoard."""

import contextlib
import math
import os
import time
from collections.abc import Iterator

from nbrollout.display.learning_curve import LiveCurve
from nbrollout.display.text import precise
from nbrollout.learn.run.history import Ending, History, make_plain
from nbrollout.learn.run.host import Host
from nbrollout.learn.run.tensorboard import TensorBoardLog

_SECONDS_PER_FRAME = 0.25


class Reporter:
    """A learner's `progress=` and `tensorboard=`."""

    def __init__(
        self, history: History, total: int, host: Host, *, progress: bool, tensorboard: str | os.PathLike[str] | None
    ) -> None:
        self._history = history
        self._total = total
        self._log = None if tensorboard is None else TensorBoardLog(tensorboard)
        self._curve: LiveCurve | None = None
        # A job may be shown at any time, so its curve is drawn whatever `progress` says.
        target = host.curve_target(history)
        if (progress and host.shows_progress) or target is not None:
            self._curve = LiveCurve(history.name, x_label=history.unit, y_label="return per episode", show=target)
        self._next_frame_at = 0.0

    def open(self, done: int) -> None:
        if self._log is not None:
            self._log.open()
        self._draw(done)

    def report(self, done: int) -> None:
        """Shows and logs the newest row, with the columns that the callback has added."""
        row = self._history[-1]
        make_plain(row)
        if self._log is not None:
            self._log.write(row, done)
        if time.monotonic() >= self._next_frame_at:
            self._draw(done)

    @contextlib.contextmanager
    def pausing(self, done: int) -> Iterator[None]:
        """Shows the newest row, and stops the curve's clock during the block."""
        self._draw(done)
        if self._curve is not None:
            self._curve.pause()
        yield
        self._draw(done)

    def close(self, done: int) -> None:
        if self._log is not None:
            self._log.close()
        if self._curve is not None:
            self._draw(done)
            self._curve.close()

    def _draw(self, done: int) -> None:
        history = self._history
        self._next_frame_at = time.monotonic() + _SECONDS_PER_FRAME
        if self._curve is None:
            return
        mean = history[-1].get("mean_return", math.nan) if history else math.nan
        notes = []
        if math.isfinite(mean):
            notes.append(f"mean return {precise(mean)}")
        if history.ending not in (Ending.RUNNING, Ending.FINISHED):
            notes.append(history.ending)
        series, y_label = history._curve()
        self._curve.update(
            history[history.unit],
            series,
            y_label=y_label,
            done=min(done, self._total),
            total=self._total,
            note=", ".join(notes),
        )
        history._drawn_in = self._curve.run_id
