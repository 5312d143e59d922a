"""What is known about a set of workers at one moment: plain values, safe to keep and to read from any thread."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Protocol


class State(StrEnum):
    STARTING = "starting"
    IDLE = "idle"
    RUNNING = "running"
    STALLED = "stalled"
    RESTARTING = "restarting"
    FAILED = "failed"
    CLOSED = "closed"


@dataclass(frozen=True)
class TimeSpent:
    """Seconds since the worker was ready, by what they went on."""

    env: float = 0.0
    policy: float = 0.0
    transfer: float = 0.0
    waiting: float = 0.0


@dataclass(frozen=True)
class WorkerStatus:
    """One worker. Counts carry on across restarts."""

    index: int
    pid: int | None
    state: State
    steps: int
    steps_per_second: float
    memory_bytes: int
    """Shared pages are split between the processes that share them, so a sum counts none twice."""
    restarts: int
    envs: int = 0
    cpu_percent: float = 0.0
    """100 is one whole core."""
    host: str | None = None
    """Set only where workers can be on other machines."""
    time_spent: TimeSpent = field(default_factory=TimeSpent)


@dataclass(frozen=True)
class Sample:
    """One point of the history."""

    time: float
    """Seconds since the workers were asked to start."""
    workers: tuple[WorkerStatus, ...]
    kernel_bytes: int
    episode_return: float | None
    """The mean over the episodes that ended since the sample before, if any did."""


@dataclass(frozen=True)
class CallStatus:
    """The blocking call under way."""

    number: int
    name: str
    seconds: float
    done: int
    total: int | None
    unit: str


@dataclass(frozen=True)
class StatusReport:
    """Everything that a view shows."""

    title: str
    backend: str
    engine: str | None
    unit: str
    """What `WorkerStatus.steps` counts: "steps" or "tasks"."""
    workers: tuple[WorkerStatus, ...]
    samples: tuple[Sample, ...]
    """A few hundred at most, over the whole run: spacing widens as it grows, and idle stretches have none."""
    cpus: int
    kernel_bytes: int
    memory_limit: int
    memory_limit_source: str
    """"container", "MEM_LIMIT" or "machine"."""
    output: tuple[tuple[int, str], ...]
    """The latest lines, each with its worker's index."""
    last_error: str | None
    call: CallStatus | None
    active: bool
    """Whether figures may still change with no new call: work is under way, or ended a moment ago."""
    closed: bool


class Observer(Protocol):
    """Told, in the caller's own thread, that a fresh `StatusReport` is worth a look. Neither method may raise."""

    def tick(self) -> None:
        """Calls are being made. Comes at most ten times a second, during a long call or between short ones."""

    def call_ended(self) -> None:
        """A call that had a tick has ended, well or badly, or the workers were closed."""
