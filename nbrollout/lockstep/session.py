"""The worker's side of the fast route: one task that takes order after order, for as long as they keep coming."""

from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple

from nbrollout import system
from nbrollout.lockstep.line import ANSWER, END, ORDER, Line
from nbrollout.place import Place

IDLE_MILLISECONDS = 50
"""Well under the least `timeout`, so that waiting is never taken for hanging. Starting again costs about 1% of it."""
_WATCH_SECONDS = 200e-6
_MOST_SKIPS = 512


class SharedStep(NamedTuple):
    """A step whose actions are on the board. It fits in the token, so nothing is pickled."""

    number: int
    delivered: int
    bank: int
    action_type: int

    def run(self, place: Place) -> Any:
        stepper = place.service
        return stepper.step(self.number, self.delivered, self.bank, stepper.shared_actions(self.action_type))


@dataclass(frozen=True)
class Overflow:
    """A result too large for the mailbox, which ends the session and goes back as its result."""

    result: Any


@dataclass(frozen=True)
class Session:
    """To the supervisor this is a request like any other, so timeouts, output, errors and restarts work as usual."""

    first: int
    """Orders with lower numbers were given up on, and may still be in the pipe."""
    may_watch: bool

    def run(self, place: Place) -> Overflow | None:
        line: Line = place.service.line
        meter, waiter, due = place.meter, _Waiter(line, self.may_watch), self.first
        try:
            while waiter.wait():
                number, size, *fields = ORDER.unpack(line.incoming.read(ORDER.size))
                if number < due:
                    continue
                if size == END:
                    break
                due = number + 1
                result = (line.take(size) if size else SharedStep(*fields)).run(place)
                if result is None:
                    line.outgoing.write(ANSWER.pack(number, 0))
                    continue
                began = perf_counter()
                if (result_size := line.put(result, "the result")) is None:
                    return Overflow(result)
                meter.transfer_seconds += perf_counter() - began
                line.outgoing.write(ANSWER.pack(number, result_size))
            return None
        finally:
            line.outgoing.write(ANSWER.pack(self.first, END))


class _Waiter:
    """Waking a sleeping CPU can take longer than a cheap env's step, so where orders follow each other closely the
    worker watches for the next for a moment. It offers its CPU to others all the while, and each time that watching
    was in vain, as it is when the caller or anyone else needs that CPU, it goes without for four times as long.
    """

    def __init__(self, line: Line, may_watch: bool) -> None:
        self._is_ready, self._may_watch = line.is_ready, may_watch
        self._skips_left = self._penalty = 1

    def wait(self) -> bool:
        if self._skips_left:
            self._skips_left -= self._may_watch
        else:
            deadline = perf_counter() + _WATCH_SECONDS
            while perf_counter() < deadline:
                if self._is_ready(0):
                    self._penalty -= self._penalty > 0
                    return True
                system.give_way()
            self._skips_left, self._penalty = self._penalty, min(4 * self._penalty + 1, _MOST_SKIPS)
        return bool(self._is_ready(IDLE_MILLISECONDS))
