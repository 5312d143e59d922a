"""The dashboard as core ipywidgets."""

from collections.abc import Callable
from typing import Any

import ipywidgets

from nbrollout.display.dashboard.page import Page
from nbrollout.display.dashboard.style import STYLESHEET


class Dashboard(ipywidgets.VBox):
    """A widget for each part: only what changed is sent, and a traceback stays selected while the figures move."""

    def __init__(self, display: Callable[[], None]) -> None:
        self._display = display
        # The part that scrolls is the widget, not its content, so that a repaint keeps the place.
        self._parts = {name: ipywidgets.HTML(_dom_classes=[f"nbr-{name}"]) for name in Page.PARTS}
        self._own = [ipywidgets.HTML(STYLESHEET), *self._parts.values()]
        super().__init__(self._own, _dom_classes=["nbr-root"])

    def draw(self, page: Page) -> None:
        for name, html in page.parts(snapshot=False).items():
            self._parts[name].value = html

    def release(self) -> None:
        """Closes every comm. A widget's layout and style are widgets too, and ipywidgets keeps each until closed."""
        for widget in (self, *self._own):
            for each in (widget, widget.layout, getattr(widget, "style", None)):
                if each is not None:
                    each.close()
        # ipywidgets 7 hides this method when it closes a widget, and a closed pool snapshot has its picture to show.
        self.__dict__.pop("_ipython_display_", None)

    def _ipython_display_(self, **_: Any) -> None:
        self._display()

    def __repr__(self) -> str:
        return "<nbrollout dashboard>"
