"""Runs an `Executor`'s queue: sends each job to a free worker, and sets its future's outcome.

    submit ──────▶ queue ──▶ dispatch thread ──▶ Supervisor ──▶ a free worker
    TaskFuture ◀──────────── dispatch thread ◀── the worker's reply, or its death

The thread exists only while there is work. Python delivers interrupts to the main thread alone, so Ctrl-C can't leave a
future half updated.
"""

import contextlib
import sys
import threading
from collections import deque
from collections.abc import Collection, Hashable, Mapping, Sequence
from concurrent.futures import BrokenExecutor, CancelledError
from dataclasses import dataclass, replace
from typing import Unpack

from nbrollout import serialization
from nbrollout.core.task import SyncTask, Task
from nbrollout.errors import WorkerError
from nbrollout.runtime import backends, worker_errors
from nbrollout.runtime.supervisor import Supervisor
from nbrollout.runtime.task_future import TaskFuture
from nbrollout.runtime.worker_handle import PendingRequest, WorkerHandle
from nbrollout.runtime.worker_set import WorkerSetOptions
from nbrollout.worker.environ import SetEnviron
from nbrollout.worker.protocol import PacketKind


@dataclass(frozen=True)
class Job:
    """One task in the queue, with the future for its result and what a worker needs before it can run it."""

    future: TaskFuture
    task: Task
    sync_tasks: Sequence[SyncTask]
    needs_tensorflow: bool
    environ: SetEnviron
    calls: int = 1
    """How many calls of the user's function the task makes, which is what the progress bar counts."""
    is_second_try: bool = False


@dataclass
class _Wakeup:
    """Is waited for along with the requests, so that `Supervisor.wait` also returns when a job is added."""

    done: bool = False


