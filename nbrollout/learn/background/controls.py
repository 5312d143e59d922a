"""`Controls`: what other threads have asked of a job, and where its own thread obeys."""

import contextlib
import time
from collections.abc import Callable, Iterator
from queue import SimpleQueue

_GRACE_SECONDS = 1.0
"""How long an update may go on after Stop. One that ends in time is kept; a longer one is cut off, as in a cell."""
_PATIENCE_SECONDS = 3.0
"""How long `pause` and `stop` wait for a callback, which may itself be waiting for whoever called them."""
_SECONDS_PER_WAIT = 0.01
_NOTHING = contextlib.nullcontext()


class Controls:
    """Nothing is ever raised in the job's thread from outside. It looks here at the points where it can stop safely."""

    def __init__(self) -> None:
        self.wants_pause = False
        self.is_paused = False
        self._stop_asked_at: float | None = None
        self._has_cut_off = False
        self._callback_began_at: float | None = None
        self._paused_seconds = 0.0
        self._changes: SimpleQueue[None] = SimpleQueue()
        """It wakes a paused job. Unlike a `Condition`, it has no lock that an interrupt could leave held."""
        self.on_change: Callable[[], None] = lambda: None
        """It is called, by any thread, after `status` may have changed."""

    @property
    def status(self) -> str:
        if self.wants_stop:
            return "stopping"
        if self.wants_pause:
            return "paused" if self.is_paused else "pausing"
        return "running"

    @property
    def wants_stop(self) -> bool:
        return self._stop_asked_at is not None

    def ask_to_pause(self, wants_pause: bool) -> None:
        self.wants_pause = wants_pause
        self._changes.put(None)
        self.on_change()

    def ask_to_stop(self) -> None:
        if self._stop_asked_at is None:
            self._stop_asked_at = time.monotonic()
        self._changes.put(None)
        self.on_change()

    def wait_until(self, condition: Callable[[], bool], seconds: float) -> None:
        """Waits in another thread for the job to obey. It gives up after `seconds`, or if a callback doesn't return."""
        began = time.monotonic()
        while not condition() and time.monotonic() - began < seconds:
            callback_began_at = self._callback_began_at
            if callback_began_at is not None and time.monotonic() - max(began, callback_began_at) > _PATIENCE_SECONDS:
                return
            time.sleep(_SECONDS_PER_WAIT)

    def seconds(self) -> float:
        """A clock for the job's own thread, which leaves out its pauses."""
        return time.monotonic() - self._paused_seconds

    @contextlib.contextmanager
    def in_callback(self) -> Iterator[None]:
        self._callback_began_at = time.monotonic()
        try:
            yield
        finally:
            self._callback_began_at = None

    def rest(self, pausing: contextlib.AbstractContextManager[None] = _NOTHING) -> None:
        """Waits out a pause inside `pausing`, and raises `KeyboardInterrupt` if the job is to stop."""
        if self.wants_pause and not self.wants_stop:
            with pausing:
                began = time.monotonic()
                self.is_paused = True
                self.on_change()
                while True:
                    self._changes.get()
                    # This comes first, so that a new pause can't be taken to hold while the job is about to go on.
                    self.is_paused = False
                    if self.wants_stop or not self.wants_pause:
                        break
                    self.is_paused = True
                self._paused_seconds += time.monotonic() - began
        if self.wants_stop:
            self._has_cut_off = True
            raise KeyboardInterrupt

    def cut_off_if_overdue(self) -> None:
        """Raises `KeyboardInterrupt` only once, so that the learner can clean up."""
        asked_at = self._stop_asked_at
        if asked_at is not None and not self._has_cut_off and time.monotonic() - asked_at > _GRACE_SECONDS:
            self._has_cut_off = True
            raise KeyboardInterrupt
