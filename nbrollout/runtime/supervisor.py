"""Sends tasks to workers, waits for the replies, and sends a task again if its worker dies.

    owner ── run, spread ──▶ Supervisor ── PendingRequest ──▶ WorkerHandle ── Link ──▶ the worker
                                 ▲                              │   ▲                        │
                                 └──────────── wakes ───────────┘   └─ replies, heartbeats, ─┘
                                                                       output, death
    Monitor thread ── measures each WorkerHandle ──▶ Watchdog ── kills a worker that hangs or grows

A `KeyboardInterrupt` can arrive between any two lines here. Three rules make that safe: a worker has at most one
request; the link's thread, which no interrupt reaches, records the reply; and before a new request is sent, any earlier
one is cancelled and waited for.
"""

import itertools
import os
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from queue import Empty
from time import monotonic
from typing import Any, Protocol, TypeVar, Unpack

from nbrollout import serialization
from nbrollout.core import shortcuts
from nbrollout.core.task import SyncTask, Task
from nbrollout.errors import WorkerError
from nbrollout.platform import cells, scheduling, tracebacks
from nbrollout.runtime import worker_errors, worker_set
from nbrollout.runtime.worker_handle import PendingRequest, WorkerHandle
from nbrollout.runtime.worker_slot import WorkerSlot
from nbrollout.worker.environ import SetEnviron
from nbrollout.worker.protocol import HEARTBEAT_SECONDS, Counters, Frames, Packet, PacketKind

T = TypeVar("T")
StateSync = Callable[[int, Mapping[Hashable, object]], Sequence[SyncTask]]
"""Takes a worker's index and its `synced` record, and returns the tasks that bring that worker up to date. It must not
refer to the workers' owner, which could then never be garbage collected."""

DEFAULT_TIMEOUT = worker_set.DEFAULT_TIMEOUT
# A task is tried this many times if its worker dies. One that always kills its worker must end in an error.
TRIES = 3
# Only this many encoded tasks are kept, or a call that sends thousands of tasks would hold them all in memory.
_MAX_ENCODED = 8


class _Waitable(Protocol):
    """A request, or anything else that `Supervisor.wait` can wait for."""

    @property
    def done(self) -> bool: ...


_W = TypeVar("_W", bound=_Waitable)


