"""Starts, replaces and stops a fixed number of workers."""

import dataclasses
import os
import threading
from collections.abc import Sequence
from queue import SimpleQueue
from time import monotonic
from typing import TypedDict

from nbrollout.core import validation
from nbrollout.core.status import Observer, Terms
from nbrollout.errors import warn
from nbrollout.platform import cells, interrupts
from nbrollout.runtime import backends
from nbrollout.runtime.environ import EnvironTracker
from nbrollout.runtime.monitor import Monitor
from nbrollout.runtime.stopping import stop_all
from nbrollout.runtime.watchdog import Watchdog
from nbrollout.runtime.worker_handle import WorkerHandle
from nbrollout.runtime.worker_slot import WorkerSlot
from nbrollout.worker.protocol import HEARTBEAT_SECONDS, WorkerConfig

DEFAULT_TIMEOUT = 300.0
# Workers get at least this many seconds to close, so that a short `timeout` doesn't cut off their last writes.
_MIN_GRACE = 2.0


class WorkerLimits(TypedDict, total=False):
    """The arguments of `WorkerSet` that come from the user, for the functions that only pass them on."""

    timeout: float | None
    memory_limit: float | str | None
    gpu: bool


class WorkerSetOptions(WorkerLimits):
    """All the keyword arguments of `WorkerSet`."""

    backend: str
    title: str
    terms: Terms


