"""Measures the workers from a background thread, and keeps a history of bounded size."""

import contextlib
import dataclasses
import functools
import os
import sys
import threading
from collections import deque
from collections.abc import Sequence
from queue import Empty, SimpleQueue
from time import monotonic, time
from typing import Any, NamedTuple

from nbrollout.core.status import (
    CallStatus,
    ErrorStatus,
    Sample,
    State,
    StatusReport,
    Terms,
    TimeSpent,
    Work,
    WorkerStatus,
)
from nbrollout.platform import threads
from nbrollout.runtime import backends, resources
from nbrollout.runtime.call_clock import CallClock
from nbrollout.runtime.child_memory import children
from nbrollout.runtime.output_log import OutputLog
from nbrollout.runtime.process_usage import ProcessUsage
from nbrollout.runtime.watchdog import Watchdog
from nbrollout.runtime.worker_handle import WorkerHandle
from nbrollout.runtime.worker_slot import WorkerSlot
from nbrollout.worker.protocol import HEARTBEAT_SECONDS

_MAX_SAMPLES = 300
_ACTIVE_SECONDS = 1.0


@dataclasses.dataclass
class CallProgress:
    """The progress of the user's current call. `done` covers finished requests; `Monitor.report` adds the rest."""

    number: int
    name: str
    total: int | None
    unit: str
    began: float
    done: int = 0


class _LastError(NamedTuple):
    """The latest error, with what is needed to tell whether the work has gone on since."""

    text: str
    time: float
    completed: dict[int, int]
    """By worker, its count of completed steps when it next got a request."""


def _work_of(slots: list[WorkerSlot]) -> tuple[Work, ...]:
    totals = [slot.totals() for slot in slots]
    return tuple(Work(each.completed, each.work_seconds, each.model_seconds, each.transfer_seconds) for each in totals)


