"""The worker's side of the fast route: one task that takes order after order, for as long as they keep coming."""

from dataclasses import dataclass
from time import perf_counter
from typing import Any, NamedTuple

from nbrollout.envs.tasks import EnvTask
from nbrollout.task import WorkerContext
from nbrollout.vector.channel import END, REPLY, REQUEST
from nbrollout.vector.spin_waiter import SpinWaiter
from nbrollout.vector.worker import VectorWorker

IDLE_MILLISECONDS = 50
"""Well under the least `timeout`, so that waiting is never taken for hanging. Starting again costs about 1% of it."""


class SharedStep(NamedTuple):
    """A step whose actions are on the board. It fits in the token, so nothing is pickled."""

    number: int
    delivered: int
    slot: int
    action_type: int

    def run(self, context: WorkerContext) -> Any:
        worker = context.state
        return worker.step(self.number, self.delivered, self.slot, worker.shared_actions(self.action_type))


@dataclass(frozen=True)
class OversizedReply:
    """A result too large for the mailbox, which ends the session and goes back as its result."""

    result: Any


@dataclass(frozen=True)
class StepSession(EnvTask):
    """To the supervisor this is a request like any other, so timeouts, output, errors and restarts work as usual."""

    first: int
    """Orders with lower numbers were given up on, and may still be in the pipe."""
    may_spin: bool

    def run_on(self, worker: VectorWorker) -> OversizedReply | None:
        channel, context, stats = worker.channel, worker.context, worker.stats
        waiter, due = SpinWaiter(channel.is_ready, self.may_spin), self.first
        try:
            while waiter.wait(IDLE_MILLISECONDS):
                number, size, *fields = REQUEST.unpack(channel.incoming.read(REQUEST.size))
                if number < due:
                    continue
                if size == END:
                    break
                due = number + 1
                result = (channel.take(size) if size else SharedStep(*fields)).run(context)
                if result is None:
                    channel.outgoing.write(REPLY.pack(number, 0))
                    continue
                began = perf_counter()
                if (result_size := channel.put(result, "the result")) is None:
                    return OversizedReply(result)
                stats.transfer_seconds += perf_counter() - began
                channel.outgoing.write(REPLY.pack(number, result_size))
            return None
        finally:
            channel.outgoing.write(REPLY.pack(self.first, END))
