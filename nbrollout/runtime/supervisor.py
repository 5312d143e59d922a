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

from nbrollout import checks, interrupts, transfer
from nbrollout.errors import WarnOnce, WorkerError, warn
from nbrollout.place import Task
from nbrollout.runtime import backends, limits, local, reports
from nbrollout.runtime.environ import EnvironWatcher
from nbrollout.runtime.monitor import Monitor, Progress
from nbrollout.runtime.seat import Brief, Seat, Ticket, Worker
from nbrollout.runtime.status import Observer
from nbrollout.runtime.stopping import stop_all
from nbrollout.runtime.watchdog import Watchdog
from nbrollout.worker.environ import SetEnviron
from nbrollout.worker.messages import PULSE_SECONDS, Counters, Frames, Greeting, Kind, Packet

T = TypeVar("T")
Briefing = Callable[[int, Mapping[Any, Any]], Sequence[Brief]]
"""From a worker's index and what it knows to the tasks that bring it up to date. Must not refer to the front."""

DEFAULT_TIMEOUT = 300.0
TRIES = 3
_LONGEST_WAIT_COUNTED = 10.0
_LEAST_GRACE = 2.0


class Supervisor:
    def __init__(
        self,
        envs_per_worker: Sequence[int],
        briefing: Briefing,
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
        timeout = checks.seconds("timeout", timeout)
        if memory_limit is not None and backend in backends.IN_PROCESS:
            raise ValueError(f'memory_limit needs worker processes, and backend="{backend}" has none.')
        most_bytes = None if memory_limit is None else limits.parse_bytes(memory_limit, "memory_limit")
        self.backend, self.size = backend, len(envs_per_worker)
        self.observer: Observer | None = None
        self._briefing, self._opener = briefing, backends.opener(backend, gpu=gpu)
        # Threads share the notebook's variables, and a cluster must not get the secrets among them.
        follows = backend not in (*backends.IN_PROCESS, "ray")
        self.environ = EnvironWatcher(backends.worker_settings(gpu=gpu), follows=follows)
        environ = dict(self.environ.first.variables)
        self._greeting = Greeting(0, 0, timeout, backends.search_path(), backends.folder(), environ)
        self._watchdog = Watchdog(timeout, most_bytes, can_kill=backend != "inline", is_local=backend != "ray")
        self._watchdog.long_tasks = long_tasks
        self._grace = None if timeout is None else max(timeout, _LEAST_GRACE)
        self.bounded_grace = self._grace or DEFAULT_TIMEOUT
        """How long envs may take to close where the user made no call, and so must never wait without end."""
        self._events: SimpleQueue[None] = SimpleQueue()
        self._numbers = itertools.count(1)
        self._encoded: dict[int, tuple[Task, Frames]] = {}
        self._turn = threading.RLock()
        self._ticked_at, self._ticked = 0.0, False
        self._warn_once = WarnOnce()
        self._owner = os.getpid()
        self._seats: list[Seat] = []
        self.monitor = Monitor(self._seats, self._watchdog, title=title, backend=backend, unit=unit)
        self._seats.extend(Seat(self._new_worker(index, 0), envs) for index, envs in enumerate(envs_per_worker))

    @property
    def closed(self) -> bool:
        return self.monitor.closed

    @property
    def has_workers_running(self) -> bool:
        return not self.closed and any(seat.worker.how_ended is None for seat in self._seats)

    def start(self) -> None:
        with interrupts.put_off():  # Or a process could start whose link nobody holds.
            self.monitor.start()
            for seat in self._seats:
                seat.worker.open(self._opener)

    def call(self, name: str, body: Callable[[], T], *, total: int | None = None, unit: str = "steps") -> T:
        """Runs `body` as one call of the user's. Threads take turns; whatever ends it early calls off its work."""
        if os.getpid() != self._owner:
            raise RuntimeError("These workers belong to the process that this one was forked from. Make new ones here.")
        with self._turn:
            self._refuse_if_closed()
            monitor = self.monitor
            try:
                monitor.progress = Progress(next(self._numbers), name, total, unit, monotonic())
                return body()
            except BaseException as error:
                for seat in self._seats:
                    seat.worker.take_back()
                if isinstance(error, WorkerError):
                    monitor.last_error = f"{type(error).__name__}: {error}"
                raise
            finally:
                monitor.progress = None
                self._encoded.clear()
                monitor.transcript.show(last=True)
                if not self._ticked:
                    self.tick()
                if self._ticked and self.observer:
                    self._ticked = False
                    self.observer.settle()

    def run(self, tasks: Mapping[int, Task]) -> list[Any]:
        """Runs each task on the worker that is its key, and gives the results in that order."""
        return self.gather([self.submit(index, task) for index, task in tasks.items()])

    def gather(self, tickets: Sequence[Ticket]) -> list[Any]:
        results = dict(self._see_through(dict(zip(tickets, itertools.count())), iter(())))
        return [results[position] for position in range(len(tickets))]

    def spread(self, tasks: Iterable[tuple[T, Task]]) -> Iterator[tuple[T, Any]]:
        """Gives each task to the next free worker, and yields its label and result as soon as it has them."""
        waiting = iter(tasks)
        first = {self.submit(index, task): label for index, (label, task) in zip(range(self.size), waiting)}
        return self._see_through(first, waiting)

    def submit(self, index: int, task: Task, environ: SetEnviron | None = None) -> Ticket:
        """Sends a task, after whatever that worker needs to be up to date. `environ` is by default as it is now."""
        seat = self._seats[index]
        worker = self._fit_worker(seat)
        briefs = self._briefing(index, worker.knows)
        if worker.knows.get("environ") is not (environ := environ or self.environ.current()):
            briefs = [Brief("environ", environ, environ), *briefs]
        parts = [self._encode(each) for each in (*[brief.task for brief in briefs], task)]
        number = next(self._numbers)
        request = Packet(Kind.REQUEST, number, parts)
        ticket = Ticket(worker, task, number, briefs, request, environ)
        if worker.answered_at is not None and (waited := monotonic() - worker.answered_at) < _LONGEST_WAIT_COUNTED:
            seat.waited += waited
        worker.counters = worker.counters._replace(done=0) if worker.counters.done else worker.counters
        worker.still_for = worker.cancelled_for = 0.0
        self.monitor.wake()
        assert worker.link is not None
        worker.ticket = ticket
        worker.link.send(request)
        ticket.request = None
        return ticket

    def has_old_environ(self, ticket: Ticket) -> bool:
        """Whether the notebook's environment variables have changed since this request was sent."""
        return ticket.environ is not self.environ.current()

    def wait(self, tickets: Collection[Ticket], seconds: float | None = None) -> list[Ticket]:
        """The tickets that are done, as soon as any is; or none after `seconds`."""
        deadline = None if seconds is None else monotonic() + seconds
        while True:
            self._refuse_if_closed()
            if done := [ticket for ticket in tickets if ticket.done]:
                return done
            left = PULSE_SECONDS if deadline is None else min(PULSE_SECONDS, deadline - monotonic())
            if left <= 0:
                return []
            try:
                self._events.get(timeout=left)
            except Empty:
                self.tick()
            else:
                if monotonic() - self._ticked_at > 2 * PULSE_SECONDS:
                    self.tick()

    def result(self, ticket: Ticket, *, tries: int = 1) -> Any:
        """What a done ticket's task returned; or raises what became of it."""
        worker, reply = ticket.worker, ticket.reply
        if reply is None:
            raise self._mourn(worker, tries)
        if reply.kind == Kind.RESULT:
            for text in reply.text.splitlines():
                self._warn_once(text)
            return transfer.decode(reply.parts[0])
        if reply.kind == Kind.CANCELLED:
            raise RuntimeError("This work was called off by another call on the same workers.")
        live = worker.link.server.last_error if isinstance(worker.link, local.InlineLink) else None
        raise reports.raised(transfer.decode(reply.parts[0]), worker.index, live)

    def cancel(self) -> None:
        """Calls off all requests. Their replies will be dropped."""
        # A stream that is still open at exit comes here when this module's globals are already gone.
        if not self.monitor.closed and os.getpid() == self._owner:
            for seat in self._seats:
                seat.worker.call_off()

    def tick(self) -> None:
        """Shows workers' output and lets the view paint, in the caller's thread."""
        if (now := monotonic()) - self._ticked_at >= PULSE_SECONDS:
            self._ticked_at, self._ticked = now, True
            self.monitor.transcript.show()
            if self.observer:
                self.observer.tick()

    def count_waiting(self, seconds: float) -> None:
        """Adds time that the workers spent waiting for the caller in the middle of their requests."""
        for seat in self._seats:
            seat.waited += seconds

    def wake(self) -> None:
        """Makes `wait` look at its tickets again. Safe from any thread."""
        self._events.put(None)

    def rehouse(self, backend: str) -> None:
        """Starts workers on another backend from now on, and exchanges those that have had no work yet."""
        if backend != self.backend:
            self.backend = self.monitor._backend = backend
            self._opener = backends.opener(backend)
            unused = [seat for seat in self._seats if not (seat.worker.answered or seat.worker.ticket)]
            stop_all([seat.worker for seat in unused], "", _LEAST_GRACE)
            for seat in unused:
                seat.worker = self._new_worker(seat.worker.index, seat.restarts)
                seat.worker.open(self._opener)
                if self.closed:  # By another thread, which may have missed this worker.
                    seat.worker.kill()

    def park(self, reason: str) -> None:
        """Stops the workers, unless they are in use. The next call starts new ones."""
        if self._turn.acquire(blocking=False):
            try:
                if not any(seat.worker.busy for seat in self._seats):
                    stop_all([seat.worker for seat in self._seats], reason, self.bounded_grace)
            finally:
                self._turn.release()

    def close(self, *, grace: float | None = None) -> None:
        """Gives the envs `grace` seconds to close, by default `timeout`. Safe from any thread, and from a finaliser."""
        if self.closed or os.getpid() != self._owner:
            return
        try:
            self.monitor.close()
            self._events.put(None)
            stop_all([seat.worker for seat in self._seats], "", self._grace if grace is None else grace)
        except BaseException:
            self.monitor.close()
            for seat in self._seats:
                seat.worker.kill(dismissal="")
            raise
        self.monitor.join()
        self.monitor.transcript.show(last=True)
        self._briefing = lambda index, knows: ()
        for seat in self._seats:
            seat.worker.knows, seat.worker.ticket = {}, None
        if self.observer:
            self.observer.settle()

    def _see_through(self, labels: dict[Ticket, T], waiting: Iterator[tuple[T, Task]]) -> Iterator[tuple[T, Any]]:
        tries: dict[Ticket, int] = {}
        while labels:
            for ticket in self.wait(labels):
                label, worker, tried = labels.pop(ticket), ticket.worker, tries.pop(ticket, 1)
                if ticket.reply is None:
                    if worker.verdict is not None or tried >= TRIES:
                        raise self._mourn(worker, tried)
                    again = self.submit(worker.index, ticket.task)
                    labels[again], tries[again] = label, tried + 1
                    continue
                result = self.result(ticket)
                if (progress := self.monitor.progress) is not None:
                    progress.done += ticket.reply.counters[2]
                yield label, result
                if (following := next(waiting, None)) is not None:
                    labels[self.submit(worker.index, following[1])] = following[0]

    def _mourn(self, worker: Worker, tries: int) -> Exception:
        """The error for a worker that ended without answering. Having been raised, it needs no warning later."""
        worker.reported = True
        if worker.verdict and worker.timed_out_after:  # From another machine, its dump comes only after its death.
            worker.verdict = reports.timed_out(worker, worker.timed_out_after)
        error, worker.verdict = worker.verdict or reports.died(worker, tries), None
        return error

    def _fit_worker(self, seat: Seat) -> Worker:
        """The seat's worker once it is idle, or a new one if it is gone or must go."""
        worker = seat.worker
        if (ticket := worker.ticket) is not None and worker.how_ended is None:
            worker.take_back()
            self.wait([ticket])
        while not self._events.empty():
            self._events.get_nowait()
        if self._watchdog.memory_limit:
            self.monitor.measure(worker)
        if worker.how_ended is None and (reason := self._watchdog.reason_to_recycle(worker)):
            stop_all([worker], reason, self._grace)
        if worker.how_ended is None and worker.link is not None and worker.dismissal is None and not worker.verdict:
            return worker
        with interrupts.put_off():
            return self._replace(seat)

    def _replace(self, seat: Seat) -> Worker:
        self._refuse_if_closed()
        old = seat.worker
        if old.how_ended is None:
            old.kill(verdict=old.verdict, dismissal=old.dismissal)
        earlier = Counters(*(a + b for a, b in zip(seat.earlier, old.counters)))  # type: ignore[arg-type]
        worker = self._new_worker(old.index, seat.restarts + 1)
        seat.worker, seat.earlier, seat.restarts = worker, earlier, seat.restarts + 1
        worker.open(self._opener)
        if self.closed:  # By another thread, which may have missed this worker.
            worker.kill()
        if not old.reported and old.dismissal != "":
            what = str(old.verdict or "") or f"worker {old.index} {old.dismissal or old.how_ended}, and was replaced."
            self.monitor.last_error = "\n".join([what, *list(old.last_lines)])
            warn(what)
        return worker

    def _new_worker(self, index: int, restarts: int) -> Worker:
        greeting = dataclasses.replace(self._greeting, index=index, restarts=restarts)
        worker = Worker(greeting, self.monitor.transcript, self._events.put, self.tick)
        worker.knows["environ"] = self.environ.first
        return worker

    def _encode(self, task: Task) -> Frames:
        """Once for all workers in a call, which also lets a backend see that it has sent these bytes before."""
        # Moved to the end on each use, so that what all workers share outlasts what each gets for itself.
        entry = self._encoded.pop(id(task), None) or (task, transfer.encode(task, "the request"))
        self._encoded[id(task)] = entry
        if len(self._encoded) > 8:
            del self._encoded[next(iter(self._encoded))]
        return entry[1]

    def _refuse_if_closed(self) -> None:
        if self.monitor.closed:
            raise RuntimeError("The workers are closed. Make a new pool to go on.")
