"""The one place where workers are given work, waited for and replaced.

    front ── run / spread ──▶ Supervisor ── Ticket ──▶ Worker ── Link ──▶ the backend
                                  ▲ wakes                ▲ replies, pulses, output, death
                                  └──────────────────────┘
    Monitor thread ── samples ──▶ history;  Watchdog ── kills ──▶ Worker

An interrupt can land between any two lines here. So a worker has at most one request, the link's thread does the
bookkeeping when it is answered, and each new request first calls off and waits out whatever the worker still has.
"""

import dataclasses
import itertools
import os
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from queue import Empty, SimpleQueue
from time import monotonic
from typing import Any, TypeVar

from nbrollout import serialization, validation
from nbrollout.errors import WarnOnce, WorkerError, warn
from nbrollout.platform import interrupts
from nbrollout.runtime import backends, resources, worker_errors
from nbrollout.runtime.backends import in_process
from nbrollout.runtime.environ import EnvironTracker
from nbrollout.runtime.monitor import CallProgress, Monitor
from nbrollout.runtime.status import Observer
from nbrollout.runtime.stopping import stop_all
from nbrollout.runtime.watchdog import Watchdog
from nbrollout.runtime.worker_handle import PendingRequest, SyncTask, WorkerHandle, WorkerSlot
from nbrollout.task import Task
from nbrollout.worker.environ import SetEnviron
from nbrollout.worker.protocol import HEARTBEAT_SECONDS, Counters, Frames, Packet, PacketKind, WorkerConfig

T = TypeVar("T")
StateSync = Callable[[int, Mapping[Any, Any]], Sequence[SyncTask]]
"""From a worker's index and what it knows to the tasks that bring it up to date. Must not refer to the front."""

DEFAULT_TIMEOUT = 300.0
TRIES = 3
_MAX_WAIT_COUNTED = 10.0
_MIN_GRACE = 2.0


