"""What the notebook knows about a set of workers at one moment, as values that any thread may keep and read."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from enum import StrEnum
from typing import Any, NamedTuple, Protocol


class Terms(NamedTuple):
    """How an owner describes its work to the runtime, for reports and messages."""

    unit: str
    """What a worker's `completed` counter counts."""
    has_long_tasks: bool = False
    """Whether one call of the user's code may take hours, so that a quiet worker is not shown as stalled."""
    held: str = "envs"
    """What a worker closes when it stops."""
    written_at_close: str = "What an env's close() writes, such as a video,"
    """What may be incomplete if a worker is killed while it closes."""
    user_code: str = "the env or policy"
    """Where to look if a worker's memory keeps growing."""
    timed_calls: frozenset[str] = frozenset()
    """The names of the calls over whose time the throughput is measured."""


ENV_TERMS = Terms("steps", timed_calls=frozenset({"collect", "stream", "episodes", "evaluate", "step"}))
TASK_TERMS = Terms("tasks", has_long_tasks=True)


class State(StrEnum):
    """What a worker is doing. A stalled worker is busy, but has made no progress for some seconds."""

    STARTING = "starting"
    IDLE = "idle"
    RUNNING = "running"
    STALLED = "stalled"
    RESTARTING = "restarting"
    FAILED = "failed"
    CLOSED = "closed"


@dataclass(frozen=True)
class TimeSpent:
    """How a worker has spent its time since it was ready, in seconds.

    Attributes:
        env: Stepping and resetting envs, or in an `Executor`, running the submitted functions.
        policy: Choosing actions.
        transfer: Loading what the notebook sends, and packing and sending results.
        waiting: Waiting for the next request while a cell runs. Time between cells is left out, and so is the time
            before its first work.
    """

    env: float = 0.0
    policy: float = 0.0
    transfer: float = 0.0
    waiting: float = 0.0


@dataclass(frozen=True)
class WorkerStatus:
    """A snapshot of one worker. Its counts carry on when the worker is replaced.

    Attributes:
        index: The worker's number, from 0.
        pid: Its process id, or None until it has started.
        state: What it is doing, such as "idle" or "running".
        steps: How many env steps it has taken, or in an `Executor`, how many calls it has made.
        steps_per_second: The rate of `steps` over about the last second.
        memory_bytes: Its memory. On Linux a shared page is split between its processes, so a sum counts none twice.
        restarts: How many times it has been replaced.
        envs: How many envs it runs.
        cpu_percent: Its recent CPU use, where 100 is one whole core.
        host: The machine that it runs on, with `backend="ray"`. Otherwise None.
        time_spent: Its seconds in `env`, `policy`, `transfer` and `waiting`.
    """

    index: int
    pid: int | None
    state: State
    steps: int
    steps_per_second: float
    memory_bytes: int
    restarts: int
    envs: int = 0
    cpu_percent: float = 0.0
    host: str | None = None
    time_spent: TimeSpent = field(default_factory=TimeSpent)


class Work(NamedTuple):
    """A worker's steps, and the seconds that it spent on them by its own clocks."""

    steps: int
    env: float
    policy: float
    transfer: float

    @classmethod
    def of(cls, worker: WorkerStatus) -> "Work":
        spent = worker.time_spent
        return cls(worker.steps, spent.env, spent.policy, spent.transfer)

    @property
    def seconds(self) -> float:
        return self.env + self.policy + self.transfer

    def without(self, part: "Work") -> "Work":
        return Work(
            self.steps - part.steps, self.env - part.env, self.policy - part.policy, self.transfer - part.transfer
        )


class Timing(NamedTuple):
    """The time that the user's calls have taken so far, as the kernel measures it."""

    call_seconds: float = 0.0
    """The time inside the calls that take steps."""
    awaited_seconds: float = 0.0
    """The part of that in which the kernel only waited for replies."""
    between_seconds: float = 0.0
    """The time from one such call to the next, without the time between cells."""
    apart: tuple[Work, ...] = ()
    """For each worker, the work that no rate includes: starting up, and rendered episodes."""
    is_apart: bool = False
    """Whether such work is going on now."""

    def counted(self, workers: Sequence[WorkerStatus]) -> list[Work]:
        """Returns the part of each worker's work that the rates include."""
        work = [Work.of(worker) for worker in workers]
        return [each.without(part) for each, part in zip(work, self.apart)] if self.apart else work


