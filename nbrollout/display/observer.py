"""Shows the workers' progress in the notebook: the dashboard if the user asked for it, or else a progress bar."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from nbrollout.display.host import SuppressDrawErrors, progress_wanted
from nbrollout.display.progress import ProgressBar
from nbrollout.display.text import report_text
from nbrollout.platform.ipython import kernel_shell
from nbrollout.status import StatusReport

if TYPE_CHECKING:
    from nbrollout.display.dashboard.renderer import Renderer


class DisplayObserver:
    """The `Observer` that draws the dashboard or the progress bar. `report` must be callable from any thread."""

    def __init__(self, report: Callable[[], StatusReport], *, progress: bool = True) -> None:
        self.progress = progress
        self._report = report
        self._bar = ProgressBar(report)
        self._renderer: Renderer | None = None
        self._suppress_errors = SuppressDrawErrors()

    @property
    def widget(self) -> Any:
        """The dashboard's widget. Once made, it is always updated, since it may be shown inside another widget."""
        return self._get_renderer().widget

    def display(self) -> None:
        """Shows the dashboard in the running cell, or prints its figures where it can't be drawn."""
        if kernel_shell() is not None:
            with self._suppress_errors:
                self._get_renderer().show()
                return
        print(report_text(self._report()))

    def tick(self) -> None:
        with self._suppress_errors:
            if self._renderer is not None:
                self._renderer.tick()
            if self._wants_bar():
                self._bar.tick()

    def call_ended(self) -> None:
        with self._suppress_errors:
            self._bar.close()
        if self._renderer is not None:
            with self._suppress_errors:
                self._renderer.call_ended()

    def _wants_bar(self) -> bool:
        on_show = self._renderer is not None and self._renderer.in_notebook
        return self.progress and not on_show and progress_wanted()

    def _get_renderer(self) -> "Renderer":
        if self._renderer is None:
            from nbrollout.display.dashboard.renderer import Renderer

            self._renderer = Renderer(self._report, kernel_shell(), self.display, self._suppress_errors)
        return self._renderer
