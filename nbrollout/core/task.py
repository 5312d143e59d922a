"""What a task is, and what it can see of the worker that runs it, on any backend."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum
from typing import Any, NamedTuple, Protocol


class Cancelled(BaseException):
    """Ends a task whose result is no longer wanted.

    It doesn't derive from `Exception`, so that an `except Exception` in the user's code can't swallow it.
    """


class UserCodeError(Exception):
    """Wraps an exception from the user's code, which is its `__cause__`, and says whose code raised it and when."""

    def __init__(self, who: str, when: str = "") -> None:
        super().__init__(who, when)
        self.who = who
        self.when = when


class CallerError(Exception):
    """Wraps an error about the caller's arguments, which the notebook raises as itself and not as a `WorkerError`."""

    def __init__(self, error: Exception) -> None:
        super().__init__(error)
        self.error = error


class WorkerStats:
    """Counters that tasks update and the worker reports. They are plain attributes, because hot loops set them."""

    def __init__(self) -> None:
        self.completed = 0
        """Units of work over the worker's life, such as env steps or an `Executor`'s calls."""
        self.done = 0
        """The progress of the current request, in the unit of the caller's progress bar."""
        self.heartbeat = 0
        """Tasks increase this around every call of the user's code. `timeout` limits how long it may stay the same."""
        self.work_seconds = 0.0
        """The time spent on the work itself, such as stepping envs."""
        self.model_seconds = 0.0
        """The time spent in the model, such as the policy."""
        self.transfer_seconds = 0.0
        """The time spent on sending results."""
        self.news = b""
        """What the running task has to show so far. Each heartbeat carries the latest, so it must be small."""
        self.in_slow_section = False
        self.check_in_requested = False
        """Another thread sets this to ask the running task to call `check_in`."""
        self.on_check_in: Callable[[], None] = lambda: None
        self.on_slow_section: Callable[[], None] = lambda: None

    def check_in(self) -> None:
        """Raises `Cancelled` if the task has been cancelled. An inline worker also updates the display here."""
        self.check_in_requested = False
        self.on_check_in()

    @contextmanager
    def slow_section(self) -> Iterator[None]:
        """Marks one-off work, such as an import or a trace, that a short `timeout` must not cut off."""
        before = self.in_slow_section
        self.in_slow_section = True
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
    """Whether a worker has process-wide state, such as NumPy's global generator, to itself or shares the notebook's."""

    OWN_PROCESS = "own process"
    INLINE = "inline"
    THREAD = "thread"


@dataclass
class WorkerContext:
    """The worker that a task runs in: its index, how often it was replaced, its counters and its lasting state."""

    index: int
    restarts: int
    isolation: Isolation
    stats: WorkerStats
    state: Any = None
    """Whatever tasks keep for later tasks. Its `close()`, if it has one, is called when the worker stops."""


class Task(Protocol):
    """A small dataclass that is sent to a worker and run there. It must not be changed once it is made."""

    def run(self, context: WorkerContext) -> Any: ...


class SyncTask(NamedTuple):
    """A task that brings a worker up to date. Once it has run, the worker's `synced[key]` is `value`."""

    key: Hashable
    value: object
    task: Task
