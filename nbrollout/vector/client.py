"""Gives each worker one task, and sees it through to its answer.

                    ┌─ order token ──▶ Session ── answer token ─┐        the fast route
    Crew ── send ───┤                     ▲                     ├──▶ receive
                    └─ Supervisor.submit ─┴──── Ticket ─────────┘        the ordinary route, errors and deaths

A session ends by itself when no order comes, so an order can cross with that end. It is then given again to a new
session. An interrupt can land anywhere: whatever was not seen through is waited out before anything else is sent.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Any

from nbrollout.runtime.supervisor import TRIES, Supervisor
from nbrollout.runtime.worker_handle import PendingRequest
from nbrollout.task import Task
from nbrollout.vector.channel import END, REPLY, REQUEST, ShmChannel
from nbrollout.vector.spin_waiter import SpinWaiter
from nbrollout.vector.step_session import IDLE_MILLISECONDS, SharedStep, StepSession

# The supervisor recycles a worker that has grown only between two requests.
_SESSION_SECONDS = 2.0
_GRACE_SECONDS = 3.0
_POLL_MILLISECONDS = 100
_LEAST_WAIT_REPORTED = 0.005
# After a death come the step that reports it and the reset. They don't show that the envs can take a step.
_REPLIES_TO_RECOVER = 2


class ReplyTimeout(Exception):
    """The answers didn't come in the time that the caller gave. The work goes on."""


@dataclass(eq=False)
class _WorkerConnection:
    index: int
    channel: ShmChannel | None = None
    wait: Any = None
    request: PendingRequest | None = None
    session: int = 0
    """The first order of the session that `request` stands for; 0 if it stands for the task itself."""
    expires: float = 0.0
    task: Any = None
    number: int = 0
    deaths: int = 0
    replies: int = 0
    """Since the last death."""


