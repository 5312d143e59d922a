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
from nbrollout.vector.channel import ANSWER, END, ORDER, ShmChannel
from nbrollout.vector.spin_waiter import SpinWaiter
from nbrollout.vector.step_session import IDLE_MILLISECONDS, SharedStep, StepSession

# The supervisor recycles a worker that has grown only between two requests.
_SESSION_SECONDS = 2.0
_GRACE_SECONDS = 3.0
_POLL_MILLISECONDS = 100
_WAIT_WORTH_TELLING = 0.005
# After a death come the step that reports it and the reset. They don't show that the envs can take a step.
_ANSWERS_TO_RECOVER = 2


class ReplyTimeout(Exception):
    """The answers didn't come in the time that the caller gave. The work goes on."""


@dataclass(eq=False)
class _WorkerConnection:
    index: int
    line: ShmChannel | None = None
    wait: Any = None
    request: PendingRequest | None = None
    session: int = 0
    """The first order of the session that `request` stands for; 0 if it stands for the task itself."""
    expires: float = 0.0
    task: Any = None
    number: int = 0
    deaths: int = 0
    answers: int = 0
    """Since the last death."""


class StepClient:
    """Use it inside `Supervisor.call`."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._hands = [_WorkerConnection(index) for index in range(supervisor.size)]
        self._asked: list[_WorkerConnection] = []
        self._numbers = itertools.count(1)
        self._may_watch = False
        self._received_at = self._waited = 0.0

    def connect(self, lines: Sequence[ShmChannel], *, cpus: int) -> None:
        """Nobody stays awake for a token unless each worker has one of `cpus`; the caller, unless it has one too."""
        self._may_watch = max(2, len(lines)) <= cpus
        for hand, line in zip(self._hands, lines):
            hand.line = line
            hand.wait = SpinWaiter(line.is_ready, True).wait if len(lines) < cpus else line.is_ready

    def settle(self) -> None:
        """Waits out the tasks that were given up on. After this no worker touches shared memory unasked."""
        if self._asked:
            if busy := self.rest(_GRACE_SECONDS):
                self._supervisor.cancel()
                for request in busy:
                    self._supervisor.wait([request])
            for hand in self._hands:
                hand.request = hand.task = None
            self._asked = []

    def rest(self, seconds: float | None) -> list[PendingRequest]:
        """Ends the sessions, and gives the tickets that were not done in time."""
        deadline = math.inf if seconds is None else monotonic() + seconds
        requests = [hand.request for hand in self._hands if hand.request is not None]
        for hand in self._hands:
            self._end_session(hand)
        return [request for request in requests if not self._is_done(request, deadline)]

    def rest_if_free(self) -> None:
        if not self._asked:
            self.rest(1.0)

    def send(self, tasks: Mapping[int, Task]) -> None:
        self.settle()
        self._asked = [self._hands[index] for index in tasks]
        now = monotonic()
        for hand in self._asked:
            hand.task = tasks[hand.index]
            self._give(hand, now)
        if self._hands[0].session:  # After a session has ended, the supervisor does the counting.
            self._waited += min(now - self._received_at, IDLE_MILLISECONDS / 1000)
            if self._waited > _WAIT_WORTH_TELLING:
                self._supervisor.count_waiting(self._waited)
                self._waited = 0.0

    def receive(self, seconds: float | None = None) -> list[Any]:
        """The results in the order of the tasks. If any task failed, raises the first failure once all have ended."""
        deadline = math.inf if seconds is None else monotonic() + seconds
        results, failure = [], None
        for hand in self._asked:
            try:
                results.append(self._answer(hand, deadline))
                hand.answers += 1
            except ReplyTimeout:
                raise
            except Exception as error:
                failure = failure or error
            hand.task = None
        if failure is not None:
            try:
                raise failure
            finally:
                failure = None  # Its traceback holds this frame, and the caller's with the vector env.
        self._asked, self._received_at = [], monotonic()
        return results

    def _give(self, hand: _WorkerConnection, now: float) -> None:
        task, line, request = hand.task, hand.line, hand.request
        size = None if line is None else 0 if type(task) is SharedStep else line.put(task, "the request")
        if line is None or size is None:
            self._begin(hand, task, 0)
            return
        is_over = request is None or not hand.session or now > hand.expires or request.cancelled or request.done
        if is_over or (request is not None and self._supervisor.has_old_environ(request)):
            self._begin(hand, None, now + _SESSION_SECONDS)
        hand.number = number = next(self._numbers)
        line.outgoing.write(ORDER.pack(number, size, 0, 0, 0, 0) if size else ORDER.pack(number, 0, *task))

    def _begin(self, hand: _WorkerConnection, task: Task | None, expires: float) -> None:
        """Makes a request of `task`, or of a new session."""
        self._end_session(hand)
        session = next(self._numbers) if task is None else 0
        hand.request, hand.session, hand.expires = None, session, expires
        hand.request = self._supervisor.submit(hand.index, task or StepSession(session, self._may_watch))

    def _end_session(self, hand: _WorkerConnection) -> None:
        if hand.line is not None and hand.session and hand.request is not None and not hand.request.done:
            hand.expires = 0.0
            hand.line.outgoing.write(ORDER.pack(next(self._numbers), END, 0, 0, 0, 0))

    def _answer(self, hand: _WorkerConnection, deadline: float) -> Any:
        supervisor = self._supervisor
        while True:
            request, line = hand.request, hand.line
            assert request is not None
            if line is not None and hand.session and (size := self._listen(hand, line, request, deadline)) != END:
                return line.take(size) if size else None
            if not self._is_done(request, deadline):
                raise ReplyTimeout
            hand.request = None
            if request.reply is not None:
                result = supervisor.result(request)
                if not hand.session:
                    return result
                if result is not None:
                    return result.result
            else:
                hand.deaths = 1 if hand.answers > _ANSWERS_TO_RECOVER else hand.deaths + 1
                hand.answers = 0
                if request.worker.fatal_error is not None or hand.deaths >= TRIES:
                    tries, hand.deaths = hand.deaths, 0
                    supervisor.result(request, tries=tries)
            self._give(hand, monotonic())

    def _is_done(self, request: PendingRequest, deadline: float) -> bool:
        return bool(self._supervisor.wait([request], None if deadline == math.inf else deadline - monotonic()))

    def _listen(self, hand: _WorkerConnection, line: ShmChannel, request: PendingRequest, deadline: float) -> int:
        """The size of the answer, or `END` if the session will give none."""
        while True:
            was_done = request.done  # Read first: all that the worker wrote before then is in the pipe.
            wait = 0.0 if was_done else _POLL_MILLISECONDS
            if deadline != math.inf:
                wait = min(wait, max(0.0, 1000 * (deadline - monotonic())))
            if hand.wait(wait):
                number, size = ANSWER.unpack(line.incoming.read(ANSWER.size))
                if number == (hand.session if size == END else hand.number):
                    return int(size)
            elif was_done:
                return END
            elif monotonic() >= deadline:
                raise ReplyTimeout
            else:
                self._supervisor.tick()
