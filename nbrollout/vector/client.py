"""Sends a vector env's tasks to its workers, and waits for the replies.

                          ┌─ request pipe ──▶ StepSession ── reply pipe ─┐               the shared memory channel
    StepClient ── send ───┤                       ▲                      ├──▶ receive
                          └─ Supervisor.submit ───┴─── PendingRequest ───┘               all else, errors and deaths

A session ends by itself when no request comes, so a request may be written just as it ends. That request is then sent
again to a new session. An interrupt can land anywhere, so abandoned work is waited for before anything else is sent.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from time import monotonic
from typing import Any

from nbrollout.core.task import Task
from nbrollout.platform import cells
from nbrollout.runtime.supervisor import TRIES, Supervisor
from nbrollout.runtime.worker_handle import PendingRequest
from nbrollout.vector.channel import END, REPLY, REQUEST, ShmChannel
from nbrollout.vector.spin_waiter import SpinWaiter
from nbrollout.vector.step_session import IDLE_MILLISECONDS, SharedStep, StepSession

# Sessions must end now and then, because the supervisor enforces `memory_limit` only between two of its requests.
_SESSION_SECONDS = 2.0
# An abandoned task gets this long to finish before it is cancelled, since cancelling may get the worker killed.
_GRACE_SECONDS = 3.0
# A wait on a pipe stops this often, to notice a worker's death and to update the display.
_POLL_MILLISECONDS = 100
# The workers' waits are added up to this many seconds before they are reported, to keep that work out of most steps.
_LEAST_WAIT_REPORTED = 0.005
# A replacement's first two replies report the loss and reset the envs, so they don't show that a step can succeed.
_REPLIES_TO_RECOVER = 2
_numbers = itertools.count(1)


class ReplyTimeout(Exception):
    """The replies didn't come in the time that the caller allowed. The workers go on with their tasks."""