class StepClient:
    """Use it inside `Supervisor.call`."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._connections = [_WorkerConnection(index) for index in range(supervisor.size)]
        self._pending: list[_WorkerConnection] = []
        self._numbers = itertools.count(1)
        self._may_spin = False
        self._received_at = self._waited = 0.0

    def connect(self, channels: Sequence[ShmChannel], *, cpus: int) -> None:
        """Nobody stays awake for a token unless each worker has one of `cpus`; the caller, unless it has one too."""
        self._may_spin = max(2, len(channels)) <= cpus
        for connection, channel in zip(self._connections, channels):
            connection.channel = channel
            connection.wait = SpinWaiter(channel.is_ready, True).wait if len(channels) < cpus else channel.is_ready

    def drain(self) -> None:
        """Waits out the tasks that were given up on. After this no worker touches shared memory unasked."""
        if self._pending:
            if busy := self.end_sessions(_GRACE_SECONDS):
                self._supervisor.cancel()
                for request in busy:
                    self._supervisor.wait([request])
            for connection in self._connections:
                connection.request = connection.task = None
            self._pending = []

    def end_sessions(self, seconds: float | None) -> list[PendingRequest]:
        """Ends the sessions, and gives the tickets that were not done in time."""
        deadline = math.inf if seconds is None else monotonic() + seconds
        requests = [connection.request for connection in self._connections if connection.request is not None]
        for connection in self._connections:
            self._end_session(connection)
        return [request for request in requests if not self._is_done(request, deadline)]

    def end_sessions_if_idle(self) -> None:
        if not self._pending:
            self.end_sessions(1.0)

    def run(self, tasks: Mapping[int, Task]) -> list[Any]:
        self.send(tasks)
        return self.receive()

    def send(self, tasks: Mapping[int, Task]) -> None:
        self.drain()
        self._pending = [self._connections[index] for index in tasks]
        now = monotonic()
        for connection in self._pending:
            connection.task = tasks[connection.index]
            self._send_one(connection, now)
        if self._connections[0].session:  # After a session has ended, the supervisor does the counting.
            self._waited += min(now - self._received_at, IDLE_MILLISECONDS / 1000)
            if self._waited > _LEAST_WAIT_REPORTED:
                self._supervisor.count_waiting(self._waited)
                self._waited = 0.0

    def receive(self, seconds: float | None = None) -> list[Any]:
        """The results in the order of the tasks. If any task failed, raises the first failure once all have ended."""
        deadline = math.inf if seconds is None else monotonic() + seconds
        results, failure = [], None
        for connection in self._pending:
            try:
                results.append(self._receive_one(connection, deadline))
                connection.replies += 1
            except ReplyTimeout:
                raise
            except Exception as error:
                failure = failure or error
            connection.task = None
        if failure is not None:
            try:
                raise failure
            finally:
                failure = None  # Its traceback holds this frame, and the caller's with the vector env.
        self._pending, self._received_at = [], monotonic()
        return results

    def _send_one(self, connection: _WorkerConnection, now: float) -> None:
        task, channel, request = connection.task, connection.channel, connection.request
        size = None if channel is None else 0 if type(task) is SharedStep else channel.put(task, "the request")
        if channel is None or size is None:
            self._submit(connection, task, 0)
            return
        is_over = (
            request is None or not connection.session or now > connection.expires or request.cancelled or request.done
        )
        if is_over or (request is not None and self._supervisor.has_old_environ(request)):
            self._submit(connection, None, now + _SESSION_SECONDS)
        connection.number = number = next(self._numbers)
        channel.outgoing.write(REQUEST.pack(number, size, 0, 0, 0, 0) if size else REQUEST.pack(number, 0, *task))

    def _submit(self, connection: _WorkerConnection, task: Task | None, expires: float) -> None:
        """Makes a request of `task`, or of a new session."""
        self._end_session(connection)
        session = next(self._numbers) if task is None else 0
        connection.request, connection.session, connection.expires = None, session, expires
        connection.request = self._supervisor.submit(connection.index, task or StepSession(session, self._may_spin))

    def _end_session(self, connection: _WorkerConnection) -> None:
        if (
            connection.channel is not None
            and connection.session
            and connection.request is not None
            and not connection.request.done
        ):
            connection.expires = 0.0
            connection.channel.outgoing.write(REQUEST.pack(next(self._numbers), END, 0, 0, 0, 0))

    def _receive_one(self, connection: _WorkerConnection, deadline: float) -> Any:
        supervisor = self._supervisor
        while True:
            request, channel = connection.request, connection.channel
            assert request is not None
            if (
                channel is not None
                and connection.session
                and (size := self._read_reply(connection, channel, request, deadline)) != END
            ):
                return channel.take(size) if size else None
            if not self._is_done(request, deadline):
                raise ReplyTimeout
            connection.request = None
            if request.reply is not None:
                result = supervisor.result(request)
                if not connection.session:
                    return result
                if result is not None:
                    return result.result
            else:
                connection.deaths = 1 if connection.replies > _REPLIES_TO_RECOVER else connection.deaths + 1
                connection.replies = 0
                if request.worker.fatal_error is not None or connection.deaths >= TRIES:
                    tries, connection.deaths = connection.deaths, 0
                    supervisor.result(request, tries=tries)
            self._send_one(connection, monotonic())

    def _is_done(self, request: PendingRequest, deadline: float) -> bool:
        return bool(self._supervisor.wait([request], None if deadline == math.inf else deadline - monotonic()))

    def _read_reply(
        self, connection: _WorkerConnection, channel: ShmChannel, request: PendingRequest, deadline: float
    ) -> int:
        """The size of the answer, or `END` if the session will give none."""
        while True:
            was_done = request.done  # Read first: all that the worker wrote before then is in the pipe.
            wait = 0.0 if was_done else _POLL_MILLISECONDS
            if deadline != math.inf:
                wait = min(wait, max(0.0, 1000 * (deadline - monotonic())))
            if connection.wait(wait):
                number, size = REPLY.unpack(channel.incoming.read(REPLY.size))
                if number == (connection.session if size == END else connection.number):
                    return int(size)
            elif was_done:
                return END
            elif monotonic() >= deadline:
                raise ReplyTimeout
            else:
                self._supervisor.tick()