class WorkerSet:
    """A fixed number of workers on one backend, with the monitor and the watchdog that look after them."""

    def __init__(
        self,
        items_per_worker: Sequence[int],
        *,
        backend: str,
        title: str,
        terms: Terms,
        timeout: float | None = DEFAULT_TIMEOUT,
        memory_limit: float | str | None = None,
        gpu: bool = False,
    ) -> None:
        """Starts nothing, so that the owner can first arrange for `close` to be called.

        There is one worker for each entry of `items_per_worker`. The entries and `title` are only shown in reports.
        """
        timeout = validation.seconds("timeout", timeout)
        if memory_limit is not None and backend in backends.IN_PROCESS:
            raise ValueError(f'memory_limit needs worker processes, and backend="{backend}" has none.')
        most_bytes = None if memory_limit is None else validation.parse_bytes(memory_limit, "memory_limit")
        self.backend = backend
        self.size = len(items_per_worker)
        self.terms = terms
        self.observer: Observer | None = None
        self._link_factory = backends.link_factory(backend, gpu=gpu)
        # Threads already share the notebook's variables, and a cluster must not be sent the secrets among them.
        follows = backend not in (*backends.IN_PROCESS, "ray")
        self.environ = EnvironTracker(backends.worker_settings(gpu=gpu), follows=follows)
        environ = dict(self.environ.first.variables)
        self._config = WorkerConfig(
            index=0,
            restarts=0,
            timeout=timeout,
            path=backends.search_path(),
            cwd=backends.working_directory(),
            environ=environ,
        )
        self._watchdog = Watchdog(timeout, most_bytes, backend, terms)
        self._grace = None if timeout is None else max(timeout, _MIN_GRACE)
        self.bounded_grace = self._grace or DEFAULT_TIMEOUT
        """How long workers may take to close when the user didn't ask for it. It has a limit even if `timeout` has
        none."""
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        self._call_lock = threading.RLock()
        self._ticked_at = 0.0
        self._ticked = False
        self._owner_pid = os.getpid()
        self._slots: list[WorkerSlot] = []
        self.monitor = Monitor(self._slots, self._watchdog, title=title, backend=backend, terms=terms)
        self._slots += [WorkerSlot(self._new_worker(index, 0), items) for index, items in enumerate(items_per_worker)]

    @property
    def closed(self) -> bool:
        return self.monitor.closed

    @property
    def has_workers_running(self) -> bool:
        return not self.closed and any(slot.worker.how_ended is None for slot in self._slots)

    def start(self) -> None:
        cells.clock.follow_cells()
        with interrupts.put_off():  # An interrupt here could leave a process running that no link refers to.
            self.monitor.start()
            for slot in self._slots:
                slot.worker.start(self._link_factory)

    def tick(self) -> None:
        """Prints the workers' output and lets the observer draw, in the caller's thread, at most ten times a second."""
        now = monotonic()
        if now - self._ticked_at >= HEARTBEAT_SECONDS:
            self._ticked_at = now
            self._ticked = True
            self.monitor.output_log.show()
            if self.observer:
                self.observer.tick()
            interrupts.poll()

    def count_waiting(self, seconds: float) -> None:
        """Adds time that the workers spent waiting for the caller in the middle of their requests."""
        for slot in self._slots:
            slot.waited += seconds

    def wake(self) -> None:
        """Makes `Supervisor.wait` check its requests again. Any thread may call it."""
        self._wakeups.put(None)

    def switch_backend(self, backend: str) -> None:
        """Starts workers on another backend from now on, and replaces those that have not had any work yet."""
        if backend != self.backend:
            self.backend = backend
            self.monitor.backend = backend
            self._link_factory = backends.link_factory(backend)
            unused = [slot for slot in self._slots if not (slot.worker.reply_count or slot.worker.request)]
            stop_all([slot.worker for slot in unused], "", _MIN_GRACE, self.terms)
            for slot in unused:
                slot.worker = self._new_worker(slot.worker.index, slot.restarts)
                self._start_late(slot.worker)

    def suspend(self, reason: str) -> None:
        """Stops the workers unless they are in use. The next call starts new ones, with `reason` in its warning."""
        if self._call_lock.acquire(blocking=False):
            try:
                if not any(slot.worker.busy for slot in self._slots):
                    stop_all([slot.worker for slot in self._slots], reason, self.bounded_grace, self.terms)
            finally:
                self._call_lock.release()

    def close(self, *, grace: float | None = None) -> None:
        """Stops the workers for good, giving them `grace` seconds to close, or by default `timeout`.

        Any thread may call it, and so may a finalizer.
        """
        if self.closed or os.getpid() != self._owner_pid:
            return
        try:
            self.monitor.close()
            self._wakeups.put(None)
            stop_all([slot.worker for slot in self._slots], "", self._grace if grace is None else grace, self.terms)
        except BaseException:
            self.monitor.close()
            for slot in self._slots:
                slot.worker.kill(stop_reason="")
            raise
        self.monitor.join()
        self.monitor.output_log.show(last=True)
        for slot in self._slots:
            slot.worker.synced = {}
            slot.worker.request = None
        if self.observer:
            self.observer.call_ended()

    def _healthy_worker(self, slot: WorkerSlot) -> WorkerHandle:
        """Returns the slot's worker, after replacing it if it has ended, was told to, or uses too much memory."""
        worker = slot.worker
        if self._watchdog.memory_limit:
            self.monitor.measure(worker)
        if worker.how_ended is None:
            reason = self._watchdog.reason_to_recycle(worker)
            if reason:
                stop_all([worker], reason, self._grace, self.terms)
        is_running = worker.how_ended is None and worker.link is not None
        if is_running and worker.stop_reason is None and not worker.fatal_error:
            return worker
        with interrupts.put_off():
            return self._replace(slot)

    def _replace(self, slot: WorkerSlot) -> WorkerHandle:
        self._check_open()
        old = slot.worker
        if old.how_ended is None:
            old.kill(fatal_error=old.fatal_error, stop_reason=old.stop_reason)
        worker = self._new_worker(old.index, slot.restarts + 1)
        totals = slot.totals()
        # The worker is swapped first, or the monitor's thread could count the old worker's work twice.
        slot.worker = worker
        slot.earlier_counters = totals
        slot.restarts += 1
        self._start_late(worker)
        if not old.reported and old.stop_reason != "":
            how = old.stop_reason or old.how_ended
            what = str(old.fatal_error or "") or f"worker {old.index} {how}, and was replaced."
            self.monitor.record_error("\n".join([what, *list(old.last_lines)]), old.ended_at)
            warn(what)
        return worker

    def _start_late(self, worker: WorkerHandle) -> None:
        worker.start(self._link_factory)
        if self.closed:  # Another thread may have closed the set just before this worker had a link to stop.
            worker.kill()

    def _new_worker(self, index: int, restarts: int) -> WorkerHandle:
        config = dataclasses.replace(self._config, index=index, restarts=restarts)
        worker = WorkerHandle(config, self.monitor.output_log, self._wakeups.put, self.tick)
        worker.synced["environ"] = self.environ.first
        return worker

    def _check_open(self) -> None:
        if self.monitor.closed:
            raise RuntimeError("The workers are closed. Make a new pool to go on.")
