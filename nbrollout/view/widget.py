"""The dashboard as core ipywidgets."""

from collections.abc import Callable
from typing import Any

import ipywidgets

from nbrollout.view.page import Page
from nbrollout.view.style import stylesheet


class Dashboard(ipywidgets.VBox):
    """A widget for each part: only what changed is sent, and a traceback stays selected while the figures move."""

    def __init__(self, display: Callable[[], None]) -> None:
        self._display = display
        self._parts = {name: ipywidgets.HTML() for name in Page.PARTS}
        for name, part in self._parts.items():
            # The part that scrolls is the widget, not its content, so that a repaint keeps the place.
            part.add_class(f"nbr-{name}")
        super().__init__([ipywidgets.HTML(stylesheet()), *self._parts.values()])
        self.add_class("nbr-root")

    def paint(self, page: Page) -> None:
        for name, html in page.parts(still=False).items():
            self._parts[name].value = html

    def _ipython_display_(self, **_: Any) -> None:
        self._display()

    def __repr__(self) -> str:
        return "<nbrollout dashboard>"
