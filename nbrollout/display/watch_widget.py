"""The widget of `pool.watch`. `static/watch.js` draws it."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import traitlets

from nbrollout.display.live_widget import LiveWidget
from nbrollout.display.markup import literal

_UNHEARD_SECONDS = 15.0


class WatchWidget(LiveWidget):
    """Shows a tile for each env, and passes the clicks on to `on_click(name, payload)`."""

    SCRIPT = "watch.js"
    STYLES = ("watch.css",)

    env_count = traitlets.Int().tag(sync=True)
    speeds = traitlets.List(traitlets.Float()).tag(sync=True)

    def __init__(self, title: str, envs: int, speeds: Sequence[float], on_click: Callable[[str, Any], None]) -> None:
        self._on_click = on_click
        self._has_left = False
        self._hears_during_cells = False
        state = {"envs": [], "finished": [], "version": "", "note": "", "speed": 1, "deterministic": False}
        super().__init__(title, state=state, env_count=envs, speeds=list(speeds))
        self.on_msg(self._note_message)

    @property
    def is_watched(self) -> bool:
        """Frames are dear, so a running cell counts as a viewer only in a kernel that can't tell."""
        if self._has_left:
            return False
        if self._hears_during_cells:
            return time.monotonic() - self._heard_at < _UNHEARD_SECONDS
        return super().is_watched

    def handle(self, name: str, payload: Any) -> None:
        if name not in ("leave", "return"):
            self._on_click(name, payload)

    def refresh_still(self) -> None:
        self._refresh_still(at_once=True)

    def still_html(self, state: dict[str, Any]) -> str:
        if not state["envs"]:
            return "<div>There is no picture yet.</div>"
        size = "max-width:100%;max-height:360px" if len(state["envs"]) == 1 else "max-width:240px;max-height:240px"
        tiles = "".join(_still_tile(each, size) for each in state["envs"])
        return (
            f"<div>{tiles}</div><div>Policy version <b>{state['version']}</b></div><div>{literal(state['note'])}</div>"
        )

    def _note_message(self, _: Any, request: dict[str, Any], buffers: Any) -> None:
        # If another tab still shows the widget, its next question undoes this.
        self._has_left = request["name"] == "leave"
        self._hears_during_cells = threading.current_thread() is not threading.main_thread()

    def _ipython_display_(self, **_: Any) -> None:
        self._has_left = False  # An older kernel hears of the new view only when this cell has ended.
        super()._ipython_display_()


def _still_tile(tile: dict[str, Any], size: str) -> str:
    if tile["picture"]:
        shown = f'<img src="{tile["picture"]}" alt="The last picture of the env" style="{size};border-radius:8px">'
    else:
        shown = f"<pre>{tile['text']}</pre>"
    caption = f"Return <b>{tile['score']}</b> · {tile['progress']}"
    return f'<div style="display:inline-block;vertical-align:top;margin:0 10px 6px 0">{shown}<div>{caption}</div></div>'