class Supervisor:
    def __init__(
        self,
        items_per_worker: Sequence[int],
        sync: StateSync,
        *,
        backend: str,
        title: str,
        unit: str = "steps",
        timeout: float | None = DEFAULT_TIMEOUT,
        memory_limit: float | str | None = None,
        gpu: bool = False,
        long_tasks: bool = False,
    ) -> None:
        """Starts nothing yet, so that the front can first arrange for `close` to be called."""
        timeout = validation.seconds("timeout", timeout)
        if memory_limit is not None and backend in backends.IN_PROCESS:
            raise ValueError(f'memory_limit needs worker processes, and backend="{backend}" has none.')
        most_bytes = None if memory_limit is None else resources.parse_bytes(memory_limit, "memory_limit")
        self.backend, self.size = backend, len(items_per_worker)
        self.observer: Observer | None = None
        self._sync, self._link_factory = sync, backends.link_factory(backend, gpu=gpu)
        # Threads share the notebook's variables, and a cluster must not get the secrets among them.
        follows = backend not in (*backends.IN_PROCESS, "ray")
        self.environ = EnvironTracker(backends.worker_settings(gpu=gpu), follows=follows)
        environ = dict(self.environ.first.variables)
        self._config = WorkerConfig(0, 0, timeout, backends.search_path(), backends.working_directory(), environ)
        self._watchdog = Watchdog(timeout, most_bytes, can_kill=backend != "inline", is_local=backend != "ray")
        self._watchdog.long_tasks = long_tasks
        self._grace = None if timeout is None else max(timeout, _MIN_GRACE)
        self.bounded_grace = self._grace or DEFAULT_TIMEOUT
        """How long envs may take to close where the user made no call, and so must never wait without end."""
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        self._numbers = itertools.count(1)
        self._encoded: dict[int, tuple[Task, Frames]] = {}
        self._call_lock = threading.RLock()
        self._ticked_at, self._ticked = 0.0, False
        self._warn_once = WarnOnce()
        self._owner_pid = os.getpid()
        self._slots: list[WorkerSlot] = []
        self.monitor = Monitor(self._slots, self._watchdog, title=title, backend=backend, unit=unit)
        self._slots.extend(
            WorkerSlot(self._new_worker(index, 0), items) for index, items in enumerate(items_per_worker)
        )

    @property
    def closed(self) -> bool:
        return self.monitor.closed

    @property
    def has_workers_running(self) -> bool:
        return not self.closed and any(slot.worker.how_ended is None for slot in self._slots)

    def start(self) -> None:
        with interrupts.put_off():  # Or a process could start whose link nobody holds.
            self.monitor.start()
            for slot in self._slots:
                slot.worker.start(self._link_factory)

    def call(self, name: str, body: Callable[[], T], *, total: int | None = None, unit: str = "steps") -> T:
        """Runs `body` as one call of the user's. Threads take turns; whatever ends it early calls off its work."""
        if os.getpid() != self._owner_pid:
            raise RuntimeError("These workers belong to the process that this one was forked from. Make new ones here.")
        with self._call_lock:
            self._check_open()
            monitor = self.monitor
            try:
                monitor.progress = CallProgress(next(self._numbers), name, total, unit, monotonic())
                return body()
            except BaseException as error:
                for slot in self._slots:
                    slot.worker.cancel_and_ensure_reply()
                if isinstance(error, WorkerError):
                    monitor.last_error = f"{type(error).__name__}: {error}"
                raise
            finally:
                monitor.progress = None
                self._encoded.clear()
                monitor.output_log.show(last=True)
                if not self._ticked:
                    self.tick()
                if self._ticked and self.observer:
                    self._ticked = False
                    self.observer.call_ended()

    def run(self, tasks: Mapping[int, Task]) -> list[Any]:
        """Runs each task on the worker that is its key, and gives the results in that order."""
        return self.gather([self.submit(index, task) for index, task in tasks.items()])

    def gather(self, requests: Sequence[PendingRequest]) -> list[Any]:
        results = dict(self._as_completed(dict(zip(requests, itertools.count())), iter(())))
        return [results[position] for position in range(len(requests))]

    def spread(self, tasks: Iterable[tuple[T, Task]]) -> Iterator[tuple[T, Any]]:
        """Gives each task to the next free worker, and yields its label and result as soon as it has them."""
        waiting = iter(tasks)
        first = {self.submit(index, task): label for index, (label, task) in zip(range(self.size), waiting)}
        return self._as_completed(first, waiting)

    def submit(self, index: int, task: Task, environ: SetEnviron | None = None) -> PendingRequest:
        """Sends a task, after whatever that worker needs to be up to date. `environ` is by default as it is now."""
        slot = self._slots[index]
        worker = self._ready_worker(slot)
        sync_tasks = self._sync(index, worker.synced)
        if worker.synced.get("environ") is not (environ := environ or self.environ.current()):
            sync_tasks = [SyncTask("environ", environ, environ), *sync_tasks]
        parts = [self._encode(each) for each in (*[sync_task.task for sync_task in sync_tasks], task)]
        number = next(self._numbers)
        packet = Packet(PacketKind.REQUEST, number, parts)
        request = PendingRequest(worker, task, number, sync_tasks, packet, environ)
        if worker.replied_at is not None and (waited := monotonic() - worker.replied_at) < _MAX_WAIT_COUNTED:
            slot.waited += waited
        worker.counters = worker.counters._replace(done=0) if worker.counters.done else worker.counters
        worker.seconds_without_progress = worker.seconds_since_cancel = 0.0
        self.monitor.wake()
        assert worker.link is not None
        worker.request = request
        worker.link.send(packet)
        request.packet = None
        return request

    def has_old_environ(self, request: PendingRequest) -> bool:
        """Whether the notebook's environment variables have changed since this request was sent."""
        return request.environ is not self.environ.current()

    def wait(self, requests: Collection[PendingRequest], seconds: float | None = None) -> list[PendingRequest]:
        """The tickets that are done, as soon as any is; or none after `seconds`."""
        deadline = None if seconds is None else monotonic() + seconds
        while True:
            self._check_open()
            if done := [request for request in requests if request.done]:
                return done
            left = HEARTBEAT_SECONDS if deadline is None else min(HEARTBEAT_SECONDS, deadline - monotonic())
            if left <= 0:
                return []
            try:
                self._wakeups.get(timeout=left)
            except Empty:
                self.tick()
            else:
                if monotonic() - self._ticked_at > 2 * HEARTBEAT_SECONDS:
                    self.tick()

    def result(self, request: PendingRequest, *, tries: int = 1) -> Any:
        """What a done ticket's task returned; or raises what became of it."""
        worker, reply = request.worker, request.reply
        if reply is None:
            raise self._death_error(worker, tries)
        if reply.kind == PacketKind.RESULT:
            for text in reply.text.splitlines():
                self._warn_once(text)
            return serialization.decode(reply.parts[0])
        if reply.kind == PacketKind.CANCELLED:
            raise RuntimeError("This work was called off by another call on the same workers.")
        live = worker.link.server.last_error if isinstance(worker.link, in_process.InlineLink) else None
        raise worker_errors.raised(serialization.decode(reply.parts[0]), worker.index, live)

    def cancel(self) -> None:
        """Calls off all requests. Their replies will be dropped."""
        # A stream that is still open at exit comes here when this module's globals are already gone.
        if not self.monitor.closed and os.getpid() == self._owner_pid:
            for slot in self._slots:
                slot.worker.cancel()

    def tick(self) -> None:
        """Shows workers' output and lets the view paint, in the caller's thread."""
        if (now := monotonic()) - self._ticked_at >= HEARTBEAT_SECONDS:
            self._ticked_at, self._ticked = now, True
            self.monitor.output_log.show()
            if self.observer:
                self.observer.tick()

    def count_waiting(self, seconds: float) -> None:
        """Adds time that the workers spent waiting for the caller in the middle of their requests."""
        for slot in self._slots:
            slot.waited += seconds

    def wake(self) -> None:
        """Makes `wait` look at its tickets again. Safe from any thread."""
        self._wakeups.put(None)

    def switch_backend(self, backend: str) -> None:
        """Starts workers on another backend from now on, and exchanges those that have had no work yet."""
        if backend != self.backend:
            self.backend = self.monitor._backend = backend
            self._link_factory = backends.link_factory(backend)
            unused = [slot for slot in self._slots if not (slot.worker.reply_count or slot.worker.request)]
            stop_all([slot.worker for slot in unused], "", _MIN_GRACE)
            for slot in unused:
                slot.worker = self._new_worker(slot.worker.index, slot.restarts)
                slot.worker.start(self._link_factory)
                if self.closed:  # By another thread, which may have missed this worker.
                    slot.worker.kill()

    def suspend(self, reason: str) -> None:
        """Stops the workers, unless they are in use. The next call starts new ones."""
        if self._call_lock.acquire(blocking=False):
            try:
                if not any(slot.worker.busy for slot in self._slots):
                    stop_all([slot.worker for slot in self._slots], reason, self.bounded_grace)
            finally:
                self._call_lock.release()

    def close(self, *, grace: float | None = None) -> None:
        """Gives the envs `grace` seconds to close, by default `timeout`. Safe from any thread, and from a finaliser."""
        if self.closed or os.getpid() != self._owner_pid:
            return
        try:
            self.monitor.close()
            self._wakeups.put(None)
            stop_all([slot.worker for slot in self._slots], "", self._grace if grace is None else grace)
        except BaseException:
            self.monitor.close()
            for slot in self._slots:
                slot.worker.kill(stop_reason="")
            raise
        self.monitor.join()
        self.monitor.output_log.show(last=True)
        self._sync = lambda index, synced: ()
        for slot in self._slots:
            slot.worker.synced, slot.worker.request = {}, None
        if self.observer:
            self.observer.call_ended()

    def _as_completed(
        self, labels: dict[PendingRequest, T], waiting: Iterator[tuple[T, Task]]
    ) -> Iterator[tuple[T, Any]]:
        tries: dict[PendingRequest, int] = {}
        while labels:
            for request in self.wait(labels):
                label, worker, tried = labels.pop(request), request.worker, tries.pop(request, 1)
                if request.reply is None:
                    if worker.fatal_error is not None or tried >= TRIES:
                        raise self._death_error(worker, tried)
                    again = self.submit(worker.index, request.task)
                    labels[again], tries[again] = label, tried + 1
                    continue
                result = self.result(request)
                if (progress := self.monitor.progress) is not None:
                    progress.done += request.reply.counters[2]
                yield label, result
                if (following := next(waiting, None)) is not None:
                    labels[self.submit(worker.index, following[1])] = following[0]

    def _death_error(self, worker: WorkerHandle, tries: int) -> Exception:
        """The error for a worker that ended without answering. Having been raised, it needs no warning later."""
        worker.reported = True
        if worker.fatal_error and worker.timed_out_after:  # From another machine, its dump comes only after its death.
            worker.fatal_error = worker_errors.timed_out(worker, worker.timed_out_after)
        error, worker.fatal_error = worker.fatal_error or worker_errors.died(worker, tries), None
        return error

    def _ready_worker(self, slot: WorkerSlot) -> WorkerHandle:
        """The seat's worker once it is idle, or a new one if it is gone or must go."""
        worker = slot.worker
        if (request := worker.request) is not None and worker.how_ended is None:
            worker.cancel_and_ensure_reply()
            self.wait([request])
        while not self._wakeups.empty():
            self._wakeups.get_nowait()
        if self._watchdog.memory_limit:
            self.monitor.measure(worker)
        if worker.how_ended is None and (reason := self._watchdog.reason_to_recycle(worker)):
            stop_all([worker], reason, self._grace)
        if (
            worker.how_ended is None
            and worker.link is not None
            and worker.stop_reason is None
            and not worker.fatal_error
        ):
            return worker
        with interrupts.put_off():
            return self._replace(slot)

    def _replace(self, slot: WorkerSlot) -> WorkerHandle:
        self._check_open()
        old = slot.worker
        if old.how_ended is None:
            old.kill(fatal_error=old.fatal_error, stop_reason=old.stop_reason)
        earlier = Counters(*(a + b for a, b in zip(slot.earlier_counters, old.counters)))  # type: ignore[arg-type]
        worker = self._new_worker(old.index, slot.restarts + 1)
        slot.worker, slot.earlier_counters, slot.restarts = worker, earlier, slot.restarts + 1
        worker.start(self._link_factory)
        if self.closed:  # By another thread, which may have missed this worker.
            worker.kill()
        if not old.reported and old.stop_reason != "":
            what = (
                str(old.fatal_error or "")
                or f"worker {old.index} {old.stop_reason or old.how_ended}, and was replaced."
            )
            self.monitor.last_error = "\n".join([what, *list(old.last_lines)])
            warn(what)
        return worker

    def _new_worker(self, index: int, restarts: int) -> WorkerHandle:
        config = dataclasses.replace(self._config, index=index, restarts=restarts)
        worker = WorkerHandle(config, self.monitor.output_log, self._wakeups.put, self.tick)
        worker.synced["environ"] = self.environ.first
        return worker

    def _encode(self, task: Task) -> Frames:
        """Once for all workers in a call, which also lets a backend see that it has sent these bytes before."""
        # Moved to the end on each use, so that what all workers share outlasts what each gets for itself.
        entry = self._encoded.pop(id(task), None) or (task, serialization.encode(task, "the request"))
        self._encoded[id(task)] = entry
        if len(self._encoded) > 8:
            del self._encoded[next(iter(self._encoded))]
        return entry[1]

    def _check_open(self) -> None:
        if self.monitor.closed:
            raise RuntimeError("The workers are closed. Make a new pool to go on.")
