"""What running code sees of the worker it runs in, whichever backend that is."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum
from typing import Any, Protocol


class Cancelled(BaseException):
    """Nobody waits for this task any more."""


class UserCodeError(Exception):
    """Says whose code raised this exception's `__cause__`, and when."""

    def __init__(self, who: str, when: str = "") -> None:
        super().__init__(who, when)
        self.who, self.when = who, when


class CallerError(Exception):
    """Carries an error about the caller's arguments, to be raised there as itself and not as a `WorkerError`."""

    def __init__(self, error: Exception) -> None:
        super().__init__(error)
        self.error = error


class WorkerStats:
    """Counters that a task writes and the worker reports. Plain attributes, because the step loop sets them."""

    def __init__(self) -> None:
        self.steps = 0
        self.done = 0
        """Progress of the current task, in the caller's unit."""
        self.heartbeat = 0
        """Goes up around every call of the user's code. A beat that stands still is what `timeout` measures."""
        self.env_seconds = self.policy_seconds = self.transfer_seconds = 0.0
        self.in_slow_section = False
        self.check_in_requested = False
        """Set from another thread to make the loop call `check_in`."""
        self.on_check_in: Callable[[], None] = lambda: None
        self.on_slow_section: Callable[[], None] = lambda: None

    def check_in(self) -> None:
        """Raises `Cancelled` if the task should stop here."""
        self.check_in_requested = False
        self.on_check_in()

    @contextmanager
    def slow_section(self) -> Iterator[None]:
        """Marks one-off work, such as an import or a trace, that a short `timeout` must not cut off."""
        before, self.in_slow_section = self.in_slow_section, True
        self.heartbeat += 1
        if not before:
            self.on_slow_section()
        try:
            yield
        finally:
            self.in_slow_section = before
            self.heartbeat += 1
            if not before:
                self.on_slow_section()


class Isolation(Enum):
    """How a worker stands to process-wide state, such as NumPy's global generator."""

    OWN_PROCESS = "own process"
    INLINE = "inline"
    THREAD = "thread"


@dataclass
class WorkerContext:
    index: int
    restarts: int
    isolation: Isolation
    stats: WorkerStats
    state: Any = None
    """What tasks keep between them. Its `close()`, if it has one, is called when the worker stops."""


class Task(Protocol):
    """A small frozen dataclass that is sent to a worker and run there."""

    def run(self, context: WorkerContext) -> Any: ...