class Supervisor(worker_set.WorkerSet):
    """A `WorkerSet` that runs tasks. Before each task, it sends the worker whatever `sync` says that it lacks."""

    def __init__(
        self, items_per_worker: Sequence[int], sync: StateSync, **options: Unpack[worker_set.WorkerSetOptions]
    ) -> None:
        """`options` are those of `WorkerSet`."""
        self._sync = sync
        self._numbers = itertools.count(1)
        self._encoded: dict[int, tuple[Task, Frames]] = {}
        self._free_cpus = scheduling.FreeCpus(len(items_per_worker))
        super().__init__(items_per_worker, **options)

    def call(self, name: str, body: Callable[[], T], *, total: int | None = None, unit: str | None = None) -> T:
        """Runs `body` as one call by the user, with `name`, `total` and `unit` for its progress bar.

        One thread's call runs at a time. If `body` raises, the requests that it left running are cancelled.
        """
        if os.getpid() != self._owner_pid:
            raise RuntimeError("These workers belong to the process that this one was forked from. Make new ones here.")
        with self._call_lock:
            self._check_open()
            monitor = self.monitor
            try:
                monitor.begin_call(next(self._numbers), name, total, unit or self.terms.unit)
                return body()
            except BaseException as error:
                for slot in self._slots:
                    slot.worker.cancel_and_ensure_reply()
                if isinstance(error, WorkerError):
                    monitor.record_error(f"{type(error).__name__}: {error}")
                elif isinstance(error, KeyboardInterrupt):
                    tracebacks.shorten_interrupt(error)
                raise
            finally:
                monitor.end_call()
                self._encoded.clear()
                monitor.output_log.show(last=True)
                if not self._ticked:
                    self.tick()
                if self._ticked and self.observer:
                    self._ticked = False
                    self.observer.call_ended()

    def run(self, tasks: Mapping[int, Task]) -> list[Any]:
        """Runs each task on the worker whose index is its key, and returns the results in the same order."""
        return self.gather([self.submit(index, task) for index, task in tasks.items()])

    def gather(self, requests: Sequence[PendingRequest]) -> list[Any]:
        """Waits for the requests, sends again those whose workers die, and returns the results in order."""
        results: list[Any] = [None] * len(requests)
        for position, result in self._as_completed(dict(zip(requests, range(len(requests)))), iter(())):
            results[position] = result
        return results

    def spread(self, tasks: Iterable[tuple[T, Task]]) -> Iterator[tuple[T, Any]]:
        """Gives each labelled task to the next free worker, and yields labels and results in the order they finish."""
        waiting = iter(tasks)
        first = {self.submit(index, task): label for index, (label, task) in zip(range(self.size), waiting)}
        return self._as_completed(first, waiting)

    def submit_to_all(self, task: Task, *, is_awaited: bool) -> list[PendingRequest]:
        """Sends one task to every worker. With `is_awaited`, the caller leaves its CPU to them until they reply.

        If there is then a free CPU for each, each is woken on its own. Linux in a virtual machine may otherwise wake
        all of them on one CPU, where short tasks run one after another.
        """
        is_wanted = is_awaited and shortcuts.OWN_CPU.is_on and self.backend in ("spawn", "forkserver")
        cpus = self._free_cpus.one_each() if is_wanted else None
        shortcuts.OWN_CPU.uses += cpus is not None
        return [self.submit(index, task, wake_on=cpus[index] if cpus else None) for index in range(self.size)]

    def submit(
        self, index: int, task: Task, environ: SetEnviron | None = None, *, wake_on: int | None = None
    ) -> PendingRequest:
        """Sends a task to one worker, after the tasks that bring that worker up to date, and doesn't await the reply.

        `environ` holds the environment variables for the task. By default they are the notebook's current ones.
        """
        slot = self._slots[index]
        worker = self._ready_worker(slot)
        sync_tasks = self._sync(index, worker.synced)
        environ = environ or self.environ.current()
        if worker.synced.get("environ") is not environ:
            sync_tasks = [SyncTask("environ", environ, environ), *sync_tasks]
        parts = [*[self._encode(each.task) for each in sync_tasks], self._encode(task)]
        number = next(self._numbers)
        packet = Packet(PacketKind.REQUEST, number, parts, wake_on=wake_on)
        request = PendingRequest(worker, task, number, sync_tasks=sync_tasks, packet=packet, environ=environ)
        # The time before a worker's first work is spent setting up, and is not counted as waiting.
        if worker.replied_at is not None and slot.completed:
            slot.waited += max(0.0, cells.clock.seconds() - worker.replied_at)
        worker.counters = worker.counters.restarted()
        worker.seconds_without_progress = 0.0
        worker.seconds_since_cancel = 0.0
        self.monitor.note_request(slot)
        assert worker.link is not None
        worker.request = request
        worker.link.send(packet)
        request.packet = None
        return request

    def has_old_environ(self, request: PendingRequest) -> bool:
        """Returns whether the notebook's environment variables have changed since this request was sent."""
        return request.environ is not self.environ.current()

    def wait(self, requests: Collection[_W], seconds: float | None = None) -> list[_W]:
        """Waits until any of the requests is done and returns those that are, or an empty list after `seconds`."""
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
        """Returns the result of a request that is done, or raises the error that ended it."""
        worker = request.worker
        reply = request.reply
        if reply is None:
            raise self._death_error(worker, tries)
        if reply.kind == PacketKind.RESULT:
            return serialization.decode(reply.parts[0])
        if reply.kind == PacketKind.CANCELLED:
            raise RuntimeError("This work was called off by another call on the same workers.")
        raise worker_errors.raised(serialization.decode(reply.parts[0]), worker.index, worker.inline_error)

    def cancel(self) -> None:
        """Cancels every request. Their replies will be dropped."""
        # A generator that is still open at exit calls this after the module's globals, such as `os`, are gone. The
        # workers are closed by then, so that is tested first.
        if not self.monitor.closed and os.getpid() == self._owner_pid:
            for slot in self._slots:
                slot.worker.cancel()

    def close(self, *, grace: float | None = None) -> None:
        self._free_cpus.close()
        super().close(grace=grace)
        # The owner's function can hold large arrays, which a closed pool should not keep in memory.
        self._sync = lambda index, synced: ()

    def _as_completed(
        self, labels: dict[PendingRequest, T], waiting: Iterator[tuple[T, Task]]
    ) -> Iterator[tuple[T, Any]]:
        """Yields each request's label and result as it finishes, and gives its worker the next task from `waiting`."""
        tries: dict[PendingRequest, int] = {}
        while labels:
            began = monotonic()
            done = self.wait(labels)
            self.monitor.clock.add_awaited(monotonic() - began)
            for request in done:
                label = labels.pop(request)
                worker = request.worker
                tried = tries.pop(request, 1)
                if request.reply is None:
                    if worker.fatal_error is not None or tried >= TRIES:
                        raise self._death_error(worker, tried)
                    again = self.submit(worker.index, request.task)
                    labels[again] = label
                    tries[again] = tried + 1
                    continue
                result = self.result(request)
                progress = self.monitor.progress
                if progress is not None:
                    progress.done += Counters(*request.reply.counters).done
                yield label, result
                following = next(waiting, None)
                if following is not None:
                    next_label, next_task = following
                    labels[self.submit(worker.index, next_task)] = next_label

    def _death_error(self, worker: WorkerHandle, tries: int) -> Exception:
        """Returns the error for a worker that ended without replying, and notes that no warning is needed as well."""
        worker.reported = True
        if worker.fatal_error and worker.timed_out_after:
            # A remote worker's stack dump arrives only after its death, so the message is made again.
            worker.fatal_error = worker_errors.timed_out(worker, worker.timed_out_after)
        error = worker.fatal_error or worker_errors.died(worker, tries)
        worker.fatal_error = None
        return error

    def _ready_worker(self, slot: WorkerSlot) -> WorkerHandle:
        """Cancels and waits for the slot's earlier request, if any, and returns a worker that can take a new one."""
        worker = slot.worker
        request = worker.request
        if request is not None and worker.how_ended is None:
            worker.cancel_and_ensure_reply()
            self.wait([request])
        while not self._wakeups.empty():
            self._wakeups.get_nowait()
        return self._healthy_worker(slot)

    def _encode(self, task: Task) -> Frames:
        """Encodes a task once per call, however many workers get it.

        Ray also uses the shared result to upload it once.
        """
        # The least recently used entry is dropped, so a task that all workers share outlasts those that only one gets.
        entry = self._encoded.pop(id(task), None) or (task, serialization.encode(task, "the request"))
        self._encoded[id(task)] = entry
        if len(self._encoded) > _MAX_ENCODED:
            del self._encoded[next(iter(self._encoded))]
        return entry[1]
