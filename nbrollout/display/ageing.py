"""Makes a live display say, by itself, when its updates have stopped.

A dead kernel can't say that it is dead. So each frame holds what to show while it is fresh and what to show after that,
and an animation in `static/ageing.css` switches between them. The next frame starts the animation again. Where there is
no stylesheet, as in an untrusted notebook, the frame shows as aged from the start.
"""

import threading
import time
from collections.abc import Callable

from nbrollout.display.markup import literal
from nbrollout.display.text import moment
from nbrollout.platform import threads

SPARE_SECONDS = 3.0
"""How late a frame may be before the one on show ages."""
FRAME_SECONDS = 1.0
"""The time between frames of plain HTML. JupyterLab builds a whole output anew for each, which is costly."""
PULSE_SECONDS = 1.25
"""This is a little longer, so that the pulse draws only when the work doesn't."""


def life_seconds(seconds_to_next: float = FRAME_SECONDS) -> float:
    """Returns for how long a frame counts as fresh, if its successor is due in so many seconds."""
    return SPARE_SECONDS + 1.5 * seconds_to_next


def live_frame(html: str, seconds_to_next: float = FRAME_SECONDS) -> str:
    """Wraps a frame whose successor is due in so many seconds. Its parts of the class nbr-fades go grey as it ages."""
    return f'<div class="nbr-live" style="--nbr-life:{life_seconds(seconds_to_next):.0f}s">{html}</div>'


def either(fresh: str, aged: str) -> str:
    """Returns HTML that shows `fresh` at first, and `aged` once the frame has aged."""
    return (
        f'<div class="nbr-ages"><div class="nbr-fresh" style="display:none">{fresh}</div>'
        f'<div class="nbr-aged">{aged}</div></div>'
    )


def status_html(fresh: str, time: float) -> str:
    """Returns HTML that shows `fresh` at first, and then that there has been no update since `time`."""
    return either(fresh, aged_html(time))


def aged_html(time: float) -> str:
    return (
        '<span style="padding:1px 7px;border-radius:4px;background-color:rgba(230,159,0,0.25)">'
        f"<b>Not live</b> since {literal(moment(time))}</span>"
    )


def still_html(time: float) -> str:
    """Returns the note on a picture of something that was at rest."""
    return f'<span style="opacity:0.72">Still picture, taken {literal(moment(time))}</span>'


class Pulse:
    """Calls a function from a thread every `PULSE_SECONDS`, so that a display whose work is slow doesn't seem dead."""

    def __init__(self, beat: Callable[[], None]) -> None:
        self._beat = beat
        self._due = 0.0
        self._stopped: threading.Event | None = None

    def start(self) -> None:
        if self._stopped is None:
            self.postpone()
            self._stopped = threading.Event()
            threads.start_daemon("pulse", self._run, self._stopped)

    def postpone(self) -> None:
        """Puts off the next beat, because a frame has just been sent."""
        self._due = time.monotonic() + PULSE_SECONDS

    def stop(self) -> None:
        """Ends the thread without waiting for it, so a beat that has begun may still finish."""
        stopped = self._stopped
        self._stopped = None
        if stopped is not None:
            stopped.set()

    def _run(self, stopped: threading.Event) -> None:
        while not stopped.wait(max(0.0, self._due - time.monotonic())):
            if time.monotonic() >= self._due:
                self.postpone()
                self._beat()