@dataclass(frozen=True)
class Sample:
    """The status of all workers at one moment of the history."""

    time: float
    """Seconds since the workers were asked to start."""
    workers: tuple[WorkerStatus, ...]
    kernel_bytes: int
    episode_return: float | None
    """The mean return of the training episodes that ended since the previous sample, or None if none did."""
    other_bytes: int = 0
    """The memory of the other processes that the kernel has started, such as another pool's workers."""
    eval_return: float | None = None
    """The mean return of the latest evaluation, if one ended since the previous sample."""
    timing: Timing = field(default_factory=Timing)

    def rows(self) -> Iterator[dict[str, Any]]:
        """Yields a flat dict for each worker, as `history()` returns them."""
        shared = {
            "kernel_bytes": self.kernel_bytes,
            "episode_return": self.episode_return,
            "eval_return": self.eval_return,
        }
        for fields in map(asdict, self.workers):
            spent = {f"{name}_seconds": value for name, value in fields.pop("time_spent").items()}
            yield {"time": self.time, "worker": fields.pop("index"), **fields, **spent, **shared}

    def merged(self, later: "Sample") -> "Sample":
        """Returns one sample that stands for this and the next, which is how a full history is halved."""
        workers = []
        for a, b in zip(self.workers, later.workers):
            rate = (a.steps_per_second + b.steps_per_second) / 2
            cpu = (a.cpu_percent + b.cpu_percent) / 2
            workers.append(replace(b, steps_per_second=rate, cpu_percent=cpu))
        returns = [each.episode_return for each in (self, later) if each.episode_return is not None]
        return replace(
            later,
            workers=tuple(workers),
            episode_return=sum(returns) / len(returns) if returns else None,
            eval_return=self.eval_return if later.eval_return is None else later.eval_return,
        )


@dataclass(frozen=True)
class CallStatus:
    """The progress of the call that the user is waiting for, such as `collect`. `done` and `total` are in `unit`."""

    number: int
    name: str
    seconds: float
    done: int
    total: int | None
    unit: str


@dataclass(frozen=True)
class ErrorStatus:
    """The latest error of a set of workers."""

    text: str
    time: float
    """When it happened, in seconds since the epoch."""
    has_recovered: bool
    """Whether the workers have made progress on a request that was sent after it."""


@dataclass(frozen=True)
class StatusReport:
    """Everything that the dashboard and the progress bar show."""

    time: float
    """When the report was taken, in seconds since the epoch."""
    title: str
    backend: str
    engine: str | None
    unit: str
    """What `WorkerStatus.steps` counts: "steps" or "tasks"."""
    workers: tuple[WorkerStatus, ...]
    samples: tuple[Sample, ...]
    """At most a few hundred samples that span the whole run. None are kept from times when the workers were idle,
    except that the last one is of this moment, or of the moment when they were closed."""
    cpus: int
    kernel_bytes: int
    other_bytes: int
    memory_limit: int
    memory_limit_source: str
    """Where the limit comes from: "container", "MEM_LIMIT" or "machine"."""
    output: tuple[tuple[int, str], ...]
    """The latest lines that workers printed, each with its worker's index."""
    last_error: ErrorStatus | None
    call: CallStatus | None
    active: bool
    """Whether the figures can still change without a new call, because work is running or has only just ended."""
    closed: bool
    is_compiled: bool = False
    timing: Timing = field(default_factory=Timing)


class Observer(Protocol):
    """Is told, in the thread of the user's call, when to draw a new `StatusReport`. Neither method may raise."""

    def tick(self) -> None:
        """Is called at most ten times a second while there is work, during a long call or between short ones."""

    def call_ended(self) -> None:
        """Is called when a call that had a tick returns or raises, and when the workers are closed."""
