"""`JobView`: keeps a notebook's picture of a job up to date, from whichever thread learns of a change."""

import re
import threading
import traceback
from pathlib import Path
from typing import TYPE_CHECKING, Any

import nbrollout
from nbrollout.display import ageing
from nbrollout.display.host import SuppressDrawErrors
from nbrollout.display.markup import literal, printable
from nbrollout.display.outputs import CellOutput
from nbrollout.learn.background.controls import Controls
from nbrollout.learn.background.printed import Printed
from nbrollout.platform import cells
from nbrollout.platform.ipython import kernel_shell
from nbrollout.runtime.worker_errors import with_cell_names

if TYPE_CHECKING:
    from nbrollout.display.job_widget import JobWidget

_ACTIONS = {"running": ["pause", "stop"], "pausing": ["resume", "stop"], "paused": ["resume", "stop"]}
_PLACE_OF_OUR_WARNINGS = re.compile(r"^.*threading\.py:\d+: ((?:.*\n)+?)  .*self\._target\(.*$", re.MULTILINE)
"""A warning of ours points at the user's line. A job has none, so it points at Python's code that starts a thread."""


class JobView:
    """It refers to neither the job nor its history, because ipywidgets keeps a widget for as long as the kernel."""

    def __init__(self, name: str, controls: Controls) -> None:
        self.printed = Printed()
        self._name = name
        self._controls = controls
        self._curve = ""
        self._error = ""
        self._ending: str | None = None
        self._widget: JobWidget | None = None
        self._notice: CellOutput | None = None
        self._shown_in: str | None = None
        self._sent: dict[str, Any] = {}
        self._lock = threading.RLock()
        self._pulse = ageing.Pulse(self.refresh)
        self._suppress_errors = SuppressDrawErrors()
        controls.on_change = self.refresh

    def show(self) -> None:
        """Shows the widget in the running cell, unless that has it already, as when `start` is its last line."""
        from nbrollout.display.job_widget import JobWidget

        if cells.is_running(self._shown_in):
            return
        with self._lock:
            if self._widget is None:
                self._widget = JobWidget(f"{self._name}, in the background", self._state(), self._press)
                self._sent = {}
                self.refresh()
            self._widget._ipython_display_()
            self._shown_in = cells.clock.run_id

    def show_only_text(self) -> None:
        """For `progress=False`: adds an empty output to the running cell, in which errors and warnings will appear."""
        with self._lock:
            self._notice = CellOutput(kernel_shell())
            self._notice.send("", "")
            self.refresh()

    def set_curve(self, html: str) -> None:
        self._curve = html
        self.refresh()

    def end(self, ending: str, error: BaseException | None) -> None:
        self._error = "" if error is None else _error_text(error)
        self._ending = ending
        self.refresh()

    def refresh(self) -> None:
        """Sends what has changed. While the job runs, the pulse calls this too, since printing doesn't."""
        with self._lock, self._suppress_errors:
            status = self._ending or self._controls.status
            is_moving = self._ending is None and status != "paused"
            if is_moving and (self._widget is not None or self._notice is not None):
                self._pulse.start()
            else:
                self._pulse.stop()
            state = self._state()
            if self._notice is not None:
                text = "\n".join(filter(None, [state["printed"], state["warnings"], self._error]))
                self._notice.send(text and f'<pre style="white-space:pre-wrap">{literal(text)}</pre>', text)
            if self._widget is None:
                return
            if state != self._sent.get("state"):
                self._widget.update(**state)
            if self._error != self._sent.get("error", ""):
                self._widget.show_error(self._error)
            if status != self._sent.get("status"):
                if is_moving:
                    self._widget.go_live(status, pace=ageing.FRAME_SECONDS)
                else:
                    self._widget.rest(status)
            self._sent = {"state": state, "error": self._error, "status": status}

    def _state(self) -> dict[str, Any]:
        warnings = _PLACE_OF_OUR_WARNINGS.sub(lambda found: found[1].rstrip("\n"), self.printed.text("stderr"))
        return {
            "curve": self._curve,
            "warnings": with_cell_names(printable(warnings)),
            "printed": printable(self.printed.text("stdout")),
            "actions": _ACTIONS.get(self._ending or self._controls.status, []),
        }

    def _press(self, button: str) -> None:
        """This only asks, since waiting for the job would keep the kernel from running cells."""
        if button == "stop":
            self._controls.ask_to_stop()
        else:
            self._controls.ask_to_pause(button == "pause")


def _error_text(error: BaseException) -> str:
    """The error first, and then the user's own lines. `job.result()` gives the whole traceback."""
    package = Path(nbrollout.__file__).parent
    frames = traceback.extract_tb(error.__traceback__)
    own = [each for each in frames if package not in Path(each.filename).parents and "-packages" not in each.filename]
    lines = traceback.format_exception_only(error) + traceback.format_list(own)
    return with_cell_names(printable("".join(lines).rstrip()))
