"""Shows the workers' progress: the dashboard if the user asked for it, and a progress bar."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from nbrollout.core.status import StatusReport
from nbrollout.display.host import SuppressDrawErrors, progress_wanted
from nbrollout.display.progress import ProgressBar
from nbrollout.display.text import report_text
from nbrollout.platform import cells
from nbrollout.platform.ipython import kernel_shell

if TYPE_CHECKING:
    from nbrollout.display.dashboard.renderer import Renderer


class DisplayObserver:
    """The `Observer` that draws the dashboard and the progress bar. `report` must be callable from any thread."""

    def __init__(self, report: Callable[[], StatusReport], *, progress: bool = True) -> None:
        self.progress = progress
        self._report = report
        self._bar = ProgressBar(report)
        self._renderer: Renderer | None = None
        self._suppress_errors = SuppressDrawErrors()

    @property
    def widget(self) -> Any:
        """The dashboard's widget. Once made, it is always updated, since it may be shown inside another widget."""
        with cells.clock.paused():
            return self._get_renderer().widget

    def display(self) -> None:
        """Shows the dashboard in the running cell, or prints its figures where it can't be drawn."""
        if kernel_shell() is not None:
            # Drawing is our own work, so the workers are not said to have waited for the user's code meanwhile.
            with self._suppress_errors, cells.clock.paused():
                self._get_renderer().show()
                return
        print(report_text(self._report()))

    def tick(self) -> None:
        with self._suppress_errors:
            if self._renderer is not None:
                self._renderer.tick()
            # The dashboard doesn't replace the bar, because the kernel can't know whether it is still on show.
            if self.progress and progress_wanted():
                self._bar.tick()

    def call_ended(self) -> None:
        with self._suppress_errors:
            self._bar.close()
        if self._renderer is not None:
            with self._suppress_errors:
                self._renderer.call_ended()

    def _get_renderer(self) -> "Renderer":
        if self._renderer is None:
            from nbrollout.display.dashboard.renderer import Renderer

            self._renderer = Renderer(self._report, kernel_shell(), self.display, self._suppress_errors)
        return self._renderer
