"""The dashboard as a widget, for layouts of the user's own. It uses only core ipywidgets, so it needs no extension."""

from collections.abc import Callable
from typing import Any

import ipywidgets

from nbrollout.display import assets
from nbrollout.display.dashboard.page import Page


class Dashboard(ipywidgets.VBox):
    """A box with an HTML widget for each part of a `Page`.

    Only the parts that changed are sent, so text selected in a traceback stays selected while the figures change.
    """

    def __init__(self, display: Callable[[], None]) -> None:
        self._display = display
        # The widget scrolls, not the HTML inside it, so that a redraw keeps the scroll position.
        self._parts = {name: ipywidgets.HTML(_dom_classes=[f"nbr-{name}"]) for name in Page.PARTS}
        self._own = [ipywidgets.HTML(assets.style_html("dashboard.css")), *self._parts.values()]
        super().__init__(self._own, _dom_classes=["nbr-root"])

    def draw(self, page: Page) -> None:
        for name, html in page.parts().items():
            self._parts[name].value = html

    def release(self) -> None:
        """Closes all the widgets, with their layouts and styles, since ipywidgets keeps each until it is closed."""
        for widget in (self, *self._own):
            for each in (widget, widget.layout, getattr(widget, "style", None)):
                if each is not None:
                    each.close()
        # ipywidgets 7 hides this method when it closes a widget, but a closed pool still has its picture to show.
        self.__dict__.pop("_ipython_display_", None)

    def _ipython_display_(self, **_: Any) -> None:
        self._display()

    def __repr__(self) -> str:
        return "<nbrollout dashboard>"