class Dispatcher:
    """The queue of an `Executor`, and the thread that empties it.

    It holds no reference to the executor, so an executor that the user drops can be collected while its jobs finish.
    """

    def __init__(self, size: int, *, is_auto: bool, holds_exit: bool, **options: Unpack[WorkerSetOptions]) -> None:
        """`is_auto` lets a job that needs TensorFlow change the backend. `holds_exit` makes exit wait for the jobs."""
        self.supervisor = Supervisor([0] * size, self._sync, **options)
        self._is_auto = is_auto
        self._holds_exit = holds_exit
        self._queue: deque[Job] = deque()
        self._running: dict[PendingRequest, Job] = {}
        self._free = set(range(size))
        self._last_heartbeats: dict[int, tuple[WorkerHandle, int]] = {}
        self._sync_tasks: Sequence[SyncTask] = ()
        self._wakeup = _Wakeup()
        self._added = 0
        self._settled = 0
        self._announced = 0
        # These are re-entrant because garbage collection can call `finish` from inside any of these methods.
        self._lock = threading.RLock()
        self._closing_lock = threading.RLock()
        self._thread: threading.Thread | None = None
        self._is_finishing = False
        self._ended = threading.Event()

    def refuse_if_finishing(self) -> None:
        if self._is_finishing:
            raise RuntimeError("This Executor was shut down, and cannot schedule new futures. Make a new one.")

    def announce(self, title: str, calls: int) -> None:
        """For a caller that adds its jobs one by one: the dashboard counts toward all of these from the start."""
        self.supervisor.monitor.title = title
        self._announced = calls

    def add(self, jobs: Sequence[Job]) -> None:
        try:
            with self._lock:
                self.refuse_if_finishing()
                self._added += sum(job.calls for job in jobs)
                self._queue.extend(jobs)
            self._start_dispatching()
        except BaseException:
            self.abandon([job.future for job in jobs])
            raise

    def abandon(self, futures: Collection[TaskFuture]) -> None:
        """Cancels the futures, and has the dispatch thread kill the workers of any that are already running."""
        for future in [future for future in futures if not future.cancel()]:
            future.settle(error=CancelledError("The task was stopped while it ran."))
        self._wake()

    def finish(self, *, cancel_waiting: bool = False) -> None:
        """Accepts no more jobs, and stops the workers once the last job is done."""
        with self._lock:
            self._is_finishing = True
            is_idle = not self._queue and not self._is_dispatching()
        if cancel_waiting:
            for job in self._queue.copy():
                job.future.cancel()
        if is_idle:
            self._close_workers()
        else:
            self._start_dispatching()

    def wait_for_end(self, seconds: float) -> bool:
        """Waits up to `seconds` for the workers to be stopped, and returns whether they are."""
        if self._thread is threading.current_thread():
            return True  # The caller is a future's callback, which runs in this thread and would wait for itself.
        return self._ended.wait(seconds)

    def close(self) -> None:
        """Cancels every job, running or not, and stops the workers now."""
        with self._lock:
            self._is_finishing = True
        try:
            self.abandon([job.future for job in (*self._queue.copy(), *self._running.copy().values())])
        finally:
            self._close_workers()

    def _close_workers(self) -> None:
        with self._closing_lock:
            self.supervisor.close()
            self._ended.set()

    def _wake(self) -> None:
        self._wakeup.done = True
        self.supervisor.wake()

    def _is_dispatching(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def _start_dispatching(self) -> None:
        if self.supervisor.backend == "inline":
            return self._dispatch()
        self._wake()
        with self._lock:
            if not self._is_dispatching():
                # An interrupt here could leave two threads. That is safe, since `Supervisor.call` admits one at a time.
                self._thread = threading.Thread(
                    target=self._dispatch, name="nbrollout_dispatch", daemon=not self._holds_exit
                )
                self._thread.start()

    def _dispatch(self) -> None:
        while True:
            try:
                self.supervisor.call("tasks", self._drain)
            except BaseException as error:
                self._fail_all(error)
                if isinstance(error, KeyboardInterrupt):
                    raise
            with self._lock:
                if not self._queue:
                    if self._thread is threading.current_thread():
                        self._thread = None
                    was_last = self._is_finishing
                    break
        if was_last:
            self._close_workers()

    def _fail_all(self, cause: BaseException) -> None:
        jobs = [*self._running.values(), *(self._queue.popleft() for _ in range(len(self._queue)))]
        self._running.clear()
        self._free = set(range(self.supervisor.size))
        self._settled = self._added
        if self.supervisor.closed or isinstance(cause, KeyboardInterrupt):
            return self.abandon([job.future for job in jobs])
        error = BrokenExecutor(f"The Executor could not go on: {cause!r}")
        error.__cause__ = cause
        for job in jobs:
            job.future.claim()
            job.future.settle(error=error)

    def _drain(self) -> None:
        """Sends jobs and handles replies until none are queued or running."""
        progress = self.supervisor.monitor.progress
        before = 0 if self._announced else self._settled
        assert progress is not None
        while self._queue or self._running:
            self._wakeup.done = False
            while self._queue and self._free:
                self._send_next()
            for request, job in self._running.items():
                job.future.news = request.news
                if job.future.done() and not request.done and request.worker.stop_reason is None:
                    request.worker.kill(stop_reason="")
            progress.total = self._announced or self._added - before
            progress.done = self._settled - before
            if self._running:
                awaited: list[PendingRequest | _Wakeup] = [*self._running, self._wakeup]
                for finished in self.supervisor.wait(awaited, 1.0):
                    if isinstance(finished, PendingRequest):
                        self._finish_job(finished)
            if _was_stopped_by_ctrl_c():
                self.close()

    def _sync(self, index: int, synced: Mapping[Hashable, object]) -> Sequence[SyncTask]:
        return [sync_task for sync_task in self._sync_tasks if synced.get(sync_task.key) != sync_task.value]

    def _send_next(self) -> None:
        # The job leaves the queue only after it is in `_running`, so `close` always finds it in one of the two.
        job = self._queue[0]
        is_wanted = job.future.running() if job.is_second_try else job.future.claim()
        if not is_wanted:
            self._settled += job.calls
        else:
            index = min(self._free)
            self._sync_tasks = job.sync_tasks
            try:
                if self._is_auto and job.needs_tensorflow:
                    self.supervisor.switch_backend(backends.resolve("auto", needs_tensorflow=True))
                self._running[self.supervisor.submit(index, job.task, job.environ)] = job
                self._free.remove(index)
            except Exception as error:
                self._settled += job.calls
                job.future.settle(error=error)
            finally:
                self._sync_tasks = ()
        self._queue.popleft()

    def _finish_job(self, request: PendingRequest) -> None:
        job = self._running[request]
        worker = request.worker
        if request.reply is None and not job.is_second_try and self._died_before_task(worker):
            self._queue.appendleft(replace(job, is_second_try=True))
        else:
            self._last_heartbeats[worker.index] = worker, worker.counters.heartbeat
            self._settled += job.calls
            result, error = self._outcome(request)
            if error is not None and not job.future.done():
                with contextlib.suppress(Exception):
                    self.supervisor.monitor.record_error(str(error.__cause__ or error))
            # The output is shown first, so that what a task printed is in the cell by the time its result is.
            self.supervisor.monitor.output_log.show(last=True)
            job.future.settle(result, error)
        del self._running[request]
        self._free.add(worker.index)

    def _died_before_task(self, worker: WorkerHandle) -> bool:
        """Returns whether the worker died before it began the task, in which case the task can safely be sent again.

        Every task sends a heartbeat as it begins, so an unchanged heartbeat count means that it never began.
        """
        if worker.fatal_error is not None or worker.stop_reason is not None or self.supervisor.backend == "ray":
            return False  # On Ray the heartbeat can be lost with the worker, so its absence proves nothing.
        known, heartbeat = self._last_heartbeats.get(worker.index, (None, 0))
        return worker.counters.heartbeat == (heartbeat if known is worker else 0)

    def _outcome(self, request: PendingRequest) -> tuple[object, BaseException | None]:
        """Returns the result and the exception for a request's future, one of which is None."""
        worker = request.worker
        reply = request.reply
        try:
            failure = serialization.decode(reply.parts[0]) if reply and reply.kind == PacketKind.FAILURE else None
            if failure is None or failure.who:
                return self.supervisor.result(request), None
        except Exception as error:
            return None, error
        if worker.inline_error is not None:
            return None, worker.inline_error
        original = worker_errors.original_error(failure)
        trace = worker_errors.with_cell_names(failure.traceback)
        original.__cause__ = WorkerError(f"the task (worker {worker.index}) raised.\n{trace}")
        return None, original


def _was_stopped_by_ctrl_c() -> bool:
    """Returns whether Ctrl-C ended the script, which is now running only because its exit waits for these jobs."""
    return not threading.main_thread().is_alive() and isinstance(getattr(sys, "last_value", None), KeyboardInterrupt)
