"""The base of every widget that moves: it gets frames to the browser, ages, and leaves a still picture behind.

    update() ──── pushed at once, from any thread ────────▶ draw(state)
    answer   ◀─── the browser asks when nothing has come ──

Both ways are needed. Colab drops what a thread pushes between cells, so there the browser has to ask. ipykernel 6
answers no question while a cell runs, so then the kernel has to push. At rest, neither side sends anything.

A saved notebook can't keep a widget. So a cell gets a still picture in plain HTML too, which the widget hides.
"""

import threading
import time
import uuid
import weakref
from typing import Any, ClassVar

import anywidget
import traitlets

from nbrollout.display import ageing, assets
from nbrollout.display.host import SuppressDrawErrors
from nbrollout.display.markup import literal, printable
from nbrollout.display.outputs import CellOutput
from nbrollout.platform import cells
from nbrollout.platform.ipython import kernel_shell

_STILL_SECONDS = 5.0
"""How old the still picture may be while the widget is live."""
_HEARTBEAT_SECONDS = 5.0
"""How often a browser says that it is looking, while frames reach it unasked."""
_MOST_SHOWINGS = 8


class LiveWidget(anywidget.AnyWidget):
    """A titled widget whose content is drawn by a script in `static/`, from the state that `update` is given.

    A subclass names its files in `SCRIPT` and `STYLES`, and overrides `still_html`, and `handle` if it has controls.
    The script exports `mount({root, model, send})`, which returns `{draw(state), dispose()}`.
    """

    SCRIPT: ClassVar[str]
    STYLES: ClassVar[tuple[str, ...]] = ()

    _settings = traitlets.Dict().tag(sync=True)
    # A trait, unlike a message, is still there for a view whose script loads later. It holds the whole of a frame, so
    # that one which is lost costs nothing.
    _pushed = traitlets.Dict().tag(sync=True)
    _unheard: ClassVar["weakref.WeakSet[LiveWidget]"] = weakref.WeakSet()
    """The widgets that a thread has woken between cells. Their browser may not know, and so doesn't ask."""

    def __init__(self, title: str, *, status: str = "", state: dict[str, Any] | None = None, **traits: Any) -> None:
        """Makes a widget that is at rest. `status` is the word or two in its corner."""
        self._esm = f"{assets.read('live_widget.js')}{assets.read(self.SCRIPT)}export default liveWidget(mount);"
        self._css = assets.css(*self.STYLES)
        self._name = uuid.uuid4().hex
        self._lock = threading.RLock()
        self._frame: dict[str, Any] = {
            "serial": 0,
            "title": printable(title),
            "state": state or {},
            "error": "",
            "pace": None,
        }
        self._status = status
        self._showings: list[tuple[CellOutput, CellOutput]] = []
        self._answering_in: int | None = None
        self._heard_at = time.monotonic()
        self._still_due = 0.0
        self._is_closed = False
        self._pulse = ageing.Pulse(self._beat)
        self._suppress_errors = SuppressDrawErrors()
        cells.clock.follow_cells()
        settings = {"name": self._name, "patience": ageing.life_seconds(), "heartbeat": _HEARTBEAT_SECONDS}
        super().__init__(_settings=settings, _pushed=self._message(with_frame=True), **traits)
        self.on_msg(self._answer)

    def still_html(self, state: dict[str, Any]) -> str:
        """Returns what a saved notebook shows under the title. Use only inline styles and images with data URIs."""
        raise NotImplementedError

    def handle(self, name: str, payload: Any) -> Any:
        """Does what the script's `send(name, payload)` asks, and returns JSON for it. Any thread may be the caller."""
        raise NotImplementedError

    @property
    def is_watched(self) -> bool:
        """Whether a browser may be looking. While a cell runs, an older kernel can't tell, so the answer is yes."""
        return cells.clock.run_id is not None or time.monotonic() - self._heard_at < 3 * _HEARTBEAT_SECONDS

    def update(self, **state: Any) -> None:
        """Changes some of the state, whose values are JSON with no NaN, and has it drawn. Any thread may call this."""
        with self._lock:
            self._change(state=self._frame["state"] | state)
        self._refresh_still()

    def go_live(self, status: str, *, pace: float) -> None:
        """Says that updates will now come by themselves, about `pace` seconds apart."""
        with self._lock:
            if self._frame["pace"] is None and cells.clock.run_id is None:
                self._unheard.add(self)
            self._status = status
            self._change(pace=pace)
            if not self._is_closed:
                self._pulse.start()

    def rest(self, status: str) -> None:
        """Says that nothing will change until the user acts, and brings the still picture up to date."""
        with self._lock:
            self._status = status
            self._change(pace=None)
            self._pulse.stop()
        self._refresh_still(at_once=True)

    def show_error(self, text: str) -> None:
        """Shows an error under the content. An empty text removes it."""
        with self._lock:
            self._change(error=printable(text))
        self._refresh_still(at_once=True)

    def close(self) -> None:
        """Ends the widget, whose place the still picture takes."""
        # ipywidgets also calls this when it collects a widget, even one whose constructor failed.
        if getattr(self, "_is_closed", True):
            return
        self._refresh_still(at_once=True)
        with self._lock:
            self._is_closed = True
            self._pulse.stop()
        for _, view in self._showings:
            with self._suppress_errors:
                view.send("", "")
        self._showings = []
        self.layout.close()
        super().close()
        # ipywidgets 7 hides this method when it closes a widget, but there is still the picture to show.
        self.__dict__.pop("_ipython_display_", None)

    def _ipython_display_(self, **_: Any) -> None:
        shell = kernel_shell()
        if shell is None:
            print(self._text())
            return
        style = assets.style_html(*self.STYLES, "still.css")
        still = CellOutput(shell, style=f'<div class="nbr-widget-style">{style}</div>')
        view = CellOutput(shell)
        still.send(self._still(), self._text())
        if self._is_closed:
            view.send("", "")
            return
        data, metadata = self._repr_mimebundle_() or ({}, {})
        view.send_bundle(data | {"text/plain": "", "text/html": ""}, metadata)
        self._heard_at = time.monotonic()
        self._showings = [*self._showings, (still, view)][-_MOST_SHOWINGS:]

    def _text(self) -> str:
        return printable(f"{self._frame['title']}: {self._status}" if self._status else self._frame["title"])

    def _message(self, *, with_frame: bool) -> dict[str, Any]:
        status = ageing.status_html(literal(self._status), time.time())
        return {"status": status, "frame": self._frame if with_frame else None}

    def _change(self, **fields: Any) -> None:
        if self._is_closed:
            return
        self._frame = self._frame | fields | {"serial": self._frame["serial"] + 1}
        # What a request changes travels with its answer. A server would pile up the frames that no browser takes.
        is_in_answer = self._answering_in == threading.get_ident()
        if not is_in_answer and (self.is_watched or "state" not in fields):
            self._push()

    def _push(self) -> None:
        with self._suppress_errors:
            cells.clock.context.copy().run(setattr, self, "_pushed", self._message(with_frame=True))
        self._pulse.postpone()

    def _beat(self) -> None:
        """Tells the browser that the kernel is alive, when the next frame is slow to come."""
        with self._lock, self._suppress_errors:
            if self.is_watched and not self._is_closed:
                cells.clock.context.copy().run(self.send, self._message(with_frame=False) | {"pushes": True})
        self._refresh_still()

    def _answer(self, _: Any, request: dict[str, Any], buffers: Any) -> None:
        if not request:
            return  # This only nudges the connection: see `send` in live_widget.js.
        self._heard_at = time.monotonic()
        result = None if request["name"] is None else self._handled(request["name"], request["payload"])
        with self._lock:
            if self._is_closed:
                return
            has_missed = request["seen"] < self._frame["serial"]
            self.send(self._message(with_frame=has_missed) | {"id": request["id"], "result": result})
            self._unheard.discard(self)
        for other in list(self._unheard):
            self._unheard.discard(other)
            other.send(other._message(with_frame=True))
        if has_missed and request["name"] is None and self._frame["pace"] is None:
            # The front end dropped the last frame, so it has dropped the last still picture too.
            self._refresh_still(at_once=True)

    def _handled(self, name: str, payload: Any) -> Any:
        """Shows a handler's error in the widget, since Jupyter would put it in a log that few people open."""
        self._answering_in = threading.get_ident()
        try:
            return self.handle(name, payload)
        except Exception as error:
            self.show_error(f"{type(error).__name__}: {error}")
            return None
        finally:
            self._answering_in = None

    def _refresh_still(self, *, at_once: bool = False) -> None:
        if not self._showings or not (at_once or time.monotonic() >= self._still_due):
            return
        self._still_due = time.monotonic() + _STILL_SECONDS
        with self._lock, self._suppress_errors:
            html = self._still()
            for still, _ in self._showings:
                still.send(html, self._text(), again=at_once)

    def _still(self) -> str:
        frame = self._frame
        corner = " · ".join(filter(None, [literal(self._status), ageing.still_html(time.time())]))
        if frame["pace"] is not None and not self._is_closed:
            corner = ageing.aged_html(time.time())
        error = frame["error"] and f'<div class="nbr-note nbr-error nbr-text">{literal(frame["error"])}</div>'
        return (
            f'<div class="nbr nbr-still-{self._name}"><div class="nbr-head">'
            f'<b class="nbr-title">{literal(frame["title"])}</b><div>{corner}</div></div>'
            f"{self.still_html(frame['state'])}{error}</div>"
        )
