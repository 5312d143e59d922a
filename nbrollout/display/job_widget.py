"""The widget of a background job: its learning curve, its buttons, and what it has printed."""

from collections.abc import Callable
from typing import Any

from nbrollout.display.live_widget import LiveWidget
from nbrollout.display.markup import literal


class JobWidget(LiveWidget):
    """Its state has the HTML of the `curve`, the texts `warnings` and `printed`, and the buttons' allowed `actions`."""

    SCRIPT = "job.js"

    def __init__(self, title: str, state: dict[str, Any], press: Callable[[str], None]) -> None:
        self._press = press
        super().__init__(title, state=state)

    def still_html(self, state: dict[str, Any]) -> str:
        boxes = [("nbr-note nbr-warning nbr-text", state["warnings"]), ("nbr-note nbr-text", state["printed"])]
        return state["curve"] + "".join(f'<div class="{kind}">{literal(text)}</div>' for kind, text in boxes if text)

    def handle(self, name: str, payload: Any) -> None:
        self._press(name)
