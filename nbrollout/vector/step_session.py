"""The worker's side of the fast route: one task that takes order after order, for as long as they keep coming."""

from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple

from nbrollout.task import WorkerContext
from nbrollout.vector.channel import ANSWER, END, ORDER, ShmChannel
from nbrollout.vector.spin_waiter import SpinWaiter

IDLE_MILLISECONDS = 50
"""Well under the least `timeout`, so that waiting is never taken for hanging. Starting again costs about 1% of it."""


class SharedStep(NamedTuple):
    """A step whose actions are on the board. It fits in the token, so nothing is pickled."""

    number: int
    delivered: int
    bank: int
    action_type: int

    def run(self, context: WorkerContext) -> Any:
        stepper = context.state
        return stepper.step(self.number, self.delivered, self.bank, stepper.shared_actions(self.action_type))


@dataclass(frozen=True)
class OversizedReply:
    """A result too large for the mailbox, which ends the session and goes back as its result."""

    result: Any


@dataclass(frozen=True)
class StepSession:
    """To the supervisor this is a request like any other, so timeouts, output, errors and restarts work as usual."""

    first: int
    """Orders with lower numbers were given up on, and may still be in the pipe."""
    may_watch: bool

    def run(self, context: WorkerContext) -> OversizedReply | None:
        line: ShmChannel = context.state.line
        stats, waiter, due = context.stats, SpinWaiter(line.is_ready, self.may_watch), self.first
        try:
            while waiter.wait(IDLE_MILLISECONDS):
                number, size, *fields = ORDER.unpack(line.incoming.read(ORDER.size))
                if number < due:
                    continue
                if size == END:
                    break
                due = number + 1
                result = (line.take(size) if size else SharedStep(*fields)).run(context)
                if result is None:
                    line.outgoing.write(ANSWER.pack(number, 0))
                    continue
                began = perf_counter()
                if (result_size := line.put(result, "the result")) is None:
                    return OversizedReply(result)
                stats.transfer_seconds += perf_counter() - began
                line.outgoing.write(ANSWER.pack(number, result_size))
            return None
        finally:
            line.outgoing.write(ANSWER.pack(self.first, END))
