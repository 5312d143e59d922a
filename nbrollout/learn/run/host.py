"""`Host`: where a run takes place. That is the caller's own cell, unless a background job has put itself here."""

import contextlib
import threading
import time
from collections.abc import Callable

from nbrollout.learn.run.history import History


class Host:
    """The host of a run in a cell, which shares its policy with nobody and never pauses."""

    shows_progress = True
    """Whether a learner's `progress=True` draws its curve."""

    def new_history(self, name: str, unit: str) -> History:
        return History(name, unit)

    def curve_target(self, history: History) -> Callable[[str], None] | None:
        """What takes the HTML of this history's curve, if that isn't drawn in the running cell."""
        return None

    def seconds(self) -> float:
        """A clock that stands still during a pause."""
        return time.monotonic()

    def running(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds a run's `with` block."""
        return contextlib.nullcontext()

    def whole(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds a part of the run in which no update is under way."""
        return contextlib.nullcontext()

    def calling_back(self) -> contextlib.AbstractContextManager[None]:
        """Surrounds the user's callback."""
        return contextlib.nullcontext()

    def rest(self, pausing: contextlib.AbstractContextManager[None]) -> None:
        """Comes between two updates, where a run can stop and lose nothing. A pause takes place inside `pausing`."""


class _ThreadHost(threading.local):
    """The host of the runs that a thread makes."""

    host = Host()


this_thread = _ThreadHost()
