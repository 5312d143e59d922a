"""Feeds an `Executor`'s queue to a supervisor, and settles each future with what became of its task.

    submit ──▶ queue ──▶ dispatch thread ──▶ Supervisor ──▶ a free worker
    Promise ◀─────────── dispatch thread ◀── a reply, or a death

The thread lasts only while there is work. No interrupt reaches it, so a future can't be left half settled.
"""

import contextlib
import sys
import threading
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import BrokenExecutor, CancelledError
from dataclasses import dataclass, replace
from typing import Any

from nbrollout import transfer
from nbrollout.errors import WorkerError
from nbrollout.place import Task
from nbrollout.runtime import backends, local, reports
from nbrollout.runtime.promise import Promise
from nbrollout.runtime.seat import Brief, Ticket, Worker
from nbrollout.runtime.supervisor import Supervisor
from nbrollout.worker.environ import SetEnviron
from nbrollout.worker.messages import Kind


@dataclass(frozen=True)
class Job:
    promise: Promise
    task: Task
    briefs: Sequence[Brief]
    needs_tensorflow: bool
    environ: SetEnviron
    calls: int = 1
    is_second_try: bool = False


class _Bell:
    """Looks like a ticket, so that one wait covers replies and new jobs."""

    done = False


class Dispatcher:
    """Refers to no executor, so that one which is dropped is noticed while its work goes on."""

    def __init__(self, size: int, *, is_auto: bool, holds_exit: bool, **options: Any) -> None:
        self.supervisor = Supervisor([0] * size, self._briefing, unit="tasks", long_tasks=True, **options)
        self._is_auto, self._holds_exit = is_auto, holds_exit
        self._queue: deque[Job] = deque()
        self._running: dict[Ticket, Job] = {}
        self._free = set(range(size))
        self._last_beats: dict[int, tuple[Worker, int]] = {}
        self._briefs: Sequence[Brief] = ()
        self._bell: Any = _Bell()
        self._added = self._settled = 0
        # Re-entrant, because garbage collection can finish an executor from inside any of these methods.
        self._lock, self._ending = threading.RLock(), threading.RLock()
        self._thread: threading.Thread | None = None
        self._is_finishing = False
        self._ended = threading.Event()

    def refuse_if_finishing(self) -> None:
        if self._is_finishing:
            raise RuntimeError("This Executor was shut down, and cannot schedule new futures. Make a new one.")

    def add(self, jobs: Sequence[Job]) -> None:
        try:
            with self._lock:
                self.refuse_if_finishing()
                self._added += sum(job.calls for job in jobs)
                self._queue.extend(jobs)
            self._rouse()
        except BaseException:
            self.abandon([job.promise for job in jobs])
            raise

    def abandon(self, promises: Collection[Promise]) -> None:
        """Cancels these, and ends the workers of any that are running."""
        for promise in [promise for promise in promises if not promise.cancel()]:
            promise.settle(error=CancelledError("The task was stopped while it ran."))
        self._ring()

    def finish(self, *, cancel_waiting: bool = False) -> None:
        """Takes no more jobs, and ends the workers after the last."""
        with self._lock:
            self._is_finishing = True
            is_idle = not self._queue and not self._is_working()
        for job in self._queue.copy() if cancel_waiting else ():
            job.promise.cancel()
        self._end() if is_idle else self._rouse()

    def wait_for_end(self, seconds: float) -> bool:
        if self._thread is threading.current_thread():
            return True  # A future's callback, which would be waiting for itself.
        return self._ended.wait(seconds)

    def close(self) -> None:
        with self._lock:
            self._is_finishing = True
        try:
            self.abandon([job.promise for job in (*self._queue.copy(), *self._running.copy().values())])
        finally:
            self._end()

    def _end(self) -> None:
        with self._ending:
            self.supervisor.close()
            self._ended.set()

    def _ring(self) -> None:
        self._bell.done = True
        self.supervisor.wake()

    def _is_working(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def _rouse(self) -> None:
        if self.supervisor.backend == "inline":
            return self._work()
        self._ring()
        with self._lock:
            if not self._is_working():
                # Should an interrupt here leave two threads, the supervisor makes them take turns.
                self._thread = threading.Thread(
                    target=self._work, name="nbrollout_dispatch", daemon=not self._holds_exit
                )
                self._thread.start()

    def _work(self) -> None:
        while True:
            try:
                self.supervisor.call("tasks", self._drain, unit="tasks")
            except BaseException as error:
                self._fail_all(error)
                if isinstance(error, KeyboardInterrupt):
                    raise
            with self._lock:
                if not self._queue:
                    self._thread = None if self._thread is threading.current_thread() else self._thread
                    was_last = self._is_finishing
                    break
        if was_last:
            self._end()

    def _fail_all(self, cause: BaseException) -> None:
        jobs = [*self._running.values(), *(self._queue.popleft() for _ in range(len(self._queue)))]
        self._running.clear()
        self._free = set(range(self.supervisor.size))
        self._settled = self._added
        if self.supervisor.closed or isinstance(cause, KeyboardInterrupt):
            return self.abandon([job.promise for job in jobs])
        error = BrokenExecutor(f"The Executor could not go on: {cause!r}")
        error.__cause__ = cause
        for job in jobs:
            job.promise.claim()
            job.promise.settle(error=error)

    def _drain(self) -> None:
        progress, before = self.supervisor.monitor.progress, self._settled
        assert progress is not None
        while self._queue or self._running:
            self._bell.done = False
            while self._queue and self._free:
                self._send_first()
            for ticket, job in self._running.items():
                if job.promise.done() and not ticket.done and ticket.worker.dismissal is None:
                    ticket.worker.kill(dismissal="")
            progress.total, progress.done = self._added - before, self._settled - before
            for ticket in self.supervisor.wait([*self._running, self._bell], 1.0) if self._running else ():
                if ticket is not self._bell:
                    self._take(ticket)
            if _was_stopped_by_ctrl_c():
                self.close()

    def _briefing(self, index: int, knows: Mapping[Any, Any]) -> Sequence[Brief]:
        return [brief for brief in self._briefs if knows.get(brief.key) != brief.value]

    def _send_first(self) -> None:
        # It stays in the queue until it is among the running, so that `close` can't miss it.
        job = self._queue[0]
        if not (job.promise.running() if job.is_second_try else job.promise.claim()):
            self._settled += job.calls
        else:
            index, self._briefs = min(self._free), job.briefs
            try:
                if self._is_auto and job.needs_tensorflow:
                    self.supervisor.rehouse(backends.resolve("auto", needs_tensorflow=True))
                self._running[self.supervisor.submit(index, job.task, job.environ)] = job
                self._free.remove(index)
            except Exception as error:
                self._settled += job.calls
                job.promise.settle(error=error)
            finally:
                self._briefs = ()
        self._queue.popleft()

    def _take(self, ticket: Ticket) -> None:
        job, worker = self._running[ticket], ticket.worker
        if ticket.reply is None and not job.is_second_try and self._never_began(worker):
            self._queue.appendleft(replace(job, is_second_try=True))
        else:
            self._last_beats[worker.index] = worker, worker.counters.beat
            self._settled += job.calls
            result, error = self._outcome(ticket)
            if error is not None and not job.promise.done():
                with contextlib.suppress(Exception):
                    self.supervisor.monitor.last_error = str(error.__cause__ or error)
            # First, so that what a task printed is in the cell by the time its result is.
            self.supervisor.monitor.transcript.show(last=True)
            job.promise.settle(result, error)
        del self._running[ticket]
        self._free.add(worker.index)

    def _never_began(self, worker: Worker) -> bool:
        """Whether the worker was dead before the task reached it. Each task reports as it begins."""
        if worker.verdict is not None or worker.dismissal is not None or self.supervisor.backend == "ray":
            return False  # On Ray that report can be lost with the worker.
        known, beat = self._last_beats.get(worker.index, (None, 0))
        return worker.counters.beat == (beat if known is worker else 0)

    def _outcome(self, ticket: Ticket) -> tuple[Any, BaseException | None]:
        worker, reply = ticket.worker, ticket.reply
        try:
            failure = transfer.decode(reply.parts[0]) if reply and reply.kind == Kind.FAILURE else None
            if failure is None or failure.who:
                return self.supervisor.result(ticket), None
        except Exception as error:
            return None, error
        if isinstance(worker.link, local.InlineLink) and worker.link.server.last_error is not None:
            return None, worker.link.server.last_error  # With its frames, for %debug.
        own = reports.original_error(failure)
        trace = reports.with_cell_names(failure.traceback)
        own.__cause__ = WorkerError(f"the task (worker {worker.index}) raised.\n{trace}")
        return None, own


def _was_stopped_by_ctrl_c() -> bool:
    """Whether a script is only still running because its exit waits for these tasks."""
    return not threading.main_thread().is_alive() and isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