class Monitor:
    """The thread that measures workers and runs the watchdog, and the source of every status that the user sees.

    It holds no reference to the workers' owner, so a dashboard that holds the monitor keeps no process alive.
    """

    def __init__(self, slots: list[WorkerSlot], watchdog: Watchdog, *, title: str, backend: str, terms: Terms) -> None:
        self.output_log = OutputLog()
        self.engine: str | None = None
        self.is_compiled = False
        self.progress: CallProgress | None = None
        self.worked_at = monotonic()
        self.closed = False
        self._slots = slots
        self._watchdog = watchdog
        self.title = title
        self.backend = backend
        self._unit = terms.unit
        self.clock = CallClock(terms.timed_calls, functools.partial(_work_of, slots))
        self._error: _LastError | None = None
        self._began = monotonic()
        self._sampled_at = self._began
        self._samples: list[Sample] = []
        self._sample_seconds = 0.25
        self._scores: deque[tuple[float, int]] = deque(maxlen=100_000)
        self._score_sum = 0.0, 0
        """The sum and the count of the scores that have left `_scores` and are in no sample yet."""
        self._evaluation: float | None = None
        self._recent: dict[int, deque[tuple[float, int, float]]] = {}
        self._kernel = ProcessUsage(os.getpid())
        self._kernel_bytes = 0
        self._cpus = resources.cpus()
        self._memory = resources.memory()
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        self._is_idle = False
        self._thread = threading.Thread(target=self._run, name="nbrollout_monitor", daemon=True)
        children.track(self.bytes_by_pid)

    def start(self) -> None:
        self._thread.start()

    def begin_call(self, number: int, name: str, total: int | None, unit: str) -> None:
        now = monotonic()
        self.progress = CallProgress(number, name, total, unit, now)
        self.clock.begin(name, now)

    def end_call(self) -> None:
        self.progress = None
        self.clock.end()

    def note_request(self, slot: WorkerSlot) -> None:
        """Notes that a worker is given work, and wakes the thread if it is in its long idle sleep."""
        error = self._error
        if error is not None:
            error.completed.setdefault(slot.worker.index, slot.completed)
        self.worked_at = monotonic()
        if self._is_idle:
            self._is_idle = False
            self._wakeups.put(None)

    def close(self) -> None:
        if not self.closed:
            self._sample()
        self.closed = True
        self._wakeups.put(None)

    def join(self) -> None:
        threads.join(self._thread, 1.0)

    def add_scores(self, scores: Sequence[float] | Any) -> None:
        """Records scores that the owner wants charted. The next sample holds their mean."""
        if len(scores):
            self._scores.append((float(sum(scores)), len(scores)))

    def add_evaluation(self, scores: Sequence[float]) -> None:
        """Records the scores of one whole evaluation, whose mean is charted apart from the other scores."""
        if len(scores):
            self._evaluation = float(sum(scores)) / len(scores)

    def record_error(self, text: str, when: float | None = None) -> None:
        """Keeps an error for the dashboard. `when` is in seconds since the epoch, and by default is now."""
        self._error = _LastError(text, when or time(), {})

    def workers(self) -> tuple[WorkerStatus, ...]:
        return tuple(self._status(slot) for slot in self._slots)

    def history(self) -> list[dict[str, Any]]:
        """Returns one row for each worker in each sample."""
        return [row for sample in list(self._samples) for row in sample.rows()]

    def report(self) -> StatusReport:
        call = None
        progress = self.progress
        if progress is not None:
            under_way = sum(slot.worker.counters.done for slot in self._slots if slot.worker.busy)
            done = min(progress.done + under_way, progress.total or sys.maxsize)
            seconds = monotonic() - progress.began
            call = CallStatus(progress.number, progress.name, seconds, done, progress.total, progress.unit)
        now = self._current_sample(self._score_sum, *self._scores.copy())
        return StatusReport(
            time=time(),
            title=self.title,
            backend=self.backend,
            engine=self.engine,
            unit=self._unit,
            workers=now.workers,
            samples=tuple(self._samples) if self.closed else (*self._samples, now),
            cpus=self._cpus,
            kernel_bytes=now.kernel_bytes,
            other_bytes=now.other_bytes,
            memory_limit=self._memory.limit,
            memory_limit_source=self._memory.source,
            output=tuple(self.output_log.recent.copy()),
            last_error=self._error_status(),
            call=call,
            active=self._active(),
            closed=self.closed,
            is_compiled=self.is_compiled,
            timing=now.timing,
        )

    def measure(self, worker: WorkerHandle) -> None:
        if worker.link is not None and worker.how_ended is None:
            worker.usage = worker.link.poll()

    def _error_status(self) -> ErrorStatus | None:
        if self._error is None:
            return None
        text, when, completed = self._error
        has_recovered = any(self._slots[index].completed > count for index, count in completed.copy().items())
        return ErrorStatus(text, when, has_recovered)

    def _active(self) -> bool:
        has_just_worked = monotonic() - self.worked_at < _ACTIVE_SECONDS
        return not self.closed and (has_just_worked or any(slot.worker.busy for slot in self._slots))

    def _run(self) -> None:
        checked_at = monotonic()
        while not self.closed:
            workers = [slot.worker for slot in self._slots]
            if any(worker.busy for worker in workers):
                self.worked_at = monotonic()
            with contextlib.suppress(OSError):
                # If the process has run out of file descriptors, measuring fails, but the watchdog must still run.
                for worker in workers:
                    self.measure(worker)
                self._kernel_bytes = self._kernel.read().memory_bytes
                children.measure_if_due()
                self._memory = resources.memory(self._kernel_bytes)
            now = monotonic()
            self._watchdog.inspect(workers, min(now - checked_at, 0.5), self._memory)
            checked_at = now
            self._record_counts(now)
            self._add_up_scores()
            active = self._active()
            if active and now - self._sampled_at >= self._sample_seconds:
                self._sample()
            self._is_idle = not active
            # With many workers the thread sleeps longer, so that its share of a CPU stays small.
            with contextlib.suppress(Empty):
                self._wakeups.get(timeout=max(HEARTBEAT_SECONDS, len(workers) / 100) if active else 1.0)
            if not active:
                checked_at = monotonic()

    def bytes_by_pid(self) -> dict[int, int]:
        """Returns the memory of each of this monitor's living workers that is on the notebook's machine."""
        local = [s.worker for s in self._slots if s.worker.link and not s.worker.link.host and not s.worker.how_ended]
        return {worker.pid: worker.usage.memory_bytes for worker in local if worker.pid}

    def _record_counts(self, now: float) -> None:
        for index, slot in enumerate(self._slots):
            recent = self._recent.setdefault(index, deque(maxlen=10))
            recent.append((now, slot.completed, slot.worker.usage.cpu_seconds))

    def _add_up_scores(self) -> None:
        """Keeps `_scores` short, since every report reads all of it."""
        total, count = self._score_sum
        with contextlib.suppress(IndexError):  # The thread that closes the workers may be emptying it too.
            for _ in range(len(self._scores)):
                score, number = self._scores.popleft()
                total = total + score
                count = count + number
        self._score_sum = total, count

    def _current_sample(self, *scores: tuple[float, int]) -> Sample:
        """Returns the status now, with the mean of `scores`, each of which is a sum and a count."""
        total, count = map(sum, zip(*scores))
        workers = self.workers()
        others = max(0, children.total() - sum(self.bytes_by_pid().values()))
        return Sample(
            time=monotonic() - self._began,
            workers=workers,
            kernel_bytes=self._kernel_bytes,
            episode_return=total / count if count else None,
            other_bytes=others,
            eval_return=self._evaluation,
            timing=self.clock.read(tuple(map(Work.of, workers))),
        )

    def _sample(self) -> None:
        self._sampled_at = monotonic()
        self._add_up_scores()
        samples = [*self._samples, self._current_sample(self._score_sum)]
        self._score_sum = (0.0, 0)
        if self._evaluation is samples[-1].eval_return:  # A newer one is kept for the next sample.
            self._evaluation = None
        if len(samples) > _MAX_SAMPLES:
            samples = [*map(Sample.merged, samples[0:-1:2], samples[1::2]), samples[-1]]
            self._sample_seconds *= 2
        self._samples = samples

    def _status(self, slot: WorkerSlot) -> WorkerStatus:
        worker = slot.worker
        now = monotonic()
        if worker.pid and not worker.usage.memory_bytes and self.backend not in backends.IN_PROCESS:
            self.measure(worker)
        gone = self.closed or worker.how_ended is not None
        rate = 0.0
        cpu = 0.0
        recent = self._recent.get(worker.index)
        if recent and not gone:
            points = recent.copy()
            then, completed, cpu_seconds = next((point for point in points if now - point[0] < 1.2), points[-1])
            rate = max(0, slot.completed - completed) / max(now - then, HEARTBEAT_SECONDS)
            cpu = 100 * max(0.0, worker.usage.cpu_seconds - cpu_seconds) / max(points[-1][0] - then, HEARTBEAT_SECONDS)
        totals = slot.totals()
        return WorkerStatus(
            index=worker.index,
            pid=worker.pid,
            state=self._state(slot),
            steps=totals.completed,
            steps_per_second=rate,
            memory_bytes=0 if gone else worker.usage.memory_bytes,
            restarts=slot.restarts,
            envs=slot.items,
            cpu_percent=cpu,
            host=worker.link.host if worker.link else None,
            time_spent=TimeSpent(totals.work_seconds, totals.model_seconds, totals.transfer_seconds, slot.waited),
        )

    def _state(self, slot: WorkerSlot) -> State:
        worker = slot.worker
        if self.closed or (worker.how_ended is not None and worker.stop_reason is not None):
            return State.CLOSED
        if worker.how_ended is not None:
            return State.FAILED
        if worker.pid is None or (worker.busy and worker.in_slow_section and not worker.reply_count):
            return State.RESTARTING if slot.restarts else State.STARTING
        if worker.busy:
            return State.STALLED if self._watchdog.is_stalled(worker) else State.RUNNING
        return State.IDLE
