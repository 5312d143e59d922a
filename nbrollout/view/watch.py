"""Follows a set of workers for the user: the dashboard if one was asked for, or else a progress bar."""

import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from nbrollout.runtime.status import Report
from nbrollout.view.progress import Progress
from nbrollout.view.text import report_text

if TYPE_CHECKING:
    from nbrollout.view.painter import Painter


class Watch:
    """An `Observer` that draws. `report` must be callable from any thread."""

    def __init__(self, report: Callable[[], Report], *, progress: bool = True) -> None:
        self.progress = progress
        self._report = report
        self._bar = Progress(report)
        self._painter: Painter | None = None
        self._warned = False

    @property
    def widget(self) -> Any:
        """The dashboard. Once it exists it is kept current, since it may be on show inside another widget."""
        return self._get_painter().widget

    def display(self) -> None:
        """Show the dashboard in the running cell, or print its figures where there is no notebook."""
        if _kernel_shell() is None:
            print(report_text(self._report()))
        else:
            self._get_painter().show()

    def tick(self) -> None:
        with self._shielded():
            if self._painter is not None:
                self._painter.tick()
            if self._wants_bar():
                self._bar.tick()

    def settle(self) -> None:
        with self._shielded():
            self._bar.close()
        if self._painter is not None:
            with self._shielded():
                self._painter.settle()

    def _wants_bar(self) -> bool:
        on_show = self._painter is not None and self._painter.in_notebook
        return self.progress and not on_show and os.environ.get("NBROLLOUT_PROGRESS") != "0"

    def _get_painter(self) -> "Painter":
        if self._painter is None:
            from nbrollout.view.painter import Painter

            self._painter = Painter(self._report, _kernel_shell(), self.display, self._shielded)
        return self._painter

    @contextmanager
    def _shielded(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._warned or sys.is_finalizing():
                return
            self._warned = True
            # Where warnings are errors, the warning itself would stop the collection.
            with suppress(Exception):
                message = f"nbrollout could not draw its progress ({error!r}). The workers are not affected."
                warnings.warn(message, RuntimeWarning, stacklevel=1)


def _kernel_shell() -> Any:
    """The IPython shell of the Jupyter kernel that this process is, if it is one."""
    ipython = sys.modules.get("IPython")
    shell = ipython.get_ipython() if ipython else None
    return shell if getattr(shell, "kernel", None) is not None else None
