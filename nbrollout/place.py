"""What running code sees of the worker it runs in, whichever backend that is."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum
from typing import Any, Protocol


class Cancelled(BaseException):
    """Nobody waits for this task any more."""


class Blame(Exception):
    """Says whose code raised this exception's `__cause__`, and when."""

    def __init__(self, who: str, when: str = "") -> None:
        super().__init__(who, when)
        self.who, self.when = who, when


class Refusal(Exception):
    """Carries an error about the caller's arguments, to be raised there as itself and not as a `WorkerError`."""

    def __init__(self, error: Exception) -> None:
        super().__init__(error)
        self.error = error


class Meter:
    """Counters that a task writes and the worker reports. Plain attributes, because the step loop sets them."""

    def __init__(self) -> None:
        self.steps = 0
        self.done = 0
        """Progress of the current task, in the caller's unit."""
        self.beat = 0
        """Goes up around every call of the user's code. A beat that stands still is what `timeout` measures."""
        self.env_seconds = self.policy_seconds = self.transfer_seconds = 0.0
        self.is_patient = False
        self.attention = False
        """Set from another thread to make the loop call `attend`."""
        self.on_attention: Callable[[], None] = lambda: None
        self.on_patience: Callable[[], None] = lambda: None

    def attend(self) -> None:
        """Raises `Cancelled` if the task should stop here."""
        self.attention = False
        self.on_attention()

    @contextmanager
    def patient(self) -> Iterator[None]:
        """Marks one-off work, such as an import or a trace, that a short `timeout` must not cut off."""
        before, self.is_patient = self.is_patient, True
        self.beat += 1
        if not before:
            self.on_patience()
        try:
            yield
        finally:
            self.is_patient = before
            self.beat += 1
            if not before:
                self.on_patience()


class Sharing(Enum):
    """How a worker stands to process-wide state, such as NumPy's global generator."""

    OWN_PROCESS = "own process"
    TAKES_TURNS = "inline"
    CONCURRENT = "thread"


@dataclass
class Place:
    index: int
    restarts: int
    sharing: Sharing
    meter: Meter
    service: Any = None
    """What tasks keep between them. Its `close()`, if it has one, is called when the worker stops."""


class Task(Protocol):
    """A small frozen dataclass that is sent to a worker and run there."""

    def run(self, place: Place) -> Any: ...