class StepClient:
    """Sends a task to each of some workers, and then waits for all their replies. Use it inside `Supervisor.call`."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._connections = [_WorkerConnection(supervisor, index) for index in range(supervisor.size)]
        self._pending: list[_WorkerConnection] = []
        self._received_at = 0.0
        self._waited = 0.0

    def connect(self, channels: Sequence[ShmChannel], *, cpus: int) -> None:
        """Workers may spin while they wait only if each has one of `cpus`, and the caller only if one is left over."""
        for connection, channel in zip(self._connections, channels):
            connection.channel = channel
            connection.may_spin = max(2, len(channels)) <= cpus
            connection.wait = SpinWaiter(channel.is_ready, True).wait if len(channels) < cpus else channel.is_ready

    def drain(self) -> None:
        """Waits for the tasks that the caller abandoned. After this, no worker writes to shared memory unasked."""
        if self._pending:
            if busy := self.end_sessions(_GRACE_SECONDS):
                self._supervisor.cancel()
                for request in busy:
                    self._supervisor.wait([request])
            for connection in self._connections:
                connection.request = None
                connection.task = None
            self._pending = []

    def end_sessions(self, seconds: float | None) -> list[PendingRequest]:
        """Ends the sessions, and returns the requests that were not done within `seconds`."""
        deadline = math.inf if seconds is None else monotonic() + seconds
        requests = [connection.request for connection in self._connections if connection.request is not None]
        for connection in self._connections:
            connection.end_session()
        return [request for request in requests if not _is_done(self._supervisor, request, deadline)]

    def end_sessions_if_idle(self) -> None:
        if not self._pending:
            self.end_sessions(1.0)

    def run(self, tasks: Mapping[int, Task]) -> list[Any]:
        self.send(tasks)
        return self.receive()

    def send(self, tasks: Mapping[int, Task]) -> None:
        """Sends each task to the worker whose index is its key."""
        self.drain()
        self._pending = [self._connections[index] for index in tasks]
        now = monotonic()
        for connection in self._pending:
            connection.send(tasks[connection.index], now)
        # The dashboard shows how long workers wait for the caller. The supervisor sees that only between sessions.
        if self._connections[0].session:
            self._waited += min(cells.clock.seconds() - self._received_at, IDLE_MILLISECONDS / 1000)
            if self._waited > _LEAST_WAIT_REPORTED:
                self._supervisor.count_waiting(self._waited)
                self._waited = 0.0

    def receive(self, seconds: float | None = None) -> list[Any]:
        """The results in the order of the tasks. If any task failed, raises the first failure once all have ended."""
        deadline = math.inf if seconds is None else monotonic() + seconds
        results = []
        failure = None
        for connection in self._pending:
            try:
                results.append(connection.receive(deadline))
                connection.replies_since_death += 1
            except ReplyTimeout:
                raise
            except Exception as error:
                failure = failure or error
            connection.task = None
        if failure is not None:
            try:
                raise failure
            finally:
                failure = None  # Its traceback holds this frame, and that cycle would keep the vector env alive.
        self._pending = []
        self._received_at = cells.clock.seconds()
        return results


@dataclass(eq=False)
class _WorkerConnection:
    """Gets one task at a time to one worker, through the channel if it can and through the supervisor otherwise."""

    supervisor: Supervisor
    index: int
    channel: ShmChannel | None = None
    wait: Callable[[float], object] | None = None
    """Waits up to so many milliseconds for a reply in the channel, and returns a true value if there is one."""
    may_spin: bool = False
    task: Task | None = None
    """The task whose result is awaited. It is kept so that it can be sent again."""
    request: PendingRequest | None = None
    """The supervisor's request, which is either for a session or for the task itself."""
    session: int = 0
    """The number with which the session began, or 0 if `request` is for the task itself."""
    expires: float = 0.0
    number: int = 0
    """The number of the latest request in the channel."""
    deaths: int = 0
    replies_since_death: int = 0

    def send(self, task: Task, now: float) -> None:
        self.task = task
        channel = self.channel
        request = self.request
        size = None
        if channel is not None:
            size = 0 if type(task) is SharedStep else channel.put(task, "the request")
        if channel is None or size is None:
            return self._submit(task, 0)
        is_over = request is None or not self.session or now > self.expires or request.cancelled or request.done
        if is_over or (request is not None and self.supervisor.has_old_environ(request)):
            self._submit(None, now + _SESSION_SECONDS)
        number = next(_numbers)
        self.number = number
        if type(task) is SharedStep:
            channel.outgoing.write(REQUEST.pack(number, 0, *task))
        else:
            channel.outgoing.write(REQUEST.pack(number, size, 0, 0, 0, 0))

    def end_session(self) -> None:
        if self.channel is not None and self.session and self.request is not None and not self.request.done:
            self.expires = 0.0
            self.channel.outgoing.write(REQUEST.pack(next(_numbers), END, 0, 0, 0, 0))

    def receive(self, deadline: float) -> Any:
        """Waits for the task's result. If the session or the worker ends without one, it sends the task again."""
        while True:
            request = self.request
            channel = self.channel
            assert request is not None
            if channel is not None and self.session:
                size = self._read_reply(channel, request, deadline)
                if size != END:
                    return channel.take(size) if size else None
            if not _is_done(self.supervisor, request, deadline):
                raise ReplyTimeout
            self.request = None
            if request.reply is not None:
                result = self.supervisor.result(request)
                if not self.session:
                    return result
                if result is not None:  # A session returns None or an `OversizedReply`.
                    return result.result
            else:
                self.deaths = 1 if self.replies_since_death > _REPLIES_TO_RECOVER else self.deaths + 1
                self.replies_since_death = 0
                if request.worker.fatal_error is not None or self.deaths >= TRIES:
                    tries = self.deaths
                    self.deaths = 0
                    self.supervisor.result(request, tries=tries)  # This raises the error for the worker's death.
            assert self.task is not None
            self.send(self.task, monotonic())

    def _submit(self, task: Task | None, expires: float) -> None:
        """Submits `task` to the supervisor, or a new session if it is None."""
        self.end_session()
        session = next(_numbers) if task is None else 0
        self.request = None
        self.session = session
        self.expires = expires
        self.request = self.supervisor.submit(self.index, task or StepSession(session, self.may_spin))

    def _read_reply(self, channel: ShmChannel, request: PendingRequest, deadline: float) -> int:
        """The size of the reply, or `END` if the session will send none. Replies to abandoned tasks are skipped."""
        assert self.wait is not None
        while True:
            # This is read before the pipe is. Otherwise a reply written just before the session ended could be missed.
            was_done = request.done
            wait = 0.0 if was_done else _POLL_MILLISECONDS
            if deadline != math.inf:
                wait = min(wait, max(0.0, 1000 * (deadline - monotonic())))
            if self.wait(wait):
                number, size = REPLY.unpack(channel.incoming.read(REPLY.size))
                if number == (self.session if size == END else self.number):
                    return int(size)
            elif was_done:
                return END
            elif monotonic() >= deadline:
                raise ReplyTimeout
            else:
                self.supervisor.tick()


def _is_done(supervisor: Supervisor, request: PendingRequest, deadline: float) -> bool:
    return bool(supervisor.wait([request], None if deadline == math.inf else deadline - monotonic()))
